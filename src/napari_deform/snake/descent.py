"""Gradient descent of a polyline or spline on an image energy plus its bending energy."""

import numpy as np
from scipy.linalg import circulant

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.geometry import curves
from napari_deform.geometry.scan import Array
from napari_deform.snake.energies import POINT_COUNT, BlurredImage, Energy

SPLINE_KNOT_COUNT = 16
MAX_ITERATIONS = 60


def compute_bending_energy(contour: Array) -> tuple[float, Array]:
    """Return the bending energy of `contour` (points, 2), and its gradient (points, 2).

    The energy is 1 for a circle of any size, so it does not shrink the contour.
    """
    first_differences = curves.roll_forward(contour) - contour
    second_differences = first_differences - curves.roll_backward(first_differences)
    fourth_differences = (
        curves.roll_forward(second_differences)
        - 2 * second_differences
        + curves.roll_backward(second_differences)
    )
    squared_length = np.square(first_differences).sum()
    circle_ratio = 4 * np.sin(np.pi / len(contour)) ** 2
    ratio = np.square(second_differences).sum() / squared_length
    gradient = 2 * (fourth_differences + ratio * second_differences) / (squared_length * circle_ratio)
    return ratio / circle_ratio, gradient


def descend_energy(
    energy: Energy,
    image: BlurredImage,
    contour: Array,
    stiffness: float,
    spline: bool,
    progress: Progress = NO_PROGRESS,
) -> tuple[Array, bool]:
    """Return `contour` (points, 2) after gradient descent, and whether the descent converged.

    The objective is `energy` on `image`, plus `stiffness` times the bending energy. With `spline`, the
    contour is constrained to a spline. Steps that make it intersect itself are rejected.
    """
    contour = curves.resample_with_correspondence(contour, POINT_COUNT)
    if spline:
        basis = curves.get_spline_matrix(SPLINE_KNOT_COUNT, POINT_COUNT)
        projection = basis @ np.linalg.pinv(basis)
        contour = curves.resample(curves.untangle(projection @ contour), POINT_COUNT)
    else:
        projection = np.eye(POINT_COUNT)
    smoothing = _make_smoothing_matrix()
    energy_scale = _estimate_energy_scale(energy, image, contour)

    def compute_objective(candidate: Array) -> float:
        image_term = energy.value(image, candidate) / energy_scale
        return float(image_term + stiffness * compute_bending_energy(candidate)[0])

    objective = compute_objective(contour)
    step_size = image.sigma_mm / 2
    for iteration in range(MAX_ITERATIONS):
        normals = curves.compute_normals(contour)
        force = energy.force(image, contour) / energy_scale - stiffness * compute_bending_energy(contour)[1]
        normal_force = (projection @ force * normals).sum(1, keepdims=True)
        direction = projection @ (normals * (smoothing @ normal_force))
        direction /= np.abs(direction).max() + 1e-30
        # Backtracking line search.
        while True:
            trial = contour + step_size * direction
            trial_objective = compute_objective(trial)
            is_rejected = trial_objective >= objective or curves.is_self_intersecting(trial)
            if not is_rejected:
                break
            step_size /= 2
            if step_size < image.sigma_mm / 100:
                return contour, True
        improvement = objective - trial_objective
        contour = trial
        objective = trial_objective
        step_size = min(1.5 * step_size, image.sigma_mm)
        if improvement < 1e-5:
            return contour, True
        if iteration % 4 == 0:
            progress.report(iteration / MAX_ITERATIONS, contour)
    return contour, False


def _make_smoothing_matrix() -> Array:
    """Return a low-pass filter (points, points) for forces along a contour.

    A filtered force is still a descent direction, and the filter offsets the stiffness that the bending
    energy gives to high frequencies.
    """
    frequencies = np.fft.fftfreq(POINT_COUNT, 1 / POINT_COUNT)
    return circulant(np.fft.ifft(1 / (1 + (frequencies / 3) ** 4)).real)


def _estimate_energy_scale(energy: Energy, image: BlurredImage, contour: Array) -> float:
    """Return the standard deviation of `energy` near `contour`, since energies have no common unit."""
    distances = np.linspace(-0.3, 0.3, 9)[:, None, None] * curves.compute_radius(contour)
    offset_contours = contour + distances * curves.compute_normals(contour)
    median_std = np.median(energy.local(image, offset_contours).std(0))
    return median_std or energy.local(image, offset_contours).std() or 1.0
