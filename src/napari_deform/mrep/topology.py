"""The topology of the closed surface that the boundary model deforms: an m-rep's coarse boundary."""

from functools import cache, cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import shortest_path

from napari_deform.geometry import meshes
from napari_deform.geometry.scan import Array
from napari_deform.geometry.topology import Topology
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.lattice import Lattice

POINT_ID_FEATURE_COUNT = 24


class SurfaceTopology(Topology):
    """The coarse boundary mesh of the figures on `lattice`."""

    dims = 3
    parallel_profile_count = 5
    basis_size = 100
    layer_dilations = (1, 1), (2, 1), (1, 2), (3, 4), (2, 1), (1, 1)
    perturbation_range = 0.2, 1.5
    shrinkage_compensation = 0.35
    likelihood_weight = 1.5

    def __init__(self, lattice: Lattice) -> None:
        self.lattice = lattice
        self.point_count = lattice.coarse_vertex_count
        self.faces = np.ascontiguousarray(lattice.coarse_quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3))

    def __reduce__(self) -> tuple[object, tuple[Lattice]]:
        return get_surface_topology, (self.lattice,)

    def get_coarse_points(self, figure: MedialFigure) -> Array:
        """Return the coarse boundary (points, 3) of `figure`, in mm."""
        return figure.boundary[: self.point_count]

    def subdivide(self, points: Array) -> Array:
        """Return the dense boundary (vertices, 3) that passes near the coarse `points` (points, 3)."""
        subdivision = self.lattice.coarse_to_dense
        # Subdivision shrinks the surface, so the points are first displaced by the opposite amount.
        compensated_points = 2 * points - (subdivision @ points)[: self.point_count]
        return subdivision @ compensated_points

    def compute_normals(self, shapes: Array) -> Array:
        surfaces = shapes.reshape(-1, self.point_count, 3)
        normals = [meshes.compute_vertex_normals(surface, self.faces) for surface in surfaces]
        return np.reshape(normals, shapes.shape)

    def compute_radius(self, shapes: Array) -> Array:
        return meshes.compute_ball_radius(meshes.compute_volume(shapes, self.faces))

    def get_neighbours(self, distance: int) -> Array:
        """Return, for each point, the indices of four well-separated points `distance` edges away."""
        hop_distances = self.hop_distances
        separations = np.where(hop_distances == distance, np.inf, -1)
        neighbours = []
        for _ in range(4):
            neighbours.append(separations.argmax(1))
            separations = np.minimum(separations, hop_distances[neighbours[-1]])
        return np.column_stack(neighbours)

    def compute_profile_origins(self, shapes: Array, normals: Array) -> Array:
        return 0.3 * shapes[..., None, :] + 0.7 * shapes[..., self._nearest_indices, :]

    @cached_property
    def _nearest_indices(self) -> Array:
        """The index of each point itself, followed by those of its four nearest neighbours."""
        return np.argsort(self.hop_distances, 1, kind="stable")[:, : self.parallel_profile_count]

    @cached_property
    def point_id_features(self) -> Array:
        """Gaussians (points, features) of the hop distance to a few well-separated points."""
        anchor_indices = self.sample_farthest_points(POINT_ID_FEATURE_COUNT)
        return np.exp(-0.5 * (self.hop_distances[anchor_indices].T / 3) ** 2)

    def sample_farthest_points(self, count: int) -> list[int]:
        """Return the indices of `count` points, by farthest-point sampling from point 0."""
        indices = [0]
        while len(indices) < count:
            indices.append(int(self.hop_distances[indices].min(0).argmax()))
        return indices

    @cached_property
    def hop_distances(self) -> Array:
        """The number of edges (points, points) on the shortest path between two points."""
        quads = self.lattice.coarse_quads
        adjacency = sparse.csr_array((np.ones(quads.size), (quads.ravel(), np.roll(quads, 1, 1).ravel())))
        return shortest_path(adjacency, unweighted=True)


@cache
def get_surface_topology(lattice: Lattice) -> SurfaceTopology:
    """Return the shared topology of `lattice`."""
    return SurfaceTopology(lattice)
