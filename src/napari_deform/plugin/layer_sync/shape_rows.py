"""Which rows of the Shapes layers show which document shapes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import count
from weakref import WeakKeyDictionary

import numpy as np
from napari.layers import Shapes

from napari_deform.geometry.scan import Array, Plane
from napari_deform.plugin.layer_sync.outlines import ROW_ID, Outline, read_outlines
from napari_deform.plugin.layer_sync.views import CaseView


@dataclass
class Binding:
    """Ties one row to one ring of a shape.

    Attributes
    ----------
    ring_key : hashable
        Identifies the ring that the row depicts; see `get_ring_key`.
    outline : Outline
        The row as it was last read or written.
    is_hole : bool
        Deleting any other ring deletes the whole shape.
    """

    view: CaseView
    shape_id: int
    ring_key: Hashable
    outline: Outline
    is_hole: bool = False
    is_line: bool = False


class ShapeRows:
    """The bindings of each layer, by the `ROW_ID` feature."""

    def __init__(self) -> None:
        self._bindings: WeakKeyDictionary[Shapes, dict[str, Binding]] = WeakKeyDictionary()
        self._row_numbers = count(1)
        # The rows as the user drew them, so that undoing a fit gives back an ellipse as an ellipse.
        self.drawn: WeakKeyDictionary[Shapes, dict[tuple[str, Hashable], Outline]] = WeakKeyDictionary()

    def get_bindings(self, layer: Shapes) -> dict[str, Binding]:
        """Return the bindings of `layer`, by row id."""
        return self._bindings.setdefault(layer, {})

    def bind(
        self, layer: Shapes, view: CaseView, shape_id: int, ring_key: Hashable, outline: Outline
    ) -> Binding:
        """Bind a row of `layer` to the ring `ring_key` of `shape_id` in `view`.

        The binding that is returned has `outline` with a new `ROW_ID`.
        """
        row_id = f"{_get_prefix(layer)}{next(self._row_numbers)}"
        binding = Binding(view, shape_id, ring_key, outline.with_features({ROW_ID: row_id}))
        self.get_bindings(layer)[row_id] = binding
        return binding

    def match(self, layer: Shapes, outlines: Sequence[Outline]) -> list[Binding | None]:
        """Return the binding of each of the `outlines` of `layer`.

        napari copies features to new and pasted rows, so a `ROW_ID` may repeat. It then belongs to the row
        with unchanged geometry, or else to the first.
        """
        bindings = self.get_bindings(layer)
        indices: dict[str, int] = {}
        for index, outline in enumerate(outlines):
            row_id = outline.get_text(ROW_ID)
            if binding := bindings.get(row_id):
                key = binding.outline.geometry_key
                if row_id not in indices or (
                    key == outline.geometry_key != outlines[indices[row_id]].geometry_key
                ):
                    indices[row_id] = index
        matches: list[Binding | None] = [None] * len(outlines)
        for row_id, index in indices.items():
            matches[index] = bindings[row_id]
        return matches

    def get_unbound(self, layer: Shapes) -> list[Outline]:
        """Return the outlines of `layer` that belong to no document yet."""
        outlines = read_outlines(layer)
        pairs = zip(outlines, self.match(layer, outlines), strict=True)
        return [outline for outline, binding in pairs if binding is None and can_adopt(layer, outline)]

    def get_shape_ids(self, layer: Shapes, view: CaseView) -> frozenset[int]:
        """Return the ids of the shapes of `view` that `layer` shows."""
        return frozenset(
            binding.shape_id for binding in self.get_bindings(layer).values() if binding.view is view
        )

    def get_selected_ids(self, layer: Shapes, view: CaseView) -> list[int]:
        """Return the ids of the shapes of `view` that are selected in `layer`."""
        matches = self.match(layer, read_outlines(layer)) if layer.selected_data else []
        selected = (binding for index, binding in enumerate(matches) if index in layer.selected_data)
        return [binding.shape_id for binding in selected if binding and binding.view is view]

    def select_shape(self, layer: Shapes, view: CaseView, shape_id: int) -> None:
        """Select only the rows of `layer` that show the shape `shape_id` of `view`."""
        row_ids = {
            row_id
            for row_id, binding in self.get_bindings(layer).items()
            if binding.view is view and binding.shape_id == shape_id
        }
        layer.selected_data = {
            index for index, row_id in enumerate(layer.features.get(ROW_ID, ())) if row_id in row_ids
        }


def can_adopt(layer: Shapes, outline: Outline) -> bool:
    """Return False if `outline` is a measuring line, or a row of a duplicated `layer`, so only a copy."""
    row_id = outline.get_text(ROW_ID)
    return outline.is_drawing and (not row_id or row_id.startswith(_get_prefix(layer)))


def get_ring_key(plane: Plane, ring: Array) -> Hashable:
    """Return a key of `ring` (points, 2; mm) on `plane` that does not depend on its direction."""
    return plane, np.sort(ring, axis=0).tobytes()


def _get_prefix(layer: Shapes) -> str:
    return f"{str(layer.unique_id)[:8]}-"
