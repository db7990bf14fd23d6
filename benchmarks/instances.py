"""Time and memory for a large image of synthetic nuclei, and the time of an edit among its instances.

It needs a display, such as xvfb-run's.
"""

import argparse
import time

import napari
import numpy as np
from common import print_peak_memory, print_row, run_timed
from qtpy.QtWidgets import QApplication

import napari_deform as nd
from napari_deform.editing.commands.fitting import ApplyResults
from napari_deform.editing.commands.instances import MergeInstances, SplitInstances
from napari_deform.editing.commands.marks import AddMark
from napari_deform.editing.commands.outlines import DrawOutline, NewOutline
from napari_deform.editing.commands.paint import Paint
from napari_deform.editing.commands.pins import AddPin
from napari_deform.editing.commands.removal import DeletePieces
from napari_deform.model.case_conversion import to_case_state
from napari_deform.plugin.layer_sync.scans import to_layer_data
from napari_deform.synthetic import pictures

TIMEOUT_SECONDS = 20


def make_mosaic(size):
    """Return an image of `size` × `size` pixels that mirrors one phantom again and again."""
    image, _ = pictures.make_nuclei(9)
    padding = [(0, size - length) for length in image.data.shape]
    return image.with_data(np.pad(image.data, padding, "symmetric"))


def wait_until(is_done):
    """Process events until `is_done()`, and then once more so that the canvas is drawn."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not is_done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing changed in {TIMEOUT_SECONDS} s")
        time.sleep(0.002)
        QApplication.processEvents()
    QApplication.processEvents()


def time_command(workspace, view, command):
    """Return the seconds until the layers show the result of `command` on `view`, and until the panels do."""
    state = view.document.state
    shown_states = []
    workspace.sync.layers_changed.connect(lambda: shown_states.append(view.document.state))
    start_time = time.perf_counter()
    workspace.submit(view, command)
    wait_until(lambda: any(shown is not state for shown in shown_states))
    layer_seconds = time.perf_counter() - start_time
    wait_until(lambda: not (workspace.sync.is_pending or workspace.jobs.running))
    return layer_seconds, time.perf_counter() - start_time


def make_deletion(shape, document):
    return DeletePieces((shape.id,), shape.plane)


def make_split(shape, document):
    geometry = shape.fit.shape
    ends = geometry.points.mean(0) + np.outer([-1, 1], [geometry.radius, 0])
    return SplitInstances(nd.Drawing(geometry.to_index(document.scan, ends), is_open=True))


def make_redrawing(shape, document):
    drawing = nd.Drawing(shape.fit.shape.to_drawings(document.scan)[0].vertices + 1)
    return DrawOutline(NewOutline(document.history.allocate_shape_id(), drawing))


def make_merge(shape, document):
    centre = shape.fit.shape.points.mean(0)
    others = (other.fit.shape.points.mean(0) for other in document.get_shapes() if other is not shape)
    ends = np.array([centre, min(others, key=lambda point: np.linalg.norm(point - centre))])
    return MergeInstances(nd.Drawing(document.scan.to_index(ends), is_open=True))


def make_pin(shape, document):
    return AddPin(document.scan.to_index(shape.fit.shape.points[0]) + 2, shape.plane)


def make_stroke(shape, document):
    corner = document.scan.to_index(shape.fit.shape.points[0]).astype(int) - 3
    return Paint(corner + np.argwhere(np.ones((7, 7))), shape.plane, shape.structure_id)


def make_box(shape, document):
    """Return a box that is outlined without SAM, whose time does not depend on the instance count."""
    indices = document.scan.to_index(shape.fit.shape.points)
    return AddMark(nd.Mark("box", [indices.min(0), indices.max(0)], name=shape.structure_id), lambda: None)


def time_edits(result):
    """Print the seconds until the layers and the panels show `result`, and then each kind of edit."""
    viewer = napari.Viewer()
    data, options, _ = to_layer_data(result.scan)
    viewer.add_image(data, **options)
    workspace = viewer.window.add_plugin_dock_widget("napari-deform", "Train and fit")[1].workspace
    view = workspace.actions.get_view()
    structure_ids = {
        structure.name: view.document.structures.register(structure) for structure in result.structures
    }
    print_row("Result", *time_command(workspace, view, ApplyResults(to_case_state(result, structure_ids))))
    commands = {
        "Delete": make_deletion,
        "Split": make_split,
        "Draw": make_redrawing,
        "Merge": make_merge,
        "Pin": make_pin,
        "Paint": make_stroke,
        "Box": make_box,
    }
    shapes = iter(view.document.get_shapes()[100::20])
    for name, make_command in commands.items():
        seconds = [time_command(workspace, view, make_command(next(shapes), view.document)) for _ in range(3)]
        print_row(name, *np.median(seconds, 0))
    viewer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1000, 2700], help="pixels on a side")
    options = parser.parse_args()
    model = nd.train(*zip(*map(pictures.make_nuclei, range(3)), strict=True), effort=0.1)
    print_row("Size", "Instances", "Seconds")
    for size in options.sizes:
        result, seconds = run_timed(model.segment, make_mosaic(size))
        print_row(size, len(result.fits), seconds)
        print_peak_memory()
    time_edits(result)
