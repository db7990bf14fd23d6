"""Finding the image that a Labels or Shapes layer belongs to."""

import re
from typing import Any

from napari.layers import Image, Labels, Layer, Shapes

from napari_deform.plugin.layer_sync import scans

FILLER = re.compile(
    r"\b(shapes|labels?|fits|masks?|seg|segmentation|gt|outlines?|contours?|rois?|copy)\b|\[\d+\]", re.I
)


def get_annotation_layers(viewer: Any) -> list[Shapes | Labels]:
    """Return the user's non-empty Shapes and Labels layers in `viewer`."""
    return [
        layer
        for layer in viewer.layers
        if isinstance(layer, Shapes | Labels) and scans.ROLE not in layer.metadata and len(layer.data)
    ]


def find_partner(viewer: Any, layer: Layer) -> Image | None:
    """Return the image in `viewer` that `layer` was painted on, or else match by name, or by position."""
    images = [image for image in scans.list_images(viewer) if image.ndim <= 4]
    if scans.IMAGE in layer.metadata:
        return next(
            (image for image in images if scans.get_layer_id(image) == layer.metadata[scans.IMAGE]), None
        )
    candidates = [image for image in images if _can_belong(layer, image)]
    if isinstance(layer, Labels):
        candidates = [image for image in candidates if scans.has_same_grid(layer, image)] or candidates
    if named := [image for image in candidates if _make_name_pattern(image).search(_split_words(layer.name))]:
        return max(named, key=lambda image: len(_split_words(image.name)))
    if len(candidates) <= 1:
        return next(iter(candidates), None)
    get_index = viewer.layers.index
    peers = [
        other
        for other in get_annotation_layers(viewer)
        if any(_can_belong(other, image) for image in candidates)
    ] or [layer]
    if min(map(get_index, peers)) < max(map(get_index, candidates)):  # images and their labels alternate
        below = [image for image in candidates if get_index(image) < get_index(layer)]
        return below[-1] if below else candidates[0]
    if len(peers) == len(candidates) and layer in peers:
        return candidates[peers.index(layer)]
    return ([image for image in candidates if image.visible] or candidates)[-1]


def get_title(layer: Layer, image: Layer) -> str:
    """Return what the layer's name says beyond the image's."""
    image_words = _split_words(image.name).lower().split()
    words = [
        word for word in FILLER.sub(" ", _split_words(layer.name)).split() if word.lower() not in image_words
    ]
    return " ".join(words).strip("0123456789 ")


def _can_belong(layer: Layer, image: Image) -> bool:
    if isinstance(layer, Labels):
        is_same_grid = scans.has_same_grid(layer, image)
        return is_same_grid or (
            layer.ndim == image.ndim and scans.is_overlapping(layer, layer.extent.data, image)
        )
    return layer.ndim >= image.ndim and scans.is_overlapping(layer, layer.extent.data, image)


def _split_words(name: str) -> str:
    return " ".join(re.sub(r"\[\d+\]|[\W_]+", " ", name).split())


def _make_name_pattern(image: Image) -> re.Pattern[str]:
    words = _split_words(image.name)
    stem = re.sub(r"\b(images?|img|0000|nii)$", "", words, flags=re.I).strip() or words
    return re.compile(rf"\b{re.escape(stem)}\b", re.I)
