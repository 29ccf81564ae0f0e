"""The main tables for the terminal, Markdown and LaTeX. All user and model text is escaped."""

from collections.abc import Iterable, Sequence

import rich.box
import rich.table
from rich.console import Console

from fusevqa.escaping import escape_markdown, to_single_line
from fusevqa.evaluation.report.formatting import (
    describe_data,
    describe_published,
    format_caption,
    iter_notes,
)
from fusevqa.evaluation.report.latex import render_table_floats
from fusevqa.evaluation.report.tables import (
    PUBLISHED_TITLE,
    Table,
    build_corruption_tables,
    build_main_tables,
)
from fusevqa.evaluation.results import SIGNIFICANCE_LEVEL, Results

_LATEX_PREAMBLE = "% Needs \\usepackage{booktabs}\n"


def print_summary(results: Results) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not (console.is_terminal or console.is_jupyter):
        console.width = 200  # Avoid wrapping in log files.
    console.print(to_single_line(describe_data(results)))
    for _, header, rows in [*build_main_tables(results), *build_corruption_tables(results)]:
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD)
        table.add_column(to_single_line(header[0]), overflow="fold")
        for heading in header[1:]:
            table.add_column(to_single_line(heading), justify="right", overflow="fold")
        for row in rows:
            table.add_row(*map(to_single_line, row))
        console.print(table)
    for note in iter_notes(results):
        console.print(to_single_line(note))


def render_markdown(results: Results) -> str:
    return _render_markdown_tables(results, build_main_tables(results), iter_notes(results))


def render_latex(results: Results) -> str:
    floats = [
        _render_latex_table(results, table, notes)
        for table, notes in _list_tables_with_notes(results)
    ]
    return _LATEX_PREAMBLE + "\n".join(floats)


def render_snippets(results: Results) -> dict[str, dict[str, str]]:
    """Return each table as a standalone snippet, by title and then by markup language."""
    return {
        table.title: {
            "LaTeX": _LATEX_PREAMBLE + _render_latex_table(results, table, notes),
            "Markdown": _render_markdown_tables(results, [table], notes),
        }
        for table, notes in _list_tables_with_notes(results)
    }


def _list_tables_with_notes(results: Results) -> list[tuple[Table, list[str]]]:
    accuracy_table, *other_tables = build_main_tables(results)
    return [(accuracy_table, list(iter_notes(results))), *((table, []) for table in other_tables)]


def _get_caption(results: Results, table: Table) -> str:
    if results.published and table.title == PUBLISHED_TITLE:
        return describe_published(results.published)
    return format_caption(results)


def _render_markdown_tables(results: Results, tables: Sequence[Table], notes: Iterable[str]) -> str:
    blocks = [escape_markdown(_get_caption(results, tables[0]))]
    for table in tables:
        header, *rows = (list(map(escape_markdown, row)) for row in (table.header, *table.rows))
        alignments = ["---", *["---:"] * (len(header) - 1)]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *rows)))
    return "\n\n".join([*blocks, *map(escape_markdown, notes)]) + "\n"


def _render_latex_table(results: Results, table: Table, notes: Sequence[str]) -> str:
    sentences = [f"{table.title}.", _get_caption(results, table), *notes]
    if table.header[-2:] == ["p", "Verdict"] and results.data.is_fair_test:
        # The verdict column would take a third of the width, so the caption gives its rule instead.
        table = Table(table.title, table.header[:-1], [row[:-1] for row in table.rows])
        sentences.append(
            f"A difference could be chance if its interval includes zero, or if its p is "
            f"{SIGNIFICANCE_LEVEL} or more."
        )
    return render_table_floats(table, " ".join(sentences))
