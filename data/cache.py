"""On-disk caches, shared between runs: per-image and per-question values, and file digests."""

import hashlib
import inspect
import json
import os
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import starmap
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import platformdirs
import pyarrow as pa
import xxhash

from fusevqa.console import create_progress_bar
from fusevqa.errors import InputError
from fusevqa.files import ensure_writable_directory, list_files, open_atomic

# The coarsest timestamp resolution of common file systems. Two writes within it can share a ctime.
MIN_FILE_AGE_SECONDS = 2

_KEY_LIBRARIES = ("pillow", "torch", "transformers")
_FLUSH_INTERVAL_SECONDS = 30
_MAX_SHARD_BYTES = 2**28


class HasDigest(Protocol):
    @property
    def digest(self) -> str:
        """A hash of the item's content, used as its cache key."""


def compute_digest(content: str | bytes) -> str:
    """Return the first 128 bits of the SHA-256 hash, in hexadecimal."""
    encoded = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.sha256(encoded).hexdigest()[:32]


def get_cache_directory(*parts: str) -> Path:
    """Create and return a subdirectory of the cache. Raise `InputError` if it is not writable."""
    root = os.environ.get("FUSEVQA_CACHE") or platformdirs.user_cache_dir("fusevqa")
    hint = "Set FUSEVQA_CACHE to a writable directory."
    return ensure_writable_directory(Path(root, *parts), hint)


def compute_cache_key(code: Sequence[Any], **settings: object) -> str:
    """Hash `settings`, the source of each object in `code`, and the library versions."""
    sources = list(map(inspect.getsource, code))
    versions = list(map(version, _KEY_LIBRARIES))
    return compute_digest(json.dumps([settings, sources, versions], sort_keys=True, default=str))


class _ShardedCache(ABC):
    """Maps the digest of an image or a question to a value.

    `code` and `settings` must cover everything else that affects the value. They are hashed into
    the directory name, so entries never go stale. Shards are immutable and need no locks, so
    concurrent runs can share a network file system.
    """

    suffix: str

    def __init__(self, kind: str, code: Sequence[Any], **settings: object) -> None:
        self.directory = get_cache_directory(kind, compute_cache_key(code, **settings))
        self._entries: dict[str, Any] = {}
        for shard_path in sorted(self.directory.glob(f"*{self.suffix}")):
            with suppress(OSError):  # The values of an unreadable shard are recomputed.
                try:
                    self._load_shard(shard_path)
                except (ValueError, LookupError, pa.ArrowException):
                    shard_path.unlink()

    def __contains__(self, digest: object) -> bool:
        return digest in self._entries

    def invalidate(self, items: Iterable[HasDigest]) -> None:
        """Drop `items` from the in-memory index, so that `fill` recomputes them."""
        for item in items:
            self._entries.pop(item.digest, None)

    def add(self, entries: Mapping[str, bytes]) -> None:
        """Write serialized values, keyed by digest, as one new shard."""
        if entries:
            shard_path = self.directory / f"{uuid.uuid4().hex}{self.suffix}"
            with open_atomic(shard_path) as file:
                self._write_shard(entries, file)
            self._load_shard(shard_path)

    def fill[Item: HasDigest](
        self,
        items: Iterable[Item],
        compute: Callable[[list[Item]], Iterable[Any]],
        description: str,
        unit: str = "images",
    ) -> None:
        """Call `compute` on the uncached items, and store the value that it yields for each.

        Values computed before an interruption are saved. `description` and `unit` label the
        progress bar.
        """
        missing = list({item.digest: item for item in items if item.digest not in self}.values())
        if not missing:
            return
        pending: dict[str, bytes] = {}
        pending_bytes, last_flush_time = 0, time.monotonic()
        try:
            with create_progress_bar(description, len(missing), f" {unit}") as bar:
                for item, value in zip(missing, compute(missing), strict=True):
                    pending[item.digest] = serialized = self._serialize(item, value)
                    pending_bytes += len(serialized)
                    bar.update()
                    elapsed = time.monotonic() - last_flush_time
                    if pending_bytes > _MAX_SHARD_BYTES or elapsed > _FLUSH_INTERVAL_SECONDS:
                        self.add(pending)
                        pending, pending_bytes, last_flush_time = {}, 0, time.monotonic()
        finally:
            self.add(pending)

    @abstractmethod
    def _serialize(self, item: HasDigest, value: Any) -> bytes: ...

    @abstractmethod
    def _write_shard(self, entries: Mapping[str, bytes], file: BinaryIO) -> None: ...

    @abstractmethod
    def _load_shard(self, path: Path) -> None: ...


class DiskCache(_ShardedCache):
    """Stores bytes in memory-mapped Arrow files.

    A value with a bad checksum counts as missing. Checksums are verified on lookup, so a small job
    does not read all of a large cache.
    """

    suffix = ".arrow"

    def __contains__(self, digest: object) -> bool:
        if digest not in self._entries:
            return False
        values, row, checksum = self._entries[digest]
        return bool(_compute_checksum(str(digest), values[row].as_buffer()) == checksum)

    def __getitem__(self, item: HasDigest) -> bytes:
        values, row, _ = self._entries[item.digest]
        return bytes(values[row].as_py())

    def _serialize(self, item: HasDigest, value: bytes) -> bytes:
        return value

    def _write_shard(self, entries: Mapping[str, bytes], file: BinaryIO) -> None:
        values = pa.array(entries.values(), pa.large_binary())
        checksums = pa.array(starmap(_compute_checksum, entries.items()), pa.uint64())
        batch = pa.record_batch({"digest": list(entries), "value": values, "checksum": checksums})
        with pa.ipc.new_file(file, batch.schema) as writer:
            writer.write_batch(batch)

    def _load_shard(self, path: Path) -> None:
        with pa.memory_map(str(path)) as file:
            batch = pa.ipc.open_file(file).get_batch(0)
        batch.validate(full=True)  # Corrupt offsets would point outside the buffers.
        values, checksums = batch["value"], batch["checksum"].to_pylist()
        for row, digest in enumerate(batch["digest"].to_pylist()):
            if digest not in self:
                self._entries[digest] = values, row, checksums[row]


def _compute_checksum(digest: str, value: bytes) -> int:
    """The key seeds the hash, so a corrupt key cannot map a value to another item."""
    return xxhash.xxh3_64_intdigest(value, seed=xxhash.xxh3_64_intdigest(digest.encode()))


class JsonCache(_ShardedCache):
    """Stores human-readable values as JSON Lines, and `settings` as settings.json."""

    suffix = ".jsonl"

    def __init__(self, kind: str, code: Sequence[Any], **settings: object) -> None:
        super().__init__(kind, code, **settings)
        if not (settings_path := self.directory / "settings.json").exists():
            with open_atomic(settings_path) as file:
                file.write(_encode_json_line(settings, indent=2))

    def __getitem__(self, item: HasDigest) -> Any:
        return json.loads(self._entries[item.digest])["value"]

    def _serialize(self, item: HasDigest, value: Any) -> bytes:
        return _encode_json_line({"item": str(item), "value": value, "digest": item.digest})

    def _write_shard(self, entries: Mapping[str, bytes], file: BinaryIO) -> None:
        file.writelines(entries.values())

    def _load_shard(self, path: Path) -> None:
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # Skip a corrupt line; only its value is recomputed.
                self._entries[json.loads(line)["digest"]] = line


def _encode_json_line(value: object, indent: int | None = None) -> bytes:
    # A non-UTF-8 path contains surrogates. `backslashreplace` turns them into valid JSON escapes.
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return f"{text}\n".encode(errors="backslashreplace")


def get_stat_signature(path: str | Path) -> str | None:
    """Return a string that changes whenever the file does, without reading the file.

    It includes ctime, which programs cannot reset. Return None if the file is missing, or younger
    than `MIN_FILE_AGE_SECONDS`.
    """
    try:
        stat = os.stat(path)  # noqa: PTH116 (building a Path per image would double the time)
    except (OSError, ValueError):
        return None
    if time.time() - stat.st_ctime < MIN_FILE_AGE_SECONDS:
        return None
    return f"{path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def get_cached_digest(kind: str, path: Path, compute: Callable[[], str]) -> str:
    """Return `compute()`, cached until the file or directory at `path` changes.

    `kind` distinguishes different digests of one path. An unwritable cache is not an error.
    """
    key = _compute_path_key(kind, path)
    if digest := _read_digest(key):
        return digest
    digest = compute()
    if key and _compute_path_key(kind, path) == key:
        with (
            suppress(InputError, OSError),
            open_atomic(get_cache_directory("digests") / key) as file,
        ):
            file.write(_append_checksum(digest))
    return digest


def find_cached_digest(kind: str, path: Path) -> str | None:
    """Return the digest that `get_cached_digest` stored, if `path` is unchanged since."""
    return _read_digest(_compute_path_key(kind, path))


def _compute_path_key(kind: str, path: Path) -> str | None:
    signatures = list(map(get_stat_signature, [path.absolute(), *list_files(path.absolute())]))
    return None if None in signatures else compute_digest(f"{kind} {signatures}")


def _read_digest(key: str | None) -> str | None:
    if key:
        with suppress(InputError, OSError):  # Loading a model must work without a cache.
            content = (get_cache_directory("digests") / key).read_bytes()
            digest = content.rpartition(b" ")[0].decode(errors="replace")
            return digest if content == _append_checksum(digest) else None
    return None


def _append_checksum(value: str) -> bytes:
    return f"{value} {compute_digest(value)}".encode()
