"""Numbers and sentences that the terminal, the summaries and the report share."""

from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal

from fusevqa.data.metrics.published import PublishedResults
from fusevqa.data.metrics.vqa import MIN_REFERENCES
from fusevqa.errors import format_truncated_list
from fusevqa.evaluation.intervals import RESAMPLE_COUNT
from fusevqa.evaluation.results import (
    SIGNIFICANCE_LEVEL,
    Comparison,
    DataSummary,
    Results,
    SystemScore,
)
from fusevqa.evaluation.system import describe_truncation

_CONTAMINATION_MARKER = "*"
_USER_DATASETS = ("hub", "custom")


def format_points(value: float, decimals: int = 1, *, signed: bool = False) -> str:
    """Format percentage points. Halves round away from zero, and zero has no sign."""
    # Rounding to 9 decimals first removes floating-point noise, which could tip a half either way.
    rounded = Decimal(f"{value:.9f}").quantize(Decimal(10) ** -decimals, ROUND_HALF_UP)
    if not rounded:
        return f"{abs(rounded):f}"
    return f"{rounded:+f}" if signed else f"{rounded:f}"


def format_score(value: float, *, signed: bool = False) -> str:
    """Format an overall score or difference, with two decimals. Breakdowns have one."""
    return format_points(value, 2, signed=signed)


def format_interval(interval: tuple[float, float], *, signed: bool = False) -> str:
    return " to ".join(format_points(bound, signed=signed) for bound in interval)


def format_accuracy(system: SystemScore) -> str:
    """Format the accuracy, as mean ± standard deviation for a multi-seed system."""
    if system.seed_deviation is None:
        return format_score(system.accuracy)
    return f"{format_score(system.accuracy)} ± {format_score(system.seed_deviation)}"


def format_p_value(p_value: float) -> str:
    """Never round a significant p-value up to the significance level."""
    if p_value < 0.001:
        return "< 0.001"
    text = format_points(p_value, 3)
    return f"< {SIGNIFICANCE_LEVEL}" if p_value < SIGNIFICANCE_LEVEL <= float(text) else text


def format_significance(pair: Comparison) -> str:
    if not pair.is_fair_test:
        return "no fair test"
    return "unlikely to be chance" if pair.winner else "could be chance"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_system_label(system: SystemScore) -> str:
    return f"{system.name} {_CONTAMINATION_MARKER}" if system.is_contaminated else system.name


def truncate_middle(text: str, max_length: int = 100) -> str:
    """Keep both ends, because a long response usually ends with its answer."""
    half = max_length // 2
    return text if len(text) <= max_length else f"{text[:half]} [...] {text[-half:]}"


def describe_data(results: Results) -> str:
    """Return one line with the dataset, the split and their sizes."""
    data = results.data
    answered_count = data.questions + data.questions_left_out
    image_count = data.photos + data.photos_left_out
    questions = format_count(data.questions_in_split, "question")
    if answered_count < data.questions_in_split:
        questions = f"a sample (seed {data.seed}) of {answered_count:,} of {questions}"
    name = data.source if data.name in _USER_DATASETS else data.name
    split = f"{data.split} (held-out photos)" if data.is_held_out else data.split
    text = f"{name} {split}: {questions} about {format_count(image_count, 'photo')}"
    if data.questions_left_out:
        text += f", scored on the {data.questions:,} that are new to every system"
    return text


def format_caption(results: Results) -> str:
    text = (
        f"{describe_data(results)}. Intervals are from {RESAMPLE_COUNT:,} resamples of the photos"
    )
    if any(system.seeds for system in results.systems):
        text += ", and from the spread between seeds where there are several"
    return f"{text}."


def describe_published(published: PublishedResults) -> str:
    return (
        f"Published figures are on all {published.questions:,} questions of {published.split}. "
        f"{published.remark}"
    )


def describe_winner(results: Results) -> str:
    """Return the report's title. A winner must be significantly better than every other system."""
    best, *others = results.get_ranked_systems()
    if not results.data.is_fair_test:
        names = format_truncated_list(
            [system.name for system in results.systems if system.photos_trained_on]
        )
        return f"{'No winner' if others else 'No fair score'}: {names} trained on this data"
    best_accuracy = format_accuracy(best)
    if not others:
        return f"{best.name} scores {best_accuracy}"
    wins = [pair for pair in results.comparisons if pair.winner == best.name]
    outperformed = {name for pair in wins for name in (pair.first, pair.second)}
    if tied := next((other for other in others if other.name not in outperformed), None):
        return (
            f"No clear winner: {best.name} scores {best_accuracy}, against "
            f"{format_accuracy(tied)} for {tied.name}"
        )
    margin = format_score(best.accuracy - others[0].accuracy)
    text = f"{best.name} wins with {best_accuracy}, {margin} above {others[0].name}"
    return f"{text}, but it was trained on some of these photos" if best.is_contaminated else text


def iter_notes(results: Results) -> Iterator[str]:
    """Yield the footnotes of the accuracy table."""
    data = results.data
    for system in results.systems:
        yield from _iter_system_notes(system, data)
    if any(system.seeds for system in results.systems):
        text = "A figure over seeds is their mean, ± their standard deviation."
        if not all(system.seeds for system in results.systems):
            text += " Beside it, a single run is taken to vary as much."
        yield text
    if data.questions_left_out:
        yield (
            f"The figures leave out {format_count(data.questions_left_out, 'question')} that a "
            'system was trained on, or whose photo it was. "All questions" includes them, and is '
            "inflated."
        )
    if not data.is_fair_test:
        yield "No question is new to every system, so no winner is named."
    if data.name == "custom" and "/" in "".join(data.files):
        yield f"The questions are those of {data.files[0]}."
    if len(results.get_main_pairs()) < len(results.comparisons):
        yield "Only the highest system's differences are shown. results.json has every pair."
    if data.rule:
        yield data.rule
    if results.published:
        yield describe_published(results.published)
    for system in results.systems:
        if system.accuracy_lenient is not None:
            lenient_score = format_score(system.accuracy_lenient)
            yield f"{system.name} scores {lenient_score} {data.lenient_rule}."
    for system in results.systems:
        if note := system.description.get("note"):
            yield f"{system.name}: {note}"
    if data.metric == "exact_match":
        yield "An answer that matches any one reference gets full credit."
    elif count := data.scored_by_exact_match:
        yield (
            f"{count:,} questions have fewer than {MIN_REFERENCES} references, so they are "
            "scored by exact match."
        )


def _iter_system_notes(system: SystemScore, data: DataSummary) -> Iterator[str]:
    if count := system.photos_trained_on:
        image_count = data.photos + data.photos_left_out
        text = f"{system.name} was trained on {count:,} of these {image_count:,} photos"
        if system.scored_on_training_photos:
            yield f"{_CONTAMINATION_MARKER} {text}, so this is no fair test of it."
        else:
            yield f"{text}."
    if system.pretrained_on_split:
        yield (
            f"{_CONTAMINATION_MARKER} Its makers trained {system.name} on this split, so this is "
            "no fair test of it."
        )
    if system.chosen_on_these_questions:
        yield (
            f"{system.name} was chosen for its score on these questions, which inflates it. To "
            "publish a figure on them, evaluate its run directory, which then uses last.ckpt."
        )
    if count := system.questions_too_long:
        questions = format_count(count, "question")
        yield f"{system.name} read only the start of {questions}, too long for it."
    if count := system.answers_truncated:
        yield describe_truncation(system.name, count, system.answer_limit_setting)
