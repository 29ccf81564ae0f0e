"""Confidence intervals and p-values, including the corrections for small samples."""

import numpy as np
import pytest
from scipy import stats

from fusevqa.data.datasets.registry import read_split
from fusevqa.data.options import DataLocation
from fusevqa.evaluation import intervals
from fusevqa.evaluation.inference import RunAnswers
from fusevqa.evaluation.intervals import (
    RunMeans,
    TypeComparator,
    bootstrap_means,
    compute_bootstrap_p_value,
    compute_percentile_interval,
    sample_over_seeds,
)
from fusevqa.evaluation.scoring import score_systems
from tests.samples import write_csv


def test_independent_questions_match_normal_interval():
    scores = np.random.default_rng(0).choice([0.0, 100.0], (1, 1000))
    (means,) = bootstrap_means(scores, np.arange(1000), seed=0)
    low, high = compute_percentile_interval(means)
    assert high - low == pytest.approx(2 * 1.96 * scores.std() / np.sqrt(1000), rel=0.08)


def test_duplicate_questions_do_not_narrow_interval():
    scores = np.random.default_rng(0).choice([0.0, 100.0], (1, 200))
    (original,) = bootstrap_means(scores, np.arange(200), seed=0)
    (duplicated,) = bootstrap_means(scores.repeat(9, axis=1), np.arange(200).repeat(9), seed=0)
    expected = compute_percentile_interval(original)
    assert compute_percentile_interval(duplicated) == pytest.approx(expected)


def test_paired_test_detects_constant_gain_despite_overlapping_intervals():
    scores = np.random.default_rng(0).choice([0.0, 90.0], 300)
    better, worse = bootstrap_means(np.stack([scores + 1, scores]), np.arange(300), seed=0)
    assert compute_percentile_interval(better)[0] < compute_percentile_interval(worse)[1]
    assert compute_percentile_interval(better - worse) == pytest.approx((1, 1))
    assert compute_bootstrap_p_value(better - worse) < 0.001
    assert compute_bootstrap_p_value(better - better) == 1


@pytest.mark.parametrize(("image_count", "accuracy"), [(6, 0.5), (12, 0.9), (30, 0.97)])
def test_small_sample_intervals_cover_true_value(image_count, accuracy, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLE_COUNT", 100)
    generator, image_indices = np.random.default_rng(0), np.arange(image_count).repeat(3)
    is_covered = []
    for _ in range(200):
        probabilities = generator.beta(4 * accuracy, 4 * (1 - accuracy), image_count)[image_indices]
        uniform = generator.random((2, len(probabilities)))
        scores = 100.0 * (uniform < [probabilities, 0.9 * probabilities])
        first, second = bootstrap_means(scores, image_indices, seed=0)
        low, high = intervals.compute_accuracy_interval(
            scores[0].mean(), first, first.var(), image_indices
        )
        gain_low, gain_high = intervals.compute_difference_interval(first - second, image_indices)
        is_covered.append([low <= 100 * accuracy <= high, gain_low <= 10 * accuracy <= gain_high])
    assert np.mean(is_covered, axis=0).min() >= 0.93


def score_yes_questions(directory, question_count, systems):
    """Score `systems` on a dataset with one question per image, whose answer is always "yes"."""
    write_csv(directory, [[f"{index:03}.jpg", "Is it?", "yes"] for index in range(question_count)])
    split = read_split(DataLocation(name="custom", root=str(directory)))
    return score_systems(systems, split, len(split), seed=0).results


def make_run(name, correct_count, question_count, seed=None):
    texts = ["yes"] * correct_count + ["no"] * (question_count - correct_count)
    return RunAnswers(name, texts, {}, seed)


def test_two_seed_interval_is_continuous_at_small_sample_threshold(tmp_path):
    lower_bounds = []
    for count in (99, 100):
        runs = [make_run("a", count - 8, count, seed=0), make_run("a", count - 12, count, seed=1)]
        results = score_yes_questions(tmp_path, count, [runs])
        lower_bounds.append(results.systems[0].interval[0])
    assert lower_bounds == pytest.approx([90 - 12.71 * 2] * 2, abs=2)


@pytest.mark.parametrize("count", range(2, 9))
def test_unanimous_win_is_significant_only_if_sign_test_is(tmp_path, count):
    systems = [[make_run("correct", count, count)], [make_run("incorrect", 0, count)]]
    (pair,) = score_yes_questions(tmp_path, count, systems).comparisons
    is_significant = stats.binomtest(count, count).pvalue < 0.05
    assert (pair.interval[0] > 0) == is_significant
    assert (pair.by_question_type["is it?"].interval[0] > 0) == is_significant


@pytest.mark.parametrize("image_count", [2, 3, 10])
def test_margin_uses_students_t(image_count):
    margin = intervals.compute_margin(variance=1e6, image_count=image_count, question_count=10**9)
    assert margin / 1e3 == pytest.approx(stats.t.ppf(0.975, image_count - 1))


class FakeSplit:
    """600 images with 6 questions each, which alternate between two types."""

    photo_of_question = np.repeat(np.arange(600), 6)

    def encode_categories(self, _):
        return ["even", "odd"], np.arange(3600) % 2


@pytest.mark.parametrize("run_count", [1, 3])
def test_closed_form_type_interval_approximates_bootstrap(run_count):
    generator, image_indices = np.random.default_rng(0), FakeSplit.photo_of_question
    first, second = (
        generator.normal(0, 30, 600)[image_indices]
        + generator.normal(50, 20, (run_count, 3600))
        + seed_effects[:run_count]
        for seed_effects in generator.normal(0, 2, (2, 3, 1))
    )
    comparator = TypeComparator(FakeSplit(), "question_type", max_types=2)
    _, interval = comparator.compare(first, second)["odd"]
    odd_means = (
        RunMeans(scores.mean(axis=1), bootstrap_means(scores, image_indices[1::2], 0))
        for scores in (first[:, 1::2], second[:, 1::2])
    )
    expected = compute_percentile_interval(sample_over_seeds(*odd_means))
    assert interval == pytest.approx(expected, abs=0.4)
