"""`fusevqa.predict`: batch inference from an image directory or a table to a CSV file.

Images are processed in chunks and answers stay in the journal, so memory does not grow with them.
"""

import json
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np

from fusevqa.api.inference import Predictor, parse_choices_option, validate_questions
from fusevqa.api.parsing import to_cli_flags
from fusevqa.api.prediction_io import (
    UNSUPPORTED_IMAGE_SUFFIXES,
    Question,
    read_prediction_input,
    validate_output_path,
    write_answers_csv,
)
from fusevqa.api.prediction_options import PredictOptions, parse_predict_options
from fusevqa.api.systems import SystemSource
from fusevqa.console import create_progress_bar, log_info
from fusevqa.data.batches import Batch, BatchPlan
from fusevqa.data.cache import compute_digest, get_stat_signature
from fusevqa.data.image_validation import READER_THREAD_COUNT, inspect_image
from fusevqa.data.images import ImageRef
from fusevqa.devices.options import SingleDeviceOptions
from fusevqa.devices.process import scoped_process_settings
from fusevqa.errors import InputError, format_truncated_list
from fusevqa.evaluation.inference import AnswerJournal, compute_fingerprint, record_answers
from fusevqa.evaluation.system import describe_truncation
from fusevqa.files import ensure_writable_directory
from fusevqa.locking import lock_directory
from fusevqa.paths import expand_user_path

# On a GPU, the DataLoader workers restart for every chunk, so chunks are larger.
_IMAGES_PER_CHUNK = {"cpu": 256, "cuda": 4096}
# A default batch can hold 128 images, which would delay a CPU's first result by minutes.
_MAX_CPU_IMAGES_PER_BATCH = 16


@scoped_process_settings()
def predict(
    system: SystemSource | Predictor,
    photos: str | os.PathLike[str],
    question: str | Sequence[str] = (),
    *,
    choices: Sequence[str] | None = None,
    **options: Any,
) -> Path:
    """Answer `question` for each image in the directory `photos`, or the questions in that table.

    `system` is anything that `load` accepts or returns. `options` are those of `fusevqa predict`,
    as in `out="answers.csv"`. Return the path of the output file. If some images are unreadable,
    raise `InputError` after writing it.
    """
    parsed = parse_predict_options(to_cli_flags(options))
    has_device_options = parsed.trainer != SingleDeviceOptions() or parsed.data.num_workers
    if isinstance(system, Predictor) and has_device_options:
        raise InputError(
            "`trainer` and `num_workers` do not apply to a loaded system, which keeps its device "
            "and loads images in this process. Remove them, or pass the system's name instead."
        )
    parsed.question = question if isinstance(question, str) else list(question)
    return run_prediction(system, expand_user_path(photos), parse_choices_option(choices), parsed)


def run_prediction(
    system: SystemSource | Predictor, path: Path, choices: tuple[str, ...], options: PredictOptions
) -> Path:
    """Answer the directory or table at `path`, resuming an interrupted run if there is one."""
    questions = [options.question] if isinstance(options.question, str) else options.question or []
    validate_questions(questions)
    rows, images = read_prediction_input(path, questions, choices, options.data)
    questions_by_name: dict[str, list[Question]] = {}
    for name, question in rows:
        questions_by_name.setdefault(name, []).append(question)
    output_path = expand_user_path(options.out)
    validate_output_path(output_path, path)
    if not isinstance(system, Predictor):
        system = Predictor(system, options.trainer, options.data, keeps_weights=True)
    system.check_choices(dict.fromkeys(chain.from_iterable(item.choices for _, item in rows)))
    if count := system.system.count_truncated_questions(list({item.text for _, item in rows})):
        log_info(f"{count:,} of the questions are too long for {system.name}, and get truncated.")

    journal_root = ensure_writable_directory(
        output_path.with_name(f"{output_path.name}.unfinished"), "Set --out to another path."
    )
    fingerprint = compute_fingerprint(system.system, system.context, source=str(path.resolve()))
    busy_message = f"Another process is writing {output_path}. Wait, or set --out to another path."
    with (
        lock_directory(journal_root, busy_message),
        AnswerJournal(journal_root, fingerprint) as journal,
    ):
        keys = {
            name: _compute_journal_key(images.get(name), image_questions)
            for name, image_questions in questions_by_name.items()
        }
        batch_size = options.data.batch_size
        errors = _answer_pending(system, images, questions_by_name, keys, journal, batch_size)
        count = write_answers_csv(output_path, rows, lambda name: journal.read(keys[name]), errors)
    if count:
        log_info(describe_truncation(system.name, count, system.system.answer_limit_setting))

    if not errors:
        journal.delete()
    # Remove the lock files too, unless a journal remains. It may be another job's with this --out.
    if not any(journal_root.glob("*/*.jsonl")):
        shutil.rmtree(journal_root, ignore_errors=True)
    if errors:
        raise InputError(
            f"Cannot read {len(errors):,} of {len(keys):,} images: "
            f"{format_truncated_list(errors)}. {output_path} has the causes in its `error` column, "
            "and all other answers. Fix those images and rerun the command."
        )
    return output_path


def _compute_journal_key(image: ImageRef | None, questions: Sequence[Question]) -> str:
    """Hash the questions and the image file's metadata, so that resuming reads no image."""
    file_version: object = None
    if image:
        container = Path(image.container).absolute()
        file = container / image.member if container.is_dir() else container
        # A just-written file has no reliable metadata, so it gets a key that no later run matches.
        file_version = image.member, get_stat_signature(file) or time.time_ns()
    return compute_digest(json.dumps([file_version, questions]))


def _answer_pending(
    system: Predictor,
    images: Mapping[str, ImageRef],
    questions: Mapping[str, Sequence[Question]],
    keys: Mapping[str, str],
    journal: AnswerJournal,
    batch_size: int | None,
) -> dict[str, str]:
    """Answer the images not in `journal`, and return their errors. All mappings are by name."""
    errors: dict[str, str] = {}
    pending_names = [name for name, key in keys.items() if key not in journal]
    if resumed_count := len(keys) - len(pending_names):
        log_info(f"Resuming with the answers for {resumed_count:,} images from an interrupted run")
    chunk_size = _IMAGES_PER_CHUNK[system.context.hardware.device.type]
    with create_progress_bar(system.name, len(keys), " images", initial=resumed_count) as progress:
        for names in batched(pending_names, chunk_size):
            with ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
                outcomes = pool.map(_check_image, map(images.get, names))
            requests, entries = [], []
            for name, outcome in zip(names, outcomes, strict=True):
                if isinstance(outcome, str):
                    errors[name] = outcome
                else:
                    requests.append((outcome, questions[name]))
                    entries.append((keys[name], len(questions[name])))
            if requests:
                batches = _build_batches(system, requests, batch_size)
                with system.open_answer_stream(batches) as rankings:
                    top_answers = (answers[0] for answers in rankings)
                    record_answers(journal, entries, top_answers, lambda _: progress.update())
            progress.update(len(names) - len(requests))  # Last, as the first update starts timing.
    return errors


def _check_image(image: ImageRef | None) -> ImageRef | str:
    """Return the image with its digest, or the message for the `error` column."""
    if image is None:
        return "no such file"
    if image.member.lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES):
        return "unsupported format: convert it to JPEG"
    outcome = inspect_image(image)
    if isinstance(outcome, str):
        return outcome.removeprefix(f"{image} (").removesuffix(")")
    return outcome


def _build_batches(
    system: Predictor, requests: list[tuple[ImageRef, Sequence[Question]]], batch_size: int | None
) -> list[Batch]:
    """Pack images and their questions into batches, preserving the order."""
    images, questions_by_image = zip(*requests, strict=True)
    question_counts = np.array(list(map(len, questions_by_image)))
    if not batch_size:
        batch_size = system.system.get_default_batch_size(question_counts.mean())
        if system.context.hardware.device.type == "cpu":
            batch_size = min(batch_size, _MAX_CPU_IMAGES_PER_BATCH * int(question_counts.max()))
    image_indices = np.repeat(np.arange(len(images)), question_counts)
    questions = list(chain.from_iterable(questions_by_image))
    batches = []
    for rows in BatchPlan(question_counts, batch_size).get_epoch_batches():
        unique_indices, indices = np.unique(image_indices[rows], return_inverse=True)
        batch_images = [images[index] for index in unique_indices.tolist()]
        texts = [questions[row].text for row in rows]
        choices = [questions[row].choices for row in rows]
        batches.append(Batch(batch_images, indices.tolist(), texts, [""] * len(rows), choices))
    return batches
