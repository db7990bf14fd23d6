"""Fine-tuning a trained model on new cases, without its original training data."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.annotations import Annotation
from napari_deform.data.instances import is_unnamed
from napari_deform.data.structures import DEFAULT_LINE_NAME, DEFAULT_NAME, Structure
from napari_deform.model.model import Model
from napari_deform.model.settings import Settings
from napari_deform.model.training import train_new_model
from napari_deform.model.training_data import (
    TrainingStacks,
    check_consistent_calibration,
    group_by_structure,
    resolve_label_mode,
)
from napari_deform.networks.unet.calibration import recalibrate_network
from napari_deform.networks.unet.network import NetworkClass, SegmentationNetwork
from napari_deform.networks.unet.stacks import LabelledStack
from napari_deform.snake.open_training import LineTrainingSet

logger = logging.getLogger(__name__)

FINE_TUNING_STEPS = 300
GENERIC_NAMES = {"1", "255", DEFAULT_NAME, DEFAULT_LINE_NAME}


def fine_tune_model(
    model: Model, annotations: Sequence[Annotation], settings: Settings, progress: Progress = NO_PROGRESS
) -> Model:
    """Return `model` with its U-Nets fine-tuned on `annotations`, as `settings` specifies.

    Structures that the model lacks are trained from scratch and added to it.
    """
    check_consistent_calibration(annotations)
    label_mode = settings.values or _infer_label_mode(model, annotations)
    annotations, _ = resolve_label_mode(annotations, label_mode)
    matched_annotations, unmatched_annotations = _match_structures(model, group_by_structure(annotations))
    segmenters: list[Any] = list(model.segmenters)
    matched_segmenters = [segmenter for segmenter in segmenters if segmenter.structure in matched_annotations]
    names_without_unet = [
        segmenter.structure.name
        for segmenter in matched_segmenters
        if not hasattr(segmenter, "network_class")
    ]
    if names_without_unet:
        raise DeformError(
            f"the model of {', '.join(names_without_unet)} has no U-Net to fine-tune; train a new one"
        )
    networks = list(dict.fromkeys(segmenter.network_class.network for segmenter in matched_segmenters))
    # In the progress, training the new structures counts as three fine-tuning runs.
    progress_step = 1 / (len(networks) + (3 if unmatched_annotations else 0))
    notes = []
    for index, network in enumerate(networks):
        stacks = _make_labelled_stacks(network, segmenters, matched_annotations, annotations)
        schedule = settings.make_schedule(FINE_TUNING_STEPS)
        logger.info("Fine-tuning the U-Net for %d steps on %d stacks", schedule.steps, len(stacks))
        subtask = progress.subrange(index * progress_step, (index + 1) * progress_step)
        tuned = network.fine_tune(stacks, schedule, progress=subtask.subrange(0, 0.9))
        tuned = replace(
            tuned, statistics=recalibrate_network(network, tuned, stacks, subtask.subrange(0.9, 1))
        )
        segmenters = [_replace_network(segmenter, network, tuned) for segmenter in segmenters]
        notes.append(f"It has now learned from {tuned.case_count} cases, of which {len(stacks)} are new.")
    tuned_model = Model(tuple(segmenters), tuple(notes))
    if not unmatched_annotations:
        return tuned_model
    subtask = progress.subrange(len(networks) * progress_step, 1)
    return tuned_model.merge(train_new_model(unmatched_annotations, settings, progress=subtask))


def _infer_label_mode(model: Model, annotations: Sequence[Annotation]) -> str | None:
    """Return "structures" if each unnamed label value is a structure of `model`, or else None."""
    model_values = {structure.value for structure in model.structures}
    label_values = {annotation.value for annotation in annotations if is_unnamed(annotation)}
    return "structures" if len(label_values) > 1 and label_values <= model_values else None


def _is_using_network(segmenter: Any, network: SegmentationNetwork) -> bool:
    return hasattr(segmenter, "network_class") and segmenter.network_class.network is network


def _replace_network(
    segmenter: Any, old_network: SegmentationNetwork, new_network: SegmentationNetwork
) -> Any:
    if not _is_using_network(segmenter, old_network):
        return segmenter
    return replace(segmenter, network_class=NetworkClass(new_network, segmenter.network_class.class_index))


def _match_structures(
    model: Model, annotations_by_structure: dict[Structure, list[Annotation]]
) -> tuple[dict[Structure, list[Annotation]], list[Annotation]]:
    """Return the annotations of the model's structures, matched by name or else by value, and the rest."""
    by_exact_name = {structure.name: structure for structure in model.structures}
    by_alias = {str(structure.value): structure for structure in model.structures}
    by_alias |= {structure.name.lower(): structure for structure in model.structures}
    if len(model.structures) == len(annotations_by_structure) == 1:
        (model_structure,) = model.structures
        (new_structure,) = annotations_by_structure
        if {model_structure.name, new_structure.name} & GENERIC_NAMES:
            by_alias[new_structure.name.lower()] = model_structure
    matched: dict[Structure, list[Annotation]] = {}
    unmatched = []
    for structure, annotations in annotations_by_structure.items():
        match = by_exact_name.get(structure.name) or by_alias.get(structure.name.lower())
        if match:
            matched.setdefault(match, []).extend(annotations)
        else:
            unmatched += annotations
    return matched, unmatched


def _make_labelled_stacks(
    network: SegmentationNetwork,
    segmenters: Sequence[Any],
    matched_annotations: dict[Structure, list[Annotation]],
    all_annotations: Sequence[Annotation],
) -> list[LabelledStack]:
    """Return training stacks whose labels are the class indices of `network`."""
    class_annotations: list[Sequence[Annotation]] = [[] for _ in range(network.plan.structure_count)]
    for segmenter in segmenters:
        structure = segmenter.structure
        if not _is_using_network(segmenter, network) or structure not in matched_annotations:
            continue
        annotations: Sequence[Annotation] = matched_annotations[structure]
        if sum(other.structure == structure for other in segmenters) > 1:
            raise DeformError(f"{structure.name} was merged after training, so it needs a new model")
        if any(bool(annotation.lines) != segmenter.is_open for annotation in annotations):
            expected_kind = "open lines" if segmenter.is_open else "closed"
            raise DeformError(f"{structure.name} must be {expected_kind}, as in the model")
        if segmenter.is_open:
            training_set = LineTrainingSet.from_annotations(structure, annotations, segmenter.prior.mean)
            annotations = training_set.annotations
        class_annotations[segmenter.network_class.class_index - 1] = annotations
    stacks = TrainingStacks.from_annotations(class_annotations, all_annotations, network.plan.channel_count)
    return stacks.labelled_stacks
