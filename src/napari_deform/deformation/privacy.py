"""Limits on what a model retains of its training shapes.

The full set of modes of a few shapes would reconstruct each of them. So a model keeps only the leading modes
of low-pass filtered shapes; and of one or two cases, only an ellipse or an ellipsoid.
"""

import numpy as np
from scipy import fft

from napari_deform.deformation.modes import Modes
from napari_deform.geometry.scan import Array
from napari_deform.geometry.topology import Topology

MIN_CASES_FOR_MEAN = 3  # with fewer cases, the mean shape is not stored
CASES_PER_MODE = 4


def learn_leading_modes(vectors: Array, case_count: int) -> Modes:
    """Return the leading modes of `vectors` (count, features), one for every `CASES_PER_MODE` cases.

    `case_count` may be less than `count`, because the outlines of a stack are many vectors from one case.
    """
    modes = Modes.learn(vectors)
    return Modes(modes.mean, modes.directions[: case_count // CASES_PER_MODE])


def smooth_shapes(shapes: Array, topology: Topology, basis_size: int | None = None) -> Array:
    """Return `shapes` (..., points, dims) projected onto the smooth basis of `topology`.

    Only the first `basis_size` basis functions are used, or all by default. Finer detail is discarded.
    """
    basis = np.column_stack([np.ones(topology.point_count), topology.smooth_basis[0][:, :basis_size]])
    return basis @ (basis.T @ shapes) / topology.point_count


def apply_low_pass(values: Array, axes: tuple[int, ...]) -> Array:
    """Return the gridded `values` with only the lower half of their frequencies along `axes`."""
    sizes = [values.shape[axis] for axis in axes]
    low_frequencies = tuple(
        slice((size + 1) // 2 if axis in axes else None) for axis, size in enumerate(values.shape)
    )
    return fft.idctn(fft.dctn(values, axes=axes)[low_frequencies], s=sizes, axes=axes)
