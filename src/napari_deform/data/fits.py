"""A fitted structure, and the interface of every kind of shape."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.spatial import KDTree

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.annotations import Annotation
from napari_deform.data.corrections import Correction, OutlineConstraints, Redrawn
from napari_deform.data.drawings import Drawing
from napari_deform.data.structures import Structure
from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.scan import Array, Plane, Scan, ScanIndex, get_free_axes, get_plane_index

MIN_INSTANCE_CONFIDENCE = 0.6  # below this, one of many instances is worth a look
PIN_LENGTH_SCALE = 0.2  # radii; the distance from a pin over which it reduces the uncertainty
PIN_UNCERTAINTY_REDUCTION = 0.8  # the fraction of the uncertainty that a pin removes at its position


def compute_bounds(points: Array) -> list[tuple[float, float]]:
    """Return the lowest and the highest of `points` (count, dims) on each axis."""
    return list(zip(points.min(0).tolist(), points.max(0).tolist(), strict=True))


class Shape(ABC):
    """Contours on one plane of a scan, or an m-rep in a volume. Lengths are in the scan's unit."""

    plane: Plane  # for a solid, every axis is free
    size_column: str  # the measurement column of its area or volume, or "" if it has neither

    @property
    @abstractmethod
    def points(self) -> Array:
        """The boundary's vertices, in mm on its plane or in space."""

    @property
    @abstractmethod
    def radius(self) -> float:
        """The radius of the disc or ball of the same size."""

    @abstractmethod
    def fill(self, scan: Scan) -> tuple[ScanIndex, Array]:
        """Return an index into `scan`, and the mask of the pixel centres there that are inside the shape."""

    @abstractmethod
    def measurements(self) -> dict[str, float]:
        """Return the shape's measurements by column name."""

    @abstractmethod
    def apply_pins(
        self,
        pins: Array,
        uncertainty: Array,
        constraints: OutlineConstraints | None = None,
        progress: Progress = NO_PROGRESS,
    ) -> Self:
        """Return the shape deformed through `pins` (count, dims) in mm, and to any `constraints`.

        It moves most where `uncertainty` (points,) is highest.
        """

    @abstractmethod
    def shift_boundary(self, offsets: Array) -> Self:
        """Return the nearest proper shape to `points` moved along their normals by `offsets` (points,) mm."""

    @classmethod
    @abstractmethod
    def get_output_paths(cls, directory: Path, name: str) -> list[Path]:
        """Return the files in the output `directory` for the shapes of this kind stored under `name`."""

    @classmethod
    @abstractmethod
    def write(cls, shapes: Sequence[Self], scan: Scan, directory: Path, name: str) -> None:
        """Write one structure's `shapes` in `scan` to the output `directory`, under `name`."""

    @classmethod
    @abstractmethod
    def read(cls, scan: Scan, directory: Path, name: str) -> list[Self]:
        """Return the shapes that `write` stored for `scan`, `directory` and `name`, with the same points."""

    @property
    def spans_slices(self) -> bool:
        return self.plane.count(None) == 3

    @cached_property
    def bounds(self) -> list[tuple[float, float]]:
        """The lowest and the highest of `points` on each axis."""
        return compute_bounds(self.points)

    def meets_bounds(self, bounds: Sequence[tuple[float, float]]) -> bool:
        """Return whether its bounding box meets `bounds`. It quickly filters thousands of shapes."""
        pairs = zip(self.bounds, bounds, strict=True)
        return all(low <= other_high and other_low <= high for (low, high), (other_low, other_high) in pairs)

    @property
    def size_per_boundary(self) -> float:
        """Its area over its perimeter, or its volume over its surface, in mm. An open line has 0."""
        return 0

    @property
    def rings(self) -> list[Array]:
        """The vertices, in mm, of each drawing that `to_drawings` returns."""
        return []

    def split_pieces(self) -> list[Self]:
        """Return one shape for each connected piece."""
        return [self]

    def to_drawings(self, scan: Scan, name: str = "") -> list[Drawing]:
        """Return the curves as drawings called `name`, in the indices of `scan`. A solid has none."""
        return []

    def get_grid(self, scan: Scan) -> Scan:
        """Return the 2D image or volume of `scan` that contains the shape."""
        return scan if self.spans_slices else scan.extract_plane(self.plane)

    def to_mm(self, scan: Scan, indices: Array) -> Array:
        """Return `indices` (..., axes) of `scan` as points (..., dims) in the shape's coordinates."""
        return self.get_grid(scan).to_mm(indices[..., get_free_axes(self.plane)])

    def to_index(self, scan: Scan, points: Array) -> Array:
        """Return `points` (..., dims) in the shape's coordinates as indices (..., axes) of `scan`."""
        indices = np.tile([float(index or 0) for index in self.plane], (*points.shape[:-1], 1))
        indices[..., get_free_axes(self.plane)] = self.get_grid(scan).to_index(points)
        return indices

    def intersects_plane(self, plane: Plane) -> bool:
        """Return whether the shape lies on `plane`, or is a solid and so may intersect it."""
        return self.plane == plane or self.spans_slices


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """One instance of a structure, on one plane or as a solid.

    Attributes
    ----------
    structure : Structure
    contour : (points, 2) ndarray
        On a plane, its outer contour in mm. `shape.pieces` has each piece's outer contour and holes.
    mrep : MRep
        For a solid.
    plane : tuple
        For each axis of the scan, its slice or frame, or None.
    uncertainty : (points,) ndarray
        The RMS distance to where the boundary may be, in mm.
    confidence : float
        The expected fraction of the boundary that is within a tenth of a radius of the truth.
    expected_dice : float or None
        Of its whole structure on this scan.
    stage : str
        The model's training stage, if training had not finished.

    Examples
    --------
    >>> list(model.segment(scan).fit.measurements())
    ['area_mm2', 'perimeter_mm', 'long_axis_mm']
    """

    structure: Structure
    shape: Shape
    uncertainty: Array
    confidence: float
    converged: bool = True
    instance: int = 1
    mirrored: bool = False  # the object is the mirror image of the structure's mean shape
    corrections: tuple[Correction, ...] = ()  # those applied to it, in chronological order
    size: float | None = None  # the area or volume of its part of the mask, once that is rasterised
    expected_dice: float | None = None
    stage: str = ""

    @classmethod
    def from_drawn_shape(cls, structure: Structure, shape: Shape, instance: int = 1) -> Fit:
        """Return `shape` as `instance` of `structure`, with zero uncertainty and full confidence."""
        return cls(structure, shape, np.zeros(len(shape.points)), 1, instance=instance)

    def __repr__(self) -> str:
        return f"<fit of {self.structure.name} {self.instance}, confidence {self.confidence:.2f}>"

    @property
    def plane(self) -> Plane:
        return self.shape.plane

    def measurements(self) -> dict[str, float]:
        """Return the measurements by column name.

        The area or volume is that of the mask, which is clipped to the scan and excludes nested structures.
        """
        measurements = dict(self.shape.measurements())
        if self.size is not None and self.shape.size_column:
            measurements[self.shape.size_column] = self.size
        return measurements

    def with_shape(self, shape: Shape) -> Fit:
        """Return the fit with a nearby `shape`, whose points take the uncertainty of the nearest old ones."""
        nearest = KDTree(self.shape.points).query(shape.points)[1]
        return replace(self, shape=shape, uncertainty=self.uncertainty[nearest], size=None)

    def apply_pins(
        self, pins: Array, constraints: OutlineConstraints | None = None, progress: Progress = NO_PROGRESS
    ) -> Fit:
        """Return the fit deformed through `pins` (count, dims) in mm, with less uncertainty near them.

        A solid may also have `constraints` from redrawn slices.
        """
        fit = self.with_shape(self.shape.apply_pins(pins, self.uncertainty, constraints, progress=progress))
        fixed_points = np.vstack([pins, constraints.points[constraints.signs == 0]]) if constraints else pins
        distances = KDTree(fixed_points).query(fit.shape.points)[0] / (PIN_LENGTH_SCALE * fit.shape.radius)
        reduction = PIN_UNCERTAINTY_REDUCTION * np.exp(-(distances**2))
        return replace(fit, uncertainty=fit.uncertainty * (1 - reduction))

    def fill(self, scan: Scan) -> tuple[ScanIndex, Array]:
        """Return an index into `scan` and the mask there. A solid's redrawn slices are exactly as drawn."""
        index, inside = self.shape.fill(scan)
        redrawn_slices = [correction for correction in self.corrections if isinstance(correction, Redrawn)]
        if not redrawn_slices or not self.shape.spans_slices:
            return index, inside
        mask = np.zeros(scan.data.shape, bool)
        mask[index] = inside
        for correction in redrawn_slices:
            mask[get_plane_index(correction.plane)] = correction.fill(scan)
        box = compute_bounding_box(mask) if mask.any() else index
        return box, mask[box]

    def to_annotation(self, scan: Scan) -> Annotation:
        """Return the fit as an annotation of `scan`, for training."""
        name = self.structure.name
        value = self.structure.value
        colour = self.structure.colour
        if drawings := self.shape.to_drawings(scan, name):
            return Annotation(scan, name, value, drawings=tuple(drawings), colour=colour)
        box, mask = self.fill(scan)
        return Annotation(scan, name, value, mask, box, colour=colour)  # type: ignore[arg-type]

    # Shortcuts for scripts, in which the kind of shape is known.

    @property
    def contour(self) -> Array:
        """The outer contour (points, 2) of the largest piece, in mm."""
        return self._get_shape_attribute("contour")

    @property
    def area(self) -> float:
        return self._get_shape_attribute("area") if self.size is None else self.size

    @property
    def mrep(self) -> Any:
        return self._get_shape_attribute("mrep")

    def _get_shape_attribute(self, name: str) -> Any:
        return getattr(self.shape, name)


def compute_mean_confidence(fits: Sequence[Fit]) -> float:
    """Return the mean confidence of `fits`, or 0 if there are none.

    Each is weighted by its point count, so that a small end slice contributes little.
    """
    if not fits:
        return 0.0
    point_counts = [len(fit.uncertainty) for fit in fits]
    return float(np.average([fit.confidence for fit in fits], weights=point_counts))


def get_min_expected_dice(fits: Iterable[Fit]) -> float | None:
    """Return the lowest expected Dice of `fits`, or None if none has one."""
    return min((fit.expected_dice for fit in fits if fit.expected_dice is not None), default=None)
