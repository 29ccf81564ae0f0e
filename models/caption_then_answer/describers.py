"""The stages that describe an image in text: the captioner, the tagger and the summarizer.

None of them sees the question. Each caches its output, and loads its weights only on a cache miss.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

from fusevqa.data.batches import ImageQuestion
from fusevqa.data.cache import JsonCache, compute_digest
from fusevqa.data.datasets.tag_names import LVIS_URL, read_tag_names
from fusevqa.data.images import ImageRef
from fusevqa.data.loader import make_loader
from fusevqa.errors import require_in_range, require_utf8
from fusevqa.evaluation.system import Context
from fusevqa.models import hub
from fusevqa.models.caption_then_answer import language_model
from fusevqa.models.execution import generation, kv_cache, packing, t5
from fusevqa.models.ranking import decoding, ranker
from fusevqa.models.stage import ImagePrompts, Stage, preprocess_images, require_placeholders
from fusevqa.models.vlm import model as vlm_model
from fusevqa.models.vlm import preprocessing, shared_prefix
from fusevqa.models.vlm.model import SamplingConfig, VisionLanguageModel
from fusevqa.models.vlm.preprocessing import VlmOptions

# Part of the cache keys, so that editing one of these modules invalidates the cached texts.
_CAPTIONER_CODE = (vlm_model, preprocessing, shared_prefix, decoding, generation, kv_cache, packing)
_SUMMARIZER_CODE = (language_model, ranker, decoding, generation, t5)
_LABEL_BATCH_SIZE = 256


@dataclass(kw_only=True)
class CaptionerOptions(VlmOptions):
    prompt: str = "Write a short caption for this photo."
    """Used only by a model with a chat template. Others, such as BLIP-2, get no text."""
    max_new_tokens: int = 40
    samples: int = 20
    """The number of captions per image in the stochastic strategies."""
    top_k: int = 50
    seed: int = 0

    def __post_init__(self) -> None:
        require_utf8(self.prompt, "captioner.prompt")
        require_in_range("captioner.max_new_tokens", self.max_new_tokens, 1, 1024)
        require_in_range("captioner.samples", self.samples, 1, 100)
        require_in_range("captioner.top_k", self.top_k, 1)
        require_in_range("captioner.seed", self.seed, 0)


class Captioner(VisionLanguageModel):
    def __init__(self, context: Context, options: CaptionerOptions) -> None:
        super().__init__(context, "captioner.name", options)
        self.options = options
        self.prompt = options.prompt if self.preprocessor.has_chat_template else ""
        self.description["prompt"] = self.prompt

    def generate_captions(self, images: Iterable[ImageRef], *, do_sample: bool) -> JsonCache:
        """Return a cache that maps each image to its list of captions."""
        options = self.options
        config = SamplingConfig(options.max_new_tokens)
        if do_sample:
            config = config._replace(
                samples=options.samples, top_k=options.top_k, seed=options.seed
            )

        def generate_missing(missing_images: list[ImageRef]) -> Iterator[list[str]]:
            requests = [ImagePrompts(image, [self.prompt]) for image in missing_images]
            for texts in self.generate_texts(requests, config):
                yield [" ".join(text.split()) for text in texts]

        cache = self.open_cache(
            JsonCache,
            "captions",
            [Captioner, *_CAPTIONER_CODE],
            prompt=self.prompt,
            **self.image_settings,
            **config._asdict(),
        )
        cache.fill(images, generate_missing, "Sampling captions" if do_sample else "Captioning")
        return cache


@dataclass(kw_only=True)
class TaggerOptions:
    name: str = "google/owlvit-base-patch32"
    names: str = LVIS_URL
    """A file or URL with one label per line."""
    prompt: str = "{name}"
    threshold: float = 0.4
    """The minimum confidence of a detection."""

    def __post_init__(self) -> None:
        require_placeholders("tagger.prompt", self.prompt, "name")
        require_in_range("tagger.threshold", self.threshold, 0, 1)


class Tagger(Stage):
    """Lists the objects that an open-vocabulary detector finds in an image."""

    expected_model = "an OWL-ViT model, such as google/owlvit-base-patch32"

    def __init__(self, context: Context, options: TaggerOptions) -> None:
        super().__init__(context, "tagger.name", options)
        self.options = options
        self.labels = read_tag_names(options.names)
        self.processor = hub.load_pretrained(AutoProcessor, self.name, backend="pil")
        self.description["names_digest"] = compute_digest("\n".join(self.labels))

    def get_auto_class(self) -> Any:
        return AutoModelForZeroShotObjectDetection if self.config.model_type == "owlvit" else None

    def detect_tags(self, images: Iterable[ImageRef]) -> JsonCache:
        """Return a cache that maps each image to its unique labels, by descending confidence."""
        cache = self.open_cache(
            JsonCache,
            "tags",
            [Tagger],
            names=self.description["names_digest"],
            prompt=self.options.prompt,
            threshold=self.options.threshold,
        )
        cache.fill(images, self._run_detector, "Tagging")
        return cache

    @torch.inference_mode()
    def _run_detector(self, images: list[ImageRef]) -> Iterator[list[str]]:
        model = self.load()
        label_batches = batched(self.labels, _LABEL_BATCH_SIZE)
        queries = torch.cat([self._embed_labels(model, batch) for batch in label_batches]).float()
        # The head multiplies cosines by a large scale, so bf16 would shift confidences by ~0.01.
        head = model.class_head.float()
        image_batches = list(batched(images, self.image_batch_size))
        preprocess = partial(preprocess_images, self.processor.image_processor)
        for inputs in make_loader(image_batches, preprocess, self.hardware):
            patches, _ = model.image_embedder(**inputs.to(model.device, self.dtype))
            logits, _ = head(patches.flatten(1, 2).float(), queries, None)
            for image_logits in logits.cpu():  # [boxes, labels]
                box_logits, box_labels = image_logits.max(dim=1)
                confidences, order = box_logits.sigmoid().sort(descending=True, stable=True)
                label_indices = box_labels[order][confidences >= self.options.threshold]
                yield [self.labels[index] for index in dict.fromkeys(label_indices.tolist())]

    def _embed_labels(self, model: Any, labels: Sequence[str]) -> Tensor:
        inputs = self.processor.tokenizer(
            [self.options.prompt.format(name=label) for label in labels],
            padding=True,
            truncation=True,
            max_length=self.config.text_config.max_position_embeddings,
            return_token_type_ids=False,
            return_tensors="pt",
        )
        queries: Tensor = model.owlvit.get_text_features(**inputs.to(model.device)).pooler_output
        return queries


@dataclass(kw_only=True)
class SummarizerOptions:
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The hub id or directory of a chat model."""
    prompt: str = (
        "These captions all describe one photo:\n{captions}\n"
        'Summarise them, keeping every detail. Begin your summary after "{marker}".'
    )
    marker: str = "answer:"
    """Only the generated text after this marker is used."""
    max_new_tokens: int = 128

    def __post_init__(self) -> None:
        require_placeholders("summarizer.prompt", self.prompt, "captions", ["marker"])
        require_utf8(self.marker, "summarizer.marker")
        require_in_range("summarizer.max_new_tokens", self.max_new_tokens, 1)


class Summarizer(language_model.LanguageModel):
    def __init__(self, context: Context, options: SummarizerOptions) -> None:
        super().__init__(context, "summarizer.name", options)
        self.options = options

    def summarize(self, captions_by_image: Mapping[ImageRef, list[str]]) -> dict[ImageRef, str]:
        def summarize_missing(missing_requests: list[ImageQuestion]) -> Iterator[str]:
            model = self.load()
            for batch in batched(missing_requests, self.batch_size):
                for text in self.generate_texts(model, [request.question for request in batch]):
                    yield extract_summary(text, self.options.marker)

        # An entry's key includes its prompt, so new captions get a new summary.
        requests = {
            image: ImageQuestion(image, self._format_prompt(captions))
            for image, captions in captions_by_image.items()
        }
        cache = self.open_cache(
            JsonCache,
            "summaries",
            [Summarizer, extract_summary, *_SUMMARIZER_CODE],
            marker=self.options.marker,
            max_new_tokens=self.max_new_tokens,
        )
        cache.fill(requests.values(), summarize_missing, "Summarizing")
        return {image: cache[request] for image, request in requests.items()}

    def _format_prompt(self, captions: list[str]) -> str:
        lines = [f"{number}. {caption}" for number, caption in enumerate(captions, 1)]
        return self.options.prompt.format(captions="\n".join(lines), marker=self.options.marker)


def extract_summary(text: str, marker: str) -> str:
    """Return the text after `marker`, or the text before it if nothing follows."""
    before, *after = re.split(re.escape(marker), text, flags=re.IGNORECASE) if marker else [text]
    return " ".join(" ".join(after).split() or before.split())
