"""Configures how Lightning's Trainer and Fabric spawn processes or join a launcher's."""

import os
import warnings
from typing import Any

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from fusevqa.devices import distributed
from fusevqa.devices.hardware import Hardware, count_cores_per_process
from fusevqa.devices.options import DeviceOptions
from fusevqa.errors import InputError, summarize_error


class _NodePerTaskEnvironment(SLURMEnvironment):
    """Presents each SLURM task as a node with one device.

    Lightning uses the local rank as the device index, but these tasks see only device 0.
    """

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.global_rank()

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Do nothing: `_detect_cluster_environment` validates the real device and node counts."""

    @staticmethod
    def _validate_srun_variables() -> None:
        """Allow --ntasks without --ntasks-per-node, since task placement does not matter here."""


def configure_launch(options: DeviceOptions, hardware: Hardware) -> dict[str, Any]:
    """Prepare this process for Lightning, and return keyword arguments for Trainer or Fabric."""
    try:
        environment = _detect_cluster_environment(options, hardware)
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"{summarize_error(error)}. Make --trainer.devices (per node) and --trainer.num_nodes "
            "match the job."
        ) from error
    distributed.enable_collectives()
    is_node_per_task = isinstance(environment, _NodePerTaskEnvironment)
    if hardware.device.type == "cpu":
        _ignore_gpus()
    elif is_node_per_task and options.devices > 1:
        # SLURM isolates the tasks' GPUs from each other, so NCCL's peer-to-peer transports fail
        # with "invalid device ordinal". Fall back to host shared memory.
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    if distributed.is_launched_by_srun(options) and "OMP_NUM_THREADS" not in os.environ:
        # Lightning would divide the cores by the device count even when they are not shared.
        thread_count = count_cores_per_process(options)
        torch.set_num_threads(thread_count)
        os.environ["OMP_NUM_THREADS"] = str(thread_count)
    return {
        "accelerator": hardware.device.type,
        "devices": 1 if is_node_per_task else options.devices,
        "num_nodes": options.world_size if is_node_per_task else options.num_nodes,
        "plugins": [environment],
    }


def _detect_cluster_environment(options: DeviceOptions, hardware: Hardware) -> ClusterEnvironment:
    environment: ClusterEnvironment
    if TorchElasticEnvironment.detect():
        environment = TorchElasticEnvironment()
    elif distributed.is_launched_by_srun(options):
        has_single_device = hardware.device.type == "cpu" or torch.cuda.device_count() == 1
        environment = _NodePerTaskEnvironment() if has_single_device else SLURMEnvironment()
    elif options.num_nodes > 1 and "MASTER_ADDR" not in os.environ:
        raise ValueError("Multiple nodes must be launched by torchrun or srun")
    else:
        return LightningEnvironment()
    if (world_size := environment.world_size()) != options.world_size:
        raise ValueError(f"The job has {world_size} processes, not {options.world_size}")
    if isinstance(environment, SLURMEnvironment):
        SLURMEnvironment.validate_settings(environment, options.devices, options.num_nodes)
    return environment


def _ignore_gpus() -> None:
    """Keep unusable GPUs from failing a CPU run. Must be called after Lightning is imported.

    Importing Lightning makes `torch.cuda.is_available` query only NVML. Lightning then reads the
    CUDA RNG state regardless of the accelerator, which raises if the driver is too old.
    """
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    for pattern in (
        "CUDA initialization",
        "GPU available but not used",
        r"\s*Found GPU\d",
        r"\s*.* is not compatible with the current PyTorch",
    ):
        warnings.filterwarnings("ignore", pattern)
