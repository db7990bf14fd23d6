"""Selection among an object's detections, by how well its boundary fits at each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.deformation.posterior import deform_shape
from napari_deform.deformation.prior import Prior
from napari_deform.geometry.scan import Array, Scan
from napari_deform.geometry.topology import Topology
from napari_deform.legacy.v1.appearance import PatchAppearance
from napari_deform.legacy.v1.locate import Detection, Locator
from napari_deform.networks.boundary.profiles import ImageCrop

MAX_DETECTIONS = {2: 12, 3: 4}  # by the number of dimensions
LOCATOR_WEIGHT = 0.7
UNTRAINED_RADIUS_PENALTY = 0.2  # subtracted from the total score
SUFFICIENT_SCORE = 1.35  # if no total score exceeds this, a 2D image is also searched at untrained radii


@dataclass(frozen=True, eq=False)
class Match:
    """A shape that was fitted at one detection."""

    points: Array  # (points, dims), in mm
    total_score: float
    locator_score: float

    @property
    def presence(self) -> float:
        """The evidence from the surroundings that the object is present, from 0 to 1."""
        return float(np.clip((self.locator_score - 0.25) / 0.3, 0, 1))


def find_best_match(
    appearance: PatchAppearance,
    prior: Prior,
    locator: Locator,
    topology: Topology,
    scan: Scan,
    inside_point: Array | None = None,
    progress: Progress = NO_PROGRESS,
) -> Match:
    """Return a start for the object in `scan`, which contains `inside_point` (in mm) if that is given.

    At each detection of `locator`, a shape of `topology` is fitted under `appearance` and `prior`.
    """
    if inside_point is not None and not scan.contains_points(inside_point):
        raise DeformError("the start lies off the image")
    max_count = MAX_DETECTIONS[topology.dims]
    detections = locator.detect_objects(scan, locator.get_trained_radii(), max_count, inside_point)
    matches = _fit_detections(appearance, prior, topology, scan, detections, progress.subrange(0, 0.8))
    has_good_match = any(match.total_score > SUFFICIENT_SCORE for match in matches)
    if not has_good_match and topology.dims == 2:
        radii = locator.get_untrained_radii(scan)
        if len(radii):
            detections = locator.detect_objects(scan, radii, max_count, inside_point)
            extra_progress = progress.subrange(0.8, 1)
            for match in _fit_detections(appearance, prior, topology, scan, detections, extra_progress):
                matches.append(replace(match, total_score=match.total_score - UNTRAINED_RADIUS_PENALTY))
    if not matches:
        raise DeformError("the image is too small to hold the structure")
    return _average_best_matches(matches, topology)


def _average_best_matches(matches: Sequence[Match], topology: Topology) -> Match:
    """Return the best of `matches`, with its points averaged over the matches near it.

    Fits of one object from different detections have different errors, so their mean is more accurate.
    """
    best = max(matches, key=lambda match: match.total_score)
    max_distance = 0.4 * topology.compute_radius(best.points)
    nearby_matches = [
        match for match in matches if np.linalg.norm(match.points - best.points, axis=1).mean() < max_distance
    ]
    weights = [np.exp((match.total_score - best.total_score) / 0.2) for match in nearby_matches]
    return replace(best, points=np.average([match.points for match in nearby_matches], 0, weights))


def _fit_detections(
    appearance: PatchAppearance,
    prior: Prior,
    topology: Topology,
    scan: Scan,
    detections: Sequence[Detection],
    progress: Progress,
) -> list[Match]:
    matches: list[Match] = []
    for index, detection in enumerate(detections):
        if any(match.total_score > 1 + LOCATOR_WEIGHT * detection.score for match in matches):
            break  # even a confidence of 1 would score lower
        progress.report(index / len(detections))
        start = detection.centre + detection.radius * prior.mean
        likelihood = appearance.make_likelihood(ImageCrop.from_shape(scan, start, topology), topology)
        deformation = deform_shape(likelihood, prior, topology, start, start_std=None, pass_count=3)
        total_score = deformation.confidence + LOCATOR_WEIGHT * detection.score
        matches.append(Match(deformation.points, total_score, detection.score))
    return matches
