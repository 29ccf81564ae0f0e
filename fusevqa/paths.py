"""Interpret user-supplied paths, and redact local paths from files that may be shared."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

from fusevqa.errors import InputError

# Entries of a run directory.
BEST_DIR = "best"
FROZEN_DIR = "frozen"
LAST_CHECKPOINT = "last.ckpt"

MANIFEST_FILE = "fusevqa.json"  # Describes an exported model.
STARTER = "starter"
_PACKAGE_DIR = Path(__file__).parent

_HUB_ID = re.compile(r"(\w[\w.-]*)/[\w.-]+")
# A path starts with /, ~ or ., or has more components than a hub id. A string with braces is a
# prompt template instead.
_PATH = re.compile(r"(?:file:/*)?(?:~[^\s/]*|\.\.?)?/[^{}\n]*|[^\s/{}:]+(?:/[^\s/{}]*){2,}")
_EMBEDDED_PATH = re.compile(r"(?<![\w:/.<}])(?:~[\w.-]*|\.\.?|/[^\s/'\"]+)(?:/[^\s/'\"]+)+")
# The two groups are the URL without its credentials and query string.
_URL = re.compile(r"(https?://)(?:[^\s/@]+@)?([^\s?]*)\S*")


def expand_user_path(name: str | os.PathLike[str]) -> Path:
    """Expand `~` and `~user`. For an unknown user, a file with that literal name must exist."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises instead.)
    first_part = path.parts[0] if path.parts else ""
    if first_part.startswith("~") and not os.path.lexists(first_part):
        raise InputError(
            f"Cannot expand {name}: there is no user {first_part[1:]}. For a path in your home "
            f"directory, write ~/{str(path)[1:]}."
        )
    return path


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the form `owner/repo`, and `owner` is not a local path.

    The second condition keeps a mistyped local path from being sent to the hub.
    """
    match = _HUB_ID.fullmatch(name)
    return bool(match and not Path(match[1]).exists() and not name.endswith(".ckpt"))


def is_starter(name: str | os.PathLike[str]) -> bool:
    """Return whether `name` is the bundled model. A local model of that name takes precedence."""
    model_entries = (MANIFEST_FILE, BEST_DIR, LAST_CHECKPOINT)
    return name == STARTER and not any(Path(name, entry).exists() for entry in model_entries)


def expand_model_path(name: str | os.PathLike[str]) -> Path:
    return _PACKAGE_DIR / "models" / STARTER if is_starter(name) else expand_user_path(name)


def get_public_name(path: str | os.PathLike[str]) -> str:
    """Return the last component of `path`, or "home" for a home directory.

    `best` and `last.ckpt` are prefixed with their run's name.
    """
    absolute_path = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
    if absolute_path.name == MANIFEST_FILE:
        return get_public_name(absolute_path.parent)
    if absolute_path.name in (BEST_DIR, LAST_CHECKPOINT):
        return f"{get_public_name(absolute_path.parent)}/{absolute_path.name}"
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    is_home = absolute_path == home or str(absolute_path.parent) in ("/home", "/Users")
    return "home" if is_home else absolute_path.name


def get_public_image_id(image_id: str) -> str:
    """Reduce a path outside the data root, which could identify the user, to its file name.

    In a joined split such as train+val, `image_id` has a `split/` prefix, which is preserved.
    """
    file_name = PureWindowsPath(image_id).name  # Handles both separators, and drive letters.
    if _is_outside_root(image_id):
        return file_name
    split, _, path = image_id.partition("/")
    return f"{split}/{file_name}" if _is_outside_root(path) else image_id


def redact_local_paths(value: Any) -> Any:
    """Replace each path in a JSON value with its public name, and strip secrets from URLs."""
    if isinstance(value, Mapping):
        return {redact_local_paths(key): redact_local_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(redact_local_paths, value))
    if isinstance(value, PurePath) or (isinstance(value, str) and _is_path(value)):
        return get_public_name(value)
    if isinstance(value, str):
        text = _URL.sub(r"\1\2", value)
        return _EMBEDDED_PATH.sub(lambda match: get_public_name(match[0]), text)
    return value


def _is_outside_root(path: str) -> bool:
    return bool(PureWindowsPath(path).anchor) or path.startswith(("~", ".."))


def _is_path(text: str) -> bool:
    """A string such as alice/bert is a path if it exists, and otherwise a hub id."""
    exists = "/" in text and os.path.exists(text)  # noqa: PTH110 (`text` may exceed PATH_MAX.)
    return "\0" not in text and (exists or bool(_PATH.fullmatch(text)))
