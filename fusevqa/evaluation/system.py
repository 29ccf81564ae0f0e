"""The interface between the evaluator and a system: `System`, its `Context` and its `Answer`s."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isnan
from typing import TYPE_CHECKING, Any, Self

from fusevqa.data.batches import Batch
from fusevqa.data.contamination import SelectionSplit, TrainingDataIndex
from fusevqa.data.datasets.registry import read_labeled_split
from fusevqa.data.images import ImageRef
from fusevqa.data.options import DEFAULT_BATCH_SIZE, DataOptions
from fusevqa.data.records import Split
from fusevqa.devices.options import DeviceOptions
from fusevqa.errors import InputError

if TYPE_CHECKING:
    from fusevqa.devices.hardware import Hardware


class Answer(str):
    """A `str` with a confidence.

    String methods return a plain `str`, so an edited answer never inherits a stale confidence.
    """

    confidence: float | None
    """A probability from 0 to 1, or None if the system reports none."""
    log_probability: float | None
    """The model's raw log-probability, before calibration and renormalization over choices."""
    is_truncated: bool
    """Whether generation reached the token limit before an end-of-sequence token."""

    def __new__(
        cls,
        text: str,
        confidence: float | None = None,
        log_probability: float | None = None,
        is_truncated: bool = False,
    ) -> Self:
        if confidence is not None and (confidence < 0 or confidence > 1):
            raise InputError(
                f"Invalid confidence={confidence} for the answer {text!r}. Pass a probability from "
                "0 to 1."
            )
        answer = super().__new__(cls, text)
        # A diverged model produces NaN.
        answer.confidence = None if confidence is None or isnan(confidence) else float(confidence)
        answer.log_probability = log_probability
        answer.is_truncated = is_truncated
        return answer

    @classmethod
    def from_output(cls, output: object) -> Self:
        """Convert any system output to an `Answer`, stripping surrounding whitespace."""
        if isinstance(output, Answer):
            return cls(
                output.strip(), output.confidence, output.log_probability, output.is_truncated
            )
        return cls(str(output).strip())

    def __repr__(self) -> str:
        text = repr(str(self))
        return text if self.confidence is None else f"Answer({text}, {self.confidence:.3g})"


@dataclass(frozen=True)
class Context:
    """Shared settings and data, passed as the first argument of every system's constructor."""

    devices: DeviceOptions
    data: DataOptions
    seed: int
    keeps_weights: bool = False
    """Whether `answer` will be called repeatedly, so that weights should stay loaded."""
    questions: Split | None = None
    """The questions to score, or None outside an evaluation."""

    @cached_property
    def hardware(self) -> "Hardware":
        """The device and precision. Lazy, so that scoring predictions files imports no PyTorch."""
        from fusevqa.devices.hardware import select_hardware

        return select_hardware(self.devices, self.data.num_workers)

    @cached_property
    def questions_with_images(self) -> Split:
        """`questions` with their images, located and validated once for all systems."""
        assert self.questions
        return self.questions.with_images()

    @cached_property
    def training_split(self) -> Split:
        """The training split with its images, read and validated once for all systems."""
        return read_labeled_split(self.data).with_images()


class System(ABC):
    """Anything that answers questions about images. Subclasses implement `answer`.

    All systems are constructed before any of them runs, so a constructor should validate its
    arguments and defer loading weights to `answer`.
    """

    description: dict[str, Any] = {}  # noqa: RUF012 (reassigned, never mutated)
    """JSON-serializable settings that reproduce the answers. A `note` entry is printed."""
    resumable = False
    """Set to True if `description` changes whenever the answers could, as with new weights. An
    interrupted evaluation then reuses the answers in its journal."""
    uses_hardware = True
    """Set to False if the system ignores `context.hardware`, which avoids importing PyTorch."""
    trained_on = TrainingDataIndex()
    """The images and questions in its training data. The main score excludes them."""
    pretrained_on: Collection[tuple[str, str]] = ()
    """The `(benchmark, split)` pairs that its pretraining data is known to include."""
    chosen_on: SelectionSplit | None = None
    """The validation data on which its checkpoint was selected."""
    answer_limit_setting: str | None = None
    """The name of the setting that limits answer tokens, shown when answers are truncated."""

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def answer(self, batches: Sequence[Batch]) -> Iterator[list[str]]:
        """For each batch, yield one raw answer per question. Use `Answer` to add a confidence.

        All batches are passed at once, so that a system can prefetch or run in stages.
        """

    def describe(self, photos: Sequence[ImageRef]) -> dict[ImageRef, str]:
        """Return the caption used in place of each image, if any, for the report's gallery."""
        return {}

    def resolve_for_evaluation(self, context: Context) -> "System":
        """Return the system to evaluate, if this one was built before `context.questions`."""
        return self

    def count_truncated_questions(self, questions: Sequence[str]) -> int:
        """Count the questions that exceed the system's maximum input length."""
        return 0

    def get_default_batch_size(self, questions_per_image: float) -> int:
        """Return the batch size to use when --data.batch_size is not set."""
        return DEFAULT_BATCH_SIZE

    def get_input_images(self, images: list[ImageRef]) -> list[ImageRef]:
        """Return the images to pass to `answer`. A control may substitute other images."""
        return images

    def prepare_distributed(self, batches: Sequence[Batch]) -> None:  # noqa: B027
        """Hook called on every rank with all pending batches, before each answers its shard."""


class RankingSystem(System):
    """A system that scores alternative answers, and therefore supports `top_k` and `choices`."""

    @abstractmethod
    def rank(self, batches: Sequence[Batch], top_k: int) -> Iterator[list[list[Answer]]]:
        """For each batch, yield up to `top_k` answers per question, by descending probability.

        A question with choices is restricted to them.
        """

    def check_choices(self, choices: Collection[str]) -> None:
        """Raise `InputError` for a choice that the system cannot score. Runs before inference."""

    def answer(self, batches: Sequence[Batch]) -> Iterator[list[str]]:
        for ranked_answers in self.rank(batches, 1):
            yield [answers[0] for answers in ranked_answers]


def describe_truncation(name: str, count: int, limit_setting: str | None) -> str:
    """Return the notice for a system that truncated `count` answers."""
    message = f"{name} truncated {count:,} of its answers at its token limit."
    if limit_setting:
        message += f" To raise the limit, append ,{limit_setting}=N to the system."
    return message


def require_answer_count(name: str, answers: Sequence[object], question_count: int) -> None:
    if len(answers) != question_count:
        raise InputError(
            f"{name} returned {len(answers)} answers to a batch of {question_count} questions. A "
            "system must yield one answer per question."
        )
