"""Listing the images and the label files in a directory tree, each under the case name that it suggests."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from napari_deform.core.errors import DeformError
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.io import files
from napari_deform.io.datasets.cases import Case
from napari_deform.io.datasets.channels import NNUNET_DIRECTORIES, group_channel_names
from napari_deform.io.files import LABEL_ENDING, get_case_name, get_suffix
from napari_deform.io.outputs.directory import RESULT_DIRECTORIES, is_output_directory
from napari_deform.io.scans import import_format, is_scan_directory

NamedPath = tuple[str, Path]  # a label file, after the case name that its path suggests


def check_exists(path: Path) -> None:
    if not path.exists():
        raise DeformError(f"{path}: there is no such file or directory")


def find_images_and_labels(
    path: Path, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> tuple[list[Case], list[NamedPath]]:
    """Return the images in the file or directory tree at `path` as cases, and the label files among them."""
    if path.is_file() or is_scan_directory(path, options):
        return [Case(get_case_name(path), path)], []
    file_paths = list_files(path)
    cases, labels = _classify_files(file_paths)
    cases = _merge_channels(cases, path)
    if dicom_paths := [file for file in file_paths if files.is_dicom(file)]:
        dicom_cases, dicom_labels = _classify_dicom_files(dicom_paths, path)
        cases += dicom_cases
        labels += dicom_labels
    for subdirectory in _list_subdirectories(path):
        nested_cases, nested_labels = _search_subdirectory(subdirectory, options)
        cases += nested_cases
        labels += nested_labels
    return cases, labels


def list_label_files(path: Path, options: ReadOptions = DEFAULT_READ_OPTIONS) -> list[NamedPath]:
    """Return every file in the file or directory tree at `path` whose format can hold labels."""
    if path.is_file() or is_scan_directory(path, options):
        return [(get_case_name(path), path)]
    labels = [
        (get_case_name(file), file)
        for file in list_files(path)
        if get_suffix(file) in files.LABEL_SUFFIXES or files.is_dicom(file)
    ]
    for directory in _list_subdirectories(path):
        labels += [
            (qualify_name(directory, name), file) for name, file in list_label_files(directory, options)
        ]
    return labels


def list_files(directory: Path) -> list[Path]:
    return sorted(
        entry for entry in directory.iterdir() if entry.is_file() and not entry.name.startswith(".")
    )


def qualify_name(directory: Path, name: str) -> str:
    """Return `name` prefixed with the name of `directory`, so that it is unique across directories."""
    prefix = get_case_name(directory) if files.is_zarr(directory) else directory.name
    return name if name.startswith(prefix) else f"{prefix}-{name}"


def strip_mask_number(name: str, sibling_names: Collection[str]) -> str:
    """Return `a_mask` for `a_mask_1` if that is one of `sibling_names`, or else `name`."""
    first_mask_name = files.MASK_NUMBER.sub("", name)
    return first_mask_name if first_mask_name in sibling_names else name


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(
        entry
        for entry in directory.iterdir()
        if entry.is_dir() and not entry.name.startswith((".", "__")) and not _is_generated_directory(entry)
    )


def _is_generated_directory(directory: Path) -> bool:
    """Return whether `directory` holds results or a review, which are not cases even among the inputs."""
    is_result_subdirectory = (
        is_output_directory(directory.parent)
        and directory.name in RESULT_DIRECTORIES
        and (directory.parent / "report.csv").exists()
    )
    return is_result_subdirectory or is_output_directory(directory) or (directory / "review.json").exists()


def _classify_files(paths: list[Path]) -> tuple[list[Case], list[NamedPath]]:
    """Return the images and the labels among the non-DICOM `paths` of one directory."""
    scan_names = {get_case_name(path) for path in paths if get_suffix(path) in files.SCAN_SUFFIXES}
    cases = []
    labels = []
    for path in paths:
        suffix = get_suffix(path)
        if suffix not in files.LABEL_SUFFIXES or files.is_dicom(path):
            continue
        name = get_case_name(path)
        is_label_format = suffix not in files.SCAN_SUFFIXES or suffix == files.SLICER_SUFFIX
        has_label_ending = LABEL_ENDING.search(strip_mask_number(name, scan_names))
        if is_label_format or has_label_ending or _has_structure_suffix(name, scan_names):
            labels.append((name, path))
        else:
            cases.append(Case(name, path))
    return cases, labels


def _classify_dicom_files(paths: list[Path], directory: Path) -> tuple[list[Case], list[NamedPath]]:
    """Return the series and the labels among the DICOM `paths` of `directory`."""
    contents = import_format("dicom").group_dicom_series(paths)
    multi_file_series = [series for series in contents.series if len(series) > 1]
    cases = []
    for index, series in enumerate(multi_file_series, 1):
        name = get_case_name(directory.resolve())
        if len(multi_file_series) > 1:
            name += f"-{index}"
        cases.append(Case(name, directory, series_paths=series))
    cases += [
        Case(get_case_name(series[0]), series[0], series_paths=series)
        for series in contents.series
        if len(series) == 1
    ]
    return cases, [(get_case_name(path), path) for path in contents.label_paths]


def _search_subdirectory(directory: Path, options: ReadOptions) -> tuple[list[Case], list[NamedPath]]:
    """Return the images and labels in `directory`, with names that are unique in its parent."""
    cases, labels = find_images_and_labels(directory, options)
    if LABEL_ENDING.search(get_case_name(directory)) and not any(case.series_paths for case in cases):
        return [], labels + [(case.name, case.image_path) for case in cases]
    if not cases:
        return [], labels
    if len(cases) == 1:
        # A patient's directory gives its name to its only scan.
        renamed_cases = [replace(cases[0], name=get_case_name(directory))]
    else:
        renamed_cases = [replace(case, name=qualify_name(directory, case.name)) for case in cases]
    return renamed_cases, [(qualify_name(directory, name), path) for name, path in labels]


def _merge_channels(cases: list[Case], directory: Path) -> list[Case]:
    """Return `cases` with each scan's channels merged: nnU-Net's `_0000`, `_0001`, or BraTS's contrasts."""
    cases_by_name = {case.name: case for case in cases}
    is_nnunet = directory.name.lower() in NNUNET_DIRECTORIES
    for name, channel_names in group_channel_names(cases_by_name, is_nnunet).items():
        first, *others = (cases_by_name[channel_name] for channel_name in channel_names)
        merged = Case(name, first.image_path, channel_paths=tuple(case.image_path for case in others))
        cases = [merged if case is first else case for case in cases if case not in others]
    return cases


def _has_structure_suffix(name: str, scan_names: set[str]) -> bool:
    """Return whether `name` is `<scan>.<structure>`, for one of `scan_names`."""
    scan_name, _, structure_name = name.rpartition(".")
    return scan_name in scan_names and not structure_name.isdigit()
