"""Exporting reviewed cases as one directory, with one table that matches its files."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from napari_deform.core.errors import prefix_errors
from napari_deform.data.case import Status
from napari_deform.data.structures import Structure
from napari_deform.io.datasets.cases import Case
from napari_deform.io.outputs.directory import OutputDirectory
from napari_deform.io.tables import write_table
from napari_deform.model.measurements import Row, build_measurement_rows, compute_totals
from napari_deform.model.result import Segmentation
from napari_deform.model.serialization.case_file import StoredCase, write_case
from napari_deform.workflows import result_files
from napari_deform.workflows.structure_sets import check_format, write_structures

TABLE_NAME = "measurements.csv"
STATUS_LABELS = {
    Status.UNREVIEWED: "not reviewed",
    Status.ACCEPTED: "accepted",
    Status.PARTLY_ACCEPTED: "partly accepted",
    Status.REJECTED: "rejected",
}


@dataclass(frozen=True)
class ExportedCase:
    """One case. Without `document` and `result` it gets a row in the table, and no files."""

    case: Case
    status: Status
    note: str = ""
    document: StoredCase | None = None
    result: Segmentation | None = None
    is_automatic: bool = False  # a model began the outlines


def export_cases(
    cases: Iterable[ExportedCase], output_directory: Path, format: str | None
) -> dict[str, Status]:
    """Replace the earlier export in `output_directory` by `cases`, and return the status of each name.

    With a `format`, each case also gets a structure set.
    """
    check_format(format)
    statuses = {}
    rows: list[Row] = []
    structures: set[Structure] = set()
    with OutputDirectory(output_directory).stage_outputs(".export") as temp_directory:
        for exported in cases:
            statuses[exported.case.name] = exported.status
            with prefix_errors(exported.case.name):
                case_rows = _write_case(exported, temp_directory, format)
            header = {"case": exported.case.name, "verdict": STATUS_LABELS[exported.status]}
            rows += [header | row | {"note": exported.note} for row in case_rows or [{}]]
            structures.update(exported.result.structures if exported.result else ())
        columns = [column for row in rows for column in row if column != "note"]
        write_table(temp_directory / TABLE_NAME, rows, ["case", "verdict", "structure", "instance", *columns])
        structure_rows = [
            {"structure": structure.name, "value": structure.value, "colour": structure.hex_colour}
            for structure in sorted(structures, key=lambda structure: structure.value)
        ]
        write_table(temp_directory / "structures.csv", structure_rows, ("structure", "value", "colour"))
    return statuses


def _write_case(exported: ExportedCase, directory: Path, format: str | None) -> list[Row]:
    """Write the files of one case, and return its rows."""
    result = exported.result
    if result is None or exported.document is None:
        return []
    name = exported.case.name
    stems = result_files.make_result_stems(name, [structure.name for structure in result.structures])
    result_files.write_result(directory, exported.case, result, stems)
    write_case(result_files.get_document_path(directory, name), exported.document)
    if format:
        write_structures(directory, name, result, format, automatic=exported.is_automatic)

    rows = build_measurement_rows(result)
    present = {fit.structure for fit in result.fits}
    for structure in result.structures:
        if structure not in present:
            rows.append({"structure": structure.name, **compute_totals([], result.scan)})
    if result.scan.has_time_axis:
        state = exported.document.state
        labels = [STATUS_LABELS[status] for status in state.get_frame_statuses(result.scan)]
        for row in rows:
            if isinstance(frame := row.get("frame"), int):
                row["verdict"] = labels[frame]
        rows += [{"frame": frame, "verdict": labels[frame]} for frame in sorted(state.get_rejected_frames())]
    return rows
