"""Measures of how well an energy ranks perturbed shapes (Fenster, section 3.2.3).

`excess_energies` has each shape's energy minus the true shape's, and `distances` its distance from that.
"""

import numpy as np
from scipy import stats
from scipy.optimize import isotonic_regression

from napari_deform.geometry.scan import Array

FALSE_POSITIVE_LIMITS = (0.2, 2, 5)  # the percentages of the thesis's table 5.4
DISTANCE_BIN_EDGES = np.array([0, 0.05, 0.1, 0.15, 0.2, np.inf])  # radii


def find_false_positives(distances: Array, excess_energies: Array, tolerance: float = 0) -> Array:
    """Return a mask of the shapes with `distances` above `tolerance`, yet `excess_energies` of 0 or less."""
    return (excess_energies <= 0) & (distances > tolerance)


def fit_isotonic(x: Array, y: Array) -> tuple[Array, Array]:
    """Return the indices that sort `x`, and the isotonic regression of `y` in that order."""
    order = np.argsort(x, kind="stable")
    return order, isotonic_regression(y[order]).x


def compute_monotonicity(x: Array, y: Array) -> float:
    """Return the RMS residual of `y` from an increasing function of `x`, over the standard deviation of `y`.

    It is 0 if `y` increases with `x`, and 1 if there is no trend.
    """
    order, fitted = fit_isotonic(x, y)
    return float(np.sqrt(np.mean((y[order] - fitted) ** 2)) / y.std())


def compute_case_measures(
    distances: Array, excess_energies: Array, radius: float, tolerance: float
) -> dict[str, float]:
    """Return the false-positive rates, correlation and monotonicity of `excess_energies` over `distances`.

    `tolerance` is in units of `radius`. A constant energy has no correlation or monotonicity.
    """
    is_false_positive = find_false_positives(distances, excess_energies, tolerance * radius)
    measures = {"false_positive_pct": 100 * float(is_false_positive.mean())}
    if np.ptp(excess_energies) > 0:
        measures |= {
            "correlation": float(np.corrcoef(distances, excess_energies)[0, 1]),
            "monotonicity": compute_monotonicity(distances, excess_energies),
            "inverse_monotonicity": compute_monotonicity(excess_energies, distances),
        }
    bin_indices = np.digitize(distances / radius, DISTANCE_BIN_EDGES) - 1
    for bin_index in np.unique(bin_indices):
        name = f"false_positive_pct_from_{DISTANCE_BIN_EDGES[bin_index]:g}_radii"
        measures[name] = 100 * float(is_false_positive[bin_indices == bin_index].mean())
    return measures


def aggregate_measures(case_measures: list[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each measure over `case_measures`.

    The main measures also get a mean absolute deviation and a 95% confidence interval. The remaining keys
    give the percentage of cases under each of `FALSE_POSITIVE_LIMITS`.
    """
    summary = {}
    for name in dict.fromkeys(name for measures in case_measures for name in measures):
        values = np.array([measures[name] for measures in case_measures if name in measures])
        mean = float(values.mean())
        summary[name] = mean
        if not name.endswith("radii") and len(values) > 1:
            margin = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
            summary |= {
                f"{name}_deviation": float(np.abs(values - mean).mean()),
                f"{name}_low": mean - margin,
                f"{name}_high": mean + margin,
            }
    rates = np.array([measures["false_positive_pct"] for measures in case_measures])
    summary["cases_with_none_pct"] = 100 * float(np.mean(rates == 0))
    for limit in FALSE_POSITIVE_LIMITS:
        summary[f"cases_under_{limit:g}_pct"] = 100 * float(np.mean(rates < limit))
    return summary
