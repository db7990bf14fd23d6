"""The geometric prior of a structure: its marked slices, interpolated and extrapolated to its ends."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.interpolate import make_interp_spline

from napari_deform.geometry.masks import compute_signed_distances
from napari_deform.geometry.scan import Array

CENTRE_ALIGNMENT = 0.6  # the fraction of the way that a section moves to the interpolated centre
END_FRACTION = 0.205  # of the marked range: the distance from the last marked slice to the end
MAX_RANGE_GAPS = 2.5  # that range is at most this many times the gap between the last two marks
END_DRIFT = 0.8  # the fraction of the centre's velocity that continues beyond the last marked slice
MIN_END_SCALE = 0.3  # below this fraction of its size, an end section is eroded and no longer scaled


@dataclass(frozen=True)
class Section:
    """A structure on one marked slice."""

    distances: Array  # from the boundary in mm, positive inside
    centre: Array  # row and column
    radius: float  # mm, including any holes

    @classmethod
    def from_mask(cls, mask: Array, pixel_spacing: Array) -> Self:
        filled = ndimage.binary_fill_holes(mask)
        radius = float(np.sqrt(filled.sum() * pixel_spacing.prod() / np.pi))
        centre = np.array(ndimage.center_of_mass(filled))
        return cls(compute_signed_distances(mask, pixel_spacing), centre, radius)

    def transform(self, centre: Array, radius: float) -> Array:
        """Return `distances` of the section when it is moved to `centre` and scaled to `radius`."""
        ratio = self.radius / radius
        offset = self.centre - ratio * centre
        return ndimage.affine_transform(self.distances, [ratio] * 2, offset, order=1, mode="nearest") / ratio


def interpolate_sections(
    masks: Mapping[int, Array], slice_count: int, spacing: Array, has_ends: bool = True
) -> Array:
    """Return signed distances (slices, rows, columns) in mm within each slice, positive inside.

    `masks` has non-empty masks by slice index, and `spacing` is in mm between slices, rows and columns.
    Without `has_ends`, as in a time series, the first and last masks repeat. One mask gives a ball.
    """
    indices = sorted(masks)
    sections = [Section.from_mask(masks[index], spacing[1:]) for index in indices]
    interpolator = _Interpolator(np.array(indices), sections, spacing[0], has_ends)
    return np.array([interpolator.compute_slice(index) for index in range(slice_count)], np.float32)


class _Interpolator:
    def __init__(self, indices: Array, sections: list[Section], slice_spacing: float, has_ends: bool) -> None:
        self.indices = indices
        self.sections = sections
        self.slice_spacing = slice_spacing
        self.has_ends = has_ends
        # An ellipsoid's section area is quadratic in the slice index.
        degree = min(2 if has_ends else 1, len(indices) - 1)
        centres = [section.centre for section in sections]
        self.squared_radius = make_interp_spline(indices, [section.radius**2 for section in sections], degree)
        self.curved_centre = make_interp_spline(indices, centres, degree)
        self.straight_centre = make_interp_spline(indices, centres, min(degree, 1))

    def compute_slice(self, index: int) -> Array:
        if index <= self.indices[0]:
            return self._extrapolate(index, 0)
        if index >= self.indices[-1]:
            return self._extrapolate(index, -1)
        after = int(np.searchsorted(self.indices, index, "right"))
        fraction = np.interp(index, self.indices[after - 1 : after + 1], [0, 1])
        pair = self.sections[after - 1 : after + 1]
        radii = [section.radius for section in pair]
        # Between unevenly spaced marks, the spline may overshoot far.
        radius = np.sqrt(np.clip(self.squared_radius(index), 0.5 * min(radii) ** 2, 2 * max(radii) ** 2))
        centre = self.curved_centre(index)
        first, second = (
            section.transform(section.centre + CENTRE_ALIGNMENT * (centre - section.centre), radius)
            for section in pair
        )
        return (1 - fraction) * first + fraction * second

    def _extrapolate(self, index: int, end: int) -> Array:
        section = self.sections[end]
        distance = abs(index - self.indices[end])
        if not distance or not self.has_ends:
            return section.distances
        end_distance, exponent = self._estimate_end(end)
        radius = section.radius * np.sqrt(max(1 - (distance / end_distance) ** exponent, 0))
        scaled_radius = max(radius, MIN_END_SCALE * section.radius)
        erosion = scaled_radius - radius + max(distance - end_distance, 0) * self.slice_spacing
        centre = section.centre + END_DRIFT * (self.straight_centre(index) - section.centre)
        return section.transform(centre, scaled_radius) - erosion

    def _estimate_end(self, end: int) -> tuple[float, float]:
        """Return the distance in slices to the first or last `end`, and the exponent of its superellipse."""
        radius = self.sections[end].radius
        if len(self.indices) == 1:
            return radius / self.slice_spacing + 0.5, 2
        # A user who marks more slices also marks nearer to the ends.
        prompted_range = min(np.ptp(self.indices), MAX_RANGE_GAPS * np.diff(self.indices)[end])
        direction = 1 if end else -1
        distance = END_FRACTION * prompted_range + 0.5
        # Where the areas are not falling, the end is blunt.
        remaining_area = self.squared_radius(self.indices[end] + direction * distance) / radius**2
        return distance, 2 + 3 * float(np.clip(remaining_area, 0, 1))
