"""Adding boxes, clicks and strokes. A mark's name is the id of its structure, or empty for the background."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_deform.completion.planes import group_marks, needs_sam, outline_plane
from napari_deform.core.errors import DeformError
from napari_deform.core.progress import Progress
from napari_deform.data.case import Origin, StructureId
from napari_deform.data.marks import Mark, MarkKind
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.document import CaseDocument, Change, Command
from napari_deform.editing.instances import find_shape_at
from napari_deform.editing.merging import apply_outside_marks, merge_fits, replace_fits
from napari_deform.geometry.scan import Array
from napari_deform.model.mask_fits import trace_plane
from napari_deform.networks.sam import Sam

WITHOUT_SAM_MESSAGE = "Outlined from edges alone, as SAM or its weights are missing."


@dataclass(frozen=True)
class AddMark(Command):
    """Outline an object from a box or a click, or correct its outline by a further click.

    An outside click that belongs to no such outline removes the part of a result that it is on.
    """

    mark: Mark
    get_sam: Callable[[], Sam | None]

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        self.mark.check_bounds(document.scan)
        mark = self.mark if self.mark.name else replace(self.mark, name=self._find_structure(document))
        builder = StateBuilder(document)
        plane_marks = [item for item in document.get_marks(mark.name) if item.plane == mark.plane]
        shapes = [shape for shape in document.get_shapes(mark.name) if shape.plane == mark.plane]
        if not any(shape.origin is Origin.MARKED for shape in shapes):
            # Their outline has been deleted or redrawn since.
            builder.marks = [
                item for item in builder.marks if not (item in plane_marks and needs_sam([item]))
            ]
        builder.marks.append(mark)
        plane_marks = [item for item in builder.marks if item in (*plane_marks, mark) and not item.is_stroke]
        for box, clicks in group_marks(plane_marks):
            if mark is box or mark in clicks:
                return self._outline_object(builder, mark, [*filter(None, [box]), *clicks])
        return _remove_leak(builder, mark, progress)

    def _find_structure(self, document: CaseDocument) -> StructureId:
        """Return the structure of the smallest shape that the click is on."""
        if shape := find_shape_at(document, self.mark.points[0]):
            return shape.structure_id
        raise DeformError("click on the part of a shape that should go")

    def _outline_object(self, builder: StateBuilder, mark: Mark, marks: Sequence[Mark]) -> Change:
        document = builder.document
        sam = self.get_sam()
        mask = outline_plane(document.scan.extract_plane(mark.plane), marks, sam)
        fits = trace_plane(document.structures[mark.name], mask, document.scan, mark.plane)
        # An m-rep stays until Complete, and the outline does not give way to it.
        solids = [shape for shape in builder.get_shapes(mark.name) if shape.is_solid]
        builder.remove(solids)
        merge_fits(builder, mark.name, fits, Origin.MARKED, lambda _: True)
        for shape in solids:
            builder.put(shape)
        if sam is None:
            return Change(builder.build(), WITHOUT_SAM_MESSAGE, is_warning=True)
        if all(item.kind is MarkKind.INSIDE for item in marks):
            return Change(builder.build(), "Outlined. Click the same point again for another outline.")
        return Change(builder.build(), "Outlined.")


def _remove_leak(builder: StateBuilder, mark: Mark, progress: Progress) -> Change:
    document = builder.document
    shapes = builder.get_shapes(mark.name)
    # The user's own outlines on other planes stay as they are.
    shapes = [
        shape
        for shape in shapes
        if shape.is_solid or shape.plane == mark.plane or not document.is_user_made(shape)
    ]
    fits = [shape.fit for shape in shapes]
    remaining = apply_outside_marks(fits, [mark], document.scan, progress)
    replace_fits(builder, shapes, remaining)
    name = document.structures[mark.name].name
    return Change(builder.build(), f"That point is not {name}, and later fits leave it out.")


@dataclass(frozen=True)
class PaintStrokes(Command):
    """Take the pixels `indices` (count, axes) from earlier strokes, and give them to `stroke`, if any."""

    indices: Array
    stroke: Mark | None = None

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        shape = document.scan.data.shape
        painted = np.ravel_multi_index(tuple(self.indices.T), shape)
        builder = StateBuilder(document)
        builder.marks = []
        for mark in document.state.marks:
            if not mark.is_stroke:
                builder.marks.append(mark)
                continue
            is_retained = ~np.isin(np.ravel_multi_index(tuple(mark.points.astype(int).T), shape), painted)
            if is_retained.any():
                builder.marks.append(
                    mark if is_retained.all() else replace(mark, points=mark.points[is_retained])
                )
        if self.stroke:
            self.stroke.check_bounds(document.scan)
            builder.marks.append(self.stroke)
        return Change(builder.build())
