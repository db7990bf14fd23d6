"""Splitting and merging instances with a stroke. The results are the user's own, so later fits leave them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from shapely.ops import split

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import Progress
from napari_deform.data.case import EditableShape, Origin, StructureId
from napari_deform.data.drawings import Drawing
from napari_deform.data.fits import compute_bounds
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.commands.outlines import make_corrected_fits
from napari_deform.editing.document import CaseDocument, Change, Command
from napari_deform.geometry import curves, polygons
from napari_deform.geometry.scan import Array, Plane, get_free_axes
from napari_deform.snake.shape import Contours

MIN_CUT_FRACTION = 0.6  # of an instance's width, that a stroke must cover to split it
MIN_PART_FRACTION = 0.03  # of an instance's area. A stroke that cuts off less has only grazed it
MERGE_GAP = 0.15  # radii; narrower gaps and notches between merged instances are filled


@dataclass(frozen=True)
class SplitInstances(Command):
    """Cut each instance of `structure_id` that `stroke` crosses, on all its slices in that frame."""

    stroke: Drawing
    structure_id: StructureId | None = None

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        plane, points = _locate_stroke(document, self.stroke)
        builder = StateBuilder(document)
        for shape in _find_crossed_shapes(document, self.structure_id, plane, points):
            geometry = _to_geometry(shape)
            cut = shapely.LineString(_extend_line(points, geometry.length))
            covered_length = geometry.intersection(shapely.LineString(points)).length
            parts = _split_geometry(geometry, cut)
            if len(parts) > 1 and covered_length >= MIN_CUT_FRACTION * geometry.intersection(cut).length:
                _split_instance(builder, shape, cut, parts)
        state = builder.build()
        if state == document.state:
            raise DeformError("draw the stroke right across an object, to split it there")
        return Change(state, "Split. Later fits keep the parts.")


@dataclass(frozen=True)
class MergeInstances(Command):
    """Make the instances of one structure that `stroke` touches one, on all their slices in that frame."""

    stroke: Drawing
    structure_id: StructureId | None = None

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        plane, points = _locate_stroke(document, self.stroke)
        touched = _find_crossed_shapes(document, self.structure_id, plane, points)
        if len(touched) < 2:
            raise DeformError("draw the stroke from one object into another, to merge them")
        if len({document.structures.resolve(shape.structure_id) for shape in touched}) > 1:
            raise DeformError("the stroke touches several structures; select one in the list")
        shapes_by_plane = defaultdict(list)
        sections = [section for shape in touched for section in _list_sections(document, shape)]
        for section in dict.fromkeys(sections):
            shapes_by_plane[section.plane].append(section)
        instance = min(shape.fit.instance for shape in touched)
        builder = StateBuilder(document)
        for shapes in shapes_by_plane.values():
            gap = MERGE_GAP * min(shape.fit.shape.radius for shape in shapes)
            union = shapely.union_all([_to_geometry(shape) for shape in shapes])
            builder.remove(shapes)
            _add_part(builder, shapes[0], union.buffer(gap).buffer(-gap).union(union), instance)
        return Change(builder.build(), "Merged. Later fits keep it.")


def _locate_stroke(document: CaseDocument, stroke: Drawing) -> tuple[Plane, Array]:
    """Return the plane of `stroke`, and its distinct points in mm."""
    plane = replace(stroke, is_open=True).plane(document.scan)
    points = document.scan.extract_plane(plane).to_mm(stroke.vertices[:, get_free_axes(plane)])
    points = points[np.r_[True, np.diff(points, axis=0).any(1)]]
    if len(points) < 2:
        raise DeformError("drag to draw a stroke")
    return plane, points


def _find_crossed_shapes(
    document: CaseDocument, structure_id: StructureId | None, plane: Plane, points: Array
) -> list[EditableShape]:
    line = shapely.LineString(points)
    bounds = compute_bounds(points)
    return [
        shape
        for shape in document.get_shapes(structure_id, plane)
        if isinstance(shape.fit.shape, Contours)
        and shape.fit.shape.meets_bounds(bounds)
        and line.intersects(_to_geometry(shape))
    ]


def _list_sections(document: CaseDocument, shape: EditableShape) -> list[EditableShape]:
    """Return the contours of the instance of `shape` on the parallel planes of its frame."""
    return [
        other
        for other in document.get_shapes(shape.structure_id)
        if other.fit.instance == shape.fit.instance
        and isinstance(other.fit.shape, Contours)
        and get_free_axes(other.plane) == get_free_axes(shape.plane)
        and document.get_frame(other) == document.get_frame(shape)
    ]


def _to_geometry(shape: EditableShape) -> shapely.Geometry:
    assert isinstance(shape.fit.shape, Contours)
    return polygons.as_geometry(shape.fit.shape.pieces)


def _extend_line(points: Array, length: float) -> Array:
    """Return `points` continued by `length` at both ends, in the direction from one end to the other."""
    direction = curves.normalize_vectors(points[-1] - points[0])
    return np.vstack([points[0] - length * direction, points, points[-1] + length * direction])


def _split_geometry(geometry: shapely.Geometry, cut: shapely.LineString) -> list[shapely.Geometry]:
    """Return the parts of `geometry` along `cut`, largest first. Slivers stay with the largest."""
    parts = sorted(shapely.get_parts(split(geometry, cut)), key=lambda part: -part.area)
    large_parts = [part for part in parts[1:] if part.area >= MIN_PART_FRACTION * geometry.area]
    slivers = parts[1 + len(large_parts) :]
    return [shapely.union_all([parts[0], *slivers]), *large_parts]


def _split_instance(
    builder: StateBuilder, shape: EditableShape, cut: shapely.LineString, parts: Sequence[shapely.Geometry]
) -> None:
    """Replace `shape` by `parts`. On its other slices, each piece along `cut` joins the nearest of them."""
    first_free = max(other.fit.instance for other in builder.get_shapes(shape.structure_id)) + 1
    instances = [shape.fit.instance, *range(first_free, first_free + len(parts) - 1)]
    sections = _list_sections(builder.document, shape)
    builder.remove(sections)
    for section in sections:
        for piece in _split_geometry(_to_geometry(section), cut):
            distances = shapely.distance(parts, piece.representative_point())
            _add_part(builder, section, piece, instances[distances.argmin()])


def _add_part(
    builder: StateBuilder, source: EditableShape, geometry: shapely.Geometry, instance: int
) -> None:
    scan = builder.document.scan
    pieces = polygons.as_pieces(geometry, 1e-6 * geometry.area)
    contours = [Contours((piece,), source.plane, scan.unit) for piece in pieces]
    origin = Origin.DRAWN if source.origin is Origin.DRAWN else Origin.CORRECTED
    for fit in make_corrected_fits(source, contours, scan):
        builder.add(source.structure_id, replace(fit, instance=instance), origin)
