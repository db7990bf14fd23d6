"""Labels as other programs save them give the right structures, or an error that names the cause."""

import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK
from PIL import Image

import napari_deform as nd
from napari_deform.io.datasets.labelled import read_dataset
from napari_deform.io.datasets.mask_discovery import find_masks
from napari_deform.io.labels import read_label_file

IMAGE = np.random.default_rng(0).integers(0, 256, (40, 48), dtype=np.uint8)
LABELS = np.zeros(IMAGE.shape, np.uint8)
LABELS[5:15, 5:20] = 1
LABELS[20:35, 25:45] = 2


def write_arrays(directory, arrays_by_path):
    for relative_path, array in arrays_by_path.items():
        nd.write_scan(directory / relative_path, nd.Scan.from_array(array))


def read_areas(directory, label_map=None):
    """Return the area in pixels of each (case, structure) in the dataset `directory`."""
    dataset = read_dataset(directory, directory, label_map)
    assert not dataset.failures
    assert not dataset.unpaired_paths
    return {(item.scan.name, item.name): item.mask.sum() for item in dataset.annotations}


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [("a", "a_cp_masks"), ("a", "a_Simple Segmentation"), ("a_cp", "a_cp_masks")],
)
def test_cellpose_and_ilastik_masks_are_paired(tmp_path, image_name, mask_name):
    write_arrays(tmp_path, {f"{image_name}.png": IMAGE, f"{mask_name}.png": LABELS})
    assert read_areas(tmp_path) == {(image_name, "1"): 150, (image_name, "2"): 300}


def test_mask_with_inverting_palette_keeps_its_indices(tmp_path):
    mask = Image.fromarray((LABELS == 1) * np.uint8(255))
    mask.putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    mask.save(tmp_path / "mask.png")
    np.testing.assert_array_equal(nd.read_scan(tmp_path / "mask.png", as_labels=True).data > 0, LABELS == 1)


def test_labelme_values_are_named_for_each_case(tmp_path):
    for case, names in {"a": "cyst\nkidney", "b": "kidney\r\ncyst\r\n"}.items():
        write_arrays(tmp_path / case, {"img.png": IMAGE, "label.png": LABELS})
        (tmp_path / case / "label_names.txt").write_text(f"_background_\n{names}")
    expected = {("a", "cyst"): 150, ("a", "kidney"): 300, ("b", "kidney"): 150, ("b", "cyst"): 300}
    assert read_areas(tmp_path) == expected


@pytest.mark.parametrize("labels", [{"core": 2.0, "whole": [1.0, 2.0]}, {"2.0": "core", "whole": [1, 2]}])
def test_dataset_json_may_have_decimal_values_and_regions(tmp_path, labels):
    write_arrays(tmp_path, {"images/a.png": IMAGE, "labels/a.png": LABELS})
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    assert read_areas(tmp_path) == {("a", "1"): 150, ("a", "core"): 300}
    assert read_areas(tmp_path, {"Whole": []}) == {("a", "Whole"): 450}


def test_names_that_differ_in_letter_case_are_one_structure(tmp_path):
    for case, name in {"a": "BLADDER", "b": "Bladder", "c": "Bladder"}.items():
        write_arrays(tmp_path, {f"{case}.png": IMAGE, f"{case}.{name}.png": LABELS == 1})
    assert read_areas(tmp_path) == {(case, "Bladder"): 150 for case in "abc"}


def test_nonzero_background_is_refused_until_values_are_selected(tmp_path):
    write_arrays(tmp_path, {"a.png": IMAGE, "a_mask.png": np.where(LABELS == 1, 1, 2)})
    with pytest.raises(nd.DeformError, match="value 2 appears to be the background"):
        read_areas(tmp_path)
    assert read_areas(tmp_path, {"cell": [1]}) == {("a", "cell"): 150}


def test_layers_that_fill_the_image_are_not_background(tmp_path):
    layers = np.ones(IMAGE.shape, np.uint8)
    layers[10:] = 2
    write_arrays(tmp_path, {"a.png": IMAGE, "a_mask.png": layers})
    assert read_areas(tmp_path) == {("a", "1"): 480, ("a", "2"): 1440}


@pytest.mark.parametrize(
    ("file_name", "program"), [("a_seg.npy", "Cellpose"), ("a.json", "labelme"), ("a.GeoJSON", "QuPath")]
)
def test_unsupported_label_format_is_named(tmp_path, file_name, program):
    write_arrays(tmp_path, {"a.png": IMAGE})
    (tmp_path / file_name).touch()
    with pytest.raises(nd.DeformError, match=f"{file_name}.*{program}"):
        read_areas(tmp_path)


def test_meshes_are_named_where_masks_are_required(tmp_path):
    (tmp_path / "a.stl").touch()
    with pytest.raises(nd.DeformError, match=r"a\.stl.*convert them to masks"):
        find_masks(tmp_path)


def test_mask_with_default_itk_header_keeps_its_voxel_indices(tmp_path):
    labels = np.repeat(LABELS[None], 6, 0)
    image = SimpleITK.GetImageFromArray(labels)
    SimpleITK.WriteImage(image, tmp_path / "mask.nii.gz")
    image.SetSpacing((1.5, 1.5, 2))
    image.SetOrigin((-10, -8, -2))
    SimpleITK.WriteImage(image, tmp_path / "image.nii.gz")
    scan = nd.read_scan(tmp_path / "image.nii.gz")
    np.testing.assert_array_equal(read_label_file(tmp_path / "mask.nii.gz", scan)[0].data, scan.data)


def test_training_refuses_calibrated_with_uncalibrated_images():
    scans = [nd.Scan.from_array(IMAGE, spacing) for spacing in ((0.1, 0.1), (0.1, 0.1), None)]
    scans = [replace(scan, name=f"cell{index}") for index, scan in enumerate(scans)]
    with pytest.raises(nd.DeformError, match="cell2: there is no pixel size"):
        nd.train(scans, [LABELS == 1] * 3, energy="gaussian")


def test_many_structures_with_an_ignore_value_are_not_a_compressed_binary_mask(tmp_path):
    labels = np.zeros((100, 120), np.uint8)
    labels[10:18, :100] = np.repeat(np.arange(1, 21), 5)
    labels[50:70] = 255
    write_arrays(tmp_path, {"mask.png": labels})
    np.testing.assert_array_equal(nd.read_scan(tmp_path / "mask.png", as_labels=True).data, labels)


@pytest.mark.parametrize(("images", "labels"), [("", ""), ("images/", "labels/")])
def test_numbered_masks_are_further_objects_of_one_structure(tmp_path, images, labels):
    masks = {f"{labels}a_mask.png": LABELS == 1, f"{labels}a_mask_1.png": 255 * (LABELS == 2)}
    write_arrays(tmp_path, {f"{images}a.png": IMAGE} | masks)
    assert read_areas(tmp_path) == {("a", "1"): 450}


def test_numbered_masks_that_overlap_are_refused(tmp_path):
    write_arrays(tmp_path, {"a.png": IMAGE, "a_mask.png": LABELS == 1, "a_mask_2.png": LABELS > 0})
    (failure,) = read_dataset(tmp_path, tmp_path, None).failures
    assert "a_mask_2.png overlaps" in failure


def test_numbered_masks_without_an_image_are_separate_cases(tmp_path):
    write_arrays(tmp_path, {"a_mask.png": LABELS == 1, "a_mask_1.png": LABELS == 2})
    cases, _ = find_masks(tmp_path)
    assert sorted(case.image_path.name for case in cases) == ["a_mask.png", "a_mask_1.png"]


def test_colours_that_would_share_a_label_value_are_refused(tmp_path):
    Image.fromarray(np.dstack([LABELS, 0 * LABELS, 0 * LABELS])).save(tmp_path / "mask.png")
    with pytest.raises(nd.DeformError, match=r"mask\.png: its colours .*\(1, 0, 0\).* the same luminance"):
        nd.read_scan(tmp_path / "mask.png", as_labels=True)


@pytest.mark.parametrize("is_numbered", [False, True])
def test_mask_file_for_each_object_gives_instances(is_numbered, cell_cases, tmp_path):
    rng = np.random.default_rng(0)
    for index, (image, labels) in enumerate(cell_cases):
        arrays = {"images/scan.png": image[..., 0]}
        for value in range(1, labels.max() + 1):
            name = f"cell_{value:02}" if is_numbered else rng.bytes(8).hex()
            arrays[f"masks/{name}.png"] = labels == value
        write_arrays(tmp_path / f"case{'abcdef'[index]}", arrays)
    annotations = read_dataset(tmp_path, tmp_path, None).annotations
    assert [(item.name, item.instances.max()) for item in annotations] == [
        ("object", labels.max()) for _, labels in cell_cases
    ]


def test_training_names_the_cases_whose_outline_was_filled(tmp_path):
    distances = np.hypot(*(np.indices((90, 90)) - 45))
    image = (200 * (distances < 36)).astype(np.uint8)
    write_arrays(tmp_path, {"a.png": image, "a_mask.png": abs(distances - 35) < 0.7})
    write_arrays(tmp_path, {"b.png": image, "b_mask.png": distances < 36})
    (note,) = nd.train(tmp_path, tmp_path, energy="gaussian").notes
    assert note.startswith("An outline was filled")
    assert note.endswith("in case a.")
