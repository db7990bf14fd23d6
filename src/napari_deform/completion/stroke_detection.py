"""Telling brush strokes from the labels of thin structures, such as vessels."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from napari_deform.core.errors import DeformError
from napari_deform.core.subsampling import subsample_evenly
from napari_deform.data.annotations import IGNORE, Annotation
from napari_deform.geometry.masks import compute_bounding_box, compute_signed_distances
from napari_deform.geometry.sampling import fill_nonfinite
from napari_deform.geometry.scan import Array, Plane, get_plane_index

# A stroke is elongated, by perimeter² / (4π area), and has a low edge contrast: the image's gradient across
# its boundary, relative to that beside it. Compact organs may have faint edges, so their limit is lower.
ELONGATION_RANGE = (2.5, 4)
MAX_CONTRAST_RANGE = (0.9, 1.05)
FLANK_DISTANCES = (2.5, 6)  # pixels outside the boundary
SAMPLE_COUNT = 8  # annotations of each structure, and planes of each annotation
MAX_SAMPLE_SIZE = 512  # pixels on a side


class StrokeLabelsError(DeformError):
    """Labels look like brush strokes, and nothing says whether they are."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(list(names))
        self.names = names

    def __str__(self) -> str:
        return (
            f"the labels of {', '.join(self.names)} look like brush strokes: thin, and on no edge. If they "
            "are, add strokes on the background and give their value with --background VALUE; if they are "
            "whole shapes, give --background 0 (`background` in a script)"
        )


def check_not_strokes(annotations: Sequence[Annotation]) -> None:
    """Raise `StrokeLabelsError` if the masks of most structures in `annotations` look like brush strokes."""
    masks_by_name = defaultdict(list)
    for annotation in annotations:
        if annotation.mask is not None and annotation.name.lower() != IGNORE:
            masks_by_name[annotation.name].append(annotation)
    names = []
    for name, masks in masks_by_name.items():
        elongation, contrast = measure_labels(masks)
        if elongation > ELONGATION_RANGE[0] and contrast < np.interp(
            elongation, ELONGATION_RANGE, MAX_CONTRAST_RANGE
        ):
            names.append(name)
    if names and len(names) >= len(masks_by_name) / 2:
        raise StrokeLabelsError(names)


def measure_labels(annotations: Sequence[Annotation]) -> tuple[float, float]:
    """Return the median elongation and edge contrast of a sample of one structure's `annotations`."""
    measures = [
        _measure_plane(annotation, plane)
        for annotation in subsample_evenly(annotations, SAMPLE_COUNT)
        for plane in subsample_evenly(annotation.planes, SAMPLE_COUNT)
    ]
    elongation, contrast = np.median(measures, 0)
    return elongation, contrast


def _measure_plane(annotation: Annotation, plane: Plane) -> tuple[float, float]:
    image, mask = _extract_sample(annotation, plane)
    distances = compute_signed_distances(mask, np.ones(2))
    is_boundary = np.abs(distances) < 1
    is_flank = (-distances > FLANK_DISTANCES[0]) & (-distances < FLANK_DISTANCES[1])
    if not is_flank.any():
        return 0, np.inf
    perimeter = is_boundary.sum() / 2
    component_count = ndimage.label(mask, np.ones((3, 3)))[1]
    elongation = perimeter**2 / (4 * np.pi * mask.sum() * component_count)
    normals = np.array(np.gradient(ndimage.gaussian_filter(distances, 0.7)))
    normals /= np.hypot(*normals) + 1e-6
    slopes = 0.0
    for channel in image:
        gradient = np.array([ndimage.gaussian_filter(channel, 1, order) for order in ((1, 0), (0, 1))])
        slopes = np.hypot(slopes, (gradient * normals).sum(0))
    flank_slope = np.mean(slopes, where=is_flank)
    return elongation, np.mean(slopes, where=is_boundary) / (flank_slope + 1e-12)


def _extract_sample(annotation: Annotation, plane: Plane) -> tuple[Array, Array]:
    """Return the channels and the mask of `annotation` on `plane`, in a crop around some of the mask."""
    assert annotation.mask is not None
    image_2d = annotation.scan.extract_plane(plane)
    relative_plane = tuple(
        None if index is None else index - axis_slice.start
        for index, axis_slice in zip(plane, annotation.box, strict=True)
    )
    mask = np.zeros(image_2d.data.shape, bool)
    mask[tuple(annotation.box[axis] for axis in annotation.plane_axes)] = annotation.mask[
        get_plane_index(relative_plane)
    ]
    pixels = np.argwhere(mask)
    margin = int(FLANK_DISTANCES[1]) + 4
    box = tuple(
        slice(
            max(axis_slice.start - margin, centre - MAX_SAMPLE_SIZE // 2, 0),
            min(axis_slice.stop + margin, centre + MAX_SAMPLE_SIZE // 2),
        )
        for axis_slice, centre in zip(compute_bounding_box(mask), pixels[len(pixels) // 2], strict=True)
    )
    channels = [fill_nonfinite(channel[box]) for channel in image_2d.channel_arrays or [image_2d.data]]
    return np.array(channels, np.float32), mask[box]
