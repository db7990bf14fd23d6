"""PNG, BMP and JPEG files."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

from napari_deform.core.errors import DeformError
from napari_deform.geometry.scan import Array, Scan, to_grayscale
from napari_deform.io.files import check_voxel_count, get_case_name

MAX_VALUE = 65535
MAX_MASK_COLOURS = 16
INVERTING_PALETTE = np.repeat(np.arange(255, -1, -1)[:, None], 3, 1)  # ImageJ shows binary masks with this


def read_bitmap(path: Path, as_labels: bool) -> Scan:
    """Return the PNG, BMP or JPEG at `path`. With `as_labels`, colours or palette indices become values."""
    with Image.open(path) as file:
        check_voxel_count(file.size)
        image = ImageOps.exif_transpose(file)
    if image.mode == "CMYK" or (image.mode == "P" and not (as_labels and _has_label_palette(image))):
        image = image.convert("RGB")
    data = np.asarray(image)
    if as_labels and image.mode in ("LA", "RGBA"):
        data = data * (data[..., -1:] > 0)
    if data.ndim == 3:
        if not as_labels:
            return Scan.from_array(data[..., 0], name=get_case_name(path)).with_colours(data)
        check_distinct_luminances(data)
        data = to_grayscale(data)
    if as_labels and data.dtype == np.uint8 and _is_degraded_binary_mask(data):
        data = np.where(data > 127, 255, 0).astype(np.uint8)
    return Scan.from_array(data, name=get_case_name(path))


def check_distinct_luminances(colours: Array) -> None:
    """Raise `DeformError` if two of a mask's `colours` (..., samples) would get the same label value."""
    if colours.dtype != np.uint8 or colours.shape[-1] < 3:
        return
    image = Image.fromarray(colours[..., :3].reshape(-1, colours.shape[-2], 3))
    # A smoothed or compressed mask has more colours, and this gives None.
    palette = np.array([colour for _, colour in image.getcolors(MAX_MASK_COLOURS) or []], np.uint8).reshape(
        -1, 3
    )
    colours_by_value: dict[int, list[int]] = {}
    for colour, value in zip(palette.tolist(), to_grayscale(palette).tolist(), strict=True):
        other = colours_by_value.setdefault(value, colour)
        if other != colour:
            raise DeformError(
                f"its colours {tuple(other)} and {tuple(colour)} have the same luminance, and so the same "
                "label value; save it as a greyscale or indexed image"
            )


def _is_degraded_binary_mask(data: Array) -> bool:
    """Return whether uint8 `data` is a compressed or smoothed binary mask, with many greys that are rare."""
    histogram = np.bincount(data.ravel(), minlength=256)
    black_count = histogram[:16].sum()
    grey_count = histogram[64:192].sum()
    white_count = histogram[240:].sum()
    value_count = np.count_nonzero(histogram)
    if value_count <= 16 or black_count + white_count <= 0.9 * data.size or white_count <= grey_count:
        return False
    # Structures with low values and an ignore value of 255 have such a histogram too, but fill areas.
    is_uniform = ndimage.minimum_filter(data, 3) == ndimage.maximum_filter(data, 3)
    return bool(len(np.unique(data[is_uniform])) < value_count / 2)


def _has_label_palette(image: Image.Image) -> bool:
    """Return whether the palette indices are label values. If a later entry is black, the colours are."""
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    if np.array_equal(palette, INVERTING_PALETTE):
        return True
    used_colours = palette[np.unique(np.asarray(image))]
    return bool(used_colours[1:].any(1).all())


def write_bitmap(path: Path, scan: Scan) -> None:
    """Write the 2D `scan` to `path`, with 8 or 16 bits for each value."""
    data = scan.data if scan.channels is None else scan.channels
    has_fractions = data.dtype.kind == "f" and (data != data.round()).any()
    if scan.data.ndim != 2 or data.min() < 0 or data.max() > MAX_VALUE or has_fractions:
        raise DeformError("this format holds only one 2D image of whole numbers from 0 to 65,535; use .tif")
    Image.fromarray(data.astype(np.uint8 if data.max() < 256 else np.uint16, copy=False)).save(path)
