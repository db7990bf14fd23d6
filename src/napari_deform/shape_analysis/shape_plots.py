"""Plots of a population's shape statistics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import CenteredNorm, to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from napari_deform.geometry.curves import normalize_vectors, roll_forward
from napari_deform.geometry.meshes import compute_area_vectors
from napari_deform.geometry.scan import Array
from napari_deform.mrep.statistics import MRepSpace
from napari_deform.shape_analysis.permutations import SIGNIFICANCE_LEVEL, Finding

BLUE = "#339af0"
ORANGE = "#ff922b"
RED = "#f03e3e"
MAX_LEGEND_GROUPS = 8  # a variable with more values is shown on a colour scale
# The names of the negative and the positive direction along each RAS axis.
DIRECTION_NAMES = (("left", "right"), ("back", "front"), ("bottom", "top"))


def plot_model_quality(
    figure: Figure, compactness: Array, generalisation: Array, specificity: Array, unit: str
) -> None:
    """Plot `compactness`, `generalisation` and `specificity` by the number of modes, on `figure`.

    `compactness` is a fraction, and the other two are distances in `unit`.
    """
    upper_axes, lower_axes = figure.subplots(2, sharex=True)
    mode_counts = range(1, len(compactness) + 1)
    upper_axes.plot(mode_counts, 100 * compactness, "o-", color=BLUE)
    upper_axes.set(ylabel="Compactness, %", ylim=(0, 105))
    lower_axes.plot(mode_counts, generalisation, "o-", color=BLUE, label="Generalisation")
    lower_axes.plot(mode_counts, specificity, "s-", color=ORANGE, label="Specificity")
    lower_axes.set(xlabel="Modes", ylabel=f"Distance, {unit}", ylim=(0, None))
    lower_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    lower_axes.legend(frameon=False)


def plot_case_scores(
    figure: Figure, scores: Array, groups: Sequence[str], selected_index: int | None
) -> None:
    """Plot the first two modes of `scores` (cases, modes) on `figure`, coloured by `groups`.

    A case in no group has an empty group name. The case at `selected_index` is circled.
    """
    axes = figure.subplots()
    names = np.array([group.lower() for group in groups])
    axes.scatter(*scores[names == "", :2].T, color="grey")
    levels = sorted(set(names) - {""})
    if len(levels) > MAX_LEGEND_GROUPS:
        # Sorting by the length of the integer part first puts numbers in numeric order.
        order = sorted(levels, key=lambda name: (len(name.partition(".")[0]), name))
        ranks = [order.index(name) for name in names if name]
        axes.scatter(scores[names != "", 0], scores[names != "", 1], c=ranks)
        axes.set_title(f"From {order[0]} (dark) to {order[-1]}", fontsize="medium", parse_math=False)
    elif levels:
        for level in levels:
            axes.scatter(*scores[names == level, :2].T, label=f" {level}")
        for text in axes.legend(framealpha=0.4).get_texts():
            text.set_parse_math(False)
    if selected_index is not None:
        x, y = scores[selected_index, :2]
        axes.scatter(x, y, s=160, facecolors="none", edgecolors=RED)
    axes.set(xlabel="Mode 1, SD", ylabel="Mode 2, SD")


def compute_view_direction(space: MRepSpace, finding: Finding) -> Array:
    """Return the mean unit normal (3,) of the mean shape of `space`, around the peak of `finding`."""
    boundary = space.mean.boundary
    distances = np.linalg.norm(boundary - boundary[finding.peak_index], axis=1)
    return normalize_vectors(space.mean.normals[distances < 0.4 * space.mean.radius].mean(0))


def plot_finding(figure: Figure, space: Any, finding: Finding, title: str) -> None:
    """Plot the mean shape of `space` on `figure`, coloured by `finding`, with `title` on the colour bar.

    An m-rep is shown from the side of the finding's peak, and from the opposite side.
    """
    norm = CenteredNorm(halfrange=np.abs(finding.effects).max() + 1e-12)
    colour_scale = ScalarMappable(norm, colormaps["RdBu_r"])
    colours = colour_scale.to_rgba(finding.effects)[:, :3]
    colours = np.where(finding.p_values[:, None] < SIGNIFICANCE_LEVEL, colours, 0.65 + 0.25 * colours)
    view_directions: list[Array | None] = [None]
    if isinstance(space, MRepSpace):
        peak_direction = compute_view_direction(space, finding)
        view_directions = [peak_direction, -peak_direction]
    panels = figure.subplots(1, len(view_directions), squeeze=False)[0]
    for axes, direction in zip(panels, view_directions, strict=True):
        _draw_shape(axes, space, space.modes.mean, colours, direction)
        panel_title = "" if direction is None else f"From the {_get_direction_name(direction)}"
        axes.set_title(panel_title, fontsize="medium")
    figure.colorbar(colour_scale, ax=panels, label=title)


def plot_modes(figure: Figure, space: Any, mode_count: int, max_score: float) -> None:
    """Plot the first `mode_count` modes of `space` on `figure`, at 0 and ±`max_score` standard deviations."""
    directions = space.modes.directions[:mode_count]
    view_direction = None
    if isinstance(space, MRepSpace):
        # View the mean shape along its shortest axis.
        mean_points = space.to_points(space.modes.mean)
        view_direction = np.linalg.eigh(np.cov(mean_points.T))[1][:, 0]
    panels = figure.subplots(len(directions), 3, sharex=True, sharey=True, squeeze=False)
    variance_fractions = space.modes.variances / space.modes.variances.sum()
    for mode, row in enumerate(panels):
        for axes, score in zip(row, (-max_score, 0, max_score), strict=True):
            vector = space.modes.mean + score * directions[mode]
            _draw_shape(axes, space, vector, np.array(to_rgb(BLUE)), view_direction)
            title = f"{score:+} SD" if score else f"Mode {mode + 1}: {variance_fractions[mode]:.0%}"
            axes.set_title(title, fontsize="medium")


def _draw_shape(axes: Any, space: Any, vector: Array, colours: Array, view_direction: Array | None) -> None:
    """Draw the shape at `vector`. `colours` is one RGB colour, or one for each point of the mean shape."""
    if view_direction is None:
        _draw_contour(axes, space, vector, colours)
    else:
        _draw_mrep(axes, space, vector, colours, view_direction)
    axes.autoscale()
    axes.set_aspect("equal")
    axes.set_axis_off()


def _draw_contour(axes: Any, space: Any, vector: Array, colours: Array) -> None:
    points = space.to_points(vector) if colours.ndim > 1 else space.to_shape(vector).points
    # From (row, column) to (x, y).
    plot_points = points[:, ::-1] * [1, -1]
    segments = np.stack([plot_points, roll_forward(plot_points)], 1)
    axes.add_collection(LineCollection(list(segments), colors=colours, linewidths=4))


def _draw_mrep(axes: Any, space: MRepSpace, vector: Array, colours: Array, view_direction: Array) -> None:
    """Draw the shaded front faces in an orthographic projection, from back to front."""
    mrep = space.to_legal_mrep(vector)
    # The long axis of the projected mean shape is horizontal.
    projected_mean = space.mean.boundary - np.outer(space.mean.boundary @ view_direction, view_direction)
    x_axis = np.linalg.eigh(np.cov(projected_mean.T))[1][:, -1]
    camera_axes = np.column_stack([x_axis, np.cross(view_direction, x_axis), view_direction])
    corners = (mrep.boundary @ camera_axes)[mrep.faces]
    cosines = normalize_vectors(compute_area_vectors(mrep.boundary, mrep.faces)) @ view_direction
    face_colours = np.broadcast_to(colours, mrep.boundary.shape)[mrep.faces].mean(1)
    shaded_colours = face_colours * (0.55 + 0.45 * cosines[:, None])
    order = np.argsort(corners[..., 2].mean(1))
    order = order[cosines[order] > 0]
    collection = PolyCollection(
        corners[order, :, :2], facecolors=shaded_colours[order], antialiaseds=False, linewidths=0
    )
    axes.add_collection(collection)


def _get_direction_name(direction: Array) -> str:
    axis = int(np.abs(direction).argmax())
    return DIRECTION_NAMES[axis][int(direction[axis] > 0)]
