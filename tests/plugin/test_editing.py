"""Each editing action changes only its target. These tests use only buttons, layers and files."""

import numpy as np
import pytest
import tifffile
from napari.layers import Labels, Layer
from qtpy.QtCore import Qt

import napari_deform as nd
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice
from napari_deform.plugin.layer_sync.scans import to_layer_data

CONTROL = Qt.KeyboardModifier.ControlModifier


def start_review(user, directory, scans, model=None):
    """Open a review of `scans`, named a, b and c, at case a. With a `model`, run Segment all too."""
    for name, scan in zip("abc", scans, strict=False):
        suffix = ".png" if scan.is_colour else ".nii"
        nd.write_scan(directory / "in" / f"{name}{suffix}", scan)
    user.open_review(directory / "in")
    if model:
        user.use_model(model)
        user.click_button("segment_all")
        user.open_case("a")


def export_labels(user, directory, subdirectory="masks"):
    """Export the review, and return the label array of case a from `subdirectory`."""
    user.export_review(directory / "out")
    (path,) = (directory / "out" / subdirectory).glob("a.*")
    return nd.read_scan(path, as_labels=True).data


def make_circle(centre, radius):
    """Return the vertices of a circle. Any leading coordinates of `centre` select its plane."""
    ring = curves.make_ellipse(np.array(centre[-2:], float), *np.eye(2) * radius, 16)
    return np.column_stack([np.tile(centre[:-2], (len(ring), 1)), ring])


def add_outline(user, vertices, shape_type="polygon"):
    """Add a shape to the outlines layer."""
    user.viewer.layers["outlines"].add([vertices], shape_type=shape_type)
    user.wait_until_idle()


def start_painting(user):
    """Select the Paint tool with a brush size of 5, and return the labels layer."""
    user.click_button("paint")
    layer = user.viewer.layers.selection.active
    layer.brush_size = 5
    return layer


def reopen_review(user, start_napari, directory):
    """Close the window of `user`, open the review in a new one, and return its user."""
    user.viewer.close()
    new_user = start_napari()
    new_user.open_review(directory / "in")
    return new_user


@pytest.fixture
def cell_scan(cell_cases):
    image, labels = cell_cases[4]
    return nd.Scan.from_array(labels).with_colours(image)


def test_segment_all_preserves_accepted_labels_and_accepted_empty_case(
    user, bladder_cases, bladder_model, tmp_path
):
    labels = bladder_cases[5].labels.with_data(np.roll(bladder_cases[5].labels.data, 9, 1))
    nd.write_scan(tmp_path / "in" / "a_mask.nii", labels)
    start_review(user, tmp_path, [bladder_cases[5].image, bladder_cases[6].image])
    for name in "ab":
        user.open_case(name)
        user.click_button("accept")
    user.use_model(bladder_model)
    user.click_button("segment_all")
    np.testing.assert_array_equal(export_labels(user, tmp_path) > 0, labels.data > 0)
    assert not nd.read_scan(tmp_path / "out" / "masks" / "b.nii").data.any()


def test_delete_removes_one_contour_and_fit_does_not_restore_it(user, cell_scan, cell_model, tmp_path):
    start_review(user, tmp_path, [cell_scan], cell_model)
    layer = user.viewer.layers["outlines"]
    expected = export_labels(user, tmp_path, "instances").copy()
    centre = layer.data[0].mean(0)
    expected[expected == expected[tuple(centre.astype(int))]] = 0
    user.click_button("select")
    user.click_canvas(centre)
    user.click_button("delete")
    np.testing.assert_array_equal(export_labels(user, tmp_path, "instances"), expected)
    for button_name in ("fit", "segment_all"):
        user.click_button(button_name)
        np.testing.assert_array_equal(export_labels(user, tmp_path) > 0, expected > 0)


def test_fit_does_not_restore_contour_deleted_through_napari(user, bladder_cases, bladder_model, tmp_path):
    start_review(user, tmp_path, [bladder_cases[5].image], bladder_model)
    layer = user.viewer.layers["outlines"]
    layer.selected_data = {0}
    layer.remove_selected()
    user.wait_until_idle()
    user.click_button("fit")
    assert layer.nshapes == 0


def test_export_lists_rejected_case_and_omits_its_files(user, bladder_cases, bladder_model, tmp_path):
    start_review(user, tmp_path, [bladder_cases[5].image, bladder_cases[6].image], bladder_model)
    user.click_button("reject")
    user.export_review(tmp_path / "out")
    assert "Rejected cases, which have no files: 1 (a)" in user.status_text
    assert [path.name for path in (tmp_path / "out" / "masks").iterdir()] == ["b.nii"]


def test_painting_one_instance_keeps_touching_instances_separate(user, cell_scan, cell_model, tmp_path):
    start_review(user, tmp_path, [cell_scan], cell_model)
    before = export_labels(user, tmp_path, "instances")
    outlines = user.viewer.layers["outlines"].data
    centres = np.array([outline.mean(0) for outline in outlines])
    nearest_distances = np.sort(np.linalg.norm(centres[:, None] - centres, axis=-1))[:, 1]
    assert nearest_distances.min() < 21  # some cells touch
    isolated_index = nearest_distances.argmax()
    start_painting(user).paint(outlines[isolated_index][0], 1)
    user.wait_until_idle()
    after = export_labels(user, tmp_path, "instances")
    assert set(after[after != before]) == {before[tuple(centres[isolated_index].astype(int))]}
    assert not before[after != before].any()


def test_undo_and_redo_keys_update_layer_and_saved_mask(user, bladder_cases, bladder_model, tmp_path):
    start_review(user, tmp_path, [bladder_cases[5].image], bladder_model)
    layer = start_painting(user)
    before = layer.data.copy()
    saved_path = tmp_path / "in-review" / "corrections" / "masks" / "a.nii"
    layer.paint(np.argwhere(before)[0], 0)
    user.wait_until_idle()
    erased = nd.read_scan(saved_path).data
    assert erased.sum() < before.sum()
    for modifier, expected in ((CONTROL, before), (CONTROL | Qt.KeyboardModifier.ShiftModifier, erased)):
        user.press_key(Qt.Key.Key_Z, modifier)
        np.testing.assert_array_equal(layer.data, expected)
        np.testing.assert_array_equal(nd.read_scan(saved_path).data, expected)


def test_undo_works_after_rename_and_case_switch(user, bladder_cases, bladder_model, tmp_path):
    start_review(user, tmp_path, [bladder_cases[5].image, bladder_cases[6].image], bladder_model)
    expected = export_labels(user, tmp_path)
    add_outline(user, make_circle((20, 20), 8))
    user.rename_structure("bladder", "organ")
    for name in "ba":
        user.open_case(name)
    user.press_key(Qt.Key.Key_Z, CONTROL)
    np.testing.assert_array_equal(export_labels(user, tmp_path), expected)
    assert user.viewer.layers["outlines"].features["structure"].tolist() == ["organ"]


def test_fitting_mrep_to_new_structure_preserves_other_structures(
    user, pelvic_volumes, pelvis_model, tmp_path
):
    image = pelvic_volumes[3][0]
    start_review(user, tmp_path, [image], pelvis_model)
    before = export_labels(user, tmp_path)
    user.add_structure("node")
    layer = start_painting(user)
    layer.n_edit_dimensions = 3
    layer.brush_size = 15
    layer.paint((len(before) // 2, 18, 18), layer.selected_label)
    user.wait_until_idle()
    painted = layer.data == 3
    user.click_button("fit_mrep")
    for mask in (layer.data, export_labels(user, tmp_path)):
        np.testing.assert_array_equal(np.where(mask == 3, 0, mask), before)
        assert compute_dice(mask == 3, painted) > 0.85
    colours = {tuple(layer.get_color(value)) for value in (1, 2, 3)}
    assert len(colours) == 3


def test_outline_beside_mrep_persists_after_reopening(
    user, start_napari, pelvic_volumes, pelvis_model, tmp_path
):
    start_review(user, tmp_path, [pelvic_volumes[3][0]], pelvis_model["bladder"])
    expected = export_labels(user, tmp_path)
    slice_index = user.viewer.dims.current_step[0]
    add_outline(user, make_circle((slice_index, 12, 12), 6))
    mask = export_labels(reopen_review(user, start_napari, tmp_path), tmp_path)
    assert mask[slice_index, 12, 12] == 1
    np.testing.assert_array_equal(mask[:, 20:], expected[:, 20:])


def test_redrawn_line_stays_open_after_reopening(
    user, start_napari, bladder_cases, bladder_arcs, line_model, tmp_path
):
    start_review(user, tmp_path, [bladder_cases[6].image], line_model)
    user.click_button("draw")
    add_outline(user, bladder_arcs[6][::4] - 1, "path")
    user = reopen_review(user, start_napari, tmp_path)
    layer = user.viewer.layers["outlines"]
    assert layer.shape_type == ["path"]
    # Fit applies the stored correction again.
    user.click_button("fit")
    assert layer.shape_type == ["path"]
    np.testing.assert_allclose(layer.data[0][[0, -1]], bladder_arcs[6][[0, -1]] - 1, atol=1e-3)


def test_complete_without_model_extends_each_named_outline(user, tmp_path):
    centres = {"left": (30, 25), "right": (30, 70)}
    pixels = np.moveaxis(np.indices((60, 100)), 0, -1)
    discs = sum(100.0 * (np.linalg.norm(pixels - centre, axis=-1) < 12) for centre in centres.values())
    start_review(user, tmp_path, [nd.Scan.from_array([discs] * 3)])
    user.viewer.dims.set_current_step(0, 1)
    for name, centre in centres.items():
        user.add_structure(name)
        add_outline(user, make_circle((1, *centre), 12))
    user.click_button("accept")
    user.click_button("complete")
    assert sorted(user.viewer.layers["outlines"].features["structure"]) == ["left"] * 3 + ["right"] * 3


def test_accept_applies_to_all_outlines_regardless_of_selection(user, tmp_path):
    start_review(user, tmp_path, [nd.Scan.from_array(np.random.default_rng(0).random((3, 40, 120)))])
    user.viewer.dims.set_current_step(0, 1)
    for column in (15, 45, 75, 105):
        add_outline(user, make_circle((1, 20, column), 10))
    layer = user.viewer.layers["outlines"]
    layer.selected_data = {3}
    user.click_button("accept")
    assert layer.features["state"].tolist() == ["accepted"] * 4


def test_3d_eraser_applies_to_multiple_slices(user, bladder_cases, bladder_model, tmp_path):
    scan = nd.Scan.from_array([bladder_cases[5].image.data] * 5, (2.9, 1.2, 1.2))
    start_review(user, tmp_path, [scan], bladder_model)
    layer = start_painting(user)
    before = layer.data.copy()
    layer.n_edit_dimensions = 3
    layer.paint((2, *np.argwhere(before[2]).mean(0).round()), 0)
    expected = layer.data.copy()
    # The spherical brush leaves a hole of one pixel on each neighbouring slice.
    assert (expected != before).sum((1, 2)).tolist() == [0, 1, 21, 1, 0]
    user.wait_until_idle()
    np.testing.assert_array_equal(export_labels(user, tmp_path), expected)


def test_clear_and_remove_apply_to_selected_structure_and_can_be_undone(
    user, neck_cases, neck_model, tmp_path
):
    start_review(user, tmp_path, [neck_cases[6][0]], neck_model)
    before = export_labels(user, tmp_path)
    user.select_structure("left gland")
    user.click_button("clear")
    user.click_button("all_structures")
    user.click_button("fit")
    np.testing.assert_array_equal(export_labels(user, tmp_path), np.where(before == 3, 0, before))
    user.select_structure("right gland")
    user.click_button("remove_structure")
    assert [structure.name for structure in user.dock.structures.listed] == ["windpipe wall", "left gland"]
    np.testing.assert_array_equal(export_labels(user, tmp_path), before == 1)
    for _ in range(3):
        user.click_button("undo")
    np.testing.assert_array_equal(export_labels(user, tmp_path), before)


@pytest.mark.parametrize("file_names", [("a.tif", "a_mask.tif"), ("a_mask.tif", "a.tif")])
def test_uncalibrated_mask_gets_scale_of_calibrated_image(user, bladder_cases, file_names, tmp_path):
    case = bladder_cases[0]
    options = {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um"}}
    tifffile.imwrite(tmp_path / "a.tif", case.image.data.astype(np.float32), **options)
    tifffile.imwrite(tmp_path / "a_mask.tif", case.labels.data.astype(np.uint8))
    for file_name in file_names:
        user.viewer.open(tmp_path / file_name, plugin="napari-deform")
    assert [tuple(layer.scale) for layer in user.viewer.layers] == [pytest.approx((0.0005, 0.0005))] * 2


def test_measurements_name_image_of_selected_labels_layer(user, bladder_cases, tmp_path):
    for name, case in zip(("first", "second"), bladder_cases, strict=False):
        user.viewer.add_layer(Layer.create(*to_layer_data(case.image, name=name)))
        user.viewer.add_layer(Layer.create(*to_layer_data(case.labels, "labels", name=f"{name}_mask")))
    first_labels_layer = next(layer for layer in user.viewer.layers if isinstance(layer, Labels))
    user.viewer.layers.selection.active = first_labels_layer
    (row,) = user.export_measurements(tmp_path / "a.csv")
    assert "first" in row.values()
    assert float(row["area_mm2"]) == pytest.approx(1.44 * bladder_cases[0].labels.data.sum())
