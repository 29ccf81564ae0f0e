"""Tables in other programs' layouts yield the same records as a plain CSV file."""

import json
import random
import unicodedata
import zipfile

import pyarrow as pa
import pytest
from PIL import Image
from pyarrow.parquet import write_table

from fusevqa.commands.main import main
from fusevqa.data.datasets.registry import read_labeled_split, read_split
from fusevqa.data.options import Columns, DataLocation
from fusevqa.errors import InputError, MissingImagesError, MissingSplitError
from tests.samples import (
    make_train_command,
    make_zip_bytes,
    run_eval_command,
    to_image_bytes,
    write_json,
)

ROW = {"image": "a.png", "question": "Who?", "answer": "me"}
NFC, NFD = (unicodedata.normalize(form, "phở") for form in ("NFC", "NFD"))


def to_json_lines(rows):
    return "\n".join(map(json.dumps, rows))


def write_files(root, files):
    """Write lists of rows in the format of the file suffix, and strings or bytes verbatim."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list) and name.endswith(".parquet"):
            write_table(pa.Table.from_pylist(content), path)
            continue
        if isinstance(content, list) and name.endswith(".csv"):
            content = "\n".join(map(",".join, [content[0], *(row.values() for row in content)]))
        content = to_json_lines(content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def make_location(root, image_root=None, **columns):
    image_root = image_root and str(root / image_root)
    return DataLocation(
        name="custom", root=str(root), photos=image_root, columns=Columns(**columns)
    )


def load_split(root, split=None, **options):
    return read_split(make_location(root, **options), split)


def read_image_contents(split):
    return [image.read().decode() for image in split.find_images()]


def to_json_columns(rows, build_column):
    return json.dumps({key: build_column([row[key] for row in rows]) for key in rows[0]})


JSON_LAYOUTS = {
    "array": lambda rows: json.dumps(rows, indent=1),
    "lines": to_json_lines,
    "under a key": lambda rows: json.dumps({"info": {}, "licenses": [{"id": 1}], "data": rows}),
    "by id": lambda rows: json.dumps(dict(enumerate(rows, 1))),
    "by id under a key": lambda rows: json.dumps({"questions": dict(enumerate(rows, 1))}),
    "lists": lambda rows: to_json_columns(rows, list),
    "pandas": lambda rows: to_json_columns(rows, lambda cells: dict(enumerate(cells))),
}


@pytest.mark.parametrize("layout", JSON_LAYOUTS)
@pytest.mark.parametrize("seed", range(4))
def test_json_layouts_yield_same_records(tmp_path, layout, seed):
    rng = random.Random(seed)
    texts = ["".join(["x", *rng.choices('{}[],:"\\\n\u2028é0', k=5), "x"]) for _ in range(1 + seed)]
    rows = [
        {
            "Image": f"{index}.png",
            "question": text,
            "answers": [{"answer": text, "answer_id": 1}] * 2,
        }
        for index, text in enumerate(texts)
    ]
    split = load_split(
        write_files(tmp_path, {f"val.json{'l' * (seed % 2)}": JSON_LAYOUTS[layout](rows)})
    )
    assert split.get_column("question_id") == [str(index) for index in range(1, 2 + seed)]
    assert split.get_column("photo_id") == [row["Image"] for row in rows]
    assert split.get_column("question") == texts
    assert split.get_column("references") == [[text] * 2 for text in texts]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps([ROW, ROW], indent=1)[:-9], "truncated or is not JSON: .* line 10"),
        (f"{to_json_lines([ROW])}\n{{\n{to_json_lines([ROW])}", "starts in line 2 "),
        (json.dumps([ROW, "a.png"]), "Record 2 .* not a JSON object"),
        (json.dumps([ROW, ROW | {"question": None}]), "Record 2 .* has no question"),
        (json.dumps([ROW | {"image": ["a.png", "b.png"]}]), "has 2 images"),
        (json.dumps({"train": [ROW], "val": [ROW]}), "several keys: train, val"),
        (
            json.dumps({"data": [{"shot": "a", "query": "b"}]}),
            "no column image, only shot, query",
        ),
        (json.dumps({"image": ["a", "b"], "question": ["Who?"] * 2, "answer": ["me"]}), "lengths"),
        ("[]", "contains no questions"),
        ("[" * 10**6, "is not JSON"),
    ],
    ids=range(10),
)
def test_invalid_json_is_reported(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_split(write_files(tmp_path, {"val.json": text}))


def test_repeated_json_key_does_not_drop_a_record(tmp_path):
    text = f'{{"1": {json.dumps(ROW)}, "1": {json.dumps(ROW | {"answer": "you"})}}}'
    assert load_split(write_files(tmp_path, {"val.json": text})).get_column("references") == [
        ["me"],
        ["you"],
    ]


def test_csv_takes_precedence_over_json(tmp_path, capsys):
    write_files(tmp_path, {"val.csv": [ROW], "val.json": [ROW | {"answer": "old"}]})
    assert load_split(tmp_path).get_column("references") == [["me"]]
    assert "not val.json" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cell", "label"),
    [(["hue", "easy"], "hue, easy"), ("['hue' 'easy']", "hue, easy"), ({"of": ["hue"]}, "hue")],
)
def test_list_of_types_is_joined(tmp_path, cell, label):
    rows = [ROW | {"type": cell, "id": [1], "tags": [[1]]}, ROW | {"type": []}]
    assert load_split(write_files(tmp_path, {"val.jsonl": rows})).get_column("answer_type") == [
        label,
        "other",
    ]


@pytest.mark.parametrize("name", ["val.csv", "val.json", "val.parquet"])
def test_float_ids_from_pandas_become_integers(tmp_path, name):
    cell_type = str if name == "val.csv" else float
    row = {"question_id": cell_type(262148000.0), "image_id": cell_type(42.0), "question": "Who?"}
    split = load_split(write_files(tmp_path, {name: [row], "42.jpg": "expected"}))
    assert (split.get_column("question_id"), read_image_contents(split)) == (
        ["262148000"],
        ["expected"],
    )


def test_dotted_ids_are_preserved(tmp_path):
    write_files(tmp_path, {"val.csv": [ROW | {"question_id": value} for value in ("1.0", "1.1")]})
    assert load_split(tmp_path).get_column("question_id") == ["1.0", "1.1"]


def make_metadata(*names):
    return [{"file_name": name, "question": "Who?", "answer": "me"} for name in names]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    "tables",
    [
        {"train/": ["x/1.png", "y/1.png"], "validation/": ["1.png"]},
        {"train/x/": ["1.png"], "train/y/": ["1.png"], "validation/": ["1.png"]},
        {"": ["train/x/1.png", "validation/1.png", "train/y/1.png"]},
    ],
    ids=["by split", "by class", "shared"],
)
def test_image_folder_layouts(tmp_path, suffix, tables):
    images = ["train/x/1.png", "train/y/1.png", "validation/1.png"]
    write_files(tmp_path, {name: name for name in images})
    write_files(
        tmp_path,
        {f"{prefix}metadata.{suffix}": make_metadata(*names) for prefix, names in tables.items()},
    )
    assert read_image_contents(load_split(tmp_path)) == images[2:]
    assert read_image_contents(read_labeled_split(make_location(tmp_path), "train+val")) == images


@pytest.mark.parametrize("directory", ["", "images/"])
def test_image_folder_without_splits_serves_train_and_eval(tmp_path, directory):
    write_files(
        tmp_path, {f"{directory}metadata.csv": make_metadata("1.png"), f"{directory}1.png": "one"}
    )
    assert (
        read_image_contents(load_split(tmp_path))
        == read_image_contents(read_labeled_split(make_location(tmp_path)))
        == ["one"]
    )
    with pytest.raises(MissingSplitError):
        read_labeled_split(make_location(tmp_path), "val")


@pytest.mark.parametrize(
    ("names", "requested", "expected"),
    [
        (["train2014", "val2014"], None, "val2014"),
        (["val", "val2014"], None, "val"),
        (["val_2014", "val_2017"], "val2017", "val_2017"),
        (["training", "test"], "train", "training"),
        (["test", "test-dev2015"], "testdev", "test-dev2015"),
        (["train", "test", "testdev"], None, "test"),
        (["questions"], None, "questions"),
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_split_alias_is_resolved(tmp_path, names, requested, expected, suffix, capsys):
    write_files(tmp_path, {f"{name}.{suffix}": [ROW | {"answer": name}] for name in names})
    write_json(tmp_path / "predictions.json", [{"question_id": 1, "answer": "me"}])
    assert load_split(tmp_path, requested).get_column("references") == [[expected]]
    assert expected == "val" or expected in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "requested", "message"),
    [
        (["val2014", "val2017"], None, "any of .*val2014.csv, .*val2017.csv"),
        (["val2017"], "val2014", "no split val2014, only val2017"),
        (["train"], None, "no split val, only train. .*--data.split"),
        (["train", "vall"], None, "only train, vall"),
        (["train", "test"], "val", "only test, train"),
    ],
)
def test_ambiguous_or_missing_split_is_rejected(tmp_path, names, requested, message):
    with pytest.raises(InputError, match=message):
        load_split(write_files(tmp_path, {f"{name}.csv": [ROW] for name in names}), requested)


def make_turns(*texts, keys=("from", "value"), roles=("human", "gpt")):
    return [
        dict(zip(keys, (roles[index % 2], text), strict=True)) for index, text in enumerate(texts)
    ]


TURNS = ["<image>\nWho?\nAnswer the question using a single word or phrase.", "me", "Why?", "1.50"]
CHAT = make_turns(*TURNS, keys=("role", "content"), roles=("user", "assistant"))
CONTENT_PARTS = [{"type": "image"}, {"type": "text", "text": "Who?"}]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("val.json", {"conversations": make_turns(*TURNS)}),
        ("val.jsonl", {"conversations": make_turns("Who?\n<image>", *TURNS[1:])}),
        ("val.jsonl", {"conversations": str(make_turns(*TURNS))}),
        ("val.jsonl", {"messages": [{"role": "system", "content": "Be brief."}, *CHAT]}),
        ("val.jsonl", {"messages": [{"role": "user", "content": CONTENT_PARTS}, *CHAT[1:]]}),
        ("val.parquet", {"conversations": make_turns(*TURNS)}),
        ("val.parquet", {"conversations": {"from": ["human", "gpt"] * 2, "value": TURNS}}),
    ],
)
def test_conversation_expands_to_one_question_per_turn(tmp_path, name, cells):
    split = load_split(write_files(tmp_path, {name: [{"id": 7, "images": ["a.png"]} | cells]}))
    assert split.get_column("question_id") == ["7-1", "7-2"]
    assert split.get_column("photo_id") == ["a.png"] * 2
    assert split.get_column("question") == ["Who?", "Why?"]
    assert split.get_column("references") == [["me"], ["1.50"]]


@pytest.mark.parametrize(("name", "image"), [("val.json", "a"), ("val.parquet", {"bytes": b"a"})])
def test_text_only_conversations_are_skipped_and_counted(tmp_path, name, image, capsys):
    rows = [
        {"id": "x", "image": None, "conversations": make_turns("Write a poem.", "No.")},
        {"id": "y", "image": image, "conversations": make_turns("<image>Who?", "me")},
    ]
    split = load_split(write_files(tmp_path, {name: rows, "a": "a"}))
    assert (split.get_column("question_id"), read_image_contents(split)) == (["y"], ["a"])
    assert "1 of the 2 conversations" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"image": None}, "Line 2 .* has no image"),
        (
            {"conversations": make_turns("Who?", "me")[::-1]},
            "Line 2 .* from gpt that answers no question",
        ),
        ({"conversations": make_turns("Who?", "me", "Why?")}, "none in line 2"),
        ({"conversations": make_turns("<image>", "A cat.")}, "Line 2 .* has no question"),
        ({"conversations": ["Who?", "me"]}, "Line 2 .* not a list as in"),
        ({"conversations": []}, "Line 2 .* no question"),
    ],
)
def test_invalid_conversation_is_reported(tmp_path, cells, message):
    row = {"image": "a.png", "conversations": make_turns(*TURNS)}
    with pytest.raises(InputError, match=message):
        load_split(write_files(tmp_path, {"val.jsonl": [row, row | cells]}))


@pytest.mark.parametrize(
    ("cell", "expected_path", "other_paths", "image_root"),
    [
        ("a", "a.JPEG", ["a.txt", "thumbs/a.png"], None),
        ("a.v2", "images/a.v2.avif", ["images/a.jpg"], "images"),
        ("a", "a.png", ["A.png"], None),
        ("Photos\\IMG.JPG", "photos/img.jpg", [], None),
        ("../b/a", "../b/a.png", ["b/a.png"], None),
        ("42", "val2014/COCO_val2014_000000000042.jpg", ["val2014/142.jpg"], None),
        (f"{NFC}/{NFC}.png", f"{NFD}/{NFD}.png", [], None),
        (NFD, f"{NFC}.png", [], None),
        ("1.png", "val_images/1.png", ["train_images/1.png", "masks/1.png"], None),
        ("1", "images/1.png", ["images.zip/1.png"], None),
        ("1.png", "all.zip/set/photos/1.png", ["all.zip/train/1.png"], None),
        ("photos/1.png", "photos.zip/1.png", [], None),
        ("photos.zip/a/1.png", "photos.zip/a/1.png", ["photos.zip/b/1.png"], None),
        ("1", "../all.zip/a/1.png", [], "../all.zip"),
        ("1", "all.zip/b/1.png", ["all.zip/a/1.png"], "all.zip/b"),
        (NFC, f"all.zip/a/{NFD}.png", [], None),
    ],
)
def test_image_path_variants_resolve(tmp_path, cell, expected_path, other_paths, image_root):
    root = write_files(tmp_path / "data", {"val.csv": [ROW | {"image": cell}]})
    for name in (expected_path, *other_paths):
        archive, is_zipped, member = name.partition(".zip/")
        if is_zipped:
            with zipfile.ZipFile(root / f"{archive}.zip", "a") as file:
                file.writestr(member, name)
        else:
            write_files(root, {name: name})
    assert read_image_contents(load_split(root, image_root=image_root)) == [expected_path]


def test_macos_zip_without_utf8_flag_resolves(tmp_path):
    name = f"{NFD}.png".encode()
    archive = make_zip_bytes({"x" * len(name): "expected"}).replace(b"x" * len(name), name)
    write_files(tmp_path, {"val.csv": [ROW | {"image": NFC}], "photos.zip": archive})
    assert read_image_contents(load_split(tmp_path)) == ["expected"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["1.png", "thumbs/1.png", "thumbs/2.png"], "1 of 2 images are missing"),
        (["train/1.png", "train/2.png"], "2 of 2 images are missing"),
        (["1.png", "2.png", "2.jpg"], "more than one location: .*2.jpg, .*2.png"),
        (["big/1.png", "big/2.png", "small/1.png"], "more than one location"),
    ],
)
def test_different_image_with_same_name_is_not_used(tmp_path, files, message):
    write_files(
        tmp_path,
        {"val.csv": [ROW | {"image": image_id} for image_id in "12"]}
        | {name: name for name in files},
    )
    with pytest.raises(InputError, match=message):
        load_split(tmp_path).find_images()


def test_sample_resolves_same_images_as_full_split(tmp_path):
    rows = [ROW | {"image": image_id} for image_id in "12"]
    split = load_split(
        write_files(tmp_path, {"val.csv": rows, "1.png": "one", "thumbs/2.png": "small"})
    )
    assert read_image_contents(split.select_rows([0])) == ["one"]
    with pytest.raises(MissingImagesError):
        split.select_rows([1]).find_images()


def test_conversations_with_zipped_images_train_and_evaluate(trained_run_directory, tmp_path):
    colors = {"red": (210, 30, 30), "green": (30, 180, 30), "blue": (30, 30, 210)}
    images = {
        f"set/{name}.jpg": to_image_bytes(Image.new("RGB", (56, 40), rgb))
        for name, rgb in colors.items()
    }
    rows = [
        {"image": name, "conversations": make_turns("<image>\nWhat color is it?", name)}
        for name in colors
    ]
    files = {"train.json": json.dumps(rows[:2]), "test.json": json.dumps(rows[2:])}
    write_files(tmp_path, files | {"photos.zip": make_zip_bytes(images)})
    flags = ["--data.name=custom", "--trainer.max_steps=1", "--data.held_out_photos=auto"]
    main(
        make_train_command(
            tmp_path, tuned := tmp_path / "run", *flags, f"--init_from={trained_run_directory}"
        )
    )
    results = run_eval_command(tmp_path, tmp_path / "out", tuned, flags[0])
    assert (results["data"]["split"], results["systems"][0]["accuracy"]) == ("test", 100)
