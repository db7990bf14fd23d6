"""Conversion of an array with named axes, as in TIFF and Zarr, to a scan."""

from collections.abc import Sequence

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.geometry.scan import Array, Scan


def check_axis_count(axes: str, shape: Sequence[int]) -> None:
    """Raise `DeformError` unless the user's `axes` have a letter for each axis of `shape`."""
    if len(axes) != len(shape):
        raise DeformError(f"its shape is {tuple(shape)}, which does not match the axes {axes}")


def convert_to_scan(data: Array, axes: str, voxel_size: Sequence[float] | None, name: str) -> Scan:
    """Return `data` as a scan called `name`. `voxel_size` is (z, y, x) in mm, or None if it is unknown.

    `axes` has the letters of `ReadOptions.axes`. An axis with another letter is the slice axis.
    """
    is_colour = "S" in axes and "C" not in axes
    # Channels (C) and colour samples (S) are merged into one last axis.
    channel_axes = [axes.index(letter) for letter in "CS" if letter in axes]
    axes = axes.replace("C", "").replace("S", "")
    data = np.moveaxis(data, channel_axes, range(-len(channel_axes), 0))
    data = data.reshape(*data.shape[: len(axes)], -1)
    if len(axes) > 2:  # only a 2D image stays lazy
        data = np.asarray(data)
    if len(axes) == 4 and axes[1] == "T":
        data = data.swapaxes(0, 1)
        axes = "TZYX"

    has_time_axis = axes[0] == "T"
    dims = len(axes) - 1 if has_time_axis else len(axes)
    if dims > 3:
        raise DeformError(f"it does not say what its {dims} axes are; pass --axes, as in --axes TZYX or ZCYX")
    spacing = None if voxel_size is None else voxel_size[-dims:]
    scan = Scan.from_array(data, spacing, frames=has_time_axis, channels=True, name=name)
    return scan.with_colours(data) if is_colour else scan
