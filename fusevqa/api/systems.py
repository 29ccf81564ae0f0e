"""Resolves a system source (a spec string, path, function or class) to a `System`."""

import inspect
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import msgspec
import yaml

from fusevqa.api.parsing import Parser, read_yaml
from fusevqa.api.system_spec import (
    SEED_NAME_PATTERN,
    SHUFFLED_PREFIX,
    SYSTEM_FILE_SUFFIXES,
    YAML_SUFFIXES,
    LoadedSystem,
    SystemSpec,
    assign_unique_names,
)
from fusevqa.configs import find_config, list_shipped_systems
from fusevqa.configuration import import_subclass, iter_dotted_items
from fusevqa.console import log_info
from fusevqa.devices.process import defer_scipy_import
from fusevqa.errors import InputError, format_truncated_list
from fusevqa.evaluation.predictions.formats import PREDICTION_SUFFIXES
from fusevqa.evaluation.system import Context, System
from fusevqa.models.controls import ShuffledImages
from fusevqa.models.function import AnswerFunction, FunctionSystem, get_callable_name
from fusevqa.paths import LAST_CHECKPOINT, MANIFEST_FILE, expand_model_path, is_hub_id
from fusevqa.training.config import RUN_CONFIG, TrainOptions
from fusevqa.training.record import RecordedRun, contains_model

SystemSource = str | os.PathLike[str] | AnswerFunction | System | type[System] | LoadedSystem
NamedSource = tuple[str | None, SystemSource]
"""If the name is None, it is derived from the source."""

_SEED_GROUP_HINT = "A directory of runs is one system. Move the others out, or pass each run."


def open_systems(
    sources: Sequence[NamedSource], context: Context
) -> dict[str, System | Path | dict[int, System | Path]]:
    """Return the systems by name. A directory of several runs becomes a dict keyed by seed."""
    return {
        name: _open_seed_group(source, context) or open_system(source, context)
        for name, (_, source) in zip(assign_unique_names(sources), sources, strict=True)
    }


def open_system(source: SystemSource, context: Context) -> System | Path:
    """Construct one system. For a predictions file, return its path."""
    if isinstance(source, str | os.PathLike):
        return _open_spec(SystemSpec.parse(source), context)
    if isinstance(source, LoadedSystem):
        source = source.system
    if isinstance(source, System):
        return source.resolve_for_evaluation(context)
    if isinstance(source, type) and issubclass(source, System):
        return source(context)
    if hasattr(source, "encode_photos"):
        raise InputError("Save the FusionModel with `save_pretrained`, and pass its directory.")
    try:
        inspect.signature(source).bind("image", "question")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{get_callable_name(source)} is not a system. Pass a name, a path, or a function of "
            "an image and a question."
        ) from error
    return FunctionSystem(cast(AnswerFunction, source))


def _open_spec(spec: SystemSpec, context: Context) -> System | Path:
    system = _open_source(spec.source, spec.overrides, context)
    if not spec.is_shuffled:
        return system
    if isinstance(system, Path):
        raise InputError(f"{system} is a predictions file. Remove '{SHUFFLED_PREFIX}' before it.")
    return ShuffledImages(context, system)


def _open_source(source: str, overrides: Sequence[str], context: Context) -> System | Path:
    path = expand_model_path(source)
    if runs := find_runs(path):
        if len(runs) > 1:
            raise InputError(f"{source} contains several runs. Pass one, such as {runs[0]}.")
        return _open_source(str(runs[0]), overrides, context)
    config_path = None if path.is_dir() else find_config(source)
    if config_path and config_path.suffix.lower() in YAML_SUFFIXES:
        return _open_yaml_system(config_path, overrides, context)
    is_manifest = path.name == MANIFEST_FILE and path.is_file()
    if path.is_file() and path.name.lower().endswith(PREDICTION_SUFFIXES) and not is_manifest:
        if overrides:
            raise InputError(f"{source} is a predictions file, so it cannot take {overrides[0]}.")
        return path
    is_hub_model = is_hub_id(source) and not path.name.lower().endswith(SYSTEM_FILE_SUFFIXES)
    if path.is_dir() or is_manifest or path.suffix.lower() == ".ckpt" or is_hub_model:
        return _open_model_system(source, overrides, context)
    raise InputError(
        f"{source} {'is not a system' if path.exists() else 'does not exist'}. Pass a run "
        "directory, an exported model, a .ckpt checkpoint, a hub id, a system's .yaml file, a "
        f".json file of predictions, or one of: {', '.join(list_shipped_systems())}."
    )


def _open_model_system(source: str, overrides: Sequence[str], context: Context) -> System:
    # Imported lazily, because scoring predictions files does not need PyTorch.
    with defer_scipy_import():
        from fusevqa.models.fusion.serialization.loader import is_third_party_model

    hint = f"Correct the settings after {source}."
    if is_third_party_model(source):
        from fusevqa.models.hub_vqa.system import infer_system_config

        return _instantiate_system(infer_system_config(source), overrides, context, source, hint)
    from fusevqa.models.fusion_system import FusionSystem

    init_args = _parse_init_args(FusionSystem, {}, overrides, source, hint, skip=["weights"])
    return FusionSystem(context, source, **init_args)


def _open_yaml_system(path: Path, overrides: Sequence[str], context: Context) -> System:
    config = read_yaml(path)
    if "class_path" not in config:
        raise InputError(
            f"{path} names no system: it has no class_path. If it is a training recipe, train "
            "with it first and pass the run directory."
        )
    hint = f"Correct {path} or the settings after it." if overrides else f"Correct {path}."
    return _instantiate_system(config, overrides, context, str(path), hint)


def _instantiate_system(
    config: dict[str, Any], overrides: Sequence[str], context: Context, source: str, hint: str
) -> System:
    system_class = import_subclass(str(config.pop("class_path")), System, source)
    init_args = _parse_init_args(system_class, config, overrides, source, hint)
    system: System = system_class(context, **init_args)
    return system


def _parse_init_args(
    system_class: type[System],
    config: dict[str, Any],
    overrides: Sequence[str],
    source: str,
    hint: str,
    skip: Collection[str] = (),
) -> dict[str, Any]:
    """Return the constructor's validated arguments, except `context` and those in `skip`."""
    parser = Parser(Path(source).name, hint)
    skipped_names: set[str | int] = {"context", *skip}
    parser.add_class_arguments(system_class, "init_args", skip=skipped_names, instantiate=False)
    for override in overrides:
        _apply_override(config, *override.split("=", 1))
    known_keys = [name.split(".") for name in parser.get_option_names()]
    for key, _ in iter_dotted_items(config):
        if key.startswith("init_args."):
            _require_known_key(key.split("."), known_keys, source)
    init_args = parser.instantiate(parser.parse_object(config)).get("init_args")
    return dict(vars(init_args)) if init_args else {}


def _apply_override(config: dict[str, Any], dotted_key: str, text: str) -> None:
    """Set `init_args.<dotted_key>` in `config`, normally as a string that the parser converts."""
    *sections, key = f"init_args.{dotted_key}".replace("-", "_").split(".")
    for section in sections:
        if not isinstance(config.get(section), dict):
            config[section] = {}
        config = config[section]
    config[key] = text.replace("\\n", "\n") if key.endswith("prompt") else text
    # Values under `processor` have no declared types, and quoted values need unquoting.
    if "processor" in sections or text.startswith(('"', "'")):
        with suppress(yaml.YAMLError):
            config[key] = yaml.safe_load(text)


def _require_known_key(key: list[str], known_keys: list[list[str]], source: str) -> None:
    """Reject an unknown key, listing the settings of its deepest known section.

    Each key is a list of path components that starts with "init_args".
    """
    for depth in range(1, len(key)):
        sibling_keys = dict.fromkeys(
            ".".join(known_key[1 : depth + 1])
            for known_key in known_keys
            if len(known_key) > depth and known_key[:depth] == key[:depth]
        )
        if depth > 1 and not sibling_keys:
            return  # The rest of `key` is inside one setting's value, which the parser validates.
        if ".".join(key[1 : depth + 1]) not in sibling_keys:
            names = ", ".join(sibling_keys)
            hint = f"Use one of: {names}." if names else "It has no settings."
            raise InputError(f"{source} cannot take {'.'.join(key[1:])}. {hint}")


def _open_seed_group(source: SystemSource, context: Context) -> dict[int, System | Path]:
    """Return the systems by seed if `source` is a directory of two or more runs, or else {}."""
    if not isinstance(source, str | os.PathLike):
        return {}
    spec = SystemSpec.parse(source)
    directory = expand_model_path(spec.source)
    if not (runs := find_runs(directory)):
        return {}
    runs_by_seed = index_runs_by_seed(runs)
    _log_missing_seeds(directory, runs_by_seed)
    if len(runs_by_seed) < 2:
        return {}
    return {
        seed: _open_spec(spec._replace(source=str(run)), context)
        for seed, run in runs_by_seed.items()
    }


def find_runs(directory: Path) -> list[Path]:
    """Return the runs and exports under `directory`, or else its files named like seed0.json."""
    # Seed subdirectories take precedence over an export in the same directory, as a run does.
    is_single_model = contains_model(directory) and not any(
        directory.glob(f"seed[0-9]*/{LAST_CHECKPOINT}")
    )
    if not directory.is_dir() or is_single_model or (directory / "config.json").is_file():
        return []
    entries = sorted(directory.glob("[!.]*"))
    runs: list[Path] = []
    for entry in entries:
        if contains_model(entry) or (entry / RUN_CONFIG).is_file():
            runs += find_runs(entry) or [entry]
    return runs or [entry for entry in entries if _parse_file_seed(entry) is not None]


def index_runs_by_seed(runs: list[Path]) -> dict[int, Path]:
    """Map each seed to its run, in ascending order. A single model with no run record gives {}.

    Raise if a run is unfinished, or if two runs differ in any option other than the seed.
    """
    seeds = [seed for seed in map(_parse_file_seed, runs) if seed is not None]
    if not seeds:
        records = {path: record for path in runs if (record := _read_finished_run(path))}
        if unrecorded_runs := [path for path in runs if path not in records]:
            if len(runs) == 1:
                return {}
            raise InputError(
                f"{unrecorded_runs[0]} has no record of how it was trained. {_SEED_GROUP_HINT}"
            )
        for path in runs[1:]:
            if differences := records[runs[0]].list_differences(records[path]):
                raise InputError(
                    f"{runs[0]} and {path} differ in more than their seed: "
                    f"{'; '.join(differences)}. {_SEED_GROUP_HINT}"
                )
        seeds = [record.options.seed for record in records.values()]
    runs_by_seed: dict[int, Path] = {}
    for seed, path in sorted(zip(seeds, runs, strict=True)):
        if seed in runs_by_seed:
            raise InputError(
                f"{runs_by_seed[seed]} and {path} both have seed {seed}. Move one out."
            )
        runs_by_seed[seed] = path
    return runs_by_seed


def _parse_file_seed(path: Path) -> int | None:
    """Return N for a predictions file named like seedN.json."""
    stem, dot, suffix = path.name.partition(".")
    match = SEED_NAME_PATTERN.fullmatch(stem)
    return int(match[1]) if match and f"{dot}{suffix}".lower() in PREDICTION_SUFFIXES else None


def _read_finished_run(path: Path) -> RecordedRun | None:
    """Return the run's record, or None for a model without one. Raise if it is unfinished."""
    if contains_model(path) and ((record := RecordedRun.read(path)) is None or record.is_finished):
        return record
    raise InputError(
        f"{path} has not finished training, so its parent directory cannot be scored. Finish it "
        f"with `fusevqa train --resume {path}`, move it out, or pass it separately."
    )


def _log_missing_seeds(directory: Path, present_seeds: Collection[int]) -> None:
    """A missing seed is not an error, because its run may have been removed deliberately."""
    try:
        options = msgspec.convert(read_yaml(directory / RUN_CONFIG), TrainOptions)
        expected_seeds = options.seed_list
    except (InputError, msgspec.ValidationError):  # The runs were not trained with --seeds.
        return
    if missing_seeds := [seed for seed in expected_seeds if seed not in present_seeds]:
        log_info(
            f"{directory} has no run for seed {format_truncated_list(missing_seeds, 12)}, which "
            f"its {RUN_CONFIG} lists. To train the missing seeds, use "
            f"`fusevqa train --resume {directory}`."
        )
