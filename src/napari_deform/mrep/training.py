"""The training set of an m-rep, and the test of whether m-reps suit a structure's labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from napari_deform.core.errors import prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.subsampling import subsample_evenly
from napari_deform.data.annotations import Annotation
from napari_deform.data.structures import Structure
from napari_deform.deformation.prior import Prior
from napari_deform.deformation.privacy import MIN_CASES_FOR_MEAN
from napari_deform.deformation.segmenter import TrainingShape
from napari_deform.geometry.masks import find_largest_component
from napari_deform.geometry.meshes import compute_ball_radius
from napari_deform.geometry.sampling import sample_points
from napari_deform.geometry.scan import Scan
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.fitting import compute_mask_dice
from napari_deform.mrep.from_annotations import make_annotation_field
from napari_deform.mrep.learned import LearnedMRep
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.mrep.population import detect_mirror_images, fit_population, mirror_scan
from napari_deform.mrep.quantiles import QuantileModel
from napari_deform.mrep.shape import MRep
from napari_deform.mrep.statistics import MRepSpace, as_ellipsoid
from napari_deform.mrep.topology import SurfaceTopology, get_surface_topology
from napari_deform.networks.boundary.likelihood import BoundaryModel
from napari_deform.networks.boundary.profiles import ImageCrop
from napari_deform.networks.boundary.sampling import BoundarySample, BoundarySamples
from napari_deform.networks.unet.network import NetworkClass
from napari_deform.networks.unet.plan import NetworkPlan

MIN_MEAN_DICE = 0.96  # with the labels, for m-reps to represent them well
MIN_LARGEST_COMPONENT_FRACTION = 0.97  # for the labels to count as one piece
MAX_SLICE_THICKNESS = 0.2  # radii. Thicker slices say too little about the shape between them
MAX_TRIAL_FITS = 3  # labels that are fitted to decide whether to fit all of them


def explain_mrep_unsuitability(annotations: Sequence[Annotation], progress: Progress = NO_PROGRESS) -> str:
    """Return the reason why contours suit `annotations` better, or "" if m-reps are worth fitting."""
    if not all(annotation.scan.is_volume for annotation in annotations):
        return "the scans are 2D images or time series"
    if not all(annotation.is_solid for annotation in annotations):
        return "the labels are on separate slices"
    masks = [annotation.to_cropped_scan() for annotation in annotations]
    radii = [compute_ball_radius(mask.data.sum() * mask.spacing.prod()) for mask in masks]
    slice_thicknesses = [mask.spacing.max() / radius for mask, radius in zip(masks, radii, strict=True)]
    if np.median(slice_thicknesses) > MAX_SLICE_THICKNESS:
        return "the slices or voxels are too thick for an m-rep"
    if (
        any(annotation.instances is not None for annotation in annotations)
        or np.mean([find_largest_component(mask.data)[1] for mask in masks]) < MIN_LARGEST_COMPONENT_FRACTION
    ):
        return "the labels have several pieces"
    subset = subsample_evenly(annotations, MAX_TRIAL_FITS)
    if len(subset) < len(annotations):
        return MRepTrainingSet.from_annotations(Structure(""), subset, progress=progress).poor_fit_message
    return ""


@dataclass(frozen=True, eq=False)
class MRepTrainingSet:
    """Corresponding m-reps of one structure's labels. Mirror images are reflected, with their scans."""

    structure: Structure
    annotations: Sequence[Annotation]  # solid masks
    training_shapes: Sequence[TrainingShape]
    scans: Sequence[Scan]
    fields: Sequence[Scan]  # 1 inside each object, and 0 outside

    @classmethod
    def from_annotations(
        cls,
        structure: Structure,
        annotations: Sequence[Annotation],
        subfigures: bool = False,
        progress: Progress = NO_PROGRESS,
    ) -> MRepTrainingSet:
        """Return the training set of `structure`, with an m-rep fitted to each of `annotations`.

        The m-reps have one figure each unless `subfigures` is set.
        """
        fields = []
        for annotation in annotations:
            with prefix_errors(annotation.scan.name):
                fields.append(make_annotation_field(annotation))
            progress.report(0)
        solids = [
            annotation if annotation.is_solid else _make_solid_annotation(annotation, field)
            for annotation, field in zip(annotations, fields, strict=True)
        ]
        mirror_flags = detect_mirror_images(fields)
        scans = _mirror_scans([annotation.scan for annotation in annotations], mirror_flags)
        fields = _mirror_scans(fields, mirror_flags)
        mreps = fit_population(fields, subfigures, progress=progress)
        training_shapes = []
        for solid, mrep, is_mirrored in zip(solids, mreps, mirror_flags, strict=True):
            # The Dice is with the original label, not with the one that was cleaned for fitting.
            mask = solid.to_cropped_scan()
            dice = compute_mask_dice(mrep, mirror_scan(mask) if is_mirrored else mask)
            training_shapes.append(TrainingShape(solid.scan, MedialShape(mrep), dice, is_mirrored))
        return cls(structure, solids, training_shapes, scans, fields)

    @property
    def mreps(self) -> list[MRep]:
        shapes = [training_shape.shape for training_shape in self.training_shapes]
        return [shape.mrep for shape in shapes if isinstance(shape, MedialShape)]

    @property
    def main_figures(self) -> list[MedialFigure]:
        """Each m-rep's main figure, which is all that the boundary model and the prior describe."""
        return [mrep.main for mrep in self.mreps]

    @property
    def topology(self) -> SurfaceTopology:
        return get_surface_topology(self.main_figures[0].lattice)

    @property
    def mean_dice(self) -> float:
        return float(np.mean([training_shape.dice or 0 for training_shape in self.training_shapes]))

    @property
    def poor_fit_message(self) -> str:
        """A note if `mean_dice` is below `MIN_MEAN_DICE`, or else an empty string."""
        if self.mean_dice < MIN_MEAN_DICE:
            return f"m-reps hold the labels only to Dice {self.mean_dice:.3f}"
        return ""

    def select_shapes(self, is_selected: Sequence[bool]) -> MRepTrainingSet:
        """Return a copy with only the training shapes, scans and fields for which `is_selected` is true."""
        return replace(
            self,
            training_shapes=list(compress(self.training_shapes, is_selected)),
            scans=list(compress(self.scans, is_selected)),
            fields=list(compress(self.fields, is_selected)),
        )

    def make_boundary_samples(self, plan: NetworkPlan) -> BoundarySamples:
        """Return the boundary network's training samples, with the channel count of `plan`."""
        topology = self.topology
        samples = []
        for scan, field, figure in zip(self.scans, self.fields, self.main_figures, strict=True):
            points = topology.get_coarse_points(figure)
            image_crop = ImageCrop.from_shape(scan, points, topology, 1.6, plan.channel_count)
            samples.append(BoundarySample(topology, points, image_crop, field))
        return BoundarySamples(samples, has_correspondence=True)

    def learn_quantiles(self) -> QuantileModel:
        """Return the paper's appearance model, trained on the main figures."""
        topology = self.topology
        examples = [
            (ImageCrop.from_shape(scan, topology.get_coarse_points(figure), topology, 1.6), figure)
            for scan, figure in zip(self.scans, self.main_figures, strict=True)
        ]
        return QuantileModel.learn(examples)

    def build_segmenter(
        self, network_class: NetworkClass, boundary_model: BoundaryModel | None
    ) -> LearnedMRep:
        """Return the m-rep that uses `network_class` and `boundary_model`, or the quantile energy if None."""
        case_count = len({training_shape.scan for training_shape in self.training_shapes})
        mreps = self.mreps
        if case_count < MIN_CASES_FOR_MEAN:
            mreps = [MRep(tuple(map(as_ellipsoid, mrep.figures))) for mrep in mreps]
        coarse_boundaries = np.array([self.topology.get_coarse_points(mrep.main) for mrep in mreps])
        return LearnedMRep(
            structure=self.structure,
            training_shapes=tuple(self.training_shapes),
            space=MRepSpace.learn_for_storage(mreps, case_count),
            prior=Prior.learn(coarse_boundaries, self.topology, case_count),
            network_class=network_class,
            appearance=boundary_model or self.learn_quantiles(),
            is_bilateral=any(training_shape.mirrored for training_shape in self.training_shapes),
        )


def _mirror_scans(scans: Sequence[Scan], mirror_flags: Sequence[bool]) -> list[Scan]:
    pairs = zip(scans, mirror_flags, strict=True)
    return [mirror_scan(scan) if is_mirrored else scan for scan, is_mirrored in pairs]


def _make_solid_annotation(annotation: Annotation, field: Scan) -> Annotation:
    """Return `annotation` as the solid mask of `field`, which interpolates its outlines."""
    scan = annotation.scan
    corners = np.indices((2, 2, 2)).reshape(3, -1).T * field.data.shape
    box = scan.get_box_around(field.to_mm(corners))
    points = scan.to_mm(np.moveaxis(np.mgrid[box], 0, -1))
    return Annotation(scan, annotation.name, annotation.value, sample_points(field, points) > 0.5, box)
