"""Conversion of the files, arrays and lists that users pass to scans, labels, prompts and corrections."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS
from napari_deform.data.background import is_background_name
from napari_deform.data.corrections import Correction, Pin
from napari_deform.data.drawings import Click, Drawing
from napari_deform.data.labels import RawLabels, split_labels
from napari_deform.data.marks import Mark
from napari_deform.data.starts import Start
from napari_deform.geometry.scan import Array, Scan, as_scan
from napari_deform.io import files
from napari_deform.io.formats.shapes_csv import is_points_csv, read_clicks
from napari_deform.io.labels import (
    parse_structure_name,
    read_case_labels,
    read_dicom_modality,
    read_label_file,
)
from napari_deform.io.scans import read_scan, read_with_options
from napari_deform.model.prompts import split_prompts
from napari_deform.mrep.files import read_mrep
from napari_deform.mrep.shape import MRep

File = str | PathLike[str]
Image = File | Scan | Array
Label = File | Scan | Array | Mapping[str, Array] | Sequence[Drawing] | Sequence[Array]
Prompts = Label | Start | Sequence[File] | Sequence[Drawing | Click | Mark | Correction]


def load_scan(image: Image) -> Scan:
    """Return `image`, which is a path, a scan or an array, as a scan in memory."""
    return read_scan(image) if isinstance(image, str | PathLike) else as_scan(image).load()


def open_scan(image: Image) -> Scan:
    """As `load_scan`, but a lazy 2D `image` stays lazy."""
    if isinstance(image, str | PathLike):
        return read_with_options(Path(image), DEFAULT_READ_OPTIONS, may_be_lazy=True)
    return as_scan(image)


def load_labels(label: Label, scan: Scan) -> RawLabels:
    """Return `label` as drawings, segments or a label image for `scan`. Polygons are in pixel indices."""
    if isinstance(label, str | PathLike):
        return read_case_labels([Path(label)], scan)
    if isinstance(label, Scan):
        return label
    if isinstance(label, Mapping):
        return [drawing for name, polygons in label.items() for drawing in _make_drawings(polygons, name)]
    if isinstance(label, Sequence):
        drawings = [item for item in label if isinstance(item, Drawing)]
        if drawings:
            return drawings
    if len(label) != len(scan.data) and np.shape(label[0])[-1:] == (scan.data.ndim,):  # type: ignore[arg-type]
        return _make_drawings(label, "")
    array = np.asarray(label)
    if array.shape != scan.data.shape and array.ndim == 2 and array.shape[1] <= 4:
        return [Drawing(array.astype(float))]
    return Scan(array, scan.affine)


def _make_drawings(polygons: Sequence[object] | Array, name: str) -> list[Drawing]:
    """Return drawings of `polygons`, which is one polygon (corners, axes) or a list of them."""
    is_list = len(polygons) > 0 and np.ndim(polygons[0]) == 2  # type: ignore[arg-type]
    return [Drawing(np.asarray(vertices, float), name) for vertices in (polygons if is_list else [polygons])]


def load_start(start: Label | MRep | Start | None, scan: Scan) -> Start:
    """Return the `start` argument of `Model.segment` as a `Start` for `scan`."""
    if start is None or isinstance(start, Start):
        return start or Start()
    if isinstance(start, MRep):
        return Start(mreps={"": start})
    if isinstance(start, str | PathLike):
        return read_start([Path(start)], scan)
    if isinstance(start, Sequence | np.ndarray) and len(start) and np.isscalar(start[0]):
        return Start(clicks=[Click(np.asarray(start, float))])
    labels = load_labels(start, scan)
    if isinstance(labels, Scan):
        grid = labels if scan.is_volume and labels.is_volume else scan
        return Start(masks=split_labels(grid, labels))
    return Start([item for item in labels if isinstance(item, Drawing)])


def read_start(paths: Sequence[Path], image: Scan) -> Start:
    """Return the prompts for `image` in `paths`: outlines, Points CSV files, m-reps and masks.

    A mask may be from another scan of the patient.
    """
    drawings = []
    clicks = []
    masks = []
    mreps = {}
    for path in paths:
        structure_name = parse_structure_name(path, image.name)
        suffix = files.get_suffix(path)
        if suffix == files.MREP_SUFFIX:
            mreps[structure_name] = read_mrep(path)
        elif suffix == ".csv" and is_points_csv(path):
            clicks += read_clicks(path, structure_name)
        else:
            has_outlines = (
                suffix in (".csv", *files.IMAGEJ_SUFFIXES) or read_dicom_modality(path) == "RTSTRUCT"
            )
            labels, grid = read_label_file(path, image if has_outlines or not image.is_volume else None)
            if not isinstance(labels, Scan) and all(isinstance(item, Drawing) for item in labels):
                file_drawings = [item for item in labels if isinstance(item, Drawing)]
                drawings += [
                    replace(drawing, name=structure_name or drawing.name) for drawing in file_drawings
                ]
            else:
                masks += [
                    replace(annotation, name=structure_name or annotation.name)
                    for annotation in split_labels(grid, labels)
                ]
    return Start(drawings, clicks, masks, mreps)


def load_prompts(prompts: Prompts | None, scan: Scan) -> Start:
    """Return `prompts` for `scan` as a `Start`. Pins and redrawn planes are its corrections."""
    if not isinstance(prompts, list | tuple):
        return load_start(prompts, scan)  # type: ignore[arg-type]
    if all(isinstance(item, str | PathLike) for item in prompts):
        return read_start(list(map(Path, prompts)), scan)
    if not all(isinstance(item, Drawing | Click | Mark | Correction) for item in prompts):
        return load_start(prompts, scan)
    return Start(
        [item for item in prompts if isinstance(item, Drawing)],
        [item for item in prompts if isinstance(item, Click)],
        corrections=[item for item in prompts if isinstance(item, Correction)],
        marks=[item for item in prompts if isinstance(item, Mark)],
    )


def as_corrections(start: Start, scan: Scan) -> Start:
    """Return `start` as only corrections and marks on `scan`. A click is a pin, unless it is background."""
    if start.mreps:
        raise DeformError("an m-rep is no correction; give outlines, painted slices or points")
    for click in start.clicks:
        click.check_bounds(scan)
    outside_clicks = [click for click in start.clicks if is_background_name(click.name)]
    pins = [Pin(click.position, click.name) for click in start.clicks if click not in outside_clicks]
    outlines, marks = split_prompts(replace(start, clicks=outside_clicks), scan)
    return Start(corrections=[*start.corrections, *outlines, *pins], marks=marks)
