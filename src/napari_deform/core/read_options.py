"""How image files are read, where their content does not determine it."""

import re
from dataclasses import dataclass, replace

from napari_deform.core.errors import DeformError


@dataclass(frozen=True)
class ReadOptions:
    """The options with which a scan, and then its labels, are read.

    Attributes
    ----------
    axes : str
        An upper-case letter for each array axis: T, Z, Y, X, C for channels, or S for colour samples. If it
        is empty, the file gives them.
    is_legacy : bool
        Whether to read as release 0.3.0 did. A review from before format version 5 needs this, as its
        shapes and models belong to those pixels, frames and units.
    """

    axes: str = ""
    is_legacy: bool = False

    def __post_init__(self) -> None:
        is_valid = re.fullmatch("[TZC]*S?YX[CS]?", self.axes) and len(set(self.axes)) == len(self.axes)
        if self.axes and not is_valid:
            raise DeformError(
                f"the axes cannot be {self.axes!r}; give letters such as ZYX, TYX, CYX or TZYXC"
            )

    @classmethod
    def from_axes(cls, axes: str | None) -> ReadOptions:
        """Return the options for a user's `axes`, in any letter case."""
        return cls((axes or "").upper())

    def without_channels(self) -> ReadOptions:
        """Return the options for a label image of the scan."""
        return replace(self, axes=re.sub("[CS]", "", self.axes))


DEFAULT_READ_OPTIONS = ReadOptions()
