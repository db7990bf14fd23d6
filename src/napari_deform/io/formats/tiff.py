"""TIFF files, with the calibration that ImageJ and OME store."""

import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from napari_deform.core.errors import DeformError
from napari_deform.core.read_options import ReadOptions
from napari_deform.geometry.scan import Array, Scan
from napari_deform.io.files import OME_TIFF_SUFFIXES, check_voxel_count, get_case_name, get_suffix
from napari_deform.io.formats.axes import check_axis_count, convert_to_scan
from napari_deform.io.formats.bitmaps import check_distinct_luminances
from napari_deform.io.formats.units import get_mm_per_unit

MAX_THUMBNAIL_FRACTION = 0.1  # of the first series' pixel count
STRIP_ROW_COUNT = 256


def read_tiff(path: Path, as_labels: bool, options: ReadOptions) -> Scan:
    """Return the TIFF at `path`, with any ImageJ or OME pixel size. `as_labels` means that it is a mask."""
    with tifffile.TiffFile(path) as file:
        data, axes = _read_tiff_data(file, options.is_legacy)
        # The axes are those of the image, and masks that this package wrote have their own.
        has_own_axes = as_labels and (file.is_imagej or file.is_ome)
        if options.axes and not has_own_axes:
            axes = options.axes
            check_axis_count(axes, data.shape)
        # By default, tifffile tags a stack of three or four slices as the planes of a colour image.
        elif file.is_shaped and axes == "SYX" and not options.is_legacy:
            raise DeformError(
                f"its {len(data)} planes may be slices or colours; pass --axes ZYX or --axes SYX, or save "
                "slices with photometric='minisblack'"
            )
        if _has_white_zero(file) and not as_labels and not options.is_legacy:
            data = _invert_intensities(data, file.pages.first.bitspersample)
        voxel_size = _read_tiff_voxel_size(file, options.is_legacy)
    scan = convert_to_scan(data, axes, voxel_size, get_case_name(path))
    if as_labels and scan.is_colour and scan.channels is not None:
        check_distinct_luminances(scan.channels)
    return scan


def is_min_is_white(path: Path) -> bool:
    """Return whether the TIFF at `path` shows 0 as white, so that it is read differently as a mask."""
    with tifffile.TiffFile(path) as file:
        return _has_white_zero(file)


def _has_white_zero(file: tifffile.TiffFile) -> bool:
    return bool(file.pages.first.photometric == tifffile.PHOTOMETRIC.MINISWHITE)


def _invert_intensities(data: Array, bit_count: int) -> Array:
    """Return `data` with black as its lowest value, unless it is binary. ImageJ tags binary masks so."""
    if ((data == data.min()) | (data == data.max())).all():
        return data
    return (2**bit_count - 1) - data if data.dtype.kind == "u" else np.nanmax(data) - data + np.nanmin(data)


def _read_tiff_data(file: tifffile.TiffFile, is_legacy: bool) -> tuple[Array, str]:
    """Return the pixel values, and tifffile's letter for each axis."""
    first_series = file.series[0]
    first_page = file.pages.first
    imagej_metadata = file.imagej_metadata or {}
    stacked_series = _select_legacy_series(file) if is_legacy else _select_tiff_series(file)
    check_voxel_count((len(stacked_series), *first_series.shape))
    data = first_series.asarray()
    axes = first_series.axes
    if len(stacked_series) > 1:
        data = np.stack([series.asarray() for series in stacked_series])
        axes = f"Z{axes}"

    palette = first_page.colormap if first_page.photometric == tifffile.PHOTOMETRIC.PALETTE else None
    if imagej_metadata.get("cf") == 0 and "c0" in imagej_metadata:
        # This is a linear calibration, which ImageJ uses for signed values.
        data = np.float32(imagej_metadata["c0"]) + np.float32(imagej_metadata.get("c1", 1)) * data
    elif palette is not None and not imagej_metadata and not np.ptp(palette, axis=0).any():
        # A grayscale palette holds the image's intensities, in 8 or 16 bits.
        shift = 8 if palette.max() > 255 else 0
        data = (palette[0] >> shift).astype(np.uint8)[data]
    return data, axes


def _select_tiff_series(file: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    """Return the series that make up the scan. Any other series, except a thumbnail, raises `DeformError`."""
    first_series = file.series[0]
    all_series = [
        series for series in file.series if series.size > MAX_THUMBNAIL_FRACTION * first_series.size
    ]
    # Pages that were appended one at a time are each a separate series. OME's series are separate images.
    are_slices = (
        not file.is_ome
        and first_series.axes in ("YX", "YXS")
        and all(series.shape == first_series.shape for series in all_series)
    )
    if len(all_series) > 1 and not are_slices:
        raise DeformError(f"it holds {len(all_series)} series; save each as a file of its own")
    return all_series


def _select_legacy_series(file: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    """Return the first series, and if it is a 2D image, all others of its shape."""
    first_series = file.series[0]
    if first_series.axes not in ("YX", "YXS"):
        return [first_series]
    return [series for series in file.series if series.shape == first_series.shape]


def _read_tiff_voxel_size(file: tifffile.TiffFile, is_legacy: bool) -> list[float] | None:
    """Return the voxel size (z, y, x) in mm, or None. A plain TIFF resolution is only a print size."""
    if file.ome_metadata:
        images = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        pixels = (images[0] if isinstance(images, list) else images)["Pixels"]
        if "PhysicalSizeX" in pixels:
            axis_keys = ("PhysicalSizeZ", "PhysicalSizeY", "PhysicalSizeX")
            keys = [key if key in pixels else "PhysicalSizeX" for key in axis_keys]
            units = [pixels.get(f"{key}Unit", "um") for key in keys]
            return _convert_to_mm([pixels[key] for key in keys], units, is_legacy)
    imagej_metadata = file.imagej_metadata or {}
    if not get_mm_per_unit(imagej_metadata.get("unit"), is_legacy):
        return None
    x_resolution, y_resolution = file.pages.first.resolution
    sizes = (imagej_metadata.get("spacing", 1), 1 / y_resolution, 1 / x_resolution)
    units = [imagej_metadata.get(key, imagej_metadata["unit"]) for key in ("zunit", "yunit", "unit")]
    return _convert_to_mm(sizes, units, is_legacy)


def _convert_to_mm(sizes: Sequence[float], units: Sequence[str], is_legacy: bool) -> list[float] | None:
    """Return `sizes` in mm, or None if one of their `units` is not a length, such as "pixel"."""
    scales = [get_mm_per_unit(unit, is_legacy) for unit in units]
    if None in scales and not is_legacy:
        return None
    return [size * (scale or 1) for size, scale in zip(sizes, scales, strict=True)]


def write_tiff(path: Path, scan: Scan, strips: Iterable[Array] | None = None) -> None:
    """Write `scan` to `path` with compression: as OME-TIFF if its suffix says so, or else for ImageJ.

    `strips` of `STRIP_ROW_COUNT` rows replace the values of a 2D `scan`, so that they need not be in memory.
    """
    data = scan.data
    axes = "ZYX"[-scan.dims :]
    if scan.has_time_axis:
        axes = f"T{axes}"
    if scan.channels is not None and scan.is_colour and scan.channels.dtype == np.uint8:
        data = scan.channels
        axes = f"{axes}S"
    elif scan.channels is not None:
        data = np.moveaxis(scan.channels, -1, -3)
        axes = f"{axes[:-2]}CYX"
    if data.dtype.name not in ("uint8", "uint16", "int16", "uint32"):
        data = data.astype(np.float32)
    metadata: dict[str, Any] = {"axes": axes}
    options: dict[str, Any] = {"metadata": metadata, "photometric": "rgb" if "S" in axes else "minisblack"}
    if get_suffix(path) in OME_TIFF_SUFFIXES:
        options["ome"] = True
        if scan.unit == "mm":
            # OME's default unit is the micrometre.
            sizes = zip("XYZ", scan.spacing[::-1], strict=False)
            metadata |= {f"PhysicalSize{axis}": 1000 * float(size) for axis, size in sizes}
    else:
        if scan.unit == "mm":
            metadata |= {"unit": "mm", "spacing": scan.spacing[0]}
        options |= {"resolution": (1 / scan.spacing[-1], 1 / scan.spacing[-2]), "resolutionunit": "none"}
        if data.dtype == np.uint32:  # ImageJ reads this type, but tifffile allows only those that it writes
            options |= {"description": tifffile.imagej_description(data.shape, **metadata), "metadata": None}
        else:
            options["imagej"] = True
    if strips is None:
        tifffile.imwrite(path, data, compression="zlib", **options)
        return
    options |= {"shape": data.shape, "dtype": data.dtype, "rowsperstrip": STRIP_ROW_COUNT}
    tifffile.imwrite(path, (zlib.compress(strip.data) for strip in strips), compression="zlib", **options)
