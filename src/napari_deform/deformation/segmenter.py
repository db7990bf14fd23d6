"""The interface of a trained structure, for every kind of shape."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.annotations import format_plane
from napari_deform.data.drawings import Click, Drawing
from napari_deform.data.fits import Fit, Shape
from napari_deform.data.starts import Start
from napari_deform.data.structures import Structure
from napari_deform.deformation.boundary_energy import BoundaryEnergy
from napari_deform.deformation.modes import Modes
from napari_deform.geometry.scan import Array, Plane, Scan
from napari_deform.networks.unet.inference import Predictor
from napari_deform.networks.unet.network import NetworkClass


@dataclass(frozen=True, eq=False)
class TrainingShape:
    """One training example, in the model's shape representation."""

    scan: Scan
    shape: Shape
    dice: float | None = None  # between the shape and its label; None where that is 1 by construction
    mirrored: bool = False  # the shape is the mirror image of the object in the scan
    part_name: str = ""  # distinguishes it from other shapes on the same plane of its scan

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.scan.name, format_plane(self.shape.plane), self.part_name)))

    def format_summary(self) -> str:
        """Return the Dice with the label and the largest λ as text, or "" if there is no Dice."""
        if self.dice is None:
            return ""
        largest_lambda = self.shape.measurements()["largest_lambda"]
        summary = f"Dice {self.dice:.3f} with its label, {largest_lambda:.0%} of the way to folding"
        return f"{summary}, mirrored" if self.mirrored else summary


class ShapeSpace(Protocol):
    """Corresponding shapes as vectors, with their principal components."""

    @property
    def modes(self) -> Modes: ...

    def compute_differences(self, vector: Array) -> dict[str, Array]:
        """Return the difference in mm of `vector` from the mean at each point, for each measure by name."""

    def export_map(self, values: Mapping[str, Array], directory: Path, name: str) -> None:
        """Write the mean shape, with `values` at its points, to `directory` under `name`."""

    def to_vector(self, shape: Any) -> Array:
        """Return the vector that represents `shape`."""

    def to_shape(self, vector: Array) -> Shape:
        """Return the shape that `vector` represents."""

    def export_shape(self, vector: Array, directory: Path, name: str) -> None:
        """Write the boundary of `vector`, in mm, to `directory` under `name`, for other programs."""

    def to_points(self, vector: Array) -> Array:
        """Return the boundary points (count, dims) of `vector`, in mm."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Segmenter(ABC):
    """One trained structure, which turns a scan and a `Start` into fits."""

    kind: ClassVar[str]  # "snake" or "mrep", as in the settings
    joins_slices: ClassVar[bool] = False  # whether outlines on several slices form one start
    is_open: ClassVar[bool] = False  # whether its shapes are open lines
    searches_one_plane: ClassVar[bool] = False  # whether a search covers the displayed plane, not its frame

    structure: Structure
    stage: str = ""  # the training stage, if training was not finished
    # These are never saved, because they contain the names of their scans.
    training_shapes: tuple[TrainingShape, ...] = field(default=(), repr=False)

    def __getstate__(self) -> dict[str, Any]:
        # Worker processes do not need the training scans.
        return vars(self) | {"training_shapes": ()}

    @property
    def shape_space(self) -> ShapeSpace | None:
        return None

    @property
    def has_instances(self) -> bool:
        """Whether the structure is many objects, such as cells, which are separated where they touch."""
        return False

    @property
    def mask_class(self) -> NetworkClass | None:
        """The structure's class in a segmentation network, if it has one."""
        return None

    @property
    def contrast_count(self) -> int:
        """The number of input channels that are not colours."""
        return self.mask_class.network.plan.contrast_count if self.mask_class else 1

    @abstractmethod
    def segment(
        self, predictor: Predictor, start: Start, plane: Plane | None, progress: Progress = NO_PROGRESS
    ) -> list[Fit]:
        """Return fits in the scan of `predictor`, from the prompts in `start` or else from a search.

        `plane` is the displayed plane, if any. Prompts then stay on their planes, and a search is limited to
        that frame. The previews are the intermediate shapes.
        """

    @abstractmethod
    def score_starts(self, predictor: Predictor, starts: Sequence[Drawing | Click]) -> list[float]:
        """Return how well each of `starts` matches this structure in `predictor`'s scan, up to about 1."""

    def make_boundary_energy(self, predictor: Predictor, fit: Fit) -> BoundaryEnergy:
        """Return the energy that fitting minimises near `fit`, which has this kind of shape, in its scan."""
        raise DeformError("this model is from release 0.1; train it again to test its fits")

    @classmethod
    def reconcile_fits(cls, fits: Sequence[Fit], scan: Scan) -> list[Fit]:
        """Return `fits`, of all structures of this class in `scan`, with adjacent boundaries consistent."""
        return list(fits)
