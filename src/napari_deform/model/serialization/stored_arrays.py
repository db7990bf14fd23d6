"""The arrays of a model file, which are validated as they are read."""

import io
import math
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.geometry.scan import Array
from napari_deform.io.files import check_byte_count


@dataclass(frozen=True)
class StoredArrays:
    """The `.npy` members of one directory of a zip archive. The `/` operator selects a subdirectory."""

    archive: zipfile.ZipFile
    prefix: str = ""

    def __truediv__(self, directory: object) -> StoredArrays:
        return StoredArrays(self.archive, f"{self.prefix}{directory}/")

    def read(self, name: str, *expected_shape: int | None) -> Array:
        """Return the array `name`, which must be finite and have `expected_shape` if that is given.

        None in `expected_shape` matches any size.
        """
        file = io.BytesIO(self.archive.read(f"{self.prefix}{name}.npy"))
        np.lib.format.read_magic(file)
        header_shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        check_byte_count(math.prod(header_shape) * dtype.itemsize)
        file.seek(0)
        array = np.load(file, allow_pickle=False)
        shape_matches = len(expected_shape) == array.ndim and all(
            expected in (None, size) for expected, size in zip(expected_shape, header_shape, strict=True)
        )
        if (expected_shape and not shape_matches) or dtype.kind not in "fi" or not np.isfinite(array).all():
            raise DeformError(f"the model is damaged (its array {name} is not as expected)")
        return array

    def read_with_expected_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
        """Return the arrays that `shapes` names, each of which must have its shape there."""
        return {name: self.read(name, *shape) for name, shape in shapes.items()}

    def read_all(self) -> dict[str, Array]:
        """Return all arrays under the prefix, by name."""
        members = (name for name in self.archive.namelist() if name.startswith(self.prefix))
        names = (member.removeprefix(self.prefix).removesuffix(".npy") for member in members)
        return {name: self.read(name) for name in names}


def prefix_keys(directory: object, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return `arrays` with each name moved into the archive directory `directory`."""
    return {f"{directory}/{name}": array for name, array in arrays.items()}
