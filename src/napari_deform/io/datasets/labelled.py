"""Loading of a dataset's labelled cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.data.annotations import IGNORE, Annotation
from napari_deform.data.background import add_background, check_background_is_zero, name_background
from napari_deform.data.instances import is_unnamed, merge_instance_masks
from napari_deform.data.labels import crop_to_annotations, split_training_labels
from napari_deform.data.names import anonymize_names, unify_letter_case
from napari_deform.geometry.scan import Scan
from napari_deform.io import files
from napari_deform.io.datasets.discovery import find_cases
from napari_deform.io.datasets.label_names import read_label_declarations
from napari_deform.io.datasets.unsupported import check_no_unsupported_labels
from napari_deform.io.labels import read_case_labels
from napari_deform.io.scans import convert_frames_to_channels, read_scan

MAX_CONTRASTS = 8


@dataclass
class LoadedDataset:
    annotations: list[Annotation] = field(default_factory=list)
    unpaired_paths: list[Path] = field(default_factory=list)
    groups: dict[str, str] = field(default_factory=dict)  # by case name, if a table of cases gives them
    image_paths: set[Path] = field(default_factory=set)  # of the labelled cases, resolved
    failures: list[str] = field(default_factory=list)  # messages that name the case and the cause
    renamed: dict[str, str] = field(default_factory=dict)  # the new name of each that may identify a patient


def read_dataset(
    images_path: Path,
    labels_path: Path,
    label_map: Mapping[str, Sequence[int]] | None,
    skipped_names: Sequence[str] = (),
    progress: Progress = NO_PROGRESS,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    background: int | None = None,
) -> LoadedDataset:
    """Return the cases in `images_path` that have labels in `labels_path`, except for `skipped_names`.

    `label_map` selects, merges and names label values, and the value `background` gets that name. An
    unreadable case is recorded in `failures`.
    """
    cases, unpaired_label_paths = find_cases(images_path, labels_path, options)
    if unknown_names := set(skipped_names) - {case.name for case in cases}:
        raise DeformError(f"{images_path}: there is no case {', '.join(sorted(unknown_names))} to skip")
    cases = [case for case in cases if case.name not in skipped_names]
    if not any(case.label_paths for case in cases):
        check_no_unsupported_labels(labels_path)
        raise DeformError(f"no file in {labels_path} has the name of an image in {images_path}")

    unpaired_image_paths = [case.image_path for case in cases if not case.label_paths]
    dataset = LoadedDataset(unpaired_paths=unpaired_image_paths + unpaired_label_paths)
    if any(case.group for case in cases):
        dataset.groups = {case.name: case.group or case.name for case in cases}
    dataset.image_paths = {case.resolve_image() for case in cases if case.label_paths}
    for index, case in enumerate(cases):
        progress.report(index / len(cases))
        if not case.label_paths:
            continue
        try:
            with prefix_errors(case.name):
                scan = _convert_contrast_frames(case.read_image(), case.label_paths)
                annotations = read_annotations(scan, case.label_paths, add_background(label_map, background))
                dataset.annotations += crop_to_annotations(name_background(annotations, background))
        except DeformError as error:
            dataset.failures.append(str(error))

    if label_map and not dataset.annotations and not dataset.failures:
        raise DeformError(f"no file in {labels_path} holds {', '.join(label_map)}")
    if not label_map:
        with prefix_errors(labels_path):
            check_background_is_zero(dataset.annotations)
        dataset.annotations = unify_letter_case(dataset.annotations)
        if any(len(case.label_paths) > 1 for case in cases):
            dataset.annotations = merge_instance_masks(dataset.annotations)
        has_declared_names = cases[0].label_paths and read_label_declarations(cases[0].label_paths[0])
        if not has_declared_names:
            anonymized = anonymize_names(dataset.annotations)
            dataset.renamed = {
                old.name: new.name
                for old, new in zip(dataset.annotations, anonymized, strict=True)
                if old.name != new.name
            }
            dataset.annotations = anonymized
    return dataset


def read_annotations(
    scan: Scan,
    label_paths: Sequence[Path],
    label_map: Mapping[str, Sequence[int]] | None,
    *,
    verbatim: bool = False,
) -> list[Annotation]:
    """Return the annotations of `scan` in `label_paths`.

    Label values take the names that the dataset declares, and `label_map` may select by those.
    With `verbatim`, a label image is not repaired or filled.
    """
    labels = read_case_labels(label_paths, scan, verbatim=verbatim)
    declarations = read_label_declarations(label_paths[0]) if isinstance(labels, Scan) else []
    if not label_map:
        # A region names none of its values.
        names_by_value = {values[0]: name for name, values in declarations if len(values) == 1}
        return [
            replace(annotation, name=names_by_value.get(annotation.value or 0, annotation.name))
            if is_unnamed(annotation)
            else annotation
            for annotation in split_training_labels(scan, labels, verbatim=verbatim)
        ]
    values_by_name = {name.lower(): values for name, values in declarations}
    selected = {name: values or values_by_name.get(name.lower(), []) for name, values in label_map.items()}
    ignored = {IGNORE: values_by_name[IGNORE]} if IGNORE in values_by_name else {}
    return split_training_labels(scan, labels, ignored | selected, verbatim=verbatim)


def _convert_contrast_frames(scan: Scan, label_paths: Sequence[Path]) -> Scan:
    """Return `scan` with its frames as channels, if they are contrasts, as in the Decathlon's files.

    A few frames are taken to be contrasts if their NIfTI labels have no time axis.
    """
    may_be_contrasts = (
        scan.has_time_axis
        and len(scan.data) <= MAX_CONTRASTS
        and files.get_suffix(label_paths[0]) in files.NIFTI_SUFFIXES
    )
    if may_be_contrasts and not read_scan(label_paths[0], as_labels=True).has_time_axis:
        return convert_frames_to_channels(scan)
    return scan
