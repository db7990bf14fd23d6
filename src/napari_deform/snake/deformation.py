"""Deformation of single contours by the learned likelihood, and their assembly into a fit."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.fits import Fit
from napari_deform.data.structures import Structure
from napari_deform.deformation.posterior import (
    CONFIDENCE_TOLERANCE,
    MIN_OFFSET_STD,
    DeformationResult,
    Likelihood,
    compute_offset_moments,
    deform_shape,
    estimate_boundary_uncertainty,
)
from napari_deform.deformation.prior import Prior
from napari_deform.geometry import curves, polygons
from napari_deform.geometry.scan import Array
from napari_deform.geometry.topology import Topology
from napari_deform.networks.boundary.profiles import BIN_OFFSETS
from napari_deform.snake.shape import Contours
from napari_deform.snake.topologies import CONTOUR_TOPOLOGY, POINT_SPACING, make_free_topology

UPSAMPLING_MATRIX = curves.get_spline_matrix(CONTOUR_TOPOLOGY.point_count, 2 * CONTOUR_TOPOLOGY.point_count)
# For contours with no prior: a point's expected displacement in one pass, in profile scales.
# It is small, so that a point stays on its own side of a thin wall.
DISPLACEMENT_STD = 0.15
# For contours with no prior: the width of the Gaussian that smooths the displacements, in points.
SMOOTHING_SIGMA = 1.0
# A pass covers only a part of the distance to the boundary, so a single one is extrapolated by this factor.
SINGLE_PASS_GAIN = 1.6


def deform_with_prior(
    likelihood: Likelihood,
    prior: Prior,
    start: Array,
    start_std: float | None,
    pass_count: int,
    stop_early: bool = False,
    progress: Progress = NO_PROGRESS,
) -> DeformationResult:
    """Return `start` deformed under `likelihood` and `prior`, and upsampled to twice as many points.

    `start` (points, 2) has the corresponding points of `CONTOUR_TOPOLOGY`, in mm. See `deform_shape` for
    `start_std`, `pass_count` and `stop_early`.
    """
    deformation = deform_shape(
        likelihood,
        prior,
        CONTOUR_TOPOLOGY,
        start,
        start_std=start_std,
        pass_count=pass_count,
        stop_early=stop_early,
        progress=progress,
    )
    contour = curves.untangle(UPSAMPLING_MATRIX @ deformation.points)
    nearest = np.square(contour[:, None] - deformation.points).sum(-1).argmin(1)
    return replace(deformation, points=contour, uncertainty=deformation.uncertainty[nearest])


def deform_without_prior(
    likelihood: Callable[[Topology, Array], Array],
    ring: Array,
    profile_scale: float,
    pass_count: int,
    progress: Progress = NO_PROGRESS,
) -> DeformationResult:
    """Return `ring` (points, 2) after `pass_count` passes of `likelihood`, at `profile_scale` mm.

    Only the displacements are smoothed, never the contour, so the contour keeps all of its detail.
    """
    topology = make_free_topology(ring, profile_scale)
    point_count = topology.point_count
    point_indices = np.arange(point_count)
    # A rough outline has long edges.
    if curves.compute_edge_lengths(ring).max() > 2 * POINT_SPACING * profile_scale:
        ring = curves.resample(ring, point_count)
    for pass_index in range(pass_count):
        points = curves.resample(ring, point_count)
        probabilities = likelihood(topology, points[None])[0].astype(float) + 1e-12
        offsets = _estimate_offsets(probabilities) * (SINGLE_PASS_GAIN if pass_count == 1 else 1)
        lengths = curves.compute_edge_lengths(ring)
        # The position of each vertex of `ring`, as a fractional index into `points`.
        positions = (lengths.cumsum() - lengths) * point_count / lengths.sum()
        displacements = profile_scale * offsets[:, None] * topology.compute_normals(points)
        ring = ring + np.column_stack(
            [np.interp(positions, point_indices, values, period=point_count) for values in displacements.T]
        )
        progress.report((pass_index + 1) / pass_count, ring)
    tolerance = CONFIDENCE_TOLERANCE * max(1, float(curves.compute_radius(ring)) / profile_scale)
    uncertainty, confidence = estimate_boundary_uncertainty(probabilities, offsets, tolerance)
    vertex_uncertainty = profile_scale * uncertainty[positions.astype(int) % point_count]
    converged = bool(np.abs(offsets).mean() < MIN_OFFSET_STD)
    return DeformationResult(ring, vertex_uncertainty, confidence, converged)


def _estimate_offsets(probabilities: Array) -> Array:
    """Return each point's smoothed offset along its normal, in profile scales."""
    displacement_prior = np.exp(-0.5 * (BIN_OFFSETS / DISPLACEMENT_STD) ** 2)
    mean, precision = compute_offset_moments(probabilities * displacement_prior)
    weights = probabilities.sum(1) * precision
    weighted_offsets, total_weights = ndimage.gaussian_filter1d(
        [weights * mean, weights], SMOOTHING_SIGMA, mode="wrap"
    )
    return weighted_offsets / (total_weights + DISPLACEMENT_STD**-2)


def assemble_fit(structure: Structure, start: Contours, deformations: Sequence[DeformationResult]) -> Fit:
    """Return a fit of `structure` in which `deformations` replace the rings of `start`, in order.

    Intersections between the deformed rings are resolved.
    """
    rings = iter(deformation.points for deformation in deformations)
    pieces = [tuple(next(rings) for _ in piece) for piece in start.pieces]
    uncertainty = np.concatenate([deformation.uncertainty for deformation in deformations])
    point_counts = [len(deformation.points) for deformation in deformations]
    confidences = [deformation.confidence for deformation in deformations]
    confidence = float(np.average(confidences, weights=point_counts))
    shape = replace(start, pieces=tuple(pieces))
    if len(deformations) > 1 or curves.is_self_intersecting(shape.points) or shape.area <= 0:
        valid_pieces = polygons.as_pieces(polygons.as_geometry(pieces), 1e-4 * start.radius**2)
        deformed_points = shape.points
        shape = replace(start, pieces=tuple(valid_pieces) or start.pieces)
        uncertainty = uncertainty[KDTree(deformed_points).query(shape.points)[1]]
    converged = all(deformation.converged for deformation in deformations)
    return Fit(structure, shape, uncertainty, confidence, converged)
