"""Lines drawn over an image, as Vectors layers, which redraw far faster than Shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from napari.layers import Image, Layer, Vectors

from napari_deform.geometry import curves
from napari_deform.geometry.scan import Array
from napari_deform.plugin.layer_sync import scans

PICK_DISTANCE_PIXELS = 8  # on screen
MAX_THUMBNAIL_SEGMENTS = 16  # napari draws each in Python at every change, which takes 25 ms for its 1,024


def to_line_segments(points: Array, is_open: bool = False) -> Array:
    """Return the segments (..., count, 2, axes) of the polyline `points`, closed unless `is_open`."""
    segments = np.stack([points, curves.roll_forward(points)], -2)
    return segments[..., :-1, :, :] if is_open else segments


def show_lines(viewer: Any, role: str, image: Layer, segments: Array, colours: Any, width: float) -> None:
    """Draw `segments` (count, 2, axes) in `colours`, as the layer `role` of `viewer`.

    The coordinates and `width` are in the indices of `image`.
    """
    _update_layer(viewer, role, scans.get_transform_options(image), segments, colours, width)


def show_uniform_lines(
    viewer: Any, role: str, image: Layer, segments: Array, colours: Any, width: float
) -> None:
    """As `show_lines`, with the same `width` in every view and no gaps at the joints.

    `width` is in units of the longest voxel side of `image`.
    """
    max_spacing = np.abs(image.scale).max()
    transform = scans.get_transform_options(image) | {"scale": np.sign(image.scale) * max_spacing}
    isotropic = segments * np.abs(image.scale) / max_spacing
    overlap = 0.3 * width * curves.normalize_vectors(isotropic[:, 1] - isotropic[:, 0])
    _update_layer(viewer, role, transform, isotropic + np.stack([-overlap, overlap], 1), colours, width)


def _update_layer(
    viewer: Any, role: str, transform: dict[str, Any], segments: Array, colours: Any, width: float
) -> None:
    layer = scans.find_plugin_layer(viewer, role)
    if layer is not None and not _can_reuse(viewer, layer, len(transform["scale"])):
        viewer.layers.remove(layer)
        layer = None
    if layer is not None:
        for name, value in scans.get_transform_options(layer).items():
            if not np.array_equal(value, transform[name]):
                setattr(layer, name, transform[name])
    if not len(segments):
        clear_lines(viewer, role)
        return
    data = np.stack([segments[:, 0], segments[:, 1] - segments[:, 0]], 1)
    if layer is None:
        options = {"name": role, "vector_style": "line", "opacity": 0.9, **transform}
        layer = Vectors(data, edge_color=colours, edge_width=width, **options)
        layer._max_vectors_thumbnail = MAX_THUMBNAIL_SEGMENTS
        scans.add_plugin_layer(viewer, layer, role)
        return
    layer.data = data
    layer.edge_color = colours
    if layer.edge_width != width:
        layer.edge_width = width


def _can_reuse(viewer: Any, layer: Layer, ndim: int) -> bool:
    layers_above = list(viewer.layers)[viewer.layers.index(layer) :]
    is_covered = any(isinstance(other, Image) and other.visible for other in layers_above)
    return isinstance(layer, Vectors) and layer.ndim == ndim and not is_covered


def clear_lines(viewer: Any, role: str) -> None:
    """Empty the layer `role` of `viewer`, if there is one."""
    layer = scans.find_plugin_layer(viewer, role)
    if isinstance(layer, Vectors) and len(layer.data):
        layer.data = layer.data[:0]


def get_line_width(image: Any) -> float:
    """Return the width, in pixels of `image`, of about 1.5 screen pixels when it fills the window."""
    return max(scans.get_grid_shape(image)[-2:]) / 450


def get_screen_line_width(viewer: Any, image: Layer) -> float:
    """Return the width, in pixels of `image`, of 1.5 screen pixels at the present zoom of `viewer`."""
    return 1.5 / viewer.scene.camera.zoom / np.abs(image.scale[-2:]).min()


def pick_segment(viewer: Any, role: str, segments: Array, world_position: Sequence[float]) -> int | None:
    """Return the index of the one of `segments` of the layer `role` under `world_position`, or None."""
    layer = scans.find_plugin_layer(viewer, role)
    if layer is None or not (layer.visible and len(layer.data) and len(segments)):
        return None
    point = scans.from_view(viewer.dims, layer, world_position)
    starts = segments[:, 0]
    directions = segments[:, 1] - starts
    fractions = ((point - starts) * directions).sum(1) / (np.square(directions).sum(1) + 1e-12)
    offsets = starts + fractions.clip(0, 1)[:, None] * directions - point
    distances = np.linalg.norm(offsets * layer.scale, axis=1)
    distances[(np.abs(offsets[:, _get_slider_axes(viewer, layer)]) > 0.5).any(1)] = np.inf
    return (
        int(distances.argmin()) if distances.min() * viewer.scene.camera.zoom < PICK_DISTANCE_PIXELS else None
    )


def _get_slider_axes(viewer: Any, layer: Layer) -> list[int]:
    axis_offset = viewer.dims.ndim - layer.ndim
    return [axis - axis_offset for axis in viewer.dims.not_displayed if axis >= axis_offset]
