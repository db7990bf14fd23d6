"""Running long computations in worker threads, and the status that they report."""

import atexit
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from threading import Event
from typing import Any

from qtpy.QtCore import QCoreApplication, QObject, QRunnable, QThreadPool, Signal

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import Progress
from napari_deform.core.threads import limit_blas_threads

MAX_THREADS = 16  # more than the jobs that can run at once, so that an edit never waits for training
EXIT_TIMEOUT_MS = 5000


@dataclass(eq=False)
class Job:
    """A computation with its callbacks, which run on the main thread.

    Attributes
    ----------
    title : str
        Shown with a progress bar. A job with no title runs unseen.
    on_end : callable, optional
        Called last, however the job ends.
    """

    function: Callable[[Progress], Any]
    on_done: Callable[[Any], object] | None = None
    title: str = ""
    on_preview: Callable[[Any], object] | None = None
    on_end: Callable[[], object] | None = None
    can_cancel: bool = True
    cancel_event: Event = field(default_factory=Event)
    start_time: float = 0


class _WorkerSignals(QObject):
    """It has no parent, so that it outlives a closed viewer."""

    reported = Signal(object, float, object)
    ended = Signal(object, object, object)


class _Worker(QRunnable):
    def __init__(self, job: Job, signals: _WorkerSignals) -> None:
        super().__init__()
        self._job = job
        self._signals = signals

    def run(self) -> None:
        job = self._job
        try:
            with limit_blas_threads():
                result = job.function(Progress(partial(self._signals.reported.emit, job), job.cancel_event))
        except Exception as error:
            self._signals.ended.emit(job, None, error)
        else:
            self._signals.ended.emit(job, result, None)


class JobRunner(QObject):
    """Jobs with different keys run concurrently. A new job replaces the one with its key."""

    status_changed = Signal(str, bool)  # the text, and whether it is a warning
    progressed = Signal(float, float)  # the fraction that is done, and the seconds that it has taken
    running_changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.running: dict[str, Job] = {}
        self.status = ""
        self._error_status = ""
        self._signals = _WorkerSignals()
        self._signals.reported.connect(self._on_reported)
        self._signals.ended.connect(self._on_ended)
        if application := QCoreApplication.instance():
            application.aboutToQuit.connect(partial(_cancel_all, self.running))
        atexit.register(_cancel_all, self.running)

    def start(self, key: str, job: Job) -> None:
        self.cancel(key)
        self.running[key] = job
        job.start_time = time.monotonic()
        _get_thread_pool().start(_Worker(job, self._signals))
        if job.title:
            self.progressed.emit(0, 0)
            self.set_status(f"{job.title}…")
        self.running_changed.emit()

    def cancel(self, key: str) -> None:
        if job := self._remove(key):
            job.cancel_event.set()
            if job.on_end:
                job.on_end()

    def cancel_visible(self) -> None:
        for key, job in list(self.running.items()):
            if job.title and job.can_cancel:
                self.cancel(key)
                self.set_status("Cancelled.")

    def set_status(self, text: str, is_warning: bool = False) -> None:
        self.status = text
        self.status_changed.emit(text, is_warning)

    def reset_status(self) -> None:
        """Replace the last message by the title of a running job, or by nothing."""
        self.set_status(next((f"{job.title}…" for job in self.running.values() if job.title), ""))

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Show a `DeformError` in the status line instead of as a traceback."""
        try:
            yield
        except DeformError as error:
            text = str(error)  # it may begin with a file name, whose letter case must stay
            self._error_status = text if ":" in text else text[:1].upper() + text[1:]
            self.set_status(self._error_status, is_warning=True)

    def clear_error(self, event: object = None) -> None:
        if self.status and self.status == self._error_status:
            self.set_status("")

    def _remove(self, key: str) -> Job | None:
        job = self.running.pop(key, None)
        if job and self.status == f"{job.title}…":
            self.reset_status()
        self.running_changed.emit()
        return job

    def _on_reported(self, job: Job, fraction: float, preview: Any) -> None:
        if job.cancel_event.is_set():
            return
        if job.title:
            self.progressed.emit(fraction, time.monotonic() - job.start_time)
        if job.on_preview and preview is not None:
            job.on_preview(preview)

    def _on_ended(self, job: Job, result: Any, error: Exception | None) -> None:
        if job.cancel_event.is_set():
            return
        self._remove(next(key for key, other in self.running.items() if other is job))
        try:
            with self.report_errors():
                if error:
                    raise error
                if job.on_done:
                    job.on_done(result)
        finally:
            if job.on_end:
                job.on_end()


@cache
def _get_thread_pool() -> QThreadPool:
    pool = QThreadPool()
    pool.setMaxThreadCount(MAX_THREADS)
    return pool


@atexit.register  # before any `_cancel_all` is registered, so it runs after them all
def _wait_for_workers() -> None:
    """A script can end without quitting Qt, and a worker that outlives Qt aborts the process."""
    _get_thread_pool().waitForDone(EXIT_TIMEOUT_MS)


def _cancel_all(running: dict[str, Job]) -> None:
    for job in running.values():
        job.cancel_event.set()
    running.clear()
