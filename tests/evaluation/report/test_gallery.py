import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import ExifTags, Image

import fusevqa
from benchmarks.workload import Question, write_split
from fusevqa.data.images import ImageRef
from fusevqa.evaluation.report import gallery, page
from tests.evaluation.report.builders import evaluate_table
from tests.samples import FIRST_IMAGE_PATH, read_dataset_split, run_eval_command, to_image_bytes
from tests.tiny_baseline import build_system


def read_cards(directory):
    html = (directory / "report.html").read_text()
    return json.loads(re.search(r'type="application/json">(.*?)</script>', html)[1])["cards"]


def decode_thumbnail(card):
    return Image.open(io.BytesIO(base64.b64decode(card["imageUrl"].partition(",")[2])))


def write_predictions(path, answers):
    path.write_text(
        json.dumps([{"question_id": key, "answer": text} for key, text in answers.items()])
    )
    return path


@pytest.mark.parametrize("seed", range(3))
def test_sample_includes_rare_cases_and_aligns_images_with_questions(tmp_path, seed):
    """Each image's index is also its gray level, and appears in its questions and answers."""
    generator = np.random.default_rng(seed)
    rare_type_index, error_index = generator.choice(200, 2, replace=False)
    images = []
    for index in range(200):
        answer_type = "rare" if index == rare_type_index else "common"
        image_questions = [
            Question(f"Is it {index}?", [str(index)] * 10, answer_type)
        ] * generator.integers(1, 20)
        images.append((to_image_bytes(Image.new("L", (8, 8), index), "PNG"), image_questions))
    write_split(tmp_path, "val", images)
    correct_answers = {
        key: str(int(key) // 1000 - 1)
        for key in read_dataset_split(tmp_path).get_column("question_id")
    }
    error_id = str(1000 * (error_index + 1) + len(images[error_index][1]) - 1)
    files = [write_predictions(tmp_path / "a.json", correct_answers)]
    files += [write_predictions(tmp_path / "b.json", correct_answers | {error_id: "no"})]
    fusevqa.evaluate(files, data={"root": tmp_path}, out=tmp_path, gallery=12, seed=seed)

    cards = read_cards(tmp_path)
    questions = {question["id"]: question for card in cards for question in card["questions"]}
    assert len(cards) == 12
    assert questions[error_id]["scores"] == [100, 0]
    assert any(question["types"][0] == "rare" for question in questions.values())
    for card in cards:
        for question in card["questions"]:
            index = int(question["id"]) // 1000 - 1
            assert (question["text"], question["answers"][0]) == (f"Is it {index}?", str(index))
            assert decode_thumbnail(card).getpixel((0, 0))[0] == pytest.approx(index, abs=1)


def test_long_answers_respect_size_limit(color_dataset_root, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_REPORT_BYTES", 90_000)
    answers = dict.fromkeys(
        read_dataset_split(color_dataset_root).get_column("question_id"), "<" * 50_000
    )
    fusevqa.evaluate(
        write_predictions(tmp_path / "a.json", answers),
        data={"root": color_dataset_root},
        out=tmp_path,
    )
    assert 0 < len(read_cards(tmp_path)) < 12
    assert (tmp_path / "report.html").stat().st_size < 92_000


@pytest.mark.parametrize("gallery_size", [0, 1])
def test_report_without_gallery_reveals_no_question(tmp_path, gallery_size):
    """The second question has two words, so its default type is the entire question."""
    Image.new("RGB", (8, 8)).save(tmp_path / "ward_seven.jpg")
    row = {"image": "ward_seven.jpg", "answer": "measles"}
    rows = [
        row | {"question_id": "case-81", "question": "What is this rash?"},
        row | {"question_id": "case-82", "question": "Whose  Scar?"},
    ]
    evaluate_table(tmp_path, rows, [["mumps"] * 2, ["measles"] * 2], gallery=gallery_size)
    file_names = ("report.html", "summary.md", "summary.tex")
    text = "".join((tmp_path / name).read_text() for name in file_names).lower()
    private_texts = [
        "this rash",
        "whose scar",
        "case-8",
        "ward_seven",
        "measles",
        "mumps",
        "data:image",
    ]
    assert [
        fragment for fragment in private_texts if fragment in text
    ] == private_texts * gallery_size
    assert "what is" in text


@pytest.mark.parametrize(
    ("image_id", "member", "expected"),
    [
        ("42", "val2014/COCO_val2014_000000000042.jpg", "COCO_val2014_000000000042.jpg"),
        ("42", None, "42"),
        ("cats/1.jpg", "cats/1.jpg", "cats/1.jpg"),
        ("/home/alice/1.jpg", "/home/alice/1.jpg", "1.jpg"),
        (r"C:\Users\alice\1.jpg", None, "1.jpg"),
        ("../alice/1.jpg", "../alice/1.jpg", "1.jpg"),
        ("train//home/alice/1.jpg", None, "train/1.jpg"),
        (r"val/C:\Users\alice\1.jpg", None, "val/1.jpg"),
        ("val/../alice/1.jpg", None, "val/1.jpg"),
        ("n161313", "a file in the cache", "n161313"),
    ],
)
def test_image_names_omit_local_paths(image_id, member, expected):
    names = gallery.list_image_names(image_id, member and ImageRef("/home/alice", member))
    assert names[0] == expected
    assert "alice" not in str(names)


def test_encoding_stops_at_size_limit(tmp_path):
    Image.new("RGB", (700, 70)).save(tmp_path / "wide.jpg")
    urls = list(
        gallery.encode_thumbnails([ImageRef(str(tmp_path), "wide.jpg")] * 2000, max_bytes=1000)
    )
    assert len(urls) < 50
    assert decode_thumbnail({"imageUrl": urls[0]}).size == (640, 64)


def test_thumbnails_omit_metadata(writable_dataset_root, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "secret"
    Image.new("RGB", (900, 600)).save(
        writable_dataset_root / FIRST_IMAGE_PATH, exif=exif, comment="secret"
    )
    fusevqa.evaluate("prior", data={"root": writable_dataset_root}, out=tmp_path)
    files = [base64.b64decode(card["imageUrl"].partition(",")[2]) for card in read_cards(tmp_path)]
    assert len(files) == 12
    assert not any(b"secret" in content for content in files)


def test_captions_match_each_systems_input(
    color_dataset_root, baseline_config_path, tmp_path, model_loads
):
    options = {
        "data": {"root": color_dataset_root},
        "trainer": {"accelerator": "cpu", "precision": 32},
    }
    fusevqa.evaluate(
        [baseline_config_path, f"shuffled:{baseline_config_path}", "prior"], out=tmp_path, **options
    )
    assert [name for name, _ in model_loads].count("captioner") == 1
    captions = list(
        build_system(baseline_config_path)
        .describe(read_dataset_split(color_dataset_root).with_images().get_images())
        .values()
    )
    image_ids = read_dataset_split(color_dataset_root).list_unique("photo_id")
    cards = read_cards(tmp_path)
    for card in cards:
        index = image_ids.index(str(int(card["questions"][0]["id"]) // 1000))
        assert (card["captions"][0], card["captions"][2]) == (captions[index], "")
    original, shuffled = ([card["captions"][index] for card in cards] for index in (0, 1))
    assert sorted(original) == sorted(shuffled)
    assert original != shuffled


def test_missing_image_does_not_hide_other_images(writable_dataset_root, tmp_path):
    run_eval_command(writable_dataset_root, tmp_path / "first", "prior")
    (writable_dataset_root / FIRST_IMAGE_PATH).unlink()
    run_eval_command(
        writable_dataset_root, tmp_path / "out", tmp_path / "first/predictions/prior.json"
    )
    assert (tmp_path / "out/report.html").read_text().count("data:image/") == 11
