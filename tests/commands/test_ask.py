import pytest

from fusevqa.commands.main import main
from tests.samples import FIRST_IMAGE_PATH, VAL_QUESTIONS_FILE

QUESTION = "What color is it?"


def test_ask_prints_one_line_per_question(trained_run_directory, color_dataset_root, capsys):
    image_path = str(color_dataset_root / FIRST_IMAGE_PATH)
    main(["ask", str(trained_run_directory), image_path, QUESTION, "Red?"])
    assert capsys.readouterr().out == "red\nyes\n"
    main(
        [
            "ask",
            str(trained_run_directory),
            "--trainer.precision",
            "32",
            image_path,
            "\u4f55",
            "\u8272",
        ]
    )
    assert capsys.readouterr().out.count("\n") == 2


def test_top_k_prints_confidences_and_choices_restrict_answers(
    trained_run_directory, color_dataset_root, capsys
):
    command = [
        "ask",
        str(trained_run_directory),
        str(color_dataset_root / FIRST_IMAGE_PATH),
        QUESTION,
    ]
    main([*command, "Red?", "--top_k", "3"])
    blocks = [block.splitlines() for block in capsys.readouterr().out.split("\n\n")]
    assert [(len(lines), lines[0].split()[1]) for lines in blocks] == [(3, "red"), (3, "yes")]
    main([*command, "--choices", "green,Red"])
    assert capsys.readouterr().out == "Red\n"
    main([*command, "--choices", "1,2", "--top_k", "5"])
    confidences = dict(line.split()[::-1] for line in capsys.readouterr().out.splitlines())
    assert confidences.keys() == {"1", "2"}
    assert sum(float(percentage[:-1]) for percentage in confidences.values()) == pytest.approx(
        100, abs=0.11
    )


def test_choice_over_token_limit_is_rejected(
    trained_run_directory, color_dataset_root, run_failing_command
):
    choices = f"--choices=no,{'x' * 500}"
    assert "Shorten it" in run_failing_command(
        "ask", trained_run_directory, color_dataset_root / FIRST_IMAGE_PATH, QUESTION, choices
    )


@pytest.mark.parametrize("system", ["prior", "question_only"])
def test_control_system_is_fitted_to_data_root(system, color_dataset_root, capsys):
    image_path = str(color_dataset_root / FIRST_IMAGE_PATH)
    main(
        [
            "ask",
            system,
            image_path,
            "How many colors are there?",
            "--data.root",
            str(color_dataset_root),
        ]
    )
    assert capsys.readouterr().out == "1\n"


def test_control_characters_in_answer_are_removed(
    trained_run_directory, color_dataset_root, capsys, monkeypatch
):
    monkeypatch.setattr("fusevqa.FusionModel.answer", lambda *_: ["a\nb\x1b[2J"])
    main(["ask", str(trained_run_directory), str(color_dataset_root / FIRST_IMAGE_PATH), QUESTION])
    assert capsys.readouterr().out == "a b [2J\n"


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["prior", FIRST_IMAGE_PATH], "a system, an image and a question"),
        (["prior", "none.jpg", QUESTION], "There is no file none.jpg"),
        (["prior", QUESTION, FIRST_IMAGE_PATH], "one image, and then only questions"),
        (["prior", "https://example.org/a.jpg", QUESTION], "does not download"),
        (["prior", VAL_QUESTIONS_FILE, QUESTION], "not an image"),
        (["prior", FIRST_IMAGE_PATH, *QUESTION.split()], f'in quotes, as in "{QUESTION}"'),
        (["prior", FIRST_IMAGE_PATH, " "], "is not a question"),
        (["prior", FIRST_IMAGE_PATH, QUESTION], "--data.root"),
        (["prior", FIRST_IMAGE_PATH, QUESTION, "--top_k=0"], "from 1 to 32"),
        (["prior", FIRST_IMAGE_PATH, QUESTION, "--choices=,"], "--choices is empty"),
        (["prior", FIRST_IMAGE_PATH, QUESTION, "--choices=gas,Gas"], "only the choice"),
        (["shuffled:prior", FIRST_IMAGE_PATH, QUESTION], "cannot be shuffled"),
        ([VAL_QUESTIONS_FILE, FIRST_IMAGE_PATH, QUESTION], "is a predictions file"),
        (["nobody", FIRST_IMAGE_PATH, QUESTION], "does not exist"),
    ],
)
def test_invalid_arguments_give_one_line_error(
    color_dataset_root, run_failing_command, monkeypatch, args, expected_message
):
    monkeypatch.chdir(color_dataset_root)
    assert expected_message in run_failing_command("ask", *args)
