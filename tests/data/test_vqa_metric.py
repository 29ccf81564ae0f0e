import json
import random
from collections import Counter

import pytest

from fusevqa.data.metrics.vqa import clean_answer, compute_vqa_accuracy, normalize_answer
from tests.samples import read_dataset_split, read_predicted_answers


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The Dog.", "dog"),
        ("t-shirt", "t shirt"),
        ("t-shirt - red", "tshirt red"),
        ("1,000 left-hand", "1000 lefthand"),
        ("red,blue", "red blue"),
        ("a,-b", "b"),
        ("3.5", "3.5"),
        ("3. 5", "3 5"),
        (".5", ".5"),
        ("10:30", "10:30"),
        ("None", "0"),
        ("ten eleven", "10 eleven"),
        ("two oclock", "2 o'clock"),
        ("dont", "don't"),
        ("couldnt've couldn'tve couldntve", "couldn't've couldn't've couldntve"),
        ("its im ive shes lets well were", "its im ive shes lets well were"),
        ("x\t-y-z", "x yz"),
        ("x" + "." * 33, "x."),
        ("a an the", ""),
    ],
)
def test_normalize_answer(text, expected):
    assert normalize_answer(text) == expected


@pytest.mark.parametrize(
    ("match_count", "expected"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1)]
)
def test_accuracy_by_match_count(match_count, expected):
    references = ["2"] * match_count + ["3"] * (9 - match_count) + ["4"]
    assert compute_vqa_accuracy("Two.", references) == expected


def test_unanimous_references_are_not_normalized():
    assert compute_vqa_accuracy("Yes.", ["yes"] * 10) == 0
    assert compute_vqa_accuracy(" yes\n", ["yes"] * 9 + ["yes\t"]) == 1
    assert compute_vqa_accuracy("Yes.", ["yes"] * 9 + ["Yes"]) == 1
    assert compute_vqa_accuracy("Yes.", ["yes"] * 10, always_normalize=True) == 1


def test_accuracy_matches_explicit_leave_one_out():
    rng = random.Random(0)
    for _ in range(2000):
        references = rng.choices(["cat", "dog", "cow"], k=rng.randint(4, 12))
        subsets = [references[:index] + references[index + 1 :] for index in range(len(references))]
        expected = sum(min(1, subset.count("cat") / 3) for subset in subsets) / len(references)
        assert compute_vqa_accuracy("cat", references) == pytest.approx(expected)


def test_few_references_fall_back_to_exact_match():
    assert compute_vqa_accuracy(" Red. ", ["red"]) == 1
    assert compute_vqa_accuracy("red", ["blue", "RED."]) == 1
    assert compute_vqa_accuracy("a red", ["red"]) == 0
    assert compute_vqa_accuracy("two", ["2", "2", "2"]) == 0


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (" Yes.", "yes"),
        ('"A  red bus."\nIt is parked.', "red bus"),
        ("Two", "2"),
        ("T-shirt", "t-shirt"),
        ("10:30", "10:30"),
        ("A", "a"),
        ("one way", "one way"),
        ("", ""),
    ],
)
def test_clean_answer(raw, expected):
    assert clean_answer(raw) == expected


def test_real_data_scores_match_official_script(real_data_root):
    data_root = real_data_root / "vqa-scoring"
    split = read_dataset_split(data_root)
    answers = read_predicted_answers(data_root / "predictions.json")
    scores = {
        question_id: round(100 * compute_vqa_accuracy(answers[int(question_id)], references), 4)
        for question_id, references in zip(
            split.get_column("question_id"), split.get_column("references"), strict=True
        )
    }
    assert len(scores) == 3000
    assert scores == json.loads((data_root / "expected.json").read_text())["perQuestion"]


def test_clean_answer_preserves_accuracy_of_majority_answers(real_data_root):
    reference_lists = read_dataset_split(real_data_root / "vqa-scoring").get_column("references")
    total_loss = 0
    for references in reference_lists:
        answer = Counter(references).most_common(1)[0][0]
        total_loss += compute_vqa_accuracy(answer, references)
        total_loss -= compute_vqa_accuracy(clean_answer(answer), references)
    assert 100 * total_loss / len(reference_lists) <= 0.03
