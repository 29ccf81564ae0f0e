"""Which fast paths a model may use: those enabled, unless they would bypass a hook or an override.

The checks here are structural and run at every call, since a hook can be added during a run.
verification.py covers edits to the source, once, by value.
"""

from collections.abc import Callable, Collection
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn

from fusevqa.console import log_info
from fusevqa.devices.hardware import Hardware
from fusevqa.models.execution.cpu_kernels import (
    CPU_ATTENTION,
    ShortlistHead,
    supports_cpu_attention,
)
from fusevqa.models.execution.cuda_graphs import CudaGraphs
from fusevqa.models.fusion.backbones import is_supported
from fusevqa.models.fusion.config import TEXT_TOWER
from fusevqa.models.fusion.preprocessing import (
    ImagePreprocessor,
    Preprocessor,
    QuestionPreprocessor,
)

if TYPE_CHECKING:
    from fusevqa.models.fusion.model import FusionModel


class FastPath(StrEnum):
    SKIP_IMAGE_TOKENS = auto()
    """Neither compute nor cache image tokens that the fusion does not use."""
    CLASS_TOKEN_ONLY = auto()
    """Without image tokens, ViT's last layer computes only the class token."""
    LAST_TOKEN_ONLY = auto()
    """SigLIP's text tower deduplicates texts, and its last layer computes only the last token."""
    PACKED_QUESTIONS = auto()
    """The text encoder runs on packed rows."""
    PACKED_DECODER = auto()
    """The decoder trains on packed rows, with one copy of each shared prefix."""
    PACKED_SEARCH = auto()
    """The decoder generates from packed rows, with a key-value cache that sequences share."""
    FEATURE_CACHE = auto()
    """A frozen encoder's output is read from disk."""
    CPU_ATTENTION = auto()
    """In bf16 on a CPU, attention uses explicit matrix products."""
    CAST_FROZEN_WEIGHTS = auto()
    """In bf16 on a CPU, a frozen decoder's weights are cast once, and not in each training step."""
    CAST_WEIGHTS = auto()
    """For inference, all linear weights are cast to reduced precision in place."""
    SHORTLIST_HEAD = auto()
    """For inference in bf16 on a CPU, only the highest logits are computed in fp32."""
    CUDA_GRAPHS = auto()
    """The backbones' training passes are replayed as CUDA graphs."""


_CPU_BF16_PATHS = FastPath.CPU_ATTENTION, FastPath.CAST_FROZEN_WEIGHTS, FastPath.SHORTLIST_HEAD
# The methods through which encoder inputs pass before they reach the encoder.
_ENTRY_POINTS = ("forward", "answer", "prefix_of", "encode", "compute_image_features")
_ENCODER_METHODS = {
    "vision": ["encode_photos"],
    "text": ["encode_questions"],
    TEXT_TOWER: ["encode_with_tower", "ground"],
}
# Other PyTorch layers, such as Conv1d, could mix the sequences that share a packed row.
_TORCH_LAYERS = (
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.Dropout, nn.Identity, nn.Conv2d),
    *(nn.GELU, nn.ReLU, nn.SiLU, nn.Tanh, nn.MultiheadAttention),
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
)
_LIBRARIES = ("torch", "transformers", "kernels", "peft")  # `kernels` decorates some layers.
_HOOK_DICTS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def list_supported_paths(hardware: Hardware) -> list[FastPath]:
    """Return the paths that apply to `hardware`, except CUDA graphs, which have their own flag."""
    excluded = [
        FastPath.CUDA_GRAPHS,
        *([] if supports_cpu_attention(hardware) else _CPU_BF16_PATHS),
    ]
    return [path for path in FastPath if hardware.fast_paths and path not in excluded]


class FastPaths:
    """The fast-path state of one model. A new model has none enabled."""

    def __init__(self, hardware: Hardware | None = None, *, compiled: bool = False) -> None:
        self.hardware, self.compiled = hardware, compiled
        self.enabled: Collection[FastPath] = ()
        self.shortlist_head: ShortlistHead | None = None
        self.cuda_graphs: dict[tuple[str, type], CudaGraphs] = {}
        self.logged_reasons: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model, such as a weight average, must capture its own graphs."""
        return vars(self) | {"cuda_graphs": {}}

    def select(self, model: "FusionModel", paths: Collection[FastPath]) -> None:
        """Enable exactly `paths`."""
        self.enabled, self.cuda_graphs = paths, {}
        for role in model.options.roles:
            backbone = getattr(model, role)
            if self.check(model, FastPath.CPU_ATTENTION, role):
                backbone.set_attn_implementation(CPU_ATTENTION)
            elif model.get_config(role)._attn_implementation == CPU_ATTENTION:
                backbone.set_attn_implementation("sdpa")

    def check(self, model: "FusionModel", path: FastPath, role: str) -> bool:
        """Whether `model` may use `path` for the backbone `role` in this call."""
        if path not in self.enabled or not _is_applicable(model, path, role):
            return False
        if reason := _find_obstacle(model, path, role):
            self.log_disabled(path, reason)
        return not reason

    def log_disabled(self, path: FastPath, reason: str) -> None:
        if reason not in self.logged_reasons:
            self.logged_reasons.add(reason)
            log_info(f"Disabled the fast path {path}: {reason}.")

    def get_cuda_graphs(self, role: str, module: nn.Module) -> CudaGraphs:
        """Graphs record addresses, so they are created at the first step, on the final device."""
        assert self.hardware
        key = role, type(module)
        if key not in self.cuda_graphs or not self.cuda_graphs[key].is_current():
            self.cuda_graphs[key] = CudaGraphs(module, self.hardware, compiled=self.compiled)
        return self.cuda_graphs[key]


def _is_applicable(model: "FusionModel", path: FastPath, role: str) -> bool:
    """False where `path` would not help, which needs no notice."""
    backbone = getattr(model, role)
    match path:
        case FastPath.SKIP_IMAGE_TOKENS:
            return not (
                getattr(model.fusion, "uses_image_tokens", True)
                or "forward" in vars(model.fusion)
                or _has_hook(model.fusion)
                or find_override(model, *_ENTRY_POINTS, "encode_photos", "fuse")
            )
        case FastPath.CLASS_TOKEN_ONLY:
            return bool(model.get_config(role).model_type == "vit")
        case FastPath.LAST_TOKEN_ONLY:
            # Deduplication synchronizes with the device, which a training step must not do.
            is_training = backbone.training or torch.is_grad_enabled()
            return model.get_config(role).model_type == "siglip_text_model" and not is_training
        case FastPath.CUDA_GRAPHS:
            return torch.is_grad_enabled() and (role == "decoder" or not model.is_frozen(role))
        case FastPath.SHORTLIST_HEAD:
            head = getattr(backbone, "lm_head", None)
            return type(head) is nn.Linear and head.bias is None
    return True


def _find_obstacle(model: "FusionModel", path: FastPath, role: str) -> str | None:
    """Describe the first customization that `path` would bypass."""
    if path is FastPath.SKIP_IMAGE_TOKENS:
        return None
    backbone = getattr(model, role)
    if reason := find_custom_layer(backbone, role):
        return reason
    if path is FastPath.PACKED_SEARCH:
        return find_generation_override(backbone)
    if path is not FastPath.FEATURE_CACHE:
        return None
    if not model.is_frozen(role):
        return f"{role} is no longer frozen"
    if hasattr(backbone, "peft_config"):
        return f"{role} has adapters"
    if _has_hook(model):
        return "the model has a hook"
    if not _is_builtin_preprocessor(model.preprocessor):
        return "the model has a custom preprocessor"
    if role == "vision" and TEXT_TOWER in model.options.roles:  # Its entries depend on both towers.
        return _find_obstacle(model, path, TEXT_TOWER) or find_override(model, "encode_photos")
    return find_override(model, *_ENTRY_POINTS, *_ENCODER_METHODS[role])


def find_override(model: "FusionModel", *method_names: str) -> str | None:
    """Describe the first of these methods that a subclass or the instance overrides."""
    from fusevqa.models.fusion.model import FusionModel

    for name in method_names:
        if name in vars(model) or getattr(type(model), name) is not getattr(FusionModel, name):
            return f"the model overrides `{name}`"
    return None


def find_generation_override(decoder: Any) -> str | None:
    """Describe the first non-default entry of the decoder's `generation_config`."""
    defaults = transformers.GenerationConfig.from_model_config(decoder.config).to_diff_dict()
    for key, value in decoder.generation_config.to_diff_dict().items():
        if value != defaults.get(key) and not key.startswith("_"):
            return f"the decoder's generation_config sets {key}"
    return None


def find_custom_layer(backbone: nn.Module, role: str) -> str | None:
    """Describe the first hook, wrapper or custom layer. PEFT's LoRA layers are supported."""
    if any(getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOK_DICTS):
        return "a global module hook is registered"
    for name, module in backbone.named_modules(prefix=role):
        if _has_hook(module):
            return f"{name} has a hook"
        if "forward" in vars(module) or not _is_library_layer(type(module)):
            return f"{name} is a custom layer"
    if not isinstance(backbone, transformers.PreTrainedModel):
        return f"{role} is wrapped"
    if not is_supported(role, backbone.config):
        return f"{role} is a {backbone.config.model_type} model"
    if backbone.config._attn_implementation not in ("sdpa", CPU_ATTENTION):
        return f"{role} uses {backbone.config._attn_implementation} attention"
    return None


def _has_hook(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in _HOOK_DICTS)


def _is_library_layer(layer_class: type[nn.Module]) -> bool:
    if layer_class.__module__.startswith("torch."):
        is_known = issubclass(layer_class, _TORCH_LAYERS)
    else:
        is_known = layer_class.__module__.startswith(("transformers.", "peft.tuners.lora."))
    return is_known and _get_defining_package(layer_class.forward) in _LIBRARIES


def _get_defining_package(function: Callable[..., Any]) -> str:
    """Unlike `__module__`, `__globals__` is not copied by `functools.wraps`."""
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]


def _is_builtin_preprocessor(preprocessor: Preprocessor) -> bool:
    return (
        type(preprocessor) is Preprocessor
        and type(preprocessor.images) is ImagePreprocessor
        and type(preprocessor.images.processor).__module__.startswith("transformers.")
        and type(preprocessor.questions) is type(preprocessor.prompts) is QuestionPreprocessor
    )
