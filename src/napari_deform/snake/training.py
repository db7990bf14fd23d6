"""The training set of a closed snake."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
import shapely
from scipy import ndimage

from napari_deform.core.errors import prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.annotations import Annotation
from napari_deform.data.structures import Structure
from napari_deform.deformation.prior import Prior
from napari_deform.deformation.privacy import MIN_CASES_FOR_MEAN, smooth_shapes
from napari_deform.deformation.segmenter import TrainingShape
from napari_deform.geometry import curves
from napari_deform.geometry.scan import Array, Scan
from napari_deform.networks.boundary.likelihood import BoundaryModel
from napari_deform.networks.boundary.profiles import ImageCrop
from napari_deform.networks.boundary.sampling import BoundarySample, BoundarySamples
from napari_deform.networks.unet.network import NetworkClass
from napari_deform.networks.unet.plan import NetworkPlan
from napari_deform.snake.classic import ClassicSnake, train_energies
from napari_deform.snake.learned import LearnedSnake
from napari_deform.snake.shape import Contours
from napari_deform.snake.statistics import ContourSpace
from napari_deform.snake.topologies import CONTOUR_TOPOLOGY, make_free_topology

MAX_OUTLINES = 200  # of one structure, for the boundary network. More would only use memory
MIN_SOLIDITY = 0.95  # an outline's area over that of its convex hull, for a prior to represent it
MAX_NONCONVEX_FRACTION = 0.1  # of the outlines with a hole or concavity, for the structure to be simple
# The profile scale of a contour with no prior is at least this many pixels of the U-Net, and of the scan.
MIN_SCALE_UNET_PIXELS = 10
MIN_SCALE_SCAN_PIXELS = 14


def extract_training_shapes(annotations: Iterable[Annotation]) -> list[TrainingShape]:
    """Return a training shape for each significant piece on each plane of `annotations`."""
    training_shapes = []
    for annotation in annotations:
        scan = annotation.scan
        with prefix_errors(scan.name):
            pieces = annotation.get_significant_pieces()
        for plane, piece in pieces:
            training_shapes.append(TrainingShape(scan, Contours((piece,), plane, scan.unit)))
    return training_shapes


@dataclass(frozen=True, eq=False)
class SnakeTrainingSet:
    """The annotations of one structure, and their outlines."""

    structure: Structure
    annotations: Sequence[Annotation]
    training_shapes: Sequence[TrainingShape]
    has_instances: bool = False  # a prior would round off the borders between those that touch

    def select_shapes(self, is_selected: Sequence[bool]) -> SnakeTrainingSet:
        """Return a copy with only the training shapes for which `is_selected` is true."""
        return replace(self, training_shapes=list(compress(self.training_shapes, is_selected)))

    @cached_property
    def shapes(self) -> list[Contours]:
        shapes = [training_shape.shape for training_shape in self.training_shapes]
        return [shape for shape in shapes if isinstance(shape, Contours)]

    @cached_property
    def is_simple(self) -> bool:
        """Whether the outlines are nearly convex and from 2D images, so that their points correspond."""
        hull_areas = np.array([shapely.Polygon(shape.contour).convex_hull.area for shape in self.shapes])
        is_nonconvex = np.array([shape.area for shape in self.shapes]) < MIN_SOLIDITY * hull_areas
        is_2d = all(training_shape.scan.dims == 2 for training_shape in self.training_shapes)
        return is_2d and not self.has_instances and is_nonconvex.mean() <= MAX_NONCONVEX_FRACTION

    def compute_profile_scale(self, plan: NetworkPlan) -> float:
        """Return the profile scale in mm for contours with no prior, given the U-Net's `plan`."""
        pixel_sizes = [_extract_image(shape).spacing.min() for shape in self.training_shapes[::10]]
        scan_pixel_size = float(np.median(pixel_sizes))
        return max(MIN_SCALE_UNET_PIXELS * plan.pixel_size, MIN_SCALE_SCAN_PIXELS * scan_pixel_size)

    def make_boundary_samples(self, plan: NetworkPlan) -> BoundarySamples:
        """Return the boundary network's training samples, for the pixel size and channels of `plan`."""
        is_simple = self.is_simple
        profile_scale = self.compute_profile_scale(plan)
        resample = curves.resample_with_correspondence if is_simple else curves.resample
        margin = 5 if is_simple else 2
        samples = []
        for index in np.unique(np.linspace(0, len(self.training_shapes) - 1, MAX_OUTLINES).astype(int)):
            shape = self.shapes[index]
            image_2d = self.training_shapes[index].scan.extract_plane(shape.plane)
            inside_field = make_inside_field(shape, shape.radius / 80 if is_simple else profile_scale / 28)
            rings = [shape.contour] if is_simple else shape.rings
            for ring in rings:
                topology = CONTOUR_TOPOLOGY if is_simple else make_free_topology(ring, profile_scale)
                points = resample(ring, topology.point_count)
                image_crop = ImageCrop.from_shape(image_2d, points, topology, margin, plan.channel_count)
                samples.append(BoundarySample(topology, points, image_crop, inside_field))
        return BoundarySamples(samples, is_simple)

    def build_segmenter(
        self, network_class: NetworkClass, boundary_model: BoundaryModel | None
    ) -> LearnedSnake:
        """Return the snake that uses `network_class` and `boundary_model`, with a prior if `is_simple`."""
        assert boundary_model is not None
        plan = network_class.network.plan
        contours = [shape.contour for shape in self.shapes]
        rings = np.array(
            [
                curves.resample_with_correspondence(contour, CONTOUR_TOPOLOGY.point_count)
                for contour in contours
            ]
        )
        case_count = len({training_shape.scan for training_shape in self.training_shapes})
        if case_count < MIN_CASES_FOR_MEAN:
            rings = smooth_shapes(rings, CONTOUR_TOPOLOGY, basis_size=2)  # ellipses
        return LearnedSnake(
            structure=self.structure,
            training_shapes=tuple(self.training_shapes),
            axis=plan.axis,
            network_class=network_class,
            boundary_model=boundary_model,
            prior=Prior.learn(rings, CONTOUR_TOPOLOGY, case_count) if self.is_simple else None,
            profile_scale=self.compute_profile_scale(plan),
            has_holes=any(len(shape.rings) > 1 for shape in self.shapes),
            space=ContourSpace.learn_for_storage(rings, case_count),
        )

    def train_classic(
        self,
        axis: int,
        energy: str,
        scale: float,
        stiffness: float,
        spline: bool,
        progress: Progress = NO_PROGRESS,
    ) -> ClassicSnake:
        """Return a snake with the energy named `energy`, trained at a final blur of `scale` pixels.

        `axis`, `stiffness` and `spline` are passed to `ClassicSnake`.
        """
        images = [_extract_image(training_shape) for training_shape in self.training_shapes]
        pairs = list(zip(images, self.shapes, strict=True))
        outer_examples = [(image_2d, shape.contour) for image_2d, shape in pairs]
        hole_examples = [(image_2d, hole[::-1]) for image_2d, shape in pairs for hole in shape.rings[1:]]
        return ClassicSnake(
            structure=self.structure,
            training_shapes=tuple(self.training_shapes),
            axis=axis,
            energies=train_energies(outer_examples, energy, scale, progress=progress),
            hole_energies=train_energies(hole_examples, energy, scale, progress=progress),
            stiffness=stiffness,
            spline=spline,
        )


def make_inside_field(shape: Contours, spacing: float) -> Scan:
    """Return a smooth field that is 1 inside `shape` and 0 outside, on a grid of `spacing` mm.

    A separate fine grid preserves the outline's sub-pixel position.
    """
    grid = Scan.from_bounding_points(shape.points, spacing, 5 * spacing)
    box, box_mask = curves.fill_box(shape.rings, grid)
    inside: Array = np.zeros(grid.data.shape, np.float32)
    inside[box] = box_mask
    return grid.with_data(ndimage.gaussian_filter(inside, 1))


def _extract_image(training_shape: TrainingShape) -> Scan:
    return training_shape.scan.extract_plane(training_shape.shape.plane)
