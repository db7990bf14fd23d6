"""The default m-rep: the U-Net initialises it, and a boundary likelihood and the prior deform it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.special import expit

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.drawings import Click, Drawing
from napari_deform.data.fits import Fit
from napari_deform.data.landmarks import Landmark
from napari_deform.deformation.boundary_energy import BoundaryEnergy
from napari_deform.deformation.posterior import (
    LOW_CONFIDENCE,
    MIN_PRESENCE_CONFIDENCE,
    Likelihood,
    compute_energies,
)
from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.scan import Array, Scan
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.mrep.population import (
    COARSE_STAGES,
    MIRROR,
    AlignmentTarget,
    fit_from_template,
    mirror_scan,
)
from napari_deform.mrep.quantiles import QuantileModel
from napari_deform.mrep.segmenter import MRepPrompt, MRepSegmenter, fit_in_scan_space
from napari_deform.mrep.subfigures import add_subfigures
from napari_deform.mrep.target import (
    TargetSurface,
    extrapolate_mask,
    find_truncated_edges,
    keep_largest_component,
)
from napari_deform.networks.boundary.likelihood import BoundaryModel
from napari_deform.networks.boundary.profiles import BIN_OFFSETS, ImageCrop
from napari_deform.networks.unet.components import label_components
from napari_deform.networks.unet.inference import PredictionRecord, Predictor, isolate_instance
from napari_deform.networks.unet.network import NetworkClass, ProbabilityMap
from napari_deform.networks.unet.postprocessing import UNSUPPORTED_CONFIDENCE_FACTOR

PASS_COUNT = 3
PASS_COUNT_WITH_OUTLINES = 6  # the shape has farther to move
OUTLINE_TOLERANCE = 0.05  # radii. Without landmarks, the surface fit smooths the m-rep away from outlines
SEARCH_RADIUS = 2.5  # radii around a start
EXTRAPOLATED_LOG_ODDS = 3.0  # the magnitude outside the scan
MIN_VOLUME_FRACTION = 0.02  # of the mean shape. A smaller predicted component cannot initialise an m-rep


@dataclass(frozen=True, eq=False, kw_only=True)
class LearnedMRep(MRepSegmenter):
    """An m-rep driven by a U-Net class, and by a boundary model or the paper's quantile model."""

    network_class: NetworkClass
    appearance: BoundaryModel | QuantileModel
    is_bilateral: bool  # whether the training set had left and right organs under one label

    @property
    def mask_class(self) -> NetworkClass:
        return self.network_class

    def score_starts(self, predictor: Predictor, starts: Sequence[Drawing | Click]) -> list[float]:
        return [predictor.score_start(self.network_class, start) for start in starts]

    def fit(self, predictor: Predictor, prompt: MRepPrompt, progress: Progress = NO_PROGRESS) -> Fit | None:
        scan = predictor.scan
        mean = self.space.mean.main
        is_mirrored = False
        log_odds = self._predict_log_odds(predictor, prompt.inside_point, progress=progress.subrange(0, 0.5))
        if log_odds is not None:
            target = AlignmentTarget.from_field(keep_largest_component(_convert_log_odds_to_field(log_odds)))
            is_mirrored = self.is_bilateral and _is_mirror_image(target, AlignmentTarget.from_mrep(mean))
            if is_mirrored:
                scan = mirror_scan(scan)
                log_odds = mirror_scan(log_odds)
                target = target.mirror()
                prompt = prompt.mirror()
            start = fit_from_template(mean, target, COARSE_STAGES)
        elif prompt.inside_point is not None:
            start = mean.moved(from_matvec(np.eye(3), prompt.inside_point - mean.compute_moments()[0]))
        else:
            return None
        fit_shape = partial(self._deform_figure, scan, start, log_odds, prompt)
        if log_odds is not None and len(self.space.mean.figures) > 1:
            fit_shape = partial(_fit_with_subfigures, fit_shape, _convert_log_odds_to_field(log_odds))
        fit = fit_in_scan_space(fit_shape, is_mirrored, progress.subrange(0.5, 1))
        if prompt.inside_point is None and fit.confidence < MIN_PRESENCE_CONFIDENCE:
            return None
        if log_odds is None:
            return replace(fit, confidence=UNSUPPORTED_CONFIDENCE_FACTOR * fit.confidence)
        return fit

    def compute_energies(self, predictor: Predictor, is_mirrored: bool, shapes: Array) -> Array:
        """Return the image energy (shapes, points) that a fit minimises in `predictor.scan`.

        `shapes` (shapes, points, 3) are coarse boundaries in mm, all near the first one. If `is_mirrored`,
        they lie in the mirror image of the scan.
        """
        return compute_energies(self._make_likelihood(predictor, is_mirrored, shapes[0]), shapes)

    def make_boundary_energy(self, predictor: Predictor, fit: Fit) -> BoundaryEnergy:
        topology = self.topology
        figure = (fit.mrep.moved(MIRROR) if fit.mirrored else fit.mrep).main
        if figure.lattice is not topology.lattice:
            raise DeformError("this m-rep was not made by the model; press Fit first")
        points = topology.get_coarse_points(figure)
        if isinstance(self.appearance, QuantileModel):
            scan = mirror_scan(predictor.scan) if fit.mirrored else predictor.scan
            energy = self._make_quantile_energy(self.appearance, scan, figure)
        else:
            likelihood = self._make_likelihood(predictor, fit.mirrored, points, fit.confidence)
            energy = BoundaryEnergy.from_likelihood(likelihood, topology, points, topology.faces)
        signs = np.diag(MIRROR)[:3] if fit.mirrored else 1
        return replace(energy, points=signs * points, normals=signs * energy.normals)

    def _make_quantile_energy(self, model: QuantileModel, scan: Scan, figure: MedialFigure) -> BoundaryEnergy:
        topology = self.topology
        points = topology.get_coarse_points(figure)
        profiles = model.compute_local_energies(
            ImageCrop.from_shape(scan, points, topology), figure, BIN_OFFSETS
        )

        def compute(offsets: Array) -> Array:
            pairs = zip(offsets.T / figure.radius, profiles, strict=True)
            return np.column_stack([np.interp(column, BIN_OFFSETS, profile) for column, profile in pairs])

        normals = topology.compute_normals(points)
        return BoundaryEnergy(points, normals, topology.faces, figure.radius, compute, is_standardized=False)

    def _make_likelihood(
        self, predictor: Predictor, is_mirrored: bool, points: Array, confidence: float = 1
    ) -> Likelihood:
        """Return the likelihood of a fit with the coarse boundary `points` and `confidence`.

        See `compute_energies` for `is_mirrored`.
        """
        assert isinstance(self.appearance, BoundaryModel)
        scan = predictor.scan
        centre = points.mean(0) * (np.diag(MIRROR)[:3] if is_mirrored else 1)
        # The centre of a truncated organ may lie outside the scan.
        centre = scan.clip_points(centre)
        log_odds = self._predict_log_odds(predictor, centre, NO_PROGRESS)
        if is_mirrored:
            log_odds = log_odds and mirror_scan(log_odds)
            scan = mirror_scan(scan)
        image_crop = self.appearance.crop_image(scan, points, self.topology, 1.6)
        likelihood = partial(self.appearance.compute_likelihood, image_crop, log_odds, self.topology)
        return _select_likelihood(likelihood, log_odds, confidence)

    def _extract_log_odds(self, probability_map: ProbabilityMap, scan: Scan) -> Scan:
        log_odds = probability_map.compute_logits(self.network_class.class_index)
        return probability_map.to_volume_scan(log_odds, scan)

    def _predict_log_odds(
        self, predictor: Predictor, inside_point: Array | None, progress: Progress
    ) -> Scan | None:
        """Return the log-odds of the largest predicted instance, or of the component at `inside_point`.

        Return None if the U-Net predicts nothing that is large enough.
        """
        scan = predictor.scan
        network = self.network_class.network
        mean = self.space.mean
        if inside_point is None:
            prediction = predictor.predict_instances(network, None, progress=progress)
            if prediction is None:
                return None
            probability_map = prediction.probability_map
            log_odds = self._extract_log_odds(probability_map, scan)
            labels = prediction.instance_labels[self.network_class.class_index - 1]
            selected_label = np.bincount(labels[labels > 0], minlength=2)[1:].argmax() + 1
        else:
            if not scan.contains_points(inside_point):
                raise DeformError("the start lies off the image")
            search_radius = SEARCH_RADIUS * mean.radius
            probability_map = predictor.predict_near_point_3d(network, inside_point, search_radius)
            log_odds = self._extract_log_odds(probability_map, scan)
            labels, _ = label_components(log_odds.data > 0, None)
            voxels = np.argwhere(labels)
            distances = np.linalg.norm(log_odds.to_mm(voxels) - inside_point, axis=1)
            if not len(voxels) or distances.min() > mean.radius:
                return None
            nearest_voxels = voxels[distances < distances.min() + 0.3 * mean.radius]
            selected_label = np.bincount(labels[tuple(nearest_voxels.T)]).argmax()
        has_separate_pieces = None in mean.attachments[1:]
        mask = labels > 0 if has_separate_pieces else labels == selected_label
        record = PredictionRecord(probability_map, None, inside_point is None)
        predictor.records[self.network_class].append(record)
        if mask.sum() * log_odds.spacing.prod() < MIN_VOLUME_FRACTION * mean.volume:
            return None
        return _extrapolate_log_odds(log_odds.with_data(isolate_instance(log_odds.data, mask)))

    def _deform_figure(
        self, scan: Scan, start: MedialFigure, log_odds: Scan | None, prompt: MRepPrompt, progress: Progress
    ) -> Fit:
        topology = self.topology
        start_points = topology.get_coarse_points(start)
        outline_points = prompt.outline_points
        if isinstance(self.appearance, QuantileModel):
            image_crop = ImageCrop.from_shape(scan, start_points, topology)
            return self.fit_by_quantiles(
                start, self.appearance, image_crop, outline_points, progress=progress
            )
        image_crop = self.appearance.crop_image(scan, start_points, topology)
        likelihood = partial(self.appearance.compute_likelihood, image_crop, log_odds, topology)
        segmenter = self
        if prompt.previous_shape is not None:
            # This patient's previous shape is a better prior mean than the population's.
            previous_figure = fit_from_template(self.space.mean.main, prompt.previous_shape)
            prior_mean = topology.normalize_shapes(topology.get_coarse_points(previous_figure))
            segmenter = replace(self, prior=replace(self.prior, mean=prior_mean))
        landmarks = [Landmark(point, OUTLINE_TOLERANCE * start.radius) for point in outline_points]
        pass_count = PASS_COUNT_WITH_OUTLINES if landmarks else PASS_COUNT
        deform = partial(
            segmenter.deform_boundary, start, outline_points=outline_points, pass_count=pass_count
        )
        deformation = deform(likelihood, progress=progress.subrange(0, 0.3))
        fallback = _select_likelihood(likelihood, log_odds, deformation.confidence)
        if fallback is not likelihood:
            # The low confidence stays, so that the fit is reviewed and its cloud gets the same likelihood.
            fallback_deformation = deform(fallback, progress=progress.subrange(0.3, 0.4))
            deformation = replace(fallback_deformation, confidence=deformation.confidence)
        return self.fit_to_deformation(deformation, landmarks, progress=progress.subrange(0.4, 1))


def _select_likelihood(
    likelihood: Callable[..., Array], log_odds: Scan | None, confidence: float
) -> Likelihood:
    """Return `likelihood`, or only its term for `log_odds` if a fit under it has a low `confidence`.

    On an organ that looks unlike any in training, the boundary network is drawn to other edges.
    """
    if log_odds is None or confidence >= LOW_CONFIDENCE:
        return likelihood
    return partial(likelihood, logits_only=True)


def _is_mirror_image(target: AlignmentTarget, reference: AlignmentTarget) -> bool:
    return target.mirror().compute_shape_distance(reference) < target.compute_shape_distance(reference)


def _extrapolate_log_odds(log_odds: Scan) -> Scan:
    """Return `log_odds` with added slices that close an object truncated by the first or last slice."""
    mask = log_odds.with_data(log_odds.data > 0)
    end_edges = [(axis, direction) for axis, direction in find_truncated_edges(mask.data) if axis == 0]
    extrapolated = extrapolate_mask(mask, end_edges).pad(1)
    values = np.where(extrapolated.data, EXTRAPOLATED_LOG_ODDS, -EXTRAPOLATED_LOG_ODDS).astype(np.float32)
    start = round(extrapolated.to_index(log_odds.to_mm(np.zeros(3)))[0])
    stop = start + len(log_odds.data)
    values[start:stop, 1:-1, 1:-1] = log_odds.data
    # With equal magnitudes, a boundary lies midway between an end slice and the added slice next to it.
    for added_index, end_index in ((start - 1, start), (stop, stop - 1)):
        values[added_index] = np.copysign(values[end_index], values[added_index])
    return extrapolated.with_data(values)


def _fit_with_subfigures(fit_main: Callable[..., Fit], field: Scan, progress: Progress) -> Fit:
    """Return the result of `fit_main`, with subfigures for the parts of `field` that it does not cover."""
    fit = fit_main(progress=progress.subrange(0, 0.3))
    target = TargetSurface.from_field(field)
    mrep = add_subfigures(fit.mrep.main, field, target, progress=progress.subrange(0.3, 1))
    uncertainty = mrep.transfer_values(fit.uncertainty, fit.mrep.boundary)
    return replace(fit, shape=MedialShape(mrep), uncertainty=uncertainty)


def _convert_log_odds_to_field(log_odds: Scan) -> Scan:
    """Return a cropped field from 0 outside to 1 inside, with any cavities filled."""
    crop = log_odds.crop(compute_bounding_box(log_odds.data > 0, margin=2))
    values = expit(crop.data / 3)
    filled_values = np.where(ndimage.binary_fill_holes(values > 0.5), np.maximum(values, 0.6), values)
    return crop.with_data(filled_values).pad(1)
