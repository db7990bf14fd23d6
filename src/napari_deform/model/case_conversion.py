"""Conversion between a model's `Segmentation` and an editable `CaseState`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from napari_deform.data.case import CaseState, EditableShape, StructureId, get_frame
from napari_deform.data.fits import Fit
from napari_deform.data.structures import Structure
from napari_deform.geometry.scan import Scan
from napari_deform.model.result import Segmentation
from napari_deform.model.tracing import union_fits


def split_pieces(fits: Iterable[Fit]) -> list[Fit]:
    """Return one fit for each connected piece of `fits`."""
    pieces = []
    for fit in fits:
        shapes = fit.shape.split_pieces()
        pieces += [fit] if len(shapes) == 1 else [fit.with_shape(shape) for shape in shapes]
    return pieces


def to_case_state(result: Segmentation, structure_ids: Mapping[str, StructureId]) -> CaseState:
    """Return `result` as an unreviewed case. `structure_ids` has the id of each structure name."""
    shapes = tuple(
        EditableShape(shape_id, structure_ids[fit.structure.name], fit)
        for shape_id, fit in enumerate(split_pieces(result.fits), 1)
    )
    searched_ids = tuple(structure_ids[structure.name] for structure in result.structures)
    return CaseState(shapes, searched_ids=searched_ids)


def to_segmentation(
    state: CaseState, scan: Scan, get_structure: Callable[[StructureId], Structure | None]
) -> Segmentation:
    """Return the shapes of `state` on `scan` as exported, without rejected frames or removed structures.

    `get_structure` returns None for a removed structure, and the same `Structure` for merged ones.
    """
    rejected_frames = state.get_rejected_frames()
    shapes_by_structure = defaultdict(list)
    for shape in state.shapes:
        structure = get_structure(shape.structure_id)
        if structure is not None and get_frame(shape.plane, scan) not in rejected_frames:
            shapes_by_structure[structure].append(shape)
    fits = []
    for structure, shapes in shapes_by_structure.items():
        lines = [replace(shape.fit, structure=structure) for shape in shapes if shape.is_line]
        closed_fits = [replace(shape.fit, structure=structure) for shape in shapes if not shape.is_line]
        is_merged = len({shape.structure_id for shape in shapes}) > 1
        fits += union_fits(closed_fits, scan) if is_merged else closed_fits
        fits += lines
    listed_ids = [*state.searched_ids, *(exclusion.structure_id for exclusion in state.exclusions)]
    structures = {*filter(None, map(get_structure, listed_ids)), *shapes_by_structure}
    # A fixed order makes overlaps of equal size independent of the order of editing.
    fits.sort(key=lambda fit: fit.structure.value)
    return Segmentation(scan, fits, sorted(structures, key=lambda structure: structure.value))
