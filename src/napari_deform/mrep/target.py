"""The targets of an m-rep fit: boundary points with normals, and the fields and masks they come from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage.measure import marching_cubes

from napari_deform.geometry import meshes
from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.masks import find_largest_component, smooth_mask
from napari_deform.geometry.sampling import coarsen_scan
from napari_deform.geometry.scan import Array, Scan

MAX_TARGET_POINTS = 6000
CREVICE_SIGMA = 0.07  # radii, of the Gaussian that fills crevices
SAMPLES_PER_RADIUS = 30  # a finer mask is downsampled
MIN_ANISOTROPY = 1.6  # slice thickness over pixel size, for slices to be interpolated by distance
END_TAPER = 1.3  # inradii of an end slice, by which the object narrows per slice beyond it
MIN_TRUNCATED_FRACTION = 0.1  # of the largest section. A smaller one on the scan's edge is a natural end


@dataclass(frozen=True, eq=False)
class TargetSurface:
    """Weighted boundary points in mm, with their outward normals."""

    points: Array  # (points, 3), in random order, so that any prefix is an unbiased sample
    normals: Array  # (points, 3)
    weights: Array  # (points,)

    @classmethod
    def from_points(cls, points: Array, normals: Array, weights: Array | float = 1.0) -> TargetSurface:
        """Return a shuffled sample of `points` with their `normals` and `weights`. The seed is fixed."""
        order = np.random.default_rng(0).permutation(len(points))[:MAX_TARGET_POINTS]
        return cls(points[order], normals[order], np.broadcast_to(weights, len(points))[order])

    @classmethod
    def from_field(cls, field: Scan) -> TargetSurface:
        """Return the 0.5 isosurface of `field`, which is higher inside the object."""
        vertices, _, index_normals, _ = marching_cubes(field.data, 0.5)
        points = field.to_mm(vertices.astype(float))
        normals = normalize_vectors(index_normals @ field.inverse_affine[:3, :3])
        return cls.from_points(points, normals)


def compute_mask_radius(mask: Scan) -> float:
    """Return the radius in mm of the ball with the volume of `mask`."""
    return float(meshes.compute_ball_radius(np.count_nonzero(mask.data) * np.linalg.det(mask.affine)))


def as_field(mask: Scan) -> Scan:
    """Return a smooth field that is 0.5 on the boundary of `mask`, and higher inside."""
    radius = compute_mask_radius(mask)
    spacing = radius / SAMPLES_PER_RADIUS
    padding = int(np.ceil(spacing / mask.spacing.min()))
    grid = coarsen_scan(mask.pad(padding), spacing).pad(2)
    if np.allclose(grid.spacing, mask.spacing):
        values = smooth_mask(grid.data > 0.5, 0.6)
    else:
        values = ndimage.gaussian_filter(grid.data, 0.5)
    # Narrow crevices are filled, because a boundary that followed them would develop spikes.
    local_mean = ndimage.gaussian_filter(grid.data, CREVICE_SIGMA * radius / grid.spacing, truncate=2)
    values = np.where((values < 0.5) & (local_mean > 0.55), local_mean, values)
    return grid.with_data(_remove_staircase(values, grid.spacing))


def _remove_staircase(values: Array, spacing: Array) -> Array:
    """Return `values` as scaled in-slice signed distances if the slices are thick, or else unchanged.

    Between thick slices, a jump from 0 to 1 interpolates to terraces, whereas distances give slopes.
    """
    axis = int(spacing.argmax())
    pixel_spacing = np.delete(spacing, axis)
    if spacing[axis] < MIN_ANISOTROPY * pixel_spacing.max():
        return values
    slices = np.moveaxis(values, axis, 0)
    occupied_indices = np.flatnonzero((slices > 0.5).any((1, 2)))
    distances = np.zeros(slices.shape, np.float32)
    for index in occupied_indices:
        distances[index] = compute_signed_distance(slices[index], pixel_spacing)
    # Taper the object so that it closes like a dome before the first empty slice.
    for index in np.setdiff1d(range(len(slices)), occupied_indices):
        slice_offsets = np.abs(occupied_indices - index)
        end_distances = distances[occupied_indices[slice_offsets.argmin()]]
        distances[index] = end_distances - END_TAPER * end_distances.max() * slice_offsets.min()
    return np.moveaxis(0.5 + distances / (2 * np.abs(distances).max()), 0, axis)


def compute_signed_distance(values: Array, spacing: Array) -> Array:
    """Return the distance to the 0.5 level of the 2D `values`, positive inside. `spacing` (2,) is in mm."""
    inside = np.pad(values > 0.5, 1)
    inner_distances = ndimage.distance_transform_edt(inside, spacing)[1:-1, 1:-1]
    outer_distances = ndimage.distance_transform_edt(~inside, spacing)[1:-1, 1:-1]
    half_pixel = spacing.mean() / 2
    distances = np.where(inner_distances > 0, inner_distances - half_pixel, half_pixel - outer_distances)
    # Next to the boundary, the values locate it with sub-pixel accuracy.
    is_adjacent = inner_distances + outer_distances <= spacing.max()
    return np.where(is_adjacent, 1.5 * spacing.mean() * (values - 0.5), distances)


def extrapolate_mask(mask: Scan, edges: Sequence[tuple[int, int]]) -> Scan:
    """Return `mask` extended beyond `edges` of its grid, each an axis and a direction of 1 or -1.

    The object continues to narrow at its rate before the edge, plus a quadratic term that closes it.
    """
    for axis, direction in edges:
        slices = np.moveaxis(mask.data, axis, 0)[::direction]
        added_slices = _extrapolate_slices(slices, np.delete(mask.spacing, axis), mask.spacing[axis])
        affine = mask.affine.copy()
        prepended_count = len(added_slices) if direction < 0 else 0
        affine[:, 3] -= prepended_count * affine[:, axis]
        data = np.moveaxis(np.concatenate([slices, added_slices])[::direction], 0, axis)
        mask = Scan(data, affine, mask.name, mask.unit)
    return mask


def _extrapolate_slices(slices: Array, pixel_spacing: Array, slice_spacing: float) -> Array:
    """Return the non-empty slices that follow the last of `slices`."""
    depths = compute_signed_distance(slices[-1].astype(float), pixel_spacing)
    inradius = depths.max()
    lookback = min(len(slices) - 1, int(np.ceil(0.5 * inradius / slice_spacing)))
    radii = np.sqrt(slices[[-1 - lookback, -1]].sum((1, 2)) * pixel_spacing.prod() / np.pi)
    slope = max(radii[0] - radii[1], 0) / (max(lookback, 1) * slice_spacing)
    heights = slice_spacing * np.arange(1, 1 + 1.5 * inradius / slice_spacing)[:, None, None]
    added_slices = depths > slope * heights + heights**2 / (2 * inradius)
    return added_slices[added_slices.any((1, 2))]


def find_truncated_edges(mask: Array) -> list[tuple[int, int]]:
    """Return the edges of the array `mask` that truncate the object, each as an axis and a direction."""
    edges = []
    for axis in range(mask.ndim):
        areas = np.count_nonzero(mask, tuple(np.delete(range(mask.ndim), axis)))
        is_large = (areas > MIN_TRUNCATED_FRACTION * areas.max()) & (len(areas) > 2)
        edges += [(axis, direction) for direction, index in ((-1, 0), (1, -1)) if is_large[index]]
    return edges


def keep_largest_component(field: Scan) -> Scan:
    """Return the mask or field `field` with only its largest component, or `field` itself if it has one."""
    component, fraction = find_largest_component(field.data > 0.5)
    if fraction == 1:
        return field
    return field.with_data(field.data * (component | (field.data <= 0.5)))


def dilate_to_field(mask: Scan, distance: float) -> Scan:
    """Return the field of `mask` dilated by `distance` mm."""
    grid = mask.pad(int(np.ceil(distance / mask.spacing.min())) + 2)
    outer_distances = ndimage.distance_transform_edt(grid.data == 0, grid.spacing) - mask.spacing.min() / 2
    return grid.with_data(0.5 + (distance - outer_distances) / (4 * distance))
