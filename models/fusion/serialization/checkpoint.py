"""Write and read Lightning checkpoints that hold a fusion model.

Besides Lightning's own keys, a checkpoint has `CHECKPOINT_KEY`, which describes the model, and
`RUN_KEY`, which describes the run. It holds only tensors and plain values, never pickled code.
"""

import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import torch

from fusevqa.code_version import CodeVersion
from fusevqa.data.contamination import TrainingDataIndex
from fusevqa.errors import InputError, format_truncated_list
from fusevqa.files import finish_pending_update, open_atomic, update_directory_atomically
from fusevqa.models import hub
from fusevqa.models.fusion.serialization import migration
from fusevqa.models.fusion.serialization.format import (
    ModelStructure,
    StoredModel,
    WeightLocation,
    build_header,
    compute_weights_digest,
    convert_index_to_tensors,
    group_weights,
    parse_model_options,
    parse_value,
    read_weights,
    require_supported_format,
    write_weights,
)
from fusevqa.models.ranking.calibration import BetaCalibration
from fusevqa.paths import BEST_DIR, FROZEN_DIR, LAST_CHECKPOINT

CHECKPOINT_KEY, RUN_KEY = "fusevqa", "fusevqa_run"
MODEL_PREFIX = "model."  # Of the model's keys in the Lightning module's `state_dict`.
_ZIP_SIGNATURE = b"PK\3\4"  # `torch.save` writes a zip archive.


def build_checkpoint_entry(
    stored: StoredModel, locations: dict[str, WeightLocation]
) -> dict[str, Any]:
    """Return the value for `CHECKPOINT_KEY`. The weights stay in Lightning's `state_dict`."""
    return build_header(stored) | {
        "files": stored.files,
        "places": {key: tuple(location) for key, location in locations.items()},
        "seen": convert_index_to_tensors(stored.trained_on),
        "training_answers": stored.training_answers,
        "calibration": msgspec.to_builtins(stored.calibration),
    }


def offload_frozen_backbones(
    checkpoint: dict[str, Any], stored: StoredModel, roles: Collection[str], path: Path
) -> None:
    """Move the weights of `roles` out of `checkpoint`, into files next to its `path`.

    Each file is named by its digest and written once per run, which keeps checkpoints small.
    """
    for role in roles:
        weights_path = _get_frozen_weights_path(path.parent, role, stored.structure.frozen[role])
        if not weights_path.exists():
            finish_pending_update(weights_path.parent)
            with update_directory_atomically(weights_path.parent) as staging_directory:
                write_weights(stored.weights[role], staging_directory / weights_path.name)
    entry = checkpoint[CHECKPOINT_KEY]
    entry["left_out"] = list(roles)
    for key, (group, _) in entry["places"].items():
        if group in roles:
            del checkpoint["state_dict"][MODEL_PREFIX + key]


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Replace `path` atomically, unless `read_checkpoint` would reject the new contents."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(path) as file:
        torch.save(checkpoint, file)
        file.flush()
        if unsafe_globals := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            raise InputError(
                f"The checkpoint would contain a pickled {format_truncated_list(unsafe_globals)}, "
                "and could not be loaded. Keep only tensors and plain Python values in the "
                "`state_dict` of a callback, an optimizer or a scheduler."
            )


def write_calibration(path: Path, calibration: BetaCalibration) -> None:
    """Rewrite the checkpoint atomically, with only its calibration changed."""
    with open_atomic(path) as file:
        checkpoint = read_checkpoint(path)
        checkpoint[CHECKPOINT_KEY]["calibration"] = msgspec.to_builtins(calibration)
        torch.save(checkpoint, file)
        del checkpoint  # Windows cannot replace a file that is memory-mapped.


def read_checkpoint(path: Path, *, mmap: bool = True) -> dict[str, Any]:
    """Load with `weights_only=True`. With `mmap`, a tensor is read only when it is used."""
    hint = f"Pass a run's {LAST_CHECKPOINT}."
    with path.open("rb") as file:
        # A file that ends within the signature is reported as truncated, below.
        if not _ZIP_SIGNATURE.startswith(file.read(len(_ZIP_SIGNATURE))):
            raise InputError(f"{path} is not a fusevqa checkpoint. {hint}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} contains pickled code, which is never loaded. {hint}") from error
    except (RuntimeError, OSError, EOFError) as error:
        raise InputError(
            f"{path} is truncated or corrupted. Copy it again, or use the run's {BEST_DIR}/."
        ) from error
    if not isinstance(checkpoint, dict) or CHECKPOINT_KEY not in checkpoint:
        raise InputError(f"{path} is another program's checkpoint. {hint}")
    require_supported_format(checkpoint[CHECKPOINT_KEY], path)
    return checkpoint


def read_checkpoint_model(path: Path) -> StoredModel:
    """Read the model from a checkpoint, together with its offloaded frozen backbones."""
    checkpoint = read_checkpoint(path)
    state_dict = {
        key.removeprefix(MODEL_PREFIX): tensor
        for key, tensor in checkpoint.get("state_dict", {}).items()
        if key.startswith(MODEL_PREFIX)  # Other keys belong to the Lightning module.
    }
    entry = checkpoint[CHECKPOINT_KEY]
    if entry["format_version"] == 1:
        entry = migration.upgrade_v1_checkpoint_entry(entry, state_dict.keys())
    locations = {key: WeightLocation(*location) for key, location in entry["places"].items()}
    hub.require_matching_keys(path, (), state_dict.keys() - locations.keys(), ())
    stored = StoredModel(
        options=parse_model_options(entry.get("model"), path),
        structure=parse_value(entry, ModelStructure, path),
        files=entry["files"],
        weights=group_weights(state_dict, locations),
        trained_on=TrainingDataIndex.from_arrays(entry["seen"]),
        training_answers=entry.get("training_answers"),
        path=path,
    )
    if code_version := entry.get("code_version"):
        stored.code_version = parse_value(code_version, CodeVersion, path)
    if calibration := entry.get("calibration"):
        stored.calibration = parse_value(calibration, BetaCalibration, path)
    if run_record := checkpoint.get(RUN_KEY):
        stored.training = {key: run_record[key] for key in ("questions", "options")}
        stored.training["step"] = checkpoint["global_step"]
    for role in entry.get("left_out", ()):
        _restore_frozen_backbone(stored, role)
    return stored


def _restore_frozen_backbone(stored: StoredModel, role: str) -> None:
    """Read the weights that `offload_frozen_backbones` wrote, or fall back to the hub."""
    digest = stored.structure.frozen[role]
    path = _get_frozen_weights_path(stored.path.resolve().parent, role, digest)
    if path.is_file() and compute_weights_digest(weights := read_weights(path)) == digest:
        stored.weights[role] = weights
    elif role in stored.structure.sources:
        del stored.weights[role]  # The loader fetches an absent backbone from the hub.
    else:
        raise InputError(
            f"{stored.path} needs its frozen {role} backbone in {FROZEN_DIR}/{path.name}, which is "
            "missing or corrupted. Copy the whole run directory, or use `fusevqa export` on it."
        )


def _get_frozen_weights_path(run_directory: Path, role: str, digest: str) -> Path:
    return run_directory / FROZEN_DIR / f"{role}-{digest[:16]}.safetensors"
