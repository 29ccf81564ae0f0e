"""Identify the fusevqa code that is running, so that a saved model can record what trained it."""

import hashlib
import json
import os
import subprocess
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from fusevqa import __version__

_GIT_TIMEOUT_SECONDS = 10
# Set inside git hooks, where they would redirect git to another repository.
_GIT_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


@dataclass(frozen=True)
class CodeVersion:
    """Saved in checkpoints and exports, so it must hold no path, remote URL or user name."""

    version: str
    commit: str | None
    """None unless the package is in a git checkout or was installed from a git URL."""
    is_dirty: bool | None
    """Whether tracked files have uncommitted changes. None outside a git checkout."""
    source_digest: str | None = None
    """A short hash of the package's Python files. It distinguishes two dirty trees, or two copies
    without git. For diagnostics only: it never selects a code path."""

    def __str__(self) -> str:
        details = []
        if self.commit:
            details.append(f"commit {self.commit[:10]}")
        if self.is_dirty:
            details.append("uncommitted changes")
        if self.source_digest:
            details.append(f"source digest {self.source_digest}")
        return f"fusevqa {self.version}" + (f" ({', '.join(details)})" if details else "")


@cache
def get_code_version() -> CodeVersion:
    """Return the version of the running code, as it was on disk at the first call."""
    return detect_code_version(Path(__file__).resolve().parent)


def detect_code_version(package_directory: Path) -> CodeVersion:
    """Inspect the copy of the package in `package_directory`."""
    commit, is_dirty = _read_git_state(package_directory)
    commit = commit or _read_installed_commit(package_directory)
    return CodeVersion(__version__, commit, is_dirty, _compute_source_digest(package_directory))


def _read_git_state(package_directory: Path) -> tuple[str | None, bool | None]:
    """Return `(commit, is_dirty)`, or `(None, None)` if the package is not in a git checkout."""
    project_root = package_directory.parent
    # A virtual environment may be inside an unrelated repository. Only a checkout of the project
    # tracks both the package and a pyproject.toml next to it.
    project_files = ("pyproject.toml", f"{package_directory.name}/__init__.py")
    try:
        _run_git(project_root, "ls-files", "--error-unmatch", *project_files)
        commit = _run_git(project_root, "rev-parse", "HEAD")
        changes = _run_git(project_root, "status", "--porcelain", "--untracked-files=no", ".")
    except (OSError, subprocess.SubprocessError):
        return None, None
    return commit, bool(changes)


def _run_git(directory: Path, *arguments: str) -> str:
    env = {name: value for name, value in os.environ.items() if name not in _GIT_LOCATION_VARIABLES}
    command = ["git", "--no-optional-locks", "-C", str(directory), *arguments]
    process = subprocess.run(
        command, env=env, capture_output=True, check=True, timeout=_GIT_TIMEOUT_SECONDS
    )
    return process.stdout.decode(errors="replace").strip()


def _read_installed_commit(package_directory: Path) -> str | None:
    """Return the commit that an installer recorded for a git URL in direct_url.json (PEP 610)."""
    site_packages = str(package_directory.parent)
    for distribution in metadata.distributions(name="fusevqa", path=[site_packages]):
        direct_url = json.loads(distribution.read_text("direct_url.json") or "{}")
        if commit := direct_url.get("vcs_info", {}).get("commit_id"):
            return str(commit)
    return None


def _compute_source_digest(package_directory: Path) -> str:
    """Hash the package's modules. The result is the same for a checkout and for its wheel."""
    digest = hashlib.sha256()
    for path in _list_modules(package_directory):
        digest.update(path.relative_to(package_directory).as_posix().encode())
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:10]


def _list_modules(package_directory: Path) -> list[Path]:
    """Recurse into subpackages only, because users may keep large datasets under data/."""
    # Editors create lock files such as `.#model.py`, which are not modules.
    modules = sorted(path for path in package_directory.glob("*.py") if path.stem.isidentifier())
    for init_file in sorted(package_directory.glob("*/__init__.py")):
        modules += _list_modules(init_file.parent)
    return modules
