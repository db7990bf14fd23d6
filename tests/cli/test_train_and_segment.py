import csv
from pathlib import Path

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice
from napari_deform.io.formats.shapes_csv import read_drawings, write_drawings
from napari_deform.synthetic.pictures import make_rough_outline

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "sample_data"


def read_report(output_directory):
    """Return the rows of `report.csv`, keyed by (case, structure)."""
    rows = csv.DictReader((output_directory / "report.csv").read_text("utf-8").splitlines())
    return {(row["case"], row["structure"]): row for row in rows}


@pytest.fixture
def batch_directory(tmp_path, bladder_cases, bladder_model):
    """A directory with `model.deform`, and cases a to c in `images` and `starts`."""
    bladder_model.save(tmp_path / "model.deform")
    for name, case in zip("abc", bladder_cases[5:], strict=False):
        nd.write_scan(tmp_path / "images" / f"{name}.nii.gz", case.image)
        start = case.image.to_index(make_rough_outline(case.outlines["bladder"], 0))
        write_drawings(tmp_path / "starts" / f"{name}.csv", [nd.Drawing(start)])
    return tmp_path


def test_segment_isolates_failed_cases(run_cli, batch_directory, bladder_cases):
    image_directory = batch_directory / "images"
    start_directory = batch_directory / "starts"
    output_directory = batch_directory / "out"
    (image_directory / "b.nii.gz").write_bytes(b"not a scan")
    (image_directory / "._a.nii.gz").write_bytes(b"hidden")
    out_of_bounds_start = nd.Drawing(np.array([[900, 900], [950, 900], [950, 950.0]]))
    write_drawings(start_directory / "c.csv", [out_of_bounds_start])
    options = "--starts", start_directory, "-o", output_directory
    exit_code, output = run_cli("segment", batch_directory / "model.deform", image_directory, *options)
    rows = read_report(output_directory)
    assert exit_code == 1
    assert [row["status"] for row in rows.values()] == ["ok", "failed", "failed"]
    assert "b.nii.gz: the file is damaged" in output
    assert "off the image" in rows["c", "bladder"]["message"]
    mask = nd.read_scan(output_directory / "masks" / "a.nii.gz")
    assert compute_dice(mask.data, bladder_cases[5].labels.data) > 0.96
    assert float(rows["a", "bladder"]["area_mm2"]) == pytest.approx(mask.data.sum() * 1.44, rel=0.01)
    contour = read_drawings(output_directory / "contours" / "a.csv")[0]
    assert contour.vertices.mean(0) == pytest.approx(np.argwhere(mask.data).mean(0), abs=2)


def test_segment_refuses_to_overwrite_inputs(run_cli, batch_directory):
    (batch_directory / "starts").rename(batch_directory / "contours")
    inputs = batch_directory / "model.deform", batch_directory / "images"
    options = "--starts", batch_directory / "contours", "-o", batch_directory
    exit_code, output = run_cli("segment", *inputs, *options)
    assert exit_code == 1
    assert "would replace this input" in output


def test_segment_reports_truncated_model_file(run_cli, batch_directory):
    model_path = batch_directory / "model.deform"
    model_path.write_bytes(model_path.read_bytes()[:5000])
    exit_code, output = run_cli(
        "segment", model_path, batch_directory / "images", "-o", batch_directory / "out"
    )
    assert exit_code == 1
    assert "model.deform: the file is damaged" in output


def test_multiple_structures_keep_label_values_and_names(run_cli, tmp_path):
    image_directory = SAMPLE_DIRECTORY / "echocardiogram" / "images"
    label_directory = SAMPLE_DIRECTORY / "echocardiogram" / "labels"
    model_path = tmp_path / "m.deform"
    options = "--effort", 0.07, "--label", "cavity=1", "--label", "wall=2"
    exit_code, _ = run_cli("train", image_directory, label_directory, "-o", model_path, *options)
    assert exit_code == 0
    exit_code, _ = run_cli(
        "segment", model_path, image_directory, "--starts", label_directory, "-o", tmp_path
    )
    assert exit_code == 0
    expected = nd.read_scan(label_directory / "synthetic-echo-00.png").data
    actual = nd.read_scan(tmp_path / "masks" / "synthetic-echo-00.png").data
    assert compute_dice(actual == 1, expected == 1) > 0.93
    assert compute_dice(actual == 2, expected == 2) > 0.85
    assert (tmp_path / "contours" / "synthetic-echo-00.wall.csv").exists()


def test_train_reports_invalid_and_unpaired_cases_and_uses_valid_ones(
    run_cli, batch_directory, bladder_cases
):
    label_directory = batch_directory / "labels"
    model_path = batch_directory / "new.deform"
    nd.write_scan(label_directory / "A.NII", bladder_cases[5].labels)
    nd.write_scan(label_directory / "b.nii.gz", bladder_cases[6].labels.with_data(np.full((160, 192), 2.5)))
    options = "-o", model_path, "--energy", "sectored"
    exit_code, output = run_cli("train", batch_directory / "images", label_directory, *options)
    assert exit_code == 1
    assert "b: the labels are not whole numbers" in output
    assert "c.nii.gz" in output
    assert nd.load(model_path).structures[0].value == 1


def test_demo_runs_without_display(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("napari_deform.cli.demonstration.has_display", lambda: False)
    monkeypatch.setattr("napari_deform.cli.demonstration.EFFORT", 0.08)
    exit_code, output = run_cli("demo", "-o", tmp_path)
    scores = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("synthetic-")]
    assert exit_code == 0
    assert len(scores) == len(list((tmp_path / "masks").iterdir())) == 5
    assert min(scores) > 0.95


def test_report_masks_and_contours_agree_for_rings_and_absent_structures(
    run_cli, neck_cases, neck_model, tmp_path
):
    image = neck_cases[5][0]
    output_directory = tmp_path / "out"
    neck_model.save(tmp_path / "m.deform")
    nd.write_scan(tmp_path / "in" / "a.nii", image)
    nd.write_scan(tmp_path / "in" / "blank.nii", image.with_data(np.zeros((128, 144), np.uint8)))
    exit_code, _ = run_cli("segment", tmp_path / "m.deform", tmp_path / "in", "-o", output_directory)
    assert exit_code == 0
    rows = read_report(output_directory)
    mask = nd.read_scan(output_directory / "masks" / "a.nii")
    for structure in neck_model.structures:
        assert float(rows["a", structure.name]["area_mm2"]) == np.count_nonzero(mask.data == structure.value)
        blank_row = rows["blank", structure.name]
        assert blank_row["status"] == "flagged"
        assert blank_row["instances"] == "0"
        assert float(blank_row["area_mm2"]) == 0
    outer, hole = read_drawings(output_directory / "contours" / "a.windpipe wall.csv")
    ring_mask = curves.fill(outer.vertices, mask) ^ curves.fill(hole.vertices, mask)
    np.testing.assert_array_equal(ring_mask, mask.data == 1)
    assert not nd.read_scan(output_directory / "masks" / "blank.nii").data.any()


def test_each_instance_has_id_and_measurement_row(run_cli, cell_cases, cell_model, tmp_path):
    image, labels = cell_cases[5]
    output_directory = tmp_path / "out"
    cell_model.save(tmp_path / "m.deform")
    nd.write_scan(tmp_path / "a.png", nd.Scan.from_array(labels).with_colours(image))
    exit_code, _ = run_cli("segment", tmp_path / "m.deform", tmp_path / "a.png", "-o", output_directory)
    assert exit_code == 0
    instance_ids = nd.read_scan(output_directory / "instances" / "a.png").data
    rows = list(csv.DictReader((output_directory / "measurements.csv").read_text("utf-8").splitlines()))
    assert [float(row["area_px2"]) for row in rows] == np.bincount(instance_ids.ravel())[1:].tolist()
    assert read_report(output_directory)["a", "object"]["instances"] == str(labels.max())


def test_unknown_device_stops_segment_before_any_case(run_cli, batch_directory, monkeypatch):
    monkeypatch.setenv("NAPARI_DEFORM_DEVICE", "gpu")
    exit_code, output = run_cli(
        "segment", batch_directory / "model.deform", batch_directory / "images", "-o", batch_directory / "out"
    )
    assert exit_code != 0
    assert output.count("there is no device 'gpu'") == 1
    assert "NAPARI_DEFORM_DEVICE" in output
    assert not (batch_directory / "out").exists()
