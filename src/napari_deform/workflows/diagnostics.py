"""How a workflow tells its caller about input that it cannot use."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from napari_deform.core.errors import DeformError


def raise_failures(messages: Sequence[str]) -> None:
    if messages:
        raise DeformError("\n".join(messages))


@dataclass(frozen=True)
class Diagnostics:
    """By default an unreadable case is an error. The command line reports it and continues instead.

    Attributes
    ----------
    on_failures : callable
        Gets one message for each labelled case that could not be read.
    on_unused : callable
        Gets a message about a file that has no partner or is skipped, or a name that is changed.
    """

    on_failures: Callable[[Sequence[str]], object] = raise_failures
    on_unused: Callable[[str], object] = warnings.warn
