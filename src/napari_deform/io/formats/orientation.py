"""Reorientation, without resampling, between a file's axis order and that of a `Scan`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel import orientations

from napari_deform.core.errors import DeformError
from napari_deform.geometry.scan import Array, Scan

SCAN_ORIENTATION = orientations.axcodes2ornt("IPL")
LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])  # also its own inverse


@dataclass(frozen=True, eq=False)
class FileGrid:
    """A file's voxel layout, with axes (x, y, z, time), of which the last two may be missing."""

    shape: tuple[int, ...]
    affine: Array  # voxel indices to RAS mm

    def __post_init__(self) -> None:
        if not np.isfinite(self.affine).all() or np.linalg.matrix_rank(self.affine[:3, :3]) < 3:
            raise DeformError("its header gives no usable voxel size or orientation")
        spatial_axis_count = sum(size > 1 for size in self.shape[:3])
        extra_axis_count = sum(size > 1 for size in self.shape[3:])
        if extra_axis_count > 1 or spatial_axis_count < 2:
            raise DeformError(
                f"its shape {self.shape} is not a 2D image, a volume or a time series of either"
            )

    @classmethod
    def from_scan(cls, scan: Scan) -> FileGrid:
        """Return the grid of the file that `scan` was read from, or else one with its axes reversed."""
        if scan.source is not None:
            return scan.source.grid
        volume = scan.as_volume()
        spatial_shape = volume.data.shape[:-4:-1]
        time_shape = volume.data.shape[:-3]
        return cls((*spatial_shape, *time_shape), volume.affine[:, [2, 1, 0, 3]])

    @property
    def volume_shape(self) -> tuple[int, ...]:
        """The sizes of all three spatial axes, in the scan's order."""
        return tuple((*self.shape, 1)[int(axis)] for axis in self._scan_to_file[:, 0])

    @property
    def volume_affine(self) -> Array:
        """The affine from indices into `volume_shape` to RAS mm."""
        return self.affine @ orientations.inv_ornt_aff(self._file_to_scan, (*self.shape, 1)[:3])

    def to_scan(self, data: Array, name: str, header: Any = None) -> Scan:
        """Return `data`, which is in file order, as a scan called `name` that retains `header`.

        Time becomes the first axis, and a volume of one slice becomes a 2D image.
        """
        data_4d = data.reshape(*(*self.shape, 1)[:3], -1)
        frames = np.moveaxis(orientations.apply_orientation(data_4d, self._file_to_scan), 3, 0)
        affine = self.volume_affine
        if 1 in self.volume_shape:
            spacing = np.linalg.norm(affine[:3, :3], axis=0)[np.array(self.volume_shape) > 1]
            affine = np.diag([*spacing, 1.0])
        native_endian_data = frames.squeeze().astype(frames.dtype.newbyteorder("="), copy=False)
        return Scan(native_endian_data, affine, name, "mm", FileSource(self, header))

    def to_multichannel_scan(self, data: Array, name: str, header: Any = None, *, is_colour: bool) -> Scan:
        """Return `to_scan(data, name, header)` for a last axis of channels, which are RGB if `is_colour`."""
        scans = [self.to_scan(channel, name, header) for channel in np.moveaxis(data, -1, 0)]
        channels = np.stack([scan.data for scan in scans], -1)
        return scans[0].with_colours(channels) if is_colour else scans[0].with_channels(channels)

    def to_file_order(self, data: Array) -> Array:
        """Return a scan's `data` in file order. This is the inverse of `to_scan`."""
        data_4d = np.moveaxis(data.reshape(-1, *self.volume_shape), 0, 3)
        return orientations.apply_orientation(data_4d, self._scan_to_file).reshape(self.shape)

    def to_multichannel_file_order(self, scan: Scan) -> Array:
        """Return the channels of `scan` in file order. This is the inverse of `to_multichannel_scan`."""
        return np.stack([self.to_file_order(channel) for channel in scan.channel_arrays], -1)

    @property
    def _file_to_scan(self) -> Array:
        return orientations.ornt_transform(orientations.io_orientation(self.affine), SCAN_ORIENTATION)

    @property
    def _scan_to_file(self) -> Array:
        return orientations.ornt_transform(SCAN_ORIENTATION, orientations.io_orientation(self.affine))


@dataclass(frozen=True, eq=False)
class FileSource:
    """The grid and header of the file that a scan was read from."""

    grid: FileGrid
    header: Any  # of the type that the format's library returns
