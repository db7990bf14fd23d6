"""Comparing energies by cross-validation on perturbed copies of the true shapes."""

from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.threads import limit_blas_threads
from napari_deform.evaluation import energy_evaluation
from napari_deform.evaluation.energy_evaluation import Design, EnergyEvaluation, prepare_evaluations
from napari_deform.io.tables import read_groups
from napari_deform.model.inputs import File
from napari_deform.model.settings import Settings
from napari_deform.workflows.datasets import Dataset
from napari_deform.workflows.diagnostics import Diagnostics
from napari_deform.workflows.executors import Workers


@limit_blas_threads()
def prepare_evaluation(
    dataset: Dataset,
    design: Design,
    settings: Settings,
    patients: File | Mapping[str, str] | None,
    diagnostics: Diagnostics,
    progress: Progress = NO_PROGRESS,
) -> dict[str, EnergyEvaluation]:
    """Return an unscored evaluation of each structure in `dataset`, with the perturbations of `design`.

    `settings` are those of each fold's model, and `diagnostics` hears of unreadable cases. `patients` gives
    each case name's patient, as a dict or a CSV file. By default, that is the `group` column of the dataset's
    table.
    """
    patient_ids = read_groups(Path(patients)) if isinstance(patients, str | PathLike) else patients
    loaded = dataset.load(diagnostics, progress.subrange(0, 0.2))
    return prepare_evaluations(
        loaded.annotations, design, settings, patient_ids or loaded.groups, progress.subrange(0.2, 1)
    )


@limit_blas_threads()
def run_evaluation(
    evaluation: EnergyEvaluation, workers: Workers, progress: Progress = NO_PROGRESS
) -> EnergyEvaluation:
    """Score every energy on every case of `evaluation`, in place. `workers` take one fold each."""
    if not workers.scheduler and workers.count == 1:
        return evaluation.run(progress)
    fold_count = energy_evaluation.FOLD_COUNT
    folds = [
        [case for case in evaluation.case_indices if evaluation.patient_ids[case] % fold_count == fold]
        for fold in range(fold_count)
    ]
    for fold_results in workers.map_ordered(
        partial(_score_fold, evaluation), list(filter(None, folds)), progress, is_slow=True
    ):
        for target, source in zip(evaluation.result_caches, fold_results, strict=True):
            target.update(source)
    return evaluation


def _score_fold(evaluation: EnergyEvaluation, cases: list[int]) -> tuple[dict[Any, Any], ...]:
    evaluation = evaluation.copy_without_results()  # on a cluster, threads share the object that was sent
    for case in cases:
        for config in evaluation.energy_configs:
            evaluation.compute_excess_energies(config, case)
    return evaluation.result_caches
