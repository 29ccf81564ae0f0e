"""A run calibrates its confidences on its validation, if the model was not trained on that."""

import json
import shutil

import numpy as np
import pytest

from fusevqa import FusionModule
from fusevqa.commands.main import main
from fusevqa.models.fusion.serialization.loader import read_stored_model
from tests.samples import make_train_command, run_eval_command, write_csv


class CustomValidation(FusionModule):
    def validation_step(self, batch, batch_idx):
        references = self.val_split.questions[batch.rows]["references"]
        self.accuracy.update(self.model.answer(batch.inputs), references)


def read_calibrations(run_directory):
    return [read_stored_model(run_directory / name).calibration for name in ("best", "last.ckpt")]


@pytest.mark.slow
def test_an_overfitted_model_ends_calibrated(tmp_path):
    """Every training answer is "red", and 30% of the later ones."""
    generator = np.random.default_rng(0)
    for split, count, red_share in (("train", 16, 1), ("val", 300, 0.3), ("test", 300, 0.3)):
        answers = np.where(generator.permutation(count) < red_share * count, "red", "blue")
        rows = [[f"{split}{index}.png", "Color?", text] for index, text in enumerate(answers)]
        write_csv(tmp_path / "data", rows, f"{split}.csv")
    flags = ["--data.name=custom", "--trainer.max_steps=80", "--trainer.check_val_every_n_epoch=99"]
    main(make_train_command(tmp_path / "data", run := tmp_path / "run", *flags))
    shutil.copy(run / "last.ckpt", copy := tmp_path / "copy.ckpt")
    results = run_eval_command(
        tmp_path / "data", tmp_path / "out", run, copy, flags[0], "--data.split=test"
    )
    for system in results["systems"]:
        assert system["accuracy"] == pytest.approx(30)
        assert system["calibration"]["error"] < 5


@pytest.mark.parametrize(
    "flags",
    [[], ["--data.held_out_photos=6"], [f"--module.class_path={__name__}.CustomValidation"]],
)
def test_the_best_and_final_weights_are_calibrated(color_dataset_root, tmp_path, flags):
    main(make_train_command(color_dataset_root, tmp_path, "--trainer.max_steps=2", *flags))
    best, last = read_calibrations(tmp_path)
    assert best == last is not None
    assert "calibrated" in (tmp_path / "best/README.md").read_text()


def test_a_run_that_stops_early_is_calibrated(color_dataset_root, tmp_path):
    flags = ["--early_stopping_patience=1", "--trainer.val_check_interval=1"]
    main(make_train_command(color_dataset_root, tmp_path, *flags))
    assert json.loads((tmp_path / "validations.json").read_text())["stopped_at"]
    assert None not in read_calibrations(tmp_path)


@pytest.mark.parametrize("flag", ["--data.held_out_photos=0", "--trainer.overfit_batches=1"])
def test_without_held_out_data_no_calibration_is_inherited_or_fitted(
    trained_run_directory, color_dataset_root, tmp_path, flag
):
    assert None not in read_calibrations(trained_run_directory)
    main(
        make_train_command(
            color_dataset_root,
            tmp_path,
            f"--init_from={trained_run_directory}",
            "--trainer.max_steps=1",
            flag,
        )
    )
    assert read_calibrations(tmp_path) == [None, None]
