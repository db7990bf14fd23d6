import csv

import meshio
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import napari_deform as nd
from napari_deform.geometry.masks import compute_dice
from napari_deform.io.formats.meshes import read_mesh
from napari_deform.synthetic.volumes import WarpedEllipsoid, make_pelvic_ct


@pytest.fixture(scope="module")
def ellipsoid_mrep():
    return nd.fit_mrep(WarpedEllipsoid.from_seed(0).make_mask()).mrep


def test_fit_writes_all_outputs_and_isolates_failed_cases(run_cli, tmp_path):
    labels = make_pelvic_ct(0)[1]
    nd.write_scan(tmp_path / "in" / "a.nii.gz", labels)
    nd.write_scan(tmp_path / "in" / "empty.nii.gz", labels.with_data(0 * labels.data))
    nd.write_scan(tmp_path / "in" / "flat.png", labels.extract_plane((12, None, None)))
    exit_code, _ = run_cli("fit", tmp_path / "in", "-o", tmp_path)
    rows = list(csv.DictReader((tmp_path / "report.csv").read_text().splitlines()))
    assert exit_code == 1
    assert [(row["case"], row["status"]) for row in rows] == [
        ("a", "ok"),
        ("a", "ok"),
        ("empty", "failed"),
        ("flat", "failed"),
    ]
    mask = nd.read_scan(tmp_path / "masks" / "a.nii.gz").data
    for label_value in (1, 2):
        assert compute_dice(mask == label_value, labels.data == label_value) > 0.97
        mesh = meshio.read(tmp_path / "surfaces" / f"a.{label_value}.ply")
        mrep = nd.read_mrep(tmp_path / "models" / f"a.{label_value}.mrep.json")
        np.testing.assert_allclose(mesh.points, mrep.boundary)
        assert mesh.point_data["legality"].max() < 1


def test_fit_reads_landmarks_from_points_csv(run_cli, tmp_path):
    nd.write_scan(tmp_path / "a.nii", WarpedEllipsoid().make_mask())
    (tmp_path / "a.csv").write_text("index,axis-0,axis-1,axis-2,tolerance\n0,18,32,32,0.1\n")
    exit_code, _ = run_cli(
        "fit", tmp_path / "a.nii", "--landmarks", tmp_path / "a.csv", "-o", tmp_path / "out"
    )
    assert exit_code == 0
    mrep = nd.read_mrep(tmp_path / "out" / "models" / "a.mrep.json")
    assert mrep.boundary[:, 2].max() == pytest.approx(14, abs=0.3)


@pytest.mark.parametrize("suffix", [".ply", ".stl", ".vtk"])
def test_mesh_header_declares_ras_space(ellipsoid_mrep, suffix, tmp_path):
    path = tmp_path / f"a{suffix}"
    nd.write_mrep(path, ellipsoid_mrep)
    assert b"SPACE=RAS" in path.read_bytes()[:80]
    vertices, faces = read_mesh(path)
    np.testing.assert_allclose(vertices[faces], ellipsoid_mrep.boundary[ellipsoid_mrep.faces], atol=1e-5)


@given(st.integers(0, 600), st.text('0123456789-.e,[]{}"n', max_size=4))
def test_corrupted_mrep_file_loads_or_raises_deform_error(
    ellipsoid_mrep, tmp_path_factory, offset, replacement
):
    path = tmp_path_factory.getbasetemp() / "a.mrep.json"
    nd.write_mrep(path, ellipsoid_mrep)
    text = path.read_text()
    path.write_text(text[:offset] + replacement + text[offset + 2 :])
    try:
        assert np.isfinite(nd.read_mrep(path).boundary).all()
    except nd.DeformError as error:
        assert "a.mrep.json" in str(error)


def test_mask_without_spacing_is_measured_in_pixels(run_cli, tmp_path):
    mask = np.linalg.norm((np.indices((24, 30, 40)).T - (12, 15, 20)) / (6, 9, 14), axis=-1).T < 1
    tifffile.imwrite(tmp_path / "a.tif", mask.astype(np.uint8))
    exit_code, _ = run_cli("fit", tmp_path / "a.tif", "-o", tmp_path / "out")
    assert exit_code == 0
    (row,) = csv.DictReader((tmp_path / "out" / "report.csv").read_text().splitlines())
    assert float(row["volume_px3"]) == pytest.approx(mask.sum(), rel=0.03)
    assert not [column for column in row if "_mm" in column]
