"""questions.csv, and evaluation on held-out images."""

import json

import pandas as pd
import pytest

import fusevqa
from fusevqa.commands.main import main
from fusevqa.data.datasets.registry import read_labeled_split, read_split
from fusevqa.data.io.readers import PREDICT_OUTPUT_COLUMNS
from fusevqa.data.options import DataLocation
from fusevqa.escaping import escape_csv_cell
from tests.samples import (
    make_train_command,
    read_dataset_split,
    run_eval_command,
    write_csv,
    write_json,
)

CUSTOM_DATA = {"name": "custom"}


def read_question_table(directory):
    path = directory / "questions.csv"
    return pd.read_csv(path, dtype={"question_id": str}, keep_default_na=False)


@pytest.mark.parametrize("text", ["=1+1", " =A1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "-"])
def test_formula_is_escaped(text):
    assert escape_csv_cell(text) == f"'{text}"


@pytest.mark.parametrize("text", ["-5", "+0.5", "a=b", "", "'s"])
def test_non_formula_is_not_escaped(text):
    assert escape_csv_cell(text) == text


def test_table_escapes_cells_and_omits_local_paths(tmp_path):
    data_root, output_directory = tmp_path / "alice", tmp_path / "out"
    rows = [
        ["007", "red.png", '=A1, "é"\nor?', "n/a"],
        ["8", str(data_root / "blue.png"), "Q", "@x"],
    ]
    write_csv(data_root, rows, header="question_id,image,question,answer")
    systems = {"=ours": lambda _, question: "=2" if question == "Q" else "n/a"}
    data = CUSTOM_DATA | {"root": data_root}
    fusevqa.evaluate(systems, data=data, out=output_directory, gallery=0)
    table = read_question_table(output_directory).set_index("question_id")
    table = table.drop(columns=["answer_type", "question_type"])
    assert list(table)[3:] == ["is_counted", "'=ours_answer", "'=ours_score", "'=ours_confidence"]
    assert table.loc["8"].tolist() == ["blue.png", "Q", '["@x"]', True, "'=2", 0, ""]
    assert table.loc["007"].tolist()[2:] == ['["n/a"]', True, "n/a", 100, ""]
    assert table.loc["007", "question"].split() == ["'=A1,", '"é"', "or?"]
    assert "=A1" not in (output_directory / "report.html").read_text()


def test_questions_without_references_have_empty_scores(tmp_path):
    data_root = write_csv(tmp_path / "data", [["red.png", "Q"]], header="image,question")
    fusevqa.evaluate({"a": lambda *_: "red"}, data=CUSTOM_DATA | {"root": data_root}, out=tmp_path)
    assert read_question_table(tmp_path).iloc[0].tolist()[-4:] == [False, "red", "", ""]


def test_user_file_named_questions_csv_is_not_replaced(
    color_dataset_root, tmp_path, run_failing_command
):
    user_file = tmp_path / "questions.csv"
    user_file.write_text("image,question\n")
    assert "your own" in run_failing_command(
        "eval", "prior", "--data.root", color_dataset_root, "--out", tmp_path
    )
    assert user_file.read_text() == "image,question\n"


@pytest.mark.slow
def test_held_out_score_matches_training_validation(color_dataset_root, tmp_path, capsys):
    run_directory, flag = tmp_path / "run", "--data.held_out_photos=10"
    main(make_train_command(color_dataset_root, run_directory, flag, "--trainer.max_steps=20"))
    results = run_eval_command(color_dataset_root, tmp_path, run_directory, "prior", flag)
    assert "vqav2 train (held-out photos)" in capsys.readouterr().out
    validation = json.loads((run_directory / "validations.json").read_text())["validations"][-1]
    assert results["systems"][0]["accuracy"] == pytest.approx(validation["accuracy"])
    assert results["data"]["questions"] == validation["questions"]
    assert [system["photos_trained_on"] for system in results["systems"]] == [0, 0]

    # The five additional images were used for training, so they are not counted.
    results = run_eval_command(
        color_dataset_root, tmp_path, run_directory, "--data.held_out_photos=15"
    )
    table = read_question_table(tmp_path)
    counted_rows = table[table["is_counted"]]
    held_out_split = read_dataset_split(color_dataset_root, "train").hold_out_images(10)[1]
    assert counted_rows["question_id"].tolist() == held_out_split.get_column("question_id")
    assert counted_rows["run_score"].mean() == pytest.approx(results["systems"][0]["accuracy"])


def test_auto_holds_out_same_images_as_training(color_dataset_root, tmp_path, run_failing_command):
    rows = [[f"{index}.png", "Q", "a"] for index in range(20)]
    data_root = write_csv(tmp_path / "data", rows, "train.csv")
    arguments = "prior", "--data.name=custom"
    assert "--data.held_out_photos" in run_failing_command(
        "eval", *arguments, "--data.root", data_root
    )
    results = run_eval_command(data_root, tmp_path, *arguments, "--data.held_out_photos=auto")
    assert (results["data"]["photos"], results["data"]["is_fair_test"]) == (2, True)
    assert results["systems"][0]["description"]["training_questions"] == 18
    data = run_eval_command(color_dataset_root, tmp_path, "prior", "--data.held_out_photos=auto")[
        "data"
    ]
    assert (data["split"], data["is_held_out"]) == ("val", False)
    flags = "--data.held_out_photos=20", "--data.split=train+val"
    data = run_eval_command(color_dataset_root, tmp_path, "prior", *flags)["data"]
    assert (data["photos"], data["photos_left_out"]) == (20, 0)


def test_held_out_questions_keep_source_ids(tmp_path):
    rows = [[f"q{90 - index}", f"{index // 2}.png", f"Q{index}", "a"] for index in range(20)]
    data_root = write_csv(tmp_path / "data", rows, "train.csv", "id,image,question,answer")
    held_out_split = read_labeled_split(
        DataLocation(name="custom", root=str(data_root))
    ).hold_out_images(3)[1]
    question_ids = [row[0] for row in rows if row[1] in held_out_split.list_unique("photo_id")]
    predictions_file = write_json(tmp_path / "model.json", dict.fromkeys(question_ids, "b"))
    flags = "--data.name=custom", "--data.held_out_photos=3"
    run_eval_command(data_root, tmp_path / "out", predictions_file, *flags)
    assert sorted(read_question_table(tmp_path / "out")["question_id"]) == sorted(question_ids)


def test_concatenated_splits_omit_local_paths_and_can_be_rescored(tmp_path):
    data_root, output_directory = tmp_path / "alice", tmp_path / "out"
    for split in ("train", "val"):
        rows = [[f"{data_root}/{split}{index}.png", "Q", "ab"[index % 2]] for index in range(4)]
        write_csv(data_root, rows, f"{split}.csv")
    flags = "--data.name=custom", "--data.split=train+val", "--data.held_out_photos=6"
    run_eval_command(data_root, output_directory, "prior", *flags)
    table = read_question_table(output_directory)
    location = DataLocation(name="custom", root=str(data_root))
    image_ids = (
        read_labeled_split(location, "train+val").hold_out_images(6)[1].get_column("photo_id")
    )
    assert list(table["photo"]) == [image_id.replace(f"{data_root}/", "") for image_id in image_ids]
    assert table["question_id"].is_unique
    assert table["question_id"].str.fullmatch("(train|val)/[1-4]").all()
    assert str(data_root) not in (output_directory / "report.html").read_text()
    run_eval_command(
        data_root, output_directory, output_directory / "predictions/prior.json", *flags
    )
    assert list(read_question_table(output_directory)["prior_score"]) == list(table["prior_score"])


def test_output_tables_are_not_discovered_as_data(tmp_path):
    write_csv(tmp_path / "data", [["red.png", "Q", "a"]], "user.csv")
    predictions_file = write_json(tmp_path / "model.json", {"1": "b"})
    rows = [["red.png", "Q", "a", 0.5, ""]] * 2
    write_csv(tmp_path, rows, "answers.csv", ",".join(PREDICT_OUTPUT_COLUMNS))
    for _ in range(2):
        results = run_eval_command(
            tmp_path, tmp_path / "results", predictions_file, "--data.name=custom"
        )
        assert results["data"]["files"] == ["data/user.csv"]
    assert len(read_split(DataLocation(**CUSTOM_DATA, root=str(tmp_path / "answers.csv")))) == 2
    (tmp_path / "answers.csv").rename(tmp_path / "train.csv")
    assert len(read_labeled_split(DataLocation(**CUSTOM_DATA, root=str(tmp_path)))) == 2
