"""File system primitives: atomic writes, directory traversal and content digests."""

import hashlib
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

from fusevqa.errors import InputError
from fusevqa.paths import expand_user_path

MAX_SEARCH_DEPTH = 4
_PENDING_DIR = ".fusevqa-saving"
_TOMBSTONE_SUFFIX = ".remove"  # In a pending update, NAME.remove marks NAME for deletion.

ErrorHandler = Callable[[OSError], None]
DirectoryIndex = dict[str, os.DirEntry[str]]
"""A directory's entries by lowercase name."""


def ensure_writable_directory(directory: Path, hint: str) -> Path:
    """Create `directory` and write a test file, so that a bad path fails before any work."""
    directory = expand_user_path(directory)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"Cannot write in {directory} ({error.strerror}). {hint}") from error
    return directory


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file for writing. It replaces `path` if the block succeeds."""
    temporary_path = _make_temporary_path(path)
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def copy_atomically(source: Path, destination: Path) -> None:
    """Copy a file with its metadata. A failed write leaves no partial `destination`."""
    with source.open("rb") as source_file, open_atomic(destination) as destination_file:
        shutil.copyfileobj(source_file, destination_file)
        destination_file.flush()
        shutil.copystat(source, destination_file.name)


@contextmanager
def update_directory_atomically(directory: Path, obsolete: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty staging directory, then move all of its files into `directory`, or none.

    The relative paths in `obsolete` are deleted in the same update. Other files are unchanged.
    """
    staging_directory = _make_temporary_path(directory / "draft")
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        for name in obsolete:
            if not (staging_directory / name).exists():
                (staging_directory / name).parent.mkdir(exist_ok=True)
                (staging_directory / f"{name}{_TOMBSTONE_SUFFIX}").touch()
        default_mode = staging_directory.stat().st_mode & 0o666  # safetensors ignores the umask.
        for path in filter(Path.is_file, staging_directory.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(OSError):  # Some file systems do not support permissions.
                path.chmod(default_mode)
        staging_directory.rename(directory / _PENDING_DIR)  # This rename commits the update.
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    finish_pending_update(directory)


def finish_pending_update(directory: Path) -> None:
    """Apply a committed update. Readers call this too, in case the writer was killed midway."""
    pending_directory = directory / _PENDING_DIR
    if pending_directory.is_symlink() or not pending_directory.is_dir():
        return
    # Deepest paths first, so that a top-level manifest changes after the files that it lists.
    for source in sorted(pending_directory.rglob("*"), key=lambda path: -len(path.parts)):
        target = directory / source.relative_to(pending_directory)
        with suppress(FileNotFoundError):  # The writer and a reader may run this concurrently.
            if source.is_dir() or not target.parent.resolve().is_relative_to(directory.resolve()):
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.suffix == _TOMBSTONE_SUFFIX:
                target.with_suffix("").unlink(missing_ok=True)
            else:
                _replace_file(source, target)
    shutil.rmtree(pending_directory, ignore_errors=True)


def remove_temporary_files(directory: Path) -> None:
    """Delete a killed writer's temporary files. The caller must hold the lock on `directory`."""
    for path in directory.glob(f".*.{'[0-9a-f]' * 8}.tmp"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _make_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


def _replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, preserving the permissions and owner of an existing `target`."""
    with suppress(OSError):  # `target` may not exist, and only root can change the owner.
        status = target.stat()
        source.chmod(stat.S_IMODE(status.st_mode))
        if os.name == "posix":
            os.chown(source, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
    source.replace(target)


def list_entries(directory: Path, on_error: ErrorHandler | None = None) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`. If it is unreadable, call `on_error` and return none."""
    try:
        with os.scandir(directory) as entries:
            return list(entries)
    except OSError as error:
        if on_error:
            on_error(error)
        return []


def walk_breadth_first(
    root: Path, on_error: ErrorHandler | None = None
) -> Iterator[dict[Path, list[os.DirEntry[str]]]]:
    """Yield `{directory: entries}` for each depth, starting with `root`.

    Hidden and __MACOSX directories are not entered. Symlinks are followed, but each real directory
    is visited only once.
    """
    directories, visited = [root], {root.resolve()}
    while directories:
        level = {directory: list_entries(directory, on_error) for directory in directories}
        yield level
        subdirectories = (
            Path(entry.path)
            for entry in chain.from_iterable(level.values())
            if _is_directory(entry) and not entry.name.lower().startswith((".", "__macosx"))
        )
        directories = []
        for directory in sorted(subdirectories):
            if (real_path := directory.resolve()) not in visited:
                visited.add(real_path)
                directories.append(directory)


def iter_search_levels(root: Path, flag: str) -> Iterator[dict[Path, DirectoryIndex]]:
    """Walk `root` to `MAX_SEARCH_DEPTH`, indexing each directory for case-insensitive lookup.

    An unreadable `root` is an error that names `flag`. Unreadable subdirectories, which are common
    on shared disks, are treated as empty.
    """
    try:
        os.scandir(root).close()
    except OSError as error:
        raise InputError(
            f"Cannot open directory {root}: {error.strerror}. Check {flag}."
        ) from error
    for level in islice(walk_breadth_first(root), MAX_SEARCH_DEPTH + 1):
        yield {
            directory: {entry.name.lower(): entry for entry in entries}
            for directory, entries in level.items()
        }


def list_files(directory: Path, on_error: ErrorHandler | None = None) -> list[Path]:
    """Return the sorted paths of the non-hidden files under `directory`, at any depth."""
    return sorted(
        parent / entry.name
        for level in walk_breadth_first(directory, on_error)
        for parent, entries in level.items()
        for entry in entries
        if not entry.name.startswith(".") and not _is_directory(entry)
    )


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A symlink loop, or a target that cannot be accessed.
        return False


def compute_content_digest(path: Path, pattern: str | None = None) -> str:
    """Return the SHA-256 of a file, or of the names and contents of a directory's files.

    For a directory, the glob `pattern` selects the files (default: all). Hidden files are excluded.
    """
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    files = path.glob(pattern) if pattern else list_files(path)
    relative_paths = sorted(file.relative_to(path) for file in files if file.is_file())
    listing = "\n".join(
        f"{compute_content_digest(path / relative_path)} {relative_path.as_posix()}"
        for relative_path in relative_paths
        if not any(part.startswith(".") for part in relative_path.parts)
    )
    return hashlib.sha256(listing.encode()).hexdigest()
