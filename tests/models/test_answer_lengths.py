"""Truncating a question or an answer always produces an error or a warning."""

import json
import re

import pytest

import fusevqa
from fusevqa.commands.main import main
from tests.samples import CPU_CONFIG, FIRST_IMAGE_PATH, run_eval_command, write_csv
from tests.tiny_baseline import save_vlm


def test_ask_rejects_a_question_that_would_be_truncated(
    trained_run_directory, color_dataset_root, run_failing_command
):
    message = run_failing_command(
        "ask",
        trained_run_directory,
        color_dataset_root / FIRST_IMAGE_PATH,
        "Red?",
        "Is it very " * 100 + "red?",
    )
    assert "'Is it very" in message
    assert "Shorten it" in message


@pytest.mark.parametrize("setting", ["model.max_new_tokens", "answerer.max_new_tokens"])
def test_truncated_answers_are_counted(
    baseline_config_path, color_dataset_root, tmp_path, capsys, setting
):
    name = save_vlm(tmp_path / "vlm") if setting.startswith("model") else baseline_config_path
    system = f"{name},{setting}=1"
    (result,) = run_eval_command(color_dataset_root, tmp_path / "out", system)["systems"]
    (raw_file,) = (tmp_path / "out/raw").iterdir()
    nonempty_count = sum(bool(entry["answer"]) for entry in json.loads(raw_file.read_text()))
    assert 0 < nonempty_count <= result["answers_truncated"] <= 30
    assert f",{setting}=N" in capsys.readouterr().out
    main(["ask", system, str(color_dataset_root / FIRST_IMAGE_PATH), "What color is it?"])
    assert "truncated 1 of its answers" in capsys.readouterr().err
    fusevqa.predict(
        system, color_dataset_root / FIRST_IMAGE_PATH, "What color is it?", out=tmp_path / "a.csv"
    )
    assert "truncated 1 of its answers" in capsys.readouterr().err


def test_complete_answers_are_not_counted(trained_run_directory, color_dataset_root, tmp_path):
    assert (
        run_eval_command(color_dataset_root, tmp_path, trained_run_directory)["systems"][0][
            "answers_truncated"
        ]
        == 0
    )


def test_one_word_prompt_is_rejected_for_long_answers(tmp_path, run_failing_command):
    model = save_vlm(tmp_path / "vlm", "smolvlm")
    root = write_csv(tmp_path / "data", [["red.png", "What is it?", "a plain red square"]])
    message = run_failing_command("eval", model, "--data.name=custom", f"--data.root={root}")
    with pytest.raises(fusevqa.InputError, match="asks for one word"):
        fusevqa.evaluate(fusevqa.load(model, **CPU_CONFIG), data={"name": "custom", "root": root})
    (suggested_spec,) = re.findall(r"as in '(.*)'", message)
    results = run_eval_command(root, tmp_path / "out", suggested_spec, "--data.name=custom")
    assert results["systems"][0]["description"]["model"]["prompt"] == "{question}"
    write_csv(root, [["red.png", "What is it?", "red"]])
    results = run_eval_command(root, tmp_path / "out", model, "--data.name=custom")
    assert "one word" in results["systems"][0]["description"]["model"]["prompt"]
