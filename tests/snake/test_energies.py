import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import mahalanobis

import napari_deform as nd
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice
from napari_deform.snake.descent import compute_bending_energy
from napari_deform.snake.energies import ENERGIES, POINT_COUNT, BlurredImage, Covariance, chain_force
from napari_deform.synthetic.pictures import make_rough_outline

CLASSIC_ENERGY_NAMES = ["edge", "gaussian", "covariance", "sectored"]


def compute_numeric_gradient(function, contour, step):
    """Return the gradient of `function` at `contour`, by central differences."""
    offsets = step * np.eye(contour.size).reshape(-1, *contour.shape)
    differences = np.array([function(contour + offset) - function(contour - offset) for offset in offsets])
    return differences.reshape(contour.shape) / (2 * step)


def make_disc_case(spacing=(1.0, 1.0), seed=0):
    """Return a noisy image of a disc of radius 25 mm, centred at (48.3, 51.6), and its contour in mm."""
    grid = nd.Scan.from_array(np.zeros((int(100 / spacing[0]), int(100 / spacing[1]))), spacing)
    positions = grid.to_mm(np.moveaxis(np.indices(grid.data.shape), 0, -1))
    distances = np.linalg.norm(positions - [48.3, 51.6], axis=-1)
    noise = np.random.default_rng(seed).normal(0, 4, distances.shape)
    pixels = 100 / (1 + np.exp(2 * (distances - 25))) + noise
    contour = curves.make_ellipse(np.array([48.3, 51.6]), np.array([25, 0]), np.array([0, 25]))
    return grid.with_data(pixels), contour


@pytest.mark.parametrize("energy_name", CLASSIC_ENERGY_NAMES)
@pytest.mark.parametrize("scale", [1.5, 4])
def test_forces_match_finite_differences(energy_name, scale, heart_cases):
    image = nd.Scan.from_array(heart_cases[0].image.data, (0.7, 0.8))
    true_contour = heart_cases[0].outlines["inner wall"]
    energy = ENERGIES[energy_name](scale).train(image, true_contour)
    contour = curves.resample_with_correspondence(true_contour * 1.03 - 1, POINT_COUNT)
    blurred_image = BlurredImage(image, scale, contour)
    gradient = compute_numeric_gradient(lambda points: energy.value(blurred_image, points), contour, 2e-3)
    assert np.linalg.norm(energy.force(blurred_image, contour) + gradient) < 0.02 * np.linalg.norm(gradient)


def test_bending_energy_is_one_for_circle_and_gradient_matches_finite_differences():
    circle = curves.make_ellipse(np.zeros(2), np.array([7, 0]), np.array([0, 7]), 40)
    assert compute_bending_energy(circle)[0] == pytest.approx(1)
    noisy_circle = circle + np.random.default_rng(0).normal(0, 0.2, circle.shape)
    expected = compute_numeric_gradient(lambda points: compute_bending_energy(points)[0], noisy_circle, 1e-6)
    np.testing.assert_allclose(compute_bending_energy(noisy_circle)[1], expected, atol=1e-5)


def test_merged_energy_matches_statistics_of_pooled_samples(heart_cases):
    examples = [
        (case.image, curves.resample_with_correspondence(case.outlines["inner wall"], POINT_COUNT))
        for case in heart_cases[:2]
    ]
    merged_energy = Covariance(2).train(*examples[0]).merge(Covariance(2).train(*examples[1]))
    pooled_features = np.vstack(
        [
            BlurredImage(image, 2, contour).sample_features(
                curves.resample_with_correspondence(contour, POINT_COUNT)
            )
            for image, contour in examples
        ]
    )
    weights = np.repeat([curves.compute_perimeter(contour) for _, contour in examples], POINT_COUNT)
    mean = np.average(pooled_features, 0, weights)
    covariance = np.cov(pooled_features.T, aweights=weights, bias=True)
    np.testing.assert_allclose(merged_energy.compute_distributions()[0][0], mean, rtol=1e-4)
    np.testing.assert_allclose(merged_energy.compute_distributions()[1][0], covariance, rtol=1e-3)

    image, contour = examples[0]
    blurred_image = BlurredImage(image, 2, contour)
    expected = [
        mahalanobis(features, mean, np.linalg.inv(covariance)) ** 2
        for features in blurred_image.sample_features(contour)
    ]
    np.testing.assert_allclose(merged_energy.local(blurred_image, contour), expected, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("energy_name", CLASSIC_ENERGY_NAMES)
@pytest.mark.parametrize("use_spline", [True, False])
def test_descent_fits_disc_with_subpixel_accuracy(energy_name, use_spline):
    cases = [make_disc_case((1, 0.7), seed) for seed in range(4)]
    outlines = [image.to_index(contour) for image, contour in cases]
    model = nd.train([image for image, _ in cases[:3]], outlines[:3], energy=energy_name, spline=use_spline)
    image, true_contour = cases[3]
    fit = model.segment(image, image.to_index(make_rough_outline(true_contour, 1))).fit
    assert np.abs(np.linalg.norm(fit.contour - [48.3, 51.6], axis=1) - 25).mean() < 0.4
    assert fit.area == pytest.approx(np.pi * 625, rel=0.03)
    assert not curves.is_self_intersecting(fit.contour)


@pytest.mark.parametrize("zoom", [0.5, 1, 6])
def test_untrained_snake_fits_edges_at_any_zoom(zoom):
    image, contour = make_disc_case()
    zoomed_pixels = ndimage.zoom(image.data, zoom, order=1, grid_mode=True, mode="nearest")
    zoomed_contour = (contour + 0.5) * zoom - 0.5
    result = nd.Model().segment(zoomed_pixels, make_rough_outline(zoomed_contour, 2))
    assert compute_dice(result.mask, curves.fill(zoomed_contour, result.scan)) > 0.97


def test_custom_energy_trains_saves_and_segments(tmp_path, monkeypatch):
    # Subclassing registers the energy; monkeypatch removes it after the test.
    monkeypatch.setitem(ENERGIES, "level", None)

    class LevelEnergy(nd.Energy):
        name = "level"

        def observe(self, image, contour):
            return np.array([image.intensity(contour).mean(), 1])

        def local(self, image, contours):
            return (image.intensity(contours) - self.statistics[0] / self.statistics[1]) ** 2

        def force(self, image, contour):
            intensity_derivative = 2 * (image.intensity(contour) - self.statistics[0] / self.statistics[1])
            local_energies = self.local(image, contour)
            return chain_force(image, contour, local_energies, intensity_derivative, 0 * contour, 0 * contour)

    image, true_contour = make_disc_case()
    nd.train([image] * 2, [true_contour] * 2, energy="level").save(tmp_path / "level.deform")
    result = nd.load(tmp_path / "level.deform").segment(image, make_rough_outline(true_contour, 0))
    assert compute_dice(result.mask, curves.fill(true_contour, image)) > 0.98
