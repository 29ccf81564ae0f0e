"""Evaluation under image corruptions."""

import json

import numpy as np
import pytest

from fusevqa.commands.main import main
from fusevqa.data.corruptions.conditions import parse_conditions
from fusevqa.evaluation.robustness import compute_robustness
from fusevqa.evaluation.system import System
from tests.samples import (
    load_checkpoint_weights,
    make_train_command,
    read_predicted_answers,
    run_eval_command,
)

SWEEP_FLAGS = ["--data.corruptions=noise,jpeg", "--data.severities=1,5"]


class NoiseDetector(System):
    """Answers "1" unless the image is noisy. Raises KeyboardInterrupt at `interrupt_index`."""

    resumable = True
    batch_counts, interrupt_index = [], None

    def __init__(self, context):
        self.description = {}

    def answer(self, batches):
        self.batch_counts.append(len(batches))
        for index, batch in enumerate(batches):
            if index == self.interrupt_index:
                raise KeyboardInterrupt
            stds = [np.asarray(image.open()).std(axis=(0, 1)).max() for image in batch.photos]
            yield [
                "1" if stds[image_index] < 40 else "?" for image_index in batch.photo_of_question
            ]


def test_sweep_is_one_resumable_pass(color_dataset_root, tmp_path, monkeypatch, capsys):
    config_path = tmp_path / "detector.yaml"
    config_path.write_text(json.dumps({"class_path": f"{__name__}.NoiseDetector"}))
    arguments = config_path, *SWEEP_FLAGS, "--data.batch_size=30"
    monkeypatch.setattr(NoiseDetector, "batch_counts", [])
    monkeypatch.setattr(NoiseDetector, "interrupt_index", 4)
    with pytest.raises(SystemExit):
        run_eval_command(color_dataset_root, tmp_path, *arguments)
    NoiseDetector.interrupt_index = None
    (system,) = run_eval_command(color_dataset_root, tmp_path, *arguments)["systems"]
    assert NoiseDetector.batch_counts == [11, 7]
    scores = system["robustness"]["by_condition"]
    assert system["accuracy"] == 20
    assert scores["jpeg-5"]["accuracy"] == scores["gaussian_noise-1"]["accuracy"] == 20
    assert (scores["gaussian_noise-5"]["accuracy"], scores["gaussian_noise-5"]["drop"]) == (0, 20)
    assert set(
        read_predicted_answers(tmp_path / "corrupted/detector/gaussian_noise-5.json").values()
    ) == {""}
    assert "detector: noise" in capsys.readouterr().out
    assert "Accuracy by severity" in (tmp_path / "report.html").read_text()


def test_means_weight_conditions_equally():
    sweep_conditions = parse_conditions("digital,contrast", "1,2")
    scores = np.repeat([[50.0], [30], [80], [60], [40], [20]], 4, axis=1)
    robustness = compute_robustness(
        np.full((1, 4), 90.0), [scores], sweep_conditions, np.array([0, 0, 1, 2]), seed=0
    )
    drops = {family: score.drop for family, score in robustness.by_family.items()}
    assert drops == {"attribute": 50, "digital": 40}
    assert robustness.by_corruption["jpeg"].accuracy == 30
    assert robustness.mean.drop == pytest.approx(90 - 280 / 6)
    low, high = robustness.mean.drop_interval
    assert low == pytest.approx(-17.99, abs=0.01)  # Sign test, three images
    assert high == pytest.approx(92.32, abs=0.01)


def test_caption_cache_distinguishes_corrupted_images(
    baseline_config_path, color_dataset_root, tmp_path, model_loads, cache_directory
):
    run_eval_command(color_dataset_root, tmp_path / "clean", baseline_config_path, "--limit=3")
    model_loads.clear()
    run_eval_command(
        color_dataset_root, tmp_path / "sweep", baseline_config_path, "--limit=3", *SWEEP_FLAGS
    )
    assert [name for name, _ in model_loads] == ["captioner", "answerer"]
    clean_answers = read_predicted_answers(tmp_path / "clean/raw/baseline.json")
    assert read_predicted_answers(tmp_path / "sweep/raw/baseline.json") == clean_answers
    cache_files = cache_directory.glob("captions/*/*.jsonl")
    entries = [json.loads(line) for path in cache_files for line in path.read_bytes().splitlines()]
    image_count = len({entry["item"].split(" (")[0] for entry in entries})
    assert len(entries) == 11 * image_count
    assert len({entry["value"][0] for entry in entries}) > image_count


def test_training_applies_corruptions_deterministically(color_dataset_root, tmp_path):
    checksums = []
    common_flags = ["--trainer.max_steps=1", "--model.vision.frozen=true"]
    for name, flags in (("clean", []), ("corrupted", SWEEP_FLAGS), ("repeated", SWEEP_FLAGS)):
        main(make_train_command(color_dataset_root, tmp_path / name, *common_flags, *flags))
        tensors = load_checkpoint_weights(tmp_path / name).values()
        checksums.append(sum(tensor.double().sum() for tensor in tensors))
    assert checksums[0] != checksums[1] == checksums[2]


def test_predictions_file_rejects_corruptions(color_dataset_root, tmp_path, run_failing_command):
    predictions_file = tmp_path / "model.json"
    predictions_file.write_text("[]")
    message = run_failing_command(
        "eval", predictions_file, f"--data.root={color_dataset_root}", *SWEEP_FLAGS
    )
    assert "Cannot apply image corruptions" in message
