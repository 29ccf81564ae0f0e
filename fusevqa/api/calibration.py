"""`fusevqa export --calibrate_on`: calibrates a fusion model's confidences on unseen images."""

from pathlib import Path

import numpy as np

from fusevqa.api.export_options import MIN_CALIBRATION_QUESTIONS, ExportOptions
from fusevqa.console import create_progress_bar, log_info
from fusevqa.data.batches import BatchPlan, LazyBatches
from fusevqa.data.contamination import TrainingDataIndex
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.options import DataOptions
from fusevqa.data.records import Split
from fusevqa.devices.options import DeviceOptions
from fusevqa.errors import InputError
from fusevqa.evaluation.system import Context
from fusevqa.models.fusion_system import FusionSystem
from fusevqa.models.ranking.calibration import (
    BetaCalibration,
    fit_to_answers,
    select_calibration_questions,
)


def fit_calibration(weights: Path, split_name: str, options: ExportOptions) -> BetaCalibration:
    """Answer up to `options.limit` questions of the split, and fit confidences to their scores."""
    data = DataOptions(**vars(options.data))
    split = read_split(data, split_name, "--calibrate_on")
    if not split.has_answers:
        raise InputError(f"Split {split_name} has no answers. Set --calibrate_on to one that has.")
    split.require_metric()
    context = Context(DeviceOptions(**vars(options.trainer)), data, seed=0)
    system = FusionSystem(context, str(weights))
    split = _exclude_training_images(split.with_images(), system.trained_on)
    split = _restrict_to_single_metric(split).sample(options.limit, 0)
    split = split if split.image_table else split.with_images()

    batch_size = data.batch_size or system.get_default_batch_size(split.questions_per_image.mean())
    row_batches = BatchPlan(split.questions_per_image, batch_size).get_epoch_batches()
    answers = []
    with create_progress_bar("Calibrating", len(split), " questions") as progress_bar:
        for rankings in system.rank(LazyBatches(split, row_batches), 1):
            answers += [ranking[0] for ranking in rankings]
            progress_bar.update(len(rankings))

    calibration = fit_to_answers(split, answers)
    log_probabilities = np.array([answer.log_probability for answer in answers], float)
    log_info(
        f"On {len(split):,} questions, calibration changes the mean confidence from "
        f"{np.exp(log_probabilities).mean():.1%} to "
        f"{calibration.compute_confidences(log_probabilities, answers).mean():.1%}."
    )
    return calibration


def _restrict_to_single_metric(split: Split) -> Split:
    is_selected = select_calibration_questions(split)
    if count := np.count_nonzero(~is_selected):
        log_info(f"{count:,} questions have too few references for VQA accuracy, and are excluded.")
    return split.filter_rows(is_selected)


def _exclude_training_images(split: Split, training_index: TrainingDataIndex) -> Split:
    """Confidence and accuracy are both inflated on training images, which would bias the fit."""
    is_unseen = ~training_index.match_images(split)[split.photo_of_question]
    unseen_count = int(is_unseen.sum())
    if unseen_count < MIN_CALIBRATION_QUESTIONS:
        raise InputError(
            f"Calibration needs {MIN_CALIBRATION_QUESTIONS} questions or more about images that "
            f"the model was not trained on, but only {unseen_count:,} of the {len(split):,} in "
            f"{split.name} qualify. Set --calibrate_on to a split with other images."
        )
    if excluded_count := len(split) - unseen_count:
        log_info(f"{excluded_count:,} questions are about training images, and are excluded.")
    return split.filter_rows(is_unseen)
