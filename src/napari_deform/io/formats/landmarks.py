"""Landmarks, from tables and from 3D Slicer's markups."""

import csv
import json
import re
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from napari_deform.core.errors import DeformError
from napari_deform.data.landmarks import Landmark
from napari_deform.geometry.scan import Array, Scan
from napari_deform.io.files import MARKUP_SUFFIXES, check_byte_count, get_suffix, wrap_read_errors
from napari_deform.io.formats.units import MM_PER_SYMBOL
from napari_deform.io.tables import read_points

ControlPoint = tuple[str, ArrayLike, bool]  # a name, a position in mm, and whether that is LPS or else RAS

AXIS_COLUMNS = ("axis-0", "axis-1", "axis-2")


def read_landmarks(path: Path, scan: Scan) -> list[Landmark]:
    """Return the landmarks in `path`, which is a Slicer markups file or a napari Points CSV.

    A CSV is in the indices of the volume `scan`, with optional `tolerance` (mm) and `spoke` columns.
    """
    if get_suffix(path) in MARKUP_SUFFIXES:
        _, points = read_markups(path)
        return [Landmark(point) for point in points]
    with wrap_read_errors(path):
        landmarks = []
        for row in read_points(path, AXIS_COLUMNS):
            tolerance = row.get_number("tolerance") if row.get_text("tolerance") else 1.0
            if tolerance <= 0:
                raise DeformError(f"line {row.line_number}: the tolerance must be above 0, got {tolerance:g}")
            spoke = round(row.get_number("spoke")) if row.get_text("spoke") else None
            indices = np.array([row.get_number(column) for column in AXIS_COLUMNS])
            landmarks.append(Landmark(scan.to_mm(indices), tolerance, spoke))
        return landmarks


def read_markups(path: Path) -> tuple[list[str], Array]:
    """Return the names and the positions (count, 3), in RAS mm, of the Slicer markups in `path`."""
    with wrap_read_errors(path):
        check_byte_count(path.stat().st_size)
        text = path.read_text("utf-8-sig")
        control_points = _parse_fcsv(text) if get_suffix(path) == ".fcsv" else _parse_markups_json(text)
        points = np.array([_to_ras(position, is_lps) for _, position, is_lps in control_points])
        if not len(points) or not np.isfinite(points).all():
            raise DeformError("it holds no points, or a point whose position is not finite")
        return [name for name, *_ in control_points], points


def _parse_fcsv(text: str) -> list[ControlPoint]:
    match = re.search(r"CoordinateSystem\s*=\s*(\w+)", text)
    is_lps = _is_lps(match[1] if match else "RAS")
    rows = csv.reader(line for line in text.splitlines() if line.strip() and not line.startswith("#"))
    return [(row[11], row[1:4], is_lps) for row in rows]


def _parse_markups_json(text: str) -> list[ControlPoint]:
    return [
        (
            point.get("label", ""),
            np.multiply(point["position"], _get_mm_per_unit(markup.get("coordinateUnits", "mm"))),
            _is_lps(markup.get("coordinateSystem", "LPS")),
        )
        for markup in json.loads(text)["markups"]
        for point in markup.get("controlPoints", [])
        if point.get("positionStatus", "defined") == "defined"
    ]


def _to_ras(position: ArrayLike, is_lps: bool) -> Array:
    return np.array(position, float) * ((-1, -1, 1) if is_lps else 1)


def _get_mm_per_unit(unit: str | list[str]) -> float:
    # Slicer writes a name, or a coded entry whose first element is the name.
    name = unit if isinstance(unit, str) else unit[0]
    if name not in MM_PER_SYMBOL:
        raise DeformError(f"its unit {name!r} is not a length unit that is supported")
    return MM_PER_SYMBOL[name]


def _is_lps(system: object) -> bool:
    name = str(system).strip().upper()
    if name not in ("LPS", "1", "RAS", "0"):
        raise DeformError(f"its coordinate system {system!r} is neither LPS nor RAS")
    return name in ("LPS", "1")
