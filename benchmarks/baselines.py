"""python -m benchmarks.baselines [--root VQAV2_DIR] [STAGE ...]

Compare the caption baseline's stages with transformers' `generate`, on the small shipped models.
Both run in one process, so both get fusevqa's allocator settings.
"""

import argparse
import shutil
from collections.abc import Callable
from itertools import batched, cycle, islice
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from benchmarks.measurement import format_ratios, format_spread, time_call
from benchmarks.workload import add_workload_arguments, open_workspace, write_workload
from fusevqa.api.systems import open_system
from fusevqa.data.batches import BatchPlan, LazyBatches, list_unique_images
from fusevqa.data.cache import get_cache_directory
from fusevqa.data.options import DataOptions
from fusevqa.devices.hardware import configure_backends
from fusevqa.devices.options import DeviceOptions
from fusevqa.devices.process import configure_cli_process
from fusevqa.evaluation.system import Context
from fusevqa.models import hub
from fusevqa.models.caption_then_answer import CaptionThenAnswer
from fusevqa.models.stage import ImagePrompts
from fusevqa.models.vlm.model import SamplingConfig

_SYSTEM = "zero_shot,strategy=stochastic,captioner.samples=20"


class Comparison(NamedTuple):
    item_count: int
    run_fusevqa: Callable[[], None]
    run_transformers: Callable[[], None]


def build_caption_comparison(context: Context, batches: LazyBatches, batch_size: int) -> Comparison:
    """Sample 20 captions for each of 12 images."""
    captioner = _open_system(context).captioner
    assert captioner
    requests = [
        ImagePrompts(image, [captioner.prompt]) for image in list_unique_images(batches)[:12]
    ]

    def run_fusevqa() -> None:
        shutil.rmtree(get_cache_directory("vlm-photos"))  # Drop the previous round's embeddings.
        list(captioner.generate_texts(requests, SamplingConfig(40, samples=20, top_k=50)))

    def run_transformers() -> None:
        model = _load_model(AutoModelForImageTextToText, captioner)
        for group in batched(requests, max(batch_size // 4, 1)):
            inputs = captioner.preprocessor.encode_prompts(list(group))
            inputs = inputs.to(model.device, captioner.dtype)
            token_ids = model.generate(
                **inputs, do_sample=True, top_k=50, num_return_sequences=20, max_new_tokens=40
            )
            new_ids = token_ids[:, inputs["input_ids"].shape[1] :]
            captioner.preprocessor.tokenizer.batch_decode(new_ids, skip_special_tokens=True)

    return Comparison(len(requests), run_fusevqa, run_transformers)


def build_beam_comparison(context: Context, batches: LazyBatches, batch_size: int) -> Comparison:
    """Answer 24 questions from 20 captions each, with 5 beams."""
    system = _open_system(context)
    answerer, template = system.answerer, system.options.prompt
    captions = cycle(system.describe(list_unique_images(batches)[:12]).values())
    questions = islice((question for batch in batches for question in batch.questions), 24)
    prompts = [template.format(caption=next(captions), question=question) for question in questions]

    def run_fusevqa() -> None:
        answerer.generate_texts(answerer.load(), prompts, beams=5, length_penalty=-1)

    def run_transformers() -> None:
        model, tokenizer = _load_model(AutoModelForSeq2SeqLM, answerer), answerer.tokenizer
        for group in batched(prompts, batch_size):
            inputs = tokenizer(list(group), padding=True, return_tensors="pt").to(model.device)
            token_ids = model.generate(**inputs, max_new_tokens=5, num_beams=5, length_penalty=-1)
            tokenizer.batch_decode(token_ids, skip_special_tokens=True)

    return Comparison(len(prompts), run_fusevqa, run_transformers)


STAGES = {"captions": build_caption_comparison, "beams": build_beam_comparison}


def _open_system(context: Context) -> CaptionThenAnswer:
    system = open_system(_SYSTEM, context)
    assert isinstance(system, CaptionThenAnswer)
    return system


def _load_model(auto_class: Any, stage: Any) -> Any:
    return hub.load_weights(auto_class, stage.name, dtype=stage.dtype).to(stage.hardware.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", choices=list(STAGES))
    add_workload_arguments(parser, with_size=False)
    parser.add_argument("--plain_batch_size", type=int, default=8)
    args = parser.parse_args()
    configure_cli_process()
    with open_workspace() as workspace:
        write_workload(workspace / "vqa", 108, args.root, args.seed)  # 20 images
        context = Context(DeviceOptions(), DataOptions(root=f"{workspace}/vqa"), seed=0)
        configure_backends(context.hardware)
        split = context.training_split
        batches = LazyBatches(split, BatchPlan(split.questions_per_image, 128).get_epoch_batches())
        print(f"{context.hardware}, torch {torch.__version__}")
        print(f"{len(split)} questions on {len(split.questions_per_image)} images")
        for stage in args.stages or STAGES:
            comparison = STAGES[stage](context, batches, args.plain_batch_size)
            times, plain_times = [], []
            for _ in range(args.rounds):
                times.append(time_call(comparison.run_fusevqa) / comparison.item_count)
                plain_times.append(time_call(comparison.run_transformers) / comparison.item_count)
            print(
                f"{stage}: {format_spread(times)} s per item, plain {format_spread(plain_times)}: "
                f"{format_ratios(plain_times, times)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
