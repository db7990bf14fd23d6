"""The quality assessment of one structure's result on one scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from napari_deform.geometry.scan import Plane

MAX_LISTED_INDICES = 5


class FlagKind(Enum):
    """A reason to review a result. The value is its message, with fields for the parameters of `Flag`."""

    NOT_FOUND = "not found in this scan"
    NOT_FOUND_IN_FRAMES = "not found in {frames}"
    NOT_FOUND_IN_UNUSUAL_SCAN = "not found: the scan looks unlike the training scans"
    ABSENT_AS_IN_TRAINING = "not found, as in some training cases"
    UNUSUAL_SCAN = "the scan looks unlike the training scans"
    UNUSUALLY_UNCERTAIN = "the outline is less certain than usual{worst_slice}"
    UNCERTAIN = "the outline is uncertain{worst_slice}"
    FAINT_BOUNDARY = "the boundary is faint, and the structure may not be there"
    UNCERTAIN_INSTANCES = "many of the objects are doubtful"
    EMPTY_MASK = "it covers no pixel of its own"
    TOO_SMALL = "much smaller than in training"
    TOO_LARGE = "much larger than in training"
    WRONG_SIDE = "lies on the wrong side of its neighbours"
    OMITTED_OBJECT = "something else that looks like it was left out{on_slices}"
    MISSING_VALUES = "may lie partly or wholly in pixels that have no value (NaN)"
    UNSEEN_ENDS = "its first and last slices are a guess, as no training label showed where it ends"
    INVERTED_SCAN = "the scan's intensities look inverted"
    MISORIENTED_SCAN = "the scan looks mirrored or turned; check the orientation in its header"
    TRUNCATED = "touches the edge of the scan"
    MISSING_SLICES = "missing on {slices}"
    SLICE_JUMP = "{slices} {jump}"
    FRAME_JUMP = "{frames} {jump}"
    SINGLE_MARKED_SLICE = "made from one marked slice, so check where it ends"
    LONE_CLICK = "made from a lone click, which may mean a part or the whole"
    OUTLINED_WITHOUT_SAM = "outlined from edges alone, as SAM or its weights are missing"
    POOR_MREP = "an m-rep fits this shape poorly"
    REPAIRED = "made anew from the corrections"
    REDRAWN = "as redrawn"


@dataclass(frozen=True)
class Flag:
    """A `FlagKind`, with the indices of the slices and frames that it applies to."""

    kind: FlagKind
    slices: tuple[int, ...] = ()
    frames: tuple[int, ...] = ()

    def __str__(self) -> str:
        slices = format_indices("slice", self.slices)
        frames = format_indices("frame", self.frames)
        message = self.kind.value.format(
            slices=slices,
            frames=frames,
            worst_slice=f", most of all on {slices}" if slices else "",
            on_slices=f" on {slices}" if slices else "",
            jump="jumps" if len(self.slices or self.frames) == 1 else "jump",
        )
        if frames and self.kind not in (FlagKind.NOT_FOUND_IN_FRAMES, FlagKind.FRAME_JUMP):
            return f"{message} ({frames})"
        return message


def format_indices(noun: str, indices: Sequence[int | str]) -> str:
    """Return `noun` and `indices` as text such as "slice 7" or "frames 2, 3 and 9", or "" for no indices."""
    items = [str(index) for index in indices[:MAX_LISTED_INDICES]]
    if len(indices) > MAX_LISTED_INDICES:
        items.append(f"{len(indices) - MAX_LISTED_INDICES} more")
    if len(items) > 1:
        return f"{noun}s {', '.join(items[:-1])} and {items[-1]}"
    return f"{noun} {items[0]}" if items else ""


@dataclass(frozen=True)
class Assessment:
    """The expected accuracy of a result, and the reasons to review it."""

    expected_dice: float | None = None  # against a careful label; None with fewer than five training cases
    flags: tuple[Flag, ...] = ()  # the reasons that it needs review
    remarks: tuple[Flag, ...] = ()  # informational; they do not affect `status`
    worst_plane: Plane | None = None  # the slice or frame to review first
    relative_uncertainty: float = 0  # the U-Net's uncertainty, relative to its median on unseen scans

    @property
    def status(self) -> str:
        return "flagged" if self.flags else "ok"

    @property
    def message(self) -> str:
        return "; ".join(map(str, (*self.flags, *self.remarks)))

    def has_flag(self, kind: FlagKind) -> bool:
        """Return whether one of `flags` is of `kind`. Remarks do not count."""
        return any(flag.kind is kind for flag in self.flags)
