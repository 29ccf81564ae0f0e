"""Parses flags, YAML files and Python keyword arguments into option dataclasses."""

import difflib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import yaml
from jsonargparse import ArgumentParser, get_loader, set_parsing_settings

from fusevqa.configs import find_config, list_shipped_recipes, list_shipped_systems
from fusevqa.configuration import iter_dotted_items
from fusevqa.data.options import DataLocation
from fusevqa.devices.options import SingleDeviceOptions
from fusevqa.errors import InputError
from fusevqa.evaluation.options import EvalOptions

ASK_EXAMPLE = 'fusevqa ask starter photo.jpg "What is on the table?"'
EVAL_EXAMPLE = "fusevqa eval checkpoints/mine zero_shot theirs.json --data.root DIR --out results/"

_FLAGS_WITHOUT_VALUE = ("-h", "--help", "--print_config", "--yes")
# LightningCLI's shorthands for `class_path` and `init_args`, in a section and in a trainer list.
_SECTION_CLASS = re.compile(
    r"--(optimizer|lr_scheduler|module|model|model\.fusion)=([\w.]+)(?<!\.yaml)"
)
_SECTION_INIT_ARG = re.compile(r"--(optimizer|lr_scheduler|module)\.(\w+)=(.*)", re.DOTALL)
_LIST_CLASS = re.compile(r"--trainer\.(logger|callbacks)(\+|\.class_path)?=([\w.]+)")
_LIST_INIT_ARG = re.compile(r"--trainer\.(logger|callbacks)\.(?:init_args\.)?(\w+)=(.*)", re.DOTALL)

set_parsing_settings(docstring_parse_attribute_docstrings=True)


class Parser(ArgumentParser):
    """Raises a one-line `InputError` that ends in `hint`, instead of printing usage and exiting."""

    def __init__(self, prog: str, hint: str, **kwargs: Any) -> None:
        super().__init__(prog=prog, allow_abbrev=False, **kwargs)
        self.hint = hint

    def get_option_names(self) -> list[str]:
        return [action.dest for action in self._actions]

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        message = " ".join(message.split()).rstrip(".")
        suggestion = ""
        if unknown_flag := re.search(r"nrecognized arguments: --([\w.-]+)", message):
            names = _find_similar_names(unknown_flag[1].replace("-", "_"), self.get_option_names())
            if names:
                suggestion = f"Did you mean {' or '.join(f'--{name}' for name in names)}? "
        raise InputError(f"{message}. {suggestion}{self.hint}") from ex


def _find_similar_names(name: str, option_names: Sequence[str]) -> list[str]:
    """Match on the last component (`epochs` gives `trainer.max_epochs`), or else by similarity.

    The `trainer` and `data` sections apply to every model, so they take precedence.
    """
    pattern = re.compile(rf"(?:.*\.)?(?:max_|num_)?{re.escape(name)}s?")
    matches = list(filter(pattern.fullmatch, option_names))
    shared_matches = [match for match in matches if match.startswith(("trainer.", "data."))]
    return shared_matches or matches or difflib.get_close_matches(name, option_names, n=1)


def build_command_parser(
    command: str, options_class: type[Any], example: str, skip: Collection[str] = ()
) -> Parser:
    """Create a parser with --config and one flag per field of `options_class` not in `skip`."""
    parser = Parser(
        f"fusevqa {command}",
        hint=f"`fusevqa {command} --help` lists the options.",
        usage="%(prog)s [options]",
        description=f"For example: {example}",
    )
    config_help = "A YAML file with any of these options. Flags override it."
    if command == "train":
        config_help += f" Or a shipped recipe: {', '.join(list_shipped_recipes())}."
    parser.add_argument("--config", action="config", help=config_help)
    parser.add_class_arguments(options_class, skip=set(skip))
    for action in parser._actions:
        # Here `class_path` is a plain string option. jsonargparse would resolve it as a subclass of
        # the section's dataclass, and typing the real classes would import PyTorch for --help.
        if getattr(action, "basetype", None):
            action.basetype = None  # type: ignore[attr-defined]
    return parser


def parse_options[Options](
    parser: Parser, options_class: type[Options], args: Sequence[str]
) -> tuple[Options, list[Path]]:
    """Return the options and the --config paths. Flags override configs regardless of order."""
    config_paths, positionals, flags = _partition_args(args)
    positional_names = [action.dest for action in parser._actions if not action.option_strings]
    config_positionals: list[str] = []
    for path in config_paths:
        config = read_yaml(path)
        if "class_path" in config:  # The parser's own error would not name the file.
            raise InputError(f"{path} is a system. Pass it to `fusevqa eval` without --config.")
        for value in filter(None, map(config.get, positional_names)):
            config_positionals = list(map(str, value if isinstance(value, list) else [value]))
    # argparse parses absent positionals as [], which would override the config's value.
    positionals = positionals or config_positionals
    flags = _expand_class_shorthands(flags, parser.get_option_names())
    config_flags = [f"--config={path}" for path in config_paths]
    namespace = parser.parse_args([*config_flags, *positionals, *flags])
    try:
        # jsonargparse accepts null for any key; msgspec enforces the declared types.
        return msgspec.convert(namespace.as_dict(), options_class), config_paths
    except msgspec.ValidationError as error:
        parser.error(str(error).replace("`$.", "`"))


def _partition_args(args: Sequence[str]) -> tuple[list[Path], list[str], list[str]]:
    """Return `(config_paths, positionals, flags)`, with each flag normalized to `--name=value`.

    argparse requires positionals to be contiguous, but users may interleave them with flags.
    """
    config_paths, positionals, flags = [], [], []
    remaining_args = iter(args)
    for arg in remaining_args:
        name, separator, value = arg.partition("=")
        if name == "--config":
            config_paths.append(_resolve_config_path(value or next(remaining_args, "")))
        elif not name.startswith("-") or " " in name:
            positionals.append(arg)
        elif separator or name in _FLAGS_WITHOUT_VALUE:
            flags.append(arg)
        else:
            flags.append("=".join([name, *islice(remaining_args, 1)]))
    return config_paths, positionals, flags


def _resolve_config_path(name: str) -> Path:
    if path := find_config(name):
        return path
    recipes = ", ".join(list_shipped_recipes())
    raise InputError(f"No config '{name}'. Set --config to a YAML file or one of: {recipes}.")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, OSError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"Cannot read {path} as YAML: {cause}. Correct the file.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a YAML mapping. Write the options as `key: value` lines.")
    return content


def _expand_class_shorthands(flags: Sequence[str], option_names: Collection[str]) -> list[str]:
    """Rewrite LightningCLI's shorthands, such as `--optimizer=SGD --optimizer.momentum=0.9`."""
    expanded: list[str] = []
    # For "logger" and "callbacks": the most recent entry, and the index of its flag in `expanded`.
    last_entries: dict[str, tuple[dict[str, Any], int]] = {}
    for flag in flags:
        if (match := _SECTION_CLASS.fullmatch(flag)) and f"{match[1]}.class_path" in option_names:
            expanded.append(f"--{match[1]}.class_path={match[2]}")
        elif (match := _SECTION_INIT_ARG.fullmatch(flag)) and (
            f"{match[1]}.{match[2]}" not in option_names
        ):
            expanded.append(f"--{match[1]}.init_args.{match[2]}={match[3]}")
        elif (match := _LIST_CLASS.fullmatch(flag)) and isinstance(_parse_value(match[3]), str):
            entry: dict[str, Any] = {"class_path": match[3], "init_args": {}}
            last_entries[match[1]] = entry, len(expanded)
            operator = "+=" if match[2] == "+" else "="
            expanded.append(f"--trainer.{match[1]}{operator}{json.dumps([entry])}")
        elif match := _LIST_INIT_ARG.fullmatch(flag):
            if match[1] not in last_entries:
                raise InputError(
                    f"{flag.partition('=')[0]} does not follow a class. Put `--trainer.{match[1]}+ "
                    "NAME` before it, or set class_path and init_args in a YAML file."
                )
            entry, index = last_entries[match[1]]
            entry["init_args"][match[2]] = _parse_value(match[3])
            expanded[index] = f"{expanded[index].partition('=')[0]}={json.dumps([entry])}"
        else:
            expanded.append(flag)
    return expanded


def _parse_value(text: str) -> Any:
    """Parse `text` with jsonargparse's YAML loader, which reads 1e-3 as a float."""
    try:
        value = get_loader("yaml")(text) if text else text
    except yaml.YAMLError:
        return text
    is_format_string = isinstance(value, dict) and None in value.values()  # Such as "{epoch}".
    return text if is_format_string else value


def to_cli_flags(kwargs: Mapping[str, Any]) -> list[str]:
    """Convert nested keyword arguments to flags, so the Python API shares the CLI's validation."""
    return [
        f"--{key}={json.dumps(value) if isinstance(value, bool | list | tuple | None) else value}"
        for key, value in iter_dotted_items(kwargs)
    ]


@dataclass(kw_only=True)
class TrainingDataOptions(DataLocation):
    """Only for systems that use a train split: prior, question_only, or few-shot examples."""


@dataclass(kw_only=True)
class AskOptions:
    """Answer questions about one image."""

    words: list[str]
    top_k: int | None = None
    """Print up to this many answers per question, with confidences, in descending order."""
    choices: str | list[str] | None = None
    """The allowed answers, such as gas,electric. Separate them with | if one contains a comma."""
    trainer: SingleDeviceOptions = field(default_factory=SingleDeviceOptions)
    data: TrainingDataOptions = field(default_factory=TrainingDataOptions)


def parse_ask_options(args: Sequence[str]) -> AskOptions:
    parser = build_command_parser("ask", AskOptions, ASK_EXAMPLE, skip={"words"})
    parser.usage = '%(prog)s SYSTEM IMAGE "QUESTION" ["QUESTION" ...] [options]'
    parser.add_argument(
        "words",
        nargs="*",
        metavar="SYSTEM IMAGE QUESTION",
        help="Any system of `fusevqa eval` except a predictions file; an image file; and one or "
        "more quoted questions. Prints one answer per line.",
    )
    return parse_options(parser, AskOptions, args)[0]


def parse_eval_options(
    args: Sequence[str],
    command: str = "eval",
    options_class: Any = EvalOptions,
    example: str = EVAL_EXAMPLE,
) -> Any:
    parser = build_command_parser(command, options_class, example, skip={"systems"})
    parser.usage = "%(prog)s SYSTEM [SYSTEM ...] [options]"
    parser.add_argument(
        "systems",
        nargs="*",
        metavar="SYSTEM",
        help="A run directory, a directory of runs that differ only in seed, a checkpoint, an "
        "exported model (directory or hub id), a predictions file, a system's YAML file, or one "
        f"of: {', '.join(list_shipped_systems())}. NAME=SYSTEM sets its name in the tables. "
        "SYSTEM,KEY=VALUE overrides a setting, such as beams=4. shuffled:SYSTEM pairs each "
        "question with a wrong image.",
    )
    return parse_options(parser, options_class, args)[0]


def require_systems(options: EvalOptions, command: str) -> None:
    if not options.systems:
        raise InputError(f"Pass at least one system, as in `fusevqa {command} zero_shot`.")
