"""The pixels that a shape covers, as a cropped mask with all of the scan's axes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import ndimage

from napari_deform.data.annotations import Box, to_relative_box, union_boxes
from napari_deform.data.fits import Fit
from napari_deform.geometry import polygons
from napari_deform.geometry.polygons import Piece
from napari_deform.geometry.scan import Array, Plane, Scan, get_free_axes

SAME_OBJECT_FRACTION = 1 / 3  # neighbours that only touch share less
LINE_MARGIN = 3  # pixels, within which two open lines count as overlapping


@dataclass(frozen=True, eq=False)
class Footprint:
    box: Box
    mask: Array

    @classmethod
    def from_fit(cls, fit: Fit, scan: Scan) -> Self:
        """Return the pixels of `scan` that `fit` covers. An open line gets a margin."""
        where, inside = fit.fill(scan)
        box = tuple(index if isinstance(index, slice) else slice(index, index + 1) for index in where)
        footprint = cls(box, inside.reshape(_get_box_shape(box)))
        return footprint if fit.shape.size_column else footprint.dilate(LINE_MARGIN, get_free_axes(fit.plane))

    @classmethod
    def from_indices(cls, indices: Array) -> Self:
        """`indices` has the shape (pixels, axes), and at least one pixel."""
        start = indices.min(0)
        box = tuple(map(slice, start.tolist(), (indices.max(0) + 1).tolist(), strict=True))
        mask = np.zeros(_get_box_shape(box), bool)
        mask[tuple((indices - start).T)] = True
        return cls(box, mask)

    @cached_property
    def size(self) -> int:
        return int(np.count_nonzero(self.mask))

    def get_indices(self) -> Array:
        return np.argwhere(self.mask) + [axis.start for axis in self.box]

    def get_planes(self, plane_axes: list[int]) -> list[Plane]:
        """Return the planes along `plane_axes` that have any of its pixels."""
        indices = np.argwhere(self.mask.any(tuple(plane_axes), keepdims=True)) + [
            axis.start for axis in self.box
        ]
        return [
            tuple(None if axis in plane_axes else index for axis, index in enumerate(row))
            for row in indices.tolist()
        ]

    def crop(self, box: Box) -> Footprint:
        """Return its pixels within `box`, which may extend beyond its own."""
        mask = np.zeros(_get_box_shape(box), bool)
        if common := _intersect_boxes(self.box, box):
            mask[to_relative_box(common, box)] = self.mask[to_relative_box(common, self.box)]
        return Footprint(box, mask)

    def get_section(self, plane: Plane) -> Footprint:
        """Return the part that lies on `plane`."""
        return self.crop(self._get_box_on(plane))

    def move_to(self, plane: Plane) -> Footprint:
        """Return a contour's footprint on a parallel plane."""
        return Footprint(self._get_box_on(plane), self.mask)

    def dilate(self, radius: int, axes: list[int]) -> Self:
        """Return it grown by `radius` pixels along `axes`."""
        box = tuple(
            slice(extent.start - radius, extent.stop + radius) if axis in axes else extent
            for axis, extent in enumerate(self.box)
        )
        return type(self)(box, ndimage.maximum_filter(self.crop(box).mask, 2 * radius + 1, axes=axes))

    def add(self, other: Footprint) -> Footprint:
        """Return the union with `other`."""
        box = union_boxes([self.box, other.box])
        return Footprint(box, self.crop(box).mask | other.crop(box).mask)

    def subtract(self, other: Footprint) -> Footprint:
        """Return the pixels that are not in `other`."""
        return Footprint(self.box, self.mask & ~other.crop(self.box).mask)

    def count_overlap(self, other: Footprint) -> int:
        """Return the number of pixels shared with `other`."""
        if not (common := _intersect_boxes(self.box, other.box)):
            return 0
        return int(
            np.count_nonzero(
                self.mask[to_relative_box(common, self.box)] & other.mask[to_relative_box(common, other.box)]
            )
        )

    def is_same_object(self, other: Footprint) -> bool:
        """Return whether the overlap with `other` exceeds `SAME_OBJECT_FRACTION` of the smaller one."""
        return self.count_overlap(other) > SAME_OBJECT_FRACTION * min(self.size, other.size)

    def trace(self, plane: Plane, scan: Scan) -> list[Piece]:
        """Return outlines, in mm on `plane` of `scan`, that enclose exactly its pixels there."""
        section = self.get_section(plane)
        box = tuple(section.box[axis] for axis in get_free_axes(plane))
        return polygons.trace_mask(
            scan.extract_plane(plane).crop(box).with_data(section.mask.reshape(_get_box_shape(box)))
        )

    def _get_box_on(self, plane: Plane) -> Box:
        return tuple(
            extent if index is None else slice(index, index + 1)
            for index, extent in zip(plane, self.box, strict=True)
        )


def _get_box_shape(box: Box) -> list[int]:
    return [extent.stop - extent.start for extent in box]


def _intersect_boxes(first: Box, second: Box) -> Box | None:
    common = []
    for a, b in zip(first, second, strict=True):
        if a.stop <= b.start or b.stop <= a.start:
            return None
        common.append(slice(max(a.start, b.start), min(a.stop, b.stop)))
    return tuple(common)
