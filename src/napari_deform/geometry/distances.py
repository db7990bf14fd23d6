"""Distances from points to closed curves and to closed surfaces."""

import numpy as np
from scipy.spatial import KDTree

from napari_deform.geometry.kernels import compile_kernel
from napari_deform.geometry.scan import Array


@compile_kernel(fastmath=True)
def measure_to_curve(points: Array, curve: Array) -> Array:
    """Return the distance from each of `points` (count, 2) to the closed polyline `curve` (vertices, 2)."""
    y = curve[:, 0].copy()
    x = curve[:, 1].copy()
    dy = np.roll(y, -1) - y
    dx = np.roll(x, -1) - x
    inverse_squared_lengths = 1 / (dy * dy + dx * dx + 1e-30)
    distances = np.empty(len(points))
    for index in range(len(points)):
        min_squared_distance = 1e300
        for edge in range(len(y)):
            offset_y = points[index, 0] - y[edge]
            offset_x = points[index, 1] - x[edge]
            projection = (offset_y * dy[edge] + offset_x * dx[edge]) * inverse_squared_lengths[edge]
            fraction = min(max(projection, 0.0), 1.0)
            squared_distance = (offset_y - fraction * dy[edge]) ** 2 + (offset_x - fraction * dx[edge]) ** 2
            min_squared_distance = min(min_squared_distance, squared_distance)
        distances[index] = np.sqrt(min_squared_distance)
    return distances


def measure_to_surface(points: Array, vertices: Array, normals: Array, spacing: float) -> Array:
    """Return the distance from each of `points` (count, 3) to a surface with `vertices` and unit `normals`.

    The vertices are about `spacing` apart. Between them, the distance to the nearest vertex's tangent plane
    is the better estimate; far from them, the distance to the vertex is.
    """
    vertex_distances, nearest = KDTree(vertices).query(points)
    normal_distances = ((points - vertices[nearest]) * normals[nearest]).sum(1)
    tangential_distances = np.sqrt(np.maximum(vertex_distances**2 - normal_distances**2, 0))
    return np.hypot(normal_distances, np.maximum(tangential_distances - spacing, 0))
