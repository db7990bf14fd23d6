"""Loading slow libraries and compiling the numba kernels while the user looks round."""

from importlib import import_module

import numpy as np
from napari.layers import Labels
from napari.utils.colormaps import DirectLabelColormap
from scipy.spatial.transform import Rotation

from napari_deform.core.progress import Progress
from napari_deform.geometry import curves
from napari_deform.geometry.sampling import sample_points
from napari_deform.geometry.scan import Scan


def preload_libraries(progress: Progress) -> None:
    curves.is_self_intersecting(np.eye(3)[:, :2])
    progress.report(0.2)
    sample_points(Scan.from_array(np.zeros((2, 2), np.float32)), np.zeros((1, 2)))
    progress.report(0.4)
    # SciPy asks a half-imported PyTorch whether a type is a tensor, and fails. It remembers earlier answers.
    for angle in (0.0, np.float64(0), [0.0], (0.0,), np.zeros(1)):
        Rotation.from_euler("x", angle)
    _preload_napari()
    progress.report(0.5)
    import_module("napari_deform.networks.unet.training")
    progress.report(0.8)
    import_module("matplotlib.figure")


def _preload_napari() -> None:
    """napari loads its units for the first layer, and compiles for the first label colours: 1 s each."""
    colormap = DirectLabelColormap(color_dict={0: "transparent", 1: "red", None: "white"})
    Labels(np.zeros((2, 2), np.uint16), colormap=colormap)
    colormap.map(np.zeros((2, 2), np.uint16))
