"""The files of release 0.2.0 load, give the same answers and resume. write.py generated them."""

import csv
import json
import shutil
from pathlib import Path

import msgspec
import pytest
import torch
from huggingface_hub import constants

from fusevqa.commands.main import main
from fusevqa.evaluation.report import tables
from fusevqa.evaluation.results import Results
from fusevqa.models.fusion.model import FusionModel
from tests.samples import read_predicted_answers, run_eval_command

RUN_NAMES = ["grounded", "teacher", "teacher-unfrozen", "lora", "tuned"]
MODELS = [f"{run_name}/{weights}" for run_name in RUN_NAMES for weights in ("last.ckpt", "best")]
MODELS += ["grounded-light", "teacher-export", "lora-light", "tuned-light"]


@pytest.fixture(autouse=True)
def _unpack_release(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("0.2.0.tar.xz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def read_confidences(output_directory, name):
    with Path(output_directory, "questions.csv").open(encoding="utf-8-sig") as file:
        return [float(row[f"{name}_confidence"]) for row in csv.DictReader(file)]


def get_data_root(run_name):
    return "labels" if run_name == "tuned" else "vqa"


@pytest.mark.parametrize("model", MODELS)
def test_models_give_the_same_answers_and_confidences(model):
    (system,) = run_eval_command("vqa", Path("new"), model, "--gallery=0")["systems"]
    name = system["name"]
    expected_answers = read_predicted_answers(Path(f"results/raw/{name}.json"))
    assert read_predicted_answers(Path(f"new/raw/{name}.json")) == expected_answers
    expected = read_confidences("results", name)
    assert read_confidences("new", name) == pytest.approx(expected, rel=1e-3, abs=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("run_name", RUN_NAMES)
@pytest.mark.usefixtures("released_dropout_stream")
def test_interrupted_run_resumes_to_the_final_weights(run_name):
    """Another processor rounds differently, so the weights are close but not equal."""

    def compute_distance():
        resumed, expected = (
            torch.nn.utils.parameters_to_vector(FusionModel.from_pretrained(path).parameters())
            for path in (f"{run_name}-interrupted/last.ckpt", f"{run_name}/last.ckpt")
        )
        return (resumed - expected).abs().sum()

    initial_distance = compute_distance()
    main(["train", f"--resume={run_name}-interrupted", f"--data.root={get_data_root(run_name)}"])
    assert compute_distance() < initial_distance / 100


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_finished_run_is_not_trained_again(run_name, capsys):
    main(["train", f"--resume={run_name}", f"--data.root={get_data_root(run_name)}"])
    assert "already finished" in capsys.readouterr().err


def test_results_parse_and_their_predictions_score_the_same():
    stored = msgspec.convert(json.loads(Path("results/results.json").read_text()), Results)
    assert tables.build_accuracy_table(stored).rows[0][1] == f"{stored.systems[0].accuracy:.2f}"
    files = [f"results/predictions/{system.name}.json" for system in stored.systems]
    rescored = run_eval_command("vqa", Path("new"), *files)
    assert rescored["data"]["digest"] == stored.data.digest
    assert [system["by_question_type"] for system in rescored["systems"]] == [
        system.by_question_type for system in stored.systems
    ]


@pytest.mark.parametrize("model", ["tuned", "tuned/last.ckpt", "tuned-light"])
def test_exporting_a_model_trained_on_custom_data_requires_a_flag(model, run_failing_command):
    assert "embeddings of 12 training images" in run_failing_command("export", model, "shared")
    main(["export", model, "shared", "--include_training_answers=true"])
    assert "pn-204a" in json.loads(Path("shared/training_answers.json").read_text())


@pytest.mark.parametrize("model", ["grounded", "grounded-light", "teacher"])
def test_exporting_a_model_trained_on_a_benchmark_requires_no_flag(model):
    main(["export", model, "shared"])
    assert not Path("shared/training_answers.json").exists()
