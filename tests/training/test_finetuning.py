import shutil
from contextlib import ExitStack

import pytest
import torch
import yaml

import fusevqa
from fusevqa.commands.main import main
from fusevqa.commands.train import parse_train_options
from fusevqa.models.fusion.model import FusionModel
from fusevqa.training.plan import build_model
from fusevqa.training.resolve import finalize_options, resolve_config
from tests.interruptions import CrashAtStep, SimulatedCrash, diff_runs
from tests.samples import (
    CONVERGENCE_FLAGS,
    CPU_CONFIG,
    load_checkpoint_weights,
    make_train_command,
    run_eval_command,
    write_csv,
)
from tests.training.helpers import GROUNDED_FLAGS, read_validations, train_with_callbacks

ANSWERS = {"What is it?": "qux", "Whose?": "a zebra's"}


@pytest.fixture(scope="module")
def grounded_run(color_dataset_root, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("runs") / "grounded"
    main(make_train_command(color_dataset_root, run_dir, *CONVERGENCE_FLAGS, *GROUNDED_FLAGS))
    return run_dir


@pytest.fixture
def csv_root(tmp_path):
    rows = [[f"{index}.png", *pair] for index in range(20) for pair in ANSWERS.items()]
    return write_csv(tmp_path / "data", rows, "train.csv")


def make_finetune_command(source, data_root, run_dir, *flags):
    device_flags = ["--trainer.accelerator=cpu", "--trainer.precision=32-true"]
    path_flags = [f"--init_from={source}", f"--data.root={data_root}", f"--run_dir={run_dir}"]
    return ["train", "--config=finetune", *device_flags, *path_flags, *flags]


def read_vocabulary(run_dir):
    model = FusionModel.from_pretrained(run_dir)
    tokenizer = model.preprocessor.answers.tokenizer
    sequences = [token_ids[token_ids > 0].tolist() for token_ids in model.fusion.scorer.token_ids]
    return [tokenizer.decode(sequence).strip() for sequence in sequences if sequence]


def read_config(run_dir):
    return yaml.safe_load((run_dir / "config.yaml").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("source", ["", "last.ckpt", "best"])
def test_init_from_loads_the_weights_but_not_the_optimizer(
    trained_run_directory, color_dataset_root, tmp_path, source, capsys
):
    flags = [
        "--config=vqav2_frozen_vit",
        f"--init_from={trained_run_directory / source}",
        "--trainer.max_steps=2",
    ]
    main(command := make_train_command(color_dataset_root, tmp_path, *flags, "--model.fusion.lr=0"))
    initial = FusionModel.from_pretrained(trained_run_directory / source).state_dict()
    final = load_checkpoint_weights(tmp_path)
    for key in ("fusion.fused.fc.weight", "vision.layernorm.bias"):
        assert torch.equal(final[f"model.{key}"], initial[key])
    assert not torch.equal(final["model.decoder.lm_head.weight"], initial["decoder.lm_head.weight"])
    (optimizer,) = torch.load(tmp_path / "last.ckpt", weights_only=True)["optimizer_states"]
    assert {int(state["step"]) for state in optimizer["state"].values()} == {2}
    main(command)
    assert "already finished" in capsys.readouterr().err


def test_a_grounded_model_learns_and_uses_the_image(grounded_run, color_dataset_root, tmp_path):
    systems = run_eval_command(
        color_dataset_root, tmp_path, grounded_run, f"shuffled:{grounded_run}"
    )["systems"]
    assert systems[0]["accuracy"] > 90 > 70 > systems[1]["accuracy"]
    plain = run_eval_command(
        color_dataset_root, tmp_path / "plain", grounded_run, "--trainer.fast_paths=false"
    )
    assert plain["systems"][0]["accuracy"] == systems[0]["accuracy"]


def test_new_answers_are_learned_from_a_single_train_csv(grounded_run, csv_root, tmp_path, capsys):
    run_dir = tmp_path / "run"
    main(make_finetune_command(grounded_run, csv_root, run_dir, "--scorer.lr=0.03"))
    assert "There is no val split, so 2 images are held out" in capsys.readouterr().err
    config = read_config(run_dir)
    assert (config["data"]["batch_size"], config["data"]["held_out_photos"]) == (16, 2)
    assert (config["scorer"]["epochs"], config["trainer"]["max_epochs"]) == (30, 1)
    assert read_vocabulary(run_dir) == [*ANSWERS.values(), *read_vocabulary(grounded_run)]
    result = read_validations(run_dir)[-1]
    assert (result["questions"], result["accuracy"]) == (4, 100)
    assert fusevqa.load(run_dir, **CPU_CONFIG).ask(csv_root / "3.png", "What is it?") == "qux"


@pytest.mark.parametrize(
    ("answer", "flags", "epochs"),
    [
        ("same", [], 1),
        ("same", ["--model.text.frozen=false"], 30),
        ("same", ["--scorer.epochs=0"], 30),
        ("{}", [], 30),
        ("longer than a vocabulary entry", [], 30),
    ],
)
def test_auto_epochs_is_one_only_if_the_classifier_covers_the_answers(
    grounded_run, tmp_path, answer, flags, epochs
):
    rows = [[f"{index}.png", "Which?", answer.format(index)] for index in range(30)]
    data_root = write_csv(tmp_path / "data", rows, "train.csv")
    command = make_finetune_command(grounded_run, data_root, tmp_path / "run", *flags)
    config = resolve_config(parse_train_options(command[1:]), ExitStack())
    assert finalize_options(config, build_model(config)).trainer.max_epochs == epochs


def test_initialization_changes_only_the_vocabulary_and_mean_views(
    grounded_run, csv_root, tmp_path
):
    flags = ["--model.fusion.lr=1e-30", "--scorer.lr=1e-30", "--trainer.max_steps=1"]
    main(make_finetune_command(grounded_run / "last.ckpt", csv_root, tmp_path / "run", *flags))
    before, after = (
        FusionModel.from_pretrained(run_dir / "last.ckpt").fusion.state_dict()
        for run_dir in (grounded_run, tmp_path / "run")
    )
    changed_keys = {key for key in before if not torch.allclose(before[key], after[key])}
    vocabulary = ("token_ids", "first_alike", "mention_ids", "vectors", "prior", "visual_weight")
    assert changed_keys - {f"scorer.{name}" for name in vocabulary} == {"scorer.mean_views"}


def test_val_csv_and_explicit_flags_override_auto(grounded_run, csv_root, tmp_path):
    write_csv(csv_root, [["other.png", "Whose?", "mine"]])
    flags = ["--data.batch_size=5", "--trainer.max_epochs=1"]
    main(make_finetune_command(grounded_run, csv_root, tmp_path / "run", *flags))
    config = read_config(tmp_path / "run")
    assert (config["data"]["batch_size"], config["data"]["held_out_photos"]) == (5, None)
    assert config["trainer"]["max_epochs"] == 1


def test_an_invalid_val_csv_is_not_treated_as_missing(
    grounded_run, csv_root, tmp_path, run_failing_command
):
    write_csv(csv_root, [["other.png", "", "mine"]])
    command = make_finetune_command(grounded_run, csv_root, tmp_path / "run")
    assert "has no question" in run_failing_command(*command)


def test_an_unsupported_val_file_is_not_treated_as_missing(
    grounded_run, csv_root, tmp_path, run_failing_command
):
    (csv_root / "Val.xlsx").write_bytes(b"")
    command = make_finetune_command(grounded_run, csv_root, tmp_path / "run")
    assert "Save the table as CSV" in run_failing_command(*command)


def test_weight_averaging_preserves_the_vocabulary(grounded_run, csv_root, tmp_path):
    averaging = "--trainer.callbacks+={class_path: EMAWeightAveraging, init_args: {decay: 0.9}}"
    run_dir = tmp_path / "run"
    main(make_finetune_command(grounded_run, csv_root, run_dir, averaging, "--trainer.max_steps=9"))
    assert read_vocabulary(run_dir) == [*ANSWERS.values(), *read_vocabulary(grounded_run)]


def test_a_fusion_class_path_keeps_the_trained_weights(
    grounded_run, csv_root, tmp_path, run_failing_command
):
    flag, run_dir = "--model.fusion.class_path=fusevqa.GroundedFusion", tmp_path / "run"
    main(make_finetune_command(grounded_run, csv_root, run_dir, flag, "--trainer.max_steps=1"))
    assert read_vocabulary(run_dir)[2:] == read_vocabulary(grounded_run)
    command = make_finetune_command(grounded_run, csv_root, tmp_path / "other", flag)
    assert "--init_from has a grounded model" in run_failing_command(
        *command, "--model.fusion.kind=pooled"
    )


def test_a_dataset_with_one_image_is_rejected(grounded_run, tmp_path, run_failing_command):
    data_root = write_csv(tmp_path / "data", [["a.png", "Why?", "no"]], "train.csv")
    command = make_finetune_command(grounded_run, data_root, tmp_path / "run")
    assert "about one image" in run_failing_command(*command)


@pytest.mark.slow
@pytest.mark.parametrize("crash_step", [0, 4], ids=["classifier.ckpt", "last.ckpt"])
def test_repeating_the_command_resumes_exactly(grounded_run, csv_root, tmp_path, crash_step):
    source = shutil.copytree(grounded_run, tmp_path / "source")
    flags = ["--trainer.max_steps=8", "--save_every_steps=2", "--trainer.log_every_n_steps=1"]
    main(make_finetune_command(source, csv_root, tmp_path / "reference", *flags))
    command = make_finetune_command(source, csv_root, tmp_path / "run", *flags)
    with pytest.raises(SimulatedCrash):
        train_with_callbacks(command, CrashAtStep(crash_step))
    main(command)
    assert diff_runs(tmp_path / "reference", tmp_path / "run") == []


def test_the_classifier_checkpoint_needs_the_same_initial_weights(
    grounded_run, csv_root, tmp_path, run_failing_command
):
    source, run_dir = shutil.copytree(grounded_run / "best", tmp_path / "source"), tmp_path / "run"
    command = make_finetune_command(source, csv_root, run_dir, "--scorer.epochs=1")
    with pytest.raises(SimulatedCrash):
        train_with_callbacks(command, CrashAtStep(0))
    model = FusionModel.from_pretrained(source)
    torch.nn.init.zeros_(model.fusion.fused.fc.weight)
    model.save_pretrained(source)
    assert "other weights than --init_from" in run_failing_command("train", "--resume", run_dir)


def test_the_finetune_recipe_accepts_a_pooled_model(trained_run_directory, csv_root, tmp_path):
    main(
        make_finetune_command(
            trained_run_directory, csv_root, tmp_path / "run", "--trainer.max_steps=2"
        )
    )
    assert FusionModel.from_pretrained(tmp_path / "run").options.fusion.kind == "pooled"
