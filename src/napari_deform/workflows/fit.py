"""Fitting m-reps to masks, from their files to an output directory."""

import time
from functools import partial
from pathlib import Path

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.data.fits import Fit
from napari_deform.data.labels import LabelMap, split_labels
from napari_deform.data.structures import Structure, assign_label_values
from napari_deform.geometry.scan import Scan
from napari_deform.io.datasets.cases import Case
from napari_deform.io.datasets.mask_discovery import find_masks
from napari_deform.io.files import MARKUP_SUFFIXES, get_case_name, get_suffix
from napari_deform.io.formats.landmarks import read_landmarks
from napari_deform.io.labels import read_case_labels, read_label_file
from napari_deform.io.outputs.report import Row
from napari_deform.model.measurements import label_columns_with_units
from napari_deform.model.result import Segmentation
from napari_deform.mrep.from_annotations import fit_annotation
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.mrep.result import MaskFit
from napari_deform.workflows.batch import BatchJob, CaseResult, make_failure_row, run_batch
from napari_deform.workflows.diagnostics import Diagnostics
from napari_deform.workflows.executors import Workers
from napari_deform.workflows.result_files import make_result_stems, write_result, write_thumbnail


def fit_directory(
    labels: Path,
    output_directory: Path,
    *,
    structures: LabelMap | None = None,
    landmarks: Path | None = None,
    legal: bool = True,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    workers: Workers,
    diagnostics: Diagnostics,
    progress: Progress = NO_PROGRESS,
) -> list[Row]:
    """Fit m-reps to every mask in `labels`, write them to `output_directory`, and return the report rows.

    `structures` picks, merges and names label values. `landmarks` is a file or a directory of them, and with
    `legal` off the m-reps may fold. The masks are read with `read_options`. `workers` run the cases, and
    `diagnostics` hears of unused files.
    """
    cases, unused_paths = find_masks(labels, landmarks, read_options)
    for path in unused_paths if labels.is_dir() else []:
        diagnostics.on_unused(f"Not used, as it has no partner: {path}")
    job = BatchJob(
        partial(fit_case, structures, legal), list(structures or [""]), f"fit {structures} {legal}"
    )
    return run_batch(job, cases, output_directory, workers, progress)


def fit_case(label_map: LabelMap | None, legal: bool, case: Case, directory: Path) -> CaseResult:
    """Fit an m-rep to each structure of `case` that `label_map` picks, and write them into `directory`.

    The label paths of the case include its landmark files. With `legal` off, the m-reps may fold.
    """
    landmark_paths = [path for path in case.label_paths if get_suffix(path) in (".csv", *MARKUP_SUFFIXES)]
    label_paths = [path for path in case.label_paths if path not in landmark_paths]
    if label_paths:  # such as outlines, which need their image
        scan = case.read_image()
        labels = read_case_labels(label_paths, scan)
    else:
        labels, scan = read_label_file(case.image_path, options=case.read_options)
    if not scan.is_volume:
        raise DeformError("an m-rep needs a 3D mask, and this is a 2D image or a time series")
    start_time = time.perf_counter()
    annotations = split_labels(scan, labels, label_map)
    stems = make_result_stems(case.name, list(label_map or [annotation.name for annotation in annotations]))
    mask_fits: dict[str, MaskFit] = {}
    rows: list[Row] = []
    for annotation in annotations:
        stem = stems[annotation.name].lower()
        paths = [path for path in landmark_paths if len(stems) == 1 or get_case_name(path).lower() == stem]
        try:
            landmarks = [landmark for path in paths for landmark in read_landmarks(path, scan)]
            mask_fits[annotation.name] = fit_annotation(annotation, landmarks, legal)
        except DeformError as error:
            rows.append(make_failure_row(case, annotation.name, error))
    values = assign_label_values({annotation.name: annotation.value for annotation in annotations})
    fits = [
        Fit.from_drawn_shape(Structure(name, values[name]), MedialShape(mask_fit.mrep))
        for name, mask_fit in mask_fits.items()
    ]
    result = Segmentation(scan, fits)
    _ = result.mask  # rasterizing counts towards the reported time
    seconds = time.perf_counter() - start_time

    if fits:
        write_result(directory, case, result, stems)
        write_thumbnail(directory, case, result)
    for mask_fit, fit in zip(mask_fits.values(), result.parts, strict=True):
        rows.append(_make_report_row(case, scan, mask_fit, fit, seconds))
    return CaseResult(rows)


def _make_report_row(case: Case, scan: Scan, mask_fit: MaskFit, fit: Fit, seconds: float) -> Row:
    row: Row = {
        "case": case.name,
        "structure": fit.structure.name,
        "status": "flagged" if mask_fit.doubt else "ok",
        "seconds": seconds,
        "message": "; ".join(filter(None, (mask_fit.doubt, *mask_fit.notes))),
        "dice": mask_fit.dice,
        "legal": mask_fit.mrep.is_legal,
        "value": fit.structure.value,
    }
    measurements = {"mean_distance_mm": float(mask_fit.distances.mean())} | fit.measurements()
    return row | label_columns_with_units(measurements, scan) | mask_fit.terms
