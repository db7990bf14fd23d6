"""A cloud of perturbed shapes around one fit, which shows whether any of them scores as well."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.fits import Fit
from napari_deform.deformation.boundary_energy import BoundaryEnergy
from napari_deform.deformation.pins import NORMAL_WEIGHT
from napari_deform.deformation.segmenter import Segmenter
from napari_deform.geometry.scan import Array, Scan
from napari_deform.model.orientations import Orientation
from napari_deform.networks.unet.inference import Predictor

SHAPE_COUNT = 96
BATCH_SIZE = 8
# The representatives of a cloud that score as well as the fit, and that score worse.
COMPETITIVE_COUNT = 4
WORSE_COUNT = 12
# Each shape has one Gaussian bump. These are in units of `BoundaryEnergy.scale`.
BUMP_HEIGHT_RANGE = (0.04, 0.35)
BUMP_WIDTH_RANGE = (0.25, 1.2)
MAX_SIZE_RADII = 1.7  # limits that unit for heights, as a tiny object's scale far exceeds its radius
# A shape nearer than both of these is the same as the fit.
SAME_SHAPE_DISTANCE = 0.1
SAME_SHAPE_PIXELS = 1.5
MAX_EQUAL_EXCESS = 1  # a squared offset of one standard deviation
MEDIAN_EXCESS = 8  # that of a usual cloud, to which an energy of arbitrary scale is normalised


@dataclass(frozen=True, eq=False)
class FitCloud:
    """Perturbed copies of `fit`.

    Attributes
    ----------
    offsets : (shapes, points) ndarray
        Along the normals of `boundary`, in mm.
    excess_energies : (shapes,) ndarray
        Each shape's energy minus the fit's, as a mean over the part that has moved.
    tolerance : float
        The distance in mm up to which a shape counts as the fit itself.
    """

    fit: Fit
    boundary: BoundaryEnergy
    offsets: Array
    excess_energies: Array
    tolerance: float

    @cached_property
    def shapes(self) -> Array:
        """The points (shapes, points, dims), in mm."""
        return self.boundary.points + self.offsets[..., None] * self.boundary.normals

    @cached_property
    def distances(self) -> Array:
        """Each shape's largest distance from the fit, in mm."""
        return np.abs(self.offsets).max(1)

    @property
    def is_competitive(self) -> Array:
        """For each shape, whether it scores as well as the fit, or better."""
        return self.excess_energies <= MAX_EQUAL_EXCESS

    def find_alternative(self) -> int | None:
        """Return the index of the farthest competitive shape, or None if the fit is a clear minimum."""
        distances = self.distances * self.is_competitive
        return int(distances.argmax()) if distances.max() > self.tolerance else None

    def find_best(self) -> int | None:
        """Return the index of the best shape beyond `tolerance`, or None if none there beats the fit."""
        excess_energies = self.excess_energies * (self.distances > self.tolerance)
        return int(excess_energies.argmin()) if excess_energies.min() < 0 else None

    def find_competitor(self) -> int | None:
        """Return the index of the shape to show first: `find_best`, or else `find_alternative`."""
        best_index = self.find_best()
        return self.find_alternative() if best_index is None else best_index

    @cached_property
    def representatives(self) -> list[int]:
        """The indices of a few dissimilar shapes, as all would hide the image. The best come last.

        They include `find_best` and `find_alternative`.
        """
        selected = {index for index in (self.find_best(), self.find_alternative()) if index is not None}
        differences = cdist(self.offsets, self.offsets, "chebyshev")
        for is_candidate, count in (
            (self.is_competitive & (self.distances > self.tolerance), COMPETITIVE_COUNT),
            (~self.is_competitive, WORSE_COUNT),
        ):
            for _ in range(count):
                # Each shape's distance from the fit and from those selected so far.
                novelty = np.vstack([self.distances, differences[list(selected)]]).min(0) * is_candidate
                if novelty.any():
                    selected.add(int(novelty.argmax()))
        return sorted(selected, key=lambda index: -self.excess_energies[index])

    def get_peak(self, index: int) -> Array:
        """Return the point in mm at which the shape `index` is farthest from the fit."""
        return self.shapes[index, np.abs(self.offsets[index]).argmax()]

    def interpolate_offsets(self, index: int) -> Array:
        """Return the offsets of the shape `index` at the fit's own points, of which there may be more."""
        distances, nearest = KDTree(self.boundary.points).query(self.fit.shape.points, 3)
        weights = 1 / (distances + 1e-9 * self.boundary.scale) ** 2
        return np.average(self.offsets[index][nearest], 1, weights)


def make_fit_cloud(
    segmenter: Segmenter,
    scan: Scan,
    fit: Fit,
    orientation: Orientation | None = None,
    progress: Progress = NO_PROGRESS,
) -> FitCloud:
    """Return a cloud around `fit` on `scan`, scored by the energy of `segmenter`. It needs no reference.

    `orientation` is that of a 2D `scan`, if it differs from that in training.
    """
    boundary = _make_boundary_energy(segmenter, scan, fit, orientation)
    uncertainty = fit.uncertainty[KDTree(fit.shape.points).query(boundary.points)[1]]
    grid = fit.shape.get_grid(scan)
    size = min(boundary.scale, MAX_SIZE_RADII * fit.shape.radius)
    bumps = _sample_bumps(boundary, uncertainty, np.random.default_rng(0))
    offsets = _clip_to_grid(size * bumps, boundary, grid)
    fit_energies = boundary.compute(np.zeros((1, len(boundary.points))))
    energies = []
    for start in range(0, SHAPE_COUNT, BATCH_SIZE):
        progress.report(start / SHAPE_COUNT)
        energies.append(boundary.compute(offsets[start : start + BATCH_SIZE]))
    excess_energies = np.average(np.vstack(energies) - fit_energies, 1, offsets**2)
    if not boundary.is_standardized:
        excess_energies *= MEDIAN_EXCESS / (np.median(np.abs(excess_energies)) or 1)
    tolerance = max(SAME_SHAPE_DISTANCE * size, SAME_SHAPE_PIXELS * grid.spacing.min())
    return FitCloud(fit, boundary, offsets, excess_energies, float(tolerance))


def _make_boundary_energy(
    segmenter: Segmenter, scan: Scan, fit: Fit, orientation: Orientation | None
) -> BoundaryEnergy:
    if orientation is None:
        return segmenter.make_boundary_energy(Predictor(scan), fit)
    normalized_scan = orientation.normalize_scan(scan)
    normalized_fit = orientation.invert().restore_fit(fit, scan, normalized_scan)
    boundary = segmenter.make_boundary_energy(Predictor(normalized_scan), normalized_fit)
    # An offset along the outward normal means the same in every orientation.
    points = orientation.restore_points(boundary.points, normalized_scan, scan)
    tips = orientation.restore_points(boundary.points + boundary.normals, normalized_scan, scan)
    return replace(boundary, points=points, normals=tips - points)


def _sample_bumps(boundary: BoundaryEnergy, uncertainty: Array, rng: np.random.Generator) -> Array:
    """Return offsets (`SHAPE_COUNT`, points) for a size of 1. Most are where `uncertainty` is high."""
    weights = np.square(uncertainty) if uncertainty.any() else np.ones(len(uncertainty))
    centres = rng.choice(len(weights), SHAPE_COUNT, p=weights / weights.sum())
    heights = rng.uniform(*BUMP_HEIGHT_RANGE, (SHAPE_COUNT, 1)) * rng.choice([-1, 1], (SHAPE_COUNT, 1))
    widths = np.geomspace(*BUMP_WIDTH_RANGE, SHAPE_COUNT)[:, None]
    features = np.hstack([boundary.points / boundary.scale, NORMAL_WEIGHT * boundary.normals])
    return heights * np.exp(-((cdist(features[centres], features) / widths) ** 2))


def _clip_to_grid(offsets: Array, boundary: BoundaryEnergy, grid: Scan) -> Array:
    """Return `offsets` without their parts beyond `grid`, where there is no image to score."""
    moved_points = boundary.points + offsets[..., None] * boundary.normals
    displacements = grid.clip_points(moved_points, 0.5) - grid.clip_points(boundary.points, 0.5)
    return (displacements * boundary.normals).sum(-1)
