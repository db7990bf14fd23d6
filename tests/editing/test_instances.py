import numpy as np
import pytest

import napari_deform as nd
from napari_deform.data.case import CaseState, EditableShape
from napari_deform.editing.commands.fitting import ApplyResults
from napari_deform.editing.commands.instances import MergeInstances, SplitInstances
from napari_deform.editing.commands.verdicts import Accept
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.structure_table import StructureTable
from napari_deform.editing.training_data import get_annotations
from napari_deform.model.mask_fits import trace_stack
from napari_deform.model.training_data import TrainingStacks


def make_stroke(*points):
    return nd.Drawing(np.array(points, float), is_open=True)


@pytest.fixture
def searched(two_organs):
    """A document with two instances through several slices, and the command that found them."""
    scan, labels = two_organs
    document = CaseDocument(scan, StructureTable())
    structure_id = document.structures.register(nd.Structure("cell"))
    fits = trace_stack(nd.Structure("cell"), labels > 0, scan, 0)
    shapes = tuple(EditableShape(index, structure_id, fit) for index, fit in enumerate(fits, 1000))
    apply_results = ApplyResults(CaseState(shapes, searched_ids=(structure_id,)))
    document.execute(apply_results)
    return document, apply_results


def test_split_cuts_one_instance_through_slices_and_is_kept_and_learned(searched, two_organs):
    document, apply_results = searched
    labels = two_organs[1]
    other_shapes = {shape for shape in document.get_shapes() if shape.fit.instance == 1}
    document.execute(SplitInstances(make_stroke([8, 30.4, 62], [8, 30.4, 82])))
    assert other_shapes <= set(document.get_shapes())
    document.execute(apply_results)
    instances = document.to_segmentation().instances
    expected = np.where(labels == 2, 2 + (np.arange(64)[:, None] > 30), labels)
    np.testing.assert_array_equal(instances, expected)

    document.execute(Accept())
    annotations = get_annotations(document)
    (labelled,) = TrainingStacks.from_annotations([annotations], annotations).labelled_stacks
    assert labelled.instances[1][8, 28, 72] != labelled.instances[1][8, 33, 72]


def test_merge_undoes_split_with_one_contour_on_each_slice(searched):
    document, _ = searched
    expected = document.to_segmentation()
    document.execute(SplitInstances(make_stroke([8, 30.4, 55], [8, 30.4, 90])))
    document.execute(MergeInstances(make_stroke([8, 25, 72], [8, 35, 72])))
    actual = document.to_segmentation()
    assert len(actual.fits) == len(expected.fits)
    np.testing.assert_array_equal(actual.instances, expected.instances)


@pytest.mark.parametrize("command", [SplitInstances, MergeInstances])
def test_stroke_that_only_enters_one_instance_is_refused(searched, command):
    with pytest.raises(nd.DeformError, match="draw the stroke"):
        searched[0].execute(command(make_stroke([8, 30, 55], [8, 30, 64])))
