"""The accuracy drop under image corruptions, by condition, corruption and family.

The dataclasses are part of results.json, so their field names are its keys.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fusevqa.data.corruptions.conditions import CORRUPTION_FAMILIES, Condition
from fusevqa.data.records import IndexArray
from fusevqa.evaluation import intervals
from fusevqa.evaluation.accuracy import FloatArray


@dataclass(frozen=True)
class CorruptedScore:
    accuracy: float
    drop: float
    """The accuracy on clean images minus `accuracy`."""
    drop_interval: tuple[float, float]


@dataclass(frozen=True)
class Robustness:
    """Every mean weights its conditions equally."""

    mean: CorruptedScore
    by_family: dict[str, CorruptedScore]
    by_corruption: dict[str, CorruptedScore]
    by_condition: dict[str, CorruptedScore]

    def list_severities(self) -> list[int]:
        return sorted({int(name.rpartition("-")[2]) for name in self.by_condition})

    def get_severity_rows(self, family: str | None = None) -> dict[str, list[CorruptedScore]]:
        """Map each corruption, optionally of one `family`, to its scores by severity and mean."""
        severities = self.list_severities()
        return {
            name: [*(self.by_condition[str(Condition(name, level))] for level in severities), mean]
            for name, mean in self.by_corruption.items()
            if family is None or name in CORRUPTION_FAMILIES[family]
        }


def compute_robustness(
    clean_scores: FloatArray,
    corrupted_scores: Iterable[FloatArray],
    conditions: Sequence[Condition],
    image_indices: IndexArray,
    seed: int,
) -> Robustness:
    """Compute mean drops with their intervals.

    `clean_scores` is [runs, questions]. `corrupted_scores` yields [conditions, questions] per run.
    """
    run_accuracies, run_drops = [], []
    image_drops = np.zeros((len(conditions), int(image_indices.max()) + 1))
    for clean, corrupted in zip(clean_scores, corrupted_scores, strict=True):
        run_accuracies.append(corrupted.mean(axis=1))
        run_drops.append(intervals.bootstrap_means(clean - corrupted, image_indices, seed))
        image_drops += [np.bincount(image_indices, clean - row) for row in corrupted]
    accuracies = np.stack(run_accuracies)  # [runs, conditions]
    resampled_drops = np.stack(run_drops)  # [runs, conditions, resamples]

    def average_conditions(mask: NDArray[np.bool_]) -> CorruptedScore:
        mean_by_run = accuracies[:, mask].mean(axis=1)
        drops = intervals.RunMeans(
            clean_scores.mean(axis=1) - mean_by_run, resampled_drops[:, mask].mean(axis=1)
        )
        samples = intervals.sample_over_seeds(drops)
        interval = intervals.compute_difference_interval(samples, image_indices)
        accuracy = float(mean_by_run.mean())
        drop = float(clean_scores.mean()) - accuracy
        differing_count = intervals.count_differing_images(image_drops[mask].sum(axis=0))
        interval = intervals.extend_to_sign_test(interval, drop, differing_count)
        return CorruptedScore(accuracy, drop, interval)

    def average_by_label(labels: Sequence[str]) -> dict[str, CorruptedScore]:
        return {name: average_conditions(np.equal(labels, name)) for name in dict.fromkeys(labels)}

    families = {name: family for family, names in CORRUPTION_FAMILIES.items() for name in names}
    return Robustness(
        mean=average_conditions(np.ones(len(conditions), bool)),
        by_family=average_by_label([families[condition.corruption] for condition in conditions]),
        by_corruption=average_by_label([condition.corruption for condition in conditions]),
        by_condition=average_by_label(list(map(str, conditions))),
    )
