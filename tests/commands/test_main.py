import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from itertools import batched

import pytest
import torch
import yaml

from fusevqa.api.parsing import parse_eval_options
from fusevqa.commands.main import COMMANDS, main
from fusevqa.commands.train import parse_train_options
from fusevqa.configs import get_shipped_configs, list_shipped_recipes
from fusevqa.configuration import iter_dotted_items
from tests.cli_flags import FLAG_PATTERN, get_accepted_flags, get_help_text
from tests.samples import REPO_ROOT, make_train_command


@pytest.mark.parametrize("name", list_shipped_recipes())
def test_shipped_recipe_loads_by_name(name):
    options = parse_train_options(["--config", name])
    assert options.run_dir == f"checkpoints/{name}"
    recipe = yaml.safe_load(get_shipped_configs()[name].read_text())
    assert options.model.fusion.lr == recipe["model"]["fusion"]["lr"]
    assert options.data.batch_size == recipe["data"]["batch_size"]


def test_config_file_may_set_part_of_a_section(tmp_path):
    (tmp_path / "custom.yaml").write_text("model: {text: {lr: 1e-4}}\ntrainer: {max_epochs: 1}")
    text = parse_train_options([f"--config={tmp_path / 'custom.yaml'}"]).model.text
    assert (text.name, text.lr) == ("google-bert/bert-base-uncased", 1e-4)


def test_flags_override_config_regardless_of_order():
    options = parse_train_options(["--model.text.lr", "1e-4", "--config", "vqav2_cpu"])
    assert (options.model.text.lr, options.model.vision.frozen) == (1e-4, True)


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--trainer.max_step=5"], "Did you mean --trainer.max_steps?"),
        (["--batch_size=5"], "Did you mean --data.batch_size?"),
        (["--data.batch_size=many"], "data.batch_size"),
        (["--data.batch_size=null"], "data.batch_size"),
        (["--data.batch_size=0"], "--data.batch_size must be at least 1"),
        (["--data.name=vqa3"], "easy_vqa, hub, custom"),
        (["--data.root=/no/such/directory"], "Cannot open directory"),
        ([f"--data.root={__file__}"], "add --data.name custom"),
        (["--config=vqa3"], "one of: "),
        (["--config=zero_shot"], "is a system"),
        (["--trainer.precision=8"], "Unknown precision 8"),
        (["--trainer.max_steps=-1"], "the run's length"),
        (["--init_from=/no/such/run"], "does not exist"),
        (["--resume=/no/such/run"], "not a run directory"),
        (["--trainer.val_check_interval=99"], "an epoch has"),
        (["--model.text.name=/no/such/model"], "Cannot load the model"),
    ],
)
def test_invalid_option_gives_one_line_error(
    color_dataset_root, tmp_path, run_failing_command, flags, expected_message
):
    assert expected_message in run_failing_command(
        *make_train_command(color_dataset_root, tmp_path / "run", *flags)
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "text", ["trainer: {epochz: 1}", "trainer: {epochz: }", "seed: [", "- seed"]
)
def test_invalid_yaml_gives_one_line_error(tmp_path, run_failing_command, text):
    (tmp_path / "custom.yaml").write_text(text)
    message = run_failing_command("train", "--config", tmp_path / "custom.yaml")
    assert "epochz" in message or "custom.yaml" in message


@pytest.mark.parametrize(
    ("system", "expected_message"),
    [
        ("missing.json", "does not exist"),
        ("tests/no_such_run", "does not exist"),
        ("tests", "contains no trained model"),
        ("configs/vqav2.yaml", "training recipe"),
        ("pyproject.toml", "is not a system"),
    ],
)
def test_invalid_system_gives_one_line_error(
    color_dataset_root, run_failing_command, monkeypatch, system, expected_message
):
    monkeypatch.chdir(REPO_ROOT)
    assert expected_message in run_failing_command(
        "eval", system, "--data.root", color_dataset_root
    )


def test_flags_may_be_interleaved_with_systems():
    options = parse_eval_options(["a", "--limit", "5", "b c", "--out=x y", "d"])
    assert (options.systems, options.limit, options.out) == (["a", "b c", "d"], 5, "x y")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_example_and_describes_every_option(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    output = " ".join(capsys.readouterr().out.split())
    assert f"For example: fusevqa {command} " in output
    assert ("--light" if command == "export" else "--data.root") in output
    assert not re.findall(r"--[\w.+]+ (?:[A-Z_]+|{\S+}) \((?:type|default|required)", output)


def test_train_help_starts_with_common_options():
    first_screen = get_help_text("train").partition("\noptions:\n")[0]
    lines = first_screen.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 80
    flags = set(FLAG_PATTERN.findall(first_screen))
    assert flags >= {
        "--config",
        "--data.root",
        "--run_dir",
        "--init_from",
        "--trainer.max_epochs",
        "--data.batch_size",
        "--trainer.devices",
    }
    assert flags <= get_accepted_flags("train")
    assert set(list_shipped_recipes()) <= set(re.findall(r"\w+", first_screen))


def test_train_help_examples_parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checkpoints/mine").mkdir(parents=True)
    shutil.copy(get_shipped_configs()["tiny"], tmp_path / "checkpoints/mine/config.yaml")
    examples = re.findall(r"^  fusevqa train (.*)", get_help_text("train"), re.MULTILINE)
    assert examples
    for example in examples:
        assert parse_train_options(example.split()).run_dir.startswith("checkpoints/")


def test_train_help_lists_every_option_under_section_title():
    options = asdict(parse_train_options(["--config=tiny"]))
    _, *titles_and_bodies = re.split(r"^\[([\w.]+)\] ", get_help_text("train"), flags=re.MULTILINE)
    help_by_section = dict(batched(titles_and_bodies, 2))
    assert list(help_by_section)[:1] == ["data"]
    for key, _ in iter_dotted_items(options):
        assert f"--{key}" in get_accepted_flags("train")
        if section := key.rpartition(".")[0]:
            assert f"  --{key}" in help_by_section[section]


@pytest.mark.slow
def test_scripts_train_and_evaluate_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))

    def run_script(name, *args):
        command = [sys.executable, REPO_ROOT / name, *args]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert "Warning" not in process.stderr
        return process.stdout

    limits = ["--data.train_limit=200", "--data.val_limit=20", "--trainer.max_steps=3"]
    run_script("train.py", "--config", "configs/tiny.yaml", *limits)
    output = run_script("eval.py", "checkpoints/tiny", "--data.name", "easy_vqa", "--limit", "20")
    assert "20 questions have fewer than 4 references" in output
    assert (tmp_path / "results/report.html").is_file()


def test_cuda_out_of_memory_recommends_smaller_batch(
    color_dataset_root, tmp_path, run_failing_command, monkeypatch
):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr("fusevqa.models.fusion.model.FusionModel.forward", raise_out_of_memory)
    assert "Halve --data.batch_size" in run_failing_command(
        *make_train_command(color_dataset_root, tmp_path)
    )


@pytest.mark.parametrize(
    ("unknown_flag", "expected_flag"),
    [
        ("--epochs", "--trainer.max_epochs"),
        ("--steps", "--trainer.max_steps"),
        ("--batch-size", "--data.batch_size"),
        ("--workers", "--data.num_workers"),
    ],
)
def test_suggested_flag_changes_the_options(run_failing_command, unknown_flag, expected_flag):
    assert f"Did you mean {expected_flag}? " in run_failing_command(
        "train", "--config=tiny", unknown_flag, "2"
    )
    assert parse_train_options(["--config=tiny", expected_flag, "2"]) != parse_train_options(
        ["--config=tiny"]
    )
