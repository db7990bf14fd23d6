"""The paths of one scan in a dataset, and of the files that belong to it."""

import glob
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.geometry.scan import Scan
from napari_deform.io import files
from napari_deform.io.files import get_case_name, get_suffix
from napari_deform.io.scans import read_series, read_with_options
from napari_deform.io.slice_directories import list_slice_paths

DETACHED_HEADER_SUFFIXES = (".hdr", ".hdr.gz", ".nhdr", ".mhd")


@dataclass(frozen=True)
class Case:
    name: str
    image_path: Path
    label_paths: tuple[Path, ...] = ()  # labels or prompts
    series_paths: tuple[Path, ...] = ()  # the image's files, if it is DICOM
    group: str = ""
    channel_paths: tuple[Path, ...] = ()  # the channels after the first, which is `image_path`
    correction_paths: tuple[Path, ...] = ()
    read_options: ReadOptions = DEFAULT_READ_OPTIONS

    def read_image(self, may_be_lazy: bool = False) -> Scan:
        """Return the scan with all its channels, named after the case. See `read_with_options`."""
        if self.series_paths:
            scan = read_series(self.series_paths, self.name, options=self.read_options)
        else:
            scan = read_with_options(self.image_path, self.read_options, may_be_lazy=may_be_lazy)
        scan = replace(scan, name=self.name, patient_id=self.group or scan.patient_id)
        channel_arrays = [scan.data]
        for path in self.channel_paths:
            channel = read_with_options(path, self.read_options)
            has_same_shape = channel.data.shape == scan.data.shape
            if not has_same_shape or not np.allclose(channel.affine, scan.affine, atol=0.01):
                raise DeformError(f"{path}: this channel is not on the grid of {self.image_path.name}")
            channel_arrays.append(channel.data)
        return scan.with_channels(np.stack(channel_arrays, -1)) if self.channel_paths else scan

    @property
    def input_paths(self) -> tuple[Path, ...]:
        return (
            *(self.series_paths or [self.image_path]),
            *self.channel_paths,
            *self.label_paths,
            *self.correction_paths,
        )

    def resolve_image(self) -> Path:
        """Return a path that identifies the image, however the case was found."""
        return (self.series_paths[0] if self.series_paths else self.image_path).resolve()

    def find_companion_files(self) -> list[Path]:
        """Return the pixel data files of detached headers, and the contents of scan directories."""
        companion_paths = []
        for path in self.input_paths:
            if get_suffix(path) in DETACHED_HEADER_SUFFIXES:
                companion_paths += sorted(path.parent.glob(f"{glob.escape(get_case_name(path))}.*"))
        for path in self.input_paths:
            if path.is_dir():
                companion_paths += sorted(path.rglob("*") if files.is_zarr(path) else path.iterdir())
        return companion_paths

    def resolve_paths(self) -> Case:
        """Return the case with absolute paths, for a worker that has another working directory."""
        return replace(
            self,
            image_path=self.image_path.absolute(),
            label_paths=tuple(map(Path.absolute, self.label_paths)),
            series_paths=tuple(map(Path.absolute, self.series_paths)),
            channel_paths=tuple(map(Path.absolute, self.channel_paths)),
            correction_paths=tuple(map(Path.absolute, self.correction_paths)),
        )

    @property
    def mask_name(self) -> str:
        """The mask's file name: the image's, unless that format is unsuitable or the stem is not `name`."""
        suffix = get_suffix(self.image_path)
        if not self.series_paths and (files.is_zarr(self.image_path) or list_slice_paths(self.image_path)):
            return f"{self.name}.tif"
        if self.series_paths or suffix not in files.SCAN_SUFFIXES or suffix == files.SLICER_SUFFIX:
            return f"{self.name}.nii.gz"
        if suffix in files.LOSSY_SUFFIXES:
            return f"{self.name}.png"
        return self.image_path.name if get_case_name(self.image_path) == self.name else self.name + suffix
