"""`Review`: a directory of cases, whose documents are saved as soon as they change."""

import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary, proxy

from filelock import FileLock

from napari_deform.core.errors import DeformError, FileInUseError, prefix_errors
from napari_deform.core.read_options import ReadOptions
from napari_deform.data.case import CaseState, StructureId
from napari_deform.editing.commands.fitting import ApplyResults
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.history import History
from napari_deform.editing.reference import Reference
from napari_deform.editing.review.index import CaseEntry, ReviewIndex, write_index, write_verdicts
from napari_deform.editing.review.location import (
    compute_fingerprint,
    find_renamed_results,
    find_review_directory,
)
from napari_deform.editing.review.migration import read_index, restore_legacy_case
from napari_deform.editing.review.results import Results
from napari_deform.editing.review.save_queue import ConflictError, DerivedFileError, SaveQueue
from napari_deform.editing.structure_table import StructureRecord
from napari_deform.geometry.scan import Array, Scan
from napari_deform.io.datasets.cases import Case
from napari_deform.io.datasets.discovery import find_cases
from napari_deform.io.files import wrap_write_errors
from napari_deform.io.scans import write_scan
from napari_deform.io.tables import Row
from napari_deform.model.case_conversion import to_segmentation
from napari_deform.model.model import Model
from napari_deform.model.serialization.case_file import StoredCase, read_case, write_case
from napari_deform.model.serialization.model_file import read_model
from napari_deform.workflows import result_files

MODEL_NAME = "model.deform"
BASE_MODEL_NAME = "base.deform"


class Review:
    """The review of `images`, in a directory beside them. Inputs are never changed.

    Parameters
    ----------
    labels, results : Path, optional
        Reference labels and a batch output directory. By default, those that the review last used.

    Attributes
    ----------
    notices : list of str
        What the user should know about how the review was found.
    """

    def __init__(self, images: Path, labels: Path | None = None, results: Path | None = None) -> None:
        self.images = images.resolve()
        cases = _find_cases(self.images, labels)
        self.directory, self.notices = find_review_directory(self.images, cases)
        self.corrections = self.directory / "corrections"
        self.saves = SaveQueue()
        self.index = read_index(self.directory)
        self._set_cases(cases)
        self.structures = self.index.get_structures()
        self.results = Results(None, self.structures, {})
        self._lock = FileLock(self.directory / ".lock")
        self._saved_records = self.structures.records
        self._initial_structure_ids = set(self.structures.records)
        self._histories: dict[str, History] = {}
        self._documents: WeakValueDictionary[str, CaseDocument] = WeakValueDictionary()
        self.structures.changed.connect(self._save_structures)

        if labels:
            self._set_directory("labels", labels)
        elif labels := self._get_stored_directory(self.index.labels):
            self._set_cases(_find_cases(self.images, labels if labels.exists() else None))
        if (
            not results
            and (results := self._get_stored_directory(self.index.results))
            and not results.exists()
        ):
            results = find_renamed_results(results)
        if results:
            self.set_results(results)

    @property
    def report(self) -> Mapping[str, list[Row]]:
        return self.results.report

    def get_entry(self, name: str) -> CaseEntry:
        """Return the index entry of the case `name`, creating it if necessary."""
        return self.index.cases.setdefault(name, CaseEntry())

    def has_edits(self, name: str) -> bool:
        """Return whether the user has changed or judged the case `name`."""
        return (
            self.get_entry(name).legacy is not None
            or self._get_document_path(name).exists()
            or self._get_painted_path(self.cases[name]).exists()  # versions 1 to 3 may have saved only this
        )

    def has_labels(self, name: str) -> bool:
        """Return whether the case `name` has reference labels, from files or painted."""
        case = self.cases[name]
        return bool(case.label_paths) or self._get_painted_path(case).exists()

    def set_labels(self, directory: Path) -> None:
        """Take the reference labels from `directory`."""
        self._set_cases(_find_cases(self.images, directory))
        self._set_directory("labels", directory)
        self._documents.clear()

    def set_results(self, directory: Path, structure_ids: Mapping[str, StructureId] | None = None) -> None:
        """Use the batch output in `directory`. Each case takes its result when it is next opened or read.

        `structure_ids` has the id of each name in the report, if the results are new.
        """
        is_same_directory = self._get_stored_directory(self.index.results) == directory.resolve()
        if structure_ids is None:
            structure_ids = (
                self.index.result_ids if is_same_directory or self.results.directory is None else {}
            )
        results = Results(directory, self.structures, structure_ids)
        self._set_directory("results", directory)
        self.update_index(result_ids=dict(structure_ids))
        results.register_structures()
        self.results = results

    def forget_structures(self, structure_ids: Collection[StructureId]) -> None:
        """Forget those of `structure_ids` that were added since opening, unless a case may have them."""
        has_unsaved_edits = any(history.undo_stack for history in self._histories.values())
        if not (self.report or has_unsaved_edits or any(map(self.has_edits, self.cases))):
            other_ids = self.structures.records.keys() - structure_ids
            self.structures.prune(other_ids | self._initial_structure_ids)

    def update_index(self, **changes: Any) -> None:
        """Set and save `changes` to fields of the index. Only those overwrite what another window saved."""
        for key, value in changes.items():
            if getattr(self.index, key) != value:
                setattr(self.index, key, value)
                self._save_index(key, partial(_set_fields, fields={key: value}))

    def update_entry(self, name: str, **changes: Any) -> None:
        """As `update_index`, for `changes` to the entry of the case `name`."""
        _set_fields(self.get_entry(name), changes)
        self._save_index(
            (name, *changes), lambda index: _set_fields(index.cases.setdefault(name, CaseEntry()), changes)
        )

    def open_document(self, name: str) -> CaseDocument:
        """Return the case `name` for editing, with its undo history and what other windows have saved."""
        self.saves.flush()
        stored_index = read_index(self.directory)
        if self.structures.records is self._saved_records:
            self._adopt_structures(stored_index)
        stored_entry = stored_index.cases.get(name, self.get_entry(name))
        if stored_entry.revision != self.get_entry(name).revision:
            self._forget(name)
        self.index.cases[name] = stored_entry
        case = self.cases[name]
        with prefix_errors(name):
            history = self._histories.get(name)
            is_unedited = history and not (self.has_edits(name) or history.undo_stack or history.redo_stack)
            if history and is_unedited and history.results_digest != self.results.compute_digest(case):
                self._forget(name)
            document = self._documents.get(name)
            if document is None:
                document = self._load_document(case, self._histories.get(name))
                self._histories[name] = document.history
                self._documents[name] = document
                document.changed.connect(partial(self._save_document, name, proxy(document)))
            if self._merge_results(document, case) or stored_entry.legacy:
                self._save_document(name, document)
        self.update_index(current=name)
        stored_entry.verdict = document.status  # they differ if the program was killed between two writes
        if not stored_entry.fingerprint:
            self.update_entry(name, fingerprint=compute_fingerprint(document.scan))
        return document

    def read_document(self, name: str) -> CaseDocument:
        """Return the case `name` as it is saved, with its latest result. Changes to it are not saved."""
        case = self.cases[name]
        with prefix_errors(name):
            document = self._load_document(case, None)
            self._merge_results(document, case)
        return document

    def save_models(self, model: Model, base: Model | None) -> None:
        """`base` is the model that `model` was fine-tuned from. So is one that knows cases from elsewhere."""
        training_cases = {
            member.scan.name for segmenter in model.segmenters for member in segmenter.training_shapes
        }
        if base is None and not training_cases <= self.cases.keys():
            base = model
        self.saves.submit("models", partial(self._write_models, {BASE_MODEL_NAME: base, MODEL_NAME: model}))

    def read_models(self) -> tuple[Model | None, Model | None]:
        """Return the model and the base that `save_models` was last given."""
        paths = (self.directory / name for name in (MODEL_NAME, BASE_MODEL_NAME))
        model, base = (Model(read_model(path)) if path.exists() else None for path in paths)
        return model, base

    def _set_cases(self, cases: Mapping[str, Case]) -> None:
        options = ReadOptions(is_legacy=self.index.legacy_reading)
        self.cases = {name: replace(case, read_options=options) for name, case in cases.items()}

    def _get_document_path(self, name: str) -> Path:
        return result_files.get_document_path(self.corrections, name)

    def _get_painted_path(self, case: Case) -> Path:
        return self.corrections / "labels" / case.mask_name

    def _get_stored_directory(self, relative_path: str | None) -> Path | None:
        if relative_path is None:
            return None
        path = Path(os.path.normpath(self.directory / relative_path))
        if not path.exists() and (notice := f"{path.name} is no longer where it was.") not in self.notices:
            self.notices.append(notice)
        return path

    def _set_directory(self, key: str, path: Path) -> None:
        path = path.resolve()
        if path.is_relative_to(self.corrections):
            raise DeformError(f"{path}: these are this review's own corrections")
        is_same_drive = path.drive == self.directory.drive
        self.update_index(**{key: os.path.relpath(path, self.directory) if is_same_drive else str(path)})

    def _forget(self, name: str) -> None:
        self._histories.pop(name, None)
        if document := self._documents.pop(name, None):
            document.changed.disconnect()

    def _load_document(self, case: Case, history: History | None) -> CaseDocument:
        scan = case.read_image()
        entry = self.get_entry(case.name)
        reference = Reference(scan, case.label_paths, self._get_painted_path(case))
        path = self._get_document_path(case.name)
        stored = read_case(path) if path.exists() else None
        is_other_image = entry.fingerprint not in ("", compute_fingerprint(scan))
        if stored and (is_other_image or not stored.grid.matches(scan)):
            raise DeformError(
                f"the image has changed since it was edited; restore it, or delete {path} to start again"
            )
        if is_other_image:
            entry.fingerprint = ""
        if history:
            return CaseDocument(scan, self.structures, history, reference)
        if stored:
            # The index may lack a structure if the program was killed between two writes.
            missing = stored.structures.keys() - self.structures.records.keys()
            self.structures.put({key: StructureRecord(stored.structures[key]) for key in missing})
            return CaseDocument(
                scan, self.structures, History(stored.state, stored.results_digest), reference
            )
        state = CaseState() if entry.legacy and entry.legacy.is_corrected else self.results.read(case, scan)
        document = CaseDocument(
            scan, self.structures, History(state, self.results.compute_digest(case)), reference
        )
        if entry.legacy:
            restore_legacy_case(document, case, entry, self.corrections)
        return document

    def _merge_results(self, document: CaseDocument, case: Case) -> bool:
        """Return whether the case has a result that `document` had not seen."""
        digest = self.results.compute_digest(case)
        if digest in ("", document.history.results_digest):
            return False
        document.execute(ApplyResults(self.results.read(case, document.scan)))
        document.history.results_digest = digest
        return True

    def _save_document(self, name: str, document: CaseDocument) -> None:
        self.get_entry(name).verdict = document.status
        labels = document.reference.labels if document.reference.is_painted else None
        save = partial(self._write_document, self.cases[name], document.scan, document.to_stored(), labels)
        self.saves.submit(("document", name), save, name)

    def _write_document(
        self, case: Case, scan: Scan, stored: StoredCase, painted_labels: Array | None
    ) -> None:
        entry = self.get_entry(case.name)

        def adopt_revision() -> None:
            entry.revision = stored_entry.revision
            entry.legacy = None

        in_use_error = None
        # A retry must neither conflict with its own revision nor overlook another window's, so the
        # revision is adopted exactly when the index has it.
        with self._edit_index(adopt_revision) as index:
            stored_entry = index.cases.setdefault(case.name, CaseEntry())
            if stored_entry.revision > entry.revision:
                raise ConflictError(f"{case.name} was changed in another window; open it again to see that")
            if painted_labels is not None:
                write_scan(self._get_painted_path(case), scan.with_data(painted_labels))
            write_case(self._get_document_path(case.name), stored)
            stored_entry.verdict = stored.state.get_status(scan)
            stored_entry.revision += 1
            stored_entry.legacy = None
            try:
                self._write_shape_files(case, scan, stored, stored_entry)
            except FileInUseError as error:
                in_use_error = error  # the index must still be written
        if in_use_error:
            raise DerivedFileError(in_use_error)

    def _write_shape_files(self, case: Case, scan: Scan, stored: StoredCase, entry: CaseEntry) -> None:
        """Write the document's mask and shapes for other programs, and remove its outdated ones."""
        result = to_segmentation(stored.state, scan, self.structures.get)
        stems = result_files.make_result_stems(case.name, [structure.name for structure in result.structures])
        paths = result_files.write_result(self.corrections, case, result, stems)
        current = [path.relative_to(self.corrections).as_posix() for path in paths]
        # Where letter case is ignored, an outdated name may be that of a current file.
        for outdated in (self.corrections / name for name in set(entry.files) - set(current)):
            if outdated.exists() and not any(map(outdated.samefile, paths)):
                outdated.unlink()
        entry.files = current

    def _write_models(self, models: Mapping[str, Model | None]) -> None:
        with self._lock_directory():
            for name, model in models.items():
                if model and model.is_trained:
                    model.save(self.directory / name)
                else:
                    (self.directory / name).unlink(missing_ok=True)

    def _save_structures(self) -> None:
        self._save_index("structures", lambda index: None)

    def _save_index(self, key: Hashable, change_index: Callable[[ReviewIndex], object]) -> None:
        def save() -> None:
            with self._edit_index() as index:
                change_index(index)

        self.saves.submit(key, save)

    @contextmanager
    def _edit_index(self, on_written: Callable[[], object] | None = None) -> Iterator[ReviewIndex]:
        """Yield the stored index, and then write it with this window's changes to the structures.

        `on_written` is called once the index is written, even if the table of verdicts then fails.
        """
        with self._lock_directory():
            index = read_index(self.directory)
            yield index
            records = self.structures.records
            table = index.get_structures()
            forgotten_ids = self._saved_records.keys() - records.keys()
            table.prune(table.records.keys() - forgotten_ids)
            table.source_ids = self.structures.source_ids | table.source_ids
            table.put(
                {key: record for key, record in records.items() if self._saved_records.get(key) != record}
            )
            index.set_structures(table)
            write_index(self.directory, index)
            self._saved_records = records
            if on_written is not None:
                on_written()
            try:
                write_verdicts(self.directory, index)
            except FileInUseError as error:
                raise DerivedFileError(error) from error

    def _adopt_structures(self, index: ReviewIndex) -> None:
        self.structures.replace_all(index.get_structures())
        self._saved_records = self.structures.records

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        with wrap_write_errors(self.directory):
            self.directory.mkdir(exist_ok=True)
            with self._lock:
                yield


def _find_cases(images: Path, labels: Path | None) -> dict[str, Case]:
    return {case.name: case for case in find_cases(images, labels or images)[0]}


def _set_fields(target: ReviewIndex | CaseEntry, fields: Mapping[str, Any]) -> None:
    for key, value in fields.items():
        setattr(target, key, value)
