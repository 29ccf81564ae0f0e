"""The `fusevqa` entry point: dispatches to a command and turns expected errors into one line.

Each command is a function `run_<name>_command`; the short ones are defined here. Their imports are
local, so that --help and invalid options do not wait for NumPy or PyTorch to load.
"""

import errno
import gc
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence

from fusevqa import __version__
from fusevqa.devices.process import configure_cli_process, skip_teardown_on_success
from fusevqa.errors import InputError
from fusevqa.escaping import to_single_line

COMMANDS = {
    "train": "Train the fusion model.",
    "eval": "Score and compare systems on the same questions.",
    "ask": "Answer questions about one image.",
    "predict": "Answer questions about a directory or table of images, and write a CSV file.",
    "export": "Export a trained model to a directory.",
    "grid": "Score caption-then-answer by strategy and shots, with the published results.",
    "download": "Download a benchmark and its images.",
}
_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS)
_PATH_ERRNOS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.ELOOP)
# Matched by message substring, because PyTorch's exception types would require importing it.
_OUT_OF_MEMORY_HINTS = {
    "CUDA out of memory": "The GPU ran out of memory. Halve --data.batch_size; in training, double "
    "--trainer.accumulate_grad_batches to keep the effective batch size. A run with a checkpoint "
    "cannot change its batch size: resume it with --model.gradient_checkpointing true.",
    "shared memory": "DataLoader workers ran out of shared memory. Lower --data.num_workers, or "
    "enlarge /dev/shm (in Docker, with --shm-size).",
}


def run_program() -> None:
    """Run `main` as the last statement of a process."""
    if sys.argv[1:2] != ["ask"]:
        main()
        return
    gc.disable()  # `ask` loads a system and exits, so freeing objects would only delay it.
    with skip_teardown_on_success():
        main()


def main(argv: Sequence[str] | None = None) -> None:
    command, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        _dispatch_command(command, args)
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno in _PATH_ERRNOS:
            sys.exit(f"error: {error}. Check that path.")
        if error.errno in _DISK_ERRNOS:
            sys.exit(f"error: {error}. Free disk space or grant access, then rerun the command.")
        raise
    except RuntimeError as error:
        for substring, hint in _OUT_OF_MEMORY_HINTS.items():
            if substring in str(error):
                sys.exit(f"error: {hint}")
        raise
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)


def _dispatch_command(command: str, args: Sequence[str]) -> None:
    if command in ("-h", "--help"):
        print("usage: fusevqa COMMAND [options]\n")
        for name, summary in COMMANDS.items():
            print(f"  {name:<10}{summary}")
        print("\n`fusevqa COMMAND --help` lists its options. `fusevqa --version` also works.")
    elif command == "--version":
        print(__version__)
    elif command in COMMANDS:
        configure_cli_process()
        if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may not cover the data's text.
            sys.stdout.reconfigure(errors="backslashreplace")
        module_name = command if command in ("train", "grid", "download") else "main"
        module = importlib.import_module(f"fusevqa.commands.{module_name}")
        getattr(module, f"run_{command}_command")(args)
    else:
        raise InputError(f"Unknown command {command}. Use {', '.join(COMMANDS)}.")


def run_eval_command(args: Sequence[str]) -> None:
    from fusevqa.api.parsing import parse_eval_options, require_systems

    options = parse_eval_options(args)
    require_systems(options, "eval")
    from fusevqa.api.evaluation import run_evaluation
    from fusevqa.api.system_spec import split_system_name

    run_evaluation(options, list(map(split_system_name, options.systems)))


def run_ask_command(args: Sequence[str]) -> None:
    from fusevqa.api.parsing import ASK_EXAMPLE, parse_ask_options

    options = parse_ask_options(args)
    if len(options.words) < 3:
        raise InputError(f"Pass a system, an image and a question, as in `{ASK_EXAMPLE}`.")
    source, image_path, *questions = options.words
    _validate_question_args(questions)
    from fusevqa.api import inference
    from fusevqa.console import log_info

    choices = inference.parse_choices_option(options.choices)
    inference.validate_top_k(options.top_k)
    inference.validate_questions(questions)
    with inference.open_image_source(image_path) as image:
        log_info(f"Loading {source}")
        predictor = inference.Predictor(source, options.trainer, options.data, keeps_weights=False)
        rankings = predictor.rank_answers(image, questions, options.top_k, choices)
    for index, answers in enumerate(rankings):
        if index and options.top_k:
            print()
        for answer in answers:
            prefix = f"{answer.confidence or 0:6.1%}  " if options.top_k else ""
            print(prefix + to_single_line(answer))


def _validate_question_args(questions: Sequence[str]) -> None:
    """Detect a second image path, and an unquoted question that the shell split into words."""
    for question in questions:
        # Path.is_file can raise for a very long question.
        if "." in question and os.path.isfile(question):  # noqa: PTH113
            raise InputError(f"{question} is a file. Pass one image, and then only questions.")
    if len(questions) > 1 and all(re.fullmatch(r"[A-Za-z0-9',-]+", arg) for arg in questions[:-1]):
        raise InputError(f'Put each question in quotes, as in "{" ".join(questions)}".')


def run_predict_command(args: Sequence[str]) -> None:
    from fusevqa.api.prediction_options import EXAMPLE, parse_predict_options

    options = parse_predict_options(args)
    if len(options.words) != 2:
        raise InputError(f"Pass a system, and one directory or table, as in `{EXAMPLE}`.")
    from fusevqa.api.inference import parse_choices_option
    from fusevqa.api.prediction import run_prediction
    from fusevqa.console import log_info
    from fusevqa.paths import expand_user_path

    source, input_path = options.words
    choices = parse_choices_option(options.choices)
    output_path = run_prediction(source, expand_user_path(input_path), choices, options)
    log_info(f"Answers: {output_path}")


def run_export_command(args: Sequence[str]) -> None:
    from fusevqa.api.export_options import EXAMPLE, parse_export_options

    options = parse_export_options(args)
    if len(options.paths) != 2:
        raise InputError(f"Pass a model and an output directory, as in `{EXAMPLE}`.")
    from fusevqa.api.export import run_export
    from fusevqa.console import log_info

    output_directory = run_export(options.paths[0], options.paths[1], options)
    size_bytes = sum(path.stat().st_size for path in output_directory.rglob("*") if path.is_file())
    log_info(f"Exported to {output_directory} ({size_bytes / 1e6:,.1f} MB)")
