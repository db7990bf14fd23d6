"""An image array with its affine to physical space."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from napari_deform.core.errors import DeformError
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions

Array = np.ndarray[Any, Any]
ScanIndex = tuple[int | slice, ...]  # an index into a scan's data
Plane = tuple[int | None, ...]  # an index on each axis, and None on the two axes that lie in the plane

# The axes of a volume point inferior, posterior and left, which napari displays upright.
IPL_TO_RAS = np.array([[0, 0, -1, 0], [0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1]], float)
MAX_LAZY_CT_PIXELS = 2048**2  # a larger lazy 2D image is a slide, and sampling it would read every chunk
LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def is_lazy(data: object) -> bool:
    """Return whether `data` is an array that is read in chunks, as those of Dask, Zarr and HDF5 are."""
    return bool(getattr(data, "chunks", None))


def as_array(data: Any) -> Array:
    """Return `data` as a NumPy array, or if it is lazy, as a Dask array, on which indexing is lazy too."""
    if not is_lazy(data):
        return np.asarray(data)
    import dask.array  # it is slow to import

    return dask.array.asarray(data, chunks=data.chunks)


def transform_points(affine: Array, points: Array) -> Array:
    """Return `points` (..., dims) mapped by the homogeneous matrix `affine`."""
    return points @ affine[:-1, :-1].T + affine[:-1, -1]


def get_free_axes(plane: Plane) -> list[int]:
    """Return the axes that lie in `plane`."""
    return [axis for axis, index in enumerate(plane) if index is None]


def get_plane_index(plane: Plane, box: tuple[slice, ...] = (slice(None),) * 3) -> ScanIndex:
    """Return the array index that selects `plane`, restricted to `box` on its free axes."""
    axis_slices = iter(box)
    return tuple(next(axis_slices) if index is None else index for index in plane)


@dataclass(frozen=True, eq=False)
class Scan:
    """Pixels or voxels, and the affine from their indices to millimetres.

    Create one with `read_scan` or `Scan.from_array`.

    Attributes
    ----------
    data : ndarray
        (rows, columns) or (slices, rows, columns), after any time axis. In a multichannel scan, this is
        the luminance or the first channel.
    affine : (3, 3) or (4, 4) ndarray
        From indices to mm, without time. 2D images map to (down, right), and volumes to RAS.
    spacing : (2,) or (3,) ndarray
        The size of a voxel, in mm.
    unit : str
        "mm", or "px" where the file gives no pixel size.
    channels : (..., channels) ndarray or None
        All the values of each voxel, in a multichannel scan.

    Examples
    --------
    >>> scan.to_mm(np.array([10, 20])).round(1)
    array([12., 24.])
    """

    data: Array
    affine: Array
    name: str = ""
    unit: str = "mm"
    source: Any = field(default=None, repr=False)  # the file's grid and header, for saving results
    ct: bool | None = None  # whether values are Hounsfield units; None to infer it from the values
    channels: Array | None = field(default=None, repr=False)  # (*data.shape, channels)
    is_colour: bool = False  # the channels are red, green and blue
    # In a cropped scan, the result of `compute_intensity_levels` for the full scan.
    levels: Array | None = field(default=None, repr=False)
    patient_id: str = field(default="", repr=False)  # if a table of cases or a DICOM header gives it
    read_options: ReadOptions = field(default=DEFAULT_READ_OPTIONS, repr=False)

    @classmethod
    def from_array(
        cls,
        data: ArrayLike,
        spacing: ArrayLike | None = None,
        *,
        frames: bool = False,
        channels: bool = False,
        name: str = "",
    ) -> Scan:
        """Create a scan from an array.

        Parameters
        ----------
        data : array
            A 2D image (rows, columns) or a volume (slices, rows, columns). A lazy 2D image stays lazy.
        spacing : float or (2,) or (3,) array, optional
            The size of a voxel, in mm. If omitted, lengths are in pixels.
        frames : bool
            Whether the first axis is time.
        channels : bool
            Whether the last axis holds channels.
        name : str
            The case's name.

        Returns
        -------
        Scan

        Examples
        --------
        >>> nd.Scan.from_array(np.zeros((9, 64, 64)), (3, 0.5, 0.5)).is_volume
        True
        """
        array = as_array(data)
        if array.ndim - channels != 2:
            array = np.asarray(array)
        if channels:
            return cls.from_array(array[..., 0], spacing, frames=frames, name=name).with_channels(array)
        dims = array.ndim - frames
        if dims not in (2, 3) or array.dtype.kind not in "biuf" or not array.size:
            raise DeformError(
                f"expected a 2D or 3D array of numbers, got {array.dtype} of shape {array.shape}"
            )
        voxel_sizes = np.ones(dims) if spacing is None else np.atleast_1d(np.asarray(spacing, float))
        if len(voxel_sizes) not in (1, dims) or not (np.isfinite(voxel_sizes) & (voxel_sizes > 0)).all():
            raise DeformError(f"the spacing must be {dims} positive numbers, got {voxel_sizes.tolist()}")
        affine = np.diag([*np.broadcast_to(voxel_sizes, dims), 1.0])
        if dims == 3:
            affine = IPL_TO_RAS @ affine
        return cls(array, affine, name, "px" if spacing is None else "mm")

    @classmethod
    def from_bounding_points(cls, points: Array, spacing: float, margin: float = 0) -> Scan:
        """Return an empty axis-aligned grid of `spacing` mm that covers `points` plus `margin` mm."""
        lower = points.min(0) - margin
        upper = points.max(0) + margin
        affine = np.diag([*[spacing] * len(lower), 1.0])
        affine[:-1, -1] = lower
        shape = np.ceil((upper - lower) / spacing).astype(int) + 1
        return cls(np.broadcast_to(False, shape), affine)

    @property
    def dims(self) -> int:
        """The number of spatial axes."""
        return len(self.affine) - 1

    @property
    def is_volume(self) -> bool:
        """Whether there are three spatial axes and no time axis."""
        return self.dims == self.data.ndim == 3

    @property
    def has_time_axis(self) -> bool:
        """Whether the first axis is time."""
        return self.data.ndim > self.dims

    @property
    def channel_count(self) -> int:
        return 1 if self.channels is None else self.channels.shape[-1]

    @property
    def channel_arrays(self) -> list[Array]:
        """One array for each channel. The list is empty for a single-channel scan."""
        return [] if self.channels is None else list(np.moveaxis(self.channels, -1, 0))

    @cached_property
    def spacing(self) -> Array:
        return np.linalg.norm(self.affine[:-1, :-1], axis=0)

    @cached_property
    def inverse_affine(self) -> Array:
        return np.linalg.inv(self.affine)

    @cached_property
    def is_ct(self) -> bool:
        """Whether the values look like Hounsfield units: fat or air below zero, and soft tissue near it."""
        if self.ct is not None:
            return self.ct
        is_lazy_slide = is_lazy(self.data) and self.data.ndim == 2 and self.data.size > MAX_LAZY_CT_PIXELS
        if self.data.dtype.kind in "bu" or is_lazy_slide:
            return False
        strided_index = tuple(slice(None, None, max(1, size // 48)) for size in self.data.shape)
        values = np.asarray(self.data[strided_index])
        # Air and padding are excluded, so that their amount does not matter.
        body_values = values[values > -500]
        return bool(
            len(body_values)
            and np.mean(values < -40) > 0.01
            and np.mean((abs(body_values) < 200) & (body_values != 0)) > 0.3
            and body_values.std() > 20
        )

    def to_mm(self, indices: Array) -> Array:
        """Return the positions in mm of voxel `indices` (..., dims)."""
        return transform_points(self.affine, indices)

    def to_index(self, points: Array) -> Array:
        """Return the fractional voxel indices of `points` (..., dims) in mm."""
        return transform_points(self.inverse_affine, points)

    def contains_points(self, points: Array) -> Array:
        """Return whether each of `points` (..., dims), in mm, is inside the grid."""
        indices = self.to_index(points)
        shape = np.array(self.data.shape[-self.dims :])
        return ((indices >= -0.5) & (indices <= shape - 0.5)).all(-1)

    def clip_points(self, points: Array, margin: float = 0) -> Array:
        """Return `points` (..., dims), in mm, clipped to `margin` pixels beyond the outer pixel centres."""
        last_indices = np.subtract(self.data.shape[-self.dims :], 1)
        return self.to_mm(self.to_index(points).clip(-margin, last_indices + margin))

    def load(self) -> Scan:
        """Return the scan with its pixels in memory. It is the same object unless they are lazy."""
        if not is_lazy(self.data):
            return self
        channels = None if self.channels is None else np.asarray(self.channels)
        scan = replace(self, data=np.asarray(self.data), channels=channels)
        return scan.with_colours(channels) if channels is not None and self.is_colour else scan

    def with_data(self, data: Array) -> Scan:
        """Return a single-channel scan of `data` on the same grid."""
        return replace(self, data=data, ct=None, channels=None, is_colour=False, levels=None)

    def with_channels(self, channels: Array) -> Scan:
        """Return a scan of `channels` (..., channels) on the same grid."""
        scan = self.with_data(channels[..., 0])
        return replace(scan, channels=channels) if channels.shape[-1] > 1 else scan

    def with_colours(self, colours: Array) -> Scan:
        """Return a scan of `colours` (..., channels) on the same grid.

        Alpha is dropped, and equal channels become one grayscale channel.
        """
        scan = self.with_data(to_grayscale(colours))
        return scan if _is_grayscale(colours) else replace(scan, channels=colours[..., :3], is_colour=True)

    def get_frame(self, index: int) -> Scan:
        """Return the 2D image or volume at `index` of a time series."""
        return self._select(index, self.affine)

    def as_volume(self) -> Scan:
        """Return the scan with three spatial axes. A 2D image is one slice, positioned by any file header."""
        if self.dims == 3:
            return self
        if self.source is None:
            data = self.data[..., None, :, :]
            affine = IPL_TO_RAS @ np.diag([1, *self.spacing, 1])
        else:
            grid = self.source.grid
            data = self.data.reshape(*self.data.shape[:-2], *grid.volume_shape)
            affine = grid.volume_affine
        return Scan(data, affine, self.name, self.unit)

    def extract_plane(self, plane: Plane) -> Scan:
        """Return the slice or frame `plane` as a 2D image."""
        if self.data.ndim == 2:
            return self
        spacing = [self.spacing[axis - self.data.ndim] for axis in get_free_axes(plane)]
        return self._select(get_plane_index(plane), np.diag([*spacing, 1.0]))

    def crop(self, box: tuple[slice, ...]) -> Scan:
        """Return the voxels in `box`, at unchanged positions in mm."""
        affine = self.affine.copy()
        affine[:-1, -1] = self.to_mm(np.array([axis_slice.start for axis_slice in box], float))
        return self._select(box, affine)

    def _select(self, index: Any, affine: Array) -> Scan:
        channels = None if self.channels is None else np.asarray(self.channels[index])
        data = np.asarray(self.data[index])
        return replace(self, data=data, affine=affine, source=None, ct=self.is_ct, channels=channels)

    def pad(self, width: int) -> Scan:
        """Return the scan with `width` voxels of zeros on every side."""
        affine = self.affine.copy()
        affine[:-1, -1] = self.to_mm(np.full(self.dims, -width))
        return Scan(np.pad(self.data, width), affine, self.name, self.unit)

    def get_box_around(self, points: Array, margin: float = 0) -> tuple[slice, ...]:
        """Return the bounding box of `points` plus `margin` mm, clipped to the grid. It is never empty."""
        indices = self.to_index(points)
        shape = np.array(self.data.shape[-self.dims :])
        starts = np.floor(indices.min(0) - margin / self.spacing).clip(0, shape - 1).astype(int)
        stops = (np.ceil(indices.max(0) + margin / self.spacing) + 1).clip(starts + 1, shape).astype(int)
        return tuple(map(slice, starts.tolist(), stops.tolist(), strict=True))


def list_adjacent_planes(plane: Plane, scan: Scan) -> list[tuple[int, Plane]]:
    """Return (axis, neighbour) for each plane of `scan` that is one index away from `plane`."""
    return [
        (axis, (*plane[:axis], index + step, *plane[axis + 1 :]))
        for axis, index in enumerate(plane)
        for step in (1, -1)
        if index is not None and 0 <= index + step < scan.data.shape[axis]
    ]


def get_patient_keys(scans: Iterable[Scan]) -> dict[Scan, Hashable]:
    """Return a key for each of `scans` that is equal for one patient's. It is the scan if that is unknown."""
    keys: dict[Scan, Hashable] = {scan: scan.patient_id or scan for scan in scans}
    # An anonymiser may give all patients one id.
    return keys if len(set(keys.values())) > 1 else {scan: scan for scan in keys}


def as_scan(image: Scan | ArrayLike) -> Scan:
    """Return `image` as a scan. As in napari, a 3D array whose last axis has size 3 or 4 is RGB(A)."""
    if isinstance(image, Scan):
        return image
    array = as_array(image)
    if array.ndim == 3 and array.shape[-1] in (3, 4) and min(array.shape[:2]) > 4:
        return Scan.from_array(array[..., 0]).with_colours(array)
    return Scan.from_array(array)


def to_grayscale(colours: Array) -> Array:
    """Return the luminance of `colours` (..., channels), ignoring alpha. Equal channels keep their value."""
    if _is_grayscale(colours):
        return colours[..., 0]
    luminance = colours[..., :3] @ LUMINANCE_WEIGHTS
    return luminance if colours.dtype.kind == "f" else luminance.round().astype(colours.dtype)


def _is_grayscale(colours: Array) -> bool:
    if colours.shape[-1] < 3:
        return True
    return not is_lazy(colours) and bool((colours[..., 1:3] == colours[..., :1]).all())
