"""The connectivity of a shape's points, which is all that learning needs of curves and surfaces."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from napari_deform.geometry.scan import Array


class Topology(ABC):
    """Operations on shapes, which are arrays (..., point_count, dims) of points in mm."""

    point_count: int
    dims: int
    parallel_profile_count: int
    basis_size: int
    # For each layer of the boundary network: its dilation in cells along a profile, and in points across.
    layer_dilations: tuple[tuple[int, int], ...]
    # The range of the strength of training perturbations, where 1 matches a rough outline.
    perturbation_range: tuple[float, float]
    # An outward offset, in multiples of the uncertainty: smoothing shrinks a surface, most where it is thin.
    shrinkage_compensation: float
    # The number of observations that one profile counts for, relative to the prior.
    likelihood_weight: float

    @abstractmethod
    def compute_normals(self, shapes: Array) -> Array:
        """Return the outward unit normals of `shapes`."""

    @abstractmethod
    def compute_radius(self, shapes: Array) -> Array:
        """Return for each of `shapes` the radius of the disc or ball of the same size."""

    @abstractmethod
    def get_neighbours(self, distance: int) -> Array:
        """Return indices (point_count, neighbours) of points that are `distance` edges from each point."""

    @cached_property
    def layer_neighbours(self) -> Array:
        """The neighbour indices (layers, point_count, neighbours) at each layer's dilation."""
        return np.array([self.get_neighbours(distance) for _, distance in self.layer_dilations])

    @abstractmethod
    def compute_profile_origins(self, shapes: Array, normals: Array) -> Array:
        """Return the origins (..., point_count, parallel profiles, dims) on `shapes` with `normals`."""

    @cached_property
    def point_id_features(self) -> Array:
        """Features (point_count, features) that identify each point, where correspondence is reliable."""
        return np.empty((self.point_count, 0))

    def compute_position_features(self, shapes: Array, normals: Array, radii: Array) -> Array:
        """Return each point's offset from the centre, in `radii` (shapes,), followed by its `normals`.

        `shapes` is (shapes, point_count, dims). The features are a continuous form of angular sectors.
        """
        offsets = (shapes - shapes.mean(1, keepdims=True)) / radii[:, None, None]
        return np.concatenate([offsets, normals], -1).astype(np.float32)

    def normalize_shapes(self, shapes: Array) -> Array:
        """Return `shapes` centred on the origin and scaled to radius 1."""
        return (shapes - shapes.mean(-2, keepdims=True)) / self.compute_radius(shapes)[..., None, None]

    @cached_property
    def smooth_basis(self) -> tuple[Array, Array]:
        """Graph Laplacian eigenvectors (point_count, basis_size) with RMS 1, and their frequencies from 1."""
        adjacency = np.zeros((self.point_count, self.point_count))
        np.put_along_axis(adjacency, self.get_neighbours(1), 1, 1)
        eigenvalues, eigenvectors = np.linalg.eigh(np.diag(adjacency.sum(1)) - adjacency)
        selected = slice(1, self.basis_size + 1)
        basis = eigenvectors[:, selected] * np.sqrt(self.point_count)
        frequencies = np.sqrt(eigenvalues[selected] / eigenvalues[1])
        return basis, frequencies
