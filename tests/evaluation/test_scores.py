import csv

import numpy as np
import pytest
import SimpleITK
import surface_distance
from scipy import ndimage
from skimage.draw import disk
from typer.testing import CliRunner

import napari_deform as nd
from napari_deform.cli import app
from napari_deform.data.segments import make_segments
from napari_deform.evaluation.matching import count_instance_matches
from napari_deform.io.labels import write_labels

SPACING = (2.5, 0.8, 0.8)


def make_blob(seed):
    """Return the mask of a ball of radius 22 mm, with smooth random bumps."""
    white_noise = np.random.default_rng(seed).normal(size=(30, 90, 90))
    noise = ndimage.gaussian_filter(white_noise, 14 / np.array(SPACING))
    positions = (np.moveaxis(np.indices(noise.shape), 0, -1) - (15, 45, 45)) * SPACING
    return np.linalg.norm(positions, axis=-1) < 22 + 3 * noise / noise.std()


@pytest.mark.parametrize("seed", range(4))
def test_metrics_match_simpleitk_and_surface_distance(seed):
    prediction = make_blob(seed)
    reference = make_blob(seed + 10)
    (row,) = nd.score(nd.Scan.from_array(prediction, SPACING), reference, tolerance=3)
    distances = surface_distance.compute_surface_distances(reference, prediction, SPACING)
    overlap_filter = SimpleITK.LabelOverlapMeasuresImageFilter()
    itk_images = (SimpleITK.GetImageFromArray(mask.astype(np.uint8)) for mask in (prediction, reference))
    overlap_filter.Execute(*itk_images)
    assert row["dice"] == pytest.approx(overlap_filter.GetDiceCoefficient())
    assert row["volume_error_pct"] == pytest.approx(100 * (prediction.sum() / reference.sum() - 1))
    assert row["reference_volume_mm3"] == pytest.approx(reference.sum() * np.prod(SPACING))
    expected_mean = np.mean(surface_distance.compute_average_surface_distance(distances))
    assert row["mean_distance_mm"] == pytest.approx(expected_mean, rel=0.01)
    assert row["hd95_mm"] == pytest.approx(surface_distance.compute_robust_hausdorff(distances, 95), rel=0.02)
    expected_surface_dice = surface_distance.compute_surface_dice_at_tolerance(distances, 3)
    assert row["surface_dice"] == pytest.approx(expected_surface_dice, abs=0.005)


def test_shifted_slab_has_analytic_metrics():
    slab = np.zeros((2000, 40), np.uint8)
    slab[:, 10:20] = 1
    (row,) = nd.score(nd.Scan.from_array(slab, (1, 0.5)), np.roll(slab, 2, 1), tolerance=0.9)
    columns = "dice", "mean_distance_mm", "hd95_mm", "surface_dice", "area_error_pct"
    assert [row[column] for column in columns] == pytest.approx([0.8, 1, 1, 0, 0], abs=0.01)


def test_reference_outlines_are_scored_only_on_annotated_slices():
    square = np.array([[4, 4.5, 4.5], [4, 4.5, 14.5], [4, 14.5, 14.5], [4, 14.5, 4.5]])
    mask = np.zeros((9, 20, 20), np.uint8)
    mask[2:7, 5:15, 5:15] = 1
    (row,) = nd.score(nd.Scan.from_array(mask), [square])
    assert (row["dice"], row["area_px2"]) == (1, 100)


def test_score_counts_missed_structures_and_cases_and_escapes_formulas(tmp_path):
    reference = np.zeros((20, 20), np.uint8)
    reference[2:8, 2:8] = 1
    reference[12:18, 12:18] = 2
    prediction_directory = tmp_path / "predictions"
    label_directory = tmp_path / "labels"
    output_directory = tmp_path / "out"
    for name in ("=a", "b_mask", "c"):
        nd.write_scan(label_directory / f"{name}.png", nd.Scan.from_array(reference))
    for name, prediction in {"=a": reference % 2, "B": reference, "unlabelled": reference}.items():
        nd.write_scan(prediction_directory / f"{name}.png", nd.Scan.from_array(prediction))
    arguments = ["score", str(prediction_directory), str(label_directory), "-o", str(output_directory)]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0
    assert "unlabelled.png" in result.output
    score_rows = csv.DictReader((output_directory / "scores.csv").read_text().splitlines())
    missed = {(row["case"], row["structure"]) for row in score_rows if row["outcome"] == "missed"}
    assert missed == {("'=a", "2"), ("c", "1"), ("c", "2")}
    summary_rows = csv.DictReader((output_directory / "score_summary.csv").read_text().splitlines())
    assert [float(row["dice"]) for row in summary_rows] == pytest.approx([2 / 3, 1 / 3])
    assert (output_directory / "scores.html").read_text().count("data:image/png") == 5


def make_box_mask(*ranges):
    """Return a mask of shape (12, 40, 40) that is true within the (start, stop) of each axis."""
    mask = np.zeros((12, 40, 40), bool)
    mask[tuple(slice(*axis_range) for axis_range in ranges)] = True
    return mask


def write_segmentation(path, masks_by_name, box=np.s_[0:, 0:, 0:]):
    """Write a Slicer segmentation of the part `box` of the masks, with values in their order."""
    grid = nd.Scan.from_array(np.zeros((12, 40, 40), np.uint8), SPACING).crop(box)
    segments = [
        segment
        for value, (name, mask) in enumerate(masks_by_name.items(), 1)
        for segment in make_segments(name, value, mask[box])
    ]
    write_labels(path, segments, grid)
    return path


def score_dice(result, labels):
    """Return each structure's Dice, by name."""
    return {row["structure"]: row["dice"] for row in nd.score(result, labels)}


@pytest.mark.parametrize("suffix", [".seg.nrrd", ".nii"])
def test_result_cropped_to_its_box_is_scored_against_whole_reference(suffix, tmp_path):
    reference = make_box_mask((2, 10), (10, 30), (10, 30))
    reference_scan = nd.Scan.from_array(reference.astype(np.uint8), SPACING)
    nd.write_scan(tmp_path / "reference.nii", reference_scan)
    box = np.s_[5:10, 10:30, 10:30]
    if suffix == ".nii":
        nd.write_scan(tmp_path / "result.nii", reference_scan.crop(box))
    else:
        write_segmentation(tmp_path / "result.seg.nrrd", {"liver": reference}, box)
    (row,) = nd.score(tmp_path / f"result{suffix}", tmp_path / "reference.nii")
    assert row["dice"] == pytest.approx(2 * 5 / (5 + 8))
    assert row["reference_volume_mm3"] == pytest.approx(reference.sum() * np.prod(SPACING))


def test_segments_are_matched_by_name_and_may_overlap(tmp_path):
    liver = make_box_mask((2, 10), (5, 25), (5, 25))
    margin = make_box_mask((2, 10), (18, 32), (5, 25))
    tumour = make_box_mask((4, 7), (8, 14), (8, 14))
    all_masks = {"liver": liver, "margin": margin, "tumour": tumour}
    first_path = write_segmentation(tmp_path / "a.seg.nrrd", all_masks)
    second_path = write_segmentation(tmp_path / "b.seg.nrrd", dict(reversed(all_masks.items())))
    liver_path = write_segmentation(tmp_path / "c.seg.nrrd", {"liver": liver})
    assert score_dice(first_path, second_path) == dict.fromkeys(all_masks, 1)
    assert score_dice(liver_path, first_path) == {"liver": 1, "margin": 0, "tumour": 0}
    assert score_dice(first_path, liver_path) == {"liver": 1}


def test_label_image_matches_segments_that_include_their_inner_structure(tmp_path):
    outer = make_box_mask((2, 10), (5, 25), (5, 25))
    inner = make_box_mask((4, 7), (8, 14), (8, 14))
    segments_path = write_segmentation(tmp_path / "a.seg.nrrd", {"outer": outer, "inner": inner})
    nd.write_scan(tmp_path / "a.nii", nd.Scan.from_array(outer.astype(np.uint8) + inner, SPACING))
    assert score_dice(tmp_path / "a.nii", segments_path) == {"1": 1, "2": 1}
    assert score_dice(segments_path, tmp_path / "a.nii") == {"outer": 1, "inner": 1}


def test_thin_mask_matches_itself_and_is_noted():
    ring = np.hypot(*(np.indices((120, 120)) - 60)).round() == 50
    (row,) = nd.score(ring, ring)
    assert (row["dice"], row["hd95_px"], row["reference_area_px2"]) == (1, 0, ring.sum())
    assert "scored as it is" in row["note"]


def make_cell_labels(cell_count, seed):
    """Return `cell_count` discs of nine possible ones, numbered in random order."""
    labels = np.zeros((90, 90), np.uint8)
    for value, position in enumerate(np.random.default_rng(seed).permutation(9)[:cell_count], 1):
        labels[disk(15 + 30 * np.array(divmod(position, 3)), 9)] = value
    return labels


def test_instances_are_matched_by_overlap(tmp_path):
    for seed, cell_count in enumerate((5, 7, 6, 6)):
        reference = make_cell_labels(cell_count, seed)
        prediction = np.where(reference > 0, cell_count + 1 - reference, 0).astype(np.uint8)
        if seed == 0:
            prediction[prediction == 1] = 0
            prediction[prediction == 2] = 0
            prediction[28:32, 28:32] = 9
        nd.write_scan(tmp_path / "results" / f"{seed}.png", nd.Scan.from_array(prediction))
        nd.write_scan(tmp_path / "labels" / f"{seed}.png", nd.Scan.from_array(reference))
    first_row, *other_rows = nd.score(tmp_path / "results", tmp_path / "labels")
    assert [(row["structure"], row["dice"], row["average_precision"]) for row in other_rows] == [
        ("object", 1, 1)
    ] * 3
    columns = "precision", "recall", "average_precision"
    assert [first_row[column] for column in columns] == pytest.approx([3 / 4, 3 / 5, 3 / 6])
    assert len(nd.score(tmp_path / "results", tmp_path / "labels", values="structures")) > 20


@pytest.mark.parametrize("seed", range(5))
def test_instance_counts_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    reference = np.kron(rng.integers(0, 12, (4, 4)), np.ones((7, 7), int))
    prediction = np.roll(rng.permutation(12)[reference], rng.integers(1, 3, 2), (0, 1))
    predicted_masks, reference_masks = (
        [labels == value for value in np.unique(labels) if value] for labels in (prediction, reference)
    )
    matched_count = sum(
        any((first & second).sum() >= 0.5 * (first | second).sum() for first in predicted_masks)
        for second in reference_masks
    )
    expected = matched_count, len(predicted_masks), len(reference_masks)
    assert count_instance_matches(prediction, reference) == expected


def test_missed_slices_count_in_distances():
    square = np.array([[4.5, 4.5], [4.5, 14.5], [14.5, 14.5], [14.5, 4.5]])
    outlines = [np.insert(square, 0, index, 1) for index in range(10)]
    mask = np.zeros((12, 20, 20), np.uint8)
    mask[:3, 5:15, 5:15] = 1
    (row,) = nd.score(nd.Scan.from_array(mask, SPACING), outlines)
    assert row["hd95_mm"] == pytest.approx(7 * SPACING[0])
    assert row["mean_distance_mm"] == pytest.approx(sum(range(1, 8)) * SPACING[0] / 13)


def test_missed_frame_leaves_no_distances():
    reference = np.zeros((2, 20, 20), np.uint8)
    reference[:, 5:15, 5:15] = 1
    (row,) = nd.score(nd.Scan.from_array(reference * [[[1]], [[0]]], frames=True), reference)
    assert row["dice"] == pytest.approx(2 / 3)
    assert "hd95_px" not in row
