"""Compute the golden values that a refactoring must not change.

After an intended change of behavior, record them again:

    python -m tests.golden.record
"""

import csv
import io
import json
import re
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fusevqa
from fusevqa.commands.main import COMMANDS, main
from tests.samples import (
    make_split_batches,
    make_train_command,
    read_dataset_split,
    write_color_dataset,
)
from tests.tiny_backbones import save_tiny_backbone

VALUES_PATH = Path(__file__).with_name("values.json")
CPU_FP32 = {"accelerator": "cpu", "precision": "32-true"}

_FROZEN_ENCODERS = ["--model.vision.frozen=true", "--model.text.frozen=true"]
_GROUNDED = ["--model.fusion.kind=grounded", "--model.vision.name={siglip}"]
_TEACHER = ["--model.fusion.teacher={siglip}", *_FROZEN_ENCODERS]
_CLASSIFIER = [*_FROZEN_ENCODERS, "--model.decoder.frozen=true", "--scorer.epochs=2"]
RUNS = {
    "pooled": ["--model.fusion.product=8"],
    "tokens": ["--model.fusion.kind=tokens"],
    "cross_attention": ["--model.fusion.kind=cross_attention"],
    "teacher": _TEACHER,
    "grounded": _GROUNDED,
    "teacher_classifier": [*_TEACHER, *_CLASSIFIER, "--scorer.members=2"],
    "grounded_classifier": [
        *_GROUNDED,
        *_CLASSIFIER,
        "--model.fusion.patch_scores=true",
        "--model.fusion.memory=30",
    ],
    "classifier_random_stream": [
        *_GROUNDED,
        *_CLASSIFIER,
        "--scorer.members=2",
        "--model.fusion.dropout=0.3",
        "--model.fusion.photo_dropout=0.5",
    ],
    "lora": [f"--model.{role}.lora.r=2" for role in ("vision", "text", "decoder")],
    "cached_pooled": _FROZEN_ENCODERS,
    "cached_tokens": ["--model.fusion.kind=tokens", *_FROZEN_ENCODERS],
}


def save_backbones_without_dropout(directory):
    """Return the directory of each tiny backbone, by model type."""
    paths = {
        name: save_tiny_backbone(directory, name) for name in ("vit", "bert", "gpt2", "siglip")
    }
    for config_path in (path / "config.json" for path in paths.values()):
        config = json.loads(config_path.read_text())
        config |= {key: 0.0 for key in config if re.search("dropout|pdrop", key)}
        config_path.write_text(json.dumps(config))
    return paths


def record_run(name, data_root, backbones, run_directory):
    """Train `RUNS[name]` for six steps, and return its losses, logits, answers and weight names."""
    flags = [
        "--model.vision.name={vit}",
        "--model.text.name={bert}",
        "--model.decoder.name={gpt2}",
        "--model.fusion.dropout=0",
        "--model.fusion.grid=2",
        "--model.fusion.listed_answers=20",
        "--trainer.max_steps=6",
        "--trainer.log_every_n_steps=1",
        "--trainer.check_val_every_n_epoch=50",
        *RUNS[name],
    ]
    main(
        make_train_command(data_root, run_directory, *(flag.format(**backbones) for flag in flags))
    )
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    model = fusevqa.FusionModel.from_pretrained(run_directory / "last.ckpt")
    batch = make_split_batches(read_dataset_split(data_root).with_images(), 6)[0]
    with torch.no_grad():
        logits = model(model.preprocessor.collate(batch, ["red"] * len(batch.questions))).logits
    system = fusevqa.load(run_directory / "last.ckpt", trainer=CPU_FP32)
    answers = system.ask(generate_images()[0], "What color is it?", choices=["red", "blue", "1"])
    key_names = " ".join(model.state_dict())
    return {
        "losses": [event.value for event in events.Scalars("train/loss")],
        "logits": logits[::5, ::64].flatten().tolist(),
        "answer": str(answers),
        "confidence": answers.confidence,
        # Backbone weights are named by transformers, which renames them between releases.
        "state_dict_keys": re.findall(r"(?:^| )(fusion\.\S+)", key_names),
        "checkpoint_keys": sorted(torch.load(run_directory / "last.ckpt", weights_only=True)),
    }


def generate_images():
    circle = Image.new("RGB", (224, 224), "white")
    ImageDraw.Draw(circle).ellipse((40, 40, 184, 184), fill="red")
    squares = Image.new("RGB", (320, 200), "skyblue")
    for left in (20, 120, 220):
        ImageDraw.Draw(squares).rectangle((left, 60, left + 70, 130), fill="green")
    noise = np.random.default_rng(0).integers(0, 256, (96, 128, 3), dtype=np.uint8)
    return [circle, squares, Image.fromarray(noise)]


def record_starter():
    """Return the three most probable answers of `starter`, with their confidences."""
    starter = fusevqa.load("starter", trainer=CPU_FP32)
    questions = ["What color is it?", "How many shapes are there?", "Is there a giraffe?"]
    answers = [
        answer
        for image in generate_images()
        for top_answers in starter.ask(image, questions, top_k=3)
        for answer in top_answers
    ]
    return {
        "answers": list(map(str, answers)),
        "confidences": [answer.confidence for answer in answers],
    }


def record_flags():
    flags = {}
    for command in COMMANDS:
        with redirect_stdout(output := io.StringIO()), suppress(SystemExit):
            main([command, "--help"])
        flags[command] = sorted(re.findall(r"(?m)^  (?:-\w, )?(--[\w.]+)", output.getvalue()))
    return flags


def record_output_schemas(data_root, run_directory, output_directory):
    """Return the JSON key paths or the CSV header of each file of `eval` and `predict`."""
    device_flags = [f"--trainer.{key}={value}" for key, value in CPU_FP32.items()]
    systems = [f"model={run_directory}", "prior"]
    main(["eval", *systems, f"--data.root={data_root}", f"--out={output_directory}", *device_flags])
    fusevqa.predict(
        str(run_directory),
        data_root / "val2014",
        ["What color is it?"],
        out=output_directory / "predict.csv",
        trainer=CPU_FP32,
    )
    json_paths = output_directory / "results.json", run_directory / "validations.json"
    schemas = {
        path.name: sorted(set(iterate_key_paths(json.loads(path.read_text()))))
        for path in json_paths
    }
    for path in sorted(output_directory.glob("*.csv")):
        schemas[path.name] = next(csv.reader(path.read_text("utf-8-sig").splitlines()))
    return schemas


def iterate_key_paths(value, prefix=""):
    if isinstance(value, dict):
        for key, child in value.items():
            yield prefix + key
            yield from iterate_key_paths(child, f"{prefix}{key}.")
    elif isinstance(value, list):
        for child in value:
            yield from iterate_key_paths(child, prefix)


def record_all(directory):
    data_root = write_color_dataset(directory / "vqa")
    backbones = save_backbones_without_dropout(directory)
    return {
        "runs": {name: record_run(name, data_root, backbones, directory / name) for name in RUNS},
        "flags": record_flags(),
        "schemas": record_output_schemas(data_root, directory / "pooled", directory / "results"),
        "starter": record_starter(),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        values = record_all(Path(temporary_directory))
    VALUES_PATH.write_text(json.dumps(values, indent=1) + "\n")
