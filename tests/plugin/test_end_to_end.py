"""End-to-end workflows in a real window, mostly with automatic retraining on."""

import csv
import warnings
from datetime import date

import numpy as np
import pydicom
import pytest
from qtpy.QtCore import Qt
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QDockWidget, QPushButton

import napari_deform as nd
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice
from napari_deform.io.labels import flatten_labels, read_label_file


def draw_on_current_slice(user, vertices):
    """Draw a polygon with the Draw tool. `vertices` are 2D world coordinates."""
    if not user.dock.toolbar.tools["draw"].isChecked():
        user.click_button("draw")
    user.draw_polygon(user.viewer.layers["outlines"], np.insert(vertices, 0, user.viewer.dims.point[0], 1))
    user.wait_until_idle()


def list_corrections(user):
    """Return the text of each correction that the Fit tab lists."""
    return [str(constraint) for constraint in user.dock.fit_panel.constraints]


def test_annotates_trains_corrects_and_exports_across_restart(start_napari, bladder_cases, tmp_path):
    for name, case in zip("abcd", bladder_cases, strict=False):
        stack = nd.Scan.from_array([case.image.data] * 3, (8, 1.2, 1.2))
        nd.write_scan(tmp_path / "in" / f"{name}.nii", stack)
    user = start_napari()
    user.dock.train_panel.options.effort.value = 0.06
    user.open_review(tmp_path / "in")
    user.click_button("accept")
    assert "as empty" in user.status_text
    user.click_button("undo")
    user.add_structure("bladder")
    for case in bladder_cases[:3]:
        draw_on_current_slice(user, curves.resample(case.outlines["bladder"], 16))
        user.click_button("accept")
        user.click_button("next")
        user.wait_until_idle()
    assert "Press Train" in user.dock.hint.text()
    user.click_button("train")
    user.click_button("segment_all")
    user.wait_until_idle()
    user.open_case("d")
    true_outline = bladder_cases[3].outlines["bladder"]
    centre = true_outline.mean(0)
    radial_vector = true_outline[0] - centre
    pin = np.array([8, *(true_outline[0] + 0.2 * radial_vector)])
    user.viewer.dims.set_current_step(0, 1)
    user.click_button("pin")
    user.click_canvas(pin)
    user.wait_until_idle()
    user.viewer.close()

    user = start_napari()
    user.dock.train_panel.options.effort.value = 0.01
    user.open_review(tmp_path / "in")
    assert [structure.name for structure in user.workspace.model.structures] == ["bladder"]
    assert len(list_corrections(user)) == 1
    user.viewer.dims.set_current_step(0, 0)
    shrunk_outline = centre + 0.85 * (curves.resample(true_outline, 8) - centre)
    draw_on_current_slice(user, shrunk_outline)
    user.viewer.layers["outlines"].selected_data = set()
    user.click_button("fit")
    assert [text.split()[0] for text in sorted(list_corrections(user))] == ["pin", "redrawn"]
    assert user.viewer.layers["outlines"].nshapes == 3
    user.rename_structure("bladder", "urinary bladder")
    previous_model = user.workspace.model
    user.click_button("accept")
    assert user.workspace.model.segmenters[0].network_class is not previous_model.segmenters[0].network_class
    user.export_review(tmp_path / "out")

    mask = nd.read_scan(tmp_path / "out" / "masks" / "d.nii")
    assert compute_dice(mask.data[0], curves.fill(shrunk_outline, bladder_cases[3].image)) > 0.98
    position_inside_pin = pin - [0, *(0.06 * radial_vector)]
    assert mask.data[tuple(np.round(position_inside_pin / mask.spacing).astype(int))]
    rows = list(csv.DictReader((tmp_path / "out" / "measurements.csv").read_text().splitlines()))
    expected_rows = {(name, "accepted", "urinary bladder") for name in "abcd"}
    assert {(row["case"], row["verdict"], row["structure"]) for row in rows} == expected_rows
    assert float(rows[-1]["volume_ml"]) == pytest.approx(mask.data.sum() * 8 * 1.44 / 1000)
    user.click_button("previous_model")
    assert user.workspace.model.segmenters[0].network_class is previous_model.segmenters[0].network_class


def test_segments_dicom_series_and_exports_corrected_renamed_rtstruct(
    start_napari, pelvic_volumes, pelvis_model, write_series, tmp_path
):
    image = pelvic_volumes[3][0]
    write_series(tmp_path / "in" / "p1", image.data[::-1].clip(-1024).astype(int), spacing=image.spacing)
    pelvis_model.save(tmp_path / "colleague.deform")
    user = start_napari()
    user.dock.train_panel.options.effort.value = 0.1
    user.viewer.open(tmp_path / "colleague.deform", plugin="napari-deform")
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        user.open_review(tmp_path / "in")
        user.click_button("segment_all")
        user.wait_until_idle()
        assert user.viewer.dims.nsteps == image.data.shape
        user.rename_structure("bladder", "Bladder_O")
        user.dock.structures.table.selectRow(0)
        user.dock.structures.recolour(QColor("#ff8000"))
        user.wait_until_idle()

        slice_areas = (user.document.to_segmentation().mask == 1).sum((1, 2))
        drawn_slice = int(slice_areas.argmax())
        user.viewer.dims.set_current_step(0, drawn_slice)
        positions = np.argwhere(user.document.to_segmentation().mask[drawn_slice] == 1) * image.spacing[1:]
        outline = curves.make_ellipse(positions.mean(0) + 3, *np.diag(np.ptp(positions, axis=0) / 2), 10)
        draw_on_current_slice(user, outline)

        painted_slice = drawn_slice + 3
        user.viewer.dims.set_current_step(0, painted_slice)
        user.click_button("paint")
        top_pixel = np.argwhere(user.document.to_segmentation().mask[painted_slice] == 1)[0]
        painted_voxel = (painted_slice, *(top_pixel - [2, 0]))
        user.click_canvas(np.multiply(painted_voxel, image.spacing))
        user.wait_until_idle()
        assert list_corrections(user) == [f"redrawn slice {drawn_slice}", f"redrawn slice {painted_slice}"]
        user.click_button("accept")
        user.wait_until_idle()
    assert not [warning for warning in caught_warnings if "units" in str(warning.message)]
    assert user.workspace.model.segmenters[0].network_class.network.case_count == 4
    user.export_review(tmp_path / "out")

    rtstruct_path = tmp_path / "out" / "structures" / "p1.dcm"
    rtstruct = pydicom.dcmread(rtstruct_path)
    rois = [(roi.ROIName, roi.ROIGenerationAlgorithm) for roi in rtstruct.StructureSetROISequence]
    assert rois == [("Bladder_O", "AUTOMATIC"), ("prostate", "AUTOMATIC")]
    assert list(rtstruct.ROIContourSequence[0].ROIDisplayColor) == [255, 128, 0]
    assert rtstruct.StructureSetDate == date.today().strftime("%Y%m%d")
    scan = nd.read_scan(tmp_path / "in" / "p1")
    labels = flatten_labels(read_label_file(rtstruct_path, scan)[0], scan)
    np.testing.assert_array_equal(labels, nd.read_scan(tmp_path / "out" / "masks" / "p1.nii.gz").data)
    outline_mask = curves.fill(outline, scan.extract_plane((drawn_slice, None, None)))
    assert compute_dice(labels[drawn_slice] == 1, outline_mask) > 0.985
    assert labels[painted_voxel] == 1

    user.click_button("remove_correction")
    assert list_corrections(user) == [f"redrawn slice {drawn_slice}"]


def test_widgets_share_one_dock_with_main_buttons_visible(user):
    user.viewer.open_sample("napari-deform", "pelvic-ct-3d")
    tabs_by_widget = {
        "Review a folder": "Cases",
        "Shape statistics": "Statistics",
        "Perturbation clouds": "Trust",
    }
    for widget_name, tab_text in tabs_by_widget.items():
        user.open_widget(widget_name)
        user.wait_until_idle()
        docks = user.dock.window().findChildren(QDockWidget)
        plugin_docks = [dock for dock in docks if "deform" in dock.windowTitle().lower()]
        assert len([dock for dock in plugin_docks if dock.isVisible()]) == 1
        assert user.dock.get_current_tab()[0] == tab_text
        assert user.dock.window().height() <= 768
        for object_name in ("train", "fit", "accept", "pin", "undo"):
            button = user.dock.findChild(QPushButton, object_name)
            # Another test process may have a window in front, as they share the display.
            window = user.dock.window()
            assert window.childAt(button.mapTo(window, button.rect().center())) is button


def test_case_table_forwards_shortcut_keys(user, bladder_cases, tmp_path):
    for name, case in zip("ab", bladder_cases, strict=False):
        nd.write_scan(tmp_path / "in" / f"{name}.nii", case.image)
    panel = user.open_review(tmp_path / "in")
    user.qtbot.keyClick(panel.cases.table, Qt.Key.Key_J)
    user.wait_until_idle()
    assert panel.session.case_name == "b"


def test_merges_and_hides_structures_and_renames_only_existing_labels(user, neck_cases, neck_model):
    image, labels = neck_cases[6]
    other_image, other_labels = neck_cases[7]
    user.workspace.load_model(neck_model)
    user.viewer.add_image(image.data, name="neck")
    user.viewer.add_labels(labels.data, name="neck labels", visible=False)
    user.click_button("fit")
    user.read_examples()
    user.rename_structure("right gland", "left gland")
    layer = user.viewer.layers["outlines"]
    assert sorted(layer.features["structure"]) == ["left gland"] * 2 + ["windpipe wall"] * 2
    result = user.workspace.model.segment(other_image)
    assert compute_dice(result["left gland"].mask, other_labels.data > 1) > 0.9

    user.dock.structures.table.item(0, 0).setCheckState(Qt.CheckState.Unchecked)
    user.wait_until_idle()
    assert sorted(layer.edge_color[:, 3]) == [0, 0, 1, 1]

    user.rename_structure("1", "trachea")
    user.viewer.add_image(other_image.data, name="other")
    user.viewer.add_labels(other_labels.data, name="other labels")
    examples = [(structure_name, image_name) for structure_name, _, image_name in user.read_examples()]
    assert examples[::3] == [("trachea", "neck"), ("1", "other")]

    user.dock.train_panel.table.cellDoubleClicked.emit(0, 2)
    user.dock.train_panel.image_menu.actions()[1].trigger()
    user.dock.train_panel.image_menu.close()
    assert {image_name for *_, image_name in user.read_examples()} == {"other"}
