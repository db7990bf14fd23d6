"""Labelling and measuring the connected components of a stack's mask."""

import numpy as np
from scipy import ndimage
from skimage import measure

from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.scan import Array

FULL_CONNECTIVITY = np.ones((3, 3, 3), bool)
# A component is confident if the mean fourth power of its probabilities exceeds this, as at 0.9 throughout.
MIN_CONFIDENT_WEIGHT = 0.65
MIN_CONFIDENT_RADIUS = 1.5  # pixels. A smaller component is noise, however probable


def label_components(
    mask: Array, instance_borders: Array | None, basins: Array | None = None
) -> tuple[Array, int]:
    """Return the connected-component labels of `mask` (slices, rows, columns), and their count.

    Components are split along `instance_borders`, whose pixels then join the nearest component, or
    between the labels `basins`.
    """
    component_labels = np.zeros(mask.shape, np.int32)
    if not mask.any():
        return component_labels, 0
    box = compute_bounding_box(mask)
    if basins is not None:
        component_labels[box], count = measure.label(mask[box] * (basins[box] + 1), return_num=True)
        return component_labels, count
    cores = mask[box]
    if instance_borders is not None and not instance_borders[box][cores].all():
        cores = cores & ~instance_borders[box]
    component_labels[box], count = ndimage.label(cores, FULL_CONNECTIVITY)
    if instance_borders is not None:
        nearest = ndimage.distance_transform_edt(~cores, return_distances=False, return_indices=True)
        component_labels[box] = component_labels[box][tuple(nearest)] * mask[box]
    return component_labels, count


def find_confident_components(
    component_labels: Array, count: int, probabilities: Array, min_radius: float
) -> Array:
    """Return for each of `count` components whether the network is sure of it, given its `probabilities`.

    Those with a radius below `min_radius`, in pixels, do not count.
    """
    weighted_sizes, _ = compute_sizes_and_centroids(component_labels, count, probabilities)
    sizes = np.bincount(component_labels[component_labels > 0], minlength=count + 1)[1:]
    is_large = compute_component_radii(component_labels, count, 1) >= max(min_radius, MIN_CONFIDENT_RADIUS)
    return is_large & (weighted_sizes > MIN_CONFIDENT_WEIGHT * sizes)


def compute_component_radii(component_labels: Array, count: int, pixel_area: float) -> Array:
    """Return each component's equivalent disc radius on its largest slice."""
    areas = [np.bincount(labels[labels > 0], minlength=count + 1)[1:] for labels in component_labels]
    return np.sqrt(np.max(areas, 0) * pixel_area / np.pi)


def compute_sizes_and_centroids(
    component_labels: Array, count: int, probabilities: Array
) -> tuple[Array, Array]:
    """Return each component's size, in which uncertain pixels weigh little, and its mean row and column."""
    voxels = np.nonzero(component_labels)
    component_indices = component_labels[voxels] - 1
    sizes = np.bincount(component_indices, probabilities[voxels] ** 4.0, count)
    pixel_counts = np.bincount(component_indices, minlength=count)
    coordinate_sums = [np.bincount(component_indices, coordinates, count) for coordinates in voxels[1:]]
    return sizes, np.column_stack(coordinate_sums) / pixel_counts[:, None]
