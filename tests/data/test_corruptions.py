import numpy as np
import pytest
from PIL import Image

from fusevqa.data.corruptions import imagenet_c
from fusevqa.data.corruptions.conditions import CORRUPTIONS, SEVERITIES, Condition, parse_conditions
from fusevqa.data.corruptions.imagenet_c import apply_corruption
from fusevqa.errors import InputError
from tests.reference.images import (
    CORRUPTIONS_PATH,
    DIFFERENT_RNG_ORDER,
    SEED,
    compute_mean_absolute_error,
    make_input_image,
    sample_pixels,
)
from tests.samples import read_dataset_split


@pytest.fixture(scope="module")
def reference_outputs():
    """The output of imagecorruptions-imaug for `make_input_image()` at each severity."""
    with np.load(CORRUPTIONS_PATH) as arrays:
        return dict(arrays)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruption_preserves_size_and_channel_order(name):
    for size in [(64, 48), (1, 1), (3, 40), (40, 2)]:
        for severity in SEVERITIES:
            output = apply_corruption(Image.new("RGB", size, (200, 30, 30)), name, severity, "seed")
            assert (output.size, output.mode) == (size, "RGB")
            red, green, blue = np.asarray(output).mean(axis=(0, 1))
            assert red > max(green, blue) + 10 or size != (64, 48)


def test_noise_statistics():
    gray = Image.new("RGB", (200, 200), (102, 102, 102))
    noisy = {
        name: np.asarray(apply_corruption(gray, name, 1, "seed")) / 255 for name in CORRUPTIONS[:4]
    }
    assert noisy["gaussian_noise"].std() == pytest.approx(0.08, rel=0.02)
    assert noisy["speckle_noise"].std() == pytest.approx(0.4 * 0.15, rel=0.02)
    assert noisy["shot_noise"].std() == pytest.approx((0.4 / 60) ** 0.5, rel=0.02)
    fractions = np.unique(noisy["impulse_noise"], return_counts=True)[1] / (200 * 200 * 3)
    assert fractions == pytest.approx([0.015, 0.97, 0.015], abs=0.002)


@pytest.mark.parametrize("seed", range(6))
def test_glass_source_indices_match_sequential_loop(seed):
    rng = np.random.default_rng(seed)
    max_shift, (height, width) = 1 + seed % 4, rng.integers(1, 30, 2)
    shifts = rng.integers(-max_shift, max_shift, (2, height, width))
    expected = np.arange(height * width).reshape(height, width)
    for row in range(height - max_shift, max_shift, -1):
        for column in range(width - max_shift, max_shift, -1):
            dy, dx = shifts[:, row, column]
            expected[row, column] = expected[row + dy, column + dx]
    assert np.array_equal(imagenet_c.compute_glass_source_indices(shifts, max_shift), expected)


@pytest.mark.parametrize("name", CORRUPTIONS)
@pytest.mark.parametrize("severity", SEVERITIES)
def test_corruption_matches_imagecorruptions(reference_outputs, name, severity, monkeypatch):
    monkeypatch.setattr(imagenet_c, "RandomState", lambda _: np.random.RandomState(SEED))
    clean = make_input_image()
    output = apply_corruption(clean, name, severity, "")
    expected_change = reference_outputs[f"{name}_changes"][severity - 1]
    assert compute_mean_absolute_error(output, clean) == pytest.approx(expected_change, rel=0.06)
    if name not in DIFFERENT_RNG_ORDER:
        expected = reference_outputs[f"{name}_samples"][severity - 1]
        # The package truncates to uint8, whereas `apply_corruption` rounds.
        assert compute_mean_absolute_error(sample_pixels(output), expected) < 1


def test_noise_is_determined_by_image_and_condition(color_dataset_root):
    first, second = read_dataset_split(color_dataset_root).with_images().get_images()[:2]
    condition = Condition("gaussian_noise", 3)
    noisy = first.with_corruption(condition)

    def extract_noise(corrupted, clean):
        return (np.asarray(corrupted.open(), float) - np.asarray(clean.open())).ravel()

    assert noisy.open() == first.with_corruption(condition).open() != first.open()
    other_noises = [
        extract_noise(second.with_corruption(noisy.condition), second),
        extract_noise(first.with_corruption(Condition("gaussian_noise", 4)), first),
    ]
    for other_noise in other_noises:
        assert abs(np.corrcoef(extract_noise(noisy, first), other_noise)[0, 1]) < 0.15
    all_conditions = parse_conditions("all", "1,2,3,4,5")
    digests = {image.digest for image in map(first.with_corruption, all_conditions)}
    assert len(digests - {first.digest}) == 70


def test_parse_conditions():
    conditions = parse_conditions("Digital, saturate", [5, 1])
    assert list(map(str, conditions[:3])) == ["saturation-1", "saturation-5", "pixelate-1"]
    assert parse_conditions(["jpeg"], 3) == [("jpeg", 3)]
    with pytest.raises(InputError, match="Unknown corruption fog"):
        parse_conditions("fog", 1)
    with pytest.raises(InputError, match="severities"):
        parse_conditions("all", "0,1")
