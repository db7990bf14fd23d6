"""Adding a model's fits to a case without overruling the user."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from napari_deform.completion.leaks import remove_frame_leaks
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.case import EditableShape, Origin, StructureId, get_frame
from napari_deform.data.corrections import Redrawn
from napari_deform.data.drawings import Drawing
from napari_deform.data.fits import Fit
from napari_deform.data.marks import Mark, MarkKind, rasterize_marks
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.footprint import SAME_OBJECT_FRACTION
from napari_deform.geometry.scan import Plane, Scan
from napari_deform.model.case_conversion import split_pieces
from napari_deform.model.mask_fits import enforce_signs, fill_fits, restrict_fits


def merge_fits(
    builder: StateBuilder,
    structure_id: StructureId,
    fits: Sequence[Fit],
    origin: Origin,
    is_replaceable: Callable[[EditableShape], bool],
) -> list[EditableShape]:
    """Add `fits` to `structure_id` in `builder` with this `origin`, and return the new shapes.

    Where a fit is the same object as an existing shape, it replaces that shape and takes its instance number
    if `is_replaceable(shape)`, and is otherwise left out. An m-rep yields to contours only on their planes.
    """
    document = builder.document
    existing = builder.get_shapes(structure_id)
    fixed = [shape for shape in existing if not is_replaceable(shape)]
    instances = defaultdict(list)
    for fit in split_pieces(fits):
        conflicts = _find_same_objects(document, fit, fixed)
        if fit.shape.spans_slices and not any(shape.is_solid for shape in conflicts):
            instances[fit.instance].append(_keep_outlines(document, fit, conflicts))
        elif not conflicts:
            instances[fit.instance].append(fit)

    replaceable = [shape for shape in existing if is_replaceable(shape)]
    replaced = {
        instance: [shape for fit in pieces for shape in _find_same_objects(document, fit, replaceable)]
        for instance, pieces in instances.items()
    }
    builder.remove(shape for shapes in replaced.values() for shape in shapes)
    added = []
    inherited = set()
    # Instances that inherit a number go first, so that no other is given it.
    for instance in sorted(instances, key=lambda instance: (not replaced[instance], instance)):
        pieces = instances[instance]
        number = next((shape.fit.instance for shape in replaced[instance]), None)
        if number is None and existing:
            matching_ids = (builder.find_instance(structure_id, fit.shape) for fit in pieces)
            number = next(filter(None, matching_ids), None)
        if number is None or number in inherited:
            number = builder.allocate_instance(structure_id) if existing else instance
        inherited.add(number)
        added += [builder.add(structure_id, replace(fit, instance=number), origin) for fit in pieces]
    return added


def filter_deleted(
    document: CaseDocument, structure_id: StructureId, fits: Sequence[Fit], by_instance: bool = True
) -> list[Fit]:
    """Return the pieces of `fits` that are not where the user deleted one of `structure_id` in `document`.

    With `by_instance`, an instance that is largely there is left out as a whole.
    """
    deleted = [
        document.get_footprint(fit)
        for exclusion in document.state.exclusions
        if document.is_in_scope(exclusion.structure_id, structure_id)
        for fit in exclusion.fits
    ]
    if not deleted:
        return list(fits)
    pieces = split_pieces(fits)
    overlaps = {}
    # Totals for each instance in each frame, so that no end slice of a deleted piece is left over.
    instance_sizes: dict[tuple[int, int], int] = defaultdict(int)
    instance_overlaps: dict[tuple[int, int], int] = defaultdict(int)
    keys = {fit: (fit.instance, get_frame(fit.plane, document.scan)) for fit in pieces}
    for fit, key in keys.items():
        footprint = document.get_footprint(fit)
        overlaps[fit] = sum(footprint.count_overlap(other) for other in deleted)
        instance_sizes[key] += footprint.size
        instance_overlaps[key] += overlaps[fit]
    return [
        fit
        for fit, key in keys.items()
        if overlaps[fit] <= SAME_OBJECT_FRACTION * document.get_footprint(fit).size
        and not (by_instance and instance_overlaps[key] > (1 - SAME_OBJECT_FRACTION) * instance_sizes[key])
    ]


def filter_excluded(document: CaseDocument, structure_id: StructureId, fits: Sequence[Fit]) -> list[Fit]:
    """As `filter_deleted`, and without cleared frames or what the user has marked as outside."""
    cleared_frames = {
        frame
        for exclusion in document.state.exclusions
        if document.is_in_scope(exclusion.structure_id, structure_id)
        for frame in exclusion.frames
    }
    fits = [fit for fit in fits if get_frame(fit.plane, document.scan) not in cleared_frames]
    fits = filter_deleted(document, structure_id, fits)
    return apply_outside_marks(fits, document.get_marks(structure_id), document.scan)


def apply_outside_marks(
    fits: list[Fit], marks: Sequence[Mark], scan: Scan, progress: Progress = NO_PROGRESS
) -> list[Fit]:
    """Return one structure's `fits` on `scan` without the parts that outside `marks` are on."""
    if not fits or not any(mark.kind is MarkKind.OUTSIDE for mark in marks):
        return fits
    signs = rasterize_marks(marks, scan.data.shape)
    mask = remove_frame_leaks(fill_fits(fits, scan), signs, scan)
    return enforce_signs(restrict_fits(fits, mask, scan, progress), signs.clip(max=0), scan)


def replace_fits(builder: StateBuilder, shapes: Sequence[EditableShape], fits: Sequence[Fit]) -> None:
    """Replace one structure's `shapes` in `builder` by `fits`, which are their own fits or parts of those."""
    new_fits = set(fits)
    changed = [shape for shape in shapes if shape.fit not in new_fits]
    builder.remove(changed)
    sources = {(shape.plane, shape.fit.instance): shape for shape in changed}
    old_fits = {shape.fit for shape in shapes}
    for fit in fits:
        if fit not in old_fits:
            source = sources[fit.plane, fit.instance]
            builder.add(source.structure_id, fit, source.origin)


def _find_same_objects(
    document: CaseDocument, fit: Fit, shapes: Sequence[EditableShape]
) -> list[EditableShape]:
    """Return those of `shapes` that overlap `fit`. A structure has one m-rep, so any two of those match."""
    return [
        shape
        for shape in shapes
        if (shape.is_solid and fit.shape.spans_slices)
        or document.get_footprint(fit).is_same_object(document.get_footprint(shape.fit))
    ]


def _keep_outlines(document: CaseDocument, solid: Fit, contours: Sequence[EditableShape]) -> Fit:
    """Return `solid`, restricted to `contours` on their planes."""
    drawings: dict[Plane, list[Drawing]] = defaultdict(list)
    for shape in contours:
        if not shape.is_line:
            drawings[shape.plane] += shape.fit.shape.to_drawings(document.scan)
    redrawn = [Redrawn(plane, tuple(outlines)) for plane, outlines in drawings.items()]
    return replace(solid, corrections=(*solid.corrections, *redrawn))
