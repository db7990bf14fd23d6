"""Legal initial figures for a fit, from the moments or the centre line of the object."""

import numpy as np
from scipy.interpolate import CubicSpline
from skimage.graph import MCP_Geometric

from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.sampling import coarsen_scan
from napari_deform.geometry.scan import Array, Scan
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.lattice import Lattice, get_lattice

# Pairs of an upper limit on length over width, and the (rows, columns) of the lattice.
LATTICE_SHAPES = ((1.35, (7, 9)), (1.8, (7, 11)), (3.5, (5, 15)), (np.inf, (5, 17)))
SUBFIGURE_LATTICE_SHAPES = ((1.8, (4, 6)), (np.inf, (3, 9)))


def compute_field_moments(field: Scan) -> tuple[Array, Array]:
    """Return the centre (3,) in mm and the covariance (3, 3) of the voxels where `field` exceeds 0.5."""
    points = field.to_mm(np.argwhere(field.data > 0.5))
    linear = field.affine[:3, :3]
    voxel_covariance = linear @ linear.T / 12
    return points.mean(0), np.cov(points.T, bias=True) + voxel_covariance


def compute_principal_axes(covariance: Array) -> tuple[Array, Array]:
    """Return the principal axes (3, 3) of `covariance`, and the semi-axes (3,) of its ellipsoid.

    The axes are right-handed columns, in the order width, length, thickness.
    """
    variances, eigenvectors = np.linalg.eigh(covariance)
    # Fix the signs, so that the result does not depend on the voxel order.
    eigenvectors = eigenvectors * np.sign(eigenvectors[np.abs(eigenvectors).argmax(0), range(3)])
    width_axis = eigenvectors[:, 1]
    length_axis = eigenvectors[:, 2]
    axes = np.column_stack([width_axis, length_axis, np.cross(width_axis, length_axis)])
    return axes, np.sqrt(5 * variances[[1, 2, 0]])


def choose_lattice(semi_axes: Array, is_subfigure: bool = False) -> Lattice:
    """Return the lattice for `semi_axes` (width, length, thickness). It is coarser if `is_subfigure`."""
    lattice_shapes = SUBFIGURE_LATTICE_SHAPES if is_subfigure else LATTICE_SHAPES
    aspect_ratio = semi_axes[1] / semi_axes[0]
    return get_lattice(*next(shape for limit, shape in lattice_shapes if aspect_ratio < limit))


def initialize_from_moments(field: Scan, is_subfigure: bool = False) -> MedialFigure:
    """Return the ellipsoid with the moments of `field`, on a coarser lattice if `is_subfigure`."""
    centre, covariance = compute_field_moments(field)
    axes, semi_axes = compute_principal_axes(covariance)
    return make_ellipsoid(choose_lattice(semi_axes, is_subfigure), centre, axes, semi_axes)


def make_ellipsoid(
    lattice: Lattice, centre: Array, axes: Array, semi_axes: Array, rounding: float = 0.42
) -> MedialFigure:
    """Return the figure on `lattice` of the ellipsoid with `centre`, column `axes` and `semi_axes` in mm.

    `rounding` rounds the sheet's corners, from 0 for a rectangle to 0.5 for an ellipse. The true sheet of a
    sphere is a point, so the sheet has a minimum size.
    """
    disc = _make_rounded_grid(lattice, 0.42)
    heights = np.sqrt(1 - np.square(disc).sum(1, keepdims=True)) * [0, 0, 1]
    unit_tips = np.vstack([disc + heights, disc - heights, normalize_vectors(disc[lattice.rim])])
    sheet_scale = np.clip(1 - (semi_axes[2] / semi_axes) ** 2, 0.4, 0.9)
    unit_hubs = _make_rounded_grid(lattice, rounding) * sheet_scale
    hubs = centre + (unit_hubs * semi_axes) @ axes.T
    tips = centre + (unit_tips * semi_axes) @ axes.T
    return MedialFigure.from_tips(lattice, hubs, tips)


def _make_rounded_grid(lattice: Lattice, rounding: float) -> Array:
    """Return a point (atoms, 3) for each atom, on a rounded square in the plane z = 0."""
    u, v = np.meshgrid(np.linspace(-1, 1, lattice.rows), np.linspace(-1, 1, lattice.columns), indexing="ij")
    x = u * np.sqrt(1 - rounding * v**2)
    y = v * np.sqrt(1 - rounding * u**2)
    return 0.84 * np.stack([x, y, 0 * u], -1).reshape(-1, 3)


def make_bent_ellipsoid(field: Scan) -> MedialFigure | None:
    """Return an ellipsoid bent along the centre line of `field`, or None if no legal one is found.

    It initialises objects that are too curved for their moments to describe them.
    """
    coarse_spacing = np.cbrt(abs(np.linalg.det(field.affine)) * (field.data > 0.5).sum() / 4000)
    coarse_field = coarsen_scan(field, coarse_spacing)
    voxels = np.argwhere(coarse_field.data > 0.5)
    if len(voxels) < 50:
        return None
    points, positions = _compute_geodesic_positions(coarse_field, voxels)
    segments = np.array_split(np.argsort(positions), 7)
    knots = np.array([points[segment].mean(0) for segment in segments])
    arc_lengths = np.concatenate([[0], np.linalg.norm(np.diff(knots, axis=0), axis=1).cumsum()])
    if np.diff(arc_lengths).min() <= 0:
        return None
    length = arc_lengths[-1]
    centre_line = CubicSpline(arc_lengths - length / 2, knots, bc_type="natural")
    frame_spline, variances = _fit_section_frames(centre_line, length, points)

    def bend_points(straight_points: Array) -> Array:
        arc_positions = straight_points[:, 1]
        offsets = np.einsum("pde,pe->pd", frame_spline(arc_positions), straight_points[:, ::2])
        return centre_line(arc_positions) + offsets

    # A tight bend folds a thick figure, and the flat corners of a rounded sheet.
    for scale in (1, 0.7, 0.4):
        half_width = 2 * scale * np.sqrt(variances[1])
        half_thickness = 2 * scale * np.sqrt(variances[0])
        semi_axes = np.array([half_width, 0.6 * length, half_thickness]) + 1e-3
        straight = make_ellipsoid(choose_lattice(semi_axes), np.zeros(3), np.eye(3), semi_axes, rounding=0.1)
        bent = MedialFigure.from_tips(
            straight.lattice, bend_points(straight.hubs), bend_points(straight.tips)
        )
        if bent.is_legal:
            return bent
    return None


def _compute_geodesic_positions(field: Scan, voxels: Array) -> tuple[Array, Array]:
    """Return the connected `voxels` in mm, and the signed position of each between the object's two ends."""
    path_finder = MCP_Geometric(np.where(field.data > 0.5, 1.0, -1.0), sampling=tuple(field.spacing))
    source_index = len(voxels) // 2
    distances = []
    # The farthest voxel from any source is one end, and the farthest from that end is the other.
    for _ in range(3):
        costs, _ = path_finder.find_costs([tuple(voxels[source_index])])
        distances.append(costs[tuple(voxels.T)])
        source_index = int(np.where(np.isfinite(distances[-1]), distances[-1], 0).argmax())
    is_reachable = np.isfinite(distances[0])
    positions = (distances[1][is_reachable] - distances[2][is_reachable]) / 2
    return field.to_mm(voxels[is_reachable]), positions


def _fit_section_frames(centre_line: CubicSpline, length: float, points: Array) -> tuple[CubicSpline, Array]:
    """Return a spline of (width, thickness) axes along `centre_line`, and the sections' ascending variances.

    The frames are rotation-minimising, and aligned with the direction in which `points` are widest.
    """
    arc_positions = np.linspace(-0.7, 0.7, 57) * length
    tangents = normalize_vectors(centre_line(arc_positions, 1))
    normals = [np.linalg.svd(tangents[:1])[2][1]]
    for tangent in tangents[1:]:
        normals.append(normalize_vectors(normals[-1] - tangent * (normals[-1] @ tangent)))
    frames = np.stack([normals, np.cross(normals, tangents)], -1)
    centres = centre_line(arc_positions)
    nearest = np.square(points[:, None] - centres).sum(-1).argmin(1)
    section_coordinates = np.einsum("pd,pde->ep", points - centres[nearest], frames[nearest])
    variances, section_axes = np.linalg.eigh(np.cov(section_coordinates))
    width_axes = frames @ section_axes[:, 1]
    aligned_frames = np.stack([width_axes, np.cross(width_axes, tangents)], -1)
    return CubicSpline(arc_positions, aligned_frames), variances
