"""Pairing images with their label files, by name or by directory."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from napari_deform.core.errors import DeformError
from napari_deform.io import files
from napari_deform.io.datasets.cases import Case
from napari_deform.io.datasets.listing import (
    NamedPath,
    strip_mask_number,
)
from napari_deform.io.files import LABEL_ENDING, get_case_name

IMAGE_ENDING = re.compile(r"[-_. ](images?|img)$", re.I)


def pair_labels(
    cases: list[Case], labels: list[NamedPath], is_single_pair: bool
) -> tuple[list[Case], list[Path]]:
    """Return `cases` with their `labels` as `label_paths`, and the paths that match no case.

    With `is_single_pair`, the only case gets the labels whatever their names.
    """
    cases_by_name = index_cases_by_name(cases)
    cases_by_stem = {IMAGE_ENDING.sub("", name): case for name, case in cases_by_name.items()} | cases_by_name
    paths_by_case = defaultdict(list)
    unpaired_paths = []
    label_names = {name for name, _ in labels}
    for name, path in labels:
        case = (
            _match_by_name(name.lower(), cases_by_stem)
            or _match_by_name(strip_mask_number(name, label_names).lower(), cases_by_stem)
            or _match_by_directory(path, cases_by_name)
        )
        if (
            case is None
            and len(cases) == 1
            and (is_single_pair or files.is_dicom(path) or LABEL_ENDING.fullmatch(name.lower()))
        ):
            case = cases[0]
        if case is None:
            unpaired_paths.append(path)
        else:
            paths_by_case[case].append(path)
    return [replace(case, label_paths=tuple(paths_by_case[case])) for case in cases], unpaired_paths


def index_cases_by_name(cases: list[Case]) -> dict[str, Case]:
    """Return `cases` by lower-case name, or raise `DeformError` for a duplicate name."""
    cases_by_name: dict[str, Case] = {}
    for case in cases:
        existing = cases_by_name.setdefault(case.name.lower(), case)
        if existing is not case:
            raise DeformError(f"{existing.image_path} and {case.image_path} have the same case name")
    return cases_by_name


def _match_by_name(label_name: str, cases_by_stem: dict[str, Case]) -> Case | None:
    stems = (
        label_name,
        label_name.removesuffix("_masks"),  # an image's own name may end in the `_cp` of `_cp_masks`
        LABEL_ENDING.sub("", label_name),
        label_name.rpartition(".")[0],
        files.BIDS_LABEL.sub("", label_name),
    )
    return next((cases_by_stem[stem] for stem in stems if stem in cases_by_stem), None)


def _match_by_directory(label_path: Path, cases_by_name: dict[str, Case]) -> Case | None:
    for directory in label_path.parents[:3]:
        case = cases_by_name.get(get_case_name(directory).lower())
        if case and _is_in_case_directory(case, label_path):
            return case
    return None


def _is_in_case_directory(case: Case, label_path: Path) -> bool:
    """Return whether `label_path` belongs to `case` because both are in a directory of the case's name.

    The file names need not match, unless they contain different numbers.
    """
    image_numbers = re.findall(r"\d+", get_case_name(case.image_path).replace(case.name, ""))
    label_numbers = re.findall(r"\d+", get_case_name(label_path).replace(case.name, ""))
    if not case.series_paths and image_numbers and label_numbers and image_numbers != label_numbers:
        return False
    image_directories = list(case.image_path.parents[:3])
    if case.image_path.is_dir():
        image_directories.append(case.image_path)
    is_named_after_directory = case.name in map(get_case_name, image_directories)
    return is_named_after_directory and case.name in map(get_case_name, label_path.parents[:3])
