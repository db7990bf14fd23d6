"""Object detection in a whole 2D image or volume, with a whitened correlation filter at several scales."""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from scipy import fft, ndimage

from napari_deform.geometry.sampling import coarsen_scan, sample_lines
from napari_deform.geometry.scan import Array, Scan

CELL_SIZE = {2: 0.22, 3: 0.36}  # the feature spacing in radii, by the number of dimensions
MAX_RADIUS_RATIO = 1.16  # between consecutive search radii


@dataclass(frozen=True)
class Detection:
    """A peak of the filter response. `centre` and `radius` are in mm."""

    centre: Array
    radius: float
    score: float  # about 1 for a typical unseen object, and 0 for background


@dataclass(frozen=True, eq=False)
class Locator:
    """The correlation filter of one structure."""

    kernel: Array  # (channels, *window)
    background: Array  # each channel's mean
    radii: Array  # the minimum and the maximum in training

    def get_trained_radii(self) -> Array:
        """Return search radii in mm that cover the training range, with a margin."""
        return _make_radius_series(self.radii[0] / 1.15, self.radii[1] * 1.15)

    def get_untrained_radii(self, scan: Scan) -> Array:
        """Return search radii outside the training range, for a `scan` whose pixel size is unknown."""
        min_radius = 8 * scan.spacing.min()
        max_radius = max(np.max(scan.spacing * scan.data.shape) / 2.5, min_radius)
        radii = _make_radius_series(min_radius, max_radius)
        is_smaller = (radii < self.radii[0] / 1.2) & (radii > self.radii[0] / 5)
        is_larger = radii > self.radii[1] * 1.2
        return radii[is_smaller | is_larger]

    def detect_objects(
        self, scan: Scan, radii: Array, max_count: int, inside_point: Array | None = None
    ) -> list[Detection]:
        """Return the best `max_count` distinct detections in `scan`, over all `radii` in mm.

        If `inside_point` is given, only detections that contain it are returned.
        """
        if inside_point is not None:
            scan = scan.crop(scan.get_box_around(inside_point[None], 4 * radii.max()))
        scan = coarsen_scan(scan, CELL_SIZE[scan.dims] * radii.min() / 4)
        detections = []
        for radius in radii.tolist():
            features, is_valid, grid = _compute_features(scan, radius, inside_point)
            centred_features = _subtract_background(features, is_valid, self.background)
            scores = np.where(is_valid, _compute_correlation(centred_features, self.kernel), -np.inf)
            if inside_point is not None:
                distances = np.linalg.norm(_get_cell_positions(grid) - inside_point, axis=-1)
                scores[distances > radius] = -np.inf
            peaks = np.argwhere((scores == ndimage.maximum_filter(scores, 3)) & np.isfinite(scores))
            for peak in peaks[np.argsort(-scores[tuple(peaks.T)])[:max_count]]:
                detections.append(Detection(grid.to_mm(peak), radius, float(scores[tuple(peak)])))
        return _remove_duplicates(detections)[:max_count]


def _remove_duplicates(detections: list[Detection]) -> list[Detection]:
    """Return `detections` by descending score, after non-maximum suppression."""
    distinct: list[Detection] = []
    for detection in sorted(detections, key=lambda detection: -detection.score):
        if not any(_is_duplicate(detection, other) for other in distinct):
            distinct.append(detection)
    return distinct


def _is_duplicate(first: Detection, second: Detection) -> bool:
    relative_distance = np.linalg.norm(first.centre - second.centre) / second.radius
    return bool(relative_distance + abs(np.log(first.radius / second.radius)) < 0.5)


def _make_radius_series(min_radius: float, max_radius: float) -> Array:
    count = int(np.log(max_radius / min_radius) / np.log(MAX_RADIUS_RATIO)) + 2
    return np.geomspace(min_radius, max_radius, count)


def _get_cell_positions(grid: Scan) -> Array:
    return grid.to_mm(np.moveaxis(np.indices(grid.data.shape), 0, -1))


def _subtract_background(features: Array, is_valid: Array, background: Array) -> Array:
    return (features - background.reshape(-1, *[1] * is_valid.ndim).astype(np.float32)) * is_valid


def _compute_features(scan: Scan, radius: float, anchor_point: Array | None) -> tuple[Array, Array, Scan]:
    """Return the features (channels, *cells), the mask of the cells inside `scan`, and their grid.

    The features are local contrast and edge orientations. One cell is centred on `anchor_point`, if given.
    """
    spacing = CELL_SIZE[scan.dims] * radius / 2
    image, origin = _resample_scan(scan, spacing, anchor_point)
    if scan.is_ct:
        image = np.arcsinh(image / 60)  # otherwise bone and air would dominate soft tissue
    image = ndimage.gaussian_filter(image, 0.5)
    window_size = 2 * round(0.8 * radius / spacing) + 1

    def compute_local_mean(values: Array) -> Array:
        return ndimage.uniform_filter(ndimage.uniform_filter(values, window_size), window_size)

    image -= compute_local_mean(image)
    local_variance = np.maximum(compute_local_mean(image**2), 0) + 0.02 * np.mean(image**2)
    image /= np.sqrt(local_variance) + np.float32(1e-20)
    derivatives = np.gradient(image)
    magnitude = np.sqrt(sum(derivative**2 for derivative in derivatives)) + np.float32(0.1)
    edge_features = (
        _downsample_image(first * second / magnitude)
        for first, second in combinations_with_replacement(derivatives, 2)
    )
    features = np.stack([_downsample_image(np.tanh(image / 2)), *edge_features])
    affine = np.diag([*[2 * spacing] * scan.dims, 1])
    affine[:-1, -1] = origin
    grid = Scan(features[0], affine)
    return features, scan.contains_points(_get_cell_positions(grid)), grid


def _resample_scan(scan: Scan, spacing: float, anchor_point: Array | None) -> tuple[Array, Array]:
    """Return `scan` on an axis-aligned grid of `spacing` mm, and the grid's origin."""
    dims = scan.dims
    corners = scan.to_mm(np.indices((2,) * dims).reshape(dims, -1).T * (np.array(scan.data.shape) - 1))
    origin = corners.min(0)
    if anchor_point is not None:
        origin = anchor_point - 2 * spacing * np.ceil((anchor_point - origin) / (2 * spacing))
    shape = np.maximum((corners.max(0) - origin) / spacing + 1, 3).astype(int)
    row_origins = origin + spacing * np.moveaxis(np.indices((*shape[:-1], 1)), 0, -1)[..., 0, :]
    row_directions = np.broadcast_to(np.eye(dims)[-1], row_origins.shape)
    offsets = spacing * np.arange(shape[-1])
    return sample_lines(coarsen_scan(scan, spacing), row_origins, row_directions, offsets), origin


def _downsample_image(values: Array) -> Array:
    """Return `values` blurred and subsampled by 2 along each axis."""
    for axis in range(values.ndim):
        pad_widths = [(int(other_axis == axis),) * 2 for other_axis in range(values.ndim)]
        rows = np.moveaxis(np.pad(values, pad_widths, "edge"), axis, 0)
        values = np.moveaxis((rows[:-2:2] + rows[2::2]) / 4 + rows[1:-1:2] / 2, 0, axis)
    return values


def _compute_correlation(features: Array, kernel: Array) -> Array:
    """Return the correlation (*cells) of `features` with `kernel`, summed over the channels."""
    half_width = kernel.shape[-1] // 2
    axes = tuple(range(1, features.ndim))
    fft_shape = [
        fft.next_fast_len(max(size + half_width, 2 * half_width + 1), real=True)
        for size in features.shape[1:]
    ]
    flipped_kernel = np.flip(kernel, axes).astype(np.float32)
    spectrum = fft.rfftn(features, fft_shape, axes) * fft.rfftn(flipped_kernel, fft_shape, axes)
    correlation = fft.irfftn(spectrum.sum(0), fft_shape)
    return correlation[tuple(slice(half_width, half_width + size) for size in features.shape[1:])]
