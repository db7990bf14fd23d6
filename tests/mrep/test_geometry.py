import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from napari_deform.geometry import meshes
from napari_deform.geometry.curves import normalize_vectors
from napari_deform.mrep import coordinates, initialization, legality, manifold, objective
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.lattice import get_lattice
from napari_deform.mrep.least_squares import build_normal_equations
from napari_deform.synthetic.volumes import get_voxel_positions, make_centred_grid

LATTICE = get_lattice(5, 9)
SEMI_AXES = np.array([12, 20, 7.0])
ELLIPSOID = initialization.make_ellipsoid(LATTICE, np.zeros(3), np.eye(3), SEMI_AXES)
SEEDS = st.integers(0, 10_000)


def make_noisy_ellipsoid(seed, noise_std=0.04):
    """Return `ELLIPSOID` with Gaussian noise added to its hubs and tips."""
    rng = np.random.default_rng(seed)
    hubs = ELLIPSOID.hubs + rng.normal(0, noise_std, ELLIPSOID.hubs.shape)
    tips = ELLIPSOID.tips + rng.normal(0, noise_std, ELLIPSOID.tips.shape)
    return MedialFigure.from_tips(LATTICE, hubs, tips)


def make_cylindrical_slab(curvature, half_thickness=4.0):
    """Return a slab wrapped round a cylinder, whose inner spokes meet when λ = r × curvature is 1."""

    def wrap_on_cylinder(points):
        radii = 1 / curvature - points[:, 2]
        angles = points[:, 1] * curvature
        return np.column_stack([points[:, 0], radii * np.sin(angles), -radii * np.cos(angles)])

    flat_hubs = np.array([(4.0 * (u - 2), 1.0 * (v - 4), 0) for u in range(5) for v in range(9)])
    rim_hubs = flat_hubs[LATTICE.rim]
    outward_directions = normalize_vectors(rim_hubs * (np.abs(rim_hubs) == flat_hubs.max(0)) / [8, 4, 1])
    crest_spokes = outward_directions * [3, 1, 0]
    top_spoke = [0, 0, half_thickness]
    flat_tips = np.vstack([flat_hubs + top_spoke, flat_hubs - top_spoke, rim_hubs + crest_spokes])
    return MedialFigure.from_tips(LATTICE, wrap_on_cylinder(flat_hubs), wrap_on_cylinder(flat_tips))


def test_boundary_is_closed_surface_through_spoke_tips():
    figure = ELLIPSOID
    face_edges = np.sort(figure.faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2))
    edges, face_counts = np.unique(face_edges, axis=0, return_counts=True)
    assert (face_counts == 2).all()
    assert len(figure.boundary) - len(edges) + len(figure.faces) == 2
    np.testing.assert_allclose(figure.boundary[: LATTICE.spoke_count], figure.tips, atol=1e-9)
    np.testing.assert_allclose(
        figure.sheet[: LATTICE.spoke_count], figure.hubs[LATTICE.spoke_atoms], atol=1e-9
    )
    assert np.linalg.norm(figure.boundary / SEMI_AXES, axis=1) == pytest.approx(1, abs=0.02)
    assert figure.volume == pytest.approx(4 / 3 * np.pi * SEMI_AXES.prod(), rel=0.015)
    assert meshes.compute_volume(figure.sheet, figure.faces) == pytest.approx(0, abs=1e-6)


def test_mesh_mask_contains_voxels_whose_centres_are_inside():
    grid = make_centred_grid(np.full(3, 50), (2, 0.7, 1))
    relative_radii = np.linalg.norm(get_voxel_positions(grid) / SEMI_AXES, axis=-1)
    mask = meshes.as_mask(ELLIPSOID.boundary, ELLIPSOID.faces, grid)
    assert mask[relative_radii < 0.97].all()
    assert not mask[relative_radii > 1.03].any()


@given(st.floats(1, 30), st.floats(1, 8))
def test_initial_ellipsoid_is_legal_for_any_aspect_ratio(flatness, elongation):
    semi_axes = np.array([flatness, flatness * elongation, 1])
    lattice = initialization.choose_lattice(semi_axes)
    assert initialization.make_ellipsoid(lattice, np.zeros(3), np.eye(3), semi_axes).is_legal


@pytest.mark.parametrize("curvature", [0.05, 0.15])
def test_lambda_of_cylindrical_shell_at_and_between_atoms(curvature):
    figure = make_cylindrical_slab(curvature)
    for side in (1, -1):
        sheet_coordinates = np.array([[2, 4, side], [1.6, 3.37, side]])
        operators = coordinates.evaluate_radial_shape_operator(figure, sheet_coordinates)
        for eigenvalues in np.linalg.eigvals(operators).real:
            assert sorted(eigenvalues) == pytest.approx(sorted([0, side * 4 * curvature]), abs=0.015)


def test_lambda_of_spherical_shell():
    # The values are those at the pole of a sphere of radius 10.
    tangents = np.array([[10.0, 0, 0], [3, 8, 0]])
    spoke = np.array([0, 0, -4.0])
    operator = legality.compute_radial_shape_operator(tangents, -0.4 * tangents, spoke)
    np.testing.assert_allclose(operator, 0.4 * np.eye(2), atol=1e-12)


@pytest.mark.parametrize("expected_lambda", [0.8, 0.95, 1.05, 1.3])
def test_lambda_exceeds_one_exactly_when_spokes_cross(expected_lambda):
    figure = make_cylindrical_slab(expected_lambda / 4)
    middle_atom = LATTICE.atoms[2, 4]
    assert figure.legality[middle_atom] == pytest.approx(expected_lambda, abs=0.02)
    is_crossed = figure.tips[middle_atom + 1, 1] < figure.tips[middle_atom - 1, 1]
    assert is_crossed == (figure.legality[middle_atom] > 1)
    assert not (is_crossed and figure.is_legal)


def test_lambda_from_flow_matches_radial_shape_operator():
    """The radial shape operator is equation 7 of Han et al. (2007)."""
    figure = make_noisy_ellipsoid(0)
    is_on_sheet = ~LATTICE.is_crest_face
    face_centres = LATTICE.vertex_coordinates[LATTICE.faces[is_on_sheet]].mean(1)
    eigenvalues = np.linalg.eigvals(coordinates.evaluate_radial_shape_operator(figure, face_centres))
    expected = np.where(np.abs(eigenvalues.imag).max(1) > 0, 0, eigenvalues.real.max(1))
    actual = legality.compute_largest_lambda(figure.flow_coefficients, LATTICE.is_crest_face)[is_on_sheet]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_two_lambdas_above_one_do_not_cancel():
    flow_coefficients = np.array([[1, 1 - (1.5 + 2) / 2, (1 - 1.5) * (1 - 2)]])
    assert legality.compute_largest_lambda(flow_coefficients, np.array([False])) == pytest.approx(2)


def test_finds_intersections_between_non_adjacent_faces():
    faces = np.vstack([ELLIPSOID.faces, ELLIPSOID.faces + len(ELLIPSOID.boundary)])
    for shift, is_intersecting in ((20.1, True), (25, False)):
        vertices = np.vstack([ELLIPSOID.boundary, ELLIPSOID.boundary + np.array([shift, 0.3, 0.2])])
        assert meshes.find_intersecting_faces(vertices, faces).any() == is_intersecting


@given(SEEDS)
def test_exp_map_inverts_log_map_and_distance_is_symmetric_and_rigid_invariant(seed):
    first = make_noisy_ellipsoid(seed, 1)
    second = make_noisy_ellipsoid(seed + 1, 1)
    tangent = manifold.apply_log_map(first, second)
    np.testing.assert_allclose(manifold.apply_exp_map(first, tangent).tips, second.tips, atol=1e-8)
    distance = manifold.distance(first, second)
    assert distance == pytest.approx(manifold.distance(second, first))
    transform = np.eye(4)
    transform[:3] = np.column_stack([Rotation.random(random_state=seed).as_matrix(), [1, 2, 3]])
    assert manifold.distance(first.moved(transform), second.moved(transform)) == pytest.approx(distance)


def test_frechet_mean_of_two_figures_is_geodesic_midpoint():
    first = make_noisy_ellipsoid(1, 1)
    second = make_noisy_ellipsoid(2, 1)
    mean = manifold.compute_frechet_mean([first, second])
    np.testing.assert_allclose(mean.radii, np.sqrt(first.radii * second.radii))
    expected_directions = normalize_vectors(first.directions + second.directions)
    np.testing.assert_allclose(mean.directions, expected_directions, atol=1e-8)


def test_mirrored_figure_is_legal():
    figure = make_noisy_ellipsoid(3)
    mirrored = figure.moved(np.diag([-1.0, 1, 1, 1]))
    assert mirrored.is_legal
    assert KDTree(mirrored.boundary).query(figure.boundary * [-1, 1, 1])[0].max() < 1e-9


def test_object_coordinates_round_trip_through_space():
    figure = make_noisy_ellipsoid(4)
    rng = np.random.default_rng(0)
    sheet_coordinates = np.column_stack([rng.uniform(0, [4, 8], (60, 2)), rng.choice([-1, 1], 60)])
    crest_coordinates = np.column_stack([np.zeros(20), rng.uniform([0, -1], [8, 1], (20, 2))])
    spoke_fractions = rng.uniform(0.05, 1.1, 80)
    object_coordinates = np.column_stack([np.vstack([sheet_coordinates, crest_coordinates]), spoke_fractions])
    points = coordinates.to_space(figure, object_coordinates)
    np.testing.assert_allclose(coordinates.to_object(figure, points), object_coordinates, atol=1e-5)
    bottom_tip = coordinates.to_space(figure, np.array([[1, 2, -1, 1.0]]))[0]
    assert bottom_tip == pytest.approx(figure.tips[LATTICE.atom_count + 11])


@pytest.mark.parametrize(
    "compute_residuals",
    [
        lambda figure: objective.compute_obliquity_residuals(figure, 1),
        lambda figure: objective.compute_atom_residuals(figure, 10)[1],
        lambda figure: objective.compute_atom_residuals(figure, 10)[2],
        lambda figure: objective.LegalityPenalty(
            ELLIPSOID.moved(np.diag([1.4, 1.4, 1.4, 1]))
        ).compute_residuals(figure, True),
    ],
)
def test_objective_gradients_match_finite_differences(compute_residuals):
    figure = make_noisy_ellipsoid(5)
    assert figure.is_legal
    tangent = 1e-6 * np.random.default_rng(0).normal(size=manifold.apply_log_map(figure, figure).shape)
    forward = manifold.apply_exp_map(figure, tangent)
    backward = manifold.apply_exp_map(figure, -tangent)
    step = forward.control_points - backward.control_points
    residual_change = compute_residuals(forward).values - compute_residuals(backward).values
    hessian_blocks, gradient = build_normal_equations(LATTICE, [compute_residuals(figure)])
    expected_slope = compute_residuals(figure).values @ residual_change
    assert (gradient * step).sum() == pytest.approx(expected_slope, rel=0.02)
    expected_curvature = residual_change @ residual_change
    assert np.einsum("ia,ijab,jb", step, hessian_blocks, step) == pytest.approx(expected_curvature, rel=0.02)
