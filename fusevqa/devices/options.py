"""Device options shared by training, evaluation and inference."""

from dataclasses import dataclass
from typing import Literal

from fusevqa.errors import require_flag_in_range


@dataclass(kw_only=True)
class SingleDeviceOptions:
    """Device and precision."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    """Device type. auto selects CUDA if a GPU is visible."""
    precision: str | int = "auto"
    """bf16-mixed, 16-mixed, 32-true, or auto for the fastest that the hardware supports."""
    fast_paths: bool = True
    """false runs each model's reference implementation and disables the encoder feature cache."""


@dataclass(kw_only=True)
class DeviceOptions(SingleDeviceOptions):
    """Devices and precision, named as in Lightning's Trainer."""

    devices: int = 1
    """Number of GPUs, or CPU processes, per node. --data.batch_size is per device."""
    num_nodes: int = 1
    """Number of machines. More than one requires torchrun or SLURM."""

    def __post_init__(self) -> None:
        require_flag_in_range("trainer.devices", self.devices, 1)
        require_flag_in_range("trainer.num_nodes", self.num_nodes, 1)

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes
