"""The training set of an open snake."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.subsampling import subsample_evenly
from napari_deform.data.annotations import Annotation
from napari_deform.data.drawings import Drawing
from napari_deform.data.structures import Structure
from napari_deform.deformation.prior import Prior
from napari_deform.deformation.privacy import MIN_CASES_FOR_MEAN, smooth_shapes
from napari_deform.deformation.segmenter import TrainingShape
from napari_deform.geometry import curves, lines, polygons
from napari_deform.geometry.scan import Array
from napari_deform.networks.boundary.likelihood import BoundaryModel
from napari_deform.networks.boundary.profiles import ImageCrop
from napari_deform.networks.boundary.sampling import BoundarySample, BoundarySamples
from napari_deform.networks.unet.network import NetworkClass
from napari_deform.networks.unet.plan import NetworkPlan
from napari_deform.snake.open_snake import RIBBON_WIDTH, OpenSnake, align_direction
from napari_deform.snake.shape import Contours, Line
from napari_deform.snake.topologies import LINE_TOPOLOGY
from napari_deform.snake.training import MAX_OUTLINES, make_inside_field

# Radii past each end, so that a profile that is displaced along the line still crosses a boundary.
RIBBON_OVERHANG = 0.3


@dataclass(frozen=True, eq=False)
class LineTrainingSet:
    """The open lines of one structure."""

    structure: Structure
    training_shapes: Sequence[TrainingShape]  # corresponding lines, all in the same direction

    @classmethod
    def from_annotations(
        cls, structure: Structure, annotations: Sequence[Annotation], reference: Array | None = None
    ) -> LineTrainingSet:
        """Return the training set of `structure`, from the lines in `annotations`.

        The lines take the direction of `reference` (points, 2), which defaults to the first line.
        """
        if any(annotation.mask is not None or annotation.pieces for annotation in annotations):
            raise DeformError(
                f"{structure.name} has both open lines and closed labels; give each its own name"
            )
        drawn_lines = [
            (annotation.scan, plane, line) for annotation in annotations for plane, line in annotation.lines
        ]
        first_line = lines.resample(drawn_lines[0][2], LINE_TOPOLOGY.point_count)
        if reference is None:
            # This direction puts the ribbon on the concave side.
            reference = first_line if curves.compute_signed_area(first_line) >= 0 else first_line[::-1]
        training_shapes = [
            TrainingShape(scan, Line(align_direction(line, reference), plane, scan.unit))
            for scan, plane, line in drawn_lines
        ]
        return cls(structure, training_shapes)

    @cached_property
    def annotations(self) -> list[Annotation]:
        """The ribbons that the U-Net learns."""
        annotations = []
        for training_shape in self.training_shapes:
            scan = training_shape.scan
            drawings: list[Drawing] = _make_ribbon(training_shape, 0).to_drawings(scan)
            annotations.append(Annotation(scan, self.structure.name, drawings=tuple(drawings)))
        return annotations

    def select_shapes(self, is_selected: Sequence[bool]) -> LineTrainingSet:
        """Return a copy with only the training shapes for which `is_selected` is true."""
        return replace(self, training_shapes=list(compress(self.training_shapes, is_selected)))

    def make_boundary_samples(self, plan: NetworkPlan) -> BoundarySamples:
        """Return the boundary network's training samples, with the channel count of `plan`."""
        samples = []
        for training_shape in subsample_evenly(self.training_shapes, MAX_OUTLINES):
            line = training_shape.shape
            image_2d = training_shape.scan.extract_plane(line.plane)
            image_crop = ImageCrop.from_shape(image_2d, line.points, LINE_TOPOLOGY, 5, plan.channel_count)
            inside_field = make_inside_field(_make_ribbon(training_shape, RIBBON_OVERHANG), line.radius / 80)
            samples.append(BoundarySample(LINE_TOPOLOGY, line.points, image_crop, inside_field))
        return BoundarySamples(samples, has_correspondence=True)

    def build_segmenter(self, network_class: NetworkClass, boundary_model: BoundaryModel | None) -> OpenSnake:
        """Return the snake that uses `network_class` and `boundary_model`, with a prior of these lines."""
        assert boundary_model is not None
        shapes = np.array([training_shape.shape.points for training_shape in self.training_shapes])
        case_count = len({training_shape.scan for training_shape in self.training_shapes})
        if case_count < MIN_CASES_FOR_MEAN:
            shapes = smooth_shapes(shapes, LINE_TOPOLOGY, basis_size=2)  # simple arcs
        return OpenSnake(
            structure=self.structure,
            training_shapes=tuple(self.training_shapes),
            axis=network_class.network.plan.axis,
            network_class=network_class,
            boundary_model=boundary_model,
            prior=Prior.learn(shapes, LINE_TOPOLOGY, case_count),
        )


def _make_ribbon(training_shape: TrainingShape, overhang: float) -> Contours:
    """Return the ribbon along the line of `training_shape`, extended by `overhang` radii at each end."""
    line = training_shape.shape
    radius = line.radius
    extended = lines.resample(line.points, len(line.points), overhang * radius, overhang * radius)
    pieces = polygons.as_pieces(lines.make_ribbon(extended, RIBBON_WIDTH * radius), 1e-3 * radius**2)
    return Contours(tuple(pieces), line.plane, training_shape.scan.unit)
