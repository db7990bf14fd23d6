"""The structure that actions apply to, and the structures that are hidden."""

from typing import TYPE_CHECKING

from qtpy.QtCore import QObject, Signal

from napari_deform.data.case import StructureId
from napari_deform.data.structures import PLACEHOLDER_NAME, Structure
from napari_deform.plugin.layer_sync.views import CaseView

if TYPE_CHECKING:
    from napari_deform.plugin.workspace import Workspace


class StructureSelection(QObject):
    changed = Signal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self._selected_id: StructureId | None = None
        self._last_selected_id: StructureId | None = None
        self.hidden_ids: frozenset[StructureId] = frozenset()

    @property
    def structure_id(self) -> StructureId | None:
        """The selected structure, or None if actions apply to all."""
        return self._workspace.structures.resolve(self._selected_id)

    def select(self, structure_id: StructureId | None) -> None:
        self._selected_id = structure_id
        self._last_selected_id = structure_id
        self.changed.emit()

    def widen(self) -> None:
        """Apply actions to all structures, while Draw and Paint go on with the one that was selected."""
        self._selected_id = None
        self.changed.emit()

    def restore(self) -> None:
        """Undo `widen`."""
        self.select(self._last_selected_id)

    def set_hidden(self, structure_id: StructureId, is_hidden: bool) -> None:
        self.hidden_ids = self.hidden_ids | {structure_id} if is_hidden else self.hidden_ids - {structure_id}
        self._workspace.sync.invalidate()
        self._workspace.mreps.show_sections()

    def get_hidden_names(self) -> set[str]:
        if not self.hidden_ids:
            return set()
        return {
            structure.name for structure in filter(None, map(self._workspace.structures.get, self.hidden_ids))
        }

    def get_drawing_structure(
        self, view: CaseView, name: str = "", is_open: bool = False
    ) -> StructureId | None:
        """Return the structure of a new outline or stroke in `view`, or None if it stays unnamed.

        That is the last selected one, or else the outline's `name`, or else the only one. `is_open` is true
        for a line.
        """
        structures = view.document.structures
        if structure_id := structures.resolve(self._last_selected_id):
            return structure_id
        if name:
            return structures.register(Structure(name))
        model = self._workspace.model
        if model.is_trained:
            is_only = len(model.structures) == 1 and model.segmenters[0].is_open == is_open
            return structures.register(model.structures[0]) if is_only else None
        named_ids = [
            key for key, item in structures.get_listed().items() if not PLACEHOLDER_NAME.fullmatch(item.name)
        ]
        return named_ids[0] if len(named_ids) == 1 and not is_open else None
