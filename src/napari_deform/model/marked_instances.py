"""Marks on a structure that has many instances, as cells do. They apply only to the ones that they are on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, count

import numpy as np

from napari_deform.completion.planes import outline_objects
from napari_deform.data.corrections import Redrawn
from napari_deform.data.fits import Fit
from napari_deform.data.marks import MarkKind, rasterize_marks
from napari_deform.geometry.masks import compute_bounding_box
from napari_deform.geometry.scan import Scan, get_plane_index
from napari_deform.model.completing import StructurePrompts
from napari_deform.model.mask_fits import fill_fits, restrict_fits, trace_plane
from napari_deform.networks.sam import Sam

# Of an instance's pixels on the marked planes. A neighbour in the corner of a box has less inside.
MIN_ENCLOSED_FRACTION = 0.7


def split_unmarked_instances(prompts: StructurePrompts, scan: Scan) -> tuple[StructurePrompts, list[Fit]]:
    """Return `prompts` with only the earlier instances that are marked on `scan`, and the other fits."""
    for mark in prompts.marks:
        mark.check_bounds(scan)
    is_clicked = rasterize_marks(prompts.marks, scan.data.shape) != 0
    is_enclosed = np.zeros(scan.data.shape, bool)
    is_on_plane = np.zeros(scan.data.shape, bool)
    for redrawn in prompts.outlines:
        is_enclosed[get_plane_index(redrawn.plane)] |= redrawn.fill(scan)
        is_on_plane[get_plane_index(redrawn.plane)] = True
    for mark in prompts.marks:
        if mark.kind is MarkKind.BOX:
            starts, stops = np.ceil(mark.bounds).clip(0).astype(int)
            is_enclosed[get_plane_index(mark.plane)][*map(slice, starts, stops, strict=True)] = True
            is_on_plane[get_plane_index(mark.plane)] = True
    marked_ids = set()
    excess_counts: Counter[int] = Counter()
    for fit in prompts.earlier:
        index, inside = fit.fill(scan)
        if is_clicked[index][inside].any():
            marked_ids.add(fit.instance)
        min_count = int(MIN_ENCLOSED_FRACTION * is_on_plane[index][inside].sum())
        excess_counts[fit.instance] += int(is_enclosed[index][inside].sum()) - min_count
    marked_ids.update(instance for instance, excess in excess_counts.items() if excess > 0)
    marked = [fit for fit in prompts.earlier if fit.instance in marked_ids]
    return replace(prompts, earlier=marked), [
        fit for fit in prompts.earlier if fit.instance not in marked_ids
    ]


def join_instances(
    completed: Sequence[Fit], replaced: Sequence[Fit], unmarked: Sequence[Fit], scan: Scan
) -> list[Fit]:
    """Return `unmarked` without the pixels of `completed` on `scan`, and then `completed`.

    Those take the instance ids of the `replaced` fits first, and then unused ones.
    """
    max_id = max((fit.instance for fit in (*replaced, *unmarked)), default=0)
    free_ids = chain(sorted({fit.instance for fit in replaced}), count(max_id + 1))
    new_ids = dict(zip(sorted({fit.instance for fit in completed}), free_ids, strict=False))
    renumbered = [replace(fit, instance=new_ids[fit.instance]) for fit in completed]
    return restrict_fits(unmarked, ~fill_fits(completed, scan), scan) + renumbered


def separate_boxes(prompts: StructurePrompts, scan: Scan, sam: Sam | None) -> StructurePrompts:
    """Return `prompts` with outlines on each plane of `scan` that has several boxes, by `sam` if given.

    One mask of the plane would join objects that touch.
    """
    box_counts = Counter(mark.plane for mark in prompts.marks if mark.kind is MarkKind.BOX)
    planes = {plane for plane, box_count in box_counts.items() if box_count > 1}
    outlines = list(prompts.outlines)
    for plane in sorted(planes - {redrawn.plane for redrawn in outlines}, key=str):
        marks = [mark for mark in prompts.marks if mark.plane == plane]
        for mark in marks:
            mark.check_bounds(scan)
        image_2d = scan.extract_plane(plane)
        is_free = rasterize_marks(marks, image_2d.data.shape) >= 0
        drawings = []
        for mask in outline_objects(image_2d, marks, sam):
            mask &= is_free
            if mask.any():
                is_free &= ~mask
                box = compute_bounding_box(mask)
                fits = trace_plane(prompts.structure, mask[box], scan, plane, box)
                drawings += [drawing for fit in fits for drawing in fit.shape.to_drawings(scan)]
        outlines.append(Redrawn(plane, tuple(drawings)))
    return replace(prompts, outlines=outlines)
