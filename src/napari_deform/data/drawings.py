"""Clicks and drawings on a scan, in that scan's pixel indices."""

from dataclasses import dataclass

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.geometry import curves, lines
from napari_deform.geometry.scan import Array, Plane, Scan, get_free_axes

SHAPE_TYPES = ("polygon", "rectangle", "ellipse", "path")
MAX_CLOSING_GAP = 0.05  # a path is closed if its ends are within this fraction of its length


@dataclass(frozen=True, eq=False)
class Click:
    """A point inside an object, as a start.

    Parameters
    ----------
    position : (axes,) ndarray
        In the scan's pixel indices.
    name : str
        Its structure. By default the model chooses.

    Examples
    --------
    >>> len(model.segment(scan, nd.Start(clicks=[nd.Click(np.array([66, 95]))])).parts)
    1
    """

    position: Array
    name: str = ""

    def check_bounds(self, scan: Scan) -> None:
        """Raise `DeformError` unless the position is a valid index of `scan`."""
        if len(self.position) != scan.data.ndim:
            raise DeformError(f"the start has {len(self.position)} axes, and the image has {scan.data.ndim}")
        if not ((self.position >= -0.5) & (self.position < np.array(scan.data.shape) - 0.5)).all():
            raise DeformError("the start lies off the image")

    def get_plane(self, scan: Scan, axis: int) -> Plane:
        """Return the plane of `scan` through the click. In a volume, it is normal to the spatial `axis`."""
        self.check_bounds(scan)
        fixed_axes = [0] if scan.has_time_axis else []
        if scan.dims == 3:
            fixed_axes.append(axis + 1 if scan.has_time_axis else axis)
        return tuple(
            round(coordinate) if array_axis in fixed_axes else None
            for array_axis, coordinate in enumerate(self.position)
        )


@dataclass(frozen=True, eq=False)
class Drawing:
    """A polygon or an open line, on one plane of a scan.

    Parameters
    ----------
    vertices : (corners, axes) ndarray
        In the scan's pixel indices, as napari stores them.
    name : str
        Its structure.
    is_box : bool
        Whether it only locates an object, and does not trace its boundary.
    is_open : bool
        Whether it is a line.

    Examples
    --------
    >>> nd.Drawing(np.array([[45, 75], [45, 115], [88, 95]])).plane(scan)
    (None, None)
    """

    vertices: Array
    name: str = ""
    is_box: bool = False  # true for a rectangle or an ellipse
    is_open: bool = False

    @classmethod
    def from_shape(cls, vertices: Array, shape_type: str, name: str = "") -> Drawing:
        """Return the drawing called `name` for a napari shape with `vertices` and `shape_type`.

        napari stores an ellipse as the corners of its bounding box.
        """
        vertices = np.asarray(vertices, float)
        if shape_type == "ellipse":
            if len(vertices) != 4:
                raise DeformError(f"an ellipse needs the 4 corners of its box, got {len(vertices)}")
            first_axis = (vertices[1] - vertices[0]) / 2
            second_axis = (vertices[3] - vertices[0]) / 2
            vertices = curves.make_ellipse(vertices.mean(0), first_axis, second_axis)
        length = np.linalg.norm(np.diff(vertices, axis=0), axis=1).sum()
        is_open = (
            shape_type == "path" and np.linalg.norm(vertices[0] - vertices[-1]) > MAX_CLOSING_GAP * length
        )
        return cls(vertices, name, shape_type in ("rectangle", "ellipse"), bool(is_open))

    @property
    def shape_type(self) -> str:
        return "path" if self.is_open else "polygon"

    @classmethod
    def from_contour(cls, contour: Array, scan: Scan, plane: Plane, name: str = "") -> Drawing:
        """Return the drawing called `name` for `contour` (points, 2), in mm on `plane` of `scan`."""
        vertices = np.tile([float(index or 0) for index in plane], (len(contour), 1))
        vertices[:, get_free_axes(plane)] = scan.extract_plane(plane).to_index(contour)
        return cls(vertices, name)

    def plane(self, scan: Scan) -> Plane:
        """Return the plane of `scan` that contains the drawing, or raise `DeformError` if there is none."""
        shape = scan.data.shape
        if self.vertices.ndim != 2 or self.vertices.shape[1] != len(shape):
            raise DeformError(
                f"the outline has {self.vertices.shape[-1]} axes, and the image has {len(shape)}"
            )
        min_vertex_count = 2 if self.is_open else 3
        if len(self.vertices) < min_vertex_count or not np.isfinite(self.vertices).all():
            raise DeformError("an outline needs at least 3 points, all finite")
        extents = np.ptp(self.vertices, axis=0)
        # The stable sort assigns an axis-aligned line, which lies in several planes, to the last axes.
        fixed_axes = np.argsort(extents, kind="stable")[:-2]
        if (extents[fixed_axes] > 0.5).any() or (scan.has_time_axis and 0 not in fixed_axes):
            raise DeformError("the outline does not lie in one slice or frame")
        centre = np.round(self.vertices.mean(0)).astype(int).tolist()
        if any(not 0 <= centre[axis] < shape[axis] for axis in fixed_axes):
            raise DeformError("the outline lies off the image")
        return tuple(centre[axis] if axis in fixed_axes else None for axis in range(len(shape)))

    def to_contour(self, scan: Scan) -> Array:
        """Return the points (count, 2) in mm on their plane of `scan`, validated and without loops."""
        plane = self.plane(scan)
        image_2d = scan.extract_plane(plane)
        validate = lines.validate_line if self.is_open else curves.validate_contour
        return validate(image_2d.to_mm(self.vertices[:, get_free_axes(plane)]), image_2d)
