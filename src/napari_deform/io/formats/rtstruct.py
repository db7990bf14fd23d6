"""DICOM RT structure sets. Contours are located by position, never by the slices that they reference."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage, generate_uid
from skimage.measure import find_contours

from napari_deform.core.errors import DeformError
from napari_deform.data.drawings import Drawing
from napari_deform.data.segments import Segment, make_segments
from napari_deform.data.structures import Colour
from napari_deform.geometry import curves
from napari_deform.geometry.keyholes import join_holes
from napari_deform.geometry.scan import Array, Scan, get_free_axes, get_plane_index, transform_points
from napari_deform.io.files import MAX_VERTICES, check_byte_count
from napari_deform.io.formats.dicom import SliceHeaders
from napari_deform.io.formats.orientation import LPS_TO_RAS, FileGrid

MANUFACTURER = "napari-deform"
COPLANAR_TOLERANCE = 0.02  # slices
# The patient and study attributes that a label file copies from its image.
COPIED_KEYWORDS = (
    "PatientName",
    "PatientID",
    "IssuerOfPatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyInstanceUID",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
)


@dataclass(frozen=True, eq=False)
class Roi:
    """One structure of a structure set."""

    name: str
    colour: Colour | None
    contours: list[Array]  # each (points, 3), in RAS mm

    def to_drawings(self, scan: Scan) -> list[Drawing]:
        """Return the contours on the slices of `scan`. Of several planes in a slice, the nearest is used."""
        volume = scan.as_volume()
        shape = np.array(volume.data.shape[-3:])
        candidates_by_slice = defaultdict(list)
        for indices in map(volume.to_index, self.contours):
            slice_axis = int(np.ptp(indices, axis=0).argmin())
            if np.ptp(indices[:, slice_axis]) > 0.5:
                raise DeformError(f"the contours of {self.name} do not lie in this image's slices")
            position = indices[:, slice_axis].mean()
            slice_index = round(position)
            indices[:, slice_axis] = slice_index
            if 0 <= slice_index < shape[slice_axis]:
                drawing = Drawing(indices[:, shape > 1], self.name)
                candidates_by_slice[slice_axis, slice_index].append((position - slice_index, drawing))
        drawings = []
        for candidates in candidates_by_slice.values():
            nearest_offset = min((offset for offset, _ in candidates), key=abs)
            drawings += [
                drawing for offset, drawing in candidates if abs(offset - nearest_offset) < COPLANAR_TOLERANCE
            ]
        return drawings

    def to_segments(self, scan: Scan, value: int) -> list[Segment]:
        """Return the ROI as a segment of `scan` with `value`, or none if empty. Nested contours are holes."""
        mask = np.zeros(scan.data.shape, bool)
        for drawing in self.to_drawings(scan):
            plane = drawing.plane(scan)
            image_2d = scan.extract_plane(plane)
            contour = image_2d.to_mm(drawing.vertices[:, get_free_axes(plane)])
            mask[get_plane_index(plane)] ^= curves.fill(contour, image_2d)
        return make_segments(self.name, value, mask, self.colour)


def read(path: Path, scan: Scan) -> list[Roi]:
    """Return the ROIs in `path` that belong to `scan`. Points and open contours are skipped."""
    check_byte_count(path.stat().st_size)
    dataset = dcmread(path, force=True)
    if scan.has_time_axis:
        raise DeformError("a structure set needs a single scan, not a time series")
    frame_uid = get_slice_headers(scan)[0].get("FrameOfReferenceUID") if _is_dicom_series(scan) else None
    names_by_id = {
        item.ROINumber: str(item.get("ROIName") or item.ROINumber)
        for item in dataset.StructureSetROISequence
        if not frame_uid or item.get("ReferencedFrameOfReferenceUID") in (None, "", frame_uid)
    }
    if dataset.StructureSetROISequence and not names_by_id:
        raise DeformError("it belongs to another scan (its frame of reference differs)")
    rois = [
        _parse_roi(item, names_by_id[item.ReferencedROINumber])
        for item in dataset.get("ROIContourSequence", [])
        if item.ReferencedROINumber in names_by_id
    ]
    # Contours that were drawn on this series may be on only a few slices, so their spacing proves nothing.
    if dataset.get("Manufacturer") != MANUFACTURER and not _is_series_referenced(dataset, scan):
        _check_contour_spacing(rois, scan)
    return rois


def _parse_roi(roi_item: Dataset, name: str) -> Roi:
    closed_items = [
        item
        for item in roi_item.get("ContourSequence", [])
        if "CLOSED" in item.get("ContourGeometricType", "")
    ]
    if sum(int(item.get("NumberOfContourPoints") or 0) for item in closed_items) > MAX_VERTICES:
        raise DeformError(f"it has more than the limit of {MAX_VERTICES:,} vertices")
    lps_contours = [_parse_contour_points(item) for item in closed_items]
    contours = [transform_points(LPS_TO_RAS, contour) for contour in lps_contours if len(contour) >= 3]
    colour = tuple(float(component) / 255 for component in roi_item.get("ROIDisplayColor") or ()) or None
    return Roi(name, colour, contours)


def _parse_contour_points(contour_item: Dataset) -> Array:
    values = contour_item.get("ContourData") or ()
    # Over 64 kB, an explicit transfer syntax can hold the values only as unparsed text.
    if isinstance(values, bytes):
        values = values.rstrip(b" \0").split(b"\\")
    return np.array(values, float).reshape(-1, 3)


def _is_dicom_series(scan: Scan) -> bool:
    return scan.source is not None and isinstance(scan.source.header, SliceHeaders)


def _is_series_referenced(dataset: Dataset, scan: Scan) -> bool:
    series_uids = {
        series.get("SeriesInstanceUID")
        for frame in dataset.get("ReferencedFrameOfReferenceSequence", [])
        for study in frame.get("RTReferencedStudySequence", [])
        for series in study.get("RTReferencedSeriesSequence", [])
    }
    return _is_dicom_series(scan) and get_slice_headers(scan)[0].get("SeriesInstanceUID") in series_uids


def _check_contour_spacing(rois: Sequence[Roi], scan: Scan) -> None:
    """Raise `DeformError` if `rois` were drawn on thicker slices, and so would leave stripes in `scan`."""
    planes = [drawing.plane(scan) for roi in rois for drawing in roi.to_drawings(scan)]
    steps = np.diff(np.unique([index for plane in planes for index in plane if index is not None]))
    if len(steps) > 1 and steps.mean() > 1.2 and steps.min() >= steps.max() - 1:
        raise DeformError(
            "it was drawn on thicker slices than this image has; give the scan that it was drawn on"
        )


def trace_roi(segment: Segment, scan: Scan) -> Roi:
    """Return the contours of `segment` on each stored slice of `scan`. Filling them restores the mask."""
    grid = FileGrid.from_scan(scan)
    mask = grid.to_file_order(segment.to_full_mask(scan)).reshape((*grid.shape, 1)[:3])
    contours = []
    for slice_index in np.flatnonzero(mask.any((0, 1))):
        for ring in find_contours(np.pad(mask[..., slice_index], 1), 0.5):
            indices = np.column_stack([ring[:-1] - 1, np.full(len(ring) - 1, slice_index)])
            contours.append(transform_points(grid.affine, indices))
    return Roi(segment.name, segment.colour, contours)


def convert_to_roi(drawings: Sequence[Drawing], scan: Scan) -> Roi:
    """Return one structure's closed `drawings` on `scan` as a ROI."""
    if any(drawing.is_open for drawing in drawings):
        raise DeformError("open lines cannot be written to a structure set; use .csv")
    volume = scan.as_volume()
    # For a 2D image, this inserts index 0 on the missing axis.
    embedding = np.eye(3)[np.array(volume.data.shape) > 1]
    name = drawings[0].name or "object"
    return Roi(name, None, [volume.to_mm(drawing.vertices @ embedding) for drawing in drawings])


def write(path: Path, rois: Sequence[Roi], scan: Scan, algorithm_type: str = "") -> None:
    """Write the `rois` of the DICOM `scan` to `path`. `algorithm_type` is a DICOM defined term, or ""."""
    headers = get_slice_headers(scan)
    grid = FileGrid.from_scan(scan)
    first_header = headers[0]
    frame_uid = first_header.get("FrameOfReferenceUID", "")
    image_items = list(map(_make_image_reference, headers, scan.source.header.frame_indices, strict=True))
    series_item = _make_dataset(
        SeriesInstanceUID=first_header.SeriesInstanceUID, ContourImageSequence=image_items
    )
    study_item = _make_dataset(
        ReferencedSOPClassUID="1.2.840.10008.3.1.2.3.1",
        ReferencedSOPInstanceUID=first_header.StudyInstanceUID,
        RTReferencedSeriesSequence=[series_item],
    )
    rois_by_id = dict(enumerate(rois, 1))
    now = datetime.now()
    dataset = _make_dataset(
        SpecificCharacterSet="ISO_IR 192",
        **{keyword: first_header.get(keyword, "") for keyword in COPIED_KEYWORDS},
        SOPClassUID=RTStructureSetStorage,
        SOPInstanceUID=generate_uid(),
        SeriesInstanceUID=generate_uid(),
        SeriesNumber=None,
        OperatorsName=None,
        PositionReferenceIndicator=None,
        StructureSetDate=now.strftime("%Y%m%d"),
        StructureSetTime=now.strftime("%H%M%S"),
        Modality="RTSTRUCT",
        Manufacturer=MANUFACTURER,
        StructureSetLabel="napari-deform",
        FrameOfReferenceUID=frame_uid,
        ReferencedFrameOfReferenceSequence=[
            _make_dataset(FrameOfReferenceUID=frame_uid, RTReferencedStudySequence=[study_item])
        ],
        StructureSetROISequence=[
            _make_dataset(
                ROINumber=roi_id,
                ReferencedFrameOfReferenceUID=frame_uid,
                ROIName=roi.name.replace("\\", "/")[:64],  # a backslash separates values
                ROIGenerationAlgorithm=algorithm_type,
            )
            for roi_id, roi in rois_by_id.items()
        ],
        ROIContourSequence=[
            _make_roi_contour_item(roi_id, roi, grid, image_items) for roi_id, roi in rois_by_id.items()
        ],
        RTROIObservationsSequence=[
            _make_dataset(
                ObservationNumber=roi_id,
                ReferencedROINumber=roi_id,
                RTROIInterpretedType="",
                ROIInterpreter="",
            )
            for roi_id in rois_by_id
        ],
    )
    dataset.ensure_file_meta()
    # An explicit transfer syntax would limit a contour's length.
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    dataset.save_as(path, enforce_file_format=True)


def _make_image_reference(header: Dataset, frame_index: int) -> Dataset:
    item = _make_dataset(
        ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID
    )
    if int(header.get("NumberOfFrames") or 1) > 1:
        item.ReferencedFrameNumber = frame_index + 1
    return item


def _make_roi_contour_item(roi_id: int, roi: Roi, grid: FileGrid, image_items: Sequence[Dataset]) -> Dataset:
    """Return the ROIContourSequence item of `roi`. `image_items` has a reference to each slice of `grid`."""
    contour_items = [
        _make_dataset(
            ContourImageSequence=[image_items[slice_index]],
            ContourGeometricType="CLOSED_PLANAR",
            NumberOfContourPoints=len(indices),
            ContourData=[
                f"{value:.4f}" for value in transform_points(LPS_TO_RAS @ grid.affine, indices).ravel()
            ],
        )
        for slice_index, rings in _group_rings_by_slice(roi, grid, len(image_items)).items()
        # The standard also allows holes by CLOSEDPLANAR_XOR, but many programs drop such a ROI.
        for indices in join_holes(rings)
    ]
    item = _make_dataset(
        ReferencedROINumber=roi_id,
        ROIDisplayColor=[round(255 * component) for component in roi.colour or (0.9, 0.6, 0.2)],
    )
    # The sequence is optional, but must not be empty.
    if contour_items:
        item.ContourSequence = contour_items
    return item


def _group_rings_by_slice(roi: Roi, grid: FileGrid, slice_count: int) -> dict[int, list[Array]]:
    """Return the contours of `roi` by slice index, in the file indices (x, y, z) of `grid`."""
    inverse_affine = np.linalg.inv(grid.affine)
    rings_by_slice = defaultdict(list)
    for points in roi.contours:
        indices = transform_points(inverse_affine, points)
        slice_index = round(indices[:, 2].mean())
        if np.ptp(indices[:, 2]) > 0.5 or not 0 <= slice_index < slice_count:
            raise DeformError("a structure set holds only outlines on the scan's own slices")
        rings_by_slice[slice_index].append(indices)
    return rings_by_slice


def get_slice_headers(scan: Scan) -> list[Dataset]:
    """Return the header of each slice of `scan`, or raise `DeformError` if it is not a static DICOM scan."""
    if not _is_dicom_series(scan) or scan.has_time_axis:
        raise DeformError("DICOM labels must refer to a DICOM series, and this image is not one")
    return scan.source.header.headers


def _make_dataset(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset
