"""Pinning a boundary to a point."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import Progress
from napari_deform.data.case import EditableShape, StructureId
from napari_deform.data.corrections import Pin
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.document import CaseDocument, Change, Command
from napari_deform.geometry.scan import Array, Plane, Scan
from napari_deform.model.case_conversion import split_pieces
from napari_deform.model.corrections import apply_corrections


@dataclass(frozen=True)
class AddPin(Command):
    """Bend a boundary through `position`, in the scan's indices.

    The shape is `shape_id`, or else the nearest on `plane` that belongs to the structure and is not hidden.
    """

    position: Array
    plane: Plane
    structure_id: StructureId | None = None
    hidden_ids: frozenset[StructureId] = frozenset()
    shape_id: int | None = None

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        candidates = [
            shape
            for shape in document.get_shapes(self.structure_id, self.plane)
            if document.structures.resolve(shape.structure_id) not in self.hidden_ids
            and self.shape_id in (None, shape.id)
        ]
        if not candidates:
            raise DeformError("fit a shape first, and then pin where its boundary should be")
        shape = _find_nearest_shape(candidates, self.position, document.scan)
        builder = StateBuilder(document)
        fits = apply_corrections(
            shape.fit.structure, [shape.fit], [Pin(self.position)], document.scan, progress
        )
        builder.propagate_correction(shape, builder.correct(shape, split_pieces(fits)))
        return Change(builder.build(), "Pinned.")


def _find_nearest_shape(shapes: Sequence[EditableShape], position: Array, scan: Scan) -> EditableShape:
    """Return the one of `shapes` whose boundary is nearest to `position`, in the indices of `scan`."""
    distances = []
    # The shapes of one plane are measured together, as there may be thousands.
    for _, group in groupby(shapes, lambda shape: shape.plane):
        geometries = [shape.fit.shape for shape in group]
        points = [geometry.points for geometry in geometries]
        offsets = np.concatenate(points) - geometries[0].to_mm(scan, position)
        first_indices = np.cumsum([0, *map(len, points[:-1])])
        distances.append(np.minimum.reduceat(np.linalg.norm(offsets, axis=1), first_indices))
    return shapes[int(np.concatenate(distances).argmin())]
