"""The model in use, tied to structure ids so that it follows renames, merges and removals."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from psygnal import Signal

from napari_deform.data.case import StructureId
from napari_deform.editing.structure_table import StructureTable
from napari_deform.evaluation.energy_datasets import EnergyConfig
from napari_deform.model.model import Model

MAX_EARLIER_MODELS = 10


@dataclass(frozen=True)
class BoundModel:
    """A model, with the structure id of each of its own names."""

    model: Model = field(default_factory=Model)
    structure_ids: Mapping[str, StructureId] = field(default_factory=dict)

    @classmethod
    def from_model(
        cls, model: Model, structures: StructureTable, known_ids: Mapping[str, StructureId] | None = None
    ) -> Self:
        """Bind `model` by the names in `known_ids`, or else by current names, adding new structures."""
        structure_ids = {
            structure.name: (known_ids or {}).get(structure.name) or structures.register(structure)
            for structure in (model.structures if model.is_trained else ())
        }
        return cls(model, structure_ids)

    def resolve(self, structures: StructureTable) -> Model:
        """Return the model with the current names, values and colours, and without removed structures."""
        if not self.model.is_trained:
            return self.model
        current = {old: structures.get(self.structure_ids[old.name]) for old in self.model.structures}
        if all(old == new for old, new in current.items()):
            return self.model
        segmenters = tuple(
            replace(segmenter, structure=structure)
            for segmenter in self.model.segmenters
            if (structure := current[segmenter.structure]) is not None
        )
        return replace(self.model, segmenters=segmenters) if segmenters else Model()


@dataclass(frozen=True)
class _Selection:
    model: BoundModel = field(default_factory=BoundModel)
    base: BoundModel | None = None
    energies: Mapping[StructureId, EnergyConfig] = field(default_factory=dict)


class ModelHistory:
    """The current model and the earlier ones.

    Attributes
    ----------
    model : Model
        The current model, under the structures' current names.
    base : Model or None
        A loaded model whose training cases are not available, so that training fine-tunes it.
    """

    changed = Signal()  # `model` is another model, or has other names
    model_selected = Signal()  # the user has switched to a model that training did not just produce
    releasing = Signal(set)  # before a switch: the only structure ids that the models still need

    def __init__(self, structures: StructureTable) -> None:
        self.structures = structures
        self.model = Model()
        self.base: Model | None = None
        self._selection = _Selection()
        self._earlier: deque[_Selection] = deque(maxlen=MAX_EARLIER_MODELS)
        self._is_switching = False

    @property
    def has_earlier(self) -> bool:
        return bool(self._earlier)

    def get_energies(self) -> dict[str, EnergyConfig]:
        """Return the energies that the user chose for single structures, by current name."""
        return {
            structure.name: energy
            for structure_id, energy in self._selection.energies.items()
            if (structure := self.structures.get(structure_id))
        }

    def use(self, model: Model, base: Model | None = None) -> None:
        """Make `model` current, with the default energies. Later trainings fine-tune any `base`."""
        self._remember_current()
        self._switch(_Selection(BoundModel(model), BoundModel(base) if base else None))
        self.model_selected.emit()

    def use_trained(
        self,
        model: Model,
        known_ids: Mapping[str, StructureId],
        energies: Mapping[str, EnergyConfig] | None = None,
    ) -> None:
        """Make a newly trained `model` current, keeping the base and the chosen energies.

        `known_ids` has the id of each name when training began. `energies` are further choices, by name.
        """
        new_energies = {known_ids[name]: energy for name, energy in (energies or {}).items()}
        self._remember_current()
        selection = self._selection
        self._switch(
            _Selection(BoundModel(model, known_ids), selection.base, {**selection.energies, **new_energies})
        )

    def use_earlier(self) -> None:
        if self._earlier:
            self._switch(self._earlier.pop())
            self.model_selected.emit()

    def set_structures(self, structures: StructureTable, model: Model, base: Model | None) -> None:
        """Start again on the table `structures`, with `model` and `base` as for `use`."""
        self.structures = structures
        self.use(model, base)
        self._earlier.clear()

    def clear_energies(self) -> None:
        self._selection = replace(self._selection, energies={})

    def refresh(self) -> None:
        """Follow a change of the structure table."""
        if (
            not self._is_switching
            and self._selection.model.resolve(self.structures).structures != self.model.structures
        ):
            self._resolve()

    def _remember_current(self) -> None:
        if not (self.model.stage and self._earlier):  # an early stage is not worth going back to
            self._earlier.append(self._selection)

    def _switch(self, selection: _Selection) -> None:
        """Release the previous model's structures first, so that the new model's keep their label values."""
        self._is_switching = True
        try:
            self.releasing.emit(set(selection.energies))
            base = selection.base and self._bind(selection.base)
            self._selection = replace(selection, model=self._bind(selection.model), base=base)
        finally:
            self._is_switching = False
        self._resolve()

    def _bind(self, bound: BoundModel) -> BoundModel:
        known_ids = {name: key for name, key in bound.structure_ids.items() if key in self.structures.records}
        return BoundModel.from_model(bound.model, self.structures, known_ids)

    def _resolve(self) -> None:
        selection = self._selection
        self.model = selection.model.resolve(self.structures)
        base = selection.base.resolve(self.structures) if selection.base else None
        self.base = base if base and base.is_trained else None
        self.changed.emit()
