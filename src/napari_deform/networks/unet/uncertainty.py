"""The U-Net's uncertainty about a mask, as one minus the soft Dice of the mask and the probabilities.

The probabilities are a mean over test-time augmentations, so they are soft where those disagree.
The soft Dice error therefore correlates with the mask's true error.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.scan import Array

NEIGHBOURHOOD_SHAPE = (3, 13, 13)  # slices, rows and columns around a mask
# The weight of probability outside that neighbourhood, which is often a correctly removed false positive.
FAR_WEIGHT = 0.5
# A pixel is ambiguous below this probability of its best class, as when two augmentations disagree.
MIN_CLEAR_PROBABILITY = 0.7
MAX_AMBIGUOUS_FRACTION = 0.15  # of a slice's foreground
MIN_AMBIGUOUS_PIXELS = 30


@dataclass(frozen=True)
class SoftDiceTerms:
    """The numerator and denominator of the soft Dice error for each slice, in pixels."""

    expected_errors: Array  # the expected count of false positives and false negatives
    denominators: Array  # the mask's area plus the expected true area

    @classmethod
    def from_probabilities(
        cls, probabilities: Array, mask: Array, far_weight: float = FAR_WEIGHT
    ) -> SoftDiceTerms:
        """Return the terms of `probabilities` and `mask`, which are both (slices, rows, columns).

        `far_weight` multiplies the probabilities outside the mask's neighbourhood.
        """
        filter_size = NEIGHBOURHOOD_SHAPE if len(mask) > 1 else (1, *NEIGHBOURHOOD_SHAPE[1:])
        weighted = far_weight * probabilities
        if mask.any():
            box = compute_bounding_box(mask, margin=max(filter_size) // 2)
            np.copyto(weighted[box], probabilities[box], where=ndimage.maximum_filter(mask[box], filter_size))
        return cls(np.abs(weighted - mask).sum((1, 2)), (weighted + mask).sum((1, 2)))

    @property
    def soft_dice_error(self) -> float:
        return float(self.expected_errors.sum() / (self.denominators.sum() + 1e-9))


def find_uncertain_slices(class_scores: Array) -> Array:
    """Return the indices of the slices on which much of the foreground is ambiguous.

    `class_scores` (slices, classes, rows, columns) are sums of probabilities over augmentations.
    """
    best_scores = class_scores.max(1)
    ambiguous_counts = np.count_nonzero(best_scores < MIN_CLEAR_PROBABILITY * class_scores.sum(1), (1, 2))
    foreground_counts = np.count_nonzero(best_scores > class_scores[:, 0], (1, 2))
    return np.flatnonzero(
        ambiguous_counts > MIN_AMBIGUOUS_PIXELS + MAX_AMBIGUOUS_FRACTION * foreground_counts
    )
