"""Calibration, differences by type, and published scores in the results."""

from dataclasses import astuple, replace

import numpy as np
import pytest

from fusevqa.data.datasets import vqav2
from fusevqa.evaluation.calibration import MAX_COVERAGE_POINTS, compute_calibration
from fusevqa.evaluation.inference import RunAnswers
from fusevqa.evaluation.report.summaries import render_snippets
from fusevqa.evaluation.scoring import score_systems
from tests.samples import read_dataset_split, run_eval_command


def test_calibration_matches_hand_computed_values():
    calibration = compute_calibration(np.array([0.25, 1, 0.9, 0.25]), np.array([0, 100, 60, 30.0]))
    assert calibration.error == pytest.approx((10 + 15) / 2)
    assert list(map(astuple, calibration.bins)) == [(20, 30, 2, 25, 15), (90, 100, 2, 95, 80)]
    expected_coverage = [(1, 25, 100), (0.9, 50, 80), (0.25, 100, 47.5)]
    assert list(map(astuple, calibration.coverage)) == expected_coverage


def test_true_probabilities_have_low_error_and_bounded_coverage_curve():
    confidences, uniform = np.random.default_rng(0).random((2, 100_000))
    calibration = compute_calibration(confidences, 100.0 * (uniform < confidences))
    assert calibration.error < 1
    assert len(calibration.coverage) == MAX_COVERAGE_POINTS
    assert calibration.coverage[24].accuracy == pytest.approx(75, abs=1)


def test_calibration_requires_confidences(color_dataset_root):
    without_confidences = RunAnswers("a", ["no"] * 30, {})
    run = replace(without_confidences, name="b", confidences=[0.7] * 30)
    systems = [[without_confidences], [replace(run, seed=seed) for seed in (0, 1)]]
    first, second = score_systems(
        systems, read_dataset_split(color_dataset_root), 30, 0
    ).results.systems
    assert first.calibration is None
    assert second.calibration.error == pytest.approx(70 - 20)


def test_main_pairs_have_type_differences_with_best_system_first(color_dataset_root):
    split = read_dataset_split(color_dataset_root)
    correct_answers = [references[0] for references in split.get_column("references")]
    systems = [
        [RunAnswers(str(index), correct_answers[: 4 * index] + ["?"] * (30 - 4 * index), {})]
        for index in range(7)
    ]
    results = score_systems(systems, split, 30, 0).results
    assert sum(bool(pair.by_question_type) for pair in results.comparisons) == 6
    accuracies = {system.name: system.by_question_type for system in results.systems}
    for pair in results.get_main_pairs():
        assert pair.first == "6"
        for type_name, actual in pair.by_question_type.items():
            expected = accuracies["6"][type_name] - accuracies[pair.second][type_name]
            assert actual.interval[0] < actual.difference == pytest.approx(expected)


@pytest.mark.parametrize(("published_count", "flags"), [(214_354, []), (20, ["--limit=20"])])
def test_partial_split_has_no_published_scores(
    color_dataset_root, tmp_path, monkeypatch, capsys, published_count, flags
):
    published = replace(vqav2.PUBLISHED, questions=published_count)
    monkeypatch.setattr(vqav2.VQAv2, "published", published)
    assert run_eval_command(color_dataset_root, tmp_path, "prior", *flags)["published"] is None
    file_texts = [(tmp_path / name).read_text() for name in ("summary.tex", "report.html")]
    assert not [text for text in (capsys.readouterr().out, *file_texts) if "BUTD" in text]


def test_published_table_has_separate_caption(color_dataset_root):
    split = read_dataset_split(color_dataset_root)
    published = replace(vqav2.PUBLISHED, questions=len(split))
    systems = [[RunAnswers("a", ["no"] * 30, {})]]
    results = score_systems(systems, split, 30, 0, published=published).results
    for text in render_snippets(results)["Published accuracy"].values():
        assert "63.15" in text
        assert "Published figures are on all 30 questions" in text
        assert "resamples" not in text
