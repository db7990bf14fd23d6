"""U-Net inference on one scan: coarse detection, then prediction with test-time augmentation (TTA)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.drawings import Click, Drawing
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice
from napari_deform.geometry.sampling import sample_points
from napari_deform.geometry.scan import Array, Plane, Scan, get_free_axes, transform_points
from napari_deform.networks.unet.detection import (
    CONTEXT_MARGIN,
    MAX_UPSAMPLING,
    NO_AUGMENTATION,
    detect_at_fallback_zooms,
    detect_coarse,
    has_trained_radii,
    predict_with_tta,
)
from napari_deform.networks.unet.network import (
    NetworkClass,
    ProbabilityMap,
    SegmentationNetwork,
)
from napari_deform.networks.unet.postprocessing import (
    filter_components,
)
from napari_deform.networks.unet.stacks import Stack
from napari_deform.networks.unet.uncertainty import SoftDiceTerms


@dataclass(frozen=True, eq=False)
class InstancePrediction:
    """A probability map, and for each structure a label image on its grid with instance ids from 1."""

    probability_map: ProbabilityMap
    instance_labels: list[Array]


@dataclass(frozen=True, eq=False)
class PredictionRecord:
    """A probability map from which a structure's result was derived."""

    probability_map: ProbabilityMap
    frame: int | None
    is_search: bool  # if false, the map covers only the neighbourhood of a prompt


class Predictor:
    """Runs U-Nets on one scan. Stacks and instance predictions are cached, so all structures share them."""

    def __init__(self, scan: Scan, searches_zoom: bool = True) -> None:
        self.scan = scan
        self._searches_zoom = searches_zoom and scan.dims == 2
        self._stack_cache: dict[tuple[SegmentationNetwork, int | None, int], Stack] = {}
        self._prediction_cache: dict[
            tuple[SegmentationNetwork, int | None, float | None], InstancePrediction | None
        ] = {}
        # The segmenters append to these lists.
        self.records: dict[NetworkClass, list[PredictionRecord]] = defaultdict(list)

    def predict_instances(
        self,
        network: SegmentationNetwork,
        frame: int | None,
        zoom: float | None = None,
        progress: Progress = NO_PROGRESS,
    ) -> InstancePrediction | None:
        """Return all instances that `network` detects in `frame`, predicted with TTA, or None.

        `zoom` is the objects' size relative to training. None means 1, but a 2D image with no plausible
        detection is then also searched at `FALLBACK_ZOOMS`.
        """
        key = (network, frame, zoom)
        if key not in self._prediction_cache:
            stack = self._get_stack(network, frame, network.plan.axis)
            detection = detect_coarse(network, stack, zoom or 1, progress=progress.subrange(0, 0.6))
            if zoom is None and self._searches_zoom and not (detection and detection.is_plausible):
                rescaled = detect_at_fallback_zooms(network, stack, progress=progress.subrange(0.6, 0.6))
                detection = rescaled or detection
            self._prediction_cache[key] = (
                predict_roi_instances(network, stack, detection.corners, detection.zoom)
                if detection
                else None
            )
        return self._prediction_cache[key]

    def select_frames(self, plane: Plane | None) -> Sequence[int | None]:
        """Return the frames to search: that of `plane` if given, or else all. Without a time axis, [None]."""
        if not self.scan.has_time_axis:
            return [None]
        return [plane[0]] if plane else range(len(self.scan.data))

    def estimate_relative_uncertainty(
        self, target_classes: Sequence[NetworkClass], progress: Progress = NO_PROGRESS
    ) -> float:
        """Return the scan's soft Dice error over the calibrated one, as a median over `target_classes`."""
        ratios = []
        for target_class in target_classes:
            network = target_class.network
            statistics = target_class.statistics
            prediction = self.predict_instances(network, None, 1, progress=progress)
            # A mask that is far too large has little boundary for its area, and so looks certain.
            if (
                prediction
                and self.scan.dims == 2
                and not has_trained_radii(network, prediction.instance_labels)
            ):
                ratios.append(np.inf)
            elif prediction and (mask := prediction.instance_labels[target_class.class_index - 1] > 0).any():
                probability_map = prediction.probability_map
                nested_classes = network.postprocessing.get_nested_classes(target_class.class_index)
                probabilities = probability_map.probabilities[:, nested_classes].sum(1)
                terms = SoftDiceTerms.from_probabilities(probabilities * probability_map.in_scan_mask, mask)
                ratios.append(terms.soft_dice_error / statistics.median_soft_dice_error)
            elif not statistics.may_be_absent:
                ratios.append(np.inf)
        return float(np.median(ratios or np.inf))

    def predict_near_points(
        self, target_class: NetworkClass, plane: Plane, points: Array, radius: float | None
    ) -> ProbabilityMap:
        """Return a prediction without TTA around `points` (points, 2), which are in mm on `plane`.

        A 2D image is zoomed so that `radius`, if given, is within the trained radii of `target_class`.
        """
        has_time_axis = self.scan.has_time_axis
        network = target_class.network
        fixed_axes = ((axis, index) for axis, index in enumerate(plane[has_time_axis:]) if index is not None)
        slice_axis, slice_index = next(fixed_axes, (0, 0))
        stack = self._get_stack(network, plane[0] if has_time_axis else None, slice_axis)
        min_radius, _, max_radius = target_class.component_statistics.radii
        zoom = radius / np.clip(radius, min_radius, max_radius) if radius and self.scan.dims == 2 else 1
        indices = self.scan.extract_plane(plane).to_index(points)
        margin = CONTEXT_MARGIN * network.plan.pixel_size * zoom / stack.spacing[1:]
        corners = np.array([indices.min(0) - margin, indices.max(0) + margin])
        return network.predict_roi(stack, np.array([slice_index]), corners, zoom, NO_AUGMENTATION)

    def score_start(self, target_class: NetworkClass, start: Drawing | Click) -> float:
        """Return the probability of `target_class` at a click `start`, or its Dice with an outline."""
        if isinstance(start, Click):
            return self._score_click(target_class, start)
        return self._score_outline(target_class, start)

    def predict_near_point_3d(
        self, network: SegmentationNetwork, point: Array, radius: float
    ) -> ProbabilityMap:
        """Return the prediction of `network`, with TTA, within `radius` of `point`. Both are in mm."""
        axis = network.plan.axis
        stack = self._get_stack(network, None, axis)
        scan_index = self.scan.to_index(point)
        centre = np.array([scan_index[axis], *np.delete(scan_index, axis)])
        corners = centre + np.outer([-radius, radius], 1 / stack.spacing)
        return predict_with_tta(network, stack, corners, 1)

    def _score_click(self, target_class: NetworkClass, click: Click) -> float:
        plane = click.get_plane(self.scan, target_class.network.plan.axis)
        image_2d = self.scan.extract_plane(plane)
        points = image_2d.to_mm(click.position[get_free_axes(plane)])[None]
        median_radius = target_class.component_statistics.radii[1]
        corners = points + np.outer([-2, 2], [median_radius] * 2)
        probability_map = self.predict_near_points(target_class, plane, corners, None)
        probabilities = probability_map.probabilities[0, target_class.class_index]
        return float(sample_points(probability_map.make_2d_scan(probabilities, image_2d), points)[0])

    def _score_outline(self, target_class: NetworkClass, drawing: Drawing) -> float:
        plane = drawing.plane(self.scan)
        contour = drawing.to_contour(self.scan)
        probability_map = self.predict_near_points(target_class, plane, contour, None)
        mask = ndimage.binary_fill_holes(probability_map.compute_logits(target_class.class_index)[0] > 0)
        grid = probability_map.make_2d_scan(mask, self.scan.extract_plane(plane))
        return compute_dice(mask, curves.fill(contour, grid))

    def _get_stack(self, network: SegmentationNetwork, frame: int | None, axis: int) -> Stack:
        key = (network, frame, axis)
        if key not in self._stack_cache:
            channel_count = network.plan.channel_count
            if channel_count not in (1, self.scan.channel_count):
                raise DeformError(
                    f"the model was trained on {channel_count} channels, "
                    f"and this scan has {self.scan.channel_count}"
                )
            scan = self.scan if frame is None else self.scan.get_frame(frame)
            if scan.dims == 3:
                _check_voxel_size(scan, axis, MAX_UPSAMPLING * network.plan.pixel_size)
            self._stack_cache[key] = Stack.from_scan(scan, axis, channel_count)
        return self._stack_cache[key]


def _check_voxel_size(scan: Scan, slice_axis: int, max_size: float) -> None:
    size = np.delete(scan.spacing, slice_axis).min()
    if size > max_size:
        raise DeformError(
            f"its voxels are {size:.3g} {scan.unit} wide, and this model works up to "
            f"{max_size:.3g}; check the voxel size in its header"
        )


def predict_stack_instances(
    network: SegmentationNetwork, stack: Stack, progress: Progress = NO_PROGRESS
) -> InstancePrediction | None:
    """Return all instances that `network` detects in `stack` at the trained scale, or None."""
    detection = detect_coarse(network, stack, 1, progress=progress)
    return predict_roi_instances(network, stack, detection.corners, 1) if detection else None


def predict_roi_instances(
    network: SegmentationNetwork, stack: Stack, corners: Array, zoom: float, use_tta: bool = True
) -> InstancePrediction:
    """Return the instances that `network` predicts between `corners` (2, 3), which are indices of `stack`.

    `zoom` is the objects' size relative to training. `use_tta` enables test-time augmentation.
    """
    probability_map = predict_with_tta(network, stack, corners, zoom, () if use_tta else NO_AUGMENTATION)
    affine = probability_map.index_affine
    grid_to_index = np.array([affine.diagonal()[:2], transform_points(affine, np.zeros(2))])
    instance_labels = filter_components(
        network.postprocessing,
        probability_map.class_labels,
        probability_map.class_probabilities.max(1),
        probability_map.instance_borders,
        network.plan.pixel_size,
        grid_to_index / stack.values.shape[1:3],
        probability_map.basins,
    )
    return InstancePrediction(probability_map, instance_labels)


def isolate_instance(logits: Array, instance_mask: Array) -> Array:
    """Return `logits` with all foreground outside `instance_mask` changed to background."""
    is_other_instance = (logits > 0) & ~instance_mask
    return np.where(is_other_instance, -np.maximum(logits, 1), logits)
