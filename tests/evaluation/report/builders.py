"""Systems and report builders that the report tests share."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import fusevqa
from benchmarks.workload import Question, write_split
from fusevqa.data.corruptions.conditions import parse_conditions
from fusevqa.evaluation.inference import RunAnswers
from fusevqa.evaluation.output import OutputDirectory
from fusevqa.evaluation.scoring import score_systems
from tests.samples import read_dataset_split, to_image_bytes, write_json

BEST_NAME = "Pooled (ours)"
MARKUP_NAME = "[b] <i> 50% a_b & c=d?#+"
LONG_NAME = "Salesforce/blip-vqa-base_with_a_long_name,beams=4"


def answer_from_pixels(image, question):
    color = ["red", "green", "blue"][max(range(3), key=image.getpixel((0, 0)).__getitem__)]
    return {"Red?": "yes" if color == "red" else "no"}.get(question, color)


def answer_from_text(image, question):
    return "1" if question.startswith("How") else "no"


def write_large_report(directory):
    """Write a report of ten systems on 400 questions. Each answers a prefix of them correctly.

    `BEST_NAME` has three seeds, with a confidence of 0.9 if correct and 0.2 otherwise.
    """
    prefixes = ["Is it", "How many", "What color", "Who is", "Where is"]
    questions = [
        Question(f"{prefix} here?", ["yes"] * 10, ["yes/no", "number", "other"][index % 3])
        for index, prefix in enumerate(prefixes)
    ]
    write_split(directory, "val", [(to_image_bytes(Image.new("L", (64, 48), 99)), questions)] * 80)
    sweep_conditions = parse_conditions("gaussian_noise,impulse_noise,jpeg", "1,2,3,4,5")

    def make_texts(correct_count):
        return ["yes"] * correct_count + ["no"] * (400 - correct_count)

    def make_run(name, correct_count, has_confidences=False):
        confidences = [0.9] * correct_count + [0.2] * (400 - correct_count)
        return RunAnswers(
            name,
            make_texts(correct_count),
            {"hardware": "Intel Xeon Platinum 8481C, 2 cores, fp32"},
            seconds=1.0,
            answers_timed=13_474,
            corrupted_texts={
                condition: make_texts(correct_count - 8 * condition.severity)
                for condition in sweep_conditions
            },
            confidences=confidences if has_confidences else None,
        )

    systems = [
        [make_run(LONG_NAME, 300, True)],
        [replace(make_run(BEST_NAME, 316 + 4 * seed, True), seed=seed) for seed in range(3)],
        [make_run(MARKUP_NAME, 319)],
        *([make_run(f"s{index}", 100 + 21 * index)] for index in range(7)),
    ]
    split = read_dataset_split(directory)
    published = replace(split.benchmark.published, questions=len(split))
    scored = score_systems(systems, split, len(split), 0, published=published)
    OutputDirectory(directory, [], {}).write_results(scored, max_gallery_images=20)
    return directory


def evaluate_table(directory, rows, answers, **options):
    """Evaluate [systems, questions] `answers`. `rows` override each question's default columns."""
    defaults = {"question": "Is it?", "answer": "yes"}
    records = [{"image": f"{index}.jpg"} | defaults | row for index, row in enumerate(rows)]
    (directory / "val.jsonl").write_text("\n".join(map(json.dumps, records)))
    question_ids = [row.get("question_id", number) for number, row in enumerate(rows, 1)]
    files = []
    for index, texts in enumerate(np.array(answers).tolist()):
        entries = [
            {"question_id": question_id, "answer": text}
            for question_id, text in zip(question_ids, texts, strict=True)
        ]
        files.append(write_json(directory / f"s{index}.json", entries))
    fusevqa.evaluate(files, data={"name": "custom", "root": directory}, out=directory, **options)
    return directory


def convert_pdf(pdf, *command):
    if not shutil.which(command[0]):
        pytest.skip(f"requires Poppler's {command[0]} on the PATH")
    return subprocess.run(command, input=pdf, capture_output=True, check=True).stdout
