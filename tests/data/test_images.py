import multiprocessing
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from fusevqa.data.image_validation import validate_images
from fusevqa.data.images import ImageRef, decode_image
from fusevqa.errors import InputError
from tests.samples import FIRST_IMAGE_PATH, to_image_bytes

RED, GRAY, WHITE = (200, 30, 30), (128, 128, 128), (255, 255, 255)


def make_solid_image(mode, color):
    return Image.new(mode, (24, 16), color)


def write_and_validate(directory, content):
    (directory / "image.jpg").write_bytes(content)
    return validate_images([ImageRef(str(directory), "image.jpg")], "Replace it.")[0]


@pytest.mark.parametrize(
    ("content", "color"),
    [
        pytest.param(to_image_bytes(make_solid_image("L", 128)), GRAY, id="grayscale"),
        pytest.param(to_image_bytes(make_solid_image("RGB", RED).convert("CMYK")), RED, id="CMYK"),
        pytest.param(to_image_bytes(make_solid_image("RGB", RED), "PNG"), RED, id="PNG named jpg"),
        pytest.param(
            to_image_bytes(make_solid_image("RGB", RED), "WEBP", lossless=True),
            RED,
            id="WebP named jpg",
        ),
        pytest.param(
            to_image_bytes(make_solid_image("RGBA", (*RED, 255)), "PNG"), RED, id="opaque RGBA"
        ),
        pytest.param(
            to_image_bytes(make_solid_image("RGBA", (*RED, 0)), "PNG"), WHITE, id="transparent RGBA"
        ),
        pytest.param(
            to_image_bytes(make_solid_image("LA", (128, 255)), "PNG"), GRAY, id="gray with alpha"
        ),
        pytest.param(
            to_image_bytes(make_solid_image("RGB", RED).quantize(), "GIF"), RED, id="palette"
        ),
        pytest.param(
            to_image_bytes(make_solid_image("I;16", 128 * 257), "PNG"), GRAY, id="16-bit gray"
        ),
    ],
)
def test_all_modes_are_converted_to_rgb(tmp_path, content, color):
    image = write_and_validate(tmp_path, content).open()
    assert (image.mode, image.size) == ("RGB", (24, 16))
    assert np.abs(np.asarray(image, dtype=int) - color).max() <= 3


@pytest.mark.parametrize(
    "image_format", ["AVIF", "JPEG2000", "PPM", "TGA", "PCX", "QOI", "SGI", "ICO"]
)
def test_uncommon_formats_are_decoded(tmp_path, image_format):
    image = write_and_validate(
        tmp_path, to_image_bytes(Image.new("RGB", (16, 16), RED), image_format)
    ).open()
    assert np.abs(np.asarray(image, dtype=int) - RED).max() <= 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_malformed_exif_never_fails_decoding():
    exif, rng = Image.Exif(), random.Random(0)
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.XResolution: 72.0})
    sizes = []
    for _ in range(300):
        malformed = bytearray(exif.tobytes())
        malformed[rng.randrange(6, len(malformed))] = rng.choice([0, 1, 2, 5, 10, 255])
        sizes.append(
            decode_image(to_image_bytes(make_solid_image("RGB", RED), exif=bytes(malformed))).size
        )
    assert set(sizes) == {(16, 24), (24, 16)}


def test_orientation_is_applied_despite_empty_resolution_tag():
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.XResolution: 72.0})
    tags = exif.tobytes().replace(b"\x01\x1a\0\5\0\0\0\1", b"\x01\x1a\0\5\0\0\0\0")
    assert tags != exif.tobytes()
    assert decode_image(to_image_bytes(make_solid_image("RGB", RED), exif=tags)).size == (16, 24)


def make_disk(background, foreground, dtype):
    rows, columns = np.mgrid[-64:64, -64:64]
    return np.where(rows**2 + columns**2 < 30**2, foreground, background).astype(dtype)


def encode_16_bit_color_png(values):
    """Pillow cannot write this format."""
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    chunks = {b"IHDR": struct.pack(">IIBBBBB", *values.shape, 16, 2, 0, 0, 0)}
    chunks |= {b"IDAT": zlib.compress(rows), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body))
        + chunk_type
        + body
        + struct.pack(">I", zlib.crc32(chunk_type + body))
        for chunk_type, body in chunks.items()
    )


def set_corner(values, value):
    values[0, 0] = value
    return values


DISK_ARRAYS = {
    "12 bits": make_disk(600, 4000, "u2"),
    "8 bits in 16": make_disk(38, 242, "u2"),
    "big-endian": make_disk(600, 4000, ">u2"),
    "a narrow band": make_disk(29000, 31000, "u2"),
    "a hot pixel": set_corner(make_disk(600, 4000, "u2"), 65535),
    "32 bits": make_disk(10500, 66500, "i4"),
    "signed": make_disk(-1000, 400, "i4"),
    "floats to 1": make_disk(0.15, 0.95, "f4"),
    "tiny floats": make_disk(1e-5, 9e-5, "f4"),
    "large floats": make_disk(600, 3800, "f4"),
    "not a number": set_corner(make_disk(600, 3800, "f4"), np.nan),
    "a white border": np.pad(make_disk(600, 4000, "u2")[2:-2, 2:-2], 2, constant_values=65535),
    "white on noise": np.maximum(
        make_disk(0, 65535, "u2"), np.random.default_rng(0).integers(0, 900, (128, 128), "u2")
    ),
    "all negative": make_disk(-30000, -20000, "i4"),
    "no data, above": set_corner(make_disk(0.15, 0.95, "f4"), 9999),
    "no data": set_corner(make_disk(0.15, 0.95, "f4"), -3e38),
}
DISK_FILES = {
    name: to_image_bytes(Image.fromarray(values), "TIFF") for name, values in DISK_ARRAYS.items()
} | {
    "12-bit color": encode_16_bit_color_png(DISK_ARRAYS["12 bits"]),
    "8-bit color in 16": encode_16_bit_color_png(DISK_ARRAYS["8 bits in 16"]),
    "16-bit color": encode_16_bit_color_png(make_disk(9000, 60000, "u2")),
    "white on transparent": to_image_bytes(
        Image.fromarray(make_disk(0, 255, "u1")[..., None].repeat(4, 2)), "PNG"
    ),
}


@pytest.mark.parametrize("name", DISK_FILES)
def test_contrast_is_preserved_at_any_bit_depth(tmp_path, name):
    pixels = np.asarray(write_and_validate(tmp_path, DISK_FILES[name]).open())
    assert pixels[5, 5].max() < 50
    assert pixels[64, 64].min() > 220


@pytest.mark.parametrize("has_malformed_tag", [False, True])
def test_exif_rotation_is_applied(tmp_path, has_malformed_tag):
    upright = make_solid_image("RGB", WHITE)
    upright.paste(RED, (0, 0, 24, 8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.ImageDescription] = "72"
    content = to_image_bytes(upright.rotate(90, expand=True), exif=exif)
    if has_malformed_tag:  # Relabel the string as XResolution, which must be numeric.
        content = content.replace(b"\x01\x0e\x00\x02", b"\x01\x1a\x00\x02")
    image = write_and_validate(tmp_path, content).open()
    assert image.size == upright.size
    assert np.abs(np.asarray(image, dtype=int) - np.asarray(upright)).mean() < 10


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_image_truncated_at_any_offset_is_rejected(tmp_path, color_dataset_root, image_format):
    content = to_image_bytes(Image.open(color_dataset_root / FIRST_IMAGE_PATH), image_format)
    write_and_validate(tmp_path, content)  # This cached result must not be reused.
    for length in [0, *random.Random(0).sample(range(len(content) - 30), 25)]:
        with pytest.raises(InputError, match=r"image\.jpg \(.*Replace it"):
            write_and_validate(tmp_path, content[:length])


def test_oversized_image_is_rejected(tmp_path):
    with pytest.raises(InputError, match="178 megapixels"):
        write_and_validate(tmp_path, to_image_bytes(Image.new("1", (14_000, 14_000)), "PNG"))


def test_parallel_validation_matches_serial_validation(color_dataset_root, tmp_path, monkeypatch):
    images = [
        ImageRef(str(color_dataset_root), str(path))
        for path in sorted(color_dataset_root.glob("train2014/*"))
    ]
    expected = validate_images(images, "")
    monkeypatch.setenv("FUSEVQA_CACHE", str(tmp_path))
    monkeypatch.setattr("fusevqa.data.image_validation._IMAGES_PER_CHUNK", 2)
    assert validate_images(images, "") == expected
    with monkeypatch.context() as daemon_patch:
        daemon_patch.setattr(multiprocessing.current_process(), "daemon", True)
        assert validate_images(images, "") == expected
    (tmp_path / "bad.jpg").write_text("no")
    with pytest.raises(InputError, match=r"1 of 37 images.*bad\.jpg"):
        validate_images([*images, ImageRef(str(tmp_path), "bad.jpg")], "")


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow_exif_transpose(tmp_path, image_format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pixels = np.random.default_rng(0).integers(0, 255, (5, 7, 3), np.uint8)
    image_ref = write_and_validate(
        tmp_path, to_image_bytes(Image.fromarray(pixels), image_format, exif=exif)
    )
    expected = ImageOps.exif_transpose(Image.open(str(image_ref)))
    assert np.array_equal(image_ref.open(), expected)
    assert np.array_equal(ImageOps.exif_transpose(image_ref.open()), expected)
