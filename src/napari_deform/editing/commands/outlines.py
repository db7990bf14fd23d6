"""Drawing outlines and editing their vertices."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_deform.core.progress import Progress
from napari_deform.data.case import EditableShape, Origin, StructureId
from napari_deform.data.corrections import Redrawn
from napari_deform.data.drawings import Drawing
from napari_deform.data.fits import Fit, Shape
from napari_deform.data.labels import name_nested_drawings
from napari_deform.data.structures import Structure
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.commands.removal import delete_shapes
from napari_deform.editing.document import CaseDocument, Change, Command
from napari_deform.geometry import polygons
from napari_deform.geometry.masks import compute_dice
from napari_deform.geometry.scan import Plane, Scan
from napari_deform.model.corrections import apply_corrections, compute_redrawn_dice
from napari_deform.snake.shape import PlaneShape

MIN_REDRAW_DICE = 0.4  # of an outline that is drawn over a shape, and not beside it or as a hole
MAX_END_DISTANCE = 1 / 3  # radii from an m-rep, within which an outline beyond its end extends it


@dataclass(frozen=True)
class NewOutline:
    """A drawing, with the id that its shape will have. With no `structure_id`, its nesting names it."""

    shape_id: int
    drawing: Drawing
    structure_id: StructureId | None = None


@dataclass(frozen=True)
class AddOutlines(Command):
    """Add outlines as they are drawn. One inside another of the same structure is a hole."""

    outlines: tuple[NewOutline, ...]
    is_undoable: bool = True

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        builder = StateBuilder(document)
        outlines_by_plane = defaultdict(list)
        for outline in self.outlines:
            outlines_by_plane[outline.drawing.plane(document.scan)].append(outline)
        for plane, outlines in outlines_by_plane.items():
            unnamed_ids = _name_by_nesting(
                builder, plane, [item for item in outlines if not item.structure_id]
            )
            for outline in sorted(
                outlines, key=lambda item: -_to_geometry(item.drawing, document.scan).radius
            ):
                _add_outline(builder, outline, outline.structure_id or unnamed_ids[outline.shape_id])
        return Change(builder.build(), is_undoable=self.is_undoable)


@dataclass(frozen=True)
class DrawOutline(Command):
    """Redraw the shape of `structure_id` that an outline is drawn over, or else add the outline."""

    outline: NewOutline
    structure_id: StructureId | None = None

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        drawing = self.outline.drawing
        plane = drawing.plane(document.scan)
        bounds = _to_geometry(drawing, document.scan).bounds
        matches = [
            (*_match_outline(shape, drawing, document.scan), shape)
            for shape in document.get_shapes(self.structure_id, plane)
            if not document.is_rough(shape)
            and not drawing.is_box
            and shape.is_line == drawing.is_open
            and (shape.is_line or shape.is_solid or shape.fit.shape.meets_bounds(bounds))
        ]
        if not matches or (best := max(matches, key=lambda match: match[0]))[0] < MIN_REDRAW_DICE:
            return AddOutlines((self.outline,)).apply(document, progress)
        _, ring_index, shape = best
        builder = StateBuilder(document)
        if shape.is_solid:
            redrawn = Redrawn(plane, (drawing,))
            builder.correct(
                shape, apply_corrections(shape.fit.structure, [shape.fit], [redrawn], document.scan, progress)
            )
        else:
            drawings = shape.fit.shape.to_drawings(document.scan)
            drawings[ring_index] = drawing
            if ring_index == 0:  # holes that the new outline leaves out would become pieces
                rings = polygons.find_enclosing_rings([item.to_contour(document.scan) for item in drawings])
                drawings[1:] = [
                    hole for hole, outer in zip(drawings[1:], rings[1:], strict=True) if 0 in outer
                ]
            builder.propagate_correction(shape, _replace_outlines(builder, shape, drawings))
        return Change(builder.build(), f"Redrawn exactly, as {document.structures[shape.structure_id].name}.")


@dataclass(frozen=True)
class EditOutlines(Command):
    """Replace the outlines of some shapes, by shape id. A shape with no outlines is deleted."""

    drawings: Mapping[int, Sequence[Drawing]]

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        builder = StateBuilder(document)
        for shape in document.get_shapes():
            if self.drawings.get(shape.id):
                _replace_outlines(builder, shape, self.drawings[shape.id])
            elif shape.id in self.drawings:
                delete_shapes(builder, [shape])
        return Change(builder.build())


@dataclass(frozen=True)
class AssignStructure(Command):
    """Move shapes to another structure."""

    shape_ids: frozenset[int]
    structure_id: StructureId

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        builder = StateBuilder(document)
        for shape in document.get_shapes():
            if shape.id in self.shape_ids:
                if not document.is_in_scope(shape.structure_id, self.structure_id):
                    delete_shapes(builder, [shape])
                fit = replace(shape.fit, instance=builder.assign_instance(self.structure_id, shape.fit.shape))
                origin = shape.origin if shape.origin is Origin.DRAWN else Origin.CORRECTED
                builder.put(
                    replace(shape, structure_id=self.structure_id, fit=fit, origin=origin, is_named=True)
                )
        return Change(builder.build())


def make_corrected_fits(shape: EditableShape, geometries: Sequence[Shape], scan: Scan) -> list[Fit]:
    """Return exact fits of `geometries` on `scan`, marked as redrawn unless `shape` is only drawn."""
    drawings = tuple(drawing for geometry in geometries for drawing in geometry.to_drawings(scan))
    corrections = (
        () if shape.origin is Origin.DRAWN or not geometries else (Redrawn(geometries[0].plane, drawings),)
    )
    return [
        replace(Fit.from_drawn_shape(shape.fit.structure, geometry), corrections=corrections)
        for geometry in geometries
    ]


def _to_geometry(drawing: Drawing, scan: Scan) -> Shape:
    return PlaneShape.from_drawings([drawing], scan)[0]


def _replace_outlines(
    builder: StateBuilder, shape: EditableShape, drawings: Sequence[Drawing]
) -> list[EditableShape]:
    scan = builder.document.scan
    return builder.correct(shape, make_corrected_fits(shape, PlaneShape.from_drawings(drawings, scan), scan))


def _name_by_nesting(
    builder: StateBuilder, plane: Plane, outlines: Sequence[NewOutline]
) -> dict[int, StructureId]:
    """Return a structure for each unnamed outline, and reassign the earlier unnamed ones on `plane`."""
    if not outlines:
        return {}
    document = builder.document
    earlier = [shape for shape in builder.get_shapes() if shape.plane == plane and document.is_unnamed(shape)]
    drawings = [outline.drawing for outline in outlines]
    drawings += [shape.fit.shape.to_drawings(document.scan)[0] for shape in earlier]
    named = name_nested_drawings([replace(drawing, name="") for drawing in drawings], document.scan)
    structure_ids = [document.structures.register(Structure(drawing.name)) for drawing in named]
    for shape, structure_id in zip(earlier, structure_ids[len(outlines) :], strict=True):
        if structure_id != shape.structure_id and document.is_rough(shape):
            fit = replace(shape.fit, instance=builder.assign_instance(structure_id, shape.fit.shape))
            builder.put(replace(shape, structure_id=structure_id, fit=fit))
    return {
        outline.shape_id: structure_id for outline, structure_id in zip(outlines, structure_ids, strict=False)
    }


def _add_outline(builder: StateBuilder, outline: NewOutline, structure_id: StructureId) -> None:
    document = builder.document
    scan = document.scan
    drawing = outline.drawing
    geometry = _to_geometry(drawing, scan)
    holes = []
    for shape in () if drawing.is_open else builder.get_shapes(structure_id):
        if (
            shape.plane != geometry.plane
            or shape.is_line
            or not shape.fit.shape.meets_bounds(geometry.bounds)
        ):
            continue
        drawings = [*shape.fit.shape.to_drawings(scan), drawing]
        *outer_rings_of_existing, outer_rings = polygons.find_enclosing_rings(
            [item.to_contour(scan) for item in drawings]
        )
        if outer_rings == [0]:
            _replace_outlines(builder, shape, drawings)
            return
        if outer_rings_of_existing[0] and document.is_rough(shape) and len(drawings) == 2:
            holes.append(shape)
    builder.remove(holes)
    hole_drawings = [hole.fit.shape.to_drawings(scan)[0] for hole in holes]
    geometry = PlaneShape.from_drawings([drawing, *hole_drawings], scan)[0]
    fit = Fit.from_drawn_shape(
        document.structures[structure_id], geometry, builder.assign_instance(structure_id, geometry)
    )
    is_named = outline.structure_id is not None
    builder.put(EditableShape(outline.shape_id, structure_id, fit, Origin.DRAWN, drawing.is_box, is_named))


def _match_outline(shape: EditableShape, drawing: Drawing, scan: Scan) -> tuple[float, int]:
    """Return the similarity of `drawing` to `shape`, up to 1, and the index of the most similar ring."""
    geometry = shape.fit.shape
    redrawn = Redrawn(drawing.plane(scan), (drawing,))
    if shape.is_line:
        offsets = geometry.to_mm(scan, drawing.vertices)[:, None] - geometry.points
        return float(1 - 2 * np.linalg.norm(offsets, axis=-1).min(1).mean() / geometry.radius), 0
    if shape.is_solid:
        distance = np.linalg.norm(geometry.points - scan.to_mm(drawing.vertices.mean(0)), axis=1).min()
        extends_end = distance < MAX_END_DISTANCE * geometry.radius
        return max(compute_redrawn_dice([shape.fit], redrawn, scan), MIN_REDRAW_DICE if extends_end else 0), 0
    inside = redrawn.fill(scan)
    scores = [
        compute_dice(inside, replace(redrawn, drawings=(ring,)).fill(scan))
        for ring in geometry.to_drawings(scan)
    ]
    return max(scores), int(np.argmax(scores))
