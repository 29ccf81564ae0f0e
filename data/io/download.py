"""Resumable HTTP downloads. A file gets its final name only after it is verified."""

import shutil
import tarfile
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import requests

from fusevqa.console import create_progress_bar, log_info
from fusevqa.errors import InputError, summarize_error
from fusevqa.files import compute_content_digest
from fusevqa.locking import lock_directory

_TIMEOUT_SECONDS = 60
_RETRY_DELAYS_SECONDS = (1, 3, 10, 30)  # Between consecutive attempts that make no progress.
_HEAD_UNSUPPORTED_STATUSES = (HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
_HEADERS = {"Accept-Encoding": "identity"}  # Sizes and ranges must refer to uncompressed bytes.


@dataclass(frozen=True)
class Download:
    url: str
    path: Path
    sha256: str | None = None
    """If None, an archive is verified by reading it."""

    @property
    def partial_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}.part")

    def count_received_bytes(self) -> int:
        return self.partial_path.stat().st_size if self.partial_path.exists() else 0

    def fetch_size(self) -> int | None:
        """Return the Content-Length, or None if there is none, as for a streamed zip file."""
        try:
            response = requests.head(
                self.url, headers=_HEADERS, allow_redirects=True, timeout=_TIMEOUT_SECONDS
            )
            if response.status_code in _HEAD_UNSUPPORTED_STATUSES:
                return None
            response.raise_for_status()
            return int(response.headers.get("Content-Length", 0)) or None
        except requests.RequestException as error:
            raise InputError(
                f"Cannot get the size of {self.url}: {summarize_error(error)}. Check the network, "
                "or use a mirror, as `fusevqa download --help` shows."
            ) from error

    def fetch(self, size: int | None) -> None:
        """Download, verify and rename the file. `size` is the result of `fetch_size`."""
        busy_message = f"Another process is downloading {self.path}. Wait for it to finish."
        with lock_directory(self.path.parent, busy_message, f".{self.path.name}"):
            if not self.path.exists():  # The previous lock holder may have completed it.
                self._download_with_retries(size)
                self._verify_file()
                self.partial_path.replace(self.path)

    def _download_with_retries(self, size: int | None) -> None:
        if size and self.count_received_bytes() > size:
            self.partial_path.unlink()
        delays, max_received = iter(_RETRY_DELAYS_SECONDS), self.count_received_bytes()
        while size is None or self.count_received_bytes() < size:
            cause = "the response was incomplete"
            try:
                self._download_once(size)
                if size is None:
                    return
            except requests.RequestException as error:
                cause = summarize_error(error)
            if self.count_received_bytes() > max_received:
                delays, max_received = iter(_RETRY_DELAYS_SECONDS), self.count_received_bytes()
            elif (delay := next(delays, None)) is not None:
                time.sleep(delay)
            else:
                raise InputError(
                    f"Downloading {self.url} failed: {cause}. Run the command again to resume."
                )

    def _download_once(self, size: int | None) -> None:
        """A file of unknown size may be regenerated for each request, so it is never resumed."""
        headers = _HEADERS | ({"Range": f"bytes={self.count_received_bytes()}-"} if size else {})
        with requests.get(
            self.url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS
        ) as response:
            response.raise_for_status()
            is_resumed = response.status_code == HTTPStatus.PARTIAL_CONTENT
            with (
                self.partial_path.open("ab" if is_resumed else "wb") as file,
                create_progress_bar(self.path.name, size or 0, "B", initial=file.tell()) as bar,
            ):
                for chunk in response.iter_content(2**16):
                    bar.update(file.write(chunk))

    def _verify_file(self) -> None:
        log_info(f"Verifying {self.path.name}")
        if self.sha256:
            if compute_content_digest(self.partial_path) != self.sha256:
                rejected_path = self.path.with_name(f"{self.path.name}.rejected")
                self.partial_path.replace(rejected_path)
                raise InputError(
                    f"{self.url} does not have the official SHA-256, and was moved to "
                    f"{rejected_path}. Run the command again, with --checksums false if a mirror "
                    "has repacked it."
                )
        elif self._is_corrupt_archive():
            self.partial_path.unlink()
            raise InputError(f"{self.url} is corrupt, and was deleted. Run the command again.")

    def _is_corrupt_archive(self) -> bool:
        try:
            if self.path.suffix == ".tar":
                with tarfile.open(self.partial_path, "r:") as tar_file:
                    return not tar_file.getmembers()
            if self.path.suffix == ".zip":
                with zipfile.ZipFile(self.partial_path) as zip_file:
                    return zip_file.testzip() is not None
        except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError):
            return True
        return False  # Other files are validated when they are parsed.


def plan_downloads(downloads: Sequence[Download]) -> list[int | None]:
    """Log and return the size of each download, and check that there is enough disk space."""
    sizes = [download.fetch_size() for download in downloads]
    required_bytes: Counter[Path] = Counter()
    for download, size in zip(downloads, sizes, strict=True):
        log_info(f"{_format_size(size) if size else 'unknown':>10}  {download.path}")
        remaining_bytes = max((size or 0) - download.count_received_bytes(), 0)
        required_bytes[download.path.parent] += remaining_bytes
    qualifier = ", at least" if None in sizes else ""
    log_info(f"{_format_size(required_bytes.total()):>10}  to download in total{qualifier}")
    for directory, byte_count in required_bytes.items():
        if byte_count > (free_bytes := shutil.disk_usage(directory).free):
            raise InputError(
                f"{directory} has {_format_size(free_bytes)} free and needs "
                f"{_format_size(byte_count)}. Free some space, or use another directory."
            )
    return sizes


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"
