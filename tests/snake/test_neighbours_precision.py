from pathlib import Path

import shapely

from napari_deform.snake.neighbours import _snap_geometry


def test_neighbours_whose_closing_is_invalid_are_snapped():
    """The outlines are of synthetic nuclei, in mm. GEOS buffers their union to an invalid polygon."""
    geometry, fixed = shapely.from_wkt(
        Path(__file__).with_name("touching_nuclei.wkt").read_text().splitlines()
    )
    snapped = _snap_geometry(geometry, fixed, 0.0006)
    assert snapped.is_valid
    assert snapped.intersection(fixed).area < 1e-3 * geometry.area
    assert snapped.area >= 0.999 * geometry.difference(fixed).area
