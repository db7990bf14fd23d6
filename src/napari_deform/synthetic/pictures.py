"""2D phantoms: pelvic CT and echocardiograms (the thesis's two domains), a neck, and touching nuclei."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from napari_deform.geometry import curves
from napari_deform.geometry.scan import Array, Scan

NECK_STRUCTURES = {1: "windpipe wall", 2: "right gland", 3: "left gland"}


@dataclass(frozen=True)
class Phantom:
    """A synthetic 2D image with its ground-truth contours."""

    image: Scan
    outlines: dict[str, Array]  # in mm, ordered from outermost to innermost

    @property
    def labels(self) -> Scan:
        """The label image, in which the innermost structure has the value 1."""
        data = np.zeros(self.image.data.shape, np.uint8)
        for index, outline in enumerate(self.outlines.values()):
            data[curves.fill(outline, self.image)] = len(self.outlines) - index
        return self.image.with_data(data)


def make_pelvic_ct(seed: int) -> Phantom:
    """Return the CT slice for `seed`, in HU.

    It shows a low-contrast bladder between the hip bones, anterior to a rectum that may contain gas.
    """
    rng = np.random.default_rng([1, seed])
    grid = Scan.from_array(np.zeros((160, 192)), 1.2, name=f"synthetic-pelvis-{seed:02}")
    centre = np.array([80, 115]) + rng.normal(0, 4, 2)
    semi_axes = rng.uniform([26, 31], [34, 40])
    bladder = _make_blob(centre, semi_axes, 0.04, rng)
    rectum_semi_axes = rng.uniform(10, 17, 2)
    rectum_centre = centre + np.array([semi_axes[0] + rectum_semi_axes[0] + 5, rng.normal(0, 4)])
    rectum = _make_blob(rectum_centre, rectum_semi_axes, 0.08, rng)
    body = _make_blob(np.array([96, 115]), np.array([86, 108]), 0.01, rng)
    tissues = [(body, -35.0)]
    for sign in (-1, 1):
        hip_centre = centre + np.array([rng.normal(0, 4), sign * (semi_axes[1] + 20)])
        hip_muscle = _make_blob(hip_centre, np.array([38, 15]), 0.03, rng)
        hip_bone = _make_blob(hip_centre, np.array([32, 13]), 0.04, rng)
        tissues += [(hip_muscle, 45), (hip_bone, 750)]
    pubic_bone = _make_blob(centre - [semi_axes[0] + 13, 0], np.array([6, 24]), 0.04, rng)
    rectal_lumen = 0.7 * rectum + 0.3 * rectum.mean(0)
    tissues += [
        (pubic_bone, 600),
        (rectum, 40),
        (rectal_lumen, float(rng.choice([-800, -300, 60]))),
        (bladder, rng.normal(12, 3)),
    ]
    noise = 22 * ndimage.gaussian_filter(rng.normal(size=grid.data.shape), 0.6)
    image = _render_tissues(grid, -1000, tissues) + noise
    return Phantom(grid.with_data(image.round().astype(np.int16)), {"bladder": bladder})


def make_echocardiogram(seed: int) -> Phantom:
    """Return the short-axis view for `seed`: a speckled heart wall that fades where it parallels the beam."""
    rng = np.random.default_rng([2, seed])
    grid = Scan.from_array(np.zeros((192, 192)), 0.7, name=f"synthetic-echo-{seed:02}")
    centre = np.array([76, 67]) + rng.normal(0, 3, 2)
    semi_axes = rng.uniform(17, 23) * rng.uniform(0.9, 1.1, 2)
    inner_wall = _make_blob(centre, semi_axes, 0.04, rng)
    thickness = rng.uniform(8, 11) + 0.05 * (inner_wall - centre) @ rng.normal(size=(2, 1))
    outer_wall = inner_wall + curves.compute_normals(inner_wall) * thickness
    papillary_muscles = [
        (_make_blob(centre + semi_axes * (0.5, offset), np.array([3.5, 3]), 0.1, rng), 0.4)
        for offset in (-0.55, 0.55)
    ]
    echo = _render_tissues(grid, 0.2, [(outer_wall, 0.6), (inner_wall, 0.07), *papillary_muscles])
    y, x = np.indices(echo.shape) * 0.7
    lateral_fraction = (x - centre[1]) ** 2 / ((x - centre[1]) ** 2 + (y - centre[0]) ** 2 + 1)
    echo = 0.12 + (echo - 0.12) * (1 - rng.uniform(0.3, 0.6) * lateral_fraction**2)
    speckle = np.hypot(*ndimage.gaussian_filter(rng.normal(size=(2, *echo.shape)), (0, 0.7, 1.4)))
    in_sector = (np.abs(np.arctan2(x - 67, y + 4)) < 0.75) & (np.hypot(x - 67, y) < 130)
    image = 255 * in_sector * np.clip(echo * speckle / speckle.mean(), 0, 1) ** 0.7
    outlines = {"outer wall": outer_wall, "inner wall": inner_wall}
    return Phantom(grid.with_data(image.astype(np.uint8)), outlines)


def neck(seed: int) -> tuple[Scan, Scan]:
    """Return the MR slice for `seed`, and its labels: a ring-shaped windpipe wall and two similar glands."""
    rng = np.random.default_rng([4, seed])
    grid = Scan.from_array(np.zeros((128, 144)), 1.0, name=f"synthetic-neck-{seed:02}")
    centre = np.array([48, 72]) + rng.normal(0, 3, 2)
    airway = _make_blob(centre, rng.uniform(9, 12, 2), 0.04, rng)
    wall = airway + curves.compute_normals(airway) * rng.uniform(4, 5.5)

    def make_gland(sign: int) -> Array:
        gland_centre = centre + np.array([rng.normal(12, 3), sign * rng.uniform(32, 36)])
        return _make_blob(gland_centre, rng.uniform([14, 8], [19, 12]), 0.12, rng)

    right_gland = make_gland(-1)
    left_gland = make_gland(1)
    body = _make_blob(np.array([64, 72]), np.array([54, 62]), 0.01, rng)
    spine = _make_blob(centre + np.array([42, 0]), np.array([13, 16]), 0.06, rng)
    gland_intensity = rng.uniform(135, 165)
    tissues = [
        (body, 80),
        (spine, 190),
        (right_gland, gland_intensity),
        (left_gland, gland_intensity),
        (wall, 150),
        (airway, 10),
    ]
    image = _render_tissues(grid, 5, tissues)
    noisy_image = (image + rng.normal(0, 12, image.shape)).clip(0, 255).astype(np.uint8)
    labels = np.zeros(grid.data.shape, np.uint8)
    for outline, value in ((wall, 1), (airway, 0), (right_gland, 2), (left_gland, 3)):
        labels[curves.fill(outline, grid)] = value
    return grid.with_data(noisy_image), grid.with_data(labels)


def make_nuclei(seed: int) -> tuple[Scan, Scan]:
    """Return a fluorescence image of nuclei for `seed`, many of which touch, and a label value for each."""
    rng = np.random.default_rng([5, seed])
    grid = Scan.from_array(np.zeros((176, 208)), 0.0005, name=f"synthetic-nuclei-{seed:02}")
    centres: list[Array] = [rng.uniform([0, 0], grid.data.shape)]
    for _ in range(rng.integers(45, 70)):
        angle = rng.uniform(0, 2 * np.pi)
        neighbour = centres[rng.integers(len(centres))] + rng.uniform(16, 19) * np.array(
            [np.cos(angle), np.sin(angle)]
        )
        centre = neighbour if rng.random() < 0.7 else rng.uniform([0, 0], grid.data.shape)
        is_inside = ((centre > 0) & (centre < grid.data.shape)).all()
        if is_inside and np.linalg.norm(np.array(centres) - centre, axis=1).min() > 15.9:
            centres.append(centre)
    # Each pixel's distance from each centre, in units of that nucleus's ellipse.
    offsets = np.moveaxis(np.indices(grid.data.shape), 0, -1)[:, :, None] - centres
    transforms = (np.eye(2) + rng.normal(0, 0.11, (len(centres), 2, 2))) / 10.5
    distances = np.linalg.norm(np.einsum("rcni,nij->rcnj", offsets, transforms), axis=-1)
    labels = np.where(distances.min(-1) < 1, distances.argmin(-1) + 1, 0).astype(np.uint8)
    brightness = np.r_[0, rng.uniform(110, 190, len(centres))][labels] * (1 - 0.4 * distances.min(-1) ** 3)
    chromatin = 1 + 0.6 * ndimage.gaussian_filter(rng.normal(size=labels.shape), 1.5)
    image = 15 + ndimage.gaussian_filter(brightness * chromatin, 1) + rng.normal(0, 5, labels.shape)
    return grid.with_data(image.clip(0, 255).astype(np.uint8)), grid.with_data(labels)


def make_rough_outline(contour: Array, seed: int) -> Array:
    """Return an octagon that simulates a rough outline of `contour` (points, 2), perturbed by `seed`."""
    rng = np.random.default_rng([3, seed])
    radius = curves.compute_radius(contour)
    centre = curves.compute_centroid(contour)
    start_offset = rng.uniform(0, curves.compute_perimeter(contour))
    vertices = curves.resample(contour, 8, start_offset) - centre
    vertices *= 1.02 * np.exp(rng.normal(0, 0.095, 2))
    translation = rng.normal(0, 0.115, 2)
    jitter = rng.normal(0, 0.05, (8, 2))
    return curves.untangle(centre + vertices + radius * (translation + jitter))


def _make_blob(centre: Array, semi_axes: Array, amplitude: float, rng: np.random.Generator) -> Array:
    """Return an ellipse (96, 2) whose radius is perturbed by harmonics of relative `amplitude`."""
    angles = np.linspace(0, 2 * np.pi, 96, endpoint=False)
    radii = 1 + sum(
        rng.normal(0, 2 * amplitude / harmonic) * np.cos(harmonic * angles + rng.uniform(0, 7))
        for harmonic in (2, 3, 4)
    )
    return centre + semi_axes * (radii * np.array([np.cos(angles), np.sin(angles)])).T


def _render_tissues(grid: Scan, background: float, tissues: list[tuple[Array, float]]) -> Array:
    """Return a slightly blurred image with each (outline, intensity) of `tissues` filled, in order."""
    image = np.full(grid.data.shape, float(background))
    for outline, intensity in tissues:
        image[curves.fill(outline, grid)] = intensity
    return ndimage.gaussian_filter(image, 0.8)
