import json
import shutil

import numpy as np
import pytest

import fusevqa
from fusevqa import FusionModel
from fusevqa.commands.main import main
from fusevqa.errors import InputError
from fusevqa.models.ranking.calibration import UNCALIBRATED, BetaCalibration
from tests.samples import (
    CPU_CONFIG,
    FIRST_IMAGE_PATH,
    edit_json,
    make_train_command,
    read_dataset_split,
)


def log_sigmoid(log_odds):
    return -np.logaddexp(0, -np.asarray(log_odds, float))


@pytest.mark.parametrize(("slope", "intercept"), [(1, 0), (0.05, -0.8)])
def test_fit_recovers_the_generating_parameters(slope, intercept):
    """With slope 0.05, most probabilities round to 1 even in double precision."""
    rng = np.random.default_rng(0)
    log_odds = rng.uniform(0, 4 / slope, 20_000)
    expected = np.exp(log_sigmoid(slope * log_odds + intercept))
    calibration = BetaCalibration.fit(log_sigmoid(log_odds), rng.binomial(3, expected) / 3)
    assert calibration.complement_slope == pytest.approx(slope, rel=0.05)
    errors = np.abs(calibration.compute_confidences(log_sigmoid(log_odds)) - expected)
    assert errors.mean() < 0.005
    # An overconfident model has few probabilities under 0.95, so the prior still matters there.
    assert errors[(log_odds > 3) | (slope == 1)].max() < 0.01


def test_yes_no_answers_have_a_separate_intercept():
    calibration = BetaCalibration.fit([-0.1] * 2000, [0.8, 0.4] * 1000, ["No", "red"] * 1000)
    confidences = calibration.compute_confidences([[-0.1, -3]] * 2, ["yes", "dog"])
    assert confidences[:, 0] == pytest.approx([0.8, 0.4], abs=0.01)


def test_fit_to_only_correct_answers_keeps_low_probabilities_low():
    probabilities = np.random.default_rng(0).uniform(0.6, 1, 64)
    calibration = BetaCalibration.fit(np.log(probabilities), [1] * 64)
    low_confidence, high_confidence = calibration.compute_confidences(np.log([0.02, 0.9]))
    assert calibration.slope > 0.5
    assert low_confidence < 0.1
    assert high_confidence > 0.9


@pytest.mark.parametrize("seed", range(20))
def test_top_k_confidences_are_sorted_and_sum_to_at_most_1(seed):
    rng = np.random.default_rng(seed)
    slope, complement_slope = np.exp(rng.uniform(-14, 1, 2))
    calibration = BetaCalibration(slope, *rng.normal(0, 4, 2), complement_slope)
    probabilities = -np.sort(-rng.dirichlet([rng.choice([0.05, 1, 20])] * 12, 50))[:, :8]
    log_probabilities, texts = np.log(probabilities.clip(1e-30)), ["yes", "red"] * 25
    confidences = calibration.compute_confidences(log_probabilities, texts)
    assert (np.diff(confidences) <= 0).all()
    assert (confidences.sum(axis=1) <= 1 + 1e-12).all()
    top_confidences = calibration.compute_confidences(log_probabilities[:, 0], texts)
    assert confidences[:, 0] == pytest.approx(top_confidences)
    assert UNCALIBRATED.compute_confidences(log_probabilities) == pytest.approx(probabilities)


@pytest.mark.parametrize("scores", [[1] * 4, [0] * 4, [1, 1, 0, 0], [0, 0, 1, 1]])
@pytest.mark.parametrize("log_probabilities", [[-np.inf, -1, -1e-9, 0], [0] * 4])
def test_calibration_is_finite_and_monotonic(log_probabilities, scores):
    calibration = BetaCalibration.fit(log_probabilities, scores)
    confidences = calibration.compute_confidences(log_probabilities)
    assert 0 < confidences[0] <= confidences[-1] <= 1
    assert (np.diff(confidences) >= 0).all()


@pytest.mark.parametrize(
    ("log_probabilities", "scores"), [([-1], [90]), ([-1], [1, 0]), ([np.nan], [1]), ([], [])]
)
def test_fit_rejects_invalid_inputs(log_probabilities, scores):
    with pytest.raises(InputError, match="score from 0 to 1"):
        BetaCalibration.fit(log_probabilities, scores)


def test_choice_confidences_are_scaled_by_the_slope_and_sum_to_1():
    answers = BetaCalibration(0.5, 3).rank_choices(["a", "b", "c"], [-2 * np.log(3), 0, -np.inf])
    confidences = {answer: answer.confidence for answer in answers}
    assert confidences == pytest.approx({"b": 0.75, "a": 0.25, "c": 0})
    answers = UNCALIBRATED.rank_choices(["a", "b"], [-np.inf] * 2)
    assert [(answer, answer.confidence) for answer in answers] == [("a", 0), ("b", 0)]


def test_export_keeps_its_calibration_until_it_is_retrained(
    trained_run_directory, color_dataset_root, tmp_path, run_failing_command
):
    def read_calibration(directory):
        return json.loads((directory / "fusevqa.json").read_text()).get("calibration")

    def predict_answer(directory):
        return fusevqa.load(directory, **CPU_CONFIG).ask(
            color_dataset_root / FIRST_IMAGE_PATH, "Red?"
        )

    uncalibrated, calibrated = tmp_path / "uncalibrated", tmp_path / "calibrated"
    FusionModel.from_pretrained(trained_run_directory).save_pretrained(uncalibrated)
    main(
        [
            "export",
            str(trained_run_directory),
            str(calibrated),
            "--calibrate_on=val",
            f"--data.root={color_dataset_root}",
        ]
    )
    before, after = predict_answer(uncalibrated), predict_answer(calibrated)
    assert (after, after.log_probability) == (before, before.log_probability)
    assert before.confidence == pytest.approx(np.exp(before.log_probability))
    calibration = BetaCalibration(**read_calibration(calibrated))
    (expected,) = calibration.compute_confidences([before.log_probability], [before])
    assert after.confidence == pytest.approx(expected) != before.confidence
    weights = {(path / "fusion.safetensors").read_bytes() for path in (uncalibrated, calibrated)}
    assert len(weights) == 1
    copy = fusevqa.export(calibrated, tmp_path / "copy", half=True)
    assert read_calibration(copy) == read_calibration(calibrated)

    flags = [f"--init_from={calibrated}", "--trainer.max_steps=1", "--data.held_out_photos=0"]
    main(make_train_command(color_dataset_root, tmp_path / "finetuned", *flags))
    FusionModel.from_pretrained(calibrated).save_pretrained(tmp_path / "copy")
    for directory in (uncalibrated, tmp_path / "finetuned/best", tmp_path / "copy"):
        assert read_calibration(directory) is None

    edit_json(calibrated / "fusevqa.json", lambda content: content["calibration"].update(slope=-1))
    assert "corrupted" in run_failing_command(
        "ask", calibrated, color_dataset_root / FIRST_IMAGE_PATH, "Red?"
    )


def test_calibration_on_train_uses_only_held_out_images(color_dataset_root, tmp_path, capsys):
    main(
        make_train_command(
            color_dataset_root, tmp_path, "--data.held_out_photos=12", "--trainer.max_steps=1"
        )
    )
    fusevqa.export(
        tmp_path, tmp_path / "out", calibrate_on="train", data={"root": color_dataset_root}
    )
    held_out = read_dataset_split(color_dataset_root, "train").hold_out_images(12)[1]
    assert f"On {len(held_out)} questions" in capsys.readouterr().err


@pytest.mark.parametrize(("min_questions", "expected_count"), [(20, 20), (21, 30)])
def test_exact_match_questions_are_excluded_if_enough_others_remain(
    trained_run_directory,
    color_dataset_root,
    tmp_path,
    capsys,
    monkeypatch,
    min_questions,
    expected_count,
):
    def truncate_references(content):
        for annotation in content["annotations"][:10]:
            del annotation["answers"][1:]

    monkeypatch.setattr("fusevqa.models.ranking.calibration._MIN_VQA_QUESTIONS", min_questions)
    data_root = shutil.copytree(color_dataset_root, tmp_path / "vqa")
    edit_json(next(data_root.glob("*val*annotations.json")), truncate_references)
    fusevqa.export(
        trained_run_directory, tmp_path / "out", calibrate_on="val", data={"root": data_root}
    )
    assert f"On {expected_count} questions" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--calibrate_on=train"], "only 0 of the 90 in train qualify"), ([], "Add --calibrate_on")],
)
def test_export_rejects_training_images_and_unused_data_flags(
    trained_run_directory, color_dataset_root, tmp_path, run_failing_command, flags, message
):
    assert message in run_failing_command(
        "export",
        trained_run_directory,
        tmp_path / "out",
        f"--data.root={color_dataset_root}",
        *flags,
    )
    assert not (tmp_path / "out").exists()
