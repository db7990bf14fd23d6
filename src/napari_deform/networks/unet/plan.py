"""The U-Net's configuration, which is derived from the training labels and stored with the model."""

from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field, FiniteFloat, model_validator

from napari_deform.core.schemas import PositiveFloat, StoredModel
from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.scan import Array
from napari_deform.networks.unet.augmentation_plan import estimate_rotation_and_flip
from napari_deform.networks.unet.component_statistics import PostprocessingConfig
from napari_deform.networks.unet.instance_classes import measure_instance_radius
from napari_deform.networks.unet.stacks import IGNORE_LABEL, LabelledStack

LEVEL_WIDTHS = (32, 48, 64, 96)  # feature channels
FOREGROUND_EXTENT_PIXELS = 72  # all structures together then fit in a training patch, with some context
MIN_THICKNESS_PIXELS = 19  # across the thinnest structure
INSTANCE_RADIUS_PIXELS = 11
MIN_PIXEL_SIZE_RATIO = 0.5  # of the scans' own pixel size
MIN_INVERSION_GAIN = 0.15  # of the range from black to white
MIN_LOG_SCALE_STD = 0.14  # of scale augmentation, even if all cases have the same size

LevelWidth = Annotated[int, Field(ge=1, le=512)]


class NetworkPlan(StoredModel, frozen=True):
    structure_count: Annotated[int, Field(alias="structures", ge=1, lt=IGNORE_LABEL)]
    channel_count: Annotated[int, Field(alias="channels", ge=1)]
    is_colour: Annotated[bool, Field(alias="is_colour")]
    axis: Annotated[int, Field(alias="axis", ge=0, le=2)]  # the slice axis of a volume
    pixel_size: Annotated[PositiveFloat, Field(alias="pixel")]  # mm
    # The neighbouring slices in the input, on each side.
    neighbour_count: Annotated[int, Field(alias="neighbours", ge=0, le=8)]
    neighbour_spacing: Annotated[PositiveFloat, Field(alias="gap")]  # mm between those slices
    # Level and width in Hounsfield units, if trained on CT.
    ct_window: Annotated[tuple[FiniteFloat, PositiveFloat] | None, Field(alias="window")]
    widths: Annotated[tuple[LevelWidth, ...], Field(alias="widths", min_length=2, max_length=6)]
    # Whether an extra output predicts the borders between touching instances, as before format version 4.
    has_border_output: Annotated[bool, Field(alias="seams")]
    # The range of rotation augmentation, in radians in each direction.
    max_rotation: Annotated[FiniteFloat, Field(alias="turn")]
    log_scale_std: Annotated[FiniteFloat, Field(alias="scaling")]
    # Each class's class after a left-right flip; None if training does not flip.
    mirror_classes: Annotated[tuple[int, ...] | None, Field(alias="mirror")]
    # The median `Stack.brightness` in training. Before format version 4 it is 0.5, which excludes no scan.
    brightness: Annotated[FiniteFloat, Field(alias="brightness")] = 0.5
    # The classes whose instances two extra outputs separate, as a field of vectors.
    flow_classes: Annotated[tuple[int, ...], Field(alias="flow_classes")] = ()

    @model_validator(mode="after")
    def _check_flow_classes(self) -> Self:
        if not all(0 < class_index <= self.structure_count for class_index in self.flow_classes):
            raise ValueError("flow_classes must be from 1 to the number of structures")
        return self

    def is_inverted(self, brightness: float) -> bool:
        """Return whether the negative of a scan with `brightness` is much more like the training scans."""
        return abs(brightness - self.brightness) - abs(1 - brightness - self.brightness) > MIN_INVERSION_GAIN

    @property
    def input_count(self) -> int:
        return (2 * self.neighbour_count + 1) * (self.channel_count + (self.ct_window is not None))

    @property
    def output_count(self) -> int:
        return 1 + self.structure_count + self.has_border_output + (2 if self.flow_classes else 0)

    @property
    def contrast_count(self) -> int:
        """The channel count, or 1 if the channels are colours."""
        return 1 if self.is_colour else self.channel_count


def plan_network(
    stacks: Sequence[LabelledStack], axis: int, postprocessing: PostprocessingConfig
) -> NetworkPlan:
    """Return the plan for training on `stacks`, whose volumes are sliced along `axis`.

    `postprocessing` gives the nesting of the classes.
    """
    nonempty_stacks = [labelled for labelled in stacks if labelled.foreground.any()]
    extents = np.array([_compute_foreground_extent(labelled) for labelled in nonempty_stacks])
    structure_count = stacks[0].is_annotated.shape[1]
    class_indices = range(1, structure_count + 1)
    sizes = np.array([_measure_thickness_and_length(nonempty_stacks, index) for index in class_indices])
    min_thickness, min_length = np.nanmin(sizes, 0)
    slice_spacing, *pixel_spacing = np.median([labelled.stack.spacing for labelled in nonempty_stacks], 0)
    pixel_size = min(np.median(extents) / FOREGROUND_EXTENT_PIXELS, min_thickness / MIN_THICKNESS_PIXELS)
    # If a structure spans only a few slices, adjacent slices differ too much to be useful inputs.
    neighbour_count = int(np.clip((min_length / slice_spacing - 6) // 4, 0, 3))
    instance_radii = _measure_instance_radii(nonempty_stacks, postprocessing)
    pixel_size = min(pixel_size, min(instance_radii.values(), default=np.inf) / INSTANCE_RADIUS_PIXELS)
    instance_classes = {
        nested for index in instance_radii for nested in postprocessing.get_nested_classes(index)
    }
    max_rotation, mirror_classes = estimate_rotation_and_flip(nonempty_stacks)
    if len(instance_classes) == structure_count:  # cells have no orientation
        max_rotation = np.pi
        mirror_classes = tuple(range(structure_count + 1))
    return NetworkPlan(
        structure_count=structure_count,
        channel_count=stacks[0].stack.values.shape[-1],
        is_colour=stacks[0].stack.is_colour,
        axis=axis,
        pixel_size=max(pixel_size, MIN_PIXEL_SIZE_RATIO * min(pixel_spacing)),
        neighbour_count=neighbour_count,
        neighbour_spacing=max(slice_spacing, min_length / 14),
        ct_window=_estimate_ct_window(nonempty_stacks),
        widths=LEVEL_WIDTHS,
        has_border_output=False,
        flow_classes=tuple(instance_radii),
        max_rotation=max_rotation,
        log_scale_std=float(np.clip(np.log(extents).std(), MIN_LOG_SCALE_STD, 2 * MIN_LOG_SCALE_STD)),
        mirror_classes=mirror_classes,
        brightness=float(np.median([labelled.stack.brightness for labelled in stacks])),
    )


def _measure_instance_radii(
    stacks: Sequence[LabelledStack], postprocessing: PostprocessingConfig
) -> dict[int, float]:
    """Return the median radius of each class that consists of instances, and is not inside another such."""
    radii = {}
    for class_index in range(1, len(postprocessing.structures) + 1):
        if radius := measure_instance_radius(stacks, postprocessing.get_nested_classes(class_index)):
            radii[class_index] = radius
    nested_classes = {nested for index in radii for nested in postprocessing.get_nested_classes(index)[1:]}
    return {index: radius for index, radius in radii.items() if index not in nested_classes}


def _compute_foreground_extent(labelled: LabelledStack) -> float:
    """Return the longer in-plane edge of the foreground's bounding box, in mm."""
    box = compute_bounding_box(labelled.foreground)
    extents = np.array([axis_slice.stop - axis_slice.start for axis_slice in box]) * labelled.stack.spacing
    return extents[1:].max()


def _measure_thickness_and_length(stacks: Sequence[LabelledStack], class_index: int) -> Array:
    """Return a class's median in-plane thickness (for a disc, its diameter) and length across slices."""
    sizes = []
    for labelled in stacks:
        mask = labelled.labels == class_index
        spacing = labelled.stack.spacing
        if mask.any():
            mask = np.pad(mask[compute_bounding_box(mask)], 1)
            # Counting pixel edges overestimates a smooth perimeter by a factor of 4 / π.
            perimeter = sum(np.count_nonzero(np.diff(mask, axis=axis)) * spacing[3 - axis] for axis in (1, 2))
            thickness = 4 * mask.sum() * spacing[1:].prod() / (perimeter * np.pi / 4)
            sizes.append([thickness, (len(mask) - 2) * spacing[0]])
    return np.median(sizes, 0) if sizes else np.full(2, np.nan)


def _estimate_ct_window(stacks: Sequence[LabelledStack]) -> tuple[float, float] | None:
    """Return the level and width of the structure nearest to 0 HU, or None unless all `stacks` are CT.

    The window saturates smoothly, so bone remains visible.
    """
    if not all(labelled.stack.is_ct for labelled in stacks):
        return None
    values = np.concatenate([labelled.stack.values[..., 0][labelled.foreground] for labelled in stacks])
    labels = np.concatenate([labelled.labels[labelled.foreground] for labelled in stacks])
    class_quartiles = [np.nanpercentile(values[labels == label], [25, 50, 75]) for label in np.unique(labels)]
    lower_quartile, level, upper_quartile = min(class_quartiles, key=lambda quartiles: abs(quartiles[1]))
    return float(level), float(max(upper_quartile - lower_quartile, 30))
