"""Extracts and checks the flags that an error message recommends."""

import io
import re
from contextlib import redirect_stdout, suppress
from functools import cache

from fusevqa.commands.main import COMMANDS, main

FLAG_PATTERN = re.compile(r"(?<![\w-])--[a-z](?:[\w.]*\w)?(?![\w-])")
SLURM_FLAGS = {"--nodes", "--ntasks"}


@cache
def get_help_text(command):
    with redirect_stdout(output := io.StringIO()), suppress(SystemExit):
        main([command, "--help"])
    return output.getvalue()


def get_accepted_flags(command):
    """Return the flags in the generated part of `--help`, which excludes the description."""
    option_groups = get_help_text(command).partition("\noptions:\n")[2]
    return set(re.findall(r"^  (?:-\w, )?(--[\w.]+)", option_groups, re.MULTILINE))


def find_rejected_flags(message, args):
    """Return the flags in `message` that neither the failed command nor one that it names accepts.

    Flags that the user passed in `args` are allowed, since the message may quote them.
    """
    commands = {str(args[0]), *re.findall(r"fusevqa (\w+)", message)} & COMMANDS.keys()
    allowed_flags = SLURM_FLAGS.union(*map(get_accepted_flags, commands))
    allowed_flags |= set(FLAG_PATTERN.findall(" ".join(map(str, args))))
    # This clause lists the training options in which two runs differ; it recommends nothing.
    message = re.sub(r"their seed: .*?\. ", "", message)
    return [flag for flag in FLAG_PATTERN.findall(message) if flag not in allowed_flags]


def get_recommended_arguments(message, flag):
    """Return the first `flag VALUE` in `message` as command-line arguments."""
    return [flag, re.search(rf"{re.escape(flag)} ([\w./*]*[\w*])", message)[1]]
