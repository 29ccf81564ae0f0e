"""Reads an image from a directory or an archive, and decodes it to upright 8-bit RGB."""

import io
import os
import re
import sys
import tarfile
import threading
import zipfile
from contextlib import suppress
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from fusevqa.data.cache import compute_cache_key
from fusevqa.data.corruptions.conditions import Condition

# Pass this as `code` to any cache of values computed from pixels, so that edits here invalidate it.
IMAGE_DECODING_CODE = (sys.modules[__name__],)

# In some releases of Python 3.12 and 3.13, threads that share a `ZipFile` corrupt its offset.
_ZIP_LOCK = threading.Lock()
# The format is detected from the content, since some of COCO's .jpg files are PNG. EPS is excluded
# because Pillow would run Ghostscript on it. TGA has no magic number, so it comes last.
_FORMATS = (
    *("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM"),
    *("ICO", "PCX", "PSD", "QOI", "SGI", "SUN", "DDS", "TGA"),
)
_EXIF_HEADER = b"Exif\0\0"
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STANDARD_WHITE_LEVELS = (1, 255, 65535)
_RAW_MODE_16_BIT = re.compile(r"(RGB[AX]?;16)([BLN])")
_NEAR_WHITE_THRESHOLD = 224


class ImageRef(NamedTuple):
    """The location of an image file, and optionally a corruption to apply when it is opened."""

    container: str
    """A directory, a zip file or an uncompressed tar file."""
    member: str
    """The image's path inside `container`."""
    digest: str = ""
    """The cache key: the file's hash, set by `validate_images`, followed by any corruption."""
    perceptual_hash: bytes = b""
    """Also set by `validate_images`. Empty for an image with too little texture."""

    @property
    def file_digest(self) -> str:
        """The hash of the file's bytes, which is the same for all corrupted versions."""
        return self.digest.partition(" ")[0]

    @property
    def condition(self) -> Condition | None:
        _, *fields = self.digest.split(" ")
        return Condition(fields[0], int(fields[1])) if fields else None

    def with_corruption(self, condition: Condition) -> "ImageRef":
        corruption, severity = condition
        return self._replace(
            digest=f"{self.file_digest} {corruption} {severity} {_compute_corruption_code_key()}"
        )

    def open(self, min_side: int | None = None) -> Image.Image:
        """Decode the image, and apply its corruption, if any. See `decode_image` for `min_side`."""
        condition = self.condition
        if not condition:
            return decode_image(self.read(), min_side)
        from fusevqa.data.corruptions.imagenet_c import apply_corruption  # Imports SciPy.

        return apply_corruption(decode_image(self.read()), *condition, seed=self.file_digest)

    def read(self) -> bytes:
        """Return the file's bytes, without any corruption."""
        if Path(self.container).is_dir():
            return Path(self.container, self.member).read_bytes()
        if self.container.lower().endswith(".tar"):
            member = get_tar_index(self.container)[self.member]
            with Path(self.container).open("rb") as file:
                file.seek(member.offset_data)
                return file.read(member.size)
        with _ZIP_LOCK:
            return open_zip(self.container).read(self.member)

    def __str__(self) -> str:
        path = str(Path(self.container, self.member))
        return f"{path} ({self.condition})" if self.condition else path


@cache
def _compute_corruption_code_key() -> str:
    """Hash the corruption code, so that editing it invalidates values cached for its output."""
    from fusevqa.data.corruptions import imagenet_c

    return compute_cache_key([imagenet_c], libraries=[version("numpy"), version("scipy")])[:8]


def open_zip(path: str) -> zipfile.ZipFile:
    """Return a handle cached per file version, and per process: forks would share its offset."""
    stat = Path(path).stat()
    return _open_zip_cached(path, os.getpid(), stat.st_size, stat.st_ctime_ns)


@lru_cache(maxsize=8)
def _open_zip_cached(path: str, *cache_key: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def get_tar_index(path: str) -> dict[str, tarfile.TarInfo]:
    """Return the regular files of an uncompressed tar file by name, cached per file version."""
    return _read_tar_index_cached(path, Path(path).stat().st_ctime_ns)


@lru_cache(maxsize=8)
def _read_tar_index_cached(path: str, *cache_key: int) -> dict[str, tarfile.TarInfo]:
    with tarfile.open(path, "r:") as archive:
        return {member.name: member for member in archive if member.isfile()}


def decode_image(content: bytes, min_side: int | None = None) -> Image.Image:
    """Decode an image file to upright 8-bit RGB.

    With `min_side`, a JPEG may be decoded at 1/2, 1/4 or 1/8 scale, but no smaller than that many
    pixels a side. The whole file is still read, so truncation is detected.
    """
    image = _open_image(content)
    if min_side:
        image.draft(None, (min_side, min_side))
    is_16_bit_color = any(_RAW_MODE_16_BIT.fullmatch(_get_raw_mode(tile)) for tile in image.tile)
    image.load()
    if is_16_bit_color:
        _rescale_16_bit_color(image, content)
    return to_upright_rgb(image)


def to_upright_rgb(image: Image.Image) -> Image.Image:
    """Reduce the bit depth, remove transparency, apply the EXIF orientation and convert to RGB."""
    transpose_method = None
    with suppress(Exception):  # Malformed EXIF raises many exception types; the pixels are valid.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        transpose_method = _TRANSPOSE_BY_ORIENTATION.get(orientation)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these modes at 255.
        image = Image.fromarray(_rescale_to_uint8(np.asarray(image)))
    if image.has_transparency_data:
        image = _flatten_alpha(image.convert("RGBA"))
    if transpose_method is not None:
        image = image.transpose(transpose_method)
        image.info.clear()  # Otherwise a model's image processor would apply the orientation again.
    return image if image.mode == "RGB" else image.convert("RGB")


def _open_image(content: bytes) -> ImageFile.ImageFile:
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        if (exif_start := content.find(_EXIF_HEADER)) < 0:
            raise
    # Pillow rejects a JPEG whose EXIF resolution tag is malformed. Retry with the header zeroed.
    without_exif = content.replace(_EXIF_HEADER, bytes(len(_EXIF_HEADER)), 1)
    image = Image.open(io.BytesIO(without_exif), formats=["JPEG"])
    image.info["exif"] = content[exif_start:]
    return image


def _rescale_to_uint8(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Map values of unknown range, such as 12 bits stored in 16, or floats, to 0..255.

    Values that span at least a quarter of a standard range are scaled by its white level, which
    preserves brightness. Others are min-max normalized.
    """
    values = values.astype(np.float32)
    if not (is_finite := np.isfinite(values)).any():
        return np.zeros(values.shape, np.uint8)
    low, high = _estimate_value_range(values, is_finite)
    white = next((level for level in _STANDARD_WHITE_LEVELS if low >= 0 and high <= level), None)
    if white and not 0 < high - low < white / 4:
        low, high = 0, white
    scaled = (np.nan_to_num(values, nan=low).clip(low, high) - low) * (255 / (high - low or 1))
    return np.asarray(scaled.round(), np.uint8)


def _estimate_value_range(
    values: NDArray[np.float32], is_finite: NDArray[np.bool_]
) -> tuple[float, float]:
    """Return (min, max), excluding outliers such as hot pixels, a border or a no-data value.

    Extremes count as outliers only if the other values span under 1/8 of the range and are
    spatially smooth. Otherwise those values may be mere noise around a small bright object.
    """
    finite_values = values[is_finite]
    low, high = float(finite_values.min()), float(finite_values.max())
    lower, upper = np.percentile(finite_values, [0.05, 99.95], method="nearest")
    is_above, is_below = is_finite & (values > lower), is_finite & (values < upper)
    is_within = (values >= lower) & (values <= upper)
    for is_inlier in (is_within, is_above, is_below, is_above & is_below):
        inliers = values[is_inlier]
        is_pair = is_inlier[1:] & is_inlier[:-1]  # vertically adjacent inliers
        if is_pair.any() and 0 < float(inliers.max()) - float(inliers.min()) < (high - low) / 8:
            differences = np.abs(values[1:][is_pair] - values[:-1][is_pair])
            if differences.mean() < inliers.std() / 2:
                return float(inliers.min()), float(inliers.max())
    return low, high


def _rescale_16_bit_color(image: Image.Image, content: bytes) -> None:
    """Rescale `image` in place from all 16 bits per channel.

    Pillow keeps only the high bytes. Decoding again with the byte order swapped gives the low ones.
    """
    low_bytes = Image.open(io.BytesIO(content), formats=_FORMATS)
    for index, tile in enumerate(low_bytes.tile):
        swapped_mode = _RAW_MODE_16_BIT.sub(
            lambda match: match[1] + ("L" if match[2] == "B" else "B"), _get_raw_mode(tile)
        )
        args = (swapped_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped_mode
        low_bytes.tile[index] = tile._replace(args=args)
    pixels = np.array(image)
    values = pixels[..., :3] * np.uint16(256) + np.asarray(low_bytes)[..., :3]
    pixels[..., :3] = _rescale_to_uint8(values)
    image.paste(Image.fromarray(pixels))


def _get_raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _flatten_alpha(image: Image.Image) -> Image.Image:
    """Composite an RGBA image over white, or over black if its visible pixels are white."""
    luminance, alpha = np.asarray(image.convert("LA")).transpose(2, 0, 1)
    visible = luminance[alpha > 0]
    is_white = visible.size and np.mean(visible >= _NEAR_WHITE_THRESHOLD) > 0.98
    background_color = "black" if is_white and not alpha.all() else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, background_color), image)
