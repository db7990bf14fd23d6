import csv

import meshio
import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation
from skimage.io import imsave

import napari_deform as nd
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice
from napari_deform.io.formats.shapes_csv import write_drawings
from napari_deform.synthetic.volumes import get_voxel_positions, make_centred_grid

GRID = make_centred_grid(np.full(3, 56), (1.5, 1.5, 1.5))
X, Y, Z = np.moveaxis(get_voxel_positions(GRID), -1, 0)


def read_rows(path):
    """Return the rows of a CSV file as dictionaries."""
    return list(csv.DictReader(path.read_text().splitlines()))


def make_slab_mask(seed, thinning=0.0, bend=0.0, x=X):
    """Return a tapered, sheared slab. It is chiral, and `x=-X` gives its mirror image."""
    length, width, height = np.random.default_rng(seed).normal([23, 13, 7.5], 0.25)
    if bend:
        y = np.arctan2(Y, 1 / bend - Z) / bend
        z = 1 / bend - np.hypot(Y, 1 / bend - Z)
    else:
        y = Y
        z = Z
    relative_x = (x - 0.4 * y - 0.012 * y**2) / (width * np.exp(y / 60))
    return GRID.with_data((y / length) ** 2 + relative_x**2 + (z / (height - thinning)) ** 2 < 1)


def make_branched_mask(seed):
    """Return a ball with three arms, each of which ends in a hook."""
    mask = X**2 + (Y / 1.2) ** 2 + (Z * 1.15) ** 2 < 121
    arm_lengths = np.random.default_rng(seed).uniform(19, 22, 3)
    arm_frames = (X, Y, Z), (Y, Z, X), (Z, X, Y)
    for length, (axial, u, v) in zip(arm_lengths, arm_frames, strict=True):
        mask |= (u**2 + v**2 < 14) & (axial > 0) & (axial < length)
        mask |= ((axial - length) ** 2 + v**2 < 14) & (u > -14) & (u < 3)
    return GRID.with_data(mask)


def test_shapes_command_detects_thinning_and_writes_all_outputs(run_cli, tmp_path):
    csv_lines = ["Case;Group;Age"]
    for index in range(12):
        mask = make_slab_mask(index, thinning=1.5 * (index % 2))
        nd.write_scan(tmp_path / "masks" / f"P{index}.nii.gz", mask.with_data(mask.data.astype("u1")))
        group = ["control", "<b>ill"][index % 2]
        csv_lines.append(f"p{index}.nii.gz;{group};{40 + index % 5},5")
    (tmp_path / "groups.csv").write_text("\n".join(csv_lines))
    output_directory = tmp_path / "out"
    options = "--groups", tmp_path / "groups.csv", "--covariate", "age", "--workers", 1
    exit_code, output = run_cli("shapes", tmp_path / "masks", *options, "-o", output_directory)
    assert exit_code == 0, output

    rows_by_measure = {row["measure"]: row for row in read_rows(output_directory / "groups.csv")}
    assert list(rows_by_measure) == ["overall", "displacement", "thickness", "bending", "size"]
    assert float(rows_by_measure["overall"]["p"]) < 0.01
    assert float(rows_by_measure["thickness"]["differs_pct"]) > 30
    assert float(rows_by_measure["bending"]["differs_pct"]) < 3
    point_data = meshio.read(output_directory / "difference.ply").point_data
    # The difference is positive because "<b>ill" sorts before "control".
    assert point_data["thickness"].max() == pytest.approx(3, abs=0.8)
    assert len(list((output_directory / "modes").glob("*.ply"))) == 7
    assert {row["group"] for row in read_rows(output_directory / "shapes.csv")} == {"control", "<b>ill"}
    html = (output_directory / "shapes.html").read_text()
    assert "&lt;b&gt;ill" in html
    assert "<b>" not in html
    assert "Davidson" in html


def test_bending_is_not_reported_as_thickness_change():
    masks = {str(index): make_slab_mask(index, bend=0.016 * (index % 2)) for index in range(12)}
    groups = {name: "ab"[int(name) % 2] for name in masks}
    findings = nd.shape_study(masks, groups).comparison.findings
    assert np.mean(findings["bending"].p_values < 0.05) > 0.3
    assert np.mean(findings["thickness"].p_values < 0.05) < 0.03


def test_shape_study_aligns_mirrored_and_rotated_shapes():
    bilateral_masks = {str(index): make_slab_mask(index, x=X if index < 3 else -X) for index in range(5)}
    bilateral_population = nd.shape_study(bilateral_masks).population
    assert [member.mirrored for member in bilateral_population.members] == [False] * 3 + [True] * 2
    rotations = Rotation.random(5, random_state=0).as_matrix()
    rotated_masks = {
        str(index): nd.Scan(
            make_slab_mask(index, bend=0.016).data, from_matvec(rotations[index]) @ GRID.affine
        )
        for index in range(5)
    }
    for population in (bilateral_population, nd.shape_study(rotated_masks).population):
        assert population.distances.max() < 0.4


def test_branched_mrep_model_trains_saves_and_segments(tmp_path):
    masks = [make_branched_mask(seed) for seed in range(4)]
    images = [mask.with_data(np.random.default_rng(0).normal(100.0 * mask.data, 10)) for mask in masks]
    nd.train(images[:3], masks[:3], kind="mrep", effort=0.05).save(tmp_path / "a.deform")
    result = nd.load(tmp_path / "a.deform").segment(images[3])
    assert len(result.fit.mrep.figures) > 3
    assert result.fit.mrep.is_legal
    assert compute_dice(result.mask, masks[3].data) > 0.92


def test_subfigures_correspond_across_cases():
    members = nd.shape_study({str(seed): make_branched_mask(seed) for seed in range(4)}).population.members
    arm_axes = [
        [figure.boundary.mean(0).argmax() for figure in member.shape.mrep.figures[1:]] for member in members
    ]
    assert set(arm_axes[0]) == {0, 1, 2}
    assert arm_axes == [arm_axes[0]] * 4
    assert min(member.dice for member in members) > 0.92


@pytest.mark.parametrize("as_outlines", [False, True])
def test_shapes_command_regresses_2d_shapes_on_numeric_variable(run_cli, tmp_path, as_outlines):
    label_directory = tmp_path / "labels"
    label_directory.mkdir()
    csv_lines = ["case,age"]
    for index, age in enumerate(range(20, 80, 6)):
        height = 20 + np.random.default_rng(index).normal(0, 0.5)
        width = 15 + 0.2 * age
        outline = curves.make_ellipse(np.array([50, 50]), np.array([height, 0]), np.array([0, width]))
        if as_outlines:
            write_drawings(label_directory / f"{index}.csv", [nd.Drawing(outline)])
        else:
            mask = curves.fill(outline, nd.Scan.from_array(np.zeros((100, 100))))
            imsave(label_directory / f"{index}.png", 255 * mask.astype("u1"))
        csv_lines.append(f"{index},{age}")
    (label_directory / "ages.csv").write_text("\n".join(csv_lines))
    exit_code, output = run_cli(
        "shapes", label_directory, "--groups", label_directory / "ages.csv", "-o", tmp_path / "out"
    )
    assert exit_code == 0, output
    assert float(read_rows(tmp_path / "out" / "groups.csv")[0]["p"]) < 0.01
    slopes = [float(row["displacement"]) for row in read_rows(tmp_path / "out" / "difference.csv")]
    assert max(slopes) == pytest.approx(0.2, abs=0.03)


def test_rejects_group_table_that_matches_no_case():
    masks = {str(index): make_slab_mask(index) for index in range(3)}
    with pytest.raises(nd.DeformError, match="gives no case of the labels a value for group"):
        nd.shape_study(masks, {"someone": "a"})
