"""Builds the loggers, which both stages share, and continues their files after a resume."""

import csv
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fusevqa.configuration import Component, get_parameters, import_subclass, instantiate
from fusevqa.training.run_directory import RunDirectory

CLASSIFIER_PREFIX = "classifier/"
"""Starts the name of every metric of the classifier stage, which counts its own steps."""

LogEntry = tuple[int, dict[str, Any]]  # (step, metrics)


class ResumePoint(NamedTuple):
    """The completed steps at which a run starts. All zero for a new run."""

    decoder_step: int = 0
    classifier_step: int = 0
    """Nonzero only when resuming from classifier.ckpt."""
    is_validated: bool = False
    """Whether `decoder_step` has a validation that is not repeated, as in an extended run."""

    @property
    def is_resumed(self) -> bool:
        return bool(self.decoder_step or self.classifier_step)

    @property
    def purge_step(self) -> int:
        """TensorBoard hides all earlier events from this step on, whatever their name."""
        return self.decoder_step + self.is_validated

    def will_log_again(self, step: int, names: Collection[str]) -> bool:
        """Return whether an existing log entry was written after the checkpoint."""
        if any(name.startswith(CLASSIFIER_PREFIX) for name in names):
            return self.decoder_step == 0 and step > self.classifier_step
        if step != self.decoder_step or step == 0:
            return step >= self.decoder_step
        # Validation and `LearningRateMonitor` log at the checkpoint's step, but after the save.
        prefixes = ("lr-",) if self.is_validated else ("lr-", "val")
        return any(name.startswith(prefixes) for name in names)


def build_logger(
    component: Component, directory: RunDirectory, resume_point: ResumePoint, run_id: str
) -> Logger:
    """Instantiate a logger. It writes and uploads nothing until its first use."""
    flag, user_args = "--trainer.logger", component.init_args
    class_path = str(component.class_path)
    logger_class = import_subclass(class_path, Logger, flag, ["lightning.pytorch.loggers"])
    default_args: dict[str, Any] = {}
    if "save_dir" in get_parameters(logger_class):
        default_args["save_dir"] = str(directory.path)
    log_paths = {TensorBoardLogger: directory.tensorboard_logs, CSVLogger: directory.csv_logs}
    for base_class, log_path in log_paths.items():
        if issubclass(logger_class, base_class) and "save_dir" not in user_args:
            default_args |= {"name": log_path.name, "version": ""}
    if issubclass(logger_class, TensorBoardLogger):
        purge_step = resume_point.purge_step if resume_point.is_resumed else None
        default_args |= {"default_hp_metric": False, "purge_step": purge_step}
    if issubclass(logger_class, WandbLogger) and not {"id", "version"} & user_args.keys():
        default_args |= {"id": run_id, "name": directory.path.absolute().name}
    logger: Logger = instantiate(logger_class, flag, **default_args | user_args)
    return logger


def restore_logged_metrics(logger: Logger, resume_point: ResumePoint) -> None:
    """Log again the entries that precede the checkpoint, but that opening the logger discards."""
    if isinstance(logger, CSVLogger):
        entries = _read_csv_entries(Path(logger.log_dir, "metrics.csv"))
    elif isinstance(logger, TensorBoardLogger):
        entries = _read_tensorboard_entries(Path(logger.log_dir), resume_point.purge_step)
    else:
        return
    with warnings.catch_warnings(action="ignore"):  # CSVLogger warns that it replaces its file.
        for step, metrics in entries:
            if not resume_point.will_log_again(step, metrics):
                logger.log_metrics(metrics, step)
        logger.save()


def _read_csv_entries(path: Path) -> list[LogEntry]:
    if not path.is_file():
        return []
    return [
        (int(row["step"]), {name: cell for name, cell in row.items() if cell})
        for row in csv.DictReader(path.read_text().splitlines(keepends=True))
        if None not in row.values() and row["step"]  # SIGKILL may have truncated the last row.
    ]


def _read_tensorboard_entries(log_directory: Path, min_step: int) -> list[LogEntry]:
    if not log_directory.is_dir():
        return []
    # A size of 0 loads all scalars instead of a sample.
    events = EventAccumulator(str(log_directory), size_guidance={"scalars": 0}).Reload()
    return [
        (event.step, {tag: event.value})
        for tag in events.Tags()["scalars"]
        for event in events.Scalars(tag)
        if event.step >= min_step
    ]
