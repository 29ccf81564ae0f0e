"""CSV and Parquet tables, from parsing to training and evaluation."""

import csv
import io
import random
import shutil

import pyarrow as pa
import pytest
from datasets import ClassLabel, Dataset, List
from pyarrow.parquet import write_table

from fusevqa.commands.main import main
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.options import Columns, DataLocation
from fusevqa.errors import InputError
from tests.samples import (
    FIRST_IMAGE_PATH,
    make_train_command,
    read_dataset_split,
    read_predicted_answers,
    run_eval_command,
)

VALID_CSV = 'image,question,answer\np/a.jpg,"Who, now?",None\np/a.jpg,Code?,007\np/b.jpg,Où?,NA\n'


def read_custom(directory, text, name="val.csv", **columns):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_split(DataLocation(name="custom", root=str(directory), columns=Columns(**columns)))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("val.csv", VALID_CSV),
        ("val.csv", VALID_CSV.replace("\np/b", "\nImage,Question,Answer\np/b")),
        ("val.csv", VALID_CSV.replace(" ", "\xa0")),
        (
            "VAL.CSV",
            "\ufeffImage;Question;Answer;\r\n;;;\r\np/a.jpg;Who, now?;None;\r\n\r\n"
            "p\\a.jpg;Code?;007;\r\n./p/b.jpg;Où?;NA;\r\n",
        ),
        ("val.csv", f'My "photos", and a question\n\n{VALID_CSV},,\n'),
        ("val.csv", VALID_CSV.replace("\n", "\r").replace(",C", ", C").replace(',"', ', "')),
        (
            "validation.tsv",
            "answers\t QUESTION \timage\nNone\tWho, now?\tp/a.jpg\n"
            "007\tCode?\tp/a.jpg\nNA\tOù?\tp/b.jpg",
        ),
        (
            "val.jsonl",
            '{"Image": "p/a.jpg", "question": "Who, now?", "answer": "None"}\n\n'
            '{"image": "p/a.jpg", "question": "Code?", "answer": "007"}\n'
            '{"image": "p/b.jpg", "question": "Où?", "answer": ["NA"]}',
        ),
    ],
)
def test_table_format_variants_yield_same_records(tmp_path, name, text):
    split = read_custom(tmp_path, text, name)
    assert split.get_column("question_id") == ["1", "2", "3"]
    assert split.get_column("photo_id") == ["p/a.jpg", "p/a.jpg", "p/b.jpg"]
    assert split.get_column("question") == ["Who, now?", "Code?", "Où?"]
    assert split.get_column("references") == [["None"], ["007"], ["NA"]]


@pytest.mark.parametrize("seed", range(12))
def test_csv_writer_output_round_trips(tmp_path, seed):
    rng, file = random.Random(seed), io.StringIO()
    texts = ["".join(["x", *rng.choices(',;|\t\n" é0=', k=6), "x"]) for _ in range(10)]
    rows = [["a.jpg", text, text[::-1], f"{index:02}"] for index, text in enumerate(texts)]
    writer = csv.writer(file, delimiter=",;\t"[seed % 3], quoting=seed % 2)
    writer.writerows([["Image", "Question", "Answer", "Question ID"], *rows])
    split = read_custom(tmp_path, file.getvalue())
    assert split.get_column("question") == texts
    assert split.get_column("references") == [[text[::-1]] for text in texts]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("answers", "1.50|b"),
        ("answers", "1.50; b"),
        ("answers", '"[1.50, ""b""]"'),
        ("answers", "\"['1.50', 'b']\""),
        ("Answer,Answer 2,Answer 3", "1.50,b,"),
        ("answer", "\"['1.50', 'b']\""),
        ("answers", "['1.50' 'b']"),
        ("answers", "\"['1.50'\n 'b']\""),
        ("answers", "\"('1.50', 'b')\""),
        ("answer", "\"array(['1.50', 'b'], dtype=object)\""),
        ("answer", "\"[np.str_('1.50'), np.str_('b')]\""),
        ("answers", "\"[{'answer': '1.50', 'answer_id': 1}\n {'answer': 'b', 'answer_id': 2}]\""),
    ],
)
def test_answer_list_formats(tmp_path, header, cells):
    split = read_custom(tmp_path, f"image,question,{header}\na.jpg,Why?,{cells}")
    assert split.get_column("references") == [["1.50", "b"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CSV + "b.jpg,Red, or blue?,red", "line 5 .* it has 4 cells"),
        (VALID_CSV + 'b.jpg,"Stop" is on what?,sign', "line 5 .* quotes"),
        (VALID_CSV + 'b.jpg,"Stop,sign\nc.jpg,Is it 5",no', "line 5 .* closes only in a later row"),
        ("image,question,answer,\na.jpg,Red, or blue?,red", "line 2 .* it has 4 cells"),
        (VALID_CSV + "b.jpg,Why?,", "none in line 5"),
        (VALID_CSV + "b.jpg,,red", "Line 5 .* has no question"),
        (VALID_CSV.replace("image", "snap"), "no column image.*--data.columns.image"),
        (VALID_CSV.replace("answer", "Image"), "two columns named image"),
        ('image,question,answers\na.jpg,Why?,"red, pink"', "one or several"),
        ("image,question,question_id\na.jpg,A?,1\na.jpg,B?,1", "repeats question ids: 1"),
        ("image,question\n", "contains no questions"),
        ("", "contains no questions"),
        (VALID_CSV.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_invalid_csv_is_reported(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_custom(tmp_path, text)


@pytest.mark.parametrize(
    ("answers", "raw", "expected_score"),
    [
        ("Two", "two.", 1),
        ("The End", "The end", 1),
        ("007", "7", 0),
        ("Yes|Yes|Yes|Yes", "Yes.", 1),
        ("two|two|two|two", "Two", 1),
        ("a|a|b|b", "b", 0.5),
    ],
)
def test_clean_up_preserves_correct_answer(tmp_path, answers, raw, expected_score):
    split = read_custom(tmp_path, f"image,question,answers\na.jpg,Why?,{answers}")
    benchmark = split.benchmark
    assert (
        benchmark.score(benchmark.clean_up(raw), split.get_column("references")[0])
        == expected_score
    )


def test_class_labels_are_decoded_and_single_file_is_not_trainable(tmp_path, run_failing_command):
    rows = Dataset.from_dict({"image": ["a.jpg"], "question": ["Red?"], "answer": [1]})
    rows.cast_column("answer", ClassLabel(names=["no", "yes"])).to_parquet(tmp_path / "one.parquet")
    location = DataLocation(name="hub", root=str(tmp_path / "one.parquet"))
    assert read_split(location).get_column("references") == [["yes"]]
    assert "one file" in run_failing_command(
        "eval", "prior", "--data.name=hub", f"--data.root={location.root}"
    )


def test_custom_data_trains_evaluates_and_predicts(
    color_dataset_root, trained_run_directory, tmp_path, run_failing_command, capsys
):
    shutil.copy(color_dataset_root / FIRST_IMAGE_PATH, tmp_path / "a.jpg")
    text = "file,question,answer,type\na.jpg,What color is it?,Red,hue\na.jpg,Red?,no,check\n"
    flags = ["--data.name=custom", "--data.columns.image=File"]
    for name in ("train.csv", "val.csv"):
        (tmp_path / name).write_text(text)
    (system,) = run_eval_command(tmp_path, tmp_path / "out", trained_run_directory, *flags)[
        "systems"
    ]
    assert system["by_answer_type"] == {"check": 0, "hue": 100}
    assert "exact match" in capsys.readouterr().out
    train_arguments = make_train_command(
        tmp_path, tmp_path / "tuned", *flags, "--trainer.max_steps=1"
    )
    main([*train_arguments, f"--init_from={trained_run_directory}"])
    (system,) = run_eval_command(tmp_path, tmp_path / "out", tmp_path / "tuned", *flags)["systems"]
    assert system["photos_trained_on"] == 1
    (tmp_path / "train.csv").write_text("file,question\na.jpg,Red?\n")
    flags += [f"--data.root={tmp_path}", f"--out={tmp_path / 'bare'}"]
    main(["eval", str(trained_run_directory), *flags, "--data.split=train"])
    assert read_predicted_answers(tmp_path / "bare/predictions/mine.json") == {1: "yes"}
    assert "has no answers" in run_failing_command(
        *train_arguments, f"--run_dir={tmp_path / 'none'}"
    )
    (tmp_path / "a.jpg").unlink()
    assert "images are missing" in run_failing_command("eval", trained_run_directory, *flags)


@pytest.fixture
def hub_copy(color_dataset_root, tmp_path):
    """Use the hub's VQAv2 layout: the image in every row, and an image's rows in two shards."""
    split = read_dataset_split(color_dataset_root).with_images()
    images = split.get_images(split.photo_of_question)
    rows = [
        {
            "image": {"bytes": image.read(), "path": None},
            "query": row["question"],
            "question_id": int(row["question_id"]),
            "answers": [{"answer": answer, "answer_id": 1} for answer in row["references"]],
            "answer_type": row["answer_type"],
            "question_type": row["question_type"],
        }
        for image, row in zip(images, split.questions, strict=True)
    ]
    (directory := tmp_path / "hub/data").mkdir(parents=True)
    for shard in range(2):
        table = pa.Table.from_pylist(rows[shard::2])
        write_table(table, directory / f"validation-0000{shard}-of-00002.parquet")
    (directory / "test-00000-of-00001.parquet").write_text("Never opened.")
    return directory.parent


def test_hub_copy_scores_like_official_files(
    color_dataset_root, hub_copy, trained_run_directory, tmp_path, run_failing_command
):
    flags = ["--data.name=hub", "--data.columns.question=query"]
    official_results, hub_results = (
        run_eval_command(color_dataset_root, tmp_path / "a", trained_run_directory),
        run_eval_command(hub_copy, tmp_path / "b", trained_run_directory, *flags),
    )
    assert hub_results["data"]["photos"] == 12
    assert (
        hub_results["systems"][0]["by_question_type"]
        == official_results["systems"][0]["by_question_type"]
    )
    assert read_predicted_answers(tmp_path / "a/raw/mine.json") == read_predicted_answers(
        tmp_path / "b/raw/mine.json"
    )
    command = [
        "eval",
        trained_run_directory,
        f"--data.root={hub_copy}",
        f"--out={tmp_path}",
        *flags,
    ]
    assert "--data.columns.question" in run_failing_command(*command[:-1])
    assert "not a valid Parquet file" in run_failing_command(*command, "--data.split=test")
    next(hub_copy.glob("data/validation*")).unlink()
    assert "expected 2" in run_failing_command(*command)


def test_class_labels_are_per_shard_and_floats_use_shortest_form(tmp_path):
    for shard, names in enumerate((["no", "yes"], ["yes", "no"])):
        rows = Dataset.from_dict({"image": ["a"], "question": ["Q"], "answers": [[{"answer": 1}]]})
        rows = rows.cast_column("answers", List({"answer": ClassLabel(names=names)}))
        rows.to_parquet(tmp_path / f"val-{shard}.parquet")
    location = DataLocation(name="hub", root=str(tmp_path))
    assert read_split(location).get_column("references") == [["yes"], ["no"]]
    answers = pa.array([[2.7, 0.00001, 3]], pa.list_(pa.float32()))
    write_table(
        pa.table({"image": ["a"], "question": ["Q"], "answers": answers}), tmp_path / "test.parquet"
    )
    assert read_split(location, "test").get_column("references") == [["2.7", "0.00001", "3.0"]]
