"""The position, axes and intensities of the pixels of one fit."""

from collections.abc import Sequence

import numpy as np
from skimage.measure import regionprops

from napari_deform.data.fits import Fit
from napari_deform.geometry.scan import Array, Scan, ScanIndex, get_free_axes

AXIS_NAMES = ("slice", "row", "column")
COLOUR_NAMES = ("red", "green", "blue")


def measure_region(fit: Fit, index: ScanIndex, mask: Array, scan: Scan) -> dict[str, float]:
    """Return the measurements of `fit`, whose pixels are `mask` at `index` of `scan`, by column name.

    The centroid is in pixel indices. Lengths are in mm, whatever the scan's unit. An empty mask has none.
    """
    if not mask.any():
        return {}
    values = np.asarray((scan.data if scan.channels is None else scan.channels)[index], float)
    spacing = np.array([scan.spacing[axis - scan.data.ndim] for axis in get_free_axes(fit.plane)])
    (region,) = regionprops(mask.view(np.uint8), values, spacing=spacing)
    offsets = iter(region.centroid / spacing)
    centroid = [item.start + next(offsets) if isinstance(item, slice) else item for item in index]
    columns = {
        f"centroid_{name}": float(position)
        for name, position in zip(AXIS_NAMES[-scan.dims :], centroid[-scan.dims :], strict=True)
    }
    if fit.shape.size_column and mask.ndim == 2:
        area, perimeter, _ = fit.shape.measurements().values()
        columns["major_axis_mm"] = float(region.axis_major_length)
        columns["minor_axis_mm"] = float(region.axis_minor_length)
        columns["circularity"] = 4 * np.pi * area / perimeter**2
    totals = np.atleast_1d(region.image_intensity[region.image].sum(0))
    for suffix, total in zip(_list_channel_suffixes(scan), totals.tolist(), strict=True):
        columns[f"mean_intensity{suffix}"] = total / int(region.num_pixels)
        columns[f"total_intensity{suffix}"] = total
    return columns


def combine_regions(regions: Sequence[dict[str, float]], sizes: Sequence[float]) -> dict[str, float]:
    """Return the centroid and intensities of the union of `regions`, which have these `sizes`."""
    measured = [(region, size) for region, size in zip(regions, sizes, strict=True) if region]
    columns = {}
    for column in measured[0][0] if measured else ():
        if column.startswith(("centroid", "mean_intensity")):
            values, weights = zip(*((region[column], size) for region, size in measured), strict=True)
            columns[column] = float(np.average(values, weights=weights))
        elif column.startswith("total_intensity"):
            columns[column] = sum(region[column] for region, _ in measured)
    return columns


def _list_channel_suffixes(scan: Scan) -> list[str]:
    if scan.channels is None:
        return [""]
    names = COLOUR_NAMES if scan.is_colour else range(1, scan.channel_count + 1)
    return [f"_{name}" for name in names]
