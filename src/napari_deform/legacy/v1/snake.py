"""The learned snake of a version 1 model file."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.drawings import Click
from napari_deform.data.fits import Fit
from napari_deform.deformation.prior import Prior
from napari_deform.geometry import curves
from napari_deform.geometry.scan import Array, Plane, Scan, get_free_axes
from napari_deform.legacy.v1.appearance import PatchAppearance
from napari_deform.legacy.v1.locate import Locator
from napari_deform.legacy.v1.search import Match, find_best_match
from napari_deform.networks.boundary.profiles import ImageCrop
from napari_deform.networks.unet.inference import Predictor
from napari_deform.snake.deformation import assemble_fit, deform_with_prior
from napari_deform.snake.segmenter import SnakeSegmenter
from napari_deform.snake.shape import Contours
from napari_deform.snake.statistics import ContourSpace
from napari_deform.snake.topologies import CONTOUR_TOPOLOGY

PASS_COUNT = 5
START_STD = 0.5  # radii
MAX_SEARCHED_PLANES = 12


@dataclass(frozen=True, eq=False, kw_only=True)
class TemplateSnake(SnakeSegmenter):
    """A snake that a correlation filter initialises."""

    searches_one_plane = True

    appearance: PatchAppearance
    prior: Prior
    locator: Locator
    space: ContourSpace

    @property
    def shape_space(self) -> ContourSpace:
        return self.space

    def fit_shape(self, predictor: Predictor, start: Contours, progress: Progress = NO_PROGRESS) -> Fit:
        contour = curves.resample_with_correspondence(start.contour, CONTOUR_TOPOLOGY.point_count)
        to_contours = partial(Contours.from_contour, plane=start.plane, unit=start.unit)
        image_2d = predictor.scan.extract_plane(start.plane)
        image_crop = ImageCrop.from_shape(image_2d, contour, CONTOUR_TOPOLOGY)
        likelihood = self.appearance.make_likelihood(image_crop, CONTOUR_TOPOLOGY)
        contour_progress = progress.subrange(0, 1, to_contours)
        deformation = deform_with_prior(
            likelihood, self.prior, contour, START_STD, PASS_COUNT, progress=contour_progress
        )
        return assemble_fit(self.structure, to_contours(contour), [deformation])

    def fit_click(
        self, predictor: Predictor, click: Click, plane: Plane, progress: Progress = NO_PROGRESS
    ) -> Fit:
        image_2d = predictor.scan.extract_plane(plane)
        point = image_2d.to_mm(click.position[get_free_axes(plane)])
        match = self._find_match(image_2d, point, progress=progress)
        return self.fit_shape(predictor, Contours.from_contour(match.points, plane, image_2d.unit))

    def find_instances(
        self, predictor: Predictor, plane: Plane | None, progress: Progress = NO_PROGRESS
    ) -> list[Fit]:
        """Return the fit on `plane` of `predictor.scan`.

        If `plane` is None, fit the best of a few planes, and propagate that fit through the stack.
        """
        scan = predictor.scan
        planes = [plane] if plane else self._select_search_planes(scan)
        matches = []
        for index, search_plane in enumerate(planes):
            plane_progress = progress.subrange(0.5 * index / len(planes), 0.5 * (index + 1) / len(planes))
            matches.append(self._find_match(scan.extract_plane(search_plane), None, progress=plane_progress))
        best_index = int(np.argmax([match.total_score for match in matches]))
        best_match = matches[best_index]
        fit = self.fit_shape(
            predictor, Contours.from_contour(best_match.points, planes[best_index], scan.unit)
        )
        fits = [replace(fit, confidence=fit.confidence * best_match.presence)]
        if plane:
            return fits
        return fits + self.propagate(predictor, fits, progress=progress.subrange(0.5, 1))

    def _find_match(self, image_2d: Scan, inside_point: Array | None, progress: Progress) -> Match:
        return find_best_match(
            self.appearance, self.prior, self.locator, CONTOUR_TOPOLOGY, image_2d, inside_point, progress
        )

    def _select_search_planes(self, scan: Scan) -> list[Plane]:
        """Return at most `MAX_SEARCHED_PLANES` planes, evenly spaced over the frames and slices of `scan`."""
        shape = scan.data.shape
        stack_axes = [0] if scan.has_time_axis else []
        if scan.dims == 3:
            stack_axes.append(scan.has_time_axis + self.axis)
        count = MAX_SEARCHED_PLANES // max(len(stack_axes), 1) ** 2
        indices_by_axis = {
            axis: np.unique((np.arange(count) + 0.5) * shape[axis] // count).astype(int).tolist()
            for axis in stack_axes
        }
        return list(product(*(indices_by_axis.get(axis, [None]) for axis in range(len(shape)))))
