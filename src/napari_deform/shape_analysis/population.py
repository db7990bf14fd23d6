"""Corresponding shapes of one structure: their modes, the quality of those modes, and outliers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.deformation.modes import Modes
from napari_deform.deformation.segmenter import ShapeSpace, TrainingShape
from napari_deform.geometry.scan import Array
from napari_deform.mrep.fitting import POOR_DICE
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.mrep.statistics import MRepSpace
from napari_deform.snake.statistics import ContourSpace

MAX_MODES = 10
OUTLIER_THRESHOLD = 3.5  # robust standard deviations, as Iglewicz and Hoaglin advise
MAD_TO_SD = 1.4826
MIN_LOG_DISTANCE_SD = 0.1  # so that there are no outliers among nearly identical shapes


class Population:
    """The shape statistics of `members`. Unless `size` is set, all are first scaled to one volume or area."""

    def __init__(self, members: Sequence[TrainingShape], size: bool = True) -> None:
        if len(members) < 3:
            raise DeformError(f"shape statistics need at least 3 cases, got {len(members)}")
        self.members = members
        self.size = size
        shapes = [member.shape for member in members]
        self.radii = np.array([shape.radius for shape in shapes])
        space_class: Any = MRepSpace if isinstance(shapes[0], MedialShape) else ContourSpace
        if not size:
            scale_factors = np.exp(np.log(self.radii).mean()) / self.radii
            shapes = list(map(space_class.scale_shape, shapes, scale_factors, strict=True))
        self.space: ShapeSpace = space_class.learn(shapes)
        self.vectors = np.array([self.space.to_vector(shape) for shape in shapes])
        self.scores = self.space.modes.project(self.vectors)
        if self.scores.shape[1] < 2:
            raise DeformError("these shapes hardly differ, so they have no statistics")

    @cached_property
    def points(self) -> Array:
        """Every case's aligned boundary (cases, points, dims)."""
        return np.array([self.space.to_points(vector) for vector in self.vectors])

    def compute_compactness(self) -> Array:
        """Return the fraction of the variance in the first 1, 2, ... modes."""
        variances = self.space.modes.variances
        return (variances.cumsum() / variances.sum())[:MAX_MODES]

    def compute_generalisation(self) -> Array:
        """Return the mean leave-one-out reconstruction error with 1, 2, ... modes, over up to 20 cases."""
        errors = []
        for index in _select_even_indices(len(self.vectors), 20):
            modes = Modes.learn(np.delete(self.vectors, index, 0))
            scores = modes.project(self.vectors[index])
            case_errors = []
            for mode_count in self._mode_counts:
                reconstruction = self.space.to_points(modes.reconstruct(scores[:mode_count]))
                case_errors.append(np.linalg.norm(reconstruction - self.points[index], axis=-1).mean())
            errors.append(case_errors)
        return np.mean(errors, 0)

    def compute_specificity(self, seed: int = 0) -> Array:
        """Return the mean distance to the nearest case from shapes of 1, 2, ... modes, drawn with `seed`."""
        random_scores = np.random.default_rng(seed).normal(size=(30, MAX_MODES))
        stride = max(1, self.points.shape[1] // 200)

        def measure_to_nearest_case(scores: Array) -> float:
            points = self.space.to_points(self.space.modes.reconstruct(scores))[::stride]
            return float(np.linalg.norm(self.points[:, ::stride] - points, axis=-1).mean(1).min())

        mean_distances = [
            np.mean([measure_to_nearest_case(scores[:mode_count]) for scores in random_scores])
            for mode_count in self._mode_counts
        ]
        return np.array(mean_distances)

    @cached_property
    def differences(self) -> dict[str, Array]:
        """For each measure, the differences (shapes, points) from the mean shape."""
        per_shape = [self.space.compute_differences(vector) for vector in self.vectors]
        return {name: np.array([measures[name] for measures in per_shape]) for name in per_shape[0]}

    @cached_property
    def distances(self) -> Array:
        """Each boundary's root mean square distance from the mean boundary."""
        return np.sqrt(np.square(self.differences["displacement"]).mean(1))

    @cached_property
    def warnings(self) -> list[str]:
        """For each shape, a warning if it is a poor fit or an outlier, or else an empty string."""
        log_distances = np.log(self.distances + 1e-12)
        deviations = log_distances - np.median(log_distances)
        robust_sd = max(MAD_TO_SD * np.median(np.abs(deviations)), MIN_LOG_DISTANCE_SD)
        outlier_flags = deviations > OUTLIER_THRESHOLD * robust_sd
        warnings = []
        for member, is_outlier in zip(self.members, outlier_flags, strict=True):
            if member.dice is not None and member.dice < POOR_DICE:
                warnings.append(f"poor fit (Dice {member.dice:.2f})")
            elif is_outlier:
                warnings.append("far from the mean shape")
            else:
                warnings.append("")
        return warnings

    @property
    def _mode_counts(self) -> range:
        return range(1, min(MAX_MODES, self.scores.shape[1]) + 1)


def _select_even_indices(length: int, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced indices from 0 to `length` - 1."""
    return np.unique(np.linspace(0, length - 1, max_count).round()).astype(int).tolist()
