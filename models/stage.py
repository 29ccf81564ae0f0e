"""The base class of the pretrained models in a baseline, and the checks of their inputs.

A stage validates its model when it is constructed, but loads the weights only while it runs. A
pipeline of several stages therefore holds one model in memory at a time.
"""

import gc
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from string import Formatter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from PIL import Image
from transformers import AutoConfig

from fusevqa.data.cache import DiskCache, JsonCache
from fusevqa.data.images import IMAGE_DECODING_CODE, ImageRef
from fusevqa.data.options import DEFAULT_BATCH_SIZE
from fusevqa.devices.hardware import configure_backends
from fusevqa.errors import InputError, require_utf8
from fusevqa.evaluation.system import Context
from fusevqa.models import hub
from fusevqa.models.execution import cpu_kernels

MAX_PROMPT_TOKENS = 8192  # The cost of attention is quadratic in the sequence length.
_TOKEN_BUDGET_PER_SEQUENCE = 128
# A VLM or a detector has several times more patches per image than a base-size encoder.
_IMAGE_BATCH_SIZES = {"cpu": 2, "cuda": 8}
_CPU_ATTENTION_MODEL_TYPES = ("idefics3", "owlvit", "siglip", "smolvlm", "t5")

_LIVE_MODELS: WeakSet[Any] = WeakSet()
PRELOADED_MODELS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""Maps a system to the model that it loaded for validation, until another model is loaded."""


class ImagePrompts(NamedTuple):
    image: ImageRef
    prompts: list[str]


class Stage:
    expected_model: str
    """Describes the supported models in error messages."""

    def __init__(self, context: Context, setting: str, options: Any) -> None:
        """`options` is a dataclass with the model's `name`. `setting` is that field's full key."""
        self.name: str = options.name
        self.hardware = context.hardware
        self.batch_size = context.data.batch_size or DEFAULT_BATCH_SIZE
        self.image_batch_size = min(_IMAGE_BATCH_SIZES[self.hardware.device.type], self.batch_size)
        self.is_persistent = context.keeps_weights
        """Whether the model and the caches stay open between calls."""
        self._models: dict[str, Any] = {}
        self._caches: dict[str, Any] = {}

        self.config = hub.load_pretrained(AutoConfig, self.name)
        self.description = asdict(options) | {"revision": hub.get_revision(self.name)}
        self.dtype = self.hardware.dtype
        if self.dtype == torch.float16 and self.config.get_text_config().model_type == "t5":
            self.dtype = torch.float32  # Flan-T5 overflows in fp16.
        self._check_architecture(setting)
        self._check_memory(setting)

    def get_auto_class(self) -> Any:
        """Return the transformers auto class for `self.config`, or None if it is unsupported."""
        raise NotImplementedError

    def load(self) -> Any:
        """Return the model on its device. It is freed with the caller's last reference to it."""
        kwargs: dict[str, Any] = {"dtype": self.dtype}
        is_supported = self.config.model_type in _CPU_ATTENTION_MODEL_TYPES
        if is_supported and cpu_kernels.supports_cpu_attention(self.hardware):
            kwargs["attn_implementation"] = cpu_kernels.CPU_ATTENTION
        load_model = partial(hub.load_weights, self.get_auto_class(), self.name, **kwargs)
        return self._load_or_reuse("model", load_model).to(self.hardware.device)

    def open_cache[Cache: (DiskCache, JsonCache)](
        self, cache_class: type[Cache], cache_name: str, code: Sequence[Any], **settings: object
    ) -> Cache:
        """Open a cache keyed by the model, the precision, `settings` and the source of `code`.

        `code` lists the modules, classes and functions that compute the values, so that editing
        one of them invalidates the cache.
        """
        code = [*IMAGE_DECODING_CODE, cpu_kernels, sys.modules[__name__], *code]
        settings |= {
            "name": self.name,
            "revision": self.description["revision"],
            "arithmetic": self.hardware.numerics_key,
        }
        # Reopening finds entries from other processes, but is too slow to do for every image.
        key = f"{cache_name} {settings}"
        cache: Cache = self._caches.get(key) or cache_class(cache_name, code, **settings)
        if self.is_persistent:
            self._caches[key] = cache
        return cache

    def iter_token_batches[Item](
        self,
        items: Iterable[Item],
        count_tokens: Callable[[Item], int],
        sequences_per_item: int = 1,
    ) -> Iterator[list[Item]]:
        """Batch consecutive items, so that `--data.batch_size` bounds both sequences and tokens."""
        max_tokens = self.batch_size * _TOKEN_BUDGET_PER_SEQUENCE
        batch: list[Item] = []
        batch_tokens = 0
        for item in items:
            item_tokens = count_tokens(item)
            exceeds_sequences = (len(batch) + 1) * sequences_per_item > self.batch_size
            if batch and (exceeds_sequences or batch_tokens + item_tokens > max_tokens):
                yield batch
                batch, batch_tokens = [], 0
            batch.append(item)
            batch_tokens += item_tokens
        if batch:
            yield batch

    def require_fits_context(self, token_count: int, prompt: str) -> None:
        """`token_count` includes the new tokens. T5 has no position limit of its own."""
        text_config = self.config.get_text_config()
        limit = min(getattr(text_config, "max_position_embeddings", math.inf), MAX_PROMPT_TOKENS)
        if token_count > limit:
            raise InputError(
                f"A prompt and its output need {token_count:,} tokens, but {self.name} is limited "
                f"to {limit:,}. Prompts are never truncated: lower examples.shots or "
                f"captioner.samples, or shorten {prompt[-80:]!r}."
            )

    def _load_or_reuse(self, role: str, load_model: Callable[[], Any]) -> Any:
        configure_backends(self.hardware)
        model = self._models[role] if role in self._models else load_exclusively(load_model)
        if self.is_persistent:
            self._models[role] = model
        return model

    def _check_architecture(self, setting: str) -> None:
        auto_class = self.get_auto_class()
        hint = f"Set {setting} to {self.expected_model}."
        if auto_class is None or type(self.config) not in auto_class._model_mapping:
            raise InputError(f"{self.name} is a {self.config.model_type} model. {hint}")
        class_name = auto_class._model_mapping[type(self.config)].__name__
        architectures = hub.get_architectures(self.config) or [class_name]
        if class_name.lower() not in map(str.lower, architectures):
            raise InputError(
                f"{self.name} was saved from {architectures[0]}, but would be loaded as "
                f"{class_name}. {hint}"
            )

    def _check_memory(self, setting: str) -> None:
        with torch.device("meta"), hub.translate_load_errors(self.name):
            meta_model = self.get_auto_class().from_config(self.config, trust_remote_code=False)
        weight_bytes = meta_model.num_parameters() * self.dtype.itemsize
        if weight_bytes > (memory_bytes := self.hardware.total_memory_bytes):
            raise InputError(
                f"The weights of {self.name} need {weight_bytes / 1e9:.1f} GB, but the device has "
                f"{memory_bytes / 1e9:.1f} GB ({self.hardware}). Set {setting} to a smaller model, "
                "or use a machine with more memory."
            )


def load_exclusively(load_model: Callable[[], Any]) -> Any:
    """Free the previous stage's model, then return `load_model()`."""
    PRELOADED_MODELS.clear()
    if _LIVE_MODELS:
        gc.collect()  # A reference cycle is keeping the previous model alive.
    model = load_model()
    _LIVE_MODELS.add(model)
    return model


def require_placeholders(
    setting: str, template: str, required: str, optional: Collection[str] = ()
) -> None:
    """Check that `template` contains `{required}`, and no other placeholder but `optional`."""
    require_utf8(template, setting)
    try:
        placeholders = {name for _, name, _, _ in Formatter().parse(template) if name is not None}
        template.format(**dict.fromkeys([required, *optional], ""))
    except (ValueError, LookupError, AttributeError):
        placeholders = set()
    if required not in placeholders:
        optional_names = " and ".join(f"{{{name}}}" for name in optional)
        optional_clause = f", and may contain {optional_names}" if optional else ""
        raise InputError(
            f"{setting} must contain {{{required}}}{optional_clause}. Escape any other brace by "
            "doubling it."
        )


def escape_special_tokens(text: str, tokenizer: Any, extra_tokens: Collection[str] = ()) -> str:
    """Insert a space into each special token, such as <image>, so that it is tokenized as text.

    `extra_tokens` are those that only the processor knows, such as SmolVLM2's <video>.
    """
    added_tokens = tokenizer.added_tokens_decoder.values()
    special_tokens = [token.content for token in added_tokens if token.special]
    for token in (*special_tokens, *map(str, extra_tokens)):
        text = text.replace(token, f"{token[0]} {token[1:]}")
    return text


def preprocess_images(image_processor: Any, images: Sequence[ImageRef]) -> Any:
    return image_processor([image.open() for image in images], return_tensors="pt")


def clamp_aspect_ratio(image: Image.Image, max_aspect_ratio: float) -> Image.Image:
    """Stretch the shorter side of an image that exceeds `max_aspect_ratio`."""
    min_side = math.ceil(max(image.size) / max_aspect_ratio)
    return image.resize((max(image.width, min_side), max(image.height, min_side)))
