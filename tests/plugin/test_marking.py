import numpy as np
from qtpy.QtCore import Qt

import napari_deform as nd
from napari_deform.geometry.masks import compute_dice
from napari_deform.plugin import sam_loader
from napari_deform.plugin.widgets import controls


def drag_box(user, mask, slice_index):
    """Drag a box around `mask` on one slice of the scan in view."""
    user.viewer.dims.set_current_step(0, slice_index)
    pixels = np.argwhere(mask[slice_index])
    corners = np.insert([pixels.min(0) - 1.5, pixels.max(0) + 1.5], 0, slice_index, 1)
    user.drag_canvas(*(corners * user.document.scan.spacing))


def paint_stroke(user, slice_index, points):
    user.viewer.dims.set_current_step(0, slice_index)
    user.drag_canvas(*(np.insert(points, 0, slice_index, 1) * user.document.scan.spacing))


def test_unlabelled_volume_is_exported_from_boxes_and_strokes(user, sam, two_organs, tmp_path):
    scan, labels = two_organs
    nd.write_scan(tmp_path / "images" / "a.nii.gz", scan)
    user.open_review(tmp_path / "images")
    user.add_structure("liver")
    user.click_button("box")
    for slice_index in (5, 10, 15):
        drag_box(user, labels == 1, slice_index)
    assert [shape.plane[0] for shape in user.document.get_shapes()] == [5, 10, 15]
    user.click_button("complete")
    assert f"would help most on slice {user.viewer.dims.current_step[0]}." in user.status_text

    user.add_structure("spleen")
    user.click_button("scribble")
    for slice_index in (6, 10):
        paint_stroke(user, slice_index, [[24, 72], [36, 72], [30, 66], [30, 78]])
        user.click_button("background")
        paint_stroke(user, slice_index, [[13, 55], [13, 89], [47, 89], [47, 55]])
        user.click_button("background")
    user.click_button("complete")
    user.click_button("accept")
    assert [annotation.is_solid for annotation in user.read_annotations()] == [True, True]
    user.export_review(tmp_path / "export")
    mask = nd.read_scan(tmp_path / "export" / "masks" / "a.nii.gz", as_labels=True).data
    assert min(compute_dice(mask == value, labels == value) for value in (1, 2)) > 0.9


def test_nothing_is_downloaded_without_consent(user, sam, two_organs, monkeypatch):
    scan, labels = two_organs
    downloads = []
    monkeypatch.setattr(sam_loader, "find_weights", lambda: None)
    monkeypatch.setattr(sam_loader, "download_weights", lambda _: downloads.append(1) or sam.directory)
    answers = iter([sam_loader.SKIP, sam_loader.DOWNLOAD])
    monkeypatch.setattr(sam_loader.SamLoader, "ask_for_consent", lambda _: next(answers))
    user.viewer.add_image(scan.data, scale=scan.spacing)
    user.click_button("box")
    drag_box(user, labels == 1, 10)
    assert not downloads
    assert "SAM or its weights are missing" in user.status_text
    assert compute_dice(user.document.to_segmentation().mask[10], labels[10] == 1) > 0.9

    user.click_button("click")
    user.viewer.dims.set_current_step(0, 8)
    user.click_canvas([24, 30, 72])
    user.wait_until_idle()
    assert downloads == [1]
    assert compute_dice(user.document.to_segmentation().mask[8], labels[8] == 2) > 0.85
    user.press_key(Qt.Key.Key_Z, Qt.KeyboardModifier.ControlModifier)
    assert [shape.plane[0] for shape in user.document.get_shapes()] == [10]


def test_train_asks_about_labels_that_look_like_strokes(user, two_organs, monkeypatch):
    scan, labels = two_organs
    strokes = np.zeros((64, 96), np.uint8)
    strokes[20:44, 30] = 1
    strokes[[8, 56], 10:50] = 2
    user.viewer.add_image(scan.data[10])
    user.viewer.add_labels(strokes)
    questions = []
    monkeypatch.setattr(controls, "ask_to_choose", lambda _, question, choices: questions.append(choices))
    user.click_button("train")
    assert not user.workspace.model.is_trained
    assert questions[0][0] == "Strokes, and strokes 2 is the background"
    user.workspace.set_stroke_background("strokes 2")
    (annotation,) = user.read_annotations()
    assert compute_dice(annotation.to_full_mask(), labels[10] == 1) > 0.9

    user.viewer.layers.remove("strokes")
    user.viewer.add_labels(labels[10], name="strokes")
    assert [annotation.name for annotation in user.read_annotations()] == ["strokes 1", "strokes 2"]


def test_strokes_of_one_reviewed_case_are_example_and_are_shown_again(user, two_organs, tmp_path):
    scan, labels = two_organs
    for name in "abc":
        nd.write_scan(tmp_path / "images" / f"{name}.nii.gz", scan)
    for name in "bc":
        nd.write_scan(tmp_path / "labels" / f"{name}.nii.gz", scan.with_data(labels))
    user.open_review(tmp_path / "images", tmp_path / "labels")
    user.open_case("a")
    user.add_structure("ball")
    user.click_button("scribble")
    paint_stroke(user, 8, [[24, 72], [36, 72], [30, 66], [30, 78]])
    user.click_button("background")
    paint_stroke(user, 8, [[13, 55], [13, 89], [47, 89], [47, 55]])
    user.open_case("b")
    (annotation,) = [item for item in user.read_annotations() if item.scan.name == "a"]
    assert compute_dice(annotation.to_full_mask()[8], labels[8] == 2) > 0.9
    user.open_case("a")
    (layer,) = user.workspace.sync.labels.get_views("scribbles")
    assert len(np.unique(layer.data)) == 3
