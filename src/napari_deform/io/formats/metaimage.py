"""MetaImage files."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK

from napari_deform.geometry.scan import Scan
from napari_deform.io.files import check_voxel_count, get_case_name
from napari_deform.io.formats.ascii_paths import create_ascii_directory
from napari_deform.io.formats.orientation import LPS_TO_RAS, FileGrid

DATA_FILE_FIELD = re.compile(rb"^ElementDataFile *= *([^\r\n]*[^\s])", re.M)  # the last of a header


def read(path: Path) -> Scan:
    """Return the scan in the MetaImage file at `path`."""
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    with _provide_ascii_path(path) as ascii_path:
        reader.SetFileName(str(ascii_path))
        reader.ReadImageInformation()
        check_voxel_count((*reader.GetSize(), reader.GetNumberOfComponents()))
        data = SimpleITK.GetArrayFromImage(reader.Execute())

    axis_count = reader.GetDimension()
    dims = min(axis_count, 3)
    linear = np.reshape(reader.GetDirection(), (axis_count, axis_count)) * reader.GetSpacing()
    lps_affine = np.eye(4)
    lps_affine[:dims, :dims] = linear[:dims, :dims]
    lps_affine[:dims, 3] = reader.GetOrigin()[:dims]
    grid = FileGrid(reader.GetSize(), LPS_TO_RAS @ lps_affine)

    channel_count = reader.GetNumberOfComponents()
    if channel_count == 1:
        return grid.to_scan(data.T, get_case_name(path))
    is_colour = channel_count in (3, 4) and data.dtype == np.uint8
    return grid.to_multichannel_scan(np.moveaxis(data.T, 0, -1), get_case_name(path), is_colour=is_colour)


def write(path: Path, scan: Scan) -> None:
    """Write `scan` to `path` as a compressed MetaImage."""
    grid = FileGrid.from_scan(scan)
    # A 2D header cannot represent a slice that is not parallel to the xy plane.
    if len(grid.shape) == 2 and grid.affine[2, :2].any():
        grid = replace(grid, shape=(*grid.shape, 1))
    data = grid.to_file_order(scan.data)
    dims = min(len(grid.shape), 3)
    lps_affine = LPS_TO_RAS @ grid.affine
    linear = np.eye(data.ndim)
    linear[:dims, :dims] = lps_affine[:dims, :dims]
    spacing = np.linalg.norm(linear, axis=0)

    is_multichannel = bool(scan.channel_arrays)
    pixels = np.moveaxis(grid.to_multichannel_file_order(scan).T, 0, -1) if is_multichannel else data.T
    image = SimpleITK.GetImageFromArray(pixels, is_multichannel)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((linear / spacing).ravel().tolist())
    image.SetOrigin([*lps_affine[:dims, 3].tolist(), 0][: data.ndim])
    with create_ascii_directory() as directory:
        ascii_path = directory / f"image{path.suffix}"
        SimpleITK.WriteImage(image, str(ascii_path), useCompression=True)
        _copy_image(ascii_path, path)


@contextmanager
def _provide_ascii_path(path: Path) -> Iterator[Path]:
    """Yield `path` if it is ASCII, or else the path of a temporary copy of its image."""
    if str(path.absolute()).isascii():
        yield path
        return
    with create_ascii_directory() as directory:
        ascii_path = directory / f"image{path.suffix.lower()}"
        _copy_image(path, ascii_path)
        yield ascii_path


def _copy_image(source: Path, target: Path) -> None:
    """Copy a MetaImage file. A separate data file is copied too, and is named after `target`."""
    header = source.read_bytes() if source.suffix.lower() == ".mhd" else b""
    match = DATA_FILE_FIELD.search(header)
    if not match or match[1].upper() == b"LOCAL":
        shutil.copyfile(source, target)
        return
    data_path = source.parent / os.fsdecode(match[1])
    target_data_path = shutil.copyfile(data_path, target.with_suffix(data_path.suffix))
    target.write_bytes(header[: match.start(1)] + os.fsencode(target_data_path.name) + b"\n")
