import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special
from skimage.measure import grid_points_in_poly

from napari_deform import Drawing, Scan
from napari_deform.geometry import curves, polygons
from napari_deform.geometry.sampling import coarsen_scan, sample_points

SEEDS = st.integers(0, 10_000)


def make_ellipse(point_count=2000):
    """Return an ellipse centred at (30, 40), with semi-axes of 10 and 25."""
    return curves.make_ellipse(np.array([30, 40]), np.array([10, 0]), np.array([0, 25]), point_count)


def test_ellipse_measurements_match_closed_form_values():
    curve = make_ellipse()
    assert curves.compute_signed_area(curve) == pytest.approx(np.pi * 250, rel=1e-4)
    assert curves.compute_perimeter(curve) == pytest.approx(100 * special.ellipe(1 - 0.4**2), rel=1e-4)
    assert curves.compute_diameter(curve) == pytest.approx(50)
    assert curves.compute_centroid(curve) == pytest.approx([30, 40])
    expected_normals = curves.normalize_vectors((curve - [30, 40]) / [100, 625])
    np.testing.assert_allclose(curves.compute_normals(curve), expected_normals, atol=1e-6)


@given(st.integers(0, 199), st.booleans())
def test_standardise_is_invariant_to_start_point_and_direction(shift, is_reversed):
    step = -1 if is_reversed else 1
    curve = np.roll(make_ellipse(200), shift, 0)[::step]
    standardised = curves.resample_with_correspondence(curve, 32)
    np.testing.assert_allclose(
        standardised, curves.resample_with_correspondence(make_ellipse(200), 32), atol=1e-6
    )
    assert standardised[0] == pytest.approx([20, 40])


@given(SEEDS)
def test_fill_matches_scikit_image(seed):
    vertices = np.random.default_rng(seed).uniform(-10, 50, (7, 2))
    scan = Scan.from_array(np.zeros((31, 43)), (0.5, 2))
    expected = grid_points_in_poly((31, 43), vertices)
    np.testing.assert_array_equal(curves.fill(scan.to_mm(vertices), scan), expected)


@given(SEEDS)
def test_untangle_removes_self_intersections(seed):
    curve = curves.untangle(np.random.default_rng(seed).normal(size=(12, 2)))
    edges = list(zip(curve, curves.roll_forward(curve), strict=True))
    for index, (start, end) in enumerate(edges):
        # Skip adjacent edges, which include the last edge if this is the first.
        stop = len(edges) - 1 if index == 0 else len(edges)
        for other_start, other_end in edges[index + 2 : stop]:
            directions = np.column_stack([end - start, other_start - other_end])
            fractions = np.linalg.lstsq(directions, other_start - start)[0]
            assert not ((fractions > 1e-6) & (fractions < 1 - 1e-6)).all()
    assert curves.compute_signed_area(curve) > 0


def test_untangle_keeps_larger_loop():
    bow_tie = np.array([[0, 0], [8, 8], [5, 8], [5, 0.0]])
    assert curves.compute_signed_area(curves.untangle(bow_tie)) == pytest.approx(12.5)


def test_trace_and_fill_round_trip_at_image_border():
    scan = Scan.from_array(np.zeros((50, 60)), (1.5, 1))
    # The ellipse touches the right border.
    mask = curves.fill(make_ellipse(), scan)
    outline = polygons.trace_mask(scan.with_data(mask))[0][0]
    np.testing.assert_array_equal(curves.fill(outline, scan), mask)


@pytest.mark.parametrize("shape", [(9, 12), (6, 7, 8)])
def test_sample_points_matches_scipy(shape):
    rng = np.random.default_rng(0)
    scan = Scan.from_array(rng.random(shape), rng.uniform(0.5, 2, len(shape)))
    indices = rng.uniform(-2, 13, (200, len(shape)))
    expected = ndimage.map_coordinates(scan.data, indices.T, order=1, mode="nearest")
    np.testing.assert_allclose(sample_points(scan, scan.to_mm(indices)), expected, atol=1e-6)


def test_coarsen_scan_does_not_shift_image():
    ramp = Scan.from_array(np.add.outer(np.arange(50), 3 * np.arange(61)).astype(np.uint8), (1, 0.5))
    assert sample_points(coarsen_scan(ramp, 3), np.array([20.0, 11.0])) == pytest.approx(20 + 3 * 22)


def test_drawing_plane_is_detected_on_non_leading_axis():
    scan = Scan.from_array(np.zeros((20, 30, 40)), (3, 1, 2))
    drawing = Drawing(np.array([[2, 7, 5], [2, 7, 15], [12, 7, 15], [12, 7, 5.0]]))
    assert drawing.plane(scan) == (None, 7, None)
    assert curves.compute_signed_area(drawing.to_contour(scan)) == pytest.approx(30 * 20)
