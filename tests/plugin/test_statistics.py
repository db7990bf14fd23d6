import numpy as np
import pytest
from qtpy.QtCore import QPoint, Qt

from napari_deform.geometry.masks import compute_dice
from napari_deform.plugin.layer_sync.scans import to_layer_data
from napari_deform.plugin.overlays.mreps import MREP_KEY
from napari_deform.synthetic.volumes import get_voxel_positions, make_centred_grid


def test_train_and_fit_buttons_support_mreps(user, pelvic_volumes):
    image_layer, *other_layers = user.viewer.open_sample("napari-deform", "pelvic-ct-3d")
    assert len(user.read_examples()) == 6
    train_panel = user.dock.train_panel
    for row in (1, 3, 5):
        train_panel.table.item(row, 0).setCheckState(Qt.CheckState.Unchecked)
    train_panel.options.effort.value = 0.06
    user.click_button("train")
    assert user.read_examples()[0][1].startswith("Dice 0.9")
    assert "1: an m-rep" in train_panel.model_note.text()

    for layer in other_layers:
        layer.visible = False
    user.dock.fit_panel.paint.setChecked(True)
    user.click_button("fit")
    mask = user.viewer.layers[f"{image_layer.name} fits"].data
    assert compute_dice(mask, pelvic_volumes[3][1].data == 1) > 0.93
    assert "confidence" in user.dock.fit_panel.mreps.readout.text()


def test_mrep_mode_slider_scatter_selection_and_export(user, pelvis_model, tmp_path):
    user.use_model(pelvis_model)
    panel = user.open_widget("Shape statistics")
    user.wait_until_idle()
    volumes = []
    for score in (-2, 2):
        panel.sliders[0].setValue(score)
        user.wait_until_idle()
        volumes.append(user.viewer.layers["model shape"].metadata[MREP_KEY].mrep.volume)
    space = panel.study.population.space
    expected_mreps = [space.to_legal_mrep(space.modes.reconstruct(np.array([score]))) for score in (-2, 2)]
    assert volumes == pytest.approx([mrep.volume for mrep in expected_mreps])

    panel.scatter.draw()
    x, y = panel.scatter.figure.axes[0].transData.transform(panel.study.population.scores[1, :2])
    click_position = QPoint(round(x), round(panel.scatter.height() - y))
    user.qtbot.mouseClick(panel.scatter, Qt.MouseButton.LeftButton, pos=click_position)
    assert user.viewer.layers["synthetic-pelvis-3d-01"].visible

    panel.export(tmp_path)
    user.wait_until_idle()
    assert "mean_thickness_mm" in (tmp_path / "shapes.csv").read_text()
    assert len(list((tmp_path / "aligned").glob("*.ply"))) == 3


def test_contour_model_fits_without_start_and_compares_groups(user, bladder_cases, bladder_model, tmp_path):
    data, options, _ = to_layer_data(bladder_cases[6].image)
    user.viewer.add_image(data, **options)
    user.use_model(bladder_model)
    user.click_button("fit")
    expected_centre = np.argwhere(bladder_cases[6].labels.data).mean(0)
    assert user.viewer.layers["outlines"].data[0].mean(0) == pytest.approx(expected_centre, abs=2)

    panel = user.open_widget("Shape statistics")
    user.wait_until_idle()
    csv_lines = [f"{case.image.name};{group}" for case, group in zip(bladder_cases, "aabbb", strict=False)]
    (tmp_path / "groups.csv").write_text("\n".join(["Case;Group", *csv_lines]))
    panel.load_groups(tmp_path / "groups.csv")
    panel.compare()
    user.wait_until_idle()
    assert user.status_text.startswith("Overall p = ")
    assert len(user.viewer.layers["model shape"].data) == 64


def test_compares_labels_layers_and_turns_camera_to_largest_difference(user):
    grid = make_centred_grid(np.full(3, 50), (1.5, 1.5, 1.5))
    x, y, z = np.moveaxis(get_voxel_positions(grid), -1, 0)
    for index in range(10):
        x_radius, y_radius, z_radius = np.random.default_rng(index).normal([13, 20, 9], 0.2)
        bump = 0.8 * (index % 2) * np.exp(-((x - 13) ** 2 + y**2 + z**2) / 60)
        is_inside = (x / x_radius) ** 2 + (y / y_radius) ** 2 + (z / z_radius) ** 2 < 1 + bump
        data, options, _ = to_layer_data(
            grid.with_data(is_inside.astype("u1")), "labels", name=f"case {index}"
        )
        user.viewer.add_labels(data, **options).visible = False
    panel = user.open_widget("Shape statistics")
    user.click_button("study_layers")
    for index in range(10):
        panel.groups.item(index, 1).setText("ab"[index % 2])
    panel.compare()
    user.wait_until_idle()
    assert panel.study.comparison.p_value < 0.05
    layer = user.viewer.layers["model shape"]
    assert layer.colormap.name == "displacement, mm: b less a"
    world_vertices = layer.vertices * layer.scale
    peak_direction = world_vertices[layer.vertex_values.argmax()] - world_vertices.mean(0)
    assert peak_direction @ user.viewer.scene.camera.view_direction < -0.7 * np.linalg.norm(peak_direction)
