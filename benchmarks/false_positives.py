"""How often a shape study reports a difference where there is none, for each kind of design.

python benchmarks/false_positives.py [SIMULATION_COUNT]
"""

import sys
from functools import partial

import numpy as np
from common import print_row
from scipy import ndimage

from napari_deform.core.threads import limit_blas_threads
from napari_deform.shape_analysis.permutations import SIGNIFICANCE_LEVEL
from napari_deform.shape_analysis.variables import build_contrast

POINT_COUNT = 64


def sample_fields(rng, count, is_skewed=False):
    """Return `count` smooth random functions on a closed contour, with mean 0 and variance 1."""
    impulse = ndimage.gaussian_filter1d(np.eye(POINT_COUNT)[0], 3, mode="wrap")
    noise = rng.normal(size=(count, POINT_COUNT))
    fields = ndimage.gaussian_filter1d(noise, 3, mode="wrap") / np.linalg.norm(impulse)
    if is_skewed:  # log-normal, with a skewness of 0.95
        return (np.exp(0.3 * fields) - np.exp(0.045)) / 0.321
    return fields


def simulate_groups(sizes, stds, rng, is_skewed=False):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    values = np.repeat(stds, sizes)[:, None] * sample_fields(rng, len(groups), is_skewed)
    return [{"group": group} for group in groups], values


def simulate_confounded_groups(rng):
    rows, values = simulate_groups((30, 10), (1, 2), rng)
    ages = rng.normal(60, 8, 40) + np.repeat([0, 8], (30, 10))
    return [row | {"age": age} for row, age in zip(rows, ages, strict=True)], values + 0.1 * ages[:, None]


def simulate_trend(rng):
    doses = rng.exponential(1, 30)
    return [{"time": dose} for dose in doses], (0.5 + doses[:, None]) * sample_fields(rng, 30)


def simulate_unequal_repeats(rng):
    patients = np.repeat(np.arange(24), np.repeat([1, 4], [16, 8]))
    values = sample_fields(rng, 24)[patients] + 2 * sample_fields(rng, len(patients))
    return [{"group": patient // 16, "patient": patient} for patient in patients], values


def simulate_visits(column, visit_count, rng, has_covariate=False):
    """Each of 12 patients has a level and a slope of their own. The mean slope is 0."""
    patients = np.repeat(np.arange(12), visit_count)
    visits = np.tile(np.arange(visit_count), 12)
    weights = rng.normal(0, 1, len(visits)) + 0.5 * visits
    values = 3 * sample_fields(rng, 12)[patients] + visits[:, None] * sample_fields(rng, 12)[patients]
    values += sample_fields(rng, len(visits))
    rows = [{column: visit, "patient": patient} for visit, patient in zip(visits, patients, strict=True)]
    if has_covariate:
        rows = [row | {"weight": weight} for row, weight in zip(rows, weights, strict=True)]
        values += weights[:, None]
    return rows, values


DESIGNS = {
    "Two groups of 15": partial(simulate_groups, (15, 15), (1, 1)),
    "Two groups of 5": partial(simulate_groups, (5, 5), (1, 1)),
    "8 against 4 with twice the SD": partial(simulate_groups, (8, 4), (1, 2)),
    "30 against 10 with twice the SD": partial(simulate_groups, (30, 10), (1, 2)),
    "30 against 10 with half the SD": partial(simulate_groups, (30, 10), (2, 1)),
    "30 against 4 with twice the SD": partial(simulate_groups, (30, 4), (1, 2)),
    "30 against 10, skewed": partial(simulate_groups, (30, 10), (1, 1), is_skewed=True),
    "Three groups of unequal size and SD": partial(simulate_groups, (20, 12, 8), (1, 1.5, 2)),
    "30 against 10 with twice the SD and a confounder": simulate_confounded_groups,
    "A number whose SD grows with it": simulate_trend,
    "One scan against four for each patient": simulate_unequal_repeats,
    "Before and after": partial(simulate_visits, "group", 2),
    "Before and after, with a covariate": partial(simulate_visits, "group", 2, has_covariate=True),
    "Three visits as groups": partial(simulate_visits, "group", 3),
    "A trend over three visits": partial(simulate_visits, "time", 3),
    "A trend over six visits": partial(simulate_visits, "time", 6),
}


def measure_rates(simulate, simulation_count):
    """Return how often the overall p, and how often any point's corrected p, is significant."""
    min_p_values = []
    for seed in range(simulation_count):
        rows, values = simulate(np.random.default_rng(seed))
        variable, *covariates = (column for column in rows[0] if column != "patient")
        text_rows = [{column: str(cell) for column, cell in row.items()} for row in rows]
        contrast = build_contrast(text_rows, list(map(str, range(len(rows)))), variable, covariates)
        p_value, (finding,) = contrast.model.run_permutation_test([contrast.pooling @ values], seed)
        min_p_values.append((p_value, finding.p_values.min()))
    return np.mean(np.less(min_p_values, SIGNIFICANCE_LEVEL), 0)


if __name__ == "__main__":
    print_row("Design", "Overall", "Any point")
    with limit_blas_threads():
        for name, simulate in DESIGNS.items():
            rates = measure_rates(simulate, int(sys.argv[1]) if sys.argv[1:] else 2000)
            print_row(name, *(f"{rate:.1%}" for rate in rates))
