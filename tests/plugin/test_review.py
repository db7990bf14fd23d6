import re

import numpy as np
import pytest
from qtpy.QtCore import Qt

import napari_deform as nd
from napari_deform.editing.review.store import Review
from napari_deform.geometry import curves
from napari_deform.io.formats.shapes_csv import read_drawings


@pytest.fixture
def dataset_directory(tmp_path, bladder_cases):
    """Cases a to e in `images` and `labels`. The labels of b are shifted, and d is unlabelled noise."""
    for name, case in zip("abcde", bladder_cases[5:], strict=True):
        file_name = f"{name}.nii.gz"
        if name == "d":
            noise = np.random.default_rng(0).integers(-80, 80, case.image.data.shape, np.int16)
            nd.write_scan(tmp_path / "images" / file_name, case.image.with_data(noise))
        else:
            shift = 14 if name == "b" else 0
            labels = case.labels.with_data(np.roll(case.labels.data, shift, 1))
            nd.write_scan(tmp_path / "images" / file_name, case.image)
            nd.write_scan(tmp_path / "labels" / file_name, labels)
    return tmp_path


def open_and_segment_review(user, image_directory, model):
    """Open the review of `image_directory`, run Segment all with `model`, and return the review panel."""
    panel = user.open_review(image_directory)
    user.use_model(model)
    user.click_button("segment_all")
    user.wait_until_idle()
    return panel


def describe_annotations(user):
    """Return the (case, structure, extent) of each training annotation."""
    return [
        (annotation.scan.name, annotation.name, annotation.describe_extent())
        for annotation in user.read_annotations()
    ]


def test_directory_is_segmented_reviewed_corrected_and_resumed(user, dataset_directory, bladder_model):
    input_contents = {path: path.read_bytes() for path in dataset_directory.rglob("*.gz")}
    review_directory = dataset_directory / "images-review"
    user.use_model(bladder_model)
    panel = user.open_review(dataset_directory / "images", dataset_directory / "labels")
    user.click_button("segment_all")
    user.wait_until_idle()
    assert panel.cases.get_case_names()[0] == panel.session.case_name == "d"
    html = (review_directory / "results" / "overview.html").read_text()
    assert re.findall("<strong>(.*?)</strong>", html)[0] == "d"
    assert user.status_text.startswith("d. Flagged")
    assert user.dock.hint.text().startswith("This result is flagged")
    assert panel.cases.table.item(0, 1).text() == "to review"
    assert [panel.cases.table.isColumnHidden(column) for column in (3, 6)] == [False, True]
    user.click_button("score")
    csv_lines = (review_directory / "scores" / "scores.csv").read_text().splitlines()
    assert [line.split(",")[:3] for line in csv_lines[1:]] == [[name, "bladder", "found"] for name in "abce"]
    user.click_button("reject")

    user.open_case("a")
    assert [layer.name for layer in user.viewer.layers if type(layer).__name__ == "Image"] == ["a"]
    assert panel.cases.table.item(panel.cases.table.currentRow(), 3).data(0) > 0.96
    shapes_layer = user.viewer.layers.selection.active
    edited_vertices = shapes_layer.data[0].copy()
    edited_vertices[:20] += 3
    shapes_layer.data = [edited_vertices]
    user.qtbot.keyClicks(panel.note, "=moved")
    user.click_button("accept")
    user.wait_until_idle()

    # A new `Review` reads everything from disk, as a new process would.
    review = Review(dataset_directory / "images")
    assert review.index.current == "a"
    assert review.get_entry("a").verdict == "accepted"
    assert review.get_entry("d").verdict == "rejected"
    assert review.get_entry("a").note == "=moved"
    saved_drawing = read_drawings(review.corrections / "contours" / "a.csv")[0]
    np.testing.assert_allclose(saved_drawing.vertices, edited_vertices, atol=1e-4)
    mask = nd.read_scan(review.corrections / "masks" / "a.nii.gz")
    np.testing.assert_array_equal(mask.data, curves.fill(mask.to_mm(edited_vertices), mask))
    saved_contour = review.read_document("a").get_shapes()[0].fit.contour
    np.testing.assert_allclose(mask.to_index(saved_contour), edited_vertices, atol=1e-4)
    assert {path: path.read_bytes() for path in input_contents} == input_contents

    case_names = panel.cases.get_case_names()
    has_next_case = case_names[-1] != "a"
    user.press_key(Qt.Key.Key_J if has_next_case else Qt.Key.Key_H)
    step = 1 if has_next_case else -1
    assert panel.session.case_name == case_names[case_names.index("a") + step]


def test_audit_sorts_shifted_labels_first_and_reference_paint_is_saved(user, dataset_directory):
    user.dock.train_panel.options.effort.value = 0.06
    panel = user.open_review(dataset_directory / "images", dataset_directory / "labels")
    user.click_button("audit")
    assert panel.cases.get_case_names()[0] == "b"

    reference_layer = user.viewer.layers["reference"]
    reference_layer.paint((20, 20), 1)
    user.wait_until_idle()
    document = Review(dataset_directory / "images").read_document("a")
    np.testing.assert_array_equal(document.reference.labels, reference_layer.data)
    assert reference_layer.data[20, 20] == 1


def test_reference_paint_persists_after_accept_and_its_undo_is_saved(
    user, tmp_path, bladder_cases, bladder_model
):
    nd.write_scan(tmp_path / "in" / "a.nii", bladder_cases[5].image)
    nd.write_scan(tmp_path / "in" / "a_mask.nii", bladder_cases[5].labels)
    open_and_segment_review(user, tmp_path / "in", bladder_model)
    reference_layer = user.viewer.layers["reference"]
    reference_layer.paint((10, 10), 1)
    user.click_button("accept")
    reference_layer.paint((150, 10), 1)
    reference_layer.undo()
    user.wait_until_idle()
    document = Review(tmp_path / "in").read_document("a")
    assert document.reference.labels[10, 10] == 1
    assert document.reference.labels[150, 10] == 0
    assert len(document.get_shapes()) == 1
    assert document.status == "accepted"


def test_saves_nested_outlines_as_two_structures_while_dock_is_closed(user, tmp_path, heart_cases):
    for name, case in zip("abc", heart_cases, strict=False):
        nd.write_scan(tmp_path / "in" / f"{name}.png", case.image)
    user.open_review(tmp_path / "in")
    user.viewer.window.remove_dock_widget(user.dock)
    user.viewer.layers["outlines"].add_polygons(
        [outline / 0.7 for outline in heart_cases[0].outlines.values()]
    )
    user.click_button("accept")
    user.open_widget("Review a folder")
    user.wait_until_idle()
    user.click_button("next")
    user.wait_until_idle()
    assert [layer.name for layer in user.viewer.layers] == ["b", "outlines"]
    assert sorted(describe_annotations(user)) == [("a", "inner", "1 outline"), ("a", "outer", "1 outline")]


def test_segment_all_preserves_accepted_mrep_and_rejected_verdict(
    user, tmp_path, pelvic_volumes, pelvis_model
):
    for name, (image, _) in zip("ab", pelvic_volumes[3:], strict=True):
        nd.write_scan(tmp_path / "in" / f"{name}.nii", image)
    open_and_segment_review(user, tmp_path / "in", pelvis_model["bladder"])
    for name, verdict in (("a", "accept"), ("b", "reject")):
        user.open_case(name)
        user.wait_until_idle()
        user.click_button(verdict)
    assert [description[:2] for description in describe_annotations(user)] == [("a", "bladder")]
    user.use_model(pelvis_model["prostate"])
    user.click_button("segment_all")
    user.wait_until_idle()
    documents = [Review(tmp_path / "in").read_document(name) for name in "ab"]
    assert [document.status for document in documents] == ["accepted", "rejected"]
    structure_names = [
        [document.get_fit(shape).structure.name for shape in document.get_shapes()] for document in documents
    ]
    assert structure_names == [["bladder"], ["bladder", "prostate"]]


def test_time_series_gets_verdict_per_frame(user, tmp_path, bladder_cases, bladder_model):
    cine = nd.Scan.from_array([bladder_cases[5].image.data] * 5, 1.2, frames=True)
    nd.write_scan(tmp_path / "in" / "a.tif", cine)
    panel = open_and_segment_review(user, tmp_path / "in", bladder_model)
    user.dock.by_frame.click()
    for frame, verdict in ((0, "accept"), (4, "reject")):
        user.viewer.dims.set_current_step(0, frame)
        user.click_button(verdict)
    user.wait_until_idle()
    assert panel.session.review.get_entry("a").verdict == "partly"
    assert describe_annotations(user) == [("a", "bladder", "1 outline")]
    for frame in (1, 2, 3):
        user.viewer.dims.set_current_step(0, frame)
        user.click_button("accept")
    assert panel.session.review.get_entry("a").verdict == "accepted"
    assert describe_annotations(user) == [("a", "bladder", "4 outlines")]


def test_suggest_opens_case_of_largest_unlabelled_group(user, tmp_path, bladder_cases, heart_cases):
    # The hearts are neither first nor last, and no labelled case looks like them.
    cases = [*bladder_cases[:4], *heart_cases[:3], bladder_cases[4]]
    for name, case in zip("abcdefgh", cases, strict=True):
        nd.write_scan(tmp_path / "images" / f"{name}.nii", case.image)
        if name in "ab":
            nd.write_scan(tmp_path / "labels" / f"{name}.nii", case.labels)
    panel = user.open_review(tmp_path / "images", tmp_path / "labels")
    user.click_button("suggest")
    assert panel.session.case_name in ("e", "f", "g")
