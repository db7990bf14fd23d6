import numpy as np
import pytest
from scipy import ndimage

from napari_deform.data.fits import compute_mean_confidence
from napari_deform.geometry.masks import compute_dice


@pytest.mark.parametrize("padding", [((0, 0), (0, 0)), ((300, 10), (20, 400))])
def test_finds_structure_at_any_position(padding, bladder_cases, bladder_model):
    for case in bladder_cases[5:8]:
        image = case.image.with_data(np.pad(case.image.data, padding, constant_values=-1000))
        assert compute_dice(bladder_model.segment(image).mask, np.pad(case.labels.data, padding)) > 0.96


def test_finds_structure_at_scale_absent_from_training(heart_cases, heart_model):
    image = ndimage.zoom(heart_cases[6].image.data, 3, order=0)
    labels = ndimage.zoom(heart_cases[6].labels.data, 3, order=0)
    assert compute_dice(heart_model.segment(image).mask > 0, labels > 0) > 0.93


def test_click_selects_one_of_two_objects(bladder_cases, bladder_model):
    cases = bladder_cases[5:7]
    image = cases[0].image.with_data(np.hstack([case.image.data for case in cases]))
    instance_ids = np.hstack([instance_id * case.labels.data for instance_id, case in enumerate(cases, 1)])
    for instance_id in (1, 2):
        click = np.argwhere(instance_ids == instance_id).mean(0) + 9
        assert compute_dice(bladder_model.segment(image, click).mask, instance_ids == instance_id) > 0.96


def test_noise_image_gives_low_confidence(bladder_model):
    result = bladder_model.segment(np.random.default_rng(0).normal(size=(160, 190)))
    assert compute_mean_confidence(result.parts) < 0.5
