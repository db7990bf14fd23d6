import json

import meshio
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import napari_deform as nd
from napari_deform.geometry import meshes, polygons
from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.masks import compute_dice
from napari_deform.mrep import coordinates
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.mrep.subfigures import fit_to_surface
from napari_deform.synthetic.volumes import WarpedEllipsoid, get_voxel_positions, make_centred_grid


def make_mask(is_inside, size=70, spacing=(1, 1, 1)):
    """Return the predicate `is_inside(x, y, z)` evaluated on a centred grid, with coordinates in mm."""
    grid = make_centred_grid(np.full(3, size), spacing)
    return grid.with_data(is_inside(*np.moveaxis(get_voxel_positions(grid), -1, 0)))


def make_arc_predicate(degrees):
    """Return the predicate of a tube of radius 7 around an arc of radius 22 that spans `degrees`."""

    def is_inside(x, y, z):
        angle = np.arctan2(y, x).clip(-np.radians(degrees) / 2, np.radians(degrees) / 2)
        return (x - 22 * np.cos(angle)) ** 2 + (y - 22 * np.sin(angle)) ** 2 + z**2 < 49

    return is_inside


def is_inside_ball_with_arms(x, y, z):
    """Test points against a ball of radius 14 with one arm along each positive axis."""
    arm_frames = (x, y, z), (y, z, x), (z, x, y)
    arms = [(u**2 + v**2 < 16) & (axial > 0) & (axial < 29) for axial, u, v in arm_frames]
    return (x**2 + y**2 + z**2 < 14**2) | np.any(arms, 0)


def trace_slices(mask, slice_axis, slice_indices):
    """Return the outline of `mask` on each of `slice_indices` along `slice_axis`, as drawings."""
    planes = [tuple(index if axis == slice_axis else None for axis in range(3)) for index in slice_indices]
    return [
        nd.Drawing.from_contour(polygons.trace_mask(mask.extract_plane(plane))[0][0], mask, plane)
        for plane in planes
    ]


@pytest.fixture(scope="module")
def branched_fit():
    return nd.fit_mrep(make_mask(is_inside_ball_with_arms))


@pytest.mark.parametrize("seed", range(3))
def test_fits_warped_ellipsoid_within_tenth_of_voxel(seed):
    ellipsoid = WarpedEllipsoid.from_seed(seed)
    fit = nd.fit_mrep(ellipsoid.make_mask())
    points = fit.mrep.boundary
    gradient = [
        ellipsoid.evaluate_level_set(points + step / 2) - ellipsoid.evaluate_level_set(points - step / 2)
        for step in np.eye(3)
    ]
    distances = np.abs(ellipsoid.evaluate_level_set(points)) / np.linalg.norm(gradient, axis=0)
    assert np.mean(distances) < 0.1
    assert fit.mrep.is_legal
    assert fit.mrep.main.obliquity < 20
    assert not fit.doubt
    assert set(fit.terms) == {"image_match", "landmark_match", "irregularity", "illegality"}


@pytest.mark.parametrize(
    ("is_inside", "spacing", "min_dice"),
    [
        (lambda x, y, z: x**2 + y**2 + z**2 < 400, (1, 1, 1), 0.985),
        (lambda x, y, z: x**2 + y**2 + z**2 < 9, (1, 1, 1), 0.9),
        (lambda x, y, z: x**2 + y**2 + (8 * z) ** 2 < 900, (1, 1, 1), 0.96),
        (lambda x, y, z: x**2 + (7 * y) ** 2 + (7 * z) ** 2 < 1000, (1, 1, 1), 0.95),
        (lambda x, y, z: x**2 + (1.4 * y) ** 2 + (1.2 * z) ** 2 < 700, (5, 0.5, 0.5), 0.97),
        (lambda x, y, z: (abs(x) < 20) & (abs(y) < 12) & (abs(z) < 9), (1, 1, 1), 0.97),
        (lambda x, y, z: (x**2 + y**2 < 500) & (abs(z - x**2 / 80) < 0.55), (1, 1, 1), 0.75),
        (make_arc_predicate(150), (1, 1, 1), 0.95),
        (make_arc_predicate(270), (1, 1, 1), 0.93),
    ],
    ids=["round", "tiny", "flat", "long", "thick slices", "box", "one voxel thick", "curved", "C"],
)
def test_unbranched_shape_gives_one_legal_figure(is_inside, spacing, min_dice):
    mask = make_mask(is_inside, spacing=spacing)
    fit = nd.fit_mrep(mask)
    assert compute_dice(fit.to_mask(mask), mask.data) > min_dice
    assert len(fit.mrep.figures) == 1
    assert fit.mrep.is_legal
    assert not fit.doubt


def test_fit_is_invariant_to_voxel_size_and_orientation():
    mask = WarpedEllipsoid.from_seed(0).make_mask()
    transform = np.eye(4)
    transform[:3] = np.column_stack([-0.01 * Rotation.random(random_state=0).as_matrix(), [500, -300, 90]])
    fit = nd.fit_mrep(nd.Scan(mask.data, transform @ mask.affine))
    assert fit.dice > 0.98
    assert fit.mrep.volume == pytest.approx(mask.data.sum() * 1e-6, rel=0.02)


def test_each_branch_gets_legal_subfigure_attached_at_its_root(branched_fit):
    mrep = branched_fit.mrep
    assert (len(mrep.figures), mrep.is_legal, branched_fit.doubt) == (4, True, "")
    assert branched_fit.dice > 0.97
    for figure, attachment in zip(mrep.figures[1:], mrep.attachments[1:], strict=True):
        (position,) = coordinates.to_space(mrep, np.array([[attachment.u, attachment.v, attachment.side, 1]]))
        arm_centre = figure.boundary.mean(0)
        assert attachment.parent == 0
        assert np.linalg.norm(position - 14 * arm_centre / np.linalg.norm(arm_centre)) < 5


def test_subfigures_round_trip_and_export_one_watertight_mesh(branched_fit, tmp_path):
    json_path = tmp_path / "a.mrep.json"
    mesh_path = tmp_path / "a.stl"
    for path in (json_path, mesh_path):
        nd.write_mrep(path, branched_fit.mrep)
    np.testing.assert_allclose(nd.read_mrep(json_path).boundary, branched_fit.mrep.boundary, atol=1e-9)
    assert json.loads(json_path.read_text())["subfigures"][0]["attachment"]["parent"] == 0
    mesh = meshio.read(mesh_path)
    faces = mesh.cells_dict["triangle"]
    face_edges = np.sort(faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2))
    edges, face_counts = np.unique(face_edges, axis=0, return_counts=True)
    assert set(face_counts) == {2}
    assert len(mesh.points) - len(edges) + len(faces) == 2
    expected_volume = make_mask(is_inside_ball_with_arms).data.sum()
    assert meshes.compute_volume(mesh.points, faces) == pytest.approx(expected_volume, rel=0.03)


def test_pin_deforms_nearest_subfigure(branched_fit):
    pin = np.array([[24, 0, 6.0]])
    uncertainty = np.ones(len(branched_fit.mrep.boundary))
    mrep = MedialShape(branched_fit.mrep).apply_pins(pin, uncertainty).mrep
    assert mrep.is_legal
    distances = np.linalg.norm(mrep.boundary - pin, axis=1)
    assert distances.min() < 0.5
    assert mrep.figure_indices[distances.argmin()] > 0
    displacements = np.linalg.norm(mrep.main.boundary - branched_fit.mrep.main.boundary, axis=1)
    assert displacements.mean() < 0.3


def test_disconnected_components_get_unattached_figures():
    fit = nd.fit_mrep(make_mask(lambda x, y, z: (abs(x) - 18) ** 2 + y**2 + z**2 < 100))
    assert fit.mrep.attachments == [None, None]
    assert fit.dice > 0.97


def test_torus_is_fitted_accurately_or_gets_warning():
    fit = nd.fit_mrep(make_mask(make_arc_predicate(360)))
    assert fit.mrep.is_legal
    assert fit.doubt or fit.dice > 0.93


def test_thick_slices_give_smooth_surface():
    mrep = nd.fit_mrep(make_mask(lambda x, y, z: x**2 + y**2 + z**2 < 625, spacing=(6, 0.6, 0.6))).mrep
    assert np.abs(np.linalg.norm(mrep.boundary, axis=1) - 25).mean() < 0.3
    normal_errors = np.degrees(np.arccos((mrep.normals * normalize_vectors(mrep.boundary)).sum(1)))
    assert normal_errors.mean() < 4


def test_truncated_mask_is_extrapolated_beyond_scan():
    ball = make_mask(lambda x, y, z: x**2 + y**2 + z**2 < 400)
    mask = ball.crop(np.s_[0:44, 0:70, 0:70])
    fit = nd.fit_mrep(mask)
    assert mask.to_index(fit.mrep.boundary)[:, 0].max() > 50
    assert compute_dice(fit.to_mask(mask)[-1], mask.data[-1]) > 0.96
    assert fit.notes == ("cut off by the edge of the scan",)


def test_isolated_voxels_and_holes_are_removed_and_reported():
    mask = WarpedEllipsoid().make_mask()
    data = mask.data.copy()
    data[1, 1, 1:4] = 1
    data[31:33, 31:33, 31:33] = 0
    fit = nd.fit_mrep(mask.with_data(data))
    assert fit.notes == ("removed 3 stray voxels", "filled 8 voxels of holes")
    assert compute_dice(fit.to_mask(mask), mask.data) > 0.98


def test_landmark_weight_depends_on_tolerance():
    mask = WarpedEllipsoid().make_mask()
    point = np.array([0, 0, 14.5])
    fits = [nd.fit_mrep(mask, landmarks=[nd.Landmark(point, tolerance)]) for tolerance in (0.1, 20)]
    tight_distance, loose_distance = (np.linalg.norm(fit.mrep.boundary - point, axis=1).min() for fit in fits)
    assert tight_distance < 0.3
    assert loose_distance > 2.5


def test_illegal_fit_gets_warning_when_legality_is_disabled():
    fit = nd.fit_mrep(make_mask(make_arc_predicate(360)), legal=False)
    assert not fit.mrep.is_legal
    assert fit.doubt.startswith("illegal")


@pytest.mark.parametrize(
    "slices_by_axis", [{0: (25, 32, 39)}, {2: (12, 22, 32, 42, 52)}, {0: (32,), 1: (32,), 2: (24, 40)}]
)
def test_fits_full_shape_to_sparse_outlines(slices_by_axis):
    mask = WarpedEllipsoid(bend=0.004, taper=0.01).make_mask()
    drawings = [
        drawing
        for axis, slice_indices in slices_by_axis.items()
        for drawing in trace_slices(mask, axis, slice_indices)
    ]
    fit = nd.fit_mrep(drawings, mask)
    assert compute_dice(fit.to_mask(mask), mask.data) > 0.93
    assert fit.dice > 0.96
    assert fit.mrep.is_legal


def test_sparse_painted_slices_are_treated_as_outlines():
    mask = WarpedEllipsoid().make_mask()
    painted = mask.data * (np.arange(65) % 9 == 5)
    assert compute_dice(nd.fit_mrep(mask.with_data(painted)).to_mask(mask), mask.data) > 0.95


@pytest.mark.parametrize(
    ("mask", "message"),
    [(np.zeros((9, 9, 9)), "empty"), (np.ones((9, 9)), "3D mask"), (np.pad([[[1]]], 4), "only 1 voxel")],
)
def test_rejects_invalid_mask(mask, message):
    with pytest.raises(nd.DeformError, match=message):
        nd.fit_mrep(mask)


def test_fit_to_surface_corrects_oblique_spokes():
    mrep = nd.fit_mrep(make_mask(lambda x, y, z: (x / 28) ** 2 + (y / 18) ** 2 + (z / 10) ** 2 < 1)).mrep
    x, y, z = mrep.boundary.T
    sheared_mrep = fit_to_surface(mrep, np.column_stack([x, y, z + x + y]))
    assert sheared_mrep.is_legal
    assert sheared_mrep.main.obliquity < 20
