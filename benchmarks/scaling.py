"""python -m benchmarks.scaling [CASE ...]

Measure a command's time and memory at a typical input size and at ten times that size. It runs
offline on generated data and tiny models, so file handling and caching dominate. Imports are
excluded.
"""

import argparse
import csv
import io
import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.measurement import get_peak_rss_gib, run_in_subprocess, suppress_output, time_call
from benchmarks.workload import (
    MEAN_QUESTIONS_PER_IMAGE,
    VQAV2_QUESTION_COUNTS,
    Question,
    write_split,
)
from fusevqa.commands.main import main as run_fusevqa

Rows = list[dict[str, Any]]
Command = list[str]
_TRAIN_GROUNDED = [
    *("train", "--config=vqav2_grounded_cpu", "--model.vision.name=random:tiny_siglip"),
    *("--model.text.name=random:tiny", "--model.decoder.name=random:tiny"),
    *("--model.fusion.hidden_size=8", "--scorer.epochs=1", "--trainer.max_steps=1"),
]


def generate_rows(count: int) -> Rows:
    """Generate distinct questions with up to 3,000 distinct answers."""
    return [
        {
            "question_id": question_id,
            "image": f"image{int(question_id / MEAN_QUESTIONS_PER_IMAGE)}.jpg",
            "question": f"What is at index {question_id}?",
            "answer": f"thing {question_id % 3000}",
        }
        for question_id in range(1, count + 1)
    ]


def write_rows(path: str, rows: Rows) -> str:
    """Write `rows` in the format of the path's extension, and return `path`."""
    match Path(path).suffix:
        case ".csv":
            with Path(path).open("w", newline="") as file:
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        case ".jsonl":
            Path(path).write_text("\n".join(map(json.dumps, rows)))
        case ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        case _:
            Path(path).write_text(json.dumps(rows))
    return path


def write_predictions(rows: Rows, path: str = "predictions.json") -> str:
    predictions = [{"question_id": row["question_id"], "prediction": "thing 7"} for row in rows]
    return write_rows(path, predictions)


def write_custom_data(path: str, rows: Rows) -> Command:
    """Write a table, and return the flags that select it."""
    return ["--data.name=custom", f"--data.root={write_rows(path, rows)}"]


def write_images(split: str, image_count: int, root: str = "vqa") -> None:
    """Write a split of small images with unique bytes and five questions each."""
    Image.new("RGB", (64, 64), "red").save(jpeg := io.BytesIO(), "JPEG")
    images = (
        (
            jpeg.getvalue() + f"{split} {image_index}".encode(),
            [Question(f"{image_index} {index}?", [str(index)] * 10) for index in range(5)],
        )
        for image_index in range(image_count)
    )
    write_split(Path(root), split, images)


# Each `prepare_` function writes inputs of size `count` into the working directory, and returns
# the fusevqa command to measure.


def prepare_table(data_path: str, count: int, predictions_suffix: str = "json") -> Command:
    rows = generate_rows(count)
    predictions_path = write_predictions(rows, f"predictions.{predictions_suffix}")
    return ["eval", predictions_path, *write_custom_data(data_path, rows)]


def prepare_conversations(count: int) -> Command:
    rows = generate_rows(count)
    reply = {"from": "gpt", "value": "yes"}
    conversations = [
        {
            "id": row["question_id"],
            "image": row["image"],
            "conversations": [{"from": "human", "value": row["question"]}, reply],
        }
        for row in rows
    ]
    return ["eval", write_predictions(rows), *write_custom_data("val.json", conversations)]


def prepare_lmms_eval_samples(count: int) -> Command:
    rows = generate_rows(count)
    samples = [
        {"doc_id": index, "input": row["question"], "filtered_resps": ["thing 7"]}
        for index, row in enumerate(rows)
    ]
    return ["eval", write_rows("samples.jsonl", samples), *write_custom_data("val.csv", rows)]


def prepare_daquar(count: int) -> Command:
    rows = generate_rows(count)
    pairs = (f"what is in the {Path(row['image']).stem} ?\n{row['answer']}\n" for row in rows)
    Path("qa.894.raw.test.txt").write_text("".join(pairs))
    return ["eval", write_predictions(rows), "--data.name=daquar", "--data.root=."]


def prepare_vqa_rad(count: int) -> Command:
    rows = generate_rows(count)
    for row in rows:
        row |= {"qid": row["question_id"], "image_name": row["image"], "answer_type": "OPEN"}
    write_rows("testset.json", rows)
    return ["eval", write_predictions(rows), "--data.name=vqa_rad", "--data.root=."]


def prepare_grounded_cache(count: int) -> Command:
    write_images("train", count // 5)
    write_images("val", 2)
    return [*_TRAIN_GROUNDED, "--data.root=vqa", "--run_dir=run"]


def prepare_predict(count: int) -> Command:
    with suppress_output():
        run_fusevqa(prepare_grounded_cache(10))
    write_images("val", count, "many")
    return ["predict", "run", "many/val2014", "--question=What is it?"]


_TABLE_SIZE = VQAV2_QUESTION_COUNTS["val"] // 10
CASES: dict[str, tuple[Callable[[int], Command], int]] = {
    "predict": (prepare_predict, 1000),
    "grounded_cache": (prepare_grounded_cache, 3500),
    **{
        suffix: (partial(prepare_table, f"val.{suffix}"), _TABLE_SIZE)
        for suffix in ("csv", "json", "jsonl", "parquet")
    },
    "conversations": (prepare_conversations, _TABLE_SIZE),
    "csv_predictions": (partial(prepare_table, "val.csv", predictions_suffix="csv"), _TABLE_SIZE),
    "lmms_eval_samples": (prepare_lmms_eval_samples, _TABLE_SIZE),
    "daquar": (prepare_daquar, 5673),
    "vqa_rad": (prepare_vqa_rad, 451),
}


def measure_command(command: Command) -> tuple[float, float]:
    """Return the elapsed seconds and the growth of peak RSS in GiB. Needs a new process."""
    initial_gib = get_peak_rss_gib()
    with suppress_output():
        return time_call(run_fusevqa, command), get_peak_rss_gib() - initial_gib


def run_in_directory(directory: str, function: Callable[[Any], Any], argument: Any) -> Any:
    os.chdir(directory)
    os.environ["FUSEVQA_CACHE"] = f"{directory}/cache"
    return function(argument)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    parser.add_argument("--size", choices=["full", "tiny"], default="full")
    args = parser.parse_args()
    for case in args.cases or CASES:
        prepare_case, typical_count = CASES[case]
        base_count = typical_count if args.size == "full" else 10
        for count in (base_count, 10 * base_count):
            with tempfile.TemporaryDirectory() as directory:
                run = partial(run_in_subprocess, run_in_directory, directory)
                elapsed, gib = run(measure_command, run(prepare_case, count))
            print(f"{case}, {count:,}: {elapsed:.1f} s, +{gib:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
