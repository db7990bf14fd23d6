"""Delete and Clear, which are also constraints on later fits; and merging or removing a structure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import Progress
from napari_deform.data.case import EditableShape, Exclusion, StructureId, get_frame
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.document import CaseDocument, Change, Command
from napari_deform.geometry.scan import Plane, get_free_axes


@dataclass(frozen=True)
class DeletePieces(Command):
    """Remove shapes through all their slices in `frames`.

    They are those of `shape_ids` that belong to the structure, or with none selected, the structure's only
    shape on `plane`.
    """

    shape_ids: tuple[int, ...]
    plane: Plane
    frames: tuple[int, ...] = (0,)
    structure_id: StructureId | None = None

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        in_view = document.get_shapes(self.structure_id, self.plane)
        selected = [shape for shape in in_view if shape.id in self.shape_ids]
        if not selected and (self.shape_ids or len(in_view) != 1):
            raise DeformError("press Select and click a piece of the selected structure, then press Delete")
        builder = StateBuilder(document)
        for seed in selected or in_view:
            if seed.id in builder.shapes:
                delete_shapes(builder, self._find_connected(document, seed))
        return Change(builder.build(), "Deleted. Later fits will not bring it back.")

    def _find_connected(self, document: CaseDocument, seed: EditableShape) -> list[EditableShape]:
        """Return the contours of the seed's instance that overlap it from one outlined plane to the next."""
        candidates = [
            shape
            for shape in document.state.shapes
            if (shape.structure_id, shape.fit.instance) == (seed.structure_id, seed.fit.instance)
            and get_free_axes(shape.plane) == get_free_axes(seed.plane)
            and document.get_frame(shape) in self.frames
        ]
        planes = {shape.plane for shape in candidates}
        connected = [seed]
        for shape in connected:  # breadth first: the list grows as it is read
            for plane in _find_next_planes(shape.plane, planes):
                footprint = document.get_footprint(shape.fit).move_to(plane)
                connected += [
                    other
                    for other in candidates
                    if other.plane == plane
                    and other not in connected
                    and footprint.count_overlap(document.get_footprint(other.fit))
                ]
        return connected


@dataclass(frozen=True)
class ClearStructure(Command):
    """Remove a structure's shapes from `frames`, and mark it as absent there."""

    structure_id: StructureId | None
    frames: tuple[int, ...] = (0,)

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        builder = StateBuilder(document)
        shapes = [
            shape
            for shape in builder.get_shapes(self.structure_id)
            if document.get_frame(shape) in self.frames
        ]
        builder.remove(shapes)
        structure_ids = [self.structure_id] if self.structure_id else list(document.structures.get_listed())
        if not structure_ids:
            raise DeformError("there is nothing to clear")
        builder.marks = [
            mark
            for mark in builder.marks
            if get_frame(mark.plane, document.scan) not in self.frames
            or (self.structure_id and not document.is_in_scope(mark.name, self.structure_id))
        ]
        cleared = {(exclusion.structure_id, exclusion.frames) for exclusion in builder.exclusions}
        builder.exclusions += [
            Exclusion(structure_id, frames=self.frames)
            for structure_id in structure_ids
            if (structure_id, self.frames) not in cleared
        ]
        names = ", ".join(document.structures[structure_id].name for structure_id in structure_ids)
        return Change(builder.build(), f"Cleared {names}. Only your own outline or click will bring it back.")


@dataclass(frozen=True)
class DiscardShapes(Command):
    """Remove shapes without constraining later fits, as when the user closes their layer."""

    shape_ids: frozenset[int]

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        builder = StateBuilder(document)
        builder.remove(shape for shape in document.state.shapes if shape.id in self.shape_ids)
        return Change(builder.build())


@dataclass(frozen=True)
class RemoveStructure(Command):
    """Remove a structure from the list, and so from every case and from the model."""

    structure_id: StructureId

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        name = document.structures[self.structure_id].name
        record = replace(document.structures.records[self.structure_id], is_removed=True)
        message = f"Removed {name} from all cases. Undo brings it back."
        return Change(document.state, message, records={self.structure_id: record})


@dataclass(frozen=True)
class MergeStructures(Command):
    """Make a structure part of another, in every case and in the model."""

    source_id: StructureId
    target_id: StructureId

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        structures = document.structures
        if structures.resolve(self.source_id) == structures.resolve(self.target_id):
            return Change(document.state)
        record = replace(structures.records[self.source_id], merged_into=self.target_id)
        message = f"{structures[self.source_id].name} is now part of {structures[self.target_id].name}."
        return Change(document.state, message, records={self.source_id: record})


def delete_shapes(builder: StateBuilder, shapes: Sequence[EditableShape]) -> None:
    """Remove one structure's `shapes` from `builder`. A rough outline leaves no exclusion, unlike a fit."""
    builder.remove(shapes)
    if fits := tuple(shape.fit for shape in shapes if not builder.document.is_rough(shape)):
        builder.exclusions.append(Exclusion(shapes[0].structure_id, fits))


def _find_next_planes(plane: Plane, planes: set[Plane]) -> list[Plane]:
    """Return the nearest of `planes` on either side of `plane`, along each of its fixed axes."""
    next_planes = []
    for axis, index in enumerate(plane):
        if index is not None:
            by_index = {
                other[axis] or 0: other
                for other in planes
                if other[:axis] == plane[:axis] and other[axis + 1 :] == plane[axis + 1 :]
            }
            below = max((other for other in by_index if other < index), default=None)
            above = min((other for other in by_index if other > index), default=None)
            next_planes += [by_index[other] for other in (below, above) if other is not None]
    return next_planes
