"""Reading and writing `.mrep.json` files, and writing an m-rep's boundary as a mesh."""

from os import PathLike
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.geometry.curves import normalize_vectors
from napari_deform.io.files import (
    MREP_SUFFIX,
    check_byte_count,
    get_suffix,
    wrap_read_errors,
    write_atomically,
)
from napari_deform.io.formats.meshes import write_mesh
from napari_deform.io.schemas import VersionedSchema, parse_json
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.lattice import get_lattice
from napari_deform.mrep.shape import MAX_FIGURES, Attachment, MRep

FORMAT_VERSION = 2
MESH_SUFFIXES = (".ply", ".stl", ".vtk")
# Results are written in both. VTK, and so Slicer and ParaView, ignores per-vertex values in PLY.
VALUED_MESH_SUFFIXES = (".ply", ".vtk")

Coordinate = Annotated[float, Field(ge=-1e9, le=1e9)]
Positive = Annotated[float, Field(ge=1e-9, le=1e9)]
Vector = tuple[Coordinate, Coordinate, Coordinate]
GridSize = Annotated[int, Field(ge=3, le=25)]


class AtomSchema(BaseModel):
    hub: Vector
    radius: Positive
    top: Vector
    bottom: Vector
    crest: Vector | None = None
    elongation: Positive | None = None


class GridSchema(BaseModel):
    rows: GridSize
    columns: GridSize
    atoms: list[AtomSchema]


class SubfigureSchema(GridSchema):
    attachment: Attachment | None = None  # for other programs; recomputed on reading


class MRepFileSchema(GridSchema, VersionedSchema):
    """A `.mrep.json` file, whose top-level grid is the main figure. Version 1 had no subfigures."""

    space: Literal["RAS"] = "RAS"
    unit: Literal["mm"] = "mm"
    legal: bool  # for other programs; recomputed on reading
    subfigures: list[SubfigureSchema] = Field([], max_length=MAX_FIGURES - 1)


def write_mrep(path: str | PathLike[str], shape: MRep) -> None:
    """Write an m-rep, or its boundary in RAS mm.

    Parameters
    ----------
    path : path
        `.mrep.json` for the m-rep itself, `.ply` or `.vtk` for each figure's boundary with its hubs and
        legality, or `.stl` for one watertight surface.
    shape : MRep

    Examples
    --------
    >>> nd.write_mrep("ellipsoid.stl", shape)
    """
    path = Path(path)
    with prefix_errors(path), write_atomically(path) as temp_path:
        if get_suffix(path) == MREP_SUFFIX:
            temp_path.write_text(_make_file_schema(shape).model_dump_json(exclude_none=True), "utf-8")
        elif get_suffix(path) in MESH_SUFFIXES:
            _write_boundary(temp_path, shape)
        else:
            raise DeformError(f"an m-rep can be saved as {MREP_SUFFIX} or {', '.join(MESH_SUFFIXES)}")


def read_mrep(path: str | PathLike[str]) -> MRep:
    """Read an m-rep.

    Parameters
    ----------
    path : path
        A `.mrep.json` file.

    Returns
    -------
    MRep

    Examples
    --------
    >>> nd.write_mrep("ellipsoid.mrep.json", shape)
    >>> nd.read_mrep("ellipsoid.mrep.json").is_legal
    True
    """
    path = Path(path)
    with wrap_read_errors(path):
        check_byte_count(path.stat().st_size)
        schema = parse_json(MRepFileSchema, path.read_text("utf-8-sig"), FORMAT_VERSION)
        return MRep(tuple(_build_figure(grid) for grid in (schema, *schema.subfigures)))


def _write_boundary(path: Path, mrep: MRep) -> None:
    """Write each figure's boundary, or one watertight surface for STL, as printing and simulation need."""
    if path.suffix == ".stl":
        write_mesh(path, *mrep.surface, {})
    else:
        hub_columns = dict(zip(("hub_x", "hub_y", "hub_z"), mrep.sheet.T, strict=True))
        write_mesh(path, mrep.boundary, mrep.faces, hub_columns | {"legality": mrep.legality})


def _build_figure(grid: GridSchema) -> MedialFigure:
    lattice = get_lattice(grid.rows, grid.columns)
    atoms = grid.atoms
    if len(atoms) != lattice.atom_count or any(_is_missing_crest(atoms[index]) for index in lattice.rim):
        raise DeformError("the file is damaged (its atoms do not fill its grid)")
    rim_atoms = [atoms[index] for index in lattice.rim]
    top = [atom.top for atom in atoms]
    bottom = [atom.bottom for atom in atoms]
    crest = [atom.crest for atom in rim_atoms]
    directions = np.array(top + bottom + crest)
    if not directions.any(1).all():
        raise DeformError("the file is damaged (a spoke has no direction)")
    hubs = np.array([atom.hub for atom in atoms])
    radii = np.array([atom.radius for atom in atoms])
    elongations = np.array([atom.elongation for atom in rim_atoms])
    return MedialFigure(lattice, hubs, radii, normalize_vectors(directions), elongations)


def _is_missing_crest(atom: AtomSchema) -> bool:
    return atom.crest is None or atom.elongation is None


def _make_file_schema(mrep: MRep) -> MRepFileSchema:
    subfigures = [
        SubfigureSchema(**vars(_make_grid_schema(figure)), attachment=attachment)
        for figure, attachment in zip(mrep.figures[1:], mrep.attachments[1:], strict=True)
    ]
    main_grid = _make_grid_schema(mrep.main)
    return MRepFileSchema(
        version=FORMAT_VERSION, legal=mrep.is_legal, subfigures=subfigures, **vars(main_grid)
    )


def _make_grid_schema(figure: MedialFigure) -> GridSchema:
    lattice = figure.lattice
    top, bottom, crest = np.split(figure.directions, [lattice.atom_count, 2 * lattice.atom_count])
    atoms = [
        AtomSchema(
            hub=hub, radius=figure.radii[index], top=top[index].tolist(), bottom=bottom[index].tolist()
        )
        for index, hub in enumerate(figure.hubs.tolist())
    ]
    for rim_index, atom_index in enumerate(lattice.rim):
        atoms[atom_index].crest = tuple(crest[rim_index].tolist())
        atoms[atom_index].elongation = float(figure.elongations[rim_index])
    return GridSchema(rows=lattice.rows, columns=lattice.columns, atoms=atoms)
