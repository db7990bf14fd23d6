"""Conversion between the fits of one structure and its mask."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from napari_deform.completion.neighbours import are_nested
from napari_deform.completion.structures import UNCERTAIN_LOGIT
from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.annotations import Annotation, Box
from napari_deform.data.corrections import Correction, Redrawn
from napari_deform.data.fits import Fit
from napari_deform.data.instances import assign_instance_ids
from napari_deform.data.structures import Structure
from napari_deform.geometry import polygons
from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.scan import Array, Plane, Scan, get_plane_index
from napari_deform.mrep.from_annotations import fit_annotation
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.snake.shape import Contours

MAX_REDRAWN_FRACTION = 0.1  # of an m-rep. If it loses more, it is fitted again
TRUSTED_ERROR = 0.1  # radii; as in `Fit.confidence`


def fill_fits(fits: Iterable[Fit], scan: Scan) -> Array:
    """Return the union of `fits` as a mask of `scan`."""
    mask = np.zeros(scan.data.shape, bool)
    for fit in fits:
        index, inside = fit.fill(scan)
        mask[index] |= inside
    return mask


def trace_plane(
    structure: Structure, mask: Array, scan: Scan, plane: Plane, box: Box = (slice(0, None),) * 2
) -> list[Fit]:
    """Return a fit of `structure` for each piece of the 2D `mask`, which is `box` of `plane` of `scan`."""
    pieces = polygons.trace_mask(scan.extract_plane(plane).crop(box).with_data(mask))
    return [Fit.from_drawn_shape(structure, Contours((piece,), plane, scan.unit)) for piece in pieces]


def trace_outlines(mask: Array, scan: Scan, plane: Plane) -> Redrawn:
    """Return the correction that redraws `plane` of `scan` as the 2D `mask`."""
    fits = trace_plane(Structure(""), mask, scan, plane)
    return Redrawn(plane, tuple(drawing for fit in fits for drawing in fit.shape.to_drawings(scan)))


def trace_stack(
    structure: Structure, mask: Array, scan: Scan, axis: int | None, logits: Array | None = None
) -> list[Fit]:
    """Return the contours of `structure` on each slice of `mask` along `axis` of `scan`, in each frame.

    Their uncertainty is the width of the band in which `logits` are close to 0.
    """
    fixed_axes = sorted({axis or 0, *([0] if scan.has_time_axis else [])}) if mask.ndim > 2 else []
    free_axes = tuple(other_axis for other_axis in range(mask.ndim) if other_axis not in fixed_axes)
    fits = []
    for indices in np.argwhere(mask.any(free_axes)).tolist():
        plane = tuple(map(dict(zip(fixed_axes, indices, strict=True)).get, range(mask.ndim)))
        index = get_plane_index(plane)
        plane_fits = trace_plane(structure, mask[index], scan, plane)
        if logits is not None:
            plane_fits = _add_uncertainty(plane_fits, logits[index], scan.extract_plane(plane))
        fits += plane_fits
    return assign_instance_ids(fits)


def _add_uncertainty(fits: Sequence[Fit], logits: Array, image_2d: Scan) -> list[Fit]:
    is_uncertain = np.abs(logits) <= UNCERTAIN_LOGIT
    if not is_uncertain.any():
        return list(fits)
    half_widths = ndimage.distance_transform_edt(is_uncertain, image_2d.spacing).clip(
        image_2d.spacing.min() / 2
    )
    uncertain_fits = []
    for fit in fits:
        indices = image_2d.to_index(fit.shape.points).T
        uncertainty = ndimage.map_coordinates(half_widths, indices, order=1, mode="nearest")
        confidence = float(np.mean(uncertainty < TRUSTED_ERROR * fit.shape.radius))
        uncertain_fits.append(replace(fit, uncertainty=uncertainty, confidence=confidence))
    return uncertain_fits


def fit_solid(
    structure: Structure, mask: Array, scan: Scan, progress: Progress = NO_PROGRESS
) -> tuple[Fit, str]:
    """Return a legal m-rep of `structure` that is fitted to `mask` of `scan`, and any warning."""
    if not scan.is_volume:
        raise DeformError("an m-rep needs a volume, and this is a 2D image or a time series")
    box = compute_bounding_box(mask)
    mask_fit = fit_annotation(Annotation(scan, structure.name, mask=mask[box], box=box), progress=progress)
    return Fit.from_drawn_shape(structure, MedialShape(mask_fit.mrep)), mask_fit.doubt


def restrict_fits(
    fits: Sequence[Fit], mask: Array, scan: Scan, progress: Progress = NO_PROGRESS
) -> list[Fit]:
    """Return `fits` without their parts outside `mask` of `scan`. Unchanged ones are the same objects."""
    restricted = []
    for fit in fits:
        index, inside = fit.fill(scan)
        if mask[index][inside].all() or not fit.shape.size_column:
            restricted.append(fit)
            continue
        if fit.shape.spans_slices:
            remainder = fill_fits([fit], scan) & mask
            pieces = [fit_solid(fit.structure, remainder, scan, progress)[0]] if remainder.any() else []
        else:
            box = tuple(item for item in index if isinstance(item, slice))
            pieces = trace_plane(fit.structure, inside & mask[index], scan, fit.plane, box)
        corrections = _restrict_corrections(fit.corrections, mask, scan)
        restricted += [replace(fit.with_shape(piece.shape), corrections=corrections) for piece in pieces]
    return restricted


def _restrict_corrections(
    corrections: Sequence[Correction], mask: Array, scan: Scan
) -> tuple[Correction, ...]:
    restricted = list(corrections)
    for index, correction in enumerate(corrections):
        if isinstance(correction, Redrawn):
            section = correction.fill(scan)
            allowed = mask[get_plane_index(correction.plane)]
            if not allowed[section].all():
                restricted[index] = trace_outlines(section & allowed, scan, correction.plane)
    return tuple(restricted)


def remove_overlap(
    fits: Sequence[Fit], winners: Sequence[Fit], scan: Scan, planes: Collection[Plane] | None = None
) -> list[Fit]:
    """Return one structure's `fits` without the voxels of `winners`, unless one lies within the other.

    With `planes`, only those change. An m-rep keeps its shape, and gets the redrawn slices of `winners`.
    """
    if not fits:
        return []
    mask = fill_fits(fits, scan)
    taken = fill_fits(winners, scan)
    if not (mask & taken).any() or are_nested(mask, taken):
        return list(fits)
    if planes is not None:
        is_on_planes = np.zeros(mask.shape, bool)
        for plane in planes:
            is_on_planes[get_plane_index(plane)] = True
        taken &= is_on_planes
    if not fits[0].shape.spans_slices or (mask & taken).sum() > MAX_REDRAWN_FRACTION * mask.sum():
        return restrict_fits(fits, ~taken, scan)
    redrawn_planes = {item.plane for fit in winners for item in fit.corrections if isinstance(item, Redrawn)}
    outlines = [
        trace_outlines((mask & ~taken)[get_plane_index(plane)], scan, plane)
        for plane in sorted(redrawn_planes, key=str)
        if (mask & taken)[get_plane_index(plane)].any()
    ]
    return [replace(fit, corrections=(*fit.corrections, *outlines)) if outlines else fit for fit in fits]


def enforce_signs(
    fits: list[Fit], signs: Array, scan: Scan, exact_planes: Collection[Plane] = ()
) -> list[Fit]:
    """Return `fits`, with each slice of an m-rep redrawn on which it contradicts `signs` (1 or -1) of `scan`.

    Those slices are parallel to `exact_planes`, which do not change.
    """
    if not fits or not signs.any() or not fits[0].shape.spans_slices:
        return fits
    (fit,) = fits
    mask = fill_fits(fits, scan)
    expected = np.where(signs, signs > 0, mask)
    axis = next((axis for plane in exact_planes for axis, index in enumerate(plane) if index is not None), 0)
    outlines = []
    for index in np.unique(np.nonzero(expected != mask)[axis]).tolist():
        plane = tuple(index if other_axis == axis else None for other_axis in range(3))
        if plane not in exact_planes:
            outlines.append(trace_outlines(expected[get_plane_index(plane)], scan, plane))
    return [replace(fit, corrections=(*fit.corrections, *outlines))] if outlines else fits
