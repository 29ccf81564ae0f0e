"""Wraps a Python function `(image, question) -> answer` as a system."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from PIL import Image

from fusevqa.data.batches import Batch
from fusevqa.errors import InputError
from fusevqa.evaluation.system import System

AnswerFunction = Callable[[Image.Image, str], str]


def get_callable_name(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


class FunctionSystem(System):
    uses_hardware = False

    def __init__(self, function: AnswerFunction) -> None:
        self.function = function
        self.description = {"function": get_callable_name(function), "hardware": "its own choice"}

    def answer(self, batches: Sequence[Batch]) -> Iterator[list[str]]:
        for batch in batches:
            answers = []
            for image, pairs in groupby(batch.get_image_questions(), key=lambda pair: pair.image):
                decoded = image.open()
                # Each call gets a copy, since `thumbnail` and drawing modify an image in place.
                answers += [self._predict(decoded.copy(), pair.question) for pair in pairs]
            yield answers

    def _predict(self, image: Image.Image, question: str) -> str:
        answer: object = self.function(image, question)
        if not isinstance(answer, str):
            raise InputError(
                f"{get_callable_name(self.function)} must return a str, but returned "
                f"{type(answer).__name__} for the question {question!r}."
            )
        return answer
