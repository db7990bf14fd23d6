"""Agreement between two masks: overlap, surface distances and size."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from skimage.measure import find_contours, marching_cubes

from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.meshes import compute_area_vectors
from napari_deform.geometry.scan import Array, Scan

MAX_FACETS_PER_CELL = 5

type SurfaceElements = tuple[Array, Array]  # positions (count, dims) in mm, and areas (count,)


class SliceLocation(NamedTuple):
    """Where a 2D mask lies in a volume."""

    frame: int | None
    axis: int
    offset: float  # mm along `axis`


def extract_surface_elements(mask: Scan) -> SurfaceElements:
    """Return the pixel corners (in mm) on the surface of `mask`, and the surface area around each.

    These are the surface elements of Nikolov et al., with which surface Dice is usually reported.
    """
    cropped = mask.crop(compute_bounding_box(mask.data)).pad(1)
    # Each cell of 2 × 2 (× 2) pixels gets a code, with one bit for each pixel.
    codes = np.zeros(np.subtract(cropped.data.shape, 1), np.uint8)
    for bit, corner in enumerate(np.ndindex(*[2] * mask.dims)):
        box = tuple(map(slice, corner, np.add(corner, codes.shape), strict=True))
        codes |= (cropped.data[box] > 0).view(np.uint8) << bit
    area_vectors = _build_facet_table(mask.dims) * mask.spacing.prod() / mask.spacing
    areas_by_code = np.linalg.norm(area_vectors, axis=-1).sum(-1)
    cell_indices = np.nonzero((areas_by_code > 0)[codes])
    return cropped.to_mm(np.column_stack(cell_indices) + 0.5), areas_by_code[codes[cell_indices]]


@cache
def _build_facet_table(dims: int) -> Array:
    """Return the area vectors (codes, facets, `dims`) of the surface in a cell of 2 × 2 (× 2) pixels."""
    table = np.zeros((2**2**dims, MAX_FACETS_PER_CELL, dims))
    for code in range(1, len(table) - 1):
        cell = (code >> np.arange(2**dims) & 1).reshape([2] * dims).astype(float)
        # Inversion gives a mask and its background the same surface.
        if cell.mean() > 0.5:
            cell = 1 - cell
        if dims == 2:
            vectors = np.array([(line[1] - line[0])[::-1] for line in find_contours(cell, 0.5)])
        else:
            vectors = compute_area_vectors(*marching_cubes(cell, 0.5, method="lorensen")[:2])
        table[code, : len(vectors)] = vectors
    return table


def compute_overlap_metrics(
    pairs: Sequence[tuple[Scan, Scan]], tolerance: float, locations: Sequence[SliceLocation | None] = ()
) -> dict[str, float]:
    """Return Dice, surface distances, surface Dice and sizes, pooled over `pairs` of (prediction, reference).

    `tolerance` is that of the surface Dice, in mm. Where one mask of a pair is empty, the other's surface
    counts as beyond the tolerance. Its distances are then to the remaining slices of its volume, which
    `locations` gives for each pair. If those are empty too, there are no distances.
    """
    sizes = [_measure_sizes(prediction, reference) for prediction, reference in pairs]
    size, reference_size, intersection_size = np.sum(sizes, 0).tolist()
    total_size = size + reference_size
    metrics = {"dice": 2 * intersection_size / total_size if total_size else 1.0}
    metrics |= _compute_surface_metrics(pairs, tolerance, locations or [None] * len(pairs))
    metrics |= {"size": size, "reference_size": reference_size}
    if reference_size:
        metrics["size_error_pct"] = 100 * (size - reference_size) / reference_size
    return metrics


def _measure_sizes(prediction: Scan, reference: Scan) -> list[float]:
    """Return the area or volume of `prediction`, of `reference` and of their intersection."""
    masks = (prediction.data, reference.data, prediction.data & reference.data)
    return [np.count_nonzero(mask) * prediction.spacing.prod() for mask in masks]


def _compute_surface_metrics(
    pairs: Sequence[tuple[Scan, Scan]], tolerance: float, locations: Sequence[SliceLocation | None]
) -> dict[str, float]:
    predicted = [_extract_elements_or_none(prediction) for prediction, _ in pairs]
    reference = [_extract_elements_or_none(truth) for _, truth in pairs]
    forward = _measure_surface_distances(predicted, reference, locations)
    backward = _measure_surface_distances(reference, predicted, locations)
    distances, areas, is_matched = np.hstack([forward, backward])
    if not len(areas):
        return {"surface_dice": 1.0}
    metrics = {}
    if np.isfinite(distances).all():
        metrics["mean_distance"] = float(np.average(distances, weights=areas))
        metrics["hd95"] = max(
            float(np.percentile(directed_distances, 95, weights=weights, method="inverted_cdf"))
            for directed_distances, weights, _ in (forward, backward)
        )
    is_within_tolerance = (distances <= tolerance * (1 + 1e-9)) & (is_matched > 0)
    metrics["surface_dice"] = float(areas[is_within_tolerance].sum() / areas.sum())
    return metrics


def _extract_elements_or_none(mask: Scan) -> SurfaceElements | None:
    return extract_surface_elements(mask) if mask.data.any() else None


def _measure_surface_distances(
    sources: Sequence[SurfaceElements | None],
    targets: Sequence[SurfaceElements | None],
    locations: Sequence[SliceLocation | None],
) -> Array:
    """Return (3, elements): each source element's distance, its area, and whether its pair has a target."""

    @cache
    def build_volume_tree(frame: int | None) -> KDTree:
        volume_points = [
            np.insert(target[0], location.axis, location.offset, 1)
            for target, location in zip(targets, locations, strict=True)
            if target and location and location.frame == frame
        ]
        return KDTree(np.vstack([np.empty((0, 3)), *volume_points]))

    columns = [np.empty((3, 0))]
    for source, target, location in zip(sources, targets, locations, strict=True):
        if source is None:
            continue
        points, areas = source
        if target:
            distances = KDTree(target[0]).query(points)[0]
        elif location:
            points_3d = np.insert(points, location.axis, location.offset, 1)
            distances = build_volume_tree(location.frame).query(points_3d)[0]  # infinite for an empty tree
        else:
            distances = np.full(len(points), np.inf)
        columns.append(np.array([distances, areas, np.full(len(points), target is not None)]))
    return np.hstack(columns)
