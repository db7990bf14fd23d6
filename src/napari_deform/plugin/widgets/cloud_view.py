"""The perturbation cloud of one energy and training example: its lines on the canvas, and its plots."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from napari.utils.colormaps import ensure_colormap
from qtpy.QtWidgets import QTabWidget, QVBoxLayout, QWidget
from superqt.utils import qdebounced

from napari_deform.evaluation import energy_plots
from napari_deform.evaluation.energy_datasets import ContourDataset, EnergyConfig
from napari_deform.evaluation.energy_evaluation import EnergyEvaluation
from napari_deform.geometry.scan import Array
from napari_deform.plugin.layer_sync import navigation, scans
from napari_deform.plugin.overlays import vectors
from napari_deform.plugin.overlays.clouds import Cloud
from napari_deform.plugin.overlays.colouring import GREEN_TO_RED
from napari_deform.plugin.widgets import controls
from napari_deform.plugin.widgets.colour_key import ColourKey
from napari_deform.plugin.widgets.plot import Plot
from napari_deform.plugin.workspace import Workspace

CLOUD_ROLE = "cloud"
TRUTH_ROLE = "truth"
CLOUD_COLOURINGS = ("Cloud by energy", "Cloud by distance")
COLOURINGS = (*CLOUD_COLOURINGS, "Truth by local energy", "Truth by sector")
REDRAW_DELAY_MS = 60
CLOUD_COLOURS = ensure_colormap("viridis")
TRUTH_COLOUR = (0, 1, 1, 1.0)
HIGHLIGHT_COLOUR = (1, 0, 1, 1.0)


@dataclass(frozen=True)
class DisplayedCloud:
    """The cloud on the canvas, with the energy that colours it."""

    evaluation: EnergyEvaluation
    config: EnergyConfig
    case: int
    cloud: Cloud
    image: Any

    @property
    def distances(self) -> Array:
        return self.evaluation.compute_distances(self.case)["distance"]

    @property
    def excess_energies(self) -> Array:
        return self.evaluation.excess_energies[self.config, self.case]


class CloudView(QWidget):
    def __init__(self, workspace: Workspace, case_box: QWidget) -> None:
        super().__init__()
        self.viewer = workspace.viewer
        self.displayed: DisplayedCloud | None = None
        self.highlighted_index: int | None = None
        self._lines: tuple[Array, Array] | None = None  # the cloud's segments, and their shape indices
        self.colour_key = ColourKey()  # the panel lays it out, above its table
        self.colouring = controls.make_combo_box(COLOURINGS, "What the colours on the image show.")
        self.colouring.currentIndexChanged.connect(self._draw)
        self.plots = {
            "Scatter": Plot(
                self.viewer, "Click a point to highlight its shape, or a shape to highlight its point."
            ),
            "Sectors": Plot(
                self.viewer, "The mean and spread of the true boundaries' features, in each sector."
            ),
            "Features": Plot(
                self.viewer, "How Gaussian the features are. A K-S distance of 0 is perfectly so."
            ),
        }
        self.plots["Scatter"].on_pick = self.highlight
        self.tabs = QTabWidget()
        for name, plot in self.plots.items():
            self.tabs.addTab(plot, name)
        self.tabs.currentChanged.connect(self._update_plot)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for widget in (controls.make_row(case_box, self.colouring), self.tabs):
            layout.addWidget(widget)
        self._draw_later = qdebounced(self._draw, REDRAW_DELAY_MS)
        self.viewer.dims.events.point.connect(self._on_slice)
        workspace.clicked.connect(self._on_click)

    def reset(self, has_contours: bool) -> None:
        """Forget the cloud. The plots of sectors and features apply only if the examples `has_contours`."""
        self.displayed = None
        for tab in (1, 2):
            self.tabs.setTabVisible(tab, has_contours)

    def show_cloud(self, evaluation: EnergyEvaluation, config: EnergyConfig, case: int) -> None:
        """Go to `case` of `evaluation`, and draw its cloud, which `config` has scored."""
        training_shape = evaluation.dataset.training_shapes[case]
        cloud = Cloud.from_evaluation(evaluation, case)
        image = navigation.show_scan(self.viewer, training_shape.scan)
        navigation.go_to(self.viewer, image, cloud.shapes[-1].mean(0), training_shape.shape.plane)
        self.displayed = DisplayedCloud(evaluation, config, case, cloud, image)
        self.highlighted_index = None
        self._draw()
        self._update_plot()

    def highlight(self, index: int) -> None:
        """Highlight the perturbed shape at `index`, on the canvas and in the scatter plot."""
        self.highlighted_index = index
        self._draw(includes_cloud=False)
        self._update_plot()

    def _draw(self, *_: object, includes_cloud: bool = True) -> None:
        displayed = self.displayed
        if displayed is None or displayed.image not in self.viewer.layers:
            return
        self._draw_later.cancel()
        if self.colouring.currentText() not in CLOUD_COLOURINGS and displayed.cloud.faces is None:
            vectors.clear_lines(self.viewer, CLOUD_ROLE)
            self.colour_key.hide()
            self._draw_coloured_truth(displayed)
            return
        if includes_cloud:
            self._draw_cloud(displayed)
        indices = [-1] if self.highlighted_index is None else [-1, self.highlighted_index]
        segments, shape_indices = self._get_segments(displayed, np.array(indices), full_resolution=True)
        colours = np.where(shape_indices[:, None] < 0, TRUTH_COLOUR, HIGHLIGHT_COLOUR)
        self._show_lines(displayed, TRUTH_ROLE, segments, colours, relative_width=2)

    def _draw_cloud(self, displayed: DisplayedCloud) -> None:
        is_false_positive = energy_plots.get_false_positives(
            displayed.evaluation, displayed.config, displayed.case
        )
        is_by_distance = "distance" in self.colouring.currentText()
        values = displayed.distances if is_by_distance else displayed.excess_energies
        self.colour_key.show_colours(
            "Cyan: the label. Red: wrong, yet scores as well. Others:",
            CLOUD_COLOURS,
            ("Far", "", "Near") if is_by_distance else ("Much worse", "", "A little worse"),
        )
        drawing_order = np.argsort(is_false_positive, kind="stable")  # false positives on top
        self._lines = self._get_segments(displayed, drawing_order, full_resolution=False)
        segments, shape_indices = self._lines
        colours = energy_plots.get_cloud_colours(values, is_false_positive)[shape_indices]
        self._show_lines(displayed, CLOUD_ROLE, segments, colours, relative_width=0.5)

    def _draw_coloured_truth(self, displayed: DisplayedCloud) -> None:
        energies = displayed.evaluation.truth_energies[displayed.config, displayed.case]
        if "sector" in self.colouring.currentText():
            colours = energy_plots.get_sector_colours(len(energies))
        else:
            colours = GREEN_TO_RED.map((energies - energies.min()) / (np.ptp(energies) or 1))
        segments, _ = self._get_segments(displayed, np.array([-1]), full_resolution=True)
        self._show_lines(displayed, TRUTH_ROLE, segments, colours, relative_width=4)

    def _get_segments(
        self, displayed: DisplayedCloud, indices: Array, full_resolution: bool
    ) -> tuple[Array, Array]:
        plane = navigation.get_plane_in_view(self.viewer, displayed.image)
        slice_axis = next((axis for axis, index in enumerate(plane) if index is not None), 0)
        height = scans.from_view(self.viewer.dims, displayed.image)[slice_axis]
        return displayed.cloud.get_line_segments(indices, slice_axis, height, full_resolution)

    def _show_lines(
        self, displayed: DisplayedCloud, role: str, segments: Array, colours: Array, relative_width: float
    ) -> None:
        width = relative_width * vectors.get_line_width(displayed.image)
        vectors.show_lines(self.viewer, role, displayed.image, segments, colours, width)

    def _update_plot(self) -> None:
        displayed = self.displayed
        if displayed is None:
            return
        dataset = displayed.evaluation.dataset
        if self.tabs.currentIndex() == 0:
            painter = partial(
                energy_plots.plot_energy_scatter,
                evaluation=displayed.evaluation,
                config=displayed.config,
                case_index=displayed.case,
                selected_index=self.highlighted_index,
            )
            points = np.column_stack([displayed.distances, displayed.excess_energies])
            self.plots["Scatter"].show_figure(painter, points)
        elif isinstance(dataset, ContourDataset):
            plot = (energy_plots.plot_sectors, energy_plots.plot_histograms)[self.tabs.currentIndex() - 1]
            scale = displayed.config.scale or 2
            self.get_current_plot().show_figure(lambda figure: plot(figure, dataset, scale))

    def get_current_plot(self) -> Plot:
        return list(self.plots.values())[self.tabs.currentIndex()]

    def _on_slice(self, event: Any) -> None:
        if self.displayed and self.displayed.cloud.faces is not None:
            self._draw_later()

    def _on_click(self, world: Any) -> None:
        if self._lines and self.isVisible():
            segments, shape_indices = self._lines
            if (picked := vectors.pick_segment(self.viewer, CLOUD_ROLE, segments, world)) is not None:
                self.highlight(int(shape_indices[picked]))
