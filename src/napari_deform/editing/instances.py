"""The instances of a document: which structures have many, and which of them to check first."""

from collections import Counter, defaultdict

import numpy as np

from napari_deform.data.annotations import Box
from napari_deform.data.case import EditableShape, StructureId
from napari_deform.data.fits import MIN_INSTANCE_CONFIDENCE
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.footprint import Footprint
from napari_deform.geometry.scan import Array

MIN_NUMBERED_INSTANCES = 4  # fewer are the pieces of an organ, or a left and a right one
MAX_UNCROWDED_SHAPES = 300  # on one plane. napari takes seconds to draw a few thousand polygons


def is_crowded(document: CaseDocument) -> bool:
    """Return whether a plane of `document` has too many shapes to show them all as editable outlines."""
    shapes = document.state.shapes
    if len(shapes) <= MAX_UNCROWDED_SHAPES:
        return False
    return max(Counter(shape.plane for shape in shapes).values()) > MAX_UNCROWDED_SHAPES


def find_shape_at(document: CaseDocument, position: Array) -> EditableShape | None:
    """Return the smallest shape of `document` that covers the pixel at `position`, or None."""
    pixel = Footprint.from_indices(np.floor(position + 0.5).astype(int)[None])
    shapes = [
        shape for shape in document.get_shapes() if document.get_footprint(shape.fit).count_overlap(pixel)
    ]
    return min(shapes, key=lambda shape: shape.fit.shape.radius, default=None)


def rasterize_instances(document: CaseDocument, box: Box) -> Array:
    """Return the part `box` of the image of instance numbers, as in `Segmentation.instances`."""
    rejected_frames = document.state.get_rejected_frames()
    region = Footprint(box, np.ones([axis_slice.stop - axis_slice.start for axis_slice in box], bool))
    shapes = [
        shape
        for shape in document.get_shapes()
        if document.get_footprint(shape.fit).count_overlap(region)
        and document.get_frame(shape) not in rejected_frames
    ]
    labels = np.zeros(region.mask.shape, np.uint32)
    for shape in sorted(shapes, key=lambda shape: -document.get_footprint(shape.fit).size):
        labels[document.get_footprint(shape.fit).crop(box).mask] = shape.fit.instance
    return labels


def find_numbered_structures(document: CaseDocument) -> set[StructureId]:
    """Return the structures of `document` with so many instances on one plane that each gets a colour."""
    instances = defaultdict(set)
    for shape in document.state.shapes:
        instances[shape.structure_id, shape.plane].add(shape.fit.instance)
    return {key for (key, _), numbers in instances.items() if len(numbers) >= MIN_NUMBERED_INSTANCES}


def list_uncertain_shapes(document: CaseDocument) -> list[EditableShape]:
    """Return the worst shape of each uncertain instance that the user has not edited, worst first."""
    shapes = [
        shape
        for shape in document.get_shapes()
        if shape.fit.confidence < MIN_INSTANCE_CONFIDENCE and not document.is_protected(shape)
    ]
    worst_shapes: dict[object, EditableShape] = {}
    for shape in sorted(shapes, key=lambda shape: (shape.fit.confidence, shape.id)):
        worst_shapes.setdefault((shape.structure_id, shape.fit.instance, document.get_frame(shape)), shape)
    return list(worst_shapes.values())
