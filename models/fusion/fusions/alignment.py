"""Aligns two independent encoders by ridge regression onto a CLIP or SigLIP teacher's space."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig

from fusevqa.data.batches import Batch
from fusevqa.data.images import ImageRef
from fusevqa.devices.hardware import Hardware
from fusevqa.errors import InputError
from fusevqa.models import hub
from fusevqa.models.execution.feature_cache import describe_encoder
from fusevqa.models.fusion import towers
from fusevqa.models.fusion.backbones import Backbone, is_supported, load_backbone
from fusevqa.models.fusion.config import TEXT_TOWER, FusionOptions, ModelOptions
from fusevqa.models.fusion.fusions.base import compute_mean_and_scale
from fusevqa.models.fusion.fusions.initialization import TrainingData, concat_embeddings
from fusevqa.models.fusion.preprocessing import ImagePreprocessor, QuestionPreprocessor
from fusevqa.models.fusion.random_backbones import RANDOM_PREFIX, SIGLIP_SUFFIX

if TYPE_CHECKING:
    from fusevqa.models.fusion.model import FusionModel

TEACHER_WIDTH = 768
"""Fixed, so that a stored model loads without its teacher. Wider embeddings are truncated."""
_RIDGE_PENALTY = 500.0
_ALIGNMENT_QUESTION_COUNT = 3000


class Teacher:
    """The dual encoder of `model.fusion.teacher`, which is used only before a run's first step."""

    def __init__(self, options: FusionOptions, hardware: Hardware) -> None:
        assert options.teacher
        self.name, self.hardware = options.teacher, hardware

    def embed_images(self, images: Sequence[ImageRef]) -> Tensor:
        tower, processor = load_backbone("vision", self.name)
        return towers.embed_images(
            images,
            lambda: tower.to(self.hardware.device).eval(),
            tower.config,
            ImagePreprocessor(processor),
            self.hardware,
            describe_encoder(tower),
        )

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        tower, tokenizer = self._text_tower
        return towers.embed_texts(
            texts,
            lambda: tower.to(self.hardware.device).eval(),
            tower.config,
            QuestionPreprocessor.from_config(tokenizer, tower.config, lower_case=True),
            self.hardware,
            describe_encoder(tower),
        )

    @cached_property
    def _text_tower(self) -> Backbone:
        return load_backbone(TEXT_TOWER, self.name)


class Alignment(nn.Module):
    """Two fixed linear maps. They are not trained, since answers give too weak a signal."""

    def __init__(self, image_size: int, question_size: int) -> None:
        super().__init__()
        self.photo, self.question = RidgeMap(image_size), RidgeMap(question_size)

    def forward(self, images: Tensor, questions: Tensor) -> tuple[Tensor, Tensor]:
        # Centering each modality separately removes the teacher's modality gap.
        return self.photo.project_centered(images), self.question.project_centered(questions)

    @property
    def is_fitted(self) -> bool:
        return bool(self.photo.matrix.any())

    def fit(self, model: "FusionModel", data: TrainingData, teacher: Teacher) -> None:
        # Sampling questions, and not whole images, gives the image map more distinct images.
        permutation = np.random.default_rng(0).permutation(len(data.split))
        rows = np.sort(permutation[:_ALIGNMENT_QUESTION_COUNT])
        sample = Batch.from_rows(data.split, rows)
        image_targets = teacher.embed_images(sample.photos)[sample.photo_of_question]
        question_targets = teacher.embed_texts(sample.questions)
        batches = (
            data.collate(Batch.from_rows(data.split, batch_rows))
            for batch_rows in np.array_split(rows, math.ceil(len(rows) / data.batch_size))
        )
        images, questions = concat_embeddings(data.encode(model, inputs) for inputs in batches)
        self.photo.fit(images, image_targets)
        self.question.fit(questions, question_targets)


class RidgeMap(nn.Module):
    """A linear map from an encoder's embeddings to the teacher's."""

    mean: Tensor
    matrix: Tensor
    mean_target: Tensor

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(input_size))
        self.register_buffer("matrix", torch.zeros(input_size, TEACHER_WIDTH))
        self.register_buffer("mean_target", torch.zeros(TEACHER_WIDTH))

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.project_centered(embeddings) + self.mean_target

    def project_centered(self, embeddings: Tensor) -> Tensor:
        centered = functional.layer_norm(embeddings, self.mean.shape) - self.mean
        return (centered @ self.matrix).float()

    @torch.no_grad()
    def fit(self, embeddings: Tensor, targets: Tensor, penalty: float = _RIDGE_PENALTY) -> None:
        normalized = functional.layer_norm(embeddings, self.mean.shape)
        mean, scale = compute_mean_and_scale(normalized)
        features, targets = (normalized - mean) * scale, to_teacher_space(targets).to(mean.device)
        self.mean.copy_(mean)
        self.mean_target.copy_(targets.mean(dim=0))
        gram = features.T @ features + penalty * torch.eye(len(mean), device=mean.device)
        solution = torch.linalg.solve(gram, features.T @ (targets - self.mean_target))
        self.matrix.copy_(scale[:, None] * solution)


def to_teacher_space(embeddings: Tensor) -> Tensor:
    """Pad or truncate the teacher's `embeddings` to `TEACHER_WIDTH`, and L2-normalize them."""
    resized = functional.pad(embeddings.float(), (0, TEACHER_WIDTH - embeddings.shape[1]))
    return functional.normalize(resized)


def validate_teacher(options: ModelOptions, *, needs_alignment: bool) -> None:
    for role in ("vision", "text"):
        encoder = getattr(options, role)
        if encoder.lora.r or not encoder.frozen:
            raise InputError(
                f"The maps of --model.fusion.teacher are fitted once, and training the {role} "
                "encoder would invalidate them. Set --model.vision.frozen true and "
                "--model.text.frozen true, with no LoRA on either, or use a model with no teacher."
            )
    name = options.fusion.teacher
    if needs_alignment and name and not _is_dual_encoder(name):
        raise InputError(
            f"{name} is not a SigLIP or CLIP model with both towers. Set --model.fusion.teacher to "
            "one, such as google/siglip2-base-patch16-224, or to null."
        )


def _is_dual_encoder(name: str) -> bool:
    if name.startswith(RANDOM_PREFIX):
        return name.endswith(SIGLIP_SUFFIX)
    config = hub.load_pretrained(AutoConfig, name)
    return is_supported("vision", config) and is_supported(TEXT_TOWER, config)
