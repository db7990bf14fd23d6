"""Kernels that interpolate a stack's intensities and labels at the pixels of a patch."""

from collections.abc import Sequence

import numpy as np

from napari_deform.geometry.kernels import compile_kernel
from napari_deform.geometry.scan import Array
from napari_deform.networks.unet.plan import NetworkPlan
from napari_deform.networks.unet.stacks import IGNORE_LABEL


def compute_window_transform(plan: NetworkPlan, levels: Array, is_ct: bool) -> Array:
    """Return the gain and offset from intensities standardised by `levels` to the CT window of `plan`.

    Both are 0 if the plan has no window or `is_ct` is false.
    """
    if plan.ct_window is None or not is_ct:
        return np.zeros(2)
    level, width = plan.ct_window
    black, white, _ = levels[:, 0]
    return np.array([white - black, black - level]) / width


def reflect_points(points: Array, slice_shape: Sequence[int]) -> Array:
    """Return the stack indices `points` (..., 3), with those beyond `slice_shape` mirrored back into it.

    An instance that the border cuts then looks whole. Training labels often omit the cut ones.
    """
    sizes = np.array(slice_shape, np.float32)
    reflected = points.copy()
    reflected[..., 1:] = np.abs((points[..., 1:] + 0.5 + sizes) % (2 * sizes) - sizes) - 0.5
    return reflected


@compile_kernel(fastmath=True)
def compute_crop_points(origin: Array, linear: Array, warp: Array) -> Array:
    """Return the stack indices (rows, columns, 3) of a patch's pixels.

    Each pixel is displaced by `warp` (2, rows, columns), and then mapped by `linear` (3, 2) plus `origin`.
    """
    points = np.empty((*warp.shape[1:], 3), np.float32)
    for i in range(warp.shape[1]):
        for j in range(warp.shape[2]):
            row = i + warp[0, i, j]
            column = j + warp[1, i, j]
            for axis in range(3):
                points[i, j, axis] = origin[axis] + linear[axis, 0] * row + linear[axis, 1] * column
    return points


@compile_kernel(fastmath=True)
def sample_labels(labels: Array, extras: Array, points: Array, class_map: Array, targets: Array) -> None:
    """Add the bilinear one-hot encoding of `labels` at `points` to `targets` (outputs, rows, columns).

    `class_map` gives each label's output. `extras` (slices, rows, columns, count) go to the last outputs.
    Points outside the scan add nothing, so the loss ignores them.
    """
    for i in range(points.shape[0]):
        for j in range(points.shape[1]):
            slice_index = int(np.floor(points[i, j, 0] + 0.5))
            top = int(np.floor(points[i, j, 1]))
            left = int(np.floor(points[i, j, 2]))
            for row in (top, top + 1):
                for column in (left, left + 1):
                    if (
                        0 <= slice_index < len(labels)
                        and 0 <= row < labels.shape[1]
                        and 0 <= column < labels.shape[2]
                    ):
                        weight = (1 - abs(points[i, j, 1] - row)) * (1 - abs(points[i, j, 2] - column))
                        if labels[slice_index, row, column] != IGNORE_LABEL:
                            targets[class_map[labels[slice_index, row, column]], i, j] += weight
                        for extra in range(-extras.shape[3], 0):
                            targets[extra, i, j] += weight * extras[slice_index, row, column, extra]


@compile_kernel(fastmath=True)
def sample_image(
    image: Array,
    block_shape: Array,
    points: Array,
    slice_offsets: Array,
    patch: Array,
    window_transform: Array,
) -> None:
    """Fill `patch` (rows, columns, inputs) with the bilinear interpolation of `image` at `points`.

    `image` is a stack downsampled by `block_shape`, and `points` are indices of the original stack. The
    inputs are the channels at each of `slice_offsets`, followed by their CT windows unless
    `window_transform` is 0. Pixels outside the scan are not written, so they stay black.
    """
    slice_count, height, width, channel_count = image.shape
    has_window = window_transform[0] != 0
    for i in range(points.shape[0]):
        for j in range(points.shape[1]):
            y = (points[i, j, 1] + 0.5) / block_shape[0] - 0.5
            x = (points[i, j, 2] + 0.5) / block_shape[1] - 0.5
            if not (-1.5 < y < height + 0.5 and -1.5 < x < width + 0.5):
                continue
            y = min(max(y, 0.0), height - 1.0)
            x = min(max(x, 0.0), width - 1.0)
            top = int(y)
            left = int(x)
            bottom = min(top + 1, height - 1)
            right = min(left + 1, width - 1)
            y_fraction = np.float32(y - top)
            x_fraction = np.float32(x - left)
            for neighbour in range(len(slice_offsets)):
                nearest_slice = int(points[i, j, 0] + slice_offsets[neighbour] + 0.5)
                slice_index = min(max(nearest_slice, 0), slice_count - 1)
                for channel in range(channel_count):
                    top_left = image[slice_index, top, left, channel]
                    top_right = image[slice_index, top, right, channel]
                    bottom_left = image[slice_index, bottom, left, channel]
                    bottom_right = image[slice_index, bottom, right, channel]
                    upper = top_left + x_fraction * (top_right - top_left)
                    lower = bottom_left + x_fraction * (bottom_right - bottom_left)
                    patch[i, j, neighbour * channel_count + channel] = upper + y_fraction * (lower - upper)
                if has_window:
                    level = window_transform[0] * patch[i, j, neighbour * channel_count] + window_transform[1]
                    patch[i, j, len(slice_offsets) * channel_count + neighbour] = level / (2 + abs(level))


@compile_kernel(fastmath=True)
def apply_tissue_gains(
    tissue_labels: Array, gains: Array, points: Array, slice_offsets: Array, patch: Array, channel_count: int
) -> None:
    """Multiply `patch` in place by `gains[tissue_labels]`, interpolated at `points` and `slice_offsets`.

    `patch` is the output of `sample_image`, with `channel_count` channels per slice.
    """
    slice_count, height, width = tissue_labels.shape
    for i in range(points.shape[0]):
        for j in range(points.shape[1]):
            y = min(max(points[i, j, 1], 0.0), height - 1.0)
            x = min(max(points[i, j, 2], 0.0), width - 1.0)
            top = int(y)
            left = int(x)
            bottom = min(top + 1, height - 1)
            right = min(left + 1, width - 1)
            for neighbour in range(len(slice_offsets)):
                nearest_slice = int(points[i, j, 0] + slice_offsets[neighbour] + 0.5)
                slice_index = min(max(nearest_slice, 0), slice_count - 1)
                top_left = gains[tissue_labels[slice_index, top, left]]
                top_right = gains[tissue_labels[slice_index, top, right]]
                bottom_left = gains[tissue_labels[slice_index, bottom, left]]
                bottom_right = gains[tissue_labels[slice_index, bottom, right]]
                upper = top_left + (x - left) * (top_right - top_left)
                lower = bottom_left + (x - left) * (bottom_right - bottom_left)
                for channel in range(channel_count):
                    patch[i, j, neighbour * channel_count + channel] *= upper + (y - top) * (lower - upper)
