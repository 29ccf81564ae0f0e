"""Computes the prefix of a VLM's prompt, through the last image token, once per image.

All prompts about an image share the prefix's embeddings. With a supported decoder, they are packed
behind a single copy of the prefix and share its key-value cache as well.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fusevqa.data.cache import DiskCache
from fusevqa.data.images import ImageRef
from fusevqa.models.execution.kv_cache import SharedKvCache
from fusevqa.models.execution.packing import Packed, pack
from fusevqa.models.fusion.tensors import Padded, copy_to_device

MAX_CACHED_PREFIX_BYTES = 2**19  # The prefixes of tiled images are larger, and would fill a disk.


class ImagePrefix(NamedTuple):
    embeddings: Tensor
    """[tokens, hidden_size]"""
    position_ids: Tensor | None = None
    """[tokens, 3]. Qwen-VL's time, row and column positions (M-RoPE)."""
    deepstack: Tensor | None = None
    """[tokens, layers, hidden_size]. Qwen3-VL adds these after each of its first layers."""


class PrefixedPrompt(NamedTuple):
    image: ImageRef
    prefix: ImagePrefix
    suffix_ids: list[int]


def compute_prefixes(model: Any, inputs: Any) -> Iterator[ImagePrefix]:
    """Run the vision tower on the processor's `inputs`, and yield one prefix per image."""
    input_ids = inputs.pop("input_ids", None)
    attention_mask = inputs.pop("attention_mask", None)
    token_type_ids = inputs.pop("mm_token_type_ids", None)
    features = model.get_image_features(**inputs)
    if input_ids is None:
        yield from map(ImagePrefix, features.pooler_output)
        return
    is_image_token = input_ids == model.config.image_token_id
    embeddings = model.get_input_embeddings()(input_ids)
    embeddings[is_image_token] = torch.cat(list(features.pooler_output))
    position_ids = deepstack = None
    if (grid_sizes := inputs.get("image_grid_thw")) is not None:
        rope_index, _ = model.model.get_rope_index(
            input_ids, token_type_ids, grid_sizes, attention_mask=attention_mask
        )
        position_ids = rope_index.permute(1, 2, 0)
    if layer_features := features.get("deepstack_features"):
        shape = (*input_ids.shape, len(layer_features), embeddings.shape[-1])
        deepstack = embeddings.new_zeros(shape)
        deepstack[is_image_token] = torch.stack(list(map(torch.cat, layer_features)), dim=1)
    for row, mask in enumerate(attention_mask.bool()):
        yield ImagePrefix(
            embeddings[row, mask],
            None if position_ids is None else position_ids[row, mask],
            None if deepstack is None else deepstack[row, mask],
        )


def iter_cached_prefixes(
    cache: DiskCache,
    images: Sequence[ImageRef],
    compute: Callable[[Sequence[ImageRef]], Iterator[ImagePrefix]],
) -> Iterator[ImagePrefix]:
    """Yield each image's prefix from `cache` or from `compute`, and store the small new ones."""
    missing_images = [image for image in images if image.digest not in cache]
    computed_prefixes = compute(missing_images)
    new_entries = {}
    for image in images:
        if image not in missing_images:
            yield ImagePrefix(**safetensors.torch.load(cache[image]))
            continue
        prefix = next(computed_prefixes)
        tensors = {name: tensor for name, tensor in prefix._asdict().items() if tensor is not None}
        if sum(tensor.nbytes for tensor in tensors.values()) <= MAX_CACHED_PREFIX_BYTES:
            new_entries[image.digest] = safetensors.torch.save(
                {name: tensor.contiguous() for name, tensor in tensors.items()}
            )
        yield prefix
    cache.add(new_entries)


def prefill_cache(decoder: Any, prompts: Sequence[PrefixedPrompt]) -> SharedKvCache:
    """Run `decoder` on packed rows that hold each image's prefix once, followed by its suffixes."""
    prefixes_by_image = {prompt.image: prompt.prefix for prompt in prompts}
    indices_by_image = {image: index for index, image in enumerate(prefixes_by_image)}
    prefixes = list(prefixes_by_image.values())
    prefix_indices = [indices_by_image[prompt.image] for prompt in prompts]
    prefix_lengths = [len(prefix.embeddings) for prefix in prefixes]
    prefix_embeddings = torch.cat([prefix.embeddings for prefix in prefixes])
    device = prefix_embeddings.device

    suffixes = Padded.from_token_ids([prompt.suffix_ids for prompt in prompts])
    packed = pack(suffixes.lengths, prefix_indices, prefix_lengths).to(device)
    token_ids = packed.scatter_to_rows(suffixes.unpadded().to(device), packed.slots)
    embeddings = packed.embed_rows(decoder, token_ids, packed.shared_slots, prefix_embeddings)
    token_prefix_indices = copy_to_device(np.repeat(prefix_indices, suffixes.lengths), device)
    packed, position_kwargs = _apply_multimodal_positions(packed, prefixes, token_prefix_indices)
    deepstack_kwargs = _build_deepstack_kwargs(packed, prefixes)
    return SharedKvCache(decoder, packed, embeddings, **position_kwargs, **deepstack_kwargs)


def pad_prompts(decoder: Any, prompts: Sequence[PrefixedPrompt]) -> dict[str, Tensor]:
    """Build inputs for `decoder.generate`, with a copy of the prefix in every row."""
    embed_tokens = decoder.get_input_embeddings()
    rows = [
        torch.cat([prefix.embeddings, embed_tokens(torch.tensor(ids, device=decoder.device))])
        for _, prefix, ids in prompts
    ]
    masks = [row.new_ones(len(row), dtype=torch.long) for row in rows]
    return {
        "inputs_embeds": pad_sequence(rows, batch_first=True, padding_side="left"),
        "attention_mask": pad_sequence(masks, batch_first=True, padding_side="left"),
    }


def _apply_multimodal_positions(
    packed: Packed, prefixes: Sequence[ImagePrefix], token_prefix_indices: Tensor
) -> tuple[Packed, dict[str, Tensor]]:
    """Return `packed` with Qwen-VL's suffix positions, and the decoder's 3D `position_ids`.

    With M-RoPE, an image spans only as many positions as its longer side has tokens, so the suffix
    starts at a lower position than its index. `token_prefix_indices` is [suffix tokens].
    """
    prefix_axes = [prefix.position_ids for prefix in prefixes if prefix.position_ids is not None]
    if not prefix_axes:
        return packed, {}
    offsets = torch.stack([axes.max() + 1 - len(axes) for axes in prefix_axes])
    shifted = packed.positions.flatten().index_add(0, packed.slots, offsets[token_prefix_indices])
    position_ids = shifted.repeat(3, 1).index_copy(1, packed.shared_slots, torch.cat(prefix_axes).T)
    shape = packed.positions.shape
    decoder_kwargs = {"position_ids": position_ids.view(3, *shape)}
    return packed._replace(positions=shifted.view(shape)), decoder_kwargs


def _build_deepstack_kwargs(packed: Packed, prefixes: Sequence[ImagePrefix]) -> dict[str, Any]:
    features = [prefix.deepstack for prefix in prefixes if prefix.deepstack is not None]
    if not features:
        return {}
    slots = packed.shared_slots
    is_prefix = packed.scatter_to_rows(torch.ones_like(slots), slots).bool()
    row_major_features = torch.cat(features)[slots.argsort()]
    return {"visual_pos_masks": is_prefix, "deepstack_visual_embeds": row_major_features.unbind(1)}
