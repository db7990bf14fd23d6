"""Which shapes a verdict, a pin, a search and a prompted fit apply to."""

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.data.case import Origin, Status
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.commands.fitting import FitShapes
from napari_deform.editing.commands.pins import AddPin
from napari_deform.editing.commands.verdicts import Accept, Reject
from napari_deform.editing.document import CaseDocument, Change
from napari_deform.editing.merging import merge_fits
from napari_deform.editing.models import BoundModel
from napari_deform.editing.structure_table import StructureTable
from napari_deform.editing.training_data import get_annotations
from napari_deform.geometry import curves
from napari_deform.snake.shape import Contours

CELL = nd.Structure("cell")


def make_fit(slice_index, column=20, instance=1):
    """Return a circular fit of radius 10, centred at row 30 and `column`."""
    ring = curves.make_ellipse(np.array([30.0, column]), *10 * np.eye(2), 40)
    return nd.Fit.from_drawn_shape(CELL, Contours(((ring,),), (slice_index, None, None)), instance)


@pytest.fixture
def document():
    """An empty case whose three slices show discs at columns 20 and 60."""
    rows, columns = np.indices((60, 90))
    discs = np.minimum(np.hypot(rows - 30, columns - 20), np.hypot(rows - 30, columns - 60)) < 10
    structures = StructureTable()
    structures.register(CELL)
    return CaseDocument(nd.Scan.from_array([200 * discs.astype(np.uint8)] * 3, (4, 1, 1)), structures)


def add_shape(document, fit, origin=Origin.MODEL):
    """Commit `fit` to `document`, and return the new shape."""
    builder = StateBuilder(document)
    shape = builder.add("cell", fit, origin)
    document.commit(Change(builder.build()))
    return shape


def get_positions(shapes):
    """Return the sorted (slice index, centre column) of `shapes`."""
    return sorted((shape.plane[0], round(shape.fit.contour[:, 1].mean())) for shape in shapes)


def test_accept_approves_all_slices_but_not_shapes_added_later(document):
    shapes = {add_shape(document, make_fit(*position)) for position in [(0, 20), (0, 60), (1, 20)]}
    document.execute(Accept())
    assert document.status is Status.ACCEPTED
    add_shape(document, make_fit(2))
    assert document.status is Status.PARTLY_ACCEPTED
    assert document.state.approved_shapes == shapes
    document.execute(Accept())
    assert document.status is Status.ACCEPTED


def test_reject_keeps_shapes_and_clears_approval(document):
    add_shape(document, make_fit(0))
    add_shape(document, make_fit(0, 70), Origin.DRAWN)
    document.execute(Accept())
    accepted_state = document.state
    document.execute(Reject())
    assert document.state.shapes == accepted_state.shapes
    assert not document.state.approved_shapes
    assert not document.to_segmentation().mask.any()
    assert not get_annotations(document)
    document.undo()
    assert document.state == accepted_state


def test_search_replaces_only_unprotected_fits(document):
    add_shape(document, make_fit(1))
    document.execute(Accept())
    add_shape(document, make_fit(2))
    document.execute(AddPin(np.array([2, 30, 31.0]), (2, None, None)))
    add_shape(document, make_fit(0))
    fits = [
        make_fit(slice_index, column, instance)
        for slice_index in range(3)
        for instance, column in enumerate((22, 60), 1)
    ]
    builder = StateBuilder(document)
    merge_fits(builder, "cell", fits, Origin.MODEL, lambda shape: not document.is_protected(shape))
    assert get_positions(builder.get_shapes()) == [(0, 22), (0, 60), (1, 20), (1, 60), (2, 20), (2, 60)]


def test_prompted_fit_replaces_its_outline_as_new_instance(document):
    add_shape(document, make_fit(0))
    add_shape(document, make_fit(0, 60), Origin.DRAWN)
    document.execute(FitShapes(BoundModel(), (0, None, None)))
    shapes = document.get_shapes()
    assert get_positions(shapes) == [(0, 20), (0, 60)]
    assert [shape.origin for shape in shapes] == [Origin.MODEL, Origin.PROMPTED]
    assert [shape.fit.instance for shape in shapes] == [1, 2]


def test_pin_applies_to_nearest_shape_on_current_plane(document):
    shapes = [add_shape(document, make_fit(*position)) for position in [(0, 20, 1), (0, 60, 2), (1, 72, 3)]]
    document.execute(AddPin(np.array([0, 30, 80.0]), (0, None, None)))
    assert [shape.id for shape in document.get_shapes() if shape not in shapes] == [shapes[1].id]
    with pytest.raises(nd.DeformError, match="fit a shape first"):
        document.execute(AddPin(np.array([2, 30, 80.0]), (2, None, None)))
