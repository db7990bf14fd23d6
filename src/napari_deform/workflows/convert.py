"""Converting scans, masks, contours, structure sets and m-reps."""

import filecmp
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.data.annotations import Annotation
from napari_deform.data.labels import LabelMap, as_segments, split_labels
from napari_deform.geometry.scan import Scan
from napari_deform.io import files
from napari_deform.io.labels import read_dicom_modality, read_label_file, write_labels
from napari_deform.io.scans import read_with_options, write_scan
from napari_deform.mrep.files import MESH_SUFFIXES, read_mrep, write_mrep
from napari_deform.mrep.from_annotations import fit_annotation
from napari_deform.mrep.shape import MRep

LABEL_ONLY_SUFFIXES = (files.SLICER_SUFFIX, ".seg.dcm", ".csv", *files.IMAGEJ_SUFFIXES)
SHAPE_SUFFIXES = (*MESH_SUFFIXES, files.MREP_SUFFIX)
DATA_SUFFIXES = {".hdr": ".img", ".hdr.gz": ".img.gz", ".mhd": ".zraw", ".nhdr": ".raw.gz"}


def convert_file(
    source: Path,
    output_path: Path,
    like: Path | None,
    label_map: LabelMap | None,
    *,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    overwrite: bool = False,
) -> None:
    """Write `source` in the format that the suffix of `output_path` names.

    With `like`, the source is labels, and the output is on that image's grid. `label_map` picks, merges and
    names label values. Unless `overwrite`, an existing file with other content raises `DeformError`.
    """
    files.check_not_input([source, *filter(None, [like])], [output_path])
    files.check_writable(output_path)
    existing_paths = [path for path in _list_output_paths(output_path) if path.exists()]
    if existing_paths and not overwrite:
        with TemporaryDirectory() as temp_directory:
            _convert(source, Path(temp_directory, output_path.name), like, label_map, options)
            for path in existing_paths:
                if not filecmp.cmp(path, Path(temp_directory, path.name), shallow=False):
                    raise DeformError(f"{path}: this file exists; choose another name, or pass --overwrite")
    _convert(source, output_path, like, label_map, options)


def _list_output_paths(output_path: Path) -> list[Path]:
    """Return `output_path`, and the data file that its format keeps beside a header."""
    suffix = files.get_suffix(output_path)
    if suffix not in DATA_SUFFIXES:
        return [output_path]
    return [output_path, output_path.with_name(files.get_case_name(output_path) + DATA_SUFFIXES[suffix])]


def _convert(
    source: Path, output_path: Path, like: Path | None, label_map: LabelMap | None, options: ReadOptions
) -> None:
    image = read_with_options(like, options) if like else None
    if files.get_suffix(source) == files.MREP_SUFFIX:
        _convert_mrep(source, output_path, image)
        return
    needs_labels = files.get_suffix(output_path) in (*LABEL_ONLY_SUFFIXES, *SHAPE_SUFFIXES, ".dcm")
    if _is_label_file(source) or image or label_map or needs_labels:
        _convert_labels(source, output_path, image, label_map, options)
    else:
        write_scan(output_path, read_with_options(source, options))


def _is_label_file(path: Path) -> bool:
    return files.get_suffix(path) in LABEL_ONLY_SUFFIXES or read_dicom_modality(path) in ("RTSTRUCT", "SEG")


def _convert_mrep(source: Path, output_path: Path, image: Scan | None) -> None:
    mrep = read_mrep(source)
    if files.get_suffix(output_path) in SHAPE_SUFFIXES:
        write_mrep(output_path, mrep)
    elif image is None or not image.is_volume:
        raise DeformError(f"{source}: an m-rep has no grid of its own; give a volume with --like")
    else:
        write_labels(output_path, image.with_data(mrep.as_mask(image)), image)


def _convert_labels(
    source: Path, output_path: Path, image: Scan | None, label_map: LabelMap | None, options: ReadOptions
) -> None:
    labels, grid = read_label_file(source, image, options)
    with prefix_errors(source):
        annotations = split_labels(grid, labels, label_map)
        mrep = _fit_single_mrep(annotations) if files.get_suffix(output_path) in SHAPE_SUFFIXES else None
    if mrep:
        write_mrep(output_path, mrep)
        return
    if label_map:
        labels = [
            item for annotation in annotations for item in annotation.drawings or as_segments([annotation])
        ]
    write_labels(output_path, labels, grid)


def _fit_single_mrep(annotations: Sequence[Annotation]) -> MRep:
    if len(annotations) > 1:
        names = ", ".join(annotation.name for annotation in annotations)
        raise DeformError(f"it holds {names}; pick one with --label")
    fit = fit_annotation(annotations[0])
    if fit.doubt:
        raise DeformError(fit.doubt)
    return fit.mrep
