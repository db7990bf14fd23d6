"""A review's batch results: the report, and each case's shapes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from napari_deform.data.case import CaseState, StructureId
from napari_deform.data.structures import Structure
from napari_deform.editing.structure_table import StructureTable
from napari_deform.geometry.scan import Plane, Scan
from napari_deform.io.datasets.cases import Case
from napari_deform.io.outputs.directory import OutputDirectory, hash_files
from napari_deform.io.outputs.report import get_structure_values, parse_worst_plane, read_report
from napari_deform.io.outputs.thumbnails import get_severity_sort_key
from napari_deform.io.tables import Row
from napari_deform.model.case_conversion import to_case_state
from napari_deform.model.result import Segmentation
from napari_deform.model.serialization.case_file import StoredCase, read_case
from napari_deform.workflows import result_files

NO_RESULT_RANK = (9, 0.0)


class Results:
    """An output directory of `segment` or `fit`, or none.

    `structure_ids` has the id of each name in the report, where that is known. Other names are matched as
    those of label files are.
    """

    def __init__(
        self, directory: Path | None, structures: StructureTable, structure_ids: Mapping[str, StructureId]
    ) -> None:
        self.directory = directory
        self.report = read_report(directory) if directory else {}
        self._structures = structures
        self._structure_ids = structure_ids

    def register_structures(self) -> None:
        """Add the report's structures to the table, so that they keep their label values."""
        for rows in self.report.values():
            for name, value in get_structure_values(self._get_usable_rows(rows)).items():
                self._get_structure_id(Structure(name, value))

    def has_result(self, name: str) -> bool:
        """Return whether the case `name` has a usable result."""
        return bool(self._get_usable_rows(self.report.get(name, [])))

    def get_rank(self, name: str) -> tuple[int, float]:
        """Return the sort key of the case `name`: least trustworthy first, and no result last."""
        return min(
            (get_severity_sort_key(row.cells) for row in self.report.get(name, [])), default=NO_RESULT_RANK
        )

    def get_expected_dice(self, name: str) -> float | None:
        """Return the lowest expected Dice among the structures of the case `name`."""
        rows = (row for row in self.report.get(name, []) if row.get_text("expected_dice"))
        return min((row.get_number("expected_dice") for row in rows), default=None)

    def get_flags(self, name: str) -> list[str]:
        """Return the flag messages of the case `name`, the most severe first."""
        rows = sorted(self.report.get(name, []), key=lambda row: get_severity_sort_key(row.cells))
        flags = []
        for row in (row for row in rows if row.get_text("status") != "ok"):
            structure_name = self.get_current_name(row.get_text("structure"))
            if structure_name is not None:
                flags.append(
                    f"{structure_name}: {row.get_text('message')}"
                    if len(rows) > 1
                    else row.get_text("message")
                )
        return flags

    def get_current_name(self, name: str) -> str | None:
        """Return what the report's structure `name` is called now, or None if it has been removed."""
        structure_id = self._structure_ids.get(name) or self._structures.source_ids.get(name)
        if structure_id is None:
            return name
        structure = self._structures.get(structure_id)
        return structure.name if structure else None

    def get_worst_plane(self, name: str, scan: Scan) -> Plane | None:
        """Return the plane of `scan` to check first in the case `name`, or None."""
        rows = self.report.get(name)
        return (
            parse_worst_plane(min(rows, key=lambda row: get_severity_sort_key(row.cells)), scan)
            if rows
            else None
        )

    def compute_digest(self, case: Case) -> str:
        """Return a hash that changes with the case's result, or "" if it has none."""
        if self.directory is None or not self.has_result(case.name):
            return ""
        document_path = result_files.get_document_path(self.directory, case.name)
        return hash_files([document_path, result_files.get_mask_path(self.directory, case)])

    def read(self, case: Case, scan: Scan) -> CaseState:
        """Return the result of `case` on `scan`, with the review's structure ids."""
        if self.directory is None or not self.has_result(case.name):
            return CaseState()
        path = result_files.get_document_path(self.directory, case.name)
        output = OutputDirectory(self.directory)
        # Shape files that were edited with another program take precedence over the document.
        if path.exists() and output.is_intact(output.read_manifest(case.name)):
            stored = read_case(path)
            if stored.grid.matches(scan):
                return self._convert_ids(stored)
        return self._read_shape_files(self.directory, case, scan)

    def _convert_ids(self, stored: StoredCase) -> CaseState:
        """Segment all writes the review's own ids. The command line writes names."""
        table = self._structures
        new_ids = {
            key: key if key in table.records else table.register_source(structure)
            for key, structure in stored.structures.items()
        }
        shapes = tuple(
            replace(shape, structure_id=new_ids[shape.structure_id]) for shape in stored.state.shapes
        )
        return CaseState(shapes, searched_ids=tuple(new_ids[key] for key in stored.state.searched_ids))

    def _read_shape_files(self, directory: Path, case: Case, scan: Scan) -> CaseState:
        rows = self.report[case.name]
        stems = result_files.find_result_stems(directory, case.name, get_structure_values(rows))
        structures = []
        fits = []
        for row in self._get_usable_rows(rows):
            ((name, value),) = get_structure_values([row]).items()
            structures.append(Structure(name, value))
            fits += [
                replace(
                    fit,
                    confidence=row.get_number("confidence") if row.get_text("confidence") else fit.confidence,
                    expected_dice=row.get_number("expected_dice") if row.get_text("expected_dice") else None,
                    stage=row.get_text("stage"),
                )
                for fit in result_files.read_fits(directory, case, stems[name], structures[-1], scan)
            ]
        structure_ids = {structure.name: self._get_structure_id(structure) for structure in structures}
        return to_case_state(Segmentation(scan, fits, structures), structure_ids)

    def _get_structure_id(self, structure: Structure) -> StructureId:
        return self._structure_ids.get(structure.name) or self._structures.register_source(structure)

    @staticmethod
    def _get_usable_rows(rows: list[Row]) -> list[Row]:
        """A failed structure's files, if it has any, are from an earlier run."""
        return [row for row in rows if row.get_text("status") != "failed"]
