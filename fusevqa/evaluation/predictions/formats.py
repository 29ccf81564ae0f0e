"""Read predictions files in other programs' layouts, and write them in the official format.

`read_predictions` has three steps: load flat entries, match them to questions (`question_ids`),
and select the key that contains the model's answer (`answer_keys`).
"""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec

from fusevqa.data.io.readers import (
    Record,
    RecordSchema,
    extract_records,
    iter_json_documents,
    normalize_key,
    read_table,
    read_text,
)
from fusevqa.data.records import Split
from fusevqa.errors import InputError, format_truncated_list
from fusevqa.evaluation.predictions.answer_keys import (
    add_nested_keys,
    extract_answers,
    reject_references,
    select_answer_key,
)
from fusevqa.evaluation.predictions.question_ids import (
    FORMAT_HINT,
    LMMS_INDEX_KEY,
    LMMS_RESPONSE_KEY,
    LMMS_TARGET_KEY,
    QuestionLabels,
    align_to_sample,
    list_id_keys,
    resolve_question_ids,
)

_CSV_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
PREDICTION_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz", *_CSV_SUFFIXES)
# An object with such a key is an entry, not a mapping from ids to answers.
_ENTRY_KEY = re.compile(r"answer|prediction|response|text|question|.*_id")
_CANONICAL_INTEGER = re.compile(r"0|[1-9][0-9]{0,17}")
_OUTPUT_PREFIX = re.compile(rb'\[\{"question(?:_id|Id)":\S')
_OUTPUT_SUFFIX = b'"}]\n'


class _Prediction(msgspec.Struct, gc=False, omit_defaults=True):
    question_id: int | str
    answer: str
    question_hash: str | None = None


def read_predictions(
    paths: Collection[Path],
    full_split: Split,
    sample: Split,
    server_ids: Sequence[str] = (),
    answer_keys: str | None = None,
) -> list[list[str]]:
    """Return each file's answers to `sample`. A file may also cover the rest of `full_split`.

    `answer_keys` is the comma-separated value of `--answer_key`.
    """
    requested_keys = [key.strip() for key in answer_keys.split(",")] if answer_keys else []
    answers_by_file, used_requested_key = [], False
    for path in paths:
        entries = _read_entries(path, list_id_keys(full_split.benchmark))
        ids = resolve_question_ids(path, entries, full_split)
        entries = list(map(add_nested_keys, entries))
        key = select_answer_key(path, entries, requested_keys)
        is_requested = normalize_key(key) in map(normalize_key, requested_keys)
        answers = extract_answers(path, entries, key, is_requested=is_requested)
        indices = align_to_sample(path, ids, answers, full_split, sample, server_ids)
        if not is_requested:
            reject_references(path, [entries[index] for index in indices], key, sample)
        used_requested_key |= is_requested
        answers_by_file.append([answers[index] for index in indices])
        del entries, ids, answers  # Free up to millions of entries before reading the next file.
    if requested_keys and not used_requested_key:
        raise InputError(f"No predictions file has the key {answer_keys}. Correct --answer_key.")
    return answers_by_file


def _is_lmms_sample(keys: Collection[str]) -> bool:
    has_raw_responses = "resps" in keys and (LMMS_INDEX_KEY in keys or "doc" in keys)
    return has_raw_responses or LMMS_RESPONSE_KEY in keys


def _flatten_lmms_sample(sample: Record, id_keys: Collection[str]) -> Record:
    """Keep the response and what identifies the question, so that `doc` can never be scored.

    `doc` is the dataset's row, which only older lmms-eval releases log.
    """
    doc, submission = (
        value if isinstance(value := sample.get(key), dict) else {} for key in ("doc", "submission")
    )
    ids = {
        key: value
        for record in (sample, submission, doc)
        for key, value in record.items()
        if normalize_key(key) in id_keys
    }
    # The OK-VQA task writes the question id as an image file name.
    if not ids and isinstance(image_name := submission.get("image"), str):
        ids = {"question_id": image_name.removesuffix(".jpg")}
    arguments = sample.get("arguments")
    prompt = arguments[0] if isinstance(arguments, list) and arguments else None
    return ids | {
        LMMS_INDEX_KEY: sample.get(LMMS_INDEX_KEY),
        "prompt": doc.get("question") or sample.get("input") or prompt,
        LMMS_TARGET_KEY: sample.get(LMMS_TARGET_KEY),
        LMMS_RESPONSE_KEY: sample.get(LMMS_RESPONSE_KEY, sample.get("resps")),
    }


def _read_entries(path: Path, id_keys: Collection[str]) -> list[Record]:
    """Read one flat entry per answer. An entry is recognized by having one of `id_keys`."""
    schema = _build_entry_schema(frozenset(id_keys))
    if path.name.lower().endswith(_CSV_SUFFIXES):
        return [entry for _, entry in read_table(path, schema.score_header)]
    entries: list[Record] = []
    for document in iter_json_documents(path, read_text(path, FORMAT_HINT), schema):
        for entry in extract_records(document, schema):
            if not isinstance(entry, dict):
                raise InputError(
                    f"Entry {len(entries) + 1:,} of {path} is {str(entry)[:40]!r}, which has no "
                    f"question id. {FORMAT_HINT}"
                )
            is_sample = _is_lmms_sample(entry)
            entries.append(_flatten_lmms_sample(entry, id_keys) if is_sample else entry)
    return entries


def _build_entry_schema(id_keys: frozenset[str]) -> RecordSchema:
    def has_id(keys: Collection[str]) -> bool:
        return not id_keys.isdisjoint(keys)

    def is_entry(keys: Collection[str]) -> bool:
        return has_id(keys) or _is_lmms_sample(keys)

    def build_entry(key: str, value: Any) -> Record | None:
        if _ENTRY_KEY.fullmatch(key):
            return None
        if not isinstance(value, dict):
            return {"question_id": key, "answer": value}
        # If the entry has its own id, the outer key may be only a row number.
        return value if is_entry(list(map(normalize_key, value))) else {"question_id": key} | value

    return RecordSchema(
        score_header=has_id,
        is_record=is_entry,
        build_keyed_record=build_entry,
        nested_types=(list,),  # An object of objects is usually the run's configuration.
        hint=FORMAT_HINT,
    )


def format_predictions(labels: QuestionLabels, answers: Sequence[str]) -> bytes:
    """Ids are written as integers where possible, since the official script requires that."""
    predictions = []
    for question_id, answer in zip(labels.ids, answers, strict=True):
        output_id = int(question_id) if _CANONICAL_INTEGER.fullmatch(question_id) else question_id
        predictions.append(_Prediction(output_id, answer, labels.hashes.get(question_id)))
    return msgspec.json.encode(predictions) + b"\n"


def format_submission(
    server_ids: Sequence[str], labels: QuestionLabels, answers: Sequence[str]
) -> bytes:
    """An evaluation server requires all of `server_ids`, so unanswered ones get an empty answer."""
    answer_by_id = dict(zip(labels.ids, answers, strict=True))
    entries = [
        labels.benchmark.make_submission_entry(question_id, answer_by_id.get(question_id, ""))
        for question_id in server_ids
    ]
    return msgspec.json.encode(entries) + b"\n"


def check_submission(server_ids: Sequence[str], split: Split) -> None:
    if unknown_ids := sorted(set(split.get_column("question_id")).difference(server_ids)):
        raise InputError(
            f"The server would reject question {format_truncated_list(unknown_ids)}, which is not "
            "among the ids that it expects. Download the files again: "
            f"{split.benchmark.download_command}."
        )


def is_fusevqa_predictions(path: Path) -> bool:
    """Return whether `path` starts and ends like the files that this module formats."""
    with path.open("rb") as file:
        if not _OUTPUT_PREFIX.match(file.read(32)):
            return False
        file.seek(-len(_OUTPUT_SUFFIX), os.SEEK_END)
        return file.read() == _OUTPUT_SUFFIX
