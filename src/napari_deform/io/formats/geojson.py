"""GeoJSON as QuPath imports it. Its coordinates are (x, y) in pixels, from the corner of the first."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import shapely

from napari_deform.core.errors import DeformError
from napari_deform.data.fits import Fit
from napari_deform.geometry import polygons
from napari_deform.geometry.scan import Scan

DECIMAL_COUNT = 3
ALL_CHANNELS = -1


def write(path: Path, fits: Sequence[Fit], scan: Scan) -> None:
    """Write each of `fits`, which are contours or lines on `scan`, to `path` as one annotation."""
    collection = {"type": "FeatureCollection", "features": [_make_feature(fit, scan) for fit in fits]}
    path.write_text(json.dumps(collection), "utf-8")


def _make_feature(fit: Fit, scan: Scan) -> dict[str, Any]:
    if fit.plane[-2:] != (None, None):
        raise DeformError("QuPath holds only outlines on the slices as stored, not in a rolled view")
    rings = [
        (drawing.vertices[:, :-3:-1] + 0.5).round(DECIMAL_COUNT) for drawing in fit.shape.to_drawings(scan)
    ]
    is_line = not fit.shape.size_column
    geometry = shapely.LineString(rings[0]) if is_line else polygons.as_geometry(polygons.nest_rings(rings))
    plane = {
        "c": ALL_CHANNELS,
        "z": fit.plane[-3] if scan.dims == 3 else 0,
        "t": fit.plane[0] if scan.has_time_axis else 0,
    }
    colour = [round(255 * component) for component in fit.structure.display_colour[:3]]
    return {
        "type": "Feature",
        "geometry": shapely.geometry.mapping(geometry) | {"plane": plane},
        "properties": {
            "objectType": "annotation",
            "name": str(fit.instance),
            "classification": {"name": fit.structure.name, "color": colour},
        },
    }
