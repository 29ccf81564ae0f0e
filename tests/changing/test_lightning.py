"""Optimizers, schedulers, loggers and callbacks come from the config, and resume exactly."""

import json
import math

import pytest
import torch
import yaml
from lightning.pytorch import Callback

from fusevqa import FusionModel
from fusevqa.commands.main import main
from fusevqa.commands.train import parse_train_options
from fusevqa.data.images import ImageRef
from fusevqa.files import compute_content_digest
from fusevqa.training.loggers import ResumePoint, build_logger
from fusevqa.training.run_directory import RunDirectory
from tests.interruptions import SimulatedCrash, diff_runs
from tests.samples import load_checkpoint_weights, make_train_command, run_eval_command
from tests.training.helpers import (
    CrashInValidation,
    read_csv_log,
    read_saved_step,
    read_scalars,
    read_validations,
    train_in_process,
    train_until_crash,
)

LOG_EVERY_STEP_FLAGS = ("--trainer.log_every_n_steps=1", "--trainer.max_steps=8")


def make_lr_flags(lr):
    return [f"--model.{part}.lr={lr}" for part in ("vision", "text", "decoder", "fusion")]


def read_validated_steps(run_dir):
    return [result["step"] for result in read_validations(run_dir)]


@pytest.mark.slow
def test_a_custom_loss_term_and_its_metrics_are_logged(color_dataset_root, tmp_path):
    plain_losses = read_scalars(
        train_in_process(color_dataset_root, tmp_path / "plain"), "train/loss"
    )
    run = train_in_process(
        color_dataset_root,
        tmp_path / "run",
        "--module.class_path=tests.changing.changed.ConstantLoss",
    )
    assert read_scalars(run, "train/loss") == pytest.approx(
        {step: 100 + loss for step, loss in plain_losses.items()}
    )
    assert read_scalars(run, "train/bonus") == dict.fromkeys(plain_losses, 100)
    assert len(read_scalars(run, "train/questions")) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "learning_rates"),
    [
        (
            ["--optimizer", "SGD", "--lr_scheduler=CosineAnnealingLR"],
            [0.01 * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)],
        ),
        (
            ["--optimizer.class_path=torch.optim.Adam", "--optimizer.init_args.lr=8e-3"],
            [8e-3, *(8e-3 * remaining / 7 for remaining in range(7, 0, -1))],
        ),
        (
            ["--lr_scheduler.class_path=transformers.get_constant_schedule_with_warmup"],
            [0, *[0.01] * 7],
        ),
        (
            ["--lr_scheduler={class_path: StepLR, interval: epoch, init_args: {step_size: 1}}"],
            [*[0.01] * 7, 0.001],
        ),
    ],
)
def test_the_configured_scheduler_sets_the_learning_rates(
    color_dataset_root, tmp_path, flags, learning_rates
):
    run = train_in_process(color_dataset_root, tmp_path, *LOG_EVERY_STEP_FLAGS, *flags)
    assert list(read_scalars(run, "learning_rate/decoder").values()) == pytest.approx(
        learning_rates
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        [
            "--lr_scheduler.class_path=OneCycleLR",
            "--module.class_path=tests.changing.changed.WithOwnLayer",
        ],
        ["--lr_scheduler={class_path: ExponentialLR, interval: epoch, init_args: {gamma: 0.5}}"],
        [
            "--lr_scheduler=lightning.pytorch.cli.ReduceLROnPlateau",
            "--lr_scheduler.patience=0",
            "--trainer.val_check_interval=2",
        ],
    ],
)
@pytest.mark.parametrize("epochs_per_validation", [1, 2])
def test_a_scheduler_resumes_exactly(color_dataset_root, tmp_path, flags, epochs_per_validation):
    flags = [*flags, "--data.batch_size=24", "--trainer.max_epochs=4", "--save_every_steps=1"]
    flags += [
        "--trainer.log_every_n_steps=1",
        f"--trainer.check_val_every_n_epoch={epochs_per_validation}",
    ]
    reference = train_in_process(color_dataset_root, tmp_path / "reference", *flags)
    assert len(set(read_scalars(reference, "learning_rate/text").values())) > 1
    for step in range(2, read_saved_step(reference), 2):
        train_until_crash(color_dataset_root, tmp_path / "run", step, *flags)
    assert (
        diff_runs(reference, train_in_process(color_dataset_root, tmp_path / "run", *flags)) == []
    )


def test_a_fixed_length_scheduler_cannot_be_extended(
    color_dataset_root, tmp_path, run_failing_command
):
    run = train_in_process(
        color_dataset_root,
        tmp_path,
        *LOG_EVERY_STEP_FLAGS,
        "--lr_scheduler.class_path=CosineAnnealingLR",
    )
    assert "cannot be extended" in run_failing_command(
        "train", f"--resume={run}", "--trainer.max_steps=9"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "flag",
    [
        "--early_stopping_patience=2",
        "--trainer.callbacks+={class_path: EarlyStopping, init_args: {patience: 2}}",
        "--trainer.callbacks+={class_path: EarlyStopping, init_args: {patience: 2, "
        "check_on_train_epoch_end: true}}",
    ],
)
def test_early_stopping_finishes_at_the_same_step_after_crashes(
    color_dataset_root, tmp_path, capsys, flag
):
    flags = [flag, *make_lr_flags("1e-12"), "--trainer.max_epochs=9", "--model.vision.frozen=true"]
    reference = train_in_process(color_dataset_root, tmp_path / "reference", *flags)
    run = tmp_path / "run"
    assert read_validated_steps(reference) == [7, 14, 21]
    train_until_crash(color_dataset_root, run, 8, *flags)
    for step in (14, 21):
        with pytest.raises(SimulatedCrash):
            train_in_process(color_dataset_root, run, *flags, callbacks=[CrashInValidation(step)])
    assert diff_runs(reference, train_in_process(color_dataset_root, run, *flags)) == []
    assert "model.vision.layernorm.bias" in load_checkpoint_weights(run)
    before = compute_content_digest(run)
    main(["train", f"--resume={run}"])
    assert "already finished: it stopped early" in capsys.readouterr().err
    assert compute_content_digest(run) == before


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
def test_should_stop_saves_and_validates_the_current_weights(color_dataset_root, tmp_path, hook):
    stop = Callback()
    setattr(
        stop, hook, lambda trainer, *_: setattr(trainer, "should_stop", trainer.global_step > 2)
    )
    train_in_process(
        color_dataset_root, tmp_path, "--trainer.check_val_every_n_epoch=2", callbacks=[stop]
    )
    assert (
        read_validated_steps(tmp_path)
        == [read_saved_step(tmp_path)]
        == [3 if "batch" in hook else 7]
    )
    assert RunDirectory(tmp_path).read_early_stop_step() == read_saved_step(tmp_path)


@pytest.mark.slow
def test_built_in_loggers_and_callbacks_resume(color_dataset_root, tmp_path):
    model_checkpoint = (
        "{class_path: ModelCheckpoint, init_args: {monitor: val/accuracy, save_weights_only: true}}"
    )
    flags = [
        "--trainer.logger=[CSVLogger, TensorBoardLogger]",
        f"--trainer.callbacks+={model_checkpoint}",
    ]
    flags += ["--trainer.callbacks+=LearningRateMonitor", "--trainer.callbacks+=TQDMProgressBar"]
    reference = train_in_process(color_dataset_root, tmp_path / "reference", *flags)
    run = tmp_path / "run"
    train_until_crash(color_dataset_root, run, 13, *flags)
    with pytest.raises(SimulatedCrash):
        train_in_process(color_dataset_root, run, *flags, callbacks=[CrashInValidation(21)])
    assert read_csv_log(train_in_process(color_dataset_root, run, *flags)) == read_csv_log(
        reference
    )
    assert {"train/loss", "val/accuracy", "lr-AdamW/decoder"} < set(read_csv_log(run)[0])
    (checkpoint,) = run.glob("checkpoints/*")
    (system,) = run_eval_command(color_dataset_root, tmp_path / "out", checkpoint)["systems"]
    assert system["accuracy"] == pytest.approx(max(read_scalars(run, "val/accuracy").values()))


@pytest.mark.slow
def test_epoch_hooks_run_once_for_each_epoch_across_resumes(color_dataset_root, tmp_path):
    epochs = {"start": [], "end": []}

    class RecordEpochs(Callback):
        def on_train_epoch_start(self, trainer, module):
            epochs["start"].append(trainer.current_epoch)

        def on_train_epoch_end(self, trainer, module):
            epochs["end"].append(trainer.current_epoch)

    for step in (7, 21):
        with pytest.raises(SimulatedCrash):
            train_in_process(
                color_dataset_root, tmp_path, callbacks=[RecordEpochs(), CrashInValidation(step)]
            )
    train_in_process(color_dataset_root, tmp_path, callbacks=[RecordEpochs()])
    assert epochs == {"start": [0, 1, 2], "end": [0, 1, 2]}


@pytest.mark.slow
def test_logger_init_args_are_not_stored_in_checkpoints_or_exports(color_dataset_root, tmp_path):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": str(tmp_path / "secret")}}
    run = train_in_process(
        color_dataset_root,
        tmp_path / "run",
        *LOG_EVERY_STEP_FLAGS,
        f"--trainer.logger={json.dumps(logger)}",
    )
    assert list(tmp_path.glob("secret/**/metrics.csv"))
    assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["logger"] == logger
    for path in (run / "last.ckpt", run / "best/README.md", run / "best/fusevqa.json"):
        assert b"secret" not in path.read_bytes()


def test_wandb_logger_gets_the_run_id(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.loggers.wandb._WANDB_AVAILABLE", True)
    (component,) = parse_train_options(
        ["--config=tiny", "--trainer.logger=WandbLogger"]
    ).trainer.logger_components
    logger = build_logger(component, RunDirectory(tmp_path), ResumePoint(5), "abc")
    assert (logger.version, logger.save_dir) == ("abc", str(tmp_path))


def test_fast_dev_run_reads_few_images_and_writes_nothing(
    trained_run_directory, color_dataset_root, monkeypatch, capsys
):
    image_names = set()
    original_read = ImageRef.read
    before = compute_content_digest(trained_run_directory)

    def record_read(image):
        image_names.add(image.member)
        return original_read(image)

    monkeypatch.setattr(ImageRef, "read", record_read)
    train_in_process(
        color_dataset_root,
        trained_run_directory,
        "--trainer.fast_dev_run=2",
        "--model.vision.frozen=true",
    )
    assert "Step 2: validation accuracy" in capsys.readouterr().err
    assert 0 < len(image_names) <= 14
    assert compute_content_digest(trained_run_directory) == before


@pytest.mark.slow
def test_overfit_batches_repeat_each_epoch_and_are_learned(color_dataset_root, tmp_path):
    rows = []

    class Recorder(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            rows.append(tuple(batch.rows))

    flags = ["--trainer.overfit_batches=2", "--trainer.max_epochs=80"]
    train_in_process(
        color_dataset_root,
        tmp_path,
        *flags,
        "--trainer.check_val_every_n_epoch=80",
        callbacks=[Recorder()],
    )
    assert rows == rows[:2] * 80
    assert read_scalars(tmp_path, "val/accuracy")[80] > 70
    assert "no validation score" in (tmp_path / "best/README.md").read_text()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--optimizer.class_path=Sgd", "Cannot import Sgd"),
        ("--optimizer={class_path: SGD, init_args: {momentun: 1}}", "It takes: lr, momentum"),
        ("--optimizer={class_path: SGD, init_args: {momentum: -1}}", "Invalid momentum"),
        ("--lr_scheduler.class_path=StepLR", "step_size"),
        ("--lr_scheduler.class_path=os.system", "subclass of LRScheduler"),
        ("--trainer.logger=EarlyStopping", "Cannot import EarlyStopping"),
        ("--trainer.callbacks=[{init_args: {patience: 1}}]", "has the keys init_args"),
        ("--trainer.callbacks.patience=1", "does not follow a class"),
        ("--trainer.callbacks=StochasticWeightAveraging", "Use WeightAveraging"),
        (
            "--trainer.callbacks+={class_path: WeightAveraging, init_args: {use_buffers: true}}",
            "Remove `use_buffers`",
        ),
        ("--trainer.overfit_batches=1.5", "at most 1.0"),
    ],
)
def test_invalid_components_are_rejected_before_the_run_directory_is_created(
    color_dataset_root, tmp_path, run_failing_command, flag, message
):
    assert message in run_failing_command(
        *make_train_command(color_dataset_root, tmp_path / "run", flag)
    )
    assert not (tmp_path / "run").exists()


def test_a_checkpoint_with_pickled_objects_is_not_written(
    color_dataset_root, tmp_path, run_failing_command
):
    flag = "--trainer.callbacks+=tests.changing.changed.KeepsAnArray"
    assert "pickled numpy" in run_failing_command(
        *make_train_command(color_dataset_root, tmp_path, flag)
    )
    assert not (tmp_path / "last.ckpt").exists()


@pytest.mark.slow
def test_a_module_parameter_is_trained_but_not_loaded_into_the_model(color_dataset_root, tmp_path):
    run = train_in_process(
        color_dataset_root,
        tmp_path / "run",
        *LOG_EVERY_STEP_FLAGS,
        "--module.class_path=tests.changing.changed.WithOwnLayer",
    )
    assert not torch.equal(load_checkpoint_weights(run)["temperature"], torch.ones(()))
    assert (
        run_eval_command(color_dataset_root, tmp_path / "out", run / "last.ckpt")["systems"][0][
            "questions"
        ]
        == 30
    )


def test_lightning_cli_shorthand_flags_are_parsed():
    command_line = (
        "--config tiny --optimizer.lr 1e-3 --model my.Model --trainer.logger+ CSVLogger "
        "--trainer.logger.init_args.name mine --trainer.callbacks ModelCheckpoint "
        "--trainer.callbacks.filename {epoch} --trainer.callbacks+=EarlyStopping "
        "--trainer.callbacks.patience 5"
    )
    options = parse_train_options(command_line.split())
    trainer = options.trainer
    assert (options.optimizer.init_args, options.model.class_path) == ({"lr": 1e-3}, "my.Model")
    assert [
        (component.class_path, component.init_args)
        for component in trainer.logger_components + trainer.callback_components
    ] == [
        ("TensorBoardLogger", {}),
        ("CSVLogger", {"name": "mine"}),
        ("ModelCheckpoint", {"filename": "{epoch}"}),
        ("EarlyStopping", {"patience": 5}),
    ]
    for value in ("null", "false"):
        assert not parse_train_options(
            ["--config=tiny", f"--trainer.logger={value}"]
        ).trainer.logger_components


@pytest.mark.slow
@pytest.mark.parametrize(
    "callback",
    [
        "{class_path: EMAWeightAveraging, init_args: {decay: 0.9}}",
        "{class_path: EarlyStopping, init_args: {monitor: train/loss}}",
        "tests.changing.changed.Finetuning",
    ],
)
def test_stateful_callbacks_resume_exactly_and_best_has_the_validated_weights(
    color_dataset_root, tmp_path, callback
):
    flag, run = f"--trainer.callbacks+={callback}", tmp_path / "run"
    validated_biases, lr_flags = [], make_lr_flags("1e-5")

    class Recorder(Callback):
        def on_validation_batch_start(self, trainer, module, *_):
            validated_biases.append(module.model.vision.layernorm.bias.clone())

    reference = train_in_process(
        color_dataset_root, tmp_path / "reference", flag, *lr_flags, callbacks=[Recorder()]
    )
    assert validated_biases[-1].any()
    assert torch.equal(
        FusionModel.from_pretrained(reference).vision.layernorm.bias, validated_biases[-1]
    )
    for step in (7, 14):
        with pytest.raises(SimulatedCrash):
            train_in_process(
                color_dataset_root, run, flag, *lr_flags, callbacks=[CrashInValidation(step)]
            )
    assert diff_runs(reference, train_in_process(color_dataset_root, run, flag, *lr_flags)) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--trainer.callbacks=ModelCheckpoint", "--trainer.callbacks.dirpath=/dev/null/x"],
            "Cannot write",
        ),
        (
            ["--trainer.callbacks=EarlyStopping", "--trainer.callbacks.monitor=val/missing"],
            "val/accuracy",
        ),
        (
            ["--lr_scheduler=ReduceLROnPlateau", "--lr_scheduler.monitor=val/missing"],
            "val/accuracy",
        ),
    ],
)
def test_a_failure_in_the_final_validation_is_reported(
    color_dataset_root, tmp_path, run_failing_command, flags, message
):
    assert message in run_failing_command(
        *make_train_command(color_dataset_root, tmp_path, "--trainer.max_steps=2", *flags)
    )
