import numpy as np
import pytest

from fusevqa.data.cache import DiskCache
from fusevqa.data.images import ImageRef
from fusevqa.errors import InputError

IMAGES = [ImageRef("images", f"{name}.jpg", digest=name) for name in "abc"]


def compute_uppercase(images):
    return (image.digest.upper().encode() for image in images)


def compute_lowercase(images):
    return (image.digest.encode() for image in images)


def test_cache_key_includes_settings_and_code():
    DiskCache("words", [compute_uppercase], size=1).fill(IMAGES, compute_uppercase, "")
    assert DiskCache("words", [compute_uppercase], size=1)[IMAGES[1]] == b"B"
    assert "b" not in DiskCache("words", [compute_uppercase], size=2)
    assert "b" not in DiskCache("words", [compute_lowercase], size=1)


def test_interrupted_fill_saves_computed_values():
    def compute_then_interrupt(images):
        yield b"first"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        DiskCache("words", []).fill(IMAGES, compute_then_interrupt, "")
    reopened = DiskCache("words", [])
    reopened.fill(IMAGES, compute_uppercase, "")
    assert [reopened[image] for image in IMAGES] == [b"first", b"B", b"C"]


def test_truncated_shard_is_recomputed():
    original = DiskCache("words", [])
    original.fill(IMAGES, compute_uppercase, "")
    (shard_path,) = original.directory.iterdir()
    shard_path.write_bytes(shard_path.read_bytes()[:-20])
    reopened = DiskCache("words", [])
    reopened.fill(IMAGES, compute_lowercase, "")
    assert reopened[IMAGES[0]] == b"a"


def test_unwritable_cache_error_names_environment_variable(cache_directory):
    (cache_directory / "words").touch()
    with pytest.raises(InputError, match="FUSEVQA_CACHE"):
        DiskCache("words", [])


@pytest.mark.parametrize("seed", range(40))
def test_shard_corrupted_at_any_offset_is_recomputed_once(seed):
    rng = np.random.default_rng(seed)
    images = [ImageRef("images", f"{index}.jpg", digest=f"{index:032}") for index in range(20)]
    expected, computed = {image: rng.bytes(100) for image in images}, []

    def compute(missing):
        computed.extend(missing)
        return map(expected.get, missing)

    features = DiskCache("features", [])
    features.fill(images, compute, "")
    (shard_path,) = features.directory.iterdir()
    content = bytearray(shard_path.read_bytes())
    offset = rng.integers(len(content) - 64)
    content[offset : offset + 64] = rng.bytes(64) if seed % 2 else bytes(64)
    shard_path.write_bytes(content)
    for _ in range(2):
        computed.clear()
        features = DiskCache("features", [])
        features.fill(images, compute, "")
        assert {image: features[image] for image in images} == expected
    assert computed == []
