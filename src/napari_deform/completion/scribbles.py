"""Turning labels that are brush strokes into whole shapes, for training."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_deform.completion.stroke_detection import check_not_strokes
from napari_deform.completion.strokes import BACKGROUND, grow_strokes
from napari_deform.completion.structures import Evidence, complete_structure
from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.annotations import EMPTY_MASK, IGNORE, Annotation, group_by_scan
from napari_deform.data.background import is_background
from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.scan import Array, Plane, Scan, get_plane_index


def resolve_scribbles(
    annotations: Sequence[Annotation], are_exact: bool = False, progress: Progress = NO_PROGRESS
) -> list[Annotation]:
    """Return `annotations` with whole shapes in place of strokes, and without the background.

    A scan's masks are strokes if it has a background annotation and unlabelled pixels too. If other masks
    look like strokes, `StrokeLabelsError` is raised, unless the user has said that they `are_exact`.
    """
    cases = list(group_by_scan(annotations).items())
    if not are_exact:
        check_not_strokes(
            [item for _, items in cases if not any(map(is_background, items)) for item in items]
        )
    if not any(map(is_background, annotations)):
        return list(annotations)
    filled = []
    for index, (scan, case_annotations) in enumerate(cases):
        subtask = progress.subrange(index / len(cases), (index + 1) / len(cases), lambda _: None)
        with prefix_errors(scan.name):
            filled += _fill_case(scan, case_annotations, subtask)
    return filled


def _fill_case(scan: Scan, annotations: Sequence[Annotation], progress: Progress) -> list[Annotation]:
    backgrounds = list(filter(is_background, annotations))
    if not backgrounds:
        return list(annotations)
    others = [annotation for annotation in annotations if not is_background(annotation)]
    scribbled = [item for item in others if item.mask is not None and item.name.lower() != IGNORE]
    if any(annotation.instances is not None for annotation in scribbled):
        raise DeformError("the strokes have too many values for each to be a structure")
    strokes = np.zeros(scan.data.shape, np.int16)
    for annotation in backgrounds:
        strokes[annotation.to_full_mask()] = BACKGROUND
    for class_index, annotation in enumerate(scribbled, 1):
        strokes[annotation.to_full_mask()] = class_index
    if not scribbled or strokes.all():
        return others or [Annotation(scan, EMPTY_MASK)]

    all_strokes = _to_annotation(scribbled[0], strokes != 0)
    regions = {
        plane: grow_strokes(scan.extract_plane(plane), strokes[get_plane_index(plane)])
        for plane in all_strokes.planes
    }
    filled = [annotation for annotation in others if annotation not in scribbled]
    for index, annotation in enumerate(scribbled):
        planes = {plane: labels == index + 1 for plane, labels in regions.items()}
        subtask = progress.subrange(index / len(scribbled), (index + 1) / len(scribbled))
        filled.append(_to_annotation(annotation, _join_planes(scan, planes, subtask)))
    return filled


def _join_planes(scan: Scan, planes: dict[Plane, Array], progress: Progress) -> Array:
    """Return the mask of a structure from its masks on all the scribbled `planes`, which are in order."""
    is_present = np.array([mask.any() for mask in planes.values()])
    present_indices = np.flatnonzero(is_present)
    # A slice with no stroke of it shows its absence only if the user has skipped it on none.
    if not is_present[present_indices[0] : present_indices[-1]].all():
        planes = {plane: mask for plane, mask in planes.items() if mask.any()}
    evidence = Evidence(scan, planes, np.zeros(scan.data.shape, np.int8))
    if not scan.is_volume or len(present_indices) < 2:
        return evidence.get_known_signs() > 0
    return complete_structure(evidence, progress) > 0


def _to_annotation(template: Annotation, mask: Array) -> Annotation:
    box = compute_bounding_box(mask)
    return replace(template, mask=mask[box], box=box, is_repaired=False)
