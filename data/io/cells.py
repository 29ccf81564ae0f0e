"""Parse a table cell as text, an image path, a label, answers, choices or a conversation.

The parsers raise `ValueError` with a predicate such as "has no question". `wrap_cell_errors`
supplies the subject, as in "Line 5 of val.csv has no question".
"""

import ast
import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fusevqa.errors import InputError, format_truncated_list

MAX_CHOICES = 1000

# A list of strings or records, as JSON, Python or NumPy prints it.
_LIST_LITERAL = re.compile(r"""(?:array\(|list\()?\[\s*(?:np\.str_\()?['"{].*""", re.DOTALL)
# Parsed as a list only in `answers` and `choices`. Elsewhere it may be one box, pair or set.
_COLLECTION_LITERAL = re.compile(r"""\[.*\]|[({]\s*['"].*[)}]""", re.DOTALL)
_STRING_LITERAL = r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?"""
# Group 1 is a token. Group 2 is whitespace that separates it from the next item without a comma.
_TOKEN = re.compile(rf"({_STRING_LITERAL}|[-+\w.]+|[\]}}])(\s+(?=[-\w'\"\[{{]))?", re.DOTALL)
_CONSTRUCTOR_NAMES = ("array", "list", "np.str_")
_DTYPE_ARGUMENT = re.compile(r",\s*dtype=[^,)]*\)$")
_INTEGER = re.compile(r"-?\d+(?:\.0+)?")
# Annotation tools such as Label Studio export answers under these keys.
_WRAPPER_KEYS = frozenset(
    ("answer", "answers", "text", "textarea", "choice", "choices", "value", "number", "rating")
)

_USER_ROLES = ("human", "user")
_ASSISTANT_ROLES = ("gpt", "assistant", "model")
_IMAGE_TOKEN = "<image>"
# LLaVA's data appends this to questions. It is removed, since each system adds its own prompt.
_LLAVA_INSTRUCTION = re.compile(r"Answer the question using a single word or phrase\.?\Z")


class RowLocation(NamedTuple):
    path: Path
    number: int

    @property
    def unit(self) -> str:
        """What `number` counts in this file format."""
        return {".parquet": "Row", ".json": "Record"}.get(self.path.suffix.lower(), "Line")


@contextmanager
def wrap_cell_errors(location: RowLocation) -> Iterator[None]:
    """Convert a cell parser's `ValueError` to an `InputError` that names the file and row."""
    try:
        yield
    except ValueError as error:
        raise InputError(
            f"{location.unit} {location.number:,} of {location.path} {error}."
        ) from error


def parse_text(cell: Any, is_path: bool = False) -> str:
    """Return a scalar as stripped text. None and NaN, pandas' missing value, become ""."""
    if isinstance(cell, list | tuple | set | dict | bytes):
        raise ValueError(f"has {str(cell)[:40]} where text is expected. Check the columns")
    text = "" if cell is None or cell != cell else str(cell).strip()
    if isinstance(cell, float) and text and abs(cell) < 2**24:
        # Use the shortest positional form: 2.7, not 2.700000047683716, and 0.00001, not 1e-05.
        as_float32 = np.float32(cell)
        number = as_float32 if float(as_float32) == cell else cell
        text = np.format_float_positional(number, trim="0")
    text.encode()  # A lone surrogate raises ValueError here, where the row is known.
    return text if is_path else text.replace("\N{NO-BREAK SPACE}", " ")


def parse_image_path(cell: Any) -> str:
    """Return a normalized image path or id, unwrapping a one-item list or a `{"path": ...}`."""
    if isinstance(cell, str) and _LIST_LITERAL.fullmatch(cell):
        with suppress(ValueError):  # A file name may start with a bracket.
            cell = _parse_literal(cell, "images")
    if isinstance(cell, list):
        if len(cell) > 1:
            raise ValueError(f"has {len(cell)} images, but a question takes one. Keep one")
        cell = cell[0] if cell else None
    text = parse_text(cell.get("path", cell) if isinstance(cell, dict) else cell, is_path=True)
    return text and posixpath.normpath(text.replace("\\", "/"))


def parse_label(cell: Any) -> str:
    """Return a question or answer type. The items of a list or record are joined with commas."""
    if isinstance(cell, str) and (_LIST_LITERAL.fullmatch(cell) or cell == "[]"):
        with suppress(ValueError):  # A label may start with a bracket.
            cell = _parse_literal(cell, "types")
    if isinstance(cell, dict | list | tuple):
        items = cell.values() if isinstance(cell, dict) else cell
        return ", ".join(filter(None, map(parse_label, items)))
    return parse_text(cell)


def normalize_integer_ids(ids: list[str]) -> list[str]:
    """Convert pandas' 1000.0 to 1000 if all `ids` are integers. With a 1.1, 1.0 is unchanged."""
    if all(map(_INTEGER.fullmatch, ids)):
        return [value.partition(".")[0] for value in ids]
    return ids


def parse_answers(cell: Any, column: str) -> list[str]:
    """Return the non-empty answers in `cell`. Only the column `answers` is split on delimiters."""
    if isinstance(cell, str):
        cell, is_plural = cell.strip(), column == "answers"
        if not is_plural:
            _reject_wrapped_answers(cell, column)
        if _LIST_LITERAL.fullmatch(cell) or (is_plural and _COLLECTION_LITERAL.fullmatch(cell)):
            cell = _parse_literal(cell, 'answers. Write it as ["red", "pink"]')
        elif is_plural:
            cell = _split_answers(cell)
    if isinstance(cell, dict):
        cell = cell.get("answer", cell)
    if isinstance(cell, set):
        cell = sorted(cell, key=str)
    items = cell if isinstance(cell, list | tuple) else [cell]
    texts = (
        parse_text(item.get("answer", item) if isinstance(item, dict) else item) for item in items
    )
    return list(filter(None, texts))


def _split_answers(cell: str) -> list[str]:
    answers = cell.split("|" if "|" in cell else ";")
    if len(answers) == 1 and ("," in cell or "\n" in cell):
        raise ValueError(
            f"has the answers {cell!r}, which could be one or several. Separate answers with |, or "
            "name the column `answer` if each cell is one answer"
        )
    return answers


def _reject_wrapped_answers(cell: str, column: str) -> None:
    """A serialized object is a valid answer, unless it has a wrapper key or a nested collection."""
    record = None
    if cell.startswith("{"):
        with suppress(ValueError):
            record = _parse_literal(cell, "answers")
    if isinstance(record, dict) and any(
        key in _WRAPPER_KEYS or isinstance(value, list | dict) for key, value in record.items()
    ):
        raise ValueError(
            f"has an object with the keys {format_truncated_list(record)} in {column}. Replace it "
            "with the "
            'answer, or with a list of strings such as ["red", "pink"]'
        )


def parse_choices(cell: Any) -> tuple[str, ...]:
    """Parse a list, or text split on the first present of `|`, a newline, `;` and a comma."""
    if isinstance(cell, str):
        cell = cell.strip()
        if _LIST_LITERAL.fullmatch(cell) or _COLLECTION_LITERAL.fullmatch(cell):
            cell = _parse_literal(cell, 'choices. Write it as ["gas", "electric"]')
        else:
            cell = cell.split(next((delimiter for delimiter in "|\n;" if delimiter in cell), ","))
    choices: dict[str, str] = {}
    for choice in parse_answers(cell, "choices"):
        choices.setdefault(choice.lower(), choice)  # Models score several casings of each choice.
    if len(choices) == 1:
        raise ValueError(f"has only the choice {choice!r}. Give two or more, as in gas,electric")
    if len(choices) > MAX_CHOICES:
        raise ValueError(f"has {len(choices):,} choices. The limit is {MAX_CHOICES:,}")
    return tuple(choices.values())


def _parse_literal(text: str, description: str) -> Any:
    """Parse a collection that JSON, Python or NumPy printed. `description` ends the error."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_int=str, parse_float=str)
    # NumPy prints no commas between items, and Python would concatenate the adjacent strings.
    source = _TOKEN.sub(
        lambda match: "" if match[1] in _CONSTRUCTOR_NAMES else match[1] + "," * bool(match[2]),
        _DTYPE_ARGUMENT.sub(")", text),
    )
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        value = ast.literal_eval(source)
        if not isinstance(value, list) or Ellipsis not in value:  # NumPy elides long arrays.
            return value
    raise ValueError(f"has a malformed list of {description}")


def parse_conversation(cell: Any) -> list[tuple[str, str]]:
    """Return the `(question, answer)` pairs of a conversation. A missing answer is ""."""
    pairs: list[tuple[str, str]] = []
    for role, text in _iter_turns(cell):
        if role in _USER_ROLES:
            question = " ".join(part.strip() for part in text.split(_IMAGE_TOKEN)).strip()
            pairs.append((_LLAVA_INSTRUCTION.sub("", question).strip(), ""))
        elif role in _ASSISTANT_ROLES and pairs and not pairs[-1][1]:
            pairs[-1] = (pairs[-1][0], text)
        elif role != "system":
            raise ValueError(
                f"has a turn from {role or 'an unnamed role'} that answers no question. Alternate "
                "turns from human and gpt"
            )
    if not pairs:
        raise ValueError("has a conversation with no question. Fill it in, or delete the row")
    return pairs


def has_image_token(conversation: Any) -> bool:
    return any(_IMAGE_TOKEN in text for _, text in _iter_turns(conversation))


def _iter_turns(cell: Any) -> Iterator[tuple[str, str]]:
    """Yield `(role, text)` from LLaVA's `from` and `value`, or a chat's `role` and `content`."""
    turns = cell or []
    if isinstance(turns, str):
        turns = _parse_literal(turns, "turns. Write it as JSON")
    if isinstance(turns, dict) and all(isinstance(column, list) for column in turns.values()):
        # `datasets` stores a sequence of records as a record of lists.
        turns = [dict(zip(turns, row, strict=True)) for row in zip(*turns.values(), strict=False)]
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise ValueError('has turns that are not a list as in [{"from": "human", "value": "Who?"}]')
    for turn in turns:
        content = turn.get("value", turn.get("content"))
        parts = content if isinstance(content, list) else [content]
        role = parse_text(turn.get("from") or turn.get("role")).lower()
        yield role, " ".join(map(_parse_content_part, parts))


def _parse_content_part(part: Any) -> str:
    if not isinstance(part, dict):
        return parse_text(part)
    return _IMAGE_TOKEN if "image" in str(part.get("type")) else parse_text(part.get("text"))
