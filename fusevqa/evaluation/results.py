"""The schema of results.json. Field names are its keys.

Files from earlier releases may lack the fields that have a default.
"""

from dataclasses import dataclass, field
from typing import Any

from fusevqa.data.metrics.published import PublishedResults
from fusevqa.evaluation.calibration import Calibration
from fusevqa.evaluation.robustness import Robustness

FORMAT_VERSION = 1
SIGNIFICANCE_LEVEL = 0.05
_MAX_MAIN_PAIRS = 15


@dataclass(frozen=True)
class Score:
    accuracy: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class SeedScore:
    seed: int
    accuracy: float
    description: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Difference:
    difference: float
    interval: tuple[float, float]

    def negate(self) -> "Difference":
        low, high = self.interval
        return Difference(-self.difference, (-high, -low))


@dataclass(frozen=True)
class SystemScore:
    name: str
    questions: int
    accuracy: float
    interval: tuple[float, float]
    by_answer_type: dict[str, float]
    by_question_type: dict[str, float] = field(repr=False)
    accuracy_lenient: float | None
    """The accuracy under the benchmark's lenient rule, or None if it equals `accuracy`."""
    wups: dict[str, float] | None
    """The WUPS score at each threshold."""
    robustness: Robustness | None = field(repr=False)
    photos_trained_on: int
    seconds: float | None
    answers_timed: int
    description: dict[str, Any] = field(repr=False)
    on_all_questions: Score | None = None
    """The score including the contaminated questions, or None if none were excluded."""
    scored_on_training_photos: bool = False
    chosen_on_these_questions: bool = False
    questions_too_long: int = 0
    answers_truncated: int = 0
    answer_limit_setting: str | None = None
    """The name of the system's setting that limits answer tokens."""
    pretrained_on_split: bool = False
    """Whether its pretraining data is known to include the scored split."""
    calibration: Calibration | None = field(default=None, repr=False)
    """None for a system without confidences. The answers of all seeds are pooled."""
    seeds: list[SeedScore] = field(default_factory=list)
    """Empty for a single run. Otherwise every score above is a mean over these seeds."""
    seed_deviation: float | None = None
    """The sample standard deviation of the seeds' accuracies."""
    median_seed: int | None = None
    """The seed with the median accuracy, whose answers the gallery shows."""

    @property
    def is_contaminated(self) -> bool:
        """Whether `accuracy` includes data that the system was trained on."""
        return self.scored_on_training_photos or self.pretrained_on_split


@dataclass(frozen=True)
class Comparison:
    first: str
    second: str
    difference: float
    """The accuracy of `first` minus that of `second`."""
    interval: tuple[float, float]
    p_value: float
    is_fair_test: bool = True
    by_question_type: dict[str, Difference] = field(default_factory=dict, repr=False)
    """By descending type frequency. Empty for a pair that is not in `Results.get_main_pairs`."""

    @property
    def winner(self) -> str | None:
        """The name of the significantly better system, if there is one."""
        if self.p_value >= SIGNIFICANCE_LEVEL or not self.is_fair_test:
            return None
        low, high = self.interval
        if low > 0:
            return self.first
        return self.second if high < 0 else None

    def swap_systems(self) -> "Comparison":
        low, high = self.interval
        return Comparison(
            self.second,
            self.first,
            -self.difference,
            (-high, -low),
            self.p_value,
            self.is_fair_test,
            {name: difference.negate() for name, difference in self.by_question_type.items()},
        )


@dataclass(frozen=True)
class DataSummary:
    name: str
    source: str | None
    split: str
    digest: str
    """A hash of the scored questions and their references."""
    questions: int
    questions_in_split: int
    photos: int
    scored_by_exact_match: int
    rule: str | None
    lenient_rule: str
    seed: int
    files: list[str] = field(default_factory=list)
    questions_left_out: int = 0
    """Answered but excluded from `questions`, because they overlap a system's training data."""
    photos_left_out: int = 0
    is_fair_test: bool = True
    """False if every question is contaminated, in which case none is excluded."""
    is_held_out: bool = False
    """Whether the questions are about the images that training holds out of `split`."""
    metric: str | None = None
    """The value of `--data.metric`."""


@dataclass(frozen=True)
class Results:
    format_version: int
    data: DataSummary
    systems: list[SystemScore]
    comparisons: list[Comparison]
    versions: dict[str, str]
    published: PublishedResults | None = None

    def get_ranked_systems(self) -> list[SystemScore]:
        """Return the systems by descending accuracy."""
        return sorted(self.systems, key=lambda system: -system.accuracy)

    def get_ranked_pairs(self) -> list[Comparison]:
        """Return the comparisons sorted by rank, each with the better system as `first`."""
        rank = {system.name: index for index, system in enumerate(self.get_ranked_systems())}
        pairs = [
            pair if rank[pair.first] < rank[pair.second] else pair.swap_systems()
            for pair in self.comparisons
        ]
        return sorted(pairs, key=lambda pair: (rank[pair.first], rank[pair.second]))

    def get_main_pairs(self) -> list[Comparison]:
        """Return the ranked pairs or, above `_MAX_MAIN_PAIRS`, only those with the best system."""
        pairs = self.get_ranked_pairs()
        return pairs if len(pairs) <= _MAX_MAIN_PAIRS else pairs[: len(self.systems) - 1]

    def get_sweeps(self) -> dict[str, Robustness]:
        """Return the corruption sweep results by system name."""
        return {system.name: system.robustness for system in self.systems if system.robustness}
