"""Saving napari's layers."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import napari
import numpy as np
from napari.layers import Image, Labels, Shapes
from napari_builtins.io import napari_write_image, napari_write_labels, napari_write_shapes

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.data.labels import as_segments, split_labels
from napari_deform.data.segments import Segment
from napari_deform.data.structures import assign_label_values
from napari_deform.geometry.scan import Scan
from napari_deform.io import files
from napari_deform.io.labels import write_labels
from napari_deform.io.scans import write_scan
from napari_deform.mrep.files import write_mrep
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.layer_sync.outlines import IMAGE_ID, Outline
from napari_deform.plugin.overlays.mreps import MREP_KEY
from napari_deform.plugin.readers import find_image

NAPARI_FORMATS = (".png", ".tif", ".tiff", ".csv")


def write_image(path: str, data: Any, meta: dict[str, Any]) -> list[str]:
    """Write an Image layer's `data` and `meta` to `path`, and return the paths written."""
    if _should_use_napari_writer(path, meta["metadata"]):
        return _to_path_list(napari_write_image(path, data, meta))
    write_scan(
        path,
        scans.to_scan(
            Image(data, rgb=meta["rgb"], multiscale=meta["multiscale"], **_get_layer_options(meta))
        ),
    )
    return [path]


def write_label_layers(path: str, layer_data: list[tuple[Any, dict[str, Any], str]]) -> list[str]:
    """Write the Labels layers in `layer_data` to `path`. Each of several is a structure of its name."""
    layers = [Labels(data, **_get_layer_options(meta)) for data, meta, _ in layer_data]
    image = _find_layer_image(layers[0], layers[0].metadata.get(scans.IMAGE))
    if len(layers) == 1 and _should_use_napari_writer(
        path, layers[0].metadata, image.metadata if image else {}
    ):
        return _to_path_list(napari_write_labels(path, *layer_data[0][:2]))
    masks = [_to_mask_scan(layer) for layer in layers]
    if len(masks) == 1 and files.get_suffix(Path(path)) in set(files.SCAN_SUFFIXES) - {files.SLICER_SUFFIX}:
        write_scan(path, masks[0])
        return [path]
    segments: list[Segment] = []
    for mask, (_, meta, _) in zip(masks, layer_data, strict=True):
        with prefix_errors(meta["name"]):
            layer_segments = as_segments(split_labels(masks[0], mask))
        colour_lookup = Labels(np.zeros((1, 1), int), colormap=meta["colormap"])
        for segment in layer_segments:
            name = meta["name"] if len(layer_segments) == 1 else f"{meta['name']} {segment.name}"
            colour = tuple(colour_lookup.get_color(segment.value)[:3].tolist())
            segments.append(replace(segment, name=name, colour=colour))
    values = assign_label_values({segment.name: segment.value for segment in segments})
    segments = [replace(segment, value=values[segment.name]) for segment in segments]
    write_labels(Path(path), segments, masks[0])
    return [path]


def write_shapes(path: str, data: Any, meta: dict[str, Any]) -> list[str]:
    """Write a Shapes layer's `data` and `meta` to `path`, in its image's pixels whatever its own scale."""
    layer = Shapes(ndim=meta["ndim"], **_get_layer_options(meta))
    rows = meta["features"].to_dict("records") or [{}] * len(data)
    outlines = [Outline(*fields) for fields in zip(data, meta["shape_type"], rows, strict=True)]
    image = _find_layer_image(layer, outlines[-1].get_text(IMAGE_ID)) if outlines else None
    are_outlines = bool(outlines) and all(outline.is_drawing for outline in outlines)
    if _should_use_napari_writer(path, image.metadata if image and are_outlines else {}):
        return _to_path_list(napari_write_shapes(path, data, meta))
    if not are_outlines:
        raise DeformError(f"{path}: this format holds only outlines and paths")
    if len({outline.get_text(IMAGE_ID) for outline in outlines} - {""}) > 1:
        raise DeformError(f"{path}: these outlines are on several images, and a file holds those of one")
    if image is None:
        raise DeformError(f"{path}: open the image that these outlines are on first")
    scan = scans.to_scan(image)
    write_labels(Path(path), [outline.to_drawing(layer, image) for outline in outlines], scan)
    return [path]


def write_surface(path: str, data: Any, meta: dict[str, Any]) -> list[str]:
    """Write the m-rep in a Surface layer's `meta` to `path`. Its `data` is only for display."""
    if MREP_KEY not in meta["metadata"]:
        raise DeformError(f"{path}: this surface is not an m-rep")
    write_mrep(path, meta["metadata"][MREP_KEY].mrep)
    return [path]


def _should_use_napari_writer(path: str, *metadata: dict[str, Any]) -> bool:
    """napari offers plugins its own formats too. This one writes those only for scans that it read."""
    return Path(path).suffix.lower() in NAPARI_FORMATS and not any(
        scans.SCAN in entries for entries in metadata
    )


def _to_path_list(path: str | None) -> list[str]:
    return [path] if path else []


def _to_mask_scan(layer: Labels) -> Scan:
    """Return `layer` as a scan. One made with napari's button has no header, so it takes its image's."""
    image = (
        None if scans.SCAN in layer.metadata else _find_layer_image(layer, layer.metadata.get(scans.IMAGE))
    )
    is_on_image = image is not None and scans.has_same_grid(layer, image)
    return scans.to_scan(image if is_on_image else layer).with_data(np.asarray(scans.get_pixels(layer)))


def _find_layer_image(layer: Any, image_id: str | None) -> Image | None:
    viewer = napari.current_viewer()
    return (viewer and scans.find_layer_by_id(viewer, image_id)) or find_image(layer.name, layer.ndim)


def _get_layer_options(meta: dict[str, Any]) -> dict[str, Any]:
    names = ("name", "metadata", "scale", "translate", "rotate", "shear", "affine", "units", "axis_labels")
    return {name: meta[name] for name in names}
