"""Parses system specs, `[NAME=][shuffled:]SOURCE[,KEY=VALUE ...]`, and derives display names."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from fusevqa.configs import get_shipped_configs
from fusevqa.errors import InputError
from fusevqa.escaping import to_single_line
from fusevqa.evaluation.predictions.formats import PREDICTION_SUFFIXES
from fusevqa.evaluation.system import System
from fusevqa.models.function import get_callable_name
from fusevqa.paths import (
    BEST_DIR,
    LAST_CHECKPOINT,
    MANIFEST_FILE,
    STARTER,
    get_public_name,
    is_hub_id,
    redact_local_paths,
)

SHUFFLED_PREFIX = "shuffled:"
YAML_SUFFIXES = (".yaml", ".yml")
SYSTEM_FILE_SUFFIXES = (*PREDICTION_SUFFIXES, ".ckpt", *YAML_SUFFIXES)
SEED_NAME_PATTERN = re.compile(r"seed[-_=]?([0-9]{1,10})", re.IGNORECASE)

_MAX_NAME_LENGTH = 100
_OVERRIDE_SEPARATOR = re.compile(r",\s*(?=[\w.-]+=)")
# Text that ends in an override's key is not a NAME. "Ours, large" is a valid name, so a comma
# followed by a space counts only after a file suffix or before a dotted key.
_TRAILING_KEY = re.compile(r"(?:,|\.(?:ya?ml|ckpt),\s+|,\s+[a-z_]+\.(?=[a-z]))[\w.-]+\Z")


class SystemSpec(NamedTuple):
    source: str
    overrides: list[str]
    """KEY=VALUE strings that override the system's `init_args`."""
    is_shuffled: bool

    @classmethod
    def parse(cls, spec: str | os.PathLike[str]) -> Self:
        """Parse `[shuffled:]SOURCE[,KEY=VALUE ...]`. An existing path is never split."""
        text = os.fspath(spec)
        body = text.removeprefix(SHUFFLED_PREFIX)
        source, *overrides = [body] if _is_existing_path(body) else _OVERRIDE_SEPARATOR.split(body)
        return cls(source, overrides, is_shuffled=body != text)


class LoadedSystem(NamedTuple):
    """An already constructed system, with the name derived from its source."""

    name: str
    system: System


def split_system_name(text: str) -> tuple[str | None, str]:
    """Split `ours=runs/a` into `("ours", "runs/a")`. The name is None if `text` has none.

    Names, paths and overrides may all contain "=", so the spec is the longest resolvable suffix.
    """
    if _is_resolvable(text):
        return None, text
    candidates = [(text[: match.start()], text[match.end() :]) for match in re.finditer("=", text)]
    for name, spec in candidates:
        if _is_resolvable(spec.strip()) and not _TRAILING_KEY.search(name):
            return name, spec.strip()
    # The spec is misspelled. Remove the name, so that the later error quotes only the spec.
    if candidates and not re.search("[,/]", candidates[0][0]):
        if not candidates[0][1].strip():
            raise InputError(f"{text} names no system. Write NAME=SYSTEM, with no space between.")
        return candidates[0]
    return None, text


def _is_resolvable(spec: str) -> bool:
    source = SystemSpec.parse(spec).source
    config_name = source.removeprefix("configs/").removesuffix(".yaml")
    is_shipped = config_name in (STARTER, *get_shipped_configs())
    return is_shipped or _is_existing_path(source) or is_hub_id(source)


def _is_existing_path(text: str) -> bool:
    # pathlib can raise for text that is too long for a path or names an unknown ~user.
    return os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111


def derive_system_name(source: object) -> str:
    """Return the default display name, such as `zero_shot+beams=4`, without local paths."""
    if isinstance(source, LoadedSystem):
        return source.name
    if not isinstance(source, str | os.PathLike):
        return get_callable_name(source)
    spec = SystemSpec.parse(source)
    name = get_public_name(spec.source).replace("/", "-")
    for suffix in SYSTEM_FILE_SUFFIXES:
        if name.lower().endswith(suffix):
            name = name[: -len(suffix)]
            break
    for override in spec.overrides:
        key, value = override.split("=", 1)
        unquoted_value = value.strip("\"'")
        name += f"+{key}={redact_local_paths(unquoted_value)}"
    return f"{name}-shuffled" if spec.is_shuffled else name


def assign_unique_names(systems: Sequence[tuple[str | None, object]]) -> list[str]:
    """Return one display name per `(explicit_name, source)` pair.

    An explicit name is used as is. A derived name is disambiguated by its parent directories, and
    then by a numeric suffix.
    """
    names: dict[int, str] = {}
    for index, (explicit_name, _) in enumerate(systems):
        if explicit_name is None:
            continue
        name = to_single_line(str(explicit_name))
        if not 0 < len(name) <= _MAX_NAME_LENGTH:
            raise InputError(
                f"The name '{name}' must have from 1 to {_MAX_NAME_LENGTH} characters."
            )
        if name in names.values():
            raise InputError(
                f"Two systems are named {name}. Rename one, or if they are seeds of one recipe, "
                "move them into one directory and pass that."
            )
        names[index] = name
    used_names = {name.casefold() for name in names.values()}
    unnamed = {index: source for index, (_, source) in enumerate(systems) if index not in names}
    for index, qualified_name in _derive_qualified_names(unnamed).items():
        name = stem = to_single_line(qualified_name)[:_MAX_NAME_LENGTH] or "system"
        copy_number = 1
        while name.casefold() in used_names:
            copy_number += 1
            name = f"{stem}-{copy_number}"
        used_names.add(name.casefold())
        names[index] = name
    return [names[index] for index in range(len(systems))]


def _derive_qualified_names(sources: dict[int, object]) -> dict[int, str]:
    """Prefix colliding names with as few parent directories as possible, for the user's privacy.

    A name such as `seed0` always gets at least one.
    """
    names = {index: derive_system_name(source) for index, source in sources.items()}
    indices_by_name = defaultdict(list)
    for index, name in names.items():
        indices_by_name[name.casefold()].append(index)
    for name, indices in indices_by_name.items():
        parents_by_index = {index: _get_parent_names(sources[index]) for index in indices}
        distinct_parents = set(filter(None, parents_by_index.values()))
        depth = 1 if SEED_NAME_PATTERN.match(name) else 0
        while len({parents[:depth] for parents in distinct_parents}) < len(distinct_parents):
            depth += 1
        for index, parents in parents_by_index.items():
            names[index] = "/".join([*reversed(parents[:depth]), names[index]])
    return names


def _get_parent_names(source: object) -> tuple[str, ...]:
    """Return the parent directory names, innermost first, up to `home`; or a hub id's owner."""
    if not isinstance(source, str | os.PathLike):
        return ()
    location = SystemSpec.parse(source).source
    if not _is_existing_path(location):
        return Path(location).parent.parts[-1:]
    path = Path(os.path.abspath(os.path.expanduser(location)))  # noqa: PTH100, PTH111
    while path.name in (MANIFEST_FILE, BEST_DIR, LAST_CHECKPOINT):
        path = path.parent
    names = [get_public_name(directory) for directory in (path, *path.parents) if directory.name]
    return tuple(names[1 : names.index("home") + 1 if "home" in names else None])
