"""Read rows and embedded images from Parquet files in the Hugging Face hub's layout."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from fusevqa.console import create_progress_bar
from fusevqa.data.cache import compute_digest, get_cache_directory
from fusevqa.data.images import ImageRef
from fusevqa.data.io.cells import normalize_integer_ids
from fusevqa.data.io.hub import HubTableSource
from fusevqa.data.io.readers import Record, normalize_key
from fusevqa.data.io.splits import LocalTableSource
from fusevqa.errors import InputError, format_truncated_list, summarize_error
from fusevqa.files import open_atomic


def find_split_files(root: Path, split: str) -> list[Path]:
    return [file.path for file in LocalTableSource(root).find_files(split)]


def download_split(repo_id: str, split: str, local_dir: Path) -> list[Path]:
    source = HubTableSource(repo_id, local_dir=local_dir)
    if not (files := source.find_files(split)):
        raise source.build_missing_split_error(split)
    return source.fetch_files(files)


def read_column_names(path: Path) -> dict[str, str]:
    """Return the column names by normalized key."""
    with _open_parquet(path) as file:
        return {normalize_key(name): name for name in file.schema_arrow.names}


def read_field_tree(path: Path) -> dict[str, Any]:
    """Return the normalized field names as nested dictionaries."""
    tree: dict[str, Any] = {}
    with _open_parquet(path) as file:
        for column in file.schema:
            node = tree
            for name in column.path.split("."):
                node = node.setdefault(normalize_key(name), {})
    return tree


def has_embedded_images(path: Path, column: str) -> bool:
    """Return whether `column` contains bytes, as opposed to only paths or ids."""
    with _open_parquet(path) as file:
        return "binary" in str(file.schema_arrow.field(column).type)


def iter_rows(
    paths: Sequence[Path], columns: Iterable[str], batch_size: int = 2**14
) -> Iterator[Any]:
    columns = list(dict.fromkeys(columns))
    for path in paths:
        with _open_parquet(path) as file:
            if missing := set(columns) - set(file.schema_arrow.names):
                raise InputError(
                    f"{path} has no column {format_truncated_list(missing)}. Check the file."
                )
            for batch in file.iter_batches(batch_size, columns=columns):
                yield from batch.to_pylist()


def iter_decoded_rows(path: Path, columns: Sequence[str]) -> Iterator[Record]:
    """Yield the rows, with each `datasets.ClassLabel` index replaced by its name."""
    with _open_parquet(path) as file:
        metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = (metadata.get("info") or {}).get("features")
    rows = iter_rows([path], columns)
    if "names" not in str(features):
        return rows
    return (_decode_class_labels(row, features) for row in rows)


def _decode_class_labels(value: Any, feature: Any) -> Any:
    # Unwrap list features, in either of their serialized forms, to get the item's feature.
    while isinstance(feature, list) or (isinstance(feature, dict) and "feature" in feature):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    if not isinstance(feature, dict):
        return value
    if isinstance(value, list):
        return [_decode_class_labels(item, feature) for item in value]
    if isinstance(value, dict):
        return {key: _decode_class_labels(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, int) and (names := feature.get("names")):
        return names[value] if 0 <= value < len(names) else None
    return value


def extract_images(
    paths: Sequence[Path], column: str, allow_missing: bool = False
) -> list[ImageRef | str]:
    """Return each row's embedded image, or else its image path, which is "" if it has neither.

    Each distinct image is copied to the cache once, under its digest. Each Parquet file also gets
    an index of `[digest or path, is_cached]` entries, so that it is scanned only once.
    """
    cache_directory = get_cache_directory("photos")
    images: list[ImageRef | str] = []
    for path in paths:
        status = path.stat()
        cache_key = str([path.resolve(), status.st_size, status.st_ctime_ns, column])
        index_path = cache_directory / f"{compute_digest(cache_key)}.json"
        if (entries := _read_image_index(index_path)) is None:
            entries = list(_copy_images_to_cache(path, column, cache_directory))
            with open_atomic(index_path) as file:
                file.write(json.dumps(entries).encode())
        if not allow_missing and ("", False) in entries:
            raise _build_image_cell_error(entries.index(("", False)) + 1, path, column)
        images += [
            ImageRef(str(cache_directory), name) if is_cached else name
            for name, is_cached in entries
        ]
    return images


def extract_images_by_id(paths: Sequence[Path], id_key: str) -> dict[str, ImageRef]:
    """Read an image-only subset. `id_key` is the question table's name for the image id."""
    names = read_column_names(paths[0])
    image_columns = [name for name in names.values() if has_embedded_images(paths[0], name)]
    id_keys = (id_key, "image_id", "imageid", "id", "image_name", "file_name")
    id_columns = [names[key] for key in id_keys if key in names and names[key] not in image_columns]
    if len(image_columns) != 1 or not id_columns:
        raise InputError(
            f"{paths[0]} has the columns {format_truncated_list(names, 12)}, but needs one image "
            f"column and one named id or {id_key}. Or set --data.photos to the image directory."
        )
    ids = [str(row[id_columns[0]]) for row in iter_rows(paths, id_columns[:1])]
    images = extract_images(paths, image_columns[0], allow_missing=True)
    image_by_id: dict[str, ImageRef] = {}
    for image_id, image in zip(normalize_integer_ids(ids), images, strict=True):
        if isinstance(image, ImageRef) and image_by_id.setdefault(image_id, image) != image:
            raise InputError(f"{paths[0].parent} has two images with the id {image_id}. Keep one.")
    return image_by_id


def _read_image_index(index_path: Path) -> list[tuple[str, bool]] | None:
    """Return None if the index is missing or corrupt, or if an image was deleted or modified."""
    with suppress(OSError, ValueError):
        entries = [(name, is_cached) for name, is_cached in json.loads(index_path.read_bytes())]
        index_ctime = index_path.stat().st_ctime_ns
        names = {name for name, is_cached in entries if is_cached}
        if all(index_path.with_name(name).stat().st_ctime_ns <= index_ctime for name in names):
            return entries
    return None


def _copy_images_to_cache(
    path: Path, column: str, cache_directory: Path
) -> Iterator[tuple[str, bool]]:
    with _open_parquet(path) as file:
        row_count = file.metadata.num_rows
    with create_progress_bar(f"Reading {path.name}", row_count, " rows") as bar:
        for row_number, row in enumerate(iter_rows([path], [column], batch_size=64), 1):
            cell = row[column]
            if isinstance(cell, list) and len(cell) == 1:
                cell = cell[0]
            if isinstance(cell, dict):
                cell = cell.get("bytes") or cell.get("path")
            if not cell or isinstance(cell, str):
                yield cell or "", False
            elif isinstance(cell, bytes):
                cached_path = cache_directory / compute_digest(cell)
                if not (cached_path.exists() and cached_path.read_bytes() == cell):
                    with open_atomic(cached_path) as cached_file:
                        cached_file.write(cell)
                yield cached_path.name, True
            else:
                raise _build_image_cell_error(row_number, path, column)
            bar.update()


def _build_image_cell_error(row_number: int, path: Path, column: str) -> InputError:
    return InputError(
        f"Row {row_number:,} of {path} does not have exactly one image in column {column}. "
        "Name the correct column with --data.columns.image."
    )


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    try:
        # Use buffered reads, since one row group with images can take gigabytes.
        with ParquetFile(path, buffer_size=2**22, pre_buffer=False) as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} contains text that is not UTF-8. Write it again.") from error
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{path} is not a valid Parquet file: {summarize_error(error)}. Download it again."
        ) from error
