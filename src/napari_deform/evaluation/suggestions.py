"""Active learning: selecting the case that represents the most scans unlike any labelled so far."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist
from skimage.transform import resize_local_mean

from napari_deform.geometry.sampling import compute_intensity_levels, fill_nonfinite
from napari_deform.geometry.scan import Array, Scan

DESCRIPTOR_SHAPE = (12, 12)


def compute_descriptor(scan: Scan) -> Array:
    """Return the middle slice of `scan`, standardised, downsampled to `DESCRIPTOR_SHAPE` and flattened."""
    image_2d = scan.data[tuple(size // 2 for size in scan.data.shape[:-2])]
    black, white, _ = compute_intensity_levels(scan)[:, 0]
    standardized = ((fill_nonfinite(image_2d) - black) / (white - black)).clip(0, 1)
    return resize_local_mean(standardized, DESCRIPTOR_SHAPE).ravel()


def select_next_case(
    unlabelled: Sequence[Array], labelled: Sequence[Array], expected_errors: Array | float = 1.0
) -> int:
    """Return the index of the `unlabelled` descriptor to label next.

    It is the one that most reduces the distances from each case to its nearest `labelled` descriptor,
    weighted by the cases' `expected_errors`. The most uncertain case alone would often be an outlier.
    """
    pairwise_distances = cdist(unlabelled, unlabelled)
    if len(labelled):
        nearest_distances = cdist(unlabelled, labelled).min(1)
    else:
        nearest_distances = np.full(len(pairwise_distances), pairwise_distances.max())
    reductions = np.maximum(nearest_distances - pairwise_distances, 0)
    return int((reductions * expected_errors).sum(1).argmax())
