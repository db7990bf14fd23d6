"""An export contains the accepted shapes, regardless of later results of Segment all."""

import csv

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.data.case import Status
from napari_deform.editing.commands.removal import ClearStructure, DeletePieces
from napari_deform.editing.commands.verdicts import Accept, Reject
from napari_deform.editing.models import BoundModel
from napari_deform.editing.review import tasks
from napari_deform.editing.review.store import Review
from napari_deform.geometry.masks import compute_dice


@pytest.fixture
def review(tmp_path, bladder_cases):
    for name, case in zip("ab", bladder_cases[6:], strict=False):
        nd.write_scan(tmp_path / "images" / f"{name}.nii", case.image)
    return Review(tmp_path / "images")


def segment_all(review, model):
    """Run Segment all on `review` with `model`."""
    tasks.segment_all(review, BoundModel.from_model(model, review.structures))


def read_measurements(export_directory):
    """Return the exported measurement rows, by case name."""
    with (export_directory / "measurements.csv").open(encoding="utf-8") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def read_mask(export_directory, name):
    """Return the exported label array of the case `name`."""
    return nd.read_scan(export_directory / "masks" / f"{name}.nii", as_labels=True).data


def assert_exported_as_accepted(review, expected_mask, other_case, export_directory):
    """Check case `a` before and after it is opened again, in this window and in a new one."""
    review.saves.flush()
    for current_review in (Review(review.images), review):
        for _ in range(2):
            statuses = tasks.export_review(current_review, export_directory)
            assert statuses == {"a": Status.ACCEPTED, "b": Status.UNREVIEWED}
            assert read_measurements(export_directory)["a"]["verdict"] == "accepted"
            np.testing.assert_array_equal(read_mask(export_directory, "a"), expected_mask)
            assert compute_dice(read_mask(export_directory, "b") > 0, other_case.labels.data) > 0.9
            assert current_review.open_document("a").status is Status.ACCEPTED
            assert current_review.get_entry("a").verdict is Status.ACCEPTED
        current_review.saves.flush()


def test_accepted_reference_labels_are_exported_after_segment_all(
    review, bladder_model, bladder_cases, tmp_path
):
    labels = np.zeros(bladder_cases[6].labels.data.shape, np.uint8)
    labels[10:30, 20:50] = 3  # far from what the model finds
    nd.write_scan(tmp_path / "labels" / "a.nii", bladder_cases[6].image.with_data(labels))
    review.set_labels(tmp_path / "labels")
    review.open_document("a").execute(Accept())
    segment_all(review, bladder_model)
    assert_exported_as_accepted(review, labels, bladder_cases[7], tmp_path / "export")


def test_case_accepted_as_empty_stays_empty_after_segment_all(review, bladder_model, bladder_cases, tmp_path):
    review.open_document("a").execute(Accept())
    segment_all(review, bladder_model)
    assert_exported_as_accepted(review, 0, bladder_cases[7], tmp_path / "export")


@pytest.mark.parametrize("command", [DeletePieces((), (None, None)), ClearStructure("bladder")])
def test_emptied_and_accepted_case_keeps_verdict_after_segment_all(
    command, review, bladder_model, bladder_cases, tmp_path
):
    segment_all(review, bladder_model)
    document = review.open_document("a")
    assert document.get_shapes()
    document.execute(command)
    document.execute(Accept())
    # The new name makes the next batch result differ from the first.
    review.structures.restyle("bladder", name="urinary bladder")
    segment_all(review, bladder_model)
    assert review.results.compute_digest(review.cases["a"]) != document.history.results_digest
    assert_exported_as_accepted(review, 0, bladder_cases[7], tmp_path / "export")


def test_export_records_rejected_case_and_deletes_its_files(review, bladder_model, tmp_path):
    export_directory = tmp_path / "export"
    segment_all(review, bladder_model)
    tasks.export_review(review, export_directory)
    assert read_mask(export_directory, "a").any()
    review.open_document("a").execute(Reject())
    review.update_entry("a", note="motion artefact")
    segment_all(review, bladder_model)
    assert tasks.export_review(review, export_directory) == {"a": Status.REJECTED, "b": Status.UNREVIEWED}
    row = read_measurements(export_directory)["a"]
    assert (row["verdict"], row["note"]) == ("rejected", "motion artefact")
    assert not list(export_directory.glob("*/a.*"))
    assert read_mask(export_directory, "b").any()


@pytest.mark.parametrize("relative_path", [".", "corrections"])
def test_export_refuses_to_overwrite_review(relative_path, review):
    with pytest.raises(nd.DeformError, match="the review's own"):
        tasks.export_review(review, review.directory / relative_path)


@pytest.mark.parametrize("label_value", [1, 255])
def test_accepted_unnamed_labels_map_to_model_structure(label_value, bladder_cases, bladder_model, tmp_path):
    case = bladder_cases[6]
    nd.write_scan(tmp_path / "images" / "a.nii", case.image)
    nd.write_scan(tmp_path / "labels" / "a.nii", case.labels.with_data(case.labels.data * label_value))
    review = Review(tmp_path / "images", tmp_path / "labels")
    BoundModel.from_model(bladder_model, review.structures)
    review.open_document("a").execute(Accept())
    tasks.export_review(review, tmp_path / "export")
    assert list(review.structures.get_ids_by_name()) == ["bladder"]
    np.testing.assert_array_equal(read_mask(tmp_path / "export", "a"), case.labels.data)


def test_accepted_instance_labels_map_to_instances_of_model_structure(cell_cases, cell_model, tmp_path):
    image, labels = cell_cases[5]
    nd.write_scan(tmp_path / "images" / "a.png", nd.Scan.from_array(labels).with_colours(image))
    nd.write_scan(tmp_path / "labels" / "a.png", nd.Scan.from_array(labels))
    review = Review(tmp_path / "images", tmp_path / "labels")
    BoundModel.from_model(cell_model, review.structures)
    document = review.open_document("a")
    document.execute(Accept())
    result = document.to_segmentation()
    assert tuple(result.structures) == cell_model.structures
    np.testing.assert_array_equal(result.mask, labels > 0)
    assert len(set(zip(result.instances.ravel(), labels.ravel(), strict=True))) == labels.max() + 1
    assert result.instances.max() == labels.max()


def test_unknown_device_keeps_earlier_results_of_segment_all(review, bladder_model, monkeypatch):
    segment_all(review, bladder_model)
    report_path = review.directory / "results" / "report.csv"
    expected_report = report_path.read_text()
    monkeypatch.setenv("NAPARI_DEFORM_DEVICE", "gpu")
    with pytest.raises(nd.DeformError, match="NAPARI_DEFORM_DEVICE: there is no device 'gpu'"):
        segment_all(review, bladder_model)
    assert report_path.read_text() == expected_report
