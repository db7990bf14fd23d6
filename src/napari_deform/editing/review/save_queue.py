"""Writing a review's files in the background, in order."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

from psygnal import Signal

from napari_deform.core.errors import DeformError, FileInUseError


class ConflictError(DeformError):
    """Another window has changed the case, so a retry would not help."""


class DerivedFileError(FileInUseError):
    """The edits are saved, but a copy of them for other programs is in use, and so is outdated."""


class SaveQueue:
    """A save that fails holds back the later ones, and all are retried with the next save or `flush`.

    A `DerivedFileError` or a `ConflictError` is only reported.
    """

    finished = Signal(str, object)  # a case name or "", and the error or None; emitted on the writer's thread

    def __init__(self) -> None:
        self._writer = ThreadPoolExecutor(1)
        self._lock = Lock()
        self._pending: dict[Hashable, tuple[Callable[[], object], str]] = {}

    def submit(self, key: Hashable, save: Callable[[], object], case_name: str = "") -> None:
        """Queue `save` for the case `case_name`. It replaces a queued one with the same `key`."""
        with self._lock:
            self._pending[key] = save, case_name
        self._writer.submit(self._write_pending)

    def flush(self) -> None:
        """Wait until everything is saved, or raise `DeformError`."""
        if error := self._writer.submit(self._write_pending).result():
            raise DeformError(f"the last edits are not saved yet: {error}") from error

    def _write_pending(self) -> Exception | None:
        while self._pending:
            with self._lock:
                key, item = next(iter(self._pending.items()))
            save, case_name = item
            reported_error = None
            try:
                save()
            except (ConflictError, DerivedFileError) as error:
                reported_error = error
            except Exception as error:
                self.finished.emit(case_name, error)
                return error
            with self._lock:
                if self._pending[key] is item:
                    del self._pending[key]
            self.finished.emit(case_name, reported_error)
        return None
