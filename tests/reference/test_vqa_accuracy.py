"""Compares VQA accuracy with the official script's output, as stored by record.py."""

import json

import pytest
from PIL import Image

from benchmarks.workload import Question, write_split
from fusevqa.data.metrics.vqa import compute_vqa_accuracy
from tests.reference.record import SCORES_PATH
from tests.samples import read_dataset_split, run_eval_command, to_image_bytes, write_json

RECORDING = json.loads(SCORES_PATH.read_text())
RECORDS, TOTALS = RECORDING["questions"], RECORDING["totals"]


@pytest.mark.parametrize("question_type", TOTALS["perQuestionType"])
def test_question_scores_match_official_script(question_type):
    expected = [record for record in RECORDS if record["question_type"] == question_type]
    actual = [
        record
        | {"score": round(100 * compute_vqa_accuracy(record["answer"], record["references"]), 4)}
        for record in expected
    ]
    assert actual == expected != []


def test_eval_command_totals_match_official_script(tmp_path):
    # `write_split` takes a question's first two words as its type, so use the type as the text.
    questions = [
        Question(record["question_type"], record["references"], record["answer_type"])
        for record in RECORDS
    ]
    data_root = tmp_path / "vqa"
    write_split(data_root, "val", [(to_image_bytes(Image.new("RGB", (8, 8))), questions)])
    ids = sorted(map(int, read_dataset_split(data_root).get_column("question_id")))
    predictions = [
        {"question_id": question_id, "answer": record["answer"]}
        for question_id, record in zip(ids, RECORDS, strict=True)
    ]
    predictions_path = write_json(tmp_path / "predictions.json", predictions)
    (system,) = run_eval_command(data_root, tmp_path / "out", predictions_path)["systems"]
    assert system["accuracy"] == pytest.approx(TOTALS["overall"], abs=1e-4)
    assert system["by_answer_type"] == pytest.approx(TOTALS["perAnswerType"], abs=1e-4)
    assert system["by_question_type"] == pytest.approx(TOTALS["perQuestionType"], abs=1e-4)
