"""When and how checkpoints are written, and how a signal stops a run after saving one."""

import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from types import FrameType
from typing import Any, Self, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from fusevqa.console import log_info
from fusevqa.devices import distributed
from fusevqa.errors import InputError
from fusevqa.models.fusion.serialization.checkpoint import (
    CHECKPOINT_KEY,
    MODEL_PREFIX,
    RUN_KEY,
    build_checkpoint_entry,
    offload_frozen_backbones,
    read_checkpoint,
    write_checkpoint,
)
from fusevqa.models.fusion.serialization.serializer import (
    get_weight_locations,
    require_unchanged_layers,
    serialize_model,
)
from fusevqa.training.callbacks import DivergenceError
from fusevqa.training.config import TrainOptions
from fusevqa.training.optim import NO_DECAY_SUFFIX
from fusevqa.training.plan import Run

# SLURM jobs often request SIGUSR1 shortly before their time limit. Windows does not define it.
_STOP_SIGNAL_NAMES = ("SIGTERM", "SIGINT", "SIGUSR1")


class StopSignalHandler:
    """Records a stop signal, for `PeriodicCheckpoint` to act on between two optimizer steps.

    The handler does nothing else, because a save or a collective call inside it can deadlock.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def install(self) -> None:
        """Call when training starts. Until then there is nothing to save before exiting."""
        for number in signal.Signals:
            if number.name in _STOP_SIGNAL_NAMES and number not in self._previous_handlers:
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if self.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number
        with suppress(OSError):
            os.write(2, b"\nSaving and stopping. Press Ctrl-C again to stop immediately.\n")


class AtomicCheckpointIO(TorchCheckpointIO):
    """Adds the run record to a checkpoint and writes it atomically.

    Lightning's own write is not atomic across file systems, and ignores `PermissionError`.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.error_message: str | None = None
        """Set instead of raising, because only rank 0 writes and the other ranks wait for it."""

    def prepare_checkpoint(self, checkpoint: dict[str, Any], path: Path) -> None:
        checkpoint[RUN_KEY] = asdict(self.run.record)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        path = Path(path)
        try:
            self.prepare_checkpoint(checkpoint, path)
            write_checkpoint(checkpoint, path)
            if path == self.run.directory.last_checkpoint:  # It contains the trained classifier.
                self.run.directory.classifier_checkpoint.unlink(missing_ok=True)
        except InputError as error:
            self.error_message = str(error)
        except (OSError, RuntimeError) as error:  # torch raises RuntimeError for a short write.
            cause = getattr(error, "strerror", None) or "incomplete write"
            self.error_message = (
                f"Cannot write {path}: {cause}. Any earlier checkpoint is intact. Free disk space "
                "or restore write access, then run the command again."
            )

    def load_checkpoint(self, path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        del checkpoint["loops"]  # Replaced by `fast_forward`.
        return checkpoint


class ModelCheckpointIO(AtomicCheckpointIO):
    """Also stores what is needed to rebuild the model: for last.ckpt and `ModelCheckpoint`."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.is_stopped_early = False
        self.needs_frozen_directory = True
        """Whether last.ckpt may omit weights that are in frozen/ but not on the hub."""
        self._initial_digests: dict[str, str] = {}

    def prepare_checkpoint(self, checkpoint: dict[str, Any], path: Path) -> None:
        model, step = self.run.model, checkpoint["global_step"]
        require_unchanged_layers(model.constructed_layers, model)
        stored = serialize_model(model)
        stored.calibration = self.run.calibrations_by_step.get(step)
        checkpoint[CHECKPOINT_KEY] = build_checkpoint_entry(stored, get_weight_locations(model))
        super().prepare_checkpoint(checkpoint, path)
        if path != self.run.directory.last_checkpoint:
            return
        # last.ckpt omits the frozen backbones that have not changed. The final one is often copied
        # without frozen/, so it omits only those that are on the hub.
        is_final = self.is_stopped_early or step == self.run.record.steps
        hub_sources = stored.structure.sources
        omitted_roles = [
            role
            for role, digest in stored.structure.frozen.items()
            if self._initial_digests.setdefault(role, digest) == digest
            and (role in hub_sources or not is_final)
        ]
        self.needs_frozen_directory = any(role not in hub_sources for role in omitted_roles)
        offload_frozen_backbones(checkpoint, stored, omitted_roles, path)

    def load_checkpoint(self, path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint = read_checkpoint(Path(path), mmap=False)
        del checkpoint["loops"]  # Replaced by `fast_forward`.
        # `build_model` has loaded all weights, including omitted and renamed ones. Those with
        # matching keys are loaded again, because the module or a hook may have reinitialized them.
        model_state = self.run.model.state_dict(prefix=MODEL_PREFIX)
        checkpoint["state_dict"] = model_state | {
            key: tensor
            for key, tensor in checkpoint["state_dict"].items()
            if key in model_state or not key.startswith(MODEL_PREFIX)
        }
        if checkpoint[CHECKPOINT_KEY]["format_version"] == 1:  # Its group names had no suffix.
            for group in checkpoint["optimizer_states"][0]["param_groups"][1::2]:
                group["name"] += NO_DECAY_SUFFIX
        return checkpoint


class PeriodicCheckpoint(Callback):
    """Saves at the `save_every_*` intervals, before each validation, and on a stop signal.

    It must be the first callback, so that it saves before any other callback starts a batch or a
    validation. Lightning has logged the previous step by then.
    """

    step_label = "step"

    def __init__(
        self, path: Path, options: TrainOptions, total_steps: int, signal_handler: StopSignalHandler
    ) -> None:
        self.path = path
        self.options = options
        self.total_steps = total_steps
        self.signal_handler = signal_handler

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step = self.saved_step = trainer.global_step
        self.save_time = time.monotonic()
        self.signal_handler.install()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self.step:
            return  # Gradients are still accumulating.
        self.step = trainer.global_step
        step_interval = self.options.save_every_steps
        is_due = (
            (step_interval and self.step % step_interval == 0)
            or time.monotonic() - self.save_time >= 60 * self.options.save_every_minutes
            or self.signal_handler.signal_number
        )
        if trainer.strategy.reduce_boolean_decision(bool(is_due), all=False):
            self.save_if_changed(trainer)
            self.exit_if_signaled(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save_if_changed(trainer)  # A failure during validation must not lose the epoch.

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.exit_if_signaled(trainer)

    def save_if_changed(self, trainer: Trainer) -> None:
        if trainer.global_step > self.saved_step:
            self.save_checkpoint(trainer)

    def save_checkpoint(self, trainer: Trainer) -> None:
        sums = [parameter.detach().sum() for parameter in trainer.lightning_module.parameters()]
        if not torch.stack(sums).isfinite().all():
            raise DivergenceError(trainer.global_step)
        trainer.save_checkpoint(self.path, weights_only=False)  # Includes the optimizer state.
        raise_on_all_ranks(cast(AtomicCheckpointIO, trainer.strategy.checkpoint_io).error_message)
        self.saved_step, self.save_time = trainer.global_step, time.monotonic()

    def exit_if_signaled(self, trainer: Trainer) -> None:
        signal_number = self.signal_handler.signal_number
        if not trainer.strategy.reduce_boolean_decision(bool(signal_number), all=False):
            return
        if trainer.is_global_zero:
            log_info(
                f"Stopped and saved at {self.step_label} {trainer.global_step} of "
                f"{self.total_steps}. To continue, repeat the command, or train with --resume "
                f"{self.path.parent}"
            )
        sys.exit(128 + max(distributed.all_gather(signal_number)))


class ClassifierCheckpoint(PeriodicCheckpoint):
    """Writes classifier.ckpt, also at the end of the stage.

    It does not save after each epoch, because a classifier epoch can take less time than a save.
    """

    step_label = "classifier step"

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save_if_changed(trainer)
        self.exit_if_signaled(trainer)


def raise_on_all_ranks(error_message: str | None) -> None:
    """If any rank passes a message, raise `InputError` on every rank. All ranks must call this."""
    if first_message := next(filter(None, distributed.all_gather(error_message)), None):
        raise InputError(first_message)
