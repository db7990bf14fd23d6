import numpy as np
import pytest
from scipy import ndimage
from skimage.morphology import skeletonize

import napari_deform as nd
from napari_deform.completion.strokes import BACKGROUND, grow_strokes
from napari_deform.geometry.masks import compute_dice
from napari_deform.workflows.datasets import Dataset
from napari_deform.workflows.diagnostics import Diagnostics


def make_scribbles(mask):
    """Return a cross of 1 inside the 2D `mask`, and a loop of 9 that is 4 to 5 pixels outside it."""
    strokes = np.zeros(mask.shape, np.uint8)
    distances = ndimage.distance_transform_edt(~mask)
    strokes[(distances > 4) & (distances <= 5.5)] = 9
    row, column = np.round(ndimage.center_of_mass(mask)).astype(int)
    core = ndimage.binary_erosion(mask, iterations=4)
    strokes[row][core[row]] = 1
    strokes[:, column][core[:, column]] = 1
    return strokes


def load_annotations(images, labels, **options):
    return Dataset(images, labels, **options).load(Diagnostics()).annotations


def test_strokes_train_model_of_whole_shapes(bladder_cases):
    strokes = [make_scribbles(case.labels.data > 0) for case in bladder_cases[:4]]
    model = nd.train([case.image for case in bladder_cases[:4]], strokes, background=9, effort=0.1)
    assert [structure.name for structure in model.structures] == ["1"]
    assert compute_dice(model.segment(bladder_cases[6].image).mask, bladder_cases[6].labels.data) > 0.85


def test_strokes_on_some_slices_become_solid(two_organs):
    scan, labels = two_organs
    strokes = np.zeros_like(labels)
    for index in (4, 7, 10, 13, 16):
        strokes[index] = make_scribbles(labels[index] == 1)
    (annotation,) = load_annotations([scan], [strokes], background=9)
    assert annotation.is_solid
    assert compute_dice(annotation.to_full_mask(), labels == 1) > 0.93


@pytest.mark.parametrize("has_background", [True, False])
def test_undeclared_strokes_are_refused(bladder_cases, has_background):
    images = [case.image for case in bladder_cases[:3]]
    strokes = [make_scribbles(case.labels.data > 0) for case in bladder_cases[:3]]
    strokes = strokes if has_background else [labels == 1 for labels in strokes]
    with pytest.raises(nd.DeformError, match=r"look like brush strokes.*--background"):
        nd.train(images, strokes)
    assert len(load_annotations(images, strokes, background=0)) == 3 * (1 + has_background)


def test_vessels_are_not_strokes():
    rng = np.random.default_rng(0)
    vessels = ndimage.binary_dilation(
        skeletonize(ndimage.gaussian_filter(rng.normal(size=(150, 150)), 6) > 0)
    )
    image = ndimage.gaussian_filter(100 - 25.0 * vessels, 1) + rng.normal(0, 6, vessels.shape)
    (annotation,) = load_annotations([image], [vessels])
    np.testing.assert_array_equal(annotation.to_full_mask(), vessels)


def test_background_of_full_labels_is_dropped(bladder_cases):
    mask = bladder_cases[0].labels.data > 0
    (annotation,) = load_annotations([bladder_cases[0].image], [np.where(mask, 2, 1)], background=1)
    np.testing.assert_array_equal(annotation.to_full_mask(), mask)
    with pytest.raises(nd.DeformError, match="no label has the background value 7"):
        load_annotations([bladder_cases[0].image], [mask], background=7)


def test_small_stroke_grows_to_edge_inside_background_stroke(two_organs):
    scan, labels = two_organs
    distances = np.hypot(*(np.indices((64, 96)) - [[[30]], [[72]]]))
    strokes = np.select([distances < 2, np.abs(distances - 20) < 1], [1, BACKGROUND])
    assert compute_dice(grow_strokes(scan.extract_plane((8, None, None)), strokes), labels[8] == 2) > 0.9
