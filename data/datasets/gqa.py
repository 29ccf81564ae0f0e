"""GQA: the balanced questions on Visual Genome images, with one answer each."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Annotated, Any

from msgspec import Meta, Struct

from fusevqa.console import log_info
from fusevqa.data.datasets.benchmark import Benchmark
from fusevqa.data.images import ImageRef
from fusevqa.data.io.discovery import find_file, list_members
from fusevqa.data.metrics.vqa import infer_answer_type, infer_question_type

QUESTIONS_ZIP = "questions1.2.zip"
IMAGES_ZIP = "images.zip"
_SUBMISSION_FILE = "submission_all_questions.json"


class _QuestionTypes(Struct, gc=False):
    structural: str
    semantic: str


class _Question(Struct, gc=False, rename="camel"):
    image_id: str | int
    question: str
    answer: str | None = None
    types: _QuestionTypes | None = None

    @property
    def references(self) -> list[str]:
        return [] if self.answer is None else [self.answer]


class _IgnoredQuestion(Struct, gc=False):
    """Decodes no fields, for reading only the ids of the submission's 4.2 million questions."""


class _SubmissionEntry(Struct, gc=False, rename="camel"):
    question_id: str
    prediction: str


def get_question_file_names(split: str) -> tuple[str, str]:
    return f"{split}_balanced_questions.json", QUESTIONS_ZIP


class GQA(Benchmark):
    name = "gqa"
    splits = ("train", "val", "testdev", "test")
    image_collection = "visual genome"
    splits_share_no_photos = True

    def read_questions(self, split: str) -> dict[str, list[Any]]:
        schema: Any = Annotated[dict[str, _Question], Meta(min_length=1)]
        _, entry_by_id = self.read_question_file(get_question_file_names(split), schema)
        entries: list[_Question] = list(entry_by_id.values())
        return {
            "question_id": list(entry_by_id),
            "photo_id": [str(entry.image_id) for entry in entries],
            "question": [entry.question for entry in entries],
            "references": [entry.references for entry in entries],
            "answer_type": [
                entry.types.structural if entry.types else infer_answer_type(entry.references)
                for entry in entries
            ],
            "question_type": [
                entry.types.semantic if entry.types else infer_question_type(entry.question)
                for entry in entries
            ],
        }

    def find_photos(self, split: str, photo_ids: Sequence[str]) -> list[ImageRef]:
        question_file = find_file(self.root, get_question_file_names(split)) or self.root
        return self.find_images_near(question_file, [f"{image_id}.jpg" for image_id in photo_ids])

    def get_submission_ids(self, split: str) -> list[str]:
        if not split.startswith("test"):
            return []
        ids = self._read_ids(_SUBMISSION_FILE)
        if not ids and split == "test":
            log_info(
                f"A submission file requires {_SUBMISSION_FILE}, from GQA's {QUESTIONS_ZIP}. Put "
                f"it in {self.root}, and rerun this command on the predictions that it writes."
            )
        return ids

    def make_submission_entry(self, question_id: str, answer: str) -> object:
        """The server compares strings exactly, whereas `score` ignores case and a final period."""
        return _SubmissionEntry(question_id, answer.strip().removesuffix(".").rstrip().lower())

    def get_unscored_ids(self, split: str) -> list[str]:
        """The official scorer and server also accept answers to the unbalanced questions."""
        return self._read_ids(_SUBMISSION_FILE) or self._read_ids(f"{split}_all_questions.json")

    def _read_ids(self, file_name: str) -> list[str]:
        """Return [] if the file is absent, since many users keep only the balanced questions."""
        names = (file_name, QUESTIONS_ZIP)
        path = find_file(self.root, names)
        if path is None:
            return []
        members = list_members(path) if path.suffix.lower() == ".zip" else [path.name]
        if file_name not in (PurePosixPath(member).name.lower() for member in members):
            return []
        return list(self.read_question_file(names, dict[str, _IgnoredQuestion])[1])
