"""Instances of one structure: recognising instance labels, and tracking instances across planes."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from napari_deform.data.annotations import EMPTY_MASK, IGNORE, Annotation, group_by_scan, merge_annotations
from napari_deform.data.fits import Fit
from napari_deform.data.names import WORD_PATTERN
from napari_deform.data.structures import DEFAULT_NAME
from napari_deform.geometry.scan import Array

# This many similar objects are instances: a dataset seldom has so many structures of one size and shape.
MIN_INSTANCE_COUNT = 8
MIN_VARYING_INSTANCE_COUNT = 5  # sufficient if the count also varies between cases
# With this many cases, one can test whether a label value has a consistent position, as a tooth's has.
MIN_CASES_FOR_POSITION_TEST = 3
# Thresholds for `_compute_unexplained_variance`.
MAX_SEMANTIC_VARIANCE = 0.1
MIN_INSTANCE_VARIANCE = 0.3
# Objects are similar if the standard deviations of these features are below the limits.
MAX_LOG_SIZE_STD = 0.45  # the log of an object's linear size
MAX_FILL_FRACTION_STD = 0.15  # the fraction of its bounding box that an object fills


def is_unnamed(annotation: Annotation) -> bool:
    """Return whether `annotation` is a mask that is identified only by its label value."""
    return annotation.mask is not None and annotation.name == str(annotation.value)


def has_instance_labels(annotations: Sequence[Annotation]) -> bool:
    """Return whether the label values of `annotations` are instance ids, and not classes.

    That is so if the objects are all similar, and a value has no consistent position across cases.
    """
    if any(annotation.instances is not None for annotation in annotations):
        return True
    cases = list(group_by_scan(filter(is_unnamed, annotations)).values())
    counts = [len(case) for case in cases]
    if max(counts, default=0) < 2:
        return False
    if _are_parts_of_one_object(cases):
        return False
    if not has_similar_masks([annotation for case in cases for annotation in case]):
        return False
    has_varying_count = max(counts) >= MIN_VARYING_INSTANCE_COUNT and len(set(counts)) > 1
    if len(cases) >= MIN_CASES_FOR_POSITION_TEST:
        variance = _compute_unexplained_variance([case for case in cases if len(case) > 1])
        return variance > MIN_INSTANCE_VARIANCE or (variance > MAX_SEMANTIC_VARIANCE and has_varying_count)
    return max(counts) >= MIN_INSTANCE_COUNT or has_varying_count


def _are_parts_of_one_object(cases: Sequence[Sequence[Annotation]]) -> bool:
    """Return whether the same few label values touch in most `cases`, as a nucleus and its cytoplasm do.

    Such parts may be similar and have no consistent position, but instances would vary in number.
    """
    if len({annotation.value for case in cases for annotation in case}) >= MIN_VARYING_INSTANCE_COUNT:
        return False
    are_touching = [all(_is_touching_another(annotation, case) for annotation in case) for case in cases]
    counts = [len(case) for case in cases]
    has_stable_count = counts.count(max(counts)) > len(cases) / 2
    return has_stable_count and sum(are_touching) > len(cases) / 2


def _is_touching_another(annotation: Annotation, case: Sequence[Annotation]) -> bool:
    """Return whether the bounding box of `annotation` touches that of another in `case`."""
    return any(
        all(
            first.start <= second.stop and second.start <= first.stop
            for first, second in zip(annotation.box, other.box, strict=True)
        )
        for other in case
        if other is not annotation
    )


def _compute_unexplained_variance(cases: Sequence[Sequence[Annotation]]) -> float:
    """Return the fraction of the variance of the objects' positions that label values do not explain."""
    offsets_by_value = defaultdict(list)
    for annotations in cases:
        centres = np.array([_get_box_centre(annotation.box) for annotation in annotations])
        for annotation, offset in zip(annotations, centres - centres.mean(0), strict=True):
            offsets_by_value[annotation.value].append(offset)
    unexplained = sum(np.var(offsets, 0).sum() * len(offsets) for offsets in offsets_by_value.values())
    total = sum(np.square(offsets).sum() for offsets in offsets_by_value.values())
    return float(unexplained / (total + 1e-9))


def _get_box_centre(box: tuple[slice, ...]) -> list[float]:
    return [(axis_slice.start + axis_slice.stop) / 2 for axis_slice in box]


def convert_to_instances(annotations: Sequence[Annotation]) -> list[Annotation]:
    """Return `annotations` with the unnamed label values of each scan as instances of one structure."""
    unnamed = [
        replace(annotation, name=DEFAULT_NAME, value=1)
        for annotation in annotations
        if is_unnamed(annotation)
    ]
    named = [annotation for annotation in annotations if not is_unnamed(annotation)]
    return merge_annotations(unnamed, as_instances=True) + named


def merge_instance_masks(annotations: Sequence[Annotation]) -> list[Annotation]:
    """Return `annotations` as instances of one structure if their names only tell the objects apart.

    That is so if no word of a name recurs in another case, or if the names differ only in a number and the
    masks look like instances. Otherwise `annotations` are returned unchanged.
    """
    reserved = [item for item in annotations if item.name.lower() in (IGNORE, EMPTY_MASK)]
    masks = [item for item in annotations if item.name.lower() not in (IGNORE, EMPTY_MASK)]
    cases = group_by_scan(masks)
    if (
        len(cases) < 2
        or len(masks) == len(cases)
        or any(item.mask is None or is_unnamed(item) for item in masks)
    ):
        return list(annotations)
    case_counts = Counter(
        word
        for case in cases.values()
        for word in {word for item in case for word in WORD_PATTERN.findall(item.name)}
    )
    are_instances = max(case_counts.values(), default=0) == 1 and len(masks) >= MIN_VARYING_INSTANCE_COUNT
    matches = [re.fullmatch(r"(\D*)(\d+)", annotation.name) for annotation in masks]
    if all(matches) and len({match[1] for match in matches if match}) == 1:
        values = [int(match[2]) + 1 for match in matches if match]
        numbered = [
            replace(item, name=str(value), value=value) for item, value in zip(masks, values, strict=True)
        ]
        are_instances = has_instance_labels(numbered)
    if not are_instances:
        return list(annotations)
    objects = [replace(annotation, name=DEFAULT_NAME, value=1) for annotation in masks]
    return merge_annotations(objects, as_instances=True) + reserved


def has_similar_masks(annotations: Sequence[Annotation]) -> bool:
    """Return whether the masks of `annotations` are similar in size, shape and intensity."""
    features = []
    for annotation in annotations:
        assert annotation.mask is not None
        pixels = np.asarray(annotation.scan.data[annotation.box])[annotation.mask]
        log_size = np.log(len(pixels)) / annotation.scan.dims
        features.append([log_size, annotation.mask.mean(), np.nanmean(pixels)])
    log_sizes, fill_fractions, intensities = np.transpose(features)
    intensities_by_value = [
        intensities[[annotation.value == value for annotation in annotations]]
        for value in {annotation.value for annotation in annotations}
    ]
    within_value_variances = [group.var() for group in intensities_by_value if len(group) > 2]
    # A label value with a characteristic intensity across cases is a tissue class.
    are_tissues = (
        len(within_value_variances) > 1 and np.mean(within_value_variances) < 0.2 * intensities.var()
    )
    return bool(
        log_sizes.std() < MAX_LOG_SIZE_STD
        and fill_fractions.std() < MAX_FILL_FRACTION_STD
        and not are_tissues
    )


def assign_instance_ids(fits: Sequence[Fit]) -> list[Fit]:
    """Return one structure's `fits` in their order, with instance ids that are consistent across planes."""
    fits_by_plane = defaultdict(list)
    for fit in fits:
        fits_by_plane[fit.plane].append(fit)
    tracker = InstanceTracker()
    relabelled_fits: dict[Fit, Fit] = {}
    for plane in sorted(fits_by_plane, key=lambda plane: [-1 if index is None else index for index in plane]):
        plane_fits = fits_by_plane[plane]
        distinct_fits = [replace(fit, instance=instance_id) for instance_id, fit in enumerate(plane_fits, 1)]
        relabelled_fits |= dict(zip(plane_fits, tracker.relabel_fits(distinct_fits), strict=True))
    return [relabelled_fits[fit] for fit in fits]


class InstanceTracker:
    """Assigns instance ids plane by plane. An object keeps its id while it is near its last position."""

    def __init__(self) -> None:
        # The last centre and radius of each instance, at the index `id - 1`.
        self._tracks: list[tuple[Array, float]] = []

    def relabel_fits(self, fits: Sequence[Fit]) -> list[Fit]:
        """Return the `fits` of the next plane or frame with tracked ids. Equal input ids are one object."""
        sorted_fits = sorted(fits, key=lambda fit: (fit.instance, fit.shape.radius))
        largest_shapes = {fit.instance: fit.shape for fit in sorted_fits}
        centres = [shape.points.mean(0)[:2] for shape in largest_shapes.values()]
        radii = [shape.radius for shape in largest_shapes.values()]
        new_ids = dict(zip(largest_shapes, self.assign_ids(centres, radii), strict=True))
        return [replace(fit, instance=new_ids[fit.instance]) for fit in fits]

    def assign_ids(self, centres: Sequence[Array], radii: Sequence[float]) -> list[int]:
        """Return ids, from 1, for the objects on the next plane, which have `centres` and `radii` in mm."""
        track_indices = {}
        if self._tracks and len(centres):
            track_centres, track_radii = zip(*self._tracks, strict=True)
            distances = cdist(centres, track_centres) / np.add.outer(radii, track_radii)
            matches = zip(*linear_sum_assignment(np.minimum(distances, 2)), strict=True)
            track_indices = {
                int(index): int(track) for index, track in matches if distances[index, track] < 1
            }
        for index, observation in enumerate(zip(centres, radii, strict=True)):
            if index in track_indices:
                self._tracks[track_indices[index]] = observation
            else:
                track_indices[index] = len(self._tracks)
                self._tracks.append(observation)
        return [track_indices[index] + 1 for index in range(len(centres))]
