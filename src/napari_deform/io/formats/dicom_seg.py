"""DICOM segmentations."""

from collections.abc import Sequence
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
from nibabel.affines import from_matvec
from pydicom import Dataset, dcmread
from pydicom.sr.coding import Code

from napari_deform.core.errors import DeformError
from napari_deform.data.segments import Segment, make_segments, resample_labels
from napari_deform.data.structures import Colour
from napari_deform.geometry.scan import Array, Scan
from napari_deform.io.files import check_voxel_count, get_case_name
from napari_deform.io.formats.dicom import SliceHeaders, get_orientation, read_header
from napari_deform.io.formats.orientation import LPS_TO_RAS, FileGrid
from napari_deform.io.formats.rtstruct import COPIED_KEYWORDS, get_slice_headers

TISSUE_CODE = Code("85756007", "SCT", "Tissue")


def read(path: Path, image: Scan | None) -> tuple[list[Segment], Scan]:
    """Return the segments in the file at `path`, and their grid: `image` if given, or else the file's."""
    header = read_header(path)
    check_voxel_count((header.Rows, header.Columns, int(header.get("NumberOfFrames") or 1)))
    if image and isinstance(image.source and image.source.header, SliceHeaders):
        image_header = image.source.header.headers[0]
        frame_uids = {header.get("FrameOfReferenceUID"), image_header.get("FrameOfReferenceUID")}
        if len(frame_uids - {None, ""}) > 1:
            raise DeformError("it belongs to another scan (its frame of reference differs)")

    dataset = dcmread(path)
    shear = _remove_gantry_tilt(dataset)
    _fill_slice_spacing(dataset)
    segmentation = hd.seg.Segmentation.from_dataset(dataset, copy=False)
    geometry = segmentation.get_volume_geometry()
    if geometry is None:
        raise DeformError("its frames do not lie on a regular grid")
    check_voxel_count(geometry.spatial_shape)
    grid = FileGrid(geometry.spatial_shape[::-1], (LPS_TO_RAS @ shear @ geometry.affine)[:, [2, 1, 0, 3]])
    image = image or grid.to_scan(np.zeros(grid.shape, bool), get_case_name(path))

    segments = []
    for segment_number in segmentation.segment_numbers:
        file_mask = segmentation.get_volume(segment_numbers=[segment_number]).array[..., 0].T > 0.5
        description = segmentation.get_segment_description(segment_number)
        colour = _get_display_colour(description)
        if file_mask.any():
            mask = resample_labels(grid.to_scan(file_mask, ""), image).data
            segments += make_segments(description.segment_label, segment_number, mask, colour)
    return segments, image


def _get_display_colour(description: Dataset) -> Colour | None:
    lab = description.get("RecommendedDisplayCIELabValue")
    if not lab:
        return None
    rgb = hd.color.CIELabColor.from_dicom_value(lab).to_rgb(clip=True)
    return tuple(component / 255 for component in rgb)


def _get_position_items(dataset: Dataset) -> list[Dataset]:
    groups = dataset.get("PerFrameFunctionalGroupsSequence", [])
    return [item for group in groups for item in group.get("PlanePositionSequence", [])]


def _remove_gantry_tilt(dataset: Dataset) -> Array:
    """Align the frames of `dataset` along their normal, in place, as highdicom requires.

    Return the shear (4, 4) that restores the original positions.
    """
    items = _get_position_items(dataset)
    cosines = get_orientation(dataset)
    if not items or not cosines:
        return np.eye(4)
    positions = np.array([item.ImagePositionPatient for item in items], float)
    normal = np.cross(*np.array(cosines, float).reshape(2, 3))
    heights = (positions - positions[0]) @ normal
    farthest = np.abs(heights).argmax()
    if abs(heights[farthest]) < 1e-3:
        return np.eye(4)
    # The in-plane displacement for each mm along the normal.
    slope = (positions[farthest] - positions[0]) / heights[farthest] - normal
    for item, position in zip(items, positions - np.outer(heights, slope), strict=True):
        item.ImagePositionPatient = position.round(6).tolist()
    return from_matvec(np.eye(3) + np.outer(slope, normal), -slope * (positions[0] @ normal))


def _fill_slice_spacing(dataset: Dataset) -> None:
    """Set a missing slice spacing in `dataset` to the slice thickness, if the positions agree with that.

    Empty frames are omitted from the file, so the distances between the others do not give the spacing.
    """
    for group in dataset.get("SharedFunctionalGroupsSequence", []):
        for measures in group.get("PixelMeasuresSequence", []):
            thickness = float(measures.get("SliceThickness") or 0)
            positions = [item.ImagePositionPatient for item in _get_position_items(dataset)]
            if thickness and positions and not measures.get("SpacingBetweenSlices"):
                offsets = np.array(positions, float) - np.array(positions[0], float)
                multiples = np.linalg.norm(offsets, axis=1) / thickness
                if np.allclose(multiples, multiples.round(), atol=0.01):
                    measures.SpacingBetweenSlices = thickness


def write(path: Path, segments: Sequence[Segment], scan: Scan, algorithm_type: str = "SEMIAUTOMATIC") -> None:
    """Write the `segments` of the DICOM `scan` to `path`. `algorithm_type` is a DICOM defined term."""
    grid = FileGrid.from_scan(scan)
    source_headers = deepcopy(get_slice_headers(scan))
    for header in source_headers:
        # Anonymisers often remove these attributes, which must be present even if empty.
        for keyword in COPIED_KEYWORDS:
            setattr(header, keyword, header.get(keyword, ""))
        header.SpecificCharacterSet = "ISO_IR 192"
    shape_3d = (*grid.shape, 1)[:3]
    masks = [grid.to_file_order(segment.to_full_mask(scan)).reshape(shape_3d).T for segment in segments]
    pixels = np.stack(masks, -1)
    descriptions = _describe_segments(segments, algorithm_type)
    position_options: dict[str, Any] = {}
    # The frames of one multi-frame source file may be in any order, so the positions must be explicit.
    if source_headers[0] is source_headers[-1] and len(source_headers) > 1:
        source_headers = source_headers[:1]
        position_options["plane_positions"] = _make_plane_positions(grid, pixels.shape[0])
    segmentation = hd.seg.Segmentation(
        source_headers,
        pixels,
        "BINARY",
        descriptions,
        series_instance_uid=hd.UID(),
        series_number=1,
        sop_instance_uid=hd.UID(),
        instance_number=1,
        manufacturer="napari-deform",
        manufacturer_model_name="napari-deform",
        software_versions=version("napari-deform"),
        device_serial_number="0",
        **position_options,
    )
    segmentation.save_as(path)


def _describe_segments(segments: Sequence[Segment], algorithm_type: str) -> list[hd.seg.SegmentDescription]:
    algorithm = hd.AlgorithmIdentificationSequence(
        "napari-deform", Code("123110", "DCM", "Artificial Intelligence"), version("napari-deform")
    )
    return [
        hd.seg.SegmentDescription(
            segment_number,
            segment.name[:64],
            TISSUE_CODE,
            TISSUE_CODE,
            algorithm_type,
            algorithm,
            display_color=_to_cielab(segment.colour) if segment.colour else None,
        )
        for segment_number, segment in enumerate(segments, 1)
    ]


def _to_cielab(colour: Colour) -> hd.color.CIELabColor:
    return hd.color.CIELabColor.from_rgb(*(round(255 * component) for component in colour))


def _make_plane_positions(grid: FileGrid, slice_count: int) -> list[hd.PlanePositionSequence]:
    lps_affine = LPS_TO_RAS @ grid.affine
    return [
        hd.PlanePositionSequence("PATIENT", (lps_affine @ [0, 0, index, 1])[:3].tolist())
        for index in range(slice_count)
    ]
