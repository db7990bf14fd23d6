"""Ranking training labels by their agreement with cross-validated predictions."""

from collections.abc import Sequence

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.annotations import Annotation
from napari_deform.data.starts import Start
from napari_deform.geometry.masks import compute_dice
from napari_deform.geometry.scan import Array, Scan, get_plane_index
from napari_deform.model.inference import segment_scan
from napari_deform.model.model import Model
from napari_deform.model.settings import Settings
from napari_deform.model.training import Trainer

FOLD_COUNT = 4
MIN_CASES = 3


def audit_labels(
    annotations: Sequence[Annotation], settings: Settings, progress: Progress = NO_PROGRESS
) -> dict[str, float]:
    """Return, by scan name, the lowest Dice of the scan's `annotations` with a model trained without it.

    The models are trained with `settings`.
    """
    trainer = Trainer.from_annotations(annotations, settings, progress=progress.subrange(0, 0.05))
    structure_scans = [
        [annotation.scan for annotation in training_set.annotations] for training_set in trainer.training_sets
    ]
    if min(len(set(scans)) for scans in structure_scans) < MIN_CASES:
        raise DeformError(
            f"finding doubtful labels needs at least {MIN_CASES} labelled cases of each structure"
        )
    all_scans = list(dict.fromkeys(scan for scans in structure_scans for scan in scans))
    fold_count = min(FOLD_COUNT, len(all_scans))
    dice_by_name = {}
    for fold in range(fold_count):
        held_out_scans = all_scans[fold::fold_count]
        subtask = progress.subrange(0.05 + 0.95 * fold / fold_count, 0.05 + 0.95 * (fold + 1) / fold_count)
        model = trainer.exclude(held_out_scans, ()).run(calibrate=False, progress=subtask)
        for scan in held_out_scans:
            dice_by_name[scan.name] = _compute_min_dice(model, scan, trainer)
    return dice_by_name


def _compute_min_dice(model: Model, scan: Scan, trainer: Trainer) -> float:
    """Segment `scan`, and return the lowest Dice over its annotations in `trainer`."""
    named_annotations = [
        (training_set.structure.name, annotation)
        for training_set in trainer.training_sets
        for annotation in training_set.annotations
        if annotation.scan is scan
    ]
    drawings = [drawing for _, annotation in named_annotations for drawing in annotation.as_drawings()]
    # A classic energy cannot detect a structure, so it starts from the labels.
    is_classic = trainer.settings.energy not in ("learned", "quantile")
    result = segment_scan(model.segmenters, scan, Start(drawings) if is_classic else Start())
    return min(
        _compute_annotated_dice(result[name].mask > 0, annotation) for name, annotation in named_annotations
    )


def _compute_annotated_dice(predicted_mask: Array, annotation: Annotation) -> float:
    """Return the Dice with a solid annotation, or else the lowest Dice over the annotated planes."""
    true_mask = annotation.to_full_mask()
    if annotation.is_solid and not annotation.scan.has_time_axis:
        return compute_dice(predicted_mask, true_mask)
    plane_indices = (get_plane_index(plane) for plane in annotation.planes)
    return min(compute_dice(predicted_mask[index], true_mask[index]) for index in plane_indices)
