"""Reading and writing of scans and label images in any supported format.

A format's library is imported when it is first needed, as some are slow to load and some are optional.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.geometry.scan import Scan
from napari_deform.io import files
from napari_deform.io.formats import bitmaps, tiff
from napari_deform.io.slice_directories import STACK_AXES, list_slice_paths, read_slices

MODULES_BY_SUFFIX = (
    dict.fromkeys(files.NIFTI_SUFFIXES, "nifti")
    | dict.fromkeys(files.NRRD_SUFFIXES, "nrrd_files")
    | dict.fromkeys(files.METAIMAGE_SUFFIXES, "metaimage")
)


def import_format(name: str) -> Any:
    """Return the module `name` of `io.formats`, or raise `DeformError` if its library is not installed."""
    try:
        return import_module(f"napari_deform.io.formats.{name}")
    except ModuleNotFoundError as error:
        raise DeformError(
            f"this format needs {error.name}; install napari-deform with its extra `all`"
        ) from error


def read_scan(path: str | PathLike[str], *, as_labels: bool = False, axes: str | None = None) -> Scan:
    """Read a 2D image, a volume or a time series, upright and in millimetres.

    Parameters
    ----------
    path : path
        A file, a Zarr store, or a directory that holds one DICOM series or numbered slices.
    as_labels : bool
        Whether it is a mask, whose colours or palette represent label values.
    axes : str, optional
        For a TIFF file, a plain Zarr array or slices, a letter for each axis, as in "TYX": T for time, Z, Y,
        X, C for channels, and S for colours.

    Returns
    -------
    Scan

    Examples
    --------
    >>> nd.read_scan("sample_data/pelvic-ct/images/synthetic-pelvis-00.nii.gz").data.shape
    (160, 192)
    """
    return read_with_options(Path(path), ReadOptions.from_axes(axes), as_labels)


def read_with_options(
    path: Path, options: ReadOptions, as_labels: bool = False, may_be_lazy: bool = False
) -> Scan:
    """Return the scan at `path`, or the mask if `as_labels`, which records its `options`.

    If `may_be_lazy`, the pixels of a 2D Zarr image are not read yet.
    """
    with files.wrap_read_errors(path):
        scan = replace(_read_any_format(path, options, as_labels), read_options=options)
        return scan if may_be_lazy else scan.load()


def is_scan_directory(path: Path, options: ReadOptions) -> bool:
    """Return whether `path` is a Zarr store, or has 2D images that the axes of `options` declare slices."""
    if files.is_zarr(path):
        return True
    slice_paths = list_slice_paths(path) if options.axes in STACK_AXES and path.is_dir() else []
    with suppress(DeformError):  # reading the case names the cause
        return len(slice_paths) > 1 and read_scan(slice_paths[0]).data.ndim == 2
    return False


def _read_any_format(path: Path, options: ReadOptions, as_labels: bool) -> Scan:
    suffix = files.get_suffix(path)
    if files.is_zarr(path):
        return import_format("zarr_stores").read(path, options.axes)
    if path.is_dir() and not any(map(files.is_dicom, path.iterdir())):
        return _read_slice_directory(path, options, as_labels)
    if suffix in files.TIFF_SUFFIXES:
        return tiff.read_tiff(path, as_labels, options)
    if options.axes and not as_labels:
        raise DeformError(
            "this format gives its own axes; --axes is for TIFF, Zarr and directories of slices"
        )
    if path.is_dir():
        return _read_dicom_directory(path, options)
    if suffix in files.NRRD_SUFFIXES:
        return import_format("nrrd_files").read(path, options)
    if suffix in MODULES_BY_SUFFIX:
        return import_format(MODULES_BY_SUFFIX[suffix]).read(path)
    if suffix in files.BITMAP_SUFFIXES:
        return bitmaps.read_bitmap(path, as_labels)
    if files.is_dicom(path):
        return import_format("dicom").read([path], options=options)
    raise DeformError(f"this is not a scan; the formats are DICOM, Zarr, {', '.join(files.SCAN_SUFFIXES)}")


def convert_frames_to_channels(scan: Scan) -> Scan:
    """Return `scan` with its frames as channels, for files that store contrasts on the time axis."""
    source = scan.source
    if source is not None:
        spatial_grid = replace(source.grid, shape=source.grid.shape[:3])
        source = replace(source, grid=spatial_grid)
    return replace(scan.with_channels(np.moveaxis(scan.data, 0, -1)), source=source)


def _read_slice_directory(directory: Path, options: ReadOptions, as_labels: bool) -> Scan:
    paths = list_slice_paths(directory)
    if not paths:
        raise DeformError("this directory holds neither a DICOM series nor slices")
    read_image = partial(read_scan, as_labels=as_labels)
    return read_slices(paths, read_image, options.axes or "ZYX", files.get_case_name(directory.absolute()))


def _read_dicom_directory(directory: Path, options: ReadOptions) -> Scan:
    dicom = import_format("dicom")
    contents = dicom.group_dicom_series(sorted(filter(files.is_dicom, directory.iterdir())))
    if len(contents.series) != 1:
        raise DeformError(f"this directory holds {len(contents.series)} DICOM series, not one")
    return dicom.read(contents.series[0], files.get_case_name(directory), contents.headers, options)


def read_series(
    paths: tuple[Path, ...],
    name: str,
    headers: Mapping[Path, Any] | None = None,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> Scan:
    """Return the DICOM series in `paths` as a scan called `name`, reusing any `headers` already read."""
    with files.wrap_read_errors(paths[0].parent):
        return replace(import_format("dicom").read(paths, name, headers, options), read_options=options)


def write_scan(path: str | PathLike[str], scan: Scan) -> None:
    """Write a scan or a mask on the grid, and with the header, of the file that it came from.

    Parameters
    ----------
    path : path
        Its suffix determines the format.
    scan : Scan
        For a mask, pass ``scan.with_data(mask)``.

    Examples
    --------
    >>> nd.write_scan("bladder.nii.gz", scan.with_data(model.segment(scan).mask))
    """
    path = Path(path)
    suffix = files.get_suffix(path)
    scan = scan.load()
    if scan.data.dtype == bool:
        scan = scan.with_data(scan.data.astype(np.uint8))
    with prefix_errors(path), files.write_atomically(path) as temp_path:
        if suffix in MODULES_BY_SUFFIX:
            import_format(MODULES_BY_SUFFIX[suffix]).write(temp_path, scan)
        elif suffix in files.TIFF_SUFFIXES:
            tiff.write_tiff(temp_path, scan)
        elif suffix in files.BITMAP_SUFFIXES and suffix not in files.LOSSY_SUFFIXES:
            bitmaps.write_bitmap(temp_path, scan)
        else:
            raise DeformError(
                "a scan cannot be written in this format; use .nii.gz, .nrrd, .mha, .tif or .png"
            )
