"""Regions from brush strokes: each pixel goes to the stroke that is nearest without crossing an edge."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.graph import MCP_Geometric

from napari_deform.geometry.sampling import fill_nonfinite
from napari_deform.geometry.scan import Array, Scan

WORKING_SIZE = 300  # pixels across the strokes and their surroundings. More are subsampled by a whole factor
GEODESIC_WEIGHT = 0.5  # against the Euclidean distance, which decides where there is no clear edge
FLAT_COST = 0.1  # of a step where the image is flat, relative to one at the mean gradient
EDGE_EXPONENT = 1.5
THICKNESS_EXPONENT = 0.6  # distances from a structure's strokes are divided by this power of its thickness
MARGIN_ROUNDS = 2
MARGIN_WEIGHT = 0.5
# The margin, relative to that at strong edges, and to that at other structures, whose strokes are close too.
EDGE_MARGIN_FACTOR = 1.4
SHARED_MARGIN_FACTOR = 0.75
MIN_SHARED_FRACTION = 0.3  # of a boundary
BORDER_MARGIN = 0.75  # of the strokes' extent. With no background stroke, the background begins there
BACKGROUND = -1


def grow_strokes(image_2d: Scan, strokes: Array) -> Array:
    """Return a class for each pixel of `image_2d`, with 0 for the background.

    `strokes` has a positive class on the strokes of structures, `BACKGROUND` on those of the background, and
    0 on unlabelled pixels. Labelled pixels keep their class.
    """
    labels = np.zeros(strokes.shape, strokes.dtype)
    if not (strokes > 0).any():
        return labels
    box = _find_box(image_2d, strokes)
    seeds = strokes[box].copy()
    # Where the box ends inside the image, its border is background too.
    for axis, (axis_slice, size) in enumerate(zip(box, strokes.shape, strict=True)):
        for end, is_inner in ((0, axis_slice.start > 0), (-1, axis_slice.stop < size)):
            if is_inner or not (strokes == BACKGROUND).any():
                border = np.moveaxis(seeds, axis, 0)[end]
                border[border == 0] = BACKGROUND
    classes = np.unique(seeds[seeds != 0])
    costs = _compute_costs(image_2d.crop(box), seeds, classes, max(1, round(max(seeds.shape) / WORKING_SIZE)))
    labels[box] = np.where(seeds != 0, seeds, classes[costs.argmin(0)]).clip(0)
    return labels


def _find_box(image_2d: Scan, strokes: Array) -> tuple[slice, ...]:
    """Return the part of `image_2d` that structures may fill. It reaches the nearest background stroke."""
    points = image_2d.to_mm(np.argwhere(strokes > 0))
    margin = BORDER_MARGIN * np.ptp(points, axis=0).max()
    if (strokes == BACKGROUND).any():
        distances, _ = KDTree(points).query(image_2d.to_mm(np.argwhere(strokes == BACKGROUND)))
        margin = max(margin, distances.min())
    return image_2d.get_box_around(points, margin + 4 * image_2d.spacing.max())


def _compute_costs(image_2d: Scan, seeds: Array, classes: Array, stride: int) -> Array:
    """Return the relative distance (classes, rows, columns) of each pixel from the `seeds` of each class."""
    gradient = _compute_gradient(image_2d, stride)
    step_costs = gradient**EDGE_EXPONENT + FLAT_COST
    spacing = tuple(image_2d.spacing / image_2d.spacing.min())
    euclidean = []
    geodesic = []
    for class_index in classes:
        starts = np.unique(np.argwhere(seeds == class_index) // stride, axis=0)
        is_free = np.ones(gradient.shape, bool)
        is_free[tuple(starts.T)] = False
        euclidean.append(ndimage.distance_transform_edt(is_free, spacing))
        geodesic.append(MCP_Geometric(step_costs, sampling=spacing).find_costs(starts)[0])

    def combine_distances(weights: Array) -> Array:
        euclidean_distances = weights * euclidean
        costs = GEODESIC_WEIGHT * _normalize(weights * geodesic)
        costs += (1 - GEODESIC_WEIGHT) * _normalize(euclidean_distances)
        return _even_out_margins(costs, euclidean_distances, gradient) if classes[0] == BACKGROUND else costs

    weights = np.ones((len(classes), 1, 1))
    costs = combine_distances(weights)
    structure_indices = np.flatnonzero(classes != BACKGROUND)
    if len(structure_indices) > 1:
        # Strokes in a thin structure are nearer to its boundary than those in a thick neighbour.
        labels = costs.argmin(0)
        thicknesses = np.array([_measure_thickness(labels == index) for index in structure_indices])
        weights[structure_indices, 0, 0] = (thicknesses.max() / thicknesses) ** THICKNESS_EXPONENT
        costs = combine_distances(weights)
    scale = [1, 1 / stride, 1 / stride]
    shape = (len(classes), *seeds.shape)
    return ndimage.affine_transform(costs, scale, output_shape=shape, order=1, mode="nearest")


def _compute_gradient(image_2d: Scan, stride: int) -> Array:
    """Return the gradient magnitude of all channels at every `stride`-th pixel, relative to its mean."""
    gradients = []
    for channel in image_2d.channel_arrays or [image_2d.data]:
        values = ndimage.uniform_filter(fill_nonfinite(channel).astype(np.float32), stride)
        gradients.append(ndimage.gaussian_gradient_magnitude(values[::stride, ::stride], 1))
    gradient = np.linalg.norm(gradients, axis=0)
    return gradient / (gradient.mean() or 1)


def _measure_thickness(mask: Array) -> float:
    """Return the width of `mask` in pixels if it is a band, or its radius if it is a disc."""
    boundary = mask & ~ndimage.binary_erosion(mask)
    return 2 * int(mask.sum()) / max(int(boundary.sum()), 1) + 0.5


def _normalize(distances: Array) -> Array:
    """Return `distances` divided at each pixel by the sum of the two smallest."""
    return distances / (np.sort(distances, 0)[:2].sum(0) + 1e-9)


def _even_out_margins(costs: Array, distances: Array, gradient: Array) -> Array:
    """Return `costs` with that of the background, the first, changed to favour an even margin around strokes.

    Without an edge, the boundary would lie midway to the background strokes, however far away those are.
    `distances` are from each class's strokes.
    """
    nearest_classes = 1 + costs[1:].argmin(0)
    adjusted = costs.copy()
    for _ in range(MARGIN_ROUNDS):
        labels = adjusted.argmin(0)
        adjusted = costs.copy()
        for class_index in range(1, len(costs)):
            if margin := _estimate_margin(labels, class_index, distances[class_index], gradient):
                excess = np.clip(distances[class_index] / margin - 1, -1, 2)
                adjusted[0] -= MARGIN_WEIGHT * excess * (nearest_classes == class_index)
    return adjusted


def _estimate_margin(labels: Array, class_index: int, distances: Array, gradient: Array) -> float:
    """Return the usual one of `distances` on the boundary of a class in `labels`, or 0 if it has none."""
    mask = labels == class_index
    is_boundary = mask & ~ndimage.binary_erosion(mask, border_value=1)
    if not is_boundary.any():
        return 0
    weights = gradient[is_boundary] ** 2 + 1e-9
    edge_distance = np.percentile(distances[is_boundary], 50, weights=weights, method="inverted_cdf")
    margin = EDGE_MARGIN_FACTOR * (edge_distance + 0.5)
    is_shared = is_boundary & ~ndimage.binary_dilation(labels == 0)
    if is_shared.sum() > MIN_SHARED_FRACTION * is_boundary.sum():
        margin = min(margin, SHARED_MARGIN_FACTOR * (np.median(distances[is_shared]) + 0.5))
    return float(margin)
