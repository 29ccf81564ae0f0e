"""Loads the pretrained backbones, each with its image processor or tokenizer."""

import copy
import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedModel,
)
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from fusevqa.errors import InputError
from fusevqa.models import hub
from fusevqa.models.fusion.config import TEXT_TOWER
from fusevqa.models.fusion.random_backbones import RANDOM_PREFIX, build_random_backbone

# Other architectures could run with wrong results. Add one once encoders.py and a test cover it.
ARCHITECTURES = {
    "vision": ("vit", "deit", "dinov2", "clip", "siglip"),
    "text": ("bert", "distilbert", "roberta", "clip", "siglip"),
    "decoder": ("gpt2", "llama"),
    TEXT_TOWER: ("clip", "siglip"),
}
# AutoModel would omit the projection from each CLIP tower to the shared embedding space.
_CLASS_NAMES = {
    "clip_vision_model": "CLIPVisionModelWithProjection",
    "clip_text_model": "CLIPTextModelWithProjection",
    "siglip_vision_model": "SiglipVisionModel",
    "siglip_text_model": "SiglipTextModel",
}
# Config keys that record the origin of a model, and differ between a run and its export.
_PROVENANCE_KEYS = ("_name_or_path", "architectures", "dtype", "transformers_version")
_LOAD_OPTIONS = {"dtype": torch.float32, "attn_implementation": "sdpa", **hub.WEIGHT_OPTIONS}


class Backbone(NamedTuple):
    model: PreTrainedModel
    preprocessor: Any

    def copy_config(self) -> Any:
        return copy.deepcopy(self.model.config)

    def copy_to_memory(self) -> "Backbone":
        """Detach the weights from the memory-mapped file.

        The file may be replaced during a run, and its byte alignment can change fp32 sums.
        """
        for weight in self.model.parameters():
            weight.data = weight.data.clone()
        return self


@dataclass(frozen=True)
class Source:
    """The hub model that a frozen backbone is a copy of."""

    name: str
    revision: str
    digest: str
    """The digest of the weights that the backbone loads from it."""


def is_supported(role: str, config: Any) -> bool:
    return config.model_type.removesuffix(f"_{_get_modality(role)}_model") in ARCHITECTURES[role]


def get_config_values(config: Any) -> dict[str, Any]:
    """Return the entries of a backbone's `config` that affect its output."""
    return {key: value for key, value in config.to_dict().items() if key not in _PROVENANCE_KEYS}


def _get_modality(role: str) -> str:
    return "text" if role == TEXT_TOWER else role


def load_backbone_config(role: str, name: str, revision: str | None = None) -> Any:
    config = hub.load_pretrained(AutoConfig, name, revision=revision)
    if not is_supported(role, config):
        if role == TEXT_TOWER:
            raise _make_text_tower_error(name)
        raise InputError(
            f"{name} is a {config.model_type} model. Set --model.{role}.name to one of the types "
            f"{', '.join(ARCHITECTURES[role])}."
        )
    if tower := getattr(config, f"{_get_modality(role)}_config", None):
        if hasattr(config, "projection_dim"):  # CLIP's towers may carry a stale default.
            tower.projection_dim = config.projection_dim
        return tower
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # The same function, fused.
    return config


def _make_text_tower_error(name: str) -> InputError:
    return InputError(
        f"The grounded fusion needs both towers of a SigLIP or CLIP model, which {name} is not. "
        "Set --model.vision.name to one, such as google/siglip2-base-patch16-224."
    )


def load_backbone(role: str, name: str, revision: str | None = None) -> Backbone:
    """Load from the hub or a directory, which may also contain other towers and heads."""
    if name.startswith(RANDOM_PREFIX):
        model, preprocessor = build_random_backbone(role, name)
        if not is_supported(role, model.config):
            raise _make_text_tower_error(name)
        return Backbone(_remove_pooler(model), preprocessor)
    config = load_backbone_config(role, name, revision)
    model_and_report = hub.load_pretrained(
        _get_model_class(role, config), name, config=config, revision=revision, **_LOAD_OPTIONS
    )
    model = _remove_pooler(hub.require_complete_weights(name, *model_and_report, is_submodel=True))
    if role == "decoder":  # A chat model's generation config would enable sampling.
        model.generation_config = transformers.GenerationConfig.from_model_config(model.config)
    preprocessor = load_preprocessor(role, name, revision)
    if role != "vision" and len(preprocessor) > config.vocab_size:
        raise InputError(
            f"In {name}, the tokenizer has {len(preprocessor):,} tokens, and the model "
            f"{config.vocab_size:,}. Use the files that the model was saved with."
        )
    return Backbone(model, preprocessor)


def build_backbone_from_weights(
    role: str, name: str, weights: dict[str, Tensor], replaced: Collection[str]
) -> PreTrainedModel:
    """Build the backbone whose config is in `name`. Only `replaced` weights may be missing."""
    config = load_backbone_config(role, name)
    # Unlike `load_state_dict`, this maps hub names to those of the installed transformers.
    with hub.translate_load_errors(name):
        model, report = _get_model_class(role, config).from_pretrained(
            None, config=config, state_dict=weights, **_LOAD_OPTIONS
        )
    if replaced:
        specs = get_weight_specs(role, config)
        replaced_keys = {key for key, weight in specs.items() if weight.hub_name in replaced}
        report["missing_keys"] = set(report["missing_keys"]) - replaced_keys
    return _remove_pooler(hub.require_complete_weights(name, model, report))


class WeightSpec(NamedTuple):
    hub_name: str
    """The name in the hub's files. `state_dict` keys change between transformers releases."""
    shape: torch.Size
    is_tied: bool
    """Whether it is an alias of an earlier weight, like GPT-2's `lm_head`."""


def get_weight_specs(role: str, config: Any) -> dict[str, WeightSpec]:
    """Describe the weights of an unmodified backbone, by `state_dict` key."""
    classes: list[Any] = [_get_model_class(role, config), type(config)]
    return _compute_weight_specs(*classes, json.dumps(get_config_values(config)))


@cache
def _compute_weight_specs(
    model_class: Any, config_class: Any, config_json: str
) -> dict[str, WeightSpec]:
    with torch.device("meta"), hub.silence_transformers():
        model = _remove_pooler(model_class(config_class.from_dict(json.loads(config_json))))
    weights = model.state_dict()
    untied = dict(model.named_parameters()) | dict(model.named_buffers())
    names = list(weights)
    markers = {name: torch.tensor(index) for index, name in enumerate(names)}
    hub_markers = revert_weight_conversion(model, markers)
    hub_names = {names[int(marker)]: name for name, marker in hub_markers.items()}
    return {
        name: WeightSpec(hub_names[name], weights[name].shape, name not in untied) for name in names
    }


def _get_model_class(role: str, config: Any) -> Any:
    if class_name := _CLASS_NAMES.get(config.model_type):
        return getattr(transformers, class_name)
    return (MODEL_FOR_CAUSAL_LM_MAPPING if role == "decoder" else MODEL_MAPPING)[type(config)]


def _remove_pooler(model: PreTrainedModel) -> PreTrainedModel:
    if hasattr(model, "pooler"):
        model.pooler = None  # ViT's was never trained, and BERT's is not used.
    return model


def load_preprocessor(role: str, name: str, revision: str | None = None) -> Any:
    if role == "vision":
        # The default backend depends on whether torchvision is installed, and scores must not.
        preprocessor = hub.load_pretrained(
            AutoImageProcessor, name, revision=revision, backend="pil"
        )
    else:
        preprocessor = hub.load_pretrained(AutoTokenizer, name, revision=revision)
    if defect := _find_preprocessor_defect(role, preprocessor):
        raise InputError(f"In {name}, {defect}. Use the files that the model was saved with.")
    return preprocessor


def _find_preprocessor_defect(role: str, preprocessor: Any) -> str | None:
    if role == "vision":
        lengths = {np.size(preprocessor.image_mean), np.size(preprocessor.image_std)}
        is_valid = not preprocessor.do_normalize or lengths in ({1}, {3})
        return None if is_valid else "image_mean and image_std do not have one value per channel"
    if role == "decoder" and preprocessor.eos_token_id is None:
        return "the tokenizer has no EOS token"
    return None
