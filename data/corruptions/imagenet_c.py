"""ImageNet-C corruptions (Hendrycks and Dietterich, 2019), for RGB images of any size.

They are reimplemented in NumPy and SciPy, because the `imagecorruptions` package requires numba and
non-headless OpenCV, and rejects small images. With the same random numbers, twelve match it to
within one gray level on average. Impulse noise and glass blur draw in another order, and match its
mean distortion within 6%. `elastic` follows the package's version, which supports any image size.

Each corruption function takes [height, width, 3] pixels in [0, 1], a random generator, and the
parameters of one severity from `_CORRUPTIONS`.
"""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage, signal

Array = NDArray[Any]

_RED_HUE_WEIGHTS = np.array([0, 1, 1], np.float32)
_WATER_COLOR = np.divide([175, 238, 238], 255)
_MUD_COLOR = np.divide([63, 42, 20], 255)
_EMBOSS_KERNEL = [[-2, -1, 0], [-1, 1, 1], [0, 1, 2]]


def apply_corruption(image: Image.Image, name: str, severity: int, seed: str) -> Image.Image:
    """The result depends only on the arguments, since RandomState's stream never changes."""
    rng = RandomState(list(f"{seed} {name} {severity}".encode()))
    function, parameters = _CORRUPTIONS[name]
    return _to_image(function(_to_pixels(image), rng, parameters[severity - 1]))


def _to_pixels(image: Image.Image) -> Array:
    return np.asarray(image, np.float32) / 255


def _to_image(pixels: Array) -> Image.Image:
    return Image.fromarray(np.rint(pixels.clip(0, 1) * 255).astype(np.uint8))


def _add_shot_noise(pixels: Array, rng: RandomState, photon_count: float) -> Any:
    return rng.poisson(pixels * np.float64(photon_count)) / photon_count


def _add_gaussian_noise(pixels: Array, rng: RandomState, std: float) -> Any:
    return pixels + rng.normal(0, std, pixels.shape)


def _add_impulse_noise(pixels: Array, rng: RandomState, fraction: float) -> Any:
    samples = rng.random_sample(pixels.shape)
    return np.where(samples < fraction, samples < fraction / 2, pixels)


def _add_speckle_noise(pixels: Array, rng: RandomState, std: float) -> Any:
    return pixels * rng.normal(1, std, pixels.shape)


def _apply_defocus_blur(pixels: Array, _: RandomState, parameters: tuple[int, float]) -> Any:
    radius, sigma = parameters
    padding = max(radius, 8)
    squared_offsets = np.arange(-padding, padding + 1) ** 2
    disk = squared_offsets + squared_offsets[:, None] <= radius**2
    # ImageNet-C smooths the kernel after normalizing it, so the widest kernels sum to over 1.
    kernel = ndimage.gaussian_filter(
        disk / disk.sum(), sigma, mode="mirror", radius=1 if radius <= 8 else 2
    )
    padded = np.pad(pixels, [(padding, padding), (padding, padding), (0, 0)], "reflect")
    return signal.fftconvolve(padded, kernel[..., None].astype(np.float32), "valid", axes=(0, 1))


def _apply_zoom_blur(pixels: Array, _: RandomState, parameters: tuple[float, int]) -> Any:
    zoom_step, layer_count = parameters
    total = pixels.copy()
    for zoom in 1 + zoom_step * np.arange(layer_count):
        layer = pixels
        for axis, size in enumerate(pixels.shape[:2]):
            # Upsample the center crop by linear interpolation, with aligned corners.
            crop_size = int(np.ceil(size / zoom))
            positions = np.arange(size) * (crop_size - 1) / max(round(crop_size * zoom) - 1, 1)
            indices, weights = np.divmod(positions + (size - crop_size) // 2, 1)
            low = layer.take(indices.astype(int), axis, mode="clip")
            high = layer.take(indices.astype(int) + 1, axis, mode="clip")
            layer = low + (high - low) * weights.astype(np.float32).reshape(-1, *[1] * (2 - axis))
        total += layer
    return total / (layer_count + 1)


def _apply_glass_blur(pixels: Array, rng: RandomState, parameters: tuple[float, int, int]) -> Any:
    sigma, max_shift, iterations = parameters
    sigmas = (sigma, sigma, 0)
    pixels = ndimage.gaussian_filter(pixels, sigmas, mode="nearest")
    for _ in range(iterations):
        shifts = rng.randint(-max_shift, max_shift, (2, *pixels.shape[:2]))
        pixels = pixels.reshape(-1, 3)[compute_glass_source_indices(shifts, max_shift)]
    return ndimage.gaussian_filter(pixels, sigmas, mode="nearest")


def compute_glass_source_indices(shifts: Array, max_shift: int) -> Array:
    """[2, height, width] -> [height, width] Return the flat index that each pixel is copied from.

    ImageNet-C loops from the last pixel to the first, and overwrites each with a neighbor that may
    already have been overwritten. Pointer doubling resolves all of those chains in parallel.
    """
    height, width = shifts.shape[1:]
    indices = np.arange(height * width).reshape(height, width)
    interior = tuple(slice(max_shift + 1, max(size - max_shift + 1, 0)) for size in (height, width))
    sources = indices.copy()
    sources[interior] += (shifts[0] * width + shifts[1])[interior]
    chain_ends = np.maximum(sources, indices).ravel()
    while not np.array_equal(doubled := chain_ends[chain_ends], chain_ends):
        chain_ends = doubled
    return sources.ravel()[chain_ends].reshape(height, width)


def _transform_hsv(pixels: Array, transform: Callable[[Array, Array], tuple[Array, Array]]) -> Any:
    """Apply `transform` to (saturation, value). Gray pixels have a red hue, as in scikit-image."""
    red, green, blue = np.moveaxis(pixels[..., None], 2, 0)
    value = np.maximum(np.maximum(red, green), blue)
    chroma = value - np.minimum(np.minimum(red, green), blue)
    hue_weights = np.where(chroma > 0, (value - pixels) / chroma.clip(1e-6), _RED_HUE_WEIGHTS)
    saturation, value = transform(chroma / value.clip(1e-6), value)
    return value.clip(0, 1) * (1 - saturation.clip(0, 1) * hue_weights)


def _adjust_brightness(pixels: Array, _: RandomState, offset: float) -> Any:
    return _transform_hsv(pixels, lambda saturation, value: (saturation, value + offset))


def _adjust_contrast(pixels: Array, _: RandomState, factor: float) -> Any:
    means = pixels.mean(axis=(0, 1), dtype=np.float64).astype(np.float32)
    return means + (pixels - means) * factor


def _adjust_saturation(pixels: Array, _: RandomState, parameters: tuple[float, float]) -> Any:
    factor, offset = parameters
    return _transform_hsv(pixels, lambda saturation, value: (saturation * factor + offset, value))


def _apply_elastic_transform(pixels: Array, rng: RandomState, scale: float) -> Any:
    shape = pixels.shape[:2]
    max_shift, sigmas = shape[0] / 200, np.divide(shape, 100)
    dx, dy = (
        ndimage.gaussian_filter(rng.uniform(-max_shift, max_shift, shape), sigmas, truncate=3)
        for _ in range(2)
    )
    coordinates = np.indices(shape) + scale * np.stack([dy, dx])
    return np.dstack(
        [
            ndimage.map_coordinates(channel, coordinates, order=1, mode="reflect")
            for channel in np.moveaxis(pixels, 2, 0)
        ]
    )


def _add_spatter(
    pixels: Array, rng: RandomState, parameters: tuple[float, float, int, float, float | None]
) -> Any:
    """Add drops of water, or of mud if `water_opacity` is None.

    The liquid's depth is Gaussian noise, blurred by `sigma`. It is visible above `threshold`.
    """
    mean, std, sigma, threshold, water_opacity = parameters
    depth = ndimage.gaussian_filter(rng.normal(mean, std, pixels.shape[:2]), sigma, mode="nearest")
    if water_opacity is None:
        alpha = ndimage.gaussian_filter(np.float32(depth > threshold), 1.5, mode="nearest")
        alpha = np.where(alpha < 0.8, 0, alpha)[..., None]
        return pixels * (1 - alpha) + _MUD_COLOR * alpha
    depth = np.floor(np.where(depth < threshold, 0, depth) * 255)
    highlights = depth * _compute_drop_shading(depth)
    alpha = water_opacity * highlights / max(highlights.max(), 1)
    return pixels + _WATER_COLOR * alpha[..., None]


def _compute_drop_shading(depth: Array) -> Any:
    """Return the distance to the nearest edge, histogram-equalized and embossed, in 0..255."""
    distances = ndimage.distance_transform_edt(~_detect_edges(depth)).clip(max=20)
    bins = (ndimage.uniform_filter(distances, 3, mode="mirror") + 1e-6).astype(int)
    cumulative_counts = np.bincount(bins.ravel()).cumsum()
    cumulative_counts -= cumulative_counts[bins.min()]
    equalized = np.rint(cumulative_counts * 255 / max(int(cumulative_counts[-1]), 1))[bins]
    embossed = ndimage.correlate(equalized, _EMBOSS_KERNEL, mode="mirror").clip(0, 255)
    return np.rint(ndimage.uniform_filter(embossed, 3, mode="mirror"))


def _detect_edges(depth: Array) -> Any:
    """Canny without hysteresis, since the gradient at a drop's rim far exceeds both thresholds."""
    gradient_y, gradient_x = (ndimage.sobel(depth, axis, mode="nearest") for axis in (0, 1))
    magnitudes = np.pad(abs(gradient_y) + abs(gradient_x), 1)
    angles = np.arctan2(gradient_y, gradient_x)
    rows, columns = np.nonzero(magnitudes[1:-1, 1:-1] > 50)
    # Non-maximum suppression against the two neighbors along the gradient, in row-major order.
    direction = np.rint(angles[rows, columns] / (np.pi / 4)).astype(int) % 4
    dy, dx = np.array([[0, 1], [1, 1], [1, 0], [1, -1]])[direction].T
    before, center, after = (
        magnitudes[1 + rows + step * dy, 1 + columns + step * dx] for step in (-1, 0, 1)
    )
    exceeds_next = np.where(direction % 2, center > after, center >= after)
    edges = np.zeros(depth.shape, bool)
    edges[rows, columns] = (center > before) & exceeds_next
    return edges


def _apply_pixelation(pixels: Array, _: RandomState, scale: float) -> Any:
    image = _to_image(pixels)
    width, height = (max(int(side * scale), 1) for side in image.size)
    downsampled = image.resize((width, height), Image.Resampling.BOX)
    return _to_pixels(downsampled.resize(image.size, Image.Resampling.NEAREST))


def _apply_jpeg_compression(pixels: Array, _: RandomState, quality: int) -> Any:
    buffer = io.BytesIO()
    _to_image(pixels).save(buffer, "JPEG", quality=quality)
    return _to_pixels(Image.open(buffer))


# name: (function, its parameters at severities 1 to 5)
_CORRUPTIONS: dict[str, tuple[Callable[[Array, RandomState, Any], Any], list[Any]]] = {
    "shot_noise": (_add_shot_noise, [60, 25, 12, 5, 3]),
    "gaussian_noise": (_add_gaussian_noise, [0.08, 0.12, 0.18, 0.26, 0.38]),
    "impulse_noise": (_add_impulse_noise, [0.03, 0.06, 0.09, 0.17, 0.27]),
    "speckle_noise": (_add_speckle_noise, [0.15, 0.2, 0.35, 0.45, 0.6]),
    "defocus_blur": (_apply_defocus_blur, [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)]),
    "zoom_blur": (_apply_zoom_blur, [(0.01, 12), (0.01, 16), (0.02, 11), (0.02, 13), (0.03, 11)]),
    "glass_blur": (
        _apply_glass_blur,
        [(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
    ),
    "brightness": (_adjust_brightness, [0.1, 0.2, 0.3, 0.4, 0.5]),
    "contrast": (_adjust_contrast, [0.4, 0.3, 0.2, 0.1, 0.05]),
    "saturation": (_adjust_saturation, [(0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2)]),
    "elastic": (_apply_elastic_transform, [12.5, 16.25, 21.25, 25, 30]),
    "spatter": (
        _add_spatter,
        [
            (0.65, 0.3, 4, 0.69, 0.6),
            (0.65, 0.3, 3, 0.68, 0.6),
            (0.65, 0.3, 2, 0.68, 0.5),
            (0.65, 0.3, 1, 0.65, None),
            (0.67, 0.4, 1, 0.65, None),
        ],
    ),
    "pixelate": (_apply_pixelation, [0.6, 0.5, 0.4, 0.3, 0.25]),
    "jpeg": (_apply_jpeg_compression, [25, 18, 15, 10, 7]),
}
