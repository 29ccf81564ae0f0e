"""The model that ships in the package."""

import json
import shutil

import pytest
import yaml

from benchmarks.workload import Question, write_split
from fusevqa.commands.main import main
from fusevqa.commands.train import parse_train_options
from fusevqa.models.fusion.serialization.loader import read_stored_model, resolve_model_path
from fusevqa.paths import STARTER, expand_model_path
from tests.samples import (
    FIRST_IMAGE_PATH,
    REPO_ROOT,
    read_dataset_split,
    write_circle_dataset,
    write_csv,
)

STARTER_DIRECTORY = REPO_ROOT / "models/starter"


def test_starter_is_seed_0_of_its_recipe_and_under_25_mb():
    assert sum(path.stat().st_size for path in STARTER_DIRECTORY.rglob("*")) < 25e6
    stored, recipe = (
        read_stored_model(resolve_model_path(STARTER)),
        parse_train_options(["--config=vqav2_grounded_cpu"]),
    )
    assert stored.options.fusion == recipe.model.fusion
    assert stored.training["options"]["seed"] == 0
    assert stored.chosen_on is None


def test_only_a_local_model_directory_shadows_starter(trained_run_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "starter").mkdir()
    assert resolve_model_path(STARTER).resolve() == STARTER_DIRECTORY
    shutil.copytree(trained_run_directory / "best", tmp_path / "starter", dirs_exist_ok=True)
    assert expand_model_path(STARTER).resolve() == tmp_path / "starter"


def test_starter_identifies_its_training_images_by_id(real_data_root, color_dataset_root, tmp_path):
    training_index, slice_root = (
        read_stored_model(resolve_model_path(STARTER)).trained_on,
        real_data_root / "vqav2-slice",
    )
    assert not training_index.match_images(
        read_dataset_split(slice_root).sample(300, 0).with_images()
    ).any()
    # The official files differ from the slice's downscaled copies, so only the id matches.
    image_id = int(read_dataset_split(slice_root, "train").get_column("photo_id")[-1])
    write_split(
        tmp_path,
        "val",
        [((color_dataset_root / FIRST_IMAGE_PATH).read_bytes(), [Question("?", ["a"])])],
    )
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text().replace('"image_id": 1,', f'"image_id": {image_id},'))
    (tmp_path / FIRST_IMAGE_PATH).rename(tmp_path / f"val2014/COCO_val2014_{image_id:012}.jpg")
    assert training_index.match_images(read_dataset_split(tmp_path).with_images()).all()


@pytest.mark.real_weights
def test_starter_answers_from_any_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    image_path = write_circle_dataset(tmp_path / "vqa") / FIRST_IMAGE_PATH
    questions = ["What color is the circle?", "Is there a giraffe?"]
    main(["ask", "starter", str(image_path), *questions, "--trainer.accelerator=cpu"])
    assert capsys.readouterr().out.split() == ["red", "no"]


@pytest.mark.real_weights
def test_finetuning_needs_only_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [[f"{color}.png", "What color is it?", color] for color in ("red", "green", "blue")]
    root = write_csv(write_csv(tmp_path / "mine", rows[:2], "train.csv"), rows[2:])
    main(["train", "--config=finetune", f"--data.root={root}", "--trainer.max_epochs=1"])
    run_directory = tmp_path / "checkpoints/finetune"
    assert yaml.safe_load((run_directory / "config.yaml").read_text())["init_from"] == "starter"
    assert (
        json.loads((run_directory / "validations.json").read_text())["validations"][0]["accuracy"]
        == 100
    )
    assert len(read_stored_model(run_directory / "best").trained_on.image_hashes) > 10_000
    shutil.rmtree(run_directory)  # Its frozen backbones take gigabytes.
