"""Process-wide settings: permanent in a CLI process, and restored after each Python API call."""

import atexit
import gc
import io
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

_VERBOSITY_VARIABLE = "TRANSFORMERS_VERBOSITY"
_GC_THRESHOLD = 200_000
_BUFFERED_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_LIGHTNING_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.pytorch.accelerators.cuda",
    "lightning.fabric.utilities.rank_zero",
    "lightning.fabric.utilities.distributed",
)
_IGNORED_WARNINGS = (
    # GPU images often have a transformers version that supports only the deprecated names.
    "`(past_key_values|gradient_checkpointing_enable)` is deprecated",
    ".*does not have many workers",
    ".*smaller than the logging interval",  # The interval counts steps across epochs.
    "Checkpoint directory .* exists and is not empty",  # Expected when resuming.
    "Be aware that when using `ckpt_path`",  # Checkpoints of older releases have other callbacks.
    r".*module\(s\) in eval mode at the start of training",  # Expected for frozen backbones.
    ".*your dataloader is not resumable",  # The sampler restores the position.
    "Grad strides do not match",  # Only on dimensions of size 1.
    r"Detected call of `lr_scheduler.step\(\)` before",  # fp16 skips steps that overflow.
    ".*LeafSpec.* is deprecated",
    ".*`srun` command is available",
)

_is_cli_process = False
_active_scope_count = 0
_restore_callbacks = ExitStack()
_scope_lock = threading.Lock()


def configure_cli_process() -> None:
    """Allow irreversible settings, and silence library messages that the user cannot act on."""
    global _is_cli_process
    _is_cli_process = True
    # Imports and tokenizers allocate millions of long-lived objects, which each collection scans.
    gc.set_threshold(_GC_THRESHOLD)
    _silence_transformers()
    for name in _LIGHTNING_LOGGERS:
        # Use a filter, because importing Lightning resets the log levels.
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.WARNING)
    for pattern in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", pattern)


def is_cli_process() -> bool:
    return _is_cli_process


@contextmanager
def defer_scipy_import() -> Iterator[None]:
    """In a CLI process, make transformers import SciPy, for its detection losses, on first use.

    Wrap only imports of fusevqa's modules: the filter also makes an explicit `lazy import` eager.
    """
    with ExitStack() as stack:
        if sys.version_info >= (3, 15) and _is_cli_process:
            stack.callback(sys.set_lazy_imports_filter, sys.get_lazy_imports_filter())
            stack.callback(sys.set_lazy_imports, sys.get_lazy_imports())
            sys.set_lazy_imports_filter(_is_scipy_import_by_transformers)
            sys.set_lazy_imports("all")
        yield


def _is_scipy_import_by_transformers(importer: str | None, name: str, _fromlist: object) -> bool:
    return (importer or "").startswith("transformers.") and name.partition(".")[0] == "scipy"


@contextmanager
def skip_teardown_on_success() -> Iterator[None]:
    """Unless the block raises, exit without freeing each object, which takes about a second.

    The interpreter still joins threads, and runs the `atexit` handlers that the block registers.
    """
    atexit.register(_flush_files_and_exit)  # Handlers run in reverse order of registration.
    try:
        yield
    except BaseException:
        atexit.unregister(_flush_files_and_exit)
        raise


def _flush_files_and_exit() -> None:
    """Flush every open file, since a custom class may rely on teardown to close its own."""
    with suppress(OSError):  # Fall back to teardown, which reports the failure.
        for candidate in gc.get_objects():
            if type(candidate) in _BUFFERED_FILE_TYPES:
                with suppress(ValueError):  # The file is closed or detached.
                    candidate.flush()
        os._exit(0)


@contextmanager
def scoped_process_settings() -> Iterator[None]:
    """Silence transformers, and run the `register_restore` callbacks on exit.

    Scopes may nest or overlap across threads. The callbacks run when the last scope exits.
    """
    global _active_scope_count
    with _scope_lock:
        _active_scope_count += 1
        if _active_scope_count == 1 and not _is_cli_process:
            _silence_transformers()
    try:
        yield
    finally:
        with _scope_lock:
            _active_scope_count -= 1
            if not _active_scope_count:
                _restore_callbacks.close()


def register_restore(callback: Callable[..., object], *args: object) -> None:
    """Call `callback(*args)` when `scoped_process_settings` exits. No-op outside a scope."""
    if _active_scope_count:
        _restore_callbacks.callback(callback, *args)


def _silence_transformers() -> None:
    """Set both the environment variable, which is read at import, and the logger's level."""
    if _VERBOSITY_VARIABLE in os.environ:
        return
    logger = logging.getLogger("transformers")
    previous_level = logger.level if "transformers" in sys.modules else logging.WARNING
    register_restore(logger.setLevel, previous_level)
    register_restore(os.environ.pop, _VERBOSITY_VARIABLE, None)
    os.environ[_VERBOSITY_VARIABLE] = "error"
    logger.setLevel(logging.ERROR)
