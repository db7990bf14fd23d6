"""Named masks, which may overlap, and resampling of label images between grids."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from nibabel import Nifti1Header
from scipy import ndimage

from napari_deform.core.errors import DeformError
from napari_deform.data.structures import Colour
from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.scan import Scan


@dataclass(frozen=True, eq=False)
class Segment:
    """One structure's mask, cropped to `box` of its image's grid."""

    name: str
    value: int
    mask: np.ndarray
    box: tuple[slice, ...]
    colour: Colour | None = None
    is_repaired: bool = False  # as in `Annotation`

    def to_full_mask(self, scan: Scan) -> np.ndarray:
        """Return the mask on the full grid of `scan`."""
        mask = np.zeros(scan.data.shape, bool)
        mask[self.box] = self.mask
        return mask


def make_segments(name: str, value: int, mask: np.ndarray, colour: Colour | None = None) -> list[Segment]:
    """Return a list of one segment with `name`, `value` and `colour`, or of none if `mask` is empty."""
    if not mask.any():
        return []
    box = compute_bounding_box(mask)
    return [Segment(name, value, mask[box].astype(bool), box, colour)]


def resample_labels(labels: Scan, scan: Scan) -> Scan:
    """Return the label image `labels` on the grid of `scan`, aligned by the headers if both have one."""
    have_headers = labels.source is not None and scan.source is not None
    if have_headers and _has_index_correspondence(labels, scan):
        file_data = labels.source.grid.to_file_order(labels.data)
        return scan.with_data(scan.source.grid.to_scan(file_data, "").data)
    if have_headers and labels.data.ndim == labels.dims and scan.data.ndim == scan.dims:
        return _resample_nearest(labels, scan)
    if labels.data.shape != scan.data.shape:
        raise DeformError(f"the mask has shape {labels.data.shape}, but the image has {scan.data.shape}")
    if have_headers and not np.allclose(
        labels.source.grid.volume_affine, scan.source.grid.volume_affine, atol=0.01
    ):
        raise DeformError("the mask's header puts it on another grid than the image's")
    return labels


def extend_grid(scan: Scan, other: Scan, max_voxel_count: int) -> Scan:
    """Return the grid of `scan`, with zeros as data and enlarged to cover `other`, or else `scan` itself.

    It is not enlarged if the headers do not relate the two grids, or if those do not overlap. More than
    `max_voxel_count` voxels raise `DeformError`.
    """
    if scan.source is None or other.source is None or _has_index_correspondence(other, scan):
        return scan
    if scan.has_time_axis or other.has_time_axis:
        return scan
    volume = scan.as_volume()
    other_volume = other.as_volume()
    corner_indices = np.array(list(product(*((0, size - 1) for size in other_volume.data.shape))), float)
    indices = volume.to_index(other_volume.to_mm(corner_indices))
    first = np.floor(indices.min(0) + 0.5).astype(int)
    stop = np.floor(indices.max(0) + 0.5).astype(int) + 1
    shape = np.array(volume.data.shape)
    if (first >= shape).any() or (stop <= 0).any() or ((first >= 0) & (stop <= shape)).all():
        return scan
    if scan.dims == 2:
        raise DeformError("the labels cover more than the result does; save both on the image's grid")
    origin = np.minimum(first, 0)
    extended_shape = np.maximum(stop, shape) - origin
    if extended_shape.prod(dtype=float) > max_voxel_count:
        raise DeformError("the labels cover far more than the result does; check the units in their headers")
    affine = scan.affine.copy()
    affine[:-1, -1] = scan.to_mm(origin.astype(float))
    return replace(scan.with_data(np.zeros(extended_shape, np.uint8)), affine=affine)


def _has_index_correspondence(labels: Scan, scan: Scan) -> bool:
    """Return whether voxels correspond by file index: the shapes match, and an affine is only a default."""
    label_grid = labels.source.grid
    header = scan.source.header
    is_unoriented = isinstance(header, Nifti1Header) and not header["sform_code"] and not header["qform_code"]
    # The identity is nibabel's default in RAS, and ITK's in LPS.
    default_affines = (np.eye(4), np.diag([-1, -1, 1, 1]))
    has_default_affine = is_unoriented or any(
        np.array_equal(label_grid.affine, affine) for affine in default_affines
    )
    return bool(label_grid.shape == scan.source.grid.shape and has_default_affine)


def _resample_nearest(labels: Scan, scan: Scan) -> Scan:
    source = labels.as_volume()
    target = scan.as_volume()
    target_to_source = source.inverse_affine @ target.affine
    if source.data.shape == target.data.shape and np.allclose(target_to_source, np.eye(4), atol=1e-3):
        return labels
    source_box = compute_bounding_box(source.data != 0)
    bounds = np.array([[axis_slice.start - 0.5, axis_slice.stop - 0.5] for axis_slice in source_box])
    corners = source.to_mm(np.stack(np.meshgrid(*bounds), -1).reshape(-1, 3))
    target_box = target.get_box_around(corners)
    cropped_target = target.crop(target_box)
    resampled = np.zeros(target.data.shape, labels.data.dtype)
    resampled[target_box] = ndimage.affine_transform(
        source.data,
        source.inverse_affine @ cropped_target.affine,
        output_shape=cropped_target.data.shape,
        order=0,
        mode="grid-constant",
    )
    if not resampled.any():
        raise DeformError("the mask's header puts it outside the image")
    return scan.with_data(resampled.reshape(scan.data.shape))
