"""easy-VQA: colored shapes with one answer per question, shipped in the `easy-vqa` package."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import easy_vqa

from fusevqa.data.datasets.benchmark import Benchmark
from fusevqa.data.images import ImageRef
from fusevqa.data.metrics.vqa import infer_question_type
from fusevqa.data.options import DataLocation
from fusevqa.errors import InputError

# The package has no validation split, so its test split serves as `val`.
_QUESTION_READERS = {"train": easy_vqa.get_train_questions, "val": easy_vqa.get_test_questions}
_PATH_READERS = {"train": easy_vqa.get_train_image_paths, "val": easy_vqa.get_test_image_paths}
_ANSWER_TYPES = {
    **dict.fromkeys(["yes", "no"], "yes/no"),
    **dict.fromkeys(["circle", "rectangle", "triangle"], "shape"),
}


class EasyVQA(Benchmark):
    name = "easy_vqa"
    unreadable_image_hint = "Reinstall the easy-vqa package."

    def __init__(self, location: DataLocation) -> None:
        super().__init__(location)
        if location.root or location.photos:
            raise InputError(
                "easy_vqa is read from its Python package, not from a directory. Drop --data.root "
                "and --data.photos, or set --data.name."
            )

    def read_questions(self, split: str) -> dict[str, list[Any]]:
        questions, answers, image_ids = _QUESTION_READERS[split]()
        return {
            "question_id": [str(index) for index in range(len(questions))],
            "photo_id": [str(image_id) for image_id in image_ids],
            "question": questions,
            "references": [[answer] for answer in answers],
            "answer_type": [_ANSWER_TYPES.get(answer, "color") for answer in answers],
            "question_type": list(map(infer_question_type, questions)),
        }

    def find_photos(self, split: str, photo_ids: Sequence[str]) -> list[ImageRef]:
        directory = Path(next(iter(_PATH_READERS[split]().values()))).parent
        return [ImageRef(str(directory), f"{image_id}.png") for image_id in photo_ids]
