"""Decodes and hashes every image up front, so that an unreadable one fails a run early."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from multiprocessing import current_process
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from PIL import Image, UnidentifiedImageError

from fusevqa.console import create_progress_bar
from fusevqa.data.cache import DiskCache, compute_digest, get_stat_signature
from fusevqa.data.images import IMAGE_DECODING_CODE, ImageRef, decode_image
from fusevqa.errors import InputError, format_truncated_list, summarize_error

READER_THREAD_COUNT = 8  # Per process. Concurrent reads hide the latency of a network file system.
PERCEPTUAL_HASH_BYTES = 32

_IMAGES_PER_CHUNK = 128
_MIN_CHUNKS_PER_WORKER = 8
_THUMBNAIL_SIDE = 64
# The 16 lowest frequencies of the discrete cosine transform, excluding the DC term.
_DCT_BASIS = np.cos(
    np.pi / _THUMBNAIL_SIDE * np.outer(np.arange(1, 17), np.arange(_THUMBNAIL_SIDE) + 0.5)
)
_VALIDATION_CODE = (*IMAGE_DECODING_CODE, sys.modules[__name__])


class _StatKey(NamedTuple):
    """A cache key made from a file's stat signature instead of its content."""

    digest: str


def validate_images(images: Sequence[ImageRef], hint: str) -> list[ImageRef]:
    """Return `images` with `digest` and `perceptual_hash` set. Unchanged files are not re-read.

    If any image is unreadable, raise an `InputError` whose message ends with `hint`.
    """
    containers = sorted({image.container for image in images})
    # One cache directory per copy of the dataset, so that a job loads only its own entries.
    inodes = [(path, Path(path).stat().st_ino) for path in containers if Path(path).exists()]
    stat_cache = DiskCache("validated-files", code=_VALIDATION_CODE, containers=inodes)
    keys = _compute_stat_keys(images, containers)
    validated = [
        _find_cached_image(image, key, stat_cache) for image, key in zip(images, keys, strict=True)
    ]
    if not (uncached_indices := [index for index, image in enumerate(validated) if not image]):
        return cast(list[ImageRef], validated)

    errors, new_entries = [], {}
    results = _inspect_images([images[index] for index in uncached_indices])
    for index, result in zip(uncached_indices, results, strict=True):
        if isinstance(result, str):
            errors.append(result)
            continue
        validated[index] = result
        if key := keys[index]:
            new_entries[key.digest] = result.digest.encode() + b" " + result.perceptual_hash
    stat_cache.add(new_entries)
    if errors:
        summary = f"{len(errors):,} of {len(images):,} images cannot be read"
        raise InputError(f"{summary}: {format_truncated_list(errors)}. {hint}")
    return cast(list[ImageRef], validated)


def inspect_image(image: ImageRef, content_cache: DiskCache | None = None) -> ImageRef | str:
    """Return `image` with its hashes set, or the error message "PATH (CAUSE)".

    `content_cache` maps file digests to perceptual hashes. A file in it is not decoded again.
    """
    try:
        content = image.read()
        image = image._replace(digest=compute_digest(content))
        if content_cache and image.digest in content_cache:
            return image._replace(perceptual_hash=content_cache[image])
        decoded = decode_image(content, min_side=_THUMBNAIL_SIDE)
    except UnidentifiedImageError:
        return f"{image} (not an image)"
    except Image.DecompressionBombError:
        return f"{image} (over the limit of 178 megapixels)"
    except Exception as error:  # Decoders raise many exception types on malformed input.
        return f"{image} ({summarize_error(error)})"
    return image._replace(perceptual_hash=compute_perceptual_hash(decoded))


def compute_perceptual_hash(image: Image.Image) -> bytes:
    """Return a 256-bit DCT hash, robust to resizing and re-encoding but not to crops or flips.

    Return b"" for a mostly flat image, such as a drawing or a chart, since their hashes collide.
    """
    size = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    gray = np.asarray(image.convert("L").resize(size, Image.Resampling.BILINEAR), float)
    if np.mean(np.abs(np.diff(gray)) <= 1) > 0.6:
        return b""
    coefficients = _DCT_BASIS @ gray @ _DCT_BASIS.T
    return np.packbits(coefficients > np.median(coefficients)).tobytes()


def _compute_stat_keys(
    images: Sequence[ImageRef], containers: Sequence[str]
) -> list[_StatKey | None]:
    """An archive member takes the stat signature of its archive."""
    archive_signatures = {
        path: get_stat_signature(path) for path in containers if not Path(path).is_dir()
    }

    def compute_key(image: ImageRef) -> _StatKey | None:
        if image.container in archive_signatures:
            signature = archive_signatures[image.container]
        else:
            signature = get_stat_signature(os.path.join(image.container, image.member))  # noqa: PTH118
        return _StatKey(compute_digest(f"{signature} {image.member}")) if signature else None

    return list(map(compute_key, images))


def _find_cached_image(
    image: ImageRef, key: _StatKey | None, stat_cache: DiskCache
) -> ImageRef | None:
    if not key or key.digest not in stat_cache:
        return None
    digest, _, perceptual_hash = stat_cache[key].partition(b" ")
    return ImageRef(image.container, image.member, digest.decode(), perceptual_hash)


def _inspect_images(images: Sequence[ImageRef]) -> list[ImageRef | str]:
    """Run `inspect_image` in parallel, and cache the perceptual hashes by file content."""
    content_cache = DiskCache("validated-images", code=_VALIDATION_CODE)

    def inspect_chunk(chunk: Sequence[ImageRef]) -> list[ImageRef | str]:
        with ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
            return list(pool.map(partial(inspect_image, content_cache=content_cache), chunk))

    results: list[ImageRef | str] = []
    chunks = list(batched(images, _IMAGES_PER_CHUNK))
    with create_progress_bar("Validating images", len(images), " images") as bar:
        for chunk_results in _map_in_workers(inspect_chunk, chunks):
            results += chunk_results
            bar.update(len(chunk_results))
    valid_images = (result for result in results if isinstance(result, ImageRef))
    new_images = (image for image in valid_images if image.digest not in content_cache)
    content_cache.add({image.digest: image.perceptual_hash for image in new_images})
    return results


def _map_in_workers[Chunk, Result](
    function: Callable[[Chunk], Result], chunks: Sequence[Chunk]
) -> Iterable[Result]:
    """Use forked processes for a large job, since threads alone would contend for the GIL."""
    can_fork = sys.platform == "linux" and not current_process().daemon
    if len(chunks) < 2 * _MIN_CHUNKS_PER_WORKER or not can_fork:
        return map(function, chunks)
    from fusevqa.data.loader import make_worker_loader
    from fusevqa.devices.hardware import MAX_WORKERS, count_available_cores

    num_workers = min(len(chunks) // _MIN_CHUNKS_PER_WORKER, count_available_cores(), MAX_WORKERS)
    return make_worker_loader(chunks, function, num_workers)
