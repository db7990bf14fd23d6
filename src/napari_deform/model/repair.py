"""Applying the user's corrections and marks to a model's result."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import permutations

from napari_deform.completion.planes import needs_sam
from napari_deform.core.errors import DeformError
from napari_deform.core.progress import Progress
from napari_deform.data.assessment import Assessment, Flag, FlagKind
from napari_deform.data.corrections import Correction, Pin, Redrawn, drop_superseded
from napari_deform.data.drawings import Click
from napari_deform.data.fits import Fit
from napari_deform.data.marks import Mark, MarkKind
from napari_deform.data.structures import Structure
from napari_deform.deformation.segmenter import Segmenter
from napari_deform.geometry.scan import Scan
from napari_deform.model.annotating import assess_completion
from napari_deform.model.assignment import assign_corrections
from napari_deform.model.completing import StructurePrompts, complete_structures, yield_voxels
from napari_deform.model.corrections import apply_corrections
from napari_deform.model.marked_instances import join_instances, separate_boxes, split_unmarked_instances
from napari_deform.model.mask_fits import remove_overlap
from napari_deform.model.prompts import select_marks, to_mark
from napari_deform.model.result import Segmentation
from napari_deform.networks.sam import get_sam


def repair_result(
    segmenters: Sequence[Segmenter],
    result: Segmentation,
    corrections: Sequence[Correction],
    marks: Sequence[Mark],
    progress: Progress,
) -> Segmentation:
    """Return the `result` of `segmenters` made to agree with `corrections` and `marks`.

    A structure that is nearly right is adjusted, and one that is wrong or missing is made anew from
    the marks. The other structures lose only the voxels that it takes.
    """
    scan = result.scan
    fits = {
        structure: [fit for fit in result.fits if fit.structure == structure]
        for structure in result.structures
    }
    assigned = defaultdict(list, assign_corrections(corrections, result))
    marks = [_name_mark(mark, result.structures) for mark in marks]
    all_prompts = []
    instance_structures = set()
    for structure in result.structures:
        structure_segmenters = [segmenter for segmenter in segmenters if segmenter.structure == structure]
        if any(segmenter.is_open for segmenter in structure_segmenters):
            continue
        structure_marks = select_marks(marks, structure.name)
        outlines = [item for item in drop_superseded(assigned[structure]) if isinstance(item, Redrawn)]
        pins = [item for item in drop_superseded(assigned[structure]) if isinstance(item, Pin)]
        # With no boundary to pin, a point says where the structure is.
        if not fits[structure] and not outlines:
            structure_marks += [to_mark(Click(pin.position, structure.name), scan) for pin in pins]
            pins = []
        assigned[structure] = list(pins)
        if not outlines and not structure_marks:
            continue
        is_solid = all(segmenter.joins_slices for segmenter in structure_segmenters) and scan.is_volume
        is_single = is_single_object(structure_segmenters)
        all_prompts.append(
            StructurePrompts(structure, outlines, structure_marks, fits[structure], is_solid, is_single)
        )
        # A redrawn plane has all the instances on it.
        if not outlines and any(segmenter.has_instances for segmenter in structure_segmenters):
            instance_structures.add(structure)

    assessments = dict(result.assessments)
    if all_prompts:
        assessments |= _complete_prompts(fits, all_prompts, instance_structures, scan, progress)
    for structure, remaining in assigned.items():
        if remaining:
            fits[structure] = apply_corrections(structure, fits[structure], remaining, scan, progress)
    return replace(result, fits=[fit for group in fits.values() for fit in group], assessments=assessments)


def _complete_prompts(
    fits: dict[Structure, list[Fit]],
    all_prompts: Sequence[StructurePrompts],
    instance_structures: Collection[Structure],
    scan: Scan,
    progress: Progress,
) -> dict[str, Assessment]:
    """Update `fits` in place for `all_prompts`, and return the assessments that have changed, by name.

    Of `instance_structures`, only the marked instances are completed.
    """
    sam = get_sam() if any(needs_sam(prompts.marks) for prompts in all_prompts) else None
    others = fits.keys() - {prompts.structure for prompts in all_prompts}
    other_fits = [fit for structure in fits if structure in others for fit in fits[structure]]
    unmarked: dict[Structure, list[Fit]] = defaultdict(list)
    narrowed_prompts = []
    for prompts in all_prompts:
        if prompts.structure in instance_structures:
            prompts, unmarked[prompts.structure] = split_unmarked_instances(prompts, scan)
            prompts = separate_boxes(prompts, scan, sam)
            other_fits += unmarked[prompts.structure]
        narrowed_prompts.append(prompts)

    assessments = {}
    prompted_planes = {}
    all_completed = complete_structures(scan, narrowed_prompts, other_fits, sam, progress)
    for prompts, completed in zip(narrowed_prompts, all_completed, strict=True):
        structure = prompts.structure
        fits[structure] = list(completed.fits)
        prompted_planes[structure] = set(completed.prompted_planes)
        if unmarked[structure]:
            fits[structure] = join_instances(completed.fits, prompts.earlier, unmarked[structure], scan)
        elif scan.data.ndim == 2 and any(redrawn.drawings for redrawn in prompts.outlines):
            assessments[structure.name] = Assessment(remarks=(Flag(FlagKind.REDRAWN),))
        elif completed.is_new:
            assessment = assess_completion(prompts, completed, scan, sam)
            assessments[structure.name] = replace(assessment, remarks=(Flag(FlagKind.REPAIRED),))
        for other in others:
            fits[other] = yield_voxels(fits[other], completed, scan)
    # Where two corrected structures meet, each keeps the planes that only it was marked on.
    for winner, loser in permutations(prompted_planes, 2):
        if planes := prompted_planes[winner] - prompted_planes[loser]:
            fits[loser] = remove_overlap(fits[loser], fits[winner], scan, planes)
    return assessments


def is_single_object(segmenters: Sequence[Segmenter]) -> bool:
    """Return whether the structure of `segmenters` was one object, in about one position, in training."""
    if len(segmenters) != 1 or segmenters[0].mask_class is None:
        return False
    statistics = segmenters[0].mask_class.component_statistics
    return statistics.max_count == 1 and not statistics.may_have_further_objects


def _name_mark(mark: Mark, structures: Sequence[Structure]) -> Mark:
    """Return `mark` with the name of its structure, which it may give by label value."""
    if mark.kind is MarkKind.OUTSIDE and not mark.name:
        return mark
    names = {str(structure.value): structure.name for structure in structures}
    names |= {structure.name: structure.name for structure in structures}
    if len(structures) > 1 and mark.name not in names:
        raise DeformError(
            f"the {mark} must name one of {', '.join(structure.name for structure in structures)}"
        )
    return replace(mark, name=names.get(mark.name, structures[0].name))
