"""Small datasets, tiny models and command helpers shared by the tests."""

import csv
import io
import json
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from benchmarks.workload import Question, write_split
from fusevqa.commands.main import main
from fusevqa.data.batches import BatchPlan, LazyBatches
from fusevqa.data.datasets import vqav2
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.options import DataLocation
from fusevqa.devices.hardware import select_hardware
from fusevqa.devices.options import DeviceOptions
from fusevqa.models.fusion.config import (
    ROLES,
    BackboneOptions,
    FusionOptions,
    ModelOptions,
    VisionOptions,
)
from fusevqa.models.fusion.fusions.classifier import build_vocabulary_entries, format_answer_prompts
from fusevqa.models.fusion.model import FusionModel

REPO_ROOT = Path(__file__).parent.parent

CPU_CONFIG = {"trainer": {"accelerator": "cpu", "precision": "32-true"}}
CPU_FLAGS = ("--trainer.accelerator=cpu", "--trainer.precision=32-true")
CPU_DEVICE_OPTIONS = DeviceOptions(**CPU_CONFIG["trainer"])
CPU_HARDWARE = select_hardware(CPU_DEVICE_OPTIONS)
CPU_WITHOUT_FAST_PATHS = replace(CPU_HARDWARE, fast_paths=False)

COLORS = {"red": (210, 30, 30), "green": (30, 180, 30), "blue": (30, 30, 210)}
VAL_QUESTIONS_FILE = vqav2.get_questions_file("val").json
VAL_ANNOTATIONS_FILE = vqav2.get_annotations_file("val").json
FIRST_IMAGE_PATH = "val2014/COCO_val2014_000000000001.jpg"

# Enough training for the tiny model to fit the color dataset.
CONVERGENCE_FLAGS = (
    "--trainer.max_steps=150",
    "--data.batch_size=48",
    "--trainer.check_val_every_n_epoch=20",
)
SAMPLE_CARD_SIZE = 16  # The side, in pixels, of the sample images logged to TensorBoard.
TINY_DUAL_ENCODER = "random:tiny_siglip"
ANSWER_VOCABULARY = [
    "red",
    "no",
    "red and blue",
    "a long list",
    "a long answer that goes on",
    "nothing",
]


def to_image_bytes(image, image_format="JPEG", **save_options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **save_options)
    return buffer.getvalue()


def make_zip_bytes(files):
    """`files` maps member names to their contents."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def edit_json(path, edit):
    """Rewrite a JSON file after `edit` has modified its content in place."""
    content = json.loads(path.read_text())
    edit(content)
    write_json(path, content)


def write_color_dataset(root, train_image_count=36):
    """Write noisy single-color images in VQAv2's format. Val has 12 images and 30 questions."""
    rng = np.random.default_rng(0)
    for split, image_count in (("train", train_image_count), ("val", 12)):
        examples = []
        for index in range(image_count):
            color = list(COLORS)[index % 3]
            pixels = COLORS[color] + rng.integers(-25, 25, (40, 56, 3))
            questions = [
                Question("What color is it?", [color] * 10),
                Question("Red?", ["yes" if color == "red" else "no"] * 10, "yes/no"),
                Question("How many colors can you see here?", ["1"] * 8 + ["2", "one"], "number"),
                Question("What color is the wall?", [color] * 9 + ["a bright one"]),
            ]
            jpeg = to_image_bytes(Image.fromarray(pixels.astype(np.uint8)))
            examples.append((jpeg, questions[: 1 + index % 4]))
        write_split(root, split, examples)
    return root


def write_circle_dataset(root):
    """Write a val split of two colored circles, which a pretrained model should get right."""
    examples = []
    for color in ("red", "blue"):
        image = Image.new("RGB", (224, 224), "white")
        ImageDraw.Draw(image).ellipse((40, 40, 184, 184), fill=color)
        question = Question("What color is the circle?", [color] * 10)
        examples.append((to_image_bytes(image), [question]))
    write_split(root, "val", examples)
    return root


def write_csv(root, rows, name="val.csv", header="image,question,answer"):
    """Write `rows`, which are lists of cells, and a single-color image for each NAME.png cell."""
    (path := root / name).parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    for image_name in {cell for row in rows for cell in row if str(cell).endswith(".png")}:
        color = COLORS.get(image_name.removesuffix(".png"), zlib.crc32(image_name.encode()) % 2**24)
        Image.new("RGB", (40, 40), color).save(path.parent / image_name)
    return root


def read_dataset_split(root, name="val", **location):
    return read_split(DataLocation(root=str(root), **location), name)


def make_split_batches(split, batch_size):
    return LazyBatches(split, BatchPlan(split.questions_per_image, batch_size).get_epoch_batches())


def build_tiny_model(frozen=(), kind="pooled", image_size=None, match=False, fusion=(), **options):
    """Build a seeded `FusionModel` in eval mode.

    `options` go to `ModelOptions`, except that `vision`, `text` and `decoder` are backbone names.
    """
    torch.manual_seed(0)
    if kind == "grounded":
        options.setdefault("vision", TINY_DUAL_ENCODER)
    vision, text, decoder = (
        {"name": str(options.pop(role, "random:tiny")), "frozen": role in frozen} for role in ROLES
    )
    options = ModelOptions(
        vision=VisionOptions(**vision, image_size=image_size),
        text=BackboneOptions(**text),
        decoder=BackboneOptions(**decoder),
        fusion=FusionOptions(
            kind=kind, match=match, hidden_size=48, grid=3, listed_answers=8, **dict(fusion)
        ),
        **options,
    )
    model = FusionModel.from_backbones(options).eval()
    if kind == "grounded":  # The default initialization makes all classifier scores 0.
        set_answer_vocabulary(model, ANSWER_VOCABULARY)
        torch.nn.init.normal_(model.fusion.scorer.expected.weight, std=3)
        torch.nn.init.normal_(model.fusion.scorer.list_gate.weight, std=0.5)
        # A negative bias lets the decoder contribute to the answer.
        torch.nn.init.constant_(model.fusion.scorer.list_gate.bias, -4)
    return model


def set_answer_vocabulary(model, answers):
    preprocessor = model.preprocessor
    prompts = format_answer_prompts(answers)
    embeddings = model.encode_with_tower(preprocessor.tower_questions(prompts))
    model.fusion.scorer.add_answers(build_vocabulary_entries(answers, embeddings, preprocessor))


def get_fusion_flags(kind):
    flags = [f"--model.fusion.kind={kind}"]
    if kind == "grounded":
        flags += [f"--model.vision.name={TINY_DUAL_ENCODER}", "--model.fusion.listed_answers=20"]
    return flags


def make_train_command(root, run_dir, *flags):
    paths = [f"--data.root={root}", f"--run_dir={run_dir}"]
    return ["train", "--config=tiny", *CPU_FLAGS, *paths, *flags]


def run_eval_command(root, out, *arguments):
    """Run `fusevqa eval` in fp32 on the CPU, and return the content of results.json."""
    main(["eval", f"--data.root={root}", f"--out={out}", *CPU_FLAGS, *map(str, arguments)])
    return json.loads((out / "results.json").read_text())


def read_predicted_answers(path):
    return {entry["question_id"]: entry["answer"] for entry in json.loads(path.read_text())}


def load_checkpoint_weights(run_dir):
    return torch.load(run_dir / "last.ckpt", "cpu", weights_only=True)["state_dict"]
