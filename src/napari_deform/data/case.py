"""The immutable content of one case: its shapes, the user's constraints, and the verdicts."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from napari_deform.data.fits import Fit
from napari_deform.data.marks import Mark
from napari_deform.geometry.scan import Array, Plane, Scan

type StructureId = str


class Origin(StrEnum):
    """The source of a shape, which determines what may replace it. The values are stored in files."""

    MODEL = "model"  # found by a search; the next search replaces it
    PROMPTED = "prompted"  # fitted from the user's rough outline or click start
    DRAWN = "drawn"  # an outline that has not been fitted
    CORRECTED = "corrected"  # changed by a pin, a redrawn outline or paint
    MASK = "mask"  # made from a label image
    MARKED = "marked"  # outlined from the user's box or clicks
    COMPLETED = "completed"  # made from the user's marks on other planes; the next Complete replaces it


class Status(StrEnum):
    """The verdict on a case or frame. The values are stored in files."""

    UNREVIEWED = ""
    ACCEPTED = "accepted"
    PARTLY_ACCEPTED = "partly"
    REJECTED = "rejected"


@dataclass(frozen=True, eq=False)
class EditableShape:
    """One contour with its holes, one open line, or one m-rep.

    `id` and `fit.instance` stay the same through edits. `fit.structure` is not kept up to date: the name,
    value and colour are looked up by `structure_id`.
    """

    id: int
    structure_id: StructureId
    fit: Fit
    origin: Origin = Origin.MODEL
    is_box: bool = False  # drawn as a rectangle or an ellipse
    is_named: bool = True  # False if drawn with no structure selected; a model may then reassign it

    @property
    def plane(self) -> Plane:
        return self.fit.plane

    @property
    def is_solid(self) -> bool:
        return self.fit.shape.spans_slices

    @property
    def is_line(self) -> bool:
        return not self.fit.shape.size_column

    @property
    def is_computed(self) -> bool:
        """Whether it has a model's confidence and uncertainty."""
        return self.origin in (Origin.MODEL, Origin.PROMPTED) or bool(self.fit.uncertainty.any())


@dataclass(frozen=True, eq=False)
class Exclusion:
    """A constraint on later fits: deleted `fits` must not return, or the structure is absent in `frames`."""

    structure_id: StructureId
    fits: tuple[Fit, ...] = ()
    frames: tuple[int, ...] = ()

    def __str__(self) -> str:
        return "deleted piece" if self.fits else "cleared"


@dataclass(frozen=True)
class Verdict:
    """The user's decision on one frame, with the shapes that it approved."""

    status: Status
    shapes: frozenset[EditableShape] = frozenset()


@dataclass(frozen=True, eq=False)
class LabelStroke:
    """One brush stroke on a case's reference labels."""

    indices: tuple[Array, ...]
    old_values: Array
    new_values: Array


@dataclass(frozen=True)
class CaseState:
    """One version of a case. A scan with no time axis has the single frame 0."""

    shapes: tuple[EditableShape, ...] = ()
    exclusions: tuple[Exclusion, ...] = ()
    verdicts: Mapping[int, Verdict] = field(default_factory=dict)  # by frame
    searched_ids: tuple[StructureId, ...] = ()  # what a model searched for, including absent structures
    label_strokes: tuple[LabelStroke, ...] = ()  # for undo only; the painted labels are saved as an image
    marks: tuple[Mark, ...] = ()  # each is named by the id of its structure, or is of the background

    @cached_property
    def approved_shapes(self) -> frozenset[EditableShape]:
        return frozenset(shape for verdict in self.verdicts.values() for shape in verdict.shapes)

    def get_frame_statuses(self, scan: Scan) -> list[Status]:
        """Return the status of each frame of `scan`. An accepted frame that was edited is partly accepted."""
        shapes_by_frame = defaultdict(set)
        for shape in self.shapes:
            shapes_by_frame[get_frame(shape.plane, scan)].add(shape)
        statuses = [Status.UNREVIEWED] * count_frames(scan)
        for frame, verdict in self.verdicts.items():
            is_outdated = verdict.status is Status.ACCEPTED and verdict.shapes != shapes_by_frame[frame]
            statuses[frame] = Status.PARTLY_ACCEPTED if is_outdated else verdict.status
        return statuses

    def get_status(self, scan: Scan) -> Status:
        """Return the status of the case, which is accepted if all unrejected frames of `scan` are."""
        statuses = set(self.get_frame_statuses(scan)) - {Status.REJECTED}
        if not statuses:
            return Status.REJECTED
        return statuses.pop() if len(statuses) == 1 else Status.PARTLY_ACCEPTED

    def get_rejected_frames(self) -> set[int]:
        """Return the indices of the rejected frames."""
        return {frame for frame, verdict in self.verdicts.items() if verdict.status is Status.REJECTED}


def get_frame(plane: Plane, scan: Scan) -> int:
    """Return the index of the frame that contains `plane`, or 0 if `scan` has no time axis."""
    return (plane[0] or 0) if scan.has_time_axis else 0


def count_frames(scan: Scan) -> int:
    """Return the number of frames of `scan`, or 1 if it has no time axis."""
    return len(scan.data) if scan.has_time_axis else 1
