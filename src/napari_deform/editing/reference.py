"""A case's reference labels, and the user's paint on a copy of them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from napari_deform.data.annotations import EMPTY_MASK, IGNORE, Annotation, merge_annotations
from napari_deform.data.case import LabelStroke, StructureId
from napari_deform.data.instances import (
    convert_to_instances,
    has_instance_labels,
    has_similar_masks,
    is_unnamed,
)
from napari_deform.data.labels import split_labels, to_integer_labels
from napari_deform.data.structures import DEFAULT_NAME, Structure, assign_label_values
from napari_deform.editing.structure_table import StructureTable
from napari_deform.geometry.scan import Array, Scan
from napari_deform.io.datasets.labelled import read_annotations
from napari_deform.io.labels import flatten_labels, read_case_labels
from napari_deform.io.scans import read_scan

BINARY_VALUE = 255  # of the foreground in a black and white mask


class Reference:
    """The labels in `label_paths`, or the copy in `painted_path` if that exists."""

    def __init__(
        self, scan: Scan, label_paths: Sequence[Path] = (), painted_path: Path | None = None
    ) -> None:
        self.scan = scan
        self.is_painted = painted_path is not None and painted_path.exists()
        self._label_paths = label_paths
        self._painted_path = painted_path

    @property
    def exists(self) -> bool:
        return self.is_painted or bool(self._label_paths)

    @cached_property
    def labels(self) -> Array:
        """A label image on the scan's grid. It is all 0 if the case has no labels."""
        if self.is_painted and self._painted_path and self._painted_path.exists():
            return to_integer_labels(read_scan(self._painted_path, as_labels=True).data)
        if self._label_paths:
            return flatten_labels(
                read_case_labels(self._label_paths, self.scan), self.scan, allow_overlaps=True
            )
        return np.zeros(self.scan.data.shape, np.uint8)

    def paint(self, stroke: LabelStroke, is_undo: bool = False) -> None:
        """Apply `stroke`, or revert it if `is_undo`.

        `labels` is replaced by a changed copy, so that an earlier array can be saved in another thread.
        """
        values = stroke.old_values if is_undo else stroke.new_values
        labels = self.labels.astype(
            np.promote_types(self.labels.dtype, np.min_scalar_type(int(values.max())))
        )
        labels[stroke.indices] = values
        self.labels = labels
        self.is_painted = True

    def get_annotations(self, structures: StructureTable) -> list[Annotation]:
        """Return the labels under the structures' current names, without those of removed structures."""
        annotations = []
        for annotation in self._get_source_regions(structures):
            structure_id = structures.source_ids.get(annotation.name)
            if structure_id is None:
                annotations.append(annotation)
            elif structure := structures.get(structure_id):
                annotations.append(
                    replace(annotation, name=structure.name, colour=structure.colour or annotation.colour)
                )
        return merge_annotations(annotations)

    def register_annotations(self, structures: StructureTable) -> list[tuple[StructureId, Annotation]]:
        """Return the labels of each structure with its id, adding new structures to `structures`.

        Labels that have only a value join the model's structures, as they do when results are scored.
        """
        annotations = [
            annotation
            for annotation in self.get_annotations(structures)
            if annotation.name.lower() not in (IGNORE, EMPTY_MASK)
        ]
        if annotations and all(_is_unknown(annotation, structures) for annotation in annotations):
            listed_ids = list(structures.get_listed())
            unnamed_id = structures.resolve(structures.source_ids.get(DEFAULT_NAME))
            if unnamed_id and len(annotations) > 1 and has_similar_masks(annotations):
                return [(unnamed_id, annotation) for annotation in convert_to_instances(annotations)]
            if not listed_ids and has_instance_labels(annotations):
                structure_id = structures.register(Structure(DEFAULT_NAME))
                return [(structure_id, annotation) for annotation in convert_to_instances(annotations)]
            if len(listed_ids) == 1 and [annotation.value for annotation in annotations] == [BINARY_VALUE]:
                return [(listed_ids[0], annotations[0])]
        known_ids = {
            annotation: structures.find_by_value(annotation.value)
            for annotation in annotations
            if _is_unknown(annotation, structures)
        }
        return [
            (
                known_ids.get(annotation)
                or structures.register(Structure(annotation.name, annotation.value or 1, annotation.colour)),
                annotation,
            )
            for annotation in annotations
        ]

    def find_structure(self, value: int, structures: StructureTable) -> StructureId:
        """Return the id in `structures` of the structure that the label `value` stands for."""
        name = self._names.get(value)
        if name and (name != str(value) or name in structures.source_ids):
            return structures.register_source(Structure(name, value))
        return structures.find_by_value(value) or structures.register(Structure(str(value), value))

    def _get_source_regions(self, structures: StructureTable) -> list[Annotation]:
        if not self.is_painted:
            return self._file_regions
        if not self.labels.any():
            return []
        source_names = {key: name for name, key in structures.source_ids.items()}
        annotations = []
        for annotation in split_labels(self.scan, self.scan.with_data(self.labels)):
            # A value that the file lacks is the structure with that value, if there is one.
            fallback_name = source_names.get(
                structures.find_by_value(annotation.value) or "", annotation.name
            )
            annotations.append(
                replace(annotation, name=self._names.get(annotation.value or 0, fallback_name))
            )
        return annotations

    @cached_property
    def _file_regions(self) -> list[Annotation]:
        return read_annotations(self.scan, self._label_paths, None) if self._label_paths else []

    @cached_property
    def _names(self) -> dict[int, str]:
        """The name in the label files for each value of `labels`."""
        values = assign_label_values(
            {
                annotation.name: annotation.value
                for annotation in self._file_regions
                if annotation.name != EMPTY_MASK
            }
        )
        return {value: name for name, value in values.items()}


def _is_unknown(annotation: Annotation, structures: StructureTable) -> bool:
    """Return whether `annotation` has only a label value, which no structure has had as its name."""
    return is_unnamed(annotation) and annotation.name not in structures.source_ids
