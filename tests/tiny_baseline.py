"""Tiny randomly initialized versions of the pretrained models that the baselines use."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.processors import TemplateProcessing
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from fusevqa.api.systems import open_system
from fusevqa.data.image_validation import validate_images
from fusevqa.data.images import ImageRef
from fusevqa.data.options import DataOptions
from fusevqa.evaluation.system import Context
from fusevqa.models.fusion.random_backbones import build_byte_tokenizer
from fusevqa.models.vlm.preprocessing import build_dummy_video_processor
from tests.samples import CPU_DEVICE_OPTIONS, CPU_HARDWARE
from tests.tiny_backbones import save_tiny_backbone

TRANSFORMER_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}
VISION_CONFIG = {**TRANSFORMER_CONFIG, "image_size": 32, "patch_size": 8}
IMAGE_SIZE = {"height": 32, "width": 32}
VLM_TEMPLATE = (
    "User:{% for part in messages[0].content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %} Bot:"
)
CHAT_TEMPLATE = "<start>[INST] {{ messages[0].content }} [/INST]"
# There are many, so that the sequences of a batch finish at different steps.
EOS_TOKEN_IDS = list(range(0, 256, 12))
TAG_LABELS = ["cat", "Band_Aid", "yoke_(animal_equipment)", "a name far longer than sixteen tokens"]


def _build_bos_tokenizer():
    """Adds a BOS token but no EOS token, like the tokenizers of Llama and OPT."""
    tokenizer = build_byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<start> $A", special_tokens=[("<start>", 1)]
    )
    return tokenizer


def _build_text_config(tokenizer, **overrides):
    token_ids = {"pad_token_id": 0, "eos_token_id": 0, "bos_token_id": 1}
    return {**TRANSFORMER_CONFIG, **token_ids, "vocab_size": len(tokenizer), **overrides}


def _build_t5_config(tokenizer):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    token_ids = {"decoder_start_token_id": 1, "eos_token_id": 0, "bos_token_id": 1}
    return {**sizes, **token_ids, "vocab_size": len(tokenizer), "initializer_factor": 5.0}


def _build_vlm_tokenizer(**special_tokens):
    tokenizer = _build_bos_tokenizer()
    tokenizer._set_model_specific_special_tokens(special_tokens)
    tokenizer.add_special_tokens({"additional_special_tokens": list(special_tokens.values())})
    return tokenizer


def _build_smolvlm():
    image_processor = SmolVLMImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    tokenizer = _build_vlm_tokenizer(image_token="<image>", fake_image_token="<around>")
    processor = transformers.SmolVLMProcessor(
        image_processor,
        tokenizer,
        build_dummy_video_processor(),
        image_seq_len=4,
        chat_template=VLM_TEMPLATE,
    )
    config = transformers.SmolVLMConfig(
        vision_config=VISION_CONFIG,
        text_config=_build_text_config(tokenizer, num_key_value_heads=1),
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return config, processor


def _build_qwen(family, **vision_overrides):
    image_processor = transformers.Qwen2VLImageProcessorPil(
        patch_size=8, size={"shortest_edge": 32 * 32, "longest_edge": 80 * 80}
    )
    tokenizer = _build_vlm_tokenizer(image_token="<image>", video_token="<video>")
    processor = getattr(transformers, f"{family}Processor")(
        image_processor, tokenizer, build_dummy_video_processor(), chat_template=VLM_TEMPLATE
    )
    rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1]}
    heads = {"num_key_value_heads": 1} | ({"head_dim": 8} if family == "Qwen3VL" else {})
    sizes = {"depth": 2, "num_heads": 2, "hidden_size": 16, "patch_size": 8}
    config = getattr(transformers, f"{family}Config")(
        vision_config=sizes | vision_overrides | {"initializer_range": 0.5},
        text_config=_build_text_config(tokenizer, rope_parameters=rope, **heads),
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
    )
    return config, processor


def _build_internvl():
    image_processor = transformers.GotOcr2ImageProcessorPil(size=IMAGE_SIZE, max_patches=3)
    tokenizer = _build_vlm_tokenizer(
        context_image_token="<image>",
        start_image_token="<img>",
        end_image_token="</img>",
        video_token="<video>",
    )
    processor = transformers.InternVLProcessor(
        image_processor,
        tokenizer,
        build_dummy_video_processor(),
        image_seq_length=4,
        chat_template=VLM_TEMPLATE,
    )
    config = transformers.InternVLConfig(
        vision_config=VISION_CONFIG,
        text_config=_build_text_config(
            tokenizer, model_type="qwen3", num_key_value_heads=1, head_dim=8
        ),
        image_token_id=processor.image_token_id,
    )
    return config, processor


def _build_llava_onevision():
    tiles = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
    tokenizer = _build_vlm_tokenizer(image_token="<image>", video_token="<video>")
    processor = transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessorPil(size=IMAGE_SIZE, **tiles),
        tokenizer,
        build_dummy_video_processor(),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=VLM_TEMPLATE,
    )
    config = transformers.LlavaOnevisionConfig(
        vision_config={
            "model_type": "siglip_vision_model",
            "vision_use_head": False,
            **VISION_CONFIG,
        },
        text_config=_build_text_config(tokenizer, model_type="qwen2", num_key_value_heads=1),
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        **tiles,
    )
    return config, processor


def _build_idefics3():
    tile_size = {"longest_edge": 32}
    # The number of tiles depends on the image's aspect ratio.
    image_processor = Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size=tile_size)
    processor = transformers.Idefics3Processor(
        image_processor, _build_bos_tokenizer(), image_seq_len=4, chat_template=VLM_TEMPLATE
    )
    config = transformers.Idefics3Config(
        vision_config=VISION_CONFIG,
        text_config=_build_text_config(processor.tokenizer, num_key_value_heads=1),
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return config, processor


def _build_blip2(decoder_type):
    image_processor = transformers.BlipImageProcessorPil(size=IMAGE_SIZE)
    tokenizer = _build_bos_tokenizer() if decoder_type == "opt" else build_byte_tokenizer()
    processor = transformers.Blip2Processor(image_processor, tokenizer, num_query_tokens=3)
    opt_config = _build_text_config(tokenizer, ffn_dim=32, word_embed_proj_dim=16, init_std=0.5)
    config = transformers.Blip2Config(
        vision_config=VISION_CONFIG,
        qformer_config=TRANSFORMER_CONFIG,
        text_config={
            "model_type": decoder_type,
            **(opt_config if decoder_type == "opt" else _build_t5_config(tokenizer)),
        },
        num_query_tokens=3,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    config.initializer_range = 0.5
    return config, processor


def _build_llava(family, decoder_type):
    tokenizer = _build_bos_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tiles = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]} if "Next" in family else {}
    image_processor = getattr(transformers, f"{family}ImageProcessorPil")(
        size={"shortest_edge": 32}, crop_size=IMAGE_SIZE, **tiles
    )
    processor = getattr(transformers, f"{family}Processor")(
        image_processor,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=VLM_TEMPLATE,
    )
    config = getattr(transformers, f"{family}Config")(
        vision_config={"model_type": "clip_vision_model", **VISION_CONFIG},
        text_config=_build_text_config(tokenizer, model_type=decoder_type, num_key_value_heads=2),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        **tiles,
    )
    return config, processor


_QWEN_VISION_CONFIG = {"intermediate_size": 32, "out_hidden_size": 16}
VIDEO_VLMS = {
    "smolvlm": _build_smolvlm,
    "qwen2_vl": lambda: _build_qwen("Qwen2VL", embed_dim=16),
    "qwen2_5_vl": lambda: _build_qwen(
        "Qwen2_5_VL", window_size=32, fullatt_block_indexes=[1], **_QWEN_VISION_CONFIG
    ),
    "qwen3_vl": lambda: _build_qwen(
        "Qwen3VL",
        num_position_embeddings=16,
        deepstack_visual_indexes=[0, 1],
        **_QWEN_VISION_CONFIG,
    ),
    "internvl": _build_internvl,
    "llava_onevision": _build_llava_onevision,
}
VLMS = {
    **VIDEO_VLMS,
    "idefics3": _build_idefics3,
    "blip2_opt": lambda: _build_blip2("opt"),
    "blip2_t5": lambda: _build_blip2("t5"),
    "llava": lambda: _build_llava("Llava", "llama"),
    "llava_next": lambda: _build_llava("LlavaNext", "llama"),
    "llava_next_mistral": lambda: _build_llava("LlavaNext", "mistral"),  # has no fast path
}


def _save_model(directory, auto_class, config, preprocessor, seed=0):
    torch.manual_seed(seed)
    model = auto_class.from_config(config)
    if auto_class is transformers.AutoModelForImageTextToText:
        generator = model.language_model if config.model_type == "blip-2" else model
        generator.config.get_text_config().eos_token_id = EOS_TOKEN_IDS
        generator.generation_config.eos_token_id = EOS_TOKEN_IDS
    model.save_pretrained(directory)
    preprocessor.save_pretrained(directory)
    return directory


def save_vlm(directory, family="idefics3", seed=0):
    return _save_model(directory, transformers.AutoModelForImageTextToText, *VLMS[family](), seed)


def save_blip_vqa(directory):
    """Its answers vary in length, and depend on both the image and the question."""
    tokenizer = build_byte_tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    text = _build_text_config(tokenizer, sep_token_id=0, max_position_embeddings=64)
    config = transformers.BlipConfig(
        text_config=text, vision_config=VISION_CONFIG, initializer_range=0.5
    )
    torch.manual_seed(0)
    model = transformers.BlipForQuestionAnswering(config)
    model.text_decoder.cls.predictions.bias.data[0] = 4
    model.save_pretrained(directory)
    image_processor = transformers.BlipImageProcessorPil(size=IMAGE_SIZE)
    transformers.BlipProcessor(image_processor, tokenizer).save_pretrained(directory)
    return directory


def save_vilt(directory):
    tokenizer = build_byte_tokenizer()
    labels = {index: f"answer {index}" for index in range(50)}
    config = transformers.ViltConfig(
        **TRANSFORMER_CONFIG, vocab_size=len(tokenizer), id2label=labels
    )
    processor = transformers.ViltProcessor(
        transformers.ViltImageProcessorPil(size={"shortest_edge": 64}), tokenizer
    )
    return _save_model(
        directory, transformers.AutoModelForVisualQuestionAnswering, config, processor
    )


def save_t5(directory):
    tokenizer = build_byte_tokenizer()
    config = transformers.T5Config(**_build_t5_config(tokenizer))
    return _save_model(directory, transformers.AutoModelForSeq2SeqLM, config, tokenizer)


def save_llama(directory):
    tokenizer = build_byte_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = CHAT_TEMPLATE, None
    config = transformers.LlamaConfig(**_build_text_config(tokenizer, max_position_embeddings=1024))
    return _save_model(directory, transformers.AutoModelForCausalLM, config, tokenizer)


def save_owl(directory):
    tokenizer = build_byte_tokenizer()
    config = transformers.OwlViTConfig(
        text_config=_build_text_config(tokenizer), vision_config=VISION_CONFIG, projection_dim=16
    )
    image_processor = transformers.OwlViTImageProcessorPil(size=IMAGE_SIZE)
    processor = transformers.OwlViTProcessor(image_processor, tokenizer)
    return _save_model(
        directory, transformers.AutoModelForZeroShotObjectDetection, config, processor
    )


def save_baseline(directory):
    """Save a model for every stage, and return the path of the system's YAML config."""
    (directory / "names.txt").write_text("\n".join(TAG_LABELS))
    captioner = {"name": save_vlm(directory / "captioner"), "max_new_tokens": 6, "samples": 3}
    stages = {
        "captioner": captioner,
        "answerer": {"name": save_t5(directory / "answerer")},
        "tagger": {"name": save_owl(directory / "tagger"), "names": directory / "names.txt"},
        "summarizer": {"name": save_llama(directory / "summarizer"), "max_new_tokens": 8},
        "examples": {"name": save_tiny_backbone(directory, "clip")},
    }
    config = {
        "class_path": "fusevqa.models.caption_then_answer.CaptionThenAnswer",
        "init_args": stages,
    }
    (directory / "baseline.yaml").write_text(json.dumps(config, default=str))
    return directory / "baseline.yaml"


def write_random_images(directory, sizes):
    """Write one smooth random image per `(width, height)`, and return them with their digests."""
    rng, images = np.random.default_rng(0), []
    for index, size in enumerate(sizes):
        thumbnail = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8))
        thumbnail.resize(size).save(directory / f"{index}.png")
        images.append(ImageRef(str(directory), f"{index}.png"))
    return validate_images(images, "")


def build_system(spec, root=None, batch_size=128, hardware=CPU_HARDWARE):
    data = DataOptions(root=root and str(root), batch_size=batch_size)
    context = Context(CPU_DEVICE_OPTIONS, data, seed=0)
    vars(context)["hardware"] = hardware
    return open_system(str(spec), context)
