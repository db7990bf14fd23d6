"""Utilities for all readers and writers: file names, size limits, error wrapping and atomic writes."""

import math
import ntpath
import re
import secrets
import shutil
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from napari_deform.core.errors import DeformError, FileInUseError, prefix_errors

MAX_VOXELS = 2**30
MAX_VERTICES = 2_000_000
MAX_BYTES = 2**28  # of a table or model, uncompressed

NIFTI_SUFFIXES = (".nii.gz", ".nii", ".hdr", ".hdr.gz", ".mgz", ".mgh")
SLICER_SUFFIX = ".seg.nrrd"
NRRD_SUFFIXES = (".nrrd", ".nhdr", SLICER_SUFFIX)
METAIMAGE_SUFFIXES = (".mha", ".mhd")
OME_TIFF_SUFFIXES = (".ome.tiff", ".ome.tif")
TIFF_SUFFIXES = (*OME_TIFF_SUFFIXES, ".tiff", ".tif")
LOSSY_SUFFIXES = (".jpg", ".jpeg")
BITMAP_SUFFIXES = (".png", ".bmp", *LOSSY_SUFFIXES)
SCAN_SUFFIXES = (*NIFTI_SUFFIXES, *NRRD_SUFFIXES, *METAIMAGE_SUFFIXES, *TIFF_SUFFIXES, *BITMAP_SUFFIXES)
DICOM_SUFFIXES = (".dcm", ".seg.dcm", ".ima")
IMAGEJ_SUFFIXES = (".roi", ".zip")
MARKUP_SUFFIXES = (".mrk.json", ".fcsv")
MREP_SUFFIX = ".mrep.json"
LABEL_ENDING = re.compile(
    r"([-_. ]|^)(masks?|segs?|segmentations?|gt|labels?|annotation|truth|cp_masks|simple segmentation)$", re.I
)
MASK_NUMBER = re.compile(r"(?<=_mask)_\d+$", re.I)  # `a_mask_1` has a further object, beside `a_mask`
BIDS_LABEL = re.compile(r"_(?:label|desc|seg)-([a-z0-9]+)(_.*)?$", re.I)  # follows the image's name
LABEL_SUFFIXES = (*SCAN_SUFFIXES, *IMAGEJ_SUFFIXES, *MARKUP_SUFFIXES, ".csv", MREP_SUFFIX)
ZARR_SUFFIXES = (".ome.zarr", ".zarr")
READABLE_MESH_SUFFIXES = (".ply", ".stl", ".vtk", ".obj")
ALL_SUFFIXES = (*LABEL_SUFFIXES, *DICOM_SUFFIXES, *ZARR_SUFFIXES, *READABLE_MESH_SUFFIXES, ".deform")
UNSAFE_CHARACTER = re.compile(r"[^\w ()+-]")  # in a file name


def get_suffix(path: Path) -> str:
    """Return the longest of `ALL_SUFFIXES` that `path` ends with in any letter case, or "" if none."""
    matches = (suffix for suffix in ALL_SUFFIXES if path.name.lower().endswith(suffix))
    return max(matches, key=len, default="")


def get_case_name(path: Path) -> str:
    """Return the normalised name of `path`, without its suffix."""
    # macOS stores accents decomposed, and other systems composed. Table cells lose surrounding spaces.
    return unicodedata.normalize("NFC", _get_stem(path)).strip()


def _get_stem(path: Path) -> str:
    return path.name[: len(path.name) - len(get_suffix(path))]


def sanitize_file_name(text: str) -> str:
    """Return `text` as a name that is valid on every file system."""
    name = UNSAFE_CHARACTER.sub("_", unicodedata.normalize("NFC", text).strip())
    return f"{name}_" if ntpath.isreserved(name) else name


def make_file_names(texts: Collection[str]) -> dict[str, str]:
    """Return a sanitised file name for each of `texts`. Names that collide, ignoring case, are numbered."""
    counts = Counter(sanitize_file_name(text).casefold() for text in texts)
    used_names = set(counts)
    names = {}
    for text in sorted(texts):
        name = sanitize_file_name(text)
        if counts[name.casefold()] > 1:
            candidates = (f"{name} ({index})" for index in count(1))
            name = next(candidate for candidate in candidates if candidate.casefold() not in used_names)
            used_names.add(name.casefold())
        names[text] = name
    return names


def is_dicom(path: Path) -> bool:
    """Return whether `path` is DICOM, by its suffix or, as scanners often write none, by its content."""
    if not path.is_file() or path.name.startswith("."):
        return False
    if suffix := get_suffix(path):
        return suffix in DICOM_SUFFIXES
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def is_zarr(path: Path) -> bool:
    """Return whether `path` is a Zarr store, by its metadata files."""
    return path.is_dir() and any((path / name).exists() for name in ("zarr.json", ".zarray", ".zgroup"))


def check_not_input(input_paths: Iterable[Path], output_paths: Iterable[Path]) -> None:
    """Raise `DeformError` if one of `output_paths` is one of `input_paths`, or the directory of one."""
    resolved_outputs = {path.resolve() for path in output_paths}
    for path in input_paths:
        if {path.resolve(), path.resolve().parent, path.parent.resolve()} & resolved_outputs:
            raise DeformError(f"{path}: results would replace this input; choose another output path")


def check_voxel_count(shape: Sequence[int]) -> None:
    """Raise `DeformError` if an array of `shape` would exceed `MAX_VOXELS`."""
    if math.prod(map(int, shape)) > MAX_VOXELS:
        raise DeformError(f"it claims {' × '.join(map(str, shape))} voxels; the limit is {MAX_VOXELS:,}")


def check_byte_count(byte_count: int) -> None:
    """Raise `DeformError` if `byte_count` exceeds `MAX_BYTES`."""
    if byte_count > MAX_BYTES:
        raise DeformError(f"it holds {byte_count:,} bytes; the limit is {MAX_BYTES:,}")


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception in the context, such as a format library's, to a `DeformError` naming `path`."""
    with prefix_errors(path):
        if not path.exists():
            raise DeformError("there is no such file or directory")
        try:
            yield
        except DeformError:
            raise
        except MemoryError as error:
            raise DeformError("there is not enough free memory to open it") from error
        except Exception as error:
            message_lines = str(error).strip().splitlines()
            cause = message_lines[0] if message_lines else type(error).__name__
            raise DeformError(f"the file is damaged, cut short or of another format ({cause})") from error


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert any `OSError` in the context to a `DeformError` naming `path`."""
    try:
        yield
    except OSError as error:
        raise DeformError(f"{path}: cannot be written ({error.strerror or error})") from error


def check_writable(path: Path) -> None:
    """Raise `DeformError` if no file can be written at `path`. Nothing is left behind."""
    if path.is_dir():
        raise DeformError(f"{path}: cannot be written (it is a directory)")
    with wrap_write_errors(path):
        existing_parent = next(parent for parent in path.absolute().parents if parent.exists())
        create_unique_directory(existing_parent).rmdir()


def create_unique_directory(parent: Path, prefix: str = ".") -> Path:
    """Create and return a directory in `parent`, whose name is `prefix` and random characters.

    Unlike that of `mkdtemp`, it has its parent's permissions. On Windows, a file that is moved out of an
    owner-only directory remains owner-only.
    """
    directory = parent / f"{prefix}{secrets.token_hex(6)}"
    directory.mkdir()
    return directory


def replace_file(source: Path, target: Path) -> None:
    """Move `source` to `target`, or raise `FileInUseError` if an existing `target` cannot be replaced."""
    try:
        source.replace(target)
    except PermissionError as error:
        if not target.is_file():
            raise
        raise FileInUseError(
            f"{target}: cannot be replaced; close it in the program that has it open"
        ) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` only if the context exits without an error."""
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temp_directory = create_unique_directory(path.parent)
        try:
            # The format libraries require a lower-case suffix.
            temp_path = temp_directory / (unicodedata.normalize("NFC", _get_stem(path)) + get_suffix(path))
            yield temp_path
            # Some formats store their pixels in a second file, which must be moved before the header.
            companion_paths = [entry for entry in temp_directory.iterdir() if entry != temp_path]
            for companion_path in companion_paths:
                replace_file(companion_path, path.with_name(companion_path.name))
            replace_file(temp_path, path)
        finally:
            shutil.rmtree(temp_directory, ignore_errors=True)
