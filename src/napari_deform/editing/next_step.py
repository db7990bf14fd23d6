"""Which button the user should press next."""

from napari_deform.data.case import Origin, Status
from napari_deform.data.marks import MarkKind
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.review.store import Review

MIN_REVIEW_EXAMPLES = 3


def get_next_step(
    document: CaseDocument | None,
    frame: int,
    example_count: int,
    is_trained: bool,
    review: Review | None,
    is_flagged: bool,
) -> tuple[str, str]:
    """Return the object name of the button to press next, or "" for none, and a hint.

    That depends on the `frame` of `document` in view, the `example_count`, whether a model `is_trained`, the
    open `review`, and whether the case `is_flagged` there.
    """
    if document is None:
        return "open_folder", "Open a scan, or a folder of them on the Cases tab."
    shapes = [shape for shape in document.get_shapes() if document.get_frame(shape) == frame]
    has_fits = not all(map(document.is_rough, shapes))
    is_judged = document.state.get_frame_statuses(document.scan)[frame] in (Status.ACCEPTED, Status.REJECTED)
    if not is_judged and document.scan.dims == 3 and _has_incomplete_structure(document):
        return "complete", "Mark it near each end and in the middle, then press Complete."
    if not is_judged and has_fits and is_flagged and not document.get_constraints():
        return "", "This result is flagged. Check it: then correct, accept or reject it."
    if not is_judged and (has_fits or (shapes and review and not is_trained)):
        return "accept", "Accept it, or correct it with Draw, Pin, Paint or Delete."
    if not is_trained:
        if example_count >= MIN_REVIEW_EXAMPLES or (example_count and not review):
            return "train", "Press Train to learn from the examples."
        next_action = "press Accept, and go to the next case" if review else "do the same in a few more"
        return "", f"Mark each structure with Box, Scribble or Draw, {next_action}."
    if not review:
        return "fit", "Press Fit, with or without a rough outline."
    if not review.report:
        return "segment_all", "Press Segment all, or Fit for this case alone."
    if all(review.get_entry(name).verdict in (Status.ACCEPTED, Status.REJECTED) for name in review.cases):
        return "export", "Every case has a verdict. Press Export."
    return "next", "Go to the next case."


def _has_incomplete_structure(document: CaseDocument) -> bool:
    """Return whether a structure has a box, an inside click or an inside stroke, and was never completed."""
    prompted_ids = {mark.name for mark in document.get_marks() if mark.kind is not MarkKind.OUTSIDE}
    completed_ids = {
        shape.structure_id for shape in document.get_shapes() if shape.origin is Origin.COMPLETED
    }
    return bool(prompted_ids - completed_ids)
