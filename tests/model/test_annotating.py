import numpy as np
import pytest

import napari_deform as nd
from napari_deform.geometry import polygons
from napari_deform.geometry.masks import compute_dice
from napari_deform.geometry.scan import get_plane_index
from napari_deform.model.completing import StructurePrompts, complete_structures
from napari_deform.model.mask_fits import fill_fits, remove_overlap, trace_outlines, trace_stack

ORGAN = nd.Structure("organ")


def make_outlines(scan, mask, planes, name=""):
    return [
        nd.Drawing.from_contour(outer, scan, plane, name)
        for plane in planes
        for outer, *_ in polygons.trace_mask(scan.with_data(mask).extract_plane(plane))
    ]


def test_crossing_outlines_give_legal_mrep_that_keeps_them(two_organs):
    scan, labels = two_organs
    planes = [(10, None, None), (None, 32, None)]
    result = nd.annotate(scan, make_outlines(scan, labels == 1, planes), kind="mrep")
    assert result.fit.mrep.is_legal
    assert compute_dice(result.mask, labels == 1) > 0.93
    for plane in planes:
        np.testing.assert_array_equal(
            result.mask[get_plane_index(plane)], labels[get_plane_index(plane)] == 1
        )


def test_one_outline_is_followed_through_frames():
    frames, rows, columns = np.indices((8, 60, 70))
    expected = np.hypot(rows - 30, columns - 28 - 1.5 * frames) < 14 - 0.6 * frames
    scan = nd.Scan.from_array(
        100.0 * expected + np.random.default_rng(0).normal(0, 5, expected.shape), frames=True
    )
    result = nd.annotate(scan, make_outlines(scan, expected, [(2, None, None)]))
    assert min(map(compute_dice, result.mask, expected, strict=True)) > 0.9


def test_wrong_result_is_replaced_from_one_outline(two_organs):
    scan, labels = two_organs
    outline = trace_outlines(labels[10] == 1, scan, (10, None, None))
    prompts = StructurePrompts(ORGAN, [outline], earlier=trace_stack(ORGAN, labels == 2, scan, 0))
    (completed,) = complete_structures(scan, [prompts])
    mask = fill_fits(completed.fits, scan)
    assert compute_dice(mask, labels == 1) > 0.93
    assert not mask[labels == 2].any()
    np.testing.assert_array_equal(mask[10], labels[10] == 1)


def test_nearly_right_result_is_only_adjusted(two_organs):
    scan, labels = two_organs
    earlier = trace_stack(ORGAN, labels == 1, scan, 0)
    outline = trace_outlines(np.roll(labels[10] == 1, 1, 0), scan, (10, None, None))
    (completed,) = complete_structures(scan, [StructurePrompts(ORGAN, [outline], earlier=earlier)])
    assert not completed.is_new
    assert {fit for fit in earlier if fit.plane[0] != 10} <= set(completed.fits)


def test_new_structure_avoids_neighbour_that_is_only_adjusted():
    slices, rows, columns = np.indices((16, 48, 48))
    cylinder = np.hypot(rows - 24, columns - 24) < 12
    scan = nd.Scan.from_array(100.0 * cylinder + np.random.default_rng(0).normal(0, 5, cylinder.shape), 1)
    neighbour = nd.Structure("neighbour", 2)
    neighbour_mask = cylinder & (slices >= 8)  # no edge separates it from the organ
    all_prompts = [
        StructurePrompts(ORGAN, [trace_outlines(cylinder[5], scan, (5, None, None))]),
        StructurePrompts(
            neighbour,
            [trace_outlines(cylinder[14], scan, (14, None, None))],
            earlier=trace_stack(neighbour, neighbour_mask, scan, 0),
        ),
    ]
    completed, adjusted = complete_structures(scan, all_prompts)
    assert not adjusted.is_new
    mask = fill_fits(completed.fits, scan)
    assert compute_dice(mask, cylinder & ~neighbour_mask) > 0.85
    assert not mask[neighbour_mask].any()


def test_small_outline_does_not_replace_large_result(two_organs):
    scan, labels = two_organs
    small_mask = np.zeros((64, 96), bool)
    small_mask[30:35, 28:33] = True
    outline = trace_outlines(small_mask, scan, (10, None, None))
    prompts = StructurePrompts(ORGAN, [outline], earlier=trace_stack(ORGAN, labels == 1, scan, 0))
    mask = fill_fits(complete_structures(scan, [prompts])[0].fits, scan)
    np.testing.assert_array_equal(mask[10], small_mask)
    assert compute_dice(mask, labels == 1) > 0.9


def test_outside_click_removes_part_of_completed_structure(two_organs, monkeypatch):
    scan, labels = two_organs
    leaky = labels > 0
    leaky[8, 30, 30:72] = True
    leaky[8, 30, 72] = False
    monkeypatch.setattr(
        "napari_deform.model.completing.complete_structure", lambda *_: np.where(leaky, 9, -9)
    )
    outline = trace_outlines(labels[14] == 1, scan, (14, None, None))
    click = nd.Mark("outside", [8, 30, 72], (8, None, None))
    mask = fill_fits(complete_structures(scan, [StructurePrompts(ORGAN, [outline], [click])])[0].fits, scan)
    assert mask[labels == 1].all()
    assert not mask[labels == 2].any()


def test_series_of_volumes_flags_unmarked_frames(two_organs):
    scan, labels = two_organs
    series = nd.Scan.from_array([scan.data[7:10]] * 2, scan.spacing, frames=True)
    outlines = [trace_outlines(labels[7 + index] == 2, series, (1, index, None, None)) for index in range(3)]
    result = nd.annotate(series, outlines)
    np.testing.assert_array_equal(result.mask[1], labels[7:10] == 2)
    assert result.flags == ["not found in frame 0"]


def test_neighbour_loses_only_voxels_that_are_taken(two_organs):
    scan, labels = two_organs
    neighbour = labels == 2
    taken = np.roll(neighbour, 15, 2)
    fits = remove_overlap(trace_stack(ORGAN, neighbour, scan, 0), trace_stack(ORGAN, taken, scan, 0), scan)
    np.testing.assert_array_equal(fill_fits(fits, scan), neighbour & ~taken)


def test_model_that_finds_nothing_is_repaired_by_box(sam, bladder_model):
    rows, columns = np.indices((160, 192))
    expected = (np.abs(rows - 120) < 12) & (np.abs(columns - 40) < 16)
    scan = nd.Scan.from_array(-300.0 * expected + np.random.default_rng(0).normal(0, 9, expected.shape), 1.2)
    assert compute_dice(bladder_model.segment(scan).mask, expected) < 0.1
    result = bladder_model.segment(scan, corrections=[nd.Mark("box", [[107, 23], [133, 57]])])
    assert compute_dice(result.mask, expected) > 0.85


def test_stroke_like_prompts_need_background(bladder_cases):
    strokes = np.zeros(bladder_cases[0].image.data.shape, np.uint8)
    strokes[66, 85:105] = 1
    with pytest.raises(nd.DeformError, match="--background"):
        nd.annotate(bladder_cases[0].image, strokes)


def test_pin_moves_annotated_boundary(two_organs):
    scan, labels = two_organs
    image = scan.extract_plane((8, None, None))
    outlines = make_outlines(image, labels[8] == 2, [(None, None)])
    contour = nd.annotate(image, [*outlines, nd.Pin(np.array([30, 88.0]))]).fit.contour
    assert np.linalg.norm(contour - [30, 88], axis=1).min() < 0.5


def test_boxes_around_touching_objects_give_separate_instances(sam):
    rows, columns = np.indices((60, 90))
    discs = [np.hypot(rows - 30, columns - centre) < 15 for centre in (32, 58)]
    image = 100.0 * (discs[0] | discs[1]) + np.random.default_rng(0).normal(0, 5, rows.shape)
    boxes = [nd.Mark("box", [[14, centre - 16], [46, centre + 16]]) for centre in (32, 58)]
    result = nd.annotate(image, boxes)
    assert len(result.fits) == 2
    for disc, centre in zip(discs, (32, 58), strict=True):
        assert compute_dice(result.instances == result.instances[30, centre], disc) > 0.85
