"""Energy evaluation: cross-validated scoring of perturbed shapes, independent of any start or optimiser."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress, SharedTask
from napari_deform.data.annotations import Annotation
from napari_deform.deformation.segmenter import TrainingShape
from napari_deform.evaluation import measures
from napari_deform.evaluation.energy_datasets import (
    DATASET_CLASSES,
    LEARNED,
    EnergyConfig,
    EvaluationDataset,
    Scorer,
)
from napari_deform.evaluation.perturbations import Perturbations
from napari_deform.geometry.sampling import fill_nonfinite
from napari_deform.geometry.scan import Array, Scan
from napari_deform.model.model import Model
from napari_deform.model.settings import Settings
from napari_deform.model.training import Trainer

FOLD_COUNT = 4
MIN_PATIENTS = 3
PIXELS_PER_RADIUS = {2: 30, 3: 10}  # of the grid for area or volume differences, by number of dimensions
Row = dict[str, object]


@dataclass(frozen=True)
class Design:
    """The perturbations of `evaluate`. They always shift and scale the true shape.

    Parameters
    ----------
    count : int
        Perturbations of each case, from 10 to 20,000.
    rotation : float
        The standard deviation of a rotation, in degrees.
    bump : float
        The standard deviation of a local bump, in radii.
    tolerance : float
        Shapes nearer to the truth than this many radii are never false positives.

    Examples
    --------
    >>> nd.Design(rotation=5).count
    1000
    """

    count: int = 1000
    rotation: float = 0
    bump: float = 0
    tolerance: float = 0

    def __post_init__(self) -> None:
        if not 10 <= self.count <= 20_000 or min(self.rotation, self.bump, self.tolerance) < 0:
            raise DeformError(
                "an energy evaluation needs 10 to 20,000 perturbations, and no negative sizes; got "
                f"count={self.count}, rotation={self.rotation}, bump={self.bump}, tolerance={self.tolerance}"
            )


def prepare_evaluations(
    annotations: Sequence[Annotation],
    design: Design,
    settings: Settings,
    groups: Mapping[str, str] | None = None,
    progress: Progress = NO_PROGRESS,
) -> dict[str, EnergyEvaluation]:
    """Return an evaluation with `design` for each structure name in `annotations`. None has been run yet.

    `settings` is for training the learned energy. `groups` maps each case name to its patient.
    """
    trainer = Trainer.from_annotations(annotations, replace(settings, energy="learned"), progress=progress)
    if any(type(training_set) not in DATASET_CLASSES for training_set in trainer.training_sets):
        raise DeformError("an energy evaluation needs closed shapes, and these labels hold open lines")
    folds = FoldModels(trainer)
    evaluations = {}
    for training_set in trainer.training_sets:
        dataset = DATASET_CLASSES[type(training_set)](training_set)
        evaluations[training_set.structure.name] = EnergyEvaluation(dataset, folds, design, groups or {})
    return evaluations


class FoldModels:
    """A cache of cross-validation models. Each has all structures, so their evaluations share it."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._training_tasks: dict[frozenset[object], SharedTask[Model]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without the models."""
        return FoldModels, (self.trainer,)

    def get_model_without(self, held_out: Sequence[TrainingShape], progress: Progress = NO_PROGRESS) -> Model:
        """Return the model trained without the shapes `held_out`. The first call trains it."""
        scans, planes = self.trainer.find_exclusions(held_out)
        key = frozenset([*scans, *planes])
        fold_trainer = self.trainer.exclude(scans, planes)
        task = SharedTask(lambda subtask: fold_trainer.run(calibrate=False, progress=subtask))
        return self._training_tasks.setdefault(key, task).get_result(progress)


class EnergyEvaluation:
    """The evaluation of all energies for one structure. Results are computed on first use, and cached."""

    def __init__(
        self, dataset: EvaluationDataset, folds: FoldModels, design: Design, groups: Mapping[str, str]
    ) -> None:
        self.dataset = dataset
        self.folds = folds
        self.design = design
        self.settings = folds.trainer.settings
        self.case_indices = range(len(dataset.training_shapes))
        self.patient_ids = _assign_patient_ids(dataset.training_shapes, groups)
        _check_not_blank(dataset)
        self.perturbations = Perturbations.sample(
            dataset.topology.dims, design.count, self.settings.seed, design.rotation, design.bump
        )
        self.energy_configs = dataset.list_energy_configs()
        # By (config, case index): each perturbed shape's energy minus the true shape's.
        self.excess_energies: dict[tuple[EnergyConfig, int], Array] = {}
        # By (config, case index): the energy at each point of the true shape.
        self.truth_energies: dict[tuple[EnergyConfig, int], Array] = {}
        self._distance_cache: dict[int, dict[str, Array]] = {}

    @property
    def result_caches(self) -> tuple[dict[Any, Any], ...]:
        """The caches of computed results."""
        return self.excess_energies, self.truth_energies, self._distance_cache

    def copy_without_results(self) -> EnergyEvaluation:
        """Return a shallow copy with empty caches and no trained models."""
        evaluation = copy(self)
        evaluation.excess_energies = {}
        evaluation.truth_energies = {}
        evaluation._distance_cache = {}
        evaluation.folds = FoldModels(self.folds.trainer)
        return evaluation

    def get_training_cases(self, config: EnergyConfig, case_index: int) -> tuple[int, ...]:
        """Return the indices of the cases on which `config` is trained to score case `case_index`.

        A classic energy leaves out the case's patient, and the learned energy the case's fold of patients.
        """
        fold_ids = self.patient_ids % FOLD_COUNT if config == LEARNED else self.patient_ids
        return tuple(np.flatnonzero(fold_ids != fold_ids[case_index]).tolist())

    def make_cloud(self, case_index: int) -> Array:
        """Return the perturbed shapes (perturbations, points, dims) of case `case_index`."""
        return self.dataset.make_cloud(case_index, self.perturbations)

    def compute_excess_energies(
        self, config: EnergyConfig, case_index: int, progress: Progress = NO_PROGRESS
    ) -> Array:
        """Return each perturbed shape's energy minus the true shape's, for `config` on case `case_index`."""
        key = (config, case_index)
        if key not in self.excess_energies:
            scorer = self._train_scorer(config, case_index, progress=progress)
            shapes = np.vstack([self.dataset.true_shapes[case_index][None], self.make_cloud(case_index)])
            point_energies = scorer(case_index, shapes)
            energies = self.dataset.aggregate_energies(shapes, point_energies)
            if config == LEARNED:  # a mean of squares, whose root has the same order and scales as a distance
                energies = np.sqrt(energies)
            if not np.isfinite(energies).all():
                raise DeformError(
                    f"{self.dataset.get_case_name(case_index)}: the energy {config} is not finite"
                )
            self.truth_energies[key] = point_energies[0]
            self.excess_energies[key] = energies[1:] - energies[0]
        self.compute_distances(case_index)
        return self.excess_energies[key]

    def _train_scorer(self, config: EnergyConfig, case_index: int, progress: Progress) -> Scorer:
        training_cases = self.get_training_cases(config, case_index)
        if config != LEARNED:
            return self.dataset.train_classic_scorer(config, training_cases)
        held_out = [
            sample for index, sample in enumerate(self.dataset.training_shapes) if index not in training_cases
        ]
        model = self.folds.get_model_without(held_out, progress=progress)
        segmenter = model[self.dataset.structure.name].segmenters[0]
        return partial(self.dataset.compute_learned_energies, segmenter)

    def train_folds(self, first_case: int, progress: Progress = NO_PROGRESS) -> None:
        """Train the learned energy's fold models in advance, beginning with that of index `first_case`."""
        for case_index in (first_case, *self.case_indices):
            self._train_scorer(LEARNED, case_index, progress=progress)

    def run(self, progress: Progress = NO_PROGRESS) -> EnergyEvaluation:
        """Score every energy on every case, and return this evaluation."""
        case_count = len(self.case_indices)
        for case_index in self.case_indices:
            subtask = progress.subrange(case_index / case_count, (case_index + 1) / case_count)
            for config in self.energy_configs:
                progress.report(case_index / case_count)
                self.compute_excess_energies(config, case_index, progress=subtask)
        return self

    def compute_distances(self, case_index: int) -> dict[str, Array]:
        """Return the distances in mm from each perturbed shape of case `case_index` to the true shape.

        The keys name the metrics. "distance" is the mean of the two directed chamfer distances.
        """
        if case_index not in self._distance_cache:
            dataset = self.dataset
            true_shape = dataset.true_shapes[case_index]
            cloud = self.make_cloud(case_index)
            cloud_points = cloud.reshape(-1, cloud.shape[-1])
            to_truth = dataset.compute_distances(cloud_points, true_shape).reshape(cloud.shape[:2])
            from_truth = np.array([dataset.compute_distances(true_shape, shape) for shape in cloud])
            pixel_size = dataset.compute_radius(case_index) / PIXELS_PER_RADIUS[dataset.topology.dims]
            grid = Scan.from_bounding_points(cloud_points, pixel_size)
            true_mask = dataset.rasterize_shape(true_shape, grid)
            masks = (dataset.rasterize_shape(shape, grid) for shape in cloud)
            xor_counts = np.array([np.count_nonzero(mask != true_mask) for mask in masks])
            self._distance_cache[case_index] = {
                "distance": (to_truth.mean(1) + from_truth.mean(1)) / 2,
                "chamfer_to_truth": to_truth.mean(1),
                "chamfer_from_truth": from_truth.mean(1),
                "hausdorff": np.maximum(to_truth.max(1), from_truth.max(1)),
                "area_difference": xor_counts * pixel_size**dataset.topology.dims,
            }
        return self._distance_cache[case_index]

    def compute_measures(self, config: EnergyConfig, case_index: int) -> dict[str, float]:
        """Return the measures of `config` on case `case_index`, which must have been scored."""
        distances = self.compute_distances(case_index)["distance"]
        excess_energies = self.excess_energies[config, case_index]
        radius = self.dataset.compute_radius(case_index)
        return measures.compute_case_measures(distances, excess_energies, radius, self.design.tolerance)

    def get_case_rows(self) -> list[Row]:
        """Return a row of measures for each energy and case."""
        return [
            {
                "case": self.dataset.get_case_name(case_index),
                **_format_config_columns(config),
                **self.compute_measures(config, case_index),
            }
            for config in self.energy_configs
            for case_index in self.case_indices
        ]

    def summary(self) -> list[Row]:
        """Return a row of measures over all cases for each of `energy_configs`, in order."""
        rows = []
        for config in self.energy_configs:
            case_measures = self._compute_all_measures(config)
            constant_count = sum("correlation" not in values for values in case_measures)
            note = ""
            if constant_count:
                note = (
                    f"constant on {constant_count} of {len(case_measures)} cases, which have no correlation"
                )
            aggregates = measures.aggregate_measures(case_measures)
            rows.append({**_format_config_columns(config), **aggregates, "note": note})
        return rows

    def best(self) -> EnergyConfig:
        """Return the energy with the fewest false positives.

        Among those within 0.5 percentage points of the lowest rate, the highest correlation decides.
        """
        rows = [
            measures.aggregate_measures(self._compute_all_measures(config)) for config in self.energy_configs
        ]
        min_rate = min(row["false_positive_pct"] for row in rows)
        scores = [(row["false_positive_pct"] <= min_rate + 0.5, row.get("correlation", -1)) for row in rows]
        return self.energy_configs[scores.index(max(scores))]

    def _compute_all_measures(self, config: EnergyConfig) -> list[dict[str, float]]:
        return [self.compute_measures(config, case_index) for case_index in self.case_indices]


def _assign_patient_ids(samples: Sequence[TrainingShape], groups: Mapping[str, str]) -> Array:
    """Return an id from 0 for each of `samples`. Cross-validation holds out equal ids together."""
    if groups:
        missing_names = sorted({sample.scan.name for sample in samples} - set(groups))
        if missing_names:
            raise DeformError(f"the table of groups has no row for {', '.join(missing_names[:5])}")
    # Slices of one scan stay together, unless too few scans would leave nothing to train on.
    patients: list[object] = [
        groups.get(sample.scan.name) or sample.scan.name or sample.scan for sample in samples
    ]
    if len(set(patients)) < MIN_PATIENTS and not groups:
        patients = [(sample.scan, sample.shape.plane) for sample in samples]
    ids_by_patient = {patient: index for index, patient in enumerate(dict.fromkeys(patients))}
    if len(ids_by_patient) < MIN_PATIENTS:
        raise DeformError(
            f"an energy evaluation needs at least {MIN_PATIENTS} cases or groups, "
            f"and there are {len(ids_by_patient)}"
        )
    return np.array([ids_by_patient[patient] for patient in patients])


def _check_not_blank(dataset: EvaluationDataset) -> None:
    """Raise `DeformError` if an image is constant around its true shape."""
    for sample, scan, shape in zip(dataset.training_shapes, dataset.scans, dataset.true_shapes, strict=True):
        values = fill_nonfinite(scan.crop(scan.get_box_around(shape)).data)
        if not np.ptp(values.astype(float)):
            raise DeformError(f"{sample.name}: the image is blank there, so every energy is constant")


def _format_config_columns(config: EnergyConfig) -> Row:
    return {"energy": config.energy, "scale": config.scale or ""}
