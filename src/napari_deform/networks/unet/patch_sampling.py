"""Training batches for the U-Net: patches with spatial and intensity augmentation."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.interpolate import CubicSpline

from napari_deform.geometry.scan import Array
from napari_deform.networks.schedule import Schedule
from napari_deform.networks.unet.augmentation import (
    augment_intensity,
    sample_tissue_gains,
    sample_tone_curves,
)
from napari_deform.networks.unet.component_statistics import PostprocessingConfig
from napari_deform.networks.unet.flows import compute_flows
from napari_deform.networks.unet.instance_classes import label_instances
from napari_deform.networks.unet.plan import NetworkPlan
from napari_deform.networks.unet.resampling import (
    apply_tissue_gains,
    compute_crop_points,
    compute_window_transform,
    sample_image,
    sample_labels,
)
from napari_deform.networks.unet.stacks import LabelledStack

MICRO_BATCH_SIZE = 4
# The fractions of patches on a structure, and on the slices just beyond one. The rest may be anywhere.
FOREGROUND_FRACTION = 0.65
HARD_NEGATIVE_FRACTION = 0.18
ELASTIC_WARP_STD = 2.5 / 96  # of the patch size
TILT_STD = 0.12  # radians out of plane, if slices are thin enough for oblique sampling
# The other CT patches get no windowed input, so that the model also works on rescaled copies.
CT_WINDOW_FRACTION = 0.85


class PatchBatch(NamedTuple):
    images: Array  # (patches, rows, columns, inputs)
    targets: Array  # (patches, outputs, rows, columns). The classes sum to 0 on an ignored pixel
    is_annotated: Array  # (patches, structures)


class PatchSource:
    """One labelled stack, preprocessed for patch sampling."""

    def __init__(
        self,
        labelled: LabelledStack,
        plan: NetworkPlan,
        postprocessing: PostprocessingConfig,
        rng: np.random.Generator,
    ) -> None:
        self.stack = labelled.stack
        self.is_annotated = labelled.is_annotated
        self.is_single_object = postprocessing.is_single_object
        self.image, self.block_shape = self.stack.downsample_and_normalize(0.8 * plan.pixel_size)
        self.labels = np.ascontiguousarray(labelled.labels)
        self.extra_targets = _make_extra_targets(labelled, plan, postprocessing)
        # A structure's intensity extends beyond its label. Without the gain, that rim would leak the label.
        dilated_labels = ndimage.maximum_filter(self.labels, 3, axes=(1, 2))
        self.tissue_labels = np.where(self.labels > 0, self.labels, dilated_labels)
        is_slice_annotated = np.any(self.is_annotated, 1)
        self.annotated_slices = np.flatnonzero(is_slice_annotated)
        voxels = np.flatnonzero(labelled.foreground & is_slice_annotated.reshape(-1, 1, 1))
        classes = self.labels.ravel()[voxels]
        self.class_positions = {
            int(class_index): self._sample_voxel_positions(voxels[classes == class_index], rng)
            for class_index in np.unique(classes)
        }
        self.can_tilt = plan.neighbour_count > 1 and bool((self.is_annotated == self.is_annotated[0]).all())

    def _sample_voxel_positions(self, voxels: Array, rng: np.random.Generator) -> Array:
        """Return (1000, 3) positions drawn from a structure's `voxels`, which are flat indices.

        Its small end slices are the hardest, so they are oversampled.
        """
        slice_indices = voxels // self.labels[0].size
        weights = np.bincount(slice_indices)[slice_indices] ** -0.6
        selected = rng.choice(voxels, 1000, p=weights / weights.sum())
        return np.column_stack(np.unravel_index(selected, self.labels.shape))

    def sample_textured_position(self, rng: np.random.Generator) -> Array:
        """Return the highest-contrast of three stack positions drawn from `rng`, as air is uninformative."""

        def measure_contrast(position: Array) -> float:
            slice_index, row, column = position
            return np.ptp(self.image[slice_index, row : row + 4, column : column + 4])

        candidates = rng.random((3, 3)) * [len(self.annotated_slices), *self.image.shape[1:3]]
        candidates[:, 0] = self.annotated_slices[candidates[:, 0].astype(int)]
        slice_index, row, column = max(candidates.astype(int), key=measure_contrast)
        return np.array([slice_index, *([row, column] * self.block_shape)])


def _make_extra_targets(
    labelled: LabelledStack, plan: NetworkPlan, postprocessing: PostprocessingConfig
) -> Array:
    """Return the targets (slices, rows, columns, count) of the outputs of `plan` that follow the classes."""
    extra_count = plan.output_count - plan.structure_count - 1
    targets = np.zeros((*labelled.labels.shape, extra_count), np.float32)
    if plan.has_border_output and labelled.instance_borders is not None:
        targets[..., 0] = labelled.instance_borders
    for class_index in plan.flow_classes:
        for index in np.flatnonzero(labelled.is_annotated[:, class_index - 1]).tolist():
            instance_labels = label_instances(labelled, index, postprocessing.get_nested_classes(class_index))
            targets[index] += compute_flows(instance_labels, labelled.stack.spacing[1:])
    return targets


def _transform_flows(flows: Array, patch_to_mm: Array) -> Array:
    """Return `flows` (2, rows, columns) in the axes of a patch, with their lengths unchanged."""
    directions = np.tensordot(np.linalg.inv(patch_to_mm).astype(np.float32), flows, 1)
    return directions * np.hypot(*flows) / (np.hypot(*directions) + 1e-12)


def iter_batches(
    sources: Sequence[PatchSource], plan: NetworkPlan, schedule: Schedule, rng: np.random.Generator
) -> Iterator[PatchBatch]:
    """Yield micro-batches of patches from `sources`, augmented as in `plan` and `schedule`, without end."""
    patch_size = schedule.patch_size
    # For each class that occurs: the sources that contain it, each with the class's positions.
    class_candidates = []
    for class_index in range(1, plan.structure_count + 1):
        candidates = [
            (source, source.class_positions[class_index])
            for source in sources
            if class_index in source.class_positions
        ]
        if candidates:
            class_candidates.append(candidates)
    noise_pool = rng.standard_normal(2 * patch_size * patch_size * plan.input_count, np.float32)
    while True:
        batch = PatchBatch(
            np.zeros((MICRO_BATCH_SIZE, patch_size, patch_size, plan.input_count), np.float32),
            np.zeros((MICRO_BATCH_SIZE, plan.output_count, patch_size, patch_size), np.float32),
            np.zeros((MICRO_BATCH_SIZE, plan.structure_count), bool),
        )
        for patch_index, random_value in enumerate(rng.random(MICRO_BATCH_SIZE)):
            candidates = class_candidates[rng.integers(len(class_candidates))]
            source, positions = candidates[rng.integers(len(candidates))]
            centre = positions[rng.integers(len(positions))].copy()
            if random_value > FOREGROUND_FRACTION + HARD_NEGATIVE_FRACTION:
                source = sources[int(rng.integers(len(sources)))]
                centre = source.sample_textured_position(rng)
            elif random_value > FOREGROUND_FRACTION:
                centre = _sample_hard_negative_position(positions, source.annotated_slices, rng)
            noise = noise_pool[rng.integers(len(noise_pool) // 2) :]
            _write_patch(source, centre, plan, schedule, batch, patch_index, noise, rng)
        yield batch


def _sample_hard_negative_position(
    positions: Array, annotated_slices: Array, rng: np.random.Generator
) -> Array:
    """Return a position on a slice beyond one end of a structure: mostly the next, which is the hardest."""
    direction = rng.choice([-1, 1])
    end_positions = positions[np.argsort(direction * positions[:, 0])[-len(positions) // 8 :]]
    slice_distance = 1 + np.floor(rng.exponential(0.12 * np.ptp(positions[:, 0])))
    position = end_positions[rng.integers(len(end_positions))].copy()
    target_slice = end_positions[-1, 0] + direction * slice_distance
    position[0] = annotated_slices[np.abs(annotated_slices - target_slice).argmin()]
    return position


def _write_patch(
    source: PatchSource,
    centre: Array,
    plan: NetworkPlan,
    schedule: Schedule,
    batch: PatchBatch,
    patch_index: int,
    noise: Array,
    rng: np.random.Generator,
) -> None:
    """Write an augmented patch of `source` near `centre` into `batch` at `patch_index`."""
    is_flipped = plan.mirror_classes is not None and rng.random() < 0.5
    class_map = np.array(plan.mirror_classes if is_flipped else range(plan.structure_count + 1))
    # Two smooth random fields for the elastic warp, and one for the shading.
    basis = _make_spline_basis(schedule.patch_size)
    smooth_fields = basis @ rng.standard_normal((3, 4, 4), np.float32) @ basis.T
    origin, linear = _sample_affine_transform(source, centre, plan, schedule.patch_size, is_flipped, rng)
    points = compute_crop_points(origin, linear, ELASTIC_WARP_STD * schedule.patch_size * smooth_fields[:2])
    targets = batch.targets[patch_index]
    sample_labels(source.labels, source.extra_targets, points, class_map, targets)
    if plan.flow_classes:
        targets[-2:] = _transform_flows(targets[-2:], linear[1:] * source.stack.spacing[1:, None])
    batch.is_annotated[patch_index] = source.is_annotated[centre[0], class_map[1:] - 1]
    _write_augmented_image(
        source, points, plan, schedule, batch.images[patch_index], smooth_fields[2], noise, rng
    )


@cache
def _make_spline_basis(patch_size: int) -> Array:
    """Return the matrix (`patch_size`, 4) that interpolates four knots along one axis of a patch."""
    return CubicSpline(np.linspace(0, 1, 4), np.eye(4))(np.linspace(0, 1, patch_size)).astype(np.float32)


def _sample_affine_transform(
    source: PatchSource,
    centre: Array,
    plan: NetworkPlan,
    patch_size: int,
    is_flipped: bool,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Return the origin (3,) and linear map (3, 2) of a random transform from patch to stack indices."""
    angle = rng.uniform(-plan.max_rotation, plan.max_rotation)
    scale = np.exp(rng.normal(0, plan.log_scale_std))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    distortion = np.eye(2) + rng.normal(0, 0.07, (2, 2))
    in_plane = rotation @ distortion * [1, -1 if is_flipped else 1]
    tilt = rng.normal(0, TILT_STD * source.can_tilt, 2)
    linear = np.vstack([tilt, in_plane]) * scale * plan.pixel_size / source.stack.spacing[:, None]
    origin = centre + linear @ (rng.normal(0, patch_size / 8, 2) - patch_size / 2)
    origin[0] = centre[0] - linear[0].sum() * patch_size / 2
    return origin, linear


def _write_augmented_image(
    source: PatchSource,
    points: Array,
    plan: NetworkPlan,
    schedule: Schedule,
    patch: Array,
    shading_field: Array,
    noise: Array,
    rng: np.random.Generator,
) -> None:
    """Fill `patch` (rows, columns, inputs) with `source` at `points`, and apply intensity augmentation."""
    stack = source.stack
    slice_stride = plan.neighbour_spacing / stack.spacing[0] * np.exp(rng.normal(0, 0.2))
    slice_offsets = np.arange(-plan.neighbour_count, plan.neighbour_count + 1) * slice_stride
    shading = np.exp(0.12 * rng.random() * shading_field, dtype=np.float32)
    use_ct_window = stack.is_ct and rng.random() < CT_WINDOW_FRACTION
    window_transform = compute_window_transform(plan, stack.levels, use_ct_window)
    window_transform *= np.exp(rng.normal(0, 0.1))
    window_transform[1] += rng.normal(0, 0.15) * window_transform.any()
    tone_curves = sample_tone_curves(plan.channel_count, rng)
    noise_std = 0.04 * rng.random() ** 2
    sample_image(source.image, source.block_shape, points, slice_offsets, patch, window_transform)
    # Instances already vary in brightness, and a gain would mark their outlines.
    if rng.random() < schedule.tissue_gain_fraction and not plan.flow_classes:
        gains = sample_tissue_gains(plan.structure_count, source.is_single_object, rng)
        apply_tissue_gains(source.tissue_labels, gains, points, slice_offsets, patch, plan.channel_count)
    tone_input_count = len(slice_offsets) * plan.channel_count
    blur = rng.uniform(-0.8, 1)
    augment_intensity(patch, tone_input_count, tone_curves, shading, noise_std, noise, blur)
