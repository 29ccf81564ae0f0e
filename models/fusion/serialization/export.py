"""Write and read an export: a directory of safetensors files, configs and tokenizers.

    fusevqa.json              the `Manifest`
    README.md                 the model card
    vision/ text/ decoder/    each backbone, in transformers' layout (also text_tower/, if any)
    fusion.safetensors        the fusion
    added.safetensors         all other weights, such as LoRA adapters
    trained_on.safetensors    fingerprints of the training data
    chosen_on.safetensors     fingerprints of the data on which the weights were selected
    training_answers.json     the answers learned from the user's own data

A run's best/ is an export. Writing is atomic, and replaces only the files of a previous export.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from fusevqa.console import log_info
from fusevqa.data.contamination import SelectionSplit, TrainingDataIndex
from fusevqa.data.io.readers import read_json
from fusevqa.errors import InputError, format_truncated_list
from fusevqa.files import compute_content_digest, finish_pending_update, update_directory_atomically
from fusevqa.models.fusion.config import ALL_ROLES
from fusevqa.models.fusion.serialization import migration
from fusevqa.models.fusion.serialization.format import (
    ADDED,
    FUSION,
    RECOPY_HINT,
    TRAINING_ANSWERS_FILE,
    Manifest,
    ModelStructure,
    StoredModel,
    build_header,
    convert_index_to_tensors,
    convert_to_half,
    parse_model_options,
    parse_value,
    read_weights,
    require_supported_format,
    write_weights,
)
from fusevqa.models.fusion.serialization.model_card import render_model_card
from fusevqa.paths import BEST_DIR, LAST_CHECKPOINT, MANIFEST_FILE

_TRAINED_ON_FILE, _CHOSEN_ON_FILE = "trained_on.safetensors", "chosen_on.safetensors"
_CARD_FILE, _FALLBACK_CARD_FILE = "README.md", "model_card.md"
# These belong to an export although `Manifest.files` does not list them.
_UNLISTED_FILES = {MANIFEST_FILE, f"{FUSION}.safetensors", _TRAINED_ON_FILE, _CHOSEN_ON_FILE}


def get_weights_filename(group: str) -> str:
    """A backbone's subdirectory is an ordinary transformers model, unless its layers changed."""
    return f"{group}/model.safetensors" if group in ALL_ROLES else f"{group}.safetensors"


def is_export(directory: Path) -> bool:
    """Check for a manifest, after completing any interrupted write to `directory`."""
    finish_pending_update(directory)
    return (directory / MANIFEST_FILE).is_file()


# Writing


def write_export(
    stored: StoredModel,
    directory: Path,
    *,
    light: bool = False,
    half: bool = False,
    reuse_frozen_files: bool = False,
) -> None:
    """`light` omits the frozen backbones that are on the hub, and `half` stores matrices in fp16.

    `reuse_frozen_files` skips the frozen backbones that a previous export in `directory` has.
    """
    require_export_directory(directory)
    previous = read_manifest(directory) if is_export(directory) else None
    previous_files = {*_UNLISTED_FILES, *_list_files(directory, previous)} if previous else set()
    reused_files = set()
    if reuse_frozen_files and previous and not previous.half:
        unchanged = stored.structure.frozen.items() & previous.frozen.items()
        reused_files = previous_files & {get_weights_filename(role) for role, _ in unchanged}
    omitted_roles = list(stored.structure.sources) if light else []

    with update_directory_atomically(directory, previous_files - reused_files) as staging_directory:
        _write_model_files(stored, staging_directory, omitted_roles, reused_files, half)
        staged_paths = filter(Path.is_file, staging_directory.rglob("*"))
        new_files = {path.relative_to(staging_directory).as_posix() for path in staged_paths}
        _require_no_conflicts(directory, new_files - previous_files, roles=stored.files)

        manifest = build_header(stored)
        manifest |= {"training": stored.training, "left_out": omitted_roles, "half": half}
        if stored.calibration:
            manifest["calibration"] = msgspec.to_builtins(stored.calibration)
        manifest["training_answer_count"] = len(stored.training_answers or ())
        if selection := stored.chosen_on:
            manifest["chosen_on"] = {"benchmark": selection.benchmark, "split": selection.split}
        manifest["files"] = sorted((new_files | reused_files) - _UNLISTED_FILES)
        if card_filename := _select_card_filename(directory, previous):
            card_path = staging_directory / card_filename
            card_path.write_text(render_model_card(stored, manifest), encoding="utf-8")
            manifest["cards"] = {card_filename: compute_content_digest(card_path)}
        (staging_directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n")

    if card_filename != _CARD_FILE:
        outcome = f"is in {card_filename}" if card_filename else "was not written"
        log_info(f"Keeping your {directory / _CARD_FILE}. The generated model card {outcome}.")


def require_export_directory(directory: Path) -> None:
    """Reject a file, a run directory, and a directory whose models an export would shadow."""
    if directory.is_file() or (directory / LAST_CHECKPOINT).exists():
        raise InputError(f"{directory} is a file or a run directory. Save to a new directory.")
    nested_models = LAST_CHECKPOINT, MANIFEST_FILE, f"{BEST_DIR}/{MANIFEST_FILE}"
    model_patterns = [f"[!.]*/{name}" for name in nested_models]
    model_patterns += [f"[!.]*/seed[0-9]*/{LAST_CHECKPOINT}", "config.json"]
    model_paths = sorted(path for pattern in model_patterns for path in directory.glob(pattern))
    if model_paths and not is_export(directory):
        raise InputError(
            f"{directory} already contains {model_paths[0].relative_to(directory)}, which an "
            "export there would shadow. Save to a new directory."
        )


def _write_model_files(
    stored: StoredModel, directory: Path, omitted_roles: list[str], reused: set[str], half: bool
) -> None:
    """Write everything but the manifest, the model card and the `reused` files."""
    for role, files in stored.files.items():
        (directory / role).mkdir()
        # A tokenizer can be larger than all the trained weights, so the hub provides it too.
        omits_tokenizer = role in omitted_roles and role != "vision"
        for filename, content in files.items():
            if filename == "config.json" or not omits_tokenizer:
                (directory / role / filename).write_bytes(content)
    for group, weights in stored.weights.items():
        filename = get_weights_filename(group)
        if group in omitted_roles or filename in reused:
            continue
        # `read_export` requires a file for the fusion and for each backbone, even an empty one.
        if weights or group in (*stored.files, FUSION):
            write_weights(convert_to_half(weights) if half else weights, directory / filename)
    write_weights(convert_index_to_tensors(stored.trained_on), directory / _TRAINED_ON_FILE)
    if selection := stored.chosen_on:
        write_weights(convert_index_to_tensors(selection.data_index), directory / _CHOSEN_ON_FILE)
    if stored.training_answers:
        answers_json = json.dumps(stored.training_answers, ensure_ascii=False, indent=2)
        (directory / TRAINING_ANSWERS_FILE).write_text(f"{answers_json}\n", encoding="utf-8")


def _require_no_conflicts(directory: Path, filenames: set[str], roles: Collection[str]) -> None:
    """Raise if a user's file has one of `filenames`, or the name of a backbone's subdirectory."""
    conflicts = [name for name in sorted(filenames) if (directory / name).exists()]
    conflicts += [role for role in roles if (directory / role).is_symlink()]
    conflicts += [role for role in roles if (directory / role).is_file()]
    if conflicts:
        names = format_truncated_list(dict.fromkeys(conflicts))
        raise InputError(f"Saving would overwrite {names} in {directory}. Save to a new directory.")


def _select_card_filename(directory: Path, previous: Manifest | None) -> str | None:
    """Return the first filename that is unused or holds an unedited generated card, if any."""
    for filename in (_CARD_FILE, _FALLBACK_CARD_FILE):
        path = directory / filename
        if not path.exists():
            return filename
        if previous and previous.card_digests.get(filename) == compute_content_digest(path):
            return filename
        if previous and filename == _CARD_FILE and migration.is_unedited_v1_card(path, previous):
            return filename
    return None


# Reading


def read_manifest(directory: Path) -> Manifest:
    values = read_json(directory / MANIFEST_FILE, dict[str, Any], RECOPY_HINT)
    require_supported_format(values, directory)
    return parse_value(values, Manifest, directory / MANIFEST_FILE)


def read_export(directory: Path) -> StoredModel:
    manifest = read_manifest(directory)
    options = parse_model_options(manifest.model, directory)
    filenames = _list_files(directory, manifest)
    optional_groups = {ADDED, *manifest.omitted_roles} - {FUSION}
    weight_files = {
        group: get_weights_filename(group)
        for group in (*options.roles, FUSION, ADDED)
        if group not in optional_groups or get_weights_filename(group) in filenames
    }
    required_files = {*(manifest.files or migration.V1_REQUIRED_FILES), *weight_files.values()}
    if missing_files := [name for name in required_files if not (directory / name).is_file()]:
        names = format_truncated_list(sorted(missing_files))
        raise InputError(f"{directory} is missing {names}. {RECOPY_HINT}")

    backbone_files: dict[str, dict[str, bytes]] = {role: {} for role in options.roles}
    for filename in filenames:
        path = directory / filename
        if path.suffix != ".safetensors" and filename != TRAINING_ANSWERS_FILE:
            backbone_files.setdefault(path.parent.name, {})[path.name] = path.read_bytes()
    weights = {group: read_weights(directory / name) for group, name in weight_files.items()}
    weights.setdefault(ADDED, {})
    if manifest.format_version == 1:
        weights[FUSION] = migration.upgrade_v1_fusion_weights(weights[FUSION])
    training_answers = None if manifest.training_answer_count is None else tuple[str, ...]()
    if manifest.training_answer_count:
        answers_path = directory / TRAINING_ANSWERS_FILE
        training_answers = read_json(answers_path, tuple[str, ...], RECOPY_HINT)
    return StoredModel(
        options=options,
        structure=parse_value(msgspec.to_builtins(manifest), ModelStructure, directory),
        files=backbone_files,
        weights=weights,
        trained_on=_read_data_index(directory / _TRAINED_ON_FILE),
        chosen_on=read_selection_data(directory),
        code_version=manifest.code_version,
        training=manifest.training,
        calibration=manifest.calibration,
        training_answers=training_answers,
        path=directory,
    )


def read_validation_accuracy(directory: Path) -> float | None:
    """Return the accuracy of the weights exported to `directory`, if any was recorded."""
    training = read_manifest(directory).training if is_export(directory) else None
    accuracy: float | None = (training or {}).get("validation", {}).get("accuracy")
    return accuracy


def read_selection_data(directory: Path) -> SelectionSplit | None:
    """Return the validation data on which the exported weights were selected, if any."""
    manifest = read_manifest(directory)
    if selection := manifest.chosen_on:
        data_index = _read_data_index(directory / _CHOSEN_ON_FILE)
        return SelectionSplit(selection["benchmark"], selection["split"], data_index)
    return migration.infer_v1_selection_data(manifest) if manifest.format_version == 1 else None


def _list_files(directory: Path, manifest: Manifest) -> list[str]:
    """Return the files that `manifest` lists and that exist.

    The names come from globbing `directory`, so a crafted manifest cannot refer to a path outside.
    """
    patterns = ("*.safetensors", TRAINING_ANSWERS_FILE, *(f"{role}/*" for role in ALL_ROLES))
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    filenames = (path.relative_to(directory).as_posix() for path in paths)
    manifest_files = manifest.files or migration.V1_BACKBONE_FILES
    return [filename for filename in filenames if filename in manifest_files]


def _read_data_index(path: Path) -> TrainingDataIndex:
    """The file is optional, so that a model can be shared without its data's fingerprints."""
    return TrainingDataIndex.from_arrays(read_weights(path) if path.exists() else {})
