"""python -m benchmarks.training [--root VQAV2_DIR] [RECIPE ...]

Compare the training throughput of train.py and the plain recipe, on the same model. With --root it
uses pretrained weights, real questions and real JPEGs. Otherwise it runs offline on random weights
and generated data.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback

from benchmarks import plain_recipe
from benchmarks.measurement import (
    format_ratios,
    format_spread,
    get_peak_memory_gib,
    read_clock,
    run_in_subprocess,
)
from benchmarks.workload import (
    MEAN_QUESTIONS_PER_IMAGE,
    add_workload_arguments,
    get_backbone_flags,
    open_workspace,
    write_workload,
)
from fusevqa.commands.train import parse_train_options
from fusevqa.data.batches import BatchPlan
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.options import DataLocation
from fusevqa.data.records import Split
from fusevqa.devices.hardware import configure_backends, select_hardware
from fusevqa.devices.options import DeviceOptions
from fusevqa.devices.process import configure_cli_process
from fusevqa.training.train import train

# A frozen ViT's cache is filled before the first step, so the timed steps exclude that cost.
RECIPES = {"pooled": "vqav2_pooled", "vqav2": "vqav2", "frozen": "vqav2_frozen_vit"}
# Optional variants, each of which isolates one setting's share of the speedup.
PLAIN_WITH_ALLOCATOR = "plain + allocator"
WITHOUT_GRAPHS = "fusevqa without graphs"
WITHOUT_FAST_PATHS = "fusevqa without fast paths"


class Timing(NamedTuple):
    questions_per_second: float
    questions_per_image: float
    peak_gib: float


class TimingComplete(Exception):
    """Ends a run before it validates or saves."""


class StepTimer(Callback):
    """Times `args.steps` batches after `args.warmup` untimed ones."""

    def __init__(self, args: argparse.Namespace, image_indices: np.ndarray) -> None:
        self.step, self.last_step = -args.warmup, args.steps
        self.image_indices = image_indices
        self.question_count = self.image_count = 0

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.record_step(len(batch.rows), len(np.unique(self.image_indices[batch.rows])))

    def record_step(self, question_count: int, image_count: int) -> None:
        self.step += 1
        if self.step == 0:
            self.start_time = read_clock()
        elif self.step > 0:
            self.question_count += question_count
            self.image_count += image_count
        if self.step == self.last_step:
            self.timing = Timing(
                self.question_count / (read_clock() - self.start_time),
                self.question_count / self.image_count,
                get_peak_memory_gib(),
            )
            raise TimingComplete


def measure_variant(recipe: str, variant: str, args: argparse.Namespace, data_root: Path) -> Timing:
    configure_cli_process()
    split = read_split(DataLocation(root=str(data_root)), "train")
    timer = StepTimer(args, split.photo_of_question)
    with (
        tempfile.TemporaryDirectory() as run_dir,
        contextlib.suppress(TimingComplete),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        flags = [f"--config={RECIPES[recipe]}", f"--data.root={data_root}", f"--run_dir={run_dir}"]
        flags += [f"--data.batch_size={args.batch_size}", *get_backbone_flags(args)]
        flags += ["--scorer.epochs=0"]  # Time only the stage that the plain recipe has.
        flags += [f"--seed={_find_representative_seed(split, args)}"]
        if torch.cuda.is_available():
            flags += ["--trainer.accumulate_grad_batches=1"]
        flags += [f"--cuda_graphs={variant != WITHOUT_GRAPHS}"]
        flags += [f"--trainer.fast_paths={variant != WITHOUT_FAST_PATHS}"]
        config, hardware = parse_train_options(flags), select_hardware(DeviceOptions())
        if variant.startswith("fusevqa"):
            train(config, [timer])
        else:
            if variant == PLAIN_WITH_ALLOCATOR or hardware.device.type == "cuda":
                configure_backends(hardware)
            for count in plain_recipe.iter_training_steps(config, args.plain_batch_size, hardware):
                timer.record_step(question_count=count, image_count=count)
    return timer.timing


def _find_representative_seed(split: Split, args: argparse.Namespace) -> int:
    """Return the seed whose timed batches are closest to 5.4 questions per image.

    Throughput depends on that ratio, which varies widely over a few batches.
    """

    def compute_deviation(seed: int) -> float:
        batches = BatchPlan(split.questions_per_image, args.batch_size, seed).get_epoch_batches()
        rows = np.concatenate(batches[args.warmup :][: args.steps])
        image_count = len(np.unique(split.photo_of_question[rows]))
        return abs(len(rows) / image_count - MEAN_QUESTIONS_PER_IMAGE)

    return min(range(50), key=compute_deviation)


def _print_timings(recipe: str, timings: dict[str, list[Timing]]) -> None:
    speeds = {}
    for variant, rounds in timings.items():
        speeds[variant] = [timing.questions_per_second for timing in rounds]
        print(
            f"{recipe}, {variant}: {format_spread(speeds[variant])} questions/s, "
            f"{rounds[0].questions_per_image:.1f} questions per image, "
            f"peak {max(timing.peak_gib for timing in rounds):.1f} GiB"
        )
    if slow_speeds := speeds.pop(WITHOUT_FAST_PATHS, None):
        ratios = format_ratios(slow_speeds, speeds["plain"])
        print(f"{recipe}, {WITHOUT_FAST_PATHS} / plain: {ratios}")
    fusevqa_speeds = speeds.pop("fusevqa")
    for variant, variant_speeds in speeds.items():
        ratios = format_ratios(fusevqa_speeds, variant_speeds)
        print(f"{recipe}, fusevqa / {variant}: {ratios}", flush=True)


def main() -> None:
    hardware = select_hardware(DeviceOptions())
    on_gpu = hardware.device.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", choices=list(RECIPES))
    add_workload_arguments(parser)
    parser.add_argument("--batch_size", type=int, default=512 if on_gpu else 128)
    parser.add_argument("--plain_batch_size", type=int, default=256 if on_gpu else 32)
    parser.add_argument("--warmup", type=int, default=100 if on_gpu else 2, help="untimed batches")
    parser.add_argument("--steps", type=int, default=100 if on_gpu else 4, help="timed batches")
    parser.add_argument(
        "--ablation",
        action="store_true",
        help="also time fusevqa without CUDA graphs, or on a CPU the plain recipe with fusevqa's "
        "allocator settings",
    )
    parser.add_argument("--without_fast_paths", action="store_true", help="also time that variant")
    args = parser.parse_args()
    recipes = args.recipes or list(RECIPES)
    if not on_gpu and "vqav2" in recipes and args.steps % 4:
        parser.error("vqav2 accumulates 4 batches per step: set --steps to a multiple of 4")

    print(f"{hardware}, torch {torch.__version__}")
    print(f"Batch size: {args.batch_size} for fusevqa, {args.plain_batch_size} for plain")
    variants = ["fusevqa", "plain"]
    if args.ablation:
        variants.append(WITHOUT_GRAPHS if on_gpu else PLAIN_WITH_ALLOCATOR)
    if args.without_fast_paths:
        variants.append(WITHOUT_FAST_PATHS)
    with open_workspace() as workspace:
        # Ten extra batches keep the end of the epoch, with its validation, out of the timing.
        question_count = (args.warmup + args.steps + 10) * args.batch_size
        write_workload(data_root := workspace / "vqa", question_count, args.root, args.seed)
        for recipe in recipes:
            timings = {variant: list[Timing]() for variant in variants}
            for _ in range(args.rounds):
                for variant in variants:
                    timing = run_in_subprocess(measure_variant, recipe, variant, args, data_root)
                    timings[variant].append(timing)
            _print_timings(recipe, timings)


if __name__ == "__main__":
    main()
