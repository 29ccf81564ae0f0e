"""One training run, as a list of stages. It resumes from whatever its run directory contains.

The stages use the model through a few members: `enable_fast_paths`, `initialize_from_data`,
`forward(inputs).loss`, `answer(inputs)` and `has_probabilities`. None asks which fusion it has.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from fusevqa.console import log_info
from fusevqa.devices import distributed
from fusevqa.errors import InputError, summarize_error
from fusevqa.models.fusion.fusions.ensemble import ClassifierEnsemble, freeze_classifier
from fusevqa.models.fusion.fusions.initialization import TrainingData
from fusevqa.models.fusion.serialization.checkpoint import write_calibration
from fusevqa.training.checkpointing import StopSignalHandler
from fusevqa.training.config import TrainOptions
from fusevqa.training.loggers import restore_logged_metrics
from fusevqa.training.modules import ClassifierModule
from fusevqa.training.plan import Run, build_model, plan_run
from fusevqa.training.resolve import RunConfig, resolve_config
from fusevqa.training.schedule import Schedule, fast_forward
from fusevqa.training.trainer import (
    build_classifier_trainer,
    build_decoder_trainer,
    build_user_callbacks,
)
from fusevqa.training.validation import write_on_rank_zero


def train(
    options: TrainOptions,
    callbacks: Sequence[Callback] = (),
    *,
    check_run: Callable[[Run], None] | None = None,
    on_start: Callable[[], None] | None = None,
) -> int:
    """Train or resume one run. `callbacks` are added to the decoder stage.

    `check_run` may raise to reject the run before anything is written. `on_start` is called on rank
    0 once the run directory exists. Return the number of a stop signal that arrived too late to
    stop the run, or 0.
    """
    with ExitStack() as exit_stack, _translate_lightning_errors():
        signal_handler = exit_stack.enter_context(StopSignalHandler())

        config = resolve_config(options, exit_stack)
        callbacks = [*build_user_callbacks(config.options, config.directory), *callbacks]
        if _is_finished(config):
            return 0
        model = build_model(config)
        run = plan_run(config, model)
        if check_run:
            check_run(run)
        trainer = build_decoder_trainer(run, callbacks, signal_handler)

        # All input has been validated by now, and nothing has been written.
        if trainer.is_global_zero:
            exit_stack.enter_context(run.directory.acquire_lock())
            start_run_directory(run, trainer.loggers, config.checkpoint_mtime)
            if on_start:
                on_start()
        launch_processes(run, trainer)

        # The stages. Every rank runs them, and has also run everything above.
        if run.resume_point.decoder_step == 0:
            with freeze_encoders_for_classifier(run):
                run.data.fill_caches()
                initialize_from_data(run)
                if run.options.scorer.epochs:  # `scorer` is the answer classifier's config section.
                    fit_classifier(run, trainer.loggers, signal_handler)
        run.data.fill_caches()
        fit_decoder(run, trainer)
        if not run.options.trainer.fast_dev_run:
            calibrate(run, trainer)
        if trainer.is_global_zero:
            _log_summary(run, trainer)
    return signal_handler.signal_number


def start_run_directory(run: Run, loggers: Sequence[Logger], checkpoint_mtime: int | None) -> None:
    """Write config.yaml and open the loggers. The caller must hold the directory's lock."""
    directory, resume_point = run.directory, run.resume_point
    if directory.get_checkpoint_mtime() != checkpoint_mtime:
        raise InputError(f"Another process has just saved in {directory.path}. Run this again.")
    directory.remove_stale_files()
    directory.write_config(run.options)
    hyperparameters = asdict(run.record.options) | {"code_version": str(run.record.code_version)}
    for logger in loggers:
        if resume_point.is_resumed:
            restore_logged_metrics(logger, resume_point)
        logger.log_hyperparams(hyperparameters)
    action = "Training"
    if resume_point.decoder_step:
        action = f"Resuming at step {resume_point.decoder_step}"
    elif resume_point.classifier_step:
        action = f"Resuming at classifier step {resume_point.classifier_step}"
    location = "" if run.options.trainer.fast_dev_run else f" in {directory.path}"
    split = run.data.train_split
    log_info(
        f"{action}{location}: {len(split):,} {split.benchmark.name} questions about "
        f"{len(split.questions_per_image):,} images, {run.schedule.total_steps:,} steps "
        f"({run.hardware})"
    )


def launch_processes(run: Run, trainer: Trainer) -> None:
    """Start or join the other ranks now, instead of in `fit`, so that every stage can use them."""
    strategy = trainer.strategy
    if strategy.launcher:
        strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
    state = run.resume_point, len(run.validations), run.record.steps, run.record.data_digest
    distributed.require_equal_across_ranks(state, "run directory and data")


@contextmanager
def freeze_encoders_for_classifier(run: Run) -> Iterator[None]:
    """The classifier stage trains no encoder, so it can read the features of all from a cache."""
    model = run.model
    weights = [*model.vision.parameters(), *model.text.parameters()]
    weights = [weight for weight in weights if weight.requires_grad]
    if not (weights and run.options.scorer.epochs):
        yield
        return
    fast_paths = model.fast_paths
    for weight in weights:
        weight.requires_grad_(False)
    model.train().enable_fast_paths(run.hardware, training=True)  # This verifies the new caches.
    yield
    for weight in weights:
        weight.requires_grad_(True)
    model.fast_paths = fast_paths
    fast_paths.select(model.train(), fast_paths.enabled)


def initialize_from_data(run: Run) -> None:
    """Fit the fusion's vocabulary, normalization, teacher maps and memory, on every rank."""
    training_data = TrainingData(
        options=run.options.model,
        split=run.data.train_split,
        collate=run.data.collate,
        hardware=run.hardware,
        batch_size=int(run.options.data.batch_size),
        is_fine_tuning=bool(run.options.init_from),
        iterate_first_epoch=run.data.iterate_first_epoch,
    )
    run.model.initialize_from_data(training_data)


def fit_classifier(run: Run, loggers: Sequence[Logger], signal_handler: StopSignalHandler) -> None:
    """Train the fusion to classify its answer vocabulary. Skipping the decoder makes this fast."""
    options, sampler = run.options, run.data.train_sampler
    ensemble = ClassifierEnsemble(run.model, options.scorer.members)
    epochs = max(int(options.scorer.epochs), math.ceil(options.scorer.min_steps / len(sampler)))
    module = ClassifierModule(ensemble, options, steps_per_member=epochs * len(sampler))
    schedule = Schedule(batches_per_epoch=len(sampler), max_epochs=epochs * len(ensemble.members))
    trainer = build_classifier_trainer(run, schedule.total_steps, loggers, signal_handler)
    start_step = run.resume_point.classifier_step
    fast_forward(trainer, sampler, schedule, start_step)
    checkpoint_path = run.directory.classifier_checkpoint if start_step else None
    trainer.fit(module, run.data.train_dataloader(), ckpt_path=checkpoint_path)
    ensemble.merge()
    run.model.zero_grad()


def fit_decoder(run: Run, trainer: Trainer) -> None:
    """Train on the decoder's loss, with validation, checkpoints and the user's callbacks."""
    if run.options.scorer.epochs:
        freeze_classifier(run.model)
    start_step = run.resume_point.decoder_step
    fast_forward(trainer, run.data.train_sampler, run.schedule, start_step)
    checkpoint_path = run.directory.last_checkpoint if start_step else None
    trainer.fit(run.module, datamodule=run.data, ckpt_path=checkpoint_path)


def calibrate(run: Run, trainer: Trainer) -> None:
    """Add the final validation's calibration to last.ckpt, and then mark the run as finished.

    If the process is killed before that, the next one repeats the final validation.
    """
    step, directory = trainer.global_step, run.directory
    if not run.has_validated(step):  # A callback has stopped the run between validations.
        trainer.validate(run.module, datamodule=run.data, verbose=False)
    early_stop_step = step if step < run.schedule.total_steps else None

    def write_results() -> None:
        if calibration := run.calibrations_by_step.get(step):
            write_calibration(directory.last_checkpoint, calibration)
        directory.write_validations(run.validations, early_stop_step)

    write_on_rank_zero(run, write_results)


def _is_finished(config: RunConfig) -> bool:
    """Raise if the data or length contradict a saved run."""
    if not (saved_run := config.saved_run):
        return False
    schedule = Schedule.from_options(config.options.trainer, len(config.data.train_sampler))
    saved_run.require_same_data_and_length(config.data.digest, schedule.total_steps)
    if message := saved_run.describe_completion(schedule.total_steps):
        log_info(message)
    return message is not None


def _log_summary(run: Run, trainer: Trainer) -> None:
    if run.options.trainer.fast_dev_run:
        log_info("Done. A fast_dev_run saves and logs nothing.")
        return
    step, directory = trainer.global_step, run.directory
    outcome = f"Stopped early, at step {step:,}" if step < run.schedule.total_steps else "Done"
    log_info(
        f"{outcome}. Final weights: {directory.last_checkpoint}. Best on validation: "
        f"{directory.best_export}"
    )


@contextmanager
def _translate_lightning_errors() -> Iterator[None]:
    """Report Lightning's configuration errors as one line, without a traceback."""
    try:
        yield
    except MisconfigurationException as error:
        raise InputError(f"{summarize_error(error)}. Correct the config.") from error
    except RuntimeError as error:
        if not str(error).startswith("Early stopping conditioned on"):
            raise
        raise InputError(f"{summarize_error(error)}. Change its `monitor`.") from error
