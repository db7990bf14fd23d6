"""Thumbnails of results, and the overview page that shows them."""

import io
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.sampling import coarsen_scan, fill_nonfinite, sample_points
from napari_deform.geometry.scan import Array, Plane, Scan, get_plane_index
from napari_deform.io.outputs.pages import write_page

THUMBNAIL_SIZE = 128  # pixels
RESULT_COLOUR = (255, 212, 59)
REFERENCE_COLOUR = (34, 184, 207)


def render_thumbnail(scan: Scan, result: Array | None, reference: Array | None = None) -> bytes:
    """Return a PNG of `scan`, with the mask `result` outlined in yellow and `reference` in cyan.

    It shows the plane with the largest area of `result`, or else of `reference`, or else the central plane.
    """
    overlays = [
        (mask, colour)
        for mask, colour in ((reference, REFERENCE_COLOUR), (result, RESULT_COLOUR))
        if mask is not None and mask.any()
    ]
    if overlays:
        top_mask, _ = overlays[-1]
        box = compute_bounding_box(top_mask)
        plane = _find_largest_plane(top_mask, box)
        margin_factor = 1.5
    else:
        box = tuple(slice(0, size) for size in scan.data.shape)
        plane = (*(size // 2 for size in scan.data.shape[:-2]), None, None)
        margin_factor = 1

    image_2d = scan.extract_plane(plane)
    bounds = np.array([[axis_slice.start, axis_slice.stop] for axis_slice in box[-2:]])
    corners = image_2d.to_mm(bounds.T - 0.5)
    spacing = np.ptp(corners, axis=0).max() * margin_factor / THUMBNAIL_SIZE
    pixel_indices = np.moveaxis(np.indices((THUMBNAIL_SIZE, THUMBNAIL_SIZE)), 0, -1)
    points = corners.mean(0) + spacing * (pixel_indices - THUMBNAIL_SIZE / 2)

    pixels = _render_grayscale(image_2d, points, spacing)
    for mask, colour in overlays:
        coordinates = np.moveaxis(image_2d.to_index(points), -1, 0)
        labels = ndimage.map_coordinates(mask[get_plane_index(plane)], coordinates, order=0)
        pixels[labels > ndimage.minimum_filter(labels, 3)] = colour
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _find_largest_plane(mask: Array, box: tuple[slice, ...]) -> Plane:
    """Return the plane on the last two axes where `mask`, with bounding `box`, has the largest area."""
    areas = np.count_nonzero(mask[box], axis=(-2, -1))
    offsets = np.unravel_index(np.argmax(areas), np.shape(areas))
    indices = [int(offset) + axis_slice.start for offset, axis_slice in zip(offsets, box, strict=False)]
    return (*indices, None, None)


def _render_grayscale(image_2d: Scan, points: Array, spacing: float) -> Array:
    """Return `image_2d` at a grid of `points`, `spacing` mm apart, as contrast-stretched 8-bit RGB."""
    box = image_2d.get_box_around(points[[0, -1], [0, -1]])
    values = fill_nonfinite(sample_points(coarsen_scan(image_2d.crop(box), spacing), points))
    black, white = np.percentile(values, [2, 98])
    normalized = ((values - black) / (white - black + 1e-20)).clip(0, 1)
    return np.repeat((255 * normalized).astype(np.uint8)[..., None], 3, -1)


def get_severity_sort_key(row: Mapping[str, object]) -> tuple[int, float]:
    """Return the sort key of a report `row`: failed, flagged and then the others, each by expected Dice."""
    cells = (row.get(column, "") for column in ("expected_dice", "confidence", "dice"))
    score = next((float(str(cell).replace(",", ".")) for cell in cells if cell != ""), 0)
    status_rank = {"failed": 0, "flagged": 1}.get(str(row["status"]).lower(), 2)
    return status_rank, score


def write_overview(path: Path, rows: Sequence[Mapping[str, object]], file_names: Collection[str]) -> None:
    """Write to `path` a page of the report's `rows` by case, worst first.

    It links to the thumbnails among `file_names`, which are relative to it, so that it stays small.
    """
    rows_by_case = defaultdict(list)
    for row in sorted(rows, key=get_severity_sort_key):
        rows_by_case[str(row["case"])].append(row)
    cases = []
    for name, case_rows in rows_by_case.items():
        thumbnail = f"thumbnails/{name}.png"
        cases.append((name, thumbnail if thumbnail in file_names else "", case_rows))
    write_page(path, "overview.html", title="Results, worst first", cases=cases)
