"""95% confidence intervals and paired tests.

Questions about one image are correlated, so the sampling unit is the image (a cluster bootstrap).

For a system with several training seeds, seeds and images are crossed random effects. The variance
between runs includes the run-by-image interaction. The bootstrap over images includes it too, so it
is subtracted from the image component. The seed component follows Student's t distribution, because
its variance is estimated from a few runs.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fusevqa.data.records import IndexArray, Split
from fusevqa.evaluation.accuracy import FloatArray

Interval = tuple[float, float]

RESAMPLE_COUNT = 2000
SMALL_SAMPLE_IMAGES = 100  # Below this, plain percentile intervals cover far less than 95%.
_Z = 1.959964  # The 0.975 quantile of the standard normal distribution.
# Runs can tie by chance, and their variance then excludes the interaction that is subtracted. So
# the image component keeps at least this fraction of the bootstrap variance.
_MIN_IMAGE_VARIANCE_FRACTION = 1 / 16


def compute_t_quantiles(
    degrees_of_freedom: FloatArray | float, probabilities: FloatArray | float
) -> FloatArray:
    # SciPy is slow to import, and one run on a large sample never gets here. scipy.special loads
    # much faster than scipy.stats.
    from scipy.special import stdtrit

    return np.asarray(stdtrit(degrees_of_freedom, probabilities))


# Variation over images


def bootstrap_means(scores: FloatArray, image_indices: IndexArray, seed: int) -> FloatArray:
    """Map [runs, questions] scores to [runs, resamples] means. All runs share the resamples.

    `image_indices` is [questions], with the index of each question's image.
    """
    question_counts = np.bincount(image_indices)
    image_count = len(question_counts)
    score_sums = [np.bincount(image_indices, weights=row) for row in scores]
    image_totals = np.stack([question_counts, *score_sums])  # [1 + runs, images]
    generator = np.random.default_rng(seed)
    totals = np.empty((len(image_totals), RESAMPLE_COUNT))
    for resample in range(RESAMPLE_COUNT):
        sample = generator.integers(image_count, size=image_count)
        image_weights = np.bincount(sample, minlength=image_count)
        totals[:, resample] = image_totals @ image_weights.astype(np.float64)
    means: FloatArray = totals[1:] / totals[0]
    if 1 < image_count < SMALL_SAMPLE_IMAGES:
        # The bootstrap variance of a small sample is biased low and noisy. Correct for both.
        t_ratio = compute_t_quantiles(image_count - 1, 0.975) / _Z
        scale = t_ratio * math.sqrt(image_count / (image_count - 1))
        observed = scores.mean(axis=1, keepdims=True)
        means = observed + (means - observed) * scale
    return means


def compute_percentile_interval(samples: FloatArray) -> Interval:
    low, high = np.percentile(samples, [2.5, 97.5])
    return float(low), float(high)


def compute_accuracy_interval(
    accuracy: float, samples: FloatArray, image_variance: float, image_indices: IndexArray
) -> Interval:
    """Return the percentile interval, widened to Wilson's for a small or constant sample.

    The bootstrap cannot produce errors that the sample lacks. Wilson's interval uses the effective
    sample size implied by `image_variance`, the variance over images alone. The variance of
    `samples` is unusable for that: with up to three seeds, its t component has infinite variance.
    """
    image_count = int(image_indices.max()) + 1
    if image_count == 1:  # The bootstrap variance is zero, but the sample is uninformative.
        return 0.0, 100.0
    low, high = compute_percentile_interval(samples)
    if image_count < SMALL_SAMPLE_IMAGES or low == high:
        proportion, variance = accuracy / 100, image_variance / 100**2
        size = proportion * (1 - proportion) / variance if variance > 1e-12 else image_count
        wilson_low, wilson_high = _compute_wilson_interval(
            proportion, min(size, len(image_indices))
        )
        low, high = min(low, wilson_low), max(high, wilson_high)
    return max(low, 0.0), min(high, 100.0)


def _compute_wilson_interval(proportion: float, size: float) -> Interval:
    """Return Wilson's interval in percent. Unlike in SciPy, `size` may be fractional."""
    center = (size * proportion + _Z**2 / 2) / (size + _Z**2)
    half_width = _Z * math.sqrt(size * proportion * (1 - proportion) + _Z**2 / 4) / (size + _Z**2)
    return 100 * (center - half_width), 100 * (center + half_width)


def _compute_zero_event_bound(question_count: int) -> float:
    """Return Wilson's upper bound, in percent, for an event that occurred on no question."""
    return 100 * _Z**2 / (question_count + _Z**2)


def compute_difference_interval(samples: FloatArray, image_indices: IndexArray) -> Interval:
    """Return the percentile interval, widened in a small sample for unobserved disagreements."""
    image_count = int(image_indices.max()) + 1
    if image_count == 1:
        return -100.0, 100.0
    low, high = compute_percentile_interval(samples)
    if image_count < SMALL_SAMPLE_IMAGES:
        center = float(samples.mean())
        bound = _compute_zero_event_bound(len(image_indices))
        low = center - math.hypot(center - low, bound)
        high = center + math.hypot(high - center, bound)
    return max(low, -100.0), min(high, 100.0)


def compute_margin(variance: float, image_count: int, question_count: int) -> float:
    """Return the half-width of a difference's interval from its variance, without resampling."""
    if image_count == 1:
        return math.inf
    bound = _compute_zero_event_bound(question_count) if image_count < SMALL_SAMPLE_IMAGES else 0
    return math.hypot(compute_t_quantiles(image_count - 1, 0.975) * math.sqrt(variance), bound)


def compute_bootstrap_p_value(samples: FloatArray) -> float:
    """Return the two-sided p-value against a zero difference: at least 2 / (resamples + 1)."""
    rounded = samples.round(9)  # Floating-point noise must not break ties.
    tail_count = min(np.count_nonzero(rounded <= 0), np.count_nonzero(rounded >= 0))
    return min(1.0, 2 * (int(tail_count) + 1) / (len(samples) + 1))


# Sign-test bounds. The bootstrap alone is overconfident when a few images all favor one system.


def count_differing_images(image_differences: FloatArray) -> int:
    """`image_differences` is [images], each summed over an image's questions."""
    return int(np.count_nonzero(image_differences.round(9)))


def extend_to_sign_test(interval: Interval, difference: float, differing_count: int) -> Interval:
    """Extend a difference's interval to the exact bound for a unanimous sample.

    Even if all `differing_count` images favor one system, the Clopper-Pearson lower bound on its
    win rate is 0.025 ** (1 / differing_count), which exceeds 0.5 only from six images on.
    """
    if not differing_count:
        return interval
    bound = difference * (2 * 0.025 ** (1 / differing_count) - 1)
    return min(interval[0], bound), max(interval[1], bound)


# Variation over training seeds


class RunDispersion(NamedTuple):
    """The deviations of one system's runs from their mean. Arrays have one value per statistic."""

    run_count: int
    sum_of_squares: FloatArray
    interaction: FloatArray
    """The sum, over runs, of each deviation's variance over samples of images."""


class VarianceComponents(NamedTuple):
    image_variance: FloatArray
    seed_variance: FloatArray
    degrees_of_freedom: FloatArray
    """Of `seed_variance`."""


class RunMeans(NamedTuple):
    """One statistic for each run of a system."""

    observed: FloatArray
    """[runs]"""
    resampled: FloatArray
    """[runs, resamples]"""

    def compute_dispersion(self) -> RunDispersion:
        run_count = len(self.observed)
        deviations = self.resampled - self.resampled.mean(axis=0)
        return RunDispersion(
            run_count, run_count * self.observed.var(axis=0), deviations.var(axis=1).sum(axis=0)
        )


def compute_variance_components(
    bootstrap_variance: FloatArray, systems: Sequence[RunDispersion]
) -> VarianceComponents:
    """Decompose the variance of one system's mean, or of two systems' difference.

    The seed variance is the larger of Welch's estimate and the pooled estimate. Pooling assigns a
    single run the variance of the other system's runs. Welch's estimate covers the case of a few
    high-variance runs against many low-variance ones.
    """
    pooled_degrees = sum(system.run_count - 1 for system in systems)
    weight = sum(1 / system.run_count for system in systems) / pooled_degrees
    pooled_variance = weight * np.sum([system.sum_of_squares for system in systems], axis=0)
    interaction = weight * np.sum([system.interaction for system in systems], axis=0)
    image_variance = np.maximum(
        bootstrap_variance - interaction, _MIN_IMAGE_VARIANCE_FRACTION * bootstrap_variance
    )

    mean_variances = [
        (run_count, sum_of_squares / (run_count * (run_count - 1)))
        for run_count, sum_of_squares, _ in systems
        if run_count > 1
    ]
    welch_variance = np.sum([variance for _, variance in mean_variances], axis=0)
    # The Welch-Satterthwaite equation. Where all runs tie, the value is irrelevant and set to 1.
    denominator = np.sum(
        [variance**2 / (run_count - 1) for run_count, variance in mean_variances], axis=0
    )
    degrees_of_freedom = np.divide(
        welch_variance**2, denominator, out=np.ones_like(welch_variance), where=denominator > 0
    )
    seed_variance = np.maximum(pooled_variance, welch_variance)
    return VarianceComponents(image_variance, seed_variance, degrees_of_freedom)


def sample_over_seeds(first: RunMeans, second: RunMeans | None = None) -> FloatArray:
    """Return [resamples] of the mean of `first`, minus that of `second`, with seed variation."""
    systems = [first] if second is None else [first, second]
    observed, resampled = first.observed.mean(), first.resampled.mean(axis=0)
    if second is not None:
        observed -= second.observed.mean()
        resampled -= second.resampled.mean(axis=0)
    if all(len(system.observed) == 1 for system in systems):
        return np.asarray(resampled)
    variance = resampled.var(axis=0)
    image_variance, seed_variance, degrees_of_freedom = compute_variance_components(
        variance, [system.compute_dispersion() for system in systems]
    )
    # The resamples are in random order, so a fixed grid of quantiles is independent of them.
    t_samples = _compute_t_grid(round(float(degrees_of_freedom), 1), len(resampled))
    scale = np.sqrt(image_variance / variance) if variance else 1
    seed_samples = np.sqrt(seed_variance) * t_samples
    return np.asarray(observed + (resampled - observed) * scale + seed_samples)


def run_paired_test(
    first: RunMeans, second: RunMeans, differences: FloatArray, image_indices: IndexArray
) -> tuple[float, Interval, float]:
    """Return `(difference, interval, p_value)`. `differences` is [questions]: first - second."""
    samples = sample_over_seeds(first, second)
    difference = float(first.observed.mean() - second.observed.mean())
    differing_count = count_differing_images(np.bincount(image_indices, differences))
    interval = compute_difference_interval(samples, image_indices)
    interval = extend_to_sign_test(interval, difference, differing_count)
    min_sign_test_p_value = min(1.0, 2 * 0.5**differing_count)
    return difference, interval, max(compute_bootstrap_p_value(samples), min_sign_test_p_value)


@lru_cache
def _compute_t_grid(degrees_of_freedom: float, count: int) -> FloatArray:
    """Return `count` evenly spaced t quantiles. Cached, because they are slow to compute."""
    return compute_t_quantiles(degrees_of_freedom, (np.arange(count) + 0.5) / count)


# Differences by type


class TypeComparator:
    """Compares two systems on each type in a column of the split.

    Bootstrapping every type for every pair would take minutes, so this uses the closed-form
    cluster-robust variance, which takes one pass over the questions.
    """

    def __init__(self, split: Split, column: str, max_types: int) -> None:
        self._max_types = max_types
        self._type_names, self._question_types = split.encode_categories(column)
        # A cluster is the questions of one type about one image.
        keys = split.photo_of_question * len(self._type_names) + self._question_types
        cluster_keys, self._question_clusters = np.unique(keys, return_inverse=True)
        self._cluster_types = cluster_keys % len(self._type_names)
        self._question_counts = np.bincount(self._question_types)
        self._image_counts = np.bincount(self._cluster_types)

    def compare(self, first: FloatArray, second: FloatArray) -> dict[str, tuple[float, Interval]]:
        """Return `(difference, interval)` for the most frequent types, by descending frequency.

        `first` and `second` are [runs, questions] scores.
        """
        differences = first.mean(axis=0) - second.mean(axis=0)
        means, variances = self._compute_means(differences), self._compute_variances(differences)
        seed_margins = np.zeros_like(means)
        if max(len(first), len(second)) > 1:
            variances, seed_variances, degrees_of_freedom = compute_variance_components(
                variances, [self._compute_dispersion(first), self._compute_dispersion(second)]
            )
            seed_margins = compute_t_quantiles(degrees_of_freedom, 0.975) * np.sqrt(seed_variances)
        cluster_differs = np.bincount(self._question_clusters, differences).round(9) != 0
        differing_counts = np.bincount(self._cluster_types, cluster_differs).astype(int).tolist()
        by_type = {}
        for index in np.argsort(-self._question_counts, kind="stable")[: self._max_types]:
            image_margin = compute_margin(
                variances[index], int(self._image_counts[index]), int(self._question_counts[index])
            )
            margin = math.hypot(image_margin, seed_margins[index])
            mean = float(means[index])
            interval = max(mean - margin, -100.0), min(mean + margin, 100.0)
            interval = extend_to_sign_test(interval, mean, differing_counts[index])
            by_type[self._type_names[index]] = mean, interval
        return by_type

    def _compute_means(self, scores: FloatArray) -> FloatArray:
        """[questions] -> [types]"""
        return np.bincount(self._question_types, scores) / self._question_counts

    def _compute_variances(self, scores: FloatArray) -> FloatArray:
        """[questions] -> [types]: the variance of each type's mean over samples of images."""
        residuals = scores - self._compute_means(scores)[self._question_types]
        cluster_sums = np.bincount(self._question_clusters, residuals)
        variances = np.bincount(self._cluster_types, cluster_sums**2) / self._question_counts**2
        return np.asarray(variances * self._image_counts / (self._image_counts - 1).clip(min=1))

    def _compute_dispersion(self, scores: FloatArray) -> RunDispersion:
        deviations = scores - scores.mean(axis=0)
        return RunDispersion(
            len(scores),
            np.sum([self._compute_means(run) ** 2 for run in deviations], axis=0),
            np.sum([self._compute_variances(run) for run in deviations], axis=0),
        )
