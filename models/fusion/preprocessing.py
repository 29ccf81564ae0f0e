"""Converts images, questions and answers to the model's input tensors, in loader workers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fusevqa.data.batches import Batch
from fusevqa.data.images import ImageRef
from fusevqa.data.loader import IMAGE_ENCODER_BATCH_SIZES
from fusevqa.devices.hardware import Hardware
from fusevqa.models.fusion.encoders import get_fixed_length, get_max_question_length
from fusevqa.models.fusion.tensors import Padded


class Inputs(NamedTuple):
    pixels: Tensor
    """[images, 3, height, width] uint8. Each image appears once, for all its questions."""
    questions: Padded
    """[questions, max length] Token ids."""
    photo_of_question: np.ndarray
    """[questions] Each question's index in `pixels`."""
    answers: Padded | None = None
    """[questions, max length] Token ids, including EOS. None at inference."""
    tower_questions: Padded | None = None
    """The questions as token ids of the text tower, if the fusion requires one."""


class CachedFeatures(NamedTuple):
    """Replaces the pixels or token ids in `Inputs` when a frozen encoder's output is cached."""

    features: tuple[Tensor, ...]
    source: Any
    """The image references or token ids, for use if the encoder changes after caching."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"Cannot access `{name}`: this input holds a frozen encoder's cached features, not "
            "pixels or token ids. To modify the input, set --trainer.fast_paths false."
        )


@dataclass(frozen=True)
class ImagePreprocessor:
    processor: Any
    image_size: int | None = None

    def __call__(self, images: Sequence[ImageRef]) -> Tensor:
        """Decode and resize. The encoder normalizes, since uint8 transfers four times faster."""
        size = self.processor.size
        side = self.image_size or max(size.width or 0, size.height or 0, size.shortest_edge or 0)
        # A large JPEG is decoded at a reduced scale. From 3 * side, resizing hides the difference.
        pixels = np.stack([self.resize(image.open(3 * side)) for image in images])
        return torch.from_numpy(pixels).contiguous()

    def resize(self, image: Image.Image) -> np.ndarray:
        """Bypass the processor, which copies the full-size image, if it would only resize."""
        processor, side = self.processor, self.image_size
        size = (side, side) if side else (processor.size.width, processor.size.height)
        if side or (all(size) and processor.do_resize and not processor.do_center_crop):
            return np.asarray(image.resize(size, processor.resample)).transpose(2, 0, 1)
        output = processor(image, do_rescale=False, do_normalize=False)
        return np.asarray(output["pixel_values"][0])

    def get_settings(self) -> dict[str, object]:
        return {"processor": self.processor.to_json_string(), "image_size": self.image_size}

    def get_batch_size(self, hardware: Hardware) -> int:
        """Return the number of images for one forward pass of an encoder without gradients."""
        return math.ceil(
            IMAGE_ENCODER_BATCH_SIZES[hardware.device.type] / get_relative_area(self.image_size)
        )


@dataclass(frozen=True)
class QuestionPreprocessor:
    tokenizer: Any
    max_tokens: int
    fixed_length: int = 0
    """If nonzero, every question is padded to this length."""
    lower_case: bool = False
    """SigLIP 2 was trained on lower-case text, but its tokenizer preserves case."""

    @classmethod
    def from_config(cls, tokenizer: Any, config: Any, *, lower_case: bool = False) -> Self:
        return cls(tokenizer, get_max_question_length(config), get_fixed_length(config), lower_case)

    def __call__(self, questions: Sequence[str]) -> Padded:
        return self.pad(self.tokenize(questions))

    def tokenize(self, questions: Sequence[str]) -> list[list[int]]:
        token_ids: list[list[int]] = self.tokenizer(
            self._normalize_case(questions),
            truncation=True,
            max_length=self.max_tokens,
            split_special_tokens=True,
        )["input_ids"]
        return token_ids

    def tokenize_phrases(self, phrases: Sequence[str]) -> list[list[int]]:
        """Tokenize `phrases` as they would appear in the middle of a question."""
        return _tokenize_with_leading_space(self.tokenizer, self._normalize_case(phrases))

    def pad(self, token_ids: Sequence[Sequence[int]]) -> Padded:
        return Padded.from_token_ids(token_ids, self.fixed_length, self.tokenizer.pad_token_id or 0)

    def find_truncated(self, questions: Iterable[str]) -> set[str]:
        """Return the questions that exceed `max_tokens`."""
        if not (candidates := _filter_long_texts(questions, self.max_tokens)):
            return set()
        encoding = self.tokenizer(self._normalize_case(candidates), split_special_tokens=True)
        pairs = zip(candidates, encoding["input_ids"], strict=True)
        return {question for question, token_ids in pairs if len(token_ids) > self.max_tokens}

    def _normalize_case(self, questions: Sequence[str]) -> list[str]:
        return [question.lower() if self.lower_case else question for question in questions]


@dataclass(frozen=True)
class AnswerPreprocessor:
    tokenizer: Any
    max_tokens: int

    def __call__(self, answers: Sequence[str]) -> Padded:
        # A truncated answer loses its EOS token, so the model does not learn to stop mid-answer.
        return Padded.from_token_ids([ids[: self.max_tokens] for ids in self.tokenize(answers)])

    def tokenize(self, answers: Sequence[str]) -> list[list[int]]:
        # With a leading space, far more words are a single GPT-2 token.
        token_ids = _tokenize_with_leading_space(self.tokenizer, answers)
        return [[*ids, self.tokenizer.eos_token_id] for ids in token_ids]

    def find_truncated(self, answers: Iterable[str]) -> dict[str, int]:
        """Return the token count of each answer that exceeds `max_tokens`."""
        if not (candidates := _filter_long_texts(answers, self.max_tokens)):
            return {}
        pairs = zip(candidates, map(len, self.tokenize(candidates)), strict=True)
        return {answer: length for answer, length in pairs if length > self.max_tokens}


@dataclass(frozen=True)
class Preprocessor:
    images: ImagePreprocessor
    questions: QuestionPreprocessor
    answers: AnswerPreprocessor
    tower_questions: QuestionPreprocessor | None = None

    def collate(self, batch: Batch, answers: Sequence[str] | None = None) -> Inputs:
        return Inputs(
            self.images(batch.photos),
            self.questions(batch.questions),
            np.array(batch.photo_of_question),
            self.answers(answers) if answers else None,
            self.tower_questions(batch.questions) if self.tower_questions else None,
        )

    def find_truncated(self, questions: Sequence[str]) -> set[str]:
        """Return the questions that exceed the maximum length of any text encoder."""
        truncated = self.questions.find_truncated(questions)
        if self.tower_questions:
            truncated |= self.tower_questions.find_truncated(questions)
        return truncated

    @property
    def prompts(self) -> QuestionPreprocessor:
        """The preprocessor for the prompts that embed the classifier's answers."""
        return self.tower_questions or self.questions

    @property
    def max_question_tokens(self) -> int:
        return min(self.questions.max_tokens, self.prompts.max_tokens)


def get_relative_area(image_size: int | None) -> float:
    """Return the pixel count as a multiple of 224 x 224."""
    return ((image_size or 224) / 224) ** 2


def _tokenize_with_leading_space(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    texts = [f" {text.strip()}" for text in texts]
    return list(tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"])


def _filter_long_texts(texts: Iterable[str], max_tokens: int) -> list[str]:
    """Return the texts that may exceed `max_tokens`, so that the others need no tokenizing.

    ASCII text has at most one token per character, plus a few special tokens.
    """
    return [text for text in set(texts) if len(text) + 4 > max_tokens or not text.isascii()]
