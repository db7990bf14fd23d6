"""Triangle meshes: PLY, STL and OBJ through meshio, and VTK polydata, which meshio lacks."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import meshio
import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.geometry import meshes
from napari_deform.geometry.scan import Array, Scan
from napari_deform.io.files import check_byte_count, check_voxel_count, get_case_name, wrap_read_errors
from napari_deform.io.formats.orientation import LPS_TO_RAS

# 3D Slicer reads a mesh as LPS unless its header has this.
RAS_MARKER = b"SPACE=RAS"
HEADER_BYTES = 512
VOXELS_PER_RADIUS = 24  # of a mesh's mask, relative to the ball of the same volume
# Binary VTK files are big-endian.
VTK_DTYPES = {"float": ">f4", "double": ">f8", "int": ">i4", "vtktypeint32": ">i4", "vtktypeint64": ">i8"}


def write_mesh(path: Path, vertices: Array, faces: Array, values: Mapping[str, Array]) -> None:
    """Write the triangle mesh of `vertices` in RAS mm and `faces` to `path`, with per-vertex `values`."""
    if path.suffix == ".vtk":
        _write_polydata(path, vertices, faces, values)
        return
    meshio.write(path, meshio.Mesh(vertices, [("triangle", faces.astype(np.int32))], dict(values)))
    # meshio cannot write a comment.
    lines = path.read_bytes().split(b"\n", 3)
    line_index, prefix = {".ply": (2, b"comment "), ".stl": (0, b"solid ")}[path.suffix]
    lines[line_index] = prefix + RAS_MARKER
    path.write_bytes(b"\n".join(lines))


def _write_polydata(path: Path, vertices: Array, faces: Array, values: Mapping[str, Array]) -> None:
    with path.open("wb") as file:

        def write_section(heading: str, array: Array, type_name: str) -> None:
            file.write(f"{heading}\n".encode() + array.astype(VTK_DTYPES[type_name]).tobytes() + b"\n")

        file.write(b"# vtk DataFile Version 4.2\n" + RAS_MARKER + b"\nBINARY\nDATASET POLYDATA\n")
        write_section(f"POINTS {len(vertices)} double", vertices, "double")
        write_section(f"POLYGONS {len(faces)} {4 * len(faces)}", np.insert(faces, 0, 3, axis=1), "int")
        if values:
            # By default VTK reads only the first SCALARS section, but all the arrays of a FIELD.
            file.write(f"POINT_DATA {len(vertices)}\nFIELD values {len(values)}\n".encode())
        for name, array in values.items():
            write_section(f"{name} 1 {len(vertices)} double", array, "double")


def read_mesh(path: Path) -> tuple[Array, Array]:
    """Return the vertices, in RAS mm, and the triangles of the mesh at `path`."""
    with wrap_read_errors(path):
        check_byte_count(path.stat().st_size)
        with path.open("rb") as file:
            header = file.read(HEADER_BYTES)
        if re.search(rb"DATASET\s+POLYDATA", header):
            vertices, polygons = _read_polydata(path, is_binary=bool(re.search(rb"^BINARY", header, re.M)))
        else:
            # `meshio.read` would end the process if the file is damaged.
            mesh = getattr(meshio, path.suffix.lower().lstrip(".")).read(str(path))
            vertices = mesh.points
            polygons = [block.data for block in mesh.cells if block.dim == 2]
        fans = [
            block[:, [0, index, index + 1]] for block in polygons for index in range(1, block.shape[1] - 1)
        ]
        if not fans:
            raise DeformError("the mesh has no faces")
        signs = 1 if RAS_MARKER in header else LPS_TO_RAS.diagonal()[:3]
        return vertices.astype(float) * signs, np.concatenate(fans).astype(int)


def _read_polydata(path: Path, is_binary: bool) -> tuple[Array, list[Array]]:
    """Return the points of a legacy VTK file, and an array (polygons, corners) for each corner count."""
    with path.open("rb") as file:

        def read_array(count: int, type_name: str) -> Array:
            dtype = np.dtype(VTK_DTYPES[type_name])
            if is_binary:
                return np.fromfile(file, dtype, count)
            return np.fromfile(file, dtype.newbyteorder("="), count, sep=" ")

        major_version = int(float(file.readline().split()[-1]))
        point_count, type_name = _find_section(file, "POINTS")
        vertices = read_array(3 * int(point_count), type_name).reshape(-1, 3)
        cell_count, index_count = map(int, _find_section(file, "POLYGONS"))
        if major_version >= 5:
            offsets = read_array(cell_count, *_find_section(file, "OFFSETS"))
            polygons = np.split(read_array(index_count, *_find_section(file, "CONNECTIVITY")), offsets[1:-1])
        else:
            polygons = _split_counted_lists(read_array(index_count, "int"))
    corner_counts = set(map(len, polygons))
    return vertices, [np.array([polygon for polygon in polygons if len(polygon) == n]) for n in corner_counts]


def _find_section(file: BinaryIO, keyword: str) -> list[str]:
    """Advance `file` past the next line that starts with `keyword`, and return the line's other words."""
    while line := file.readline():
        if line.startswith(f"{keyword} ".encode()):
            return line.decode().split()[1:]
    raise DeformError(f"the mesh has no {keyword}")


def _split_counted_lists(values: Array) -> list[Array]:
    """Return the lists in `values`, in which each is preceded by its length."""
    lists = []
    start = 0
    while start < len(values):
        stop = start + 1 + abs(int(values[start]))
        lists.append(values[start + 1 : stop])
        start = stop
    return lists


def read_mesh_mask(path: Path) -> Scan:
    """Return the inside of the closed mesh at `path` as a mask, on a grid that suits its size."""
    vertices, faces = read_mesh(path)
    with wrap_read_errors(path):
        # Some formats repeat a vertex for each face.
        vertices, vertex_indices = np.unique(vertices, axis=0, return_inverse=True)
        faces = vertex_indices[faces]
        edges = np.sort(np.stack([faces, np.roll(faces, 1, 1)], -1).reshape(-1, 2))
        _, face_counts = np.unique(edges[edges[:, 0] != edges[:, 1]], axis=0, return_counts=True)
        spacing = (
            float(meshes.compute_ball_radius(meshes.compute_volume(vertices, faces))) / VOXELS_PER_RADIUS
        )
        if (face_counts % 2).any() or not spacing > 0:
            raise DeformError("the mesh is not closed, so it has no inside")
        shape = np.ceil(np.ptp(vertices, axis=0)[::-1] / spacing).astype(int) + 6
        check_voxel_count(shape.tolist())
        grid = Scan.from_array(np.zeros(shape, np.uint8), spacing, name=get_case_name(path))
        # The first voxel of a scan has the largest coordinates.
        grid.affine[:3, 3] = vertices.max(0) + 2.5 * spacing
        return grid.with_data(meshes.as_mask(vertices, faces, grid).view(np.uint8))
