"""The Labels layers that show a document's mask, strokes or reference labels. Painting edits the document."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from napari.layers import Labels
from napari.utils.colormaps import DirectLabelColormap

from napari_deform.data.annotations import union_boxes
from napari_deform.data.case import CaseState
from napari_deform.data.marks import Mark, MarkKind
from napari_deform.data.structures import Structure
from napari_deform.editing.commands.marks import PaintStrokes
from napari_deform.editing.commands.paint import Erase, Paint, PaintReference
from napari_deform.editing.instances import is_crowded, rasterize_instances
from napari_deform.editing.training_data import BACKGROUND_VALUE, rasterize_strokes
from napari_deform.geometry.scan import Array
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.layer_sync.views import CaseView

if TYPE_CHECKING:
    from napari_deform.plugin.workspace import Workspace

# The roles of the layers.
MASK = "fits"
REFERENCE = "reference"
SCRIBBLES = "scribbles"
INSTANCES = "instances"
MAX_UPDATED_SHAPES = 50
OPACITIES = {MASK: 0.35, INSTANCES: 0.35, SCRIBBLES: 0.9}


@dataclass
class _Binding:
    view: CaseView
    role: str
    pixels: Array  # the layer's data when it was last read or written
    has_stroke: bool = False
    written: tuple[CaseState, object] | None = None  # the state and the structures that `pixels` shows


class LabelsSync:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._bindings: WeakKeyDictionary[Labels, _Binding] = WeakKeyDictionary()

    def bind(self, layer: Labels, view: CaseView, role: str, pixels: Array | None = None) -> None:
        """Make `layer` show `view` in this `role`. Where it differs from `pixels`, it counts as painted."""
        self._bindings[layer] = _Binding(view, role, np.array(layer.data) if pixels is None else pixels)
        layer.metadata.update({scans.ROLE: role, scans.IMAGE: view.image_id})
        # napari's Ctrl+Z calls these, and must drive the document's history instead of the layer's own.
        layer.undo = self._workspace.actions.undo  # type: ignore[method-assign]
        layer.redo = self._workspace.actions.redo  # type: ignore[method-assign]

    def get_layer(self, view: CaseView, role: str) -> Labels:
        """Return the layer that shows the mask, strokes or instances of `view`, by `role`. It may be new."""
        viewer = self._workspace.viewer
        for layer in self._get_layers(view):
            if self._bindings[layer].role == role:
                return layer
        scan = view.document.scan
        largest_value = max(
            (item.value for item in view.document.structures.get_listed().values()), default=0
        )
        pixels = np.zeros(scan.data.shape, np.promote_types(np.uint16, np.min_scalar_type(largest_value)))
        options = {
            "name": f"{view.image.name} {role}",
            "opacity": OPACITIES[role],
            **scans.get_transform_options(view.image),
        }
        layer = Labels(pixels, metadata={scans.SCAN: scan}, **options)
        self.bind(layer, view, role)
        layer.editable = role != INSTANCES
        scans.add_without_selecting(viewer, layer)
        self._write_layer(layer)
        return layer

    def get_views(self, role: str) -> dict[Labels, CaseView]:
        """Return the viewer's layers with this `role`, and their views."""
        layers = self._workspace.viewer.layers
        return {
            layer: binding.view
            for layer, binding in self._bindings.items()
            if binding.role == role and layer in layers
        }

    def record_stroke(self, layer: Labels) -> None:
        """Record a stroke on `layer`. napari reports it before the pixels change; see `read_strokes`."""
        if layer not in self._bindings:
            self._claim_layer(layer)
        if binding := self._bindings.get(layer):
            binding.has_stroke = True

    def read_strokes(self) -> None:
        for layer, binding in list(self._bindings.items()):
            if binding.has_stroke and binding.view.is_open:
                binding.has_stroke = False
                self._submit_stroke(layer, binding)

    def write(self, view: CaseView) -> None:
        """Rewrite the Labels layers of `view` from its document."""
        if any(mark.is_stroke for mark in view.document.state.marks):
            self.get_layer(view, SCRIBBLES)
        if is_crowded(view.document):
            self.get_layer(view, INSTANCES)
        for layer in self._get_layers(view):
            self._write_layer(layer)

    def _get_layers(self, view: CaseView) -> list[Labels]:
        layers = self._workspace.viewer.layers
        return [
            layer for layer, binding in self._bindings.items() if binding.view is view and layer in layers
        ]

    def _claim_layer(self, layer: Labels) -> None:
        """Tie the user's own layer to the image in view. In a review, it then paints the reference labels."""
        view = self._workspace.sync.find_active_view()
        if view is None or view.image is layer or scans.ROLE in layer.metadata:
            return
        if not view.is_reviewed:
            layer.metadata.setdefault(scans.IMAGE, view.image_id)
        elif scans.has_same_grid(layer, view.image):
            self.bind(layer, view, REFERENCE, np.zeros(layer.data.shape, layer.data.dtype))
        else:
            message = f"{layer.name} is not on the image's grid, so the review does not save it. Use Paint."
            self._workspace.jobs.set_status(message, is_warning=True)

    def _submit_stroke(self, layer: Labels, binding: _Binding) -> None:
        indices = np.argwhere(np.asarray(layer.data) != binding.pixels)
        if not len(indices):
            return
        values = np.asarray(layer.data)[tuple(indices.T)]
        binding.pixels[tuple(indices.T)] = values
        view = binding.view
        plane = view.get_plane(self._workspace.viewer)
        submit = partial(self._workspace.submit, view)
        if binding.role == INSTANCES:  # napari makes a layer editable again when the view changes
            self._workspace.jobs.set_status(
                "To change an object, use Paint, Split or Merge.", is_warning=True
            )
            binding.written = None
            self._workspace.sync.invalidate(view)
            return
        if binding.role == REFERENCE:
            submit(PaintReference(indices, values, plane))
            return
        structures = view.document.structures
        for value in np.unique(values).tolist():
            points = indices[values == value]
            structure_id = ""
            if value and not (binding.role == SCRIBBLES and value == BACKGROUND_VALUE):
                structure_id = structures.find_by_value(value) or structures.register(
                    Structure(str(value), value)
                )
            if binding.role == SCRIBBLES:
                kind = MarkKind.INSIDE if structure_id else MarkKind.OUTSIDE
                submit(
                    PaintStrokes(
                        points, Mark(kind, points, plane, structure_id, is_stroke=True) if value else None
                    )
                )
            elif value:
                submit(Paint(points, plane, structure_id))
            else:
                submit(Erase(points, plane, self._workspace.selection.structure_id))

    def _write_layer(self, layer: Labels) -> None:
        """Write only the pixels that the document has changed, so that a stroke in progress stays."""
        binding = self._bindings[layer]
        document = binding.view.document
        if binding.role == INSTANCES and _update_instances(layer, binding):
            return
        if binding.role == SCRIBBLES:
            pixels = rasterize_strokes(document)
        elif binding.role == INSTANCES:
            pixels = document.to_segmentation().instances
        else:
            pixels = document.to_segmentation().mask if binding.role == MASK else document.reference.labels
        if (is_changed := pixels != binding.pixels).any():
            dtype = np.promote_types(layer.data.dtype, pixels.dtype)
            if dtype != layer.data.dtype:
                layer.data = layer.data.astype(dtype)
            layer.data[is_changed] = pixels[is_changed]
            binding.pixels = pixels.astype(dtype)
            layer.refresh()
        if binding.role in (MASK, SCRIBBLES):
            _set_colours(layer, list(document.structures.get_listed().values()))


def _update_instances(layer: Labels, binding: _Binding) -> bool:
    """Rewrite `layer` only around the shapes that have changed, and return False if that is not enough."""
    document = binding.view.document
    written = binding.written
    binding.written = (document.state, document.structures.records)
    if written is None or written[1] is not document.structures.records:
        return False
    changed_shapes = set(written[0].shapes) ^ set(document.state.shapes)
    if (
        len(changed_shapes) > MAX_UPDATED_SHAPES
        or written[0].get_rejected_frames() != document.state.get_rejected_frames()
    ):
        return False
    if not changed_shapes:
        return True
    box = union_boxes([document.get_footprint(shape.fit).box for shape in changed_shapes])
    labels = rasterize_instances(document, box)
    if labels.max(initial=0) > np.iinfo(binding.pixels.dtype).max:
        return False
    layer.data[box] = labels
    binding.pixels[box] = labels
    layer.refresh(thumbnail=False)
    return True


def _set_colours(layer: Labels, structures: list[Structure]) -> None:
    if layer.metadata.get(MASK) != structures:
        names = {structure.value: structure.name for structure in structures}
        layer.metadata.update({MASK: structures, scans.NAMES: names})
        colours: dict[Any, Any] = {structure.value: structure.display_colour for structure in structures}
        layer.colormap = DirectLabelColormap(color_dict=colours | {None: "white", 0: "transparent"})
