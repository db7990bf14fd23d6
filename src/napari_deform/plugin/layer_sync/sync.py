"""Keeping a viewer's layers and its documents in step. Layers only show documents, and report edits."""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from napari.layers import Image, Labels, Layer, Shapes
from qtpy.QtCore import QObject, QTimer, Signal

from napari_deform.core.errors import DeformError
from napari_deform.editing.commands.removal import DiscardShapes
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.instances import is_crowded
from napari_deform.model.serialization.case_file import GridSchema
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.layer_sync.labels_sync import MASK, LabelsSync
from napari_deform.plugin.layer_sync.outlines import finish_drawing, is_being_edited
from napari_deform.plugin.layer_sync.shape_rows import ShapeRows
from napari_deform.plugin.layer_sync.shapes_reader import ShapesReader
from napari_deform.plugin.layer_sync.shapes_writer import get_shapes_layers, write_shapes
from napari_deform.plugin.layer_sync.surface_sync import SurfaceSync
from napari_deform.plugin.layer_sync.views import CaseView

if TYPE_CHECKING:
    from napari_deform.plugin.workspace import Workspace

PANEL_DELAY_MS = 300  # with thousands of shapes, the totals and tables wait until the canvas shows an edit
RETRY_MS = 100  # while the user is in the middle of drawing


class LayerSync(QObject):
    refreshed = Signal()  # the layers show the documents
    layers_changed = Signal()  # a layer that may hold training examples was added, removed or changed
    _invalidated = Signal(object)  # carries `invalidate` from any thread to the main one

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self.views: dict[str, CaseView] = {}  # by image id
        self.rows = ShapeRows()
        self.shapes = ShapesReader(workspace, self.rows)
        self.labels = LabelsSync(workspace)
        self.surfaces = SurfaceSync(workspace)
        self.shows_masks = False
        self._stale_views: set[CaseView] = set()
        self._callbacks: deque[Callable[[], object]] = deque()
        self._is_writing = False
        self._timer = QTimer(self)
        self._timer.setSingleShot(True)
        self._timer.timeout.connect(self.refresh)
        self._panel_timer = QTimer(self)
        self._panel_timer.setSingleShot(True)
        self._panel_timer.timeout.connect(self.refreshed)
        self._invalidated.connect(self._on_invalidated)
        workspace.queue.idle.connect(self.schedule_refresh)
        events = workspace.viewer.layers.events
        events.inserted.connect(self._on_inserted)
        events.removed.connect(self._on_removed)
        events.reordered.connect(self._on_layer_changed)
        for layer in workspace.viewer.layers:
            self._watch(layer)

    @property
    def is_pending(self) -> bool:
        """Whether the layers or the panels may not show the documents yet."""
        return self._timer.isActive() or self._panel_timer.isActive()

    def get_view(self, image: Image | Labels) -> CaseView:
        """Return the view of `image`, with the layer's current pixels. Its document starts empty."""
        view = self.views.get(scans.get_layer_id(image))
        if view and view.is_reviewed:
            return view
        scan = scans.to_scan(image)
        if view and GridSchema.from_scan(view.document.scan).matches(scan):
            view.document.scan = scan
            return view
        if view:  # its outlines are adopted again where they lie on the new grid
            self.close_view(view)
        return self.add_view(CaseView(image, CaseDocument(scan, self._workspace.viewer_structures)))

    def add_view(self, view: CaseView) -> CaseView:
        self.views[view.image_id] = view
        view.document.changed.connect(partial(self.invalidate, view))
        self.invalidate(view)
        return view

    def close_view(self, view: CaseView) -> None:
        """Forget `view`.

        A reviewed case's shapes leave the layers at the next refresh. Others stay, unbound.
        """
        self.views.pop(view.image_id, None)
        view.is_open = False
        if view.is_reviewed:
            return
        for layer in get_shapes_layers(self._workspace.viewer):
            bindings = self.rows.get_bindings(layer)
            for row_id in [row_id for row_id, binding in bindings.items() if binding.view is view]:
                del bindings[row_id]
        for surface in [layer for layer, binding in self.surfaces.bindings.items() if binding.view is view]:
            del self.surfaces.bindings[surface]

    def find_active_view(self) -> CaseView | None:
        """Return the view of the image in view, or with no image that of a visible Labels layer."""
        viewer = self._workspace.viewer
        if (image := scans.get_image_in_view(viewer)) is not None:
            with suppress(DeformError):  # an action on it will name the cause
                return self.views.get(scans.get_layer_id(image)) or self.get_view(image)
        views = (
            self.views.get(scans.get_layer_id(layer)) for layer in reversed(viewer.layers) if layer.visible
        )
        return next(filter(None, views), None)

    def read_edits(self, view: CaseView) -> None:
        """Submit all that the visible layers hold for `view` and its document does not yet."""
        self.labels.read_strokes()
        for layer in get_shapes_layers(self._workspace.viewer):
            finish_drawing(layer)
            self.shapes.read_edits(layer)
            if layer.visible:
                self.shapes.adopt(layer, view)

    def get_selected_ids(self, view: CaseView) -> tuple[int, ...]:
        """Return the ids of the shapes of `view` that are selected in the active Shapes or Surface layer."""
        viewer = self._workspace.viewer
        active = viewer.layers.selection.active
        if active is not None and active in self.surfaces.bindings:
            binding = self.surfaces.bindings[active]
            return (binding.shape_id,) if binding.view is view else ()
        layers = [layer for layer in get_shapes_layers(viewer) if layer.visible]
        layers = [active] if active in layers else layers[-1:]
        return tuple(shape_id for layer in layers for shape_id in self.rows.get_selected_ids(layer, view))

    def invalidate(self, view: CaseView | None = None) -> None:
        """Have the layers show `view` again, or all views. Any thread may call it."""
        self._invalidated.emit(view)

    def call_when_current(self, callback: Callable[[], object]) -> None:
        """Call `callback` once the edits so far are committed and the layers show them."""
        for layer in get_shapes_layers(self._workspace.viewer):
            finish_drawing(layer)
        self._callbacks.append(callback)
        self.schedule_refresh()

    def schedule_refresh(self) -> None:
        self._timer.start(0)

    def _on_invalidated(self, view: CaseView | None) -> None:
        self._stale_views.update([view] if view else self.views.values())
        self.schedule_refresh()

    def refresh(self) -> None:
        workspace = self._workspace
        if workspace.viewer is None:
            return
        shapes_layers = get_shapes_layers(workspace.viewer)
        self.labels.read_strokes()
        if any(map(is_being_edited, shapes_layers)):
            self._timer.start(RETRY_MS)
            return
        for layer in shapes_layers if self._stale_views else ():
            self.shapes.read_edits(layer)
        if workspace.queue.is_busy:  # the layers hold edits that the documents do not yet
            return
        views = [view for view in self._stale_views if view.is_open]
        self._stale_views.clear()
        self._is_writing = True
        try:
            for view in views:
                self._write(view)
        finally:
            self._is_writing = False
        workspace.mreps.end_preview()
        if views:
            self.layers_changed.emit()
        if any(is_crowded(view.document) for view in views):
            self._panel_timer.start(PANEL_DELAY_MS)
        else:
            self.refreshed.emit()
        while self._callbacks:
            with workspace.jobs.report_errors():
                self._callbacks.popleft()()

    def _write(self, view: CaseView) -> None:
        viewer = self._workspace.viewer
        write_shapes(viewer, self.rows, view, self._workspace.selection.hidden_ids)
        for layer in get_shapes_layers(viewer):
            self.shapes.row_counts[layer] = layer.nshapes
        self.surfaces.write(view)
        if self.shows_masks and view.document.get_shapes():
            self.labels.get_layer(view, MASK)
        self.labels.write(view)

    def _watch(self, layer: Layer) -> None:
        if isinstance(layer, Labels):
            layer.events.paint.connect(self._on_painted)
        if scans.ROLE in layer.metadata:
            return
        layer.events.name.connect(self._on_layer_changed)
        if isinstance(layer, Shapes):
            self.shapes.row_counts[layer] = layer.nshapes
            layer.events.data.connect(self._on_shapes_edited)
            layer.events.mode.connect(self._on_mode_changed)
        elif isinstance(layer, Labels):
            layer.events.data.connect(self._on_layer_changed)
        elif isinstance(layer, Image):
            layer.events.visible.connect(self._on_layer_changed)

    def _on_inserted(self, event: Any) -> None:
        self._watch(event.value)
        if scans.ROLE not in event.value.metadata:
            self._on_layer_changed(event)

    def _on_removed(self, event: Any) -> None:
        layer = event.value
        shape_ids = defaultdict(set)
        if isinstance(layer, Shapes):
            bindings = self.rows.get_bindings(layer)
            for binding in bindings.values():
                shape_ids[binding.view].add(binding.shape_id)
            bindings.clear()
        elif surface := self.surfaces.bindings.pop(layer, None):
            shape_ids[surface.view].add(surface.shape_id)
        elif view := self.views.get(scans.get_layer_id(layer)):
            self.close_view(view)
        for view, removed_ids in shape_ids.items():
            if view.is_reviewed:
                self.invalidate(view)  # the layer comes back, or a verdict would approve unseen shapes
            elif view.is_open:
                self._workspace.queue.cancel_fits()
                self._workspace.submit(view, DiscardShapes(frozenset(removed_ids)))
        if scans.ROLE not in layer.metadata:
            self._on_layer_changed(event)

    def _on_layer_changed(self, event: Any) -> None:
        if not self._is_writing:
            self.layers_changed.emit()
            self.schedule_refresh()

    def _on_painted(self, event: Any) -> None:
        self.labels.record_stroke(event.source)
        self._on_layer_changed(event)

    def _on_mode_changed(self, event: Any) -> None:
        layer = event.source
        if layer.mode not in ("pan_zoom", "transform") and layer in self._workspace.viewer.layers:
            self.shapes.adopt(layer)  # so that the coming edit can be undone

    def _on_shapes_edited(self, event: Any) -> None:
        layer = event.source
        if self._is_writing or layer not in self._workspace.viewer.layers:
            return
        if event.action in ("added", "changed", "removed"):
            self.shapes.read_edits(layer)
            self._on_layer_changed(event)
