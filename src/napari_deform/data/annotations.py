"""The annotation of one structure on one scan, as a mask or as drawings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import ndimage

from napari_deform.data.drawings import Drawing
from napari_deform.data.structures import Colour
from napari_deform.geometry import curves, lines, masks, polygons
from napari_deform.geometry.polygons import Piece
from napari_deform.geometry.sampling import fill_nonfinite
from napari_deform.geometry.scan import Array, Plane, Scan, ScanIndex, get_free_axes, get_plane_index

Box = tuple[slice, ...]

# Reserved names, which denote no structure.
IGNORE = "ignore"  # pixels whose class is unknown
BACKGROUND_NAME = "background"  # pixels that are in no structure, as marked by strokes
EMPTY_MASK = "nothing"  # a mask of zeros, which shows that no structure is in the scan

MIN_RING_PIXELS = 20  # a smaller piece or hole carries no information on a structure's outline


@dataclass(frozen=True, eq=False)
class Annotation:
    """Part of a label image, or drawings. Either may have holes and several pieces."""

    scan: Scan
    name: str
    value: int | None = None  # in the label image
    mask: Array | None = None  # cropped to `box`
    box: Box = ()
    drawings: tuple[Drawing, ...] = ()
    colour: Colour | None = None
    instances: Array | None = None  # like `mask`, with an id for each object, if the labels have instance ids
    is_repaired: bool = False  # `mask` was filled, or restored after resizing

    @cached_property
    def pieces(self) -> list[tuple[Plane, Piece]]:
        """The outlines, in mm, on each annotated plane."""
        return self._nest_drawings() if self.mask is None else self._trace_mask()

    def _nest_drawings(self) -> list[tuple[Plane, Piece]]:
        rings_by_plane = defaultdict(list)
        for drawing in self.drawings:
            if not drawing.is_open:
                rings_by_plane[drawing.plane(self.scan)].append(drawing.to_contour(self.scan))
        return [
            (plane, piece) for plane, rings in rings_by_plane.items() for piece in polygons.nest_rings(rings)
        ]

    def _trace_mask(self) -> list[tuple[Plane, Piece]]:
        assert self.mask is not None
        instance_ids = self.mask.view(np.uint8) if self.instances is None else self.instances
        stack = np.moveaxis(instance_ids, self.plane_axes, (-2, -1))
        plane_box = tuple(self.box[axis] for axis in self.plane_axes)
        pieces = []
        for plane, mask_index in self._find_mask_planes():
            image_2d = self.scan.extract_plane(plane).crop(plane_box)
            for instance_id, box in enumerate(ndimage.find_objects(stack[mask_index]), 1):
                if box:
                    instance_mask = image_2d.crop(box).with_data(stack[mask_index][box] == instance_id)
                    pieces += [(plane, piece) for piece in polygons.trace_mask(instance_mask)]
        return pieces

    @cached_property
    def lines(self) -> list[tuple[Plane, Array]]:
        """The open lines, in mm."""
        return [
            (drawing.plane(self.scan), drawing.to_contour(self.scan))
            for drawing in self.drawings
            if drawing.is_open
        ]

    def get_significant_pieces(self) -> list[tuple[Plane, Piece]]:
        """Return `pieces` without a mask's rings under `MIN_RING_PIXELS`, unless that leaves none."""
        significant_pieces = []
        for plane, piece in self.pieces:
            pixel_area = self.scan.extract_plane(plane).spacing.prod()
            min_area = 0 if self.mask is None else MIN_RING_PIXELS * pixel_area
            if rings := tuple(ring for ring in piece if abs(curves.compute_signed_area(ring)) >= min_area):
                significant_pieces.append((plane, rings))
        return significant_pieces or self.pieces

    def as_drawings(self, significant_only: bool = False) -> list[Drawing]:
        """Return the open lines, then a drawing for each ring. `significant_only` omits very small rings."""
        open_drawings = [replace(drawing, name=self.name) for drawing in self.drawings if drawing.is_open]
        pieces = self.get_significant_pieces() if significant_only else self.pieces
        closed_drawings = [
            Drawing.from_contour(ring, self.scan, plane, self.name)
            for plane, piece in pieces
            for ring in piece
        ]
        return open_drawings + closed_drawings

    def fill_masks(self) -> list[tuple[ScanIndex, Array]]:
        """Return pairs of an index into the scan, and the mask of the annotated pixels at that index."""
        if self.mask is not None:
            return [(self.box, self.mask)]
        indexed_masks = []
        for plane, piece in self.pieces:
            box, mask = curves.fill_box(piece, self.scan.extract_plane(plane))
            indexed_masks.append((get_plane_index(plane, box), mask))
        for plane, line in self.lines:
            box, mask = lines.fill_box(line, self.scan.extract_plane(plane))
            indexed_masks.append((get_plane_index(plane, box), mask))
        return indexed_masks

    def to_full_mask(self) -> Array:
        """Return the mask of the annotated pixels on the scan's full grid."""
        full_mask = np.zeros(self.scan.data.shape, bool)
        return masks.paint_masks(full_mask, [(index, mask, 1) for index, mask in self.fill_masks()])

    @property
    def planes(self) -> list[Plane]:
        """The annotated planes."""
        if self.mask is None:
            return list(dict.fromkeys(drawing.plane(self.scan) for drawing in self.drawings))
        return [plane for plane, _ in self._find_mask_planes()]

    @cached_property
    def is_sparse(self) -> bool:
        """Whether this is a mask that was painted on non-adjacent slices."""
        if self.mask is None or self.scan.dims < 3:
            return False
        slice_areas = np.atleast_2d(self.mask.sum(tuple(self.plane_axes)))
        transitions = np.diff((slice_areas > 0).astype(int), prepend=0, append=0)
        is_isolated = (transitions[:, :-1] == 1) & (transitions[:, 1:] == -1)
        isolated_area = slice_areas[is_isolated].sum()
        return bool(np.count_nonzero(slice_areas) > 1 and isolated_area > 0.3 * slice_areas.sum())

    @property
    def is_solid(self) -> bool:
        """Whether this is a mask on several adjacent slices, so that its empty slices show absence."""
        return (
            self.mask is not None
            and self.scan.dims == 3
            and min(self.mask.shape[-3:]) > 1
            and not self.is_sparse
        )

    def to_cropped_scan(self) -> Scan:
        """Return the mask as a scan with a one-voxel margin, except where it touches the scan's border."""
        assert self.mask is not None
        box = tuple(
            slice(max(axis_slice.start - 1, 0), min(axis_slice.stop + 1, size))
            for axis_slice, size in zip(self.box, self.scan.data.shape, strict=True)
        )
        mask = np.zeros([axis_slice.stop - axis_slice.start for axis_slice in box], bool)
        mask[to_relative_box(self.box, box)] = self.mask
        return self.scan.crop(box).with_data(mask)

    def describe_extent(self) -> str:
        """Return how much is annotated, such as "1 outline" or "12 slices"."""
        if self.mask is None:
            count = len(self.drawings)
            noun = "line" if self.lines else "outline"
        else:
            count = len(self.planes)
            noun = "slice" if self.mask.ndim > 2 else "mask"
        return f"{count} {noun}" if count == 1 else f"{count} {noun}s"

    def validate(self) -> None:
        """Raise the `DeformError` that training would raise, for invalid drawings or only NaN pixels."""
        for index, _ in self.fill_masks():
            fill_nonfinite(np.asarray(self.scan.data[index]))

    @cached_property
    def plane_axes(self) -> list[int]:
        """The two axes that lie in the annotated planes.

        A mask's slice axis is the one along which it is clearly least connected, or else the acquisition
        axis. A scanner's pixels are square, so that is the axis whose spacing differs from the other two.
        """
        if self.mask is None:
            return get_free_axes(self.planes[0])
        axes = list(range(self.mask.ndim))[-self.scan.dims :]
        if self.scan.dims == 3:
            stacks = (np.moveaxis(self.mask, axis, 0) for axis in axes)
            adjacency_counts = [np.count_nonzero(stack[1:] & stack[:-1]) for stack in stacks]
            is_sparse = min(adjacency_counts) < 0.3 * max(adjacency_counts)
            anisotropies = [np.ptp(np.log(np.delete(self.scan.spacing, axis))).round(2) for axis in range(3)]
            del axes[int(np.argmin(adjacency_counts if is_sparse else anisotropies))]
        return axes

    def _find_mask_planes(self) -> list[tuple[Plane, tuple[int, ...]]]:
        """Return each non-empty plane, with its index in `mask` along the axes that are not in the plane."""
        assert self.mask is not None
        planes = []
        for mask_index in np.argwhere(self.mask.any(tuple(self.plane_axes))).tolist():
            offsets = iter(mask_index)
            plane = tuple(
                None if axis in self.plane_axes else next(offsets) + axis_slice.start
                for axis, axis_slice in enumerate(self.box)
            )
            planes.append((plane, tuple(mask_index)))
        return planes


def format_plane(plane: Plane) -> str:
    """Return `plane` as text such as "slice 7", or "" if it has no fixed axis."""
    indices = [str(index) for index in plane if index is not None]
    return f"slice {', '.join(indices)}" if indices else ""


def group_by_scan(annotations: Iterable[Annotation]) -> dict[Scan, list[Annotation]]:
    """Return the `annotations` of each scan, in their order."""
    annotations_by_scan = defaultdict(list)
    for annotation in annotations:
        annotations_by_scan[annotation.scan].append(annotation)
    return dict(annotations_by_scan)


def merge_annotations(annotations: Sequence[Annotation], as_instances: bool = False) -> list[Annotation]:
    """Return `annotations` with the masks, and the drawings, merged for each name on each scan.

    With `as_instances`, each mask remains a separate instance of the merged annotation.
    """
    groups = defaultdict(list)
    for annotation in annotations:
        groups[annotation.scan, annotation.name, annotation.mask is None].append(annotation)
    merged = []
    for group in groups.values():
        if len(group) == 1:
            merged += group
        elif group[0].mask is None:
            drawings = tuple(drawing for annotation in group for drawing in annotation.drawings)
            merged.append(replace(group[0], drawings=drawings))
        else:
            merged.append(_merge_masks(group, as_instances))
    return merged


def _merge_masks(annotations: Sequence[Annotation], as_instances: bool) -> Annotation:
    box = union_boxes([annotation.box for annotation in annotations])
    shape = [axis_slice.stop - axis_slice.start for axis_slice in box]
    indexed_masks = [
        (to_relative_box(annotation.box, box), annotation.mask, instance_id)
        for instance_id, annotation in enumerate(annotations, 1)
    ]
    instance_ids = np.zeros(shape, np.min_scalar_type(len(annotations)))
    masks.paint_masks(instance_ids, indexed_masks)  # type: ignore[arg-type]
    instances = instance_ids if as_instances else None
    return replace(annotations[0], mask=instance_ids > 0, box=box, instances=instances)


def union_boxes(boxes: Sequence[Box]) -> Box:
    """Return the smallest box that contains all `boxes`."""
    union = []
    for axis_slices in zip(*boxes, strict=True):
        start = min(axis_slice.start for axis_slice in axis_slices)
        stop = max(axis_slice.stop for axis_slice in axis_slices)
        union.append(slice(start, stop))
    return tuple(union)


def to_relative_box(box: Box, outer_box: Box) -> Box:
    """Return `box` as an index into an array that is cropped to `outer_box`."""
    return tuple(
        slice(inner.start - outer.start, inner.stop - outer.start)
        for inner, outer in zip(box, outer_box, strict=True)
    )
