"""The files of release 0.1.0 load, give the same answers and resume. write.py generated them."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
import torch

from fusevqa.commands.main import main
from fusevqa.evaluation.report import tables
from fusevqa.evaluation.results import Results
from fusevqa.models.fusion.model import FusionModel
from tests.released import seeded_losses
from tests.samples import make_train_command, read_predicted_answers, run_eval_command, write_csv


@pytest.fixture(autouse=True)
def _unpack_release(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("0.1.0.tar.xz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read_json(path):
    return json.loads(Path(path).read_text())


def test_checkpoints_and_exports_give_the_same_answers():
    results = run_eval_command("vqa", Path("new"), "run/last.ckpt", "run/best", "exported")
    expected_systems = read_json("results/results.json")["systems"]
    for system, expected in zip(results["systems"], expected_systems, strict=False):
        filename = f"raw/{expected['name']}.json"
        expected_answers = read_predicted_answers(Path("results", filename))
        assert read_predicted_answers(Path("new", filename)) == expected_answers
        assert system["accuracy"] == expected["accuracy"]


def test_export_keeps_its_record_of_training_images():
    (system,) = run_eval_command("vqa", Path("new"), "exported", "--data.split=train")["systems"]
    assert system["photos_trained_on"] == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run_directory", "data_root", "final_model"),
    [("run-interrupted", "vqa", "run/last.ckpt"), ("tuned-interrupted", "sheets", "exported")],
)
@pytest.mark.usefixtures("released_dropout_stream")
def test_interrupted_run_resumes_to_the_final_weights(run_directory, data_root, final_model):
    """Another processor rounds differently, so the weights are close but not equal."""

    def compute_distance():
        resumed, expected = (
            torch.nn.utils.parameters_to_vector(FusionModel.from_pretrained(path).parameters())
            for path in (f"{run_directory}/last.ckpt", final_model)
        )
        return (resumed - expected).abs().sum()

    initial_distance = compute_distance()
    main(["train", f"--resume={run_directory}", f"--data.root={data_root}"])
    assert compute_distance() < initial_distance / 100


def test_finished_run_is_not_trained_again(capsys):
    main(["train", "--resume=run", "--data.root=vqa"])
    assert "already finished" in capsys.readouterr().err


def test_results_parse_and_their_predictions_score_the_same():
    stored = msgspec.convert(read_json("results/results.json"), Results)
    assert tables.build_accuracy_table(stored).rows[0][1] == f"{stored.systems[0].accuracy:.2f}"
    assert len(tables.build_main_tables(stored)) == 3
    files = [f"results/predictions/{system.name}.json" for system in stored.systems]
    rescored = run_eval_command("vqa", Path("new"), *files)
    assert rescored["data"]["digest"] == stored.data.digest
    assert [system["by_question_type"] for system in rescored["systems"]] == [
        system.by_question_type for system in stored.systems
    ]


def test_selection_split_is_inferred_from_the_run_options():
    Path("run/best").rename("renamed")
    on_val, on_train = (
        run_eval_command("vqa", Path("new"), "renamed", f"--data.split={split}")["systems"][0]
        for split in ("val", "train")
    )
    assert on_val["chosen_on_these_questions"]
    assert not on_train["chosen_on_these_questions"]


@pytest.mark.parametrize("export", ["exported", "run/best"])
def test_unedited_model_card_is_replaced(export):
    FusionModel.from_pretrained("run/last.ckpt").save_pretrained(export)
    assert [path.name for path in Path(export).glob("*.md")] == ["README.md"]


@pytest.mark.parametrize("export", ["exported", "run/best"])
def test_edited_model_card_is_preserved(export):
    card_path = Path(export, "README.md")
    card_path.write_text(edited_card := card_path.read_text().replace("A fusevqa", "My"))
    FusionModel.from_pretrained("run/last.ckpt").save_pretrained(export)
    assert card_path.read_text() == edited_card
    assert Path(export, "model_card.md").exists()


@pytest.mark.parametrize("model", ["run/last.ckpt", "run/best"])
def test_model_has_no_code_version_and_loads_silently(model, capsys):
    assert FusionModel.from_pretrained(model).code_version is None
    assert not capsys.readouterr().err


def test_predictions_keyed_by_row_number_are_not_matched_to_table_ids(run_failing_command):
    flags = ["results-sheets/predictions/exported.json", "--data.name=custom"]
    assert "row_number" in run_failing_command("eval", *flags, "--data.root=sheets")
    results = run_eval_command(
        "sheets", Path("new"), *flags, "--data.columns.question_id=row_number"
    )
    rescored = run_eval_command("sheets", Path("again"), "new/predictions/exported.json", flags[1])
    assert results["systems"][0]["accuracy"] == rescored["systems"][0]["accuracy"] == 100


def test_resuming_removes_local_paths_from_the_checkpoint():
    assert b"alice" in Path("tuned-interrupted/last.ckpt").read_bytes()
    main(["train", "--resume=tuned-interrupted", "--data.root=sheets"])
    assert b"alice" not in Path("tuned-interrupted/last.ckpt").read_bytes()


def test_finetuned_model_inherits_the_record_of_training_data():
    write_csv(Path("sheets"), [["new.png", "Colour?", "red"]], "new.csv")
    flags = ["--data.name=custom", "--data.train_split=new", "--trainer.max_steps=1"]
    main(make_train_command("sheets", "tuned", *flags, "--init_from=exported"))
    results = run_eval_command("sheets", Path("new"), "tuned", flags[0], "--data.split=train")
    assert not results["data"]["is_fair_test"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", seeded_losses.FUSION_KINDS)
@pytest.mark.usefixtures("released_dropout_stream")
def test_seeded_losses_match_the_release(color_dataset_root, tmp_path, kind):
    """The tolerance allows for another processor's rounding."""
    expected = read_json(Path(__file__).with_name("seeded_losses.json"))[kind]
    losses = seeded_losses.record_losses(color_dataset_root, tmp_path / "new", kind)
    assert losses == pytest.approx(expected, rel=1e-3)
