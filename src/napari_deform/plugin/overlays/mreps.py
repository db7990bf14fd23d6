"""M-reps as Surface layers, with their cross-sections in slice views and their inner parts."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from napari.layers import Layer, Points, Surface
from napari.utils.colormaps import Colormap
from qtpy.QtCore import QTimer

from napari_deform.data.fits import Fit
from napari_deform.data.structures import Structure
from napari_deform.editing.messages import describe_quality
from napari_deform.geometry import meshes
from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.scan import Array, Scan, transform_points
from napari_deform.model.bands import compute_band_widths
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.mrep.shape import MRep
from napari_deform.plugin.layer_sync import navigation, scans
from napari_deform.plugin.layer_sync.scans import LayerData
from napari_deform.plugin.overlays import vectors
from napari_deform.plugin.overlays.colouring import (
    COLOUR_MAPS,
    LEGALITY,
    STRUCTURE,
    THICKNESS,
    UNCERTAINTY,
    get_scale_maximum,
)
from napari_deform.plugin.overlays.guides import GuideKind, clear_guides, show_guides

MREP_KEY = "napari-deform m-rep"  # metadata of a Surface layer
UNNAMED_STRUCTURE = Structure("")
PREVIEW_INTERVAL_SECONDS = 0.08
MAX_BAND_TICKS = 40  # on one section

# The roles of overlay layers, which are also their names.
PREVIEW = "fitting"
SHEET = "sheet"
HUBS = "hubs"
SPOKES = "spokes"


@dataclass(frozen=True, eq=False)
class MRepLayerData:
    """An m-rep as shown on one scan."""

    mrep: MRep
    scan: Scan
    structure: Structure = UNNAMED_STRUCTURE
    summary: str = ""
    maps: dict[str, Array] = field(default_factory=dict)  # values at the boundary's vertices
    signed_map: tuple[Array, Colormap] | None = None  # signed vertex values, which override the colouring
    fit: Fit | None = None  # if a model fitted it

    @classmethod
    def from_fit(cls, fit: Fit, scan: Scan) -> MRepLayerData:
        """Return the layer data of `fit` on `scan`, with its uncertainty map."""
        summary = describe_quality([fit]) + (", mirrored" if fit.mirrored else "")
        return cls(
            fit.mrep, scan, fit.structure, summary, {UNCERTAINTY: compute_band_widths(fit, scan)}, fit=fit
        )

    def as_fit(self) -> Fit:
        return self.fit or Fit.from_drawn_shape(self.structure, MedialShape(self.mrep))

    def get_vertex_colouring(self, colouring: str) -> tuple[Array, tuple[float, float], Any]:
        """Return the vertex values, range and colormap for `colouring`, or else the structure's colour."""
        if self.signed_map is not None:
            values, colours = self.signed_map
            limit = max(float(np.abs(values).max()), 1e-3)
            return values, (-limit, limit), colours
        if colouring == LEGALITY or not self.structure.name:
            return self.mrep.legality, (0, 1), COLOUR_MAPS[LEGALITY]
        maps = {THICKNESS: self.mrep.thickness} | self.maps
        if colouring not in maps:
            plain_colours = Colormap([self.structure.hex_colour] * 2, name=self.structure.hex_colour)
            return np.zeros(len(self.mrep.boundary)), (0, 1), plain_colours
        maximum = get_scale_maximum(colouring, self.scan, self.mrep)
        return maps[colouring], (0, maximum), COLOUR_MAPS[colouring]

    @property
    def vertices(self) -> Array:
        """The boundary in the scan's indices, clipped so that it adds no steps to napari's sliders."""
        indices = self.scan.to_index(self.mrep.boundary)
        return indices.clip(0, np.subtract(self.scan.data.shape, 1)) if self.scan.data.size > 1 else indices

    def to_layer_data(self, reference: Layer | None, name: str, colouring: str = STRUCTURE) -> LayerData:
        """Return a Surface layer called `name` on the image `reference`, coloured by `colouring`."""
        values, limits, colours = self.get_vertex_colouring(colouring)
        transform = scans.get_transform_options(reference) if reference else scans.to_layer_data(self.scan)[1]
        options = {"name": name, "colormap": colours, "contrast_limits": limits, "shading": "smooth"}
        metadata = {MREP_KEY: self} | ({scans.IMAGE: scans.get_layer_id(reference)} if reference else {})
        mesh = self.vertices, self.mrep.faces, values
        return mesh, transform | options | {"metadata": metadata}, "surface"


class MRepLayers:
    """Keeps a viewer's m-rep layers, and the overlays that follow them, up to date."""

    def __init__(self, viewer: Any, get_hidden_names: Callable[[], set[str]]) -> None:
        self.viewer = viewer  # a weak proxy
        self.colouring = STRUCTURE
        self.parts: set[str] = set()
        self._get_hidden_names = get_hidden_names
        self._preview_time = 0.0
        self._is_list_changing = False
        viewer.dims.events.point.connect(self.show_sections)
        viewer.dims.events.order.connect(self.show_sections)
        viewer.dims.events.ndisplay.connect(self.show_sections)
        viewer.layers.events.inserting.connect(self._on_list_changing)
        viewer.layers.events.removing.connect(self._on_list_changing)
        viewer.layers.events.inserted.connect(self._on_inserted, position="last")
        viewer.layers.events.removed.connect(self._on_removed, position="last")

    def list_layers(self) -> list[Surface]:
        return [layer for layer in self.viewer.layers if MREP_KEY in layer.metadata]

    def get_current_layer(self) -> Surface | None:
        """Return the selected m-rep layer, or else the top visible one."""
        visible_layers = [layer for layer in self.list_layers() if layer.visible]
        active_layer = self.viewer.layers.selection.active
        if active_layer in visible_layers:
            return active_layer
        return visible_layers[-1] if visible_layers else None

    def list_layers_on(self, image: Layer | None) -> list[Surface]:
        """Return the visible m-rep layers that belong to `image`."""
        return [
            layer
            for layer in self.list_layers()
            if image and layer.visible and layer.metadata.get(scans.IMAGE) == scans.get_layer_id(image)
        ]

    def preview(self, layer_data: MRepLayerData, reference: Layer | None, role: str = PREVIEW) -> None:
        """Show `layer_data` that is not a result on the image `reference`, as the layer `role`."""
        layer = scans.find_plugin_layer(self.viewer, role)
        if isinstance(layer, Surface) and (
            reference is None or np.allclose(scans.to_world(layer), scans.to_world(reference))
        ):
            self.update(layer, layer_data)
        else:
            scans.remove_plugin_layer(self.viewer, role)
            layer = Layer.create(*layer_data.to_layer_data(reference, role, self.colouring))
            layer.metadata.pop(scans.IMAGE, None)
            scans.add_plugin_layer(self.viewer, layer, role)

    def animate(self, scan: Scan, reference: Layer, mrep: MRep) -> None:
        """Preview a moving `mrep` of `scan` on the image `reference`."""
        # Previews can come faster than a surface is drawn, so some are skipped.
        if (
            time.monotonic() > self._preview_time + PREVIEW_INTERVAL_SECONDS
            and reference in self.viewer.layers
        ):
            self.preview(MRepLayerData(mrep, scan), reference)
            self._preview_time = time.monotonic()

    def end_preview(self) -> None:
        scans.remove_plugin_layer(self.viewer, PREVIEW)

    def update(self, layer: Surface, layer_data: MRepLayerData) -> None:
        """Make `layer` show `layer_data`."""
        values, limits, colours = layer_data.get_vertex_colouring(self.colouring)
        layer.metadata[MREP_KEY] = layer_data
        layer.data = layer_data.vertices, layer_data.mrep.faces, values
        layer.contrast_limits_range = limits
        layer.contrast_limits = limits
        layer.colormap = colours
        self.refresh()

    def recolour(self, colouring: str) -> None:
        """Colour every m-rep layer by `colouring`."""
        self.colouring = colouring
        for layer in self.list_layers():
            self.update(layer, layer.metadata[MREP_KEY])

    def refresh(self, event: Any = None) -> None:
        self.show_sections()
        self._show_parts(self.get_current_layer())

    def show_sections(self, event: Any = None) -> None:
        """Draw each m-rep's section in the slice in view as lines, since a Surface shows nothing useful
        there.
        """
        if self._is_list_changing:
            return
        dims = self.viewer.dims
        layers = []
        for layer in self.list_layers():
            is_hidden = layer.metadata[MREP_KEY].structure.name in self._get_hidden_names()
            self._update_opacity(layer, is_hidden)
            if layer.visible and not is_hidden:
                layers.append(layer)
        if not layers or dims.ndisplay == 3 or dims.ndim < 3 or dims.not_displayed[-1] < dims.ndim - 3:
            clear_guides(self.viewer, GuideKind.SECTIONS)
            return
        world_to_index = np.linalg.inv(scans.to_world(layers[0], dims.units))
        sections = [_cut_surface(layer, dims, self.colouring == UNCERTAINTY) for layer in layers]
        segments = np.concatenate([transform_points(world_to_index, world) for world, _ in sections])
        colours = np.concatenate([section_colours for _, section_colours in sections])
        first = layers[0].metadata[MREP_KEY]
        spacing = first.scan.spacing
        width_mm = max(np.max(first.scan.data.shape * spacing) / 400, 0.02 * first.mrep.radius)
        show_guides(self.viewer, GuideKind.SECTIONS, layers[0], segments, colours, width_mm / spacing.max())

    def _update_opacity(self, layer: Surface, is_hidden: bool) -> None:
        opacity = 1.0
        if is_hidden or self.viewer.dims.ndisplay == 2:  # in a slice it would add patches over the boundary
            opacity = 0
        elif self.parts:  # it would hide its own sheet, hubs and spokes
            opacity = 0.3
        if layer.opacity != opacity:
            layer.opacity = opacity
            layer.blending = "translucent" if opacity == 1 else "translucent_no_depth"

    def go_to_worst(self, layer: Surface) -> float:
        """Centre the view on the highest vertex value of `layer`, and return that value."""
        values = layer.vertex_values if layer.vertex_values.any() else layer.metadata[MREP_KEY].mrep.legality
        navigation.go_to(self.viewer, layer, layer.vertices[np.argmax(values)])
        return float(values.max())

    def _show_parts(self, layer: Surface | None) -> None:
        for role in (SHEET, HUBS):
            scans.remove_plugin_layer(self.viewer, role)
        if layer is None or SPOKES not in self.parts:
            scans.remove_plugin_layer(self.viewer, SPOKES)
        if layer is None:
            return
        mrep = layer.metadata[MREP_KEY].mrep
        scan = layer.metadata[MREP_KEY].scan
        transform = scans.get_transform_options(layer)
        line_width = mrep.radius / 70 / scan.spacing.mean()
        if SHEET in self.parts:
            mesh = scan.to_index(mrep.sheet), _get_top_faces(mrep)
            sheet = Surface(mesh, name=SHEET, colormap="green", contrast_limits=(0, 1.4), **transform)
            scans.add_plugin_layer(self.viewer, sheet, SHEET)
        if HUBS in self.parts:
            positions = scan.to_index(np.vstack([figure.hubs for figure in mrep.figures]))
            hubs = Points(
                positions, name=HUBS, size=4 * line_width, face_color="yellow", border_width=0, **transform
            )
            scans.add_plugin_layer(self.viewer, hubs, HUBS)
        if SPOKES in self.parts:
            spokes, colours = _get_coloured_spokes(mrep)
            vectors.show_lines(self.viewer, SPOKES, layer, scan.to_index(spokes), colours, line_width)

    def _on_inserted(self, event: Any) -> None:
        if MREP_KEY in event.value.metadata:
            event.value.events.visible.connect(self.refresh)
        self._on_removed(event)

    def _on_list_changing(self, event: Any) -> None:
        self._is_list_changing = True

    def _on_removed(self, event: Any) -> None:
        self._is_list_changing = False
        if MREP_KEY in event.value.metadata:
            QTimer.singleShot(0, self._refresh_if_open)  # the layer list must not change inside its own event

    def _refresh_if_open(self) -> None:
        with suppress(ReferenceError):
            self.refresh()


def _cut_surface(layer: Surface, dims: Any, shows_band: bool) -> tuple[Array, Array]:
    """Return the section of an m-rep in the slice in view, as world segments (count, 2, 3) and colours.

    If `shows_band`, further segments cross the section, and span the band of a fitted m-rep.
    """
    layer_data = layer.metadata[MREP_KEY]
    mrep = layer_data.mrep
    axis = dims.not_displayed[-1] - dims.ndim

    def to_world(points: Array) -> Array:
        return transform_points(scans.to_world(layer, dims.units), layer_data.scan.to_index(points))

    world = to_world(mrep.boundary)
    columns = [world, layer.vertex_values]
    has_ticks = shows_band and UNCERTAINTY in layer_data.maps
    if has_ticks:
        normals = meshes.compute_vertex_normals(mrep.boundary, mrep.faces)
        columns.append(to_world(mrep.boundary + layer_data.maps[UNCERTAINTY][:, None] * normals) - world)
    heights = world[:, axis] - dims.point[axis]
    section = meshes.compute_cross_section(np.column_stack(columns), layer.faces, heights)
    segments, end_values, offsets = np.split(section, [3, 4], -1)
    values = end_values.mean((1, 2))
    if has_ticks:
        sample = slice(None, None, max(2, len(segments) // MAX_BAND_TICKS))
        ticks = _make_ticks(segments[sample, 0], offsets[sample, 0], axis)
        segments = np.concatenate([segments, ticks])
        values = np.concatenate([values, values[sample]])
    low, high = layer.contrast_limits
    return segments, layer.colormap.map((values - low) / (high - low)).reshape(-1, 4)


def _make_ticks(points: Array, offsets: Array, slice_axis: int) -> Array:
    """Return segments to both sides of `points`, with the lengths of `offsets` but within the slice."""
    directions = offsets.copy()
    directions[:, slice_axis] = 0
    half_ticks = np.linalg.norm(offsets, axis=1, keepdims=True) * normalize_vectors(directions)
    return np.stack([points - half_ticks, points + half_ticks], 1)


def _get_top_faces(mrep: MRep) -> Array:
    sides = np.vstack([figure.lattice.vertex_coordinates for figure in mrep.figures])[:, 2]
    return mrep.faces[(sides[mrep.faces] == 1).all(1)]


def _get_coloured_spokes(mrep: MRep) -> tuple[Array, list[str]]:
    """Return the spokes (count, 2, 3) in mm, with a colour for top, bottom and crest spokes."""
    spokes = []
    colours = []
    for figure in mrep.figures:
        lattice = figure.lattice
        spokes.append(np.stack([figure.hubs[lattice.spoke_atoms], figure.tips], 1))
        colours += (
            ["cyan"] * lattice.atom_count + ["magenta"] * lattice.atom_count + ["red"] * len(lattice.rim)
        )
    return np.vstack(spokes), colours
