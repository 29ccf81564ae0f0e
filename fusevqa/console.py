"""The `fusevqa` logger and progress bars. Both write to stderr; stdout is reserved for results."""

import logging
import sys
from contextlib import suppress
from typing import Any, Never

from tqdm import tqdm

from fusevqa.escaping import escape_unprintable

_INTERACTIVE_REFRESH_SECONDS = 0.2
_LOG_FILE_REFRESH_SECONDS = 30


class _StderrProxy:
    """Forwards to the current `sys.stderr` and ignores `BrokenPipeError`.

    Ctrl-C also terminates a `tee` that reads the stream, and the run must still save a checkpoint.
    """

    def write(self, text: str) -> None:
        with suppress(BrokenPipeError):
            sys.stderr.write(text)

    def flush(self) -> None:
        with suppress(BrokenPipeError):
            sys.stderr.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


_STDERR: Any = _StderrProxy()


class _TqdmHandler(logging.Handler):
    """Writes records through tqdm, which clears and redraws any active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=_STDERR)


logger = logging.getLogger("fusevqa")
logger.addHandler(_TqdmHandler())
logger.propagate = False  # A handler on the root logger would print each message a second time.
if logger.level == logging.NOTSET:  # The user may set a level before this module is imported.
    logger.setLevel(logging.INFO)


def log_info(message: str) -> None:
    """Log `message` at INFO level. Control characters are escaped, as it may quote user data."""
    logger.info(escape_unprintable(message), stacklevel=2)


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    """Measures the rate and the remaining time from the first update. The elapsed time is total.

    The first update also covers one-off work, such as loading a model or filling a cache.
    """

    _first_update: tuple[float, float] | None = None
    """The count and the elapsed seconds at the first update."""

    def update(self, n: float = 1) -> bool | None:
        if self.disable or self._first_update:
            return super().update(n)
        self.n += n
        elapsed = self.format_dict["elapsed"]
        self._first_update = self.n, elapsed
        self.last_print_n, self.last_print_t = self.n, self.start_t + elapsed
        return self.refresh() if elapsed >= self.mininterval else None

    @property
    def format_dict(self) -> Any:
        values = super().format_dict
        if values["rate"] is None and self._first_update:  # tqdm would divide by the total time.
            count, startup_seconds = self._first_update
            elapsed = values["elapsed"] - startup_seconds
            values["rate"] = (self.n - count) / elapsed if elapsed else 0
        return values


def create_progress_bar(
    description: str, total: int, unit: str, *, initial: int = 0, disable: bool = False
) -> "tqdm[Never]":
    """Return a tqdm bar that refreshes rarely when stderr is redirected to a file."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    interval = _INTERACTIVE_REFRESH_SECONDS if is_interactive else _LOG_FILE_REFRESH_SECONDS
    return _ProgressBar(
        file=_STDERR,
        desc=escape_unprintable(description),
        total=total,
        initial=initial,
        unit=unit,
        unit_scale=unit == "B",
        mininterval=interval,
        maxinterval=interval,
        miniters=1,
        dynamic_ncols=True,
        disable=disable or initial >= total or total == 1,
    )
