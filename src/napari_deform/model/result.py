"""The `Segmentation` class: the result of segmenting a scan."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.data.assessment import Assessment
from napari_deform.data.fits import Fit, Shape
from napari_deform.data.structures import Structure
from napari_deform.geometry.masks import paint_masks, sort_for_painting
from napari_deform.geometry.scan import Array, Scan, ScanIndex, get_free_axes


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The result of `Model.segment`. ``result[name]`` is the result of one structure.

    Attributes
    ----------
    mask, instances : ndarray
        Label images of the scan's shape: each pixel's structure value, and its instance id.
    parts : tuple of Fit
        One for each structure, instance and plane. An absent structure has none.
    fit : Fit
        The only fit. It raises `DeformError` if there are none or several.
    expected_dice : float or None
        The lowest among the structures. `assessments` has each structure's own.
    flags : list of str
        The reasons to review the result.
    orientation : str
        The orientation of a 2D image, if it differs from that in training.

    Examples
    --------
    >>> result = model.segment(scan)
    >>> len(result.parts), int(result.mask.max())
    (1, 1)
    """

    scan: Scan
    fits: Sequence[Fit]
    structures: Sequence[Structure] = ()  # all that were searched for, including absent ones
    assessments: Mapping[str, Assessment] = field(default_factory=dict)  # by structure name
    orientation: str = ""
    # The masks of contours on `scan`, which the results of one document share, so that an edit is quick.
    fill_cache: MutableMapping[Shape, tuple[ScanIndex, Array]] | None = field(default=None, repr=False)

    @cached_property
    def parts(self) -> tuple[Fit, ...]:
        """`fits`, each with `size` set to the area or volume that it occupies in `mask`."""
        sized_fits = []
        for fit, (_, mask) in zip(self.fits, self.part_masks, strict=True):
            spacing = [self.scan.spacing[axis - len(fit.plane)] for axis in get_free_axes(fit.plane)]
            pixel_count = np.count_nonzero(mask)
            sized_fits.append(replace(fit, size=float(np.prod(spacing) * pixel_count)))
        return tuple(sized_fits)

    @cached_property
    def mask(self) -> Array:
        """A label image of structure values, sampled at pixel centres. Inner shapes overwrite outer ones."""
        return self._rasterize_fits(fit.structure.value for fit in self.fits)

    @cached_property
    def instances(self) -> Array:
        """As `mask`, with each fit's instance id."""
        return self._rasterize_fits(fit.instance for fit in self.fits)

    @property
    def fit(self) -> Fit:
        """The only fit."""
        if not self.fits:
            raise DeformError("the structure was not found in this scan")
        if len(self.fits) > 1:
            raise DeformError(f"there are {len(self.fits)} fits; pick one by its name or from `parts`")
        return self.parts[0]

    @property
    def expected_dice(self) -> float | None:
        """The lowest among the structures. It is None for a model trained on fewer than five cases."""
        dice_values = (assessment.expected_dice for assessment in self.assessments.values())
        return min((dice for dice in dice_values if dice is not None), default=None)

    @property
    def flags(self) -> list[str]:
        """The reasons to review the result. With several structures, each begins with a structure name."""
        needs_names = len(self.assessments) > 1
        return [
            f"{name}: {flag}" if needs_names else str(flag)
            for name, assessment in self.assessments.items()
            for flag in assessment.flags
        ]

    def with_assessments(self, assessments: Mapping[str, Assessment]) -> Segmentation:
        """Return a copy with `assessments`, keyed by structure name. It reuses the cached masks."""
        fits = tuple(
            replace(fit, expected_dice=assessments[fit.structure.name].expected_dice) for fit in self.parts
        )
        result = replace(self, fits=fits, assessments=assessments)
        vars(result).update(
            parts=fits, mask=self.mask, part_masks=self.part_masks, _fit_masks=self._fit_masks
        )
        return result

    def __getitem__(self, name: str) -> Segmentation:
        """Return the result of the structure `name`. Its sizes still exclude overlapping structures."""
        all_structures = (*self.structures, *(fit.structure for fit in self.fits))
        structures_by_name = {structure.name: structure for structure in all_structures}
        if name not in structures_by_name:
            raise DeformError(f"there is no structure {name!r}; choose from {', '.join(structures_by_name)}")
        fits = tuple(fit for fit in self.parts if fit.structure.name == name)
        assessments = {name: self.assessments[name]} if name in self.assessments else {}
        result = Segmentation(self.scan, fits, (structures_by_name[name],), assessments, self.orientation)
        vars(result)["parts"] = fits
        return result

    @cached_property
    def part_masks(self) -> list[tuple[ScanIndex, Array]]:
        """For each fit, an index into the scan, and the mask there of its pixels in `mask`."""
        is_occupied = np.zeros(self.scan.data.shape, bool)
        part_masks = list(self._fit_masks)
        # This is `paint_masks` in reverse, which needs no label image of four bytes for each pixel.
        for index in reversed(sort_for_painting([mask for _, mask in part_masks])):
            box, mask = part_masks[index]
            if (is_covered := mask & is_occupied[box]).any():
                part_masks[index] = box, mask & ~is_covered
            is_occupied[box] |= mask
        return part_masks

    def iter_instance_strips(self, row_count: int) -> Iterator[Array]:
        """Yield `instances` of a 2D scan as uint32, in strips of `row_count` rows."""
        height, width = self.scan.data.shape
        parts_by_strip = defaultdict(list)
        for fit, (box, mask) in zip(self.fits, self.part_masks, strict=True):
            rows, columns = box
            assert isinstance(rows, slice)
            for strip_index in range(rows.start // row_count, (rows.stop - 1) // row_count + 1):
                parts_by_strip[strip_index].append((rows.start, columns, mask, fit.instance))
        for strip_index, top in enumerate(range(0, height, row_count)):
            strip = np.zeros((min(row_count, height - top), width), np.uint32)
            for first_row, columns, mask, instance in parts_by_strip[strip_index]:
                offset = first_row - top
                visible = mask[max(-offset, 0) : len(strip) - offset]
                strip[max(offset, 0) : offset + len(mask), columns][visible] = instance
            yield strip

    def fill_structure(self, structure: Structure) -> Array:
        """Return the mask of the shapes of `structure`, with the parts that others overwrite in `mask`."""
        extent = np.zeros(self.scan.data.shape, bool)
        for fit, (box, fit_mask) in zip(self.fits, self._fit_masks, strict=True):
            if fit.structure == structure:
                extent[box] |= fit_mask
        return extent

    @cached_property
    def _fit_masks(self) -> list[tuple[ScanIndex, Array]]:
        return [self._fill_fit(fit) for fit in self.fits]

    def _fill_fit(self, fit: Fit) -> tuple[ScanIndex, Array]:
        if self.fill_cache is None or fit.shape.spans_slices:  # a solid's mask depends on its corrections
            return fit.fill(self.scan)
        if fit.shape not in self.fill_cache:
            self.fill_cache[fit.shape] = fit.fill(self.scan)
        return self.fill_cache[fit.shape]

    def _rasterize_fits(self, values: Iterable[int]) -> Array:
        """Return a label image in which each fit has the corresponding item of `values`."""
        masks = [(box, mask, value) for (box, mask), value in zip(self._fit_masks, values, strict=True)]
        dtype = np.min_scalar_type(max((value for *_, value in masks), default=1))
        return paint_masks(np.zeros(self.scan.data.shape, dtype), masks)
