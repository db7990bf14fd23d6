"""Conversion of label images and drawings to one annotation for each structure."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from napari_deform.core.errors import DeformError
from napari_deform.data.annotations import (
    EMPTY_MASK,
    Annotation,
    Box,
    merge_annotations,
    to_relative_box,
    union_boxes,
)
from napari_deform.data.drawings import Drawing
from napari_deform.data.label_cleanup import restore_interpolated_labels
from napari_deform.data.segments import Segment, make_segments, resample_labels
from napari_deform.data.structures import DEFAULT_LINE_NAME, DEFAULT_NAME, assign_label_values
from napari_deform.geometry import masks, polygons
from napari_deform.geometry.sampling import compute_intensity_levels
from napari_deform.geometry.scan import Array, Scan, get_free_axes

RawLabels = Scan | Sequence[Drawing | Segment]  # a label image, or outlines and named masks
LabelMap = Mapping[str, Sequence[int]]  # the label values that make up each named structure

MAX_STRUCTURES = 64
# A line that encloses more than this multiple of its area is an outline, and not a thin ring.
MIN_OUTLINE_AREA_RATIO = 7
MAX_OUTLINE_WIDTH = 2.75  # in pixels, on average; a wider line is a membrane
# This is lower than the default, because rough outlines of a wall's two sides may intersect.
MIN_NESTED_FRACTION = 0.7
# The context that training keeps of a large scan, in multiples of the annotated extent, by dimension.
CROP_MARGINS = {2: 3.5, 3: 1.5}


def split_labels(scan: Scan, labels: RawLabels, label_map: LabelMap | None = None) -> list[Annotation]:
    """Return an annotation on `scan` for each structure in `labels`, or raise `DeformError` if there is none.

    `label_map` selects, merges and names label values.
    """
    if annotations := _extract_annotations(scan, labels, label_map):
        return annotations
    available_names = ", ".join(annotation.name for annotation in _extract_annotations(scan, labels, None))
    raise DeformError(f"the labels hold only {available_names}")


def split_training_labels(
    scan: Scan, labels: RawLabels, label_map: LabelMap | None = None, *, verbatim: bool = False
) -> list[Annotation]:
    """Return validated annotations of `scan` for training, as `split_labels` does.

    Here `labels` may lack the structures of `label_map`, and a mask of zeros shows that all are absent.
    With `verbatim`, a label image is not repaired or filled.
    """
    if isinstance(labels, Scan) and labels.data.shape == scan.data.shape and not labels.data.any():
        return [Annotation(scan, EMPTY_MASK)]
    annotations = _extract_annotations(scan, labels, label_map, verbatim)
    for annotation in annotations:
        annotation.validate()
    return annotations


def _extract_annotations(
    scan: Scan, labels: RawLabels, label_map: LabelMap | None, verbatim: bool = False
) -> list[Annotation]:
    if isinstance(labels, Scan):
        data = to_integer_labels(resample_labels(labels, scan).data)
        repaired = data if verbatim else to_filled_labels(data)
        is_repaired = repaired is not data
        return [
            replace(item, is_repaired=is_repaired) for item in _split_label_image(scan, repaired, label_map)
        ]
    annotations = _convert_drawings_and_segments(scan, labels)
    return _select_annotations(annotations, label_map) if label_map else annotations


def _convert_drawings_and_segments(scan: Scan, items: Sequence[Drawing | Segment]) -> list[Annotation]:
    drawings_by_name = defaultdict(list)
    for drawing in name_nested_drawings([item for item in items if isinstance(item, Drawing)], scan):
        drawings_by_name[drawing.name].append(drawing)
    annotations = [
        Annotation(scan, name, drawings=tuple(drawings)) for name, drawings in drawings_by_name.items()
    ]
    annotations += [
        Annotation(
            scan, item.name, item.value, item.mask, item.box, colour=item.colour, is_repaired=item.is_repaired
        )
        for item in items
        if isinstance(item, Segment)
    ]
    if not annotations:
        raise DeformError("no structure in the labels lies on the image")
    return annotations


def _split_label_image(scan: Scan, data: Array, label_map: LabelMap | None) -> list[Annotation]:
    boxes = _find_label_boxes(data)
    if not label_map and len(boxes) > MAX_STRUCTURES:
        return [_make_instance_annotation(scan, data, boxes)]
    values_by_name = label_map or {str(value): [value] for value in boxes}
    annotations = []
    for name, values in values_by_name.items():
        if structure_boxes := [boxes[value] for value in values if value in boxes]:
            box = union_boxes(structure_boxes)
            annotations.append(Annotation(scan, name, values[0], np.isin(data[box], values), box))
    return annotations


def _make_instance_annotation(scan: Scan, data: Array, boxes: dict[int, Box]) -> Annotation:
    """Return one annotation with each value of `data` as an instance.

    More than `MAX_STRUCTURES` values can only be instance ids, and each must then be a compact object.
    """
    if sum(data[box].size for box in boxes.values()) > 4 * data.size:
        raise DeformError(f"the labels hold {len(boxes)} different values, so this does not look like a mask")
    box = union_boxes(list(boxes.values()))
    return Annotation(scan, DEFAULT_NAME, 1, data[box] > 0, box, instances=data[box])


def _select_annotations(annotations: list[Annotation], label_map: LabelMap) -> list[Annotation]:
    """Return the `annotations` that match `label_map` by value or by case-insensitive name, merged."""
    selected = [
        replace(annotation, name=name)
        for name, values in label_map.items()
        for annotation in annotations
        if annotation.value in values or annotation.name.lower() == name.lower()
    ]
    return merge_annotations(selected)


def crop_to_annotations(annotations: Sequence[Annotation]) -> list[Annotation]:
    """Return one scan's `annotations`, with a large scan cropped to the context that training uses."""
    scan = annotations[0].scan if annotations else None
    if scan is None or scan.has_time_axis or any(annotation.mask is None for annotation in annotations):
        return list(annotations)
    box = union_boxes([annotation.box for annotation in annotations])
    corners = scan.to_mm(np.array([[axis_slice.start, axis_slice.stop] for axis_slice in box], float).T)
    crop_box = scan.get_box_around(corners, CROP_MARGINS[scan.dims] * np.ptp(corners, axis=0).max())
    cropped = scan.crop(crop_box)
    if cropped.data.size > scan.data.size / 4:
        return list(annotations)
    if scan.dims == 3 and not all(annotation.is_solid for annotation in annotations):
        return list(annotations)
    # Views would keep the full scan in memory.
    data = cropped.data.copy()
    channels = None if cropped.channels is None else cropped.channels.copy()
    cropped = replace(cropped, data=data, channels=channels, levels=compute_intensity_levels(scan))
    return [
        replace(annotation, scan=cropped, box=to_relative_box(annotation.box, crop_box))
        for annotation in annotations
    ]


def as_segments(annotations: Sequence[Annotation]) -> list[Segment]:
    """Return `annotations` as segments, with a unique label value for each name."""
    values = assign_label_values({annotation.name: annotation.value for annotation in annotations})
    segments = []
    for annotation in annotations:
        value = values[annotation.name]
        if annotation.mask is None:
            segments += make_segments(annotation.name, value, annotation.to_full_mask())
        else:
            segment = Segment(
                annotation.name,
                value,
                annotation.mask,
                annotation.box,
                annotation.colour,
                annotation.is_repaired,
            )
            segments.append(segment)
    return segments


def _find_label_boxes(data: Array) -> dict[int, Box]:
    """Return the bounding box of each label value in `data`."""
    # Cropping first is much faster for a small organ in a large scan.
    foreground_box = masks.compute_bounding_box(data)
    boxes = {}
    for value, relative_box in enumerate(ndimage.find_objects(data[foreground_box]), 1):
        if relative_box:
            boxes[value] = tuple(
                slice(inner.start + outer.start, inner.stop + outer.start)
                for inner, outer in zip(relative_box, foreground_box, strict=True)
            )
    return boxes


def to_filled_labels(data: Array) -> Array:
    """Return `data` as repaired integer labels. A 2D image that contains only a thin outline is filled.

    Labels from `to_integer_labels` that need no repair are returned as the same object.
    """
    labels = restore_interpolated_labels(to_integer_labels(data))
    if labels.ndim != 2:
        return labels
    values = np.unique(labels)
    if len(values) != 2:
        return labels
    line = labels > 0
    if ndimage.binary_erosion(line, iterations=2).any():
        return labels
    component_labels, component_count = ndimage.label(~line)
    borders = (component_labels[0], component_labels[-1], component_labels[:, 0], component_labels[:, -1])
    # The exterior has most of the border: an outline that the border cuts has an interior on the border too.
    border_counts = np.bincount(np.concatenate(borders), minlength=component_count + 1)
    exterior_label = border_counts[1:].argmax() + 1
    filled = component_labels != exterior_label
    # The region beside a layer that runs from edge to edge reaches three borders.
    if sum((border != exterior_label).any() for border in borders) >= 3:
        return labels
    perimeter = np.count_nonzero(filled & ~ndimage.binary_erosion(filled, border_value=1))
    if line.sum() > MAX_OUTLINE_WIDTH * perimeter:
        return labels
    encloses_large_area = filled.sum() > MIN_OUTLINE_AREA_RATIO * line.sum()
    if encloses_large_area and not _has_shared_walls(filled & ~line, component_count - 1):
        return filled * values[1]
    return labels


def _has_shared_walls(interiors: Array, interior_count: int) -> bool:
    """Return whether most components of `interiors` adjoin others, as they do between cell membranes."""
    _, dilated_count = ndimage.label(ndimage.binary_dilation(interiors, iterations=3))
    return bool(dilated_count < interior_count / 2)


def to_integer_labels(data: Array) -> Array:
    """Return the label image `data` as non-negative integers. A soft mask is thresholded at 0.5."""
    if data.dtype in (bool, np.uint8, np.uint16):
        return data.view(np.uint8) if data.dtype == bool else data
    if data.dtype.kind == "f":
        data = np.nan_to_num(data)
        rounded = data.round()
        if np.abs(data - rounded).max() > 0.01:
            if data.max() > 1.01:
                raise DeformError("the labels are not whole numbers, so this does not look like a mask")
            rounded = data > 0.5
        data = rounded
    if data.min() < 0 or data.max() > 2**24:
        raise DeformError(
            f"label values must be from 0 to {2**24:,}, but run from {data.min()} to {data.max()}"
        )
    return data.astype(np.min_scalar_type(int(data.max())), copy=False)


def name_nested_drawings(drawings: Sequence[Drawing], scan: Scan) -> list[Drawing]:
    """Return `drawings` on `scan`, with default names for the unnamed ones.

    Unnamed outlines are one structure, unless they are nested. They are then named by their depth.
    """
    unnamed_by_plane = defaultdict(list)
    for drawing in drawings:
        if not drawing.name and not drawing.is_open:
            unnamed_by_plane[drawing.plane(scan)].append(drawing)
    names = {drawing: DEFAULT_LINE_NAME for drawing in drawings if drawing.is_open and not drawing.name}
    for plane, plane_drawings in unnamed_by_plane.items():
        rings = [drawing.vertices[:, get_free_axes(plane)] for drawing in plane_drawings]
        enclosing_rings = polygons.find_enclosing_rings(rings, MIN_NESTED_FRACTION)
        parent_indices = {index for enclosing in enclosing_rings for index in enclosing}
        for index, drawing in enumerate(plane_drawings):
            names[drawing] = _get_default_name(len(enclosing_rings[index]), index in parent_indices)
    return [replace(drawing, name=names.get(drawing, drawing.name)) for drawing in drawings]


def _get_default_name(depth: int, has_children: bool) -> str:
    if depth > 1:
        return f"inner {depth}"
    if depth == 1:
        return "inner"
    return "outer" if has_children else DEFAULT_NAME
