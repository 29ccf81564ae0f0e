"""VQA-RAD: clinicians' questions about radiology images, in the standard train/test split."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from fusevqa.data.datasets.benchmark import Benchmark, require_unique_ids
from fusevqa.data.images import ImageRef
from fusevqa.data.io.discovery import find_file
from fusevqa.data.metrics.published import PublishedResults, PublishedScore
from fusevqa.data.metrics.vqa import compute_vqa_accuracy
from fusevqa.errors import InputError

PUBLIC_FILE = "VQA_RAD Dataset Public.json"
IMAGE_DIRECTORY = "VQA_RAD Image Folder"

_PUBLISHED = PublishedResults(
    split="VQA-RAD test",
    questions=451,
    figures=[
        PublishedScore("BAN", "Kim et al., 2018", 58.3, {"open": 37.4, "closed": 72.1}),
        PublishedScore("MEVF + BAN", "Nguyen et al., 2019", 62.7, {"open": 43.9, "closed": 75.1}),
        PublishedScore("PubMedCLIP", "Eslami et al., 2021", 72.1, {"open": 60.1, "closed": 80.0}),
        PublishedScore("LaPA", "Gu et al., 2024", 79.4, {"open": 68.7, "closed": 86.4}),
    ],
    remark="PubMedCLIP and LaPA were pre-trained on medical images with their captions.",
)


class _Record(Struct):
    qid: int | str
    image_name: str
    question: str
    answer: str | int | float
    answer_type: str
    question_type: str = ""
    phrase_type: str = ""
    question_frame: str | None = None


def get_question_file_names(split: str) -> tuple[str, str]:
    return f"{split}set.json", PUBLIC_FILE


class VqaRad(Benchmark):
    name = "vqa_rad"
    splits = ("train", "test")
    default_split = "test"
    image_collection = "medpix"
    splits_share_photos = True
    uses_vqa_accuracy = False
    clean_up_covers_lenient_rule = False
    published = _PUBLISHED
    rule = (
        "An answer must match the reference, whatever its letter case. By design, the test split "
        "asks about the training photos."
    )
    lenient_rule = "if articles, punctuation and the spelling of numbers are ignored too"

    def read_questions(self, split: str) -> dict[str, list[Any]]:
        schema: Any = Annotated[list[_Record], Meta(min_length=1)]
        path, records = self.read_question_file(get_question_file_names(split), schema)
        if path.name.lower() == PUBLIC_FILE.lower():
            records = _select_standard_split(records, split, path)
        return {
            "question_id": require_unique_ids([record.qid for record in records], path),
            "photo_id": [record.image_name for record in records],
            "question": [record.question.strip() for record in records],
            "references": [[" ".join(str(record.answer).split())] for record in records],
            "answer_type": [record.answer_type.strip().lower() for record in records],
            "question_type": [record.question_type.strip().upper() for record in records],
        }

    def find_photos(self, split: str, photo_ids: Sequence[str]) -> list[ImageRef]:
        question_file = find_file(self.root, get_question_file_names(split)) or self.root
        return self.find_images_near(question_file, photo_ids, IMAGE_DIRECTORY)

    def clean_up(self, raw: str) -> str:
        """Preserve articles and number words, since the references have them."""
        return self.canonicalize_answer(raw.strip().partition("\n")[0])

    def score(self, answer: str, references: Sequence[str], lenient: bool = False) -> float:
        if self.canonicalize_answer(answer) in map(self.canonicalize_answer, references):
            return 1.0
        return compute_vqa_accuracy(answer, references, always_normalize=True) if lenient else 0.0

    def canonicalize_answer(self, answer: str) -> str:
        return " ".join(answer.lower().split()).rstrip(". ")


def _select_standard_split(
    public_records: Sequence[_Record], split: str, path: Path
) -> list[_Record]:
    """Derive trainset.json or testset.json from `PUBLIC_FILE`.

    `phrase_type` marks the test questions. The train split has all others, plus every question's
    templated paraphrase (`question_frame`). Ids number both kinds together, from 1.
    """
    records = []
    for record in public_records:
        records.append(record)
        if record.question_frame and record.question_frame != "NULL":
            records.append(replace(record, question=record.question_frame, phrase_type="frame"))
    selected = [
        replace(record, qid=question_id)
        for question_id, record in enumerate(records, 1)
        if record.phrase_type.startswith("test") == (split == "test")
    ]
    if not selected:
        raise InputError(f"{path} has no {split} questions. Use the publisher's complete file.")
    return selected
