"""Control systems, which measure how much of a score depends on the image."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from fusevqa.data.batches import Batch
from fusevqa.data.contamination import TrainingDataIndex
from fusevqa.data.datasets.registry import read_labeled_split
from fusevqa.data.images import ImageRef
from fusevqa.data.metrics.vqa import get_majority_answer
from fusevqa.errors import InputError
from fusevqa.evaluation.accuracy import FloatArray
from fusevqa.evaluation.system import Answer, Context, RankingSystem, System
from fusevqa.models.ranking.calibration import AnswerVocabulary

_MAX_QUESTION_TYPE_WORDS = 5  # VQA's longest question type is "how many people are in".


class CommonestAnswer(RankingSystem):
    """Predicts the most frequent training answer for each question type."""

    uses_hardware = False

    def __init__(self, context: Context) -> None:
        train_split = read_labeled_split(context.data).unify_reference_spellings()
        counts_by_type: defaultdict[str, Counter[str]] = defaultdict(Counter)
        columns = map(train_split.get_column, ("question_type", "references"))
        for question_type, references in zip(*columns, strict=True):
            # Each question counts once, regardless of its number of annotators.
            counts_by_type[question_type][get_majority_answer(references)] += 1
        self.priors_by_type = {
            question_type: _build_prior(counts) for question_type, counts in counts_by_type.items()
        }
        self.default_prior = _build_prior(sum(counts_by_type.values(), Counter[str]()))
        self.trained_on = TrainingDataIndex.from_image_names(train_split)
        self.description = {
            "prior": "The commonest training answer for each question type.",
            "training_questions": len(train_split),
        }

    def rank(self, batches: Sequence[Batch], top_k: int) -> Iterator[list[list[Answer]]]:
        @cache
        def rank_answers(question_type: str, choices: tuple[str, ...]) -> list[Answer]:
            vocabulary, log_prior = self.priors_by_type.get(question_type, self.default_prior)
            return vocabulary.rank(log_prior[None], [choices], top_k)[0]

        for batch in batches:
            columns = batch.question_types, batch.questions, batch.get_choices_per_question()
            yield [
                rank_answers(question_type or self._infer_question_type(question), tuple(choices))
                for question_type, question, choices in zip(*columns, strict=True)
            ]

    def _infer_question_type(self, question: str) -> str:
        """Return the longest known type that `question` starts with, as VQA defines its types."""
        words = re.findall(r"\w+", question.lower())
        prefixes = (" ".join(words[:count]) for count in range(_MAX_QUESTION_TYPE_WORDS, 0, -1))
        return next((prefix for prefix in prefixes if prefix in self.priors_by_type), "")


def _build_prior(counts: Counter[str]) -> tuple[AnswerVocabulary, FloatArray]:
    """Return the answers and their log relative frequencies."""
    return AnswerVocabulary(counts), np.log(np.array(list(counts.values())) / counts.total())


class ShuffledImages(System):
    """Wraps a system so that every question is paired with a wrong image."""

    def __init__(self, context: Context, system: System) -> None:
        self.system, self.seed = system, context.seed
        self.description = {"photos": "shuffled", "seed": self.seed, "system": system.description}
        self.resumable, self.pretrained_on = system.resumable, system.pretrained_on
        self.trained_on, self.chosen_on = system.trained_on, system.chosen_on
        self.answer_limit_setting = system.answer_limit_setting

    def get_input_images(self, images: list[ImageRef]) -> list[ImageRef]:
        if len(images) < 2:
            raise InputError("Shuffling requires at least two images. Raise --limit.")
        # A single random cycle has no fixed point, so no image maps to itself.
        cycle = np.random.default_rng(self.seed).permutation(len(images))
        permutation = np.empty_like(cycle)
        permutation[cycle] = np.roll(cycle, -1)
        return self.system.get_input_images([images[index] for index in permutation])

    def get_default_batch_size(self, questions_per_image: float) -> int:
        return self.system.get_default_batch_size(questions_per_image)

    def count_truncated_questions(self, questions: Sequence[str]) -> int:
        return self.system.count_truncated_questions(questions)

    def describe(self, photos: Sequence[ImageRef]) -> dict[ImageRef, str]:
        return self.system.describe(photos)

    def prepare_distributed(self, batches: Sequence[Batch]) -> None:
        self.system.prepare_distributed(batches)

    def answer(self, batches: Sequence[Batch]) -> Iterator[list[str]]:
        return self.system.answer(batches)
