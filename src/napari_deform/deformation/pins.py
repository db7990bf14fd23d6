"""Deformation of a fitted boundary through points that the user has pinned or drawn.

A fit's errors are correlated along its boundary, so a correction also carries information on its
neighbourhood. The displacement is the Gaussian-process estimate of that error. It is largest where the fit
is most uncertain.
"""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from napari_deform.data.corrections import OutlineConstraints
from napari_deform.geometry.scan import Array

# Lengths in this module's constants are in radii.
PIN_LENGTH_SCALES = {2: 0.5, 3: 0.2}  # by dimension
SLICE_LENGTH_SCALE = 0.08  # of a redrawn slice; short, because much of a slice's error is specific to it
# The distance for each unit of difference between normals, so that a thin object's far side does not move.
NORMAL_WEIGHT = 0.25
# The noise variances of a pin and of one point of an outline, relative to the variance of the error.
PIN_VARIANCE = 1e-4
OUTLINE_VARIANCE = 2
CLEARANCE = 0.02  # by which a surface is moved past a pixel that is on its wrong side


def deform_to_pins(
    points: Array, compute_normals: Callable[[Array], Array], uncertainty: Array, pins: Array, radius: float
) -> Array:
    """Return the boundary `points` (count, dims), displaced along their normals to pass through `pins`.

    `compute_normals` maps points to unit normals, `uncertainty` is (count,), and `radius` is the shape's, in
    mm. Of several pins with the same nearest point, the last is used.
    """
    if not len(pins):
        return points
    newest_first = pins[::-1]
    # The nearest point to a distant pin changes as the boundary approaches it.
    for _ in range(4):
        normals = compute_normals(points)
        nearest = KDTree(points).query(newest_first)[1]
        observed, pin_indices = np.unique(nearest, return_index=True)
        errors = ((newest_first[pin_indices] - points[observed]) * normals[observed]).sum(1)
        # The Matérn 5/2 kernel.
        distances = _compute_feature_distances(points / radius, normals, observed)
        scaled_distances = np.sqrt(5) * distances / PIN_LENGTH_SCALES[points.shape[1]]
        correlations = (1 + scaled_distances + scaled_distances**2 / 3) * np.exp(-scaled_distances)
        displacements = _predict_errors(correlations, uncertainty, observed, errors, PIN_VARIANCE)
        points = points + displacements[:, None] * normals
    return points


def deform_to_outlines(
    points: Array,
    compute_normals: Callable[[Array], Array],
    uncertainty: Array,
    constraints: OutlineConstraints,
    radius: float,
) -> Array:
    """Return the surface `points`, displaced towards the outline points of `constraints`.

    The other constraint points end up on their required sides of it. `compute_normals`, `uncertainty` and
    `radius` are as in `deform_to_pins`.
    """
    for _ in range(3):
        normals = compute_normals(points)
        nearest = KDTree(points).query(constraints.points)[1]
        offsets = ((constraints.points - points[nearest]) * normals[nearest]).sum(1)
        active = np.flatnonzero(constraints.signs * offsets >= 0)
        # Each surface point follows the constraint that it violates most.
        active = active[np.argsort(-np.abs(offsets[active]))]
        observed, worst = np.unique(nearest[active], return_index=True)
        errors = (offsets + CLEARANCE * radius * constraints.signs)[active[worst]]
        errors -= errors.clip(-constraints.tolerance, constraints.tolerance)
        displacements = interpolate_errors(points / radius, normals, uncertainty, observed, errors)
        points = points + displacements[:, None] * normals
    return points


def interpolate_errors(
    positions: Array,
    normals: Array,
    uncertainty: Array,
    observed: Array,
    errors: Array,
    length_scale: float = SLICE_LENGTH_SCALE,
) -> Array:
    """Return the error at every point, given the `errors` at the indices `observed` on a redrawn slice.

    `positions` (count, dims) and `length_scale` are in radii; `normals` and `uncertainty` have one entry for
    each point. The kernel is exponential: a smoother one would extrapolate the slope between two slices,
    and overshoot on the third.
    """
    correlations = np.exp(-_compute_feature_distances(positions, normals, observed) / length_scale)
    return _predict_errors(correlations, uncertainty, observed, errors, OUTLINE_VARIANCE)


def _compute_feature_distances(positions: Array, normals: Array, observed: Array) -> Array:
    """Return the distances (points, observed) in the joint space of position and normal."""
    features = np.hstack([positions, NORMAL_WEIGHT * normals])
    return cdist(features, features[observed])


def _predict_errors(
    correlations: Array, uncertainty: Array, observed: Array, errors: Array, noise_variance: float
) -> Array:
    """Return the Gaussian-process mean at every point. The prior variance increases with `uncertainty`."""
    prior_stds = np.sqrt(uncertainty / (np.mean(uncertainty) + 1e-12) + 0.5)
    kernel = correlations * np.outer(prior_stds, prior_stds[observed])
    return kernel @ np.linalg.solve(kernel[observed] + noise_variance * np.eye(len(observed)), errors)
