"""Converts log-probabilities to confidences. It does not import PyTorch."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Annotated, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from fusevqa.data.metrics.normalization import canonicalize_text
from fusevqa.data.records import Mask, Split
from fusevqa.errors import InputError
from fusevqa.evaluation.accuracy import FloatArray, score_answers
from fusevqa.evaluation.system import Answer

_MIN_PROBABILITY = 1e-37  # Bounds both p and 1 - p. It is near the smallest normal fp32 value.
# For log(slope), log(complement_slope), intercept and yes_no.
_PRIOR_STANDARD_DEVIATIONS = np.array([0.5, 1.5, 1.5, 1.0])
# Without an upper bound, a sample with no wrong answer would make the map a step function.
_SLOPE_BOUNDS = (1e-4, 4.0)
_MIN_VQA_QUESTIONS = 1000


class BetaCalibration(msgspec.Struct, frozen=True):
    """Maps an answer's probability p to its expected score:

        sigmoid(slope * log(p) - complement_slope * log(1 - p) + intercept)

    Equal slopes give Platt scaling, and the defaults give the identity. The field names are stored
    in checkpoints and exported models.
    """

    slope: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    intercept: float = 0.0
    yes_no: float = 0.0
    """Added to the intercept for "yes" and "no", which are more often correct at the same p."""
    complement_slope: Annotated[float, msgspec.Meta(gt=0)] | None = None
    """Defaults to `slope`. A lower value discounts p near 1, as an overfitted model needs."""

    @classmethod
    def fit(
        cls, log_probabilities: ArrayLike, scores: ArrayLike, texts: Sequence[str] = ()
    ) -> Self:
        """Fit by regularized logistic regression on `scores` between 0 and 1.

        The Gaussian prior on the log slopes and intercepts is centered on the identity, so the
        model's probabilities stay informative when `scores` are few or all equal.
        """
        from scipy.optimize import minimize

        log_p, log_complement = _compute_clipped_logs(log_probabilities)
        targets = np.asarray(scores, float)
        is_paired = log_p.shape == targets.shape and log_p.size and not np.isnan(log_p).any()
        if not (is_paired and ((targets >= 0) & (targets <= 1)).all()):
            raise InputError(
                "Calibration requires a log-probability and a score from 0 to 1 for each answer."
            )
        ones = np.ones_like(log_p)
        features = np.stack([log_p, -log_complement, ones, ones * _is_yes_no(texts)])

        def compute_loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
            slopes = np.exp(parameters[:2])
            logits = np.r_[slopes, parameters[2:]] @ features
            loss = np.sum(np.logaddexp(0, logits) - targets * logits)
            gradient = np.r_[slopes, 1, 1] * (features @ (_sigmoid(logits) - targets))
            prior_gradient = parameters / _PRIOR_STANDARD_DEVIATIONS**2
            return float(loss + parameters @ prior_gradient / 2), gradient + prior_gradient

        bounds = [np.log(_SLOPE_BOUNDS)] * 2 + [(None, None)] * 2
        best = minimize(compute_loss_and_gradient, np.zeros(4), jac=True, bounds=bounds, tol=1e-12)
        log_slope, log_complement_slope, intercept, yes_no = best.x.tolist()
        return cls(math.exp(log_slope), intercept, yes_no, math.exp(log_complement_slope))

    def compute_confidences(
        self, log_probabilities: ArrayLike, texts: Sequence[str] = ()
    ) -> FloatArray:
        """Calibrate [questions], or [questions, top_k] with each row in descending order.

        `texts` holds each question's top answer.
        """
        intercepts = self.intercept + self.yes_no * _is_yes_no(texts)
        log_p, log_complement = _compute_clipped_logs(log_probabilities)
        logits = self.slope * log_p - (self.complement_slope or self.slope) * log_complement
        confidences = _sigmoid(logits.T + intercepts).T
        if log_p.ndim == 1:
            return confidences
        return _clip_alternatives(confidences, np.exp(log_p), np.exp(log_complement[:, :1]))

    def rank_choices(
        self, texts: Sequence[str], log_probabilities: Sequence[float]
    ) -> list[Answer]:
        """Sort choices by probability. Their confidences sum to 1, so the intercept cancels.

        If every choice has probability 0, every confidence is 0.
        """
        # An alternative's log(p) is close to the top answer's log(1 - p), so `complement_slope`
        # applies. Above 1, that slope only offsets the intercept, which choices do not get.
        slope = min(self.complement_slope, 1) if self.complement_slope else self.slope
        logits = slope * np.maximum(log_probabilities, np.finfo(np.float32).min)
        weights = np.exp(logits - logits.max())
        confidences = weights / weights.sum() * (max(log_probabilities) != -np.inf)
        answers = map(Answer, texts, confidences.tolist(), log_probabilities)
        return sorted(answers, key=lambda answer: -(answer.log_probability or 0))


UNCALIBRATED = BetaCalibration()


class AnswerVocabulary:
    """Ranks answers and choices for a classifier, whose probabilities are not calibrated."""

    def __init__(self, answers: Iterable[str]) -> None:
        self.answers = list(answers)

    def rank(
        self, log_probabilities: ArrayLike, choices: Sequence[Sequence[str]], top_k: int
    ) -> list[list[Answer]]:
        """Return up to `top_k` answers for each row of `log_probabilities`, [questions, answers].

        `choices` has one entry per question, which is empty for an open-ended question.
        """
        return [
            self._score_choices(scores, question_choices)[:top_k]
            if question_choices
            else self._select_top_answers(scores, top_k)
            for scores, question_choices in zip(np.asarray(log_probabilities), choices, strict=True)
        ]

    def find_indices(self, choice: str) -> list[int]:
        """Return the indices of all answers that normalize like `choice`, as "2" and "Two" do."""
        return self._indices_by_normalized_text.get(canonicalize_text(choice), [])

    def _select_top_answers(self, scores: FloatArray, top_k: int) -> list[Answer]:
        indices = np.argsort(-scores, kind="stable")[:top_k] if top_k > 1 else [scores.argmax()]
        return [
            Answer(self.answers[index], math.exp(scores[index]), float(scores[index]))
            for index in indices
        ]

    def _score_choices(self, scores: FloatArray, choices: Sequence[str]) -> list[Answer]:
        """A choice outside the vocabulary has probability 0."""
        totals = [np.logaddexp.reduce(scores[self.find_indices(choice)]) for choice in choices]
        return UNCALIBRATED.rank_choices(choices, list(map(float, totals)))

    @cached_property
    def _indices_by_normalized_text(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, answer in enumerate(self.answers):
            indices[canonicalize_text(answer)].append(index)
        return indices


def fit_to_answers(split: Split, answers: Sequence[Answer]) -> BetaCalibration:
    """Fit a calibration to a model's raw `answers`, one for each question of `split`."""
    predictions, references = split.postprocess_answers(answers), split.get_column("references")
    scores = score_answers(split.benchmark.score, predictions, references)
    log_probabilities = np.array([answer.log_probability for answer in answers], float)
    return BetaCalibration.fit(log_probabilities, scores / 100, answers)


def select_calibration_questions(split: Split) -> Mask:
    """Mask the questions scored by VQA accuracy, or all questions if those are too few to fit.

    Exact match with one reference gives lower scores than VQA accuracy with ten, so mixing the
    two metrics biases the fit.
    """
    is_exact = np.array(list(map(split.benchmark.is_exact_match, split.get_column("references"))))
    has_enough_vqa_questions = np.count_nonzero(~is_exact) >= _MIN_VQA_QUESTIONS
    return ~is_exact if has_enough_vqa_questions else np.ones_like(is_exact)


def _clip_alternatives(
    confidences: FloatArray, probabilities: FloatArray, remaining_probability: FloatArray
) -> FloatArray:
    """Limit answers 2 to k to their share of `1 - top confidence`, so that rows sum to at most 1.

    `remaining_probability` is the total of all answers but the first, including those beyond k.
    """
    top_confidence, alternatives = confidences[..., :1], probabilities[..., 1:]
    total = np.maximum(alternatives.sum(axis=-1, keepdims=True), remaining_probability)
    limits = (1 - top_confidence) * alternatives / np.maximum(total, _MIN_PROBABILITY)
    return np.concatenate([top_confidence, np.minimum(confidences[..., 1:], limits)], axis=-1)


def _is_yes_no(texts: Sequence[str]) -> FloatArray:
    return np.array([text.lower() in ("yes", "no") for text in texts] or 0, float)


def _compute_clipped_logs(log_probabilities: ArrayLike) -> tuple[FloatArray, FloatArray]:
    """Return finite log(p) and log(1 - p). The latter is exact even where p would round to 1."""
    log_p = np.asarray(log_probabilities, float).clip(np.log(_MIN_PROBABILITY), -_MIN_PROBABILITY)
    return log_p, np.log(-np.expm1(log_p))


def _sigmoid(logits: FloatArray) -> FloatArray:
    """`scipy.special.expit` would add SciPy's import time to every prediction."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)), float)
