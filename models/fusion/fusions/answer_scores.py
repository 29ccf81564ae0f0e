"""The answer classifier's output, and how it is mixed into the decoder's token distribution."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import LogitsProcessor

from fusevqa.models.fusion.tensors import Padded, compute_position_ids, copy_to_device

MAX_SCORED_TOKENS = 12
"""The classifier scores this many tokens of an answer. The decoder alone generates the rest."""
PAD_TOKEN_ID = -1
MASKED_SCORE = -1e9
"""Excludes an answer. Unlike -inf, it gives a finite softmax when a whole row is masked."""
_MIN_PROBABILITY = 1e-30


class AnswerScores(NamedTuple):
    """Logits over the answer vocabulary, which bias the decoder without constraining it.

    The classifier's probability for a next token is the total probability of the answers that
    continue with it, among those that start with the tokens generated so far. If no answer starts
    with those tokens, the decoder's logits are unchanged.
    """

    scores: Tensor
    """[questions, answers]"""
    token_ids: Tensor
    """[answers, MAX_SCORED_TOKENS]"""
    prefix_groups: Tensor
    """[answers, MAX_SCORED_TOKENS] The index of the first answer with the same leading tokens."""
    gate: Tensor
    """[questions, 1] The log-odds of the classifier's weight in the mixture."""

    def select_questions(self, indices: list[int]) -> "AnswerScores":
        return self._replace(scores=self.scores[indices], gate=self.gate[indices])

    def mix_teacher_forced(self, logits: Tensor, answers: Padded) -> Tensor:
        """For training, where `logits` has one row per token of `answers`."""
        lengths, device = answers.lengths, logits.device
        question_indices = copy_to_device(np.repeat(np.arange(len(lengths)), lengths), device)
        steps = copy_to_device(compute_position_ids(lengths), device)
        history = answers.values.index_select(0, question_indices)
        return self._mix(logits, question_indices, history, steps)

    def mix_next_token(self, logits: Tensor, question_indices: Tensor, history: Tensor) -> Tensor:
        """For generation, where each row of `logits` follows that entire row of `history`."""
        steps = torch.full_like(question_indices, history.shape[1])
        return self._mix(logits, question_indices, history, steps)

    def to_logits_processor(self, beams: int) -> LogitsProcessor:
        return _AnswerScoresProcessor(self, beams)

    def compute_loss(self, answers: Padded) -> Tensor:
        """Return the classifier's mean cross-entropy. An out-of-vocabulary answer counts as 0."""
        is_in_vocabulary, labels = find_answers(answers, self.token_ids)
        losses = functional.cross_entropy(self.scores, labels, reduction="none")
        return (losses * is_in_vocabulary).mean()

    def _mix(
        self, logits: Tensor, question_indices: Tensor, history: Tensor, steps: Tensor
    ) -> Tensor:
        """Row i of `logits` predicts the token that follows `history[i, :steps[i]]`."""
        history = history[:, :MAX_SCORED_TOKENS]
        is_future = torch.arange(history.shape[1], device=steps.device) >= steps[:, None]
        is_equal = self.token_ids[:, : history.shape[1]] == history[:, None]
        is_candidate = (is_equal | is_future[:, None]).all(dim=-1)
        is_candidate &= (steps < MAX_SCORED_TOKENS)[:, None]
        next_ids, groups = (
            table.T.index_select(0, steps.clamp(max=MAX_SCORED_TOKENS - 1))
            for table in (self.token_ids, self.prefix_groups)
        )
        scores = self.scores.index_select(0, question_indices)
        is_candidate &= (next_ids != PAD_TOKEN_ID) & (scores > MASKED_SCORE)
        probabilities = scores.masked_fill(~is_candidate, MASKED_SCORE).softmax(dim=1)
        # The first answer of each group gets the group's total probability, and the others get 0.
        totals = torch.zeros_like(scores).scatter_add(1, groups, probabilities * is_candidate)
        next_ids = next_ids.clamp(min=0)
        decoder_log_probs = logits.gather(1, next_ids) - logits.logsumexp(dim=1, keepdim=True)
        gate = self.gate.index_select(0, question_indices)
        classifier_log_odds = gate + totals.clamp(min=_MIN_PROBABILITY).log()
        # log(mixture / decoder term), so that the logits of all other tokens stay unchanged.
        offsets = functional.softplus(classifier_log_odds - decoder_log_probs)
        # A token that the decoder's generation config suppresses stays suppressed.
        return logits.scatter_add(1, next_ids, offsets.where((totals > 0) & offsets.isfinite(), 0))


def find_answers(answers: Padded, vocabulary_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether each answer is in the vocabulary, and its index there if it is."""
    token_ids = answers.values.masked_fill(~answers.mask, PAD_TOKEN_ID)[:, None, :MAX_SCORED_TOKENS]
    is_match = (vocabulary_ids[:, : token_ids.shape[2]] == token_ids).all(dim=-1)
    is_in_vocabulary, indices = is_match.max(dim=1)
    return is_in_vocabulary, indices


class _AnswerScoresProcessor(LogitsProcessor):  # type: ignore[misc]
    """Returns log-probabilities, because transformers' beam search does not renormalize."""

    def __init__(self, answer_scores: AnswerScores, beams: int) -> None:
        self.answer_scores, self.beams = answer_scores, beams

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        question_indices = torch.arange(len(scores), device=scores.device) // self.beams
        logits = self.answer_scores.mix_next_token(scores, question_indices, input_ids)
        return logits.log_softmax(dim=-1)
