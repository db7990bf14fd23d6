"""`CaseDocument`: the single source of truth for one scan while it is edited."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar
from weakref import WeakKeyDictionary

from psygnal import Signal

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.case import (
    CaseState,
    EditableShape,
    Exclusion,
    Origin,
    Status,
    StructureId,
    get_frame,
)
from napari_deform.data.corrections import Correction
from napari_deform.data.fits import Fit, Shape
from napari_deform.data.marks import Mark, MarkKind
from napari_deform.data.structures import PLACEHOLDER_NAME, Structure
from napari_deform.editing.footprint import Footprint
from napari_deform.editing.history import History, Snapshot
from napari_deform.editing.reference import Reference
from napari_deform.editing.structure_table import StructureRecord, StructureTable
from napari_deform.geometry.scan import Array, Plane, Scan, ScanIndex
from napari_deform.model.case_conversion import to_segmentation
from napari_deform.model.result import Segmentation
from napari_deform.model.serialization.case_file import GridSchema, StoredCase
from napari_deform.mrep.result import MaskFit

type Constraint = Correction | Exclusion | Mark


@dataclass(frozen=True)
class Change:
    """The result of a command, which `CaseDocument.commit` makes current.

    Attributes
    ----------
    message, is_warning
        What to tell the user.
    records
        Changes to the structure table, which are undone together with `state`.
    is_undoable
        If False, the change only adds shapes that the user already had, and no undo removes them.
    new_shapes
        The shapes that a search has found, for a view to scroll to.
    mask_fits
        The quality of new m-reps, by shape id.
    suggested_plane
        Where another mark would help most.
    """

    state: CaseState
    message: str = ""
    is_warning: bool = False
    records: Mapping[StructureId, StructureRecord] = field(default_factory=dict)
    is_undoable: bool = True
    new_shapes: tuple[EditableShape, ...] = ()
    mask_fits: Mapping[int, MaskFit] = field(default_factory=dict)
    suggested_plane: Plane | None = None


class Command(ABC):
    """One user action. It holds its arguments, and may be computed in any thread."""

    title: ClassVar[str] = ""  # of its progress bar; only commands with a title can be cancelled

    @abstractmethod
    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        """Return the next state of `document` without changing it, or raise `DeformError`."""


class CaseDocument:
    """One scan with its shapes, constraints and verdicts.

    It changes only through `commit`, `undo` and `redo`, each of which emits `changed`.
    """

    changed = Signal()

    def __init__(
        self,
        scan: Scan,
        structures: StructureTable,
        history: History | None = None,
        reference: Reference | None = None,
    ) -> None:
        self.scan = scan
        self.structures = structures
        self.history = history or History(CaseState())
        self.reference = reference or Reference(scan)
        self._footprints: WeakKeyDictionary[Fit, Footprint] = WeakKeyDictionary()
        self._fill_cache: WeakKeyDictionary[Shape, tuple[ScanIndex, Array]] = WeakKeyDictionary()
        self._cached_result: tuple[CaseState, object, Segmentation] | None = None

    @property
    def state(self) -> CaseState:
        return self.history.state

    @property
    def status(self) -> Status:
        return self.state.get_status(self.scan)

    def execute(self, command: Command, progress: Progress = NO_PROGRESS) -> Change:
        """Apply and commit `command`, and return its change."""
        change = command.apply(self, progress)
        self.commit(change)
        return change

    def commit(self, change: Change) -> None:
        """Make the state of `change` current, and emit `changed`."""
        if change.state == self.state and not change.records:
            return
        if change.is_undoable:
            self.history.redo_stack.clear()
            self._restore(Snapshot(change.state, change.records), self.history.undo_stack)
        else:
            existing = set(self.state.shapes)
            self.history.add_to_past([shape for shape in change.state.shapes if shape not in existing])
            self._restore(Snapshot(change.state), deque())

    def undo(self) -> bool:
        """Return False if there was nothing to undo."""
        if can_undo := bool(self.history.undo_stack):
            self._restore(self.history.undo_stack.pop(), self.history.redo_stack)
        return can_undo

    def redo(self) -> bool:
        """Return False if there was nothing to redo."""
        if can_redo := bool(self.history.redo_stack):
            self._restore(self.history.redo_stack.pop(), self.history.undo_stack)
        return can_redo

    def get_shapes(
        self, structure_id: StructureId | None = None, plane: Plane | None = None
    ) -> list[EditableShape]:
        """Return the shapes of `structure_id` or of all structures, and only those that meet any `plane`."""
        scope = self.get_scope(structure_id)
        return [
            shape
            for shape in self.state.shapes
            if shape.structure_id in scope and (plane is None or shape.fit.shape.intersects_plane(plane))
        ]

    def get_scope(self, selected_id: StructureId | None) -> set[StructureId]:
        """Return the ids for which `is_in_scope` of `selected_id` is true."""
        return {key for key in self.structures.records if self.is_in_scope(key, selected_id)}

    def is_in_scope(self, structure_id: StructureId, selected_id: StructureId | None) -> bool:
        """Return whether `structure_id` is listed, and is `selected_id` unless that is None."""
        resolved_id = self.structures.resolve(structure_id)
        return resolved_id is not None and (
            selected_id is None or resolved_id == self.structures.resolve(selected_id)
        )

    def find_shape(self, shape_id: int) -> EditableShape | None:
        """Return the shape with `shape_id`, or None."""
        return next((shape for shape in self.get_shapes() if shape.id == shape_id), None)

    def locate_largest_shape(self, structure_id: StructureId | None = None) -> Array | None:
        """Return the centre, in indices, of the largest shape of `structure_id` or of all, if any."""
        geometries = [shape.fit.shape for shape in self.get_shapes(structure_id)]
        if not geometries:
            return None
        largest = max(geometries, key=lambda geometry: geometry.radius)
        return largest.to_index(self.scan, largest.points.mean(0))

    def get_fit(self, shape: EditableShape) -> Fit:
        """Return the shape's fit with its structure's current name, value and colour."""
        return replace(shape.fit, structure=self.structures[shape.structure_id])

    def get_frame(self, shape: EditableShape) -> int:
        return get_frame(shape.plane, self.scan)

    def get_footprint(self, fit: Fit) -> Footprint:
        """Return the pixels that `fit` covers, from a cache."""
        if fit not in self._footprints:
            self._footprints[fit] = Footprint.from_fit(fit, self.scan)
        return self._footprints[fit]

    def is_protected(self, shape: EditableShape) -> bool:
        """Return whether the user drew, corrected or approved `shape`, so that no search may replace it."""
        return shape.origin not in (Origin.MODEL, Origin.PROMPTED) or shape in self.state.approved_shapes

    def is_user_made(self, shape: EditableShape) -> bool:
        """Return whether the user drew, marked or corrected `shape` on its own plane."""
        return shape.origin not in (Origin.MODEL, Origin.PROMPTED, Origin.COMPLETED)

    def get_marks(self, structure_id: StructureId | None = None) -> list[Mark]:
        """Return the marks of `structure_id` or of all listed structures, and those of the background."""
        return [
            mark for mark in self.state.marks if not mark.name or self.is_in_scope(mark.name, structure_id)
        ]

    def is_rough(self, shape: EditableShape) -> bool:
        """Return whether `shape` is an outline that has been neither fitted nor approved."""
        return shape.origin is Origin.DRAWN and shape not in self.state.approved_shapes

    def is_unnamed(self, shape: EditableShape) -> bool:
        """Return whether `shape` was drawn with no structure selected, and its structure has no real name."""
        return not shape.is_named and bool(
            PLACEHOLDER_NAME.fullmatch(self.structures[shape.structure_id].name)
        )

    def get_constraints(self) -> dict[Constraint, Structure]:
        """Return the user's corrections, exclusions and outside clicks, with their structures."""
        constraints: dict[Constraint, Structure] = {
            correction: self.structures[shape.structure_id]
            for shape in self.get_shapes()
            for correction in shape.fit.corrections
        }
        for exclusion in self.state.exclusions:
            if structure := self.structures.get(exclusion.structure_id):
                constraints[exclusion] = structure
        for mark in self.get_marks():
            if mark.kind is MarkKind.OUTSIDE and mark.is_click:
                constraints[mark] = self.structures[mark.name]
        return constraints

    def to_segmentation(self) -> Segmentation:
        """Return what an export of this case holds."""
        state = self.state
        records = self.structures.records
        cached = self._cached_result
        if cached is None or cached[0] is not state or cached[1] is not records:
            cached = self._cached_result = (
                state,
                records,
                replace(to_segmentation(state, self.scan, self.structures.get), fill_cache=self._fill_cache),
            )
        return cached[2]

    def to_stored(self) -> StoredCase:
        state = self.state
        used_ids = {shape.structure_id for shape in (*state.shapes, *state.approved_shapes)}
        used_ids.update(state.searched_ids, (exclusion.structure_id for exclusion in state.exclusions))
        used_ids.update(mark.name for mark in state.marks)
        structures = {
            structure_id: self.structures.get(structure_id) or record.structure
            for structure_id, record in self.structures.records.items()
            if structure_id in used_ids
        }
        return StoredCase(state, structures, GridSchema.from_scan(self.scan), self.history.results_digest)

    def _restore(self, snapshot: Snapshot, opposite_stack: deque[Snapshot]) -> None:
        """Make `snapshot` current, and push what it replaces onto `opposite_stack`."""
        previous = self.state
        records = self.structures.records
        opposite_stack.append(Snapshot(previous, {key: records[key] for key in snapshot.records}))
        old_strokes = previous.label_strokes
        new_strokes = snapshot.state.label_strokes
        for stroke in reversed(old_strokes[len(new_strokes) :]):
            self.reference.paint(stroke, is_undo=True)
        for stroke in new_strokes[len(old_strokes) :]:
            self.reference.paint(stroke)
        self.history.state = snapshot.state
        # Only the membership is restored, as the name or the colour may have changed since.
        self.structures.put(
            {
                key: replace(record, structure=records[key].structure)
                for key, record in snapshot.records.items()
            }
        )
        self.changed.emit()
