"""Answers are truncated only on request, and truncated questions are counted."""

import pytest

from fusevqa.commands.main import main
from fusevqa.models.fusion.model import FusionModel
from tests.samples import make_train_command, run_eval_command, write_csv

CUSTOM_DATA, ONE_STEP = "--data.name=custom", "--trainer.max_steps=1"
LONG_ANSWER = "тёмно-синего цвета"  # 36 tokens of the tiny model, with the leading space and EOS.


def write_dataset(data_root, answer):
    for file_name in ("train.csv", "val.csv"):
        rows = [["red.png", "Q", "красного цвета"], ["blue.png", "Q", answer]]
        write_csv(data_root, rows, file_name)
    return data_root


def read_answer_limit(run_dir):
    return FusionModel.from_pretrained(run_dir).options.max_answer_tokens


@pytest.mark.slow
def test_long_answers_are_learned_and_fine_tuning_keeps_the_limit(color_dataset_root, tmp_path):
    data_root, run_dir = write_dataset(tmp_path, LONG_ANSWER), tmp_path / "run"
    flags = ["--trainer.max_steps=120", "--trainer.check_val_every_n_epoch=500"]
    main(make_train_command(data_root, run_dir, CUSTOM_DATA, *flags, "--data.batch_size=2"))
    (system,) = run_eval_command(data_root, tmp_path / "out", run_dir, CUSTOM_DATA)["systems"]
    assert system["accuracy"] == 100
    main(
        make_train_command(
            color_dataset_root, tmp_path / "tuned", ONE_STEP, f"--init_from={run_dir}"
        )
    )
    expected = len(LONG_ANSWER.encode()) + 2
    assert read_answer_limit(tmp_path / "tuned") == read_answer_limit(run_dir) == expected


def test_an_answer_over_the_limit_is_truncated_only_on_request(
    tmp_path, run_failing_command, capsys
):
    data_root = write_dataset(tmp_path, "word " * 200)
    command = make_train_command(data_root, tmp_path / "run", CUSTOM_DATA, ONE_STEP)
    assert "has 1,001 tokens" in run_failing_command(*command)
    main([*command, "--model.max_answer_tokens=40"])
    assert "truncates 1 answers" in capsys.readouterr().err
    assert read_answer_limit(tmp_path / "run") == 40


@pytest.mark.parametrize("prefix", ["", "shuffled:"])
def test_truncated_questions_are_counted(trained_run_directory, tmp_path, capsys, prefix):
    """The tiny text encoder has 512 positions, two of which are special tokens."""
    questions = ["x" * 510, "x" * 511, "x" * 511, "é" * 300]
    write_csv(tmp_path, [[f"{index}.png", text, "red"] for index, text in enumerate(questions)])
    (system,) = run_eval_command(
        tmp_path, tmp_path / "out", f"{prefix}{trained_run_directory}", CUSTOM_DATA
    )["systems"]
    assert system["questions_too_long"] == 3
    assert "Too long" in capsys.readouterr().out
