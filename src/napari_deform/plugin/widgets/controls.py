"""Small builders for controls. Each takes a tooltip, so none goes without."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from magicgui.widgets import CheckBox, PushButton
from qtpy.QtCore import Qt
from qtpy.QtGui import QKeyEvent
from qtpy.QtWidgets import (
    QCheckBox,
    QComboBox,
    QFileDialog,
    QFormLayout,
    QFrame,
    QHBoxLayout,
    QHeaderView,
    QInputDialog,
    QLabel,
    QPushButton,
    QScrollArea,
    QTableWidget,
    QTableWidgetItem,
    QVBoxLayout,
    QWidget,
)
from superqt import QCollapsible

ERROR_COLOUR = "#e8590c"  # readable in both themes


def set_tooltip[W: QWidget](widget: W, tooltip: str) -> W:
    """Give `widget` its `tooltip`, and return it."""
    widget.setToolTip(tooltip)
    return widget


def make_button(text: str, tooltip: str, action: Callable[[], object], name: str = "") -> QPushButton:
    """Return a button with `text` and `tooltip` that calls `action`. `name` is its Qt object name."""
    widget = PushButton(text=text, tooltip=tooltip)
    widget.clicked.connect(lambda: action())
    widget.native.setObjectName(name)
    return widget.native


def make_combo_box(options: Iterable[str], tooltip: str) -> QComboBox:
    widget = set_tooltip(QComboBox(), tooltip)
    widget.addItems(list(options))
    widget.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    return widget


def make_check_box(text: str, tooltip: str, is_checked: bool = False) -> QCheckBox:
    return CheckBox(text=text, value=is_checked, tooltip=tooltip).native


def make_note(text: str = "") -> QLabel:
    """Return a label that wraps `text`, and never interprets it as HTML."""
    widget = QLabel(text)
    widget.setWordWrap(True)
    widget.setTextFormat(Qt.TextFormat.PlainText)
    return widget


def make_heading(text: str) -> QLabel:
    widget = make_note(text)
    widget.setStyleSheet("font-weight: bold")
    return widget


class _Table(QTableWidget):
    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        """Letters are left to napari's keys and ours. Qt would take them to search the table."""
        if event and event.text().isalpha():
            event.ignore()
        else:
            super().keyPressEvent(event)


def make_table(columns: Sequence[str], tooltip: str) -> QTableWidget:
    widget = set_tooltip(_Table(0, len(columns)), tooltip)
    widget.setHorizontalHeaderLabels(columns)
    widget.setSelectionBehavior(QTableWidget.SelectionBehavior.SelectRows)
    widget.setSelectionMode(QTableWidget.SelectionMode.SingleSelection)
    widget.setWordWrap(False)
    column_header = widget.horizontalHeader()
    row_header = widget.verticalHeader()
    assert column_header is not None and row_header is not None
    column_header.setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
    column_header.setStretchLastSection(True)
    row_header.setDefaultSectionSize(22)
    row_header.hide()
    return widget


def make_read_only_item(value: str | float) -> QTableWidgetItem:
    """Return a table cell that shows `value` and cannot be edited. Numbers sort as numbers."""
    item = QTableWidgetItem()
    item.setData(Qt.ItemDataRole.DisplayRole, value)
    item.setFlags(item.flags() & ~Qt.ItemFlag.ItemIsEditable)
    return item


def make_row(*widgets: QWidget) -> QWidget:
    return _make_container(QHBoxLayout(), widgets)


def make_column(*widgets: QWidget) -> QWidget:
    return _make_container(QVBoxLayout(), widgets)


def _make_container(layout: QHBoxLayout | QVBoxLayout, widgets: Iterable[QWidget]) -> QWidget:
    container = QWidget()
    container.setLayout(layout)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    for widget in widgets:
        layout.addWidget(widget, isinstance(layout, QHBoxLayout))  # a row shares its width evenly
    return container


def make_form(fields: Mapping[str, QWidget]) -> QWidget:
    """Return a form with a row for each label and widget in `fields`."""
    container = QWidget()
    layout = QFormLayout(container)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    for label, widget in fields.items():
        layout.addRow(label, widget)
    return container


def make_collapsible(title: str, tooltip: str, content: QWidget) -> QCollapsible:
    widget = QCollapsible(title)
    widget.toggleButton().setToolTip(tooltip)
    if (layout := widget.layout()) is not None:
        layout.setContentsMargins(0, 0, 0, 0)
    widget.addWidget(content)
    return widget


def fill_panel(panel: QWidget, *widgets: QWidget, stretch: bool = True) -> None:
    """Stack `widgets` in a scroll area in `panel`. With `stretch`, spare height goes below them."""
    content = QVBoxLayout()
    area = QScrollArea()
    area.setWidget(_make_container(content, widgets))
    if stretch:
        content.addStretch()
    area.setWidgetResizable(True)
    area.setFrameShape(QFrame.Shape.NoFrame)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    layout = QVBoxLayout(panel)
    layout.setContentsMargins(2, 4, 2, 2)
    layout.addWidget(area)


def ask_to_open(parent: QWidget, title: str, pattern: str) -> Path | None:
    """Return the file matching `pattern` that the user picks in a dialog with `title`, or None."""
    name, _ = QFileDialog.getOpenFileName(parent, title, "", pattern)
    return Path(name) if name else None


def ask_to_save(parent: QWidget, title: str, name: str, pattern: str) -> Path | None:
    """Return the path that the user picks, or None. The suffix of the suggested `name` is the default."""
    dialog = QFileDialog(parent, title, name, pattern)
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.setDefaultSuffix(name.partition(".")[2])
    return Path(dialog.selectedFiles()[0]) if dialog.exec() else None


def ask_for_directory(parent: QWidget, title: str) -> Path | None:
    name = QFileDialog.getExistingDirectory(parent, title)
    return Path(name) if name else None


def ask_to_choose(parent: QWidget, question: str, choices: Sequence[str]) -> str | None:
    """Return the answer to `question` among `choices`, or None if the dialog over `parent` is cancelled."""
    choice, is_accepted = QInputDialog.getItem(parent, "napari-deform", question, choices, editable=False)
    return choice if is_accepted else None
