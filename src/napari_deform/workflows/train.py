"""Training a new model, or fine-tuning an existing one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.threads import limit_blas_threads
from napari_deform.data.annotations import Annotation
from napari_deform.evaluation.energy_datasets import EnergyConfig
from napari_deform.geometry.scan import Scan
from napari_deform.io.datasets.cases import Case
from napari_deform.model.fine_tuning import fine_tune_model
from napari_deform.model.inputs import File, Image
from napari_deform.model.model import Model
from napari_deform.model.settings import Settings
from napari_deform.model.training import train_new_model
from napari_deform.model.training_data import group_by_structure, resolve_label_mode
from napari_deform.workflows.datasets import Dataset, find_unlabelled, load_unlabelled
from napari_deform.workflows.diagnostics import Diagnostics
from napari_deform.workflows.executors import Workers


def train_on_dataset(
    dataset: Dataset,
    settings: Settings,
    *,
    base: Model | None = None,
    unlabelled: File | Iterable[Image] = (),
    workers: Workers,
    diagnostics: Diagnostics,
    progress: Progress = NO_PROGRESS,
) -> tuple[Model, int]:
    """Return a model trained on `dataset` with `settings`, and the number of labelled cases.

    `base` is a model to fine-tune, and `unlabelled` has images for self-training. Training runs on the
    cluster of `workers`, if there is one, and `diagnostics` hears of unreadable cases.
    """
    unlabelled_items = find_unlabelled(unlabelled, dataset.read_options)
    if base and unlabelled_items:
        raise DeformError(
            "fine-tuning a model cannot use unlabelled scans; leave out the model or `unlabelled`"
        )
    unlabelled_paths = {item.resolve_image() for item in unlabelled_items if isinstance(item, Case)}
    loaded = dataset.load(diagnostics, progress.subrange(0, 0.02), used_paths=unlabelled_paths)
    scans = load_unlabelled(unlabelled_items, loaded.image_paths, diagnostics, progress.subrange(0.02, 0.04))
    model = workers.run(
        train_model, loaded.annotations, settings, base, scans, progress=progress.subrange(0.04, 1)
    )
    return model, len({annotation.scan for annotation in loaded.annotations})


@limit_blas_threads()
def train_model(
    annotations: Sequence[Annotation],
    settings: Settings,
    base: Model | None = None,
    unlabelled: Sequence[Scan] = (),
    energies: Mapping[str, EnergyConfig] | None = None,
    progress: Progress = NO_PROGRESS,
) -> Model:
    """Return a model of every structure in `annotations`.

    Parameters
    ----------
    base : Model, optional
        A model to fine-tune. `unlabelled` and `energies` are then not used.
    energies : dict, optional
        The energy for some structure names, in place of that in `settings`.
    """
    if base:
        return fine_tune_model(base, annotations, settings, progress)
    if not energies:
        return train_new_model(annotations, settings, unlabelled, progress)
    names = [
        structure.name
        for structure in group_by_structure(resolve_label_mode(annotations, settings.values)[0])
    ]
    distinct_energies = list(dict.fromkeys(energies.get(name) for name in names))
    models = {}
    for index, energy in enumerate(distinct_energies):
        subtask = progress.subrange(index / len(distinct_energies), (index + 1) / len(distinct_energies))
        models[energy] = train_new_model(
            annotations, with_energy(settings, energy) if energy else settings, unlabelled, subtask
        )
    segmenters = tuple(models[energies.get(name)][name].segmenters[0] for name in names)
    return replace(models.get(None, models[distinct_energies[0]]), segmenters=segmenters)


def with_energy(settings: Settings, energy: EnergyConfig) -> Settings:
    """Return `settings` for `energy`. All but the learned energy imply the kind of shape."""
    kind = settings.kind if energy.energy == "learned" else None
    return replace(settings, energy=energy.energy, scale=energy.scale or settings.scale, kind=kind)
