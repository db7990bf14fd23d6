"""Temporary ASCII paths for SimpleITK, which on Windows cannot open a path with other characters."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir


@contextmanager
def create_ascii_directory() -> Iterator[Path]:
    """Yield a private temporary directory with an ASCII path."""
    # On Windows the default location contains the user's name, and the public profile does not.
    parent = gettempdir() if gettempdir().isascii() else os.environ.get("PUBLIC")
    with TemporaryDirectory(dir=parent) as directory:
        yield Path(directory)


@contextmanager
def provide_ascii_path(path: Path) -> Iterator[Path]:
    """Yield `path` if it is ASCII, or else the path of a temporary copy of its file."""
    if str(path.absolute()).isascii():
        yield path
        return
    with create_ascii_directory() as directory:
        yield shutil.copyfile(path, directory / "image")
