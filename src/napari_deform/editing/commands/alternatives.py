"""Adopting a shape of the cloud around a fit."""

from dataclasses import dataclass, replace

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import Progress
from napari_deform.data.case import EditableShape
from napari_deform.data.corrections import Pin
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.commands.outlines import make_corrected_fits
from napari_deform.editing.document import CaseDocument, Change, Command
from napari_deform.geometry.scan import Array


@dataclass(frozen=True)
class AdoptAlternative(Command):
    """Move the points of `shape` along their normals by `offsets` mm, as a lasting correction."""

    shape: EditableShape
    offsets: Array

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        shape = self.shape
        if shape not in document.state.shapes:
            raise DeformError("the fit has changed since; test it again")
        geometry = shape.fit.shape.shift_boundary(self.offsets)
        builder = StateBuilder(document)
        if shape.is_solid:
            # Redrawn slices stay as they are. A pin where it moves most brings a later fit back to it.
            peak = geometry.points[np.abs(self.offsets).argmax()]
            corrections = (*shape.fit.corrections, Pin(document.scan.to_index(peak)))
            builder.correct(shape, [replace(shape.fit.with_shape(geometry), corrections=corrections)])
        else:
            fits = make_corrected_fits(shape, geometry.split_pieces(), document.scan)
            builder.propagate_correction(shape, builder.correct(shape, fits))
        return Change(builder.build(), "Adopted as a correction. Undo takes it back.")
