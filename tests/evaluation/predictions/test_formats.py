"""Predictions in other programs' layouts are read verbatim and matched to the right questions."""

import csv
import gzip
import io
import json
import random

import pytest

from fusevqa.data.datasets.registry import read_split
from fusevqa.data.options import DataLocation
from fusevqa.errors import InputError
from fusevqa.evaluation.predictions.formats import read_predictions
from tests.samples import (
    VAL_QUESTIONS_FILE,
    read_dataset_split,
    run_eval_command,
    write_csv,
    write_json,
)

GQA_QUESTIONS = {
    "07": {"imageId": "z", "question": "What color is the ball?", "answer": "red"},
    "2": {"imageId": "a", "question": "Is the ball blue?", "answer": "yes"},
    "1": {"imageId": "m", "question": "How many balls?", "answer": "2"},
}
PREDICTIONS = {"07": "green", "2": "yes", "1": "3"}
INSTRUCTION = "\nAnswer the question using a single word or phrase."


def to_json_lines(entries):
    return "".join(json.dumps(item) + "\n" for item in entries)


def to_csv(entries, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), entries[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(entries)
    return text.getvalue()


def make_vqa_entry(question_id, text, **_):
    return {"question_id": question_id, "answer": text}


def make_gqa_entry(question_id, text, **_):
    return {"questionId": question_id, "prediction": text}


def make_llava_entry(question_id, text, question, **_):
    metadata = {"answer_id": f"x{question_id}", "model_id": "llava", "metadata": {}}
    return {"question_id": question_id, "prompt": question + INSTRUCTION, "text": text, **metadata}


def make_llava_entry_with_reference(question_id, text, question, answer, **_):
    return {"question_id": question_id, "prompt": question, "text": text, "answer": answer}


def make_lavis_entry(question_id, text, answer, **_):
    return {"question_id": int(question_id), "pred_ans": text, "gt_ans": answer}


def make_spreadsheet_row(question_id, text, row, answer, **_):
    return {"": row, "Index": f"{int(question_id)}.0", "Answer": answer, "Prediction": text}


def make_legacy_lmms_sample(question_id, text, row, **doc):
    responses = {"resps": [[f"<think/>{text}"]], "filtered_resps": [text]}
    return {"doc_id": row, "doc": {"id": question_id, **doc}, "target": doc["answer"], **responses}


def make_lmms_sample(text, row, question, answer, **_):
    prompt = {"input": question + INSTRUCTION, "exact_match": float("nan")}
    return {"doc_id": row, "target": answer, "filtered_resps": text, **prompt}


def make_unfiltered_lmms_sample(question_id, text, row, **_):
    return {
        "doc_id": row,
        "resps": [[text]],
        "submission": {"image": f"{question_id}.jpg", "answer": ""},
    }


def build_entries(make_entry, predictions=PREDICTIONS, questions=GQA_QUESTIONS):
    return [
        make_entry(
            question_id=question_id,
            text=predictions[question_id],
            row=row,
            **questions[question_id],
        )
        for row, question_id in enumerate(questions)
    ]


def to_answers_by_id(entries):
    return json.dumps(dict(map(dict.values, entries)))


def to_records_by_id(entries):
    return json.dumps({item["questionId"]: {"pred": item["prediction"]} for item in entries})


def to_column_lists(entries):
    return json.dumps({key: [item[key] for item in entries] for key in entries[0]})


def to_pandas_columns(entries):
    return json.dumps({key: dict(enumerate(item[key] for item in entries)) for key in entries[0]})


LAYOUTS = [
    (".json", make_gqa_entry, json.dumps),
    (".jsonl", make_llava_entry, to_json_lines),
    (".json", make_llava_entry, to_json_lines),
    (".jsonl.gz", make_llava_entry_with_reference, to_json_lines),
    (".json", make_lavis_entry, json.dumps),
    (".csv", make_spreadsheet_row, to_csv),
    (".csv.gz", make_llava_entry, to_csv),
    (".tsv", make_vqa_entry, lambda entries: to_csv(entries, "\t")),
    (".jsonl", make_legacy_lmms_sample, to_json_lines),
    (
        ".json",
        make_legacy_lmms_sample,
        lambda logs: json.dumps({"args": {}, "logs": logs}, indent=4),
    ),
    (".jsonl", make_lmms_sample, to_json_lines),
    (".jsonl", make_unfiltered_lmms_sample, to_json_lines),
    (".json", make_vqa_entry, to_answers_by_id),
    (".json", make_gqa_entry, to_records_by_id),
    (".json", make_gqa_entry, lambda entries: json.dumps(dict(enumerate(entries)))),
    (".json", make_vqa_entry, lambda entries: json.dumps({"model": "m", "results": entries})),
    (
        ".json",
        make_gqa_entry,
        lambda entries: json.dumps({"config": {"model": {"id": 1}}, "data": entries}),
    ),
    (".json", make_lavis_entry, to_column_lists),
    (".json", make_lavis_entry, to_pandas_columns),
    (".json", make_vqa_entry, lambda entries: json.dumps(entries[1:]) + json.dumps(entries[:2])),
]


@pytest.fixture
def read_answers(tmp_path):
    """Write GQA questions and a predictions file, and return the file's answers by id."""

    def read_file(text, suffix=".json", questions=GQA_QUESTIONS, key=None):
        write_json(tmp_path / "val_balanced_questions.json", questions)
        content = gzip.compress(text.encode()) if suffix.endswith(".gz") else text.encode()
        (path := tmp_path / f"predictions{suffix}").write_bytes(content)
        split = read_split(DataLocation(name="gqa", root=str(tmp_path)))
        (texts,) = read_predictions([path], split, split, answer_keys=key)
        return dict(zip(split.get_column("question_id"), texts, strict=True))

    return read_file


@pytest.mark.parametrize(("suffix", "make_entry", "layout"), LAYOUTS)
def test_layouts_map_answers_to_their_questions(read_answers, suffix, make_entry, layout):
    texts = ["yes", "", "None", "007", "1.50", 'a "b", c', "two\nlines", "é\t猫", "[1]"]
    for rng in map(random.Random, range(5)):
        ids = [f"{number:03}" for number in rng.sample(range(1, 200), 12)]
        questions = {
            question_id: {
                "imageId": rng.choice("abc"),
                "question": f"Why {question_id}?",
                "answer": f"r{question_id}",
            }
            for question_id in ids
        }
        for predictions in (
            {question_id: rng.choice(texts) for question_id in ids},
            {question_id: f"r{question_id}" for question_id in ids},
        ):
            entries = rng.sample(build_entries(make_entry, predictions, questions), len(ids))
            assert read_answers(layout(entries), suffix, questions) == predictions


@pytest.mark.parametrize(
    "make_entry", [make_vqa_entry, make_llava_entry, make_legacy_lmms_sample, make_lmms_sample]
)
def test_repeated_ids_require_equal_answers(read_answers, make_entry):
    entries = build_entries(make_entry)
    assert read_answers(to_json_lines(entries + entries[:2])) == PREDICTIONS
    with pytest.raises(InputError, match=r"1 repeated \(07\) with other answers"):
        read_answers(
            to_json_lines(entries + build_entries(make_entry, PREDICTIONS | {"07": "red"}))
        )


def build_modified_file(make_entry, **changes):
    return to_json_lines(item | changes for item in build_entries(make_entry))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"07": "a", "2": "b", "1": "c", "07": "d"}', r"1 repeated \(07\)"),
        ('{"07": ["red"], "2": ["yes"], "1": ["2"]}', "no single string"),
        ('{"07": 14, "2": 0, "1": 3}', "no single string"),
        ('{"07": "a", "2": "b", "1": NaN}', r"no single string at `\$\[2\]"),
        ('{"07": "a", "2": "b", "1": "\\ud83d"}', "not UTF-8"),
        (json.dumps(GQA_QUESTIONS, indent=1), "the dataset itself"),
        (
            to_json_lines(
                {"id": question_id, "text": GQA_QUESTIONS[question_id]["question"]}
                for question_id in GQA_QUESTIONS
            ),
            "the dataset itself",
        ),
        (
            to_json_lines(
                {"id": question_id, "gt_ans": GQA_QUESTIONS[question_id]["answer"]}
                for question_id in GQA_QUESTIONS
            ),
            "no single string",
        ),
        (
            build_modified_file(make_legacy_lmms_sample, filtered_resps=["a", "b"]),
            "no single string",
        ),
        (build_modified_file(make_legacy_lmms_sample, filtered_resps=[]), "no single string"),
        (build_modified_file(make_lmms_sample, input=None), "no prompt to check"),
        (build_modified_file(make_lmms_sample, doc_id=-1), "only 3 questions"),
        (build_modified_file(make_lmms_sample, doc_id=0), "where the data has 'What color"),
        (build_modified_file(make_lmms_sample, target="red"), "its target is 'red'"),
        (
            build_modified_file(make_llava_entry, prompt="Is the ball blue?" + INSTRUCTION),
            "not the id of the question",
        ),
        (build_modified_file(make_vqa_entry, question_id=None), "Entry 1 of .* has no question_id"),
        (
            to_json_lines([{"image": "z.jpg", "answer": "red"}]),
            "has no question_id, only image, answer",
        ),
        (to_json_lines(build_entries(make_llava_entry))[:-9], "truncated.*line 3"),
        (
            json.dumps({"id": list(GQA_QUESTIONS), "answer": ["a"] * 3, "pred": ["b"]}),
            "different lengths",
        ),
        (
            json.dumps(
                {"val": build_entries(make_vqa_entry), "test": build_entries(make_vqa_entry)}
            ),
            "several keys",
        ),
        ("", "3 missing"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_predictions_are_reported(read_answers, text, message):
    with pytest.raises(InputError, match=message):
        read_answers(text)


@pytest.mark.parametrize(("key", "message"), [("target", "references"), ("answer", "has the key")])
def test_answer_key_cannot_select_lmms_references(read_answers, key, message):
    with pytest.raises(InputError, match=message):
        read_answers(to_json_lines(build_entries(make_legacy_lmms_sample)), key=key)


def test_numbers_are_accepted_among_strings_or_with_answer_key(read_answers):
    assert read_answers('{"07": "green", "2": "yes", "1": 3}') == PREDICTIONS
    assert read_answers('{"07": 1, "2": 2.5, "1": 3}', key="answer") == {
        "07": "1",
        "2": "2.5",
        "1": "3",
    }


def test_nested_key_is_read_from_entries_keyed_by_id(read_answers):
    entries = {
        question_id: {"metadata": {"prediction": text}} for question_id, text in PREDICTIONS.items()
    }
    assert read_answers(json.dumps(entries), key="metadata.prediction") == PREDICTIONS


def test_answer_key_accepts_raw_column_name(read_answers):
    entries = [
        {"qid": question_id, "My Model": text, "answer": "red"}
        for question_id, text in PREDICTIONS.items()
    ]
    assert read_answers(to_csv(entries), ".csv", key="My Model") == PREDICTIONS


def test_text_without_prompt_yields_to_answer(read_answers):
    entries = [
        {
            "id": question_id,
            "text": GQA_QUESTIONS[question_id]["question"],
            "answer": PREDICTIONS[question_id],
        }
        for question_id in GQA_QUESTIONS
    ]
    assert read_answers(to_json_lines(entries)) == PREDICTIONS


def test_ambiguous_lost_leading_zeros_are_rejected(read_answers):
    questions, predictions = GQA_QUESTIONS | {"7": GQA_QUESTIONS["2"]}, PREDICTIONS | {"7": "green"}
    assert (
        read_answers(
            to_json_lines(build_entries(make_gqa_entry, predictions, questions)),
            questions=questions,
        )
        == predictions
    )
    with pytest.raises(InputError, match=r"1 missing \(07\)"):
        read_answers(
            to_json_lines(build_entries(make_lavis_entry, predictions, questions)),
            questions=questions,
        )
    questions, predictions = questions | {"09": GQA_QUESTIONS["1"]}, predictions | {"09": "3"}
    with pytest.raises(InputError, match="lost their leading zeros, so 7 could be"):
        read_answers(
            to_json_lines(build_entries(make_lavis_entry, predictions, questions)),
            questions=questions,
        )


@pytest.mark.parametrize("name", ["val_all_questions.json", "submission_all_questions.json"])
def test_gqa_predictions_may_include_unbalanced_questions(read_answers, tmp_path, name):
    text = json.dumps([*build_entries(make_gqa_entry), make_gqa_entry("99", "no")])
    with pytest.raises(InputError, match="1 extra"):
        read_answers(text)
    write_json(tmp_path / name, GQA_QUESTIONS | {"99": GQA_QUESTIONS["1"]})
    assert read_answers(text) == PREDICTIONS


def test_lmms_samples_without_ids_are_scored_on_vqav2(color_dataset_root, tmp_path):
    questions = json.loads((color_dataset_root / VAL_QUESTIONS_FILE).read_text())["questions"]
    split = read_dataset_split(color_dataset_root)
    references_by_id = dict(
        zip(split.get_column("question_id"), split.get_column("references"), strict=True)
    )
    samples = [
        make_lmms_sample(
            [references_by_id[str(item["question_id"])][0]], row, item["question"], "answer"
        )
        for row, item in enumerate(questions)
    ]
    (samples_path := tmp_path / "samples.jsonl").write_text(to_json_lines(samples[::-1]))
    (csv_path := tmp_path / "table.csv").write_text(
        to_csv([make_vqa_entry(question_id, "no!") for question_id in references_by_id])
    )
    systems = run_eval_command(
        color_dataset_root, tmp_path / "out", samples_path, csv_path, "--limit=1"
    )["systems"]
    assert [(system["name"], system["accuracy"]) for system in systems] == [
        ("samples", 100),
        ("table", 0),
    ]
    (texts,) = read_predictions([samples_path], split, split)
    assert texts == [answers[0] for answers in references_by_id.values()]


def test_data_table_is_rejected_as_predictions(tmp_path, run_failing_command):
    write_csv(tmp_path, [[1, "red.png", "Color?", "red"]], header="id,image,question,answer")
    flags = "--data.name=custom", f"--data.root={tmp_path}"
    assert "the dataset itself" in run_failing_command("eval", tmp_path / "val.csv", *flags)
