"""Bringing a case into view."""

from typing import Any

import numpy as np
from napari.layers import Image, Labels, Layer, Shapes, Surface

from napari_deform.geometry.scan import Array, Plane, Scan, get_free_axes, transform_points
from napari_deform.plugin.layer_sync import scans


def show_scan(viewer: Any, scan: Scan) -> Image:
    """Make `scan` the only visible image in `viewer`, and return its layer, which is added if missing."""
    image = _find_image_layer(viewer, scan)
    if image is None:
        image = viewer.add_layer(Layer.create(*scans.to_layer_data(scan)))
    visible_images = [layer for layer in scans.list_images(viewer) if layer.visible]
    if visible_images != [image]:
        _hide_other_cases(viewer, image)
    return image


def _find_image_layer(viewer: Any, scan: Scan) -> Image | None:
    images = scans.list_images(viewer)
    matches = [image for image in images if scans.get_pixels(image) is scan.data]
    matches += [
        image
        for image in images
        if image.name == scan.name and scans.get_grid_shape(image) == scan.data.shape
    ]
    return matches[0] if matches else None


def _hide_other_cases(viewer: Any, image: Image) -> None:
    for layer in viewer.layers:
        if isinstance(layer, Image | Labels | Shapes | Surface) and scans.ROLE not in layer.metadata:
            is_visible = layer is image or layer.metadata.get(scans.IMAGE) == scans.get_layer_id(image)
            if layer.visible != is_visible:  # napari rebuilds its whole scene even if nothing changes
                layer.visible = is_visible


def go_to(
    viewer: Any, layer: Layer, position: Array, plane: Plane | None = None, centre: bool = True
) -> None:
    """Move the sliders of `viewer` to `position`, in the data coordinates of `layer`.

    A 2D view is turned to `plane`, if that is given. With `centre`, the camera moves there too.
    """
    dims = viewer.dims
    axis_offset = dims.ndim - layer.ndim
    if plane and dims.ndisplay == 2:
        plane_axes = [axis_offset + axis for axis in get_free_axes(plane)]
        if set(plane_axes) != set(dims.displayed):
            dims.order = [axis for axis in range(dims.ndim) if axis not in plane_axes] + plane_axes
    dims.point = (*dims.point[:axis_offset], *transform_points(scans.to_world(layer, dims.units), position))
    if centre:
        viewer.scene.camera.center = [dims.point[axis] for axis in dims.displayed]


def zoom_to_points(viewer: Any, layer: Layer, points: Array) -> None:
    """Centre and zoom the camera of `viewer` on `points` (count, axes), in the coordinates of `layer`."""
    world = transform_points(scans.to_world(layer, viewer.dims.units), points)
    world = world[:, np.subtract(viewer.dims.displayed, viewer.dims.ndim).clip(-layer.ndim)]
    viewer.scene.camera.center = (world.min(0) + world.max(0)) / 2
    viewer.scene.camera.zoom = min(viewer.canvas.size) / np.linalg.norm(np.ptp(world, axis=0))


def get_plane_in_view(viewer: Any, image: Image) -> Plane:
    """Return the plane of `image` that the sliders of `viewer` select, clipped to its grid."""
    axis_offset = viewer.dims.ndim - image.ndim
    position = scans.from_view(viewer.dims, image)
    displayed_axes = [axis - axis_offset for axis in viewer.dims.order if axis >= axis_offset][-2:]
    sizes = scans.get_grid_shape(image)
    return tuple(
        None if axis in displayed_axes else min(max(round(index), 0), sizes[axis] - 1)
        for axis, index in enumerate(position)
    )
