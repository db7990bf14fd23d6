"""Assignment of prompts and corrections to structures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from napari_deform.core.errors import DeformError
from napari_deform.data.corrections import Correction, Pin, Redrawn
from napari_deform.data.drawings import Click, Drawing
from napari_deform.data.starts import Start
from napari_deform.data.structures import Structure
from napari_deform.deformation.segmenter import Segmenter
from napari_deform.geometry.scan import Scan
from napari_deform.model.corrections import compute_redrawn_dice, find_nearest_fit
from napari_deform.model.result import Segmentation
from napari_deform.networks.unet.inference import Predictor

MAX_SCORE_LOSS = 0.3  # that a drawing may incur so that the drawings on a plane get distinct structures
INCOMPATIBLE_SCORE = -1e6  # of an open line for a closed structure, or the reverse


class _Prompt(NamedTuple):
    """One item of a `Start`."""

    structure_name: str
    start: Start  # with only this item
    location: Drawing | Click  # what the segmenters score


def assign_prompts(
    segmenters: Sequence[Segmenter], predictor: Predictor, start: Start
) -> dict[Segmenter, Start]:
    """Return the part of `start` for each of `segmenters`.

    A prompt goes to the structure that it names, or else to the one that scores it best with `predictor`.
    """
    _check_drawing_kinds(segmenters, start)
    if len(segmenters) == 1 and not start.masks:
        return {segmenters[0]: start}
    segmenters_by_name = defaultdict(list)  # a structure that was merged after training has several
    for segmenter in segmenters:
        segmenters_by_name[str(segmenter.structure.value)].append(segmenter)
    for name in {segmenter.structure.name for segmenter in segmenters}:
        segmenters_by_name[name] = [segmenter for segmenter in segmenters if segmenter.structure.name == name]
    named_masks = [annotation for annotation in start.masks if annotation.name in segmenters_by_name]
    prompts = _split_start_into_prompts(replace(start, masks=named_masks or start.masks), predictor.scan)
    indices_by_candidates = defaultdict(list)
    for index, prompt in enumerate(prompts):
        indices_by_candidates[tuple(segmenters_by_name.get(prompt.structure_name, segmenters))].append(index)
    assigned_segmenters: dict[int, Segmenter] = {}
    for candidates, indices in indices_by_candidates.items():
        choices = _select_segmenters(candidates, predictor, [prompts[index].location for index in indices])
        for index, choice in zip(indices, choices, strict=True):
            assigned_segmenters[index] = candidates[choice]
    starts = dict.fromkeys(segmenters, Start())
    for index, prompt in enumerate(prompts):
        starts[assigned_segmenters[index]] += prompt.start
    return starts


def _check_drawing_kinds(segmenters: Sequence[Segmenter], start: Start) -> None:
    """Raise `DeformError` if `start` has an open or closed drawing that no segmenter accepts."""
    for is_open in {drawing.is_open for drawing in (*start.drawings, *start.accepted)}:
        if not any(segmenter.is_open == is_open for segmenter in segmenters):
            raise DeformError(
                "the start is an open path, and the model has no lines; close it, or train on paths"
                if is_open
                else "the start is closed, and the model has only open lines; draw a path"
            )


def _select_segmenters(
    segmenters: Sequence[Segmenter], predictor: Predictor, locations: Sequence[Drawing | Click]
) -> list[int]:
    """Return the index of the best segmenter for each of `locations`."""
    if len(segmenters) == 1:
        return [0] * len(locations)
    scores = np.full((len(locations), len(segmenters)), INCOMPATIBLE_SCORE)
    for column, segmenter in zip(scores.T, segmenters, strict=True):
        is_compatible = [
            isinstance(location, Click) or location.is_open == segmenter.is_open for location in locations
        ]
        column[is_compatible] = segmenter.score_starts(predictor, list(compress(locations, is_compatible)))
    choices = scores.argmax(1)
    indices_by_plane = defaultdict(list)
    for index, location in enumerate(locations):
        if isinstance(location, Drawing):
            indices_by_plane[location.plane(predictor.scan)].append(index)
    # A few outlines on one plane are different structures, unless they are clearly instances of one.
    for indices in indices_by_plane.values():
        if 1 < len(indices) <= len(segmenters):
            _, distinct_choices = linear_sum_assignment(-scores[indices])
            for index, choice in zip(indices, distinct_choices, strict=True):
                if scores[index].max() - scores[index, choice] < MAX_SCORE_LOSS:
                    choices[index] = choice
    return choices.tolist()


def _split_start_into_prompts(start: Start, scan: Scan) -> list[_Prompt]:
    """Return each item of `start` as a prompt. A mask or an m-rep is located by a click at its centre."""
    max_index = np.array(scan.data.shape) - 1
    prompts = [_Prompt(drawing.name, Start(drawings=[drawing]), drawing) for drawing in start.drawings]
    prompts += [_Prompt(drawing.name, Start(accepted=[drawing]), drawing) for drawing in start.accepted]
    prompts += [_Prompt(click.name, Start(clicks=[click]), click) for click in start.clicks]
    for annotation in start.masks:
        centre = np.array([(axis_slice.start + axis_slice.stop - 1) / 2 for axis_slice in annotation.box])
        if annotation.scan.is_volume and scan.is_volume:
            centre = scan.to_index(annotation.scan.to_mm(centre)).clip(0, max_index)
        prompts.append(_Prompt(annotation.name, Start(masks=[annotation]), Click(centre)))
    for name, mrep in start.mreps.items():
        centre = scan.to_index(mrep.boundary.mean(0)).clip(0, max_index) if scan.is_volume else max_index / 2
        prompts.append(_Prompt(name, Start(mreps={name: mrep}), Click(centre)))
    return prompts


def assign_corrections(
    corrections: Sequence[Correction], result: Segmentation
) -> dict[Structure, list[Correction]]:
    """Return `corrections` grouped by the structures of `result`.

    A correction goes to the structure that it names. Otherwise a pin goes to the nearest fit, and each
    redrawn outline to the structure that it overlaps most.
    """
    structures_by_name = {str(structure.value): structure for structure in result.structures}
    structures_by_name |= {structure.name: structure for structure in result.structures}
    assigned = defaultdict(list)
    for correction in corrections:
        if len(result.structures) == 1:
            assigned[result.structures[0]].append(correction)
        elif correction.name in structures_by_name:
            assigned[structures_by_name[correction.name]].append(correction)
        elif correction.name or not result.fits:
            name_list = ", ".join(structure.name for structure in result.structures)
            raise DeformError(f"the {correction} must name one of {name_list}")
        elif isinstance(correction, Pin):
            assigned[find_nearest_fit(result.fits, correction, result.scan).structure].append(correction)
        else:
            for structure, drawings in _assign_drawings_by_overlap(correction, result).items():
                assigned[structure].append(replace(correction, drawings=tuple(drawings)))
    return assigned


def _assign_drawings_by_overlap(redrawn: Redrawn, result: Segmentation) -> dict[Structure, list[Drawing]]:
    assigned = defaultdict(list)
    for drawing in redrawn.drawings:
        single_outline = replace(redrawn, drawings=(drawing,))
        dice_scores = {
            structure: compute_redrawn_dice(result[structure.name].fits, single_outline, result.scan)
            for structure in result.structures
        }
        best_structure = max(dice_scores, key=dice_scores.__getitem__)
        if not dice_scores[best_structure]:
            raise DeformError(f"the {redrawn} meets no structure's fit; name its file <case>.<structure>")
        assigned[best_structure].append(drawing)
    return assigned
