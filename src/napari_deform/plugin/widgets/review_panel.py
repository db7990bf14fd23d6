"""The tab for labelling and reviewing a folder of cases."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QLineEdit, QWidget

from napari_deform.core.progress import Progress
from napari_deform.data.case import Status
from napari_deform.editing.models import BoundModel
from napari_deform.editing.review import tasks
from napari_deform.editing.review.save_queue import DerivedFileError
from napari_deform.editing.review.store import Review
from napari_deform.editing.review.suggestions import suggest_case
from napari_deform.evaluation.label_audit import audit_labels
from napari_deform.io.datasets.discovery import find_dataset_directories
from napari_deform.model.settings import Settings
from napari_deform.plugin import commands
from napari_deform.plugin.jobs import Job
from napari_deform.plugin.widgets import controls
from napari_deform.plugin.widgets.case_table import VERDICT_TEXTS, CaseTable
from napari_deform.plugin.workspace import Workspace

EXPORT_FORMATS = {
    "Masks only": None,
    "With RTSTRUCT": "rtstruct",
    "With DICOM SEG": "seg",
    "With Slicer files": "slicer",
    "With QuPath GeoJSON": "geojson",
    "With Fiji ROIs": "imagej",
}


class ReviewPanel(QWidget):
    changed = Signal()  # a verdict

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.jobs = workspace.jobs
        self.session = workspace.session
        self._has_save_error = False

        images = controls.make_button(
            "Images…",
            "Open a folder of images, or go on with its review.",
            self._choose_images,
            "open_folder",
        )
        labels = controls.make_button(
            "Labels…", "Add a folder of reference labels.", partial(self._choose, "labels")
        )
        results = controls.make_button(
            "Results…", "Add the output folder of a batch run.", partial(self._choose, "results")
        )
        self.cases = CaseTable()
        self.cases.case_selected.connect(self.session.open_case)
        self.note = controls.set_tooltip(QLineEdit(), "A note on this case. It is saved as you type.")
        self.note.setPlaceholderText("Note")
        self.note.textEdited.connect(self._on_note_edited)
        self.format = controls.make_combo_box(
            EXPORT_FORMATS, "A file of named structures for each case, beside its mask."
        )
        tools = controls.make_column(self.cases, self.note, *self._make_button_rows())
        self._review_widgets = labels, results, tools
        for widget in self._review_widgets:
            widget.setEnabled(False)
        controls.fill_panel(self, controls.make_row(images, labels, results), tools, stretch=False)
        self.session.opened.connect(self._on_opened)
        self.session.case_opened.connect(self._on_case_opened)
        self.session.saved.connect(self._on_saved)
        self.session.stepped.connect(self.cases.move_selection)
        self._on_opened()

    def _make_button_rows(self) -> list[QWidget]:
        moves = [
            controls.make_button(
                name.capitalize(),
                f"Go to the case {direction}. Key: {commands.KEYS[name]}.",
                partial(commands.run, self.workspace.viewer, name),
                name,
            )
            for name, direction in (("previous", "above"), ("next", "below"))
        ]
        suggest = controls.make_button(
            "Suggest case", "Open the case whose labels would teach the model most.", self.suggest, "suggest"
        )
        use_labels = controls.make_button(
            "Copy labels",
            "Replace this case's shapes by its reference labels.",
            self.workspace.actions.use_reference,
            "use_labels",
        )
        segment = controls.make_button(
            "Segment all",
            "Run the model on every case, and sort them worst first.\nYour edits and verdicts stay.",
            self.segment_all,
            "segment_all",
        )
        score = controls.make_button(
            "Score", "Write a table and a page of all results against their labels.", self.score, "score"
        )
        audit = controls.make_button(
            "Check labels", "Compare each label with a model trained without it.", self.audit, "audit"
        )
        export = controls.make_button(
            "Export…", "Write every case as it was last left, with one table.", self.export, "export"
        )
        return [
            controls.make_row(*moves, suggest, use_labels),
            controls.make_row(segment, score, audit),
            controls.make_row(self.format, export),
        ]

    def open(self, images: Path, labels: Path | None = None, results: Path | None = None) -> None:
        self.session.open(images, labels, results)

    def export(self, directory: Path | None = None) -> None:
        if self.session.review and (directory := directory or controls.ask_for_directory(self, "Export to")):
            format = EXPORT_FORMATS[self.format.currentText()]
            self._start_task(
                "export",
                "Exporting",
                lambda review, progress: tasks.export_review(review, directory, format, progress),
                partial(self._on_exported, directory),
            )

    def suggest(self) -> None:
        self._start_task("suggest", "Comparing the cases", suggest_case, self.cases.select_case)

    def segment_all(self) -> None:
        if (review := self.session.review) is None or not self.workspace.model.is_trained:
            self.jobs.set_status("Train or load a model first.", is_warning=True)
            return
        model = BoundModel.from_model(self.workspace.model, review.structures)
        self._start_task(
            "batch",
            "Segmenting",
            lambda review, progress: tasks.segment_all(review, model, progress),
            self._on_segmented,
        )

    def score(self) -> None:
        self._start_task(
            "batch", "Scoring", tasks.write_review_scores, lambda page: self.jobs.set_status(f"Wrote {page}.")
        )

    def audit(self) -> None:
        self._start_task(
            "batch", "Checking the labels", partial(_audit_labels, self.workspace.settings), self._on_audited
        )

    def _start_task(
        self, key: str, title: str, task: Callable[[Review, Progress], Any], on_done: Callable[[Any], object]
    ) -> None:
        """Run `task` on the review once the edits so far are committed."""
        if (review := self.session.review) is None:
            return

        def finish_task(result: Any) -> None:
            if review is self.session.review:
                on_done(result)

        if (view := self.session.view) and view.is_open:
            self.workspace.sync.read_edits(view)
        self.workspace.queue.call_after_edits(
            partial(self.jobs.start, key, Job(partial(task, review), finish_task, title))
        )

    def _on_opened(self) -> None:
        if (review := self.session.review) is None:
            return
        for widget in self._review_widgets:
            widget.setEnabled(True)
        self.format.setCurrentIndex(all(case.series_paths for case in review.cases.values()))
        self._show_cases(review, review.index.current)

    def _show_cases(self, review: Review, current_name: str) -> None:
        self.cases.fill(review)
        names = self.cases.get_case_names()
        self._summarize("summarize", review, names)
        self.cases.select_case(current_name if current_name in names else names[0])

    def _summarize(self, key: str, review: Review, names: list[str]) -> None:
        self.jobs.start(
            key, Job(partial(tasks.summarize_cases, review, names), on_preview=self.cases.show_summary)
        )

    def _on_segmented(self, result: None) -> None:
        assert self.session.review is not None
        self._show_cases(self.session.review, "")

    def _on_case_opened(self) -> None:
        review = self.session.review
        assert review is not None
        name = self.session.case_name
        self.note.setText(review.get_entry(name).note)
        # The flags are of the batch result, which an accepted case does not show.
        is_accepted = review.get_entry(name).verdict is Status.ACCEPTED
        flags = [] if is_accepted else review.results.get_flags(name)
        summary = f"Flagged: {'; '.join(flags)}." if flags else f"Edits are saved in {review.directory.name}."
        self.jobs.set_status(
            " ".join([f"{name}.", summary, *review.notices]), is_warning=bool(flags or review.notices)
        )
        review.notices.clear()

    def _on_saved(self, name: str, error: Exception | None) -> None:
        if isinstance(error, DerivedFileError):
            self._has_save_error = False
            self.jobs.set_status(f"Your edits are saved. {error}.", is_warning=True)
        elif error:
            self._has_save_error = True
            self.jobs.set_status(f"Not saved: {error}", is_warning=True)
            return
        if (review := self.session.review) and name in review.cases:
            if self._has_save_error:
                self._has_save_error = False
                self.jobs.set_status("All edits are saved now.")
            self.cases.set_value(name, "verdict", VERDICT_TEXTS[review.get_entry(name).verdict])
            self.changed.emit()
            self._summarize(f"summarize {name}", review, [name])

    def _on_note_edited(self, text: str) -> None:
        if self.session.review and self.session.case_name:
            self.session.review.update_entry(self.session.case_name, note=text)

    def _on_exported(self, directory: Path, statuses: Mapping[str, Status]) -> None:
        counts = Counter(statuses.values())
        sentences = [f"Exported to {directory}."]
        if rejected := [name for name, status in statuses.items() if status is Status.REJECTED]:
            names = ", ".join([*rejected[:3], "…"] if rejected[3:] else rejected)
            sentences.append(f"Rejected cases, which have no files: {len(rejected)} ({names}).")
        if open_count := counts[Status.UNREVIEWED] + counts[Status.PARTLY_ACCEPTED]:
            sentences.append(f"Cases that are not wholly reviewed: {open_count}. The table says which.")
        self.jobs.set_status(" ".join(sentences), is_warning=len(sentences) > 1)

    def _on_audited(self, scores: dict[str, float]) -> None:
        assert self.session.review is not None
        for name, score in scores.items():
            self.session.review.update_entry(name, label_dice=score)
            self.cases.set_value(name, "label_dice", round(score, 3))
        self.cases.sort_by("label_dice")
        self.jobs.set_status("The labels that a model trained without them disagrees with most come first.")

    def _choose_images(self) -> None:
        if directory := controls.ask_for_directory(self, "A folder of images"):
            self.open(*find_dataset_directories(directory))

    def _choose(self, parameter: str) -> None:
        if (review := self.session.review) and (
            directory := controls.ask_for_directory(self, "Choose a folder")
        ):
            self.open(review.images, **{parameter: directory})


def _audit_labels(settings: Settings, review: Review, progress: Progress) -> dict[str, float]:
    annotations = tasks.read_annotations(review, progress.subrange(0, 0.05))
    return audit_labels(
        annotations, replace(settings, effort=settings.effort / 2), progress.subrange(0.05, 1)
    )
