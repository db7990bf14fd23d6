"""Subsampling of sequences."""

from collections.abc import Sequence
from math import ceil


def subsample_evenly[T](items: Sequence[T], max_count: int) -> Sequence[T]:
    """Return at most `max_count` of `items`, at a constant stride from index 0."""
    stride = max(1, ceil(len(items) / max_count))
    return items[::stride]
