"""Seeded perturbations of a true shape (Fenster, section 4.2.2), in two or three dimensions."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import expm

from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.scan import Array

SHIFT_STD = 0.125  # radii, on each axis
LOG_SCALE_STD = np.log(1.1)
BUMP_WIDTH = 0.4  # radians


@dataclass(frozen=True, eq=False)
class Perturbations:
    """Random shape perturbations. Lengths are in radii, so one set serves every case and every energy.

    The field names are keys in `samples.npz`.
    """

    shifts: Array  # (count, dims)
    linear: Array  # (count, dims, dims)
    bumps: Array  # (count, dims): the unit direction from the centre to each bump
    heights: Array  # (count,) of the bumps

    @classmethod
    def sample(
        cls, dims: int, count: int = 1000, seed: int = 0, rotation: float = 0, bump: float = 0
    ) -> Perturbations:
        """Return `count` perturbations in `dims` dimensions, drawn with `seed`.

        `rotation` is the standard deviation of the angle in degrees, and `bump` that of the height in radii.
        """
        rng = np.random.default_rng(seed)
        shifts = rng.normal(0, SHIFT_STD, (count, dims))
        scaling_axes = np.linalg.qr(rng.normal(size=(count, dims, dims)))[0]
        scales = np.exp(rng.normal(0, LOG_SCALE_STD, (count, 1, dims)))
        scaling = scaling_axes * scales @ scaling_axes.swapaxes(1, 2)
        angles = np.triu(rng.normal(0, np.radians(rotation), (count, dims, dims)), 1)
        linear = expm(angles - angles.swapaxes(1, 2)) @ scaling
        bump_directions = normalize_vectors(rng.normal(size=(count, dims)))
        bump_heights = rng.normal(0, bump, count)
        return cls(shifts, linear, bump_directions, bump_heights)

    def apply(self, points: Array, normals: Array, centre: Array, radius: float) -> Array:
        """Return perturbed copies (count, points, dims) of `points`, a shape with `centre` and `radius`.

        Bumps displace the points along their `normals`.
        """
        centred = points - centre
        bump_weights = np.exp((self.bumps @ normalize_vectors(centred).T - 1) / BUMP_WIDTH**2)
        bumped = centred + radius * (self.heights[:, None] * bump_weights)[..., None] * normals
        return centre + bumped @ self.linear.swapaxes(1, 2) + radius * self.shifts[:, None]
