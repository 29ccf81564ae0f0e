"""Builds the optimizer and the learning rate scheduler from the options."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.types import LRSchedulerConfigType
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from fusevqa.configuration import get_parameters, import_object, import_subclass, instantiate
from fusevqa.errors import InputError
from fusevqa.models.fusion.config import ALL_ROLES, ModelOptions, OptimizerOptions, SchedulerOptions

VAL_ACCURACY = "val/accuracy"
NO_DECAY_SUFFIX = "_no_decay"
STEP_AFTER_VALIDATION = sys.maxsize
"""A scheduler `frequency` that Lightning never reaches. `LoopControl` steps such a scheduler."""
# The names under which schedulers take the length of the run.
_LENGTH_ARGUMENTS = ("T_max", "total_steps", "total_iters", "num_training_steps")
_TRANSFORMERS_SCHEDULERS = "transformers.optimization"

ParameterGroup = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class OptimizationConfig:
    optimizer: OptimizerOptions
    lr_scheduler: SchedulerOptions
    batch_size: int
    total_steps: int
    total_epochs: int
    precision: str


def group_by_weight_decay(
    name: str, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float
) -> list[ParameterGroup]:
    """Return up to two groups of trainable parameters: matrices, and biases and norms."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    matrices = [parameter for parameter in trainable if parameter.ndim > 1]
    vectors = [parameter for parameter in trainable if parameter.ndim <= 1]
    groups = [
        {"name": name, "params": matrices, "lr": lr, "weight_decay": weight_decay},
        {"name": name + NO_DECAY_SUFFIX, "params": vectors, "lr": lr, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def group_by_model_part(
    module: nn.Module, options: ModelOptions, weight_decay: float
) -> list[ParameterGroup]:
    """Give each backbone its own `lr`. The fusion and any added layers use `fusion.lr`.

    A checkpoint identifies the groups by position, so their order must not change.
    """
    parts: dict[str, list[nn.Parameter]] = {part: [] for part in (*ALL_ROLES, "fusion", "added")}
    for name, parameter in module.named_parameters():
        part = name.removeprefix("model.").partition(".")[0]
        parts.get(part, parts["added"]).append(parameter)
    groups = []
    for part, parameters in parts.items():
        lr = getattr(options, part, options.fusion).lr
        groups += group_by_weight_decay(part, parameters, lr, weight_decay)
    return groups


def build_optimizer(
    groups: list[ParameterGroup], options: OptimizerOptions, precision: str
) -> Optimizer:
    if not groups:
        raise InputError("The model has no trainable parameters. Unfreeze a part, or add a layer.")
    is_fp16 = precision == "16-mixed"
    # A fused kernel unscales fp16 gradients inside its step, which is too late to clip them.
    if not (options.class_path or options.init_args):
        return torch.optim.AdamW(groups, fused=not is_fp16, foreach=is_fp16)
    if is_fp16 and options.init_args.get("fused"):
        raise InputError(
            "A fused optimizer cannot clip gradients in fp16. Remove `fused` from "
            "--optimizer.init_args."
        )
    optimizer_class = import_subclass(
        options.class_path or "AdamW", Optimizer, "--optimizer", ["torch.optim"]
    )
    for group in groups:
        for key in options.init_args:  # An explicit `lr` or `weight_decay` applies to all groups.
            group.pop(key, None)
    optimizer: Optimizer = instantiate(optimizer_class, "--optimizer", groups, **options.init_args)
    return optimizer


def build_scheduler(optimizer: Optimizer, config: OptimizationConfig) -> LRSchedulerConfigType:
    options = config.lr_scheduler
    length = config.total_steps if options.interval == "step" else config.total_epochs
    warmup_length = round(config.optimizer.warmup * length)
    if not options.class_path:
        lr_lambda = partial(compute_lr_factor, warmup_length=warmup_length, length=length)
        return {"scheduler": _SharedLambdaLR(optimizer, lr_lambda), "interval": options.interval}
    factory = _import_scheduler_factory(options.class_path)
    if isinstance(factory, type) and issubclass(factory, ReduceLROnPlateau):
        return _build_plateau_scheduler(factory, optimizer, options.init_args)
    defaults: dict[str, Any] = {
        **dict.fromkeys(_LENGTH_ARGUMENTS, length),
        "num_warmup_steps": warmup_length,
        "max_lr": [group["lr"] for group in optimizer.param_groups],
    }
    default_args = {key: value for key, value in defaults.items() if key in get_parameters(factory)}
    scheduler = instantiate(
        factory, "--lr_scheduler", optimizer, **default_args | options.init_args
    )
    return {"scheduler": scheduler, "interval": options.interval}


def compute_lr_factor(step: int, warmup_length: int, length: int) -> float:
    """Linear warmup, then linear decay. Unlike in transformers, the first factor is not zero."""
    if step < warmup_length:
        return (step + 1) / warmup_length
    return max(length - step, 0) / max(length - warmup_length, 1)


def is_scheduler_extendable(options: SchedulerOptions) -> bool:
    """False for a scheduler class that takes the run's length, and so restores the old length."""
    if not options.class_path:
        return True
    factory = _import_scheduler_factory(options.class_path)
    takes_length = not set(_LENGTH_ARGUMENTS).isdisjoint(get_parameters(factory))
    return not (isinstance(factory, type) and takes_length)


class _SharedLambdaLR(LambdaLR):
    """Applies one function to all groups, including those that `BaseFinetuning` adds later."""

    def get_lr(self) -> list[Any]:
        factor = self.lr_lambdas[0](self.last_epoch)
        groups = self.optimizer.param_groups
        return [group.setdefault("initial_lr", group["lr"]) * factor for group in groups]


def _build_plateau_scheduler(
    scheduler_class: Any, optimizer: Optimizer, user_args: dict[str, Any]
) -> LRSchedulerConfigType:
    monitor = str(user_args.get("monitor", VAL_ACCURACY))
    mode = "max" if monitor.startswith(VAL_ACCURACY) else "min"
    init_args = {"mode": mode, **user_args, "monitor": monitor}
    if "monitor" not in get_parameters(scheduler_class):  # Only LightningCLI's subclass takes it.
        del init_args["monitor"]
    scheduler = instantiate(scheduler_class, "--lr_scheduler", optimizer, **init_args)
    return {"scheduler": scheduler, "monitor": monitor, "frequency": STEP_AFTER_VALIDATION}


def _import_scheduler_factory(class_path: str) -> Any:
    """Import an `LRScheduler` subclass, or one of transformers' `get_*_schedule` functions."""
    modules = ["torch.optim.lr_scheduler", _TRANSFORMERS_SCHEDULERS]
    factory = import_object(class_path, "--lr_scheduler", modules)
    is_from_transformers = getattr(factory, "__module__", None) == _TRANSFORMERS_SCHEDULERS
    if is_from_transformers and not isinstance(factory, type):
        return factory
    return import_subclass(class_path, LRScheduler, "--lr_scheduler", modules)
