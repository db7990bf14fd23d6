"""Intensity profiles along a shape's normals. Offsets along a profile are in units of the shape's radius."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_deform.geometry.sampling import coarsen_scan, sample_lines
from napari_deform.geometry.scan import Array, Scan
from napari_deform.geometry.topology import Topology

SAMPLE_SPACING = 0.035  # radii
CELL_SIZE = 4  # samples
CELL_COUNT = 8
SAMPLE_COUNT = (CELL_COUNT + 1) * CELL_SIZE
SAMPLE_OFFSETS = (np.arange(SAMPLE_COUNT) - (SAMPLE_COUNT - 1) / 2) * SAMPLE_SPACING
BIN_OFFSETS = SAMPLE_OFFSETS[CELL_SIZE // 2 : -CELL_SIZE // 2]  # the offsets that the network predicts


@dataclass(frozen=True, eq=False)
class ImageCrop:
    """The region of a scan that a fit can reach, downsampled to the resolution of its profiles."""

    image: Scan
    is_ct: bool
    channels: tuple[Scan, ...] = ()  # empty for a single-channel network

    @classmethod
    def from_shape(
        cls, scan: Scan, shape: Array, topology: Topology, margin: float = 1.3, channel_count: int = 1
    ) -> ImageCrop:
        """Return the crop of `scan` within `margin` radii of `shape` (points, dims) of `topology`.

        It includes the separate channels if `channel_count` is above 1.
        """
        radius = float(topology.compute_radius(shape))
        cropped = scan.crop(scan.get_box_around(shape, margin * radius))
        pixel_size = 1.2 * SAMPLE_SPACING * radius
        arrays = cropped.channel_arrays if channel_count > 1 else []
        channels = (coarsen_scan(Scan(array, cropped.affine, ct=False), pixel_size) for array in arrays)
        return cls(coarsen_scan(cropped, pixel_size), scan.is_ct, tuple(channels))


def sample_profiles(
    crop: ImageCrop, topology: Topology, shapes: Array, normals: Array, radii: Array
) -> Array:
    """Return the intensities of `crop` (shapes, points, samples, parallel profiles of `topology`).

    `shapes` and `normals` are (shapes, points, dims), and `radii` is (shapes,).
    """
    origins = topology.compute_profile_origins(shapes, normals)
    directions = np.broadcast_to((normals * radii[:, None, None])[:, :, None], origins.shape)
    return sample_lines(crop.image, origins, directions, SAMPLE_OFFSETS).swapaxes(-1, -2)


def sample_channel_profiles(crop: ImageCrop, shapes: Array, normals: Array, radii: Array) -> list[Array]:
    """Return standardised profiles (shapes, points, samples) for each of the channels of `crop`.

    `shapes` and `normals` are (shapes, points, dims), and `radii` is (shapes,).
    """
    directions = normals * radii[:, None, None]
    return [
        standardize_profiles(sample_lines(channel, shapes, directions, SAMPLE_OFFSETS))
        for channel in crop.channels
    ]


def standardize_profiles(values: Array) -> Array:
    """Return `values` (shapes, ...) with mean 0 and variance 1 per shape, whatever their range."""
    axes = tuple(range(1, values.ndim))
    centred = values - values.mean(axes, keepdims=True)
    return centred / (np.sqrt(np.square(centred).mean(axes, keepdims=True)) + np.float32(1e-20))


def apply_ct_window(values: Array, window: Array, is_ct: Array) -> Array | None:
    """Return Hounsfield `values` (shapes, ...) through `window` (level, width), or None if that is empty.

    The result is 0 for the shapes where `is_ct` (shapes,) is false.
    """
    if not len(window):
        return None
    return (2 * np.tanh((values.T - float(window[0])) / float(window[1])) * is_ct).T


def build_network_input(values: Array, ct_profiles: Array | None, channel_profiles: Sequence[Array]) -> Array:
    """Return the network's input (shapes, points, samples, channels).

    Its channels are the standardised parallel profiles in `values`, their mean with its contrast normalised
    per point, `ct_profiles` if given, and `channel_profiles`.
    """
    values = standardize_profiles(values)
    mean_profiles = values @ np.full(values.shape[-1], 1 / values.shape[-1], np.float32)
    local_contrast = mean_profiles - mean_profiles.mean(-1, keepdims=True)
    local_contrast /= np.sqrt(np.square(local_contrast).mean(-1, keepdims=True)) + np.float32(0.1)
    extra_channels = [local_contrast] if ct_profiles is None else [local_contrast, ct_profiles]
    return np.concatenate([values, np.stack([*extra_channels, *channel_profiles], -1)], -1)


def build_targets(
    inside_field: Scan, shapes: Array, normals: Array, radii: Array, expected_offsets: Array
) -> Array:
    """Return targets (shapes, points, bins): a narrow peak where a profile exits the object, or else zeros.

    `inside_field` is 1 inside the object and 0 outside. `shapes`, `normals` and `radii` are as in
    `sample_profiles`. A profile can exit a thin or folded object several times. The exit nearest to
    `expected_offsets` (shapes, points) is the one on the point's own side.
    """
    levels = sample_lines(inside_field, shapes, normals * radii[:, None, None], BIN_OFFSETS) - 0.5
    is_exit = (levels[..., :-1] > 0) & (levels[..., 1:] <= 0)
    exit_distances = np.where(is_exit, np.abs(BIN_OFFSETS[:-1] - expected_offsets[..., None]), np.inf)
    exit_bins = exit_distances.argmin(-1)[..., None]
    level_before = np.take_along_axis(levels, exit_bins, -1)
    level_after = np.take_along_axis(levels, exit_bins + 1, -1)
    bin_fractions = (level_before / np.maximum(level_before - level_after, 1e-6)).clip(0, 1)
    exit_offsets = BIN_OFFSETS[exit_bins] + SAMPLE_SPACING * bin_fractions
    peaks = np.exp(-0.5 * ((BIN_OFFSETS - exit_offsets) / (0.5 * SAMPLE_SPACING)) ** 2)
    return (peaks / peaks.sum(-1, keepdims=True) * is_exit.any(-1, keepdims=True)).astype(np.float32)
