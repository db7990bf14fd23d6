"""The stored form of each kind of segmenter: a manifest entry, and arrays in its own archive directory.

Each schema's `pack` returns those two for a segmenter, and its `unpack` is the inverse.
The field names of the schemas are the keys of `model.json`, and must not be renamed.
Later versions only added kinds, so the schemas of version 1 still read files of that version.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt

from napari_deform.core.errors import DeformError
from napari_deform.core.schemas import PositiveFloat
from napari_deform.data.structures import Structure
from napari_deform.deformation.modes import Modes
from napari_deform.deformation.prior import Prior
from napari_deform.deformation.segmenter import Segmenter
from napari_deform.geometry.scan import Array
from napari_deform.geometry.topology import Topology
from napari_deform.legacy.v1.appearance import PatchAppearance
from napari_deform.legacy.v1.locate import Locator
from napari_deform.legacy.v1.mrep import TemplateMRep
from napari_deform.legacy.v1.snake import TemplateSnake
from napari_deform.model.serialization.stored_arrays import StoredArrays, prefix_keys
from napari_deform.mrep import manifold
from napari_deform.mrep.figure import MedialFigure
from napari_deform.mrep.files import GridSize
from napari_deform.mrep.lattice import get_lattice
from napari_deform.mrep.learned import LearnedMRep
from napari_deform.mrep.quantiles import QUANTILE_COUNT, REGION_COUNT, QuantileModel
from napari_deform.mrep.segmenter import MRepSegmenter
from napari_deform.mrep.shape import MAX_FIGURES, MRep
from napari_deform.mrep.statistics import MRepSpace
from napari_deform.mrep.topology import get_surface_topology
from napari_deform.networks.boundary.likelihood import BoundaryModel, BoundaryNetwork
from napari_deform.networks.unet.network import NetworkClass, SegmentationNetwork
from napari_deform.snake.classic import ClassicSnake
from napari_deform.snake.energies import Energy, get_energy_class
from napari_deform.snake.learned import LearnedSnake
from napari_deform.snake.open_snake import OpenSnake
from napari_deform.snake.statistics import ContourSpace
from napari_deform.snake.topologies import CONTOUR_TOPOLOGY, LINE_TOPOLOGY

Arrays = dict[str, Array]
Scales = list[Annotated[float, Field(gt=0, le=1000)]]
NetworkReference = tuple[NonNegativeInt, NonNegativeInt]  # a shared network's index, and a structure's in it
PER_STRUCTURE_WEIGHTS = ("place", "depth")  # these had no structure axis in version 1


@dataclass
class NetworkTable:
    """The networks of a model file. Each is stored once, although several structures share it."""

    segmentation_networks: list[SegmentationNetwork] = field(default_factory=list)
    boundary_networks: list[BoundaryNetwork] = field(default_factory=list)

    def register_network_class(self, network_class: NetworkClass) -> NetworkReference:
        """Return a reference to `network_class`, and add its network if that is new."""
        return _register_network(self.segmentation_networks, network_class.network), network_class.class_index

    def register_boundary_model(self, model: BoundaryModel) -> NetworkReference:
        """Return a reference to `model`, and add its network if that is new."""
        return _register_network(self.boundary_networks, model.network), model.structure_index

    def get_network_class(self, reference: NetworkReference) -> NetworkClass:
        """Return the U-Net class that `reference` identifies."""
        network_index, class_index = reference
        if not 1 <= class_index <= self.segmentation_networks[network_index].plan.structure_count:
            raise DeformError(f"the model is damaged (its U-Net has no class {class_index})")
        return NetworkClass(self.segmentation_networks[network_index], class_index)

    def get_boundary_model(self, reference: NetworkReference, topology: Topology) -> BoundaryModel:
        """Return the boundary model that `reference` identifies, whose weights must suit `topology`."""
        network_index, structure_index = reference
        network = self.boundary_networks[network_index]
        structure_count = len(network.weights["place"])
        shapes = {name: weight.shape for name, weight in network.weights.items()}
        if structure_index >= structure_count or shapes != network.get_weight_shapes(
            topology, structure_count
        ):
            raise DeformError("the model is damaged (a boundary network does not suit its structure)")
        return BoundaryModel(network, structure_index)


def _register_network(networks: list[Any], network: object) -> int:
    """Return the index of `network` in `networks`, after appending it if it is missing."""
    if network not in networks:
        networks.append(network)
    return networks.index(network)


class SegmenterSchema(BaseModel):
    name: str = Field(min_length=1)
    value: int = Field(ge=1, le=2**24)
    colour: tuple[FiniteFloat, ...] | None = None
    axis: int = Field(0, ge=0, le=2)
    stage: str = ""

    @property
    def structure(self) -> Structure:
        return Structure(self.name, self.value, self.colour)

    @classmethod
    def from_segmenter(cls, segmenter: Segmenter, **values: Any) -> Self:
        """Return a schema with the common fields of `segmenter`, and the subclass's fields in `values`."""
        return cls(
            name=segmenter.structure.name,
            value=segmenter.structure.value,
            colour=segmenter.structure.colour,
            axis=getattr(segmenter, "axis", 0),
            stage=segmenter.stage,
            **values,
        )


class ClassicSnakeSchema(SegmenterSchema):
    kind: Literal["classic snake"] = "classic snake"
    energy: str
    scales: Scales
    hole_scales: Scales = []
    stiffness: FiniteFloat
    spline: bool

    @classmethod
    def pack(cls, snake: ClassicSnake, networks: NetworkTable) -> tuple[Self, Arrays]:
        arrays = {f"statistics/{index}": energy.statistics for index, energy in enumerate(snake.energies)}
        arrays |= {f"holes/{index}": energy.statistics for index, energy in enumerate(snake.hole_energies)}
        schema = cls.from_segmenter(
            snake,
            energy=snake.energies[0].name if snake.energies else "edge",
            scales=[energy.scale for energy in snake.energies],
            hole_scales=[energy.scale for energy in snake.hole_energies],
            stiffness=snake.stiffness,
            spline=snake.spline,
        )
        return schema, arrays

    def unpack(self, arrays: StoredArrays, networks: NetworkTable) -> Segmenter:
        energy_class = get_energy_class(self.energy)

        def unpack_energies(directory: str, scales: Scales) -> tuple[Energy, ...]:
            return tuple(
                energy_class(scale, arrays.read(f"{directory}/{index}")) for index, scale in enumerate(scales)
            )

        return ClassicSnake(
            structure=self.structure,
            axis=self.axis,
            energies=unpack_energies("statistics", self.scales),
            hole_energies=unpack_energies("holes", self.hole_scales),
            stiffness=self.stiffness,
            spline=self.spline,
        )


class LearnedSnakeSchema(SegmenterSchema):
    kind: Literal["scene snake"] = "scene snake"
    scene: NetworkReference
    boundary: NetworkReference
    unit: PositiveFloat
    has_prior: bool
    has_holes: bool

    @classmethod
    def pack(cls, snake: LearnedSnake, networks: NetworkTable) -> tuple[Self, Arrays]:
        schema = cls.from_segmenter(
            snake,
            scene=networks.register_network_class(snake.network_class),
            boundary=networks.register_boundary_model(snake.boundary_model),
            unit=snake.profile_scale,
            has_prior=snake.prior is not None,
            has_holes=snake.has_holes,
        )
        return schema, _pack_prior(snake.prior) | _pack_modes(snake.space.modes)

    def unpack(self, arrays: StoredArrays, networks: NetworkTable) -> Segmenter:
        return LearnedSnake(
            structure=self.structure,
            axis=self.axis,
            network_class=networks.get_network_class(self.scene),
            boundary_model=networks.get_boundary_model(self.boundary, CONTOUR_TOPOLOGY),
            prior=_unpack_prior(arrays, CONTOUR_TOPOLOGY) if self.has_prior else None,
            profile_scale=self.unit,
            has_holes=self.has_holes,
            space=ContourSpace(_unpack_modes(arrays, 2 * CONTOUR_TOPOLOGY.point_count)),
        )


class OpenSnakeSchema(SegmenterSchema):
    kind: Literal["open snake"] = "open snake"
    scene: NetworkReference
    boundary: NetworkReference

    @classmethod
    def pack(cls, snake: OpenSnake, networks: NetworkTable) -> tuple[Self, Arrays]:
        schema = cls.from_segmenter(
            snake,
            scene=networks.register_network_class(snake.network_class),
            boundary=networks.register_boundary_model(snake.boundary_model),
        )
        return schema, _pack_prior(snake.prior)

    def unpack(self, arrays: StoredArrays, networks: NetworkTable) -> Segmenter:
        return OpenSnake(
            structure=self.structure,
            axis=self.axis,
            network_class=networks.get_network_class(self.scene),
            boundary_model=networks.get_boundary_model(self.boundary, LINE_TOPOLOGY),
            prior=_unpack_prior(arrays, LINE_TOPOLOGY),
        )


class TemplateSnakeSchema(SegmenterSchema):
    kind: Literal["learned snake"] = "learned snake"

    @classmethod
    def pack(cls, snake: TemplateSnake, networks: NetworkTable) -> tuple[Self, Arrays]:
        arrays = _pack_prior(snake.prior) | _pack_locator(snake.locator) | _pack_modes(snake.space.modes)
        return cls.from_segmenter(snake), arrays | _pack_patch_appearance(snake.appearance)

    def unpack(self, arrays: StoredArrays, networks: NetworkTable) -> Segmenter:
        return TemplateSnake(
            structure=self.structure,
            axis=self.axis,
            appearance=_unpack_patch_appearance(arrays, CONTOUR_TOPOLOGY),
            prior=_unpack_prior(arrays, CONTOUR_TOPOLOGY),
            locator=_unpack_locator(arrays, CONTOUR_TOPOLOGY),
            space=ContourSpace(_unpack_modes(arrays, 2 * CONTOUR_TOPOLOGY.point_count)),
        )


class MRepSegmenterSchema(SegmenterSchema):
    rows: GridSize
    columns: GridSize
    subfigures: list[tuple[GridSize, GridSize]] = Field([], max_length=MAX_FIGURES - 1)  # their grid sizes
    calibrated: bool  # `QuantileModel.is_calibrated`

    @classmethod
    def pack_shapes(cls, mrep: MRepSegmenter, appearance: object, **values: Any) -> tuple[Self, Arrays]:
        """Return the schema of `mrep` with the subclass's `values`, and the arrays common to all m-reps.

        Those include `appearance` if it is a `QuantileModel`.
        """
        figures = mrep.space.mean.figures
        quantiles = appearance if isinstance(appearance, QuantileModel) else None
        (rows, columns), *subfigures = [(figure.lattice.rows, figure.lattice.columns) for figure in figures]
        calibrated = bool(quantiles and quantiles.is_calibrated)
        schema = cls.from_segmenter(
            mrep, rows=rows, columns=columns, subfigures=subfigures, calibrated=calibrated, **values
        )
        arrays = _pack_prior(mrep.prior) | _pack_modes(mrep.space.modes)
        if quantiles is not None:
            arrays |= {"quantiles/means": quantiles.means, "quantiles/precisions": quantiles.precisions}
        for index, figure in enumerate(figures):
            arrays |= prefix_keys(_get_figure_directory(index), _pack_figure(figure))
        return schema, arrays

    @property
    def topology(self) -> Topology:
        return get_surface_topology(get_lattice(self.rows, self.columns))

    def unpack_space(self, arrays: StoredArrays) -> MRepSpace:
        """Return the mean m-rep and its modes, read from `arrays`."""
        grid_sizes = [(self.rows, self.columns), *self.subfigures]
        figures = [
            _unpack_figure(arrays / _get_figure_directory(index), *grid_size)
            for index, grid_size in enumerate(grid_sizes)
        ]
        mean = MRep(tuple(figures))
        if not mean.is_legal:
            raise DeformError("the model is damaged (its mean shape is not legal)")
        return MRepSpace(mean, _unpack_modes(arrays, len(manifold.apply_log_map(mean, mean))))

    def unpack_quantiles(self, arrays: StoredArrays) -> QuantileModel:
        """Return the quantile appearance model, read from `arrays`."""
        quantile_arrays = arrays / "quantiles"
        shape = (2 * REGION_COUNT, QUANTILE_COUNT)
        means = quantile_arrays.read("means", *shape)
        precisions = quantile_arrays.read("precisions", *shape, QUANTILE_COUNT)
        return QuantileModel(means, precisions, self.calibrated)


class LearnedMRepSchema(MRepSegmenterSchema):
    kind: Literal["scene m-rep"] = "scene m-rep"
    scene: NetworkReference
    boundary: NetworkReference | None  # None for the quantile energy
    two_sided: bool

    @classmethod
    def pack(cls, mrep: LearnedMRep, networks: NetworkTable) -> tuple[Self, Arrays]:
        unet_reference = networks.register_network_class(mrep.network_class)
        boundary_reference = None
        if isinstance(mrep.appearance, BoundaryModel):
            boundary_reference = networks.register_boundary_model(mrep.appearance)
        return cls.pack_shapes(
            mrep,
            mrep.appearance,
            scene=unet_reference,
            boundary=boundary_reference,
            two_sided=mrep.is_bilateral,
        )

    def unpack(self, arrays: StoredArrays, networks: NetworkTable) -> Segmenter:
        return LearnedMRep(
            structure=self.structure,
            space=self.unpack_space(arrays),
            prior=_unpack_prior(arrays, self.topology),
            network_class=networks.get_network_class(self.scene),
            appearance=(
                networks.get_boundary_model(self.boundary, self.topology)
                if self.boundary
                else self.unpack_quantiles(arrays)
            ),
            is_bilateral=self.two_sided,
        )


class TemplateMRepSchema(MRepSegmenterSchema):
    kind: Literal["m-rep"] = "m-rep"
    learned: bool  # false for the quantile energy

    @classmethod
    def pack(cls, mrep: TemplateMRep, networks: NetworkTable) -> tuple[Self, Arrays]:
        patch_arrays = {}
        if isinstance(mrep.appearance, PatchAppearance):
            patch_arrays = _pack_patch_appearance(mrep.appearance)
        schema, arrays = cls.pack_shapes(mrep, mrep.appearance, learned=bool(patch_arrays))
        return schema, arrays | patch_arrays | _pack_locator(mrep.locator)

    def unpack(self, arrays: StoredArrays, networks: NetworkTable) -> Segmenter:
        return TemplateMRep(
            structure=self.structure,
            space=self.unpack_space(arrays),
            prior=_unpack_prior(arrays, self.topology),
            locator=_unpack_locator(arrays, self.topology),
            appearance=(
                _unpack_patch_appearance(arrays, self.topology)
                if self.learned
                else self.unpack_quantiles(arrays)
            ),
        )


AnySegmenterSchema = (
    ClassicSnakeSchema
    | LearnedSnakeSchema
    | OpenSnakeSchema
    | TemplateSnakeSchema
    | LearnedMRepSchema
    | TemplateMRepSchema
)
SEGMENTER_SCHEMAS: dict[type[Segmenter], Any] = {
    ClassicSnake: ClassicSnakeSchema,
    LearnedSnake: LearnedSnakeSchema,
    OpenSnake: OpenSnakeSchema,
    TemplateSnake: TemplateSnakeSchema,
    LearnedMRep: LearnedMRepSchema,
    TemplateMRep: TemplateMRepSchema,
}


def _get_figure_directory(figure_index: int) -> str:
    return f"mean of subfigure {figure_index}" if figure_index else "mean"


def _pack_prior(prior: Prior | None) -> Arrays:
    return {} if prior is None else {"prior/mean": prior.mean, "prior/modes": prior.modes}


def _pack_modes(modes: Modes) -> Arrays:
    return {"modes/mean": modes.mean, "modes/directions": modes.directions}


def _pack_locator(locator: Locator) -> Arrays:
    return {
        "locator/kernel": locator.kernel,
        "locator/background": locator.background,
        "locator/radii": locator.radii,
    }


def _pack_figure(figure: MedialFigure) -> Arrays:
    return {
        "hubs": figure.hubs,
        "radii": figure.radii,
        "directions": figure.directions,
        "elongations": figure.elongations,
    }


def _pack_patch_appearance(appearance: PatchAppearance) -> Arrays:
    network = appearance.boundary_model.network
    boundary_weights = {
        name: weight[0] if name in PER_STRUCTURE_WEIGHTS else weight
        for name, weight in network.weights.items()
    }
    return (
        prefix_keys("strips", boundary_weights)
        | prefix_keys("patches", appearance.weights)
        | prefix_keys("boundary", {"window": network.ct_window, "extent": appearance.extent})
    )


def _unpack_patch_appearance(arrays: StoredArrays, topology: Topology) -> PatchAppearance:
    """Read a version 1 appearance. Its own boundary network becomes a shared one with one structure."""
    from napari_deform.networks import patches_v1  # PyTorch is slow to import

    ct_window = arrays.read("boundary/window", None)
    boundary_weights = {}
    for name, shape in BoundaryNetwork({}, ct_window, 1).get_weight_shapes(topology, 1).items():
        stored_shape = shape[1:] if name in PER_STRUCTURE_WEIGHTS else shape
        boundary_weights[name] = (arrays / "strips").read(name, *stored_shape).reshape(shape)
    patch_weight_shapes = patches_v1.get_weight_shapes(topology.dims, len(ct_window) > 0)
    patch_weights = (arrays / "patches").read_with_expected_shapes(patch_weight_shapes)
    boundary_model = BoundaryModel(BoundaryNetwork(boundary_weights, ct_window, 1), 0)
    return PatchAppearance(boundary_model, patch_weights, arrays.read("boundary/extent", topology.dims))


def _unpack_figure(arrays: StoredArrays, rows: int, columns: int) -> MedialFigure:
    lattice = get_lattice(rows, columns)
    directions = arrays.read("directions", lattice.spoke_count, 3)
    elongations = arrays.read("elongations", len(lattice.rim))
    hubs = arrays.read("hubs", lattice.atom_count, 3)
    radii = arrays.read("radii", lattice.atom_count)
    return MedialFigure(lattice, hubs, radii, directions, elongations)


def _unpack_prior(arrays: StoredArrays, topology: Topology) -> Prior:
    prior_arrays = arrays / "prior"
    shape = (topology.point_count, topology.dims)
    return Prior(prior_arrays.read("mean", *shape), prior_arrays.read("modes", *shape, None))


def _unpack_locator(arrays: StoredArrays, topology: Topology) -> Locator:
    locator_arrays = arrays / "locator"
    background = locator_arrays.read("background", None)
    kernel = locator_arrays.read("kernel", len(background), *[None] * topology.dims)
    return Locator(kernel, background, locator_arrays.read("radii", 2))


def _unpack_modes(arrays: StoredArrays, vector_size: int) -> Modes:
    return Modes(arrays.read("modes/mean", vector_size), arrays.read("modes/directions", None, vector_size))
