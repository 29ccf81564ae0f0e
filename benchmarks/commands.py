"""python -m benchmarks.commands [--root VQAV2_DIR] [CASE ...] [--systems SYSTEM ...]

Time whole commands, including startup, against a transformers script. Each command is a separate
process with an empty cache, and the two sides alternate. It needs the pretrained models.
"""

import argparse
import csv
import time
from collections.abc import Callable
from functools import partial
from itertools import batched, cycle, islice
from pathlib import Path

import torch

import fusevqa
from benchmarks import transformers_baseline
from benchmarks.measurement import (
    format_ratios,
    format_spread,
    run_in_subprocess,
    time_call,
    time_fusevqa_command,
    time_python_command,
)
from benchmarks.workload import (
    Question,
    add_workload_arguments,
    open_workspace,
    write_split,
    write_workload,
)
from fusevqa.commands.train import parse_train_options
from fusevqa.data.batches import Batch
from fusevqa.data.cache import MIN_FILE_AGE_SECONDS
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.images import ImageRef
from fusevqa.data.options import DataLocation
from fusevqa.devices.hardware import select_hardware
from fusevqa.devices.options import DeviceOptions
from fusevqa.models.fusion.fusions.classifier import format_answer_prompts
from fusevqa.models.fusion.fusions.initialization import list_most_frequent_answers
from fusevqa.models.fusion.model import FusionModel

Examples = list[tuple[ImageRef, str]]
_RECIPE_VAL_COUNT = 20
_BASELINE_BATCH_SIZES = {"cpu": 8, "cuda": 64}


def read_examples(root: Path, split_name: str) -> Examples:
    split = read_split(DataLocation(root=str(root)), split_name)
    images = split.find_images()
    pairs = zip(split.photo_of_question, split.get_column("question"), strict=True)
    return [(images[index], question) for index, question in pairs]


class Round:
    """One repetition of the cases. Each case returns `(fusevqa_seconds, baseline_seconds)`."""

    def __init__(self, workspace: Path, image_count: int) -> None:
        self.workspace, self.data_root, self.image_count = workspace, workspace / "vqa", image_count
        self.examples = read_examples(self.data_root, "val")
        self._baseline_seconds: dict[tuple[str, int | None], float] = {}

    def time_eval(self, system: str, baseline: str) -> tuple[float, float]:
        elapsed = time_fusevqa_command("eval", system, f"--data.root={self.data_root}")
        return elapsed, self._time_baseline(baseline)

    def time_predict(self) -> tuple[float, float]:
        elapsed = time_fusevqa_command("predict", "starter", self._write_table(self.examples))
        return elapsed, self._time_baseline("blip")

    def time_ask(self) -> tuple[float, float]:
        """Time the second call, because the first one also verifies the backbones' hashes."""
        time_command = partial(time_fusevqa_command, "ask", "starter", *self.examples[0])
        time_command()
        return time_command(keep_cache=True), self._time_baseline("blip", 1)

    def time_grounded_recipe(self) -> tuple[float, float]:
        """The baseline is `time_plain_encoding` plus the same run on a full cache."""
        flags = ["--config=vqav2_grounded_cpu", f"--data.root={self.data_root}", "--run_dir=run"]
        flags += [f"--data.val_limit={_RECIPE_VAL_COUNT}"]
        cold_seconds = time_fusevqa_command("train", *flags)
        warm_seconds = time_fusevqa_command("train", *flags, keep_cache=True)
        examples = read_examples(self.data_root, "train") + self.examples[:_RECIPE_VAL_COUNT]
        return cold_seconds, warm_seconds + run_in_subprocess(time_plain_encoding, flags, examples)

    def time_second_start(self) -> tuple[float, float]:
        """Time `eval prior` on already hashed images. The baseline is the run that hashes them."""
        if not (root := self.workspace / "many").exists():
            jpegs = cycle({image.read() for image, _ in self.examples})
            images = ((jpeg, [Question("Why?", ["no"])]) for jpeg in jpegs)
            for split, count in (("train", 1), ("val", self.image_count)):
                write_split(root, split, islice(images, count))
            time.sleep(MIN_FILE_AGE_SECONDS)  # The hash of a recently modified file is not cached.
        command = "eval", "prior", f"--data.root={root}", "--gallery=0"
        first_seconds = time_fusevqa_command(*command)
        return time_fusevqa_command(*command, keep_cache=True), first_seconds

    def _time_baseline(self, model: str, limit: int | None = None) -> float:
        """Time the transformers script once per round, for all cases that share it."""
        if (model, limit) not in self._baseline_seconds:
            hardware = select_hardware(DeviceOptions())
            dtype_name = str(hardware.dtype).removeprefix("torch.")
            flags = [f"--device={hardware.device}", f"--dtype={dtype_name}"]
            flags += [f"--batch_size={_BASELINE_BATCH_SIZES[hardware.device.type]}"]
            table = self._write_table(self.examples[:limit])
            elapsed = time_python_command(transformers_baseline.__file__, model, table, *flags)
            self._baseline_seconds[model, limit] = elapsed
        return self._baseline_seconds[model, limit]

    def _write_table(self, examples: Examples) -> Path:
        path = self.workspace / "questions.csv"
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("photo", "question"), *examples])
        return path


CASES: dict[str, Callable[[Round], tuple[float, float]]] = {
    "eval_starter": partial(Round.time_eval, system="starter", baseline="blip"),
    "predict_starter": Round.time_predict,
    "eval_blip": partial(Round.time_eval, system=transformers_baseline.BLIP_ID, baseline="blip"),
    "eval_vlm": partial(Round.time_eval, system="vlm", baseline="vlm"),
    "ask_starter": Round.time_ask,
    "grounded_recipe": Round.time_grounded_recipe,
    "second_start": Round.time_second_start,
}


@torch.inference_mode()
def time_plain_encoding(flags: list[str], examples: Examples) -> float:
    """Time computing all cached features without fast paths, with one image per question."""
    hardware, config = select_hardware(DeviceOptions()), parse_train_options(flags)
    model = FusionModel.from_backbones(config.model).to(hardware.device).eval()
    train_split = read_split(config.data, "train")
    vocabulary = list_most_frequent_answers(train_split, config.model.fusion.listed_answers)

    def encode_all() -> None:
        for group in batched(examples, 32):
            images, questions = map(list, zip(*group, strict=True))
            batch = Batch(images, list(range(len(group))), questions, [""] * len(group))
            inputs = hardware.to_device(model.preprocessor.collate(batch))
            with hardware.autocast():
                model.encode(inputs)
        for prompts in batched(format_answer_prompts(vocabulary), 32):
            token_ids = hardware.to_device(model.preprocessor.prompts(list(prompts)))
            with hardware.autocast():
                model.scoring_fusion.embed_answers(model, token_ids)

    return time_call(encode_all)


def time_loaded_model(examples: Examples) -> list[float]:
    """Time `ask` on ten new images, after loading `starter` and one warm-up call."""
    model = fusevqa.load("starter")
    one_per_image = islice(dict(examples).items(), 11)
    return [time_call(model.ask, str(image), question) for image, question in one_per_image][1:]


def run_cases(cases: list[str], workspace: Path, args: argparse.Namespace) -> None:
    timings: dict[str, list[tuple[float, float]]] = {case: [] for case in cases}
    for _ in range(args.rounds):
        current_round = Round(workspace, args.images)
        for case in cases:
            timings[case].append(CASES[case](current_round))
            times, baseline_times = zip(*timings[case], strict=True)
            print(
                f"{case}: {format_spread(times)} s, baseline {format_spread(baseline_times)}: "
                f"{format_ratios(baseline_times, times)}",
                flush=True,
            )
    if "ask_starter" in cases:
        image_times = run_in_subprocess(time_loaded_model, current_round.examples)
        print(f"ask_starter, each further image: {format_spread(image_times)} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    add_workload_arguments(parser, with_size=False)
    parser.add_argument("--questions", type=int, default=1000)
    parser.add_argument("--images", type=int, default=120_000, help="for second_start")
    parser.add_argument(
        "--systems",
        nargs="+",
        default=[],
        help="time eval.py on these, with no baseline; a checkpoint needs an absolute path",
    )
    args = parser.parse_args()
    count = args.questions
    print(f"{select_hardware(DeviceOptions())}, torch {torch.__version__}, {count:,} questions")
    with open_workspace() as workspace:
        data_root = workspace / "vqa"
        write_workload(data_root, count, args.root, args.seed, count, unique_images=True)
        for system in args.systems:
            command = "eval", system, f"--data.root={data_root}"
            times = [time_fusevqa_command(*command) for _ in range(args.rounds)]
            print(f"{system}: {format_spread(times)} s", flush=True)
        if args.cases or not args.systems:
            run_cases(args.cases or list(CASES), workspace, args)


if __name__ == "__main__":
    main()
