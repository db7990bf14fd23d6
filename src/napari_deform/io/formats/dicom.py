"""DICOM images: series of slices, multi-frame files and ultrasound loops."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
import SimpleITK
from pydicom import Dataset
from pydicom.pixels import pixel_array
from pydicom.pixels.utils import get_expected_length

from napari_deform.core.errors import DeformError
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.geometry.scan import Array, Scan, transform_points
from napari_deform.io.files import check_voxel_count, get_case_name, wrap_read_errors
from napari_deform.io.formats.ascii_paths import provide_ascii_path
from napari_deform.io.formats.orientation import LPS_TO_RAS, FileGrid

Frame = tuple[Dataset, int]  # a file's header, and the index of a frame in that file

LABEL_MODALITIES = ("RTSTRUCT", "SEG")
CENTIMETRE_CODE = 3  # the physical unit of an ultrasound region
MAX_POSITION_DEVIATIONS = (0.5, 0.5, 0.1)  # of a frame from the scan's grid, in columns, rows and slices
POSITION_PRECISION_MM = 0.11  # some scanners round positions to one decimal


@dataclass(frozen=True)
class DicomDirectory:
    """The DICOM files directly in one directory."""

    series: list[tuple[Path, ...]]  # the files of each scan
    label_paths: list[Path]
    headers: dict[Path, Dataset]


@dataclass(frozen=True, eq=False)
class SliceHeaders:
    """The header of each slice, which a structure set must reference."""

    headers: list[Dataset]
    frame_indices: list[int]  # of each slice within its file


def read_header(path: Path) -> Dataset:
    """Return the header of `path`. Its extra attribute `remaining_bytes` is the size of the unread part."""
    with wrap_read_errors(path), path.open("rb") as file:
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        header.remaining_bytes = path.stat().st_size - file.tell()
        return header


def group_dicom_series(paths: Sequence[Path]) -> DicomDirectory:
    """Return the DICOM files in `paths`, grouped into image series and label files."""
    paths_by_series: dict[tuple[object, ...], list[Path]] = defaultdict(list)
    label_paths = []
    headers = {}
    for path in paths:
        try:
            header = read_header(path)
        except DeformError:
            header = Dataset()
        else:
            headers[path] = header
        if header.get("Modality") in LABEL_MODALITIES:
            label_paths.append(path)
        elif _is_dicomdir(header):
            continue
        elif "Rows" in header and _is_stack_member(header):
            paths_by_series[_get_series_key(header)].append(path)
        elif "Rows" in header or "SOPClassUID" not in header:
            # This is a standalone image or a corrupt file.
            paths_by_series[(path,)].append(path)
    all_series = [tuple(series) for series in paths_by_series.values()]
    # A dose that is stored beside its scan is not a separate case.
    image_series = [
        series for series in all_series if headers.get(series[0], Dataset()).get("Modality") != "RTDOSE"
    ]
    return DicomDirectory(image_series or all_series, label_paths, headers)


def _get_series_key(header: Dataset) -> tuple[object, ...]:
    """Return a key that also separates a scout or a second echo, which can share the series UID."""
    orientation = tuple(np.round(np.array(get_orientation(header) or (), float), 2) + 0.0)
    return (
        header.get("SeriesInstanceUID"),
        orientation,
        header.Rows,
        header.get("Columns"),
        str(header.get("EchoNumbers")),
    )


def _is_dicomdir(header: Dataset) -> bool:
    return "DirectoryRecordSequence" in header


def _count_frames(header: Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def _is_stack_member(header: Dataset) -> bool:
    """Return whether this is a single slice, or an enhanced file; some scanners write one per time point."""
    if _count_frames(header) == 1 and "ImagePositionPatient" in header:
        return True
    frame_groups = header.get("PerFrameFunctionalGroupsSequence", [])
    return any("PlanePositionSequence" in group for group in frame_groups[:1])


def get_orientation(header: Dataset) -> Any:
    """Return the six direction cosines of the first frame in `header`, or None."""
    return _get_geometry_value(header, 0, "PlaneOrientationSequence", "ImageOrientationPatient")


def _get_frame_value(header: Dataset, frame_index: int, sequence: str, keyword: str) -> Any:
    """Return `keyword` from `sequence` in the frame's functional group or the shared one, or the header."""
    groups = [
        *header.get("PerFrameFunctionalGroupsSequence", [])[frame_index : frame_index + 1],
        *header.get("SharedFunctionalGroupsSequence", []),
    ]
    return next(
        (group[sequence][0].get(keyword) for group in groups if group.get(sequence)), header.get(keyword)
    )


def _get_geometry_value(header: Dataset, frame_index: int, sequence: str, keyword: str) -> Any:
    """Return `_get_frame_value`, or else the value of the detector, where nuclear medicine stores it."""
    detector = (header.get("DetectorInformationSequence") or [header])[0]
    return _get_frame_value(header, frame_index, sequence, keyword) or detector.get(keyword)


def _get_frame_position(header: Dataset, frame_index: int) -> Array | None:
    """Return the position of a frame in LPS mm, or None if the header has none."""
    position = _get_geometry_value(header, frame_index, "PlanePositionSequence", "ImagePositionPatient")
    if not position:
        return None
    cosines = get_orientation(header)
    if not cosines:
        return None
    # Doses and nuclear medicine store the first frame's position, and offsets for the others.
    offset = 0.0
    if offsets := header.get("GridFrameOffsetVector"):
        offset = float(offsets[frame_index] - offsets[0])
    elif (slice_numbers := header.get("SliceVector")) and frame_index:
        offset = (slice_numbers[frame_index] - 1) * float(header.get("SpacingBetweenSlices") or 0)
    normal = np.cross(*np.array(cosines, float).reshape(2, 3))
    return np.array(position, float) + offset * normal


def read(
    paths: Sequence[Path],
    name: str = "",
    cached_headers: Mapping[Path, Dataset] | None = None,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> Scan:
    """Return the series in `paths` as a scan called `name`, reusing any `cached_headers`.

    Slices are ordered by position. Frames with repeated positions, or with none, are time points.
    """
    headers = [(cached_headers or {}).get(path) or read_header(path) for path in paths]
    first_header = headers[0]
    name = name or get_case_name(paths[0])
    if first_header.get("Modality") in LABEL_MODALITIES:
        raise DeformError("this is a structure set or segmentation, not a scan")
    if "Rows" not in first_header:
        raise DeformError("the file is damaged, cut short or holds no image")
    check_voxel_count((first_header.Rows, first_header.Columns, sum(map(_count_frames, headers))))
    frames = [(header, index) for header in headers for index in range(_count_frames(header))]
    positions = [_get_frame_position(*frame) for frame in frames]
    cosines = get_orientation(first_header)
    _check_uniform_pixel_spacing(frames)
    spacing = _get_pixel_spacing(first_header)
    patient_id = str(first_header.get("PatientID") or "")
    if not cosines or any(position is None for position in positions):
        pixels = _read_frames(paths, headers, np.arange(len(frames)))
        return replace(_make_2d_scan(pixels, first_header, spacing, name), patient_id=patient_id)

    order, affine = _compute_stack_geometry(
        frames, np.array(positions, float), cosines, spacing, options.is_legacy
    )
    pixels = _read_frames(paths, headers, order.ravel())
    # From (slices, times, rows, columns, samples) to the file order (x, y, z, times, samples).
    data = pixels.reshape(*order.shape, *pixels.shape[1:3], -1).transpose(3, 2, 0, 1, 4)
    shape = data.shape[:4] if data.shape[3] > 1 else data.shape[:3]
    grid = FileGrid(shape, LPS_TO_RAS @ affine)
    slice_frames = [frames[index] for index in order[:, 0]]
    slice_headers = SliceHeaders([header for header, _ in slice_frames], [index for _, index in slice_frames])
    if pixels.ndim == 4:
        scan = grid.to_multichannel_scan(data, name, slice_headers, is_colour=True)
    else:
        scan = grid.to_scan(data, name, slice_headers)
    return replace(scan, unit="mm" if spacing else "px", patient_id=patient_id)


def _make_2d_scan(pixels: Array, header: Dataset, spacing: Any, name: str) -> Scan:
    """Return frames that have no position in space as a 2D image or a time series."""
    has_time_axis = len(pixels) > 1
    is_colour = pixels.ndim == 4
    data = pixels if has_time_axis else pixels[0]
    pixel_sizes = spacing and list(map(float, spacing))
    scan = Scan.from_array(data, pixel_sizes, frames=has_time_axis, channels=is_colour, name=name)
    if not spacing and (aspect_ratio := header.get("PixelAspectRatio")):
        scan = replace(scan, affine=np.diag([float(aspect_ratio[0]) / float(aspect_ratio[1]), 1, 1]))
    return scan.with_colours(data) if is_colour else scan


def _compute_stack_geometry(
    frames: Sequence[Frame], positions: Array, cosines: Any, spacing: Any, is_legacy: bool
) -> tuple[Array, Array]:
    """Return the indices (slices, times) of `frames`, and the affine from (x, y, z) to LPS mm."""
    x_direction, y_direction = np.array(cosines, float).reshape(2, 3)
    normal = np.cross(x_direction, y_direction)
    time_keys = [_get_time_key(*frame, is_legacy) for frame in frames]
    order = _sort_by_slice_and_time(positions @ normal, time_keys)
    origin = positions[order[0, 0]]
    thickness = float(_get_frame_value(*frames[0], "PixelMeasuresSequence", "SliceThickness") or 1)
    if len(order) > 1:
        slice_step = (positions[order[-1, 0]] - origin) / (len(order) - 1)
    else:
        slice_step = normal * thickness
    y_spacing, x_spacing = map(float, spacing or (1, 1))
    affine = np.eye(4)
    affine[:3] = np.column_stack([x_direction * x_spacing, y_direction * y_spacing, slice_step, origin])
    if not is_legacy:
        _check_regular_grid(positions[order], affine)
    return order, affine


def _check_regular_grid(positions: Array, affine: Array) -> None:
    """Raise `DeformError` unless the frames' `positions` (slices, times, 3) lie where `affine` puts them."""
    deviations = transform_points(np.linalg.inv(affine), positions)
    deviations[..., 2] -= np.arange(len(positions))[:, None]
    largest = np.abs(deviations).max((0, 1))
    largest_mm = largest * np.linalg.norm(affine[:3, :3], axis=0)
    is_irregular = (largest > MAX_POSITION_DEVIATIONS) & (largest_mm > POSITION_PRECISION_MM)
    if is_irregular[2]:
        raise DeformError(
            f"its slices are unevenly spaced, and some lie {largest_mm[2]:.3g} mm from a regular grid"
        )
    if is_irregular.any():
        raise DeformError(
            f"its slices are shifted sideways, by up to {largest_mm[:2].max():.3g} mm from one line"
        )


def _get_time_key(header: Dataset, frame_index: int, is_legacy: bool) -> tuple[float, ...]:
    """Return a sort key that orders the frames of one slice in time."""
    return (
        int(_get_frame_value(header, frame_index, "FrameContentSequence", "TemporalPositionIndex") or 0),
        0 if is_legacy else int(header.get("TemporalPositionIdentifier") or 0),
        float(header.get("TriggerTime") or 0),
        int(header.get("InstanceNumber") or 0),
        frame_index,
    )


def _check_uniform_pixel_spacing(frames: Sequence[Frame]) -> None:
    values = (_get_frame_value(*frame, "PixelMeasuresSequence", "PixelSpacing") for frame in frames)
    spacings = [spacing for spacing in values if spacing]
    if spacings and not np.allclose(np.array(spacings, float), np.array(spacings[0], float), rtol=1e-3):
        raise DeformError("its slices have different pixel sizes")


def _get_pixel_spacing(header: Dataset) -> Any:
    """Return the pixel size (y, x) in mm, or None if `header` has none."""
    return (
        _get_frame_value(header, 0, "PixelMeasuresSequence", "PixelSpacing")
        or header.get("ImagerPixelSpacing")
        or _get_ultrasound_spacing(header)
    )


def _get_ultrasound_spacing(header: Dataset) -> list[float] | None:
    for region in header.get("SequenceOfUltrasoundRegions", []):
        is_spatial = region.PhysicalUnitsXDirection == region.PhysicalUnitsYDirection == CENTIMETRE_CODE
        # A region that extends beyond the image was calibrated before the image was downscaled.
        if (
            is_spatial
            and region.RegionLocationMaxX1 <= header.Columns
            and region.RegionLocationMaxY1 <= header.Rows
        ):
            return [10 * abs(region.PhysicalDeltaY), 10 * abs(region.PhysicalDeltaX)]
    return None


def _sort_by_slice_and_time(heights: Array, time_keys: Sequence[tuple[float, ...]]) -> Array:
    """Return frame indices (slices, times). `heights` are the frames' positions along the normal, in mm."""
    order = np.argsort(heights, kind="stable")
    frames_by_slice = np.split(order, np.flatnonzero(np.diff(heights[order]) > 1e-2) + 1)
    if len({len(indices) for indices in frames_by_slice}) > 1:
        raise DeformError("some slice positions have more images than others; a file is missing or repeated")
    _check_uniform_slice_spacing(np.diff([heights[indices[0]] for indices in frames_by_slice]))
    return np.array([sorted(indices.tolist(), key=time_keys.__getitem__) for indices in frames_by_slice])


def _check_uniform_slice_spacing(spacings: Array) -> None:
    if len(spacings) and np.ptp(spacings) > 0.05 * spacings.min() + 0.011:
        multiples = spacings / spacings.min()
        if np.allclose(multiples, multiples.round(), atol=0.05):
            missing_count = int((multiples.round() - 1).sum())
            slice_number = int(np.argmax(multiples > 1.5)) + 1
            raise DeformError(f"slices are missing: {missing_count}, the first after slice {slice_number}")
        raise DeformError(
            f"its slices are unevenly spaced, from {spacings.min():.3g} to {spacings.max():.3g} mm"
        )


def _read_frames(paths: Sequence[Path], headers: Sequence[Dataset], order: Array) -> Array:
    """Return all frames in `order`. Each is written directly to its index, so the scan is in memory once."""
    target_indices = np.argsort(order)
    read_count = 0
    with ThreadPoolExecutor(2) as pool:
        for pixels in pool.map(_read_pixels, paths, headers):
            if not read_count:
                stack = np.zeros((len(order), *pixels.shape[1:]), pixels.dtype)
            # Each file has its own rescaling, and so its own dtype.
            stack = stack.astype(np.promote_types(stack.dtype, pixels.dtype), copy=False)
            stack[target_indices[read_count : read_count + len(pixels)]] = pixels
            read_count += len(pixels)
    return stack


def _read_pixels(path: Path, header: Dataset) -> Array:
    """Return the rescaled pixels (frames, rows, columns), with a last axis for any colour samples."""
    with wrap_read_errors(path):
        rescaling = _get_per_frame_rescaling(header)
        # GDCM would apply one rescaling to all frames.
        if rescaling is not None:
            return pixel_array(path) * rescaling[:, 0, None, None] + rescaling[:, 1, None, None]
        with provide_ascii_path(path) as ascii_path:
            data = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(ascii_path), imageIO="GDCMImageIO"))
        # GDCM pads a truncated file without an error.
        syntax = header.file_meta.get("TransferSyntaxUID")
        if syntax and not syntax.is_compressed and not syntax.is_deflated:
            element_header_bytes = 8 if syntax.is_implicit_VR else 12
            if header.remaining_bytes < element_header_bytes + get_expected_length(header):
                raise DeformError("the file is cut short")
        return data


def _get_per_frame_rescaling(header: Dataset) -> Array | None:
    """Return the slope and intercept (frames, 2) of each frame, or None if they do not differ."""
    groups = header.get("PerFrameFunctionalGroupsSequence", [])
    items = [item for group in groups for item in group.get("PixelValueTransformationSequence", [])]
    rescaling = np.array([(item.RescaleSlope, item.RescaleIntercept) for item in items], np.float32)
    return rescaling if len(np.unique(rescaling, axis=0)) > 1 else None
