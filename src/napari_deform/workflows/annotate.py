"""Segmenting scans from a few marks, with no model, from their files to an output directory."""

import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.data.background import is_background_name
from napari_deform.io.datasets.cases import Case
from napari_deform.io.datasets.discovery import find_cases
from napari_deform.io.files import check_not_input
from napari_deform.io.labels import parse_structure_name
from napari_deform.io.outputs.report import Row
from napari_deform.model.annotating import annotate_scan, assign_values
from napari_deform.model.inputs import read_start
from napari_deform.model.settings import Settings
from napari_deform.workflows.batch import BatchJob, CaseResult, run_batch
from napari_deform.workflows.diagnostics import Diagnostics
from napari_deform.workflows.executors import Workers
from napari_deform.workflows.segment import write_case_result
from napari_deform.workflows.structure_sets import check_format


def annotate_directory(
    images: Path,
    prompts: Path,
    output_directory: Path,
    *,
    settings: Settings,
    background: int | None = None,
    format: str | None = None,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    workers: Workers,
    diagnostics: Diagnostics,
    progress: Progress = NO_PROGRESS,
) -> list[Row]:
    """Complete the marks in `prompts` on their `images`, into `output_directory`, and return the rows.

    `settings` gives the kinds of shape, `background` is the label value of background strokes, and `format`
    adds a structure set. `workers` run the cases, and `diagnostics` hears of unused files.
    """
    check_not_input([images, prompts], [output_directory / "report.csv"])
    check_format(format)
    cases, unused_paths = find_cases(images, prompts, read_options)
    prompted_cases = [case for case in cases if case.label_paths]
    if not prompted_cases:
        raise DeformError(f"no file in {prompts} has the name of an image in {images}")
    unused_paths = [*(case.image_path for case in cases if not case.label_paths), *unused_paths]
    for path in unused_paths if images.is_dir() else []:
        diagnostics.on_unused(f"Not used, as it has no partner: {path}")
    # A structure has the same label value in every case, whichever others the case has.
    names = {parse_structure_name(path, case.name) for case in prompted_cases for path in case.label_paths}
    values = assign_values(sorted(name for name in names if name and not is_background_name(name)))
    run = partial(_annotate_case, settings, background, format, values)
    return run_batch(
        BatchJob(run, list(values) or [""], ""), prompted_cases, output_directory, workers, progress
    )


def _annotate_case(
    settings: Settings,
    background: int | None,
    format: str | None,
    values: Mapping[str, int],
    case: Case,
    directory: Path,
) -> CaseResult:
    scan = case.read_image()
    start = read_start(case.label_paths, scan)
    start_time = time.perf_counter()
    result = annotate_scan(scan, start, settings, background, values)
    names = list(dict.fromkeys([*values, *(structure.name for structure in result.structures)]))
    return write_case_result(directory, case, result, start_time, {name: name for name in names}, format)
