"""Times each fast path of the fusion model alone: all paths on, against all but that one.

It runs offline, on random weights and one generated batch with VQAv2's proportions.
"""

import argparse
import copy
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.measurement import format_ratios, format_spread, suppress_output, time_call
from benchmarks.workload import MEAN_QUESTIONS_PER_IMAGE, open_workspace, write_workload
from fusevqa.data.batches import Batch
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.images import ImageRef
from fusevqa.data.options import DataLocation
from fusevqa.devices.hardware import Hardware, configure_backends, select_hardware
from fusevqa.devices.options import DeviceOptions
from fusevqa.devices.process import configure_cli_process
from fusevqa.models.execution import cpu_kernels
from fusevqa.models.execution.cached_inputs import build_collator
from fusevqa.models.execution.fast_paths import FastPath, list_supported_paths
from fusevqa.models.fusion.config import (
    ROLES,
    BackboneOptions,
    FusionKind,
    FusionOptions,
    ModelOptions,
    VisionOptions,
)
from fusevqa.models.fusion.model import FusionModel
from fusevqa.models.fusion.preprocessing import CachedFeatures, Inputs
from fusevqa.models.fusion.tensors import Padded

DROPOUT = "dropout"
"""The fusions' `Dropout` layer, which is timed against `nn.Dropout`."""
_TOKENS_PER_QUESTION, _TOKENS_PER_ANSWER = (6, 14), (2, 2, 2, 2, 3, 4)


def run_training_step(model: FusionModel, inputs: Inputs) -> None:
    model.train()(inputs).loss.backward()


def run_classifier_step(model: FusionModel, inputs: Inputs) -> None:
    scores = model.train().prefix_of(inputs).answer_scores
    assert scores
    assert inputs.answers
    scores.compute_loss(inputs.answers).backward()


def answer_questions(model: FusionModel, inputs: Inputs) -> None:
    model.eval().answer(inputs)


@torch.no_grad()
def encode_images(model: FusionModel, inputs: Inputs) -> None:
    model.eval().compute_image_features(inputs.pixels, None, inputs.photo_of_question)


@torch.no_grad()
def encode_tower_questions(model: FusionModel, inputs: Inputs) -> None:
    """As when filling the cache: the tower is frozen, so `inputs` has its cached features."""
    assert isinstance(inputs.tower_questions, CachedFeatures)
    model.eval().encode_with_tower(inputs.tower_questions.source)


class Workload(NamedTuple):
    run: Callable[[FusionModel, Inputs], None]
    kind: FusionKind = "pooled"
    frozen: tuple[str, ...] = ()
    question_count: int = 32


# For each path, a workload of the shipped recipes in which it matters most.
WORKLOADS: dict[str, Workload] = {
    FastPath.FEATURE_CACHE: Workload(run_training_step, "tokens", ("vision",)),
    FastPath.PACKED_DECODER: Workload(run_training_step, "tokens", ("vision",)),
    FastPath.PACKED_QUESTIONS: Workload(run_training_step, "pooled", ("vision",), 128),
    FastPath.PACKED_SEARCH: Workload(answer_questions, "tokens", ("vision",)),
    FastPath.SKIP_IMAGE_TOKENS: Workload(encode_images),
    FastPath.CLASS_TOKEN_ONLY: Workload(encode_images),
    FastPath.LAST_TOKEN_ONLY: Workload(encode_tower_questions, "grounded"),
    FastPath.CAST_WEIGHTS: Workload(answer_questions, "pooled", ROLES, 8),
    FastPath.SHORTLIST_HEAD: Workload(answer_questions, "pooled", ROLES, 8),
    FastPath.CPU_ATTENTION: Workload(run_training_step),
    FastPath.CAST_FROZEN_WEIGHTS: Workload(run_training_step, "pooled", ROLES, 32),
    DROPOUT: Workload(run_classifier_step, "grounded", ROLES, 128),
}


@cache
def build_model(kind: FusionKind, frozen: tuple[str, ...], size: str) -> FusionModel:
    name = f"random:{size}"
    vision_name = f"{name}_siglip" if kind == "grounded" else name
    options = ModelOptions(
        vision=VisionOptions(name=vision_name, frozen="vision" in frozen),
        text=BackboneOptions(name=name, frozen="text" in frozen),
        decoder=BackboneOptions(name=name, frozen="decoder" in frozen),
        fusion=FusionOptions(kind=kind, hidden_size=1024, photo_dropout=0.5, question_dropout=0.3),
        max_answer_tokens=max(_TOKENS_PER_ANSWER),
    )
    return FusionModel.from_backbones(options)


def build_step(
    workload: Workload, paths: list[FastPath], batch: Batch, hardware: Hardware, size: str
) -> Callable[[], None]:
    """Return a function that runs `workload` once, on a new model with exactly `paths`."""
    model = copy.deepcopy(build_model(workload.kind, workload.frozen, size))
    model.fast_paths.hardware = hardware
    model.fast_paths.select(model, paths)
    with suppress_output():
        inputs = build_collator(model, [batch], hardware)(batch)
    lengths = np.resize(_TOKENS_PER_ANSWER, len(batch.questions))
    answers = Padded.from_token_ids([[2] * length for length in lengths])
    inputs = hardware.to_device(inputs._replace(answers=answers))
    model.to(hardware.device)
    if workload.run is answer_questions:
        model.cast_weights_for_inference()

    def run_step() -> None:
        with hardware.autocast():
            workload.run(model, inputs)
        model.zero_grad()

    return run_step


def measure_path(
    name: str, images: list[ImageRef], hardware: Hardware, args: argparse.Namespace
) -> str:
    workload, all_paths = WORKLOADS[name], list_supported_paths(hardware)
    # The random backbones' tokenizer has one token per letter, and adds two.
    generator, count = np.random.default_rng(0), workload.question_count
    lengths = generator.integers(*_TOKENS_PER_QUESTION, count) - 2
    questions = ["".join(generator.choice(list("abcdefgh"), length)) for length in lengths]
    image_indices = (np.arange(count) // MEAN_QUESTIONS_PER_IMAGE).astype(int).tolist()
    batch = Batch(images[: image_indices[-1] + 1], image_indices, questions, [])
    run_with, run_without = (
        build_step(workload, paths, batch, hardware, args.size)
        for paths in (all_paths, [path for path in all_paths if path != name])
    )
    if name == DROPOUT:
        run_without = patch.object(cpu_kernels.Dropout, "forward", torch.nn.Dropout.forward)(
            run_with
        )
    repeats = partial(_repeat, max(round(args.seconds / time_call(run_with)), 1))
    run_without()
    rounds = [
        [time_call(repeats, run) for run in (run_with, run_without)] for _ in range(args.rounds)
    ]
    seconds_with, seconds_without = zip(*rounds, strict=True)
    return (
        f"{name}, in {workload.run.__name__} on {count} questions ({workload.kind}): "
        f"{format_ratios(seconds_without, seconds_with)} times as long without it, "
        f"in rounds of {format_spread(seconds_with)} s"
    )


def _repeat(count: int, function: Callable[[], None]) -> None:
    for _ in range(count):
        function()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--size", choices=["base", "tiny"], default="base")
    parser.add_argument("--rounds", type=int, default=3, help="timed repetitions")
    parser.add_argument("--seconds", type=float, default=2, help="minimum length of a round")
    args = parser.parse_args()
    configure_cli_process()
    configure_backends(hardware := select_hardware(DeviceOptions()))
    print(f"{hardware}, torch {torch.__version__}")
    with open_workspace() as workspace:
        write_workload(workspace / "vqa", 200, None, unique_images=True)
        with suppress_output():
            split = read_split(DataLocation(root=str(workspace / "vqa")), "train").with_images()
        images = split.get_images()
        for name in args.paths:
            if name == DROPOUT or name in list_supported_paths(hardware):
                print(measure_path(name, images, hardware, args), flush=True)


if __name__ == "__main__":
    main()
