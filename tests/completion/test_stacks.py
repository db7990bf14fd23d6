import numpy as np

from napari_deform.completion.stacks import PromptedStack
from napari_deform.completion.structures import Evidence, complete_structure
from napari_deform.geometry.masks import compute_dice
from napari_deform.geometry.scan import Scan
from napari_deform.networks.unet.stacks import Stack

SLICES, ROWS, COLUMNS = np.indices((10, 48, 72))
CYLINDER = np.hypot(ROWS - 24, COLUMNS - 24) < 12


def test_earlier_result_is_kept_without_leak_that_outline_excludes():
    leak = (np.hypot(ROWS - 24, COLUMNS - 50) < 16) & (SLICES >= 2) & (SLICES < 8)
    stack = Stack.from_scan(Scan.from_array(100.0 * CYLINDER, [3, 1, 1]), 0, 1)
    prompted = PromptedStack(stack, {5: CYLINDER[5]}, np.zeros(leak.shape, np.int8), earlier=CYLINDER | leak)
    assert compute_dice(prompted.drop_untrusted_earlier().earlier, CYLINDER) > 0.95


def test_object_is_followed_as_it_darkens_along_stack():
    values = CYLINDER * (200.0 - 13 * SLICES) + np.random.default_rng(0).normal(0, 4, CYLINDER.shape)
    evidence = Evidence(
        Scan.from_array(values, [4, 1, 1]), {(0, None, None): CYLINDER[0]}, np.zeros(values.shape, np.int8)
    )
    assert compute_dice(complete_structure(evidence) > 0, CYLINDER) > 0.85
