"""The input image and the measurements shared by record.py and the corruption tests."""

from pathlib import Path

import numpy as np
from PIL import Image

CORRUPTIONS_PATH = Path(__file__).with_name("corruptions.npz")
SEED = 1
# `imagecorruptions` draws random numbers for these in another order, so their pixels differ.
DIFFERENT_RNG_ORDER = ("impulse_noise", "glass_blur")


def make_input_image():
    coarse = np.random.RandomState(0).randint(40, 216, (12, 16, 3)).astype(np.uint8)
    return Image.fromarray(coarse).resize((160, 120))


def sample_pixels(image):
    """Return 700 pixels at fixed positions, since storing all of them would take megabytes."""
    pixels = np.asarray(image).reshape(-1, 3)
    return pixels[np.random.RandomState(0).choice(len(pixels), 700, replace=False)]


def compute_mean_absolute_error(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()
