"""Per-structure statistics from training, and the expected Dice of a result."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field, FiniteFloat

from napari_deform.core.schemas import PositiveFloat, StoredModel
from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.scan import Array

UnitInterval = Annotated[float, Field(ge=0, le=1)]
Offset3D = tuple[FiniteFloat, FiniteFloat, FiniteFloat]
# Much of a typical error is label noise, which uncertainty does not reflect, so error grows sublinearly.
DICE_ERROR_EXPONENT = 0.55
# Dice error per unit of soft Dice error beyond twice the median, which comes from a missing or wrong part.
GROSS_ERROR_SLOPE = 1.5


class StructureStatistics(StoredModel, frozen=True):
    """One structure's statistics. The defaults are for a model file that has none."""

    # These three are estimates for new scans. See `uncertainty.SoftDiceTerms` for the first.
    median_soft_dice_error: Annotated[PositiveFloat, Field(alias="doubt")] = 0.1
    median_dice_error: Annotated[UnitInterval | None, Field(alias="error")] = None  # 1 - Dice
    mean_dice: Annotated[UnitInterval | None, Field(alias="dice")] = None
    # The minimum and maximum area or volume in training.
    size_range: Annotated[tuple[PositiveFloat, PositiveFloat] | None, Field(alias="sizes")] = None
    may_be_absent: Annotated[bool, Field(alias="may_be_absent")] = False
    touches_sides: Annotated[bool, Field(alias="touches_sides")] = True  # of a slice or 2D image
    touches_ends: Annotated[bool, Field(alias="touches_ends")] = True  # of a stack
    # Whether training showed how it ends across slices. Single slices and 2D images do not.
    has_seen_ends: Annotated[bool, Field(alias="has_seen_ends")] = True
    # The offset from the other structures, in mm along slices, rows and columns; 0 on axes where it varies.
    relative_position: Annotated[Offset3D, Field(alias="side")] = (0, 0, 0)

    def merge(self, other: StructureStatistics, weight: float) -> StructureStatistics:
        """Return statistics whose limits also cover `other`, and whose errors move to its by `weight`."""

        def interpolate(first: float | None, second: float | None) -> float | None:
            if first is None or second is None:
                return second if first is None else first
            return first + weight * (second - first)

        sizes = [*(self.size_range or ()), *(other.size_range or ())]
        changes = {
            "median_soft_dice_error": interpolate(self.median_soft_dice_error, other.median_soft_dice_error),
            "median_dice_error": interpolate(self.median_dice_error, other.median_dice_error),
            "mean_dice": interpolate(self.mean_dice, other.mean_dice),
            "size_range": (min(sizes), max(sizes)) if sizes else None,
            "may_be_absent": self.may_be_absent or other.may_be_absent,
            "touches_sides": self.touches_sides or other.touches_sides,
            "touches_ends": self.touches_ends or other.touches_ends,
            "has_seen_ends": self.has_seen_ends or other.has_seen_ends,
        }
        return self.model_copy(update=changes)

    def estimate_dice(self, soft_dice_error: float) -> float | None:
        """Return the expected Dice of a result with `soft_dice_error`, or None without cross-validation."""
        if self.median_dice_error is None:
            return None
        relative_uncertainty = soft_dice_error / self.median_soft_dice_error
        scaled_error = self.median_dice_error * relative_uncertainty**DICE_ERROR_EXPONENT
        gross_error = GROSS_ERROR_SLOPE * (soft_dice_error - 2 * self.median_soft_dice_error)
        return max(1 - max(scaled_error, gross_error), 0.0)


def compute_relative_positions(labels: Array, values: Sequence[int], spacing: Array) -> Array | None:
    """Return the offset (values, 3) of each of `values` in the stack `labels` from the others' mean centroid.

    Offsets are in the unit of `spacing`. Return None if there are fewer than two values, or one is absent.
    """
    if len(values) < 2 or not labels.any():
        return None
    cropped = labels[compute_bounding_box(labels)]
    voxel_indices = [np.nonzero(cropped == value) for value in values]
    if not all(len(indices[0]) for indices in voxel_indices):
        return None
    centroids = np.array([np.mean(indices, 1) for indices in voxel_indices]) * spacing
    return (centroids - centroids.mean(0)) * len(values) / (len(values) - 1)
