"""Conversion between napari's layers and scans. Every conversion of world coordinates is here."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

import numpy as np
from napari.layers import Image, Labels, Layer
from scipy import ndimage

from napari_deform.core.errors import DeformError
from napari_deform.data.segments import resample_labels
from napari_deform.geometry.scan import Array, Scan, as_array, transform_points
from napari_deform.io.datasets.channels import NNUNET_DIRECTORIES, group_channel_names

# Keys of a layer's metadata.
SCAN = "napari-deform scan"  # the scan as read, with its affine and header
IMAGE = "napari-deform image"  # the id of the image that a layer belongs to
REVIEWED = "napari-deform reviewed"  # the image is a review's, whose examples come from its files
NAMES = "napari-deform names"  # the structure of each value in a Labels layer
STRUCTURE_IDS = "napari-deform structures"  # as `NAMES`, for values that the user has renamed
ROLE = "napari-deform role"  # identifies the plugin's layers, which are never examples
SHAPE_ROLE = "model shape"  # the role of the layer that shows a shape of a population

LayerData = tuple[Any, dict[str, Any], str]

_replaced_ids: WeakKeyDictionary[Layer, str] = WeakKeyDictionary()
_extra_channel_layers: WeakKeyDictionary[Layer, list[Image]] = WeakKeyDictionary()  # set by `list_images`


def get_layer_id(layer: Layer) -> str:
    """Return an id that survives renaming, and changes when `layer` is given another case."""
    return _replaced_ids.get(layer) or str(layer.unique_id)


def replace_layer_data(layer: Image | Labels, data: Array, options: dict[str, Any]) -> None:
    """Show `data` in `layer`, with the name, scale and metadata in `options`.

    This is faster than removing the layer, after which napari collects garbage.
    """
    _replaced_ids[layer] = str(uuid4())
    layer.data = data
    layer.visible = True
    for name in ("name", "scale", "metadata"):
        setattr(layer, name, options[name])


def to_layer_data(scan: Scan, kind: str = "image", **options: Any) -> LayerData:
    """Return a layer of type `kind` for `scan`, with further layer `options`.

    It gets only a scale, as napari cannot slice or paint under a general affine.
    """
    time_axis_count = scan.data.ndim - scan.dims
    space_labels = ("I", "P", "L") if scan.dims == 3 else ("y", "x")
    defaults = {
        "name": scan.name,
        "scale": (*[1.0] * time_axis_count, *scan.spacing),
        "metadata": {SCAN: scan},
        "axis_labels": ("frame",) * time_axis_count + space_labels,
    }
    if scan.unit == "mm":
        defaults["units"] = ("pixel",) * time_axis_count + ("mm",) * scan.dims
    if kind == "image" and scan.is_colour:
        return scan.channels, defaults | {"rgb": True} | options, kind
    return scan.data, defaults | options, kind


def with_channel_layers(scan: Scan) -> list[LayerData]:
    """Return the layer of `scan`, which holds all channels, and a hidden one to view each extra channel."""
    layers = [to_layer_data(scan)]
    extra_channels = [] if scan.is_colour else scan.channel_arrays[1:]
    for channel_number, channel in enumerate(extra_channels, 2):
        name = f"{scan.name} channel {channel_number}"
        layers.append(
            to_layer_data(scan.with_data(channel), name=name, visible=False, metadata={ROLE: "channel"})
        )
    return layers


def get_transform_options(layer: Layer) -> dict[str, Any]:
    """Return the options that give a new layer the data coordinates of `layer`."""
    names = ("scale", "translate", "rotate", "shear", "units", "axis_labels")
    return {name: getattr(layer, name) for name in names} | {"affine": layer.affine.affine_matrix}


def to_world(layer: Layer, units: Sequence[Any] | None = None) -> Array:
    """Return the affine from the data coordinates of `layer` to napari's world, in `units` or the layer's."""
    origin, *unit_points = np.array(
        [layer.data_to_world(point) for point in np.eye(layer.ndim + 1, layer.ndim, -1)]
    )
    affine = np.eye(layer.ndim + 1)
    affine[:-1] = np.column_stack([*(np.array(unit_points) - origin), origin])
    unit_pairs = zip(layer.units[::-1], (units or ())[::-1], strict=False)
    for axis, (layer_unit, target_unit) in enumerate(unit_pairs, 2):
        if layer_unit.dimensionality == target_unit.dimensionality:
            affine[-axis] *= (1.0 * layer_unit).m_as(target_unit)
    return affine


def from_view(dims: Any, layer: Layer, point: Sequence[float] | None = None) -> Array:
    """Return a world `point`, by default that of the sliders in `dims`, in the coordinates of `layer`."""
    world = np.array([0] * layer.ndim + list(dims.point if point is None else point), float)[-layer.ndim :]
    return transform_points(np.linalg.inv(to_world(layer, dims.units)), world)


def convert_points(source: Layer, target: Layer, points: Array, dims: Any = None) -> Array:
    """Return `points` (count, axes) of `source` in the coordinates of `target`. `dims` gives missing axes."""
    return make_point_converter(source, target, dims)(points)


def make_point_converter(source: Layer, target: Layer, dims: Any = None) -> Callable[[Array], Array]:
    """Return a function from the data coordinates of `source` to those of `target`.

    The sliders in the viewer's `dims` give the coordinates on axes that `source` lacks.
    """
    source_to_world = to_world(source, target.units)
    world_to_target = np.linalg.inv(to_world(target))
    missing_count = max(target.ndim - source.ndim, 0)
    leading = np.zeros(missing_count)
    if dims and missing_count:
        leading = transform_points(to_world(target), from_view(dims, target))[:missing_count]

    def convert(points: Array) -> Array:
        world = transform_points(source_to_world, np.asarray(points, float))[:, -target.ndim :]
        return transform_points(world_to_target, np.column_stack([np.tile(leading, (len(world), 1)), world]))

    return convert


def get_pixels(layer: Image | Labels) -> Any:
    """Return the array of `layer` at full resolution. It may be lazy."""
    return layer.data[0] if layer.multiscale else layer.data


def get_grid_shape(layer: Image | Labels) -> tuple[int, ...]:
    """Return the shape of `layer` without any colour axis."""
    return tuple(get_pixels(layer).shape[: layer.ndim])


def to_scan(layer: Image | Labels) -> Scan:
    """Return `layer` as a scan with its channels, and with the file's header if this plugin read it."""
    scan = _to_single_channel_scan(layer)
    if getattr(layer, "rgb", False):
        return scan.with_colours(as_array(get_pixels(layer)))
    if extra_layers := _extra_channel_layers.get(layer):
        return scan.with_channels(np.stack([get_pixels(channel) for channel in (layer, *extra_layers)], -1))
    original = layer.metadata.get(SCAN)
    if original is not None and original.channels is not None and original.data is scan.data:
        return scan.with_channels(original.channels)
    return scan


def _to_single_channel_scan(layer: Image | Labels) -> Scan:
    if layer.ndim > 4:
        raise DeformError(
            f"{layer.name}: it has {layer.ndim} axes; at most three of space and one of time work"
        )
    data = as_array(get_pixels(layer))[..., 0] if getattr(layer, "rgb", False) else get_pixels(layer)
    original: Scan | None = layer.metadata.get(SCAN)
    if original is not None and original.data.shape != data.shape:
        original = None
    has_time_axis = layer.ndim == 4 or (
        layer.ndim == 3 and layer.axis_labels[0].lower() in ("t", "time", "frame")
    )
    dims = original.dims if original else layer.ndim - has_time_axis
    units = [1.0 * unit for unit in layer.units[-dims:]]
    is_physical = all(unit.check("[length]") for unit in units)
    spacing = np.linalg.norm(to_world(layer)[:-1, :-1], axis=0)[-dims:]
    if is_physical:
        spacing *= [unit.m_as("mm") for unit in units]
    if original and np.allclose(original.spacing, spacing):
        return replace(original.with_data(data), name=layer.name)
    affine = Scan.from_array(np.zeros((1,) * dims), spacing).affine
    return Scan(
        data, affine, layer.name, "mm" if is_physical else "px", original.source if original else None
    )


def has_same_grid(labels: Labels, image: Image) -> bool:
    """Return whether `labels` lies on the grid of `image`. Labels from other readers may have no scale."""
    allowed_affines = (to_world(image), np.eye(image.ndim + 1))
    return get_grid_shape(labels) == get_grid_shape(image) and any(
        np.allclose(to_world(labels, image.units), affine) for affine in allowed_affines
    )


def resample_labels_layer(labels: Labels, image: Image) -> Array:
    """Return the values of `labels` on the grid of `image`, by their file headers or else as displayed."""
    data = np.asarray(get_pixels(labels))
    if SCAN in labels.metadata and SCAN in image.metadata and data.any():
        labels_scan = to_scan(labels)
        image_scan = to_scan(image)
        if labels_scan.source is not None and image_scan.source is not None:
            return resample_labels(labels_scan, image_scan).data
    if has_same_grid(labels, image):
        return data
    image_to_labels = np.linalg.inv(to_world(labels, image.units)) @ to_world(image)
    return ndimage.affine_transform(
        data, image_to_labels, output_shape=get_grid_shape(image), order=0, mode="grid-constant"
    )


def is_overlapping(layer: Layer, points: Array, image: Image, dims: Any = None) -> bool:
    """Return whether the bounding box of `points` of `layer` meets `image`. `dims` gives missing axes."""
    indices = convert_points(layer, image, points, dims)
    return bool(((indices.max(0) >= -0.5) & (indices.min(0) <= np.array(get_grid_shape(image)) - 0.5)).all())


def list_images(viewer: Any) -> list[Image]:
    """Return the user's images in `viewer`, from the bottom up. The first channel layer represents all."""
    layers = [layer for layer in viewer.layers if isinstance(layer, Image) and ROLE not in layer.metadata]
    for layer in layers:
        _extra_channel_layers.pop(layer, None)
    extra_layers = set()
    for first, *others in _group_channel_layers(layers):
        _extra_channel_layers[first] = others
        extra_layers |= set(others)
    return [layer for layer in layers if layer not in extra_layers]


def _group_channel_layers(layers: list[Image]) -> list[list[Image]]:
    """Return the groups of layers that napari split from one image, or whose names say they are channels."""
    groups: list[list[Image]] = []
    for layer in layers:
        if groups and layer.blending == "additive" and _is_split_from(groups[-1][0], layer):
            groups[-1].append(layer)
        else:
            groups.append([layer])
    single_layers = {layer.name: layer for layer, *others in groups if not others}
    is_nnunet = any(_get_directory_name(layer) in NNUNET_DIRECTORIES for layer in single_layers.values())
    for names in group_channel_names(list(single_layers), is_nnunet).values():
        groups.append([single_layers[name] for name in names])
    return [
        group
        for group in groups
        if len(group) > 1
        and all(get_grid_shape(layer) == get_grid_shape(group[0]) and not layer.rgb for layer in group)
    ]


def _get_directory_name(layer: Image) -> str:
    return Path(layer.source.path or "").parent.name.lower()


def _is_split_from(first: Image, layer: Image) -> bool:
    # Split layers differ in colormap. Separate cases that are only shown together seldom do.
    return bool(layer.colormap.name != first.colormap.name)


def get_image_in_view(viewer: Any, layer: Layer | None = None, points: Array | None = None) -> Image | None:
    """Return the top visible image in `viewer`, preferring one under the `points` of `layer`."""
    images = [
        image
        for image in list_images(viewer)
        if any(channel.visible for channel in (image, *_extra_channel_layers.get(image, ())))
    ]
    if layer is not None and points is not None:
        images = [image for image in images if is_overlapping(layer, points, image, viewer.dims)] or images
    return images[-1] if images else None


def find_plugin_layer(viewer: Any, role: str) -> Any:
    """Return the plugin's layer with this `role` in `viewer`, or None."""
    for layer in viewer.layers:
        if layer.metadata.get(ROLE) == role and layer.metadata.get(IMAGE) is None:
            return layer
    return None


def remove_plugin_layer(viewer: Any, role: str) -> None:
    """Remove the plugin's layer with this `role` from `viewer`, if there is one."""
    if (layer := find_plugin_layer(viewer, role)) is not None:
        viewer.layers.remove(layer)


def find_layer_by_id(viewer: Any, layer_id: str | None) -> Any:
    """Return the layer in `viewer` whose `get_layer_id` is `layer_id`, or None."""
    return next((layer for layer in viewer.layers if get_layer_id(layer) == layer_id), None)


def add_plugin_layer(viewer: Any, layer: Layer, role: str) -> Any:
    """Add `layer` to `viewer` as the plugin's layer with this `role`, and return it."""
    layer.metadata[ROLE] = role
    return add_without_selecting(viewer, layer)


def add_without_selecting(viewer: Any, layer: Layer) -> Any:
    """Add `layer` to `viewer` and return it, leaving the user's selection and drawing tool as they are."""
    active_layer = viewer.layers.selection.active
    selected_rows = set(getattr(active_layer, "selected_data", ()))
    viewer.add_layer(layer)
    if active_layer is not None:
        viewer.layers.selection.active = active_layer
        if selected_rows:
            active_layer.selected_data = selected_rows
    return layer
