"""Tables of measurements. Every area and volume is that of the mask."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby

from napari_deform.data.fits import Fit
from napari_deform.geometry.scan import Scan
from napari_deform.model.region_properties import combine_regions, measure_region
from napari_deform.model.result import Segmentation

Row = dict[str, object]

MAX_MICROSCOPY_PIXEL_SIZE = 0.02  # mm


def build_measurement_rows(result: Segmentation) -> list[Row]:
    """Return a row for each fit of `result`, ordered by structure, instance, frame and slice.

    Summary rows have "all" as their `slice` or `frame`.
    """
    scan = result.scan
    regions = {
        fit: measure_region(fit, index, mask, scan)
        for fit, (index, mask) in zip(result.parts, result.part_masks, strict=True)
    }
    fits = sorted(
        result.parts, key=lambda fit: (fit.structure.name, fit.instance, [index or 0 for index in fit.plane])
    )
    rows: list[Row] = []
    for (name, instance), instance_fits in groupby(fits, lambda fit: (fit.structure.name, fit.instance)):
        for frame, frame_fits in _group_by_frame(list(instance_fits), scan).items():
            key_columns: Row = {"case": scan.name, "structure": name, "instance": instance}
            if frame is not None:
                key_columns["frame"] = frame
            rows += _build_frame_rows(frame_fits, regions, key_columns, scan)
    if scan.has_time_axis:
        for name, structure_fits in groupby(fits, lambda fit: fit.structure.name):
            fits_by_frame = _group_by_frame(list(structure_fits), scan)
            if len(fits_by_frame) > 1:
                sizes = {frame: _sum_sizes(frame_fits, scan) for frame, frame_fits in fits_by_frame.items()}
                key_columns = {"case": scan.name, "structure": name, "instance": "all", "frame": "all"}
                rows.append(key_columns | _summarize_frame_sizes(sizes))
    return rows


def compute_totals(fits: Sequence[Fit], scan: Scan) -> dict[str, float]:
    """Return the overall measurements of one structure's `fits`. If `scan` has frames, sizes are means."""
    if len(fits) == 1 and _get_slice_axis(fits[0], scan) is None:
        return label_columns_with_units(fits[0].measurements(), scan)
    frame_count = max(len(_group_by_frame(fits, scan)), 1)
    return {column: size / frame_count for column, size in _sum_sizes(fits, scan).items()}


def is_microscopy(scan: Scan) -> bool:
    """Return whether the pixels of `scan` are so small that µm suit it better than mm."""
    return scan.unit == "mm" and bool(scan.spacing.min() < MAX_MICROSCOPY_PIXEL_SIZE)


def label_columns_with_units(measurements: dict[str, float], scan: Scan) -> dict[str, float]:
    """Return `measurements` with the unit of `scan` in their names.

    A volume in mm³ is also given in mL. In microscopy, each length, area and volume is also given in µm.
    """
    converted = {}
    for column, value in measurements.items():
        converted[column.replace("_mm", f"_{scan.unit}")] = value
        name, unit, exponent = column.partition("_mm")
        if unit and is_microscopy(scan):
            converted[f"{name}_um{exponent}"] = value * 1000 ** int(exponent or 1)
    if "volume_mm3" in converted:
        converted["volume_ml"] = converted["volume_mm3"] / 1000
    return converted


def _build_frame_rows(
    fits: Sequence[Fit], regions: Mapping[Fit, dict[str, float]], key_columns: Row, scan: Scan
) -> list[Row]:
    """Return a row for each fit of one instance in one frame, and a total if they span several slices."""
    rows = []
    for fit in fits:
        axis = _get_slice_axis(fit, scan)
        slice_column = {} if axis is None else {"slice": fit.plane[axis]}
        columns = label_columns_with_units(fit.measurements() | regions[fit], scan)
        rows.append(key_columns | slice_column | columns | {"confidence": fit.confidence})
    if len({fit.plane for fit in fits}) > 1 and fits[0].shape.size_column:
        union = combine_regions([regions[fit] for fit in fits], [fit.size or 0 for fit in fits])
        rows.append(key_columns | {"slice": "all"} | _sum_sizes(fits, scan) | union)
    return rows


def _group_by_frame(fits: Sequence[Fit], scan: Scan) -> dict[int | None, list[Fit]]:
    fits_by_frame = defaultdict(list)
    for fit in fits:
        fits_by_frame[fit.plane[0] if scan.has_time_axis else None].append(fit)
    return fits_by_frame


def _sum_sizes(fits: Sequence[Fit], scan: Scan) -> dict[str, float]:
    """Return the total length of lines, or else the total area or volume, keyed by column name."""
    if fits and not fits[0].shape.size_column:
        return {f"length_{scan.unit}": sum(sum(fit.measurements().values()) for fit in fits)}
    size = sum((fit.size or 0) * _get_slice_thickness(fit, scan) for fit in fits)
    return label_columns_with_units({"area_mm2" if scan.dims == 2 else "volume_mm3": float(size)}, scan)


def _summarize_frame_sizes(sizes: Mapping[int | None, dict[str, float]]) -> Row:
    """Return the size range over frames. For a ventricle, the fractional change is the ejection fraction."""
    primary_sizes = {frame: next(iter(columns.values())) for frame, columns in sizes.items()}
    smallest_frame, *_, largest_frame = sorted(primary_sizes, key=primary_sizes.__getitem__)
    min_size = primary_sizes[smallest_frame]
    max_size = primary_sizes[largest_frame]
    row: Row = {"largest_frame": largest_frame, "smallest_frame": smallest_frame}
    row |= {f"largest_{column}": size for column, size in sizes[largest_frame].items()}
    row |= {f"smallest_{column}": size for column, size in sizes[smallest_frame].items()}
    return row | {"fractional_change": 1 - min_size / max_size if max_size else 0.0}


def _get_slice_axis(fit: Fit, scan: Scan) -> int | None:
    """Return the array axis of the slice that `fit` lies on, or None for a 2D image or a 3D shape."""
    return next(
        (axis for axis in range(scan.has_time_axis, len(fit.plane)) if fit.plane[axis] is not None), None
    )


def _get_slice_thickness(fit: Fit, scan: Scan) -> float:
    """Return the thickness of the slice that `fit` lies on, or 1 if it is not on a slice."""
    axis = _get_slice_axis(fit, scan)
    return 1 if axis is None else float(scan.spacing[axis - scan.has_time_axis])
