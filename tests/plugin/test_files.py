import numpy as np
from napari.plugins.io import save_layers
from napari_builtins.io import csv_to_layer_data
from PIL import Image

import napari_deform as nd
from napari_deform.io.labels import read_label_file


def test_patient_directory_opens_with_structures_and_layers_save_as_dicom(
    user, public_data_directory, tmp_path
):
    patient_directory = public_data_directory / "formats" / "dicom-rtstruct" / "ibsi-STS_019-CT"
    image_layer, shapes_layer, labels_layer = user.viewer.open(patient_directory, plugin="napari-deform")
    reference_mask = nd.read_scan(patient_directory / "reference" / "CT_mask.nii.gz")
    np.testing.assert_array_equal(labels_layer.data, reference_mask.data)
    assert user.read_examples() == [("GTV_Mass_CT", "15 slices", image_layer.name)]
    for layer, file_name in ((labels_layer, "a.dcm"), (shapes_layer, "b.dcm"), (labels_layer, "c.seg.dcm")):
        layer.save(str(tmp_path / file_name), plugin="napari-deform")
        (segment,), scan = read_label_file(tmp_path / file_name, nd.read_scan(patient_directory / "image"))
        assert segment.name == "GTV_Mass_CT"
        np.testing.assert_array_equal(segment.to_full_mask(scan), labels_layer.data)


def test_overlapping_slicer_segments_keep_names_and_colours(user, pelvic_volumes, tmp_path):
    image, labels = pelvic_volumes[0]
    nd.write_scan(tmp_path / "ct.nrrd", image)
    (image_layer,) = user.viewer.open(tmp_path / "ct.nrrd", plugin="napari-deform")
    transform_options = {"scale": image_layer.scale, "units": image_layer.units}
    colormap = {1: "red", None: "transparent"}
    union_layer = user.viewer.add_labels(
        (labels.data > 0).astype(int), name="both", colormap=colormap, **transform_options
    )
    prostate_layer = user.viewer.add_labels(
        (labels.data == 2).astype(int), name="prostate", **transform_options
    )
    save_layers(str(tmp_path / "ct.seg.nrrd"), [union_layer, prostate_layer], plugin="napari-deform")
    loaded_union, loaded_prostate = user.viewer.open(tmp_path / "ct.seg.nrrd", plugin="napari-deform")
    assert loaded_union.name.startswith("both")
    assert loaded_union.get_color(1).tolist() == [1, 0, 0, 1]
    np.testing.assert_array_equal(loaded_prostate.data > 0, prostate_layer.data)


def test_writers_fall_back_to_napari_for_unrelated_layers(user, tmp_path):
    rgba_pixels = np.random.default_rng(0).integers(0, 255, (40, 50, 4), np.uint8)
    user.viewer.add_image(rgba_pixels).save(str(tmp_path / "a.png"), plugin="napari-deform")
    np.testing.assert_array_equal(Image.open(tmp_path / "a.png"), rgba_pixels)
    line = np.array([[1.0, 2], [30, 40]])
    user.viewer.add_shapes([line], shape_type="line").save(str(tmp_path / "a.csv"), plugin="napari-deform")
    (saved_line,), options, _ = csv_to_layer_data(str(tmp_path / "a.csv"))
    assert (saved_line.tolist(), options["shape_type"]) == (line.tolist(), ["line"])
