"""Subfigures for the branches, lobes and separate pieces that an m-rep's main figure cannot represent."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.landmarks import Landmark
from napari_deform.geometry import meshes
from napari_deform.geometry.masks import compute_dice, find_largest_component
from napari_deform.geometry.scan import Array, Scan
from napari_deform.mrep import initialization
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.optimise import OBLIQUITY_STEPS, SURFACE_FIT_STAGES, Stage, optimise_figure
from napari_deform.mrep.shape import MAX_FIGURES, MRep
from napari_deform.mrep.target import TargetSurface, compute_mask_radius, keep_largest_component

# One figure suffices if no part protrudes from it, and either its Dice exceeds `SUFFICIENT_DICE`, or its Dice
# exceeds `MIN_ACCEPTABLE_DICE` and its mean boundary error is below `MAX_BOUNDARY_ERROR`.
SUFFICIENT_DICE = 0.985
MIN_ACCEPTABLE_DICE = 0.95
MAX_BOUNDARY_ERROR = 0.35  # voxels
MIN_DICE_GAIN = 0.004  # for subfigures to be kept
MIN_PART_FRACTION = 0.002  # of the object's volume, for a part to get a figure
MIN_PROTRUSION = 0.1  # radii, and at least two voxels, by which a part extends beyond the rest
TRUNK_OPENING_RADIUS = 0.55  # of the inradius. What an opening with this ball removes is a branch
SPLIT_MAX_DICE = 0.85  # a branch that one figure fits no better than this is also fitted as two
SPLIT_MIN_FRACTION = 0.02  # of the object's volume, for a branch to be split
PADDING_VOXELS = 4  # voxels of padding around a field, into which a figure may extend
ROOT_DEPTH = 1.2  # how far a subfigure extends into its parent, in its own inradii
ANCHOR_WEIGHT = 0.05  # of the target point that holds an enclosed vertex in position
MIN_TARGET_POINTS = 12  # for a figure to be refined
SUBFIGURE_STAGES = (Stage(2, 0.3, True), Stage(3, 0.03, True), Stage(4, 3e-3))
TRUNK_STAGES = (Stage(2, 0.1, True), Stage(3, 0.02, True))
JOINT_STAGES = (Stage(4, 1e-3),)


def add_subfigures(
    main: MedialFigure,
    field: Scan,
    target: TargetSurface,
    landmarks: Sequence[Landmark] = (),
    legal: bool = True,
    progress: Progress = NO_PROGRESS,
) -> MRep:
    """Return the m-rep of `main`, with subfigures if they fit the object in `field` significantly better.

    All figures are then refined on `target` and `landmarks`. Unless `legal` is set, they may fold.
    """
    single_mrep = MRep((main,))
    single_dice = _compute_field_dice(single_mrep, field)
    # The mean boundary error in voxels of a ball with this Dice.
    error = 2 / 3 * main.radius * (1 - single_dice) / np.cbrt(field.spacing.prod())
    is_accurate = single_dice > SUFFICIENT_DICE or (
        error < MAX_BOUNDARY_ERROR and single_dice > MIN_ACCEPTABLE_DICE
    )
    if is_accurate and not find_uncovered_parts(single_mrep, field):
        return single_mrep
    parts = find_branches(field)
    if not parts:
        return single_mrep
    # A main figure that extends into the branches fills the gaps between them, so it is refitted first.
    trunk = TargetSurface.from_field(remove_branches(field, parts))
    mrep = MRep((optimise_figure(main, trunk, TRUNK_STAGES, legal=legal),))
    # The second round fits the parts that the first one leaves uncovered.
    for round_index in range(2):
        candidates = [
            figure for part in parts[:MAX_FIGURES] for figure in fit_branch_figures(part, field, legal)
        ]
        for candidate in sorted(candidates, key=lambda figure: -figure.volume):
            extended = MRep((*mrep.figures, candidate))
            is_allowed = len(extended.figures) <= MAX_FIGURES
            if is_allowed and _compute_field_dice(extended, field) > _compute_field_dice(mrep, field):
                mrep = extended
            progress.report(round_index / 2, mrep)
        round_progress = progress.subrange(round_index / 2, (round_index + 1) / 2)
        mrep = refine_figures(mrep, target, JOINT_STAGES, landmarks, legal, progress=round_progress)
        parts = find_uncovered_parts(mrep, field) if round_index == 0 else []
    return mrep if _compute_field_dice(mrep, field) > single_dice + MIN_DICE_GAIN else single_mrep


def find_branches(field: Scan) -> list[Array]:
    """Return masks of the significant branches, lobes and smaller pieces in `field`, largest first."""
    main_mask = keep_largest_component(field).data > 0.5
    depths = ndimage.distance_transform_edt(main_mask, field.spacing)
    opening_radius = TRUNK_OPENING_RADIUS * depths.max()
    eroded, _ = find_largest_component(depths > opening_radius)
    trunk_distances = ndimage.distance_transform_edt(~eroded, field.spacing) - opening_radius
    return _find_protruding_parts(trunk_distances, field)


def remove_branches(field: Scan, branches: Sequence[Array]) -> Scan:
    """Return the largest component of `field` without the masks `branches`."""
    branch_mask = sum(branches, np.zeros(field.data.shape, np.float32))
    upper_bound = ndimage.gaussian_filter(1 - branch_mask, 0.7)
    return keep_largest_component(field.with_data(np.minimum(field.data, upper_bound)))


def find_uncovered_parts(mrep: MRep, field: Scan) -> list[Array]:
    """Return masks of the significant parts of the object in `field` outside `mrep`, largest first."""
    uncovered_voxels = np.argwhere((field.data > 0.5) & ~mrep.as_mask(field))
    distances = np.zeros(field.data.shape, np.float32)
    distances[tuple(uncovered_voxels.T)] = KDTree(mrep.boundary).query(field.to_mm(uncovered_voxels))[0]
    return _find_protruding_parts(distances, field)


def _find_protruding_parts(distances: Array, field: Scan) -> list[Array]:
    """Return masks, largest first, given each voxel's distance in mm from what is already covered."""
    inside = field.data > 0.5
    radius = compute_mask_radius(field.with_data(inside))
    min_distance = max(MIN_PROTRUSION * radius, 2 * np.median(field.spacing))
    # A thin surface layer is always uncovered, and would connect all the parts.
    part_labels, part_count = ndimage.label(inside & (distances > min_distance / 2), np.ones((3, 3, 3)))
    sizes = np.bincount(part_labels.ravel(), minlength=part_count + 1)
    is_protruding = (
        np.bincount(part_labels[inside & (distances > min_distance)], minlength=part_count + 1) > 0
    )
    selected_labels = np.flatnonzero(is_protruding & (sizes > MIN_PART_FRACTION * np.count_nonzero(inside)))
    return [part_labels == label for label in sorted(selected_labels, key=lambda label: -sizes[label])]


def make_rooted_field(branch: Array, field: Scan) -> Scan:
    """Return `field` restricted to the mask `branch` and to a short root in the adjoining object."""
    points = field.to_mm(np.argwhere(branch))
    tight_box = field.get_box_around(points, field.spacing.max())
    inradius = ndimage.distance_transform_edt(np.pad(branch[tight_box], 1), field.spacing).max()
    root_depth = ROOT_DEPTH * inradius + field.spacing.max()
    box = field.get_box_around(points, root_depth + 2 * field.spacing.max())
    distances = ndimage.distance_transform_edt(~branch[box], field.spacing)
    values = np.minimum(field.data[box], 0.5 + (root_depth - distances) / (4 * root_depth))
    # Suppress components that are near the branch but not connected to it.
    component_labels, _ = ndimage.label(values > 0.5, np.ones((3, 3, 3)))
    branch_label = component_labels[branch[box]].max()
    values[(component_labels > 0) & (component_labels != branch_label)] = 0.4
    return field.crop(box).with_data(values).pad(1)


def fit_branch_figures(
    branch: Array, field: Scan, legal: bool = True, max_split_depth: int = 2
) -> list[MedialFigure]:
    """Return one figure for the mask `branch` of `field`, or several if it forks or winds.

    The branch is halved recursively, up to `max_split_depth` times. Unless `legal` is set, figures may fold.
    """
    branch_field = make_rooted_field(branch, field)
    single_figure = _fit_subfigure(branch_field, legal)
    if (
        not max_split_depth
        or _compute_field_dice(MRep((single_figure,)), branch_field) > SPLIT_MAX_DICE
        or branch.sum() < SPLIT_MIN_FRACTION * (field.data > 0.5).sum()
    ):
        return [single_figure]
    split_figures = []
    for half in _split_branch(branch, field):
        split_figures += fit_branch_figures(half, field, legal, max_split_depth - 1)
    options = [single_figure], split_figures
    return max(options, key=lambda figures: _compute_field_dice(MRep(tuple(figures)), branch_field))


def _split_branch(branch: Array, field: Scan) -> list[Array]:
    """Return the largest component on each side of the plane across the middle of the long axis."""
    voxels = np.argwhere(branch)
    points = field.to_mm(voxels)
    long_axis = np.linalg.eigh(np.cov(points.T))[1][:, -1]
    positions = (points - points.mean(0)) @ long_axis
    first_half = np.zeros_like(branch)
    first_half[tuple(voxels[positions > 0].T)] = True
    return [find_largest_component(half)[0] for half in (first_half, branch & ~first_half)]


def _fit_subfigure(field: Scan, legal: bool) -> MedialFigure:
    start = initialization.initialize_from_moments(field, is_subfigure=True)
    return optimise_figure(start, TargetSurface.from_field(field), SUBFIGURE_STAGES, legal=legal)


def _compute_field_dice(mrep: MRep, field: Scan) -> float:
    padded_field = field.pad(PADDING_VOXELS)
    return compute_dice(mrep.as_mask(padded_field), padded_field.data > 0.5)


def refine_figures(
    mrep: MRep,
    target: TargetSurface,
    stages: Sequence[Stage],
    landmarks: Sequence[Landmark] = (),
    legal: bool = True,
    progress: Progress = NO_PROGRESS,
) -> MRep:
    """Return `mrep` with each figure optimised in `stages` on its nearest `target` points and `landmarks`.

    Unless `legal` is set, the figures may fold.
    """
    if len(mrep.figures) == 1:
        main_progress = progress.subrange(0, 1, lambda figure: MRep((figure,)))
        main = optimise_figure(
            mrep.main, target, stages, landmarks, legal, OBLIQUITY_STEPS, progress=main_progress
        )
        return MRep((main,))
    exposed_vertices = np.flatnonzero(mrep.is_exposed)
    tree = KDTree(mrep.boundary[exposed_vertices])

    def find_nearest_figures(points: Array) -> Array:
        return mrep.figure_indices[exposed_vertices[tree.query(points)[1]]]

    target_figure_indices = find_nearest_figures(target.points)
    # A landmark's spoke index refers to the main figure.
    landmark_figure_indices = [
        0 if landmark.spoke is not None else find_nearest_figures(landmark.point) for landmark in landmarks
    ]
    figures = list(mrep.figures)
    for index, figure in enumerate(mrep.figures):
        is_assigned = target_figure_indices == index
        if np.count_nonzero(is_assigned) < MIN_TARGET_POINTS:
            continue
        is_enclosed = ~mrep.is_exposed[mrep.figure_indices == index]
        anchor_weights = np.full(np.count_nonzero(is_enclosed), ANCHOR_WEIGHT)
        figure_target = TargetSurface.from_points(
            np.vstack([target.points[is_assigned], figure.boundary[is_enclosed]]),
            np.vstack([target.normals[is_assigned], figure.normals[is_enclosed]]),
            np.concatenate([target.weights[is_assigned], anchor_weights]),
        )
        figure_landmarks = [
            landmark
            for landmark, figure_index in zip(landmarks, landmark_figure_indices, strict=True)
            if figure_index == index
        ]
        make_preview = partial(_replace_figure, figures, index)
        figure_progress = progress.subrange(index / len(figures), (index + 1) / len(figures), make_preview)
        figures[index] = optimise_figure(
            figure, figure_target, stages, figure_landmarks, legal, OBLIQUITY_STEPS, progress=figure_progress
        )
    return MRep(tuple(figures))


def _replace_figure(figures: Sequence[MedialFigure], index: int, figure: MedialFigure) -> MRep:
    return MRep((*figures[:index], figure, *figures[index + 1 :]))


def fit_to_surface(
    mrep: MRep,
    surface: Array,
    landmarks: Sequence[Landmark] = (),
    stages: Sequence[Stage] = SURFACE_FIT_STAGES,
    progress: Progress = NO_PROGRESS,
) -> MRep:
    """Return the legal m-rep nearest to `surface` and `landmarks`, optimised from `mrep` in `stages`.

    `surface` (vertices, 3) is in mm, and its vertices correspond to those of `mrep.boundary`.
    """
    normals = meshes.compute_vertex_normals(surface, mrep.faces)
    target = TargetSurface.from_points(surface[mrep.is_exposed], normals[mrep.is_exposed])
    return refine_figures(mrep, target, stages, landmarks, progress=progress)
