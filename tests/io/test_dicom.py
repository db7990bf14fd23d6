import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK
from pydicom import Dataset

from napari_deform import DeformError, read_scan
from napari_deform.geometry.scan import transform_points
from napari_deform.io.labels import flatten_labels, read_label_file, write_labels
from napari_deform.workflows.convert import convert_file

PIXELS = np.random.default_rng(0).integers(-1000, 1000, (6, 20, 30))
MASK = np.zeros(PIXELS.shape, np.uint8)
MASK[1:4, 3:15, 4:20] = 1
MASK[2, 6:10, 8:13] = 0  # a hole
MASK[1, 3:6, 4:9] = 0  # a notch, for asymmetry
MASK[4, 16:, 25:] = 2  # at the image border
LPS_TO_RAS = np.diag([-1, -1, 1, 1])


def make_dataset(**elements):
    """Return a DICOM dataset with `elements`, which are given by keyword."""
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def update_series(directory, **elements):
    """Set `elements` in every DICOM file of `directory`."""
    for path in sorted(directory.iterdir()):
        dataset = pydicom.dcmread(path)
        dataset.update(elements)
        dataset.save_as(path)


def write_and_read_multiframe(write_series, directory, frame_values, **elements):
    """Write one DICOM file with a constant frame for each of `frame_values`, and return it as a scan."""
    write_series(directory, PIXELS[:1])
    path = next(directory.iterdir())
    dataset = pydicom.dcmread(path)
    frames = np.multiply.outer(frame_values, np.ones((4, 5))).astype(np.uint16)
    dataset.set_pixel_data(frames, "MONOCHROME2", 16)
    del dataset.RescaleSlope, dataset.RescaleIntercept
    dataset.update(elements)
    dataset.save_as(path)
    return read_scan(path)


@pytest.mark.parametrize("view", ["axial", "sagittal", "oblique"])
def test_series_is_sorted_by_position_and_rescaled(view, write_series, tmp_path):
    affine = write_series(tmp_path / "ct", PIXELS, view)
    convert_file(tmp_path / "ct", tmp_path / "ct.nii", None, None)
    image = nib.load(tmp_path / "ct.nii")
    np.testing.assert_array_equal(image.dataobj, PIXELS.T)
    np.testing.assert_allclose(image.affine, LPS_TO_RAS @ affine, atol=1e-4)


@pytest.mark.parametrize("suffix", [".dcm", ".seg.dcm", ".seg.nrrd"])
@pytest.mark.parametrize("view", ["axial", "sagittal", "oblique"])
def test_asymmetric_mask_with_hole_round_trips(view, suffix, write_series, tmp_path):
    affine = write_series(tmp_path / "ct", PIXELS, view)
    nib.save(nib.Nifti1Image(MASK.T, LPS_TO_RAS @ affine), tmp_path / "mask.nii")
    convert_file(tmp_path / "mask.nii", tmp_path / f"out{suffix}", tmp_path / "ct", None)
    convert_file(tmp_path / f"out{suffix}", tmp_path / "back.nii", tmp_path / "ct", None)
    np.testing.assert_array_equal(nib.load(tmp_path / "back.nii").dataobj, MASK.T)
    if suffix == ".dcm":
        contour = pydicom.dcmread(tmp_path / "out.dcm").ROIContourSequence[1].ContourSequence[0]
        points = np.reshape(contour.ContourData, (-1, 3))
        indices = transform_points(np.linalg.inv(affine), points.astype(float))
        # The contour lies half a pixel outside the centres of the outermost pixels.
        expected_bounds = [[24.5, 15.5, 4], [29.5, 19.5, 4]]
        np.testing.assert_allclose([indices.min(0), indices.max(0)], expected_bounds, atol=1e-3)


def test_rtstruct_tolerates_degenerate_contours_and_unknown_slice_uids(write_series, tmp_path):
    affine = write_series(tmp_path / "ct", PIXELS)
    nib.save(nib.Nifti1Image(MASK.T, LPS_TO_RAS @ affine), tmp_path / "mask.nii")
    convert_file(tmp_path / "mask.nii", tmp_path / "rs.dcm", tmp_path / "ct", None)
    dataset = pydicom.dcmread(tmp_path / "rs.dcm")
    first_roi, second_roi = dataset.ROIContourSequence
    del second_roi.ContourSequence
    for contour in first_roi.ContourSequence:
        contour.ContourImageSequence[0].ReferencedSOPInstanceUID = "1.2.3"
    for geometric_type, point_count in (("POINT", 1), ("CLOSED_PLANAR", 2)):
        first_roi.ContourSequence.append(
            make_dataset(ContourGeometricType=geometric_type, ContourData=[-25, 15, 83] * point_count)
        )
    dataset.save_as(tmp_path / "rs.dcm")
    (segment,), _ = read_label_file(tmp_path / "rs.dcm", read_scan(tmp_path / "ct"))
    assert segment.mask.sum() == (MASK == 1).sum()


@pytest.mark.parametrize(
    ("slice_offsets", "message"),
    [
        ([0, 3, 6, 12, 15, 18], "slices are missing: 1"),
        ([0, 3, 6, 10, 14, 18], "unevenly spaced"),
        ([0, 3, 3, 6, 9, 12], "missing or repeated"),
    ],
)
def test_rejects_irregular_slice_positions(slice_offsets, message, write_series, tmp_path):
    write_series(tmp_path / "ct", PIXELS, slice_offsets=slice_offsets)
    with pytest.raises(DeformError, match=message):
        read_scan(tmp_path / "ct")


def test_reads_repeated_positions_as_frames_and_reports_truncated_file(write_series, tmp_path):
    write_series(tmp_path / "cine", PIXELS, slice_offsets=[0] * 6)
    scan = read_scan(tmp_path / "cine")
    assert scan.dims == 2
    np.testing.assert_array_equal(scan.data, PIXELS[::-1])
    truncated_path = next((tmp_path / "cine").iterdir())
    truncated_path.write_bytes(truncated_path.read_bytes()[:-300])
    with pytest.raises(DeformError, match=f"{truncated_path.name}: the file is .*cut short"):
        read_scan(tmp_path / "cine")


def test_applies_rescale_slope_per_slice(write_series, tmp_path):
    write_series(tmp_path / "pet", PIXELS)
    slopes = [1, 1, 0.25, 1, 300, 1]
    for path in (tmp_path / "pet").iterdir():
        dataset = pydicom.dcmread(path)
        dataset.RescaleSlope = slopes[len(PIXELS) - dataset.InstanceNumber]
        dataset.save_as(path)
    convert_file(tmp_path / "pet", tmp_path / "pet.nii", None, None)
    np.testing.assert_array_equal(nib.load(tmp_path / "pet.nii").dataobj, (PIXELS.T + 1024) * slopes - 1024)


def test_labels_with_gantry_tilt_round_trip_and_open_in_itk(write_series, tmp_path):
    write_series(tmp_path / "ct", PIXELS)
    update_series(tmp_path / "ct", ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28])
    scan = read_scan(tmp_path / "ct")
    for file_name in ("a.seg.dcm", "a.nii.gz"):
        write_labels(tmp_path / file_name, scan.with_data(MASK), scan)
        loaded_labels = read_label_file(tmp_path / file_name, scan)[0]
        np.testing.assert_array_equal(flatten_labels(loaded_labels, scan), MASK)
    assert SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / "a.nii.gz")).sum() == MASK.sum()


def test_enhanced_dicom_uses_per_frame_rescaling_and_time_index(write_series, tmp_path):
    frame_groups = [
        make_dataset(
            PlanePositionSequence=[make_dataset(ImagePositionPatient=[0, 0, z])],
            FrameContentSequence=[make_dataset(TemporalPositionIndex=time_index)],
            PixelValueTransformationSequence=[make_dataset(RescaleSlope=time_index, RescaleIntercept=z)],
        )
        for z in (0, 2)
        for time_index in (3, 1, 2)
    ]
    scan = write_and_read_multiframe(
        write_series, tmp_path, [100] * 6, PerFrameFunctionalGroupsSequence=frame_groups
    )
    assert scan.data[..., 0, 0].tolist() == [[102, 100], [202, 200], [302, 300]]


@pytest.mark.parametrize(
    "elements", [{"GridFrameOffsetVector": [0, 4, 8]}, {"SliceVector": [1, 2, 3], "SpacingBetweenSlices": 4}]
)
def test_multiframe_dose_and_spect_are_volumes(elements, write_series, tmp_path):
    scan = write_and_read_multiframe(write_series, tmp_path, [1, 2, 3], **elements)
    assert scan.is_volume
    assert scan.data[:, 0, 0].tolist() == [3, 2, 1]
    np.testing.assert_allclose(scan.spacing, (4, 0.5, 0.8))


def test_ignores_dicomdir_and_dose_in_series_directory(write_series, tmp_path):
    write_series(tmp_path / "ct", PIXELS)
    write_and_read_multiframe(
        write_series, tmp_path / "dose", [1, 2], GridFrameOffsetVector=[0, 4], Modality="RTDOSE"
    )
    dose_path = next((tmp_path / "dose").iterdir()).rename(tmp_path / "ct" / "dose")
    dicomdir = pydicom.dcmread(dose_path)
    dicomdir.clear()
    dicomdir.DirectoryRecordSequence = []
    dicomdir.save_as(tmp_path / "ct" / "DICOMDIR")
    assert read_scan(tmp_path / "ct").data.shape == PIXELS.shape


def test_reads_rtstruct_with_contours_on_alternate_slices_of_its_series(write_series, tmp_path):
    write_series(tmp_path / "ct", PIXELS)
    scan = read_scan(tmp_path / "ct")
    sparse_mask = MASK[[3, 0] * 3]
    write_labels(tmp_path / "a.dcm", scan.with_data(sparse_mask), scan)
    dataset = pydicom.dcmread(tmp_path / "a.dcm")
    dataset.Manufacturer = "Another"
    dataset.save_as(tmp_path / "a.dcm")
    loaded_labels = read_label_file(tmp_path / "a.dcm", scan)[0]
    np.testing.assert_array_equal(flatten_labels(loaded_labels, scan), sparse_mask)


def test_rtstruct_references_the_frames_of_a_multiframe_file(write_series, tmp_path):
    groups = [
        make_dataset(PlanePositionSequence=[make_dataset(ImagePositionPatient=[0, 0, z])]) for z in (2, 4, 0)
    ]
    scan = write_and_read_multiframe(
        write_series, tmp_path / "ct", [1, 2, 3], PerFrameFunctionalGroupsSequence=groups
    )
    write_labels(tmp_path / "rs.dcm", scan.with_data(scan.data == 2), scan)
    (contour,) = pydicom.dcmread(tmp_path / "rs.dcm").ROIContourSequence[0].ContourSequence
    assert contour.ContourImageSequence[0].ReferencedFrameNumber == 2


def test_temporal_position_identifier_orders_phases(write_series, tmp_path):
    write_series(tmp_path, PIXELS, slice_offsets=[0] * 6)  # whose instance numbers descend
    for path in tmp_path.iterdir():
        dataset = pydicom.dcmread(path)
        dataset.TemporalPositionIdentifier = 7 - dataset.InstanceNumber
        dataset.save_as(path)
    np.testing.assert_array_equal(read_scan(tmp_path).data, PIXELS)


def test_rejects_small_gap_differences_that_add_up(write_series, tmp_path):
    slice_offsets = np.cumsum([3] * 20 + [3.12] * 20)
    write_series(tmp_path, np.zeros((40, 4, 4)), slice_offsets=slice_offsets)
    with pytest.raises(DeformError, match=r"unevenly spaced, and some lie 1\.17 mm"):
        read_scan(tmp_path)


def test_rejects_series_that_shifts_sideways_half_way(write_series, tmp_path):
    write_series(tmp_path, PIXELS)
    for path in tmp_path.iterdir():
        dataset = pydicom.dcmread(path)
        dataset.ImagePositionPatient[0] += 4 * (dataset.InstanceNumber > 3)
        dataset.save_as(path)
    with pytest.raises(DeformError, match="shifted sideways"):
        read_scan(tmp_path)
