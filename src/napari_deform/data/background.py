"""Labels whose background has a value other than 0, as scribbles and ilastik's results have."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.data.annotations import BACKGROUND_NAME, Annotation, group_by_scan
from napari_deform.data.instances import is_unnamed
from napari_deform.data.labels import LabelMap

MIN_BORDER_FRACTION = 0.9  # of an image's border pixels, that its background covers


def is_background_name(name: str) -> bool:
    return name.lower() == BACKGROUND_NAME


def is_background(annotation: Annotation) -> bool:
    return is_background_name(annotation.name)


def name_background(annotations: Sequence[Annotation], value: int | None) -> list[Annotation]:
    """Return `annotations`, with those that have the label `value` named as the background."""
    return [
        replace(annotation, name=BACKGROUND_NAME) if value and annotation.value == value else annotation
        for annotation in annotations
    ]


def add_background(label_map: LabelMap | None, value: int | None) -> LabelMap | None:
    """Return `label_map` with a background of the label `value`, and of the other 8-bit values."""
    if not label_map or not value:
        return label_map
    selected_values = {item for values in label_map.values() for item in values}
    return {**label_map, BACKGROUND_NAME: [value, *(set(range(1, 256)) - selected_values)]}


def check_background_is_zero(annotations: Sequence[Annotation]) -> None:
    """Raise `DeformError` if no pixel is unlabelled, and one value covers the border of most scans."""
    cases = list(group_by_scan(annotations).values())
    if any(map(is_background, annotations)) or not all(map(_is_fully_labelled, cases)):
        return
    names = [annotation.name for annotation in annotations if _is_covering_border(annotation)]
    for name in set(names):
        if names.count(name) > len(cases) / 2:
            raise DeformError(
                f"no pixel is 0, and value {name} appears to be the background; say so with --background "
                f"{name}, or select the structures with --label (`background` or `structures` in a script)"
            )


def _is_fully_labelled(annotations: Sequence[Annotation]) -> bool:
    """Return whether the unnamed masks among one scan's `annotations` cover all of its pixels."""
    masks = [annotation.mask for annotation in annotations if is_unnamed(annotation)]
    pixel_count = sum(int(mask.sum()) for mask in masks if mask is not None)
    return bool(pixel_count == annotations[0].scan.data.size)


def _is_covering_border(annotation: Annotation) -> bool:
    mask = annotation.to_full_mask()
    edges = [mask[..., [0, -1], :].ravel(), mask[..., [0, -1]].ravel()]
    return bool(np.concatenate(edges).mean() >= MIN_BORDER_FRACTION)
