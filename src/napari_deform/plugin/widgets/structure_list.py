"""The structures: their names, colours, sizes and expected Dice."""

from dataclasses import replace

from qtpy.QtCore import Qt
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QColorDialog, QHBoxLayout, QHeaderView, QTableWidgetItem, QWidget
from superqt.utils import signals_blocked

from napari_deform.data.case import CaseState
from napari_deform.data.fits import get_min_expected_dice
from napari_deform.data.structures import PLACEHOLDER_NAME, Structure, assign_label_values
from napari_deform.editing import messages
from napari_deform.model.result import Segmentation
from napari_deform.plugin import commands, structure_actions
from napari_deform.plugin.widgets import controls
from napari_deform.plugin.widgets.train_panel import TrainPanel
from napari_deform.plugin.workspace import Workspace

MIN_ROWS = 2
MAX_ROWS = 8  # more of them scroll


class StructureList(QWidget):
    def __init__(self, workspace: Workspace, training: TrainPanel) -> None:
        super().__init__()
        self.workspace = workspace
        self.training = training
        self.listed: list[Structure] = []
        self.table = controls.make_table(
            ["Structure", "Total size", "Expected Dice"],
            "Select a structure, and every action applies to it alone. Untick it to hide it.\n"
            f"Next structure{commands.format_key('next_structure')}\n"
            "Double-click to rename it; equal names are merged.\n"
            "Expected Dice is its expected overlap with a careful label, from 0 to 1.",
        )
        if header := self.table.horizontalHeader():
            header.setStretchLastSection(False)
            header.setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.table.itemChanged.connect(self._on_edited, Qt.ConnectionType.QueuedConnection)  # type: ignore[call-arg]
        self.table.itemSelectionChanged.connect(self._on_selected)
        self.all_button = controls.make_button(
            "All",
            "Select no structure, so that actions apply to all of them.",
            self.select_all,
            "all_structures",
        )
        self.all_button.setCheckable(True)
        buttons = controls.make_column(
            controls.make_row(
                controls.make_button(
                    "Add", "Add a structure, to name and then draw.", self.add, "add_structure"
                ),
                controls.make_button(
                    "Remove",
                    "Remove the selected structure from all cases and from the model.",
                    self.remove,
                    "remove_structure",
                ),
            ),
            controls.make_row(
                self.all_button,
                controls.make_button(
                    "Colour…", "Choose the selected structure's colour.", self.recolour, "recolour"
                ),
            ),
        )
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.table, 1)
        layout.addWidget(buttons, 0, Qt.AlignmentFlag.AlignTop)
        for signal in (workspace.sync.refreshed, training.examples_changed, workspace.model_changed):
            signal.connect(self._refresh)
        workspace.selection.changed.connect(self._show_selection)
        self._refresh()

    def add(self) -> None:
        self.workspace.selection.select(self.workspace.structures.add_new(self.listed))
        self._refresh()
        self.table.editItem(self.table.item(self.table.currentRow(), 0))

    def remove(self) -> None:
        if structure := self._get_selected():
            structure_actions.remove_structure(self.workspace, structure, self.training.examples)

    def select_all(self) -> None:
        self.workspace.selection.select(None)

    def select_next(self) -> None:
        """Select the structure below the selected one, or the first after the last."""
        selected = self.workspace.structures.get(self.workspace.selection.structure_id)
        if self.listed:
            row = self.listed.index(selected) + 1 if selected in self.listed else 0  # type: ignore[arg-type]
            self.table.selectRow(row % len(self.listed))

    def recolour(self, colour: QColor | None = None) -> None:
        if (structure := self._get_selected()) is None:
            return
        colour = colour or QColorDialog.getColor(QColor(structure.hex_colour), self)
        if colour.isValid():
            rgb = colour.redF(), colour.greenF(), colour.blueF()
            structure_actions.recolour_structure(self.workspace, structure, rgb, self.training.examples)

    def _get_selected(self) -> Structure | None:
        structure = self.workspace.structures.get(self.workspace.selection.structure_id)
        if structure is None and len(self.listed) != 1:
            self.workspace.jobs.set_status("Select a structure in the list first.", is_warning=True)
            return None
        return structure or self.listed[0]

    def _on_edited(self, item: QTableWidgetItem) -> None:
        structure = item.data(Qt.ItemDataRole.UserRole)
        name = " ".join(item.text().split())
        if name and name != structure.name:
            target = next(
                (other for other in self.listed if other.name == name), replace(structure, name=name)
            )
            structure_actions.rename_structure(self.workspace, structure, target, self.training.examples)
        else:
            is_hidden = item.checkState() == Qt.CheckState.Unchecked
            self.workspace.selection.set_hidden(self.workspace.structures.register(structure), is_hidden)

    def _on_selected(self) -> None:
        rows = {item.row() for item in self.table.selectedItems()}
        self.workspace.selection.select(
            self.workspace.structures.register(self.listed[rows.pop()]) if rows else None
        )

    def _list_structures(self, result: Segmentation | None) -> list[Structure]:
        """Return the table's structures, and then those that only the layers' examples have."""
        model = self.workspace.model
        used_names = {structure.name for structure in (result.structures if result else ())}
        used_names.update(structure.name for structure in (model.structures if model.is_trained else ()))
        annotations = {
            annotation.name: annotation for annotation in self.training.list_structure_annotations()
        }
        used_names.update(annotations)
        structures = {
            structure.name: structure for structure in self.workspace.structures.get_listed().values()
        }
        values = assign_label_values(
            {name: item.value for name, item in (structures | annotations | structures).items()}
        )
        for name, annotation in annotations.items():
            structures.setdefault(name, Structure(name, values[name], annotation.colour))
        return [
            item
            for name, item in structures.items()
            if name in used_names or not PLACEHOLDER_NAME.fullmatch(name)
        ]

    def _refresh(self) -> None:
        if self.table.state() == self.table.State.EditingState:
            return
        view = self.workspace.sync.find_active_view()
        result = view.document.to_segmentation() if view else None
        hidden_names = self.workspace.selection.get_hidden_names()
        state = view.document.state if view else CaseState()
        searched_ids = set(state.searched_ids) - {exclusion.structure_id for exclusion in state.exclusions}
        searched = map(self.workspace.structures.get, searched_ids)
        searched_names = {structure.name for structure in searched if structure}
        self.listed = self._list_structures(result)
        with signals_blocked(self.table):
            self.table.setRowCount(len(self.listed))
            for row, structure in enumerate(self.listed):
                self._fill_row(
                    row, structure, result, structure.name in hidden_names, structure.name in searched_names
                )
        self._show_selection()
        self.table.setFixedHeight(28 + 22 * min(max(len(self.listed), MIN_ROWS), MAX_ROWS))

    def _fill_row(
        self, row: int, structure: Structure, result: Segmentation | None, is_hidden: bool, is_searched: bool
    ) -> None:
        if (item := self.table.item(row, 0)) is None:
            self.table.setItem(row, 0, item := QTableWidgetItem())
        item.setText(structure.name)
        item.setData(Qt.ItemDataRole.UserRole, structure)
        item.setData(Qt.ItemDataRole.DecorationRole, QColor(structure.hex_colour))
        item.setCheckState(Qt.CheckState.Unchecked if is_hidden else Qt.CheckState.Checked)
        fits = [fit for fit in (result.parts if result else ()) if fit.structure == structure]
        expected_dice = get_min_expected_dice(fits)
        dice_text = "" if expected_dice is None else f"{expected_dice:.2f}"
        size_text = "not found" if is_searched else ""
        if result and fits:
            size_text = messages.format_size(fits, result.scan)
        self.table.setItem(row, 1, controls.make_read_only_item(size_text))
        self.table.setItem(row, 2, controls.make_read_only_item(dice_text))

    def _show_selection(self) -> None:
        selected = self.workspace.structures.get(self.workspace.selection.structure_id)
        self.all_button.setChecked(selected is None)
        with signals_blocked(self.table):
            if selected in self.listed:
                self.table.setCurrentCell(self.listed.index(selected), 0)  # type: ignore[arg-type]
                self.table.selectRow(self.table.currentRow())
            else:
                self.table.clearSelection()
