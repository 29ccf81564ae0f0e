"""Derives the epoch, batch index and validation times from the step, and keeps Lightning on them.

Exact resume depends on this: the optimizer step alone determines the position in the data. This
module uses Lightning's internals, which is why pyproject.toml pins its minor version.
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Self, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from fusevqa.errors import InputError
from fusevqa.training.config import TrainerOptions
from fusevqa.training.data_module import ImageBatchSampler
from fusevqa.training.optim import STEP_AFTER_VALIDATION

_METRICS_KEY = "callback_metrics"


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The length of a training stage. Batch counts are per process."""

    batches_per_epoch: int
    max_epochs: int | None
    max_steps: int = -1
    accumulate_grad_batches: int = 1
    val_check_interval: int | float | None = None
    check_val_every_n_epoch: int | None = None
    """None for a stage without validation."""

    @classmethod
    def from_options(cls, options: TrainerOptions, batches_per_epoch: int) -> Self:
        """Build the schedule of the decoder stage from resolved options."""
        interval = options.val_check_interval
        if isinstance(interval, int) and interval > batches_per_epoch:
            raise InputError(
                f"--trainer.val_check_interval is {interval}, but an epoch has {batches_per_epoch} "
                "batches. Lower it, or use --trainer.check_val_every_n_epoch."
            )
        return cls(
            batches_per_epoch=batches_per_epoch,
            max_epochs=cast(int | None, options.max_epochs),
            max_steps=options.max_steps,
            accumulate_grad_batches=options.accumulate_grad_batches,
            val_check_interval=interval,
            check_val_every_n_epoch=options.check_val_every_n_epoch,
        )

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.batches_per_epoch / self.accumulate_grad_batches)

    @property
    def total_steps(self) -> int:
        limits = (self.max_epochs or 0) * self.steps_per_epoch, self.max_steps
        return min(limit for limit in limits if limit > 0)

    @property
    def total_epochs(self) -> int:
        return math.ceil(self.total_steps / self.steps_per_epoch)

    @property
    def batches_per_validation(self) -> int:
        """Rounded up to whole steps, because partly accumulated gradients cannot be saved."""
        interval = self.val_check_interval or 1.0
        if isinstance(interval, float):
            interval = max(int(interval * self.batches_per_epoch), 1)
        step_count = math.ceil(interval / self.accumulate_grad_batches)
        return min(step_count * self.accumulate_grad_batches, self.batches_per_epoch)

    def validates_after(self, step: int) -> bool:
        if step == 0 or self.check_val_every_n_epoch is None:
            return False
        epoch, step_index = divmod(step - 1, self.steps_per_epoch)
        batch_count = min((step_index + 1) * self.accumulate_grad_batches, self.batches_per_epoch)
        is_validation_epoch = (epoch + 1) % self.check_val_every_n_epoch == 0
        is_due = is_validation_epoch and batch_count % self.batches_per_validation == 0
        return is_due or step == self.total_steps

    def get_position(self, step: int) -> tuple[int, int]:
        """Return `(epoch, completed batches in that epoch)` for a checkpoint of `step`.

        A checkpoint precedes its validation, so an epoch that ends in one is still in progress.
        """
        epoch, steps_in_epoch = divmod(step, self.steps_per_epoch)
        if not steps_in_epoch and self.validates_after(step):
            return epoch - 1, self.batches_per_epoch
        return epoch, steps_in_epoch * self.accumulate_grad_batches


def fast_forward(
    trainer: Trainer, sampler: ImageBatchSampler, schedule: Schedule, step: int
) -> None:
    """Set the sampler, and the loop counters of a new trainer, to their values after `step`.

    The counters in a Lightning checkpoint depend on the hook that saved it, and Lightning resumes
    differently from each. These always mean "between two batches", or "in the validation that
    follows a batch".
    """
    epoch, batch_count = schedule.get_position(step)
    sampler.set_epoch(epoch, batch_count)
    if step == 0:
        return
    state = trainer.fit_loop.state_dict()
    batch_progress = state["epoch_loop.batch_progress"]
    step_progress = state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    for counters, count in (
        (batch_progress["current"], batch_count),
        (batch_progress["total"], epoch * schedule.batches_per_epoch + batch_count),
        (step_progress["total"], step),
    ):
        counters.update(dict.fromkeys(counters, count))
    started = epoch + (batch_count > 0)
    for counters in state["epoch_progress"].values():
        counters.update(ready=started, started=started, processed=epoch, completed=epoch)
    if schedule.validates_after(step):
        state["epoch_loop.val_loop.batch_progress"]["total"].update(ready=1, started=1)
    trainer.fit_loop.load_state_dict(state)


class SyncLoggingStep(Callback):
    """Sets Lightning's logging step to `global_step`. Lightning estimates it after a resume."""

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


class LoopControl(Callback):
    """Stops at `total_steps`, validates the final weights, and steps plateau schedulers."""

    def __init__(self, total_steps: int, is_extended: bool = False) -> None:
        """`is_extended` is true if a resumed run has more steps than its checkpoint planned."""
        self.total_steps = total_steps
        self.is_extended = is_extended
        self.saved_metrics: dict[str, Tensor] = {}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # A callback may monitor a training metric in the validation that a resume starts with.
        checkpoint[_METRICS_KEY] = dict(trainer.callback_metrics)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.saved_metrics = checkpoint.get(_METRICS_KEY, {})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for name, value in self.saved_metrics.items():
            trainer.callback_metrics[name] = value.to(pl_module.device)
        for config in trainer.lr_scheduler_configs:
            if self.is_extended and isinstance(config.scheduler, LambdaLR):
                # Recompute the restored learning rates, which come from the shorter schedule.
                config.scheduler.last_epoch -= 1
                with warnings.catch_warnings(action="ignore"):  # No `optimizer.step()` precedes it.
                    config.scheduler.step()
        if trainer.global_step == self.total_steps:  # Only the final validation remains.
            _force_validation(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop |= trainer.global_step >= self.total_steps
        if trainer.should_stop:
            _force_validation(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= trainer.global_step >= self.total_steps
        for config in trainer.lr_scheduler_configs:
            if config.frequency != STEP_AFTER_VALIDATION:
                continue
            if (value := trainer.callback_metrics.get(str(config.monitor))) is None:
                raise InputError(
                    f"--lr_scheduler monitors {config.monitor}, which has not been logged. Set its "
                    f"`monitor` to one of: {', '.join(trainer.callback_metrics)}."
                )
            scheduler = cast(ReduceLROnPlateau, config.scheduler)
            scheduler.step(trainer.strategy.reduce(value.clone()).item())


def _force_validation(trainer: Trainer) -> None:
    """Validate after the current batch, wherever it is in the epoch."""
    trainer.check_val_every_n_epoch = trainer.val_check_batch = 1
