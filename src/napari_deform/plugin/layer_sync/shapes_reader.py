"""Translating the user's edits of Shapes layers into commands."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
from napari.layers import Shapes

from napari_deform.core.errors import DeformError
from napari_deform.data.case import StructureId
from napari_deform.data.drawings import Drawing
from napari_deform.data.structures import Structure
from napari_deform.editing.commands.outlines import AddOutlines, AssignStructure, NewOutline
from napari_deform.editing.commands.removal import DiscardShapes
from napari_deform.geometry.scan import Array
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.layer_sync.outlines import (
    IMAGE_ID,
    ROW_ID,
    STATE,
    Outline,
    read_outlines,
    write_features,
)
from napari_deform.plugin.layer_sync.pairing import find_partner
from napari_deform.plugin.layer_sync.shape_rows import Binding, ShapeRows, can_adopt, get_ring_key
from napari_deform.plugin.layer_sync.views import CaseView

if TYPE_CHECKING:
    from napari_deform.plugin.workspace import Workspace


class ShapesReader:
    """Outlines that a layer brings with it join a document only when they are first edited or used.

    Until then, further images may be opened that change which image they belong to.
    """

    def __init__(self, workspace: Workspace, rows: ShapeRows) -> None:
        self._workspace = workspace
        self._rows = rows
        self.row_counts: WeakKeyDictionary[Shapes, int] = WeakKeyDictionary()

    def read_edits(self, layer: Shapes) -> None:
        """Submit commands for whatever differs from when `layer` was last read or written."""
        outlines = read_outlines(layer)
        old_count = self.row_counts.get(layer, 0)
        self.row_counts[layer] = len(outlines)
        self._read_changed_rows(layer, outlines[:old_count])
        if len(outlines) > old_count:
            self._read_new_rows(layer, outlines, old_count)

    def adopt(self, layer: Shapes, only_view: CaseView | None = None) -> None:
        """Add the layer's unbound outlines to their documents, or only those of `only_view`."""
        viewer = self._workspace.viewer
        outlines = read_outlines(layer)
        matches = self._rows.match(layer, outlines)
        indices = [
            index
            for index, outline in enumerate(outlines)
            if not matches[index] and can_adopt(layer, outline)
        ]
        default_image = find_partner(viewer, layer) if indices else None
        new_outlines = defaultdict(list)
        for index in indices:
            outline = outlines[index]
            image_id = outline.get_text(IMAGE_ID)
            image = scans.find_layer_by_id(viewer, image_id) if image_id else default_image
            if only_view and not image_id and image is None and scans.IMAGE not in layer.metadata:
                image = only_view.image
            if image is None or (only_view and image is not only_view.image):
                continue
            with suppress(DeformError):  # it stays an unbound row, which training reports
                view = self._workspace.sync.get_view(image)
                outlines[index], new_outline = self._bind(layer, view, outline)
                new_outlines[view].append(
                    replace(new_outline, structure_id=_register_name(view, outline.name))
                )
        if new_outlines:
            write_features(layer, outlines)
        for view, items in new_outlines.items():
            self._workspace.submit(view, AddOutlines(tuple(items), is_undoable=False))

    def move_outlines(self, layer: Shapes, source_id: str, target_id: str) -> None:
        """Move the drawn and accepted outlines of `layer` from the image `source_id` to `target_id`."""
        outlines = read_outlines(layer)
        released = defaultdict(set)
        for index, binding in enumerate(self._rows.match(layer, outlines)):
            outline = outlines[index]
            if outline.get_text(IMAGE_ID) == source_id and outline.get_text(STATE) in (
                "",
                "drawn",
                "accepted",
            ):
                outlines[index] = outline.with_features({IMAGE_ID: target_id, ROW_ID: ""})
                if binding:
                    del self._rows.get_bindings(layer)[outline.get_text(ROW_ID)]
                    released[binding.view].add(binding.shape_id)
        write_features(layer, outlines)
        for view, shape_ids in released.items():
            self._workspace.submit(view, DiscardShapes(frozenset(shape_ids)))

    def _bind(self, layer: Shapes, view: CaseView, outline: Outline) -> tuple[Outline, NewOutline]:
        """Return the row with its new features, and its drawing. Raises `DeformError` if it is not usable."""
        scan = view.document.scan
        drawing = outline.to_drawing(layer, view.image, self._workspace.viewer.dims)
        ring_key = get_ring_key(drawing.plane(scan), drawing.to_contour(scan))
        shape_id = view.document.history.allocate_shape_id()
        binding = self._rows.bind(
            layer, view, shape_id, ring_key, outline.with_features({IMAGE_ID: view.image_id})
        )
        self._rows.drawn.setdefault(layer, {})[view.image_id, ring_key] = binding.outline
        return binding.outline, NewOutline(shape_id, drawing)

    def _read_new_rows(self, layer: Shapes, outlines: list[Outline], first_index: int) -> None:
        new_outlines = defaultdict(list)
        for index, outline in enumerate(outlines[first_index:], first_index):
            # A new row inherits the features of another. Its name counts only if that was the user's own.
            name = "" if outline.get_text(ROW_ID) else outline.name
            outlines[index] = outline = outline.with_features({ROW_ID: "", IMAGE_ID: "", STATE: ""})
            image = scans.get_image_in_view(self._workspace.viewer, layer, outline.vertices)
            if outline.is_drawing and image is not None:
                with self._workspace.jobs.report_errors():
                    view = self._workspace.sync.get_view(image)
                    outlines[index], new_outline = self._bind(layer, view, outline)
                    new_outlines[view].append((new_outline, name))
        write_features(layer, outlines)
        for view, items in new_outlines.items():
            named = [
                replace(
                    new_outline,
                    structure_id=self._workspace.selection.get_drawing_structure(
                        view, name, new_outline.drawing.is_open
                    ),
                )
                for new_outline, name in items
            ]
            self._workspace.actions.add_outlines(view, named)

    def _read_changed_rows(self, layer: Shapes, outlines: Sequence[Outline]) -> None:
        bindings = self._rows.get_bindings(layer)
        present = {
            outline.get_text(ROW_ID): outline
            for outline, binding in zip(outlines, self._rows.match(layer, outlines), strict=True)
            if binding
        }
        row_ids_by_shape = defaultdict(list)
        for row_id, binding in bindings.items():
            row_ids_by_shape[binding.view, binding.shape_id].append(row_id)

        edits: dict[CaseView, dict[int, list[Drawing]]] = defaultdict(dict)
        dragged_vertices = []
        for (view, shape_id), row_ids in row_ids_by_shape.items():
            rows = [(bindings[row_id], present.get(row_id)) for row_id in row_ids]
            changed = [
                (old, new) for old, new in rows if new is None or new.geometry_key != old.outline.geometry_key
            ]
            if changed and view.is_open:
                dragged_vertices += [self._find_dragged_vertex(layer, old, new) for old, new in changed]
                with self._workspace.jobs.report_errors():
                    edits[view][shape_id] = self._read_drawings(layer, rows)
            for row_id, (binding, outline) in zip(row_ids, rows, strict=True):
                if outline is None:
                    del bindings[row_id]
                    continue
                if outline.name != binding.outline.name and (
                    structure_id := _register_name(view, outline.name)
                ):
                    self._workspace.submit(view, AssignStructure(frozenset([shape_id]), structure_id))
                binding.outline = outline
        for view, drawings in edits.items():
            dragged_vertex = dragged_vertices[0] if len(dragged_vertices) == 1 else None
            self._workspace.actions.edit_outlines(view, drawings, dragged_vertex)

    def _read_drawings(self, layer: Shapes, rows: Sequence[tuple[Binding, Outline | None]]) -> list[Drawing]:
        """Return the outlines of an edited shape, or none if its outer ring was deleted."""
        view = rows[0][0].view
        scan = view.document.scan
        self._workspace.sync.invalidate(view)
        for binding, _ in rows:
            binding.ring_key = None  # if the edit turns out invalid, the rows are redrawn from the document
        if any(outline is None and not binding.is_hole for binding, outline in rows):
            return []
        drawings = []
        for binding, outline in rows:
            if outline is not None:
                drawing = outline.to_drawing(layer, view.image, self._workspace.viewer.dims)
                drawings.append(
                    replace(drawing, is_open=True) if outline.kind == "path" and binding.is_line else drawing
                )
                binding.ring_key = get_ring_key(drawing.plane(scan), drawings[-1].to_contour(scan))
        return drawings

    def _find_dragged_vertex(self, layer: Shapes, binding: Binding, outline: Outline | None) -> Array | None:
        """Return the new position, in the image's indices, if exactly one vertex has moved."""
        if outline is None or outline.vertices.shape != binding.outline.vertices.shape:
            return None
        moved = outline.vertices[np.any(outline.vertices != binding.outline.vertices, axis=1)]
        return (
            scans.convert_points(layer, binding.view.image, moved, self._workspace.viewer.dims)[0]
            if len(moved) == 1
            else None
        )


def _register_name(view: CaseView, name: str) -> StructureId | None:
    return view.document.structures.register(Structure(name)) if name else None
