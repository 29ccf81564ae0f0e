"""WUPS (Malinowski and Fritz, 2014): partial credit by Wu-Palmer similarity in WordNet.

Equal words score 1. Other words score the highest similarity between their noun senses, times 0.1
if it is below the threshold. A phrase is a set of normalized, unstemmed words: each word takes its
best match in the other phrase, the matches are multiplied, and the lower direction counts.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from statistics import fmean
from typing import Any

from fusevqa.console import create_progress_bar
from fusevqa.data.metrics.vqa import normalize_answer
from fusevqa.errors import InputError

THRESHOLDS = (0.9, 0.0)
# An answer with more distinct words scores 0. Its exact score would be close to 0, and slow.
_MAX_WORDS = 50


class Wups:
    def __init__(self, normalizer: Callable[[str], str] = normalize_answer) -> None:
        from nltk.corpus import wordnet

        try:
            wordnet.ensure_loaded()
        except LookupError as error:
            raise InputError(
                "WUPS requires WordNet. Install it with `python -m nltk.downloader wordnet`, or "
                "set NLTK_DATA to a directory that contains it."
            ) from error
        self._normalizer = normalizer
        self._get_senses = cache(
            lambda word: [_WordSense(synset) for synset in wordnet.synsets(word, wordnet.NOUN)]
        )
        self.get_similarity = cache(self._compute_similarity)

    def compute_means(
        self, answers: Sequence[str], references: Sequence[Sequence[str]]
    ) -> dict[str, float]:
        """Return the mean score from 0 to 100 at each threshold."""
        scores = []
        with create_progress_bar("WUPS", len(answers), " questions") as progress:
            for answer, question_references in zip(answers, references, strict=True):
                scores.append(self.score_answer(answer, question_references))
                progress.update()
        by_threshold = zip(THRESHOLDS, zip(*scores, strict=True), strict=True)
        return {str(threshold): 100 * fmean(values) for threshold, values in by_threshold}

    def score_answer(self, answer: str, references: Sequence[str]) -> list[float]:
        """Return the score from 0 to 1 at each threshold, against the best-matching reference."""
        answer_words = self._split_words(answer)
        reference_words = set(map(self._split_words, references))
        is_exact_match = answer_words in reference_words
        if is_exact_match or not 0 < len(answer_words) <= _MAX_WORDS:
            return [float(is_exact_match)] * len(THRESHOLDS)
        return [
            max(self._score_word_sets(answer_words, words, threshold) for words in reference_words)
            for threshold in THRESHOLDS
        ]

    def _split_words(self, text: str) -> tuple[str, ...]:
        return tuple(sorted(set(self._normalizer(text).split() or text.lower().split())))

    def _score_word_sets(
        self, answer_words: Sequence[str], reference_words: Sequence[str], threshold: float
    ) -> float:
        """Match each word to its most similar counterpart, and return the worse direction."""
        if not reference_words:
            return 0.0
        matrix = [
            [self.get_similarity(answer_word, word) for word in reference_words]
            for answer_word in answer_words
        ]
        row_maxima, column_maxima = map(max, matrix), map(max, zip(*matrix, strict=True))
        return min(
            math.prod(value if value >= threshold else value / 10 for value in maxima)
            for maxima in (row_maxima, column_maxima)
        )

    def _compute_similarity(self, first_word: str, second_word: str) -> float:
        if first_word == second_word:
            return 1.0
        pairs = product(self._get_senses(first_word), self._get_senses(second_word))
        return max((first.compute_similarity(second) for first, second in pairs), default=0.0)


class _WordSense:
    """Equivalent to NLTK's `wup_similarity`, but traverses hypernyms once and not once per pair."""

    def __init__(self, synset: Any) -> None:
        hypernyms = {ancestor for path in synset.hypernym_paths() for ancestor in path}
        # The least common subsumer is the deepest. NLTK breaks ties by identity, then by name.
        ranked = sorted(
            hypernyms, key=lambda node: (-node.min_depth(), node != synset, node.name())
        )
        # name -> (depth, distance from `synset`)
        self.ancestors: dict[str, tuple[int, int]] = {
            ancestor.name(): (ancestor.max_depth() + 1, synset.shortest_path_distance(ancestor))
            for ancestor in ranked
        }

    def compute_similarity(self, other: "_WordSense") -> float:
        for name, (depth, distance) in self.ancestors.items():
            if name in other.ancestors:
                _, other_distance = other.ancestors[name]
                return 2 * depth / (2 * depth + distance + other_distance)
        return 0.0
