"""Following a structure from its marked slices through a stack of network logits."""

from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from napari_deform.geometry.masks import compute_signed_distances, select_components
from napari_deform.geometry.scan import Array

# Distances are in radii of the largest marked section.
FREE_SHIFT = 0.1  # how far a boundary moves between slices at no cost, in addition to the slice spacing
SHIFT_PENALTY = 20  # logits for each radius beyond that
MIN_AREA_FRACTION = 0.03  # of the largest section. The structure ends at a smaller one
TAPERING_FRACTION = 0.5  # once a section is this much smaller than the largest, later ones may not grow
REGROWTH_PENALTY = 4
# Where the image is unclear, a section is the previous one, shrunk by this fraction of the slice spacing.
SHRINKAGE = 0.25
CONTINUITY_WEIGHT = 8  # logits for each radius
MAX_CONTINUITY_DISTANCE = 0.25
# The largest plausible section, in discs of one radius, and its growth for each radius of distance.
MAX_AREA = 1.15
MAX_AREA_GROWTH = 0.15


def track_sections(logits: Array, masks: Mapping[int, Array], spacing: Array, radius: float) -> Array:
    """Return a field like `logits` that is positive on the sections that continue `masks`, given by index.

    Each slice follows its neighbour on the side of the nearest marked slice, so the structure cannot jump to
    a similar organ. `spacing` and `radius` are in mm.
    """
    field = np.full(logits.shape, -np.abs(logits).max(), np.float32)
    seed_indices = np.array(sorted(masks))
    owners = seed_indices[np.abs(np.arange(len(logits))[:, None] - seed_indices).argmin(1)]
    for seed_index, mask in masks.items():
        field[seed_index] = np.where(mask, 1, -1) * np.abs(logits).max()
        for direction in (-1, 1):
            previous = mask
            max_area = mask.sum()
            index = seed_index + direction
            while 0 <= index < len(logits) and owners[index] == seed_index:
                if previous.sum() <= MIN_AREA_FRACTION * max_area:
                    break
                is_tapering = previous.sum() < TAPERING_FRACTION * max_area
                field[index] = _follow_section(logits[index], previous, spacing, radius, is_tapering)
                height = abs(index - seed_index) * spacing[0] / radius
                max_count = (MAX_AREA + MAX_AREA_GROWTH * height) * np.pi * radius**2 / spacing[1:].prod()
                field[index] = _limit_area(field[index], int(max_count))
                previous = field[index] > 0
                max_area = max(max_area, previous.sum())
                index += direction
    return field


def _limit_area(field: Array, max_count: int) -> Array:
    """Return `field`, lowered so that at most `max_count` pixels are positive."""
    if np.count_nonzero(field > 0) <= max_count:
        return field
    return field - np.partition(field, -max_count, axis=None)[-max_count]


def _follow_section(
    logits: Array, previous: Array, spacing: Array, radius: float, is_tapering: bool
) -> Array:
    # A ring may shrink into its own hole.
    distances = compute_signed_distances(ndimage.binary_fill_holes(previous), spacing[1:]) / radius
    free_shift = FREE_SHIFT + 0.5 * spacing[0] / radius
    field = logits - SHIFT_PENALTY * np.maximum(-distances - free_shift, 0)
    expected_distances = distances - SHRINKAGE * spacing[0] / radius
    field += CONTINUITY_WEIGHT * expected_distances.clip(-MAX_CONTINUITY_DISTANCE, MAX_CONTINUITY_DISTANCE)
    if is_tapering:
        field -= REGROWTH_PENALTY * (distances < 0)
    is_connected = select_components(field > 0, distances > 0)
    return np.where(is_connected, field, -np.abs(field))
