"""The commands that run a model, and the one that takes its batch result."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import Progress
from napari_deform.data.case import (
    CaseState,
    EditableShape,
    Exclusion,
    Origin,
    Status,
    StructureId,
    get_frame,
)
from napari_deform.data.corrections import Correction, Pin, Redrawn, is_on_plane
from napari_deform.data.drawings import Click
from napari_deform.data.fits import Fit
from napari_deform.data.marks import Mark
from napari_deform.data.starts import Start
from napari_deform.data.structures import Structure
from napari_deform.deformation.segmenter import Segmenter
from napari_deform.editing import messages
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.document import CaseDocument, Change, Command, Constraint
from napari_deform.editing.merging import filter_deleted, filter_excluded, merge_fits
from napari_deform.editing.models import BoundModel
from napari_deform.geometry.scan import Plane
from napari_deform.model.case_conversion import split_pieces
from napari_deform.model.corrections import (
    apply_corrections,
    collect_corrections,
    compute_correction_distance,
)
from napari_deform.model.inference import segment_scan
from napari_deform.model.result import Segmentation
from napari_deform.snake.classic import ClassicSnake


@dataclass(frozen=True)
class FitShapes(Command):
    """Fit from prompts, or with none search the frame of `plane`.

    The prompts are `start`; or else the shapes in `shape_ids`; or else the rough outline that was drawn last
    on `plane`, which for an m-rep is all of the rough outlines.
    """

    title = "Fitting"

    model: BoundModel
    plane: Plane
    structure_id: StructureId | None = None
    shape_ids: tuple[int, ...] = ()
    start: Start = field(default_factory=Start)

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        runner = _ModelRunner(document, self.model)
        builder = StateBuilder(document)
        prompts = [] if self.start else self._select_prompts(document, runner)
        if prompts or self.start:
            self._fit_prompts(builder, runner, prompts, progress)
            return Change(builder.build(), *messages.describe_results(runner.results))
        new_shapes, omitted_count = self._search(builder, runner, progress)
        message, is_warning = messages.describe_results(runner.results, omitted_count)
        return Change(builder.build(), message, is_warning, new_shapes=tuple(new_shapes))

    def _select_prompts(self, document: CaseDocument, runner: _ModelRunner) -> list[EditableShape]:
        shapes = [
            shape
            for shape in document.get_shapes()
            if document.is_unnamed(shape) or document.is_in_scope(shape.structure_id, self.structure_id)
        ]
        rough = [shape for shape in shapes if document.is_rough(shape)]
        selected = [
            shape
            for shape in shapes
            if shape.id in self.shape_ids and shape.fit.shape.intersects_plane(self.plane)
        ]
        prompts = selected or [shape for shape in rough if shape.plane == self.plane][-1:]
        solid_prompts = [
            shape
            for shape in rough
            if any(
                segmenter.joins_slices
                for segmenter in runner.get_segmenters(self._get_target(document, shape))
            )
            and (not prompts or shape.structure_id in {prompt.structure_id for prompt in prompts})
        ]
        return list(dict.fromkeys([*prompts, *solid_prompts]))

    def _get_target(self, document: CaseDocument, shape: EditableShape) -> StructureId | None:
        """Return the structure that a prompt is for, or None if the model chooses."""
        return self.structure_id if document.is_unnamed(shape) else shape.structure_id

    def _fit_prompts(
        self,
        builder: StateBuilder,
        runner: _ModelRunner,
        prompts: Sequence[EditableShape],
        progress: Progress,
    ) -> None:
        document = builder.document
        starts: dict[StructureId | None, Start] = defaultdict(Start)
        if self.start:
            starts[self.structure_id] = self.start
        for shape in prompts:
            target_id = self._get_target(document, shape) if runner.model.is_trained else shape.structure_id
            starts[target_id] += _to_start(shape, document)
        fits_by_structure: dict[StructureId, list[Fit]] = defaultdict(list)
        for target_id, start in starts.items():
            for structure_id, fits in runner.run(target_id, start, self.plane, progress).items():
                fits_by_structure[structure_id] += fits
        if not any(fits_by_structure.values()):
            return

        builder.remove(shape for shape in prompts if shape.origin is Origin.DRAWN)
        for structure_id, fits in fits_by_structure.items():
            if fits:
                _replace_prompts(builder, structure_id, fits, prompts, progress)

    def _search(
        self, builder: StateBuilder, runner: _ModelRunner, progress: Progress
    ) -> tuple[list[EditableShape], int]:
        """Return the new shapes, and the number of fits that the user's edits have overruled."""
        document = builder.document
        frame = get_frame(self.plane, document.scan)
        new_shapes = []
        omitted_count = 0
        for structure_id, fits in runner.run(self.structure_id, Start(), self.plane, progress).items():
            is_one_plane = any(
                segmenter.searches_one_plane for segmenter in runner.get_segmenters(structure_id)
            )
            builder.remove(
                shape
                for shape in builder.get_shapes(structure_id)
                if shape.origin is Origin.MODEL
                and not document.is_protected(shape)
                and (shape.plane == self.plane if is_one_plane else document.get_frame(shape) == frame)
            )
            allowed = filter_excluded(document, structure_id, fits)
            added = merge_fits(
                builder, structure_id, allowed, Origin.MODEL, lambda shape: not document.is_protected(shape)
            )
            builder.searched_ids.append(structure_id)
            new_shapes += added
            omitted_count += len(split_pieces(fits)) - len(added)
        return new_shapes, omitted_count


@dataclass(frozen=True)
class TrackLines(Command):
    """Follow the user's own and approved open lines with a model, or else those on `plane`."""

    model: BoundModel
    plane: Plane
    structure_id: StructureId | None = None

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        rejected_frames = document.state.get_rejected_frames()
        contours = defaultdict(list)
        for shape in document.get_shapes(self.structure_id):
            if (
                shape.is_line
                and any(index is not None for index in shape.plane)
                and document.get_frame(shape) not in rejected_frames
            ):
                contours[document.structures.resolve(shape.structure_id)].append(shape)
        seeds = {key: list(filter(document.is_protected, shapes)) for key, shapes in contours.items()}
        if not any(seeds.values()):
            seeds = {
                key: [shape for shape in shapes if shape.plane == self.plane]
                for key, shapes in contours.items()
            }
        seeds = {key: shapes for key, shapes in seeds.items() if shapes}
        if not seeds:
            raise DeformError("draw the line on one slice or frame of a stack first")

        runner = _ModelRunner(document, self.model)
        builder = StateBuilder(document)
        for index, (seed_id, shapes) in enumerate(seeds.items()):
            start = Start(
                accepted=[
                    drawing for shape in shapes for drawing in shape.fit.shape.to_drawings(document.scan)
                ]
            )
            subtask = progress.subrange(index / len(seeds), (index + 1) / len(seeds))
            for structure_id, fits in runner.run(seed_id, start, None, subtask).items():
                fits = [fit for fit in fits if get_frame(fit.plane, document.scan) not in rejected_frames]
                allowed = filter_deleted(document, structure_id, fits)
                merge_fits(
                    builder,
                    structure_id,
                    allowed,
                    Origin.PROMPTED,
                    lambda shape: not document.is_protected(shape),
                )
        return Change(builder.build(), *messages.describe_results(runner.results))


@dataclass(frozen=True)
class ApplyResults(Command):
    """Replace what an earlier search found by a batch result. Frames that were accepted do not change."""

    result: CaseState

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        builder = StateBuilder(document)
        verdicts = document.state.verdicts
        accepted_frames = {
            frame for frame, verdict in verdicts.items() if verdict.status is not Status.REJECTED
        }
        searched_ids = [key for key in self.result.searched_ids if document.structures.resolve(key)]
        builder.remove(
            shape
            for structure_id in searched_ids
            for shape in builder.get_shapes(structure_id)
            if shape.origin is Origin.MODEL and document.get_frame(shape) not in accepted_frames
        )
        for structure_id in searched_ids:
            fits = [
                shape.fit
                for shape in self.result.shapes
                if shape.structure_id == structure_id and document.get_frame(shape) not in accepted_frames
            ]
            merge_fits(
                builder,
                structure_id,
                filter_excluded(document, structure_id, fits),
                Origin.MODEL,
                lambda _: False,
            )
        if document.status is not Status.ACCEPTED:
            builder.searched_ids += searched_ids
        return Change(builder.build(withdraws_rejection=False))


@dataclass(frozen=True)
class RemoveConstraint(Command):
    """Lift an exclusion or a mark, or fit the shapes that have a correction again without it."""

    model: BoundModel
    constraint: Constraint

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        builder = StateBuilder(document)
        if isinstance(self.constraint, Exclusion | Mark):
            builder.marks = [mark for mark in builder.marks if mark is not self.constraint]
            builder.exclusions = [
                exclusion for exclusion in builder.exclusions if exclusion is not self.constraint
            ]
            return Change(builder.build(), "Removed the constraint. The next Fit may find it again.")
        runner = _ModelRunner(document, self.model)
        for shape in document.get_shapes():
            if self.constraint in shape.fit.corrections:
                fits = self._refit(runner, shape, progress)
                added = [
                    builder.add(
                        shape.structure_id, replace(fit, instance=shape.fit.instance), Origin.PROMPTED
                    )
                    for fit in split_pieces(fits)
                ]
                builder.remove([shape])
                remaining = [
                    correction for correction in shape.fit.corrections if correction is not self.constraint
                ]
                _reapply_corrections(builder, added, remaining, progress)
        return Change(builder.build(), f"Removed the {self.constraint}, and fitted again.")

    def _refit(self, runner: _ModelRunner, shape: EditableShape, progress: Progress) -> list[Fit]:
        """Return the shape as the model fits it from where it is, or as it is if the model cannot."""
        segmenter = runner.get_segmenters(shape.structure_id)[0]
        fits = []
        if (segmenter.joins_slices, segmenter.is_open) == (shape.is_solid, shape.is_line):
            start = _to_start(shape, runner.document)
            plane = None if shape.is_solid else shape.plane
            fits = [
                fit
                for fits in runner.run(shape.structure_id, start, plane, progress).values()
                for fit in fits
            ]
        return fits or [replace(shape.fit, corrections=())]


class _ModelRunner:
    """Runs a model on a document, by structure id. The edge snake fits the structures that it lacks."""

    def __init__(self, document: CaseDocument, model: BoundModel) -> None:
        self.document = document
        self.model = model.resolve(document.structures)
        self.results: list[Segmentation] = []
        # The names as they are now, as the user may rename a structure while the model runs.
        self._structures = document.structures.get_listed()

    def get_segmenters(self, structure_id: StructureId | None) -> Sequence[Segmenter]:
        if structure_id is None:
            return self.model.segmenters
        structure = self._structures.get(self.document.structures.resolve(structure_id) or "")
        if structure is None:
            raise DeformError("the structure has been removed")
        segmenters = [
            item for item in self.model.segmenters if self.model.is_trained and item.structure == structure
        ]
        return segmenters or [ClassicSnake(structure=structure)]

    def run(
        self, structure_id: StructureId | None, start: Start, plane: Plane | None, progress: Progress
    ) -> dict[StructureId, list[Fit]]:
        """Return the fits of each structure, or only those of `structure_id` if that is given."""
        scan = self.document.scan
        result = segment_scan(self.get_segmenters(structure_id), scan, start, plane, progress)
        if result.scan.data.shape != scan.data.shape:
            raise DeformError("the model reads this scan's frames as channels; open each contrast as a layer")
        self.results.append(result)
        return {self._get_id(structure): list(result[structure.name].fits) for structure in result.structures}

    def _get_id(self, structure: Structure) -> StructureId:
        known_ids = (key for key, known in self._structures.items() if known.name == structure.name)
        return next(known_ids, None) or self.document.structures.register(structure)


def _to_start(shape: EditableShape, document: CaseDocument) -> Start:
    geometry = shape.fit.shape
    if shape.is_solid:
        return Start(
            clicks=[Click(document.scan.to_index(geometry.points.mean(0)))], mreps={"": shape.fit.mrep}
        )
    return Start([replace(drawing, is_box=shape.is_box) for drawing in geometry.to_drawings(document.scan)])


def _replace_prompts(
    builder: StateBuilder,
    structure_id: StructureId,
    fits: Sequence[Fit],
    prompts: Sequence[EditableShape],
    progress: Progress,
) -> None:
    """Add `fits` in place of `prompts` and of earlier fits of the same objects, keeping their corrections."""
    document = builder.document
    makes_solid = any(fit.shape.spans_slices for fit in fits)

    def is_replaceable(shape: EditableShape) -> bool:
        if shape in prompts or not document.is_protected(shape):
            return True
        # A shape that the user has made gives way only to one of its own kind, and a rough outline to none.
        return shape.is_solid == makes_solid and not document.is_rough(shape)

    before = builder.get_shapes(structure_id)
    solids = [shape for shape in before if shape.is_solid and not makes_solid]
    builder.remove(solids)  # a contour neither replaces an m-rep nor gives way to it
    added = merge_fits(builder, structure_id, fits, Origin.PROMPTED, is_replaceable)
    builder.remove(shape for shape in before if shape in prompts)
    for shape in solids:
        builder.put(shape)
    replaced = [shape.fit for shape in before if shape.id not in builder.shapes]
    _reapply_corrections(builder, added, collect_corrections(replaced), progress)


def _reapply_corrections(
    builder: StateBuilder,
    shapes: Sequence[EditableShape],
    corrections: Sequence[Correction],
    progress: Progress,
) -> None:
    """Apply each of `corrections` to the nearest of `shapes` on its plane."""
    scan = builder.document.scan
    corrections_by_shape = defaultdict(list)
    for correction in corrections:
        if candidates := [shape for shape in shapes if _is_on_plane(correction, shape)]:
            distances = [compute_correction_distance(shape.fit, correction, scan) for shape in candidates]
            corrections_by_shape[candidates[distances.index(min(distances))]].append(correction)
    for shape, shape_corrections in corrections_by_shape.items():
        fits = apply_corrections(shape.fit.structure, [shape.fit], shape_corrections, scan, progress)
        builder.correct(shape, split_pieces(fits))


def _is_on_plane(correction: Pin | Redrawn, shape: EditableShape) -> bool:
    return (
        is_on_plane(correction, shape.plane)
        if isinstance(correction, Pin)
        else shape.fit.shape.intersects_plane(correction.plane)
    )
