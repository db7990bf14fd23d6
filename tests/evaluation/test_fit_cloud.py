from dataclasses import replace

import numpy as np
import pytest
import shapely

import napari_deform as nd
from napari_deform.core.progress import NO_PROGRESS
from napari_deform.data.case import CaseState, EditableShape
from napari_deform.editing import trust
from napari_deform.editing.commands.alternatives import AdoptAlternative
from napari_deform.editing.commands.fitting import ApplyResults
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.structure_table import StructureTable
from napari_deform.evaluation.fit_cloud import make_fit_cloud
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice
from napari_deform.model.bands import compute_band_widths
from napari_deform.mrep import learned
from napari_deform.networks.boundary.likelihood import BoundaryModel
from napari_deform.snake.classic import ClassicSnake
from napari_deform.snake.shape import Contours

DISC = nd.Structure("disc")


def make_disc_fit(centre=(50, 50)):
    contour = curves.make_ellipse(np.array(centre, float), *(30 * np.eye(2)))
    return nd.Fit.from_drawn_shape(DISC, Contours.from_contour(contour, unit="px"))


def make_document(scan, fits):
    document = CaseDocument(scan, StructureTable())
    structure_id = document.structures.register(fits[0].structure)
    shapes = tuple(EditableShape(index, structure_id, fit) for index, fit in enumerate(fits))
    document.execute(ApplyResults(CaseState(shapes, searched_ids=(structure_id,))))
    return document


def test_sharp_edge_is_clear_minimum_and_missing_edge_is_located():
    rows, columns = np.indices((100, 100))
    image = 100.0 * (np.hypot(rows - 50, columns - 50) < 30)
    snake = ClassicSnake(structure=DISC)
    assert make_fit_cloud(snake, nd.Scan.from_array(image), make_disc_fit()).find_alternative() is None

    image[30:71, 50:] = 100
    scan = nd.Scan.from_array(image)
    cloud = make_fit_cloud(snake, scan, make_disc_fit())
    assert trust.describe_cloud(cloud, scan, (None, None)).endswith("right of the outline.")


def test_adopting_best_shape_improves_displaced_snake(bladder_model, bladder_cases):
    case = bladder_cases[6]
    fit = bladder_model.segment(case.image).fit
    bump = np.exp(-np.square((fit.shape.points - fit.shape.points[0]) / (0.6 * fit.shape.radius)).sum(1))
    displaced = fit.with_shape(fit.shape.shift_boundary(-0.25 * fit.shape.radius * bump))
    document = make_document(case.image, [displaced])
    before = compute_dice(document.to_segmentation().mask, case.labels.data)
    (shape,) = document.get_shapes()
    cloud = make_fit_cloud(bladder_model.segmenters[0], case.image, shape.fit)
    assert cloud.find_alternative() is not None
    command = AdoptAlternative(shape, cloud.interpolate_offsets(cloud.excess_energies.argmin()))
    document.execute(command)
    assert compute_dice(document.to_segmentation().mask, case.labels.data) > before + 0.005
    assert list(map(str, document.get_constraints())) == ["redrawn outline"]
    with pytest.raises(nd.DeformError, match="has changed"):
        document.execute(command)


@pytest.mark.parametrize(("low_confidence", "uses_boundary_network"), [(0, True), (2, False)])
def test_mrep_with_low_confidence_and_its_cloud_ignore_boundary_network(
    pelvis_model, pelvic_volumes, monkeypatch, low_confidence, uses_boundary_network
):
    image, labels = pelvic_volumes[3]
    model = pelvis_model["prostate"]
    click = np.argwhere(labels.data == 2).mean(0).round()
    monkeypatch.setattr(learned, "LOW_CONFIDENCE", low_confidence)
    fit = model.segment(image, click).fit
    energies = make_fit_cloud(model.segmenters[0], image, fit).excess_energies

    predict = BoundaryModel.predict_probabilities
    monkeypatch.setattr(BoundaryModel, "predict_probabilities", lambda *args: np.roll(predict(*args), 5, -1))
    shifted_points = model.segment(image, click).fit.shape.points
    shifted_energies = make_fit_cloud(model.segmenters[0], image, fit).excess_energies
    assert np.allclose(shifted_points, fit.shape.points, atol=0.02) != uses_boundary_network
    assert np.allclose(shifted_energies, energies, atol=0.01) != uses_boundary_network


def test_line_cloud_does_not_depend_on_its_direction(line_model, bladder_cases):
    image = bladder_cases[6].image
    fit = line_model.segment(image).fit
    for vertices in (fit.shape.vertices, fit.shape.vertices[::-1]):
        directed = replace(fit, shape=replace(fit.shape, vertices=vertices))
        cloud = make_fit_cloud(line_model.segmenters[0], image, directed)
        index = cloud.distances.argmax()
        moved = directed.shape.shift_boundary(cloud.interpolate_offsets(index))
        assert (
            np.linalg.norm(moved.points - cloud.get_peak(index), axis=1).min() < 0.2 * cloud.distances[index]
        )


def test_band_widens_as_expected_dice_falls_and_is_zero_if_drawn():
    scan = nd.Scan.from_array(np.zeros((100, 100)))
    drawn = make_disc_fit()
    assert not compute_band_widths(drawn, scan).any()
    fit = replace(drawn, uncertainty=np.full(len(drawn.uncertainty), 2.0))
    # A uniform error of 2 pixels on a radius of 30 gives this Dice.
    widths = [
        compute_band_widths(replace(fit, expected_dice=dice), scan)[0] for dice in (1 - 2 / 30, None, 0.8)
    ]
    assert widths[0] == pytest.approx(widths[1], rel=0.01)
    assert widths[2] > 1.5 * widths[0]


def test_least_certain_part_is_found_among_shapes():
    fits = [make_disc_fit((50, column)) for column in (50, 150)]
    uncertainties = np.ones((2, len(fits[0].uncertainty)))
    uncertainties[1, 7] = 3
    fits = [replace(fit, uncertainty=values) for fit, values in zip(fits, uncertainties, strict=True)]
    document = make_document(nd.Scan.from_array(np.zeros((100, 200))), fits)
    np.testing.assert_allclose(
        trust.list_uncertain_parts(document, None)[0].position, fits[1].shape.points[7]
    )


@pytest.mark.parametrize("quarter_turns", [1, 2])
def test_cloud_on_rotated_image_matches_upright_one(neck_model, neck_cases, quarter_turns):
    upright = neck_cases[6][0]
    clouds = []
    for scan in (upright, nd.Scan.from_array(np.rot90(upright.data, quarter_turns), upright.spacing)):
        result = neck_model.segment(scan)
        fit = max(result.fits, key=lambda fit: fit.area)
        document = make_document(scan, [fit])
        clouds.append(trust.make_shape_cloud(neck_model, document, document.get_shapes()[0], NO_PROGRESS))
    assert result.orientation
    expected, cloud = clouds
    np.testing.assert_allclose(cloud.excess_energies, expected.excess_energies, atol=0.05)
    assert shapely.hausdorff_distance(*map(shapely.Polygon, (cloud.boundary.points, fit.contour))) < 1
    np.testing.assert_allclose(
        shapely.area(shapely.polygons(cloud.shapes)),
        shapely.area(shapely.polygons(expected.shapes)),
        rtol=1e-3,
    )


def test_cloud_stays_in_image_and_representatives_include_best_and_farthest():
    scan = nd.Scan.from_array(np.random.default_rng(0).random((100, 100)))
    cloud = make_fit_cloud(ClassicSnake(structure=DISC), scan, make_disc_fit((30, 50)))
    assert cloud.shapes[..., 0].min() > -2  # unclipped, they reach -10
    indices = cloud.representatives
    assert 10 < len(indices) < 20
    assert {cloud.find_best(), cloud.find_alternative()} <= set(indices)
    assert cloud.distances[cloud.find_best()] > cloud.tolerance
