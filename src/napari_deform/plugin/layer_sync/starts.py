"""Prompts in the user's own Points, Labels and m-rep layers."""

from typing import Any

import numpy as np
from napari.layers import Labels, Points

from napari_deform.data.drawings import Click
from napari_deform.data.labels import split_labels
from napari_deform.data.starts import Start
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.layer_sync.views import CaseView
from napari_deform.plugin.overlays.mreps import MREP_KEY


def read_start(viewer: Any, view: CaseView, fits_solids: bool) -> Start:
    """Return the prompt for `view` in the selected layer of `viewer`.

    That is its newest point, its m-rep, or if `fits_solids` its labels.
    """
    image = view.image
    layer = viewer.layers.selection.active
    if layer is None or not layer.visible or scans.ROLE in layer.metadata:
        return Start()
    if isinstance(layer, Points) and len(layer.data):
        return Start(clicks=[Click(scans.convert_points(layer, image, layer.data[-1:], viewer.dims)[0])])
    if fits_solids and isinstance(layer, Labels) and layer.ndim == 3:
        scan = scans.to_scan(image if scans.has_same_grid(layer, image) else layer)
        return Start(masks=split_labels(scan, scan.with_data(np.asarray(scans.get_pixels(layer)))))
    if MREP_KEY in layer.metadata:
        return Start(mreps={layer.metadata[MREP_KEY].structure.name: layer.metadata[MREP_KEY].mrep})
    return Start()
