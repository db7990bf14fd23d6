import numpy as np
import pytest
from napari.layers import Layer
from napari.settings import get_settings
from qtpy.QtCore import Qt

import napari_deform as nd
from napari_deform.geometry.distances import measure_to_curve
from napari_deform.plugin import commands
from napari_deform.plugin.layer_sync.scans import to_layer_data
from napari_deform.plugin.overlays.mreps import MREP_KEY
from napari_deform.synthetic.pictures import make_rough_outline


def add_scan_with_model(user, scan, model):
    """Activate `model`, add `scan` to the viewer, and return its image layer."""
    user.use_model(model)
    image_layer = user.viewer.add_layer(Layer.create(*to_layer_data(scan)))
    user.wait_until_idle()
    return image_layer


def measure_to_last_shape(layer, point):
    """Return the distance from `point` to the last shape of the Shapes `layer`, in world units."""
    return measure_to_curve(np.array([point], float), layer.data[-1].astype(float) * layer.scale)[0]


def test_snapping_pins_vertex_drag_and_verdict_keys(user, bladder_cases, bladder_model):
    case = bladder_cases[5]
    true_outline = case.outlines["bladder"]
    add_scan_with_model(user, case.image, bladder_model)
    layer = user.viewer.add_shapes(units="mm")
    user.dock.fit_panel.snapping.setChecked(True)
    user.draw_polygon(layer, make_rough_outline(true_outline, 0))
    user.wait_until_idle()
    assert measure_to_curve(true_outline, layer.data[0].astype(float)).mean() < 0.6

    user.click_button("pin")
    pins = [
        true_outline[index] + fraction * (true_outline[index] - true_outline.mean(0))
        for index, fraction in ((10, 0.2), (50, -0.15))
    ]
    for pin in pins:
        user.click_canvas(pin)
        user.wait_until_idle()
    assert max(measure_to_last_shape(layer, pin) for pin in pins) < 0.5
    assert measure_to_last_shape(layer, true_outline[80]) < 1.5

    dragged_vertices = layer.data[0].copy()
    dragged_vertices[32] += 0.2 * (dragged_vertices[32] - dragged_vertices.mean(0))
    layer.data = [dragged_vertices]
    user.wait_until_idle()
    assert measure_to_last_shape(layer, dragged_vertices[32]) < 0.1
    # The neighbouring vertices moved with the dragged one.
    assert measure_to_last_shape(layer, dragged_vertices[35]) > 3

    user.press_key(Qt.Key.Key_N)
    assert layer.features["state"].tolist() == ["rejected"]
    user.click_button("undo")
    user.press_key(Qt.Key.Key_K)
    assert layer.features["state"].tolist() == ["accepted"]


def test_accept_without_snapping_keeps_outline_and_triggers_retraining(user, bladder_cases):
    user.viewer.open_sample("napari-deform", "pelvic-ct")
    user.dock.train_panel.options.effort.value = 0.01
    user.dock.train_panel.options.retraining.value = True
    user.click_button("train")
    user.viewer.dims.set_current_step(0, 7)
    layer = user.viewer.layers["outlines"]
    outline = make_rough_outline(bladder_cases[7].outlines["bladder"], 0) / 1.2
    layer.add_polygons([np.insert(outline, 0, 7, axis=1)])
    drawn_vertices = layer.data[-1].copy()
    user.click_button("accept")
    np.testing.assert_array_equal(layer.data[-1], drawn_vertices)
    assert len(user.workspace.model.segmenters[0].training_shapes) == 6


def test_fit_started_by_click_is_completed_and_measured(user, bladder_cases, bladder_model, tmp_path):
    case = bladder_cases[8]
    fat = np.random.default_rng(0).normal(-45, 12, case.image.data.shape)
    stack = nd.Scan.from_array([fat, *[case.image.data] * 5, fat], (3, 1.2, 1.2))
    add_scan_with_model(user, stack, bladder_model)
    user.viewer.dims.set_current_step(0, 2)
    user.click_button("click_start")
    user.click_canvas([6, *case.outlines["bladder"].mean(0)])
    user.wait_until_idle()
    user.click_button("accept")
    layer = user.viewer.layers["outlines"]
    accepted_vertices = layer.data[0].copy()
    for _ in range(2):
        user.click_button("complete")
    assert sorted(vertices[0, 0] for vertices in layer.data) == [1, 2, 3, 4, 5]
    np.testing.assert_array_equal(layer.data[0], accepted_vertices)

    *slice_rows, total_row = user.export_measurements(tmp_path / "a.csv")
    expected_area = case.labels.data.sum() * 1.44
    assert [float(row["area_mm2"]) for row in slice_rows] == pytest.approx([expected_area] * 5, rel=0.03)
    assert float(total_row["volume_mm3"]) == pytest.approx(15 * expected_area, rel=0.03)


def test_pinned_mrep_stays_legal_and_becomes_example_when_accepted(user, pelvic_volumes, pelvis_model):
    scan = pelvic_volumes[3][0]
    image_layer = add_scan_with_model(user, scan, pelvis_model["bladder"])
    user.click_button("fit")
    (surface_layer,) = user.workspace.mreps.list_layers()
    assert user.read_examples() == []
    section_layer = user.viewer.layers["guides"]
    section_points = section_layer.data[:, 0] * section_layer.scale / image_layer.scale
    pin = section_points[section_points[:, 2].argmax()] + [0, 0, 5]
    user.click_button("pin")
    user.click_canvas(image_layer.data_to_world(pin))
    user.wait_until_idle()
    mrep = surface_layer.metadata[MREP_KEY].mrep
    assert np.linalg.norm(mrep.boundary - scan.to_mm(pin), axis=1).min() < 1.3
    assert mrep.is_legal
    user.click_button("accept")
    assert [name for name, *_ in user.read_examples()] == ["bladder"]


@pytest.mark.parametrize("action", ["remove the image", "remove the outline", "rename", "close the dock"])
def test_tolerates_viewer_changes_during_fit(action, user, bladder_cases, bladder_model):
    add_scan_with_model(user, bladder_cases[6].image, bladder_model)
    image_layer = add_scan_with_model(user, bladder_cases[5].image, bladder_model)
    outline = make_rough_outline(bladder_cases[5].outlines["bladder"], 0)
    shapes_layer = user.viewer.add_shapes([outline], shape_type="polygon", units="mm")
    user.click_button("fit", wait=False)
    if action == "close the dock":
        user.viewer.window.remove_dock_widget(user.dock)
        user.dock.deleteLater()
    elif action == "rename":
        image_layer.name = "other"
        shapes_layer.name = "other"
    else:
        user.viewer.layers.remove(image_layer if "image" in action else shapes_layer)
    user.wait_until_idle()
    expected_vertex_count = 8 if "remove" in action else 128
    assert len(shapes_layer.data[0]) == expected_vertex_count


def test_shortcuts_do_not_conflict_with_napari_shortcuts():
    napari_keys = {str(key).upper() for keys in get_settings().shortcuts.shortcuts.values() for key in keys}
    assert "Z" in napari_keys or "P" in napari_keys
    assert not napari_keys & set(commands.KEYS.values())


def test_reject_clears_labels_layer_and_undo_restores_it(user, bladder_cases, bladder_model):
    image_layer = add_scan_with_model(user, bladder_cases[5].image, bladder_model)
    user.dock.fit_panel.paint.setChecked(True)
    user.click_button("fit")
    labels_layer = user.viewer.layers[f"{image_layer.name} fits"]
    user.click_button("reject")
    assert not labels_layer.data.any()
    user.click_button("undo")
    assert labels_layer.data.any()
    user.click_button("accept")
    assert user.read_examples() == [("bladder", "1 outline", image_layer.name)]


def test_path_stays_open_through_fit_pin_and_accept(user, bladder_cases, bladder_arcs, line_model, tmp_path):
    image_layer = add_scan_with_model(user, bladder_cases[6].image, line_model)
    layer = user.viewer.add_shapes([1.2 * bladder_arcs[6][::8] + 3], shape_type="path", units="mm")
    user.click_button("fit")
    assert layer.shape_type == ["path"]
    assert np.median(measure_to_curve(layer.data[0].astype(float), 1.2 * bladder_arcs[6])) < 0.8
    user.click_button("pin")
    pin = 1.2 * bladder_arcs[6][20] - [5, 0]
    user.click_canvas(pin)
    user.wait_until_idle()
    assert measure_to_last_shape(layer, pin) < 0.6
    user.click_button("accept")
    assert user.read_examples() == [("line", "1 line", image_layer.name)]
    assert "length_mm" in user.export_measurements(tmp_path / "a.csv")[0]


def test_measures_labels_layer(user, bladder_cases, tmp_path):
    case = bladder_cases[5]
    add_scan_with_model(user, case.image, nd.Model())
    user.viewer.add_layer(Layer.create(*to_layer_data(case.labels, "labels")))
    (row,) = user.export_measurements(tmp_path / "a.csv")
    assert float(row["area_mm2"]) == pytest.approx(1.44 * case.labels.data.sum())
