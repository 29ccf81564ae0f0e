"""Resumable inference: the answer journal, the loop that fills it, and its use on a split.

`fusevqa eval` and `fusevqa predict` share `AnswerJournal` and `record_answers`. They differ in what
a journal entry is: a batch for an evaluation, and an image for a prediction.
"""

import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import fusevqa
from fusevqa.console import create_progress_bar, log_info
from fusevqa.data.batches import BatchPlan, LazyBatches
from fusevqa.data.cache import compute_cache_key
from fusevqa.data.corruptions.conditions import Condition
from fusevqa.data.records import IndexArray, Mask, Split
from fusevqa.devices import distributed
from fusevqa.evaluation.system import Answer, Context, System, require_answer_count
from fusevqa.files import compute_content_digest
from fusevqa.paths import redact_local_paths


class AnswerColumns(NamedTuple):
    """Answers as parallel lists, which take far less memory than `Answer` objects."""

    texts: list[str]
    confidences: list[float | None]
    is_truncated: list[bool]

    @classmethod
    def from_outputs(cls, outputs: Sequence[object]) -> Self:
        return cls(
            [str(output) for output in outputs],
            [output.confidence if isinstance(output, Answer) else None for output in outputs],
            [isinstance(output, Answer) and output.is_truncated for output in outputs],
        )


class AnswerJournal:
    """An append-only log that maps entry keys to answers. Only file offsets are held in memory.

    Entries are JSON lines in `root/FINGERPRINT/*.jsonl`. Each writer appends to a file of its own,
    so ranks need no lock. With `fingerprint=None`, entries go to a temporary file and do not
    survive the process. Use it as a context manager.
    """

    def __init__(self, root: Path, fingerprint: str | None) -> None:
        self._root = root
        self._directory = root / fingerprint if fingerprint else None
        self._open_files = ExitStack()
        self._writer: BinaryIO | None = None
        self._locations: dict[str, tuple[BinaryIO, int]] = {}

    def __enter__(self) -> Self:
        if self._directory:
            for path in self._directory.glob("*.jsonl"):
                self._index_file(self._open_files.enter_context(path.open("rb")))
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._open_files.close()

    def __contains__(self, key: str) -> bool:
        return key in self._locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def read(self, key: str) -> AnswerColumns:
        file, offset = self._locations[key]
        file.seek(offset)
        _, *columns = json.loads(file.readline())
        return AnswerColumns(*columns)

    def append(self, key: str, answers: AnswerColumns) -> None:
        if self._writer is None:
            self._writer = self._open_files.enter_context(self._create_file())
        self._locations[key] = self._writer, self._writer.seek(0, os.SEEK_END)
        self._writer.write(f"{json.dumps([key, *answers])}\n".encode())
        self._writer.flush()

    def delete(self) -> None:
        """Remove this journal's files, and `root` if that leaves it empty."""
        if self._directory:
            shutil.rmtree(self._directory, ignore_errors=True)
        with suppress(OSError):
            self._root.rmdir()

    def _index_file(self, file: BinaryIO) -> None:
        offset = 0
        for line in file:
            with suppress(ValueError):  # A killed writer may leave a truncated last line.
                self._locations[json.loads(line)[0]] = file, offset
            offset += len(line)

    def _create_file(self) -> BinaryIO:
        if self._directory is None:
            return tempfile.TemporaryFile(dir=self._root.parent)
        self._directory.mkdir(parents=True, exist_ok=True)
        return (self._directory / f"{uuid.uuid4().hex}.jsonl").open("wb+")


def compute_fingerprint(system: System, context: Context, **settings: object) -> str | None:
    """Hash everything that determines the system's answers. Return None if it is not resumable."""
    if not system.resumable:
        return None
    package = Path(fusevqa.__file__).parent
    return compute_cache_key(
        code=[type(system)],
        sources=[compute_content_digest(package / name, "**/*.py") for name in ("data", "models")],
        description=system.description,
        arithmetic=context.hardware.numerics_key,
        **settings,
    )


def record_answers(
    journal: AnswerJournal,
    entries: Iterable[tuple[str, int]],
    outputs: Iterator[object],
    on_entry: Callable[[int], object],
) -> None:
    """The inference loop: consume the lazy stream `outputs`, and save each entry as it completes.

    `entries` are `(key, question_count)` pairs in the order of `outputs`, which yields one answer
    per question. `on_entry(question_count)` is called after each write.
    """
    for key, question_count in entries:
        journal.append(key, AnswerColumns.from_outputs(list(islice(outputs, question_count))))
        on_entry(question_count)


@dataclass(frozen=True)
class RunAnswers:
    """The answers of one run (a system, one of its seeds, or a file), in the order of the split."""

    name: str
    """The system's name, which all of its seeds share."""
    texts: Sequence[str]
    """The answers to score: post-processed for a model, and verbatim for a predictions file."""
    description: dict[str, Any]
    seed: int | None = None
    """The training seed, or None for a system that consists of this run alone."""
    seconds: float | None = None
    """The inference time, or None for a predictions file."""
    answers_timed: int = 0
    """The number of answers produced in `seconds`, including a sweep's but not resumed ones."""
    raw_texts: Sequence[str] = ()
    """A model's answers before post-processing."""
    corrupted_texts: dict[Condition, Sequence[str]] = field(default_factory=dict)
    confidences: Sequence[float] | None = None
    """None unless every answer has a confidence."""
    is_training_image: Mask | None = None
    """[images] Whether each image is in the system's training data."""
    is_contaminated: Mask | None = None
    """[questions] Whether each question overlaps the system's training data."""
    pretrained_on_split: bool = False
    is_selected_on_split: bool = False
    """Whether the checkpoint was selected by its score on these questions."""
    truncated_question_count: int = 0
    truncated_answer_count: int = 0
    answer_limit_setting: str | None = None
    get_captions: Callable[[Sequence[int]], Sequence[str]] | None = None
    """Maps question rows to the captions that the system used in place of their images."""


def run_system(
    name: str, system: System, input_split: Split, context: Context, output_directory: Path
) -> tuple[RunAnswers, AnswerJournal]:
    """Answer `context.questions`, using the images of `input_split` (see `get_input_images`).

    The caller deletes the returned journal once the results are written.
    """
    split = context.questions_with_images
    conditions = context.data.get_conditions()
    questions_per_image = split.questions_per_image.mean()
    batch_size = context.data.batch_size or system.get_default_batch_size(questions_per_image)
    # A corruption sweep is one concatenated split, so that a system loads its weights once.
    sweep_split = input_split.with_corruption_sweep(conditions)
    digest = sweep_split.compute_digest()
    distributed.require_equal_across_ranks((system.description, digest), "weights and data")
    fingerprint = compute_fingerprint(system, context, data=digest, batch_size=batch_size)

    start_time = time.perf_counter()
    with AnswerJournal(output_directory / "unfinished", fingerprint) as journal:
        outputs, resumed_count = _answer_split(name, system, sweep_split, batch_size, journal)
    seconds = time.perf_counter() - start_time

    def get_captions(rows: Sequence[int]) -> list[str]:
        images = input_split.get_images(split.photo_of_question[rows])
        captions = system.describe(images)
        return [captions.get(image, "") for image in images]

    question_count = len(split)
    texts, *corrupted_texts = batched(split.postprocess_answers(outputs.texts), question_count)
    confidences = [value for value in outputs.confidences[:question_count] if value is not None]
    is_training_image = system.trained_on.match_images(split)
    canonical_names = split.benchmark.get_canonical_names(split.name)
    answers = RunAnswers(
        name,
        texts,
        _build_description(system, context),
        seconds=seconds,
        answers_timed=len(outputs.texts) - resumed_count,
        raw_texts=outputs.texts[:question_count],
        corrupted_texts=dict(zip(conditions, corrupted_texts, strict=True)),
        confidences=confidences if len(confidences) == question_count else None,
        is_training_image=is_training_image,
        is_contaminated=system.trained_on.find_contaminated_questions(split, is_training_image),
        pretrained_on_split=canonical_names in system.pretrained_on,
        is_selected_on_split=bool(system.chosen_on and system.chosen_on.overlaps(split)),
        truncated_question_count=system.count_truncated_questions(split.get_column("question")),
        truncated_answer_count=sum(outputs.is_truncated[:question_count]),
        answer_limit_setting=system.answer_limit_setting,
        get_captions=get_captions,
    )
    return answers, journal


def _build_description(system: System, context: Context) -> dict[str, Any]:
    """Return `system.description` as JSON values, with the hardware and no local paths."""
    hardware = "CPU"
    if system.uses_hardware:
        hardware = f"{context.devices.world_size} x {context.hardware}".removeprefix("1 x ")
    text = json.dumps(system.description, default=lambda value: str(redact_local_paths(value)))
    return {"hardware": hardware, **redact_local_paths(json.loads(text))}


def _answer_split(
    name: str, system: System, split: Split, batch_size: int, journal: AnswerJournal
) -> tuple[AnswerColumns, int]:
    """Return the raw answers in split order, and the number that were resumed from `journal`.

    The pending batches are sharded across ranks, which need not share a disk.
    """
    batch_rows = BatchPlan(split.questions_per_image, batch_size).get_epoch_batches()
    rows_by_key = {str(index): rows for index, rows in enumerate(batch_rows)}
    completed_keys = set(chain.from_iterable(distributed.all_gather(list(journal))))
    resumed_count = sum(len(rows_by_key[key]) for key in completed_keys)
    is_silent = distributed.get_rank() > 0
    if resumed_count and not is_silent:
        log_info(f"{name}: resuming with {resumed_count:,} answers from an interrupted run")

    pending_keys = [key for key in rows_by_key if key not in completed_keys]
    if pending_keys and distributed.is_initialized():
        system.prepare_distributed(LazyBatches(split, [rows_by_key[key] for key in pending_keys]))
    shard = {key: rows_by_key[key] for key in distributed.get_rank_shard(pending_keys)}
    entries = [(key, len(rows)) for key, rows in shard.items()]
    outputs = _iter_outputs(name, system, split, list(shard.values()))
    question_count = sum(map(len, shard.values()))
    with create_progress_bar(name, question_count, " questions", disable=is_silent) as progress:
        record_answers(journal, entries, outputs, progress.update)

    answers_by_key: dict[str, AnswerColumns] = {}
    for rank_answers in distributed.all_gather({key: journal.read(key) for key in journal}):
        answers_by_key |= rank_answers
    answers = AnswerColumns([], [], [])
    for key in rows_by_key:
        texts, confidences, is_truncated = answers_by_key.pop(key)
        # A custom decoder may leave lone surrogates, which a UTF-8 file cannot store.
        answers.texts.extend(text.encode(errors="replace").decode() for text in texts)
        answers.confidences.extend(confidences)
        answers.is_truncated.extend(is_truncated)
    return answers, resumed_count


def _iter_outputs(
    name: str, system: System, split: Split, batch_rows: Sequence[IndexArray]
) -> Iterator[object]:
    """Yield the system's output for each question. It is not called until the first is needed."""
    batch_outputs = system.answer(LazyBatches(split, batch_rows))
    for rows in batch_rows:
        outputs = list(next(batch_outputs, []))
        require_answer_count(name, outputs, len(rows))
        yield from outputs
