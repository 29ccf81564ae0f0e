"""Trains each example of docs/extend.md from a module outside the package."""

import csv
import re
import subprocess
import sys
from signal import SIGKILL

import pytest

from fusevqa.commands.main import main
from tests.interruptions import Interruption, diff_runs, read_run_state, train_with_interruptions
from tests.samples import REPO_ROOT, read_predicted_answers, run_eval_command

_SECTIONS = (REPO_ROOT / "docs/extend.md").read_text().split("\n## ")
EXAMPLES = {
    section.splitlines()[0]: dict(re.findall(r"```(python|yaml)\n(.*?)```", section, re.DOTALL))
    for section in _SECTIONS
    if "```yaml" in section
}
# For each example, a predicate on the run's artifacts that holds only if it took effect.
EFFECT_CHECKS = {
    "A new layer": lambda state: "model.adapter.0.weight" in state["weights"],
    "A new fusion": lambda state: "model.fusion.gate.weight" in state["weights"],
    "An auxiliary loss": lambda state: "train/z_loss" in state["curves"],
    "LoRA": lambda state: "model.decoder.lm_head.lora_B.default.weight" in state["weights"],
    "Another optimizer": lambda state: len(state["optimizer"]) < len(state["weights"]),
    "A logger and callbacks": lambda state: {"csv", "checkpoints"} < set(state["files"]),
}


def read_logged_rows(run_dir):
    """Read CSVLogger's rows, without the throughput columns, which vary between runs."""
    with (run_dir / "csv/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{key: cell for key, cell in row.items() if "second" not in key} for row in rows]


def list_checkpoints(run_dir):
    return sorted(path.name for path in run_dir.glob("checkpoints/*"))


@pytest.mark.slow
@pytest.mark.parametrize("title", EFFECT_CHECKS)
def test_example_trains_resumes_exports_and_reloads(
    title, color_dataset_root, tmp_path, monkeypatch
):
    example = EXAMPLES[title]
    assert "".join(example.values()).count("\n") < 25
    (site_directory := tmp_path / "site").mkdir()
    (site_directory / "my_vqa.py").write_text(example.get("python", ""))
    (config_path := tmp_path / "example.yaml").write_text(example["yaml"])
    monkeypatch.syspath_prepend(site_directory)
    monkeypatch.delitem(sys.modules, "my_vqa", raising=False)

    reference_dir, resumed_dir = tmp_path / "reference", tmp_path / "resumed"
    flags = [f"--config={config_path}"]
    train_with_interruptions([], color_dataset_root, reference_dir, flags=flags)
    kills = [
        Interruption(SIGKILL, "mid-epoch", occurrence=12),
        Interruption(SIGKILL, "validation", occurrence=7),
    ]
    assert train_with_interruptions(kills, color_dataset_root, resumed_dir, flags=flags) == [-9, -9]
    assert diff_runs(reference_dir, resumed_dir) == []
    assert EFFECT_CHECKS[title](read_run_state(resumed_dir))
    if (resumed_dir / "csv").exists():
        assert read_logged_rows(resumed_dir) == read_logged_rows(reference_dir)
        assert list_checkpoints(resumed_dir) == list_checkpoints(reference_dir)

    resumed_export, reference_export = tmp_path / "export", tmp_path / "reference_export"
    main(["export", str(resumed_dir / "last.ckpt"), str(resumed_export)])
    results = run_eval_command(
        color_dataset_root, tmp_path, reference_dir / "last.ckpt", resumed_export
    )
    expected_answers = read_predicted_answers(tmp_path / "raw/reference-last.json")
    assert read_predicted_answers(tmp_path / "raw/export.json") == expected_answers
    val_accuracy = read_run_state(reference_dir)["curves"]["val/accuracy"][-1][1]
    checkpoint_accuracy, export_accuracy = (system["accuracy"] for system in results["systems"])
    assert checkpoint_accuracy == export_accuracy == pytest.approx(val_accuracy)
    main(["export", str(reference_dir / "last.ckpt"), str(reference_export)])
    for path in reference_export.rglob("*.safetensors"):
        resumed_path = resumed_export / path.relative_to(reference_export)
        assert resumed_path.read_bytes() == path.read_bytes()


def test_every_example_is_tested():
    assert EXAMPLES.keys() == {*EFFECT_CHECKS, "A new system"}  # test_docs.py runs the system.


@pytest.mark.slow
def test_load_and_ask_leave_global_state_unchanged(trained_run_directory, color_dataset_root):
    program = """
import logging, os, sys, torch, transformers, fusevqa
from fusevqa.devices import hardware
from fusevqa.models import fusion_system

def get_global_state():
    level = logging.getLogger("transformers").level
    return dict(os.environ), level, torch.get_rng_state().tolist(), torch.get_num_threads()

assert callable(hardware._configure_glibc_malloc)
hardware._configure_glibc_malloc = None  # Calling it would now raise.
initial_state = get_global_state()
model = fusevqa.FusionModel.from_pretrained(sys.argv[1])
assert get_global_state() == initial_state
assert not model.fast_paths.enabled
system = fusevqa.load(sys.argv[1])
assert system.ask(sys.argv[2], "What color is it?") == "red"
assert get_global_state() == initial_state
"""
    image_path = sorted(color_dataset_root.glob("val2014/*"))[0]
    env = {
        "PATH": "",
        "FUSEVQA_CACHE": str(trained_run_directory.parent / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    subprocess.run(
        [sys.executable, "-c", program, trained_run_directory, image_path], check=True, env=env
    )
