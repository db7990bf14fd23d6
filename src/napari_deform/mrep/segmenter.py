"""The base class of trained m-reps: their prompts, and the deformation of a legal m-rep to a boundary."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.drawings import Drawing
from napari_deform.data.fits import Fit
from napari_deform.data.landmarks import Landmark
from napari_deform.data.starts import Start
from napari_deform.deformation.modes import compute_alignment
from napari_deform.deformation.posterior import (
    DeformationResult,
    Likelihood,
    convert_energies_to_probabilities,
    deform_shape,
    estimate_boundary_uncertainty,
)
from napari_deform.deformation.prior import Prior
from napari_deform.deformation.segmenter import Segmenter
from napari_deform.geometry.scan import Array, Plane, Scan, transform_points
from napari_deform.mrep import manifold
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.from_annotations import make_annotation_field
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.mrep.outlines import sample_outline_3d
from napari_deform.mrep.population import MIRROR, AlignmentTarget
from napari_deform.mrep.quantiles import QuantileModel, maximise_posterior
from napari_deform.mrep.separation import resolve_overlaps
from napari_deform.mrep.shape import MRep
from napari_deform.mrep.statistics import MRepSpace
from napari_deform.mrep.subfigures import fit_to_surface
from napari_deform.mrep.topology import SurfaceTopology, get_surface_topology
from napari_deform.networks.boundary import profiles
from napari_deform.networks.boundary.profiles import ImageCrop
from napari_deform.networks.unet.inference import Predictor


@dataclass(frozen=True, eq=False)
class MRepPrompt:
    """Optional information about the object in a scan, in mm."""

    inside_point: Array | None = None
    # Drawn points (points, 3) on the object's boundary.
    outline_points: Array = field(default_factory=lambda: np.empty((0, 3)))
    # The same object, possibly in another frame of reference.
    previous_shape: AlignmentTarget | None = None

    @classmethod
    def from_start(cls, start: Start, scan: Scan) -> MRepPrompt:
        """Return the prompt for the masks, m-reps, clicks and drawings of `start` on `scan`."""
        prompt = cls()
        drawings = [*start.drawings, *start.accepted]
        for annotation in start.masks:
            if annotation.is_solid:
                previous_shape = AlignmentTarget.from_field(make_annotation_field(annotation))
                prompt = replace(prompt, previous_shape=previous_shape)
            else:
                for drawing in annotation.as_drawings(significant_only=True):
                    drawings.append(Drawing(scan.to_index(annotation.scan.to_mm(drawing.vertices))))
        for mrep in start.mreps.values():
            prompt = replace(prompt, previous_shape=AlignmentTarget.from_mrep(mrep.main))
        for click in start.clicks:
            click.check_bounds(scan)
            prompt = replace(prompt, inside_point=scan.to_mm(click.position))
        if drawings:
            drawn_points = np.array([sample_outline_3d(drawing, scan, 32)[0] for drawing in drawings])
            outline_points = drawn_points[[not drawing.is_box for drawing in drawings]].reshape(-1, 3)
            prompt = replace(prompt, inside_point=drawn_points.mean((0, 1)), outline_points=outline_points)
        return prompt

    def mirror(self) -> MRepPrompt:
        """Return the prompt with left and right swapped."""
        signs = np.diag(MIRROR)[:3]
        inside_point = None if self.inside_point is None else self.inside_point * signs
        previous_shape = None if self.previous_shape is None else self.previous_shape.mirror()
        return MRepPrompt(inside_point, self.outline_points * signs, previous_shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class MRepSegmenter(Segmenter):
    """A segmenter whose shape is one m-rep in a volume."""

    kind = "mrep"
    joins_slices = True
    space: MRepSpace
    prior: Prior

    @property
    def shape_space(self) -> MRepSpace:
        return self.space

    @property
    def topology(self) -> SurfaceTopology:
        return get_surface_topology(self.space.mean.main.lattice)

    @abstractmethod
    def fit(self, predictor: Predictor, prompt: MRepPrompt, progress: Progress = NO_PROGRESS) -> Fit | None:
        """Return the fit from `prompt` in `predictor.scan`, or None if the structure is absent."""

    def segment(
        self, predictor: Predictor, start: Start, plane: Plane | None, progress: Progress = NO_PROGRESS
    ) -> list[Fit]:
        if not predictor.scan.is_volume:
            raise DeformError("this model is a 3D shape, and the image is a 2D image or a time series")
        fit = self.fit(predictor, MRepPrompt.from_start(start, predictor.scan), progress=progress)
        return [fit] if fit else []

    @classmethod
    def reconcile_fits(cls, fits: Sequence[Fit], scan: Scan) -> list[Fit]:
        mreps = resolve_overlaps([fit.mrep for fit in fits])
        return [replace(fit, shape=MedialShape(mrep)) for fit, mrep in zip(fits, mreps, strict=True)]

    def fit_main_figure(self, points: Array) -> MedialFigure:
        """Return a legal main figure whose coarse boundary is near `points` (points, 3), in mm."""
        mean = self.space.mean.main
        lattice = mean.lattice
        aligned = mean.moved(compute_alignment(self.topology.get_coarse_points(mean), points, scale=True))
        tip_shifts = points[: lattice.spoke_count] - aligned.tips
        hubs = aligned.hubs + tip_shifts[: 2 * lattice.atom_count].reshape(2, -1, 3).mean(0)
        target = MedialFigure.from_tips(lattice, hubs, aligned.tips + tip_shifts)
        return manifold.interpolate_while_legal(aligned, target)

    def deform_boundary(
        self,
        start: MedialFigure,
        likelihood: Likelihood,
        outline_points: Array,
        pass_count: int,
        progress: Progress = NO_PROGRESS,
    ) -> DeformationResult:
        """Return the coarse boundary of `start` after `pass_count` passes of `likelihood` and the prior.

        It passes through `outline_points` (points, 3), in mm.
        """
        return deform_shape(
            likelihood,
            self.prior,
            self.topology,
            self.topology.get_coarse_points(start),
            start_std=None,
            pass_count=pass_count,
            outline_points=outline_points,
            progress=progress.subrange(0, 1, lambda _: None),
        )

    def fit_to_deformation(
        self,
        deformation: DeformationResult,
        landmarks: Sequence[Landmark] = (),
        progress: Progress = NO_PROGRESS,
    ) -> Fit:
        """Return the legal fit nearest to the coarse boundary of `deformation`, and to `landmarks`."""
        surface = self.topology.subdivide(deformation.points)
        figure = self.fit_main_figure(deformation.points)
        fit = self._fit_surface(figure, surface, deformation.uncertainty, landmarks, progress=progress)
        return replace(fit, confidence=deformation.confidence, converged=deformation.converged)

    def fit_by_quantiles(
        self,
        start: MedialFigure,
        appearance: QuantileModel,
        image_crop: ImageCrop,
        outline_points: Array,
        progress: Progress = NO_PROGRESS,
    ) -> Fit:
        """Return the fit from `start` that maximises the posterior under `appearance` in `image_crop`.

        The boundary is attracted to `outline_points` (points, 3), in mm.
        """
        mean = self.space.mean.main
        best_figure, converged = maximise_posterior(
            appearance,
            self.space,
            image_crop,
            compute_alignment(mean.tips, start.tips, scale=True),
            outline_points,
            progress=progress.subrange(0, 0.8, lambda figure: MRep((figure,))),
        )
        aligned_mean = mean.moved(compute_alignment(mean.tips, best_figure.tips, scale=True))
        legal_figure = manifold.interpolate_while_legal(aligned_mean, best_figure)
        energies = appearance.compute_local_energies(image_crop, best_figure, profiles.BIN_OFFSETS)
        relative_uncertainty, confidence = estimate_boundary_uncertainty(
            convert_energies_to_probabilities(energies), np.zeros(self.topology.point_count)
        )
        uncertainty = relative_uncertainty * legal_figure.radius
        fit = self._fit_surface(
            legal_figure, best_figure.boundary, uncertainty, progress=progress.subrange(0.8, 1)
        )
        return replace(fit, confidence=confidence, converged=converged)

    def _fit_surface(
        self,
        start: MedialFigure,
        surface: Array,
        coarse_uncertainty: Array,
        landmarks: Sequence[Landmark] = (),
        progress: Progress = NO_PROGRESS,
    ) -> Fit:
        """Return the legal fit nearest to the dense `surface`, with a confidence of 1."""
        mrep = fit_to_surface(MRep((start,)), surface, landmarks, progress=progress)
        uncertainty = mrep.transfer_values(start.lattice.coarse_to_dense @ coarse_uncertainty, surface)
        return Fit(self.structure, MedialShape(mrep), uncertainty, 1)


def fit_in_scan_space(fit_shape: Callable[..., Fit], is_mirrored: bool, progress: Progress) -> Fit:
    """Return the result of `fit_shape` in the scan's coordinates.

    If `is_mirrored`, `fit_shape` works in the scan's mirror image, so its fit and previews are mirrored back.
    """

    def to_scan_space(mrep: MRep) -> MedialShape:
        return MedialShape(mrep.moved(MIRROR) if is_mirrored else mrep)

    fit = fit_shape(progress=progress.subrange(0, 1, to_scan_space))
    if not is_mirrored:
        return fit
    mrep = fit.mrep.moved(MIRROR)
    uncertainty = mrep.transfer_values(fit.uncertainty, transform_points(MIRROR, fit.shape.points))
    return replace(fit, shape=MedialShape(mrep), uncertainty=uncertainty, mirrored=True)
