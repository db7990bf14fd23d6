"""The paper's appearance model: regional intensity quantile functions, with PCA (Han et al., section 3.4)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.deformation.modes import Modes
from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.sampling import sample_lines
from napari_deform.geometry.scan import Array
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.lattice import Lattice
from napari_deform.mrep.statistics import MRepSpace
from napari_deform.mrep.topology import get_surface_topology
from napari_deform.networks.boundary.profiles import ImageCrop

REGION_COUNT = 24
POINTS_PER_REGION = 36
SAMPLE_OFFSETS = np.array([-0.2, -0.12, -0.04, 0.04, 0.12, 0.2])  # radii along the spokes from the boundary
QUANTILE_COUNT = 12
COMPONENT_COUNT = 2
MAX_SHAPE_MODES = 8
LIKELIHOOD_WEIGHT = 0.3  # neighbouring regions overlap, so their evidence is not independent


@cache
def get_regions(lattice: Lattice) -> Array:
    """Return the point indices (regions, points) of overlapping patches of the coarse boundary of `lattice`.

    The patches are fixed in object coordinates. Each begins with its centre.
    """
    topology = get_surface_topology(lattice)
    centres = topology.sample_farthest_points(REGION_COUNT)
    return np.argsort(topology.hop_distances[centres], 1, kind="stable")[:, :POINTS_PER_REGION]


def compute_quantile_functions(
    image_crop: ImageCrop, lattice: Lattice, points: Array, spokes: Array, radius: float, is_calibrated: bool
) -> Array:
    """Return the intensity quantiles (regions × 2, quantiles) inside and outside each region of `lattice`.

    `image_crop` is sampled along `spokes` (points, 3) through the coarse boundary `points`, for an object of
    `radius` mm. Intensities are standardised unless `is_calibrated`, which applies only to CT.
    """
    values = sample_lines(image_crop.image, points, normalize_vectors(spokes) * radius, SAMPLE_OFFSETS)
    if not is_calibrated:
        values = (values - values.mean()) / (values.std() + 1e-20)
    region_values = values[get_regions(lattice)].reshape(REGION_COUNT, POINTS_PER_REGION, 2, -1)
    side_values = region_values.swapaxes(1, 2).reshape(2 * REGION_COUNT, -1)
    return np.sort(side_values).reshape(2 * REGION_COUNT, QUANTILE_COUNT, -1).mean(-1)


@dataclass(frozen=True, eq=False)
class QuantileModel:
    """A Gaussian over the quantile function on each side of each region."""

    means: Array  # (regions × 2, quantiles)
    precisions: Array  # (regions × 2, quantiles, quantiles)
    is_calibrated: bool

    @classmethod
    def learn(cls, examples: Sequence[tuple[ImageCrop, MedialFigure]]) -> QuantileModel:
        """Return the model of `examples`, each an image with the figure that was fitted to its label."""
        is_calibrated = all(image_crop.is_ct for image_crop, _ in examples)
        quantiles = np.array(
            [_compute_figure_quantiles(image_crop, figure, is_calibrated) for image_crop, figure in examples]
        )
        variance_floor = 0.1 * quantiles.var(0).mean() + 1e-6 * quantiles.var() + 1e-20
        precisions = []
        for region_quantiles in quantiles.swapaxes(0, 1):
            modes = Modes.learn(region_quantiles.astype(float))
            components = modes.directions[:COMPONENT_COUNT]
            residual_variance = modes.variances[COMPONENT_COUNT:].sum() / QUANTILE_COUNT
            noise_covariance = (residual_variance + variance_floor) * np.eye(QUANTILE_COUNT)
            precisions.append(np.linalg.inv(components.T @ components + noise_covariance))
        return cls(quantiles.mean(0), np.array(precisions), is_calibrated)

    def compute_distances(self, quantiles: Array) -> Array:
        """Return each region's squared Mahalanobis distance for `quantiles` (regions × 2, quantiles)."""
        errors = (quantiles - self.means)[:, None]
        return (errors @ self.precisions * errors).sum((1, 2)).reshape(REGION_COUNT, 2).sum(1)

    def compute_energy(self, image_crop: ImageCrop, figure: MedialFigure) -> float:
        """Return the sum of the regions' squared Mahalanobis distances, for `figure` in `image_crop`."""
        quantiles = _compute_figure_quantiles(image_crop, figure, self.is_calibrated)
        return float(self.compute_distances(quantiles).sum())

    def compute_local_energies(self, image_crop: ImageCrop, figure: MedialFigure, offsets: Array) -> Array:
        """Return the energy (points, offsets) in `image_crop` of the region nearest to each coarse point.

        The boundary of `figure` is displaced along its spokes by each of `offsets`, in radii.
        """
        lattice = figure.lattice
        points = figure.boundary[: lattice.coarse_vertex_count]
        spokes = (figure.boundary - figure.sheet)[: lattice.coarse_vertex_count]
        region_energies = []
        for offset in offsets:
            offset_points = points + offset * figure.radius * normalize_vectors(spokes)
            quantiles = compute_quantile_functions(
                image_crop, lattice, offset_points, spokes, figure.radius, self.is_calibrated
            )
            region_energies.append(self.compute_distances(quantiles))
        region_centres = get_regions(lattice)[:, 0]
        nearest_regions = get_surface_topology(lattice).hop_distances[region_centres].argmin(0)
        return np.array(region_energies).T[nearest_regions]


def _compute_figure_quantiles(image_crop: ImageCrop, figure: MedialFigure, is_calibrated: bool) -> Array:
    count = figure.lattice.coarse_vertex_count
    points = figure.boundary[:count]
    spokes = points - figure.sheet[:count]
    return compute_quantile_functions(
        image_crop, figure.lattice, points, spokes, figure.radius, is_calibrated
    )


def maximise_posterior(
    appearance: QuantileModel,
    space: MRepSpace,
    image_crop: ImageCrop,
    start_affine: Array,
    outline_points: Array,
    progress: Progress = NO_PROGRESS,
) -> tuple[MedialFigure, bool]:
    """Return the most probable figure in `image_crop` under `appearance`, and whether the search converged.

    The search is over pose and the PGA modes of `space`, and then over single atoms. It begins at the mean
    transformed by `start_affine` (4, 4). The boundary is attracted to `outline_points` (points, 3) in mm.
    """
    mode_count = min(MAX_SHAPE_MODES, len(space.modes.directions))
    radius = space.mean.main.moved(start_affine).radius

    def compute_cost(figure: MedialFigure) -> float:
        if not (figure.flow_coefficients[:, 1:] > 0).all():
            return np.inf
        coarse_points = figure.boundary[: figure.lattice.coarse_vertex_count, None]
        squared_distances = np.square(coarse_points - outline_points).sum(-1).min(0)
        image_cost = LIKELIHOOD_WEIGHT * appearance.compute_energy(image_crop, figure)
        return image_cost + squared_distances.sum() / (0.2 * radius) ** 2

    def build_global_figure(scores: Array) -> MedialFigure:
        # The scores are 3 for translation, 3 for rotation, 1 for log scale, and then those of the modes.
        rotation = Rotation.from_rotvec(0.12 * scores[3:6]).as_matrix()
        linear = np.exp(0.1 * scores[6]) * rotation @ start_affine[:3, :3]
        translation = start_affine[:3, 3] + 0.25 * radius * scores[:3]
        figure = space.to_unconstrained_mrep(space.modes.reconstruct(scores[7:])).main
        return figure.moved(from_matvec(linear, translation))

    step_sizes = (1, 1, 0.5, 0.5, 0.25, 0.25, 0.12)
    global_figure, converged = _run_compass_search(
        build_global_figure, compute_cost, 7 + mode_count, step_sizes, (0, 0.6), progress
    )
    atom_count = global_figure.lattice.atom_count
    top, bottom = global_figure.directions[: 2 * atom_count].reshape(2, -1, 3)
    sheet_normals = normalize_vectors(top - bottom)

    def build_local_figure(scores: Array) -> MedialFigure:
        hub_shifts, radius_changes = 0.04 * radius * scores.reshape(2, -1)
        return replace(
            global_figure,
            hubs=global_figure.hubs + hub_shifts[:, None] * sheet_normals,
            radii=global_figure.radii * np.exp(radius_changes / global_figure.radii.mean()),
        )

    local_figure, _ = _run_compass_search(
        build_local_figure, compute_cost, 2 * atom_count, (0.7,), (0.6, 1), progress
    )
    return local_figure, converged


def _run_compass_search(
    build_figure: Callable[[Array], MedialFigure],
    compute_cost: Callable[[MedialFigure], float],
    score_count: int,
    step_sizes: Sequence[float],
    progress_range: tuple[float, float],
    progress: Progress,
) -> tuple[MedialFigure, bool]:
    """Return the best figure under a standard normal prior on its scores, and whether the search converged.

    The search is derivative-free because quantiles have no useful gradient.
    """
    low, high = progress_range
    scores = np.zeros(score_count)
    cost = compute_cost(build_figure(scores))
    previous_cost = cost
    for index, step_size in enumerate(step_sizes):
        previous_cost = cost
        for step in np.eye(score_count) * step_size:
            for trial in (scores + step, scores - step):
                trial_cost = compute_cost(build_figure(trial)) + trial @ trial
                if trial_cost < cost:
                    scores = trial
                    cost = trial_cost
                    break
        progress.report(low + (high - low) * (index + 1) / len(step_sizes), build_figure(scores))
    return build_figure(scores), bool(cost > 0.97 * previous_cost)
