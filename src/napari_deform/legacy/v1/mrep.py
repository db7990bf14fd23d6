"""The trained m-rep of a version 1 model file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.drawings import Click, Drawing
from napari_deform.data.fits import Fit
from napari_deform.data.starts import Start
from napari_deform.geometry.scan import Scan
from napari_deform.legacy.v1.appearance import PatchAppearance
from napari_deform.legacy.v1.locate import Locator
from napari_deform.legacy.v1.search import Match, find_best_match
from napari_deform.mrep.population import fit_from_template, mirror_scan
from napari_deform.mrep.quantiles import QuantileModel
from napari_deform.mrep.segmenter import MRepPrompt, MRepSegmenter, fit_in_scan_space
from napari_deform.networks.boundary.profiles import ImageCrop
from napari_deform.networks.unet.inference import Predictor

PASS_COUNT = 6
SKIP_MIRROR_MIN_SCORE = 1.6  # above this total score, the mirror image is not searched
MIRROR_PENALTY = 0.12  # so that the training side wins a tie


@dataclass(frozen=True, eq=False, kw_only=True)
class TemplateMRep(MRepSegmenter):
    """An m-rep that a correlation filter initialises."""

    locator: Locator
    appearance: PatchAppearance | QuantileModel

    def fit(self, predictor: Predictor, prompt: MRepPrompt, progress: Progress = NO_PROGRESS) -> Fit:
        """Return the fit from `prompt` in `predictor.scan` or its mirror image, whichever matches better."""
        scan = predictor.scan
        mirrored_scan = mirror_scan(scan)
        mirrored_prompt = prompt.mirror()
        match = self._locate_object(scan, prompt, progress=progress.subrange(0, 0.2))
        if match.total_score > SKIP_MIRROR_MIN_SCORE:
            mirrored_match = match
        else:
            mirrored_match = self._locate_object(
                mirrored_scan, mirrored_prompt, progress=progress.subrange(0.2, 0.4)
            )
        is_mirrored = mirrored_match.total_score > match.total_score + MIRROR_PENALTY
        if is_mirrored:
            match = mirrored_match
            scan = mirrored_scan
            prompt = mirrored_prompt
        start = self.fit_main_figure(match.points)
        image_crop = ImageCrop.from_shape(scan, self.topology.get_coarse_points(start), self.topology)
        outline_points = prompt.outline_points
        if isinstance(self.appearance, QuantileModel):
            fit_shape = partial(self.fit_by_quantiles, start, self.appearance, image_crop, outline_points)
        else:
            likelihood = self.appearance.make_likelihood(image_crop, self.topology)
            deformation = self.deform_boundary(start, likelihood, outline_points, PASS_COUNT)
            fit_shape = partial(self.fit_to_deformation, deformation)
        fit = fit_in_scan_space(fit_shape, is_mirrored, progress.subrange(0.4, 1))
        if prompt.inside_point is not None:
            return fit
        return replace(fit, confidence=fit.confidence * match.presence)

    def score_starts(self, predictor: Predictor, starts: Sequence[Drawing | Click]) -> list[float]:
        """Score `starts` by their distance from the fit that is found in `predictor.scan` with no start."""
        (fit,) = self.segment(predictor, Start(), None)
        indices = [start.position if isinstance(start, Click) else start.vertices.mean(0) for start in starts]
        distances = np.linalg.norm(predictor.scan.to_mm(np.array(indices)) - fit.shape.points.mean(0), axis=1)
        return (1 / (1 + distances / 10)).tolist()

    def _locate_object(self, scan: Scan, prompt: MRepPrompt, progress: Progress) -> Match:
        prior = self.prior
        locator = self.locator
        if prompt.previous_shape is not None:
            previous_figure = fit_from_template(self.space.mean.main, prompt.previous_shape)
            previous_points = self.topology.get_coarse_points(previous_figure)
            prior = replace(prior, mean=self.topology.normalize_shapes(previous_points))
            locator = replace(locator, radii=np.full(2, self.topology.compute_radius(previous_points)))
        if isinstance(self.appearance, PatchAppearance):
            return find_best_match(
                self.appearance, prior, locator, self.topology, scan, prompt.inside_point, progress=progress
            )
        progress.report(0)
        detections = locator.detect_objects(scan, locator.get_trained_radii(), 1, prompt.inside_point)
        if not detections:
            raise DeformError("the start lies off the image")
        best = detections[0]
        return Match(best.centre + best.radius * prior.mean, best.score, best.score)
