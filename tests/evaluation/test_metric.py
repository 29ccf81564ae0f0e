import random

import numpy as np
import pytest
from torch.utils.data import default_collate

from fusevqa.data.metrics.vqa import compute_vqa_accuracy
from fusevqa.evaluation.metric import VQAAccuracy


@pytest.mark.parametrize("seed", range(5))
def test_result_is_independent_of_batching(seed):
    rng = random.Random(seed)
    words = ["cat", "dog", "2", "two"]
    rows = [
        (rng.choice(words), rng.choices(words, k=10), rng.choice("ab"), rng.choice("xyz"))
        for _ in range(100)
    ]
    metric = VQAAccuracy(["b", "a", "unused"], ["x", "y", "z"])
    boundary = rng.randint(1, 99)
    for batch in (rows[:boundary], rows[boundary:]):
        metric.update(*zip(*batch, strict=True))

    def compute_expected(predicate):
        return pytest.approx(
            np.mean([100 * compute_vqa_accuracy(*row[:2]) for row in rows if predicate(row)])
        )

    result = metric.compute()
    assert float(result["accuracy"]) == compute_expected(lambda row: True)
    assert list(result["by_answer_type"]) == ["a", "b"]
    assert float(result["by_answer_type"]["b"]) == compute_expected(lambda row: row[2] == "b")
    assert float(result["by_question_type"]["z"]) == compute_expected(lambda row: row[3] == "z")


def test_types_are_optional():
    result = VQAAccuracy()(["cat", "cat"], [["cat"] * 10, ["cat"] + ["dog"] * 9])
    assert float(result["accuracy"]) == pytest.approx(65)


def test_undeclared_type_is_rejected():
    with pytest.raises(ValueError, match="number"):
        VQAAccuracy(["other"]).update(["1"], [["1"]], ["number"])


@pytest.mark.parametrize("references", ["blue", ["blue"], [{"answer": "blue"}] * 10])
def test_references_may_be_string_list_or_records(references):
    assert float(VQAAccuracy()(["blue", "b"], [references] * 2)["accuracy"]) == 50


def test_transposed_references_are_rejected():
    with pytest.raises(ValueError, match="transposed"):
        VQAAccuracy().update(["1"] * 4, [["1"] * 4] * 10)


@pytest.mark.parametrize("layout", ["strings", "records", "pinned"])
def test_transposed_references_are_rejected_in_square_batch(layout):
    references = [[str(index)] * 7 + ["a", "b", "c"] for index in range(10)]
    if layout == "records":
        references = [[{"answer": text} for text in row] for row in references]
    answers, collated = list(map(str, range(10))), default_collate(references)
    if layout == "pinned":
        collated = list(map(list, collated))
    assert float(VQAAccuracy()(answers, references)["accuracy"]) == 100
    with pytest.raises(ValueError, match="transposed"):
        VQAAccuracy().update(answers, collated)


def test_single_reference_uses_custom_data_rule():
    assert float(VQAAccuracy()(["3", "5"], ["3.0", "-5"])["accuracy"]) == 50
