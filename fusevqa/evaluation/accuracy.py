"""Per-answer scoring, shared by the evaluator, calibration and the torchmetrics metric."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
ScoreFunction = Callable[[str, Sequence[str]], float]
"""Maps `(answer, references)` to a score from 0 to 1. The evaluator uses `Benchmark.score`."""


def score_answers(
    score_function: ScoreFunction, answers: Sequence[str], references: Sequence[Sequence[str]]
) -> FloatArray:
    """Score each answer against its references. Return [questions] scores from 0 to 100."""
    pairs = zip(answers, references, strict=True)
    return np.array([100.0 * score_function(*pair) for pair in pairs])


def average_by_type(
    scores: FloatArray, type_names: Sequence[str], type_indices: NDArray[np.int64]
) -> dict[str, float]:
    """Return the mean score of each type that has questions.

    `type_indices` is [questions], with indices into `type_names` or -1 for no type.
    """
    totals = np.bincount(type_indices + 1, scores)[1:]
    counts = np.bincount(type_indices + 1)[1:]
    return {
        name: float(total / count)
        for name, total, count in zip(type_names, totals, counts, strict=False)
        if count
    }
