import csv

import numpy as np

import napari_deform as nd
from napari_deform.geometry.masks import compute_dice
from napari_deform.io.tables import write_table


def write_rectangle(path, bounds):
    (top, left), (bottom, right) = bounds
    corners = [(top, left), (top, right), (bottom, right), (bottom, left)]
    rows = [
        {"index": 0, "shape-type": "rectangle", "vertex-index": index, "axis-0": row, "axis-1": column}
        for index, (row, column) in enumerate(corners)
    ]
    write_table(path, rows)


def test_structures_have_same_label_values_in_all_cases(run_cli, sam, two_organs, tmp_path):
    scan, labels = two_organs
    for name in "abcd":
        nd.write_scan(tmp_path / "images" / f"{name}.nii.gz", scan.extract_plane((8, None, None)))
    write_rectangle(tmp_path / "prompts" / "a.7.csv", [(14, 15), (50, 41)])
    write_rectangle(tmp_path / "prompts" / "a.ball.csv", [(17, 59), (43, 85)])
    write_rectangle(tmp_path / "prompts" / "b.ball.csv", [(17, 59), (43, 85)])
    write_rectangle(tmp_path / "prompts" / "c.ball.csv", [(170, 59), (430, 85)])
    exit_code, output = run_cli(
        "annotate", tmp_path / "images", tmp_path / "prompts", "-o", tmp_path / "out", "--workers", 1
    )
    assert exit_code == 1
    assert "d.nii.gz" in output
    first, second = (nd.read_scan(tmp_path / "out" / "masks" / f"{name}.nii.gz").data for name in "ab")
    assert compute_dice(first == 7, labels[8] == 1) > 0.9
    assert compute_dice(first == 1, labels[8] == 2) > 0.9
    np.testing.assert_array_equal(second, first == 1)
    assert (tmp_path / "out" / "contours" / "b.ball.csv").exists()
    rows = list(csv.DictReader((tmp_path / "out" / "report.csv").read_text("utf-8-sig").splitlines()))
    assert all("off the image" in row["message"] for row in rows if row["case"] == "c")
    assert [row["status"] for row in rows if row["case"] != "c"] == ["ok"] * 3
