"""A napari window on a sample, ready to train."""

from typing import Any

import napari


def prepare(viewer: Any) -> Any:
    _, outlines = viewer.open_sample("napari-deform", "pelvic-ct")
    viewer.dims.set_current_step(0, 0)
    outlines.mode = "add_polygon"
    _, dock = viewer.window.add_plugin_dock_widget("napari-deform", "Train and fit")
    dock.workspace.jobs.set_status(
        "Frames 0 to 4 are outlined. Press Train, go to frame 5, draw round the grey bladder, and press Fit."
    )
    return dock


def show() -> None:
    prepare(napari.Viewer(title="napari-deform demo"))
    napari.run()
