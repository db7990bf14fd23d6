"""Rotation of objects into a common pose, where their scans do not provide one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from nibabel.affines import from_matvec

from napari_deform.geometry.scan import Array, Scan
from napari_deform.mrep.initialization import compute_principal_axes
from napari_deform.mrep.population import AlignmentTarget, detect_mirror_images

# The identity, and a half turn about each principal axis.
AXIS_SIGNS = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
# Thresholds on an object's distance from the typical object after rotation, over that before it.
ROTATE_ALL_MAX_RATIO = 0.7  # with a lower median, the poses are arbitrary
ROTATE_ONE_MAX_RATIO = 0.4  # for one object of a population that has a common pose


def estimate_common_pose(fields: Sequence[Scan]) -> tuple[list[bool], list[Array]]:
    """Return whether each object in `fields` is a mirror image of the others, and its rotation (4, 4).

    Patients have similar poses in a scanner, and a round organ's principal axes are arbitrary. So an object
    is rotated only if that makes it much more similar to the others, as with excised specimens.
    """
    targets = [AlignmentTarget.from_field(field) for field in fields]
    references = targets[:: max(1, len(targets) // 7)]
    medoid = min(references, key=lambda target: sum(map(target.compute_shape_distance, references)))
    rotations, ratios = zip(*(_find_best_rotation(target, medoid) for target in targets), strict=True)
    if np.median(ratios) < ROTATE_ALL_MAX_RATIO:
        return [False] * len(fields), list(rotations)
    mirror_flags = [
        is_mirrored and ratio >= ROTATE_ONE_MAX_RATIO
        for is_mirrored, ratio in zip(detect_mirror_images(fields), ratios, strict=True)
    ]
    selected_rotations = [
        rotation if ratio < ROTATE_ONE_MAX_RATIO else np.eye(4)
        for rotation, ratio in zip(rotations, ratios, strict=True)
    ]
    return mirror_flags, selected_rotations


def _find_best_rotation(target: AlignmentTarget, reference: AlignmentTarget) -> tuple[Array, float]:
    """Return the rotation (4, 4) that best aligns the principal axes of `target` with those of `reference`.

    Also return the shape distance after it, over that of the unrotated or mirrored `target`.
    """
    target_axes, _ = compute_principal_axes(target.covariance)
    reference_axes, _ = compute_principal_axes(reference.covariance)
    rotations = [reference_axes * signs @ target_axes.T for signs in AXIS_SIGNS]
    distances = [_rotate_target(target, rotation).compute_shape_distance(reference) for rotation in rotations]
    unrotated_distance = min(
        target.compute_shape_distance(reference), target.mirror().compute_shape_distance(reference)
    )
    ratio = (min(distances) + 1e-6) / (unrotated_distance + 1e-6)
    return from_matvec(rotations[np.argmin(distances)]), ratio


def _rotate_target(target: AlignmentTarget, rotation: Array) -> AlignmentTarget:
    """Return `target` rotated for `compute_shape_distance`, which needs no normals."""
    surface = replace(target.surface, points=target.surface.points @ rotation.T)
    return AlignmentTarget(surface, rotation @ target.centre, rotation @ target.covariance @ rotation.T)
