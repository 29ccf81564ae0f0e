"""The tagger's vocabulary: the 1,203 LVIS class names, or a user's list."""

import requests

from fusevqa.data.cache import compute_digest, get_cache_directory
from fusevqa.errors import InputError, summarize_error
from fusevqa.files import open_atomic
from fusevqa.paths import expand_user_path

LVIS_URL = (
    "https://raw.githubusercontent.com/tensorflow/datasets/"
    "90b66237ad09c9e5b9b1bc61b646db7b1fb0713c/tensorflow_datasets/datasets/lvis/classes.txt"
)
_MAX_NAME_COUNT = 50_000
_DELIMITERS = ",;\t"


def read_tag_names(source: str) -> list[str]:
    """Return unique lowercase names from a path or a URL. A download is cached."""
    is_url = source.startswith(("https://", "http://"))
    if is_url:
        path = get_cache_directory("names") / compute_digest(source)
    else:
        path = expand_user_path(source)
    try:
        if path.exists() or not is_url:
            return _parse_names(path.read_bytes())
        response = requests.get(source, timeout=60)
        response.raise_for_status()
        names = _parse_names(response.content)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read names from {source}: {summarize_error(error)}. Set tagger.names to a "
            "UTF-8 text file with one name per line."
        ) from error
    with open_atomic(path) as file:
        file.write(response.content)
    return names


def _parse_names(content: bytes) -> list[str]:
    names: dict[str, None] = {}
    for line_number, line in enumerate(content.decode("utf-8-sig").splitlines(), 1):
        name = line.strip(f'{_DELIMITERS} "')  # A spreadsheet export may add delimiters and quotes.
        if any(character in name for character in f"{_DELIMITERS}\0"):
            raise ValueError(f"line {line_number} has more than one field")
        if name := " ".join(name.replace("_", " ").lower().split()):
            names[name] = None
    if not 0 < len(names) <= _MAX_NAME_COUNT:
        raise ValueError(f"expected 1 to {_MAX_NAME_COUNT:,} names, got {len(names):,}")
    return list(names)
