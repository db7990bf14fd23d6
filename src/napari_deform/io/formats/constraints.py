"""JSON files of the corrections that were applied to a stored fit."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel, FiniteFloat

from napari_deform.data.corrections import Correction, Pin, Redrawn
from napari_deform.data.drawings import Drawing
from napari_deform.io.files import check_byte_count, wrap_read_errors, write_atomically
from napari_deform.io.schemas import VersionedSchema, parse_json

FORMAT_VERSION = 1
Point = list[FiniteFloat]  # in the indices of the scan as it is displayed


class PinSchema(BaseModel):
    pin: Point


class PlaneSchema(BaseModel):
    plane: tuple[int | None, ...]
    outlines: list[list[Point]]


class ConstraintsSchema(VersionedSchema):
    corrections: list[PinSchema | PlaneSchema]


def write_corrections(path: Path, corrections: Sequence[Correction]) -> None:
    """Write one structure's `corrections` to `path`."""
    entries = [_serialize_correction(correction) for correction in corrections]
    with write_atomically(path) as temp_path:
        schema = ConstraintsSchema(version=FORMAT_VERSION, corrections=entries)
        temp_path.write_text(schema.model_dump_json(), "utf-8")


def read_corrections(path: Path, name: str) -> list[Correction]:
    """Return the corrections in `path`, assigned to the structure `name`."""
    with wrap_read_errors(path):
        check_byte_count(path.stat().st_size)
        schema = parse_json(ConstraintsSchema, path.read_bytes(), FORMAT_VERSION)
        return [_deserialize_correction(entry, name) for entry in schema.corrections]


def _serialize_correction(correction: Correction) -> PinSchema | PlaneSchema:
    if isinstance(correction, Pin):
        return PinSchema(pin=correction.position.tolist())
    outlines = [drawing.vertices.tolist() for drawing in correction.drawings]
    return PlaneSchema(plane=correction.plane, outlines=outlines)


def _deserialize_correction(entry: PinSchema | PlaneSchema, name: str) -> Correction:
    if isinstance(entry, PinSchema):
        return Pin(np.array(entry.pin), name)
    drawings = tuple(Drawing(np.array(outline), name) for outline in entry.outlines)
    return Redrawn(entry.plane, drawings, name)
