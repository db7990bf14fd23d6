"""Levenberg-Marquardt optimisation of a figure's control points, rejecting illegal steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.landmarks import Landmark
from napari_deform.geometry import meshes
from napari_deform.geometry.scan import Array
from napari_deform.mrep import manifold, objective
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.least_squares import Residuals, build_normal_equations
from napari_deform.mrep.target import TargetSurface

TARGET_OBLIQUITY = 16  # degrees. Constraining spokes closer to the normal only reduces overlap
MAX_OBLIQUITY = 19  # degrees. Beyond this, hubs are no longer near the medial axis
OBLIQUITY_STEPS = 10


@dataclass(frozen=True)
class Stage:
    """A run of optimisation steps with constant settings."""

    step_count: int
    stiffness: float  # the weight of the irregularity penalty
    is_coarse: bool = False  # whether only the coarse boundary is matched


FULL_STAGES = (Stage(3, 1, True), Stage(3, 0.1, True), Stage(3, 0.02, True), Stage(4, 4e-3), Stage(7, 1e-3))
SURFACE_FIT_STAGES = (Stage(2, 0.03, True), Stage(3, 3e-3))
REFINEMENT_STAGES = (Stage(2, 0.02, True), Stage(3, 4e-3), Stage(5, 1e-3))
VERTEX_MATCH_STAGES = (Stage(4, 1e-4),)
MAX_VERTEX_MATCH_ROUNDS = 4
VERTEX_MATCH_TOLERANCE = 0.01  # radii


def optimise_figure(
    figure: MedialFigure,
    target: TargetSurface | MedialFigure,
    stages: Sequence[Stage],
    landmarks: Sequence[Landmark] = (),
    legal: bool = True,
    max_obliquity_steps: int = 0,
    progress: Progress = NO_PROGRESS,
) -> MedialFigure:
    """Return `figure` fitted to `target`.

    Parameters
    ----------
    figure : MedialFigure
        A legal start.
    target : TargetSurface or MedialFigure
        A figure is matched vertex by vertex, and need not be legal.
    stages : sequence of Stage
    landmarks : sequence of Landmark
    legal : bool
        If false, nothing prevents folding.
    max_obliquity_steps : int
        Short stages can end with the obliquity above `MAX_OBLIQUITY`. Up to this many steps then follow.
    """
    matcher = (
        objective.ImageMatch(target, figure.radius)
        if isinstance(target, TargetSurface)
        else objective.VertexMatch(target, figure.radius)
    )
    optimiser = _Optimiser(matcher, landmarks, objective.LegalityPenalty(figure) if legal else None)
    total_steps = sum(stage.step_count for stage in stages)
    completed_steps = 0
    check_intersections = False
    for stage in stages:
        # The test for self-intersection is slow and rarely positive, so it runs once per stage. If it is
        # positive, the stage is repeated with the test at every step.
        while True:
            trial = figure
            for index in range(stage.step_count):
                trial = optimiser.run_step(trial, stage, check_intersections)
                progress.report((completed_steps + index + 1) / total_steps, trial)
            if check_intersections or not legal or trial.is_legal:
                break
            check_intersections = True
        figure = trial
        completed_steps += stage.step_count
    for _ in range(max_obliquity_steps):
        if figure.obliquity < MAX_OBLIQUITY:
            break
        figure = optimiser.run_step(figure, stages[-1], check_intersections=True)
    return figure


def find_nearest_legal(start: MedialFigure, target: MedialFigure) -> MedialFigure:
    """Return `target` if it is legal and medial, or else such a figure with nearly the same boundary.

    The search begins at `start`, which is any legal figure on the same lattice.
    """
    if target.legality.max() < manifold.SAFE_LAMBDA and target.obliquity < MAX_OBLIQUITY and target.is_legal:
        return target
    figure = manifold.interpolate_while_legal(start, target)
    for _ in range(MAX_VERTEX_MATCH_ROUNDS):
        figure = optimise_figure(figure, target, VERTEX_MATCH_STAGES, max_obliquity_steps=OBLIQUITY_STEPS)
        mean_distance = np.linalg.norm(figure.boundary - target.boundary, axis=1).mean()
        if mean_distance < VERTEX_MATCH_TOLERANCE * figure.radius:
            break
    return figure


@dataclass
class _Optimiser:
    """The state that persists between the steps of one optimisation."""

    matcher: objective.ImageMatch | objective.VertexMatch
    landmarks: Sequence[Landmark]
    legality_penalty: objective.LegalityPenalty | None
    damping: float = 0.02
    obliquity_weight: float = 1e-3

    def run_step(self, figure: MedialFigure, stage: Stage, check_intersections: bool) -> MedialFigure:
        """Return `figure` after one step, or unchanged if no step lowers the objective."""
        radius = self.matcher.radius
        match_figure = self.matcher.match_coarse if stage.is_coarse else self.matcher.match_fine
        self.obliquity_weight *= np.exp(np.clip((figure.obliquity - TARGET_OBLIQUITY) / 4, -0.5, 0.8))
        self.obliquity_weight = float(np.clip(self.obliquity_weight, 1e-4, 0.1))
        matches = [match_figure(figure), objective.match_landmarks(figure, self.landmarks)]
        roughness = stage.stiffness * objective.get_roughness_matrix(figure.lattice) / radius**2
        problem = _LeastSquaresProblem(
            matches, roughness, self.obliquity_weight, radius, self.legality_penalty
        )
        cost, hessian, gradient = problem.linearise(figure)
        for _ in range(4):
            step = _solve_damped(hessian, gradient, self.damping / len(gradient) / radius**2)
            if self.legality_penalty:
                trial = _apply_legal_step(figure, step, self.legality_penalty, check_intersections)
            else:
                trial = _apply_step(figure, step)
            if trial is not None and problem.compute_cost(trial) < cost:
                self.damping = max(self.damping / 2, 1e-3)
                return trial
            self.damping = min(5 * self.damping, 1e3)
        return figure


@dataclass(frozen=True)
class _LeastSquaresProblem:
    """The objective for fixed matches."""

    matches: list[objective.Matches]
    roughness: Array
    obliquity_weight: float
    radius: float
    legality_penalty: objective.LegalityPenalty | None

    def compute_cost(self, figure: MedialFigure, terms: list[Residuals] | None = None) -> float:
        """Return the objective at `figure`. Pass its `terms` if they are already computed."""
        terms = terms or self._compute_terms(figure, with_gradients=False)
        sum_of_squares = sum(np.square(term.values).sum() for term in terms)
        roughness_cost = (figure.control_points * (self.roughness @ figure.control_points)).sum()
        return float(sum_of_squares + roughness_cost)

    def linearise(self, figure: MedialFigure) -> tuple[float, Array, Array]:
        """Return the cost at `figure`, JᵀJ (3 × controls, 3 × controls), and Jᵀr (controls, 3)."""
        terms = self._compute_terms(figure, with_gradients=True)
        blocks, gradient = build_normal_equations(figure.lattice, terms)
        for axis in range(3):
            blocks[..., axis, axis] += self.roughness
        hessian = blocks.swapaxes(1, 2).reshape(gradient.size, -1)
        return self.compute_cost(figure, terms), hessian, gradient + self.roughness @ figure.control_points

    def _compute_terms(self, figure: MedialFigure, with_gradients: bool) -> list[Residuals]:
        terms = [matches.compute_residuals(figure) for matches in self.matches]
        terms.append(objective.compute_obliquity_residuals(figure, self.obliquity_weight))
        terms += objective.compute_atom_residuals(figure, self.radius)
        if self.legality_penalty:
            terms.append(self.legality_penalty.compute_residuals(figure, with_gradients))
        return terms


def _solve_damped(hessian: Array, gradient: Array, damping: float) -> Array:
    """Return the Levenberg-Marquardt step (controls, 3)."""
    damped = hessian.copy()
    damped.flat[:: len(hessian) + 1] += damping + 1e-12 * hessian.diagonal()
    factor = cho_factor(damped.T, lower=True, overwrite_a=True, check_finite=False)
    return -cho_solve(factor, gradient.ravel(), check_finite=False).reshape(-1, 3)


def _apply_step(figure: MedialFigure, step: Array) -> MedialFigure:
    lattice = figure.lattice
    dense_points = figure.dense_points + lattice.basis @ step
    hubs = dense_points[: lattice.atom_count]
    tips = dense_points[len(dense_points) // 2 :][: lattice.spoke_count]
    return MedialFigure.from_tips(lattice, hubs, tips)


def _apply_legal_step(
    figure: MedialFigure, step: Array, penalty: objective.LegalityPenalty, check_intersections: bool
) -> MedialFigure | None:
    """Return `figure` after `step`, shortened until it does not fold, or None if that fails.

    The step is shortened only near folding triangles, so that one tight region does not stall the rest.
    """
    lattice = figure.lattice
    min_margins = 0.3 * np.minimum(penalty.compute_margins(figure), 1)
    for _ in range(12):
        trial = _apply_step(figure, step)
        is_folding = (penalty.compute_margins(trial) < min_margins).any(1)
        if check_intersections and not is_folding.any():
            is_folding = meshes.find_intersecting_faces(trial.boundary, lattice.faces)
        if not is_folding.any():
            return trial
        folding_vertices = np.zeros(len(figure.boundary))
        folding_vertices[lattice.faces[is_folding]] = 1
        control_influences = lattice.basis.T @ np.tile(folding_vertices, 2)
        step = step * (1 - 0.5 * np.minimum(control_influences / 0.03, 1))[:, None]
    return None
