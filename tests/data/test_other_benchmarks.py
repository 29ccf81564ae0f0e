"""OK-VQA, GQA, VQAv2's test splits, and evaluation on training images."""

import json
import shutil
from contextlib import nullcontext

import pytest

from fusevqa.commands.main import main
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.options import DataLocation
from fusevqa.errors import InputError
from tests.samples import (
    FIRST_IMAGE_PATH,
    VAL_ANNOTATIONS_FILE,
    VAL_QUESTIONS_FILE,
    edit_json,
    make_train_command,
    read_predicted_answers,
    run_eval_command,
    write_json,
)


@pytest.fixture
def okvqa_root(writable_dataset_root):
    def add_okvqa_fields(content):
        content["question_types"] = {"what color": "Colors"}
        reference = {"answer": "rake leaf", "raw_answer": "Raking leaves"}
        content["annotations"][0]["answers"] = [reference] * 10

    edit_json(writable_dataset_root / VAL_ANNOTATIONS_FILE, add_okvqa_fields)
    for name in (VAL_QUESTIONS_FILE, VAL_ANNOTATIONS_FILE):
        (writable_dataset_root / name).rename(writable_dataset_root / name.removeprefix("v2_"))
    return writable_dataset_root


@pytest.mark.parametrize(
    ("answer", "references", "expected"),
    [
        ("raking leaves", ["rake leaf"] * 10, 1),
        ("riding horses", ["ride horse"] * 10, 1),
        ("The Pumpkins.", ["pumpkin"] * 2 + ["squash"] * 8, 0.6),
        ("cake", ["cakes"] * 10, 1),
        ("tennis", ["tennis"] * 10, 1),
        ("electric", ["electricity"] * 10, 0),
        ("university", ["universe"] * 10, 0),
    ],
)
def test_okvqa_stems_plurals_and_verbs(okvqa_root, answer, references, expected):
    split = read_split(DataLocation(name="okvqa", root=str(okvqa_root)))
    assert split.benchmark.score(answer, references) == pytest.approx(expected)


def test_okvqa_results_mention_stemming(okvqa_root, trained_run_directory, tmp_path, capsys):
    results = run_eval_command(okvqa_root, tmp_path, trained_run_directory, "--data.name=okvqa")
    assert "stemmed" in results["data"]["rule"]
    assert "stemmed" in capsys.readouterr().out
    assert "Colors" in results["systems"][0]["by_question_type"]


@pytest.mark.parametrize(
    ("name", "header", "message"),
    [
        ("okvqa", {"info": {"description": "This is v1.0 of the VQA dataset."}}, "VQA v1's"),
        ("okvqa", {"info": {"description": "This is v2.0 of the VQA dataset."}}, "VQA v2's"),
        ("okvqa", {"info": {"description": "This is v1.0 of the OK-VQA dataset."}}, None),
        ("vqav2", {"info": {"description": "This is v1.0 of the VQA dataset."}}, "VQA v1's"),
        ("vqav2", {"info": {"description": "This is v1.0 of the OK-VQA dataset."}}, "OK-VQA's"),
        ("vqav2", {"info": {"description": "This is v2.0 of the VQA dataset."}}, None),
        ("vqav2", {"data_subtype": "train2014"}, "its data_subtype is train2014"),
    ],
)
def test_header_must_match_benchmark_and_split(writable_dataset_root, name, header, message):
    for file_name in (VAL_QUESTIONS_FILE, VAL_ANNOTATIONS_FILE):
        edit_json(writable_dataset_root / file_name, lambda content: content.update(header))
        shutil.copy(
            writable_dataset_root / file_name, writable_dataset_root / file_name.removeprefix("v2_")
        )
    with pytest.raises(InputError, match=message) if message else nullcontext():
        assert len(read_split(DataLocation(name=name, root=str(writable_dataset_root)))) == 30


def test_gqa_uses_exact_match_and_preserves_ids(
    color_dataset_root, trained_run_directory, tmp_path
):
    (tmp_path / "images").mkdir()
    shutil.copy(color_dataset_root / FIRST_IMAGE_PATH, tmp_path / "images/n1.jpg")
    types = {"structural": "query", "semantic": "attr"}
    questions = {
        "007": {"imageId": "n1", "question": "What color is it?", "answer": "red", "types": types},
        "8": {"imageId": "n1", "question": "Red?", "answer": "no"},
    }
    write_json(tmp_path / "testdev_balanced_questions.json", questions)
    flags = ["--data.name=gqa", "--data.split=testdev"]
    results = run_eval_command(tmp_path, tmp_path / "out", trained_run_directory, *flags)
    assert results["systems"][0]["by_answer_type"] == {"query": 100, "yes/no": 0}
    answers = read_predicted_answers(tmp_path / "out/predictions/mine.json")
    assert answers == {"007": "red", 8: "yes"}


def test_images_next_to_question_file_take_precedence(tmp_path):
    for directory in ("a_math", "gqa"):
        (tmp_path / directory / "images").mkdir(parents=True)
        (tmp_path / directory / "images/4.jpg").touch()
    questions = {"1": {"imageId": "4", "question": "Red?", "answer": "no"}}
    question_path = write_json(tmp_path / "gqa/val_balanced_questions.json", questions)
    benchmark = read_split(DataLocation(name="gqa", root=str(tmp_path))).benchmark
    assert benchmark.find_photos("val", ["4"])[0].container == str(tmp_path / "gqa/images")
    question_path.rename(tmp_path / question_path.name)
    with pytest.raises(InputError, match="more than one location"):
        benchmark.find_photos("val", ["4"])


@pytest.fixture
def root_with_test_splits(writable_dataset_root):
    questions = json.loads((writable_dataset_root / VAL_QUESTIONS_FILE).read_text())["questions"]
    for name, subset in (("test2015", questions), ("test-dev2015", questions[:7])):
        write_json(
            writable_dataset_root / f"v2_OpenEnded_mscoco_{name}_questions.json",
            {"questions": subset},
        )
    for path in writable_dataset_root.glob("val2014/*"):
        shutil.copy(path, writable_dataset_root / path.name.replace("val2014", "test2015"))
    return writable_dataset_root


def test_test_dev_submission_has_all_test_ids(
    root_with_test_splits, trained_run_directory, tmp_path, run_failing_command
):
    out = tmp_path / "out"
    run_eval_command(root_with_test_splits, out, trained_run_directory)
    flags = [f"--data.root={root_with_test_splits}", f"--out={out}", "--data.split=test-dev"]
    main(["eval", str(trained_run_directory), *flags, "--limit=2"])
    assert not (out / "submission").exists()
    assert not (out / "results.json").exists()
    assert (out / "earlier/1/results.json").exists()
    main(["eval", str(trained_run_directory), *flags])
    answers = read_predicted_answers(out / "predictions/mine.json")
    submission = read_predicted_answers(out / "submission/mine.json")
    assert (len(answers), len(submission)) == (7, 30)
    assert {question_id: answer for question_id, answer in submission.items() if answer} == answers
    main(["eval", str(out / "submission/mine.json"), *flags])
    assert read_predicted_answers(out / "submission/mine.json") == submission
    (question_path,) = root_with_test_splits.glob("*_test2015_questions.json")
    edit_json(question_path, lambda content: content["questions"].pop(0))
    assert "server would reject question 1000" in run_failing_command(
        "eval", trained_run_directory, *flags
    )


@pytest.mark.slow
def test_evaluation_on_training_images_is_flagged(
    writable_dataset_root, trained_run_directory, tmp_path, run_failing_command, capsys
):
    def count_training_images(system, *flags):
        results = run_eval_command(writable_dataset_root, tmp_path / "out", system, *flags)
        return results["systems"][0]["photos_trained_on"]

    assert count_training_images(trained_run_directory) == 0
    assert "was trained on" not in capsys.readouterr().out
    command = make_train_command(
        writable_dataset_root,
        tmp_path / "both",
        "--data.train_split=train+val",
        "--trainer.max_steps=1",
    )
    assert "held_out_photos" in run_failing_command(*command)
    main([*command, "--data.held_out_photos=1"])
    val_count = count_training_images(tmp_path / "both")
    train_count = count_training_images(tmp_path / "both/last.ckpt", "--data.split=train")
    assert val_count + train_count == 12 + 36 - 1
    assert "both-last was trained on" in capsys.readouterr().out
    # Images match by id even if their bytes change, and a fine-tuned model inherits the index.
    for path in writable_dataset_root.glob("val2014/*"):
        path.write_bytes(path.read_bytes() + b"\0")
    finetune_flags = ["--trainer.max_steps=1", f"--init_from={tmp_path / 'both'}"]
    main(make_train_command(writable_dataset_root, tmp_path / "tuned", *finetune_flags))
    assert count_training_images(f"shuffled:{tmp_path / 'tuned'}") == val_count


@pytest.mark.parametrize(
    ("name", "question_count", "image_count"), [("okvqa", 300, 300), ("gqa", 272, 60)]
)
def test_real_samples_are_read_completely(real_data_root, name, question_count, image_count):
    split = read_split(
        DataLocation(name=name, root=str(real_data_root / f"{name}-slice"))
    ).with_images()
    assert len(split) == question_count
    assert len(split.get_images()) == pytest.approx(image_count, abs=10 if name == "okvqa" else 0)
