"""Running one job on every case, so that a bad case or an interrupted run loses no other result."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS
from napari_deform.io.datasets.cases import Case
from napari_deform.io.files import check_not_input, create_unique_directory
from napari_deform.io.outputs.directory import RESULT_DIRECTORIES, OutputDirectory, OutputManifest, hash_files
from napari_deform.io.outputs.report import Report, Row
from napari_deform.workflows.executors import Workers

logger = logging.getLogger(__name__)

# Publishing rewrites the whole report, so it is done at intervals that keep that to a fraction of the time.
MIN_PUBLISH_INTERVAL_SECONDS = 2
MAX_REPORT_TIME_FRACTION = 0.02


@dataclass(frozen=True)
class CaseResult:
    rows: list[Row]  # of the report: one for each structure
    details: Sequence[Row] = ()  # measurements of single instances, frames and slices


@dataclass(frozen=True)
class BatchJob:
    run: Callable[[Case, Path], CaseResult]  # writes the case's files into an empty directory
    structure_names: Sequence[str]  # for the report rows of a case that fails as a whole
    cache_key: str = ""  # all that the results depend on besides the case; if empty, nothing is reused


def run_batch(
    job: BatchJob,
    cases: Sequence[Case],
    output_directory: Path,
    workers: Workers,
    progress: Progress = NO_PROGRESS,
) -> list[Row]:
    """Run `job` on `cases` with `workers`, and return their report rows.

    The report in `output_directory` also keeps the rows of the other cases that it holds.
    """
    check_not_input(
        (path for case in cases for path in case.input_paths),
        (output_directory / name for name in (*Report.FILES, *RESULT_DIRECTORIES)),
    )
    cases = [case.resolve_paths() for case in cases]
    directory = OutputDirectory(output_directory.absolute())
    for case in cases:
        _check_writable(directory, case)
    logger.info("Processing %d cases into %s", len(cases), directory.path)
    report = Report(directory)
    rows: dict[int, list[Row]] = {}
    unpublished: dict[str, tuple[Path, OutputManifest]] = {}
    publish_time = time.monotonic()
    with directory.create_staging_directory() as staging_directory:
        run_case = partial(_run_case, job, directory.path, staging_directory)
        try:
            for index, outcome in workers.map_unordered(run_case, cases):
                case = cases[index]
                if isinstance(outcome, Exception):
                    outcome = _stage_failure(job, staging_directory, case, outcome)
                case_directory, manifest = outcome
                rows[index] = manifest.rows
                if case_directory:
                    unpublished[case.name] = case_directory, manifest
                logger.info("%s: %s", case.name, "finished" if case_directory else "unchanged, so reused")
                interval = max(MIN_PUBLISH_INTERVAL_SECONDS, report.write_seconds / MAX_REPORT_TIME_FRACTION)
                if time.monotonic() > publish_time + interval:
                    batch = unpublished
                    unpublished = {}  # so that a failed publication is not repeated below
                    report.publish(batch)
                    publish_time = time.monotonic()
                progress.report(len(rows) / len(cases))
        finally:
            report.publish(unpublished, with_overview=True)
    report.check_complete()
    return [row for index in sorted(rows) for row in rows[index]]


def make_failure_row(case: Case, structure: str, error: Exception) -> Row:
    """Return the report row of a `structure` in `case` that failed with `error`."""
    message = str(error) if isinstance(error, DeformError) else f"unexpected {error!r}"
    return {"case": case.name, "structure": structure, "status": "failed", "seconds": 0.0, "message": message}


def _stage_failure(
    job: BatchJob, staging_directory: Path, case: Case, error: Exception
) -> tuple[Path, OutputManifest]:
    """Return an empty case directory and a manifest of failures, which replace any earlier result."""
    logger.info("%s failed", case.name, exc_info=error)
    rows = [make_failure_row(case, name, error) for name in job.structure_names]
    return create_unique_directory(staging_directory), OutputManifest(source=str(case.image_path), rows=rows)


def _check_writable(directory: OutputDirectory, case: Case) -> None:
    """Raise, before any work is done, if the outputs of `case` would replace another image's or a user's."""
    manifest = directory.read_manifest(case.name)
    previous_source = Path(manifest.source or case.image_path)
    if previous_source.exists() and not _is_same_image(previous_source, case.image_path):
        raise DeformError(
            f"{directory.path} already holds the result of {previous_source}, "
            f"which has the name of {case.image_path}; choose another output directory"
        )
    directory.check_writable(case.name, [f"masks/{case.mask_name}"])


def _is_same_image(first: Path, second: Path) -> bool:
    return first.samefile(second) or (first.is_file() and hash_files([first]) == hash_files([second]))


def _run_case(
    job: BatchJob, output_directory: Path, staging_directory: Path, case: Case
) -> tuple[Path | None, OutputManifest]:
    """Return the staged directory of `case` and its manifest. The directory is None for a reused result."""
    directory = OutputDirectory(output_directory)
    input_hash = hash_files([*case.input_paths, *case.find_companion_files()])
    provenance = [version("napari-deform"), job.cache_key, input_hash]
    # The same file gives another result as a correction than as a start.
    provenance += ["corrected"] * len(case.correction_paths)
    if case.read_options != DEFAULT_READ_OPTIONS:
        provenance.append(repr(case.read_options))
    previous = directory.read_manifest(case.name)
    if job.cache_key and _is_reusable(previous, provenance) and directory.is_intact(previous):
        return None, previous
    case_directory = create_unique_directory(staging_directory)
    result = job.run(case, case_directory)
    manifest = OutputManifest(
        source=str(case.image_path), made_from=provenance, rows=result.rows, details=list(result.details)
    )
    return case_directory, manifest


def _is_reusable(manifest: OutputManifest, provenance: list[str]) -> bool:
    """Return whether `manifest` records a successful run of the same program on the same input."""
    has_succeeded = bool(manifest.rows) and all(row["status"] != "failed" for row in manifest.rows)
    return has_succeeded and manifest.made_from == provenance and not manifest.files
