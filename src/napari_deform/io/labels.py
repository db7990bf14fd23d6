"""Reading and writing of labels in any supported format."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.data.annotations import Annotation
from napari_deform.data.drawings import Drawing
from napari_deform.data.labels import (
    RawLabels,
    as_segments,
    split_labels,
    split_training_labels,
    to_filled_labels,
)
from napari_deform.data.segments import Segment, resample_labels
from napari_deform.geometry.masks import paint_masks
from napari_deform.geometry.scan import Scan
from napari_deform.io import files
from napari_deform.io.formats.shapes_csv import read_drawings, write_drawings
from napari_deform.io.scans import import_format, read_with_options, write_scan


def read_dicom_modality(path: Path) -> str:
    """Return the modality of the file at `path`, such as "RTSTRUCT" or "SEG", or "" if it is not DICOM."""
    if not files.is_dicom(path):
        return ""
    return str(import_format("dicom").read_header(path).get("Modality", "other"))


def has_own_grid(path: Path) -> bool:
    """Return whether the label file at `path` holds masks, and not outlines, which need their image."""
    return (
        files.get_suffix(path) not in (".csv", *files.IMAGEJ_SUFFIXES)
        and read_dicom_modality(path) != "RTSTRUCT"
    )


def read_label_file(
    path: Path, image: Scan | None = None, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> tuple[RawLabels, Scan]:
    """Return the labels in the file at `path`, and their grid: `image` if given, or else the file's.

    They are read with the options of `image`, or else with `options`.
    """
    suffix = files.get_suffix(path)
    modality = read_dicom_modality(path)
    with files.wrap_read_errors(path):
        if suffix == files.SLICER_SUFFIX or (
            suffix in files.NRRD_SUFFIXES and import_format("nrrd_files").has_segments(path)
        ):
            return import_format("nrrd_files").read_segments(path, image)
        if modality == "SEG":
            return import_format("dicom_seg").read(path, image)
        if has_own_grid(path):
            return _read_label_image(path, image, image.read_options.without_channels() if image else options)
        if image is None:
            raise DeformError("outlines have no grid of their own; give the image that they belong to")
        if modality == "RTSTRUCT":
            segments = []
            for value, roi in enumerate(import_format("rtstruct").read(path, image), 1):
                segments += roi.to_segments(image, value)
            return segments, image
        if suffix == ".csv":
            return read_drawings(path), image
        return import_format("imagej").read(path, image), image


def _read_label_image(path: Path, image: Scan | None, options: ReadOptions) -> tuple[Scan, Scan]:
    labels = read_with_options(path, options, as_labels=True)
    if labels.channels is not None and not labels.is_colour:
        raise DeformError("these labels have several channels; save each structure as a value, or a file")
    if image is None:
        return labels, labels
    return resample_labels(labels, image), image


def read_case_labels(paths: Sequence[Path], image: Scan, *, verbatim: bool = False) -> RawLabels:
    """Return the labels of `image` from `paths`. Each file `<case>.<structure>.*` is one structure.

    With `verbatim`, such a file is not filled if it looks like an outline.
    """
    names = [parse_structure_name(path, image.name, len(paths) > 1) for path in paths]
    file_labels = [read_label_file(path, image)[0] for path in paths]
    if len(paths) == 1 and not names[0]:
        return file_labels[0]
    if _are_numbered_masks(paths):
        return _merge_numbered_masks(dict(zip(paths, file_labels, strict=True)), image)
    if len(paths) > 1 and not all(names):
        raise DeformError(f"more than one file labels this case: {', '.join(path.name for path in paths)}")
    items: list[Drawing | Segment] = []
    for value, (name, labels) in enumerate(zip(names, file_labels, strict=True), 1):
        items += _assign_structure(labels, image, name, value, verbatim)
    return items


def _are_numbered_masks(paths: Sequence[Path]) -> bool:
    """Return whether `paths` are named as `a_mask`, `a_mask_1` and so on."""
    names = set(map(files.get_case_name, paths))
    first_mask_names = {files.MASK_NUMBER.sub("", name) for name in names}
    return len(names) == len(paths) > 1 and len(first_mask_names) == 1 and first_mask_names <= names


def _merge_numbered_masks(labels_by_path: Mapping[Path, RawLabels], image: Scan) -> Scan:
    """Return the union of binary masks of separate objects, with the label value of the first."""
    union = np.zeros(image.data.shape, bool)
    value = 0
    for path, labels in labels_by_path.items():
        if not isinstance(labels, Scan) or len(np.unique(labels.data)) > 2:
            raise DeformError(f"{path.name} is one of several masks of this case, but is not binary")
        mask = labels.data != 0
        if (union & mask).any():
            raise DeformError(f"{path.name} overlaps another mask of this case; keep one, or merge them")
        union |= mask
        value = value or int(labels.data.max())
    return image.with_data(union * value)


def _assign_structure(
    labels: RawLabels, image: Scan, name: str, value: int, verbatim: bool
) -> list[Drawing | Segment]:
    """Return all of `labels` as parts of one structure with `name` and `value`."""
    if isinstance(labels, Scan):
        # An empty mask is valid: the organ lies outside the scan.
        if not labels.data.any():
            return []
        labels = as_segments(
            split_training_labels(image, labels.with_data(labels.data != 0), verbatim=verbatim)
        )
    return [
        replace(item, name=name, value=value) if isinstance(item, Segment) else replace(item, name=name)
        for item in labels
    ]


def write_labels(path: Path, labels: RawLabels, image: Scan) -> None:
    """Write the `labels` of `image` to `path`, in the format given by its suffix."""
    suffix = files.get_suffix(path)
    drawings = [] if isinstance(labels, Scan) else [item for item in labels if isinstance(item, Drawing)]
    with prefix_errors(path):
        if suffix == ".csv":
            write_drawings(path, drawings or _trace_drawings(split_labels(image, labels), stores_names=False))
        elif suffix == ".zip":
            drawings = drawings or _trace_drawings(split_labels(image, labels), stores_names=True)
            with files.write_atomically(path) as temp_path:
                import_format("imagej").write(temp_path, drawings, image)
        elif suffix == ".dcm":
            with files.write_atomically(path) as temp_path:
                _write_rtstruct(temp_path, labels, image, has_drawings=bool(drawings))
        elif suffix == files.SLICER_SUFFIX:
            with files.write_atomically(path) as temp_path:
                nrrd_files = import_format("nrrd_files")
                nrrd_files.write_segments(temp_path, as_segments(split_labels(image, labels)), image)
        elif suffix == ".seg.dcm":
            with files.write_atomically(path) as temp_path:
                import_format("dicom_seg").write(temp_path, as_segments(split_labels(image, labels)), image)
        else:
            write_scan(path, image.with_data(flatten_labels(labels, image)))


def _write_rtstruct(path: Path, labels: RawLabels, image: Scan, has_drawings: bool) -> None:
    rtstruct = import_format("rtstruct")
    annotations = split_labels(image, labels)
    if has_drawings:
        rois = [rtstruct.convert_to_roi(annotation.drawings, image) for annotation in annotations]
    else:
        rois = [rtstruct.trace_roi(segment, image) for segment in as_segments(annotations)]
    rtstruct.write(path, rois, image)


def flatten_labels(labels: RawLabels, image: Scan, allow_overlaps: bool = False) -> np.ndarray:
    """Return `labels` as one label array on the grid of `image`.

    A nested structure overwrites its parent. A partial overlap raises `DeformError`, unless `allow_overlaps`.
    """
    if isinstance(labels, Scan):
        return to_filled_labels(labels.data)
    segments = as_segments(split_labels(image, labels))
    data = np.zeros(image.data.shape, np.min_scalar_type(max(segment.value for segment in segments)))
    paint_masks(data, [(segment.box, segment.mask, segment.value) for segment in segments])
    if not allow_overlaps:
        _check_no_partial_overlap(segments, image)
    return data


def _check_no_partial_overlap(segments: Sequence[Segment], image: Scan) -> None:
    for pair in combinations(segments, 2):
        smaller, larger = sorted(pair, key=lambda segment: np.count_nonzero(segment.mask))
        covered_fraction = larger.to_full_mask(image)[smaller.box][smaller.mask].mean()
        if 0.05 < covered_fraction < 0.95:
            raise DeformError(
                f"{smaller.name} overlaps another structure, which one label image cannot hold; pick "
                "structures with --label, or write .seg.nrrd"
            )


def _trace_drawings(annotations: Sequence[Annotation], stores_names: bool) -> list[Drawing]:
    """Return the outlines of `annotations`. Without `stores_names`, a format has ambiguous holes."""
    if not stores_names and len(annotations) > 1:
        has_holes = any(len(piece) > 1 for annotation in annotations for _, piece in annotation.pieces)
        if has_holes:
            raise DeformError("a Shapes CSV cannot tell a hole from another structure; pick one with --label")
    return [drawing for annotation in annotations for drawing in annotation.as_drawings()]


def parse_structure_name(path: Path, case_name: str, has_sibling_files: bool = False) -> str:
    """Return the structure name in the file name of `path`, or "" if there is none.

    It is "inner" for `<case_name>.inner`. With `has_sibling_files`, which means that the case has several
    label files, it is also "inner" for `inner_mask` and for a BIDS name with `_label-inner`.
    """
    name = files.LABEL_ENDING.sub("", files.get_case_name(path))
    if name.lower().startswith(f"{case_name.lower()}."):
        return name[len(case_name) + 1 :]
    if not has_sibling_files:
        return ""
    if match := files.BIDS_LABEL.search(name):
        return match[1]
    # The case's name may identify a patient, so it must not become part of a structure's name.
    return re.sub(rf"(^|[-_. ]){re.escape(case_name)}([-_. ]|$)", " ", name, flags=re.I).strip()
