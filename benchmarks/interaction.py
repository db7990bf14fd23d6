"""Latency of the window, and Dice after simulated pins. It needs a display: run it under xvfb-run."""

import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import napari
import numpy as np
from common import parse_arguments, print_row, read_split, trace_longest_contour
from qtpy.QtWidgets import QApplication
from scipy.spatial import KDTree
from skimage.segmentation import find_boundaries

import napari_deform as nd
from napari_deform.evaluation.energy_datasets import LEARNED
from napari_deform.geometry.masks import compute_dice
from napari_deform.model.result import Segmentation
from napari_deform.plugin.layer_sync.navigation import go_to
from napari_deform.plugin.layer_sync.shapes_writer import get_drawing_layer
from napari_deform.plugin.widgets.cloud_panel import CloudPanel
from napari_deform.plugin.widgets.main_dock import DeformDock
from napari_deform.plugin.workspace import Workspace
from napari_deform.synthetic.pictures import make_rough_outline


def simulate_pins(model, image, reference):
    """Return the Dice after 0 to 5 pins, each at the point of `reference` that is farthest from the fit."""
    boundary_mask = find_boundaries(reference.data > 0, mode="subpixel")
    boundary_points = reference.to_mm(np.argwhere(boundary_mask) / 2)
    fit = model.segment(image).fit
    pins = []
    dice_scores = []
    for _ in range(6):
        dice_scores.append(compute_dice(Segmentation(image, [fit]).mask, reference.data))
        distances = KDTree(fit.shape.points).query(boundary_points)[0]
        pins.append(boundary_points[distances.argmax()])
        fit = fit.apply_pins(np.array(pins))
    return dice_scores


def process_events(seconds=0.5):
    """Run the Qt event loop for `seconds`."""
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        QApplication.processEvents()
        time.sleep(0.005)


def has_pending_work(workspace: Workspace, job_keys=()):
    """Return whether an edit is not in the layers yet, or a job in `job_keys` is running."""
    is_running = not workspace.jobs.running.keys().isdisjoint(job_keys)
    return is_running or workspace.queue.is_busy or workspace.sync.is_pending


def wait_until_idle(workspace: Workspace):
    """Run the Qt event loop until `workspace` has no running job and no pending edit."""
    process_events()
    while workspace.jobs.running or has_pending_work(workspace):
        process_events(0.05)


def measure_latency(workspace: Workspace, action, *action_arguments, job_keys=()):
    """Return the milliseconds until the layers show the result of `action`, and the longest GUI stall.

    Background jobs, such as thumbnails, count only if they are in `job_keys`.
    """
    start_time = time.perf_counter()
    action(*action_arguments)
    longest_stall = time.perf_counter() - start_time
    while has_pending_work(workspace, job_keys):
        time.sleep(0.001)
        stall_start = time.perf_counter()
        QApplication.processEvents()
        longest_stall = max(longest_stall, time.perf_counter() - stall_start)
    return 1000 * np.array([time.perf_counter() - start_time, longest_stall])


def measure_review_latencies(model, image_directory, references):
    """Return the median (latency, longest stall) in ms of each action in a review of `image_directory`."""
    viewer = napari.Viewer()
    dock = viewer.window.add_plugin_dock_widget("napari-deform", "Review a folder")[1]
    assert isinstance(dock, DeformDock)
    workspace = dock.workspace
    # Exclude napari's rendering from the timings.
    viewer.window._qt_viewer.canvas.native.setUpdatesEnabled(False)
    workspace.models.use(model)
    dock.fit_panel.snapping.setChecked(True)
    dock.toolbar.tools["pin"].click()
    dock.review_panel.open(image_directory)
    latencies = defaultdict(list)

    def record_latency(name, action, *action_arguments):
        wait_until_idle(workspace)
        latencies[name].append(measure_latency(workspace, action, *action_arguments))

    wait_until_idle(workspace)
    for reference in references[1:7]:
        record_latency("Next case", dock.review_panel.cases.select_case, reference.name)
        view = workspace.session.view
        assert view is not None
        layer = get_drawing_layer(viewer, view)
        if reference.is_volume:
            workspace.actions.fit()
        else:
            outline = make_rough_outline(trace_longest_contour(reference), 0)
            record_latency("Snap", layer.add_polygons, [outline])
        wait_until_idle(workspace)
        shapes = view.document.get_shapes()
        shape = shapes[len(shapes) // 2].fit.shape
        pin = shape.to_index(reference, shape.points[40] + 0.15 * (shape.points[40] - shape.points.mean(0)))
        # A pin applies only to the shapes on the plane in view.
        go_to(viewer, view.image, pin)
        layer.mode = "pan_zoom"
        record_latency("Pin", workspace.clicked.emit, view.image.data_to_world(pin))
    wait_until_idle(workspace)
    assert workspace.review is not None
    workspace.review.saves.flush()
    viewer.close()
    return {name: np.median(samples, 0).round().astype(int) for name, samples in latencies.items()}


def print_cloud_latencies(split_directory):
    """Time a classic cloud while the folds train in the background, and a learned one afterwards."""
    viewer = napari.Viewer()
    dock = viewer.window.add_plugin_dock_widget("napari-deform", "Perturbation clouds")[1]
    assert isinstance(dock, DeformDock)
    dock.show_tab("Energies")
    _, panel = dock.get_current_tab()
    assert isinstance(panel, CloudPanel)
    for image, labels in zip(*read_split(split_directory), strict=True):
        viewer.add_image(image.data, name=image.name)
        viewer.add_labels(labels.data, name=f"{image.name} labels")

    def measure_cloud_latency(action, *action_arguments):
        process_events()
        return measure_latency(dock.workspace, action, *action_arguments, job_keys=("evaluate", "cloud"))

    def print_latencies(name, case_indices):
        samples = [measure_cloud_latency(panel.case_box.setCurrentIndex, index) for index in case_indices]
        latency, stall = np.median(samples, 0)
        dataset_name = split_directory.parent.name
        print_row(dataset_name, name, f"shown in {latency:.0f} ms", f"window held for {stall:.0f} ms")

    measure_cloud_latency(panel.prepare)
    print_latencies("Classic cloud", range(1, 6))
    wait_until_idle(dock.workspace)
    measure_cloud_latency(panel._select_energy, LEARNED)
    print_latencies("Learned cloud", range(6, 11))
    viewer.close()


def run_benchmark(dataset_directory):
    """Train on one dataset, and print the Dice after pins and the latencies of a review."""
    name = dataset_directory.name
    model = nd.train(*read_split(dataset_directory / "train"))
    images, references = read_split(dataset_directory / "test")
    mean_dice = np.mean(
        [simulate_pins(model, *case) for case in zip(images[:20], references, strict=False)], 0
    )
    error_reduction = (mean_dice[3] - mean_dice[0]) / (1 - mean_dice[0])
    print_row(
        name, "Dice after 0, 1, 3 and 5 pins", *mean_dice[[0, 1, 3, 5]], f"{error_reduction:.0%} of the error"
    )
    with tempfile.TemporaryDirectory() as temp_directory:
        image_directory = shutil.copytree(
            dataset_directory / "test" / "images", Path(temp_directory) / "images"
        )
        for action, (latency, stall) in measure_review_latencies(model, image_directory, references).items():
            print_row(name, action, f"shown in {latency} ms", f"window held for {stall} ms")


if __name__ == "__main__":
    options = parse_arguments(__doc__, "echo-lv", "fetal-head", "hippocampus", "prostate-mr")
    print_cloud_latencies(options.data_directory / options.datasets[0] / "train")
    for dataset_name in options.datasets:
        run_benchmark(options.data_directory / dataset_name)
