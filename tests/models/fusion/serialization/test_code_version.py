"""A saved model records the code that trained it, and loading it with other code logs both."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import torch

import fusevqa
from fusevqa import FusionModel
from fusevqa.code_version import CodeVersion, detect_code_version, get_code_version
from fusevqa.commands.main import main
from tests.samples import REPO_ROOT, build_tiny_model, edit_json, make_train_command

OTHER_VERSION = CodeVersion("0.2.9", "c" * 40, is_dirty=True, source_digest="0123456789")
MISMATCH_NOTICE = "was trained with"

requires_git = pytest.mark.skipif(not shutil.which("git"), reason="requires git")


def run_git(repository, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment["GIT_CONFIG_GLOBAL"] = os.devnull
    command = ["git", "-c", "user.name=Alice", "-c", "user.email=alice@example.com", *arguments]
    return subprocess.check_output(command, cwd=repository, env=environment, text=True).strip()


def commit_all(repository):
    run_git(repository, "init", "--quiet")
    run_git(repository, "add", "--all")
    run_git(repository, "commit", "--quiet", "--message=Update")
    return run_git(repository, "rev-parse", "HEAD")


def write_package(parent_directory):
    package = parent_directory / "fusevqa"
    (package / "models").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "models/__init__.py").touch()
    (package / "models/layers.py").write_bytes(b"SCALE = 1\n")
    return package


def read_manifest_version(export):
    return json.loads((export / "fusevqa.json").read_text()).get("code_version")


@pytest.fixture
def checkout_package(tmp_path):
    package = write_package(tmp_path / "checkout")
    (package.parent / "pyproject.toml").touch()
    commit_all(package.parent)
    return package


@pytest.fixture
def other_code_export(tmp_path):
    model = build_tiny_model()
    model.code_version = OTHER_VERSION
    model.save_pretrained(tmp_path / "other")
    return tmp_path / "other"


@requires_git
def test_checkout_reports_its_commit_and_uncommitted_changes(checkout_package):
    repository = checkout_package.parent
    (repository / "untracked.csv").touch()
    clean = detect_code_version(checkout_package)
    assert clean.version == fusevqa.__version__
    assert (clean.commit, clean.is_dirty) == (run_git(repository, "rev-parse", "HEAD"), False)

    digests = {clean.source_digest}
    for scale in (2, 3):
        (checkout_package / "models/layers.py").write_text(f"SCALE = {scale}\n")
        dirty = detect_code_version(checkout_package)
        assert (dirty.commit, dirty.is_dirty) == (clean.commit, True)
        digests.add(dirty.source_digest)
    assert len(digests) == 3

    commit = commit_all(repository)
    assert detect_code_version(checkout_package) == replace(dirty, commit=commit, is_dirty=False)


@requires_git
def test_code_version_contains_no_path_remote_or_user_name(checkout_package):
    run_git(checkout_package, "remote", "add", "origin", "https://example.com/alice/fork.git")
    (checkout_package / "models/layers.py").write_text("SCALE = 2\n")
    text = json.dumps(asdict(detect_code_version(checkout_package))).lower()
    assert not any(fragment in text for fragment in ("/", "alice", "checkout", "layers"))


@requires_git
@pytest.mark.parametrize("is_tracked", [False, True])
def test_repository_around_a_virtual_environment_is_ignored(tmp_path, is_tracked):
    package = write_package(tmp_path / ".venv/lib/site-packages")
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / ".gitignore").write_text("" if is_tracked else ".venv")
    commit_all(tmp_path)
    code_version = detect_code_version(package)
    assert (code_version.commit, code_version.is_dirty) == (None, None)


@requires_git
def test_git_dir_variable_does_not_select_another_repository(
    checkout_package, tmp_path, monkeypatch
):
    expected = detect_code_version(checkout_package)
    unrelated = shutil.copytree(checkout_package.parent, tmp_path / "unrelated")
    (unrelated / "notes.txt").touch()
    commit_all(unrelated)
    monkeypatch.setenv("GIT_DIR", str(unrelated / ".git"))
    assert detect_code_version(checkout_package) == expected


@requires_git
def test_commit_is_none_without_the_git_executable(checkout_package, tmp_path, monkeypatch):
    expected = replace(detect_code_version(checkout_package), commit=None, is_dirty=None)
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    assert detect_code_version(checkout_package) == expected


@pytest.mark.parametrize(
    ("origin", "expected_commit"),
    [({"vcs_info": {"vcs": "git", "commit_id": "b" * 40}}, "b" * 40), ({"dir_info": {}}, None)],
)
def test_installed_package_reads_its_commit_from_direct_url(tmp_path, origin, expected_commit):
    package = write_package(tmp_path)
    (dist_info := tmp_path / "fusevqa-0.3.0.dist-info").mkdir()
    (dist_info / "direct_url.json").write_text(json.dumps({"url": "file:///alice", **origin}))
    code_version = detect_code_version(package)
    assert (code_version.commit, code_version.is_dirty) == (expected_commit, None)


def test_source_digest_ignores_location_line_endings_and_non_modules(tmp_path):
    first, second = write_package(tmp_path / "first"), write_package(tmp_path / "second")
    (second / "models/layers.py").write_bytes(b"SCALE = 1\r\n")
    (second / "models/.#layers.py").symlink_to("editor lock")
    (second / "dataset").mkdir()
    (second / "dataset/download.py").touch()
    assert detect_code_version(first) == detect_code_version(second)


def test_run_records_the_running_code_and_loads_silently(trained_run_directory, capsys):
    code_version = get_code_version()
    checkpoint = torch.load(trained_run_directory / "last.ckpt", weights_only=True)
    assert checkpoint["fusevqa"]["code_version"] == asdict(code_version)
    assert read_manifest_version(trained_run_directory / "best") == asdict(code_version)
    assert str(code_version) in (trained_run_directory / "best/README.md").read_text()
    for path in (trained_run_directory / "last.ckpt", trained_run_directory / "best"):
        assert FusionModel.from_pretrained(path).code_version == code_version
    assert MISMATCH_NOTICE not in capsys.readouterr().err


def test_loading_with_other_code_logs_both_versions_once(other_code_export, capsys):
    for _ in range(2):
        FusionModel.from_pretrained(other_code_export)
    (line,) = capsys.readouterr().err.splitlines()
    assert "0.2.9 (commit cccccccccc, uncommitted changes, source digest 0123456789)" in line
    assert str(get_code_version()) in line


def test_same_source_at_another_commit_loads_silently(tmp_path, capsys):
    model = build_tiny_model()
    model.code_version = replace(get_code_version(), commit="c" * 40, is_dirty=True)
    model.save_pretrained(tmp_path)
    FusionModel.from_pretrained(tmp_path)
    assert MISMATCH_NOTICE not in capsys.readouterr().err


def test_export_and_resave_keep_the_training_version(other_code_export, tmp_path):
    FusionModel.from_pretrained(other_code_export).save_pretrained(tmp_path / "resaved")
    fusevqa.export(other_code_export, tmp_path / "exported")
    for export in (tmp_path / "resaved", tmp_path / "exported"):
        assert read_manifest_version(export) == asdict(OTHER_VERSION)
        assert str(OTHER_VERSION) in (export / "README.md").read_text()


def test_finetuning_records_the_running_code(
    other_code_export, color_dataset_root, tmp_path, capsys
):
    flags = [f"--init_from={other_code_export}", "--trainer.max_steps=1"]
    main(make_train_command(color_dataset_root, tmp_path / "run", *flags))
    assert capsys.readouterr().err.count(MISMATCH_NOTICE) == 1
    assert read_manifest_version(tmp_path / "run/best") == asdict(get_code_version())


def test_model_without_a_version_loads_silently_and_gains_none(other_code_export, tmp_path, capsys):
    edit_json(other_code_export / "fusevqa.json", lambda manifest: manifest.pop("code_version"))
    export = fusevqa.export(other_code_export, tmp_path / "exported")
    assert MISMATCH_NOTICE not in capsys.readouterr().err
    assert read_manifest_version(export) is None
    assert read_manifest_version(REPO_ROOT / "models/starter") is None


@pytest.mark.slow
@requires_git
def test_editing_a_checkout_after_saving_is_reported_on_loading(tmp_path):
    repository, export = tmp_path / "checkout", tmp_path / "export"
    ignore = shutil.ignore_patterns("__pycache__", "starter")
    for name in ("fusevqa", "models", "data", "configs"):
        shutil.copytree(REPO_ROOT / name, repository / name, symlinks=True, ignore=ignore)
    shutil.copy(REPO_ROOT / "pyproject.toml", repository)
    commit = commit_all(repository)
    model = build_tiny_model()
    model.code_version = detect_code_version(repository / "fusevqa")
    model.save_pretrained(export)

    with (repository / "models/fusion/model.py").open("a") as file:
        file.write("EDITED = True\n")
    program = "import sys, fusevqa; fusevqa.FusionModel.from_pretrained(sys.argv[1])"
    command = [sys.executable, "-c", program, export]
    process = subprocess.run(command, cwd=repository, capture_output=True, text=True, check=True)
    (line,) = (line for line in process.stderr.splitlines() if MISMATCH_NOTICE in line)
    assert f"(commit {commit[:10]}, source digest " in line
    assert f"(commit {commit[:10]}, uncommitted changes, source digest " in line
