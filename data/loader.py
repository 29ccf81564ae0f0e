"""A `DataLoader` that maps a function over items. The only data module that imports PyTorch."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset

from fusevqa.devices.hardware import Hardware

# Inference batch sizes for a base-size encoder, by device type. A CPU is fastest while the
# activations fit in its cache.
IMAGE_ENCODER_BATCH_SIZES = {"cpu": 8, "cuda": 128}
TEXT_ENCODER_BATCH_SIZES = {"cpu": 32, "cuda": 512}


class _IdentityDataset(Dataset[Any]):
    """Passes the sampler's items through to `collate_fn`, which does the work."""

    def __getitem__(self, key: Any) -> Any:
        return key


def make_loader[Item, Prepared](
    items: Iterable[Item],
    prepare: Callable[[Item], Prepared],
    hardware: Hardware,
    *,
    persistent_workers: bool = False,
) -> DataLoader[Prepared]:
    """Call `make_worker_loader` with the worker count and memory pinning that suit `hardware`."""
    return make_worker_loader(
        items,
        prepare,
        hardware.num_workers,
        pin_memory=hardware.device.type == "cuda",
        persistent_workers=persistent_workers,
    )


def make_worker_loader[Item, Prepared](
    items: Iterable[Item],
    prepare: Callable[[Item], Prepared],
    num_workers: int,
    *,
    pin_memory: bool = False,
    persistent_workers: bool = False,
) -> DataLoader[Prepared]:
    """Return a loader that yields `prepare(item)` for each item, in order."""
    return DataLoader(
        _IdentityDataset(),
        batch_size=None,
        sampler=items,
        collate_fn=cast(Any, prepare),
        num_workers=num_workers,
        multiprocessing_context=get_start_method(num_workers),
        persistent_workers=persistent_workers and num_workers > 0,
        worker_init_fn=_configure_worker_signals,
        pin_memory=pin_memory,
        # Otherwise each `iter(loader)` would advance the global RNG, and so change dropout masks.
        generator=torch.Generator(),
    )


def get_start_method(num_workers: int) -> str | None:
    """Return "fork" where it is safe, or None for the default.

    Other start methods repeat the imports, and pickle the caches and tokenizers. "fork" is not the
    default from Python 3.14 on, nor in a spawned process.
    """
    return "fork" if num_workers and sys.platform == "linux" else None


def _configure_worker_signals(worker_id: int) -> None:
    """Ignore signals sent to the process group, since the parent needs its workers to checkpoint.

    A SIGTERM from the parent still ends the worker, since `multiprocessing` sends one at exit.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        parent_pid = os.getppid()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def wait_for_parent_sigterm() -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent_pid:
                pass
            os._exit(0)

        threading.Thread(target=wait_for_parent_sigterm, daemon=True).start()
