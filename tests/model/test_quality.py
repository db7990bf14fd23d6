"""Expected Dice, flags, absent structures and orientation."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import napari_deform as nd
from napari_deform.data.assessment import FlagKind
from napari_deform.data.structures import Structure
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice
from napari_deform.model import mask_checks
from napari_deform.model.orientations import Orientation
from napari_deform.model.quality import assess_structure
from napari_deform.model.result import Segmentation
from napari_deform.networks.unet.statistics import StructureStatistics
from napari_deform.snake.shape import Contours
from napari_deform.synthetic.pictures import make_rough_outline

ORIENTATIONS = [
    Orientation(quarter_turns, mirrored) for quarter_turns in range(4) for mirrored in (False, True)
]


def apply_orientation(array, orientation):
    """Return the upright `array` as a scan in `orientation` stores it."""
    return np.rot90(np.fliplr(array) if orientation.mirrored else array, -orientation.quarter_turns)


def test_expected_dice_is_near_true_dice_and_decreases_with_blur(bladder_model, bladder_cases):
    for case in bladder_cases[5:]:
        result = bladder_model.segment(case.image)
        assert not result.flags
        true_dice = compute_dice(result.mask, case.labels.data)
        assert result.fit.expected_dice == pytest.approx(true_dice, abs=0.03)
    assert bladder_model.expected_dice["bladder"] == pytest.approx(result.expected_dice, abs=0.03)
    blurred_image = case.image.with_data(ndimage.gaussian_filter(case.image.data, 4))
    assert bladder_model.segment(blurred_image).expected_dice < result.expected_dice - 0.01


def test_model_with_too_few_cases_has_no_expected_dice_and_explains_why(pelvis_model, pelvic_volumes):
    assert pelvis_model.segment(pelvic_volumes[3][0]).expected_dice is None
    assert "5 cases or more" in pelvis_model.describe_quality()[0]


def test_flags_noise_and_images_of_other_organs(bladder_model, bladder_cases, heart_cases, neck_cases):
    image = bladder_cases[5].image
    shuffled_pixels = np.random.default_rng(0).permutation(image.data.ravel())
    noise_image = image.with_data(shuffled_pixels.reshape(image.data.shape))
    for scan in (noise_image, heart_cases[0].image, neck_cases[0][0]):
        assert bladder_model.segment(scan).flags
    assert not bladder_model.segment(noise_image).mask.any()


@pytest.mark.parametrize("orientation", ORIENTATIONS, ids=str)
def test_fits_and_starts_round_trip_between_orientations(orientation):
    upright_scan = nd.Scan.from_array(np.zeros((30, 50)), (1, 2))
    vertices = np.array([[3.2, 4.3], [4.4, 30.1], [20.3, 9.2]])
    (shape,) = Contours.from_drawings([nd.Drawing(vertices)], upright_scan)
    # The uncertainty is each point's row, so that the last assertion can check the order of the points.
    fit = nd.Fit(Structure("a"), shape, shape.points[:, 0], 1)
    mask = Segmentation(upright_scan, [fit]).mask
    spacing = (2, 1) if orientation.quarter_turns % 2 else (1, 2)
    scan = nd.Scan.from_array(apply_orientation(mask, orientation), spacing)
    restored_fit = orientation.restore_fit(fit, orientation.normalize_scan(scan), scan)
    np.testing.assert_array_equal(orientation.normalize_scan(scan).data, mask)
    np.testing.assert_array_equal(Segmentation(scan, [restored_fit]).mask, scan.data)
    assert restored_fit.shape.area == pytest.approx(shape.area)
    start = nd.Start(restored_fit.shape.to_drawings(scan))
    (normalized_drawing,) = orientation.normalize_start(start, scan).drawings
    np.testing.assert_allclose(normalized_drawing.vertices[:, 0], restored_fit.uncertainty)


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_rotated_image_gives_rotated_result_and_reports_orientation(quarter_turns, neck_model, neck_cases):
    image = neck_cases[6][0]
    orientation = Orientation(quarter_turns, False)
    upright_result = neck_model.segment(image)
    result = neck_model.segment(nd.Scan.from_array(apply_orientation(image.data, orientation), image.spacing))
    assert upright_result.orientation == ""
    assert result.orientation == str(orientation)
    assert result.flags == []
    np.testing.assert_array_equal(result.mask, apply_orientation(upright_result.mask, orientation))


@pytest.mark.parametrize("has_start", [False, True])
def test_blank_frame_stays_empty_and_is_flagged(has_start, bladder_model, bladder_cases):
    case = bladder_cases[5]
    frames = np.array([case.image.data] * 5)
    frames[2] = 0
    outline = np.insert(case.image.to_index(make_rough_outline(case.outlines["bladder"], 0)), 0, 0, 1)
    start = outline if has_start else None
    result = bladder_model.segment(nd.Scan.from_array(frames, 1.2, frames=True), start)
    assert result.mask.any((1, 2)).tolist() == [True, True, False, True, True]
    assert result.flags == ["not found in frame 2"]
    assert result.assessments["bladder"].worst_plane == (2, None, None)


def test_segmentation_continues_past_blank_slice(bladder_stack_model, pelvic_volumes):
    image, labels = pelvic_volumes[3]
    bladder_slices = np.flatnonzero((labels.data == 1).any((1, 2)))
    blank_index = bladder_slices[len(bladder_slices) // 2]
    data = image.data.copy()
    data[blank_index] = data.min()
    slice_indices = np.arange(len(data))
    expected = (labels.data == 1) & (slice_indices != blank_index)[:, None, None]
    start = labels.with_data(expected & (slice_indices == blank_index - 3)[:, None, None])
    for result in (
        bladder_stack_model.segment(image.with_data(data)),
        bladder_stack_model.segment(image.with_data(data), start),
    ):
        assert compute_dice(result.mask, expected) > 0.85
        assert not result.mask[blank_index].any()
        flags = result.assessments["bladder"].flags
        (gap_flag,) = [flag for flag in flags if flag.kind is FlagKind.MISSING_SLICES]
        assert blank_index in gap_flag.slices


@pytest.mark.parametrize("is_swapped", [False, True])
def test_flags_glands_only_on_wrong_side(is_swapped, neck_model, neck_cases):
    result = neck_model.segment(neck_cases[6][0])
    _, right_gland, left_gland = neck_model.structures
    swaps = {left_gland: right_gland, right_gland: left_gland} if is_swapped else {}
    fits = [replace(fit, structure=swaps.get(fit.structure, fit.structure)) for fit in result.fits]
    result = Segmentation(result.scan, fits, result.structures)
    flagged_structures = {
        segmenter.structure
        for segmenter in neck_model.segmenters
        if assess_structure(segmenter, result, [], None, True).has_flag(FlagKind.WRONG_SIDE)
    }
    assert flagged_structures == set(swaps)


def assess_circles(model, scan, circles):
    """Return the flag kinds of a result that has a circle for each (plane, centre, radius), in mm."""
    (segmenter,) = model.segmenters
    fits = []
    for plane, centre, radius in circles:
        contour = curves.make_ellipse(np.array(centre, float), *radius * np.eye(2))
        fits.append(nd.Fit.from_drawn_shape(segmenter.structure, Contours.from_contour(contour, plane)))
    assessment = assess_structure(segmenter, Segmentation(scan, fits, model.structures), [], None, True)
    return {flag.kind for flag in assessment.flags}


@pytest.mark.parametrize(
    ("relative_radius", "centre", "expected"),
    [
        (1, (96, 115), set()),
        (0.3, (96, 115), {FlagKind.TOO_SMALL}),
        (2.6, (96, 115), {FlagKind.TOO_LARGE}),
        (1, (96, 12), {FlagKind.TRUNCATED}),
    ],
)
def test_flags_unusual_size_and_truncation(relative_radius, centre, expected, bladder_model, bladder_cases):
    case = bladder_cases[0]
    radius = relative_radius * curves.compute_radius(case.outlines["bladder"])
    assert assess_circles(bladder_model, case.image, [((None, None), centre, radius)]) == expected


@pytest.mark.parametrize("has_time_axis", [False, True])
def test_flags_displaced_slice_or_frame(has_time_axis):
    scan = nd.Scan.from_array(np.zeros((7, 60, 60)), 1, frames=has_time_axis)
    circles = [((index, None, None), (30, 30), 8) for index in range(7)]
    assert assess_circles(nd.Model(), scan, circles) == set()
    circles[3] = ((3, None, None), (30, 42), 8)
    expected = FlagKind.FRAME_JUMP if has_time_axis else FlagKind.SLICE_JUMP
    assert assess_circles(nd.Model(), scan, circles) == {expected}


def test_absent_structure_is_flagged_unless_training_had_such_cases(bladder_model, bladder_cases):
    def erase_bladder(case):
        fat = np.random.default_rng(0).normal(-60, 12, case.image.data.shape)
        is_erased = ndimage.binary_dilation(case.labels.data, iterations=4)
        return case.image.with_data(np.where(is_erased, fat, case.image.data))

    images = [case.image for case in bladder_cases[:3]] + [erase_bladder(case) for case in bladder_cases[3:5]]
    empty_mask = np.zeros_like(bladder_cases[0].labels.data)
    labels = [case.labels for case in bladder_cases[:3]] + [empty_mask] * 2
    model = nd.train(images, labels, structures={"bladder": [1]}, effort=0.05)
    case = bladder_cases[6]
    assert compute_dice(model.segment(case.image).mask, case.labels.data) > 0.9

    result = model.segment(erase_bladder(case))
    assert not result.mask.any()
    assert result.assessments["bladder"].status == "ok"
    assert result.assessments["bladder"].message == "not found, as in some training cases"
    assert bladder_model.segment(erase_bladder(case)).assessments["bladder"].status == "flagged"


def test_mask_checks_detect_unusual_size_truncation_and_jumps():
    mask = np.zeros((7, 40, 40), bool)
    mask[1:6, 10:20, 10:20] = True
    statistics = StructureStatistics(
        mean_dice=0.9, size_range=(400, 600), touches_sides=False, touches_ends=False
    )
    is_in_range = [
        mask_checks.clip_to_training_size(size, statistics) == size for size in (100, 300, 900, 2000)
    ]
    assert is_in_range == [False, True, True, False]
    is_truncated = [mask_checks.is_truncated(crop, statistics) for crop in (mask, mask[2:], mask[:, 15:])]
    assert is_truncated == [False, True, True]
    assert mask_checks.find_gaps_and_jumps(mask) == ([], [])
    mask[3] = np.roll(mask[3], 8, 0)
    assert mask_checks.find_gaps_and_jumps(mask) == ([], [3])


def test_training_reports_shifted_label_as_suspect(bladder_cases, monkeypatch):
    monkeypatch.setattr("napari_deform.model.training.MIN_CALIBRATION_EFFORT", 0)
    labels = [
        case.labels.with_data(np.roll(case.labels.data, 18 if index == 3 else 0, 1))
        for index, case in enumerate(bladder_cases)
    ]
    model = nd.train([case.image for case in bladder_cases], labels, effort=0.12)
    assert [suspect.case for suspect in model.suspects] == [bladder_cases[3].image.name]
    assert "look wrong" in model.describe_quality()[-1]
