"""Score every system's answers, and aggregate the scores into `Results`.

One answer is scored by `Benchmark.score`, which `score_systems` applies through `score_answers`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import chain, combinations, compress, starmap
from typing import NamedTuple

import numpy as np

from fusevqa import __version__
from fusevqa.data.metrics.published import PublishedResults
from fusevqa.data.records import IndexArray, Mask, Split
from fusevqa.evaluation import intervals
from fusevqa.evaluation.accuracy import FloatArray, average_by_type, score_answers
from fusevqa.evaluation.calibration import Calibration, compute_calibration
from fusevqa.evaluation.inference import RunAnswers
from fusevqa.evaluation.intervals import RunMeans, run_paired_test
from fusevqa.evaluation.results import (
    FORMAT_VERSION,
    Comparison,
    DataSummary,
    Difference,
    Results,
    Score,
    SeedScore,
    SystemScore,
)
from fusevqa.evaluation.robustness import Robustness, compute_robustness
from fusevqa.evaluation.wups import Wups

MAX_TYPES = 100  # A user's type column may have any number of distinct values.


class ScoredEvaluation(NamedTuple):
    """`Results`, with the per-question data for the report and questions.csv."""

    results: Results
    split: Split
    """The counted questions: those in the main score."""
    answers: Sequence[RunAnswers]
    """Each system's answers to all questions. A multi-seed system has its median seed's."""
    scores: FloatArray
    """[systems, counted questions] The scores of `answers`."""
    all_scores: Sequence[FloatArray]
    """Each system's [runs, all questions] scores."""
    is_counted: Mask
    """[all questions] Whether each question is in `split`."""


def score_systems(
    system_runs: Sequence[Sequence[RunAnswers]],
    split: Split,
    full_split_size: int,
    seed: int,
    wups: Wups | None = None,
    published: PublishedResults | None = None,
    is_held_out: bool = False,
) -> ScoredEvaluation:
    """Score and compare the systems' runs on `split`, a sample of `full_split_size` questions.

    Questions that overlap any system's training data are excluded, unless none would remain.
    """
    benchmark, references = split.benchmark, split.get_column("references")
    all_scores = [
        np.stack([score_answers(benchmark.score, run.texts, references) for run in runs])
        for runs in system_runs
    ]

    # Exclude the contaminated questions.
    is_counted = np.ones(len(split), bool)
    for run in chain.from_iterable(system_runs):
        if run.is_contaminated is not None:
            is_counted &= ~run.is_contaminated
    if not (is_fair_test := bool(is_counted.any())):
        is_counted[:] = True
    counted_split, counted_scores = split, all_scores
    unfiltered_scores: Sequence[Score | None] = [None] * len(system_runs)
    if not is_counted.all():
        unfiltered_means = _bootstrap_runs(all_scores, split, seed)
        unfiltered_scores = [_estimate_accuracy(means, split) for means in unfiltered_means]
        counted_split = split.filter_rows(is_counted)
        counted_scores = [scores[:, is_counted] for scores in all_scores]
        references = counted_split.get_column("references")
    image_indices = counted_split.photo_of_question
    counted_images = np.unique(split.photo_of_question[is_counted])

    # Aggregate each system's scores, and compare each pair.
    run_means = _bootstrap_runs(counted_scores, counted_split, seed)
    aggregator = _ScoreAggregator(counted_split, references, is_counted, counted_images, seed, wups)
    system_data = zip(system_runs, counted_scores, run_means, unfiltered_scores, strict=True)
    systems = list(starmap(aggregator.aggregate, system_data))
    mean_scores = [scores.mean(axis=0) for scores in counted_scores]
    comparisons = []
    for first, second in combinations(range(len(systems)), 2):
        differences = mean_scores[first] - mean_scores[second]
        outcome = run_paired_test(run_means[first], run_means[second], differences, image_indices)
        first_name, second_name = systems[first].name, systems[second].name
        comparisons.append(Comparison(first_name, second_name, *outcome, is_fair_test))

    data = DataSummary(
        name=benchmark.name,
        source=benchmark.source,
        split=counted_split.name,
        digest=counted_split.compute_text_digest(),
        questions=len(counted_split),
        questions_in_split=full_split_size,
        photos=len(counted_images),
        scored_by_exact_match=sum(map(benchmark.is_exact_match, references)),
        rule=benchmark.rule,
        lenient_rule=benchmark.lenient_rule,
        seed=seed,
        files=benchmark.file_names,
        questions_left_out=len(split) - len(counted_split),
        photos_left_out=len(split.questions_per_image) - len(counted_images),
        is_fair_test=is_fair_test,
        is_held_out=is_held_out,
        metric=benchmark.location.metric,
    )
    versions = {"fusevqa": __version__}
    versions |= {package: version(package) for package in ("torch", "transformers")}
    if published and not published.questions == full_split_size == len(counted_split):
        published = None  # Published scores cover the full split, and a subset is not comparable.
    results = Results(FORMAT_VERSION, data, systems, comparisons, versions, published)
    _add_type_differences(results, counted_scores, counted_split)

    medians = [_find_median_run(means.observed) for means in run_means]
    answers = [runs[median] for runs, median in zip(system_runs, medians, strict=True)]
    median_scores = [scores[median] for scores, median in zip(counted_scores, medians, strict=True)]
    return ScoredEvaluation(
        results, counted_split, answers, np.stack(median_scores), all_scores, is_counted
    )


@dataclass(frozen=True)
class _ScoreAggregator:
    """Builds each system's `SystemScore` on the counted questions. Values are means over runs."""

    split: Split
    references: Sequence[Sequence[str]]
    is_counted: Mask
    """[all questions] Selects the questions of `split` from a run's answers."""
    counted_images: IndexArray
    """The indices of `split`'s images among all images."""
    seed: int
    wups: Wups | None

    def aggregate(
        self,
        runs: Sequence[RunAnswers],
        scores: FloatArray,
        means: RunMeans,
        unfiltered_score: Score | None,
    ) -> SystemScore:
        """`scores` is [runs, counted questions]."""
        main_score = _estimate_accuracy(means, self.split)
        by_answer_type, by_question_type = (
            average_by_type(scores.mean(axis=0), *self.split.encode_categories(column))
            for column in ("answer_type", "question_type")
        )
        median_run = runs[_find_median_run(means.observed)]
        image_masks = [run.is_training_image for run in runs if run.is_training_image is not None]
        durations = [run.seconds for run in runs if run.seconds is not None]
        return SystemScore(
            name=median_run.name,
            questions=len(self.split),
            accuracy=main_score.accuracy,
            interval=main_score.interval,
            by_answer_type=by_answer_type,
            by_question_type=by_question_type,
            accuracy_lenient=self._compute_lenient_accuracy(runs, main_score.accuracy),
            wups=self._compute_wups(runs),
            robustness=self._compute_robustness(runs, scores),
            photos_trained_on=int(np.any(image_masks, axis=0).sum()),
            seconds=sum(durations) if durations else None,
            answers_timed=sum(run.answers_timed for run in runs),
            description=median_run.description,
            on_all_questions=unfiltered_score,
            scored_on_training_photos=any(map(self._is_scored_on_training_data, runs)),
            chosen_on_these_questions=any(run.is_selected_on_split for run in runs),
            questions_too_long=max(run.truncated_question_count for run in runs),
            answers_truncated=max(run.truncated_answer_count for run in runs),
            answer_limit_setting=median_run.answer_limit_setting,
            pretrained_on_split=any(run.pretrained_on_split for run in runs),
            calibration=self._compute_calibration(runs, scores),
            seeds=[
                SeedScore(run.seed, accuracy, run.description)
                for run, accuracy in zip(runs, means.observed.tolist(), strict=True)
                if run.seed is not None
            ],
            seed_deviation=float(means.observed.std(ddof=1)) if len(runs) > 1 else None,
            median_seed=median_run.seed,
        )

    def _select_counted[T](self, values: Sequence[T]) -> list[T]:
        return list(compress(values, self.is_counted.tolist()))

    def _score_texts(self, texts: Sequence[str], *, lenient: bool = False) -> FloatArray:
        score_function = partial(self.split.benchmark.score, lenient=lenient)
        return score_answers(score_function, self._select_counted(texts), self.references)

    def _compute_lenient_accuracy(
        self, runs: Sequence[RunAnswers], accuracy: float
    ) -> float | None:
        """Return the accuracy under the lenient rule, or None if it equals `accuracy`."""
        is_postprocessed = runs[0].seconds is not None
        if is_postprocessed and self.split.benchmark.clean_up_covers_lenient_rule:
            return None
        run_accuracies = [self._score_texts(run.texts, lenient=True).mean() for run in runs]
        lenient_accuracy = float(np.mean(run_accuracies))
        return lenient_accuracy if abs(lenient_accuracy - accuracy) > 1e-9 else None

    def _compute_wups(self, runs: Sequence[RunAnswers]) -> dict[str, float] | None:
        if not self.wups:
            return None
        run_texts = (self._select_counted(run.texts) for run in runs)
        means = [self.wups.compute_means(texts, self.references) for texts in run_texts]
        return {key: float(np.mean([run_means[key] for run_means in means])) for key in means[0]}

    def _compute_calibration(
        self, runs: Sequence[RunAnswers], scores: FloatArray
    ) -> Calibration | None:
        """Pool the answers of all runs. Return None unless every run has confidences."""
        confidences = [self._select_counted(run.confidences) for run in runs if run.confidences]
        if len(confidences) < len(runs):
            return None
        return compute_calibration(np.ravel(confidences), scores.ravel())

    def _compute_robustness(
        self, runs: Sequence[RunAnswers], clean_scores: FloatArray
    ) -> Robustness | None:
        if not (conditions := list(runs[0].corrupted_texts)):
            return None
        corrupted_scores = (
            np.stack([self._score_texts(texts) for texts in run.corrupted_texts.values()])
            for run in runs
        )
        return compute_robustness(
            clean_scores, corrupted_scores, conditions, self.split.photo_of_question, self.seed
        )

    def _is_scored_on_training_data(self, run: RunAnswers) -> bool:
        if self.split.benchmark.splits_share_photos:
            return run.is_contaminated is not None and bool(run.is_contaminated.any())
        if run.is_training_image is None:
            return False
        return bool(run.is_training_image[self.counted_images].any())


def _find_median_run(accuracies: FloatArray) -> int:
    """Return the index of the median, or of the lower median for an even number of runs."""
    return int(np.argsort(accuracies, kind="stable")[(len(accuracies) - 1) // 2])


def _bootstrap_runs(system_scores: Sequence[FloatArray], split: Split, seed: int) -> list[RunMeans]:
    """Bootstrap each system's [runs, questions] scores, on shared resamples."""
    means = intervals.bootstrap_means(np.concatenate(system_scores), split.photo_of_question, seed)
    boundaries = np.cumsum([len(scores) for scores in system_scores])[:-1]
    return [
        RunMeans(np.array([run.mean() for run in scores]), resampled)
        for scores, resampled in zip(system_scores, np.split(means, boundaries), strict=True)
    ]


def _estimate_accuracy(means: RunMeans, split: Split) -> Score:
    accuracy = float(means.observed.mean())
    image_variance = float(means.resampled.mean(axis=0).var())
    interval = intervals.compute_accuracy_interval(
        accuracy, intervals.sample_over_seeds(means), image_variance, split.photo_of_question
    )
    return Score(accuracy, interval)


def _add_type_differences(results: Results, scores: Sequence[FloatArray], split: Split) -> None:
    """Fill in `by_question_type`, in place, for the pairs in `results.get_main_pairs()`."""
    scores_by_name = dict(zip((system.name for system in results.systems), scores, strict=True))
    main_pairs = [{pair.first, pair.second} for pair in results.get_main_pairs()]
    comparator = intervals.TypeComparator(split, "question_type", MAX_TYPES)
    for pair in results.comparisons:
        if {pair.first, pair.second} in main_pairs:
            estimates = comparator.compare(scores_by_name[pair.first], scores_by_name[pair.second])
            for name, estimate in estimates.items():
                pair.by_question_type[name] = Difference(*estimate)
