"""Selecting the answer key and the question ids of a predictions file for a custom table."""

import random

import pytest

import fusevqa
from tests.samples import run_eval_command, write_csv, write_json

ROWS = [[f"{color}.png", "Color?", color] for color in ("red", "green", "blue")]


@pytest.fixture
def run_evaluation(tmp_path, run_failing_command):
    """Evaluate entries on the table. Return the accuracy, or with `expect_error`, the message."""
    write_csv(tmp_path, ROWS)

    def evaluate_entries(entries, *flags, expect_error=False):
        path = write_json(tmp_path / "p.json", entries) if isinstance(entries, list) else entries
        if expect_error:
            return run_failing_command(
                "eval", path, "--data.name=custom", f"--data.root={tmp_path}", *flags
            )
        results = run_eval_command(tmp_path, tmp_path / "out", path, "--data.name=custom", *flags)
        return results["systems"][0]["accuracy"]

    return evaluate_entries


def build_correct_entries(key="answer", **extra_fields):
    return [{"id": number, key: row[2], **extra_fields} for number, row in enumerate(ROWS, 1)]


@pytest.mark.parametrize("key", ["predict", "Prediction", "pred_ans", "model_answer"])
def test_prediction_key_takes_precedence_over_references(run_evaluation, key):
    assert run_evaluation(build_correct_entries(**{key: "pink"})) == 0


@pytest.mark.parametrize(
    ("reference_key", "key", "value"),
    [
        ("answer", "llava_says", "pink"),
        ("answer", "resps", ["pink"]),
        ("answer", "pred_idx", 2),
        ("answer", "generation", None),
        ("answer", "model_output", "pink"),
        ("output", "answer", "pink"),
    ],
)
def test_references_next_to_unknown_key_require_answer_key(
    run_evaluation, reference_key, key, value
):
    entries = build_correct_entries(reference_key, **{key: value})
    assert f"--answer_key {key}" in run_evaluation(entries, expect_error=True)
    assert run_evaluation(entries, f"--answer_key={reference_key}") == 100
    if value == "pink":
        assert run_evaluation(entries, f"--answer_key=other,{key}") == 0


def test_ambiguous_answer_key_is_rejected(run_evaluation):
    assert "--answer_key" in run_evaluation(
        build_correct_entries("pred", output="pink"), expect_error=True
    )
    assert "--answer_key" in run_evaluation(
        build_correct_entries("predict", answer="pink"), expect_error=True
    )
    entries = build_correct_entries()
    entries[0]["response"] = "pink"
    assert "$[1].response" in run_evaluation(entries, expect_error=True)
    assert "No predictions file has" in run_evaluation(
        build_correct_entries(), "--answer_key=x", expect_error=True
    )


def test_metadata_keys_do_not_require_answer_key(run_evaluation):
    assert (
        run_evaluation(build_correct_entries(question="Color?", model="m", gt_answer="x", prob=0.5))
        == 100
    )
    assert (
        run_evaluation(
            [entry | {"answer": "pink"} for entry in build_correct_entries(why="Unsure.")]
        )
        == 0
    )


@pytest.mark.parametrize("column", ["id", "qid"])
def test_fallback_id_column_is_used(run_evaluation, tmp_path, column):
    rows = [[number, *row] for number, row in enumerate(ROWS, 1)]
    write_csv(tmp_path, rows[::-1], header=f"{column},image,question,answer")
    entries = [{column: number, "answer": answer} for number, *_, answer in rows]
    assert run_evaluation(entries) == 100
    entries = [{"question_id": number, "answer": answer} for number, *_, answer in rows]
    assert f"--data.columns.question_id to {column}" in run_evaluation(entries, expect_error=True)
    assert run_evaluation(entries, f"--data.columns.question_id={column}") == 100


def test_non_unique_id_column_is_ignored(run_evaluation, tmp_path):
    write_csv(tmp_path, [[7, *row] for row in ROWS], header="id,image,question,answer")
    assert run_evaluation(build_correct_entries()) == 100


@pytest.mark.parametrize("seed", range(4))
def test_saved_predictions_survive_row_reordering(run_evaluation, tmp_path, seed):
    rows = [[f"{number % 4}.png", f"Q{number % 6}", str(number % 6)] for number in range(14)]
    write_csv(tmp_path, rows)
    data = {"name": "custom", "root": tmp_path}
    fusevqa.evaluate(
        {"function": lambda _, question: question[1:]}, data=data, out=tmp_path / "first"
    )
    random.Random(seed).shuffle(rows)
    write_csv(tmp_path, rows)
    assert run_evaluation(saved_path := tmp_path / "first/predictions/function.json") == 100
    rows[0][1] = "Another question?"
    write_csv(tmp_path, rows)
    assert "table does not have" in run_evaluation(saved_path, expect_error=True)


@pytest.mark.parametrize(("column", "ids"), [("No", "321"), ("id", ["3", "", "1"]), ("", "321")])
def test_ids_matching_two_columns_are_rejected(run_evaluation, tmp_path, column, ids):
    rows = [[row_id, *row] for row_id, row in zip(ids, ROWS[::-1], strict=True)]
    write_csv(tmp_path, rows, header=f"{column},image,question,answer")
    assert "--data.columns.question_id to" in run_evaluation(
        build_correct_entries(), expect_error=True
    )


@pytest.mark.parametrize(("key", "template"), [("image", "/x/{}.png"), ("Image_ID", "{}")])
def test_row_numbers_are_verified_against_image_keys(run_evaluation, tmp_path, key, template):
    entries = [entry | {key: template.format(entry["answer"])} for entry in build_correct_entries()]
    assert run_evaluation(entries) == 100
    write_csv(tmp_path, sorted(ROWS))
    assert "If the table was sorted" in run_evaluation(entries, expect_error=True)
