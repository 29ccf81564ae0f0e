"""Builds the Lightning Trainer of each stage, with its callbacks."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    Checkpoint,
    EarlyStopping,
    ModelCheckpoint,
    ProgressBar,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision

from fusevqa.configuration import Component, import_subclass, instantiate
from fusevqa.devices.launcher import configure_launch
from fusevqa.errors import InputError
from fusevqa.training.callbacks import (
    ClassifierCurves,
    RandomState,
    RequireGradients,
    TrainingCurves,
)
from fusevqa.training.checkpointing import (
    AtomicCheckpointIO,
    ClassifierCheckpoint,
    ModelCheckpointIO,
    PeriodicCheckpoint,
    StopSignalHandler,
)
from fusevqa.training.config import TrainOptions
from fusevqa.training.loggers import build_logger
from fusevqa.training.optim import VAL_ACCURACY
from fusevqa.training.plan import Run
from fusevqa.training.run_directory import RunDirectory
from fusevqa.training.schedule import LoopControl, SyncLoggingStep
from fusevqa.training.validation import (
    AccuracyLogger,
    BestModelExporter,
    Calibrator,
    SampleImageLogger,
    ValidationRecorder,
)

_DDP_FIND_UNUSED = "ddp_find_unused_parameters_true"


def build_decoder_trainer(
    run: Run, user_callbacks: Sequence[Callback], signal_handler: StopSignalHandler
) -> Trainer:
    options, directory = run.options.trainer, run.directory
    start_step, total_steps = run.resume_point.decoder_step, run.schedule.total_steps
    has_user_bar = any(isinstance(callback, ProgressBar) for callback in user_callbacks)
    show_progress = options.enable_progress_bar and not has_user_bar
    callbacks: list[Callback] = []
    if not options.fast_dev_run:
        path = directory.last_checkpoint
        checkpointer = PeriodicCheckpoint(path, run.options, total_steps, signal_handler)
        calibrators = [Calibrator(run)] if run.is_val_held_out else []
        callbacks = [checkpointer, *calibrators, BestModelExporter(run)]
    callbacks += [
        AccuracyLogger(show_progress, run.is_val_held_out),
        *user_callbacks,
        # These follow the user's callbacks, so that they see whether one has stopped the run.
        RandomState(run.options.seed),
        RequireGradients(),
        LoopControl(total_steps, run.is_extended),
        TrainingCurves(total_steps, show_progress),
        SampleImageLogger(run.data.val_split),
    ]
    if not options.fast_dev_run:
        callbacks.append(ValidationRecorder(run, checkpointer))
    loggers = [
        build_logger(component, directory, run.resume_point, run.record.run_id)
        for component in options.logger_components
    ]
    return _build_trainer(
        run,
        callbacks,
        ModelCheckpointIO(run),
        logger=loggers or False,
        # DDP rebuilds its gradient buckets after the first step, so with three or more ranks a
        # resumed run would sum in a different order. `find_unused_parameters` disables that.
        strategy={1: "auto", 2: "ddp"}.get(options.world_size, _DDP_FIND_UNUSED),
        # Lightning would not start a run that has only its final validation left.
        max_steps=total_steps + (start_step == total_steps),
        accumulate_grad_batches=options.accumulate_grad_batches,
        gradient_clip_val=options.gradient_clip_val,
        val_check_interval=run.schedule.batches_per_validation,
        check_val_every_n_epoch=options.check_val_every_n_epoch,
        fast_dev_run=options.fast_dev_run,
    )


def build_classifier_trainer(
    run: Run, total_steps: int, loggers: Sequence[Logger], signal_handler: StopSignalHandler
) -> Trainer:
    """The user's callbacks are not included: they expect a `FusionModule` and validation."""
    options, path = run.options.trainer, run.directory.classifier_checkpoint
    callbacks = [
        RandomState(run.options.seed),
        LoopControl(total_steps),
        ClassifierCurves(total_steps, options.enable_progress_bar),
    ]
    if not options.fast_dev_run:
        callbacks.insert(0, ClassifierCheckpoint(path, run.options, total_steps, signal_handler))
    return _build_trainer(
        run,
        callbacks,
        AtomicCheckpointIO(run),
        logger=list(loggers) or False,
        # Only one member, and not all of its layers, gets gradients in a step.
        strategy="auto" if options.world_size == 1 else _DDP_FIND_UNUSED,
        max_steps=total_steps,
        gradient_clip_val=1.0,
    )


def _build_trainer(
    run: Run, callbacks: Sequence[Callback], checkpoint_io: AtomicCheckpointIO, **stage_args: Any
) -> Trainer:
    options, hardware = run.options.trainer, run.hardware
    launch_args = configure_launch(options, hardware)
    launch_args["plugins"].append(checkpoint_io)
    if hardware.precision != "32-true":  # On a CPU, `Trainer(precision="16-mixed")` runs in bf16.
        launch_args["plugins"].append(MixedPrecision(hardware.precision, hardware.device.type))
    trainer = Trainer(
        **launch_args,
        **stage_args,
        deterministic=options.deterministic,
        max_epochs=-1,
        log_every_n_steps=options.log_every_n_steps,
        callbacks=[SyncLoggingStep(), *callbacks],
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        enable_model_summary=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,  # It would repeat questions to equalize the ranks.
    )
    # `StopSignalHandler` replaces Lightning's handlers, which do not save, exit with status 0 and
    # can deadlock.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    return trainer


def build_user_callbacks(options: TrainOptions, directory: RunDirectory) -> list[Callback]:
    """Instantiate `--trainer.callbacks` and `--early_stopping_patience`."""
    components = options.trainer.callback_components
    callbacks = [_build_user_callback(component, directory) for component in components]
    if patience := options.early_stopping_patience:
        callbacks.append(EarlyStopping(VAL_ACCURACY, patience=patience, mode="max"))
    return callbacks


def _build_user_callback(component: Component, directory: RunDirectory) -> Callback:
    flag, user_args = "--trainer.callbacks", component.init_args
    class_path = str(component.class_path)
    callback_class = import_subclass(class_path, Callback, flag, ["lightning.pytorch.callbacks"])
    if issubclass(callback_class, StochasticWeightAveraging):
        raise InputError(
            "StochasticWeightAveraging applies its average after the last checkpoint, and needs an "
            "epoch-based run. Use WeightAveraging or EMAWeightAveraging."
        )
    default_args: dict[str, Any] = {}
    if issubclass(callback_class, ModelCheckpoint):
        default_args["dirpath"] = str(directory.path / "checkpoints")
    if callback_class is EarlyStopping:
        default_args["monitor"] = VAL_ACCURACY
    monitors_accuracy = str((default_args | user_args).get("monitor")).startswith(VAL_ACCURACY)
    if callback_class in (EarlyStopping, ModelCheckpoint) and monitors_accuracy:
        default_args["mode"] = "max"  # Lightning's default is "min".
    callback: Callback = instantiate(callback_class, flag, **default_args | user_args)
    if isinstance(callback, WeightAveraging):
        if user_args.get("use_buffers"):
            raise InputError(
                "Averaging buffers would corrupt those that hold token ids and positions. Remove "
                f"`use_buffers` from the init_args of {class_path}."
            )
        callback._use_buffers = False  # Set afterwards, because a subclass may lack the argument.
    return callback
