"""`Benchmark`: the base class of every dataset."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from fusevqa.data.images import ImageRef
from fusevqa.data.io.discovery import find_file, find_images
from fusevqa.data.io.readers import read_json
from fusevqa.data.metrics import vqa
from fusevqa.data.metrics.published import PublishedResults
from fusevqa.data.options import DataLocation
from fusevqa.errors import InputError, MissingQuestionFileError, format_truncated_list
from fusevqa.files import MAX_SEARCH_DEPTH
from fusevqa.paths import expand_user_path, get_public_name


class Benchmark(ABC):
    """Reads a dataset's questions, locates its images, and scores answers.

    A subclass needs `name`, `read_questions` and `find_photos`. The default metric is VQA accuracy.
    """

    name: ClassVar[str]
    """The value of `--data.name`."""
    splits: tuple[str, ...] = ("train", "val")
    """Empty if the split names come from the user's files."""
    default_split: ClassVar[str] = "val"
    is_public = True
    """Whether the references are public, so that an exported model may contain them."""
    unreadable_image_hint: ClassVar[str] = "Replace each with an intact copy."

    image_collection: ClassVar[str | None] = None
    """A collection such as COCO, whose ids identify an image across sizes and benchmarks."""
    splits_share_no_photos = False
    """If true, every question about a training image counts as contaminated."""
    splits_share_photos: ClassVar[bool] = False
    """If true, training on `train` contaminates no other split."""

    uses_vqa_accuracy: ClassVar[bool] = True
    """False if `score` implements a metric that does not count references as votes."""
    rule: str | None = None
    """A description of the metric for the results. None means VQA accuracy."""
    lenient_rule: ClassVar[str] = (
        "if both sides are always normalised, as in lmms-eval. The table follows the official "
        "script"
    )
    """Describes `score(lenient=True)`, by completing the sentence "SYSTEM scores N ..."."""
    clean_up_covers_lenient_rule: ClassVar[bool] = True
    """If true, the lenient score is not reported for answers that went through `clean_up`."""
    has_word_answers: ClassVar[bool] = True
    """False if word similarity (WUPS) is meaningless for the answers, as for formulas."""
    reports_wups: ClassVar[bool] = False
    """Whether WUPS is one of the benchmark's official metrics."""
    published: ClassVar[PublishedResults | None] = None
    """Published results on `default_split`."""

    def __init__(self, location: DataLocation) -> None:
        self.location = location
        self.split: str | None = None
        """The split being read."""
        self.for_training = False
        """Whether the split is read for training or validation, rather than for an evaluation."""
        self.split_flag: str | None = "--data.split"
        """The flag that selects the split, for error messages. None for a run's validation."""
        self.source_files: list[Path] = []
        """The question and annotation files read so far."""
        self.id_column: str | None = None
        """For tabular data: the column of question ids, or `ROW_NUMBER`."""
        self.candidate_ids: dict[str, list[str]] = {}
        """For tabular data: each column that a predictions file might use as question ids."""

    # Reading

    @abstractmethod
    def read_questions(self, split: str) -> dict[str, list[Any]]:
        """Return the columns of `QUESTION_SCHEMA`. Either all rows have references, or none."""

    @abstractmethod
    def find_photos(self, split: str, photo_ids: Sequence[str]) -> list[ImageRef]:
        """Return one image per id, or raise an `InputError` that names the missing ones."""

    def resolve_split_name(self, name: str | None) -> str:
        """Validate `name`, or return the default split if it is None."""
        if self.splits and name and name not in self.splits:
            splits = " or ".join(self.splits)
            raise InputError(
                f"Cannot read split {name} of {self.name}. Set {self.split_flag} to {splits}."
            )
        return name or self.default_split

    def get_canonical_names(self, split: str) -> tuple[str, str]:
        """Return the (benchmark, split) names of the original, even if this is a hub copy."""
        return self.name, split

    # Scoring

    def clean_up(self, raw: str) -> str:
        """Convert a model's raw output to the style of the references."""
        return vqa.clean_answer(raw)

    def score(self, answer: str, references: Sequence[str], lenient: bool = False) -> float:
        """Score one answer from 0 to 1."""
        return vqa.compute_vqa_accuracy(answer, references, always_normalize=lenient)

    def postprocess_answer(self, raw: str, references: Sequence[str]) -> str:
        """Apply `clean_up`, unless `raw` equals a reference and would then score lower."""
        cleaned, verbatim = self.clean_up(raw), raw.strip()
        lowers_score = (
            cleaned != verbatim
            and vqa.is_reference(verbatim, references)
            and self.score(verbatim, references) > self.score(cleaned, references)
        )
        return verbatim if lowers_score else cleaned

    def require_metric(self, references: Iterable[Sequence[str]]) -> None:  # noqa: B027
        """Raise `InputError` if it is ambiguous how to score these questions' references."""

    def is_exact_match(self, references: Sequence[str]) -> bool:
        """Whether a question with these references falls back from VQA accuracy to exact match."""
        return self.uses_vqa_accuracy and len(references) < vqa.MIN_REFERENCES

    def canonicalize_answer(self, answer: str) -> str:
        """Return a key that is equal for answers that always score the same.

        The default is the identity, since unanimous references make VQA accuracy exact.
        """
        return answer

    def normalize_for_wups(self, text: str) -> str:
        """Return the space-separated words that WUPS compares."""
        return vqa.normalize_answer(text)

    # Submission to an evaluation server

    def get_submission_ids(self, split: str) -> list[str]:
        """Return the question ids that the server requires, or [] if it does not score `split`."""
        return []

    def make_submission_entry(self, question_id: str, answer: str) -> object:
        """Return one answer in the server's format, as an object that msgspec can encode."""
        return {"question_id": int(question_id), "answer": answer}

    def get_unscored_ids(self, split: str) -> list[str]:
        """Return the ids outside `split` that a predictions file for it may also contain."""
        return []

    # Locating files

    @property
    def root(self) -> Path:
        if self.location.root is None:
            hint = f" To download it, run {self.download_command}." if self.splits else ""
            raise InputError(
                f"Set --data.root DIR to the location of the {self.name} data, or select another "
                f"dataset with --data.name.{hint}"
            )
        return expand_user_path(self.location.root)

    @property
    def image_root(self) -> Path:
        return expand_user_path(self.location.photos) if self.location.photos else self.root

    def find_question_file(self, names: Sequence[str]) -> Path:
        """Return the file nearest to `root` with one of `names`, and add it to `source_files`."""
        path = find_file(self.root, names)
        if path is None:
            raise MissingQuestionFileError(
                f"Found {'neither' if names[1:] else 'no'} {' nor '.join(names)} within "
                f"{MAX_SEARCH_DEPTH} directory levels of {self.root}. Check --data.root and "
                f"--data.name, or download the files with {self.download_command}."
            )
        self.source_files.append(path)
        return path

    def read_question_file[Schema](
        self, names: tuple[str, str], schema: type[Schema]
    ) -> tuple[Path, Schema]:
        """Find and decode a JSON file. `names` is (its name, the name of its zip archive)."""
        path = self.find_question_file(names)
        return path, read_json(path, schema, self.invalid_file_hint, names[0])

    def find_images_near(
        self, question_file: Path, names: Sequence[str], directory_name: str = "images"
    ) -> list[ImageRef]:
        """Search next to `question_file` first, since one root may hold several benchmarks."""
        parents = [path for path in question_file.parents[:2] if path.is_relative_to(self.root)]
        search_roots = [self.image_root] if self.location.photos else [*parents, self.root]
        return find_images(search_roots, names, self.download_command, directory_name)

    # Text for results and error messages

    @property
    def source(self) -> str | None:
        """The hub id, or the name of the root directory. The rest of a local path is private."""
        is_local = self.location.root and self.root.exists()
        return get_public_name(self.root.resolve()) if is_local else self.location.root

    @property
    def file_names(self) -> list[str]:
        """`source_files`, relative to `root`."""
        relative_paths = (
            path.relative_to(self.root) if self.root in path.parents else Path(path.name)
            for path in self.source_files
        )
        return list(dict.fromkeys(path.as_posix() for path in relative_paths))

    @property
    def cli_flags(self) -> str:
        """The command-line flags that select this dataset."""
        name_flag = "" if self.name == "vqav2" else f"--data.name {self.name} "
        return f"{name_flag}--data.root {self.location.root or 'DIR'}"

    @property
    def download_command(self) -> str:
        split_flag = "" if self.split in (None, *self.splits[:2]) else f" --split {self.split}"
        return f"`fusevqa download {self.cli_flags}{split_flag}`"

    @property
    def invalid_file_hint(self) -> str:
        return f"Delete it and download it again: {self.download_command}."


def require_unique_ids(question_ids: Iterable[int | str], source: Path) -> list[str]:
    """Return the ids as strings. Raise `InputError` if the file `source` has duplicates."""
    ids = list(map(str, question_ids))
    if len(set(ids)) < len(ids):
        duplicates = [question_id for question_id, count in Counter(ids).items() if count > 1]
        examples = format_truncated_list(duplicates)
        raise InputError(f"{source} repeats question ids: {examples}. Remove the duplicates.")
    return ids
