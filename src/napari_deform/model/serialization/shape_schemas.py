"""The stored form of fits. Arrays are base64, so coordinates load exactly. Field names are the JSON keys."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from napari_deform.core.errors import DeformError
from napari_deform.data.corrections import Correction, Pin, Redrawn
from napari_deform.data.drawings import Drawing
from napari_deform.data.fits import Shape
from napari_deform.geometry.scan import Array, Plane
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.files import GridSize
from napari_deform.mrep.lattice import get_lattice
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.mrep.shape import MRep
from napari_deform.snake.shape import Contours, Line

DTYPE = "<f8"


class ArraySchema(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def pack(cls, array: Array) -> Self:
        return cls(shape=array.shape, data=array.astype(DTYPE).tobytes())

    def unpack(self) -> Array:
        array = np.frombuffer(self.data, DTYPE).reshape(self.shape).astype(float)
        if not np.isfinite(array).all():
            raise DeformError("the file is damaged (an array has values that are not finite)")
        return array


class ContoursSchema(BaseModel):
    kind: Literal["contours"] = "contours"
    plane: Plane
    unit: str
    pieces: list[list[ArraySchema]]

    @classmethod
    def pack(cls, shape: Contours) -> Self:
        pieces = [[ArraySchema.pack(ring) for ring in piece] for piece in shape.pieces]
        return cls(plane=shape.plane, unit=shape.unit, pieces=pieces)

    def unpack(self) -> Shape:
        pieces = tuple(tuple(ring.unpack() for ring in piece) for piece in self.pieces)
        return Contours(pieces, self.plane, self.unit)


class LineSchema(BaseModel):
    kind: Literal["line"] = "line"
    plane: Plane
    unit: str
    vertices: ArraySchema

    @classmethod
    def pack(cls, shape: Line) -> Self:
        return cls(plane=shape.plane, unit=shape.unit, vertices=ArraySchema.pack(shape.vertices))

    def unpack(self) -> Shape:
        return Line(self.vertices.unpack(), self.plane, self.unit)


class FigureSchema(BaseModel):
    rows: GridSize
    columns: GridSize
    hubs: ArraySchema
    radii: ArraySchema
    directions: ArraySchema
    elongations: ArraySchema

    @classmethod
    def pack(cls, figure: MedialFigure) -> Self:
        return cls(
            rows=figure.lattice.rows,
            columns=figure.lattice.columns,
            hubs=ArraySchema.pack(figure.hubs),
            radii=ArraySchema.pack(figure.radii),
            directions=ArraySchema.pack(figure.directions),
            elongations=ArraySchema.pack(figure.elongations),
        )

    def unpack(self) -> MedialFigure:
        return MedialFigure(
            get_lattice(self.rows, self.columns),
            self.hubs.unpack(),
            self.radii.unpack(),
            self.directions.unpack(),
            self.elongations.unpack(),
        )


class MRepSchema(BaseModel):
    kind: Literal["m-rep"] = "m-rep"
    figures: list[FigureSchema]

    @classmethod
    def pack(cls, shape: MedialShape) -> Self:
        return cls(figures=[FigureSchema.pack(figure) for figure in shape.mrep.figures])

    def unpack(self) -> Shape:
        return MedialShape(MRep(tuple(figure.unpack() for figure in self.figures)))


class PinSchema(BaseModel):
    kind: Literal["pin"] = "pin"
    position: ArraySchema

    @classmethod
    def pack(cls, pin: Pin) -> Self:
        return cls(position=ArraySchema.pack(np.asarray(pin.position)))

    def unpack(self) -> Correction:
        return Pin(self.position.unpack())


class OutlineSchema(BaseModel):
    vertices: ArraySchema
    is_open: bool


class RedrawnSchema(BaseModel):
    kind: Literal["redrawn"] = "redrawn"
    plane: Plane
    outlines: list[OutlineSchema]

    @classmethod
    def pack(cls, redrawn: Redrawn) -> Self:
        outlines = [
            OutlineSchema(vertices=ArraySchema.pack(drawing.vertices), is_open=drawing.is_open)
            for drawing in redrawn.drawings
        ]
        return cls(plane=redrawn.plane, outlines=outlines)

    def unpack(self) -> Correction:
        drawings = (Drawing(outline.vertices.unpack(), is_open=outline.is_open) for outline in self.outlines)
        return Redrawn(self.plane, tuple(drawings))


type ShapeSchema = Annotated[ContoursSchema | LineSchema | MRepSchema, Field(discriminator="kind")]
type CorrectionSchema = Annotated[PinSchema | RedrawnSchema, Field(discriminator="kind")]

SCHEMAS: dict[type, Any] = {
    Contours: ContoursSchema,
    Line: LineSchema,
    MedialShape: MRepSchema,
    Pin: PinSchema,
    Redrawn: RedrawnSchema,
}


def pack_geometry(value: Shape | Correction) -> Any:
    """Return the schema instance of `value`, which is a shape or a correction."""
    return SCHEMAS[type(value)].pack(value)
