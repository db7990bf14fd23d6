"""Discovery of cases that have no image: masks, outlines, meshes, and results to score."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from napari_deform.core.errors import DeformError
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.io import files
from napari_deform.io.datasets.cases import Case
from napari_deform.io.datasets.discovery import find_cases, find_dataset_directories
from napari_deform.io.datasets.listing import (
    NamedPath,
    check_exists,
    find_images_and_labels,
    list_files,
    list_label_files,
    qualify_name,
)
from napari_deform.io.datasets.pairing import pair_labels
from napari_deform.io.datasets.unsupported import check_no_unsupported_labels
from napari_deform.io.files import LABEL_ENDING, get_case_name, get_suffix


def find_masks(
    path: Path, landmarks_path: Path | None = None, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> tuple[list[Case], list[Path]]:
    """Return each mask in `path` as a case with its files in `landmarks_path`, and the unused files.

    The cases are read with `options`.
    """
    check_exists(path)
    cases, unused_paths = _find_masks_among_images(path, options)
    cases = cases or _list_mask_cases(path, options)
    if not cases:
        check_no_unsupported_labels(path)
        raise DeformError(f"{path}: there is no mask here")
    is_single_pair = len(cases) == 1 and landmarks_path is not None and landmarks_path.is_file()
    unlabelled_cases = [replace(case, label_paths=()) for case in cases]
    landmark_files = list_label_files(landmarks_path) if landmarks_path else []
    landmark_cases, unpaired_paths = pair_labels(unlabelled_cases, landmark_files, is_single_pair)
    merged_cases = [
        replace(case, label_paths=case.label_paths + landmark_case.label_paths)
        for case, landmark_case in zip(cases, landmark_cases, strict=True)
    ]
    return merged_cases, unused_paths + unpaired_paths


def find_outlines(path: Path, excluded_paths: Collection[Path]) -> list[Case]:
    """Return each CSV file in `path`, except `excluded_paths`, as a case; or none if `path` has masks."""
    label_files = list_label_files(path) if path.exists() else []
    if any(_is_mask_file(file) for _, file in label_files):
        return []
    resolved_exclusions = {file.resolve() for file in excluded_paths}
    return [
        Case(name, file)
        for name, file in label_files
        if get_suffix(file) == ".csv" and file.resolve() not in resolved_exclusions
    ]


def find_meshes(directory: Path) -> list[Case]:
    """Return each mesh directly in `directory` as a case; or none if it has masks."""
    paths = list_files(directory) if directory.is_dir() else []
    if any(map(_is_mask_file, paths)):
        return []
    # Results have each mesh in two formats.
    paths_by_name = {
        get_case_name(path): path for path in paths if get_suffix(path) in files.READABLE_MESH_SUFFIXES
    }
    return [Case(name, path) for name, path in paths_by_name.items()]


def pair_results(
    masks_path: Path, labels_path: Path, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> tuple[list[Case], list[Case]]:
    """Return each mask in `masks_path` as a case with its labels in `labels_path`, to read with `options`.

    The second list has a case for each group of labels that has no mask.
    """
    check_exists(masks_path)
    check_exists(labels_path)
    mask_cases = [
        replace(case, name=_strip_label_ending(case.name)) for case in _list_mask_cases(masks_path, options)
    ]
    labels = _find_reference_labels(labels_path, options)
    is_single_pair = masks_path.is_file() and labels_path.is_file()
    cases, unpaired_paths = pair_labels(mask_cases, labels, is_single_pair)

    names_by_path = {path: name for name, path in labels}
    unpaired_by_case = defaultdict(list)
    for path in unpaired_paths:
        name = _strip_label_ending(names_by_path[path])
        prefix, _, structure_name = name.rpartition(".")
        case_name = prefix if prefix and not structure_name.isdigit() else name
        unpaired_by_case[case_name].append(path)
    missed_cases = [
        Case(name, paths[0], tuple(paths), read_options=options) for name, paths in unpaired_by_case.items()
    ]
    return cases, missed_cases


def _list_mask_cases(path: Path, options: ReadOptions) -> list[Case]:
    return [
        Case(name, file, read_options=options)
        for name, file in list_label_files(path, options)
        if _is_mask_file(file)
    ]


def _strip_label_ending(name: str) -> str:
    return LABEL_ENDING.sub("", name) or name


def _find_reference_labels(path: Path, options: ReadOptions) -> list[NamedPath]:
    """Return the label files in `path`, without any images that are stored beside them."""
    label_location = find_dataset_directories(path)[1] or path
    if label_location.is_dir():
        _, adjacent_labels = find_images_and_labels(label_location, options)
        if adjacent_labels and _find_masks_among_images(label_location, options)[0]:
            return adjacent_labels
    return list_label_files(label_location, options)


def _find_masks_among_images(path: Path, options: ReadOptions) -> tuple[list[Case], list[Path]]:
    """Return the masks that are stored beside their images in `path`, and the unused files.

    Both lists are empty if there are no such masks.
    """
    try:
        image_cases, unused_paths = find_cases(path, path, options)
    except DeformError:
        return [], []
    root = path.resolve()
    mask_cases = []
    for case in image_cases:
        mask_paths = list(filter(_is_mask_file, case.label_paths))
        # A structure set cannot be read without its series.
        if case.series_paths and mask_paths:
            mask_cases.append(case)
            continue
        for mask_path in mask_paths:
            name = get_case_name(mask_path)
            if mask_path.resolve().parent != root:
                name = qualify_name(Path(case.name), name)
            mask_cases.append(Case(name, mask_path, read_options=options))
    if not mask_cases:
        return [], []
    return mask_cases, unused_paths + [case.image_path for case in image_cases if not case.label_paths]


def _is_mask_file(path: Path) -> bool:
    """Return whether the listed label `path` holds masks. A directory is a Zarr store, or has slices."""
    return get_suffix(path) in files.SCAN_SUFFIXES or files.is_dicom(path) or path.is_dir()
