"""The answer classifier: a vocabulary of frequent answers, and the layers that score them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusevqa.models.fusion.config import FusionOptions
from fusevqa.models.fusion.fusions.answer_scores import (
    MAX_SCORED_TOKENS,
    PAD_TOKEN_ID,
    AnswerScores,
)
from fusevqa.models.fusion.fusions.base import FcRelu, Fusion, Widths
from fusevqa.models.fusion.fusions.initialization import TrainingData, list_most_frequent_answers
from fusevqa.models.fusion.preprocessing import Preprocessor
from fusevqa.models.fusion.tensors import Padded

if TYPE_CHECKING:
    from fusevqa.models.fusion.model import FusionModel

_MAX_MENTION_TOKENS = 4
_INITIAL_GATE, _MENTION_WEIGHT = 0.3, 3.0
_INITIAL_MIXTURE_LOG_ODDS = 3.0  # The classifier starts with 95% of the mixture's weight.
_MIN_STD = 0.003
_DRIFT_ANSWER_COUNT, _DRIFT_SHARPNESS = 64, 8.0
# The parameters and buffers of `AnswerScorer` that have one row per answer.
_PER_ANSWER_TENSORS = ("token_ids", "mention_ids", "vectors", "prior", "visual_weight")


class VocabularyEntry(NamedTuple):
    token_ids: Sequence[int]
    """The decoder's token ids, including EOS."""
    mention_ids: Sequence[int]
    """The text encoder's token ids for the answer within a question."""
    embedding: Tensor
    """The text embedding of the answer's prompt."""


def format_answer_prompts(answers: Sequence[str]) -> list[str]:
    return [f"a photo of {answer}." for answer in answers]


def build_vocabulary_entries(
    answers: Sequence[str], embeddings: Tensor, preprocessor: Preprocessor
) -> list[VocabularyEntry]:
    token_ids = preprocessor.answers.tokenize(answers)
    mention_ids = preprocessor.prompts.tokenize_phrases(answers)
    return list(map(VocabularyEntry, token_ids, mention_ids, embeddings))


class AnswerClassifier(nn.Module):
    """The module that holds a model's `AnswerScorer`."""

    scorer: "AnswerScorer"

    def embed_answers(self, model: "FusionModel", prompts: Padded) -> Tensor:
        """Embed tokenized answer prompts: [answers, embedding size]."""
        raise NotImplementedError

    def update_vocabulary(self, model: "FusionModel", data: TrainingData) -> None:
        """Put the most frequent training answers first in the vocabulary."""
        answers = list_most_frequent_answers(data.split, self.scorer.capacity)
        embed = partial(self.embed_answers, model)
        embeddings = data.embed_prompts(model, format_answer_prompts(answers), embed)
        self.scorer.add_answers(build_vocabulary_entries(answers, embeddings, model.preprocessor))


class ScoringFusion(Fusion, AnswerClassifier):
    """A fusion whose `Prefix` includes `answer_scores`."""

    has_scorer = True
    fused: FcRelu

    def get_classifier_layers(self) -> list[nn.Module | None]:
        """Return the layers that the answer scores depend on."""
        raise NotImplementedError

    def get_hidden_consumers(self) -> list[nn.Linear]:
        """Return the layers whose input is the output of the FC+ReLU layer."""
        scorer = self.scorer
        return [self.fused.to_prefix, scorer.expected, scorer.gates, scorer.list_gate]


class PrefixClassifier(AnswerClassifier):
    """`model.fusion.classifier`: scores the mean of a question's prefix tokens, for any fusion."""

    def __init__(self, options: FusionOptions, widths: Widths) -> None:
        super().__init__()
        self.width = widths.question_vector
        self.scorer = AnswerScorer(options.listed_answers, self.width, 0, self.width)
        # The fusion ends in a linear layer. Stacking a second one on it lowers accuracy.
        self.scorer.register_module("expected", nn.Identity())

    def forward(self, tokens: Padded) -> AnswerScores:
        mask = tokens.mask[..., None]
        mean = (tokens.values * mask).sum(dim=1) / mask.sum(dim=1)
        resized = functional.pad(mean, (0, self.width - mean.shape[1]))
        scores: AnswerScores = self.scorer(resized, mean.new_empty(len(mean), 0, self.width), None)
        return scores

    def embed_answers(self, model: "FusionModel", prompts: Padded) -> Tensor:
        """The text encoder may have trained since it embedded the vocabulary.

        So each embedding is corrected by the drift of the most similar frequent answers.
        """
        embeddings = functional.normalize(model.encode_questions(prompts).vectors)
        scorer, preprocessor = self.scorer, model.preprocessor
        rows = scorer.token_ids[scorer.is_occupied][:_DRIFT_ANSWER_COUNT].tolist()
        if not rows:
            return embeddings
        answers = preprocessor.answers.tokenizer.batch_decode(
            [[token_id for token_id in row if token_id != PAD_TOKEN_ID] for row in rows],
            skip_special_tokens=True,
        )
        token_ids = preprocessor.prompts(format_answer_prompts(list(map(str.strip, answers))))
        token_ids = token_ids._replace(values=token_ids.values.to(embeddings.device))
        current = functional.normalize(model.encode_questions(token_ids).vectors)
        distances = torch.cdist(embeddings, current).square()
        weights = (-_DRIFT_SHARPNESS * distances / distances.mean(dim=1, keepdim=True)).softmax(1)
        return embeddings + weights.nan_to_num(1) @ (scorer.vectors[: len(rows)] - current)

    def initialize_from_data(self, model: "FusionModel", data: TrainingData) -> None:
        is_new = not self.scorer.is_occupied.any()
        self.update_vocabulary(model, data)
        if is_new:
            self.scorer.standardize_answers()


class AnswerScorer(nn.Module):
    """Scores each answer as the sum of three terms.

    1. Its embedding's dot product with a projection of the FC+ReLU output.
    2. Its embedding's similarity to the image.
    3. Whether the question mentions it, as in "Is it gas or electric?".

    All three depend only on the answer's text, so a new answer is scored without training.
    """

    token_ids: Tensor
    first_alike: Tensor
    """Stored name of `AnswerScores.prefix_groups`."""
    mention_ids: Tensor
    vectors: Tensor
    mean_answer: Tensor
    answer_scale: Tensor
    mean_views: Tensor
    cosine_scale: Tensor

    def __init__(self, capacity: int, hidden_size: int, view_count: int, width: int) -> None:
        """An image is represented by `view_count` embeddings of size `width`."""
        super().__init__()
        self.capacity = capacity
        self.expected = nn.Linear(hidden_size, width)
        self.gates = nn.Linear(hidden_size, view_count + 2)
        self.prior = nn.Parameter(torch.zeros(capacity))
        self.visual_weight = nn.Parameter(torch.ones(capacity))
        for weight in (*self.expected.parameters(), self.gates.weight):
            nn.init.zeros_(weight)
        nn.init.constant_(self.gates.bias, _INITIAL_GATE)
        self.list_gate = nn.utils.skip_init(nn.Linear, hidden_size, 1)
        """Computes `AnswerScores.gate`."""
        nn.init.zeros_(self.list_gate.weight)
        nn.init.constant_(self.list_gate.bias, _INITIAL_MIXTURE_LOG_ODDS)
        self.register_buffer("token_ids", torch.full((capacity, MAX_SCORED_TOKENS), PAD_TOKEN_ID))
        self.register_buffer("first_alike", _compute_prefix_groups(self.token_ids))
        mention_ids = torch.full((capacity, _MAX_MENTION_TOKENS), PAD_TOKEN_ID)
        self.register_buffer("mention_ids", mention_ids)
        self.register_buffer("vectors", torch.zeros(capacity, width))
        self.register_buffer("mean_answer", torch.zeros(width))
        self.register_buffer("answer_scale", torch.ones(width))
        self.register_buffer("mean_views", torch.zeros(view_count, width))
        self.register_buffer("cosine_scale", torch.ones(view_count))

    def forward(self, hidden: Tensor, views: Tensor, question_ids: Padded | None) -> AnswerScores:
        """`views` is [questions, views, width]. Without `question_ids`, term 3 is omitted."""
        answers = self.centered_embeddings
        expected = (self.expected(hidden) * self.answer_scale) @ answers.T + self.prior
        similarities = self._compute_similarities(views, answers) * self.cosine_scale[:, None]
        gates = self.gates(hidden).float()[..., None]
        scores = expected + (gates[:, :-2] * similarities).sum(dim=1) * self.visual_weight
        if question_ids:
            # The similarity to the first attended view selects among the mentioned answers.
            mention_bonus = _MENTION_WEIGHT * gates[:, -2] + gates[:, -1] * similarities[:, 1]
            scores = scores + mention_bonus * self.find_mentions(question_ids)
        gate = self.list_gate(hidden).float()
        return AnswerScores(scores, self.token_ids, self.first_alike, gate)

    @property
    def centered_embeddings(self) -> Tensor:
        """[answers, width]"""
        return self.vectors - self.mean_answer

    @property
    def is_occupied(self) -> Tensor:
        """[answers] False for the unused rows of the vocabulary."""
        return self.token_ids[:, 0] != PAD_TOKEN_ID

    def find_mentions(self, question_ids: Padded) -> Tensor:
        """Return [questions, answers]: whether the answer's tokens are a span of the question."""
        max_length = int(question_ids.lengths.max())
        token_ids = question_ids.values.masked_fill(~question_ids.mask, PAD_TOKEN_ID)
        token_ids = functional.pad(
            token_ids[:, :max_length], (0, _MAX_MENTION_TOKENS), value=PAD_TOKEN_ID
        )
        is_start = self.mention_ids[:, 0] != PAD_TOKEN_ID  # -> [questions, positions, answers]
        for offset, expected in enumerate(self.mention_ids.T):
            actual = token_ids[:, offset : offset + max_length, None]
            is_start = is_start & ((actual == expected) | (expected == PAD_TOKEN_ID))
        return is_start.any(dim=1)

    def _compute_similarities(self, views: Tensor, answers: Tensor) -> Tensor:
        """Return [questions, views, answers], with the views centered."""
        return ((functional.normalize(views, dim=-1) - self.mean_views) @ answers.T).float()

    @torch.no_grad()
    def standardize_answers(self) -> None:
        """Fit the statistics to the current answers. Later answers reuse them."""
        std, mean = torch.std_mean(self.vectors[self.is_occupied], dim=0, correction=0)
        self.mean_answer.copy_(mean)
        self.answer_scale.copy_(len(mean) ** -0.5 / std.clamp(min=_MIN_STD))

    @torch.no_grad()
    def standardize(self, views: Tensor) -> None:
        self.standardize_answers()
        self.update_view_means(views)
        answers = self.centered_embeddings[self.is_occupied]
        std = self._compute_similarities(views, answers).std(dim=(0, 2), correction=0)
        self.cosine_scale.copy_(1 / std.clamp(min=_MIN_STD))

    @torch.no_grad()
    def update_view_means(self, views: Tensor, weight: float = 1.0) -> None:
        self.mean_views.lerp_(functional.normalize(views, dim=-1).mean(dim=0), weight)

    @torch.no_grad()
    def add_answers(self, entries: Sequence[VocabularyEntry]) -> None:
        """Move `entries` to the front of the vocabulary, and evict answers beyond `capacity`.

        An answer that is already in the vocabulary keeps its learned weights.
        """
        tensors = [getattr(self, name) for name in _PER_ANSWER_TENSORS]
        rows = zip(*(tensor.cpu().clone() for tensor in tensors), strict=True)
        old_rows = {tuple(row[0].tolist()): row for row in rows if row[0][0] != PAD_TOKEN_ID}
        new_rows: dict[tuple[int, ...], tuple[Tensor, ...]] = {}
        for row in map(_build_row, entries):  # Of long answers that start alike, keep the first.
            new_rows.setdefault(tuple(row[0].tolist()), row)
        merged_rows = list((new_rows | old_rows).values())[: self.capacity]
        for tensor, values in zip(tensors, zip(*merged_rows, strict=True), strict=True):
            tensor[: len(merged_rows)] = torch.stack(values)
        self.first_alike.copy_(_compute_prefix_groups(self.token_ids))

    @contextmanager
    def extend_vocabulary(self, entries: Sequence[VocabularyEntry]) -> Iterator[None]:
        """Append `entries` to the vocabulary for the duration of the context."""
        originals = {name: getattr(self, name) for name in (*_PER_ANSWER_TENSORS, "first_alike")}
        new_columns = zip(*map(_build_row, entries), strict=True)
        try:
            for name, values in zip(_PER_ANSWER_TENSORS, new_columns, strict=True):
                original = originals[name]
                extended = torch.cat([original, torch.stack(values).to(original)])
                is_parameter = isinstance(original, nn.Parameter)
                setattr(self, name, nn.Parameter(extended) if is_parameter else extended)
            self.first_alike = _compute_prefix_groups(self.token_ids).to(self.token_ids)
            yield
        finally:
            for name, original in originals.items():
                setattr(self, name, original)


def _build_row(entry: VocabularyEntry) -> tuple[Tensor, ...]:
    """Return the initial value of each of `_PER_ANSWER_TENSORS`."""

    def pad_or_truncate(token_ids: Sequence[int], length: int) -> Tensor:
        return torch.tensor([*token_ids, *[PAD_TOKEN_ID] * length][:length])

    mention_ids = entry.mention_ids if len(entry.mention_ids) <= _MAX_MENTION_TOKENS else []
    return (
        pad_or_truncate(entry.token_ids, MAX_SCORED_TOKENS),
        pad_or_truncate(mention_ids, _MAX_MENTION_TOKENS),
        functional.normalize(entry.embedding.cpu(), dim=0),
        torch.tensor(0.0),
        torch.tensor(1.0),
    )


def _compute_prefix_groups(token_ids: Tensor) -> Tensor:
    first_rows: dict[tuple[int, ...], int] = {}
    return torch.tensor(
        [
            [first_rows.setdefault(tuple(ids[: step + 1]), row) for step in range(len(ids))]
            for row, ids in enumerate(token_ids.tolist())
        ]
    )
