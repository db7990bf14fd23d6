"""The less usual ways to fit, the list of corrections, and measuring."""

from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Labels
from qtpy.QtWidgets import QWidget

from napari_deform.core.errors import DeformError
from napari_deform.data.case import Exclusion
from napari_deform.data.structures import Structure
from napari_deform.editing import messages
from napari_deform.editing.document import Constraint
from napari_deform.io.tables import write_table
from napari_deform.model.measurements import build_measurement_rows
from napari_deform.model.result import Segmentation
from napari_deform.model.tracing import trace_labels
from napari_deform.plugin.layer_sync import navigation, scans
from napari_deform.plugin.layer_sync.examples import get_label_names
from napari_deform.plugin.layer_sync.labels_sync import INSTANCES, MASK, SCRIBBLES
from napari_deform.plugin.layer_sync.pairing import find_partner
from napari_deform.plugin.overlays import fit_markers
from napari_deform.plugin.widgets import controls
from napari_deform.plugin.widgets.mrep_panel import MRepPanel
from napari_deform.plugin.workspace import Workspace

INTRODUCTION = (
    "No corrections yet. To make one, press Draw above and redraw the outline, or press Pin and click "
    "where it should pass."
)


class FitPanel(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.viewer = workspace.viewer
        self.constraints: list[Constraint] = []
        self.click_start = controls.make_button(
            "Fit from a click",
            "While this is down, a click inside an object fits it.",
            lambda: None,
            "click_start",
        )
        self.as_solid = controls.make_check_box(
            "Complete as m-rep",
            "In a volume, Complete gives one smooth 3D shape, and not a snake on each slice.",
        )
        self.snapping = controls.make_check_box(
            "Snap on draw", "Fit each outline as soon as it is drawn. A dragged vertex becomes a pin."
        )
        self.paint = controls.make_check_box(
            "Paint into Labels", "Also fill the fits into a Labels layer on the image's grid."
        )
        for switch in (self.snapping, self.paint, self.as_solid):
            switch.toggled.connect(self._read_switches)
        self.introduction = controls.make_heading(INTRODUCTION)
        self.readout = controls.make_note()
        self.mreps = MRepPanel(workspace)
        self.table = controls.make_table(
            ["Correction", "Structure"],
            "What you have pinned, redrawn, painted or deleted. Click one to go to it.",
        )
        self.table.setFixedHeight(100)
        self.table.cellClicked.connect(self._go_to_constraint)
        remove = controls.make_button(
            "Remove the correction",
            "Fit again without the selected correction, or the last.",
            self._remove_constraint,
            "remove_correction",
        )
        self.correction_tools = controls.make_column(self.table, remove)
        rows = (
            controls.make_row(self.click_start, self.as_solid),
            controls.make_row(self.snapping, self.paint),
        )
        controls.fill_panel(
            self,
            self.introduction,
            self.correction_tools,
            self.readout,
            controls.make_heading("Options for the tools"),
            *rows,
            self.mreps,
        )
        workspace.sync.refreshed.connect(self._refresh)
        self.viewer.dims.events.point.connect(self._show_readout)
        self._refresh()

    def export(self, path: Path | None = None) -> None:
        if scans.get_image_in_view(self.viewer) is not None:
            with self.workspace.jobs.report_errors():
                self.workspace.actions.get_view()
        self.workspace.queue.call_after_edits(lambda: self._save_measurements(path))

    def _save_measurements(self, path: Path | None) -> None:
        view = self.workspace.sync.find_active_view()
        result = Segmentation(view.document.scan, view.document.to_segmentation().fits) if view else None
        layers = [layer for layer in self.viewer.layers if _is_measurable(layer)]
        if (active := self.viewer.layers.selection.active) in layers:
            result = self._trace_labels(active)
        elif layers and not (result and result.fits):
            result = self._trace_labels(layers[-1])
        if not (rows := build_measurement_rows(result) if result else []):
            raise DeformError("there are no shapes or labels on this image to measure")
        if path := path or controls.ask_to_save(
            self, "Save the measurements", "measurements.csv", "Tables (*.csv)"
        ):
            write_table(path, rows)
            self.workspace.jobs.set_status(f"Saved {path.name}.")

    def _trace_labels(self, layer: Labels) -> Segmentation:
        """Return the labels on their own image's grid, whichever image is on top."""
        image = find_partner(self.viewer, layer)
        document = self.workspace.sync.get_view(layer if image is None else image).document
        labels = np.asarray(
            scans.get_pixels(layer) if image is None else scans.resample_labels_layer(layer, image)
        )
        structures = {
            value: Structure(name, value) for value, name in get_label_names(layer, document).items() if name
        }
        return Segmentation(document.scan, trace_labels(document.scan, labels, structures))

    def _read_switches(self) -> None:
        self.workspace.actions.snaps_on_draw = self.snapping.isChecked()
        self.workspace.actions.completes_as_solid = self.as_solid.isChecked()
        self.workspace.sync.shows_masks = self.paint.isChecked()
        self.workspace.sync.invalidate()

    def _remove_constraint(self) -> None:
        if self.constraints:
            self.workspace.actions.remove_constraint(self.constraints[self.table.currentRow()])

    def _go_to_constraint(self, row: int) -> None:
        if (view := self.workspace.sync.find_active_view()) is None:
            return
        constraint = self.constraints[row]
        scan = view.document.scan
        if not isinstance(constraint, Exclusion):
            navigation.go_to(self.viewer, view.image, constraint.get_position(scan))
        elif constraint.fits:
            shape = constraint.fits[0].shape
            navigation.go_to(self.viewer, view.image, shape.to_index(scan, shape.points.mean(0)))

    def _refresh(self) -> None:
        view = self.workspace.sync.find_active_view()
        constraints = view.document.get_constraints() if view else {}
        self.constraints = list(constraints)
        self.introduction.setVisible(not constraints)
        self.correction_tools.setVisible(bool(constraints))
        self.table.setRowCount(len(constraints))
        for row, (constraint, structure) in enumerate(constraints.items()):
            for column, text in enumerate((str(constraint), structure.name)):
                self.table.setItem(row, column, controls.make_read_only_item(text))
        if view:
            corrections = [constraint for constraint in constraints if not isinstance(constraint, Exclusion)]
            fit_markers.show_corrections(self.viewer, corrections, view.image)
        self._show_readout()

    def _show_readout(self, event: Any = None) -> None:
        view = self.workspace.sync.find_active_view()
        lines = []
        if (
            view
            and view.image.ndim <= self.viewer.dims.ndim
            and scans.get_grid_shape(view.image) == view.document.scan.data.shape
        ):
            lines = messages.describe_plane(view.document.to_segmentation(), view.get_plane(self.viewer))
        self.readout.setText("\n".join(["Outlines in view:", *lines]))
        self.readout.setVisible(bool(lines))


def _is_measurable(layer: Any) -> bool:
    return (
        isinstance(layer, Labels)
        and layer.visible
        and layer.metadata.get(scans.ROLE) not in (MASK, SCRIBBLES, INSTANCES)
    )
