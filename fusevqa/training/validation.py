"""Callbacks of the validation loop: accuracy, sample images, calibration, best/ and the history."""

import textwrap
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, cast

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image, ImageDraw, ImageOps

from fusevqa.console import create_progress_bar, log_info
from fusevqa.data.contamination import SelectionSplit, TrainingDataIndex
from fusevqa.data.records import Split
from fusevqa.devices import distributed
from fusevqa.errors import InputError
from fusevqa.models.fusion.serialization.export import read_validation_accuracy, write_export
from fusevqa.models.fusion.serialization.serializer import serialize_model
from fusevqa.models.ranking.calibration import fit_to_answers, select_calibration_questions
from fusevqa.training.checkpointing import ModelCheckpointIO, PeriodicCheckpoint, raise_on_all_ranks
from fusevqa.training.data_module import PreparedBatch
from fusevqa.training.modules import FusionModule
from fusevqa.training.optim import VAL_ACCURACY
from fusevqa.training.plan import Run
from fusevqa.training.run_directory import ValidationResult

_MAX_CALIBRATION_QUESTIONS = 20_000
_SAMPLE_COUNT = 8
SAMPLE_IMAGE_SIZE = 288
_SAMPLE_CAPTION_HEIGHT = 116


class AccuracyLogger(Callback):
    """Logs and prints the accuracy of each validation, and shows its progress bar."""

    def __init__(self, show_progress: bool, is_held_out: bool) -> None:
        self.show_progress = show_progress
        self.label = "validation accuracy" if is_held_out else "accuracy on training data"
        self.bar = create_progress_bar("Validating", 0, " batches", disable=True)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        cast(FusionModule, pl_module).accuracy.reset()
        batch_count = int(sum(trainer.num_val_batches))
        is_hidden = not (self.show_progress and trainer.is_global_zero)
        self.bar = create_progress_bar("Validating", batch_count, " batches", disable=is_hidden)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.bar.update()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()
        scores, step = cast(FusionModule, pl_module).accuracy.compute(), trainer.global_step
        accuracy, type_accuracies = scores["accuracy"], scores["by_answer_type"]
        metrics: dict[str, Any] = {
            f"{VAL_ACCURACY}_{answer_type.replace('/', '_')}": value
            for answer_type, value in type_accuracies.items()
        }
        metrics |= {VAL_ACCURACY: accuracy, "step": float(step)}
        # All ranks have the same values, which "max" leaves unchanged.
        pl_module.log_dict(metrics, reduce_fx="max", sync_dist=True)
        if trainer.is_global_zero:
            details = ", ".join(f"{name} {value:.1f}" for name, value in type_accuracies.items())
            log_info(f"Step {step}: {self.label} {accuracy:.1f} ({details})")

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self.bar.close()


class SampleImageLogger(Callback):
    """Logs a fixed set of validation images with the model's answers.

    It logs only to TensorBoard, because other loggers may upload the images.
    """

    def __init__(self, val_split: Split) -> None:
        self.val_split = val_split
        self.rows = set(np.linspace(0, len(val_split) - 1, _SAMPLE_COUNT, dtype=int).tolist())
        self.answers_by_row: dict[int, str] = {}

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: PreparedBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if isinstance(outputs, dict):  # A custom `validation_step` may return None.
            answers = zip(batch.rows.tolist(), outputs.get("answers", ()), strict=False)
            self.answers_by_row |= {row: answer for row, answer in answers if row in self.rows}

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        answers_by_row = _merge_across_ranks(self.answers_by_row)
        for logger in trainer.loggers:
            if trainer.is_global_zero and isinstance(logger, TensorBoardLogger):
                for index, (row, answer) in enumerate(sorted(answers_by_row.items())):
                    pixels, step = self._render_sample(row, answer), trainer.global_step
                    logger.experiment.add_image(f"samples/{index}", pixels, step, dataformats="HWC")

    def _render_sample(self, row: int, answer: str) -> np.ndarray:
        """Draw the caption into the image, because TensorBoard would parse text as Markdown."""
        split, size = self.val_split, SAMPLE_IMAGE_SIZE
        record = split.questions[row]
        (image,) = split.get_images(split.photo_of_question[[row]])
        references = ", ".join(dict.fromkeys(record["references"]))
        lines = (record["question"], f"Model: {answer}", f"References: {references}")
        caption = "\n".join(textwrap.fill(line, 40, max_lines=2) for line in lines)
        canvas = Image.new("RGB", (size, size + _SAMPLE_CAPTION_HEIGHT), "white")
        canvas.paste(ImageOps.pad(image.open(), (size, size), color="white"))
        ImageDraw.Draw(canvas).text((4, size + 4), caption, fill="black", font_size=14)
        return np.asarray(canvas)


class Calibrator(Callback):
    """Fits a confidence calibration to the answers of each validation on held-out questions.

    Any validated weights may end up in best/, so the fit cannot wait until training ends.
    """

    def __init__(self, run: Run) -> None:
        self.module = run.module
        self.calibrations_by_step = run.calibrations_by_step

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.module.answers_by_row.clear()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: PreparedBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        # A custom `validation_step` may not have recorded the answers.
        is_recorded = self.module.answers_by_row.keys() >= set(batch.rows.tolist())
        if not is_recorded and self.module.model.has_probabilities:
            with trainer.precision_plugin.forward_context():
                self.module.predict_answers(batch)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (answers := _merge_across_ranks(self.module.answers_by_row)):
            return
        split, rows = self.module.val_split, np.array(sorted(answers))
        rows = rows[select_calibration_questions(split.select_rows(rows))]
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MAX_CALIBRATION_QUESTIONS])
        row_answers = [answers[row] for row in rows.tolist()]
        calibration = fit_to_answers(split.select_rows(rows), row_answers)
        self.calibrations_by_step[trainer.global_step] = calibration


class BestModelExporter(Callback):
    """Exports the model to best/ if its accuracy is at least that of the previous export.

    It must precede the user's callbacks, because `WeightAveraging` swaps the validated weights out.
    """

    def __init__(self, run: Run) -> None:
        self.run = run

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        result = _compute_result(self.run)
        write_on_rank_zero(self.run, lambda: self._export_if_best(result))

    def _export_if_best(self, result: ValidationResult) -> None:
        run, split = self.run, self.run.data.val_split
        best_accuracy = read_validation_accuracy(run.directory.best_export)
        # Accuracy on training data cannot rank weights, so in that case the latest are exported.
        if run.is_val_held_out and best_accuracy is not None and result.accuracy < best_accuracy:
            return
        stored = serialize_model(run.model)
        if run.is_val_held_out:
            data_index = TrainingDataIndex.from_split(split)
            stored.chosen_on = SelectionSplit(split.benchmark.name, split.name, data_index)
        stored.calibration = run.calibrations_by_step.get(result.step)
        stored.training = {
            "questions": run.record.questions,
            "validation": asdict(result),
            "options": asdict(run.record.options),
        }
        write_export(stored, run.directory.best_export, reuse_frozen_files=True)


class ValidationRecorder(Checkpoint):
    """Appends each result to validations.json, and saves last.ckpt after each epoch.

    Lightning runs `Checkpoint` callbacks last, so this one sees whether another has stopped the
    run. The final result marks the run as finished, so `calibrate` in train.py writes that one.
    """

    def __init__(self, run: Run, checkpointer: PeriodicCheckpoint) -> None:
        self.run = run
        self.checkpointer = checkpointer

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self.run
        run.validations.append(_compute_result(run))
        self._complete_checkpoint(trainer)
        if not trainer.should_stop and trainer.global_step < run.record.steps:
            write_on_rank_zero(run, lambda: run.directory.write_validations(run.validations))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.checkpointer.save_if_changed(trainer)
        if trainer.should_stop and self.run.has_validated(trainer.global_step):
            self._complete_checkpoint(trainer)

    def _complete_checkpoint(self, trainer: Trainer) -> None:
        """After an early stop, save last.ckpt again if it omits weights that a final one needs."""
        checkpoint_io = cast(ModelCheckpointIO, trainer.strategy.checkpoint_io)
        raise_on_all_ranks(checkpoint_io.error_message)  # From a user's `ModelCheckpoint`.
        is_early_stop = trainer.should_stop and trainer.global_step < self.run.record.steps
        if is_early_stop and trainer.state.fn == "fit":
            checkpoint_io.is_stopped_early = True
            if distributed.all_gather(checkpoint_io.needs_frozen_directory)[0]:  # Rank 0 saves.
                self.checkpointer.save_checkpoint(trainer)


def write_on_rank_zero(run: Run, write: Callable[[], None]) -> None:
    """Call `write` on rank 0. If it fails, raise on every rank. All ranks must call this."""
    error_message = None
    if distributed.get_rank() == 0:
        try:
            write()
        except (InputError, OSError, RuntimeError) as error:  # torch: RuntimeError if disk is full.
            error_message = f"Cannot record the validation in {run.directory.path}: {error}"
    raise_on_all_ranks(error_message)


def _compute_result(run: Run) -> ValidationResult:
    scores = run.module.accuracy.compute()
    return ValidationResult(
        step=run.module.global_step,
        questions=int(scores["questions"]),
        accuracy=float(scores["accuracy"]),
        by_answer_type={name: float(value) for name, value in scores["by_answer_type"].items()},
        **asdict(run.record.overlap),
    )


def _merge_across_ranks[Value](values_by_row: dict[int, Value]) -> dict[int, Value]:
    shards = distributed.all_gather(values_by_row)
    return {row: value for shard in shards for row, value in shard.items()}
