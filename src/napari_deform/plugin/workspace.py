"""What the panels of one viewer share. It outlives the dock, so closing that loses nothing."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from qtpy.QtCore import QObject, Signal
from qtpy.QtOpenGLWidgets import QOpenGLWidget

from napari_deform.completion.scribbles import resolve_scribbles
from napari_deform.core.progress import Progress
from napari_deform.data.annotations import BACKGROUND_NAME, Annotation, merge_annotations
from napari_deform.data.case import StructureId
from napari_deform.editing.document import Change, Command
from napari_deform.editing.models import ModelHistory
from napari_deform.editing.review.store import Review
from napari_deform.editing.review.tasks import read_annotations
from napari_deform.editing.structure_table import StructureTable
from napari_deform.model.model import Model
from napari_deform.model.settings import Settings
from napari_deform.plugin.actions import Actions
from napari_deform.plugin.edit_queue import JOB_KEY, EditQueue
from napari_deform.plugin.jobs import JobRunner
from napari_deform.plugin.layer_sync.examples import ExampleKey, LayerExample, find_sources, read_examples
from napari_deform.plugin.layer_sync.sync import LayerSync
from napari_deform.plugin.layer_sync.views import CaseView
from napari_deform.plugin.overlays.mreps import MRepLayers
from napari_deform.plugin.review_session import ReviewSession
from napari_deform.plugin.selection import StructureSelection

MAX_CLICK_DISTANCE = 4  # screen pixels between press and release

_workspaces: weakref.WeakKeyDictionary[Any, Workspace] = weakref.WeakKeyDictionary()


def get_workspace(viewer: Any) -> Workspace:
    """Return the workspace of `viewer`, creating it on first use."""
    viewer = getattr(viewer, "__wrapped__", viewer)  # napari passes plugins a proxy
    if viewer not in _workspaces:
        _workspaces[viewer] = Workspace(viewer)
    return _workspaces[viewer]


class Workspace(QObject):
    model_changed = Signal()
    clicked = Signal(object)  # on the canvas without dragging, in world coordinates
    _structures_changed = Signal()  # carries a table's event from any thread to the main one

    def __init__(self, viewer: Any) -> None:
        super().__init__()
        self._viewer = weakref.ref(viewer)
        self.dock: Any = None
        self.settings = Settings()
        self.excluded_examples: set[ExampleKey] = set()  # that the user has unticked
        # By layer id or review directory: the label that the user has said is the background of its strokes,
        # or "" if they are no strokes.
        self._stroke_backgrounds: dict[str | Path, str] = {}
        self.viewer_structures = StructureTable()  # of the images that are not in a review
        self.models = ModelHistory(self.viewer_structures)
        self.jobs = JobRunner()
        self.queue = EditQueue(self.jobs)
        self.selection = StructureSelection(self)
        self.mreps = MRepLayers(weakref.proxy(viewer), self.selection.get_hidden_names)
        self.sync = LayerSync(self)
        self.session = ReviewSession(self)
        self.actions = Actions(self)

        self._structures_changed.connect(self._on_structures_changed)
        self.watch_structures(self.viewer_structures)
        self.models.changed.connect(self._emit_model_changed)
        self.models.model_selected.connect(self._cancel_training)
        self.models.releasing.connect(self._prune_structures)
        viewer.layers.events.removing.connect(self._make_canvas_current)
        viewer.mouse_drag_callbacks.append(self._on_mouse)
        viewer.bind_key("Control-Z", lambda _: self.actions.undo(), overwrite=True)
        viewer.bind_key("Control-Shift-Z", lambda _: self.actions.redo(), overwrite=True)

    @property
    def viewer(self) -> Any:
        return self._viewer()

    @property
    def model(self) -> Model:
        return self.models.model

    @property
    def review(self) -> Review | None:
        return self.session.review

    @property
    def structures(self) -> StructureTable:
        """The structures of the image in view, or else of the model."""
        view = self.sync.find_active_view()
        return view.document.structures if view else self.models.structures

    def submit(
        self,
        view: CaseView,
        command: Command,
        on_committed: Callable[[Change], object] | None = None,
        on_preview: Callable[[Any], object] | None = None,
    ) -> None:
        """Queue `command` for `view`. The layers show the document afterwards, whether or not it succeeds.

        `on_committed` and `on_preview` are as for `EditQueue.submit`.
        """
        self.queue.submit(view.document, command, on_committed, on_preview)
        self.sync.invalidate(view)

    def load_model(self, model: Model) -> None:
        """Use a model whose training cases are not available, so that Train fine-tunes it."""
        self.models.use(model, base=model)

    def watch_structures(self, structures: StructureTable) -> None:
        structures.changed.connect(self._emit_structures_changed)

    def prepare_layer_examples(self) -> Callable[[Progress], list[LayerExample]]:
        """Return a function that reads the viewer's examples as they are now, for a worker to call."""
        typed_names = self.viewer_structures.get_customized_names()
        return partial(read_examples, find_sources(self.viewer, self.sync), typed_names)

    def set_stroke_background(self, name: str) -> None:
        """Record that the label `name` is the background in the present examples, or with "" that none is."""
        keys: list[str | Path] = [source.ids[0] for source in find_sources(self.viewer, self.sync)]
        if self.review:
            keys.append(self.review.directory)
        self._stroke_backgrounds = dict.fromkeys(keys, name)

    def prepare_annotations(self) -> Callable[[Progress], list[Annotation]]:
        """As `prepare_layer_examples`, for the ticked examples together with those of the review."""
        read_layer_examples = self.prepare_layer_examples()
        excluded = set(self.excluded_examples)
        review = self.review
        backgrounds = self._stroke_backgrounds

        def read_all(progress: Progress) -> list[Annotation]:
            items = [
                (example.annotation, backgrounds.get(example.key[0]))
                for example in read_layer_examples(progress.subrange(0, 0.2))
                if example.key not in excluded
            ]
            if review:
                reviewed = read_annotations(review, progress.subrange(0.2, 0.5))
                items += [(annotation, backgrounds.get(review.directory)) for annotation in reviewed]
            annotations = [
                replace(annotation, name=BACKGROUND_NAME) if annotation.name == background else annotation
                for annotation, background in items
            ]
            are_exact = all(background == "" for _, background in items)
            return resolve_scribbles(merge_annotations(annotations), are_exact, progress.subrange(0.5, 1))

        return read_all

    def forget_dock(self) -> None:
        """Its jobs would report to deleted widgets. Edits go on."""
        self.dock = None
        for key in self.jobs.running.keys() - {JOB_KEY}:
            self.jobs.cancel(key)

    def _emit_model_changed(self) -> None:
        self.model_changed.emit()

    def _cancel_training(self) -> None:
        self.jobs.cancel("train")  # or it would replace the model that the user has just chosen

    def _emit_structures_changed(self) -> None:
        self._structures_changed.emit()

    def _on_structures_changed(self) -> None:
        self.models.refresh()
        self.sync.invalidate()

    def _prune_structures(self, model_ids: set[StructureId]) -> None:
        """An earlier model's structures leave the list, unless a shape or the user has a use for them."""
        used_ids = set(model_ids)
        for view in self.sync.views.values():
            for state in view.document.history.get_states():
                used_ids.update(shape.structure_id for shape in state.shapes)
                used_ids.update(exclusion.structure_id for exclusion in state.exclusions)
                used_ids.update(mark.name for mark in state.marks)
        if self.queue.is_busy:  # a waiting command may hold any id
            return
        self.viewer_structures.prune(used_ids)
        if self.review and self.model.is_trained:
            ids_by_name = self.review.structures.get_ids_by_name()
            released_names = {structure.name for structure in self.model.structures} & ids_by_name.keys()
            self.review.forget_structures({ids_by_name[name] for name in released_names} - used_ids)

    def _make_canvas_current(self, event: Any) -> None:
        """napari flushes the canvas's OpenGL commands on removing a layer, whichever context is current."""
        if self.dock is not None:
            for canvas in self.dock.window().findChildren(QOpenGLWidget):
                canvas.makeCurrent()

    def _on_mouse(self, viewer: Any, event: Any) -> Iterator[None]:
        press_position = np.array(event.pos)
        is_plain = event.button == 1 and not event.modifiers
        yield
        while event.type == "mouse_move":
            yield
        if (
            is_plain
            and viewer.dims.ndisplay == 2
            and np.linalg.norm(event.pos - press_position) < MAX_CLICK_DISTANCE
        ):
            self.clicked.emit(tuple(event.position))
