"""The undo history of one case."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from napari_deform.data.case import CaseState, EditableShape, StructureId
from napari_deform.editing.structure_table import StructureRecord

MAX_UNDO_STEPS = 200


@dataclass(frozen=True)
class Snapshot:
    """What an undo or a redo restores. `records` is non-empty only for a merge or a removal."""

    state: CaseState
    records: Mapping[StructureId, StructureRecord] = field(default_factory=dict)


class History:
    """The current state of a case, with its earlier and undone ones.

    It holds no pixels, so a review keeps it while other cases are open.
    """

    def __init__(self, state: CaseState, results_digest: str = "") -> None:
        self.state = state
        self.results_digest = results_digest  # not undone, or a reopened case would merge the result again
        self.undo_stack: deque[Snapshot] = deque(maxlen=MAX_UNDO_STEPS)
        self.redo_stack: deque[Snapshot] = deque()
        shapes = [*state.shapes, *state.approved_shapes]
        self._shape_ids = count(1 + max((shape.id for shape in shapes), default=0))

    def allocate_shape_id(self) -> int:
        return next(self._shape_ids)

    def get_states(self) -> list[CaseState]:
        return [self.state, *(snapshot.state for snapshot in (*self.undo_stack, *self.redo_stack))]

    def add_to_past(self, shapes: Sequence[EditableShape]) -> None:
        """Add `shapes` to every snapshot, so that no undo or redo removes them."""
        for stack in (self.undo_stack, self.redo_stack):
            for index, snapshot in enumerate(list(stack)):
                state = replace(snapshot.state, shapes=(*snapshot.state.shapes, *shapes))
                stack[index] = replace(snapshot, state=state)
