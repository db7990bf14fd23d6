"""The grid of atoms, and the linear maps from atoms to the dense medial sheet and boundary.

Top, bottom and crest spoke tips form a closed quad mesh. Two Catmull-Clark subdivisions of it give
the boundary, and a bicubic spline gives the sheet. Both interpolate the atoms.
"""

from functools import cache, cached_property

import numpy as np
from scipy import linalg, sparse
from scipy.interpolate import BSpline

from napari_deform.geometry.scan import Array


class Lattice:
    """A grid of `rows` by `columns` atoms.

    Atoms are indexed row by row. Spokes are ordered top, then bottom, then crest. The first vertices of the
    dense boundary are the spokes' tips, and the first `coarse_vertex_count` are those after one subdivision.
    """

    def __init__(self, rows: int, columns: int) -> None:
        self.rows = rows
        self.columns = columns
        self.atom_count = rows * columns
        atoms = np.arange(self.atom_count).reshape(rows, columns)
        self.atoms = atoms
        self.rim = np.concatenate([atoms[:-1, 0], atoms[-1, :-1], atoms[:0:-1, -1], atoms[0, :0:-1]])
        self.spoke_atoms = np.concatenate([atoms.ravel(), atoms.ravel(), self.rim])  # each spoke's atom
        self.spoke_count = len(self.spoke_atoms)

        self.coarse_quads, tips_to_coarse, coarse_bilinear = _subdivide_quads(self._make_tip_quads())
        self.coarse_vertex_count = tips_to_coarse.shape[0]
        self.quads, self.coarse_to_dense, dense_bilinear = _subdivide_quads(self.coarse_quads)
        spoke_sides = np.repeat([1, -1, 0], [self.atom_count, self.atom_count, len(self.rim)])
        spoke_coordinates = np.column_stack([*np.divmod(self.spoke_atoms, columns), spoke_sides])
        # Each dense vertex's (u, v, side). Side is 1 on top, -1 below, and in between around the crest.
        self.vertex_coordinates = dense_bilinear @ coarse_bilinear @ spoke_coordinates
        self.faces = self._triangulate_quads()
        self.is_crest_face = (np.abs(self.vertex_coordinates[self.faces, 2]) < 1).any(1)

        # `basis` maps control points to all dense hubs and then all dense tips. It is sparse, which makes
        # fitting fast. `control_matrix` maps hubs and tips to the control points that interpolate them.
        tip_basis = self.coarse_to_dense @ tips_to_coarse
        row_basis = _compute_spline_basis(rows, self.vertex_coordinates[:, 0])
        column_basis = _compute_spline_basis(columns, self.vertex_coordinates[:, 1])
        tensor_basis = row_basis[:, :, None] * column_basis[:, None]
        hub_basis = sparse.csr_array(tensor_basis.reshape(len(row_basis), -1))
        self.basis = sparse.block_diag([hub_basis, tip_basis], "csr")
        self.control_matrix = linalg.block_diag(
            np.linalg.inv(hub_basis[: self.atom_count].toarray()),
            np.linalg.inv(tip_basis[: self.spoke_count].toarray()),
        )

    def __reduce__(self) -> tuple[object, tuple[int, int]]:
        return get_lattice, (self.rows, self.columns)

    @cached_property
    def atom_triples(self) -> Array:
        """The indices (previous, atom, next) of each three consecutive atoms in a row or a column."""
        grids = self.atoms, self.atoms.T
        return np.vstack([np.stack([grid[:-2], grid[1:-1], grid[2:]], -1).reshape(-1, 3) for grid in grids])

    def _make_tip_quads(self) -> Array:
        """Return the spoke indices (quads, 4) of the closed mesh of spoke tips."""
        atoms = self.atoms
        top_corners = [atoms[:-1, :-1], atoms[1:, :-1], atoms[1:, 1:], atoms[:-1, 1:]]
        top_quads = np.stack(top_corners, -1).reshape(-1, 4)
        crest = 2 * self.atom_count + np.arange(len(self.rim))
        crest_quads = np.stack([self.rim, crest, np.roll(crest, -1), np.roll(self.rim, -1)], 1)
        upper_quads = np.vstack([top_quads, crest_quads])
        lower_quads = np.where(upper_quads < self.atom_count, upper_quads + self.atom_count, upper_quads)[
            :, ::-1
        ]
        return np.vstack([upper_quads, lower_quads])

    def _triangulate_quads(self) -> Array:
        """Return the faces (triangles, 3), with each quad's diagonal pointing to a corner of the grid.

        Top and bottom then match, and no corner has a sliver triangle.
        """
        corners = self.vertex_coordinates[self.quads, :2] - [(self.rows - 1) / 2, (self.columns - 1) / 2]
        is_first_diagonal = (corners[:, 2] - corners[:, 0]).prod(1) * corners.mean(1).prod(1) > 0
        quads = np.where(is_first_diagonal[:, None], self.quads, np.roll(self.quads, 1, 1))
        return np.ascontiguousarray(quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3))


@cache
def get_lattice(rows: int, columns: int) -> Lattice:
    """Return the shared lattice of `rows` by `columns` atoms."""
    return Lattice(rows, columns)


def _subdivide_quads(quads: Array) -> tuple[Array, sparse.csr_array, sparse.csr_array]:
    """Return the subdivided `quads`, and the Catmull-Clark and bilinear matrices to the new vertices."""
    vertex_count = quads.max() + 1
    half_edges = np.sort(np.stack([quads, np.roll(quads, -1, 1)], -1).reshape(-1, 2))
    edges, edge_indices = np.unique(half_edges, axis=0, return_inverse=True)
    quad_edges = edge_indices.reshape(-1, 4)

    quad_incidence = _make_incidence_matrix(quads)
    edge_incidence = _make_incidence_matrix(edges)
    centres = quad_incidence / 4
    midpoints = edge_incidence / 2
    inverse_valence = sparse.diags_array(1 / np.bincount(quads.ravel()))
    neighbour_sums = quad_incidence.T @ centres + 2 * edge_incidence.T @ midpoints
    neighbour_terms = inverse_valence @ inverse_valence @ neighbour_sums
    vertex_points = neighbour_terms + sparse.eye_array(vertex_count) - 3 * inverse_valence
    edge_points = midpoints / 2 + _make_incidence_matrix(quad_edges).T @ centres / 4
    catmull_clark = sparse.vstack([vertex_points, edge_points, centres], "csr")
    bilinear = sparse.vstack([sparse.eye_array(vertex_count), midpoints, centres], "csr")

    centre_indices = np.repeat(vertex_count + len(edges) + np.arange(len(quads)), 4).reshape(-1, 4)
    next_midpoints = vertex_count + quad_edges
    previous_midpoints = vertex_count + np.roll(quad_edges, 1, 1)
    child_quads = np.stack([quads, next_midpoints, centre_indices, previous_midpoints], -1)
    return child_quads.reshape(-1, 4), catmull_clark, bilinear


def _make_incidence_matrix(indices: Array) -> sparse.csr_array:
    """Return the matrix whose row `i` is 1 in the columns `indices[i]`."""
    rows = np.repeat(np.arange(len(indices)), indices.shape[1])
    return sparse.csr_array((np.ones(indices.size), (rows, indices.ravel())))


def _compute_spline_basis(knot_count: int, positions: Array) -> Array:
    """Return the natural cubic B-spline basis (positions, knots) on 0 .. `knot_count` - 1."""
    coefficients = np.pad(np.eye(knot_count), ((1, 1), (0, 0)), "reflect", reflect_type="odd")
    basis = BSpline(np.arange(-3, knot_count + 3), coefficients, 3)(positions)
    return np.where(np.abs(basis) > 1e-12, basis, 0)
