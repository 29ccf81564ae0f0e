"""LoRA through PEFT: adding adapters to a backbone in place, listing and restoring them."""

import re
import warnings
from typing import Any

import msgspec
from torch import nn
from transformers.pytorch_utils import Conv1D

from fusevqa.errors import InputError, format_truncated_list, summarize_error
from fusevqa.models.fusion.config import LoraOptions

# The segments that PEFT's wrappers add to `state_dict` keys.
_WRAPPER_SEGMENTS = re.compile(r"^base_model\.model\.|(?<=\.)base_layer\.")
# These config entries are not stored, since they contain a local path and a class to import.
_REDACTED_CONFIG = {"base_model_name_or_path": None, "auto_mapping": None}


def add_lora(backbone: nn.Module, role: str, options: LoraOptions) -> None:
    from peft import LoraConfig

    names = [name for name, layer in backbone.named_modules() if type(layer) in (nn.Linear, Conv1D)]
    targets = options.target_modules or [name for name in names if name != "lm_head"]
    # PEFT ignores a mistyped target as long as another one matches.
    unknown = [
        target for target in targets if not any(f".{name}".endswith(f".{target}") for name in names)
    ]
    if unknown:
        suffixes = dict.fromkeys(name.rpartition(".")[2] for name in names)
        raise InputError(
            f"The {role} backbone has no linear layer {format_truncated_list(unknown)}. Set "
            f"--model.{role}.lora.target_modules from: {', '.join(suffixes)}."
        )
    config = LoraConfig(
        r=options.r,
        lora_alpha=options.alpha or 2 * options.r,
        lora_dropout=options.dropout,
        target_modules=targets,
    )
    _inject_adapter(backbone, config, "default")


def remove_peft_segments(weight_name: str) -> str:
    return _WRAPPER_SEGMENTS.sub("", weight_name)


class Adapter(msgspec.Struct):
    """The stored description of a PEFT adapter, however it was added to the model."""

    module: str
    name: str
    config: dict[str, Any]
    is_wrapped: bool
    """Whether the module is the `PeftModel` that `get_peft_model` returns."""
    is_active: bool = True


def list_adapters(model: nn.Module) -> list[Adapter]:
    adapters, wrapper_prefixes = [], tuple[str, ...]()
    for path, module in model.named_modules():
        if path.startswith(wrapper_prefixes) or not (
            configs := getattr(module, "peft_config", None)
        ):
            continue
        is_wrapped = type(module).__module__ == "peft.peft_model"
        if is_wrapped:
            wrapper_prefixes += (f"{path}.",)
        layers: list[Any] = [
            layer for layer in module.modules() if hasattr(layer, "merged_adapters")
        ]
        if any(layer.merged or layer.disable_adapters for layer in layers):
            raise InputError(
                "The model's adapters are merged or disabled, which a checkpoint cannot store. "
                "Unmerge or enable them first, or remove them with PEFT's `merge_and_unload`."
            )
        active = {name for layer in layers for name in layer.active_adapters}
        for name, config in configs.items():
            values = config.to_dict() | _REDACTED_CONFIG
            adapters.append(
                Adapter(
                    path,
                    name,
                    msgspec.to_builtins(values, order="sorted"),
                    is_wrapped,
                    name in active,
                )
            )
    return adapters


def restore_adapters(model: nn.Module, adapters: list[Adapter]) -> None:
    """Add the `adapters` that the model's constructor has not already added."""
    for adapter in adapters:
        from peft import PeftConfig, get_peft_model

        try:
            module = model.get_submodule(adapter.module)
            if adapter.name in getattr(module, "peft_config", {}):
                continue
            # These entries would make PEFT import a module that the stored file names.
            if adapter.config.get("megatron_config") or adapter.config.get("auto_mapping"):
                raise ValueError("it names code to import")
            config = PeftConfig.from_peft_type(**adapter.config)
            if adapter.is_wrapped and not hasattr(module, "peft_config"):
                with warnings.catch_warnings(action="ignore"):
                    model.set_submodule(
                        adapter.module, get_peft_model(module, config, adapter.name)
                    )
            else:
                _inject_adapter(module, config, adapter.name)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot restore the adapter of {adapter.module or 'the model'}: "
                f"{summarize_error(error)}. Use the versions of fusevqa and PEFT that saved it."
            ) from error
    for path in {adapter.module for adapter in adapters if not adapter.is_active}:
        from peft.functional import set_adapter

        active = [
            adapter.name for adapter in adapters if adapter.module == path and adapter.is_active
        ]
        set_adapter(model.get_submodule(path), active)


def _inject_adapter(module: nn.Module, config: Any, name: str) -> None:
    from peft import inject_adapter_in_model

    # PEFT warns about GPT-2's transposed layers, and about merging tied layers, which never occurs.
    with warnings.catch_warnings(action="ignore"):
        inject_adapter_in_model(config, module, name)
