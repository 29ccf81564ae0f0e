"""Top-k answers and choice scores for generative models."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers.decoders import WordPiece

from fusevqa.data.options import DEFAULT_BATCH_SIZE
from fusevqa.errors import InputError
from fusevqa.evaluation.system import Answer
from fusevqa.models.ranking.calibration import UNCALIBRATED, BetaCalibration
from fusevqa.models.ranking.decoding import (
    EOS_PLACEHOLDER,
    GenerationOutput,
    SearchConfig,
    trim_at_eos,
)

SearchFunction = Callable[[list[int], SearchConfig], GenerationOutput]
"""Runs a search for the prompts with the given indices. A model needs to supply nothing else."""

CHAT_CHOICE_TEMPLATES = ("{}", " {}", "{}.", " {}.")
"""A general-purpose model may start its answer with a space and end it with a period."""

# WordPiece does not record spaces around punctuation, and decodes "12:55" as "12 : 55".
_SPACED_PUNCTUATION = re.compile(
    r"(?<=\w) [-/'_@] (?=\w)|(?<=\d)(?: : | ?\. )(?=\d)|(?<=\d) ?, (?=\d{3}\b)"
    r"|(?<=\b\w) & (?=\w\b)|(?<=\b[a-z]) ?\. (?=[a-z]\b)|(?<=\w) ?\. (?=(?:com|org|net)\b)"
    r"|^- (?=\d)|[$#(] | [%)]"
)


class SearchBatch(NamedTuple):
    """Consecutive prompts that are ready to be searched together."""

    prompt_count: int
    search: SearchFunction


class _ChoiceVariant(NamedTuple):
    """One tokenization of a choice, in one letter case and template."""

    choice_index: int
    token_ids: tuple[int, ...]


@dataclass(frozen=True)
class AnswerRanker:
    """Turns a model's search function into ranked answers with confidences."""

    tokenizer: Any
    choice_templates: Sequence[str]
    """The formats in which the model may generate a choice, such as `" {}."`."""
    max_choice_tokens: int = 64
    """Including the EOS token."""
    max_sequences: int = DEFAULT_BATCH_SIZE
    """The maximum number of choice variants or top-k beams in one search."""
    normalize_text: Callable[[str], str] = str
    """Applied to each generated answer."""
    calibration: BetaCalibration = UNCALIBRATED

    def rank(
        self,
        search: SearchFunction,
        config: SearchConfig,
        choices: Sequence[Sequence[str]],
        top_k: int,
    ) -> list[list[Answer]]:
        """Return up to `top_k` answers per prompt, the most probable first.

        `choices` has one entry per prompt, which is empty for an open-ended question. `config` is
        the model's default search.
        """
        open_indices = [index for index, prompt_choices in enumerate(choices) if not prompt_choices]
        answers = dict(self._generate_answers(search, config, open_indices, top_k))
        answers |= dict(self._score_choices(search, config, choices))
        return [answers[index][:top_k] for index in range(len(choices))]

    def rank_batches(
        self,
        batches: Iterable[SearchBatch],
        config: SearchConfig,
        choices: Iterator[Sequence[str]],
        top_k: int,
    ) -> Iterator[list[Answer]]:
        """Apply `rank` to each batch, consuming one entry of `choices` per prompt."""
        for prompt_count, search in batches:
            yield from self.rank(search, config, list(islice(choices, prompt_count)), top_k)

    def check_choices(self, choices: Iterable[str]) -> None:
        for choice in choices:
            token_count = max(map(len, self._tokenize_variants(choice))) + 1
            if token_count > self.max_choice_tokens:
                raise InputError(
                    f"The choice {choice[:60]!r} has {token_count:,} tokens, and this model's "
                    f"limit is {self.max_choice_tokens}. Shorten it."
                )

    def decode_answer(self, token_ids: list[int], eos_token_ids: Sequence[int]) -> str:
        answer_ids = trim_at_eos(token_ids, eos_token_ids)
        text: str = self.tokenizer.decode(answer_ids, skip_special_tokens=True).strip()
        if isinstance(getattr(self.tokenizer, "decoder", None), WordPiece):
            text = _SPACED_PUNCTUATION.sub(lambda match: match[0].replace(" ", ""), text)
        return self.normalize_text(text)

    def _generate_answers(
        self, search: SearchFunction, config: SearchConfig, prompt_indices: list[int], top_k: int
    ) -> Iterator[tuple[int, list[Answer]]]:
        """Yield `(prompt_index, answers)` for open-ended questions."""
        batch_size = len(prompt_indices)
        if top_k > 1:
            beams = max(config.beams, top_k)
            config = config._replace(beams=beams, num_return_sequences=beams, length_penalty=0.0)
            batch_size = self.max_sequences // beams
        eos_token_ids = config.eos_token_ids
        for batch_indices in batched(prompt_indices, max(batch_size, 1)):
            output = search(list(batch_indices), config)
            token_ids, scores = output.token_ids.tolist(), output.log_probabilities.tolist()
            top_texts = [self.decode_answer(sequences[0], eos_token_ids) for sequences in token_ids]
            confidences = self.calibration.compute_confidences(scores, top_texts).tolist()
            for row, prompt_index in enumerate(batch_indices):
                candidates = zip(token_ids[row], confidences[row], scores[row], strict=True)
                yield prompt_index, self._build_unique_answers(candidates, eos_token_ids)

    def _build_unique_answers(
        self, candidates: Iterable[tuple[list[int], float, float]], eos_token_ids: Sequence[int]
    ) -> list[Answer]:
        """Decode `(token_ids, confidence, log_probability)` triples, sorted by probability.

        Different sequences can decode to the same text, in which case the first is used.
        """
        answers: dict[str, Answer] = {}
        for token_ids, confidence, log_probability in candidates:
            if not answers or log_probability > -np.inf:
                text = self.decode_answer(token_ids, eos_token_ids)
                is_truncated = set(token_ids).isdisjoint(eos_token_ids)
                answers.setdefault(text, Answer(text, confidence, log_probability, is_truncated))
        return list(answers.values())

    def _score_choices(
        self, search: SearchFunction, config: SearchConfig, choices: Sequence[Sequence[str]]
    ) -> Iterator[tuple[int, list[Answer]]]:
        """Yield `(prompt_index, answers)`. A choice's probability is the sum over its variants."""
        choice_scores = {
            prompt_index: np.full(len(prompt_choices), -np.inf)
            for prompt_index, prompt_choices in enumerate(choices)
            if prompt_choices
        }
        for batch in self._batch_variants(choices):
            forced_token_ids = _pad_variants(list(batch.values()))
            _, sequence_count, token_count = forced_token_ids.shape
            forced_config = SearchConfig(
                token_count,
                config.eos_token_ids,
                num_return_sequences=sequence_count,
                forced_token_ids=forced_token_ids,
            )
            batch_scores = search(list(batch), forced_config).log_probabilities.tolist()
            for (prompt_index, variants), scores in zip(batch.items(), batch_scores, strict=True):
                indices = [variant.choice_index for variant in variants]
                np.logaddexp.at(choice_scores[prompt_index], indices, scores[: len(variants)])
        for prompt_index, totals in choice_scores.items():
            answers = self.calibration.rank_choices(choices[prompt_index], totals.tolist())
            yield prompt_index, answers

    def _batch_variants(
        self, choices: Sequence[Sequence[str]]
    ) -> Iterator[dict[int, Sequence[_ChoiceVariant]]]:
        """Yield `{prompt_index: variants}` batches of at most `max_sequences` padded sequences.

        A prompt with more variants than that is split over several batches.
        """
        tokenized = {choice: self._tokenize_variants(choice) for choice in set().union(*choices)}
        batch: dict[int, Sequence[_ChoiceVariant]] = {}
        for prompt_index, prompt_choices in enumerate(choices):
            variants = [
                _ChoiceVariant(choice_index, token_ids)
                for choice_index, choice in enumerate(prompt_choices)
                for token_ids in tokenized[choice]
            ]
            for chunk in batched(variants, self.max_sequences):
                max_variant_count = max(map(len, [chunk, *batch.values()]))
                if (len(batch) + 1) * max_variant_count > self.max_sequences:
                    yield batch
                    batch = {}
                batch[prompt_index] = chunk
        if batch:
            yield batch

    def _tokenize_variants(self, choice: str) -> list[tuple[int, ...]]:
        """Tokenize `choice` in every letter case and template that the model might prefer."""
        lowercase = choice.lower()
        cases = (choice, lowercase, choice[:1].upper() + choice[1:], lowercase.capitalize())
        texts = [template.format(case) for case in cases for template in self.choice_templates]
        encoded = self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True)
        return list(dict.fromkeys(map(tuple, encoded["input_ids"])))


def _pad_variants(batch: Sequence[Sequence[_ChoiceVariant]]) -> torch.Tensor:
    """Return [prompts, max variants, max tokens + 1], padded with `EOS_PLACEHOLDER`."""
    max_length = max(len(variant.token_ids) for variants in batch for variant in variants)
    padded = np.full((len(batch), max(map(len, batch)), max_length + 1), EOS_PLACEHOLDER)
    for row, variants in enumerate(batch):
        for column, (_, token_ids) in enumerate(variants):
            padded[row, column, : len(token_ids)] = token_ids
    return torch.from_numpy(padded)
