"""Interpolation, downsampling and intensity levels of scans."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from napari_deform.core.errors import DeformError
from napari_deform.geometry.kernels import compile_kernel
from napari_deform.geometry.scan import Array, Scan

INTENSITY_SAMPLE_COUNT = 20_000  # voxels; enough to estimate a scan's intensity percentiles


def sample_points(scan: Scan, points: Array) -> Array:
    """Return `scan` interpolated linearly at `points` (..., dims) in mm, clamped at the border."""
    flat_points = np.ascontiguousarray(points.reshape(-1, scan.dims), np.float64)
    values = sample_lines(scan, flat_points, np.zeros_like(flat_points), np.zeros(1))
    return values.reshape(points.shape[:-1])


def sample_lines(scan: Scan, origins: Array, directions: Array, offsets: Array) -> Array:
    """Return `scan` interpolated at `origins + offset * directions` for each of `offsets`.

    `origins` and `directions` are (..., dims) in mm, and the result is (..., offsets).
    """
    starts = scan.to_index(origins).reshape(-1, scan.dims)
    steps = (directions @ scan.inverse_affine[:-1, :-1].T).reshape(-1, scan.dims)
    interpolate = _interpolate_bilinear if scan.dims == 2 else _interpolate_trilinear
    values = interpolate(np.ascontiguousarray(scan.data, np.float32), starts, steps, offsets)
    return values.reshape(*origins.shape[:-1], len(offsets))


def sample_gradient(image_2d: Scan, points: Array) -> Array:
    """Return the exact gradient per mm of `sample_points` on `image_2d`, at `points` (count, 2)."""
    indices = image_2d.to_index(points)
    differences = []
    for axis, step in enumerate(np.eye(2)):
        lower_indices = indices - step * (indices[:, [axis]] % 1)
        upper_values = sample_points(image_2d, image_2d.to_mm(lower_indices + step))
        lower_values = sample_points(image_2d, image_2d.to_mm(lower_indices))
        differences.append(upper_values - lower_values)
    return np.stack(differences, 1) @ image_2d.inverse_affine[:2, :2]


def coarsen_scan(scan: Scan, resolution: float) -> Scan:
    """Return `scan` as float32, downsampled so that sampling it every `resolution` mm does not alias.

    Non-finite voxels take the nearest finite value.
    """
    max_factors = np.array(scan.data.shape) // 2 + 1
    factors = np.clip(resolution // scan.spacing, 1, max_factors).astype(int).tolist()
    block_affine = np.diag([*factors, 1.0])
    block_affine[:-1, -1] = (np.array(factors) - 1) / 2
    data = compute_block_means(fill_nonfinite(scan.data), factors)
    return Scan(data, scan.affine @ block_affine, scan.name, scan.unit, ct=scan.is_ct)


def compute_block_means(data: Array, factors: Sequence[int]) -> Array:
    """Return the float32 means of `data` in blocks of shape `factors` on its first axes.

    An incomplete block at the end of an axis is dropped.
    """
    # Adding strided views is several times faster than `skimage.measure.block_reduce`.
    for axis, factor in enumerate(factors):
        if factor > 1:
            stop = data.shape[axis] // factor * factor
            views = [data[(*[slice(None)] * axis, slice(start, stop, factor))] for start in range(factor)]
            data = sum(views[1:], views[0].astype(np.float32)) / np.float32(factor)
    return np.ascontiguousarray(data, np.float32)


def compute_intensity_levels(scan: Scan) -> Array:
    """Return the black, white and mean levels (3, 1 + channels) of `scan.data`, and then of each channel.

    Colour channels share their levels, which preserves the hue.
    """
    if scan.levels is not None:
        return scan.levels
    stride = max(1, int((scan.data.size / INTENSITY_SAMPLE_COUNT) ** (1 / scan.data.ndim)))
    strided_index = (slice(None, None, stride),) * scan.data.ndim
    samples = [channel[strided_index] for channel in (scan.data, *scan.channel_arrays)]
    values = np.array([fill_nonfinite(np.asarray(sample)).ravel() for sample in samples], np.float32)
    black, white = np.percentile(values, [0.5, 99.5], axis=1)
    if scan.is_colour:
        black[1:] = black[1:].min()
        white[1:] = white[1:].max()
    fallback_white = np.maximum(values.max(1), black + 1e-5 * np.abs(black) + 1e-20)
    white = np.where(white > black, white, fallback_white)
    mean = values.clip(black[:, None], white[:, None]).mean(1)
    return np.array([black, white, mean], np.float32)


def find_missing_regions(stack: Array) -> Array | None:
    """Return the mask of the NaN or infinite regions of `stack` (slices, rows, columns), or None.

    Single pixels and thin lines do not count, as their neighbours show what is there.
    """
    if stack.dtype.kind != "f" or np.isfinite(stack).all():
        return None
    regions = ndimage.binary_opening(~np.isfinite(stack), np.ones((1, 3, 3), bool))
    return regions if regions.any() else None


def fill_nonfinite(data: Array) -> Array:
    """Return `data` with each NaN or infinity replaced by the nearest finite value."""
    if data.dtype.kind != "f":
        return data
    is_finite = np.isfinite(data)
    if is_finite.all():
        return data
    if not is_finite.any():
        raise DeformError("the image holds only NaN or infinite values here")
    nearest = ndimage.distance_transform_edt(~is_finite, return_distances=False, return_indices=True)
    return data[tuple(nearest)]


@compile_kernel(inline="always")
def _locate_cell(position: float, size: int) -> tuple[int, int, float]:
    """Return the indices on either side of `position` on an axis of `size`, and the upper one's weight."""
    # NaN fails the comparison and maps to 0, so the indices are never out of bounds.
    position = min(position, size - 1.0) if position > 0 else 0.0
    lower_index = int(position)
    return lower_index, min(lower_index + 1, size - 1), position - lower_index


@compile_kernel()
def _interpolate_bilinear(data: Array, starts: Array, steps: Array, offsets: Array) -> Array:
    values = np.empty((len(starts), len(offsets)), np.float32)
    for line in range(len(starts)):
        for index in range(len(offsets)):
            i0, i1, i_weight = _locate_cell(starts[line, 0] + offsets[index] * steps[line, 0], data.shape[0])
            j0, j1, j_weight = _locate_cell(starts[line, 1] + offsets[index] * steps[line, 1], data.shape[1])
            top = data[i0, j0] + j_weight * (data[i0, j1] - data[i0, j0])
            bottom = data[i1, j0] + j_weight * (data[i1, j1] - data[i1, j0])
            values[line, index] = top + i_weight * (bottom - top)
    return values


@compile_kernel()
def _interpolate_trilinear(data: Array, starts: Array, steps: Array, offsets: Array) -> Array:
    values = np.empty((len(starts), len(offsets)), np.float32)
    for line in range(len(starts)):
        for index in range(len(offsets)):
            i0, i1, i_weight = _locate_cell(starts[line, 0] + offsets[index] * steps[line, 0], data.shape[0])
            j0, j1, j_weight = _locate_cell(starts[line, 1] + offsets[index] * steps[line, 1], data.shape[1])
            k0, k1, k_weight = _locate_cell(starts[line, 2] + offsets[index] * steps[line, 2], data.shape[2])
            total = 0.0
            for i, slice_weight in ((i0, 1 - i_weight), (i1, i_weight)):
                top = data[i, j0, k0] + k_weight * (data[i, j0, k1] - data[i, j0, k0])
                bottom = data[i, j1, k0] + k_weight * (data[i, j1, k1] - data[i, j1, k0])
                total += slice_weight * (top + j_weight * (bottom - top))
            values[line, index] = total
    return values
