import numpy as np
import pytest
from napari.utils.shortcuts import default_shortcuts
from qtpy.QtCore import Qt

from napari_deform.editing import trust
from napari_deform.editing.commands.alternatives import AdoptAlternative
from napari_deform.editing.trust import describe_cloud
from napari_deform.model.bands import compute_band_widths
from napari_deform.plugin import commands
from napari_deform.plugin.layer_sync.navigation import get_plane_in_view
from napari_deform.plugin.layer_sync.scans import to_layer_data
from napari_deform.plugin.overlays.fit_cloud import get_cloud_segments
from napari_deform.plugin.overlays.guides import GuideKind, clear_guides, show_guides
from napari_deform.plugin.widgets.status_bar import format_time_left


def fit_image(user, scan, model):
    data, options, _ = to_layer_data(scan)
    image = user.viewer.add_image(data, **options)
    user.use_model(model)
    user.click_button("fit")
    return image


def adopt_farthest_shape(user, image):
    """Test the fit, click the farthest shape in view as if only it were competitive, and return it."""
    user.click_button("test_fit")
    cloud = user.dock.trust_panel.tested.cloud
    assert user.dock.trust_panel.key.isVisible()
    cloud.excess_energies[:] = 100
    plane = get_plane_in_view(user.viewer, image)
    assert "clear minimum" in describe_cloud(cloud, user.document.scan, plane)
    segments, shape_indices = get_cloud_segments(cloud, user.document.scan, plane)
    segment_index = cloud.distances[shape_indices].argmax()
    index = shape_indices[segment_index]
    cloud.excess_energies[index] = 0
    assert f"up to {cloud.distances[index]:.1f} mm" in describe_cloud(cloud, user.document.scan, plane)
    peak = cloud.get_peak(index)
    user.click_canvas(image.data_to_world(segments[segment_index].mean(0)))
    user.wait_until_idle()
    (shape,) = user.document.get_shapes()
    assert np.linalg.norm(shape.fit.shape.points - peak, axis=1).min() < 0.5 * cloud.distances[index]
    assert len(user.document.get_constraints()) == 1
    assert "nearby shapes" not in user.viewer.layers
    return shape


def test_click_adopts_shape_of_snake_cloud(user, bladder_cases, bladder_model):
    adopt_farthest_shape(user, fit_image(user, bladder_cases[6].image, bladder_model))


def test_mrep_has_least_certain_part_and_adopts_legal_shape(user, pelvic_volumes, pelvis_model):
    image = fit_image(user, pelvic_volumes[3][0], pelvis_model[pelvis_model.structures[0].name])
    (shape,) = user.document.get_shapes()
    user.press_key(Qt.Key.Key_Q)
    expected = user.document.scan.to_index(shape.fit.shape.points[shape.fit.uncertainty.argmax()])
    assert user.viewer.dims.current_step[0] == pytest.approx(expected[0], abs=0.51)
    user.press_key(Qt.Key.Key_Q)
    assert user.status_text.startswith("Uncertain part 2 of")
    assert adopt_farthest_shape(user, image).fit.mrep.is_legal


def test_cloud_of_mrep_opens_slice_of_best_shape(user, pelvic_volumes, pelvis_model, monkeypatch):
    make_shape_cloud = trust.make_shape_cloud

    def make_cloud_with_best_far_from_farthest(*arguments, **options):
        cloud = make_shape_cloud(*arguments, **options)
        heights = np.array([cloud.get_peak(index)[2] for index in range(len(cloud.offsets))])
        gaps = np.abs(heights - heights[cloud.distances.argmax()]) * (cloud.distances > cloud.tolerance)
        cloud.excess_energies[:] = 0
        cloud.excess_energies[gaps.argmax()] = -1
        return cloud

    monkeypatch.setattr(trust, "make_shape_cloud", make_cloud_with_best_far_from_farthest)
    fit_image(user, pelvic_volumes[3][0], pelvis_model[pelvis_model.structures[0].name])
    user.click_button("test_fit")
    cloud = user.dock.trust_panel.tested.cloud
    expected = user.document.scan.to_index(cloud.get_peak(cloud.find_best()))
    assert user.viewer.dims.current_step[0] == pytest.approx(expected[0], abs=1)


def test_band_of_mrep_is_drawn_on_both_sides_of_its_section(user, pelvic_volumes, pelvis_model):
    image = fit_image(user, pelvic_volumes[3][0], pelvis_model[pelvis_model.structures[0].name])
    (shape,) = user.document.get_shapes()
    scan = user.document.scan
    user.viewer.dims.set_current_step(0, round(scan.to_index(shape.fit.shape.points.mean(0))[0]))

    def measure_radii():
        user.wait_until_idle()
        guides = user.viewer.layers["guides"]
        ends = guides.data.cumsum(1).reshape(-1, 3)  # napari stores a start and a vector
        points = scan.to_mm(ends * guides.scale / image.scale)
        return np.linalg.norm(points - shape.fit.shape.points.mean(0), axis=1)

    section_radii = measure_radii()
    user.dock.trust_panel.band.click()
    band_radii = measure_radii()
    min_width = compute_band_widths(shape.fit, scan).min()
    assert band_radii.max() > section_radii.max() + 0.8 * min_width
    assert band_radii.min() < section_radii.min() - 0.8 * min_width


def test_button_adopts_best_shape_of_cloud(user, bladder_cases, bladder_model):
    fit_image(user, bladder_cases[6].image, bladder_model)
    view = user.workspace.actions.get_view()
    (shape,) = view.document.get_shapes()
    offsets = np.zeros(len(shape.fit.shape.points))
    offsets[20:50] = -4 * np.hanning(30)
    user.workspace.submit(view, AdoptAlternative(shape, offsets))
    user.dock.show_tab("Trust")
    user.click_button("test_fit")
    displaced_area = view.document.get_shapes()[0].fit.shape.area
    user.click_button("adopt_best")
    area = view.document.get_shapes()[0].fit.shape.area
    assert abs(area - shape.fit.shape.area) < abs(displaced_area - shape.fit.shape.area)


def test_tool_key_presses_its_button_and_edit_clears_old_message(user):
    user.viewer.add_image(np.zeros((64, 64)))
    user.press_key(Qt.Key.Key_D, Qt.KeyboardModifier.ShiftModifier)
    assert user.dock.toolbar.tools["draw"].isChecked()
    assert user.dock.hint.text().startswith("Draw: ")
    user.click_button("undo")
    assert user.status_text == "There is nothing to undo."
    user.viewer.layers["outlines"].add_polygons([np.array([[10, 10], [10, 40], [40, 25]])])
    user.wait_until_idle()
    assert user.status_text == ""


def test_keys_are_not_taken_by_napari():
    taken = {str(key) for keys in default_shortcuts.values() for key in keys}
    assert taken.isdisjoint(key.replace("-", "+") for key in (commands.KEYS | commands.TOOL_KEYS).values())


@pytest.mark.parametrize(
    ("fraction", "seconds", "expected"),
    [(0.5, 1, ""), (0.25, 60, "About 3 min left"), (0.5, 12, "About 15 s left")],
)
def test_time_left_extrapolates_elapsed_time(fraction, seconds, expected):
    assert format_time_left(fraction, seconds) == expected


def test_sections_and_corrections_share_one_layer(user):
    image = user.viewer.add_image(np.zeros((5, 20, 20)), scale=(4, 1, 1))
    section = np.array([[[2.0, 3, 3], [2, 3, 9]]])
    pin = np.array([[[1.0, 10, 10], [1, 12, 10]]])
    show_guides(user.viewer, GuideKind.SECTIONS, image, section, (1, 0, 0, 1), 0.01)
    show_guides(user.viewer, GuideKind.CORRECTIONS, image, pin, (1, 1, 1, 1), 0.01)
    _, layer = user.viewer.layers
    np.testing.assert_allclose(layer.data[:, 0] * layer.scale, [[8, 3, 3], [4, 10, 10]], atol=0.05)
    clear_guides(user.viewer, GuideKind.SECTIONS)
    np.testing.assert_allclose(layer.data[:, 0] * layer.scale, [[4, 10, 10]], atol=0.05)
    clear_guides(user.viewer, GuideKind.CORRECTIONS)
    assert len(layer.data) == 0


def test_key_cycles_through_structures(user):
    user.viewer.open_sample("napari-deform", "echocardiogram")
    user.read_examples()
    workspace = user.workspace
    names = []
    for _ in range(3):
        commands.run(user.viewer, "next_structure")
        names.append(workspace.structures[workspace.selection.structure_id].name)
    first, second = (structure.name for structure in user.dock.structures.listed)
    assert names == [first, second, first]
