"""python -m benchmarks.answering [--root VQAV2_DIR] [RECIPE ...]

Compare `eval.py` on a checkpoint, from the files to the report, with batched `generate` on one
image per question. With --root it uses pretrained weights, real questions and real JPEGs.
Otherwise it runs offline on random weights and generated data.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import GenerationMixin

from benchmarks import plain_recipe
from benchmarks.measurement import (
    format_ratios,
    format_spread,
    get_peak_memory_gib,
    run_in_subprocess,
    suppress_output,
    time_call,
)
from benchmarks.training import WITHOUT_FAST_PATHS
from benchmarks.workload import (
    EOS_PROBABILITY,
    add_workload_arguments,
    get_backbone_flags,
    open_workspace,
    write_workload,
)
from fusevqa.commands.main import main as run_fusevqa
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.options import DataLocation
from fusevqa.devices.hardware import configure_backends, select_hardware
from fusevqa.devices.options import DeviceOptions
from fusevqa.devices.process import configure_cli_process
from fusevqa.models.execution import generation
from fusevqa.models.fusion.model import FusionModel

# No recipe with a frozen ViT: its cache would deduplicate the workload's repeated images.
RECIPES = ["vqav2_pooled", "vqav2"]


class Timing(NamedTuple):
    startup_seconds: float
    """The time to answer one question, which includes model loading but not imports."""
    total_seconds: float
    peak_gib: float


def build_eos_processor(eos_token_id: int) -> Callable[[Any, Tensor], Tensor]:
    """Return a logits processor, for one batch, that ends answers at VQAv2's typical lengths."""
    steps = itertools.count()

    def process_logits(input_ids: Any, logits: Tensor) -> Tensor:
        probability = EOS_PROBABILITY if next(steps) else 0
        is_finished = torch.rand(len(logits), device=logits.device) < probability
        logits[:, eos_token_id] = torch.where(is_finished, logits.amax(dim=1) + 1, -torch.inf)
        return logits

    return process_logits


@contextmanager
def force_answer_lengths() -> Iterator[None]:
    """Apply `build_eos_processor` to fusevqa's decoding, with or without fast paths.

    Untrained weights would otherwise always generate up to the token limit.
    """

    class LengthForcedSearch(generation.BeamSearch):
        def choose(self, logits: Tensor, step: int) -> tuple[Tensor, Tensor]:
            if not step:
                self.eos_processor = build_eos_processor(int(self.eos_ids[0]))
            return super().choose(self.eos_processor(None, logits), step)

    def generate_with_forced_lengths(model: Any, *args: Any, **kwargs: Any) -> Any:
        processor = build_eos_processor(kwargs["generation_config"].eos_token_id)
        kwargs["logits_processor"] = [*kwargs.get("logits_processor", ()), processor]
        return original_generate(model, *args, **kwargs)

    def verify_with_original_decoding(*args: Any, **kwargs: Any) -> None:
        """Forced lengths would fail the probe, and so disable `packed_search`."""
        with (
            patch.object(generation, "BeamSearch", original_search),
            patch.object(GenerationMixin, "generate", original_generate),
        ):
            original_enable(*args, **kwargs)

    original_generate, original_search = GenerationMixin.generate, generation.BeamSearch
    original_enable = FusionModel.enable_fast_paths
    with (
        patch.object(FusionModel, "enable_fast_paths", verify_with_original_decoding),
        patch.object(generation, "BeamSearch", LengthForcedSearch),
        patch.object(GenerationMixin, "generate", generate_with_forced_lengths),
    ):
        yield


def write_checkpoint(recipe: str, workspace: Path, args: argparse.Namespace) -> None:
    flags = [f"--config={recipe}", f"--data.root={workspace}/vqa", f"--run_dir={workspace}/run"]
    flags += ["--data.train_limit=3", "--data.val_limit=1", "--trainer.max_epochs=1"]
    flags += ["--model.beams=1"]  # As in the plain recipe.
    with suppress_output():
        run_fusevqa(["train", *flags, *get_backbone_flags(args)])


def run_eval_command(workspace: Path, limit: int, fast_paths: bool) -> None:
    # A new workspace has an empty cache, so every image is checked as on a first run.
    with open_workspace() as scratch, force_answer_lengths(), suppress_output():
        flags = [f"--data.root={workspace}/vqa", f"--limit={limit}", f"--out={scratch}"]
        flags += [f"--trainer.fast_paths={fast_paths}"]
        run_fusevqa(["eval", f"{workspace}/run/last.ckpt", *flags])


def run_plain_generate(workspace: Path, limit: int, batch_size: int) -> None:
    hardware = select_hardware(DeviceOptions())
    configure_backends(hardware)
    split = read_split(DataLocation(root=f"{workspace}/vqa")).sample(limit, seed=0)
    model = FusionModel.from_pretrained(workspace / "run/last.ckpt").to(hardware.device)
    eos_token_id = model.preprocessor.answers.tokenizer.eos_token_id
    for batch in plain_recipe.build_loader(model, split, batch_size, hardware, training=False):
        processors = [build_eos_processor(eos_token_id)]
        with torch.no_grad(), hardware.autocast():
            plain_recipe.generate_answers(
                model, hardware.to_device(batch), logits_processor=processors
            )


def measure_variant(variant: str, workspace: Path, args: argparse.Namespace) -> Timing:
    configure_cli_process()
    if variant == "plain":
        run = partial(run_plain_generate, workspace, batch_size=args.plain_batch_size)
    else:
        run = partial(run_eval_command, workspace, fast_paths=variant != WITHOUT_FAST_PATHS)
    run(1)  # Warm up lazy imports.
    return Timing(time_call(run, 1), time_call(run, args.questions), get_peak_memory_gib())


def _print_timings(recipe: str, timings: dict[str, list[Timing]], question_count: int) -> None:
    totals, speeds = {}, {}
    for variant, rounds in timings.items():
        startups, totals[variant], peaks = zip(*rounds, strict=True)
        speeds[variant] = [
            (question_count - 1) / (timing.total_seconds - timing.startup_seconds)
            for timing in rounds
        ]
        print(
            f"{recipe}, {variant}: {format_spread(startups)} s of startup, then "
            f"{format_spread(speeds[variant])} questions/s, peak {max(peaks):.1f} GiB"
        )
    for variant in timings:
        if variant != "plain":
            print(
                f"{recipe}, {variant} / plain: {format_ratios(speeds[variant], speeds['plain'])}; "
                f"with startup, {format_ratios(totals['plain'], totals[variant])}",
                flush=True,
            )


def main() -> None:
    hardware = select_hardware(DeviceOptions())
    on_gpu = hardware.device.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", choices=RECIPES)
    add_workload_arguments(parser)
    parser.add_argument("--questions", type=int, default=54_000 if on_gpu else 756)
    parser.add_argument("--plain_batch_size", type=int, default=256 if on_gpu else 32)
    parser.add_argument("--without_fast_paths", action="store_true", help="also time that variant")
    args = parser.parse_args()

    print(f"{hardware}, torch {torch.__version__}, {args.questions:,} questions")
    print(f"Batch size: {args.plain_batch_size} for plain")
    variants = ["fusevqa", "plain"]
    if args.without_fast_paths:
        variants.append(WITHOUT_FAST_PATHS)
    for recipe in args.recipes or RECIPES:
        timings = {variant: list[Timing]() for variant in variants}
        with open_workspace() as workspace:
            write_workload(workspace / "vqa", 3, args.root, args.seed, args.questions)
            run_in_subprocess(write_checkpoint, recipe, workspace, args)
            for _ in range(args.rounds):
                for variant in variants:
                    timing = run_in_subprocess(measure_variant, variant, workspace, args)
                    timings[variant].append(timing)
        _print_timings(recipe, timings, args.questions)


if __name__ == "__main__":
    main()
