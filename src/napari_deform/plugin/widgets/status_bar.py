"""The progress bar, Cancel and the status line."""

import html
from math import ceil

from qtpy.QtWidgets import QGridLayout, QProgressBar, QWidget

from napari_deform.plugin.jobs import JobRunner
from napari_deform.plugin.widgets import controls

MAX_STATUS_LENGTH = 240  # characters; more would push the buttons out of view
# Earlier estimates of the time left vary too much.
MIN_ESTIMATE_SECONDS = 3
MIN_ESTIMATE_FRACTION = 0.03


def format_time_left(fraction: float, elapsed_seconds: float) -> str:
    """Return the time left for work of which `fraction` has taken `elapsed_seconds`, or "" if unknown."""
    if elapsed_seconds < MIN_ESTIMATE_SECONDS or fraction < MIN_ESTIMATE_FRACTION:
        return ""
    seconds = elapsed_seconds * (1 - fraction) / fraction
    return (
        f"About {round(seconds / 60)} min left" if seconds > 90 else f"About {5 * ceil(seconds / 5)} s left"
    )


class StatusBar(QWidget):
    def __init__(self, jobs: JobRunner) -> None:
        super().__init__()
        self._jobs = jobs
        self.label = controls.make_note()
        self.bar = QProgressBar()
        self.cancel_button = controls.make_button(
            "Cancel",
            "Stop the work in hand. A model that training has already given stays.",
            jobs.cancel_visible,
            "cancel",
        )
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.bar, 0, 0)
        layout.addWidget(self.cancel_button, 0, 1)
        layout.addWidget(self.label, 1, 0, 1, 2)
        jobs.status_changed.connect(self._show_status)
        jobs.progressed.connect(self._show_progress)
        jobs.running_changed.connect(self._update_visibility)
        self._update_visibility()

    def _show_status(self, text: str, is_warning: bool) -> None:
        self.label.setText(text if len(text) <= MAX_STATUS_LENGTH else f"{text[:MAX_STATUS_LENGTH]}…")
        self.label.setToolTip(html.escape(text))
        self.label.setStyleSheet(f"color: {controls.ERROR_COLOUR}" if is_warning else "")

    def _show_progress(self, fraction: float, elapsed_seconds: float) -> None:
        self.bar.setValue(round(100 * fraction))
        self.bar.setFormat(format_time_left(fraction, elapsed_seconds) or "%p%")

    def _update_visibility(self) -> None:
        visible_jobs = [job for job in self._jobs.running.values() if job.title]
        self.bar.setVisible(bool(visible_jobs))
        self.cancel_button.setVisible(any(job.can_cancel for job in visible_jobs))
