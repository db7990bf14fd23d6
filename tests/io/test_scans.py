from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.spatial.transform import Rotation

from napari_deform import DeformError, Scan, read_scan, write_scan
from napari_deform.io.files import write_atomically

# All 48 signed permutation matrices.
ORIENTATIONS = [
    np.eye(3)[:, order] * signs
    for order in map(list, permutations(range(3)))
    for signs in product((1, -1), repeat=3)
]
VOXELS = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)


@pytest.mark.parametrize("axes", ORIENTATIONS)
def test_nifti_is_read_in_canonical_orientation_and_written_unchanged(axes, tmp_path):
    tilt = Rotation.from_euler("xz", (8, -12), degrees=True).as_matrix()
    affine = nib.affines.from_matvec(tilt @ axes * (1, 2, 3), (5, -7, 9))
    nib.save(nib.Nifti1Image(VOXELS, affine), tmp_path / "in.nii")
    scan = read_scan(tmp_path / "in.nii")
    assert nib.aff2axcodes(scan.affine) == ("I", "P", "L")
    voxel_position = scan.to_mm(np.argwhere(scan.data == VOXELS[1, 2, 3]))[0]
    np.testing.assert_allclose(voxel_position, nib.affines.apply_affine(affine, (1, 2, 3)), atol=1e-4)
    write_scan(tmp_path / "out.nii", scan)
    assert (tmp_path / "out.nii").read_bytes() == (tmp_path / "in.nii").read_bytes()


@pytest.mark.parametrize(
    ("file_shape", "expected_shape", "expected_dims"),
    [
        ((4, 5), (5, 4), 2),
        ((4, 5, 1, 6), (6, 5, 4), 2),
        ((4, 1, 6), (6, 4), 2),
        ((4, 5, 3, 2), (2, 3, 5, 4), 3),
    ],
)
def test_2d_and_time_series_nifti_round_trip(file_shape, expected_shape, expected_dims, tmp_path):
    data = np.arange(np.prod(file_shape), dtype=np.int16).reshape(file_shape)
    nib.save(nib.Nifti1Image(data, np.diag([1, 2, 3, 1])), tmp_path / "in.nii.gz")
    scan = read_scan(tmp_path / "in.nii.gz")
    assert (scan.data.shape, scan.dims, scan.spacing[-1]) == (expected_shape, expected_dims, 1)
    write_scan(tmp_path / "out.nii.gz", scan)
    np.testing.assert_array_equal(nib.load(tmp_path / "out.nii.gz").dataobj, data)


def test_mask_keeps_qform_and_sform_but_not_intensity_scaling(tmp_path):
    image = nib.Nifti1Image(VOXELS * 0.37 - 5, np.diag([2, 2, 2, 1]), dtype=np.int16)
    image.set_qform(nib.affines.from_matvec(2 * np.eye(3), (9, 9, 9)), 1)
    image.set_sform(np.diag([2, 2, 2, 1]), 2)
    nib.save(image, tmp_path / "in.nii")
    scan = read_scan(tmp_path / "in.nii")
    write_scan(tmp_path / "MASK.NII.GZ", scan.with_data(scan.data > 10))
    mask = nib.load(tmp_path / "MASK.NII.GZ")
    assert mask.get_data_dtype() == np.uint8
    np.testing.assert_array_equal(mask.dataobj, VOXELS * 0.37 - 5 > 10)
    assert (mask.get_qform()[0, 3], mask.get_sform()[0, 3]) == (9, 0)


@pytest.mark.parametrize("suffix", [".tif", ".nii.gz"])
@pytest.mark.parametrize(("spacing", "has_frames"), [((3, 0.5, 0.25), False), ((0.5, 0.25), True)])
def test_array_round_trips_with_spacing(suffix, spacing, has_frames, tmp_path):
    write_scan(tmp_path / f"a{suffix}", Scan.from_array(VOXELS, spacing, frames=has_frames))
    scan = read_scan(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(scan.data, VOXELS)
    assert (tuple(scan.spacing), scan.unit) == (spacing, "mm")


def test_ome_tiff_spacing_is_converted_to_millimetres(tmp_path):
    metadata = {"axes": "ZYX", "PhysicalSizeX": 500, "PhysicalSizeY": 250, "PhysicalSizeZ": 2000}
    tifffile.imwrite(tmp_path / "a.ome.tif", VOXELS, metadata=metadata, photometric="minisblack")
    assert read_scan(tmp_path / "a.ome.tif").spacing == pytest.approx([2, 0.25, 0.5])


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "I;16", "P"])
def test_png_values_are_independent_of_pillow_mode(mode, tmp_path):
    Image.fromarray(VOXELS[0].astype(np.uint8)).convert(mode).save(tmp_path / "Écho 1.PNG", "PNG")
    scan = read_scan(tmp_path / "Écho 1.PNG")
    np.testing.assert_array_equal(scan.data, VOXELS[0])
    assert (scan.name, scan.unit) == ("Écho 1", "px")


@pytest.mark.parametrize("file_name", ["a.nii.gz", "a.nii", "a.png", "a.tif"])
def test_error_for_truncated_file_includes_file_name(file_name, tmp_path):
    path = tmp_path / file_name
    write_scan(path, Scan.from_array(np.random.default_rng(0).integers(0, 255, (60, 60), np.uint8)))
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(DeformError, match=f"{file_name}: the file is damaged"):
        read_scan(path)


def test_rejects_oversized_nifti_header(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30_000, 30_000, 30_000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(DeformError, match="the limit is"):
        read_scan(tmp_path / "huge.nii")


def test_interrupted_atomic_write_preserves_existing_file(tmp_path):
    (tmp_path / "a.csv").write_text("before")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "a.csv") as temp_path:
        temp_path.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["before"]
