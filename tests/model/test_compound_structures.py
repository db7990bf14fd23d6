"""Rings, multiple components, instances, adjacent structures and channels, from training to measurement."""

import numpy as np
import pytest
from scipy import ndimage

import napari_deform as nd
from napari_deform.data.structures import Structure
from napari_deform.geometry import curves
from napari_deform.geometry.distances import measure_to_curve
from napari_deform.geometry.masks import compute_dice
from napari_deform.model.measurements import build_measurement_rows
from napari_deform.model.result import Segmentation
from napari_deform.snake.neighbours import reconcile_boundaries
from napari_deform.snake.shape import Contours


def make_circle(centre, radius):
    """Return 100 points on a circle."""
    return curves.make_ellipse(np.array(centre, float), *radius * np.eye(2), 100)


def compute_centroid(mask):
    """Return the mean index of the pixels of `mask`."""
    return np.argwhere(mask).mean(0)


def make_tube_case(seed):
    """Return the image and mask of a thick-walled tube, which no m-rep can represent."""
    slices, rows, columns = np.indices((24, 40, 40)) - np.array([12, 20, 20]).reshape(3, 1, 1, 1)
    mask = (abs(np.hypot(rows, columns) - 12 - seed / 2) < 2.5) & (abs(slices) < 9)
    return nd.Scan.from_array(100.0 * mask, 1), mask


def test_segmentation_preserves_ring_topology_and_laterality(neck_cases, neck_model, tmp_path):
    neck_model.save(tmp_path / "m.deform")
    for image, labels in neck_cases[5:]:
        result = nd.load(tmp_path / "m.deform").segment(image)
        assert min(compute_dice(result.mask == value, labels.data == value) for value in (1, 2, 3)) > 0.9
        assert [len(fit.shape.rings) for fit in result.parts] == [2, 1, 1]
        assert [fit.area for fit in result.parts] == np.bincount(result.mask.ravel())[1:].tolist()


def test_absent_structure_is_not_confused_with_contralateral_one(neck_cases, neck_model):
    image, labels = neck_cases[6]
    erased_mask = ndimage.binary_dilation(labels.data == 3, iterations=3)
    background = np.random.default_rng(0).normal(80, 12, erased_mask.shape)
    result = neck_model.segment(image.with_data(np.where(erased_mask, background, image.data)))
    assert result["left gland"].parts == ()
    assert compute_dice(result.mask == 2, labels.data == 2) > 0.9
    with pytest.raises(nd.DeformError, match="not found"):
        _ = result["left gland"].fit


def test_single_start_outline_gives_ring_and_pin_moves_only_hole(neck_cases, neck_model):
    image, labels = neck_cases[7]
    start = make_circle(compute_centroid(labels.data == 1) + 2, 17)
    fit = neck_model.segment(image, start)["windpipe wall"].fit
    outer, hole = fit.shape.rings
    pin = hole[0] + 0.3 * (hole.mean(0) - hole[0])
    pinned_shape = fit.apply_pins(pin[None]).shape
    assert measure_to_curve(pin[None], pinned_shape.rings[1])[0] < 0.1
    assert measure_to_curve(outer, pinned_shape.rings[0]).max() < 1e-6


def test_classic_energy_fits_ring_after_save_and_load(neck_cases, tmp_path):
    model = nd.train(*zip(*neck_cases[:5], strict=True), structures={"wall": [1]}, energy="sectored", scale=1)
    model.save(tmp_path / "m.deform")
    image, labels = neck_cases[5]
    start = np.roll(labels.data == 1, (2, -2), (0, 1))
    assert compute_dice(start, labels.data == 1) < 0.7
    assert compute_dice(nd.load(tmp_path / "m.deform").segment(image, start).mask, labels.data == 1) > 0.9


def test_energy_evaluation_includes_holes_of_rings(neck_cases):
    evaluation = nd.evaluate(
        *zip(*neck_cases[:3], strict=True), structures={"wall": [1]}, design=nd.Design(30), effort=0.04
    )
    is_hole = [evaluation.dataset.get_case_name(case).endswith("(hole)") for case in evaluation.case_indices]
    assert is_hole == [False, True] * 3
    assert evaluation.summary()[0]["false_positive_pct"] < 5


def test_finds_all_instances_by_colour_and_separates_touching_ones(cell_cases, cell_model):
    assert cell_model.notes == ("Label values were taken as instances of one structure.",)
    for image, labels in cell_cases[4:]:
        result = cell_model.segment(image)
        assert sorted(fit.instance for fit in result.parts) == list(range(1, labels.max() + 1))
        for value in range(1, labels.max() + 1):
            instance_id = np.bincount(result.instances[labels == value]).argmax()
            assert compute_dice(result.instances == instance_id, labels == value) > 0.88
        expected_areas = np.bincount(result.instances.ravel())[1:].tolist()
        assert [row["area_px2"] for row in build_measurement_rows(result)] == expected_areas


def test_values_option_forces_one_structure_per_label_value(cell_cases):
    model = nd.train(*zip(*cell_cases[:4], strict=True), values="structures", energy="edge")
    assert [structure.value for structure in model.structures] == list(range(1, 9))


def test_click_or_outline_selects_one_of_two_touching_instances(cell_cases, cell_model):
    image, labels = cell_cases[4]
    centroid = compute_centroid(labels == 2)
    for start in (centroid, make_circle(centroid + 1, 12)):
        assert compute_dice(cell_model.segment(image, start).mask, labels == 2) > 0.88


def test_colour_model_rejects_grayscale_image(cell_cases, cell_model):
    with pytest.raises(nd.DeformError, match="trained on 3 channels, and this scan has 1"):
        cell_model.segment(cell_cases[4][0][..., 0])


def test_two_starts_are_propagated_with_separate_instance_ids():
    rows, columns = np.indices((60, 110))
    centre_columns = 28, 80
    # The axes are (frame, disc, row, column).
    disc_masks = [
        [np.hypot(rows - 25 - frame, columns - centre_column) < 15 for centre_column in centre_columns]
        for frame in range(4)
    ]
    scan = nd.Scan.from_array(100.0 * np.any(disc_masks, 1), frames=True)
    starts = [
        np.insert(make_circle((25, centre_column), 14), 0, 0, axis=1) for centre_column in centre_columns
    ]
    result = nd.Model().segment(scan, starts)
    for instance_id in (1, 2):
        assert compute_dice(result.instances == instance_id, np.array(disc_masks)[:, instance_id - 1]) > 0.95


@pytest.mark.parametrize("gap_width", [-2, 0.8])
def test_adjacent_structures_share_boundary_of_more_confident_fit(gap_width):
    scan = nd.Scan.from_array(np.zeros((60, 60)))
    centre = 30.1, 29.8
    disc_shape = Contours.from_contour(make_circle(centre, 10))
    ring_shape = Contours(((make_circle(centre, 20), make_circle(centre, 10 + gap_width)[::-1]),))
    fits = [
        nd.Fit(Structure(str(value), value), shape, np.zeros(len(shape.points)), confidence)
        for value, shape, confidence in ((1, disc_shape, 0.9), (2, ring_shape, 0.6))
    ]
    disc_fit, ring_fit = reconcile_boundaries(fits, scan)
    assert disc_fit is fits[0]
    assert ring_fit.area == pytest.approx(300 * np.pi, rel=2e-3)
    union_mask = Segmentation(scan, [disc_fit, ring_fit]).mask > 0
    np.testing.assert_array_equal(union_mask, curves.fill(make_circle(centre, 20), scan))


def test_volumes_are_clipped_to_scan_and_exclude_nested_structures():
    scan = nd.Scan.from_array(np.zeros((3, 40, 40)), (5, 2, 1))
    unit_square = np.array([[0, 0], [0, 1], [1, 1], [1, 0.0]])[::-1]
    squares = {"outer": unit_square * 40 + (59, -0.5), "inner": unit_square * 6 + (63, 10.5)}
    fits = [
        nd.Fit.from_drawn_shape(Structure(name, value), Contours.from_contour(square, (index, None, None)))
        for value, (name, square) in enumerate(squares.items(), 1)
        for index in (0, 1)
    ]
    rows = build_measurement_rows(Segmentation(scan, fits))
    volumes = {row["structure"]: row["volume_mm3"] for row in rows if row["slice"] == "all"}
    assert volumes == {"inner": 2 * 5 * 36, "outer": 2 * 5 * (20 * 40 - 36)}


def test_model_trained_on_sparse_slices_segments_all_slices(pelvic_volumes):
    images, labels = zip(*pelvic_volumes[:3], strict=True)
    is_annotated = (np.arange(len(labels[0].data)) % 3 == 0)[:, None, None]
    model = nd.train(images, [(mask.data == 1) & is_annotated for mask in labels], effort=0.08)
    assert model.notes == ("1: contours on each slice, as the labels are on separate slices.",)
    test_image, test_labels = pelvic_volumes[3]
    assert compute_dice(model.segment(test_image).mask, test_labels.data == 1) > 0.9


def test_shape_kind_is_inferred_from_labels_and_unsuitable_kind_gets_note(pelvis_model):
    assert [segmenter.kind for segmenter in pelvis_model.segmenters] == ["mrep", "mrep"]
    images, masks = zip(*map(make_tube_case, range(2)), strict=True)
    default_model = nd.train(images, masks, effort=0.001, kind=None)
    forced_model = nd.train(images, masks, effort=0.001, kind={"1": "mrep"})
    assert default_model.segmenters[0].kind == "snake"
    assert forced_model.segmenters[0].kind == "mrep"
    assert "m-reps hold the labels only to Dice 0." in default_model.notes[0]
    assert "contours would suit it better" in forced_model.notes[0]


def test_structures_share_networks(neck_model):
    assert len({segmenter.network_class.network for segmenter in neck_model.segmenters}) == 1
    assert len({segmenter.boundary_model.network for segmenter in neck_model.segmenters}) == 1
