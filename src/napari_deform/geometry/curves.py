"""Closed plane curves, as arrays (..., points, 2) with no repeated end point."""

from collections.abc import Sequence

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.spatial.distance import pdist

from napari_deform.core.errors import DeformError
from napari_deform.geometry.kernels import compile_kernel
from napari_deform.geometry.scan import Array, Scan


def normalize_vectors(vectors: Array) -> Array:
    """Return `vectors` (..., dims) scaled to unit length. Zero vectors stay zero."""
    return vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors) + 1e-30)[..., None]


def roll_forward(curve: Array) -> Array:
    """Return the successor of each point of `curve`."""
    return np.concatenate([curve[..., 1:, :], curve[..., :1, :]], -2)


def roll_backward(curve: Array) -> Array:
    """Return the predecessor of each point of `curve`."""
    return np.concatenate([curve[..., -1:, :], curve[..., :-1, :]], -2)


def _compute_triangle_areas(curve: Array) -> Array:
    """Return the signed area of the triangle between the origin and each edge of `curve`."""
    next_points = roll_forward(curve)
    return (curve[..., 0] * next_points[..., 1] - curve[..., 1] * next_points[..., 0]) / 2


def compute_signed_area(curve: Array) -> Array:
    """Return the area inside `curve`. Its sign gives the orientation."""
    return _compute_triangle_areas(curve).sum(-1)


def compute_radius(curve: Array) -> Array:
    """Return the radius of the disc with the same area as `curve`."""
    return np.sqrt(np.abs(compute_signed_area(curve)) / np.pi)


def compute_centroid(curve: Array) -> Array:
    """Return the centroid (..., 2) of the region inside `curve`."""
    areas = _compute_triangle_areas(curve)[..., None]
    return (areas * (curve + roll_forward(curve))).sum(-2) / (3 * areas.sum(-2))


def compute_edge_lengths(curve: Array) -> Array:
    """Return the distance from each point of `curve` to its successor."""
    return np.linalg.norm(roll_forward(curve) - curve, axis=-1)


def compute_perimeter(curve: Array) -> float:
    """Return the length of one `curve` (points, 2)."""
    return float(compute_edge_lengths(curve).sum())


def compute_diameter(curve: Array) -> float:
    """Return the maximum distance between two points of `curve` (points, 2)."""
    return float(pdist(curve).max())


def compute_normals(curve: Array) -> Array:
    """Return the unit normals of `curve`, which point outward if its area is positive."""
    tangents = normalize_vectors(roll_forward(curve) - roll_backward(curve))
    return tangents[..., ::-1] * (1, -1)


def resample(curve: Array, count: int, start_offset: float = 0) -> Array:
    """Return `count` evenly spaced points on `curve` (points, 2), from the arc length `start_offset` mm."""
    arc_lengths = np.concatenate([[0], compute_edge_lengths(curve).cumsum()])
    perimeter = arc_lengths[-1]
    sample_lengths = (start_offset + np.arange(count) * perimeter / count) % perimeter
    columns = [np.interp(sample_lengths, arc_lengths, np.append(column, column[0])) for column in curve.T]
    return np.stack(columns, 1)


def resample_with_correspondence(curve: Array, count: int) -> Array:
    """Return `curve` (points, 2) resampled to `count` points that correspond between different curves.

    The result has positive area, and starts at the topmost point that is directly above the centroid.
    """
    curve = curve if compute_signed_area(curve) > 0 else curve[::-1]
    next_points = roll_forward(curve)
    x_offsets = curve[:, 1] - compute_centroid(curve)[1]
    # The edges that cross the vertical line through the centroid.
    edges = np.flatnonzero((x_offsets > 0) != (np.roll(x_offsets, -1) > 0))
    if not len(edges):
        return resample(curve, count)
    fractions = x_offsets[edges] / (curve - next_points)[edges, 1]
    top = np.argmin(curve[edges, 0] + fractions * (next_points - curve)[edges, 0])
    edge_lengths = compute_edge_lengths(curve)
    start_offset = edge_lengths[: edges[top]].sum() + fractions[top] * edge_lengths[edges[top]]
    return resample(curve, count, start_offset)


def get_spline_matrix(knot_count: int, count: int) -> Array:
    """Return the matrix (`count`, `knot_count`) that maps knots to points on their closed cubic spline."""
    knot_values = np.eye(knot_count)[[*range(knot_count), 0]]
    spline = CubicSpline(np.arange(knot_count + 1), knot_values, bc_type="periodic")
    return spline(np.arange(count) * knot_count / count)


def make_ellipse(centre: Array, first_axis: Array, second_axis: Array, count: int = 64) -> Array:
    """Return `count` points on the ellipse at `centre` with semi-axes `first_axis` and `second_axis`."""
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)[:, None]
    return centre + np.cos(angles) * first_axis + np.sin(angles) * second_axis


@compile_kernel()
def find_first_crossing(curve: Array) -> tuple[int, int, float]:
    """Return the indices of two edges of `curve` that intersect, and the fraction along the first.

    The result is (-1, -1, 0) if no edges intersect.
    """
    count = len(curve)
    for i in range(count - 2):
        first_y = curve[i + 1, 0] - curve[i, 0]
        first_x = curve[i + 1, 1] - curve[i, 1]
        # Adjacent edges are skipped, and the last edge is adjacent to edge 0.
        stop = count - 1 if i == 0 else count
        for j in range(i + 2, stop):
            second_y = curve[(j + 1) % count, 0] - curve[j, 0]
            second_x = curve[(j + 1) % count, 1] - curve[j, 1]
            offset_y = curve[j, 0] - curve[i, 0]
            offset_x = curve[j, 1] - curve[i, 1]
            determinant = first_y * second_x - first_x * second_y
            if determinant != 0 and 0 <= (offset_y * first_x - offset_x * first_y) / determinant < 1:
                fraction = (offset_y * second_x - offset_x * second_y) / determinant
                if 0 <= fraction < 1:
                    return i, j, fraction
    return -1, -1, 0.0


def is_self_intersecting(curve: Array) -> bool:
    """Return whether any two edges of `curve` (points, 2) intersect."""
    return find_first_crossing(np.ascontiguousarray(curve, float))[0] >= 0


def untangle(curve: Array) -> Array:
    """Return `curve` (points, 2) with positive area, without the smaller loop at each self-intersection."""
    while True:
        i, j, fraction = find_first_crossing(np.ascontiguousarray(curve, float))
        if i < 0:
            return curve if compute_signed_area(curve) >= 0 else curve[::-1]
        intersection = [curve[i] + fraction * (curve[i + 1] - curve[i])]
        loops = (
            np.vstack([curve[: i + 1], intersection, curve[j + 1 :]]),
            np.vstack([intersection, curve[i + 1 : j + 1]]),
        )
        curve = max(loops, key=compute_radius)


def fill(curve: Array, image_2d: Scan) -> Array:
    """Return the mask of the pixel centres of `image_2d` that are inside `curve` (points, 2)."""
    mask = np.zeros(image_2d.data.shape[-2:], bool)
    box, inside = fill_box([curve], image_2d)
    mask[box] = inside
    return mask


def fill_box(rings: Sequence[Array], image_2d: Scan) -> tuple[tuple[slice, ...], Array]:
    """Return the bounding box of `rings` in `image_2d`, and their mask in it by the even-odd rule."""
    box = image_2d.get_box_around(np.vstack(rings))
    height, width = (axis_slice.stop - axis_slice.start for axis_slice in box)
    origin = [axis_slice.start for axis_slice in box]
    local_rings = [image_2d.to_index(ring) - origin for ring in rings]
    edge_starts = np.vstack(local_rings)
    edge_ends = np.vstack([roll_forward(ring) for ring in local_rings])

    # Each crossing of a pixel row by an edge toggles the rest of that row.
    all_rows = np.arange(height)[:, None]
    rows, edges = np.nonzero((edge_starts[:, 0] <= all_rows) != (edge_ends[:, 0] <= all_rows))
    starts = edge_starts[edges]
    ends = edge_ends[edges]
    fractions = (rows - starts[:, 0]) / (ends[:, 0] - starts[:, 0])
    columns = starts[:, 1] + fractions * (ends[:, 1] - starts[:, 1])
    toggles = np.zeros((height, width + 1), bool)
    np.logical_xor.at(toggles, (rows, np.ceil(columns).clip(0, width).astype(int)), True)
    return box, np.logical_xor.accumulate(toggles, 1)[:, :-1]


def validate_contour(curve: Array, image_2d: Scan) -> Array:
    """Return `curve` untangled. Raise `DeformError` if it is degenerate or lies outside `image_2d`."""
    curve = np.asarray(curve, float)
    if curve.ndim != 2 or curve.shape[1] != 2 or len(curve) < 3 or not np.isfinite(curve).all():
        raise DeformError("an outline needs at least 3 points, each of 2 finite coordinates")
    curve = untangle(curve)
    # The limit is low, because an exact outline may enclose a single pixel.
    if compute_radius(curve) < image_2d.spacing.min() / 4:
        raise DeformError("the outline encloses almost nothing")
    if not image_2d.contains_points(np.vstack([resample(curve, 32), compute_centroid(curve)])).any():
        raise DeformError("the outline lies off the image")
    return curve
