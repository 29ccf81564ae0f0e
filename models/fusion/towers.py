"""Cached embeddings from a standalone CLIP or SigLIP tower, such as a teacher's."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import batched
from typing import Any

from torch import Tensor

from fusevqa.data.images import IMAGE_DECODING_CODE, ImageRef
from fusevqa.data.loader import TEXT_ENCODER_BATCH_SIZES
from fusevqa.devices.hardware import Hardware
from fusevqa.models.execution import packing, pooled_encoders
from fusevqa.models.execution.feature_cache import FeatureCache, TokenizedText, pad_texts
from fusevqa.models.fusion import encoders
from fusevqa.models.fusion.backbones import get_config_values
from fusevqa.models.fusion.preprocessing import ImagePreprocessor, QuestionPreprocessor
from fusevqa.models.fusion.tensors import Padded


def embed_images(
    images: Sequence[ImageRef],
    load_tower: Callable[[], Any],
    config: Any,
    preprocessor: ImagePreprocessor,
    hardware: Hardware,
    identity: object,
) -> Tensor:
    """Return [images, embedding size]. `identity` must identify the tower's weights.

    `load_tower` returns the tower on its device, and is called only if an image is not cached.
    """
    load_tower = cache(load_tower)

    def encode(pixels: Tensor) -> Iterable[Sequence[Tensor]]:
        features = encoders.encode_images(load_tower(), config, preprocessor.processor, pixels, 0)
        return zip(features.vectors.cpu())

    feature_cache = FeatureCache(
        hardware,
        [[encoders.get_embedding_size(config)]],
        code=[*IMAGE_DECODING_CODE, ImagePreprocessor, encoders],
        config=get_config_values(config),
        identity=identity,
        images=preprocessor.get_settings(),
    )
    make_batches = partial(batched, n=preprocessor.get_batch_size(hardware))
    feature_cache.fill(images, make_batches, preprocessor, encode, "images")
    return feature_cache.read(images)[0]


def embed_texts(
    texts: Sequence[str],
    load_tower: Callable[[], Any],
    config: Any,
    preprocessor: QuestionPreprocessor,
    hardware: Hardware,
    identity: object,
) -> Tensor:
    """The text counterpart of `embed_images`."""
    load_tower = cache(load_tower)

    def encode(token_ids: Padded) -> Iterable[Sequence[Tensor]]:
        tower = load_tower()
        if not hardware.fast_paths:
            vectors = encoders.encode_padded_questions(tower, config, token_ids).vectors
        elif preprocessor.fixed_length:
            vectors = pooled_encoders.embed_siglip_texts(tower, token_ids.values)
        else:
            max_tokens = preprocessor.max_tokens
            vectors = packing.encode_packed_questions(tower, tower, token_ids, max_tokens).vectors
        return zip(vectors.cpu())

    feature_cache = FeatureCache(
        hardware,
        [[encoders.get_embedding_size(config)]],
        code=[encoders, packing, pooled_encoders],
        config=get_config_values(config),
        identity=identity,
        padding=preprocessor.tokenizer.pad_token_id,
    )
    items = list(map(TokenizedText, preprocessor.tokenize(texts)))
    make_batches = partial(batched, n=TEXT_ENCODER_BATCH_SIZES[hardware.device.type])
    feature_cache.fill(items, make_batches, partial(pad_texts, preprocessor), encode, "texts")
    return feature_cache.read(items)[0]
