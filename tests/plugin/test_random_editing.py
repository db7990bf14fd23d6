"""Random actions in a real window, with retraining on. The layers, the document and the export must agree."""

import numpy as np
from qtpy.QtCore import Qt

import napari_deform as nd
from napari_deform.data.case import Status
from napari_deform.geometry import curves

ACTIONS = ["draw", "paint", "erase", "drag", "delete", "fit", "accept", "undo", "visit"] * 2
ACTIONS += ["clear", "reject", "segment_all", "rename", "undo", "visit"]
STRUCTURE_ACTIONS = {"draw", "erase", "drag", "delete", "fit", "clear"}


def get_masks(document):
    """Return a separate mask for each structure, by label value."""
    masks = {
        structure.value: np.zeros(document.scan.data.shape, bool)
        for structure in document.structures.get_listed().values()
    }
    for shape in document.get_shapes():
        box, box_mask = shape.fit.fill(document.scan)
        masks[document.structures[shape.structure_id].value][box] |= box_mask
    return masks


def assert_layers_show_document(user):
    """Assert that the outlines layer and the labels layer match the open document."""
    document = user.document
    outlines_layer = user.viewer.layers["outlines"]
    names = outlines_layer.features.get("structure", [])
    for structure in document.structures.get_listed().values():
        layer_mask = np.zeros(document.scan.data.shape, bool)
        for vertices, name in zip(outlines_layer.data, names, strict=True):
            if name == structure.name:
                layer_mask |= curves.fill(document.scan.to_mm(vertices.astype(float)), document.scan) > 0
        expected = get_masks(document)[structure.value]
        # `layer_mask` has its holes filled, so it may be larger.
        assert not (expected & ~layer_mask).any()
    assert outlines_layer.nshapes == sum(len(shape.fit.shape.rings) for shape in document.get_shapes())
    labels_layer_name = f"{user.workspace.session.case_name} fits"
    if labels_layer_name in user.viewer.layers:
        np.testing.assert_array_equal(
            user.viewer.layers[labels_layer_name].data, document.to_segmentation().mask
        )


def run_action(user, action, structure, rng):
    """Perform `action`, at a random position on `structure` if it needs one."""
    outlines_layer = user.viewer.layers["outlines"]
    rows = np.flatnonzero(np.array(outlines_layer.features.get("structure", []), str) == structure.name)
    position = rng.permutation(outlines_layer.data[rows[0]])[0] if len(rows) else rng.uniform(20, 60, 2)
    if action == "draw":
        outlines_layer.add_polygons([curves.make_ellipse(position, *np.diag(rng.uniform(5, 10, 2)), 10)])
    elif action in ("paint", "erase"):
        user.click_button("paint")
        labels_layer = user.viewer.layers.selection.active
        labels_layer.paint(position, labels_layer.selected_label if action == "paint" else 0)
        user.click_button("paint")
    elif action == "drag" and len(rows):
        data = [vertices.copy() for vertices in outlines_layer.data]
        data[rows[0]][0] += rng.uniform(-1, 1, 2)
        outlines_layer.data = data
    elif action == "delete":
        user.viewer.layers.selection.active = outlines_layer
        outlines_layer.selected_data = set(rows[:1].tolist())
        user.click_button("delete")
    elif action == "undo":
        user.press_key(Qt.Key.Key_Z, Qt.KeyboardModifier.ControlModifier)
    elif action == "visit":
        user.open_case("b" if user.workspace.session.case_name == "a" else "a")
    elif action == "rename":
        user.rename_structure(structure.name, "renamed")
    elif action != "drag":
        user.click_button(action)
    user.wait_until_idle()


def test_random_actions_keep_layers_document_and_export_consistent(
    start_napari, neck_cases, neck_model, tmp_path
):
    rng = np.random.default_rng(0)
    for name, (image, _) in zip("ab", neck_cases[6:], strict=False):
        nd.write_scan(tmp_path / "in" / f"{name}.nii", image)
    user = start_napari()
    user.dock.train_panel.options.effort.value = 0.01
    user.workspace.load_model(neck_model)
    user.open_review(tmp_path / "in")
    user.click_button("segment_all")
    review = user.workspace.review
    for action in rng.permutation(ACTIONS).tolist():
        structure = user.dock.structures.listed[rng.integers(3)]
        user.select_structure(structure.name)
        case_name = user.workspace.session.case_name
        print(action, case_name, structure.name)  # pytest shows the sequence if it fails
        old_documents = {name: review.read_document(name) for name in "ab"}
        run_action(user, action, structure, rng)
        assert_layers_show_document(user)
        for name, old_document in old_documents.items():
            old_masks = get_masks(old_document)
            new_masks = get_masks(review.read_document(name))
            changed_values = {value for value in new_masks if (new_masks[value] != old_masks[value]).any()}
            if action == "segment_all":
                assert not (changed_values and old_document.status is Status.ACCEPTED)
            elif name != case_name or action not in {*STRUCTURE_ACTIONS, "paint", "undo"}:
                assert not changed_values
            elif action in STRUCTURE_ACTIONS:
                assert changed_values <= {structure.value}

    assert user.workspace.model.segmenters[0].network_class is not neck_model.segmenters[0].network_class
    user.export_review(tmp_path / "out")
    for name in "ab":
        user.open_case(name)
        path = tmp_path / "out" / "masks" / f"{name}.nii"
        assert path.exists() == (user.document.status is not Status.REJECTED)
        if path.exists():
            np.testing.assert_array_equal(nd.read_scan(path).data, user.document.to_segmentation().mask)
