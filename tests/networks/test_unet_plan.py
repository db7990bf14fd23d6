"""The U-Net's plan and post-processing are derived from the training labels."""

from functools import partial

import numpy as np
import pytest
from scipy import ndimage

import napari_deform as nd
from napari_deform.data.labels import split_training_labels
from napari_deform.model.training_data import TrainingStacks, group_by_structure
from napari_deform.networks.unet.component_statistics import learn_postprocessing
from napari_deform.networks.unet.plan import plan_network
from napari_deform.networks.unet.postprocessing import filter_components
from napari_deform.networks.unet.stacks import LabelledStack, Stack


def make_training_stacks(cases):
    """Return the training stacks of (image, labels) pairs."""
    annotations = [
        annotation for image, labels in cases for annotation in split_training_labels(image, labels)
    ]
    return TrainingStacks.from_annotations(list(group_by_structure(annotations).values()), annotations)


def make_plan(cases):
    """Return the network plan for (image, labels) pairs."""
    stacks = make_training_stacks(cases)
    return plan_network(
        stacks.labelled_stacks, 0, learn_postprocessing(stacks.labelled_stacks, stacks.parent_classes)
    )


def transform_case(case, transform, spacing=1):
    """Return the image and labels of `case` with `transform` applied to their arrays, and a new `spacing`."""
    return [nd.Scan.from_array(transform(scan.data), spacing) for scan in case]


def test_pixel_size_depends_on_structure_size_not_image_resolution(neck_cases):
    upsampled_cases = [
        transform_case(case, lambda data: ndimage.zoom(data, 3, order=0), 1 / 3) for case in neck_cases
    ]
    enlarged_cases = [transform_case(case, lambda data: data, 4) for case in neck_cases]
    pixel_size = make_plan(neck_cases).pixel_size
    assert make_plan(upsampled_cases).pixel_size == pytest.approx(pixel_size, rel=0.1)
    assert make_plan(enlarged_cases).pixel_size == pytest.approx(4 * pixel_size)


def test_rotation_range_depends_on_orientations_of_cases(neck_cases):
    rotated_cases = [
        transform_case(case, partial(np.rot90, k=index)) for index, case in enumerate(neck_cases)
    ]
    assert make_plan(neck_cases).max_rotation < np.radians(40)
    assert make_plan(rotated_cases).max_rotation == pytest.approx(np.pi)


def test_mirroring_swaps_paired_classes_and_is_disabled_for_unilateral_labels(neck_cases):
    assert make_plan(neck_cases).mirror_classes == (0, 1, 3, 2)
    unilateral_cases = [(image, labels.with_data(labels.data == 2)) for image, labels in neck_cases]
    assert make_plan(unilateral_cases).mirror_classes is None


def test_neighbouring_slices_are_used_only_for_thin_slices(pelvic_volumes):
    thick_slice_cases = [
        [nd.Scan.from_array(scan.data[::4], (12, 1, 1)) for scan in case] for case in pelvic_volumes
    ]
    assert make_plan(pelvic_volumes).neighbour_count > 0
    assert make_plan(thick_slice_cases).neighbour_count == 0


def test_max_component_count_is_learned_from_labels(neck_cases, cell_cases):
    def learn_max_counts(cases):
        stacks = make_training_stacks(cases)
        postprocessing = learn_postprocessing(stacks.labelled_stacks, stacks.parent_classes)
        return [statistics.max_count for statistics in postprocessing.structures]

    assert learn_max_counts(neck_cases) == [1, 1, 1]
    assert learn_max_counts([(image, labels.with_data(labels.data > 1)) for image, labels in neck_cases]) == [
        2
    ]
    assert learn_max_counts([[nd.Scan.from_array(labels > 0)] * 2 for _, labels in cell_cases]) == [None]


def test_larger_component_at_implausible_position_is_removed(neck_cases):
    stacks = make_training_stacks(
        [(image, labels.with_data(labels.data == 1)) for image, labels in neck_cases]
    )
    class_labels = (neck_cases[0][1].data == 1).astype(np.uint8)[None]
    expected = class_labels.copy()
    class_labels[0, -30:, :30] = 1
    # The rows are the scale and the offset from pixel indices to fractions of the image size.
    grid_to_relative = np.array([1 / np.array(class_labels.shape[1:]), [0, 0]])
    postprocessing = learn_postprocessing(stacks.labelled_stacks, [0])
    probabilities = np.ones(class_labels.shape)
    (actual,) = filter_components(postprocessing, class_labels, probabilities, None, 1, grid_to_relative)
    np.testing.assert_array_equal(actual, expected)


def test_large_constant_component_count_sets_no_limit():
    labels = np.kron(np.ones((4, 5), np.uint8), np.pad(np.ones((8, 8), np.uint8), 4))[None]
    stack = Stack.from_scan(nd.Scan.from_array(labels[0]), 0, 1)
    postprocessing = learn_postprocessing([LabelledStack(stack, labels, np.ones((1, 1), bool))] * 3, [0])
    assert postprocessing.structures[0].max_count is None
