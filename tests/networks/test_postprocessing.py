"""Which connected components of a prediction are retained."""

import numpy as np
import pytest
from skimage.draw import disk

from napari_deform.networks.unet.component_statistics import (
    ComponentStatistics,
    PostprocessingConfig,
)
from napari_deform.networks.unet.postprocessing import filter_components

SIZE = 100


def filter_discs(discs, max_count, is_single_object=False, probability=0.8):
    """Return whether each (class index, centre, radius) is retained, after training on a radius of 10."""
    class_labels = np.zeros((1, SIZE, SIZE), np.uint8)
    for class_index, centre, radius in discs:
        class_labels[0][disk(centre, radius)] = class_index
    statistics = ComponentStatistics(
        max_count=max_count, radii=(10, 10, 10), mean_position=(0.5, 0.5), position_spread=9, parent_class=0
    )
    config = PostprocessingConfig(structures=(statistics,) * 2, is_single_object=is_single_object)
    grid_to_relative = np.array([[1 / SIZE] * 2, [0, 0]])
    instance_labels = filter_components(
        config, class_labels, np.full(class_labels.shape, probability), None, 1, grid_to_relative
    )
    return [bool(instance_labels[class_index - 1][0][centre]) for class_index, centre, _ in discs]


@pytest.mark.parametrize(
    ("max_count", "expected"),
    [(1, [False, True, False, False]), (2, [False, True, True, False]), (None, [True, True, True, False])],
)
def test_retains_largest_components_up_to_count_and_never_specks(max_count, expected):
    discs = [(1, (20, 20), 8), (1, (20, 70), 12), (1, (70, 20), 10), (1, (70, 70), 2)]
    assert filter_discs(discs, max_count) == expected


@pytest.mark.parametrize("is_single_object", [False, True])
def test_structures_of_single_object_prefer_components_that_touch(is_single_object):
    discs = [(1, (30, 30), 14), (2, (30, 50), 8), (2, (80, 80), 11)]
    assert filter_discs(discs, 1, is_single_object) == [True, is_single_object, not is_single_object]


def test_retains_small_instances_and_second_lesions_only_if_confident():
    small_cells = [(1, (20, 20), 10), (1, (70, 70), 3)]
    lesions = [(1, (20, 20), 10), (1, (70, 70), 9)]
    for discs, max_count in ((small_cells, None), (lesions, 1)):
        assert filter_discs(discs, max_count, probability=0.99) == [True, True]
        assert filter_discs(discs, max_count, probability=0.8) == [True, False]
