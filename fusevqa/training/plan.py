"""Builds the model and everything else that the stages need. Nothing here writes a file."""

import uuid
from dataclasses import dataclass, field, replace

import numpy as np

from fusevqa.code_version import get_code_version
from fusevqa.configuration import import_subclass, instantiate
from fusevqa.console import log_info
from fusevqa.data.contamination import TrainingDataIndex
from fusevqa.data.metrics.normalization import index_spellings
from fusevqa.data.records import Split
from fusevqa.devices.hardware import Hardware
from fusevqa.errors import InputError
from fusevqa.models.fusion.fusions.initialization import list_most_frequent_answers
from fusevqa.models.fusion.model import FusionModel
from fusevqa.models.fusion.serialization.loader import (
    load_model,
    load_model_for_finetuning,
    read_stored_model,
    resolve_model_path,
)
from fusevqa.models.fusion.serialization.serializer import (
    get_weight_locations,
    require_unchanged_layers,
)
from fusevqa.models.ranking.calibration import BetaCalibration
from fusevqa.training.callbacks import seed_generators
from fusevqa.training.config import TrainOptions
from fusevqa.training.data_module import VqaDataModule
from fusevqa.training.loggers import ResumePoint
from fusevqa.training.modules import FusionModule
from fusevqa.training.optim import OptimizationConfig, build_scheduler
from fusevqa.training.record import RunRecord, ValidationOverlap, compute_source_digests
from fusevqa.training.resolve import (
    RunConfig,
    finalize_options,
    redact_options,
    resolve_fine_tuned_model,
)
from fusevqa.training.run_directory import RunDirectory, ValidationResult
from fusevqa.training.schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class Run:
    """The input of every stage."""

    options: TrainOptions
    """Fully resolved, as written to config.yaml."""
    hardware: Hardware
    directory: RunDirectory
    record: RunRecord
    model: FusionModel
    module: FusionModule
    data: VqaDataModule
    schedule: Schedule
    """Of the decoder stage."""
    resume_point: ResumePoint
    is_extended: bool
    """Whether a resumed run has more steps than its checkpoint planned."""
    validations: list[ValidationResult]
    """The results so far. Each validation appends to this and to `calibrations_by_step`."""
    calibrations_by_step: dict[int, BetaCalibration] = field(default_factory=dict)

    @property
    def is_val_held_out(self) -> bool:
        return not self.record.overlap.questions_trained_on

    def has_validated(self, step: int) -> bool:
        return any(result.step == step for result in self.validations)


def build_model(config: RunConfig) -> FusionModel:
    """Load the model from last.ckpt, from `init_from` or from its pretrained backbones."""
    options = config.options
    seed_generators(options.seed)
    if config.saved_run and config.saved_run.decoder_step:
        stored = read_stored_model(config.directory.last_checkpoint)
        return load_model(FusionModel, replace(stored, options=options.model))
    if options.init_from:
        stored = read_stored_model(resolve_model_path(options.init_from))
        model_options = resolve_fine_tuned_model(options, stored.options)
        model = load_model_for_finetuning(FusionModel, stored, model_options)
    else:
        model = FusionModel.from_backbones(options.model)
    model.validate_for_training()
    get_weight_locations(model)  # Raises now, not after an epoch, if the model cannot be saved.
    _set_answer_limit(model, config.train_questions, options.model.max_answer_tokens)
    questions = config.train_questions.list_unique("question")
    if truncated := model.preprocessor.find_truncated(questions):
        log_info(
            f"{len(truncated):,} training questions are truncated to the model's limit of "
            f"{model.preprocessor.max_question_tokens} tokens."
        )
    return model


def plan_run(config: RunConfig, model: FusionModel) -> Run:
    options = finalize_options(config, model)
    hardware, saved_run = config.hardware, config.saved_run
    public_options = redact_options(options)
    train_split, val_split, train_sampler, data_digest = config.data
    schedule = Schedule.from_options(options.trainer, len(train_sampler))

    model.options = public_options.model
    _record_provenance(model, train_split)
    val_split, overlap = _exclude_training_overlap(val_split, model.trained_on, config)
    step = saved_run.decoder_step if saved_run else 0
    record = RunRecord(
        options=public_options,
        hardware=str(hardware),
        questions=len(train_split),
        data_digest=data_digest,
        steps=schedule.total_steps,
        source_digests=_get_source_digests(config),
        overlap=overlap,
        run_id=(saved_run and saved_run.record.run_id) or uuid.uuid4().hex[:12],
        code_version=model.code_version,
    )
    if saved_run:
        saved_run.log_environment_changes(record)

    module = _build_module(options, model, schedule, val_split)
    use_graphs = options.uses_cuda_graphs and hardware.device.type == "cuda"
    model.enable_fast_paths(
        hardware, training=True, cuda_graphs=use_graphs, compiled=options.compile
    )
    # The classifier's vocabulary is lowercase, so that "Yes" reuses what it has learned for "yes".
    train_split = train_split.unify_reference_spellings(lower_case=options.model.fusion.has_scorer)
    # A checkpoint precedes its validation, which a resumed run therefore repeats.
    validations = config.directory.read_validations(step - schedule.validates_after(step))
    return Run(
        options=options,
        hardware=hardware,
        directory=config.directory,
        record=record,
        model=model,
        module=module,
        data=VqaDataModule(model, train_split, val_split, train_sampler, options, hardware),
        schedule=schedule,
        resume_point=ResumePoint(
            decoder_step=step,
            classifier_step=saved_run.classifier_step if saved_run else 0,
            is_validated=any(result.step == step for result in validations),
        ),
        validations=validations,
        is_extended=bool(saved_run and step and schedule.total_steps > saved_run.record.steps),
    )


def _set_answer_limit(model: FusionModel, train_split: Split, user_limit: int | None) -> None:
    """Without `--model.max_answer_tokens`, raise the limit to fit the longest training answer."""
    if user_limit:
        model.set_max_answer_tokens(user_limit)
    long_answers = model.preprocessor.answers.find_truncated(train_split.list_unique_references())
    if not long_answers:
        return
    token_count, longest_answer = max((count, answer) for answer, count in long_answers.items())
    if user_limit:
        log_info(
            f"--model.max_answer_tokens truncates {len(long_answers):,} answers. The longest has "
            f"{token_count} tokens."
        )
    elif token_count > model.answer_token_limit:
        raise InputError(
            f"The answer {longest_answer[:40]!r}... has {token_count:,} tokens, and the limit is "
            f"{model.answer_token_limit}. Shorten it, or set --model.max_answer_tokens to truncate "
            "all long answers."
        )
    else:
        model.set_max_answer_tokens(token_count)


def _record_provenance(model: FusionModel, train_split: Split) -> None:
    """Store in the model which code and data train it."""
    model.code_version = get_code_version()
    model.trained_on = model.trained_on | TrainingDataIndex.from_split(train_split)
    model.chosen_on = None
    # A user's answers are learned in lowercase, so store their most frequent spelling: for the
    # classifier's vocabulary, and with a trainable decoder for all other answers too.
    fusion = model.options.fusion
    if fusion.has_scorer and not train_split.benchmark.is_public:
        count = fusion.listed_answers if model.is_frozen("decoder") else None
        answers = list_most_frequent_answers(train_split.unify_reference_spellings(), count)
        spellings = index_spellings([*answers, *model.training_answers])
        model.training_answers = tuple(spellings.values())


def _get_source_digests(config: RunConfig) -> dict[str, str]:
    saved_run = config.saved_run
    if saved_run and saved_run.decoder_step:
        return saved_run.record.source_digests
    digests = compute_source_digests(config.options)
    if saved_run:  # classifier.ckpt is applied on top of the initial weights.
        saved_run.require_same_sources(digests)
    return digests


def _exclude_training_overlap(
    split: Split, trained_on: TrainingDataIndex, config: RunConfig
) -> tuple[Split, ValidationOverlap]:
    """Remove the validation questions that overlap the training data, unless none would remain."""
    is_image_seen = trained_on.match_images(split)
    is_contaminated = trained_on.find_contaminated_questions(split, is_image_seen)
    count = int(is_contaminated.sum())
    summary = (
        f"The model is trained on {count:,} of the {len(split):,} validation questions, or on "
        "their images"
    )
    # A resumed run keeps its validation questions, so that its scores stay comparable.
    may_exclude = not config.saved_run or config.saved_run.record.overlap.questions_left_out > 0
    if 0 < count < len(split) and may_exclude:
        log_info(f"{summary}. It is validated on the others.")
        remaining_images = np.unique(split.photo_of_question[~is_contaminated])
        overlap = ValidationOverlap(
            questions_left_out=count, photos_trained_on=int(is_image_seen[remaining_images].sum())
        )
        return split.filter_rows(~is_contaminated), overlap
    if config.options.data.held_out_photos == 0:
        log_info("No image is held out, so the model gets no validation score.")
    elif count:
        log_info(
            f"{summary}, so it gets no validation score. Use other images in the val split, or set "
            "--data.held_out_photos."
        )
    image_count = int(is_image_seen.sum())
    return split, ValidationOverlap(questions_trained_on=count, photos_trained_on=image_count)


def _build_module(
    options: TrainOptions, model: FusionModel, schedule: Schedule, val_split: Split
) -> FusionModule:
    config = OptimizationConfig(
        optimizer=options.optimizer,
        lr_scheduler=options.lr_scheduler,
        batch_size=int(options.data.batch_size),
        total_steps=schedule.total_steps,
        total_epochs=schedule.total_epochs,
        precision=str(options.trainer.precision),
    )
    module_class = FusionModule
    if class_path := options.module.class_path:
        module_class = import_subclass(class_path, FusionModule, "--module")
    module: FusionModule = instantiate(
        module_class, "--module", model, config, val_split, **options.module.init_args
    )
    require_unchanged_layers(model.constructed_layers, model)
    # A dry run, which reports invalid optimizer or scheduler options before the caches are filled.
    build_scheduler(module.build_default_optimizer(), config)
    return module
