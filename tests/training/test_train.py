import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import yaml
from filelock import FileLock
from lightning.pytorch import Callback

from fusevqa.commands.main import main
from fusevqa.data.batches import BatchPlan
from fusevqa.errors import InputError
from fusevqa.models.fusion.model import FusionModel
from fusevqa.training.data_module import ImageBatchSampler, sample_answers
from fusevqa.training.modules import FusionModule
from tests.samples import (
    CONVERGENCE_FLAGS,
    FIRST_IMAGE_PATH,
    VAL_QUESTIONS_FILE,
    build_tiny_model,
    load_checkpoint_weights,
    make_split_batches,
    make_train_command,
    read_dataset_split,
    run_eval_command,
)
from tests.training.helpers import (
    read_events,
    read_saved_step,
    read_scalars,
    read_validations,
    train_with_callbacks,
)


def train_and_load_weights(data_root, run_dir, *flags, callbacks=()):
    command = make_train_command(data_root, run_dir, "--trainer.max_steps=6", *flags)
    train_with_callbacks(command, *callbacks)
    return load_checkpoint_weights(run_dir)


class ConstantValLoss(FusionModule):
    def validation_step(self, batch, batch_idx):
        self.log("val/loss", 7.0)
        return super().validation_step(batch, batch_idx)


class RandomInEvalMode(FusionModel):
    def forward(self, inputs):
        output = super().forward(inputs)
        return output._replace(loss=output.loss * (torch.rand(()) + random.random()))


def test_the_model_uses_the_image_and_validation_matches_evaluation(
    trained_run_directory, color_dataset_root, tmp_path
):
    systems = run_eval_command(
        color_dataset_root,
        tmp_path,
        trained_run_directory / "last.ckpt",
        trained_run_directory,
        f"shuffled:{trained_run_directory}",
    )["systems"]
    last, best, shuffled = (system["accuracy"] for system in systems)
    assert best > 90
    assert shuffled < 70
    accuracies = read_scalars(trained_run_directory, "val/accuracy")
    assert accuracies[150] == pytest.approx(last)
    assert max(accuracies.values()) == pytest.approx(best)


def test_a_new_fusion_standardizes_its_inputs(color_dataset_root, tmp_path):
    train_and_load_weights(
        color_dataset_root, tmp_path, "--model.vision.frozen=true", "--model.fusion.lr=0"
    )
    model = FusionModel.from_pretrained(tmp_path)
    (batch,) = make_split_batches(
        read_dataset_split(color_dataset_root, "train").with_images(), 100
    )
    image_features = model.encode_photos(model.preprocessor.images(batch.photos))
    normalized = model.fusion.photo_norm(image_features.vectors[batch.photo_of_question])
    assert normalized.mean(dim=0).abs().max() < 1e-3 < normalized.std(dim=0).min()


def test_held_out_images_are_used_only_for_validation(
    writable_dataset_root, tmp_path, run_failing_command
):
    (writable_dataset_root / VAL_QUESTIONS_FILE).unlink()  # The val split must not be read.
    full_split, trained_rows = read_dataset_split(writable_dataset_root, "train"), []
    train_split, val_split = full_split.hold_out_images(10)
    assert len(val_split.list_unique("photo_id")) == 10
    assert set(train_split.list_unique("photo_id")).isdisjoint(val_split.list_unique("photo_id"))
    assert len(train_split) + len(val_split) == len(full_split)

    class RecordRows(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            trained_rows.extend(batch.rows)

    flags = ["--data.held_out_photos=10", "--trainer.max_steps=-1", "--trainer.max_epochs=1"]
    train_and_load_weights(
        writable_dataset_root, tmp_path / "run", *flags, callbacks=[RecordRows()]
    )
    (result,) = read_validations(tmp_path / "run")
    assert (len(trained_rows), result["questions"]) == (len(train_split), len(val_split))
    command = make_train_command(
        writable_dataset_root, tmp_path / "empty", "--data.held_out_photos=36"
    )
    assert "36 training" in run_failing_command(*command)


def test_tensorboard_has_metrics_and_sample_images(trained_run_directory):
    tags = read_events(trained_run_directory).Tags()
    assert set(tags["scalars"]) == {
        *(f"learning_rate/{part}" for part in ("vision", "text", "decoder", "fusion")),
        *(f"val/accuracy{suffix}" for suffix in ("", "_yes_no", "_number", "_other")),
        "epoch",
        "train/loss",
        "train/questions_per_second",
        "val/loss",
    }
    assert len(tags["images"]) == 8
    losses = read_scalars(trained_run_directory, "train/loss")
    assert losses[150] < losses[10] / 5
    assert (
        read_scalars(trained_run_directory, "val/loss").keys()
        == read_scalars(trained_run_directory, "val/accuracy").keys()
    )


@pytest.mark.parametrize(("max_questions", "batch_stride"), [(1000, 1), (15, 2)])
def test_val_loss_is_the_mean_over_evenly_spaced_batches(
    color_dataset_root, tmp_path, monkeypatch, max_questions, batch_stride
):
    losses, question_counts = [], []

    class RecordLosses(Callback):
        def on_validation_batch_start(self, trainer, module, batch, batch_idx):
            losses.append(module(batch.inputs).loss.item())
            question_counts.append(len(batch.rows))

    monkeypatch.setattr("fusevqa.training.modules._VAL_LOSS_QUESTIONS", max_questions)
    train_and_load_weights(
        color_dataset_root, tmp_path, "--data.batch_size=8", callbacks=[RecordLosses()]
    )
    expected = np.average(losses[::batch_stride], weights=question_counts[::batch_stride])
    assert read_scalars(tmp_path, "val/loss") == {6: pytest.approx(expected)}


def test_val_loss_does_not_change_the_random_stream(color_dataset_root, tmp_path, monkeypatch):
    flag = f"--model.class_path={__name__}.RandomInEvalMode"
    with_loss = train_and_load_weights(color_dataset_root, tmp_path / "with", flag)
    assert len(read_scalars(tmp_path / "with", "val/loss")) > 1
    monkeypatch.setattr(FusionModule, "_accumulate_val_loss", lambda *_: None)
    without_loss = train_and_load_weights(color_dataset_root, tmp_path / "without", flag)
    torch.testing.assert_close(with_loss, without_loss, atol=0, rtol=0)


def test_a_custom_val_loss_replaces_the_default(color_dataset_root, tmp_path):
    train_and_load_weights(
        color_dataset_root, tmp_path, f"--module.class_path={__name__}.ConstantValLoss"
    )
    assert set(read_scalars(tmp_path, "val/loss").values()) == {7}


def test_each_part_warms_up_to_its_own_lr_and_decays(color_dataset_root, tmp_path):
    flags = ["--optimizer.warmup=0.34", "--trainer.log_every_n_steps=1", "--model.text.lr=0.004"]
    train_and_load_weights(
        color_dataset_root, tmp_path, *flags, "--trainer.accumulate_grad_batches=2"
    )
    factors = np.array([0.5, 1, 1, 0.75, 0.5, 0.25])
    for part, peak_lr in (("text", 0.004), ("decoder", 0.01)):
        learning_rates = read_scalars(tmp_path, f"learning_rate/{part}")
        assert list(learning_rates.values()) == pytest.approx(peak_lr * factors)


@pytest.mark.slow
def test_the_resolved_config_reproduces_the_run_with_any_num_workers(color_dataset_root, tmp_path):
    expected = train_and_load_weights(color_dataset_root, tmp_path / "first")
    config = tmp_path / "first/config.yaml"
    assert yaml.safe_load(config.read_text())["data"]["name"] == "vqav2"
    main(["train", f"--config={config}", f"--run_dir={tmp_path / 'again'}", "--data.num_workers=2"])
    torch.testing.assert_close(
        load_checkpoint_weights(tmp_path / "again"), expected, atol=0, rtol=0
    )
    other_seed = train_and_load_weights(color_dataset_root, tmp_path / "other", "--seed=1")
    key = "model.fusion.fused.fc.weight"
    assert not torch.equal(other_seed[key], expected[key])


@pytest.mark.slow
@pytest.mark.parametrize("frozen_role", ["vision", "text", "decoder"])
def test_only_the_frozen_backbone_is_unchanged(color_dataset_root, tmp_path, frozen_role):
    final_weights = train_and_load_weights(
        color_dataset_root, tmp_path, f"--model.{frozen_role}.frozen=true"
    )
    changed_roles = {
        name.split(".")[0]
        for name, initial_weight in build_tiny_model().state_dict().items()
        if name.startswith(("vision", "text", "decoder"))
        and not torch.equal(initial_weight, final_weights[f"model.{name}"])
    }
    assert changed_roles == {"vision", "text", "decoder"} - {frozen_role}


def test_each_epoch_has_all_questions_in_a_new_order(color_dataset_root, tmp_path):
    question_counts, pixels = [0, 0], [[], []]

    class RecordInputs(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            question_counts[trainer.current_epoch] += len(batch.inputs.photo_of_question)
            pixels[trainer.current_epoch].append(batch.inputs.pixels)

    flags = ["--trainer.max_steps=-1", "--trainer.max_epochs=2"]
    train_and_load_weights(color_dataset_root, tmp_path, *flags, callbacks=[RecordInputs()])
    assert question_counts == [90, 90]
    assert not torch.equal(*map(torch.cat, pixels))


def test_references_are_sampled_by_frequency(color_dataset_root):
    split, answer_counts = read_dataset_split(color_dataset_root, "train"), Counter()
    sampler = ImageBatchSampler(BatchPlan(split.questions_per_image, 32, 0), seed=0)
    for epoch in range(100):
        sampler.set_epoch(epoch)
        for spec in sampler:
            answer_counts.update(sample_answers(split, spec))
    frequencies = [answer_counts[answer] / (100 * 18) for answer in ("1", "2", "one")]
    assert frequencies == pytest.approx([0.8, 0.1, 0.1], abs=0.03)


def test_a_run_that_ends_mid_epoch_is_saved_and_validated(color_dataset_root, tmp_path):
    train_and_load_weights(color_dataset_root, tmp_path, "--trainer.max_steps=1")
    assert read_saved_step(tmp_path) == 1
    manifest = json.loads((tmp_path / "best/fusevqa.json").read_text())
    assert manifest["training"]["validation"]["step"] == 1


def test_the_model_card_has_config_data_and_score_but_no_local_path(
    trained_run_directory, color_dataset_root
):
    card = (trained_run_directory / "best/README.md").read_text()
    best_accuracy = max(result["accuracy"] for result in read_validations(trained_run_directory))
    assert f"90 questions of vqav2. It scores **{best_accuracy:.2f}**" in card
    assert "batch_size: 48" in card
    for path in trained_run_directory.glob("best/**/*.*"):
        assert str(color_dataset_root.parent).encode() not in path.read_bytes()


def test_non_finite_weights_stop_the_run_and_are_not_saved(color_dataset_root, tmp_path):
    class InjectNan(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if trainer.global_step == 2:
                module.model.fusion.fused.fc.weight.data.fill_(torch.nan)

    with pytest.raises(InputError, match="diverged by step 3"):
        train_and_load_weights(
            color_dataset_root, tmp_path, "--save_every_steps=1", callbacks=[InjectNan()]
        )
    assert read_saved_step(tmp_path) == 2
    assert all(weight.isfinite().all() for weight in load_checkpoint_weights(tmp_path).values())


def test_a_non_finite_loss_stops_the_run_before_the_next_save(
    color_dataset_root, tmp_path, monkeypatch
):
    """As in fp16, where the step is skipped and the weights stay finite."""
    original_step = FusionModule.training_step

    def step_with_overflow(module, batch, batch_idx):
        return original_step(module, batch, batch_idx) + (torch.inf if module.global_step else 0)

    monkeypatch.setattr(FusionModule, "training_step", step_with_overflow)
    with pytest.raises(InputError, match="diverged by step 2"):
        train_and_load_weights(color_dataset_root, tmp_path, "--save_every_steps=1")
    assert read_saved_step(tmp_path) == 1


def test_a_new_run_does_not_overwrite_existing_files(
    trained_run_directory, color_dataset_root, tmp_path, run_failing_command, monkeypatch
):
    monkeypatch.setattr("fusevqa.locking._LOCK_TIMEOUT_SECONDS", 0)
    shutil.copytree(trained_run_directory / "best", tmp_path / "exported/best")
    assert "would overwrite best" in run_failing_command(
        *make_train_command(color_dataset_root, tmp_path / "exported")
    )
    (tmp_path / "config.yaml").write_text("user file")
    assert "would overwrite" in run_failing_command(
        *make_train_command(color_dataset_root, tmp_path)
    )
    with FileLock(tmp_path / "locked/.lock"):
        assert "Another process" in run_failing_command(
            *make_train_command(color_dataset_root, tmp_path / "locked")
        )
    assert (tmp_path / "config.yaml").read_text() == "user file"


def test_the_directory_of_a_run_that_never_saved_can_be_reused(color_dataset_root, tmp_path):
    class FailAtStart(Callback):
        def on_train_start(self, trainer, module):
            raise InputError("stopped")

    with pytest.raises(InputError, match="stopped"):
        train_and_load_weights(color_dataset_root, tmp_path, callbacks=[FailAtStart()])
    assert train_and_load_weights(color_dataset_root, tmp_path)


def test_a_corrupted_validation_image_is_reported_before_training(
    writable_dataset_root, tmp_path, run_failing_command
):
    (writable_dataset_root / FIRST_IMAGE_PATH).write_bytes(
        (writable_dataset_root / FIRST_IMAGE_PATH).read_bytes()[:700]
    )
    assert FIRST_IMAGE_PATH in run_failing_command(
        *make_train_command(writable_dataset_root, tmp_path / "run")
    )
    assert not (tmp_path / "run").exists()


def test_a_failure_in_validation_does_not_lose_the_epoch(color_dataset_root, tmp_path):
    class FailInValidation(Callback):
        def on_validation_batch_start(self, *_):
            raise MemoryError

    with pytest.raises(MemoryError):
        train_and_load_weights(color_dataset_root, tmp_path, callbacks=[FailInValidation()])
    assert read_saved_step(tmp_path) >= 3


@pytest.mark.slow
def test_the_model_learns_from_cached_features(color_dataset_root, tmp_path):
    main(
        make_train_command(
            color_dataset_root, tmp_path / "run", *CONVERGENCE_FLAGS, "--model.vision.frozen=true"
        )
    )
    assert (
        run_eval_command(color_dataset_root, tmp_path, tmp_path / "run")["systems"][0]["accuracy"]
        > 90
    )
