"""Shape statistics from labels alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path

from napari_deform.core.errors import prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress, map_in_threads
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.core.threads import limit_blas_threads
from napari_deform.data.annotations import Annotation
from napari_deform.data.labels import LabelMap, split_training_labels
from napari_deform.deformation.segmenter import TrainingShape
from napari_deform.geometry.scan import Array, Scan, as_scan
from napari_deform.io.datasets.shapes import read_shapes
from napari_deform.io.labels import read_label_file
from napari_deform.model.inputs import File
from napari_deform.shape_analysis.correspondence import SIDES_LABELLED, fit_corresponding_shapes
from napari_deform.shape_analysis.population import Population
from napari_deform.shape_analysis.shape_study import ShapeStudy, check_table
from napari_deform.shape_analysis.variables import CaseTable
from napari_deform.workflows.diagnostics import Diagnostics
from napari_deform.workflows.executors import Workers

type ShapeLabels = File | Mapping[str, File | Scan | Array]


@dataclass(frozen=True)
class ShapeStudyOptions:
    """The parameters of `napari_deform.shape_study` that choose the shapes and the test."""

    groups: File | Mapping[str, object] | None = None
    variable: str | None = None
    covariates: Sequence[str] = ()
    size: bool = True
    sides: str = SIDES_LABELLED
    structures: LabelMap | None = None
    seed: int = 0
    read_options: ReadOptions = DEFAULT_READ_OPTIONS

    @cached_property
    def table(self) -> CaseTable | None:
        if isinstance(self.groups, Mapping):
            return CaseTable.from_mapping(self.groups)
        return None if self.groups is None else CaseTable.read(Path(self.groups))


def load_shape_labels(
    labels: ShapeLabels,
    options: ShapeStudyOptions,
    diagnostics: Diagnostics,
    progress: Progress = NO_PROGRESS,
) -> list[Annotation]:
    """Return the annotations in `labels`, which is a directory or a dict from case names to masks.

    `options` picks the structures, and `diagnostics` hears of unreadable cases.
    """
    if not isinstance(labels, Mapping):
        table_paths = [Path(options.groups)] if isinstance(options.groups, str | PathLike) else []
        loaded = read_shapes(Path(labels), options.structures, table_paths, options.read_options, progress)
        diagnostics.on_failures(loaded.failures)
        return loaded.annotations
    annotations = []
    for name, label in labels.items():
        with prefix_errors(name):
            mask = (
                read_label_file(Path(label))[1]
                if isinstance(label, str | PathLike)
                else as_scan(label).load()
            )
            annotations += split_training_labels(replace(mask, name=name), mask, options.structures)
    return annotations


@limit_blas_threads()
def fit_shapes(
    annotations: Sequence[Annotation],
    options: ShapeStudyOptions,
    workers: Workers | None = None,
    progress: Progress = NO_PROGRESS,
) -> dict[str, list[TrainingShape]]:
    """Return corresponding shapes for each structure in `annotations`, with the sides of `options`.

    With no `workers`, it uses threads.
    """
    check_table(annotations, options.table, options.variable, options.covariates)
    return fit_corresponding_shapes(
        annotations, options.sides, workers.map_ordered if workers else map_in_threads, progress
    )


@limit_blas_threads()
def analyze_shapes(structure: str, shapes: Sequence[TrainingShape], options: ShapeStudyOptions) -> ShapeStudy:
    """Return the modes of the `shapes` of `structure`, with a test if `options` has a table."""
    population = Population(shapes, options.size)
    return ShapeStudy.from_population(
        structure, population, options.table, options.variable, options.covariates, options.seed
    )
