"""Showing a document's m-reps as Surface layers."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from napari.layers import Layer, Surface

from napari_deform.data.case import EditableShape
from napari_deform.editing.commands.mreps import AddMRep
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.layer_sync.views import CaseView
from napari_deform.plugin.overlays.colouring import ERROR, REJECTED_COLOUR
from napari_deform.plugin.overlays.mreps import MREP_KEY, MRepLayerData

if TYPE_CHECKING:
    from napari_deform.plugin.workspace import Workspace


@dataclass
class SurfaceBinding:
    view: CaseView
    shape_id: int
    shape: EditableShape | None = None  # as it was last written


class SurfaceSync:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.bindings: WeakKeyDictionary[Surface, SurfaceBinding] = WeakKeyDictionary()

    def adopt(self, view: CaseView) -> None:
        """Add the visible m-reps that were opened from files on the image of `view` to its document."""
        for layer in self._workspace.mreps.list_layers_on(view.image):
            if layer not in self.bindings:
                figure = layer.metadata[MREP_KEY]
                binding = self.bindings[layer] = SurfaceBinding(
                    view, view.document.history.allocate_shape_id()
                )
                self._workspace.submit(view, AddMRep(binding.shape_id, figure.structure, figure.mrep))

    def write(self, view: CaseView) -> None:
        """Show the m-reps of `view`. Unneeded layers are reused, as napari is slow to remove one."""
        viewer = self._workspace.viewer
        solids = {shape.id: shape for shape in view.document.get_shapes() if shape.is_solid}
        layers = {}
        unused = []
        for layer, binding in self.bindings.items():
            if binding.view is view and binding.shape_id in solids:
                layers[binding.shape_id] = layer
            elif binding.view is view or not binding.view.is_open:
                unused.append(layer)
        for shape in solids.values():
            self._write_solid(view, shape, layers.get(shape.id) or (unused.pop(0) if unused else None))
        for layer in unused:
            del self.bindings[layer]
            viewer.layers.remove(layer)

    def _write_solid(self, view: CaseView, shape: EditableShape, layer: Surface | None) -> None:
        mreps = self._workspace.mreps
        figure = _make_figure(view, shape)
        binding = self.bindings.get(layer) if layer is not None else None
        if binding and binding.shape is shape and layer.metadata[MREP_KEY].structure == figure.structure:  # type: ignore[union-attr]
            return
        prefix = "" if view.is_reviewed else f"{view.image.name} "
        mesh, options, kind = figure.to_layer_data(
            view.image, f"{prefix}{figure.structure.name} m-rep", mreps.colouring
        )
        if layer is None:
            layer = scans.add_without_selecting(self._workspace.viewer, Layer.create(mesh, options, kind))
        else:
            if binding and binding.view is not view:
                layer.scale = options["scale"]
                layer.visible = True
            layer.name = options["name"]
            layer.metadata = options["metadata"]
            mreps.update(layer, figure)
        self.bindings[layer] = SurfaceBinding(view, shape.id, shape)


def _make_figure(view: CaseView, shape: EditableShape) -> MRepLayerData:
    document = view.document
    fit = document.get_fit(shape)
    if document.state.get_rejected_frames():
        fit = replace(fit, structure=replace(fit.structure, colour=REJECTED_COLOUR))
    figure = MRepLayerData.from_fit(fit, document.scan)
    mask_fit = view.mask_fits.get(shape.id)
    if mask_fit and mask_fit.mrep is fit.mrep:
        summary = f"overlap with the labels that it was fitted to: Dice {mask_fit.dice:.3f}"
        return replace(figure, summary=summary, maps={ERROR: mask_fit.distances})
    return figure if shape.is_computed else replace(figure, summary="", maps={})
