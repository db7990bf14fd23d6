"""The structures that the cases of a review or a viewer share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import count
from threading import RLock
from uuid import uuid4

from psygnal import Signal

from napari_deform.core.errors import DeformError
from napari_deform.data.case import StructureId
from napari_deform.data.structures import Colour, Structure


@dataclass(frozen=True)
class StructureRecord:
    """A merged or removed structure keeps its record, so that no case has to be rewritten."""

    structure: Structure
    merged_into: StructureId | None = None
    is_removed: bool = False

    @property
    def is_listed(self) -> bool:
        return self.merged_into is None and not self.is_removed


class StructureTable:
    """Maps stable ids to a name, a label value and a colour. Listed structures differ in name and value.

    Any thread may use it: `records` and `source_ids` are replaced, never changed in place.

    Attributes
    ----------
    source_ids : dict
        For each name, the first structure that had it. Label files and results keep their own names
        after a rename, and are matched through this.
    """

    changed = Signal()

    def __init__(
        self,
        records: Mapping[StructureId, StructureRecord] | None = None,
        source_ids: Mapping[str, StructureId] | None = None,
    ) -> None:
        self.records = dict(records or {})
        self.source_ids = dict(source_ids or {})
        self._lock = RLock()
        self._customized_ids: set[StructureId] = set()

    def resolve(self, structure_id: StructureId | None) -> StructureId | None:
        """Return the id of the listed structure that `structure_id` is part of, or None if it is removed."""
        records = self.records
        for _ in records:  # bounded, as two windows may have merged a pair in opposite directions
            if structure_id not in records or records[structure_id].is_removed:
                return None
            if records[structure_id].is_listed:
                return structure_id
            structure_id = records[structure_id].merged_into
        return None

    def get(self, structure_id: StructureId | None) -> Structure | None:
        """Return the structure that `structure_id` resolves to, or None if it was removed."""
        resolved_id = self.resolve(structure_id)
        return None if resolved_id is None else self.records[resolved_id].structure

    def __getitem__(self, structure_id: StructureId) -> Structure:
        if (structure := self.get(structure_id)) is None:
            raise DeformError("the structure has been removed")
        return structure

    def get_listed(self) -> dict[StructureId, Structure]:
        return {key: record.structure for key, record in self.records.items() if record.is_listed}

    def get_ids_by_name(self) -> dict[str, StructureId]:
        return {structure.name: key for key, structure in self.get_listed().items()}

    def get_customized_names(self) -> set[str]:
        """Return the names of the structures that the user has added or restyled."""
        return {structure.name for structure in filter(None, map(self.get, self._customized_ids))}

    def find_by_name(self, name: str) -> StructureId | None:
        """Return the id of the listed structure called `name`, or None."""
        return self.get_ids_by_name().get(name)

    def find_by_value(self, value: int | None) -> StructureId | None:
        """Return the id of the listed structure with this label `value`, or None."""
        return next((key for key, structure in self.get_listed().items() if structure.value == value), None)

    def register(self, structure: Structure) -> StructureId:
        """Return the id of the listed structure with this name, adding it if there is none."""
        with self._lock:
            if (structure_id := self.find_by_name(structure.name)) is None:
                # The name is the id, so two windows that read the same file agree on it.
                structure_id = uuid4().hex if structure.name in self.records else structure.name
                self.put({structure_id: StructureRecord(structure)})
            return structure_id

    def register_source(self, structure: Structure) -> StructureId:
        """As `register`, for a name in a file. The structure may have been renamed or removed since."""
        return self.source_ids.get(structure.name) or self.register(structure)

    def add_new(self, reserved: Collection[Structure] = ()) -> StructureId:
        """Add a structure with a placeholder name. It avoids the names and values in `reserved`."""
        structures = [*self.get_listed().values(), *reserved]
        names = {structure.name for structure in structures}
        values = {structure.value for structure in structures}
        value = next(value for value in count(1) if value not in values)
        name = next(name for index in count(value) if (name := f"structure {index}") not in names)
        structure_id = uuid4().hex
        self._customized_ids.add(structure_id)
        self.put({structure_id: StructureRecord(Structure(name, value))})
        return structure_id

    def restyle(
        self, structure_id: StructureId, name: str | None = None, colour: Colour | None = None
    ) -> None:
        """Set the `name` or the `colour` of the listed structure `structure_id`."""
        structure = self[structure_id]
        self._customized_ids.add(structure_id)
        restyled = replace(structure, name=name or structure.name, colour=colour or structure.colour)
        self.put({structure_id: StructureRecord(restyled)})

    def put(self, records: Mapping[StructureId, StructureRecord]) -> None:
        """Add or replace `records`. One whose name or value another structure has gets a free one."""
        with self._lock:
            for structure_id, record in records.items():
                self.records = self.records | {structure_id: self._make_unique(structure_id, record)}
                name = self.records[structure_id].structure.name
                if self.resolve(self.source_ids.get(name)) is None and record.is_listed:
                    self.source_ids = self.source_ids | {name: structure_id}
        if records:
            self.changed.emit()

    def replace_all(self, other: StructureTable) -> None:
        """Take over the content of `other`."""
        with self._lock:
            is_changed = other.records != self.records
            self.records = other.records
            self.source_ids = other.source_ids
        if is_changed:
            self.changed.emit()

    def prune(self, used_ids: Collection[StructureId]) -> None:
        """Forget the structures that are not in `used_ids` and that the user has not added or restyled."""
        with self._lock:
            merged_ids = {record.merged_into for record in self.records.values()}
            unlisted_ids = self.records.keys() - self.get_listed().keys()
            retained_ids = {*used_ids, *self._customized_ids, *merged_ids, *unlisted_ids}
            records = {key: record for key, record in self.records.items() if key in retained_ids}
            source_ids = {name: key for name, key in self.source_ids.items() if key in records}
            self.replace_all(StructureTable(records, source_ids))

    def _make_unique(self, structure_id: StructureId, record: StructureRecord) -> StructureRecord:
        if not record.is_listed:
            return record
        others = [structure for key, structure in self.get_listed().items() if key != structure_id]
        names = {structure.name for structure in others}
        values = {structure.value for structure in others}
        structure = record.structure
        if structure.name in names:
            candidates = (f"{structure.name} ({suffix})" for suffix in count(2))
            structure = replace(structure, name=next(name for name in candidates if name not in names))
        if structure.value in values:
            structure = replace(structure, value=next(value for value in count(1) if value not in values))
        return replace(record, structure=structure)
