from types import SimpleNamespace

import pytest

from fusevqa.models.fusion.config import ModelOptions, VisionOptions
from fusevqa.models.fusion_system import compute_gpu_batch_size


@pytest.mark.parametrize(
    ("gib", "beams", "side", "questions_per_image", "size"),
    [
        (80, 1, None, 5.4, 1024),
        (16, 1, None, 5.4, 512),
        (80, 4, None, 5.4, 256),
        (80, 1, None, 1, 192),
        (80, 1, 448, 1, 48),
        (2, 32, 1024, 1, 1),
    ],
)
def test_gpu_batch_size_scales_with_memory_beams_and_resolution(
    gib, beams, side, questions_per_image, size
):
    options = ModelOptions(beams=beams, vision=VisionOptions(name="", image_size=side))
    assert (
        compute_gpu_batch_size(
            options, SimpleNamespace(total_memory_bytes=gib * 2**30), questions_per_image
        )
        == size
    )
