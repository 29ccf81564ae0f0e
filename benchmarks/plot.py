"""python -m benchmarks.plot

Render the README's plot of accuracy against time, from the VQAv2 slice's table in docs/results.md.
"""

import math
import re
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
PLOT_PATH = DOCS_DIRECTORY / "accuracy_and_time.svg"
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 840, 16, 330
_LINE_HEIGHT = 17
_X_TICKS, _Y_TICKS = (3, 10, 30, 100, 300, 1000), range(30, 101, 10)
# Captures the system, accuracy and interval from the first columns, and the seconds from the last.
_ROW_PATTERN = re.compile(
    r"^\| ([^|]+) \| ([\d.]+) \| ([\d.]+) to ([\d.]+) \|.* ([\d.]+) \|$", re.M
)
_HIGHLIGHTED_PREFIXES = ("starter", "vqav2")


class Point(NamedTuple):
    system: str
    accuracy: float
    low: float
    high: float
    seconds: float


def read_points() -> list[Point]:
    page = (DOCS_DIRECTORY / "results.md").read_text(encoding="utf-8")
    table = page.partition("| Seconds |")[2].partition("\n\n")[0]
    rows = _ROW_PATTERN.findall(table)
    return [Point(_format_label(name), *map(float, values)) for name, *values in rows]


def _format_label(markdown: str) -> str:
    return markdown.replace("`", "").replace(" \\*", ", trained on these questions")


def _scale_x(seconds: float) -> int:
    fraction = math.log(seconds / _X_TICKS[0], _X_TICKS[-1] / _X_TICKS[0])
    return round(_LEFT + (_RIGHT - _LEFT) * fraction)


def _scale_y(accuracy: float) -> int:
    fraction = (accuracy - _Y_TICKS[0]) / (_Y_TICKS[-1] - _Y_TICKS[0])
    return round(_BOTTOM - (_BOTTOM - _TOP) * fraction)


def _render_text(x: int, y: int, text: object, anchor: str = "middle", attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}"{attributes}>{escape(str(text))}</text>'


def _render_point(point: Point, label_y: int) -> str:
    x, y = _scale_x(point.seconds), _scale_y(point.accuracy)
    color = "#c2570c" if point.system.startswith(_HIGHLIGHTED_PREFIXES) else "#24608f"
    offset, anchor = (10, "start") if x < _RIGHT / 2 else (-10, "end")
    return (
        f'<path d="M{x} {_scale_y(point.low)}V{_scale_y(point.high)}" stroke="{color}"/>'
        f'<circle cx="{x}" cy="{y}" r="5" fill="{color}"/>'
        + _render_text(x + offset, label_y + 5, point.system, anchor, f' fill="{color}"')
    )


def render_plot() -> str:
    points = sorted(read_points(), key=lambda point: -point.accuracy)
    # Keep each label at least one line below the previous one.
    label_ys = accumulate(
        (_scale_y(point.accuracy) for point in points),
        lambda previous_y, y: max(previous_y + _LINE_HEIGHT, y),
    )
    grid = "".join(f"M{_LEFT} {_scale_y(tick)}H{_RIGHT}" for tick in _Y_TICKS)
    grid += "".join(f"M{_scale_x(tick)} {_TOP}V{_BOTTOM}" for tick in _X_TICKS)
    x_label = "Seconds for eval.py on 1,000 questions, on two cores (log scale)"
    y_label = "Accuracy on the slice, with its 95% interval"
    lines = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 385" width="860" '
        'font-family="Helvetica, Arial, sans-serif" font-size="14">',
        '<rect width="860" height="385" fill="#fff"/>',
        f'<path d="{grid}" stroke="#e4e4e4"/>',
        *(_render_text(_LEFT - 8, _scale_y(tick) + 5, tick, "end") for tick in _Y_TICKS),
        *(_render_text(_scale_x(tick), _BOTTOM + 20, tick) for tick in _X_TICKS),
        _render_text(450, _BOTTOM + 45, x_label),
        _render_text(-173, 18, y_label, attributes=' transform="rotate(-90)"'),
        *map(_render_point, points, label_ys),
        "</svg>\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    PLOT_PATH.write_text(render_plot(), encoding="utf-8")
