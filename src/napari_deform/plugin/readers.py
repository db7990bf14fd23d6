"""Opening files in napari."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import napari
import numpy as np
from napari.layers import Image, Labels, Layer
from napari.utils.colormaps import DirectLabelColormap

from napari_deform.core.errors import DeformError
from napari_deform.data.drawings import Drawing
from napari_deform.data.labels import MAX_STRUCTURES, to_integer_labels
from napari_deform.data.segments import Segment, resample_labels
from napari_deform.data.structures import Structure
from napari_deform.geometry.scan import Scan
from napari_deform.io import files
from napari_deform.io.formats.landmarks import read_markups
from napari_deform.io.formats.shapes_csv import is_points_csv, read_clicks, read_drawings
from napari_deform.io.formats.tiff import is_min_is_white
from napari_deform.io.labels import read_dicom_modality, read_label_file
from napari_deform.io.scans import import_format, read_scan, read_series
from napari_deform.model.model import Model
from napari_deform.model.serialization.model_file import read_model
from napari_deform.mrep.files import read_mrep
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.layer_sync.outlines import STRUCTURE
from napari_deform.plugin.layer_sync.pairing import find_partner
from napari_deform.plugin.layer_sync.scans import LayerData
from napari_deform.plugin.overlays.mreps import MRepLayerData
from napari_deform.plugin.workspace import get_workspace

OUTLINE_STYLE = {"shape_type": "polygon", "face_color": "transparent", "edge_color": "#22b8cf"}
ANNOTATION_SUFFIXES = (files.SLICER_SUFFIX, *files.IMAGEJ_SUFFIXES, *files.MARKUP_SUFFIXES)


def get_reader(path: str | list[str]) -> Callable[[Any], list[Any]] | None:
    """Return napari's reader function for `path`, or None if a file has an unknown format."""
    return _read_all if all(map(_is_readable, _to_paths(path))) else None


def find_image(
    name: str, ndim: int | None = None, by_name: bool = False, shape: tuple[int, ...] | None = None
) -> Image | None:
    """Return the open image of the case `name`, or unless `by_name` the top visible one.

    Only images with the given `ndim` and `shape` are considered.
    """
    viewer = napari.current_viewer()
    images = scans.list_images(viewer) if viewer else []
    images = [
        image
        for image in images
        if ndim in (None, image.ndim) and shape in (None, scans.get_grid_shape(image))
    ]
    stems = name, name.rpartition(".")[0], name.rpartition(" [")[0], name.rpartition("_")[0]
    matches = [image for image in images if image.name in stems]
    if not matches and not by_name:
        matches = [image for image in images if image.visible]
    return matches[-1] if matches else None


def _to_paths(path: str | list[str]) -> list[Path]:
    return [Path(path)] if isinstance(path, str) else list(map(Path, path))


def _is_readable(path: Path) -> bool:
    if path.is_dir():
        return files.is_zarr(path) or any(map(files.is_dicom, path.rglob("*")))
    return files.get_suffix(path) not in ("", *files.READABLE_MESH_SUFFIXES) or files.is_dicom(path)


def _read_all(path: str | list[str]) -> list[Any]:
    paths = _to_paths(path)
    is_dicom_directory = paths[0].is_dir() and not files.is_zarr(paths[0])
    if is_dicom_directory or (len(paths) > 1 and all(map(files.is_dicom, paths))):
        return _read_dicom(
            [file for root in paths for file in (sorted(root.rglob("*")) if root.is_dir() else [root])]
        )
    return [layer for file in paths for layer in _read_file(file)] or [(None,)]  # napari's "no layers"


def _read_file(path: Path) -> list[LayerData]:
    suffix = files.get_suffix(path)
    if suffix == ".deform":
        get_workspace(napari.current_viewer()).load_model(Model(read_model(path)))
        return []
    if suffix == files.MREP_SUFFIX:
        return [_read_mrep_layer(path)]
    if suffix == ".csv":
        return [_read_csv_layer(path)]
    if suffix in ANNOTATION_SUFFIXES or read_dicom_modality(path) in ("RTSTRUCT", "SEG"):
        return _read_annotation_layers(path, find_image(files.get_case_name(path)))
    return _read_image_or_labels(path)


def _read_csv_layer(path: Path) -> LayerData:
    name = files.get_case_name(path)
    if is_points_csv(path):
        points = np.array([click.position for click in read_clicks(path)])
        return points, {"name": name, **_get_transform(find_image(name, points.shape[1]))}, "points"
    drawings = read_drawings(path)
    return _make_shapes_layer(name, drawings, find_image(name, drawings[0].vertices.shape[1]))


def _read_image_or_labels(path: Path) -> list[LayerData]:
    name = files.get_case_name(path)
    try:
        scan = read_scan(path, as_labels=True)
    except DeformError:  # its colours are no valid mask; any other cause is raised again here
        return scans.with_channel_layers(read_scan(path))
    if not _is_label_image(scan.data):
        suffix = files.get_suffix(path)
        if suffix in files.BITMAP_SUFFIXES or (suffix in files.TIFF_SUFFIXES and is_min_is_white(path)):
            scan = read_scan(path)
        _calibrate_open_masks(scan)
        return scans.with_channel_layers(scan)
    if image := find_image(name, by_name=True):
        with suppress(DeformError):  # it is shown on its own grid instead
            scan = resample_labels(scan, scans.to_scan(image))
    if scan.unit == "px" and (image := find_image(name, shape=scan.data.shape)):
        scan = scans.to_scan(image).with_data(scan.data)  # a mask with no pixel size has its image's
    return [scans.to_layer_data(scan.with_data(np.array(to_integer_labels(scan.data))), "labels", name=name)]


def _calibrate_open_masks(image: Scan) -> None:
    """Give the pixel size of `image` to the masks of its shape that were opened earlier and have no image."""
    viewer = napari.current_viewer()
    if viewer is None or image.unit == "px":
        return
    for layer in viewer.layers:
        mask = layer.metadata.get(scans.SCAN) if isinstance(layer, Labels) else None
        if (
            mask
            and mask.unit == "px"
            and mask.data.shape == image.data.shape
            and not find_partner(viewer, layer)
        ):
            options = scans.to_layer_data(image.with_data(layer.data), "labels")[1]
            layer.scale = options["scale"]
            layer.units = options["units"]
            layer.metadata.update(options["metadata"])


def _read_dicom(paths: Sequence[Path]) -> list[LayerData]:
    """Return every series, and each structure set or segmentation on the first series that it fits."""
    contents = import_format("dicom").group_dicom_series(list(filter(files.is_dicom, paths)))
    layers = []
    for series_paths in contents.series:
        name = series_paths[0].parent.name if len(series_paths) > 1 else ""
        layers.append(scans.to_layer_data(read_series(series_paths, name, contents.headers)))
    images = [Layer.create(*layer) for layer in layers] if contents.label_paths else []
    for path in contents.label_paths:
        layers += _read_on_first_match(path, images or [find_image("")])
    return layers


def _read_on_first_match(path: Path, images: Sequence[Image | None]) -> list[LayerData]:
    for image in images[:-1]:
        with suppress(DeformError):
            return _read_annotation_layers(path, image)
    return _read_annotation_layers(path, images[-1])


def _read_annotation_layers(path: Path, image: Image | None) -> list[LayerData]:
    name = files.get_case_name(path)
    scan = scans.to_scan(image) if image else None
    if files.get_suffix(path) in files.MARKUP_SUFFIXES:
        if scan is None or not scan.is_volume:
            raise DeformError(f"{path}: open the volume that these points are on first")
        point_names, points = read_markups(path)
        options = {"name": name, "features": {"name": point_names}, "size": 4, **_get_transform(image)}
        return [(scan.to_index(points), options, "points")]
    if scan is not None and read_dicom_modality(path) == "RTSTRUCT":
        return _read_structure_set(path, image, scan)
    labels, grid = read_label_file(path, scan)
    assert not isinstance(labels, Scan)
    layers = [_make_labels_layer(item, grid, image) for item in labels if isinstance(item, Segment)]
    if drawings := [item for item in labels if isinstance(item, Drawing)]:
        layers.append(_make_shapes_layer(name, drawings, image))
    return layers


def _read_structure_set(path: Path, image: Image | None, scan: Scan) -> list[LayerData]:
    """Return all contours as hidden Shapes, for editing, and each structure as Labels, which keep holes."""
    with files.wrap_read_errors(path):
        rois = import_format("rtstruct").read(path, scan)
        labels_layers = [
            _make_labels_layer(segment, scan, image)
            for value, roi in enumerate(rois, 1)
            for segment in roi.to_segments(scan, value)
        ]
        pairs = [(drawing, roi.colour or (1, 1, 0)) for roi in rois for drawing in roi.to_drawings(scan)]
        if not pairs:
            raise DeformError("no structure in it lies on the image")
    drawings, colours = zip(*pairs, strict=True)
    polygons, options, kind = _make_shapes_layer(f"{files.get_case_name(path)} contours", drawings, image)
    options |= {
        "shape_type": "path",  # paths draw far faster than polygons
        "visible": False,
        "metadata": {scans.ROLE: "contours"},
        "edge_width": 0.5,
        "edge_color": np.array(colours),
    }
    closed_paths = [np.vstack([vertices, vertices[:1]]) for vertices in polygons]
    return [(closed_paths, options, kind), *labels_layers]


def _make_labels_layer(segment: Segment, scan: Scan, image: Image | None) -> LayerData:
    data = segment.to_full_mask(scan) * np.min_scalar_type(segment.value).type(segment.value)
    _, options, kind = scans.to_layer_data(scan, "labels", name=segment.name, **_get_transform(image))
    options["metadata"] |= {scans.NAMES: {segment.value: segment.name}}
    if image is not None and (viewer := napari.current_viewer()) and image in viewer.layers:
        options["metadata"][scans.IMAGE] = scans.get_layer_id(image)
    if segment.colour:
        options["colormap"] = DirectLabelColormap(color_dict={None: segment.colour, 0: "transparent"})
    return data, options, kind


def _make_shapes_layer(name: str, drawings: Sequence[Drawing], image: Image | None) -> LayerData:
    options = {
        "name": name,
        "features": {STRUCTURE: [drawing.name for drawing in drawings]},
        "feature_defaults": {STRUCTURE: ""},
        **OUTLINE_STYLE,
        "shape_type": [drawing.shape_type for drawing in drawings],
        **_get_transform(image),
    }
    return [drawing.vertices for drawing in drawings], options, "shapes"


def _get_transform(image: Image | None) -> dict[str, Any]:
    return scans.get_transform_options(image) if image else {}


def _read_mrep_layer(path: Path) -> LayerData:
    mrep = read_mrep(path)
    name = files.get_case_name(path)
    image = find_image(name, 3)
    if viewer := napari.current_viewer():
        get_workspace(viewer)  # the workspace draws the cross-sections
    scan = scans.to_scan(image) if image else None
    if scan is None or not scan.is_volume:
        image = None
        scan = Scan.from_array(np.zeros((1, 1, 1)), 1)
    return MRepLayerData(mrep, scan, Structure(name)).to_layer_data(image, name)


def _is_label_image(data: Any) -> bool:
    """Return whether `data` has a few integer values from 0 up, in flat patches."""
    sample = data[tuple(slice(None, None, max(1, size // 128)) for size in data.shape[:-1])]
    values = np.unique(sample)
    has_label_values = len(values) <= MAX_STRUCTURES and values[0] == 0 and (values == values.round()).all()
    transition_count = np.count_nonzero(sample[..., 1:] != sample[..., :-1])
    return bool(has_label_values and transition_count <= 0.5 * np.count_nonzero(sample))
