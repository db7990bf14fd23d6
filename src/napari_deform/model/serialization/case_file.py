"""`documents/<case>.json`: the one serialization of a case, for autosave, results and the export.

The field names of the schemas are the JSON keys.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt
from pydantic_core import to_json

from napari_deform.data.case import CaseState, EditableShape, Exclusion, Origin, Status, StructureId, Verdict
from napari_deform.data.fits import Fit
from napari_deform.data.marks import Mark, MarkKind
from napari_deform.data.structures import Structure
from napari_deform.geometry.scan import Plane, Scan
from napari_deform.io.files import check_byte_count, wrap_read_errors, write_atomically
from napari_deform.io.schemas import VersionedSchema, parse_json
from napari_deform.model.serialization.shape_schemas import (
    ArraySchema,
    CorrectionSchema,
    ShapeSchema,
    pack_geometry,
)

VERSION = 2  # it added the marks, and their two origins


class GridSchema(BaseModel, frozen=True):
    shape: tuple[int, ...]
    affine: list[list[FiniteFloat]]

    @classmethod
    def from_scan(cls, scan: Scan) -> Self:
        return cls(shape=scan.data.shape, affine=scan.affine.tolist())

    def matches(self, scan: Scan) -> bool:
        """Return whether shapes in this grid's millimetres lie on the same pixels of `scan`."""
        same_shape = self.shape == scan.data.shape and np.shape(self.affine) == scan.affine.shape
        return same_shape and np.allclose(self.affine, scan.affine, rtol=1e-5, atol=1e-4 * scan.spacing.min())


@dataclass(frozen=True)
class StoredCase:
    """A case with all that is needed to interpret it.

    Attributes
    ----------
    structures : mapping
        The name, value and colour of each structure id in `state`, when it was saved.
    results_digest : str
        Identifies the batch result that has been merged into `state`.
    """

    state: CaseState
    structures: Mapping[StructureId, Structure]
    grid: GridSchema
    results_digest: str = ""


class StructureSchema(BaseModel):
    name: str = Field(min_length=1)
    value: int = Field(ge=1, le=2**24)
    colour: tuple[FiniteFloat, ...] | None = None

    @classmethod
    def pack(cls, structure: Structure) -> Self:
        return cls(name=structure.name, value=structure.value, colour=structure.colour)

    def unpack(self) -> Structure:
        return Structure(self.name, self.value, self.colour)


class FitSchema(BaseModel):
    geometry: ShapeSchema
    uncertainty: ArraySchema
    confidence: FiniteFloat
    converged: bool
    instance: int = Field(ge=1)
    mirrored: bool
    expected_dice: FiniteFloat | None
    stage: str
    corrections: list[NonNegativeInt]  # indices into `CaseSchema.corrections`, as fits may share one


class EditableShapeSchema(BaseModel):
    id: int
    structure: str
    origin: Origin
    is_box: bool
    is_named: bool
    fit: FitSchema


class ExclusionSchema(BaseModel):
    structure: str
    fits: list[FitSchema]
    frames: list[NonNegativeInt]


class VerdictSchema(BaseModel):
    status: Status
    shapes: list[NonNegativeInt]  # indices into `CaseSchema.shapes`


class MarkSchema(BaseModel):
    kind: MarkKind
    points: ArraySchema
    plane: Plane
    structure: str
    is_stroke: bool

    @classmethod
    def pack(cls, mark: Mark) -> Self:
        points = ArraySchema.pack(mark.points)
        return cls(
            kind=mark.kind, points=points, plane=mark.plane, structure=mark.name, is_stroke=mark.is_stroke
        )

    def unpack(self) -> Mark:
        return Mark(self.kind, self.points.unpack(), self.plane, self.structure, self.is_stroke)


class CaseSchema(VersionedSchema):
    grid: GridSchema
    results: str
    structures: dict[str, StructureSchema]
    searched: list[str]
    shapes: list[EditableShapeSchema]  # the current ones, and then approved ones that have changed since
    current_count: NonNegativeInt
    corrections: list[CorrectionSchema]
    exclusions: list[ExclusionSchema]
    verdicts: dict[NonNegativeInt, VerdictSchema]
    marks: list[MarkSchema] = Field(default_factory=list)


def write_case(path: Path, case: StoredCase) -> None:
    """Write `case` to `path` as JSON, atomically."""
    schema, shapes = _pack_case(case)
    with write_atomically(path) as temp_path, temp_path.open("wb") as file:
        # The schemas of all the shapes of a large image would take 600 MB, so they are written one at a time.
        file.write(b'{"shapes":[')
        for index, shape in enumerate(shapes):
            file.write((b"," if index else b"") + to_json(shape))
        file.write(b"]," + to_json(schema, exclude={"shapes"}).removeprefix(b"{"))
        check_byte_count(file.tell())


def read_case(path: Path) -> StoredCase:
    """Return the case that is stored in `path`."""
    with wrap_read_errors(path):
        check_byte_count(path.stat().st_size)
        return _unpack_case(parse_json(CaseSchema, path.read_bytes(), VERSION))


def _pack_case(case: StoredCase) -> tuple[CaseSchema, Iterator[EditableShapeSchema]]:
    """Return the schema of `case` without its shapes, and those of the shapes."""
    state = case.state
    superseded = sorted(state.approved_shapes - set(state.shapes), key=lambda shape: shape.id)
    shape_indices = {shape: index for index, shape in enumerate([*state.shapes, *superseded])}
    fits = [shape.fit for shape in shape_indices] + [fit for item in state.exclusions for fit in item.fits]
    corrections = dict.fromkeys(correction for fit in fits for correction in fit.corrections)
    correction_indices = {correction: index for index, correction in enumerate(corrections)}

    def pack_fit(fit: Fit) -> FitSchema:
        return FitSchema(
            geometry=pack_geometry(fit.shape),
            uncertainty=ArraySchema.pack(fit.uncertainty),
            confidence=fit.confidence,
            converged=bool(fit.converged),
            instance=fit.instance,
            mirrored=bool(fit.mirrored),
            expected_dice=fit.expected_dice,
            stage=fit.stage,
            corrections=[correction_indices[correction] for correction in fit.corrections],
        )

    shapes = (
        EditableShapeSchema(
            id=shape.id,
            structure=shape.structure_id,
            origin=shape.origin,
            is_box=shape.is_box,
            is_named=shape.is_named,
            fit=pack_fit(shape.fit),
        )
        for shape in shape_indices
    )
    exclusions = [
        ExclusionSchema(
            structure=exclusion.structure_id,
            fits=[pack_fit(fit) for fit in exclusion.fits],
            frames=list(exclusion.frames),
        )
        for exclusion in state.exclusions
    ]
    verdicts = {
        frame: VerdictSchema(
            status=verdict.status, shapes=sorted(shape_indices[shape] for shape in verdict.shapes)
        )
        for frame, verdict in state.verdicts.items()
    }
    schema = CaseSchema(
        version=VERSION,
        grid=case.grid,
        results=case.results_digest,
        structures={key: StructureSchema.pack(structure) for key, structure in case.structures.items()},
        searched=list(state.searched_ids),
        shapes=[],
        current_count=len(state.shapes),
        corrections=[pack_geometry(correction) for correction in correction_indices],
        exclusions=exclusions,
        verdicts=verdicts,
        marks=[MarkSchema.pack(mark) for mark in state.marks],
    )
    return schema, shapes


def _unpack_case(schema: CaseSchema) -> StoredCase:
    structures = {key: structure.unpack() for key, structure in schema.structures.items()}
    corrections = [correction.unpack() for correction in schema.corrections]

    def unpack_fit(fit: FitSchema, structure_id: StructureId) -> Fit:
        return Fit(
            structure=structures[structure_id],
            shape=fit.geometry.unpack(),
            uncertainty=fit.uncertainty.unpack(),
            confidence=fit.confidence,
            converged=fit.converged,
            instance=fit.instance,
            mirrored=fit.mirrored,
            corrections=tuple(corrections[index] for index in fit.corrections),
            expected_dice=fit.expected_dice,
            stage=fit.stage,
        )

    shapes = [
        EditableShape(
            id=shape.id,
            structure_id=shape.structure,
            fit=unpack_fit(shape.fit, shape.structure),
            origin=shape.origin,
            is_box=shape.is_box,
            is_named=shape.is_named,
        )
        for shape in schema.shapes
    ]
    exclusions = tuple(
        Exclusion(
            exclusion.structure,
            tuple(unpack_fit(fit, exclusion.structure) for fit in exclusion.fits),
            tuple(exclusion.frames),
        )
        for exclusion in schema.exclusions
    )
    verdicts = {
        frame: Verdict(verdict.status, frozenset(shapes[index] for index in verdict.shapes))
        for frame, verdict in schema.verdicts.items()
    }
    marks = tuple(mark.unpack() for mark in schema.marks)
    state = CaseState(
        tuple(shapes[: schema.current_count]), exclusions, verdicts, tuple(schema.searched), marks=marks
    )
    return StoredCase(state, structures, schema.grid, schema.results)
