"""Text generation with any image-text-to-text model.

There are three execution paths, which give the same outputs:

1. `shares_prefix` and `shares_kv_cache`: an image's prompts share one key-value cache.
2. `shares_prefix` only: they share the image's embeddings, and the decoder's `generate` runs.
3. Neither: the reference path, in which the model's `generate` encodes the image for each prompt.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText

from fusevqa.data.cache import DiskCache
from fusevqa.data.images import ImageRef
from fusevqa.data.loader import make_loader
from fusevqa.evaluation.system import Context
from fusevqa.models.execution.generation import (
    Sampling,
    TokenSampler,
    run_decoding_loop,
    search_with_cache,
)
from fusevqa.models.execution.kv_cache import SharedKvCache
from fusevqa.models.ranking.decoding import (
    GenerationOutput,
    SearchConfig,
    build_forcing_processor,
    collect_eos_token_ids,
    generate_new_tokens,
    search_with_generate,
    trim_at_eos,
)
from fusevqa.models.ranking.ranker import SearchBatch
from fusevqa.models.stage import ImagePrompts, Stage
from fusevqa.models.vlm import preprocessing, shared_prefix
from fusevqa.models.vlm.preprocessing import SMOLVLM_MODEL_TYPES, VlmOptions, VlmPreprocessor
from fusevqa.models.vlm.shared_prefix import ImagePrefix, PrefixedPrompt, iter_cached_prefixes

_QWEN_MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
# For these, an `ImagePrefix` fully represents the image. Others use extra masks or layers for it.
_SHARED_PREFIX_MODEL_TYPES = (
    *SMOLVLM_MODEL_TYPES,
    *_QWEN_MODEL_TYPES,
    "internvl",
    "llava",
    "llava_next",
    "llava_onevision",
)
# These decoders do not scale or cap the logits after the output head.
_SHARED_KV_CACHE_DECODER_TYPES = (
    "llama",
    "opt",
    "qwen2",
    "qwen3",
    *(f"{model_type}_text" for model_type in _QWEN_MODEL_TYPES),
)
_MAX_IMAGE_BATCH_BYTES = 2**26  # Each worker prefetches two batches, and a tiled image has 34 MB.
_CPU_CHUNK_IMAGES = 32  # Larger chunks are no faster, and delay the progress bar by minutes.
_REFERENCE_PROMPT_COST = 8  # A prompt with its own copy of the image counts as this many sequences.

_Prepare = Callable[[Sequence[int]], SharedKvCache | tuple[Any, Any]]
"""Maps indices in a batch to a prefilled cache, or to the `(model, inputs)` of `generate`."""


class SamplingConfig(NamedTuple):
    """Top-k sampling. The defaults give greedy decoding."""

    max_new_tokens: int
    samples: int = 1
    top_k: int = 1
    seed: int = 0


def build_token_sampler(
    config: SamplingConfig, images: Sequence[ImageRef], device: torch.device
) -> TokenSampler:
    """Build a sampler for `config.samples` sequences per image.

    Each image's random stream is seeded by its content, so samples do not depend on batching.
    """
    # Unlike `Generator`, `RandomState` has the same stream in all NumPy releases.
    streams = [
        np.random.RandomState([config.seed, *image.file_digest.encode()]) for image in images
    ]
    arrays = [stream.random_sample((config.samples, config.max_new_tokens)) for stream in streams]
    uniforms = torch.tensor(np.concatenate(arrays), dtype=torch.float32, device=device)

    def sample_tokens(logits: Tensor, sequence_indices: Tensor, step: int) -> Tensor:
        top_logits, top_ids = logits.topk(min(config.top_k, logits.shape[1]))
        cdf = top_logits.float().softmax(dim=1).cumsum(dim=1)[:, :-1]
        sampled_ranks = (cdf < uniforms[sequence_indices, step, None]).sum(dim=1, keepdim=True)
        return top_ids.gather(1, sampled_ranks)[:, 0]

    return sample_tokens


class VisionLanguageModel(Stage):
    expected_model = "an image-text-to-text model, such as HuggingFaceTB/SmolVLM-256M-Instruct"

    def __init__(self, context: Context, setting: str, options: VlmOptions) -> None:
        super().__init__(context, setting, options)
        self.preprocessor = VlmPreprocessor(options, self.config)
        self.image_settings = {"one_view": options.one_view, "processor": options.processor}
        max_images = max(_MAX_IMAGE_BATCH_BYTES // self.preprocessor.bytes_per_image, 1)
        self.image_batch_size = min(self.image_batch_size, max_images)
        self.reference_batch_size = max(self.batch_size // _REFERENCE_PROMPT_COST, 1)

        text_config = self.config.get_text_config()
        layer_types = getattr(text_config, "layer_types", None) or ()
        self.shares_kv_cache = (
            text_config.model_type in _SHARED_KV_CACHE_DECODER_TYPES
            and "sliding_attention" not in layer_types
        )
        supports_shared_prefix = self.preprocessor.is_blip2 or (
            self.config.model_type in _SHARED_PREFIX_MODEL_TYPES
            and self.shares_kv_cache
            and self.preprocessor.has_shared_prefix
        )
        self.shares_prefix = supports_shared_prefix and self.hardware.fast_paths

    def get_auto_class(self) -> Any:
        return AutoModelForImageTextToText

    def get_eos_token_ids(self, model: Any) -> list[int]:
        sources = [model.generation_config, self.preprocessor.tokenizer]
        if self.preprocessor.is_blip2:
            # BLIP-2 ends a caption with a newline, which may be set only in its language model.
            sources.append(model.language_model.generation_config)
        return collect_eos_token_ids(sources)

    @torch.inference_mode()
    def generate_texts(
        self, requests: Sequence[ImagePrompts], config: SamplingConfig
    ) -> Iterator[list[str]]:
        """Yield `config.samples` texts for each prompt of each request."""
        model = self.load()
        eos_ids, device = self.get_eos_token_ids(model), model.device
        samples, max_new_tokens = config.samples, config.max_new_tokens
        for images, prepare in self._iter_batches(model, requests, config):
            sampler = build_token_sampler(config, images, device)
            state = prepare(range(len(images)))
            if isinstance(state, SharedKvCache):
                strategy = Sampling(len(images), samples, max_new_tokens, sampler, eos_ids, device)
                run_decoding_loop(state, model.get_output_embeddings(), strategy, max_new_tokens)
                token_ids = strategy.token_ids.masked_fill(strategy.token_ids < 0, eos_ids[0])
            else:
                token_ids = generate_new_tokens(
                    *state,
                    [build_forcing_processor(sampler)],
                    max_new_tokens=max_new_tokens,
                    num_return_sequences=samples,
                    do_sample=samples > 1,  # The logits processor leaves one candidate to sample.
                )
            rows = [trim_at_eos(row, eos_ids) for row in token_ids.tolist()]
            texts = self.preprocessor.tokenizer.batch_decode(rows, skip_special_tokens=True)
            yield from map(list, batched(map(str.strip, texts), samples))

    def iter_search_batches(
        self, model: Any, requests: Sequence[ImagePrompts], max_new_tokens: int
    ) -> Iterator[SearchBatch]:
        def search(prepare: _Prepare, indices: list[int], config: SearchConfig) -> GenerationOutput:
            state = prepare(indices)
            if isinstance(state, SharedKvCache):
                return search_with_cache(config, state, model.get_output_embeddings())
            return search_with_generate(*state, config, eos_token_id=config.eos_token_ids)

        for images, prepare in self._iter_batches(model, requests, SamplingConfig(max_new_tokens)):
            yield SearchBatch(len(images), partial(search, prepare))

    def _iter_batches(
        self, model: Any, requests: Sequence[ImagePrompts], config: SamplingConfig
    ) -> Iterator[tuple[list[ImageRef], _Prepare]]:
        """Yield batches of prompts: the image of each, and the function that prepares them."""
        if self.shares_prefix:
            return self._iter_prefixed_batches(model, requests, config)
        return self._iter_reference_batches(model, requests, config)

    def _iter_reference_batches(
        self, model: Any, requests: Sequence[ImagePrompts], config: SamplingConfig
    ) -> Iterator[tuple[list[ImageRef], _Prepare]]:
        def prepare(batch: Sequence[ImagePrompts], inputs: Any, indices: Sequence[int]) -> Any:
            if len(indices) < len(batch):
                # The layout of `pixel_values` depends on the model, so `inputs` cannot be indexed.
                inputs = self.preprocessor.encode_prompts([batch[index] for index in indices])
            return model, inputs.to(model.device, self.dtype)

        flattened = [ImagePrompts(image, [text]) for image, texts in requests for text in texts]
        batch_size = max(min(self.batch_size // config.samples, self.reference_batch_size), 1)
        if not self.preprocessor.has_chat_template:
            batch_size = 1  # These older models count padding tokens in their position ids.
        batches = list(batched(flattened, batch_size))
        loader = make_loader(batches, self.preprocessor.encode_prompts, self.hardware)
        for batch, inputs in zip(batches, loader, strict=True):
            token_count = len(inputs.get("input_ids", [[]])[0]) + config.max_new_tokens
            longest_prompt = max((request.prompts[0] for request in batch), key=len)
            self.require_fits_context(token_count, longest_prompt)
            yield [request.image for request in batch], partial(prepare, batch, inputs)

    def _iter_prefixed_batches(
        self, model: Any, requests: Sequence[ImagePrompts], config: SamplingConfig
    ) -> Iterator[tuple[list[ImageRef], _Prepare]]:
        decoder, previous_image = model.get_decoder(), None

        def prepare(batch: Sequence[PrefixedPrompt], indices: Sequence[int]) -> Any:
            prompts = [batch[index] for index in indices]
            if self.shares_kv_cache:
                return shared_prefix.prefill_cache(decoder, prompts)
            return decoder, shared_prefix.pad_prompts(decoder, prompts)

        def count_tokens(prompt: PrefixedPrompt) -> int:
            """Count a shared prefix only for the first prompt about its image."""
            nonlocal previous_image
            reuses_prefix = self.shares_kv_cache and prompt.image == previous_image
            previous_image = prompt.image
            prefix_length = 0 if reuses_prefix else len(prompt.prefix.embeddings)
            return prefix_length + len(prompt.suffix_ids) + config.samples * config.max_new_tokens

        cache = self._open_prefix_cache(requests)
        is_cpu = self.hardware.device.type == "cpu"
        for chunk in batched(requests, _CPU_CHUNK_IMAGES) if is_cpu else [requests]:
            prompts = self._iter_prefixed_prompts(model, chunk, config.max_new_tokens, cache)
            for batch in self.iter_token_batches(prompts, count_tokens, config.samples):
                yield [prompt.image for prompt in batch], partial(prepare, batch)

    def _iter_prefixed_prompts(
        self,
        model: Any,
        requests: Sequence[ImagePrompts],
        max_new_tokens: int,
        cache: DiskCache | None,
    ) -> Iterator[PrefixedPrompt]:
        images = [request.image for request in requests]
        compute = partial(self._compute_prefixes, model)
        prefixes = iter_cached_prefixes(cache, images, compute) if cache else compute(images)
        for request, prefix in zip(requests, prefixes, strict=True):
            for prompt in request.prompts:
                suffix_ids = self.preprocessor.tokenize_suffix(prompt)
                token_count = len(prefix.embeddings) + len(suffix_ids) + max_new_tokens
                self.require_fits_context(token_count, prompt)
                yield PrefixedPrompt(request.image, prefix, suffix_ids)

    def _compute_prefixes(self, model: Any, images: Sequence[ImageRef]) -> Iterator[ImagePrefix]:
        batches = list(batched(images, self.image_batch_size))
        for inputs in make_loader(batches, self.preprocessor.encode_prefixes, self.hardware):
            yield from shared_prefix.compute_prefixes(model, inputs.to(model.device, self.dtype))

    def _open_prefix_cache(self, requests: Sequence[ImagePrompts]) -> DiskCache | None:
        """The key excludes the prompt, so captions and answers share the vision tower's output."""
        # A GPU, `predict` or a corruption sweep would fill a disk with rarely reused entries.
        has_corruptions = any(request.image.condition for request in requests)
        if self.hardware.device.type != "cpu" or self.is_persistent or has_corruptions:
            return None
        code = [preprocessing, shared_prefix]
        return self.open_cache(DiskCache, "vlm-photos", code, **self.image_settings)
