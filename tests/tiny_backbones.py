"""Tiny random instances of the real classes, saved in the hub format."""

import torch
import transformers

from fusevqa.models.fusion.random_backbones import build_byte_tokenizer

_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
_VISION = {**_LAYERS, "hidden_size": 24, "image_size": 32, "patch_size": 8}
_TEXT = {**_LAYERS, "hidden_size": 24, "vocab_size": 258, "bos_token_id": 1, "eos_token_id": 0}
_SQUARE = {"height": 32, "width": 32}
_CROPPED = {"size": {"shortest_edge": 36}, "crop_size": _SQUARE}
_IMAGE_PROCESSORS = {
    "vit": ("ViT", {"size": _SQUARE}),
    "deit": ("DeiT", {"size": {"height": 36, "width": 36}, "crop_size": _SQUARE}),
    "dinov2": ("Bit", _CROPPED),
    "clip": ("CLIP", _CROPPED),
    "siglip": ("Siglip", {"size": _SQUARE}),
}


def save_tiny_backbone(parent_directory, model_type):
    torch.manual_seed(0)
    directory, settings = (
        parent_directory / model_type,
        _VISION if model_type in _IMAGE_PROCESSORS else _TEXT,
    )
    if model_type in ("clip", "siglip"):
        text = _TEXT | {"max_position_embeddings": 48, "pad_token_id": 0}
        settings = {"vision_config": _VISION, "text_config": text}
        settings |= {"projection_dim": 16} if model_type == "clip" else {}
    if model_type == "roberta":  # Its position ids skip padding, which needs its own token.
        settings = settings | {"pad_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    auto_class = (
        transformers.AutoModelForCausalLM if model_type == "llama" else transformers.AutoModel
    )
    auto_class.from_config(config).save_pretrained(directory)
    build_byte_tokenizer().save_pretrained(directory)
    if model_type in _IMAGE_PROCESSORS:
        name, sizes = _IMAGE_PROCESSORS[model_type]
        getattr(transformers, f"{name}ImageProcessorPil")(**sizes).save_pretrained(directory)
    return directory
