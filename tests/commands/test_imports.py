"""Checks which modules each command imports, by running it in a subprocess."""

import json
import re
import subprocess
import sys

import pytest

from fusevqa.commands.main import COMMANDS
from fusevqa.devices import process
from tests.samples import REPO_ROOT, read_dataset_split, write_csv, write_json

TRAINING_LIBRARIES = {"lightning", "tensorboard", "torchmetrics"}
MODEL_LIBRARIES = {"transformers", *TRAINING_LIBRARIES}
HEAVY_LIBRARIES = {"torch", "datasets", "numpy", "nltk", "scipy", "jinja2", *MODEL_LIBRARIES}
PROGRAM = """
import atexit, sys
atexit.register(lambda: print(*sys.modules))
from fusevqa.commands.main import main
main()
"""


def get_imported_modules(*args, program=PROGRAM):
    command = [sys.executable, "-c", program, *map(str, args)]
    stdout = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    modules = set(stdout.splitlines()[-1].split())
    assert "fusevqa" in modules
    return modules


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_imports_no_data_or_model_library(command):
    assert not get_imported_modules(*command, "--help") & HEAVY_LIBRARIES


def test_package_import_loads_no_third_party_library():
    assert not get_imported_modules(program="import fusevqa, sys; print(*sys.modules)") & {
        "yaml",
        *HEAVY_LIBRARIES,
    }


@pytest.mark.slow
def test_metric_imports_no_data_or_training_code():
    modules = get_imported_modules(
        program="from fusevqa import VQAAccuracy; import sys; print(*sys.modules)"
    )
    assert not modules & {"datasets", "lightning", "fusevqa.models"}


def test_layers_import_only_lower_layers():
    layers = ["data", "evaluation", "models", "training", "api", "commands"]
    for depth, layer in enumerate(layers[:-1]):
        for path in (REPO_ROOT / "fusevqa" / layer).rglob("*.py"):
            imported_layers = set(re.findall(r"(?:from|import) fusevqa\.(\w+)", path.read_text()))
            assert not imported_layers & set(layers[depth + 1 :]), path


@pytest.mark.slow
def test_scoring_predictions_file_does_not_import_torch(color_dataset_root, tmp_path):
    question_ids = read_dataset_split(color_dataset_root).get_column("question_id")
    path = tmp_path / "predictions.json"
    path.write_text(
        json.dumps([{"question_id": question_id, "answer": "red"} for question_id in question_ids])
    )
    modules = get_imported_modules(
        "eval", path, f"--data.root={color_dataset_root}", f"--out={tmp_path}"
    )
    assert not modules & {"torch", "scipy.stats", "nltk", *MODEL_LIBRARIES}


@pytest.mark.slow
def test_scoring_single_system_does_not_import_scipy(tmp_path):
    write_csv(tmp_path, [[f"{index}.jpg", "Color?", "red"] for index in range(100)])
    entries = [{"question_id": index + 1, "answer": "red"} for index in range(100)]
    path = write_json(tmp_path / "predictions.json", entries)
    flags = ["--data.name=custom", f"--data.root={tmp_path}", f"--out={tmp_path / 'out'}"]
    assert "scipy" not in get_imported_modules("eval", path, *flags)


def test_prior_does_not_import_torch(color_dataset_root, tmp_path):
    modules = get_imported_modules(
        "eval", "prior", f"--data.root={color_dataset_root}", f"--out={tmp_path}"
    )
    assert not modules & {"torch", *MODEL_LIBRARIES}


@pytest.mark.slow
def test_evaluating_checkpoint_does_not_import_lightning(
    trained_run_directory, color_dataset_root, tmp_path
):
    flags = f"--data.root={color_dataset_root}", f"--out={tmp_path}"
    assert (
        not get_imported_modules("eval", trained_run_directory / "last.ckpt", *flags)
        & TRAINING_LIBRARIES
    )


@pytest.mark.slow
def test_ask_does_not_import_unused_libraries(trained_run_directory, color_dataset_root):
    image_path = next(color_dataset_root.glob("val2014/*"))
    assert not get_imported_modules("ask", trained_run_directory, image_path, "What is it?") & {
        "datasets",
        *TRAINING_LIBRARIES,
        *(["scipy"] if sys.version_info >= (3, 15) else []),
    }


@pytest.mark.skipif(sys.version_info < (3, 15), reason="Lazy imports require Python 3.15.")
@pytest.mark.parametrize("is_cli_process", [False, True])
def test_scipy_is_deferred_only_in_cli_process_and_scope(is_cli_process, monkeypatch):
    monkeypatch.setattr(process, "_is_cli_process", is_cli_process)
    with process.defer_scipy_import():
        assert sys.get_lazy_imports() == ("all" if is_cli_process else "normal")
    assert (sys.get_lazy_imports(), sys.get_lazy_imports_filter()) == ("normal", None)
