from pathlib import Path

import numpy as np

import napari_deform as nd
from napari_deform.data.case import CaseState, EditableShape, Origin
from napari_deform.editing.commands.complete import Complete
from napari_deform.editing.commands.fitting import ApplyResults, RemoveConstraint
from napari_deform.editing.commands.marks import AddMark, PaintStrokes
from napari_deform.editing.commands.outlines import AddOutlines, NewOutline
from napari_deform.editing.commands.removal import ClearStructure
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.models import BoundModel
from napari_deform.editing.structure_table import StructureTable
from napari_deform.editing.training_data import get_annotations
from napari_deform.geometry.masks import compute_dice
from napari_deform.model.mask_fits import trace_outlines, trace_stack
from napari_deform.model.serialization.case_file import read_case, write_case

PLANE = (8, None, None)
STORED_PATH = Path(__file__).parents[1] / "stored" / "5-marks" / "document.json"


def make_document(scan):
    document = CaseDocument(scan, StructureTable())
    return document, document.structures.register(nd.Structure("organ"))


def test_outside_click_removes_piece_from_later_results_until_lifted(two_organs):
    scan, labels = two_organs
    document, structure_id = make_document(scan)
    fits = trace_stack(nd.Structure("organ"), labels > 0, scan, 0)
    shapes = tuple(EditableShape(index, structure_id, fit) for index, fit in enumerate(fits))
    apply_results = ApplyResults(CaseState(shapes, searched_ids=(structure_id,)))
    document.execute(apply_results)
    document.execute(AddMark(nd.Mark("outside", [8, 30, 72], PLANE), lambda: None))
    np.testing.assert_array_equal(document.to_segmentation().mask, labels == 1)
    document.execute(apply_results)
    np.testing.assert_array_equal(document.to_segmentation().mask, labels == 1)
    (constraint,) = document.get_constraints()
    document.execute(RemoveConstraint(None, constraint))
    document.execute(apply_results)
    np.testing.assert_array_equal(document.to_segmentation().mask, labels > 0)


def test_second_box_leaves_first_outline_unchanged(two_organs):
    document, structure_id = make_document(two_organs[0])
    document.execute(AddMark(nd.Mark("box", [[8, 14, 15], [8, 50, 41]], PLANE, structure_id), lambda: None))
    (first,) = document.get_shapes()
    change = document.execute(
        AddMark(nd.Mark("box", [[8, 17, 59], [8, 43, 85]], PLANE, structure_id), lambda: None)
    )
    assert "SAM or its weights are missing" in change.message
    assert [shape is first for shape in document.get_shapes()] == [True, False]


def test_strokes_are_erased_stored_and_cleared(two_organs, tmp_path):
    document, structure_id = make_document(two_organs[0])
    points = np.array([[8, 32, column] for column in range(20, 35)])
    document.execute(PaintStrokes(points, nd.Mark("inside", points, PLANE, structure_id)))
    document.execute(PaintStrokes(points[1:]))
    write_case(tmp_path / "case.json", document.to_stored())
    (mark,) = read_case(tmp_path / "case.json").state.marks
    assert (mark.points.tolist(), mark.is_stroke, mark.name) == ([[8, 32, 20]], True, structure_id)
    assert [annotation.name for annotation in get_annotations(document)] == ["organ", "background"]
    document.execute(ClearStructure(structure_id, (0,)))
    assert get_annotations(document) == []


def test_stored_document_keeps_its_marks():
    state = read_case(STORED_PATH).state
    assert list(map(str, state.marks)) == ["box on slice 8", "stroke outside on slice 8"]
    assert [shape.origin for shape in state.shapes] == [Origin.MARKED]


def test_stroke_corrects_outline_of_box_on_its_plane(two_organs):
    document, structure_id = make_document(two_organs[0].extract_plane(PLANE))
    document.execute(AddMark(nd.Mark("box", [[14, 15], [50, 41]], name=structure_id), lambda: None))
    points = np.array([[32, column] for column in range(36, 46)])
    assert not document.to_segmentation().mask[tuple(points.T)].all()
    document.execute(PaintStrokes(points, nd.Mark("inside", points, name=structure_id)))
    document.execute(Complete(BoundModel.from_model(nd.Model(), document.structures), (None, None)))
    mask = document.to_segmentation().mask
    assert mask[tuple(points.T)].all()
    assert mask[20:44, 28].all()


def test_repair_of_missed_structure_survives_next_result(two_organs):
    scan, labels = two_organs
    document, structure_id = make_document(scan)
    fits = trace_stack(nd.Structure("organ"), labels == 2, scan, 0)
    shapes = tuple(EditableShape(index, structure_id, fit) for index, fit in enumerate(fits))
    apply_results = ApplyResults(CaseState(shapes, searched_ids=(structure_id,)))
    document.execute(apply_results)
    outline = trace_outlines(labels[10] == 1, scan, (10, None, None)).drawings[0]
    document.execute(AddOutlines((NewOutline(document.history.allocate_shape_id(), outline, structure_id),)))
    document.execute(Complete(BoundModel.from_model(nd.Model(), document.structures), PLANE))
    repaired = document.to_segmentation().mask
    assert compute_dice(repaired, labels == 1) > 0.93
    document.execute(apply_results)
    np.testing.assert_array_equal(document.to_segmentation().mask, repaired)


def test_complete_of_one_instance_leaves_the_others():
    z, y, x = np.indices((11, 30, 130))
    labels = np.zeros(z.shape, np.uint8)
    for value, centre in enumerate(range(15, 130, 25), 1):
        labels[((z - 5) / 3.4) ** 2 + ((y - 15) / 10) ** 2 + ((x - centre) / 10) ** 2 < 1] = value
    scan = nd.Scan.from_array(
        100.0 * (labels > 0) + np.random.default_rng(0).normal(0, 8, z.shape), (3, 1, 1)
    )
    document, structure_id = make_document(scan)
    fits = trace_stack(nd.Structure("organ"), (labels > 0) & (labels != 3), scan, 0)
    shapes = tuple(EditableShape(index, structure_id, fit) for index, fit in enumerate(fits))
    document.execute(ApplyResults(CaseState(shapes, searched_ids=(structure_id,))))
    found_shapes = set(document.get_shapes())
    for index in (3, 5, 7):
        (outline,) = trace_outlines(labels[index] == 3, scan, (index, None, None)).drawings
        document.execute(
            AddOutlines((NewOutline(document.history.allocate_shape_id(), outline, structure_id),))
        )
    document.execute(Complete(BoundModel.from_model(nd.Model(), document.structures), (5, None, None)))
    assert found_shapes <= set(document.get_shapes())
    instances = document.to_segmentation().instances
    assert compute_dice(instances == instances[5, 15, 65], labels == 3) > 0.9
