"""The files of a run: config.yaml, checkpoints, best/, validations.json and the logs."""

import json
import shutil
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path

import yaml

from fusevqa.data.io.readers import read_json
from fusevqa.errors import InputError
from fusevqa.files import ensure_writable_directory, open_atomic, remove_temporary_files
from fusevqa.locking import lock_directory
from fusevqa.models.fusion.serialization.export import is_export
from fusevqa.paths import BEST_DIR, FROZEN_DIR, LAST_CHECKPOINT
from fusevqa.training.config import RUN_CONFIG, TrainOptions
from fusevqa.training.record import ValidationOverlap

CLASSIFIER_CHECKPOINT = "classifier.ckpt"
# Identifies a config.yaml that training wrote, in any release, and may therefore overwrite.
_CONFIG_HEADER = b"# The options of this fusevqa run, as they took effect.\n"


@dataclass(frozen=True)
class ValidationResult(ValidationOverlap):
    step: int
    questions: int
    accuracy: float
    by_answer_type: dict[str, float]


@dataclass(frozen=True)
class _ValidationHistory:
    """The format of validations.json."""

    format_version: int
    validations: list[ValidationResult]
    stopped_at: int | None = None
    """The step at which a callback stopped the run early."""


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / RUN_CONFIG
        self.last_checkpoint = path / LAST_CHECKPOINT
        self.classifier_checkpoint = path / CLASSIFIER_CHECKPOINT
        """The state of the classifier stage. It is deleted once last.ckpt exists."""
        self.best_export = path / BEST_DIR
        self.tensorboard_logs = path / "tensorboard"
        self.csv_logs = path / "csv"
        self.history_file = path / "validations.json"

    def get_seed_path(self, seed: int) -> Path:
        return self.path / f"seed{seed}"

    def find_checkpoint(self) -> Path | None:
        """Return the checkpoint to resume from, if there is one."""
        return next(filter(Path.exists, (self.last_checkpoint, self.classifier_checkpoint)), None)

    def get_checkpoint_mtime(self) -> int | None:
        checkpoint = self.find_checkpoint()
        return checkpoint.stat().st_mtime_ns if checkpoint else None

    def require_unused(self) -> None:
        """Raise if a new run would overwrite anything but the logs of a run that never saved."""
        if is_export(self.path):
            raise InputError(
                f"{self.path} contains an exported model, so the path could mean either that model "
                "or the run. Use another --run_dir."
            )
        if self.find_checkpoint():
            raise InputError(
                f"{self.path} contains a single run. Use another --run_dir for --seeds."
            )
        config_file = self.config_file
        protected_paths = [self.best_export, self.history_file]
        if not (config_file.is_file() and config_file.read_bytes().startswith(_CONFIG_HEADER)):
            protected_paths += [config_file, self.tensorboard_logs, self.csv_logs / "metrics.csv"]
        if names := [path.name for path in protected_paths if path.exists()]:
            raise InputError(
                f"A new run would overwrite {' and '.join(names)} in {self.path}, which has no "
                f"{LAST_CHECKPOINT} to resume from. Use another --run_dir."
            )

    def require_no_seed_runs(self) -> None:
        if any(RunDirectory(path).find_checkpoint() for path in self.path.glob("seed[0-9]*")):
            raise InputError(
                f"{self.path} contains runs for several seeds. Pass --seeds to resume them or to "
                "add more, or use another --run_dir."
            )

    def acquire_lock(self) -> AbstractContextManager[None]:
        return lock_directory(
            ensure_writable_directory(self.path, "Use another --run_dir."),
            f"Another process is training in {self.path}. Stop it, or use another --run_dir.",
        )

    def remove_stale_files(self) -> None:
        """Remove interrupted writes, and the logs of an earlier run that never saved."""
        for directory in (self.path, self.best_export, self.path / FROZEN_DIR):
            remove_temporary_files(directory)
        if self.last_checkpoint.exists():
            self.classifier_checkpoint.unlink(missing_ok=True)
        elif not self.classifier_checkpoint.exists():
            shutil.rmtree(self.tensorboard_logs, ignore_errors=True)
            (self.csv_logs / "metrics.csv").unlink(missing_ok=True)

    def write_config(self, options: TrainOptions) -> None:
        with open_atomic(self.config_file) as file:
            file.write(_CONFIG_HEADER)
            yaml.safe_dump(asdict(options), file, sort_keys=False, encoding="utf-8")

    def read_validations(self, max_step: int) -> list[ValidationResult]:
        """The results are not in last.ckpt, because that is saved before each validation."""
        return [result for result in self._read_history().validations if result.step <= max_step]

    def read_early_stop_step(self) -> int | None:
        return self._read_history().stopped_at

    def write_validations(
        self, results: list[ValidationResult], early_stop_step: int | None = None
    ) -> None:
        history = asdict(_ValidationHistory(1, results, early_stop_step))
        with open_atomic(self.history_file) as file:
            file.write(json.dumps(history, indent=2).encode() + b"\n")

    def _read_history(self) -> _ValidationHistory:
        if not self.history_file.exists():
            return _ValidationHistory(1, [])
        hint = "Restore the file, or delete it to discard the validation history."
        return read_json(self.history_file, _ValidationHistory, hint)
