"""Long computations over all the cases of a review. Each first waits for the edits to be saved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.annotations import Annotation
from napari_deform.data.case import Status, StructureId, count_frames
from napari_deform.data.fits import get_min_expected_dice
from napari_deform.data.labels import crop_to_annotations
from napari_deform.data.names import anonymize_names
from napari_deform.editing.commands.verdicts import UseReference
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.models import BoundModel
from napari_deform.editing.review.store import Review
from napari_deform.editing.training_data import get_annotations
from napari_deform.evaluation.score_files import write_scores
from napari_deform.evaluation.scores import Row, score_case, split_prediction
from napari_deform.io.datasets.cases import Case
from napari_deform.io.files import check_not_input
from napari_deform.io.outputs.directory import RESULT_DIRECTORIES
from napari_deform.io.outputs.thumbnails import render_thumbnail
from napari_deform.model.case_conversion import to_segmentation
from napari_deform.workflows.batch import run_batch
from napari_deform.workflows.executors import Workers
from napari_deform.workflows.export import ExportedCase, export_cases
from napari_deform.workflows.score import drop_unlabelled_structures, join_report_columns
from napari_deform.workflows.segment import check_device_variable, make_segment_job


@dataclass(frozen=True)
class CaseSummary:
    name: str
    scores: list[Row]  # against the reference labels
    thumbnail: bytes  # PNG
    expected_dice: float | None  # the lowest among its fits


def count_examples(review: Review) -> int:
    """Return the number of labelled or accepted cases in `review`, without reading them."""
    verdicts = {name: review.get_entry(name).verdict for name in review.cases}
    return sum(
        verdict is not Status.REJECTED and bool(verdict or review.cases[name].label_paths)
        for name, verdict in verdicts.items()
    )


def get_unlabelled_cases(review: Review) -> list[Case]:
    """Return the cases of `review` that have neither labels nor a verdict."""
    return [
        case
        for name, case in review.cases.items()
        if not (review.has_labels(name) or review.get_entry(name).verdict)
    ]


def read_annotations(review: Review, progress: Progress = NO_PROGRESS) -> list[Annotation]:
    """Return the drawn and accepted shapes, or else the labels, of each unrejected case in `review`."""
    review.saves.flush()
    annotations = []
    for name in _iterate_cases(list(review.cases), progress):
        if review.get_entry(name).verdict is not Status.REJECTED and (
            review.has_edits(name) or review.has_labels(name)
        ):
            with prefix_errors(name):
                annotations += crop_to_annotations(get_annotations(review.read_document(name)))
    return anonymize_names(
        annotations, {structure.name for structure in review.structures.get_listed().values()}
    )


def segment_all(review: Review, model: BoundModel, progress: Progress = NO_PROGRESS) -> None:
    """Run `model` on every case, and make that the review's results."""
    check_device_variable()
    resolved = model.resolve(review.structures)
    structure_ids: dict[str, StructureId] = {
        structure.name: review.structures.register(structure) for structure in resolved.structures
    }
    review.saves.flush()
    directory = review.directory / "results"
    cases = [replace(case, label_paths=()) for case in review.cases.values()]
    try:
        run_batch(
            make_segment_job(resolved, structure_ids=structure_ids), cases, directory, Workers(), progress
        )
    finally:
        if (directory / "report.csv").exists():  # also after a cancel, as some cases may be new
            review.set_results(directory, structure_ids)


def summarize_cases(review: Review, names: Sequence[str], progress: Progress = NO_PROGRESS) -> None:
    """Report a `CaseSummary` as a preview for each readable case of `review` in `names`."""
    for index, name in enumerate(names):
        try:
            document = review.read_document(name)
            has_shapes = review.results.has_result(name) or review.has_edits(name)
            mask = document.to_segmentation().mask if has_shapes else None
            labels = document.reference.labels if document.reference.exists else None
            scores = _score_document(document) if has_shapes or review.report else []
        except DeformError:
            continue  # opening the case will name the cause
        expected_dice = get_min_expected_dice(shape.fit for shape in document.get_shapes())
        thumbnail = render_thumbnail(document.scan, mask, labels)
        progress.report(index / len(names), CaseSummary(name, scores, thumbnail, expected_dice))


def write_review_scores(review: Review, progress: Progress = NO_PROGRESS) -> Path:
    """Score the current shapes of every labelled case in `review`, and return the path of the page."""
    review.saves.flush()
    rows = []
    for name in _iterate_cases(list(filter(review.has_labels, review.cases)), progress):
        with prefix_errors(name):
            scores = _score_document(review.read_document(name))
        rows += join_report_columns(
            name, scores, [] if review.has_edits(name) else review.report.get(name, [])
        )
    if not rows:
        raise DeformError("no case has labels to score against; add them with 'Labels…'")
    write_scores(drop_unlabelled_structures(rows), review.directory / "scores")
    return review.directory / "scores" / "scores.html"


def export_review(
    review: Review, output_directory: Path, format: str | None = None, progress: Progress = NO_PROGRESS
) -> dict[str, Status]:
    """Export every case of `review` to `output_directory`, and return the status of each.

    With a `format`, each case also gets a structure set.
    """
    resolved_path = output_directory.resolve()
    if resolved_path == review.directory or resolved_path.is_relative_to(review.corrections):
        raise DeformError(f"{output_directory}: this is the review's own folder; choose another")
    inputs = (path for case in review.cases.values() for path in case.input_paths)
    check_not_input(inputs, (output_directory / name for name in RESULT_DIRECTORIES))
    review.saves.flush()
    cases = (_prepare_export(review, name) for name in _iterate_cases(list(review.cases), progress))
    return export_cases(cases, output_directory, format)


def _prepare_export(review: Review, name: str) -> ExportedCase:
    exported = ExportedCase(review.cases[name], Status.UNREVIEWED, review.get_entry(name).note)
    has_result = review.results.has_result(name)
    if not (has_result or review.has_edits(name)):
        return exported
    document = review.read_document(name)
    if document.status is Status.REJECTED:
        return replace(exported, status=Status.REJECTED)
    state = document.state
    reference = document.reference
    if (
        reference.is_painted
        and reference.labels.any()
        and not (state.shapes or state.exclusions or state.verdicts)
    ):
        document.execute(UseReference(tuple(range(count_frames(document.scan)))))  # the paint is all there is
    is_automatic = has_result and bool(state.searched_ids)
    return ExportedCase(
        exported.case,
        document.status,
        exported.note,
        document.to_stored(),
        document.to_segmentation(),
        is_automatic,
    )


def _score_document(document: CaseDocument) -> list[Row]:
    if not document.reference.exists:
        return []
    # A rejected result is scored too, or rejecting would raise the mean.
    result = to_segmentation(replace(document.state, verdicts={}), document.scan, document.structures.get)
    values = {structure.name: structure.value for structure in result.structures}
    predicted = split_prediction(document.scan, result.mask, values, result.instances)
    return score_case(document.scan, predicted, document.reference.get_annotations(document.structures))


def _iterate_cases(names: Sequence[str], progress: Progress) -> Iterator[str]:
    for index, name in enumerate(names):
        progress.report(index / len(names))
        yield name
