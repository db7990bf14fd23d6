"""The eight flips and 90° rotations of a 2D image, applied to scans, prompts and fits."""

from dataclasses import dataclass, replace

import numpy as np

from napari_deform.data.drawings import Drawing
from napari_deform.data.fits import Fit
from napari_deform.data.starts import Start
from napari_deform.geometry.scan import Array, Scan
from napari_deform.networks.unet.plan import NetworkPlan
from napari_deform.snake.shape import Contours

ROTATION_DESCRIPTIONS = {
    1: "turned a quarter clockwise",
    2: "turned upside down",
    3: "turned a quarter anticlockwise",
}


@dataclass(frozen=True)
class Orientation:
    """A 2D image's orientation relative to the training images: a left-right flip, then a rotation."""

    quarter_turns: int  # clockwise
    mirrored: bool

    def __str__(self) -> str:
        descriptions = []
        if self.mirrored:
            descriptions.append("mirrored")
        if self.quarter_turns:
            descriptions.append(ROTATION_DESCRIPTIONS[self.quarter_turns])
        return " and ".join(descriptions)

    def normalize_scan(self, scan: Scan) -> Scan:
        """Return `scan`, which has this orientation, in the orientation of the training images."""
        axes = (scan.data.ndim - 2, scan.data.ndim - 1)

        def normalize_array(array: Array) -> Array:
            array = np.rot90(array, self.quarter_turns, axes)
            return np.flip(array, axes[1]) if self.mirrored else array

        spacing = scan.spacing[::-1] if self.quarter_turns % 2 else scan.spacing
        affine = np.diag([*spacing, 1])
        channels = None if scan.channels is None else normalize_array(scan.channels)
        return replace(scan, data=normalize_array(scan.data), channels=channels, affine=affine, source=None)

    def normalize_start(self, start: Start, scan: Scan) -> Start:
        """Return the prompts of `start` in the indices of `normalize_scan(scan)`. Masks become drawings."""

        def normalize_drawing(drawing: Drawing) -> Drawing:
            return replace(drawing, vertices=self._normalize_indices(drawing.vertices, scan))

        mask_drawings = [
            drawing for annotation in start.masks for drawing in annotation.as_drawings(significant_only=True)
        ]
        return Start(
            [normalize_drawing(drawing) for drawing in (*start.drawings, *mask_drawings)],
            [
                replace(click, position=self._normalize_indices(click.position, scan))
                for click in start.clicks
            ],
            accepted=[normalize_drawing(drawing) for drawing in start.accepted],
        )

    def invert(self) -> Orientation:
        """Return the orientation that undoes this one."""
        return self if self.mirrored else Orientation(-self.quarter_turns % 4, False)

    def restore_points(self, points: Array, normalized_scan: Scan, scan: Scan) -> Array:
        """Return `points` (..., 2) in the mm of `normalized_scan`, in those of the original `scan`."""
        return scan.to_mm(self.invert()._normalize_indices(normalized_scan.to_index(points), normalized_scan))

    def restore_fit(self, fit: Fit, normalized_scan: Scan, scan: Scan) -> Fit:
        """Return `fit`, which was made on `normalized_scan`, in the coordinates of the original `scan`."""
        shape = fit.shape
        assert isinstance(shape, Contours)
        point_step = -1 if self.mirrored else 1  # preserves the contours' winding direction

        def restore_ring(ring: Array) -> Array:
            return self.restore_points(ring, normalized_scan, scan)[::point_step]

        pieces = tuple(tuple(restore_ring(ring) for ring in piece) for piece in shape.pieces)
        ring_uncertainties = np.split(fit.uncertainty, np.cumsum([len(ring) for ring in shape.rings])[:-1])
        uncertainty = np.concatenate([values[::point_step] for values in ring_uncertainties])
        return replace(fit, shape=replace(shape, pieces=pieces), uncertainty=uncertainty)

    def _normalize_indices(self, indices: Array, scan: Scan) -> Array:
        """Map `indices` (..., axes) of `scan` to those of `normalize_scan(scan)`."""
        *leading_indices, rows, columns = np.moveaxis(indices, -1, 0)
        image_shape = scan.data.shape[-2:]
        for _ in range(self.quarter_turns):
            previous_rows = rows
            rows = image_shape[1] - 1 - columns
            columns = previous_rows
            image_shape = image_shape[::-1]
        if self.mirrored:
            columns = image_shape[1] - 1 - columns
        return np.stack([*leading_indices, rows, columns], -1)


def get_untrained_orientations(plan: NetworkPlan) -> list[Orientation]:
    """Return the orientations, other than the identity, that the augmentation of `plan` does not cover."""
    rotations = range(4 if plan.max_rotation < np.pi else 1)
    flips = (False,) if plan.mirror_classes else (False, True)
    return [Orientation(quarter_turns, mirrored) for mirrored in flips for quarter_turns in rotations][1:]
