import numpy as np
from qtpy.QtCore import QPoint, Qt

from napari_deform.evaluation.energy_datasets import ContourDataset, EnergyConfig
from napari_deform.evaluation.energy_evaluation import EnergyEvaluation


def test_cloud_and_scatter_selections_are_linked_and_best_energy_is_selected(user, tmp_path):
    user.viewer.open_sample("napari-deform", "pelvic-ct")
    user.dock.train_panel.options.effort.value = 0.01
    panel = user.open_tab("Energies")
    panel.design["count"].value = 30
    user.click_button("prepare")
    panel.case_box.setCurrentIndex(3)
    user.wait_until_idle()
    assert user.viewer.dims.current_step[0] == 3
    assert len(user.viewer.layers["cloud"].data) == 30 * 32

    # A click on the scatter plot highlights its shape on the canvas.
    displayed = panel.cloud_view.displayed
    distances = panel.evaluation.compute_distances(displayed.case)["distance"]
    excess_energies = panel.evaluation.excess_energies[displayed.config, displayed.case]
    farthest_index = int(distances.argmax())
    plot = panel.cloud_view.plots["Scatter"]
    plot.draw()
    x, y = plot.figure.axes[0].transData.transform(
        (distances[farthest_index], excess_energies[farthest_index])
    )
    user.qtbot.mouseClick(plot, Qt.MouseButton.LeftButton, pos=QPoint(round(x), round(plot.height() - y)))
    highlighted_points = user.viewer.layers["truth"].data[-96:, 0]
    np.testing.assert_allclose(highlighted_points, displayed.cloud.shapes[farthest_index], atol=1e-3)

    # A click on the canvas highlights the shape under the cursor.
    visible_points = displayed.cloud.shapes[:-1, ::3]
    shape_index, point_index = np.unravel_index(visible_points[..., 1].argmax(), visible_points.shape[:2])
    panel.cloud_view.highlighted_index = None
    user.click_canvas(displayed.image.data_to_world(visible_points[shape_index, point_index]))
    assert panel.cloud_view.highlighted_index == shape_index

    for tab_index in (1, 2, 0):
        panel.cloud_view.tabs.setCurrentIndex(tab_index)
    panel.cloud_view.colouring.setCurrentText("Truth by sector")
    assert len(np.unique(user.viewer.layers["truth"].edge_color, axis=0)) == 12
    user.viewer.theme = "light"
    assert min(plot.figure.get_facecolor()) > 0.8
    plot.save(tmp_path / "plot.svg")
    assert "<svg" in (tmp_path / "plot.svg").read_text()

    user.click_button("evaluate")
    false_positive_rates = [panel.table.item(row, 1).data(0) for row in range(1, 13)]
    assert panel.table.item(0, 0).text() == "learned"
    assert str(panel.evaluation.best()) in panel.advice.text()
    assert false_positive_rates == sorted(false_positive_rates)
    (selected_name,) = [item.text() for item in panel.table.selectedItems() if item.column() == 0]
    assert selected_name == str(panel.evaluation.best())


def test_use_best_trains_energy_with_fewest_false_positives(user, monkeypatch):
    # Without the learned energy, the winner differs from the default, and no network is trained.
    configs = [EnergyConfig("edge", 2), EnergyConfig("sectored", 2), EnergyConfig("gaussian", 4)]
    monkeypatch.setattr(ContourDataset, "list_energy_configs", lambda dataset: configs)
    monkeypatch.setattr(EnergyEvaluation, "train_folds", lambda *arguments: None)
    user.viewer.open_sample("napari-deform", "pelvic-ct")
    panel = user.open_tab("Energies")
    panel.design["count"].value = 100
    user.click_button("prepare")
    user.click_button("evaluate")
    rows = panel.evaluation.summary()
    expected = min(rows, key=lambda row: (round(row["false_positive_pct"]), -row["correlation"]))
    user.click_button("use_best")
    (segmenter,) = user.workspace.model.segmenters
    final_energy = segmenter.energies[-1]
    assert segmenter.structure.name == "bladder"
    assert (final_energy.name, final_energy.scale) == (expected["energy"], expected["scale"])


def test_3d_cloud_shows_cross_sections_on_current_slice(user):
    user.viewer.open_sample("napari-deform", "pelvic-ct-3d")
    user.dock.train_panel.options.energy.value = "quantile"
    panel = user.open_tab("Energies")
    panel.design["count"].value = 20
    user.click_button("prepare")
    slice_index = user.viewer.dims.current_step[0] + 2
    user.viewer.dims.set_current_step(0, slice_index)
    layer = user.viewer.layers["cloud"]
    user.qtbot.waitUntil(lambda: np.testing.assert_allclose(layer.data[:, 0, 0], slice_index, atol=1e-3))
    assert len(layer.data) > 500
