"""Completion of one structure on a scan, from its masks on any planes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from napari_deform.completion.stacks import PromptedStack, complete_stack
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.drawings import Drawing
from napari_deform.data.frames import are_frames_unrelated
from napari_deform.geometry import polygons
from napari_deform.geometry.masks import compute_signed_distances
from napari_deform.geometry.scan import Array, Plane, Scan, get_free_axes, get_plane_index
from napari_deform.mrep.outlines import interpolate_outlines
from napari_deform.networks.unet.stacks import Stack

CERTAIN_LOGIT = 100  # on marked voxels. Logits are stored as int8, as they cover the whole scan
OBJECT_GAP = 0.5  # radii. Sections that are further apart on one plane are separate objects
FRAME_DISTANCE = 0.1  # radii between consecutive frames
UNCERTAIN_LOGIT = 2


@dataclass(frozen=True, eq=False)
class Evidence:
    """What is known of one structure on `scan`. Arrays other than those of `planes` have the scan's shape."""

    scan: Scan
    planes: Mapping[Plane, Array]  # its mask on each marked plane, which may be empty
    signs: Array  # 1 or -1 on further voxels that must be inside or outside, and else 0
    earlier: Array | None = None  # a result that the marks repair

    @property
    def axis(self) -> int | None:
        """The axis of the scan along which most of `planes` are stacked, or None in a 2D image."""
        axes = Counter(_get_stack_axis(plane) for plane in self.planes)
        return axes.most_common(1)[0][0]

    def get_known_signs(self) -> Array:
        """Return `signs` with the marked planes filled in. Where planes cross, inside wins."""
        signs = self.signs.copy()
        for plane in self.planes:
            signs[get_plane_index(plane)] = -1
        for plane, mask in self.planes.items():
            signs[get_plane_index(plane)][mask] = 1
        return signs

    def get_frame(self, frame: int) -> Evidence:
        planes = {plane[1:]: mask for plane, mask in self.planes.items() if plane[0] == frame}
        earlier = None if self.earlier is None else self.earlier[frame]
        return Evidence(self.scan.get_frame(frame), planes, self.signs[frame], earlier)


def complete_structure(evidence: Evidence, progress: Progress = NO_PROGRESS) -> Array:
    """Return logits of the scan's shape that are positive on the structure, and agree with `evidence`.

    The preview of `progress` is the mask of the interpolation alone. In a series of volumes, or of unrelated
    images, only the marked frames are completed.
    """
    scan = evidence.scan
    signs = evidence.get_known_signs()
    logits = np.full(signs.shape, -CERTAIN_LOGIT, np.int8)
    if scan.data.ndim == 4:
        frames = sorted({plane[0] or 0 for plane in evidence.planes})
        for index, frame in enumerate(frames):
            subtask = progress.subrange(index / len(frames), (index + 1) / len(frames), lambda _: None)
            logits[frame] = complete_structure(evidence.get_frame(frame), subtask)
    elif (axis := evidence.axis) is not None and not are_frames_unrelated(scan):
        _complete_objects(evidence, signs, axis, np.moveaxis(logits, axis, 0), progress)
    np.copyto(logits, CERTAIN_LOGIT * signs, where=signs != 0)
    return logits


def _get_stack_axis(plane: Plane) -> int | None:
    return max((axis for axis, index in enumerate(plane) if index is not None), default=None)


def _complete_objects(evidence: Evidence, signs: Array, axis: int, logits: Array, progress: Progress) -> None:
    """Write each marked object into `logits`, which has `axis` of the scan first."""
    objects = [
        item.drop_untrusted_earlier() for item in _split_objects(_make_prompted_stack(evidence, signs, axis))
    ]
    boxes = [prompted.find_box() for prompted in objects]
    crops = [prompted.crop(box) for prompted, box in zip(objects, boxes, strict=True)]
    if progress.on_report:
        preview = np.zeros(logits.shape, bool)
        for prompted, box in zip(crops, boxes, strict=True):
            preview[box] |= prompted.interpolate() > 0
        progress.report(0, np.moveaxis(preview, 0, axis))
    for index, (prompted, box) in enumerate(zip(crops, boxes, strict=True)):
        field = complete_stack(prompted, progress.subrange(index / len(crops), (index + 1) / len(crops)))
        logits[box] = np.maximum(logits[box], np.ceil(field).clip(-CERTAIN_LOGIT, CERTAIN_LOGIT))


def _make_prompted_stack(evidence: Evidence, signs: Array, axis: int) -> PromptedStack:
    scan = evidence.scan
    signs = np.moveaxis(signs, axis, 0)
    indices = [plane[axis] or 0 for plane in evidence.planes if _get_stack_axis(plane) == axis]
    masks = {index: signs[index] > 0 for index in indices if (signs[index] > 0).any()}
    earlier = None if evidence.earlier is None else np.moveaxis(evidence.earlier, axis, 0)
    if not scan.has_time_axis:
        stack = Stack.from_scan(scan, axis, scan.channel_count)
        return PromptedStack(stack, masks, signs, True, _interpolate_crossing_planes(evidence, axis), earlier)
    radius = np.sqrt(max(map(np.sum, masks.values()), default=1) * scan.spacing.prod() / np.pi)
    stack = replace(
        Stack.from_scan(scan.get_frame(0), 0, scan.channel_count),
        values=scan.data[..., None] if scan.channels is None else scan.channels,
        spacing=np.array([FRAME_DISTANCE * radius, *scan.spacing]),
    )
    return PromptedStack(stack, masks, signs, False, None, earlier)


def _interpolate_crossing_planes(evidence: Evidence, axis: int) -> Array | None:
    """Return signed distances in mm from a surface through the planes, or None if they are parallel."""
    scan = evidence.scan
    planes = {plane: mask for plane, mask in evidence.planes.items() if mask.any()}
    if len({tuple(get_free_axes(plane)) for plane in planes}) < 2:
        return None
    drawings = [
        Drawing.from_contour(outer, scan, plane)
        for plane, mask in planes.items()
        for outer, *_ in polygons.trace_mask(scan.extract_plane(plane).with_data(mask))
    ]
    field = interpolate_outlines(drawings, scan)
    corners = field.to_mm(np.indices((2, 2, 2)).reshape(3, -1).T * np.array(field.data.shape))
    box = scan.get_box_around(corners)
    cropped = scan.crop(box)
    values = ndimage.affine_transform(
        field.data, field.inverse_affine @ cropped.affine, output_shape=cropped.data.shape, order=1
    )
    box_distances = compute_signed_distances(values > 0.5, scan.spacing)
    distances = np.full(scan.data.shape, box_distances.min(), np.float32)
    distances[box] = box_distances
    return np.moveaxis(distances, axis, 0)


def _split_objects(prompted: PromptedStack) -> list[PromptedStack]:
    """Return one stack for each object. Sections are separate objects only if one slice has several."""
    if not prompted.masks:
        return []
    projection = np.any(list(prompted.masks.values()), 0)
    pixel_spacing = prompted.stack.spacing[1:]
    piece_count = max(ndimage.label(mask)[1] for mask in prompted.masks.values())
    gap = OBJECT_GAP * prompted.radius / np.sqrt(piece_count)
    regions, _ = ndimage.label(ndimage.distance_transform_edt(~projection, pixel_spacing) <= gap / 2)
    masks_by_region: dict[int, dict[int, Array]] = defaultdict(dict)
    for index, mask in prompted.masks.items():
        for region in np.unique(regions[mask]):
            masks_by_region[region][index] = mask & (regions == region)
    if prompted.prior is not None or sum(map(len, masks_by_region.values())) == len(prompted.masks):
        return [prompted]
    return [
        replace(
            prompted,
            masks=masks,
            signs=np.where(regions == region, prompted.signs, prompted.signs.clip(max=0)),
        )
        for region, masks in masks_by_region.items()
    ]


def count_uncertain_pixels(logits: Array, planes: Sequence[Plane]) -> dict[Plane, int]:
    """Return the number of pixels of each of `planes` whose `logits` are close to 0."""
    return {plane: int((np.abs(logits[get_plane_index(plane)]) <= UNCERTAIN_LOGIT).sum()) for plane in planes}
