"""VQA v2.0: the official question and annotation files, on COCO images."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from msgspec import Meta, Struct

from fusevqa.data.datasets import coco
from fusevqa.data.datasets.benchmark import Benchmark, require_unique_ids
from fusevqa.data.images import ImageRef
from fusevqa.data.metrics.published import PublishedResults, PublishedScore
from fusevqa.data.metrics.vqa import infer_question_type
from fusevqa.errors import InputError, MissingImagesError, format_truncated_list

_LABELED_COCO_SPLIT = re.compile(r"(?:train|val)2014")
_VERSION_1 = re.compile(r"\b(?:v|release |version )1\.0\b")

PUBLISHED = PublishedResults(
    split="VQAv2 val",
    questions=214_354,
    figures=[
        PublishedScore("BUTD", "Anderson et al., 2018", 63.15),
        PublishedScore("MCAN-small", "Yu et al., 2019", 67.2),
        PublishedScore("PICa, 16 shots", "Yang et al., 2022", 54.3),
        PublishedScore("PNP-VQA 3B", "Tiong et al., 2022", 62.1),
    ],
    remark="BUTD and MCAN are trained on a detector's features, and the other two are not trained "
    "on VQA.",
)


class OfficialFile(NamedTuple):
    """The name of a JSON file, and of the zip archive that it is published in."""

    json: str
    zip: str


def get_coco_split(split: str) -> str:
    return "test2015" if split.startswith("test") else f"{split}2014"


def get_questions_file(split: str) -> OfficialFile:
    return OfficialFile(
        f"v2_OpenEnded_mscoco_{split}{get_coco_split(split)[-4:]}_questions.json",
        f"v2_Questions_{split.removesuffix('-dev').title()}_mscoco.zip",
    )


def get_annotations_file(split: str) -> OfficialFile:
    return OfficialFile(
        f"v2_mscoco_{get_coco_split(split)}_annotations.json",
        f"v2_Annotations_{split.title()}_mscoco.zip",
    )


# gc=False: there are five million of these structs, and they form no reference cycles.
class _Question(Struct, gc=False):
    question_id: int | str
    image_id: int | str
    question: str


class _Reference(Struct, gc=False):
    answer: str
    raw_answer: str = ""  # OK-VQA only: the answer before stemming.


class Annotation(Struct, gc=False):
    question_id: int | str
    image_id: int | str
    answers: Annotated[tuple[_Reference, ...], Meta(min_length=1)]
    answer_type: str
    question_type: str


class _FileHeader(Struct, kw_only=True):
    """The metadata of an official file. A file rewritten by another tool may lack it."""

    info: Any = None
    data_subtype: Any = None

    @property
    def description(self) -> str:
        return str(self.info.get("description", "")) if isinstance(self.info, dict) else ""


class QuestionFile(_FileHeader):
    questions: Annotated[list[_Question], Meta(min_length=1)]


class AnnotationFile(_FileHeader):
    annotations: list[Annotation]
    question_types: dict[str, str] = {}  # OK-VQA only: the names of its types "one" to "ten".


class VQAv2(Benchmark):
    name = "vqav2"
    splits: tuple[str, ...] = ("train", "val", "test", "test-dev")
    image_collection = "coco"
    splits_share_no_photos = True
    published: ClassVar[PublishedResults | None] = PUBLISHED
    unreadable_image_hint = (
        "Replace each with an intact copy. For an image in a zip file, put the copy in a sibling "
        "directory of the same name, such as train2014/."
    )

    def get_official_files(self, split: str) -> list[OfficialFile]:
        """Return the question file, followed by the annotation file if it is public."""
        if split.startswith("test"):
            return [get_questions_file(split)]
        return [get_questions_file(split), get_annotations_file(split)]

    def read_questions(self, split: str) -> dict[str, list[Any]]:
        files = self.get_official_files(split)
        question_path, question_file = self.read_question_file(files[0], QuestionFile)
        declared_split = str(question_file.data_subtype)
        if _LABELED_COCO_SPLIT.fullmatch(declared_split) and declared_split not in files[0].json:
            raise InputError(
                f"{question_path} is named for {split}, but its data_subtype is {declared_split}. "
                f"Restore its original name, or download the file with {self.download_command}."
            )
        questions = question_file.questions
        ids = require_unique_ids([entry.question_id for entry in questions], question_path)
        image_ids = [str(entry.image_id) for entry in questions]
        columns: dict[str, list[Any]] = {
            "question_id": ids,
            "photo_id": image_ids,
            "question": [entry.question for entry in questions],
        }
        if len(files) == 1:
            return columns | {
                "references": [[]] * len(ids),
                "answer_type": ["other"] * len(ids),
                "question_type": list(map(infer_question_type, columns["question"])),
            }

        annotation_path, annotation_file = self.read_question_file(files[1], AnnotationFile)
        if other_name := self.detect_other_benchmark(question_file, annotation_file):
            raise InputError(
                f"{question_path} and its annotations are {other_name}'s files, not {self.name}'s. "
                "Set --data.root to another directory, and download the files into it with "
                f"`fusevqa download --data.name {self.name} --data.root DIR`."
            )
        annotation_ids = require_unique_ids(
            [entry.question_id for entry in annotation_file.annotations], annotation_path
        )
        annotation_by_id = dict(zip(annotation_ids, annotation_file.annotations, strict=True))
        if mismatch := _describe_mismatch(dict(zip(ids, image_ids, strict=True)), annotation_by_id):
            raise InputError(
                f"{annotation_path} does not match {question_path}: {mismatch}. "
                "Use files of the same split and release."
            )
        annotations = [annotation_by_id[question_id] for question_id in ids]
        type_names = annotation_file.question_types
        return columns | {
            "references": self.extract_references(annotations),
            "answer_type": [entry.answer_type for entry in annotations],
            "question_type": [
                type_names.get(entry.question_type, entry.question_type) for entry in annotations
            ],
        }

    def detect_other_benchmark(
        self, question_file: QuestionFile, annotation_file: AnnotationFile
    ) -> str | None:
        """Return the name of the benchmark that the files belong to, or None if it is this one."""
        if "OK-VQA" in question_file.description.upper():
            return "OK-VQA"
        return "VQA v1" if _VERSION_1.search(question_file.description) else None

    def extract_references(self, annotations: Sequence[Annotation]) -> list[list[str]]:
        return [[reference.answer for reference in entry.answers] for entry in annotations]

    def find_photos(self, split: str, photo_ids: Sequence[str]) -> list[ImageRef]:
        coco_split = get_coco_split(split)
        images = coco.find_images(self.image_root, coco_split, photo_ids)
        if not images and not coco.find_images(self.image_root, coco_split, image_ids=None):
            raise InputError(
                f"Found neither {coco_split}.zip nor {coco_split}/ with images under "
                f"{self.image_root}. Set --data.photos DIR to their location, or download them "
                f"with {self.download_command}."
            )
        if missing_ids := [image_id for image_id in photo_ids if image_id not in images]:
            names = [coco.get_file_name(coco_split, image_id) for image_id in missing_ids]
            raise MissingImagesError(
                f"{len(names):,} of {len(photo_ids):,} images are missing from {self.image_root}: "
                f"{format_truncated_list(names)}. Add them to {coco_split}/, or set "
                "--data.photos DIR to a complete copy.",
                [image_id not in images for image_id in photo_ids],
            )
        return [images[image_id] for image_id in photo_ids]

    def get_submission_ids(self, split: str) -> list[str]:
        """The server requires all test questions, even for test-dev."""
        if not split.startswith("test"):
            return []
        path, question_file = self.read_question_file(get_questions_file("test"), QuestionFile)
        ids = require_unique_ids([entry.question_id for entry in question_file.questions], path)
        if invalid := [text for text in ids if not (text.isdecimal() and str(int(text)) == text)]:
            raise InputError(
                f"The server would reject question {format_truncated_list(invalid)} of {path}, "
                f"whose id is not an integer. Download the files again: {self.download_command}."
            )
        return ids


def _describe_mismatch(image_ids: dict[str, str], annotations: dict[str, Annotation]) -> str | None:
    """Describe how the two files disagree, if they do. Both dicts are keyed by question id."""
    if ids := [key for key in image_ids if key not in annotations]:
        return f"there is no annotation for question {format_truncated_list(ids)}"
    if ids := [key for key in annotations if key not in image_ids]:
        return f"there is no question for annotation {format_truncated_list(ids)}"
    if ids := [key for key in image_ids if str(annotations[key].image_id) != image_ids[key]]:
        return f"they name different images for question {format_truncated_list(ids)}"
    return None
