"""Lay out a LaTeX table to fit one column of a two-column paper, using only booktabs.

Widths are upper bounds in ems of Computer Modern. Times is narrower.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, batched, groupby
from typing import NamedTuple

from fusevqa.escaping import escape_latex, to_single_line
from fusevqa.evaluation.report.tables import Table

_LINE_WIDTH = 25.5  # ACL's 219 pt column, the narrowest in common use, at a font size of 8 pt.
_COLUMN_GAP = 0.7
_MAX_LINES_PER_FLOAT = 50  # A float cannot break across columns.
_LINES_FOR_RULES = 2
# Longer cells and headings wrap.
_MAX_CELL_WIDTH = 11.0
_MAX_HEADING_WIDTH = 4.5
# Row labels up to the first width get one line. Longer ones get two, up to the second width.
_SINGLE_LINE_LABEL_WIDTH = 6.5
_MAX_REQUIRED_LABEL_WIDTH = 8.5
_CHARACTER_WIDTHS = (
    dict.fromkeys(" .,:;!'ijl[]", 0.34)
    | dict.fromkeys("()-frst", 0.39)
    | dict.fromkeys("0123456789/_*acegovxyz", 0.53)
    | dict.fromkeys("bdhknpqu", 0.56)
    | dict.fromkeys("mMW%@", 1.03)
)
_DEFAULT_CHARACTER_WIDTH = 0.79
_ABBREVIATIONS = {"Accuracy": "Acc.", "Difference": "Diff.", "95% interval": "95% CI"}
_UNSIGNED_INTERVAL = re.compile(r"[\d.]+ to [\d.]+")


class _Column(NamedTuple):
    cells: Sequence[str]
    """Row 0 is the heading."""
    width: float


def render_table_floats(table: Table, caption: str) -> str:
    """Render `table` as one or more `table` floats.

    Columns that exceed the line width continue in another block below, with the row labels
    repeated. Rows that exceed the page height continue in another float.
    """
    labels, *value_columns = zip(table.header, *table.rows, strict=True)
    max_label_width = max(map(_estimate_width, labels))
    blocks = [
        [_Column(labels, _compute_free_width(columns)), *columns]
        for columns in _split_columns(list(map(_build_column, value_columns)), max_label_width)
    ]
    tabulars = [_render_tabular(block, rows) for block in blocks for rows in _split_rows(block)]
    line_count = sum(
        _LINES_FOR_RULES + sum(_estimate_line_count(block, row) for row in range(len(labels)))
        for block in blocks
    )
    if line_count <= _MAX_LINES_PER_FLOAT:
        return _render_float(caption, tabulars)
    return "\n".join(
        _render_float(f"{table.title}, continued." if index else caption, [tabular])
        for index, tabular in enumerate(tabulars)
    )


def _estimate_width(text: str) -> float:
    return sum(
        _CHARACTER_WIDTHS.get(character, _DEFAULT_CHARACTER_WIDTH)
        for character in to_single_line(text)
    )


def _build_column(texts: Sequence[str]) -> _Column:
    heading, *cells = texts
    heading = _ABBREVIATIONS.get(heading, heading)
    if all(map(_UNSIGNED_INTERVAL.fullmatch, cells)):
        cells = [cell.replace(" to ", "--") for cell in cells]
    cell_width = min(max(map(_estimate_width, cells)), _MAX_CELL_WIDTH)
    heading_width = min(_estimate_width(heading), _MAX_HEADING_WIDTH)
    return _Column([heading, *cells], max(cell_width, heading_width))


def _compute_free_width(columns: Sequence[_Column]) -> float:
    return _LINE_WIDTH - sum(column.width + _COLUMN_GAP for column in columns)


def _split_columns(columns: Sequence[_Column], max_label_width: float) -> list[tuple[_Column, ...]]:
    """Split `columns` into the fewest equal blocks that leave enough width for the row labels."""
    required_width = max(
        min(max_label_width, _SINGLE_LINE_LABEL_WIDTH),
        min(max_label_width / 2, _MAX_REQUIRED_LABEL_WIDTH),
    )
    for block_count in range(1, len(columns) + 1):
        blocks = list(batched(columns, math.ceil(len(columns) / block_count)))
        if min(map(_compute_free_width, blocks)) >= required_width:
            break
    return blocks


def _estimate_line_count(block: Sequence[_Column], row: int) -> int:
    """Estimate the height of a row. The factor 1.2 allows for the ragged edge of wrapped text."""
    ratios = (_estimate_width(column.cells[row]) / column.width for column in block)
    return max(1 if ratio <= 1 else math.ceil(1.2 * ratio) for ratio in ratios)


def _split_rows(block: Sequence[_Column]) -> Iterator[list[int]]:
    """Yield the indices of the body rows in each float."""
    rows = range(1, len(block[0].cells))
    line_counts = (_estimate_line_count(block, row) for row in rows)
    end_lines = dict(zip(rows, accumulate(line_counts), strict=True))
    for _, float_rows in groupby(rows, lambda row: end_lines[row] // _MAX_LINES_PER_FLOAT):
        yield list(float_rows)


def _render_float(caption: str, tabulars: Sequence[str]) -> str:
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape_latex(caption)}}}\smallskip",
        rf"\fontsize{{8}}{{10}}\selectfont\setlength{{\tabcolsep}}{{{_COLUMN_GAP / 2}em}}",
        "\n\\par\\medskip\n".join(tabulars),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _render_tabular(columns: Sequence[_Column], rows: Sequence[int]) -> str:
    alignments = [r"\raggedright", *[r"\raggedleft"] * (len(columns) - 1)]

    def render_row(row: int) -> str:
        cells = [
            _render_cell(column.cells[row], column.width, alignment)
            for column, alignment in zip(columns, alignments, strict=True)
        ]
        return " & ".join(cells) + r" \\"

    begin = rf"\begin{{tabular}}{{@{{}}l{'r' * (len(columns) - 1)}@{{}}}}"
    body = [r"\toprule", render_row(0), r"\midrule", *map(render_row, rows), r"\bottomrule"]
    return "\n".join([begin, *body, r"\end{tabular}"])


def _render_cell(text: str, width: float, alignment: str) -> str:
    if _estimate_width(text) <= width:
        return escape_latex(text)
    # `escape_latex` recognizes the minus between two system names only with its surrounding spaces.
    words = [
        "$-$" if word == "-" else _render_word(word, width) for word in to_single_line(text).split()
    ]
    return rf"\parbox[t]{{{width:.1f}em}}{{{alignment} {' '.join(words)}\strut}}"


def _render_word(word: str, width: float) -> str:
    """Let a word that exceeds `width` break after punctuation or, failing that, anywhere."""
    segments = [word] if _estimate_width(word) <= width else re.split(r"(?<=[_/,=:+-])", word)
    fragments = []
    for segment in filter(None, segments):
        fragments += [segment] if _estimate_width(segment) <= width else list(segment)
    return r"\allowbreak{}".join(map(escape_latex, fragments))
