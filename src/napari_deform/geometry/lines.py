"""Open plane curves, as arrays (..., points, 2) from one end to the other."""

import numpy as np
import shapely

from napari_deform.core.errors import DeformError
from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.scan import Array, Scan


def compute_length(line: Array) -> Array:
    """Return the arc length of `line`."""
    return np.linalg.norm(np.diff(line, axis=-2), axis=-1).sum(-1)


def compute_tangents(line: Array) -> Array:
    """Return the unit tangent at each point of `line`."""
    return normalize_vectors(np.gradient(line, axis=-2))


def compute_normals(line: Array) -> Array:
    """Return the unit normals of `line`, which would point outward on a closed curve with positive area."""
    return compute_tangents(line)[..., ::-1] * (1, -1)


def resample(line: Array, count: int, start_extension: float = 0, end_extension: float = 0) -> Array:
    """Return `count` evenly spaced points on `line` (points, 2).

    The ends are extrapolated by `start_extension` and `end_extension` mm, or trimmed if those are negative.
    """
    arc_lengths = np.concatenate([[0], np.linalg.norm(np.diff(line, axis=0), axis=1).cumsum()])
    tangents = compute_tangents(line)
    sample_lengths = np.linspace(-start_extension, arc_lengths[-1] + end_extension, count)
    points = np.column_stack([np.interp(sample_lengths, arc_lengths, column) for column in line.T])
    start_offsets = np.outer(np.minimum(sample_lengths, 0), tangents[0])
    end_offsets = np.outer(np.maximum(sample_lengths - arc_lengths[-1], 0), tangents[-1])
    return points + start_offsets + end_offsets


def make_ribbon(line: Array, width: float) -> shapely.Geometry:
    """Return the strip of `width` mm along `line`, on the side opposite to its normals."""
    inner_line = line - width * compute_normals(line)
    quads = np.stack([line[:-1], line[1:], inner_line[1:], inner_line[:-1]], 1)
    return shapely.union_all(shapely.convex_hull(shapely.multipoints(quads)))


def fill_box(line: Array, image_2d: Scan) -> tuple[tuple[slice, ...], Array]:
    """Return the bounding box of `line` in `image_2d`, and a mask of the pixels that the line crosses."""
    box = image_2d.get_box_around(line)
    origin = [axis_slice.start for axis_slice in box]
    points = resample(line, 2 + int(2 * compute_length(line) / image_2d.spacing.min()))
    pixels = image_2d.to_index(points[image_2d.contains_points(points)]).round().astype(int) - origin
    mask = np.zeros([axis_slice.stop - axis_slice.start for axis_slice in box], bool)
    mask[tuple(pixels.clip(0, np.subtract(mask.shape, 1)).T)] = True
    return box, mask


def validate_line(line: Array, image_2d: Scan) -> Array:
    """Return `line`. Raise `DeformError` if it is too short or lies outside `image_2d`."""
    if compute_length(line) < 2 * image_2d.spacing.min():
        raise DeformError("the line is shorter than two pixels")
    if not image_2d.contains_points(resample(line, 32)).any():
        raise DeformError("the line lies off the image")
    return line
