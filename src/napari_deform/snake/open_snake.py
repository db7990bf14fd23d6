"""A learned snake for open lines.

The U-Net learns a ribbon along one side of the line, which identifies the line's two sides and its ends.
Along the normals, the boundary network and the prior work as they do for a closed contour.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.interpolate import CubicSpline

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.drawings import Click
from napari_deform.data.fits import Fit
from napari_deform.data.instances import InstanceTracker
from napari_deform.deformation.boundary_energy import BoundaryEnergy, make_ring_edges
from napari_deform.deformation.posterior import Likelihood, deform_shape
from napari_deform.deformation.prior import Prior
from napari_deform.geometry import lines
from napari_deform.geometry.sampling import sample_points
from napari_deform.geometry.scan import Array, Plane, Scan, get_free_axes
from napari_deform.networks.boundary.likelihood import (
    LOGIT_LIMIT,
    PROFILE_WEIGHT,
    UNET_WEIGHT,
    BoundaryModel,
    combine_likelihoods,
    sample_along_normals,
)
from napari_deform.networks.boundary.profiles import ImageCrop
from napari_deform.networks.unet.inference import InstancePrediction, Predictor
from napari_deform.networks.unet.network import NetworkClass
from napari_deform.networks.unet.postprocessing import UNSUPPORTED_CONFIDENCE_FACTOR
from napari_deform.snake.segmenter import MIN_TRACKING_CONFIDENCE, SnakeSegmenter
from napari_deform.snake.shape import Line, PlaneShape
from napari_deform.snake.topologies import LINE_TOPOLOGY

# Lengths are in radii.
RIBBON_WIDTH = 0.4
START_STD = 0.42
MAX_END_SHIFT = 0.6  # in one round
END_STD = 0.3  # of the position of a drawn end
ROUND_COUNT = 2
PASS_COUNT = 2  # in each round


def align_direction(line: Array, reference: Array) -> Array:
    """Return `line` (points, 2) resampled to `LINE_TOPOLOGY`, in the direction that matches `reference`."""
    points = lines.resample(line, LINE_TOPOLOGY.point_count)
    normalized_reference = LINE_TOPOLOGY.normalize_shapes(reference)
    forward_score = np.vdot(LINE_TOPOLOGY.normalize_shapes(points), normalized_reference)
    backward_score = np.vdot(LINE_TOPOLOGY.normalize_shapes(points[::-1]), normalized_reference)
    return points if forward_score >= backward_score else points[::-1]


@dataclass(frozen=True, eq=False, kw_only=True)
class OpenSnake(SnakeSegmenter):
    """An open snake driven by a U-Net class for its ribbon, a boundary model and a shape prior."""

    min_confidence = MIN_TRACKING_CONFIDENCE
    is_open = True

    network_class: NetworkClass
    boundary_model: BoundaryModel
    prior: Prior

    @property
    def contrast_count(self) -> int:
        return self.network_class.network.plan.contrast_count

    def fit_shape(self, predictor: Predictor, start: PlaneShape, progress: Progress = NO_PROGRESS) -> Fit:
        points = align_direction(start.points, self.prior.mean)
        likelihood, log_odds = self._make_likelihood(predictor, start.plane, points)
        to_line = partial(Line, plane=start.plane, unit=start.unit)
        point_count = LINE_TOPOLOGY.point_count
        for index in range(ROUND_COUNT):
            deformation = deform_shape(
                likelihood,
                self.prior,
                LINE_TOPOLOGY,
                points,
                start_std=START_STD,
                pass_count=PASS_COUNT,
                progress=progress.subrange(index / ROUND_COUNT, (index + 1) / ROUND_COUNT, to_line),
            )
            end_shifts = _estimate_end_shifts(deformation.points, log_odds)
            points = lines.resample(deformation.points, point_count, *end_shifts)
        dense_positions = np.linspace(0, point_count - 1, 2 * point_count)
        uncertainty = np.interp(dense_positions, np.arange(point_count), deformation.uncertainty)
        line = to_line(CubicSpline(np.arange(point_count), points)(dense_positions))
        supported_fraction = float(np.mean(sample_points(log_odds, _compute_ribbon_midline(points)) > 0))
        confidence = deformation.confidence * max(supported_fraction, UNSUPPORTED_CONFIDENCE_FACTOR)
        return Fit(self.structure, line, uncertainty, confidence, deformation.converged)

    def fit_click(
        self, predictor: Predictor, click: Click, plane: Plane, progress: Progress = NO_PROGRESS
    ) -> Fit:
        point = predictor.scan.extract_plane(plane).to_mm(click.position[get_free_axes(plane)])
        fits = [fit for fit in self.find_instances(predictor, plane, progress=progress) if fit.plane == plane]
        if not fits:
            raise DeformError("no line was found here; draw a rough path to start from")
        return min(fits, key=lambda fit: np.linalg.norm(fit.shape.points - point, axis=1).min())

    def find_instances(
        self, predictor: Predictor, plane: Plane | None, progress: Progress = NO_PROGRESS
    ) -> list[Fit]:
        tracker = InstanceTracker()
        fits = []
        for frame in predictor.select_frames(plane):
            prediction = predictor.predict_instances(self.network_class.network, frame, progress=progress)
            frame_fits = self._fit_ribbons(predictor, prediction, frame) if prediction else []
            confident_fits = [fit for fit in frame_fits if fit.confidence >= MIN_TRACKING_CONFIDENCE]
            fits += tracker.relabel_fits(confident_fits)
        return fits

    def _fit_ribbons(
        self, predictor: Predictor, prediction: InstancePrediction, frame: int | None
    ) -> list[Fit]:
        """Return a fit for each ribbon in `prediction`, started from the prior's mean at its position."""
        scan = predictor.scan
        probability_map = prediction.probability_map
        mean_midline = _compute_ribbon_midline(self.prior.mean)
        instance_labels = prediction.instance_labels[self.network_class.class_index - 1]
        fits = []
        for slice_index, slice_labels in enumerate(instance_labels):
            plane = probability_map.get_plane(slice_index, frame, scan)
            for instance_id in np.unique(slice_labels[slice_labels > 0]).tolist():
                label_scan = probability_map.make_2d_scan(slice_labels, scan.extract_plane(plane))
                ribbon_points = label_scan.to_mm(np.argwhere(slice_labels == instance_id))
                radius = float(np.sqrt(ribbon_points.var(0).sum() / mean_midline.var(0).sum()))
                vertices = ribbon_points.mean(0) + radius * (self.prior.mean - mean_midline.mean(0))
                if radius > probability_map.pixel_size:
                    fit = self.fit_shape(predictor, Line(vertices, plane, scan.unit))
                    fits.append(replace(fit, instance=instance_id))
        return fits

    def make_boundary_energy(self, predictor: Predictor, fit: Fit) -> BoundaryEnergy:
        points = lines.resample(fit.shape.points, LINE_TOPOLOGY.point_count)
        aligned = align_direction(points, self.prior.mean)
        likelihood, _ = self._make_likelihood(predictor, fit.plane, aligned)
        edges = make_ring_edges(len(points))[:-1]
        energy = BoundaryEnergy.from_likelihood(likelihood, LINE_TOPOLOGY, aligned, edges)
        if np.allclose(aligned[0], points[0]):
            return energy
        # The normals of a line that runs the other way are opposite too.
        return replace(energy, normals=-energy.normals, compute=lambda offsets: energy.compute(-offsets))

    def _make_likelihood(self, predictor: Predictor, plane: Plane, points: Array) -> tuple[Likelihood, Scan]:
        """Return the likelihood near the line `points` on `plane`, and the U-Net's log-odds there."""
        image_2d = predictor.scan.extract_plane(plane)
        probability_map = predictor.predict_near_points(self.network_class, plane, points, None)
        log_odds_stack = probability_map.compute_logits(self.network_class.class_index)
        log_odds = probability_map.make_2d_scan(log_odds_stack[0], image_2d)
        image_crop = self.boundary_model.crop_image(image_2d, points, LINE_TOPOLOGY)
        return partial(self._compute_likelihood, image_crop, log_odds), log_odds

    def _compute_likelihood(self, image_crop: ImageCrop, log_odds: Scan, shapes: Array) -> Array:
        logits = LOGIT_LIMIT * np.tanh(sample_along_normals(log_odds, LINE_TOPOLOGY, shapes) / LOGIT_LIMIT)
        # Beyond the ribbon's far edge, the U-Net has no information about the line.
        logits = np.where(np.maximum.accumulate(logits, -1) > 0, logits, 0)
        probabilities = self.boundary_model.predict_probabilities(image_crop, LINE_TOPOLOGY, shapes)
        return combine_likelihoods(probabilities, PROFILE_WEIGHT[2], logits, UNET_WEIGHT[2])


def _compute_ribbon_midline(line: Array) -> Array:
    return line - RIBBON_WIDTH / 3 * LINE_TOPOLOGY.compute_radius(line) * lines.compute_normals(line)


def _estimate_end_shifts(line: Array, log_odds: Scan) -> list[float]:
    """Return the distances in mm by which the ribbon extends past the first and the last point of `line`."""
    radius = float(LINE_TOPOLOGY.compute_radius(line))
    max_shift = MAX_END_SHIFT * radius
    offsets = np.linspace(-max_shift, max_shift, 41)
    midline = _compute_ribbon_midline(line)
    shifts = []
    for directed_midline in (midline[::-1], midline):
        length = float(lines.compute_length(directed_midline))
        end_points = lines.resample(directed_midline, len(offsets), max_shift - length, max_shift)
        inside_scores = np.tanh(sample_points(log_odds, end_points) / LOGIT_LIMIT)
        log_weights = inside_scores.cumsum() - inside_scores / 2 - 0.5 * (offsets / (END_STD * radius)) ** 2
        weights = np.exp(log_weights - log_weights.max())
        has_ribbon = bool(inside_scores.max() > 0)
        shifts.append(float(weights @ offsets / weights.sum()) * has_ribbon)
    return shifts
