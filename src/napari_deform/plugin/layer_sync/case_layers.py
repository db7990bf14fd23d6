"""The layers that show the case under review."""

from typing import TYPE_CHECKING, Any

import numpy as np
from napari.layers import Image, Labels, Layer, Shapes, Surface, Vectors
from napari.utils.colormaps import CyclicLabelColormap

from napari_deform.editing.document import CaseDocument
from napari_deform.geometry.scan import Array, Plane, Scan
from napari_deform.plugin.layer_sync import navigation, scans
from napari_deform.plugin.layer_sync.labels_sync import REFERENCE
from napari_deform.plugin.layer_sync.shapes_writer import get_drawing_layer
from napari_deform.plugin.layer_sync.views import CaseView

if TYPE_CHECKING:
    from napari_deform.plugin.workspace import Workspace

# Pale, so that only the results have their structures' colours.
REFERENCE_COLOURS = CyclicLabelColormap(["transparent", "#ffffff80"])


def show_case(workspace: Workspace, document: CaseDocument, previous: CaseView | None) -> CaseView:
    """Show `document` in `workspace` in place of the `previous` case, reusing its layers if possible."""
    viewer = workspace.viewer
    scan = document.scan
    old_layers = []
    can_reuse = False
    if previous:
        workspace.sync.close_view(previous)
        old_layers = [
            layer
            for layer in viewer.layers
            if layer is previous.image or layer.metadata.get(scans.IMAGE) == previous.image_id
        ]
        can_reuse = _get_layout(previous.document.scan) == _get_layout(scan)
    if not can_reuse:
        old_layers = _remove_all_but_image(viewer, old_layers, scan)

    def take_layer(layer_type: type[Layer], role: str | None = None) -> Any:
        for layer in old_layers if can_reuse else ():
            if isinstance(layer, layer_type) and layer.metadata.get(scans.ROLE) == role:
                old_layers.remove(layer)
                return layer
        return None

    data, options, _ = scans.to_layer_data(scan)
    image = _fill_layer(viewer, take_layer(Image), Image, data, options)
    image.metadata[scans.REVIEWED] = True
    image.reset_contrast_limits_range()
    image.reset_contrast_limits()
    view = workspace.sync.add_view(CaseView(image, document, is_reviewed=True))

    if document.reference.exists:
        options = scans.to_layer_data(scan, "labels", name=REFERENCE)[1]
        options["metadata"][scans.ROLE] = REFERENCE
        labels = _fill_layer(
            viewer, take_layer(Labels, REFERENCE), Labels, np.array(document.reference.labels), options
        )
        workspace.sync.labels.bind(labels, view, REFERENCE)
        if not labels.contour:
            labels.contour = 1
            labels.opacity = 1
            labels.colormap = REFERENCE_COLOURS
    if (outlines := take_layer(Shapes)) is not None:
        outlines.scale = image.scale
        outlines.metadata = {scans.IMAGE: view.image_id}
        outlines.visible = True
    for layer in old_layers:  # last, as napari can crash when its only layer goes
        is_reusable_surface = (
            can_reuse and isinstance(layer, Surface) and layer in workspace.sync.surfaces.bindings
        )
        if not is_reusable_surface:
            viewer.layers.remove(layer)
    viewer.layers.selection.active = get_drawing_layer(viewer, view)
    workspace.sync.refresh()
    return view


def scroll_to_case(viewer: Any, view: CaseView, worst_plane: Plane | None) -> None:
    """Move `viewer` to the middle of the largest shape in `view`, on `worst_plane` if that is given."""
    viewer.reset_view()
    position = view.document.locate_largest_shape() if view.image.ndim > 2 else None
    if position is not None:
        for axis, index in enumerate(worst_plane or ()):
            if index is not None:
                position[axis] = index
        navigation.go_to(viewer, view.image, position)


def _remove_all_but_image(viewer: Any, case_layers: list[Layer], scan: Scan) -> list[Layer]:
    """Remove `case_layers` and the overlays from `viewer`, and return the images, which have to go last.

    Those get the unit of the new `scan`, or napari would warn that the layers' units differ.
    """
    overlays = [
        layer for layer in viewer.layers if isinstance(layer, Vectors) and scans.ROLE in layer.metadata
    ]
    images: list[Layer] = [layer for layer in case_layers if isinstance(layer, Image)]
    for layer in (*case_layers, *overlays):
        if layer not in images and layer in viewer.layers:
            viewer.layers.remove(layer)
    for image in images:
        image.units = ("mm" if scan.unit == "mm" else "pixel",) * image.ndim
    return images


def _get_layout(scan: Scan) -> tuple[object, ...]:
    return scan.data.ndim, scan.dims, scan.unit, scan.is_colour


def _fill_layer(
    viewer: Any, layer: Any, layer_type: type[Image | Labels], data: Array, options: dict[str, Any]
) -> Any:
    if layer is None:
        return viewer.add_layer(layer_type(data, **options))
    scans.replace_layer_data(layer, data, options)
    return layer
