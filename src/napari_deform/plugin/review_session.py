"""A viewer's open review, and the case that it shows."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtCore import QObject, Signal

from napari_deform.core.progress import Progress
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.review.store import Review
from napari_deform.model.model import Model
from napari_deform.plugin.jobs import Job
from napari_deform.plugin.layer_sync.case_layers import scroll_to_case, show_case
from napari_deform.plugin.layer_sync.views import CaseView

if TYPE_CHECKING:
    from napari_deform.plugin.workspace import Workspace

OPENING_TITLE = "Opening"


class ReviewSession(QObject):
    """Opening goes through the edit queue, so every earlier edit is committed and saved first."""

    opened = Signal()  # a review, or other labels or results for it
    case_opened = Signal()
    saved = Signal(str, object)  # a case name or "", and the error if there was one
    stepped = Signal(int)  # the user asks for the next or the previous case

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self.review: Review | None = None
        self.view: CaseView | None = None
        self.case_name = ""
        self._saved_models: tuple[Model | None, Model | None] = None, None
        workspace.model_changed.connect(self._save_models)

    def open(self, images: Path, labels: Path | None = None, results: Path | None = None) -> None:
        current = self.review

        def load_review(progress: Progress) -> tuple[Review, Model | None, Model | None]:
            if current:
                current.saves.flush()
            review = Review(images, labels, results)
            if not current or review.directory != current.directory:
                return review, *review.read_models()
            review.saves.flush()
            current.cases = review.cases  # the open review goes on, with its undo histories
            if labels:
                current.set_labels(labels)
            if results:
                current.set_results(results)
            return current, None, None

        self._submit(
            Job(load_review, lambda loaded: self._on_opened(*loaded), OPENING_TITLE, can_cancel=False)
        )

    def open_case(self, name: str) -> None:
        if review := self.review:
            on_done = partial(self._on_case_opened, review, name)
            self._workspace.queue.drop_waiting(lambda job: isinstance(job.function, _CaseLoader))
            self._submit(Job(_CaseLoader(review, name), on_done, OPENING_TITLE, can_cancel=False))

    def step(self, direction: int) -> None:
        """Go one case of the review in `direction` (1 or -1), or with no review one slice or frame."""
        dims = self._workspace.viewer.dims
        if self.review:
            self.stepped.emit(direction)
        elif dims.not_displayed:
            axis = dims.not_displayed[0]
            dims.set_current_step(axis, dims.current_step[axis] + direction)

    def _submit(self, job: Job) -> None:
        if self.view and self.view.is_open:
            self._workspace.sync.read_edits(self.view)
        self._workspace.queue.cancel_fits()
        self._workspace.queue.submit_job(job)

    def _on_opened(self, review: Review, model: Model | None, base: Model | None) -> None:
        workspace = self._workspace
        models = workspace.models
        if review is not self.review:
            # A model that the user has in hand knows other cases, so training here fine-tunes it.
            if model is None and models.model.is_trained:
                model = models.model
                base = models.base or model
            else:
                self._saved_models = model, base
            self.review = None
            models.set_structures(review.structures, model or Model(), base)
            self.review = review
            review.saves.finished.connect(self._emit_saved)
            workspace.watch_structures(review.structures)
            workspace.selection.select(None)
            self._save_models()
        workspace.sync.layers_changed.emit()
        self.opened.emit()

    def _on_case_opened(self, review: Review, name: str, document: CaseDocument) -> None:
        if review is not self.review:
            return
        workspace = self._workspace
        if self.view and self.view.is_open:
            workspace.sync.read_edits(self.view)  # what was drawn while the next case loaded
        self.view = show_case(workspace, document, self.view)
        self.case_name = name
        scroll_to_case(workspace.viewer, self.view, review.results.get_worst_plane(name, document.scan))
        workspace.actions.resume_tool()
        self.case_opened.emit()

    def _emit_saved(self, name: str, error: Exception | None) -> None:
        self.saved.emit(name, error)

    def _save_models(self) -> None:
        models = self._workspace.models
        if self.review and (
            models.model is not self._saved_models[0] or models.base is not self._saved_models[1]
        ):
            if models.model.is_trained or self._saved_models[0] is not None:
                self.review.save_models(models.model, models.base)
            self._saved_models = models.model, models.base


class _CaseLoader:
    """Loads all of a case that is slow to load."""

    def __init__(self, review: Review, name: str) -> None:
        self._review = review
        self._name = name

    def __call__(self, progress: Progress) -> CaseDocument:
        document = self._review.open_document(self._name)
        if document.reference.exists:
            _ = document.reference.labels
        _ = document.to_segmentation().parts
        return document
