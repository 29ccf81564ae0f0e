import io
import random
import tarfile
from dataclasses import replace

import pytest
from PIL import Image

from fusevqa.commands.main import main
from fusevqa.data.datasets.daquar import Daquar
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.options import DataLocation
from fusevqa.errors import InputError
from tests.samples import (
    make_train_command,
    make_zip_bytes,
    run_eval_command,
    to_image_bytes,
    write_json,
)

DAQUAR = Daquar(DataLocation())
LINES = {
    "train": ["what is on the shelf in the image7 ?", "kettle", "how many in image8 ?", "2"],
    "test": [
        *("what is in the box in the image3 ?", "pen, paper_clip"),
        *("how many jars are in th eimage12 ?", "2"),
        *("what is left of the image3 in the image3 ?", "lamp"),
    ],
}
IMAGE_FILES = {
    f"nyu_depth_images/image{red}.png": to_image_bytes(Image.new("RGB", (9, 9), (red, 0, 0)), "PNG")
    for red in (3, 7, 8, 12)
}


def make_tar_bytes(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


OFFICIAL_FILES = {
    **{f"qa.894.raw.{split}.txt": "\n".join(lines).encode() for split, lines in LINES.items()},
    "nyu_depth_images.tar": make_tar_bytes(IMAGE_FILES),
}


@pytest.fixture
def daquar_root(tmp_path):
    (directory := tmp_path / "daquar").mkdir()
    for name, content in OFFICIAL_FILES.items():
        (directory / name).write_bytes(content)
    return directory


def read_daquar(daquar_root):
    return read_split(DataLocation(name="daquar", root=str(daquar_root)))


@pytest.mark.parametrize("container", ["tar", "zip", "directory"])
def test_image_id_is_extracted_from_question(daquar_root, container):
    tar_path = daquar_root / "nyu_depth_images.tar"
    if container == "directory":
        with tarfile.open(tar_path) as archive:
            archive.extractall(daquar_root, filter="data")
    if container == "zip":
        (daquar_root / "any.zip").write_bytes(make_zip_bytes(IMAGE_FILES))
    if container != "tar":
        tar_path.unlink()
    split = read_daquar(daquar_root).with_images()
    assert [image.open().getpixel((0, 0))[0] for image in split.get_images()] == [12, 3]
    assert split.get_column("question_id") == ["2", "1", "3"]
    assert split.get_column("question")[1] == "what is in the box in the image?"
    assert split.get_column("references")[1] == ["pen, paper clip"]
    assert split.get_column("answer_type") == ["one item", "several items", "one item"]


def test_truncated_tar_file_is_rejected(daquar_root):
    (daquar_root / "nyu_depth_images.tar").write_bytes(OFFICIAL_FILES["nyu_depth_images.tar"][:530])
    with pytest.raises(InputError, match="truncated tar file"):
        read_daquar(daquar_root).with_images()


def test_bom_crlf_and_blank_lines_are_ignored(daquar_root):
    expected = read_daquar(daquar_root).compute_text_digest()
    text = "\r\n".join(f"{line} \r\n" for line in LINES["test"])
    (daquar_root / "qa.894.raw.test.txt").write_text(text, encoding="utf-8-sig", newline="")
    assert read_daquar(daquar_root).compute_text_digest() == expected


@pytest.mark.parametrize("index", range(6))
def test_missing_line_is_rejected(daquar_root, index):
    lines = LINES["test"][:index] + LINES["test"][index + 1 :]
    (daquar_root / "qa.894.raw.test.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match=f"Line {index + 1} of" if index < 5 else "not end with"):
        read_daquar(daquar_root)


def test_score_is_set_equality():
    rng = random.Random(0)
    items = ["pen", "paper_clip", "paper", "salt_and_pepper", "2"]
    for _ in range(300):
        predicted, target = (rng.choices(items, k=rng.randint(1, 3)) for _ in range(2))
        score = DAQUAR.score(",".join(predicted).upper(), [", ".join(target).replace("_", " ")])
        assert score == (set(predicted) == set(target))


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("Black and white.", "black, white"),
        ("A pen, a lamp, and the bed", "pen, lamp, bed"),
        ("Two", "2"),
        ("Salt and pepper", "salt and pepper"),
    ],
)
def test_clean_up_splits_phrase_into_items(raw, expected):
    assert DAQUAR.clean_up(raw) == expected


def test_wups_treats_each_item_as_one_word():
    assert DAQUAR.normalize_for_wups("Paper clip, pen").split() == ["paper_clip", "pen"]


def test_summary_and_report_show_published_results(daquar_root, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Daquar, "published", replace(DAQUAR.published, questions=3))
    predictions = [
        {"question_id": question_id, "answer": answer}
        for question_id, answer in enumerate(["paper_clip,pen", "3", "Lamp"], 1)
    ]
    predictions_path = write_json(tmp_path / "p.json", predictions)
    results = run_eval_command(
        daquar_root, tmp_path / "out", predictions_path, "--data.name=daquar"
    )
    assert results["systems"][0]["by_answer_type"] == {"one item": 50, "several items": 100}
    assert results["published"]["figures"][1]["accuracy"] == 25.6
    documents = [(tmp_path / "out" / name).read_text() for name in ("summary.md", "report.html")]
    for output in (capsys.readouterr().out, *documents):
        assert "Noh et al" in output
        assert "Published figures are on all 3 questions" in output


@pytest.mark.slow
def test_training_requires_held_out_photos_flag(daquar_root, tmp_path, run_failing_command, capsys):
    command = make_train_command(daquar_root, tmp_path / "run", "--data.name=daquar")
    assert "--data.held_out_photos" in run_failing_command(*command)
    main([*command, "--data.held_out_photos=0"])
    stderr = capsys.readouterr().err
    assert "2 daquar questions about 2 images" in stderr
    assert "validation accuracy" not in stderr
    assert "--early_stopping_patience" in run_failing_command(
        *command, "--data.held_out_photos=0", "--early_stopping_patience=1"
    )


def test_predictions_with_different_question_ids_are_rejected(
    daquar_root, tmp_path, run_failing_command
):
    predictions = [
        {"question_id": question_id, "prompt": prompt, "text": "pen"}
        for question_id, prompt in enumerate(reversed(LINES["test"][::2]), 1)
    ]
    command = ["eval", write_json(tmp_path / "p.json", predictions), f"--data.root={daquar_root}"]
    assert "is not the id of the question" in run_failing_command(*command, "--data.name=daquar")
