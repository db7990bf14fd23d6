"""`.deform` files: a zip of one JSON manifest and `.npy` arrays. Loading one runs no code.

The field names of the schemas are the keys of `model.json`, and must not be renamed.
"""

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from napari_deform.core.errors import DeformError
from napari_deform.data.structures import Structure
from napari_deform.deformation.segmenter import Segmenter
from napari_deform.geometry.scan import Array
from napari_deform.io.files import check_byte_count, wrap_read_errors, write_atomically
from napari_deform.io.schemas import VersionedSchema, parse_json
from napari_deform.model.serialization.segmenter_schemas import (
    SEGMENTER_SCHEMAS,
    AnySegmenterSchema,
    NetworkTable,
)
from napari_deform.model.serialization.stored_arrays import StoredArrays, prefix_keys
from napari_deform.networks.boundary.likelihood import BoundaryNetwork
from napari_deform.networks.unet.component_statistics import PostprocessingConfig
from napari_deform.networks.unet.network import SegmentationNetwork
from napari_deform.networks.unet.plan import NetworkPlan
from napari_deform.networks.unet.statistics import StructureStatistics

VERSION = 4
MANIFEST_NAME = "model.json"


class SegmentationNetworkSchema(BaseModel):
    plan: NetworkPlan
    layout: PostprocessingConfig
    # These two were added in version 3.
    norms: tuple[StructureStatistics, ...] = ()
    cases: int = Field(SegmentationNetwork.case_count, ge=1)


class BoundaryNetworkSchema(BaseModel):
    channels: int = Field(ge=1)


class ManifestSchema(VersionedSchema):
    structures: list[Annotated[AnySegmenterSchema, Field(discriminator="kind")]] = Field(min_length=1)
    scenes: list[SegmentationNetworkSchema] = Field(default_factory=list)  # the U-Nets
    boundaries: list[BoundaryNetworkSchema] = Field(default_factory=list)


def write_model(path: Path, segmenters: Sequence[Segmenter]) -> None:
    """Write `segmenters` and their networks to `path`, atomically."""
    manifest, arrays = _pack_model(segmenters)
    with write_atomically(path) as temp_path, zipfile.ZipFile(temp_path, "w") as archive:
        # A bare ZipInfo has a fixed date, so equal models give equal files.
        manifest_info = zipfile.ZipInfo(MANIFEST_NAME)
        archive.writestr(manifest_info, manifest.model_dump_json(indent=1), zipfile.ZIP_DEFLATED)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as file:
                np.save(file, array, allow_pickle=False)


def read_model(path: Path) -> tuple[Segmenter, ...]:
    """Return the segmenters of the model file `path`."""
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        check_byte_count(sum(member.file_size for member in archive.infolist()))
        manifest = parse_json(ManifestSchema, archive.read(MANIFEST_NAME), VERSION)
        arrays = StoredArrays(archive)
        unets = [
            _unpack_segmentation_network(schema, arrays / "scenes" / index)
            for index, schema in enumerate(manifest.scenes)
        ]
        boundary_networks = [
            _unpack_boundary_network(schema, arrays / "boundaries" / index)
            for index, schema in enumerate(manifest.boundaries)
        ]
        networks = NetworkTable(unets, boundary_networks)
        return tuple(
            replace(schema.unpack(arrays / index, networks), stage=schema.stage)
            for index, schema in enumerate(manifest.structures)
        )


def read_structures(path: Path) -> list[Structure]:
    """Return the structures of the model file `path`, without loading its networks."""
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        check_byte_count(archive.getinfo(MANIFEST_NAME).file_size)
        manifest = parse_json(ManifestSchema, archive.read(MANIFEST_NAME), VERSION)
        return [schema.structure for schema in manifest.structures]


def _pack_model(segmenters: Sequence[Segmenter]) -> tuple[ManifestSchema, dict[str, Array]]:
    """Return the manifest, and the arrays by member name."""
    networks = NetworkTable()
    arrays: dict[str, Array] = {}
    segmenter_schemas = []
    for index, segmenter in enumerate(segmenters):
        schema, segmenter_arrays = SEGMENTER_SCHEMAS[type(segmenter)].pack(segmenter, networks)
        segmenter_schemas.append(schema)
        arrays |= prefix_keys(index, segmenter_arrays)
    unet_schemas = []
    for index, unet in enumerate(networks.segmentation_networks):
        unet_schema = SegmentationNetworkSchema(
            plan=unet.plan, layout=unet.postprocessing, norms=unet.statistics, cases=unet.case_count
        )
        unet_schemas.append(unet_schema)
        arrays |= prefix_keys(f"scenes/{index}", unet.weights)
    boundary_schemas = []
    for index, network in enumerate(networks.boundary_networks):
        boundary_schemas.append(BoundaryNetworkSchema(channels=network.channel_count))
        network_arrays = prefix_keys("weights", network.weights) | {"window": network.ct_window}
        arrays |= prefix_keys(f"boundaries/{index}", network_arrays)
    manifest = ManifestSchema(
        version=VERSION, structures=segmenter_schemas, scenes=unet_schemas, boundaries=boundary_schemas
    )
    return manifest, arrays


def _unpack_segmentation_network(
    schema: SegmentationNetworkSchema, arrays: StoredArrays
) -> SegmentationNetwork:
    network = SegmentationNetwork(schema.plan, schema.layout, arrays.read_all(), schema.norms, schema.cases)
    classes = list(range(schema.plan.structure_count + 1))
    structure_counts = {len(schema.layout.structures), len(schema.norms or schema.layout.structures)}
    if structure_counts != {len(classes) - 1} or sorted(schema.plan.mirror_classes or classes) != classes:
        raise DeformError("the model is damaged (its U-Net does not describe all its structures)")
    _ = network.unet  # building it checks every weight against the plan
    return network


def _unpack_boundary_network(schema: BoundaryNetworkSchema, arrays: StoredArrays) -> BoundaryNetwork:
    return BoundaryNetwork((arrays / "weights").read_all(), arrays.read("window", None), schema.channels)
