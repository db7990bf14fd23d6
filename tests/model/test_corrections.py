"""Corrections, open lines, time series and fine-tuning."""

import csv

import numpy as np
import pydicom
import pytest
from scipy.spatial import KDTree
from typer.testing import CliRunner

import napari_deform as nd
from napari_deform.cli import app
from napari_deform.data.structures import Structure
from napari_deform.geometry import curves, lines
from napari_deform.geometry.masks import compute_dice
from napari_deform.io.formats.shapes_csv import read_drawings, write_drawings
from napari_deform.model.corrections import apply_corrections
from napari_deform.model.measurements import build_measurement_rows
from napari_deform.model.result import Segmentation
from napari_deform.snake.shape import Contours


def run_command(*arguments):
    """Run the command line with `arguments`, and assert that it succeeds."""
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, (result.output, result.exception)


def make_circle(radius):
    """Return a circle centred at (40, 40)."""
    return curves.make_ellipse(np.array([40.0, 40]), *radius * np.eye(2))


def make_circle_fits(radii):
    """Return one circular fit for each of `radii`, on consecutive planes."""
    shapes = (
        Contours.from_contour(make_circle(radius), (index, None, None)) for index, radius in enumerate(radii)
    )
    return [nd.Fit(Structure("a"), shape, np.ones(64), 1) for shape in shapes]


def compute_chamfer_distance(first_line, second_line):
    """Return the symmetric mean distance between two open lines."""
    first_points = lines.resample(first_line, 300)
    second_points = lines.resample(second_line, 300)
    to_first = KDTree(first_points).query(second_points)[0].mean()
    to_second = KDTree(second_points).query(first_points)[0].mean()
    return (to_first + to_second) / 2


def test_mrep_satisfies_pin_and_redrawn_slice_without_changing_distant_slices(pelvis_model, pelvic_volumes):
    image, labels = pelvic_volumes[3]
    model = pelvis_model["bladder"]
    uncorrected = model.segment(image)
    slice_indices = np.flatnonzero(uncorrected.mask.any((1, 2)))
    middle_index = slice_indices[len(slice_indices) // 2]
    painted = np.zeros_like(labels.data)
    painted[middle_index] = np.roll(labels.data[middle_index] == 1, 3, 1)
    vertices = image.to_index(uncorrected.fit.mrep.boundary)
    pin = nd.Pin(vertices[vertices[:, 0].argmin()] - [1, 0, 0])
    redrawn_corrections = model.segment(image, corrections=painted).fit.corrections
    result = model.segment(image, corrections=[pin, *redrawn_corrections])
    np.testing.assert_array_equal(result.mask[middle_index], painted[middle_index])
    assert np.linalg.norm(result.fit.mrep.boundary - image.to_mm(pin.position), axis=1).min() < 1
    assert result.fit.mrep.is_legal
    distant_index = slice_indices[-3]
    assert compute_dice(result.mask[distant_index], uncorrected.mask[distant_index]) > 0.95


def test_effect_of_redrawn_slice_decays_with_distance():
    scan = nd.Scan.from_array(np.zeros((12, 80, 80)), (2, 1, 1))
    drawing = nd.Drawing.from_contour(make_circle(23), scan, (0, None, None))
    correction = nd.Redrawn((0, None, None), (drawing,))
    fits = apply_corrections(Structure("a"), make_circle_fits([20] * 12), [correction], scan)
    radii = [
        float(curves.compute_radius(fit.contour) / curves.compute_radius(make_circle(1)))
        for fit in sorted(fits, key=lambda fit: fit.plane[0])
    ]
    assert radii[0] == pytest.approx(23)
    assert radii[-1] == pytest.approx(20)
    assert 23 > radii[1] > radii[2] > radii[4] > 20


def test_time_series_measurements_include_fractional_change():
    scan = nd.Scan.from_array(np.zeros((3, 80, 80)), 1, frames=True)
    row = build_measurement_rows(Segmentation(scan, make_circle_fits([30, 18, 24])))[-1]
    assert (row["frame"], row["largest_frame"], row["smallest_frame"]) == ("all", 0, 1)
    assert row["fractional_change"] == pytest.approx(1 - 0.6**2, abs=0.01)


def test_segment_command_applies_corrections_and_writes_seg_and_rtstruct(
    bladder_model, bladder_cases, write_series, tmp_path
):
    case = bladder_cases[5]
    pixels = np.array([case.image.data] * 3, int).clip(-1024)
    write_series(tmp_path / "in" / "p1", pixels, spacing=(5, 1.2, 1.2))
    bladder_model.save(tmp_path / "m.deform")
    redrawn_outline = np.insert(0.9 * case.outlines["bladder"] / 1.2 + 8, 0, 1, 1)
    write_drawings(tmp_path / "fixes" / "p1.csv", [nd.Drawing(redrawn_outline)])
    for format_name in ("seg", "rtstruct"):
        options = "--corrections", tmp_path / "fixes", "--format", format_name, "-o", tmp_path / format_name
        run_command("segment", tmp_path / "m.deform", tmp_path / "in", *options)
    mask = nd.read_scan(tmp_path / "seg" / "masks" / "p1.nii.gz")
    np.testing.assert_array_equal(mask.data[1], curves.fill(1.2 * redrawn_outline[:, 1:], case.image))
    (segment,) = pydicom.dcmread(tmp_path / "seg" / "structures" / "p1.seg.dcm").SegmentSequence
    assert (segment.SegmentLabel, segment.SegmentAlgorithmType) == ("bladder", "AUTOMATIC")
    rtstruct = pydicom.dcmread(tmp_path / "rtstruct" / "structures" / "p1.dcm")
    assert rtstruct.StructureSetROISequence[0].ROIName == "bladder"


def test_fine_tuning_adapts_to_noise_and_preserves_original_accuracy(bladder_model, bladder_cases, tmp_path):
    def compute_mean_scores(model, transform):
        """Return the mean Dice and the mean relative uncertainty on transformed held-out images."""
        scores = []
        for case in bladder_cases[8:]:
            result = model.segment(case.image.with_data(transform(case.image.data)))
            dice = compute_dice(result.mask, case.labels.data)
            scores.append((dice, result.assessments["bladder"].relative_uncertainty))
        return np.mean(scores, 0)

    def add_noise(data):
        return data + np.random.default_rng(0).normal(0, 45, data.shape).astype(np.float32)

    for case in bladder_cases[5:8]:
        file_name = f"{case.image.name}.nii"
        nd.write_scan(tmp_path / "images" / file_name, case.image.with_data(add_noise(case.image.data)))
        nd.write_scan(tmp_path / "labels" / file_name, case.labels)
    bladder_model.save(tmp_path / "a.deform")
    options = "--from", tmp_path / "a.deform", "--effort", 0.3, "-o", tmp_path / "b.deform"
    run_command("train", tmp_path, tmp_path, *options)
    fine_tuned_model = nd.load(tmp_path / "b.deform")
    assert fine_tuned_model.structures == bladder_model.structures
    fine_tuned_dice, _ = compute_mean_scores(fine_tuned_model, np.copy)
    original_dice, _ = compute_mean_scores(bladder_model, np.copy)
    assert fine_tuned_dice > original_dice - 0.005
    _, fine_tuned_uncertainty = compute_mean_scores(fine_tuned_model, add_noise)
    _, original_uncertainty = compute_mean_scores(bladder_model, add_noise)
    assert fine_tuned_uncertainty < original_uncertainty


def test_open_line_is_fitted_measured_pinned_and_propagated(
    line_model, bladder_cases, bladder_arcs, tmp_path
):
    line_model.save(tmp_path / "m.deform")
    image = bladder_cases[6].image
    true_line = bladder_arcs[6]
    start = lines.resample(true_line, 6, -6, -6)[::-1] + np.array([2, -3])
    nd.write_scan(tmp_path / "in" / "a.nii", image)
    write_drawings(tmp_path / "starts" / "a.csv", [nd.Drawing(start, is_open=True)])
    options = "--starts", tmp_path / "starts", "-o", tmp_path / "out"
    run_command("segment", tmp_path / "m.deform", tmp_path / "in", *options)
    (fitted_line,) = read_drawings(tmp_path / "out" / "contours" / "a.csv")
    assert fitted_line.is_open
    assert compute_chamfer_distance(fitted_line.vertices, true_line) < 0.8
    assert compute_chamfer_distance(start, true_line) / 2 > 0.8
    (row,) = csv.DictReader((tmp_path / "out" / "report.csv").read_text().splitlines())
    assert float(row["length_mm"]) == pytest.approx(1.2 * lines.compute_length(true_line), rel=0.07)

    pin = true_line[len(true_line) // 2] - [4, 0]
    pinned_points = line_model.segment(image, corrections=[nd.Pin(pin)]).fit.shape.points / 1.2
    assert np.linalg.norm(pinned_points - pin, axis=1).min() < 0.6

    cine = nd.Scan.from_array([np.roll(image.data, 2 * frame, 1) for frame in range(3)], 1.2, frames=True)
    propagated_fits = line_model.segment(cine, [nd.Drawing(np.insert(start, 0, 0, 1), is_open=True)]).parts
    assert len(propagated_fits) == 3
    for fit in propagated_fits:
        unshifted_points = fit.shape.points / 1.2 - [0, 2 * fit.plane[0]]
        assert compute_chamfer_distance(unshifted_points, true_line) < 1

    with pytest.raises(nd.DeformError, match="only open lines"):
        line_model.segment(image, true_line)
