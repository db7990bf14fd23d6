"""Principal component analysis, and the rigid alignment that precedes it."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import from_matvec

from napari_deform.geometry.scan import Array


@dataclass(frozen=True, eq=False)
class Modes:
    """Vectors are `mean + scores @ directions`. A direction's length is its standard deviation."""

    mean: Array  # (features,)
    directions: Array  # (modes, features)

    @classmethod
    def learn(cls, vectors: Array) -> Modes:
        """Return the principal components of `vectors` (count, features) that have nonzero variance."""
        mean = vectors.mean(0)
        _, singular_values, directions = np.linalg.svd(vectors - mean, full_matrices=False)
        # The SVD's signs are arbitrary, so the largest element of each direction is made positive.
        largest_elements = directions[np.arange(len(singular_values)), np.abs(directions).argmax(1)]
        directions *= np.sign(largest_elements)[:, None]
        degrees_of_freedom = len(vectors) - 1
        significant = np.flatnonzero(singular_values > 1e-9 * np.abs(vectors).max())[:degrees_of_freedom]
        scaled_directions = (singular_values[:, None] * directions)[significant]
        return cls(mean, scaled_directions / np.sqrt(max(degrees_of_freedom, 1)))

    @property
    def variances(self) -> Array:
        return np.square(self.directions).sum(1)

    def project(self, vectors: Array) -> Array:
        """Return the scores (..., modes) of `vectors` (..., features), in standard deviations."""
        return (vectors - self.mean) @ self.directions.T / self.variances

    def reconstruct(self, scores: Array) -> Array:
        """Return the vectors with `scores` (..., count) on the first `count` modes."""
        return self.mean + scores @ self.directions[: scores.shape[-1]]


def compute_alignment(points: Array, target: Array, scale: bool = False) -> Array:
    """Return the affine that best maps `points` (count, dims) to the corresponding points of `target`.

    It is rigid, or a similarity transform if `scale` is true.
    """
    # The equivalents in SciPy and scikit-image are slower, and define the scale differently.
    centred_points = points - points.mean(0)
    centred_target = target - target.mean(0)
    left, _, right = np.linalg.svd(centred_target.T @ centred_points)
    left[:, -1] *= np.sign(np.linalg.det(left @ right))
    linear = left @ right * (np.linalg.norm(centred_target) / np.linalg.norm(centred_points) if scale else 1)
    return from_matvec(linear, target.mean(0) - linear @ points.mean(0))
