"""ViLT: one transformer encodes the patches and the question, and classifies the answer."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusevqa.data.images import ImageRef
from fusevqa.data.loader import make_loader
from fusevqa.errors import InputError, format_truncated_list
from fusevqa.evaluation.system import Answer, Context
from fusevqa.models.fusion.tensors import Padded
from fusevqa.models.hub_vqa.system import PretrainedSystem, VqaOptions, VqaStage
from fusevqa.models.ranking.calibration import AnswerVocabulary
from fusevqa.models.stage import ImagePrompts, clamp_aspect_ratio

_MAX_SIDE_RATIO = 1333 / 800  # The processor's longest edge, as a multiple of `shortest_edge`.


class ViltVqa(PretrainedSystem):
    def __init__(self, context: Context, model: VqaOptions) -> None:
        super().__init__(Vilt(context, model))


class Vilt(VqaStage):
    expected_model = "a ViLT model for VQA"
    model_type = "vilt"

    def __init__(self, context: Context, options: VqaOptions) -> None:
        super().__init__(context, options)
        labels = [label for _, label in sorted(self.config.id2label.items())]
        self.vocabulary = AnswerVocabulary(labels)

    def check_choices(self, choices: Collection[str]) -> None:
        if unknown := [choice for choice in choices if not self.vocabulary.find_indices(choice)]:
            raise InputError(
                f"The answer vocabulary of {self.name} does not include "
                f"{format_truncated_list(unknown)}. Reword those choices, or use another model."
            )

    @torch.inference_mode()
    def rank(
        self, requests: Sequence[ImagePrompts], choices: Iterator[Sequence[str]], top_k: int
    ) -> Iterator[list[Answer]]:
        """Only patch embeddings are shared between questions, since every layer sees the text."""
        model = self.load()
        images = [request.image for request in requests]
        preprocess = partial(_preprocess_image, self.image_processor)
        loader = make_loader(images, preprocess, self.hardware)
        for request, inputs in zip(requests, loader, strict=True):
            patches, patch_mask = _embed_patches(model, inputs.to(model.device, self.dtype))
            for log_probabilities in self._classify(model, patches, patch_mask, request.prompts):
                batch_choices = list(islice(choices, len(log_probabilities)))
                yield from self.vocabulary.rank(log_probabilities.numpy(), batch_choices, top_k)

    def _classify(
        self, model: Any, patches: Tensor, patch_mask: Tensor, questions: Sequence[str]
    ) -> Iterator[Tensor]:
        """Yield batches of log-probabilities, [questions, answers]."""
        sequences, patch_count = self.tokenize(questions), patches.shape[1]
        for batch in self.iter_token_batches(sequences, lambda ids: len(ids) + patch_count):
            tokens = Padded.from_token_ids(batch)
            logits = model(
                input_ids=tokens.values.to(model.device),
                attention_mask=tokens.mask.long().to(model.device),
                image_embeds=patches.expand(len(batch), -1, -1),
                pixel_mask=patch_mask.expand(len(batch), -1),
            ).logits
            # ViLT was trained with a sigmoid per answer, not with a softmax.
            yield functional.logsigmoid(logits.float()).cpu()


def _preprocess_image(image_processor: Any, image: ImageRef) -> Any:
    # Beyond this aspect ratio, the processor would resize the shorter side to under one patch.
    max_side = int(_MAX_SIDE_RATIO * image_processor.size["shortest_edge"])
    clamped = clamp_aspect_ratio(image.open(), max_side / image_processor.size_divisor)
    return image_processor(clamped, return_tensors="pt")


def _embed_patches(model: Any, inputs: Any) -> tuple[Tensor, Tensor]:
    """Return the patch embeddings, [1, patches, hidden_size], and their mask."""
    # `visual_embed` shuffles the patches with the CPU's global generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        patches, patch_mask, _ = model.vilt.embeddings.visual_embed(
            inputs["pixel_values"], inputs["pixel_mask"], model.config.max_image_length
        )
    return patches, patch_mask
