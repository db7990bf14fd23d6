"""Self-training: the U-Net predicts pseudo-labels for unlabelled scans, and trains on the confident ones.

A pseudo-label is a mean over test-time augmentations, with its connected components filtered. It is therefore
better than the network's prediction for one augmented patch, and provides a training signal.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from napari_deform.core.progress import NO_PROGRESS, Progress, map_in_threads
from napari_deform.core.subsampling import subsample_evenly
from napari_deform.geometry.scan import Array
from napari_deform.networks.schedule import Schedule
from napari_deform.networks.unet.inference import predict_stack_instances
from napari_deform.networks.unet.network import ProbabilityMap, SegmentationNetwork
from napari_deform.networks.unet.stacks import IGNORE_LABEL, LabelledStack, Stack
from napari_deform.networks.unet.uncertainty import SoftDiceTerms

ROUND_COUNT = 3
ROUND_STEP_FRACTION = 0.75  # of the supervised training's steps
SELF_TRAINING_LR_SCALE = 0.4
MIN_PIXEL_PROBABILITY = 0.7  # pixels whose most probable class is below this are ignored
MAX_UNCERTAINTY_RATIO = 3  # relative to the soft Dice error on the reference scans
SIZE_TOLERANCE = 2.5  # the factor by which a structure may lie outside the sizes on the reference scans
MAX_REFERENCE_STACKS = 6  # labelled scans, which give the reference sizes and soft Dice error


def self_train(
    network: SegmentationNetwork,
    labelled_stacks: Sequence[LabelledStack],
    unlabelled_stacks: Sequence[Stack],
    schedule: Schedule,
    progress: Progress = NO_PROGRESS,
) -> tuple[SegmentationNetwork, int]:
    """Return `network` trained further on `labelled_stacks` and on pseudo-labels of `unlabelled_stacks`.

    Also return the number of pseudo-labels in the last round. `schedule` is that of the supervised training.
    """
    nonempty_stacks = [labelled.stack for labelled in labelled_stacks if labelled.foreground.any()]
    reference_stacks = list(subsample_evenly(nonempty_stacks, MAX_REFERENCE_STACKS))
    pseudo_label_count = 0
    for round_index in range(ROUND_COUNT):
        progress_start = round_index / ROUND_COUNT
        progress_stop = (round_index + 1) / ROUND_COUNT
        predictions = map_in_threads(
            partial(_predict_pseudo_label, network),
            [*reference_stacks, *unlabelled_stacks],
            progress=progress.subrange(progress_start, progress_start),
        )
        references = predictions[: len(reference_stacks)]
        candidates = predictions[len(reference_stacks) :]
        pseudo_labelled = _filter_pseudo_labels(candidates, references)
        if not pseudo_labelled:
            break
        # Oversample the true labels, so that they stay about half of the training set.
        repeat_count = max(1, round(len(pseudo_labelled) / len(labelled_stacks)))
        network = network.resume_training(
            [*labelled_stacks] * repeat_count + pseudo_labelled,
            schedule.scale_steps(ROUND_STEP_FRACTION, seed_offset=10 + round_index),
            SELF_TRAINING_LR_SCALE,
            progress=progress.subrange(progress_start, progress_stop),
        )
        pseudo_label_count = len(pseudo_labelled)
    return network, pseudo_label_count


@dataclass(frozen=True)
class _PseudoLabel:
    labelled_stack: LabelledStack
    soft_dice_errors: Array  # one per structure; NaN if it was not detected
    sizes: Array


def _predict_pseudo_label(network: SegmentationNetwork, stack: Stack) -> _PseudoLabel | None:
    """Return `stack` cropped to the detected structures and labelled with them, or None if there are none."""
    prediction = predict_stack_instances(network, stack)
    if prediction is None:
        return None
    probability_map = prediction.probability_map
    box = probability_map.strided_stack_box
    probabilities = probability_map.resample_to_scan(probability_map.class_probabilities)
    predicted_classes = probabilities.argmax(1).astype(np.uint8)
    is_uncertain = probabilities.max(1) < MIN_PIXEL_PROBABILITY
    labels = np.where(is_uncertain, IGNORE_LABEL, predicted_classes).astype(np.uint8)
    spacing = stack.spacing * [axis_slice.step or 1 for axis_slice in box]
    soft_dice_errors = []
    sizes = []
    for class_index, instance_labels in enumerate(prediction.instance_labels, 1):
        class_mask = predicted_classes == class_index
        component_mask = probability_map.resample_to_scan(instance_labels > 0) > 0
        mask = class_mask & component_mask
        labels[class_mask & ~component_mask] = 0
        if mask.any():
            terms = SoftDiceTerms.from_probabilities(probabilities[:, class_index], mask)
            soft_dice_errors.append(terms.soft_dice_error)
        else:
            soft_dice_errors.append(np.nan)
        sizes.append(mask.sum() * spacing.prod())
    instances = {
        class_index: _resample_instances(probability_map, prediction.instance_labels[class_index - 1])
        for class_index in network.plan.flow_classes
    }
    cropped_stack = replace(stack, values=stack.values[box], spacing=spacing)
    is_annotated = np.ones((len(labels), network.plan.structure_count), bool)
    labelled_stack = LabelledStack(cropped_stack, labels, is_annotated, instances=instances)
    return _PseudoLabel(labelled_stack, np.array(soft_dice_errors), np.array(sizes))


def _resample_instances(probability_map: ProbabilityMap, instance_labels: Array) -> Array:
    """Return `instance_labels`, which are on the grid of `probability_map`, at its `strided_stack_box`."""
    indices = np.indices(instance_labels.shape[1:])
    rows, columns = probability_map.resample_to_scan(indices).round().astype(int)
    return instance_labels[:, rows, columns]


def _filter_pseudo_labels(
    candidates: Sequence[_PseudoLabel | None], references: Sequence[_PseudoLabel | None]
) -> list[LabelledStack]:
    """Return the `candidates` that contain every structure, with a normal size and low uncertainty.

    The thresholds come from `references`, which are predictions on labelled scans.
    """
    complete_references = [reference for reference in references if reference and reference.sizes.all()]
    if not complete_references:
        return []
    median_errors = np.median([reference.soft_dice_errors for reference in complete_references], 0)
    reference_sizes = np.array([reference.sizes for reference in complete_references])
    min_sizes = reference_sizes.min(0) / SIZE_TOLERANCE
    max_sizes = reference_sizes.max(0) * SIZE_TOLERANCE
    return [
        candidate.labelled_stack
        for candidate in candidates
        if candidate
        and (candidate.soft_dice_errors < MAX_UNCERTAINTY_RATIO * median_errors).all()
        and ((min_sizes < candidate.sizes) & (candidate.sizes < max_sizes)).all()
    ]
