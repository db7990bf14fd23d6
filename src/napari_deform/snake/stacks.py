"""Propagation of an edit on one slice to the contours on nearby slices."""

from collections.abc import Sequence

import numpy as np
import shapely

from napari_deform.data.fits import Fit
from napari_deform.deformation.pins import interpolate_errors
from napari_deform.geometry import polygons
from napari_deform.geometry.scan import Array, Scan
from napari_deform.snake.shape import Contours

CORRELATION_LENGTH = 0.3  # radii
TARGET_SAMPLE_COUNT = 80  # points of the edited contours
# Radii. A larger edit is a separate piece, and carries no information about a neighbour's boundary.
MAX_EDIT_DISTANCE = 0.5
FRAME_DISTANCE = 0.15  # radii between consecutive frames
MIN_SHIFT = 0.1  # pixels. A contour that would move less is unchanged


def propagate_edits(
    fits: Sequence[Fit], before: Sequence[Fit], after: Sequence[Fit], scan: Scan, tolerance: float = 0
) -> list[Fit]:
    """Return `fits` adjusted for the edit from `before` to `after`, which are on one plane of `scan`.

    Fits that have their own corrections are unchanged. Differences below `tolerance` pixels are ignored.
    """
    old_shapes = [fit.shape for fit in before if isinstance(fit.shape, Contours)]
    new_shapes = [fit.shape for fit in after if isinstance(fit.shape, Contours)]
    if not old_shapes or not new_shapes or scan.data.ndim == 2:
        return list(fits)
    edited_plane = old_shapes[0].plane
    radius = max(shape.radius for shape in old_shapes)
    stride = max(1, sum(len(shape.points) for shape in old_shapes) // TARGET_SAMPLE_COUNT)
    old_points = np.concatenate([shape.points for shape in old_shapes])[::stride]
    old_normals = np.concatenate([shape.normals for shape in old_shapes])[::stride]
    old_uncertainty = np.concatenate([fit.uncertainty for fit in before])[::stride]
    sample_count = len(old_points)
    errors = _compute_signed_distances(old_points, new_shapes)
    errors[np.abs(errors) > MAX_EDIT_DISTANCE * radius] = 0
    errors[np.abs(errors) < tolerance * scan.extract_plane(edited_plane).spacing.max()] = 0
    axis_spacings = (scan.spacing / radius).tolist()
    if scan.has_time_axis:
        axis_spacings.insert(0, FRAME_DISTANCE)

    def adjust_fit(fit: Fit) -> Fit:
        shape = fit.shape
        if fit.corrections or not fit.uncertainty.any() or not isinstance(shape, Contours):
            return fit
        if [index is None for index in shape.plane] != [index is None for index in edited_plane]:
            return fit
        plane_offsets = [
            ((index or 0) - (edited_index or 0)) * spacing
            for index, edited_index, spacing in zip(shape.plane, edited_plane, axis_spacings, strict=True)
        ]
        plane_distance = np.linalg.norm(plane_offsets)
        if not 0 < plane_distance < 3 * CORRELATION_LENGTH:
            return fit
        in_plane_positions = np.vstack([old_points, shape.points]) / radius
        heights = np.repeat([0, plane_distance], [sample_count, len(shape.points)])
        positions = np.column_stack([in_plane_positions, heights])
        normals = np.vstack([old_normals, shape.normals])
        uncertainty = np.concatenate([old_uncertainty, fit.uncertainty])
        interpolated = interpolate_errors(
            positions, normals, uncertainty, np.arange(sample_count), errors, CORRELATION_LENGTH
        )
        shifts = interpolated[sample_count:]
        if np.abs(shifts).max() < MIN_SHIFT * scan.spacing.min():
            return fit
        return fit.with_shape(shape.shift_boundary(shifts))

    return [adjust_fit(fit) for fit in fits]


def _compute_signed_distances(points: Array, shapes: Sequence[Contours]) -> Array:
    """Return the distances from `points` to the boundary of `shapes`, positive inside."""
    geometry = polygons.as_geometry([piece for shape in shapes for piece in shape.pieces])
    signs = 2 * shapely.contains_xy(geometry, *points.T) - 1
    return shapely.distance(geometry.boundary, shapely.points(points)) * signs
