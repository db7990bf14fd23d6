"""The package's exception types."""

from collections.abc import Iterator
from contextlib import contextmanager


class DeformError(ValueError):
    """Invalid input. It is a `ValueError`, and its message names the case and the cause.

    Examples
    --------
    >>> try:
    ...     model["liver"]
    ... except nd.DeformError as error:
    ...     print(error)
    there is no structure 'liver'; the model has bladder
    """


class FileInUseError(DeformError):
    """A file cannot be replaced. On Windows that is so while a program such as Excel has it open."""


class StartNeededError(DeformError):
    """A structure has no start, and its segmenter cannot detect it without one."""


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Prefix any `DeformError` raised in the context with `subject`, such as a file, case or structure."""
    try:
        yield
    except DeformError as error:
        if not str(subject) or str(error).startswith(f"{subject}: "):
            raise
        raise DeformError(f"{subject}: {error}") from error
