"""A small network that learns a structure's appearance from the marked slices of one scan."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy import ndimage

from napari_deform.core.progress import Progress
from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.sampling import fill_nonfinite
from napari_deform.geometry.scan import Array
from napari_deform.networks.schedule import Schedule
from napari_deform.networks.unet.component_statistics import learn_postprocessing
from napari_deform.networks.unet.network import SegmentationNetwork
from napari_deform.networks.unet.plan import LEVEL_WIDTHS, NetworkPlan
from napari_deform.networks.unet.stacks import IGNORE_LABEL, LabelledStack, Stack

EXTENT_PIXELS = 48  # across the marked sections, at the network's resolution
RESUMED_LR_SCALE = 0.5
LOG_SCALE_STD = 0.2
TRACKING_LOG_SCALE_STD = 0.38
TRACKING_LEVEL_COUNT = 3  # from one slice, a fourth learns position where it should learn appearance
MAX_LOGIT = 9
WINDOW_SCALE = 2.5  # its half width, in units of the contrast or of the range inside
SURROUNDINGS_WIDTH = 0.3  # radii
LEVEL_SAMPLE_COUNT = 100_000
# Tissue gains would teach it to ignore intensity, which is reliable within one scan.
SCHEDULE = Schedule(0, device="cpu", patch_size=64, tissue_gain_fraction=0)


def apply_window(stack: Stack, masks: Mapping[int, Array]) -> Stack:
    """Return `stack` clipped to the intensities that tell the object in `masks` from its surroundings.

    Bone or fluid nearby would otherwise leave it little contrast.
    """
    values = fill_nonfinite(stack.values).astype(np.float32)
    inner = np.concatenate([values[index][mask] for index, mask in masks.items()])
    outer = np.concatenate([values[index][_find_surroundings(mask)] for index, mask in masks.items()])
    low, centre, high = np.percentile(inner, [5, 50, 95], 0)
    contrast = np.median(np.abs(outer - centre), 0) if len(outer) else 0
    half_width = WINDOW_SCALE * np.maximum(high - low, 2 * contrast)
    samples = values.reshape(-1, values.shape[-1])[:: values.size // LEVEL_SAMPLE_COUNT + 1]
    darkest, brightest = np.percentile(samples, [0.5, 99.5], 0)
    black = np.maximum(centre - half_width, np.minimum(darkest, low))
    white = np.minimum(centre + half_width, np.maximum(brightest, high))
    is_flat = white <= black
    black = np.where(is_flat, darkest, black)
    white = np.where(is_flat, np.maximum(brightest, darkest + 1), white)
    levels = np.array([black, white, (black + white) / 2], np.float32)
    return replace(
        stack, values=values.clip(black, white + (white - black) / 4, dtype=np.float32), levels=levels
    )


def _find_surroundings(mask: Array) -> Array:
    width = max(1, round(SURROUNDINGS_WIDTH * np.sqrt(mask.sum() / np.pi)))
    return ndimage.maximum_filter(mask, 2 * width + 1) & ~mask


class AppearanceModel:
    """Classifies the voxels of `stack`, in which `masks` gives the structure on some slices, by index.

    The mask `projection` (rows, columns) spans the structure, and sets the resolution. `is_tracking` says
    that the slices do not show its whole range of sizes.
    """

    def __init__(
        self, stack: Stack, masks: Mapping[int, Array], projection: Array, is_tracking: bool
    ) -> None:
        self.stack = stack
        labels = np.full(stack.values.shape[:3], IGNORE_LABEL, np.uint8)
        for index, mask in masks.items():
            labels[index] = mask
        self._is_labelled = np.isin(np.arange(len(labels)), list(masks))
        self._labelled = LabelledStack(stack, labels, self._is_labelled[:, None])
        postprocessing = learn_postprocessing([self._labelled], [0])
        self._network = SegmentationNetwork(_make_plan(stack, projection, is_tracking), postprocessing, {})
        self._round_count = 0

    def train(self, is_inside: Array, is_outside: Array, steps: int, progress: Progress) -> None:
        """Train for `steps` more. `is_inside` and `is_outside` are pseudo-labels of the unmarked slices."""
        labels = np.select([is_inside, is_outside], [1, 0], IGNORE_LABEL).astype(np.uint8)
        has_labels = ~self._is_labelled & (labels != IGNORE_LABEL).any((1, 2))
        stacks = [self._labelled, LabelledStack(self.stack, labels, has_labels[:, None])]
        schedule = replace(SCHEDULE, steps=steps, seed=self._round_count)
        if self._round_count:
            self._network = self._network.resume_training(stacks, schedule, RESUMED_LR_SCALE, progress)
        else:
            self._network = self._network.retrain(stacks, schedule, progress)
        self._round_count += 1

    def predict_logits(self, with_flip: bool) -> Array:
        """Return the structure's logits (slices, rows, columns), clipped. `with_flip` adds a second view."""
        views = [(1, False), (1, True)] if with_flip else [(1, False)]
        slice_count, *shape = self.stack.values.shape[:3]
        probability_map = self._network.predict_roi(
            self.stack, np.arange(slice_count), np.array([[0.0, 0.0], shape]), 1, views
        )
        inverse = np.linalg.inv(probability_map.index_affine)
        logits = [
            ndimage.affine_transform(values, inverse, output_shape=shape, order=1, mode="nearest")
            for values in probability_map.compute_logits(1)
        ]
        return np.clip(logits, -MAX_LOGIT, MAX_LOGIT)


def _make_plan(stack: Stack, projection: Array, is_tracking: bool) -> NetworkPlan:
    box = compute_bounding_box(projection)
    extent = max(np.array([axis_slice.stop - axis_slice.start for axis_slice in box]) * stack.spacing[1:])
    return NetworkPlan(
        structure_count=1,
        channel_count=stack.values.shape[-1],
        is_colour=stack.is_colour,
        axis=0,
        pixel_size=extent / EXTENT_PIXELS,
        neighbour_count=0,
        neighbour_spacing=stack.spacing[0],
        ct_window=None,
        widths=LEVEL_WIDTHS[:TRACKING_LEVEL_COUNT] if is_tracking else LEVEL_WIDTHS,
        has_border_output=False,
        max_rotation=0.6,
        log_scale_std=TRACKING_LOG_SCALE_STD if is_tracking else LOG_SCALE_STD,
        mirror_classes=(0, 1),
    )
