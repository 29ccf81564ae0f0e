"""The results as tables of formatted strings, independent of the output format."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusevqa.data.metrics.published import PublishedScore
from fusevqa.data.records import Split
from fusevqa.evaluation.report.formatting import (
    format_accuracy,
    format_interval,
    format_p_value,
    format_points,
    format_score,
    format_significance,
    format_system_label,
    truncate_middle,
)
from fusevqa.evaluation.results import Comparison, Results, SystemScore
from fusevqa.evaluation.scoring import MAX_TYPES

PUBLISHED_TITLE = "Published accuracy"
_MAX_ANSWER_TYPE_COLUMNS = 8  # With more answer types, the accuracy table shows none.
_COVERAGE_TARGETS = (25, 50, 75, 100)


class Table(NamedTuple):
    """The first column has the row labels, and the others have values."""

    title: str
    header: list[str]
    rows: list[list[str]]


def build_main_tables(results: Results) -> list[Table]:
    """Return the non-empty tables of the summaries."""
    tables = [
        build_accuracy_table(results),
        build_published_table(results),
        build_differences_table(results.get_main_pairs()),
        build_families_table(results),
    ]
    return [table for table in tables if table.rows]


def build_accuracy_table(results: Results) -> Table:
    cells = [list(_iter_accuracy_cells(system, results)) for system in results.systems]
    header = [heading for heading, _ in cells[0]]
    return Table("Accuracy", header, [[text for _, text in row] for row in cells])


def _iter_accuracy_cells(system: SystemScore, results: Results) -> Iterator[tuple[str, str]]:
    """Yield one row as `(heading, text)` pairs. Every system gets the same headings."""
    yield "System", format_system_label(system)
    yield "Accuracy", format_accuracy(system)
    if any(other.seeds for other in results.systems):
        yield "Seeds", str(len(system.seeds) or 1)
    yield "95% interval", format_interval(system.interval)
    if system.on_all_questions:
        yield "All questions", format_score(system.on_all_questions.accuracy)
    if any(other.questions_too_long for other in results.systems):
        yield "Too long", f"{system.questions_too_long:,}"
    if any(other.answers_truncated for other in results.systems):
        yield "Truncated", f"{system.answers_truncated:,}"
    for threshold, score in (system.wups or {}).items():
        yield f"WUPS {threshold}", format_score(score)
    for name in _list_answer_type_columns(results):
        yield truncate_middle(name), format_points(system.by_answer_type[name])
    # A system that reproduces a paper's configuration has the paper's score in its own row.
    if figures := _list_published_figures(results, is_reproduced=True):
        accuracies = {figure.system: figure.accuracy for figure in figures}
        yield "Published", _format_published_score(accuracies.get(system.name), decimals=2)


def build_published_table(results: Results) -> Table:
    figures = _list_published_figures(results, is_reproduced=False)
    type_names = [
        name
        for name in _list_answer_type_columns(results)
        if any(name in figure.by_answer_type for figure in figures)
    ]
    rows = [
        [
            figure.system,
            _format_published_score(figure.accuracy),
            *(_format_published_score(figure.by_answer_type.get(name)) for name in type_names),
            figure.paper,
        ]
        for figure in figures
    ]
    return Table(PUBLISHED_TITLE, ["Published", "Accuracy", *type_names, "Paper"], rows)


def _list_answer_type_columns(results: Results) -> list[str]:
    by_answer_type = results.systems[0].by_answer_type
    return list(by_answer_type) if len(by_answer_type) <= _MAX_ANSWER_TYPE_COLUMNS else []


def _list_published_figures(results: Results, *, is_reproduced: bool) -> list[PublishedScore]:
    if not results.published:
        return []
    return [figure for figure in results.published.figures if figure.is_repeated == is_reproduced]


def _format_published_score(value: float | None, decimals: int = 1) -> str:
    """Use two decimals if the paper does, so that a published score is never rounded again."""
    if value is None:
        return ""
    return format_points(value, decimals if round(value, decimals) == value else 2)


def build_differences_table(pairs: Sequence[Comparison]) -> Table:
    oriented_pairs = [pair if pair.difference >= 0 else pair.swap_systems() for pair in pairs]
    rows = [
        [
            f"{pair.first} - {pair.second}",
            format_score(pair.difference, signed=True),
            format_interval(pair.interval, signed=True),
            format_p_value(pair.p_value),
            format_significance(pair),
        ]
        for pair in oriented_pairs
    ]
    header = ["Systems", "Difference", "95% interval", "p", "Verdict"]
    return Table("Paired differences", header, rows)


def build_families_table(results: Results) -> Table:
    rows = [
        [
            f"{name}: {family}",
            format_score(score.accuracy),
            format_score(score.drop),
            format_interval(score.drop_interval),
        ]
        for name, sweep in results.get_sweeps().items()
        for family, score in (sweep.by_family | {"all": sweep.mean}).items()
    ]
    header = ["System and family", "Accuracy", "Drop", "95% interval"]
    return Table("Corrupted photos, by family", header, rows)


def build_corruption_tables(results: Results) -> list[Table]:
    """Return one table per system, with a row per corruption and a column per severity."""
    tables = []
    for name, sweep in results.get_sweeps().items():
        severities = [f"Severity {severity}" for severity in sweep.list_severities()]
        rows = [
            [
                corruption,
                *(format_points(score.accuracy) for score in scores),
                format_points(scores[-1].drop),
            ]
            for corruption, scores in sweep.get_severity_rows().items()
        ]
        tables.append(Table(f"Corrupted photos: {name}", [name, *severities, "Mean", "Drop"], rows))
    return tables


def count_frequent_types(split: Split, column: str) -> dict[str, int]:
    """Return the question counts of the `MAX_TYPES` most frequent values in `column`."""
    type_names, type_indices = split.encode_categories(column)
    counts = Counter(dict(zip(type_names, np.bincount(type_indices).tolist(), strict=True)))
    return dict(counts.most_common(MAX_TYPES))


def build_type_table(results: Results, column: str, counts: Mapping[str, int]) -> Table:
    """`column` is "answer_type" or "question_type". `counts` has the types to show."""
    system_means = [getattr(system, f"by_{column}") for system in results.systems]
    noun = column.replace("_", " ")
    is_complete = len(counts) == len(system_means[0])
    title = f"All {noun}s" if is_complete else f"The {len(counts)} commonest {noun}s"
    header = [noun.capitalize(), "Questions", *(system.name for system in results.systems)]
    rows = [
        [
            truncate_middle(name) or "(none)",
            f"{count:,}",
            *(format_points(means[name]) for means in system_means),
        ]
        for name, count in counts.items()
    ]
    return Table(title, header, rows)


def build_seeds_table(results: Results) -> Table:
    rows = [
        [f"{system.name}, seed {run.seed}", format_score(run.accuracy)]
        for system in results.get_ranked_systems()
        for run in system.seeds
    ]
    return Table("Seeds", ["Run", "Accuracy"], rows)


def build_coverage_table(results: Results) -> Table:
    """List the threshold for each coverage target. With ties, a row may exceed its target."""
    rows = [
        [
            system.name,
            f"{format_points(100 * point.threshold)}%",
            f"{format_points(point.coverage)}%",
            format_score(point.accuracy),
        ]
        for system in results.get_ranked_systems()
        if (calibration := system.calibration)
        for point in dict.fromkeys(
            next(candidate for candidate in calibration.coverage if candidate.coverage >= target)
            for target in _COVERAGE_TARGETS
        )
    ]
    return Table("Coverage", ["System", "Least confidence", "Coverage", "Accuracy"], rows)


def build_speed_table(results: Results) -> Table:
    rows = [
        [
            system.name,
            f"{system.answers_timed:,}",
            f"{system.seconds:,.1f}",
            f"{system.answers_timed / system.seconds:,.2f}",
            str(system.description["hardware"]),
        ]
        for system in results.systems
        if system.seconds and system.answers_timed
    ]
    return Table("Speed", ["System", "Answers", "Seconds", "Answers a second", "Hardware"], rows)
