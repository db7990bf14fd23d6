"""Filtering of predicted connected components by the count, size and position that they had in training."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.scan import Array
from napari_deform.networks.unet.component_statistics import ComponentStatistics, PostprocessingConfig
from napari_deform.networks.unet.components import (
    compute_component_radii,
    compute_sizes_and_centroids,
    find_confident_components,
    label_components,
)

# The minimum radius of the best-scoring component, and of any other, relative to the smallest in training.
MIN_PRIMARY_RADIUS_RATIO = 0.2
MIN_SECONDARY_RADIUS_RATIO = 0.45
MAX_GAP_SLICES = 2
MIN_GAP_OVERLAP = 0.25  # between the slices on either side of a gap, relative to the largest cross-section
UNSUPPORTED_CONFIDENCE_FACTOR = 0.3  # multiplies a fit's confidence where the U-Net detects nothing
MIN_POSITION_WEIGHT = 0.1  # of a component far from the mean position


def filter_components(
    config: PostprocessingConfig,
    class_labels: Array,
    max_probabilities: Array,
    instance_borders: Array | None,
    pixel_size: float,
    grid_to_relative: Array,
    basins: Mapping[int, Array] | None = None,
) -> list[Array]:
    """Return a label image of each structure's retained components, numbered from 1 in raster order.

    Parameters
    ----------
    config : PostprocessingConfig
        The statistics that the components must match.
    class_labels, max_probabilities : ndarray (slices, rows, columns)
        Each pixel's most probable class, and its probability.
    instance_borders : ndarray (slices, rows, columns) or None
        The pixels along which components are split.
    pixel_size : float
        In mm.
    grid_to_relative : ndarray (2, 2)
        The gain and the offset from rows and columns to fractions of the scan's size.
    basins : dict, optional
        For some classes, labels between which components are split.
    """
    full_shape = class_labels.shape
    box = compute_bounding_box(class_labels) if class_labels.any() else (slice(0, 1),) * 3
    class_labels = class_labels[box]
    max_probabilities = max_probabilities[box]
    if instance_borders is not None:
        instance_borders = instance_borders[box]
    box_origin = np.array([axis_slice.start for axis_slice in box[1:]])

    def score_components(component_labels: Array, count: int, statistics: ComponentStatistics) -> Array:
        sizes, centroids = compute_sizes_and_centroids(component_labels, count, max_probabilities)
        positions = (centroids + box_origin) * grid_to_relative[0] + grid_to_relative[1]
        distances = np.linalg.norm(positions - statistics.mean_position, axis=1)
        position_weights = np.exp(-0.5 * (distances / statistics.position_spread) ** 2)
        return sizes * np.maximum(position_weights, MIN_POSITION_WEIGHT)

    main_object = None
    if config.is_single_object:
        object_labels, object_count = label_components(_close_slice_gaps(class_labels > 0), None)
        if object_count:
            object_scores = score_components(object_labels, object_count, config.structures[0])
            main_object = object_labels == 1 + object_scores.argmax()

    label_images = []
    for class_index, statistics in enumerate(config.structures, 1):
        mask = np.any([class_labels == nested for nested in config.get_nested_classes(class_index)], 0)
        min_radius = statistics.radii[0]
        min_area = np.pi * (MIN_SECONDARY_RADIUS_RATIO * min_radius) ** 2
        if main_object is not None and np.count_nonzero(mask & main_object) * pixel_size**2 > min_area:
            mask &= main_object
        connected_mask = _close_slice_gaps(mask) if statistics.max_count else mask
        class_basins = basins[class_index][box] if basins and class_index in basins else None
        component_labels, count = label_components(connected_mask, instance_borders, class_basins)
        component_labels *= mask
        radii = compute_component_radii(component_labels, count, pixel_size**2)
        scores = score_components(component_labels, count, statistics)
        is_retained = _select_components(scores, radii, statistics)
        if statistics.may_have_further_objects and not is_retained.all():
            min_pixels = get_min_object_radius(statistics) / pixel_size
            is_retained |= find_confident_components(component_labels, count, max_probabilities, min_pixels)
        new_labels = np.zeros(count + 1, np.min_scalar_type(count))
        new_labels[1:][is_retained] = np.arange(1, is_retained.sum() + 1)
        instance_labels = np.zeros(full_shape, new_labels.dtype)
        instance_labels[box] = new_labels[component_labels]
        label_images.append(instance_labels)
    return label_images


def _select_components(scores: Array, radii: Array, statistics: ComponentStatistics) -> Array:
    """Return for each component whether it is among the best-scoring ones, and large enough."""
    ranking = np.argsort(-scores)[: statistics.max_count]
    is_primary = np.arange(len(ranking)) == 0
    min_ratios = np.where(is_primary, MIN_PRIMARY_RADIUS_RATIO, MIN_SECONDARY_RADIUS_RATIO)
    is_retained = np.zeros(len(scores), bool)
    is_retained[ranking] = radii[ranking] >= statistics.radii[0] * min_ratios
    return is_retained


def get_min_object_radius(statistics: ComponentStatistics) -> float:
    """Return the radius in mm from which a confident component counts as an object of its own."""
    ratio = MIN_PRIMARY_RADIUS_RATIO if statistics.max_count is None else MIN_SECONDARY_RADIUS_RATIO
    return ratio * statistics.radii[0]


def find_omitted_objects(probabilities: Array, mask: Array, min_radius: float) -> Array:
    """Return the mask of the confident components of `probabilities` that `mask` does not touch.

    Both are (slices, rows, columns), and `min_radius` is in pixels.
    """
    component_labels, count = label_components(probabilities > 0.5, None)
    is_omitted = np.bincount(component_labels[mask], minlength=count + 1) == 0
    is_omitted[0] = False
    if is_omitted.any():
        is_omitted[1:] &= find_confident_components(component_labels, count, probabilities, min_radius)
    return is_omitted[component_labels]


def _close_slice_gaps(mask: Array) -> Array:
    """Return `mask` connected across up to `MAX_GAP_SLICES` empty slices, so a blank one splits no organ.

    An organ tapers before its true end, so only large cross-sections are connected.
    """
    areas = np.count_nonzero(mask, (1, 2))
    closed = mask.copy()
    for before, after in pairwise(np.flatnonzero(areas)):
        if 1 < after - before <= MAX_GAP_SLICES + 1:
            overlap = mask[before] & mask[after]
            if overlap.sum() > MIN_GAP_OVERLAP * areas.max():
                closed[before + 1 : after] = overlap
    return closed
