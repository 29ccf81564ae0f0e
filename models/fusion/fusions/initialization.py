"""`TrainingData`: the view of the training set that `Fusion.initialize_from_data` receives."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusevqa.data.loader import TEXT_ENCODER_BATCH_SIZES
from fusevqa.data.records import Split
from fusevqa.devices.hardware import Hardware
from fusevqa.models.fusion.config import ModelOptions
from fusevqa.models.fusion.encoders import QuestionFeatures
from fusevqa.models.fusion.preprocessing import Inputs
from fusevqa.models.fusion.tensors import Padded, copy_to_device

if TYPE_CHECKING:
    from fusevqa.models.execution.cached_inputs import Collator
    from fusevqa.models.fusion.model import FusionModel

SAMPLE_QUESTION_COUNT = 512


class FusionInputs(NamedTuple):
    """The arguments of a fusion's `forward`."""

    images: Any
    questions: QuestionFeatures
    photo_of_question: Tensor


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    options: ModelOptions
    """Unlike `model.options`, which is stored, these include local paths."""
    split: Split
    collate: "Collator"
    hardware: Hardware
    batch_size: int
    is_fine_tuning: bool
    iterate_first_epoch: Callable[[], Iterable[Inputs]]
    """Yields every batch of epoch 0, with answers, on the CPU. It is the same on every rank."""

    def encode(self, model: "FusionModel", inputs: Inputs) -> FusionInputs:
        with self.hardware.autocast():
            images, questions = model.encode(self.hardware.to_device(inputs))
        image_indices = copy_to_device(inputs.photo_of_question, self.hardware.device)
        return FusionInputs(images, questions, image_indices)

    def encode_sample(self, model: "FusionModel") -> list[FusionInputs]:
        """Encode the first batches of the epoch, about `SAMPLE_QUESTION_COUNT` questions."""
        batch_count = math.ceil(SAMPLE_QUESTION_COUNT / self.batch_size)
        batches = islice(self.iterate_first_epoch(), batch_count)
        return [self.encode(model, inputs) for inputs in batches]

    def embed_prompts(
        self, model: "FusionModel", prompts: Sequence[str], embed: Callable[[Padded], Tensor]
    ) -> Tensor:
        """Apply `embed` to the token ids of `prompts`, in batches and through the feature cache."""
        hardware = self.hardware
        batches = batched(prompts, TEXT_ENCODER_BATCH_SIZES[hardware.device.type])
        inputs = self.collate.collate_prompts(model, list(batches))
        with hardware.autocast():
            return torch.cat([embed(hardware.to_device(token_ids)) for token_ids in inputs])


def concat_embeddings(batches: Iterable[FusionInputs]) -> tuple[Tensor, Tensor]:
    """Return the image embedding and the question embedding of every question."""
    pairs = [(images.vectors[indices], questions.vectors) for images, questions, indices in batches]
    image_embeddings, question_embeddings = map(torch.cat, zip(*pairs, strict=True))
    return image_embeddings, question_embeddings


def list_most_frequent_answers(split: Split, count: int | None) -> list[str]:
    """Each question has one vote, which is divided equally among its references."""
    references = split.questions.data["references"].combine_chunks()
    lengths = references.value_lengths().to_numpy()
    answers = references.flatten().dictionary_encode()
    votes = np.bincount(answers.indices, np.repeat(1 / lengths, lengths))
    return list(answers.dictionary.take(np.argsort(-votes, kind="stable")[:count]).to_pylist())
