"""Closed triangle meshes: `vertices` (count, 3) in mm, and outward-facing `faces` (count, 3) of indices."""

import numpy as np

from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.kernels import compile_kernel
from napari_deform.geometry.scan import Array, Scan

RAY_OFFSET = np.array([1.1e-6, 2.3e-6, 0])  # voxels; keeps the rays of `fill` off the mesh's edges


def compute_area_vectors(vertices: Array, faces: Array) -> Array:
    """Return the normal of each of `faces`, scaled by its area, for `vertices` (..., count, 3)."""
    a, b, c = (vertices[..., faces[:, corner], :] for corner in range(3))
    return np.cross(b - a, c - a) / 2


def compute_vertex_normals(vertices: Array, faces: Array) -> Array:
    """Return the unit normal at each of `vertices`, weighting the adjacent `faces` by area."""
    return normalize_vectors(_sum_face_normals(np.ascontiguousarray(vertices), faces))


def compute_volume(vertices: Array, faces: Array) -> Array:
    """Return the signed volume of each mesh in `vertices` (..., count, 3). All have the same `faces`."""
    centred = np.ascontiguousarray(vertices - vertices.mean(-2, keepdims=True))
    meshes = centred.reshape(-1, *vertices.shape[-2:])
    volumes = [np.vdot(_sum_face_normals(mesh, faces), mesh) / 18 for mesh in meshes]
    return np.reshape(volumes, vertices.shape[:-2])


def compute_moments(vertices: Array, faces: Array) -> tuple[Array, Array]:
    """Return the centroid (3,) and covariance (3, 3) of the solid that `vertices` and `faces` enclose."""
    origin = vertices.mean(0)
    # Each face forms a tetrahedron with the origin, which is weighted by its signed volume.
    corners = (vertices - origin)[faces]
    determinants = np.linalg.det(corners)
    weights = determinants / determinants.sum()
    corner_sums = corners.sum(1)
    centroid = weights @ corner_sums / 4
    corner_products = np.einsum("f,fca,fcb->ab", weights, corners, corners)
    second_moment = (corner_products + corner_sums.T * weights @ corner_sums) / 20
    return centroid + origin, second_moment - np.outer(centroid, centroid)


def compute_ball_radius(volume: Array | float) -> Array:
    """Return the radius of the ball with the given `volume`."""
    return np.cbrt(np.abs(volume) * 3 / (4 * np.pi))


def fill_box(vertices: Array, faces: Array, scan: Scan) -> tuple[tuple[slice, ...], Array]:
    """Return the bounding box of `vertices` in `scan`, and a mask of its voxel centres inside `faces`."""
    box = scan.get_box_around(vertices)
    indices = scan.to_index(vertices) - [axis_slice.start for axis_slice in box]
    row_count, column_count, depth = (axis_slice.stop - axis_slice.start for axis_slice in box)
    toggles = np.zeros((row_count, column_count, depth + 1), bool)
    _mark_ray_crossings(indices + RAY_OFFSET, faces, toggles)
    return box, np.logical_xor.accumulate(toggles, 2)[..., :-1]


def as_mask(vertices: Array, faces: Array, scan: Scan) -> Array:
    """Return the mask of the mesh (`vertices`, `faces`) on the full grid of `scan`."""
    mask = np.zeros(scan.data.shape, bool)
    box, inside = fill_box(vertices, faces, scan)
    mask[box] = inside
    return mask


def compute_cross_section(vertices: Array, faces: Array, heights: Array) -> Array:
    """Return the line segments on `faces` where `heights`, one for each vertex, cross 0.

    The result is (segments, 2, columns). `vertices` may have any number of columns, and all are interpolated.
    """
    is_above = heights[faces] > 0
    is_cut = is_above.any(1) & ~is_above.all(1)
    is_crossing_edge = is_above[is_cut] != np.roll(is_above[is_cut], -1, 1)
    starts = faces[is_cut][is_crossing_edge]
    ends = np.roll(faces[is_cut], -1, 1)[is_crossing_edge]
    fractions = (heights[starts] / (heights[starts] - heights[ends]))[:, None]
    points = vertices[starts] + fractions * (vertices[ends] - vertices[starts])
    return points.reshape(-1, 2, vertices.shape[1])


def find_intersecting_faces(vertices: Array, faces: Array) -> Array:
    """Return for each of `faces` whether it intersects another face of the mesh with `vertices`."""
    corners = vertices[faces]
    lower_bounds = corners.min(1)
    upper_bounds = corners.max(1)
    axes = np.argsort(-np.ptp(vertices, axis=0))
    order = np.argsort(lower_bounds[:, axes[0]])
    boxes = np.ascontiguousarray(np.hstack([lower_bounds[:, axes], upper_bounds[:, axes]])[order].T)
    is_intersecting = np.zeros(len(faces), bool)
    is_intersecting[order] = _sweep_and_prune(np.ascontiguousarray(vertices), faces[order], boxes)
    return is_intersecting


@compile_kernel()
def _sum_face_normals(vertices: Array, faces: Array) -> Array:
    """Return for each vertex the sum of the adjacent faces' normals, each scaled by twice its area."""
    sums = np.zeros_like(vertices)
    for face in range(len(faces)):
        a = faces[face, 0]
        b = faces[face, 1]
        c = faces[face, 2]
        for x in range(3):
            y = (x + 1) % 3
            z = (x + 2) % 3
            component = (vertices[b, y] - vertices[a, y]) * (vertices[c, z] - vertices[a, z])
            component -= (vertices[b, z] - vertices[a, z]) * (vertices[c, y] - vertices[a, y])
            sums[a, x] += component
            sums[b, x] += component
            sums[c, x] += component
    return sums


@compile_kernel()
def _mark_ray_crossings(vertices: Array, faces: Array, toggles: Array) -> None:
    """Invert `toggles` wherever a ray along its last axis crosses a face. `vertices` are voxel indices."""
    for face in faces:
        a = vertices[face[0]]
        b = vertices[face[1]]
        c = vertices[face[2]]
        determinant = (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])
        if determinant == 0:
            continue
        row_start = max(0, int(min(a[0], b[0], c[0])))
        row_stop = min(toggles.shape[0], int(max(a[0], b[0], c[0])) + 1)
        column_start = max(0, int(min(a[1], b[1], c[1])))
        column_stop = min(toggles.shape[1], int(max(a[1], b[1], c[1])) + 1)
        for i in range(row_start, row_stop):
            for j in range(column_start, column_stop):
                # The barycentric coordinates of the ray in the face.
                s = ((i - a[0]) * (c[1] - a[1]) - (j - a[1]) * (c[0] - a[0])) / determinant
                t = ((b[0] - a[0]) * (j - a[1]) - (b[1] - a[1]) * (i - a[0])) / determinant
                if s >= 0 and t >= 0 and s + t <= 1:
                    depth = int(np.ceil(a[2] + s * (b[2] - a[2]) + t * (c[2] - a[2])))
                    toggles[i, j, min(max(depth, 0), toggles.shape[2] - 1)] ^= True


@compile_kernel()
def _sweep_and_prune(vertices: Array, faces: Array, boxes: Array) -> Array:
    """Return which `faces` intersect another.

    `boxes` (6, faces) has the lower and then the upper bounds of each face. It is sorted by its first row,
    so each face is compared with only a short run of others.
    """
    is_intersecting = np.zeros(len(faces), np.bool_)
    for i in range(len(faces)):
        j = i + 1
        while j < len(faces) and boxes[0, j] <= boxes[3, i]:
            boxes_overlap = (boxes[1, j] <= boxes[4, i]) & (boxes[4, j] >= boxes[1, i])
            boxes_overlap &= (boxes[2, j] <= boxes[5, i]) & (boxes[5, j] >= boxes[2, i])
            if boxes_overlap and (
                _has_edge_through(vertices, faces, i, j) or _has_edge_through(vertices, faces, j, i)
            ):
                is_intersecting[i] = True
                is_intersecting[j] = True
            j += 1
    return is_intersecting


@compile_kernel(inline="always")
def _has_edge_through(vertices: Array, faces: Array, first: int, second: int) -> bool:
    """Return whether an edge of face `first` passes through face `second`, sharing no vertex with it."""
    a = faces[second, 0]
    b = faces[second, 1]
    c = faces[second, 2]
    for corner in range(3):
        start = faces[first, corner]
        end = faces[first, (corner + 1) % 3]
        if (start == a) | (start == b) | (start == c) | (end == a) | (end == b) | (end == c):
            continue
        start_side = _compute_triple_product(vertices, a, b, c, start)
        end_side = _compute_triple_product(vertices, a, b, c, end)
        if start_side * end_side < 0:
            ab_side = _compute_triple_product(vertices, start, a, b, end)
            bc_side = _compute_triple_product(vertices, start, b, c, end)
            ca_side = _compute_triple_product(vertices, start, c, a, end)
            if ab_side * bc_side >= 0 and bc_side * ca_side >= 0 and ca_side * ab_side >= 0:
                return True
    return False


@compile_kernel()
def _compute_triple_product(vertices: Array, a: int, b: int, c: int, d: int) -> float:
    """Return six times the signed volume of the tetrahedron with vertex indices `a`, `b`, `c` and `d`."""
    bx = vertices[b, 0] - vertices[a, 0]
    by = vertices[b, 1] - vertices[a, 1]
    bz = vertices[b, 2] - vertices[a, 2]
    cx = vertices[c, 0] - vertices[a, 0]
    cy = vertices[c, 1] - vertices[a, 1]
    cz = vertices[c, 2] - vertices[a, 2]
    dx = vertices[d, 0] - vertices[a, 0]
    dy = vertices[d, 1] - vertices[a, 1]
    dz = vertices[d, 2] - vertices[a, 2]
    return (by * cz - bz * cy) * dx + (bz * cx - bx * cz) * dy + (bx * cy - by * cx) * dz
