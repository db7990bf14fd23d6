"""Reading the user's prompts as exact outlines and marks, and assigning them to structures."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.data.annotations import Annotation
from napari_deform.data.background import is_background, is_background_name, name_background
from napari_deform.data.corrections import Redrawn, group_redrawn_planes
from napari_deform.data.drawings import Click
from napari_deform.data.marks import Mark, MarkKind
from napari_deform.data.starts import Start
from napari_deform.geometry.scan import Scan, get_plane_index

BINARY_MASK_NAME = "255"  # the value of a mask that was saved as an 8-bit picture


def split_prompts(
    start: Start, scan: Scan, background: int | None = None
) -> tuple[list[Redrawn], list[Mark]]:
    """Return the outlines and painted slices of `start` on `scan`, and its boxes, clicks and strokes.

    What is named background, or has the label value `background`, is outside every structure. Masks are
    strokes if they have such a background and unlabelled pixels too.
    """
    if start.mreps:
        raise DeformError("an m-rep is no mark; give outlines, boxes, points or painted slices")
    drawings = []
    marks = list(start.marks)
    for drawing in start.drawings:
        if is_background_name(drawing.name):
            marks += _to_strokes(Annotation(scan, drawing.name, drawings=(drawing,)))
        elif drawing.is_box:
            marks.append(Mark(MarkKind.BOX, drawing.vertices, drawing.plane(scan), drawing.name))
        else:
            drawings.append(drawing)
    masks = name_background(start.masks, background)
    for annotation in masks:
        grid = annotation.scan
        if grid.data.shape != scan.data.shape or not np.allclose(grid.affine, scan.affine, atol=0.01):
            raise DeformError("painted corrections must be on the image's own grid")
    labelled_count = sum(int(annotation.mask.sum()) for annotation in masks if annotation.mask is not None)
    are_strokes = any(map(is_background, masks)) and labelled_count < scan.data.size
    for annotation in masks:
        if annotation.name == BINARY_MASK_NAME:
            annotation = replace(annotation, name="")
        if are_strokes:
            marks += _to_strokes(annotation)
        elif not is_background(annotation):
            drawings += annotation.as_drawings()
    marks += [to_mark(click, scan) for click in start.clicks]
    return group_redrawn_planes([*drawings, *start.accepted], scan), marks


def to_mark(click: Click, scan: Scan) -> Mark:
    """Return `click` as a mark on the plane of `scan` in which the pixels are most nearly square."""
    anisotropies = [np.ptp(np.log(np.delete(scan.spacing, axis))).round(2) for axis in range(scan.dims)]
    plane = click.get_plane(scan, int(np.argmin(anisotropies)))
    if is_background_name(click.name):
        return Mark(MarkKind.OUTSIDE, click.position, plane)
    return Mark(MarkKind.INSIDE, click.position, plane, click.name)


def _to_strokes(annotation: Annotation) -> list[Mark]:
    """Return one stroke for each plane of `annotation`."""
    mask = annotation.to_full_mask()
    kind = MarkKind.OUTSIDE if is_background(annotation) else MarkKind.INSIDE
    name = "" if is_background(annotation) else annotation.name
    return [
        Mark.from_mask(kind, mask[get_plane_index(plane)], plane, name)
        for plane in annotation.planes
        if mask[get_plane_index(plane)].any()
    ]


def select_marks(marks: Sequence[Mark], name: str) -> list[Mark]:
    """Return the `marks` that apply to the structure `name`. Other structures' strokes are outside it."""
    selected = []
    for mark in marks:
        if mark.name == name or (mark.kind is MarkKind.OUTSIDE and not mark.name):
            selected.append(mark)
        elif mark.kind is MarkKind.INSIDE and mark.is_stroke:
            selected.append(replace(mark, kind=MarkKind.OUTSIDE))
    return selected
