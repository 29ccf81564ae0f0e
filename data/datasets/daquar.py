"""DAQUAR: questions about the indoor scenes of NYU Depth. Each answer is a set of items."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fusevqa.data.datasets.benchmark import Benchmark
from fusevqa.data.images import ImageRef
from fusevqa.data.io.discovery import find_file
from fusevqa.data.io.readers import read_text
from fusevqa.data.metrics import vqa
from fusevqa.data.metrics.published import PublishedResults, PublishedScore
from fusevqa.errors import InputError

IMAGE_DIRECTORY = "nyu_depth_images"
_IMAGE_ID = re.compile(r"image\d+")  # No word boundary: one question has "th eimage999".
_ITEM_SEPARATOR = re.compile(r",|(?<!salt) and ")  # "salt and pepper" is a single item.
_SINGLE_ITEM, _MULTIPLE_ITEMS = "one item", "several items"

_PUBLISHED = PublishedResults(
    split="DAQUAR test",
    questions=5673,
    figures=[
        PublishedScore("Ask Your Neurons", "Malinowski et al., 2015", 17.5, {_SINGLE_ITEM: 19.4}),
        PublishedScore("DPPnet", "Noh et al., 2016", 25.6, {_SINGLE_ITEM: 29.0}),
        PublishedScore("SAN", "Yang et al., 2016", None, {_SINGLE_ITEM: 29.3}),
        PublishedScore("People", "Malinowski and Fritz, 2014", 50.2),
    ],
    remark="Their image encoders were pre-trained on ImageNet's labels alone, and their figures "
    "for one item are from models that give only one.",
)


def get_question_file_name(split: str) -> str:
    return f"qa.894.raw.{split}.txt"


class Daquar(Benchmark):
    name = "daquar"
    splits = ("train", "test")
    default_split = "test"
    image_collection = "nyu depth"
    splits_share_no_photos = True
    reports_wups = True
    uses_vqa_accuracy = False
    published = _PUBLISHED
    rule = (
        "An answer is a set of items with commas between, and must equal the reference's set. "
        "Letter case does not matter, and a space counts as an underscore."
    )
    lenient_rule = "if its answers are cleaned up as a model's are"

    def read_questions(self, split: str) -> dict[str, list[Any]]:
        path = self.find_question_file([get_question_file_name(split)])
        raw_questions, answers = _read_questions_and_answers(path, self.invalid_file_hint)
        # Remove the image number, which would make every question's text unique.
        questions = [re.sub(r"\s+\?$", "?", _IMAGE_ID.sub("image", raw)) for raw in raw_questions]
        item_lists = list(map(_split_items, answers))
        return {
            "question_id": [str(number) for number in range(1, len(questions) + 1)],
            "photo_id": [_IMAGE_ID.findall(raw)[0] for raw in raw_questions],
            "question": questions,
            "references": [[", ".join(items)] for items in item_lists],
            "answer_type": [
                _MULTIPLE_ITEMS if len(items) > 1 else _SINGLE_ITEM for items in item_lists
            ],
            "question_type": list(map(vqa.infer_question_type, questions)),
        }

    def find_photos(self, split: str, photo_ids: Sequence[str]) -> list[ImageRef]:
        question_file = find_file(self.root, [get_question_file_name(split)]) or self.root
        names = [f"{image_id}.png" for image_id in photo_ids]
        return self.find_images_near(question_file, names, IMAGE_DIRECTORY)

    def clean_up(self, raw: str) -> str:
        items = _ITEM_SEPARATOR.split(vqa.clean_answer(raw))
        return ", ".join(filter(None, map(vqa.clean_answer, items)))

    def score(self, answer: str, references: Sequence[str], lenient: bool = False) -> float:
        canonical_answer = self.canonicalize_answer(self.clean_up(answer) if lenient else answer)
        return float(canonical_answer in map(self.canonicalize_answer, references))

    def canonicalize_answer(self, answer: str) -> str:
        return ", ".join(sorted(_split_items(answer)))

    def normalize_for_wups(self, text: str) -> str:
        """Each item is one word, joined with underscores as in WordNet."""
        return " ".join(item.replace(" ", "_") for item in _split_items(text))


def _split_items(answer: str) -> list[str]:
    items = (" ".join(item.split()) for item in answer.lower().replace("_", " ").split(","))
    return list(dict.fromkeys(filter(None, items)))


def _read_questions_and_answers(path: Path, hint: str) -> tuple[list[str], list[str]]:
    """Lines alternate between the two. Check each, since a missing line would misalign the rest."""
    all_lines = enumerate(map(str.strip, read_text(path, hint).lower().splitlines()), 1)
    lines = [(line_number, line) for line_number, line in all_lines if line]
    for index, (line_number, line) in enumerate(lines):
        is_question = index % 2 == 0
        if len(set(_IMAGE_ID.findall(line))) != int(is_question):
            expected = (
                "a question with one image id, such as image3" if is_question else "an answer"
            )
            raise InputError(f"Line {line_number:,} of {path} should be {expected}. {hint}")
    if not lines or len(lines) % 2:
        raise InputError(f"{path} does not end with an answer. {hint}")
    return [line for _, line in lines[::2]], [line for _, line in lines[1::2]]
