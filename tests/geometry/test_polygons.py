import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import euler_number

from napari_deform import Scan
from napari_deform.geometry import curves, polygons
from napari_deform.geometry.masks import paint_masks


def make_circle(radius, centre=(0, 0)):
    """Return 400 points on a circle."""
    return curves.make_ellipse(np.array(centre), *radius * np.eye(2), 400)


@given(st.integers(0, 10_000))
def test_trace_mask_preserves_components_and_holes_and_round_trips(seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(40, 50)), 2) > 0
    scan = Scan.from_array(mask, (1.5, 0.7))
    pieces = polygons.trace_mask(scan)
    assert len(pieces) == ndimage.label(mask, np.ones((3, 3)))[1]
    assert sum(2 - len(piece) for piece in pieces) == euler_number(mask, connectivity=2)
    filled_pieces = [(*curves.fill_box(piece, scan), 1) for piece in pieces]
    np.testing.assert_array_equal(paint_masks(np.zeros_like(mask), filled_pieces), mask)


def test_nest_rings_finds_holes_and_islands_regardless_of_winding():
    rings = [make_circle(2), make_circle(9)[::-1], make_circle(3, (30, 0)), make_circle(5)]
    pieces = polygons.nest_rings(rings)
    areas = [[curves.compute_signed_area(ring) / np.pi for ring in piece] for piece in pieces]
    assert areas == [pytest.approx(expected, rel=1e-3) for expected in ([4], [81, -25], [9])]


def test_partly_overlapping_rings_are_separate_pieces():
    pieces = polygons.nest_rings([make_circle(5), make_circle(4, (0, 5))])
    assert [len(piece) for piece in pieces] == [1, 1]


def test_trace_level_has_subpixel_accuracy():
    level_set = Scan.from_array(10.3 - np.hypot(*(np.indices((30, 30)) - 14.6)))
    ((ring,),) = polygons.trace_level(level_set)
    assert np.linalg.norm(ring - 14.6, axis=1) == pytest.approx(10.3, abs=0.02)
