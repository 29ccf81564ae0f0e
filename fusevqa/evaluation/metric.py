"""VQA accuracy as a torchmetrics metric, for validation in any Lightning project."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from fusevqa.data.metrics.normalization import compute_custom_accuracy
from fusevqa.data.metrics.vqa import MIN_REFERENCES, compute_vqa_accuracy
from fusevqa.evaluation.accuracy import ScoreFunction, average_by_type, score_answers

if TYPE_CHECKING:
    from fusevqa.data.records import Split


class Accuracy(TypedDict):
    """Accuracies range from 0 to 100. Types without questions are omitted."""

    questions: Tensor
    accuracy: Tensor
    by_answer_type: dict[str, Tensor]
    by_question_type: dict[str, Tensor]


def score_by_reference_count(answer: str, references: Sequence[str]) -> float:
    """Apply the VQA rule or, with fewer than `MIN_REFERENCES`, the rule for custom data."""
    if len(references) < MIN_REFERENCES:
        return compute_custom_accuracy(answer, references)
    return compute_vqa_accuracy(answer, references)


class VQAAccuracy(Metric):
    """Accuracy overall and by type.

    Types are declared in the constructor, because state that is gathered across devices must be
    numeric.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    scores: list[Tensor]
    answer_type_codes: list[Tensor]
    question_type_codes: list[Tensor]

    def __init__(
        self,
        answer_types: Sequence[str] = (),
        question_types: Sequence[str] = (),
        rule: ScoreFunction = score_by_reference_count,
        **metric_options: Any,
    ) -> None:
        super().__init__(**metric_options)
        self.answer_types = sorted(answer_types)
        self.question_types = sorted(question_types)
        self.rule = rule
        for state in ("scores", "answer_type_codes", "question_type_codes"):
            self.add_state(state, default=[], dist_reduce_fx="cat")

    @classmethod
    def from_split(cls, split: "Split") -> Self:
        """Create a metric with the split's types and its benchmark's scoring rule."""
        return cls(
            split.list_unique("answer_type"),
            split.list_unique("question_type"),
            split.benchmark.score,
        )

    def update(
        self,
        answers: Sequence[str],
        references: Sequence[str | Sequence[str | Mapping[str, Any]]],
        answer_types: Sequence[str] | None = None,
        question_types: Sequence[str] | None = None,
    ) -> None:
        """Score a batch, without post-processing. Each argument has one entry per question.

        A question's references are a string, a list of strings, or VQA's {"answer": ...} records.
        PyTorch's default `collate_fn` transposes such lists, so use a custom `collate_fn`.
        """
        is_mismatched = isinstance(answers, str) or len(answers) != len(references)
        if is_mismatched or _is_transposed(references):
            raise ValueError(
                "Expected a list of answers, and one list of references per answer. If a "
                "DataLoader batched the references, its default collate_fn has transposed them."
            )
        scores = score_answers(self.rule, answers, list(map(_get_reference_texts, references)))
        answer_codes = self._encode_types(answer_types, self.answer_types, len(scores))
        question_codes = self._encode_types(question_types, self.question_types, len(scores))
        self.scores.append(torch.from_numpy(scores).to(self.device))
        self.answer_type_codes.append(answer_codes)
        self.question_type_codes.append(question_codes)

    def compute(self) -> Accuracy:
        scores = dim_zero_cat(self.scores)

        def average_by_code(codes: list[Tensor], names: list[str]) -> dict[str, Tensor]:
            means = average_by_type(scores.cpu().numpy(), names, dim_zero_cat(codes).cpu().numpy())
            return {name: scores.new_tensor(mean) for name, mean in means.items()}

        return {
            "questions": torch.tensor(len(scores)),
            "accuracy": scores.mean(),
            "by_answer_type": average_by_code(self.answer_type_codes, self.answer_types),
            "by_question_type": average_by_code(self.question_type_codes, self.question_types),
        }

    def _encode_types(
        self, type_names: Sequence[str] | None, vocabulary: list[str], count: int
    ) -> Tensor:
        """Return [count] indices into `vocabulary`, all -1 if `type_names` is None."""
        if type_names is None:
            return torch.full((count,), -1, device=self.device)
        if unknown := set(type_names).difference(vocabulary):
            raise ValueError(
                f"Unknown types {sorted(unknown)}. Pass them to VQAAccuracy in answer_types or "
                "question_types."
            )
        codes = {name: index for index, name in enumerate(vocabulary)}
        indices = [codes[name] for name in type_names]
        return torch.tensor(indices, dtype=torch.long, device=self.device)


def _is_transposed(references: Sequence[Any]) -> bool:
    """Detect a square batch of references that the default `collate_fn` has transposed.

    The shape cannot show it, but the types do: strings become tuples, and records become
    dictionaries of lists.
    """
    if any(isinstance(row, Mapping) for row in references):
        return True
    if all(isinstance(row, tuple) and len(row) == len(references) for row in references):
        return list(zip(*references, strict=True)) != list(references)
    # In older PyTorch, pin_memory converts the tuples to lists. Fall back on a statistic: one
    # question's references mostly agree, so transposed rows are more diverse than their columns.
    if len(references) < MIN_REFERENCES or any(
        isinstance(row, str) or len(row) != len(references) for row in references
    ):
        return False
    rows = list(map(_get_reference_texts, references))
    distinct_in_rows = sum(len(set(row)) for row in rows)
    distinct_in_columns = sum(len(set(column)) for column in zip(*rows, strict=True))
    return len(rows) < distinct_in_columns < 0.7 * distinct_in_rows


def _get_reference_texts(references: str | Sequence[str | Mapping[str, Any]]) -> list[str]:
    if isinstance(references, str):
        return [references]
    return [item if isinstance(item, str) else item["answer"] for item in references]
