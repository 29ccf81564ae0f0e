"""Ranks, collective operations and SLURM detection. Importing this does not import PyTorch."""

import os
from collections.abc import Sequence
from typing import Any

from fusevqa.devices.options import DeviceOptions
from fusevqa.errors import InputError

_torch_distributed: Any = None


def enable_collectives() -> None:
    """Start using the default process group.

    Until this is called, any existing group is assumed to be the calling program's and is ignored.
    """
    global _torch_distributed
    from torch import distributed

    _torch_distributed = distributed


def is_initialized() -> bool:
    return (
        _torch_distributed is not None
        and _torch_distributed.is_available()
        and _torch_distributed.is_initialized()
    )


def get_rank() -> int:
    return int(_torch_distributed.get_rank()) if is_initialized() else 0


def get_rank_shard[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Return `items[rank::world_size]`."""
    return items[get_rank() :: _torch_distributed.get_world_size()] if is_initialized() else items


def all_gather[Value](value: Value) -> list[Value]:
    """Return every rank's `value`, in rank order. Blocks until all ranks have called it."""
    if not is_initialized():
        return [value]
    values: list[Any] = [None] * _torch_distributed.get_world_size()
    _torch_distributed.all_gather_object(values, value)
    return values


def require_equal_across_ranks(value: object, description: str) -> None:
    """Check a `value` that each rank read from disk, since nodes may not share a file system."""
    if any(other != value for other in all_gather(value)):
        raise InputError(
            f"The processes do not all see the same {description}. Put the files on a shared file "
            "system, and do not modify them while the job starts."
        )


def is_launched_by_srun(options: DeviceOptions) -> bool:
    """Whether srun started one task per process. A single-task job spawns its own processes."""
    return (
        options.world_size > 1
        and _get_env_int("SLURM_NTASKS", 1) > 1
        and "SLURM_STEP_ID" in os.environ  # sbatch without srun also sets SLURM_NTASKS.
        and "TORCHELASTIC_RUN_ID" not in os.environ
        # Lightning treats these job names as interactive sessions with manually started processes.
        and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")
    )


def has_exclusive_cores(options: DeviceOptions, core_count: int) -> bool:
    """Whether SLURM bound this task to `core_count` cores that no other task shares."""
    node_totals = (
        _get_env_int("SLURM_CPUS_ON_NODE", 0),
        _get_env_int("SLURM_CPUS_PER_TASK", 0) * options.devices,
    )
    return (
        is_launched_by_srun(options)
        and os.environ.get("SLURM_CPU_BIND_TYPE") != "none"
        # An affinity mask that covers the cores of all tasks is shared.
        and not any(0 < total <= core_count for total in node_totals)
    )


def has_exclusive_gpu(options: DeviceOptions) -> bool:
    """Whether the single GPU visible to this SLURM task is assigned to this task alone."""
    if not is_launched_by_srun(options):
        return False
    if "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", ""):
        return True
    has_gpu_per_task = _get_env_int("SLURM_GPUS_ON_NODE", options.devices) >= options.devices
    return has_gpu_per_task and "CUDA_VISIBLE_DEVICES" in os.environ


def _get_env_int(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else default
