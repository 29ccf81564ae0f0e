"""The tensor containers that the model's methods exchange: `Padded` and `Prefix`."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList

from fusevqa.errors import InputError

if TYPE_CHECKING:
    from fusevqa.models.fusion.fusions.answer_scores import AnswerScores


class Padded(NamedTuple):
    """Variable-length sequences in one right-padded tensor."""

    values: Tensor
    """[sequences, positions, ...] Token ids or features."""
    lengths: np.ndarray
    """[sequences] Kept on the host, so that computing a shape never synchronizes with a GPU."""

    @classmethod
    def from_flat(
        cls, tokens: Tensor, lengths: np.ndarray, min_width: int = 0, pad_value: int = 0
    ) -> "Padded":
        """Pad `tokens`, which is the concatenation of the sequences: [all tokens, ...]."""
        width = max(min_width, int(lengths.max()))
        values = tokens.new_full((len(lengths) * width, *tokens.shape[1:]), pad_value)
        indices = copy_to_device(np.flatnonzero(_compute_mask(lengths, width)), tokens.device)
        values = values.index_copy(0, indices, tokens)
        return cls(values.unflatten(0, (len(lengths), width)), lengths)

    @classmethod
    def from_token_ids(
        cls, sequences: Sequence[Sequence[int]], min_width: int = 0, pad_value: int = 0
    ) -> "Padded":
        token_ids = torch.from_numpy(np.fromiter(chain.from_iterable(sequences), np.int64))
        return cls.from_flat(token_ids, np.array(list(map(len, sequences))), min_width, pad_value)

    @classmethod
    def from_dense(cls, values: Tensor) -> "Padded":
        """Wrap a tensor that contains no padding."""
        return cls(values, np.full(len(values), values.shape[1]))

    @property
    def mask(self) -> Tensor:
        """[sequences, positions] False at padding."""
        return copy_to_device(self._host_mask, self.values.device)

    @property
    def _host_mask(self) -> np.ndarray:
        return _compute_mask(self.lengths, self.values.shape[1])

    def unpadded(self) -> Tensor:
        """Return the concatenation of the sequences: [all tokens, ...]."""
        return _select_tokens(self.values, np.flatnonzero(self._host_mask))

    def concat(self, other: "Padded") -> "Padded":
        """Append each sequence of `other` to the sequence in the same row."""
        indices = np.flatnonzero(np.hstack([self._host_mask, other._host_mask]))
        tokens = _select_tokens(torch.cat([self.values, other.values], dim=1), indices)
        return Padded.from_flat(tokens, self.lengths + other.lengths)

    def to_left_padded(self) -> tuple[Tensor, Tensor]:
        """Return `(values, mask)` with the padding on the left, as generation requires."""
        row_count, width = self.values.shape[:2]
        columns = (np.arange(width) + self.lengths[:, None]) % width
        indices = (np.arange(row_count)[:, None] * width + columns).ravel()
        return _select_tokens(self.values, indices).view_as(self.values), self.mask.flip(1)


class Prefix(NamedTuple):
    """The input embeddings that precede each answer in the decoder."""

    own: Padded
    """[questions, tokens, decoder width] The tokens specific to each question."""
    shared: Tensor | None = None
    """[images, tokens, decoder width] Tokens that precede `own` for all questions of an image."""
    photo_of_question: np.ndarray | None = None
    """[questions] Each question's index in `shared`. `FusionModel.fuse` sets it."""
    answer_scores: "AnswerScores | None" = None
    """The answer classifier's output, which is mixed into the decoder's logits."""

    @property
    def shared_length(self) -> int:
        return 0 if self.shared is None else self.shared.shape[1]

    def scored(self, logits: Tensor, answers: Padded) -> Tensor:
        """Mix any `answer_scores` into `logits`: [all answer tokens, vocabulary]."""
        if self.answer_scores is None:
            return logits
        return self.answer_scores.mix_teacher_forced(logits, answers)

    def logits_processors(self, beams: int) -> LogitsProcessorList:
        """Return the processors that mix any `answer_scores` into transformers' `generate`."""
        scores = self.answer_scores
        return LogitsProcessorList([scores.to_logits_processor(beams)] if scores else [])

    def select_questions(self, indices: list[int]) -> "Prefix":
        assert self.photo_of_question is not None
        if indices == list(range(len(self.photo_of_question))):
            return self
        own = Padded(self.own.values[indices], self.own.lengths[indices])
        scores = self.answer_scores and self.answer_scores.select_questions(indices)
        return Prefix(own, self.shared, self.photo_of_question[indices], scores)

    def to_padded(self) -> Padded:
        """Return each question's complete prefix: a copy of `shared`, followed by `own`."""
        if self.shared is None:
            return self.own
        assert self.photo_of_question is not None
        image_indices = copy_to_device(self.photo_of_question, self.shared.device)
        return Padded.from_dense(self.shared.index_select(0, image_indices)).concat(self.own)


def validate_prefix(
    output: object, photo_of_question: np.ndarray, image_count: int, width: int, max_length: int
) -> Prefix:
    """Convert a fusion's `output` to an fp32 `Prefix`, or raise if its shape is wrong.

    Packing would accept some wrong shapes silently, and pair prefixes with the wrong questions.
    """
    question_count = len(photo_of_question)
    if isinstance(output, Tensor):
        _require_shape(output, "questions", question_count, width)
        output = Padded.from_dense(output)
    if isinstance(output, Padded):
        output = Prefix(output)
    if not (isinstance(output, Prefix) and isinstance(output.own, Padded)):
        raise InputError(
            f"The fusion returned a {type(output).__name__}. Make it return a tensor of "
            "[questions, tokens, decoder width], or a Prefix."
        )
    (values, lengths), shared = output.own, output.shared
    _require_shape(values, "questions", question_count, width)
    if shared is not None:
        _require_shape(shared, "images", image_count, width)
        shared = shared.float()
    if len(lengths) != len(values) or not 0 < lengths.min() <= lengths.max() <= values.shape[1]:
        raise InputError(
            f"The fusion returned lengths that do not match its values of shape "
            f"{list(values.shape)}. Give each question a length from 1 to {values.shape[1]}."
        )
    if (length := output.shared_length + lengths.max()) > max_length:
        raise InputError(
            f"The fusion returned a prefix of {length} tokens, but the decoder has {max_length} "
            "positions before the answer. Return fewer tokens, or lower --model.max_answer_tokens."
        )
    return Prefix(Padded(values.float(), lengths), shared, photo_of_question, output.answer_scores)


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` without blocking the host."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the index of each sequence's first token in the concatenation of the sequences."""
    offsets: np.ndarray = np.cumsum(lengths) - lengths
    return offsets


def compute_position_ids(lengths: np.ndarray) -> np.ndarray:
    """Return each token's position within its sequence: [all tokens]."""
    positions: np.ndarray = np.arange(lengths.sum()) - np.repeat(compute_offsets(lengths), lengths)
    return positions


def _require_shape(tokens: Tensor, row_name: str, row_count: int, width: int) -> None:
    if tokens.ndim != 3 or tokens.shape[::2] != (row_count, width) or not tokens.numel():
        raise InputError(
            f"The fusion returned a tensor of shape {list(tokens.shape)}. Make it return "
            f"[{row_name}, tokens, decoder width], which here is [{row_count}, tokens, {width}]."
        )


def _compute_mask(lengths: np.ndarray, width: int) -> np.ndarray:
    return np.arange(width) < lengths[:, None]


def _select_tokens(values: Tensor, flat_indices: np.ndarray) -> Tensor:
    return values.flatten(0, 1).index_select(0, copy_to_device(flat_indices, values.device))
