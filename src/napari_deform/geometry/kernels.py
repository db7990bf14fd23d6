"""Compilation of loops with numba."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compile_kernel[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]:
    """Return `njit` with `options`. The kernel releases the GIL, and is cached on disk where possible."""

    def compile_function(function: F) -> F:
        try:
            return njit(nogil=True, cache=True, **options)(function)
        except RuntimeError:
            # Neither the installation nor the home directory is writable.
            return njit(nogil=True, **options)(function)

    return compile_function
