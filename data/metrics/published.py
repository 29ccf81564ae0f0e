"""Accuracies from the literature, shown for comparison. Field names are keys of results.json."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class PublishedScore:
    system: str
    paper: str
    accuracy: float | None
    """None if the paper reports only one answer type."""
    by_answer_type: dict[str, float] = field(default_factory=dict)
    is_repeated: bool = False
    """Whether the evaluated system of the same name reproduces the paper's configuration."""


@dataclass(frozen=True)
class PublishedResults:
    split: str
    questions: int
    """The question count of the full split, on which all the scores were measured."""
    figures: list[PublishedScore]
    remark: str
    """Caveats for comparing these scores with the evaluated systems."""
