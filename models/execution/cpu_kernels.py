"""Replacements for PyTorch operations that are slow on a CPU, mostly in bf16."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

from fusevqa.devices.hardware import Hardware

CPU_ATTENTION = "chunked_matmul"
"""The name of `compute_attention` as an `attn_implementation`."""
_MAX_SCORES_PER_CHUNK = 2**21
_DROPOUT_LEVELS = 2**16
_LINEAR_CLASSES = (nn.Linear, Conv1D)


def apply_dropout(values: Tensor, probability: float) -> Tensor:
    """Use 16 random bits per value, where PyTorch's CPU kernel draws a double on one thread."""
    if not probability:
        return values
    bits = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    samples = bits.view(torch.int16)[: values.numel()].view(values.shape)
    dropped_levels = min(round(probability * _DROPOUT_LEVELS), _DROPOUT_LEVELS - 1)
    mask = (samples >= dropped_levels - _DROPOUT_LEVELS // 2).view(torch.uint8)  # It casts faster.
    return values * mask.to(values.dtype).mul_(_DROPOUT_LEVELS / (_DROPOUT_LEVELS - dropped_levels))


class Dropout(nn.Dropout):
    """For the fusions: dropout is a large part of a classifier step, unlike a backbone's."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu:
            return apply_dropout(input, self.p if self.training else 0)
        return super().forward(input)


def supports_cpu_attention(hardware: Hardware) -> bool:
    return (
        hardware.fast_paths and hardware.device.type == "cpu" and hardware.dtype == torch.bfloat16
    )


def use_cpu_attention(backbone: Any, hardware: Hardware) -> None:
    if supports_cpu_attention(hardware):
        backbone.set_attn_implementation(CPU_ATTENTION)


def compute_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Any:
    """transformers' `eager` attention in chunks: in bf16, the fused CPU kernel has fp32's speed.

    It ignores all `options` except `is_causal`, `scaling`, `position_bias` and `dropout`.
    """
    row_count, head_count, length, width = query.shape
    if mask is None and length > 1 and options.get("is_causal", module.is_causal):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    kv_head_count, bias = key.shape[1], options.get("position_bias")
    # The query heads of one key-value head are stacked, so that keys are never repeated.
    queries = query * (options.get("scaling") or width**-0.5)
    queries = queries.reshape(row_count * kv_head_count, -1, width)
    keys, values = key.flatten(0, 1), value.flatten(0, 1)
    if mask is not None:  # An additive mask is several times faster than `masked_fill`.
        mask = torch.where(mask, value.new_zeros(()), torch.finfo(value.dtype).min)
    # A chunk of heads fits in the CPU cache. With gradients, all scores are retained anyway.
    chunk_size = len(queries)
    if not query.requires_grad:
        chunk_size = max(_MAX_SCORES_PER_CHUNK // (queries.shape[1] * keys.shape[1]), 1)
    outputs = []
    for start in range(0, len(queries), chunk_size):
        chunk = slice(start, start + chunk_size)
        scores = torch.bmm(queries[chunk], keys[chunk].mT)
        indices = torch.arange(start, start + len(scores))
        scores = scores.unflatten(
            1, (-1, length)
        )  # [chunk, query heads per key head, length, keys]
        if bias is not None:
            scores = scores + bias[0].unflatten(0, (kv_head_count, -1))[indices % kv_head_count]
        if mask is not None:
            scores = scores + mask.index_select(0, indices // kv_head_count)
        weights = apply_dropout(scores.softmax(dim=-1).flatten(1, 2), options.get("dropout", 0))
        outputs.append(torch.bmm(weights, values[chunk]))
    output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return output.view(row_count, head_count, length, width).transpose(1, 2).contiguous(), None


AttentionInterface.register(CPU_ATTENTION, compute_attention)
AttentionMaskInterface.register(CPU_ATTENTION, sdpa_mask)


def cast_linear_weights(module: nn.Module, hardware: Hardware) -> None:
    """Cast linear weights to `hardware.dtype` in place. Irreversible; for inference only."""
    for layer in module.modules():
        if type(layer) in _LINEAR_CLASSES:
            layer.to(hardware.dtype)


def memoize_while_frozen[Value](transform: Callable[[Tensor], Value]) -> Callable[[Tensor], Value]:
    """In CPU mixed-precision training, reuse `transform(weight)` until a frozen `weight` changes.

    Autocast caches its casts only for trainable weights, and only within one step.
    """
    results = WeakIdKeyDictionary()

    @wraps(transform)
    def get_result(weight: Tensor) -> Value:
        is_training = torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
        if weight.requires_grad or not (weight.is_cpu and is_training):
            return transform(weight)
        state = weight.data_ptr(), weight._version
        if weight not in results or results[weight][0] != state:
            results[weight] = state, transform(weight)
        return results[weight][1]  # type: ignore[no-any-return]

    return get_result


def cast_to_autocast_dtype(weight: Tensor) -> Tensor:
    device = weight.device.type
    is_enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return weight.to(torch.get_autocast_dtype(device)) if is_enabled else weight


_cast_frozen_weight = memoize_while_frozen(cast_to_autocast_dtype)


def bind_cast_frozen_weights(module: nn.Module) -> Callable[..., Any]:
    """Return a function that calls `module` with memoized casts of its frozen linear weights."""
    weights = {
        f"{name}.weight": _cast_frozen_weight(layer.weight)
        for name, layer in module.named_modules()
        if isinstance(layer, _LINEAR_CLASSES) and not layer.weight.requires_grad
    }
    return lambda **inputs: torch.func.functional_call(module, weights, kwargs=inputs)


class ShortlistHead:
    """An output layer that computes all logits in bf16, and recomputes the highest in fp32.

    The logits are centered as in `packing.center_head`, which changes no probability.
    """

    SHORTLIST_SIZE = 64  # Twice the maximum beam width.

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.mean = weight, weight.mean(dim=0)
        self.bf16_weight = (weight - self.mean).bfloat16()

    def __call__(self, hidden: Tensor) -> Tensor:
        """[sequences, width] in fp32 -> [sequences, vocabulary]"""
        logits = functional.linear(hidden.bfloat16(), self.bf16_weight).float()
        top_ids = logits.topk(min(self.SHORTLIST_SIZE, len(self.weight)), sorted=False).indices
        exact_logits = (self.weight[top_ids] - self.mean) @ hidden[..., None]
        return logits.scatter_(1, top_ids, exact_logits[..., 0])
