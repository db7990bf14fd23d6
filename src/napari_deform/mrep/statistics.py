"""Principal geodesic analysis of corresponding m-reps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from scipy.interpolate import RegularGridInterpolator

from napari_deform.deformation.modes import Modes, compute_alignment
from napari_deform.deformation.privacy import apply_low_pass, learn_leading_modes
from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.scan import Array
from napari_deform.io.formats.meshes import write_mesh
from napari_deform.mrep import initialization, manifold
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.files import VALUED_MESH_SUFFIXES, write_mrep
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.mrep.optimise import find_nearest_legal
from napari_deform.mrep.shape import MRep


def align_mrep(mrep: MRep, reference: MRep) -> MRep:
    """Return `mrep` rigidly aligned with `reference`, by the spoke tips of their main figures."""
    return mrep.moved(compute_alignment(mrep.main.tips, reference.main.tips))


def compute_aligned_mean(mreps: Sequence[MRep]) -> MRep:
    """Return the Fréchet mean of `mreps` after rigid alignment, at the origin and in their mean pose.

    Legal shapes can have an illegal mean. It is then moved towards the nearest of them until it is legal.
    """
    centred = [mrep.moved(from_matvec(np.eye(3), -mrep.main.tips.mean(0))) for mrep in mreps]
    initial_mean = manifold.compute_frechet_mean(centred)
    aligned = [align_mrep(mrep, initial_mean) for mrep in mreps]
    mean = manifold.compute_frechet_mean(aligned)
    nearest = min(aligned, key=lambda mrep: manifold.distance(mrep, mean))
    return MRep(tuple(map(manifold.interpolate_while_legal, nearest.figures, mean.figures, strict=True)))


def _compute_mean_and_tangents(mreps: Sequence[MRep]) -> tuple[MRep, Array]:
    mean = compute_aligned_mean(mreps)
    return mean, np.array([manifold.apply_log_map(mean, align_mrep(mrep, mean)) for mrep in mreps])


def _smooth_tangent(base: MedialFigure, tangent: Array) -> Array:
    """Return `tangent` without its high frequencies across the atoms."""
    grid_shape = (base.lattice.rows, base.lattice.columns)
    rim_count = len(base.lattice.rim)
    # The parts of a tangent vector, in the order of `manifold.apply_log_map`.
    part_shapes = (
        (*grid_shape, 3),  # hubs
        (*grid_shape, 1),  # radii
        (*grid_shape, 3),  # top spokes
        (*grid_shape, 3),  # bottom spokes
        (rim_count, 3),  # crest spokes
        (rim_count, 1),  # elongations
    )
    parts = np.split(tangent, np.cumsum([np.prod(shape) for shape in part_shapes[:-1]]))
    smoothed_parts = []
    for part, shape in zip(parts, part_shapes, strict=True):
        atom_axes = tuple(range(len(shape) - 1))
        smoothed_parts.append(apply_low_pass(part.reshape(shape), atom_axes).ravel())
    return np.concatenate(smoothed_parts)


def as_ellipsoid(figure: MedialFigure) -> MedialFigure:
    """Return the ellipsoid with the moments of `figure`, and with its lattice in the same orientation."""
    centre, covariance = figure.compute_moments()
    ball = initialization.make_ellipsoid(figure.lattice, np.zeros(3), np.eye(3), np.ones(3))
    rotation = compute_alignment(ball.tips, figure.tips)[:3, :3]
    axes, semi_axes = initialization.compute_principal_axes(covariance)
    rotated_semi_axes = np.linalg.norm(rotation.T @ axes * semi_axes, axis=1)
    return initialization.make_ellipsoid(figure.lattice, centre, rotation, rotated_semi_axes)


@dataclass(frozen=True, eq=False)
class MRepSpace:
    """The `ShapeSpace` of m-reps: a mean, and modes in its tangent space. Size counts as shape."""

    mean: MRep
    modes: Modes

    @classmethod
    def learn(cls, shapes: Sequence[MedialShape]) -> MRepSpace:
        """Return the space with all the modes of corresponding `shapes`."""
        mean, tangents = _compute_mean_and_tangents([shape.mrep for shape in shapes])
        return cls(mean, Modes.learn(tangents))

    @classmethod
    def learn_for_storage(cls, mreps: Sequence[MRep], case_count: int) -> MRepSpace:
        """Return the smoothed, truncated space that a model stores, for `mreps` from `case_count` cases."""
        mean, tangents = _compute_mean_and_tangents(mreps)
        smoothed_tangents = [
            np.concatenate([_smooth_tangent(*pair) for pair in manifold.split_tangent(mean, tangent)])
            for tangent in tangents
        ]
        return cls(mean, learn_leading_modes(np.array(smoothed_tangents), case_count))

    def to_tangent(self, mrep: MRep) -> Array:
        """Return the tangent vector from the mean to `mrep`, after rigid alignment."""
        return manifold.apply_log_map(self.mean, align_mrep(mrep, self.mean))

    def to_unconstrained_mrep(self, vector: Array) -> MRep:
        """Return the m-rep at the tangent `vector`. It may fold, even between legal shapes."""
        return manifold.apply_exp_map(self.mean, vector)

    def to_legal_mrep(self, vector: Array) -> MRep:
        """Return the legal m-rep nearest to the one at the tangent `vector`."""
        figures = self.to_unconstrained_mrep(vector).figures
        return MRep(tuple(map(find_nearest_legal, self.mean.figures, figures, strict=True)))

    def to_vector(self, shape: MedialShape) -> Array:
        """Return the tangent vector of `shape`."""
        return self.to_tangent(shape.mrep)

    def to_shape(self, vector: Array) -> MedialShape:
        """Return the legal shape for the tangent `vector`."""
        return MedialShape(self.to_legal_mrep(vector))

    def export_shape(self, vector: Array, directory: Path, name: str) -> None:
        """Write the boundary of the legal m-rep for `vector` to `name`.ply in `directory`."""
        write_mrep(directory / f"{name}.ply", self.to_legal_mrep(vector))

    def to_points(self, vector: Array) -> Array:
        """Return the boundary (vertices, 3) of the unconstrained m-rep at `vector`."""
        return self.to_unconstrained_mrep(vector).boundary

    @staticmethod
    def scale_shape(shape: MedialShape, factor: float) -> MedialShape:
        """Return `shape` scaled by `factor` about the origin."""
        return MedialShape(shape.mrep.moved(from_matvec(factor * np.eye(3))))

    def compute_differences(self, vector: Array) -> dict[str, Array]:
        """Return the displacement, thickness and bending of `vector` relative to the mean.

        Each is in mm at every vertex, and is 0 at vertices inside another figure.
        """
        mean = self.mean
        mrep = self.to_unconstrained_mrep(vector)
        measures = {
            "displacement": ((mrep.boundary - mean.boundary) * mean.normals).sum(1),
            "thickness": mrep.thickness - mean.thickness,
            "bending": np.concatenate(list(map(compute_bending, mean.figures, mrep.figures, strict=True))),
        }
        return {name: values * mean.is_exposed for name, values in measures.items()}

    def export_map(self, values: Mapping[str, Array], directory: Path, name: str) -> None:
        """Write the mean's boundary, with the per-vertex `values`, as `name` in `directory`."""
        for suffix in VALUED_MESH_SUFFIXES:
            write_mesh(directory / f"{name}{suffix}", self.mean.boundary, self.mean.faces, values)


def compute_bending(mean: MedialFigure, figure: MedialFigure) -> Array:
    """Return each vertex's outward displacement in mm from `mean` to `figure` that is due to bending.

    Bending is the sheet's shift along its normal, plus the lateral shift of its centre line. A sheet that
    only narrows or shortens is not bent.
    """
    lattice = mean.lattice
    shifts = (figure.hubs - mean.hubs).reshape(lattice.rows, lattice.columns, 3)
    top, bottom = mean.directions[: 2 * lattice.atom_count].reshape(2, *shifts.shape)
    sheet_normals = normalize_vectors(top - bottom)
    centre_line = mean.hubs.reshape(shifts.shape).mean(0)
    tangents = normalize_vectors(np.gradient(centre_line, axis=0))
    centre_shifts = shifts.mean(0)
    lateral_shifts = centre_shifts - tangents * (centre_shifts * tangents).sum(-1, keepdims=True)
    normal_shifts = sheet_normals * ((shifts - lateral_shifts) * sheet_normals).sum(-1, keepdims=True)
    atom_shifts = lateral_shifts + normal_shifts
    interpolator = RegularGridInterpolator((range(lattice.rows), range(lattice.columns)), atom_shifts)
    vertex_shifts = interpolator(lattice.vertex_coordinates[:, :2])
    return (vertex_shifts * mean.normals).sum(1)
