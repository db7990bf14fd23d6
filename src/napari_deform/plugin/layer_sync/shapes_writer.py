"""Showing a document's contours and lines in Shapes layers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import Any

from napari.layers import Shapes

from napari_deform.data.case import EditableShape, Origin, StructureId
from napari_deform.data.drawings import Drawing
from napari_deform.data.structures import Structure
from napari_deform.editing.instances import find_numbered_structures, is_crowded
from napari_deform.geometry.scan import Array
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.layer_sync.outlines import (
    IMAGE_ID,
    INSTANCE,
    NUMBER,
    ROW_ID,
    STATE,
    STRUCTURE,
    TRANSPARENT,
    Outline,
    get_layer_style,
    make_drawable,
    read_outlines,
    show_numbers,
    write_outlines,
)
from napari_deform.plugin.layer_sync.shape_rows import Binding, ShapeRows, get_ring_key
from napari_deform.plugin.layer_sync.views import CaseView
from napari_deform.plugin.overlays import vectors
from napari_deform.plugin.overlays.colouring import REJECTED_COLOUR


def get_shapes_layers(viewer: Any) -> list[Shapes]:
    """Return the Shapes layers in `viewer` that may show documents."""
    return [
        layer for layer in viewer.layers if isinstance(layer, Shapes) and scans.ROLE not in layer.metadata
    ]


def find_drawing_layer(viewer: Any, view: CaseView) -> Shapes | None:
    """Return the selected, or else the top visible, Shapes layer in `viewer` that can show `view`."""
    layers = [
        layer
        for layer in get_shapes_layers(viewer)
        if layer.visible
        and layer.ndim >= view.image.ndim
        and layer.metadata.get(scans.IMAGE) in (None, view.image_id)
    ]
    active = viewer.layers.selection.active
    return active if active in layers else next(reversed(layers), None)


def get_drawing_layer(viewer: Any, view: CaseView) -> Shapes:
    """As `find_drawing_layer`, adding a layer for `view` to `viewer` if there is none."""
    layer = find_drawing_layer(viewer, view)
    if layer is None:
        metadata = {scans.IMAGE: view.image_id} if view.is_reviewed else {}
        layer = Shapes(
            ndim=view.image.ndim, name="outlines", metadata=metadata, **get_layer_style(view.image)
        )
        scans.add_without_selecting(viewer, layer)
    return layer


def write_shapes(viewer: Any, rows: ShapeRows, view: CaseView, hidden_ids: Collection[StructureId]) -> None:
    """Make the Shapes layers of `viewer` show the contours of `view`, and none of closed review cases.

    `rows` holds the bindings, and the structures in `hidden_ids` are hidden.
    """
    _ShapesWriter(viewer, rows, view, hidden_ids).write()


class _ShapesWriter:
    def __init__(
        self, viewer: Any, rows: ShapeRows, view: CaseView, hidden_ids: Collection[StructureId]
    ) -> None:
        self._viewer = viewer
        self._rows = rows
        self._view = view
        self._document = view.document
        self._hidden_ids = hidden_ids
        self._rejected_frames = view.document.state.get_rejected_frames()
        self._numbered_ids = find_numbered_structures(view.document)
        self._outlines: dict[Shapes, list[Outline]] = {}  # the new content of each layer that changes
        self._unused: dict[Hashable, list[tuple[Shapes, Binding]]] = defaultdict(list)  # by ring key
        self._converters: dict[Shapes, tuple[Callable[[Array], Array], float]] = {}

    def write(self) -> None:
        for layer in get_shapes_layers(self._viewer):
            self._collect_rows(layer)
        shapes = self._document.get_shapes()
        if is_crowded(self._document):  # the layer of instances shows the others
            shapes = [
                shape
                for shape in shapes
                if shape.id == self._view.active_shape_id or shape.is_line or shape.origin is Origin.DRAWN
            ]
        for shape in shapes:
            if not shape.is_solid:
                self._add_shape(shape)
        for layer, outlines in self._outlines.items():
            write_outlines(layer, outlines)
            if self._numbered_ids:
                show_numbers(layer, self._document.scan.is_colour)
            written = {outline.get_text(ROW_ID): outline for outline in reversed(read_outlines(layer))}
            bindings = self._rows.get_bindings(layer)
            for row_id in list(bindings):
                if row_id in written:
                    bindings[row_id].outline = written[row_id]  # as napari has stored it
                else:
                    del bindings[row_id]

    def _collect_rows(self, layer: Shapes) -> None:
        """Keep the layer's other rows, and offer this view's rows for reuse."""
        view = self._view

        def is_replaced(binding: Binding | None) -> bool:
            return binding is not None and (binding.view is view or not binding.view.is_open)

        if not any(map(is_replaced, self._rows.get_bindings(layer).values())):
            return
        outlines = read_outlines(layer)
        self._outlines[layer] = []
        for outline, binding in zip(outlines, self._rows.match(layer, outlines), strict=True):
            if not is_replaced(binding):
                self._outlines[layer].append(outline)
            elif binding and binding.view is view and layer.ndim >= view.image.ndim:
                self._unused[binding.ring_key].append((layer, binding))

    def _add_shape(self, shape: EditableShape) -> None:
        geometry = shape.fit.shape
        rings = geometry.rings
        keys = [get_ring_key(shape.plane, ring) for ring in rings]
        reused = [self._unused[key].pop(0) if self._unused[key] else None for key in keys]
        # All the rings of a shape are in one layer, so that an edit of one is read with the others.
        layer = next((row[0] for row in reused if row), None) or self._choose_layer(keys[0])
        if layer not in self._outlines:
            self._outlines[layer] = read_outlines(layer)
        drawings: list[Drawing] = []
        for index, (key, row) in enumerate(zip(keys, reused, strict=True)):
            if row and row[0] is layer:
                binding = row[1]
            else:
                drawings = drawings or geometry.to_drawings(self._document.scan)
                outline = self._rows.drawn.get(layer, {}).get((self._view.image_id, key))
                outline = outline or self._to_outline(layer, drawings[index])
                binding = self._rows.bind(layer, self._view, shape.id, key, outline)
            binding.shape_id = shape.id
            binding.is_hole = index > 0
            binding.is_line = shape.is_line
            self._outlines[layer].append(self._apply_style(layer, binding.outline, shape))

    def _choose_layer(self, ring_key: Hashable) -> Shapes:
        """Return the layer that a ring was drawn in, or else the drawing layer."""
        for layer, outlines in self._rows.drawn.items():
            is_usable = layer in self._viewer.layers and layer.ndim >= self._view.image.ndim
            if is_usable and (self._view.image_id, ring_key) in outlines:
                return layer
        return get_drawing_layer(self._viewer, self._view)

    def _get_converter(self, layer: Shapes) -> tuple[Callable[[Array], Array], float]:
        """Return the map from the image's indices to the layer's coordinates, and the line width in those."""
        if layer not in self._converters:
            image = self._view.image
            pixel_size = abs(scans.to_world(image, layer.units)[-2, -2] / layer.scale[-1])
            line_width = float(vectors.get_line_width(image) * pixel_size)
            self._converters[layer] = scans.make_point_converter(image, layer, self._viewer.dims), line_width
        return self._converters[layer]

    def _to_outline(self, layer: Shapes, drawing: Drawing) -> Outline:
        to_layer, line_width = self._get_converter(layer)
        vertices = to_layer(drawing.vertices)
        return Outline(
            vertices if drawing.is_open else make_drawable(vertices),
            drawing.shape_type,
            edge_width=line_width,
        )

    def _apply_style(self, layer: Shapes, outline: Outline, shape: EditableShape) -> Outline:
        """Return the row in its structure's or instance's colour: bolder if accepted, grey if rejected."""
        document = self._document
        structure = document.structures[shape.structure_id]
        if document.get_frame(shape) in self._rejected_frames:
            state = "rejected"
        elif shape in document.state.approved_shapes:
            state = "accepted"
        else:
            state = "drawn" if shape.origin is Origin.DRAWN else "fitted"
        name = "" if document.is_unnamed(shape) else structure.name
        features = {
            STRUCTURE: name,
            INSTANCE: str(shape.fit.instance),
            STATE: state,
            IMAGE_ID: self._view.image_id,
        }
        if shape.structure_id in self._numbered_ids:
            features[NUMBER] = features[INSTANCE]
            structure = Structure(structure.name, shape.fit.instance)
        elif NUMBER in outline.features:
            features[NUMBER] = ""
        colour = REJECTED_COLOUR if state == "rejected" else structure.display_colour[:3]
        alpha = 0.0 if document.structures.resolve(shape.structure_id) in self._hidden_ids else 1.0
        line_width = self._get_converter(layer)[1] * (2 if state == "accepted" else 1)
        return replace(
            outline.with_features(features),
            edge_color=(*colour, alpha),
            face_color=TRANSPARENT,
            edge_width=line_width,
        )
