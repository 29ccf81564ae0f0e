"""`fusevqa.load` and `fusevqa ask`: answers questions about one image at a time."""

import os
import tempfile
import threading
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import batched
from numbers import Integral
from pathlib import Path
from typing import Any, overload

from PIL import Image

from fusevqa.api.parsing import parse_ask_options, to_cli_flags
from fusevqa.api.system_spec import SHUFFLED_PREFIX, derive_system_name
from fusevqa.api.systems import SystemSource, open_system
from fusevqa.console import log_info
from fusevqa.data.batches import Batch
from fusevqa.data.image_validation import inspect_image
from fusevqa.data.images import ImageRef, to_upright_rgb
from fusevqa.data.io.cells import parse_choices
from fusevqa.data.options import DEFAULT_BATCH_SIZE, DataLocation, DataOptions
from fusevqa.devices.options import DeviceOptions, SingleDeviceOptions
from fusevqa.devices.process import scoped_process_settings
from fusevqa.errors import InputError, require_utf8
from fusevqa.evaluation.system import (
    Answer,
    Context,
    RankingSystem,
    describe_truncation,
    require_answer_count,
)
from fusevqa.paths import expand_user_path

ImageSource = str | os.PathLike[str] | Image.Image
Choices = Sequence[str] | None
MAX_TOP_K = 32  # Each returned answer needs a beam.


@scoped_process_settings()
def load(system: SystemSource, **options: Any) -> "Predictor":
    """Load a system whose `ask` method answers questions. Its weights stay in memory.

    `system` is a run directory, a checkpoint, an exported model, a YAML file or a shipped name.
    `options` are those of `fusevqa ask`, as in `trainer={"accelerator": "cpu"}`.
    """
    ask_options = parse_ask_options(to_cli_flags(options))
    if ask_options.top_k is not None or ask_options.choices is not None:
        raise InputError("Pass top_k and choices to the `ask` method, not to `fusevqa.load`.")
    return Predictor(system, ask_options.trainer, ask_options.data, keeps_weights=True)


class Predictor:
    """A thread-safe wrapper that runs a `System` outside an evaluation."""

    def __init__(
        self,
        source: SystemSource,
        device_options: SingleDeviceOptions,
        data_location: DataLocation,
        *,
        keeps_weights: bool,
    ) -> None:
        if isinstance(source, str) and source.startswith(SHUFFLED_PREFIX):
            raise InputError(f"A single image cannot be shuffled. Remove '{SHUFFLED_PREFIX}'.")
        data_fields: dict[str, Any] = {"num_workers": 0, **vars(data_location)}
        devices = DeviceOptions(**vars(device_options))
        self.context = Context(devices, DataOptions(**data_fields), 0, keeps_weights)
        system = open_system(source, self.context)
        if isinstance(system, Path):
            raise InputError(f"{system} is a predictions file. Pass the model that produced it.")
        self.system = system
        self.name = derive_system_name(source)
        self._lock = threading.Lock()

    @overload
    def ask(  # type: ignore[overload-overlap]
        self, photo: ImageSource, question: str, *, choices: Choices = None
    ) -> Answer: ...
    @overload
    def ask(
        self, photo: ImageSource, question: Sequence[str], *, choices: Choices = None
    ) -> list[Answer]: ...
    @overload
    def ask(  # type: ignore[overload-overlap]
        self, photo: ImageSource, question: str, *, top_k: int, choices: Choices = None
    ) -> list[Answer]: ...
    @overload
    def ask(
        self, photo: ImageSource, question: Sequence[str], *, top_k: int, choices: Choices = None
    ) -> list[list[Answer]]: ...
    def ask(
        self,
        photo: ImageSource,
        question: str | Sequence[str],
        *,
        top_k: int | None = None,
        choices: Choices = None,
    ) -> Any:
        """Answer one question, or a list of questions, about `photo` (a path or a PIL image).

        Each answer is a `str` with a `confidence`. With `top_k`, each question gets a list of up to
        `top_k` answers in descending order of probability. `choices` restricts the answers.
        """
        is_single = isinstance(question, str) or not isinstance(question, Iterable)
        questions: list[Any] = [question] if is_single else list(question)
        validate_top_k(top_k)
        validate_questions(questions)
        with open_image_source(photo) as image:
            rankings = self.rank_answers(image, questions, top_k, parse_choices_option(choices))
        results = rankings if top_k else [answers[0] for answers in rankings]
        return results[0] if is_single else results

    def rank_answers(
        self, image: ImageRef, questions: Sequence[str], top_k: int | None, choices: Sequence[str]
    ) -> list[list[Answer]]:
        """Return up to `top_k` answers (one if it is None) for each question about `image`."""
        self.check_choices(choices)
        if self.system.count_truncated_questions(questions):
            long_question = next(
                text for text in questions if self.system.count_truncated_questions([text])
            )
            raise InputError(
                f"The question {long_question[:40]!r}... exceeds the token limit of {self.name}. "
                "Shorten it."
            )
        batches = []
        for texts in batched(map(str, questions), DEFAULT_BATCH_SIZE):
            size = len(texts)
            batches.append(Batch([image], [0] * size, list(texts), [""] * size, [choices] * size))
        with self.open_answer_stream(batches, top_k) as stream:
            rankings = list(stream)
        self.report_truncation(answers[0] for answers in rankings)
        return rankings

    def report_truncation(self, answers: Iterable[Answer]) -> None:
        if count := sum(answer.is_truncated for answer in answers):
            log_info(describe_truncation(self.name, count, self.system.answer_limit_setting))

    def check_choices(self, choices: Collection[str]) -> None:
        if choices:
            self._get_ranking_system().check_choices(choices)

    @contextmanager
    def open_answer_stream(
        self, batches: Sequence[Batch], top_k: int | None = None
    ) -> Iterator[Iterator[list[Answer]]]:
        """Lock the system and provide an iterator over each question's unnormalized answers."""
        stream = self._iter_rankings(batches, top_k)
        with self._lock, scoped_process_settings(), closing(stream):
            yield stream

    def _iter_rankings(
        self, batches: Sequence[Batch], top_k: int | None
    ) -> Generator[list[Answer]]:
        if not batches:
            return
        outputs: Iterator[Sequence[Sequence[object]]]
        if top_k or any(any(batch.choices) for batch in batches):
            outputs = self._get_ranking_system().rank(batches, top_k or 1)
        else:
            outputs = ([[answer] for answer in answers] for answers in self.system.answer(batches))
        for batch in batches:
            rankings: Sequence[Sequence[object]] = next(outputs, [])
            require_answer_count(self.name, rankings, len(batch.questions))
            yield from (list(map(Answer.from_output, answers)) for answers in rankings)

    def _get_ranking_system(self) -> RankingSystem:
        if not isinstance(self.system, RankingSystem):
            raise InputError(
                f"{self.name} returns one answer and cannot rank alternatives. Remove --top_k and "
                "the choices, or use another system."
            )
        return self.system


def validate_top_k(top_k: object) -> None:
    if not (top_k is None or (isinstance(top_k, Integral) and 1 <= int(top_k) <= MAX_TOP_K)):
        raise InputError(f"--top_k must be an integer from 1 to {MAX_TOP_K}, not {top_k!r}.")


def validate_questions(questions: Sequence[object]) -> None:
    for question in questions:
        if not (isinstance(question, str) and question.strip()):
            raise InputError(
                f"{question!r} is not a question. Pass the image first, then non-empty strings."
            )
        require_utf8(question, "The question")


def parse_choices_option(value: Choices) -> tuple[str, ...]:
    """Parse a list, or a delimited string such as "gas,electric". None gives ()."""
    try:
        choices = parse_choices(value if isinstance(value, str | None) else list(value))
    except ValueError as error:
        raise InputError(f"--choices {error}.") from error
    if value is not None and not choices:
        raise InputError("--choices is empty. Pass two or more, as in gas,electric.")
    return choices


@contextmanager
def open_image_source(source: ImageSource) -> Iterator[ImageRef]:
    """Validate `source`. Systems read files, so a PIL image is saved to a temporary file."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        if isinstance(source, Image.Image):
            path = Path(temporary_directory, "image.bmp")
            to_upright_rgb(source).save(path)
        else:
            path = _resolve_image_path(source)
        image_or_error = inspect_image(ImageRef(str(path.absolute().parent), path.name))
        if isinstance(image_or_error, str):
            raise InputError(f"Cannot read {image_or_error}. Save it as JPEG or PNG.")
        yield image_or_error


def _resolve_image_path(source: object) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The image has type {type(source).__name__}. Pass a path or a PIL image.")
    if "://" in str(source):
        raise InputError(f"fusevqa does not download images. Save {source}, and pass its path.")
    path = expand_user_path(source)
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file can raise for a very long name.)
        raise InputError(f"There is no file {path}. Pass the image first, then the questions.")
    return path
