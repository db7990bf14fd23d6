import csv

import numpy as np
import pytest
from qtpy.QtCore import QEvent, QPoint, QPointF, Qt, QTimer
from qtpy.QtGui import QMouseEvent
from qtpy.QtWidgets import QApplication, QLineEdit, QPushButton

from napari_deform.core.progress import NO_PROGRESS
from napari_deform.plugin.workspace import get_workspace

# No test needs the results of these background jobs.
IGNORED_JOB_KEYS = {"preload", "train folds"}


class SimulatedUser:
    """Drives a real napari window with mouse and keyboard events."""

    def __init__(self, viewer, qtbot):
        self.viewer = viewer
        self.qtbot = qtbot
        self.canvas = viewer.window._qt_viewer.canvas
        self.workspace = get_workspace(viewer)
        self.open_widget("Train and fit")

    @property
    def status_text(self):
        return self.dock.status_bar.label.text()

    @property
    def document(self):
        return self.workspace.sync.find_active_view().document

    def open_widget(self, display_name):
        """Open one of the plugin's widgets, and return the panel on its initial tab."""
        self.dock = self.viewer.window.add_plugin_dock_widget("napari-deform", display_name)[1]
        return self.dock.get_current_tab()[1]

    def open_tab(self, title):
        self.dock.show_tab(title)
        return self.dock.get_current_tab()[1]

    def click_button(self, object_name, wait=True):
        """Switch to the tab that has the button `object_name`, and click it."""
        button = self.dock.findChild(QPushButton, object_name)
        for tabs in (self.dock.analysis_tabs, self.dock.tabs):
            for index in range(tabs.count()):
                if tabs.widget(index).isAncestorOf(button):
                    tabs.setCurrentIndex(index)
                    self.process_events()  # for the tab's layout
        self.qtbot.mouseClick(button, Qt.MouseButton.LeftButton)
        if wait:
            self.wait_until_idle()

    def process_events(self):
        """Return once Qt has handled all posted events, and the timers with no delay that are now due."""
        with self.qtbot.waitCallback() as callback:
            QTimer.singleShot(0, callback)

    def wait_until_idle(self):
        """Wait until the edits are committed, shown and saved, and all jobs have ended."""
        self.process_events()
        workspace = self.workspace

        def is_idle():
            job_keys = workspace.jobs.running.keys() - IGNORED_JOB_KEYS
            return not (job_keys or workspace.queue.is_busy or workspace.sync.is_pending)

        # Check twice, because the end of one job may start another.
        for _ in range(2):
            self.qtbot.waitUntil(is_idle, timeout=180_000)
            if workspace.review:
                workspace.review.saves.flush()
            self.process_events()

    def click_canvas(self, world_position):
        """Click the canvas at a position in napari's world coordinates."""
        displayed_axes = list(self.viewer.dims.displayed)
        target = np.asarray(world_position)[displayed_axes]

        def move_mouse_and_check():
            self._send_mouse_move(self._to_canvas_point(target))
            cursor = np.asarray(self.viewer.cursor.position)[
                np.subtract(displayed_axes, self.viewer.dims.ndim)
            ]
            return bool(np.abs(cursor - target).max() * self.viewer.scene.camera.zoom < 1.5)

        # vispy drops moves that follow each other closely, and the canvas may still be resizing.
        self.process_events()
        self.qtbot.waitUntil(move_mouse_and_check)
        self.qtbot.mouseClick(
            self.canvas.native, Qt.MouseButton.LeftButton, pos=self._to_canvas_point(target)
        )

    def drag_canvas(self, *world_positions):
        """Press the mouse at the first of `world_positions`, move it through the others, and release it."""
        self.wait_until_idle()
        points = [
            self._to_canvas_point(position[list(self.viewer.dims.displayed)]) for position in world_positions
        ]
        self.qtbot.mousePress(self.canvas.native, Qt.MouseButton.LeftButton, pos=points[0])
        for point in points[1:]:
            self.qtbot.wait(30)  # vispy drops moves that follow each other closely
            self._send_mouse_move(point, Qt.MouseButton.LeftButton)
        self.qtbot.mouseRelease(self.canvas.native, Qt.MouseButton.LeftButton, pos=points[-1])
        self.wait_until_idle()

    def draw_polygon(self, layer, world_vertices):
        """Add a polygon to the Shapes `layer` by clicking each vertex."""
        self.viewer.layers.selection.active = layer
        layer.mode = "add_polygon"
        self.wait_until_idle()
        for vertex in world_vertices:
            self.click_canvas(vertex)
        self.qtbot.keyClick(self.canvas.native, Qt.Key.Key_Escape)

    def press_key(self, key, modifier=Qt.KeyboardModifier.NoModifier):
        """Send `key` to the canvas."""
        self.qtbot.keyClick(self.canvas.native, key, modifier)
        self.wait_until_idle()

    def read_examples(self):
        """Return the (structure, extent, image) rows of the training examples table, once it is current."""
        self.wait_until_idle()
        self.qtbot.waitUntil(lambda: not self.dock.train_panel.is_search_pending)
        self.wait_until_idle()
        table = self.dock.train_panel.table
        return [
            tuple(table.item(row, column).text() for column in range(3)) for row in range(table.rowCount())
        ]

    def read_annotations(self):
        """Return the annotations that Train would use."""
        self.wait_until_idle()
        return self.workspace.prepare_annotations()(NO_PROGRESS)

    def export_measurements(self, csv_path):
        """Export the measurements to `csv_path`, and return its rows."""
        self.dock.fit_panel.export(csv_path)
        self.wait_until_idle()
        return list(csv.DictReader(csv_path.read_text("utf-8").splitlines()))

    def use_model(self, model):
        """Make `model` the active model."""
        self.workspace.models.use(model)

    def open_review(self, image_directory, label_directory=None):
        """Open the review of `image_directory`, and return the review panel."""
        panel = self.open_widget("Review a folder")
        panel.open(image_directory, label_directory)
        self.wait_until_idle()
        return panel

    def open_case(self, case_name):
        """Select a case in the review's table."""
        self.dock.review_panel.cases.select_case(case_name)
        self.wait_until_idle()

    def export_review(self, output_directory):
        """Export the open review to `output_directory`."""
        self.dock.review_panel.export(output_directory)
        self.wait_until_idle()

    def select_structure(self, name):
        """Select a structure in the structure list."""
        self.dock.structures.table.selectRow(self._find_structure_row(name))
        self.wait_until_idle()

    def add_structure(self, name):
        """Add a structure to the structure list, and type its name."""
        self.click_button("add_structure")
        self._type_name(name)

    def rename_structure(self, old_name, new_name):
        """Edit a structure's name in the structure list."""
        table = self.dock.structures.table
        table.editItem(table.item(self._find_structure_row(old_name), 0))
        self._type_name(new_name)

    def _to_canvas_point(self, displayed_position):
        camera = self.viewer.scene.camera
        y, x = (displayed_position - camera.center[-2:]) * camera.zoom + np.array(self.canvas.size) / 2
        return QPoint(round(x), round(y))

    def _send_mouse_move(self, point, held_buttons=Qt.MouseButton.NoButton):
        # `qtbot.mouseMove` would move the real pointer, which all test processes share.
        widget = self.canvas.native
        positions = QPointF(point), QPointF(widget.mapToGlobal(point))
        buttons = Qt.MouseButton.NoButton, held_buttons, Qt.KeyboardModifier.NoModifier
        QApplication.sendEvent(widget, QMouseEvent(QEvent.Type.MouseMove, *positions, *buttons))

    def _find_structure_row(self, name):
        return [structure.name for structure in self.dock.structures.listed].index(name)

    def _type_name(self, name):
        line_edits = self.dock.structures.table.findChildren(QLineEdit)
        editor = next(line_edit for line_edit in line_edits if line_edit.isVisible())
        editor.selectAll()
        self.qtbot.keyClicks(editor, name)
        self.qtbot.keyClick(editor, Qt.Key.Key_Return)
        self.wait_until_idle()


@pytest.fixture
def start_napari(make_napari_viewer, qtbot, npe2pm):
    """A function that opens a napari window and returns its `SimulatedUser`. Teardown cancels all jobs."""
    from npe2 import PluginManifest

    running_jobs_per_viewer = []

    def start():
        viewer = make_napari_viewer(show=True)
        viewer.window.resize(1366, 768)
        user = SimulatedUser(viewer, qtbot)
        running_jobs_per_viewer.append(user.workspace.jobs.running)
        return user

    with npe2pm.tmp_plugin(PluginManifest.from_distribution("napari-deform")):
        yield start
        for running_jobs in running_jobs_per_viewer:
            for job in running_jobs.values():
                job.cancel_event.set()


@pytest.fixture
def user(start_napari):
    """A `SimulatedUser` at a new window, with automatic retraining turned off."""
    user = start_napari()
    user.dock.train_panel.options.retraining.value = False
    return user
