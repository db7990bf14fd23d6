"""Reviews of every released format version, made from synthetic scans. They must open without loss.

`<version>/images-review` has one case. `<version>/study` has a case for each state in `STUDY_STATUSES`, a
batch result for all but `painted` and `line`, and the export that the same release wrote.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.data.case import CaseState, Status
from napari_deform.editing.commands.fitting import ApplyResults
from napari_deform.editing.review import tasks
from napari_deform.editing.review.store import Review

STORED_DIRECTORY = Path(__file__).parent
STUDY_STATUSES = {
    "approved": Status.ACCEPTED,  # its reference labels, before there was a result
    "edited": Status.UNREVIEWED,  # its result has a pin
    "emptied": Status.ACCEPTED,  # after its result was removed
    "empty": Status.ACCEPTED,  # as empty, before there was a result
    "line": Status.ACCEPTED,
    "painted": Status.UNREVIEWED,  # on its reference labels
    "partly": Status.PARTLY_ACCEPTED,  # a ring with a hole is approved, and the result is not
    "rejected": Status.REJECTED,
    "untouched": Status.UNREVIEWED,
}


def open_review(image_directory, resaved_names):
    """Return the review of `image_directory`, after opening `resaved_names`, which converts those cases."""
    review = Review(image_directory)
    for name in resaved_names:
        review.open_document(name)
    review.saves.flush()
    return Review(image_directory)


def read_labels(path):
    """Return the label array stored at `path`."""
    return nd.read_scan(path, as_labels=True).data


def read_rows(path):
    """Return the rows of a CSV file as dictionaries."""
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


@pytest.mark.parametrize("resaved_names", [[], ["a"]], ids=["as stored", "resaved"])
@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_review_opens_with_shapes_verdict_note_and_paint(version, resaved_names, bladder_cases, tmp_path):
    version_directory = STORED_DIRECTORY / str(version)
    shutil.copytree(version_directory / "images-review", tmp_path / "images-review")
    if version < 4:
        nd.write_scan(tmp_path / "images" / "a.nii.gz", bladder_cases[0].image)
    else:  # the review has a fingerprint of these exact pixels
        shutil.copytree(version_directory / "images", tmp_path / "images")
    review = open_review(tmp_path / "images", resaved_names)
    document = review.read_document(review.index.current)
    assert (review.get_entry("a").verdict, review.get_entry("a").note) == (Status.ACCEPTED, "a note")
    assert document.status is Status.ACCEPTED
    np.testing.assert_array_equal(document.reference.labels, bladder_cases[0].labels.data)

    fits = [document.get_fit(shape) for shape in document.get_shapes()]
    if version == 1:
        expected_structures = [("bladder", 1)]
    elif version == 2:
        expected_structures = [("bladder", 1)] * 2
    else:
        expected_structures = [("bladder", 1), ("rectum", 2)]
    assert [(fit.structure.name, fit.structure.value) for fit in fits] == expected_structures
    corners = document.scan.to_index(fits[0].contour).round(4)
    assert sorted(corners.tolist()) == [[40, 70], [40, 120], [90, 120]]
    if version >= 3:
        assert fits[1].structure.colour == (1, 0.5, 0)
        assert [str(pin) for pin in fits[1].corrections] == ["pin at 110, 90"]

    assert tasks.export_review(review, tmp_path / "export") == {"a": Status.ACCEPTED}
    mask = read_labels(tmp_path / "export" / "masks" / "a.nii.gz")
    stored_mask = read_labels(version_directory / "images-review" / "corrections" / "masks" / "a.nii.gz")
    # Release 0.1.0 also filled three pixels whose centres lie exactly on the triangle's diagonal.
    expected_differences = [[47, 77], [54, 84], [68, 98]] if version == 1 else []
    assert np.argwhere(mask != stored_mask).tolist() == expected_differences


@pytest.fixture(params=[3, 4], ids="version {}".format)
def study_directory(request, tmp_path):
    """A writable copy of a stored `study` directory."""
    return shutil.copytree(STORED_DIRECTORY / str(request.param) / "study", tmp_path / "study")


@pytest.fixture(params=[[], ["line"], list(STUDY_STATUSES)], ids=["as stored", "one resaved", "all resaved"])
def review(request, study_directory):
    return open_review(study_directory / "images", request.param)


def test_loads_verdicts_and_structures(review):
    assert {name: review.get_entry(name).verdict for name in review.cases} == STUDY_STATUSES
    assert {name: review.read_document(name).status for name in review.cases} == STUDY_STATUSES
    assert review.get_entry("rejected").note == "motion artefact"
    structures = {structure.name: structure for structure in review.structures.get_listed().values()}
    values = {name: structure.value for name, structure in structures.items()}
    assert values == {"object": 1, "liver": 2, "wall": 3, "ring": 4, "5": 5}
    assert structures["liver"].colour == (1, 0.5, 0)


def test_loads_lines_holes_pins_and_paint(review, study_directory):
    (line,) = review.read_document("line").get_shapes()
    assert line.is_line
    np.testing.assert_allclose(line.fit.shape.points, [[5, 5], [8, 30], [5, 58]])

    partly_accepted_document = review.read_document("partly")
    (ring,) = partly_accepted_document.state.approved_shapes & set(partly_accepted_document.get_shapes())
    assert partly_accepted_document.get_fit(ring).structure.name == "ring"
    assert len(ring.fit.shape.rings) == 2

    edited_document = review.read_document("edited")
    assert [str(pin) for pin in edited_document.get_constraints()] == ["pin at 24, 34"]
    shapes = edited_document.get_shapes()
    edited_document.execute(ApplyResults(CaseState(searched_ids=(shapes[0].structure_id,))))
    assert edited_document.get_shapes() == shapes

    expected_labels = read_labels(study_directory / "labels" / "painted.png").copy()
    expected_labels[30:34, 14:26] = 2
    np.testing.assert_array_equal(review.read_document("painted").reference.labels, expected_labels)


def test_annotations_come_from_accepted_shapes_and_labels(review):
    annotations = tasks.read_annotations(review)
    names = sorted((annotation.scan.name.partition(".")[0], annotation.name) for annotation in annotations)
    assert [pair for pair in names if pair != ("partly", "object")] == [
        ("approved", "5"),
        ("approved", "liver"),
        ("line", "wall"),
        ("painted", "5"),
        ("painted", "liver"),
        ("partly", "ring"),
    ]


def test_export_matches_accepted_shapes(review, study_directory, tmp_path):
    assert tasks.export_review(review, tmp_path / "export") == STUDY_STATUSES
    expected_masks = {
        path.stem: read_labels(path) for path in (study_directory / "export" / "masks").iterdir()
    }
    # Version 3 exported the batch result of these two cases, which the user had never seen.
    expected_masks["approved"] = read_labels(study_directory / "labels" / "approved.png")
    expected_masks["empty"] = np.zeros_like(expected_masks["approved"])
    masks = {path.stem: read_labels(path) for path in (tmp_path / "export" / "masks").iterdir()}
    assert masks.keys() == STUDY_STATUSES.keys() - {"rejected"}
    np.testing.assert_equal(masks, expected_masks)

    for table_name, columns in [
        ("measurements.csv", ("case", "verdict", "note")),
        ("structures.csv", ("structure", "value", "colour")),
    ]:
        exported, expected = (
            {tuple(row[column] for column in columns) for row in read_rows(directory / table_name)}
            for directory in (tmp_path / "export", study_directory / "export")
        )
        assert exported == expected


def test_rejects_newer_review_version_without_modifying_it(study_directory):
    path = study_directory / "images-review" / "review.json"
    text = json.dumps(json.loads(path.read_text("utf-8")) | {"version": 99})
    path.write_text(text, "utf-8")
    with pytest.raises(nd.DeformError, match="version"):
        Review(study_directory / "images")
    assert path.read_text("utf-8") == text


def test_version_3_structures_that_differ_only_in_case_keep_their_outlines(bladder_cases, tmp_path):
    """That release did not number their files, which are distinct only on a case-sensitive file system."""
    nd.write_scan(tmp_path / "images" / "a.nii.gz", bladder_cases[0].image)
    directory = shutil.copytree(STORED_DIRECTORY / "3" / "images-review", tmp_path / "images-review")
    if (directory / "REVIEW.JSON").exists():
        pytest.skip("this file system ignores letter case")
    expected = [
        shape.fit.shape.points for shape in Review(tmp_path / "images").read_document("a").get_shapes()
    ]
    index_text = (STORED_DIRECTORY / "3" / "images-review" / "review.json").read_text()
    (directory / "review.json").write_text(index_text.replace("other", "BLADDER"))
    for path in list(directory.rglob("a.other.*")):
        path.rename(path.with_name(path.name.replace("other", "BLADDER")))
    shapes = Review(tmp_path / "images").read_document("a").get_shapes()
    for shape, expected_points in zip(shapes, expected, strict=True):
        np.testing.assert_array_equal(shape.fit.shape.points, expected_points)


@pytest.mark.parametrize("resaved_names", [[], ["unit"]], ids=["as stored", "one resaved"])
def test_review_goes_on_reading_images_as_its_release_did(resaved_names, tmp_path):
    """Release 0.4.0 reads each of these images with other units, pixels or frames."""
    directory = shutil.copytree(STORED_DIRECTORY / "4-reading", tmp_path / "study")
    review = open_review(directory / "images", resaved_names)
    names = ["inverted", "phases", "unit"]
    assert tasks.export_review(review, tmp_path / "export") == dict.fromkeys(names, Status.ACCEPTED)
    for path in (directory / "images-review" / "corrections" / "masks").iterdir():
        mask = read_labels(tmp_path / "export" / "masks" / path.name)
        assert mask.any()
        np.testing.assert_array_equal(
            mask, read_labels(STORED_DIRECTORY / "4-reading" / path.relative_to(directory))
        )
    assert review.read_document("unit").scan.unit == "px"
    shutil.rmtree(directory / "images-review")
    assert Review(directory / "images").read_document("unit").scan.unit == "mm"
