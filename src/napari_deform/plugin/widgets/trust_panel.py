"""The tab that shows how far the fit in view can be trusted."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from qtpy.QtWidgets import QWidget

from napari_deform.data.case import EditableShape
from napari_deform.editing import trust
from napari_deform.editing.commands.alternatives import AdoptAlternative
from napari_deform.editing.instances import find_numbered_structures
from napari_deform.editing.messages import format_length
from napari_deform.evaluation.fit_cloud import FitCloud
from napari_deform.geometry.scan import Array
from napari_deform.plugin import commands
from napari_deform.plugin.jobs import Job
from napari_deform.plugin.layer_sync import navigation, scans
from napari_deform.plugin.layer_sync.views import CaseView
from napari_deform.plugin.overlays import fit_cloud, vectors
from napari_deform.plugin.overlays.colouring import COLOUR_MAPS, STRUCTURE, UNCERTAINTY, get_scale_maximum
from napari_deform.plugin.widgets import controls
from napari_deform.plugin.widgets.colour_key import ColourKey
from napari_deform.plugin.widgets.view_panel import ViewPanel
from napari_deform.plugin.workspace import Workspace

CLOUD_ROLE = "nearby shapes"
INTRODUCTION = "Would another shape suit the image as well as this fit does? Press Test this fit to see."
FIT_HINT = "The thick coloured line is the fit, and the thin lines are nearby shapes."
BEST_HINT = "The white line scores best: adopt it if it follows the object better."
KEEP_HINT = "If it follows the object, leave it. Press Accept when the whole image looks right."
ADOPTION_HINT = "To adopt another line that is not blue, click it. If none looks right, press Draw."
BAND_TITLE = (
    "Each tick across the outline shows how far off it may be there. Correct it where the ticks are long. "
    "Colours show their length to each side:"
)
CAVEAT = "This tests the boundary, and not whether it is the right object."


@dataclass(frozen=True)
class _TestedShape:
    view: CaseView
    shape: EditableShape
    cloud: FitCloud


class TrustPanel(QWidget):
    def __init__(self, workspace: Workspace, view_panel: ViewPanel) -> None:
        super().__init__()
        self.workspace = workspace
        self.tested: _TestedShape | None = None
        self._lines: tuple[Array, Array] | None = None  # the segments on the canvas, and their shape indices
        self._colouring = view_panel.colouring
        test = controls.make_button(
            "Test this fit",
            "Draw shapes near the selected fit, or the least certain one on this slice, and score them.",
            self.test_fit,
            "test_fit",
        )
        least_certain = controls.make_button(
            "Least certain part",
            f"Least certain part{commands.format_key('go_to_least_certain')}\n"
            "Go to it, in any slice. Press again for the next.",
            workspace.actions.go_to_least_certain,
            "least_certain",
        )
        self.band = controls.make_check_box(
            "Show the band that holds 90% of the true boundary",
            "Ticks across each outline span it.",
        )
        self.band.clicked.connect(self._on_band_clicked)
        self.band_key = ColourKey()
        self.band_key.hide()
        self._colouring.currentTextChanged.connect(self._show_band_key)
        workspace.sync.refreshed.connect(self._show_band_key)
        self.verdict = controls.make_heading("")
        self.advice = controls.make_note()
        self.key = ColourKey()
        self.key.show_colours(
            "How each nearby shape scores, against the fit:",
            fit_cloud.ENERGY_COLOURS,
            fit_cloud.ENERGY_LABELS,
        )
        hide = controls.make_button(
            "Hide the shapes", "Remove them from the image.", self.clear, "hide_cloud"
        )
        self.adopt_button = controls.make_button(
            "Adopt the white line",
            "Replace the fit by the shape that scores best.",
            self._adopt_best,
            "adopt_best",
        )
        self.results = controls.make_column(
            self.verdict, self.key, self.advice, controls.make_row(self.adopt_button, hide)
        )
        self.results.hide()
        buttons = controls.make_row(test, least_certain)
        controls.fill_panel(
            self, controls.make_note(INTRODUCTION), buttons, self.band, self.band_key, self.results
        )
        workspace.sync.refreshed.connect(self._clear_if_stale)
        workspace.viewer.dims.events.point.connect(self._on_slice_changed)
        workspace.viewer.dims.events.order.connect(self._on_slice_changed)
        workspace.clicked.connect(self._on_click)

    def test_fit(self) -> None:
        with self.workspace.jobs.report_errors():
            view = self.workspace.actions.get_view()
            self.workspace.queue.call_after_edits(partial(self._start_test, view))

    def clear(self) -> None:
        self.tested = None
        self._lines = None
        self.results.hide()
        scans.remove_plugin_layer(self.workspace.viewer, CLOUD_ROLE)

    def _start_test(self, view: CaseView) -> None:
        workspace = self.workspace
        document = view.document
        shape = trust.select_tested_shape(
            document,
            view.get_plane(workspace.viewer),
            workspace.selection.structure_id,
            workspace.sync.get_selected_ids(view) or [view.active_shape_id or 0],
        )
        make_cloud = partial(trust.make_shape_cloud, workspace.model, document, shape)
        job = Job(make_cloud, partial(self._show_cloud, view, shape), "Scoring nearby shapes")
        workspace.jobs.start("fit cloud", job)

    def _show_cloud(self, view: CaseView, shape: EditableShape, cloud: FitCloud) -> None:
        if not view.is_open or shape not in view.document.state.shapes:
            return
        viewer = self.workspace.viewer
        scan = view.document.scan
        geometry = shape.fit.shape
        self.tested = _TestedShape(view, shape, cloud)
        competitor = cloud.find_competitor()
        navigation.zoom_to_points(viewer, view.image, geometry.to_index(scan, np.concatenate(cloud.shapes)))
        if competitor is not None and shape.is_solid:
            navigation.go_to(viewer, view.image, trust.locate_peak(cloud, competitor, scan), centre=False)
        verdict = trust.describe_cloud(cloud, scan, view.get_plane(viewer))
        name = view.document.structures[shape.structure_id].name
        if shape.structure_id in find_numbered_structures(view.document):
            name += f" {shape.fit.instance}"
        self.verdict.setText(f"{name}. {verdict}")
        has_best = cloud.find_best() is not None
        self.adopt_button.setVisible(has_best)
        hints = [] if competitor is None else [BEST_HINT if has_best else KEEP_HINT, ADOPTION_HINT]
        self.advice.setText(" ".join([FIT_HINT, *hints, CAVEAT]))
        self.results.show()
        self._draw()

    def _draw(self) -> None:
        assert self.tested is not None
        view = self.tested.view
        cloud = self.tested.cloud
        viewer = self.workspace.viewer
        plane = view.get_plane(viewer)
        self._lines = fit_cloud.get_cloud_segments(cloud, view.document.scan, plane)
        segments, shape_indices = self._lines
        colours = fit_cloud.get_energy_colours(cloud)[shape_indices]
        width = vectors.get_screen_line_width(viewer, view.image)
        best_segments = fit_cloud.thicken_segments(segments[shape_indices == cloud.find_best()], plane, width)
        segments = np.concatenate([segments, best_segments])
        colours = np.concatenate([colours, np.tile(fit_cloud.BEST_COLOUR, (len(best_segments), 1))])
        vectors.show_lines(viewer, CLOUD_ROLE, view.image, segments, colours, width)

    def _clear_if_stale(self) -> None:
        tested = self.tested
        is_in_view = tested and tested.view is self.workspace.sync.find_active_view()
        if tested and not (is_in_view and tested.shape in tested.view.document.state.shapes):
            self.clear()

    def _on_slice_changed(self, event: Any) -> None:
        if (
            self.tested
            and self.tested.shape.is_solid
            and self.tested.view.image in self.workspace.viewer.layers
        ):
            self._draw()

    def _show_band_key(self) -> None:
        view = self.workspace.sync.find_active_view()
        self.band.setChecked(self._colouring.currentText() == UNCERTAINTY)
        self.band_key.setVisible(self.band.isChecked() and view is not None)
        if view and self.band.isChecked():
            scan = view.document.scan
            labels = (
                "0: certain",
                "",
                f"{format_length(get_scale_maximum(UNCERTAINTY, scan), scan)} or more",
            )
            self.band_key.show_colours(BAND_TITLE, COLOUR_MAPS[UNCERTAINTY], labels)

    def _on_band_clicked(self, is_checked: bool) -> None:
        self._colouring.setCurrentText(UNCERTAINTY if is_checked else STRUCTURE)

    def _on_click(self, world_position: tuple[float, ...]) -> None:
        workspace = self.workspace
        if not (self.tested and self._lines and self.isVisible()) or workspace.actions.tool:
            return
        cloud = self.tested.cloud
        segments, shape_indices = self._lines
        is_candidate = cloud.is_competitive[shape_indices]
        picked = vectors.pick_segment(workspace.viewer, CLOUD_ROLE, segments[is_candidate], world_position)
        if picked is not None:
            self._adopt(self.tested, shape_indices[is_candidate][picked])

    def _adopt_best(self) -> None:
        if self.tested and (index := self.tested.cloud.find_best()) is not None:
            self._adopt(self.tested, index)

    def _adopt(self, tested: _TestedShape, index: int) -> None:
        offsets = tested.cloud.interpolate_offsets(index)
        self.workspace.submit(tested.view, AdoptAlternative(tested.shape, offsets))
