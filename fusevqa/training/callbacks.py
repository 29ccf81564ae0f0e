"""Callbacks of the training loop: random state, gradient checks and training metrics."""

import random
import time
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from fusevqa.console import create_progress_bar
from fusevqa.devices import distributed
from fusevqa.errors import InputError, format_truncated_list
from fusevqa.models.fusion.serialization.serializer import require_unchanged_layers
from fusevqa.training.data_module import PreparedBatch
from fusevqa.training.loggers import CLASSIFIER_PREFIX
from fusevqa.training.modules import FusionModule
from fusevqa.training.optim import NO_DECAY_SUFFIX

_TRAINABLE_KEY = "trainable_weights"
_RANK_SEED_STRIDE = 1_000_003


class DivergenceError(InputError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged by step {step}: the loss or the weights are not finite. Saved "
            "checkpoints are intact. Start a new run with lower learning rates, or with "
            "--trainer.precision 32-true."
        )


def seed_generators(seed: int) -> None:
    """Seed PyTorch, and also Python and NumPy, which a custom model may use."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


class RandomState(Callback):
    """Saves and restores the random generators of every rank, which Lightning does not do.

    Checkpoints store a callback's state under its class name, so do not rename this class.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.states_by_rank: list[dict[str, Any]] = []

    def state_dict(self) -> dict[str, Any]:
        algorithm, keys, *numpy_counters = np.random.get_state()
        state = {
            "cpu": torch.get_rng_state(),
            "python": random.getstate(),
            # As a list, because `weights_only` loading rejects NumPy arrays.
            "numpy": (algorithm, np.asarray(keys).tolist(), *numpy_counters),
        }
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
        return {"ranks": distributed.all_gather(state)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.states_by_rank = state_dict["ranks"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # All ranks initialize the weights from one seed, but need different dropout masks.
        if trainer.global_rank > 0:
            seed_generators(self.seed + _RANK_SEED_STRIDE * trainer.global_rank)
        self._restore_generators(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_generators(trainer)  # A finished stage skips `on_train_start`.

    def _restore_generators(self, trainer: Trainer) -> None:
        if not self.states_by_rank:
            return
        state, self.states_by_rank = self.states_by_rank[trainer.global_rank], []
        torch.set_rng_state(state["cpu"])
        if "python" in state:  # Release 0.1.0 saved only PyTorch's generators.
            random.setstate(state["python"])
            np.random.set_state(state["numpy"])
        if "cuda" in state and trainer.strategy.root_device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda"])


class RequireGradients(Callback):
    """Raises if a trainable parameter is missing from the optimizer or receives no gradient.

    The check runs at the first step, and again whenever a parameter has been unfrozen. The callback
    also checkpoints `requires_grad`, so that parameters that were unfrozen stay so after a resume.
    """

    def __init__(self) -> None:
        self.frozen_parameters: list[nn.Parameter] | None = None
        """As of the previous check. None before the first check."""
        self.saved_trainable_names: set[str] = set()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_TRAINABLE_KEY] = [
            name for name, parameter in pl_module.named_parameters() if parameter.requires_grad
        ]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.saved_trainable_names = set(checkpoint.get(_TRAINABLE_KEY, ()))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        parameters = dict(pl_module.named_parameters())
        # If transformers has renamed layers since the save, the options decide what is trained.
        if self.saved_trainable_names and self.saved_trainable_names <= parameters.keys():
            for name, parameter in parameters.items():
                parameter.requires_grad_(name in self.saved_trainable_names)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        frozen = self.frozen_parameters
        if frozen is None or any(parameter.requires_grad for parameter in frozen):
            self.frozen_parameters = [
                parameter for parameter in pl_module.parameters() if not parameter.requires_grad
            ]
            self._check_parameters(trainer, cast(FusionModule, pl_module))

    def _check_parameters(self, trainer: Trainer, module: FusionModule) -> None:
        require_unchanged_layers(module.model.constructed_layers, module.model)
        trainable = {
            name.removeprefix("model."): parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        optimized_ids = {
            id(parameter)
            for optimizer in trainer.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        if missing := [name for name in trainable if id(trainable[name]) not in optimized_ids]:
            raise InputError(
                f"The optimizer does not have the trainable {format_truncated_list(missing)}. Add "
                "them in `configure_optimizers` or with Lightning's BaseFinetuning, or freeze them."
            )
        unused = [name for name, parameter in trainable.items() if parameter.grad is None]
        if unused := max(distributed.all_gather(unused), key=len):
            raise InputError(
                f"The trainable {format_truncated_list(unused)} got no gradient in their first "
                "step. Use them in the loss, or freeze them with `requires_grad_(False)`."
            )


class TrainingCurves(Callback):
    """Logs the loss, the learning rates and the throughput, and shows a progress bar.

    The loss is the mean over the questions of all ranks in the window since the previous log entry.
    The host synchronizes with the device only when it logs or saves.

    Checkpoints store a callback's state under its class name, so do not rename this class.
    """

    description = "Training"
    loss_sum: Tensor | float

    def __init__(self, total_steps: int, show_progress: bool) -> None:
        self.total_steps = total_steps
        self.show_progress = show_progress
        self.learning_rates: dict[str, float] = {}
        self.bar = create_progress_bar(self.description, 0, " steps", disable=True)
        self._reset_window()

    def build_metrics(self, loss: float, throughput: float, epoch: int) -> dict[str, float]:
        return {
            "train/loss": loss,
            "train/questions_per_second": throughput,
            **{f"learning_rate/{part}": lr for part, lr in self.learning_rates.items()},
            "epoch": float(epoch),
        }

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step = trainer.global_step
        is_hidden = not (self.show_progress and trainer.is_global_zero)
        self.bar = create_progress_bar(
            self.description, self.total_steps, " steps", initial=self.step, disable=is_hidden
        )
        self.window_start_time = time.perf_counter()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        self.learning_rates = {
            group.get("name", str(index)).removesuffix(NO_DECAY_SUFFIX): group["lr"]
            for index, group in enumerate(optimizer.param_groups)
        }

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: PreparedBatch,
        batch_idx: int,
    ) -> None:
        if outputs and (question_count := len(batch.rows)):
            # Lightning has divided the loss by `accumulate_grad_batches`.
            self.loss_sum += outputs["loss"] * (trainer.accumulate_grad_batches * question_count)
            self.question_count += question_count
            self.timed_question_count += question_count
        if trainer.global_step == self.step and not trainer.should_stop:
            return  # Gradients are still accumulating.
        self.step = trainer.global_step
        if self.step % trainer.log_every_n_steps == 0 or trainer.should_stop:  # type: ignore[attr-defined]
            self._log_window(pl_module)
        self.bar.update()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.validation_start_time = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.window_start_time += time.perf_counter() - self.validation_start_time

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self.bar.close()

    def state_dict(self) -> dict[str, Any]:
        return {"windows": self._gather_windows()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loss_sum, self.question_count, _ = state_dict["windows"][distributed.get_rank()]

    def _gather_windows(self) -> list[tuple[float, int, int]]:
        """Return each rank's sums. Every save calls this, so a non-finite loss prevents a save."""
        window = float(self.loss_sum), self.question_count, self.timed_question_count
        windows = distributed.all_gather(window)
        if not np.isfinite(windows).all():
            raise DivergenceError(self.step)
        return windows

    def _log_window(self, module: LightningModule) -> None:
        loss_sum, question_count, timed_count = np.sum(self._gather_windows(), axis=0).tolist()
        loss = loss_sum / max(question_count, 1)
        throughput = timed_count / (time.perf_counter() - self.window_start_time)
        epoch = module.current_epoch
        # "step" sets the x-axis to the completed steps, as in checkpoints and validations.json.
        module.log_dict(self.build_metrics(loss, throughput, epoch) | {"step": float(self.step)})
        status = f"epoch {epoch + 1}, loss {loss:.3f}, {throughput:,.1f} questions/s"
        self.bar.set_postfix_str(status, refresh=False)
        self._reset_window()

    def _reset_window(self) -> None:
        self.loss_sum = 0.0
        self.question_count = 0
        self.timed_question_count = 0  # Excludes questions from before a resume.
        self.window_start_time = time.perf_counter()


class ClassifierCurves(TrainingCurves):
    description = "Training the answer classifier"

    def build_metrics(self, loss: float, throughput: float, epoch: int) -> dict[str, float]:
        (lr,) = self.learning_rates.values()
        metrics = {"loss": loss, "questions_per_second": throughput, "learning_rate": lr}
        return {CLASSIFIER_PREFIX + name: value for name, value in metrics.items()}
