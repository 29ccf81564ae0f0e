"""What a checkpoint records about its run, and how the configs of two runs are compared.

Scoring prediction files imports this module, so model code is imported inside functions.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec

from fusevqa.code_version import CodeVersion
from fusevqa.configuration import iter_dotted_items
from fusevqa.data.cache import compute_digest
from fusevqa.errors import InputError
from fusevqa.files import compute_content_digest
from fusevqa.models.fusion.config import ROLES
from fusevqa.paths import BEST_DIR, LAST_CHECKPOINT, MANIFEST_FILE, expand_model_path
from fusevqa.training.config import TrainOptions

INIT_FROM_FLAG = "init_from"
TEACHER_FLAG = "model.fusion.teacher"
RUN_LENGTH_FLAGS = ("trainer.max_epochs", "trainer.max_steps")
# These options control where and how a run executes. They do not affect what it learns.
RUNTIME_FLAGS = (
    "data.root",
    "data.photos",
    "run_dir",
    "save_every_steps",
    "save_every_minutes",
    "cuda_graphs",
    "compile",
    "data.num_workers",
    "model.gradient_checkpointing",
    "trainer.accelerator",
    "trainer.fast_paths",
    "trainer.logger",
    "trainer.log_every_n_steps",
    "trainer.enable_progress_bar",
)
_BACKBONE_FILE_PATTERNS = ("config.json", "model*.safetensors", "pytorch_model*.bin")
_EXPORT_FILE_PATTERNS = ("*/model.safetensors", "fusion.safetensors")


@dataclass(frozen=True, kw_only=True)
class ValidationOverlap:
    """The overlap between the validation split and all data that the model was trained on."""

    questions_left_out: int = 0
    questions_trained_on: int = 0
    """Overlapping questions that remain in the split. If nonzero, the accuracy is not held out."""
    photos_trained_on: int = 0


@dataclass(frozen=True)
class RunRecord:
    """Stored in every checkpoint of a run. The field names are part of the checkpoint format."""

    options: TrainOptions
    """Without local paths, except in checkpoints of release 0.1.0."""
    hardware: str
    questions: int
    data_digest: str
    steps: int
    """The planned number of optimizer steps in the decoder stage."""
    source_digests: dict[str, str] = field(default_factory=dict)
    """Digests of the local initial weights, by flag."""
    overlap: ValidationOverlap = field(default_factory=ValidationOverlap)
    run_id: str = ""
    """Identifies the run to a logging service across resumes."""
    code_version: CodeVersion | None = None
    """The code that wrote the checkpoint. None up to release 0.2.0."""


def diff_options(
    first: TrainOptions, second: TrainOptions, ignored_flags: Collection[str] = ()
) -> list[tuple[str, Any, Any]]:
    """Return `(flag, first value, second value)` for each option that differs."""
    first_values = dict(iter_dotted_items(asdict(first)))
    second_values = dict(iter_dotted_items(asdict(second)))
    return [
        (flag, first_values.get(flag), second_values.get(flag))
        for flag in first_values | second_values
        if first_values.get(flag) != second_values.get(flag) and flag not in ignored_flags
    ]


def format_changes(changes: list[tuple[str, Any, Any]]) -> str:
    """Format the result of `diff_options(old, new)` for a message."""
    return "; ".join(f"--{flag} was {old}, not {new}" for flag, old, new in changes)


def get_weight_sources(options: TrainOptions) -> dict[str, str | None]:
    """Return the path or hub id of each source of initial weights, by flag."""
    backbones = {f"model.{role}.name": getattr(options.model, role).name for role in ROLES}
    teacher = options.model.fusion.teacher
    return {INIT_FROM_FLAG: options.init_from, TEACHER_FLAG: teacher} | backbones


def compute_source_digest(flag: str, name: str | None) -> str | None:
    """Hash the weight files of one source. Return None unless the source is a local path."""
    from fusevqa.models.fusion.serialization.export import get_weights_filename
    from fusevqa.models.fusion.serialization.format import ADDED
    from fusevqa.models.fusion.serialization.loader import resolve_model_path

    # Unlike `Path.exists`, this does not raise if the name is too long for a path.
    if not (name and os.path.exists(path := expand_model_path(name))):  # noqa: PTH110
        return None
    patterns = list(_BACKBONE_FILE_PATTERNS)
    if flag == INIT_FROM_FLAG:
        try:
            path = resolve_model_path(name)
        except InputError:
            return None
        patterns = list(_EXPORT_FILE_PATTERNS) if path.is_dir() else [""]
        if (path / get_weights_filename(ADDED)).exists():
            patterns.append(get_weights_filename(ADDED))
    return compute_digest("".join(compute_content_digest(path, pattern) for pattern in patterns))


def compute_source_digests(options: TrainOptions) -> dict[str, str]:
    """Return `RunRecord.source_digests`. With `init_from`, no other source is loaded."""
    sources = get_weight_sources(options)
    flags = [INIT_FROM_FLAG] if options.init_from else sources
    digests = {flag: compute_source_digest(flag, sources[flag]) for flag in flags}
    return {flag: digest for flag, digest in digests.items() if digest}


def list_changed_sources(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """Return the flags that have a digest in both `source_digests`, and a different one."""
    return [flag for flag, digest in first.items() if second.get(flag, digest) != digest]


@dataclass(frozen=True)
class RecordedRun:
    """The fields of `RunRecord` that decide whether two runs differ only in their seed.

    An export records only `options` and `questions`.
    """

    options: TrainOptions
    questions: int
    steps: int = 0
    is_finished: bool = True
    data_digest: str | None = None
    source_digests: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """Read a run directory or an export. Return None if it has no training record."""
        from fusevqa.models.fusion.serialization.checkpoint import RUN_KEY, read_checkpoint
        from fusevqa.models.fusion.serialization.export import read_manifest
        from fusevqa.models.fusion.serialization.loader import resolve_model_path
        from fusevqa.training.run_directory import RunDirectory

        if (directory / LAST_CHECKPOINT).is_file():
            checkpoint = read_checkpoint(directory / LAST_CHECKPOINT)
            if record := checkpoint.get(RUN_KEY):
                final_steps = record["steps"], RunDirectory(directory).read_early_stop_step()
                record = record | {"is_finished": checkpoint.get("global_step") in final_steps}
        else:
            record = read_manifest(resolve_model_path(directory)).training
        try:
            return msgspec.convert(record, cls)
        except msgspec.ValidationError:
            return None

    def list_differences(self, other: Self, ignored_flags: Collection[str] = ()) -> list[str]:
        """Describe each difference in config, initial weights or data, other than the seed."""
        ignored_flags = ["seed", *RUNTIME_FLAGS, *ignored_flags]
        if self._is_subsampled and other._is_subsampled:
            # The limit is fitted to the longest answer, which depends on the seed's sample.
            ignored_flags.append("model.max_answer_tokens")
        differences = [
            f"--{flag} is {value} and {other_value}"
            for flag, value, other_value in diff_options(self.options, other.options, ignored_flags)
        ]
        if differences or not (self.data_digest and other.data_digest):
            return differences
        for flag in list_changed_sources(self.source_digests, other.source_digests):
            differences.append(f"--{flag} held other weights")
        is_data_seeded = self._is_subsampled or self.options.data.corruptions
        if self.data_digest != other.data_digest and not is_data_seeded:
            differences.append("--data.root held other questions or images")
        return differences

    @property
    def _is_subsampled(self) -> bool:
        return self.questions == self.options.data.train_limit


def contains_model(directory: Path) -> bool:
    return any(
        (directory / name).is_file()
        for name in (LAST_CHECKPOINT, MANIFEST_FILE, f"{BEST_DIR}/{MANIFEST_FILE}")
    )
