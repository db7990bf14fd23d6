"""The operations on contours and on m-reps that an energy evaluation needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from napari_deform.data.structures import Structure
from napari_deform.deformation.segmenter import Segmenter, TrainingShape
from napari_deform.evaluation.perturbations import Perturbations
from napari_deform.geometry import curves, distances, meshes
from napari_deform.geometry.scan import Array, Scan
from napari_deform.geometry.topology import Topology
from napari_deform.mrep.learned import LearnedMRep
from napari_deform.mrep.quantiles import QuantileModel, compute_quantile_functions
from napari_deform.mrep.training import MRepTrainingSet
from napari_deform.networks.boundary.profiles import ImageCrop
from napari_deform.networks.unet.inference import Predictor
from napari_deform.snake.energies import ENERGIES, POINT_COUNT, BlurredImage, Energy, compute_contour_mean
from napari_deform.snake.learned import LearnedSnake
from napari_deform.snake.topologies import CONTOUR_TOPOLOGY
from napari_deform.snake.training import SnakeTrainingSet

BLUR_SCALES = (2, 4, 8)  # pixels


class EnergyConfig(NamedTuple):
    """An energy's name, and its blur in pixels if it has one."""

    energy: str
    scale: float | None = None

    def __str__(self) -> str:
        return self.energy if self.scale is None else f"{self.energy}_{self.scale:g}"


LEARNED = EnergyConfig("learned")
Scorer = Callable[[int, Array], Array]  # from a case index and shapes on it to energies (shapes, points)


class EvaluationDataset(ABC):
    """One structure's true shapes and their scans. Shapes are arrays (..., points, dims) in mm."""

    training_set: SnakeTrainingSet | MRepTrainingSet
    structure: Structure
    training_shapes: Sequence[TrainingShape]
    true_shapes: list[Array]
    scans: list[Scan]
    topology: Topology

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without the caches."""
        return type(self), (self.training_set,)

    def get_case_name(self, case_index: int) -> str:
        """Return the name of case `case_index` for tables and messages."""
        return self.training_shapes[case_index].name

    @abstractmethod
    def list_energy_configs(self) -> list[EnergyConfig]:
        """Return the energies that apply to this kind of shape."""

    @abstractmethod
    def train_classic_scorer(self, config: EnergyConfig, training_cases: Sequence[int]) -> Scorer:
        """Return a scorer for the classic energy `config`, trained on the case indices `training_cases`."""

    @abstractmethod
    def compute_learned_energies(self, segmenter: Segmenter, case_index: int, shapes: Array) -> Array:
        """Return the energy that `segmenter` minimises, at each point of `shapes` on case `case_index`."""

    @abstractmethod
    def compute_centre(self, case_index: int) -> Array:
        """Return the centroid of the true shape of case `case_index`."""

    @abstractmethod
    def compute_distances(self, points: Array, shape: Array) -> Array:
        """Return the distance in mm from each of `points` to `shape`."""

    @abstractmethod
    def rasterize_shape(self, shape: Array, grid: Scan) -> Array:
        """Return the mask of `shape` on `grid`."""

    @abstractmethod
    def aggregate_energies(self, shapes: Array, point_energies: Array) -> Array:
        """Return the energy of each of `shapes`, from its `point_energies` (shapes, points)."""

    def compute_radius(self, case_index: int) -> float:
        """Return the radius in mm of the true shape of case `case_index`."""
        return float(self.topology.compute_radius(self.true_shapes[case_index]))

    def make_cloud(self, case_index: int, perturbations: Perturbations) -> Array:
        """Return the true shape of case `case_index` under each of `perturbations`."""
        true_shape = self.true_shapes[case_index]
        normals = self.topology.compute_normals(true_shape)
        centre = self.compute_centre(case_index)
        return perturbations.apply(true_shape, normals, centre, self.compute_radius(case_index))


class ContourDataset(EvaluationDataset):
    """Each outer contour is a case, and so is the contour of each hole."""

    topology = CONTOUR_TOPOLOGY

    def __init__(self, training_set: SnakeTrainingSet) -> None:
        self.training_set = training_set
        self.structure = training_set.structure
        samples = []
        rings = []
        for sample, shape in zip(training_set.training_shapes, training_set.shapes, strict=True):
            for ring in shape.rings:
                samples.append(sample)
                rings.append(ring)
        self.training_shapes = samples
        self.is_hole = [bool(curves.compute_signed_area(ring) < 0) for ring in rings]
        self.scans = [sample.scan.extract_plane(sample.shape.plane) for sample in samples]
        contours = [curves.untangle(ring) for ring in rings]
        self.examples = list(zip(self.scans, contours, strict=True))  # the arguments of `Energy.train`
        self.true_shapes = [curves.resample_with_correspondence(contour, POINT_COUNT) for contour in contours]
        self.get_trained_energy = cache(self._train_energy)
        self.get_blurred_image = lru_cache(maxsize=6)(self._blur_image)

    def get_case_name(self, case_index: int) -> str:
        name = self.training_shapes[case_index].name
        return f"{name} (hole)" if self.is_hole[case_index] else name

    def list_energy_configs(self) -> list[EnergyConfig]:
        return [LEARNED, *(EnergyConfig(name, scale) for name in ENERGIES for scale in BLUR_SCALES)]

    def merge_energies(self, config: EnergyConfig, training_cases: Sequence[int]) -> Energy:
        """Return the energy `config` with the pooled statistics of the case indices `training_cases`."""
        energies = (self.get_trained_energy(config, case_index) for case_index in training_cases)
        return reduce(lambda merged, energy: merged.merge(energy), energies)

    def train_classic_scorer(self, config: EnergyConfig, training_cases: Sequence[int]) -> Scorer:
        def score_shapes(case_index: int, shapes: Array) -> Array:
            same_kind = [index for index in training_cases if self.is_hole[index] == self.is_hole[case_index]]
            energy = self.merge_energies(config, same_kind or training_cases)
            return energy.local(self.get_blurred_image(case_index, energy.scale), shapes)

        return score_shapes

    def compute_learned_energies(self, snake: LearnedSnake, case_index: int, shapes: Array) -> Array:  # type: ignore[override]
        sample = self.training_shapes[case_index]
        point_step = -1 if self.is_hole[case_index] else 1
        energies = snake.compute_energies(Predictor(sample.scan), sample.shape.plane, shapes[:, ::point_step])
        return energies[:, ::point_step]

    def compute_centre(self, case_index: int) -> Array:
        return curves.compute_centroid(self.true_shapes[case_index])

    def compute_distances(self, points: Array, shape: Array) -> Array:
        return distances.measure_to_curve(points, shape)

    def rasterize_shape(self, shape: Array, grid: Scan) -> Array:
        return curves.fill(shape, grid)

    def aggregate_energies(self, shapes: Array, point_energies: Array) -> Array:
        return compute_contour_mean(shapes, point_energies)

    def _train_energy(self, config: EnergyConfig, case_index: int) -> Energy:
        return ENERGIES[config.energy](config.scale or 2).train(*self.examples[case_index])

    def _blur_image(self, case_index: int, scale: float) -> BlurredImage:
        true_shape = self.true_shapes[case_index]
        margin = 1.5 * self.compute_radius(case_index)
        corners = np.array([true_shape.min(0) - margin, true_shape.max(0) + margin])
        return BlurredImage(self.scans[case_index], scale, corners)


class MRepDataset(EvaluationDataset):
    """Each case is the surface of an m-rep's main figure."""

    def __init__(self, training_set: MRepTrainingSet) -> None:
        self.training_set = training_set
        self.structure = training_set.structure
        self.training_shapes = training_set.training_shapes
        self.topology = training_set.topology
        self.surface_topology = training_set.topology  # `topology`, typed as a surface
        self.scans = list(training_set.scans)
        self.figures = training_set.main_figures
        self.true_shapes = [self.surface_topology.get_coarse_points(figure) for figure in self.figures]
        self.get_image_crop = cache(self._crop_image)

    def list_energy_configs(self) -> list[EnergyConfig]:
        return [LEARNED, EnergyConfig("quantile")]

    def train_classic_scorer(self, config: EnergyConfig, training_cases: Sequence[int]) -> Scorer:
        samples = [(self.get_image_crop(index), self.figures[index]) for index in training_cases]
        return partial(self._compute_quantile_energies, QuantileModel.learn(samples))

    def compute_learned_energies(self, mrep: LearnedMRep, case_index: int, shapes: Array) -> Array:  # type: ignore[override]
        sample = self.training_shapes[case_index]
        return mrep.compute_energies(Predictor(sample.scan), sample.mirrored, shapes)

    def compute_centre(self, case_index: int) -> Array:
        return self.figures[case_index].compute_moments()[0]

    def compute_distances(self, points: Array, shape: Array) -> Array:
        normals = self.topology.compute_normals(shape)
        radius = float(self.topology.compute_radius(shape))
        return distances.measure_to_surface(points, shape, normals, 0.15 * radius)

    def rasterize_shape(self, shape: Array, grid: Scan) -> Array:
        return meshes.as_mask(shape, self.surface_topology.faces, grid)

    def aggregate_energies(self, shapes: Array, point_energies: Array) -> Array:
        return point_energies.mean(-1)

    def _crop_image(self, case_index: int) -> ImageCrop:
        return ImageCrop.from_shape(self.scans[case_index], self.true_shapes[case_index], self.topology)

    def _compute_quantile_energies(self, appearance: QuantileModel, case_index: int, shapes: Array) -> Array:
        """Score `shapes`, each with the true spokes under its best affine map from the true shape."""
        true_shape = self.true_shapes[case_index]
        figure = self.figures[case_index]
        pseudo_inverse = np.linalg.pinv(true_shape - true_shape.mean(0))
        true_spokes = true_shape - figure.sheet[: len(true_shape)]
        crop = self.get_image_crop(case_index)
        radius = self.compute_radius(case_index)
        energies = []
        for shape in shapes:
            spokes = true_spokes @ (pseudo_inverse @ shape)
            quantile_functions = compute_quantile_functions(
                crop, figure.lattice, shape, spokes, radius, appearance.is_calibrated
            )
            energies.append(appearance.compute_distances(quantile_functions))
        return np.array(energies)


DATASET_CLASSES: dict[type, Callable[[Any], EvaluationDataset]] = {
    SnakeTrainingSet: ContourDataset,
    MRepTrainingSet: MRepDataset,
}
