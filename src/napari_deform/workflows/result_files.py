"""Writing and reading one case's files in an output directory."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_deform.data.corrections import Redrawn
from napari_deform.data.fits import Fit, Shape
from napari_deform.data.instances import assign_instance_ids
from napari_deform.data.labels import to_integer_labels
from napari_deform.data.segments import resample_labels
from napari_deform.data.structures import Structure
from napari_deform.geometry.scan import Scan
from napari_deform.io import files
from napari_deform.io.datasets.cases import Case
from napari_deform.io.formats import bitmaps, tiff
from napari_deform.io.formats.constraints import read_corrections, write_corrections
from napari_deform.io.outputs.thumbnails import render_thumbnail
from napari_deform.io.scans import read_scan, write_scan
from napari_deform.model.corrections import attach_corrections, collect_corrections
from napari_deform.model.result import Segmentation
from napari_deform.model.tracing import trace_labels
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.snake.shape import PlaneShape

KINDS: tuple[type[Shape], ...] = (MedialShape, PlaneShape)


def get_mask_path(directory: Path, case: Case) -> Path:
    return directory / "masks" / case.mask_name


def get_document_path(directory: Path, case_name: str) -> Path:
    return directory / "documents" / f"{case_name}.json"


def get_shape_paths(directory: Path, stem: str) -> list[Path]:
    """Return every path in `directory` that may hold the shapes of the structure with this file `stem`."""
    return [path for kind in KINDS for path in kind.get_output_paths(directory, stem)] + [
        _get_constraints_path(directory, stem)
    ]


def make_result_stems(case_name: str, structure_names: Collection[str]) -> dict[str, str]:
    """Return the file stem of each of `structure_names`: `case_name`, plus the structure if several."""
    if len(structure_names) == 1:
        return dict.fromkeys(structure_names, case_name)
    return {name: f"{case_name}.{stem}" for name, stem in files.make_file_names(structure_names).items()}


def find_result_stems(directory: Path, case_name: str, structure_names: Collection[str]) -> dict[str, str]:
    """As `make_result_stems` of `case_name` and `structure_names`, for reading from `directory`.

    Releases before 0.3.0 did not number colliding names. Such files are used unless two structures share one.
    """
    stems = make_result_stems(case_name, structure_names)
    old_stems = {name: f"{case_name}.{files.UNSAFE_CHARACTER.sub('_', name)}" for name in structure_names}
    old_paths = {
        name: [path for path in get_shape_paths(directory, stem) if path.exists()]
        for name, stem in old_stems.items()
    }
    for name, paths in old_paths.items():
        other_paths = [path for other in old_paths if other != name for path in old_paths[other]]
        is_shared = any(path.samefile(other_path) for path in paths for other_path in other_paths)
        has_current_files = any(path.exists() for path in get_shape_paths(directory, stems[name]))
        if paths and not is_shared and not has_current_files:
            stems[name] = old_stems[name]
    return stems


def write_result(directory: Path, case: Case, result: Segmentation, stems: Mapping[str, str]) -> list[Path]:
    """Write the mask, instances and shapes of the `result` of `case` into `directory`; return the paths.

    `stems` has the file stem of each structure name.
    """
    scan = result.scan
    paths = [get_mask_path(directory, case)]
    write_scan(paths[0], scan.with_data(result.mask))
    if any(fit.instance > 1 for fit in result.fits):
        paths.append(_write_instances(directory / "instances" / case.mask_name, result))
    for name, stem in stems.items():
        fits = [fit for fit in result.fits if fit.structure.name == name]
        paths += _write_shapes(directory, stem, fits, scan)
    return paths


def _write_instances(path: Path, result: Segmentation) -> Path:
    """Write the instance ids of `result` to `path`, or to a TIFF if a bitmap cannot hold them; return it."""
    scan = result.scan
    suffix = files.get_suffix(path)
    needs_32_bits = max(fit.instance for fit in result.fits) > bitmaps.MAX_VALUE
    if not (
        needs_32_bits and scan.data.ndim == 2 and suffix in (*files.BITMAP_SUFFIXES, *files.TIFF_SUFFIXES)
    ):
        write_scan(path, scan.with_data(result.instances))
        return path
    if suffix in files.BITMAP_SUFFIXES:
        path = path.with_suffix(".tif")
    # The whole image would take four times the memory of the scan.
    grid = scan.with_data(np.broadcast_to(np.uint32(0), scan.data.shape))
    with files.write_atomically(path) as temp_path:
        tiff.write_tiff(temp_path, grid, result.iter_instance_strips(tiff.STRIP_ROW_COUNT))
    return path


def write_thumbnail(directory: Path, case: Case, result: Segmentation) -> None:
    with files.write_atomically(directory / "thumbnails" / f"{case.name}.png") as temp_path:
        temp_path.write_bytes(render_thumbnail(result.scan, result.mask))


def write_uncertainty(directory: Path, stem: str, fits: Sequence[Fit]) -> None:
    """Write the uncertainty at every vertex of `fits`, in order, under `stem` in `directory`."""
    if fits:
        with files.write_atomically(_get_uncertainty_path(directory, stem)) as temp_path:
            np.save(temp_path, np.concatenate([fit.uncertainty for fit in fits]).astype(np.float32))


def read_fits(directory: Path, case: Case, stem: str, structure: Structure, scan: Scan) -> list[Fit]:
    """Return the fits of `structure` on the `scan` of `case`, from the files `stem` in `directory`.

    With no such files, they are traced from the mask.
    """
    kinds = [kind for kind in KINDS if kind.get_output_paths(directory, stem)[0].exists()]
    shapes = [shape for kind in kinds for shape in kind.read(scan, directory, stem)]
    if not shapes:
        return _trace_structure(get_mask_path(directory, case), structure, scan)
    fits = assign_instance_ids([Fit.from_drawn_shape(structure, shape) for shape in shapes])
    if (constraints_path := _get_constraints_path(directory, stem)).exists():
        corrections = read_corrections(constraints_path, structure.name)
        if not shapes[0].size_column:  # the constraints file does not say whether an outline is open
            corrections = [_make_open(item) if isinstance(item, Redrawn) else item for item in corrections]
        fits = attach_corrections(fits, corrections, scan)
    return _read_uncertainty(_get_uncertainty_path(directory, stem), fits)


def _get_constraints_path(directory: Path, stem: str) -> Path:
    return directory / "constraints" / f"{stem}.json"


def _get_uncertainty_path(directory: Path, stem: str) -> Path:
    return directory / "uncertainty" / f"{stem}.npy"


def _write_shapes(directory: Path, stem: str, fits: Sequence[Fit], scan: Scan) -> list[Path]:
    paths = []
    if corrections := collect_corrections(fits):
        paths.append(_get_constraints_path(directory, stem))
        write_corrections(paths[0], corrections)
    for kind in KINDS:
        if shapes := [fit.shape for fit in fits if isinstance(fit.shape, kind)]:
            kind.write(shapes, scan, directory, stem)
            paths += kind.get_output_paths(directory, stem)
    return paths


def _make_open(redrawn: Redrawn) -> Redrawn:
    return replace(redrawn, drawings=tuple(replace(drawing, is_open=True) for drawing in redrawn.drawings))


def _trace_structure(mask_path: Path, structure: Structure, scan: Scan) -> list[Fit]:
    if not mask_path.exists():
        return []
    labels = to_integer_labels(resample_labels(read_scan(mask_path, as_labels=True), scan).data)
    return trace_labels(scan, np.where(labels == structure.value, labels, 0), {structure.value: structure})


def _read_uncertainty(path: Path, fits: list[Fit]) -> list[Fit]:
    """Return `fits` with the uncertainty in `path`, unless it is missing or is of other shapes."""
    if not path.exists():
        return fits
    with files.wrap_read_errors(path):
        uncertainty = np.array(np.load(path, mmap_mode="r"), float)
    ends = np.cumsum([len(fit.shape.points) for fit in fits])
    if uncertainty.shape != (ends[-1],):
        return fits
    parts = np.split(uncertainty, ends[:-1])
    return [replace(fit, uncertainty=part) for fit, part in zip(fits, parts, strict=True)]
