"""MATH-Vision: competition problems with one image each, from GitHub's JSONL or hub Parquet."""

import re
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any, cast

import msgspec

from fusevqa.data.datasets.benchmark import Benchmark, require_unique_ids
from fusevqa.data.images import ImageRef
from fusevqa.data.io import parquet
from fusevqa.data.io.discovery import find_file, find_zip_containing
from fusevqa.data.io.readers import read_json_lines
from fusevqa.data.metrics.math_vision import clean_response, compute_math_accuracy
from fusevqa.errors import InputError

_IMAGE_MARKER = re.compile(r"<image\d+>")


class _Problem(msgspec.Struct):
    id: str | int
    question: str
    options: list[str]
    answer: str
    level: int
    subject: str
    image: str

    def __post_init__(self) -> None:
        if self.options and self.answer not in list(ascii_uppercase[: len(self.options)]):
            raise ValueError("the answer is not an option's letter")

    @property
    def references(self) -> list[str]:
        """The answer and, for multiple choice, the text of that option."""
        if not self.options:
            return [self.answer]
        return [self.answer, self.options[ascii_uppercase.index(self.answer)]]

    def format_question(self) -> str:
        # Several figures are combined in one image and labeled by marker, so keep those markers.
        markers = set(_IMAGE_MARKER.findall(" ".join([self.question, *self.options])))
        question = self.question if len(markers) > 1 else _IMAGE_MARKER.sub("", self.question)
        lines = [f"({letter}) {text}" for letter, text in zip(ascii_uppercase, self.options)]  # noqa: B905
        return "\n".join([question.strip(), "Options:", *lines]) if lines else question.strip()


class MathVision(Benchmark):
    name = "math_vision"
    splits = ("testmini", "test")
    default_split = "testmini"
    clean_up_covers_lenient_rule = False
    has_word_answers = False
    uses_vqa_accuracy = False
    rule = "Each response's final answer is matched with the right value, or option."
    lenient_rule = (
        "if the right answer counts however it is written. The table follows the authors' scorer, "
        'which misses "(B) 12", options with units, <answer> tags and "Final answer:"'
    )

    def read_questions(self, split: str) -> dict[str, list[Any]]:
        path, problems = self._read_problems(split)
        self.source_files = [path]
        return {
            "question_id": require_unique_ids([problem.id for problem in problems], path),
            "photo_id": [problem.image for problem in problems],
            "question": [problem.format_question() for problem in problems],
            "references": [problem.references for problem in problems],
            "answer_type": [f"level {problem.level}" for problem in problems],
            "question_type": [problem.subject for problem in problems],
        }

    def find_photos(self, split: str, photo_ids: Sequence[str]) -> list[ImageRef]:
        if jsonl_path := self._find_jsonl_file(split):
            names = [Path(image_id).name for image_id in photo_ids]
            return self.find_images_near(jsonl_path, names)
        paths = parquet.find_split_files(self.root, split)
        all_ids = (row["image"] for row in parquet.iter_rows(paths, ["image"]))
        all_images = parquet.extract_images(paths, "decoded_image")
        image_by_id = dict(zip(all_ids, all_images, strict=True))
        return [cast(ImageRef, image_by_id[image_id]) for image_id in photo_ids]

    def clean_up(self, raw: str) -> str:
        return clean_response(raw)

    def score(self, answer: str, references: Sequence[str], lenient: bool = False) -> float:
        return compute_math_accuracy(answer, references, lenient)

    def _find_jsonl_file(self, split: str) -> Path | None:
        """Return None if there are Parquet files. They take precedence, since they embed images."""
        if parquet.find_split_files(self.root, split):
            return None
        name = f"{split}.jsonl"
        return find_file(self.root, [name]) or find_zip_containing(self.root, name)

    def _read_problems(self, split: str) -> tuple[Path, list[_Problem]]:
        hint = f"Download it with {self.download_command}."
        if jsonl_path := self._find_jsonl_file(split):
            return jsonl_path, read_json_lines(jsonl_path, _Problem, hint, f"{split}.jsonl")
        if not (paths := parquet.find_split_files(self.root, split)):
            raise InputError(
                f"Found neither {split}.jsonl nor {split}*.parquet under {self.root}. {hint}"
            )
        try:
            rows = list(parquet.iter_rows(paths, _Problem.__struct_fields__))
            return paths[0], msgspec.convert(rows, list[_Problem])
        except msgspec.ValidationError as error:
            raise InputError(f"{paths[0]} is not MATH-Vision: {error}. {hint}") from error
