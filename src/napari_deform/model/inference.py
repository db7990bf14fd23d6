"""Segmentation of a scan: fitting, orientation search, false-positive removal and corrections."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_deform.core.errors import StartNeededError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.assessment import Flag, FlagKind
from napari_deform.data.fits import Fit, compute_mean_confidence
from napari_deform.data.starts import Start
from napari_deform.data.structures import Structure
from napari_deform.deformation.segmenter import Segmenter
from napari_deform.geometry.scan import Plane, Scan
from napari_deform.io.scans import convert_frames_to_channels
from napari_deform.model.assignment import assign_prompts
from napari_deform.model.corrections import is_correction_for
from napari_deform.model.orientations import Orientation, get_untrained_orientations
from napari_deform.model.quality import MAX_RELATIVE_UNCERTAINTY, assess_structure
from napari_deform.model.repair import repair_result
from napari_deform.model.result import Segmentation
from napari_deform.model.scan_checks import flag_all_structures, is_inverted, is_misoriented
from napari_deform.model.tiling import Tile, crop_to_start, plan_tiles, segment_tiles
from napari_deform.model.tracing import union_fits
from napari_deform.networks.unet.inference import Predictor
from napari_deform.networks.unet.network import SegmentationNetwork

# The uncertainties here are values of `Assessment.relative_uncertainty`.
REORIENT_MIN_UNCERTAINTY = 1.5  # above this, other orientations are tried
# Another orientation is accepted up to this uncertainty, and up to this fraction of the original one.
REORIENTED_MAX_UNCERTAINTY = 2.2
REORIENTED_MAX_UNCERTAINTY_RATIO = 0.75
INVERTED_MAX_UNCERTAINTY_RATIO = 1.2  # of the negative to the reoriented image, up to which that is flagged
# A structure is considered absent if it passes both thresholds.
ABSENT_MIN_UNCERTAINTY = 4
ABSENT_MAX_CONFIDENCE = 0.6
IMPLAUSIBLE_GEOMETRY_FLAGS = (FlagKind.TOO_SMALL, FlagKind.TOO_LARGE, FlagKind.WRONG_SIDE)


def segment_scan(
    segmenters: Sequence[Segmenter],
    scan: Scan,
    start: Start,
    plane: Plane | None = None,
    progress: Progress = NO_PROGRESS,
) -> Segmentation:
    """Return the fits of `segmenters` on `scan`, each from its prompts in `start`, or else by detection.

    `plane` is the plane in the user's view. If it is given, prompts are not propagated to other planes and
    only their structures are fitted; without prompts, only its frame is searched. The previews of `progress`
    are the intermediate shapes.
    """
    if _has_channels_as_frames(scan, segmenters):
        scan = convert_frames_to_channels(scan)
    has_merged_structures = len({segmenter.structure for segmenter in segmenters}) < len(segmenters)
    if has_merged_structures:
        result = _segment_merged_structures(
            segmenters, scan, replace(start, corrections=(), marks=()), plane, progress
        )
        return _apply_corrections_to_result(segmenters, result, start, plane, progress)
    tiles = plan_tiles(segmenters, scan)
    if tiles and not (start.masks or start.mreps or start.accepted):
        result = _segment_large_image(segmenters, scan, start, plane, tiles, progress)
        return _apply_corrections_to_result(segmenters, result, start, plane, progress.subrange(1, 1))
    if scan.data.ndim == 2:
        scan = scan.load()
    result = _segment_structures(segmenters, scan, start, plane, progress.subrange(0, 0.9))
    if reoriented := _search_orientations(
        segmenters, result, start, plane, progress.subrange(0.9, 1, lambda _: None)
    ):
        _, result = reoriented
    if not start:
        result = _remove_false_positives(result)
    result = _check_scan(segmenters, result, progress.subrange(1, 1, lambda _: None))
    return _apply_corrections_to_result(segmenters, result, start, plane, progress.subrange(1, 1))


def find_orientation(
    segmenters: Sequence[Segmenter], scan: Scan, plane: Plane, progress: Progress = NO_PROGRESS
) -> Orientation | None:
    """Return the orientation that `segmenters` detect on `plane` of `scan`, if it is not as in training."""
    if not _list_other_orientations(segmenters, scan) or plan_tiles(segmenters, scan):
        return None
    result = _segment_structures(segmenters, scan, Start(), plane, progress.subrange(0, 0.5))
    reoriented = _search_orientations(segmenters, result, Start(), plane, progress.subrange(0.5, 1))
    return reoriented[0] if reoriented else None


def _segment_large_image(
    segmenters: Sequence[Segmenter],
    scan: Scan,
    start: Start,
    plane: Plane | None,
    tiles: Sequence[Tile],
    progress: Progress,
) -> Segmentation:
    if start:
        cropped_scan, cropped_start = crop_to_start(scan, start, tiles[0])
        result = _segment_structures(
            segmenters, cropped_scan, cropped_start, plane, progress, searches_zoom=False
        )
        return replace(_check_scan(segmenters, result, progress.subrange(1, 1, lambda _: None)), scan=scan)
    # A tile reports only so that it can be cancelled.
    tile_progress = replace(progress, on_report=None)

    def segment_tile(tile_scan: Scan) -> Segmentation:
        result = _segment_structures(segmenters, tile_scan, Start(), None, tile_progress, searches_zoom=False)
        return _check_scan(segmenters, _remove_false_positives(result), tile_progress)

    return segment_tiles(segment_tile, scan, tiles, progress)


def _has_channels_as_frames(scan: Scan, segmenters: Sequence[Segmenter]) -> bool:
    """Return whether `scan` is a single-channel series with one frame for each of the model's channels."""
    if not scan.has_time_axis or scan.channel_count != 1:
        return False
    frame_count = len(scan.data)
    return frame_count > 1 and frame_count == max(segmenter.contrast_count for segmenter in segmenters)


def _segment_structures(
    segmenters: Sequence[Segmenter],
    scan: Scan,
    start: Start,
    plane: Plane | None,
    progress: Progress,
    searches_zoom: bool = True,
) -> Segmentation:
    """Fit and assess the structures on `scan` in its given orientation, without corrections."""
    predictor = Predictor(scan, searches_zoom)
    prompts = assign_prompts(segmenters, predictor, start)
    prompted_only = bool(start.accepted) or (bool(start) and plane is not None)
    selected_segmenters = [segmenter for segmenter in segmenters if prompts[segmenter] or not prompted_only]
    # Structures of separate networks may overlap, so only those of one network are compared with each other.
    fits_by_group: dict[tuple[type[Segmenter], object], list[Fit]] = defaultdict(list)
    searched_segmenters = []
    start_error = None
    for index, segmenter in enumerate(selected_segmenters):
        subtask = progress.subrange(index / len(selected_segmenters), (index + 1) / len(selected_segmenters))
        try:
            structure_fits = segmenter.segment(predictor, prompts[segmenter], plane, progress=subtask)
        except StartNeededError as error:
            start_error = error
            continue
        staged_fits = [replace(fit, stage=segmenter.stage) for fit in structure_fits]
        fits_by_group[type(segmenter), _get_network(segmenter)] += staged_fits
        searched_segmenters.append(segmenter)
    if start_error and not searched_segmenters:
        raise start_error

    fits = []
    for (segmenter_type, _), group_fits in fits_by_group.items():
        fits += segmenter_type.reconcile_fits(group_fits, scan)
    structures = [segmenter.structure for segmenter in searched_segmenters]
    fits.sort(key=lambda fit: ([index or 0 for index in fit.plane], structures.index(fit.structure)))
    result = Segmentation(scan, fits, structures)

    results_by_network = _split_by_network(result, searched_segmenters)
    assessments = {}
    for segmenter in searched_segmenters:
        records = predictor.records[segmenter.mask_class] if segmenter.mask_class else []
        prompt = prompts[segmenter]
        covers_all_slices = segmenter.joins_slices or not (prompt.accepted or (prompt and plane))
        network_result = results_by_network[_get_network(segmenter)]
        assessment = assess_structure(segmenter, network_result, records, plane, covers_all_slices)
        assessments[segmenter.structure.name] = assessment
    return result.with_assessments(assessments)


def _get_network(segmenter: Segmenter) -> SegmentationNetwork | None:
    return segmenter.mask_class.network if segmenter.mask_class else None


def _split_by_network(
    result: Segmentation, segmenters: Sequence[Segmenter]
) -> dict[SegmentationNetwork | None, Segmentation]:
    """Return the part of `result` that each network of `segmenters` gave."""
    structures_by_network = defaultdict(list)
    for segmenter in segmenters:
        structures_by_network[_get_network(segmenter)].append(segmenter.structure)
    if len(structures_by_network) == 1:
        return dict.fromkeys(structures_by_network, result)  # which keeps its cached mask
    return {
        network: Segmentation(
            result.scan, [fit for fit in result.fits if fit.structure in structures], structures
        )
        for network, structures in structures_by_network.items()
    }


def _segment_merged_structures(
    segmenters: Sequence[Segmenter], scan: Scan, start: Start, plane: Plane | None, progress: Progress
) -> Segmentation:
    """Fit the parts of structures that were merged after training separately, and return their unions."""
    segmenter_by_part = {
        Structure(str(value), value): segmenter for value, segmenter in enumerate(segmenters, 2**16)
    }
    # Prompts are assigned under the merged names, which the parts no longer have.
    prompts = assign_prompts(segmenters, Predictor(scan), start)
    part_prompts = (prompts[segmenter].with_name(part.name) for part, segmenter in segmenter_by_part.items())
    part_segmenters = [replace(segmenter, structure=part) for part, segmenter in segmenter_by_part.items()]
    part_result = segment_scan(part_segmenters, scan, sum(part_prompts, Start()), plane, progress)

    parts_by_structure = defaultdict(list)
    for part in part_result.structures:
        parts_by_structure[segmenter_by_part[part].structure].append(part)
    fits = []
    assessments = {}
    for structure, parts in parts_by_structure.items():
        part_fits = [replace(fit, structure=structure) for fit in part_result.fits if fit.structure in parts]
        fits += union_fits(part_fits, part_result.scan) if len(parts) > 1 else part_fits
        # The worst part's assessment: flagged ones first, then by expected Dice.
        assessments[structure.name] = min(
            (part_result.assessments[part.name] for part in parts),
            key=lambda assessment: (not assessment.flags, assessment.expected_dice or 0),
        )
    return Segmentation(
        part_result.scan, fits, list(parts_by_structure), assessments, part_result.orientation
    )


def _compute_relative_uncertainty(result: Segmentation) -> float:
    """Return the median over the structures, or infinity if one is on the wrong side."""
    if any(assessment.has_flag(FlagKind.WRONG_SIDE) for assessment in result.assessments.values()):
        return np.inf
    return _compute_median_uncertainty(result)


def _compute_median_uncertainty(result: Segmentation) -> float:
    return float(np.median([assessment.relative_uncertainty for assessment in result.assessments.values()]))


def _list_other_orientations(segmenters: Sequence[Segmenter], scan: Scan) -> Sequence[Orientation]:
    """Return the orientations besides its own in which `segmenters` may search `scan`."""
    networks = list(filter(None, map(_get_network, segmenters)))
    if scan.dims != 2 or not networks or any(segmenter.is_open for segmenter in segmenters):
        return ()
    return get_untrained_orientations(networks[0].plan)


def _search_orientations(
    segmenters: Sequence[Segmenter],
    result: Segmentation,
    start: Start,
    plane: Plane | None,
    progress: Progress,
) -> tuple[Orientation, Segmentation] | None:
    """Return the least uncertain other orientation and its result, if that clearly beats `result`."""
    scan = result.scan
    original_uncertainty = _compute_relative_uncertainty(result)
    orientations = _list_other_orientations(segmenters, scan)
    if not orientations or not original_uncertainty > REORIENT_MIN_UNCERTAINTY:
        return None
    target_classes = [segmenter.mask_class for segmenter in segmenters if segmenter.mask_class]
    image_2d = scan
    if scan.has_time_axis:
        frame = plane[0] if plane else len(scan.data) // 2
        if frame is not None:
            image_2d = scan.get_frame(frame)
    uncertainties = {}
    for orientation in orientations:
        predictor = Predictor(orientation.normalize_scan(image_2d))
        uncertainties[orientation] = predictor.estimate_relative_uncertainty(
            target_classes, progress=progress
        )
    best_orientation = min(uncertainties, key=uncertainties.__getitem__)
    if uncertainties[best_orientation] > min(MAX_RELATIVE_UNCERTAINTY, original_uncertainty):
        return None

    normalized_scan = best_orientation.normalize_scan(scan)
    normalized_start = best_orientation.normalize_start(start, scan)
    reoriented = _segment_structures(segmenters, normalized_scan, normalized_start, plane, progress)
    if _compute_relative_uncertainty(reoriented) > _get_max_reoriented_uncertainty(original_uncertainty):
        return None
    fits = [best_orientation.restore_fit(fit, normalized_scan, scan) for fit in reoriented.fits]
    return best_orientation, replace(reoriented, scan=scan, fits=fits, orientation=str(best_orientation))


def _get_max_reoriented_uncertainty(original_uncertainty: float) -> float:
    return min(REORIENTED_MAX_UNCERTAINTY, REORIENTED_MAX_UNCERTAINTY_RATIO * original_uncertainty)


def _check_scan(segmenters: Sequence[Segmenter], result: Segmentation, progress: Progress) -> Segmentation:
    """Return `result` with every structure flagged if its scan is inverted, or is a misoriented volume."""
    target_classes = [segmenter.mask_class for segmenter in segmenters if segmenter.mask_class]
    if not target_classes:
        return result
    uncertainty = _compute_median_uncertainty(result)
    is_any_ok = any(assessment.status == "ok" for assessment in result.assessments.values())
    is_doubtful = is_any_ok and uncertainty > REORIENT_MIN_UNCERTAINTY
    max_uncertainty = _get_max_reoriented_uncertainty(uncertainty) if is_doubtful else 0
    if result.orientation:
        # In one of its orientations, an inverted image may show something that looks like the structure.
        max_negative_uncertainty = INVERTED_MAX_UNCERTAINTY_RATIO * uncertainty
    else:
        # Another pass over a volume is slow, so there only its brightness raises this suspicion.
        max_negative_uncertainty = max_uncertainty if result.scan.dims == 2 else 0
    if is_inverted(result.scan, target_classes, max_negative_uncertainty, progress):
        return flag_all_structures(result, FlagKind.INVERTED_SCAN)
    # A left and a right organ look normal under each other's names, while their neighbours do not.
    may_be_mirrored = is_doubtful and result.scan.is_volume and bool(result.flags)
    if may_be_mirrored and is_misoriented(result.scan, target_classes, max_uncertainty, progress):
        return flag_all_structures(result, FlagKind.MISORIENTED_SCAN)
    return result


def _remove_false_positives(result: Segmentation) -> Segmentation:
    """Remove structures with high uncertainty and low confidence.

    Detection returns the most probable location even if the structure is absent. Beside a structure that
    looks normal, one with a plausible size and position is more likely diseased, so it stays.
    """
    has_normal_structure = any(
        assessment.status == "ok" and result[name].fits for name, assessment in result.assessments.items()
    )
    absent_assessments = {
        name: replace(
            assessment,
            expected_dice=None if assessment.expected_dice is None else 0.0,
            flags=(Flag(FlagKind.NOT_FOUND_IN_UNUSUAL_SCAN),),
        )
        for name, assessment in result.assessments.items()
        if assessment.relative_uncertainty > ABSENT_MIN_UNCERTAINTY
        and 0 < compute_mean_confidence(result[name].fits) < ABSENT_MAX_CONFIDENCE
        and (not has_normal_structure or any(map(assessment.has_flag, IMPLAUSIBLE_GEOMETRY_FLAGS)))
    }
    if not absent_assessments:
        return result
    fits = [fit for fit in result.fits if fit.structure.name not in absent_assessments]
    return replace(result, fits=fits, assessments={**result.assessments, **absent_assessments})


def _apply_corrections_to_result(
    segmenters: Sequence[Segmenter],
    result: Segmentation,
    start: Start,
    plane: Plane | None,
    progress: Progress,
) -> Segmentation:
    corrections = start.corrections
    if plane:  # only some structures and planes were fitted
        corrections = [
            correction
            for correction in corrections
            if any(is_correction_for(correction, fit) for fit in result.fits)
        ]
    if not corrections and not start.marks:
        return result
    return repair_result(segmenters, result, corrections, start.marks, progress)
