"""NRRD scans, and 3D Slicer's `.seg.nrrd` segmentations."""

import re
import string
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

import nrrd
import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.data.segments import Segment, make_segments, resample_labels
from napari_deform.data.structures import assign_label_values
from napari_deform.geometry.scan import Array, Scan
from napari_deform.io.files import check_voxel_count, get_case_name
from napari_deform.io.formats.orientation import LPS_TO_RAS, FileGrid
from napari_deform.io.formats.units import get_mm_per_unit

UNESCAPED_CHARACTERS = " " + string.punctuation.replace("%", "")
SPATIAL_AXIS_KINDS = ("", "domain", "space")
# The axis signs that convert each space to RAS. Any other space is read as LPS.
SIGNS_BY_SPACE = {
    "right-anterior-superior": (1, 1, 1),
    "left-anterior-superior": (-1, 1, 1),
    "ras": (1, 1, 1),
    "las": (-1, 1, 1),
}


def read(path: Path, options: ReadOptions) -> Scan:
    """Return the scan in the NRRD file at `path`."""
    with path.open("rb") as file:
        header = _read_header(file)
        check_voxel_count(header["sizes"])
        data = nrrd.read_data(header, file, str(path))
    axis_kinds = [kind.lower() for kind in header.get("kinds", [""] * data.ndim)]
    directions = _get_axis_directions(header, axis_kinds, data.ndim, options)
    spatial_axes = np.flatnonzero(np.isfinite(directions).any(1) & directions.any(1))
    data = np.moveaxis(data, spatial_axes, range(len(spatial_axes)))
    affine = _compute_affine(header, directions[spatial_axes], options)
    if len(spatial_axes) == 2:
        data = data[:, :, None]

    name = get_case_name(path)
    is_colour = any("color" in kind for kind in axis_kinds)
    if is_colour or any("vector" in kind for kind in axis_kinds):
        scan = FileGrid(data.shape[:-1], affine).to_multichannel_scan(data, name, header, is_colour=is_colour)
    else:
        scan = FileGrid(data.shape, affine).to_scan(data, name, header)
    has_spacing = "space directions" in header or "spacings" in header
    units = header.get("space units") or [
        header.get("units", [""] * data.ndim)[axis] for axis in spatial_axes
    ]
    # With a unit that is not a known length, sizes are not in mm.
    has_unknown_unit = any(unit and not get_mm_per_unit(unit) for unit in units[:3]) and not options.is_legacy
    return scan if has_spacing and not has_unknown_unit else replace(scan, unit="px")


def _read_header(file: BinaryIO) -> dict[str, Any]:
    # pynrrd would decode the lines as ASCII, not UTF-8.
    return nrrd.read_header(line.decode() for line in iter(file.readline, b""))


def _get_axis_directions(
    header: dict[str, Any], axis_kinds: list[str], axis_count: int, options: ReadOptions
) -> Array:
    """Return the step (axes, dims) in space along each array axis. It is zero or NaN if not spatial."""
    directions = header.get("space directions")
    if directions is None:
        # Each axis then has a separate spacing and unit.
        scales = [
            get_mm_per_unit(unit, options.is_legacy) or 1 for unit in header.get("units", ["mm"] * axis_count)
        ]
        spacings = np.asarray(header.get("spacings", np.ones(axis_count))) * scales
        spatial_axes = [
            axis
            for axis in range(axis_count)
            if np.isfinite(spacings[axis]) and axis_kinds[axis] in SPATIAL_AXIS_KINDS
        ]
        directions = np.diag(np.nan_to_num(spacings))[:, spatial_axes[:3]]
    # ITK writes time as a fourth dimension of space.
    return np.asarray(directions)[:, :3]


def _compute_affine(header: dict[str, Any], directions: Array, options: ReadOptions) -> Array:
    """Return the affine to RAS mm, given the `directions` (axes, dims) of the spatial axes."""
    axis_count, dims = directions.shape
    scale = get_mm_per_unit(header.get("space units", ["mm"])[0], options.is_legacy) or 1
    affine = np.eye(4)
    affine[:dims, :axis_count] = np.nan_to_num(directions).T * scale
    affine[:dims, 3] = header.get("space origin", np.zeros(dims))[:3] * scale
    if axis_count == 2:
        affine[:3, 2] = np.cross(affine[:3, 0], affine[:3, 1])
    signs = SIGNS_BY_SPACE.get(header.get("space", "").lower(), (-1, -1, 1))
    return np.diag([*signs, 1]) @ affine


def write(path: Path, scan: Scan) -> None:
    """Write `scan` to `path` as NRRD."""
    grid = FileGrid.from_scan(scan)
    if not scan.channel_arrays:
        _write_array(path, grid.to_file_order(scan.data), grid, {}, extra_axis=3)
    elif scan.has_time_axis:
        raise DeformError(
            "a time series with several channels cannot be written as NRRD; use .nii.gz or .tif"
        )
    else:
        data = grid.to_multichannel_file_order(scan).reshape(*(*grid.shape, 1)[:3], -1)
        kind = "RGB-color" if scan.is_colour else "vector"
        _write_array(path, np.moveaxis(data, -1, 0), grid, {}, extra_axis=0, extra_kind=kind)


def read_segments(path: Path, image: Scan | None) -> tuple[list[Segment], Scan]:
    """Return the segments in the file at `path`, and their grid: `image` if given, or else the file's."""
    scan = read(path, image.read_options if image else DEFAULT_READ_OPTIONS)
    header = scan.source.header
    # Layers are read as if they were frames.
    layers = scan.data if scan.has_time_axis else scan.data[None]
    layer_grid = FileGrid(scan.source.grid.shape[:3], scan.source.grid.affine)
    layer_scan = replace(scan, data=layers[0], source=replace(scan.source, grid=layer_grid))
    matches = (re.fullmatch(r"Segment(\d+)_ID", key) for key in header)
    segment_indices = sorted(int(match[1]) for match in matches if match)
    if not segment_indices:
        raise DeformError("it names no segments")

    segments: list[Segment] = []
    for index in segment_indices:
        # Older files have a separate layer for each segment, and no label value.
        value = int(header.get(f"Segment{index}_LabelValue", 1))
        layer_index = int(header.get(f"Segment{index}_Layer", index if len(layers) > 1 else 0))
        mask = layers[layer_index] == value
        if not mask.any():
            continue
        if image:
            mask = resample_labels(layer_scan.with_data(mask), image).data
        colour = tuple(map(float, header.get(f"Segment{index}_Color", "").split())) or None
        name = _decode_name(header.get(f"Segment{index}_Name", str(value)))
        segments += make_segments(name, value, mask, colour)
    # Segments in different layers may have the same value.
    unique_values = assign_label_values({str(index): segment.value for index, segment in enumerate(segments)})
    segments = [replace(segment, value=unique_values[str(index)]) for index, segment in enumerate(segments)]
    return segments, image or layer_scan


def _decode_name(name: str) -> str:
    """Return `name`, decoded if it is percent-encoded exactly as releases up to 0.3.1 wrote it."""
    decoded = unquote(name)
    return decoded if quote(decoded, safe=UNESCAPED_CHARACTERS) == name else name


def has_segments(path: Path) -> bool:
    """Return whether the NRRD file at `path` is a Slicer segmentation."""
    with path.open("rb") as file:
        return "Segment0_ID" in _read_header(file)


def write_segments(path: Path, segments: Sequence[Segment], scan: Scan) -> None:
    """Write the `segments` of `scan` to `path` for Slicer. They share a layer unless they overlap."""
    if scan.has_time_axis:
        raise DeformError("a Slicer segmentation cannot hold a time series")
    grid = FileGrid.from_scan(scan)
    layers: list[Array] = []
    fields = {"Segmentation_MasterRepresentation": "Binary labelmap"}
    for index, segment in enumerate(segments):
        layer_index = _find_free_layer(layers, segment)
        if layer_index == len(layers):
            max_value = max(segment.value for segment in segments)
            layers.append(np.zeros(scan.data.shape, np.min_scalar_type(max_value)))
        layers[layer_index][segment.box][segment.mask] = segment.value
        attributes = {
            "ID": f"Segment_{index + 1}",
            "Name": " ".join(segment.name.split()),
            "LabelValue": segment.value,
            "Layer": layer_index,
            "Color": " ".join(f"{component:.4g}" for component in segment.colour or (0.9, 0.6, 0.2)),
        }
        fields |= {f"Segment{index}_{key}": str(value) for key, value in attributes.items()}
    data = np.array([grid.to_file_order(layer).reshape((*grid.shape, 1)[:3]) for layer in layers])
    _write_array(path, data if len(layers) > 1 else data[0], grid, fields, extra_axis=0)


def _find_free_layer(layers: Sequence[Array], segment: Segment) -> int:
    """Return the index of the first of `layers` that `segment` does not overlap, or else `len(layers)`."""
    for index, layer in enumerate(layers):
        if not layer[segment.box][segment.mask].any():
            return index
    return len(layers)


def _write_array(
    path: Path, data: Array, grid: FileGrid, fields: dict[str, Any], extra_axis: int, extra_kind: str = "list"
) -> None:
    """Write `data` with custom `fields`. A non-spatial axis, if any, is `extra_axis` of `extra_kind`."""
    lps_affine = LPS_TO_RAS @ grid.affine
    # ITK requires as many spatial axes as the space has dimensions.
    data = np.atleast_3d(data)
    directions = list(lps_affine[:3, :3].T)
    axis_kinds = ["domain"] * 3
    if data.ndim > 3:
        data = data.reshape(*data.shape[:3], -1)
        directions.insert(extra_axis, np.full(3, np.nan))
        axis_kinds.insert(extra_axis, extra_kind)
    header = {
        "space": "left-posterior-superior",
        "space directions": np.array(directions),
        "space origin": lps_affine[:3, 3],
        "kinds": axis_kinds,
        "encoding": "gzip",
    }
    nrrd.write(str(path), data, header, compression_level=1)
    if fields:
        # Slicer's fields are UTF-8, and pynrrd writes only ASCII.
        header_bytes, data_bytes = path.read_bytes().split(b"\n\n", 1)
        field_lines = "".join(f"\n{key}:={value}" for key, value in fields.items())
        path.write_bytes(header_bytes + field_lines.encode() + b"\n\n" + data_bytes)
