"""Segmenting a large 2D image of instances in tiles, so that memory does not grow with the image."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count, product

import numpy as np
import shapely

from napari_deform.core.progress import Progress, map_in_threads
from napari_deform.data.assessment import Assessment, FlagKind
from napari_deform.data.fits import Fit
from napari_deform.data.starts import Start
from napari_deform.deformation.segmenter import Segmenter
from napari_deform.geometry import polygons
from napari_deform.geometry.sampling import compute_intensity_levels
from napari_deform.geometry.scan import Array, Scan
from napari_deform.model.result import Segmentation
from napari_deform.snake.neighbours import reconcile_boundaries
from napari_deform.snake.shape import Contours

TILE_SIZE = 512  # network pixels, without the margin
MARGIN_RADII = 3  # of the largest instance in training, so that one centred in a tile is whole in it
SEAM_TOLERANCE = 0.25  # of the margin. An instance this far into the next tile is taken from both at first
SIMPLIFICATION_TOLERANCE = 0.06  # pixels. It leaves a third of the vertices, which take most of the memory
MIN_DUPLICATE_OVERLAP = 0.5  # of the smaller
MIN_FLAGGED_FRACTION = 0.2  # of the instances, for a flag of their tiles to apply to the image
ALWAYS_FLAGGED_KINDS = (FlagKind.MISSING_VALUES,)


@dataclass(frozen=True)
class Tile:
    bounds: Array  # (2, 2): the first row and column that it owns, and those of the next tile
    margin: Array  # rows and columns

    def crop_scan(self, scan: Scan) -> Scan:
        starts = (self.bounds[0] - self.margin).clip(0)
        return scan.crop(
            tuple(map(slice, starts.tolist(), (self.bounds[1] + self.margin).tolist(), strict=True))
        )

    def measure_depth(self, position: Array) -> float:
        """Return how far `position` is inside `bounds`, in margins. It is negative outside."""
        return float(
            (np.minimum(position + 0.5 - self.bounds[0], self.bounds[1] - 0.5 - position) / self.margin).min()
        )


def plan_tiles(segmenters: Sequence[Segmenter], scan: Scan) -> list[Tile]:
    """Return the tiles of `scan`, or none if it is small or `segmenters` are not all of instances."""
    if scan.data.ndim != 2 or not all(segmenter.has_instances for segmenter in segmenters):
        return []
    classes = [segmenter.mask_class for segmenter in segmenters if segmenter.mask_class]
    max_radius = max(item.component_statistics.radii[2] for item in classes)
    margin = np.ceil(MARGIN_RADII * max_radius / scan.spacing).astype(int)
    tile_shape = TILE_SIZE * min(item.network.plan.pixel_size for item in classes) / scan.spacing
    tile_counts = np.ceil((scan.data.shape - 2 * margin) / tile_shape).clip(1).astype(int)
    if tile_counts.prod() == 1:
        return []
    edges = [
        np.linspace(0, size, tile_count + 1).astype(int)
        for size, tile_count in zip(scan.data.shape, tile_counts, strict=True)
    ]
    return [
        Tile(np.array([edges[0][row : row + 2], edges[1][column : column + 2]]).T, margin)
        for row, column in product(*map(range, tile_counts))
    ]


def crop_to_start(scan: Scan, start: Start, tile: Tile) -> tuple[Scan, Start]:
    """Return the part of `scan` around the outlines and clicks of `start`, and `start` in its indices.

    It has as much context as `tile`. A lazy array is not read elsewhere.
    """
    for click in start.clicks:
        click.check_bounds(scan)
    contours = [drawing.to_contour(scan) for drawing in start.drawings]
    points = np.vstack([*contours, *(scan.to_mm(click.position) for click in start.clicks)])
    margin = (np.ptp(tile.bounds, axis=0) / 2 + tile.margin) * scan.spacing
    box = scan.get_box_around(points, margin.max())
    origin = np.array([axis_slice.start for axis_slice in box])
    drawings = [replace(drawing, vertices=drawing.vertices - origin) for drawing in start.drawings]
    clicks = [replace(click, position=click.position - origin) for click in start.clicks]
    return scan.crop(box), Start(drawings, clicks)


def segment_tiles(
    segment_tile: Callable[[Scan], Segmentation], scan: Scan, tiles: Sequence[Tile], progress: Progress
) -> Segmentation:
    """Return the union of `segment_tile` of each of the `tiles` of `scan`, with each instance once."""
    # All tiles share the intensity levels, or an empty one would have its noise amplified.
    levelled = replace(scan, levels=compute_intensity_levels(scan), ct=scan.is_ct)
    tolerance = SIMPLIFICATION_TOLERANCE * scan.spacing.min()

    def run_tile(tile: Tile) -> tuple[dict[Fit, float], Segmentation]:
        result = segment_tile(tile.crop_scan(levelled))
        depths = {
            _simplify_fit(fit, tolerance): tile.measure_depth(scan.to_index(fit.shape.points.mean(0)))
            for fit in result.fits
        }
        # Only the assessments are needed, and not the tile's pixels.
        summary = Segmentation(scan, (), result.structures, result.assessments)
        return {fit: depth for fit, depth in depths.items() if depth > -SEAM_TOLERANCE}, summary

    tile_depths, summaries = zip(*map_in_threads(run_tile, tiles, progress), strict=True)
    depths = {fit: depth for group in tile_depths for fit, depth in group.items()}
    tile_indices = {fit: index for index, group in enumerate(tile_depths) for fit in group}
    seam_fits = _remove_duplicates([fit for fit, depth in depths.items() if depth < 1], depths, tile_indices)
    fits = [fit for fit, depth in depths.items() if depth >= 1] + reconcile_boundaries(seam_fits, scan)
    fits.sort(key=lambda fit: tuple(fit.shape.points.min(0)))
    structures = summaries[0].structures
    counters = {structure: count(1) for structure in structures}
    fits = [replace(fit, instance=next(counters[fit.structure])) for fit in fits]
    assessments = {
        structure.name: _combine_assessments(
            [summary.assessments[structure.name] for summary in summaries],
            [sum(fit.structure == structure for fit in group) for group in tile_depths],
        )
        for structure in structures
    }
    return Segmentation(scan, fits, structures).with_assessments(assessments)


def _simplify_fit(fit: Fit, tolerance: float) -> Fit:
    assert isinstance(fit.shape, Contours)
    geometry = polygons.as_geometry(fit.shape.pieces).simplify(tolerance)
    return fit.with_shape(replace(fit.shape, pieces=tuple(polygons.as_pieces(geometry)) or fit.shape.pieces))


def _remove_duplicates(fits: list[Fit], depths: dict[Fit, float], tile_indices: dict[Fit, int]) -> list[Fit]:
    """Return `fits` without those that another tile has too, at a greater depth."""
    fits = sorted(fits, key=depths.__getitem__, reverse=True)
    geometries = [polygons.as_geometry(polygons.nest_rings(fit.shape.rings)) for fit in fits]
    tree = shapely.STRtree(geometries)
    is_retained = np.zeros(len(fits), bool)
    for index, (fit, geometry) in enumerate(zip(fits, geometries, strict=True)):
        is_retained[index] = not any(
            is_retained[other]
            and fits[other].structure == fit.structure
            and tile_indices[fits[other]] != tile_indices[fit]
            and geometry.intersection(geometries[other]).area
            > MIN_DUPLICATE_OVERLAP * min(geometry.area, geometries[other].area)
            for other in tree.query(geometry)
        )
    return [fit for fit, is_unique in zip(fits, is_retained, strict=True) if is_unique]


def _combine_assessments(assessments: Sequence[Assessment], instance_counts: Sequence[int]) -> Assessment:
    """Return one structure's assessment from those of the tiles, each weighted by its `instance_counts`."""
    total = sum(instance_counts)
    if not total:
        return assessments[0]
    weighted = [(item, weight / total) for item, weight in zip(assessments, instance_counts, strict=True)]
    flag_weights: Counter = Counter()
    for assessment, weight in weighted:
        flag_weights.update(dict.fromkeys(assessment.flags, weight))
    flags = [
        flag
        for flag, weight in flag_weights.items()
        if weight > MIN_FLAGGED_FRACTION or flag.kind in ALWAYS_FLAGGED_KINDS
    ]
    weighted = [(assessment, weight) for assessment, weight in weighted if weight]
    expected_dice = None
    if all(assessment.expected_dice is not None for assessment, _ in weighted):
        expected_dice = sum((assessment.expected_dice or 0) * weight for assessment, weight in weighted)
    uncertainty = sum(assessment.relative_uncertainty * weight for assessment, weight in weighted)
    return Assessment(expected_dice, tuple(flags), relative_uncertainty=uncertainty)
