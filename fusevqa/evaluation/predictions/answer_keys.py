"""Select the key that contains the model's answer in a predictions file.

Key names and `--answer_key` determine the selection. Many programs also save the references, so
`reject_references` then checks the values. It may require `--answer_key`, but never selects a key.
"""

import filecmp
import math
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from fusevqa.configuration import iter_dotted_items
from fusevqa.data.io.readers import Record, normalize_key
from fusevqa.data.records import Split
from fusevqa.errors import InputError, format_truncated_list, require_utf8
from fusevqa.evaluation.predictions.question_ids import (
    IMAGE_KEY,
    LMMS_RESPONSE_KEY,
    LMMS_TARGET_KEY,
    contains_question,
)

_STANDARD_PREDICTION_KEYS = ("response", "prediction", "pred", "output", LMMS_RESPONSE_KEY)
_PREDICTION_KEY = re.compile(
    "|".join(_STANDARD_PREDICTION_KEYS)
    + r"|predict(?:ed)?|(?:pred|predict|predicted|model)_?ans(?:wer)?"
)
# Programs use these keys for either the prediction or the reference.
_AMBIGUOUS_KEYS = ("answer", "output", "response", "text")
_NON_PREDICTION_KEY = re.compile(
    r"(?!pred|generat)(?:.*_)?(?:id|idx|index|type|path|hash|time|seconds|correct)"
    r"|(?:.*_)?(?:score|confidence|(?:log_?)?prob(?:ability)?|latency|accuracy|acc|loss)"
    r"|(?:gt|gold|true|correct|reference|ground_?truth|multiple_choice)(?:_.*)?|references"
    r"|question|prompt|instruction|input|(?:image|img|photo|file)(?:_?name)?|options|split"
    r"|level|subject|category|questionid|imageid|qid"
    r"|(?:unnamed:_\d+)?"  # pandas' index column
)
# These are metadata only if their value is constant and is not a possible answer.
_METADATA_KEY = re.compile(r"model|metadata|(?:.*_)?name")
# Splits a list of references that was serialized into one cell.
_LIST_DELIMITER = re.compile(r"""[|;]|\[['"]|['"][,\]]""")
# A key that is correct at least this often may contain the references.
_SUSPICIOUS_ACCURACY = 0.9


def add_nested_keys(entry: Record) -> Record:
    """Add a dotted key, such as `metadata.prediction`, for each value of a nested object."""
    if all(isinstance(value, str | int) for value in entry.values()):
        return entry
    objects = {
        key: nested
        for key, value in entry.items()
        if isinstance(nested := _unwrap_singleton(value), dict)
        and not _NON_PREDICTION_KEY.fullmatch(normalize_key(key))
    }
    return dict(iter_dotted_items(objects)) | entry


def select_answer_key(path: Path, entries: Sequence[Record], requested_keys: Sequence[str]) -> str:
    """Select one key for all entries, so that none falls back to its reference."""
    keys = _list_keys(entries)
    raw_keys = {normalize_key(key): key for key in keys}
    for requested_key in requested_keys:
        if normalize_key(requested_key) in raw_keys:
            key = requested_key if requested_key in keys else raw_keys[normalize_key(requested_key)]
            if key == LMMS_TARGET_KEY and LMMS_RESPONSE_KEY in keys:
                raise InputError(
                    f"In {path}, target contains the references. Remove it from --answer_key."
                )
            return key
    if prediction_keys := [key for key in keys if _PREDICTION_KEY.fullmatch(normalize_key(key))]:
        key, *other_keys = prediction_keys
        if conflicting_keys := _find_differing_keys(entries, key, other_keys):
            raise InputError(
                f"{path} has different values under {key} and "
                f"{format_truncated_list(conflicting_keys)}. Name the one to score with "
                f"--answer_key, as in `--answer_key {key}`."
            )
        return key
    # With a `prompt`, LLaVA's `text` is the answer. Without one, it is often the question.
    if "text" in raw_keys and ("prompt" in raw_keys or "answer" not in raw_keys):
        return raw_keys["text"]
    return raw_keys.get("answer", "answer")


def extract_answers(
    path: Path, entries: Sequence[Record], key: str, *, is_requested: bool
) -> list[str]:
    """Return the string under `key` in each entry.

    Unless `--answer_key` requested `key`, two cases are errors: a list under `answer`, which is
    probably the references, and values that are all numbers, which are probably class indices.
    """
    values = [entry.get(key) for entry in entries]
    if not set(map(type, values)) <= {str}:
        if is_requested or normalize_key(key) != "answer":
            values = list(map(_unwrap_singleton, values))
        allow_numbers = is_requested or str in map(type, values)
        for index, value in enumerate(values):
            is_number = type(value) in (int, float) and value == value  # Excludes NaN.
            if not (isinstance(value, str) or (allow_numbers and is_number)):
                raise InputError(
                    f"{path} has no single string at `$[{index}].{key}`. Give each question one, "
                    "or name the key of the model's answer with --answer_key. Its keys are "
                    f"{format_truncated_list(_list_keys(entries), 12)}."
                )
    answers = list(map(str, values))
    for answer in answers:
        if not answer.isascii():
            require_utf8(answer, f"An answer in {path}")
    return answers


def reject_references(path: Path, entries: Sequence[Record], key: str, split: Split) -> None:
    """Raise if `key` may contain the questions or references. `entries` are in `split` order.

    The user must pass `--answer_key` in three cases:

    - The file is a copy of the dataset, or has its questions under `text`.
    - One of `_AMBIGUOUS_KEYS` reaches `_SUSPICIOUS_ACCURACY`, and another key could be the answer.
    - A key such as `pred_ans` or `text` differs from an `answer` that is not the references.
    """
    if _is_dataset_file(path, entries, key, split):
        raise InputError(
            f"{path} looks like the dataset itself, with no predictions. Pass a predictions file, "
            f"or if a model did write its {key}, add `--answer_key {key}`."
        )
    if split.has_answers and (candidates := _find_competing_keys(entries, key, split)):
        raise InputError(
            f"In {path}, {key} may contain the references, and the predictions may be under "
            f"{format_truncated_list(candidates)}. Name the one to score, as in `--answer_key "
            f"{candidates[0]}` or `--answer_key {key}`."
        )


def _is_dataset_file(path: Path, entries: Sequence[Record], key: str, split: Split) -> bool:
    benchmark, keys = split.benchmark, list(map(normalize_key, entries[0]))
    if normalize_key(key) == "text" and "prompt" not in keys:  # LLaVA's question file
        texts = (entry[key] for entry in entries)
        return 2 * sum(map(contains_question, texts, split.get_column("question"))) > len(entries)
    if normalize_key(key) not in _AMBIGUOUS_KEYS:
        return False
    if any(
        file.is_file() and filecmp.cmp(path, file, shallow=False) for file in benchmark.source_files
    ):
        return True
    # An unzipped or converted benchmark file differs in bytes, but is implausibly accurate.
    return (
        not benchmark.id_column
        and normalize_key(key) == "answer"
        and "question" in keys
        and any(map(IMAGE_KEY.search, keys))
        and split.has_answers
        and _may_be_references(entries, key, split)
        and not _find_competing_keys(entries, key, split)
    )


def _find_competing_keys(entries: Sequence[Record], key: str, split: Split) -> list[str]:
    """Return the other keys that could contain the predictions instead of `key`."""
    is_standard = normalize_key(key) in _STANDARD_PREDICTION_KEYS
    is_llava_output = key == "text" and "answer_id" in entries[0]
    is_ambiguous = normalize_key(key) in _AMBIGUOUS_KEYS and not is_llava_output
    if is_standard and not is_ambiguous:
        return []
    keys = _list_keys(entries)
    # Instruction-tuning files have the reference under `output`, and the prediction under `answer`.
    answer_competes = (
        key != "answer"
        and "answer" in keys
        and _find_differing_keys(entries, key, ["answer"])
        and not _may_be_references(entries, "answer", split)
    )
    answer_key = ["answer"] if answer_competes else []
    if is_ambiguous:
        unknown_keys = [
            other_key
            for other_key in keys
            if other_key not in (key, "answer") and _may_be_predictions(entries, other_key, split)
        ]
        candidates = _find_differing_keys(entries, key, unknown_keys) + answer_key
        if candidates and (
            not any(entry[key] for entry in entries) or _may_be_references(entries, key, split)
        ):
            return candidates
    return [] if is_standard else answer_key


def _may_be_predictions(entries: Sequence[Record], key: str, split: Split) -> bool:
    parts = normalize_key(key).split(".")
    if _NON_PREDICTION_KEY.fullmatch(parts[-1]):
        return False
    if _PREDICTION_KEY.fullmatch(parts[-1]) or not _METADATA_KEY.fullmatch(parts[0]):
        return True
    values = {value for entry in entries if isinstance(value := entry.get(key), str)}
    is_answer = not values.isdisjoint(["yes", "no", *split.list_unique_references()])
    return len(values) > 1 or is_answer


def _may_be_references(entries: Sequence[Record], key: str, split: Split) -> bool:
    """Return whether the values under `key` are suspiciously accurate, or are not scalars."""
    values = [entry.get(key) for entry in entries]
    if any(isinstance(value, list | dict) for value in values) or set(values) <= {None}:
        return True
    incorrect_values = (
        value
        for value, references in zip(map(str, values), split.get_column("references"), strict=True)
        if not any(
            split.benchmark.score(text, references, lenient=True)
            for text in {value, *_LIST_DELIMITER.split(value)}
        )
    )
    # The generator is lazy, so scoring stops as soon as `max_incorrect` is exceeded.
    max_incorrect = len(entries) - math.ceil(_SUSPICIOUS_ACCURACY * len(entries))
    return next(islice(incorrect_values, max_incorrect, None), None) is None


def _find_differing_keys(
    entries: Sequence[Record], key: str, other_keys: Sequence[str]
) -> list[str]:
    """Return the `other_keys` whose value, in some entry, neither equals nor lists `key`'s."""

    def is_different(value: object, answer: object) -> bool:
        items = value if isinstance(value, list) else [value]
        texts = (item.get("answer") if isinstance(item, dict) else item for item in items)
        return not isinstance(value, bool) and answer not in texts

    return [
        other_key
        for other_key in other_keys
        if any(is_different(entry.get(other_key), entry.get(key)) for entry in entries)
    ]


def _list_keys(entries: Sequence[Record]) -> list[str]:
    """Return all keys in order of first appearance, visiting each distinct key tuple once."""
    return list(dict.fromkeys(key for keys in dict.fromkeys(map(tuple, entries)) for key in keys))


def _unwrap_singleton(value: object) -> object:
    """Unwrap `[["yes"]]`: lmms-eval logs a list of requests, each with a list of responses."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value
