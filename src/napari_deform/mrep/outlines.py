"""Interpolation of outlines on a few slices into a solid, by a variational implicit surface."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy import ndimage
from scipy.interpolate import CubicSpline, RBFInterpolator

from napari_deform.core.errors import DeformError
from napari_deform.data.drawings import Drawing
from napari_deform.geometry import curves
from napari_deform.geometry.masks import find_largest_component
from napari_deform.geometry.scan import Array, Scan

OUTLINE_POINT_BUDGET = 500  # divided among the outlines


def sample_outline_3d(drawing: Drawing, scan: Scan, count: int) -> tuple[Array, Array]:
    """Return `count` evenly spaced points of `drawing` on `scan` in RAS mm, and their in-plane normals."""
    contour = curves.resample(drawing.to_contour(scan), count)
    plane = drawing.plane(scan)
    offset_contour = contour + curves.compute_normals(contour)
    points = scan.to_mm(Drawing.from_contour(contour, scan, plane).vertices)
    offset_points = scan.to_mm(Drawing.from_contour(offset_contour, scan, plane).vertices)
    return points, curves.normalize_vectors(offset_points - points)


def interpolate_outlines(drawings: Sequence[Drawing], scan: Scan) -> Scan:
    """Return a smooth field that is 0.5 on `drawings` and higher inside.

    The drawings must lie on at least two slices of the volume `scan`, in any orientations.
    """
    planes = [drawing.plane(scan) for drawing in drawings]
    if not scan.is_volume or len(set(planes)) < 2:
        raise DeformError("a 3D shape needs outlines on at least two slices of a volume")
    is_parallel = len({tuple(index is None for index in plane) for plane in planes}) == 1
    axis = next(axis for axis, index in enumerate(planes[0]) if index is not None)
    slice_indices = np.array([plane[axis] for plane in planes])
    if is_parallel and len(set(planes)) == len(planes):
        drawings = [*drawings, *_make_intermediate_outlines(drawings, scan, slice_indices, axis)]
    points_per_outline = int(np.clip(OUTLINE_POINT_BUDGET // len(drawings), 10, 48))
    samples = np.array([sample_outline_3d(drawing, scan, points_per_outline) for drawing in drawings])
    points, normals = samples.swapaxes(0, 1)
    radii = np.array([curves.compute_radius(drawing.to_contour(scan)) for drawing in drawings])
    max_radius = radii.max()

    # The implicit function is a signed distance in units of `max_radius`, given just inside and outside.
    offset = 0.04 * max_radius
    inner_points = (points - offset * normals).reshape(-1, 3)
    outer_points = (points + offset * normals).reshape(-1, 3)
    nodes = [inner_points, outer_points]
    node_values = [np.full(len(inner_points), 0.04), np.full(len(outer_points), -0.04)]
    if is_parallel:
        nodes.append(_estimate_poles(points.mean(1), radii, slice_indices, scan, axis))
        node_values.append(np.zeros(2))
    grid, values = _interpolate_on_grid(np.vstack(nodes), np.concatenate(node_values), max_radius)
    if values.max() <= 0:
        raise DeformError("the outlines enclose almost nothing")

    # Keep only the largest component, and those that contain an outline.
    component_labels, _ = ndimage.label(values > 0, np.ones((3, 3, 3)))
    seed_voxels = grid.to_index((points - 3 * offset * normals).reshape(-1, 3)).round().astype(int)
    seed_labels = component_labels[tuple(seed_voxels.T)]
    largest_component, _ = find_largest_component(values > 0)
    is_object = np.isin(component_labels, seed_labels[seed_labels > 0]) | largest_component
    values = np.where(is_object, values, -np.abs(values))
    return grid.with_data(0.5 + values.clip(-0.5, 0.5)).pad(1)


def _interpolate_on_grid(nodes: Array, node_values: Array, radius: float) -> tuple[Scan, Array]:
    """Return a grid of about 40,000 voxels around `nodes`, and the cubic RBF interpolant on it."""
    centre = nodes.mean(0)
    interpolator = RBFInterpolator(
        (nodes - centre) / radius, node_values, kernel="cubic", degree=1, smoothing=1e-5
    )
    spacing = np.cbrt(np.prod(np.ptp(nodes, axis=0) + 0.8 * radius) / 40_000)
    grid = Scan.from_bounding_points(nodes, spacing, 0.4 * radius)
    positions = grid.to_mm(np.indices(grid.data.shape).reshape(3, -1).T)
    return grid, interpolator((positions - centre) / radius).reshape(grid.data.shape)


def _make_intermediate_outlines(
    drawings: Sequence[Drawing], scan: Scan, slice_indices: Array, axis: int
) -> list[Drawing]:
    """Return outlines midway between slices whose outlines are so offset that the solid would disconnect."""
    order = np.argsort(slice_indices)
    contours = np.array(
        [curves.resample_with_correspondence(drawings[index].to_contour(scan), 48) for index in order]
    )
    contour_spline = CubicSpline(slice_indices[order], contours)
    centres = curves.compute_centroid(contours)
    outlines = []
    for index, (low, high) in enumerate(pairwise(slice_indices[order].tolist())):
        middle = (low + high) // 2
        contour = curves.untangle(contour_spline(middle))
        shift = np.linalg.norm(centres[index + 1] - centres[index])
        if middle > low and scan.spacing.max() < curves.compute_radius(contour) < 1.5 * shift:
            plane = tuple(middle if other_axis == axis else None for other_axis in range(3))
            outlines.append(Drawing.from_contour(contour, scan, plane))
    return outlines


def _estimate_poles(centres: Array, radii: Array, slice_indices: Array, scan: Scan, axis: int) -> Array:
    """Return the two points (2, 3) in mm that close the ends of a stack of parallel outlines.

    Each lies where the extrapolated section area reaches 0, within one outline spacing of the end.
    """
    poles = []
    for sign in (1, -1):
        # One outline per slice, ordered inward from this end. Distances are in slices.
        heights, outline_indices = np.unique(sign * slice_indices, return_index=True)
        end_index = outline_indices[0]
        squared_radii = radii[outline_indices[:3]] ** 2
        spacing = heights[1] - heights[0]
        roots = np.roots(np.polyfit(heights[0] - heights[:3], squared_radii, len(squared_radii) - 1))
        distance = min((root.real for root in roots if not root.imag and root.real > 0), default=spacing / 2)
        distance = max(min(distance, 0.7 * spacing, radii[end_index] / scan.spacing[axis]), 0.5)
        centre_slope = (centres[end_index] - centres[outline_indices[1]]) / spacing
        poles.append(centres[end_index] + distance * (2 * centre_slope - sign * scan.affine[:3, axis]) / 3)
    return np.array(poles)
