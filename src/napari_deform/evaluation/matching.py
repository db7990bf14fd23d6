"""Matching predicted structures to reference ones by name, and instances by overlap."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from napari_deform.data.annotations import Annotation
from napari_deform.data.instances import is_unnamed
from napari_deform.data.structures import DEFAULT_NAME
from napari_deform.geometry.scan import Array

GENERIC_NAMES = (DEFAULT_NAME, "255")  # these do not identify a structure
MIN_INSTANCE_IOU = 0.5


@dataclass(frozen=True)
class StructureMatch:
    """The annotations of one structure. Either list is empty if that side does not have the structure."""

    predicted: list[Annotation] = field(default_factory=list)
    reference: list[Annotation] = field(default_factory=list)


def match_structures(
    predicted: Sequence[Annotation], reference: Sequence[Annotation]
) -> dict[str, StructureMatch]:
    """Return the `predicted` and `reference` annotations of each structure, by name.

    They are matched by name in any letter case, or by label value if either has no name.
    """
    matches: dict[str, StructureMatch] = {}
    for annotation in predicted:
        matches.setdefault(annotation.name, StructureMatch()).predicted.append(annotation)
    predicted_names = list(matches)
    names_by_lowercase = {name.lower(): name for name in predicted_names}
    names_by_value = {annotation.value: annotation.name for annotation in predicted}
    for annotation in reference:
        if annotation.name in predicted_names:
            name = annotation.name
        else:
            name = names_by_lowercase.get(annotation.name.lower(), "")
        name_by_value = names_by_value.get(annotation.value or 0, "")
        if not name and (is_unnamed(annotation) or name_by_value.isdigit()):
            name = name_by_value
        matches.setdefault(name or annotation.name, StructureMatch()).reference.append(annotation)

    reference_names = list(dict.fromkeys(annotation.name for annotation in reference))
    if not predicted_names or not reference_names:
        return matches
    has_no_match = len(matches) == len(predicted_names) + len(reference_names)
    needs_fallback = predicted_names == [DEFAULT_NAME] or has_no_match
    if needs_fallback and _is_binary_comparison(predicted_names, reference_names):
        name = predicted_names[0] if len(predicted_names) == 1 else reference_names[0]
        return {name: StructureMatch(list(predicted), list(reference))}
    return matches


def _is_binary_comparison(predicted_names: Sequence[str], reference_names: Sequence[str]) -> bool:
    """Return whether to compare the whole foregrounds, although the names do not match.

    That holds if each has one structure and they are not both numeric, or if either has one generic name.
    """
    are_both_single = len(predicted_names) == len(reference_names) == 1
    if are_both_single and not (predicted_names[0].isdigit() and reference_names[0].isdigit()):
        return True
    return any(len(names) == 1 and names[0] in GENERIC_NAMES for names in (predicted_names, reference_names))


def count_instance_matches(predicted_ids: Array, reference_ids: Array) -> tuple[int, int, int]:
    """Return the numbers of matched, of predicted and of reference instances in two label images.

    A pair matches if its intersection over union is at least `MIN_INSTANCE_IOU`.
    """
    is_foreground = (predicted_ids > 0) | (reference_ids > 0)
    predicted_pixels = predicted_ids[is_foreground].astype(np.int64)
    reference_pixels = reference_ids[is_foreground].astype(np.int64)
    predicted_sizes = np.bincount(predicted_pixels, minlength=1)
    reference_sizes = np.bincount(reference_pixels, minlength=1)
    is_shared = (predicted_pixels > 0) & (reference_pixels > 0)
    pair_codes = (predicted_pixels * len(reference_sizes) + reference_pixels)[is_shared]
    codes, intersections = np.unique(pair_codes, return_counts=True)
    pair_predicted, pair_reference = np.divmod(codes, len(reference_sizes))
    unions = predicted_sizes[pair_predicted] + reference_sizes[pair_reference] - intersections
    is_match = intersections >= MIN_INSTANCE_IOU * unions
    # An instance has two matches only if it is split into exact halves, and it counts once.
    matched_predicted = np.unique(pair_predicted[is_match], return_index=True)[1]
    matched_count = len(np.unique(pair_reference[is_match][matched_predicted]))
    return (
        matched_count,
        int(np.count_nonzero(predicted_sizes[1:])),
        int(np.count_nonzero(reference_sizes[1:])),
    )
