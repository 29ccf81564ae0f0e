"""The options of `train.py`. Each field is a YAML key and a flag, and its docstring is the help.

`--help` imports this module, so it must not import torch, NumPy or datasets.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final, Literal

from fusevqa.configuration import Component
from fusevqa.data.options import DEFAULT_BATCH_SIZE, VAL_SPLIT_NAMES, DataOptions
from fusevqa.devices.options import DeviceOptions
from fusevqa.errors import InputError, require_flag_in_range
from fusevqa.models.fusion.config import ModelOptions, OptimizerOptions, SchedulerOptions

if TYPE_CHECKING:
    from fusevqa.data.records import Split

AUTO: Final = "auto"
RUN_CONFIG = "config.yaml"  # The file name in a run directory.
DEFAULT_RUN_DIR = "checkpoints/run"
_HELD_OUT_FRACTION = 0.1
_MAX_HELD_OUT_IMAGES = 500

ComponentSpecs = list[str | dict[str, Any]] | str | dict[str, Any] | None


@dataclass(kw_only=True)
class TrainingDataOptions(DataOptions):
    """The training and validation data."""

    batch_size: int | Literal["auto"] = DEFAULT_BATCH_SIZE  # type: ignore[assignment]
    """Maximum questions per batch and process. auto selects 16 to 128 from the dataset size."""
    train_limit: int | None = None
    """Train on a seeded sample of this many questions."""
    val_limit: int | None = None
    """Validate on a seeded sample of this many questions."""
    held_out_photos: int | Literal["auto"] | None = None
    """Hold out this many training images and validate on them instead of the val split. auto holds
    out 10% (at most 500) if there is no val split. 0 trains on all images, with no validation
    score."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag_in_range("data.train_limit", self.train_limit, 1)
        require_flag_in_range("data.val_limit", self.val_limit, 1)
        require_flag_in_range("data.held_out_photos", self.held_out_photos, 0)
        trains_on_val = set(VAL_SPLIT_NAMES) & set(self.train_split.lower().split("+"))
        if trains_on_val and self.held_out_photos in (None, AUTO):
            raise InputError(
                "Training on val leaves nothing to validate on. Hold out images, for example with "
                "--data.held_out_photos 500, or set it to 0 for a final run without validation."
            )


def count_held_out_images(train_split: "Split") -> int:
    """Return the value of `--data.held_out_photos auto` for a dataset without a val split."""
    image_count = len(train_split.questions_per_image)
    if image_count < 2:
        raise InputError(
            "All questions are about one image, so no image can be held out for validation. Add "
            "more images or a val split."
        )
    return min(math.ceil(_HELD_OUT_FRACTION * image_count), _MAX_HELD_OUT_IMAGES)


@dataclass(kw_only=True)
class TrainerOptions(DeviceOptions):
    """Arguments of Lightning's Trainer, under the same names."""

    max_epochs: int | Literal["auto"] | None = None
    """Number of epochs. auto selects 4 to 30 (more for a small dataset), or 1 if the answer
    classifier's vocabulary covers all training answers."""
    max_steps: int = -1
    """Stop after this many optimizer steps, even before max_epochs. -1 means no limit."""
    accumulate_grad_batches: int = 1
    """Batches per optimizer step."""
    gradient_clip_val: float = 1.0
    """Maximum gradient norm. 0 disables clipping."""
    val_check_interval: int | float | None = None
    """Validate every N batches (int), or at this fraction of an epoch (float). null validates at
    the end of the epoch."""
    check_val_every_n_epoch: int = 1
    """Validate only in every Nth epoch. The final weights are always validated."""
    log_every_n_steps: int = 10
    """Log the training metrics every N optimizer steps."""
    deterministic: bool = False
    """Use only deterministic GPU kernels. A CPU run is reproducible without this."""
    enable_progress_bar: bool = True
    """Show progress bars for training and validation."""
    logger: bool | ComponentSpecs = field(default_factory=lambda: list[Any](["TensorBoardLogger"]))
    """Lightning loggers, each as a class name or as class_path and init_args. false disables
    logging."""
    callbacks: ComponentSpecs = field(default_factory=list)
    """Additional Lightning callbacks, each as a class name or as class_path and init_args."""
    fast_dev_run: bool | int = False
    """Debugging: train and validate on this many batches, without saving or logging."""
    overfit_batches: int | float = 0
    """Debugging: train and validate on this many (int) or this fraction (float) of the training
    batches."""

    @property
    def logger_components(self) -> list[Component]:
        logger = "TensorBoardLogger" if self.logger is True else self.logger
        return _parse_components("logger", logger)

    @property
    def callback_components(self) -> list[Component]:
        return _parse_components("callbacks", self.callbacks)

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.logger_components, self.callback_components  # Raises on a malformed entry.
        require_flag_in_range("trainer.fast_dev_run", self.fast_dev_run, 0)
        max_overfit_batches = 1.0 if isinstance(self.overfit_batches, float) else 2**32 - 1
        require_flag_in_range(
            "trainer.overfit_batches", self.overfit_batches, 0, max_overfit_batches
        )
        if self.max_epochs == -1:
            self.max_epochs = None
        if self.max_epochs is None and self.max_steps == -1 and not self.fast_dev_run:
            raise InputError(
                "The learning rate schedule needs the run's length. Pass a recipe, such as "
                "--config vqav2, or set --trainer.max_epochs or --trainer.max_steps."
            )
        if self.max_steps != -1:
            require_flag_in_range("trainer.max_steps", self.max_steps, 1)
        for name in (
            "max_epochs",
            "accumulate_grad_batches",
            "check_val_every_n_epoch",
            "log_every_n_steps",
        ):
            require_flag_in_range(f"trainer.{name}", getattr(self, name), 1)
        require_flag_in_range("trainer.gradient_clip_val", self.gradient_clip_val, 0)
        if isinstance(self.val_check_interval, float):
            require_flag_in_range("trainer.val_check_interval", self.val_check_interval, 0.001, 1.0)
        else:
            require_flag_in_range("trainer.val_check_interval", self.val_check_interval, 1)


def _parse_components(option_name: str, value: Any) -> list[Component]:
    """Accept a class name, a `{class_path, init_args}` mapping, a list of those, or no value."""
    if not isinstance(value, list):
        value = [value] if value else []
    entries = [{"class_path": entry} if isinstance(entry, str) else entry for entry in value]
    for entry in entries:
        value_types = {"init_args": dict} | {key: type(entry[key]) for key in entry}
        if value_types != {"class_path": str, "init_args": dict}:
            raise InputError(
                f"An entry of --trainer.{option_name} has the keys {', '.join(entry) or 'none'}. "
                "Set class_path to a class name, and put its arguments under init_args."
            )
    return [Component(**entry) for entry in entries]


@dataclass(kw_only=True)
class ModuleOptions(Component):
    """The Lightning module: a subclass of FusionModule, for example with a custom loss."""

    def __post_init__(self) -> None:
        self.require_class_path("module")


@dataclass(kw_only=True)
class ScorerOptions:
    """The answer classifier stage, which precedes the decoder stage if the fusion has a scorer."""

    epochs: int | Literal["auto"] = 0
    """Classifier epochs, which skip the decoder and are fast. auto selects 4 to 30 (more for a
    small dataset), or 0 if the fusion has no scorer."""
    min_steps: int = 0
    """Add epochs until each ensemble member trains for at least this many steps."""
    lr: float = 1e-3
    """Peak learning rate of the classifier stage."""
    members: int = 1
    """Ensemble size. The hidden layer is split into this many slices, which are trained
    independently and whose scores are averaged."""

    def __post_init__(self) -> None:
        if self.epochs != AUTO:
            require_flag_in_range("scorer.epochs", int(self.epochs), 0)
        require_flag_in_range("scorer.min_steps", self.min_steps, 0)
        require_flag_in_range("scorer.lr", self.lr, 0)


@dataclass(kw_only=True)
class TrainOptions:
    """Train the fusion model."""

    run_dir: str | None = None
    """Output directory for checkpoints and logs. null means checkpoints/<config name>."""
    init_from: str | None = None
    """Initial weights: a run directory, a checkpoint, an exported model or `starter`. The
    optimizer state is not loaded."""
    seed: int = 0
    """Random seed for weight initialization, dropout, batch order and answer sampling."""
    seeds: str | int | list[int] | None = None
    """Train one run per seed, such as 0,1,2, into <run_dir>/seedN/. Replaces --seed."""
    save_every_steps: int | None = None
    """Also save a checkpoint every N steps. last.ckpt is always saved before each validation and
    after each epoch."""
    save_every_minutes: float = 15
    """Also save a checkpoint when this many minutes have passed since the previous one."""
    early_stopping_patience: int | None = None
    """Finish the run after this many validations without an improvement in val/accuracy."""
    cuda_graphs: bool | None = None
    """Run the backbones as CUDA graphs (experimental). null enables them only with --compile."""
    compile: bool = False
    """Apply torch.compile inside the CUDA graphs: faster steps after a slower start."""
    data: TrainingDataOptions = field(default_factory=TrainingDataOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
    module: ModuleOptions = field(default_factory=ModuleOptions)
    scorer: ScorerOptions = field(default_factory=ScorerOptions)
    optimizer: OptimizerOptions = field(default_factory=OptimizerOptions)
    lr_scheduler: SchedulerOptions = field(default_factory=SchedulerOptions)
    trainer: TrainerOptions

    @property
    def uses_cuda_graphs(self) -> bool:
        """Opt-in until tests/test_gpu.py has passed on a GPU."""
        return bool(self.cuda_graphs or self.compile) and self.trainer.fast_paths

    @property
    def seed_list(self) -> list[int]:
        """The parsed value of `seeds`. Empty for a single run."""
        if self.seeds is None:
            return []
        entries = self.seeds if isinstance(self.seeds, list) else str(self.seeds).split(",")
        seeds = [int(text) for text in map(str, entries) if text.strip().isdecimal()]
        # A single value is ambiguous: `--seeds 3` could also mean three seeds.
        if len(set(seeds)) < max(len(entries), 2):
            raise InputError(
                f"--seeds {self.seeds} is not a list of two or more distinct seeds. List them, as "
                "in --seeds 0,1,2, or pass a single seed to --seed."
            )
        return seeds

    def __post_init__(self) -> None:
        require_flag_in_range("seed", self.seed, 0)
        for seed in self.seed_list:
            require_flag_in_range("seeds", seed, 0)
        require_flag_in_range("save_every_steps", self.save_every_steps, 1)
        require_flag_in_range("save_every_minutes", self.save_every_minutes, 0)
        require_flag_in_range("early_stopping_patience", self.early_stopping_patience, 1)
        if self.early_stopping_patience and self.data.held_out_photos == 0:
            raise InputError(
                "Early stopping needs a validation score, and --data.held_out_photos 0 gives none. "
                "Hold out some images, or remove --early_stopping_patience."
            )
        if self.scorer.epochs not in (0, AUTO) and not self.model.fusion.has_scorer:
            raise InputError(
                "--scorer.epochs is set, but the model has no answer classifier. Set "
                "--scorer.epochs 0, or --model.fusion.classifier true. With --init_from, that "
                "model determines whether there is one."
            )
        require_flag_in_range(
            "scorer.members", self.scorer.members, 1, self.model.fusion.hidden_size
        )
        if self.compile and self.cuda_graphs is False:
            raise InputError(
                "--compile requires CUDA graphs. Remove either --compile or --cuda_graphs false."
            )
        if self.model.gradient_checkpointing and (self.compile or self.cuda_graphs):
            raise InputError(
                "CUDA graphs keep the activations that --model.gradient_checkpointing would free. "
                "To use gradient checkpointing, set --cuda_graphs false and --compile false."
            )
        if self.compile and self.trainer.deterministic:
            raise InputError(
                "torch.compile selects kernels by benchmarking, which is not deterministic. Remove "
                "either --compile or --trainer.deterministic."
            )


class ResumeOptions(TrainOptions):
    """Marks options from `--resume`, which does not check the initial weights of the run."""
