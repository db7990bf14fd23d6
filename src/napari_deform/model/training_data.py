"""Grouping annotations by structure, and converting them to the label images that the U-Net trains on."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, count
from statistics import median

import numpy as np
from scipy import ndimage

from napari_deform.core.errors import DeformError
from napari_deform.data.annotations import EMPTY_MASK, IGNORE, Annotation, group_by_scan
from napari_deform.data.assessment import format_indices
from napari_deform.data.instances import convert_to_instances, has_instance_labels, is_unnamed
from napari_deform.data.structures import DEFAULT_NAME, Structure, assign_label_values
from napari_deform.geometry.masks import compute_bounding_box, paint_masks
from napari_deform.geometry.scan import Array, Plane, Scan, get_patient_keys
from napari_deform.networks.unet.stacks import IGNORE_LABEL, LabelledStack, Stack, as_stack

MIN_ENCLOSED_FRACTION = 0.8  # of a structure's pixels in another's annotation, for it to count as nested
MIN_OVERLAP_FRACTION = 0.05  # of the smaller structure. Less is the imprecision of adjacent outlines
BORDER_HALF_WIDTH = 0.12  # of the border between two instances, in instance radii
CONTEXT_SLICE_COUNT = 12  # unlabelled slices kept beyond the labelled ones, as neighbouring-slice inputs
SPECIAL_CLASSES = {IGNORE: IGNORE_LABEL, EMPTY_MASK: 0}  # by annotation name

# An uncalibrated pixel counts as 1 mm. Calibrated pixels may differ from that by this factor.
MAX_UNCALIBRATED_RATIO = 2


def resolve_label_mode(
    annotations: Sequence[Annotation], label_mode: str | None
) -> tuple[list[Annotation], list[str]]:
    """Return `annotations` with their label values read as `label_mode`, and a note if that was ambiguous.

    `label_mode` is "structures", "instances", or None to infer it from the labels.
    """
    unnamed_counts = Counter(annotation.scan for annotation in annotations if is_unnamed(annotation))
    has_instance_images = any(annotation.instances is not None for annotation in annotations)
    is_ambiguous = max(unnamed_counts.values(), default=0) > 1 or has_instance_images
    if not label_mode:
        label_mode = "instances" if has_instance_labels(annotations) else "structures"
    if label_mode == "instances":
        resolved = convert_to_instances(annotations)
        note = "Label values were taken as instances of one structure."
    elif has_instance_images:
        raise DeformError("the labels hold too many values for each to be a structure; pick some")
    else:
        resolved = list(annotations)
        note = "Label values were taken as structures, not as instances of one."
    return resolved, [note] if is_ambiguous else []


def describe_repairs(annotations: Sequence[Annotation]) -> list[str]:
    """Return a note that names the cases whose `annotations` were repaired, or none."""
    names = [
        scan.name or "unnamed" for scan in group_by_scan(item for item in annotations if item.is_repaired)
    ]
    if not names:
        return []
    return [
        f"An outline was filled, or the edge of a resized mask restored, in {format_indices('case', names)}."
    ]


def check_consistent_calibration(annotations: Sequence[Annotation]) -> None:
    """Raise `DeformError` if some scans have no pixel size, and those of the others are far from 1 mm."""
    scans = list(dict.fromkeys(annotation.scan for annotation in annotations))
    pixel_sizes = [min(scan.spacing) for scan in scans if scan.unit == "mm"]
    uncalibrated_names = [scan.name or "an unnamed scan" for scan in scans if scan.unit != "mm"]
    if not pixel_sizes or not uncalibrated_names:
        return
    pixel_size = median(pixel_sizes)
    if not 1 / MAX_UNCALIBRATED_RATIO <= pixel_size <= MAX_UNCALIBRATED_RATIO:
        raise DeformError(
            f"{', '.join(uncalibrated_names)}: there is no pixel size, but the other scans have pixels of "
            f"{pixel_size:.3g} mm; calibrate all scans, or none"
        )


def infer_patient_keys(scans: Sequence[Scan]) -> list[Hashable]:
    """Return a key for each of `scans`, such that cross-validation by key keeps a patient's scans together.

    If no patient is known, consecutive scans share a key in pairs, as one patient's are often adjacent.
    """
    keys = get_patient_keys(scans)
    if len(keys) >= 4 and all(key is scan for scan, key in keys.items()):
        keys = {scan: index // 2 for index, scan in enumerate(keys)}
    return [keys[scan] for scan in scans]


def group_by_structure(annotations: Iterable[Annotation]) -> dict[Structure, list[Annotation]]:
    """Return `annotations` grouped by structure and ordered by label value, without ignored or empty ones."""
    by_name = defaultdict(list)
    for annotation in annotations:
        if annotation.name.lower() not in SPECIAL_CLASSES:
            by_name[annotation.name].append(annotation)
    if not by_name:
        raise DeformError("there are no examples to train on; outline the structure in a few images first")
    # One structure often has two names: masks saved as 0/1 and 0/255, or named and unnamed outlines.
    alias = "255" if set(by_name) == {"1", "255"} else DEFAULT_NAME
    if len(by_name) == 2 and alias in by_name:
        (name,) = set(by_name) - {alias}
        if not _collect_scan_planes(by_name[name]) & _collect_scan_planes(by_name[alias]):
            by_name[name] += by_name.pop(alias)
    groups = sorted(by_name.items(), key=lambda item: item[1][0].value or 0)
    requested_values = {
        name: next((annotation.value for annotation in group if annotation.value), None)
        for name, group in groups
    }
    values = assign_label_values(requested_values)
    return {Structure(name, values[name], group[0].colour): group for name, group in groups}


def _collect_scan_planes(annotations: list[Annotation]) -> set[tuple[object, object]]:
    """Return the (scan name, plane) pairs that `annotations` occupy. A mask has the plane None."""
    return {
        (annotation.scan.name or annotation.scan, plane)
        for annotation in annotations
        for plane in (annotation.planes if annotation.mask is None else [None])
    }


def split_overlapping_structures(annotations: Sequence[Annotation]) -> list[list[Annotation]]:
    """Return `annotations` in groups within which no two structures partly overlap.

    A U-Net gives each pixel one class, so it can learn nested structures but not partly overlapping ones.
    Every group has the ignored regions and the empty masks.
    """
    # The values of a label image cannot overlap.
    named = [
        item for item in annotations if not is_unnamed(item) and item.name.lower() not in SPECIAL_CLASSES
    ]
    names = list(dict.fromkeys(annotation.name for annotation in named))
    if not 1 < len(names) < IGNORE_LABEL:
        return [list(annotations)]
    overlaps = np.zeros((len(names) + 1,) * 2)
    for scan, scan_annotations in group_by_scan(named).items():
        classes = {annotation: names.index(annotation.name) + 1 for annotation in scan_annotations}
        _accumulate_overlaps(_rasterize_annotations(scan, classes), classes, overlaps)
    sizes = overlaps.sum(1)
    fractions = (overlaps + overlaps.T) / np.maximum(np.minimum.outer(sizes, sizes), 1)
    is_conflict = ((fractions > MIN_OVERLAP_FRACTION) & (fractions < MIN_ENCLOSED_FRACTION))[1:, 1:]

    group_indices: dict[str, int] = {}
    for name, conflicts in zip(names, is_conflict, strict=True):
        used_indices = {group_indices.get(other) for other in compress(names, conflicts)}
        group_indices[name] = next(index for index in count() if index not in used_indices)
    return [
        [
            annotation
            for annotation in annotations
            if group_indices.get(annotation.name, 0) == index or annotation.name.lower() in SPECIAL_CLASSES
        ]
        for index in range(max(group_indices.values()) + 1)
    ]


@dataclass(frozen=True, eq=False)
class TrainingStacks:
    """The U-Net's training data."""

    # By (scan, frame, slice axis): the stack, and the index of its first slice in the scan.
    stacks: Mapping[tuple[Scan, int | None, int], tuple[LabelledStack, int]]
    axis: int  # the slice axis of most annotations
    parent_classes: list[int]  # for each structure, the class that encloses it, or 0

    @classmethod
    def from_annotations(
        cls,
        class_annotations: Sequence[Sequence[Annotation]],
        all_annotations: Sequence[Annotation],
        channel_count: int = 0,
    ) -> TrainingStacks:
        """Return a stack for each annotated scan, frame and slice axis.

        `class_annotations` has the annotations of each class from 1. The ignored regions and empty masks come
        from `all_annotations`. `channel_count` is the network's, or 0 for that of the scans.
        """
        structure_count = len(class_annotations)
        classes = {
            annotation: class_index
            for class_index, annotations in enumerate(class_annotations, 1)
            for annotation in annotations
        }
        default_axis = Counter(_get_slice_axis(annotation) for annotation in classes).most_common(1)[0][0]
        for annotation in all_annotations:
            if annotation.name.lower() in SPECIAL_CLASSES:
                classes[annotation] = SPECIAL_CLASSES[annotation.name.lower()]
        scan_channel_count = _resolve_channel_count([annotation.scan for annotation in classes])
        channel_count = channel_count or scan_channel_count
        if channel_count not in (1, scan_channel_count):
            raise DeformError(
                f"the model was trained on {channel_count} channels, "
                f"and these scans have {scan_channel_count}"
            )
        classes_by_scan: dict[Scan, dict[Annotation, int]] = defaultdict(dict)
        for annotation, class_index in classes.items():
            classes_by_scan[annotation.scan][annotation] = class_index

        stacks = {}
        overlaps = np.zeros((structure_count + 1,) * 2)
        for scan, scan_classes in classes_by_scan.items():
            labels = _rasterize_annotations(scan, scan_classes)
            instances = _rasterize_class_instances(scan, scan_classes)
            instance_borders = _find_instance_borders(scan, scan_classes)
            _accumulate_overlaps(labels, scan_classes, overlaps)
            annotated_slices = _find_annotated_slices(scan_classes, structure_count, default_axis)
            for (frame, axis), is_annotated in annotated_slices.items():
                stack = Stack.from_scan(scan if frame is None else scan.get_frame(frame), axis, channel_count)
                slab = _get_annotated_slab(is_annotated)
                labelled = LabelledStack(
                    replace(stack, values=stack.values[slab]),
                    as_stack(labels, frame, axis)[slab],
                    is_annotated[slab],
                    None if instance_borders is None else as_stack(instance_borders, frame, axis)[slab],
                    {index: as_stack(ids, frame, axis)[slab] for index, ids in instances.items()},
                )
                stacks[scan, frame, axis] = (labelled, slab.start)
        return cls(stacks, default_axis, _infer_parent_classes(overlaps))

    @property
    def labelled_stacks(self) -> list[LabelledStack]:
        return [labelled for labelled, _ in self.stacks.values() if labelled.is_annotated.any()]

    @property
    def scan_frames(self) -> list[tuple[Scan, int | None]]:
        """The scan and frame of each of `labelled_stacks`."""
        return [
            (scan, frame)
            for (scan, frame, _), (labelled, _) in self.stacks.items()
            if labelled.is_annotated.any()
        ]

    def make_unlabelled_stacks(self, scans: Sequence[Scan], channel_count: int) -> list[Stack]:
        """Return stacks of those `scans` that match `channel_count` and a labelled scan's dims and unit.

        A time series contributes its middle frame.
        """
        labelled_formats = {(scan.dims, scan.unit) for scan, _ in self.scan_frames}
        stacks = []
        for scan in scans:
            if (scan.dims, scan.unit) in labelled_formats and channel_count in (1, scan.channel_count):
                frame_scan = scan.get_frame(len(scan.data) // 2) if scan.has_time_axis else scan
                stacks.append(Stack.from_scan(frame_scan, self.axis, channel_count))
        return stacks

    def exclude(self, scans: Collection[Scan], planes: Collection[tuple[Scan, Plane]]) -> TrainingStacks:
        """Return a copy in which `scans`, and `planes` of other scans, are unannotated."""
        stacks = {}
        for (scan, frame, axis), (labelled, first_slice) in self.stacks.items():
            is_annotated = labelled.is_annotated & (scan not in scans)
            for plane_scan, plane in planes:
                if plane_scan is scan:
                    plane_frame, plane_axis, slice_index = _locate_plane(scan, plane)
                    if (plane_frame, plane_axis) == (frame, axis):
                        is_annotated[slice_index - first_slice] = False
            stacks[scan, frame, axis] = (replace(labelled, is_annotated=is_annotated), first_slice)
        return replace(self, stacks=stacks)


def _locate_plane(scan: Scan, plane: Plane) -> tuple[int | None, int, int]:
    """Return the frame, the slice axis and the slice index of `plane`."""
    frame = plane[0] if scan.has_time_axis else None
    for axis, slice_index in enumerate(plane[scan.has_time_axis :]):
        if slice_index is not None:
            return frame, axis, slice_index
    return frame, 0, 0


def _get_slice_axis(annotation: Annotation) -> int:
    return _locate_plane(annotation.scan, annotation.planes[0])[1]


def _get_annotated_slab(is_annotated: Array) -> slice:
    """Return the range from the first annotated slice to the last, with context slices at both ends."""
    slice_indices = np.flatnonzero(is_annotated.any(1))
    return slice(max(slice_indices[0] - CONTEXT_SLICE_COUNT, 0), slice_indices[-1] + CONTEXT_SLICE_COUNT + 1)


def _find_annotated_slices(
    classes: Mapping[Annotation, int], structure_count: int, default_axis: int
) -> dict[tuple[int | None, int], Array]:
    """Return `LabelledStack.is_annotated` (slices, structures) for each frame and slice axis of one scan.

    A solid annotation covers every slice of its frames, and an empty mask covers everything. Any other
    annotation covers only its own planes.
    """
    scan = next(iter(classes)).scan
    masks: dict[tuple[int | None, int], Array] = {}

    def get_or_create_mask(frame: int | None, axis: int) -> Array:
        slice_count = scan.data.shape[scan.has_time_axis + axis] if scan.dims == 3 else 1
        return masks.setdefault((frame, axis), np.zeros((slice_count, structure_count), bool))

    for annotation, class_index in classes.items():
        if class_index == 0:
            frames: Sequence[int | None] = range(len(scan.data)) if scan.has_time_axis else [None]
            for frame in frames:
                get_or_create_mask(frame, default_axis)[:] = True
        elif class_index != IGNORE_LABEL:
            for plane in annotation.planes:
                frame, axis, slice_index = _locate_plane(scan, plane)
                if annotation.is_solid:
                    get_or_create_mask(frame, default_axis)[:, class_index - 1] = True
                else:
                    get_or_create_mask(frame, axis)[slice_index, class_index - 1] = True
    return masks


def _rasterize_annotations(scan: Scan, classes: Mapping[Annotation, int]) -> Array:
    """Return a label image of class indices on the grid of `scan`."""
    masks = [
        (box, mask, class_index)
        for annotation, class_index in classes.items()
        if class_index
        for box, mask in annotation.fill_masks()
    ]
    return paint_masks(np.zeros(scan.data.shape, np.uint8), masks)


def _rasterize_instances(scan: Scan, annotation: Annotation) -> Array | None:
    """Return a label image of the instance ids of `annotation`, or None if no two instances can touch."""
    if annotation.instances is not None:
        instance_labels = np.zeros(scan.data.shape, np.int32)
        instance_labels[annotation.box] = annotation.instances
        return instance_labels
    if len(annotation.drawings) > 1 and len(annotation.pieces) > len(annotation.planes):
        masks = [
            (box, mask, instance_id) for instance_id, (box, mask) in enumerate(annotation.fill_masks(), 1)
        ]
        return paint_masks(np.zeros(scan.data.shape, np.int32), masks)
    return None


def _rasterize_class_instances(scan: Scan, classes: Mapping[Annotation, int]) -> dict[int, Array]:
    """Return a label image of instance ids for each class with an annotation in which instances can touch."""
    instances: dict[int, Array] = {}
    for annotation, class_index in classes.items():
        instance_labels = _rasterize_instances(scan, annotation) if 0 < class_index < IGNORE_LABEL else None
        if instance_labels is not None:
            earlier = instances.setdefault(class_index, np.zeros_like(instance_labels))
            np.copyto(earlier, instance_labels + earlier.max(), where=instance_labels > 0)
    return instances


def _find_instance_borders(scan: Scan, classes: Mapping[Annotation, int]) -> Array | None:
    """Return a mask of where instances of one structure touch within their planes, or None if none do."""
    instance_borders = None
    for annotation, class_index in classes.items():
        instance_labels = _rasterize_instances(scan, annotation) if 0 < class_index < IGNORE_LABEL else None
        if instance_labels is None:
            continue
        box = compute_bounding_box(instance_labels)
        axes = annotation.plane_axes
        cropped = instance_labels[box]
        plane_count = np.count_nonzero(cropped.any(tuple(axes))) if annotation.instances is not None else 1
        instance_count = len(np.unique(cropped[cropped > 0]))
        mean_radius = np.sqrt(np.count_nonzero(cropped) / (instance_count * plane_count) / np.pi)
        filter_size = 2 * max(1, round(BORDER_HALF_WIDTH * mean_radius)) + 1
        max_ids = ndimage.maximum_filter(cropped, filter_size, axes=axes)
        min_ids = ndimage.minimum_filter(
            np.where(cropped > 0, cropped, max_ids.max()), filter_size, axes=axes
        )
        is_border = max_ids > min_ids
        if is_border.any():
            if instance_borders is None:
                instance_borders = np.zeros(scan.data.shape, bool)
            instance_borders[box] |= is_border
    return instance_borders


def _accumulate_overlaps(labels: Array, classes: Mapping[Annotation, int], overlaps: Array) -> None:
    """Add to `overlaps[a, b]` the number of pixels labelled b that lie within the annotations of class a."""
    for annotation, class_index in classes.items():
        if 0 < class_index < IGNORE_LABEL:
            for box, mask in annotation.fill_masks():
                overlaps[class_index] += np.bincount(labels[box][mask], minlength=IGNORE_LABEL + 1)[
                    : len(overlaps)
                ]


def _infer_parent_classes(overlaps: Array) -> list[int]:
    """Return for each structure the smallest larger class that encloses it, or 0."""
    label_sizes = overlaps.diagonal()
    annotation_sizes = overlaps.sum(1)
    is_larger = annotation_sizes[:, None] > annotation_sizes
    encloses = (overlaps > MIN_ENCLOSED_FRACTION * label_sizes) & is_larger
    return [
        int(np.where(is_parent, annotation_sizes, np.inf).argmin()) if is_parent.any() else 0
        for is_parent in encloses.T[1:]
    ]


def _resolve_channel_count(scans: Sequence[Scan]) -> int:
    """Return the channel count of `scans`. A mix of colour and greyscale images is read as greyscale."""
    scan_by_count = {scan.channel_count: scan for scan in scans}
    if len(scan_by_count) == 1:
        return scans[0].channel_count
    if all(scan.is_colour or scan.channel_count == 1 for scan in scans):
        return 1
    details = ", ".join(f"{scan.name or 'one'} has {size}" for size, scan in sorted(scan_by_count.items()))
    raise DeformError(f"the scans have different numbers of channels: {details}")
