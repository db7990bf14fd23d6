"""Plausibility checks of a mask: its size, truncation by the scan's border, and continuity across slices."""

import numpy as np

from napari_deform.geometry.masks import compute_bounding_box, compute_dice, measure_border_contact
from napari_deform.geometry.scan import Array
from napari_deform.networks.unet.statistics import StructureStatistics

SIZE_TOLERANCE = 1.7  # the factor by which a size may lie outside the range in training
UNCALIBRATED_SIZE_TOLERANCE = 3  # the same, if there were too few training cases to show the range
TRUNCATION_MIN_CONTACT = 0.3  # with the scan's border, relative to the mask's largest cross-section
JUMP_MIN_DICE_DROP = 0.25  # by which a slice's neighbours agree better with each other than with the slice


def clip_to_training_size(size: float, statistics: StructureStatistics) -> float:
    """Return the area or volume `size`, clipped to the size range of `statistics` plus a tolerance."""
    if not statistics.size_range:
        return size
    min_size, max_size = statistics.size_range
    tolerance = SIZE_TOLERANCE if statistics.mean_dice is not None else UNCALIBRATED_SIZE_TOLERANCE
    return min(max(size, min_size / tolerance), max_size * tolerance)


def is_truncated(mask: Array, statistics: StructureStatistics) -> bool:
    """Return whether the scan's border cuts `mask` (slices, rows, columns).

    A border does not count if `statistics` records that training labels touched it.
    """
    is_cut_at_ends, *is_cut_at_sides = measure_border_contact(mask) > TRUNCATION_MIN_CONTACT
    if is_cut_at_ends and not statistics.touches_ends:
        return True
    return any(is_cut_at_sides) and not statistics.touches_sides


def find_gaps_and_jumps(mask: Array) -> tuple[list[int], list[int]]:
    """Return the indices of the gaps and of the jumps along the first axis of `mask`.

    A gap is an empty slice between non-empty ones. A jump is a slice that differs from both neighbours.
    """
    box = compute_bounding_box(mask)
    slices = mask[box]
    first_index = box[0].start
    is_present = np.array([slice_mask.any() for slice_mask in slices])
    jump_indices = []
    for index in range(1, len(slices) - 1):
        if is_present[index - 1 : index + 2].all():
            previous, current, following = slices[index - 1 : index + 2]
            best_dice = max(compute_dice(current, previous), compute_dice(current, following))
            if compute_dice(previous, following) - JUMP_MIN_DICE_DROP > best_dice:
                jump_indices.append(first_index + index)
    return (first_index + np.flatnonzero(~is_present)).tolist(), jump_indices
