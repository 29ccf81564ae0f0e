"""Exceptions for invalid user input, and the validators and formatters of their messages."""

from collections.abc import Collection, Sequence
from itertools import islice

from fusevqa.escaping import escape_unprintable

_UINT32_MAX = 2**32 - 1


class InputError(Exception):
    """Invalid user input. The message gives the cause and the fix; the CLI prints no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_unprintable(message))  # It may quote table cells and file names.


class MissingSplitError(InputError):
    """The dataset does not have the requested split."""


class MissingQuestionFileError(InputError):
    """None of the benchmark's question files exists under `--data.root`."""


class MissingImagesError(InputError):
    """Some image files do not exist. `missing_mask` has one entry per requested image."""

    def __init__(self, message: str, missing_mask: Sequence[bool] = ()) -> None:
        super().__init__(message)
        self.missing_mask = missing_mask


def format_truncated_list(items: Collection[object], max_items: int = 3) -> str:
    """Join the first `max_items` items and count the rest, as in "4, 8, 15 and 3 more"."""
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(map(str, islice(items, max_items))) + suffix


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message, or the exception's type name if it has no message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def require_in_range(
    name: str, value: float | str | None, minimum: float, maximum: float = _UINT32_MAX
) -> None:
    """Check inclusive bounds. A non-numeric `value`, such as "auto", is left to the parser."""
    if isinstance(value, int | float) and not minimum <= value <= maximum:
        bound = f"at most {maximum}" if value > maximum else f"at least {minimum}"
        raise InputError(f"{name} must be {bound}, not {value}.")


def require_flag_in_range(
    flag: str, value: float | str | None, minimum: float, maximum: float = _UINT32_MAX
) -> None:
    require_in_range(f"--{flag}", value, minimum, maximum)


def require_utf8(text: str, description: str) -> None:
    """Reject lone surrogates: Python decodes invalid bytes in argv to them, and tokenizers fail."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{description} is not UTF-8 text: {text[:200]}. Set the encoding of the terminal or "
            "the file to UTF-8."
        ) from None
