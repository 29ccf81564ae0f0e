"""Converts images and prompts to a VLM's inputs, through its chat template."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image
from transformers import AutoProcessor, processing_utils
from transformers.video_processing_utils import VideoProcessorMixin

from fusevqa.data.images import ImageRef
from fusevqa.errors import InputError, summarize_error
from fusevqa.models import hub
from fusevqa.models.stage import ImagePrompts, clamp_aspect_ratio, escape_special_tokens

SMOLVLM_MODEL_TYPES = ("idefics3", "smolvlm")  # SmolVLM and SmolVLM2, respectively
_QWEN_MAX_ASPECT_RATIO = 200  # Qwen-VL's image processor raises an error above this.


@dataclass(kw_only=True)
class VlmOptions:
    name: str
    """The hub id or directory of an image-text-to-text model."""
    one_view: bool = False
    """Disable image tiling for SmolVLM, SmolVLM2 and Idefics3."""
    processor: dict[str, Any] = field(default_factory=dict)
    """Overrides for the image processor's settings."""


class VlmPreprocessor:
    """Holds no weights, so that it can run in data loader workers."""

    def __init__(self, options: VlmOptions, config: Any) -> None:
        self.processor = load_processor(options.name)
        self.bytes_per_image = _configure_image_processor(self.processor, options, config)
        self.tokenizer = self.processor.tokenizer
        self.is_blip2 = config.model_type == "blip-2"
        self.is_qwen = config.model_type.startswith("qwen")
        self.has_chat_template = bool(self.processor.chat_template) and not self.is_blip2
        self.image_token = str(getattr(self.processor, "image_token", "<image>"))

        # Render two different prompts to find the text that does not depend on the prompt.
        header, image_token, _ = self._render_prompt("one").partition(self.image_token)
        self.prefix_text = header + image_token
        prefix_tokens = self.tokenizer.tokenize(self.prefix_text, add_special_tokens=True)
        ends_with_image = prefix_tokens[-1:] == [image_token]
        is_constant = self._render_prompt("two").startswith(self.prefix_text)
        self.has_shared_prefix = ends_with_image and is_constant
        """Whether all tokens through the image are the same for every prompt."""

    def encode_prompts(self, requests: Sequence[ImagePrompts]) -> Any:
        """Return the complete inputs of `generate`. Each request must have exactly one prompt."""
        texts = [self._render_prompt(request.prompts[0]) for request in requests]
        return self._run_processor([request.image for request in requests], texts)

    def encode_prefixes(self, images: Sequence[ImageRef]) -> Any:
        """Return the inputs of each image's shared prefix."""
        text = self.prefix_text if self.has_chat_template else ""
        return self._run_processor(images, [text] * len(images))

    def tokenize_suffix(self, prompt: str) -> list[int]:
        """Return the token ids that follow the shared prefix."""
        text = self._render_prompt(prompt)
        if not self.has_chat_template:
            return list(self.tokenizer(text)["input_ids"])
        # Keep the image token in front, since some tokenizers prepend a space to their input.
        suffix = self.image_token + text.removeprefix(self.prefix_text)
        token_ids: list[int] = self.tokenizer(suffix, add_special_tokens=False)["input_ids"]
        image_token_id = self.tokenizer.convert_tokens_to_ids(self.image_token)
        return token_ids[token_ids.index(image_token_id) + 1 :]

    def _render_prompt(self, prompt: str) -> str:
        multimodal_tokens = self.processor.all_special_multimodal_tokens
        text = escape_special_tokens(prompt, self.tokenizer, multimodal_tokens)
        if not self.has_chat_template:
            return text
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
        return str(self.processor.apply_chat_template([message], add_generation_prompt=True))

    def _run_processor(self, images: Sequence[ImageRef], texts: list[str]) -> Any:
        decoded = [image.open() for image in images]
        if self.is_qwen:
            decoded = [clamp_aspect_ratio(image, _QWEN_MAX_ASPECT_RATIO) for image in decoded]
        if not any(texts):
            return self.processor(images=decoded, return_tensors="pt")
        bos_token = self.tokenizer.bos_token  # Some chat templates include it.
        return self.processor(
            text=texts,
            images=[[image] for image in decoded] if self.has_chat_template else decoded,
            add_special_tokens=not (bos_token and texts[0].startswith(bos_token)),
            padding=True,
            padding_side="left",
            return_tensors="pt",
        )


def load_processor(name: str) -> Any:
    video_processor = build_dummy_video_processor()
    return hub.load_pretrained(AutoProcessor, name, backend="pil", video_processor=video_processor)


def build_dummy_video_processor() -> Any:
    """Build a placeholder for processors that require a video processor. Images never use it.

    Real video processors have only a torchvision backend, and fail to load with `backend="pil"`.
    """
    # Processors look this class up for a type check, but it is exported only with torchvision.
    processing_utils.transformers_module.VideoProcessorMixin = VideoProcessorMixin
    return VideoProcessorMixin(num_frames=None, fps=None)  # SmolVLM2's chat template reads these.


def _configure_image_processor(processor: Any, options: VlmOptions, config: Any) -> int:
    """Apply `one_view` and the overrides in place. Return the output size of one image in bytes.

    The test image that measures this size also makes an invalid setting fail early.
    """
    image_processor = getattr(processor, "image_processor", None)
    if not image_processor:
        raise InputError(f"{options.name} has no image processor. Use a complete copy of it.")
    overrides = options.processor
    if options.one_view and config.model_type in SMOLVLM_MODEL_TYPES:
        tile_size = dict(image_processor.max_image_size)
        overrides = {"do_image_splitting": False, "size": tile_size} | overrides
    # `images_kwargs`, such as InternVL's tiling, take precedence over the image processor's config.
    images_kwargs = getattr(processor, "images_kwargs", {})
    processor.images_kwargs = {
        key: overrides.get(key, value) for key, value in images_kwargs.items()
    }
    try:
        if unknown_keys := set(overrides) - set(image_processor.to_dict()):
            raise ValueError(f"it has no setting {min(unknown_keys)}")
        processor.image_processor = image_processor.from_dict(image_processor.to_dict() | overrides)
        outputs = processor.image_processor(
            Image.new("RGB", (640, 480)), **processor.images_kwargs | {"return_tensors": "pt"}
        )
    except Exception as error:  # Each processor raises its own exception types.
        raise InputError(
            f"The image processor of {options.name} rejects {overrides}: {summarize_error(error)}. "
            "Correct `processor`, or set it to {}."
        ) from error
    return sum(getattr(value, "nbytes", 0) for value in outputs.values())
