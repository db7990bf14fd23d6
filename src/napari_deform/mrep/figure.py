"""A medial figure: a grid of medial atoms, with the sheet, spokes and boundary that they imply."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from napari_deform.geometry import meshes
from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.scan import Array, transform_points
from napari_deform.mrep import legality
from napari_deform.mrep.lattice import Lattice


@dataclass(frozen=True, eq=False)
class MedialFigure:
    """A grid of atoms in RAS mm. Each has a top and a bottom spoke, and a rim atom also has a crest spoke."""

    lattice: Lattice
    hubs: Array  # (atoms, 3)
    radii: Array  # (atoms,)
    directions: Array  # (spokes, 3), unit vectors
    elongations: Array  # (rim atoms,): the crest spoke's length in radii

    @classmethod
    def from_tips(cls, lattice: Lattice, hubs: Array, tips: Array) -> MedialFigure:
        """Return the figure on `lattice` with `hubs` (atoms, 3) and spoke `tips` (spokes, 3).

        An atom's top and bottom spokes must be equally long, so both get their mean length.
        """
        spokes = tips - hubs[lattice.spoke_atoms]
        atom_count = lattice.atom_count
        lengths = np.linalg.norm(spokes, axis=1)
        radii = (lengths[:atom_count] + lengths[atom_count : 2 * atom_count]) / 2
        elongations = lengths[2 * atom_count :] / radii[lattice.rim]
        return cls(lattice, hubs, radii, normalize_vectors(spokes), elongations)

    @cached_property
    def tips(self) -> Array:
        """The end points (spokes, 3) of the atoms' spokes."""
        atom_indices = self.lattice.spoke_atoms
        relative_lengths = np.concatenate([np.ones(2 * self.lattice.atom_count), self.elongations])
        lengths = self.radii[atom_indices] * relative_lengths
        return self.hubs[atom_indices] + lengths[:, None] * self.directions

    @cached_property
    def control_points(self) -> Array:
        """The control points (atoms + spokes, 3) of the surfaces that interpolate the hubs and the tips."""
        return self.lattice.control_matrix @ np.vstack([self.hubs, self.tips])

    @cached_property
    def dense_points(self) -> Array:
        """The interpolated hubs followed by their tips, (2 × vertices, 3)."""
        return self.lattice.basis @ self.control_points

    @property
    def sheet(self) -> Array:
        """The hub (vertices, 3) of each boundary vertex's spoke."""
        return self.dense_points[: len(self.dense_points) // 2]

    @property
    def boundary(self) -> Array:
        return self.dense_points[len(self.dense_points) // 2 :]

    @property
    def faces(self) -> Array:
        return self.lattice.faces

    @cached_property
    def normals(self) -> Array:
        return meshes.compute_vertex_normals(self.boundary, self.faces)

    @cached_property
    def flow_coefficients(self) -> Array:
        """The Bernstein coefficients (faces, 3) from `legality.compute_flow`."""
        return legality.compute_flow(self.sheet, self.boundary, self.faces)

    @cached_property
    def legality(self) -> Array:
        """At each boundary vertex, the largest real λ on the adjacent triangles, or 0 if there is none."""
        face_lambdas = legality.compute_largest_lambda(self.flow_coefficients, self.lattice.is_crest_face)
        vertex_lambdas = np.full(len(self.boundary), -np.inf)
        np.maximum.at(vertex_lambdas, self.faces, face_lambdas[:, None])
        return vertex_lambdas

    @cached_property
    def is_legal(self) -> bool:
        """Whether no spokes cross at any depth, and the boundary does not intersect itself."""
        return bool(
            self.legality.max() < 1 and not meshes.find_intersecting_faces(self.boundary, self.faces).any()
        )

    @cached_property
    def volume(self) -> float:
        return float(meshes.compute_volume(self.boundary, self.faces))

    @property
    def radius(self) -> float:
        """The radius of the ball of the same volume."""
        return float(meshes.compute_ball_radius(self.volume))

    @property
    def thickness(self) -> Array:
        """At each boundary vertex, twice its spoke's length."""
        return 2 * np.linalg.norm(self.boundary - self.sheet, axis=1)

    @property
    def obliquity(self) -> float:
        """The median angle between spokes and boundary normals, in degrees. It is 0 on a true medial axis."""
        cosines = (normalize_vectors(self.boundary - self.sheet) * self.normals).sum(1)
        return float(np.degrees(np.arccos(np.median(cosines).clip(-1, 1))))

    def compute_moments(self) -> tuple[Array, Array]:
        """Return the centre (3,) and the covariance (3, 3) of the enclosed solid."""
        return meshes.compute_moments(self.boundary, self.faces)

    def compute_depths(self, points: Array) -> Array:
        """Return the signed distance in mm from each of `points` to the boundary, positive inside."""
        nearest = KDTree(self.boundary).query(points)[1]
        return ((self.boundary[nearest] - points) * self.normals[nearest]).sum(1)

    def moved(self, affine: Array) -> MedialFigure:
        """Return the figure after the similarity transform `affine` (4, 4).

        A reflection swaps the top and bottom spokes, so that the triangles still face outward.
        """
        tips = transform_points(affine, self.tips)
        if np.linalg.det(affine) < 0:
            top, bottom, crest = np.split(tips, [self.lattice.atom_count, 2 * self.lattice.atom_count])
            tips = np.vstack([bottom, top, crest])
        return MedialFigure.from_tips(self.lattice, transform_points(affine, self.hubs), tips)
