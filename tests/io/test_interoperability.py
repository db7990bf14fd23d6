"""Compatibility with the files that other programs write and read."""

import json
from urllib.parse import quote

import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest
import shapely
import SimpleITK
import tifffile
from PIL import Image
from roifile import ROI_TYPE, ImagejRoi
from scipy import ndimage

from napari_deform import DeformError, Scan, read_scan, write_scan
from napari_deform.data.segments import make_segments
from napari_deform.io.formats import rtstruct
from napari_deform.io.formats.landmarks import read_markups
from napari_deform.io.formats.shapes_csv import read_clicks
from napari_deform.io.labels import flatten_labels, parse_structure_name, read_label_file, write_labels
from napari_deform.io.tables import read_groups
from napari_deform.workflows.convert import convert_file

LPS_TO_RAS = np.diag([-1, -1, 1, 1])
PIXELS = np.random.default_rng(0).integers(0, 255, (9, 20, 30)).astype(np.uint8)


def write_third_party_rtstruct(mask, write_series, directory, slice_offsets=None):
    """Write `mask` as a series, as NIfTI and as a third-party RTSTRUCT, and return the RTSTRUCT's path."""
    affine = write_series(directory / "drawn_on", mask.astype(int), slice_offsets=slice_offsets)
    if slice_offsets is not None:
        # The affine from `write_series` assumes the default slice spacing of 3 mm.
        affine[:3, 2] *= (slice_offsets[1] - slice_offsets[0]) / 3
    nib.save(nib.Nifti1Image(mask.T, LPS_TO_RAS @ affine), directory / "mask.nii")
    path = directory / "rs.dcm"
    convert_file(directory / "mask.nii", path, directory / "drawn_on", None)
    dataset = pydicom.dcmread(path)
    dataset.Manufacturer = "Another"
    for roi in dataset.StructureSetROISequence:
        del roi.ReferencedFrameOfReferenceUID
    dataset.save_as(path)
    return path


def make_block_mask():
    """Return a mask with a 10×15 rectangle on every slice."""
    mask = np.zeros(PIXELS.shape, np.uint8)
    mask[:, 4:14, 5:20] = 1
    return mask


def test_rtstruct_contours_from_thinner_slices_do_not_cancel(write_series, tmp_path):
    path = write_third_party_rtstruct(make_block_mask(), write_series, tmp_path, slice_offsets=np.arange(9.0))
    write_series(tmp_path / "ct", PIXELS[:3].astype(int))
    (segment,), _ = read_label_file(path, read_scan(tmp_path / "ct"))
    assert segment.mask.sum((1, 2)).tolist() == [150] * 3


def test_rejects_rtstruct_contours_from_thicker_slices(write_series, tmp_path):
    mask = make_block_mask()[:4]
    path = write_third_party_rtstruct(mask, write_series, tmp_path, slice_offsets=6.0 * np.arange(4))
    write_series(tmp_path / "ct", PIXELS.astype(int))
    with pytest.raises(DeformError, match="thicker slices"):
        read_label_file(path, read_scan(tmp_path / "ct"))


def test_rtstruct_holes_are_keyholes(write_series, tmp_path):
    mask = make_block_mask()
    mask[2, 7:10, 8:12] = 0
    mask[2, 11, 15:18] = 0
    (roi,) = pydicom.dcmread(write_third_party_rtstruct(mask, write_series, tmp_path)).ROIContourSequence
    assert [contour.ContourGeometricType for contour in roi.ContourSequence] == ["CLOSED_PLANAR"] * len(mask)
    # The shoelace formula subtracts a hole only if it is traversed in the opposite direction.
    polygon = shapely.Polygon(np.reshape(roi.ContourSequence[2].ContourData, (-1, 3))[:, :2])
    assert polygon.area / (0.5 * 0.8) == pytest.approx(mask[2].sum(), abs=1)


@pytest.mark.parametrize("view", ["axial", "oblique"])
def test_rtstruct_keyholes_restore_random_masks(view, write_series, tmp_path):
    noise = np.random.default_rng(0).normal(size=(12, 50, 60))
    mask = ndimage.gaussian_filter(noise, (0, 1.5, 1.5)) > -0.1
    write_series(tmp_path / "ct", mask.astype(int), view)
    scan = read_scan(tmp_path / "ct")
    write_labels(tmp_path / "rs.dcm", scan, scan)
    (segment,), _ = read_label_file(tmp_path / "rs.dcm", scan)
    np.testing.assert_array_equal(segment.to_full_mask(scan), scan.data > 0)


def test_rtstruct_has_issuer_single_valued_names_and_no_empty_sequence(write_series, tmp_path):
    write_series(tmp_path / "ct", PIXELS.astype(int))
    scan = read_scan(tmp_path / "ct")
    rtstruct.get_slice_headers(scan)[0].IssuerOfPatientID = "Hospital"
    rtstruct.write(tmp_path / "rs.dcm", [rtstruct.Roi("left\\right", None, [])], scan)
    dataset = pydicom.dcmread(tmp_path / "rs.dcm")
    assert dataset.IssuerOfPatientID == "Hospital"
    assert dataset.StructureSetROISequence[0].ROIName == "left/right"
    assert "ContourSequence" not in dataset.ROIContourSequence[0]


def test_rejects_dicom_seg_of_another_scan(write_series, tmp_path):
    write_third_party_rtstruct(make_block_mask(), write_series, tmp_path)
    convert_file(tmp_path / "mask.nii", tmp_path / "a.seg.dcm", tmp_path / "drawn_on", None)
    write_series(tmp_path / "other", PIXELS.astype(int))
    with pytest.raises(DeformError, match="another scan"):
        read_label_file(tmp_path / "a.seg.dcm", read_scan(tmp_path / "other"))


def test_rejects_series_with_mixed_pixel_spacing(write_series, tmp_path):
    write_series(tmp_path / "ct", PIXELS.astype(int))
    path = min((tmp_path / "ct").iterdir())
    dataset = pydicom.dcmread(path)
    dataset.PixelSpacing = [1, 1]
    dataset.save_as(path)
    with pytest.raises(DeformError, match="different pixel sizes"):
        read_scan(tmp_path / "ct")


def test_nifti_with_unit_affine_takes_spacing_from_pixdim(tmp_path):
    image = nib.Nifti1Image(PIXELS.T, np.eye(4))
    image.header.set_zooms((0.5, 0.7, 3))
    nib.save(image, tmp_path / "a.nii")
    np.testing.assert_allclose(read_scan(tmp_path / "a.nii").spacing, (3, 0.7, 0.5), rtol=1e-6)


def test_mask_with_identity_affine_is_matched_by_voxel_index(tmp_path):
    affine = np.diag([-0.5, 0.7, 3, 1])
    nib.save(nib.Nifti1Image(PIXELS.T, affine), tmp_path / "image.nii")
    nib.save(nib.Nifti1Image(make_block_mask().T, np.eye(4)), tmp_path / "identity.nii")
    nib.save(nib.Nifti1Image(make_block_mask().T, affine), tmp_path / "expected.nii")
    mask, _ = read_label_file(tmp_path / "identity.nii", read_scan(tmp_path / "image.nii"))
    np.testing.assert_array_equal(mask.data, read_scan(tmp_path / "expected.nii").data)


def test_nrrd_units_are_converted_per_axis(tmp_path):
    nrrd.write(str(tmp_path / "a.nrrd"), PIXELS.T, {"spacings": [500, 700, 3], "units": ["um", "um", "mm"]})
    np.testing.assert_allclose(read_scan(tmp_path / "a.nrrd").spacing, (3, 0.7, 0.5))


def test_itk_reads_2d_image_written_as_nrrd(tmp_path):
    nib.save(nib.Nifti1Image(PIXELS[0].T, np.eye(4)), tmp_path / "a.nii")
    convert_file(tmp_path / "a.nii", tmp_path / "a.nrrd", None, None)
    itk_image = SimpleITK.ReadImage(tmp_path / "a.nrrd")
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(itk_image)[0], PIXELS[0])


def test_reads_appended_lzw_tiff_pages_as_one_stack(tmp_path):
    for page in PIXELS:
        tifffile.imwrite(tmp_path / "a.tif", page, append=True, compression="lzw")
    np.testing.assert_array_equal(read_scan(tmp_path / "a.tif").data, PIXELS)


def test_white_at_palette_index_zero_is_foreground(tmp_path):
    mask = make_block_mask()[0]
    image = Image.fromarray(1 - mask)
    image.putpalette([255, 255, 255, 0, 0, 0])
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_label_file(tmp_path / "a.png")[0].data > 0, mask)


def test_imagej_rounded_rectangle_excludes_corners(tmp_path):
    bounds = {"left": 10, "top": 10, "right": 70, "bottom": 50}
    ImagejRoi(roitype=ROI_TYPE.RECT, rounded_rect_arc_size=30, **bounds).tofile(tmp_path / "a.roi")
    (drawing,), _ = read_label_file(tmp_path / "a.roi", Scan.from_array(np.zeros((80, 80))))
    rows, columns = drawing.vertices.T
    area = abs(rows @ np.roll(columns, 1) - columns @ np.roll(rows, 1)) / 2
    assert area == pytest.approx(60 * 40 - (4 - np.pi) * 15**2, rel=0.01)


def test_markups_in_micrometres_are_converted_to_millimetres(tmp_path):
    markup = {
        "coordinateSystem": "RAS",
        "coordinateUnits": "um",
        "controlPoints": [{"position": [1e3, 0, 50]}],
    }
    (tmp_path / "a.mrk.json").write_text(json.dumps({"markups": [markup]}))
    np.testing.assert_allclose(read_markups(tmp_path / "a.mrk.json")[1], [[1, 0, 0.05]])


def test_rejects_total_row_in_points_csv(tmp_path):
    (tmp_path / "a.csv").write_text("index,axis-0,axis-1\n0,4,5\n1,6,7\nTotal,10,12\n")
    with pytest.raises(DeformError, match="Total"):
        read_clicks(tmp_path / "a.csv")


def test_structure_name_excludes_case_name(tmp_path):
    assert parse_structure_name(tmp_path / "P17_liver_mask.nii", "p17", has_sibling_files=True) == "liver"


def test_row_limit_and_memory_error_have_specific_messages(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("index,axis-0,axis-1\n" + "0,4,5\n" * 2_000_001)
    with pytest.raises(DeformError, match="2,000,001 rows; the limit"):
        read_clicks(tmp_path / "a.csv")
    nib.save(nib.Nifti1Image(PIXELS, LPS_TO_RAS.astype(float)), tmp_path / "a.nii")
    monkeypatch.setattr(nib, "load", lambda *_, **__: bytearray(2**60))
    with pytest.raises(DeformError, match="not enough free memory"):
        read_scan(tmp_path / "a.nii")


@pytest.mark.parametrize(
    ("metadata", "expected_data", "expected_spacing"),
    [
        ({"unit": "nm", "zunit": "um", "spacing": 2}, PIXELS, (2e-3, 2e-4, 2e-4)),
        ({"cf": 0, "c0": -100.0, "c1": 1.0}, PIXELS - 100.0, (1, 1, 1)),
    ],
)
def test_applies_imagej_spatial_and_intensity_calibration(
    metadata, expected_data, expected_spacing, tmp_path
):
    options = {"imagej": True, "resolution": (0.005, 0.005), "metadata": {"axes": "ZYX"} | metadata}
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, **options)
    scan = read_scan(tmp_path / "a.tif")
    np.testing.assert_array_equal(scan.data, expected_data)
    np.testing.assert_allclose(scan.spacing, expected_spacing)


def test_nrrd_time_axis_is_read_as_frames(tmp_path):
    header = {"spacings": [1, 2, 40], "kinds": ["space", "space", "time"]}
    nrrd.write(str(tmp_path / "a.nrrd"), PIXELS.T, header)
    scan = read_scan(tmp_path / "a.nrrd")
    assert (scan.has_time_axis, len(scan.data), scan.spacing.tolist()) == (True, 9, [2, 1])


def test_truncated_outline_mask_is_closed_along_image_border(tmp_path):
    disc = np.hypot(*(np.indices((90, 120)) - [[[18]], [[60]]])) < 35
    Image.fromarray(disc & ~ndimage.binary_erosion(disc, border_value=1)).save(tmp_path / "a.png")
    labels, scan = read_label_file(tmp_path / "a.png")
    np.testing.assert_array_equal(flatten_labels(labels, scan) > 0, disc)


@pytest.mark.parametrize(
    ("rows", "message"), [("a,\nb,\n", "no case a group"), ("a,x\na,y\n", "second group")]
)
def test_rejects_empty_or_conflicting_group_table(rows, message, tmp_path):
    (tmp_path / "a.csv").write_text(f"case,group\n{rows}")
    with pytest.raises(DeformError, match=message):
        read_groups(tmp_path / "a.csv")


@pytest.mark.parametrize("name", ["Müller.mha", "Müller.mhd", "Müller"])
def test_simpleitk_gets_only_ascii_paths(name, write_series, tmp_path, monkeypatch):
    def require_ascii_path(owner, function_name, argument_index):
        function = getattr(owner, function_name)

        def call(*arguments, **options):
            assert arguments[argument_index].isascii()
            return function(*arguments, **options)

        monkeypatch.setattr(owner, function_name, call)

    require_ascii_path(SimpleITK, "ReadImage", 0)
    require_ascii_path(SimpleITK, "WriteImage", 1)
    require_ascii_path(SimpleITK.ImageFileReader, "SetFileName", 1)
    path = tmp_path / "Prüfung" / name
    if path.suffix:
        write_scan(path, Scan.from_array(PIXELS[::-1]))
    else:
        write_series(path, PIXELS.astype(int))
    np.testing.assert_array_equal(read_scan(path).data, PIXELS[::-1])


@pytest.mark.parametrize("name", ["Größe", "50% dose", "a%41"])
def test_slicer_segment_names_are_utf8(name, tmp_path):
    scan = Scan.from_array(PIXELS)
    path = tmp_path / "a.seg.nrrd"
    write_labels(path, make_segments(name, 1, PIXELS > 100), scan)
    assert f"\nSegment0_Name:={name}\n".encode() in path.read_bytes()
    assert read_label_file(path)[0][0].name == name
    np.testing.assert_array_equal(nrrd.read(str(path))[0].T, PIXELS > 100)
    # Earlier releases percent-encoded the names.
    path.write_bytes(path.read_bytes().replace(name.encode(), quote(name, safe=" ").encode()))
    assert read_label_file(path)[0][0].name == name


@pytest.mark.parametrize(("unit", "expected"), [("micrometer", (0.002, "mm")), ("pixel", (2, "px"))])
def test_nrrd_unit_may_be_spelled_out_or_be_no_length(unit, expected, tmp_path):
    header = {"space": "LPS", "space directions": 2 * np.eye(3), "space units": [unit] * 3}
    nrrd.write(str(tmp_path / "a.nrrd"), PIXELS, header)
    scan = read_scan(tmp_path / "a.nrrd")
    assert (scan.spacing[0], scan.unit) == expected
