import numpy as np
import pytest

from napari_deform.completion.interpolation import interpolate_sections
from napari_deform.completion.leaks import remove_leaks
from napari_deform.geometry.masks import compute_dice


@pytest.mark.parametrize("seed", range(5))
def test_three_sections_give_sheared_ellipsoid(seed):
    rng = np.random.default_rng(seed)
    z, y, x = np.indices((41, 70, 70)) - np.reshape([20, 35, 35], (3, 1, 1, 1))
    radii = rng.uniform(12, 18, 3)
    expected = (z / radii[0]) ** 2 + (y / radii[1]) ** 2 + (
        (x - rng.uniform(-0.6, 0.6) * z) / radii[2]
    ) ** 2 < 1
    masks = {
        index: expected[index] for index in np.round(20 + radii[0] * np.array([-0.7, 0, 0.7])).astype(int)
    }
    mask = interpolate_sections(masks, 41, np.ones(3)) > 0
    assert compute_dice(mask, expected) > 0.96
    for index, section in masks.items():
        assert compute_dice(mask[index], section) > 0.995


def make_dumbbell():
    z, y, x = np.indices((30, 30, 60))
    core = (z - 15) ** 2 + (y - 15) ** 2 + (x - 15) ** 2 < 12**2
    leak = (z - 15) ** 2 + (y - 15) ** 2 + (x - 42) ** 2 < 7**2
    neck = ((z - 15) ** 2 + (y - 15) ** 2 < 2**2) & (x > 15) & (x < 42)
    return core, leak, core | leak | neck


@pytest.mark.parametrize("click", [(15, 15, 42), (12, 17, 45)])
def test_outside_click_removes_leak_in_all_slices(click):
    core, leak, mask = make_dumbbell()
    signs = np.zeros(mask.shape, np.int8)
    signs[click] = -1
    result = remove_leaks(mask, signs, np.ones(3))
    assert result[core].all()
    assert not result[leak].any()


def test_outside_click_on_core_removes_only_that_piece():
    core, leak, _ = make_dumbbell()
    signs = np.zeros(core.shape, np.int8)
    signs[15, 15, 15] = -1
    np.testing.assert_array_equal(remove_leaks(core | leak, signs, np.ones(3)), leak)
