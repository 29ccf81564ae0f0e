"""Randomly initialized backbones, for tests and offline benchmarks."""

from typing import Any

import tokenizers
import transformers
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

from fusevqa.errors import InputError

RANDOM_PREFIX = "random:"
SIGLIP_SUFFIX = "_siglip"
_BOS, _EOS = "<start>", "<end>"
_TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}


def build_random_backbone(role: str, name: str) -> tuple[Any, Any]:
    """Return `(model, preprocessor)`.

    `random:base` has the sizes of ViT-B/16, BERT and GPT-2, and `random:large` those of
    SigLIP-L/16 at 256 pixels. The suffix `_siglip` selects a SigLIP tower.
    """
    size = name.removeprefix(RANDOM_PREFIX).removesuffix(SIGLIP_SUFFIX if role != "decoder" else "")
    if size not in ("tiny", "base", "large"):
        raise InputError(
            f"Unknown model {name}. Use random:tiny, random:base or random:large, or for an "
            f"encoder any of them followed by {SIGLIP_SUFFIX}."
        )

    def get_sizes(**tiny_sizes: int) -> dict[str, int]:
        mlp_size = {"intermediate_size": 4096} if role != "decoder" else {}
        image_size = {"image_size": 256} if role == "vision" else {}
        return {"tiny": _TINY | tiny_sizes, "base": {}, "large": _LARGE | mlp_size | image_size}[
            size
        ]

    is_siglip = name.endswith(SIGLIP_SUFFIX)
    if role == "vision":
        model_class: Any = transformers.SiglipVisionModel if is_siglip else transformers.ViTModel
        config = model_class.config_class(
            **get_sizes(intermediate_size=64, image_size=32, patch_size=8)
        )
        square = {"height": config.image_size, "width": config.image_size}
        return model_class(config), ViTImageProcessorPil(size=square)
    tokenizer = build_byte_tokenizer()
    if is_siglip:
        keys = "bos_token_id", "eos_token_id", "pad_token_id"
        special_ids = {key: getattr(tokenizer, key) for key in keys}
        config = transformers.SiglipTextConfig(
            **get_sizes(intermediate_size=64, vocab_size=len(tokenizer)), **special_ids
        )
        return transformers.SiglipTextModel(config), tokenizer
    if role != "decoder":
        config = transformers.BertConfig(
            **get_sizes(intermediate_size=64, vocab_size=len(tokenizer))
        )
        return transformers.BertModel(config), tokenizer
    config = transformers.GPT2Config(
        **get_sizes(vocab_size=len(tokenizer)),
        activation_function="gelu_pytorch_tanh",
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return transformers.GPT2LMHeadModel(config), tokenizer


def build_byte_tokenizer() -> Any:
    """Return a tokenizer with one token per byte, which adds BOS and EOS tokens."""
    symbols = [_EOS, _BOS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{_BOS} $A {_EOS}",
        special_tokens=[(token, vocabulary[token]) for token in (_BOS, _EOS)],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=_BOS, eos_token=_EOS, pad_token=_EOS
    )
