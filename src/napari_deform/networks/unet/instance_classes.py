"""Deciding from the training labels which structures are sets of instances, as cells are."""

from collections.abc import Sequence

import numpy as np
from skimage.measure import label, regionprops

from napari_deform.core.subsampling import subsample_evenly
from napari_deform.geometry.scan import Array
from napari_deform.networks.unet.stacks import LabelledStack

MAX_SLICES = 16
MAX_MEASURED_INSTANCES = 40  # of each slice
# The mean count on a slice, if the labels tell touching instances apart, and if they do not.
MIN_TOUCHING_COUNT = 1.5
MIN_SEPARATE_COUNT = 5
MIN_SOLIDITY = 0.8  # the mean by area, of objects that no label tells apart. Vessels have less
MIN_AREA_FRACTION = 0.05  # of the largest object on its slice, for an object to count


def label_instances(labelled: LabelledStack, slice_index: int, classes: Sequence[int]) -> Array:
    """Return an id for each instance on one slice of `labelled`, of the first of `classes`.

    The other classes are nested in it.
    """
    mask = np.isin(labelled.labels[slice_index], classes)
    instance_ids = labelled.instances.get(classes[0])
    return label(mask if instance_ids is None else (instance_ids[slice_index] + 1) * mask, connectivity=2)


def measure_instance_radius(stacks: Sequence[LabelledStack], classes: Sequence[int]) -> float | None:
    """Return the median radius in mm of the instances of `classes[0]` in `stacks`, or None if it has none."""
    slices = [
        (labelled, index)
        for labelled in stacks
        for index in np.flatnonzero((labelled.labels == classes[0]).any((1, 2))).tolist()
    ]
    counts = []
    radii = []
    areas = []
    hull_areas = []
    for labelled, index in subsample_evenly(slices, MAX_SLICES):
        regions = regionprops(label_instances(labelled, index, classes))
        max_area = max((region.area for region in regions), default=0)
        regions = [region for region in regions if region.area >= MIN_AREA_FRACTION * max_area]
        counts.append(len(regions))
        pixel_area = labelled.stack.spacing[1:].prod()
        for region in subsample_evenly(regions, MAX_MEASURED_INSTANCES):
            radii.append(np.sqrt(region.area * pixel_area / np.pi))
            areas.append(region.area)
            hull_areas.append(region.area_convex if len(regions) >= MIN_SEPARATE_COUNT else region.area)
    if not radii:
        return None
    are_touching = any(
        classes[0] in labelled.instances
        and labelled.instance_borders is not None
        and (labelled.labels[labelled.instance_borders] == classes[0]).any()
        for labelled in stacks
    )
    are_many = np.mean(counts) >= MIN_SEPARATE_COUNT and sum(areas) >= MIN_SOLIDITY * sum(hull_areas)
    if are_many or (are_touching and np.mean(counts) >= MIN_TOUCHING_COUNT):
        return float(np.median(radii))
    return None
