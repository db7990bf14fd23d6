"""Training in stages, so that nobody waits: a quick model first, and better ones while the user works."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.subsampling import subsample_evenly
from napari_deform.data.annotations import EMPTY_MASK, IGNORE, Annotation
from napari_deform.evaluation.energy_datasets import EnergyConfig
from napari_deform.io.datasets.cases import Case
from napari_deform.io.datasets.unlabelled import read_unlabelled
from napari_deform.model.model import Model
from napari_deform.model.settings import Settings
from napari_deform.workflows.train import train_model

# The stage names are stored in model files and reports.
FIRST = "first"
SECOND = "second"
UPDATED = "updated"
# The effort of each stage and its maximum number of scans, so that neither takes longer for a large dataset.
EARLY_STAGES = {FIRST: (0.06, 8), SECOND: (0.2, 40)}
UPDATE_EFFORT = 0.25
UPDATE_SCAN_COUNT = 4
MIN_EFFORT_RATIO = 3  # of the final model to a stage, for that stage to be trained


def train_in_stages(
    annotations: Sequence[Annotation],
    settings: Settings,
    energies: Mapping[str, EnergyConfig],
    base: Model | None = None,
    current: Model | None = None,
    unlabelled: Sequence[Case] = (),
    progress: Progress = NO_PROGRESS,
) -> Model:
    """Return the final model of `annotations`, and report early models as previews.

    The final model does not depend on them. `settings`, `energies` and `base` are as for `train_model`, and
    `unlabelled` has cases for self-training. A `current` model is fine-tuned on the new cases in place of the
    early stages.
    """
    if settings.energy == "learned" and not energies:
        updated = (
            _update_model(current, annotations, settings, progress.subrange(0, 0.05)) if current else None
        )
        if updated:
            progress.report(0.05, updated)
        for stage, (effort, max_scan_count) in EARLY_STAGES.items():
            if not (updated or base) and settings.effort > MIN_EFFORT_RATIO * effort:
                # Fitting m-reps to the labels would take longer than all the rest of a stage.
                stage_settings = replace(settings, effort=effort, kind=settings.kind or "snake")
                subset = _subsample_scans(annotations, max_scan_count)
                model = train_model(subset, stage_settings, progress=progress.subrange(0.01, effort))
                progress.report(effort, model.with_stage(stage))
    scans = [] if base else read_unlabelled(unlabelled, progress=progress.subrange(0.2, 0.2))
    return train_model(annotations, settings, base, scans, energies, progress.subrange(0.2, 1))


def _update_model(
    model: Model, annotations: Sequence[Annotation], settings: Settings, progress: Progress
) -> Model | None:
    """Return `model` briefly fine-tuned, or None if the labels have changed too much for that."""
    known_names = {IGNORE, EMPTY_MASK, *(structure.name for structure in model.structures)}
    if not {annotation.name for annotation in annotations} <= known_names:
        return None
    known_scans = {member.scan.name for segmenter in model.segmenters for member in segmenter.training_shapes}
    new = [annotation for annotation in annotations if annotation.scan.name not in known_scans]
    old = [annotation for annotation in annotations if annotation.scan.name in known_scans]
    subset = [*_subsample_scans(new, UPDATE_SCAN_COUNT), *_subsample_scans(old, UPDATE_SCAN_COUNT)]
    update_settings = replace(settings, effort=min(settings.effort, UPDATE_EFFORT))
    try:
        return train_model(subset, update_settings, model, progress=progress).with_stage(UPDATED)
    except DeformError:
        return None


def _subsample_scans(annotations: Sequence[Annotation], max_count: int) -> list[Annotation]:
    """Return the annotations of about `max_count` scans, including the last, that show every structure."""
    scans = list(dict.fromkeys(annotation.scan for annotation in annotations))
    selected = set(subsample_evenly(scans[::-1], max_count))
    names = {annotation.name for annotation in annotations if annotation.scan in selected}
    selected.update(
        {
            annotation.name: annotation.scan for annotation in annotations if annotation.name not in names
        }.values()
    )
    return [annotation for annotation in annotations if annotation.scan in selected]
