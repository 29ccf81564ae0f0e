"""An inter-process lock on a directory that also works on cluster file systems.

`flock` is released exactly when its process exits, but a cluster file system may lack it on some
or all nodes, or scope it to one node (Lustre's localflock). So the holder also takes a lease: a
file whose modification time it refreshes. filelock's own fallback, a soft lock, would go stale when
its holder is killed on another node.
"""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, LeaseCompromise, SoftFileLease, Timeout

from fusevqa.errors import InputError

_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
# The DataLoader workers of a killed run hold its flock for up to five more seconds.
_LOCK_TIMEOUT_SECONDS = 8
# Do not change: filelock does not take over an expired lease that has a different duration.
_LEASE_SECONDS = 30


@contextmanager
def lock_directory(directory: Path, busy_message: str, name: str = "") -> Iterator[None]:
    """Hold the lock `name` in `directory`, or raise `InputError(busy_message)` on a timeout."""
    with ExitStack() as stack:
        try:
            _acquire_flock(directory / f"{name}.lock", stack)
            _acquire_lease(directory / f"{name}.lease", stack)
        except Timeout as error:
            raise InputError(busy_message) from error
        yield


def _acquire_flock(path: Path, stack: ExitStack) -> None:
    try:
        stack.enter_context(FileLock(path, timeout=_LOCK_TIMEOUT_SECONDS, fallback_to_soft=False))
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
            raise


def _acquire_lease(path: Path, stack: ExitStack) -> None:
    # A process killed before it wrote its token leaves an empty file, which filelock never expires.
    with suppress(FileNotFoundError):
        if not path.read_bytes():
            time.sleep(_LOCK_TIMEOUT_SECONDS)
            if not path.read_bytes():
                path.unlink()
    lease = SoftFileLease(
        path,
        timeout=_LEASE_SECONDS + _LOCK_TIMEOUT_SECONDS,
        lease_duration=_LEASE_SECONDS,
        heartbeat_interval=_LEASE_SECONDS / 15,
        on_compromise=_handle_lease_compromise,
    )
    stack.enter_context(lease)


def _handle_lease_compromise(compromise: LeaseCompromise) -> None:
    """Exit if another process took the lease, for example while this one was suspended.

    This uses `os._exit`, because a clean shutdown would write a checkpoint without the lock.
    """
    path = Path(compromise.lock_file)
    with suppress(OSError):  # A transient I/O error must not terminate the run.
        if compromise.token.encode() not in path.read_bytes():
            message = f"error: Another process has taken over the lock on {path.parent}. Exiting.\n"
            with suppress(OSError):
                os.write(2, os.fsencode(message))
            os._exit(1)
