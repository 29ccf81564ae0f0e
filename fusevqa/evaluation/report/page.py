"""Render report.html, a single self-contained file that works offline."""

import base64
import hashlib
import json
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from itertools import accumulate
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from jinja2.utils import htmlsafe_json_dumps

from fusevqa.configuration import iter_dotted_items
from fusevqa.data.records import Split
from fusevqa.evaluation.intervals import RESAMPLE_COUNT
from fusevqa.evaluation.report import charts, formatting, tables
from fusevqa.evaluation.report.gallery import build_gallery
from fusevqa.evaluation.report.summaries import render_snippets
from fusevqa.evaluation.scoring import ScoredEvaluation

MAX_REPORT_BYTES = 9_500_000
_PACKAGE = "fusevqa.evaluation.report"
# Concatenated in this order into one inline script, because a file:// page cannot load modules.
_SCRIPTS = ("dom", "url_state", "type_chart", "gallery", "main")
_MAX_SETTING_LENGTH = 4000
# Table cells and heading words with more characters than these wrap.
_MAX_NOWRAP_CELL_LENGTH = 16
_MAX_NOWRAP_WORD_LENGTH = 10
# In ems, for the widest common system font.
_CHARACTER_WIDTH = 0.66
_CELL_PADDING = 0.8


def render_report(scored: ScoredEvaluation, max_gallery_images: int) -> str:
    """Render the page, dropping the last gallery cards if it exceeds `MAX_REPORT_BYTES`."""
    results, split = scored.results, scored.split
    gallery = build_gallery(scored, max_gallery_images, MAX_REPORT_BYTES)
    question_types = tables.count_frequent_types(split, "question_type")
    if not gallery["cards"]:
        question_types = _exclude_full_questions(question_types, split)
    system_names = [system.name for system in results.systems]
    script = "\n".join(
        (files(_PACKAGE) / "scripts" / f"{name}.js").read_text(encoding="utf-8")
        for name in _SCRIPTS
    )
    render = partial(
        _load_template().render,
        results=results,
        system_names=system_names,
        ranked_systems=results.get_ranked_systems(),
        pairs=results.get_main_pairs(),
        answer_types=tables.count_frequent_types(split, "answer_type"),
        question_types=question_types,
        seeds_table=tables.build_seeds_table(results),
        coverage_table=tables.build_coverage_table(results),
        speed_table=tables.build_speed_table(results),
        reliability_plots=charts.build_reliability_plots(results),
        coverage_plot=charts.build_coverage_plot(results),
        severity_plots=charts.build_severity_plots(results),
        heat_map_range=charts.compute_heat_map_range(results),
        settings={
            system.name: list(_flatten_settings(system.description)) for system in results.systems
        },
        snippets=render_snippets(results),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    page_data = gallery | {
        "systems": system_names,
        "questionCount": results.data.questions,
        "typeChart": charts.build_type_chart(results, question_types),
    }
    html = render(page_data=page_data)
    if _count_bytes(html) <= MAX_REPORT_BYTES:
        return html
    card_budget = MAX_REPORT_BYTES - _count_bytes(render(page_data=page_data | {"cards": []}))
    cumulative_bytes = accumulate(
        len(htmlsafe_json_dumps(card)) + len(", ") for card in gallery["cards"]
    )
    card_count = sum(total <= card_budget for total in cumulative_bytes)
    return render(page_data=page_data | {"cards": gallery["cards"][:card_count]})


def _load_template() -> Template:
    environment = Environment(
        loader=PackageLoader(_PACKAGE),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "formatting": formatting,
        "tables": tables,
        "compute_column_widths": _compute_column_widths,
        "max_nowrap_cell_length": _MAX_NOWRAP_CELL_LENGTH,
        "resample_count": RESAMPLE_COUNT,
    }
    return environment.get_template("page.html.jinja")


def _count_bytes(html: str) -> int:
    return len(html.encode(errors="replace"))


def _exclude_full_questions(type_counts: dict[str, int], split: Split) -> dict[str, int]:
    """Drop types that would reveal a question. The default type is a question's first two words."""
    questions = {" ".join(text.lower().split()) for text in split.list_unique("question")}
    return {name: count for name, count in type_counts.items() if name not in questions}


def _flatten_settings(description: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in iter_dotted_items(description):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        yield key, formatting.truncate_middle(text, _MAX_SETTING_LENGTH)


def _compute_column_widths(table: tables.Table) -> list[float]:
    """Return each column's minimum width in ems, such that numbers never wrap."""
    widths = []
    for heading, *cells in zip(table.header, *table.rows, strict=True):
        word_length = max(map(len, heading.split()), default=0) + 1  # Bold text is wider.
        cell_length = max(map(len, cells))
        length = max(
            min(word_length, _MAX_NOWRAP_WORD_LENGTH), min(cell_length, _MAX_NOWRAP_CELL_LENGTH)
        )
        widths.append(round(length * _CHARACTER_WIDTH + _CELL_PADDING, 1))
    return widths
