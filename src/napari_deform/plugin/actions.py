"""The buttons, keys and tools. Each gathers the arguments of a command for the image in view."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.layers import Image, Labels
from qtpy.QtCore import QObject, Signal

from napari_deform.core.errors import DeformError
from napari_deform.data.case import EditableShape, StructureId, count_frames
from napari_deform.data.drawings import Click, Drawing
from napari_deform.data.frames import are_frames_unrelated
from napari_deform.data.marks import Mark, MarkKind
from napari_deform.data.starts import Start
from napari_deform.data.structures import DEFAULT_NAME, Structure
from napari_deform.editing.commands.complete import Complete
from napari_deform.editing.commands.fitting import FitShapes, RemoveConstraint
from napari_deform.editing.commands.instances import MergeInstances, SplitInstances
from napari_deform.editing.commands.marks import AddMark
from napari_deform.editing.commands.outlines import AddOutlines, DrawOutline, EditOutlines, NewOutline
from napari_deform.editing.commands.pins import AddPin
from napari_deform.editing.commands.removal import ClearStructure, DeletePieces
from napari_deform.editing.commands.verdicts import Accept, Reject, UseReference
from napari_deform.editing.document import CaseDocument, Change, Constraint
from napari_deform.editing.instances import find_shape_at, is_crowded, list_uncertain_shapes
from napari_deform.editing.messages import format_length
from napari_deform.editing.models import BoundModel
from napari_deform.editing.training_data import BACKGROUND_VALUE
from napari_deform.editing.trust import list_uncertain_parts
from napari_deform.geometry.scan import Array, Plane, get_free_axes
from napari_deform.plugin.layer_sync import navigation, scans
from napari_deform.plugin.layer_sync.labels_sync import MASK, SCRIBBLES
from napari_deform.plugin.layer_sync.shapes_writer import get_drawing_layer, get_shapes_layers
from napari_deform.plugin.layer_sync.starts import read_start
from napari_deform.plugin.layer_sync.views import CaseView
from napari_deform.plugin.overlays import fit_markers
from napari_deform.plugin.sam_loader import SamLoader

if TYPE_CHECKING:
    from napari_deform.plugin.workspace import Workspace

SHAPES_MODES = {
    "draw": "add_polygon",
    "box": "add_rectangle",
    "select": "select",
    "split": "add_path",
    "merge": "add_path",
}  # by tool
INSTANCE_COMMANDS = {"split": SplitInstances, "merge": MergeInstances}
MAX_ZOOM_RADII = 8  # around a shape that the view goes to
BRUSH_TOOLS = ("paint", "scribble")
SCRIBBLE_BRUSH_SIZE = 3  # pixels


def _report_errors[**P](method: Callable[P, None]) -> Callable[P, None]:
    @wraps(method)
    def run_action(*arguments: Any, **keywords: Any) -> None:
        jobs = arguments[0].workspace.jobs
        jobs.clear_error()
        with jobs.report_errors():
            method(*arguments, **keywords)

    return run_action


class Actions(QObject):
    accepted = Signal()
    shape_selected = Signal(object, object)  # a view, and one of its shapes

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.workspace = workspace
        self.tool = ""  # the name of the tool's button, or "" for none
        self.marks_background = False
        self._last_uncertain = (-1.0, 0)  # the confidence and id of the uncertain shape that was shown last
        self._last_band_width = np.inf  # of the uncertain part that was shown last
        self.completes_as_solid = False
        self.sam_loader = SamLoader(workspace)
        self.snaps_on_draw = False
        self.judges_by_frame: bool | None = None  # as the user has chosen; None to decide from the pixels
        workspace.clicked.connect(self._on_click)
        workspace.selection.changed.connect(self._on_structure_selected)

    def get_view(self) -> CaseView:
        """Return the view of the image in view, after submitting what its layers hold."""
        sync = self.workspace.sync
        image = scans.get_image_in_view(self.workspace.viewer)
        view = sync.find_active_view() if image is None else sync.get_view(image)
        if view is None:
            raise DeformError("open an image and draw a rough outline on it, then press Fit")
        sync.read_edits(view)
        return view

    def is_judged_by_frame(self, document: CaseDocument) -> bool:
        if self.judges_by_frame is None:
            return are_frames_unrelated(document.scan)
        return self.judges_by_frame and document.scan.has_time_axis

    @_report_errors
    def select_tool(self, tool: str) -> None:
        previous_tool = self.tool
        self.tool = tool
        if tool in ("draw", "box", "click", *BRUSH_TOOLS):
            self.workspace.selection.restore()  # so that the list shows the structure that the tool adds to
        viewer = self.workspace.viewer
        active = viewer.layers.selection.active
        if active is not None and not isinstance(active, Image):
            active.mode = "pan_zoom"  # or a click would also draw
        if tool in SHAPES_MODES:
            viewer.layers.selection.active = layer = get_drawing_layer(viewer, self.get_view())
            layer.mode = SHAPES_MODES[tool]
        elif tool in BRUSH_TOOLS:
            viewer.layers.selection.active = labels = self._prepare_brush(self.get_view())
            labels.mode = "paint"
            if tool == "scribble":
                labels.brush_size = SCRIBBLE_BRUSH_SIZE
        if tool in ("box", "click") and tool != previous_tool:
            self.sam_loader.prepare()

    def resume_tool(self) -> None:
        """Go on with the same tool and structure in another case."""
        if self.tool:
            self.select_tool(self.tool)

    @_report_errors
    def fit(self) -> None:
        workspace = self.workspace
        view = self.get_view()
        shape_ids = workspace.sync.get_selected_ids(view)
        start = Start() if shape_ids else read_start(workspace.viewer, view, self._should_fit_solids())
        self._fit(view, shape_ids, start, is_animated=True)

    @_report_errors
    def complete(self) -> None:
        workspace = self.workspace
        view = self.get_view()
        command = Complete(
            self._bind_model(view),
            view.get_plane(workspace.viewer),
            workspace.selection.structure_id,
            self.completes_as_solid,
            self.sam_loader.get_sam,
        )
        on_preview = partial(fit_markers.show_preview, workspace.mreps, view)
        workspace.submit(view, command, partial(self._on_completed, view), on_preview)

    @_report_errors
    def set_marks_background(self, marks_background: bool) -> None:
        """Choose whether clicks and strokes are outside the structure."""
        self.marks_background = marks_background
        self._on_structure_selected()

    @_report_errors
    def accept(self) -> None:
        workspace = self.workspace
        view = self.get_view()
        workspace.queue.cancel_fits()  # their shapes would be approved unseen
        workspace.sync.surfaces.adopt(view)
        workspace.submit(
            view, Accept(self._get_frames(view), can_be_empty=view.is_reviewed), self._on_accepted
        )

    @_report_errors
    def reject(self) -> None:
        view = self.get_view()
        self.workspace.queue.cancel_fits()
        self.workspace.submit(view, Reject(self._get_frames(view)))

    @_report_errors
    def use_reference(self) -> None:
        view = self.get_view()
        self.workspace.submit(view, UseReference(self._get_frames(view)))

    @_report_errors
    def delete(self) -> None:
        workspace = self.workspace
        view = self.get_view()
        shape_ids = workspace.sync.get_selected_ids(view)
        plane = view.get_plane(workspace.viewer)
        workspace.submit(
            view, DeletePieces(shape_ids, plane, self._get_frames(view), workspace.selection.structure_id)
        )

    @_report_errors
    def clear(self) -> None:
        view = self.get_view()
        self.workspace.submit(
            view, ClearStructure(self.workspace.selection.structure_id, self._get_frames(view))
        )

    @_report_errors
    def remove_constraint(self, constraint: Constraint) -> None:
        view = self.get_view()
        self.workspace.submit(view, RemoveConstraint(self._bind_model(view), constraint))

    @_report_errors
    def go_to_uncertain(self) -> None:
        """Go to the uncertain instance after the last one that was shown."""
        view = self.get_view()
        shapes = list_uncertain_shapes(view.document)
        if not shapes:
            self.workspace.jobs.set_status("No object is doubtful.")
            return
        keys = [(shape.fit.confidence, shape.id) for shape in shapes]
        index = bisect_right(keys, self._last_uncertain) % len(shapes)
        shape = shapes[index]
        self._last_uncertain = keys[index]
        self.go_to_shape(view, shape)
        name = view.document.structures[shape.structure_id].name
        self.workspace.jobs.set_status(
            f"Doubtful object {index + 1} of {len(shapes)}: {name} {shape.fit.instance}, "
            f"confidence {shape.fit.confidence:.0%}."
        )

    @_report_errors
    def go_to_least_certain(self) -> None:
        """Go to the least certain part of any boundary, after the last one that was shown."""
        workspace = self.workspace
        view = self.get_view()
        parts = list_uncertain_parts(view.document, workspace.selection.structure_id)
        if not parts:
            raise DeformError("press Fit first; what you have drawn yourself has no uncertainty")
        widths = [part.band_width for part in parts]
        is_same_list = self._last_band_width in widths
        index = sum(width >= self._last_band_width for width in widths) % len(parts) if is_same_list else 0
        part = parts[index]
        self._last_band_width = part.band_width
        self.go_to_shape(view, part.shape)
        navigation.go_to(
            workspace.viewer, view.image, part.position, None if part.shape.is_solid else part.shape.plane
        )
        name = view.document.structures[part.shape.structure_id].name
        distance = format_length(part.band_width, view.document.scan)
        workspace.jobs.set_status(
            f"Uncertain part {index + 1} of {len(parts)}, at the centre of the view: the boundary of "
            f"{name} may be {distance} to either side."
        )

    def go_to_shape(self, view: CaseView, shape: EditableShape) -> None:
        """Centre the view on `shape`, zoom in if it is small, and select it."""
        viewer = self.workspace.viewer
        geometry = shape.fit.shape
        centre = geometry.points.mean(0)
        navigation.go_to(viewer, view.image, geometry.to_index(view.document.scan, centre))
        zoom = viewer.scene.camera.zoom
        corners = centre + MAX_ZOOM_RADII * geometry.radius * np.outer([-1, 1], np.ones_like(centre))
        navigation.zoom_to_points(viewer, view.image, geometry.to_index(view.document.scan, corners))
        viewer.scene.camera.zoom = max(zoom, viewer.scene.camera.zoom)
        self._select_shape(view, shape)

    def _select_shape(self, view: CaseView, shape: EditableShape) -> None:
        sync = self.workspace.sync

        def select_rows() -> None:
            for layer in get_shapes_layers(self.workspace.viewer):
                sync.rows.select_shape(layer, view, shape.id)

        view.active_shape_id = shape.id
        if is_crowded(view.document):
            sync.invalidate(view)
            sync.call_when_current(select_rows)
        else:
            select_rows()
        self.shape_selected.emit(view, shape)

    @_report_errors
    def undo(self) -> None:
        self._step_history(CaseDocument.undo, "Undone.", "There is nothing to undo.")

    @_report_errors
    def redo(self) -> None:
        self._step_history(CaseDocument.redo, "Redone.", "There is nothing to redo.")

    @_report_errors
    def add_outlines(self, view: CaseView, outlines: Sequence[NewOutline]) -> None:
        """Submit the `outlines` that the user has just drawn in `view`."""
        workspace = self.workspace
        drawing = outlines[0].drawing
        if self.tool == "box" and len(outlines) == 1 and drawing.is_box:
            self._add_mark(view, MarkKind.BOX, drawing.vertices, drawing.plane(view.document.scan))
        elif self.tool in INSTANCE_COMMANDS and len(outlines) == 1:
            workspace.submit(view, INSTANCE_COMMANDS[self.tool](drawing, workspace.selection.structure_id))
        elif len(outlines) > 1:
            workspace.submit(view, AddOutlines(tuple(outlines)))
        elif self.snaps_on_draw and not self._should_fit_solids():
            workspace.submit(view, AddOutlines(tuple(outlines)))
            self._fit(view, (outlines[0].shape_id,), Start())
        else:
            workspace.submit(view, DrawOutline(outlines[0], workspace.selection.structure_id))
            if self.snaps_on_draw:
                workspace.queue.call_after_edits(partial(self._fit_if_rough, view, outlines[0].shape_id))

    @_report_errors
    def edit_outlines(
        self, view: CaseView, drawings: Mapping[int, Sequence[Drawing]], dragged_vertex: Array | None
    ) -> None:
        """Submit the `drawings`, by shape id, that the user has changed or deleted in `view`.

        `dragged_vertex` is set if the edit only moved one vertex.
        """
        shape = view.document.find_shape(next(iter(drawings)))
        if self.snaps_on_draw and dragged_vertex is not None and shape and shape.is_computed:
            self.workspace.submit(view, AddPin(dragged_vertex, shape.plane, shape_id=shape.id))
        else:
            self.workspace.submit(view, EditOutlines(drawings))

    def _should_fit_solids(self) -> bool:
        return any(segmenter.joins_slices for segmenter in self.workspace.model.segmenters)

    def _bind_model(self, view: CaseView) -> BoundModel:
        return BoundModel.from_model(self.workspace.model, view.document.structures)

    def _get_frames(self, view: CaseView) -> tuple[int, ...]:
        """Return the frames that a verdict, Delete or Clear covers."""
        if not self.is_judged_by_frame(view.document):
            return tuple(range(count_frames(view.document.scan)))
        if (frame := view.get_plane(self.workspace.viewer)[0]) is None:
            raise DeformError("these frames are judged one by one; turn the view so that it shows one frame")
        return (frame,)

    def _fit(
        self, view: CaseView, shape_ids: tuple[int, ...], start: Start, is_animated: bool = False
    ) -> None:
        workspace = self.workspace
        plane = view.get_plane(workspace.viewer)
        command = FitShapes(self._bind_model(view), plane, workspace.selection.structure_id, shape_ids, start)
        on_preview = partial(fit_markers.show_preview, workspace.mreps, view) if is_animated else None
        workspace.submit(view, command, partial(self._on_fitted, view), on_preview)

    def _fit_if_rough(self, view: CaseView, shape_id: int) -> None:
        if view.document.find_shape(shape_id):  # or else it was a correction, or a hole
            self._fit(view, (shape_id,), Start())

    def _on_fitted(self, view: CaseView, change: Change) -> None:
        viewer = self.workspace.viewer
        if not (view.is_open and change.new_shapes):
            return
        plane = view.get_plane(viewer)
        if not any(shape.plane == plane for shape in view.document.get_shapes()):
            geometry = change.new_shapes[len(change.new_shapes) // 2].fit.shape
            position = geometry.to_index(view.document.scan, geometry.points.mean(0))
            navigation.go_to(viewer, view.image, position, geometry.plane)

    def _on_accepted(self, change: Change) -> None:
        for layer in get_shapes_layers(self.workspace.viewer):
            layer.selected_data = set()
        if len(self.workspace.structures.get_listed()) > 1:
            self.workspace.selection.widen()  # the verdict was on all of them, and so is what follows
        if change.state.approved_shapes:
            self.accepted.emit()

    def _step_history(
        self, step: Callable[[CaseDocument], bool], done_message: str, empty_message: str
    ) -> None:
        workspace = self.workspace
        view = self.get_view()

        def run_step() -> None:
            workspace.jobs.set_status(done_message if step(view.document) else empty_message)

        if workspace.queue.cancel_fits():  # the last action has not happened yet
            workspace.jobs.set_status("Cancelled.")
        else:
            workspace.queue.call_after_edits(run_step)

    def _on_completed(self, view: CaseView, change: Change) -> None:
        viewer = self.workspace.viewer
        plane = change.suggested_plane
        if view.is_open and plane and get_free_axes(plane) == get_free_axes(view.get_plane(viewer)):
            centre = np.array(view.document.scan.data.shape) / 2
            position = [
                middle if index is None else index for middle, index in zip(centre, plane, strict=True)
            ]
            navigation.go_to(viewer, view.image, np.array(position), centre=False)

    def _get_target_structure(self, view: CaseView) -> StructureId:
        """Return the structure that the brush or a mark adds to."""
        structures = view.document.structures
        return (
            self.workspace.selection.get_drawing_structure(view)
            or next(iter(structures.get_listed()), None)
            or structures.register(Structure(DEFAULT_NAME))
        )

    def _prepare_brush(self, view: CaseView) -> Labels:
        is_scribble = self.tool == "scribble"
        layer = self.workspace.sync.labels.get_layer(view, SCRIBBLES if is_scribble else MASK)
        if is_scribble and self.marks_background:
            layer.selected_label = BACKGROUND_VALUE
        else:
            layer.selected_label = view.document.structures[self._get_target_structure(view)].value
        return layer

    def _on_structure_selected(self) -> None:
        if self.tool in BRUSH_TOOLS:
            with suppress(DeformError):
                self._prepare_brush(self.get_view())

    def _add_mark(self, view: CaseView, kind: MarkKind, points: Array, plane: Plane) -> None:
        if kind is MarkKind.OUTSIDE:  # with no structure selected, it is for the one that it is on
            structure_id = self.workspace.selection.structure_id or ""
        else:
            structure_id = self._get_target_structure(view)
        self.workspace.submit(view, AddMark(Mark(kind, points, plane, structure_id), self.sam_loader.get_sam))

    @_report_errors
    def _on_click(self, world_position: tuple[float, ...]) -> None:
        workspace = self.workspace
        viewer = workspace.viewer
        active = viewer.layers.selection.active
        if self.tool == "select":
            self._on_selection_changed(world_position)
        if self.tool not in ("pin", "click", "click_start") or (active and active.mode != "pan_zoom"):
            return
        view = self.get_view()
        position = scans.from_view(viewer.dims, view.image, world_position)
        if self.tool == "pin":
            selection = workspace.selection
            workspace.sync.surfaces.adopt(view)
            workspace.submit(
                view, AddPin(position, view.get_plane(viewer), selection.structure_id, selection.hidden_ids)
            )
        elif self.tool == "click":
            kind = MarkKind.OUTSIDE if self.marks_background else MarkKind.INSIDE
            self._add_mark(view, kind, position, view.get_plane(viewer))
        else:
            self._fit(view, (), Start(clicks=[Click(position)]))

    def _on_selection_changed(self, world_position: tuple[float, ...]) -> None:
        """Clicking a piece of another structure selects that structure."""
        view = self.get_view()
        shapes = filter(None, map(view.document.find_shape, self.workspace.sync.get_selected_ids(view)))
        shape = next(shapes, None)
        if shape is None and is_crowded(view.document):
            position = scans.from_view(self.workspace.viewer.dims, view.image, world_position)
            if shape := find_shape_at(view.document, position):
                self._select_shape(view, shape)
        if shape:
            self.shape_selected.emit(view, shape)
            if self.workspace.selection.structure_id:
                self.workspace.selection.select(view.document.structures.resolve(shape.structure_id))
