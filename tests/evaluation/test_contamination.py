"""The main score excludes training data, and results flag checkpoints selected on the split."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import fusevqa
from benchmarks.workload import Question, write_split
from fusevqa.commands.main import main
from fusevqa.files import compute_content_digest
from tests.samples import (
    make_train_command,
    read_dataset_split,
    run_eval_command,
    to_image_bytes,
    write_csv,
    write_json,
)

ONE_STEP = "--trainer.max_steps=1"


@pytest.mark.slow
def test_run_directory_uses_last_checkpoint_on_selection_split(
    trained_run_directory, color_dataset_root, tmp_path
):
    def get_weights_digest(system, split):
        data = {"root": color_dataset_root, "split": split}
        (score,) = fusevqa.evaluate(system, data=data, limit=9, out=tmp_path).systems
        return score.description["sha256"]

    for system in (trained_run_directory, fusevqa.load(trained_run_directory)):
        assert get_weights_digest(system, "val") == compute_content_digest(
            trained_run_directory / "last.ckpt"
        )
        assert get_weights_digest(system, "train") == compute_content_digest(
            trained_run_directory / "best"
        )


@pytest.mark.slow
def test_export_records_selection_split_regardless_of_name(
    trained_run_directory, color_dataset_root, tmp_path, capsys
):
    renamed = shutil.copytree(trained_run_directory / "best", tmp_path / "renamed")
    fusevqa.FusionModel.from_pretrained(renamed).save_pretrained(tmp_path / "resaved")
    fusevqa.FusionModel.from_pretrained(trained_run_directory / "last.ckpt").save_pretrained(
        tmp_path / "best"
    )
    systems = [renamed, tmp_path / "resaved", tmp_path / "best"]
    for split, expected in (("val", [True, True, False]), ("train", [False] * 3)):
        results = run_eval_command(
            color_dataset_root, tmp_path / "out", *systems, f"--data.split={split}"
        )
        assert [system["chosen_on_these_questions"] for system in results["systems"]] == expected
        assert capsys.readouterr().out.count("was chosen for its score") == sum(expected)


@pytest.fixture
def contaminated_root(writable_dataset_root):
    """A dataset whose first four validation images (ten questions) are training images."""
    val_images, train_images = (
        sorted(writable_dataset_root.glob(f"{name}2014/*")) for name in ("val", "train")
    )
    for val_image, train_image in zip(val_images[:4], train_images[:4], strict=True):
        shutil.copy(train_image, val_image)
    return writable_dataset_root


def test_main_score_excludes_training_images_for_all_systems(
    trained_run_directory, contaminated_root, tmp_path, capsys
):
    split = read_dataset_split(contaminated_root)
    is_contaminated = np.isin(split.get_column("photo_id"), ["1", "2", "3", "4"])
    correct_answers = [references[0] for references in split.get_column("references")]
    answers = np.where(is_contaminated, correct_answers, "wrong").tolist()
    entries = [
        {"id": question_id, "answer": answer}
        for question_id, answer in zip(split.get_column("question_id"), answers, strict=True)
    ]
    predictions_file = write_json(tmp_path / "memorized.json", entries)
    results = run_eval_command(contaminated_root, tmp_path, trained_run_directory, predictions_file)
    (model, memorized), (pair,) = results["systems"], results["comparisons"]
    assert (model["questions"], model["photos_trained_on"], results["data"]["photos"]) == (20, 4, 8)
    assert (memorized["accuracy"], pair["difference"]) == (0, model["accuracy"])
    assert memorized["on_all_questions"]["accuracy"] == pytest.approx(100 / 3)
    stdout = capsys.readouterr().out
    assert "30 questions about 12 photos, scored on the 20 that are new" in stdout
    assert stdout.index("0.00") < stdout.index("33.33")
    assert (
        len(json.loads((tmp_path / f"predictions/{trained_run_directory.name}.json").read_text()))
        == 30
    )
    assert (tmp_path / "report.html").read_text().count("data:image/avif") == 8


def test_sweep_and_gallery_exclude_training_images(
    trained_run_directory, contaminated_root, tmp_path
):
    class FileNameSystem(fusevqa.System):
        def describe(self, photos):
            return {image: image.member for image in photos}

        def answer(self, batches):
            for batch in batches:
                yield [batch.photos[index].member for index in batch.photo_of_question]

    data = {"root": contaminated_root, "corruptions": "jpeg", "severities": 1}
    model, _ = fusevqa.evaluate(
        [trained_run_directory, FileNameSystem], data=data, out=tmp_path
    ).systems
    corrupted = model.robustness.mean
    assert corrupted.accuracy + corrupted.drop == pytest.approx(model.accuracy)
    html = (tmp_path / "report.html").read_text()
    page_data = json.loads(html.partition('type="application/json">')[2].partition("</script>")[0])
    assert len(page_data["cards"]) == 8
    for card in page_data["cards"]:
        answers = {question["answers"][1] for question in card["questions"]}
        assert answers == {card["captions"][1].lower()}


@pytest.mark.parametrize("system", ["{run}", "question_only"])
def test_fully_contaminated_split_has_no_winner(
    trained_run_directory, color_dataset_root, tmp_path, system
):
    systems = [system.format(run=trained_run_directory), lambda *_: "wrong"]
    results = fusevqa.evaluate(
        systems, data={"root": color_dataset_root, "split": "train"}, out=tmp_path
    )
    assert results.comparisons[0].p_value < 0.01
    assert results.comparisons[0].winner is None
    assert "<h1>No winner" in (tmp_path / "report.html").read_text()


def test_validation_excludes_training_images(contaminated_root, tmp_path):
    main(make_train_command(contaminated_root, tmp_path / "run", ONE_STEP))
    model_card = (tmp_path / "run/best/README.md").read_text()
    assert "on 20 validation questions" in model_card
    assert "Another 10 are excluded" in model_card


def test_custom_splits_may_share_images_but_not_questions(tmp_path):
    rows = [[f"{index}.png", "Color?", "red"] for index in range(4)]
    for name in ("train.csv", "val.csv"):
        write_csv(tmp_path, rows, name)
    run_directory = tmp_path / "run"
    main(make_train_command(tmp_path, run_directory, ONE_STEP, "--data.name=custom"))
    model_card = (run_directory / "best/README.md").read_text()
    assert "no validation score" in model_card
    assert "It scores" not in model_card
    for system in (run_directory, "prior"):
        results = run_eval_command(tmp_path, tmp_path, system, "--data.name=custom")
        assert not results["data"]["is_fair_test"]
    write_csv(tmp_path, [*rows[:3], ["0.png", "Shape?", "none"], ["new.png", "Color?", "red"]])
    (system,) = run_eval_command(tmp_path, tmp_path, run_directory, "--data.name=custom")["systems"]
    assert (system["questions"], system["scored_on_training_photos"]) == (2, True)


def make_random_image(seed):
    pixels = np.random.default_rng(seed).integers(0, 255, (24, 32, 3), np.uint8)
    return Image.fromarray(pixels).resize((320, 240))


@pytest.mark.slow
def test_resized_and_reencoded_training_image_is_detected(tmp_path):
    questions = [Question("What?", ["it"] * 10)]
    train_images = [to_image_bytes(make_random_image(seed)) for seed in range(4)]
    val_images = [
        to_image_bytes(make_random_image(seed).resize((224, 224)), quality=60)
        for seed in range(2, 8)
    ]
    write_split(tmp_path, "train", [(content, questions) for content in train_images])
    write_split(tmp_path, "val", [(content, questions) for content in val_images])
    run_directory, gqa_root = tmp_path / "run", tmp_path / "gqa"
    main(make_train_command(tmp_path, run_directory, ONE_STEP))
    (gqa_root / "images").mkdir(parents=True)
    for index, content in enumerate(val_images):
        (gqa_root / f"images/{index}.jpg").write_bytes(content)
    records = {index: {"imageId": index, "question": "Q", "answer": "it"} for index in range(6)}
    write_json(gqa_root / "val_balanced_questions.json", records)
    (system,) = run_eval_command(gqa_root, tmp_path / "out", run_directory, "--data.name=gqa")[
        "systems"
    ]
    assert (system["photos_trained_on"], system["questions"]) == (2, 4)
    # COCO has near-duplicates under different ids, and its official scores count all of them.
    assert (
        run_eval_command(tmp_path, tmp_path / "out", run_directory)["systems"][0]["questions"] == 6
    )


def test_reencoded_training_images_give_no_validation_score(tmp_path):
    for split, suffix in (("train", "bmp"), ("val", "jpg")):
        rows = [[f"{index}.{suffix}", "What?", "it"] for index in range(3)]
        write_csv(tmp_path, rows, f"{split}.csv")
        for seed in range(3):
            make_random_image(seed).save(tmp_path / f"{seed}.{suffix}")
    main(make_train_command(tmp_path, tmp_path / "run", ONE_STEP, "--data.name=custom"))
    assert "no validation score" in (tmp_path / "run/best/README.md").read_text()


def test_loaded_model_keeps_weights_after_run_directory_changes(
    trained_run_directory, color_dataset_root, tmp_path, monkeypatch
):
    shutil.copytree(trained_run_directory, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    model = fusevqa.load("run")
    os.utime("run/last.ckpt", (0, 0))
    monkeypatch.chdir(tmp_path / "run")
    (system,) = fusevqa.evaluate(
        model, data={"root": color_dataset_root}, out=tmp_path / "out"
    ).systems
    assert (system.description["weights"], system.chosen_on_these_questions) == ("run/best", True)


def test_model_pretrained_on_split_is_flagged(color_dataset_root, tmp_path, capsys):
    class PretrainedSystem(fusevqa.System):
        pretrained_on = (("vqav2", "val"),)

        def answer(self, batches):
            return (["red"] * len(batch.questions) for batch in batches)

    for split, is_flagged in (("val", True), ("train", False)):
        data = {"root": color_dataset_root, "split": split}
        results = fusevqa.evaluate({"pretrained": PretrainedSystem}, data=data, out=tmp_path)
        assert results.systems[0].pretrained_on_split == is_flagged
        assert ("pretrained *" in capsys.readouterr().out) == is_flagged
