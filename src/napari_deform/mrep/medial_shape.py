"""An m-rep as the shape of a fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.corrections import OutlineConstraints
from napari_deform.data.fits import Shape
from napari_deform.data.landmarks import Landmark
from napari_deform.deformation.pins import deform_to_outlines, deform_to_pins
from napari_deform.geometry import meshes
from napari_deform.geometry.scan import Array, Scan, ScanIndex
from napari_deform.io.files import MREP_SUFFIX
from napari_deform.mrep.files import VALUED_MESH_SUFFIXES, read_mrep, write_mrep
from napari_deform.mrep.optimise import Stage
from napari_deform.mrep.shape import MRep
from napari_deform.mrep.subfigures import fit_to_surface

PIN_STAGES = (Stage(5, 5e-4),)
PIN_TOLERANCE = 0.01  # radii


@dataclass(frozen=True, eq=False)
class MedialShape(Shape):
    """The `Shape` interface of an `MRep`."""

    mrep: MRep
    plane = (None, None, None)
    size_column = "volume_mm3"

    @property
    def points(self) -> Array:
        return self.mrep.boundary

    @property
    def radius(self) -> float:
        return self.mrep.radius

    @property
    def size_per_boundary(self) -> float:
        return self.radius / 3  # as for a ball

    def measurements(self) -> dict[str, float]:
        return self.mrep.measurements()

    def fill(self, scan: Scan) -> tuple[ScanIndex, Array]:
        return self.mrep.fill(scan)

    def apply_pins(
        self,
        pins: Array,
        uncertainty: Array,
        constraints: OutlineConstraints | None = None,
        progress: Progress = NO_PROGRESS,
    ) -> Self:
        """Return the m-rep deformed towards `pins` and `constraints`, weighted by `uncertainty`.

        The result is legal, so it may not reach every pin.
        """
        if not self.mrep.is_legal:
            raise DeformError("only a legal m-rep can be pinned")
        compute_normals = partial(meshes.compute_vertex_normals, faces=self.mrep.faces)
        surface = self.points
        if constraints:
            surface = deform_to_outlines(surface, compute_normals, uncertainty, constraints, self.radius)
        surface = deform_to_pins(surface, compute_normals, uncertainty, pins, self.radius)
        landmarks = [Landmark(pin, PIN_TOLERANCE * self.radius) for pin in pins]
        fit_progress = progress.subrange(0, 1, type(self))
        return type(self)(fit_to_surface(self.mrep, surface, landmarks, PIN_STAGES, progress=fit_progress))

    def shift_boundary(self, offsets: Array) -> Self:
        surface = self.points + offsets[:, None] * self.mrep.normals
        return type(self)(fit_to_surface(self.mrep, surface, stages=PIN_STAGES))

    @classmethod
    def get_output_paths(cls, directory: Path, name: str) -> list[Path]:
        surface_paths = [directory / "surfaces" / f"{name}{suffix}" for suffix in VALUED_MESH_SUFFIXES]
        return [directory / "models" / f"{name}{MREP_SUFFIX}", *surface_paths]

    @classmethod
    def write(cls, shapes: Sequence[Self], scan: Scan, directory: Path, name: str) -> None:
        (shape,) = shapes
        for path in cls.get_output_paths(directory, name):
            write_mrep(path, shape.mrep)

    @classmethod
    def read(cls, scan: Scan, directory: Path, name: str) -> list[Self]:
        return [cls(read_mrep(cls.get_output_paths(directory, name)[0]))]
