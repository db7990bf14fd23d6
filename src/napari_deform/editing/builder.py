"""Building the next state of a document, for commands."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from napari_deform.data.case import CaseState, EditableShape, Origin, Status, StructureId
from napari_deform.data.fits import Fit, Shape
from napari_deform.editing.document import CaseDocument
from napari_deform.geometry.scan import Plane, get_free_axes
from napari_deform.snake.stacks import propagate_edits


class StateBuilder:
    """A mutable copy of a document's shapes and constraints. Untouched shapes stay identical."""

    def __init__(self, document: CaseDocument) -> None:
        self.document = document
        self.shapes = {shape.id: shape for shape in document.state.shapes}
        self.exclusions = list(document.state.exclusions)
        self.searched_ids = list(document.state.searched_ids)
        self.marks = list(document.state.marks)

    def get_shapes(self, structure_id: StructureId | None = None) -> list[EditableShape]:
        """Return the shapes of `structure_id`, or of all listed structures if that is None."""
        scope = self.document.get_scope(structure_id)
        return [shape for shape in self.shapes.values() if shape.structure_id in scope]

    def put(self, shape: EditableShape) -> EditableShape:
        """Add `shape`, or replace the one with its id, and return it."""
        self.shapes[shape.id] = shape
        return shape

    def add(self, structure_id: StructureId, fit: Fit, origin: Origin) -> EditableShape:
        """Add `fit` to `structure_id` as a shape with a new id and this `origin`, and return the shape."""
        return self.put(EditableShape(self.document.history.allocate_shape_id(), structure_id, fit, origin))

    def remove(self, shapes: Iterable[EditableShape]) -> None:
        for shape in shapes:
            self.shapes.pop(shape.id, None)

    def correct(self, shape: EditableShape, fits: Sequence[Fit]) -> list[EditableShape]:
        """Replace `shape` by the user's `fits`, of the same instance. The first one keeps its id."""
        origin = shape.origin if shape.origin in (Origin.DRAWN, Origin.MASK) else Origin.CORRECTED
        if not fits:
            self.remove([shape])
        corrected = []
        for index, fit in enumerate(fits):
            shape_id = self.document.history.allocate_shape_id() if index else shape.id
            fit = replace(fit, instance=shape.fit.instance, expected_dice=shape.fit.expected_dice, size=None)
            corrected.append(self.put(replace(shape, id=shape_id, fit=fit, origin=origin)))
        return corrected

    def propagate_correction(
        self, before: EditableShape, after: Sequence[EditableShape], tolerance: float = 0
    ) -> None:
        """Move the instance's unprotected contours on nearby planes as its fits went from `before` to
        `after`.

        Differences under `tolerance` pixels are not propagated.
        """
        document = self.document
        followers = [
            shape
            for shape in self.shapes.values()
            if (shape.structure_id, shape.fit.instance) == (before.structure_id, before.fit.instance)
            and not document.is_protected(shape)
            and document.get_frame(shape) not in document.state.verdicts.keys() - {document.get_frame(before)}
        ]
        after_fits = [shape.fit for shape in after]
        fits = propagate_edits(
            [shape.fit for shape in followers], [before.fit], after_fits, document.scan, tolerance
        )
        for shape, fit in zip(followers, fits, strict=True):
            if fit is not shape.fit:
                self.put(replace(shape, fit=fit))

    def find_instance(self, structure_id: StructureId, geometry: Shape) -> int | None:
        """Return the instance of `structure_id` that `geometry` continues from the nearest parallel plane."""
        shapes = [shape for shape in self.get_shapes(structure_id) if not shape.is_solid]
        occupied = {shape.fit.instance for shape in shapes if shape.plane == geometry.plane}
        centre = geometry.points.mean(0)
        candidates = []
        for shape in shapes:
            if (
                get_free_axes(shape.plane) == get_free_axes(geometry.plane)
                and shape.fit.instance not in occupied
            ):
                other = shape.fit.shape
                distance = np.linalg.norm(other.points.mean(0) - centre) / (other.radius + geometry.radius)
                if distance < 1:
                    candidates.append(
                        (_count_steps(shape.plane, geometry.plane), distance, shape.fit.instance)
                    )
        return min(candidates)[-1] if candidates else None

    def allocate_instance(self, structure_id: StructureId) -> int:
        """Return the lowest instance number that `structure_id` does not use."""
        used = {shape.fit.instance for shape in self.get_shapes(structure_id)}
        return next(instance for instance in count(1) if instance not in used)

    def assign_instance(self, structure_id: StructureId, geometry: Shape) -> int:
        """Return the instance of `structure_id` that `geometry` continues, or else a new one."""
        return self.find_instance(structure_id, geometry) or self.allocate_instance(structure_id)

    def build(self, withdraws_rejection: bool = True) -> CaseState:
        """Return the new state. With `withdraws_rejection`, a rejected frame that changed is unreviewed."""
        state = self.document.state
        shapes = tuple(self.shapes.values())
        changed_frames = {self.document.get_frame(shape) for shape in set(shapes) ^ set(state.shapes)}
        verdicts = {
            frame: verdict
            for frame, verdict in state.verdicts.items()
            if not (withdraws_rejection and verdict.status is Status.REJECTED and frame in changed_frames)
        }
        return replace(
            state,
            shapes=shapes,
            exclusions=tuple(self.exclusions),
            verdicts=verdicts,
            marks=tuple(self.marks),
            searched_ids=tuple(dict.fromkeys(self.searched_ids)),
        )


def _count_steps(first: Plane, second: Plane) -> int:
    return sum(abs((a or 0) - (b or 0)) for a, b in zip(first, second, strict=True))
