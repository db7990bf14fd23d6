"""Scoring results against reference labels. Neither is repaired or cropped, as training labels may be."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.core.subsampling import subsample_evenly
from napari_deform.data.annotations import EMPTY_MASK, Annotation
from napari_deform.data.instances import convert_to_instances, has_instance_labels
from napari_deform.data.labels import LabelMap, split_training_labels, to_filled_labels, to_integer_labels
from napari_deform.data.segments import extend_grid, resample_labels
from napari_deform.data.structures import DEFAULT_NAME
from napari_deform.evaluation.scores import Row, score_case, split_prediction
from napari_deform.geometry.scan import Scan
from napari_deform.io import tables
from napari_deform.io.datasets.cases import Case
from napari_deform.io.datasets.labelled import read_annotations
from napari_deform.io.datasets.mask_discovery import pair_results
from napari_deform.io.files import MAX_VOXELS
from napari_deform.io.labels import has_own_grid, read_label_file
from napari_deform.io.outputs.report import get_structure_values, read_report
from napari_deform.io.scans import read_scan
from napari_deform.model.inputs import Image, Label, load_labels, load_scan
from napari_deform.model.result import Segmentation
from napari_deform.model.settings import check_label_mode
from napari_deform.workflows.executors import Workers

MAX_INSPECTED_CASES = 10  # that are read to decide whether label values are instances
UNREPAIRED_NOTE = (
    "the reference looks like an outline or a resized mask, and was scored as it is; "
    "`convert --like` writes it as training reads it"
)


@dataclass(frozen=True)
class ScoringOptions:
    """The parameters of `napari_deform.score` that say how to read and compare the labels."""

    structures: LabelMap | None = None
    tolerance: float | None = None
    values: str | None = None
    read_options: ReadOptions = DEFAULT_READ_OPTIONS

    def __post_init__(self) -> None:
        check_label_mode(self.values)


@dataclass
class Scores:
    rows: list[Row] = field(default_factory=list)
    unlabelled: list[Path] = field(default_factory=list)  # results that could not be scored
    failures: list[str] = field(default_factory=list)  # each names its case and the cause


@dataclass(frozen=True)
class _ScoringItem:
    case: Case  # its image is the result
    report_rows: Sequence[tables.Row] = ()
    has_result: bool = True


@dataclass(frozen=True)
class _LoadedPair:
    """A result and its reference, on one grid."""

    grid: Scan
    predicted: list[Annotation]
    reference: list[Annotation]
    note: str = ""


def score_directory(
    results: Path, labels: Path, options: ScoringOptions, workers: Workers, progress: Progress = NO_PROGRESS
) -> Scores:
    """Return the scores of `results`, which is an output directory or any masks, against `labels`.

    Labels that have no result count as missed. `options` say how to compare, and `workers` run the cases.
    """
    has_report = (results / "report.csv").is_file() and (results / "masks").is_dir()
    report = read_report(results) if has_report else {}
    cases, missed_cases = pair_results(
        results / "masks" if has_report else results, labels, options.read_options
    )
    if not any(case.label_paths for case in cases):
        raise DeformError(f"no file in {labels} has the name of a result in {results}")
    scores = Scores(unlabelled=[case.image_path for case in cases if not case.label_paths])
    items = [
        _ScoringItem(case.resolve_paths(), report.get(case.name, [])) for case in cases if case.label_paths
    ]
    if not options.values:
        options = replace(options, values=_infer_directory_label_mode(items, options))
    items += [_ScoringItem(case.resolve_paths(), has_result=False) for case in missed_cases]
    outcomes = {}
    for index, outcome in workers.map_unordered(partial(_score_item, options), items):
        outcomes[index] = outcome
        progress.report(len(outcomes) / len(items))
    for _, outcome in sorted(outcomes.items()):
        if isinstance(outcome, DeformError):
            scores.failures.append(str(outcome))
        elif isinstance(outcome, Exception):
            raise outcome
        else:
            scores.rows += outcome
    scores.rows = drop_unlabelled_structures(scores.rows)
    return scores


def score_result(result: Segmentation | Image, labels: Label, options: ScoringOptions) -> list[Row]:
    """Return a row for each structure of one `result` or mask against its `labels`, as `options` say."""
    if isinstance(result, Segmentation):
        grid = _make_blank_grid(result.scan)
        label_values = {structure.name: structure.value for structure in result.structures}
        predicted = split_prediction(grid, result.mask, label_values, result.instances)
        options = replace(options, values=options.values or _get_model_label_mode(label_values))
    else:
        mask = load_scan(result)
        grid = _make_blank_grid(mask)
        predicted = _split_mask(grid, mask)
    with prefix_errors(grid.name):
        raw_labels = load_labels(labels, grid)
        reference = split_training_labels(grid, raw_labels, options.structures, verbatim=True)
        note = _describe_repairs(raw_labels) if isinstance(raw_labels, Scan) else ""
        pair = _LoadedPair(grid, predicted, reference, note)
        options = replace(options, values=options.values or _infer_label_mode([pair]))
        return join_report_columns(grid.name, _score_pair(pair, options), [])


def drop_unlabelled_structures(rows: Sequence[Row]) -> list[Row]:
    """Return `rows` without the structures that are in no case's labels, which cannot be scored."""
    labelled = {row["structure"] for row in rows if row["outcome"] in ("found", "missed")}
    return [row for row in rows if row["structure"] in labelled or not labelled]


def join_report_columns(case_name: str, scores: Sequence[Row], report: Sequence[tables.Row]) -> list[Row]:
    """Return `scores` with `case_name`, and with each structure's status and expected Dice in `report`."""
    report_columns: dict[object, Row] = defaultdict(dict)
    for row in report:
        columns: Row = {"status": row.get_text("status")}
        if row.get_text("expected_dice"):
            columns["expected_dice"] = row.get_number("expected_dice")
        report_columns[row.get_text("structure")] = columns
    return [{"case": case_name} | row | report_columns[row["structure"]] for row in scores]


def _infer_directory_label_mode(items: Sequence[_ScoringItem], options: ScoringOptions) -> str:
    if names := {row.get_text("structure") for item in items for row in item.report_rows}:
        return _get_model_label_mode(names)
    pairs = []
    for item in subsample_evenly(items, MAX_INSPECTED_CASES):
        with suppress(DeformError):  # it is reported when the case is scored
            pairs.append(_read_pair(item, options))
    return _infer_label_mode(pairs)


def _get_model_label_mode(structure_names: Collection[str]) -> str:
    """Return what label values stood for when a model with `structure_names` was trained."""
    return "instances" if set(structure_names) == {DEFAULT_NAME} else "structures"


def _infer_label_mode(pairs: Sequence[_LoadedPair]) -> str:
    predicted = [annotation for pair in pairs for annotation in pair.predicted]
    reference = [annotation for pair in pairs for annotation in pair.reference]
    return "instances" if has_instance_labels(reference) or has_instance_labels(predicted) else "structures"


def _score_item(options: ScoringOptions, item: _ScoringItem) -> list[Row]:
    with prefix_errors(item.case.name):
        rows = _score_pair(_read_pair(item, options), options)
        return join_report_columns(item.case.name, rows, item.report_rows)


def _score_pair(pair: _LoadedPair, options: ScoringOptions) -> list[Row]:
    predicted = pair.predicted
    reference = pair.reference
    if options.values == "instances":
        predicted = convert_to_instances(predicted)
        reference = convert_to_instances(reference)
    rows = score_case(pair.grid, predicted, reference, options.tolerance)
    return [row | {"note": pair.note} for row in rows] if pair.note else rows


def _read_pair(item: _ScoringItem, options: ScoringOptions) -> _LoadedPair:
    case = item.case
    result_labels, result_grid = read_label_file(case.image_path, options=case.read_options)
    grid = result_grid
    note = ""
    for path in filter(has_own_grid, case.label_paths):
        reference_labels, reference_grid = read_label_file(path, options=case.read_options)
        grid = extend_grid(grid, reference_grid, MAX_VOXELS)
        if isinstance(reference_labels, Scan):
            note = note or _describe_repairs(reference_labels)
    is_extended = grid is not result_grid
    grid = replace(_make_blank_grid(grid), name=case.name, read_options=case.read_options)
    reference = read_annotations(grid, case.label_paths, options.structures, verbatim=True)
    if not item.has_result:  # the case's image is then its first label file
        return _LoadedPair(grid, [], reference, note)
    if not isinstance(result_labels, Scan):
        segments = read_label_file(case.image_path, grid)[0] if is_extended else result_labels
        return _LoadedPair(grid, split_training_labels(grid, segments) if segments else [], reference, note)

    def resample(labels: Scan) -> Scan:
        if not is_extended:
            return labels
        return resample_labels(labels, grid) if labels.data.any() else grid

    if not item.report_rows:
        return _LoadedPair(grid, _split_mask(grid, resample(result_labels)), reference, note)
    instances_path = case.image_path.parent.with_name("instances") / case.image_path.name
    instance_ids = (
        resample(read_scan(instances_path, as_labels=True)).data if instances_path.is_file() else None
    )
    mask = to_integer_labels(resample(result_labels).data)
    predicted = split_prediction(grid, mask, get_structure_values(item.report_rows), instance_ids)
    return _LoadedPair(grid, predicted, reference, note)


def _make_blank_grid(scan: Scan) -> Scan:
    return scan.with_data(np.zeros(scan.data.shape, np.uint8))


def _split_mask(grid: Scan, mask: Scan) -> list[Annotation]:
    """Return an annotation for each value of `mask`, whose pixels are those of `grid`."""
    annotations = split_training_labels(grid, Scan(mask.data, grid.affine), verbatim=True)
    return [annotation for annotation in annotations if annotation.name != EMPTY_MASK]


def _describe_repairs(labels: Scan) -> str:
    """Return a note if training would read `labels` differently, or else an empty string."""
    is_unchanged = labels.data.ndim != 2 or np.array_equal(
        to_filled_labels(labels.data), to_integer_labels(labels.data)
    )
    return "" if is_unchanged else UNREPAIRED_NOTE
