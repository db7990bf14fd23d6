"""Snakes that minimise one of the thesis's energies, from a coarse blur to a fine one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from scipy import ndimage

from napari_deform.core.errors import DeformError, StartNeededError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.drawings import Click
from napari_deform.data.fits import Fit
from napari_deform.deformation.boundary_energy import BoundaryEnergy, make_ring_edges
from napari_deform.deformation.posterior import (
    DeformationResult,
    convert_energies_to_probabilities,
    estimate_boundary_uncertainty,
)
from napari_deform.geometry import curves
from napari_deform.geometry.scan import Array, Plane, Scan
from napari_deform.networks.boundary import profiles
from napari_deform.networks.unet.inference import Predictor
from napari_deform.snake.deformation import assemble_fit
from napari_deform.snake.descent import descend_energy
from napari_deform.snake.energies import POINT_COUNT, BlurredImage, Edge, Energy, get_energy_class
from napari_deform.snake.segmenter import SnakeSegmenter
from napari_deform.snake.shape import Contours

BLUR_FACTORS = (4, 2, 1)  # multiples of the final blur
NO_START_MESSAGE = "draw a rough outline to start from; only the learned energy can find a structure"


def train_energies(
    examples: Sequence[tuple[Scan, Array]], name: str, scale: float, progress: Progress = NO_PROGRESS
) -> tuple[Energy, ...]:
    """Return the energy called `name`, trained at each of `BLUR_FACTORS` times `scale` pixels.

    `examples` are pairs of a 2D image and a contour in mm. Without examples, the result is empty.
    """
    if not scale > 0:
        raise DeformError(f"the blur must be above 0 pixels, got {scale}")
    if not examples:
        return ()
    energies = []
    for index, factor in enumerate(BLUR_FACTORS):
        progress.report(index / len(BLUR_FACTORS))
        untrained = get_energy_class(name)(factor * scale)
        per_example = (untrained.train(*example) for example in examples)
        energies.append(reduce(type(untrained).merge, per_example))
    return tuple(energies)


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassicSnake(SnakeSegmenter):
    """A snake that descends `energies`. If there are none, it uses `Edge` at blurs scaled to the start."""

    energies: tuple[Energy, ...] = ()
    hole_energies: tuple[Energy, ...] = ()  # a hole's edge differs in appearance from the outer edge
    stiffness: float = 1.0
    spline: bool = True

    def fit_shape(self, predictor: Predictor, start: Contours, progress: Progress = NO_PROGRESS) -> Fit:
        image_2d = predictor.scan.extract_plane(start.plane)
        to_contours = partial(Contours.from_contour, plane=start.plane, unit=start.unit)
        deformations = []
        for ring in start.rings:
            is_hole = bool(curves.compute_signed_area(ring) < 0)
            contour = ring[::-1] if is_hole else ring
            ring_progress = progress.subrange(0, 1, to_contours)
            deformations.append(self._deform_contour(image_2d, contour, is_hole, progress=ring_progress))
        return assemble_fit(self.structure, start, deformations)

    def fit_click(
        self, predictor: Predictor, click: Click, plane: Plane, progress: Progress = NO_PROGRESS
    ) -> Fit:
        raise DeformError(NO_START_MESSAGE)

    def find_instances(
        self, predictor: Predictor, plane: Plane | None, progress: Progress = NO_PROGRESS
    ) -> list[Fit]:
        raise StartNeededError(NO_START_MESSAGE)

    def make_boundary_energy(self, predictor: Predictor, fit: Fit) -> BoundaryEnergy:
        image_2d = predictor.scan.extract_plane(fit.plane)
        return BoundaryEnergy.concatenate(
            [self._make_ring_energy(image_2d, ring) for ring in fit.shape.rings]
        )

    def _make_ring_energy(self, image_2d: Scan, ring: Array) -> BoundaryEnergy:
        is_hole = bool(curves.compute_signed_area(ring) < 0)
        points = curves.resample_with_correspondence(ring[::-1] if is_hole else ring, POINT_COUNT)
        normals = -curves.compute_normals(points) if is_hole else curves.compute_normals(points)
        radius = float(curves.compute_radius(points))
        energy = self._select_energies(radius / image_2d.spacing.min(), is_hole)[-1]
        image = BlurredImage(
            image_2d, energy.scale, np.array([points.min(0) - radius, points.max(0) + radius])
        )

        def compute(offsets: Array) -> Array:
            return energy.local(image, points + offsets[..., None] * normals)

        return BoundaryEnergy(
            points, normals, make_ring_edges(POINT_COUNT), radius, compute, is_standardized=False
        )

    def _select_energies(self, radius_pixels: float, is_hole: bool) -> tuple[Energy, ...]:
        trained = self.hole_energies if is_hole else self.energies
        energies = trained or tuple(Edge(factor * max(1, radius_pixels / 40)) for factor in BLUR_FACTORS)
        # A blur close to the object's size erases the object.
        coarse_energies = [energy for energy in energies[:-1] if energy.scale < radius_pixels / 5]
        return (*coarse_energies, energies[-1])

    def _deform_contour(
        self, image_2d: Scan, start: Array, is_hole: bool, progress: Progress
    ) -> DeformationResult:
        radius = float(curves.compute_radius(start))
        energies = self._select_energies(radius / image_2d.spacing.min(), is_hole)
        bounds = np.array([start.min(0) - radius, start.max(0) + radius])
        fractions = np.linspace(0, 1, len(energies) + 1)
        contour = start
        for energy, low, high in zip(energies, fractions, fractions[1:], strict=False):
            image = BlurredImage(image_2d, energy.scale, bounds)
            contour, converged = descend_energy(
                energy, image, contour, self.stiffness, self.spline, progress=progress.subrange(low, high)
            )
        contour = curves.untangle(contour)
        if len(contour) != POINT_COUNT:
            contour = curves.resample_with_correspondence(contour, POINT_COUNT)
        probabilities = _compute_offset_probabilities(energy, image, contour)
        uncertainty, confidence = estimate_boundary_uncertainty(probabilities, np.zeros(POINT_COUNT))
        return DeformationResult(contour, uncertainty * curves.compute_radius(contour), confidence, converged)


def _compute_offset_probabilities(energy: Energy, image: BlurredImage, contour: Array) -> Array:
    """Return the probabilities (points, bins) of the boundary's offset along each normal of `contour`."""
    distances = profiles.BIN_OFFSETS[:, None, None] * curves.compute_radius(contour)
    local_energies = energy.local(image, contour + distances * curves.compute_normals(contour))
    smoothed = ndimage.gaussian_filter1d(local_energies.T, 2, axis=0, mode="wrap")
    return convert_energies_to_probabilities(smoothed)
