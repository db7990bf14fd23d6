"""`review.json`: a review's directories, structures and notes. The field names are the JSON keys."""

from pathlib import Path

from pydantic import BaseModel, Field

from napari_deform.data.case import Status
from napari_deform.editing.structure_table import StructureRecord, StructureTable
from napari_deform.io import files
from napari_deform.io.schemas import VersionedSchema
from napari_deform.io.tables import write_table
from napari_deform.model.serialization.case_file import StructureSchema

VERSION = 5
INDEX_NAME = "review.json"


class LegacyShapes(BaseModel):
    """Describes the shape files that a version 1 to 3 review saved for a case that has no document yet."""

    case: str  # the case's name in the file names
    values: dict[str, int]  # by the structure's name in the file names
    structure_ids: dict[str, str]
    pending: list[str]  # the keys of the shapes that were not accepted
    is_corrected: bool  # or else the case has only a verdict


class CaseEntry(BaseModel):
    verdict: Status = Status.UNREVIEWED  # a copy of the document's, so that the table opens quickly
    note: str = ""
    fingerprint: str = ""  # of the image's pixels
    revision: int = 0  # counts the saves of the document, so that two windows notice each other
    label_dice: float | None = None  # with a model that was trained without this case
    files: list[str] = Field(default_factory=list)  # in `corrections`, written from the document
    legacy: LegacyShapes | None = None


class RecordSchema(StructureSchema):
    merged_into: str | None = None
    is_removed: bool = False


class ReviewIndex(VersionedSchema):
    labels: str | None = None  # directories, relative to the review's
    results: str | None = None
    current: str = ""
    legacy_reading: bool = False  # the review began before version 5; see `ReadOptions.is_legacy`
    cases: dict[str, CaseEntry] = Field(default_factory=dict)
    structures: dict[str, RecordSchema] = Field(default_factory=dict)
    source_ids: dict[str, str] = Field(default_factory=dict)
    result_ids: dict[str, str] = Field(default_factory=dict)  # the structure id of each name in the report

    def get_structures(self) -> StructureTable:
        records = {
            key: StructureRecord(record.unpack(), record.merged_into, record.is_removed)
            for key, record in self.structures.items()
        }
        return StructureTable(records, self.source_ids)

    def set_structures(self, table: StructureTable) -> None:
        self.source_ids = dict(table.source_ids)
        self.structures = {
            key: RecordSchema.pack(record.structure).model_copy(
                update={"merged_into": record.merged_into, "is_removed": record.is_removed}
            )
            for key, record in table.records.items()
        }


def write_index(directory: Path, index: ReviewIndex) -> None:
    """Write `index` atomically into the review `directory`."""
    with files.write_atomically(directory / INDEX_NAME) as temp_path:
        temp_path.write_text(index.model_dump_json(indent=1, exclude_defaults=True), "utf-8")


def write_verdicts(directory: Path, index: ReviewIndex) -> None:
    """Write the verdicts and notes of `index` into `directory`, as a table for other programs."""
    rows = [
        {"case": name, "verdict": entry.verdict, "note": entry.note} for name, entry in index.cases.items()
    ]
    write_table(directory / "verdicts.csv", rows, ("case", "verdict", "note"))
