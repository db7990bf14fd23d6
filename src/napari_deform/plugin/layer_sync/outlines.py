"""The rows of a Shapes layer as immutable values."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import shapely
from napari.layers import Image, Labels, Shapes

from napari_deform.data.drawings import SHAPE_TYPES, Drawing
from napari_deform.geometry.scan import Array
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.overlays import vectors

# The feature columns that the plugin writes. `ROW_ID` follows a row through edits.
STRUCTURE = "structure"
INSTANCE = "instance"
NUMBER = "number"  # the instance, where it is shown as text
STATE = "state"
IMAGE_ID = "image_id"
ROW_ID = "row_id"

NUMBER_COLOUR_ON_STAIN = "#00ff66"
NUMBER_COLOUR = "#ff3ce1"  # visible on both bright and dark objects
SNAP_STEPS = 16  # of float32
TRANSPARENT = (0.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False)
class Outline:
    vertices: Array  # in the layer's data coordinates
    kind: str = "polygon"
    features: dict[str, Any] = field(default_factory=dict)
    edge_color: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)
    face_color: tuple[float, ...] = TRANSPARENT
    edge_width: float = 1.0

    @cached_property
    def geometry_key(self) -> bytes:
        return self.kind.encode() + self.vertices.astype(np.float32).tobytes()

    @property
    def is_drawing(self) -> bool:
        """Whether it outlines or traces something, as a straight line for measuring does not."""
        return self.kind in SHAPE_TYPES and len(self.vertices) >= (2 if self.kind == "path" else 3)

    @property
    def name(self) -> str:
        return self.get_text(STRUCTURE, "name", "label", "class")

    def get_text(self, *columns: str) -> str:
        """Return the first non-empty text among the features in `columns`."""
        values = (self.features.get(column) for column in columns)
        return next((value.strip() for value in values if isinstance(value, str) and value.strip()), "")

    def with_features(self, features: dict[str, Any]) -> Outline:
        return replace(self, features=self.features | features)

    def to_drawing(self, layer: Shapes, image: Image | Labels, dims: Any = None) -> Drawing:
        """Return it in the indices of `image`. The viewer's `dims` give the axes that `layer` lacks."""
        return Drawing.from_shape(
            scans.convert_points(layer, image, self.vertices, dims), self.kind, self.name
        )


def read_outlines(layer: Shapes) -> list[Outline]:
    """Return a copy of each row of `layer`."""
    rows = layer.features.to_dict("records") or [{}] * layer.nshapes
    columns = (
        layer.data,
        layer.shape_type,
        rows,
        layer.edge_color.tolist(),
        layer.face_color.tolist(),
        layer.edge_width,
    )
    return [
        Outline(np.array(vertices), kind, features, tuple(edge_color), tuple(face_color), float(edge_width))
        for vertices, kind, features, edge_color, face_color, edge_width in zip(*columns, strict=False)
    ]


def write_outlines(layer: Shapes, outlines: Sequence[Outline]) -> None:
    """Make `layer` hold `outlines`. Only the rows that differ are redrawn, as assigning `data` is slow."""
    current = read_outlines(layer)
    selected_ids = {current[index].get_text(ROW_ID) for index in layer.selected_data if index < len(current)}
    by_appearance: dict[object, deque[Outline]] = defaultdict(deque)
    for outline in outlines:
        by_appearance[_get_appearance(outline)].append(outline)
    retained = []
    removed_indices = []
    for index, outline in enumerate(current):
        if matches := by_appearance[_get_appearance(outline)]:
            retained.append(matches.popleft())
        else:
            removed_indices.append(index)
    retained_set = set(retained)
    added = [outline for outline in outlines if outline not in retained_set]
    old_indices = {outline.get_text(ROW_ID): index for index, outline in enumerate(current)}
    added.sort(key=lambda outline: old_indices.get(outline.get_text(ROW_ID), len(current)))
    if removed_indices:
        layer.selected_data = set()
        layer.remove(removed_indices)
    if added:  # in one call, as each call redraws the layer
        layer.add(
            [outline.vertices for outline in added],
            shape_type=[outline.kind for outline in added],
            edge_width=[outline.edge_width for outline in added],
            edge_color=np.array([outline.edge_color for outline in added]),
            face_color=np.array([outline.face_color for outline in added]),
        )
    rows = [*retained, *added]
    if (
        removed_indices
        or added
        or any(new.features != old.features for new, old in zip(rows, current, strict=True))
    ):
        write_features(layer, rows)
    if removed_indices and (selected_ids := selected_ids - {""}):
        layer.selected_data = {
            index for index, row in enumerate(rows) if row.get_text(ROW_ID) in selected_ids
        }


def write_features(layer: Shapes, outlines: Sequence[Outline]) -> None:
    """Set the features of `layer`, whose rows `outlines` are, in order."""
    columns = dict.fromkeys(
        [*layer.features.columns, *(column for outline in outlines for column in outline.features)]
    )
    if outlines:
        layer.features = {
            column: [outline.features.get(column, "") for outline in outlines] for column in columns
        }


def make_drawable(vertices: Array) -> Array:
    """Return a polygon's `vertices` (count, axes), snapped to a fine grid if it nearly touches itself.

    napari stores float32, and fails to triangulate such a polygon. Touching instances have such hairlines.
    """
    plane_axes = np.sort(np.argsort(np.ptp(vertices, axis=0))[-2:])
    points = vertices[:, plane_axes]
    grid_size = SNAP_STEPS * float(np.spacing(np.float32(np.abs(points).max())))
    if shapely.minimum_clearance(shapely.polygons(points)) > grid_size:
        return vertices
    snapped = shapely.set_precision(
        shapely.make_valid(shapely.polygons(points), method="structure"), grid_size
    )
    polygons = [part for part in shapely.get_parts(snapped) if part.area]
    if not polygons:
        return vertices
    ring = shapely.get_coordinates(max(polygons, key=shapely.area).exterior)[:-1]
    drawable = np.tile(vertices[0], (len(ring), 1))
    drawable[:, plane_axes] = ring
    return drawable


def show_numbers(layer: Shapes, is_on_colour: bool) -> None:
    """Show the feature `NUMBER` on the rows of `layer`, unless the user has given it a text of their own.

    `is_on_colour` means that the image is in colour, where the usual magenta would match an H&E stain.
    """
    if NUMBER not in layer.features:
        return
    if getattr(layer.text.string, "constant", None) == "":
        layer.feature_defaults = {
            column: "" if column == NUMBER else values[0] for column, values in layer.feature_defaults.items()
        }
        colour = NUMBER_COLOUR_ON_STAIN if is_on_colour else NUMBER_COLOUR
        layer.text = {"string": {"feature": NUMBER}, "size": 7, "color": colour}


def finish_drawing(layer: Shapes) -> None:
    """Close a polygon that is still being drawn in `layer`, which napari does on leaving the tool."""
    if is_being_edited(layer) and (mode := layer.mode).startswith("add_"):
        layer.mode = "pan_zoom"
        layer.mode = mode


def is_being_edited(layer: Shapes) -> bool:
    """Return whether a shape in `layer` is half drawn or being dragged. napari has no public API for it."""
    return bool(layer._is_creating or layer._is_moving)


def get_layer_style(image: Image | Labels) -> dict[str, Any]:
    """Return the options of a new Shapes layer on `image`."""
    style = {
        "face_color": "transparent",
        "edge_color": "white",
        "edge_width": vectors.get_line_width(image),
        "opacity": 1,
    }
    return style | scans.get_transform_options(image)


def _get_appearance(outline: Outline) -> tuple[object, ...]:
    return outline.geometry_key, *(round(value, 2) for value in (*outline.edge_color, outline.edge_width))
