"""Benchmark data in VQAv2's file layout: full-size JPEGs with 5.4 questions per image."""

import argparse
import io
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

import numpy as np
from PIL import Image

from fusevqa.data.cache import compute_digest
from fusevqa.data.datasets import coco, vqav2
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.metrics.vqa import infer_question_type
from fusevqa.data.options import DataLocation
from fusevqa.models.fusion.config import ROLES

VQAV2_QUESTION_COUNTS = {"train": 443_757, "val": 214_354}
MEAN_QUESTIONS_PER_IMAGE = 5.4
EOS_PROBABILITY = 0.8  # After each answer token, which gives a mean length of 1.25 tokens.
_MIN_QUESTIONS_PER_IMAGE = 3
_MIN_LONG_SIDE = 600  # Most COCO images are 640 pixels on their longer side.
_SOURCE_IMAGE_COUNT = 64
_NEW_QUESTION_PROBABILITY = 1 / 3  # Other questions repeat an earlier one, as in VQAv2.
_FIRST_IMAGE_IDS = {"val": 1, "train": 1_000_001}


class Question(NamedTuple):
    text: str
    references: Sequence[str]
    answer_type: str = "other"


def write_split(root: Path, split: str, images: Iterable[tuple[bytes, Sequence[Question]]]) -> None:
    """Write `(jpeg, questions)` pairs as a VQAv2 split.

    Image ids are unique across splits, and question ids count from 1000 times the image id.
    """
    image_directory = vqav2.get_coco_split(split)
    (root / image_directory).mkdir(parents=True)
    question_records, annotations = [], []
    path_by_digest: dict[str, Path] = {}
    for image_id, (jpeg, questions) in enumerate(images, start=_FIRST_IMAGE_IDS[split]):
        path = root / image_directory / coco.get_file_name(image_directory, str(image_id))
        first_path = path_by_digest.setdefault(compute_digest(jpeg), path)
        if first_path == path:
            path.write_bytes(jpeg)
        else:  # Copies would take 13 GB at the size of VQAv2's train split.
            path.hardlink_to(first_path)
        for question_id, question in enumerate(questions, start=1000 * image_id):
            ids = {"question_id": question_id, "image_id": image_id}
            question_records.append({**ids, "question": question.text})
            annotations.append(
                {
                    **ids,
                    "answers": [{"answer": answer} for answer in question.references],
                    "answer_type": question.answer_type,
                    "question_type": infer_question_type(question.text),
                }
            )
    questions_path = root / vqav2.get_questions_file(split).json
    questions_path.write_text(json.dumps({"questions": question_records}))
    (root / vqav2.get_annotations_file(split).json).write_text(
        json.dumps({"annotations": annotations})
    )


def write_workload(
    root: Path,
    train_count: int,
    source: str | None,
    seed: int = 0,
    val_count: int = 3,
    unique_images: bool = False,
) -> None:
    """Write `train_count` and `val_count` questions, sampled from `source` or else generated.

    Images repeat, so a feature cache would encode only a few. `unique_images` prevents that by
    appending random bytes to each JPEG.
    """
    rng = np.random.default_rng(seed)
    if source is None:
        jpegs = [_generate_jpeg(rng) for _ in range(_SOURCE_IMAGE_COUNT)]
        questions = _generate_questions(rng)
    else:
        jpegs, questions = _sample_source(source, rng)
    for split, question_count in (("train", train_count), ("val", val_count)):
        counts = sample_question_counts(question_count, rng)
        groups = (list(islice(questions, count)) for count in counts)
        contents = (jpeg + rng.bytes(8) if unique_images else jpeg for jpeg in cycle(jpegs))
        write_split(root, split, zip(contents, groups, strict=False))


@contextmanager
def open_workspace() -> Iterator[Path]:
    """Yield a temporary directory, and point `$FUSEVQA_CACHE` at an empty cache inside it."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FUSEVQA_CACHE"] = f"{directory}/cache"
        yield Path(directory)


def add_workload_arguments(parser: argparse.ArgumentParser, *, with_size: bool = True) -> None:
    parser.add_argument("--root", help="VQAv2, or a subset of it with some full-size images")
    if with_size:
        parser.add_argument(
            "--size", choices=["base", "tiny"], default="base", help="of random weights"
        )
    parser.add_argument("--seed", type=int, default=0, help="for sampling questions and images")
    parser.add_argument("--rounds", type=int, default=3, help="timed repetitions")


def get_backbone_flags(args: argparse.Namespace) -> list[str]:
    """Return the flags for random backbones, or none if `--root` selects pretrained weights."""
    return [] if args.root else [f"--model.{role}.name=random:{args.size}" for role in ROLES]


def sample_question_counts(question_count: int, rng: np.random.Generator) -> list[int]:
    """Return each image's question count, with VQAv2's mean, minimum and long tail."""
    image_count = max(round(question_count / MEAN_QUESTIONS_PER_IMAGE), 1)
    # Pareto quantiles instead of random draws, so that small workloads have the same shape.
    tail = (np.arange(0.5, image_count) / image_count) ** (-1 / 3) - 1
    extra_count = question_count - _MIN_QUESTIONS_PER_IMAGE * image_count
    cumulative_counts = (tail.cumsum() / tail.sum() * extra_count).round()
    counts = _MIN_QUESTIONS_PER_IMAGE + np.diff(cumulative_counts, prepend=0).astype(int)
    return rng.permutation(counts).tolist()


def _sample_source(source: str, rng: np.random.Generator) -> tuple[list[bytes], Iterator[Question]]:
    split = read_split(DataLocation(root=source), "train")
    contents = (image.read() for image in split.find_images())
    large = (jpeg for jpeg in contents if max(Image.open(io.BytesIO(jpeg)).size) >= _MIN_LONG_SIDE)
    questions = list(map(Question, split.get_column("question"), split.get_column("references")))
    shuffled = [questions[index] for index in rng.permutation(len(questions))]
    jpegs = list(islice(large, _SOURCE_IMAGE_COUNT))
    return [jpegs[index] for index in rng.permutation(len(jpegs))], cycle(shuffled)


def _generate_jpeg(rng: np.random.Generator) -> bytes:
    """Encode upsampled noise, which gives about the file size of a COCO image."""
    noise = Image.fromarray(rng.integers(256, size=(120, 160, 3), dtype=np.uint8))
    buffer = io.BytesIO()
    noise.resize((640, 480)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def _generate_questions(rng: np.random.Generator) -> Iterator[Question]:
    """Yield questions with realistic token counts under the random backbones' byte tokenizer."""

    def generate_text(length: int) -> str:
        return "".join(ascii_lowercase[byte % 26] for byte in rng.bytes(length))

    texts: list[str] = []
    while True:
        is_new = not texts or rng.random() < _NEW_QUESTION_PROBABILITY
        text = generate_text(4 + rng.poisson(3.5)) if is_new else texts[rng.integers(len(texts))]
        texts.append(text)
        # The answer's leading space is a separate token, so subtract one.
        answer = generate_text(rng.geometric(EOS_PROBABILITY) - 1)
        yield Question(text, [answer] * 10)
