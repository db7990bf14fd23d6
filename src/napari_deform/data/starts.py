"""The prompts that initialise a fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from napari_deform.data.annotations import Annotation
from napari_deform.data.corrections import Correction
from napari_deform.data.drawings import Click, Drawing
from napari_deform.data.marks import Mark


@dataclass(frozen=True)
class Start:
    """The prompts that initialise a fit. Each item may name its structure.

    Parameters
    ----------
    drawings : list of Drawing
        Rough outlines.
    clicks : list of Click
    masks : list
        Annotated regions. For a 3D shape they may be from another scan.
    mreps : dict
        An earlier `MRep` for each structure name.
    accepted : list of Drawing
        Exact outlines. They are propagated through a stack, but not fitted.
    corrections : list of Pin and Redrawn
        They initialise no fit, but are applied to the result.
    marks : list of Mark
        Boxes, clicks and strokes that repair the result.

    Examples
    --------
    >>> bool(nd.Start() + nd.Start(clicks=[nd.Click(np.array([66, 95]))]))
    True
    """

    drawings: Sequence[Drawing] = ()
    clicks: Sequence[Click] = ()
    masks: Sequence[Annotation] = ()
    mreps: Mapping[str, Any] = field(default_factory=dict)
    accepted: Sequence[Drawing] = ()
    corrections: Sequence[Correction] = ()
    marks: Sequence[Mark] = ()

    def __bool__(self) -> bool:
        return any((self.drawings, self.clicks, self.masks, self.mreps, self.accepted))

    def with_name(self, name: str) -> Start:
        """Return the same prompts, all for the structure `name`."""
        return Start(
            [replace(drawing, name=name) for drawing in self.drawings],
            [replace(click, name=name) for click in self.clicks],
            [replace(annotation, name=name) for annotation in self.masks],
            {name: list(self.mreps.values())[-1]} if self.mreps else {},
            [replace(drawing, name=name) for drawing in self.accepted],
            self.corrections,
            self.marks,
        )

    def __add__(self, other: Start) -> Start:
        return Start(
            (*self.drawings, *other.drawings),
            (*self.clicks, *other.clicks),
            (*self.masks, *other.masks),
            {**self.mreps, **other.mreps},
            (*self.accepted, *other.accepted),
            (*self.corrections, *other.corrections),
            (*self.marks, *other.marks),
        )
