"""A decoder's key-value cache over packed rows, which the sequences of a row share."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache, DynamicLayer

from fusevqa.models.execution.packing import Packed, run_decoder


class SharedKvCache:
    """Each sequence stays in its prompt's row, and reads that row through its own attention mask.

    The keys and values of a shared prefix or a beam are therefore never copied.
    """

    def __init__(self, decoder: Any, packed: Packed, embeddings: Tensor, **inputs: Any) -> None:
        self.decoder, self.cache = decoder, Cache(layer_class_to_replicate=_PreallocatedLayer)
        self.row_count, width = packed.positions.shape
        hidden = run_decoder(decoder.base_model, packed, embeddings, self.cache, **inputs)
        self.hidden = hidden[packed.last_slots]
        self.rows = packed.last_slots // width
        self.positions = packed.positions.flatten()[packed.last_slots]
        self.masks = packed.build_attention_mask(causal=True).flatten(0, 2)[packed.last_slots]

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """Replace the active sequences by `parents`, each followed by its token."""
        self.rows, self.positions = self.rows[parents], self.positions[parents] + 1
        columns = functional.one_hot(self.rows).cumsum(0).gather(1, self.rows[:, None])[:, 0] - 1
        self_attention_mask = functional.one_hot(columns).bool()  # [sequences, new columns]
        self.masks = torch.cat([self.masks[parents], self_attention_mask], dim=1)
        width = self_attention_mask.shape[1]

        def scatter_to_rows(values: Tensor, fill_value: int) -> Tensor:
            grid = values.new_full((self.row_count, width, *values.shape[1:]), fill_value)
            grid[self.rows, columns] = values
            return grid

        self.hidden = self.decoder.base_model(
            input_ids=scatter_to_rows(tokens, 0),
            position_ids=scatter_to_rows(self.positions, 0),
            attention_mask=scatter_to_rows(self.masks, True)[:, None],
            past_key_values=self.cache,
            use_cache=True,
        ).last_hidden_state[self.rows, columns]


class _PreallocatedLayer(DynamicLayer):  # type: ignore[misc]
    """Grows geometrically, where `DynamicLayer` copies all keys and values at every step."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if not start:
            self.lazy_initialization(keys, values)
        if not start or end > self._storage.shape[3]:
            storage = keys.new_empty(2, *keys.shape[:2], end + end // 4, keys.shape[3])
            if start:
                storage[..., :start, :] = self._storage[..., :start, :]
            self._storage: Tensor = storage  # [keys and values, rows, heads, columns, head width]
        self.keys, self.values = self._storage[..., :end, :]
        self.keys[:, :, start:], self.values[:, :, start:] = keys, values
        return self.keys, self.values
