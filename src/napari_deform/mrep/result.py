"""The result of fitting an m-rep to a mask or to outlines."""

from dataclasses import dataclass

from napari_deform.geometry.scan import Array, Scan
from napari_deform.mrep.shape import MRep


@dataclass(frozen=True, eq=False)
class MaskFit:
    """An m-rep fitted to a mask or to outlines."""

    mrep: MRep
    dice: float  # with the mask; for outlines, the mean on their slices
    distances: Array  # from each boundary vertex to the mask's surface, in mm
    terms: dict[str, float]  # the unweighted terms of the objective
    notes: tuple[str, ...] = ()  # how the mask was cleaned
    doubt: str = ""  # a warning if the result should be checked, or else empty

    def to_mask(self, scan: Scan) -> Array:
        """Return the boolean mask of the m-rep on the grid of `scan`."""
        return self.mrep.as_mask(scan)
