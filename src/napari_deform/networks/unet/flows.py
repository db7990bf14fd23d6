"""Vector fields that point to the centre of each instance, and so separate those that touch.

This follows Cellpose (Stringer et al. 2021). Each slice has its own field.
"""

import numpy as np
from scipy import ndimage

from napari_deform.geometry.kernels import compile_kernel
from napari_deform.geometry.scan import Array

DIFFUSION_RADIUS = 10  # pixels. A larger instance is subsampled to about this radius
STEP_COUNT = 80  # of one pixel at most, which is about seven radii at the network's resolution
MIN_SINK_COUNT = 4  # pixels that end on one pixel, for that to be a centre
MIN_BASIN_PIXELS = 30  # a smaller one that touches others is the gap between them
MIN_STITCH_OVERLAP = 0.5  # of the smaller section, for sections on adjacent slices to be one instance


def compute_flows(instance_labels: Array, spacing: Array) -> Array:
    """Return unit vectors (rows, columns, 2) in mm towards the centre of each of the 2D `instance_labels`.

    They follow the gradient of heat from that centre, so they stay inside a bent instance.
    """
    flows = np.zeros((*instance_labels.shape, 2), np.float32)
    for instance_id, box in enumerate(ndimage.find_objects(instance_labels), 1):
        if box:
            mask = instance_labels[box] == instance_id
            flows[box][mask] = _compute_instance_flow(mask, spacing)[mask]
    return flows


def _compute_instance_flow(mask: Array, spacing: Array) -> Array:
    stride = max(1, int(np.sqrt(mask.sum() / np.pi) / DIFFUSION_RADIUS))
    coarse_mask = np.pad(ndimage.maximum_filter(mask, stride)[::stride, ::stride], 1)
    pixels = np.argwhere(coarse_mask)
    if not len(pixels):
        return np.zeros((*mask.shape, 2))
    centre = pixels[np.square(pixels - pixels.mean(0)).sum(1).argmin()]
    log_heat = np.log(_diffuse_heat(pixels, centre, coarse_mask.shape, 3 * sum(coarse_mask.shape)) + 1e-300)
    # Outside, the heat is a little below that of the nearest pixel inside.
    distances, nearest = ndimage.distance_transform_edt(~coarse_mask, return_indices=True)
    gradients = np.gradient(log_heat[tuple(nearest)] - distances)
    flow = np.stack(
        [ndimage.affine_transform(values, [1 / stride] * 2, 1, mask.shape, order=1) for values in gradients],
        -1,
    )
    flow *= spacing
    return flow / (np.linalg.norm(flow, axis=-1, keepdims=True) + 1e-12)


@compile_kernel()
def _diffuse_heat(pixels: Array, source: Array, shape: tuple[int, int], step_count: int) -> Array:
    """Return the heat in an image of `shape`, which flows from `source` and is lost outside `pixels`."""
    heat = np.zeros(shape)
    means = np.zeros(len(pixels))
    for _ in range(step_count):
        heat[source[0], source[1]] += 1
        for index in range(len(pixels)):
            total = 0.0
            for row in range(pixels[index, 0] - 1, pixels[index, 0] + 2):
                for column in range(pixels[index, 1] - 1, pixels[index, 1] + 2):
                    total += heat[row, column]
            means[index] = total / 9
        for index in range(len(pixels)):
            heat[pixels[index, 0], pixels[index, 1]] = means[index]
    return heat


def find_basins(flows: Array, mask: Array) -> Array:
    """Return a label for each pixel of `mask` (slices, rows, columns), equal where `flows` end together.

    `flows` is (slices, 2, rows, columns). Basins that overlap on adjacent slices have the same label.
    """
    basins = np.zeros(mask.shape, np.int32)
    label_count = 0
    for index in np.flatnonzero(mask.any((1, 2))):
        labels = _find_slice_basins(np.ascontiguousarray(flows[index]), mask[index])
        new_labels = np.arange(labels.max() + 1) + label_count
        new_labels[0] = 0
        if index:
            _inherit_labels(new_labels, labels, basins[index - 1])
        basins[index] = new_labels[labels]
        label_count += labels.max()
    return basins


def _find_slice_basins(flows: Array, mask: Array) -> Array:
    ends = tuple(_follow_flows(flows, np.argwhere(mask)).T)
    counts = np.bincount(np.ravel_multi_index(ends, mask.shape), minlength=mask.size).reshape(mask.shape)
    # The centre of an elongated instance is a ridge, with gaps.
    sinks, _ = ndimage.label(ndimage.maximum_filter(counts >= MIN_SINK_COUNT, 3))
    labels = np.zeros(mask.shape, np.int32)
    labels[mask] = sinks[ends]
    labels[(np.bincount(labels.ravel()) < MIN_BASIN_PIXELS)[labels]] = 0
    if not labels.any():
        return mask.astype(np.int32)
    # A pixel whose path ends elsewhere joins the nearest basin.
    nearest = ndimage.distance_transform_edt(labels == 0, return_distances=False, return_indices=True)
    return labels[tuple(nearest)] * mask


@compile_kernel(fastmath=True)
def _follow_flows(flows: Array, pixels: Array) -> Array:
    """Return where each of `pixels` (count, 2) ends when it follows `flows` (2, rows, columns)."""
    height, width = flows.shape[1:]
    ends = np.empty_like(pixels)
    for index in range(len(pixels)):
        y = float(pixels[index, 0])
        x = float(pixels[index, 1])
        for _ in range(STEP_COUNT):
            top = min(int(y), height - 2)
            left = min(int(x), width - 2)
            y_step = 0.0
            x_step = 0.0
            for row in (top, top + 1):
                for column in (left, left + 1):
                    weight = (1 - abs(y - row)) * (1 - abs(x - column))
                    y_step += weight * flows[0, row, column]
                    x_step += weight * flows[1, row, column]
            y = min(max(y + y_step, 0.0), height - 1.0)
            x = min(max(x + x_step, 0.0), width - 1.0)
            if abs(y_step) + abs(x_step) < 0.005:
                break
        ends[index, 0] = int(y + 0.5)
        ends[index, 1] = int(x + 0.5)
    return ends


def _inherit_labels(new_labels: Array, labels: Array, previous_labels: Array) -> None:
    """Set `new_labels[label]` to the one of `previous_labels` that it continues, largest overlaps first."""
    is_shared = (labels > 0) & (previous_labels > 0)
    pairs, overlaps = np.unique([labels[is_shared], previous_labels[is_shared]], axis=1, return_counts=True)
    sizes = np.bincount(labels.ravel())
    previous_sizes = np.bincount(previous_labels.ravel())
    matched_labels = set()
    matched_previous = set()
    for index in np.argsort(-overlaps):
        label, previous = pairs[:, index]
        is_free = label not in matched_labels and previous not in matched_previous
        if is_free and overlaps[index] >= MIN_STITCH_OVERLAP * min(sizes[label], previous_sizes[previous]):
            new_labels[label] = previous
            matched_labels.add(label)
            matched_previous.add(previous)
