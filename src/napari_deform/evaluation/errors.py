"""The error of a fit at each of its points."""

import numpy as np
from scipy.spatial import KDTree

from napari_deform.data.fits import Fit
from napari_deform.geometry.overlap import extract_surface_elements
from napari_deform.geometry.scan import Array, Scan


def compute_point_errors(fit: Fit, reference: Scan) -> Array:
    """Return the distance in mm from each point of `fit` to its structure in the label image `reference`.

    If that label value is absent, any label counts. With no label at all, each is the fit's radius.
    """
    grid = fit.shape.get_grid(reference)
    has_value = (reference.data == fit.structure.value).any()
    mask = grid.data == fit.structure.value if has_value else grid.data > 0
    if not mask.any():
        return np.full(len(fit.shape.points), fit.shape.radius)
    surface_points = extract_surface_elements(grid.with_data(mask))[0]
    distances, _ = KDTree(surface_points).query(fit.shape.points)
    return distances
