"""Keeping a completed structure out of its neighbours, unless one encloses the other."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_deform.completion.leaks import remove_leaks
from napari_deform.completion.structures import Evidence
from napari_deform.geometry.masks import select_components
from napari_deform.geometry.scan import Array

MIN_CONTESTED_FRACTION = 0.3  # of the marked pixels. A neighbour that has as many has taken the object
MAX_LEAKED_FRACTION = 0.8  # of the marked pixels. With more, a neighbour may be the object, or enclose it
# A structure is nested in another if this much of it is inside, and it is clearly the smaller.
MIN_NESTED_FRACTION = 0.8
MAX_NESTED_SIZE = 0.7


def are_nested(first: Array, second: Array) -> bool:
    """Return whether one of the masks `first` and `second` lies within the other, and is clearly smaller."""
    min_size, max_size = sorted([np.count_nonzero(first), np.count_nonzero(second)])
    overlap = np.count_nonzero(first & second)
    return bool(overlap >= MIN_NESTED_FRACTION * min_size and min_size < MAX_NESTED_SIZE * max_size)


def list_claimed_masks(evidence: Evidence) -> list[Array]:
    """Return the marked voxels of `evidence`, and separately the pieces of its earlier result on them.

    Another structure's marks may contest the pieces, and must still avoid the marked voxels.
    """
    known_signs = evidence.get_known_signs()
    is_prompted = known_signs > 0
    if evidence.earlier is None:
        return [is_prompted]
    return [
        is_prompted,
        select_components((evidence.earlier & (known_signs == 0)) | is_prompted, is_prompted),
    ]


def exclude_neighbours(evidence: Evidence, neighbours: Sequence[Array]) -> Evidence:
    """Return `evidence` with the masks `neighbours` as outside, except where its marks contest them."""
    known_signs = evidence.get_known_signs()
    is_prompted = known_signs > 0
    signs = evidence.signs.copy()
    for mask in neighbours:
        overlap = np.count_nonzero(mask & is_prompted)
        if overlap <= MIN_CONTESTED_FRACTION * min(is_prompted.sum(), mask[known_signs != 0].sum()):
            signs[mask & (signs == 0)] = -1
        elif overlap < MAX_LEAKED_FRACTION * is_prompted.sum() and _is_separate(evidence, mask):
            # The neighbour has leaked onto the object, and the rest of it is still a neighbour.
            remainder = remove_leaks(mask, -is_prompted.astype(np.int8), evidence.scan.spacing)
            signs[remainder & ~is_prompted & (signs == 0)] = -1
    return replace(evidence, signs=signs)


def _is_separate(evidence: Evidence, neighbour: Array) -> bool:
    """Return whether `evidence` has an earlier result in a volume, and it is not nested with `neighbour`."""
    if evidence.earlier is None or not evidence.scan.is_volume:
        return False
    return not are_nested(evidence.earlier, neighbour)


def separate_structures(all_logits: Sequence[Array]) -> list[Array]:
    """Return the mask of each of `all_logits`. The highest wins a voxel, unless the structures are nested."""
    masks = [logits > 0 for logits in all_logits]
    separated = []
    for logits, mask in zip(all_logits, masks, strict=True):
        is_lost = np.zeros(mask.shape, bool)
        for other_logits, other_mask in zip(all_logits, masks, strict=True):
            if (mask & other_mask).sum() < MIN_NESTED_FRACTION * min(mask.sum(), other_mask.sum()):
                is_lost |= other_logits > logits
        separated.append(mask & ~is_lost)
    return separated
