"""Principal components of corresponding contours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from napari_deform.data.drawings import Drawing
from napari_deform.deformation.modes import Modes
from napari_deform.deformation.privacy import learn_leading_modes, smooth_shapes
from napari_deform.geometry import curves
from napari_deform.geometry.scan import Array
from napari_deform.io.formats.shapes_csv import write_drawings
from napari_deform.io.tables import write_table
from napari_deform.snake.shape import Contours
from napari_deform.snake.topologies import CONTOUR_TOPOLOGY


@dataclass(frozen=True, eq=False)
class ContourSpace:
    """The `ShapeSpace` of contours.

    Points correspond from twelve o'clock, so contours are centred but not rotated. Size counts as shape.
    """

    modes: Modes

    @classmethod
    def learn(cls, shapes: Sequence[Contours]) -> ContourSpace:
        """Return the space with all the modes of `shapes`."""
        return cls(Modes.learn(np.array([cls.flatten_contour(shape.contour) for shape in shapes])))

    @classmethod
    def learn_for_storage(cls, rings: Array, case_count: int) -> ContourSpace:
        """Return the smoothed, truncated space that a model stores.

        `rings` (rings, points, 2) are corresponding contours from `case_count` cases.
        """
        centred = smooth_shapes(rings - curves.compute_centroid(rings)[:, None], CONTOUR_TOPOLOGY)
        return cls(learn_leading_modes(centred.reshape(len(rings), -1), case_count))

    @staticmethod
    def flatten_contour(contour: Array) -> Array:
        """Return `contour` (points, 2) as a flat vector of centred, corresponding points."""
        points = curves.resample_with_correspondence(contour, CONTOUR_TOPOLOGY.point_count)
        return (points - curves.compute_centroid(contour)).ravel()

    def to_vector(self, shape: Contours) -> Array:
        """Return the vector of the largest outer contour of `shape`."""
        return self.flatten_contour(shape.contour)

    def to_shape(self, vector: Array) -> Contours:
        """Return the contour of `vector`, with any self-intersections removed."""
        return Contours.from_contour(curves.untangle(self.to_points(vector)))

    def export_shape(self, vector: Array, directory: Path, name: str) -> None:
        """Write the contour of `vector` to `name`.csv in `directory`."""
        write_drawings(directory / f"{name}.csv", [Drawing(self.to_shape(vector).contour)])

    def to_points(self, vector: Array) -> Array:
        """Return the points (points, 2) of `vector`."""
        return vector.reshape(-1, 2)

    @staticmethod
    def scale_shape(shape: Contours, factor: float) -> Contours:
        """Return the largest outer contour of `shape`, scaled by `factor` about the origin."""
        return Contours.from_contour(shape.contour * factor)

    def compute_differences(self, vector: Array) -> dict[str, Array]:
        """Return the displacement in mm of each point of `vector` along the mean contour's normal."""
        mean = self.to_points(self.modes.mean)
        return {"displacement": ((self.to_points(vector) - mean) * curves.compute_normals(mean)).sum(1)}

    def export_map(self, values: Mapping[str, Array], directory: Path, name: str) -> None:
        """Write the mean contour, with a column for each of `values`, to `name`.csv in `directory`."""
        mean = self.to_points(self.modes.mean)
        columns = {"axis-0": mean[:, 0], "axis-1": mean[:, 1], **values}
        rows = np.column_stack(list(columns.values())).tolist()
        write_table(directory / f"{name}.csv", [dict(zip(columns, row, strict=True)) for row in rows])
