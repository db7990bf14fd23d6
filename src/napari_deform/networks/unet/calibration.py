"""Calibration: estimating the U-Net's error and uncertainty on new scans.

The briefly trained networks of cross-validation do worse than the final network will on new scans, and the
final network does better on its own training cases. The geometric mean of the two is close to the true value,
for both Dice error and soft Dice error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.subsampling import subsample_evenly
from napari_deform.geometry.masks import measure_border_contact
from napari_deform.geometry.scan import Array
from napari_deform.networks.unet.cross_validation import (
    MAX_TTA_CASES,
    MIN_CASES,
    ValidationResults,
    evaluate_stacks,
)
from napari_deform.networks.unet.inference import predict_stack_instances
from napari_deform.networks.unet.network import SegmentationNetwork
from napari_deform.networks.unet.stacks import LabelledStack
from napari_deform.networks.unet.statistics import StructureStatistics, compute_relative_positions

# A fitted shape deviates a little from the network's own mask, which raises the soft Dice error.
SHAPE_UNCERTAINTY_FACTOR = 1.15
# The soft Dice error on new scans over that on training cases, if there are too few for cross-validation.
DEFAULT_UNCERTAINTY_RATIO = 1.5
# The limit of that ratio, so that a fold network that failed to learn does not make every error look normal.
MAX_UNCERTAINTY_RATIO = 2
MIN_POSITION_Z_SCORE = 3  # for a structure's offset from the others to count as consistent
MAX_END_AREA_RATIO = 0.5  # of a slice near the end of a structure, to its largest labelled slice
# A label is suspected if its Dice error exceeds both this value and this multiple of the structure's median.
LABEL_ERROR_MIN_DICE_ERROR = 0.2
OUTLIER_MEDIAN_RATIO = 2.2


@dataclass(frozen=True)
class Calibration:
    statistics: tuple[StructureStatistics, ...]
    # The held-out Dice of each suspected label error, keyed by (stack index, structure index).
    suspected_errors: dict[tuple[int, int], float]


def calibrate_network(
    network: SegmentationNetwork,
    stacks: Sequence[LabelledStack],
    held_out_results: ValidationResults | None,
    progress: Progress = NO_PROGRESS,
) -> Calibration:
    """Return the structure statistics and suspected label errors of `network`, trained on `stacks`.

    Without the `held_out_results` of `cross_validate`, there is no expected Dice.
    """
    # Without cross-validation only the soft Dice error is needed, for which a few stacks suffice.
    evaluated_stacks = stacks if held_out_results else subsample_evenly(stacks, MIN_CASES)
    training_results = evaluate_stacks([network] * len(evaluated_stacks), evaluated_stacks, progress=progress)
    absent_indices = _find_absent_structures(network, stacks)
    all_statistics = []
    for structure_index, position in enumerate(_estimate_relative_positions(network, stacks)):
        statistics = _compute_structure_statistics(
            stacks, structure_index, training_results, held_out_results
        )
        changes = {
            "relative_position": tuple(position.tolist()),
            "may_be_absent": statistics.may_be_absent or structure_index in absent_indices,
        }
        all_statistics.append(statistics.model_copy(update=changes))
    suspected_errors = _find_label_errors(training_results, held_out_results) if held_out_results else {}
    return Calibration(tuple(all_statistics), suspected_errors)


def recalibrate_network(
    old: SegmentationNetwork,
    tuned: SegmentationNetwork,
    stacks: Sequence[LabelledStack],
    progress: Progress = NO_PROGRESS,
) -> tuple[StructureStatistics, ...]:
    """Return the statistics of `tuned`, which is `old` after fine-tuning on `stacks`.

    `old` has not seen those stacks, so its errors on them take the place of cross-validation.
    """
    evaluated_stacks = subsample_evenly(stacks, MAX_TTA_CASES)
    count = len(evaluated_stacks)
    held_out_results = evaluate_stacks([old] * count, evaluated_stacks, progress=progress.subrange(0, 0.5))
    training_results = evaluate_stacks([tuned] * count, evaluated_stacks, progress=progress.subrange(0.5, 1))
    absent_indices = _find_absent_structures(tuned, stacks)
    offsets = _list_relative_positions(tuned, stacks)
    weight = float(np.sqrt(len(stacks) / tuned.case_count))  # as for the network's weights
    all_statistics = []
    for index, statistics in enumerate(old.statistics):
        if not np.isnan(training_results.dice_errors[:, index]).all():
            # A model with no expected Dice gets one only from enough cases.
            min_cases = MIN_CASES if statistics.mean_dice is None else 1
            new = _compute_structure_statistics(stacks, index, training_results, held_out_results, min_cases)
            statistics = statistics.merge(new, weight)
        position = np.array(statistics.relative_position)
        is_confirmed = (offsets[:, index] * position > 0).all(0)
        changes = {
            "relative_position": tuple((position * is_confirmed).tolist()),
            "may_be_absent": statistics.may_be_absent or index in absent_indices,
        }
        all_statistics.append(statistics.model_copy(update=changes))
    return tuple(all_statistics)


def _find_absent_structures(network: SegmentationNetwork, stacks: Sequence[LabelledStack]) -> set[int]:
    """Return the indices of the structures that `network` finds in few of the cases whose labels omit them.

    Such a structure is absent there. One that the network finds was only left unlabelled.
    """
    absent_indices = set()
    predict = cache(lambda labelled: predict_stack_instances(network, labelled.stack))
    for index in range(network.plan.structure_count):
        omitting_stacks = [labelled for labelled in stacks if not labelled.is_annotated[:, index].any()]
        predictions = map(predict, subsample_evenly(omitting_stacks, MIN_CASES))
        are_found = [
            bool(prediction and prediction.instance_labels[index].any()) for prediction in predictions
        ]
        if sum(are_found) < len(are_found) / 2:
            absent_indices.add(index)
    return absent_indices


def _compute_structure_statistics(
    stacks: Sequence[LabelledStack],
    structure_index: int,
    training_results: ValidationResults,
    held_out_results: ValidationResults | None,
    min_cases: int = MIN_CASES,
) -> StructureStatistics:
    """Return one structure's statistics except `relative_position`. Some need at least `min_cases`."""
    fully_annotated = [labelled for labelled in stacks if labelled.is_annotated[:, structure_index].all()]
    sizes = []
    border_contacts = []
    for labelled in fully_annotated:
        mask = labelled.labels == structure_index + 1
        if mask.any():
            sizes.append(np.count_nonzero(mask) * labelled.stack.spacing.prod())
            border_contacts.append(measure_border_contact(mask))
    touches_border = np.reshape(border_contacts, (-1, 3)) > 0
    make_statistics = partial(
        StructureStatistics,
        size_range=(min(sizes), max(sizes)) if sizes else None,
        may_be_absent=len(sizes) < len(fully_annotated),
        touches_sides=len(sizes) < min_cases or bool(touches_border[:, 1:].any()),
        touches_ends=len(sizes) < min_cases or bool(touches_border[:, 0].any()),
        has_seen_ends=any(_is_showing_ends(labelled, structure_index) for labelled in stacks),
    )

    training_soft_errors = training_results.soft_dice_errors[:, structure_index]
    training_uncertainty = max(_compute_nan_median(training_soft_errors), 1e-3)
    training_errors = training_results.dice_errors[:, structure_index]
    held_out_errors = (held_out_results or training_results).dice_errors[:, structure_index]
    is_evaluated = ~np.isnan(held_out_errors + training_errors)
    if held_out_results is None or np.count_nonzero(is_evaluated) < min_cases:
        return make_statistics(median_soft_dice_error=DEFAULT_UNCERTAINTY_RATIO * training_uncertainty)
    errors = np.array([held_out_errors[is_evaluated], training_errors[is_evaluated]])
    held_out_soft_errors = held_out_results.soft_dice_errors[is_evaluated, structure_index]
    uncertainty = np.sqrt(_compute_nan_median(held_out_soft_errors) * training_uncertainty)
    uncertainty = np.clip(uncertainty, training_uncertainty, MAX_UNCERTAINTY_RATIO * training_uncertainty)
    return make_statistics(
        median_soft_dice_error=SHAPE_UNCERTAINTY_FACTOR * uncertainty,
        median_dice_error=np.sqrt(np.median(errors, 1).prod()),
        mean_dice=1 - np.sqrt(errors.mean(1).prod()),
    )


def _is_showing_ends(labelled: LabelledStack, structure_index: int) -> bool:
    """Return whether a structure is labelled through a volume, or on slices on which it tapers."""
    is_annotated = labelled.is_annotated[:, structure_index]
    areas = np.count_nonzero(labelled.labels[is_annotated] == structure_index + 1, (1, 2))
    return len(areas) > 1 and bool(is_annotated.all() or areas.min() < MAX_END_AREA_RATIO * areas.max())


def _list_relative_positions(network: SegmentationNetwork, stacks: Sequence[LabelledStack]) -> Array:
    """Return each structure's offset from the others (stacks, structures, 3), in the stacks that have all."""
    class_indices = range(1, network.plan.structure_count + 1)
    stack_offsets = (
        compute_relative_positions(labelled.labels, class_indices, labelled.stack.spacing)
        for labelled in stacks
        if labelled.is_annotated.all()
    )
    return np.reshape([offset for offset in stack_offsets if offset is not None], (-1, len(class_indices), 3))


def _estimate_relative_positions(network: SegmentationNetwork, stacks: Sequence[LabelledStack]) -> Array:
    """Return each structure's mean offset (structures, 3) from the others, with 0 where it varies."""
    offsets = _list_relative_positions(network, stacks)
    has_instances = any(statistics.max_count is None for statistics in network.postprocessing.structures)
    if len(offsets) < 3 or has_instances:
        return np.zeros(offsets.shape[1:])
    mean_offsets = offsets.mean(0)
    offset_stds = np.maximum(offsets.std(0, ddof=1), 2 * network.plan.pixel_size)
    return mean_offsets * (np.abs(mean_offsets) > MIN_POSITION_Z_SCORE * offset_stds)


def _find_label_errors(
    training_results: ValidationResults, held_out_results: ValidationResults
) -> dict[tuple[int, int], float]:
    """Return `Calibration.suspected_errors`.

    A hard case has a high held-out error and high uncertainty. A wrong label has a high held-out error with
    low uncertainty, or a high error even after the network has trained on it.
    """
    held_out_errors = held_out_results.dice_errors
    has_high_error = _is_outlier(held_out_errors) & (held_out_errors > LABEL_ERROR_MIN_DICE_ERROR)
    is_overconfident = _is_outlier(held_out_results.error_ratios)
    fails_in_training = _is_outlier(training_results.dice_errors) & _is_outlier(training_results.error_ratios)
    is_suspected = has_high_error & (is_overconfident | fails_in_training)
    return {
        (stack_index, structure_index): 1 - held_out_errors[stack_index, structure_index]
        for stack_index, structure_index in np.argwhere(is_suspected).tolist()
    }


def _is_outlier(values: Array) -> Array:
    """Return where `values` (cases, structures) exceed `OUTLIER_MEDIAN_RATIO` times their column's median."""
    return values > OUTLIER_MEDIAN_RATIO * np.array([_compute_nan_median(column) for column in values.T])


def _compute_nan_median(values: Array) -> float:
    """Return the median without NaNs, or the default soft Dice error if all `values` are NaN."""
    valid_values = values[~np.isnan(values)]
    if not len(valid_values):
        return StructureStatistics().median_soft_dice_error
    return float(np.median(valid_values))
