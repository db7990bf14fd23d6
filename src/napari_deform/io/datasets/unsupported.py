"""Errors that name a label format which cannot be read, for a directory with no usable labels."""

from pathlib import Path

from napari_deform.core.errors import DeformError
from napari_deform.io.files import MARKUP_SUFFIXES, MREP_SUFFIX, get_suffix

MESH_MESSAGE = "only `shapes` reads meshes, as PLY, STL, OBJ or legacy VTK; convert them to masks"
MESSAGES_BY_SUFFIX = {
    ".npy": "Cellpose's .npy files are pickles, which are never loaded; export the masks as PNG or TIFF",
    ".geojson": "QuPath's GeoJSON cannot be read; export the annotations as PNG or TIFF masks",
    ".json": "JSON labels, such as labelme's, cannot be read; export them as PNG masks",
} | dict.fromkeys((".stl", ".ply", ".vtk", ".vtp", ".obj"), MESH_MESSAGE)


def check_no_unsupported_labels(directory: Path) -> None:
    """Raise `DeformError` if a file directly in `directory` has one of `MESSAGES_BY_SUFFIX`."""
    for path in sorted(directory.glob("[!.]*")):
        is_supported = path.name == "dataset.json" or get_suffix(path) in (*MARKUP_SUFFIXES, MREP_SUFFIX)
        # A JSON file beside a NIfTI image is a BIDS sidecar.
        is_sidecar = path.with_suffix(".nii").exists() or path.with_suffix(".nii.gz").exists()
        if path.suffix.lower() in MESSAGES_BY_SUFFIX and not is_supported and not is_sidecar:
            raise DeformError(f"{path}: {MESSAGES_BY_SUFFIX[path.suffix.lower()]}")
