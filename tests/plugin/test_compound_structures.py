"""Multiple structures, rings, instances and channels in a real window."""

import numpy as np

import napari_deform as nd
from napari_deform.geometry.masks import compute_dice
from napari_deform.plugin.layer_sync import scans


def test_ring_structure_is_trained_fitted_measured_accepted_and_deleted(
    user, neck_cases, neck_model, tmp_path
):
    user.viewer.open_sample("napari-deform", "neck")
    assert [name for name, *_ in user.read_examples()] == ["windpipe wall", "right gland", "left gland"]
    user.dock.train_panel.options.effort.value = 0.01
    user.click_button("train")
    assert user.workspace.model.structures == neck_model.structures
    user.use_model(neck_model)  # which is trained on the same cases, for longer
    user.viewer.dims.set_current_step(0, 7)
    user.dock.fit_panel.paint.setChecked(True)
    user.click_button("fit")
    layer = user.viewer.layers["outlines"]
    fitted_labels = user.viewer.layers["synthetic neck fits"].data
    true_labels = neck_cases[7][1].data
    expected_names = ["windpipe wall", "windpipe wall", "right gland", "left gland"]
    assert layer.features["structure"].tolist() == expected_names
    assert min(compute_dice(fitted_labels[7] == value, true_labels == value) for value in (1, 2, 3)) > 0.9
    user.viewer.layers.selection.active = layer
    areas = {row["structure"]: float(row["area_mm2"]) for row in user.export_measurements(tmp_path / "a.csv")}
    assert areas["windpipe wall"] == np.count_nonzero(fitted_labels == 1)

    user.click_button("accept")
    assert layer.features["state"].tolist() == ["accepted"] * 4
    assert ("windpipe wall", "2 outlines", "synthetic neck") in user.read_examples()
    # Deleting the hole deletes its outer contour too.
    layer.selected_data = {1}
    user.click_button("delete")
    assert layer.features["structure"].tolist() == ["right gland", "left gland"]


def test_fit_finds_all_instances_and_click_restores_deleted_one(user, cell_cases, cell_model, tmp_path):
    image, labels = cell_cases[4]
    user.viewer.add_image(image)
    user.use_model(cell_model)
    user.click_button("fit")
    layer = user.viewer.layers["outlines"]
    assert layer.nshapes == labels.max()
    centre = layer.data[2].mean(0)
    layer.selected_data = {2}
    user.click_button("delete")
    assert layer.nshapes == labels.max() - 1
    user.click_button("click_start")
    for _ in range(2):
        user.click_canvas(centre)
        user.wait_until_idle()
    instance_ids = [int(row["instance"]) for row in user.export_measurements(tmp_path / "a.csv")]
    assert instance_ids == list(range(1, labels.max() + 1))


def test_channel_layers_are_treated_as_one_image(user, cell_cases, cell_model):
    image, labels = cell_cases[5]
    first_layer, *_ = user.viewer.add_image(image, channel_axis=-1)
    assert scans.list_images(user.viewer) == [first_layer]
    user.use_model(cell_model)
    user.click_button("fit")
    assert user.viewer.layers["outlines"].nshapes == labels.max()


def test_colour_file_opens_as_rgb_and_label_mode_is_selectable(user, cell_cases, tmp_path):
    image, labels = cell_cases[4]
    nd.write_scan(tmp_path / "a.png", nd.Scan.from_array(labels).with_colours(image))
    (layer,) = user.viewer.open(tmp_path / "a.png", plugin="napari-deform")
    np.testing.assert_array_equal(layer.data, image)
    user.viewer.add_labels(labels)
    user.read_examples()
    train_panel = user.dock.train_panel
    train_panel.options.energy.value = "edge"
    user.click_button("train")
    expected_note = "The model has 1 structure.\nLabel values were taken as instances of one structure."
    assert train_panel.model_note.text() == expected_note
    train_panel.values.setCurrentText("Label values are structures")
    user.click_button("train")
    assert len(user.workspace.model.structures) == labels.max()


def test_shape_kind_is_selectable_per_structure(user):
    user.viewer.open_sample("napari-deform", "pelvic-ct-3d")
    user.read_examples()
    train_panel = user.dock.train_panel
    for combo_box, text in ((train_panel.kind_structure, "2"), (train_panel.kind, "Contours")):
        combo_box.setCurrentText(text)
        combo_box.activated.emit(combo_box.currentIndex())
    train_panel.options.effort.value = 0.01
    user.click_button("train")
    assert [segmenter.kind for segmenter in user.workspace.model.segmenters] == ["mrep", "snake"]
    assert "2: contours on each slice" in train_panel.model_note.text()
