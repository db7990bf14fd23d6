"""3D phantoms: the warped ellipsoids of Han et al., and pelvic CT."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from napari_deform.geometry.scan import Array, Scan


@dataclass(frozen=True)
class WarpedEllipsoid:
    """An ellipsoid about the origin, bent, twisted and tapered along its first axis. Lengths are in mm."""

    semi_axes: tuple[float, float, float] = (25, 15, 11.5)
    bend: float = 0
    twist: float = 0
    taper: float = 0

    @classmethod
    def from_seed(cls, seed: int) -> WarpedEllipsoid:
        """Return the default ellipsoid with a random bend, twist and taper, determined by `seed`."""
        bend, twist, taper = np.random.default_rng([4, seed]).normal(0, (0.008, 0.024, 0.016))
        return cls(bend=bend, twist=twist, taper=taper)

    def evaluate_level_set(self, points: Array) -> Array:
        """Return a value for each of `points` (..., 3) that is negative inside, and 0 on the surface."""
        x, y, z = np.moveaxis(points, -1, 0)
        # In the complex plane of the cross-section, one multiplication undoes both taper and twist.
        section = (y + 1j * (z - self.bend * x**2)) * np.exp(-(self.taper + 1j * self.twist) * x)
        unwarped_points = np.stack([x, section.real, section.imag], -1)
        return np.linalg.norm(unwarped_points / self.semi_axes, axis=-1) - 1

    def make_mask(self, spacing: tuple[float, float, float] = (1, 1, 1), name: str = "") -> Scan:
        """Return the ellipsoid as a uint8 volume called `name`, with voxels of `spacing` mm."""
        grid = make_centred_grid(np.full(3, 2.6 * max(self.semi_axes)), spacing, name)
        inside = self.evaluate_level_set(get_voxel_positions(grid)) <= 0
        return grid.with_data(inside.astype(np.uint8))


def make_centred_grid(size: Array, spacing: tuple[float, float, float], name: str = "") -> Scan:
    """Return a volume of zeros called `name`, centred on the origin. `size` (3,) and `spacing` are in mm."""
    grid = Scan.from_array(np.zeros(np.round(size / spacing).astype(int), np.uint8), spacing)
    affine = grid.affine.copy()
    affine[:3, 3] = -grid.to_mm((np.array(grid.data.shape) - 1) / 2)
    return Scan(grid.data, affine, name)


def get_voxel_positions(scan: Scan) -> Array:
    """Return the position in mm of each voxel of `scan`, as (*shape, dims)."""
    return scan.to_mm(np.moveaxis(np.indices(scan.data.shape), 0, -1))


def make_pelvic_ct(seed: int, day: int = 0) -> tuple[Scan, Scan]:
    """Return a CT in HU at 1 × 1 × 3 mm, and its labels: 1 is the bladder and 2 the prostate below it.

    `seed` selects the patient. For each `day` after 0, the patient is shifted and the soft organs deform.
    """
    patient_rng = np.random.default_rng([5, seed])
    day_rng = np.random.default_rng([6, seed, day])
    grid = make_centred_grid(np.array([120, 128, 160]), (3, 1, 1), f"synthetic-pelvis-3d-{seed:02}")
    patient_shift = patient_rng.normal(0, 3, 3)
    daily_shift = day_rng.normal(0, 2 if day else 0, 3)
    points = get_voxel_positions(grid) - patient_shift - daily_shift

    def make_organ_mask(
        centre: tuple[float, ...], semi_axes: tuple[float, ...], daily_std: float = 0
    ) -> Array:
        size_change, warp_change = day_rng.normal(0, daily_std if day else 0, (2, 3))
        sizes = patient_rng.uniform(0.85, 1.15, 3) * semi_axes * np.exp(0.1 * size_change)
        bend, twist, taper = (patient_rng.normal(0, 1, 3) + warp_change) * (0.004, 0.005, 0.004)
        ellipsoid = WarpedEllipsoid(tuple(sizes), bend, twist, taper)
        rotation = Rotation.from_rotvec(patient_rng.normal(0, 0.1, 3)).as_matrix()
        return ellipsoid.evaluate_level_set((points - centre) @ rotation) < 0

    right = points[..., 0]
    anterior = points[..., 1]
    body = (right / 78) ** 2 + (anterior / 60) ** 2 < 1
    image = np.where(body, -60.0, -1000.0)
    for sign in (-1, 1):
        hip_bone = make_organ_mask((sign * 54, 0, -5), (10, 20, 28))
        image[hip_bone] = 700
    pubic_bone = make_organ_mask((0, 35, -22), (20, 5, 12))
    image[pubic_bone] = 600
    # The distance from the rectum's axis, in units of its radius.
    rectum_distance = np.hypot(right - patient_rng.normal(0, 2), anterior + 36) / patient_rng.uniform(8, 12)
    image[rectum_distance < 1] = 40
    image[rectum_distance < 0.6] = patient_rng.choice([-800, -200, 50])
    bladder = make_organ_mask((0, 8, 20), (33, 26, 20), daily_std=1)
    prostate = make_organ_mask((0, -3, -19), (22, 17, 17), daily_std=0.4) & ~bladder
    image[bladder] = patient_rng.normal(8, 3)
    image[prostate] = patient_rng.normal(42, 3)
    image = ndimage.gaussian_filter(image, (0.3, 0.8, 0.8))
    noise_rng = day_rng if day else patient_rng
    image += noise_rng.normal(0, 12, image.shape)
    labels = (bladder + 2 * prostate).astype(np.uint8)
    return grid.with_data(image.round().astype(np.int16)), grid.with_data(labels)
