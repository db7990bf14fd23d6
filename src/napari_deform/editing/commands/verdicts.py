"""Accept and Reject, and taking the reference labels as a case's shapes."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import Progress
from napari_deform.data.case import Origin, Status, Verdict, count_frames, get_frame
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.document import CaseDocument, Change, Command
from napari_deform.model.tracing import trace_annotations


@dataclass(frozen=True)
class Accept(Command):
    """Approve every shape in `frames`. Where the user has only the reference labels, those are approved."""

    frames: tuple[int, ...] = (0,)
    can_be_empty: bool = True

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        builder = StateBuilder(document)
        has_strokes = any(mark.is_stroke and mark.name for mark in document.get_marks())
        if has_strokes and not document.get_shapes():
            raise DeformError("strokes are no shapes yet; press Complete first, or Train to learn from them")
        is_untouched = _get_edited_frames(document).isdisjoint(self.frames)
        label_count = add_reference(builder, self.frames) if is_untouched else 0
        state = builder.build()
        shapes_by_frame = defaultdict(set)
        for shape in state.shapes:
            shapes_by_frame[document.get_frame(shape)].add(shape)
        verdicts = {
            frame: Verdict(Status.ACCEPTED, frozenset(shapes_by_frame[frame])) for frame in self.frames
        }
        subject = _describe_frames(document, self.frames)
        if label_count:
            message = f"Accepted the labels of {subject}."
        elif any(document.get_frame(shape) in self.frames for shape in builder.get_shapes()):
            message = f"Accepted {subject}, and added it to the examples."
        elif self.can_be_empty:
            message = f"Accepted {subject} as empty. It is not an example."
        else:
            raise DeformError("there is nothing here to accept.")
        return Change(replace(state, verdicts={**state.verdicts, **verdicts}), message)


@dataclass(frozen=True)
class Reject(Command):
    """Leave `frames` out of training and of the export. Their shapes stay in the document."""

    frames: tuple[int, ...] = (0,)

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        state = document.state
        verdicts = dict.fromkeys(self.frames, Verdict(Status.REJECTED))
        subject = _describe_frames(document, self.frames)
        message = (
            f"Rejected {subject}, so training and the export leave it out. "
            "To remove only one piece, undo and press Delete."
        )
        return Change(replace(state, verdicts={**state.verdicts, **verdicts}), message)


@dataclass(frozen=True)
class UseReference(Command):
    """Replace the shapes in `frames` by the reference labels."""

    frames: tuple[int, ...] = (0,)

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        builder = StateBuilder(document)
        builder.remove(shape for shape in builder.get_shapes() if document.get_frame(shape) in self.frames)
        if not add_reference(builder, self.frames):
            raise DeformError(f"{_describe_frames(document, self.frames)} has no labels")
        return Change(builder.build(), "The labels have replaced the shapes. Correct or accept them.")


def add_reference(builder: StateBuilder, frames: Collection[int]) -> int:
    """Add the reference labels in `frames` to `builder` as shapes, and return their count."""
    document = builder.document
    shape_count = 0
    for structure_id, annotation in document.reference.register_annotations(document.structures):
        origin = (
            Origin.MASK if annotation.mask is not None and annotation.instances is None else Origin.CORRECTED
        )
        for fit in trace_annotations([annotation]):
            if get_frame(fit.plane, document.scan) in frames:
                builder.add(structure_id, fit, origin)
                shape_count += 1
    return shape_count


def _get_edited_frames(document: CaseDocument) -> set[int]:
    """Return the frames that have shapes, or had some that the user removed."""
    frames = {document.get_frame(shape) for shape in document.get_shapes()}
    for exclusion in document.state.exclusions:
        frames.update(exclusion.frames, (get_frame(fit.plane, document.scan) for fit in exclusion.fits))
    return frames


def _describe_frames(document: CaseDocument, frames: tuple[int, ...]) -> str:
    return "the whole case" if len(frames) == count_frames(document.scan) else f"frame {frames[0]}"
