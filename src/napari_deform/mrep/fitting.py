"""Fitting an m-rep to a mask or to outlines (Han et al., section 3)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.measure import euler_number

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.drawings import Drawing
from napari_deform.data.landmarks import Landmark
from napari_deform.geometry import curves, masks
from napari_deform.geometry.distances import measure_to_surface
from napari_deform.geometry.sampling import coarsen_scan
from napari_deform.geometry.scan import Scan, get_plane_index
from napari_deform.mrep import initialization, objective
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.optimise import FULL_STAGES, REFINEMENT_STAGES, Stage, optimise_figure
from napari_deform.mrep.outlines import interpolate_outlines, sample_outline_3d
from napari_deform.mrep.result import MaskFit
from napari_deform.mrep.shape import MAX_FIGURES, MRep
from napari_deform.mrep.subfigures import PADDING_VOXELS, add_subfigures
from napari_deform.mrep.target import (
    TargetSurface,
    as_field,
    dilate_to_field,
    extrapolate_mask,
    find_truncated_edges,
    keep_largest_component,
)

POOR_DICE = 0.88
RETRY_DICE = 0.93
MAX_CLEANING_DICE_LOSS = 0.05
MIN_COMPONENT_FRACTION = 0.02  # of the mask. A smaller component gets no figure
MIN_THICKNESS = 1.8  # voxels. A thinner mask is dilated before it is fitted
MIN_VOXEL_COUNT = 8


def fit_mask(
    mask: Scan, landmarks: Sequence[Landmark] = (), legal: bool = True, progress: Progress = NO_PROGRESS
) -> MaskFit:
    """Return an m-rep fitted to the 3D `mask` and to `landmarks`. Unless `legal` is set, it may fold.

    Where the mask touches the edge of its grid, the object is assumed to be truncated by the scan.
    """
    cleaned_mask, notes = clean_mask(mask)
    field = as_field(cleaned_mask)
    target = TargetSurface.from_field(field)
    main_mask = keep_largest_component(cleaned_mask)
    main_field = field if main_mask is cleaned_mask else as_field(main_mask)
    main = _fit_figure(main_mask, main_field, landmarks, legal, progress=progress.subrange(0, 0.4, _as_mrep))
    mrep = add_subfigures(main, field, target, landmarks, legal, progress=progress.subrange(0.4, 1))
    cleaned_dice = compute_mask_dice(mrep, cleaned_mask)
    fit = assess_fit(mrep, target, cleaned_dice, landmarks, mask.spacing.min())
    # The reported Dice is with the original mask. `notes` and `doubt` explain why it may be low.
    fit = replace(fit, notes=notes, dice=compute_mask_dice(mrep, mask))
    if not fit.doubt and fit.dice < RETRY_DICE and _has_wide_hole(field, mrep.radius):
        return replace(fit, doubt="the mask is a ring, which medial figures fill or cut open")
    if not fit.doubt and fit.dice < cleaned_dice - MAX_CLEANING_DICE_LOSS:
        return replace(fit, doubt=f"the mask is hollow or in too many pieces (Dice {fit.dice:.2f})")
    return fit


def _fit_figure(
    mask: Scan, field: Scan, landmarks: Sequence[Landmark], legal: bool, progress: Progress
) -> MedialFigure:
    """Return one figure fitted to `mask`, from an ellipsoid or, if that fits poorly, from a bent one."""
    target = TargetSurface.from_field(field)
    if _estimate_thickness(mask) < MIN_THICKNESS:
        return _fit_thin_mask(mask, target, landmarks, legal, progress=progress)
    start = initialization.initialize_from_moments(field)
    figure = optimise_figure(start, target, FULL_STAGES, landmarks, legal, progress=progress.subrange(0, 0.8))
    if compute_mask_dice(_as_mrep(figure), mask) < RETRY_DICE:
        bent_start = initialization.make_bent_ellipsoid(field)
        if bent_start:
            bent_figure = optimise_figure(
                bent_start, target, FULL_STAGES[1:], landmarks, legal, progress=progress.subrange(0.8, 1)
            )
            return max(figure, bent_figure, key=lambda option: compute_mask_dice(_as_mrep(option), mask))
    return figure


def _as_mrep(figure: MedialFigure) -> MRep:
    return MRep((figure,))


def fit_outlines(
    drawings: Sequence[Drawing],
    scan: Scan,
    landmarks: Sequence[Landmark] = (),
    legal: bool = True,
    progress: Progress = NO_PROGRESS,
) -> MaskFit:
    """Return an m-rep fitted to `drawings` on two or more slices of `scan`, and to `landmarks`.

    Unless `legal` is set, it may fold.
    """
    field = interpolate_outlines(drawings, scan)
    target = _make_outline_target(drawings, scan, field)
    main_field = keep_largest_component(field)
    main_target = target if main_field is field else TargetSurface.from_field(main_field)
    start = initialization.initialize_from_moments(main_field)
    main = optimise_figure(
        start, main_target, FULL_STAGES[:-1], landmarks, legal, progress=progress.subrange(0, 0.5, _as_mrep)
    )
    mrep = add_subfigures(main, field, target, landmarks, legal, progress=progress.subrange(0.5, 1))
    dice = _compute_outline_dice(mrep, drawings, scan)
    return assess_fit(mrep, target, dice, landmarks, scan.spacing.min())


def _make_outline_target(drawings: Sequence[Drawing], scan: Scan, field: Scan) -> TargetSurface:
    """Return the points of `drawings` at a high weight, with those of the `field` surface at a low one."""
    surface = TargetSurface.from_field(field)
    points_per_outline = max(1200 // len(drawings), 16)
    drawn_points = np.vstack(
        [sample_outline_3d(drawing, scan, points_per_outline)[0] for drawing in drawings]
    )
    drawn_normals = surface.normals[KDTree(surface.points).query(drawn_points)[1]]
    surface_points = surface.points[:3000]
    points = np.vstack([drawn_points, surface_points])
    normals = np.vstack([drawn_normals, surface.normals[:3000]])
    weights = np.repeat([3, 0.5], [len(drawn_points), len(surface_points)])
    return TargetSurface.from_points(points, normals, weights)


def _compute_outline_dice(mrep: MRep, drawings: Sequence[Drawing], scan: Scan) -> float:
    """Return the mean Dice between each of `drawings` and the section of `mrep` on its slice."""
    box, inside = mrep.fill(scan)
    crop = scan.crop(box)
    origin = [axis_slice.start for axis_slice in box]
    scores = []
    for drawing in drawings:
        cropped_drawing = Drawing(drawing.vertices - origin)
        try:
            plane = cropped_drawing.plane(crop)
            section = inside[get_plane_index(plane)]
            drawn_mask = curves.fill(cropped_drawing.to_contour(crop), crop.extract_plane(plane))
            scores.append(masks.compute_dice(section, drawn_mask))
        except DeformError:  # the outline is outside the m-rep's bounding box
            scores.append(0)
    return float(np.mean(scores))


def clean_mask(mask: Scan) -> tuple[Scan, tuple[str, ...]]:
    """Return `mask` prepared for fitting, and notes on what changed.

    Small components are removed, cavities are filled, truncated ends are extrapolated, and it is cropped.
    """
    if not mask.is_volume:
        raise DeformError("an m-rep needs a 3D mask, and this is a 2D image or a time series")
    masks.compute_bounding_box(mask.data)  # raises if the mask is empty
    component_labels, _ = ndimage.label(mask.data, np.ones((3, 3, 3)))
    sizes = np.bincount(component_labels[component_labels > 0])
    if sizes.max() < MIN_VOXEL_COUNT:
        raise DeformError(f"the mask's largest piece has only {sizes.max()} voxels")
    largest_labels = np.argsort(-sizes)[:MAX_FIGURES]
    min_size = max(min(MIN_COMPONENT_FRACTION * int(sizes.sum()), int(sizes.max())), MIN_VOXEL_COUNT)
    foreground = np.isin(component_labels, largest_labels[sizes[largest_labels] >= min_size])
    background_labels, _ = ndimage.label(np.pad(~foreground, 1, constant_values=True))
    filled = (background_labels != 1)[1:-1, 1:-1, 1:-1]
    truncated_edges = find_truncated_edges(filled)
    counts_by_template = {
        "removed {} stray voxels": sizes.sum() - np.count_nonzero(foreground),
        "filled {} voxels of holes": np.count_nonzero(filled & ~foreground),
        "cut off by the edge of the scan": len(truncated_edges),
    }
    notes = tuple(template.format(count) for template, count in counts_by_template.items() if count)
    extrapolated = extrapolate_mask(mask.with_data(filled), truncated_edges)
    return extrapolated.crop(masks.compute_bounding_box(extrapolated.data)).pad(1), notes


def compute_mask_dice(mrep: MRep, mask: Scan) -> float:
    """Return the Dice of `mrep` with a cropped `mask`, ignoring voxels beyond the edges that truncate it."""
    padded_mask = mask.pad(PADDING_VOXELS)
    inside = mrep.as_mask(padded_mask)
    for axis, direction in find_truncated_edges(mask.data):
        np.moveaxis(inside, axis, 0)[::direction][-PADDING_VOXELS:] = False
    return masks.compute_dice(inside, padded_mask.data)


def assess_fit(
    mrep: MRep, target: TargetSurface, dice: float, landmarks: Sequence[Landmark], voxel_size: float
) -> MaskFit:
    """Return `mrep` with its distances to `target` and its objective terms, including that of `landmarks`.

    The result has a warning if `mrep` is illegal, or if `dice` is low. A moderately low `dice` is accepted
    if the mean distance is at most a quarter of `voxel_size` mm.
    """
    point_spacing = 8 * mrep.radius / np.sqrt(len(target.points))
    distances = measure_to_surface(mrep.boundary, target.points, target.normals, point_spacing)
    distances = distances * mrep.is_exposed
    warning = ""
    if not mrep.is_legal:
        warning = "illegal: its spokes or its boundary cross"
    elif dice < POOR_DICE and (dice < 0.7 or distances.mean() > 0.25 * voxel_size):
        warning = f"poor fit (Dice {dice:.2f}); medial figures may not describe this shape"
    terms = objective.compute_objective_terms(mrep.main, target, landmarks)
    if len(mrep.figures) > 1:  # the main figure is not meant to cover the branches
        terms["image_match"] = float(np.mean(distances[mrep.is_exposed] ** 2) / mrep.radius**2)
    return MaskFit(mrep, dice, distances, terms, doubt=warning)


def _has_wide_hole(field: Scan, radius: float) -> bool:
    coarse_mask = coarsen_scan(field.with_data(field.data > 0.5), radius / 8).pad(3)
    dilated = ndimage.binary_dilation(coarse_mask.data > 0, iterations=2)
    return bool(euler_number(dilated, connectivity=3) < 1)


def _estimate_thickness(mask: Scan) -> float:
    """Return the mean run length of `mask` in voxels, along the axis with the shortest runs."""
    transition_counts = [
        np.count_nonzero(np.diff(mask.data, axis=axis, prepend=False, append=False)) for axis in range(3)
    ]
    run_count = max(transition_counts) / 2
    return np.count_nonzero(mask.data) / run_count


def _fit_thin_mask(
    mask: Scan, target: TargetSurface, landmarks: Sequence[Landmark], legal: bool, progress: Progress
) -> MedialFigure:
    """Fit the dilated `mask`, shorten the spokes by the dilation distance, and refine on `target`."""
    distance = 1.5 * mask.spacing.max()
    field = dilate_to_field(mask, distance)
    dilated_figure = optimise_figure(
        initialization.initialize_from_moments(field),
        TargetSurface.from_field(field),
        FULL_STAGES,
        legal=legal,
        progress=progress.subrange(0, 0.7),
    )
    start = _shorten_spokes(dilated_figure, distance, legal)
    stages = (Stage(3, 0.1, True), *REFINEMENT_STAGES)
    return optimise_figure(start, target, stages, landmarks, legal, progress=progress.subrange(0.7, 1))


def _shorten_spokes(figure: MedialFigure, distance: float, legal: bool) -> MedialFigure:
    """Return `figure` with spokes shorter by `distance` mm, or by less if it must stay `legal`."""
    rim = figure.lattice.rim
    crest_lengths = figure.elongations * figure.radii[rim]
    for fraction in (1, 0.9, 0.7, 0.4):
        new_radii = np.maximum(figure.radii - fraction * distance, 0.1 * figure.radii)
        new_crest_lengths = np.maximum(crest_lengths - fraction * distance, 0.1 * crest_lengths)
        candidate = replace(figure, radii=new_radii, elongations=new_crest_lengths / new_radii[rim])
        if candidate.is_legal or not legal:
            return candidate
    return figure
