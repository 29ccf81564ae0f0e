"""Checks how `run_program` ends its process, by running it in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import atexit, os, sys
from fusevqa.commands import main

class TeardownMarker:
    def __del__(self, write=os.write):
        write(2, b"teardown")

def run_custom_command(args):
    global log_file, marker
    log_file, marker = open("log.txt", "w"), TeardownMarker()
    log_file.write("buffered")
    atexit.register(print, "handler")
    print("answer")
    if args:
        sys.exit(int(args[0]))

main.run_ask_command = run_custom_command
sys.argv.insert(1, "ask")
main.run_program()
"""


def run_test_program(directory, *args, stdout=subprocess.PIPE):
    return subprocess.run(
        [sys.executable, "-c", PROGRAM, *args],
        cwd=directory,
        env=os.environ | {"PYTHONUNBUFFERED": ""},
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_success_skips_teardown_but_runs_handlers_and_flushes_files(tmp_path):
    result = run_test_program(tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "answer\nhandler\n", "")
    assert (tmp_path / "log.txt").read_text() == "buffered"


def test_failure_keeps_status_and_teardown(tmp_path):
    result = run_test_program(tmp_path, "3")
    assert (result.returncode, result.stderr) == (3, "teardown")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="Requires /dev/full.")
def test_failed_flush_gives_nonzero_status(tmp_path):
    with Path("/dev/full").open("w") as full_device:
        result = run_test_program(tmp_path, stdout=full_device)
    assert result.returncode
    assert "No space left on device" in result.stderr
