"""python -m benchmarks.gpu [STEP ...] [--size tiny]

Run the GPU tests and benchmarks offline, within ten minutes. Each step is stopped at its deadline,
so that later steps still run. Steps named on the command line have no deadline. `--size tiny`
checks the command on any machine.
"""

import argparse
import multiprocessing
import os
import shlex
import signal
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

# Every step is forked from one server that has imported these. None may initialize CUDA.
PRELOADED_MODULES = [
    "benchmarks.epoch",
    "benchmarks.training",
    "fusevqa.api.evaluation",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("vit", "bert", "gpt2", "siglip")),
]
_SHUTDOWN_SECONDS = 3  # For an interrupted step to print its partial results.


class Step(NamedTuple):
    deadline: int
    """Seconds from the start of the command, so a step can use time that earlier ones saved."""
    module: str
    """Its `main` function reads the flags from `sys.argv`."""
    flags: str
    full_flags: str = ""
    tiny_flags: str = ""


def _define_test_step(deadline: int, markers: str, worker_count: int) -> Step:
    flags = f"tests/test_gpu.py -m '{markers}' -v --tb=short --no-summary -p benchmarks.gpu"
    return Step(deadline, "pytest", flags, f"--numprocesses={worker_count}")


def _define_epoch_step(deadline: int, case: str, train_flags: str = "") -> Step:
    flags = f"{case} --workspace={{workspace}}"
    full_flags = f"--fraction=0.25 -- {train_flags}"
    tiny_flags = f"--fraction=0.0003 --size=tiny -- {train_flags} --model.fusion.hidden_size=8"
    return Step(deadline, "benchmarks.epoch", flags, full_flags, tiny_flags)


PREPARE_STEP = _define_epoch_step(115, "prepare")
STEPS = {
    "tests": _define_test_step(110, "gpu and not full_size", worker_count=12),
    "ratio": Step(
        180,
        "benchmarks.training",
        "pooled --rounds=1",
        "--warmup=30 --steps=30",
        "--size=tiny --warmup=1 --steps=2 --batch_size=32 --plain_batch_size=8",
    ),
    "vqav2": _define_epoch_step(240, "vqav2"),
    "pooled": _define_epoch_step(275, "pooled", "--data.batch_size=512 --cuda_graphs=false"),
    "graphs": _define_epoch_step(310, "pooled", "--data.batch_size=512 --cuda_graphs=true"),
    "compile": _define_epoch_step(375, "pooled", "--data.batch_size=512 --compile=true"),
    "grounded": _define_epoch_step(470, "grounded"),
    "answering": _define_epoch_step(505, "answering"),
    "full_size_tests": _define_test_step(580, "gpu and full_size", worker_count=3),
}


def pytest_runtest_logreport(report: Any) -> None:
    """Print a traceback when its test fails. A killed step never reaches pytest's summary."""
    if report.failed:
        print(f"\n{report.nodeid} failed:\n{report.longreprtext}")


def _run_module(module: str, flags: list[str]) -> None:
    os.setsid()  # Lets `killpg` also stop the step's workers, which hold GPU memory.
    # Training handles SIGINT and SIGTERM by saving a checkpoint, which takes too long.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    if module == "pytest":
        os.environ["OMP_NUM_THREADS"] = "1"  # Each xdist worker would otherwise use every core.
    sys.argv = [module, *flags]
    sys.exit(import_module(module).main())


def start_step(name: str, step: Step, size: str, workspace: str) -> BaseProcess:
    template = f"{step.flags} {step.full_flags if size == 'full' else step.tiny_flags}"
    flags = [flag.format(workspace=workspace) for flag in shlex.split(template)]
    print(f"== {name}: python -m {step.module} {shlex.join(flags)}", flush=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=_run_module, args=(step.module, flags))
    process.start()
    return process


def wait_for_step(process: BaseProcess, timeout: float | None) -> str:
    """Return "done", "failed" or "timeout". After `timeout` seconds, interrupt `process`."""
    process.join(timeout)
    if process.exitcode is not None:
        return "failed" if process.exitcode else "done"
    with suppress(ProcessLookupError):
        os.kill(process.pid, signal.SIGALRM)
    process.join(_SHUTDOWN_SECONDS)
    return "timeout"


def kill_step(process: BaseProcess) -> None:
    process.kill()  # It may not have its own process group yet.
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run_steps(names: list[str], size: str, workspace: str, has_deadlines: bool) -> dict[str, str]:
    """Return the status of each step. `prepare` runs beside `tests`, which is not timed."""
    start_time, statuses, processes = time.monotonic(), {}, {}
    steps = [(name, STEPS[name]) for name in names]
    try:
        if any(step.module == PREPARE_STEP.module for _, step in steps):
            processes["prepare"] = start_step("prepare", PREPARE_STEP, size, workspace)
            steps.insert(1 if names[0] == "tests" else 0, ("prepare", PREPARE_STEP))
        for name, step in steps:
            if name not in processes:
                processes[name] = start_step(name, step, size, workspace)
            timeout = max(start_time + step.deadline - time.monotonic(), 0)
            statuses[name] = wait_for_step(processes[name], timeout if has_deadlines else None)
            kill_step(processes.pop(name))
            elapsed = time.monotonic() - start_time
            print(f"== {name}: {statuses[name]} after {elapsed:.0f} s in total", flush=True)
    finally:
        for process in processes.values():
            kill_step(process)
    return statuses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", choices=list(STEPS))
    parser.add_argument("--size", choices=["full", "tiny"], default="full")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as workspace:
        # A killed step cannot delete its temporary files, so they go into the workspace.
        os.environ.update(TMPDIR=workspace, HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
        names = args.steps or list(STEPS)
        statuses = run_steps(names, args.size, workspace, has_deadlines=not args.steps)
    print("== Summary:", ", ".join(map(" ".join, statuses.items())))
    sys.exit(set(statuses.values()) != {"done"})


if __name__ == "__main__":
    # Raise KeyboardInterrupt on SIGTERM, so that `run_steps` kills the step's separate session.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
