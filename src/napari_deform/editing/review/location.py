"""Finding the review directory that belongs to some images, by their pixels and not only by their names."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.read_options import ReadOptions
from napari_deform.editing.review.index import INDEX_NAME
from napari_deform.editing.review.migration import read_index
from napari_deform.geometry.scan import Scan
from napari_deform.io.datasets.cases import Case
from napari_deform.io.outputs.directory import is_output_directory

SUFFIX = "-review"
DIRECTORY_NAME = re.compile(rf"(?P<images>.+){SUFFIX}(-\d+)?")
MAX_COMPARED_CASES = 3
SAMPLES_PER_AXIS = 128


def compute_fingerprint(scan: Scan) -> str:
    """Return a hash of the shape and some pixels of `scan`. It survives a change of file format."""
    strides = tuple(slice(None, None, max(1, size // SAMPLES_PER_AXIS)) for size in scan.data.shape)
    sample = np.nan_to_num(np.asarray(scan.data[strides], "<f4"))
    return hashlib.sha256(json.dumps(scan.data.shape).encode() + sample.tobytes()).hexdigest()[:16]


def find_review_directory(images: Path, cases: Mapping[str, Case]) -> tuple[Path, list[str]]:
    """Return the review directory of the `cases` in `images`, which may not exist yet, and any notices.

    That is `<images>-review`, or `<images>-review-2` and so on if other images were reviewed under this name.
    If the images' directory was renamed, it is the review that was left behind.
    """
    notices = []
    review_name = f"{images.name}{SUFFIX}"
    for index in count(1):
        directory = images.with_name(review_name if index == 1 else f"{review_name}-{index}")
        if not (directory / INDEX_NAME).exists():
            break
        if _compare_images(directory, cases) is not False:
            return directory, []
        notices = [f"{directory.name} is the review of other images, so this is a new one."]

    comparisons = {}
    for path in _find_orphans(images):
        with suppress(DeformError):  # an unreadable index cannot be matched to these images
            comparisons[path] = _compare_images(path, cases)
    matches = [path for path, is_match in comparisons.items() if is_match]
    if len(matches) > 1:
        raise DeformError(f"several reviews suit these images; rename the right one to {directory.name}")
    if matches:
        return matches[0], []
    for path, is_match in comparisons.items():
        if is_match is None and read_index(path).cases.keys() & cases.keys():
            notices.append(
                f"This is a new review. If {path.name} is of these images, let it replace {review_name}."
            )
    return directory, notices


def _find_orphans(images: Path) -> list[Path]:
    """Return the review directories beside `images` that are not named after other existing images."""
    orphans = []
    for index_path in sorted(images.parent.glob(f"*{SUFFIX}*/{INDEX_NAME}")):
        if match := DIRECTORY_NAME.fullmatch(index_path.parent.name):
            named_images = images.parent / match["images"]
            if named_images == images or not named_images.exists():
                orphans.append(index_path.parent)
    return orphans


def _compare_images(directory: Path, cases: Mapping[str, Case]) -> bool | None:
    """Return whether the review in `directory` has seen any of these images, or None if it cannot tell."""
    index = read_index(directory)
    entries = index.cases
    names = (name for name, entry in entries.items() if entry.fingerprint and name in cases)
    is_match = None
    for name in islice(names, MAX_COMPARED_CASES):
        try:
            case = replace(cases[name], read_options=ReadOptions(is_legacy=index.legacy_reading))
            is_match = compute_fingerprint(case.read_image()) == entries[name].fingerprint
        except DeformError:
            continue  # opening the case will name the cause
        if is_match:
            break
    return is_match


def find_renamed_results(missing: Path) -> Path | None:
    """Return the only output directory beside the one that is `missing`."""
    candidates = [
        path.parent for path in missing.parent.glob("*/report.csv") if is_output_directory(path.parent)
    ]
    return candidates[0] if len(candidates) == 1 else None
