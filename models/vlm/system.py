"""The direct VLM baseline: a vision-language model answers from the image and the question."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from transformers import AutoConfig

from fusevqa.errors import InputError, require_in_range
from fusevqa.evaluation.system import Answer, Context
from fusevqa.models import hub
from fusevqa.models.hub_vqa.blip import Blip, BlipOptions
from fusevqa.models.hub_vqa.system import PretrainedSystem
from fusevqa.models.ranking.decoding import SearchConfig
from fusevqa.models.ranking.ranker import CHAT_CHOICE_TEMPLATES, AnswerRanker
from fusevqa.models.stage import ImagePrompts, require_placeholders
from fusevqa.models.vlm.model import VisionLanguageModel
from fusevqa.models.vlm.preprocessing import VlmOptions

# The short-answer prompts of lmms-eval and VLMEvalKit.
_DEFAULT_CHAT_PROMPT = "{question}\nAnswer the question using a single word or phrase."
_ONE_WORD_PROMPT = "{question}\nAnswer with one word."
_PROMPTS_BY_MODEL_TYPE = {
    "blip-2": "Question: {question} Answer:",
    "idefics3": "{question}\nGive a very brief answer.",
    # With the standard prompts, SmolVLM2 often generates a sentence, which scores 0.
    "smolvlm": _ONE_WORD_PROMPT,
}
_MAX_MULTIWORD_FRACTION = 1 / 3


@dataclass(kw_only=True)
class DirectVlmOptions(VlmOptions):
    prompt: str | None = None
    """A template with {question}. Defaults to the model family's standard short-answer prompt."""
    max_new_tokens: int = 16

    def __post_init__(self) -> None:
        if self.prompt is not None:
            require_placeholders("model.prompt", self.prompt, "question")
        require_in_range("model.max_new_tokens", self.max_new_tokens, 1)


class DirectVlm(PretrainedSystem):
    def __init__(self, context: Context, model: DirectVlmOptions) -> None:
        if hub.load_pretrained(AutoConfig, model.name).model_type == Blip.model_type:
            options = BlipOptions(name=model.name, max_new_tokens=model.max_new_tokens)
            super().__init__(Blip(context, options))
        else:
            super().__init__(AnsweringVlm(context, model))
        self.resolve_for_evaluation(context)

    def resolve_for_evaluation(self, context: Context) -> Self:
        """Reject a default one-word prompt on custom data whose references are longer."""
        split, model = context.questions, self.model
        is_one_word = isinstance(model, AnsweringVlm) and model.defaults_to_one_word
        if is_one_word and split and split.has_answers and not split.benchmark.splits:
            multiword_count = sum(
                all(len(reference.split()) > 1 for reference in references)
                for references in split.get_column("references")
            )
            if multiword_count > _MAX_MULTIWORD_FRACTION * len(split):
                raise InputError(
                    f"The default prompt of {model.name} asks for one word, but "
                    f"{multiword_count:,} of the {len(split):,} questions have only longer "
                    "references. Set model.prompt, as in "
                    f"'{model.name},model.prompt={{question}},model.max_new_tokens=64'."
                )
        return self


class AnsweringVlm(VisionLanguageModel):
    def __init__(self, context: Context, options: DirectVlmOptions) -> None:
        super().__init__(context, "model.name", options)
        fallback = _DEFAULT_CHAT_PROMPT if self.preprocessor.has_chat_template else None
        prompt = options.prompt or _PROMPTS_BY_MODEL_TYPE.get(self.config.model_type, fallback)
        if not prompt:
            raise InputError(
                f"{self.name} has no chat template and no default prompt. Set model.prompt to the "
                "template that it was trained with, including {question}."
            )
        self.prompt = self.description["prompt"] = prompt
        self.defaults_to_one_word = not options.prompt and prompt == _ONE_WORD_PROMPT
        self.max_new_tokens = options.max_new_tokens
        self.ranker = AnswerRanker(
            self.preprocessor.tokenizer,
            CHAT_CHOICE_TEMPLATES,
            # On the reference path, every sequence holds its own copy of the image.
            max_sequences=self.batch_size if self.shares_prefix else self.reference_batch_size,
        )

    def check_choices(self, choices: Collection[str]) -> None:
        self.ranker.check_choices(choices)

    def count_truncated(self, questions: Sequence[str]) -> int:
        """Return 0: a prompt that exceeds the context raises an error instead."""
        return 0

    @torch.inference_mode()
    def rank(
        self, requests: Sequence[ImagePrompts], choices: Iterator[Sequence[str]], top_k: int
    ) -> Iterator[list[Answer]]:
        prompts = [
            ImagePrompts(image, [self.prompt.format(question=question) for question in questions])
            for image, questions in requests
        ]
        model = self.load()
        config = SearchConfig(self.max_new_tokens, self.get_eos_token_ids(model))
        batches = self.iter_search_batches(model, prompts, self.max_new_tokens)
        yield from self.ranker.rank_batches(batches, config, choices, top_k)
