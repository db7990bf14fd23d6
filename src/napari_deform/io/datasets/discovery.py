"""Discovery of images and their labels in a file, a directory or a table of cases."""

import re
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from napari_deform.core.errors import DeformError
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.io import files
from napari_deform.io.datasets.cases import Case
from napari_deform.io.datasets.listing import (
    NamedPath,
    check_exists,
    find_images_and_labels,
    list_label_files,
)
from napari_deform.io.datasets.pairing import index_cases_by_name, pair_labels
from napari_deform.io.files import get_case_name, get_suffix
from napari_deform.io.tables import read_table

# Pairs of lower-case directory names, for images and for labels.
DATASET_LAYOUTS = (("images", "labels"), ("images", "masks"), ("imagestr", "labelstr"))


def find_dataset_directories(directory: Path) -> tuple[Path, Path | None]:
    """Return a dataset's image and label directories, given its root or image `directory`.

    The result is (`directory`, None) if it matches none of `DATASET_LAYOUTS`.
    """
    if not directory.is_dir():
        return directory, None
    for root in (directory, directory.parent):
        children = {entry.name.lower(): entry for entry in root.iterdir() if entry.is_dir()}
        for images_name, labels_name in DATASET_LAYOUTS:
            has_layout = images_name in children and labels_name in children
            if has_layout and directory in (root, children[images_name]):
                return children[images_name], children[labels_name]
    return directory, None


def find_cases(
    images_path: Path, labels_path: Path | None = None, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> tuple[list[Case], list[Path]]:
    """Return each image in `images_path` as a case with its files in `labels_path`, and the unused files.

    `images_path` is a file, a directory or a CSV table of cases. If `labels_path` equals it, the labels are
    those of the table or dataset, or those among the images. The cases are read with `options`.
    """
    for path in filter(None, (images_path, labels_path)):
        check_exists(path)
    adjacent_labels: list[NamedPath] = []
    if get_suffix(images_path) == ".csv":
        listed_cases = [replace(case, read_options=options) for case in _read_case_table(images_path)]
        if labels_path == images_path:
            return listed_cases, []
        cases = [replace(case, label_paths=()) for case in listed_cases]
    else:
        image_directory, label_directory = find_dataset_directories(images_path)
        if labels_path == images_path:
            labels_path = label_directory or image_directory
        images_path = image_directory
        cases, adjacent_labels = find_images_and_labels(images_path, options)
        cases = [replace(case, read_options=options) for case in cases]
    if not cases:
        raise DeformError(
            f"{images_path}: there is no DICOM here, nor any of {', '.join(files.SCAN_SUFFIXES)}"
        )

    if labels_path is None:
        labels = []
    elif labels_path == images_path:
        labels = adjacent_labels
    else:
        labels = list_label_files(labels_path, options)
    is_single_pair = len(cases) == 1 and [path for _, path in labels] == [labels_path]
    cases, unpaired_paths = pair_labels(cases, labels, is_single_pair)
    considered_paths = {path.resolve() for _, path in labels}
    ignored_paths = [path for _, path in adjacent_labels if path.resolve() not in considered_paths]
    return cases, unpaired_paths + ignored_paths


def _read_case_table(table_path: Path) -> list[Case]:
    """Return the cases of a CSV with the column `image`, and optionally `label`, `group` and `case`."""

    def resolve_cell(text: str) -> Path:
        return table_path.parent / PureWindowsPath(text).as_posix()

    with files.wrap_read_errors(table_path):
        cases = []
        for row in read_table(table_path, ("image",)):
            if not row.get_text("image"):
                raise DeformError(f"line {row.line_number} names no image")
            image_path = resolve_cell(row.get_text("image"))
            name = re.sub(r"[/\\:]|^\.+", "_", row.get_text("case")) or get_case_name(image_path)
            label_paths = (resolve_cell(row.get_text("label")),) if row.get_text("label") else ()
            series_paths = (image_path,) if files.is_dicom(image_path) else ()
            cases.append(Case(name, image_path, label_paths, series_paths, row.get_text("group").lower()))
        # This rejects duplicate names.
        index_cases_by_name(cases)
        return cases
