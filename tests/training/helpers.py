"""Flags and functions that the training tests share."""

import csv
import json

import pytest
import torch
from lightning.pytorch import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fusevqa.commands.train import parse_train_options
from fusevqa.training.train import train
from tests.interruptions import BASE_FLAGS, CrashAtStep, SimulatedCrash
from tests.samples import TINY_DUAL_ENCODER, get_fusion_flags, make_train_command

IN_PROCESS_FLAGS = (*BASE_FLAGS, "--data.num_workers=0")
FROZEN_ENCODER_FLAGS = ("--model.vision.frozen=true", "--model.text.frozen=true")
GROUNDED_FLAGS = (*FROZEN_ENCODER_FLAGS, *get_fusion_flags("grounded"))
CLASSIFIER_FLAGS = (
    *GROUNDED_FLAGS,
    "--scorer.epochs=2",
    "--scorer.members=2",
    "--model.fusion.dropout=0.3",
)
TEACHER_FLAGS = [
    f"--model.fusion.teacher={TINY_DUAL_ENCODER}",
    "--model.fusion.listed_answers=20",
    *FROZEN_ENCODER_FLAGS,
    "--trainer.max_steps=1",
]


class CrashInValidation(Callback):
    def __init__(self, step):
        self.step = step

    def on_validation_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise SimulatedCrash


def train_with_callbacks(command, *callbacks):
    train(parse_train_options(command[1:]), callbacks)


def train_in_process(data_root, run_dir, *flags, callbacks=()):
    train_with_callbacks(
        make_train_command(data_root, run_dir, *IN_PROCESS_FLAGS, *flags), *callbacks
    )
    return run_dir


def train_until_crash(data_root, run_dir, step, *flags):
    with pytest.raises(SimulatedCrash):
        train_in_process(data_root, run_dir, *flags, callbacks=[CrashAtStep(step)])
    return run_dir


def read_saved_step(run_dir, file_name="last.ckpt"):
    return torch.load(run_dir / file_name, weights_only=True)["global_step"]


def read_validations(run_dir):
    return json.loads((run_dir / "validations.json").read_text())["validations"]


def read_events(run_dir):
    return EventAccumulator(str(run_dir / "tensorboard")).Reload()


def read_scalars(run_dir, tag):
    """Return the TensorBoard values of `tag`, by step."""
    return {event.step: event.value for event in read_events(run_dir).Scalars(tag)}


def read_csv_log(run_dir):
    """Return the rows that CSVLogger wrote, without the throughput."""
    with (run_dir / "csv/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{name: cell for name, cell in row.items() if "second" not in name} for row in rows]
