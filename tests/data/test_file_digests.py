"""Files whose stat signature is unchanged are not read or hashed again."""

import os
import time
import zipfile

import pytest
from PIL import Image

from fusevqa.data.cache import get_cached_digest
from fusevqa.data.image_validation import validate_images
from fusevqa.data.images import ImageRef
from fusevqa.errors import InputError
from fusevqa.files import compute_content_digest
from tests.samples import to_image_bytes

RED, BLUE = (to_image_bytes(Image.new("RGB", (8, 8), color), "BMP") for color in ("red", "blue"))


@pytest.fixture
def read_log(monkeypatch):
    """The `member` of each image read so far."""
    members, original_read = [], ImageRef.read

    def read_and_log(image):
        members.append(image.member)
        return original_read(image)

    monkeypatch.setattr(ImageRef, "read", read_and_log)
    return members


def write_images(container, **contents):
    """Write the files with mtime 0, so that only ctime reveals a rewrite of equal size."""
    time.sleep(0.02)  # Let the kernel's coarse clock advance.
    if container.suffix == ".zip":
        with zipfile.ZipFile(container, "w") as archive:
            for name, content in contents.items():
                archive.writestr(name, content)
        os.utime(container, (0, 0))
    else:
        container.mkdir(exist_ok=True)
        for name, content in contents.items():
            (container / name).write_bytes(content)
            os.utime(container / name, (0, 0))
    return [ImageRef(str(container), name) for name in contents]


def get_path_digest(path):
    return get_cached_digest("sha256", path, lambda: compute_content_digest(path))


@pytest.mark.usefixtures("trust_file_timestamps")
@pytest.mark.parametrize("container", ["directory", "archive.zip"])
def test_only_modified_images_are_read_again(tmp_path, read_log, container):
    images = write_images(tmp_path / container, a=RED, b=BLUE)
    red, blue = validate_images(images, "")
    assert validate_images(images[::-1], "") == [blue, red]
    assert sorted(read_log) == ["a", "b"]
    write_images(tmp_path / container, a=BLUE, b=RED)
    assert [image.digest for image in validate_images(images, "")] == [blue.digest, red.digest]
    write_images(tmp_path / container, a=bytes(len(RED)), b=RED)
    for _ in range(2):
        with pytest.raises(InputError, match="1 of 2 images"):
            validate_images(images, "")


@pytest.mark.usefixtures("trust_file_timestamps")
def test_perceptual_hash_is_cached(tmp_path, read_log):
    contents = {
        f"p{index}": to_image_bytes(Image.effect_noise((64, 64), 99), "PNG") for index in range(50)
    }
    images = write_images(tmp_path, **contents)
    expected = validate_images(images, "")
    assert all(image.perceptual_hash for image in expected)
    assert validate_images(images, "") == expected
    assert len(read_log) == 50


def test_recently_written_image_is_always_read(tmp_path, read_log, monkeypatch):
    monkeypatch.setattr("fusevqa.data.cache.MIN_FILE_AGE_SECONDS", 600)
    images = write_images(tmp_path, a=RED)
    assert validate_images(images, "") == validate_images(images, "")
    assert read_log == ["a", "a"]


@pytest.mark.usefixtures("trust_file_timestamps")
def test_digest_is_computed_once_per_version(tmp_path, monkeypatch):
    directory, call_count = tmp_path / "model", 0

    def compute():
        nonlocal call_count
        call_count += 1
        return compute_content_digest(directory)

    def get_digest():
        return get_cached_digest("sha256", directory, compute)

    write_images(directory, a=RED)
    assert get_digest() == get_digest() == compute_content_digest(directory)
    assert call_count == 1
    for modified_files in ({"a": BLUE}, {"b": BLUE}):
        write_images(directory, **modified_files)
        assert get_digest() == compute_content_digest(directory)
    monkeypatch.setenv("FUSEVQA_CACHE", str(directory / "a" / "unwritable"))
    assert get_digest() == compute_content_digest(directory)


@pytest.mark.usefixtures("trust_file_timestamps")
@pytest.mark.parametrize(
    "corrupt", [lambda content: content[:32], lambda content: bytes(len(content))]
)
def test_corrupt_digest_file_is_recomputed(tmp_path, cache_directory, corrupt):
    (weights_path := tmp_path / "weights").write_bytes(b"weights")
    expected = get_path_digest(weights_path)
    (digest_path,) = (cache_directory / "digests").iterdir()
    digest_path.write_bytes(corrupt(digest_path.read_bytes()))
    assert get_path_digest(weights_path) == expected


@pytest.mark.usefixtures("trust_file_timestamps")
def test_digest_covers_symlinked_directories(tmp_path):
    (model_directory := tmp_path / "model").mkdir()
    (decoder_directory := tmp_path / "decoder").mkdir()
    (model_directory / "decoder").symlink_to(decoder_directory)
    (model_directory / "loop").symlink_to(model_directory)
    digests = set()
    for content in (b"old weights", b"new"):
        (decoder_directory / "model.safetensors").write_bytes(content)
        digests.add(get_path_digest(model_directory))
    assert len(digests) == 2
