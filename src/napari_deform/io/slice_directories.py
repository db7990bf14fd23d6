"""Directories that hold a volume or a time series as one numbered image file for each plane."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.geometry.scan import Scan
from napari_deform.io import files

STACK_AXES = ("ZYX", "TYX")
NUMBER = re.compile(r"\d+")


def list_slice_paths(directory: Path) -> list[Path]:
    """Return the TIFF, PNG, BMP and JPEG files in `directory`, in the order of the numbers in their names."""
    suffixes = (*files.TIFF_SUFFIXES, *files.BITMAP_SUFFIXES)
    paths = [path for path in directory.glob("[!.]*") if files.get_suffix(path) in suffixes]
    return sorted(paths, key=_parse_numbers)


def read_slices(paths: list[Path], read_image: Callable[[Path], Scan], axes: str, name: str) -> Scan:
    """Return the 2D images that `read_image` gives for `paths`, stacked along the first of `axes`."""
    if axes not in STACK_AXES:
        raise DeformError(f"the axes of a directory of slices are {' or '.join(STACK_AXES)}, not {axes}")
    _check_numbering(paths)
    first = read_image(paths[0])
    files.check_voxel_count((len(paths), first.data.size, first.channel_count))
    planes = []
    for path in paths:
        scan = read_image(path)
        if scan.data.ndim != 2 or scan.data.shape != first.data.shape:
            raise DeformError(f"{path.name} has the shape {scan.data.shape}; slices are 2D and of one size")
        planes.append(scan.data[..., None] if scan.channels is None else scan.channels)
        first = scan if scan.is_colour else first
    # A black slice of a colour stack is read as grey.
    data = np.stack(np.broadcast_arrays(*planes))
    has_time_axis = axes[0] == "T"
    # The files give no distance between slices, so a volume is in pixels.
    spacing = first.spacing if has_time_axis and first.unit == "mm" else None
    stack = Scan.from_array(data, spacing, frames=has_time_axis, channels=True, name=name)
    return stack.with_colours(data) if first.is_colour else stack


def _parse_numbers(path: Path) -> list[int]:
    return [int(number) for number in NUMBER.findall(files.get_case_name(path))]


def _check_numbering(paths: list[Path]) -> None:
    """Raise `DeformError` unless the names of `paths` differ only in one number, which rises evenly."""
    patterns = {NUMBER.sub("#", files.get_case_name(path)).casefold() for path in paths}
    steps = (
        np.diff([_parse_numbers(path) for path in paths], axis=0) if len(patterns) == 1 else np.zeros((0, 0))
    )
    if np.count_nonzero(steps.any(0)) != 1:
        raise DeformError("its images are not the slices of one scan, whose names differ only in one number")
    increments = steps.sum(1)
    is_irregular = increments != max(increments.min(), 1)
    if is_irregular.any():
        raise DeformError(f"a slice is missing or repeated after {paths[is_irregular.argmax()].name}")
