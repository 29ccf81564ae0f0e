import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from fusevqa.files import compute_content_digest
from tests.samples import REPO_ROOT, make_train_command


def test_pyproject_lists_every_package():
    pyproject = tomllib.loads((REPO_ROOT / "pyproject.toml").read_text())
    init_files = (REPO_ROOT / "fusevqa").rglob("__init__.py", recurse_symlinks=True)
    packages = [".".join(path.parent.relative_to(REPO_ROOT).parts) for path in init_files]
    assert pyproject["tool"]["setuptools"]["packages"] == sorted(packages)


@pytest.mark.slow
def test_installed_package_trains_and_evaluates_outside_checkout(color_dataset_root, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    ignored_paths = shutil.ignore_patterns(".*", "build", "checkpoints", "results", "*.egg-info")
    shutil.copytree(REPO_ROOT, source, symlinks=True, ignore=ignored_paths)
    offline_flags = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline_flags, "-t", site, source], check=True
    )
    shutil.rmtree(source)
    assert not {"data", "models", "configs", "tests"} & {path.name for path in site.iterdir()}
    assert (site / "fusevqa/models/starter/fusion.safetensors").is_file()
    assert compute_content_digest(site / "fusevqa/models/starter") == compute_content_digest(
        REPO_ROOT / "models/starter"
    )

    commands = [
        make_train_command(color_dataset_root, "run", "--trainer.max_steps=2"),
        ["eval", "run", "prior", f"--data.root={color_dataset_root}"],
    ]
    program = (
        "import sys; from fusevqa.commands.main import main\n"
        f"for command in {commands!r}: main(command)\n"
        "print([module for name, module in sys.modules.items() if name.startswith('fusevqa')])"
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    stdout = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True
    )
    assert "function initGallery" in (tmp_path / "results/report.html").read_text()
    assert str(REPO_ROOT) not in stdout
    assert len(json.loads((tmp_path / "results/results.json").read_text())["systems"]) == 2
