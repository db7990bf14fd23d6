"""What is drawn over the shapes: one in motion, their uncertainty, and the corrections on them."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from napari.layers import Layer

from napari_deform.data.corrections import Correction, Pin
from napari_deform.data.fits import Fit, Shape
from napari_deform.data.marks import Mark
from napari_deform.geometry import curves, lines
from napari_deform.geometry.scan import Scan, get_free_axes
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.plugin.layer_sync.views import CaseView
from napari_deform.plugin.overlays import vectors
from napari_deform.plugin.overlays.colouring import GREEN_TO_RED, UNCERTAINTY, get_scale_maximum
from napari_deform.plugin.overlays.guides import GuideKind, clear_guides, show_guides
from napari_deform.plugin.overlays.mreps import MRepLayers
from napari_deform.snake.shape import PlaneShape

WHITE = (1, 1, 1, 1)
PIN_ARM = 5  # line widths
DASH_COUNT = 24
MAX_WHISKERS = 64  # on one piece


def show_preview(mreps: MRepLayers, view: CaseView, preview: Shape | Sequence[Shape]) -> None:
    """Show one or more shapes that are still being fitted in `view`, through the layers `mreps`."""
    if not view.is_open:
        return
    scan = view.document.scan
    if isinstance(preview, MedialShape):
        mreps.animate(scan, view.image, preview.mrep)
        return
    ends = [
        vectors.to_line_segments(drawing.vertices, drawing.is_open)
        for shape in ([preview] if isinstance(preview, Shape) else preview)
        for drawing in shape.to_drawings(scan)
    ]
    if ends:
        line_width = vectors.get_line_width(view.image)
        show_guides(mreps.viewer, GuideKind.WHISKERS, view.image, np.vstack(ends), WHITE, line_width)


def show_whiskers(viewer: Any, fits: Sequence[Fit], image: Layer, scan: Scan) -> None:
    """Draw lines in `viewer` across `fits`, one uncertainty to each side. `image` is the layer of `scan`."""
    ends = []
    values = []
    for fit in fits:
        if isinstance(shape := fit.shape, PlaneShape):
            sample = slice(None, None, max(2, len(shape.points) // MAX_WHISKERS))
            points = shape.points[sample]
            offsets = (shape.normals * fit.uncertainty[:, None])[sample]
            ends.append(shape.to_index(scan, np.stack([points - offsets, points + offsets], 1)))
            values.append(fit.uncertainty[sample])
    if not ends:
        clear_guides(viewer, GuideKind.WHISKERS)
        return
    colours = GREEN_TO_RED.map(np.concatenate(values) / get_scale_maximum(UNCERTAINTY, scan))
    show_guides(
        viewer, GuideKind.WHISKERS, image, np.concatenate(ends), colours, vectors.get_line_width(image)
    )


def show_corrections(viewer: Any, corrections: Collection[Correction | Mark], image: Layer) -> None:
    """Draw `corrections` over `image` in `viewer`: pins as +, outside clicks as ×, outlines as dashes."""
    ends = []
    for correction in corrections:
        if isinstance(correction, Pin):
            arms = PIN_ARM * vectors.get_line_width(image) * np.eye(image.ndim)[-2:]
            ends.append(correction.position + np.stack([-arms, arms], 1))
        elif isinstance(correction, Mark):
            first, second = (
                PIN_ARM * vectors.get_line_width(image) * np.eye(image.ndim)[get_free_axes(correction.plane)]
            )
            arms = np.array([first + second, first - second])
            ends.append(correction.points[0] + np.stack([-arms, arms], 1))
        else:
            for drawing in correction.drawings:
                points = (lines if drawing.is_open else curves).resample(drawing.vertices, 2 * DASH_COUNT)
                ends.append(points.reshape(-1, 2, image.ndim))
    if ends:
        show_guides(
            viewer, GuideKind.CORRECTIONS, image, np.concatenate(ends), WHITE, vectors.get_line_width(image)
        )
    else:
        clear_guides(viewer, GuideKind.CORRECTIONS)
