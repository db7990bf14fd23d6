"""Meshes as VTK lays them out, and as the input of a shape study."""

import struct

import meshio
import numpy as np
import pytest

from napari_deform.io.datasets.shapes import read_shapes
from napari_deform.io.formats.meshes import read_mesh, read_mesh_mask, write_mesh

# A pyramid in LPS, with a square base and the volume 4 * 6 * 9 / 3.
POINTS = np.array([[0, 0, 0], [4, 0, 0], [4, 6, 0], [0, 6, 0], [2, 3, 9.0]])
SIDES = np.array([[0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]])
TRIANGLES = np.vstack([SIDES, [[0, 3, 2], [0, 2, 1]]])
POINTS_TEXT = "pyramid\nASCII\nDATASET POLYDATA\nPOINTS 5 float\n0 0 0 4 0 0 4 6 0\n0 6 0 2 3 9\n"
VTK_TEXTS = {
    "4.2": "POLYGONS 5 21\n3 0 1 4\n3 1 2 4\n3 2 3 4\n3 3 0 4\n4 0 3 2 1\n",
    "5.1": "METADATA\nINFORMATION 0\n\nPOLYGONS 6 16\nOFFSETS vtktypeint64\n0 3 6 9 12 16\n"
    "CONNECTIVITY vtktypeint64\n0 1 4 1 2 4 2 3 4 3 0 4 0 3 2 1\n",
}


def assert_is_pyramid(mask):
    assert mask.data.sum() * mask.spacing.prod() == pytest.approx(72, rel=0.03)
    centroid = mask.to_mm(np.argwhere(mask.data).mean(0))
    assert centroid == pytest.approx([-2, -3, 9 / 4], abs=0.1)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("version", VTK_TEXTS)
def test_reads_polydata_with_mixed_polygons(version, line_end, tmp_path):
    text = f"# vtk DataFile Version {version}\n{POINTS_TEXT}{VTK_TEXTS[version]}"
    (tmp_path / "a.vtk").write_text(text, newline=line_end)
    assert_is_pyramid(read_mesh_mask(tmp_path / "a.vtk"))


def test_vtk_is_written_as_polydata_with_all_values(tmp_path):
    write_mesh(tmp_path / "a.vtk", POINTS, TRIANGLES, {"x": POINTS[:, 0], "z": POINTS[:, 2]})
    content = (tmp_path / "a.vtk").read_bytes()
    assert b"DATASET POLYDATA\n" in content
    assert b"POINT_DATA 5\nFIELD values 2\n" in content
    assert content.endswith(b"z 1 5 double\n" + struct.pack(">5d", 0, 0, 0, 0, 9) + b"\n")
    np.testing.assert_equal(read_mesh(tmp_path / "a.vtk"), (POINTS, TRIANGLES))


def test_shape_study_reads_closed_meshes_and_names_the_others(tmp_path):
    for name in ("a.stl", "b.ply", "c.obj", "d.vtk"):
        meshio.write_points_cells(tmp_path / name, POINTS, [("triangle", TRIANGLES.astype(np.int32))])
    meshio.write_points_cells(tmp_path / "open.stl", POINTS, [("triangle", SIDES)])
    (tmp_path / "damaged.ply").write_text("text")
    dataset = read_shapes(tmp_path, None)
    assert [annotation.scan.name for annotation in dataset.annotations] == list("abcd")
    for annotation in dataset.annotations:
        assert_is_pyramid(annotation.scan)
    damaged_failure, open_failure = dataset.failures
    assert "damaged.ply: the file is damaged" in damaged_failure
    assert "open.stl: the mesh is not closed" in open_failure
