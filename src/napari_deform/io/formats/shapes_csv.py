"""napari's Shapes and Points CSV formats."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.data.drawings import SHAPE_TYPES, Click, Drawing
from napari_deform.io.files import wrap_read_errors
from napari_deform.io.tables import Row, read_points, read_table, write_rows

POINTS_COLUMNS = ("axis-0", "axis-1")
SHAPES_COLUMNS = ("index", "shape-type", "vertex-index", *POINTS_COLUMNS)


def read_drawings(path: Path, name: str = "") -> list[Drawing]:
    """Return the outlines and paths in the Shapes CSV at `path`, assigned to the structure `name`.

    Shapes of the type "line", which are for measuring, are skipped.
    """
    with wrap_read_errors(path):
        rows = read_table(path, SHAPES_COLUMNS)
        axis_columns = _get_axis_columns(rows)
        drawings = []
        for shape_rows in _group_rows_by_shape(rows):
            shape_type = shape_rows[0].get_text("shape-type").lower()
            if shape_type in SHAPE_TYPES:
                vertices = [[row.get_number(column) for column in axis_columns] for row in shape_rows]
                drawings.append(Drawing.from_shape(np.array(vertices), shape_type, name))
            elif shape_type != "line":
                raise DeformError(
                    f"line {shape_rows[0].line_number}: {shape_type!r} is not one of {', '.join(SHAPE_TYPES)}"
                )
        if not drawings:
            raise DeformError("it holds no outline or path")
        return drawings


def _group_rows_by_shape(rows: Sequence[Row]) -> list[list[Row]]:
    """Return the `rows` of each shape, sorted by shape index and by vertex index."""
    rows_by_shape: dict[float, dict[float, Row]] = defaultdict(dict)
    for row in rows:
        rows_by_vertex = rows_by_shape[row.get_number("index")]
        if rows_by_vertex.setdefault(row.get_number("vertex-index"), row) is not row:
            raise DeformError(f"line {row.line_number} repeats a vertex of its shape")
    return [
        [row for _, row in sorted(rows_by_vertex.items())]
        for _, rows_by_vertex in sorted(rows_by_shape.items())
    ]


def is_points_csv(path: Path) -> bool:
    """Return whether the table at `path` has rows of coordinates without the columns of a Shapes CSV."""
    with wrap_read_errors(path):
        rows = read_table(path, POINTS_COLUMNS)
        return bool(rows) and {"shape-type", "vertex-index"}.isdisjoint(rows[0].cells)


def read_clicks(path: Path, name: str = "") -> list[Click]:
    """Return the points in the Points CSV at `path` as clicks for the structure `name`."""
    with wrap_read_errors(path):
        rows = read_points(path, POINTS_COLUMNS)
        axis_columns = _get_axis_columns(rows)
        return [Click(np.array([row.get_number(column) for column in axis_columns]), name) for row in rows]


def _get_axis_columns(rows: Sequence[Row]) -> list[str]:
    if not rows:
        return []
    return sorted(column for column in rows[0].cells if column.startswith("axis-"))


def write_drawings(path: Path, drawings: Sequence[Drawing]) -> None:
    """Write `drawings` to `path` as a Shapes CSV."""
    axis_count = drawings[0].vertices.shape[1] if drawings else 2
    rows = (
        (shape_index, drawing.shape_type, vertex_index, *vertex)
        for shape_index, drawing in enumerate(drawings)
        for vertex_index, vertex in enumerate(drawing.vertices.tolist())
    )
    write_rows(path, [*SHAPES_COLUMNS, *(f"axis-{axis}" for axis in range(2, axis_count))], rows)
