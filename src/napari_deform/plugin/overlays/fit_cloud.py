"""The cloud around a fit as lines over its image."""

import numpy as np
from napari.utils.colormaps import Colormap

from napari_deform.evaluation.fit_cloud import MAX_EQUAL_EXCESS, FitCloud
from napari_deform.geometry import meshes
from napari_deform.geometry.scan import Array, Plane, Scan, get_free_axes

ENERGY_COLOURS = Colormap(["#ff2d95", "#ff8c1a", "#ffe14d", "#5fb4ff", "#3d6bff"], name="better to worse")
ENERGY_LABELS = ("Better", "As good", "Worse")
COLOUR_STOPS = MAX_EQUAL_EXCESS * np.array([-1, -0.01, 0, 1, 12])  # the excess energy of each colour
WORSE_OPACITY = 0.7
BEST_COLOUR = (1, 1, 1, 1)  # no structure is white
MIN_OFFSET_FRACTION = 0.2  # of a shape's largest offset. Where it moves less, it would only hide the fit


def get_cloud_segments(cloud: FitCloud, scan: Scan, plane: Plane) -> tuple[Array, Array]:
    """Return segments (count, 2, axes) of `cloud` in the indices of `scan`, and each one's shape index.

    Only its representatives are drawn, with the best on top. Surfaces are cut by `plane`.
    """
    geometry = cloud.fit.shape
    shapes = geometry.to_index(scan, cloud.shapes)
    fractions = np.abs(cloud.offsets) / cloud.distances[:, None]
    order = cloud.representatives
    sections = []
    for vertices in np.dstack([fractions, shapes])[order]:
        section = _extract_segments(cloud, vertices, plane)
        sections.append(section[section[..., 0].max(1) > MIN_OFFSET_FRACTION, :, 1:])
    return np.concatenate(sections), np.repeat(order, [len(section) for section in sections])


def thicken_segments(segments: Array, plane: Plane, line_width: float) -> Array:
    """Return shifted copies of `segments` on `plane` that look thicker, as a layer has one `line_width`."""
    shifts = np.zeros((4, 1, 1, len(plane)))
    shifts[:, 0, 0, get_free_axes(plane)] = 0.6 * line_width * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    return np.concatenate(segments + shifts)


def _extract_segments(cloud: FitCloud, vertices: Array, plane: Plane) -> Array:
    """Return the lines on `plane` of a shape of `cloud`. The last columns of its `vertices` are indices."""
    if not cloud.fit.shape.spans_slices:
        return vertices[cloud.boundary.cells]
    axis, height = next((axis, index) for axis, index in enumerate(plane) if index is not None)
    heights = vertices[:, axis - len(plane)] - height
    return meshes.compute_cross_section(vertices, cloud.boundary.cells, heights)


def get_energy_colours(cloud: FitCloud) -> Array:
    """Return the RGBA colour (shapes, 4) of each shape of `cloud`."""
    energies = np.where(cloud.is_competitive, cloud.excess_energies.clip(max=0), cloud.excess_energies)
    colours = ENERGY_COLOURS.map(np.interp(energies, COLOUR_STOPS, ENERGY_COLOURS.controls))
    colours[~cloud.is_competitive, 3] = WORSE_OPACITY
    return colours
