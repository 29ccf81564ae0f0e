"""`fusevqa grid`: reproduces a paper's grid of caption-then-answer strategies and shot counts."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusevqa.api.parsing import parse_eval_options, require_systems
from fusevqa.data.metrics.published import PublishedResults, PublishedScore
from fusevqa.errors import InputError
from fusevqa.evaluation.options import EvalOptions

_EXAMPLE = "fusevqa grid zero_shot_paper --data.root DIR --limit 5000 --out results/grid"
_PAPER_TITLE = "Tackling VQA with Pretrained Foundation Models without Further Training"
_BY_BOTH = "question_and_photo"
# The paper's VQAv2 val accuracy: (strategy, examples.by) -> {examples.shots: accuracy}.
_PUBLISHED_ACCURACY = {
    ("greedy", _BY_BOTH): {0: 52.14, 2: 55.47, 4: 56.11, 6: 56.91, 8: 57.16, 16: 57.70},
    ("greedy", "question"): {2: 55.30, 4: 56.08, 6: 56.47},
    ("greedy_tags", _BY_BOTH): {0: 51.94, 2: 54.73, 4: 55.70},
    ("stochastic", _BY_BOTH): {0: 60.23, 2: 61.93, 4: 62.17, 6: 62.30, 8: 62.36, 16: 62.39},
    ("stochastic_summarized", _BY_BOTH): {0: 57.47, 2: 59.22},
}


class GridCell(NamedTuple):
    overrides: str
    published_accuracy: float


GRID_CELLS = {
    f"{strategy}{'' if retrieval == _BY_BOTH else '_by_question'}-{shots}": GridCell(
        f"strategy={strategy},examples.by={retrieval},examples.shots={shots}", accuracy
    )
    for (strategy, retrieval), accuracy_by_shots in _PUBLISHED_ACCURACY.items()
    for shots, accuracy in accuracy_by_shots.items()
}


@dataclass(kw_only=True)
class GridOptions(EvalOptions):
    """Score the first system in each cell of the grid in "Tackling VQA with Pretrained Foundation
    Models without Further Training", and any other systems unchanged."""

    out: str = "results/grid"
    """The output directory."""
    only: str = "*"
    """The cells to run, as comma-separated names or glob patterns, such as '*-0,greedy-4'."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.select_cells()  # Validates `only`.

    def select_cells(self) -> dict[str, GridCell]:
        selected_names: set[str] = set()
        for pattern in self.only.split(","):
            if not (names := fnmatch.filter(GRID_CELLS, pattern.strip())):
                raise InputError(
                    f"No grid cell matches '{pattern}'. Set --only from {', '.join(GRID_CELLS)}."
                )
            selected_names.update(names)
        return {name: cell for name, cell in GRID_CELLS.items() if name in selected_names}

    def get_published_figures(self, default: PublishedResults | None) -> PublishedResults:
        from fusevqa.data.datasets import vqav2

        figures = [
            PublishedScore(name, _PAPER_TITLE, cell.published_accuracy, is_repeated=True)
            for name, cell in self.select_cells().items()
        ]
        remark = f'They are from "{_PAPER_TITLE}", with BLIP-2 (OPT-2.7B) and Flan-T5-XXL.'
        return replace(vqav2.PUBLISHED, figures=figures, remark=remark)


def run_grid_command(args: Sequence[str]) -> None:
    options = parse_eval_options(args, "grid", GridOptions, _EXAMPLE)
    require_systems(options, "grid")
    from fusevqa.api.evaluation import run_evaluation
    from fusevqa.api.system_spec import split_system_name

    (_, base_spec), *other_sources = map(split_system_name, options.systems)
    cells = options.select_cells()
    cell_sources = [(name, f"{base_spec},{cell.overrides}") for name, cell in cells.items()]
    run_evaluation(options, [*cell_sources, *other_sources])
