"""Boxes, clicks and strokes: what a user says of a structure without tracing its boundary."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.data.annotations import format_plane
from napari_deform.geometry.scan import Array, Plane, Scan, get_free_axes


class MarkKind(StrEnum):
    """The values are stored in files."""

    BOX = "box"
    INSIDE = "inside"
    OUTSIDE = "outside"


@dataclass(frozen=True, eq=False)
class Mark:
    """A box around an object, or a click or stroke inside or outside it.

    Parameters
    ----------
    kind : {"box", "inside", "outside"}
    points : (count, axes) ndarray
        In the scan's pixel indices: two opposite corners of a box, a click, or the pixels of a stroke.
    plane : tuple
        For each axis of the scan, the slice or frame, or None for the two that lie in the plane.
    name : str
        Its structure. An outside mark with no name applies to all structures.
    is_stroke : bool
        Whether it was painted with a brush. Several points that are no box are always a stroke.

    Examples
    --------
    >>> print(nd.Mark("box", np.array([[12, 40, 70], [12, 90, 120]]), (12, None, None)))
    box on slice 12
    """

    kind: MarkKind
    points: Array
    plane: Plane = (None, None)
    name: str = ""
    is_stroke: bool = False

    def __post_init__(self) -> None:
        if self.kind not in MarkKind:
            raise DeformError(f"there is no kind of mark {self.kind!r}; choose {', '.join(MarkKind)}")
        object.__setattr__(self, "kind", MarkKind(self.kind))
        object.__setattr__(self, "points", np.atleast_2d(np.asarray(self.points, float)))
        if self.kind is not MarkKind.BOX and len(self.points) > 1:
            object.__setattr__(self, "is_stroke", True)

    @classmethod
    def from_mask(cls, kind: MarkKind, mask: Array, plane: Plane, name: str = "") -> Mark:
        """Return the stroke of this `kind` and `name` that covers the 2D `mask` on `plane`."""
        points = np.tile([index or 0 for index in plane], (int(mask.sum()), 1))
        points[:, get_free_axes(plane)] = np.argwhere(mask)
        return cls(kind, points, plane, name, is_stroke=True)

    def __str__(self) -> str:
        noun = "click" if self.is_click else "stroke"
        description = "box" if self.kind is MarkKind.BOX else f"{noun} {self.kind}"
        return " on ".join(filter(None, (description, format_plane(self.plane))))

    @property
    def is_click(self) -> bool:
        return self.kind is not MarkKind.BOX and not self.is_stroke

    @property
    def plane_points(self) -> Array:
        """`points` as (count, 2) row and column indices of its plane."""
        return self.points[:, get_free_axes(self.plane)]

    @property
    def bounds(self) -> Array:
        """The lowest and the highest of `plane_points`, as (2, 2)."""
        return np.array([self.plane_points.min(0), self.plane_points.max(0)])

    def get_position(self, scan: Scan) -> Array:
        """Return a point of the mark, in the pixel indices of `scan`."""
        return self.points.mean(0)

    def check_bounds(self, scan: Scan) -> None:
        """Raise `DeformError` unless the mark lies on its plane of `scan`. A box may cross the border."""
        shape = np.array(scan.data.shape)
        if self.points.shape[1] != len(shape) or len(self.plane) != len(shape):
            raise DeformError(f"the {self} and its plane need the image's {len(shape)} axes")
        fixed_axes = [axis for axis, index in enumerate(self.plane) if index is not None]
        indices = [self.plane[axis] for axis in fixed_axes]
        if len(fixed_axes) != len(shape) - 2 or (np.abs(self.points[:, fixed_axes] - indices) > 0.5).any():
            raise DeformError(f"the {self} does not lie in one slice or frame")
        points = self.points.mean(0) if self.kind is MarkKind.BOX else self.points
        if not ((points >= -0.5) & (points < shape - 0.5)).all():
            raise DeformError(f"the {self} lies off the image")
        if self.kind is MarkKind.BOX and np.ptp(self.plane_points, axis=0).min() < 1:
            raise DeformError(f"the {self} is less than one pixel wide")


def rasterize_marks(marks: Sequence[Mark], shape: tuple[int, ...]) -> Array:
    """Return an array of `shape` that is 1 or -1 on the clicks and strokes inside or outside, and else 0.

    `shape` is that of the scan, or of the one plane that all `marks` are on. The last mark wins.
    """
    signs = np.zeros(shape, np.int8)
    for mark in marks:
        if mark.kind is not MarkKind.BOX:
            points = mark.plane_points if len(shape) == 2 else mark.points
            signs[tuple(np.floor(points + 0.5).astype(int).T)] = 1 if mark.kind is MarkKind.INSIDE else -1
    return signs
