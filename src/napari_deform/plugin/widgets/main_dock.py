"""The one dock of a viewer. Each of the plugin's four widgets opens it at its own tab."""

from collections.abc import Mapping
from typing import Any, ClassVar

import napari
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QPushButton, QTabWidget, QVBoxLayout, QWidget
from superqt.utils import signals_blocked

from napari_deform.data.case import get_frame
from napari_deform.editing.next_step import get_next_step
from napari_deform.plugin import commands
from napari_deform.plugin.jobs import Job
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.preload import preload_libraries
from napari_deform.plugin.widgets import controls
from napari_deform.plugin.widgets.fit_panel import FitPanel
from napari_deform.plugin.widgets.measurement_panel import MeasurementPanel
from napari_deform.plugin.widgets.review_panel import ReviewPanel
from napari_deform.plugin.widgets.status_bar import StatusBar
from napari_deform.plugin.widgets.structure_list import StructureList
from napari_deform.plugin.widgets.toolbar import Toolbar
from napari_deform.plugin.widgets.train_panel import TrainPanel
from napari_deform.plugin.widgets.trust_panel import TrustPanel
from napari_deform.plugin.widgets.view_panel import ViewPanel
from napari_deform.plugin.workspace import Workspace, get_workspace

NEXT_STEP_STYLE = "QPushButton:enabled { background: #1971c2; color: white; font-weight: bold }"
# These need the height of the structure list.
TALL_TABS = ("View", "Statistics", "Energies")


class DeformDock(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.train_panel = TrainPanel(workspace)
        self.review_panel = ReviewPanel(workspace)
        self.fit_panel = FitPanel(workspace)
        self.measurement_panel = MeasurementPanel(workspace, self.fit_panel)
        self.view_panel = ViewPanel(workspace)
        self.structures = StructureList(workspace, self.train_panel)
        self.status_bar = StatusBar(workspace.jobs)
        self.hint = controls.make_note()
        self.by_frame = controls.make_check_box(
            "The frames are unrelated",
            "If so, Accept, Reject, Delete and Clear apply only to the frame in view.",
        )
        self.by_frame.clicked.connect(self._on_by_frame_clicked)
        self.trust_panel = TrustPanel(workspace, self.view_panel)
        panel_tools = {"click_start": self.fit_panel.click_start, **self.measurement_panel.tools}
        self.toolbar = Toolbar(workspace, self.train_panel.train, panel_tools)
        self.analysis_tabs = _make_tabs(
            {"Measure": self.measurement_panel, "Statistics": QWidget(), "Energies": QWidget()}
        )
        self.tabs = _make_tabs(
            {
                "Model": self.train_panel,
                "Edits": self.fit_panel,
                "Cases": self.review_panel,
                "Trust": self.trust_panel,
                "View": self.view_panel,
                "4 Analyse": self.analysis_tabs,
            }
        )
        for tabs in (self.tabs, self.analysis_tabs):
            tabs.currentChanged.connect(self._on_tab_changed)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(4, 2, 4, 2)
        layout.setSpacing(4)
        self._case_widgets = controls.make_column(self.by_frame, self.hint, self.structures)
        for widget in (self.toolbar, self._case_widgets, self.tabs, self.status_bar):
            layout.addWidget(widget, widget is self.tabs)
        self.setMinimumWidth(390)

        workspace.actions.accepted.connect(self.train_panel.retrain)
        for signal in (
            workspace.sync.refreshed,
            self.train_panel.examples_changed,
            workspace.model_changed,
            workspace.session.case_opened,
            self.review_panel.changed,
            self.toolbar.tool_changed,
        ):
            signal.connect(self._show_next_step)
        workspace.viewer.dims.events.point.connect(workspace.jobs.clear_error)
        commands.bind_keys(workspace.viewer)
        self._show_next_step()
        workspace.jobs.start("preload", Job(preload_libraries))

    def show_tab(self, title: str) -> None:
        if title in _list_titles(self.analysis_tabs):
            self.analysis_tabs.setCurrentIndex(_list_titles(self.analysis_tabs).index(title))
            self.tabs.setCurrentWidget(self.analysis_tabs)
        else:
            self.tabs.setCurrentIndex(_list_titles(self.tabs).index(title))

    def get_current_tab(self) -> tuple[str, QWidget]:
        """Return the title and the panel of the innermost tab in view."""
        tabs = self.analysis_tabs if self.tabs.currentWidget() is self.analysis_tabs else self.tabs
        panel = tabs.currentWidget()
        assert panel is not None
        return tabs.tabText(tabs.currentIndex()), panel

    def _on_by_frame_clicked(self) -> None:
        self.workspace.actions.judges_by_frame = self.by_frame.isChecked()

    def _on_tab_changed(self) -> None:
        """The tabs with plots are slow to make, so they are made when they are first shown."""
        title, panel = self.get_current_tab()
        if type(panel) is QWidget:
            from napari_deform.plugin.widgets.cloud_panel import CloudPanel
            from napari_deform.plugin.widgets.statistics_panel import StatisticsPanel

            panel = CloudPanel(self.workspace) if title == "Energies" else StatisticsPanel(self.workspace)
            tabs = self.analysis_tabs
            index = tabs.currentIndex()
            with signals_blocked(tabs):
                tabs.removeTab(index)
                tabs.setCurrentIndex(tabs.insertTab(index, panel, title))
        if title not in ("Statistics", "View"):  # its shape would be taken for a fit
            scans.remove_plugin_layer(self.workspace.viewer, scans.SHAPE_ROLE)
        self._case_widgets.setVisible(title not in TALL_TABS)

    def _show_next_step(self) -> None:
        workspace = self.workspace
        view = workspace.sync.find_active_view()
        document = view.document if view else None
        self.by_frame.setVisible(bool(document and document.scan.has_time_axis))
        self.by_frame.setChecked(bool(document and workspace.actions.is_judged_by_frame(document)))
        frame = get_frame(view.get_plane(workspace.viewer), view.document.scan) if view else 0
        review = workspace.review
        session = workspace.session
        is_flagged = bool(review and view is session.view and review.results.get_flags(session.case_name))
        name, hint = get_next_step(
            document, frame, self.train_panel.count_examples(), workspace.model.is_trained, review, is_flagged
        )
        self.hint.setText("\n".join(filter(None, (self.toolbar.describe_tool(), hint))))
        for button in self.findChildren(QPushButton):
            style = NEXT_STEP_STYLE if name and button.objectName() == name else ""
            if button.objectName() and button.styleSheet() != style:
                button.setStyleSheet(style)


def _make_tabs(panels: Mapping[str, QWidget]) -> QTabWidget:
    tabs = QTabWidget()
    for title, panel in panels.items():
        tabs.addTab(panel, title)
    return tabs


def _list_titles(tabs: QTabWidget) -> list[str]:
    return [tabs.tabText(index) for index in range(tabs.count())]


def get_dock(viewer: Any) -> DeformDock:
    """Return the dock of `viewer`. It survives being closed, with all that the user has set in it."""
    workspace = get_workspace(viewer)
    if workspace.dock is None:
        workspace.dock = DeformDock(workspace)
        workspace.dock.destroyed.connect(workspace.forget_dock)
    return workspace.dock


class _Opener(QWidget):
    """napari asks for a new widget by each name. It gets the one dock, taken out of its earlier frame."""

    tab: ClassVar[str]

    def __new__(cls, napari_viewer: napari.Viewer) -> Any:
        dock = get_dock(napari_viewer)
        if dock.parent() is not None:
            dock.workspace.viewer.window.remove_dock_widget(dock)
        dock.show_tab(cls.tab)
        QTimer.singleShot(0, dock.show)  # Qt hid it when it lost its frame
        return dock

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        """Never run, but napari reads from it that the viewer is wanted."""


class TrainAndFit(_Opener):
    tab = "Model"


class ReviewAFolder(_Opener):
    tab = "Cases"


class PerturbationClouds(_Opener):
    tab = "Trust"


class ShapeStatistics(_Opener):
    tab = "Statistics"
