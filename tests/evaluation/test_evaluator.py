"""`fusevqa eval` from end to end: scores, input validation and the output directory."""

import json

import pytest

from fusevqa.evaluation.system import System
from tests.samples import (
    FIRST_IMAGE_PATH,
    read_dataset_split,
    read_predicted_answers,
    run_eval_command,
    write_json,
)


class ConstantSystem(System):
    """Answers "No.", and omits the last `missing_count` answers of each batch."""

    def __init__(self, context, missing_count: int = 0, note: str = ""):
        self.missing_count = missing_count
        self.description = {"note": note}

    def answer(self, batches):
        for batch in batches:
            yield ["No."] * (len(batch.questions) - self.missing_count)


def write_system_config(directory, **init_args):
    path = directory / "constant.yaml"
    path.write_text(
        json.dumps({"class_path": f"{__name__}.ConstantSystem", "init_args": init_args})
    )
    return path


@pytest.fixture
def oracle_entries(color_dataset_root):
    """Predictions that repeat each question's first reference."""
    split = read_dataset_split(color_dataset_root)
    pairs = zip(split.get_column("question_id"), split.get_column("references"), strict=True)
    return [
        {"question_id": int(question_id), "answer": references[0]}
        for question_id, references in pairs
    ]


@pytest.fixture
def oracle_file(tmp_path, oracle_entries):
    return write_json(tmp_path / "oracle.json", oracle_entries)


def test_results_follow_command_line_order(color_dataset_root, tmp_path, oracle_file, capsys):
    output_directory = tmp_path / "out"
    results = run_eval_command(
        color_dataset_root, output_directory, write_system_config(tmp_path), oracle_file
    )
    constant, oracle = results["systems"]
    assert (constant["name"], oracle["name"]) == ("constant", "oracle")
    assert (constant["questions"], constant["accuracy"]) == (30, pytest.approx(100 * 6 / 30))
    assert constant["by_answer_type"] == pytest.approx({"number": 0, "other": 0, "yes/no": 200 / 3})
    assert constant["by_question_type"]["red?"] == pytest.approx(200 / 3)
    assert constant["interval"][0] < 20 < constant["interval"][1]
    assert oracle["interval"] == pytest.approx([75.75, 100], abs=0.01)  # Wilson, 12 images
    (pair,) = results["comparisons"]
    assert (pair["first"], pair["second"], pair["difference"]) == ("constant", "oracle", -80)
    assert -100 < pair["interval"][0] < -80
    assert pair["interval"][1] == pytest.approx(-37.66, abs=0.01)  # Sign test, 12 images
    assert set(read_predicted_answers(output_directory / "raw/constant.json").values()) == {"No."}
    assert read_predicted_answers(output_directory / "predictions/constant.json")[1000] == "no"
    assert "oracle - constant +80.00" in " ".join(capsys.readouterr().out.split())


def test_predictions_file_is_scored_verbatim_without_images(
    writable_dataset_root, tmp_path, oracle_entries, capsys
):
    (writable_dataset_root / FIRST_IMAGE_PATH).unlink()
    entries = [
        {"question_id": str(entry["question_id"]), "answer": entry["answer"].upper()}
        for entry in oracle_entries
    ]
    entries[0]["question_id"] = float(entries[0]["question_id"])
    path = write_json(tmp_path / "uppercase.json", entries)
    (system,) = run_eval_command(writable_dataset_root, tmp_path / "out", path)["systems"]
    assert system["accuracy"] == pytest.approx(100 * 9 / 30)
    assert system["accuracy_lenient"] == 100
    assert "lmms-eval" in capsys.readouterr().out


def test_limit_samples_same_questions_for_all_systems_and_reruns(
    color_dataset_root, tmp_path, oracle_file
):
    output_directory, config = tmp_path / "out", write_system_config(tmp_path)
    original = run_eval_command(
        color_dataset_root, output_directory, config, oracle_file, "--limit=11"
    )
    predictions_file = output_directory / "predictions/constant.json"
    question_ids = read_predicted_answers(predictions_file).keys()
    assert len(question_ids) == 11
    assert (
        question_ids == read_predicted_answers(output_directory / "predictions/oracle.json").keys()
    )
    rescored = run_eval_command(
        color_dataset_root, tmp_path / "rescored", predictions_file, "--limit=11"
    )
    for key in ("accuracy", "interval", "by_question_type"):
        assert rescored["systems"][0][key] == pytest.approx(original["systems"][0][key])


@pytest.mark.parametrize("key", ["response", "prediction"])
def test_reference_stored_with_prediction_is_not_scored(
    color_dataset_root, tmp_path, oracle_entries, key
):
    path = write_json(tmp_path / "model.json", [entry | {key: "zzz"} for entry in oracle_entries])
    assert (
        run_eval_command(color_dataset_root, tmp_path / "out", path)["systems"][0]["accuracy"] == 0
    )


def test_single_image_gives_uninformative_interval(color_dataset_root, tmp_path, oracle_file):
    config = write_system_config(tmp_path)
    results = run_eval_command(
        color_dataset_root, tmp_path / "out", config, oracle_file, "--limit=1"
    )
    assert results["systems"][1]["interval"] == [0, 100]
    assert results["comparisons"][0]["p_value"] == 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda entries: entries[1:], "1 missing (1000)"),
        (lambda entries: [*entries, {"question_id": 7, "answer": "no"}], "1 extra"),
        (lambda entries: [*entries, {"question_id": "1000", "answer": ""}], "1 repeated (1000)"),
        (lambda entries: [{"question_id": 1000, "answer": None}], "$[0].answer"),
        (lambda entries: [entry | {"response": None} for entry in entries], "$[0].response"),
        (lambda entries: ["red", "no"], "A predictions file has the form"),
    ],
)
def test_invalid_predictions_fail_before_inference(
    color_dataset_root, tmp_path, oracle_entries, run_failing_command, edit, message
):
    systems = write_system_config(tmp_path), write_json(tmp_path / "a.json", edit(oracle_entries))
    output_directory = tmp_path / "out"
    assert message in run_failing_command(
        "eval", *systems, "--data.root", color_dataset_root, "--out", output_directory
    )
    assert not output_directory.exists()


def test_missing_answer_is_rejected(color_dataset_root, tmp_path, run_failing_command):
    config = write_system_config(tmp_path, missing_count=1)
    message = run_failing_command(
        "eval", config, "--data.root", color_dataset_root, "--out", tmp_path
    )
    assert "29 answers to a batch of 30" in message


def list_answer_files(directory):
    """List the JSON files in all subdirectories except earlier/."""
    paths = directory.glob("[!e]*/**/*.json")
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def test_previous_evaluation_is_archived_once(
    color_dataset_root, tmp_path, oracle_entries, oracle_file
):
    output_directory = tmp_path / "out"
    sweep_flags = "--data.corruptions=jpeg", "--data.severities=1"
    first_results = run_eval_command(color_dataset_root, output_directory, "prior", *sweep_flags)
    first_files = list_answer_files(output_directory)
    write_json(output_directory / "predictions/user.json", oracle_entries)
    for _ in range(2):
        run_eval_command(color_dataset_root, output_directory, oracle_file)
    expected_files = ["predictions/oracle.json", "predictions/user.json"]
    assert list_answer_files(output_directory) == expected_files
    assert not (output_directory / "corrupted").exists()
    (archive,) = output_directory.glob("earlier/*")
    assert json.loads((archive / "results.json").read_text()) == first_results
    assert list_answer_files(archive) == first_files


def test_input_file_in_output_directory_is_not_modified(
    color_dataset_root, tmp_path, run_failing_command
):
    output_directory = tmp_path / "out"
    run_eval_command(color_dataset_root, output_directory, "prior")
    input_file = output_directory / "predictions/prior.json"
    original_content = input_file.read_bytes()
    assert (
        run_eval_command(color_dataset_root, output_directory, input_file, "--limit=4")["data"][
            "questions"
        ]
        == 4
    )
    flags = "--data.root", color_dataset_root, "--out", output_directory
    assert "would replace" in run_failing_command("eval", "prior", input_file, *flags)
    assert input_file.read_bytes() == original_content
    assert (output_directory / "earlier/1/predictions/prior.json").read_bytes() == original_content


def test_failed_evaluation_leaves_no_stale_scores(
    color_dataset_root, tmp_path, oracle_entries, oracle_file, run_failing_command
):
    output_directory = tmp_path / "out"
    run_eval_command(color_dataset_root, output_directory, oracle_file)
    write_json(oracle_file, [entry | {"answer": "?"} for entry in oracle_entries])
    failing_config = write_system_config(tmp_path, missing_count=1)
    run_failing_command(
        "eval",
        oracle_file,
        failing_config,
        "--data.root",
        color_dataset_root,
        "--out",
        output_directory,
    )
    assert [path.name for path in output_directory.iterdir() if path.is_file()] == []
    assert (output_directory / "earlier/1/report.html").is_file()


def test_results_record_data_source_and_digest(writable_dataset_root, color_dataset_root, tmp_path):
    original, copied, limited = (
        run_eval_command(data_root, tmp_path / "out", "prior", *flags)["data"]
        for data_root, flags in (
            (color_dataset_root, []),
            (writable_dataset_root, []),
            (writable_dataset_root, ["--limit=29"]),
        )
    )
    assert (original["source"], copied["source"]) == (color_dataset_root.name, "vqa")
    assert original["digest"] == copied["digest"] != limited["digest"]


def test_duplicate_system_names_get_suffix(color_dataset_root, tmp_path, oracle_entries):
    path = write_json(tmp_path / "Constant.json", oracle_entries)
    systems = run_eval_command(
        color_dataset_root, tmp_path / "out", write_system_config(tmp_path), path
    )["systems"]
    accuracies = [(system["name"], system["accuracy"]) for system in systems]
    assert accuracies == [("constant", 20), ("Constant-2", 100)]


def test_accuracies_match_official_script(real_data_root, tmp_path):
    data_root = real_data_root / "vqa-scoring"
    (system,) = run_eval_command(data_root, tmp_path, data_root / "predictions.json")["systems"]
    expected = json.loads((data_root / "expected.json").read_text())
    assert system["accuracy"] == pytest.approx(expected["overall"], abs=1e-4)
    assert system["by_answer_type"] == pytest.approx(expected["perAnswerType"], abs=1e-4)
    assert system["by_question_type"] == pytest.approx(expected["perQuestionType"], abs=1e-4)
