"""Each lock holder is a subprocess that fakes another node's host name and clock."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time

import pytest

from fusevqa import locking
from fusevqa.errors import InputError
from fusevqa.training.run_directory import RunDirectory

LEASE_SECONDS = 1
HOLDER_SCRIPT = f"""
import fcntl, os, pathlib, socket, sys, time

def flock(*_):
    if error_number := int(sys.argv[2]):
        raise OSError(error_number, os.strerror(error_number))

def utime(target, *_, utime=os.utime, **options):
    utime(target, ns=(time.time_ns() + int(sys.argv[3]) * 10**9,) * 2)

fcntl.flock, os.utime, socket.gethostname = flock, utime, lambda: "another-node"
from fusevqa import locking
locking._LEASE_SECONDS = {LEASE_SECONDS}
with locking.lock_directory(pathlib.Path(sys.argv[1]), "Busy."):
    if not os.fork():  # Simulate a DataLoader worker that exits.
        os._exit(0)
    os.wait()
    time.sleep({LEASE_SECONDS} / 5)
    print("held", flush=True)
    sys.stdin.read()
"""
NODE_LOCAL_FLOCK = 0  # Lustre's localflock: flock succeeds, but other nodes do not see it.


def lock_run_directory(directory):
    return RunDirectory(directory).acquire_lock()


@pytest.fixture(autouse=True)
def _short_timeouts(monkeypatch):
    monkeypatch.setattr(locking, "_LEASE_SECONDS", LEASE_SECONDS)
    monkeypatch.setattr(locking, "_LOCK_TIMEOUT_SECONDS", 0.5)


@pytest.fixture
def start_holder(tmp_path, monkeypatch):
    """Start a lock holder. flock fails with `error_number` in both it and this process."""
    processes = []

    def start_process(error_number=errno.ENOSYS, clock_offset=0):
        def flock(*_):
            if error_number:
                raise OSError(error_number, os.strerror(error_number))

        monkeypatch.setattr(fcntl, "flock", flock)
        command = [
            sys.executable,
            "-c",
            HOLDER_SCRIPT,
            tmp_path,
            str(error_number),
            str(clock_offset),
        ]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        processes.append(process := subprocess.Popen(command, text=True, **pipes))
        assert process.stdout.readline() == "held\n", process.stderr.read()
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


def assert_lock_is_busy(directory):
    with (
        pytest.raises(InputError, match="Another process is training"),
        lock_run_directory(directory),
    ):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error_number", "clock_offset"),
    [(errno.ENOSYS, 0), (errno.ENOLCK, 3600), (errno.EOPNOTSUPP, -3600), (NODE_LOCAL_FLOCK, 0)],
)
def test_lease_excludes_other_processes_until_holder_is_killed(
    start_holder, tmp_path, error_number, clock_offset
):
    process = start_holder(error_number, clock_offset)
    assert_lock_is_busy(tmp_path)
    process.kill()
    process.wait()
    with lock_run_directory(tmp_path):
        pass
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]


def test_flock_alone_excludes_other_processes(tmp_path):
    """Release 0.1.0 takes only the flock, and a suspended process retains only the flock."""
    with (tmp_path / ".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert_lock_is_busy(tmp_path)


def test_suspended_holder_exits_after_takeover(start_holder, tmp_path):
    process = start_holder()
    process.send_signal(signal.SIGSTOP)
    with lock_run_directory(tmp_path):
        process.send_signal(signal.SIGCONT)
        assert process.wait(timeout=10) == 1
        assert "has taken over" in process.stderr.read()
        assert (tmp_path / ".lease").exists()


def test_holder_continues_if_lease_file_is_deleted(start_holder, tmp_path):
    process = start_holder()
    (tmp_path / ".lease").unlink()
    time.sleep(LEASE_SECONDS)
    process.communicate("")
    assert process.returncode == 0


def test_empty_lease_file_is_reclaimed(tmp_path):
    (tmp_path / ".lease").touch()
    with lock_run_directory(tmp_path):
        assert (tmp_path / ".lease").read_bytes()


def test_lock_creates_directory_and_is_released_on_error(tmp_path):
    for _ in range(2):
        with pytest.raises(TimeoutError), lock_run_directory(tmp_path / "new/run"):
            raise TimeoutError
