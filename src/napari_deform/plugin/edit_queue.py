"""Running the user's edits one after another, off the main thread."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

from qtpy.QtCore import QObject, Signal

from napari_deform.core.progress import Progress
from napari_deform.editing.document import CaseDocument, Change, Command
from napari_deform.plugin.jobs import Job, JobRunner
from napari_deform.snake.shape import PlaneShape

JOB_KEY = "edit"
ANIMATED_PREVIEWS = 10
PREVIEW_SECONDS = 0.04


class EditQueue(QObject):
    """Each command starts from the state that the previous one left, so a slow one loses no later edit."""

    idle = Signal()

    def __init__(self, jobs: JobRunner) -> None:
        super().__init__()
        self._jobs = jobs
        self._waiting: deque[Job | Callable[[], object]] = deque()
        self.is_busy = False

    def submit(
        self,
        document: CaseDocument,
        command: Command,
        on_committed: Callable[[Change], object] | None = None,
        on_preview: Callable[[Any], object] | None = None,
    ) -> None:
        """Queue `command` for `document`, and call `on_committed` with its change.

        With `on_preview`, its first previews are slowed down enough to be seen.
        """

        def commit(change: Change) -> None:
            is_edit = change.is_undoable and change.state != document.state
            document.commit(change)
            if change.message:
                self._jobs.set_status(change.message, change.is_warning)
            elif is_edit:
                self._jobs.reset_status()
            if on_committed:
                on_committed(change)

        def apply(progress: Progress) -> Change:
            return command.apply(document, _throttle_previews(progress) if on_preview else progress)

        self.submit_job(Job(apply, commit, command.title, on_preview, can_cancel=bool(command.title)))

    def submit_job(self, job: Job) -> None:
        self._waiting.append(job)
        self._start_next()

    def call_after_edits(self, callback: Callable[[], object]) -> None:
        """Call `callback` on the main thread once the edits so far are committed."""
        self._waiting.append(callback)
        self._start_next()

    def drop_waiting(self, is_obsolete: Callable[[Job], bool]) -> None:
        self._waiting = deque(
            item for item in self._waiting if not (isinstance(item, Job) and is_obsolete(item))
        )

    def cancel_fits(self) -> bool:
        """Cancel the commands that run a model, and return whether there were any. Manual edits go on."""
        waiting_count = len(self._waiting)
        self.drop_waiting(lambda job: job.can_cancel)
        if (job := self._jobs.running.get(JOB_KEY)) and job.can_cancel:
            self._jobs.cancel(JOB_KEY)
            return True
        return len(self._waiting) < waiting_count

    def _start_next(self) -> None:
        if self.is_busy:
            return
        if not self._waiting:
            self.idle.emit()
            return
        self.is_busy = True
        item = self._waiting.popleft()
        if isinstance(item, Job):
            self._jobs.start(JOB_KEY, replace(item, on_end=self._on_finished))
            return
        try:
            with self._jobs.report_errors():
                item()
        finally:
            self._on_finished()

    def _on_finished(self) -> None:
        self.is_busy = False
        self._start_next()


def _throttle_previews(progress: Progress) -> Progress:
    """A snake fits too quickly to be seen, so hold its first previews, and drop the later ones."""
    preview_indices = count()

    def hold_preview(preview: Any) -> Any:
        if not isinstance(preview, PlaneShape):
            return preview
        if next(preview_indices) >= ANIMATED_PREVIEWS:
            return None
        time.sleep(PREVIEW_SECONDS)
        return preview

    return progress.subrange(0, 1, hold_preview)
