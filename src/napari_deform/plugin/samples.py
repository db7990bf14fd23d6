"""The synthetic samples under File > Open Sample."""

from collections.abc import Callable

import numpy as np

from napari_deform.data.drawings import Drawing
from napari_deform.geometry import curves
from napari_deform.geometry.scan import Scan
from napari_deform.plugin.layer_sync.outlines import STRUCTURE
from napari_deform.plugin.layer_sync.scans import NAMES, LayerData, to_layer_data
from napari_deform.plugin.readers import OUTLINE_STYLE
from napari_deform.synthetic import pictures, volumes

CASE_COUNT = 10
LABELLED_COUNT = 5


def make_pelvic_ct() -> list[LayerData]:
    return _make_time_series(pictures.make_pelvic_ct, "synthetic pelvic CT", contrast_limits=(-120, 160))


def make_echocardiogram() -> list[LayerData]:
    return _make_time_series(pictures.make_echocardiogram, "synthetic echocardiogram")


def make_neck() -> list[LayerData]:
    """Return one phantom for each frame, the first few labelled: a ring, and a left and a right gland."""
    images, labels = zip(*map(pictures.neck, range(CASE_COUNT)), strict=True)
    scan = Scan.from_array([image.data for image in images], 1, frames=True, name="synthetic neck")
    label_frames = np.array(
        [mask.data * (frame < LABELLED_COUNT) for frame, mask in enumerate(labels)], np.uint8
    )
    data, options, kind = to_layer_data(scan.with_data(label_frames), "labels", name="synthetic neck labels")
    options["metadata"][NAMES] = dict(pictures.NECK_STRUCTURES)
    return [to_layer_data(scan), (data, options, kind)]


def make_nuclei() -> list[LayerData]:
    """Return one image of touching nuclei for each frame. In the first two, each has its own label value."""
    images, labels = zip(*map(pictures.make_nuclei, range(LABELLED_COUNT)), strict=True)
    scan = Scan.from_array(
        [image.data for image in images], images[0].spacing, frames=True, name="synthetic nuclei"
    )
    label_frames = np.zeros(scan.data.shape, np.uint8)
    for frame, mask in enumerate(labels[:2]):
        label_frames[frame] = np.where(mask.data, mask.data + label_frames.max(), 0)
    return [
        to_layer_data(scan),
        to_layer_data(scan.with_data(label_frames), "labels", name="synthetic nuclei labels"),
    ]


def make_pelvic_ct_3d() -> list[LayerData]:
    """Return three labelled volumes to train on, over one that is not labelled."""
    layers = []
    for seed in range(4):
        image, labels = volumes.make_pelvic_ct(seed)
        layers.append(to_layer_data(image, contrast_limits=(-120, 160), visible=seed >= 2))
        if seed < 3:
            layers.append(to_layer_data(labels, "labels", name=f"{image.name} labels", visible=seed == 2))
    return layers[-1:] + layers[:-1]


def make_warped_ellipsoids() -> list[LayerData]:
    warps = {"bent": {"bend": 0.016}, "twisted": {"twist": 0.048}, "tapered": {"taper": 0.032}}
    shapes = {
        f"synthetic {name} ellipsoid": volumes.WarpedEllipsoid((25, 15, 11.5), **warp)
        for name, warp in warps.items()
    }
    return [
        to_layer_data(shape.make_mask(name=name), "labels", visible="tapered" in name)
        for name, shape in shapes.items()
    ]


def _make_time_series(
    make_phantom: Callable[[int], pictures.Phantom], name: str, **options: object
) -> list[LayerData]:
    """Return one phantom for each frame, the first few with their true outlines."""
    phantoms = [make_phantom(seed) for seed in range(CASE_COUNT)]
    scan = Scan.from_array(
        [phantom.image.data for phantom in phantoms], phantoms[0].image.spacing, frames=True, name=name
    )
    drawings = [
        Drawing.from_contour(curves.resample(outline, 48), scan, (frame, None, None), structure)
        for frame, phantom in enumerate(phantoms[:LABELLED_COUNT])
        for structure, outline in phantom.outlines.items()
    ]
    features = {STRUCTURE: np.array([drawing.name for drawing in drawings])}
    _, shapes_options, _ = to_layer_data(
        scan, name="outlines", metadata={}, features=features, feature_defaults={STRUCTURE: ""}
    )
    shapes_options |= OUTLINE_STYLE | {"edge_width": 0.6}
    shapes = [drawing.vertices for drawing in drawings], shapes_options, "shapes"
    return [to_layer_data(scan, "image", **options), shapes]
