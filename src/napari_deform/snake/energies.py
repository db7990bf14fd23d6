"""The image energies of Fenster's thesis (section 4.1.3), and the interface for adding one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np
from scipy import ndimage

from napari_deform.core.errors import DeformError
from napari_deform.geometry import curves
from napari_deform.geometry.sampling import fill_nonfinite, sample_gradient, sample_points
from napari_deform.geometry.scan import Array, Scan

POINT_COUNT = 96  # of every contour that is passed to an energy


class BlurredImage:
    """`image_2d` blurred by `scale` pixels, and its gradient per mm, in a box around `points`."""

    def __init__(self, image_2d: Scan, scale: float, points: Array) -> None:
        self.sigma_mm = scale * image_2d.spacing.min()  # the blur's standard deviation, in mm
        margin = 4 * self.sigma_mm + 2 * image_2d.spacing.max()
        crop = image_2d.crop(image_2d.get_box_around(points, margin))
        if min(crop.data.shape) < 2:
            raise DeformError("the outline lies off the image")
        finite_data = fill_nonfinite(crop.data).astype(np.float32)
        blurred = ndimage.gaussian_filter(finite_data, self.sigma_mm / crop.spacing)
        self.image = crop.with_data(blurred)
        derivatives = np.gradient(blurred, *crop.spacing)
        self.gradient_images = [crop.with_data(derivative.astype(np.float32)) for derivative in derivatives]

    def intensity(self, points: Array) -> Array:
        """Return the intensities (...) at `points` (..., 2), which are in mm."""
        return sample_points(self.image, points).astype(float)

    def gradient(self, points: Array) -> Array:
        """Return the intensity gradients (..., 2) at `points` (..., 2), which are in mm."""
        return np.stack([sample_points(image, points) for image in self.gradient_images], -1).astype(float)

    def sample_features(self, contours: Array) -> Array:
        """Return the thesis's features (..., points, 2) on `contours`: intensity and normal gradient."""
        normal_gradients = (self.gradient(contours) * curves.compute_normals(contours)).sum(-1)
        return np.stack([self.intensity(contours), normal_gradients], -1)


ENERGIES: dict[str, type[Energy]] = {}


@dataclass(frozen=True, eq=False)
class Energy(ABC):
    """A classic image energy at one blur. Subclass it with a new `name` to add your own.

    A subclass defines `local` and `force`, and `observe` if it learns. Their contours are (..., points, 2) in
    mm, with positive area, beginning at twelve o'clock.

    Parameters
    ----------
    scale : float
        The blur, in pixels.
    statistics : ndarray
        The statistics accumulated in training.

    Examples
    --------
    >>> "edge" in [energy.name for energy in nd.Energy.__subclasses__()]
    True
    """

    name: ClassVar[str]
    scale: float = 2
    statistics: Array = field(default_factory=lambda: np.empty(0))

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            ENERGIES[cls.name] = cls

    def observe(self, image: BlurredImage, contour: Array) -> Array:
        """Return the statistics of one training `contour` on `image`."""
        return np.empty(0)

    def merge(self, other: Self) -> Self:
        """Return the energy trained on the examples of both this energy and `other`."""
        return replace(self, statistics=self.statistics + other.statistics)

    @abstractmethod
    def local(self, image: BlurredImage, contours: Array) -> Array:
        """Return the energy (..., points) on `image` at each point of `contours`."""

    @abstractmethod
    def force(self, image: BlurredImage, contour: Array) -> Array:
        """Return the negative gradient (points, 2) of `value` on `image` by the points of `contour`."""

    def train(self, image_2d: Scan, contour: Array) -> Self:
        """Return the energy trained on only `contour` in `image_2d`."""
        contour = curves.resample_with_correspondence(contour, POINT_COUNT)
        return replace(self, statistics=self.observe(BlurredImage(image_2d, self.scale, contour), contour))

    def value(self, image: BlurredImage, contours: Array) -> Array:
        """Return the mean energy on `image` along each of `contours`. A sum would favour shrinking."""
        return compute_contour_mean(contours, self.local(image, contours))


def get_energy_class(name: str) -> type[Energy]:
    """Return the `Energy` subclass that is registered as `name`."""
    if name not in ENERGIES:
        raise DeformError(f"there is no energy {name!r}; choose from learned, {', '.join(ENERGIES)}")
    return ENERGIES[name]


def chain_force(
    image: BlurredImage,
    contour: Array,
    local: Array,
    by_intensity: Array,
    by_gradient: Array,
    by_normal: Array,
) -> Array:
    """Return an energy's force (points, 2), by the chain rule.

    Parameters
    ----------
    image : BlurredImage
    contour : (points, 2) ndarray
        In mm.
    local : (points,) ndarray
        The energy at each point.
    by_intensity : (points,) ndarray
        The derivative of `local` with respect to the intensity.
    by_gradient, by_normal : (points, 2) ndarray
        Its derivatives with respect to the image gradient and to the contour's normal.
    """
    chords = _compute_chords(contour)
    lengths = np.linalg.norm(chords, axis=1, keepdims=True)
    tangents = chords / lengths
    normals = curves.compute_normals(contour)
    by_point = by_intensity[:, None] * sample_gradient(image.image, contour)
    by_point += sum(
        by_gradient[:, [axis]] * sample_gradient(image.gradient_images[axis], contour) for axis in range(2)
    )
    # Moving a point also rotates its neighbours' normals and changes their weights in the mean.
    by_chord = (local - np.average(local, weights=lengths[:, 0]))[:, None] * tangents
    by_chord -= (by_normal * tangents).sum(1, keepdims=True) * normals
    weighted_gradient = lengths * by_point + curves.roll_backward(by_chord) - curves.roll_forward(by_chord)
    return -weighted_gradient / lengths.sum()


def compute_contour_mean(contours: Array, values: Array) -> Array:
    """Return the mean of `values` (..., points) along `contours` (..., points, 2), weighted by length."""
    return np.average(values, -1, np.linalg.norm(_compute_chords(contours), axis=-1))


def _compute_chords(contours: Array) -> Array:
    """Return, for each point, the vector from its predecessor to its successor."""
    return curves.roll_forward(contours) - curves.roll_backward(contours)


class Edge(Energy):
    """The untrained energy: the negative gradient magnitude."""

    name = "edge"

    def local(self, image: BlurredImage, contours: Array) -> Array:
        return -np.linalg.norm(image.gradient(contours), axis=-1)

    def force(self, image: BlurredImage, contour: Array) -> Array:
        by_gradient = -curves.normalize_vectors(image.gradient(contour))
        zeros = np.zeros_like(contour)
        return chain_force(image, contour, self.local(image, contour), zeros[:, 0], by_gradient, zeros)


class Gaussian(Energy):
    """Independent Gaussians of intensity and normal gradient, shared by all points of the contour."""

    name = "gaussian"
    sector_count: ClassVar[int] = 1
    is_correlated: ClassVar[bool] = False

    def observe(self, image: BlurredImage, contour: Array) -> Array:
        """Return each sector's moments (sectors, 3, 3) of (1, intensity, gradient) on `contour` in `image`.

        They are weighted by length, so that `merge` can add them.
        """
        features = np.column_stack([np.ones(POINT_COUNT), image.sample_features(contour)])
        sectors = features.reshape(self.sector_count, -1, 3)
        return sectors.swapaxes(1, 2) @ sectors * curves.compute_perimeter(contour) / POINT_COUNT

    def compute_distributions(self) -> tuple[Array, Array]:
        """Return the sectors' means (sectors, 2) and covariances (sectors, 2, 2)."""
        if not self.statistics.size:
            raise DeformError(f"the {self.name} energy must be trained first")
        moments = self.statistics / self.statistics[:, :1, :1]
        means = moments[:, 0, 1:]
        covariances = moments[:, 1:, 1:] - means[:, :, None] * means[:, None, :]
        # A noise-free example has no variance.
        variance_floor = np.eye(2) * (1e-9 * moments[:, 1:, 1:] + 1e-30)
        return means, covariances * (1 if self.is_correlated else np.eye(2)) + variance_floor

    def local(self, image: BlurredImage, contours: Array) -> Array:
        return self._compute_distances(image.sample_features(contours))[0]

    def force(self, image: BlurredImage, contour: Array) -> Array:
        local, by_feature = self._compute_distances(image.sample_features(contour))
        by_normal_gradient = by_feature[:, 1:]
        by_gradient = by_normal_gradient * curves.compute_normals(contour)
        by_normal = by_normal_gradient * image.gradient(contour)
        return chain_force(image, contour, local, by_feature[:, 0], by_gradient, by_normal)

    def _compute_distances(self, features: Array) -> tuple[Array, Array]:
        """Return the squared Mahalanobis distances, and their derivatives with respect to `features`."""
        means, covariances = self.compute_distributions()
        errors = features.reshape(-1, self.sector_count, POINT_COUNT // self.sector_count, 2) - means[:, None]
        weighted_errors = errors @ np.linalg.inv(covariances)
        distances = (errors * weighted_errors).sum(-1).reshape(features.shape[:-1])
        return distances, 2 * weighted_errors.reshape(features.shape)


class Covariance(Gaussian):
    """One joint Gaussian of the two features."""

    name = "covariance"
    is_correlated = True


class Sectored(Gaussian):
    """Separate Gaussians on twelve sectors of equal length."""

    name = "sectored"
    sector_count = 12
