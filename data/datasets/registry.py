"""Maps `--data.name` to a benchmark, and reads splits for training and evaluation."""

from contextlib import suppress

import numpy as np

from fusevqa.data.datasets.benchmark import Benchmark
from fusevqa.data.datasets.custom import CustomBenchmark
from fusevqa.data.datasets.daquar import Daquar
from fusevqa.data.datasets.easy_vqa import EasyVQA
from fusevqa.data.datasets.gqa import GQA
from fusevqa.data.datasets.hub import HubBenchmark
from fusevqa.data.datasets.math_vision import MathVision
from fusevqa.data.datasets.okvqa import OKVQA
from fusevqa.data.datasets.table import TableBenchmark
from fusevqa.data.datasets.vqa_rad import VqaRad
from fusevqa.data.datasets.vqav2 import VQAv2
from fusevqa.data.options import DataLocation, EvalDataOptions
from fusevqa.data.records import Split
from fusevqa.errors import (
    InputError,
    MissingQuestionFileError,
    MissingSplitError,
    format_truncated_list,
)
from fusevqa.paths import expand_user_path

BENCHMARKS: dict[str, type[Benchmark]] = {
    benchmark.name: benchmark
    for benchmark in (
        VQAv2,
        OKVQA,
        GQA,
        Daquar,
        VqaRad,
        MathVision,
        EasyVQA,
        HubBenchmark,
        CustomBenchmark,
    )
}


def open_benchmark(location: DataLocation, split_flag: str | None = "--data.split") -> Benchmark:
    """Instantiate the benchmark that `location` names. Error messages recommend `split_flag`."""
    if location.root and not location.name and expand_user_path(location.root).is_file():
        raise InputError(
            f"{location.root} is a file. For a table of your own questions, add --data.name "
            "custom. For VQAv2, set --data.root to the directory that contains its files."
        )
    name = location.name or (VQAv2.name if location.root else EasyVQA.name)
    benchmark_class = BENCHMARKS.get(name.lower().replace("-", "_").replace("ok_", "ok"))
    if benchmark_class is None:
        names = ", ".join(BENCHMARKS)
        raise InputError(f"Unknown benchmark {name}. Set --data.name to one of {names}.")
    if location.metric and not issubclass(benchmark_class, TableBenchmark):
        raise InputError(f"{name} has its own metric. Drop --data.metric.")
    benchmark = benchmark_class(location)
    benchmark.split_flag = split_flag
    return benchmark


def read_split(
    location: DataLocation, split: str | None = None, split_flag: str = "--data.split"
) -> Split:
    """Read one split, or the benchmark's default split if `split` is None."""
    benchmark = open_benchmark(location, split_flag)
    return _read_questions(benchmark, benchmark.resolve_split_name(split))


def read_eval_split(options: EvalDataOptions) -> Split:
    """Read `options.split`, or its held-out part if `options.held_out_photos` is set."""
    if not options.held_out_photos:
        return read_split(options, options.split)
    # Images are held out by image id, so `for_training` affects only the question ids.
    names = options.split or options.train_split
    full_split = _read_and_concat(options, names, "--data.split", for_training=False)
    return full_split.hold_out_images(int(options.held_out_photos))[1]


def read_labeled_split(location: DataLocation, splits: str | None = None) -> Split:
    """Read `splits`, or else `location.train_split`, for training or validation.

    If `location` evaluates held-out images, exclude those, so that no baseline trains on them.
    """
    split_flag = None if splits == "val" else "--data.train_split"  # No flag selects val.
    names = splits or location.train_split
    full_split = _read_and_concat(location, names, split_flag, for_training=True)
    if not (isinstance(location, EvalDataOptions) and location.held_out_photos):
        return full_split
    eval_ids = read_eval_split(location).group_image_ids_by_split()
    held_out_ids = {name: set(image_ids) for name, image_ids in eval_ids.items()}
    is_included = np.array(
        [
            image_id not in held_out_ids.get(name, ())
            for name, image_ids in full_split.group_image_ids_by_split().items()
            for image_id in image_ids
        ]
    )
    return full_split.select_rows(np.flatnonzero(is_included[full_split.photo_of_question]))


def _read_questions(benchmark: Benchmark, split: str) -> Split:
    """Call `Split.read`. If its files are missing but there are tables, recommend `custom`."""
    try:
        return Split.read(benchmark, split)
    except MissingQuestionFileError as error:
        table_names: list[str] = []
        with suppress(InputError):
            table_names = CustomBenchmark(benchmark.location).tables.find_question_tables()
        if not table_names:
            raise
        examples = format_truncated_list(table_names)
        raise InputError(
            f"{benchmark.root} has no {benchmark.name} files for split {split}, but has tables of "
            f"questions: {examples}. To read those, set --data.name custom."
        ) from error


def _read_and_concat(
    location: DataLocation, names: str, split_flag: str | None, *, for_training: bool
) -> Split:
    """Read the splits in `names`, such as "train+val". Each must have references."""
    splits = {}
    for name in names.split("+"):
        benchmark = open_benchmark(location, split_flag)
        benchmark.for_training = for_training
        if name == "val" and "train" in benchmark.splits and name not in benchmark.splits:
            raise MissingSplitError(
                f"{benchmark.name} has no val split. Set --data.held_out_photos to the number of "
                "training images to validate on, or to 0 to train on all of them."
            )
        if benchmark.splits and name not in benchmark.splits:
            raise InputError(
                f"{benchmark.name} has no split {name} to train on, only "
                f"{', '.join(benchmark.splits)}. Use other data, or a system that needs no "
                "training data."
            )
        if location.root and benchmark.root.is_file():
            raise InputError(
                f"{location.root} is one file, so it has no separate training split. Set "
                "--data.root to a directory with train.parquet and val.parquet."
            )
        splits[name] = _read_questions(benchmark, name)
        if not splits[name].has_answers:
            raise InputError(
                f"Split {name} of {benchmark.name} has no answers. Add a column `answer`, or name "
                "it with --data.columns.answers."
            )
    if len(splits) == 1:
        return splits[name]
    combined = Split.concat(splits)
    # For training, duplicate ids stay unprefixed: they are part of the digest checked on resume.
    if for_training or len(combined.list_unique("question_id")) == len(combined):
        return combined
    return Split.concat(splits, prefixed_columns=("photo_id", "question_id"))
