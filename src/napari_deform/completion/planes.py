"""From the boxes, clicks and strokes on one plane to a mask of that plane."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from napari_deform.completion.strokes import grow_strokes
from napari_deform.data.marks import Mark, MarkKind, rasterize_marks
from napari_deform.data.structures import DEFAULT_NAME, Structure
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice, find_largest_component, select_components
from napari_deform.geometry.sampling import fill_nonfinite
from napari_deform.geometry.scan import Array, Scan
from napari_deform.networks.sam import IMAGE_SIZE, OUTPUT_SIZE, Sam
from napari_deform.networks.unet.inference import Predictor
from napari_deform.snake.classic import ClassicSnake
from napari_deform.snake.shape import Contours

CROP_SCALE = 2  # the side of the square that SAM sees, in lengths of the box
MAX_CLICK_CROP_PIXELS = 512  # that side around a click with no box
MAX_LOGIT = 8
MAX_STROKE_POINTS = 5  # that SAM gets of each stroke
REPEAT_DISTANCE = 2  # pixels. A click this near an earlier one asks for the next candidate
CLICK_RADIUS = 0.04  # of the crop's side: the region that a click decides if SAM disagrees with it
# Positions in a box run from -1 to 1. A drawn box is a little loose, so the object ends at this one.
OBJECT_RADIUS = 0.91
BOX_EDGE_PENALTY = 60
BOX_LOGIT_BIAS = -0.25
# The weight of the box's ellipse grows with the Dice of SAM's mask with an ellipse.
ELLIPSE_DICE_RANGE = (0.905, 0.962)
ELLIPSE_WEIGHT_RANGE = (3, 22)
# It is multiplied by e for each such step by which SAM's predicted IoU is under the usual one.
USUAL_IOU = 0.88
IOU_STEP = 0.25
TILT_FRACTION = 0.75  # of the tilt of SAM's mask, that the ellipse takes


def needs_sam(marks: Sequence[Mark]) -> bool:
    """Return whether `marks` has a box or an inside click. Strokes do without SAM."""
    return any(
        mark.kind is MarkKind.BOX or (mark.kind is MarkKind.INSIDE and mark.is_click) for mark in marks
    )


def outline_plane(image_2d: Scan, marks: Sequence[Mark], sam: Sam | None) -> Array:
    """Return the mask of one structure's `marks` on `image_2d`. It agrees with every click and stroke.

    Each box is one object. Without `sam`, a box starts a snake on the image's edges, and clicks grow as
    strokes do.
    """
    mask = np.zeros(image_2d.data.shape, bool)
    for object_mask in outline_objects(image_2d, marks, sam):
        mask |= object_mask
    signs = rasterize_marks(marks, mask.shape)
    return np.where(signs, signs > 0, mask)


def outline_objects(image_2d: Scan, marks: Sequence[Mark], sam: Sam | None) -> Iterator[Array]:
    """Yield a mask of `image_2d` for each group of `marks`. `sam` is as for `outline_plane`."""
    for box, point_marks in group_marks(marks):
        has_strokes = any(mark.kind is MarkKind.INSIDE and mark.is_stroke for mark in point_marks)
        if box is None and (has_strokes or sam is None):
            yield grow_strokes(image_2d, rasterize_marks(point_marks, image_2d.data.shape)) > 0
        elif sam is not None:
            yield _outline_with_sam(image_2d, box, point_marks, sam)
        elif box is not None:
            yield _outline_with_snake(image_2d, box, point_marks)


def group_marks(marks: Sequence[Mark]) -> list[tuple[Mark | None, list[Mark]]]:
    """Return each box with its clicks and strokes, and then None with any that are inside another object."""
    boxes = [mark for mark in reversed(marks) if mark.kind is MarkKind.BOX]  # the newest wins a tie
    groups: dict[Mark | None, list[Mark]] = {box: [] for box in [*boxes, None]}
    for mark in marks:
        if mark.kind is not MarkKind.BOX:
            distances = [np.abs(_to_box_coordinates(mark.plane_points, box)).max(1).min() for box in boxes]
            is_near = min(distances, default=np.inf) < CROP_SCALE * 0.75
            groups[boxes[int(np.argmin(distances))] if is_near else None].append(mark)
    if not any(mark.kind is MarkKind.INSIDE for mark in groups[None]):
        del groups[None]
    return list(groups.items())


def _to_box_coordinates(points: Array, box: Mark) -> Array:
    return 2 * (points - box.bounds.mean(0)) / np.ptp(box.bounds, axis=0)


@dataclass(frozen=True)
class Crop:
    """A region of an image that is square in mm. `origin` and `size` are in the image's rows and columns."""

    origin: Array
    size: Array

    def to_fractions(self, points: Array) -> Array:
        return (points - self.origin) / self.size

    def sample_image(self, image_2d: Scan) -> Array:
        """Return the input of SAM, with its intensities scaled to the range inside the crop."""
        box = self.get_box(image_2d)
        cropped = image_2d.crop(box)
        step = self.size / IMAGE_SIZE
        offset = self.origin + step / 2 - [axis_slice.start for axis_slice in box]
        channels = [
            ndimage.gaussian_filter(fill_nonfinite(channel).astype(np.float32), np.maximum(step - 1, 0) / 2)
            for channel in (cropped.channel_arrays if cropped.is_colour else [cropped.data])
        ]
        black, white = np.percentile(channels, [0.5, 99.5])
        normalized = np.clip((np.array(channels) - black) / (white - black or 1), 0, 1)
        shape = (IMAGE_SIZE, IMAGE_SIZE)
        samples = [ndimage.affine_transform(values, step, offset, shape, order=1) for values in normalized]
        return np.broadcast_to(np.stack(samples, -1), (*shape, 3))

    def get_box(self, image_2d: Scan) -> tuple[slice, ...]:
        return image_2d.get_box_around(image_2d.to_mm(np.array([self.origin, self.origin + self.size])))


def make_crop(image_2d: Scan, box: Mark | None, marks: Sequence[Mark]) -> Crop:
    """Return a crop that depends only on the box or the first click, so that later clicks reuse it."""
    if box is not None:
        size = CROP_SCALE * (np.ptp(box.bounds, axis=0) * image_2d.spacing).max() / image_2d.spacing
        return Crop(box.bounds.mean(0) - size / 2, size)
    shape = np.array(image_2d.data.shape)
    size = (np.minimum(shape, MAX_CLICK_CROP_PIXELS) * image_2d.spacing).max() / image_2d.spacing
    first_click = next(mark for mark in marks if mark.kind is MarkKind.INSIDE)
    return Crop(np.clip(first_click.plane_points[0] - size / 2, 0, np.maximum(shape - size, 0)) - 0.5, size)


def _outline_with_sam(image_2d: Scan, box: Mark | None, marks: Sequence[Mark], sam: Sam) -> Array:
    crop = make_crop(image_2d, box, marks)
    points, is_inside, repeat_count = _sample_prompt_points(marks)
    fractions = crop.to_fractions(points)
    box_fractions = None if box is None else crop.to_fractions(box.bounds)
    candidates, scores = sam.predict(crop.sample_image(image_2d), box_fractions, fractions, is_inside)
    candidates = candidates.clip(-MAX_LOGIT, MAX_LOGIT)
    grid = (np.moveaxis(np.indices((OUTPUT_SIZE, OUTPUT_SIZE)), 0, -1) + 0.5) / OUTPUT_SIZE
    if box is not None:
        # The last alternative is the largest, which suits a box.
        coordinates = _to_box_coordinates(crop.origin + grid * crop.size, box)
        logits = _apply_box_prior(
            candidates[[0, 3]].mean(0) + BOX_LOGIT_BIAS,
            coordinates,
            scores[[0, 3]].mean(),
            has_clicks=bool(marks),
        )
    elif len(points) == 1:
        logits = candidates[1 + np.argsort(-scores[1:])[repeat_count % 3]]
    else:
        logits = candidates[0]
    for fraction, sign in zip(fractions, np.where(is_inside, 1, -1), strict=True):
        logits = _enforce_click(logits, np.linalg.norm(grid - fraction, axis=-1), sign)

    index = crop.get_box(image_2d)
    pixels = np.moveaxis(np.mgrid[index], 0, -1)
    positions = np.moveaxis(crop.to_fractions(pixels) * OUTPUT_SIZE - 0.5, -1, 0)
    is_object = ndimage.map_coordinates(logits, positions, order=1, mode="nearest") > 0
    mask = np.zeros(image_2d.data.shape, bool)
    signs = rasterize_marks(marks, mask.shape)[index]
    mask[index] = _clean_mask(is_object, signs, box is not None)
    return mask


def _sample_prompt_points(marks: Sequence[Mark]) -> tuple[Array, list[bool], int]:
    """Return points (count, 2) of `marks`, whether each is inside, and the number of repeated clicks."""
    points: list[Array] = []
    is_inside: list[bool] = []
    repeat_count = 0
    for mark in marks:
        is_near_last = bool(points) and np.linalg.norm(mark.plane_points[0] - points[-1]) <= REPEAT_DISTANCE
        if mark.is_click and is_near_last and is_inside[-1] and mark.kind is MarkKind.INSIDE:
            repeat_count += 1
            continue
        indices = np.unique(np.linspace(0, len(mark.points) - 1, MAX_STROKE_POINTS).astype(int))
        points.extend(mark.plane_points[indices])
        is_inside += [mark.kind is MarkKind.INSIDE] * len(indices)
    return np.reshape(points, (-1, 2)), is_inside, repeat_count


def _apply_box_prior(logits: Array, coordinates: Array, predicted_iou: float, has_clicks: bool) -> Array:
    """Return `logits` combined with the ellipse inscribed in the box. `coordinates` span it from -1 to 1."""
    box_distances = np.abs(coordinates).max(-1)
    is_in_box = box_distances <= 1
    mask = (logits > 0) & is_in_box
    correlation = 0.0
    weight = float(ELLIPSE_WEIGHT_RANGE[1])
    if mask.sum() > 8:
        points = coordinates[mask]
        covariance = np.cov(points.T) + 1e-4 * np.eye(2)
        offsets = coordinates - points.mean(0)
        is_in_ellipse = (offsets @ np.linalg.inv(covariance) * offsets).sum(-1) < 4
        correlation = TILT_FRACTION * covariance[0, 1] / np.sqrt(covariance.diagonal().prod())
        weight = float(np.interp(compute_dice(mask, is_in_ellipse), ELLIPSE_DICE_RANGE, ELLIPSE_WEIGHT_RANGE))
    weight *= np.exp((USUAL_IOU - predicted_iou) / IOU_STEP)
    if has_clicks:  # the user has rejected the first answer
        weight = ELLIPSE_WEIGHT_RANGE[0]
    # The inscribed ellipse with this tilt touches all four sides.
    squared_radii = ((coordinates**2).sum(-1) - 2 * correlation * coordinates.prod(-1)) / (1 - correlation**2)
    logits = logits + weight * (OBJECT_RADIUS - np.sqrt(squared_radii))
    logits -= BOX_EDGE_PENALTY * np.maximum(box_distances - OBJECT_RADIUS, 0)
    return np.where(is_in_box, logits, np.minimum(logits, -1))


def _enforce_click(logits: Array, distances: Array, sign: int) -> Array:
    """Return `logits` raised or lowered around a click at `distances`, until they have its `sign` there."""
    deficit = max(1 - sign * logits.flat[distances.argmin()], 0)
    return logits + sign * 1.5 * deficit * np.exp(-0.5 * (distances / CLICK_RADIUS) ** 2)


def _clean_mask(mask: Array, signs: Array, has_box: bool) -> Array:
    """Return `mask` without the pieces and holes that `signs` lacks. A box keeps its largest piece."""
    if not mask.any():
        return mask
    seeds = signs > 0
    if has_box:
        seeds = seeds | find_largest_component(mask)[0]
    mask = select_components(mask, seeds)
    holes = ndimage.binary_fill_holes(mask) & ~mask
    return mask | (holes & ~select_components(holes, signs < 0))


def _outline_with_snake(image_2d: Scan, box: Mark, marks: Sequence[Mark]) -> Array:
    semi_axes = np.diag(OBJECT_RADIUS * np.ptp(box.bounds, axis=0) / 2)
    ellipse = image_2d.to_mm(curves.make_ellipse(box.bounds.mean(0), *semi_axes))
    start = Contours.from_contour(ellipse, unit=image_2d.unit)
    fit = ClassicSnake(structure=Structure(DEFAULT_NAME)).fit_shape(Predictor(image_2d), start)
    mask = np.zeros(image_2d.data.shape, bool)
    index, inside = fit.fill(image_2d)
    mask[index] = inside
    signs = rasterize_marks(marks, mask.shape)
    if not signs.any():
        return mask
    # The snake's core and surroundings compete with the clicks.
    depth = max(1, round(0.3 * np.sqrt(mask.sum() / np.pi)))
    is_core = ndimage.binary_erosion(mask, iterations=depth)
    is_far = ~ndimage.binary_dilation(mask, iterations=depth)
    is_near_click = ndimage.binary_dilation(signs != 0, iterations=depth)
    seeds = np.select([is_near_click, is_core, is_far], [signs, 1, -1], 0)
    return grow_strokes(image_2d, seeds) > 0
