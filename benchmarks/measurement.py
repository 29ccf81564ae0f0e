"""Timing, peak memory and process isolation, shared by all benchmarks."""

import contextlib
import io
import multiprocessing
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

_PRELOADED_MODULES = ["fusevqa.training.train", "fusevqa.api.evaluation"]


def run_in_subprocess[T](function: Callable[..., T], *args: Any) -> T:
    """Call `function` in a new process, which inherits no memory or allocator settings.

    The fork server preloads fusevqa, so import time is excluded.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    with ProcessPoolExecutor(1, context) as executor:
        return executor.submit(function, *args).result()


@contextlib.contextmanager
def suppress_output() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def read_clock() -> float:
    """Return the time in seconds, after pending CUDA kernels have finished."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(function: Callable[..., Any], *args: Any) -> float:
    start_time = read_clock()
    function(*args)
    return read_clock() - start_time


def time_python_command(*args: object) -> float:
    """Time `python ARGS` in an empty working directory. Exit with its stderr if it fails."""
    with tempfile.TemporaryDirectory() as working_directory:
        command = [sys.executable, *map(str, args)]
        start_time = time.perf_counter()
        process = subprocess.run(command, cwd=working_directory, capture_output=True, text=True)
        elapsed = time.perf_counter() - start_time
    if process.returncode:
        sys.exit(process.stderr)
    return elapsed


def time_fusevqa_command(*args: object, keep_cache: bool = False) -> float:
    """Time `fusevqa ARGS`, after deleting `$FUSEVQA_CACHE` unless `keep_cache` is set.

    Call it only inside `open_workspace`, which points that variable at a temporary directory.
    """
    if not keep_cache:
        shutil.rmtree(os.environ["FUSEVQA_CACHE"], ignore_errors=True)
    return time_python_command("-m", "fusevqa", *args)


def get_peak_rss_gib() -> float:
    """Return the peak resident set size of this process."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**30


def get_peak_memory_gib() -> float:
    """Return the peak reserved GPU memory if CUDA is in use, else the peak resident set size."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved() / 2**30
    return get_peak_rss_gib()


def format_spread(values: Sequence[float]) -> str:
    """Format `values` as "median (min to max)"."""
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def format_ratios(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Format the spread of per-round ratios, which cancel the machine's drift between rounds."""
    pairs = zip(numerators, denominators, strict=True)
    return format_spread([numerator / denominator for numerator, denominator in pairs])
