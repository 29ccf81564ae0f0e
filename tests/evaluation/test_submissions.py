"""Submission files for the GQA server. Those for VQAv2 are tested in tests/data/."""

import json

import pytest

from fusevqa.commands.main import main
from tests.samples import make_zip_bytes, write_json

QUESTION = {"imageId": "a", "question": "What color?"}
SERVER_QUESTIONS = dict.fromkeys(["30", "007", "5", "8"], QUESTION)
EXPECTED_SUBMISSION = [
    {"questionId": question_id, "prediction": text}
    for question_id, text in {"30": "", "007": "red", "5": "", "8": "a dog"}.items()
]


def prepare_eval_command(data_root, split, server_questions=SERVER_QUESTIONS):
    """Write a GQA archive and a predictions file, and return the command that scores them."""
    reference = {"answer": "red"} if split != "test" else {}
    files = {f"{split}_balanced_questions.json": dict.fromkeys(["007", "8"], QUESTION | reference)}
    if server_questions:
        files["submission_all_questions.json"] = server_questions
    archive = make_zip_bytes(
        {f"questions/{name}": json.dumps(content) for name, content in files.items()}
    )
    (data_root / "questions1.2.zip").write_bytes(archive)
    predictions_file = write_json(data_root / "model.json", {"007": "Red.", "8": "A dog"})
    data_flags = ["--data.name=gqa", f"--data.root={data_root}", f"--data.split={split}"]
    return ["eval", str(predictions_file), *data_flags, f"--out={data_root / 'out'}"]


@pytest.mark.parametrize("split", ["test", "testdev"])
def test_submission_has_all_server_ids_as_strings(tmp_path, split, capsys):
    arguments = prepare_eval_command(tmp_path, split)
    main(arguments)
    submission = tmp_path / "out/submission/model.json"
    assert json.loads(submission.read_text()) == EXPECTED_SUBMISSION
    assert "Submission files, with 4 ids" in capsys.readouterr().err
    assert (tmp_path / "out/results.json").exists() == (split == "testdev")
    main(["eval", str(submission), *arguments[2:-1], f"--out={tmp_path / 'rescored'}"])
    assert (tmp_path / "rescored/submission/model.json").read_bytes() == submission.read_bytes()
    main([*arguments, "--limit=1"])
    assert not submission.exists()
    assert (tmp_path / "out/earlier/1/submission/model.json").exists()


@pytest.mark.parametrize(
    ("split", "server_questions"), [("test", {}), ("testdev", {}), ("val", SERVER_QUESTIONS)]
)
def test_predictions_are_written_without_submission(tmp_path, split, server_questions, capsys):
    main(prepare_eval_command(tmp_path, split, server_questions))
    assert (tmp_path / "out/predictions/model.json").exists()
    assert not (tmp_path / "out/submission").exists()
    assert ("requires submission_all_questions.json" in capsys.readouterr().err) == (
        split == "test"
    )


def test_question_unknown_to_server_is_rejected(tmp_path, run_failing_command):
    arguments = prepare_eval_command(tmp_path, "test", {"8": QUESTION})
    assert "would reject question 007" in run_failing_command(*arguments)
