"""Shape studies: legality of sampled shapes, false positive rates, and thinning against bending.

python benchmarks/shapes.py DATA
"""

import sys
from pathlib import Path

import numpy as np
from common import run_timed

import napari_deform as nd
from napari_deform.shape_analysis.permutations import SIGNIFICANCE_LEVEL
from napari_deform.shape_analysis.variables import CaseTable
from napari_deform.synthetic.volumes import get_voxel_positions, make_centred_grid

SPLIT_COUNT = 200
GRID = make_centred_grid(np.full(3, 60), (1, 1, 1))


def describe_legality(space, sample_count=50):
    """Describe `sample_count` shapes, uniform within ±2 SD on each of the first eight modes of `space`."""
    mode_count = min(8, len(space.modes.directions))
    vectors = space.modes.reconstruct(np.random.default_rng(0).uniform(-2, 2, (sample_count, mode_count)))
    pairs = [(space.to_unconstrained_mrep(vector), space.to_legal_mrep(vector)) for vector in vectors]
    relative_distances = [
        np.linalg.norm(unconstrained.boundary - constrained.boundary, axis=1).mean() / constrained.radius
        for unconstrained, constrained in pairs
    ]
    unconstrained_rate, constrained_rate = np.mean([[mrep.is_legal for mrep in pair] for pair in pairs], 0)
    return (
        f"{unconstrained_rate:.0%} legal unconstrained, {constrained_rate:.0%} as given, "
        f"{np.mean(relative_distances):.2%} of a radius apart (worst {max(relative_distances):.1%})"
    )


def describe_false_positive_rates(study):
    """Describe how often random splits of the cases of `study` into two groups differ significantly."""
    case_names = [member.name for member in study.population.members]
    is_significant_overall = []
    is_significant_at_any_point = []
    for seed in range(SPLIT_COUNT):
        groups = np.random.default_rng(seed).permutation(len(case_names)) % 2
        table = CaseTable.from_mapping(dict(zip(case_names, groups, strict=True)))
        comparison = nd.ShapeStudy.from_population("", study.population, table, seed=seed).comparison
        is_significant_overall.append(comparison.p_value < SIGNIFICANCE_LEVEL)
        min_p_value = comparison.findings["displacement"].p_values.min()
        is_significant_at_any_point.append(min_p_value < SIGNIFICANCE_LEVEL)
    return (
        f"overall p < 0.05 in {np.mean(is_significant_overall):.1%} of {SPLIT_COUNT} splits, "
        f"any corrected point in {np.mean(is_significant_at_any_point):.1%}"
    )


def make_slab_mask(seed, thinning=0.0, curvature=1e-6):
    """Return a flat ellipsoid, `thinning` mm thinner per side. `curvature` does not change its thickness."""
    length, width, height = np.random.default_rng(seed).normal([23, 13, 7.5], 0.4)
    x, y, z = np.moveaxis(get_voxel_positions(GRID), -1, 0)
    unbent_y = np.arctan2(y, 1 / curvature - z) / curvature
    unbent_z = 1 / curvature - np.hypot(y, 1 / curvature - z)
    return GRID.with_data(
        (unbent_y / length) ** 2 + (x / width) ** 2 + (unbent_z / (height - thinning)) ** 2 < 1
    )


def describe_simulated_difference(**slab_options):
    """Describe the findings when one of two groups of 15 slabs is made with `slab_options`."""
    masks = {str(index): make_slab_mask(index, **(slab_options if index % 2 else {})) for index in range(30)}
    findings = nd.shape_study(masks, {name: int(name) % 2 for name in masks}).comparison.findings
    return ", ".join(
        f"{measure} differs on {np.mean(finding.p_values < SIGNIFICANCE_LEVEL):.0%}"
        for measure, finding in findings.items()
    )


if __name__ == "__main__":
    for name in ("hippocampus", "kidney-masks", "atrium-masks"):
        study, seconds = run_timed(nd.shape_study, Path(sys.argv[1]) / name / "test" / "labels")
        members = study.population.members
        space = study.population.space
        mean_dice = np.mean([member.dice for member in members])
        print(f"{name}: {len(members)} masks in {seconds:.0f} s, Dice {mean_dice:.3f}", end=", ")
        print(f"{len(space.mean.figures)} figures; {describe_legality(space)}")
        if name == "hippocampus":
            print(f"{name}: {describe_false_positive_rates(study)}")
    print(f"Thinned by 2 mm: {describe_simulated_difference(thinning=1)}")
    print(f"Bent to a radius of 60 mm: {describe_simulated_difference(curvature=1 / 60)}")
