import numpy as np
import pytest
from scipy import ndimage

import napari_deform as nd
from napari_deform.data.instances import InstanceTracker, has_instance_labels
from napari_deform.data.labels import split_labels, split_training_labels
from napari_deform.data.structures import assign_label_values
from napari_deform.geometry.scan import as_scan
from napari_deform.model.training_data import TrainingStacks, group_by_structure
from napari_deform.networks.unet.stacks import IGNORE_LABEL


def make_square(low, high, *leading_indices):
    """Return the vertices of a square from `low` to `high`, on the plane at `leading_indices`."""
    corners = (low, low), (low, high), (high, high), (high, low)
    return np.array([[*leading_indices, *corner] for corner in corners], float)


def make_training_stacks(*cases, label_map=None):
    """Return the training stacks of blank scans, given a label array or a list of drawings for each."""
    annotations = []
    for labels in cases:
        scan = nd.Scan.from_array(np.zeros((9, 20, 20)), (3, 1, 1))
        raw_labels = labels if isinstance(labels, list) else scan.with_data(labels)
        annotations += split_training_labels(scan, raw_labels, label_map)
    return TrainingStacks.from_annotations(list(group_by_structure(annotations).values()), annotations)


def make_block_labels(slices, value=1):
    """Return a label volume with a 10×10 square of `value` on `slices`."""
    labels = np.zeros((9, 20, 20), np.uint8)
    labels[slices, 5:15, 5:15] = value
    return labels


def test_is_annotated_marks_slices_and_structures_that_labels_cover():
    two_structures = make_block_labels(slice(2, 5)) + make_block_labels(slice(6, 8), 2)
    drawings = [nd.Drawing(make_square(4.5, 14.5, 3), "2")]
    # The stack of the all-zero case comes last, whatever its index in the input.
    dense, sparse, one_structure, outlined, empty = make_training_stacks(
        two_structures,
        make_block_labels([1, 4, 7]),
        make_block_labels(slice(2, 5)),
        0 * two_structures,
        drawings,
    ).labelled_stacks
    assert dense.is_annotated.all()
    assert np.argwhere(sparse.is_annotated).tolist() == [[1, 0], [4, 0], [7, 0]]
    assert one_structure.is_annotated.all(0).tolist() == [True, False]
    assert one_structure.is_annotated.any(0).tolist() == [True, False]
    assert empty.is_annotated.all()
    assert not empty.labels.any()
    assert np.argwhere(outlined.is_annotated).tolist() == [[3, 1]]
    np.testing.assert_array_equal(outlined.labels, make_block_labels(3, 2))


def test_ignore_label_is_not_a_structure():
    labels = make_block_labels(slice(2, 5)) + make_block_labels(slice(6, 8), 9)
    (stack,) = make_training_stacks(labels, label_map={"organ": [1], "ignore": [9]}).labelled_stacks
    assert stack.is_annotated.shape[1] == 1
    np.testing.assert_array_equal(stack.labels == IGNORE_LABEL, labels == 9)


def test_inner_outline_is_hole_with_same_name_and_nested_structure_otherwise():
    def make_nested_stacks(inner_name):
        outer = nd.Drawing(make_square(1.5, 17.5, 3), "wall")
        inner = nd.Drawing(make_square(5.5, 11.5, 3), inner_name)
        return make_training_stacks([outer, inner])

    same_name = make_nested_stacks("wall")
    assert np.bincount(same_name.labelled_stacks[0].labels[3].ravel()).tolist() == [180, 220]
    different_names = make_nested_stacks("cavity")
    assert np.bincount(different_names.labelled_stacks[0].labels[3].ravel()).tolist() == [144, 220, 36]
    assert different_names.parent_classes == [0, 1]


def test_distinguishes_instance_labels_from_semantic_labels(cell_cases, neck_cases, heart_cases):
    def is_instance_dataset(cases):
        annotations = [
            annotation
            for image, labels in cases
            for annotation in split_labels(as_scan(image), as_scan(labels))
        ]
        return has_instance_labels(annotations)

    assert is_instance_dataset(cell_cases)
    assert is_instance_dataset(cell_cases[4:5])
    assert is_instance_dataset([(image, labels * (labels < 4)) for image, labels in cell_cases])
    assert not is_instance_dataset(neck_cases)
    teeth = np.kron(np.arange(1, 11).reshape(2, 5), np.pad(np.ones((6, 6), int), 2))
    assert not is_instance_dataset([(np.ones_like(teeth), np.roll(teeth, shift, 1)) for shift in (-1, 0, 1)])
    assert not is_instance_dataset([(image, labels.data * (labels.data > 1)) for image, labels in neck_cases])
    assert not is_instance_dataset([(case.image, case.labels) for case in heart_cases])


def test_hundreds_of_label_values_are_instances_of_one_structure():
    labels = np.kron(np.arange(1, 301).reshape(15, 20), np.pad(np.ones((5, 5), int), 1))
    (annotation,) = split_labels(as_scan(labels), as_scan(labels))
    assert len(annotation.pieces) == 300


def test_tracker_preserves_instance_ids_across_planes():
    tracker = InstanceTracker()
    assert tracker.assign_ids(np.array([[0, 0], [0, 30]]), [5, 5]) == [1, 2]
    assert tracker.assign_ids(np.array([[2, 33], [50, 50], [1, 1]]), [5, 5, 5]) == [2, 3, 1]


@pytest.mark.parametrize(
    ("requested", "expected"), [([3, 7], [3, 7]), ([None, 1], [2, 1]), ([2, 2, None], [2, 1, 3])]
)
def test_assigns_unique_label_values(requested, expected):
    assert list(assign_label_values(dict(zip("abc", requested, strict=False))).values()) == expected


@pytest.mark.parametrize(
    ("centre_row", "width", "is_outline"), [(50, 1.5, True), (50, 2, True), (15, 1.5, True), (50, 6, False)]
)
def test_fills_thin_outline_even_if_truncated_but_not_thick_ring(centre_row, width, is_outline):
    rows, columns = np.indices((100, 110))
    radii = np.hypot(rows - centre_row, columns - 55)
    mask = (radii < 35) & (radii > 35 - width)
    (annotation,) = split_labels(as_scan(mask), as_scan(mask))
    expected_mask = radii < 35 if is_outline else mask
    assert annotation.mask.sum() == np.count_nonzero(expected_mask)


def test_nucleus_and_cytoplasm_of_equal_area_are_structures():
    rng = np.random.default_rng(0)
    rows, columns = np.indices((64, 64)) - 32
    annotations = []
    for _ in range(10):
        angle = rng.uniform(0, 2 * np.pi)
        is_nucleus = rows * np.cos(angle) + columns * np.sin(angle) > 0
        labels = (np.hypot(rows, columns) < 24) * (1 + is_nucleus)
        scan = nd.Scan.from_array(rng.uniform(50, 200) + rng.normal(0, 5, labels.shape))
        annotations += split_labels(scan, scan.with_data(labels))
    assert not has_instance_labels(annotations)


@pytest.mark.parametrize("thickness", [1, 2, 4])
def test_thin_layer_from_edge_to_edge_is_not_filled(thickness):
    mask = np.zeros((200, 200), bool)
    mask[80 : 80 + thickness] = True
    (annotation,) = split_labels(as_scan(mask), as_scan(mask))
    assert annotation.mask.sum() == mask.sum()


def test_three_pixel_membrane_is_not_filled():
    disc = np.hypot(*(np.indices((200, 200)) - 100)) < 70
    mask = disc & ~ndimage.binary_erosion(disc, iterations=3)
    (annotation,) = split_labels(as_scan(mask), as_scan(mask))
    assert annotation.mask.sum() == mask.sum()


def test_outline_around_most_of_the_image_is_filled_inside():
    radii = np.hypot(*(np.indices((120, 120)) - 60)).round()
    (annotation,) = split_labels(as_scan(radii == 50), as_scan(radii == 50))
    np.testing.assert_array_equal(annotation.to_full_mask(), radii <= 50)
