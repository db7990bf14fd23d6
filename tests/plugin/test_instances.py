import numpy as np
import pytest
import shapely
from qtpy.QtCore import Qt

import napari_deform as nd
from napari_deform.editing import instances
from napari_deform.geometry.scan import as_scan
from napari_deform.plugin.layer_sync.outlines import make_drawable
from napari_deform.plugin.layer_sync.scans import to_layer_data


def test_sample_has_one_structure_for_all_its_values(user):
    user.viewer.open_sample("napari-deform", "nuclei")
    user.read_examples()
    assert [structure.name for structure in user.dock.structures.listed] == ["object"]


def test_instance_values_leave_no_rows_in_structure_list(user, cell_cases):
    image, labels = cell_cases[4]
    user.viewer.add_image(image)
    user.viewer.add_labels(labels)
    user.read_examples()
    assert [structure.name for structure in user.dock.structures.listed] == ["object"]


def test_cells_are_numbered_edited_and_measured(user, cell_cases, cell_model, tmp_path, monkeypatch):
    image, labels = cell_cases[4]
    data, options, _ = to_layer_data(as_scan(image))
    user.viewer.add_image(data, **options)
    user.use_model(cell_model)
    user.click_button("fit")
    layer = user.viewer.layers["outlines"]
    assert len(np.unique(layer.edge_color, axis=0)) == 9
    assert sorted(map(int, layer.text.values)) == list(range(1, 10))

    centres = [np.argwhere(labels == value).mean(0) for value in range(1, 10)]
    user.click_button("merge")
    user.drag_canvas(centres[0], (centres[0] + centres[1]) / 2, centres[1])
    panel = user.dock.measurement_panel
    assert len(panel.model.rows) == 8
    user.click_button("split")
    user.drag_canvas(centres[6] - [13, 0], centres[6], centres[6] + [13, 0])
    assert len(panel.model.rows) == layer.nshapes == 9

    panel.table.sortByColumn(panel.model.columns.index("area_px2"), Qt.SortOrder.DescendingOrder)
    panel.table.clicked.emit(panel.model.index(0, 0))
    assert np.linalg.norm(user.viewer.scene.camera.center[-2:] - np.mean(centres[:2], 0)) < 3
    assert len(layer.selected_data) == 1
    user.click_button("select")
    user.click_canvas(centres[8])
    user.wait_until_idle()
    row = panel.model.rows[panel.table.currentIndex().row()]
    assert np.linalg.norm([row["centroid_row"], row["centroid_column"]] - centres[8]) < 2

    monkeypatch.setattr(instances, "MIN_INSTANCE_CONFIDENCE", 1.01)
    for number in (1, 2):
        user.press_key(Qt.Key.Key_U)
        assert user.status_text.startswith(f"Doubtful object {number} of 6")

    user.click_button("instance_mask")
    user.viewer.layers.selection.active.save(str(tmp_path / "instances.tif"), plugin="napari-deform")
    saved = nd.read_scan(tmp_path / "instances.tif", as_labels=True).data
    np.testing.assert_array_equal(saved, user.document.to_segmentation().instances)
    assert len(user.export_measurements(tmp_path / "table.csv")) == 9


def test_polygon_with_hairline_stays_simple_in_float32():
    ring = np.array([[0, 0], [0, 9], [4, 9], [4.00002, 12], [4.00004, 9], [9, 9], [9, 0]]) + 2000
    assert shapely.Polygon(ring).is_valid and not shapely.Polygon(ring.astype(np.float32)).is_valid
    vertices = make_drawable(np.insert(ring, 0, 3, axis=1)).astype(np.float32)
    assert (vertices[:, 0] == 3).all()
    assert shapely.Polygon(vertices[:, 1:]).is_valid
    assert shapely.Polygon(vertices[:, 1:]).area == pytest.approx(81)


def test_crowded_image_is_edited_through_its_instance_layer(user, cell_cases, cell_model, monkeypatch):
    monkeypatch.setattr(instances, "MAX_UNCROWDED_SHAPES", 5)
    image, labels = cell_cases[4]
    data, options, _ = to_layer_data(as_scan(image))
    user.viewer.add_image(data, **options)
    user.use_model(cell_model)
    user.click_button("fit")
    (layer,) = user.workspace.sync.labels.get_views("instances")
    original = layer.data.copy()
    centres = [np.argwhere(labels == value).mean(0) for value in range(1, 10)]
    user.click_button("select")
    user.click_canvas(centres[0])
    user.wait_until_idle()
    assert user.viewer.layers["outlines"].nshapes == 1
    user.click_button("delete")
    deleted = original[tuple(centres[0].astype(int))]
    np.testing.assert_array_equal(layer.data, np.where(original == deleted, 0, original))
    user.click_button("split")
    user.drag_canvas(centres[6] - [13, 0], centres[6], centres[6] + [13, 0])
    np.testing.assert_array_equal(layer.data, user.document.to_segmentation().instances)
    user.click_button("accept")
    (annotation,) = user.read_annotations()
    assert len(annotation.pieces) == 9
