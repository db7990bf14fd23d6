"""A Gaussian shape prior: the variation in the training shapes, plus smooth deformations beyond it."""

from dataclasses import dataclass

import numpy as np

from napari_deform.deformation.privacy import learn_leading_modes, smooth_shapes
from napari_deform.geometry.scan import Array
from napari_deform.geometry.topology import Topology

RESIDUAL_VARIANCE_WEIGHT = 0.5  # of the training shapes' variance along each smooth basis function
LINEAR_STD = 0.07  # of each element of a linear map of the mean shape
UNOBSERVED_STD = 0.1  # radii; of the lowest-frequency basis function, given a single training case


@dataclass(frozen=True)
class Prior:
    """Shapes of radius 1 about the origin are `mean + modes @ z`, with z standard normal."""

    mean: Array  # (points, dims)
    modes: Array  # (points, dims, modes)

    @classmethod
    def learn(cls, shapes: Array, topology: Topology, case_count: int) -> Prior:
        """Return the prior of corresponding `shapes` (count, points, dims) from `case_count` cases.

        `topology` supplies the basis of the smooth deformations.
        """
        shapes = smooth_shapes(topology.normalize_shapes(shapes), topology)
        mean = shapes.mean(0)
        leading_modes = learn_leading_modes(shapes.reshape(len(shapes), -1), case_count)
        learned_modes = leading_modes.directions.T.reshape(*mean.shape, len(leading_modes.directions))

        # Smooth deformations, linear maps and translations, each along every axis.
        basis, _ = topology.smooth_basis
        basis_stds = _estimate_basis_stds(shapes, mean, topology, case_count)
        scalar_fields = np.column_stack(
            [basis * basis_stds, LINEAR_STD * mean, np.ones(topology.point_count)]
        )
        vector_fields = np.einsum("pm,de->pdme", scalar_fields, np.eye(topology.dims))
        generic_modes = vector_fields.reshape(topology.point_count, topology.dims, -1)
        scale_mode = 0.5 * mean[..., None]

        modes = np.concatenate([learned_modes, generic_modes, scale_mode], -1)
        directions, singular_values, _ = np.linalg.svd(modes.reshape(mean.size, -1), full_matrices=False)
        return cls(mean, (directions * singular_values).reshape(topology.point_count, topology.dims, -1))

    def find_closest_shape(self, shape: Array) -> Array:
        """Return the most probable shape, given `shape` (points, dims) as a noisy observation."""
        # The modes are orthogonal, so each score is estimated independently.
        modes = self.modes.reshape(self.mean.size, -1)
        scores = (shape - self.mean).ravel() @ modes / (np.square(modes).sum(0) + 0.05**2)
        return self.mean + self.modes @ scores


def _estimate_basis_stds(shapes: Array, mean: Array, topology: Topology, case_count: int) -> Array:
    """Return the standard deviation of each smooth basis function.

    It follows the variation of `shapes` that remains after removing the best affine map of `mean`.
    """
    basis, frequencies = topology.smooth_basis
    design_matrix = np.column_stack([mean, np.ones(topology.point_count)])
    residuals = shapes - design_matrix @ (np.linalg.pinv(design_matrix) @ shapes)
    normal_residuals = ((residuals - residuals.mean(0)) * topology.compute_normals(shapes)).sum(-1)
    power = np.square(normal_residuals @ basis / topology.point_count).mean(0)
    smoothing_kernel = np.exp(-0.5 * (np.log(frequencies[:, None] / frequencies) / 0.15) ** 2)
    observed_variances = RESIDUAL_VARIANCE_WEIGHT * smoothing_kernel @ power / smoothing_kernel.sum(1)
    unobserved_variances = (UNOBSERVED_STD / frequencies**2) ** 2 / case_count
    return np.sqrt(observed_variances + unobserved_variances)
