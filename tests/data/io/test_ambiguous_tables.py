"""An ambiguous table is rejected, and the flag that the error recommends gives the right score."""

import json

import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from fusevqa.commands.main import main
from tests.cli_flags import get_recommended_arguments
from tests.samples import make_train_command, run_eval_command, write_csv, write_json

COLORS = ["red", "green", "blue"]
QUESTION = "What color is it?"
ROWS = [[f"{color}.png", QUESTION, color] for color in COLORS]


@pytest.fixture
def data_root(tmp_path):
    (root := tmp_path / "data").mkdir()
    return root


@pytest.fixture
def predictions(tmp_path):
    entries = [{"question_id": index, "answer": color} for index, color in enumerate(COLORS, 1)]
    return write_json(tmp_path / "predictions.json", entries)


@pytest.fixture
def get_accuracy(data_root, tmp_path):
    def run_evaluation(*arguments):
        results = run_eval_command(data_root, tmp_path / "out", "--data.name=custom", *arguments)
        return results["systems"][0]["accuracy"]

    return run_evaluation


@pytest.fixture
def get_error(data_root, tmp_path, run_failing_command):
    flags = ["--data.name=custom", f"--data.root={data_root}", f"--out={tmp_path / 'out'}"]
    return lambda *arguments: run_failing_command("eval", *flags, *arguments)


def write_records(path, **columns):
    """Write one record per color. Each of `columns` maps a color to that column's value."""
    records = [
        {"image": f"{color}.png", "question": QUESTION}
        | {name: get_value(color) for name, get_value in columns.items()}
        for color in COLORS
    ]
    if path.suffix == ".parquet":
        write_table(pa.Table.from_pylist(records), path)
    else:
        write_json(path, records)


def list_variants(color):
    return [color, f"dark {color}", f"deep {color}", f"{color} color"]


def test_distinct_references_require_metric_flag(
    data_root, predictions, get_error, get_accuracy, capsys
):
    write_records(data_root / "val.json", answers=list_variants)
    recommended_flags = get_recommended_arguments(get_error(predictions), "--data.metric")
    assert get_accuracy(predictions, *recommended_flags) == 100
    assert "any one reference" in capsys.readouterr().out
    assert get_accuracy(predictions, "--data.metric=vqa") == 25


def test_repeated_references_default_to_vqa_metric(data_root, predictions, get_accuracy):
    write_records(data_root / "val.json", answers=lambda color: [color, "gray", "gray", "gray"])
    assert get_accuracy(predictions) == 25
    assert get_accuracy(predictions, "--data.metric=exact_match") == 100


@pytest.mark.slow
def test_validation_uses_metric_flag(data_root, tmp_path, run_failing_command):
    rows = [[f"{color}.png", QUESTION, "same|a|b|c"] for color in COLORS]
    write_csv(data_root, rows[:2], "train.csv", "image,question,answers")
    write_csv(data_root, rows[2:], "val.csv", "image,question,answers")
    command = make_train_command(data_root, tmp_path / "run", "--data.name=custom")
    main([*command, *get_recommended_arguments(run_failing_command(*command), "--data.metric")])
    history = json.loads((tmp_path / "run/validations.json").read_text())
    assert history["validations"][-1]["accuracy"] == 100


def test_builtin_benchmark_rejects_metric_flag(color_dataset_root, run_failing_command):
    flags = [f"--data.root={color_dataset_root}", "--data.metric=exact_match"]
    assert "Drop --data.metric" in run_failing_command("eval", "prior", *flags)


@pytest.mark.parametrize("file_name", ["val.json", "val.parquet"])
@pytest.mark.parametrize(
    "options",
    [
        {"choices": COLORS},
        {"Options": "red|green|blue"},
        {"multiple_choices": COLORS},
        dict(zip("ABC", COLORS, strict=True)),
        {"option_a": "red", "option_b": "green"},
        {"choice1": "red", "choice2": "green"},
        {"opa": "red", "opb": "green"},
        {"(A)": "red", "(B)": "green"},
        {"answer_candidates": COLORS},
    ],
)
def test_multiple_choice_table_is_rejected(data_root, predictions, get_error, file_name, options):
    columns = {name: lambda _, value=value: value for name, value in options.items()}
    write_records(data_root / file_name, answer=COLORS.index, **columns)
    assert "multiple-choice options" in get_error(predictions)


def test_nested_options_are_rejected(data_root, predictions, get_error):
    write_records(data_root / "val.json", answer=COLORS.index, meta=lambda _: {"choices": COLORS})
    assert "options in meta.choices" in get_error(predictions)


def test_option_columns_without_options_are_ignored(data_root, predictions, get_accuracy):
    write_records(data_root / "val.json", answer=str, choices=lambda _: [], candidates=len, a=len)
    assert get_accuracy(predictions) == 100


def test_explicit_reference_list_with_options_is_open_ended(data_root, predictions, get_accuracy):
    write_records(
        data_root / "val.json", choices=lambda _: COLORS, direct=lambda color: [color] * 10
    )
    assert get_accuracy(predictions, "--data.columns.answers=direct") == 100


def test_placeholders_do_not_count_as_repeated_votes(data_root, predictions, get_error):
    write_records(data_root / "val.json", answers=lambda color: [color, "dark", "N/A", "N/A"])
    assert "--data.metric exact_match" in get_error(predictions)


@pytest.mark.parametrize(
    "cell",
    ['{"text": ["red", "pink"]}', "{'choices': ['red']}", '{"value": "red"}', '{"x": ["red"]}'],
)
def test_wrapped_answers_are_rejected(data_root, predictions, get_error, cell):
    write_csv(data_root, [["red.png", QUESTION, cell], *ROWS[1:]])
    message = get_error(predictions)
    assert "Line 2" in message
    assert "has an object" in message


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        ("image,q1,answer1,q2,answer2", ["--data.columns.question=q1"]),
        ("image,question,answer,question_2,answer_2", []),
        ("image,question,answer1,followup,answer2", []),
        ("image,q2,answer_02,q1,answer_01", ["--data.columns.question=q2"]),
    ],
)
def test_answers_to_other_questions_are_not_references(
    data_root, predictions, get_error, get_accuracy, header, flags
):
    write_csv(data_root, [[*row, "Is it round?", "yes"] for row in ROWS], header=header)
    recommended_flags = get_recommended_arguments(
        get_error(predictions, *flags), "--data.columns.answers"
    )
    assert get_accuracy(predictions, *flags, *recommended_flags) == 100
    write_json(predictions, [{"question_id": index, "answer": "yes"} for index in (1, 2, 3)])
    assert get_accuracy(predictions, *flags, *recommended_flags) == 0


@pytest.mark.parametrize(
    "add_prediction",
    [
        lambda text: {"metadata": {"prediction": text, "model": "m"}},
        lambda text: {"result": [{"text": text}]},
        lambda text: {"model": text},
        lambda text: {"class_name": text},
    ],
)
def test_references_next_to_predictions_require_answer_key(
    data_root, predictions, get_error, get_accuracy, add_prediction
):
    write_csv(data_root, ROWS)
    entries = json.loads(predictions.read_text())
    texts = ["red", "cat", "dog"]
    pairs = zip(entries, texts, strict=True)
    write_json(predictions, [entry | add_prediction(text) for entry, text in pairs])
    recommended_flags = get_recommended_arguments(get_error(predictions), "--answer_key")
    assert get_accuracy(predictions, *recommended_flags) == pytest.approx(100 / 3)


@pytest.mark.parametrize(
    "extra", [{"model": "yes"}, {"prediction": {"name": "cat"}}, {"output_box": {"class_id": 1}}]
)
def test_constant_prediction_requires_answer_key(data_root, predictions, get_error, extra):
    write_csv(data_root, ROWS)
    write_json(predictions, [entry | extra for entry in json.loads(predictions.read_text())])
    assert "--answer_key" in get_error(predictions)


def test_constant_model_name_is_metadata(data_root, predictions, get_accuracy):
    write_csv(data_root, ROWS)
    extra = {"model": "mine", "metadata": {"dataset": "colors", "tokens": 1}}
    extra |= {"prompt": [{"role": "user"}]}
    write_json(predictions, [entry | extra for entry in json.loads(predictions.read_text())])
    assert get_accuracy(predictions) == 100


def test_validate_is_alias_of_val(data_root, predictions, get_accuracy):
    write_csv(data_root, ROWS, "validate.csv")
    write_csv(data_root, [[image, question, "gray"] for image, question, _ in ROWS], "test.csv")
    assert get_accuracy(predictions) == 100


@pytest.mark.parametrize("name", ["dev", "eval", "vqa_val", "holdout"])
def test_possible_validation_split_disables_test_fallback(
    data_root, predictions, get_error, get_accuracy, name
):
    write_csv(data_root, ROWS, f"{name}.csv")
    write_csv(data_root, ROWS, "test.csv")
    assert "give its name to --data.split" in get_error(predictions)
    assert get_accuracy(predictions, f"--data.split={name}") == 100


@pytest.mark.parametrize(
    "prefix",
    ["/data/upload/3/", "~/", "/data/local-files/?d=", "C:\\Users\\me\\", "https://a.test/images/"],
)
def test_photos_flag_rebases_absolute_paths(data_root, get_error, get_accuracy, prefix):
    write_csv(data_root / "images", ROWS, "unused.txt")
    for split in ("train", "val"):
        write_records(
            data_root / f"{split}.json", answer=str, image=lambda color: f"{prefix}{color}.png"
        )
    assert "--data.photos to the directory" in get_error("prior")
    assert get_accuracy("prior", f"--data.photos={data_root / 'images'}") == pytest.approx(100 / 3)


def test_distinct_absolute_paths_never_resolve_to_one_image(data_root, get_error):
    write_csv(data_root, ROWS, "train.csv")
    write_records(data_root / "val.json", answer=str, image=lambda color: f"/{color}/red.png")
    assert "3 of 3 images are missing" in get_error("prior", f"--data.photos={data_root}")


def test_control_finds_train_split_matching_eval_split(data_root, get_error, get_accuracy):
    write_csv(data_root, ROWS[:1], "vqa_train.csv")
    write_csv(data_root, [["other.png", QUESTION, "red"]], "vqa_val.csv")
    assert get_accuracy("prior", "--data.split=vqa_val") == 100
    write_csv(data_root, ROWS[1:], "more_train.csv")
    (data_root / "vqa_train.csv").unlink()
    assert "--data.train_split" in get_error("prior", "--data.split=vqa_val")
    assert get_accuracy("prior", "--data.split=vqa_val", "--data.train_split=more_train") == 0


def test_missing_split_error_names_flags_of_current_command(
    data_root, trained_run_directory, tmp_path, run_failing_command
):
    write_csv(data_root, ROWS, "train.csv")
    data = ["--data.name=custom", f"--data.root={data_root}"]
    assert "--data.held_out_photos" in run_failing_command(
        *make_train_command(data_root, tmp_path / "run"), *data
    )
    export = ["export", trained_run_directory, tmp_path / "out", "--calibrate_on=val"]
    assert "give its name to --calibrate_on" in run_failing_command(*export, *data)


@pytest.mark.parametrize("first_row", ["red|What color is it?|red", "1|How many?|1"])
def test_missing_header_is_reported(data_root, predictions, get_error, first_row):
    (data_root / "val.csv").write_text(f"{first_row}\nblue|What color is it?|blue\n")
    assert "Add a header row" in get_error(predictions)


@pytest.mark.parametrize("file_name", ["questions.json", "val.json", "val.parquet"])
def test_nested_questions_are_reported(data_root, predictions, get_error, file_name):
    records = [{"filename": "red.png", "qa_pairs": [{"question": QUESTION, "answer": "red"}]}]
    if file_name.endswith(".parquet"):
        write_table(pa.Table.from_pylist(records), data_root / file_name)
    else:
        write_json(data_root / file_name, {"version": 1, "images": records})
    assert "nested under qa_pairs" in get_error(predictions)


def test_custom_tables_without_data_name_recommend_custom(
    data_root, predictions, tmp_path, run_failing_command
):
    write_csv(data_root, ROWS, "train.csv")
    write_csv(data_root, ROWS)
    for command in (
        ["eval", predictions, f"--data.root={data_root}", f"--out={tmp_path / 'out'}"],
        make_train_command(data_root, tmp_path / "run", "--trainer.max_steps=1"),
    ):
        message = run_failing_command(*command)
        assert "download" not in message
        main([*map(str, command), *get_recommended_arguments(message, "--data.name")])
    assert (tmp_path / "out/results.json").exists()
    assert (tmp_path / "run/last.ckpt").exists()
