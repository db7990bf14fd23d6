"""A result as one file of named, coloured structures, for treatment planning, 3D Slicer, QuPath or Fiji."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from napari_deform.core.errors import DeformError
from napari_deform.data.segments import Segment, make_segments
from napari_deform.data.structures import Structure
from napari_deform.geometry.scan import Scan
from napari_deform.io import files
from napari_deform.io.formats import geojson
from napari_deform.io.scans import import_format
from napari_deform.model.mask_fits import fill_fits, trace_stack
from napari_deform.model.result import Segmentation

FORMATS = {
    "rtstruct": ".dcm",
    "seg": ".seg.dcm",
    "slicer": files.SLICER_SUFFIX,
    "geojson": ".geojson",
    "imagej": ".zip",
}


def check_format(format: str | None) -> None:
    """Raise `DeformError` unless `format` is None or one of `FORMATS`, in any letter case."""
    if format is not None and format.lower() not in FORMATS:
        raise DeformError(f"there is no format {format!r}; choose {', '.join(FORMATS)}")


def write_structures(directory: Path, name: str, result: Segmentation, format: str, automatic: bool) -> None:
    """Write `result` in `format` as `structures/<name>` under `directory`.

    Unlike in the mask, structures may overlap. `automatic` is false if a person began the outlines.
    """
    format = format.lower()
    path = directory / "structures" / f"{name}{FORMATS[format]}"
    if format in ("geojson", "imagej"):
        _write_outlines(path, result, format)
        return
    algorithm_type = "AUTOMATIC" if automatic else "SEMIAUTOMATIC"
    structures = dict.fromkeys([*result.structures, *(fit.structure for fit in result.fits)])
    segments_by_structure = {
        structure: make_segments(
            structure.name, structure.value, result.fill_structure(structure), structure.display_colour
        )
        for structure in structures
    }
    all_segments = [segment for segments in segments_by_structure.values() for segment in segments]
    if not all_segments and format != "rtstruct":  # only a structure set can list an empty structure
        return
    with files.write_atomically(path) as temp_path:
        if format == "rtstruct":
            _write_rtstruct(temp_path, segments_by_structure, result.scan, algorithm_type)
        elif format == "seg":
            import_format("dicom_seg").write(temp_path, all_segments, result.scan, algorithm_type)
        else:
            import_format("nrrd_files").write_segments(temp_path, all_segments, result.scan)


def _write_outlines(path: Path, result: Segmentation, format: str) -> None:
    """Write an outline for each instance on each plane. An m-rep gives those of its mask."""
    scan = result.scan
    fits = []
    for fit in result.fits:
        fits += (
            trace_stack(fit.structure, fill_fits([fit], scan), scan, 0) if fit.shape.spans_slices else [fit]
        )
    with files.write_atomically(path) as temp_path:
        if format == "geojson":
            geojson.write(temp_path, fits, scan)
        else:
            drawings = [item for fit in fits for item in fit.shape.to_drawings(scan, fit.structure.name)]
            import_format("imagej").write(temp_path, drawings, scan)


def _write_rtstruct(
    path: Path, segments_by_structure: Mapping[Structure, Sequence[Segment]], scan: Scan, algorithm_type: str
) -> None:
    rtstruct = import_format("rtstruct")
    rois = []
    for structure, segments in segments_by_structure.items():
        if segments:
            rois.append(rtstruct.trace_roi(segments[0], scan))
        else:
            rois.append(rtstruct.Roi(structure.name, structure.display_colour, []))
    rtstruct.write(path, rois, scan, algorithm_type)
