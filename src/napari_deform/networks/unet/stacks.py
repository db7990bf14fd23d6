"""The U-Net's representation of scans and labels: stacks of slices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from napari_deform.geometry.sampling import (
    compute_block_means,
    compute_intensity_levels,
    fill_nonfinite,
    find_missing_regions,
)
from napari_deform.geometry.scan import Array, Scan

IGNORE_LABEL = 255  # the label value of pixels that the loss ignores
BLANK_SAMPLING_STRIDE = 4  # pixels


def as_stack(labels: Array, frame: int | None, axis: int) -> Array:
    """Return `labels`, or its `frame` if given, as (slices, rows, columns), with a volume's `axis` first."""
    labels = labels if frame is None else labels[frame]
    return labels[None] if labels.ndim == 2 else np.moveaxis(labels, axis, 0)


def get_stack_spacing(scan: Scan, axis: int) -> Array:
    """Return the slice, row and column spacing of `scan` sliced along `axis`. In 2D the first is 1."""
    if scan.dims == 2:
        return np.array([1, *scan.spacing])
    return np.array([scan.spacing[axis], *np.delete(scan.spacing, axis)])


@dataclass(frozen=True, eq=False)
class Stack:
    """A volume with its slice axis first, or a 2D image as a single slice."""

    values: Array  # (slices, rows, columns, channels), in the scan's own units
    spacing: Array  # mm between slices, rows and columns
    is_ct: bool
    is_colour: bool
    levels: Array  # (3, channels): the black, white and mean levels
    axis: int = 0  # the slice axis in the original volume

    @classmethod
    def from_scan(cls, scan: Scan, axis: int, channel_count: int) -> Stack:
        """Return `scan`, which has no time axis, sliced along `axis`.

        If `channel_count` is 1, the values are `scan.data`, and otherwise `scan.channels`.
        """
        values = scan.data[..., None] if channel_count == 1 or scan.channels is None else scan.channels
        values = np.asarray(values)[None] if scan.dims == 2 else np.moveaxis(np.asarray(values), axis, 0)
        levels = compute_intensity_levels(scan)
        return cls(
            values,
            get_stack_spacing(scan, axis),
            is_ct=scan.is_ct,
            is_colour=scan.is_colour and channel_count > 1,
            levels=levels[:, :1] if values.shape[-1] == 1 else levels[:, 1:],
            axis=axis if scan.dims == 3 else 0,
        )

    @property
    def brightness(self) -> float:
        """The whole scan's mean intensity, from 0 for black to 1 for white."""
        black, white, mean = self.levels
        return float(np.mean((mean - black) / (white - black)))

    @cached_property
    def missing_mask(self) -> Array | None:
        """The regions (slices, rows, columns) in which a channel is NaN or infinite, or None."""
        return find_missing_regions(self.values.max(-1)) if self.values.dtype.kind == "f" else None

    @cached_property
    def is_slice_dropped(self) -> Array:
        """For each slice, whether it is blank and lies between slices that are not."""
        samples = self.values[:, ::BLANK_SAMPLING_STRIDE, ::BLANK_SAMPLING_STRIDE]
        is_blank = samples.min((1, 2, 3)) == samples.max((1, 2, 3))
        content_counts = np.cumsum(~is_blank)
        return is_blank & (content_counts > 0) & (content_counts < content_counts[-1])

    def downsample_and_normalize(self, pixel_size: float, box: tuple[slice, ...] = ()) -> tuple[Array, Array]:
        """Return `box` of the stack with black at 0 and white at 1, and its row and column block sizes.

        Pixels are averaged in blocks of at most `pixel_size` mm.
        """
        values = self.values[box]
        if self.missing_mask is not None and not np.isfinite(values).any():
            values = np.full(values.shape, self.levels[0])
        max_block_shape = np.array(values.shape[1:3]) // 2 + 1
        block_shape = np.clip(pixel_size // self.spacing[1:], 1, max_block_shape).astype(int)
        downsampled = compute_block_means(fill_nonfinite(values), [1, *block_shape])
        black, white, _ = self.levels
        return (downsampled - black) / (white - black), block_shape


@dataclass(frozen=True, eq=False)
class LabelledStack:
    """A stack with its training labels."""

    stack: Stack
    labels: Array  # (slices, rows, columns) of uint8: 0 for background, then a class for each structure
    # (slices, structures): whether the labels give the structure's extent, or its absence, on the slice.
    is_annotated: Array
    instance_borders: Array | None = None  # the pixels where two instances of one structure touch
    # An image of instance ids by class, for the classes whose labels tell instances apart.
    instances: Mapping[int, Array] = field(default_factory=dict)

    @cached_property
    def foreground(self) -> Array:
        return (self.labels > 0) & (self.labels != IGNORE_LABEL)
