"""The quantities that a shape's colours can show, with their colormaps and scales."""

import numpy as np
from napari.utils.colormaps import Colormap, ensure_colormap

from napari_deform.geometry.scan import Scan
from napari_deform.mrep.shape import MRep

STRUCTURE = "Structure"
UNCERTAINTY = "Uncertainty"
ERROR = "Error"
LEGALITY = "Legality"
THICKNESS = "Thickness"

BLUE_TO_RED = Colormap(["#2166ac", "#67a9cf", "#f7f7f7", "#ef8a62", "#d7191c"], name="blue to red")
GREEN_TO_RED = Colormap(["#1a9850", "#fee08b", "#d73027"], name="sure to doubtful")
COLOUR_MAPS = {
    UNCERTAINTY: GREEN_TO_RED,
    ERROR: GREEN_TO_RED,
    LEGALITY: BLUE_TO_RED,
    THICKNESS: ensure_colormap("viridis"),
}
TITLES = {
    UNCERTAINTY: "90% of the true boundary lies within this distance",
    ERROR: "Distance to the labels",
    LEGALITY: "How near an m-rep is to folding (λ). It does not say whether the m-rep is right.",
    THICKNESS: "Thickness of an m-rep",
}
REJECTED_COLOUR = (0.55, 0.55, 0.55)
SCALE_MAXIMUM_PIXELS = 10  # the uncertainty or error that is fully red


def get_scale_maximum(colouring: str, scan: Scan, mrep: MRep | None = None) -> float:
    """Return the top of the colour bar of `colouring`. It depends on `scan`, or for thickness on `mrep`."""
    if colouring == THICKNESS and mrep:
        return float(mrep.thickness.max())
    if colouring == LEGALITY:
        return 1
    return float(f"{SCALE_MAXIMUM_PIXELS * np.min(scan.spacing):.1g}")
