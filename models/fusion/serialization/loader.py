"""Find a saved model, read it, and build a `FusionModel` from it.

Loading repeats the original construction: build the unmodified backbones, call the model's
constructor on them, and then load the stored weights.
"""

import sys
import tempfile
from collections.abc import Mapping
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download

from fusevqa import paths
from fusevqa.code_version import CodeVersion, get_code_version
from fusevqa.configuration import import_subclass, instantiate
from fusevqa.console import log_info
from fusevqa.data.cache import compute_cache_key, find_cached_digest, get_cached_digest
from fusevqa.data.io.hub import reject_gated_repository
from fusevqa.errors import InputError, format_truncated_list, summarize_error
from fusevqa.models import hub
from fusevqa.models.fusion import backbones, lora
from fusevqa.models.fusion.backbones import Backbone, Source, get_weight_specs, load_backbone
from fusevqa.models.fusion.config import ROLES, ModelOptions
from fusevqa.models.fusion.random_backbones import RANDOM_PREFIX
from fusevqa.models.fusion.serialization import migration, serializer
from fusevqa.models.fusion.serialization.checkpoint import read_checkpoint_model
from fusevqa.models.fusion.serialization.export import is_export, read_export
from fusevqa.models.fusion.serialization.format import (
    ADDED,
    FUSION,
    RECOPY_HINT,
    StoredModel,
    Weights,
    compute_weights_digest,
)
from fusevqa.paths import BEST_DIR, LAST_CHECKPOINT, MANIFEST_FILE, is_hub_id

if TYPE_CHECKING:
    from fusevqa.models.fusion.model import FusionModel

# Finding and reading a saved model


def resolve_model_path(name: str | Path) -> Path:
    """Return the checkpoint or export that a path, a hub id or "starter" refers to.

    A run directory resolves to its best/ if it has one, and otherwise to its last.ckpt.
    """
    path = paths.expand_model_path(name)
    if path.is_file():
        return path.parent if path.name == MANIFEST_FILE else path
    best, last = path / BEST_DIR, path / LAST_CHECKPOINT
    # A run takes precedence over an export in the same directory, which it was initialized from.
    if not last.is_file() and is_export(path):
        return path
    if is_export(best):
        return best
    if last.is_file():
        if any(best.glob("[!.]*")):
            raise InputError(f"{best} is missing {MANIFEST_FILE}. Copy it again, or pass {last}.")
        return last
    if is_hub_id(str(name)):
        return _download_export(str(name))
    problem = "contains no trained model" if path.exists() else "does not exist"
    raise InputError(
        f"{name} {problem}. Pass a run directory with {BEST_DIR}/ or {LAST_CHECKPOINT}, a "
        f"checkpoint, or an exported model with its {MANIFEST_FILE}."
    )


def is_third_party_model(name: str) -> bool:
    """Whether `name` is a transformers model directory, or a hub id without a fusevqa manifest."""
    if (path := paths.expand_model_path(name)).is_dir():
        fusevqa_paths = path / MANIFEST_FILE, path / BEST_DIR, path / LAST_CHECKPOINT
        return (path / "config.json").is_file() and not any(map(Path.exists, fusevqa_paths))
    if not is_hub_id(name):
        return False
    try:
        hf_hub_download(name, MANIFEST_FILE)
    except (OSError, ValueError):
        return True
    return False


def get_modification_time(path: Path) -> int:
    """Return when the checkpoint or export at `path` was last written, in nanoseconds."""
    return (path / MANIFEST_FILE if is_export(path) else path).stat().st_mtime_ns


def read_stored_model(path: Path) -> StoredModel:
    return read_export(path) if is_export(path) else read_checkpoint_model(path)


def _download_export(hub_id: str) -> Path:
    try:
        hf_hub_download(hub_id, MANIFEST_FILE)  # Fail before downloading a third-party model.
        return Path(snapshot_download(hub_id))
    except (OSError, ValueError) as error:
        reject_gated_repository(error, hub_id)
        raise InputError(
            f"{hub_id} is neither a path nor a fusevqa hub model ({summarize_error(error)}). "
            "Check the spelling. For a private model, run `hf auth login`."
        ) from error


# Building a model


def create_model[Model: "FusionModel"](base_class: type[Model], options: ModelOptions) -> Model:
    """Build a model with the backbones that `options` names and a newly initialized fusion."""
    model_class = _resolve_model_class(base_class, options)
    loaded_backbones, hub_sources = {}, {}
    for role in options.roles:
        backbone_options = getattr(options, role)
        name = backbone_options.name
        loaded_backbones[role] = load_backbone(role, name).copy_to_memory()
        if (backbone_options.frozen or backbone_options.lora.r) and _is_hub_backbone(name):
            hub_sources[role] = _build_hub_source(role, name, loaded_backbones[role])
    model = _construct_model(model_class, options, loaded_backbones)
    model.sources = hub_sources
    model.code_version = get_code_version()
    return model


def load_model[Model: "FusionModel"](
    base_class: type[Model], stored: StoredModel, *, inference_only: bool = False
) -> Model:
    """Load strictly: a missing, unexpected or mismatched weight is an error.

    With `inference_only`, backbones from the hub stay memory-mapped, as those files never change.
    A subclass always gets copies, because its constructor may modify them.
    """
    _require_trusted_classes(stored)
    with torch.random.fork_rng(devices=[]):
        mmap = inference_only and not stored.options.class_path
        loaded_backbones, weights = _load_backbones(stored, mmap=mmap)
        model = _reconstruct_model(base_class, stored, stored.options, loaded_backbones)
    hub.require_matching_keys(stored.path, *_load_matching_weights(model, weights))
    return model


def load_model_for_finetuning[Model: "FusionModel"](
    base_class: type[Model], stored: StoredModel, options: ModelOptions
) -> Model:
    """Initialize from `stored`. `options` may add layers or adapters, or name another fusion."""
    _require_trusted_classes(stored)
    loaded_backbones, weights = _load_backbones(stored)
    modules = torch.nn.ModuleList(backbone.model for backbone in loaded_backbones.values())
    backbone_parameters = set(modules.parameters())
    model = _reconstruct_model(base_class, stored, options, loaded_backbones)
    model.code_version = get_code_version()

    # A new subclass's constructor received the trained backbones. Keep its changes to them.
    is_new_subclass = options.class_path and not stored.options.class_path
    if is_new_subclass:
        weights |= {role: {} for role in options.roles}
    missing_keys, unexpected_keys, mismatched_keys = _load_matching_weights(model, weights)
    if is_new_subclass:
        state_dict = model.state_dict(keep_vars=True)
        missing_keys = [key for key in missing_keys if state_dict[key] not in backbone_parameters]
    if options.fusion.memory != stored.options.fusion.memory:  # Training refills the memory.
        missing_keys = _exclude_prefix(missing_keys, f"{FUSION}.memory.")
        mismatched_keys = _exclude_prefix(mismatched_keys, f"{FUSION}.memory.")
    if options.fusion.class_path != stored.options.fusion.class_path:  # Reuse what still matches.
        for prefix in f"{FUSION}.", "prefix_classifier.":
            missing_keys += [key for key in mismatched_keys if key.startswith(prefix)]
            unexpected_keys = _exclude_prefix(unexpected_keys, prefix)
            mismatched_keys = _exclude_prefix(mismatched_keys, prefix)

    may_add_weights = _get_extension_options(options) != _get_extension_options(stored.options)
    required_keys = [] if may_add_weights else missing_keys
    hub.require_matching_keys(stored.path, required_keys, unexpected_keys, mismatched_keys)
    if missing_keys:
        names = format_truncated_list(missing_keys)
        log_info(f"Weights not in {stored.path} are newly initialized: {names}")
    return model


@cache  # One command may load the same model several times.
def _log_code_mismatch(path: Path, saved_version: CodeVersion | None) -> None:
    # Compare the source, not the commit: committing the same edits changes no code.
    if saved_version and saved_version.source_digest != get_code_version().source_digest:
        log_info(
            f"{path} was trained with {saved_version}, but this is {get_code_version()}. Its "
            "outputs may differ if the model's code has changed."
        )


def _resolve_model_class[Model: "FusionModel"](
    base_class: type[Model], options: ModelOptions
) -> type[Model]:
    """An explicit subclass, as in `MyModel.from_pretrained`, overrides `options.class_path`."""
    from fusevqa.models.fusion.model import FusionModel  # model.py imports this module.

    if base_class is not FusionModel or not options.class_path:
        return base_class
    model_class: type[Model] = import_subclass(options.class_path, FusionModel, "--model")
    return model_class


def _construct_model[Model: "FusionModel"](
    model_class: type[Model], options: ModelOptions, loaded_backbones: Mapping[str, Backbone]
) -> Model:
    original_configs = {role: backbone.copy_config() for role, backbone in loaded_backbones.items()}
    model: Model = instantiate(
        model_class, "--model", options, loaded_backbones, **options.init_args
    )
    model.pretrained_configs = original_configs
    model.constructed_layers = serializer.describe_layers(model)
    # A subclass may have replaced a backbone or added layers after `FusionModel.__init__` set the
    # token limits and the training mode.
    model.set_max_answer_tokens(model.preprocessor.answers.max_tokens)
    return model.train()


def _reconstruct_model[Model: "FusionModel"](
    base_class: type[Model],
    stored: StoredModel,
    options: ModelOptions,
    loaded_backbones: Mapping[str, Backbone],
) -> Model:
    """Construct the model, and restore its adapters and metadata, but not its weights."""
    _log_code_mismatch(stored.path, stored.code_version)
    model = _construct_model(_resolve_model_class(base_class, options), options, loaded_backbones)
    lora.restore_adapters(model, stored.structure.adapters)
    is_same_class = options.class_path == stored.options.class_path
    stored_sizes = stored.structure.vocabulary_sizes
    if is_same_class and stored_sizes not in (None, serializer.get_vocabulary_sizes(model)):
        raise InputError(
            f"A tokenizer in {stored.path} has a different vocabulary size than when the model was "
            f"saved. {RECOPY_HINT}"
        )
    _require_reproduced_layers(model, stored)
    model.trained_on, model.chosen_on = stored.trained_on, stored.chosen_on
    if options.fusion.has_scorer:
        tokenizer = model.preprocessor.answers.tokenizer
        model.training_answers = migration.get_training_answers(stored, tokenizer)
    model.sources, model.code_version = dict(stored.structure.sources), stored.code_version
    return model.train()


def _require_reproduced_layers(model: "FusionModel", stored: StoredModel) -> None:
    """Raise unless the constructor has repeated every change that the saved model had."""
    layers, changes = model.constructed_layers or {}, stored.structure.changed_layers
    if names := [name for name in changes if layers.get(name, serializer.REMOVED) != changes[name]]:
        raise InputError(
            f"In {stored.path}, {format_truncated_list(names)} was changed after construction. "
            "Load it with `from_pretrained` of a subclass whose `__init__` makes the same change."
        )


def _load_matching_weights(
    model: "FusionModel", weights: Mapping[str, Weights]
) -> tuple[list[str], list[str], list[str]]:
    """Load tensors whose shapes match. Return the missing, unexpected and mismatched keys."""
    state_dict, locations = model.state_dict(), serializer.get_weight_locations(model)
    matching_tensors, missing_keys, mismatched_keys = {}, [], []
    for key, (group, name) in locations.items():
        if name not in weights[group]:
            missing_keys.append(key)
        elif weights[group][name].shape != state_dict[key].shape:
            mismatched_keys.append(key)
        else:
            matching_tensors[key] = weights[group][name]
    model.load_state_dict(matching_tensors, strict=False)
    expected_locations = set(locations.values())
    unexpected_keys = sorted(
        name if group == ADDED else f"{group}.{name}"
        for group, tensors in weights.items()
        for name in tensors
        if (group, name) not in expected_locations
    )
    return missing_keys, unexpected_keys, mismatched_keys


def _get_extension_options(options: ModelOptions) -> tuple[object, ...]:
    """Return the options that can add weights to a model: custom classes and LoRA."""
    return (
        (options.class_path, options.init_args),
        (options.fusion.class_path, options.fusion.init_args),
        [getattr(options, role).lora for role in ROLES],
    )


def _exclude_prefix(keys: list[str], prefix: str) -> list[str]:
    return [key for key in keys if not key.startswith(prefix)]


# Backbones, from the saved model or from the hub


def attach_hub_sources(stored: StoredModel) -> None:
    """Add a source for each frozen backbone that has none but equals the hub model of its name."""
    for role, digest in stored.structure.frozen.items():
        name = getattr(stored.options, role).name
        if role not in stored.structure.sources and is_hub_id(name):
            source = _build_hub_source(role, name, load_backbone(role, name))
            if source.digest == digest:
                stored.structure.sources[role] = source


def _is_hub_backbone(name: str) -> bool:
    """`name` has already loaded, so it is a hub id unless it is random or a local path."""
    return not name.startswith(RANDOM_PREFIX) and not paths.expand_user_path(name).exists()


def _build_hub_source(role: str, name: str, backbone: Backbone) -> Source:
    digest = compute_weights_digest(serializer.serialize_backbone_weights(role, backbone))
    return Source(name, hub.get_revision(name), digest)


def _load_backbones(
    stored: StoredModel, *, mmap: bool = False
) -> tuple[dict[str, Backbone], dict[str, Weights]]:
    """Return the backbones, and all stored weights as the installed transformers names them."""
    loaded_backbones, weights = {}, dict(stored.weights)
    for role in stored.options.roles:
        backbone = _load_stored_backbone(role, stored)
        layout = get_weight_specs(role, backbone.model.config)
        replaced_names = stored.structure.replaced.get(role, ())
        # Taken before the backbone is copied, so that a constructor cannot modify these tensors.
        weights[role] = {
            layout[key].hub_name: tensor
            for key, tensor in backbone.model.state_dict().items()
            if layout[key].hub_name not in replaced_names
        }
        source = None if role in stored.weights else stored.structure.sources[role]
        keep_mmap = mmap and source and _is_hub_backbone(source.name)
        loaded_backbones[role] = backbone if keep_mmap else backbone.copy_to_memory()
    return loaded_backbones, weights


def _load_stored_backbone(role: str, stored: StoredModel) -> Backbone:
    weights, preprocessor = stored.weights.get(role), None
    if weights is None:
        weights, hub_preprocessor = _fetch_hub_backbone(role, stored)
        if len(stored.files[role]) == 1:  # Only config.json, so the tokenizer was omitted too.
            preprocessor = hub_preprocessor
    replaced_names = stored.structure.replaced.get(role, ())
    with tempfile.TemporaryDirectory() as directory:
        for filename, content in stored.files[role].items():
            # `.name` keeps a crafted filename from escaping the directory.
            Path(directory, Path(filename).name).write_bytes(content)
        try:
            model = backbones.build_backbone_from_weights(role, directory, weights, replaced_names)
            return Backbone(model, preprocessor or backbones.load_preprocessor(role, directory))
        except InputError as error:
            raise InputError(str(error).replace(directory, f"{stored.path} ({role})")) from error


def _fetch_hub_backbone(role: str, stored: StoredModel) -> tuple[Weights, Any]:
    """Return an omitted backbone's verified weights and preprocessor, from the hub or its cache."""
    if not (source := stored.structure.sources.get(role)):
        raise InputError(f"{stored.path} is missing its {role} weights. {RECOPY_HINT}")
    context = f"{stored.path} loads its {role} backbone from {source.name}"
    digest_code = compute_weights_digest, serializer.serialize_backbone_weights
    digest_key = compute_cache_key(digest_code, role=role)
    try:
        directory = hub.get_model_directory(source.name, source.revision)
        # A cached digest proves that the local copy is complete, so no hub request is needed.
        name = str(directory) if find_cached_digest(digest_key, directory) else source.name
        backbone = load_backbone(role, name, source.revision)
    except InputError as error:
        raise InputError(f"{context}. {error}") from error
    weights = serializer.serialize_backbone_weights(role, backbone)
    digest = get_cached_digest(digest_key, directory, partial(compute_weights_digest, weights))
    if digest != source.digest:
        raise InputError(
            f"{context}, whose local weights differ from those used in training. Delete that model "
            "from the Hugging Face cache, or rename the local directory of that name, and retry."
        )
    return weights, backbone.preprocessor


# A saved model may name a class to import, but must not supply that class's code


def _require_trusted_classes(stored: StoredModel) -> None:
    """A downloaded model is often in the working directory, which is on `sys.path`."""
    model_root = stored.path.resolve()
    is_in_run = (model_root.parent / LAST_CHECKPOINT).exists()
    if is_in_run and model_root.name in (BEST_DIR, LAST_CHECKPOINT):
        model_root = model_root.parent
    for class_path in filter(None, (stored.options.class_path, stored.options.fusion.class_path)):
        module_name = class_path.rpartition(".")[0]
        if module_name not in sys.modules and not _is_safe_to_import(module_name, model_root):
            raise InputError(
                f"{stored.path} needs the class {class_path}, which is in a script or among the "
                "model's own files, and will not be imported from there. If you trust that code, "
                "install it as a module elsewhere, or import it before you load the model."
            )


def _is_safe_to_import(module_name: str, model_root: Path) -> bool:
    components = module_name.split(".")
    if not all(component.isidentifier() for component in components):
        return False
    # Importing a package's __main__, or some standard library modules, runs a program.
    if "__main__" in components or components[0] in sys.stdlib_module_names:
        return False
    # Check every file on `sys.path` that could be the module or one of its parent packages.
    candidates = []
    for directory, depth in product(sys.path, range(1, len(components) + 1)):
        stem = Path(directory, *components[:depth])
        candidates += [*stem.parent.glob(f"{stem.name}.*"), *stem.glob("__init__.*")]
    module_files = (path for path in candidates if path.suffix in (".py", ".pyc", ".so", ".pyd"))
    return not any(path.resolve().is_relative_to(model_root) for path in module_files)
