import json
import zipfile
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import roifile
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import napari_deform as nd
from napari_deform.data.segments import make_segments
from napari_deform.geometry.masks import compute_dice
from napari_deform.io.formats.landmarks import read_landmarks
from napari_deform.io.formats.orientation import FileGrid
from napari_deform.io.labels import flatten_labels, read_label_file, write_labels
from napari_deform.workflows.convert import convert_file

# All 48 signed permutation matrices.
ORIENTATIONS = [
    np.eye(3)[:, list(order)] * signs
    for order in permutations(range(3))
    for signs in product((1, -1), repeat=3)
]
VOXELS = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd", ".mgz", ".hdr", ".nii.gz"])
def test_volume_round_trips_in_every_orientation(suffix, tmp_path):
    path = tmp_path / f"a{suffix}"
    for axes in ORIENTATIONS:
        affine = nib.affines.from_matvec(axes * (1, 2, 3), (5, -7, 9))
        scan = FileGrid(VOXELS.shape, affine).to_scan(VOXELS, "a")
        nd.write_scan(path, scan)
        loaded = nd.read_scan(path)
        np.testing.assert_array_equal(loaded.data, scan.data)
        np.testing.assert_allclose(loaded.affine, scan.affine, atol=1e-4)
        if suffix in (".nrrd", ".mha"):
            itk_image = SimpleITK.ReadImage(path)
            ras_position = np.array(itk_image.TransformIndexToPhysicalPoint((1, 2, 3))) * (-1, -1, 1)
            voxel_index = np.argwhere(scan.data == itk_image[1, 2, 3])[0]
            assert ras_position == pytest.approx(scan.to_mm(voxel_index))


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 1, 6), (4, 5, 3, 2)])
def test_2d_images_and_time_series_round_trip(shape, suffix, tmp_path):
    data = np.arange(np.prod(shape), dtype="i2").reshape(shape)
    scan = FileGrid(shape, np.diag([-1.0, -2, 3, 1])).to_scan(data, "a")
    nd.write_scan(tmp_path / f"a{suffix}", scan)
    loaded = nd.read_scan(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(loaded.data, scan.data)
    assert tuple(loaded.spacing) == tuple(scan.spacing)


@given(st.sampled_from(ORIENTATIONS))
def test_labels_on_different_grid_are_resampled_by_affine(tmp_path_factory, axes):
    def is_inside_box(points):
        return ((points > (-6, 0, -2)) & (points < (2, 4, 8))).all(-1)

    path = tmp_path_factory.getbasetemp() / "fine.nii"
    image_affine = nib.affines.from_matvec(2 * np.eye(3), (-11, -11, -11))
    image = FileGrid((12, 12, 12), image_affine).to_scan(np.zeros((12,) * 3), "a")
    label_affine = nib.affines.from_matvec(axes * 0.5, -axes @ np.full(3, 7.75))
    label_positions = nib.affines.apply_affine(label_affine, np.moveaxis(np.indices((32,) * 3), 0, -1))
    nib.save(nib.Nifti1Image(is_inside_box(label_positions).astype("u1"), label_affine), path)
    image_positions = image.to_mm(np.moveaxis(np.indices((12,) * 3), 0, -1))
    np.testing.assert_array_equal(read_label_file(path, image)[0].data, is_inside_box(image_positions))


def test_overlapping_segments_round_trip_and_cannot_be_flattened(tmp_path):
    scan = FileGrid(VOXELS.shape, np.eye(4)).to_scan(VOXELS, "a")
    first_segments = make_segments("Fémur 100%", 1, scan.data < 70, (1, 0, 0.5))
    second_segments = make_segments("b", 2, scan.data > 40)
    write_labels(tmp_path / "a.seg.nrrd", first_segments + second_segments, scan)
    loaded, _ = read_label_file(tmp_path / "a.seg.nrrd", scan)
    assert [(segment.name, segment.mask.sum()) for segment in loaded] == [("Fémur 100%", 70), ("b", 79)]
    assert loaded[0].colour == (1, 0, 0.5)
    with pytest.raises(nd.DeformError, match="overlaps"):
        convert_file(tmp_path / "a.seg.nrrd", tmp_path / "a.nii", None, None)


@pytest.mark.parametrize(
    "file_name", ["255.png", "rgb.png", "red.png", "float.tif", "16.png", "lossy.jpg", "bit.png"]
)
def test_binary_mask_is_read_from_any_pixel_encoding(file_name, bladder_cases, tmp_path):
    mask = bladder_cases[0].labels.data
    white_mask = 255 * mask
    pixels_by_file_name = {
        "rgb.png": np.dstack([white_mask] * 3),
        "red.png": np.dstack([white_mask, 0 * mask, 0 * mask]),
        "float.tif": mask.astype("f"),
        "16.png": mask.astype("u2") * 65535,
        "bit.png": mask > 0,
    }
    Image.fromarray(pixels_by_file_name.get(file_name, white_mask)).save(tmp_path / file_name)
    labels = flatten_labels(*read_label_file(tmp_path / file_name))
    assert len(np.unique(labels)) == 2
    assert compute_dice(labels, mask) > 0.999


def test_imagej_roi_uses_imagej_pixel_convention_and_round_trips(tmp_path):
    scan = nd.Scan.from_array(np.zeros((3, 20, 30)))
    roi = roifile.ImagejRoi(
        roitype=roifile.ROI_TYPE.RECT, left=4, top=2, right=14, bottom=7, position=2, name="0002-0004-0009"
    )
    roi.tofile(tmp_path / "a.roi")
    drawings, _ = read_label_file(tmp_path / "a.roi", scan)
    assert np.argwhere(flatten_labels(drawings, scan))[[0, -1]].tolist() == [[1, 2, 4], [1, 6, 13]]
    subpixel_offset = np.array([0, 0.25, 0.5])
    write_labels(tmp_path / "b.zip", [nd.Drawing(drawings[0].vertices + subpixel_offset, "left wall")], scan)
    (loaded,), _ = read_label_file(tmp_path / "b.zip", scan)
    assert loaded.name == "left wall"
    np.testing.assert_allclose(loaded.vertices, drawings[0].vertices + subpixel_offset)


def test_rejects_archive_with_oversized_contents(tmp_path, monkeypatch):
    monkeypatch.setattr("napari_deform.io.files.MAX_BYTES", 10_000)
    for file_name in ("a.zip", "a.deform"):
        with zipfile.ZipFile(tmp_path / file_name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.roi", bytes(100_000))
    with pytest.raises(nd.DeformError, match="the limit is"):
        read_label_file(tmp_path / "a.zip", nd.Scan.from_array(np.zeros((9, 9))))
    with pytest.raises(nd.DeformError, match="the limit is"):
        nd.load(tmp_path / "a.deform")


@pytest.mark.parametrize(
    ("file_name", "header"),
    [
        ("a.nrrd", "NRRD0004\ntype: uint8\ndimension: 3\nsizes: 9000 9000 9000\nencoding: raw\n\n"),
        (
            "a.mha",
            "ObjectType = Image\nNDims = 3\nDimSize = 9000 9000 9000\nElementType = MET_UCHAR\n"
            "ElementDataFile = LOCAL\n",
        ),
    ],
)
def test_rejects_oversized_header(file_name, header, tmp_path):
    (tmp_path / file_name).write_text(header)
    with pytest.raises(nd.DeformError, match="the limit is"):
        nd.read_scan(tmp_path / file_name)


def test_reads_slicer_markups_as_ras_landmarks(tmp_path):
    markup = {"coordinateSystem": "LPS", "controlPoints": [{"position": [1, 2, 3]}]}
    (tmp_path / "a.mrk.json").write_text(json.dumps({"markups": [markup]}))
    (tmp_path / "a.fcsv").write_text("# CoordinateSystem = 0\n1,-1,-2,3,0,0,0,1,1,1,0,apex,,\n")
    assert [read_landmarks(path, None)[0].point.tolist() for path in tmp_path.iterdir()] == [[-1, -2, 3]] * 2


def test_convert_refuses_to_overwrite_input(tmp_path):
    nd.write_scan(tmp_path / "a.nii", nd.Scan.from_array(VOXELS))
    with pytest.raises(nd.DeformError, match="replace this input"):
        convert_file(tmp_path / "a.nii", tmp_path / "x" / ".." / "a.nii", None, None)


def test_mgh_refuses_channels_by_name(tmp_path):
    scan = nd.Scan.from_array(np.zeros((6, 7, 8, 2), np.uint8), channels=True)
    with pytest.raises(nd.DeformError, match=r"a\.mgz: MGH cannot hold channels"):
        nd.write_scan(tmp_path / "a.mgz", scan)
