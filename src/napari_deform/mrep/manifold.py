"""The manifold of medial atoms: hubs in space, radii and elongations on log scales, spokes on spheres.

A tangent vector is a flat array of hub shifts, log radii, spoke rotations and log elongations. All but the
hub shifts are multiplied by the base's mean radius, so that every entry is in mm and the metric is Euclidean.
An m-rep's tangent vector concatenates those of its figures.
"""

from collections.abc import Sequence

import numpy as np

from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.scan import Array
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.shape import MRep

SAFE_LAMBDA = 0.97


def apply_sphere_exp(base: Array, tangent: Array) -> Array:
    """Return the unit vectors (..., 3) reached from `base` along `tangent`, whose length is in radians."""
    angle = np.linalg.norm(tangent, axis=-1, keepdims=True)
    return normalize_vectors(np.cos(angle) * base + np.sinc(angle / np.pi) * tangent)


def apply_sphere_log(base: Array, point: Array) -> Array:
    """Return the tangent vectors (..., 3) at the unit vectors `base` that lead to `point`."""
    cosine = (base * point).sum(-1, keepdims=True)
    perpendicular = point - cosine * base
    angle = np.arctan2(np.linalg.norm(perpendicular, axis=-1, keepdims=True), cosine)
    return normalize_vectors(perpendicular) * angle


def apply_log_map[Medial: (MRep, MedialFigure)](base: Medial, other: Medial) -> Array:
    """Return the tangent vector at `base` that leads to `other`."""
    if isinstance(base, MRep):
        pairs = zip(base.figures, other.figures, strict=True)
        return np.concatenate([apply_log_map(*pair) for pair in pairs])
    shifts = (other.hubs - base.hubs).ravel()
    log_radii = np.log(other.radii / base.radii)
    rotations = apply_sphere_log(base.directions, other.directions).ravel()
    log_elongations = np.log(other.elongations / base.elongations)
    dimensionless = np.concatenate([log_radii, rotations, log_elongations])
    return np.concatenate([shifts, base.radii.mean() * dimensionless])


def split_tangent(base: MRep, tangent: Array) -> list[tuple[MedialFigure, Array]]:
    """Return each figure of `base`, paired with its part of `tangent`."""
    sizes = [
        figure.hubs.size + figure.radii.size + figure.directions.size + figure.elongations.size
        for figure in base.figures
    ]
    return list(zip(base.figures, np.split(tangent, np.cumsum(sizes[:-1], dtype=int)), strict=True))


def apply_exp_map[Medial: (MRep, MedialFigure)](base: Medial, tangent: Array) -> Medial:
    """Return the shape reached from `base` along `tangent`. It may be illegal."""
    if isinstance(base, MRep):
        return MRep(tuple(apply_exp_map(figure, part) for figure, part in split_tangent(base, tangent)))
    shifts, scaled_parts = np.split(tangent, [base.hubs.size])
    split_indices = np.cumsum([base.radii.size, base.directions.size])
    log_radii, rotations, log_elongations = np.split(scaled_parts / base.radii.mean(), split_indices)
    hubs = base.hubs + shifts.reshape(-1, 3)
    radii = base.radii * np.exp(log_radii)
    directions = apply_sphere_exp(base.directions, rotations.reshape(-1, 3))
    elongations = base.elongations * np.exp(log_elongations)
    return MedialFigure(base.lattice, hubs, radii, directions, elongations)


def distance[Medial: (MRep, MedialFigure)](first: Medial, second: Medial) -> float:
    """Return the geodesic distance between `first` and `second`, in mm.

    Angles and log ratios are scaled by the geometric mean of the two mean radii.
    """
    if isinstance(first, MRep):
        return float(np.linalg.norm(list(map(distance, first.figures, second.figures, strict=True))))
    tangent = apply_log_map(first, second)
    tangent[first.hubs.size :] *= np.sqrt(second.radii.mean() / first.radii.mean())
    return float(np.linalg.norm(tangent))


def compute_frechet_mean[Medial: (MRep, MedialFigure)](shapes: Sequence[Medial]) -> Medial:
    """Return the Fréchet mean of corresponding `shapes`. It may be illegal."""
    mean = shapes[0]
    for _ in range(50):
        step = np.mean([apply_log_map(mean, shape) for shape in shapes], 0)
        mean = apply_exp_map(mean, step)
        if np.abs(step).max() < 1e-9 * mean.radius:
            break
    return mean


def interpolate_while_legal(start: MedialFigure, target: MedialFigure) -> MedialFigure:
    """Return the farthest sampled figure on the geodesic from `start` to `target` that is safely legal.

    `start` must be legal. It is returned if no sample is.
    """
    tangent = apply_log_map(start, target)
    max_lambda = max(SAFE_LAMBDA, start.legality.max())
    for fraction in (1, 0.8, 0.6, 0.4, 0.2):
        figure = apply_exp_map(start, fraction * tangent)
        if figure.legality.max() <= max_lambda and figure.is_legal:
            return figure
    return start


def compute_irregularity(figure: MedialFigure) -> float:
    """Return the irregularity of `figure` (equation 11). It has no unit, as hubs are in mean radii.

    It is the mean squared distance from an atom to the Fréchet mean of two opposite neighbours.
    """
    lattice = figure.lattice
    previous_atoms, atoms, next_atoms = lattice.atom_triples.T
    euclidean = np.column_stack([figure.hubs / figure.radii.mean(), np.log(figure.radii)])
    euclidean_errors = (euclidean[previous_atoms] + euclidean[next_atoms]) / 2 - euclidean[atoms]
    directions = figure.directions[: 2 * lattice.atom_count].reshape(2, -1, 3)
    mean_directions = normalize_vectors(directions[:, previous_atoms] + directions[:, next_atoms])
    rotations = apply_sphere_log(directions[:, atoms], mean_directions)
    return float((np.square(euclidean_errors).sum() + np.square(rotations).sum()) / len(atoms))
