"""Applying a user's corrections to one structure's fits, and propagating them to the rest of the shape."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.corrections import (
    Correction,
    OutlineConstraints,
    Pin,
    Redrawn,
    drop_superseded,
    is_on_plane,
)
from napari_deform.data.drawings import Drawing
from napari_deform.data.fits import Fit
from napari_deform.data.instances import assign_instance_ids
from napari_deform.data.structures import DEFAULT_NAME, Structure
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice
from napari_deform.geometry.scan import Array, Scan, get_free_axes, get_plane_index
from napari_deform.model.mask_fits import fill_fits
from napari_deform.snake.shape import Contours
from napari_deform.snake.stacks import propagate_edits

TARGET_SURFACE_DICE = 0.978  # of a 3D shape with its mask, which has the redrawn slices exactly
# Radii, in each round until that Dice. Small errors are specific to their slice, and would harm the others.
ROUND_TOLERANCES = (0.03, 0, 0, 0)
CONSTRAINT_SPACING = 0.07  # radii between the points of a redrawn slice that deform a 3D shape


def collect_corrections(fits: Sequence[Fit]) -> list[Correction]:
    """Return the distinct corrections of `fits`, in order."""
    return list(dict.fromkeys(correction for fit in fits for correction in fit.corrections))


def apply_corrections(
    structure: Structure,
    fits: Sequence[Fit],
    corrections: Sequence[Correction],
    scan: Scan,
    progress: Progress = NO_PROGRESS,
) -> list[Fit]:
    """Return the `fits` of `structure` on `scan`, with new `corrections` applied.

    The fits keep their earlier corrections. Unchanged fits are returned as the same objects.
    """
    for correction in corrections:
        if isinstance(correction, Pin) and len(correction.position) != scan.data.ndim:
            raise DeformError(
                f"the pin has {len(correction.position)} axes, and the image has {scan.data.ndim}"
            )
    if fits and fits[0].shape.spans_slices:
        all_corrections = drop_superseded([*fits[0].corrections, *corrections])
        return [_apply_corrections_3d(fits[0], all_corrections, scan, progress)]
    fits = list(fits)
    for correction in drop_superseded(corrections):
        if isinstance(correction, Redrawn):
            old_fits, new_fits = _replace_plane_fits(structure, fits, correction, scan)
        else:
            nearest_fit = find_nearest_fit(fits, correction, scan) if fits else None
            if nearest_fit is None or not is_on_plane(correction, nearest_fit.plane):
                raise DeformError(f"there is no fit of {structure.name} for the {correction}")
            old_fits = [nearest_fit]
            new_fits = [_apply_pin(nearest_fit, correction, scan, progress)]
        other_fits = [fit for fit in fits if fit not in old_fits]
        fits = propagate_edits(other_fits, old_fits, new_fits, scan) + new_fits
        if not new_fits and fits:  # an erased plane has no fit of its own to store the correction
            fits = attach_corrections(fits, [correction], scan)
    return fits


def attach_corrections(fits: Sequence[Fit], corrections: Sequence[Correction], scan: Scan) -> list[Fit]:
    """Return `fits` with each of `corrections` recorded on the nearest one in `scan`. No shape changes."""
    if not fits:
        return []
    attached = defaultdict(list)
    for correction in corrections:
        attached[find_nearest_fit(fits, correction, scan)].append(correction)
    return [
        replace(fit, corrections=(*fit.corrections, *attached[fit])) if fit in attached else fit
        for fit in fits
    ]


def is_correction_for(correction: Correction, fit: Fit) -> bool:
    """Return whether `correction` is on the plane of `fit`, and their names match or one is unnamed."""
    if isinstance(correction, Pin):
        is_same_plane = is_on_plane(correction, fit.plane)
    else:
        is_same_plane = fit.shape.intersects_plane(correction.plane)
    is_either_unnamed = DEFAULT_NAME in (correction.name or DEFAULT_NAME, fit.structure.name)
    return is_same_plane and (correction.name == fit.structure.name or is_either_unnamed)


def find_nearest_fit(fits: Sequence[Fit], correction: Correction, scan: Scan) -> Fit:
    """Return the one of `fits`, which must not be empty, that is nearest to `correction` in `scan`."""
    return min(fits, key=lambda fit: compute_correction_distance(fit, correction, scan))


def compute_correction_distance(fit: Fit, correction: Correction, scan: Scan) -> tuple[float, float]:
    """Return the distance from `correction` to `fit` in `scan` as a sort key: in planes, and then in mm."""
    position = correction.get_position(scan)
    plane_distance = sum(
        abs(index - round(coordinate))
        for index, coordinate in zip(fit.plane, position, strict=True)
        if index is not None
    )
    point_distances = np.linalg.norm(fit.shape.points - fit.shape.to_mm(scan, position), axis=1)
    return plane_distance, float(point_distances.min())


def compute_redrawn_dice(fits: Sequence[Fit], redrawn: Redrawn, scan: Scan) -> float:
    """Return the Dice of `fits` with the outlines of `redrawn`, on that plane of `scan`."""
    mask = fill_fits([fit for fit in fits if fit.shape.intersects_plane(redrawn.plane)], scan)
    return compute_dice(mask[get_plane_index(redrawn.plane)], redrawn.fill(scan))


def _replace_plane_fits(
    structure: Structure, fits: Sequence[Fit], redrawn: Redrawn, scan: Scan
) -> tuple[list[Fit], list[Fit]]:
    """Return the fits on the plane of `redrawn`, and the fits of its outlines that replace them."""
    old_fits = [fit for fit in fits if fit.plane == redrawn.plane]
    other_fits = [fit for fit in fits if fit not in old_fits]
    shapes = Contours.from_drawings(redrawn.drawings, scan)
    drawn_fits = [Fit.from_drawn_shape(structure, shape) for shape in shapes]
    instance_ids = [fit.instance for fit in assign_instance_ids([*other_fits, *drawn_fits])]
    new_fits = [
        replace(fit, instance=instance_id, corrections=(redrawn,))
        for fit, instance_id in zip(drawn_fits, instance_ids[len(other_fits) :], strict=True)
    ]
    return old_fits, new_fits


def _apply_pin(fit: Fit, pin: Pin, scan: Scan, progress: Progress) -> Fit:
    corrections = (*fit.corrections, pin)
    positions = np.array([correction.position for correction in corrections if isinstance(correction, Pin)])
    pinned_fit = fit.apply_pins(fit.shape.to_mm(scan, positions), progress=progress)
    return replace(pinned_fit, corrections=corrections)


def _apply_corrections_3d(fit: Fit, corrections: Sequence[Correction], scan: Scan, progress: Progress) -> Fit:
    """Deform a 3D shape to its pins and redrawn slices."""
    pins = [correction for correction in corrections if isinstance(correction, Pin)]
    pin_points = np.reshape([scan.to_mm(pin.position) for pin in pins], (-1, 3))
    redrawn_planes = [correction for correction in corrections if isinstance(correction, Redrawn)]
    if not redrawn_planes:
        return replace(fit.apply_pins(pin_points, progress=progress), corrections=tuple(corrections))
    samples = [_sample_outline_constraints(fit, redrawn, scan) for redrawn in redrawn_planes]
    points, signs = map(np.concatenate, zip(*samples, strict=True))
    for tolerance in ROUND_TOLERANCES:  # legality limits the deformation in one round
        constraints = OutlineConstraints(points, signs, tolerance * fit.shape.radius)
        fit = replace(fit.apply_pins(pin_points, constraints, progress=progress), corrections=())
        corrected = replace(fit, corrections=tuple(corrections))
        if compute_dice(fill_fits([fit], scan), fill_fits([corrected], scan)) > TARGET_SURFACE_DICE:
            break
    return corrected


def _sample_outline_constraints(fit: Fit, redrawn: Redrawn, scan: Scan) -> tuple[Array, Array]:
    """Return points (points, 3) in mm on a redrawn slice, and their signs.

    Points on the outlines have the sign 0. Points on a grid around the shape have 1 inside and -1 outside.
    """
    spacing = CONSTRAINT_SPACING * fit.shape.radius
    image_2d = scan.extract_plane(redrawn.plane)
    contours = [drawing.to_contour(scan) for drawing in redrawn.drawings]
    outline_points = [
        curves.resample(contour, max(4, round(curves.compute_perimeter(contour) / spacing)))
        for contour in contours
    ]
    projected_points = image_2d.to_mm(scan.to_index(fit.shape.points)[:, get_free_axes(redrawn.plane)])
    box = image_2d.get_box_around(np.vstack([projected_points, *contours]))
    strides = np.maximum(spacing // image_2d.spacing, 1).astype(int)
    strided_box = tuple(
        slice(axis_slice.start, axis_slice.stop, stride)
        for axis_slice, stride in zip(box, strides, strict=True)
    )
    grid_indices = np.mgrid[strided_box].reshape(2, -1)
    points_2d = np.vstack([image_2d.to_mm(grid_indices.T), *outline_points])
    signs = np.zeros(len(points_2d))
    signs[: grid_indices.shape[1]] = np.where(redrawn.fill(scan)[tuple(grid_indices)], 1, -1)
    return scan.to_mm(Drawing.from_contour(points_2d, scan, redrawn.plane).vertices), signs
