"""An m-rep: one medial figure, or several whose union is the object."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

from napari_deform.data.annotations import to_relative_box
from napari_deform.geometry import meshes
from napari_deform.geometry.scan import Array, Scan
from napari_deform.mrep.figure import MedialFigure

MAX_FIGURES = 8
UNION_SAMPLES_PER_RADIUS = 45  # for the surface of the union of several figures
MAX_EXPOSED_DEPTH = 0.01  # radii. A vertex this deep inside another figure is not on the object's boundary


@dataclass(frozen=True)
class Attachment:
    """The joint of a subfigure, in the object coordinates of the earlier figure with index `parent`."""

    parent: int
    u: float
    v: float
    side: float


@dataclass(frozen=True, eq=False)
class MRep:
    """A medial model of a solid, in RAS millimetres.

    Each figure is legal by itself. Per-vertex arrays concatenate the figures in order.

    Parameters
    ----------
    figures : tuple of MedialFigure
        The main figure, and then any subfigures: branches, lobes and separate pieces.

    Attributes
    ----------
    boundary, sheet : (vertices, 3) ndarray
        Where each spoke ends and where it starts, in mm.
    faces : (triangles, 3) ndarray
        The vertex indices of the boundary's triangles, which face outward.
    legality : (vertices,) ndarray
        The largest λ around each vertex. Spokes cross where it reaches 1.
    thickness : (vertices,) ndarray
        Twice each spoke's length, in mm.
    volume : float
        The volume of the figures' union, in mm³.

    Examples
    --------
    >>> len(shape.figures), shape.is_legal
    (1, True)
    """

    figures: tuple[MedialFigure, ...]

    @property
    def main(self) -> MedialFigure:
        return self.figures[0]

    @cached_property
    def boundary(self) -> Array:
        return np.vstack([figure.boundary for figure in self.figures])

    @property
    def sheet(self) -> Array:
        return np.vstack([figure.sheet for figure in self.figures])

    @property
    def normals(self) -> Array:
        return np.vstack([figure.normals for figure in self.figures])

    @property
    def legality(self) -> Array:
        return np.concatenate([figure.legality for figure in self.figures])

    @property
    def thickness(self) -> Array:
        return np.concatenate([figure.thickness for figure in self.figures])

    @cached_property
    def figure_indices(self) -> Array:
        """The index of each vertex's figure."""
        return np.repeat(range(len(self.figures)), [len(figure.boundary) for figure in self.figures])

    @cached_property
    def faces(self) -> Array:
        offsets = np.searchsorted(self.figure_indices, range(len(self.figures)))
        return np.vstack(
            [figure.faces + offset for figure, offset in zip(self.figures, offsets, strict=True)]
        )

    @property
    def is_legal(self) -> bool:
        return all(figure.is_legal for figure in self.figures)

    @cached_property
    def radius(self) -> float:
        """The radius of the ball with the summed volume of the figures."""
        return float(meshes.compute_ball_radius(sum(figure.volume for figure in self.figures)))

    @cached_property
    def volume(self) -> float:
        return float(meshes.compute_volume(*self.surface))

    @cached_property
    def is_exposed(self) -> Array:
        """Whether each vertex lies on the object's boundary, and not inside another figure."""
        return self._depths_in_other_figures.max(0) < MAX_EXPOSED_DEPTH * self.radius

    @cached_property
    def attachments(self) -> list[Attachment | None]:
        """Each figure's attachment, or None for the main figure and for separate pieces."""
        return [None, *(self._find_attachment(index) for index in range(1, len(self.figures)))]

    @cached_property
    def surface(self) -> tuple[Array, Array]:
        """The vertices and triangles of the whole object, as one watertight mesh."""
        if len(self.figures) == 1:
            return self.boundary, self.faces
        spacing = self.radius / UNION_SAMPLES_PER_RADIUS
        grid = Scan.from_bounding_points(self.boundary, spacing, 4 * spacing)
        field = ndimage.gaussian_filter(self.as_mask(grid).astype(np.float32), 0.8)
        indices, faces, *_ = marching_cubes(field, 0.5, gradient_direction="ascent")
        return grid.to_mm(indices.astype(float)), np.ascontiguousarray(faces, np.int64)

    def fill(self, scan: Scan) -> tuple[tuple[slice, ...], Array]:
        """Return the m-rep's bounding box in `scan`, and the mask of the enclosed voxel centres in it."""
        box = scan.get_box_around(self.boundary)
        inside = np.zeros([axis_slice.stop - axis_slice.start for axis_slice in box], bool)
        for figure in self.figures:
            figure_box, figure_mask = meshes.fill_box(figure.boundary, figure.faces, scan)
            inside[to_relative_box(figure_box, box)] |= figure_mask
        return box, inside

    def as_mask(self, scan: Scan) -> Array:
        """Return the boolean mask of the m-rep on the whole grid of `scan`."""
        mask = np.zeros(scan.data.shape, bool)
        box, inside = self.fill(scan)
        mask[box] = inside
        return mask

    def compute_depths(self, points: Array) -> Array:
        """Return the depth in mm of each of `points` (count, 3) inside the m-rep, negative outside."""
        return np.max([figure.compute_depths(points) for figure in self.figures], 0)

    def compute_moments(self) -> tuple[Array, Array]:
        """Return the centre (3,) and the covariance (3, 3) of all the figures together."""
        return meshes.compute_moments(self.boundary, self.faces)

    def transfer_values(self, values: Array, points: Array) -> Array:
        """Return, for each boundary vertex, the entry of `values` at the nearest of `points` (count, 3)."""
        return values[KDTree(points).query(self.boundary)[1]]

    def measurements(self) -> dict[str, float]:
        """Return the volume, surface area, mean thickness and largest λ, by column name."""
        areas = np.linalg.norm(meshes.compute_area_vectors(self.boundary, self.faces), axis=1)
        exposed_areas = areas * self.is_exposed[self.faces].mean(1)
        face_thickness = self.thickness[self.faces].mean(1)
        return {
            "volume_mm3": self.volume,
            "surface_mm2": float(exposed_areas.sum()),
            "mean_thickness_mm": float(np.average(face_thickness, weights=exposed_areas)),
            "largest_lambda": float(self.legality.max()),
        }

    def moved(self, affine: Array) -> MRep:
        """Return the m-rep after the similarity transform `affine` (4, 4), which may be a reflection."""
        return MRep(tuple(figure.moved(affine) for figure in self.figures))

    def _find_attachment(self, figure_index: int) -> Attachment | None:
        """Return the joint with the earlier figure that contains the most of this figure's vertices."""
        is_in_figure = self.figure_indices == figure_index
        is_enclosed = (self._depths_in_other_figures[:figure_index] > 0) & is_in_figure
        if not is_enclosed.any():
            return None
        parent_index = int(is_enclosed.sum(1).argmax())
        parent = self.figures[parent_index]
        joint = self.boundary[is_enclosed[parent_index]].mean(0)
        nearest_vertex = np.linalg.norm(parent.boundary - joint, axis=1).argmin()
        return Attachment(parent_index, *parent.lattice.vertex_coordinates[nearest_vertex].tolist())

    @cached_property
    def _depths_in_other_figures(self) -> Array:
        """The depths (figures, vertices) in mm. They are -inf for a figure's own and for distant vertices."""
        depths = np.full((len(self.figures), len(self.boundary)), -np.inf)
        for index, figure in enumerate(self.figures):
            low = figure.boundary.min(0)
            high = figure.boundary.max(0)
            is_in_box = ((self.boundary > low) & (self.boundary < high)).all(1)
            is_candidate = (self.figure_indices != index) & is_in_box
            if is_candidate.any():
                depths[index, is_candidate] = figure.compute_depths(self.boundary[is_candidate])
        return depths
