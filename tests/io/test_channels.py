import nibabel as nib
import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image

import napari_deform as nd
from napari_deform.io.datasets.discovery import find_cases
from napari_deform.io.datasets.labelled import read_dataset
from napari_deform.workflows.convert import convert_file

# The axes are (slice, row, column, channel).
VOXELS = np.random.default_rng(0).integers(0, 255, (6, 7, 8, 4), np.uint8)
# A file with this affine is read without reordering or flipping its axes.
CANONICAL_AFFINE = np.array([[0, 0, -1, 0], [0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1.0]])


def write_nifti(path, data):
    """Write `data` with `CANONICAL_AFFINE`, creating the parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(data, CANONICAL_AFFINE), path)


def test_reads_channels_of_png_tiff_and_nifti(tmp_path):
    Image.fromarray(VOXELS[0, ..., :3]).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(VOXELS, -1, 1), imagej=True, metadata={"axes": "ZCYX"})
    write_nifti(tmp_path / "a.nii", VOXELS[:, :, :, None])
    np.testing.assert_array_equal(nd.read_scan(tmp_path / "a.png").channels, VOXELS[0, ..., :3])
    for file_name in ("a.tif", "a.nii"):
        scan = nd.read_scan(tmp_path / file_name)
        assert scan.is_volume
        assert not scan.is_colour
        np.testing.assert_array_equal(scan.channels, VOXELS)


@pytest.mark.parametrize("suffix", [".mha", ".nrrd"])
def test_reads_channels_of_itk_vector_image(suffix, tmp_path):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VOXELS.astype(np.int16), True), tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(nd.read_scan(tmp_path / f"a{suffix}").channels, VOXELS[::-1])


@pytest.mark.parametrize("suffix", [".png", ".tif", ".nii.gz", ".nrrd", ".mha"])
def test_convert_preserves_channels(suffix, tmp_path):
    Image.fromarray(VOXELS[0, ..., :3]).save(tmp_path / "a.bmp")
    convert_file(tmp_path / "a.bmp", tmp_path / f"b{suffix}", None, None)
    np.testing.assert_array_equal(nd.read_scan(tmp_path / f"b{suffix}").channels, VOXELS[0, ..., :3])


def test_grayscale_image_saved_as_rgba_has_one_channel(tmp_path):
    Image.fromarray(VOXELS[0, ..., 0]).convert("RGBA").save(tmp_path / "a.png")
    assert nd.read_scan(tmp_path / "a.png").channel_count == 1


@pytest.mark.parametrize(
    ("image_names", "label_name"),
    [
        ([f"imagesTr/a_000{index}.nii" for index in range(4)], "labelsTr/a.nii"),
        ([f"a/a_{contrast}.nii" for contrast in ("flair", "t1", "t1ce", "t2")], "a/a_seg.nii"),
        ([f"a/a-{contrast}.nii" for contrast in ("t2f", "t1n", "t1c", "t2w")], "a/a-seg.nii"),
        (["imagesTr/a.nii"], "labelsTr/a.nii"),
    ],
)
def test_public_dataset_conventions_give_one_four_channel_case(image_names, label_name, tmp_path):
    for index, image_name in enumerate(image_names):
        write_nifti(tmp_path / image_name, VOXELS if len(image_names) == 1 else VOXELS[..., index])
    write_nifti(tmp_path / label_name, np.pad(np.ones((2, 3, 4), np.uint8), 2))
    (annotation,) = read_dataset(tmp_path, tmp_path, None).annotations
    assert annotation.scan.name == "a"
    assert annotation.scan.is_volume
    np.testing.assert_array_equal(annotation.scan.channels, VOXELS)


def test_rejects_channel_on_different_grid(tmp_path):
    write_nifti(tmp_path / "imagesTs" / "a_0000.nii", VOXELS[..., 0])
    write_nifti(tmp_path / "imagesTs" / "a_0001.nii", VOXELS[1:, ..., 0])
    with pytest.raises(nd.DeformError, match=r"a_0001\.nii: this channel is not on the grid"):
        find_cases(tmp_path / "imagesTs")[0][0].read_image()


def test_model_reads_contrasts_from_fourth_axis_and_writes_one_mask(neck_cases, tmp_path):
    """The first contrast is pure noise, so the model must use the second."""
    rng = np.random.default_rng(0)
    for index, (image, labels) in enumerate(neck_cases[:4]):
        contrasts = np.stack([rng.normal(size=image.data.shape), image.data], -1)
        write_nifti(tmp_path / "imagesTr" / f"{index}.nii", contrasts[None])
        if index < 3:
            write_nifti(tmp_path / "labelsTr" / f"{index}.nii", (labels.data[None] > 1).astype(np.uint8))
    result = nd.train(tmp_path, tmp_path, effort=0.07).segment(tmp_path / "imagesTr" / "3.nii")
    nd.write_scan(tmp_path / "mask.nii", result.scan.with_data(result.mask))
    mask = np.asarray(nib.load(tmp_path / "mask.nii").dataobj)
    expected_mask = neck_cases[3][1].data > 1
    assert mask.shape == (1, *expected_mask.shape)
    assert np.mean(mask[0] != expected_mask) < 0.01


@pytest.mark.parametrize("suffix", [".csv", ".zip", ".seg.nrrd"])
def test_outline_formats_preserve_holes_and_components(suffix, neck_cases, tmp_path):
    image, labels = neck_cases[0]
    nd.write_scan(tmp_path / "a.png", image)
    nd.write_scan(tmp_path / "mask.png", labels.with_data(labels.data > 0))
    convert_file(tmp_path / "mask.png", tmp_path / f"a.all{suffix}", tmp_path / "a.png", None)
    (annotation,) = read_dataset(tmp_path / "a.png", tmp_path / f"a.all{suffix}", None).annotations
    full_mask = np.zeros(labels.data.shape, bool)
    for box, box_mask in annotation.fill_masks():
        full_mask[box] |= box_mask
    np.testing.assert_array_equal(full_mask, labels.data > 0)
