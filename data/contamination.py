"""Detects overlap between evaluation data and the data that a system was trained or selected on."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fusevqa.console import log_info
from fusevqa.data.cache import compute_digest
from fusevqa.data.image_validation import PERCEPTUAL_HASH_BYTES
from fusevqa.data.options import VAL_SPLIT_NAMES
from fusevqa.data.records import Mask, Split
from fusevqa.errors import InputError

Hashes = NDArray[np.int64]
PerceptualHashes = NDArray[np.uint8]  # [images, PERCEPTUAL_HASH_BYTES]

# The array names in checkpoints and exports. They must not change.
_IMAGES_KEY = "marks"
_QUESTIONS_KEY = "questions"
_LEGACY_IMAGES_KEY = "unrecorded"
_PERCEPTUAL_KEY_PREFIX = "fingerprints."

_MAX_HAMMING_DISTANCE = 15
_MAX_NEAR_DUPLICATES = 2
_MAX_CANDIDATES_PER_BLOCK = 64


def _hash_strings(strings: Iterable[str] = ()) -> Hashes:
    return np.array([int(compute_digest(string)[:15], 16) for string in strings], np.int64)


@dataclass(frozen=True, eq=False)
class TrainingDataIndex:
    """Hashes that identify a system's training images and questions in any dataset."""

    image_hashes: Hashes = field(default_factory=_hash_strings)
    """Hashes of the images' contents, and of their ids in a collection such as COCO."""
    question_hashes: Hashes = field(default_factory=_hash_strings)
    """Hashes of (image, question) pairs."""
    perceptual_hashes: Mapping[str, PerceptualHashes] = field(default_factory=dict)
    """Keyed by `Benchmark.image_collection`, or by "" for images in no collection."""
    legacy_image_hashes: Hashes = field(default_factory=_hash_strings)
    """The `image_hashes` whose questions are unknown, since release 0.1.0 did not store them."""

    @classmethod
    def from_split(cls, split: Split) -> Self:
        images, collection = split.get_images(), split.benchmark.image_collection
        content_hashes = _hash_strings(image.file_digest for image in images)
        name_hashes = _hash_image_names(split) if collection else _hash_strings()
        perceptual_hashes = _stack_perceptual_hashes([image.perceptual_hash for image in images])
        return cls(
            np.union1d(content_hashes, name_hashes),
            np.unique(_hash_image_questions(content_hashes, split)),
            {collection or "": np.unique(perceptual_hashes, axis=0)},
        )

    @classmethod
    def from_image_names(cls, split: Split) -> Self:
        """Index by image id or path alone, for a system that trains without reading images."""
        try:
            name_hashes = _hash_image_names(split)
        except InputError:  # Images that are missing cannot be evaluated on either.
            return cls()
        return cls(name_hashes, _hash_image_questions(name_hashes, split))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        """The inverse of `to_arrays`. Accepts tensors, and the keys of any release."""
        remaining = {key: np.asarray(array).copy() for key, array in arrays.items()}
        image_hashes = remaining.pop(_IMAGES_KEY, _hash_strings())
        question_hashes = remaining.pop(_QUESTIONS_KEY, _hash_strings())
        legacy_image_hashes = remaining.pop(_LEGACY_IMAGES_KEY, image_hashes)
        perceptual_hashes = {
            key.removeprefix(_PERCEPTUAL_KEY_PREFIX): array for key, array in remaining.items()
        }
        return cls(image_hashes, question_hashes, perceptual_hashes, legacy_image_hashes)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {
            **{_PERCEPTUAL_KEY_PREFIX + key: rows for key, rows in self.perceptual_hashes.items()},
            _IMAGES_KEY: self.image_hashes,
            _QUESTIONS_KEY: self.question_hashes,
            _LEGACY_IMAGES_KEY: self.legacy_image_hashes,
        }

    def __bool__(self) -> bool:
        return bool(len(self.image_hashes))

    def __or__(self, other: "TrainingDataIndex") -> "TrainingDataIndex":
        left, right = self.to_arrays(), other.to_arrays()
        unions = {
            key: np.unique(np.concatenate([left[key], right[key]]), axis=0)
            for key in left.keys() & right.keys()
        }
        return self.from_arrays(left | right | unions)

    def match_images(self, split: Split) -> Mask:
        """[images] Return whether each image of `split` is in the index.

        Perceptual hashes are compared only across collections. Within one, a near duplicate with
        another id is a different image, as in the official splits and scorers.
        """
        if not self:
            return np.zeros(len(split.questions_per_image), bool)
        is_match: Mask = np.isin(_hash_images(split), self.image_hashes).max(axis=0)
        collection = split.benchmark.image_collection
        if indexed := [rows for key, rows in self.perceptual_hashes.items() if key != collection]:
            queries = [image.perceptual_hash for image in split.get_images()]
            hashed_indices = np.flatnonzero(list(map(len, queries)))
            is_match[hashed_indices] |= match_near_duplicates(
                _stack_perceptual_hashes(queries), np.concatenate(indexed)
            )
        return is_match

    def match_questions(self, split: Split) -> Mask:
        """[questions] Return whether each (image, question) pair of `split` is in the index."""
        pair_hashes = _hash_image_questions(_hash_images(split), split)
        is_match: Mask = np.isin(pair_hashes, self.question_hashes).max(axis=0)
        return is_match

    def find_contaminated_questions(self, split: Split, is_training_image: Mask) -> Mask:
        """[questions] Return a mask of the questions that are not a valid test of the system.

        `is_training_image` is the result of `match_images`. If the benchmark's splits are disjoint
        by image, all questions about such an image are contaminated. Other data may ask new
        questions about training images by design, so only repeated pairs count. Pairs cannot be
        checked for a near duplicate or a legacy image, so all questions about those count.
        """
        if split.benchmark.splits_share_no_photos or not is_training_image.any():
            return is_training_image[split.photo_of_question]
        checkable_hashes = np.setdiff1d(self.image_hashes, self.legacy_image_hashes)
        is_checkable = np.isin(_hash_images(split), checkable_hashes).max(axis=0)
        is_uncheckable = (is_training_image & ~is_checkable)[split.photo_of_question]
        is_contaminated: Mask = is_uncheckable | self.match_questions(split)
        # Published results include the pairs that the benchmark itself repeats from its train.
        allows_repeats = split.benchmark.splits_share_photos and "train" not in split.name
        if allows_repeats and is_contaminated.any():
            is_repeated = _match_train_split_questions(split)
            if is_repeated[is_contaminated].all():
                return np.zeros_like(is_contaminated)
        return is_contaminated


@dataclass(frozen=True)
class SelectionSplit:
    """The validation data on which a run's best checkpoint was selected."""

    benchmark: str
    split: str
    """A split name, or several joined as in train+val."""
    data_index: TrainingDataIndex = field(default_factory=TrainingDataIndex)
    """If it is empty, `overlaps` compares only the benchmark and split names."""

    def overlaps(self, split: Split) -> bool:
        name = "val" if split.name in VAL_SPLIT_NAMES else split.name
        has_same_name = split.benchmark.name == self.benchmark and name in self.split.split("+")
        if not self.data_index:
            return has_same_name
        shares_images = has_same_name and self.data_index.match_images(split).any()
        return bool(shares_images or self.data_index.match_questions(split).any())


def match_near_duplicates(queries: PerceptualHashes, indexed: PerceptualHashes) -> Mask:
    """[queries] Return whether each query is within `_MAX_HAMMING_DISTANCE` of an indexed hash.

    This is multi-index hashing: two hashes within 15 bits agree on at least one of their 16
    blocks, so only those pairs are compared. A query with more than `_MAX_NEAR_DUPLICATES`
    neighbors, such as a frame from a fixed camera, is not a duplicate.
    """
    matching_pairs = []
    blocks = zip(queries.view(np.uint16).T, indexed.view(np.uint16).T, strict=True)
    for query_block, indexed_block in blocks:
        order = np.argsort(indexed_block, kind="stable")
        starts = np.searchsorted(indexed_block[order], query_block, "left")
        ends = np.searchsorted(indexed_block[order], query_block, "right")
        counts = np.minimum(ends - starts, _MAX_CANDIDATES_PER_BLOCK)
        query_rows = np.repeat(np.arange(len(queries)), counts)
        shifts = np.repeat(starts - counts.cumsum() + counts, counts)
        indexed_rows = order[shifts + np.arange(len(query_rows))]
        distances = np.bitwise_count(queries[query_rows] ^ indexed[indexed_rows]).sum(axis=1)
        pairs = np.stack([query_rows, indexed_rows])
        matching_pairs.append(pairs[:, distances <= _MAX_HAMMING_DISTANCE])
    unique_pairs = np.unique(np.concatenate(matching_pairs, axis=1), axis=1)
    neighbor_counts = np.bincount(unique_pairs[0], minlength=len(queries))
    return (neighbor_counts > 0) & (neighbor_counts <= _MAX_NEAR_DUPLICATES)


def _match_train_split_questions(split: Split) -> Mask:
    """[questions] Return whether each (image, question) pair is also in the benchmark's train."""
    benchmark = type(split.benchmark)(split.benchmark.location)
    try:
        train_index = TrainingDataIndex.from_image_names(Split.read(benchmark, "train"))
        return train_index.match_questions(split)
    except InputError as error:
        log_info(f"Without split train, questions repeated from it count as trained on. {error}")
        return np.zeros(len(split), bool)


def _hash_images(split: Split) -> Hashes:
    """[2, images] Hash each image by content and by name."""
    content_hashes = _hash_strings(image.file_digest for image in split.get_images())
    return np.stack([content_hashes, _hash_image_names(split)])


def _hash_image_names(split: Split) -> Hashes:
    """[images] Hash each image's id in its collection, or else its absolute path."""
    if collection := split.benchmark.image_collection:
        ids_by_split = split.group_image_ids_by_split()
        return _hash_strings(
            f"{collection} {image_id}" for ids in ids_by_split.values() for image_id in ids
        )
    images = split.find_images() if split.image_table is None else split.get_images()
    return _hash_strings(os.path.abspath(str(image)) for image in images)  # noqa: PTH100 (no I/O)


def _hash_image_questions(image_hashes: Hashes, split: Split) -> Hashes:
    """[..., images] -> [..., questions] Combine each question's hash with that of its image."""
    texts, text_indices = split.encode_categories("question")
    text_hashes = _hash_strings(" ".join(text.casefold().rstrip("?. ").split()) for text in texts)
    return image_hashes[..., split.photo_of_question] ^ text_hashes[text_indices]


def _stack_perceptual_hashes(hashes: Sequence[bytes]) -> PerceptualHashes:
    """Empty hashes produce no row."""
    return np.frombuffer(b"".join(hashes), np.uint8).reshape(-1, PERCEPTUAL_HASH_BYTES)
