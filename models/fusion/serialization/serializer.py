"""Convert a `FusionModel` to a `StoredModel`. loader.py does the reverse."""

import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fusevqa.errors import InputError, format_truncated_list
from fusevqa.models import hub
from fusevqa.models.fusion import backbones, lora
from fusevqa.models.fusion.backbones import Backbone, WeightSpec, get_weight_specs
from fusevqa.models.fusion.config import ALL_ROLES, TEXT_TOWER
from fusevqa.models.fusion.serialization.format import (
    ADDED,
    FUSION,
    ModelStructure,
    StoredModel,
    WeightLocation,
    Weights,
    compute_weights_digest,
    group_weights,
)

if TYPE_CHECKING:
    from fusevqa.models.fusion.model import FusionModel

BackboneLayout = Mapping[str, WeightSpec]
"""The weights of an unmodified backbone, by `state_dict` key."""

REMOVED = "removed"  # The description of a layer or weight that no longer exists.


def serialize_model(model: "FusionModel") -> StoredModel:
    """The returned tensors share memory with `model`; they are not copies."""
    state_dict, layouts = model.state_dict(keep_vars=True), _get_backbone_layouts(model)
    parameters = group_weights(state_dict, _locate_weights(state_dict, layouts))
    weights = {
        group: {name: tensor.detach() for name, tensor in tensors.items()}
        for group, tensors in parameters.items()
    }
    structure = ModelStructure(
        adapters=lora.list_adapters(model),
        vocabulary_sizes=get_vocabulary_sizes(model),
        changed_layers=_find_unreproducible_layers(model),
    )
    for role, layout in layouts.items():
        weights[role] = _drop_tied_weights(weights[role], layout)
        hub_names = (weight.hub_name for weight in layout.values())
        if replaced_names := [name for name in hub_names if name not in parameters[role]]:
            structure.replaced[role] = replaced_names
        is_trainable = any(tensor.requires_grad for tensor in parameters[role].values())
        if parameters[role] and not is_trainable:
            structure.frozen[role] = compute_weights_digest(weights[role])
            if (source := model.sources.get(role)) and source.digest == structure.frozen[role]:
                structure.sources[role] = source
    return StoredModel(
        options=replace(model.options, class_path=_get_class_path(model)),
        structure=structure,
        files={role: _serialize_backbone_files(model, role) for role in model.options.roles},
        weights=weights,
        trained_on=model.trained_on,
        chosen_on=model.chosen_on,
        code_version=model.code_version,
        training_answers=model.training_answers,
    )


def _get_class_path(model: "FusionModel") -> str | None:
    """Return `options.class_path` as the user wrote it, unless `model` is of another class."""
    model_class = type(model)
    module_name, _, class_name = (model.options.class_path or "").rpartition(".")
    if getattr(sys.modules.get(module_name), class_name, None) is model_class:
        return model.options.class_path
    return f"{model_class.__module__}.{model_class.__qualname__}" if _is_subclass(model) else None


def _is_subclass(model: "FusionModel") -> bool:
    from fusevqa.models.fusion.model import FusionModel  # model.py imports this module.

    return type(model) is not FusionModel


# Weights


def get_weight_locations(model: "FusionModel") -> dict[str, WeightLocation]:
    """Map each `state_dict` key to its stored location. Raise if an entry cannot be saved."""
    return _locate_weights(model.state_dict(), _get_backbone_layouts(model))


def serialize_backbone_weights(role: str, backbone: Backbone) -> Weights:
    """Return the weights of an unmodified `backbone`, as `serialize_model` would store them."""
    layout = get_weight_specs(role, backbone.model.config)
    weights = {layout[key].hub_name: tensor for key, tensor in backbone.model.state_dict().items()}
    return _drop_tied_weights(weights, layout)


def _get_backbone_layouts(model: "FusionModel") -> dict[str, BackboneLayout]:
    roles = model.options.roles
    return {role: get_weight_specs(role, _get_config_to_store(model, role)) for role in roles}


def _locate_weights(
    state_dict: Mapping[str, Tensor], layouts: Mapping[str, BackboneLayout]
) -> dict[str, WeightLocation]:
    locations = {}
    for key, tensor in state_dict.items():
        if not isinstance(tensor, Tensor):
            raise InputError(
                f"The state_dict entry {key} is a {type(tensor).__name__}, but only tensors can be "
                "saved. Register it as a buffer, or pass it in init_args."
            )
        group, _, name = key.partition(".")
        base_name, lora_marker, lora_name = lora.remove_peft_segments(name).partition(".lora_")
        original = layouts.get(group, {}).get(f"{base_name}.weight" if lora_marker else base_name)
        if group == FUSION:
            locations[key] = WeightLocation(FUSION, name)
        elif original and lora_marker:
            # An adapter takes its layer's hub name, which is stable across transformers releases.
            layer_name = original.hub_name.removesuffix(".weight")
            locations[key] = WeightLocation(ADDED, f"{group}.{layer_name}.lora_{lora_name}")
        elif original and original.shape == tensor.shape:
            locations[key] = WeightLocation(group, original.hub_name)
        else:
            locations[key] = WeightLocation(ADDED, key)
    return locations


def _drop_tied_weights(weights: Weights, layout: BackboneLayout) -> Weights:
    """Drop aliases such as GPT-2's `lm_head`, if still tied. transformers ties them on loading."""
    tied_names = {weight.hub_name for weight in layout.values() if weight.is_tied}
    pointers = {tensor.data_ptr() for name, tensor in weights.items() if name not in tied_names}
    return {
        name: tensor
        for name, tensor in weights.items()
        if name not in tied_names or tensor.data_ptr() not in pointers
    }


# Configs, tokenizers and image processors


def get_vocabulary_sizes(model: "FusionModel") -> dict[str, int]:
    preprocessors = _get_preprocessors(model)
    return {role: len(tokenizer) for role, tokenizer in preprocessors.items() if role != "vision"}


def _get_preprocessors(model: "FusionModel") -> dict[str, Any]:
    """Return each backbone's tokenizer or image processor, by role."""
    preprocessors = {
        "vision": model.preprocessor.images.processor,
        "text": model.preprocessor.questions.tokenizer,
        "decoder": model.preprocessor.answers.tokenizer,
    }
    if model.preprocessor.tower_questions:
        preprocessors[TEXT_TOWER] = model.preprocessor.tower_questions.tokenizer
    return preprocessors


def _get_config_to_store(model: "FusionModel", role: str) -> Any:
    """A subclass repeats its changes on loading, so it stores the config from before them."""
    config = model.get_config(role)
    if _is_subclass(model) or not backbones.is_supported(role, config):
        return model.pretrained_configs[role]
    return config


def _serialize_backbone_files(model: "FusionModel", role: str) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as directory, hub.silence_transformers():
        _get_config_to_store(model, role).save_pretrained(directory)
        _get_preprocessors(model)[role].save_pretrained(directory)
        paths = sorted(filter(Path.is_file, Path(directory).iterdir()))
        return {path.name: path.read_bytes() for path in paths}


# Layers that changed after construction. Loading reruns the constructor, so it would lose them.


def describe_layers(model: nn.Module) -> dict[str, str]:
    """Map each layer's name to its class, and each weight's name to its shape.

    PEFT's wrappers and adapters are excluded, because `ModelStructure.adapters` restores them.
    """
    descriptions = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        package = type(layer).__module__.partition(".")[0]
        if name and package != "peft":
            descriptions[name] = f"{package}.{type(layer).__name__}"
    for name, tensor in model.state_dict().items():
        descriptions[name] = str(list(getattr(tensor, "shape", ())))
    names = (name for name in descriptions if ".lora_" not in name)
    return {_strip_peft_wrappers(name): descriptions[name] for name in names}


def require_unchanged_layers(initial_layers: dict[str, str] | None, model: nn.Module) -> None:
    """`initial_layers` is the result of `describe_layers` right after the constructor."""
    if changed_layers := _find_changed_layers(initial_layers, model):
        raise InputError(
            f"{format_truncated_list(changed_layers)} changed after the model was constructed, so "
            "its checkpoints could not be loaded. Make the change in the `__init__` of a "
            "FusionModel subclass, and set --model.class_path to that class."
        )


def _find_changed_layers(initial_layers: dict[str, str] | None, model: nn.Module) -> dict[str, str]:
    if initial_layers is None:
        return {}
    current_layers = dict.fromkeys(initial_layers, REMOVED) | describe_layers(model)
    return {name: text for name, text in current_layers.items() if initial_layers.get(name) != text}


def _find_unreproducible_layers(model: "FusionModel") -> dict[str, str]:
    """Return the changed layers, except those that a reassigned backbone's config reproduces."""
    reassigned_prefixes = tuple(
        f"{role}."
        for role in model.options.roles
        if _get_config_to_store(model, role).to_dict() != model.pretrained_configs[role].to_dict()
    )
    reproducible = ("torch.", "transformers.", "[", REMOVED)  # "[" starts a weight's shape.
    return {
        name: description
        for name, description in _find_changed_layers(model.constructed_layers, model).items()
        if not (f"{name}.".startswith(reassigned_prefixes) and description.startswith(reproducible))
    }


def _strip_peft_wrappers(name: str) -> str:
    """`get_peft_model` may have wrapped one backbone or the whole model."""
    role, _, name_in_backbone = f"{name}.".partition(".")
    if role in ALL_ROLES:
        return f"{role}.{lora.remove_peft_segments(name_in_backbone)}".removesuffix(".")
    return lora.remove_peft_segments(f"{name}.").removesuffix(".")
