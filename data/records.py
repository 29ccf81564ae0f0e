"""`Split`: the table of questions and images that every benchmark is read into."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fusevqa.data.cache import compute_digest
from fusevqa.data.corruptions.conditions import Condition
from fusevqa.data.datasets.benchmark import Benchmark
from fusevqa.data.image_validation import validate_images
from fusevqa.data.images import ImageRef
from fusevqa.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset

IndexArray = NDArray[np.int64]
Mask = NDArray[np.bool_]

QUESTION_SCHEMA = pa.schema(
    {
        "question_id": pa.string(),
        "photo_id": pa.string(),
        "question": pa.string(),
        "references": pa.list_(pa.string()),
        "answer_type": pa.string(),
        "question_type": pa.string(),
    }
)
# These fields of `ImageRef` are stored as bytes, since a path need not be valid UTF-8.
_PATH_FIELDS = ("container", "member")


@dataclass(frozen=True)
class Split:
    """An immutable table of questions, in which the questions of one image are consecutive rows.

    The tables are Arrow-backed. Unlike Python objects, Arrow buffers have no per-item reference
    counts, so forked workers share them without triggering copy-on-write.
    """

    benchmark: Benchmark
    name: str
    questions: "Dataset"
    """One row per question, with the columns of `QUESTION_SCHEMA`."""
    image_table: "Dataset | None" = None
    """One `ImageRef` per row, in order of first appearance. None until `with_images`."""

    @classmethod
    def read(cls, benchmark: Benchmark, name: str) -> Self:
        benchmark.split = name
        table = pa.table(benchmark.read_questions(name), QUESTION_SCHEMA)
        # Sort, so that samples and batches do not depend on the row order of the source file.
        sort_keys = [("photo_id", "ascending"), ("question_id", "ascending")]
        return cls(benchmark, name, _to_dataset(table.sort_by(sort_keys)))

    @classmethod
    def concat(
        cls, splits: Mapping[str, Self], prefixed_columns: Sequence[str] = ("photo_id",)
    ) -> Self:
        """Concatenate `splits`, and prefix the ids in `prefixed_columns` with "<split name>/"."""
        tables = []
        for name, split in splits.items():
            table = split.questions.data.table
            for column in prefixed_columns:
                ids = pc.binary_join_element_wise(name, table[column], "/")
                table = table.set_column(QUESTION_SCHEMA.names.index(column), column, ids)
            tables.append(table)
        benchmark = next(iter(splits.values())).benchmark
        return cls(benchmark, "+".join(splits), _to_dataset(pa.concat_tables(tables)))

    def __len__(self) -> int:
        return len(self.questions)

    # Columns

    def get_column(self, name: str) -> list[Any]:
        return list(self.questions.data[name].to_pylist())

    def list_unique(self, column: str) -> list[str]:
        """Return the unique values of `column`, in order of first appearance."""
        return list(pc.unique(self.questions.data[column]).to_pylist())

    def encode_categories(self, column: str) -> tuple[list[str], IndexArray]:
        """Return the sorted unique values of `column`, and each question's index into them."""
        categories = sorted(self.list_unique(column))
        indices = pc.index_in(self.questions.data[column], pa.array(categories, pa.string()))
        return categories, np.asarray(indices, dtype=np.int64)

    @cached_property
    def photo_of_question(self) -> IndexArray:
        """[questions] The index of each question's image."""
        image_ids = self.questions.data["photo_id"].combine_chunks()
        return np.asarray(image_ids.dictionary_encode().indices, dtype=np.int64)

    @cached_property
    def questions_per_image(self) -> IndexArray:
        """[images] The question count of each image."""
        return np.bincount(self.photo_of_question)

    # References

    @property
    def has_answers(self) -> bool:
        return bool(pc.min(pc.list_value_length(self.questions.data["references"])).as_py())

    def list_unique_references(self) -> list[str]:
        return list(pc.unique(pc.list_flatten(self.questions.data["references"])).to_pylist())

    def require_metric(self) -> None:
        """Raise `InputError` if it is ambiguous how to score the references."""
        rows = self.questions.data["references"]
        self.benchmark.require_metric(row.as_py() for row in rows)

    def postprocess_answers(self, raw: Sequence[str]) -> list[str]:
        """Post-process one raw answer per question, or one per question and sweep condition."""
        references = cycle(self.get_column("references"))
        return list(map(self.benchmark.postprocess_answer, raw, references))

    def unify_reference_spellings(self, *, lower_case: bool = False) -> Self:
        """Replace equivalent references, such as "Yes" and "yes", by their most frequent spelling.

        Use this for training targets: variants split an answer's probability, so a rarer answer
        could outrank it. `lower_case` lowercases a spelling only if that cannot change its score.
        """
        table = self.questions.data.table
        references = table["references"].combine_chunks()
        encoded = references.flatten().dictionary_encode()
        spellings = encoded.dictionary.to_pylist()
        canonicalize = self.benchmark.canonicalize_answer
        canonical_forms = list(map(canonicalize, spellings))
        spelling_by_form: dict[str, str] = {}
        for index in np.argsort(-np.bincount(encoded.indices), kind="stable"):
            spelling, form = spellings[index], canonical_forms[index]
            if lower_case and canonicalize(spelling.lower()) == form:
                spelling = spelling.lower()
            spelling_by_form.setdefault(form, spelling)
        new_spellings = [spelling_by_form[form] for form in canonical_forms]
        if new_spellings == spellings:
            return self
        values = pa.array(new_spellings, pa.string()).take(encoded.indices)
        column = pa.ListArray.from_arrays(references.offsets, values)
        table = table.set_column(QUESTION_SCHEMA.names.index("references"), "references", column)
        return replace(self, questions=_to_dataset(table))

    # Subsets

    def select_rows(self, rows: IndexArray) -> Self:
        """Select questions by index. The result has no `image_table`."""
        questions = _to_dataset(self.questions.data.table.take(rows))
        return replace(self, questions=questions, image_table=None)

    def filter_rows(self, mask: Mask) -> Self:
        """Select the questions where `mask` is true, with their rows of `image_table`."""
        rows = np.flatnonzero(mask)
        images = self.get_images(np.unique(self.photo_of_question[rows]))
        return self.select_rows(rows).replace_images(images)

    def compute_shuffle_ranks(self, seed: int) -> IndexArray:
        """[questions] Return the rank of each question's image in a seeded permutation."""
        # RandomState's stream is frozen across NumPy releases, so published samples reproduce.
        ranks = np.random.RandomState(seed).permutation(len(self.questions_per_image))
        return ranks[self.photo_of_question]

    def sample(self, limit: int | None, seed: int) -> Self:
        """Select `limit` questions by sampling images. Only the last image may be incomplete.

        Sampling by image lets questions share an encoder pass. For one seed, a smaller sample is
        a subset of a larger one.
        """
        if limit is None or limit >= len(self):
            return self
        shuffled_rows = np.argsort(self.compute_shuffle_ranks(seed), kind="stable")
        return self.select_rows(np.sort(shuffled_rows[:limit]))

    def hold_out_images(self, image_count: int) -> tuple[Self, Self]:
        """Return (remaining, held out). The held-out images do not depend on the run's seed."""
        if image_count >= (total_count := len(self.questions_per_image)):
            raise InputError(
                f"Cannot hold out {image_count:,} of {total_count:,} training images. "
                "Lower --data.held_out_photos."
            )
        is_held_out = self.compute_shuffle_ranks(seed=0) < image_count
        remaining_rows, held_out_rows = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        return self.select_rows(remaining_rows), self.select_rows(held_out_rows)

    # Images

    def group_image_ids_by_split(self) -> dict[str, list[str]]:
        """Return the original image ids of each split that `concat` joined, or of this one."""
        if "+" not in self.name:
            return {self.name: self.list_unique("photo_id")}
        ids_by_split: dict[str, list[str]] = {}
        for prefixed_id in self.list_unique("photo_id"):
            name, _, image_id = prefixed_id.partition("/")
            ids_by_split.setdefault(name, []).append(image_id)
        return ids_by_split

    def find_images(self) -> list[ImageRef]:
        """Locate the image files without reading them."""
        return [
            image
            for name, image_ids in self.group_image_ids_by_split().items()
            for image in self.benchmark.find_photos(name, image_ids)
        ]

    def with_images(self) -> Self:
        """Locate and validate every image, and return a copy with `image_table` set."""
        images = validate_images(self.find_images(), self.benchmark.unreadable_image_hint)
        return self.replace_images(images)

    def replace_images(self, images: Sequence[ImageRef]) -> Self:
        columns = dict(zip(ImageRef._fields, zip(*images, strict=True), strict=True))
        paths = {name: list(map(os.fsencode, columns[name])) for name in _PATH_FIELDS}
        return replace(self, image_table=_to_dataset(pa.table(columns | paths)))

    def get_images(self, indices: IndexArray | slice = slice(None)) -> list[ImageRef]:
        assert self.image_table is not None, "call with_images first"
        columns = self.image_table[indices]
        columns |= {name: list(map(os.fsdecode, columns[name])) for name in _PATH_FIELDS}
        return list(map(ImageRef, *(columns[field] for field in ImageRef._fields)))

    def with_corruption_sweep(self, conditions: Sequence[Condition]) -> Self:
        """Append a copy of all questions for each condition, with corrupted images."""
        if not conditions:
            return self
        images = self.get_images()
        corrupted = [
            image.with_corruption(condition) for condition in conditions for image in images
        ]
        copies = dict.fromkeys(["clean", *map(str, conditions)], self)
        return self.concat(copies).replace_images(images + corrupted)

    def with_random_corruptions(self, conditions: Sequence[Condition], seed: int) -> Self:
        """Assign each image one of `conditions`, or none, uniformly at random."""
        images = self.get_images()
        indices = np.random.RandomState(seed).randint(-1, len(conditions), len(images))
        for row in np.flatnonzero(indices >= 0):
            images[row] = images[row].with_corruption(conditions[indices[row]])
        return self.replace_images(images)

    # Digests. Checkpoints and results store them, so their values must not change.

    def compute_digest(self) -> str:
        """Hash the questions, references and image contents. Paths are not included."""
        # Not `image.digest`: it includes the corruption code's version, which would prevent
        # resuming after an upgrade.
        images = [f"{image.file_digest}{image.condition or ''}" for image in self.get_images()]
        return compute_digest(json.dumps([images, self.compute_text_digest()]))

    def compute_text_digest(self) -> str:
        """Hash all columns of `questions`."""
        hasher = hashlib.sha256()
        for column in self.questions.data.table.columns:
            # Hash the strings and list lengths, since Arrow's buffer layout may change.
            if pa.types.is_list(column.type):
                hasher.update(pc.list_value_length(column).to_numpy().tobytes())
                column = pc.list_flatten(column)
            strings = pa.ListArray.from_arrays([0, len(column)], column.combine_chunks())
            hasher.update(pc.binary_join(strings, "\0")[0].as_buffer())
        return hasher.hexdigest()


def _to_dataset(table: pa.Table) -> "Dataset":
    from datasets import Dataset  # The import takes a second, and `fusevqa ask` does not need it.

    # Without a fingerprint, `datasets` pickles and hashes the table for a cache that is never used.
    return Dataset(table, fingerprint="unused")
