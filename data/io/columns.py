"""Map a table's columns to question fields, and reject tables that have two possible readings.

Column names and `--data.columns` determine the mapping. The checks inspect cell values, and may
raise an error that names the flag to set, but never choose between readings.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Any

from fusevqa.configuration import iter_dotted_items
from fusevqa.data.io.cells import parse_answers, parse_text
from fusevqa.data.io.readers import Record, normalize_key
from fusevqa.data.metrics.normalization import canonicalize_text
from fusevqa.data.options import ROW_NUMBER, Columns
from fusevqa.errors import InputError, format_truncated_list

# The default column names of each field, in order of precedence.
_DEFAULT_COLUMNS = {
    "image": (
        *("image", "file_name", "image_file_name", "images", "file_names", "image_path"),
        *("image_name", "filename", "photo", "image_id", "imageid"),
    ),
    "question": ("question",),
    "answers": (),  # All columns that match _ANSWER_COLUMN.
    "question_id": ("question_id",),
    "answer_type": ("answer_type", "type"),
    "question_type": ("question_type", "type"),
}
FALLBACK_ID_COLUMNS = ("questionid", "qid", "q_id", "id", "sample_id", "uid", "index", "idx")
_CONVERSATION_COLUMNS = ("conversations", "conversation", "messages")
_ANSWER_COLUMN = re.compile(r"answers|answer_?\d*")

# Columns that only the checks read.
_CORRECT_ANSWER_COLUMN = re.compile(
    r"answer|(?:correct|right|true|gold|gt|multiple_choice)(?:_.*|answer|option|choice)?"
    r"|(?:best|final|expected)_answer|answer_(?:key|index|idx|label|correct)"
    r"|label|solution|target|reference|key|(?:ground_?)?truth"
)
_OPTION_LIST_COLUMN = re.compile(
    r"(?:.*[._])?(?:choice|option|candidate|distractor|alternative)s?(?:_list|_text|_answers)?"
    r"|possible_answers"
)
_SINGLE_OPTION_COLUMN = re.compile(
    r"(?:choice|option|candidate|distractor|opt?|ans)s?_?(?:\d+|[a-e])|answer_[a-e]|a\d"
    r"|\(?[a-e][.)]?"
)
_NUMBERED_QUESTION_COLUMN = re.compile(r"(?:q|question)_?\d+(?:_text)?")
_POSSIBLE_ID_COLUMN = re.compile(r".*(?:id|idx|index)_*|no|number")
_PLACEHOLDERS = ("n/a", "na", "-", "null", "nan", "none")
# In a list of options, a typo can repeat a value in a few rows. Votes repeat in at least this many.
_MIN_FRACTION_WITH_REPEATS = 0.25


class ColumnMapper:
    """Maps normalized column keys to the fields of `Columns`, such as `image` and `answers`."""

    def __init__(self, columns: Columns) -> None:
        self.overrides = {
            field: normalize_key(name) for field, name in asdict(columns).items() if name
        }

    def score_header(self, keys: Collection[str]) -> int:
        """Return how many of the fields `image`, `question` and `answers` have a column."""
        keys = self.add_conversation_keys(keys)
        fields = ("image", "question", "answers")
        return sum(bool(self._match_columns(field, keys)) for field in fields)

    def find_conversation_column(self, keys: Collection[str]) -> str | None:
        """Return the column of conversations, unless the table has a question column."""
        if "question" in keys or "question" in self.overrides:
            return None
        return next((key for key in _CONVERSATION_COLUMNS if key in keys), None)

    def add_conversation_keys(self, keys: Collection[str]) -> list[str]:
        """Return the keys that the table has once its conversations are expanded to rows."""
        added_keys = ["question", "answer"] if self.find_conversation_column(keys) else []
        return list(dict.fromkeys([*keys, *added_keys]))

    @property
    def id_keys(self) -> set[str]:
        return {self.overrides.get("question_id", "question_id"), *FALLBACK_ID_COLUMNS}

    def select_columns_to_read(self, keys: Collection[str]) -> list[str]:
        """Return the keys that the mapping or a check reads, so that Parquet can skip the rest."""
        selected = {
            *(key for field in _DEFAULT_COLUMNS for key in self._match_columns(field, keys)),
            self.find_conversation_column(keys),
            *filter(_POSSIBLE_ID_COLUMN.fullmatch, keys),
            *filter(_CORRECT_ANSWER_COLUMN.fullmatch, keys),
            *self._find_option_columns(keys),
        }
        return [key for key in keys if key in selected]

    def map_columns(self, keys: Collection[str], source: Path) -> dict[str, list[str]]:
        """Return each field's columns: any number for `answers`, and otherwise at most one."""
        mapping = {field: self._match_columns(field, keys) for field in _DEFAULT_COLUMNS}
        if not any(mapping.values()) and source.suffix.lower() in (".csv", ".tsv"):
            raise InputError(
                f"{source} has no header that names image and question: its first row is "
                f"{format_truncated_list(keys, 12)}. Add a header row, or if that is one, name its "
                "columns with --data.columns.image, --data.columns.question and "
                "--data.columns.answers."
            )
        for field in ("image", "question", *self.overrides):
            name = self.overrides.get(field, field)
            if not mapping[field] and (field, name) != ("question_id", ROW_NUMBER):
                raise InputError(
                    f"{source} has no column {name}, only {format_truncated_list(keys, 12)}. Name "
                    f"the correct one with --data.columns.{field}."
                )
        return mapping

    def find_reference_columns(
        self, keys: Collection[str], records: Sequence[Record], source: Path
    ) -> list[str]:
        """Return the columns of reference answers, after checking that they are unambiguous.

        `answer_1`, `answer_2`... or `answers` take precedence over `answer`. If the numbering
        starts at 2, `answer` is the first of the series.
        """
        answer_keys = self._match_columns("answers", keys)
        numbered_keys = [key for key in answer_keys if key[-1].isdigit()]
        if "answers" in self.overrides or not (numbered_keys or "answers" in answer_keys):
            return answer_keys
        has_first = any(re.fullmatch(r"answer_?0*[01]", key) for key in numbered_keys)
        if has_first or "answers" in answer_keys:
            reference_keys = numbered_keys or ["answers"]
        else:
            reference_keys = answer_keys

        if len(answer_keys) > 1:
            self._reject_multiple_questions(keys, answer_keys, records[0], source)
        competing_keys = [
            key
            for key in keys
            if key not in reference_keys
            and (key in answer_keys or _CORRECT_ANSWER_COLUMN.fullmatch(key))
        ]
        if competing_keys and _may_be_options(records, reference_keys, competing_keys):
            pattern = f"'{numbered_keys[0].rstrip('0123456789')}*'" if numbered_keys else "answers"
            raise InputError(
                f"{source} has both {format_truncated_list(reference_keys)} and "
                f"{competing_keys[0]}. If only the latter is correct, set --data.columns.answers "
                f"{competing_keys[0]}. If all of the former are, set --data.columns.answers "
                f"{pattern}. For both, join them with a comma."
            )
        return reference_keys

    def reject_nested_questions(self, record: Record, source: Path) -> None:
        if self._match_columns("question", self.add_conversation_keys(record)):
            return
        for key, cell in record.items():
            if self._match_columns("question", set(iter_nested_keys(cell))):
                raise InputError(
                    f"In {source}, the questions are nested under {key}. Flatten it to one record "
                    "per question, each with its image, question and answer. If another column "
                    "contains the question, name it with --data.columns.question."
                )

    def reject_multiple_choice(
        self, keys: Collection[str], records: Sequence[Record], source: Path
    ) -> None:
        """Scoring would ignore the options, and compare answers with a letter or an index."""
        if any(isinstance(cell, dict) for cell in records[0].values()):
            records = [record | dict(iter_dotted_items(record)) for record in records]
        candidate_keys = self._find_option_columns(dict.fromkeys([*keys, *records[0]]))
        list_keys = [key for key in candidate_keys if _OPTION_LIST_COLUMN.fullmatch(key)]
        single_keys = [key for key in candidate_keys if key not in list_keys]
        option_keys = [
            key for key in list_keys if any(_is_list_cell(record.get(key)) for record in records)
        ]
        if any(sum(_has_value(record.get(key)) for key in single_keys) > 1 for record in records):
            option_keys += single_keys
        # The correct option is one value, so a list in --data.columns.answers is open-ended.
        first_answers = records[0].get(self.overrides.get("answers", ""))
        if option_keys and not _is_list_cell(first_answers, markers="["):
            raise InputError(
                f"{source} has multiple-choice options in {format_truncated_list(option_keys)}, "
                "which cannot be scored or trained on. To use the questions as open-ended, remove "
                "the options and write each answer as text. `fusevqa predict` answers from a "
                "`choices` column."
            )

    def _reject_multiple_questions(
        self, keys: Collection[str], answer_keys: Sequence[str], record: Record, source: Path
    ) -> None:
        """With `q1` and `q2`, `answer2` answers `q2`, and is not a second reference for `q1`."""
        (question_key,) = self._match_columns("question", keys)
        other_question_keys = [
            key
            for key in keys
            if key not in (question_key, *answer_keys)
            and (
                _NUMBERED_QUESTION_COLUMN.fullmatch(key)
                or _is_other_question(record.get(key), record.get(question_key))
            )
        ]
        if other_question_keys:
            number = _get_column_number(question_key)
            matching_keys = (key for key in answer_keys if _get_column_number(key) == number)
            raise InputError(
                f"{source} has several questions per row, in "
                f"{format_truncated_list([question_key, *other_question_keys])}, so "
                f"{format_truncated_list(answer_keys)} may answer different ones. Write one row "
                f"per question, or name all columns that answer {question_key}, as in "
                f"--data.columns.answers {next(matching_keys, answer_keys[0])}."
            )

    def _find_option_columns(self, keys: Collection[str]) -> list[str]:
        mapped_keys = {key for field in self.overrides for key in self._match_columns(field, keys)}
        return [
            key
            for key in keys
            if key not in mapped_keys
            and (_OPTION_LIST_COLUMN.fullmatch(key) or _SINGLE_OPTION_COLUMN.fullmatch(key))
        ]

    def _match_columns(self, field: str, keys: Collection[str]) -> list[str]:
        name = self.overrides.get(field)
        if name and name in keys:
            return [name]
        if field == "answers" and name:
            return _match_column_patterns(name.split(","), keys)
        if field == "answers":
            return list(filter(_ANSWER_COLUMN.fullmatch, keys))
        return [] if name else [key for key in _DEFAULT_COLUMNS[field] if key in keys][:1]


def _match_column_patterns(patterns: Sequence[str], keys: Collection[str]) -> list[str]:
    """Return the keys that match `patterns`, where `*` is a number, or none if one has no match."""
    regexes = (re.escape(pattern.strip("_")).replace(r"\*", r"\d+") for pattern in patterns)
    matches = [[key for key in keys if re.fullmatch(regex, key)] for regex in regexes]
    return [key for matching_keys in matches for key in matching_keys] if all(matches) else []


def find_fallback_id_column(keys: Collection[str], records: Sequence[Record]) -> str | None:
    """Find a column such as `id` with unique values. Repeated values are probably image ids."""
    for key in filter(keys.__contains__, FALLBACK_ID_COLUMNS):
        with suppress(ValueError):  # A column of lists or records is not an id column.
            if len({parse_text(record.get(key)) for record in records} - {""}) == len(records):
                return key
    return None


def find_numbering_columns(
    records: Sequence[Record], keys: Collection[str]
) -> dict[str, list[str]]:
    """Return the values of those `keys` that resemble row numbers, possibly in another order.

    All values must be empty or in `1..len(records)`, and over half of those numbers must occur.
    """
    allowed_values = {"", *map(str, range(1, len(records) + 1))}
    columns = {}
    for key in keys:
        values = (str(record.get(key) or "").strip().removesuffix(".0") for record in records)
        ids = list(takewhile(allowed_values.__contains__, values))
        if len(ids) == len(records) < 2 * len(set(ids) - {""}):
            columns[key] = ids
    return columns


def iter_nested_keys(value: Any) -> Iterator[str]:
    """Yield the normalized keys in `value` at any depth, visiting only a list's first item."""
    stack = [value]
    while stack:
        if isinstance(item := stack.pop(), dict):
            yield from (normalize_key(str(key)) for key in item)
            stack += item.values()
        elif isinstance(item, list):
            stack += item[:1]


def has_repeats(answers: Sequence[str]) -> bool:
    """Placeholders that pad `answers` are ignored, unless it contains nothing else."""
    texts = [text for text in answers if text.lower() not in _PLACEHOLDERS] or answers
    return len(set(texts)) < len(texts)


def _may_be_options(
    records: Sequence[Record], reference_keys: Sequence[str], competing_keys: Collection[str]
) -> bool:
    """Return whether `reference_keys` could be options, with the correct one in another column.

    Annotators' votes differ from options in that they repeat within a row. They also include the
    majority answer, if the table has that as `answer`.
    """
    try:
        reference_lists = [
            [answer for key in reference_keys for answer in parse_answers(record.get(key), key)]
            for record in records
        ]
        includes_answer = "answer" not in competing_keys or all(
            {*map(canonicalize_text, parse_answers(record.get("answer"), "answer"))}
            <= {*map(canonicalize_text, references)}
            for record, references in zip(records, reference_lists, strict=True)
        )
    except ValueError:  # The invalid cell is reported later, with its line number.
        return False
    are_votes = sum(map(has_repeats, reference_lists)) >= _MIN_FRACTION_WITH_REPEATS * len(records)
    are_single = all(len(references) <= 1 for references in reference_lists)
    return not (includes_answer and (are_votes or are_single))


def _is_list_cell(cell: Any, markers: str = "[|;,\n") -> bool:
    if isinstance(cell, list | dict):
        return len(cell) > 1
    return _has_value(cell) and any(marker in str(cell) for marker in markers)


def _has_value(cell: Any) -> bool:
    return str(cell).strip().lower() not in ("", "[]", "{}", *_PLACEHOLDERS)


def _is_other_question(cell: Any, question: Any) -> bool:
    return isinstance(cell, str) and cell.rstrip().endswith("?") and cell != question


def _get_column_number(key: str) -> int | None:
    return int(digits) if (digits := re.sub(r"\D", "", key)) else None
