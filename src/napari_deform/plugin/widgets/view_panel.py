"""How the scan and the shapes are shown."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from napari.layers import Image, Labels, Layer
from qtpy.QtWidgets import QWidget
from superqt.utils import qdebounced

from napari_deform.editing.messages import format_length
from napari_deform.evaluation.errors import compute_point_errors
from napari_deform.geometry.scan import Array, Scan
from napari_deform.model.bands import compute_band_widths
from napari_deform.plugin.layer_sync import navigation, scans
from napari_deform.plugin.layer_sync.labels_sync import MASK
from napari_deform.plugin.overlays import colouring, fit_markers
from napari_deform.plugin.overlays.colouring import COLOUR_MAPS, ERROR, LEGALITY, STRUCTURE, UNCERTAINTY
from napari_deform.plugin.overlays.mreps import MREP_KEY
from napari_deform.plugin.widgets import controls
from napari_deform.plugin.widgets.colour_key import ColourKey
from napari_deform.plugin.widgets.slice_views import LETTERS, VIEWS, SliceView
from napari_deform.plugin.workspace import Workspace

# Level and width, in Hounsfield units.
WINDOWS = {
    "Soft tissue": (40, 400),
    "Liver": (60, 160),
    "Lung": (-600, 1500),
    "Bone": (400, 1800),
    "Brain": (40, 80),
}
NO_WINDOW = "As it is"
REDRAW_DELAY_MS = 15
VIEW_DIRECTION_3D = (0.45, 1, -0.35)  # from the front, and a little from above and the side


class ViewPanel(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.viewer = workspace.viewer
        self.colouring = controls.make_combo_box(
            [STRUCTURE, *COLOUR_MAPS], "What the shapes' colours show. Legality and thickness are of m-reps."
        )
        self.colouring.currentTextChanged.connect(self._on_colouring)
        self.preset = controls.make_combo_box(
            [NO_WINDOW, *WINDOWS], "A CT window. It stays from case to case."
        )
        self.preset.currentTextChanged.connect(self._apply_window)
        self.colour_key = ColourKey()
        self.views = [SliceView(axis, self._move_to) for axis in range(3)]
        axis_buttons = [
            controls.make_button(
                name,
                f"Show {name.lower()} slices in the main view.",
                partial(self.show_slices_across, axis),
                name.lower(),
            )
            for axis, name in enumerate(VIEWS)
        ]
        button_3d = controls.make_button("3D", "Show the shapes in 3D.", self.show_3d, "three_d")
        self.volume_tools = controls.make_column(controls.make_row(*axis_buttons, button_3d), *self.views)
        size_policy = self.volume_tools.sizePolicy()
        size_policy.setVerticalStretch(1)
        self.volume_tools.setSizePolicy(size_policy)
        self.windows = controls.make_form({"CT window": self.preset})
        controls.fill_panel(
            self,
            controls.make_form({"Colour by": self.colouring}),
            self.colour_key,
            self.windows,
            self.volume_tools,
        )
        self._windowed_image_id = ""
        self._saved_properties: list[tuple[Layer, str, Any]] = []  # to restore when the view is 2D again
        self._show_slices_later = qdebounced(self._show_slices, REDRAW_DELAY_MS)
        workspace.sync.refreshed.connect(self._refresh)
        for event in (
            self.viewer.dims.events.point,
            self.viewer.dims.events.order,
            self.viewer.dims.events.ndisplay,
        ):
            event.connect(self._on_moved)
        camera_events = self.viewer.scene.camera.events
        for event in (camera_events.angles, camera_events.orientation):
            event.connect(self._on_camera_rotated)
        self._refresh()

    def showEvent(self, event: Any) -> None:
        self._show_slices_later()

    def show_slices_across(self, axis: int) -> None:
        dims = self.viewer.dims
        first = dims.ndim - 3
        dims.ndisplay = 2
        dims.order = [*range(first), first + axis, *(first + other for other in range(3) if other != axis)]
        self.viewer.reset_view()

    def show_3d(self) -> None:
        """The scan's volume would hide the shapes, so until the view is flat again it is one faint slice."""
        image, scan = self._get_image()
        dims = self.viewer.dims
        view = self.workspace.sync.find_active_view()
        shapes = [shape.fit.shape for shape in view.document.get_shapes()] if view else []
        if not (shapes and scan and image is not None):
            dims.ndisplay = 3
            return
        indices = np.vstack([shape.to_index(scan, shape.points) for shape in shapes])
        image.plane.position = indices.mean(0)[-3:]
        image.plane.normal = (1, 0, 0)
        changes = [
            (image, "depiction", "plane"),
            (image, "opacity", 0.5),
            (image, "blending", "translucent_no_depth"),
        ]
        changes += [
            (layer, "visible", False)
            for layer in self.viewer.layers
            if isinstance(layer, Image | Labels) and layer is not image
        ]
        for layer, name, value in changes:
            self._saved_properties.append((layer, name, getattr(layer, name)))
            setattr(layer, name, value)
        dims.order = range(dims.ndim)
        dims.ndisplay = 3
        navigation.zoom_to_points(self.viewer, image, indices)
        self.viewer.scene.camera.set_view_direction(VIEW_DIRECTION_3D, up_direction=(-1, 0, 0))

    def _get_image(self) -> tuple[Image, Scan] | tuple[None, None]:
        view = self.workspace.sync.find_active_view()
        return (view.image, view.document.scan) if view and isinstance(view.image, Image) else (None, None)

    def _on_moved(self, event: Any) -> None:
        while self._saved_properties and event.type == "ndisplay" and self.viewer.dims.ndisplay == 2:
            setattr(*self._saved_properties.pop())
        self._show_slices_later()

    def _on_camera_rotated(self, *_: object) -> None:
        self._show_directions()

    def _on_colouring(self, name: str) -> None:
        self.workspace.mreps.recolour(name)
        self._refresh()

    def _apply_window(self) -> None:
        image, scan = self._get_image()
        if image is not None and scan and scan.is_ct and self.preset.currentText() in WINDOWS:
            level, width = WINDOWS[self.preset.currentText()]
            image.contrast_limits = level - width / 2, level + width / 2
        self._show_slices_later()

    def _refresh(self) -> None:
        image, scan = self._get_image()
        quantity = self.colouring.currentText()
        self.windows.setVisible(bool(scan and scan.is_ct))
        self.volume_tools.setVisible(bool(scan and scan.dims == 3))
        self.colour_key.setVisible(bool(scan) and quantity != STRUCTURE)
        if image is None or scan is None:
            return
        if self._windowed_image_id != scans.get_layer_id(image):
            self._windowed_image_id = scans.get_layer_id(image)
            self._apply_window()
        document = self.workspace.sync.views[scans.get_layer_id(image)].document
        hidden_ids = self.workspace.selection.hidden_ids
        fits = [
            document.get_fit(shape)
            for shape in document.get_shapes()
            if shape.is_computed and document.structures.resolve(shape.structure_id) not in hidden_ids
        ]
        if quantity == ERROR:
            fits = self._with_errors(fits)
        elif quantity == UNCERTAINTY:
            fits = [replace(fit, uncertainty=compute_band_widths(fit, scan)) for fit in fits]
        fit_markers.show_whiskers(self.viewer, fits if quantity in (UNCERTAINTY, ERROR) else [], image, scan)
        if quantity != STRUCTURE:
            self._update_colour_key(quantity, scan)
        self._show_slices_later()

    def _update_colour_key(self, quantity: str, scan: Scan) -> None:
        layer = self.workspace.mreps.get_current_layer()
        maximum = colouring.get_scale_maximum(
            quantity, scan, layer.metadata[MREP_KEY].mrep if layer else None
        )
        labels = ("0", "", format_length(maximum, scan))
        if quantity == LEGALITY:
            labels = ("Smooth", "", "About to fold")
        self.colour_key.show_colours(colouring.TITLES[quantity], COLOUR_MAPS[quantity], labels)

    def _with_errors(self, fits: list[Any]) -> list[Any]:
        """Return `fits` with their errors in place of their uncertainty. M-rep layers get an error map."""
        image, scan = self._get_image()
        labels = [
            layer
            for layer in self.viewer.layers
            if isinstance(layer, Labels)
            and layer.visible
            and layer.metadata.get(scans.ROLE) != MASK
            and scans.has_same_grid(layer, image)
        ]
        if not labels or scan is None:
            return []
        reference = scan.with_data(np.asarray(scans.get_pixels(labels[-1])))
        for layer in self.workspace.mreps.list_layers_on(image):
            if ERROR not in (layer_data := layer.metadata[MREP_KEY]).maps:
                errors = {ERROR: compute_point_errors(layer_data.as_fit(), reference)}
                self.workspace.mreps.update(layer, replace(layer_data, maps=layer_data.maps | errors))
        return [
            replace(fit, uncertainty=compute_point_errors(fit, reference))
            for fit in fits
            if not fit.shape.spans_slices
        ]

    def _move_to(self, point: Array) -> None:
        if (image := self._get_image()[0]) is not None:
            leading = scans.from_view(self.viewer.dims, image)[:-3]
            navigation.go_to(self.viewer, image, np.concatenate([leading, point]), centre=False)

    def _show_slices(self) -> None:
        image, scan = self._get_image()
        dims = self.viewer.dims
        is_volume = image in self.viewer.layers and scan is not None and scan.dims == 3
        displayed_axes = [axis - dims.ndim for axis in dims.displayed]
        self._show_directions()
        if not (is_volume and self.isVisible() and image is not None and scan):
            return
        result = self.workspace.sync.views[scans.get_layer_id(image)].document.to_segmentation()
        point = scans.from_view(dims, image).round().clip(0, np.subtract(scan.data.shape, 1)).astype(int)
        low, high = image.contrast_limits
        hidden_names = self.workspace.selection.get_hidden_names()
        structures = [structure for structure in result.structures if structure.name not in hidden_names]
        for view in self.views:
            # The canvas shows the third.
            view.setVisible(view.axis - 3 in displayed_axes)
            index_tuple = (
                *point[:-3],
                *(index if axis == view.axis else slice(None) for axis, index in enumerate(point[-3:])),
            )
            intensities = (np.asarray(scan.data[index_tuple], np.float32) - low) / (high - low)
            view.show_slice(
                intensities,
                result.mask[index_tuple],
                structures,
                point[-3:].astype(float),
                scan.spacing,
                self._has_directions(),
            )

    def _has_directions(self) -> bool:
        """Return whether the image is a volume with a header, which gives its anatomical directions."""
        image, scan = self._get_image()
        return image in self.viewer.layers and scan is not None and scan.dims == 3 and scan.source is not None

    def _show_directions(self) -> None:
        """Write a volume's anatomical directions on the canvas, unless its text overlay is in use."""
        directions = _describe_directions(self.viewer) if self._has_directions() else ""
        overlay = self.viewer.canvas.overlays.text
        if overlay.text != directions and (not overlay.text or overlay.text.startswith("↑")):
            overlay.text = directions
            overlay.visible = bool(directions)
            overlay.position = "top_left"


def _describe_directions(viewer: Any) -> str:
    """Return the anatomical direction that is nearest to each side of the canvas of `viewer`."""
    dims = viewer.dims
    axes = [axis - dims.ndim for axis in dims.displayed]
    if min(axes) < -3:  # time is in view
        return ""
    camera = viewer.scene.camera
    if dims.ndisplay == 3:
        down = -np.array(camera.up_direction)
        right = np.cross(down, camera.view_direction) * (1 if camera.handedness == "right" else -1)
    else:
        vertical, horizontal = camera.orientation2d
        down = np.array([1 if vertical == "down" else -1, 0])
        right = np.array([0, 1 if horizontal == "right" else -1])
    letters = ""
    for direction in (down, right):
        index = np.abs(direction).argmax()
        letters += LETTERS[axes[index]][:: 1 if direction[index] > 0 else -1]
    return "↑ {}   ↓ {}   ← {}   → {}".format(*letters)
