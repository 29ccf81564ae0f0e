"""Resolves the user's options. No other training module changes them.

`resolve_config` merges them with a saved run and replaces each `auto` that depends on the hardware
or the data. `finalize_options` adds the values that only the built model can provide. Its result is
what config.yaml and the checkpoints record.
"""

import math
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fusevqa.console import log_info
from fusevqa.data.batches import BatchPlan
from fusevqa.data.datasets.registry import read_labeled_split
from fusevqa.data.options import DEFAULT_BATCH_SIZE
from fusevqa.data.records import Split
from fusevqa.devices.hardware import Hardware, configure_backends, select_hardware
from fusevqa.errors import MissingSplitError, require_utf8
from fusevqa.models.fusion.config import ROLES, FusionOptions, ModelOptions
from fusevqa.models.fusion.fusions.answer_scores import MAX_SCORED_TOKENS
from fusevqa.models.fusion.model import FusionModel
from fusevqa.paths import expand_user_path, is_starter, redact_local_paths
from fusevqa.training.config import (
    AUTO,
    DEFAULT_RUN_DIR,
    ResumeOptions,
    TrainOptions,
    count_held_out_images,
)
from fusevqa.training.data_module import ImageBatchSampler, build_train_sampler
from fusevqa.training.record import (
    INIT_FROM_FLAG,
    TEACHER_FLAG,
    diff_options,
    format_changes,
    get_weight_sources,
)
from fusevqa.training.resume import SavedRun
from fusevqa.training.run_directory import RunDirectory

_MIN_AUTO_BATCH_SIZE = 16
_TARGET_BATCHES_PER_EPOCH = 16
_TARGET_STEPS = 150
_MIN_AUTO_EPOCHS, _MAX_AUTO_EPOCHS = 4, 30
_MAX_LONG_ANSWER_FRACTION = 0.1
_TRAINING_ACCURACY_QUESTIONS = 64


class RunData(NamedTuple):
    train_split: Split
    val_split: Split
    train_sampler: ImageBatchSampler
    digest: str


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Everything that is known about a run before its model is built."""

    options: TrainOptions
    hardware: Hardware
    directory: RunDirectory
    checkpoint_mtime: int | None
    """From before `saved_run` was read, to detect a save by another process."""
    saved_run: SavedRun | None
    is_length_auto: bool
    train_questions: Split
    val_questions: Split

    @cached_property
    def data(self) -> RunData:
        """The splits with their images. Lazy, so that an invalid model is reported before the slow
        check of every image."""
        train_split = self.train_questions.with_images()
        val_split = self.val_questions.with_images()
        if conditions := self.options.data.get_conditions():
            train_split = train_split.with_random_corruptions(conditions, self.options.seed)
        digest = train_split.compute_digest() + val_split.compute_digest()
        return RunData(
            train_split, val_split, build_train_sampler(train_split, self.options), digest
        )


def resolve_config(options: TrainOptions, exit_stack: ExitStack) -> RunConfig:
    """`exit_stack` owns the temporary run directory of a `fast_dev_run`."""
    if options.trainer.fast_dev_run:
        run_dir = exit_stack.enter_context(tempfile.TemporaryDirectory())
        options = _apply_fast_dev_run(replace(options, run_dir=run_dir))
    directory = RunDirectory(expand_user_path(options.run_dir or DEFAULT_RUN_DIR))
    require_utf8(str(directory.path), "The name of --run_dir")  # TensorBoard requires it.
    checkpoint_mtime = directory.get_checkpoint_mtime()
    saved_run = SavedRun.read(directory)
    if options.trainer.precision != AUTO:  # Normalize aliases, such as bf16, before comparing.
        options = _set_precision(options, select_hardware(options.trainer))
    if saved_run:
        options = _merge_saved_options(options, saved_run)
    else:
        directory.require_unused()
        directory.require_no_seed_runs()
    hardware = select_hardware(options.trainer, options.data.num_workers)
    configure_backends(hardware)
    is_length_auto = options.trainer.max_epochs == AUTO and options.trainer.max_steps == -1
    options, train_questions, val_questions = _resolve_data(_set_precision(options, hardware))
    if not saved_run:  # A resumed run keeps the metric that it has validated with.
        val_questions.require_metric()
    return RunConfig(
        options=options,
        hardware=hardware,
        directory=directory,
        checkpoint_mtime=checkpoint_mtime,
        saved_run=saved_run,
        is_length_auto=is_length_auto,
        train_questions=train_questions,
        val_questions=val_questions,
    )


def finalize_options(config: RunConfig, model: FusionModel) -> TrainOptions:
    """Add the model's own options, which `init_from` and the longest answer may have changed."""
    options = replace(config.options, model=model.options)
    if config.is_length_auto and _is_covered_by_classifier(model, config.train_questions, options):
        options = replace(options, trainer=replace(options.trainer, max_epochs=1))
    if options.scorer.epochs == AUTO:
        if not options.model.fusion.has_scorer:
            epochs = 0
        elif options.trainer.fast_dev_run:
            epochs = 1
        else:
            questions_per_step = int(options.data.batch_size) * options.trainer.world_size
            epochs = _compute_auto_epochs(len(config.train_questions), questions_per_step)
        options = replace(options, scorer=replace(options.scorer, epochs=epochs))
    data = replace(options.data, name=config.train_questions.benchmark.name)
    return make_paths_absolute(replace(options, data=data))


def _apply_fast_dev_run(options: TrainOptions) -> TrainOptions:
    """Take one step for each of the `fast_dev_run` batches, after at most one classifier epoch."""
    trainer = replace(
        options.trainer,
        max_epochs=1,
        max_steps=int(options.trainer.fast_dev_run),
        accumulate_grad_batches=1,
        val_check_interval=None,
    )
    epochs = options.scorer.epochs
    scorer = replace(options.scorer, epochs=AUTO if epochs == AUTO else min(epochs, 1), min_steps=0)
    return replace(options, trainer=trainer, scorer=scorer)


def _set_precision(options: TrainOptions, hardware: Hardware) -> TrainOptions:
    return replace(options, trainer=replace(options.trainer, precision=hardware.precision))


# Options that depend on the data


def _resolve_data(options: TrainOptions) -> tuple[TrainOptions, Split, Split]:
    """Read the training and validation questions, and resolve the options that depend on them."""
    data, trainer = options.data, options.trainer
    train_split, val_split = read_labeled_split(data), None
    held_out_count = data.held_out_photos
    if held_out_count == AUTO:
        try:
            val_split, held_out_count = read_labeled_split(data, "val"), None
        except MissingSplitError:
            held_out_count = count_held_out_images(train_split)
            log_info(
                f"There is no val split, so {held_out_count:,} images are held out for validation."
            )
    if held_out_count:
        train_split, val_split = train_split.hold_out_images(held_out_count)
    train_split = train_split.sample(data.train_limit, options.seed)
    options = replace(options, data=replace(data, held_out_photos=held_out_count))
    options = resolve_batch_size_and_epochs(options, len(train_split))
    if trainer.overfit_batches:
        train_split = _take_first_batches(train_split, trainer.overfit_batches, options)
        return options, train_split, train_split
    if held_out_count == 0:  # A sample of the training data still shows whether the model fits it.
        val_split = train_split.sample(_TRAINING_ACCURACY_QUESTIONS, 0)
    # Seed 0 is the default of `eval.py --limit`, and keeps runs with different seeds comparable.
    val_split = (val_split or read_labeled_split(data, "val")).sample(data.val_limit, 0)
    if batch_count := int(trainer.fast_dev_run):
        train_split = _take_first_batches(train_split, batch_count, options)
        val_split = _take_first_batches(val_split, batch_count, options)
    return options, train_split, val_split


def _take_first_batches(split: Split, limit: float, options: TrainOptions) -> Split:
    """As in Lightning, an int `limit` counts batches per process, and a float is a fraction."""
    batches = BatchPlan(split.questions_per_image, int(options.data.batch_size)).get_epoch_batches()
    count = limit * (options.trainer.world_size if isinstance(limit, int) else len(batches))
    return split.select_rows(np.concatenate(batches[: math.ceil(count)]))


def resolve_batch_size_and_epochs(options: TrainOptions, question_count: int) -> TrainOptions:
    """Give a small dataset smaller batches and more epochs, so that it gets enough steps."""
    batch_size, trainer = options.data.batch_size, options.trainer
    if batch_size == AUTO:
        power_of_two = 2 ** round(math.log2(question_count / _TARGET_BATCHES_PER_EPOCH))
        batch_size = min(max(power_of_two, _MIN_AUTO_BATCH_SIZE), DEFAULT_BATCH_SIZE)
    if trainer.max_epochs == AUTO:
        per_step = int(batch_size) * trainer.accumulate_grad_batches * trainer.world_size
        trainer = replace(trainer, max_epochs=_compute_auto_epochs(question_count, per_step))
    return replace(options, data=replace(options.data, batch_size=batch_size), trainer=trainer)


def _compute_auto_epochs(question_count: int, questions_per_step: int) -> int:
    epochs = math.ceil(_TARGET_STEPS / math.ceil(question_count / questions_per_step))
    return min(max(epochs, _MIN_AUTO_EPOCHS), _MAX_AUTO_EPOCHS)


def _is_covered_by_classifier(model: FusionModel, split: Split, options: TrainOptions) -> bool:
    """Return whether the classifier learns all answers, so that one decoder epoch is enough."""
    fusion = options.model.fusion
    is_custom = options.model.class_path or fusion.class_path or options.module.class_path
    is_frozen = all(map(model.is_frozen, options.model.roles))
    if is_custom or not (options.scorer.epochs and fusion.has_scorer and is_frozen):
        return False
    answers = split.list_unique_references()
    if len(answers) > fusion.listed_answers:
        return False
    token_ids = model.preprocessor.answers.tokenize(answers)
    long_answer_count = sum(len(ids) > MAX_SCORED_TOKENS for ids in token_ids)
    return long_answer_count <= _MAX_LONG_ANSWER_FRACTION * len(answers)


# Options that come from a saved run or from `init_from`


def _merge_saved_options(options: TrainOptions, saved_run: SavedRun) -> TrainOptions:
    """Return the options to resume with. Raise if they would change the run's result."""
    saved = _replace_weight_sources(saved_run.record.options, saved_run.read_weight_sources())
    # Each `auto` keeps its saved value, even if this machine would select another precision.
    options = replace(
        options,
        data=_fill_auto_fields(options.data, saved.data, "batch_size", "held_out_photos"),
        trainer=_fill_auto_fields(options.trainer, saved.trainer, "precision", "max_epochs"),
        scorer=_fill_auto_fields(options.scorer, saved.scorer, "epochs"),
    )
    model = inherit_architecture(options.model, saved.model) if options.init_from else options.model
    if model.max_answer_tokens is None:
        model = replace(model, max_answer_tokens=saved.model.max_answer_tokens)
    options = replace(options, model=model)

    saved_sources, sources = get_weight_sources(saved), get_weight_sources(options)
    for flag, name in sources.items():
        saved_name = saved_sources[flag]
        is_omitted = flag == INIT_FROM_FLAG and not name
        if is_omitted or (isinstance(options, ResumeOptions) and name == saved_name):
            sources[flag] = saved_name
        elif name and saved_name and saved_run.is_same_source(flag, saved_name, name):
            saved_sources[flag] = name
    options = _replace_weight_sources(options, sources)
    saved = _replace_weight_sources(saved, saved_sources)
    saved_run.require_same_options(_redact_components(saved), _redact_components(options))
    return options


def _fill_auto_fields(section: Any, saved_section: Any, *names: str) -> Any:
    auto_names = [name for name in names if getattr(section, name) == AUTO]
    return replace(section, **{name: getattr(saved_section, name) for name in auto_names})


def resolve_fine_tuned_model(options: TrainOptions, source: ModelOptions) -> ModelOptions:
    """Return the options of the model to build from `init_from`, whose options are `source`."""
    model = inherit_architecture(options.model, source)
    if changes := diff_options(replace(options, model=model), options):
        log_info(f"Keeping the architecture of {options.init_from}: {format_changes(changes)}")
    return replace(model, max_answer_tokens=source.max_answer_tokens)


def inherit_architecture(options: ModelOptions, source: ModelOptions) -> ModelOptions:
    """Take the backbones, their adapters and the layer sizes from a trained model's `source`.

    `options` keeps its learning rates, freezing and dropout, and may add adapters or a class_path.
    """
    backbones = {}
    for role in ROLES:
        backbone, source_backbone = getattr(options, role), getattr(source, role)
        lora = backbone.lora
        if source_backbone.lora.r:
            lora = replace(source_backbone.lora, dropout=lora.dropout)
        backbones[role] = replace(backbone, name=source_backbone.name, lora=lora)
    image_size = options.vision.image_size or source.vision.image_size
    backbones["vision"] = replace(backbones["vision"], image_size=image_size)
    fusion = _inherit_class(options.fusion, source.fusion).inherit_architecture(source.fusion)
    return replace(_inherit_class(options, source), **backbones, fusion=fusion)


def _inherit_class[Section: (ModelOptions, FusionOptions)](
    section: Section, source: Section
) -> Section:
    if section.class_path not in (None, source.class_path):
        return section
    init_args = source.init_args | section.init_args
    return replace(section, class_path=source.class_path, init_args=init_args)


# Paths


def make_paths_absolute(options: TrainOptions) -> TrainOptions:
    """For config.yaml, so that it reproduces the run from any working directory."""
    sources = get_weight_sources(options)
    if not options.init_from:
        sources = {flag: _make_absolute(name) for flag, name in sources.items()}
    elif not is_starter(options.init_from):
        # The backbone names of a fine-tuned model are labels, and are not loaded.
        sources[INIT_FROM_FLAG] = _make_absolute(options.init_from)
    data = options.data
    data = replace(data, root=_make_absolute(data.root), photos=_make_absolute(data.photos))
    return replace(_replace_weight_sources(options, sources), data=data)


def _make_absolute(name: str | None) -> str | None:
    return (
        str(expand_user_path(name).absolute()) if name and expand_user_path(name).exists() else name
    )


def redact_options(options: TrainOptions) -> TrainOptions:
    """Remove local paths and logger arguments, for checkpoints and model cards that get shared."""
    options = _replace_weight_sources(options, redact_local_paths(get_weight_sources(options)))
    data = replace(options.data, root=None, photos=None)
    return replace(_redact_components(options), run_dir=None, data=data)


def _redact_components(options: TrainOptions) -> TrainOptions:
    """A logger's `init_args` may contain credentials, and those of other classes local paths."""
    trainer = replace(
        options.trainer,
        logger=[str(component.class_path) for component in options.trainer.logger_components],
        callbacks=redact_local_paths(list(map(asdict, options.trainer.callback_components))),
    )
    module = replace(options.module, init_args=redact_local_paths(options.module.init_args))
    return replace(options, trainer=trainer, module=module)


def _replace_weight_sources(
    options: TrainOptions, sources: Mapping[str, str | None]
) -> TrainOptions:
    """The inverse of `get_weight_sources`."""
    backbones = {
        role: replace(getattr(options.model, role), name=sources[f"model.{role}.name"])
        for role in ROLES
    }
    fusion = replace(options.model.fusion, teacher=sources[TEACHER_FLAG])
    model = replace(options.model, **backbones, fusion=fusion)
    return replace(options, init_from=sources[INIT_FROM_FLAG], model=model)
