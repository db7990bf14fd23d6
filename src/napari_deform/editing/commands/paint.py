"""Brush strokes. A stroke changes only the shapes under it, and keeps touching instances separate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import Progress
from napari_deform.data.case import EditableShape, LabelStroke, Origin, StructureId
from napari_deform.data.corrections import Redrawn, drop_superseded
from napari_deform.data.drawings import Drawing
from napari_deform.data.fits import Fit
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.commands.outlines import make_corrected_fits
from napari_deform.editing.commands.removal import delete_shapes
from napari_deform.editing.document import CaseDocument, Change, Command
from napari_deform.editing.footprint import Footprint
from napari_deform.geometry.masks import compute_extent
from napari_deform.geometry.scan import Array, Plane, get_free_axes
from napari_deform.model.corrections import apply_corrections
from napari_deform.snake.shape import Contours

TRACING_ERROR = 0.75  # pixels, by which tracing its mask moves the unpainted part of an outline
MIN_NESTED_FRACTION = 0.8  # of a painted shape, inside a structure that surrounds it


@dataclass(frozen=True)
class Paint(Command):
    """Add the pixels at `indices` (pixels, axes) to a structure. `plane` is the one in view."""

    indices: Array
    plane: Plane
    structure_id: StructureId

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        painter = _Painter(StateBuilder(document), self.plane, progress)
        painter.paint(Footprint.from_indices(self.indices), self.structure_id)
        return Change(painter.builder.build(), "Painted.")


@dataclass(frozen=True)
class Erase(Command):
    """Remove the pixels at `indices` (pixels, axes) from a structure. `plane` is the one in view."""

    indices: Array
    plane: Plane
    structure_id: StructureId | None = None

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        painter = _Painter(StateBuilder(document), self.plane, progress)
        if not painter.erase(Footprint.from_indices(self.indices), self.structure_id):
            raise DeformError("the eraser met no annotation of the selected structure, so nothing was erased")
        return Change(painter.builder.build(), "Erased.")


@dataclass(frozen=True)
class PaintReference(Command):
    """Set the reference labels at `indices` (pixels, axes) to `values`. Shapes made from them follow."""

    indices: Array
    values: Array
    plane: Plane

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        painter = _Painter(StateBuilder(document), self.plane, progress)
        shapes = document.get_shapes()
        if shapes and all(shape.origin is Origin.MASK and not shape.is_solid for shape in shapes):
            painter.erase(Footprint.from_indices(self.indices), None)
            for value in np.unique(self.values[self.values > 0]).tolist():
                structure_id = document.reference.find_structure(value, document.structures)
                if document.structures.get(structure_id):
                    stroke = Footprint.from_indices(self.indices[self.values == value])
                    painter.paint(stroke, structure_id, Origin.MASK)
        state = painter.builder.build()
        indices = tuple(self.indices.T)
        label_stroke = LabelStroke(indices, document.reference.labels[indices], self.values)
        return Change(replace(state, label_strokes=(*state.label_strokes, label_stroke)))


class _Painter:
    def __init__(self, builder: StateBuilder, plane: Plane, progress: Progress) -> None:
        self.builder = builder
        self._document = builder.document
        self._view_axes = get_free_axes(plane)
        self._progress = progress

    def erase(self, stroke: Footprint, structure_id: StructureId | None) -> bool:
        """Return whether the stroke met any shape."""
        shapes = self._find_touched(stroke, structure_id)
        edits = {shape: self._get_footprint(shape).subtract(stroke) for shape in shapes}
        self._apply_edits(edits, follows=True)
        return bool(shapes)

    def paint(self, stroke: Footprint, structure_id: StructureId, origin: Origin = Origin.CORRECTED) -> None:
        shapes = self.builder.get_shapes(structure_id)
        if shapes and all(shape.is_line for shape in shapes):
            raise DeformError("an open line cannot be painted; draw over it, or pin it")
        new_pixels = stroke
        for shape in self._find_touched(stroke, structure_id):
            new_pixels = new_pixels.subtract(self._get_footprint(shape))
        if new_pixels.size:
            self._add_pixels(new_pixels, structure_id, origin)
        painted = self._find_touched(stroke, structure_id)
        covered = [
            shape
            for shape in self._find_touched(stroke, None)
            if shape not in painted and not self._is_below(shape, painted)
        ]
        self._apply_edits(
            {shape: self._get_footprint(shape).subtract(stroke) for shape in covered}, follows=False
        )

    def _get_footprint(self, shape: EditableShape) -> Footprint:
        return self._document.get_footprint(shape.fit)

    def _find_touched(self, stroke: Footprint, structure_id: StructureId | None) -> list[EditableShape]:
        return [
            shape
            for shape in self.builder.get_shapes(structure_id)
            if not shape.is_line and self._get_footprint(shape).count_overlap(stroke)
        ]

    def _is_below(self, outer: EditableShape, painted: Sequence[EditableShape]) -> bool:
        """Return whether `outer` surrounds the painted shapes and needs no hole, as a cell its nucleus."""
        scan = self._document.scan
        footprint = self._get_footprint(outer)
        return all(
            self._get_footprint(shape).count_overlap(footprint)
            > MIN_NESTED_FRACTION * self._get_footprint(shape).size
            and compute_extent(shape.fit.fill(scan)[1]) < compute_extent(outer.fit.fill(scan)[1])
            for shape in painted
            if self._get_footprint(shape).count_overlap(footprint)
        )

    def _add_pixels(self, pixels: Footprint, structure_id: StructureId, origin: Origin) -> None:
        """Give each connected part of `pixels` to the shapes that it touches, or make it a new shape."""
        annotations = [shape for shape in self.builder.get_shapes(structure_id) if not shape.is_line]
        contours = [shape for shape in annotations if not shape.is_solid]
        solids = [shape for shape in annotations if shape.is_solid]
        # New pixels join the contours on the contours' own planes, whatever the view.
        axes = get_free_axes(contours[0].plane) if contours and not solids else self._view_axes
        edits: dict[EditableShape, Footprint] = {}
        for plane in pixels.get_planes(axes):
            for part in _split_components(pixels.get_section(plane)):
                surroundings = part.dilate(1, axes)
                owners = [
                    shape
                    for shape in contours
                    if shape.plane == plane and surroundings.count_overlap(self._get_footprint(shape))
                ]
                if not owners and not solids:
                    self._add_contours(part, plane, structure_id, origin)
                    continue
                for shape, owned_pixels in self._divide(part, owners or solids[:1]).items():
                    edits[shape] = edits.get(shape, self._get_footprint(shape)).add(owned_pixels)
        self._apply_edits(edits, follows=True)

    def _divide(self, part: Footprint, owners: Sequence[EditableShape]) -> dict[EditableShape, Footprint]:
        """Give each pixel of `part` to the nearest of `owners`."""
        if len(owners) == 1:
            return {owners[0]: part}
        indices = part.get_indices()
        distances = [KDTree(self._get_footprint(shape).get_indices()).query(indices)[0] for shape in owners]
        nearest = np.argmin(distances, 0)
        return {
            owners[index]: Footprint.from_indices(indices[nearest == index]) for index in np.unique(nearest)
        }

    def _add_contours(self, part: Footprint, plane: Plane, structure_id: StructureId, origin: Origin) -> None:
        scan = self._document.scan
        for piece in part.trace(plane, scan):
            geometry = Contours((piece,), plane, scan.unit)
            instance = self.builder.assign_instance(structure_id, geometry)
            fit = Fit.from_drawn_shape(self._document.structures[structure_id], geometry, instance)
            redrawn = Redrawn(plane, tuple(geometry.to_drawings(scan)))
            self.builder.add(structure_id, replace(fit, corrections=(redrawn,)), origin)

    def _apply_edits(self, edits: dict[EditableShape, Footprint], follows: bool) -> None:
        """Give each shape its new pixels. If `follows`, the rest of its unprotected instance moves too."""
        scan = self._document.scan
        replacements = {}
        for shape, footprint in edits.items():
            if shape.is_solid:
                self._edit_solid(shape, footprint, follows)
            elif footprint.size:
                geometries = [
                    Contours((piece,), shape.plane, scan.unit) for piece in footprint.trace(shape.plane, scan)
                ]
                geometries.sort(key=lambda geometry: -geometry.radius)
                replacements[shape] = self.builder.correct(
                    shape, make_corrected_fits(shape, geometries, scan)
                )
            else:
                delete_shapes(self.builder, [shape])
        for shape, replacement in replacements.items() if follows else ():
            self.builder.propagate_correction(shape, replacement, TRACING_ERROR)

    def _edit_solid(self, shape: EditableShape, footprint: Footprint, follows: bool) -> None:
        scan = self._document.scan
        previous = self._get_footprint(shape)
        difference = footprint.subtract(previous).add(previous.subtract(footprint))
        corrections = []
        for plane in difference.get_planes(self._view_axes):
            rings = [ring for piece in footprint.trace(plane, scan) for ring in piece]
            corrections.append(
                Redrawn(plane, tuple(Drawing.from_contour(ring, scan, plane) for ring in rings))
            )
        fit = shape.fit
        if follows and shape not in self._document.state.approved_shapes and fit.mrep.is_legal:
            fits = apply_corrections(fit.structure, [fit], corrections, scan, self._progress)
        else:
            fits = [replace(fit, corrections=tuple(drop_superseded([*fit.corrections, *corrections])))]
        self.builder.correct(shape, fits)


def _split_components(footprint: Footprint) -> list[Footprint]:
    labels, component_count = ndimage.label(footprint.mask, np.ones((3,) * footprint.mask.ndim))
    return [Footprint(footprint.box, labels == label) for label in range(1, component_count + 1)]
