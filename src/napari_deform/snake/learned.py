"""The default snake: the U-Net initialises its contours, and a learned boundary likelihood deforms them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import ndimage

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.drawings import Click, Drawing
from napari_deform.data.fits import Fit, compute_mean_confidence
from napari_deform.data.instances import InstanceTracker
from napari_deform.deformation.boundary_energy import BoundaryEnergy, make_ring_edges
from napari_deform.deformation.posterior import LOW_CONFIDENCE, MIN_PRESENCE_CONFIDENCE, compute_energies
from napari_deform.deformation.prior import Prior
from napari_deform.geometry import curves, polygons
from napari_deform.geometry.scan import Array, Plane, Scan, get_free_axes
from napari_deform.networks.boundary.likelihood import BoundaryModel
from napari_deform.networks.unet.components import label_components
from napari_deform.networks.unet.inference import PredictionRecord, Predictor, isolate_instance
from napari_deform.networks.unet.network import NetworkClass, ProbabilityMap
from napari_deform.networks.unet.postprocessing import UNSUPPORTED_CONFIDENCE_FACTOR
from napari_deform.snake.deformation import assemble_fit, deform_with_prior, deform_without_prior
from napari_deform.snake.neighbours import reconcile_boundaries
from napari_deform.snake.segmenter import MIN_TRACKING_CONFIDENCE, SnakeSegmenter
from napari_deform.snake.shape import Contours
from napari_deform.snake.statistics import ContourSpace
from napari_deform.snake.topologies import CONTOUR_TOPOLOGY, make_free_topology

PASS_COUNT = 3
PASS_COUNT_WITHOUT_UNET = 5
SLICE_PASS_COUNT = 1  # from the U-Net's outline on a slice of a volume, for speed
START_STD = 0.42  # radii. The user's outline remains a weak observation, or the fit would drift
MIN_SELECTION_OVERLAP = 0.4  # of a component or of the outline, for the outline to select that component
RETRY_ZOOMS = (0.6, 1.6)
MIN_CONFIDENCE_GAIN = 0.1  # for the result at another zoom to be preferred
CROP_MARGIN = 12  # U-Net pixels around a component, which exceeds the length of its profiles
# An instance whose vectors are shorter on average is dropped. Up to the second length, it is less confident.
FLOW_LENGTH_RANGE = (0.45, 0.7)
FLOW_SUPPORT_RANGE = (0.45, 1)
SURE_PROBABILITY = 0.9  # an instance with this mean probability is never dropped
MIN_COMPONENT_PIXELS = 3  # U-Net pixels


@dataclass(frozen=True, eq=False, kw_only=True)
class LearnedSnake(SnakeSegmenter):
    """A closed snake driven by a U-Net class, a boundary model and an optional shape prior."""

    min_confidence = MIN_TRACKING_CONFIDENCE

    network_class: NetworkClass
    boundary_model: BoundaryModel
    prior: Prior | None  # None unless the training outlines are simple enough to correspond
    profile_scale: float  # mm. It replaces the radius if there is no prior
    has_holes: bool
    space: ContourSpace

    @property
    def shape_space(self) -> ContourSpace:
        return self.space

    @property
    def mask_class(self) -> NetworkClass:
        return self.network_class

    @property
    def has_instances(self) -> bool:
        return self.network_class.class_index in self.network_class.network.instance_classes

    def score_starts(self, predictor: Predictor, starts: Sequence[Drawing | Click]) -> list[float]:
        return [predictor.score_start(self.network_class, start) for start in starts]

    @classmethod
    def reconcile_fits(cls, fits: Sequence[Fit], scan: Scan) -> list[Fit]:
        return reconcile_boundaries(fits, scan)

    def find_instances(
        self, predictor: Predictor, plane: Plane | None, progress: Progress = NO_PROGRESS
    ) -> list[Fit]:
        frames = predictor.select_frames(plane)
        tracker = InstanceTracker()
        fits = []
        for index, frame in enumerate(frames):
            low = index / len(frames)
            high = (index + 1) / len(frames)
            frame_fits = self._fit_instances(predictor, frame, None, progress=progress.subrange(low, high))
            best_zoom = None
            # The U-Net can be confident but wrong about an object of unusual size. The boundary model's
            # confidence is then low.
            is_2d = predictor.scan.dims == 2
            if (
                is_2d
                and not self.has_instances
                and frame_fits
                and compute_mean_confidence(frame_fits) < LOW_CONFIDENCE
            ):
                for zoom in RETRY_ZOOMS:
                    zoom_fits = self._fit_instances(
                        predictor, frame, zoom, progress=progress.subrange(high, high)
                    )
                    threshold = compute_mean_confidence(frame_fits) + MIN_CONFIDENCE_GAIN
                    if compute_mean_confidence(zoom_fits) > threshold:
                        frame_fits = zoom_fits
                        best_zoom = zoom
            if prediction := predictor.predict_instances(self.network_class.network, frame, best_zoom):
                record = PredictionRecord(prediction.probability_map, frame, True)
                predictor.records[self.network_class].append(record)
            fits += tracker.relabel_fits(frame_fits)
        return fits

    def fit_shape(self, predictor: Predictor, start: Contours, progress: Progress = NO_PROGRESS) -> Fit:
        image_2d = predictor.scan.extract_plane(start.plane)
        log_odds = self._predict_instance_log_odds(predictor, start)
        if log_odds is None:
            fit = self._deform_contours(
                image_2d, start, None, PASS_COUNT_WITHOUT_UNET, is_drawn=True, progress=progress
            )
            return replace(fit, confidence=UNSUPPORTED_CONFIDENCE_FACTOR * fit.confidence)
        # With a prior, the user's outline also counts as evidence. Without one, only the U-Net has detail.
        traced = None if self.prior else self._trace_contours(log_odds, start.plane, start.unit)
        return self._deform_contours(
            image_2d, traced or start, log_odds, PASS_COUNT, is_drawn=traced is None, progress=progress
        )

    def fit_click(
        self, predictor: Predictor, click: Click, plane: Plane, progress: Progress = NO_PROGRESS
    ) -> Fit:
        image_2d = predictor.scan.extract_plane(plane)
        _, median_radius, max_radius = self.network_class.component_statistics.radii
        point = image_2d.to_mm(click.position[get_free_axes(plane)])
        corners = point + np.outer([-3, 3], [max_radius] * 2)
        probability_map = predictor.predict_near_points(self.network_class, plane, corners, None)
        log_odds, component_labels = self._extract_components(probability_map, image_2d)
        pixels = np.argwhere(component_labels)
        distances = np.linalg.norm(log_odds.to_mm(pixels) - point, axis=1)
        if len(pixels) and distances.min() < median_radius:
            nearest_label = component_labels[tuple(pixels[distances.argmin()])]
            log_odds = log_odds.with_data(isolate_instance(log_odds.data, component_labels == nearest_label))
            if traced := self._trace_contours(log_odds, plane, image_2d.unit):
                self._record_prediction(probability_map, predictor, plane)
                return self._deform_contours(image_2d, traced, log_odds, PASS_COUNT, progress=progress)
        unit_contour = self.prior.mean if self.prior else curves.make_ellipse(np.zeros(2), *np.eye(2))
        start = Contours.from_contour(point + median_radius * unit_contour, plane, image_2d.unit)
        return self.fit_shape(predictor, start, progress=progress)

    def compute_energies(self, predictor: Predictor, plane: Plane, contours: Array) -> Array:
        """Return the image energy (contours, points) that a fit minimises, on `plane` of `predictor.scan`.

        `contours` (contours, points, 2) are in mm, and must all lie near the first one.
        """
        image_2d = predictor.scan.extract_plane(plane)
        point_count = contours.shape[1]
        reference = contours[0]
        topology = CONTOUR_TOPOLOGY if self.prior else make_free_topology(reference, self.profile_scale)
        probability_map = predictor.predict_near_points(
            self.network_class, plane, contours.reshape(-1, 2), float(curves.compute_radius(reference))
        )
        margin = 1 + np.abs(contours - reference).max() / topology.compute_radius(reference)
        image_crop = self.boundary_model.crop_image(image_2d, reference, topology, float(margin))
        log_odds, _ = self._extract_components(probability_map, image_2d)
        likelihood = partial(self.boundary_model.compute_likelihood, image_crop, log_odds, topology)
        resampled = curves.get_spline_matrix(point_count, topology.point_count) @ contours
        energies = compute_energies(likelihood, resampled)
        return energies[:, np.arange(point_count) * topology.point_count // point_count]

    def make_boundary_energy(self, predictor: Predictor, fit: Fit) -> BoundaryEnergy:
        shape = fit.shape
        assert isinstance(shape, Contours)
        image_2d = predictor.scan.extract_plane(shape.plane)
        log_odds = self._predict_instance_log_odds(predictor, shape)
        parts = []
        for ring in shape.rings:
            if self.prior and len(shape.rings) == 1:
                topology = CONTOUR_TOPOLOGY
                points = curves.resample_with_correspondence(ring, topology.point_count)
            else:
                topology = make_free_topology(ring, self.profile_scale)
                points = curves.resample(ring, topology.point_count)
            image_crop = self.boundary_model.crop_image(image_2d, points, topology)
            likelihood = partial(self.boundary_model.compute_likelihood, image_crop, log_odds, topology)
            parts.append(
                BoundaryEnergy.from_likelihood(likelihood, topology, points, make_ring_edges(len(points)))
            )
        return BoundaryEnergy.concatenate(parts)

    def _predict_instance_log_odds(self, predictor: Predictor, outline: Contours) -> Scan | None:
        """Return the log-odds of the components that `outline` selects, or None if there are none."""
        probability_map = predictor.predict_near_points(
            self.network_class, outline.plane, outline.points, outline.radius
        )
        self._record_prediction(probability_map, predictor, outline.plane)
        image_2d = predictor.scan.extract_plane(outline.plane)
        log_odds, component_labels = self._extract_components(probability_map, image_2d)
        outline_mask = np.any([curves.fill(outer, log_odds) for outer, *_ in outline.pieces], 0)
        instance_mask = _select_components(component_labels, outline_mask)
        return (
            log_odds.with_data(isolate_instance(log_odds.data, instance_mask))
            if instance_mask.any()
            else None
        )

    def _record_prediction(self, probability_map: ProbabilityMap, predictor: Predictor, plane: Plane) -> None:
        frame = plane[0] if predictor.scan.has_time_axis else None
        predictor.records[self.network_class].append(PredictionRecord(probability_map, frame, False))

    def _extract_components(self, probability_map: ProbabilityMap, image_2d: Scan) -> tuple[Scan, Array]:
        """Return the structure's log-odds and component labels, for a `probability_map` of one slice."""
        log_odds = probability_map.compute_logits(self.network_class.class_index)
        slice_log_odds = probability_map.make_2d_scan(log_odds[0], image_2d)
        basins = probability_map.basins.get(self.network_class.class_index)
        component_labels, _ = label_components(log_odds > 0, probability_map.instance_borders, basins)
        return slice_log_odds, component_labels[0]

    def _fit_instances(
        self, predictor: Predictor, frame: int | None, zoom: float | None, progress: Progress
    ) -> list[Fit]:
        """Return a fit for each slice of each instance in one 2D image or volume."""
        prediction = predictor.predict_instances(
            self.network_class.network, frame, zoom, progress=progress.subrange(0, 0.5)
        )
        if prediction is None:
            return []
        scan = predictor.scan
        probability_map = prediction.probability_map
        instance_labels = prediction.instance_labels[self.network_class.class_index - 1]
        log_odds = probability_map.compute_logits(self.network_class.class_index)
        boxes = ndimage.find_objects(instance_labels)
        supports = self._measure_flow_support(probability_map, instance_labels)
        pass_count = PASS_COUNT if scan.dims == 2 else SLICE_PASS_COUNT
        fits = []
        for instance_id, box in enumerate(boxes, 1):
            if not supports[instance_id]:
                continue
            crop_box = tuple(
                slice(max(axis_slice.start - CROP_MARGIN, 0), axis_slice.stop + CROP_MARGIN)
                for axis_slice in box[1:]
            )
            for slice_index in range(box[0].start, box[0].stop):
                progress.report(0.5 + (instance_id - 1) / len(boxes) / 2)
                plane = probability_map.get_plane(slice_index, frame, scan)
                image_2d = scan.extract_plane(plane)
                crop = probability_map.make_2d_scan(log_odds[slice_index], image_2d).crop(crop_box)
                instance_mask = instance_labels[slice_index][crop_box] == instance_id
                instance_log_odds = crop.with_data(isolate_instance(crop.data, instance_mask))
                if traced := self._trace_contours(instance_log_odds, plane, scan.unit):
                    fit = self._deform_contours(image_2d, traced, instance_log_odds, pass_count)
                    if fit.confidence > MIN_PRESENCE_CONFIDENCE:
                        fits.append(
                            replace(
                                fit, instance=instance_id, confidence=supports[instance_id] * fit.confidence
                            )
                        )
        return fits

    def _measure_flow_support(self, probability_map: ProbabilityMap, instance_labels: Array) -> list[float]:
        """Return a factor of the confidence for each label of `instance_labels`, which is 0 for no instance.

        The vectors are short where the network cannot tell where the centre is, or whether there is one.
        """
        sizes = np.bincount(instance_labels.ravel())
        if self.network_class.class_index not in self.network_class.network.plan.flow_classes:
            return [1.0] * len(sizes)
        mean_lengths, mean_probabilities = (
            np.bincount(instance_labels.ravel(), values.ravel()) / np.maximum(sizes, 1)
            for values in (
                np.linalg.norm(probability_map.flows, axis=1),
                1 - probability_map.probabilities[:, 0],
            )
        )
        is_instance = (mean_lengths >= FLOW_LENGTH_RANGE[0]) | (mean_probabilities >= SURE_PROBABILITY)
        return (is_instance * np.interp(mean_lengths, FLOW_LENGTH_RANGE, FLOW_SUPPORT_RANGE)).tolist()

    def _trace_contours(self, log_odds: Scan, plane: Plane, unit: str) -> Contours | None:
        """Return the zero level set of `log_odds` without its tiny rings, or None if nothing remains."""
        min_area = MIN_COMPONENT_PIXELS * log_odds.spacing.prod()
        pieces = []
        for outer, *holes in polygons.trace_level(log_odds):
            if curves.compute_signed_area(outer) > min_area:
                valid_holes = [
                    hole for hole in holes if self.has_holes and -curves.compute_signed_area(hole) > min_area
                ]
                pieces.append((outer, *valid_holes))
        return Contours(tuple(pieces), plane, unit) if pieces else None

    def _deform_contours(
        self,
        image_2d: Scan,
        start: Contours,
        log_odds: Scan | None,
        pass_count: int,
        is_drawn: bool = False,
        progress: Progress = NO_PROGRESS,
    ) -> Fit:
        """Return the fit deformed from `start`. With a prior, a start that `is_drawn` counts as evidence."""
        to_contours = partial(Contours.from_contour, plane=start.plane, unit=start.unit)
        ring_progress = progress.subrange(0, 1, to_contours)
        if self.prior:
            start = to_contours(
                curves.resample_with_correspondence(start.contour, CONTOUR_TOPOLOGY.point_count)
            )
            image_crop = self.boundary_model.crop_image(image_2d, start.contour, CONTOUR_TOPOLOGY)
            likelihood = partial(
                self.boundary_model.compute_likelihood, image_crop, log_odds, CONTOUR_TOPOLOGY
            )
            start_std = START_STD if is_drawn else None
            stop_early = is_drawn and log_odds is not None
            deformation = deform_with_prior(
                likelihood, self.prior, start.contour, start_std, pass_count, stop_early, ring_progress
            )
            return assemble_fit(self.structure, start, [deformation])
        topology = make_free_topology(start.contour, self.profile_scale)
        image_crop = self.boundary_model.crop_image(image_2d, start.points, topology)
        ring_likelihood = partial(self.boundary_model.compute_likelihood, image_crop, log_odds)
        deformations = [
            deform_without_prior(ring_likelihood, ring, self.profile_scale, pass_count, ring_progress)
            for ring in start.rings
        ]
        return assemble_fit(self.structure, start, deformations)


def _select_components(component_labels: Array, outline_mask: Array) -> Array:
    """Return the mask of the components that overlap `outline_mask` sufficiently."""
    label_count = component_labels.max() + 1
    sizes = np.bincount(component_labels[component_labels > 0], minlength=label_count)
    overlaps = np.bincount(component_labels[outline_mask], minlength=label_count)
    has_overlap = overlaps > MIN_SELECTION_OVERLAP * np.minimum(sizes, outline_mask.sum())
    selected_labels = np.flatnonzero(has_overlap & (sizes > MIN_COMPONENT_PIXELS))
    return np.isin(component_labels, selected_labels)
