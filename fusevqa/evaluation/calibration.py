"""Expected calibration error, reliability bins and the accuracy-coverage curve.

The dataclasses are part of results.json, so their field names are its keys.
"""

from dataclasses import dataclass

import numpy as np

from fusevqa.evaluation.accuracy import FloatArray

BIN_COUNT = 10
MAX_COVERAGE_POINTS = 50


@dataclass(frozen=True)
class ReliabilityBin:
    """The answers with a confidence from `low` up to `high`. Values range from 0 to 100."""

    low: float
    high: float
    answers: int
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class CoveragePoint:
    """The result of abstaining whenever the confidence is below `threshold`."""

    threshold: float
    """A probability from 0 to 1."""
    coverage: float
    """The percentage of questions answered."""
    accuracy: float


@dataclass(frozen=True)
class Calibration:
    error: float
    """The expected calibration error, in percentage points."""
    bins: list[ReliabilityBin]
    """The non-empty bins, all of equal width."""
    coverage: list[CoveragePoint]
    """By increasing coverage, up to 100."""


def compute_calibration(confidences: FloatArray, scores: FloatArray) -> Calibration:
    """`confidences` (0 to 1) and `scores` (0 to 100) are both [answers]."""
    bin_indices = np.clip((confidences * BIN_COUNT).astype(int), 0, BIN_COUNT - 1)
    bins = [
        ReliabilityBin(
            low=100 * index / BIN_COUNT,
            high=100 * (index + 1) / BIN_COUNT,
            answers=int(mask.sum()),
            confidence=100 * float(confidences[mask].mean()),
            accuracy=float(scores[mask].mean()),
        )
        for index in range(BIN_COUNT)
        if (mask := bin_indices == index).any()
    ]
    total_error = sum(bin.answers * abs(bin.accuracy - bin.confidence) for bin in bins)
    return Calibration(total_error / len(scores), bins, _compute_coverage(confidences, scores))


def _compute_coverage(confidences: FloatArray, scores: FloatArray) -> list[CoveragePoint]:
    """Each point includes all answers that tie with its threshold."""
    order = np.argsort(-confidences)
    negated_confidences = -confidences[order]  # Ascending, as `searchsorted` requires.
    cumulative_scores = np.cumsum(scores[order])
    steps = np.arange(1, MAX_COVERAGE_POINTS + 1)
    cutoffs = negated_confidences[(steps * len(scores) - 1) // MAX_COVERAGE_POINTS]
    counts = np.unique(np.searchsorted(negated_confidences, cutoffs, side="right"))
    return [
        CoveragePoint(
            threshold=float(-negated_confidences[count - 1]),
            coverage=100 * count / len(scores),
            accuracy=float(cumulative_scores[count - 1] / count),
        )
        for count in counts.tolist()
    ]
