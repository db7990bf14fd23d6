"""Shapes that lie on one plane of a scan."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.spatial import KDTree

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.annotations import Annotation
from napari_deform.data.corrections import OutlineConstraints
from napari_deform.data.drawings import Drawing
from napari_deform.data.fits import Shape
from napari_deform.deformation.pins import deform_to_pins
from napari_deform.geometry import curves, lines, polygons
from napari_deform.geometry.polygons import Piece
from napari_deform.geometry.scan import Array, Plane, Scan, ScanIndex, get_plane_index
from napari_deform.io.formats.shapes_csv import read_drawings, write_drawings
from napari_deform.snake.topologies import LINE_TOPOLOGY

MIN_PINNED_POINTS = 128  # a curve is resampled to at least this many points before pins deform it


class PlaneShape(Shape):
    """Closed contours, or an open line."""

    unit: str

    @property
    @abstractmethod
    def normals(self) -> Array:
        """The unit normals (points, 2) at `points`."""

    @staticmethod
    def from_drawings(drawings: Sequence[Drawing], scan: Scan) -> list[Any]:
        """Return a shape for each outer outline and each line in `drawings` of one structure on `scan`.

        Outlines inside another outline become its holes.
        """
        annotation = Annotation(scan, "", drawings=tuple(drawings))
        closed_shapes = [Contours((piece,), plane, scan.unit) for plane, piece in annotation.pieces]
        open_shapes = [Line(line, plane, scan.unit) for plane, line in annotation.lines]
        return [*closed_shapes, *open_shapes]

    @classmethod
    def get_output_paths(cls, directory: Path, name: str) -> list[Path]:
        return [directory / "contours" / f"{name}.csv"]

    @classmethod
    def write(cls, shapes: Sequence[Self], scan: Scan, directory: Path, name: str) -> None:
        drawings = [drawing for shape in shapes for drawing in shape.to_drawings(scan)]
        write_drawings(cls.get_output_paths(directory, name)[0], drawings)

    @classmethod
    def read(cls, scan: Scan, directory: Path, name: str) -> list[Self]:
        return cls.from_drawings(read_drawings(cls.get_output_paths(directory, name)[0]), scan)


@dataclass(frozen=True, eq=False)
class Contours(PlaneShape):
    """One or more pieces, each an outer ring followed by its holes. No ring intersects itself."""

    pieces: tuple[Piece, ...]
    plane: Plane = (None, None)
    unit: str = "mm"

    @classmethod
    def from_contour(cls, contour: Array, plane: Plane = (None, None), unit: str = "mm") -> Self:
        """Return the shape on `plane` whose only ring is `contour` (points, 2), with lengths in `unit`."""
        return cls(((contour,),), plane, unit)

    @property
    def rings(self) -> list[Array]:
        return [ring for piece in self.pieces for ring in piece]

    @cached_property
    def points(self) -> Array:
        rings = self.rings
        return rings[0] if len(rings) == 1 else np.vstack(rings)

    @property
    def normals(self) -> Array:
        return np.vstack([curves.compute_normals(ring) for ring in self.rings])

    @property
    def contour(self) -> Array:
        """The outer ring (points, 2) of the largest piece."""
        return max((outer for outer, *_ in self.pieces), key=curves.compute_radius)

    @property
    def area(self) -> float:
        return float(sum(curves.compute_signed_area(ring) for ring in self.rings))

    @property
    def radius(self) -> float:
        """The radius of the disc of equal area. Holes count as inside, so an annulus has its outer size."""
        return float(np.linalg.norm([curves.compute_radius(outer) for outer, *_ in self.pieces]))

    @property
    def size_per_boundary(self) -> float:
        return self.area / sum(curves.compute_perimeter(ring) for ring in self.rings)

    @property
    def size_column(self) -> str:  # type: ignore[override]
        return f"area_{self.unit}2"

    def measurements(self) -> dict[str, float]:
        outer_points = np.vstack([outer for outer, *_ in self.pieces])
        return {
            self.size_column: self.area,
            f"perimeter_{self.unit}": sum(curves.compute_perimeter(ring) for ring in self.rings),
            f"long_axis_{self.unit}": curves.compute_diameter(outer_points),
        }

    def fill(self, scan: Scan) -> tuple[ScanIndex, Array]:
        box, inside = curves.fill_box(self.rings, scan.extract_plane(self.plane))
        return get_plane_index(self.plane, box), inside

    def shift_boundary(self, offsets: Array) -> Self:
        points = self.points + offsets[:, None] * self.normals
        rings = iter(np.split(points, np.cumsum([len(ring) for ring in self.rings])[:-1]))
        pieces = [tuple(next(rings) for _ in piece) for piece in self.pieces]
        valid_pieces = polygons.as_pieces(polygons.as_geometry(pieces), 1e-3 * self.radius**2)
        return replace(self, pieces=tuple(valid_pieces) or self.pieces)

    def split_pieces(self) -> list[Self]:
        return [replace(self, pieces=(piece,)) for piece in self.pieces]

    def to_drawings(self, scan: Scan, name: str = "") -> list[Drawing]:
        return [Drawing(self.to_index(scan, ring), name) for ring in self.rings]

    def apply_pins(
        self,
        pins: Array,
        uncertainty: Array,
        constraints: OutlineConstraints | None = None,
        progress: Progress = NO_PROGRESS,
    ) -> Self:
        """Return the shape with the ring nearest to the last of `pins` deformed, weighted by `uncertainty`.

        The other rings are unchanged, so they still satisfy their pins. `constraints` is ignored.
        """
        progress.report(0)
        rings = self.rings
        tree = KDTree(self.points)
        point_ring_indices = np.repeat(np.arange(len(rings)), [len(ring) for ring in rings])
        pin_ring_indices = point_ring_indices[tree.query(pins)[1]]
        pinned_ring = rings[pin_ring_indices[-1]]
        ring_pins = pins[pin_ring_indices == pin_ring_indices[-1]]
        points = curves.resample(pinned_ring, max(MIN_PINNED_POINTS, len(pinned_ring)))
        ring_uncertainty = uncertainty[tree.query(points)[1]]
        radius = float(curves.compute_radius(points))
        deformed = deform_to_pins(points, curves.compute_normals, ring_uncertainty, ring_pins, radius)
        deformed = curves.untangle(deformed)
        pieces = [tuple(deformed if ring is pinned_ring else ring for ring in piece) for piece in self.pieces]
        if len(rings) > 1:  # the deformed ring may intersect another
            pieces = polygons.as_pieces(polygons.as_geometry(pieces)) or pieces
        return replace(self, pieces=tuple(pieces))


@dataclass(frozen=True, eq=False)
class Line(PlaneShape):
    """An open line. Its mask consists of the pixels that it passes through."""

    vertices: Array
    plane: Plane = (None, None)
    unit: str = "mm"
    size_column = ""

    @property
    def points(self) -> Array:
        return self.vertices

    @property
    def rings(self) -> list[Array]:
        return [self.vertices]

    @property
    def normals(self) -> Array:
        return lines.compute_normals(self.vertices)

    @property
    def radius(self) -> float:
        return float(LINE_TOPOLOGY.compute_radius(self.vertices))

    def measurements(self) -> dict[str, float]:
        return {f"length_{self.unit}": float(lines.compute_length(self.vertices))}

    def fill(self, scan: Scan) -> tuple[ScanIndex, Array]:
        box, inside = lines.fill_box(self.vertices, scan.extract_plane(self.plane))
        return get_plane_index(self.plane, box), inside

    def to_drawings(self, scan: Scan, name: str = "") -> list[Drawing]:
        return [Drawing(self.to_index(scan, self.vertices), name, is_open=True)]

    def shift_boundary(self, offsets: Array) -> Self:
        return replace(self, vertices=self.vertices + offsets[:, None] * self.normals)

    def apply_pins(
        self,
        pins: Array,
        uncertainty: Array,
        constraints: OutlineConstraints | None = None,
        progress: Progress = NO_PROGRESS,
    ) -> Self:
        """Return the line deformed through `pins`, weighted by `uncertainty`.

        A pin beyond an end becomes that end. `constraints` is ignored.
        """
        progress.report(0)
        tangents = lines.compute_tangents(self.vertices)
        tree = KDTree(self.vertices)
        nearest = tree.query(pins)[1]
        first_extension, last_extension = (
            ((pins[nearest == end] - self.vertices[end]) @ (sign * tangents[end])).max(initial=0)
            for end, sign in ((0, -1), (len(tangents) - 1, 1))
        )
        point_count = max(MIN_PINNED_POINTS, len(tangents))
        points = lines.resample(self.vertices, point_count, first_extension, last_extension)
        point_uncertainty = uncertainty[tree.query(points)[1]]
        vertices = deform_to_pins(points, lines.compute_normals, point_uncertainty, pins, self.radius)
        return replace(self, vertices=vertices)
