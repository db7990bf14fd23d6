"""The image energy of shapes near one fit, in a form that is the same for every kind of shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from napari_deform.deformation.posterior import Likelihood, compute_energies
from napari_deform.geometry.scan import Array
from napari_deform.geometry.topology import Topology


@dataclass(frozen=True, eq=False)
class BoundaryEnergy:
    """Samples of a fit's boundary, and the energy that fitting minimises when they move along their normals.

    Attributes
    ----------
    points, normals : (points, dims) ndarray
        In the mm of the fit's shape.
    cells : (count, dims) ndarray
        The indices of the points of each edge, or of each triangle of a surface.
    scale : float
        The length in mm that the energy's range of offsets is relative to. It is usually the radius.
    compute : callable
        Maps offsets (shapes, points) in mm to the energy (shapes, points) at each point.
    is_standardized : bool
        Whether the energy is a squared offset in standard deviations. If not, its scale is arbitrary.
    """

    points: Array
    normals: Array
    cells: Array
    scale: float
    compute: Callable[[Array], Array]
    is_standardized: bool = True

    @classmethod
    def from_likelihood(
        cls, likelihood: Likelihood, topology: Topology, points: Array, cells: Array
    ) -> BoundaryEnergy:
        """Return the learned energy under `likelihood`, at `points` of `topology` with these `cells`."""
        normals = topology.compute_normals(points)

        def compute(offsets: Array) -> Array:
            return compute_energies(likelihood, points + offsets[..., None] * normals)

        return cls(points, normals, cells, float(topology.compute_radius(points)), compute)

    @classmethod
    def concatenate(cls, parts: Sequence[BoundaryEnergy]) -> BoundaryEnergy:
        """Return one energy of all `parts`, such as an outer contour and its holes."""
        starts = np.cumsum([0, *(len(part.points) for part in parts[:-1])])

        def compute(offsets: Array) -> Array:
            pairs = zip(parts, np.split(offsets, starts[1:], 1), strict=True)
            return np.hstack([part.compute(part_offsets) for part, part_offsets in pairs])

        return cls(
            np.vstack([part.points for part in parts]),
            np.vstack([part.normals for part in parts]),
            np.vstack([part.cells + start for part, start in zip(parts, starts, strict=True)]),
            max(part.scale for part in parts),
            compute,
            parts[0].is_standardized,
        )


def make_ring_edges(point_count: int) -> Array:
    """Return the indices (`point_count`, 2) of a closed curve's edges. An open one lacks the last."""
    return np.add.outer(np.arange(point_count), [0, 1]) % point_count
