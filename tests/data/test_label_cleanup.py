import numpy as np
import pytest
from scipy import ndimage

from napari_deform.data.label_cleanup import restore_interpolated_labels


def test_restores_label_values_of_smoothed_mask():
    labels = np.zeros((60, 90), np.uint8)
    labels[10:40, 10:35] = 76
    # When smoothed, the edge of this block passes through the first block's value.
    labels[20:50, 50:80] = 150
    smoothed = ndimage.gaussian_filter(labels * 1.0, 0.7).round().astype(np.uint8)
    restored = restore_interpolated_labels(smoothed)
    assert np.unique(restored).tolist() == [0, 76, 150]
    # Only the eight corner pixels may differ.
    assert (restored != labels).sum() <= 8


def test_preserves_single_pixel_instances():
    labels = np.zeros((60, 60), np.uint8)
    labels[5, 5:55:5] = np.arange(1, 11)
    labels[30:50, 30:50] = 11
    np.testing.assert_array_equal(restore_interpolated_labels(labels), labels)


@pytest.mark.parametrize(("thickness", "value_step"), [(2, 1), (2, 20), (1, 1)])
def test_preserves_thin_layers_between_thick_ones(thickness, value_step):
    rows = np.repeat(np.array([0, 1, 2, 3, 4, 5, 6, 0]) * value_step, [10, 15, *[thickness] * 4, 15, 10])
    labels = np.column_stack([np.roll(rows, round(4 * np.sin(column / 15))) for column in range(90)])
    np.testing.assert_array_equal(restore_interpolated_labels(labels), labels)


@pytest.mark.parametrize("zoom", [1.7, 3, 4])
@pytest.mark.parametrize("shape", ["disc", "square"])
def test_restores_resized_binary_mask(shape, zoom):
    distances = np.linalg.norm(np.indices((120, 120)) - 60, 2 if shape == "disc" else np.inf, axis=0)
    resized = ndimage.zoom(255.0 * (distances < 35), zoom, order=1).round().astype(np.uint8)
    np.testing.assert_array_equal(restore_interpolated_labels(resized), 255 * (resized > 127))
