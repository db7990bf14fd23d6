from zipfile import ZipFile

import numpy as np
import pytest
from scipy import ndimage

import napari_deform as nd
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice
from napari_deform.synthetic.pictures import make_rough_outline


def make_start(case, seed=0, structure_name="bladder"):
    """Return a rough outline of a structure of `case`, in pixel coordinates."""
    return case.image.to_index(make_rough_outline(case.outlines[structure_name], seed))


def test_learned_snake_outperforms_edge_snake_on_bladder(bladder_cases, bladder_model):
    for seed, case in enumerate(bladder_cases[5:]):
        result = bladder_model.segment(case.image, make_start(case, seed))
        assert compute_dice(result.mask, case.labels.data) > 0.965
        assert result.fit.confidence > 0.7
        assert result.fit.converged
        expected_area = curves.compute_signed_area(case.outlines["bladder"])
        assert result.fit.area == pytest.approx(expected_area, rel=0.05)
        untrained_result = nd.Model().segment(case.image, make_start(case, seed))
        assert compute_dice(untrained_result.mask, case.labels.data) < 0.93


def test_fit_is_invariant_to_intensity_range(heart_cases, heart_model):
    case = heart_cases[6]
    start = {"inner wall": make_start(case, 0, "inner wall")}
    rescaled_image = case.image.with_data(case.image.data * 4e3 + 1e4)
    np.testing.assert_allclose(
        heart_model.segment(rescaled_image, start)["inner wall"].fit.contour,
        heart_model.segment(case.image, start)["inner wall"].fit.contour,
        atol=0.01,
    )


def test_ct_model_segments_uncalibrated_image(bladder_cases, bladder_model):
    case = bladder_cases[6]
    pixels = (case.image.data + 1100).astype(np.uint16)
    assert case.image.is_ct
    assert not nd.Scan.from_array(pixels).is_ct
    assert compute_dice(bladder_model.segment(pixels, make_start(case)).mask, case.labels.data) > 0.95


def test_fit_is_invariant_to_image_resolution(bladder_cases, bladder_model):
    case = bladder_cases[7]
    upsampled_pixels = ndimage.zoom(case.image.data, (5, 3), order=1, grid_mode=True, mode="nearest")
    upsampled_image = nd.Scan.from_array(upsampled_pixels, (1.2 / 5, 1.2 / 3))
    upsampled_fit = bladder_model.segment(upsampled_image, make_start(case) * (5, 3)).fit
    original_fit = bladder_model.segment(case.image, make_start(case)).fit
    assert upsampled_fit.area == pytest.approx(original_fit.area, rel=0.02)


def test_unnamed_starts_are_assigned_to_nested_structures(heart_cases, heart_model):
    case = heart_cases[7]
    starts = [nd.Drawing(make_start(case, 3, name)) for name in ("inner wall", "outer wall")]
    result = heart_model.segment(case.image, starts)
    assert [fit.structure.name for fit in result.parts] == ["outer wall", "inner wall"]
    outer_value, inner_value = (fit.structure.value for fit in result.parts)
    assert compute_dice(result.mask == inner_value, case.labels.data == 1) > 0.93
    assert compute_dice(result.mask == outer_value, case.labels.data == 2) > 0.85


def test_uncertainty_increases_where_boundary_is_occluded(heart_cases, heart_model):
    case = heart_cases[5]
    start = {"inner wall": make_start(case, 0, "inner wall")}
    occluded_pixels = case.image.data.copy()
    occluded_pixels[:, 105:] = 35
    original_fit = heart_model.segment(case.image, start)["inner wall"].fit
    occluded_fit = heart_model.segment(case.image.with_data(occluded_pixels), start)["inner wall"].fit
    is_occluded = case.image.to_index(occluded_fit.contour)[:, 1] > 110
    assert occluded_fit.uncertainty[is_occluded].mean() > 1.3 * occluded_fit.uncertainty[~is_occluded].mean()
    assert occluded_fit.confidence < original_fit.confidence


def test_model_file_is_determined_by_seed_and_omits_case_names(bladder_cases, tmp_path):
    images = [case.image for case in bladder_cases[:3]]
    labels = [case.labels for case in bladder_cases[:3]]
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        nd.train(images, labels, effort=0.002, seed=seed).save(tmp_path / f"{name}.deform")
    first_bytes, same_seed_bytes, other_seed_bytes = (
        path.read_bytes() for path in sorted(tmp_path.iterdir())
    )
    assert first_bytes == same_seed_bytes
    assert same_seed_bytes != other_seed_bytes
    with ZipFile(tmp_path / "a.deform") as archive:
        contents = b"".join(name.encode() + archive.read(name) for name in archive.namelist())
    assert b"structures" in contents
    assert bladder_cases[0].image.name.encode() not in contents


def test_tolerates_nan_pixels_and_self_intersecting_start(bladder_cases, bladder_model):
    case = bladder_cases[5]
    pixels = case.image.data.astype(float)
    pixels[np.random.default_rng(0).random(pixels.shape) < 0.05] = np.nan
    start = make_start(case)[[0, 1, 2, 4, 3, 5, 6, 7]]
    assert curves.is_self_intersecting(start)
    result = bladder_model.segment(case.image.with_data(pixels), start)
    assert compute_dice(result.mask, case.labels.data) > 0.95


def test_blank_image_gives_low_confidence(bladder_cases, bladder_model):
    assert bladder_model.segment(np.zeros((160, 192)), make_start(bladder_cases[5])).fit.confidence < 0.35


def test_propagation_from_one_slice_stops_where_object_ends(bladder_cases, bladder_model):
    case = bladder_cases[8]
    slices = [np.roll(case.image.data, 2 * index, 1) for index in range(5)]
    fat = np.random.default_rng(0).normal(-45, 12, slices[0].shape)
    stack = nd.Scan.from_array([fat, *slices, np.roll(slices[-1], 70, 1), slices[-1]], (3, 1.2, 1.2))
    mask = bladder_model.segment(stack, np.insert(make_start(case), 0, 1, axis=1)).mask
    assert mask.any((1, 2)).tolist() == [False, *[True] * 5, False, False]
    assert compute_dice(mask[5], np.roll(case.labels.data, 8, 1)) > 0.96


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        ([], [], "no examples"),
        ([np.ones((20, 20))], [np.zeros((20, 20))], "no examples"),
        ([np.ones((20, 20))], [np.ones((20, 21))], r"image 0: the mask has shape \(20, 21\)"),
        ([np.ones((20, 20))], [np.random.default_rng(0).integers(99, size=(20, 20))], "not look like a mask"),
        (
            [np.ones((20, 20))],
            [np.array([[90, 90], [99, 90], [99, 99]])],
            "image 0: the outline lies off the image",
        ),
        ([np.full((20, 20), np.nan)], [np.eye(20) + np.tri(20) > 0], "image 0: the image holds only NaN"),
    ],
)
def test_rejects_invalid_training_data(images, labels, message):
    with pytest.raises(nd.DeformError, match=message):
        nd.train(images, labels)


def test_snake_trained_on_3d_labels_segments_volume_without_start(bladder_stack_model, pelvic_volumes):
    image, labels = pelvic_volumes[3]
    assert compute_dice(bladder_stack_model.segment(image).mask, labels.data == 1) > 0.9
