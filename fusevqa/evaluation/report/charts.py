"""The data for the report's charts: line plots, heat maps and the chart by question type."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fusevqa.evaluation.calibration import Calibration
from fusevqa.evaluation.report.formatting import (
    format_count,
    format_points,
    format_score,
    format_significance,
    truncate_middle,
)
from fusevqa.evaluation.results import Comparison, Results, SystemScore

_MIN_COLOR_RANGE = 10  # With a range of a point or two, noise would get saturated colors.


class Axis(NamedTuple):
    title: str
    ticks: dict[int, str]

    def to_percent(self, value: float) -> float:
        """Return the position of `value` along the axis, from 0 to 100."""
        low, high = min(self.ticks), max(self.ticks)
        return round(100 * (value - low) / (high - low), 2)


class Point(NamedTuple):
    x: float
    y: float
    tooltip: str
    radius: float = 3


class Plot(NamedTuple):
    title: str
    subtitle: str
    x_axis: Axis
    y_axis: Axis
    lines: dict[int, list[Point]]
    """Keyed by system index, which determines the color."""


def build_reliability_plots(results: Results) -> list[Plot]:
    """Return one plot per system with confidences. A point's area grows with its bin's size."""
    x_axis, y_axis = _build_axis("Confidence (%)", [0, 100]), _build_axis("Accuracy", [0, 100])
    plots = []
    for index, system, calibration in _iter_calibrations(results):
        answer_count = sum(bin.answers for bin in calibration.bins)
        line = [
            Point(
                bin.confidence,
                bin.accuracy,
                f"{format_count(bin.answers, 'answer')}: confidence "
                f"{format_points(bin.confidence)}, accuracy {format_points(bin.accuracy)}",
                radius=round(math.sqrt(4 + 150 * bin.answers / answer_count), 1),
            )
            for bin in calibration.bins
        ]
        subtitle = f"calibration error {format_points(calibration.error)}"
        plots.append(Plot(system.name, subtitle, x_axis, y_axis, {index: line}))
    return plots


def build_coverage_plot(results: Results) -> Plot | None:
    lines = {
        index: [
            Point(
                point.coverage,
                point.accuracy,
                f"{system.name}: {format_score(point.accuracy)} on the surest "
                f"{format_points(point.coverage)}%, with a confidence of at least "
                f"{format_points(100 * point.threshold)}%",
                radius=1.5 if len(calibration.coverage) > 10 else 3,
            )
            for point in calibration.coverage
        ]
        for index, system, calibration in _iter_calibrations(results)
    }
    if not lines:
        return None
    x_axis = _build_axis("Questions answered, surest first (%)", [0, 100])
    y_axis = _build_axis("Accuracy", [point.y for line in lines.values() for point in line])
    return Plot("Accuracy against coverage", "", x_axis, y_axis, lines)


def _iter_calibrations(results: Results) -> Iterator[tuple[int, SystemScore, Calibration]]:
    for index, system in enumerate(results.systems):
        if system.calibration:
            yield index, system, system.calibration


def build_severity_plots(results: Results) -> list[Plot]:
    """Return one plot per corruption family, all with the same axes."""
    if not (sweeps := results.get_sweeps()):
        return []
    first_sweep = next(iter(sweeps.values()))
    lines_by_family = {
        family: {
            index: _build_severity_line(system, family)
            for index, system in enumerate(results.systems)
            if system.robustness
        }
        for family in first_sweep.by_family
    }
    ticks = {severity: str(severity) for severity in first_sweep.list_severities()}
    x_axis = Axis("Severity", {0: "clean"} | ticks)
    accuracies = [
        point.y for lines in lines_by_family.values() for line in lines.values() for point in line
    ]
    y_axis = _build_axis("Accuracy", accuracies)
    return [Plot(family, "", x_axis, y_axis, lines) for family, lines in lines_by_family.items()]


def _build_severity_line(system: SystemScore, family: str) -> list[Point]:
    """Average the accuracy at each severity over the family's corruptions."""
    assert system.robustness
    rows = system.robustness.get_severity_rows(family).values()
    line = [Point(0, system.accuracy, f"{system.name}: {format_score(system.accuracy)}")]
    for column, severity in enumerate(system.robustness.list_severities()):
        mean = sum(row[column].accuracy for row in rows) / len(rows)
        line.append(Point(severity, mean, f"{system.name}: {format_points(mean)}"))
    return line


def _build_axis(title: str, values: Sequence[float]) -> Axis:
    """Return an axis with round ticks, within 0 to 100, that spans `values`."""
    low, high = min(values), max(values)
    step = next(step for step in (2, 5, 10, 20, 25) if high - low <= 4 * step + 1e-6)
    first_tick = min(math.floor(round(low, 6) / step), 100 // step - 1)
    last_tick = max(math.ceil(round(high, 6) / step), first_tick + 1)
    ticks = range(step * first_tick, step * last_tick + 1, step)
    return Axis(title, {tick: str(tick) for tick in ticks})


def compute_heat_map_range(results: Results) -> float:
    """Return the accuracy drop at which the heat maps' colors saturate."""
    sweeps = results.get_sweeps().values()
    drops = [abs(score.drop) for sweep in sweeps for score in sweep.by_condition.values()]
    return max([*drops, _MIN_COLOR_RANGE])


def build_type_chart(results: Results, counts: Mapping[str, int]) -> dict[str, Any]:
    """Return the JSON data for type_chart.js, with the top-ranked pair first.

    All numbers are formatted here, so that the script and the tables cannot round differently.
    """
    system_indices = {system.name: index for index, system in enumerate(results.systems)}
    scores = [[system.by_question_type[name] for name in counts] for system in results.systems]

    def format_bounds(interval: tuple[float, float]) -> list[str]:
        return [format_points(bound, signed=True) for bound in interval]

    def serialize_pair(pair: Comparison) -> dict[str, Any]:
        first, second = system_indices[pair.first], system_indices[pair.second]
        type_intervals = None
        if pair.by_question_type:
            type_intervals = [
                format_bounds(pair.by_question_type[name].interval) for name in counts
            ]
        return {
            "systems": [first, second],
            "overall": format_score(pair.difference, signed=True),
            "interval": format_bounds(pair.interval),
            "significance": format_significance(pair),
            "differences": [
                format_points(first_score - second_score, signed=True)
                for first_score, second_score in zip(scores[first], scores[second], strict=True)
            ],
            "intervals": type_intervals,
        }

    return {
        "types": [(truncate_middle(name), count) for name, count in counts.items()],
        "scores": [list(map(format_points, system_scores)) for system_scores in scores],
        "pairs": list(map(serialize_pair, results.get_ranked_pairs())),
    }
