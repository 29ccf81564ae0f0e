"""Interprets config values: dotted keys, and `class_path` with `init_args` as in LightningCLI."""

import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusevqa.errors import InputError, summarize_error


def iter_dotted_items(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of a nested mapping: `{"data": {"root": 1}}` gives `("data.root", 1)`."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from iter_dotted_items(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@dataclass(kw_only=True)
class Component:
    """A config section whose default implementation can be replaced through `class_path`."""

    class_path: str | None = None
    """Import path of a class that replaces the default, as package.module.Class."""
    init_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the constructor of class_path."""

    def require_class_path(self, section: str) -> None:
        if self.init_args and not self.class_path:
            raise InputError(f"--{section}.init_args needs a class. Set --{section}.class_path.")


def import_object(class_path: str, option_name: str, default_modules: Sequence[str] = ()) -> Any:
    """Import `class_path`. An unqualified name is looked up in `default_modules`."""
    module_name, _, name = class_path.rpartition(".")
    cause = "the module has no such attribute" if module_name else "it names no module"
    for candidate in [module_name] if module_name else default_modules:
        try:
            module = sys.modules.get(candidate) or importlib.import_module(candidate)
        except (ImportError, SyntaxError, TypeError, ValueError) as error:
            cause = summarize_error(error)
        else:
            if hasattr(module, name):
                return getattr(module, name)
    raise InputError(
        f"Cannot import {class_path}, the class_path of {option_name}: {cause}. Check the name, "
        "and install its package or add its directory to PYTHONPATH."
    )


def import_subclass(
    class_path: str, base: type, option_name: str, default_modules: Sequence[str] = ()
) -> Any:
    imported = import_object(class_path, option_name, default_modules)
    if not (isinstance(imported, type) and issubclass(imported, base)):
        raise InputError(
            f"The class_path of {option_name} must name a subclass of {base.__name__}, but "
            f"{class_path} is not one."
        )
    return imported


def get_parameters(factory: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(factory).parameters


def instantiate(factory: Any, option_name: str, /, *args: Any, **init_args: Any) -> Any:
    """Call `factory`, raising `InputError` for a signature mismatch or a library's exception.

    An exception from the user's own code propagates, so that its traceback is shown.
    """
    is_library = factory.__module__.partition(".")[0] in ("torch", "lightning", "transformers")
    try:
        inspect.signature(factory).bind(*args, **init_args)
        if is_library:
            return factory(*args, **init_args)
    except Exception as error:  # Libraries raise many exception types for an invalid value.
        names = [name for name in get_parameters(factory) if name not in ("args", "kwargs")]
        raise InputError(
            f"Cannot instantiate {factory.__name__}: {summarize_error(error)}. Correct the "
            f"init_args of {option_name}. It takes: {', '.join(names[len(args) :]) or 'none'}."
        ) from error
    return factory(*args, **init_args)
