"""Which model and energy are active during and after training."""

import napari_deform as nd
from napari_deform.editing.review.store import Review
from napari_deform.evaluation.energy_datasets import EnergyConfig


def test_running_training_does_not_replace_newly_selected_model(user, neck_model):
    user.viewer.open_sample("napari-deform", "pelvic-ct")
    user.dock.train_panel.options.effort.value = 0.04
    user.click_button("train", wait=False)
    user.use_model(neck_model)
    user.wait_until_idle()
    assert user.workspace.model is neck_model


def test_retraining_after_accept_keeps_best_energy(user):
    user.viewer.open_sample("napari-deform", "pelvic-ct")
    user.dock.train_panel.options.effort.value = 0.01
    user.dock.train_panel.options.retraining.value = True
    panel = user.open_tab("Energies")
    panel.design["count"].value = 10
    user.click_button("prepare")
    panel.best_config = EnergyConfig("sectored", 4)
    panel.use_best()
    user.wait_until_idle()
    previous_model = user.workspace.model
    user.click_button("accept")
    (segmenter,) = user.workspace.model.segmenters
    assert user.workspace.model is not previous_model
    assert (segmenter.energies[-1].name, segmenter.energies[-1].scale) == ("sectored", 4)


def test_fit_uses_first_stage_model_during_training(user):
    user.viewer.open_sample("napari-deform", "pelvic-ct")
    user.read_examples()
    user.click_button("train", wait=False)
    user.qtbot.waitUntil(lambda: user.workspace.model.stage == "first", timeout=120_000)
    user.viewer.dims.set_current_step(0, 6)
    user.click_button("fit", wait=False)
    user.qtbot.waitUntil(lambda: any(shape.fit.stage for shape in user.document.get_shapes()), timeout=60_000)
    assert "train" in user.workspace.jobs.running
    user.click_button("cancel")
    assert "before training had finished" in user.dock.train_panel.model_note.text()


def test_replaced_model_leaves_no_structures_in_unedited_review(
    user, tmp_path, bladder_cases, neck_model, bladder_model
):
    nd.write_scan(tmp_path / "images" / "a.nii.gz", bladder_cases[6].image)
    user.use_model(neck_model)
    user.open_review(tmp_path / "images")
    user.add_structure("rectum")
    user.use_model(bladder_model)
    user.wait_until_idle()
    assert [structure.name for structure in user.dock.structures.listed] == ["rectum", "bladder"]
    assert user.workspace.model.structures == bladder_model.structures  # with its own label value
    assert set(Review(tmp_path / "images").structures.get_ids_by_name()) == {"rectum", "bladder"}

    user.click_button("all_structures")
    user.click_button("fit")
    user.use_model(neck_model)
    assert "bladder" in user.workspace.structures.get_ids_by_name()
