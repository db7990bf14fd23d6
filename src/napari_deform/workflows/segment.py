"""Segmenting scans with a trained model, from their files to an output directory."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.data.case import StructureId
from napari_deform.data.fits import compute_mean_confidence
from napari_deform.io.datasets.cases import Case
from napari_deform.io.datasets.discovery import find_cases
from napari_deform.io.files import check_not_input
from napari_deform.io.outputs.directory import hash_files
from napari_deform.io.outputs.report import Row, format_plane_cells
from napari_deform.model.case_conversion import to_case_state
from napari_deform.model.inference import segment_scan
from napari_deform.model.inputs import as_corrections, read_start
from napari_deform.model.measurements import build_measurement_rows, compute_totals
from napari_deform.model.model import Model
from napari_deform.model.result import Segmentation
from napari_deform.model.serialization.case_file import GridSchema, StoredCase, write_case
from napari_deform.model.serialization.model_file import read_model
from napari_deform.networks.schedule import DEVICE_VARIABLE
from napari_deform.workflows import result_files
from napari_deform.workflows.batch import BatchJob, CaseResult, run_batch
from napari_deform.workflows.diagnostics import Diagnostics
from napari_deform.workflows.executors import Workers
from napari_deform.workflows.structure_sets import check_format, write_structures


def segment_directory(
    model_path: Path,
    images: Path,
    output_directory: Path,
    *,
    starts: Path | None = None,
    corrections: Path | None = None,
    format: str | None = None,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    workers: Workers,
    diagnostics: Diagnostics,
    progress: Progress = NO_PROGRESS,
) -> list[Row]:
    """Segment every case in `images` with the model at `model_path`, and return their report rows.

    Results go to `output_directory`, where unchanged ones are reused. `starts` and `corrections` hold files
    with their images' names, and `format` adds a structure set. `workers` run the cases, and `diagnostics`
    hears of unused files.
    """
    check_not_input([images], [output_directory / "report.csv"])
    if not workers.scheduler:  # a cluster has other devices
        check_device_variable()
    job = make_segment_job(Model(read_model(model_path)), hash_files([model_path]), format)
    cases, unused_paths = find_cases(images, starts, read_options)
    if corrections:
        cases, unused_paths = _add_corrections(images, corrections, cases, unused_paths)
    for path in unused_paths if images.is_dir() else []:
        diagnostics.on_unused(f"Not used, as its name is that of a label, and it is no image's start: {path}")
    return run_batch(job, cases, output_directory, workers, progress)


def check_device_variable() -> None:
    """Raise `DeformError` if `DEVICE_VARIABLE` names an unusable device, on which every case would fail."""
    if name := os.environ.get(DEVICE_VARIABLE):
        from napari_deform.networks.devices import select_device  # PyTorch is slow to import

        with prefix_errors(DEVICE_VARIABLE):
            select_device(name)


def make_segment_job(
    model: Model,
    cache_key: str = "",
    format: str | None = None,
    structure_ids: Mapping[str, StructureId] | None = None,
) -> BatchJob:
    """Return the batch job for `model`, which also writes structure sets if there is a `format`.

    Results with the same non-empty `cache_key` are reused. `structure_ids` gives the id of each structure
    name in the case documents; by default it is the name.
    """
    check_format(format)
    names = [structure.name for structure in model.structures]
    ids = {name: structure_ids[name] if structure_ids else name for name in names}
    run = partial(_segment_case, model, format, ids)
    return BatchJob(run, names, cache_key and cache_key + (format or ""))


def _add_corrections(
    images: Path, corrections: Path, cases: Sequence[Case], unused_paths: Sequence[Path]
) -> tuple[list[Case], list[Path]]:
    """Return `cases` with their correction files, and the paths that are neither starts nor corrections."""
    corrected_cases, unpaired_paths = find_cases(images, corrections, cases[0].read_options)
    for path in unpaired_paths:
        if path not in unused_paths and images.is_dir():
            raise DeformError(f"{path}: no image has this correction's name")
    pairs = zip(cases, corrected_cases, strict=True)
    cases = [replace(case, correction_paths=corrected.label_paths) for case, corrected in pairs]
    return cases, [path for path in unused_paths if path in unpaired_paths]


def _segment_case(
    model: Model, format: str | None, structure_ids: Mapping[str, StructureId], case: Case, directory: Path
) -> CaseResult:
    scan = case.read_image(may_be_lazy=bool(case.label_paths))
    start = read_start(case.label_paths, scan) + as_corrections(read_start(case.correction_paths, scan), scan)
    start_time = time.perf_counter()
    result = segment_scan(model.segmenters, scan, start)
    case_result = write_case_result(directory, case, result, start_time, structure_ids, format)
    rows = {row["structure"]: row for row in case_result.rows}
    failure: Row = {"case": case.name, "status": "failed", "message": "there is no start for this structure"}
    all_rows = [
        rows.get(structure.name, failure | {"structure": structure.name, "value": structure.value})
        for structure in model.structures
    ]
    return replace(case_result, rows=all_rows)


def write_case_result(
    directory: Path,
    case: Case,
    result: Segmentation,
    start_time: float,
    structure_ids: Mapping[str, StructureId],
    format: str | None,
) -> CaseResult:
    """Write the `result` of `case` into `directory`, and return its rows of the report and the measurements.

    Its computation began at `start_time`. `structure_ids` has the id of each structure name of the whole run,
    and `format` adds a structure set.
    """
    _ = result.mask  # rasterizing counts towards the reported time
    seconds = time.perf_counter() - start_time
    stems = result_files.make_result_stems(case.name, list(structure_ids))
    result_files.write_result(directory, case, result, stems)
    result_files.write_thumbnail(directory, case, result)
    structures = {structure_ids[structure.name]: structure for structure in result.structures}
    stored = StoredCase(to_case_state(result, structure_ids), structures, GridSchema.from_scan(result.scan))
    write_case(result_files.get_document_path(directory, case.name), stored)
    if format:
        write_structures(directory, case.name, result, format, automatic=not case.label_paths)
    rows = []
    for structure in result.structures:
        result_files.write_uncertainty(directory, stems[structure.name], result[structure.name].parts)
        row: Row = {
            "case": case.name,
            "structure": structure.name,
            "seconds": seconds,
            "value": structure.value,
        }
        rows.append(row | _summarize_structure(result, structure.name))
    return CaseResult(rows, build_measurement_rows(result))


def _summarize_structure(result: Segmentation, name: str) -> Row:
    fits = result[name].parts
    assessment = result.assessments[name]
    row: Row = {
        "status": assessment.status,
        "message": assessment.message,
        "expected_dice": "" if assessment.expected_dice is None else assessment.expected_dice,
        "confidence": compute_mean_confidence(fits),
        "converged": all(fit.converged for fit in fits),
        "instances": len({fit.instance for fit in fits}),
    }
    if fits and fits[0].stage:
        row["stage"] = fits[0].stage
    if result.scan.dims == 2:
        row["orientation"] = result.orientation or "as in training"
    return row | compute_totals(fits, result.scan) | format_plane_cells(assessment.worst_plane, result.scan)
