"""Encoder passes whose last layer computes only the one position that is pooled."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutput


class ClassTokenViT(nn.Module):
    """Runs a `ViTModel`, and returns a `last_hidden_state` of only the class token."""

    def __init__(self, vit: Any) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, pixel_values: Tensor, interpolate_pos_encoding: bool) -> Any:
        vit = self.vit
        *layers, last = vit.layers
        hidden = vit.embeddings(pixel_values, interpolate_pos_encoding=interpolate_pos_encoding)
        for layer in layers:
            hidden = layer(hidden, None)
        attention = last.attention
        dropout = attention.attention_dropout if attention.training else 0
        attended = _attend_from_position(0, attention, last.layernorm_before(hidden), dropout)
        hidden = hidden[:, :1] + last.dropout(attention.o_proj(attended))
        hidden = hidden + last.dropout(last.mlp(last.layernorm_after(hidden)))
        return BaseModelOutput(last_hidden_state=vit.layernorm(hidden))


def embed_siglip_texts(tower: Any, token_ids: Tensor) -> Tensor:
    """[texts, fixed length] -> [texts, width], for eval mode. Duplicates are encoded once."""
    unique_ids, inverse_indices = token_ids.unique(dim=0, return_inverse=True)
    *layers, last = tower.encoder.layers
    hidden = tower.embeddings(unique_ids)
    for layer in layers:
        hidden = layer(hidden, None)
    attended = _attend_from_position(-1, last.self_attn, last.layer_norm1(hidden))
    hidden = hidden[:, -1:] + last.self_attn.out_proj(attended)
    hidden = hidden + last.mlp(last.layer_norm2(hidden))
    embeddings: Tensor = tower.head(tower.final_layer_norm(hidden[:, 0]))
    return embeddings.float()[inverse_indices]


def _attend_from_position(
    position: int, attention: Any, hidden: Tensor, dropout: float = 0
) -> Tensor:
    """[sequences, tokens, width] -> [sequences, 1, width], before the output projection."""
    query, key, value = (
        projection.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
        for projection in (
            attention.q_proj(hidden[:, position, None]),
            attention.k_proj(hidden),
            attention.v_proj(hidden),
        )
    )
    attended = functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
    return attended.transpose(1, 2).flatten(2)
