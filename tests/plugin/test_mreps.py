import numpy as np
import pytest

import napari_deform as nd
from napari_deform.geometry import polygons
from napari_deform.geometry.masks import compute_dice
from napari_deform.plugin.layer_sync.scans import to_layer_data
from napari_deform.plugin.overlays.mreps import MREP_KEY
from napari_deform.synthetic.volumes import WarpedEllipsoid, make_pelvic_ct


def add_scan(viewer, scan, layer_type="image"):
    """Add `scan` to `viewer`, and return the new layer."""
    data, options, _ = to_layer_data(scan, layer_type)
    return getattr(viewer, f"add_{layer_type}")(data, **options)


def test_mreps_fitted_to_labels_are_sectioned_coloured_converted_and_saved(user, tmp_path):
    image, labels = make_pelvic_ct(0)
    add_scan(user.viewer, image)
    add_scan(user.viewer, labels, "labels")
    user.click_button("fit_mrep")
    bladder_layer, prostate_layer = user.workspace.mreps.list_layers()
    assert (prostate_layer.opacity, user.viewer.dims.nsteps) == (0, image.data.shape)

    for axis_order, slice_index in (((0, 1, 2), 13), ((0, 1, 2), 26), ((2, 0, 1), 80)):
        slice_axis = axis_order[0]
        plane_axes = axis_order[1:]
        user.viewer.dims.order = axis_order
        user.viewer.dims.set_current_step(slice_axis, slice_index)
        section_layer = user.viewer.layers["guides"]
        points = section_layer.data[:, 0] * section_layer.scale / image.spacing
        assert points[:, slice_axis] == pytest.approx(slice_index, abs=1e-3)
        labelled_pixels = np.argwhere(labels.data.take([slice_index], slice_axis))[:, plane_axes]
        assert points[:, plane_axes].min(0) == pytest.approx(labelled_pixels.min(0), abs=2)
        assert points[:, plane_axes].max(0) == pytest.approx(labelled_pixels.max(0), abs=2)

    user.click_button("worst")
    worst_vertex = prostate_layer.vertices[prostate_layer.metadata[MREP_KEY].mrep.legality.argmax()]
    assert user.viewer.dims.point == pytest.approx(worst_vertex * image.spacing, abs=1.5)
    user.dock.view_panel.colouring.setCurrentText("Thickness")
    np.testing.assert_array_equal(
        bladder_layer.vertex_values, bladder_layer.metadata[MREP_KEY].mrep.thickness
    )
    for check_box in user.dock.fit_panel.mreps.parts.values():
        check_box.setChecked(True)
    hub_indices = user.viewer.layers["hubs"].data.round().astype(int)
    assert labels.data[tuple(hub_indices.T)].min() == 2

    user.click_button("to_labels")
    assert compute_dice(user.viewer.layers[f"{prostate_layer.name} labels"].data, labels.data == 2) > 0.97
    prostate_layer.save(str(tmp_path / "a.mrep.json"), plugin="napari-deform")
    (loaded_layer,) = user.viewer.open(tmp_path / "a.mrep.json", plugin="napari-deform")
    np.testing.assert_allclose(loaded_layer.vertices, prostate_layer.vertices, atol=1e-4)


def test_mrep_completed_from_crossing_outlines_is_removed_by_one_undo(user):
    mask = WarpedEllipsoid().make_mask()
    add_scan(user.viewer, mask)
    planes = [(32, None, None), (None, 32, None), (None, None, 32)]
    outlines = [
        nd.Drawing.from_contour(polygons.trace_mask(mask.extract_plane(plane))[0][0], mask, plane).vertices
        for plane in planes
    ]
    user.viewer.add_shapes(outlines, shape_type="polygon", units="mm")
    user.dock.fit_panel.as_solid.setChecked(True)
    user.click_button("complete")
    (surface_layer,) = user.workspace.mreps.list_layers()
    assert surface_layer.metadata[MREP_KEY].mrep.volume == pytest.approx(mask.data.sum(), rel=0.1)
    user.click_button("undo")
    assert not user.workspace.mreps.list_layers()


def test_mrep_fitted_to_labels_passes_through_landmark(user):
    mask = WarpedEllipsoid().make_mask()
    add_scan(user.viewer, mask)
    landmark = np.array([24, 42, 44])
    user.viewer.add_points([landmark], features={"tolerance": [0.1]}, units="mm", name="marks")
    user.viewer.add_labels(mask.data.astype(np.uint8), units="mm")
    user.dock.fit_panel.mreps.landmarks.setCurrentText("marks")
    user.click_button("fit_mrep")
    (surface_layer,) = user.workspace.mreps.list_layers()
    assert np.linalg.norm(surface_layer.vertices - landmark, axis=1).min() < 0.8


def test_cancelled_mrep_fit_leaves_no_surface_layer(user):
    user.viewer.open_sample("napari-deform", "pelvic-ct-3d")
    user.click_button("fit_mrep", wait=False)
    user.qtbot.waitUntil(lambda: "fitting" in user.viewer.layers, timeout=60_000)
    user.click_button("cancel")
    assert not user.workspace.mreps.list_layers()


def test_directions_follow_the_camera(user, tmp_path):
    nd.write_scan(tmp_path / "a.nii", make_pelvic_ct(0)[0])
    add_scan(user.viewer, nd.read_scan(tmp_path / "a.nii"))
    overlay = user.viewer.canvas.overlays.text
    user.viewer.dims.ndisplay = 3
    for view_direction, expected in (((0, 1, 0), "SIRL"), ((0, -1, 0), "SILR"), ((0, 0, -1), "SIAP")):
        user.viewer.scene.camera.set_view_direction(view_direction, up_direction=(-1, 0, 0))
        assert "".join(filter(str.isalpha, overlay.text)) == expected
