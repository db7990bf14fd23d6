"""Plane regions with holes.

A ring is a closed curve. A piece is an outer ring, with positive area, followed by the rings of its
holes, with negative area. So `curves.compute_normals` points out of the piece on all of them.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import shapely
from skimage.measure import find_contours

from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_bounding_box, smooth_mask
from napari_deform.geometry.scan import Array, Scan

Piece = tuple[Array, ...]

MIN_TRACED_RADIUS = 0.3  # pixels
MIN_NESTED_FRACTION = 0.9  # of a ring's points that must be inside another ring for it to count as nested


def trace_level(field: Scan, level: float = 0) -> list[Piece]:
    """Return the pieces, in mm, where the 2D `field` exceeds `level`. They close at the image border."""
    is_above = field.data > level
    if not is_above.any():
        return []
    cropped = field.crop(compute_bounding_box(is_above, margin=1))
    # A negative border closes every contour.
    padded = -np.abs(np.pad(cropped.data - level, 1, "edge")) - 1e-9
    padded[1:-1, 1:-1] = cropped.data - level
    contours = find_contours(padded, 0, "high")
    return nest_rings([cropped.to_mm(contour[:-1] - 1) for contour in contours if len(contour) > 3])


def trace_mask(mask: Scan) -> list[Piece]:
    """Return smooth pieces, in mm, that contain exactly the pixel centres of the 2D `mask`."""
    if not mask.data.any():
        return []
    cropped = mask.crop(compute_bounding_box(mask.data)).pad(3)
    pieces = trace_level(cropped.with_data(smooth_mask(cropped.data, 0.6)), 0.5)
    return [tuple(_enlarge_ring(ring, mask.spacing) for ring in piece) for piece in pieces]


def _enlarge_ring(ring: Array, spacing: Array) -> Array:
    """Return `ring`, scaled up to `MIN_TRACED_RADIUS` if it is smaller.

    Smoothing shrinks the ring of an isolated pixel almost to a point, which is not a valid outline.
    """
    radius = curves.compute_radius(ring) / np.sqrt(spacing.prod())
    if radius >= MIN_TRACED_RADIUS:
        return ring
    centre = ring.mean(0)
    return centre + (ring - centre) * MIN_TRACED_RADIUS / radius


def nest_rings(rings: Sequence[Array]) -> list[Piece]:
    """Return `rings` grouped into pieces. A ring in another is a hole, and a ring in a hole is a piece."""
    return [
        _make_piece(rings[outer_index], [rings[index] for index in hole_indices])
        for outer_index, *hole_indices in group_ring_indices(rings)
    ]


def group_ring_indices(rings: Sequence[Array]) -> list[list[int]]:
    """Return for each piece the indices in `rings` of its outer ring, and then of its holes."""
    enclosing_rings = find_enclosing_rings(rings)
    groups = {index: [index] for index, enclosing in enumerate(enclosing_rings) if len(enclosing) % 2 == 0}
    for index, enclosing in enumerate(enclosing_rings):
        if index not in groups:
            outer_index = enclosing[0] if enclosing[0] in groups else index
            groups.setdefault(outer_index, []).append(index)
    return list(groups.values())


def find_enclosing_rings(
    rings: Sequence[Array], min_fraction: float = MIN_NESTED_FRACTION
) -> list[list[int]]:
    """Return for each of `rings` the indices of the rings that enclose it, the smallest first.

    A ring encloses a smaller one if it contains more than `min_fraction` of its points.
    """
    enclosing_rings: list[list[int]] = [[] for _ in rings]
    if len(rings) > 1:
        polygons = np.array([shapely.Polygon(ring) for ring in rings])
        areas = shapely.area(polygons)
        pairs = shapely.STRtree(polygons).query(polygons).T.tolist()
        for inner, outer in sorted(pairs, key=lambda pair: areas[pair[1]]):
            if areas[inner] < areas[outer]:
                is_inside = shapely.intersects_xy(polygons[outer], *curves.resample(rings[inner], 24).T)
                if is_inside.mean() > min_fraction:
                    enclosing_rings[inner].append(outer)
    return enclosing_rings


def as_geometry(pieces: Sequence[Piece]) -> shapely.Geometry:
    """Return `pieces` as a valid polygon or multipolygon, with all intersections of rings resolved."""
    polygons = [shapely.Polygon(outer, holes) for outer, *holes in pieces]
    valid_polygons = [polygon if polygon.is_valid else polygon.buffer(0) for polygon in polygons]
    return valid_polygons[0] if len(valid_polygons) == 1 else shapely.union_all(valid_polygons)


def as_pieces(geometry: shapely.Geometry, min_area: float = 0) -> list[Piece]:
    """Return the pieces of `geometry`, keeping only the pieces and holes larger than `min_area`."""
    pieces = []
    for polygon in shapely.get_parts(geometry):
        if polygon.area > min_area:
            outer, *holes = (shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(polygon))
            large_holes = [hole for hole in holes if abs(curves.compute_signed_area(hole)) > min_area]
            pieces.append(_make_piece(outer, large_holes))
    return pieces


def _make_piece(outer: Array, holes: Iterable[Array]) -> Piece:
    return (_orient_ring(outer, 1), *(_orient_ring(hole, -1) for hole in holes))


def _orient_ring(ring: Array, sign: int) -> Array:
    """Return `ring`, reversed if its area does not have `sign`."""
    return ring if sign * curves.compute_signed_area(ring) >= 0 else ring[::-1]
