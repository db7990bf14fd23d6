"""Showing a population's shapes: one case, a shape along the modes, or the map of a finding."""

from dataclasses import replace
from typing import Any

import numpy as np
from napari.utils.colormaps import Colormap
from nibabel.affines import from_matvec

from napari_deform.data.drawings import Drawing
from napari_deform.data.fits import Shape
from napari_deform.deformation.segmenter import TrainingShape
from napari_deform.geometry.curves import normalize_vectors
from napari_deform.geometry.scan import Array, Scan, get_free_axes
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.mrep.population import MIRROR
from napari_deform.mrep.shape import MRep
from napari_deform.mrep.statistics import MRepSpace
from napari_deform.plugin.layer_sync import navigation, scans
from napari_deform.plugin.layer_sync.scans import SHAPE_ROLE
from napari_deform.plugin.overlays import vectors
from napari_deform.plugin.overlays.colouring import BLUE_TO_RED
from napari_deform.plugin.overlays.mreps import MREP_KEY, MRepLayerData, MRepLayers
from napari_deform.shape_analysis import shape_plots
from napari_deform.shape_analysis.permutations import SIGNIFICANCE_LEVEL, Finding

CONTOUR_ZOOM = 0.6  # it leaves room for the modes


def show_training_shape(layers: MRepLayers, training_shape: TrainingShape) -> None:
    """Show `training_shape` on its scan, in the viewer of `layers`."""
    viewer = layers.viewer
    scan = training_shape.scan
    shape = training_shape.shape
    viewer.dims.ndisplay = 2  # in 3D the scan would hide the shape
    image = navigation.show_scan(viewer, scan)
    if training_shape.dice is not None and scan.data.dtype == np.uint8:  # the scan may be the mask itself
        image.contrast_limits = 0, max(int(scan.data.max()), 1)
    if isinstance(shape, MedialShape):
        mrep = shape.mrep.moved(MIRROR) if training_shape.mirrored else shape.mrep
        layers.preview(MRepLayerData(mrep, scan), image, SHAPE_ROLE)
        navigation.go_to(viewer, image, scan.to_index(mrep.boundary.mean(0)))
    else:
        points = shape.points * [1, -1 if training_shape.mirrored else 1]
        segments = vectors.to_line_segments(Drawing.from_contour(points, scan, shape.plane).vertices)
        width = vectors.get_line_width(image)
        vectors.show_lines(viewer, SHAPE_ROLE, image, segments, shape_plots.BLUE, width)
        navigation.go_to(viewer, image, segments.mean((0, 1)), shape.plane)


def show_shape(
    layers: MRepLayers,
    shape: Shape,
    values: Array | None = None,
    title: str = "",
    centre: Array | None = None,
) -> None:
    """Show `shape` on the image in view, if the viewer of `layers` has one.

    It is coloured by signed `values` (points,), whose colour bar is named `title`. `centre` is its position
    in the image's indices, by default the middle.
    """
    if isinstance(shape, MedialShape):
        _show_mrep(layers, shape.mrep, values, title, centre)
    else:
        _show_contour(layers.viewer, shape, values, centre)


def _show_mrep(
    layers: MRepLayers, mrep: MRep, values: Array | None, title: str, centre: Array | None
) -> None:
    viewer = layers.viewer
    image = scans.get_image_in_view(viewer)
    scan = scans.to_scan(image) if image else None
    if scan is None or not scan.is_volume:
        image = None
        scan = Scan.from_array(np.zeros((1, 1, 1)), 1)
    if centre is None or image is None:
        centre = (np.array(scan.data.shape) - 1) / 2
    layer_data = MRepLayerData(mrep.moved(from_matvec(np.eye(3), scan.to_mm(centre))), scan)
    if values is not None:
        layer_data = replace(layer_data, signed_map=(values, Colormap(BLUE_TO_RED.colors, name=title)))
    is_new = scans.find_plugin_layer(viewer, SHAPE_ROLE) is None
    layers.preview(layer_data, image, SHAPE_ROLE)
    if image:
        navigation.go_to(viewer, image, centre)
    elif is_new:
        viewer.dims.ndisplay = 3
        navigation.zoom_to_points(viewer, scans.find_plugin_layer(viewer, SHAPE_ROLE), layer_data.vertices)


def _show_contour(viewer: Any, shape: Shape, values: Array | None, centre: Array | None) -> None:
    image = scans.get_image_in_view(viewer)
    if image is None:
        scan = Scan.from_array(np.zeros((256, 256), np.uint8), shape.radius / 50, name="blank")
        image = navigation.show_scan(viewer, scan)
    else:
        scan = scans.to_scan(image)
    plane = navigation.get_plane_in_view(viewer, image)
    image_2d = scan.extract_plane(plane)
    centre_2d = np.array(image_2d.data.shape) / 2 if centre is None else centre[get_free_axes(plane)]
    contour = shape.points + image_2d.to_mm(centre_2d)
    if values is None:
        colour_positions = np.full(len(contour), 0.2)
    else:
        colour_positions = 0.5 + values / (2 * max(np.abs(values).max(), 1e-6 * shape.radius))
    segments = vectors.to_line_segments(Drawing.from_contour(contour, scan, plane).vertices)
    if scans.find_plugin_layer(viewer, SHAPE_ROLE) is None:
        navigation.zoom_to_points(viewer, image, segments[:, 0])
        viewer.scene.camera.zoom *= CONTOUR_ZOOM
    width = 2 * vectors.get_screen_line_width(viewer, image)
    vectors.show_lines(viewer, SHAPE_ROLE, image, segments, BLUE_TO_RED.map(colour_positions), width)


def show_finding(layers: MRepLayers, space: Any, finding: Finding, title: str) -> None:
    """Show the mean shape of `space` in `layers`, coloured under `title` where `finding` is significant.

    An m-rep is turned so that the finding's peak faces the user.
    """
    viewer = layers.viewer
    significant_effects = finding.effects * (finding.p_values < SIGNIFICANCE_LEVEL)
    show_shape(layers, space.to_shape(space.modes.mean), significant_effects, title)
    if not isinstance(space, MRepSpace):
        return
    viewer.dims.ndisplay = 3
    layer = scans.find_plugin_layer(viewer, SHAPE_ROLE)
    layer_data = layer.metadata[MREP_KEY]
    index_to_world = scans.to_world(layer, viewer.dims.units)[-4:-1, -4:-1]
    mm_to_world = index_to_world @ layer_data.scan.inverse_affine[:3, :3]
    displayed_axes = [axis - viewer.dims.ndim for axis in viewer.dims.displayed]
    outward = normalize_vectors(mm_to_world @ shape_plots.compute_view_direction(space, finding))
    view_direction = -outward[displayed_axes]
    up_direction = -np.eye(3)[np.abs(view_direction).argmin()]
    navigation.zoom_to_points(viewer, layer, layer_data.vertices)
    viewer.scene.camera.set_view_direction(tuple(view_direction), tuple(up_direction))
