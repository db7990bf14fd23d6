"""The band around a fit that holds 90% of the true boundary."""

import numpy as np

from napari_deform.data.fits import Fit
from napari_deform.geometry.scan import Array, Scan

# By the scan's number of dimensions. A Gaussian would need 1.64, but errors have heavier tails.
BAND_FACTORS = {2: 2.25, 3: 1.8}
LABEL_NOISE = 0.4  # pixels


def compute_band_widths(fit: Fit, scan: Scan) -> Array:
    """Return the half width in mm of the band at each point of `fit` on `scan`. It is 0 if that was drawn.

    The networks' uncertainty is too low on a hard scan. Its mean is therefore replaced by its geometric mean
    with the error that the expected Dice implies.
    """
    uncertainty = fit.uncertainty
    if not uncertainty.any():
        return uncertainty
    if fit.expected_dice is not None and fit.shape.size_per_boundary:
        implied_error = 2 * (1 - fit.expected_dice) * fit.shape.size_per_boundary
        uncertainty = uncertainty * np.sqrt(implied_error / uncertainty.mean())
    label_noise = LABEL_NOISE * fit.shape.get_grid(scan).spacing.mean()
    return BAND_FACTORS[scan.dims] * np.hypot(uncertainty, label_noise)
