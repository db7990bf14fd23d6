"""The topologies of the curves that a learned snake deforms."""

from functools import cached_property, lru_cache

import numpy as np

from napari_deform.geometry import curves, lines
from napari_deform.geometry.scan import Array
from napari_deform.geometry.topology import Topology

# Of a `FreeContour`, in profile scales. It is about the spacing of a `CorrespondingContour` in radii.
POINT_SPACING = 0.1
MIN_POINT_COUNT = 12
MAX_POINT_COUNT = 1024


class CorrespondingContour(Topology):
    """A closed contour whose points correspond between shapes, and whose profiles scale with its radius."""

    point_count = 64
    dims = 2
    parallel_profile_count = 3
    basis_size = 40
    layer_dilations = (1, 1), (1, 2), (2, 4), (3, 8), (1, 3), (1, 1)
    perturbation_range = 0.2, 1.5
    shrinkage_compensation = 0.1
    likelihood_weight = 0.22

    def compute_normals(self, shapes: Array) -> Array:
        return curves.compute_normals(shapes)

    def compute_radius(self, shapes: Array) -> Array:
        return curves.compute_radius(shapes)

    def get_neighbours(self, distance: int) -> Array:
        return np.add.outer(np.arange(self.point_count), [-distance, distance]) % self.point_count

    def compute_profile_origins(self, shapes: Array, normals: Array) -> Array:
        # A third of the point spacing, along the tangent.
        offsets = (curves.roll_forward(shapes) - curves.roll_backward(shapes)) / 6
        return np.stack([shapes - offsets, shapes, shapes + offsets], -2)

    @cached_property
    def smooth_basis(self) -> tuple[Array, Array]:
        """The Fourier basis (points, functions) of a closed curve, and its frequencies."""
        max_harmonic = min(self.basis_size, self.point_count - 1) // 2
        harmonics = np.repeat(np.arange(1, max_harmonic + 1), 2)
        angles = np.outer(np.arange(self.point_count), harmonics) * 2 * np.pi / self.point_count
        phase_shifts = np.arange(len(harmonics)) % 2 * np.pi / 2
        frequencies = np.sin(np.pi * harmonics / self.point_count) / np.sin(np.pi / self.point_count)
        return np.sqrt(2) * np.cos(angles + phase_shifts), frequencies


class FreeContour(CorrespondingContour):
    """An outer contour or hole of any length and shape. A fixed `profile_scale` in mm replaces its radius."""

    basis_size = 120

    def __init__(self, point_count: int, profile_scale: float) -> None:
        self.point_count = point_count
        self.profile_scale = profile_scale

    def compute_radius(self, shapes: Array) -> Array:
        return np.full(shapes.shape[:-2], self.profile_scale)

    def compute_position_features(self, shapes: Array, normals: Array, radii: Array) -> Array:
        # Positions are relative to the curve's actual size, which may differ greatly from `profile_scale`.
        sizes = np.sqrt(shapes.var(1).sum(-1)) + 0.3 * self.profile_scale
        return super().compute_position_features(shapes, normals, sizes)


class OpenCurve(CorrespondingContour):
    """An open line whose points correspond from end to end."""

    point_count = 48
    basis_size = 24

    def compute_normals(self, shapes: Array) -> Array:
        return lines.compute_normals(shapes)

    def compute_radius(self, shapes: Array) -> Array:
        """Return, for each of `shapes`, the radius of the circle of which its length is four fifths."""
        return lines.compute_length(shapes) / (1.6 * np.pi)

    def get_neighbours(self, distance: int) -> Array:
        return np.add.outer(np.arange(self.point_count), [-distance, distance]).clip(0, self.point_count - 1)

    def compute_profile_origins(self, shapes: Array, normals: Array) -> Array:
        offsets = np.gradient(shapes, axis=-2) / 3
        return np.stack([shapes - offsets, shapes, shapes + offsets], -2)

    @cached_property
    def smooth_basis(self) -> tuple[Array, Array]:
        """The cosine basis (points, functions), and its frequencies.

        The first function spans half a period, so two count as one harmonic of a closed contour.
        """
        half_periods = np.arange(1, self.basis_size + 1)
        phases = np.outer(np.arange(self.point_count) + 0.5, half_periods) * np.pi / self.point_count
        return np.sqrt(2) * np.cos(phases), np.maximum(half_periods / 2, 1)


CONTOUR_TOPOLOGY = CorrespondingContour()
LINE_TOPOLOGY = OpenCurve()
_get_free_contour = lru_cache(maxsize=256)(FreeContour)


def make_free_topology(curve: Array, profile_scale: float) -> FreeContour:
    """Return the topology for `curve` (points, 2), with `POINT_SPACING` at `profile_scale` mm."""
    ideal_count = curves.compute_perimeter(curve) / (POINT_SPACING * profile_scale)
    point_count = int(np.clip(ideal_count, MIN_POINT_COUNT, MAX_POINT_COUNT))
    return _get_free_contour(point_count, profile_scale)
