import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy import stats
from scipy.spatial.transform import Rotation

from napari_deform import DeformError, MRep, Scan
from napari_deform.deformation.segmenter import TrainingShape
from napari_deform.mrep import initialization
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.lattice import get_lattice
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.shape_analysis.permutations import LinearModel
from napari_deform.shape_analysis.population import Population
from napari_deform.shape_analysis.shape_study import ShapeStudy
from napari_deform.shape_analysis.variables import CaseTable, build_contrast

LATTICE = get_lattice(5, 9)
PLACEHOLDER_SCAN = Scan.from_array(np.zeros((2, 2, 2)), 1)


def make_population(lengths, bump_heights, noise_std=0.0, include_size=True):
    """Return a population of ellipsoids in random poses, each with a Gaussian bump on top."""
    rng = np.random.default_rng(0)
    members = []
    for index, (length, bump_height) in enumerate(zip(lengths, bump_heights, strict=True)):
        ellipsoid = initialization.make_ellipsoid(LATTICE, np.zeros(3), np.eye(3), np.array([12, length, 7]))
        bump_profile = np.exp(-np.square(ellipsoid.tips - [0, 0, 7]).sum(1) / 30)
        tips = ellipsoid.tips + np.outer(bump_height * bump_profile, [0, 0, 1])
        hubs = ellipsoid.hubs + (tips - ellipsoid.tips)[: LATTICE.atom_count] / 2
        figure = MedialFigure.from_tips(LATTICE, hubs, tips + rng.normal(0, noise_std, tips.shape))
        pose = from_matvec(Rotation.from_rotvec(rng.normal(0, 0.2, 3)).as_matrix(), rng.normal(0, 30, 3))
        shape = MedialShape(MRep((figure.moved(pose),)))
        members.append(TrainingShape(PLACEHOLDER_SCAN, shape, part_name=str(index)))
    return Population(members, include_size)


def run_permutation_test(values, rows, variable="group", covariates=()):
    """Return the finding for (case, point) `values`, tested against the column `variable` of `rows`."""
    text_rows = [{name: str(cell) for name, cell in row.items()} for row in rows]
    case_names = [str(index) for index in range(len(text_rows))]
    contrast = build_contrast(text_rows, case_names, variable, covariates)
    _, findings = contrast.model.run_permutation_test([contrast.pooling @ values])
    return findings[0]


def test_first_mode_recovers_simulated_variation_regardless_of_pose():
    lengths = np.linspace(17, 24, 9)
    population = make_population(lengths, np.zeros(9))
    assert population.compute_compactness()[0] > 0.98
    assert abs(stats.pearsonr(population.scores[:, 0], lengths)[0]) > 0.995
    assert population.scores[:, 0].std(ddof=1) == pytest.approx(1)
    assert population.compute_generalisation()[0] < 0.1
    assert population.compute_specificity()[0] < 0.5
    volumes = [row["volume_mm3"] for row in ShapeStudy("", population).cases()]
    assert volumes == pytest.approx(4 / 3 * np.pi * 84 * lengths, rel=0.02)


def test_group_comparison_localizes_simulated_bump():
    lengths = np.random.default_rng(1).normal(20, 0.3, 20)
    population = make_population(lengths, np.repeat([0, 1.2], 10), noise_std=0.15)
    table = CaseTable.from_mapping(
        {str(index): {"group": "ab"[index // 10], "patient": index} for index in range(20)}
    )
    finding = ShapeStudy.from_population("", population, table).comparison.findings["displacement"]
    mean_mrep = population.space.mean
    distances_to_bump = np.linalg.norm(mean_mrep.boundary - mean_mrep.main.tips[LATTICE.atoms[2, 4]], axis=1)
    assert finding.p_value < 0.01
    assert (finding.p_values[distances_to_bump < 3] < 0.05).all()
    assert (finding.p_values[distances_to_bump > 12] < 0.05).mean() < 0.03
    assert finding.effects[distances_to_bump.argmin()] == pytest.approx(1.2, abs=0.25)


def test_shapes_have_equal_radius_when_size_is_excluded():
    population = make_population(np.linspace(15, 25, 6), np.zeros(6), include_size=False)
    radii = [population.space.to_unconstrained_mrep(vector).radius for vector in population.vectors]
    assert np.ptp(radii) < 1e-6


def test_outlier_shape_gets_warning():
    population = make_population(np.random.default_rng(0).normal(20, 0.2, 12), [0] * 11 + [5], noise_std=0.15)
    assert [bool(warning) for warning in population.warnings] == [False] * 11 + [True]


def test_extreme_mode_scores_give_legal_shapes_near_unconstrained_ones():
    space = make_population(np.linspace(17, 24, 8), np.tile([-1.5, 2], 4), noise_std=0.15).space
    vectors = space.modes.reconstruct(np.random.default_rng(0).choice([-3, 3], (6, 4)))
    assert not all(space.to_unconstrained_mrep(vector).is_legal for vector in vectors)
    for vector in vectors:
        mrep = space.to_legal_mrep(vector)
        assert mrep.is_legal
        assert np.linalg.norm(mrep.boundary - space.to_points(vector), axis=1).mean() < 0.02 * mrep.radius


def test_single_point_matches_linear_regression():
    rng = np.random.default_rng(0)
    ages = rng.uniform(20, 80, 600)  # so many that the robust variance is near the classical one
    values = 0.004 * ages + rng.normal(size=600)
    finding = run_permutation_test(values[:, None], [{"age": age} for age in ages], "age")
    regression = stats.linregress(ages, values)
    assert finding.effects[0] == pytest.approx(regression.slope)
    assert finding.p_value == pytest.approx(regression.pvalue, abs=0.02)


def test_false_positive_rates_are_nominal_under_null_hypothesis():
    rng = np.random.default_rng(0)
    model = LinearModel(np.repeat([0.0, 1], [7, 9])[:, None], np.ones((16, 1)), np.arange(16))
    results = [model.run_permutation_test([rng.normal(size=(16, 20)).cumsum(1)], seed) for seed in range(300)]
    assert 0.02 < np.mean([overall_p_value < 0.05 for overall_p_value, _ in results]) < 0.08
    assert 0.02 < np.mean([finding.p_values.min() < 0.05 for _, (finding,) in results]) < 0.08


def test_covariate_removes_confounded_group_effect():
    rng = np.random.default_rng(0)
    ages = np.sort(rng.uniform(20, 80, 30))
    rows = [{"group": "ab"[index // 15], "age": age} for index, age in enumerate(ages)]
    values = 0.1 * ages[:, None] + rng.normal(size=(30, 10))
    assert run_permutation_test(values, rows).p_value < 0.01
    assert run_permutation_test(values, rows, covariates=["age"]).p_value > 0.05


def test_repeated_scans_of_patient_are_not_independent_samples():
    values = np.random.default_rng(0).normal(size=(8, 10)).repeat(5, 0)
    rows = [{"group": "ab"[index // 20]} for index in range(40)]
    assert run_permutation_test(values, rows).p_value < 0.01
    rows_with_patients = [row | {"patient": index // 5} for index, row in enumerate(rows)]
    assert run_permutation_test(values, rows_with_patients).p_value > 0.05


def test_paired_scans_are_compared_within_patient():
    rng = np.random.default_rng(0)
    patient_offsets = rng.normal(0, 5, (10, 1)).repeat(2, 0)
    values = patient_offsets + np.tile([0, 1], 10)[:, None] + rng.normal(0, 0.3, (20, 4))
    rows = [{"group": "ab"[index % 2], "patient": index // 2} for index in range(20)]
    finding = run_permutation_test(values, rows)
    assert finding.p_value < 0.01
    assert finding.effects == pytest.approx(np.ones(4), abs=0.4)


def measure_false_positive_rate(rows, sample_values, variable="group"):
    """Return how often 200 seeded samples of `sample_values(rng)` give a significant finding."""
    findings = (
        run_permutation_test(sample_values(np.random.default_rng(seed)), rows, variable)
        for seed in range(200)
    )
    return np.mean([finding.p_value < 0.05 for finding in findings])


def test_small_group_with_large_spread_gives_nominal_false_positive_rate():
    rows = [{"group": "ab"[index >= 30]} for index in range(40)]
    stds = np.repeat([1, 2], [30, 10])[:, None]
    assert 0.015 < measure_false_positive_rate(rows, lambda rng: stds * rng.normal(size=(40, 5))) < 0.09


def test_individual_slopes_without_mean_trend_give_nominal_false_positive_rate():
    rows = [{"patient": patient, "year": year} for patient in range(12) for year in range(6)]

    def sample_values(rng):
        trends = rng.normal(size=(12, 1, 5)) * np.arange(6)[:, None]
        return trends.reshape(72, 5) + rng.normal(size=(72, 5))

    assert 0.015 < measure_false_positive_rate(rows, sample_values, "year") < 0.09


def test_single_point_matches_welch_test():
    rng = np.random.default_rng(1)
    first = rng.normal(0, 1, 40)
    second = rng.normal(1, 2.5, 20)
    rows = [{"group": "ab"[index >= 40]} for index in range(60)]
    finding = run_permutation_test(np.concatenate([first, second])[:, None], rows)
    assert finding.p_value == pytest.approx(stats.ttest_ind(first, second, equal_var=False).pvalue, abs=0.03)


def test_trend_within_patients_is_mean_of_their_slopes():
    rng = np.random.default_rng(0)
    years = rng.uniform(0, 5, (10, 4))
    values = rng.normal(0, 5, (10, 1)) + rng.normal(1, 0.4, (10, 1)) * years + rng.normal(0, 0.2, (10, 4))
    rows = [{"patient": patient, "year": year} for patient in range(10) for year in years[patient]]
    finding = run_permutation_test(values.reshape(40, 1), rows, "year")
    slopes = [stats.linregress(x, y).slope for x, y in zip(years, values, strict=True)]
    assert finding.effects[0] == pytest.approx(np.mean(slopes))
    assert finding.p_value < 0.01


def test_rejects_design_that_mixes_comparisons_within_and_between_patients():
    rows = [{"group": "control", "patient": f"c{index}"} for index in range(6)]
    rows += [{"group": group, "patient": f"p{index}"} for index in range(8) for group in ("before", "after")]
    with pytest.raises(DeformError, match="only 0 of 14 have all of after, before, control"):
        run_permutation_test(np.random.default_rng(0).normal(size=(22, 3)), rows)


def test_patient_without_second_scan_is_named():
    population = make_population(np.random.default_rng(0).normal(20, 1, 9), np.zeros(9), noise_std=0.1)
    table = CaseTable.from_mapping(
        {str(index): {"group": "ab"[index % 2], "patient": index // 2} for index in range(9)}
    )
    study = ShapeStudy.from_population("", population, table)
    assert "Not compared, as their patients lack the other scans: 8." in study.get_notes()
    assert study.get_test_rows()[0]["observations"] == 4


def test_cases_with_missing_patient_are_separate_patients():
    rows = [{"group": "ab"[index % 2], "patient": "NA"} for index in range(12)]
    contrast = build_contrast(rows, list(map(str, range(12))), "group", ())
    assert contrast.patient_count == 12


def test_rejects_typo_in_numeric_column():
    with pytest.raises(DeformError, match="age holds numbers, but also '4O'"):
        run_permutation_test(np.eye(5), [{"age": age} for age in (20, 30, "4O", 50, 60)], "age")
