"""Batches grouped by image, so that each image is decoded and encoded once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, overload

import numpy as np

from fusevqa.data.cache import compute_digest
from fusevqa.data.images import ImageRef
from fusevqa.data.records import IndexArray, Split


class ImageQuestion(NamedTuple):
    """An (image, question) pair that can serve as a cache key."""

    image: ImageRef
    question: str

    @property
    def digest(self) -> str:
        return compute_digest(self.image.digest + self.question)

    def __str__(self) -> str:
        return f"{self.image}: {self.question}"


@dataclass(frozen=True)
class Batch:
    """The input of a system: unique images and their questions, without reference answers."""

    photos: list[ImageRef]
    photo_of_question: list[int]
    """For each question, the index of its image in `photos`."""
    questions: list[str]
    question_types: list[str]
    choices: Sequence[Sequence[str]] = ()
    """For each question, its allowed answers, if restricted. Set only for `System.rank`."""

    @classmethod
    def from_rows(cls, split: Split, rows: IndexArray) -> Self:
        image_indices, inverse = np.unique(split.photo_of_question[rows], return_inverse=True)
        images, records = split.get_images(image_indices), split.questions[rows]
        return cls(images, inverse.tolist(), records["question"], records["question_type"])

    def get_choices_per_question(self) -> Sequence[Sequence[str]]:
        """Return `choices`, or an empty tuple per question if there are none."""
        return self.choices or [()] * len(self.questions)

    def get_image_questions(self) -> list[ImageQuestion]:
        images = (self.photos[index] for index in self.photo_of_question)
        return list(map(ImageQuestion, images, self.questions))


class BatchPlan:
    """Assigns the rows of a split to batches of at most `batch_size` questions.

    The unit of packing is a group: all questions of one image. Only an image with more than
    `batch_size` questions is divided into several groups. With `seed=None`, nothing is shuffled.
    """

    def __init__(
        self, questions_per_image: IndexArray, batch_size: int, seed: int | None = None
    ) -> None:
        image_ends = np.cumsum(questions_per_image)
        image_starts = image_ends - questions_per_image
        group_starts = [
            group_start
            for start, end in zip(image_starts.tolist(), image_ends.tolist(), strict=True)
            for group_start in range(start, end, batch_size)
        ]
        self._seed = seed
        self._group_starts = np.array(group_starts)  # [groups] first row
        self._group_sizes = np.diff(self._group_starts, append=image_ends[-1])
        self._group_order = np.arange(len(group_starts))
        if seed is not None:
            np.random.default_rng(seed).shuffle(self._group_order)

        # Greedy packing. Boundaries are offsets into the concatenated rows of the ordered groups.
        self._batch_boundaries: list[int] = []
        batch_start = offset = 0
        for size in self._group_sizes[self._group_order].tolist():
            if offset + size - batch_start > batch_size:
                batch_start = offset
                self._batch_boundaries.append(batch_start)
            offset += size

    def __len__(self) -> int:
        return len(self._batch_boundaries) + 1

    def get_epoch_batches(self, epoch: int = 0) -> list[IndexArray]:
        """Return the row indices of each batch. Every row appears exactly once."""
        if self._seed is None:
            return self._split_into_batches(self._group_order)
        # Permute only among groups of equal size. The boundaries stay valid, so every epoch has
        # the same batch count, which the learning-rate schedule requires.
        rng = np.random.default_rng([self._seed, epoch + 1])
        group_order = np.empty_like(self._group_order)
        groups_by_size = np.lexsort((rng.random(len(group_order)), self._group_sizes))
        positions_by_size = np.argsort(self._group_sizes[self._group_order], kind="stable")
        group_order[positions_by_size] = groups_by_size
        batches = self._split_into_batches(group_order)
        return [batches[index] for index in rng.permutation(len(batches))]

    def _split_into_batches(self, group_order: IndexArray) -> list[IndexArray]:
        sizes = self._group_sizes[group_order]
        shifts = self._group_starts[group_order] - (np.cumsum(sizes) - sizes)
        rows = np.repeat(shifts, sizes) + np.arange(sizes.sum())
        return np.split(rows, self._batch_boundaries)


class LazyBatches(Sequence[Batch]):
    """A sequence that builds each `Batch` from its row indices on access."""

    def __init__(self, split: Split, rows: Sequence[IndexArray]) -> None:
        self._split, self._rows = split, rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> "LazyBatches": ...
    def __getitem__(self, index: int | slice) -> "Batch | LazyBatches":
        if isinstance(index, slice):
            return LazyBatches(self._split, self._rows[index])
        return Batch.from_rows(self._split, self._rows[index])


def list_image_questions(batches: Sequence[Batch]) -> list[ImageQuestion]:
    return [pair for batch in batches for pair in batch.get_image_questions()]


def list_unique_images(batches: Sequence[Batch]) -> list[ImageRef]:
    """Return the images in order of first appearance."""
    return list(dict.fromkeys(image for batch in batches for image in batch.photos))
