"""The probe batch: a fixed input on which two computations are compared by value."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np
from lightning_utilities.core.apply_func import apply_to_collection
from PIL import Image
from torch import Tensor, nn

from fusevqa.data.batches import Batch
from fusevqa.data.images import ImageRef

# The lengths differ, so that the batch has padding, and two questions share an image.
_QUESTIONS = ["What color is the small dog on the left?", "Is it raining?", "How many are there?"]
PROBE_ANSWERS = ["black and white", "no", "2"]
_IMAGE_SIZES = [(64, 48), (40, 56)]
# Relative to the largest value. A GPU computes fp32 products in TF32.
_CPU_TOLERANCE, _CUDA_TOLERANCE = 1e-4, 1e-2


@contextmanager
def create_probe_batch() -> Iterator[Batch]:
    """The images are files, so that they go through the same decoding as real ones."""
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        images = [ImageRef(directory, f"{index}.png") for index in range(len(_IMAGE_SIZES))]
        for image, size in zip(images, _IMAGE_SIZES, strict=True):
            blocks = Image.fromarray(generator.integers(0, 256, (4, 4, 3), dtype=np.uint8))
            blocks.resize(size, Image.Resampling.NEAREST).save(Path(directory, image.member))
        yield Batch(images, [0, 0, 1], _QUESTIONS, ["none of the above"] * len(_QUESTIONS))


def move_to_model_device[Value](inputs: Value, model: nn.Module) -> Value:
    device = next(model.parameters()).device
    return cast(Value, apply_to_collection(inputs, Tensor, Tensor.to, device))


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Non-finite values must be equal: diverged weights are not a difference between two paths."""
    if actual.shape != expected.shape or not expected.numel():
        return actual.shape == expected.shape
    tolerance = _CUDA_TOLERANCE if actual.is_cuda else _CPU_TOLERANCE
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return actual.allclose(expected.to(actual), rtol=0, atol=tolerance * scale, equal_nan=True)


@contextmanager
def set_eval_mode(model: nn.Module) -> Iterator[None]:
    """On exit, restore the mode of each submodule, since frozen ones differ from their parent."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
