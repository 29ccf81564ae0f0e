"""The encoders' plain forward passes, with everything that differs between their architectures."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusevqa.errors import InputError
from fusevqa.models.fusion.tensors import Padded

# The config key for the size of a dual encoder's shared embedding space.
_PROJECTION_SIZE_KEYS = {
    "clip_vision_model": "projection_dim",
    "clip_text_model": "projection_dim",
    "siglip_text_model": "projection_size",
}


class ImageFeatures(NamedTuple):
    vectors: Tensor
    """[images, embedding size]"""
    tokens: Tensor
    """[images, grid * grid, token width] The image tokens, in row-major order."""


class QuestionFeatures(NamedTuple):
    vectors: Tensor
    """[questions, embedding size]"""
    tokens: Padded
    """[questions, max length, token width] The text tokens."""


def encode_images(
    vision: Callable[..., Any], config: Any, processor: Any, pixels: Tensor, grid: int | None
) -> ImageFeatures:
    """Encode uint8 `pixels`, and average-pool the patches to `grid` x `grid` tokens.

    `grid=0` returns no tokens. `grid=None` returns the input of a dual encoder's attention pooling.
    """
    values = normalize_pixels(processor, pixels)
    last_layer_inputs: list[Tensor] = []
    with ExitStack() as hooks:
        if grid is None and config.model_type == "clip_vision_model":
            # `output_hidden_states` would leave a permanent hook on every layer.
            layer = vision.vision_model.encoder.layers[-1]  # type: ignore[attr-defined]
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda _, args: last_layer_inputs.append(args[0]))
            )
        output = vision(pixel_values=values, interpolate_pos_encoding=True)
    tokens = last_layer_inputs[0] if last_layer_inputs else output.last_hidden_state
    match config.model_type:
        case "clip_vision_model":
            vectors = output.image_embeds
        case "siglip_vision_model":
            vectors = output.pooler_output
        case _:
            vectors = tokens[:, 0]
    if grid is not None:
        patch_counts = [side // config.patch_size for side in pixels.shape[2:]]
        tokens = pool_patches(tokens, patch_counts, grid)
    return ImageFeatures(vectors.float(), tokens.float())


def normalize_pixels(processor: Any, pixels: Tensor) -> Tensor:
    values: Tensor = pixels.float() * (processor.rescale_factor if processor.do_rescale else 1)
    if not processor.do_normalize:
        return values
    statistics = torch.tensor([processor.image_mean, processor.image_std])
    mean, std = statistics.to(values.device, non_blocking=True).view(2, -1, 1, 1)
    return values.sub(mean).div(std)


def pool_patches(tokens: Tensor, patch_counts: list[int], grid: int) -> Tensor:
    """Average-pool by a matrix product: adaptive pooling has no deterministic CUDA gradient."""
    if grid == 0:
        return tokens.new_empty(len(tokens), 0, tokens.shape[2])
    identities = (torch.eye(count, device=tokens.device) for count in patch_counts)
    weights = torch.kron(*(functional.adaptive_avg_pool1d(eye, grid) for eye in identities))
    return weights.T @ tokens[:, -len(weights) :]  # Class tokens precede the patches.


def encode_padded_questions(
    text: Callable[..., Any], config: Any, token_ids: Padded
) -> QuestionFeatures:
    mask = token_ids.mask
    attention_mask = None if get_fixed_length(config) else mask.long()
    output = text(input_ids=token_ids.values, attention_mask=attention_mask)
    tokens = output.last_hidden_state.float() * mask[..., None]
    match config.model_type:
        case "clip_text_model":
            vectors = output.text_embeds
        case "siglip_text_model":
            vectors = output.pooler_output
        case _:
            vectors = tokens.sum(dim=1) / mask.sum(dim=1, keepdim=True)
    lengths = token_ids.lengths
    return QuestionFeatures(vectors.float(), Padded(tokens[:, : lengths.max()], lengths))


def add_word_embeddings(text: nn.Module, token_ids: Padded, vectors: Tensor) -> Tensor:
    """The last layer blurs which words a question has, which the input embeddings preserve."""
    embedding = next(layer for layer in text.modules() if isinstance(layer, nn.Embedding))
    words, width = embedding(token_ids.values) * token_ids.mask[..., None], vectors.shape[1:]
    if words.shape[2:] != width:
        raise InputError(
            "The text encoder's input and output embeddings differ in size. Set "
            "--model.fusion.word_embeddings false."
        )
    return functional.layer_norm(vectors, width) + functional.layer_norm(words.sum(dim=1), width)


def get_embedding_size(config: Any) -> int:
    return int(getattr(config, _PROJECTION_SIZE_KEYS.get(config.model_type, "hidden_size")))


def get_pooling_layer_names(config: Any) -> set[str]:
    """Return the layers of a vision encoder that only `ImageFeatures.vectors` depends on."""
    is_clip = config.model_type == "clip_vision_model"
    return {"post_layernorm", "visual_projection"} if is_clip else {"head"}


def get_position_offset(config: Any) -> int:
    return config.pad_token_id + 1 if config.model_type == "roberta" else 0


def get_max_question_length(config: Any) -> int:
    return int(config.max_position_embeddings) - get_position_offset(config)


def get_fixed_length(config: Any) -> int:
    """Nonzero for SigLIP, which attends to its padding and pools the last position."""
    return get_max_question_length(config) if config.model_type == "siglip_text_model" else 0
