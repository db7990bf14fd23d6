"""Estimation of the rotation range and the left-right flip for augmentation, from the training cases."""

from collections.abc import Sequence

import numpy as np
from scipy import fft, ndimage

from napari_deform.core.subsampling import subsample_evenly
from napari_deform.geometry.scan import Array
from napari_deform.networks.unet.stacks import LabelledStack

POLAR_ANGLE_COUNT = 48
POLAR_RADII = np.geomspace(0.4, 4, 14)  # in units of the structures' RMS radius
IMAGE_WEIGHT = 0.4  # per standard deviation, relative to a label mask
ROTATION_PENALTY = 0.12  # the correlation that a 180° rotation must gain, as an ellipse is symmetric under it
MAX_COMPARED_CASES = 24
MIN_ROTATION = np.radians(20)
MIN_FLIP_CORRELATION_RATIO = 0.8  # of the correlation between unflipped cases
LATERAL_MIN_OFFSET = 0.12  # of the scan's width. An organ further from the midline is left- or right-sided


def estimate_rotation_and_flip(stacks: Sequence[LabelledStack]) -> tuple[float, tuple[int, ...] | None]:
    """Return the maximum rotation in radians, and each class's class after a flip, for training on `stacks`.

    The second is None if flipping does not suit the data. A left and a right structure swap classes in a
    flip, so that left stays left.
    """
    stacks = subsample_evenly(stacks, MAX_COMPARED_CASES)
    if len(stacks) < 3:
        return float(MIN_ROTATION), None
    polar_images = np.array([_compute_polar_image(labelled) for labelled in stacks])
    correlations, angles = _register_rotations(polar_images, polar_images)
    max_rotation = min(float(np.percentile(np.abs(angles), 75)) + MIN_ROTATION, np.pi)
    if max_rotation > np.pi / 2:  # cases that are rotated this far may have any orientation
        max_rotation = np.pi
    class_count = polar_images.shape[1]
    mirror_classes = _match_mirror_classes(stacks) if max_rotation < np.pi else list(range(class_count))
    flipped = np.roll(polar_images[:, mirror_classes, :, ::-1], 1, -1)
    flip_correlations, _ = _register_rotations(polar_images, flipped, max_rotation)
    is_symmetric = np.median(flip_correlations) > MIN_FLIP_CORRELATION_RATIO * np.median(correlations) > 0
    if is_symmetric and not _is_lateralized(stacks):
        return max_rotation, tuple(mirror_classes)
    return max_rotation, None


def _compute_polar_image(labelled: LabelledStack) -> Array:
    """Return (classes, radii, angles) around the structures on their largest slice. Class 0 is the image."""
    foreground = labelled.foreground
    slice_index = int(foreground.sum((1, 2)).argmax())
    spacing = labelled.stack.spacing[1:]
    positions = np.argwhere(foreground[slice_index]) * spacing
    radius = max(np.sqrt(positions.var(0).sum()), spacing.max())
    angles = np.linspace(0, 2 * np.pi, POLAR_ANGLE_COUNT, endpoint=False)
    rays = radius * POLAR_RADII[:, None, None] * np.stack([np.cos(angles), np.sin(angles)], -1)
    coordinates = np.moveaxis((positions.mean(0) + rays) / spacing, -1, 0)
    slice_image = np.nan_to_num(labelled.stack.values[slice_index].mean(-1, np.float32))
    smoothed = ndimage.uniform_filter(slice_image, np.maximum(0.2 * radius / spacing, 1).astype(int))
    intensities = ndimage.map_coordinates(smoothed, coordinates, order=1, mode="nearest")
    labels = ndimage.map_coordinates(labelled.labels[slice_index], coordinates, order=0)
    masks = [labels == class_index for class_index in range(1, labelled.is_annotated.shape[1] + 1)]
    polar_image = np.array([IMAGE_WEIGHT * intensities / (intensities.std() + 1e-20), *masks])
    polar_image -= polar_image.mean(-1, keepdims=True)  # the angular mean is invariant to rotation
    return polar_image / (np.linalg.norm(polar_image) + 1e-20)


def _register_rotations(fixed: Array, moving: Array, max_angle: float = np.pi) -> tuple[Array, Array]:
    """Return the peak correlation and the best angle between the polar images of each pair of cases."""
    cross_spectra = np.einsum("acrf,bcrf->abf", fft.rfft(fixed), fft.rfft(moving).conj())
    angles = 2 * np.pi * fft.fftfreq(POLAR_ANGLE_COUNT)
    pair_correlations = fft.irfft(cross_spectra)[np.triu_indices(len(fixed), 1)]
    correlations = np.where(np.abs(angles) <= max_angle, pair_correlations, -1)
    scores = correlations - ROTATION_PENALTY * np.abs(angles) / np.pi
    return correlations.max(1), angles[scores.argmax(1)]


def _match_mirror_classes(stacks: Sequence[LabelledStack]) -> list[int]:
    """Return for each class the class with its mirrored position and its size, or else the class itself."""
    structure_count = stacks[0].is_annotated.shape[1]
    feature_sums = np.zeros((structure_count, 4))  # the centroid, and the log of the relative size
    case_counts = np.zeros((structure_count, 1))
    for labelled in stacks:
        voxels = np.argwhere(labelled.foreground)
        labels = labelled.labels[tuple(voxels.T)]
        positions = voxels * labelled.stack.spacing
        positions = (positions - positions.mean(0)) / (np.sqrt(positions.var(0).sum()) + 1e-20)
        for class_index in np.unique(labels):
            in_class = labels == class_index
            feature_sums[class_index - 1] += [*positions[in_class].mean(0), np.log(np.mean(in_class))]
            case_counts[class_index - 1] += 1
    features = feature_sums / np.maximum(case_counts, 1)
    nearest = np.linalg.norm(features[:, None] - features * [1, 1, -1, 1], axis=-1).argmin(1)
    indices = np.arange(structure_count)
    mutual_matches = np.where(nearest[nearest] == indices, nearest, indices)
    return [0, *(mutual_matches + 1).tolist()]


def _is_lateralized(stacks: Sequence[LabelledStack]) -> bool:
    """Return whether the foreground lies consistently left or right of the midline."""
    offsets = [
        np.nonzero(labelled.foreground)[2].mean() / labelled.labels.shape[2] - 0.5 for labelled in stacks
    ]
    return bool(abs(np.median(offsets)) > max(LATERAL_MIN_OFFSET, np.std(offsets)))
