"""The objective of equation 13 as least squares, with the terms that keep an m-rep medial and legal.

Every term is a mean over its residuals, with lengths in units of the object's radius.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.spatial import KDTree

from napari_deform.core.errors import DeformError
from napari_deform.data.landmarks import Landmark
from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.scan import Array
from napari_deform.mrep import legality, manifold
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.lattice import Lattice
from napari_deform.mrep.least_squares import Residuals
from napari_deform.mrep.target import TargetSurface

LANDMARK_WEIGHT = 1e-4
HERMITE_WEIGHT = 2e-5
BARRIER_WEIGHT = 3e-7
BARRIER_THRESHOLD = 0.3  # of the median triangle's flow coefficients
CREST_WEIGHT = 3e-4


@dataclass(frozen=True)
class Matches:
    """Pairs of a boundary vertex and a point that it should reach along a direction."""

    vertices: Array  # (pairs,): indices into `MedialFigure.boundary`
    points: Array  # (pairs, 3)
    directions: Array  # (pairs, 3), scaled by the square root of the pair's weight

    def compute_residuals(self, figure: MedialFigure) -> Residuals:
        """Return each pair's weighted offset along its direction, for the boundary of `figure`."""
        values = ((figure.boundary[self.vertices] - self.points) * self.directions).sum(1)
        return Residuals(values, len(figure.boundary) + self.vertices[:, None], self.directions[:, None])


class ImageMatch:
    """Nearest-neighbour matching with a `target` surface, for an object of `radius` mm.

    It matches in both directions, since one direction alone misses protrusions.
    """

    def __init__(self, target: TargetSurface, radius: float) -> None:
        self.target = target
        self.radius = radius
        self.tree = KDTree(target.points)

    def match_coarse(self, figure: MedialFigure) -> Matches:
        """Return matches for the coarse boundary of `figure`.

        They compare normals as well as positions, so that a thin object's far side is not matched.
        """
        count = figure.lattice.coarse_vertex_count
        normal_scale = 0.3 * self.radius
        figure_features = np.hstack([figure.boundary[:count], normal_scale * figure.normals[:count]])
        target_features = np.hstack([self.target.points[:900], normal_scale * self.target.normals[:900]])
        nearest_points = KDTree(target_features).query(figure_features)[1]
        nearest_vertices = KDTree(figure_features).query(target_features)[1]
        return self._build_matches(figure, nearest_points, nearest_vertices, robust_scale=1.0)

    def match_fine(self, figure: MedialFigure) -> Matches:
        """Return matches by position for the dense boundary of `figure`."""
        nearest_points = self.tree.query(figure.boundary)[1]
        nearest_vertices = KDTree(figure.boundary).query(self.target.points[:3000])[1]
        return self._build_matches(figure, nearest_points, nearest_vertices, robust_scale=0.04)

    def _build_matches(
        self, figure: MedialFigure, nearest_points: Array, nearest_vertices: Array, robust_scale: float
    ) -> Matches:
        counts = len(nearest_points), len(nearest_vertices)
        vertex_indices = np.concatenate([np.arange(counts[0]), nearest_vertices])
        point_indices = np.concatenate([nearest_points, np.arange(counts[1])])
        points = self.target.points[point_indices]
        offsets = (points - figure.boundary[vertex_indices]) / self.radius
        # The mean of both normals cancels the bias from curvature.
        normals = normalize_vectors(figure.normals[vertex_indices] + self.target.normals[point_indices])
        normal_offsets = (offsets * normals).sum(1, keepdims=True)
        # A distant pair acts along its own offset instead of the normal.
        squared_distances = np.square(offsets).sum(1, keepdims=True)
        directions = normalize_vectors(
            normals + np.sign(normal_offsets) * offsets * squared_distances / 0.25**3
        )
        # The loss is linear beyond `robust_scale` radii, as overlap decreases linearly with distance.
        base_weights = np.repeat(0.5 / np.array(counts), counts) * self.target.weights[point_indices]
        weights = base_weights / np.hypot(1, normal_offsets[:, 0] / robust_scale)
        return Matches(vertex_indices, points, directions * np.sqrt(weights)[:, None] / self.radius)


class VertexMatch:
    """Fixed matches from each coarse vertex to the same vertex of `target`, for an object of `radius` mm."""

    def __init__(self, target: MedialFigure, radius: float) -> None:
        self.radius = radius
        count = target.lattice.coarse_vertex_count
        vertices = np.repeat(np.arange(count), 3)
        directions = np.tile(np.eye(3), (count, 1)) / np.sqrt(count) / radius
        self._matches = Matches(vertices, target.boundary[vertices], directions)

    def match_fine(self, figure: MedialFigure) -> Matches:
        """Return the fixed matches, which do not depend on `figure`."""
        return self._matches

    match_coarse = match_fine


def match_landmarks(figure: MedialFigure, landmarks: Sequence[Landmark]) -> Matches:
    """Return matches from each of `landmarks` to its spoke of `figure`, or else to the nearest vertex."""
    spoke_count = figure.lattice.spoke_count
    vertices = [np.empty(0, int)]
    points = [np.empty((0, 3))]
    directions = [np.empty((0, 3))]
    for landmark in landmarks:
        vertex = landmark.spoke
        axes = np.eye(3)
        if vertex is not None and not 0 <= vertex < spoke_count:
            raise DeformError(f"a landmark names spoke {vertex}, but there are {spoke_count}")
        if vertex is None:
            vertex = int(np.square(figure.boundary - landmark.point).sum(1).argmin())
            axes = np.vstack([figure.normals[vertex], 0.2 * axes])  # it may slide along the boundary
        vertices.append(np.full(len(axes), vertex))
        points.append(np.tile(landmark.point, (len(axes), 1)))
        directions.append(axes * np.sqrt(LANDMARK_WEIGHT) / landmark.tolerance)
    return Matches(np.concatenate(vertices), np.vstack(points), np.vstack(directions))


@cache
def get_roughness_matrix(lattice: Lattice) -> Array:
    """Return the linearised irregularity penalty, as a quadratic form on the control points of `lattice`.

    A spoke's second difference includes both its rotation and its change of length.
    """
    vertex_count = len(lattice.vertex_coordinates)
    hubs = lattice.basis[: lattice.atom_count].toarray()
    tips = lattice.basis[vertex_count : vertex_count + lattice.spoke_count].toarray()
    spokes = tips - hubs[lattice.spoke_atoms]
    rim_count = len(lattice.rim)
    crest_triples = 2 * lattice.atom_count + (np.arange(rim_count)[:, None] + [-1, 0, 1]) % rim_count
    spoke_triples = np.vstack(
        [lattice.atom_triples, lattice.atom_triples + lattice.atom_count, crest_triples]
    )
    triples = hubs[lattice.atom_triples], spokes[spoke_triples]
    differences = np.vstack([triple[:, 1] - (triple[:, 0] + triple[:, 2]) / 2 for triple in triples])
    return differences.T @ differences / len(lattice.atom_triples)


def compute_obliquity_residuals(figure: MedialFigure, weight: float) -> Residuals:
    """Return the cosines between the spokes and boundary edges of `figure`, as a term of `weight`.

    They are 0 on a true medial axis.
    """
    edge_vertices = figure.lattice.coarse_quads[:, 1:3]
    tips = figure.boundary[edge_vertices]
    edges = tips[:, 1] - tips[:, 0]
    spokes = (tips - figure.sheet[edge_vertices]).sum(1)
    edge_lengths = np.linalg.norm(edges, axis=1, keepdims=True)
    spoke_lengths = np.linalg.norm(spokes, axis=1, keepdims=True)
    edge_directions = edges / edge_lengths
    spoke_directions = spokes / spoke_lengths
    cosines = (edge_directions * spoke_directions).sum(1, keepdims=True)
    by_edge = (spoke_directions - cosines * edge_directions) / edge_lengths
    by_spoke = (edge_directions - cosines * spoke_directions) / spoke_lengths
    gradients = np.stack([-by_spoke, -by_spoke, by_spoke - by_edge, by_spoke + by_edge], 1)
    point_indices = np.hstack([edge_vertices, len(figure.boundary) + edge_vertices])
    scale = np.sqrt(weight / len(edge_vertices))
    return Residuals(scale * cosines[:, 0], point_indices, scale * gradients)


def compute_atom_residuals(figure: MedialFigure, radius: float) -> list[Residuals]:
    """Return three terms that keep the atoms of `figure` medial, for an object of `radius` mm.

    The top and bottom spokes are equally long; the crest spoke bisects them; and it is about as long.
    """
    lattice = figure.lattice
    vertex_count = len(figure.boundary)
    atoms = np.arange(lattice.atom_count)
    top, bottom, crest = np.split(figure.directions, [lattice.atom_count, 2 * lattice.atom_count])
    # The dense points of each atom's hub, top tip and bottom tip.
    atom_points = np.column_stack([atoms, vertex_count + atoms, vertex_count + lattice.atom_count + atoms])
    length_gradients = np.stack([bottom - top, top, -bottom], 1) / radius
    equal_length_term = Residuals(np.zeros(len(atoms)), atom_points, length_gradients)

    rim = lattice.rim
    crest_points = vertex_count + 2 * lattice.atom_count + np.arange(len(rim))
    rim_points = np.column_stack([atom_points[rim], crest_points])
    rim_top = top[rim]
    rim_bottom = bottom[rim]
    rim_radii = figure.radii[rim, None]
    crest_lengths = rim_radii * figure.elongations[:, None]
    scale = np.sqrt(CREST_WEIGHT / len(rim))

    def make_rim_term(values: Array, *by_tips: Array) -> Residuals:
        by_hub = -sum(by_tips)
        return Residuals(scale * values, rim_points, scale * np.stack([by_hub, *by_tips], 1))

    sheet_normals = rim_top - rim_bottom
    bisector_term = make_rim_term(
        (crest * sheet_normals).sum(1),
        _remove_component(crest, rim_top) / rim_radii,
        -_remove_component(crest, rim_bottom) / rim_radii,
        _remove_component(sheet_normals, crest) / crest_lengths,
    )
    elongation_term = make_rim_term(
        0.5 * np.log(figure.elongations / 1.1),
        -rim_top / rim_radii / 4,
        -rim_bottom / rim_radii / 4,
        crest / crest_lengths / 2,
    )
    return [equal_length_term, bisector_term, elongation_term]


def _remove_component(vectors: Array, directions: Array) -> Array:
    """Return `vectors` without their components along the unit vectors `directions`."""
    return vectors - directions * (vectors * directions).sum(1, keepdims=True)


class LegalityPenalty:
    """The paper's Hermite penalty at the atoms, and a logarithmic barrier on every dense triangle.

    The barrier's levels are relative to the flow coefficients of the figure `start`.
    """

    def __init__(self, start: MedialFigure) -> None:
        is_crest_face = start.lattice.is_crest_face
        crest_medians = np.median(np.abs(start.flow_coefficients[is_crest_face]), 0)
        sheet_medians = np.median(np.abs(start.flow_coefficients[~is_crest_face]), 0)
        self.barrier_levels = BARRIER_THRESHOLD * np.where(
            is_crest_face[:, None], crest_medians, sheet_medians
        )
        # On the crest, b₀ is always 0, so it has no barrier.
        self.has_barrier = np.column_stack([~is_crest_face, np.ones((len(is_crest_face), 2), bool)])
        self.atom_faces = get_atom_faces(start.lattice)

    def compute_margins(self, figure: MedialFigure) -> Array:
        """Return the flow coefficients (faces, 3) of `figure` over the levels at which the barrier begins.

        No spokes cross if all are positive.
        """
        return np.divide(
            figure.flow_coefficients,
            self.barrier_levels,
            out=np.ones_like(self.barrier_levels),
            where=self.has_barrier,
        )

    def compute_residuals(self, figure: MedialFigure, with_gradients: bool) -> Residuals:
        """Return the active residuals of `figure`. Their gradients are empty unless `with_gradients`."""
        barrier_faces, barrier_values, barrier_by_flow = self._compute_barrier_residuals(figure)
        hermite_faces, hermite_values, hermite_by_flow = self._compute_hermite_residuals(figure)
        values = np.concatenate([barrier_values, hermite_values])
        by_flow = np.vstack([barrier_by_flow, hermite_by_flow])
        corners = figure.faces[np.concatenate([barrier_faces, hermite_faces])]
        gradients = by_flow[:0]
        if with_gradients:
            gradients = legality.compute_flow_gradient(
                figure.sheet[corners], figure.boundary[corners], by_flow
            )
        return Residuals(values, np.hstack([corners, len(figure.boundary) + corners]), gradients)

    def _compute_barrier_residuals(self, figure: MedialFigure) -> tuple[Array, Array, Array]:
        """Return the face indices, the residuals, and their derivatives by the flow coefficients."""
        margins = self.compute_margins(figure)
        scale = np.sqrt(BARRIER_WEIGHT)
        face_indices, coefficient_indices = np.nonzero(margins < 1)
        values = -scale * np.log(np.maximum(margins[face_indices, coefficient_indices], 1e-12))
        coefficients = figure.flow_coefficients[face_indices, coefficient_indices]
        by_flow = -scale * np.eye(3)[coefficient_indices] / coefficients[:, None]
        return face_indices, values, by_flow

    def _compute_hermite_residuals(self, figure: MedialFigure) -> tuple[Array, Array, Array]:
        """Return the face indices, the residuals, and their derivatives by the flow coefficients."""
        atom_flow = figure.flow_coefficients[self.atom_faces]
        lambdas = legality.compute_largest_lambda(atom_flow, np.zeros(len(atom_flow), bool))
        is_active = lambdas > 0.2
        penalty, slope = legality.compute_hermite_penalty(lambdas[is_active])
        scale = np.sqrt(HERMITE_WEIGHT / len(atom_flow))
        flow = atom_flow[is_active]
        # The root 1 − λ solves b₀(1 − λ)² − 2b₁(1 − λ) + b₂ = 0. Its derivative is capped near a double root.
        roots = 1 - lambdas[is_active]
        denominators = np.maximum(2 * (flow[:, 1] - flow[:, 0] * roots), 0.3 * flow[:, 0])
        root_by_flow = np.column_stack([roots**2, -2 * roots, np.ones(len(roots))]) / denominators[:, None]
        values = scale * np.sqrt(penalty)
        by_flow = -scale * (slope / (2 * np.sqrt(penalty)))[:, None] * root_by_flow
        return self.atom_faces[is_active], values, by_flow


@cache
def get_atom_faces(lattice: Lattice) -> Array:
    """Return the index of one non-crest triangle of `lattice` adjacent to each top and bottom spoke."""
    sheet_faces = np.flatnonzero(~lattice.is_crest_face)
    vertices, first_occurrences = np.unique(lattice.faces[sheet_faces], return_index=True)
    return sheet_faces[first_occurrences[vertices < 2 * lattice.atom_count] // 3]


def compute_objective_terms(
    figure: MedialFigure, target: TargetSurface, landmarks: Sequence[Landmark]
) -> dict[str, float]:
    """Return the unweighted, unitless terms of equation 13 for `figure`, `target` and `landmarks`."""
    matches = ImageMatch(target, figure.radius).match_fine(figure)
    offsets = figure.boundary[matches.vertices] - matches.points
    distances = (offsets * normalize_vectors(matches.directions)).sum(1)
    landmark_residuals = match_landmarks(figure, landmarks).compute_residuals(figure)
    face_lambdas = legality.compute_largest_lambda(figure.flow_coefficients, figure.lattice.is_crest_face)
    penalties, _ = legality.compute_hermite_penalty(face_lambdas[get_atom_faces(figure.lattice)])
    return {
        "image_match": float(np.mean(distances**2) / figure.radius**2),
        "landmark_match": float(np.square(landmark_residuals.values).sum() / LANDMARK_WEIGHT),
        "irregularity": manifold.compute_irregularity(figure),
        "illegality": float(penalties.mean()),
    }
