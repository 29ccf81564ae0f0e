"""Base classes for systems made of one pretrained model, and the lookup of a hub id's system."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby, islice
from typing import Any, Protocol

from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoImageProcessor,
    AutoModelForVisualQuestionAnswering,
    AutoTokenizer,
)

from fusevqa.data.batches import Batch, list_image_questions
from fusevqa.errors import InputError
from fusevqa.evaluation.system import Answer, Context, RankingSystem
from fusevqa.models import hub
from fusevqa.models.stage import ImagePrompts, Stage, escape_special_tokens

_CLASS_PATHS_BY_ARCHITECTURE = {
    "BlipForQuestionAnswering": "fusevqa.models.hub_vqa.BlipVqa",
    "ViltForQuestionAnswering": "fusevqa.models.hub_vqa.ViltVqa",
}
# transformers lists these as image-text-to-text, but they only caption or transcribe.
_CAPTION_ONLY_MODEL_TYPES = ("blip", "vision-encoder-decoder")

_VQAV2_SPLITS = {("vqav2", "train"), ("vqav2", "val")}
_CAULDRON_SPLITS = {("vqav2", "train"), ("okvqa", "train"), ("vqa_rad", "train")}
_TRAINING_SPLITS_BY_HUB_ID = {
    # `train_files` in configs/vqa.yaml of github.com/salesforce/BLIP
    "Salesforce/blip-vqa-*": _VQAV2_SPLITS,
    # VQAv2Dataset of github.com/dandelin/ViLT, which holds out only a small part of val
    "dandelin/vilt-b32-finetuned-vqa": _VQAV2_SPLITS,
    # Their model cards list HuggingFaceM4/the_cauldron, which contains these training splits.
    "HuggingFaceTB/SmolVLM*-Instruct": _CAULDRON_SPLITS,
    # The fine-tuning mixtures of arxiv.org/abs/2405.02246 and arxiv.org/abs/2408.12637
    "HuggingFaceM4/idefics2-8b": _CAULDRON_SPLITS,
    "HuggingFaceM4/Idefics3-8B-Llama3": _CAULDRON_SPLITS,
    # The instruction mixture of arxiv.org/abs/2310.03744
    "llava-hf/llava-1.5-*": {("vqav2", "train"), ("okvqa", "train"), ("gqa", "train")},
    # scripts/train/single_image.yaml of github.com/LLaVA-VL/LLaVA-NeXT
    "llava-hf/llava-onevision-*": {("vqa_rad", "train")},
}


class AnsweringModel(Protocol):
    """A stage that answers directly from the image and the question."""

    name: str
    description: dict[str, Any]

    def rank(
        self, requests: Sequence[ImagePrompts], choices: Iterator[Sequence[str]], top_k: int
    ) -> Iterator[list[Answer]]:
        """Yield each question's answers in order. `choices` yields one entry per question."""

    def check_choices(self, choices: Collection[str]) -> None: ...

    def count_truncated(self, questions: Sequence[str]) -> int: ...


class PretrainedSystem(RankingSystem):
    """Adapts an `AnsweringModel` to the evaluator's batches."""

    resumable = True
    answer_limit_setting = "model.max_new_tokens"

    def __init__(self, model: AnsweringModel) -> None:
        self.model = model
        self.description = {"model": model.description}
        self.pretrained_on = get_known_training_splits(model.name)

    def count_truncated_questions(self, questions: Sequence[str]) -> int:
        return self.model.count_truncated(questions)

    def check_choices(self, choices: Collection[str]) -> None:
        self.model.check_choices(choices)

    def rank(self, batches: Sequence[Batch], top_k: int) -> Iterator[list[list[Answer]]]:
        # Group across batches, so that an image whose questions span several is encoded once.
        requests = [
            ImagePrompts(image, [pair.question for pair in pairs])
            for image, pairs in groupby(list_image_questions(batches), key=lambda pair: pair.image)
        ]
        choices = (entry for batch in batches for entry in batch.get_choices_per_question())
        answers = self.model.rank(requests, choices, top_k)
        for batch in batches:
            yield list(islice(answers, len(batch.questions)))


@dataclass(kw_only=True)
class VqaOptions:
    name: str
    """The model's hub id or directory."""


class VqaStage(Stage):
    """The base class of BLIP-VQA and ViLT. Both take the bare question, without a prompt."""

    model_type: str

    def __init__(self, context: Context, options: VqaOptions) -> None:
        super().__init__(context, "model.name", options)
        self.image_processor = hub.load_pretrained(AutoImageProcessor, self.name, backend="pil")
        self.tokenizer = hub.load_pretrained(AutoTokenizer, self.name)
        self.max_length: int = self.config.get_text_config().max_position_embeddings

    def get_auto_class(self) -> Any:
        is_supported = self.config.model_type == self.model_type
        return AutoModelForVisualQuestionAnswering if is_supported else None

    def tokenize(self, questions: Sequence[str], max_length: int | None = None) -> list[list[int]]:
        texts = [escape_special_tokens(question, self.tokenizer) for question in questions]
        encoded = self.tokenizer(texts, truncation=True, max_length=max_length or self.max_length)
        return list(encoded["input_ids"])

    def count_truncated(self, questions: Sequence[str]) -> int:
        sequences = self.tokenize(questions, self.max_length + 1)
        return sum(len(token_ids) > self.max_length for token_ids in sequences)


def infer_system_config(name: str) -> dict[str, Any]:
    """Return the `class_path` and `init_args` of the system that runs a hub id or directory."""
    config = hub.load_pretrained(AutoConfig, name)
    architecture = next(iter(hub.get_architectures(config)), config.model_type)
    if architecture in _CLASS_PATHS_BY_ARCHITECTURE:
        class_path = _CLASS_PATHS_BY_ARCHITECTURE[architecture]
    elif (
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and config.model_type not in _CAPTION_ONLY_MODEL_TYPES
    ):
        class_path = "fusevqa.models.vlm.DirectVlm"
    else:
        raise InputError(
            f"{name} is a {architecture}, which cannot answer questions about an image. Use a VQA "
            "model, such as Salesforce/blip-vqa-base, or a VLM, such as "
            "HuggingFaceTB/SmolVLM-256M-Instruct."
        )
    return {"class_path": class_path, "init_args": {"model": {"name": name}}}


def get_known_training_splits(name: str) -> Collection[tuple[str, str]]:
    """Return `(benchmark, split)` pairs. The model may have been trained on others as well."""
    return {
        split
        for pattern, splits in _TRAINING_SPLITS_BY_HUB_ID.items()
        if fnmatchcase(name.lower(), pattern.lower())  # Hub ids are case-insensitive.
        for split in splits
    }
