"""Repairs of a result that was confused with a neighbour of the same intensity."""

from dataclasses import replace

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.geometry.masks import compute_dice
from napari_deform.model.completing import StructurePrompts, complete_structures
from napari_deform.model.mask_fits import fill_fits, trace_outlines, trace_stack

ORGAN = nd.Structure("organ")
NEIGHBOUR = nd.Structure("neighbour", 2)
SLICES, ROWS, COLUMNS = np.indices((20, 48, 72))
CYLINDER = np.hypot(ROWS - 24, COLUMNS - 24) < 12


def make_scan(values):
    return nd.Scan.from_array(values + np.random.default_rng(0).normal(0, 4, values.shape), [3, 1, 1])


def make_prompts(structure, scan, mask, index, earlier):
    outline = trace_outlines(mask[index], scan, (index, None, None))
    return StructurePrompts(structure, [outline], earlier=trace_stack(structure, earlier, scan, 0))


def complete_masks(scan, all_prompts, other_fits=()):
    return [fill_fits(item.fits, scan) for item in complete_structures(scan, all_prompts, other_fits)]


def test_new_structure_avoids_body_of_neighbour_that_leaked_onto_its_outline():
    scan = make_scan(100.0 * CYLINDER)
    expected = CYLINDER & (SLICES < 8)
    neighbour = CYLINDER & (SLICES >= 8)
    leak = (np.hypot(ROWS - 24, COLUMNS - 24) < 7) & (SLICES >= 6)
    prompts = make_prompts(ORGAN, scan, expected, 6, expected & (SLICES < 5))
    (mask,) = complete_masks(scan, [prompts], trace_stack(NEIGHBOUR, neighbour | leak, scan, 0))
    assert compute_dice(mask, expected) > 0.85
    assert not mask[10:].any()


@pytest.mark.parametrize("earlier_slice_count", [0, 2])
def test_structure_within_another_is_not_cut_by_it(earlier_slice_count):
    expected = (np.hypot(ROWS - 24, COLUMNS - 24) < 6) & (SLICES >= 1) & (SLICES < 9)
    scan = make_scan(100.0 * CYLINDER + 100 * expected)
    prompts = make_prompts(
        ORGAN, scan, expected, 1, expected & (5 - earlier_slice_count <= SLICES) & (SLICES < 5)
    )
    (mask,) = complete_masks(scan, [prompts], trace_stack(NEIGHBOUR, CYLINDER, scan, 0))
    assert compute_dice(mask, expected) > 0.85


def test_two_new_structures_keep_their_own_earlier_results():
    scan = make_scan(100.0 * CYLINDER)
    expected = CYLINDER & (SLICES < 6)
    neighbour = CYLINDER & (SLICES >= 6)
    all_prompts = [
        make_prompts(ORGAN, scan, expected, 5, np.zeros_like(expected)),
        make_prompts(NEIGHBOUR, scan, neighbour, 18, neighbour & ((SLICES < 16) | (ROWS < 18))),
    ]
    masks = complete_masks(scan, all_prompts)
    assert compute_dice(masks[0], expected) > 0.85
    assert compute_dice(masks[1], neighbour) > 0.85


def test_outline_removes_leak_from_other_slices():
    leak = (np.hypot(ROWS - 24, COLUMNS - 50) < 16) & (SLICES >= 4) & (SLICES < 12)
    scan = make_scan(100.0 * CYLINDER + 160 * (leak & ~CYLINDER))
    prompts = make_prompts(ORGAN, scan, CYLINDER, 8, CYLINDER | leak)
    (mask,) = complete_masks(scan, [prompts])
    assert compute_dice(mask, CYLINDER) > 0.9


def test_negligible_outline_does_not_replace_result():
    scan = make_scan(100.0 * CYLINDER)
    small_mask = np.hypot(ROWS - 5, COLUMNS - 60) < 1.5
    prompts = make_prompts(ORGAN, scan, small_mask, 0, CYLINDER)
    (mask,) = complete_masks(scan, [replace(prompts, is_single_object=True)])
    np.testing.assert_array_equal(mask[0], small_mask[0])
    assert compute_dice(mask[1:], CYLINDER[1:]) > 0.95


def test_small_further_object_is_completed_beside_large_result():
    large = np.hypot(ROWS - 24, COLUMNS - 24) < 22
    small = (np.hypot(ROWS - 24, COLUMNS - 60) < 3.5) & (np.abs(SLICES - 10) <= 1)
    scan = make_scan(100.0 * (large | small))
    outline = trace_outlines(small[10], scan, (10, None, None))
    earlier = trace_stack(ORGAN, large & (SLICES < 6), scan, 0)
    (completed,) = complete_structures(scan, [StructurePrompts(ORGAN, [outline], earlier=earlier)])
    mask = fill_fits(completed.fits, scan)
    assert completed.is_new
    assert mask[large & (SLICES < 6)].all()


def test_swapped_structure_takes_whole_object_from_neighbour():
    other = np.hypot(ROWS - 24, COLUMNS - 56) < 12
    expected = CYLINDER & (SLICES >= 5) & (SLICES < 17)
    scan = make_scan(100.0 * (expected | other))
    prompts = replace(make_prompts(ORGAN, scan, expected, 7, other), is_single_object=True)
    (mask,) = complete_masks(scan, [prompts], trace_stack(NEIGHBOUR, expected, scan, 0))
    assert compute_dice(mask, expected) > 0.9
