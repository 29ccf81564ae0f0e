"""System names and settings on the command line, and the file names derived from them."""

import json
import random
from pathlib import Path

import pytest

from fusevqa.api.parsing import parse_eval_options
from fusevqa.api.system_spec import assign_unique_names, split_system_name
from fusevqa.commands import train
from fusevqa.escaping import escape_latex
from fusevqa.evaluation.output import assign_file_stems
from tests.samples import run_eval_command


@pytest.fixture
def run_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    for name in ("runs/a", "runs/lr=0.1", "x/pooled/seed0/best", "y/pooled/seed0", "alice/a"):
        Path(name).mkdir(parents=True)


@pytest.mark.parametrize(
    ("name", "system"),
    [
        *((None, spec) for spec in ("runs/a,beams=4", "runs/lr=0.1", "runs/lr=0.1,beams=4")),
        *((None, spec) for spec in ("shuffled:prior", "a/b,x=prior", "runs/missing,beams=4")),
        ("Pooled (ours)", "runs/a"),
        ("w/o photo, k=4", "shuffled:runs/lr=0.1,beams=4"),
        *((None, f"missing.yaml,{keys}=runs/a") for keys in ("weights", " weights", "k=4,weights")),
        *((None, f"vlm_lava,{key}=org/x") for key in ("model.name", " model.name")),
        ("ours", "missing.yaml,weights=runs/a"),
        *((name, "runs/a") for name in ("Ours, large", "ViT, v1.5", "lr=0.1,wd=0")),
        ("prior", "starter"),
        ("BLIP", "Salesforce/blip-vqa-base"),
        ("ours", "runs/missing"),
    ],
)
def test_name_prefix_is_distinguished_from_paths_and_settings(run_directories, name, system):
    assert split_system_name(system if name is None else f"{name}={system}") == (name, system)


@pytest.mark.parametrize(
    "expected_names",
    [
        {"x/pooled/seed0": "pooled/seed0", "x/pooled/seed0/best": "pooled/seed0-best"},
        {"x/pooled/seed0": "x/pooled/seed0", "y/pooled/seed0/": "y/pooled/seed0"},
        {"runs/a": "runs/a", "alice/a": "home/a", "runs/a,beams=4": "a+beams=4"},
        {"runs/a": "a", "./runs/a": "a-2"},
        {"one/blip": "one/blip", "other/blip": "other/blip"},
    ],
)
def test_default_names_include_disambiguating_directories(run_directories, expected_names):
    names = assign_unique_names([(None, source) for source in expected_names])
    assert names == list(expected_names.values())


def test_results_keep_names_verbatim_and_files_sanitize_them(color_dataset_root, tmp_path):
    names = ["Pooled (ours)", "Pooled [ours]", "../λ=0.1 & 5%", "prior"]
    results = run_eval_command(
        color_dataset_root, tmp_path, "prior", *(f"{name}=prior" for name in names)
    )
    assert [system["name"] for system in results["systems"]] == ["prior-2", *names]
    expected_stems = {"prior-2", "Pooled_ours_", "Pooled_ours_-2", "_λ=0.1_5_", "prior"}
    assert {path.stem for path in tmp_path.glob("predictions/*")} == expected_stems
    assert escape_latex(names[2]) == r"../$\lambda$=0.1 \& 5\%"


def test_file_stems_are_unique_and_stay_inside_directory(tmp_path):
    rng = random.Random(0)
    tokens = ["a", "A", ".", "..", "/", "\\", " ", ".json", "-2", "é", "e\u0301", "図" * 90, "\0"]
    names = {"".join(rng.choices(tokens, k=rng.randint(1, 3))) for _ in range(400)}
    stems = assign_file_stems(names)
    for stem in stems.values():
        (tmp_path / stem.lower()).mkdir()
        (tmp_path / f"{stem.lower()}.json").touch(exist_ok=False)
    assert len(list(tmp_path.glob("[!.]*"))) == 2 * len(stems)


@pytest.mark.parametrize(
    ("systems", "message"),
    [
        (["a=prior", "a=question_only"], "Two systems are named a"),
        (["=prior"], "from 1 to 100 characters"),
        (["ours=", "prior"], "names no system"),
        (["ours=gone.json"], "error: gone.json does not exist"),
        (["gone.yaml,weights=RUN"], "error: gone.yaml does not exist"),
        (["RUN,beam=4"], "cannot take beam. Use one of: beams"),
        (["RUN,beams=0"], "beams must be at least 1"),
        (["zero_shot,examples.shot=4"], "examples.shots"),
        (["prior,k=1"], "It has no settings"),
    ],
)
def test_invalid_name_or_setting_is_reported(
    systems, message, trained_run_directory, color_dataset_root, run_failing_command
):
    arguments = [system.replace("RUN", str(trained_run_directory)) for system in systems]
    assert message in run_failing_command("eval", *arguments, "--data.root", color_dataset_root)


@pytest.mark.parametrize(
    ("parse_arguments", "arguments"),
    [
        (parse_eval_options, ["My run=a,beams=4", "1", "--limit=3", "--data.severities=[1,2]"]),
        (train.parse_train_options, ["--config=finetune", "--run_dir=a", "--seeds=1,2"]),
        (
            train.parse_train_options,
            [
                *("--config=tiny", "--run_dir=a", "--optimizer=SGD", "--optimizer.momentum=0.9"),
                *("--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.min_delta=1e-3"),
            ],
        ),
    ],
)
def test_print_config_round_trips(parse_arguments, arguments, tmp_path, capsys):
    with pytest.raises(SystemExit):
        parse_arguments([*arguments, "--print_config"])
    config_path = tmp_path / "printed.yaml"
    config_path.write_text(capsys.readouterr().out)
    assert parse_arguments([f"--config={config_path}"]) == parse_arguments(arguments)


def test_positional_systems_override_config(tmp_path):
    config_path = tmp_path / "eval.yaml"
    config_path.write_text(json.dumps({"systems": ["a"], "limit": 2}))
    options = parse_eval_options(["b", f"--config={config_path}", "c"])
    assert (options.systems, options.limit) == (["b", "c"], 2)
