import numpy as np
import pytest
from scipy.spatial.distance import cdist

import napari_deform as nd
from napari_deform.evaluation import measures
from napari_deform.evaluation.energy_datasets import LEARNED, EnergyConfig
from napari_deform.evaluation.perturbations import Perturbations
from napari_deform.geometry import curves
from napari_deform.snake.energies import BlurredImage, Sectored


@pytest.fixture(scope="module")
def evaluation(bladder_cases):
    """An energy evaluation of six cases from four patients. Cases 0 and 1 are of the same patient."""
    cases = bladder_cases[:6]
    patient_ids = {case.image.name: patient_id for case, patient_id in zip(cases, "aabbcd", strict=True)}
    images = [case.image for case in cases]
    labels = [case.labels for case in cases]
    return nd.evaluate(images, labels, groups=patient_ids, design=nd.Design(200), effort=0.07)


def test_perturbation_magnitudes_match_thesis():
    perturbations = Perturbations.sample(2, 20_000)
    assert perturbations.shifts.std(0) == pytest.approx(0.125, rel=0.03)
    log_scales = np.log(np.linalg.eigvalsh(perturbations.linear))
    assert np.sqrt(np.mean(log_scales**2)) == pytest.approx(np.log(1.1), rel=0.03)
    matrices = Perturbations.sample(2, 20_000, rotation=10).linear
    angles = np.arctan2(matrices[:, 1, 0] - matrices[:, 0, 1], matrices[:, 0, 0] + matrices[:, 1, 1])
    assert np.degrees(angles).std() == pytest.approx(10, rel=0.03)


def test_bump_perturbation_is_local():
    circle = curves.make_ellipse(np.zeros(2), np.array([10, 0]), np.array([0, 10]), 200)
    without_bump, with_bump = (
        Perturbations.sample(2, 50, bump=size).apply(circle, circle / 10, np.zeros(2), 10)
        for size in (0, 0.1)
    )
    displacements = np.linalg.norm(with_bump - without_bump, axis=-1)
    assert np.sqrt(np.mean(displacements.max(1) ** 2)) == pytest.approx(1, rel=0.25)
    assert (displacements > 0.1 * displacements.max(1, keepdims=True)).mean() < 0.35


def test_distances_match_brute_force(evaluation):
    true_contour = curves.resample(evaluation.dataset.true_shapes[0], 3000)
    perturbed_contour = curves.resample(evaluation.make_cloud(0)[7], 3000)
    pairwise_distances = cdist(perturbed_contour, true_contour)
    to_truth = pairwise_distances.min(1)
    from_truth = pairwise_distances.min(0)
    actual = {name: values[7] for name, values in evaluation.compute_distances(0).items()}
    assert actual["chamfer_to_truth"] == pytest.approx(to_truth.mean(), rel=0.03)
    assert actual["chamfer_from_truth"] == pytest.approx(from_truth.mean(), rel=0.03)
    assert actual["hausdorff"] == pytest.approx(max(from_truth.max(), to_truth.max()), rel=0.03)
    grid = nd.Scan.from_bounding_points(np.vstack([true_contour, perturbed_contour]), 0.1)
    difference_mask = curves.fill(true_contour, grid) != curves.fill(perturbed_contour, grid)
    assert actual["area_difference"] == pytest.approx(difference_mask.sum() / 100, rel=0.03)


def test_measures_match_closed_form_values():
    distances = np.arange(1.0, 101)
    assert measures.compute_monotonicity(distances, distances**3) == pytest.approx(0)
    assert measures.compute_monotonicity(distances, -distances) == pytest.approx(1)
    monotonicity = measures.compute_monotonicity(np.arange(4), np.array([0, 3, 1, 4.0]))
    assert monotonicity == pytest.approx(np.sqrt(0.5 / 2.5))
    assert measures.compute_case_measures(distances, distances - 10.5, 100, 0)["false_positive_pct"] == 10
    assert measures.compute_case_measures(distances, distances - 10.5, 100, 0.04)["false_positive_pct"] == 6
    summary = measures.aggregate_measures([{"false_positive_pct": rate} for rate in (0, 1, 3, 8)])
    assert summary["false_positive_pct_deviation"] == 2.5
    expected_upper_bound = 3 + 3.182 * np.std([0, 1, 3, 8], ddof=1) / 2
    assert summary["false_positive_pct_high"] == pytest.approx(expected_upper_bound, rel=1e-3)
    assert summary["cases_with_none_pct"] == 25
    assert summary["cases_under_2_pct"] == 50
    assert summary["cases_under_5_pct"] == 75


def test_energy_is_trained_without_cases_of_evaluated_patient(evaluation, bladder_cases):
    for config in evaluation.energy_configs:
        assert not {0, 1} & set(evaluation.get_training_cases(config, 0))
    trained_energies = [Sectored(4).train(*example) for example in evaluation.dataset.examples[2:]]
    merged_energy = Sectored(4, sum(energy.statistics for energy in trained_energies))
    contours = np.array([evaluation.dataset.true_shapes[0], evaluation.make_cloud(0)[3]])
    image = BlurredImage(bladder_cases[0].image, 4, np.array([[0, 0], [200, 250]]))
    true_energy, perturbed_energy = merged_energy.value(image, contours)
    excess_energy = evaluation.excess_energies[EnergyConfig("sectored", 4), 0][3]
    assert excess_energy == pytest.approx(perturbed_energy - true_energy, rel=1e-3)


def test_learned_energy_has_fewer_false_positives_than_edge_energy_near_bone(evaluation):
    rows = dict(zip(evaluation.energy_configs, evaluation.summary(), strict=True))
    assert len(rows) == 13
    assert rows[EnergyConfig("edge", 2)]["false_positive_pct"] > 30
    assert rows[LEARNED]["false_positive_pct"] < 1
    assert rows[LEARNED]["correlation"] > 0.9
    assert evaluation.best() == LEARNED


@pytest.mark.parametrize(("false_positive_pct", "expected_index"), [(1.4, 1), (1.6, 0)])
def test_correlation_decides_best_energy_only_within_half_percent(
    false_positive_pct, expected_index, evaluation, monkeypatch
):
    first_config, second_config = evaluation.energy_configs[:2]
    rows = {first_config: (1, 0.5), second_config: (false_positive_pct, 0.8)}

    def get_measures(config, case_index):
        rate, correlation = rows.get(config, (30, 0.99))
        return {"false_positive_pct": rate, "correlation": correlation}

    monkeypatch.setattr(evaluation, "compute_measures", get_measures)
    assert evaluation.best() == evaluation.energy_configs[expected_index]


def test_evaluates_mrep_energies(pelvic_volumes):
    evaluation = nd.evaluate(
        *zip(*pelvic_volumes[:3], strict=True),
        structures={"bladder": [1]},
        design=nd.Design(40),
        effort=0.05,
    )
    learned_row, quantile_row = evaluation.summary()
    assert learned_row["correlation"] > 0.8
    assert quantile_row["correlation"] > 0.5
    assert max(learned_row["false_positive_pct"], quantile_row["false_positive_pct"]) < 5


def test_rejects_too_few_cases_and_blank_images(bladder_cases):
    with pytest.raises(nd.DeformError, match="at least 3 cases"):
        nd.evaluate([case.image for case in bladder_cases[:2]], [case.labels for case in bladder_cases[:2]])
    blank_images = [np.zeros((160, 192))] * 3
    labels = [case.labels.data for case in bladder_cases[:3]]
    with pytest.raises(nd.DeformError, match="blank"):
        nd.evaluate(blank_images, labels, design=nd.Design(20), effort=0.01)
