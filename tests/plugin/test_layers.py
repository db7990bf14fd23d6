"""Training examples from layers that have been renamed, duplicated, split into channels or scaled."""

import numpy as np
from napari.layers import Layer
from qtpy.QtCore import Qt

from napari_deform.geometry.masks import compute_dice
from napari_deform.synthetic.pictures import make_rough_outline


def add_cases(user, bladder_cases):
    """Add three images named c0 to c2, each with a labels layer."""
    for index, case in enumerate(bladder_cases[:3]):
        user.viewer.add_image(case.image.data, name=f"c{index}")
        user.viewer.add_labels(case.labels.data.copy(), name=f"c{index}_mask")


def test_unchecked_example_stays_excluded_after_layers_are_renamed(user, bladder_cases):
    add_cases(user, bladder_cases)
    user.read_examples()
    user.dock.train_panel.table.item(0, 0).setCheckState(Qt.CheckState.Unchecked)
    user.viewer.layers["c0_mask"].name = "first_mask_bad"
    user.viewer.layers["c0"].name = "first"
    assert [annotation.scan.name for annotation in user.read_annotations()] == ["c1", "c2"]


def test_duplicated_layer_does_not_add_structure(user, bladder_cases):
    add_cases(user, bladder_cases)
    data, state, layer_type = user.viewer.layers["c1_mask"].as_layer_data_tuple()
    user.viewer.layers.insert(4, Layer.create(data.copy(), state | {"name": "c1_mask copy"}, layer_type))
    assert [annotation.name for annotation in user.read_annotations()] == ["1"] * 3


def test_mask_is_paired_with_all_channel_layers_of_its_case(user, bladder_cases):
    for index, case in enumerate(bladder_cases[:3]):
        channels = np.stack([case.image.data, case.image.data[::-1]])
        layer_names = [f"c{index} organ", f"c{index} other"]
        _, second_layer = user.viewer.add_image(channels, channel_axis=0, name=layer_names)
        second_layer.visible = False
        user.viewer.add_labels(case.labels.data, name=f"c{index}_mask")
    actual = [
        (annotation.name, annotation.scan.name, annotation.scan.channel_count)
        for annotation in user.read_annotations()
    ]
    assert actual == [("1", f"c{index} organ", 2) for index in range(3)]


def test_outline_in_micrometres_aligns_with_image_in_millimetres(user, bladder_cases, bladder_model):
    case = bladder_cases[6]
    user.viewer.add_image(case.image.data, scale=case.image.spacing, units="mm")
    start = 1000 * case.image.spacing * case.image.to_index(make_rough_outline(case.outlines["bladder"], 0))
    layer = user.viewer.add_shapes([start], shape_type="polygon", units="um")
    assert compute_dice(user.read_annotations()[0].to_full_mask(), case.labels.data) > 0.7
    user.use_model(bladder_model)
    user.click_button("fit")
    user.click_button("accept")
    assert compute_dice(user.read_annotations()[0].to_full_mask(), case.labels.data) > 0.93
    np.testing.assert_allclose(layer.data[0].mean(0), start.mean(0), rtol=0.1)
