"""Segmentation of a scan from the user's marks alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from napari_deform.completion.planes import needs_sam
from napari_deform.completion.stroke_detection import check_not_strokes
from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.assessment import Assessment, Flag, FlagKind
from napari_deform.data.background import is_background
from napari_deform.data.case import count_frames, get_frame
from napari_deform.data.corrections import Pin, Redrawn
from napari_deform.data.marks import MarkKind
from napari_deform.data.starts import Start
from napari_deform.data.structures import DEFAULT_NAME, Structure, assign_label_values
from napari_deform.geometry.scan import Scan
from napari_deform.model.assignment import assign_corrections
from napari_deform.model.completing import CompletedStructure, StructurePrompts, complete_structures
from napari_deform.model.corrections import apply_corrections
from napari_deform.model.marked_instances import separate_boxes
from napari_deform.model.prompts import select_marks, split_prompts
from napari_deform.model.result import Segmentation
from napari_deform.model.settings import Settings
from napari_deform.networks.sam import Sam, get_sam

MAX_LABEL_VALUE = 2**24


def annotate_scan(
    scan: Scan,
    start: Start,
    settings: Settings,
    background: int | None = None,
    known_values: Mapping[str, int] | None = None,
    progress: Progress = NO_PROGRESS,
) -> Segmentation:
    """Return the structures that the prompts in `start` mark on `scan`, with the kinds of `settings`.

    `background` is the label value of background strokes. `known_values` has label values by structure name.
    """
    if background is None and not any(map(is_background, start.masks)):
        check_not_strokes(
            [
                replace(annotation, scan=scan)
                for annotation in start.masks
                if annotation.scan.data.shape == scan.data.shape
            ]
        )
    outlines, marks = split_prompts(start, scan, background)
    outlines += [correction for correction in start.corrections if isinstance(correction, Redrawn)]
    if any(drawing.is_open for redrawn in outlines for drawing in redrawn.drawings):
        raise DeformError("an open path outlines nothing; close it, or paint it as a stroke")
    outlines = [replace(redrawn, name=redrawn.name or DEFAULT_NAME) for redrawn in outlines]
    marks = [
        mark if mark.kind is MarkKind.OUTSIDE else replace(mark, name=mark.name or DEFAULT_NAME)
        for mark in marks
    ]
    names = {redrawn.name for redrawn in outlines if redrawn.drawings}
    names |= {mark.name for mark in marks if mark.kind is not MarkKind.OUTSIDE}
    if not names:
        raise DeformError("the prompts have no outline, box, click or stroke inside a structure")
    values = assign_values(sorted(names), known_values)
    all_prompts = [
        StructurePrompts(
            Structure(name, values[name]),
            [redrawn for redrawn in outlines if redrawn.name == name],
            select_marks(marks, name),
            is_solid=settings.kind_of(name) == "mrep",
        )
        for name in sorted(names, key=values.__getitem__)
    ]
    sam = get_sam() if needs_sam(marks) else None
    if scan.data.ndim == 2:
        all_prompts = [separate_boxes(prompts, scan, sam) for prompts in all_prompts]
    completed = complete_structures(scan, all_prompts, (), sam, progress)
    assessments = {
        prompts.structure.name: assess_completion(prompts, result, scan, sam)
        for prompts, result in zip(all_prompts, completed, strict=True)
    }
    fits = [fit for result in completed for fit in result.fits]
    segmentation = Segmentation(scan, fits, [prompts.structure for prompts in all_prompts], assessments)
    return _apply_pins(segmentation, [item for item in start.corrections if isinstance(item, Pin)])


def _apply_pins(result: Segmentation, pins: Sequence[Pin]) -> Segmentation:
    fits = list(result.fits)
    for structure, structure_pins in assign_corrections(pins, result).items():
        structure_fits = [fit for fit in fits if fit.structure == structure]
        fits = [fit for fit in fits if fit.structure != structure]
        fits += apply_corrections(structure, structure_fits, structure_pins, result.scan)
    return replace(result, fits=fits)


def assign_values(names: Sequence[str], known_values: Mapping[str, int] | None = None) -> dict[str, int]:
    """Return a label value for each of `names` and of `known_values`. A name that is a number keeps it."""
    requested_values = {name: int(name) if name.isdecimal() else None for name in names}
    for name, value in requested_values.items():
        if value is not None and not 0 < value <= MAX_LABEL_VALUE:
            raise DeformError(f"structure {name}: a label value must be from 1 to {MAX_LABEL_VALUE:,}")
    return assign_label_values({**(known_values or {}), **requested_values, **(known_values or {})})


def assess_completion(
    prompts: StructurePrompts, completed: CompletedStructure, scan: Scan, sam: Sam | None
) -> Assessment:
    """Return the reasons to review what was `completed` on `scan` from `prompts`, with or without `sam`."""
    flags = []
    if not completed.fits:
        flags.append(Flag(FlagKind.EMPTY_MASK))
    if scan.dims == 3 and len(completed.prompted_planes) == 1:
        flags.append(Flag(FlagKind.SINGLE_MARKED_SLICE))
    if needs_sam(prompts.marks) and sam is None:
        flags.append(Flag(FlagKind.OUTLINED_WITHOUT_SAM))
    inside_marks = [mark for mark in prompts.marks if mark.kind is not MarkKind.OUTSIDE]
    plane_counts = Counter(mark.plane for mark in prompts.marks)
    if any(mark.is_click and plane_counts[mark.plane] == 1 for mark in inside_marks):
        flags.append(Flag(FlagKind.LONE_CLICK))
    if completed.warning:
        flags.append(Flag(FlagKind.POOR_MREP))
    found_frames = {get_frame(fit.plane, scan) for fit in completed.fits}
    if completed.fits and (missing_frames := set(range(count_frames(scan))) - found_frames):
        flags.append(Flag(FlagKind.NOT_FOUND_IN_FRAMES, frames=tuple(sorted(missing_frames))))
    return Assessment(flags=tuple(flags), worst_plane=completed.suggested_plane)
