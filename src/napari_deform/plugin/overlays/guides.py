"""One layer for all the lines that only inform: m-reps' cross-sections, whiskers, and corrections."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from napari.layers import Layer
from numpy.typing import ArrayLike

from napari_deform.geometry.scan import Array, transform_points
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.overlays import vectors

GUIDES = "guides"  # the layer's role and name, and the metadata key of its parts


class GuideKind(Enum):
    SECTIONS = auto()
    WHISKERS = auto()
    CORRECTIONS = auto()


@dataclass(frozen=True)
class _Part:
    reference: Layer
    to_world: Array  # of `reference` when the part was drawn, as a review reuses its layers
    segments: Array
    colours: Array
    width: float


def show_guides(
    viewer: Any, kind: GuideKind, reference: Layer, segments: Array, colours: ArrayLike, width: float
) -> None:
    """Replace the lines of `kind` in `viewer` by `segments` (count, 2, axes) in the indices of `reference`.

    `colours` is one RGBA colour, or one for each segment. `width` is as for `vectors.show_uniform_lines` if
    the lines are sections, and otherwise as for `vectors.show_lines`.
    """
    parts = {key: part for key, part in _get_parts(viewer).items() if part.reference.ndim == reference.ndim}
    all_colours = np.broadcast_to(np.asarray(colours, float), (len(segments), 4))
    parts[kind] = _Part(reference, scans.to_world(reference), segments, all_colours, width)
    _draw_parts(viewer, parts, reference)


def clear_guides(viewer: Any, kind: GuideKind) -> None:
    """Remove the lines of `kind` from `viewer`."""
    parts = _get_parts(viewer)
    if removed := parts.pop(kind, None):
        _draw_parts(viewer, parts, removed.reference)


def _get_parts(viewer: Any) -> dict[GuideKind, _Part]:
    layer = scans.find_plugin_layer(viewer, GUIDES)
    return {} if layer is None else layer.metadata.setdefault(GUIDES, {})


def _draw_parts(viewer: Any, parts: dict[GuideKind, _Part], reference: Layer) -> None:
    if not parts:
        vectors.clear_lines(viewer, GUIDES)
        return
    from_world = np.linalg.inv(scans.to_world(reference))
    segments = np.concatenate(
        [transform_points(from_world @ part.to_world, part.segments) for part in parts.values()]
    )
    colours = np.concatenate([part.colours for part in parts.values()])
    # A cross-section may lie on any plane of a volume with thick slices.
    if GuideKind.SECTIONS in parts:
        vectors.show_uniform_lines(
            viewer, GUIDES, reference, segments, colours, parts[GuideKind.SECTIONS].width
        )
    else:
        width = max(part.width for part in parts.values())
        vectors.show_lines(viewer, GUIDES, reference, segments, colours, width)
    if (layer := scans.find_plugin_layer(viewer, GUIDES)) is not None:
        layer.metadata[GUIDES] = parts
