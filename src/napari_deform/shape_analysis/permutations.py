"""Sign-flipping tests of a linear model at every point of a boundary.

The residuals under the null hypothesis get a random sign for each patient (a wild bootstrap, Davidson and
Flachaire 2008), and the statistic has a heteroscedasticity-robust variance, as Welch's t has. So groups may
differ in spread. The maximum statistic of each resample corrects for testing all the points (Nichols and
Holmes 2002).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import orth

from napari_deform.core.errors import DeformError
from napari_deform.geometry.scan import Array

PERMUTATION_COUNT = 1999
BATCH_SIZE = 200  # resamples, which bounds the memory
SIGNIFICANCE_LEVEL = 0.05
MIN_VARIANCE_RATIO = 0.1  # of an observation's fitted variance to the mean variance
TIE_TOLERANCE = 1e-9  # relative


@dataclass(frozen=True)
class Finding:
    """The dependence of one measure on the variable, at each of its points."""

    p_value: float  # of the null hypothesis that no point depends on the variable
    p_values: Array  # corrected for testing all the points
    effects: Array  # the second group minus the first, or the slope for a numeric variable
    effect_sizes: Array  # `effects` in residual standard deviations: Cohen's d, or d_z for pairs

    @property
    def peak_index(self) -> int:
        """The point with the largest significant effect, or else with the largest effect size."""
        is_significant = self.p_values < SIGNIFICANCE_LEVEL
        values = self.effects * is_significant if is_significant.any() else self.effect_sizes
        return int(np.abs(values).argmax())


@dataclass(frozen=True)
class LinearModel:
    """A design matrix. Each array has a row for each observation."""

    variable: Array  # a numeric column, or an indicator column for each group after the first
    covariates: Array  # including any intercept
    patient_indices: Array  # from 0. One patient's observations are dependent, and are flipped together

    def __post_init__(self) -> None:
        if self.degrees_of_freedom < 2:
            raise DeformError("there are too few cases for this variable and its covariates")
        singular_values = np.linalg.svdvals(self._remove_covariates(self.variable))
        if singular_values.min() <= 1e-8 * np.linalg.norm(self.variable):
            raise DeformError("the variable is the same in all cases, or the covariates explain all of it")

    @cached_property
    def covariate_basis(self) -> Array:
        return orth(self.covariates)

    @property
    def degrees_of_freedom(self) -> int:
        return len(self.variable) - self.variable.shape[1] - self.covariate_basis.shape[1]

    def run_permutation_test(self, measures: Sequence[Array], seed: int = 0) -> tuple[float, list[Finding]]:
        """Return the p-value that none of `measures` depends on the variable, and a finding for each.

        Each measure is (observations, points). `seed` determines the sign flips.
        """
        variable = self._remove_covariates(self.variable)
        tested_basis = orth(variable)
        signs = self._sample_signs(np.random.default_rng(seed))
        findings = []
        measure_min_p_values = []
        for values in measures:
            residuals = self._remove_covariates(values)
            null_residuals = self._compute_null_residuals(residuals, tested_basis)
            observed, means, maxima = _compute_statistics(
                tested_basis, self.covariate_basis, null_residuals, signs
            )
            # The mean statistic detects a wide, weak difference, and the maximum a local, strong one.
            min_p_values = np.minimum(_compute_p_values(means), _compute_p_values(maxima))
            measure_min_p_values.append(min_p_values)
            exceedances = len(maxima) - np.searchsorted(np.sort(maxima), observed * (1 - TIE_TOLERANCE))
            effects, effect_sizes = _estimate_effects(variable, residuals, self.degrees_of_freedom)
            p_value = float(_compute_p_values(-min_p_values)[0])
            findings.append(Finding(p_value, exceedances / len(maxima), effects, effect_sizes))
        overall_p_value = float(_compute_p_values(-np.min(measure_min_p_values, 0))[0])
        return overall_p_value, findings

    def _remove_covariates(self, values: Array) -> Array:
        """Return the residuals of `values` (observations, columns) after regression on the covariates."""
        return values - self.covariate_basis @ (self.covariate_basis.T @ values)

    def _compute_null_residuals(self, values: Array, tested_basis: Array) -> Array:
        """Return the residuals of `values` after a weighted regression on the covariates.

        Unweighted, a small group with a large spread would pull the fit towards itself, and its flips would
        look less extreme than they are.
        """
        basis = np.hstack([tested_basis, self.covariate_basis])
        squares = np.square(values - basis @ (basis.T @ values)).mean(1)
        squares /= np.maximum(1 - np.square(basis).sum(1), 1e-6)
        variances = np.maximum(basis @ (basis.T @ squares), MIN_VARIANCE_RATIO * squares.mean() + 1e-30)
        weights = variances[:, None] ** -0.5
        coefficients = np.linalg.lstsq(weights * self.covariate_basis, weights * values)[0]
        return values - self.covariate_basis @ coefficients

    def _sample_signs(self, rng: np.random.Generator) -> Array:
        """Return signs (1 + `PERMUTATION_COUNT`, observations), of which the first row flips nothing."""
        signs = rng.choice([-1.0, 1.0], (1 + PERMUTATION_COUNT, self.patient_indices.max() + 1))
        signs[0] = 1
        return signs[:, self.patient_indices]


def _estimate_effects(variable: Array, residuals: Array, degrees_of_freedom: int) -> tuple[Array, Array]:
    """Return each point's regression coefficient of the largest magnitude, and its effect size."""
    coefficients = np.linalg.lstsq(variable, residuals)[0]
    residual_std = np.sqrt(np.square(residuals - variable @ coefficients).sum(0) / degrees_of_freedom)
    effects = np.take_along_axis(coefficients, np.abs(coefficients).argmax(0)[None], 0)[0]
    effect_sizes = np.divide(effects, residual_std, out=np.zeros_like(effects), where=residual_std > 0)
    return effects, effect_sizes


def _compute_statistics(
    tested_basis: Array, covariate_basis: Array, residuals: Array, signs: Array
) -> tuple[Array, Array, Array]:
    """Return the observed statistic at each point, and its mean and its maximum for each row of `signs`.

    The statistic is the sum, over the columns of `tested_basis`, of t² with the HC2 sandwich variance.
    For two groups, that is Welch's t².
    """
    basis = np.hstack([tested_basis, covariate_basis])
    leverages = np.square(basis).sum(1, keepdims=True)
    variance_weights = np.square(tested_basis) / np.maximum(1 - leverages, 1e-6)
    first_statistics = []
    means = []
    maxima = []
    for batch in np.array_split(signs, len(signs) // BATCH_SIZE):
        coefficients = _project_flipped(basis, batch, residuals)
        statistics = np.zeros((len(batch), residuals.shape[1]))
        for column, weights in enumerate(variance_weights.T):
            # The weighted sum of the full model's squared residuals, expanded so that they are never stored.
            weighted_basis = weights[:, None] * basis
            total_squares = weights @ np.square(residuals)
            corrections = basis.T @ weighted_basis @ coefficients
            corrections -= 2 * _project_flipped(weighted_basis, batch, residuals)
            variances = total_squares + (coefficients * corrections).sum(1)
            statistics += np.square(coefficients[:, column]) / np.maximum(
                variances, 1e-6 * total_squares + 1e-18
            )
        first_statistics.append(statistics[0])
        means.append(statistics.mean(1))
        maxima.append(statistics.max(1))
    return first_statistics[0], np.concatenate(means), np.concatenate(maxima)


def _project_flipped(basis: Array, signs: Array, residuals: Array) -> Array:
    """Return (resamples, columns, points): the products of `basis` with each sign flip of `residuals`."""
    flipped_bases = signs[:, None] * basis.T
    return (flipped_bases.reshape(-1, len(basis)) @ residuals).reshape(*flipped_bases.shape[:2], -1)


def _compute_p_values(statistics: Array) -> Array:
    """Return, for each of `statistics`, the fraction of them that are at least as large."""
    thresholds = statistics - TIE_TOLERANCE * np.abs(statistics)
    return 1 - np.searchsorted(np.sort(statistics), thresholds) / len(statistics)
