"""Maximum a posteriori fitting of a shape, from a boundary likelihood and a shape prior."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial import KDTree
from scipy.special import softmax

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.deformation.prior import Prior
from napari_deform.geometry.scan import Array
from napari_deform.geometry.topology import Topology
from napari_deform.networks.boundary.profiles import BIN_OFFSETS

# These lengths are in radii.
MIN_OFFSET_STD = 0.02
OUTLINE_STD = 0.004
PEAK_WINDOW_STD = 0.12
CONFIDENCE_TOLERANCE = 0.1

POINTS_PER_BATCH = 1024
MIN_PRESENCE_CONFIDENCE = 0.05  # below this, the boundary network contradicts the U-Net's detection
LOW_CONFIDENCE = 0.7  # below this, a fit needs review

# Maps shapes (shapes, points, dims) to the probability of the boundary at each of `BIN_OFFSETS` per point.
Likelihood = Callable[[Array], Array]


@dataclass(frozen=True)
class DeformationResult:
    points: Array
    uncertainty: Array  # mm
    confidence: float
    converged: bool


def deform_shape(
    likelihood: Likelihood,
    prior: Prior,
    topology: Topology,
    start: Array,
    *,
    start_std: float | None,
    pass_count: int,
    outline_points: Array | None = None,
    stop_early: bool = False,
    progress: Progress = NO_PROGRESS,
) -> DeformationResult:
    """Return the shape with `topology` that is most probable under `likelihood` and `prior`.

    Parameters
    ----------
    start : (points, dims) ndarray
        The initial shape in mm, whose points correspond to the prior's.
    start_std : float or None
        If given, `start` is also an observation, with this standard deviation in radii.
    passes : int
        The number of iterations. The result is the mean of the second half of them.
    outline_points : (count, dims) ndarray, optional
        Points in mm that the shape must pass close to.
    stop_early : bool
        Whether to stop once a pass after the first has converged.
    """
    centre = start.mean(0)
    radius = topology.compute_radius(start)
    # The fit runs in the prior's coordinates, where the start is centred and has radius 1.
    start = (start - centre) / radius
    fixed_points = start[:0] if outline_points is None else (outline_points - centre) / radius
    shape = prior.find_closest_shape(start)
    iterates = []
    for index in range(pass_count):
        normals = topology.compute_normals(shape)
        probabilities = likelihood(centre + radius * shape[None])[0].astype(float) + 1e-12
        weights, weighted_offsets = _compute_prompt_terms(shape, normals, start, start_std, fixed_points)
        previous_shape = shape
        shape = _maximize_posterior(prior, topology, shape, normals, probabilities, weights, weighted_offsets)
        iterates.append(centre + radius * shape)
        progress.report((index + 1) / pass_count, iterates[-1])
        displacements = ((shape - previous_shape) * normals).sum(1)
        converged = bool(np.abs(displacements).mean() < MIN_OFFSET_STD)
        if stop_early and converged and index > 0:
            break

    offsets = displacements / topology.compute_radius(shape)
    uncertainty, confidence = estimate_boundary_uncertainty(probabilities, offsets)
    points = np.mean(iterates[len(iterates) // 2 :], 0)
    points += (
        topology.compute_normals(points)
        * topology.compute_radius(points)
        * topology.shrinkage_compensation
        * np.median(uncertainty)
    )
    return DeformationResult(points, uncertainty * topology.compute_radius(points), confidence, converged)


def _compute_prompt_terms(
    shape: Array, normals: Array, start: Array, start_std: float | None, fixed_points: Array
) -> tuple[Array, Array]:
    """Return for each point the precision of the user's outlines, and that times the offset to them."""
    nearest = np.square(shape[:, None] - fixed_points).sum(-1).argmin(0)
    offsets = ((fixed_points - shape[nearest]) * normals[nearest]).sum(1)
    weights = np.bincount(nearest, minlength=len(shape)) / OUTLINE_STD**2
    weighted_offsets = np.bincount(nearest, offsets, len(shape)) / OUTLINE_STD**2
    if start_std is not None:
        start_offsets = ((start[KDTree(start).query(shape)[1]] - shape) * normals).sum(1)
        weights += start_std**-2
        weighted_offsets += start_offsets / start_std**2
    return weights, weighted_offsets


def _maximize_posterior(
    prior: Prior,
    topology: Topology,
    shape: Array,
    normals: Array,
    probabilities: Array,
    prompt_weights: Array,
    weighted_prompt_offsets: Array,
) -> Array:
    """Return the most probable shape, given the boundary `probabilities` along the `normals` of `shape`."""
    offsets = BIN_OFFSETS * topology.compute_radius(shape)
    mean_offsets, offset_precisions = compute_offset_moments(probabilities, offsets)
    weights = topology.likelihood_weight * probabilities.sum(1) * offset_precisions
    # The displacement (points, modes) along each normal for a unit score on each mode.
    jacobian = np.einsum("pd,pdm->pm", normals, prior.modes)
    score_precision = np.eye(jacobian.shape[1]) + jacobian.T * (weights + prompt_weights) @ jacobian
    cholesky = cho_factor(score_precision, check_finite=False)
    deviations = ((shape - prior.mean) * normals).sum(1)
    for _ in range(3):
        weighted_targets = (
            weights * (deviations + mean_offsets) + prompt_weights * deviations + weighted_prompt_offsets
        )
        scores = cho_solve(cholesky, weighted_targets @ jacobian, check_finite=False)
        # Where a profile has two peaks, favour the one that the rest of the shape agrees with.
        displacements = jacobian @ scores - deviations
        window = np.exp(-0.5 * ((offsets - displacements[:, None]) / PEAK_WINDOW_STD) ** 2)
        reweighted = probabilities * window + 1e-12
        mean_offsets = reweighted @ offsets / reweighted.sum(1)
    return prior.mean + prior.modes @ scores


def compute_offset_moments(probabilities: Array, offsets: Array = BIN_OFFSETS) -> tuple[Array, Array]:
    """Return the mean and the precision of `offsets` (bins,) under `probabilities` (..., bins)."""
    total = probabilities.sum(-1)
    mean = probabilities @ offsets / total
    variance = probabilities @ offsets**2 / total - mean**2
    return mean, 1 / (variance + MIN_OFFSET_STD**2)


def compute_energies(likelihood: Likelihood, shapes: Array) -> Array:
    """Return the energy (shapes, points) that a fit minimises, for `shapes` (shapes, points, dims).

    It is the squared mean offset of the boundary under `likelihood`, divided by the offset's variance.
    """
    batches = np.array_split(shapes, max(1, shapes[..., 0].size // POINTS_PER_BATCH))
    probabilities = np.concatenate([likelihood(batch) for batch in batches if len(batch)]) + np.float32(1e-12)
    mean, precision = compute_offset_moments(probabilities)
    return precision * mean**2


def convert_energies_to_probabilities(energies: Array) -> Array:
    """Return a distribution of the boundary's offset for `energies` (points, offsets) of arbitrary scale."""
    excess = energies - energies.min(1, keepdims=True)
    return softmax(-4 * excess / (np.median(excess) + 1e-30), axis=1)


def estimate_boundary_uncertainty(
    probabilities: Array, offsets: Array, tolerance: float = CONFIDENCE_TOLERANCE
) -> tuple[Array, float]:
    """Return each point's RMS error, and the expected fraction of points with an error under `tolerance`.

    The points lie at `offsets` (points,) along profiles with boundary `probabilities` (points, bins). All
    lengths are in radii.
    """
    errors = np.abs(BIN_OFFSETS - offsets[:, None])
    outside_probability = np.maximum(1 - probabilities.sum(1), 0)
    uncertainty = np.sqrt((probabilities * errors**2).sum(1) + outside_probability * BIN_OFFSETS[-1] ** 2)
    confidence = float((probabilities * (errors < tolerance)).sum(1).mean())
    return uncertainty, confidence
