"""`fusevqa train`: parses the training options, applies --resume, and lays out --help."""

from argparse import Action, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill

from jsonargparse import DefaultHelpFormatter

from fusevqa.api.parsing import Parser, build_command_parser, parse_options
from fusevqa.configs import list_shipped_recipes
from fusevqa.console import log_info
from fusevqa.errors import InputError
from fusevqa.paths import LAST_CHECKPOINT, expand_user_path
from fusevqa.training.config import RUN_CONFIG, ResumeOptions, TrainOptions

_EXAMPLE = "fusevqa train --config vqav2 --data.root DIR --run_dir checkpoints/mine"
_HELP_SUMMARY = """\
For example:
  {example}
  fusevqa train --config finetune --data.root my-data --trainer.max_epochs 5
  fusevqa train --resume checkpoints/mine

Common options:
  --config RECIPE           A shipped recipe or a YAML file. Flags override it.
  --data.root DIR           The dataset's directory.
  --data.name NAME          A benchmark such as vqav2, or custom for your files.
  --run_dir DIR             Output directory. Default: checkpoints/RECIPE.
  --init_from MODEL         Initial weights: a run, an export, or `starter`.
  --resume RUN              Continue an interrupted run from its checkpoint.
  --trainer.max_epochs N    Number of epochs.
  --data.batch_size N       Questions per batch, per device.
  --trainer.devices N       Number of GPUs, or CPU processes.
  --data.train_limit N      Train on a sample of N questions.
  --seeds 0,1,2             Train one run per seed.
  --print_config            Print the recipe with your flags applied, and exit.

Shipped recipes:
{recipes}

All options follow, grouped by config section. The defaults shown apply where
the recipe sets no value."""
# Help lists these config sections first, in this order, and then the others.
_LEADING_SECTIONS = ("data", "trainer", "optimizer", "lr_scheduler")


def run_train_command(args: Sequence[str]) -> None:
    options = parse_train_options(args)
    log_info("Loading the libraries, the data and the model")
    from fusevqa.training.seeds import train_seeds
    from fusevqa.training.train import train

    if options.seeds is None:
        train(options)
    else:
        train_seeds(options)


def parse_train_options(args: Sequence[str]) -> TrainOptions:
    # --resume is parsed first, because the other flags override the run's saved config.
    preparser = ArgumentParser(add_help=False, allow_abbrev=False)
    preparser.add_argument("--resume", nargs="?", const="")
    preparser.add_argument("--seeds", nargs="*")  # Seeds may also be separated by spaces.
    preparsed, args = preparser.parse_known_args(args)
    if preparsed.seeds is not None:
        args.insert(0, f"--seeds={','.join(seed.strip(',') for seed in preparsed.seeds)}")
    run_directory = None if preparsed.resume is None else _resolve_run_directory(preparsed.resume)
    if run_directory:
        args = [f"--config={run_directory / RUN_CONFIG}", f"--run_dir={run_directory}", *args]

    options, config_paths = parse_options(_build_parser(), TrainOptions, args)
    if run_directory:
        if expand_user_path(options.run_dir or "").resolve() != run_directory.resolve():
            raise InputError("--resume already sets the run directory. Remove --run_dir.")
        return ResumeOptions(**vars(options))
    if options.run_dir is None and config_paths:
        options.run_dir = f"checkpoints/{config_paths[-1].stem}"
    return options


def _resolve_run_directory(resume: str) -> Path:
    path = expand_user_path(resume)
    run_directory = path.parent if path.name == LAST_CHECKPOINT else path
    if not (resume and (run_directory / RUN_CONFIG).is_file()):
        raise InputError(
            f"'{resume}' is not a run directory: it has no {RUN_CONFIG}. Set --resume to a run "
            "directory, or start from other weights with --init_from."
        )
    return run_directory


class _HelpFormatter(RawDescriptionHelpFormatter, DefaultHelpFormatter):
    """Keeps the description's line breaks, and lists each option's default but not its type."""

    def _get_help_string(self, action: Action) -> str:
        return super()._get_help_string(action).replace("type: %(type)s, ", "")


def _build_parser() -> Parser:
    parser = build_command_parser("train", TrainOptions, _EXAMPLE)
    resume_help = "Resume the run, or the seeds, in this directory. Flags override saved options."
    parser.add_argument("--resume", metavar="RUN", help=resume_help)
    _order_help_sections(parser)
    recipes = fill(
        ", ".join(list_shipped_recipes()), 80, initial_indent="  ", subsequent_indent="  "
    )
    parser.description = _HELP_SUMMARY.format(example=_EXAMPLE, recipes=recipes)
    parser.formatter_class = _HelpFormatter
    return parser


def _order_help_sections(parser: Parser) -> None:
    """Sort the help groups, and title each with its config section."""
    groups = dict(parser.groups or {})
    del groups[TrainOptions.__name__]  # The top-level options belong to no section.
    sections = [*_LEADING_SECTIONS, *(name.split(".")[0] for name in groups)]
    names = sorted(groups, key=lambda name: sections.index(name.split(".")[0]))
    for name in names:
        groups[name].title = f"[{name}] {groups[name].title}"
    top_level_groups = [group for group in parser._action_groups if group not in groups.values()]
    parser._action_groups = [*top_level_groups, *(groups[name] for name in names)]
