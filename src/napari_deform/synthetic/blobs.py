"""Random blobs and rings under random shading, on which the U-Net's pretrained weights are trained."""

import numpy as np
from scipy import ndimage

from napari_deform.geometry.scan import Array

CLASSES = range(1, 6)
DARK, BRIGHT, WALL, CAVITY, TEXTURED = CLASSES


def make_blob_image(seed: int, size: int = 192) -> tuple[Array, Array]:
    """Return a random float32 image (`size`, `size`) and its label image, both determined by `seed`."""
    rng = np.random.default_rng(seed)
    labels = np.zeros((size, size), np.uint8)
    image = _make_background(labels.shape, rng)
    for blob_class in rng.choice([DARK, BRIGHT, WALL, TEXTURED], 14):
        depth = _make_blob_field(rng, labels.shape)
        inside = depth > 0
        if inside.sum() < 40 or np.mean(labels[inside] > 0) > 0.1:
            continue
        inside &= labels == 0
        background_level = image[inside].mean()
        contrast = rng.uniform(0.08, 0.35)
        labels[inside] = blob_class
        contrast_signs = {DARK: -1, BRIGHT: 1, WALL: int(rng.choice([-1, 1])), TEXTURED: 0}
        image[inside] = background_level + contrast * contrast_signs[blob_class]
        if blob_class == WALL:
            cavity = inside & (depth > rng.uniform(0.15, 0.45))
            labels[cavity] = CAVITY
            image[cavity] = background_level + rng.normal(0, 0.12)
        elif blob_class == TEXTURED:
            texture = _make_smooth_noise(rng, labels.shape, rng.uniform(0.7, 2))
            image[inside] += 0.4 * contrast * texture[inside]
    return _simulate_acquisition(image, rng), labels


def _make_background(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return a piecewise constant image whose edges are nearly as strong as those of the blobs."""
    tissue_labels = np.argmax([_make_smooth_noise(rng, shape, rng.uniform(8, 25)) for _ in range(5)], 0)
    tissue_levels = rng.normal(0.5, rng.uniform(0.02, 0.12), 5)
    return tissue_levels[tissue_labels]


def _simulate_acquisition(image: Array, rng: np.random.Generator) -> Array:
    """Return `image` with texture, spatially varying blur, shading, speckle and noise."""
    textured = image + 0.05 * rng.random() * _make_smooth_noise(rng, image.shape, rng.uniform(1.5, 5))
    sharp = ndimage.gaussian_filter(textured, rng.uniform(0.3, 1.2))
    blurred = ndimage.gaussian_filter(textured, rng.uniform(1, 4))
    blur_weights = np.clip(_make_smooth_noise(rng, image.shape, 12) - rng.uniform(0, 1), 0, 1)
    shading = np.exp(0.1 * _make_smooth_noise(rng, image.shape, 30))
    shaded = (sharp + blur_weights * (blurred - sharp)) * shading
    speckle_strength = 0.25 * rng.random() ** 2
    log_speckle = speckle_strength * _make_smooth_noise(rng, image.shape, rng.uniform(0.5, 2, image.ndim))
    noise = rng.normal(0, 0.05 * rng.random() ** 2, image.shape)
    return (shaded * np.exp(log_speckle) + noise).astype(np.float32)


def _make_blob_field(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Return a level set that is about 1 at a random blob's centre, and 0 on its outline."""
    radius = np.exp(rng.uniform(np.log(7), np.log(38)))
    angle = rng.uniform(0, np.pi)
    centre = rng.uniform(0.1, 0.9, (2, 1, 1)) * np.reshape(shape, (2, 1, 1))
    y, x = np.indices(shape) - centre
    major = y * np.cos(angle) + x * np.sin(angle)
    minor = x * np.cos(angle) - y * np.sin(angle)
    stretch = rng.uniform(1, 1.6)
    perturbation = rng.uniform(0.03, 0.2) * _make_smooth_noise(rng, shape, radius / 2.5)
    return 1 - np.hypot(major / stretch, minor * stretch) / radius + perturbation


def _make_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], sigma: float | Array) -> Array:
    """Return white noise smoothed by a Gaussian of `sigma` pixels, with mean 0 and standard deviation 1."""
    spectrum = ndimage.fourier_gaussian(np.fft.fftn(rng.normal(size=shape)), sigma)
    noise = np.fft.ifftn(spectrum).real
    return (noise - noise.mean()) / noise.std()
