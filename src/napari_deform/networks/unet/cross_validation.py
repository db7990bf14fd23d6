"""Two-fold cross-validation with briefly trained U-Nets."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress
from math import ceil

import numpy as np

from napari_deform.core.progress import NO_PROGRESS, Progress, map_in_threads
from napari_deform.geometry.masks import compute_bounding_box, compute_dice
from napari_deform.geometry.scan import Array
from napari_deform.networks.schedule import Schedule
from napari_deform.networks.unet.inference import predict_roi_instances
from napari_deform.networks.unet.network import SegmentationNetwork
from napari_deform.networks.unet.stacks import IGNORE_LABEL, LabelledStack
from napari_deform.networks.unet.uncertainty import SoftDiceTerms

MIN_CASES = 5
MIN_FOLD_STEPS = 90  # at any effort
MAX_TTA_CASES = 16  # the others get no test-time augmentation, which suffices to detect a label error


@dataclass(frozen=True)
class ValidationResults:
    """Arrays (cases, structures), with NaN where a structure is unannotated, or absent and not predicted."""

    dice_errors: Array  # 1 - Dice
    soft_dice_errors: Array
    error_ratios: Array  # misclassified pixels over the number expected from the probabilities


def cross_validate(
    network: SegmentationNetwork,
    stacks: Sequence[LabelledStack],
    patient_ids: Sequence[Hashable],
    schedule: Schedule,
    progress: Progress = NO_PROGRESS,
) -> ValidationResults | None:
    """Return the results of each of `stacks` with a network of the other fold, or None if they are too few.

    The networks have the plan of `network`, and train for `schedule`. `patient_ids` has one id per stack.
    """
    if sum(labelled.foreground.any() for labelled in stacks) < MIN_CASES:
        return None
    fold_indices = _assign_folds(patient_ids)
    step_fraction = max(1, MIN_FOLD_STEPS / schedule.steps)
    fold_networks = []
    for fold in (0, 1):
        training_stacks = list(compress(stacks, fold_indices != fold))
        fold_schedule = schedule.scale_steps(step_fraction, seed_offset=1 + fold)
        fold_progress = progress.subrange(0.4 * fold, 0.4 * (fold + 1))
        fold_networks.append(network.retrain(training_stacks, fold_schedule, progress=fold_progress))
    networks = [fold_networks[fold] for fold in fold_indices]
    results = evaluate_stacks(networks, stacks, progress=progress.subrange(0.8, 1))
    class_indices = range(1, network.plan.structure_count + 1)
    is_present = np.array([[index in labelled.labels for index in class_indices] for labelled in stacks])
    for fold in (0, 1):  # exclude structures that are missing from a fold network's training cases
        is_untrained = ~is_present[fold_indices != fold].any(0)
        results.dice_errors[np.ix_(fold_indices == fold, is_untrained)] = np.nan
    return results


def _assign_folds(patient_ids: Sequence[Hashable]) -> Array:
    """Return each stack's fold, 0 or 1. A single patient's frames are split in the middle."""
    patient_indices = {patient_id: index for index, patient_id in enumerate(dict.fromkeys(patient_ids))}
    if len(patient_indices) == 1:
        return np.arange(len(patient_ids)) * 2 // len(patient_ids)
    return np.array([patient_indices[patient_id] % 2 for patient_id in patient_ids])


def evaluate_stacks(
    networks: Sequence[SegmentationNetwork], stacks: Sequence[LabelledStack], progress: Progress
) -> ValidationResults:
    """Evaluate each of `stacks` with the corresponding item of `networks`."""
    uses_tta = np.arange(len(stacks)) % ceil(len(stacks) / MAX_TTA_CASES) == 0
    tasks = list(zip(networks, stacks, uses_tta, strict=True))
    metrics = map_in_threads(lambda arguments: _evaluate_stack(*arguments), tasks, progress=progress)
    dice_errors, soft_dice_errors, error_ratios = np.transpose(metrics, (2, 0, 1))
    return ValidationResults(dice_errors, np.where(uses_tta[:, None], soft_dice_errors, np.nan), error_ratios)


def _evaluate_stack(network: SegmentationNetwork, labelled: LabelledStack, use_tta: bool) -> Array:
    """Return (structures, 3): the fields of `ValidationResults` for one stack.

    Only the labels' bounding box is predicted, which saves most of the time.
    """
    metrics = np.full((network.plan.structure_count, 3), np.nan)
    if not labelled.foreground.any():
        return metrics
    box = compute_bounding_box(labelled.foreground)
    corners = np.array([[axis_slice.start - 2, axis_slice.stop + 1] for axis_slice in box]).T
    prediction = predict_roi_instances(network, labelled.stack, corners, 1, use_tta)
    probability_map = prediction.probability_map
    labels = labelled.labels[probability_map.strided_stack_box]
    probabilities = probability_map.resample_to_scan(probability_map.class_probabilities)
    predicted_classes = probabilities.argmax(1)
    for structure_index, instance_labels in enumerate(prediction.instance_labels):
        class_index = structure_index + 1
        is_annotated = labelled.is_annotated[probability_map.slice_indices, structure_index]
        valid_mask = is_annotated[:, None, None] & (labels != IGNORE_LABEL)
        component_mask = probability_map.resample_to_scan(instance_labels > 0) > 0
        predicted_mask = (predicted_classes == class_index) & component_mask & valid_mask
        true_mask = (labels == class_index) & valid_mask
        if predicted_mask.any() or true_mask.any():
            terms = SoftDiceTerms.from_probabilities(
                probabilities[:, class_index] * valid_mask, predicted_mask
            )
            error_count = np.count_nonzero(predicted_mask != true_mask)
            metrics[structure_index] = (
                1 - compute_dice(predicted_mask, true_mask),
                terms.soft_dice_error,
                error_count / (terms.expected_errors.sum() + 1),
            )
    return metrics
