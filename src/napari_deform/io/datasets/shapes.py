"""Loading of labels without their images, for a shape study."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.data.annotations import Annotation
from napari_deform.data.labels import LabelMap, crop_to_annotations, split_training_labels
from napari_deform.data.names import anonymize_names
from napari_deform.geometry.scan import Scan
from napari_deform.io.datasets.cases import Case
from napari_deform.io.datasets.labelled import LoadedDataset, read_annotations
from napari_deform.io.datasets.mask_discovery import find_masks, find_meshes, find_outlines
from napari_deform.io.files import READABLE_MESH_SUFFIXES, check_voxel_count, get_suffix
from napari_deform.io.formats.meshes import read_mesh_mask
from napari_deform.io.formats.shapes_csv import read_drawings
from napari_deform.io.labels import read_label_file
from napari_deform.io.outputs.report import get_structure_values, read_report


def read_shapes(
    labels_path: Path,
    label_map: LabelMap | None,
    table_paths: Collection[Path] = (),
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    progress: Progress = NO_PROGRESS,
) -> LoadedDataset:
    """Return the annotations in `labels_path`, which holds masks, meshes, Shapes CSV files or results.

    `label_map` selects, merges and names label values. `table_paths` are CSV files that are not shapes.
    Masks are read with `options`.
    """
    has_mask_directory = (labels_path / "masks").is_dir()
    has_report = has_mask_directory and (labels_path / "report.csv").is_file()
    report = read_report(labels_path) if has_report else {}
    search_path = labels_path / "masks" if has_mask_directory else labels_path
    cases = find_meshes(search_path) or find_outlines(search_path, table_paths)
    cases = cases or find_masks(search_path, options=options)[0]
    dataset = LoadedDataset()
    for index, case in enumerate(cases):
        progress.report(index / len(cases))
        values_by_name = get_structure_values(report.get(case.name, []))
        names_by_value = {value: name for name, value in values_by_name.items()}
        case_label_map = _resolve_label_map(label_map, names_by_value) if label_map else None
        try:
            with prefix_errors(case.name):
                annotations = _read_case_annotations(case, case_label_map)
        except DeformError as error:
            dataset.failures.append(str(error))
            continue
        if not label_map:
            annotations = [
                replace(annotation, name=names_by_value.get(annotation.value or 0, annotation.name))
                for annotation in annotations
            ]
        dataset.annotations += annotations
    if not label_map:
        dataset.annotations = anonymize_names(dataset.annotations)
    return dataset


def _resolve_label_map(label_map: LabelMap, names_by_value: Mapping[int, str]) -> LabelMap:
    """Return `label_map`, with the values of each name that has none looked up in `names_by_value`."""
    return {
        name: values or [value for value in names_by_value if names_by_value[value].lower() == name.lower()]
        for name, values in label_map.items()
    }


def _read_case_annotations(case: Case, label_map: LabelMap | None) -> list[Annotation]:
    # Only a structure set has `label_paths`, and its image is the series.
    if case.label_paths:
        return crop_to_annotations(read_annotations(case.read_image(), case.label_paths, label_map))
    if get_suffix(case.image_path) in READABLE_MESH_SUFFIXES:
        mask = read_mesh_mask(case.image_path)
        return split_training_labels(mask, mask, label_map)
    if get_suffix(case.image_path) == ".csv":
        drawings = read_drawings(case.image_path)
        vertices = np.vstack([drawing.vertices for drawing in drawings])
        shape = np.ceil(vertices.max(0)).clip(0).astype(int) + 2
        check_voxel_count(shape.tolist())
        blank_scan = Scan.from_array(np.zeros(shape, np.uint8), name=case.name)
        return split_training_labels(blank_scan, drawings, label_map)
    _, grid = read_label_file(case.image_path, options=case.read_options)
    return crop_to_annotations(read_annotations(replace(grid, name=case.name), [case.image_path], label_map))
