"""Repair of label images that were resized or smoothed with interpolation."""

import numpy as np
from scipy import ndimage

from napari_deform.geometry.scan import Array

# The number of values that must occur only in thin bands. Fewer may be real, thin structures.
MIN_INTERPOLATED_VALUES = 4
MAX_TRANSITION_WIDTH = 6  # pixels over which one value may blend into another
MAX_CONSECUTIVE_VALUES = 32  # more may be all the shades from black to a grey
MAX_BLOCK_FRACTION = 1 / 3  # of interpolated pixels. In a layer of two pixels it is a half


def restore_interpolated_labels(labels: Array) -> Array:
    """Return 2D `labels` with each interpolated pixel set to the closest of the true values near it.

    `labels` is returned unchanged unless many of its values occur only on the edges of a few others.
    """
    if labels.ndim != 2:
        return labels
    values = np.unique(labels)
    if len(values) < MIN_INTERPOLATED_VALUES + 2:
        return labels
    is_uniform = ndimage.minimum_filter(labels, 3) == ndimage.maximum_filter(labels, 3)
    true_values = np.unique(labels[is_uniform])
    interpolated_count = len(values) - len(true_values)
    if interpolated_count < max(MIN_INTERPOLATED_VALUES, len(true_values)) or not true_values.any():
        return labels

    window_size = 2 * MAX_TRANSITION_WIDTH + 1
    is_interpolated = ~np.isin(labels, true_values)
    if _has_thin_structures(labels, is_interpolated, values):
        return labels
    is_near_foreground = ndimage.maximum_filter(is_uniform & (labels > 0), window_size)
    # Such values that are far from any foreground are objects, as small instances are.
    if (is_interpolated & ~is_near_foreground).sum() > 0.05 * is_interpolated.sum():
        return labels

    restored = np.where(is_interpolated, 0, labels)
    min_differences = np.full(labels.shape, np.inf)
    for value in true_values:
        differences = np.abs(labels - float(value))
        is_near_value = ndimage.maximum_filter(is_uniform & (labels == value), window_size)
        is_better = is_near_value & (differences < min_differences)
        restored[is_better] = value
        min_differences[is_better] = differences[is_better]
    return restored


def _has_thin_structures(labels: Array, is_thin: Array, values: Array) -> bool:
    """Return whether the pixels `is_thin` of `labels`, which has `values`, are layers and not shades."""
    # Structures are numbered consecutively. Resizing such a mask adds no values.
    if values[-1] - values[0] < len(values) <= MAX_CONSECUTIVE_VALUES:
        return True
    # Interpolation changes the value from each pixel to the next, so it leaves few uniform blocks of 2 × 2.
    is_block_corner = ndimage.minimum_filter(labels, 2) == ndimage.maximum_filter(labels, 2)
    return bool(is_block_corner[is_thin].mean() > MAX_BLOCK_FRACTION)
