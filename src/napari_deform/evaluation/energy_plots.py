"""Plots of an energy evaluation."""

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy import stats

from napari_deform.evaluation import measures
from napari_deform.evaluation.energy_datasets import ContourDataset, EnergyConfig
from napari_deform.evaluation.energy_evaluation import EnergyEvaluation
from napari_deform.geometry.scan import Array
from napari_deform.shape_analysis.shape_plots import BLUE, ORANGE, RED
from napari_deform.snake.energies import Sectored

FEATURE_NAMES = ("Intensity", "Normal gradient")


def get_false_positives(evaluation: EnergyEvaluation, config: EnergyConfig, case_index: int) -> Array:
    """Return which perturbed shapes of `evaluation` are false positives of `config` on case `case_index`."""
    tolerance = evaluation.design.tolerance * evaluation.dataset.compute_radius(case_index)
    distances = evaluation.compute_distances(case_index)["distance"]
    return measures.find_false_positives(distances, evaluation.excess_energies[config, case_index], tolerance)


def get_cloud_colours(values: Array, is_false_positive: Array) -> Array:
    """Return RGBA colours (shapes, 4): bright for low `values`, and red where `is_false_positive`."""
    colours = colormaps["viridis_r"](stats.rankdata(values) / len(values), alpha=0.25)
    colours[is_false_positive] = (1, 0.1, 0.1, 0.9)
    return colours


def plot_energy_scatter(
    figure: Figure,
    evaluation: EnergyEvaluation,
    config: EnergyConfig,
    case_index: int,
    selected_index: int | None = None,
) -> None:
    """Plot on `figure` the excess energy of `config` against distance, for index `case` of `evaluation`.

    The perturbed shape `selected_index` is circled.
    """
    distances = evaluation.compute_distances(case_index)["distance"]
    excess_energies = evaluation.excess_energies[config, case_index]
    axes = figure.subplots()
    is_false_positive = get_false_positives(evaluation, config, case_index)
    colours = np.where(is_false_positive, RED, BLUE).tolist()
    axes.scatter(distances, excess_energies, s=5, c=colours, linewidths=0)
    axes.axhline(0, color="grey", linestyle=":", label="The truth")
    order, fitted = measures.fit_isotonic(distances, excess_energies)
    axes.plot(distances[order], fitted, color=ORANGE, label="Nearest increasing fit")
    if selected_index is not None:
        axes.scatter(
            distances[selected_index],
            excess_energies[selected_index],
            s=110,
            facecolors="none",
            edgecolors="magenta",
            linewidths=2,
        )
    unit = evaluation.dataset.scans[case_index].unit
    axes.set(xlabel=f"Chamfer distance, {unit}", ylabel="Energy above the truth's")
    axes.set_title(f"{config}: {is_false_positive.mean():.1%} false positives")
    axes.legend(frameon=False, loc="upper left")


def plot_cloud(figure: Figure, evaluation: EnergyEvaluation, config: EnergyConfig, case_index: int) -> None:
    """Plot on `figure` perturbed contours of case `case_index` of `evaluation`, coloured by `config`."""
    axes = figure.subplots()
    cloud = evaluation.make_cloud(case_index)
    scan = evaluation.dataset.scans[case_index]
    image_2d = scan.crop(scan.get_box_around(cloud.reshape(-1, 2)))
    axes.imshow(image_2d.data, cmap="gray", aspect=image_2d.spacing[0] / image_2d.spacing[1])
    is_false_positive = get_false_positives(evaluation, config, case_index)
    true_negatives = np.flatnonzero(~is_false_positive)
    false_positives = np.flatnonzero(is_false_positive)
    plotted = np.concatenate([true_negatives[:150], false_positives[:40]])
    true_shape = evaluation.dataset.true_shapes[case_index]
    contours = image_2d.to_index(np.vstack([cloud[plotted], true_shape[None]]))
    closed_xy = contours[:, [*range(cloud.shape[1]), 0], ::-1]
    cloud_colours = get_cloud_colours(evaluation.excess_energies[config, case_index], is_false_positive)
    colours = np.vstack([cloud_colours[plotted], [0, 1, 1, 1]])
    line_widths = [0.5] * len(plotted) + [1.5]
    axes.add_collection(LineCollection(list(closed_xy), colors=colours, linewidths=line_widths))
    axes.set_axis_off()


def plot_ranking(figure: Figure, evaluation: EnergyEvaluation) -> None:
    """Plot on `figure` each energy's false-positive rate and correlation in `evaluation`.

    The error bars are 95% confidence intervals over cases.
    """
    rows = evaluation.summary()
    names = [str(config) for config in evaluation.energy_configs]
    panels = figure.subplots(1, 2, sharey=True)
    axis_labels = {"false_positive_pct": "False positives, %", "correlation": "Correlation"}
    for axes, (column, axis_label) in zip(panels, axis_labels.items(), strict=True):
        means = np.array([row.get(column, 0) for row in rows], float)
        upper_bounds = np.array([row.get(f"{column}_high", 0) for row in rows], float)
        axes.barh(names, means, xerr=np.maximum(upper_bounds - means, 0), color=BLUE, ecolor="grey")
        axes.set_xlabel(axis_label)
    panels[0].set_xlim(left=0)
    panels[0].invert_yaxis()


def plot_sectors(figure: Figure, dataset: ContourDataset, scale: float) -> None:
    """Plot on `figure` each sector's mean and standard deviation over `dataset`, at a blur of `scale` pixels.

    This is figure 4.4 of Fenster's thesis.
    """
    energy = dataset.merge_energies(EnergyConfig("sectored", scale), range(len(dataset.true_shapes)))
    assert isinstance(energy, Sectored)
    means, covariances = energy.compute_distributions()
    sector_ids = np.arange(1, len(means) + 1)
    for feature, axes in enumerate(figure.subplots(2, sharex=True)):
        stds = np.sqrt(covariances[:, feature, feature])
        axes.errorbar(sector_ids, means[:, feature], stds, fmt="none", ecolor="grey")
        axes.scatter(sector_ids, means[:, feature], c=get_sector_colours(len(means)), zorder=3)
        axes.set(ylabel=FEATURE_NAMES[feature], xticks=sector_ids)
    axes.set_xlabel("Sector, anticlockwise from twelve o'clock")


def get_sector_colours(point_count: int) -> Array:
    """Return the RGBA colour of the sector of each of a contour's `point_count` points."""
    return colormaps["Paired"](np.arange(point_count) * Sectored.sector_count // point_count)


def plot_histograms(figure: Figure, dataset: ContourDataset, scale: float) -> None:
    """Plot on `figure` the features on all true contours of `dataset`, at a blur of `scale` pixels.

    Each histogram has its fitted Gaussian, and its Kolmogorov-Smirnov distance from that.
    """
    case_features = [
        dataset.get_blurred_image(case_index, scale).sample_features(true_shape)
        for case_index, true_shape in enumerate(dataset.true_shapes)
    ]
    for name, values, axes in zip(FEATURE_NAMES, np.vstack(case_features).T, figure.subplots(2), strict=True):
        gaussian = stats.norm(values.mean(), values.std() or 1)
        bin_edges = axes.hist(values, 40, density=True, color=BLUE)[1]
        axes.plot(bin_edges, gaussian.pdf(bin_edges), color=ORANGE)
        axes.set(xlabel=f"{name} (K-S {stats.kstest(values, gaussian.cdf).statistic:.2f})", yticks=[])
