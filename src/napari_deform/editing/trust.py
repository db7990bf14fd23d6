"""Which fit of a document to test, where it is least certain, and the verdict on its cloud."""

from collections.abc import Collection
from dataclasses import dataclass
from heapq import nlargest

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import Progress
from napari_deform.data.annotations import format_plane
from napari_deform.data.case import EditableShape, StructureId
from napari_deform.deformation.segmenter import Segmenter
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.messages import format_length
from napari_deform.evaluation.fit_cloud import FitCloud, make_fit_cloud
from napari_deform.geometry.scan import Array, Plane, Scan, get_free_axes
from napari_deform.model.bands import compute_band_widths
from napari_deform.model.inference import find_orientation
from napari_deform.model.model import Model
from napari_deform.snake.classic import ClassicSnake

MAX_UNCERTAIN_PARTS = 20
PART_SEPARATION = 0.8  # radii between two parts of one shape
# Clockwise on the screen, from the right.
DIRECTION_NAMES = ("right", "lower right", "bottom", "lower left", "left", "upper left", "top", "upper right")


@dataclass(frozen=True)
class UncertainPart:
    shape: EditableShape
    position: Array  # in the scan's indices
    band_width: float  # mm to each side


def list_uncertain_parts(document: CaseDocument, structure_id: StructureId | None) -> list[UncertainPart]:
    """Return the least certain parts of the boundaries of `structure_id`, or of all, the worst first."""
    shapes = [shape for shape in document.get_shapes(structure_id) if shape.fit.uncertainty.any()]
    parts = []
    for shape in nlargest(MAX_UNCERTAIN_PARTS, shapes, lambda shape: shape.fit.uncertainty.max()):
        geometry = shape.fit.shape
        widths = compute_band_widths(shape.fit, document.scan)
        is_remaining = widths >= np.median(widths)
        while is_remaining.any():
            index = np.argmax(widths * is_remaining)
            point = geometry.points[index]
            parts.append(UncertainPart(shape, geometry.to_index(document.scan, point), float(widths[index])))
            is_remaining &= (
                np.linalg.norm(geometry.points - point, axis=1) > PART_SEPARATION * geometry.radius
            )
    return nlargest(MAX_UNCERTAIN_PARTS, parts, lambda part: part.band_width)


def select_tested_shape(
    document: CaseDocument, plane: Plane, structure_id: StructureId | None, selected_ids: Collection[int]
) -> EditableShape:
    """Return the shape on `plane` in `selected_ids`, or else the least confident one of `structure_id`."""
    shapes = document.get_shapes(structure_id, plane)
    if not shapes:
        raise DeformError("there is no fit on this slice to test; press Fit, or go to a slice that has one")
    return min(shapes, key=lambda shape: (shape.id not in selected_ids, shape.fit.confidence))


def select_segmenter(model: Model, document: CaseDocument, shape: EditableShape) -> Segmenter:
    """Return the segmenter of `model` that fits `shape` of `document`, or else the snake on plain edges."""
    structure = document.structures[shape.structure_id]
    for segmenter in model.segmenters if model.is_trained else ():
        has_same_kind = (segmenter.joins_slices, segmenter.is_open) == (shape.is_solid, shape.is_line)
        if segmenter.structure.name == structure.name and has_same_kind:
            return segmenter
    if shape.is_solid or shape.is_line:
        raise DeformError(f"train a model of {structure.name} first, as only its energy can test this shape")
    return ClassicSnake(structure=structure)


def make_shape_cloud(
    model: Model, document: CaseDocument, shape: EditableShape, progress: Progress
) -> FitCloud:
    """Return the cloud around `shape` of `document`, in the orientation in which `model` fits its scan."""
    segmenter = select_segmenter(model, document, shape)
    orientation = None
    if segmenter.mask_class and not shape.is_line:
        network = segmenter.mask_class.network
        peers = [
            other for other in model.segmenters if other.mask_class and other.mask_class.network is network
        ]
        orientation = find_orientation(peers, document.scan, shape.plane, progress.subrange(0, 0.2))
    return make_fit_cloud(segmenter, document.scan, shape.fit, orientation, progress.subrange(0.2, 1))


def locate_peak(cloud: FitCloud, index: int, scan: Scan) -> Array:
    """Return the voxel of `scan` where the shape `index` of `cloud` is farthest from the fit.

    It is rounded towards the fit's centre, so that its slices cut that shape.
    """
    geometry = cloud.fit.shape
    peak, centre = geometry.to_index(scan, np.array([cloud.get_peak(index), geometry.points.mean(0)]))
    return np.where(peak > centre, np.floor(peak), np.ceil(peak)).clip(0, np.subtract(scan.data.shape, 1))


def describe_cloud(cloud: FitCloud, scan: Scan, plane: Plane) -> str:
    """Return the verdict on `cloud` in `scan`, for a user who looks at planes parallel to `plane`."""
    index = cloud.find_competitor()
    if index is None:
        distance = format_length(cloud.tolerance, scan)
        return f"This fit scores best (a clear minimum): every shape over {distance} away scores worse."
    geometry = cloud.fit.shape
    peak = locate_peak(cloud, index, scan)
    centre = geometry.to_index(scan, geometry.points.mean(0))
    down, right = (peak - centre)[get_free_axes(plane)] * scan.extract_plane(plane).spacing
    direction = DIRECTION_NAMES[round(np.arctan2(down, right) / (np.pi / 4)) % len(DIRECTION_NAMES)]
    location = f"the {direction} of the outline"
    if geometry.spans_slices:
        peak_plane = tuple(
            None if item is None else round(value) for item, value in zip(plane, peak, strict=True)
        )
        location += f", on {format_plane(peak_plane)}"
    distance = format_length(cloud.distances[cloud.is_competitive].max(), scan)
    competitors = f"shapes up to {distance} away score as well"
    if cloud.find_best() is None:
        return f"This fit scores best, but {competitors}. The farthest is at {location}."
    return f"This fit is uncertain: {competitors}, or better. The best differs from it at {location}."
