import ast
import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from PIL import ExifTags, Image

import fusevqa
from tests.samples import (
    COLORS,
    CPU_CONFIG,
    FIRST_IMAGE_PATH,
    read_dataset_split,
    read_predicted_answers,
)


def test_public_names_resolve():
    assert all(getattr(fusevqa, name).__name__ == name for name in fusevqa.__all__)
    assert not hasattr(fusevqa, "train")


def test_type_checking_imports_match_lazy_imports():
    nodes = ast.walk(ast.parse(inspect.getsource(fusevqa)))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    reexports = {
        alias.asname: node.module for node in imports for alias in node.names if alias.asname
    }
    assert reexports == {name: getattr(fusevqa, name).__module__ for name in fusevqa.__all__}


def test_loaded_model_accepts_paths_and_pil_images(
    trained_run_directory, color_dataset_root, monkeypatch
):
    model = fusevqa.load(trained_run_directory)
    monkeypatch.setattr(fusevqa.FusionModel, "from_pretrained", None)  # Must not be called again.
    assert model.ask(color_dataset_root / FIRST_IMAGE_PATH, "What color is it?") == "red"
    blue_image = Image.new("RGBA", (50, 40), COLORS["blue"])
    assert model.ask(blue_image, ["What color is it?", "Red?"] * 100) == ["blue", "no"] * 100
    assert model.ask(blue_image, []) == []


def test_exif_orientation_is_applied_without_mutating_image(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (30, 20)).save(tmp_path / "a.jpg", exif=exif)
    image, system = Image.open(tmp_path / "a.jpg"), fusevqa.load(lambda image, _: str(image.size))
    assert system.ask(image, "Size?") == system.ask(tmp_path / "a.jpg", "Size?") == "(20, 30)"
    assert image.size == (30, 20)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["{baseline},examples.shots=1", "vlm,model.name={vlm}"])
def test_ask_matches_evaluate(
    name, baseline_config_path, color_dataset_root, tmp_path, model_loads
):
    name = name.format(baseline=baseline_config_path, vlm=baseline_config_path.parent / "captioner")
    options = {"data": {"root": color_dataset_root}, **CPU_CONFIG}
    system, split = (
        fusevqa.load(name, **options),
        read_dataset_split(color_dataset_root).with_images(),
    )
    images = split.get_images(split.photo_of_question[:4])
    pairs = zip(images, split.get_column("question"), strict=False)
    answers = [system.ask(str(image), question) for image, question in pairs]
    assert len(model_loads) == len({name for name, _ in model_loads})
    fusevqa.evaluate({"system": name}, out=tmp_path, **options)
    assert answers == list(read_predicted_answers(tmp_path / "raw/system.json").values())[:4]


def test_function_is_evaluated_with_a_trained_model(
    trained_run_directory, color_dataset_root, tmp_path, capsys
):
    def answer_no(image, question):
        assert image.size == (56, 40)
        image.thumbnail((8, 8))
        return np.str_("No.")

    answer_no.__name__ = answer_no.__qualname__ = (
        trained_run_directory.name
    )  # Forces a name collision.
    results = fusevqa.evaluate(
        [answer_no, trained_run_directory],
        data={"root": color_dataset_root},
        limit=None,
        out=tmp_path,
    )
    assert (results.systems[0].name, round(results.systems[0].accuracy)) == (
        trained_run_directory.name,
        20,
    )
    assert results.comparisons[0].winner == f"{trained_run_directory.name}-2"
    assert json.loads((tmp_path / "results.json").read_text())["systems"][0]["answers_timed"] == 30
    assert "20.00" in capsys.readouterr().out


@pytest.mark.slow
def test_system_subclasses_and_loaded_models_are_accepted(
    trained_run_directory, color_dataset_root, tmp_path, monkeypatch
):
    class MinimalSystem(fusevqa.System):
        def answer(self, batches):
            return (np.array(["no"] * len(batch.questions)) for batch in batches)

    class DescribedSystem(MinimalSystem):
        def __init__(self, context):
            self.description = {"path": tmp_path}

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "external-job")
    systems = [MinimalSystem, DescribedSystem, fusevqa.load(trained_run_directory)]
    scores = fusevqa.evaluate(systems, data={"root": color_dataset_root}, out=tmp_path).systems
    assert [score.name for score in scores] == [
        "MinimalSystem",
        "DescribedSystem",
        trained_run_directory.name,
    ]
    assert scores[0].accuracy == pytest.approx(20)
    assert scores[2].accuracy > 90


def test_loaded_system_is_thread_safe(baseline_config_path, color_dataset_root):
    system = fusevqa.load(f"{baseline_config_path},strategy=stochastic")
    questions = [f"What is {number}?" for number in range(6)]
    ask = partial(system.ask, color_dataset_root / FIRST_IMAGE_PATH)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, questions)) == list(map(ask, questions))


def test_swapped_image_and_question_are_rejected():
    with pytest.raises(fusevqa.InputError, match="Pass the image first"):
        fusevqa.load(lambda *_: "").ask("Why?", Image.new("RGB", (4, 4)))


@pytest.mark.parametrize(
    ("systems", "options", "expected_message"),
    [
        ([], {}, "at least one system"),
        ([lambda image: "no"], {}, "a function of an image and a question"),
        ([3], {}, "int is not a system"),
        ([lambda *_: 2], {}, "must return a str, but returned int"),
        ("prior", {"root": "here"}, "Did you mean --data.root"),
        ("prior", {"limit": 0}, "at least 1"),
        ("prior", {"trainer": {"devices": 2}}, "Use `fusevqa eval`"),
        (["prior"] * 65, {}, "The limit is 64"),
    ],
)
def test_invalid_arguments_raise_input_error(
    color_dataset_root, tmp_path, systems, options, expected_message
):
    with pytest.raises(fusevqa.InputError, match=expected_message):
        fusevqa.evaluate(systems, data={"root": color_dataset_root}, out=tmp_path, **options)


def test_metric_works_in_external_lightning_module():
    class ExternalModule(LightningModule):
        def __init__(self):
            super().__init__()
            self.accuracy = fusevqa.VQAAccuracy(answer_types=["number", "other"])

        def validation_step(self, answers):
            self.accuracy.update(answers, [["2"] * 3 + ["3"] * 7] * 2, ["number", "other"])

        def on_validation_epoch_end(self):
            self.log_dict(self.accuracy.compute()["by_answer_type"])

    loader = torch.utils.data.DataLoader([["two", "4"], ["3", "4"]], batch_size=None)
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    assert trainer.validate(ExternalModule(), loader, verbose=False) == [{"number": 95, "other": 0}]


@pytest.mark.parametrize("options", [{"top_k": 3}, {"choices": ["yes", "no"]}])
def test_load_rejects_per_question_options(options):
    with pytest.raises(fusevqa.InputError, match="to the `ask` method"):
        fusevqa.load(lambda *_: "", **options)
