"""Reads the checkpoint of an existing run, and checks that the new command may continue it."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import torch
import yaml

from fusevqa.code_version import get_code_version
from fusevqa.configuration import iter_dotted_items
from fusevqa.console import log_info
from fusevqa.errors import InputError
from fusevqa.models.fusion.serialization.checkpoint import CHECKPOINT_KEY, RUN_KEY, read_checkpoint
from fusevqa.models.fusion.serialization.format import parse_model_options
from fusevqa.paths import expand_user_path, get_public_name
from fusevqa.training.config import TrainOptions
from fusevqa.training.optim import is_scheduler_extendable
from fusevqa.training.record import (
    RUN_LENGTH_FLAGS,
    RUNTIME_FLAGS,
    RunRecord,
    compute_source_digest,
    diff_options,
    format_changes,
    get_weight_sources,
    list_changed_sources,
)
from fusevqa.training.run_directory import RunDirectory

# The length and the data are checked by value instead, in `require_same_data_and_length`.
_MUTABLE_FLAGS = (*RUN_LENGTH_FLAGS, "data.name", *RUNTIME_FLAGS)
_FINE_TUNING_HINT = "To start a new run from these weights, use --init_from and a new --run_dir."


@dataclass(frozen=True)
class SavedRun:
    """The latest checkpoint in a run directory: last.ckpt, or else classifier.ckpt."""

    directory: RunDirectory
    record: RunRecord
    decoder_step: int = 0
    """Nonzero for last.ckpt, which contains the whole model."""
    classifier_step: int = 0
    """Nonzero for classifier.ckpt, which needs the run's initial weights."""

    @classmethod
    def read(cls, directory: RunDirectory) -> Self | None:
        if not (path := directory.find_checkpoint()):
            return None
        if path == directory.classifier_checkpoint:
            checkpoint = _read_classifier_checkpoint(path)
            record = msgspec.convert(checkpoint[RUN_KEY], RunRecord)
            return cls(directory, record, classifier_step=checkpoint["global_step"])
        checkpoint = read_checkpoint(path)
        if RUN_KEY not in checkpoint or "optimizer_states" not in checkpoint:
            raise InputError(f"{path} has weights but no training state. {_FINE_TUNING_HINT}")
        parse_model_options(checkpoint[CHECKPOINT_KEY]["model"], path)  # Raises on unknown options.
        record = msgspec.convert(checkpoint[RUN_KEY], RunRecord)
        return cls(directory, record, decoder_step=checkpoint["global_step"])

    @property
    def _restart_hint(self) -> str:
        if self.classifier_step:
            return f"To start over, delete {self.directory.classifier_checkpoint}."
        return _FINE_TUNING_HINT

    def read_weight_sources(self) -> dict[str, str | None]:
        """Return the run's weight sources, with their local paths if config.yaml still exists."""
        sources = get_weight_sources(self.record.options)
        try:
            document = yaml.safe_load(self.directory.config_file.read_bytes())
            config = dict(iter_dotted_items(document))
        except (OSError, yaml.YAMLError, AttributeError):
            return sources
        return sources | {
            flag: str(config[flag])
            for flag, name in sources.items()
            if config.get(flag) and get_public_name(str(config[flag])) == name
        }

    def is_same_source(self, flag: str, saved_name: str, name: str) -> bool:
        """Return whether `name` is the run's initial weights, which may have moved or be gone.

        Raise if the original path now contains other weights.
        """
        is_same_path = expand_user_path(name).absolute() == expand_user_path(saved_name).absolute()
        saved_digest = self.record.source_digests.get(flag)
        if not (digest := saved_digest and compute_source_digest(flag, name)):
            return is_same_path or get_public_name(name) == saved_name
        if digest != saved_digest and is_same_path:
            raise self._build_source_error(flag)
        return digest == saved_digest

    def require_same_sources(self, source_digests: Mapping[str, str]) -> None:
        if flags := list_changed_sources(self.record.source_digests, source_digests):
            raise self._build_source_error(flags[0])

    def _build_source_error(self, flag: str) -> InputError:
        hint = self._restart_hint if self.classifier_step else "To continue, use --resume."
        return InputError(
            f"The run in {self.directory.path} started from other weights than --{flag} now "
            f"contains. To train from the new weights, use a new --run_dir. {hint}"
        )

    def require_same_options(self, saved_options: TrainOptions, options: TrainOptions) -> None:
        if changes := diff_options(saved_options, options, _MUTABLE_FLAGS):
            raise InputError(
                f"{self.directory.path} contains a run with other options: "
                f"{format_changes(changes)}. Revert the change to resume. {self._restart_hint}"
            )

    def require_same_data_and_length(self, data_digest: str, total_steps: int) -> None:
        """A longer run is accepted if its scheduler can be extended."""
        path, saved_steps = self.directory.path, self.record.steps
        if data_digest != self.record.data_digest:
            raise InputError(
                f"The questions or images differ from those that {path} was trained and validated "
                f"on. Point --data.root and --data.name to the same data. {self._restart_hint}"
            )
        if not self.decoder_step:  # The decoder's schedule has not started.
            return
        if total_steps < saved_steps:
            raise InputError(
                f"--trainer.max_epochs and --trainer.max_steps give {total_steps} steps, but "
                f"{path} has {saved_steps}. A run can be extended, but not shortened."
            )
        scheduler = self.record.options.lr_scheduler
        if total_steps > saved_steps and not is_scheduler_extendable(scheduler):
            raise InputError(
                f"--lr_scheduler {scheduler.class_path} was configured for {saved_steps} steps and "
                f"cannot be extended to {total_steps}. {_FINE_TUNING_HINT}"
            )

    def describe_completion(self, total_steps: int) -> str | None:
        """Return a message if the run has finished, and None if it has work left."""
        if not (step := self.decoder_step):
            return None
        prefix = f"The run in {self.directory.path} has already finished"
        if self.directory.read_early_stop_step() == step:
            return f"{prefix}: it stopped early, at step {step:,}. {_FINE_TUNING_HINT}"
        if any(result.step == total_steps for result in self.directory.read_validations(step)):
            return (
                f"{prefix} its {total_steps:,} steps. To train for longer, increase "
                "--trainer.max_epochs or --trainer.max_steps. To start over, set a new --run_dir."
            )
        return None

    def log_environment_changes(self, record: RunRecord) -> None:
        saved = self.record
        if record.hardware != saved.hardware:
            log_info(
                f"The run was saved on {saved.hardware} and resumes on {record.hardware}, so it "
                "will not be bit-identical to an uninterrupted run."
            )
        old_code, code = saved.code_version, get_code_version()
        # For last.ckpt, `load_model` reports this.
        if self.classifier_step and old_code and old_code.source_digest != code.source_digest:
            log_info(f"The run was saved by {old_code} and resumes with {code}.")


def _read_classifier_checkpoint(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError):
        checkpoint = None
    if not isinstance(checkpoint, dict) or RUN_KEY not in checkpoint:
        raise InputError(
            f"{path} is truncated, corrupted or not a fusevqa checkpoint. Delete it to start over, "
            "or use another --run_dir."
        )
    return checkpoint
