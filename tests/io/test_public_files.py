"""Public test files from other programs, compared with the values that their publishers give."""

import numpy as np
import pytest

from napari_deform import read_scan
from napari_deform.io.labels import flatten_labels, read_label_file, write_labels


@pytest.fixture
def formats_directory(public_data_directory):
    return public_data_directory / "formats"


@pytest.mark.parametrize(
    ("relative_path", "shape", "spacing", "max_value"),
    [
        ("nifti/analyze/avg152T1.hdr.gz", (91, 109, 91), (2, 2, 2), 4.3734e5),
        ("nifti/freesurfer/brain.mgz", (256, 256, 256), (1, 1, 1), 156),
        ("nifti/nibabel/anatomical.nii", (25, 41, 33), (2, 2, 2), 30393),
        ("nifti/nibabel/example_nifti2.nii.gz", (2, 12, 20, 32), (2.2, 2, 2), 757),
        ("nifti/nibabel/functional.nii", (20, 3, 21, 17), (8, 4, 4), 5571.6),
        ("nifti/nifti-reader-js/air2.hdr.gz", (67, 79, 64), (2.3665, 2.3898, 2.3852), 92.554),
        ("nifti/nifti-reader-js/little.nii.gz", (21, 64, 64), (6, 4, 4), 18.583),
        ("nrrd/pynrrd/BallBinary30x30x30.nhdr", (30, 30, 30), (1, 1, 1), 257),
        ("nrrd/pynrrd/BallBinary30x30x30_bz2.nrrd", (30, 30, 30), (1, 1, 1), 257),
        ("metaimage/fixed.mhd", (256, 256), (1, 1), 217),
        ("metaimage/3DCT_lung_baseline_small.mha", (64, 78, 57), (5, 2.732, 2.732), 1379),
        ("dicom-seg/dcmqi-ct/image", (3, 512, 512), (1, 0.8105, 0.8105), 1381),
        ("dicom-seg/dcmqi-23x38x3/multiframe/mf.dcm", (3, 38, 23), (2.5, 0.7, 0.7), None),
        ("dicom-us/OBXXXX1A_rle_2frame.dcm", (2, 600, 800), (0.2623, 0.2623), None),
        ("dicom-us/examples_ybr_color.dcm", (30, 240, 320), (1, 1), None),
        ("dicom-us/US1_J2KR.dcm", (480, 640), (1, 1), 255),
    ],
)
def test_scan_has_published_shape_spacing_and_maximum(
    formats_directory, relative_path, shape, spacing, max_value
):
    scan = read_scan(formats_directory / relative_path)
    assert scan.data.shape == shape
    assert scan.spacing == pytest.approx(spacing, rel=1e-3)
    if max_value is not None:
        assert scan.data.max() == pytest.approx(max_value, rel=1e-4)


@pytest.mark.parametrize(
    ("case_name", "prefix"), [("ibsi-STS_008-MR_T1", "MR_T1"), ("ibsi-STS_019-CT", "CT")]
)
def test_rtstruct_matches_reference_mask(formats_directory, case_name, prefix, tmp_path):
    case_directory = formats_directory / "dicom-rtstruct" / case_name
    image = read_scan(case_directory / "image")
    reference_image = read_scan(case_directory / "reference" / f"{prefix}_image.nii.gz")
    np.testing.assert_array_equal(image.data, reference_image.data)
    segments, _ = read_label_file(case_directory / "mask" / "RS.dcm", image)
    reference_mask = read_scan(case_directory / "reference" / f"{prefix}_mask.nii.gz")
    np.testing.assert_array_equal(flatten_labels(segments, image), reference_mask.data)
    write_labels(tmp_path / "a.seg.dcm", segments, image)
    np.testing.assert_array_equal(read_label_file(tmp_path / "a.seg.dcm", image)[0][0].mask, segments[0].mask)


def test_reads_rtstruct_against_single_slice_of_its_series(formats_directory):
    case_directory = formats_directory / "dicom-rtstruct" / "dicompyler"
    segments, _ = read_label_file(case_directory / "rtss.dcm", read_scan(case_directory / "ct.0.dcm"))
    assert [segment.name for segment in segments] == ["BODY"]


@pytest.mark.parametrize(
    ("label_path", "image_path", "voxel_count"),
    [
        ("dicom-seg/dcmqi-ct/seg/liver.dcm", "dicom-seg/dcmqi-ct/image", 107098),
        ("dicom-seg/dcmqi-ct/seg/partial_overlaps.dcm", "dicom-seg/dcmqi-ct/image", 43639),
        ("dicom-seg/dcmqi-23x38x3/seg/label.seg", "dicom-seg/dcmqi-23x38x3/multiframe/mf.dcm", 322),
        ("nrrd/slicerio/SegmentationOverlapping.seg.nrrd", "nrrd/slicerio/CTChest4.nrrd", 257552),
        ("nrrd/derived/RightLungCropped.seg.nrrd", "nrrd/slicerio/CTChest4.nrrd", 34450),
    ],
)
def test_segmentation_matches_published_voxel_count_and_mask(
    formats_directory, label_path, image_path, voxel_count, tmp_path
):
    scan = read_scan(formats_directory / image_path)
    segments, _ = read_label_file(formats_directory / label_path, scan)
    assert sum(segment.mask.sum() for segment in segments) == voxel_count
    first_mask = segments[0].to_full_mask(scan)
    reference_paths = {
        "liver": "dicom-seg/dcmqi-ct/reference/liver_seg.nrrd",
        "label.seg": "dicom-seg/dcmqi-23x38x3/nrrd/label.nrrd",
    }
    for substring, reference_path in reference_paths.items():
        if substring in label_path:
            np.testing.assert_array_equal(first_mask, read_scan(formats_directory / reference_path).data > 0)
            write_labels(tmp_path / "a.seg.dcm", segments, scan)
            loaded_segment = read_label_file(tmp_path / "a.seg.dcm", scan)[0][0]
            np.testing.assert_array_equal(loaded_segment.to_full_mask(scan), first_mask)
    if "Cropped" in label_path:
        uncropped_labels = read_scan(formats_directory / "nrrd/slicerio/Segmentation.seg.nrrd")
        np.testing.assert_array_equal(first_mask, uncropped_labels.data == 5)


def test_imagej_composite_roi_keeps_hole(formats_directory):
    scan = read_scan(formats_directory / "metaimage" / "fixed.mhd")
    (segment,), _ = read_label_file(formats_directory / "imagej-roi/read-roi/composite-brush-donut.roi", scan)
    assert segment.box == (slice(5, 8), slice(4, 12))
    assert not segment.mask[1].all()
