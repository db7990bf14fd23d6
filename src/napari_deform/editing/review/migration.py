"""Reading reviews of every format version.

Versions 1 to 3 had no case documents. Their index is converted when it is read, and each case when it is
first opened. Reviews from before version 5 go on reading their images as they did then.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, Field, FiniteFloat

from napari_deform.data.case import Origin, Status, StructureId, Verdict, count_frames
from napari_deform.data.fits import Fit
from napari_deform.data.structures import Structure
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.commands.verdicts import add_reference
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.review.index import INDEX_NAME, VERSION, CaseEntry, LegacyShapes, ReviewIndex
from napari_deform.editing.structure_table import StructureRecord, StructureTable
from napari_deform.io import files
from napari_deform.io.datasets.cases import Case
from napari_deform.io.outputs.report import get_structure_values, read_report
from napari_deform.io.schemas import VersionedSchema, parse_json
from napari_deform.model.serialization.model_file import read_structures
from napari_deform.workflows.result_files import find_result_stems, get_shape_paths, read_fits


class _EntryV3(BaseModel):
    verdict: Status = Status.UNREVIEWED
    note: str = ""
    corrected: bool = False  # its shapes in `corrections` stand in for its results
    values: dict[str, int] = Field(default_factory=dict)
    pending: list[str] = Field(default_factory=list)
    names: dict[str, str] = Field(default_factory=dict)  # from the name in the files to the current one
    label_dice: float | None = None


class _IndexV3(VersionedSchema):
    """Versions 1 and 2 only lack some of these fields."""

    labels: str | None = None
    results: str | None = None
    current: str = ""
    cases: dict[str, _EntryV3] = Field(default_factory=dict)
    label_names: dict[str, str] = Field(default_factory=dict)
    result_names: dict[str, str] = Field(default_factory=dict)
    colours: dict[str, tuple[FiniteFloat, ...]] = Field(default_factory=dict)


def read_index(directory: Path) -> ReviewIndex:
    """Return the index of the review in `directory`, which is empty if there is no review yet."""
    path = directory / INDEX_NAME
    if not path.exists():
        return ReviewIndex(version=VERSION)
    with files.wrap_read_errors(path):
        text = path.read_text("utf-8")
        version = parse_json(VersionedSchema, text, VERSION).version
        if version == VERSION:
            return parse_json(ReviewIndex, text, VERSION)
        if version == 4:
            index = parse_json(ReviewIndex, text, VERSION)
            return index.model_copy(update={"version": VERSION, "legacy_reading": True})
        old_index = parse_json(_IndexV3, text, VERSION)
    return _convert_index(old_index, directory)


def restore_legacy_case(document: CaseDocument, case: Case, entry: CaseEntry, corrections: Path) -> None:
    """Give `document` the shapes and the verdict that a version 1 to 3 review stored for `case`.

    Those are in `corrections` and `entry`. A case that was rejected without corrections keeps the results
    that `document` has.
    """
    assert entry.legacy is not None
    legacy = entry.legacy
    is_approved = entry.verdict in (Status.ACCEPTED, Status.PARTLY_ACCEPTED)
    frames = range(count_frames(document.scan))
    builder = StateBuilder(document)
    if legacy.is_corrected or is_approved:
        builder.shapes.clear()
        builder.searched_ids.clear()
    pending = set()
    stems = find_result_stems(corrections, legacy.case, legacy.values)
    for name, value in legacy.values.items():
        fits = read_fits(corrections, case, stems[name], Structure(name, value), document.scan)
        for fit, is_pending in zip(fits, _find_pending(name, fits, legacy.pending), strict=True):
            origin = _get_origin(fit, is_pending, is_approved)
            shape = builder.add(legacy.structure_ids[name], fit, origin)
            if is_pending and entry.verdict is not Status.ACCEPTED:
                pending.add(shape)
    if is_approved and not builder.shapes:
        add_reference(builder, frames)

    approved = defaultdict(set)
    for shape in builder.shapes.values():
        if is_approved and shape not in pending:
            approved[document.get_frame(shape)].add(shape)
    judged_frames = frames if entry.verdict is not Status.UNREVIEWED else ()
    verdicts = {frame: Verdict(entry.verdict, frozenset(approved[frame])) for frame in judged_frames}
    document.history.state = replace(builder.build(), verdicts=verdicts)


def _get_origin(fit: Fit, is_pending: bool, is_approved: bool) -> Origin:
    if not is_pending and not is_approved:
        return Origin.MASK if fit.shape.spans_slices else Origin.DRAWN
    # A pending shape may have been edited without a record of it, so a batch result must not replace it.
    return Origin.PROMPTED if is_pending and not fit.corrections else Origin.CORRECTED


def _find_pending(name: str, fits: Sequence[Fit], pending_keys: Sequence[str]) -> list[bool]:
    """A key names a structure, one of its planes, or one shape on that plane."""
    counts: Counter[str] = Counter()
    is_pending = []
    for fit in fits:
        plane_key = f"{name} {fit.plane}"
        counts[plane_key] += 1
        is_pending.append(not {name, plane_key, f"{plane_key} {counts[plane_key]}"}.isdisjoint(pending_keys))
    return is_pending


def _convert_index(old: _IndexV3, directory: Path) -> ReviewIndex:
    """Structures get their values in the order in which the export took them: model, results, corrections."""
    table = StructureTable()
    index = ReviewIndex(
        version=VERSION,
        labels=old.labels,
        results=old.results,
        current=old.current.strip(),
        legacy_reading=True,
    )
    if (model_path := directory / "model.deform").exists():
        for structure in read_structures(model_path):
            table.register(structure)
    if old.results and (directory / old.results / "report.csv").exists():
        rows = [row for case_rows in read_report(directory / old.results).values() for row in case_rows]
        values = get_structure_values([row for row in rows if row.get_text("structure")])
        index.result_ids = _register_names(table, values, old.result_names)
    for name, entry in old.cases.items():
        new_entry = CaseEntry(verdict=entry.verdict, note=entry.note, label_dice=entry.label_dice)
        if entry.corrected or entry.verdict:
            values = entry.values if entry.corrected else {}
            new_entry.legacy = LegacyShapes(
                case=name,
                values=values,
                structure_ids=_register_names(table, values, entry.names),
                pending=entry.pending,
                is_corrected=entry.corrected,
            )
            stems = find_result_stems(directory / "corrections", name, values).values()
            new_entry.files = [path.as_posix() for stem in stems for path in get_shape_paths(Path(), stem)]
        index.cases[name.strip()] = new_entry
    for label, name in old.label_names.items():
        structure_id = table.register(Structure(name, int(label) if label.isdecimal() and int(label) else 1))
        table.source_ids[label] = structure_id
    for name, colour in old.colours.items():
        table.restyle(table.register(Structure(name)), colour=colour)
    index.set_structures(table)
    return index


def _register_names(
    table: StructureTable, values: Mapping[str, int], names: Mapping[str, str]
) -> dict[str, StructureId]:
    """Return an id for each stored name. Where several were renamed alike, the later ones become merged."""
    structure_ids: dict[str, StructureId] = {}
    for stored_name, value in values.items():
        structure_id = table.register(Structure(names.get(stored_name, stored_name), value))
        if structure_id in structure_ids.values():
            record = StructureRecord(Structure(stored_name, value), merged_into=structure_id)
            structure_id = f"{structure_id}/{stored_name}"
            table.put({structure_id: record})
        structure_ids[stored_name] = structure_id
    return structure_ids
