"""Removal of gaps and overlaps between the contours of neighbouring structures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import shapely

from napari_deform.data.fits import Fit
from napari_deform.geometry import polygons
from napari_deform.geometry.scan import Scan
from napari_deform.snake.shape import Contours

MAX_GAP = 1.2  # pixels. Closer contours are treated as one shared boundary
MIN_NESTED_FRACTION = 0.8  # of a structure's area inside another, for the two to count as nested


def reconcile_boundaries(fits: Sequence[Fit], scan: Scan) -> list[Fit]:
    """Return `fits` with shared boundaries on each plane of `scan`. Fully covered fits are dropped.

    Of two neighbours, the more confident one is unchanged, so a poor fit never degrades a good one.
    """
    fits_by_plane = defaultdict(list)
    for fit in sorted(fits, key=lambda fit: -fit.confidence):
        fits_by_plane[fit.plane].append(fit)
    replacements: dict[Fit, Fit | None] = {}
    for plane, plane_fits in fits_by_plane.items():
        if len(plane_fits) > 1:
            max_gap = MAX_GAP * scan.extract_plane(plane).spacing.min()
            replacements |= _reconcile_plane(plane_fits, max_gap)
    reconciled = [replacements.get(fit, fit) for fit in fits]
    return [fit for fit in reconciled if fit]


def _reconcile_plane(fits: Sequence[Fit], max_gap: float) -> dict[Fit, Fit | None]:
    """Return the replacement of each changed fit, or None if it is removed. Earlier `fits` take priority."""
    shapes = [fit.shape for fit in fits if isinstance(fit.shape, Contours)]
    geometries = [polygons.as_geometry(shape.pieces) for shape in shapes]
    tree = shapely.STRtree(geometries)
    replacements: dict[Fit, Fit | None] = {}
    for index, (fit, shape) in enumerate(zip(fits, shapes, strict=True)):
        geometry = geometries[index]
        earlier_indices = [other for other in tree.query(geometry, "dwithin", max_gap) if other < index]
        neighbours = [
            geometries[other]
            for other in earlier_indices
            if fits[other].structure == fit.structure or not _is_nested(geometry, geometries[other])
        ]
        if neighbours:
            geometries[index] = _snap_geometry(geometry, shapely.union_all(neighbours), max_gap)
            pieces = polygons.as_pieces(geometries[index], max_gap**2)
            replacements[fit] = fit.with_shape(replace(shape, pieces=tuple(pieces))) if pieces else None
    return replacements


def _snap_geometry(geometry: shapely.Geometry, fixed: shapely.Geometry, max_gap: float) -> shapely.Geometry:
    """Return `geometry` without its overlap with `fixed`, and with the narrow gaps between them added."""
    union = geometry.union(fixed)
    # Eroding slightly further avoids edges that coincide with those of `union`, which slow the difference.
    closed = union.buffer(0.5 * max_gap, quad_segs=2).buffer(-0.51 * max_gap, quad_segs=2)
    closed = shapely.make_valid(closed, method="structure")  # a buffer is not always valid
    slivers = shapely.get_parts(closed.difference(union))
    shapely.prepare([geometry, fixed])
    shared_slivers = slivers[shapely.dwithin(geometry, slivers, 1e-6) & shapely.dwithin(fixed, slivers, 1e-6)]
    extended = shapely.union_all([geometry, *shapely.buffer(shared_slivers, 1e-4 * max_gap, quad_segs=1)])
    return extended.difference(fixed).simplify(1e-3 * max_gap)


def _is_nested(first: shapely.Geometry, second: shapely.Geometry) -> bool:
    return bool(first.intersection(second).area > MIN_NESTED_FRACTION * min(first.area, second.area))
