"""Complete: from a user's outlines, boxes, clicks and strokes to the fits of whole structures.

The same marks make a first result, and repair one that a model has made.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import ndimage

from napari_deform.completion.leaks import remove_frame_leaks
from napari_deform.completion.neighbours import (
    MIN_CONTESTED_FRACTION,
    exclude_neighbours,
    list_claimed_masks,
    separate_structures,
)
from napari_deform.completion.planes import outline_plane
from napari_deform.completion.structures import Evidence, complete_structure, count_uncertain_pixels
from napari_deform.core.errors import prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.threads import limit_blas_threads
from napari_deform.data.corrections import Redrawn
from napari_deform.data.fits import Fit
from napari_deform.data.marks import Mark, MarkKind, rasterize_marks
from napari_deform.data.structures import Structure
from napari_deform.geometry.masks import select_components
from napari_deform.geometry.scan import Array, Plane, Scan, get_plane_index, list_adjacent_planes
from napari_deform.model.corrections import apply_corrections
from napari_deform.model.mask_fits import (
    enforce_signs,
    fill_fits,
    fit_solid,
    remove_overlap,
    restrict_fits,
    trace_outlines,
    trace_stack,
)
from napari_deform.networks.sam import Sam

# Of the largest section. With more wrong pixels on a marked plane, the result is made anew and not adjusted.
MAX_ADJUSTED_ERROR = 0.5
MAX_END_ERROR = 0.2  # between an outline just beyond a result, and its last section
MIN_INFORMATIVE_AREA = 0.3  # a smaller outline on a result shows too little of the object to replace it
MAX_NEGLIGIBLE_AREA = 0.03  # outlines this small do not replace a single object even if they miss it


@dataclass(frozen=True)
class StructurePrompts:
    """All that a user has said of one structure on a scan."""

    structure: Structure
    outlines: Sequence[Redrawn] = ()  # exact
    marks: Sequence[Mark] = ()
    earlier: Sequence[Fit] = ()  # a result to repair
    is_solid: bool = False  # whether the result is an m-rep
    is_single_object: bool = False  # if so, earlier pieces that touch no mark are wrong


@dataclass(frozen=True)
class CompletedStructure:
    fits: Sequence[Fit]
    prompted_planes: Sequence[Plane] = ()
    suggested_plane: Plane | None = None  # where another mark would help most
    warning: str = ""  # of the m-rep's fit to the completed mask
    is_new: bool = True  # False if the earlier result was only adjusted


@limit_blas_threads()
def complete_structures(
    scan: Scan,
    all_prompts: Sequence[StructurePrompts],
    other_fits: Sequence[Fit] = (),
    sam: Sam | None = None,
    progress: Progress = NO_PROGRESS,
) -> list[CompletedStructure]:
    """Return each of `all_prompts` as a whole on `scan`.

    Away from their marks, they avoid `other_fits` and each other, unless one encloses another. Without `sam`,
    a box starts a snake on edges. The previews of `progress` are lists of interpolated fits.
    """
    evidences = [_collect_evidence(scan, prompts, sam) for prompts in all_prompts]
    completed = {}
    pending = {}
    subtask = progress.subrange(0, 0.05, lambda _: None)
    for index, (prompts, evidence) in enumerate(zip(all_prompts, evidences, strict=True)):
        if _can_adjust(prompts, evidence):
            with prefix_errors(f"structure {prompts.structure.name}"):
                completed[index] = _adjust_earlier(prompts, evidence, subtask)
        else:
            pending[index] = (prompts, evidence)
    if pending:
        # An adjusted result is nearly right, so it is a neighbour.
        adjusted_fits = [fit for structure in completed.values() for fit in structure.fits]
        neighbours = _fill_by_structure([*other_fits, *adjusted_fits], scan)
        new_structures = _make_structures(list(pending.values()), neighbours, progress.subrange(0.05, 1))
        completed.update(zip(pending, new_structures, strict=True))
    return [completed[index] for index in sorted(completed)]


def _make_structures(
    pending: Sequence[tuple[StructurePrompts, Evidence]], neighbours: Sequence[Array], progress: Progress
) -> list[CompletedStructure]:
    """Return each of `pending` made anew, outside the masks `neighbours` and each other."""
    claims = {evidence: list_claimed_masks(evidence) for _, evidence in pending} if len(pending) > 1 else {}
    all_logits = []
    step = 0.9 / len(pending)
    for index, (prompts, evidence) in enumerate(pending):
        claimed_masks = [mask for other, masks in claims.items() if other is not evidence for mask in masks]
        constrained = exclude_neighbours(evidence, [*neighbours, *claimed_masks])
        trace_preview = partial(trace_stack, prompts.structure, scan=evidence.scan, axis=evidence.axis)
        subtask = progress.subrange(index * step, (index + 1) * step, trace_preview)
        with prefix_errors(f"structure {prompts.structure.name}"):
            all_logits.append(complete_structure(constrained, subtask))
    completed = []
    subtask = progress.subrange(0.9, 1, lambda _: None)
    masks = separate_structures(all_logits)
    for (prompts, evidence), mask, logits in zip(pending, masks, all_logits, strict=True):
        with prefix_errors(f"structure {prompts.structure.name}"):
            completed.append(_to_fits(prompts, evidence, mask, logits, subtask))
    return completed


def _fill_by_structure(fits: Iterable[Fit], scan: Scan) -> list[Array]:
    fits_by_structure = defaultdict(list)
    for fit in fits:
        fits_by_structure[fit.structure].append(fit)
    return [fill_fits(structure_fits, scan) for structure_fits in fits_by_structure.values()]


def _collect_evidence(scan: Scan, prompts: StructurePrompts, sam: Sam | None) -> Evidence:
    for mark in prompts.marks:
        mark.check_bounds(scan)
    signs = rasterize_marks(prompts.marks, scan.data.shape)
    earlier = remove_frame_leaks(fill_fits(prompts.earlier, scan), signs, scan) if prompts.earlier else None
    planes = {redrawn.plane: redrawn.fill(scan) for redrawn in prompts.outlines}
    for plane in dict.fromkeys(mark.plane for mark in prompts.marks if mark.kind is not MarkKind.OUTSIDE):
        if plane in planes:
            continue
        index = get_plane_index(plane)
        marks = [mark for mark in prompts.marks if mark.plane == plane]
        has_box = any(mark.kind is MarkKind.BOX for mark in marks)
        if earlier is not None and not has_box and earlier[index][signs[index] > 0].all():
            continue  # the marks only confirm the result
        planes[plane] = outline_plane(scan.extract_plane(plane), marks, sam)
        if earlier is not None:
            # A box replaces the pieces that it touches, and a click or a stroke extends them.
            touched = select_components(earlier[index], planes[plane])
            untouched = earlier[index] & ~touched & (not prompts.is_single_object)
            planes[plane] |= untouched if has_box else untouched | touched
    return Evidence(scan, planes, signs, earlier)


def _can_adjust(prompts: StructurePrompts, evidence: Evidence) -> bool:
    """Return whether the earlier result is close enough to the marked planes to be kept."""
    if not any(mask.any() for mask in evidence.planes.values()):
        return True
    if evidence.earlier is None or prompts.is_solid != prompts.earlier[0].shape.spans_slices:
        return False
    is_negligible = prompts.is_single_object
    for plane, mask in evidence.planes.items():
        plane_axes = tuple(axis for axis, index in enumerate(plane) if index is None)
        max_area = max(evidence.earlier.sum(plane_axes).max(), mask.sum())
        is_negligible &= mask.sum() < MAX_NEGLIGIBLE_AREA * max_area
        section = evidence.earlier[get_plane_index(plane)]
        error = np.count_nonzero(section != mask)
        if not section.any():  # a result that ends one slice early is still nearly right
            neighbours = [
                evidence.earlier[get_plane_index(other)]
                for axis, other in list_adjacent_planes(plane, evidence.scan)
                if axis >= evidence.scan.has_time_axis
            ]
            if any(np.count_nonzero(other != mask) < MAX_END_ERROR * max_area for other in neighbours):
                continue
        is_informative = mask.sum() >= MIN_INFORMATIVE_AREA * max_area
        if is_informative and error > MAX_ADJUSTED_ERROR * max_area:
            return evidence.scan.data.ndim == 2
    prompted_mask = ndimage.binary_dilation(evidence.get_known_signs() > 0)
    return bool(is_negligible or (evidence.earlier & prompted_mask).any()) or evidence.scan.data.ndim == 2


def _get_outlines(prompts: StructurePrompts, evidence: Evidence) -> list[Redrawn]:
    """Return a redrawn plane for each marked plane. The user's own outlines are not traced again."""
    outlines = {redrawn.plane: redrawn for redrawn in prompts.outlines}
    for plane, mask in evidence.planes.items():
        if plane not in outlines:
            outlines[plane] = trace_outlines(mask, evidence.scan, plane)
    return list(outlines.values())


def _adjust_earlier(prompts: StructurePrompts, evidence: Evidence, progress: Progress) -> CompletedStructure:
    scan = evidence.scan
    fits = list(prompts.earlier)
    outlines = _get_outlines(prompts, evidence)
    if evidence.earlier is not None and (evidence.signs < 0).any():
        fits = restrict_fits(fits, evidence.earlier, scan, progress)
    if outlines:
        fits = apply_corrections(prompts.structure, fits, outlines, scan, progress)
    return CompletedStructure(
        enforce_signs(fits, evidence.signs, scan, evidence.planes), list(evidence.planes), is_new=False
    )


def _to_fits(
    prompts: StructurePrompts, evidence: Evidence, mask: Array, logits: Array, progress: Progress
) -> CompletedStructure:
    scan = evidence.scan
    if evidence.earlier is not None and not prompts.is_single_object:
        is_judged = mask | (evidence.get_known_signs() != 0)
        mask = mask | (evidence.earlier & ~select_components(evidence.earlier, is_judged))
    mask = _apply_outside_clicks(mask, prompts.marks, evidence)
    contours = trace_stack(prompts.structure, mask, scan, evidence.axis, logits)
    unmarked_planes = list(dict.fromkeys(fit.plane for fit in contours if fit.plane not in evidence.planes))
    uncertain_counts = count_uncertain_pixels(logits, unmarked_planes)
    suggested_plane = max(uncertain_counts, key=uncertain_counts.__getitem__, default=None)
    outlines = _get_outlines(prompts, evidence)
    warning = ""
    if prompts.is_solid:
        solid, warning = fit_solid(prompts.structure, mask, scan, progress)
        fits = enforce_signs(
            [replace(solid, corrections=tuple(outlines))], evidence.signs, scan, evidence.planes
        )
    else:
        fits = _insert_outlines(prompts, contours, evidence)
    return CompletedStructure(fits, list(evidence.planes), suggested_plane, warning)


def _apply_outside_clicks(mask: Array, marks: Sequence[Mark], evidence: Evidence) -> Array:
    """Return `mask` without the parts around outside clicks, of which it lacks only the single voxels."""
    clicks = [
        mark
        for mark in marks
        if mark.kind is MarkKind.OUTSIDE and mark.is_click and mark.plane not in evidence.planes
    ]
    if not clicks:
        return mask
    is_clicked = rasterize_marks(clicks, mask.shape) < 0
    signs = np.where(is_clicked, -1, evidence.get_known_signs().clip(0))
    return remove_frame_leaks(mask | is_clicked, signs, evidence.scan)


def _insert_outlines(prompts: StructurePrompts, contours: Sequence[Fit], evidence: Evidence) -> list[Fit]:
    """Return `contours` with the user's own outlines on their planes. The mask has the crossing ones."""
    axis = evidence.axis
    outlines = [redrawn for redrawn in prompts.outlines if axis is None or redrawn.plane[axis] is not None]
    # Fits with no uncertainty are not moved by a neighbouring correction, and these already follow from it.
    certain = [replace(fit, uncertainty=np.zeros_like(fit.uncertainty)) for fit in contours]
    originals = dict(zip(certain, contours, strict=True))
    return [
        originals.get(fit, fit)
        for fit in apply_corrections(prompts.structure, certain, outlines, evidence.scan)
    ]


def yield_voxels(fits: Sequence[Fit], completed: CompletedStructure, scan: Scan) -> list[Fit]:
    """Return another structure's `fits` on `scan` without the voxels that `completed` takes.

    It takes those on its marked planes. It takes all it overlaps only if `fits` were on the marked object.
    """
    mask = fill_fits(fits, scan)
    taken = fill_fits(completed.fits, scan)
    indices = [get_plane_index(plane) for plane in completed.prompted_planes]
    overlap = sum(np.count_nonzero(mask[index] & taken[index]) for index in indices)
    min_size = min(sum(np.count_nonzero(item[index]) for index in indices) for item in (mask, taken))
    is_contested = completed.is_new and overlap > MIN_CONTESTED_FRACTION * min_size
    return remove_overlap(fits, completed.fits, scan, None if is_contested else completed.prompted_planes)
