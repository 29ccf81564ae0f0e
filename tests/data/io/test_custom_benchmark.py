"""The `custom` benchmark: file selection, reference columns and answer normalization."""

import random
import unicodedata
from collections import Counter
from itertools import chain, pairwise

import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

import fusevqa
from benchmarks.workload import Question, write_split
from fusevqa.commands.main import main
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.options import Columns, DataLocation
from fusevqa.errors import InputError
from tests.samples import (
    make_train_command,
    read_dataset_split,
    run_eval_command,
    write_csv,
    write_json,
)

EQUIVALENT_PAIRS = [
    ("3", "3.0"),
    ("7", "Seven"),
    ("21 cats", "twenty-one cats"),
    ("1000.5", "1,000.50"),
    (".5", "0.5"),
    ("don't", "don\u2019t"),
    ("red  bus", "red bus"),
    ("red\xa0bus", "red\xa0bus"),
    ("wait...", "wait..."),
    ("wait\u2026", "wait..."),
    ('"Stop."', "stop"),
    ("\u22125", "-5"),
    ("màu đỏ", unicodedata.normalize("NFD", "Màu đỏ")),
    ("STRASSE", "Straße"),
    ("\uff13", "3"),
    ("one\ntwo", "one\ntwo"),
    ("red\nbecause it is.", "red"),
    ("?", "?"),
    ("('A', 'B')", "('A', 'B')"),
    ('{"n": 3}', '{"n": 3}'),
]
DISTINCT_PAIRS = [
    ("5", "-5"),
    ("C", "C++"),
    ("C#", "C++"),
    ("A-", "A+"),
    ("7", "007"),
    ("35", "3.5"),
    ("3", "30"),
    ("1-2", "1/2"),
    ("<5", ">5"),
    ("102", "10²"),
    ("vitamin", "vitamin A"),
    ("mau do", "màu đỏ"),
    ("1.2", "1.2.0"),
    ("", "?"),
    ("B", "A, B"),
    ("(0, 1]", "[0, 1)"),
    ("5, 3", "5 - 3"),
    ("Python 3.1", "Python 3.10"),
    ("5", "5!"),
    ("(100200)", "(100,200)"),
]


def load_split(root, name="custom", **columns):
    return read_split(DataLocation(name=name, root=str(root), columns=Columns(**columns)))


@pytest.mark.parametrize(
    "other_references", [None, [], ["else"]], ids=["one", "unanimous", "several"]
)
def test_normalization_is_consistent_for_models_and_files(tmp_path, other_references):
    rows, answers = [], {}
    for index, (answer, reference) in enumerate([*EQUIVALENT_PAIRS, *DISTINCT_PAIRS]):
        references = (
            [reference] if other_references is None else [*[reference] * 5, *other_references]
        )
        rows.append(["a.png", f"Q{index}", f"kind {index}", *references])
        answers[f"Q{index}"] = answer
    answer_columns = ",".join(f"answer_{index + 1}" for index in range(len(references)))
    write_csv(tmp_path, rows, header=f"image,question,type,{answer_columns}")
    entries = [{"id": index, "answer": text} for index, text in enumerate(answers.values(), 1)]
    systems = [lambda _, question: answers[question], write_json(tmp_path / "p.json", entries)]
    data = {"name": "custom", "root": tmp_path}
    for system in fusevqa.evaluate(systems, data=data, out=tmp_path / "out").systems:
        scores = [system.by_answer_type[row[2]] for row in rows]
        expected = dict.fromkeys(EQUIVALENT_PAIRS, 100) | dict.fromkeys(DISTINCT_PAIRS, 0)
        assert dict(zip(expected, scores, strict=True)) == expected
        assert system.accuracy_lenient is None


@pytest.mark.parametrize("seed", range(3))
def test_text_matches_itself_and_clean_up_preserves_score(tmp_path, seed):
    rng = random.Random(seed)
    fragments = [*"aAİßΣ.,!?'\"-+05 \n\xa0\u2019\u0301", "the ", "two", "...", "\r\n"]
    texts = ["".join(rng.choices(fragments, k=rng.randint(1, 5))).strip() for _ in range(2000)]
    benchmark = load_split(write_csv(tmp_path, [["a.png", "Q", "a\nb" if seed else "a"]])).benchmark
    for text, other in pairwise(texts):
        for references in ([text], [text] * 4):
            assert benchmark.score(text, references) == 1 or ("\n" in text and not seed)
            for answer in (text, other):
                cleaned = benchmark.clean_up(answer)
                assert benchmark.score(cleaned, references) == benchmark.score(answer, references)


@pytest.mark.parametrize(
    ("header", "cells", "correct_column", "all_columns"),
    [
        ("answer_1,answer_2,answer", ["red", "blue", "red"], "answer", "answer_*"),
        ("Answer0,Answer1,Correct", ["red", "blue", "red"], "correct", "answer*"),
        ("answer_1,answer_2,gold_label", ["red", "blue", "red"], "gold_label", "answer_*"),
        ("answers,answer", ["red|blue", "red"], "answer", "answers"),
    ],
)
def test_options_next_to_correct_answer_are_ambiguous(
    tmp_path, header, cells, correct_column, all_columns
):
    write_csv(tmp_path, [["a.png", "Q", *cells]], header=f"image,question,{header}")
    with pytest.raises(InputError, match=f"--data.columns.answers {correct_column}") as error_info:
        load_split(tmp_path)
    assert all_columns in str(error_info.value).rpartition("--data.columns.answers")[2]
    assert load_split(tmp_path, answers=correct_column).get_column("references") == [["red"]]
    assert load_split(tmp_path, answers=all_columns).get_column("references") == [["red", "blue"]]


@pytest.mark.parametrize("cells", [["red", "pink", "", ""], ["red", "red", "N/A", "N/A"]])
def test_alternatives_and_padded_options_are_not_votes(tmp_path, cells):
    header = "image,question,answer,answer_1,answer_2,answer_3"
    write_csv(tmp_path, [["a.png", "Q", *cells]], header=header)
    with pytest.raises(InputError, match="For both"):
        load_split(tmp_path)
    assert load_split(tmp_path, answers="answer, answer_1").get_column("references") == [cells[:2]]


@pytest.mark.parametrize(
    ("answer", "reference"),
    [("two tone", "two-tone"), ("usa", "U.S.A."), ("A dog.", "dog"), ("red blue", "red, blue")],
)
def test_vqa_metric_ignores_articles_and_hyphens(tmp_path, answer, reference):
    benchmark = load_split(write_csv(tmp_path, [["a.png", "Q", "a"]])).benchmark
    assert benchmark.score(answer, [reference] * 4) == 1


def test_majority_answer_column_is_not_an_extra_vote(tmp_path):
    header = "image,question,answer,answer_1,answer_2,answer_3"
    write_csv(tmp_path, [["a.png", "Q", "red", "red", "red", "pink"]], header=header)
    assert load_split(tmp_path).get_column("references") == [["red", "red", "pink"]]


@pytest.mark.parametrize("shallower_name", ["dev.csv", "train.csv", "val.xlsx"])
def test_csv_deeper_than_other_tables_is_rejected(tmp_path, shallower_name):
    for name in (shallower_name, "old/val.csv"):
        write_csv(tmp_path, [["a.png", "Q", "red"]], name)
    with pytest.raises(InputError, match=f"old/val.csv, but .*{shallower_name}"):
        load_split(tmp_path)


def test_deeper_parquet_and_duplicate_csv_are_rejected(tmp_path):
    write_csv(tmp_path, [["a.png", "Q", "red"]], "old/val.csv")
    write_csv(tmp_path, [["a.png", "Q", "red"]], "new/validation.csv")
    for name in ("dev.parquet", "old/val.parquet"):
        write_table(pa.table({"image": ["a.png"], "question": ["Q"]}), tmp_path / name)
    for name, message in (("hub", "dev.parquet nearer"), ("custom", "keep only one")):
        with pytest.raises(InputError, match=message):
            load_split(tmp_path, name)


def test_csv_in_subdirectory_is_read_and_reported(tmp_path, capsys):
    root = write_csv(tmp_path / "data", [["a.png", "Q", "red"]], "tables/val.csv")
    (root / "classes.csv").write_text("name\nred\n")
    predictions_path = write_json(tmp_path / "p.json", [{"id": 1, "answer": "red"}])
    results = run_eval_command(root, tmp_path / "out", predictions_path, "--data.name=custom")
    assert results["data"]["files"] == ["tables/val.csv"]
    assert "tables/val.csv" in capsys.readouterr().out


@pytest.mark.parametrize(("is_vqav2", "expected_score"), [(True, 0), (False, 1)])
def test_hub_data_uses_official_metric_only_with_vqav2_columns(tmp_path, is_vqav2, expected_score):
    columns = {"image": ["a.png"], "question": ["Q"], "answers": [[{"answer": "yes"}] * 10]}
    columns |= {"multiple_choice_answer": ["yes"]} if is_vqav2 else {}
    write_table(pa.table(columns), tmp_path / "val.parquet")
    benchmark = load_split(tmp_path, "hub").benchmark
    assert benchmark.score("Yes.", ["yes"] * 10) == expected_score
    assert benchmark.normalize_for_wups("C++") == ("c" if is_vqav2 else "c++")


@pytest.mark.parametrize("seed", range(5))
def test_equivalent_references_are_unified_for_training(tmp_path, seed):
    sample_choices = random.Random(seed).choices
    spellings = ["Yes", "yes", "YES.", "Two", "2", "2.0", "C", "C++"]
    rows = [
        [f"{index % 7}.png", f"{index}?", "|".join(sample_choices(spellings, k=1 + index % 3))]
        for index in range(40)
    ]
    root = write_csv(tmp_path, rows, header="image,question,answers")
    split = read_split(DataLocation(name="custom", root=str(root))).sample(30, seed)
    before, after = (
        split.get_column("references"),
        split.unify_reference_spellings().get_column("references"),
    )
    counts = Counter(chain(*before))
    assert list(map(len, after)) == list(map(len, before))
    assert len({*chain(*after)}) == 4
    for old, new in zip(chain(*before), chain(*after), strict=True):
        assert split.benchmark.score(new, [old]) == 1
        assert counts[new] >= counts[old]


def test_lowercasing_requires_case_insensitive_metric(tmp_path):
    custom_root = write_csv(
        tmp_path / "custom", [["a.png", "Which?", "Left"], ["a.png", "Is it?", "YES"]]
    )
    split = read_split(DataLocation(name="custom", root=str(custom_root)))
    assert split.unify_reference_spellings().get_column("references") == [["Left"], ["YES"]]
    assert split.unify_reference_spellings(lower_case=True).get_column("references") == [
        ["left"],
        ["yes"],
    ]
    write_split(tmp_path / "vqa", "val", [(b"", [Question("Which?", ["Left"] * 10)])])
    lowered = read_dataset_split(tmp_path / "vqa").unify_reference_spellings(lower_case=True)
    assert lowered.get_column("references") == [["Left"] * 10]


def test_vqav2_references_are_not_unified(color_dataset_root):
    """The official metric distinguishes "one" from "1" when all ten references are equal."""
    split = read_dataset_split(color_dataset_root)
    assert {"1", "one"} < {*chain(*split.unify_reference_spellings().get_column("references"))}


@pytest.mark.slow
def test_spelling_variants_outvote_less_frequent_answer(tmp_path):
    answers = ["Yes", "yes", "YES"] * 7 + ["no"] * 10
    write_csv(
        tmp_path,
        [[f"{index}.png", "Is it?", answer] for index, answer in enumerate(answers)],
        "train.csv",
    )
    write_csv(tmp_path, [["other.png", "Is it?", "yes"]])
    flags = ["--data.name=custom", "--trainer.max_steps=60", "--trainer.check_val_every_n_epoch=60"]
    main(make_train_command(tmp_path, run := tmp_path / "run", *flags))
    results = run_eval_command(tmp_path, tmp_path / "out", run, "prior", "question_only", flags[0])
    assert [system["accuracy"] for system in results["systems"]] == [100] * 3
