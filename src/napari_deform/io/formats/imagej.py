"""ImageJ ROI files and sets. ImageJ's coordinates start at a pixel's corner, and napari's at its centre."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi, roiwrite
from scipy.interpolate import BPoly

from napari_deform.core.errors import DeformError
from napari_deform.data.drawings import Drawing
from napari_deform.data.segments import Segment, make_segments
from napari_deform.data.structures import DEFAULT_NAME
from napari_deform.geometry import curves, polygons
from napari_deform.geometry.scan import Array, Plane, Scan, get_plane_index
from napari_deform.io.files import check_byte_count

AREA_TYPES = (ROI_TYPE.POLYGON, ROI_TYPE.RECT, ROI_TYPE.OVAL, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED)
OVERLAY_SUBTYPES = (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.IMAGE)  # their bounding box is not an outline
# The commands of a composite ROI's path, and the number of points that follow each.
MOVE_TO, LINE_TO, QUADRATIC_TO, CUBIC_TO, CLOSE_PATH = range(5)
COMMAND_POINT_COUNTS = {MOVE_TO: 1, LINE_TO: 1, QUADRATIC_TO: 2, CUBIC_TO: 3, CLOSE_PATH: 0}


def read(path: Path, scan: Scan) -> list[Drawing] | list[Segment]:
    """Return the ROIs in `path` as drawings on `scan`.

    If any ROI is a composite, which may have holes, return all of them as segments instead.
    """
    drawings_by_roi = [
        _convert_to_drawings(roi, scan)
        for roi in _read_rois(path)
        if roi.roitype in AREA_TYPES and roi.subtype not in OVERLAY_SUBTYPES
    ]
    if not any(drawings_by_roi):
        raise DeformError("it holds only points and lines, which enclose nothing")
    if all(len(drawings) == 1 for drawings in drawings_by_roi):
        return [drawing for (drawing,) in drawings_by_roi]
    masks_by_name: dict[str, Array] = defaultdict(lambda: np.zeros(scan.data.shape, bool))
    for drawings in filter(None, drawings_by_roi):
        masks_by_name[drawings[0].name or DEFAULT_NAME] |= _fill_even_odd(drawings, scan)
    return [
        segment
        for value, (name, mask) in enumerate(masks_by_name.items(), 1)
        for segment in make_segments(name, value, mask)
    ]


def _read_rois(path: Path) -> list[ImagejRoi]:
    check_byte_count(path.stat().st_size)
    if not zipfile.is_zipfile(path):
        return [ImagejRoi.frombytes(path.read_bytes())]
    with zipfile.ZipFile(path) as archive:
        check_byte_count(sum(member.file_size for member in archive.infolist()))
        names = [
            name
            for name in archive.namelist()
            if name.lower().endswith(".roi") and not Path(name).name.startswith(".")
        ]
        return [ImagejRoi.frombytes(archive.read(name)) for name in names]


def _fill_even_odd(drawings: Sequence[Drawing], scan: Scan) -> Array:
    mask = np.zeros(scan.data.shape, bool)
    for drawing in drawings:
        plane = drawing.plane(scan)
        image_2d = scan.extract_plane(plane)
        mask[get_plane_index(plane)] ^= curves.fill(image_2d.to_mm(drawing.vertices[:, -2:]), image_2d)
    return mask


def _convert_to_drawings(roi: ImagejRoi, scan: Scan) -> list[Drawing]:
    rings = [ring[:, ::-1] - 0.5 for ring in _extract_rings(roi)]
    leading_indices = _get_leading_indices(roi, scan)
    name = _parse_structure_name(roi.name or "")
    return [
        Drawing(np.column_stack([np.tile(leading_indices, (len(ring), 1)), ring]), name)
        for ring in rings
        if len(ring) >= 3
    ]


def _get_leading_indices(roi: ImagejRoi, scan: Scan) -> Array:
    """Return the index of `roi` on each axis of `scan` before the last two."""
    # ImageJ's positions count from 1, and are 0 if they are not set.
    if scan.data.ndim == 4:
        positions = [roi.t_position, roi.z_position]
    else:
        hyperstack_position = roi.z_position if scan.dims == 3 else roi.t_position
        position = roi.position or hyperstack_position or max(roi.t_position, roi.z_position)
        positions = [position] * (scan.data.ndim - 2)
    if 0 in positions:
        raise DeformError(f"the ROI {roi.name} does not say which slice it is on")
    return np.array(positions, float) - 1


def _parse_structure_name(roi_name: str) -> str:
    """Return `roi_name` without the trailing numbers, usually of four digits, that ImageJ generates."""
    if re.search(r"\b\d{4}$", roi_name):
        return re.sub(r"([-_ ]*\b\d{4,})+$", "", roi_name)
    return re.sub(r"(^|-)\d+$", "", roi_name)


def _extract_rings(roi: ImagejRoi) -> list[Array]:
    """Return the rings of `roi` as ImageJ draws them, in its (x, y) coordinates."""
    if roi.composite and roi.multi_coordinates is not None:
        return _flatten_path(roi.multi_coordinates.tolist())
    if roi.roitype == ROI_TYPE.OVAL or (roi.roitype == ROI_TYPE.RECT and roi.rounded_rect_arc_size):
        return [_make_rounded_ring(roi)]
    points = np.asarray(roi.coordinates(), float)
    is_spline = roi.options & ROI_OPTIONS.SPLINE_FIT and len(points) > 2
    return [curves.get_spline_matrix(len(points), 16 * len(points)) @ points if is_spline else points]


def _make_rounded_ring(roi: ImagejRoi) -> Array:
    """Return the ring of an oval or a rounded rectangle."""
    lower, upper = np.array([[roi.left, roi.top], [roi.right, roi.bottom]], float)
    if roi.subpixelrect:
        lower = np.array([roi.xd, roi.yd])
        upper = lower + np.array([roi.widthd, roi.heightd])
    half_size = (upper - lower) / 2
    if roi.roitype == ROI_TYPE.OVAL:
        corner_radii = half_size
    else:
        corner_radii = np.minimum(half_size, roi.rounded_rect_arc_size / 2)
    angles = (np.arange(128) + 0.5) * np.pi / 64
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return (lower + upper) / 2 + np.sign(circle) * (half_size - corner_radii) + circle * corner_radii


def _flatten_path(values: list[float]) -> list[Array]:
    """Return the rings of a composite's path. In `values`, Bézier control points follow each command."""
    rings: list[list[Array]] = []
    while values:
        command = values[0]
        point_count = COMMAND_POINT_COUNTS[round(command)]
        points = np.reshape(values[1 : 1 + 2 * point_count], (-1, 2))
        values = values[1 + 2 * point_count :]
        if command == MOVE_TO:
            rings.append([points[0]])
        elif point_count:
            bezier = BPoly(np.vstack([rings[-1][-1], points])[:, None], [0, 1])
            sample_count = 2 if command == LINE_TO else 17
            rings[-1] += list(bezier(np.linspace(0, 1, sample_count)[1:]))
    return [np.array(ring) for ring in rings]


def write(path: Path, drawings: Sequence[Drawing], scan: Scan) -> None:
    """Write `drawings` on `scan` to `path` as a ROI set.

    Nested drawings with the same name are an outline with holes, which becomes one composite ROI.
    """
    ring_groups = defaultdict(list)
    for drawing in drawings:
        if drawing.is_open:
            raise DeformError("open lines cannot be written for ImageJ; use .csv")
        ring_groups[drawing.name, drawing.plane(scan)].append(drawing.vertices[:, :-3:-1] + 0.5)
    rois: list[ImagejRoi] = []
    for (name, plane), rings in ring_groups.items():
        pieces = polygons.group_ring_indices(rings) if name else [[index] for index in range(len(rings))]
        for ring_indices in pieces:
            roi_name = f"{name}-{len(rois) + 1:04}".lstrip("-")
            rois.append(_make_roi([rings[index] for index in ring_indices], plane, roi_name))
    roiwrite(path, rois, name=[f"{index:04}" for index in range(len(rois))], mode="w")


def _make_roi(rings: Sequence[Array], plane: Plane, name: str) -> ImagejRoi:
    """Return the ROI on `plane` for `rings`, which are an outer ring and its holes in (x, y)."""
    *leading_indices, row_index, column_index = plane
    if row_index is not None or column_index is not None:
        raise DeformError("ImageJ holds only outlines on the slices as stored, not in a rolled view")
    roi = ImagejRoi.frompoints(rings[0].astype(np.float32), name=name)
    roi.roitype = ROI_TYPE.POLYGON
    if len(rings) > 1:
        roi = _make_composite_roi(roi, rings)
    positions = [index + 1 for index in leading_indices if index is not None]
    if len(positions) == 2:
        roi.t_position, roi.z_position = positions
    elif positions:
        roi.position = positions[0]
    return roi


def _make_composite_roi(outer_roi: ImagejRoi, rings: Sequence[Array]) -> ImagejRoi:
    values = []
    for ring in rings:
        values += [MOVE_TO, *ring[0]]
        for point in ring[1:]:
            values += [LINE_TO, *point]
        values.append(CLOSE_PATH)
    return ImagejRoi(
        roitype=ROI_TYPE.RECT,
        name=outer_roi.name,
        multi_coordinates=np.array(values, np.float32),
        shape_roi_size=len(values),
        top=outer_roi.top,
        left=outer_roi.left,
        bottom=outer_roi.bottom,
        right=outer_roi.right,
    )
