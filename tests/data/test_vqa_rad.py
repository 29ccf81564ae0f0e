import json

import numpy as np
import pytest
from PIL import Image

from fusevqa.commands.main import main
from fusevqa.data.datasets.registry import open_benchmark, read_split
from fusevqa.data.datasets.vqa_rad import IMAGE_DIRECTORY, PUBLIC_FILE, VqaRad
from fusevqa.data.options import DataLocation
from tests.samples import (
    make_train_command,
    make_zip_bytes,
    run_eval_command,
    to_image_bytes,
    write_json,
)

KEYS = ("qid", "phrase_type", "image_name", "question", "answer", "answer_type")
RECORDS = [
    dict(zip(KEYS, values, strict=True))
    for values in (
        (1, "freeform", "a.jpg", "Is a bone broken?", "No", "CLOSED "),
        (2, "freeform", "a.jpg", "Which organ is this?", "The skin", "OPEN"),
        (3, "frame", "a.jpg", "What is the organ?", "The skin", "OPEN"),
        (4, "freeform", "b.jpg", "How many spots?", 4, "OPEN"),
        (5, "para", "b.jpg", "How many spots?", 4, "OPEN"),
    )
]
TEST_IDS = (2, 5)
PUBLIC_RECORDS = [
    record
    | {
        "qid": str(index),
        "phrase_type": "test_" * (record["qid"] in TEST_IDS) + record["phrase_type"],
        "question_frame": "What is the organ?" if record["qid"] == 2 else "NULL",
    }
    for index, record in enumerate(row for row in RECORDS if row["phrase_type"] != "frame")
]
NOISE = np.random.default_rng(0).integers(255, size=(2, 20, 20), dtype=np.uint8)
IMAGE_FILES = {
    f"{name}.jpg": to_image_bytes(Image.fromarray(pixels))
    for name, pixels in zip("ab", NOISE, strict=True)
}


@pytest.fixture
def rad_root(tmp_path):
    (directory := tmp_path / "rad").mkdir()
    for split in ("train", "test"):
        records = [record for record in RECORDS if (record["qid"] in TEST_IDS) == (split == "test")]
        write_json(directory / f"{split}set.json", records)
    members = {f"{IMAGE_DIRECTORY}/{name}": content for name, content in IMAGE_FILES.items()}
    (directory / "images.zip").write_bytes(make_zip_bytes(members))
    return directory


def read_vqa_rad(directory, split):
    return read_split(DataLocation(name="vqa-rad", root=str(directory)), split)


def test_answers_become_strings_and_types_are_normalized(rad_root):
    split = read_vqa_rad(rad_root, "train").with_images()
    assert split.get_column("references") == [["No"], ["The skin"], ["4"]]
    assert split.get_column("answer_type") == ["closed", "open", "open"]


@pytest.mark.parametrize("split", ["train", "test"])
def test_public_file_gives_the_standard_split(rad_root, tmp_path, split):
    write_json(tmp_path / PUBLIC_FILE, PUBLIC_RECORDS)
    expected = read_vqa_rad(rad_root, split).compute_text_digest()
    assert read_vqa_rad(tmp_path, split).compute_text_digest() == expected


@pytest.mark.parametrize(
    ("raw", "reference", "strict_score", "lenient_score"),
    [
        ("The Skin.", "the  skin", 1, 1),
        ("One", "one", 1, 1),
        ("skin", "The skin", 0, 1),
        ("1", "one", 0, 1),
        ("left lung", "lung", 0, 0),
    ],
)
def test_metric_is_exact_match(raw, reference, strict_score, lenient_score):
    benchmark = VqaRad(DataLocation())
    answer = benchmark.clean_up(raw)
    assert benchmark.score(answer, [reference]) == strict_score
    assert benchmark.score(answer, [reference], lenient=True) == lenient_score


@pytest.mark.slow
@pytest.mark.parametrize(("train_split", "is_valid"), [("train", True), ("train+test", False)])
def test_only_training_on_test_split_contaminates_it(rad_root, tmp_path, train_split, is_valid):
    name_flag, out = "--data.name=vqa_rad", tmp_path / "out"
    flags = [name_flag, "--data.held_out_photos=0", f"--data.train_split={train_split}"]
    main(make_train_command(rad_root, tmp_path / "run", *flags))
    systems = tmp_path / "run", "question_only"
    results = run_eval_command(rad_root, out, *systems, name_flag)
    assert (results["data"]["questions"], results["data"]["is_fair_test"]) == (2, is_valid)
    is_flagged = [system["scored_on_training_photos"] for system in results["systems"]]
    assert is_flagged == [not is_valid, False]
    train_results = run_eval_command(rad_root, out, *systems, name_flag, "--data.split=train")
    assert not train_results["data"]["is_fair_test"]


def test_lmms_eval_lowercase_targets_match_references(rad_root, tmp_path):
    records = json.loads((rad_root / "trainset.json").read_text())
    records[1]["answer"] = "no"
    write_json(rad_root / "trainset.json", records)
    samples = [
        {
            "doc_id": index,
            "input": record["question"],
            "target": str(record["answer"]).lower(),
            "filtered_resps": ["No"],
        }
        for index, record in enumerate(records)
    ]
    (path := tmp_path / "samples.jsonl").write_text("\n".join(map(json.dumps, samples)))
    flags = ["--data.name=vqa_rad", "--data.split=train"]
    results = run_eval_command(rad_root, tmp_path / "out", path, *flags)
    assert results["systems"][0]["accuracy"] == pytest.approx(200 / 3)


@pytest.mark.parametrize("non_string", [4, None])
def test_non_string_answer_does_not_select_reference_column(
    rad_root, run_failing_command, non_string
):
    predictions = [
        {"question_id": 2, "output": "The skin", "answer": "bone"},
        {"question_id": 5, "output": "4", "answer": non_string},
    ]
    command = ["eval", write_json(rad_root / "p.json", predictions), f"--data.root={rad_root}"]
    assert "--answer_key" in run_failing_command(*command, "--data.name=vqa_rad")


@pytest.mark.parametrize(
    ("hub_id", "split", "expected"),
    [
        ("lmms-lab-encoder/VQAv2", "validation", ("vqav2", "val")),
        ("lmms-lab/OK-VQA", "val2014", ("okvqa", "val")),
        ("flaviagiammarino/vqa-rad", "train", ("vqa_rad", "train")),
    ],
)
def test_hub_copy_has_canonical_benchmark_name(hub_id, split, expected):
    benchmark = open_benchmark(DataLocation(name="hub", root=hub_id))
    assert benchmark.get_canonical_names(split) == expected
