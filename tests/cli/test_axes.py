"""`--axes` in the commands that read labels without their images."""

import csv

import numpy as np
import pytest
import tifffile
from PIL import Image


def make_ball(radius):
    offsets = np.indices((24, 28, 28)).T - [11.5, 13.5, 13.5]
    return (radius > np.linalg.norm(offsets / [0.8, 1, 0.9], axis=-1).T).astype(np.uint8)


def write_slices(directory, mask):
    directory.mkdir(parents=True)
    for index, pixels in enumerate(mask):
        Image.fromarray(pixels).save(directory / f"z{index}.png")


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_score_compares_a_result_with_a_directory_of_slices(run_cli, tmp_path):
    write_slices(tmp_path / "labels" / "a", make_ball(10))
    (tmp_path / "results").mkdir()
    tifffile.imwrite(tmp_path / "results" / "a.tif", make_ball(8))
    exit_code, output = run_cli(
        "score", tmp_path / "results", tmp_path / "labels", "--axes", "ZYX", "-o", tmp_path
    )
    assert exit_code == 0, output
    (row,) = read_rows(tmp_path / "scores.csv")
    sizes = make_ball(8).sum(), make_ball(10).sum()
    assert float(row["dice"]) == pytest.approx(2 * sizes[0] / sum(sizes), abs=1e-3)


def test_score_reads_four_unnamed_axes(run_cli, tmp_path):
    for name, radii in {"results.tif": (8, 10), "labels.tif": (10, 10)}.items():
        tifffile.imwrite(tmp_path / name, np.array([make_ball(radius) for radius in radii]))
    arguments = "score", tmp_path / "results.tif", tmp_path / "labels.tif", "-o", tmp_path / "out"
    assert "pass --axes" in run_cli(*arguments)[1]
    exit_code, output = run_cli(*arguments, "--axes", "TZYX")
    assert exit_code == 0, output
    assert all(0.6 < float(row["dice"]) <= 1 for row in read_rows(tmp_path / "out" / "scores.csv"))


def test_fit_and_shapes_take_a_directory_of_slices_as_one_volume(run_cli, tmp_path):
    for radius in (8, 9, 10):
        write_slices(tmp_path / "labels" / f"r{radius}", make_ball(radius))
    exit_code, output = run_cli("fit", tmp_path / "labels/r9", "--axes", "ZYX", "-o", tmp_path / "fits")
    assert exit_code == 0, output
    (row,) = read_rows(tmp_path / "fits" / "report.csv")
    assert float(row["dice"]) > 0.95
    exit_code, output = run_cli(
        "shapes", tmp_path / "labels", "--axes", "ZYX", "--workers", 1, "-o", tmp_path / "study"
    )
    assert exit_code == 0, output
    assert "3 shapes" in output
