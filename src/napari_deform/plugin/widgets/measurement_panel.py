"""A table of each instance's measurements, linked to the image, with the tools that split and merge them."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QTableView, QWidget

from napari_deform.core.errors import DeformError
from napari_deform.data.case import EditableShape
from napari_deform.model.measurements import Row, build_measurement_rows
from napari_deform.plugin.jobs import Job
from napari_deform.plugin.layer_sync.labels_sync import INSTANCES
from napari_deform.plugin.layer_sync.views import CaseView
from napari_deform.plugin.widgets import controls
from napari_deform.plugin.widgets.fit_panel import FitPanel
from napari_deform.plugin.workspace import Workspace

UNIT_SYMBOLS = {"um": "µm", "ml": "mL"}
EXPONENT_SYMBOLS = {"2": "²", "3": "³"}
COLUMN_TITLES = {"instance": "No."}
KEY_COLUMNS = ("structure", "instance", "frame", "slice")
SIZED_ROW_COUNT = 20  # that the columns are fitted to


class MeasurementModel(QAbstractTableModel):
    def __init__(self) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self.columns: list[str] = []
        self._sort_key: tuple[str, bool] | None = None

    def set_rows(self, rows: Sequence[Row]) -> None:
        """Show `rows`, in the current order. A length in µm takes the place of that in mm."""
        self.beginResetModel()
        counts = Counter(column for row in rows for column in row)
        # Sizes come first, and the columns that only some kinds of shape have come last.
        columns = sorted(
            counts,
            key=lambda column: (
                column not in KEY_COLUMNS,
                not column.startswith(("volume", "area")),
                -counts[column],
            ),
        )
        hidden = {"case", *(column.replace("_um", "_mm") for column in columns if "_um" in column)}
        if len({row["structure"] for row in rows}) == 1:
            hidden.add("structure")
        hidden.add("volume_ml" if "volume_um3" in columns else "volume_mm3")
        if all(row.get("slice", "all") == "all" for row in rows):
            hidden.add("slice")
        self.columns = [column for column in columns if column not in hidden]
        self.rows = list(rows)
        if self._sort_key:
            column, is_descending = self._sort_key
            self.rows.sort(key=partial(_get_sort_key, column), reverse=is_descending)
        self.endResetModel()

    def rowCount(self, parent: Any = None) -> int:
        return len(self.rows)

    def columnCount(self, parent: Any = None) -> int:
        return len(self.columns)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> str | None:
        if role != Qt.ItemDataRole.DisplayRole:
            return None
        value = self.rows[index.row()].get(self.columns[index.column()], "")
        if isinstance(value, float):
            return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        return str(value)

    def headerData(
        self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole
    ) -> Any:
        if role != Qt.ItemDataRole.DisplayRole or orientation != Qt.Orientation.Horizontal:
            return None
        return format_column_title(self.columns[section])

    def sort(self, column: int, order: Qt.SortOrder = Qt.SortOrder.AscendingOrder) -> None:
        if 0 <= column < len(self.columns):
            self._sort_key = (self.columns[column], order == Qt.SortOrder.DescendingOrder)
            self.set_rows(self.rows)


def format_column_title(column: str) -> str:
    """Return the name of a CSV `column`, such as "area_um2", as a title with its unit on a second line."""
    if match := re.fullmatch(r"(.+)_(mm|um|px|ml)([23]?)", column):
        name, unit, exponent = match.groups()
        symbol = UNIT_SYMBOLS.get(unit, unit) + EXPONENT_SYMBOLS.get(exponent, "")
        return f"{format_column_title(name)}\n({symbol})"
    return COLUMN_TITLES.get(column, column.replace("_", " ").capitalize())


def _get_sort_key(column: str, row: Row) -> tuple[bool, Any]:
    value = row.get(column, "")
    return isinstance(value, str), value


class MeasurementPanel(QWidget):
    def __init__(self, workspace: Workspace, fit_panel: FitPanel) -> None:
        super().__init__()
        self.workspace = workspace
        self.model = MeasurementModel()
        self.table = controls.set_tooltip(
            QTableView(), "Click a row to go to its object, or a title to sort."
        )
        self.table.setModel(self.model)
        self.table.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.table.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.table.setSortingEnabled(True)
        self.table.clicked.connect(self._go_to_row)
        self.table.activated.connect(self._go_to_row)
        row_header = self.table.verticalHeader()
        column_header = self.table.horizontalHeader()
        assert row_header is not None and column_header is not None
        row_header.hide()
        row_header.setDefaultSectionSize(22)
        column_header.setResizeContentsPrecision(SIZED_ROW_COUNT)
        self.summary = controls.make_note()
        self.by_slice = controls.make_check_box("Each slice", "Also list each object's area on each slice.")
        self.by_slice.toggled.connect(self._fill_table)
        self.by_slice.hide()
        self._rows: list[Row] = []
        # The dock connects these two, as it keeps one tool down at a time.
        self.tools = {
            "split": controls.make_button(
                "Split", "Draw a stroke across an object to cut it.", lambda: None, "split"
            ),
            "merge": controls.make_button(
                "Merge", "Draw a stroke that joins objects.", lambda: None, "merge"
            ),
        }
        next_uncertain = controls.make_button(
            "Next doubtful",
            "Go to the next object that the model is unsure of. Key: U.",
            workspace.actions.go_to_uncertain,
            "next_uncertain",
        )
        to_labels = controls.make_button(
            "Instance mask",
            "Add a Labels layer with each object's number, which File > Save writes as a mask.",
            self._show_instances,
            "instance_mask",
        )
        save = controls.make_button(
            "Save CSV…",
            "Save the measurements of the selected Labels layer, or else of the shapes on this image.",
            fit_panel.export,
        )
        rows = controls.make_row(*self.tools.values(), next_uncertain), controls.make_row(to_labels, save)
        heading = controls.make_row(self.summary, self.by_slice)
        controls.fill_panel(self, rows[0], heading, self.table, rows[1], stretch=False)
        self._measured_result: object = None
        workspace.sync.refreshed.connect(self._refresh)
        workspace.actions.shape_selected.connect(self._select_row)

    def showEvent(self, event: QShowEvent | None) -> None:
        super().showEvent(event)
        self._refresh()

    def _refresh(self) -> None:
        if not self.isVisible():
            return
        view = self.workspace.sync.find_active_view()
        result = view.document.to_segmentation() if view else None
        if result is not None and result is self._measured_result:
            return
        self._measured_result = result
        job = Job(lambda _: build_measurement_rows(result) if result else [], self._show_rows)
        self.workspace.jobs.start("measure", job)

    def _show_rows(self, rows: list[Row]) -> None:
        self._rows = rows
        self._fill_table()
        object_count = len({(row["structure"], row["instance"]) for row in rows if row["instance"] != "all"})
        self.summary.setText(f"Objects: {object_count}" if rows else "There is nothing to measure yet.")

    def _fill_table(self) -> None:
        object_rows = _select_object_rows(self._rows)
        self.by_slice.setVisible(len(object_rows) < len(self._rows))
        self.model.set_rows(self._rows if self.by_slice.isChecked() else object_rows)
        self.table.resizeColumnsToContents()

    def _show_instances(self) -> None:
        with self.workspace.jobs.report_errors():
            view = self.workspace.actions.get_view()
            if not view.document.get_shapes():
                raise DeformError("there are no objects on this image yet")
            self.workspace.viewer.layers.selection.active = self.workspace.sync.labels.get_layer(
                view, INSTANCES
            )

    def _go_to_row(self, index: QModelIndex) -> None:
        if view := self.workspace.sync.find_active_view():
            row = self.model.rows[index.row()]
            shapes = [shape for shape in view.document.get_shapes() if _is_row_of(row, shape, view)]
            if shapes:
                self.workspace.actions.go_to_shape(
                    view, max(shapes, key=lambda shape: shape.fit.shape.radius)
                )

    def _select_row(self, view: CaseView, shape: EditableShape) -> None:
        current = self.table.currentIndex()
        if current.isValid() and _is_row_of(self.model.rows[current.row()], shape, view):
            return
        for index, row in enumerate(self.model.rows):
            if _is_row_of(row, shape, view):
                self.table.selectRow(index)
                return


def _select_object_rows(rows: Sequence[Row]) -> list[Row]:
    """Return `rows` without the single slices of the objects that have a total."""

    def get_key(row: Row) -> tuple[object, ...]:
        return row["structure"], row["instance"], row.get("frame")

    total_keys = {get_key(row) for row in rows if row.get("slice") == "all"}
    return [row for row in rows if row.get("slice") == "all" or get_key(row) not in total_keys]


def _is_row_of(row: Row, shape: EditableShape, view: CaseView) -> bool:
    if row["instance"] != shape.fit.instance:
        return False
    indices = [row[column] for column in ("frame", "slice") if isinstance(row.get(column), int)]
    shape_indices = [index for index in shape.plane if index is not None]
    name = view.document.structures[shape.structure_id].name
    return row["structure"] == name and shape_indices[: len(indices)] == indices
