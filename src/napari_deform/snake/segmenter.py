"""The base class of snakes: fitting starts on their planes, and propagating the fits through a stack."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy.spatial import KDTree

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.drawings import Click, Drawing
from napari_deform.data.fits import Fit
from napari_deform.data.instances import assign_instance_ids
from napari_deform.data.starts import Start
from napari_deform.deformation.posterior import MIN_PRESENCE_CONFIDENCE
from napari_deform.deformation.segmenter import Segmenter
from napari_deform.geometry import curves, lines
from napari_deform.geometry.scan import Plane, Scan, list_adjacent_planes
from napari_deform.networks.unet.inference import Predictor
from napari_deform.snake.shape import Contours, Line, PlaneShape

MIN_TRACKING_CONFIDENCE = 0.35  # below this, propagation treats the object as ended
MAX_BLANK_CONTRAST = 0.1  # of a blank plane, relative to the standard deviation of the previous plane
DISPLACEMENT_PENALTY = 3  # subtracted from a start's score for each radius that the fit moves from it


@dataclass(frozen=True, eq=False, kw_only=True)
class SnakeSegmenter(Segmenter):
    """A segmenter whose shapes lie on single planes."""

    kind = "snake"
    min_confidence: ClassVar[float] = MIN_PRESENCE_CONFIDENCE  # on a plane where the object is expected
    axis: int = 0  # the volume axis that is perpendicular to the training outlines

    @abstractmethod
    def fit_shape(self, predictor: Predictor, start: Any, progress: Progress = NO_PROGRESS) -> Fit:
        """Return the fit from `start`, rough `Contours` or a `Line`, on its plane of `predictor.scan`."""

    @abstractmethod
    def fit_click(
        self, predictor: Predictor, click: Click, plane: Plane, progress: Progress = NO_PROGRESS
    ) -> Fit:
        """Return the fit of the object that contains `click`, on `plane` of `predictor.scan`."""

    @abstractmethod
    def find_instances(
        self, predictor: Predictor, plane: Plane | None, progress: Progress = NO_PROGRESS
    ) -> list[Fit]:
        """Return the fits found in `predictor.scan` without a start. See `segment` for `plane`."""

    def segment(
        self, predictor: Predictor, start: Start, plane: Plane | None, progress: Progress = NO_PROGRESS
    ) -> list[Fit]:
        if not start:
            return self.find_instances(predictor, plane, progress=progress)
        scan = predictor.scan
        start_shapes = _extract_start_shapes(start, scan)
        snap_fraction = 1 if plane or scan.data.ndim == 2 else 0.1
        fits = []
        for index, shape in enumerate(start_shapes):
            low = snap_fraction * index / len(start_shapes)
            high = snap_fraction * (index + 1) / len(start_shapes)
            fits.append(self.fit_shape(predictor, shape, progress=progress.subrange(low, high)))
        for click in start.clicks:
            click.check_bounds(scan)
            fits.append(self.fit_click(predictor, click, plane or click.get_plane(scan, self.axis)))
        accepted_shapes = PlaneShape.from_drawings(start.accepted, scan)
        accepted_fits = [Fit.from_drawn_shape(self.structure, shape) for shape in accepted_shapes]
        seeds = assign_instance_ids([*fits, *accepted_fits])
        if plane:
            return seeds[: len(fits)]
        propagated_fits = self.propagate(predictor, seeds, progress=progress.subrange(snap_fraction, 1))
        return seeds[: len(fits)] + propagated_fits

    def propagate(
        self, predictor: Predictor, seeds: Sequence[Fit], progress: Progress = NO_PROGRESS
    ) -> list[Fit]:
        """Return fits of each instance in `seeds` on the other planes of `predictor.scan`."""
        seeds_by_instance: dict[int, dict[Plane, Fit]] = defaultdict(dict)
        for seed in seeds:
            seeds_by_instance[seed.instance][seed.plane] = seed
        instance_count = len(seeds_by_instance)
        fits = []
        for index, instance_seeds in enumerate(seeds_by_instance.values()):
            instance_progress = progress.subrange(index / instance_count, (index + 1) / instance_count)
            fits += self._propagate_instance(predictor, instance_seeds, progress=instance_progress)
        return fits

    def score_starts(self, predictor: Predictor, starts: Sequence[Drawing | Click]) -> list[float]:
        """Score `starts` by fitting each in `predictor.scan`. A confident, nearby fit scores high."""
        scan = predictor.scan
        scores = []
        for start in starts:
            if isinstance(start, Click):
                scores.append(self.fit_click(predictor, start, start.get_plane(scan, self.axis)).confidence)
                continue
            (shape,) = PlaneShape.from_drawings([start], scan)
            fit = self.fit_shape(predictor, shape)
            points = lines.resample(shape.points, 64) if self.is_open else curves.resample(shape.contour, 64)
            displacement = KDTree(fit.shape.points).query(points)[0].mean() / shape.radius
            scores.append(fit.confidence - DISPLACEMENT_PENALTY * displacement)
        return scores

    def _propagate_instance(
        self, predictor: Predictor, seeds: dict[Plane, Fit], progress: Progress
    ) -> list[Fit]:
        """Return the fits propagated from `seeds` in both directions, each fit starting the next.

        A plane between two seeds is reached from the nearer one. In space, beyond the outermost seeds,
        propagation stops where the object ends; in time, it continues to the last frame. A plane that
        does not show the object gets no fit, and a blank plane does not stop propagation.
        """
        scan = predictor.scan
        fits_by_plane = dict(seeds)
        queue = list(seeds)
        # Planes without the object, whose entry in `fits_by_plane` is the previous fit.
        skipped_planes = set[Plane]()
        # Breadth-first search: the queue grows during iteration.
        for plane in queue:
            plane_count = _count_parallel_planes(plane, scan)
            for axis, neighbour in list_adjacent_planes(plane, scan):
                if neighbour in fits_by_plane:
                    continue
                previous_fit = fits_by_plane[plane]
                assert isinstance(previous_fit.shape, Contours | Line)
                fit = self.fit_shape(predictor, replace(previous_fit.shape, plane=neighbour))
                seed_indices = [index for seed_plane in seeds if (index := seed_plane[axis]) is not None]
                is_between_seeds = min(seed_indices) < (neighbour[axis] or 0) < max(seed_indices)
                is_expected = is_between_seeds or (axis == 0 and scan.has_time_axis)
                min_confidence = self.min_confidence if is_expected else MIN_TRACKING_CONFIDENCE
                is_blank = _is_blank(neighbour, previous_fit.plane, scan)
                if fit.confidence >= min_confidence and not is_blank and _is_valid_fit(fit, scan):
                    fits_by_plane[neighbour] = replace(fit, instance=previous_fit.instance)
                elif is_expected or is_blank:
                    fits_by_plane[neighbour] = previous_fit
                    skipped_planes.add(neighbour)
                else:
                    continue
                queue.append(neighbour)
                progress.report(min(1, len(fits_by_plane) / plane_count))
        return [
            fit for plane, fit in fits_by_plane.items() if plane not in seeds and plane not in skipped_planes
        ]


def _extract_start_shapes(start: Start, scan: Scan) -> list[PlaneShape]:
    if start.mreps:
        raise DeformError("an m-rep cannot start a snake; give an outline or a mask")
    shapes = PlaneShape.from_drawings(start.drawings, scan)
    if any(shape.radius < scan.extract_plane(shape.plane).spacing.min() for shape in shapes):
        raise DeformError("the outline encloses almost nothing")
    for annotation in start.masks:
        mask_shape = annotation.scan.data.shape
        if mask_shape != scan.data.shape:
            raise DeformError(f"the start has shape {mask_shape}, but the image has {scan.data.shape}")
        shapes += PlaneShape.from_drawings(annotation.as_drawings(significant_only=True), scan)
    return shapes


def _is_blank(plane: Plane, reference_plane: Plane, scan: Scan) -> bool:
    contrast = np.nanstd(scan.extract_plane(plane).data)
    reference_contrast = np.nanstd(scan.extract_plane(reference_plane).data)
    return bool(contrast <= MAX_BLANK_CONTRAST * reference_contrast)


def _is_valid_fit(fit: Fit, scan: Scan) -> bool:
    """Return whether `fit` converts to a valid drawing and has a radius of more than one pixel."""
    try:
        fit.shape.to_drawings(scan)[0].to_contour(scan)
    except DeformError:
        return False
    return bool(fit.shape.radius > scan.extract_plane(fit.plane).spacing.min())


def _count_parallel_planes(plane: Plane, scan: Scan) -> np.integer:
    return np.prod([size for size, index in zip(scan.data.shape, plane, strict=True) if index is not None])
