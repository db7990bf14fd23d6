"""Completion of one object in a stack of slices or frames, from its masks on a few of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import ndimage
from skimage.segmentation import find_boundaries

from napari_deform.completion.appearance import MAX_LOGIT, AppearanceModel, apply_window
from napari_deform.completion.interpolation import interpolate_sections
from napari_deform.completion.leaks import remove_outlined_leaks
from napari_deform.completion.tracking import track_sections
from napari_deform.core.progress import Progress
from napari_deform.geometry.masks import compute_bounding_box, compute_signed_distances, select_components
from napari_deform.geometry.sampling import fill_nonfinite
from napari_deform.geometry.scan import Array
from napari_deform.networks.unet.stacks import Stack

# Distances are in radii of the largest marked section.
CROP_MARGIN = 0.5  # of the marked sections' extent, on each side
TRACKING_RANGE = 4  # along the stack, on each side of the marks
SURE_INSIDE_DEPTH = 0.4
SURE_OUTSIDE_DISTANCE = 0.6
INTERPOLATION_STEPS = 100
# The steps of each round, and how far its answers are then trusted.
TRACKING_ROUNDS = ((50, 0.4), (20, 0.8), (20, 1.5), (20, np.inf))
SURE_LOGIT = 2
TRACKED_MARGIN = 0.1
MIN_REACH_SLICES = 3
MIN_EARLIER_PRECISION = 0.7  # on the marked slices, for an earlier result to be extended and not replaced
MIN_LEAKING_PRECISION = 0.15  # between the two, it is on the object and has leaked
MIN_WHOLE_FRACTION = 0.8
INTENSITY_BLUR = 0.05
INTENSITY_PERCENTILES = (5, 50, 92)
MIN_INTENSITY_RANGE = 0.3  # of the object's height above the black of its window
INTENSITY_EXCESS_RANGE = (0.1, 0.7)  # in widths of the marked range, over which the penalty rises
INTENSITY_DRIFT = 1  # the relative growth of that width for each radius from a marked slice, except in CT
EARLIER_BONUS = 4  # logits
# The prior's weight falls as the intensities on the two sides of the marked boundaries differ more.
BAND_WIDTH = 0.25
SEPARABILITY_RANGE = (0.4, 0.6)
PRIOR_WEIGHT_RANGE = (25, 6)
END_WEIGHT_FRACTION = 0.85  # beyond the marked slices
LOGIT_BIAS = -0.1
SLICE_BLUR = 0.1


@dataclass(frozen=True, eq=False)
class PromptedStack:
    """An image stack, with what is known of one object in it. Arrays have the shape of the stack."""

    stack: Stack
    masks: Mapping[int, Array]  # the object on its marked slices, by index. None is empty
    signs: Array  # 1 or -1 on further voxels that must be inside or outside, and else 0
    has_ends: bool = True  # False for frames, all of which have the object
    prior: Array | None = None  # signed distances in mm, in place of the interpolation of `masks`
    earlier: Array | None = None  # a result that the marks repair

    @cached_property
    def radius(self) -> float:
        """The radius of the largest marked section, in mm."""
        sections = list(self.masks.values())
        if self.earlier is not None:
            sections.append(self.earlier[self.earlier.sum((1, 2)).argmax()])
        area = max(ndimage.binary_fill_holes(mask).sum() for mask in sections)
        return float(np.sqrt(area * self.stack.spacing[1:].prod() / np.pi))

    @property
    def needs_tracking(self) -> bool:
        """Whether the marks are too few to show the object's extent along the stack."""
        return self.prior is None and (len(self.masks) == 1 or self.earlier is not None or not self.has_ends)

    @property
    def slice_distances(self) -> Array:
        """The number of slices from each slice to the nearest marked one."""
        return np.abs(np.arange(len(self.signs))[:, None] - list(self.masks)).min(1)

    @property
    def heights(self) -> Array:
        """`slice_distances` in radii, with the shape (slices, 1, 1)."""
        return (self.slice_distances * self.stack.spacing[0] / self.radius)[:, None, None]

    def interpolate(self) -> Array:
        """Return the geometric prior, as signed distances in radii."""
        if self.prior is not None:
            return self.prior / self.radius
        return (
            interpolate_sections(self.masks, len(self.signs), self.stack.spacing, self.has_ends) / self.radius
        )

    def get_projection(self) -> Array:
        """Return the mask (rows, columns) of all that is known or thought to be inside, on any slice."""
        is_inside = self.signs > 0 if self.earlier is None else (self.signs > 0) | self.earlier
        return np.any([*self.masks.values(), is_inside.any(0)], 0)

    def drop_untrusted_earlier(self) -> PromptedStack:
        """Return a copy whose earlier result has only the pieces on the object, without their leaks.

        It is empty if it still spills over the marks.
        """
        if self.earlier is None:
            return self
        earlier = self.earlier
        has_leaked = MIN_LEAKING_PRECISION <= self._measure_precision(earlier) < MIN_EARLIER_PRECISION
        if has_leaked and self.has_ends:
            earlier = remove_outlined_leaks(earlier, self.masks, self.stack.spacing)
        seeds = np.zeros(earlier.shape, bool)
        if self._measure_precision(earlier) >= MIN_EARLIER_PRECISION:
            for index, mask in self.masks.items():
                seeds[max(index - MIN_REACH_SLICES, 0) : index + MIN_REACH_SLICES + 1] |= mask
        return replace(self, earlier=select_components(earlier & (self.signs >= 0), seeds))

    def _measure_precision(self, earlier: Array) -> float:
        """Return the fraction of `earlier` on the marked slices that is in `masks`, or 1 if it has none."""
        section_size = 0
        overlap = 0
        for index, mask in self.masks.items():
            # An outline may have replaced the earlier section, and then its neighbours stand for it.
            width = 0 if earlier[index].any() else 1
            section = earlier[max(index - width, 0) : index + width + 1].any(0)
            section_size += int(section.sum())
            overlap += int((section & mask).sum())
        return overlap / section_size if section_size else 1

    def find_box(self) -> tuple[slice, ...]:
        """Return the part of the stack that the object may occupy."""
        section_box = compute_bounding_box(self.get_projection())
        extents = np.array([axis_slice.stop - axis_slice.start for axis_slice in section_box])
        margin = CROP_MARGIN * (extents * self.stack.spacing[1:]).max() / self.stack.spacing[1:]
        indices = [*self.masks, *np.flatnonzero((self.signs > 0).any((1, 2)))]
        if self.earlier is not None:
            indices.extend(np.flatnonzero(self.earlier.any((1, 2))))
        slice_margin = 0.5 * np.ptp(indices) + 1
        if self.needs_tracking:
            slice_margin = max(slice_margin, TRACKING_RANGE * self.radius / self.stack.spacing[0])
            margin = 1.5 * margin
        if not self.has_ends:
            slice_margin = len(self.signs)
        box = (slice(min(indices), max(indices) + 1), *section_box)
        return tuple(
            slice(int(max(axis_slice.start - width, 0)), int(min(axis_slice.stop + width, size)))
            for axis_slice, width, size in zip(
                box, np.ceil([slice_margin, *margin]), self.signs.shape, strict=True
            )
        )

    def crop(self, box: tuple[slice, ...]) -> PromptedStack:
        """Return the part in `box`."""
        return replace(
            self,
            stack=replace(self.stack, values=np.asarray(self.stack.values[box])),
            masks={index - box[0].start: mask[box[1:]] for index, mask in self.masks.items()},
            signs=self.signs[box],
            prior=None if self.prior is None else self.prior[box],
            earlier=None if self.earlier is None else self.earlier[box],
        )

    def apply_marks(self, field: Array) -> Array:
        """Return `field` made to agree with the marks, and negative in pieces that touch none."""
        signs = self.signs.copy()
        for index, mask in self.masks.items():
            signs[index] = np.where(mask, 1, -1)
        field = np.where(signs, 2.0 * MAX_LOGIT * signs, field).astype(np.float32)
        is_object = select_components(field > 0, signs > 0)
        if self.stack.missing_mask is not None:
            is_object &= ~self.stack.missing_mask | (signs > 0)
        return np.where(is_object, field, -np.abs(field))


def complete_stack(prompted: PromptedStack, progress: Progress) -> Array:
    """Return logits that are positive on the object of `prompted`, which should be cropped to `find_box`."""
    is_decided = (prompted.signs != 0).all((1, 2))
    is_decided[list(prompted.masks)] = True
    if is_decided.all():
        return prompted.apply_marks(np.zeros(prompted.signs.shape))
    stack = apply_window(prompted.stack, prompted.masks)
    model = AppearanceModel(stack, prompted.masks, prompted.get_projection(), prompted.needs_tracking)
    if prompted.needs_tracking:
        return prompted.apply_marks(_track_object(prompted, model, progress))
    prior = prompted.interpolate()
    is_inside = np.where(prompted.signs, prompted.signs > 0, prior > SURE_INSIDE_DEPTH)
    is_outside = np.where(prompted.signs, prompted.signs < 0, prior < -SURE_OUTSIDE_DISTANCE)
    model.train(is_inside, is_outside, INTERPOLATION_STEPS, progress)
    weights = np.full(
        len(prior), np.interp(_measure_separability(prompted), SEPARABILITY_RANGE, PRIOR_WEIGHT_RANGE)
    )
    weights[: min(prompted.masks)] *= END_WEIGHT_FRACTION
    weights[max(prompted.masks) + 1 :] *= END_WEIGHT_FRACTION
    sigma = SLICE_BLUR * prompted.radius / prompted.stack.spacing[0]
    logits = ndimage.gaussian_filter(model.predict_logits(with_flip=True), sigma, axes=[0])
    return prompted.apply_marks(logits + weights[:, None, None] * prior + LOGIT_BIAS)


def _track_object(prompted: PromptedStack, model: AppearanceModel, progress: Progress) -> Array:
    """Alternate between training and tracking. Each round trusts its answers on more distant slices."""
    spacing = prompted.stack.spacing
    projection = prompted.get_projection()
    outside_distances = (
        -compute_signed_distances(ndimage.binary_fill_holes(projection), spacing[1:]) / prompted.radius
    )
    heights = prompted.heights
    trusted_earlier = np.zeros(prompted.signs.shape, bool) if prompted.earlier is None else prompted.earlier
    is_inside = (prompted.signs > 0) | ndimage.binary_erosion(trusted_earlier, axes=(1, 2))
    is_outside = (prompted.signs < 0) | (outside_distances > SURE_OUTSIDE_DISTANCE + 0.5 * heights)
    # Where the earlier result is as large as the marks, little of the object is missing from it.
    is_whole = trusted_earlier.sum((1, 2)) >= MIN_WHOLE_FRACTION * max(map(np.sum, prompted.masks.values()))
    margins = [0, *(TRACKED_MARGIN * prompted.radius / spacing[1:])]
    is_outside[is_whole] |= ~_dilate(trusted_earlier, np.array(margins))[is_whole]
    is_outside &= ~is_inside
    penalties = _compute_intensity_penalties(prompted, float(model.stack.levels[0].mean()))
    is_outside |= (penalties >= MAX_LOGIT) & ~is_inside
    prior_logits = np.where(trusted_earlier, EARLIER_BONUS, -penalties)
    is_known_inside = is_inside
    is_known_outside = is_outside
    for index, (steps, trusted_height) in enumerate(TRACKING_ROUNDS):
        subtask = progress.subrange(index / len(TRACKING_ROUNDS), (index + 1) / len(TRACKING_ROUNDS))
        model.train(is_inside, is_outside, steps, subtask)
        is_last = index == len(TRACKING_ROUNDS) - 1
        logits = model.predict_logits(with_flip=is_last)
        logits += prior_logits - _measure_bias(logits, prompted.masks)
        logits = np.where(prompted.signs, MAX_LOGIT * prompted.signs, logits)
        field = track_sections(logits, prompted.masks, spacing, prompted.radius)
        if is_last:
            break
        is_trusted = (heights <= trusted_height) | (prompted.slice_distances <= index + 1)[:, None, None]
        is_inside = is_known_inside | (is_trusted & (field > SURE_LOGIT))
        is_near = _dilate(field > 0, TRACKED_MARGIN * prompted.radius / spacing)
        is_in_reach = _dilate(field > 0, np.maximum(prompted.radius / spacing, MIN_REACH_SLICES))
        is_outside = is_known_outside | (is_trusted & (field < -SURE_LOGIT) & ~is_near) | ~is_in_reach
    return field


def _compute_intensity_penalties(prompted: PromptedStack, black_level: float) -> Array:
    """Return how far each voxel's local intensity is outside the range of the marked ones, in logits.

    From one slice, a network learns the object's position as readily as its intensity.
    """
    sigma = INTENSITY_BLUR * prompted.radius / prompted.stack.spacing[1:]
    values = ndimage.gaussian_filter(fill_nonfinite(prompted.stack.values).mean(-1), sigma, axes=(1, 2))
    samples = np.concatenate([values[index][mask] for index, mask in prompted.masks.items()])
    low, median, high = np.percentile(samples, INTENSITY_PERCENTILES)
    # Intensities drift between slices, so the range is never very narrow.
    tolerance = max(high - low, MIN_INTENSITY_RANGE * abs(median - black_level), 1e-12)
    excess = np.maximum(values - high, low - values) / tolerance
    if prompted.has_ends and not prompted.stack.is_ct:
        excess /= 1 + INTENSITY_DRIFT * prompted.heights
    return np.interp(excess, INTENSITY_EXCESS_RANGE, [0, 1.5 * MAX_LOGIT]).astype(np.float32)


def _measure_bias(logits: Array, masks: Mapping[int, Array]) -> float:
    """Return the median of `logits` on the boundaries of `masks`, where it should be 0."""
    samples = [logits[index][find_boundaries(mask)] for index, mask in masks.items()]
    return float(np.median(np.concatenate([*samples, [0]])))


def _dilate(mask: Array, widths: Array) -> Array:
    return ndimage.maximum_filter(mask, 2 * np.ceil(widths).astype(int) + 1)


def _measure_separability(prompted: PromptedStack) -> float:
    """Return how much the intensities inside and outside the marked boundaries differ, from 0 to 1."""
    separabilities = []
    for index, mask in prompted.masks.items():
        values = ndimage.gaussian_filter(fill_nonfinite(prompted.stack.values[index]).mean(-1), 1)
        distances = compute_signed_distances(mask, prompted.stack.spacing[1:])
        is_in_band = np.abs(distances) < max(BAND_WIDTH * prompted.radius, prompted.stack.spacing[1:].max())
        inner, outer = (values[is_in_band & is_side] for is_side in (mask, ~mask))
        if len(inner) and len(outer):
            edges = np.percentile(values[is_in_band], np.linspace(0, 100, 13))
            histograms = [np.histogram(side, edges)[0] / len(side) for side in (inner, outer)]
            separabilities.append(1 - np.minimum(*histograms).sum())
    return float(np.mean(separabilities or [0]))
