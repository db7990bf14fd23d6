"""Quality assessment of a result: each structure's expected Dice, and the flags that request a review."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
from scipy import ndimage

from napari_deform.data.assessment import Assessment, Flag, FlagKind
from napari_deform.data.fits import MIN_INSTANCE_CONFIDENCE, Fit, compute_mean_confidence
from napari_deform.deformation.posterior import LOW_CONFIDENCE
from napari_deform.deformation.segmenter import Segmenter
from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.sampling import find_missing_regions
from napari_deform.geometry.scan import Array, Plane
from napari_deform.model.mask_checks import clip_to_training_size, find_gaps_and_jumps, is_truncated
from napari_deform.model.result import Segmentation
from napari_deform.networks.unet.inference import PredictionRecord
from napari_deform.networks.unet.postprocessing import find_omitted_objects, get_min_object_radius
from napari_deform.networks.unet.stacks import Stack, as_stack, get_stack_spacing
from napari_deform.networks.unet.statistics import StructureStatistics, compute_relative_positions
from napari_deform.networks.unet.uncertainty import FAR_WEIGHT, SoftDiceTerms

# A result is flagged if its soft Dice error exceeds both this multiple of the median and the next value.
MAX_RELATIVE_UNCERTAINTY = 2.6
MIN_FLAGGED_ERROR = 0.09
# Beyond either of these it is flagged, however typical that is for the structure.
MAX_SOFT_DICE_ERROR = 0.3
MIN_EXPECTED_DICE = 0.65
# The slices, rows and columns around a mask in which NaN may hide a part of it.
MISSING_CONTACT_SHAPE = (3, 7, 7)
MAX_UNCERTAIN_INSTANCE_FRACTION = 0.35
MAX_OMITTED_INSTANCE_FRACTION = 0.02  # of their area
ABSENT_EXPECTED_DICE = 0.9  # of an empty result, if the structure was also absent in some training cases


@dataclass
class _FrameAssessment:
    """The assessment of one 2D image or volume."""

    expected_dice: float | None = None
    relative_uncertainty: float = 0
    flags: list[Flag] = field(default_factory=list)
    suspect_planes: list[Plane] = field(default_factory=list)  # worst first


def assess_structure(
    segmenter: Segmenter,
    result: Segmentation,
    records: Sequence[PredictionRecord],
    plane: Plane | None,
    covers_all_slices: bool,
) -> Assessment:
    """Return the assessment of the structure of `segmenter` in `result`, from the U-Net's `records`.

    `plane` is the plane in view if only its frame was fitted. `covers_all_slices` is false if only some
    slices were fitted.
    """
    return _StructureAssessor(segmenter, result, records, covers_all_slices).assess(plane)


class _StructureAssessor:
    def __init__(
        self,
        segmenter: Segmenter,
        result: Segmentation,
        records: Sequence[PredictionRecord],
        covers_all_slices: bool,
    ) -> None:
        self.scan = result.scan
        self.records = records
        self.covers_all_slices = covers_all_slices
        self.network_class = segmenter.mask_class
        self.statistics = self.network_class.statistics if self.network_class else StructureStatistics()
        self.fits = [fit for fit in result.parts if fit.structure == segmenter.structure]
        self.labels = result.mask
        self.label_value = segmenter.structure.value
        self.all_label_values = [structure.value for structure in result.structures]
        self.mask = self.labels == self.label_value
        self.slice_axis = _get_slice_axis(self.fits, segmenter, result)
        self.is_only_structure = len(result.structures) == 1
        self.is_closed = not segmenter.is_open
        self.has_instances = segmenter.has_instances
        # None if the structure has a varying number of instances.
        self.max_components = self.network_class.component_statistics.max_count if self.network_class else 1

    def assess(self, plane: Plane | None) -> Assessment:
        if not self.fits:
            return self._assess_absence()
        if self.scan.has_time_axis:
            return self._assess_time_series(plane)
        assessment = self._assess_frame(None)
        return Assessment(
            assessment.expected_dice,
            tuple(assessment.flags),
            worst_plane=next(iter(assessment.suspect_planes), None),
            relative_uncertainty=assessment.relative_uncertainty,
        )

    def _assess_absence(self) -> Assessment:
        is_calibrated = self.statistics.median_dice_error is not None
        if (self.statistics.may_be_absent or self.has_instances) and self._has_missing_values():
            return Assessment(flags=(Flag(FlagKind.MISSING_VALUES),))
        if self.statistics.may_be_absent:
            expected_dice = ABSENT_EXPECTED_DICE if is_calibrated else None
            return Assessment(expected_dice, remarks=(Flag(FlagKind.ABSENT_AS_IN_TRAINING),))
        expected_dice = 0.0 if is_calibrated else None
        return Assessment(expected_dice, (Flag(FlagKind.NOT_FOUND),), relative_uncertainty=np.inf)

    def _has_missing_values(self) -> bool:
        data = np.asarray(self.scan.data)
        return find_missing_regions(data.reshape(-1, *data.shape[-2:])) is not None

    def _assess_time_series(self, plane: Plane | None) -> Assessment:
        """Combine the frames' assessments. If `plane` is None, also flag empty frames and jumps in time."""
        fitted_frames = sorted({fit.plane[0] or 0 for fit in self.fits})
        assessments = {frame: self._assess_frame(frame) for frame in fitted_frames}
        frames_by_flag = defaultdict(list)
        for frame, assessment in assessments.items():
            for flag in assessment.flags:
                frames_by_flag[flag].append(frame)
        flags = [replace(flag, frames=tuple(frames)) for flag, frames in frames_by_flag.items()]
        worst_frame = max(
            assessments,
            key=lambda frame: (bool(assessments[frame].flags), assessments[frame].relative_uncertainty),
        )
        worst_plane = next(iter(assessments[worst_frame].suspect_planes), self._make_frame_plane(worst_frame))
        remarks = []
        empty_frames = tuple(frame for frame in range(len(self.mask)) if frame not in assessments)
        if plane is None and empty_frames:
            empty_frames_flag = Flag(FlagKind.NOT_FOUND_IN_FRAMES, frames=empty_frames)
            if self.statistics.may_be_absent:
                remarks.append(empty_frames_flag)
            else:
                flags.append(empty_frames_flag)
                if not frames_by_flag:
                    worst_plane = self._make_frame_plane(empty_frames[0])
        if plane is None and self.is_closed and self.mask.any():
            _, jump_frames = find_gaps_and_jumps(self.mask)
            if jump_frames:
                flags.append(Flag(FlagKind.FRAME_JUMP, frames=tuple(jump_frames)))
                worst_plane = self._make_frame_plane(jump_frames[0])
        dice_values = [assessment.expected_dice for assessment in assessments.values()]
        expected_dice = min((dice for dice in dice_values if dice is not None), default=None)
        uncertainties = [assessment.relative_uncertainty for assessment in assessments.values()]
        uncertainty = float(np.median(uncertainties))
        return Assessment(expected_dice, tuple(flags), tuple(remarks), worst_plane, uncertainty)

    def _assess_frame(self, frame: int | None) -> _FrameAssessment:
        mask = self.mask if frame is None else self.mask[frame]
        fits = [fit for fit in self.fits if frame is None or fit.plane[0] == frame]
        records = [record for record in self.records if record.frame == frame]
        soft_dice_error, worst_plane = self._compute_soft_dice_error(mask, frame, records)
        relative_uncertainty = soft_dice_error / self.statistics.median_soft_dice_error
        expected_dice = self.statistics.estimate_dice(soft_dice_error) if records else None
        assessment = _FrameAssessment(expected_dice, relative_uncertainty)
        worst_slices: tuple[int, ...] = ()
        if worst_plane and mask.ndim == 3:
            worst_slices = tuple(index for index in worst_plane[-3:] if index is not None)
        is_faint = compute_mean_confidence(fits) < LOW_CONFIDENCE
        is_unusual = relative_uncertainty > MAX_RELATIVE_UNCERTAINTY and soft_dice_error > MIN_FLAGGED_ERROR
        has_low_dice = expected_dice is not None and expected_dice < MIN_EXPECTED_DICE
        if is_unusual and is_faint:
            assessment.flags.append(Flag(FlagKind.UNUSUAL_SCAN))
        elif is_unusual:
            assessment.flags.append(Flag(FlagKind.UNUSUALLY_UNCERTAIN, worst_slices))
        elif soft_dice_error > MAX_SOFT_DICE_ERROR or has_low_dice:
            assessment.flags.append(Flag(FlagKind.UNCERTAIN, worst_slices))
        elif self.has_instances:
            if (
                np.mean([fit.confidence < MIN_INSTANCE_CONFIDENCE for fit in fits])
                > MAX_UNCERTAIN_INSTANCE_FRACTION
            ):
                assessment.flags.append(Flag(FlagKind.UNCERTAIN_INSTANCES))
        elif is_faint:
            assessment.flags.append(Flag(FlagKind.FAINT_BOUNDARY))
        if mask.any():
            self._add_geometry_flags(as_stack(mask, None, self.slice_axis), frame, records, assessment)
        else:
            assessment.flags.append(Flag(FlagKind.EMPTY_MASK))
        if records and self._may_be_hidden(mask, records[0].probability_map.stack):
            assessment.flags.append(Flag(FlagKind.MISSING_VALUES))
        for record in records:
            if record.is_search and self.is_closed:
                self._add_omission_flag(mask, record, assessment)
        if worst_plane:
            assessment.suspect_planes.append(worst_plane)
        return assessment

    def _may_be_hidden(self, mask: Array, stack: Stack) -> bool:
        """Return whether NaN regions of `stack` may hide a part of `mask`, or further instances."""
        if stack.missing_mask is None or self.has_instances:
            return stack.missing_mask is not None
        neighbourhood = ndimage.maximum_filter(as_stack(mask, None, stack.axis), MISSING_CONTACT_SHAPE)
        return bool((neighbourhood & stack.missing_mask).any())

    def _compute_soft_dice_error(
        self, mask: Array, frame: int | None, records: Sequence[PredictionRecord]
    ) -> tuple[float, Plane | None]:
        """Return the error of `mask`, and the plane on or next to it with the most expected pixel errors."""
        errors_by_plane: dict[Plane, float] = defaultdict(float)
        numerator = 0.0
        denominator = 1e-9
        for record in records:
            assert self.network_class is not None
            probability_map = record.probability_map
            classes = [self.network_class.class_index]
            if self.is_only_structure:
                classes = probability_map.network.postprocessing.get_nested_classes(classes[0])
            axis = probability_map.stack.axis
            sampled_mask = as_stack(mask, None, axis)[probability_map.strided_stack_box]
            probabilities = probability_map.resample_to_scan(probability_map.probabilities[:, classes].sum(1))
            far_weight = FAR_WEIGHT if record.is_search else 0.0
            terms = SoftDiceTerms.from_probabilities(probabilities, sampled_mask, far_weight)
            denominator += terms.denominators.sum()
            numerator += terms.expected_errors.sum()
            is_near_mask = ndimage.binary_dilation(sampled_mask.any((1, 2)))
            slice_indices = probability_map.slice_indices[is_near_mask].tolist()
            for slice_index, errors in zip(slice_indices, terms.expected_errors[is_near_mask], strict=True):
                errors_by_plane[self._make_slice_plane(frame, slice_index, axis)] += errors
        worst_plane = None
        if self.scan.data.ndim > 2:
            worst_plane = max(errors_by_plane, key=errors_by_plane.__getitem__, default=None)
        return float(numerator / denominator), worst_plane

    def _add_omission_flag(self, mask: Array, record: PredictionRecord, assessment: _FrameAssessment) -> None:
        """Flag the objects that the network of `record` is sure of, and that `mask` lacks."""
        assert self.network_class is not None
        probability_map = record.probability_map
        stack = probability_map.stack
        stack_mask = as_stack(mask, None, stack.axis)
        box = probability_map.strided_stack_box
        probabilities = probability_map.resample_to_scan(
            probability_map.probabilities[:, self.network_class.class_index]
        )
        sample_size = np.sqrt(stack.spacing[1:].prod() * box[1].step * box[2].step)
        zoom = probability_map.pixel_size / probability_map.network.plan.pixel_size
        min_radius = zoom * get_min_object_radius(self.network_class.component_statistics) / sample_size
        omitted_areas = find_omitted_objects(probabilities, stack_mask[box], min_radius).sum((1, 2))
        # Among many instances, a sliver at the border is no reason to review the whole image.
        tolerance = MAX_OMITTED_INSTANCE_FRACTION * stack_mask[box].sum() if self.has_instances else 0
        if omitted_areas.sum() > tolerance:
            slice_index = int(probability_map.slice_indices[omitted_areas.argmax()])
            assessment.flags.append(Flag(FlagKind.OMITTED_OBJECT, (slice_index,) if mask.ndim == 3 else ()))
            if self.scan.data.ndim > 2:
                assessment.suspect_planes.append(
                    self._make_slice_plane(record.frame, slice_index, stack.axis)
                )

    def _add_geometry_flags(
        self,
        mask: Array,
        frame: int | None,
        records: Sequence[PredictionRecord],
        assessment: _FrameAssessment,
    ) -> None:
        """Check the size, position, truncation and continuity of `mask` (slices, rows, columns)."""
        is_complete = self.covers_all_slices or len(mask) == 1
        if not self.is_closed or self.max_components is None or not is_complete:
            return
        if len(mask) > 1 and not self.statistics.has_seen_ends:
            assessment.flags.append(Flag(FlagKind.UNSEEN_ENDS))
            assessment.expected_dice = None  # it was estimated on the labelled slices only
        zoom: float = 1
        if records and self.scan.unit == "px":  # without a pixel size, only the resolution may differ
            probability_map = records[0].probability_map
            zoom = probability_map.pixel_size / probability_map.network.plan.pixel_size
        size = np.count_nonzero(mask) * self.scan.spacing.prod() / zoom**2
        plausible_size = clip_to_training_size(size, self.statistics)
        if plausible_size != size:
            assessment.flags.append(Flag(FlagKind.TOO_SMALL if size < plausible_size else FlagKind.TOO_LARGE))
            # With low uncertainty, the structure may really have that size.
            if assessment.expected_dice is not None and assessment.relative_uncertainty > 1:
                assessment.expected_dice *= float(2 * min(size, plausible_size) / (size + plausible_size))
        if self._is_on_wrong_side(frame):
            assessment.flags.append(Flag(FlagKind.WRONG_SIDE))
            if assessment.expected_dice is not None:
                assessment.expected_dice /= 2
        if is_truncated(mask, self.statistics):
            assessment.flags.append(Flag(FlagKind.TRUNCATED))
        if len(mask) > 2:
            self._add_continuity_flags(mask, frame, assessment)

    def _add_continuity_flags(self, mask: Array, frame: int | None, assessment: _FrameAssessment) -> None:
        gap_indices, jump_indices = find_gaps_and_jumps(mask)
        if self.max_components != 1:
            gap_indices = []
        for kind, indices in ((FlagKind.MISSING_SLICES, gap_indices), (FlagKind.SLICE_JUMP, jump_indices)):
            if indices:
                assessment.flags.append(Flag(kind, tuple(indices)))
                planes = [self._make_slice_plane(frame, index, self.slice_axis) for index in indices]
                assessment.suspect_planes += planes

    def _is_on_wrong_side(self, frame: int | None) -> bool:
        """Return whether the offset from the other structures is clearly opposite to that in training."""
        if not self.network_class or not any(self.statistics.relative_position):
            return False
        all_statistics = self.network_class.network.statistics
        if len(self.all_label_values) != len(all_statistics):
            return False
        labels = as_stack(self.labels, frame, self.slice_axis)
        is_present = np.isin(self.all_label_values, labels[compute_bounding_box(labels)])
        present_values = list(compress(self.all_label_values, is_present))
        offsets = compute_relative_positions(
            labels, present_values, get_stack_spacing(self.scan, self.slice_axis)
        )
        if offsets is None:
            return False
        index = present_values.index(self.label_value)
        expected_offset = np.array(self.statistics.relative_position)
        if not is_present.all():  # the others' centroid then lies elsewhere
            expected_offsets = np.array([item.relative_position for item in all_statistics])[is_present]
            from_present = expected_offset - np.delete(expected_offsets, index, 0).mean(0)
            from_present *= 1 - 1 / len(all_statistics)
            expected_offset = from_present * (from_present * expected_offset > expected_offset**2 / 3)
        return bool((offsets[index] * expected_offset < -(expected_offset**2) / 2).any())

    def _make_frame_plane(self, frame: int) -> Plane:
        return frame, *[None] * self.scan.dims

    def _make_slice_plane(self, frame: int | None, slice_index: int, slice_axis: int) -> Plane:
        time_part = (frame,) if self.scan.has_time_axis else ()
        spatial_part: list[int | None] = [None] * self.scan.dims
        if self.scan.dims == 3:
            spatial_part[slice_axis] = slice_index
        return *time_part, *spatial_part


def _get_slice_axis(fits: Sequence[Fit], segmenter: Segmenter, result: Segmentation) -> int:
    """Return the spatial axis along which a volume was sliced for fitting."""
    spatial_part = fits[0].plane[result.scan.has_time_axis :] if fits else ()
    default_axis = segmenter.mask_class.network.plan.axis if segmenter.mask_class else 0
    return next((axis for axis, index in enumerate(spatial_part) if index is not None), default_axis)
