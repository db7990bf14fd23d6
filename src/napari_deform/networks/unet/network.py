"""A trained segmentation network, and the probability maps that it predicts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import ceil
from typing import TYPE_CHECKING

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from napari_deform.core.progress import NO_PROGRESS, Progress, map_in_threads
from napari_deform.geometry.scan import Array, Plane, Scan
from napari_deform.networks.schedule import Schedule
from napari_deform.networks.unet.component_statistics import (
    ComponentStatistics,
    PostprocessingConfig,
    extend_postprocessing,
    learn_postprocessing,
)
from napari_deform.networks.unet.flows import find_basins
from napari_deform.networks.unet.plan import NetworkPlan, plan_network
from napari_deform.networks.unet.resampling import compute_window_transform, reflect_points, sample_image
from napari_deform.networks.unet.stacks import LabelledStack, Stack
from napari_deform.networks.unet.statistics import StructureStatistics
from napari_deform.networks.unet.uncertainty import find_uncertain_slices

if TYPE_CHECKING:
    from napari_deform.networks.unet.runtime import InferenceUNet

TestTimeAugmentations = Sequence[tuple[float, bool]]  # (scale, is_flipped) pairs

BORDER_THRESHOLD = 0.3  # the probability that separates instances. A gap in a border would merge them
INSTANCE_ODDS_FACTOR = 1.5
MIN_BASIN_PROBABILITY = 0.3  # lower than for a mask, so that every pixel of one has a basin
FINE_TUNING_LR_SCALE = 0.15
PROBABILITY_EPSILON = 1e-5  # bounds the logits


@dataclass(frozen=True, eq=False)
class SegmentationNetwork:
    """A U-Net's weights, with its plan, post-processing parameters and calibration statistics."""

    plan: NetworkPlan
    postprocessing: PostprocessingConfig
    weights: dict[str, Array]
    statistics: tuple[StructureStatistics, ...] = ()  # one per structure, after calibration
    case_count: int = 10  # training cases. Model files before version 3 do not store it
    device: str | None = None  # as in the `Schedule` that trained it. It is neither stored nor pickled

    @classmethod
    def from_stacks(
        cls, stacks: Sequence[LabelledStack], axis: int, parent_classes: Sequence[int]
    ) -> SegmentationNetwork:
        """Return a network that is planned for `stacks`, and has no weights. It slices volumes along `axis`.

        `parent_classes` has, for each structure, the class that encloses it, or 0.
        """
        postprocessing = learn_postprocessing(stacks, parent_classes)
        return cls(plan_network(stacks, axis, postprocessing), postprocessing, {})

    def retrain(
        self, stacks: Sequence[LabelledStack], schedule: Schedule, progress: Progress = NO_PROGRESS
    ) -> SegmentationNetwork:
        """Return a network with the same plan, and new weights trained on `stacks` for `schedule`."""
        from napari_deform.networks.unet.training import train_weights  # PyTorch is slow to import

        weights = train_weights(stacks, self.plan, self.postprocessing, schedule, progress=progress)
        return replace(self, weights=weights, case_count=len(stacks), device=schedule.device)

    def resume_training(
        self,
        stacks: Sequence[LabelledStack],
        schedule: Schedule,
        lr_scale: float,
        progress: Progress = NO_PROGRESS,
    ) -> SegmentationNetwork:
        """Return the network trained further on `stacks` for `schedule`, at `lr_scale` times the rates."""
        from napari_deform.networks.unet.training import train_weights

        weights = train_weights(
            stacks, self.plan, self.postprocessing, schedule, self.weights, lr_scale, progress=progress
        )
        return replace(self, weights=weights, device=schedule.device)

    def fine_tune(
        self, stacks: Sequence[LabelledStack], schedule: Schedule, progress: Progress = NO_PROGRESS
    ) -> SegmentationNetwork:
        """Return the network fine-tuned on new `stacks` for `schedule`, without the earlier cases.

        Training on the new cases alone causes catastrophic forgetting. So the old weights are interpolated
        towards the fine-tuned ones, by the square root of the new cases' fraction of all cases.
        `statistics` are unchanged; see `recalibrate_network`.
        """
        case_count = self.case_count + len(stacks)
        tuned = self.resume_training(stacks, schedule, FINE_TUNING_LR_SCALE, progress=progress)
        fraction = np.sqrt(len(stacks) / case_count)
        weights = {
            name: np.asarray(weight + fraction * (tuned.weights[name] - weight), weight.dtype)
            for name, weight in self.weights.items()
        }
        plan = self.plan
        if any(plan.is_inverted(labelled.stack.brightness) for labelled in stacks):
            plan = plan.model_copy(update={"brightness": 0.5})
        postprocessing = extend_postprocessing(self.postprocessing, stacks)
        return replace(
            tuned, plan=plan, postprocessing=postprocessing, weights=weights, case_count=case_count
        )

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without `device` and the cached `unet`, as another computer may unpickle it."""
        return SegmentationNetwork, (
            self.plan,
            self.postprocessing,
            self.weights,
            self.statistics,
            self.case_count,
        )

    @property
    def instance_classes(self) -> list[int]:
        """The classes that flows separate: those of the plan, and any that they enclose."""
        return [
            nested
            for index in self.plan.flow_classes
            for nested in self.postprocessing.get_nested_classes(index)
        ]

    @cached_property
    def unet(self) -> InferenceUNet:
        from napari_deform.networks.unet.runtime import InferenceUNet

        return InferenceUNet(self.plan, self.weights, self.device)

    def predict_roi(
        self,
        stack: Stack,
        slice_indices: Array,
        corners: Array,
        zoom: float,
        augmentations: TestTimeAugmentations,
        extra_augmentations: TestTimeAugmentations = (),
    ) -> ProbabilityMap:
        """Return the mean prediction over test-time `augmentations` in a region of interest of `stack`.

        The region spans `slice_indices`, and the row and column indices between `corners` (2, 2). `zoom` is
        the objects' size relative to training, and multiplies the plan's pixel size. Slices that remain
        uncertain also get the `extra_augmentations`.
        """
        plan = self.plan
        pixel_size = plan.pixel_size * zoom
        grid_step = pixel_size / stack.spacing[1:]  # in scan pixels
        centre = corners.mean(0)
        total_stride = 2 ** len(plan.widths)
        cell_counts = np.maximum(np.ceil(np.ptp(corners, axis=0) / grid_step / total_stride), 2).astype(int)
        grid_shape = total_stride * cell_counts

        # Standardise only the box of the stack that the inputs read.
        max_scale = max(scale for scale, _ in (*augmentations, *extra_augmentations))
        half_extent = max_scale * grid_step * grid_shape / 2 + 2 * grid_step + 2
        neighbours = np.arange(-plan.neighbour_count, plan.neighbour_count + 1)
        slice_offsets = neighbours * plan.neighbour_spacing / stack.spacing[0]
        stack_shape = np.array(stack.values.shape[:3])
        lower_bounds = [slice_indices[0] + slice_offsets[0], *(centre - half_extent)]
        upper_bounds = [slice_indices[-1] + slice_offsets[-1] + 1, *(centre + half_extent)]
        box_start = np.floor(lower_bounds).clip(0, stack_shape - 1).astype(int)
        box_stop = np.ceil(upper_bounds).clip(box_start + 1, stack_shape).astype(int)
        box = tuple(map(slice, box_start, box_stop, strict=True))
        image, block_shape = stack.downsample_and_normalize(0.8 * pixel_size, box)
        window_transform = compute_window_transform(plan, stack.levels, stack.is_ct)

        centred_grid = (np.indices(grid_shape).T - (grid_shape - 1) / 2).swapaxes(0, 1)
        batch_size = max(1, self.unet.max_batch_pixels // grid_shape.prod())
        probabilities = np.zeros((len(slice_indices), plan.output_count, *grid_shape), np.float32)

        def add_prediction(points: Array, scale: float, is_flipped: bool, batch: Array) -> None:
            """Add one augmentation of the slices with the indices `batch` in `probabilities` to them."""
            batch_indices = slice_indices[batch]
            inputs = np.zeros((len(batch_indices), *grid_shape, plan.input_count), np.float32)
            for slice_index, patch in zip(batch_indices, inputs, strict=True):
                positions = (slice_index + slice_offsets).clip(0, len(stack.values) - 1)
                # Training never shows a dropped neighbour, so the slice itself takes its place.
                is_dropped = stack.is_slice_dropped[(positions + 0.5).astype(int)]
                input_slices = np.where(is_dropped, slice_index, positions) - box_start[0]
                sample_image(image, block_shape, points, input_slices, patch, window_transform)
            probabilities[batch] += self._predict_batch(inputs, scale, is_flipped)

        def add_augmentation(scale: float, is_flipped: bool, indices: Array) -> None:
            if not len(indices):
                return
            points = np.zeros((*grid_shape, 3), np.float32)
            points[..., 1:] = centre + centred_grid * grid_step * scale * [1, -1 if is_flipped else 1]
            if plan.flow_classes:
                points = reflect_points(points, stack.values.shape[1:3])
            points[..., 1:] -= box_start[1:]
            batches = [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
            map_in_threads(partial(add_prediction, points, scale, is_flipped), batches)

        for augmentation in augmentations:
            add_augmentation(*augmentation, np.arange(len(slice_indices)))
        if extra_augmentations:
            uncertain_indices = find_uncertain_slices(probabilities[:, : plan.structure_count + 1])
            for augmentation in extra_augmentations:
                add_augmentation(*augmentation, uncertain_indices)
        # The sum over classes counts the augmentations that covered each pixel.
        probabilities /= probabilities[:, : plan.structure_count + 1].sum(1, keepdims=True)
        if plan.flow_classes:
            _favour_instances(probabilities[:, : plan.structure_count + 1], self.instance_classes)
        index_affine = from_matvec(np.diag(grid_step), centre - grid_step * (grid_shape - 1) / 2)
        if stack.missing_mask is not None:
            _clear_missing_regions(probabilities, stack.missing_mask[slice_indices], index_affine)
        return ProbabilityMap(self, stack, slice_indices, index_affine, pixel_size, probabilities)

    def _predict_batch(self, inputs: Array, scale: float, is_flipped: bool) -> Array:
        """Return the probabilities of augmented `inputs`, with the scaling and the flip inverted."""
        plan = self.plan
        probabilities = self.unet.predict_probabilities(inputs, scale)
        if is_flipped and plan.flow_classes:
            probabilities[:, -1] *= -1
        if is_flipped and plan.mirror_classes:
            output_order = [*plan.mirror_classes, *range(len(plan.mirror_classes), plan.output_count)]
            return probabilities[:, output_order, :, ::-1]
        return probabilities


def _favour_instances(class_probabilities: Array, instance_classes: Sequence[int]) -> None:
    """Raise the odds of `instance_classes` in place, as their flows later reject false instances."""
    class_probabilities[:, instance_classes] *= INSTANCE_ODDS_FACTOR
    class_probabilities /= class_probabilities.sum(1, keepdims=True)


def _clear_missing_regions(probabilities: Array, missing_mask: Array, index_affine: Array) -> None:
    """Set `probabilities` to background in `missing_mask`, where the network saw filled-in values."""
    for slice_probabilities, slice_mask in zip(probabilities, missing_mask, strict=True):
        grid_shape = slice_probabilities.shape[1:]
        is_missing = ndimage.affine_transform(
            slice_mask, index_affine, output_shape=grid_shape, order=0, mode="nearest"
        )
        slice_probabilities[:, is_missing] = 0
        slice_probabilities[0, is_missing] = 1


@dataclass(frozen=True, eq=False)
class NetworkClass:
    """One structure's output class in a shared segmentation network."""

    network: SegmentationNetwork
    class_index: int

    @property
    def component_statistics(self) -> ComponentStatistics:
        return self.network.postprocessing.structures[self.class_index - 1]

    @property
    def statistics(self) -> StructureStatistics:
        if not self.network.statistics:
            return StructureStatistics()
        return self.network.statistics[self.class_index - 1]


@dataclass(frozen=True, eq=False)
class ProbabilityMap:
    """Class probabilities in a region of interest of a stack, on a grid at the network's resolution."""

    network: SegmentationNetwork
    stack: Stack
    slice_indices: Array
    index_affine: Array  # from the grid's rows and columns to those of the stack
    pixel_size: float
    probabilities: Array  # (slices, outputs, rows, columns)

    @cached_property
    def in_scan_mask(self) -> Array:
        """A mask (rows, columns) of the grid pixels that are within one grid pixel of the scan."""
        axis_masks = []
        for axis, scan_size in enumerate(self.stack.values.shape[1:3]):
            step = self.index_affine[axis, axis]
            positions = self.index_affine[axis, 2] + step * np.arange(self.probabilities.shape[2 + axis])
            axis_masks.append(np.abs(positions - (scan_size - 1) / 2) < scan_size / 2 + step)
        row_mask, column_mask = axis_masks
        return np.outer(row_mask, column_mask)

    @property
    def class_probabilities(self) -> Array:
        return self.probabilities[:, : self.network.plan.structure_count + 1]

    @property
    def class_labels(self) -> Array:
        return (self.class_probabilities.argmax(1) * self.in_scan_mask).astype(np.uint8)

    @property
    def instance_borders(self) -> Array | None:
        return self.probabilities[:, -1] > BORDER_THRESHOLD if self.network.plan.has_border_output else None

    @property
    def flows(self) -> Array:
        """Vectors (slices, 2, rows, columns) towards each instance's centre, if the plan has flow classes."""
        return self.probabilities[:, -2:]

    @cached_property
    def basins(self) -> dict[int, Array]:
        """For each class that flows separate, labels (slices, rows, columns) of its instances."""
        classes = self.network.instance_classes
        if not classes:
            return {}
        mask = (self.probabilities[:, classes].sum(1) > MIN_BASIN_PROBABILITY) & self.in_scan_mask
        return dict.fromkeys(classes, find_basins(self.flows, mask))

    def compute_logits(self, class_index: int) -> Array:
        """Return the logits (slices, rows, columns) of `class_index` against the most probable other class.

        Adjacent structures therefore agree on their shared boundary. Nested classes count as `class_index`.
        """
        nested_classes = self.network.postprocessing.get_nested_classes(class_index)
        probabilities = self.class_probabilities[:, nested_classes].sum(1)
        other_probabilities = np.delete(self.class_probabilities, nested_classes, 1).max(1)
        epsilon = np.float32(PROBABILITY_EPSILON)
        logits = np.log((probabilities + epsilon) / (other_probabilities + epsilon))
        return np.where(self.in_scan_mask, logits, -np.abs(logits))

    @cached_property
    def strided_stack_box(self) -> tuple[slice, ...]:
        """The box of the stack that the map covers, with strides that approximate the grid's resolution."""
        in_plane_slices = []
        for axis, scan_size in enumerate(self.stack.values.shape[1:3]):
            step = self.index_affine[axis, axis]
            first = self.index_affine[axis, 2]
            last = first + step * (self.probabilities.shape[2 + axis] - 1)
            start = max(ceil(first), 0)
            stop = max(min(ceil(last), scan_size), 0)
            in_plane_slices.append(slice(start, stop, max(int(step), 1)))
        return slice(self.slice_indices[0], self.slice_indices[-1] + 1), *in_plane_slices

    def resample_to_scan(self, values: Array) -> Array:
        """Return `values` (..., rows, columns) of the grid, interpolated at `strided_stack_box`."""
        row_weights = self._compute_interpolation_matrix(0, values.shape[-2])
        column_weights = self._compute_interpolation_matrix(1, values.shape[-1])
        return row_weights @ values @ column_weights.T

    def get_plane(self, index: int, frame: int | None, scan: Scan) -> Plane:
        """Return the plane of `scan`, in `frame`, on which the map's slice `index` lies."""
        time_part = (frame,) if scan.has_time_axis else ()
        if scan.dims != 3:
            return *time_part, None, None
        slice_index = int(self.slice_indices[index])
        return *time_part, *(slice_index if axis == self.stack.axis else None for axis in range(3))

    def make_2d_scan(self, values: Array, image_2d: Scan) -> Scan:
        """Return one slice's `values` (rows, columns) as a scan in the mm of `image_2d`."""
        return Scan(values, image_2d.affine @ self.index_affine)

    def to_volume_scan(self, values: Array, volume: Scan) -> Scan:
        """Return `values` (slices, rows, columns) as a scan in the mm of `volume`."""
        grid_to_stack = np.eye(4)
        grid_to_stack[0, 3] = self.slice_indices[0]
        grid_to_stack[1:, 1:] = self.index_affine
        axis = self.network.plan.axis
        return Scan(values, volume.affine[:, [axis, *np.delete(range(3), axis), 3]] @ grid_to_stack)

    def _compute_interpolation_matrix(self, axis: int, grid_size: int) -> Array:
        """Return linear interpolation weights (scan samples, `grid_size`) along an in-plane `axis`."""
        axis_slice = self.strided_stack_box[1 + axis]
        scan_indices = np.arange(axis_slice.start, axis_slice.stop, axis_slice.step)
        positions = (scan_indices - self.index_affine[axis, 2]) / self.index_affine[axis, axis]
        return np.maximum(1 - np.abs(positions[:, None] - np.arange(grid_size)), 0).astype(np.float32)
