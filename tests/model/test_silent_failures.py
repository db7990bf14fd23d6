"""A result that may well be wrong is never `ok`."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import napari_deform as nd
from napari_deform.core.progress import NO_PROGRESS
from napari_deform.data.assessment import Assessment, Flag, FlagKind
from napari_deform.geometry.masks import compute_dice
from napari_deform.model.inference import _remove_false_positives
from napari_deform.model.scan_checks import is_misoriented
from napari_deform.model.training_data import infer_patient_keys
from napari_deform.networks.unet.cross_validation import _assign_folds
from napari_deform.networks.unet.inference import Predictor


def make_discs(discs, seed, shape=(72, 96)):
    """Return a dark noisy image and its labels, with each (centre, radius, label value, intensity)."""
    labels = np.zeros(shape, np.uint8)
    pixels = np.random.default_rng(seed).normal(20, 4, shape)
    for centre, radius, value, intensity in discs:
        is_inside = radius > np.linalg.norm(np.indices(shape).T - centre, axis=-1).T
        labels[is_inside] = value
        pixels[is_inside] += intensity
    return nd.Scan.from_array(pixels), labels


def make_organ(seed, has_tumour, offset=0):
    centre = np.array([36, 34]) + np.random.default_rng(seed).uniform(-3, 3, 2) + (0, offset)
    return [(centre, 16, 1, 80), (centre + 3, 7, 2, 90)][: 1 + has_tumour]


@pytest.fixture(scope="module")
def tumour_model(train_once):
    """A model of an organ, which has a tumour in half of the cases."""
    cases = [make_discs(make_organ(seed, seed % 2), seed) for seed in range(6)]
    return train_once(*zip(*cases, strict=True), effort=0.12)


def test_absent_tumour_is_ok_if_training_masks_had_none(tumour_model):
    scan, labels = make_discs(make_organ(9, False), 9)
    result = tumour_model.segment(scan)
    assert compute_dice(result.mask == 1, labels == 1) > 0.95
    assert not (result.mask == 2).any()
    assert result.flags == []
    assert result.assessments["2"].message == "not found, as in some training cases"


def test_structure_that_was_only_left_unlabelled_is_not_taken_for_absent(neck_model, neck_cases):
    images, labels = zip(*neck_cases[:2], strict=True)
    partial_labels = [mask.with_data(np.where(mask.data == 3, 0, mask.data)) for mask in labels]
    tuned_model = nd.train(images, partial_labels, model=neck_model, effort=0.003)
    assert not any(segmenter.mask_class.statistics.may_be_absent for segmenter in tuned_model.segmenters)


def test_second_clear_object_is_flagged(tumour_model):
    scan, _ = make_discs(make_organ(9, False) + make_organ(9, False, 90), 9, (72, 160))
    assert tumour_model.segment(scan).assessments["1"].has_flag(FlagKind.OMITTED_OBJECT)


def test_nan_region_is_not_segmented_and_is_flagged_only_beside_the_result(tumour_model):
    scan, labels = make_discs(make_organ(9, False), 9)
    pixels = scan.data.copy()
    pixels[::7, ::9] = np.nan
    pixels[:, 80:] = np.nan
    assert not tumour_model.segment(scan.with_data(pixels)).assessments["1"].flags
    pixels[:, 42:] = np.nan
    result = tumour_model.segment(scan.with_data(pixels))
    assert not result.mask[:, 44:].any()
    assert compute_dice(result.mask[:, :42] == 1, labels[:, :42] == 1) > 0.9
    assert result.assessments["1"].has_flag(FlagKind.MISSING_VALUES)
    assert result.assessments["2"].status == "flagged"  # the region may hide a tumour


def test_inverted_image_is_flagged(tumour_model):
    scan, _ = make_discs(make_organ(9, True), 9)
    result = tumour_model.segment(scan.with_data(255 - scan.data))
    assert all(assessment.has_flag(FlagKind.INVERTED_SCAN) for assessment in result.assessments.values())


def test_model_of_single_slices_flags_a_volume(pelvic_volumes):
    images, labels = zip(*pelvic_volumes[:2], strict=True)
    masks = [mask.data == 1 for mask in labels]
    largest_slices = [mask * (mask.sum((1, 2), keepdims=True) == mask.sum((1, 2)).max()) for mask in masks]
    result = nd.train(images, largest_slices, effort=0.04).segment(pelvic_volumes[3][0])
    assert result.assessments["1"].has_flag(FlagKind.UNSEEN_ENDS)


def test_fine_tuning_extends_sizes_and_updates_the_expected_dice(bladder_model, bladder_cases):
    def shrink(scan):
        return nd.Scan(scan.data, np.diag([*0.6 * scan.spacing, 1]))

    case = bladder_cases[5]
    # No network can match this label well, so the expected Dice must fall.
    label = ndimage.shift(case.labels.data, (0, 6), order=0)
    assert bladder_model.segment(shrink(case.image)).assessments["bladder"].has_flag(FlagKind.TOO_SMALL)
    tuned_model = nd.train([shrink(case.image)], [label], model=bladder_model, effort=0.02)
    assert not tuned_model.segment(shrink(case.image)).assessments["bladder"].has_flag(FlagKind.TOO_SMALL)
    assert tuned_model.expected_dice["bladder"] < bladder_model.expected_dice["bladder"] - 0.02


@pytest.mark.parametrize("patient_ids", ["abcabc", "abbcca", "aaaaab", "abcdeabcde"])
def test_calibration_keeps_a_patient_in_one_fold(patient_ids):
    blank_scan = nd.Scan.from_array(np.zeros((2, 2)))
    folds = _assign_folds(infer_patient_keys([replace(blank_scan, patient_id=key) for key in patient_ids]))
    assert set(folds) == {0, 1}
    assert len(set(zip(patient_ids, folds, strict=True))) == len(set(patient_ids))


def make_abdomen(seed, organ_count=4):
    """Return a volume with two equal kidneys, a liver above the first and a spleen above the second."""
    shift = np.random.default_rng(seed).uniform(-1.5, 1.5, 3)
    organs = [
        ((8, 44, 18), 6, 1, 120),
        ((8, 44, 50), 6, 2, 120),
        ((8, 22, 20), 11, 3, 60),
        ((8, 24, 50), 7, 4, 170),
    ]
    scan, labels = make_discs(
        [(shift + centre, *rest) for centre, *rest in organs[:organ_count]], seed, (16, 60, 68)
    )
    return scan, labels


@pytest.fixture(scope="module")
def abdomen_model(train_once):
    return train_once(*zip(*map(make_abdomen, range(3)), strict=True), kind="snake", effort=0.08)


def test_swapped_kidneys_are_flagged_although_the_spleen_is_absent(abdomen_model):
    scan, _ = make_abdomen(5, organ_count=3)
    result = abdomen_model.segment(scan.with_data(scan.data[..., ::-1]))
    assert result.fits
    assert {assessment.status for assessment in result.assessments.values()} == {"flagged"}


@pytest.mark.parametrize("flipped_axes", [(), (1, 2)])
def test_turned_volume_is_recognised_by_its_flipped_copy(flipped_axes, abdomen_model):
    image, _ = make_abdomen(5)
    scan = image.with_data(np.flip(image.data, flipped_axes))
    target_classes = [segmenter.mask_class for segmenter in abdomen_model.segmenters]
    uncertainty = Predictor(scan).estimate_relative_uncertainty(target_classes)
    assert is_misoriented(scan, target_classes, 0.75 * uncertainty, NO_PROGRESS) == bool(flipped_axes)


@pytest.mark.parametrize(
    ("own_flags", "neighbour_flags", "is_kept"),
    [((), (), True), ((FlagKind.TOO_SMALL,), (), False), ((), (FlagKind.UNUSUAL_SCAN,), False)],
)
def test_unusual_organ_of_plausible_size_is_kept_beside_a_normal_one(
    tumour_model, own_flags, neighbour_flags, is_kept
):
    result = tumour_model.segment(make_discs(make_organ(9, True), 9)[0])
    own = Assessment(0.7, tuple(map(Flag, (FlagKind.UNUSUAL_SCAN, *own_flags))), relative_uncertainty=5)
    neighbour = Assessment(0.9, tuple(map(Flag, neighbour_flags)), relative_uncertainty=1)
    faint_fits = [replace(fit, confidence=0.4) for fit in result.fits]
    result = replace(result, fits=faint_fits, assessments={"1": own, "2": neighbour})
    assert bool(_remove_false_positives(result)["1"].fits) == is_kept
