"""Packs short sequences side by side into rows, so that a transformer computes almost no padding.

A block-diagonal mask separates the sequences. Rows are short, since attention is quadratic in their
width. Sequences with a common prefix share one copy of it:

    | image A | question | question | image B | question | padding |

A slot is an index into the flattened rows.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fusevqa.models.execution.cpu_kernels import cast_to_autocast_dtype, memoize_while_frozen
from fusevqa.models.fusion import encoders
from fusevqa.models.fusion.encoders import QuestionFeatures
from fusevqa.models.fusion.tensors import (
    Padded,
    Prefix,
    compute_offsets,
    compute_position_ids,
    copy_to_device,
)

ROW_WIDTH_MULTIPLE = 32
# A decoder row has this many times the length of the shared prefix, and at least the minimum width.
_ROW_WIDTH_PER_SHARED_TOKEN, _MIN_DECODER_ROW_WIDTH = 4, 128


class Packed(NamedTuple):
    positions: Tensor
    """[rows, width] Each token's position id, counted from the start of its shared prefix."""
    end_columns: Tensor
    """[rows, width] The column after the last token that may attend to each token."""
    slots: Tensor
    """[all tokens] The slot of each token, in sequence order."""
    offsets: Tensor
    """[sequences] The index of each sequence's first token in `slots`."""
    last_slots: Tensor
    """[sequences] The slot of each sequence's last token."""
    shared_slots: Tensor
    """[all shared tokens] The slots of the shared prefixes."""

    def to(self, device: torch.device) -> "Packed":
        return Packed(*(copy_to_device(tensor.numpy(), device) for tensor in self))

    def select_slots(self, mask: np.ndarray) -> Tensor:
        """Return the slots of the tokens where `mask`, of shape [all tokens], is True."""
        return self.slots.index_select(0, copy_to_device(np.flatnonzero(mask), self.slots.device))

    def scatter_to_rows(self, values: Tensor, slots: Tensor) -> Tensor:
        """Return [rows, width], with `values` at `slots` and 0 elsewhere."""
        rows = values.new_zeros(self.positions.numel()).index_copy(0, slots, values)
        return rows.view_as(self.positions)

    def embed_rows(self, decoder: Any, token_ids: Tensor, slots: Tensor, prefix: Tensor) -> Tensor:
        """Embed `token_ids`, and overwrite `slots` with `prefix`: [rows, width, decoder width]."""
        embeddings: Tensor = decoder.get_input_embeddings()(token_ids.flatten())
        return embeddings.index_copy(0, slots, prefix).view(*self.positions.shape, -1)

    def build_attention_mask(self, *, causal: bool) -> Tensor:
        """Return [rows, 1, width, width]; True allows attention. Shared prefixes need `causal`."""
        ends = self.end_columns[:, None, None, :]
        if not causal:
            return ends == ends.mT
        return (torch.arange(ends.shape[-1], device=ends.device)[:, None] < ends).tril()


def pack(
    lengths: np.ndarray,
    prefix_indices: Sequence[int] = (),
    prefix_length: int | Sequence[int] = 0,
    max_width: int = sys.maxsize,
) -> Packed:
    """Lay out sequences of `lengths` in rows.

    With a `prefix_length` (one for all prefixes, or one each), `prefix_indices` gives each
    sequence's shared prefix. `max_width` is for models that reject rows beyond their positions.
    """
    # A group is a shared prefix with its sequences. It is contiguous within one row.
    groups = np.array(prefix_indices) if prefix_length else np.arange(len(lengths))
    unshared_sizes = np.bincount(groups, lengths).astype(np.int64)
    prefix_lengths = np.broadcast_to(prefix_length, unshared_sizes.shape)
    group_sizes = prefix_lengths + unshared_sizes
    width = min(_round_up_width(int(group_sizes.max())), max_width)
    group_slots, row_count = _assign_rows(group_sizes.tolist(), width)

    group_order = np.argsort(groups, kind="stable")
    first_slots = (group_slots + prefix_lengths - compute_offsets(unshared_sizes))[groups]
    first_slots[group_order] += compute_offsets(lengths[group_order])
    own_positions, shared_positions = map(compute_position_ids, (lengths, prefix_lengths))
    slots = np.repeat(first_slots, lengths) + own_positions
    shared_slots = np.repeat(group_slots, prefix_lengths) + shared_positions

    positions = np.zeros(row_count * width, dtype=np.int64)
    positions[slots] = np.repeat(prefix_lengths[groups], lengths) + own_positions
    positions[shared_slots] = shared_positions
    end_columns = np.arange(row_count * width) % width + 1  # Padding attends to itself: no NaN.
    end_columns[slots] = np.repeat(first_slots % width + lengths, lengths)
    end_columns[shared_slots] = np.repeat(group_slots % width + group_sizes, prefix_lengths)
    grids = positions.reshape(row_count, width), end_columns.reshape(row_count, width)
    indices = slots, compute_offsets(lengths), first_slots + lengths - 1, shared_slots
    return Packed(*map(torch.from_numpy, (*grids, *indices)))


def _round_up_width(length: int) -> int:
    return math.ceil(length / ROW_WIDTH_MULTIPLE) * ROW_WIDTH_MULTIPLE


def _assign_rows(sizes: list[int], width: int) -> tuple[np.ndarray, int]:
    """Bin-pack `sizes`, and return the first slot of each and the row count.

    A row takes the largest item that fits, unless that would leave a gap too small for any item.
    """
    pending: dict[int, list[int]] = {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        pending.setdefault(sizes[index], []).append(index)
    first_slots, row_count, free = [0] * len(sizes), 0, 0
    while pending:
        min_size = min(pending)
        if free < min_size:
            row_count, free = row_count + 1, width
        candidates = [size for size in pending if size <= free]
        size = next((size for size in candidates if not 0 < free - size < min_size), candidates[0])
        first_slots[pending[size].pop()] = row_count * width - free
        free -= size
        if not pending[size]:
            del pending[size]
    return np.array(first_slots), row_count


# The text encoder


def encode_packed_questions(
    text: Any, run: Callable[..., Any], token_ids: Padded, max_tokens: int
) -> QuestionFeatures:
    """Equivalent to `encoders.encode_padded_questions`. `run` is `text` or its CUDA graphs."""
    config, lengths, device = text.config, token_ids.lengths, token_ids.values.device
    sequences = token_ids
    if encoders.get_fixed_length(config):
        sequences = Padded.from_dense(token_ids.values)
    max_width = max(max_tokens, int(sequences.lengths.max()))
    packed = pack(sequences.lengths, max_width=max_width).to(device)
    hidden = run(
        input_ids=packed.scatter_to_rows(sequences.unpadded(), packed.slots),
        position_ids=packed.positions + encoders.get_position_offset(config),
        attention_mask=packed.build_attention_mask(causal=config.model_type == "clip_text_model"),
    ).last_hidden_state.flatten(0, 1)
    match config.model_type:
        case "clip_text_model":
            vectors = text.text_projection(hidden.index_select(0, packed.last_slots))
        case "siglip_text_model":
            vectors = text.head(hidden.index_select(0, packed.last_slots))
        case _:  # Mean pooling.
            vectors = functional.embedding_bag(packed.slots, hidden.float(), packed.offsets)
    is_text = compute_position_ids(sequences.lengths) < np.repeat(lengths, sequences.lengths)
    tokens = hidden.index_select(0, packed.select_slots(is_text))
    return QuestionFeatures(vectors.float(), Padded.from_flat(tokens.float(), lengths))


# The decoder


class DecoderRows(NamedTuple):
    packed: Packed
    embeddings: Tensor
    """[rows, width, decoder width]"""
    logit_slots: Tensor
    """[all answer tokens] The slots whose output predicts an answer token."""


def compute_packed_logits(
    decoder: Any, run: Callable[..., Any], prefix: Prefix, answers: Padded
) -> Tensor:
    """Equivalent to `FusionModel.compute_padded_logits`. `run` stands for `decoder.base_model`."""
    rows = pack_decoder_rows(decoder, prefix, answers)
    hidden = run_decoder(run, rows.packed, rows.embeddings).index_select(0, rows.logit_slots)
    head = decoder.lm_head
    if type(head) is not nn.Linear or head.bias is not None:
        return call_in_fp32(head, hidden)
    centered_weight, mean_weight = center_head(head.weight)
    centered_logits = functional.linear(hidden, centered_weight)[:, : len(head.weight)]
    return centered_logits.float() + (hidden.float() * mean_weight).sum(dim=1, keepdim=True)


def pack_decoder_rows(decoder: Any, prefix: Prefix, answers: Padded | None = None) -> DecoderRows:
    """Each sequence is a question's `prefix.own`, then its answer without the last token."""
    own, device = prefix.own, prefix.own.values.device
    answer_inputs = Padded(answers.values, answers.lengths - 1) if answers else None
    lengths = own.lengths + (answer_inputs.lengths if answer_inputs else 0)
    assert prefix.photo_of_question is not None
    groups, group_images = _assign_groups(prefix.photo_of_question, lengths, prefix.shared_length)
    packed = pack(lengths, groups, prefix.shared_length).to(device)
    # Each token's position in its answer, which is negative within the prefix.
    answer_positions = compute_position_ids(lengths) - np.repeat(own.lengths, lengths)
    prefix_slots, prefix_tokens = packed.select_slots(answer_positions < 0), own.unpadded()
    if prefix.shared is not None:
        shared = prefix.shared.index_select(0, copy_to_device(np.array(group_images), device))
        prefix_slots = torch.cat([packed.shared_slots, prefix_slots])
        prefix_tokens = torch.cat([shared.flatten(0, 1), prefix_tokens])
    token_ids = torch.zeros_like(packed.positions)
    if answer_inputs:
        answer_slots = packed.select_slots(answer_positions >= 0)
        token_ids = packed.scatter_to_rows(answer_inputs.unpadded(), answer_slots)
    embeddings = packed.embed_rows(decoder, token_ids, prefix_slots, prefix_tokens)
    return DecoderRows(packed, embeddings, packed.select_slots(answer_positions >= -1))


def run_decoder(
    base_model: Callable[..., Any],
    packed: Packed,
    embeddings: Tensor,
    kv_cache: Any = None,
    **inputs: Any,
) -> Tensor:
    """Return the hidden state of every slot. `inputs` add to or override the model's arguments."""
    hidden: Tensor = base_model(
        inputs_embeds=embeddings,
        attention_mask=packed.build_attention_mask(causal=True),
        past_key_values=kv_cache,
        use_cache=kv_cache is not None,
        **{"position_ids": packed.positions} | inputs,
    ).last_hidden_state
    return hidden.flatten(0, 1)


@memoize_while_frozen
def center_head(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output embeddings minus their mean, in the autocast dtype, and that mean.

    GPT-2's logits are near -100, where bf16's step is 0.5. Centered, they are near 0.
    """
    mean = weight.detach().mean(dim=0)
    centered = cast_to_autocast_dtype(weight - mean)
    if centered.is_cuda:  # Tensor cores need a multiple of 8, and GPT-2 has 50,257 tokens.
        centered = functional.pad(centered, (0, 0, 0, -len(weight) % 8))
    return centered, mean


def call_in_fp32(head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):  # In bf16, close logits would tie.
        return head(hidden.float())


def _assign_groups(
    photo_of_question: np.ndarray, lengths: np.ndarray, shared_length: int
) -> tuple[list[int], list[int]]:
    """Return each question's group, which shares a copy of the prefix, and each group's image.

    All rows have the width of the largest group, so an image with many questions gets several.
    """
    width = _round_up_width(_ROW_WIDTH_PER_SHARED_TOKEN * shared_length)
    capacity = max(width, _MIN_DECODER_ROW_WIDTH) - shared_length
    groups: list[int] = []
    group_images: list[int] = []
    open_groups: dict[int, tuple[int, int]] = {}  # By image: its last group and that group's size.
    for image, length in zip(photo_of_question.tolist(), lengths.tolist(), strict=True):
        group, size = open_groups.get(image, (-1, capacity))
        if size + length > capacity:
            group, size = len(group_images), 0
            group_images.append(image)
        open_groups[image] = group, size + length
        groups.append(group)
    return groups, group_images
