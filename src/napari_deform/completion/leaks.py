"""Removing the part of a result that an outside click is on, or that an outline excludes."""

from collections.abc import Mapping

import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

from napari_deform.geometry.masks import compute_bounding_box, select_components
from napari_deform.geometry.scan import Array, Scan

CORE_DEPTH_FRACTION = 0.8  # of the greatest depth
MIN_LEAK_DEPTH = 0.3  # radii of a section. A thinner excess around an outline is a rim and no leak
RETAINED = 1
REMOVED = 2


def remove_leaks(mask: Array, signs: Array, spacing: Array) -> Array:
    """Return `mask` without what lies around and beyond the voxels where `signs` is -1.

    The cut is at the narrowest neck between those voxels and the core, which is the deepest part and any
    voxels where `signs` is 1. A piece whose core is clicked goes entirely. `spacing` is in mm.
    """
    is_clicked = mask & (signs < 0)
    if not is_clicked.any():
        return mask
    pieces = select_components(mask, is_clicked)
    box = compute_bounding_box(pieces)
    depths = ndimage.distance_transform_edt(np.pad(pieces[box], 1), spacing)[(slice(1, -1),) * mask.ndim]
    click_distances, nearest = ndimage.distance_transform_edt(~is_clicked[box], spacing, return_indices=True)
    is_near_click = click_distances < depths[tuple(nearest)]
    markers = np.select(
        [signs[box] > 0, is_near_click, depths >= CORE_DEPTH_FRACTION * depths.max()],
        [RETAINED, REMOVED, RETAINED],
        0,
    )
    result = mask.copy()
    result[box] &= watershed(-depths, markers, mask=pieces[box]) != REMOVED
    return result


def remove_frame_leaks(mask: Array, signs: Array, scan: Scan) -> Array:
    """As `remove_leaks`, for each frame of `mask` and `signs`, which are on the grid of `scan`."""
    if not scan.has_time_axis:
        return remove_leaks(mask, signs, scan.spacing)
    return np.array([remove_leaks(*frame, scan.spacing) for frame in zip(mask, signs, strict=True)])


def remove_outlined_leaks(mask: Array, sections: Mapping[int, Array], spacing: Array) -> Array:
    """Return the stack `mask` without the parts that reach far outside its true `sections`, given by index.

    It is as if the centre of each slice's excess were clicked. `spacing` is in mm.
    """
    signs = np.zeros(mask.shape, np.int8)
    for index, section in sections.items():
        radius = np.sqrt(mask[index].sum() * spacing[1:].prod() / np.pi)
        depths = ndimage.distance_transform_edt(mask[index] & ~section, spacing[1:])
        signs[index][section] = 1
        signs[index][depths > max(MIN_LEAK_DEPTH * radius, CORE_DEPTH_FRACTION * depths.max())] = -1
    return remove_leaks(mask, signs, spacing)
