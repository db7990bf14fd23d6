"""Fitting m-reps to labels, and looking at them."""

from functools import partial
from typing import Any

import numpy as np
from napari.layers import Image, Labels, Layer, Points, Surface
from qtpy.QtWidgets import QVBoxLayout, QWidget

from napari_deform.core.errors import DeformError
from napari_deform.data.landmarks import Landmark
from napari_deform.editing.commands.mreps import FitMReps
from napari_deform.geometry.scan import Scan
from napari_deform.model.result import Segmentation
from napari_deform.mrep.files import write_mrep
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.layer_sync.examples import get_label_names
from napari_deform.plugin.layer_sync.views import CaseView
from napari_deform.plugin.overlays import fit_markers, mreps
from napari_deform.plugin.overlays.mreps import MREP_KEY
from napari_deform.plugin.widgets import controls
from napari_deform.plugin.workspace import Workspace

NO_LANDMARKS = "None"
INTRODUCTION = (
    "An m-rep is one smooth 3D shape, in place of an outline on each slice. The same tools correct it."
)
LEGAL_TEXT = "Its surface does not fold or cross itself. That says nothing of whether it is right."
ILLEGAL_TEXT = "ILLEGAL: its surface folds or crosses itself."
MREP_FILES = "M-rep (*.mrep.json);;Mesh (*.ply *.stl *.vtk)"


class MRepPanel(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.jobs = workspace.jobs
        self.viewer = workspace.viewer
        self.mrep_layers = workspace.mreps
        tip = "Fit an m-rep to the selected structure in the selected Labels layer. It needs no training."
        fit = controls.make_button("M-rep from labels", tip, self.fit, "fit_mrep")
        self.parts = {
            part: controls.make_check_box(
                part.capitalize(), f"Show the medial {part} of the selected m-rep, best seen in 3D."
            )
            for part in (mreps.SHEET, mreps.HUBS, mreps.SPOKES)
        }
        for switch in self.parts.values():
            switch.toggled.connect(self._show_parts)
        worst = controls.make_button(
            "Go to worst spot",
            "Go to the highest value in the colouring of the View tab, or else of legality.",
            self._go_to_worst,
            "worst",
        )
        paint = controls.make_button(
            "To Labels", "Fill the m-rep into a Labels layer.", self._paint, "to_labels"
        )
        save = controls.make_button("Save…", "Save the m-rep, or its boundary as a mesh.", self._save)
        self.readout = controls.make_note()
        self.tools = controls.make_column(
            self.readout,
            controls.make_row(worst, paint, save),
        )

        self.landmarks = controls.make_combo_box(
            [NO_LANDMARKS],
            "A Points layer that the boundary should pass through.\n"
            "A feature named tolerance gives each point's, in mm.",
        )
        self.legal = controls.make_check_box(
            "Keep m-reps legal", "Turn off only to see the folds that legality prevents.", True
        )
        advanced = controls.make_form(
            {"Show": controls.make_row(*self.parts.values()), "Landmarks": self.landmarks, "": self.legal}
        )
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        self.content = controls.make_column(
            controls.make_heading("3D shapes"),
            controls.make_note(INTRODUCTION),
            fit,
            self.tools,
            controls.make_collapsible("Advanced", "These are seldom needed.", advanced),
        )
        layout.addWidget(self.content)
        workspace.sync.refreshed.connect(self._refresh)
        self.viewer.layers.selection.events.active.connect(self._refresh)
        self.viewer.layers.events.removed.connect(self._refresh)
        self._refresh()

    def fit(self) -> None:
        workspace = self.workspace
        with self.jobs.report_errors():
            view, labels_layer = self._find_source()
            workspace.sync.read_edits(view)
            scan = view.document.scan
            labels = np.array(scans.get_pixels(labels_layer))
            if labels_layer.show_selected_label:
                labels[labels != labels_layer.selected_label] = 0
            names = {
                value: name for value, name in get_label_names(labels_layer, view.document).items() if name
            }
            command = FitMReps(
                workspace.selection.structure_id,
                scan.with_data(labels),
                names,
                self._read_landmarks(view.image, scan),
                self.legal.isChecked(),
            )
            on_preview = partial(fit_markers.show_preview, workspace.mreps, view)
            workspace.submit(
                view, command, lambda change: view.mask_fits.update(change.mask_fits), on_preview
            )

    def _find_source(self) -> tuple[CaseView, Labels]:
        """Return the view that gets the m-reps, and the Labels layer to fit."""
        layers = [
            layer
            for layer in self.viewer.layers
            if isinstance(layer, Labels) and layer.visible and layer.ndim >= 3
        ]
        if not layers:
            raise DeformError(
                "select a 3D Labels layer; for outlines, tick Complete as m-rep and press Complete"
            )
        active = self.viewer.layers.selection.active
        layer = active if active in layers else layers[-1]
        image = scans.get_image_in_view(self.viewer)
        return self.workspace.sync.get_view(
            image if image and scans.has_same_grid(layer, image) else layer
        ), layer

    def _read_landmarks(self, reference: Layer, scan: Scan) -> list[Landmark]:
        if self.landmarks.currentIndex() == 0:
            return []
        layer = self.viewer.layers[self.landmarks.currentText()]
        if not len(layer.data):
            return []
        points = scan.to_mm(scans.convert_points(layer, reference, layer.data, self.viewer.dims))
        tolerances = np.array(layer.features.get("tolerance", [1] * len(points)), float)
        return [
            Landmark(point, size if size > 0 else 1.0) for point, size in zip(points, tolerances, strict=True)
        ]

    def _refresh(self, event: Any = None) -> None:
        self.content.setVisible(any(_is_volume(layer) for layer in self.viewer.layers))
        selected_name = self.landmarks.currentText()
        self.landmarks.clear()
        points = [
            layer.name
            for layer in self.viewer.layers
            if isinstance(layer, Points) and scans.ROLE not in layer.metadata
        ]
        self.landmarks.addItems([NO_LANDMARKS, *points])
        self.landmarks.setCurrentText(selected_name)
        layer = self.mrep_layers.get_current_layer()
        self.tools.setVisible(layer is not None)
        if layer is not None:
            layer_data = layer.metadata[MREP_KEY]
            volume = f"{layer_data.mrep.volume / 1000:.4g} mL inside its smooth surface"
            title = f"{layer_data.structure.name or layer.name}: {volume}"
            legality = LEGAL_TEXT if layer_data.mrep.is_legal else ILLEGAL_TEXT
            self.readout.setText(f"{', '.join(filter(None, (title, layer_data.summary)))}.\n{legality}")

    def _show_parts(self) -> None:
        self.mrep_layers.parts = {part for part, switch in self.parts.items() if switch.isChecked()}
        self.mrep_layers.refresh()

    def _go_to_worst(self) -> None:
        if layer := self.mrep_layers.get_current_layer():
            self.jobs.set_status(
                "The view is centred on the worst spot, where the value is "
                f"{self.mrep_layers.go_to_worst(layer):.2f}."
            )

    def _paint(self) -> None:
        layer = self.mrep_layers.get_current_layer()
        reference = scans.find_layer_by_id(self.viewer, layer.metadata.get(scans.IMAGE)) if layer else None
        if layer is None or reference is None:
            self.jobs.set_status(
                "Open the scan first and then the m-rep, so that there is a grid to fill.", is_warning=True
            )
            return
        layer_data = layer.metadata[MREP_KEY]
        mask = Segmentation(layer_data.scan, [layer_data.as_fit()]).mask
        options = {
            "name": f"{layer.name} labels",
            "metadata": {scans.SCAN: layer_data.scan, scans.ROLE: "filled"},
        }
        scans.add_without_selecting(
            self.viewer, Labels(mask, **options, **scans.get_transform_options(reference))
        )

    def _save(self) -> None:
        layer = self.mrep_layers.get_current_layer()
        if layer and (path := controls.ask_to_save(self, "Save the m-rep", "shape.mrep.json", MREP_FILES)):
            with self.jobs.report_errors():
                write_mrep(path, layer.metadata[MREP_KEY].mrep)
                self.jobs.set_status(f"Saved {path.name}.")


def _is_volume(layer: Layer) -> bool:
    known = layer.metadata.get(scans.SCAN)
    return isinstance(layer, Image | Labels | Surface) and (known.is_volume if known else layer.ndim == 3)
