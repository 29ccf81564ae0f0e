"""python -m benchmarks.epoch CASE [--fraction F] [-- FLAG ...]

Time one epoch of `vqav2` or `pooled`, the whole `grounded` recipe, or `answering` with the pooled
model, on a fraction of VQAv2's size. It runs offline, on random weights and generated JPEGs.
`grounded` needs unique images, which take 16 GB at full size. FLAGs are passed to train.py.
"""

import argparse
import contextlib
import io
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

import fusevqa
from benchmarks.answering import force_answer_lengths
from benchmarks.measurement import get_peak_memory_gib, read_clock, run_in_subprocess
from benchmarks.training import TimingComplete
from benchmarks.workload import VQAV2_QUESTION_COUNTS, open_workspace, write_workload
from fusevqa.commands.train import parse_train_options
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.options import DataLocation
from fusevqa.devices.process import configure_cli_process
from fusevqa.training.config import TrainOptions
from fusevqa.training.train import train

CONFIGS = {"vqav2": "vqav2", "pooled": "vqav2_pooled", "grounded": "vqav2_grounded"}
GOAL_SECONDS = {"pooled": 45, "grounded": 300, "answering": 20}  # At full size, on one H100.


def print_projection(case: str, seconds: float, scope: str) -> None:
    goal = f" (goal: {GOAL_SECONDS[case]} s)" if case in GOAL_SECONDS else ""
    print(f"Projection to full size, {scope}: {seconds:.0f} s{goal}", flush=True)


class StageTimer(Callback):
    """Prints the seconds from its construction to each stage of a run."""

    def __init__(self) -> None:
        self.start_time = read_clock()

    def print_stage(self, description: str) -> float:
        elapsed = read_clock() - self.start_time
        print(f"{elapsed:.0f} s: {description}", flush=True)
        return elapsed

    def record_start(self) -> None:
        self.load_seconds = self.print_stage("data and model loaded")

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self.setup_seconds = self.print_stage("caching and classifier stages done")


class EpochTimer(StageTimer):
    """Ends the run after its first epoch, and prints the throughput even if it is interrupted.

    A memory leak shows as peaks that keep growing.
    """

    def __init__(self, case: str) -> None:
        super().__init__()
        self.case = case
        self.samples: list[tuple[float, int]] = []
        """The time and the cumulative question count, at the start and after each batch."""
        self.memory_peaks: list[float] = []

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.samples.append((read_clock(), 0))

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        batch_count = trainer.num_training_batches
        is_tenth = 10 * (batch_idx + 1) // batch_count > 10 * batch_idx // batch_count
        # Synchronizing after every batch would slow the run.
        now = read_clock() if is_tenth else time.perf_counter()
        self.samples.append((now, self.samples[-1][1] + len(batch.rows)))
        if is_tenth:
            self.memory_peaks.append(round(get_peak_memory_gib(), 2))
        if batch_idx + 1 == batch_count:
            raise TimingComplete

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        if (completed_count := len(self.samples) - 1) < 1:
            return
        # The first half includes the loader's startup, compilation and most graph captures.
        middle_time, middle_count = self.samples[completed_count // 2]
        end_time, question_count = self.samples[-1]
        throughput = (question_count - middle_count) / (end_time - middle_time)
        print(
            f"\nEpoch: {completed_count} of {trainer.num_training_batches} batches, "
            f"{question_count:,} questions in {end_time - self.samples[0][0]:.1f} s, "
            f"{throughput:,.0f} per second in their second half. "
            f"Peak GiB after each tenth: {self.memory_peaks}"
        )
        seconds = VQAV2_QUESTION_COUNTS["train"] / throughput
        print_projection(self.case, seconds, "an epoch at that throughput")


def build_options(case: str, args: argparse.Namespace, run_dir: Path | str) -> TrainOptions:
    """Return the recipe's options, with random weights and `val_limit` scaled by `--fraction`."""
    flags = [f"--config={CONFIGS[case]}", f"--data.root={args.workspace}/vqa"]
    flags += [f"--run_dir={run_dir}"]
    recipe = parse_train_options(flags)
    backbone = "random:base" if args.size == "full" else "random:tiny"
    large_tower = "random:large_siglip" if args.size == "full" else "random:tiny_siglip"
    flags += [f"--model.vision.name={large_tower if case == 'grounded' else backbone}"]
    flags += [f"--model.text.name={backbone}", f"--model.decoder.name={backbone}"]
    if recipe.model.fusion.teacher:
        flags += [f"--model.fusion.teacher={backbone}_siglip"]
    if recipe.data.val_limit:
        flags += [f"--data.val_limit={round(recipe.data.val_limit * args.fraction)}"]
    return parse_train_options([*flags, *args.flags])


def time_training(args: argparse.Namespace) -> None:
    timer = StageTimer() if args.case == "grounded" else EpochTimer(args.case)
    with tempfile.TemporaryDirectory() as run_dir, contextlib.suppress(TimingComplete):
        with force_answer_lengths():
            train(build_options(args.case, args, run_dir), [timer], on_start=timer.record_start)
        seconds = timer.print_stage(f"done, peak {get_peak_memory_gib():.1f} GiB")
        # Loading and the decoder stage, which has a fixed step count, do not grow with the data.
        seconds += (timer.setup_seconds - timer.load_seconds) * (1 / args.fraction - 1)
        print_projection(args.case, seconds, "the whole recipe")


def train_checkpoint(args: argparse.Namespace) -> Path:
    """Return a pooled model that is trained for one step. A second call reuses it."""
    options = build_options("pooled", args, run_dir := args.workspace / "run")
    options.data.train_limit, options.data.val_limit, options.trainer.max_epochs = 3, 1, 1
    train(options)
    return run_dir / "best"


def time_answering(args: argparse.Namespace) -> None:
    weights = train_checkpoint(args)
    start_time = read_clock()
    with force_answer_lengths(), contextlib.redirect_stdout(io.StringIO()):
        data = {"root": f"{args.workspace}/vqa"}
        (system,) = fusevqa.evaluate(str(weights), data=data, out=args.workspace / "scores").systems
    print(
        f"eval.py: {system.questions:,} questions answered in {system.seconds:.1f} s, "
        f"{read_clock() - start_time:.1f} s from the files to the report; "
        f"peak {get_peak_memory_gib():.1f} GiB"
    )
    print_projection(args.case, system.seconds / args.fraction, "answering all of val")


def write_data(args: argparse.Namespace) -> None:
    """Write the workload, and cache its image validation so that no timing includes it."""
    counts = {split: round(count * args.fraction) for split, count in VQAV2_QUESTION_COUNTS.items()}
    root = args.workspace / "vqa"
    is_cached = args.case in ("grounded", "prepare")  # A feature cache deduplicates images.
    write_workload(root, counts["train"], None, val_count=counts["val"], unique_images=is_cached)
    for split in counts:
        read_split(DataLocation(root=str(root)), split).with_images()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=[*CONFIGS, "answering", "prepare"])
    parser.add_argument("--fraction", type=float, default=1, help="of VQAv2's question counts")
    parser.add_argument("--size", choices=["full", "tiny"], default="full", help="of the weights")
    parser.add_argument(
        "--workspace",
        type=Path,
        help="share the data that the case `prepare` writes here, with the same --fraction",
    )
    parser.add_argument("flags", nargs="*")
    args = parser.parse_intermixed_args()
    configure_cli_process()
    with open_workspace() as temporary_workspace:
        if args.workspace:
            os.environ["FUSEVQA_CACHE"] = f"{args.workspace}/cache"
        elif args.case == "prepare":
            parser.error("prepare needs --workspace")
        else:
            args.workspace = temporary_workspace
            run_in_subprocess(write_data, args)  # Keeps its memory out of the measured peak.
        if args.case == "prepare":
            write_data(args)
            train_checkpoint(args)
        elif args.case == "answering":
            time_answering(args)
        else:
            time_training(args)


if __name__ == "__main__":
    main()
