"""Question-guided attention pooling in a dual encoder's vision tower. It has no parameters.

The tower pools its patches by attention into an embedding that is comparable with text embeddings.
A single patch passed through that pooling lands in the same space, so its cosine similarity with
the question measures its relevance. These similarities form the question's relevance map.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusevqa.errors import InputError
from fusevqa.models.fusion.encoders import ImageFeatures
from fusevqa.models.fusion.tensors import Padded

_RELEVANCE_WEIGHT = 2.0


class Grounding(NamedTuple):
    vectors: Tensor
    """[images, width] The vision tower's global embeddings."""
    attended: Tensor
    """[questions, 2, width] Pooled with attention plus relevance, and with relevance alone."""
    maps: Tensor
    """[questions, patches] The relevance maps, in row-major order."""
    patches: Tensor
    """[images, patches, width] L2-normalized. Empty unless `model.fusion.patch_scores` is set."""
    questions: Tensor
    """[questions, width] The text tower's embeddings."""
    token_ids: Padded
    """The text tower's input."""

    def stack_views(self, photo_of_question: Tensor) -> Tensor:
        """Return [questions, 3, width]: the global image embedding, then the attended ones."""
        global_embeddings = self.vectors.index_select(0, photo_of_question)
        return torch.cat([global_embeddings[:, None], self.attended], dim=1)

    def stack_pairs(self, photo_of_question: Tensor) -> Tensor:
        """Return [questions, 2, width]: the global image embedding and the question embedding."""
        return torch.stack([self.vectors.index_select(0, photo_of_question), self.questions], dim=1)


class _AttentionPooling(NamedTuple):
    """A vision tower's last attention layer, from its single query to the tokens."""

    query: Tensor
    """[images or 1, 1, width]"""
    keys: Tensor
    values: Tensor
    """[images, tokens, width]"""
    head_count: int
    project: Callable[[Tensor, Tensor], Tensor]
    """(attended values [rows, n, width], each row's image index) -> [rows, n, embedding size]"""
    class_token_count: int = 0


def pool_by_relevance(
    vision: Any, images: ImageFeatures, queries: Tensor, photo_of_question: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `attended`, `maps` and `patches` of a `Grounding`.

    `queries` is [questions, width]: the centered, normalized question embeddings.
    """
    try:
        is_clip = vision.config.model_type == "clip_vision_model"
        pooling = (_get_clip_pooling if is_clip else _get_siglip_pooling)(vision, images.tokens)
    except AttributeError as error:
        raise InputError(
            f"Grounding accesses the vision tower's pooling layers by name, but {error}. Leave "
            "the tower and its pooling unwrapped, or override the model's `ground`."
        ) from error
    image_indices = torch.arange(len(images.vectors), device=queries.device)
    patches = pooling.project(pooling.values[:, pooling.class_token_count :], image_indices)
    patches = functional.normalize(patches.float(), dim=-1)
    maps = (patches.index_select(0, photo_of_question) @ queries[..., None])[..., 0].float()

    query, keys, values = (
        tensor.unflatten(-1, (pooling.head_count, -1)).transpose(1, 2) for tensor in pooling[:3]
    )
    logits = (query @ keys.mT * keys.shape[-1] ** -0.5).index_select(0, photo_of_question)
    bias = _RELEVANCE_WEIGHT * functional.layer_norm(maps, maps.shape[1:], eps=1e-8)[:, None, None]
    bias = functional.pad(bias, (pooling.class_token_count, 0)).expand_as(logits)
    weights = torch.cat([logits + bias, bias], dim=2).softmax(-1)  # [questions, heads, 2, tokens]
    attended = (weights @ values.index_select(0, photo_of_question)).transpose(1, 2).flatten(2)
    return pooling.project(attended, photo_of_question).float(), maps, patches


def _get_siglip_pooling(vision: Any, tokens: Tensor) -> _AttentionPooling:
    head, attention = vision.head, vision.head.attention
    layers = zip(attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True)
    query, keys, values = (
        functional.linear(inputs, *layer)
        for inputs, layer in zip((head.probe, tokens, tokens), layers, strict=True)
    )

    def project(attended: Tensor, _: Tensor) -> Tensor:
        hidden: Tensor = attention.out_proj(attended)
        return hidden + head.mlp(head.layernorm(hidden))  # type: ignore[no-any-return]

    return _AttentionPooling(query, keys, values, attention.num_heads, project)


def _get_clip_pooling(vision: Any, tokens: Tensor) -> _AttentionPooling:
    """CLIP has no pooling head. Its class token is the query in the last encoder layer."""
    layer = vision.vision_model.encoder.layers[-1]
    attention, normalized = layer.self_attn, layer.layer_norm1(tokens)

    def project(attended: Tensor, image_indices: Tensor) -> Tensor:
        hidden = tokens[:, :1].index_select(0, image_indices) + attention.out_proj(attended)
        hidden = hidden + layer.mlp(layer.layer_norm2(hidden))
        embeddings: Tensor = vision.visual_projection(vision.vision_model.post_layernorm(hidden))
        return embeddings

    query = attention.q_proj(normalized[:, :1])
    keys, values = attention.k_proj(normalized), attention.v_proj(normalized)
    return _AttentionPooling(query, keys, values, attention.num_heads, project, class_token_count=1)
