"""A structure's name, label value and colour."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count

Colour = tuple[float, ...]  # red, green and blue, from 0 to 1

DEFAULT_NAME = "object"  # the default name of an outline or mask
DEFAULT_LINE_NAME = "line"  # the default name of an open line
PLACEHOLDER_NAME = re.compile(
    rf"{DEFAULT_NAME}|{DEFAULT_LINE_NAME}|outer|inner( \d+)?"
)  # matches every default name
# By label value. The colours contrast with grey, and are as colour-blind safe as this many can be.
PALETTE = ("ffd43b", "22b8cf", "f06595", "82c91e", "9775fa", "ff922b", "4dabf7", "63e6be", "fa5252", "e599f7")


@dataclass(frozen=True)
class Structure:
    """A structure to segment.

    Parameters
    ----------
    name : str
    value : int
        Its value in masks.
    colour : tuple of float, optional
        Red, green and blue, from 0 to 1. By default it is chosen by the value.

    Examples
    --------
    >>> nd.Structure("liver", 2, (1, 0, 0)).hex_colour
    '#ff0000'
    """

    name: str
    value: int = 1
    colour: Colour | None = None

    @property
    def display_colour(self) -> Colour:
        """`colour`, or else the palette's colour for `value`."""
        if self.colour:
            return self.colour
        hex_digits = PALETTE[(self.value - 1) % len(PALETTE)]
        return tuple(component / 255 for component in bytes.fromhex(hex_digits))

    @property
    def hex_colour(self) -> str:
        return "#" + bytes(round(255 * component) for component in self.display_colour[:3]).hex()


def assign_label_values(requested_values: Mapping[str, int | None]) -> dict[str, int]:
    """Return a unique label value for each name in `requested_values`.

    A name keeps its requested value. If it has none, or an earlier name has it, it gets the next free one.
    """
    names_by_value = {value: name for name, value in reversed(list(requested_values.items())) if value}
    granted_values = {name: value for value, name in names_by_value.items()}
    free_values = (value for value in count(1) if value not in names_by_value)
    return {name: granted_values.get(name) or next(free_values) for name in requested_values}
