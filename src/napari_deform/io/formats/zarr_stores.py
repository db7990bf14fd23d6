"""OME-Zarr images and plain Zarr arrays."""

from pathlib import Path
from typing import Any

import numpy as np
import zarr

from napari_deform.core.errors import DeformError
from napari_deform.geometry.scan import Scan, as_array
from napari_deform.io.files import check_voxel_count, get_case_name
from napari_deform.io.formats.axes import check_axis_count, convert_to_scan
from napari_deform.io.formats.units import get_mm_per_unit

LETTERS_BY_AXIS_TYPE = {"time": "T", "channel": "C"}


def read(path: Path, axes: str) -> Scan:
    """Return the full resolution of the store at `path`. `axes` are those of a plain array, or "".

    A 2D image is lazy.
    """
    node: Any = zarr.open(path, mode="r")
    voxel_size = None
    if isinstance(node, zarr.Array):
        array = node
        axes = axes or "YX".rjust(array.ndim, "Q")
    else:
        group = _find_image_group(node)
        multiscale = _get_metadata(group)["multiscales"][0]
        array = group[multiscale["datasets"][0]["path"]]
        # Versions before 0.3 have no axes, and 0.3 has only their names.
        entries = [
            {"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")
        ]
        axes = "".join(
            LETTERS_BY_AXIS_TYPE.get(entry.get("type", ""), entry["name"].upper()) for entry in entries
        )
        voxel_size = _read_voxel_size(multiscale, entries, axes, array.shape)
    check_axis_count(axes, array.shape)
    check_voxel_count(array.shape)
    kept_axes = "".join(letter for letter, size in zip(axes, array.shape, strict=True) if size > 1)
    return convert_to_scan(np.squeeze(as_array(array)), kept_axes, voxel_size, get_case_name(path))


def _get_metadata(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)  # version 0.5 nests it


def _find_image_group(root: Any) -> Any:
    """Return `root` if it is an image, or else its only image, as bioformats2raw stores one."""
    if "multiscales" in _get_metadata(root):
        return root
    groups = [group for _, group in root.groups() if "multiscales" in _get_metadata(group)]
    if len(groups) != 1:
        raise DeformError(f"this Zarr store holds {len(groups)} images, not one; give the directory of one")
    return groups[0]


def _read_voxel_size(
    multiscale: Any, entries: list[Any], axes: str, shape: tuple[int, ...]
) -> list[float] | None:
    """Return the size in mm on each spatial axis that is longer than 1, or None if one has no unit."""
    scales = np.ones(len(entries))
    for owner in (multiscale["datasets"][0], multiscale):
        for transformation in owner.get("coordinateTransformations", []):
            scales *= transformation.get("scale", 1)
    sizes = [
        float(scale) * (get_mm_per_unit(entry.get("unit")) or 0)
        for scale, entry, letter, size in zip(scales, entries, axes, shape, strict=True)
        if letter in "ZYX" and size > 1
    ]
    return sizes if all(sizes) else None
