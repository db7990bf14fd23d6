"""The command that makes whole structures from the user's marks, or repairs them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product

from napari_deform.completion.planes import needs_sam
from napari_deform.core.errors import DeformError
from napari_deform.core.progress import Progress
from napari_deform.data.annotations import format_plane
from napari_deform.data.case import EditableShape, Exclusion, Origin, StructureId, get_frame
from napari_deform.data.corrections import Pin, Redrawn, group_redrawn_planes
from napari_deform.data.fits import Fit
from napari_deform.data.marks import Mark, MarkKind
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.commands.fitting import TrackLines
from napari_deform.editing.document import CaseDocument, Change, Command
from napari_deform.editing.instances import find_numbered_structures
from napari_deform.editing.merging import filter_deleted, merge_fits, replace_fits
from napari_deform.editing.models import BoundModel
from napari_deform.geometry.scan import Plane
from napari_deform.model.annotating import assess_completion
from napari_deform.model.completing import (
    CompletedStructure,
    StructurePrompts,
    complete_structures,
    yield_voxels,
)
from napari_deform.model.corrections import apply_corrections, collect_corrections
from napari_deform.model.marked_instances import split_unmarked_instances
from napari_deform.model.mask_fits import fill_fits, restrict_fits
from napari_deform.model.prompts import select_marks
from napari_deform.model.repair import is_single_object
from napari_deform.networks.sam import Sam


@dataclass(frozen=True)
class _Target:
    """One structure to complete."""

    prompts: StructurePrompts
    seeds: Sequence[EditableShape]  # its shapes that count as exact outlines
    unmarked: Sequence[EditableShape]  # if it has many instances, the shapes of those with no mark


@dataclass(frozen=True)
class Complete(Command):
    """Make `structure_id`, or every structure with marks, whole. With no marks, its fits on `plane` serve.

    A structure becomes an m-rep if `as_solid` is set or it is one already. The previews are lists of shapes.
    """

    title = "Completing"

    model: BoundModel
    plane: Plane
    structure_id: StructureId | None = None
    as_solid: bool = False
    get_sam: Callable[[], Sam | None] = lambda: None

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        shapes = document.get_shapes(self.structure_id)
        targets = self._collect_targets(document, lambda shape: _is_seed(document, shape))
        if not targets and not any(shape.is_line for shape in shapes):
            targets = self._collect_targets(document, lambda shape: shape.plane == self.plane)
        if not targets and any(shape.is_line for shape in shapes):
            return TrackLines(self.model, self.plane, self.structure_id).apply(document, progress)
        if not targets:
            raise DeformError("mark the structure on a few slices first, with Box, Click, Scribble or Draw")

        all_prompts = [target.prompts for target in targets.values()]
        others = {
            key: document.get_shapes(key) for key in document.structures.get_listed() if key not in targets
        }
        other_shapes = chain(*others.values(), *(target.unmarked for target in targets.values()))
        other_fits = [document.get_fit(shape) for shape in other_shapes if not shape.is_line]
        sam = self.get_sam() if any(needs_sam(prompts.marks) for prompts in all_prompts) else None
        subtask = progress.subrange(0, 1, lambda fits: [fit.shape for fit in fits])
        results = complete_structures(document.scan, all_prompts, other_fits, sam, subtask)

        builder = StateBuilder(document)
        for (structure_id, target), result in zip(targets.items(), results, strict=True):
            _put_result(builder, structure_id, target, result)
        for structure_id, result in product(others, results):
            computed = [
                shape for shape in builder.get_shapes(structure_id) if not document.is_protected(shape)
            ]
            replace_fits(
                builder, computed, yield_voxels([shape.fit for shape in computed], result, document.scan)
            )
        return _describe_change(builder, all_prompts, results, sam)

    def _collect_targets(
        self, document: CaseDocument, is_seed: Callable[[EditableShape], bool]
    ) -> dict[StructureId, _Target]:
        """Return each structure that has marks, or shapes for which `is_seed` is true."""
        scan = document.scan
        rejected_frames = document.state.get_rejected_frames() if scan.has_time_axis else set()
        all_marks = [
            replace(mark, name=document.structures.resolve(mark.name) or "") for mark in document.get_marks()
        ]
        segmenters = self.model.resolve(document.structures).segmenters
        numbered_ids = find_numbered_structures(document)
        targets = {}
        for structure_id, structure in document.structures.get_listed().items():
            if not document.is_in_scope(structure_id, self.structure_id):
                continue
            # A box or an inside click has made an outline already. Strokes on its plane have it made again.
            marks = select_marks(all_marks, structure_id)
            stroke_planes = {mark.plane for mark in marks if mark.is_stroke}
            marks = [mark for mark in marks if mark.plane in stroke_planes or not needs_sam([mark])]
            shapes = [
                shape
                for shape in document.get_shapes(structure_id)
                if not shape.is_line
                and document.get_frame(shape) not in rejected_frames
                and not (shape.origin is Origin.MARKED and shape.plane in stroke_planes)
            ]
            solids = [shape for shape in shapes if shape.is_solid]
            boxes = [shape for shape in shapes if shape.is_box and document.is_rough(shape)]
            seeds = [
                shape for shape in shapes if not shape.is_solid and shape not in boxes and is_seed(shape)
            ]
            outlines = _collect_outlines(document, solids, seeds)
            marks += [
                Mark(MarkKind.BOX, shape.fit.shape.to_drawings(scan)[0].vertices, shape.plane)
                for shape in boxes
            ]
            if not outlines and all(mark.kind is MarkKind.OUTSIDE for mark in marks):
                continue
            # An earlier completion follows from the same marks, unless it was the repair of a model's result.
            is_repair = structure_id in document.state.searched_ids
            prompt_shapes = {*seeds, *boxes}
            earlier = {
                document.get_fit(shape): shape
                for shape in shapes
                if shape not in prompt_shapes and (is_repair or shape.origin is not Origin.COMPLETED)
            }
            structure_segmenters = [segmenter for segmenter in segmenters if segmenter.structure == structure]
            is_solid = bool(solids) or (self.as_solid and scan.is_volume)
            prompts = StructurePrompts(
                structure, outlines, marks, list(earlier), is_solid, is_single_object(structure_segmenters)
            )
            unmarked: list[Fit] = []
            if structure_id in numbered_ids or any(item.has_instances for item in structure_segmenters):
                prompts, unmarked = split_unmarked_instances(prompts, scan)
            targets[structure_id] = _Target(prompts, seeds, [earlier[fit] for fit in unmarked])
        return targets


def _is_seed(document: CaseDocument, shape: EditableShape) -> bool:
    is_approved_frame = document.scan.has_time_axis and shape in document.state.approved_shapes
    return document.is_user_made(shape) or shape.origin is Origin.PROMPTED or is_approved_frame


def _collect_outlines(
    document: CaseDocument, solids: Sequence[EditableShape], seeds: Sequence[EditableShape]
) -> list[Redrawn]:
    """Return the redrawn slices of `solids`, and the planes of `seeds`, which take precedence."""
    drawings = [drawing for shape in seeds for drawing in shape.fit.shape.to_drawings(document.scan)]
    corrections = [
        *collect_corrections([shape.fit for shape in solids]),
        *group_redrawn_planes(drawings, document.scan),
    ]
    return list({item.plane: item for item in corrections if isinstance(item, Redrawn)}.values())


def _put_result(
    builder: StateBuilder, structure_id: StructureId, target: _Target, result: CompletedStructure
) -> None:
    """Replace the shapes of `structure_id` by `result`. The seeds of `target` stay, unless it is an m-rep."""
    document = builder.document
    scan = document.scan
    prompts = target.prompts
    seeds = set(target.seeds)
    unmarked = set(target.unmarked)
    # A verdict on a frame of a series stands: it is a seed, or it has been rejected.
    judged_frames = set(document.state.verdicts) if scan.has_time_axis else set()
    old_shapes = [
        shape
        for shape in builder.get_shapes(structure_id)
        if not shape.is_line and shape not in unmarked and document.get_frame(shape) not in judged_frames
    ]
    if any(fit.shape.spans_slices for fit in result.fits):
        builder.remove(old_shapes)
        pins = [item for item in collect_corrections(prompts.earlier) if isinstance(item, Pin)]
        fits = list(result.fits)
        if pins and result.is_new:
            fits = apply_corrections(prompts.structure, fits, pins, scan)
        builder.add(structure_id, fits[0], Origin.COMPLETED)
        return

    replaced = [shape for shape in old_shapes if shape not in seeds]
    builder.remove(replaced)
    seed_planes = {shape.plane for shape in seeds}
    fits = [
        replace(fit, corrections=())
        for fit in result.fits
        if fit.plane not in seed_planes and get_frame(fit.plane, scan) not in judged_frames
    ]
    prompted_fits = [fit for fit in fits if fit.plane in result.prompted_planes]
    other_fits = filter_deleted(
        document, structure_id, [fit for fit in fits if fit not in prompted_fits], by_instance=False
    )
    mask = fill_fits(result.fits, scan)
    computed = [shape for shape in target.unmarked if not document.is_protected(shape)]
    replace_fits(builder, computed, restrict_fits([shape.fit for shape in computed], ~mask, scan))
    merge_fits(builder, structure_id, [*prompted_fits, *other_fits], Origin.COMPLETED, lambda _: False)
    # What a model found elsewhere must not come back with the next Fit.
    wrong_fits = defaultdict(list)
    for shape in replaced:
        index, inside = shape.fit.fill(scan)
        if shape.origin is Origin.MODEL:
            wrong_fits[shape.fit.instance].append((shape.fit, mask[index][inside].any()))
    for pairs in wrong_fits.values():
        instance_fits, overlaps = zip(*pairs, strict=True)
        if not any(overlaps):
            builder.exclusions.append(Exclusion(structure_id, instance_fits))


def _describe_change(
    builder: StateBuilder,
    all_prompts: Sequence[StructurePrompts],
    results: Sequence[CompletedStructure],
    sam: Sam | None,
) -> Change:
    sentences = [f"Completed {', '.join(prompts.structure.name for prompts in all_prompts)}."]
    for prompts, result in zip(all_prompts, results, strict=True):
        assessment = assess_completion(prompts, result, builder.document.scan, sam)
        if result.is_new and assessment.flags:
            sentences.append(f"{prompts.structure.name}: {assessment.message}.")
    is_warning = len(sentences) > 1
    plane = results[-1].suggested_plane
    if plane is not None:
        name = all_prompts[-1].structure.name
        sentences.append(f"Another mark of {name} would help most on {format_plane(plane)}.")
    return Change(builder.build(), " ".join(sentences), is_warning, suggested_plane=plane)
