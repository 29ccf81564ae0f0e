import csv
import json
import os
import random
import shutil
from collections import Counter

import pytest
from PIL import Image

import fusevqa
from fusevqa.api.prediction_io import read_prediction_input
from fusevqa.commands.main import main
from fusevqa.data.images import ImageRef
from fusevqa.data.options import DataLocation
from fusevqa.errors import InputError
from tests.samples import COLORS, CPU_CONFIG, write_csv

pytestmark = pytest.mark.usefixtures("trust_file_timestamps")
COLOR_QUESTION, YES_NO_QUESTION = "What color is it?", "Red?"


class SimulatedKill(BaseException):
    pass


class EchoSystem(fusevqa.System):
    """Answers with the image width and the question. Raises after `max_batches` batches."""

    resumable = True

    def __init__(self, max_batches=100):
        self.remaining_batches = max_batches
        self.answered_images = []

    def answer(self, batches):
        for batch in batches:
            self.remaining_batches -= 1
            if self.remaining_batches < 0:
                raise SimulatedKill
            self.answered_images += [image.member for image in batch.photos]
            yield [f"{image.open().width} {text}" for image, text in batch.get_image_questions()]


def read_columns(path, *columns):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [tuple(row[column] for column in columns) for row in csv.DictReader(file)]


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    """./photos, with 1.png to 6.png. Each image's width is its number."""
    monkeypatch.chdir(tmp_path)
    directory = tmp_path / "photos"
    directory.mkdir()
    for width in range(1, 7):
        Image.new("RGB", (width, 4)).save(directory / f"{width}.png")
    return directory


def test_directory_matches_ask_and_decodes_images_once(
    trained_run_directory, tmp_path, monkeypatch
):
    (tmp_path / "photos/more/.hidden").mkdir(parents=True)
    colors = {"b.PNG": "blue", "more/a.jpg": "red", "z.png": "green", "more/.hidden/c.png": "red"}
    for name, color in colors.items():
        Image.new("RGB", (56, 40), COLORS[color]).save(tmp_path / "photos" / name)
    (tmp_path / "photos/notes.txt").touch()
    (tmp_path / "photos/more/loop").symlink_to(tmp_path / "photos")
    open_counts, original_open = Counter(), ImageRef.open

    def count_open(image, *args):
        open_counts[image] += 1
        return original_open(image, *args)

    monkeypatch.setattr(ImageRef, "open", count_open)
    flags = ["--question", COLOR_QUESTION, "--question", YES_NO_QUESTION, "--trainer.precision=32"]
    main(
        [
            "predict",
            str(trained_run_directory),
            str(tmp_path / "photos"),
            *flags,
            f"--out={tmp_path}/out/a.csv",
        ]
    )
    # The model also opens the images of its probe batch.
    counts = [count for image, count in open_counts.items() if image.member in colors]
    assert counts == [1] * 3
    rows = read_columns(tmp_path / "out/a.csv", "photo", "question", "answer", "confidence")
    assert [row[:2] for row in rows] == [
        (name, question) for name in [*colors][:3] for question in (COLOR_QUESTION, YES_NO_QUESTION)
    ]
    assert [row[2] for row in rows] == ["blue", "no", "red", "yes", "green", "no"]
    model = fusevqa.load(trained_run_directory, **CPU_CONFIG)
    expected = [model.ask(tmp_path / "photos" / row[0], row[1]).confidence for row in rows]
    assert [float(row[3]) for row in rows] == pytest.approx(expected, abs=1e-4)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.csv"]


def test_table_preserves_row_order_and_row_choices(
    trained_run_directory, tmp_path, cache_directory
):
    rows = [
        ["red.png", COLOR_QUESTION, "green|blue"],
        ["blue.png", COLOR_QUESTION, ""],
        ["red.png", COLOR_QUESTION, '["Red", "a, b"]'],
        ["red.png", YES_NO_QUESTION, "no, yes"],
    ]
    write_csv(tmp_path, rows, "table.csv", "Photo,Question,Choices")
    output_path = fusevqa.predict(
        trained_run_directory, tmp_path / "table.csv", out=tmp_path / "answers.csv"
    )
    assert read_columns(output_path, "photo", "question") == [tuple(row[:2]) for row in rows]
    first_answer, *other_answers = [answer for (answer,) in read_columns(output_path, "answer")]
    assert first_answer in ("green", "blue")
    assert other_answers == ["blue", "Red", "yes"]
    assert not (cache_directory / "features").exists()


def test_unreadable_image_gets_error_row_and_is_retried(image_directory, tmp_path):
    (image_directory / "2.png").write_text("invalid")
    table_path = image_directory / "table.tsv"
    table_path.write_text("image\n1.png\n2.png\nmissing.png\n3.png\n")
    system = EchoSystem()
    with pytest.raises(InputError, match=r"Cannot read 2 of 4 images: 2\.png, missing\.png"):
        fusevqa.predict(system, table_path, "Why?")
    assert read_columns(tmp_path / "answers.csv", "answer", "confidence", "error") == [
        ("1 Why?", "", ""),
        ("", "", "not an image"),
        ("", "", "no such file"),
        ("3 Why?", "", ""),
    ]
    for name in ("2.png", "missing.png"):
        Image.new("RGB", (9, 4)).save(image_directory / name)
    output_path = fusevqa.predict(system, table_path, "Why?")
    assert read_columns(output_path, "answer") == [(f"{width} Why?",) for width in (1, 9, 9, 3)]
    assert system.answered_images == ["1.png", "3.png", "2.png", "missing.png"]


@pytest.mark.parametrize(
    ("change", "expected_images"),
    [(None, "456"), ("image", "1456"), ("content only", "1456"), ("system", "123456")],
)
def test_resume_answers_only_pending_or_changed_images(
    image_directory, tmp_path, change, expected_images
):
    questions = ["Why?", "=1+1"]
    with pytest.raises(SimulatedKill):
        fusevqa.predict(
            EchoSystem(max_batches=2), image_directory, questions, data={"batch_size": 4}
        )
    assert not (tmp_path / "answers.csv").exists()
    (journal_file,) = tmp_path.glob("answers.csv.unfinished/*/*.jsonl")
    journal_file.write_bytes(journal_file.read_bytes()[:-5])
    system, widths, first_image = EchoSystem(), [1, 2, 3, 4, 5, 6], image_directory / "1.png"
    if change == "image":
        widths[0] = 70
        Image.new("RGB", (70, 4)).save(first_image)
    if change == "content only":
        widths[0] = 2
        original_stat = first_image.stat()
        shutil.copyfile(image_directory / "2.png", first_image)
        os.utime(first_image, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
        assert first_image.stat().st_size == original_stat.st_size
    if change == "system":
        system.description = {"weights": "others"}
    output_path = fusevqa.predict(system, image_directory, questions)
    assert system.answered_images == [f"{number}.png" for number in expected_images]
    expected_answers = [(f"{width} {question}",) for width in widths for question in questions]
    assert read_columns(output_path, "answer") == expected_answers
    assert read_columns(output_path, "question")[:2] == [("Why?",), ("'=1+1",)]


def test_answers_for_just_written_images_are_not_reused(image_directory, monkeypatch):
    monkeypatch.setattr("fusevqa.data.cache.MIN_FILE_AGE_SECONDS", 600)
    with pytest.raises(SimulatedKill):
        fusevqa.predict(EchoSystem(max_batches=2), image_directory, "Why?", data={"batch_size": 2})
    system = EchoSystem()
    fusevqa.predict(system, image_directory, ["Why?"])
    assert len(system.answered_images) == 6


@pytest.mark.parametrize("seed", range(20))
def test_table_parsing_is_independent_of_file_format(image_directory, seed):
    rng = random.Random(seed)
    questions = ['Why, "really"?', "Où;?"]
    choice_sets = [(), ("yes", "no"), ("1,000", "café", "it's")]
    rows = [
        (f"{rng.randint(1, 3)}.png", rng.choice(questions), rng.choice(choice_sets))
        for _ in range(8)
    ]
    format_choices = rng.choice(
        ["|".join, " ; ".join, "\n".join, json.dumps, lambda choices: str(list(choices))]
    )
    header = [rng.choice(["photo", "Image", "file name"]), " Question", "choices"]
    if seed % 4:
        table_path = image_directory / "table.csv"
        records = [[name, text, format_choices(choices)] for name, text, choices in rows]
        with table_path.open("w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as file:
            preamble = [["My survey"], []] * rng.randint(0, 1)
            writer = csv.writer(file, delimiter=rng.choice(",;\t"))
            writer.writerows([*preamble, header, *records, []])
    else:
        table_path = image_directory / "table.jsonl"
        lines = (json.dumps(dict(zip(header, row, strict=True))) for row in rows)
        table_path.write_text("\n".join(lines))
    actual_rows, images = read_prediction_input(table_path, [], (), DataLocation())
    assert [(name, *question) for name, question in actual_rows] == rows
    assert images.keys() == {row[0] for row in rows}


@pytest.mark.parametrize(
    ("table_text", "arguments", "message"),
    [
        ("", [], "one directory or table"),
        ("", ["photos"], "No question for photos"),
        ("", ["nowhere", "--question=Why?"], "nowhere does not exist"),
        ("", ["photos", "--question= "], "is not a question"),
        ("", ["photos", "--question=Why?", "--choices=gas/electric"], "only the choice"),
        ("", ["photos", "--question=Why?", "--out=photos"], "not a CSV file name"),
        ("my,notes", ["photos", "--question=Why?", "--out=a.csv"], "would overwrite your a.csv"),
        ("\nmy,notes", ["photos", "--question=Why?", "--out=a.csv"], "would overwrite your a.csv"),
        ("photo,question", ["a.csv"], "no rows"),
        ("photo\nphotos/1.png", ["a.csv"], "no column question"),
        ("photo,question\nphotos/1.png,", ["a.csv"], "Line 2 of a.csv has no question"),
        ("photo,question\nphotos/1.png,Why?", ["a.csv", "--question=Who?"], "already has a"),
        ("photo,question\n7.png,Why?", ["a.csv"], "None of the images"),
        (
            "photo,question,answer,confidence,error\n1.png,Why?",
            ["a.csv", "--out=a.csv"],
            "overwrite",
        ),
        ("photo,question,choices\n1.png,Why?,['a'", ["a.csv"], "Line 2 of a.csv has a malformed"),
    ],
)
def test_invalid_input_fails_before_inference(
    image_directory, tmp_path, run_failing_command, table_text, arguments, message
):
    (tmp_path / "a.csv").write_text(table_text)
    assert message in run_failing_command("predict", "prior", *arguments)
    assert not list(tmp_path.glob("answers.csv*"))


def test_other_job_with_same_output_preserves_journal_and_answers(image_directory, tmp_path):
    with pytest.raises(SimulatedKill):
        fusevqa.predict(EchoSystem(max_batches=2), image_directory, "Why?", data={"batch_size": 2})
    fusevqa.predict(EchoSystem(), image_directory / "1.png", "Who?")
    system = EchoSystem()
    fusevqa.predict(system, image_directory, "Why?")
    assert system.answered_images == ["5.png", "6.png"]
    fusevqa.predict(EchoSystem(), image_directory, "Why?")
    backup_path = tmp_path / "answers.earlier1.csv"
    assert {*tmp_path.glob("answers*")} == {tmp_path / "answers.csv", backup_path}
    assert read_columns(backup_path, "answer") == [("1 Who?",)]


def test_raw_image_and_invalid_zip_do_not_affect_other_rows(image_directory, tmp_path):
    Image.new("RGB", (160, 120)).save(image_directory / "thumbnail.NEF", "TIFF")
    (image_directory / "truncated.zip").write_bytes(b"PK")
    table_path = image_directory / "table.csv"
    table_path.write_text("image_id,photo\n3,1.png\n4,thumbnail.NEF\n5,missing.png\n")
    with pytest.raises(InputError, match="2 of 3 images"):
        fusevqa.predict(EchoSystem(), table_path, "Why?")
    assert read_columns(tmp_path / "answers.csv", "answer", "error") == [
        ("1 Why?", ""),
        ("", "unsupported format: convert it to JPEG"),
        ("", "no such file"),
    ]


def test_truncated_questions_are_reported(image_directory, capsys):
    system = EchoSystem()
    system.count_truncated_questions = lambda questions: sum(len(text) > 4 for text in questions)
    fusevqa.predict(system, image_directory, ["Why?", "Why not?"])
    assert "1 of the questions are too long" in capsys.readouterr().err


def test_loaded_system_rejects_inapplicable_options(image_directory):
    with pytest.raises(InputError, match="keeps its device"):
        fusevqa.predict(
            fusevqa.load(EchoSystem()), image_directory, "Why?", data={"num_workers": 2}
        )


def test_choices_require_ranking_system(image_directory):
    with pytest.raises(InputError, match="cannot rank alternatives"):
        fusevqa.predict(EchoSystem(), image_directory, "Why?", choices=["a", "b"])


def test_failed_write_leaves_no_partial_backup(color_dataset_root, tmp_path):
    resource = pytest.importorskip("resource")
    images, output_path = color_dataset_root / "val2014", tmp_path / "answers.csv"
    fusevqa.predict(lambda *_: "word " * 200, images, "What?", out=output_path)
    original_content = output_path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def answer_with_full_disk(image, question):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(original_content) // 2, limits[1]))
        return "no"

    try:
        with pytest.raises(OSError, match="too large"):
            fusevqa.predict(answer_with_full_disk, images, "What?", out=output_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.glob("*.csv")] == [original_content]
