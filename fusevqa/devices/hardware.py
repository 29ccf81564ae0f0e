"""Selects the device, precision and worker count, and configures PyTorch's backends for them."""

import ctypes
import os
import platform
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import psutil
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from fusevqa.devices import distributed, process
from fusevqa.devices.options import DeviceOptions
from fusevqa.errors import InputError, summarize_error

Precision = Literal["bf16-mixed", "16-mixed", "32-true"]

MAX_WORKERS = 16
_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16, "32-true": torch.float32}
_PRECISION_ALIASES: dict[str, Precision] = {
    **dict.fromkeys(["bf16-mixed", "bf16"], "bf16-mixed"),
    **dict.fromkeys(["16-mixed", "16", "fp16"], "16-mixed"),
    **dict.fromkeys(["32-true", "32", "fp32"], "32-true"),
}
_CPU_HINT = "or set --trainer.accelerator to cpu."
_DRIVER_HINT = f"Update the NVIDIA driver to one that supports that CUDA version, {_CPU_HINT}"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # `mallopt` parameters from glibc's malloc.h


@dataclass(frozen=True)
class Hardware:
    """The resolved device settings of one process."""

    device: torch.device
    precision: Precision
    num_workers: int
    fast_paths: bool = True

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def numerics_key(self) -> str:
        """The settings that affect floating-point results, for use in cache keys."""
        return f"{self.device.type} {self._mode}"

    @property
    def _mode(self) -> str:
        return self.precision if self.fast_paths else f"{self.precision}, no fast paths"

    @property
    def total_memory_bytes(self) -> int:
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        physical_bytes = int(psutil.virtual_memory().total)
        with suppress(OSError, ValueError):  # A container's cgroup limit may be lower.
            return min(physical_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return physical_bytes

    def to_device[Inputs](self, inputs: Inputs) -> Inputs:
        """Copy every tensor in the nested collection `inputs` to the device, without blocking."""
        move_tensor = partial(torch.Tensor.to, device=self.device, non_blocking=True)
        return cast(Inputs, apply_to_collection(inputs, torch.Tensor, move_tensor))

    def autocast(self, cache_enabled: bool | None = None) -> torch.autocast:
        enabled = self.precision != "32-true"
        dtype = self.dtype if enabled else None
        return torch.autocast(self.device.type, dtype, enabled, cache_enabled)

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)}, {self._mode}"
        return f"CPU with {torch.get_num_threads()} threads, {self._mode}"


def select_hardware(options: DeviceOptions, num_workers: int | None = None) -> Hardware:
    """Resolve `options` for this process. The `cuda` device has no index: Lightning sets it."""
    use_gpu = options.accelerator != "cpu" and _detect_gpus(options.devices)
    if options.accelerator in ("gpu", "cuda") and not use_gpu:
        raise InputError("PyTorch sees no CUDA GPU. Set --trainer.accelerator to auto or cpu.")
    if use_gpu:
        _require_gpu_per_process(options)
    precision = _select_precision(options.precision, use_gpu)
    if num_workers is None:
        # On a CPU the model occupies every core, and image decoding is a small part of the work.
        num_workers = min(count_cores_per_process(options) - 1, MAX_WORKERS) if use_gpu else 0
    device = torch.device("cuda" if use_gpu else "cpu")
    return Hardware(device, precision, num_workers, options.fast_paths)


def count_available_cores() -> int:
    """Count the cores in the affinity mask, which a cluster scheduler usually restricts."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_cores_per_process(options: DeviceOptions) -> int:
    core_count = count_available_cores()
    if distributed.has_exclusive_cores(options, core_count):
        return core_count
    return max(core_count // options.devices, 1)


def _select_precision(requested: str | int, use_gpu: bool) -> Precision:
    if requested == "auto":
        # Emulated bf16 runs on most hardware but is slower than fp32, so require native support.
        if use_gpu:
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return "bf16-mixed" if has_bf16 else "16-mixed"
        features = torch.cpu.get_capabilities()
        # If a hypervisor hides a recent Xeon's AMX, its AVX-512 bf16 is slower than its fp32.
        is_recent_xeon = "Intel" in features.get("cpu_name", "") and features.get("avx512_fp16")
        has_bf16 = features.get("amx_bf16") or (features.get("avx512_bf16") and not is_recent_xeon)
        return "bf16-mixed" if has_bf16 else "32-true"
    precision = _PRECISION_ALIASES.get(str(requested))
    if precision is None:
        raise InputError(
            f"Unknown precision {requested}. Set --trainer.precision to auto, {', '.join(_DTYPES)}."
        )
    return precision


def _detect_gpus(device_count: int) -> bool:
    """Return whether a GPU is visible. Raise if any of the first `device_count` is unusable."""
    failure = f"This PyTorch, built for CUDA {torch.version.cuda}, cannot initialize the GPU"
    # PyTorch's warnings either duplicate the errors below or report that there is no GPU.
    with warnings.catch_warnings(action="ignore"):
        # This count comes from NVML, which works with any driver but omits MIG instances.
        gpu_count = torch.cuda.device_count()
        if not torch.cuda.is_available():
            is_mig = os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-")
            if gpu_count or (is_mig and torch.version.cuda):
                raise InputError(f"{failure}: the driver is too old or not loaded. {_DRIVER_HINT}")
            return False
        try:  # After Lightning is imported, `is_available` also queries only NVML.
            for index in range(min(gpu_count, device_count)):
                _require_supported_architecture(index)
        except RuntimeError as error:
            cause = summarize_error(error).split(". ")[0]
            raise InputError(f"{failure}: {cause}. {_DRIVER_HINT}") from error
    return True


def _require_supported_architecture(gpu_index: int) -> None:
    """Check that the PyTorch build has kernels for the GPU's compute capability.

    Binary code (sm_XY) runs on later GPUs of the same major version; PTX (compute_XY) on all later.
    """
    matches = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    targets = [(kind, (int(major), int(minor))) for kind, major, minor in matches]
    if not targets:  # ROCm uses other architecture names.
        return
    capability = torch.cuda.get_device_capability(gpu_index)
    for kind, target in targets:
        if target <= capability and (kind == "compute" or target[0] == capability[0]):
            return
    minimum = min(target for _, target in targets)
    if capability > minimum:
        hint = "Upgrade PyTorch to a build that supports it"
    else:
        hint = f"Use a GPU of compute capability {minimum[0]}.{minimum[1]} or later"
    raise InputError(
        f"This PyTorch has no kernels for the {torch.cuda.get_device_name(gpu_index)} (compute "
        f"capability {capability[0]}.{capability[1]}). {hint}, {_CPU_HINT}"
    )


def _require_gpu_per_process(options: DeviceOptions) -> None:
    gpu_count = torch.cuda.device_count()
    if options.devices <= max(gpu_count, 1):  # The count is 0 on a MIG instance.
        return
    if not (gpu_count == 1 and distributed.has_exclusive_gpu(options)):
        raise InputError(
            f"PyTorch sees {gpu_count} GPUs, but --trainer.devices is {options.devices}. Lower it, "
            "or allocate one GPU per process."
        )


def configure_backends(hardware: Hardware) -> None:
    """Apply the process-wide allocator, oneDNN and cuDNN settings for `hardware`."""
    if hardware.device.type == "cpu":
        if hardware.fast_paths and process.is_cli_process():  # Both settings are irreversible.
            _configure_glibc_malloc()
            _limit_onednn_cache()
        return
    cuda = torch.backends.cuda
    process.register_restore(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
    # cuDNN attention builds an execution plan per input shape, and batch shapes vary constantly.
    cuda.enable_cudnn_sdp(False)
    if hardware.precision == "32-true":
        _disable_tf32_convolutions()


def _disable_tf32_convolutions() -> None:
    """By default cuDNN runs fp32 convolutions in TF32, with kernels that depend on the batch size.

    Reading the legacy `allow_tf32` raises if it disagrees with an operator's `fp32_precision`, so
    this never reads it and sets all three consistently.
    """
    cudnn: Any = torch.backends.cudnn
    operators = cudnn.conv, cudnn.rnn
    for operator in operators:
        process.register_restore(setattr, operator, "fp32_precision", operator.fp32_precision)
    process.register_restore(setattr, cudnn, "allow_tf32", cudnn.conv.fp32_precision == "tf32")
    cudnn.allow_tf32 = False
    for operator in operators:
        operator.fp32_precision = "ieee"


def _configure_glibc_malloc() -> None:
    """Make glibc reuse freed memory instead of returning it to the kernel.

    By default each large tensor is a new mmap, and page faults take up to a third of a CPU step.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def _limit_onednn_cache() -> None:
    """Reduce oneDNN's kernel cache from 1,024 input shapes to 32, enough for one backbone.

    Batch shapes vary constantly, and each cached kernel fragments the heap, which then grows by
    gigabytes per epoch. Both variables are read at the first bf16 matrix multiplication.
    """
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")
