"""A user's corrections of a fit. Unlike a start, a correction is an exact constraint."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from napari_deform.data.annotations import format_plane
from napari_deform.data.drawings import Drawing
from napari_deform.geometry import curves
from napari_deform.geometry.scan import Array, Plane, Scan


@dataclass(frozen=True, eq=False)
class Pin:
    """A correction: a point that the boundary passes through.

    Parameters
    ----------
    position : (axes,) ndarray
        In the scan's pixel indices.
    name : str
        Its structure. By default the nearest.

    Examples
    --------
    >>> pinned = model.segment(scan, corrections=[nd.Pin(np.array([42, 95]))])
    >>> print(*pinned.fit.corrections)
    pin at 42, 95
    """

    position: Array
    name: str = ""

    def __str__(self) -> str:
        return f"pin at {', '.join(f'{index:.0f}' for index in self.position)}"

    def get_position(self, scan: Scan) -> Array:
        """Return the pin's position, in the pixel indices of `scan`."""
        return self.position


@dataclass(frozen=True, eq=False)
class Redrawn:
    """A correction: outlines that replace a fit on one plane.

    Parameters
    ----------
    plane : tuple
        For each axis of the scan, the slice or frame, or None for the two that lie in the plane.
    drawings : tuple of Drawing
        If empty, the structure is absent from the plane.
    name : str
        Its structure.

    Examples
    --------
    >>> print(nd.Redrawn((12, None, None), ()))
    erased slice 12
    """

    plane: Plane
    drawings: tuple[Drawing, ...]
    name: str = ""

    def __str__(self) -> str:
        return f"{'redrawn' if self.drawings else 'erased'} {format_plane(self.plane) or 'outline'}"

    def get_position(self, scan: Scan) -> Array:
        """Return a point on the outline, or else the centre of the plane, in the pixel indices of `scan`."""
        centre = [
            size / 2 if index is None else index
            for index, size in zip(self.plane, scan.data.shape, strict=True)
        ]
        return self.drawings[0].vertices[0] if self.drawings else np.array(centre)

    def fill(self, scan: Scan) -> Array:
        """Return the 2D mask of the pixels inside the outlines, on this plane of `scan`."""
        image_2d = scan.extract_plane(self.plane)
        mask = np.zeros(image_2d.data.shape, bool)
        if self.drawings:
            contours = [drawing.to_contour(scan) for drawing in self.drawings]
            box, inside = curves.fill_box(contours, image_2d)
            mask[box] = inside
        return mask


Correction = Pin | Redrawn


@dataclass(frozen=True)
class OutlineConstraints:
    """Points of redrawn slices in mm, each with a sign: 1 inside, -1 outside, or 0 on the outline."""

    points: Array
    signs: Array
    tolerance: float = 0  # mm of each point's error that the shape ignores


def group_redrawn_planes(drawings: Iterable[Drawing], scan: Scan) -> list[Redrawn]:
    """Return one correction for each plane of `scan` and each structure name in `drawings`."""
    groups = defaultdict(list)
    for drawing in drawings:
        groups[drawing.plane(scan), drawing.name].append(drawing)
    return [Redrawn(plane, tuple(group), name) for (plane, name), group in groups.items()]


def drop_superseded(corrections: Sequence[Correction]) -> list[Correction]:
    """Return one structure's ordered `corrections`, without those on a plane that is redrawn later."""
    return [
        correction
        for index, correction in enumerate(corrections)
        if not any(_is_superseded(correction, later) for later in corrections[index + 1 :])
    ]


def _is_superseded(earlier: Correction, later: Correction) -> bool:
    if not isinstance(later, Redrawn):
        return False
    if isinstance(earlier, Redrawn):
        return earlier.plane == later.plane
    return is_on_plane(earlier, later.plane)


def is_on_plane(pin: Pin, plane: Plane) -> bool:
    """Return whether `pin` is within half a voxel of `plane`."""
    return all(
        index is None or abs(index - coordinate) <= 0.5
        for index, coordinate in zip(plane, pin.position, strict=True)
    )
