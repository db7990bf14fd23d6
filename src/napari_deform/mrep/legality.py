"""The test for crossing spokes (Han et al., section 2.2).

Flowing from the sheet along the spokes to depth t scales volume by (1 − tλ₁)(1 − tλ₂), where the
λ are the eigenvalues of rS_rad. On a triangle of the dense mesh that factor is a quadratic in t,
so legality follows from the signs of three coefficients, on the crest as well.
"""

import numpy as np

from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.kernels import compile_kernel
from napari_deform.geometry.scan import Array

FOLDED_LAMBDA = 2.0  # reported where a spoke starts on the wrong side of the sheet


def compute_radial_shape_operator(hub_derivatives: Array, spoke_derivatives: Array, spokes: Array) -> Array:
    """Return rS_rad (..., 2, 2) by equation 7.

    `hub_derivatives` and `spoke_derivatives` are (..., 2, 3), and `spokes` are (..., 3). The equation's
    second term is omitted because it vanishes: Q is orthogonal to the spoke.
    """
    directions = normalize_vectors(spokes)[..., None, :]
    q = hub_derivatives @ (directions.swapaxes(-1, -2) @ directions - np.eye(3))
    return np.linalg.solve(q @ q.swapaxes(-1, -2), q @ spoke_derivatives.swapaxes(-1, -2))


@compile_kernel()
def compute_flow(hubs: Array, tips: Array, faces: Array) -> Array:
    """Return the volume element of each of `faces` at depth t, as Bernstein coefficients (faces, 3).

    `hubs` and `tips` are (vertices, 3). The element is (1 − t)² b₀ + 2t(1 − t) b₁ + t² b₂. On the crest,
    b₀ is 0.
    """
    coefficients = np.zeros((len(faces), 3))
    for face in range(len(faces)):
        a = faces[face, 0]
        b = faces[face, 1]
        c = faces[face, 2]
        # Triple products of the mean spoke with the edges ab and ac, one cyclic permutation at a time.
        for x in range(3):
            y = (x + 1) % 3
            z = (x + 2) % 3
            spoke = (tips[a, x] + tips[b, x] + tips[c, x] - hubs[a, x] - hubs[b, x] - hubs[c, x]) / 3
            hub_ab_y = hubs[b, y] - hubs[a, y]
            hub_ab_z = hubs[b, z] - hubs[a, z]
            hub_ac_y = hubs[c, y] - hubs[a, y]
            hub_ac_z = hubs[c, z] - hubs[a, z]
            tip_ab_y = tips[b, y] - tips[a, y]
            tip_ab_z = tips[b, z] - tips[a, z]
            tip_ac_y = tips[c, y] - tips[a, y]
            tip_ac_z = tips[c, z] - tips[a, z]
            mixed = hub_ab_y * tip_ac_z - hub_ab_z * tip_ac_y + tip_ab_y * hub_ac_z - tip_ab_z * hub_ac_y
            coefficients[face, 0] += spoke * (hub_ab_y * hub_ac_z - hub_ab_z * hub_ac_y)
            coefficients[face, 1] += spoke * mixed / 2
            coefficients[face, 2] += spoke * (tip_ab_y * tip_ac_z - tip_ab_z * tip_ac_y)
    return coefficients


def compute_flow_gradient(hubs: Array, tips: Array, weights: Array) -> Array:
    """Return the gradient (faces, 6, 3) of each triangle's flow coefficients, summed with `weights`.

    `hubs` and `tips` are the triangles' corners (faces, 3, 3), and `weights` is (faces, 3). The gradient is
    with respect to the three hubs and then the three tips.
    """
    weight_0, weight_1, weight_2 = weights.T[..., None, None]
    spoke = (tips - hubs).mean(1, keepdims=True)
    hub_edges = hubs[:, [2, 0, 1]] - hubs[:, [1, 2, 0]]
    tip_edges = tips[:, [2, 0, 1]] - tips[:, [1, 2, 0]]
    hub_terms = weight_0 * hub_edges + weight_1 / 2 * tip_edges
    tip_terms = weight_2 * tip_edges + weight_1 / 2 * hub_edges
    by_spoke = (
        np.cross(hub_edges[:, :1], hub_terms[:, 1:2]) + np.cross(tip_edges[:, :1], tip_terms[:, 1:2])
    ) / 3
    by_hubs = np.cross(spoke, hub_terms) - by_spoke
    by_tips = np.cross(spoke, tip_terms) + by_spoke
    return np.concatenate([by_hubs, by_tips], 1)


def compute_largest_lambda(coefficients: Array, is_crest_face: Array) -> Array:
    """Return each triangle's largest real λ from its flow `coefficients` (faces, 3), or 0 if it has none.

    A triangle for which `is_crest_face` is true has only one λ.
    """
    b0, b1, b2 = coefficients.T
    leading_coefficient = np.where(is_crest_face, 2 * b1, b0)
    discriminant = b1**2 - b0 * b2
    with np.errstate(all="ignore"):
        roots = 1 - np.where(is_crest_face, b2, b1 - np.sqrt(discriminant)) / leading_coefficient
    real_roots = np.where(is_crest_face | (discriminant >= 0), roots, 0)
    return np.where(leading_coefficient > 0, real_roots, FOLDED_LAMBDA)


def compute_hermite_penalty(lambdas: Array) -> tuple[Array, Array]:
    """Return the paper's illegality penalty at `lambdas`, and its derivative.

    It is flat at 0, has value 1 and slope 3 at 1, and is linear beyond 1.
    """
    clipped = lambdas.clip(0, 1)
    return clipped**3 + 3 * np.maximum(lambdas - 1, 0), 3 * clipped**2
