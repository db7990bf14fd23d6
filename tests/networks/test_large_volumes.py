"""Coarse detection in large volumes, which skips air and slices."""

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.geometry.masks import compute_dice
from napari_deform.networks.unet import detection
from napari_deform.networks.unet.network import SegmentationNetwork


@pytest.fixture
def coarse_pixel_counts(monkeypatch):
    """The number of pixels in each prediction without test-time augmentation."""
    counts = []
    predict_roi = SegmentationNetwork.predict_roi

    def count_and_predict(network, stack, slice_indices, corners, zoom, augmentations, *extra):
        probability_map = predict_roi(network, stack, slice_indices, corners, zoom, augmentations, *extra)
        if augmentations == detection.NO_AUGMENTATION:
            counts.append(probability_map.class_labels.size)
        return probability_map

    monkeypatch.setattr(SegmentationNetwork, "predict_roi", count_and_predict)
    return counts


def test_large_volume_path_skips_air_and_gives_same_mask(
    pelvis_model, pelvic_volumes, coarse_pixel_counts, monkeypatch
):
    image, labels = pelvic_volumes[3]
    padding = ((3, 0), (170, 10), (20, 160))
    scan = nd.Scan.from_array(np.pad(image.data, padding, constant_values=-1000), image.spacing)
    expected = np.pad(labels.data, padding)
    monkeypatch.setattr(detection, "TILE_SIZE", 80)
    ordinary_mask = pelvis_model.segment(scan).mask
    ordinary_pixel_count = sum(coarse_pixel_counts)

    coarse_pixel_counts.clear()
    monkeypatch.setattr(detection, "LARGE_VOLUME_PIXELS", 0)
    mask = pelvis_model.segment(scan).mask
    assert 0 < sum(coarse_pixel_counts) < ordinary_pixel_count / 2
    for value in (1, 2):
        assert compute_dice(mask == value, ordinary_mask == value) > 0.97
        assert compute_dice(mask == value, expected == value) > 0.85
