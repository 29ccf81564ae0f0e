import numpy as np
import pytest
from PIL import Image, ImageDraw

from fusevqa.data.contamination import match_near_duplicates
from fusevqa.data.image_validation import compute_perceptual_hash


@pytest.mark.parametrize("seed", range(5))
def test_near_duplicate_search_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    indexed = rng.integers(0, 2, (60, 256), np.uint8)
    indexed[:5] = indexed[0]  # Simulates frames from a fixed camera.
    queries = indexed ^ (rng.random((60, 256)) < rng.uniform(0, 0.12, (60, 1)))
    is_neighbor = (queries[:, None] != indexed).sum(axis=2) <= 15
    is_match = match_near_duplicates(np.packbits(queries, axis=1), np.packbits(indexed, axis=1))
    assert 10 < is_match.sum() < 50
    assert is_match.tolist() == (is_neighbor.sum(axis=1) == 1).tolist()


def test_drawing_has_no_perceptual_hash():
    image = Image.new("RGB", (200, 200), "white")
    ImageDraw.Draw(image).ellipse((40, 40, 160, 160), fill="red")
    assert compute_perceptual_hash(image) == b""
