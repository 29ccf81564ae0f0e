"""Read text, typed JSON, and tables of records from CSV and JSON files.

Data tables and predictions files share these readers. The caller declares which keys it expects,
and the readers use that to locate a CSV header or to recognize a layout in `_JSON_LAYOUTS`.
"""

import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import msgspec

from fusevqa.errors import InputError, format_truncated_list, summarize_error
from fusevqa.escaping import unescape_csv_cell

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
"""Suffixes that always denote a table, which .json does not."""
MAX_FILE_BYTES = 2 * 2**30  # VQAv2's largest file, the training annotations, is under 0.4 GB.

# fusevqa's own CSV outputs also have image and question columns, but are not input data.
QUESTION_TABLE_FILE = "questions.csv"
IS_COUNTED_COLUMN = "is_counted"  # Unique to that file.
PREDICT_OUTPUT_COLUMNS = ("photo", "question", "answer", "confidence", "error")

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 50
# An image file name and a delimiter after a line break: an unbalanced quote has merged two rows.
_ROW_INSIDE_CELL = re.compile(r"\n[^\n]*\.(?:jpe?g|png|webp|gif|bmp|tiff?)[,;\t|]", re.IGNORECASE)
_NON_WHITESPACE = re.compile(r"\S")
_MAX_INSPECTED_KEYS = 100  # An object keyed by id may have millions.
_EXAMPLE_RECORD = '{"image": "cat.jpg", "question": "Who?", "answer": "cat"}'

Record = dict[str, Any]
Row = tuple[int, Record]
"""A 1-based line or record number, and the cells by normalized key."""
HeaderScorer = Callable[[Collection[str]], int]
"""Returns how many of the expected fields are among these normalized keys."""


def read_text(path: Path, hint: str, zip_member: str = "") -> str:
    """Read a UTF-8 file, which may be gzipped, or the file named `zip_member` in a zip file."""
    try:
        return _read_bytes(path, hint, zip_member).decode("utf-8-sig")
    except UnicodeDecodeError:
        cause, hint = "is not UTF-8 text", "Save it as UTF-8."
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError) as error:
        cause = f"is a corrupt or truncated archive: {summarize_error(error)}"
    except OSError as error:
        cause, hint = f"cannot be read: {error.strerror}", "Check the path and its permissions."
    raise InputError(f"{path} {cause}. {hint}")


def _read_bytes(path: Path, hint: str, zip_member: str) -> bytes:
    if path.suffix.lower() == ".gz":
        with gzip.open(path) as file:
            content = file.read(MAX_FILE_BYTES + 1)
        _check_size(path, len(content))
        return content
    if path.suffix.lower() == ".zip" and zip_member:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if PurePosixPath(member.filename).name.lower() == zip_member.lower():
                    _check_size(path, member.file_size)
                    return archive.read(member)
        raise InputError(f"{path} does not contain {zip_member}. {hint}")
    _check_size(path, path.stat().st_size)
    return path.read_bytes()


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise InputError(
            f"{path} contains {byte_count / 2**30:.1f} GiB of text, and the limit is "
            f"{MAX_FILE_BYTES / 2**30:.0f} GiB. Check that it is the right file, or split it."
        )


def read_json[T](path: Path, schema: type[T], hint: str, zip_member: str = "") -> T:
    """Read a JSON file and validate it against `schema`. `hint` is appended to any error."""
    return _decode_json(read_text(path, hint, zip_member), schema, str(path), hint)


def read_json_lines[T](path: Path, schema: type[T], hint: str, zip_member: str = "") -> list[T]:
    return [
        _decode_json(line, schema, f"Line {line_number} of {path}", hint)
        for line_number, line in enumerate(read_text(path, hint, zip_member).split("\n"), 1)
        if line.strip()
    ]


def _decode_json[T](text: str, schema: type[T], location: str, hint: str) -> T:
    try:
        return msgspec.json.decode(text, type=schema)
    except msgspec.ValidationError as error:
        cause = f"does not have the expected layout: {error}"
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"is truncated or is not JSON: {error}"
    raise InputError(f"{location} {cause}. {hint}")


@lru_cache(maxsize=4096)
def normalize_key(name: str) -> str:
    """Normalize a column name: " Question ID" becomes "question_id"."""
    return "_".join(name.replace("-", " ").lower().split())


def read_table(path: Path, score_header: HeaderScorer) -> list[Row]:
    """Read a CSV, TSV, JSON or JSON Lines table. Numbers stay strings, so 007 and 1.50 survive."""
    is_json = path.suffix.lower() in (".json", ".jsonl")
    iter_rows = _iter_json_rows if is_json else _iter_csv_rows
    return list(iter_rows(path, read_text(path, "Save it again."), score_header))


def _iter_csv_rows(path: Path, text: str, score_header: HeaderScorer) -> Iterator[Row]:
    """Yield the rows below the header, skipping empty rows and repeated headers."""
    if not text:
        return
    header_line, delimiter, header = _find_csv_header(text, score_header)
    if score_header(header) and (duplicates := {k for k in header if k and header.count(k) > 1}):
        raise InputError(f"{path} has two columns named {min(duplicates)}. Rename one.")
    lines = islice(io.StringIO(text, newline=""), header_line, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = header_line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {len(header)}")
            if any(map(_ROW_INSIDE_CELL.search, cells)):
                raise csv.Error("a quote opens there, and closes only in a later row")
            if any(map(str.strip, cells)) and not _is_header(cells, header):
                padded_cells = [*map(unescape_csv_cell, cells), *[""] * len(header)]
                yield line_number, dict(zip(header, padded_cells, strict=False))
            line_number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"Cannot read line {line_number:,} of {path}: {error}. Enclose a cell that contains "
            f"{delimiter!r} or quotes in double quotes, and double the quotes inside it."
        ) from error


def _find_csv_header(text: str, score_header: HeaderScorer) -> tuple[int, str, list[str]]:
    """Return `(line_number, delimiter, keys)` for the first line with the most expected fields.

    `csv.Sniffer`, which pandas also uses, ignores the expected fields: it picks the comma in
    `image;question;answer, short`, and cannot skip a title above the header.
    """
    candidates = []
    for line_number, line in enumerate(islice(io.StringIO(text, newline=""), _MAX_HEADER_LINE), 1):
        for delimiter in _DELIMITERS:
            reader = csv.reader([line[: 2**16]], delimiter=delimiter, skipinitialspace=True)
            keys = list(map(normalize_key, next(reader, [])))
            candidates.append((score_header(keys), -line_number, len(keys), delimiter, keys))
    _, negated_line_number, _, delimiter, keys = max(candidates)
    while keys and not keys[-1]:
        keys.pop()
    return -negated_line_number, delimiter, keys


def _is_header(cells: list[str], header: list[str]) -> bool:
    return len(cells) >= len(header) and all(
        normalize_key(cell) == key for cell, key in zip(cells, header, strict=False)
    )


@dataclass(frozen=True, kw_only=True)
class RecordSchema:
    """Declares what the caller's records look like, so that a JSON layout can be recognized."""

    score_header: HeaderScorer
    is_record: Callable[[Collection[str]], bool]
    """Whether an object with these normalized keys is itself a record."""
    build_keyed_record: Callable[[str, Any], Record | None]
    """Converts an `id: value` item to a record, or returns None if the item cannot be one."""
    nested_types: tuple[type, ...] = (list, dict)
    """The types that a collection of records may have under a top-level key."""
    decoder_options: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments for `json.JSONDecoder`."""
    hint: str


class JsonDocument(NamedTuple):
    """One top-level value of a JSON file."""

    path: Path
    line_number: int
    value: Any
    source: str
    """The text of `value` if that is an object, and otherwise empty."""


def iter_json_documents(path: Path, text: str, schema: RecordSchema) -> Iterator[JsonDocument]:
    """Yield each top-level value. JSON Lines and concatenated JSON files have several."""
    decoder = json.JSONDecoder(**schema.decoder_options)
    newline = "\n" if "\n" in text else "\r"
    line_number, start, end = 1, 0, 0
    while match := _NON_WHITESPACE.search(text, end):
        line_number += text.count(newline, start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"The value that starts in line {line_number:,} of {path} is truncated or is not "
                f"JSON: {summarize_error(error)}. {schema.hint}"
            ) from error
        source = text[start:end] if isinstance(value, dict) else ""
        yield JsonDocument(path, line_number, value, source)


def extract_records(document: JsonDocument, schema: RecordSchema) -> list[Any]:
    """Return the records of a list, or of an object in the first layout that applies."""
    if not isinstance(document.value, dict):
        return document.value if isinstance(document.value, list) else [document.value]
    for read_layout in _JSON_LAYOUTS:
        if (records := read_layout(document, schema)) is not None:
            return records
    # No layout has the expected fields. Return the likeliest records, for the caller's error.
    nested_records = (_list_nested_records(value, schema) for value in document.value.values())
    return max(nested_records, key=len, default=[]) or [document.value]


def _read_columns(document: JsonDocument, schema: RecordSchema) -> list[Any] | None:
    """The expected fields must be all lists or all objects. Values of other types are metadata."""
    items = islice(document.value.items(), _MAX_INSPECTED_KEYS)
    field_values = (value for key, value in items if schema.score_header([normalize_key(key)]))
    first_column = next(field_values, None)
    if not isinstance(first_column, list | dict):
        return None
    if any(type(value) is not type(first_column) for value in field_values):
        return None
    columns = {
        key: _index_cells(value)
        for key, value in document.value.items()
        if type(value) is type(first_column)
    }
    row_labels = list(_index_cells(first_column))
    first_row = {
        key: cells.get(label) for label in row_labels[:1] for key, cells in columns.items()
    }
    scalar_keys = (key for key, cell in first_row.items() if isinstance(cell, str | int | float))
    if not schema.is_record(_normalize_keys(scalar_keys)):
        return None
    if len({len(cells) for cells in columns.values()}) > 1:
        lengths = [f"{key} ({len(cells):,})" for key, cells in columns.items()]
        raise InputError(
            f"{document.path} has columns of different lengths: "
            f"{format_truncated_list(lengths, 12)}. Give each column one value per row."
        )
    return [{key: cells.get(label) for key, cells in columns.items()} for label in row_labels]


def _read_single_record(document: JsonDocument, schema: RecordSchema) -> list[Any] | None:
    return [document.value] if schema.is_record(_normalize_keys(document.value)) else None


def _read_nested_records(document: JsonDocument, schema: RecordSchema) -> list[Any] | None:
    records_by_key = {}
    for key, value in islice(document.value.items(), _MAX_INSPECTED_KEYS):
        if records := _list_nested_records(value, schema):
            record_keys = _normalize_keys(records[0])
            if schema.score_header(record_keys) or schema.is_record(record_keys):
                records_by_key[key] = records
    if len(records_by_key) > 1:
        raise InputError(
            f"{document.path} has records under several keys: "
            f"{format_truncated_list(records_by_key)}. Join them into one list, or save each split "
            "in a separate file."
        )
    return next(iter(records_by_key.values()), None)


def _read_keyed_records(document: JsonDocument, schema: RecordSchema) -> list[Any] | None:
    """Parse the object again as pairs, because a dict silently drops a repeated id."""
    items: list[tuple[str, Any]] = []

    def store_items(pairs: list[tuple[str, Any]]) -> Record:
        nonlocal items
        items = pairs  # The last call is for the outermost object.
        return dict(pairs)

    json.loads(document.source, object_pairs_hook=store_items, **schema.decoder_options)
    return _build_keyed_records(items, schema)


_JSON_LAYOUTS = (
    _read_columns,  # {"question": [...], ...} (datasets) or {"question": {"0": ...}, ...} (pandas)
    _read_single_record,  # {"question": "Who?", ...}
    _read_nested_records,  # {"info": ..., "data": [RECORD, ...]}
    _read_keyed_records,  # {"17": RECORD, ...}
)


def _index_cells(column: list[Any] | Record) -> dict[Any, Any]:
    return dict(enumerate(column)) if isinstance(column, list) else column


def _list_nested_records(value: Any, schema: RecordSchema) -> list[Any]:
    """Return the records in a list or in an object keyed by id, or none for any other value."""
    if not value or type(value) not in schema.nested_types:
        return []
    if isinstance(value, list):
        return value if isinstance(value[0], dict) else []
    return _build_keyed_records(value.items(), schema) or []


def _build_keyed_records(
    items: Iterable[tuple[str, Any]], schema: RecordSchema
) -> list[Any] | None:
    records = [schema.build_keyed_record(key, value) for key, value in items]
    return None if None in records else records


def _normalize_keys(keys: Iterable[str]) -> list[str]:
    return list(map(normalize_key, islice(keys, _MAX_INSPECTED_KEYS)))


def _iter_json_rows(path: Path, text: str, score_header: HeaderScorer) -> Iterator[Row]:
    """The content decides between JSON and JSON Lines, since `datasets` saves both as .json."""
    schema = RecordSchema(
        score_header=score_header,
        is_record=lambda keys: score_header(keys) > 1,
        build_keyed_record=lambda key, row: {"id": key} | row if isinstance(row, dict) else None,
        decoder_options={"parse_int": str, "parse_float": str, "parse_constant": lambda _: None},
        hint=f"Write a list of objects such as {_EXAMPLE_RECORD}, or one on each line.",
    )
    documents = list(iter_json_documents(path, text, schema))
    rows: Iterable[tuple[int, Any]]
    if len(documents) == 1:
        rows = enumerate(extract_records(documents[0], schema), 1)
    else:
        rows = ((document.line_number, document.value) for document in documents)
    for number, record in rows:
        if not isinstance(record, dict):
            raise InputError(
                f"Record {number:,} of {path} is not a JSON object such as {_EXAMPLE_RECORD}."
            )
        yield number, {normalize_key(name): cell for name, cell in record.items()}


def is_question_table(path: Path) -> bool:
    """Return whether an evaluation wrote `path`, even if a spreadsheet has saved it since."""
    return path.name == QUESTION_TABLE_FILE and IS_COUNTED_COLUMN in _read_header_words(path)


def is_predict_output(path: Path) -> bool:
    """Return whether `fusevqa predict` wrote `path`, which may have any name."""
    return path.suffix.lower() == ".csv" and _read_header_words(path) == PREDICT_OUTPUT_COLUMNS


def _read_header_words(path: Path) -> tuple[str, ...]:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return tuple(re.findall(r"\w+", file.readline(1000)))
    except OSError:
        return ()
