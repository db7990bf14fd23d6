"""Keyhole contours: a hole is joined to the ring around it by a channel of zero width."""

from collections.abc import Sequence

import numpy as np
import shapely
from scipy.spatial import KDTree

from napari_deform.geometry.polygons import find_enclosing_rings
from napari_deform.geometry.scan import Array


def join_holes(rings: Sequence[Array]) -> list[Array]:
    """Return the outer rings among the coplanar `rings`, each with its holes joined to it.

    The first two coordinates of a point lie in the plane. A ring at an odd nesting depth is a hole.
    """
    enclosing_rings = find_enclosing_rings([ring[:, :2] for ring in rings])
    outer_rings = {
        index: rings[index] for index, enclosing in enumerate(enclosing_rings) if len(enclosing) % 2 == 0
    }
    holes_by_outer_index: dict[int, list[Array]] = {index: [] for index in outer_rings}
    for index, enclosing in enumerate(enclosing_rings):
        if index not in outer_rings:
            outer_index = next(candidate for candidate in enclosing if candidate in outer_rings)
            holes_by_outer_index[outer_index].append(rings[index])
    return [_insert_holes(outer_rings[index], holes) for index, holes in holes_by_outer_index.items()]


def _insert_holes(outer: Array, holes: Sequence[Array]) -> Array:
    """Return `outer` with a detour around each of `holes`, from the vertex that is nearest to it."""
    if not holes:
        return outer
    tree = KDTree(outer)
    is_outer_counterclockwise = shapely.LinearRing(outer[:, :2]).is_ccw
    paths_by_vertex = [[vertex[None]] for vertex in outer]
    for hole in holes:
        # With opposite directions, the nonzero winding rule agrees with the even-odd rule.
        has_same_direction = shapely.LinearRing(hole[:, :2]).is_ccw == is_outer_counterclockwise
        vertices = hole[::-1] if has_same_direction else hole
        distances, outer_indices = tree.query(vertices)
        start = distances.argmin()
        outer_index = outer_indices[start]
        paths_by_vertex[outer_index] += [vertices[start:], vertices[: start + 1], outer[outer_index, None]]
    return np.vstack([path for paths in paths_by_vertex for path in paths])
