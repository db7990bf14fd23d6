import nibabel as nib
import numpy as np
import pytest
from npe2 import PluginManifest
from qtpy.QtWidgets import QAbstractButton, QAbstractSpinBox, QComboBox, QToolButton

import napari_deform as nd
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice
from napari_deform.io.formats.shapes_csv import read_drawings
from napari_deform.plugin import demo
from napari_deform.synthetic.pictures import make_rough_outline


def make_start(case, seed=0):
    """Return a rough outline of the bladder of `case`, in pixel coordinates."""
    return case.image.to_index(make_rough_outline(case.outlines["bladder"], seed))


def compute_outline_dice(vertices, case):
    """Return the Dice between the labels of `case` and a polygon with `vertices` in pixel coordinates."""
    mask = curves.fill(case.image.to_mm(np.asarray(vertices, float)), case.image)
    return compute_dice(mask, case.labels.data)


def test_train_draw_fit_undo_and_accept_with_mouse(user, bladder_cases):
    demo.prepare(user.viewer)
    assert user.read_examples() == [("bladder", "5 outlines", "synthetic pelvic CT")]
    user.dock.train_panel.options.effort.value = 0.08
    user.click_button("train")
    user.viewer.dims.set_current_step(0, 6)
    layer = user.viewer.layers["outlines"]
    case = bladder_cases[6]
    user.draw_polygon(layer, np.insert(make_start(case) * 1.2, 0, 6, axis=1))
    drawn_vertices = layer.data[-1].copy()
    assert 0.7 < compute_outline_dice(drawn_vertices[:, 1:], case) < 0.93

    user.click_button("fit")
    assert layer.nshapes == 6
    assert compute_outline_dice(layer.data[-1][:, 1:], case) > 0.965
    assert (layer.data[-1][:, 0] == 6).all()
    assert "mm²" in user.dock.fit_panel.readout.text()
    # A fit is not a training example until it is accepted.
    assert user.read_examples()[0][1] == "5 outlines"

    user.click_button("undo")
    np.testing.assert_array_equal(layer.data[-1], drawn_vertices)
    user.click_button("redo")
    user.click_button("accept")
    assert user.read_examples()[0][1] == "6 outlines"


@pytest.mark.parametrize("shape_type", ["polygon", "ellipse", "rectangle"])
def test_fits_on_scaled_translated_and_flipped_layer(user, bladder_cases, bladder_model, shape_type):
    case = bladder_cases[5]
    image_layer = user.viewer.add_image(case.image.data, scale=(2, -2), translate=(100, -30))
    vertices = make_start(case)
    if shape_type != "polygon":
        half_size = np.ptp(vertices, axis=0) / 2 * (0.9 if shape_type == "rectangle" else 1)
        vertices = vertices.mean(0) + half_size * [[-1, -1], [-1, 1], [1, 1], [1, -1]]
    world_vertices = np.array([image_layer.data_to_world(vertex) for vertex in vertices])
    shapes_layer = user.viewer.add_shapes([world_vertices], shape_type=shape_type)
    user.use_model(bladder_model)
    user.dock.fit_panel.paint.setChecked(True)
    user.click_button("fit")
    fitted_vertices = [image_layer.world_to_data(vertex) for vertex in shapes_layer.data[0]]
    assert compute_outline_dice(fitted_vertices, case) > 0.96
    labels_layer = user.viewer.layers[f"{image_layer.name} fits"]
    assert compute_dice(labels_layer.data, case.labels.data) > 0.96
    user.click_button("undo")
    assert shapes_layer.shape_type == [shape_type]
    # The labels layer shows the start outline again.
    assert compute_dice(labels_layer.data, case.labels.data) < 0.95


def test_fits_in_view_with_reordered_axes(user, bladder_cases, bladder_model):
    case = bladder_cases[7]
    user.viewer.add_image(np.stack([case.image.data] * 4, 1), scale=(1.2, 5, 1.2))
    user.viewer.dims.order = (1, 2, 0)
    user.viewer.dims.set_current_step(1, 2)
    user.viewer.reset_view()
    layer = user.viewer.add_shapes(ndim=3)
    user.use_model(bladder_model)
    user.draw_polygon(layer, np.insert(make_start(case) * 1.2, 1, 10, axis=1))
    user.click_button("fit")
    assert layer.data[0][:, 1] == pytest.approx(10)
    assert compute_outline_dice(layer.data[0][:, [0, 2]] / 1.2, case) > 0.96


def test_fit_without_model_snaps_to_edges(user):
    disc = np.hypot(*(np.indices((100, 100)) - 50)) < 25
    user.viewer.add_image(disc * 100.0)
    layer = user.viewer.add_shapes([np.array([[22, 30], [22, 78], [72, 78], [72, 30]])], shape_type="ellipse")
    user.click_button("fit")
    assert np.linalg.norm(layer.data[0] - 50, axis=1) == pytest.approx(25, abs=1)


def test_outline_is_paired_with_image_visible_when_drawn(user, bladder_cases):
    image_layers = [
        user.viewer.add_image(case.image.data, name=name)
        for name, case in zip("abc", bladder_cases, strict=False)
    ]
    shapes_layer = user.viewer.add_shapes()
    for index in (2, 1):
        shapes_layer.add_polygons([make_start(bladder_cases[index])])
        image_layers[index].visible = False
    image_layers[1].name = "renamed"
    assert user.read_examples() == [("object", "1 outline", "c"), ("object", "1 outline", "renamed")]
    user.viewer.layers.remove(image_layers[2])
    assert user.read_examples() == [("object", "1 outline", "renamed")]


def test_labels_are_paired_by_name_and_nested_outlines_become_two_structures(user, heart_cases):
    case = heart_cases[0]
    user.viewer.add_image(case.image.data, name="case1")
    user.viewer.add_image(case.image.data, name="case10")
    user.viewer.add_labels((case.labels.data > 0).astype(np.uint8), name="case10_mask")
    user.viewer.add_labels(case.labels.data.copy(), name="case1_mask")
    examples = [(structure_name, image_name) for structure_name, _, image_name in user.read_examples()]
    assert examples == [("1", "case10"), ("1", "case1"), ("2", "case1")]
    outlines = [outline / 0.7 for outline in case.outlines.values()]
    user.viewer.add_shapes(outlines, shape_type="polygon", name="case1")
    assert [structure_name for structure_name, *_ in user.read_examples()][3:] == ["outer", "inner"]


def test_missing_inputs_are_reported_and_cancel_keeps_previous_model(user):
    user.click_button("train")
    assert "no examples" in user.status_text
    user.click_button("fit")
    assert "rough outline" in user.status_text
    user.viewer.open_sample("napari-deform", "echocardiogram")
    previous_model = user.workspace.model
    user.click_button("train", wait=False)
    user.qtbot.waitUntil(lambda: user.dock.status_bar.bar.value() > 2, timeout=60_000)
    user.click_button("cancel")
    assert user.status_text == "Cancelled."
    assert user.workspace.model is previous_model


def test_scan_opens_in_canonical_orientation_and_layers_save_on_file_grid(user, tmp_path):
    data = np.random.default_rng(0).normal(size=(20, 30, 8)).astype(np.float32)
    affine = np.array([[0, 0, 3, 5], [-1, 0, 0, 6], [0, 2, 0, 7], [0, 0, 0, 1.0]])
    nib.save(nib.Nifti1Image(data, affine), tmp_path / "scan.nii.gz")
    (image_layer,) = user.viewer.open(tmp_path / "scan.nii.gz", plugin="napari-deform")
    assert (image_layer.data.shape, tuple(image_layer.scale)) == ((30, 20, 8), (2, 1, 3))

    mask = (image_layer.data > 1).astype(np.uint8)
    labels_layer = user.viewer.add_labels(mask, scale=image_layer.scale, units=image_layer.units)
    labels_layer.save(str(tmp_path / "mask.nii.gz"), plugin="napari-deform")
    np.testing.assert_array_equal(nib.load(tmp_path / "mask.nii.gz").dataobj, data > 1)
    np.testing.assert_array_equal(nib.load(tmp_path / "mask.nii.gz").affine, affine)

    vertices = np.array([[4, 2, 1], [4, 12, 1], [4, 12, 6]])
    world_vertices = vertices * image_layer.scale
    shapes_layer = user.viewer.add_shapes([world_vertices], shape_type="polygon", units=image_layer.units)
    shapes_layer.save(str(tmp_path / "scan.csv"), plugin="napari-deform")
    np.testing.assert_allclose(read_drawings(tmp_path / "scan.csv")[0].vertices, vertices)
    (loaded_layer,) = user.viewer.open(tmp_path / "scan.csv", plugin="napari-deform")
    assert loaded_layer.data_to_world(loaded_layer.data[0][1]) == pytest.approx((8, 12, 3))


def test_mask_opens_as_labels_layer_and_model_file_becomes_active(
    user, bladder_cases, bladder_model, tmp_path
):
    nd.write_scan(tmp_path / "mask.png", bladder_cases[0].labels)
    layer = user.viewer.open(tmp_path / "mask.png", plugin="napari-deform")[0]
    assert type(layer).__name__ == "Labels"
    bladder_model.save(tmp_path / "m.deform")
    user.viewer.open(tmp_path / "m.deform", plugin="napari-deform")
    assert user.dock.train_panel.model_note.text().startswith("The model has 1 structure")


def test_manifest_imports_and_enabled_controls_have_tooltips(user):
    manifest = PluginManifest.from_distribution("napari-deform")
    manifest.validate_imports()
    for widget in manifest.contributions.widgets:
        window = user.open_widget(widget.display_name).window()
        controls = window.findChild(type(user.dock)).findChildren(
            (QAbstractButton, QAbstractSpinBox, QComboBox)
        )
        # Exclude the controls that Qt creates internally.
        plugin_controls = [
            control
            for control in controls
            if not control.objectName().startswith("qt_")
            and type(control) not in (QAbstractButton, QToolButton)
        ]
        assert [control for control in plugin_controls if not control.toolTip() and control.isEnabled()] == []
