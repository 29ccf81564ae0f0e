"""`fusevqa export` replaces another model, or publishes private data, only when a flag says so."""

import json
import shutil

import pytest
import torch

import fusevqa
from fusevqa import FusionModel
from fusevqa.commands.main import main
from fusevqa.files import compute_content_digest
from tests.cli_flags import get_recommended_arguments
from tests.samples import (
    CPU_CONFIG,
    build_tiny_model,
    edit_json,
    get_fusion_flags,
    make_train_command,
    read_predicted_answers,
    run_eval_command,
    write_csv,
)

LABELS = {"red.png": "PN-204A", "green.png": "NaCl", "blue.png": "Two"}
GROUNDED_FLAGS = [
    *get_fusion_flags("grounded"),
    "--model.vision.frozen=true",
    "--model.text.frozen=true",
    "--trainer.max_steps=1",
]
CUSTOM_DATA_FLAGS = ["--data.name=custom", "--data.held_out_photos=0"]


@pytest.fixture(scope="module")
def custom_data_run(tmp_path_factory):
    data_root = tmp_path_factory.mktemp("labels")
    rows = [
        [image, question, label]
        for image, label in LABELS.items()
        for question in ("Label?", "Which?")
    ]
    write_csv(data_root, [*rows, ["green.png", "What?", "NACL"]], "train.csv")
    flags = ["--scorer.epochs=40", "--scorer.lr=0.01", "--model.fusion.memory=10"]
    flags += [*GROUNDED_FLAGS, *CUSTOM_DATA_FLAGS]
    main(make_train_command(data_root, data_root / "run", *flags))
    return data_root / "run"


def test_answers_use_the_most_frequent_training_spelling(custom_data_run, tmp_path):
    data_root = custom_data_run.parent
    export = fusevqa.export(custom_data_run, tmp_path / "export", include_training_answers=True)
    for path in (custom_data_run / "last.ckpt", export):
        model = fusevqa.load(path, **CPU_CONFIG)
        assert {image: model.ask(data_root / image, "Label?") for image in LABELS} == LABELS
    run_eval_command(
        data_root, tmp_path / "out", export, "--data.name=custom", "--data.split=train"
    )
    answers = read_predicted_answers(tmp_path / "out/predictions/export.json")
    assert set(answers.values()) == set(LABELS.values())


def test_exporting_training_answers_requires_a_flag(custom_data_run, tmp_path, run_failing_command):
    export = tmp_path / "export"
    command = ["export", str(custom_data_run), str(export)]
    message = run_failing_command(*command)
    assert "3 training answers, and the embeddings of 3 training images and of 7 quest" in message
    assert not export.exists()
    main([*command, *get_recommended_arguments(message, "--include_training_answers")])
    assert set(json.loads((export / "training_answers.json").read_text())) == {*LABELS.values()}
    assert "`training_answers.json`" in (export / "README.md").read_text()
    assert "3 training answers" in run_failing_command("export", export, tmp_path / "second_export")


def test_training_answers_stay_private_after_finetuning_on_a_benchmark(
    custom_data_run, color_dataset_root, tmp_path, run_failing_command
):
    flags = [*GROUNDED_FLAGS, f"--init_from={custom_data_run}"]
    main(make_train_command(color_dataset_root, tmp_path / "run", *flags))
    FusionModel.from_pretrained(tmp_path / "run").save_pretrained(tmp_path / "saved")
    for name in ("run", "saved"):
        assert "3 training answers" in run_failing_command(
            "export", tmp_path / name, tmp_path / "export"
        )


def test_frozen_decoder_stores_only_answers_in_the_vocabulary(custom_data_run, tmp_path):
    flags = [*GROUNDED_FLAGS, *CUSTOM_DATA_FLAGS]
    flags += ["--model.decoder.frozen=true", "--model.fusion.listed_answers=1"]
    main(make_train_command(custom_data_run.parent, tmp_path, *flags))
    assert json.loads((tmp_path / "best/training_answers.json").read_text()) == ["NaCl"]


def test_replacing_a_different_model_requires_overwrite(
    trained_run_directory, tmp_path, run_failing_command
):
    build_tiny_model().save_pretrained(export := tmp_path / "model")
    digest = compute_content_digest(export)
    command = ["export", str(trained_run_directory), str(export)]
    message = run_failing_command(*command)
    assert compute_content_digest(export) == digest
    main([*command, *get_recommended_arguments(message, "--overwrite")])
    assert compute_content_digest(export) != digest
    main([*command, "--half=true"])  # The same model needs no flag.
    assert json.loads((export / "fusevqa.json").read_text())["half"]


def test_export_replaces_neither_its_source_nor_best(trained_run_directory, run_failing_command):
    source = trained_run_directory
    assert "Pass a model and an output directory" in run_failing_command("export", source)
    assert "a run directory" in run_failing_command("export", source, source)
    for path in (source, source / "last.ckpt"):
        assert "would replace" in run_failing_command(
            "export", path, source / "best", "--half=true"
        )


def test_export_into_a_directory_of_runs_is_rejected(
    color_dataset_root, tmp_path, run_failing_command
):
    seeds_directory = tmp_path / "seeds"
    flags = ["--seeds=0,1", "--trainer.max_steps=1"]
    main(make_train_command(color_dataset_root, seeds_directory, *flags))
    first_run = seeds_directory / "seed0"
    assert "would shadow" in run_failing_command(
        "export", first_run, seeds_directory, "--overwrite=true"
    )
    assert "would shadow" in run_failing_command("export", first_run, tmp_path)
    # Release 0.2.0 allowed such an export.
    shutil.copytree(first_run / "best", seeds_directory, dirs_exist_ok=True)
    results = run_eval_command(color_dataset_root, tmp_path / "out", seeds_directory)
    assert len(results["systems"][0]["seeds"]) == 2


def test_half_precision_halves_the_size_and_keeps_the_accuracy(
    trained_run_directory, color_dataset_root, tmp_path
):
    exports = tmp_path / "half", trained_run_directory / "best"
    main(["export", str(trained_run_directory), str(exports[0]), "--half=true"])
    half_size, full_size = ((path / "text/model.safetensors").stat().st_size for path in exports)
    assert half_size < 0.55 * full_size
    state_dicts = (FusionModel.from_pretrained(path).state_dict() for path in exports)
    torch.testing.assert_close(*state_dicts, atol=1e-3, rtol=1e-3)
    results = run_eval_command(color_dataset_root, tmp_path / "out", *exports)
    half_result, full_result = results["systems"]
    assert half_result["accuracy"] == full_result["accuracy"]
    assert half_result["chosen_on_these_questions"]


def test_exported_checkpoint_has_its_own_score_and_no_selection_bias(
    trained_run_directory, color_dataset_root, tmp_path
):
    export = fusevqa.export(trained_run_directory / "last.ckpt", tmp_path / "final")
    history = json.loads((trained_run_directory / "validations.json").read_text())
    accuracy = history["validations"][-1]["accuracy"]
    card = (export / "README.md").read_text()
    assert f"150 steps on 90 questions of vqav2. It scores **{accuracy:.2f}**" in card
    assert "were selected" not in card
    assert "were selected" in (trained_run_directory / "best/README.md").read_text()
    (result,) = run_eval_command(color_dataset_root, tmp_path / "out", export)["systems"]
    assert not result["chosen_on_these_questions"]


def test_unknown_fusion_is_not_reported_as_corruption(
    trained_run_directory, color_dataset_root, tmp_path, run_failing_command
):
    run_copy = shutil.copytree(trained_run_directory, tmp_path / "run")
    manifest_path = run_copy / "best/fusevqa.json"
    edit_json(manifest_path, lambda manifest: manifest["model"]["fusion"].update(kind="film"))
    checkpoint = torch.load(run_copy / "last.ckpt", weights_only=True)
    checkpoint["fusevqa"]["model"]["fusion"]["kind"] = "film"
    torch.save(checkpoint, run_copy / "last.ckpt")
    for command in (
        ["export", run_copy / "best", tmp_path / "out"],
        ["export", run_copy / "last.ckpt", tmp_path / "out"],
        make_train_command(color_dataset_root, run_copy),
    ):
        message = run_failing_command(*command)
        assert "unknown fusion.kind film" in message
        assert "corrupted" not in message
