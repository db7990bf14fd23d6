"""The count, size and position that each structure's connected components have in the training labels."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field, FiniteFloat

from napari_deform.core.schemas import PositiveFloat, StoredModel
from napari_deform.geometry.scan import Array
from napari_deform.networks.unet.components import (
    compute_component_radii,
    compute_sizes_and_centroids,
    label_components,
)
from napari_deform.networks.unet.stacks import LabelledStack

MIN_COMPONENT_FRACTION = 0.05  # of a case's largest component. Smaller ones in the labels are not counted
MAJORITY_FRACTION = 0.75  # of the cases
# Of the scan's size. Components that move further between cases are instances, with no fixed count.
MAX_STABLE_DISPLACEMENT = 0.1
MAX_STABLE_COMPONENTS = 6  # more are instances even at stable positions, such as the wells of a plate
MIN_POSITION_SPREAD = 0.2  # of the scan's size


class ComponentStatistics(StoredModel, frozen=True):
    """Statistics of one structure's connected components in the training labels."""

    max_count: Annotated[int | None, Field(alias="most", ge=1)]  # per scan; None if the count varies
    # The minimum, median and maximum, each on a component's largest slice.
    radii: Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], Field(alias="radii")]
    # Row and column, as fractions of the slice's size.
    mean_position: Annotated[tuple[FiniteFloat, FiniteFloat], Field(alias="place")]
    position_spread: Annotated[PositiveFloat, Field(alias="spread")]
    # The class that encloses this structure, or 0.
    parent_class: Annotated[int, Field(alias="host", ge=0)]

    @property
    def may_have_further_objects(self) -> bool:
        """Whether its count or its position varies, as a lesion's does and an organ's does not."""
        return self.max_count is None or (self.max_count == 1 and self.position_spread > MIN_POSITION_SPREAD)


class PostprocessingConfig(StoredModel, frozen=True):
    structures: Annotated[tuple[ComponentStatistics, ...], Field(alias="structures")]
    is_single_object: Annotated[bool, Field(alias="joined")]  # whether all structures form one component

    def get_nested_classes(self, class_index: int) -> list[int]:
        """Return `class_index`, followed by all classes that it encloses, recursively."""
        classes = [class_index]
        for child_index, statistics in enumerate(self.structures, 1):
            if statistics.parent_class == class_index:
                classes += self.get_nested_classes(child_index)
        return classes


def learn_postprocessing(
    stacks: Sequence[LabelledStack], parent_classes: Sequence[int]
) -> PostprocessingConfig:
    """Return the component statistics of `stacks`. `parent_classes` has each structure's enclosing class."""
    structure_count = len(parent_classes)
    statistics = tuple(
        _learn_component_statistics(stacks, class_index, parent_classes)
        for class_index in range(1, structure_count + 1)
    )
    is_single_object = structure_count > 1 and _is_single_object(stacks)
    return PostprocessingConfig(structures=statistics, is_single_object=is_single_object)


def extend_postprocessing(
    config: PostprocessingConfig, stacks: Sequence[LabelledStack]
) -> PostprocessingConfig:
    """Return `config` with its counts and radii widened to include those of the further `stacks`."""
    parent_classes = [statistics.parent_class for statistics in config.structures]
    structures = []
    for class_index, statistics in enumerate(config.structures, 1):
        case_components = _measure_cases(stacks, class_index, parent_classes)
        min_radius, median_radius, max_radius = statistics.radii
        radii = [
            min_radius,
            max_radius,
            *(float(row[0]) for components in case_components for row in components),
        ]
        max_count = statistics.max_count and max([statistics.max_count, *map(len, case_components)])
        changes = {"radii": (min(radii), median_radius, max(radii)), "max_count": max_count}
        structures.append(statistics.model_copy(update=changes))
    is_single_object = config.is_single_object and _is_single_object(stacks)
    return PostprocessingConfig(structures=tuple(structures), is_single_object=is_single_object)


def _is_single_object(stacks: Sequence[LabelledStack]) -> bool:
    counts = [len(_measure_components(labelled.foreground, None, labelled)) for labelled in stacks]
    return counts.count(1) >= MAJORITY_FRACTION * int(np.count_nonzero(counts))


def _measure_cases(
    stacks: Sequence[LabelledStack], class_index: int, parent_classes: Sequence[int]
) -> list[Array]:
    """Return `_measure_components` of the class `class_index`, for each case that has it."""
    child_classes = [index for index, parent in enumerate(parent_classes, 1) if parent == class_index]
    case_components = []
    for labelled in stacks:
        mask = np.isin(labelled.labels, [class_index, *child_classes])
        is_annotated = labelled.is_annotated[:, class_index - 1]
        if is_annotated.all():
            slabs = [slice(None)]
        else:  # connectivity between sparse slices is unknown, so each counts as a separate case
            slabs = [slice(index, index + 1) for index in np.flatnonzero(is_annotated)]
        for slab in slabs:
            borders = None if labelled.instance_borders is None else labelled.instance_borders[slab]
            components = _measure_components(mask[slab], borders, labelled)
            if len(components):
                case_components.append(components)
    return case_components


def _learn_component_statistics(
    stacks: Sequence[LabelledStack], class_index: int, parent_classes: Sequence[int]
) -> ComponentStatistics:
    case_components = _measure_cases(stacks, class_index, parent_classes)
    counts = np.array([len(components) for components in case_components])
    all_components = np.vstack(case_components)
    radii = all_components[:, 0]
    positions = all_components[:, 1:]
    has_fixed_count = np.mean(counts == 1) >= MAJORITY_FRACTION or _has_stable_positions(case_components)
    return ComponentStatistics(
        max_count=int(counts.max()) if has_fixed_count else None,
        radii=tuple(np.percentile(radii, [0, 50, 100])),
        mean_position=tuple(positions.mean(0)),
        position_spread=max(MIN_POSITION_SPREAD, 2 * positions.std(0).max()),
        parent_class=parent_classes[class_index - 1],
    )


def _has_stable_positions(case_components: Sequence[Array]) -> bool:
    """Return whether the components keep their positions between cases, as lungs do and cells do not."""
    median_count = int(np.median([len(components) for components in case_components]))
    case_positions = [components[:, 1:] for components in case_components if len(components) == median_count]
    if len(case_positions) < max(3, MAJORITY_FRACTION * len(case_components)):
        return False
    reference, *others = case_positions
    if len(reference) > MAX_STABLE_COMPONENTS:
        return False
    displacements = [np.linalg.norm(positions[:, None] - reference, axis=-1).min(0) for positions in others]
    return bool(np.median(np.max(displacements, 1)) < MAX_STABLE_DISPLACEMENT)


def _measure_components(mask: Array, instance_borders: Array | None, labelled: LabelledStack) -> Array:
    """Return (components, 3): the radius and the relative row and column of all but the tiny components."""
    component_labels, count = label_components(mask, instance_borders)
    if not count:
        return np.empty((0, 3))
    radii = compute_component_radii(component_labels, count, labelled.stack.spacing[1:].prod())
    sizes, centroids = compute_sizes_and_centroids(component_labels, count, np.ones_like(mask))
    return np.column_stack([radii, centroids / mask.shape[1:]])[sizes >= MIN_COMPONENT_FRACTION * sizes.max()]
