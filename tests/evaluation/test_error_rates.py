"""The false positive rate and power of the paired test, on simulated scores.

Each rate is over 1,000 comparisons on 600 questions about 150 images. With a seed standard
deviation of 3 points, the false positive rates are (nominal 5%):

    seeds   2 vs 2   3 vs 3   5 vs 5   2 vs 5   1 vs 3   1 vs 1
    rate    2.0%     3.6%     4.7%     2.3%     4.5%     29.2%

With three seeds each, the power for a gain of 12 points is 76%. Equally accurate systems give 1.9%
false positives if they differ by image, and 4.4% if their seed deviations are 8 and 0 points (9.7%
with two and five seeds). Run with `pytest -s` to print the rates.
"""

import numpy as np
import pytest
from scipy.stats import ttest_ind

from fusevqa.evaluation.intervals import (
    RunDispersion,
    RunMeans,
    bootstrap_means,
    compute_variance_components,
    run_paired_test,
)
from fusevqa.evaluation.results import Comparison

IMAGE_COUNT = 150
COMPARISON_COUNT = 1000
DATASET_COUNT = 20  # Comparisons share datasets, because the bootstrap is slow.
IMAGE_INDICES = np.repeat(np.arange(IMAGE_COUNT), 4)


def measure_rejection_rate(
    first_seeds, second_seeds, *, seed_std=3.0, gain=0.0, image_gain_std=0.0, first_seed_std=None
):
    """Return the fraction of simulated comparisons that name a winner.

    An answer is correct with a probability that is the sum of an image effect and a seed effect.
    The first system gains `gain` points on average, with deviation `image_gain_std` across images.
    `first_seed_std` overrides `seed_std` for the first system.
    """
    generator = np.random.default_rng(0)
    run_count, pair_count = first_seeds + second_seeds, COMPARISON_COUNT // DATASET_COUNT
    is_first = np.tile(np.arange(run_count) < first_seeds, pair_count)[:, None]
    seed_stds = np.where(is_first, first_seed_std or seed_std, seed_std)
    rejection_count = 0
    for dataset_seed in range(DATASET_COUNT):
        accuracies = generator.uniform(25, 75, IMAGE_COUNT) + generator.normal(0, seed_stds)
        gains = gain + generator.normal(0, image_gain_std, (pair_count, IMAGE_COUNT))
        accuracies += is_first * np.repeat(gains, run_count, axis=0)
        accuracies = accuracies[:, IMAGE_INDICES]
        scores = 100.0 * (generator.uniform(0, 100, accuracies.shape) < accuracies)
        resampled = bootstrap_means(scores, IMAGE_INDICES, dataset_seed)
        for start in range(0, len(scores), run_count):
            first_rows, second_rows = np.split(start + np.arange(run_count), [first_seeds])
            outcome = run_paired_test(
                RunMeans(scores[first_rows].mean(axis=1), resampled[first_rows]),
                RunMeans(scores[second_rows].mean(axis=1), resampled[second_rows]),
                scores[first_rows].mean(axis=0) - scores[second_rows].mean(axis=0),
                IMAGE_INDICES,
            )
            rejection_count += Comparison("a", "b", *outcome).winner is not None
    rate = rejection_count / COMPARISON_COUNT
    print(f"{first_seeds} vs {second_seeds} seeds: {rate:.1%}")
    return rate


@pytest.mark.slow
@pytest.mark.parametrize("seed_counts", [(3, 3), (5, 5), (1, 3)], ids=str)
def test_false_positive_rate_is_near_nominal(seed_counts):
    assert 0.025 < measure_rejection_rate(*seed_counts) < 0.07


@pytest.mark.slow
@pytest.mark.parametrize("seed_counts", [(2, 2), (2, 5)], ids=str)
def test_two_seeds_are_conservative(seed_counts):
    assert 0.01 < measure_rejection_rate(*seed_counts) < 0.05


def test_false_positive_rate_without_seed_effect():
    assert 0.02 < measure_rejection_rate(3, 3, seed_std=0) < 0.07


def test_system_by_image_interaction_is_conservative():
    assert 0.01 < measure_rejection_rate(3, 3, seed_std=0, image_gain_std=20) < 0.07


@pytest.mark.slow
@pytest.mark.parametrize(("seed_counts", "max_rate"), [((3, 3), 0.07), ((2, 5), 0.13)], ids=str)
def test_false_positive_rate_with_unequal_seed_variances(seed_counts, max_rate):
    assert 0.025 < measure_rejection_rate(*seed_counts, seed_std=0, first_seed_std=8) < max_rate


def test_seed_component_matches_welch_test():
    # [runs, statistics]. The smaller group has the larger variance, so pooling would give less.
    first, second = np.array([[1.0, 5], [9, 30], [20, 7]]), np.array([[4.0, 1], [5, 9]] * 2)
    dispersions = [
        RunDispersion(len(runs), len(runs) * runs.var(axis=0), np.zeros(2))
        for runs in (first, second)
    ]
    _, seed_variance, degrees_of_freedom = compute_variance_components(np.zeros(2), dispersions)
    expected = ttest_ind(first, second, equal_var=False)
    assert degrees_of_freedom == pytest.approx(expected.df)
    statistic = (first.mean(axis=0) - second.mean(axis=0)) / seed_variance**0.5
    assert statistic == pytest.approx(expected.statistic)


def test_single_runs_confound_system_and_seed():
    assert measure_rejection_rate(1, 1) > 0.2


def test_power_for_true_difference():
    assert measure_rejection_rate(3, 3, gain=12) > 0.7
