"""Fitting many masks from one template, so that their atoms correspond."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from nibabel.affines import from_matvec
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from napari_deform.core.progress import NO_PROGRESS, Progress, map_in_threads
from napari_deform.deformation.modes import compute_alignment
from napari_deform.geometry.scan import Array, Scan
from napari_deform.mrep import initialization, manifold
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.fitting import RETRY_DICE, compute_mask_dice
from napari_deform.mrep.optimise import FULL_STAGES, Stage, optimise_figure
from napari_deform.mrep.shape import MRep
from napari_deform.mrep.statistics import compute_aligned_mean
from napari_deform.mrep.subfigures import (
    JOINT_STAGES,
    add_subfigures,
    find_branches,
    make_rooted_field,
    refine_figures,
    remove_branches,
)
from napari_deform.mrep.target import TargetSurface, keep_largest_component

MIRROR = np.diag([-1.0, 1, 1, 1])
COARSE_STAGES = (Stage(2, 0.3, True), Stage(4, 0.05, True))
FINAL_STAGES = (Stage(2, 0.1, True), Stage(3, 0.02, True), Stage(6, 4e-3))
MAX_BRANCH_DISTANCE = 0.9  # radii of the object, between a subfigure and the branch that is assigned to it

type ParallelMap = Callable[..., list[Any]]  # has the signature of `map_in_threads`


def mirror_scan(scan: Scan) -> Scan:
    """Return `scan` with left and right swapped in its affine."""
    return replace(scan, affine=MIRROR @ scan.affine, source=None)


@dataclass(frozen=True, eq=False)
class AlignmentTarget:
    """The surface and the moments of an object to be fitted, in mm."""

    surface: TargetSurface
    centre: Array
    covariance: Array

    @classmethod
    def from_field(cls, field: Scan) -> AlignmentTarget:
        """Return the target for the object where `field` exceeds 0.5."""
        return cls(TargetSurface.from_field(field), *initialization.compute_field_moments(field))

    @classmethod
    def from_mrep(cls, shape: MRep | MedialFigure) -> AlignmentTarget:
        """Return the target for the boundary of `shape`."""
        return cls(TargetSurface.from_points(shape.boundary, shape.normals), *shape.compute_moments())

    def mirror(self) -> AlignmentTarget:
        """Return the target with left and right swapped."""
        signs = np.diag(MIRROR)[:3]
        points = self.surface.points * signs
        normals = self.surface.normals * signs
        surface = replace(self.surface, points=points, normals=normals)
        return AlignmentTarget(surface, self.centre * signs, self.covariance * np.outer(signs, signs))

    def compute_shape_distance(self, other: AlignmentTarget) -> float:
        """Return the unitless chamfer distance to `other`, after normalising position and size."""
        points = self._sample_normalized_points()
        other_points = other._sample_normalized_points()
        backward_distance = KDTree(points).query(other_points)[0].mean()
        forward_distance = KDTree(other_points).query(points)[0].mean()
        return float(backward_distance + forward_distance)

    def _sample_normalized_points(self) -> Array:
        return (self.surface.points[:600] - self.centre) / np.linalg.det(self.covariance) ** (1 / 6)


def detect_mirror_images(fields: Sequence[Scan]) -> list[bool]:
    """Return whether each object in `fields` is clearly a mirror image of the majority."""
    targets = [AlignmentTarget.from_field(field) for field in fields]
    mirrored_targets = [AlignmentTarget.from_field(mirror_scan(field)) for field in fields]
    references = targets[:: max(1, len(targets) // 7)]
    distances = _compute_distance_matrix(references, targets)
    mirrored_distances = _compute_distance_matrix(references, mirrored_targets)
    votes = np.sign(distances - mirrored_distances)
    # A reference from the other side than the first one votes with the opposite sign.
    votes *= np.where(votes @ votes[0] < 0, -1, 1)[:, None]
    is_mirrored = votes.mean(0) > 0
    if is_mirrored.mean() > 0.5:
        is_mirrored = ~is_mirrored
    is_chiral = np.median(np.abs(np.log((distances + 1e-9) / (mirrored_distances + 1e-9)))) > 0.15
    return (is_mirrored & is_chiral).tolist()


def _compute_distance_matrix(
    references: Sequence[AlignmentTarget], targets: Sequence[AlignmentTarget]
) -> Array:
    """Return the shape distances (references, targets)."""
    return np.array(
        [[target.compute_shape_distance(reference) for target in targets] for reference in references]
    )


def fit_population(
    fields: Sequence[Scan],
    subfigures: bool = True,
    parallel_map: ParallelMap = map_in_threads,
    progress: Progress = NO_PROGRESS,
) -> list[MRep]:
    """Return a corresponding m-rep for each of `fields`, computed with `parallel_map`.

    The most typical object is fitted first, then all objects from it, then all again from their mean.
    If `subfigures` is set, they are chosen once, on the typical object, so that they correspond too.
    """
    template = _build_template(fields, subfigures)
    fit_coarse = partial(fit_all_figures, template, COARSE_STAGES)
    coarse_mreps = parallel_map(fit_coarse, fields, progress=progress.subrange(0, 0.35))
    fit_final = partial(fit_all_figures, compute_aligned_mean(coarse_mreps), FINAL_STAGES)
    return parallel_map(fit_final, fields, progress=progress.subrange(0.35, 1))


def _build_template(fields: Sequence[Scan], subfigures: bool) -> MRep:
    """Return an m-rep of the object whose normalised covariance is nearest to the median."""
    covariances = [initialization.compute_field_moments(field)[1] for field in fields]
    unit_covariances = np.array([_normalize_covariance(covariance) for covariance in covariances])
    deviations = np.square(unit_covariances - np.median(unit_covariances, 0)).sum((1, 2))
    typical_field = fields[int(deviations.argmin())]
    main_field = keep_largest_component(typical_field)
    target = AlignmentTarget.from_field(main_field)
    if main_field is typical_field:
        unit_covariance = unit_covariances.mean(0)
    else:
        unit_covariance = _normalize_covariance(target.covariance)
    main = _fit_template_figure(main_field, target, unit_covariance)
    if subfigures:
        refined_main = optimise_figure(main, target.surface, FULL_STAGES[3:])
        mrep = add_subfigures(refined_main, typical_field, TargetSurface.from_field(typical_field))
        if len(mrep.figures) > 1:
            return mrep
    return MRep((main,))


def fit_all_figures(template: MRep, stages: Sequence[Stage], field: Scan) -> MRep:
    """Return `template` fitted to `field` in `stages`.

    The main figure is fitted first. Each subfigure is then fitted to the branch at its expected position.
    """
    if len(template.figures) == 1:
        return _fit_single_figure(template.main, stages, field)
    branches = find_branches(field)
    trunk = AlignmentTarget.from_field(remove_branches(field, branches))
    main = fit_from_template(template.main, trunk, stages)
    aligned = template.moved(compute_alignment(template.main.tips, main.tips, scale=True))
    centres = [
        aligned.boundary[aligned.figure_indices == index].mean(0) for index in range(1, len(aligned.figures))
    ]
    assigned_branches = _assign_branches(np.array(centres), branches, field, main.radius)
    figures = [main]
    for figure, centre, branch in zip(aligned.figures[1:], centres, assigned_branches, strict=True):
        if branch is None:
            branch = _make_substitute_branch(field, centre, figure.volume / 4)
        target = AlignmentTarget.from_field(make_rooted_field(branch, field))
        figures.append(fit_from_template(figure, target, COARSE_STAGES))
    mrep = MRep(tuple(figures))
    if stages is COARSE_STAGES:
        return mrep
    return refine_figures(mrep, TargetSurface.from_field(field), JOINT_STAGES)


def _fit_single_figure(template: MedialFigure, stages: Sequence[Stage], field: Scan) -> MRep:
    target = AlignmentTarget.from_field(keep_largest_component(field))
    mrep = MRep((fit_from_template(template, target, stages),))
    if stages is COARSE_STAGES:
        return mrep
    if compute_mask_dice(mrep, field.with_data(field.data > 0.5)) < RETRY_DICE:
        # An atypical object needs more steps.
        return MRep((optimise_figure(mrep.main, target.surface, FULL_STAGES),))
    return mrep


def _assign_branches(centres: Array, branches: list[Array], field: Scan, radius: float) -> list[Array | None]:
    """Return a distinct one of `branches` for each of `centres`, or None if no branch is near it."""
    branch_centres = np.reshape([field.to_mm(np.argwhere(branch).mean(0)) for branch in branches], (-1, 3))
    distances = np.minimum(cdist(centres, branch_centres) / radius, MAX_BRANCH_DISTANCE)
    assigned_branches: list[Array | None] = [None] * len(centres)
    for centre_index, branch_index in zip(*linear_sum_assignment(distances), strict=True):
        if distances[centre_index, branch_index] < MAX_BRANCH_DISTANCE:
            assigned_branches[centre_index] = branches[branch_index]
    return assigned_branches


def _make_substitute_branch(field: Scan, point: Array, volume: float) -> Array:
    """Return a mask of `volume` mm³ of the object, around its voxel nearest to `point`."""
    voxels = np.argwhere(field.data > 0.5)
    points = field.to_mm(voxels)
    nearest_point = points[np.linalg.norm(points - point, axis=1).argmin()]
    order = np.linalg.norm(points - nearest_point, axis=1).argsort()
    voxel_count = 1 + int(volume / field.spacing.prod())
    mask = np.zeros(field.data.shape, bool)
    mask[tuple(voxels[order[:voxel_count]].T)] = True
    return mask


def fit_from_template(
    template: MedialFigure, target: AlignmentTarget, stages: Sequence[Stage] = FINAL_STAGES
) -> MedialFigure:
    """Return `template` fitted to `target` in `stages`, after stretching it to the target's moments.

    It is not rotated: a round organ's principal axes are arbitrary, and would destroy correspondence.
    """
    centre, covariance = template.compute_moments()
    stretch = _compute_matrix_sqrt(target.covariance) @ np.linalg.inv(_compute_matrix_sqrt(covariance))
    left, singular_values, right = np.linalg.svd(stretch)
    similarity = np.cbrt(singular_values.prod()) * left @ right
    scaled = template.moved(from_matvec(similarity, target.centre - similarity @ centre))
    stretched = template.moved(from_matvec(stretch, target.centre - stretch @ centre))
    return optimise_figure(manifold.interpolate_while_legal(scaled, stretched), target.surface, stages)


def _fit_template_figure(field: Scan, target: AlignmentTarget, unit_covariance: Array) -> MedialFigure:
    """Return a coarse fit of `target`, from an ellipsoid with the proportions of `unit_covariance`."""
    covariance = unit_covariance * np.cbrt(np.linalg.det(target.covariance))
    axes, semi_axes = initialization.compute_principal_axes(covariance)
    lattice = initialization.choose_lattice(semi_axes)
    start = initialization.make_ellipsoid(lattice, target.centre, axes, semi_axes)
    figure = optimise_figure(start, target.surface, FULL_STAGES[:3])
    mask = field.with_data(field.data > 0.5)
    if compute_mask_dice(MRep((figure,)), mask) < RETRY_DICE - 0.05:
        bent_start = initialization.make_bent_ellipsoid(field)
        if bent_start:
            bent_figure = optimise_figure(bent_start, target.surface, FULL_STAGES[1:3])
            return max(figure, bent_figure, key=lambda option: compute_mask_dice(MRep((option,)), mask))
    return figure


def _normalize_covariance(covariance: Array) -> Array:
    """Return `covariance` (3, 3) scaled to determinant 1."""
    return covariance / np.cbrt(np.linalg.det(covariance))


def _compute_matrix_sqrt(covariance: Array) -> Array:
    variances, axes = np.linalg.eigh(covariance)
    return axes * np.sqrt(variances) @ axes.T
