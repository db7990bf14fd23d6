"""The training annotations of a document."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from napari_deform.data.annotations import BACKGROUND_NAME, Annotation
from napari_deform.data.case import EditableShape, Origin, Status
from napari_deform.editing.document import CaseDocument
from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.scan import Array
from napari_deform.model.result import Segmentation

BACKGROUND_VALUE = 2**16 - 1


def get_trusted_shapes(document: CaseDocument) -> list[EditableShape]:
    """Return the shapes of `document` that the user drew or approved, or corrected in an accepted frame."""
    state = document.state
    trusted = []
    for shape in document.get_shapes():
        verdict = state.verdicts.get(document.get_frame(shape))
        if verdict is None:
            is_trusted = shape.origin is Origin.DRAWN
        else:
            is_trusted = verdict.status is not Status.REJECTED and document.is_protected(shape)
        if is_trusted:
            trusted.append(shape)
    return trusted


def is_whole_solid(document: CaseDocument, shape: EditableShape) -> bool:
    """Return whether `shape` is an m-rep, or is part of a stack that has been completed to both its ends."""
    return shape.is_solid or (shape.origin is Origin.COMPLETED and document.scan.is_volume)


def rasterize_strokes(document: CaseDocument) -> Array:
    """Return a label image of the strokes in `document`, with `BACKGROUND_VALUE` on background ones."""
    labels = np.zeros(document.scan.data.shape, np.uint16)
    for mark in document.get_marks():
        if mark.is_stroke:
            value = document.structures[mark.name].value if mark.name else BACKGROUND_VALUE
            labels = labels.astype(np.promote_types(labels.dtype, np.min_scalar_type(value)), copy=False)
            labels[tuple(mark.points.astype(int).T)] = value
    return labels


def get_scribbles(document: CaseDocument) -> list[Annotation]:
    """Return the strokes of `document` as annotations, with a background even if no stroke is on it.

    Strokes are examples only until the case has trusted shapes, which say more.
    """
    has_strokes = any(mark.is_stroke and mark.name for mark in document.get_marks())
    if not has_strokes or get_trusted_shapes(document) or document.status is Status.REJECTED:
        return []
    scan = document.scan
    labels = rasterize_strokes(document)
    annotations = []
    for structure in document.structures.get_listed().values():
        if (mask := labels == structure.value).any():
            box = compute_bounding_box(mask)
            annotations.append(
                Annotation(scan, structure.name, structure.value, mask[box], box, colour=structure.colour)
            )
    box = compute_bounding_box(labels)
    background = Annotation(scan, BACKGROUND_NAME, BACKGROUND_VALUE, labels[box] == BACKGROUND_VALUE, box)
    return [*exclude_frames(annotations, document.state.get_rejected_frames()), background]


def to_annotations(document: CaseDocument, shapes: Sequence[EditableShape]) -> list[Annotation]:
    """Return one annotation for each structure of `shapes` in `document`.

    A structure that was a mask, an m-rep or a completed stack is a mask, so that empty slices show absence.
    """
    scan = document.scan
    shapes_by_structure = defaultdict(list)
    for shape in shapes:
        shapes_by_structure[document.structures[shape.structure_id]].append(shape)
    annotations = []
    for structure, members in shapes_by_structure.items():
        annotation = Annotation(scan, structure.name, structure.value, colour=structure.colour)
        if not any(shape.origin is Origin.MASK or is_whole_solid(document, shape) for shape in members):
            drawings = (
                drawing for shape in members for drawing in shape.fit.shape.to_drawings(scan, structure.name)
            )
            annotations.append(replace(annotation, drawings=tuple(drawings)))
        elif (mask := Segmentation(scan, [shape.fit for shape in members]).mask > 0).any():
            box = compute_bounding_box(mask)
            annotations.append(replace(annotation, mask=mask[box], box=box))
    return annotations


def get_annotations(document: CaseDocument) -> list[Annotation]:
    """Return the trusted shapes of `document`, or else its strokes, or its unjudged reference labels."""
    if shapes := get_trusted_shapes(document):
        return to_annotations(document, shapes)
    if scribbles := get_scribbles(document):
        return scribbles
    if not document.reference.exists:
        return []
    return exclude_frames(document.reference.get_annotations(document.structures), document.state.verdicts)


def exclude_frames(annotations: Sequence[Annotation], frames: Collection[int]) -> list[Annotation]:
    """Return one scan's `annotations` without `frames`."""
    if not frames:
        return list(annotations)
    remaining = []
    for annotation in (annotation for annotation in annotations if annotation.scan.has_time_axis):
        if annotation.mask is not None:
            is_included = ~np.isin(np.arange(annotation.box[0].start, annotation.box[0].stop), list(frames))
            is_included = is_included.reshape(-1, *[1] * (annotation.mask.ndim - 1))
            instances = None if annotation.instances is None else annotation.instances * is_included
            if (mask := annotation.mask & is_included).any():
                remaining.append(replace(annotation, mask=mask, instances=instances))
        elif drawings := tuple(
            item for item in annotation.drawings if item.plane(annotation.scan)[0] not in frames
        ):
            remaining.append(replace(annotation, drawings=drawings))
    return remaining
