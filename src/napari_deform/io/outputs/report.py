"""The report tables and overview page of an output directory. A row exists only while its files do."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from napari_deform.core.errors import FileInUseError
from napari_deform.geometry.scan import Plane, Scan
from napari_deform.io import tables
from napari_deform.io.files import wrap_read_errors
from napari_deform.io.outputs.directory import OutputDirectory, OutputManifest
from napari_deform.io.outputs.thumbnails import write_overview

Row = dict[str, object]

REQUIRED_COLUMNS = ("case", "structure", "status")
LEADING_COLUMNS = (*REQUIRED_COLUMNS, "seconds", "message")
MANIFEST_KEY = ".report"  # no case's name begins with a dot


def read_report(directory: Path) -> dict[str, list[tables.Row]]:
    """Return the rows of the `report.csv` in `directory`, by case name."""
    path = directory / "report.csv"
    rows_by_case = defaultdict(list)
    with wrap_read_errors(path):
        for row in tables.read_table(path, REQUIRED_COLUMNS):
            rows_by_case[row.get_text("case")].append(row)
    return dict(rows_by_case)


def get_structure_values(rows: Sequence[tables.Row]) -> dict[str, int]:
    """Return label values by structure name, from one case's report `rows`."""
    return {
        row.get_text("structure"): round(row.get_number("value")) if row.get_text("value") else 1
        for row in rows
    }


def parse_worst_plane(row: tables.Row, scan: Scan) -> Plane | None:
    """Return the plane of `scan` that `format_plane_cells` stored in `row`, or None."""
    plane: list[int | None] = [None] * scan.data.ndim
    if row.get_text("worst_frame") and scan.has_time_axis:
        plane[0] = round(row.get_number("worst_frame"))
    if row.get_text("worst_slice") and scan.dims == 3:
        slice_index = round(row.get_number("worst_slice"))
        spatial_axis = round(row.get_number("slice_axis"))
        plane[spatial_axis + 1 if scan.has_time_axis else spatial_axis] = slice_index
    return None if set(plane) == {None} else tuple(plane)


def format_plane_cells(plane: Plane | None, scan: Scan) -> Row:
    """Return the report cells that give `plane` as the frame and slice of `scan` to review first."""
    cells: Row = {}
    # Spatial axes count from 0, so a time axis is -1.
    first_axis = -1 if scan.has_time_axis else 0
    for axis, index in enumerate(plane or (), first_axis):
        if index is not None:
            cells |= {"worst_frame": index} if axis < 0 else {"worst_slice": index, "slice_axis": axis}
    return cells


class Report:
    """The report files of an output directory, which are rebuilt from the cases' manifests."""

    FILES = ("report.csv", "measurements.csv", "overview.html")

    def __init__(self, directory: OutputDirectory) -> None:
        self.directory = directory
        self.write_seconds = 0.0  # that the last rewrite of the files took
        self._in_use_errors: dict[str, FileInUseError] = {}  # by the key whose files are outdated
        keys = directory.list_manifest_keys()
        if keys and not directory.read_manifest(MANIFEST_KEY).hashes:
            # Release 0.1.0 kept no manifest for these files. Those of the cases show that they are outputs.
            has_results = any(directory.read_manifest(key).rows for key in keys)
            directory.adopt_files(MANIFEST_KEY, self.FILES if has_results else ())
        directory.check_writable(MANIFEST_KEY, self.FILES)

    def publish(
        self, results: Mapping[str, tuple[Path, OutputManifest]], with_overview: bool = False
    ) -> None:
        """Move in `results`, a staging directory and a manifest for each case name, and update the report.

        A case's old rows are removed first, and its new rows are added last. `with_overview` also writes
        the HTML page. A file that is in use is skipped; see `check_complete`.
        """
        directory = self.directory
        with directory.create_staging_directory() as staging_directory, directory.lock():
            if outdated_cases := {name for name in results if directory.read_manifest(name).rows}:
                self._write_files(staging_directory, outdated_cases, with_overview=False)
            try:
                for name, (case_directory, manifest) in results.items():
                    self._replace_outputs(name, case_directory, manifest)
            finally:
                self._write_files(staging_directory, set(), with_overview)

    def check_complete(self) -> None:
        """Raise `FileInUseError` if `publish` has had to leave a file outdated."""
        if self._in_use_errors:
            messages = "; ".join(map(str, self._in_use_errors.values()))
            raise FileInUseError(f"{messages}, and run again. The other results are finished")

    def _replace_outputs(self, key: str, staging_directory: Path, manifest: OutputManifest) -> None:
        self._in_use_errors.pop(key, None)
        try:
            self.directory.invalidate_outputs(key, staging_directory)
            self.directory.replace_outputs(key, staging_directory, manifest)
        except FileInUseError as error:
            self._in_use_errors[key] = error

    def _write_files(self, staging_directory: Path, excluded_cases: set[str], with_overview: bool) -> None:
        start_time = time.monotonic()
        manifests = self._read_complete_manifests(excluded_cases)
        rows = [row for manifest in manifests for row in manifest.rows]
        tables.write_table(staging_directory / "report.csv", rows, LEADING_COLUMNS)
        if details := [row for manifest in manifests for row in manifest.details]:
            tables.write_table(staging_directory / "measurements.csv", details)
        if with_overview:
            paths = {name for manifest in manifests for name in manifest.hashes}
            write_overview(staging_directory / "overview.html", rows, paths)
        self._replace_outputs(MANIFEST_KEY, staging_directory, OutputManifest())
        self.write_seconds = time.monotonic() - start_time

    def _read_complete_manifests(self, excluded_keys: set[str]) -> list[OutputManifest]:
        """Return the manifests whose files all exist, except those of `excluded_keys`."""
        keys = [key for key in self.directory.list_manifest_keys() if key not in excluded_keys]
        manifests = [self.directory.read_manifest(key) for key in keys]
        return [
            manifest
            for manifest in manifests
            if all((self.directory.path / name).exists() for name in manifest.hashes)
        ]
