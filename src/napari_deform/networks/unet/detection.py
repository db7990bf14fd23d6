"""Locating structures in a whole stack in one coarse pass, and predicting a region with TTA."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage

from napari_deform.core.progress import Progress, map_in_threads
from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.scan import Array, transform_points
from napari_deform.networks.unet.components import label_components
from napari_deform.networks.unet.network import (
    ProbabilityMap,
    SegmentationNetwork,
    TestTimeAugmentations,
)
from napari_deform.networks.unet.postprocessing import (
    filter_components,
    find_omitted_objects,
    get_min_object_radius,
)
from napari_deform.networks.unet.stacks import Stack

NO_AUGMENTATION: TestTimeAugmentations = ((1, False),)
# In a volume, all but the first `BASE_AUGMENTATION_COUNT` are only for the slices that remain uncertain.
MULTISCALE_AUGMENTATIONS: TestTimeAugmentations = tuple(
    (scale, False) for scale in (0.85, 1.18, 0.72, 1, 1.4)
)
FLIP_AUGMENTATIONS: TestTimeAugmentations = ((0.95, False), (1.05, True), (0.86, True), (1.16, False))
BASE_AUGMENTATION_COUNT = 2
COARSE_VOLUME_SCALE = 1.3  # multiplies the pixel size of the coarse pass, which only needs a bounding box
CONTEXT_MARGIN = 24  # network pixels around a region of interest (ROI)
MAX_OUTSIDE_MARGIN = 2  # the part of that margin that may lie beyond a volume, where there is no context
# Network pixels per scan pixel. Without a limit, memory use would grow with the scan's size in mm.
MAX_UPSAMPLING = 6.5
TILE_SIZE = 512  # network pixels
TILE_SLICE_COUNT = 8
# Above this many network pixels, coarse detection skips air and slices, and runs on all cores.
LARGE_VOLUME_PIXELS = 10_000_000
LARGE_VOLUME_STRIDE_FACTOR = 3  # the shortest structure still appears on at least three slices
AIR_THRESHOLD = 0.02  # of the range from black to white
AIR_SAMPLING_STRIDE = 4  # scan pixels
FALLBACK_ZOOMS = (1.7, 0.6, 2.9, 0.35, 5)  # for a 2D image with no plausible detection at the trained scale
MIN_DETECTION_PROBABILITY = 0.88  # the mean over a plausible detection
MAX_CONFIRMED_OBJECTS = 8  # of those that the coarse pass omits; one is enough for a flag
RADIUS_TOLERANCE = 1.6  # the factor by which a plausible component may lie outside the trained radii


@dataclass(frozen=True)
class CoarseDetection:
    corners: Array  # (2, 3) stack indices of the bounding box of all detected components
    zoom: float
    mean_probability: float
    # For a 2D image: whether it is confident, and its components have about the trained radii.
    is_plausible: bool


def detect_coarse(
    network: SegmentationNetwork, stack: Stack, zoom: float, progress: Progress
) -> CoarseDetection | None:
    """Locate all structures in one pass without TTA. Return None if there are none, or `zoom` is unusable."""
    plan = network.plan
    slice_count, *slice_shape = stack.values.shape[:3]
    scale = COARSE_VOLUME_SCALE if slice_count > 1 and not plan.flow_classes else 1
    grid_step = plan.pixel_size * zoom * scale / stack.spacing[1:]  # in scan pixels
    grid_shape = np.ceil(slice_shape / grid_step).astype(int)
    slice_stride = max(1, round(plan.neighbour_spacing / stack.spacing[0])) if plan.neighbour_count else 1
    is_large = slice_count / slice_stride * grid_shape.prod() > LARGE_VOLUME_PIXELS
    if is_large and plan.neighbour_count:
        slice_stride *= LARGE_VOLUME_STRIDE_FACTOR
    slice_indices = np.arange(slice_count)[min(slice_stride // 2, slice_count - 1) :: slice_stride]
    if (
        grid_shape.max() * scale < CONTEXT_MARGIN
        or grid_step.max() < 1 / MAX_UPSAMPLING
        or (zoom < 1 and grid_shape.max() > 2 * TILE_SIZE)
    ):
        return None
    class_labels, max_probabilities, basins = _predict_tiled(
        network, stack, slice_indices, grid_shape, grid_step, zoom * scale, is_large, progress
    )

    grid_to_relative = np.array([grid_step / slice_shape, [0, 0]])
    instance_labels = filter_components(
        network.postprocessing,
        class_labels,
        max_probabilities,
        None,
        plan.pixel_size * scale,
        grid_to_relative,
        basins,
    )
    foreground = np.any(instance_labels, 0)
    if not foreground.any():
        return None

    def to_stack_corners(box: tuple[slice, ...]) -> Array:
        grid_corners = np.array([[axis_slice.start - 2, axis_slice.stop + 1] for axis_slice in box]).T
        return grid_corners * [slice_stride, *grid_step] + [slice_indices[0], 0, 0]

    corners = to_stack_corners(compute_bounding_box(foreground))
    # A result that omits a confident object is flagged, so the region includes those too.
    for class_index, box in _list_omitted_objects(
        network, class_labels, max_probabilities, foreground, scale
    ):
        object_corners = to_stack_corners(box)
        if _is_confirmed(network, stack, class_index, object_corners, zoom):
            corners = np.array(
                [np.minimum(corners, object_corners)[0], np.maximum(corners, object_corners)[1]]
            )
    if plan.flow_classes:  # TTA finds faint instances anywhere
        corners[:, 1:] = [[0, 0], slice_shape]
    mean_probability = float(max_probabilities[foreground].mean(dtype=float))
    is_confident = mean_probability > MIN_DETECTION_PROBABILITY
    is_plausible = has_trained_radii(network, instance_labels) and is_confident
    return CoarseDetection(corners, zoom, mean_probability, is_plausible)


def _list_omitted_objects(
    network: SegmentationNetwork,
    class_labels: Array,
    max_probabilities: Array,
    foreground: Array,
    scale: float,
) -> list[tuple[int, tuple[slice, ...]]]:
    """Return the class and the bounding box of each confident object that is not in `foreground`.

    The arrays' pixels are `scale` times those of `network`.
    """
    objects = []
    for class_index in np.unique(class_labels[(class_labels > 0) & ~foreground]).tolist():
        probabilities = np.where(class_labels == class_index, max_probabilities, 0)
        omitted = find_omitted_objects(
            probabilities, foreground, _get_min_radius_in_pixels(network, class_index) / scale
        )
        objects += [(class_index, box) for box in ndimage.find_objects(label_components(omitted, None)[0])]
    return objects[:MAX_CONFIRMED_OBJECTS]


def _is_confirmed(
    network: SegmentationNetwork, stack: Stack, class_index: int, corners: Array, zoom: float
) -> bool:
    """Return whether TTA also finds a confident object between `corners`. One pass is overconfident."""
    probability_map = predict_with_tta(network, stack, corners, zoom)
    probabilities = probability_map.probabilities[:, class_index]
    grid_corners = (
        transform_points(np.linalg.inv(probability_map.index_affine), corners[:, 1:]).clip(0).astype(int)
    )
    probabilities = probabilities[:, *map(slice, grid_corners[0], grid_corners[1] + 1, strict=True)]
    min_radius = _get_min_radius_in_pixels(network, class_index)
    return bool(find_omitted_objects(probabilities, np.zeros(probabilities.shape, bool), min_radius).any())


def _get_min_radius_in_pixels(network: SegmentationNetwork, class_index: int) -> float:
    return get_min_object_radius(network.postprocessing.structures[class_index - 1]) / network.plan.pixel_size


def _predict_tiled(
    network: SegmentationNetwork,
    stack: Stack,
    slice_indices: Array,
    grid_shape: Array,
    grid_step: Array,
    zoom: float,
    is_large: bool,
    progress: Progress,
) -> tuple[Array, Array, dict[int, Array]]:
    """Return the most probable class, its probability, and any classes' basins, each (slices, *`grid_shape`).

    The other probabilities are discarded after each tile, which limits memory use. If `is_large`, tiles are
    cropped to exclude air, and run in parallel.
    """
    class_labels = np.zeros((len(slice_indices), *grid_shape), np.uint8)
    max_probabilities = np.zeros((len(slice_indices), *grid_shape), np.float16)
    basins = np.zeros(class_labels.shape, np.int32)  # all classes of instances share them
    overlap = CONTEXT_MARGIN if grid_shape.max() > TILE_SIZE else 4

    def predict_tile(origin: tuple[int, ...]) -> None:
        tile_slices = slice(origin[0], origin[0] + TILE_SLICE_COUNT)
        start = np.array(origin[1:])
        stop = np.minimum(start + TILE_SIZE, grid_shape)
        if is_large:
            start, stop = _crop_tile_to_foreground(stack, slice_indices[tile_slices], start, stop, grid_step)
        if (stop <= start).any():
            return
        corners = np.array([start - overlap, stop + overlap]) * grid_step
        tile_map = network.predict_roi(stack, slice_indices[tile_slices], corners, zoom, NO_AUGMENTATION)
        offset = np.round(start - tile_map.index_affine[:2, 2] / grid_step).astype(int)
        source_box = (slice(None), *map(slice, offset, offset + stop - start, strict=True))
        target_box = (tile_slices, *map(slice, start, stop, strict=True))
        class_labels[target_box] = tile_map.class_labels[source_box]
        max_probabilities[target_box] = tile_map.class_probabilities.max(1)[source_box]
        if network.instance_classes:
            basins[target_box] = tile_map.basins[network.instance_classes[0]][source_box]

    slice_origins = range(0, len(slice_indices), TILE_SLICE_COUNT)
    origins = list(product(slice_origins, *(range(0, size, TILE_SIZE) for size in grid_shape)))
    if is_large:
        map_in_threads(predict_tile, origins, progress=progress)
    else:
        for index, origin in enumerate(origins):
            progress.report(index / len(origins))
            predict_tile(origin)
    return class_labels, max_probabilities, dict.fromkeys(network.instance_classes, basins)


def _crop_tile_to_foreground(
    stack: Stack, slice_indices: Array, start: Array, stop: Array, grid_step: Array
) -> tuple[Array, Array]:
    """Return a tile's `start` and `stop`, in grid pixels, shrunk to where its slices are not black."""
    top, left = (start * grid_step).astype(int)
    bottom, right = np.ceil(stop * grid_step).astype(int)
    black, white, _ = stack.levels[:, 0]
    values = stack.values[:, top:bottom:AIR_SAMPLING_STRIDE, left:right:AIR_SAMPLING_STRIDE, 0][slice_indices]
    tissue_indices = np.argwhere((values > black + AIR_THRESHOLD * (white - black)).any(0))
    if not len(tissue_indices):
        return start, start
    tissue_start = start + ((tissue_indices.min(0) - 2) * AIR_SAMPLING_STRIDE / grid_step).astype(int)
    tissue_stop = start + ((tissue_indices.max(0) + 3) * AIR_SAMPLING_STRIDE / grid_step).astype(int)
    return np.maximum(tissue_start, start), np.minimum(tissue_stop, stop)


def detect_at_fallback_zooms(
    network: SegmentationNetwork, stack: Stack, progress: Progress
) -> CoarseDetection | None:
    """Return the most confident plausible detection over `FALLBACK_ZOOMS`, if any."""
    detections = [detect_coarse(network, stack, zoom, progress=progress) for zoom in FALLBACK_ZOOMS]
    plausible = [detection for detection in detections if detection and detection.is_plausible]
    return max(plausible, key=lambda detection: detection.mean_probability, default=None)


def has_trained_radii(network: SegmentationNetwork, instance_labels: Sequence[Array]) -> bool:
    """Return whether each detected structure's radius is within `RADIUS_TOLERANCE` of the trained range."""
    for labels, statistics in zip(instance_labels, network.postprocessing.structures, strict=True):
        if labels.any():
            min_radius, _, max_radius = statistics.radii
            radius = network.plan.pixel_size * _compute_weighted_radius(labels)
            if not min_radius / RADIUS_TOLERANCE < radius < max_radius * RADIUS_TOLERANCE:
                return False
    return True


def _compute_weighted_radius(instance_labels: Array) -> float:
    """Return the radius, in pixels, of a disc with the area-weighted mean area of the instances."""
    areas = np.bincount(instance_labels[instance_labels > 0])[1:]
    return float(np.sqrt(areas @ areas / areas.sum() / np.pi))


def predict_with_tta(
    network: SegmentationNetwork,
    stack: Stack,
    corners: Array,
    zoom: float,
    augmentations: TestTimeAugmentations = (),
) -> ProbabilityMap:
    """Predict between `corners` (2, 3) plus a context margin. `augmentations` defaults to suit the plan."""
    first_slice, last_slice = corners[:, 0].round().clip(0, len(stack.values) - 1).astype(int)
    slice_indices = np.arange(first_slice, last_slice + 1)
    outward_steps = np.outer([-1, 1], network.plan.pixel_size * zoom / stack.spacing[1:])
    roi_corners = corners[:, 1:] + CONTEXT_MARGIN * outward_steps
    is_volume = len(stack.values) > 1
    if is_volume and not network.plan.flow_classes:  # flows need the reflected image beyond the scan
        scan_corners = np.outer([0, 1], stack.values.shape[1:3])
        roi_corners = roi_corners.clip(*(scan_corners + MAX_OUTSIDE_MARGIN * outward_steps))
    if not augmentations:
        augmentations = FLIP_AUGMENTATIONS if network.plan.mirror_classes else MULTISCALE_AUGMENTATIONS
    count = BASE_AUGMENTATION_COUNT if is_volume else len(augmentations)
    return network.predict_roi(
        stack, slice_indices, roi_corners, zoom, augmentations[:count], augmentations[count:]
    )
