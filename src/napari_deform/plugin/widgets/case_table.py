"""A review's cases, as a table and as a sheet of thumbnails."""

from statistics import fmean
from typing import Any

from qtpy.QtCore import QSize, Qt, Signal
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import QListWidget, QListWidgetItem, QTableWidgetItem, QTabWidget
from superqt.utils import signals_blocked

from napari_deform.data.case import Status
from napari_deform.editing.review.store import Review
from napari_deform.editing.review.tasks import CaseSummary
from napari_deform.plugin.widgets import controls

# The heading and the tooltip of each column.
COLUMNS = {
    "case": ("Case", "Select a case to open it. Click a heading to sort."),
    "verdict": ("Verdict", "Set by Accept and Reject."),
    "expected_dice": ("Expected\nDice", "The model's estimate for the worst structure. 1 is perfect."),
    "dice": ("Dice with\nlabels", "The overlap of the shapes and the reference labels. 1 is perfect."),
    "mean_distance": ("Mean\ndistance", "From the shapes to the reference labels, in mm or pixels."),
    "hd95": ("95%\ndistance", "HD95: 95% of the boundary is this near the reference, in mm or pixels."),
    "label_dice": ("Label\ncheck", "The Dice of the labels with a model that was trained without them."),
    "flags": ("Why to check it", "The flags of its result."),
}
COLUMN_KEYS = list(COLUMNS)
SCORE_KEYS = ("dice", "mean_distance", "hd95")
VERDICT_TEXTS = {
    Status.UNREVIEWED: "to review",
    Status.ACCEPTED: "accepted",
    Status.PARTLY_ACCEPTED: "partly accepted",
    Status.REJECTED: "rejected",
}


class _Cell(QTableWidgetItem):
    """Blank cells sort last."""

    def __lt__(self, other: QTableWidgetItem) -> bool:
        left, right = (item.data(Qt.ItemDataRole.DisplayRole) for item in (self, other))
        return bool(left != "" if "" in (left, right) else left < right)


def _make_cells(review: Review, name: str) -> list[_Cell]:
    """Return the row of the case `name`. Its scores are blank until `show_summary` fills them in."""
    entry = review.get_entry(name)
    flags = "" if entry.verdict is Status.ACCEPTED else "; ".join(review.results.get_flags(name))
    scores = [
        "" if value is None else round(value, 3)
        for value in (review.results.get_expected_dice(name), None, None, None, entry.label_dice)
    ]
    cells = []
    for value in [name, VERDICT_TEXTS[entry.verdict], *scores, flags]:
        cell = _Cell()
        cell.setFlags(cell.flags() & ~Qt.ItemFlag.ItemIsEditable)
        cell.setData(Qt.ItemDataRole.DisplayRole, value)
        cell.setToolTip(flags)
        if flags:
            cell.setForeground(QColor(controls.ERROR_COLOUR))
        cells.append(cell)
    return cells


class CaseTable(QTabWidget):
    case_selected = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        headings, tooltips = zip(*COLUMNS.values(), strict=True)
        self.table = controls.make_table(headings, tooltips[0])
        for column, tooltip in enumerate(tooltips):
            if heading := self.table.horizontalHeaderItem(column):
                heading.setToolTip(tooltip)
                heading.setTextAlignment(Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter)
        self.table.itemSelectionChanged.connect(self._on_selected)
        self.sheet = controls.set_tooltip(
            QListWidget(), "Results are yellow and references cyan. Click one to open it."
        )
        self.sheet.setViewMode(QListWidget.ViewMode.IconMode)
        self.sheet.setResizeMode(QListWidget.ResizeMode.Adjust)
        self.sheet.setMovement(QListWidget.Movement.Static)
        self.sheet.setIconSize(QSize(92, 92))
        self.sheet.setGridSize(QSize(98, 116))
        self.sheet.itemClicked.connect(lambda item: self.select_case(item.toolTip()))
        self.addTab(self.table, "Table")
        self.addTab(self.sheet, "Thumbnails")
        self.setMinimumHeight(130)
        self.currentChanged.connect(self._fill_sheet)
        self._cells: dict[str, list[_Cell]] = {}
        self._thumbnails: dict[str, QIcon] = {}
        self._tiles: dict[str, QListWidgetItem] = {}
        self._order = Qt.SortOrder.AscendingOrder
        if (header := self.table.horizontalHeader()) is not None:
            # Sorting only on a click keeps rows from moving under the user as their scores arrive.
            header.sectionClicked.connect(self._on_heading)
            header.setResizeContentsPrecision(30)

    def fill(self, review: Review) -> None:
        self._cells = {}
        self._thumbnails = {}
        with signals_blocked(self.table):
            self.table.setRowCount(0)
            self.table.setRowCount(len(review.cases))
            for row, name in enumerate(sorted(review.cases, key=review.results.get_rank)):
                self._cells[name] = _make_cells(review, name)
                for column, cell in enumerate(self._cells[name]):
                    self.table.setItem(row, column, cell)
            for column in range(len(COLUMNS)):
                is_blank = not any(cells[column].text() for cells in self._cells.values())
                self.table.setColumnHidden(column, is_blank)
            self._fill_sheet()

    def get_case_names(self) -> list[str]:
        return [item.text() for row in range(self.table.rowCount()) if (item := self.table.item(row, 0))]

    def set_value(self, name: str, key: str, value: str | float) -> None:
        """Show `value` for the case `name` in the column `key`, which is hidden until it has a value."""
        if name in self._cells:
            column = COLUMN_KEYS.index(key)
            self._cells[name][column].setData(Qt.ItemDataRole.DisplayRole, value)
            if value != "":
                self.table.showColumn(column)

    def show_summary(self, summary: CaseSummary) -> None:
        """Show the thumbnail and scores of `summary`. Each score is a mean over the labelled structures."""
        name = summary.name
        scores: list[dict[str, Any]] = summary.scores
        labelled = [row for row in scores if row["outcome"] in ("found", "missed")] or scores
        for key in SCORE_KEYS:
            values = [value for row in labelled for heading, value in row.items() if heading.startswith(key)]
            self.set_value(name, key, round(fmean(values), 3) if values else "")
        if summary.expected_dice is not None:
            self.set_value(name, "expected_dice", round(summary.expected_dice, 3))
        pixmap = QPixmap()
        pixmap.loadFromData(summary.thumbnail)
        self._thumbnails[name] = QIcon(pixmap)
        if name in self._tiles:
            self._tiles[name].setIcon(self._thumbnails[name])

    def sort_by(self, key: str, order: Qt.SortOrder = Qt.SortOrder.AscendingOrder) -> None:
        self._order = order
        self.table.sortItems(COLUMN_KEYS.index(key), order)
        self._fill_sheet()

    def select_case(self, name: str) -> None:
        self.table.setCurrentItem(self._cells[name][0])

    def move_selection(self, offset: int) -> None:
        if 0 <= (row := self.table.currentRow() + offset) < self.table.rowCount():
            self.table.setCurrentCell(row, 0)

    def _on_heading(self, column: int) -> None:
        is_ascending = self._order == Qt.SortOrder.AscendingOrder
        self.sort_by(
            COLUMN_KEYS[column], Qt.SortOrder.DescendingOrder if is_ascending else Qt.SortOrder.AscendingOrder
        )

    def _on_selected(self) -> None:
        for item in self.table.selectedItems()[:1]:
            self.case_selected.emit(self.get_case_names()[item.row()])

    def _fill_sheet(self) -> None:
        self.sheet.clear()
        self._tiles = {}
        for name in self.get_case_names() if self.currentWidget() is self.sheet else []:
            self._tiles[name] = QListWidgetItem(self._thumbnails.get(name, QIcon()), name, self.sheet)
            self._tiles[name].setToolTip(name)
            self._tiles[name].setSizeHint(self.sheet.gridSize())
