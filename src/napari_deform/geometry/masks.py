"""Binary masks in any number of dimensions."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import ndimage

from napari_deform.core.errors import DeformError
from napari_deform.geometry.scan import Array, ScanIndex


def compute_bounding_box(mask: Array, margin: int = 0) -> tuple[slice, ...]:
    """Return the bounding box of the nonzero elements of `mask`. Raise `DeformError` if there are none.

    It extends by `margin` elements on each side, as far as `mask` does.
    """
    box: list[slice] = []
    for axis in range(mask.ndim):
        other_axes = tuple(other_axis for other_axis in range(mask.ndim) if other_axis != axis)
        indices = np.flatnonzero(mask[tuple(box)].max(other_axes))
        if not len(indices):
            raise DeformError("the mask is empty")
        start = max(int(indices[0]) - margin, 0)
        stop = min(int(indices[-1]) + 1 + margin, mask.shape[axis])
        box.append(slice(start, stop))
    return tuple(box)


def find_largest_component(mask: Array) -> tuple[Array, float]:
    """Return the largest connected component of `mask`, and the fraction of the mask that it contains."""
    component_labels, _ = ndimage.label(mask, np.ones((3,) * mask.ndim))
    sizes = np.bincount(component_labels[component_labels > 0])
    return component_labels == sizes.argmax(), float(sizes.max() / sizes.sum())


def compute_extent(mask: Array) -> float:
    """Return the edge of the square or cube with as many pixels as `mask`, so that 2D and 3D compare."""
    return float(np.count_nonzero(mask) ** (1 / mask.ndim))


def sort_for_painting(masks: Sequence[Array]) -> list[int]:
    """Return the indices of `masks` from the largest to the smallest, so that inner ones stay visible."""
    return sorted(range(len(masks)), key=lambda index: -compute_extent(masks[index]))


def paint_masks(labels: Array, masks: Iterable[tuple[ScanIndex, Array, int]]) -> Array:
    """Write each (index, mask, value) of `masks` into `labels`, the smallest last, and return `labels`."""
    masks = list(masks)
    for position in sort_for_painting([mask for _, mask, _ in masks]):
        index, mask, value = masks[position]
        labels[index][mask] = value
    return labels


def measure_border_contact(mask: Array) -> Array:
    """Return for each axis the cross-section of `mask` on the array's border, relative to its largest."""
    box = compute_bounding_box(mask)
    fractions = np.zeros(mask.ndim)
    for axis, (axis_slice, size) in enumerate(zip(box, mask.shape, strict=True)):
        touches_start = axis_slice.start == 0
        touches_end = axis_slice.stop == size
        if size > 1 and (touches_start or touches_end):
            sections = mask[box].sum(tuple(np.delete(range(mask.ndim), axis)))
            start_section = sections[0] if touches_start else 0
            end_section = sections[-1] if touches_end else 0
            fractions[axis] = max(start_section, end_section) / sections.max()
    return fractions


def compute_dice(first: Array, second: Array) -> float:
    """Return the Dice coefficient of the masks `first` and `second`, or 1 if both are empty."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return float(2 * np.count_nonzero(np.logical_and(first, second)) / total) if total else 1.0


def smooth_mask(mask: Array, sigma: float | Array = 0.7) -> Array:
    """Return a field that is 0.5 on the boundary of `mask`, smoothed by a Gaussian of `sigma` voxels.

    Smoothing reduces the staircase artefact. Every voxel stays on its original side of 0.5.
    """
    field = ndimage.gaussian_filter(mask.astype(np.float32), sigma, truncate=3)
    return np.where(mask, np.maximum(field, 0.55), np.minimum(field, 0.45))


def select_components(mask: Array, seeds: Array) -> Array:
    """Return the connected components of `mask` that overlap the mask `seeds`."""
    component_labels, count = ndimage.label(mask)
    is_selected = np.zeros(count + 1, bool)
    is_selected[component_labels[seeds & mask]] = True
    return is_selected[component_labels]


def compute_signed_distances(mask: Array, spacing: Array) -> Array:
    """Return each pixel's distance from the boundary of `mask`, positive inside, for pixels of `spacing`."""
    if mask.all() or not mask.any():
        return np.where(mask, 1, -1) * np.linalg.norm(spacing * mask.shape)
    half_pixel = spacing.mean() / 2
    inner_distances = ndimage.distance_transform_edt(mask, spacing) - half_pixel
    outer_distances = ndimage.distance_transform_edt(~mask, spacing) - half_pixel
    return np.where(mask, inner_distances, -outer_distances)
