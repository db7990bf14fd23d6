"""Tracing masks and annotations into fits whose contours reproduce them exactly."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from napari_deform.data.annotations import IGNORE, Annotation
from napari_deform.data.fits import Fit, Shape, compute_mean_confidence, get_min_expected_dice
from napari_deform.data.instances import assign_instance_ids
from napari_deform.data.labels import split_labels
from napari_deform.data.structures import Structure
from napari_deform.geometry.scan import Array, Scan
from napari_deform.model.result import Segmentation
from napari_deform.snake.shape import Contours, Line


def trace_labels(scan: Scan, labels: Array, structures: Mapping[int, Structure]) -> list[Fit]:
    """Return a fit for each connected component on each plane of `labels`, a label image of `scan`.

    `structures` is keyed by label value. Any other value gives a structure that is named after it.
    """
    annotations = split_labels(scan, Scan(labels, scan.affine)) if labels.any() else []
    return trace_annotations(annotations, structures)


def trace_annotations(
    annotations: Sequence[Annotation], structures: Mapping[int, Structure] | None = None
) -> list[Fit]:
    """Return a fit for each piece and line of `annotations`.

    `structures` is keyed by label value, and overrides an annotation's own name and colour.
    """
    fits = []
    for annotation in annotations:
        if annotation.name.lower() == IGNORE or not (annotation.drawings or annotation.box):
            continue
        default_structure = Structure(annotation.name, annotation.value or 1, annotation.colour)
        structure = (structures or {}).get(default_structure.value, default_structure)
        unit = annotation.scan.unit
        shapes: list[Shape] = [Contours((piece,), plane, unit) for plane, piece in annotation.pieces]
        shapes += [Line(line, plane, unit) for plane, line in annotation.lines]
        fits += assign_instance_ids([Fit.from_drawn_shape(structure, shape) for shape in shapes])
    return fits


def union_fits(fits: Sequence[Fit], scan: Scan) -> list[Fit]:
    """Return the union of one structure's `fits` on the grid of `scan`, as contours.

    Each new point takes the uncertainty of the nearest original point.
    """
    if not fits:
        return []
    structure = fits[0].structure
    traced_fits = trace_labels(scan, Segmentation(scan, fits).mask, {structure.value: structure})
    point_tree = KDTree(np.vstack([fit.shape.to_index(scan, fit.shape.points) for fit in fits]))
    uncertainty = np.concatenate([fit.uncertainty for fit in fits])
    expected_dice = get_min_expected_dice(fits)
    return [
        replace(
            fit,
            uncertainty=uncertainty[point_tree.query(fit.shape.to_index(scan, fit.shape.points))[1]],
            confidence=compute_mean_confidence(fits),
            expected_dice=expected_dice,
        )
        for fit in traced_fits
    ]
