"""Object coordinates (u, v, side, τ).

u and v are the atom indices along the grid's rows and columns. Side is 1 on top of the sheet and −1 below
it; on the rim it varies between them, around the crest. τ is 0 on the sheet and 1 on the boundary.
Each figure has its own coordinates. Those of an m-rep are its main figure's.
"""

import numpy as np
from scipy.spatial import KDTree

from napari_deform.core.errors import DeformError
from napari_deform.geometry.scan import Array
from napari_deform.mrep import legality
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.shape import MRep


def to_space(shape: MRep | MedialFigure, coordinates: Array) -> Array:
    """Return the points (count, 3) in mm that have the object `coordinates` (count, 4) in `shape`."""
    figure = _get_main_figure(shape)
    face_indices, weights = _find_faces(figure, coordinates[:, :3])
    corners = figure.faces[face_indices]
    hubs = np.einsum("pc,pcd->pd", weights, figure.sheet[corners])
    tips = np.einsum("pc,pcd->pd", weights, figure.boundary[corners])
    return hubs + coordinates[:, 3:] * (tips - hubs)


def to_object(shape: MRep | MedialFigure, points: Array) -> Array:
    """Return the object coordinates (count, 4) of `points` (count, 3), which are in mm.

    `shape` must be legal. A point that is neither inside it nor just outside it gets NaN.
    """
    figure = _get_main_figure(shape)
    face_hubs = figure.sheet[figure.faces]
    face_spokes = (figure.boundary - figure.sheet)[figure.faces]
    sample_depths = np.linspace(0.04, 1.2, 14)
    centres = face_hubs.mean(1)[:, None] + sample_depths[:, None] * face_spokes.mean(1)[:, None]
    nearest_centres = KDTree(centres.reshape(-1, 3)).query(points, 96)[1]
    face_indices, depth_indices = np.divmod(nearest_centres, len(sample_depths))

    # Newton's method in each nearby triangle's prism, for two barycentric weights and the depth.
    hubs = face_hubs[face_indices]
    spokes = face_spokes[face_indices]
    weights = np.full((*face_indices.shape, 3), 1 / 3)
    depths = sample_depths[depth_indices]
    for _ in range(10):
        triangles = hubs + depths[..., None, None] * spokes
        residuals = points[:, None] - np.einsum("pkc,pkcd->pkd", weights, triangles)
        by_weights = [triangles[..., corner, :] - triangles[..., 0, :] for corner in (1, 2)]
        by_depth = np.einsum("pkc,pkcd->pkd", weights, spokes)
        jacobians = np.stack([*by_weights, by_depth], -1) + 1e-12 * np.eye(3)
        step = np.linalg.solve(jacobians, residuals[..., None])[..., 0].clip(-2, 2)
        weights += step[..., :2] @ [[-1, 1, 0], [-1, 0, 1]]
        depths = depths + step[..., 2]

    has_converged = np.linalg.norm(residuals, axis=-1) < 1e-6 * figure.radius
    is_in_prism = (weights.min(-1) > -1e-6) & (depths > -1e-6) & has_converged
    best = np.arange(len(points)), np.where(is_in_prism, depths, np.inf).argmin(1)
    corner_coordinates = figure.lattice.vertex_coordinates[figure.faces[face_indices[best]]]
    sheet_coordinates = np.einsum("pc,pcd->pd", weights[best], corner_coordinates)
    return np.where(is_in_prism[best][:, None], np.column_stack([sheet_coordinates, depths[best]]), np.nan)


def evaluate_radial_shape_operator(shape: MRep | MedialFigure, coordinates: Array) -> Array:
    """Return rS_rad (count, 2, 2) of `shape` in the (u, v) basis.

    `coordinates` (count, 3) are (u, v, side), on either side of the sheet.
    """
    figure = _get_main_figure(shape)
    face_indices, _ = _find_faces(figure, coordinates, exclude_crest=True)
    corners = figure.faces[face_indices]
    hubs = figure.sheet[corners]
    spokes = (figure.boundary - figure.sheet)[corners]
    corner_uv = figure.lattice.vertex_coordinates[corners, :2]
    edge_uv = corner_uv[:, 1:] - corner_uv[:, :1]
    hub_derivatives = np.linalg.solve(edge_uv, hubs[:, 1:] - hubs[:, :1])
    spoke_derivatives = np.linalg.solve(edge_uv, spokes[:, 1:] - spokes[:, :1])
    return legality.compute_radial_shape_operator(hub_derivatives, spoke_derivatives, spokes.mean(1))


def _get_main_figure(shape: MRep | MedialFigure) -> MedialFigure:
    return shape.main if isinstance(shape, MRep) else shape


def _find_faces(figure: MedialFigure, coordinates: Array, exclude_crest: bool = False) -> tuple[Array, Array]:
    """Return the index of the face that contains each (u, v, side), and the barycentric weights there."""
    face_indices = np.flatnonzero(~(figure.lattice.is_crest_face & exclude_crest))
    corners = figure.lattice.vertex_coordinates[figure.faces[face_indices]]
    candidates = KDTree(corners.mean(1)).query(coordinates, 12)[1]
    system = np.concatenate([corners[candidates], np.ones((*candidates.shape, 3, 1))], -1)
    homogeneous = np.column_stack([coordinates, np.ones(len(coordinates))])[:, None, None]
    weights = homogeneous @ np.linalg.pinv(system)
    residuals = np.linalg.norm(weights @ system - homogeneous, axis=-1)[..., 0]
    errors = residuals + np.maximum(-weights.min((-1, -2)), 0)
    best = np.arange(len(coordinates)), errors.argmin(1)
    if (errors[best] > 1e-4).any():
        invalid = coordinates[errors[best].argmax()].tolist()
        raise DeformError(
            "u and v must lie on the grid, and side must be 1 or -1 except on its rim; "
            f"got (u, v, side) = {tuple(invalid)}"
        )
    return face_indices[candidates[best]], weights[best][:, 0]
