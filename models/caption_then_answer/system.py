"""The zero-shot baseline: describe the image, then let a language model answer from the text.

The method is that of "Tackling VQA with Pretrained Foundation Models without Further Training".
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Literal

from fusevqa.data.batches import Batch, list_image_questions, list_unique_images
from fusevqa.data.images import ImageRef
from fusevqa.devices import distributed
from fusevqa.errors import require_in_range
from fusevqa.evaluation.system import Answer, Context, RankingSystem
from fusevqa.models.caption_then_answer.describers import (
    Captioner,
    CaptionerOptions,
    Summarizer,
    SummarizerOptions,
    Tagger,
    TaggerOptions,
)
from fusevqa.models.caption_then_answer.examples import ExampleOptions, ExampleRetriever
from fusevqa.models.caption_then_answer.language_model import LanguageModel
from fusevqa.models.stage import require_placeholders

Strategy = Literal["greedy", "greedy_tags", "stochastic", "stochastic_summarized", "no_caption"]
_STOCHASTIC_BEAMS = 5


@dataclass(kw_only=True)
class AnswererOptions:
    name: str
    """The hub id or directory of a language model, such as Flan-T5."""
    prompt: str = "Context: {caption}\nQuestion: {question}\nShort Answer:"
    max_new_tokens: int = 5
    beams: int | None = None
    """Defaults to 5 for the stochastic strategies, and to 1 (greedy decoding) for the others."""
    length_penalty: float = -1.0
    """For beam search. A negative value favors short answers."""

    def __post_init__(self) -> None:
        require_placeholders("answerer.prompt", self.prompt, "question", ["caption"])
        require_in_range("answerer.max_new_tokens", self.max_new_tokens, 1)
        require_in_range("answerer.beams", self.beams, 1, 64)


class CaptionThenAnswer(RankingSystem):
    """Runs its stages sequentially, so that only one model is in memory at a time."""

    resumable = True
    answer_limit_setting = "answerer.max_new_tokens"

    def __init__(
        self,
        context: Context,
        captioner: CaptionerOptions,
        answerer: AnswererOptions,
        examples: ExampleOptions,
        tagger: TaggerOptions,
        summarizer: SummarizerOptions,
        strategy: Strategy = "greedy",
    ) -> None:
        self.strategy = strategy
        self.do_sample = strategy.startswith("stochastic")
        self.beams = answerer.beams or (_STOCHASTIC_BEAMS if self.do_sample else 1)
        self.options = replace(answerer, beams=self.beams)
        if strategy == "no_caption":  # This control must not use the image for retrieval either.
            examples = replace(examples, by="question")

        self.captioner = Captioner(context, captioner)
        self.answerer = LanguageModel(context, "answerer.name", self.options)
        self.tagger = Tagger(context, tagger) if strategy == "greedy_tags" else None
        uses_summarizer = strategy == "stochastic_summarized"
        self.summarizer = Summarizer(context, summarizer) if uses_summarizer else None
        self.retriever = ExampleRetriever(context, examples) if examples.shots else None
        stages = {
            "captioner": self.captioner,
            "tagger": self.tagger,
            "summarizer": self.summarizer,
            "examples": self.retriever,
            "answerer": self.answerer,
        }
        self.description = {"strategy": strategy} | {
            name: stage.description for name, stage in stages.items() if stage
        }

    def prepare_distributed(self, batches: Sequence[Batch]) -> None:
        """Shard the work on the train split across ranks, which then share it through the cache."""
        if self.retriever is None:
            return
        self.retriever.embed_rank_shard()
        distributed.all_gather(None)  # A barrier.
        local_queries = list_image_questions(distributed.get_rank_shard(batches))
        example_lists = self.retriever.retrieve(local_queries)
        local_images = {example.image for examples in example_lists for example in examples}
        all_images = sorted(set().union(*distributed.all_gather(local_images)))
        self.captioner.generate_captions(distributed.get_rank_shard(all_images), do_sample=False)
        distributed.all_gather(None)

    def check_choices(self, choices: Collection[str]) -> None:
        self.answerer.ranker.check_choices(choices)

    def rank(self, batches: Sequence[Batch], top_k: int) -> Iterator[list[list[Answer]]]:
        few_shot_prefixes = self._format_examples(batches)
        descriptions = self.describe(list_unique_images(batches))
        model, beams, length_penalty = self.answerer.load(), self.beams, self.options.length_penalty
        for batch in batches:
            prompts = [
                next(few_shot_prefixes)
                + self.options.prompt.format(caption=descriptions[image], question=question)
                for image, question in batch.get_image_questions()
            ]
            choices = batch.get_choices_per_question()
            yield self.answerer.rank(
                model, prompts, choices, top_k, beams, length_penalty, lowercase=True
            )

    def describe(self, photos: Sequence[ImageRef]) -> dict[ImageRef, str]:
        """Return the text that replaces each image in the answerer's prompt."""
        if self.strategy == "no_caption":
            return dict.fromkeys(photos, "")
        cache = self.captioner.generate_captions(photos, do_sample=self.do_sample)
        captions = {image: cache[image] for image in photos}
        if self.summarizer:
            return self.summarizer.summarize(captions)
        if self.tagger:
            tags = self.tagger.detect_tags(photos)
            return {
                image: _join_sentences([*texts, ", ".join(tags[image])])
                for image, texts in captions.items()
            }
        return {
            image: _join_sentences(texts) if self.do_sample else texts[0]
            for image, texts in captions.items()
        }

    def _format_examples(self, batches: Sequence[Batch]) -> Iterator[str]:
        """Return the in-context examples of each question as one string.

        This is not a generator, so retrieval and captioning finish before the answerer is loaded.
        """
        if self.retriever is None:
            return repeat("")
        example_lists = self.retriever.retrieve(list_image_questions(batches))
        template = self.retriever.options.prompt
        images = (example.image for examples in example_lists for example in examples)
        captions = self.captioner.generate_captions(images, do_sample=False)
        return (
            "".join(
                template.format(caption=captions[image][0], question=question, answer=answer)
                for image, question, answer in examples
            )
            for examples in example_lists
        )


def _join_sentences(texts: Iterable[str]) -> str:
    """Join the non-empty texts, ending each with exactly one period."""
    return " ".join(f"{sentence}." for text in texts if (sentence := text.rstrip(". ")))
