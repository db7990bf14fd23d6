"""Removal of overlaps between neighbouring m-reps."""

from collections.abc import Sequence

import numpy as np

from napari_deform.geometry.scan import Array
from napari_deform.mrep.shape import MRep
from napari_deform.mrep.subfigures import fit_to_surface

MIN_NESTED_FRACTION = 0.6  # of a structure's boundary inside another, for the two to count as nested
CLEARANCE = 0.01  # radii


def resolve_overlaps(mreps: Sequence[MRep]) -> list[MRep]:
    """Return `mreps` with each of an overlapping pair retracted by about half of the overlap.

    Nested m-reps do not retract each other.
    """
    for _ in range(3):
        retractions = _compute_retractions(mreps)
        if not any(retraction.any() for retraction in retractions):
            break
        mreps = [
            fit_to_surface(mrep, mrep.boundary - distances[:, None] * mrep.normals)
            if distances.any()
            else mrep
            for mrep, distances in zip(mreps, retractions, strict=True)
        ]
    return list(mreps)


def _compute_retractions(mreps: Sequence[MRep]) -> list[Array]:
    """Return, for each m-rep, the distance in mm by which each boundary vertex should move inward."""
    retractions = [np.zeros(len(mrep.boundary)) for mrep in mreps]
    for first in range(len(mreps)):
        for second in range(first):
            pair_depths = (
                mreps[second].compute_depths(mreps[first].boundary),
                mreps[first].compute_depths(mreps[second].boundary),
            )
            if max(np.mean(depths > 0) for depths in pair_depths) < MIN_NESTED_FRACTION:
                for index, depths in zip((first, second), pair_depths, strict=True):
                    distances = (depths > 0) * (0.6 * depths + CLEARANCE * mreps[index].radius)
                    retractions[index] = np.maximum(retractions[index], distances)
    return retractions
